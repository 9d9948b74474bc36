import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.models.loaders.torch_files import load_network, load_weights, save_network
from advfrontier.tasks.train.datasets import read_dataset
from advfrontier.tasks.train.methods import Method

STORED = Path(__file__).parents[1] / "stored" / "network-1.safetensors"
ROWS = 20
PIXELS = np.random.default_rng(0).integers(0, 256, (ROWS, 3072), np.uint8)
DIGITS = np.arange(ROWS, dtype=np.uint8) % 10


def table(header, row):
    lines = [header] * bool(header) + [row(k) for k in range(ROWS)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def names(count):
    return [f"f{k}" for k in range(count)]


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


_KDD = table(
    [], lambda k: [k, "tcp", ["ftp", "http"][k % 2], "SF", k, *[k % 2] * 36, ["normal", "mscan"][k % 2], 21]
)
_UNSW = table(
    ["id", "dur", "proto", "service", "state", *names(38), "attack_cat", "label"],
    lambda k: [k, k / 7, "udp", ["-", "dns"][k % 2], "INT", *[k] * 38, ["Normal", "DoS"][k % 2], k % 2],
)
_MALMEM = table(
    ["Category", *names(55), "Class"],
    lambda k: [["Benign", "Trojan-Zeus-0a1b-3.raw"][k % 2], *[k] * 55, ["Benign", "Malware"][k % 2]],
)
_ARFF = "@relation p\n" + "".join(f"@attribute {name} numeric\n" for name in names(48))
_IDX = {
    "images-idx3-ubyte.gz": gzip.compress(idx(PIXELS[:, :784].reshape(-1, 28, 28))),
    "labels.idx1-ubyte": idx(DIGITS),
}
_MNIST = {f"raw/{split}-{name}": content for split in ("train", "t10k") for name, content in _IDX.items()}
_BATCHES = [*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]
FILES = {
    "phishing": {
        "Phishing_Legitimate_full.arff": f"{_ARFF}@attribute CLASS_LABEL {{0,1}}\n@data\n".encode()
        + table([], lambda k: [k, *[k % 2] * 47, k % 2])
    },
    "nsl-kdd": {"KDDTrain+.txt": _KDD, "KDDTest+.txt": _KDD},
    "unsw-nb15": {"UNSW_NB15_training-set.csv": b"\xef\xbb\xbf" + _UNSW, "UNSW_NB15_testing-set.csv": _UNSW},
    "cic-malmem-2022": {"Obfuscated-MalMem2022.csv": _MALMEM},
    "mnist": _MNIST | {"fashion/train-images-idx3-ubyte": b"another data set"},
    "fashion-mnist": _MNIST,
    "cifar-10": {f"cifar-10-batches-bin/{name}.bin": np.c_[DIGITS, PIXELS].tobytes() for name in _BATCHES},
}


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("name", "shape", "labels", "weights"),
    [
        ("phishing", (48,), {0, 1}, 49 * 15 + 16 * 2),
        ("nsl-kdd", (41,), {0, 2}, 42 * 60 + 61 * 32 + 33 * 5),
        ("unsw-nb15", (42,), {0, 3}, 43 * 15 + 16 * 10),
        ("cic-malmem-2022", (55,), {0, 3}, 56 * 32 + 33 * 4),
        ("mnist", (1, 28, 28), set(range(10)), 160 + 4640 + 1569 * 128 + 129 * 10),
        ("fashion-mnist", (1, 28, 28), set(range(10)), 160 + 4640 + 1569 * 512 + 513 * 10),
        ("cifar-10", (3, 32, 32), set(range(10)), 12_354_880 + 2049 * 512 + 513 * 10),
    ],
)
def test_each_recipe_trains_from_files_in_the_published_layout(
    tmp_path, command, name, shape, labels, weights
):
    splits, out = read_dataset(name, saved(tmp_path, FILES[name])), tmp_path / "m.safetensors"
    assert splits.train.x.shape[1:] == shape and set(splits.train.y) == labels
    if len(shape) == 1:
        assert splits.train.x[:, 0].max() == 1 and 0 <= splits.test.x.min() <= splits.test.x.max() <= 1
    else:
        np.testing.assert_array_equal(splits.test.x.reshape(ROWS, -1), PIXELS[:, : np.prod(shape)])
    assert command("train", name, tmp_path, "--out", out, "--epochs", 1, "--samples", 2)[0] == 0
    assert sum(part.numel() for part in load_network(out).parameters()) == weights
    with np.load(tmp_path / "m.test.npz") as test:
        np.testing.assert_array_equal(test["x"], splits.test.x)


def test_evaluate_takes_the_saved_model_and_pgd_training_makes_it_more_robust(shared, tmp_path, command):
    medians = {}
    for method in ("plain", "pgd"):
        model, data = tmp_path / f"{method}.safetensors", tmp_path / f"{method}.test.npz"
        options = "--method", method, "--epochs", 2, "--samples", 3000
        assert command("train", "phishing", shared / "data", "--out", model, *options)[0] == 0
        distances = af.evaluate(model, data, "linf", budget=100, samples=200).distances("linf")
        assert np.mean(distances > 0) > 0.75
        medians[method] = np.median(distances)
    assert medians["pgd"] > 2 * medians["plain"]


def test_training_repeats_with_its_seed_and_never_overwrites_unasked(tmp_path, command):
    out = tmp_path / "m.safetensors"
    train = "train", "nsl-kdd", saved(tmp_path, FILES["nsl-kdd"]), "--out", out

    def weights(*options):
        assert command(*train, *options)[0] == 0
        return next(load_network(out).parameters()).clone()

    first = weights()
    assert "--overwrite" in command(*train)[2]
    assert first.equal(weights("--overwrite")) and not first.equal(weights("--overwrite", "--seed", 1))


def test_an_earlier_test_split_is_kept_unasked_and_when_training_fails(tmp_path, command, monkeypatch):
    saved(tmp_path, FILES["nsl-kdd"] | {"m.test.npz": b"earlier"})
    train = "train", "nsl-kdd", tmp_path, "--out", tmp_path / "m.safetensors"
    assert "m.test.npz exists already" in command(*train)[2]
    monkeypatch.setattr(Method, "loss", lambda *batch: torch.tensor(torch.nan))
    assert "stopped being finite" in command(*train, "--overwrite")[2]
    assert (tmp_path / "m.test.npz").read_bytes() == b"earlier"


def test_fashion_mnist_is_not_taken_from_the_digits_beside_it(tmp_path):
    clothes = {f"fashion-mnist/{name}": content for name, content in _MNIST.items()}
    clothes["fashion-mnist/raw/train-labels.idx1-ubyte"] = idx(9 - DIGITS)
    saved(tmp_path, _MNIST | clothes)
    np.testing.assert_array_equal(read_dataset("fashion-mnist", tmp_path).train.y, 9 - DIGITS)
    np.testing.assert_array_equal(read_dataset("mnist", tmp_path).train.y, DIGITS)


def test_a_packed_table_is_refused_as_such(tmp_path):
    saved(tmp_path, {"table.csv.gz": gzip.compress(_MALMEM)})
    with pytest.raises(af.InputError, match="Unpack it"):
        read_dataset("cic-malmem-2022", tmp_path / "table.csv.gz")


@pytest.mark.parametrize(
    ("name", "file", "spoil", "cause"),
    [
        ("nsl-kdd", "KDDTrain+.txt", lambda text: text.replace(b"mscan", b"normal"), "all of one class"),
        ("nsl-kdd", "KDDTest+.txt", lambda text: text.replace(b"mscan", b"picnic"), "the label 'picnic'"),
        ("nsl-kdd", "KDDTest+.txt", lambda text: text.replace(b"SF,3,", b"SF,"), "Line 4"),
        (
            "unsw-nb15",
            "UNSW_NB15_testing-set.csv",
            lambda text: text.replace(b"f9", b"g9"),
            "different columns",
        ),
        ("cic-malmem-2022", "Obfuscated-MalMem2022.csv", lambda text: _UNSW, "has 55 features"),
        ("mnist", "raw/t10k-images-idx3-ubyte.gz", lambda content: content[:999], "not a complete IDX"),
        ("mnist", "raw/t10k-labels.idx1-ubyte", lambda content: idx(DIGITS + 1), "one label from 0 to 9"),
        (
            "cifar-10",
            "cifar-10-batches-bin/test_batch.bin",
            lambda content: content[1:],
            "not a complete batch",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, command, name, file, spoil, cause):
    saved(tmp_path, FILES[name] | {file: spoil(FILES[name][file])})
    code, _, errors = command("train", name, tmp_path, "--out", tmp_path / "m.safetensors")
    assert code == 2 and cause in errors and not list(tmp_path.glob("m.*"))


def test_a_stored_network_opens():
    distances = af.evaluate(STORED, STORED.with_suffix(".test.npz"), "l2", budget=200).distances("l2")
    assert distances == pytest.approx([0.1157, 0.0952, 0.0294, 0.1698], rel=0.01)


def test_a_stored_network_with_strides_gives_its_stored_logits():
    with np.load(STORED.with_name("network-2.test.npz")) as test:
        logits = load_network(STORED.with_name("network-2.safetensors"))(torch.tensor(test["x"]))
        np.testing.assert_allclose(logits.detach(), test["logits"], atol=1e-6)


def test_a_network_of_version_1_is_saved_in_todays_version(tmp_path):
    save_network(load_network(STORED), tmp_path / "m.safetensors", "")
    with safe_open(STORED, "pt") as old, safe_open(tmp_path / "m.safetensors", "pt") as new:
        was, now = (json.loads(file.metadata()["advfrontier-network"]) for file in (old, new))
    assert now == was | {"version": 2, "strided": False}


def test_complex_weights_are_refused(tmp_path):
    weights = {name: part * (1 + 1j) for name, part in safetensors.torch.load_file(STORED).items()}
    with safe_open(STORED, "pt") as file:
        safetensors.torch.save_file(weights, path := tmp_path / "m.safetensors", file.metadata())
    with pytest.raises(af.InputError, match="is complex, not real"):
        af.evaluate(path, STORED.with_suffix(".test.npz"))
    with pytest.raises(af.InputError, match="is complex"):
        load_weights(load_network(STORED), Options(weights=str(path)))


def test_the_kinds_of_model_include_a_trained_network(tmp_path):
    with pytest.raises(af.InputError, match=r"\.safetensors file"):
        af.evaluate(tmp_path / "absent", STORED.with_suffix(".test.npz"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "Upgrade advfrontier"),
        ({"dense": [65_536] * 16}, "do not fit its architecture"),
        ({"dense": [4] * 99}, "dense"),
        ({"shape": [3, 65_536, 65_536]}, "activations"),
        ({"blocks": [[2]] * 5}, "poolings"),
    ],
)
def test_an_architecture_is_checked_before_anything_is_built(tmp_path, change, cause):
    with safe_open(STORED, "pt") as file:
        metadata = {
            "advfrontier-network": json.dumps(json.loads(file.metadata()["advfrontier-network"]) | change)
        }
    safetensors.torch.save_file(
        safetensors.torch.load_file(STORED), path := tmp_path / "m.safetensors", metadata
    )
    with pytest.raises(af.InputError, match=cause):
        af.evaluate(path, STORED.with_suffix(".test.npz"))
