"""Against a real MLServer, if its command is on the path. `scripts/test-mlserver` puts it there."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import advfrontier as af
from advfrontier.models.hosts import Host, TransientError

MLSERVER = shutil.which("mlserver")
pytestmark = pytest.mark.skipif(not MLSERVER, reason="mlserver is not installed: see scripts/test-mlserver")

FIT = """
import joblib, pandas
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

joblib.dump(LogisticRegression(tol=1e-9).fit([[1, 0], [0, 1]], [0, 1]), "arrays/model.joblib")
rows = [(a, k, z) for a in (0.0, 1.0) for k in range(9) for z in ("01", "02")]
frame = pandas.DataFrame(rows, columns=["amount", "tries", "zip"])
columns = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
y = ((frame["tries"] > 4) | (frame["zip"] == "02")).map({False: "fine", True: "fraud"})
joblib.dump(make_pipeline(columns, DecisionTreeClassifier()).fit(frame, y), "table/model.joblib")
"""
"""Run by the server's own Python, so that the pickles are of its scikit-learn."""
INPUTS = {"amount": "FP64", "tries": "INT64", "zip": "BYTES"}
X = np.array([[0.9, 0.2], [0.7, 0.4], [0.1, 0.9], [0.45, 0.55]], np.float32)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlserver")
    inputs = [{"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in INPUTS.items()]
    for name, more in {"arrays": {}, "table": {"inputs": inputs}}.items():
        (folder / name).mkdir()
        settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"} | more
        (folder / name / "model-settings.json").write_text(json.dumps(settings))
    subprocess.run([Path(MLSERVER).with_name("python"), "-c", FIT], cwd=folder, check=True)
    with ExitStack() as stack:
        names = "http_port", "grpc_port", "metrics_port"
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, "tracing_server": None}
    (folder / "settings.json").write_text(json.dumps(settings | ports))
    return folder, f"http://127.0.0.1:{ports['http_port']}/v2/models"


@contextmanager
def running(folder, models):
    host = Host.at(models, "", "", "")
    with subprocess.Popen([MLSERVER, "start", "."], cwd=folder) as process:
        try:
            for _ in range(300):
                with suppress(TransientError):
                    paths = (f"{host.path}/{name}/ready" for name in ("arrays", "table"))
                    if all(host.ask(path, None, 1000, 5).status == 200 for path in paths):
                        break
                assert process.poll() is None
                time.sleep(0.2)
            addresses = {one.laddr.ip for one in psutil.Process(process.pid).net_connections()}
            assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
            yield process
        finally:
            process.kill()


def test_arrays_with_scores_or_labels_and_a_table_by_column(repository, tmp_path):
    models, nearest = repository[1], np.abs(X[:, 0] - X[:, 1]) / 2
    columns = {"zip": ["01", "01", "01", "02"], "tries": [0, 3, 8, 1], "amount": [0.1, 0.9, 0.5, 0.3]}
    pd.DataFrame(columns | {"y": ["fine", "fine", "fraud", "fraud"]}).to_csv(tmp_path / "t.csv", index=False)
    with running(*repository):
        for output in ("predict_proba", None):
            result = af.evaluate(f"{models}/arrays", (X, X.argmax(1)), "linf", output=output, budget=400)
            assert result.distances("linf") == pytest.approx(nearest, rel=0.05)
        result = af.evaluate(f"{models}/table", tmp_path / "t.csv", "linf", label="y", budget=200)
        assert result.distances("linf") == pytest.approx([5 / 8, 2 / 8, 4 / 8, 1], rel=1e-3)
        with pytest.raises(af.InputError, match="status 404"):
            af.check(f"{models}/absent", (X, X.argmax(1)))


def test_a_server_that_dies_gives_inconclusive_and_the_run_resumes(repository, tmp_path, monkeypatch):
    def evaluate():
        options = {"output": "predict_proba", "budget": 200, "server_retries": 1, "out": tmp_path}
        return af.evaluate(f"{repository[1]}/arrays", (X, X.argmax(1)), ["l2", "linf"], **options)

    with running(*repository) as process, monkeypatch.context() as patch:

        def ask(*arguments, ask=Host.ask):
            if any(tmp_path.rglob("*.l*.safetensors")):
                process.kill()
            return ask(*arguments)

        patch.setattr(Host, "ask", ask)
        with pytest.warns(RuntimeWarning) as said:
            stopped = evaluate()
    assert stopped.verdict == "inconclusive" and any("connection failed" in str(one.message) for one in said)
    assert sorted(stopped.robust_accuracy(norm, 0.01) for norm in ("l2", "linf")) == [0, 1]
    with running(*repository):
        resumed = evaluate()
    assert resumed.verdict == "trusted" and resumed.robust_accuracy("linf", 0.01) == 1
