import json
import math
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from problems import affine, labelled
from worker_kit import Crashing, assert_same_table

import advfrontier as af
from advfrontier.allocator import has_ended
from advfrontier.config.strategies import PUBLISHED, STRATEGIES
from advfrontier.engine.executor import Task, WorkerPool, pickled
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
    model = Crashing(linear[0], tmp_path / "marker", forks=True)
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "one")
    result = af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "two", workers=2, progress=True)
    (tmp_path / "marker").unlink()
    assert "A worker was lost while on l" in capfd.readouterr().err
    assert result.verdict == "trusted"
    assert_same_table(tmp_path / "one", tmp_path / "two")


def test_ray_gives_the_same_table_though_a_worker_is_killed(linear, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    model = Crashing(linear[0], tmp_path / "marker")
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "one")
    af.evaluate(model, linear[1], **SETTINGS, out=tmp_path / "ray", ray="local", workers=1)
    assert (tmp_path / "marker").exists()
    assert_same_table(tmp_path / "one", tmp_path / "ray")


SCRIPT = """
import os, pathlib, subprocess, sys, time, torch, advfrontier as af
print("The script ran.", flush=True)
driver = os.getpid()

def model(x):
    if os.getpid() != driver:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        print("The model printed.")
        pathlib.Path("busy").touch()
        time.sleep(300)
    return x - x.flip(1)

x = torch.rand(8, 2)
af.evaluate(model, (x, x.argmax(1)), "l2", budget=100, workers=2, out="run")
"""


@pytest.mark.parametrize("ending", ["killed", "ctrl-c"])
@pytest.mark.sampled(2)
def test_a_script_needs_no_guard_and_leaves_no_process_or_file_behind(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    (scratch := tmp_path / "scratch").mkdir()
    driver = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "busy").exists():
        assert driver.poll() is None, driver.communicate()
        time.sleep(0.1)
    started = psutil.Process(driver.pid).children(recursive=True)
    assert list(scratch.glob("advfrontier-worker-*"))
    if ending == "killed":
        driver.kill()
    else:
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
    out, error = driver.communicate(timeout=120)  # returns once every process has let go of the pipes
    assert out == "The script ran.\n" and "The model printed." in error
    assert "A worker" not in error and error.count("Traceback") == (ending == "ctrl-c")
    psutil.wait_procs(started, timeout=1)
    assert all(has_ended(process.pid) for process in started)
    assert not list(scratch.glob("advfrontier-worker-*"))


def test_a_full_temporary_folder_is_named_and_is_no_lost_worker(linear, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("advfrontier.engine.executor.Path.write_bytes", full)
    with pytest.raises(af.InputError, match=r"No space left.*TMPDIR"):
        af.evaluate(*linear, **SETTINGS, workers=2)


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
def test_workers_rebuild_the_same_job(linear, fake_backend, tmp_path, wrap, options, recwarn):
    model, data = wrap(linear[0]), tuple(part[:20] for part in linear[1])
    af.evaluate(model, data, budget=100, **options, out=tmp_path / "one")
    af.evaluate(model, data, budget=100, **options, out=tmp_path / "two", workers=2)
    assert {index for index, _ in fake_backend.sent("perform")} == {0, 1}
    assert_same_table(tmp_path / "one", tmp_path / "two")
    assert len({(tmp_path / name / "review.json").read_text() for name in ("one", "two")}) == 1


def test_the_checks_of_two_norms_go_to_two_workers(linear, fake_backend):
    af.evaluate(*linear, **SETTINGS, workers=2)
    checks = [(index, work.args[0].norm) for index, (work, _) in fake_backend.sent("perform")[-2:]]
    assert checks == [(0, "l2"), (1, "linf")] or checks == [(0, "linf"), (1, "l2")]


@pytest.mark.parametrize(("workers", "chains"), [(2, 3), (2, 7), (3, 4), (3, 10), (4, 13)])
def test_no_worker_idles_while_the_last_chains_finish(fake_backend, workers, chains):
    """Tasks of equal length end in the order of their start, so each one's round is known."""
    rounds, free_at = [], [0] * workers

    def chain():
        ready = 0
        for _ in range(4):
            yield Task("", 1, operator.is_)
            index = fake_backend.sent("perform")[len(rounds)][0]
            ready = free_at[index] = max(ready, free_at[index]) + 1
            rounds.append(ready)

    initialiser = SimpleNamespace(
        model_key="", needs_gpu=False, serialised_model=dict, opener=lambda: nullcontext
    )
    executor = WorkerPool(fake_backend(workers, 1))
    executor.run(initialiser, (chain() for _ in range(chains)), NO_DEADLINE)
    executor.close()
    assert max(rounds) == math.ceil(4 * chains / workers)


def test_a_model_in_files_reaches_each_worker_once_and_needs_no_shared_disk(linear, fake_backend, tmp_path):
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
    models = [(index, sorted(files)) for index, (_, files, _) in fake_backend.sent("initialise") if files]
    assert models == [(index, ["model/net.onnx", "model/weights"]) for index in (0, 1)]
    assert len(fake_backend.sent("initialise")) == 4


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
def test_every_command_hands_out_its_units(name, command, files, fake_backend, tmp_path, monkeypatch):
    monkeypatch.setattr("advfrontier.engine.ensembles.race.Race.default_budget", 100)
    monkeypatch.setattr("advfrontier.tasks.strategies.study.write_report", lambda *arguments: [])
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
        assert bool(fake_backend.sent("perform")) == (count == 2)
    alone = arrays_under(tmp_path / "1")
    assert alone
    np.testing.assert_equal(arrays_under(tmp_path / "2"), alone)


@pytest.mark.parametrize("method", ["initialise", "perform"])
def test_work_that_kills_every_worker_is_never_robustness(linear, fake_backend, tmp_path, method):
    fake_backend.loses = lambda name, count: name == method and count > 2 * (method == "perform")
    with pytest.raises(af.ModelError, match="Every worker died"):
        af.evaluate(*linear, **SETTINGS, out=tmp_path / "run", workers=2)
    assert af.load(tmp_path / "run").verdict == "inconclusive"
    fake_backend.loses = lambda name, count: False
    af.evaluate(*linear, **SETTINGS, out=tmp_path / "run", workers=2)
    af.evaluate(*linear, **SETTINGS, out=tmp_path / "one")
    assert_same_table(tmp_path / "run", tmp_path / "one")


def test_the_time_limit_holds_in_workers_and_what_they_found_is_kept(linear, fake_backend, tmp_path):
    with pytest.warns(RuntimeWarning, match="unfinished"):
        af.evaluate(*linear, **SETTINGS, out=tmp_path, workers=2, time_limit=0.001)
    assert len(list(tmp_path.glob("shards/*.partial.*"))) == len(fake_backend.sent("perform")) == 2


class Forgetful(torch.nn.Linear):
    def __reduce__(self):
        return Forgetful, (self.in_features, self.out_features)


def test_a_model_that_arrives_changed_or_cannot_travel_is_refused(linear, fake_backend):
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
def test_bad_workers_are_refused_before_anything_is_written(
    command, files, tmp_path, monkeypatch, flags, message
):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, error = command("evaluate", *files, "--out", tmp_path / "run", *flags)
    assert code == 2 and message in error and not (tmp_path / "run").exists()
