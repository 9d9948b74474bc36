import gc
import importlib.util
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from problems import convnet, labelled

import advfrontier  # noqa: F401  (turns telemetry off before a test imports any library)

os.environ["SE_AVOID_STATS"] = "true"  # Selenium's

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).resolve().parent
SHARED = TESTS.parents[1] / "shared"


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Also run the slow tests, and every case.")


def pytest_configure(config):
    """ART writes its settings when it is first imported, and fails if another process is doing so too."""
    is_first_use = not (Path.home() / ".art" / "config.json").exists()
    if is_first_use and not hasattr(config, "workerinput") and importlib.util.find_spec("art"):
        importlib.import_module("art")


def pytest_collection_modifyitems(config, items):
    if config.getoption("thorough"):
        return
    cases, left_out = Counter(), []
    for item in reversed(items):
        sampled, test = item.get_closest_marker("sampled"), item.nodeid.partition("[")[0]
        if item.get_closest_marker("thorough") or (sampled and cases[test] % sampled.args[0]):
            left_out.append(item)
        cases[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def seeded_estimators():
    """One without a `random_state` draws from NumPy's global generator."""
    np.random.seed(0)


@pytest.fixture(autouse=True)
def challenges_where_marked(request, monkeypatch):
    """On a tiny model, the verdict's own searches take several times as long as the run."""
    if not request.node.get_closest_marker("challenged"):
        monkeypatch.setattr("advfrontier.engine.diagnostics.review.challenges", lambda *arguments: {})


@pytest.fixture
def brief_challenges(monkeypatch):
    """For tests of what a review writes, and not of what it finds."""
    patches = {
        "diagnostics.challenges._challengers": lambda job: {"more-steps": 100, "steps": 100},
        "diagnostics.challenges._is_rough": lambda job, found: False,
        "ensembles.race.Race.default_budget": 100,
        "diagnostics.review._MOST_ROUNDS": 1,
    }
    for name, value in patches.items():
        monkeypatch.setattr(f"advfrontier.engine.{name}", value)


@pytest.fixture
def shared():
    if not (SHARED / "zoo").is_dir():
        pytest.skip("needs the third-party models and data in ../shared")
    return SHARED


@pytest.fixture
def problem():
    """A small network, and twelve samples of which it gets the first wrong."""
    model = convnet()
    x, y = labelled(model, (3, 8, 8), 12)
    y[0] = (y[0] + 1) % 5
    return model, (x, y)


@pytest.fixture
def files(tmp_path, problem):
    """That problem as the command takes it."""
    _, (x, y) = problem
    source = f"import sys\nsys.path.append({str(TESTS)!r})\nfrom problems import convnet as build\n"
    (tmp_path / "net.py").write_text(source)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    return f"{tmp_path / 'net.py'}:build", tmp_path / "data.npz"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code, stdout and stderr."""
    from advfrontier.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["advfrontier", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending, torch.random.fork_rng([]):
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def small_shards(monkeypatch):
    """Of 16 samples."""
    monkeypatch.setattr("advfrontier.models.batches._CPU_WORKING_BYTES", 1)
    monkeypatch.setattr("advfrontier.models.batches._BATCHES_TO_A_SHARD", 2)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("advfrontier.reporting.charts.write_curves", lambda runs, folder: folder)


@pytest.fixture
def fake_backend(monkeypatch):
    """Takes the place of worker processes."""
    from worker_kit import FakeBackend

    monkeypatch.setattr("advfrontier.engine.executor.LocalBackend", backend := FakeBackend())
    yield backend
    gc.collect()  # or a lost worker would restore torch's modes in the middle of a later test


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.set_network_conditions(offline=True, latency=0, throughput=1)
        chromium.implicitly_wait(60)
        yield chromium
