"""What long runs of the fuzzer and the benchmark of limits found, as plain cases."""

import gzip
import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from fuzzed_readers import STORED, TABLE, X, Y, fill_inconclusive_run, fill_smoothing, idx, samples_in
from PIL import Image

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.data.opening import open_samples
from advfrontier.data.schema import schema_of
from advfrontier.models.loaders.torch_files import read_checkpoint
from advfrontier.risks.text.classifiers import read_corpus
from advfrontier.runs.certificates import Smoothed
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.store import DamagedRecordError, Record

UNIT = "shards/000000.l2.safetensors"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "v3/rounded", tmp_path / "run")


def swap(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def edit(file, change):
    change(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))


def first_rows(data, **options):
    with open_samples(data, None, Options(**options)) as samples:
        return samples.raw(range(1))


def test_a_changed_name_among_the_checksums_does_not_drop_a_column(run):
    swap(run / UNIT, rb"\"detours\"", rb"\"detourz\"")
    with pytest.raises(DamagedRecordError):
        af.load(run)


def test_a_records_metadata_is_checked_even_if_no_array_is_wanted(run):
    assert Record.read(run / UNIT, lambda name: False).arrays == {}
    swap(run / UNIT, rb"\"budget\": 100", rb"\"budget\": 900")
    with pytest.raises(DamagedRecordError):
        Record.read(run / UNIT, lambda name: False)


def test_one_digit_in_a_review_does_not_make_a_run_trusted(tmp_path):
    fill_inconclusive_run(tmp_path)
    review = tmp_path / "review.json"
    review.write_text(json.dumps(json.loads(review.read_text()), sort_keys=True, indent=4), "utf-16")
    assert af.load(tmp_path).verdict == "inconclusive"
    swap(review, "0.5".encode("utf-16-le"), "0.0".encode("utf-16-le"))
    with pytest.raises(af.InputError, match=r"review\.json is damaged"):
        af.load(tmp_path)


def test_a_changed_shape_does_not_widen_smoothed_radii(tmp_path):
    fill_smoothing(tmp_path)
    edit(tmp_path / "smoothing/settings.json", lambda settings: settings["data"].update(shape=[1]))
    with pytest.raises(af.InputError, match="checksum"):
        Smoothed.read(RunFolder(tmp_path))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("manifest.json", lambda manifest: manifest["data"].update(samples=3), "does not fit"),
        ("manifest.json", lambda manifest: manifest["data"].update(samples=10**8), "does not fit"),
        ("manifest.json", lambda manifest: manifest["data"].update(shape=[2, 2]), "does not fit"),
        ("manifest.json", lambda manifest: manifest["data"]["domain"].update(low=[]), "domain.low"),
        ("manifest.json", lambda manifest: manifest["model"].update(tolerance=np.inf), "not a finite"),
        ("manifest.json", lambda manifest: manifest["layout"].update(shard_samples=2**64), "64 bits"),
        (
            "review.json",
            lambda review: review["norms"]["l2"]["diagnosis"].update(
                x={"value": 1, "limit": 0, "samples": 1}
            ),
            "unknown check 'x'",
        ),
    ],
    ids=range(7),
)
def test_a_run_that_contradicts_itself_is_refused(run, file, change, cause):
    edit(run / file, change)
    with pytest.raises(af.InputError, match=cause):
        af.load(run).adversarials("l2")


def test_a_shard_beyond_the_count_of_samples_is_noticed(run):
    shutil.copy(run / "shards/000000.inputs.safetensors", run / "shards/000001.inputs.safetensors")
    with pytest.raises(af.InputError, match=r"000001\.inputs.* does not fit"):
        af.load(run)


@pytest.mark.parametrize("distances", [[9.0], [1.0, 1, 1, 1], [np.inf, 1, 1, 0]], ids=range(3))
def test_distances_that_do_not_fit_their_statuses_are_refused(run, distances):
    unit = Record.read(run / UNIT)
    Record(unit.arrays | {"distance": np.array(distances)}, unit.metadata).write(run / UNIT)
    with pytest.raises(af.InputError, match="does not fit"):
        af.load(run)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "1,000,000",
        ),
        ("- " * 100_000, "16 levels"),
        ("\n", "empty"),
        ("drop: !!python/object/apply:builtins.print [ran]", "line 1: the tag"),
    ],
    ids=range(4),
)
def test_a_hostile_or_empty_schema_is_refused(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(af.InputError, match=cause):
        schema_of(Options(schema=tmp_path / "a.yaml"))


@pytest.mark.parametrize("padding", [0, 70_000])
def test_a_schema_as_people_and_programs_save_it(tmp_path, padding):
    text = "default: &all {range: !!python/tuple [0, 2]}\t# é\ncolumns:\n  a: {<<: *all, integer: yes}\n"
    (tmp_path / "a.yaml").write_text(text + "  b: {categories: [null, no]}\n" + "#" * padding, "cp1252")
    rules = schema_of(Options(schema=tmp_path / "a.yaml")).columns
    assert (rules["a"].range, rules["a"].integer, rules["b"].categories) == ((0, 2), True, ("null", "no"))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"descr": "<i8", "shape": (-2, -2)}, "no array"),
        ({"descr": "<U0", "shape": (4,)}, "no array"),
        ({"descr": "<i8", "shape": (1,) * 4000}, "10,000 bytes"),
        ({"descr": "<i8", "shape": (2**29,)}, "2 GB"),
    ],
    ids=range(4),
)
def test_an_impossible_header_is_refused(tmp_path, labels, cause):
    with (tmp_path / "y.npy").open("wb") as stream:
        np.lib.format.write_array_header_2_0(stream, labels | {"fortran_order": False})
    with pytest.raises(af.InputError, match=cause):
        first_rows(X, labels=tmp_path / "y.npy")


def test_labels_that_are_one_number_or_none_are_refused(tmp_path):
    np.save(tmp_path / "y.npy", 1)
    (tmp_path / "y-ubyte.gz").write_bytes(gzip.compress(idx(Y[:0])))
    for name in ("y.npy", "y-ubyte.gz"):
        with pytest.raises(af.InputError, match="one label for each"):
            first_rows(X, labels=tmp_path / name)


def test_an_archive_that_could_swell_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", "")
        archive.filelist[0].file_size = 65 << 30
    with pytest.raises(af.InputError, match="compressed in a way"):
        first_rows(tmp_path / "a.npz", labels="model")
    with pytest.raises(af.InputError, match="64 GB"):
        read_checkpoint(tmp_path / "a.npz", allow_pickle=False)


def test_too_much_data_is_refused_before_it_is_copied():
    huge = torch.utils.data.TensorDataset(torch.zeros(1).expand(10**8, 1000))
    for data in (huge, torch.utils.data.DataLoader(huge, batch_size=4)):
        with pytest.raises(af.InputError, match="64 GB"):
            first_rows(data, labels="model")
    with pytest.raises(af.InputError, match="100,000,000"):
        first_rows(torch.zeros(1).expand(10**8 + 1, 1), labels="model")


def test_a_folder_of_images_is_read_whole_or_refused(tmp_path):
    Image.fromarray(X[0]).save(tmp_path / "0_a.png")
    with pytest.raises(af.InputError, match="16,777,216"):
        first_rows(tmp_path, size=99_999)
    Image.fromarray(X[0]).save(tmp_path / "1_a.png", "EPS")
    with pytest.raises(af.InputError, match="cannot identify"):
        first_rows(tmp_path)
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    (tmp_path / "1_a.png").rename(tmp_path / "a/b/c/d/1_a.png")
    with pytest.raises(af.InputError, match="4 levels"):
        first_rows(tmp_path)
    (tmp_path / "labels.csv").write_text(f"file,label\n{'a' * 300}.png,0\n")
    with pytest.raises(af.InputError, match="Line 2"):
        samples_in("")(tmp_path)


def test_a_column_of_lists_is_not_taken_for_categories(tmp_path):
    pd.DataFrame({"a": [[1], [2]], "b": [3, 4], "label": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(af.InputError, match=r"column a .* holds lists"):
        first_rows(tmp_path / "a.parquet")
    assert first_rows(tmp_path / "a.parquet", drop=["a"]).tolist() == [[3]]


def test_a_table_with_very_long_rows_is_read(tmp_path):
    (tmp_path / "a.csv").write_text(f"{0.25:.70f}," * 2000 + "1\n")
    assert first_rows(tmp_path / "a.csv", label=-1).tolist() == [[0.25] * 2000]


def test_a_dropped_column_need_not_be_in_the_file_of_labels(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    (tmp_path / "y.csv").write_text("label\n0\n1\n0\n")
    assert first_rows(tmp_path / "a.csv", labels=tmp_path / "y.csv", drop=["colour"]).tolist() == [[12.5, 3]]


@pytest.mark.parametrize("label", ["[1]", "NaN", '"\\ud800"'])
def test_a_label_that_is_no_name_or_number_is_refused(tmp_path, label):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "Good", "label": {label}}}')
    with pytest.raises(af.InputError, match="Line 1"):
        read_corpus(tmp_path / "a.jsonl")
