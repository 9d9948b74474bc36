"""`certify` as a user runs it: folders, exports, the chart, and smoothing."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import affine, labelled
from scipy.stats import binomtest, norm

import advfrontier as af
from advfrontier.runs.certificates import SmoothingNoise
from advfrontier.runs.store import Record

TESTS = Path(__file__).parents[1]


@pytest.fixture
def table(command):
    def export(folder, *flags):
        code, out, _ = command("export", folder, *flags)
        assert code == 0
        rows = list(csv.DictReader(io.StringIO(out)))
        return {name: [row[name] for row in rows] for name in rows[0]}

    return export


@pytest.fixture
def run(tmp_path, files, monkeypatch):
    """An evaluation in linf. Charts are drawn in one test alone, since that is slow."""
    monkeypatch.setattr("advfrontier.reporting.charts.write_curves", lambda runs, folder: folder)
    af.evaluate(*files, "linf", budget=100, out=tmp_path / "run")
    return tmp_path / "run"


def numbers(column):
    return np.array([cell or "nan" for cell in column], float)


def test_a_new_folder_gets_the_attack_the_certificates_and_the_band(command, table, files, tmp_path):
    arguments = "--norm", "l2", "--samples", 4, "--eps", 0.01, "--out", tmp_path / "new"
    code, out, _ = command("certify", *files, *arguments)
    columns = table(tmp_path / "new")
    certified, distances = numbers(columns["certified"]), numbers(columns["distance"])
    assert code == 0 and list(columns)[8] == "certified"
    assert certified[0] == 0 and np.all((certified[1:] > 0) & (certified[1:] < distances[1:]))
    assert f"{np.mean(certified > 0.01):.1%} [" in out and f"{np.median(certified[1:]):.4g}" in out
    assert "coloured band" in (tmp_path / "new/curves.svg").read_text()
    rows = json.loads(command("export", tmp_path / "new", "--format", "json")[1])
    assert [row["certified"] for row in rows] == certified.tolist()


def test_methods_add_to_a_run_and_each_sample_keeps_its_best(command, table, files, run):
    manifest = (run / "manifest.json").read_bytes()
    assert set(table(run)["certified"]) == {""}
    assert ": 3 of 12 samples" in command("certify", *files, "--samples", 3, "--out", run)[1]
    first = numbers(table(run)["certified"])
    assert np.isnan(first[3:]).all()
    assert command("certify", *files, "--method", "ibp", "--out", run)[0] == 0
    second = numbers(table(run)["certified"])
    assert second[:3].tolist() == first[:3].tolist() and np.all(second[3:] > 0)
    assert command("certify", *files, "--samples", 5, "--out", run)[0] == 0
    assert np.sign(numbers(table(run)["certified"]) - second).tolist() == [0] * 3 + [1] * 2 + [0] * 7
    code, out, _ = command(
        "certify", *files, "--method", "milp", "--time-limit", "1e-9", "--samples", 2, "--out", run
    )
    assert code == 0 and "did not finish on 1 of the samples" in out
    assert (run / "manifest.json").read_bytes() == manifest


def test_a_damaged_file_is_named_and_recomputed_and_a_contradiction_exits_3(command, table, files, run):
    arguments = "certify", *files, "--method", "ibp", "--out", run
    command(*arguments)
    before, (path,) = table(run), (run / "certificates").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    code, out, err = command("export", run)
    assert (code, out) == (2, "") and f"{path} is damaged" in err
    assert command(*arguments)[0] == 0 and table(run) == before
    record = Record.read(path)
    record.arrays["radius"][5] = 1
    record.write(path)
    code, out, _ = command(*arguments)
    assert code == 3 and "1 certified radii (first: sample 5) exceed" in out
    Record(record.arrays, record.metadata | {"subject": "0"}).write(path)
    assert "another model" in command("export", run)[2]


def test_what_does_not_fit_is_refused_before_anything_is_written(command, files, run, tmp_path):
    source = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Softshrink())\n"
    (tmp_path / "other.py").write_text(source)
    other, data = f"{tmp_path / 'other.py'}:build", dict(np.load(files[1]))
    np.savez(tmp_path / "other.npz", x=1 - data["x"], y=data["y"])
    before = sorted(tmp_path.rglob("*.*"))
    for cause, arguments in {
        "unsupported layer: Softshrink": (other, files[1], "--out", tmp_path / "new"),
        "the model (sha256": (other, files[1], "--method", "smoothing"),
        "the data (sha256": (files[0], tmp_path / "other.npz"),
        "other outputs": (*files, "--mean", 0.5),
        "the goal's target": (*files, "--target", "next"),
        "no l2": (*files, "--norm", "l2"),
        "cannot certify in l0": (*files, "--norm", "l0"),
        "--sigma is for --method smoothing": (*files, "--sigma", 1),
        "--sigma is '0'": (*files, "--method", "smoothing", "--sigma", 0),
        "--alpha is 2": (*files, "--method", "smoothing", "--alpha", 2),
        "plain misclassification": (*files, "--method", "smoothing", "--top-k", 2, "--out", tmp_path / "new"),
    }.items():
        code, _, err = command("certify", "--out", run, *arguments)
        assert code == 2 and cause in err
    assert [path for path in sorted(tmp_path.rglob("*.*")) if path.suffix != ".pyc"] == [
        path for path in before if path.suffix != ".pyc"
    ]


@pytest.mark.parametrize(("draws", "cap"), [(100, 1.50), (1000, 2.46), (10_000, 3.20), (100_000, 3.81)])
def test_the_caps_of_smoothing_are_the_published_ones(draws, cap):
    noise, votes = SmoothingNoise(sigma=0.5, draws=draws, alpha=0.001, seed=0), draws * 9 // 10
    share = binomtest(votes, draws, alternative="greater").proportion_ci(0.999).low
    full, some, half, none = noise.l2_radii(np.array([draws, votes, draws // 2, 0]))
    assert full / 0.5 == pytest.approx(cap, abs=0.005) and some == pytest.approx(0.5 * norm.ppf(share))
    assert half < 0 and none < 0


def test_smoothing_a_linear_classifier_approaches_its_radius_from_below(command, table, tmp_path):
    model, shares = affine(2), []
    x, y = labelled(model, (24,), 8)
    normal = (model.weight[1] - model.weight[0]).detach()
    x[0] -= (model(x[0]).diff() * normal / normal.dot(normal)).detach()  # on the boundary
    y[1] = 1 - y[1]
    exact = (model(x).diff().abs()[:, 0] / normal.norm()).detach().numpy()
    np.savez(tmp_path / "data.npz", x=x.clamp(0, 1).numpy() * 4, y=y.numpy())
    source = (
        f"import sys\nsys.path.append({str(TESTS)!r})\nimport problems\nbuild = lambda: problems.affine(2)\n"
    )
    (tmp_path / "net.py").write_text(source)
    problem = f"{tmp_path / 'net.py'}:build", tmp_path / "data.npz", "--bounds", "0,4", "--std", 4
    for draws in (300, 3000, 30_000):
        flags = (
            "--method",
            "smoothing",
            "--sigma",
            2,
            "--draws",
            draws,
            "--eps",
            6,
            "--out",
            tmp_path / str(draws),
        )
        code, out, _ = command("certify", *problem, *flags)
        assert code == 0 and ("beyond the cap" in out) == (draws < 30_000)
        columns = table(tmp_path / str(draws))
        radii = numbers(columns["certified"]) / 4
        assert np.all(radii <= exact) and set(columns["distance"]) == {""}
        shares.append(radii[2:].sum() / exact[2:].sum())
    assert columns["status"][:3] == ["abstained", "misclassified", "certified"] and not radii[:2].any()
    assert shares == sorted(shares) and shares[-1] > 0.94
    assert "no distances" in command("rank", tmp_path / "300")[2]


def test_smoothing_stays_apart_from_a_run_and_resumes_exactly(command, table, files, run, tmp_path):
    before, state = table(run), torch.get_rng_state()
    arguments = "certify", *files, "--method", "smoothing", "--sigma", 0.02, "--draws", 200
    assert command(*arguments, "--samples", 4, "--out", run)[0] == 0
    assert table(run, "--smoothed")["status"][4:] == ["unfinished"] * 8
    for folder in (run, tmp_path / "alone"):
        assert command(*arguments, "--norm", "l2", "--norm", "linf", "--out", folder)[0] == 0
    assert table(run) == before and table(run, "--smoothed") == table(tmp_path / "alone")
    radii = numbers(table(run, "--smoothed")["certified"])
    assert radii.any() and radii[12:] == pytest.approx(radii[:12] / 192**0.5)
    assert "sigma (was 0.02, now 0.5)" in command(*arguments, "--sigma", 0.5, "--out", run)[2]
    assert torch.get_rng_state().equal(state)


def test_stored_certificates_open(table, tmp_path):
    for part in ("v1/race", "certified-v1"):
        shutil.copytree(TESTS / "stored" / part, tmp_path, dirs_exist_ok=True)
    by_norm = dict(
        zip(table(tmp_path)["norm"][::4], numbers(table(tmp_path)["certified"]).reshape(2, 4), strict=True)
    )
    assert by_norm["l2"] == pytest.approx([0.676252, 0.338048, 0.333383, np.nan], abs=1e-6, nan_ok=True)
    smoothed = numbers(table(tmp_path, "--smoothed")["certified"])
    assert smoothed == pytest.approx([0.533871, 0.276021, 0.242676, 0], abs=1e-6)


def test_a_zoo_network_has_its_band_closed_by_milp(command, table, shared, tmp_path, run):
    files = shared / "zoo/mnist-mlp2x20-standard.onnx", shared / "data/mnist-test.npz"
    with np.load(files[1]) as data:
        np.savez(tmp_path / "two.npz", x=data["x"][[6, 7]], y=data["y"][[6, 7]])
    assert (
        command("certify", files[0], tmp_path / "two.npz", "--method", "milp", "--out", tmp_path / "z")[0]
        == 0
    )
    columns = table(tmp_path / "z")
    assert numbers(columns["certified"]) == pytest.approx(numbers(columns["distance"]), rel=2e-3)
    sigmoid = shared / "zoo/mnist-mlp6x200-sigmoid-standard.onnx"
    assert (
        "has Sigmoid"
        in command("certify", sigmoid, tmp_path / "two.npz", "--method", "milp", "--out", tmp_path / "s")[2]
    )
