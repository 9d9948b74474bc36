"""No library is left to report here: a process without the variables stops at the import."""

import os
import subprocess
import sys

import pytest

import advfrontier as af
from advfrontier.telemetry import SWITCHES, turn_off

WATCH = """
import os, sys

class Watch:
    def find_spec(self, name, *rest):
        if name == sys.argv[1]:
            print(os.environ.get(sys.argv[2]), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watch())
"""


def printed(script, *arguments):
    bare = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=bare, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_onnxruntime_finds_its_telemetry_off_when_it_is_imported():
    pytest.importorskip("onnx2fx")
    script = WATCH + "import advfrontier.models.loaders.onnx_file"
    assert printed(script, "onnxruntime", "ORT_DISABLE_TELEMETRY") == "1"


@pytest.mark.parametrize(
    ("library", "variable", "off"),
    [("ray", "RAY_USAGE_STATS_ENABLED", "0"), ("transformers", "DISABLE_SAFETENSORS_CONVERSION", "true")],
)
def test_a_library_that_the_users_own_code_imports_finds_its_reports_off(library, variable, off):
    assert printed(WATCH + f"import advfrontier, {library}", library, variable) == off


@pytest.mark.parametrize(
    "order", ["advfrontier, huggingface_hub.constants", "huggingface_hub.constants, advfrontier"]
)
def test_the_hubs_client_sends_no_telemetry_whichever_is_imported_first(order):
    pytest.importorskip("huggingface_hub")
    assert printed(f"import {order}; print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)") == "True"


def test_mlflow_finds_its_telemetry_off_when_it_is_imported():
    assert printed(WATCH + "import advfrontier, mlflow", "mlflow", "MLFLOW_DISABLE_TELEMETRY") == "true"


def test_an_mlflow_that_was_imported_first_loses_its_client(monkeypatch):
    client = pytest.importorskip("mlflow.telemetry.client")
    monkeypatch.setattr(client, "_MLFLOW_TELEMETRY_CLIENT", object())  # which can send nothing
    turn_off()
    assert client.get_telemetry_client() is None


def test_an_onnxruntime_that_was_imported_first_is_told_to_stop(monkeypatch):
    calls = []
    monkeypatch.setattr(
        pytest.importorskip("onnxruntime"), "disable_telemetry_events", lambda: calls.append(1)
    )
    turn_off()
    assert calls == [1]


@pytest.mark.thorough
def test_a_worker_has_the_reports_off_though_the_driver_lost_the_variables(problem, monkeypatch):
    network, data = problem
    driver = os.getpid()

    def model(batch):
        assert os.getpid() == driver or SWITCHES.items() <= os.environ.items()
        return network(batch)

    for name in SWITCHES:
        monkeypatch.delenv(name)
    assert af.evaluate(model, data, "l2", budget=100, workers=1).clean_accuracy == pytest.approx(11 / 12)
