import json
import math
import operator
import pickle
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from problems import affine, labelled
from worker_kit import Mortal, assert_same_table

import advfrontier as af
from advfrontier.config.strategies import PUBLISHED, STRATEGIES
from advfrontier.engine.executor import Crew, Task, pickled
from advfrontier.models.loaders.torch_files import function_in
from advfrontier.progress import NO_DEADLINE
from advfrontier.runs.store import Record
from advfrontier.solvers.composed.parts import PARTS, add_part, added_parts

pytestmark = pytest.mark.usefixtures("small_shards")
SETTINGS = {"norms": ["l2", "linf"], "budget": 100}


@pytest.fixture
def linear():
    return affine(4), labelled(affine(4), (24,), 40)


def test_processes_give_the_same_table_though_one_is_killed(linear, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    model = Mortal(linear[0], tmp_path / "grave", forks=True)
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "one")
    result = af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "two", workers=2, progress=True)
    assert "A worker was lost while on l" in capfd.readouterr().err
    assert result.verdict == "trusted"
    assert_same_table(tmp_path / "one", tmp_path / "two")


def test_ray_gives_the_same_table_though_a_worker_is_killed(linear, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    model = Mortal(linear[0], tmp_path / "grave")
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "one")
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "ray", ray="local", workers=1)
    assert (tmp_path / "grave").exists()
    assert_same_table(tmp_path / "one", tmp_path / "ray")


def noisy(model):
    return lambda batch: model(batch + 0.02 * torch.randn_like(batch))


def rounded(model):
    return lambda batch: model((batch * 16).round() / 16)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (noisy, {"norms": "l2", "remedies": False}),
        (rounded, {"norms": "linf"}),
        (lambda model: model, {"norms": ["l0", "l1"], "solver": "fmn", "target": "next"}),
        (lambda model: lambda x: model(x).detach(), {"norms": "l2", "surrogate": affine(4)}),
    ],
    ids=["random", "remedied", "targeted", "surrogate"],
)
def test_workers_rebuild_the_same_job(linear, office, tmp_path, wrap, options, recwarn):
    model, data = wrap(linear[0]), tuple(part[:20] for part in linear[1])
    af.evaluate(model, data, budget=100, **options, out=tmp_path / "one")
    af.evaluate(model, data, budget=100, **options, out=tmp_path / "two", workers=2)
    assert {place for place, _ in office.sent("perform")} == {0, 1}
    assert_same_table(tmp_path / "one", tmp_path / "two")
    assert len({(tmp_path / name / "review.json").read_text() for name in ("one", "two")}) == 1


def test_the_checks_of_two_norms_go_to_two_workers(linear, office):
    af.evaluate(*linear, **SETTINGS, workers=2)
    checks = [(place, work.args[0].norm) for place, (work, _) in office.sent("perform")[-2:]]
    assert checks == [(0, "l2"), (1, "linf")] or checks == [(0, "linf"), (1, "l2")]


@pytest.mark.parametrize(("workers", "chains"), [(2, 3), (2, 7), (3, 4), (3, 10), (4, 13)])
def test_no_worker_idles_while_the_last_chains_finish(office, workers, chains):
    """Tasks of equal length end in the order of their start, so each one's round is known."""
    rounds, free_at = [], [0] * workers

    def chain():
        ready = 0
        for _ in range(4):
            yield Task("", 1, operator.is_)
            place = office.sent("perform")[len(rounds)][0]
            ready = free_at[place] = max(ready, free_at[place]) + 1
            rounds.append(ready)

    briefing = SimpleNamespace(parcel_name="", needs_gpu=False, parcel=dict, opener=lambda: nullcontext)
    executor = Crew(office(workers, 1))
    executor.run(briefing, (chain() for _ in range(chains)), NO_DEADLINE)
    executor.dismiss()
    assert max(rounds) == math.ceil(4 * chains / workers)


def test_a_model_in_files_reaches_each_worker_once_and_needs_no_shared_disk(linear, office, tmp_path):
    onnx = pytest.importorskip("onnx")
    path = tmp_path / "net.onnx"
    torch.onnx.export(linear[0], linear[1][0], path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    attacks = {"fmn": "fmn", "own": lambda model, x, y: x + 0.3 * torch.randn_like(x)}
    for count in (1, 2):
        af.benchmark(path, linear[1], attacks, "l2", budget=100, out=tmp_path / str(count), workers=count)
    runs = [manifest.parent.relative_to(tmp_path / "1") for manifest in tmp_path.glob("1/**/manifest.json")]
    assert len(runs) == 2
    for run in runs:
        assert_same_table(tmp_path / "1" / run, tmp_path / "2" / run)
    parcels = [(place, sorted(files)) for place, (_, files, _) in office.sent("brief") if files]
    assert parcels == [(place, ["model/net.onnx", "model/weights"]) for place in (0, 1)]
    assert len(office.sent("brief")) == 4


def test_the_users_own_modules_travel_with_the_model(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "own.py").write_text("import beside\ndef f(x):\n    return beside.double(x) + 1\n")
    message = pickled(function_in(f"{tmp_path / 'own.py'}:f"), with_own_code=True)
    for name in ("beside", "_advfrontier_user_own"):
        del sys.modules[name]
    assert pickle.loads(message)(20) == 41


def test_added_parts_are_told_to_workers_in_their_order(monkeypatch):
    for family, parts in PARTS.items():
        monkeypatch.setitem(PARTS, family, dict(parts))
    added = [("loss", "mine", abs), ("random_start", "wide", max), ("loss", "also", min)]
    try:
        for arguments in added:
            add_part(*arguments)
        assert added_parts() == added
    finally:
        del STRATEGIES[len(PUBLISHED) :]


def arrays_under(folder):
    files = sorted(folder.rglob("*.safetensors"))
    return {str(file.relative_to(folder)): Record.read(file).arrays for file in files}


@pytest.mark.parametrize("name", ["strategies", "allocate", "audit"])
@pytest.mark.sampled(2)
def test_every_command_hands_out_its_units(name, command, files, office, tmp_path, monkeypatch):
    monkeypatch.setattr("advfrontier.engine.ensembles.race.Race.default_budget", 100)
    monkeypatch.setattr("advfrontier.cli.strategies._report", lambda *arguments: None)
    monkeypatch.setattr("advfrontier.tasks.allocate._SOLVERS", ())
    plan = {
        "model": {"path": files[0]},
        "data": {"path": str(files[1])},
        "threats": {"linf": 0.03},
        "defences": {"median": {}},
        "gates": {"min_robust_accuracy": 0.01},
        "output": {"formats": ["json"]},
    }
    (tmp_path / "audit.yaml").write_text(json.dumps(plan | {"attack": {"budget": 100}}))
    pool = ("--solver", "fmn", "--targets", 0, "--restarts", 0, "--tier", 1000, "--norm", "l2")
    arguments = {
        "strategies": (*files, "--only", "0,100", "--steps", 5),
        "allocate": ("--fit", files[0], "--data", files[1], *pool),
        "audit": (tmp_path / "audit.yaml",),
    }[name]
    for count in (1, 2):
        code, _, error = command(name, *arguments, "--out", tmp_path / str(count), "--workers", count)
        assert code == 0, error
        assert bool(office.sent("perform")) == (count == 2)
    alone = arrays_under(tmp_path / "1")
    assert alone
    np.testing.assert_equal(arrays_under(tmp_path / "2"), alone)


@pytest.mark.parametrize("method", ["brief", "perform"])
def test_work_that_kills_every_worker_is_never_robustness(linear, office, tmp_path, method):
    office.loses = lambda name, count: name == method and count > 2 * (method == "perform")
    with pytest.raises(af.ModelError, match="Every worker died"):
        af.evaluate(*linear, **SETTINGS, out=tmp_path / "run", workers=2)
    assert af.load(tmp_path / "run").verdict == "inconclusive"
    office.loses = lambda name, count: False
    af.evaluate(*linear, **SETTINGS, out=tmp_path / "run", workers=2)
    af.evaluate(*linear, **SETTINGS, out=tmp_path / "one")
    assert_same_table(tmp_path / "run", tmp_path / "one")


def test_the_time_limit_holds_in_workers_and_what_they_found_is_kept(linear, office, tmp_path):
    with pytest.warns(RuntimeWarning, match="unfinished"):
        af.evaluate(*linear, **SETTINGS, out=tmp_path, workers=2, time_limit=0.001)
    assert len(list(tmp_path.glob("shards/*.partial.*"))) == len(office.sent("perform")) == 2


class Forgetful(torch.nn.Linear):
    def __reduce__(self):
        return Forgetful, (self.in_features, self.out_features)


def test_a_model_that_arrives_changed_or_cannot_travel_is_refused(linear, office):
    (forgetful := Forgetful(24, 4)).load_state_dict(linear[0].state_dict())
    with pytest.raises(af.InputError, match="behaves differently in a worker"):
        af.evaluate(forgetful, linear[1], **SETTINGS, workers=2)
    linear[0].lock = threading.Lock()
    with pytest.raises(af.InputError, match=r"cannot be sent to a worker.*Give it as a file"):
        af.evaluate(*linear, **SETTINGS, workers=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--workers", 0), "number of workers is 0"),
        (("--workers", 5000), "limit of 1,024"),
        (("--ray", "local"), "pip install 'advfrontier[ray]'"),
    ],
)
def test_bad_crews_are_refused_before_anything_is_written(
    command, files, tmp_path, monkeypatch, flags, message
):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, error = command("evaluate", *files, "--out", tmp_path / "run", *flags)
    assert code == 2 and message in error and not (tmp_path / "run").exists()
