"""Every form of one data set must give the same samples."""

import gzip
import struct

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import wavfile

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.data.cells import NUMERAL, numbers_in
from advfrontier.data.opening import open_samples
from advfrontier.files import decoded

BYTES = np.random.default_rng(0).integers(0, 256, (6, 1, 4, 5), dtype=np.uint8)
LABELS = np.array([0, 0, 1, 1, 2, 2])


def read(data, limit=None, **options):
    with open_samples(data, limit, Options.of(options)) as samples:
        return samples.raw(range(len(samples))), samples.labels[: len(samples)].astype(str).tolist(), samples


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


@pytest.fixture
def forms(tmp_path):
    np.save(tmp_path / "x.npy", BYTES)
    np.save(tmp_path / "y.npy", LABELS)
    safetensors.numpy.save_file({"x": BYTES, "y": LABELS}, tmp_path / "data.safetensors")
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(BYTES[:, 0])))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    for k, (image, label) in enumerate(zip(BYTES, LABELS, strict=True)):
        for name in (f"classes/{label}/{k}.PNG", f"listed/{9 - k}.png", f"classes/.hidden/{k}.png"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).save(tmp_path / name)
    rows = "".join(f"{label};{9 - k}.png;x\r\n" for k, label in enumerate(LABELS))
    (tmp_path / "listed/labels.csv").write_text(f"label;file;note\r\n{rows}", "utf-16", newline="")
    dataset = torch.utils.data.TensorDataset(torch.tensor(BYTES), torch.tensor(LABELS))
    return {
        "npy": (tmp_path / "x.npy", {"labels": tmp_path / "y.npy"}),
        "safetensors": (tmp_path / "data.safetensors", {}),
        "idx": (tmp_path / "t-images-idx3-ubyte.gz", {}),
        "classes": (tmp_path / "classes", {}),
        "listed": (tmp_path / "listed", {}),
        "dataset": (dataset, {}),
        "loader": (torch.utils.data.DataLoader(dataset, batch_size=4), {}),
        "two batches": (list(torch.utils.data.DataLoader(dataset, batch_size=4)), {}),
        "records": (
            [{"image": Image.fromarray(x[0]), "label": y} for x, y in zip(BYTES, LABELS, strict=True)],
            {},
        ),
    }


@pytest.mark.parametrize("limit", [None, 5])
def test_each_form_gives_the_same_samples(forms, limit):
    for name, (data, options) in forms.items():
        x, y, _ = read(data, limit, **options)
        assert np.array_equal(x, BYTES[:limit]) and x.dtype == np.uint8, name
        assert y == LABELS[:limit].astype(str).tolist(), name


def test_two_pictures_without_labels_are_two_samples():
    pictures = [Image.fromarray(image[0]) for image in BYTES[:2]]
    with open_samples(pictures, None, Options(labels="model")) as samples:
        np.testing.assert_array_equal(samples.raw(range(2)), BYTES[:2])


def test_recordings_are_scaled_padded_and_labelled_by_their_names(tmp_path):
    wavfile.write(tmp_path / "3_jo_0.wav", 8000, np.array([-32768, 16384], np.int16))
    wavfile.write(tmp_path / "7_jo_0.wav", 8000, np.array([0, 128, 192], np.uint8))
    x, y, samples = read(tmp_path)
    assert (x.tolist(), y, samples.bounds) == ([[-1, 0.5, 0], [-1, 0, 0.5]], ["3", "7"], (-1, 1))
    wavfile.write(tmp_path / "1_jo_0.wav", 16000, np.zeros(3, np.int16))
    with pytest.raises(af.InputError, match="8000 and 16000 Hz"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a-idx3-ubyte", idx(BYTES[:, 0])[:-3], "not a complete IDX"),
        ("a-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28), "past the limits"),
        ("a.npy", b"\x80\x04pickle", "not a complete .npy"),
        ("a.safetensors", b"<html>", "not a complete safetensors"),
        ("a.parquet", b"PAR1", "not a complete Parquet"),
        ("0/a.png", b"\x89PNG\r\n\x1a\n", "a.png cannot be read"),
        ("0/a.ppm", b"P6 9000 9000 255 ", "over the limit of 80,000,000 pixels"),
    ],
    ids=range(7),
)
def test_a_damaged_or_huge_file_is_refused_by_name(tmp_path, name, content, cause):
    (tmp_path / "0").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(af.InputError, match=cause):
        read(tmp_path if "/" in name else tmp_path / name)


CLEAN = "size,colour,count,label\n1234.5,red,3,spam\n0.25,blue,-1,ham\n7,red,12,ham\n"
TABLE = [[1234.5, 0, 1, 3], [0.25, 1, 0, -1], [7, 0, 1, 12]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("utf-8-sig"), {}),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), {}),
        (CLEAN.replace("\n", "\r").encode(), {"label": "Label"}),
        (("sep=;\n" + EUROPEAN.replace("1234", "1.234")).encode(), {}),
        (("Größen;;;\n;;;\n" + EUROPEAN.replace("\n", "\n\n")).encode("cp1252"), {}),
        (("Mail, as of May\n" + CLEAN.replace(",", ", ").replace("\n", ",,\n")).encode(), {}),
        (CLEAN.replace("1234.5", '"1,234.5"').encode(), {}),
        (CLEAN.replace("red", '"red" ').replace("ham", ' "ham" ').encode(), {}),
        (CLEAN.partition("\n")[2].encode(), {"label": -1}),
        ("".join(f"{k or 'id'},{line}\n" for k, line in enumerate(CLEAN.split())).encode(), {"drop": "id"}),
        (("Mail, May\n" + CLEAN.replace(",", "|").replace(".", ",")).encode(), {}),
        (("# Free to use, copy, and share; no warranty.\n" * 150 + EUROPEAN).encode(), {}),
    ],
    ids=range(12),
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, content, options):
    (tmp_path / "table.csv").write_bytes(content)
    x, y, _ = read(tmp_path / "table.csv", **options)
    assert (x.tolist(), y) == (TABLE, ["spam", "ham", "ham"])


def test_parquet_frames_and_a_yaml_schema_agree(tmp_path):
    (tmp_path / "table.csv").write_text(CLEAN)
    (frame := pd.read_csv(tmp_path / "table.csv")).set_axis([5, 3, 9]).to_parquet(tmp_path / "table.parquet")
    for data in (tmp_path / "table.parquet", frame, (frame.iloc[:, :3], frame["label"])):
        assert read(data)[0].tolist() == TABLE
    (tmp_path / "schema.yaml").write_text("drop: [count]\ncolumns:\n  colour: {categories: [red, no, blue]}")
    x, _, samples = read(tmp_path / "table.csv", schema=tmp_path / "schema.yaml")
    assert x[0].tolist() == [1234.5, 1, 0, 0] and samples.columns.features[2] == "colour_no"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a;label\n1,234;0\n5;1\n", "1,234 could be a fraction or thousands"),
        ("a;label\n1.5;0\n2,5;1\n", "both 1.5 and 2,5"),
        (CLEAN.replace("0.25", "inf"), "Line 3 .* 'inf' in the column size"),
        (CLEAN.replace("12,", "twelve,"), "Line 4 .* 'twelve' in the column count"),
        (CLEAN + "1,red\n", "Line 5 .* has 2 values"),
        (CLEAN.replace("count", "size"), "two columns called 'size'"),
        (CLEAN.replace("label", "kind"), "--label"),
        (CLEAN.replace("7,red", "7,Red"), "both 'Red' and 'red'"),
        ("\n\n", "is empty"),
        ("a|b;2\na|b;1\n", "fits several delimiters"),
    ],
)
def test_a_table_that_is_truly_unclear_is_refused_at_its_line(tmp_path, text, cause):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(af.InputError, match=cause):
        read(tmp_path / "table.csv")


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_survives_any_grouping(value, marks):
    written = f"{value:,.4f}".translate(str.maketrans(",.", marks))
    assert NUMERAL[marks[1]].fullmatch(written) and numbers_in([written], marks[1]) == float(f"{value:.4f}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["", "é", "€5,µg,°C\n1,2,3\n", "½,¼,±", "# charset=cp1252\nnaïve: café", "a,b\n" * 9000 + "é,1\n"],
    ids=range(6),
)
def test_text_is_decoded_as_it_was_saved(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("content", [CLEAN.encode("utf-16-le"), b"a\x81b"], ids=range(2))
def test_text_in_an_unknown_encoding_is_refused(content):
    with pytest.raises(ValueError, match="not text in UTF-8"):
        decoded(content)


def test_cells_keep_their_spelling_and_a_short_row_is_not_filled(tmp_path):
    (path := tmp_path / "a.csv").write_text("label,x,code,region\n0,0.30000000000000004,007,NA\n1,1,7,EU\n")
    x, _, samples = read(path, schema={"columns": {"code": {"categories": ["7", "007"]}}})
    assert x[0].tolist() == [0.1 + 0.2, 0, 1, 0, 1] and samples.columns.categories["region"] == ("EU", "NA")
    path.write_text(path.read_text() + "1,1,7\n")
    with pytest.raises(af.InputError, match="Line 4"):
        read(path)


def test_a_packed_idx_file_must_match_its_checksum(tmp_path):
    packed = gzip.compress(idx(BYTES[:, 0]))
    (tmp_path / "a-ubyte.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(af.InputError, match="CRC"):
        read(tmp_path / "a-ubyte.gz")
