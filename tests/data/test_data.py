import io
import zipfile

import numpy as np
import pytest
import torch
from problems import affine, assert_points_hold

import advfrontier as af

MODEL = affine(3)
BYTES = np.random.default_rng(0).integers(0, 256, (9, 24), dtype=np.uint8)
X = BYTES.astype(np.float32) / 255
Y = MODEL(torch.from_numpy(X)).argmax(1).numpy()


def distances(data, **options):
    return af.evaluate(MODEL, data, "l2", solver="fmn", budget=40, **options).distances("l2")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (BYTES, Y.astype(np.uint8)),
        (BYTES / 255, Y.astype(float)),
        (np.asfortranarray(X), Y[:, None]),
        (X.astype(">f4"), np.eye(3)[Y]),
        (X[:, ::-1].copy()[:, ::-1], Y.tolist()),
        (X, Y.astype(str)),
    ],
)
def test_equivalent_forms_of_the_data_give_identical_distances(x, y, save, tmp_path):
    data = (x, y)
    if save:
        save(data := tmp_path / "data.npz", x=x, y=y)
    np.testing.assert_array_equal(distances(data), distances((X, Y)))


def test_points_keep_the_untouched_values_of_float64_data():
    result = af.evaluate(MODEL, (BYTES / 255, Y), "l0", solver="sigma-zero", budget=200)
    assert_points_hold(result, affine(3).double(), BYTES / 255, Y)


def test_samples_takes_the_first_and_ignores_the_rest():
    spoiled = np.concatenate([X, X * np.nan])
    assert len(distances((spoiled, np.tile(Y, 2)), samples=4)) == 4


def altered(array, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (altered(X, np.nan), Y, "NaN or infinite values, at sample 7"),
        (altered(X, 1e300, float), Y, "NaN or infinite values, at sample 7"),
        (X * 255, Y, "look like 0..255"),
        (4 * X - 2, Y, "look standardised"),
        (altered(X, 1.0001), Y, "first at sample 7.*rounding"),
        (X, altered(Y, 3), r"label 3 at sample 7, but the model has 3 outputs \(0..2\)"),
        (X, altered(Y, -1), "label -1 at sample 7"),
        (X, altered(Y, 0.5, float), "sample 7 is 0.5"),
        (X, np.full((9, 3), 1 / 3), "not one-hot"),
        (X, np.full(9, "cat"), "1 names .* 3 outputs"),
        (X, Y[:5], "9 samples, but y has shape"),
        (X[:0], Y[:0], "none empty"),
        (X[:, 0], Y, r"shape \(9,\)"),
        (X.astype(object), Y, "pickled objects"),
    ],
)
def test_bad_data_is_refused_with_its_cause(x, y, cause, tmp_path):
    np.savez(tmp_path / "data.npz", x=x, y=y)
    with pytest.raises(af.InputError, match=cause):
        distances(tmp_path / "data.npz", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_every_truncation_of_a_file_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "data.npz", x=X, y=Y)
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(af.InputError, match=r"not a complete \.npz"):
            distances(path)


def test_a_header_that_promises_more_than_the_file_holds_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 24)}
    )
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(af.InputError, match="truncated"):
        distances(tmp_path / "data.npz")


def test_other_array_names_are_listed(tmp_path):
    np.savez(tmp_path / "data.npz", images=X, y=Y)
    with pytest.raises(af.InputError, match="no array named x; it has images, y"):
        distances(tmp_path / "data.npz")
