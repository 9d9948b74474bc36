"""`certify` with alpha-CROWN and branching: where the time goes, resuming, workers and counterexamples."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import assert_points_hold, labelled
from test_certify_bounds import random_network
from test_certify_branching import mlp, with_a_spike

import advfrontier as af
from advfrontier.runs.certificates import method_column
from advfrontier.runs.folder import RunFolder
from advfrontier.tasks.certify import prover, scheduling
from advfrontier.tasks.certify.prover import Assignment, Proof

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    with torch.no_grad():
        model = mlp([12, 16, 16, 3], 1)
    x, y = labelled(model, (12,), 6)
    y[0] = (y[0] + 1) % 3
    af.certify(model, (x, y), "linf", method="crown", out=(folder := tmp_path_factory.mktemp("attacked")))
    return model, (x, y), folder


@pytest.fixture
def certify(attacked, tmp_path):
    model, data, folder = attacked
    shutil.copytree(folder, tmp_path / "run")
    return lambda **options: af.certify(model, data, out=tmp_path / "run", **options)


@pytest.fixture
def turns(monkeypatch):
    """The sample and the seconds of each turn of the optimised methods."""
    taken, original = [], Assignment.__call__

    def noted(self, *arguments):
        if self.method not in ("ibp", "crown"):
            taken.append((self.sample, self.seconds))
        return original(self, *arguments)

    monkeypatch.setattr(Assignment, "__call__", noted)
    return taken


def test_each_method_proves_more_and_the_default_closes_the_band(certify, turns):
    crown, optimised = (certify(method=method).radii["linf"] for method in ("crown", "alpha-crown"))
    found = certify(samples=4)
    radii, distances = found.radii["linf"], found.result.distances("linf")[:4]
    assert np.all(crown <= optimised) and np.sum(optimised > 1.02 * crown) >= 3 and radii[0] == 0
    assert np.all(radii <= distances) and radii == pytest.approx(distances, rel=0.005)
    turns.clear()
    certify(samples=4), certify(method="alpha-crown")
    assert not turns


def test_with_eps_only_the_undecided_samples_get_time(certify, turns):
    before = certify(method="crown")
    crown, distances = before.radii["linf"], before.result.distances("linf")
    eps = 0.97 * np.median(distances[1:])
    undecided = np.flatnonzero((crown < eps) & (distances > eps))
    after = certify(method="bab", eps=eps)
    assert 0 < len(undecided) < 5 and sorted(sample for sample, _ in turns) == undecided.tolist()
    assert after.result.certified_accuracy("linf", eps) == after.result.robust_accuracy("linf", eps) == 0.5
    assert after.radii["linf"][undecided].tolist() == [eps] * len(undecided)


def test_a_sample_that_ran_out_is_tried_again_only_with_more_time_or_another_aim(certify, turns, tmp_path):
    before = certify(method="crown").radii["linf"]
    assert (
        certify(method="bab", time_limit=1e-6).radii["linf"].tolist() == before.tolist() and len(turns) == 4
    )
    folder = RunFolder(tmp_path / "run")
    limits = method_column(folder, folder.manifest(), "linf", "bab", "time_limit")
    assert np.sum(limits == 1e-6) == 4
    for options, count in (({"time_limit": 1e-6}, 4), ({"time_limit": 2e-6}, 8)):
        certify(method="bab", **options)
        assert len(turns) == count
    certify(method="bab", time_limit=1e-6, eps=1.001 * before.max())
    assert len(turns) > 8


def test_the_total_time_goes_to_the_widest_bands_first(certify, monkeypatch):
    found, clock, taken = certify(method="crown"), [0.0], []
    widths = 1 - found.radii["linf"][1:] / found.result.distances("linf")[1:]

    def spend(self, *_):
        if self.method == "ibp":
            return Proof(0, math.inf)
        taken.append(self.sample)
        clock[0] += (seconds := min(self.seconds, self.end - clock[0]))
        return Proof(self.proved, seconds, seconds)

    monkeypatch.setattr(Assignment, "__call__", spend)
    monkeypatch.setattr(scheduling, "time", type("Clock", (), {"time": lambda: clock[0]}))
    certify(total_time=5)
    assert taken == (1 + np.argsort(-widths))[:3].tolist() and clock == [5]
    certify(total_time=1000, time_limit=20)
    assert clock == [85]


def test_an_interrupted_run_keeps_what_it_proved(certify, monkeypatch):
    before, original, calls = certify(method="crown").radii["linf"], prover.Bracket.close, []

    def close(self):
        calls.append(self)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(self)

    monkeypatch.setattr(prover.Bracket, "close", close)
    with pytest.raises(KeyboardInterrupt):
        certify(method="alpha-crown")
    assert np.sum(certify(method="crown").radii["linf"] > before) == 2
    certify(method="alpha-crown")
    assert len(calls) == 5


@pytest.mark.parametrize("options", [{}, {"eps": 0.1}])
def test_a_counterexample_that_the_attack_missed_is_verified_and_lowers_the_distance(tmp_path, options):
    model, x, y = with_a_spike(12, [0.45, 0.58, 0.53]), torch.full((2, 12), 0.5), torch.zeros(2).long()
    x[1, 1], attack = 0.1, {"budget": 100, "remedies": False, "out": tmp_path}
    attacked = af.evaluate(model, (x, y), ["linf", "l2"], **attack).distances("linf")
    result = af.certify(model, (x, y), "linf", method="bab", out=tmp_path, **options).result
    assert attacked[0] > 0.3 and 0.076 < result.distances("linf")[0] < 0.08
    assert_points_hold(result, model, x, y)
    assert any("lowered 1 of the distances in linf, by up to 8" in line for line in result.warnings)
    found = result.to_dataframe()
    assert found["solver"][found["sample"] == 0].tolist() == ["bab", "bab"]
    assert af.evaluate(model, (x, y), ["linf", "l2"], **attack).to_dataframe().equals(found)


def test_a_counterexample_that_is_no_valid_input_blocks_the_proof_and_is_not_kept(tmp_path):
    model, x = with_a_spike(3, [4.5, 5.5, 5.5], 0.2), torch.full((2, 3), 5.0)
    shifted = lambda x: model(x) + torch.tensor([6.6, 0])  # noqa: E731
    schema = {"columns": {str(column): {"integer": True, "range": [0, 10]} for column in range(3)}}
    found = af.certify(shifted, (x, [0, 0]), "linf", method="bab", schema=schema, out=tmp_path)
    assert found.result.distances("linf").tolist() == pytest.approx([0.3, 0.3])
    assert np.all((found.radii["linf"] > 0.045) & (found.radii["linf"] < 0.05))


@pytest.mark.parametrize("method", ["alpha-crown", "bab", "milp"])
def test_neither_a_first_limit_that_proves_nothing_nor_a_damaged_file_is_final(attacked, tmp_path, method):
    model, data, _ = attacked
    options = {"method": method, "samples": 3, "out": tmp_path}
    assert not af.certify(model, data, "linf", time_limit=1e-6, **options).radii["linf"].any()
    crown, found = (
        af.certify(model, data, **options | more).radii["linf"] for more in ({"method": "crown"}, {})
    )
    assert np.any(found > 1.02 * crown)
    (path,) = tmp_path.glob(f"certificates/*.{method}.*")
    path.write_bytes(path.read_bytes()[:-5])
    assert af.certify(model, data, **options).radii["linf"] == pytest.approx(found, rel=0.01)


@pytest.mark.parametrize("method", ["ibp", "crown", "bab", "milp"])
def test_a_sample_that_is_safe_in_the_whole_box_is_certified_at_any_radius(method):
    x, model = torch.tensor([[0.9, 0.5], [0.55, 0.5]]), lambda x: torch.stack([x[:, 0], 0.6 * x[:, 1]], 1)
    schema = {"columns": {"0": {"immutable": True}}, "default": {"range": [0, 1]}}
    result = af.certify(model, (x, [0, 0]), "linf", method=method, schema=schema).result
    assert result.certified("linf") == pytest.approx([math.inf, 0.55 / 0.6 - 0.5], rel=0.005)
    assert result.certified_accuracy("linf", 0.7) == 0.5


def test_every_sample_that_more_time_could_help_is_counted(command, files, tmp_path, monkeypatch):
    monkeypatch.setattr("advfrontier.reporting.charts.write_curves", lambda runs, folder: folder)
    options = "--norm", "linf", "--samples", 4, "--total-time", 1e-6, "--out", tmp_path / "run"
    code, out, _ = command("certify", *files, *options)
    assert code == 0 and "bab did not finish on 3 of the samples" in out


@pytest.mark.thorough
def test_workers_prove_the_same(certify, attacked):
    alone = af.certify(*attacked[:2], "linf", method="alpha-crown").radii["linf"]
    assert certify(method="alpha-crown", workers=2).radii["linf"] == pytest.approx(alone, rel=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_a_cuda_device_proves_the_same(norm):
    with torch.no_grad():
        model = random_network(["plain", "max"], 0)
    x, y = labelled(model, (2, 5, 5), 2)
    on_cpu = af.certify(model, (x, y), norm, method="alpha-crown").radii[norm]
    found = af.certify(model.cuda(), (x, y), norm, method="bab", time_limit=10)
    assert np.all(0.98 * on_cpu <= found.radii[norm]) and np.all(
        found.radii[norm] <= found.result.distances(norm)
    )


def test_stored_branching_opens_and_keeps_its_aim(tmp_path):
    for part in ("v1/race", "certified-v1", "certified-bab-v1"):
        shutil.copytree(STORED / part, tmp_path, dirs_exist_ok=True)
    assert af.load(tmp_path).certified("l2")[:3] == pytest.approx([0.676272, 0.338048, 0.333383], abs=1e-6)
    folder = RunFolder(tmp_path)
    assert np.isnan(method_column(folder, folder.manifest(), "l2", "bab", "aim")[0])


def test_a_zoo_network_is_decided_where_crown_proves_little(shared, tmp_path):
    files = shared / "zoo/mnist-cnna-pgd.onnx", shared / "data/mnist-test-sdp200.npz"
    with np.load(files[1]) as data:
        found = af.certify(files[0], (data["x"][1:6], data["y"][1:6]), "linf", method="bab", eps=0.3)
    assert (found.radii["linf"] >= 0.3).tolist() == [True] * 4 + [False]
    assert found.result.robust_accuracy("linf", 0.3) == 0.8
