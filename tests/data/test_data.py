import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from problems import affine, assert_points_hold

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.data.labels import class_indices
from advfrontier.data.opening import open_samples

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
        (altered(X, np.nan), Y, "cannot take a missing value .* column 0, as at sample 7"),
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


def test_arrays_that_could_each_be_the_inputs_are_listed(tmp_path):
    np.savez(tmp_path / "data.npz", clean=X, noisy=X, y=Y)
    with pytest.raises(af.InputError, match="no one array of inputs; it has clean, noisy, y"):
        distances(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"x_train": X[::-1], "y_train": Y[::-1], "x_test": X, "y_test": Y}, {}),
        ({"val_images": X[::-1], "val_labels": Y[::-1], "test_images": X, "test_labels": Y[:, None]}, {}),
        *(
            ({"x_train": X[::-1], "y_train": Y[::-1], f"x_{split}": X, f"y_{split}": Y}, {})
            for split in ("eval", "dev", "holdout", "te")
        ),
        ({"Xtr": X[::-1], "Ytr": Y[::-1], "Xte": X, "Yte": Y}, {}),
        (
            {"train_images": X[::-1], "train_labels": Y[::-1], "ood_images": X, "ood_labels": Y},
            {"label": "ood_labels"},
        ),
        ({"x_train": X, "y_train": Y, "x_mean": X[:1]}, {}),
        ({"X": X, "Y": Y}, {}),
        ({"arr_0": X, "arr_1": np.eye(3)[Y]}, {}),
        ({"spectra": X, "lengths": Y[::-1], "target": Y}, {}),
        ({"Xtrain": X, "ytrain": Y, "Xtest": X[::-1], "ytest": Y[::-1]}, {"label": "ytrain"}),
    ],
)
def test_arrays_are_found_under_their_usual_names(arrays, options, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    tensors = {name: torch.tensor(array.copy()) for name, array in arrays.items()}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    torch.save(tuple(tensors.values()) if "arr_0" in arrays else tensors, tmp_path / "a.pt")
    for name in ("a.npz", "a.safetensors", "a.pt"):
        with open_samples(tmp_path / name, None, Options(**options)) as samples:
            assert np.array_equal(samples.raw(range(9)), X) and np.array_equal(
                class_indices(samples.labels), Y
            )


@pytest.mark.parametrize("other", ["x_unlabelled", "queries"])
def test_the_training_split_is_not_chosen_beside_another(other, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, **{other: X})
    with pytest.raises(af.InputError, match=f"{other}.*--label"):
        distances(tmp_path / "a.npz")


@pytest.mark.parametrize("batch", [0, 3, 4])
def test_an_iterable_data_set_gives_batches_or_single_samples(batch):
    """Each of the single ones has as many channels as its one-hot label has classes."""
    x, y = torch.rand(9, 3, 2), torch.tensor([0, 1, 0, 2, 1, 1, 0, 2, 2])

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*((x.split(batch), y.split(batch)) if batch else (x, torch.eye(3)[y])), strict=True)

    with open_samples(Stream(), None, Options()) as samples:
        assert np.array_equal(samples.raw(range(9)), x) and np.array_equal(class_indices(samples.labels), y)


def test_hdf5_is_read_by_group_and_with_text_labels(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.update({"train/images": X[::-1], "test/images": X, "test/labels": list(map(str, Y))})
    np.testing.assert_array_equal(distances(tmp_path / "a.h5"), distances((X, Y)))


def test_labels_are_not_guessed_and_objects_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", X, Y[::-1], Y)
    with pytest.raises(af.InputError, match=r"no labels for arr_0; it has arr_0, arr_1, arr_2.*--label"):
        distances(tmp_path / "a.npz")
    torch.save({"x": torch.tensor(X), "y": io.BytesIO}, tmp_path / "a.pt")
    with pytest.raises(af.InputError, match="never unpickled"):
        distances(tmp_path / "a.pt")


def test_flags_in_uint8_are_the_same_as_in_float():
    flags = BYTES // 128
    labels = MODEL(torch.tensor(flags).float()).argmax(1)
    np.testing.assert_array_equal(distances((flags, labels)), distances((flags.astype("f4"), labels)))


@pytest.mark.parametrize(
    ("x", "divisor"),
    [
        (BYTES // 16, 1),
        (np.column_stack([BYTES[:, 1:] // 16, np.full(9, 255, np.uint8)]), 1),
        (BYTES.reshape(9, 12, 2) // 32, 1),
        (BYTES.reshape(9, 1, 4, 6) // 128, 1),
        (BYTES.reshape(9, 1, 4, 6) // 64, 255),
        (np.resize(BYTES // 16, (9, 28, 28)), 255),
        (np.resize(BYTES // 16, (9, 784)), 255),
        (BYTES, 255),
    ],
    ids=["counts", "one large count", "codes", "masks", "dark", "dark and grey", "dark and flat", "flat"],
)
def test_only_pixels_are_divided_by_255(x, divisor):
    with open_samples((x, Y), None, Options()) as samples:
        np.testing.assert_array_equal(samples.flat(range(9)), x.reshape(9, -1).astype("f4") / divisor)
