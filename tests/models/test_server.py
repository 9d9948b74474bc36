"""A model behind the Open Inference Protocol, on a mock of its server."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem
from advfrontier.models.loaders import server as loader

X = np.array([[0.9, 0.2], [0.7, 0.4], [0.1, 0.9], [0.45, 0.55]], np.float32)
DATA = X, X.argmax(1)
NEAREST = np.abs(X[:, 0] - X[:, 1]) / 2
TOKEN = "s3cret-token"
QUICK = {"budget": 150, "server_retries": 0}


def tensor(name, datatype, *shape):
    return {"name": name, "datatype": datatype, "shape": list(shape)}


class Mock(ThreadingHTTPServer):
    """Its scores are its input. `fault` may give a status, a body and headers in place of an answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v2/models/fraud"
        self.inputs, self.requests, self.fault = [tensor("x", "FP32", -1, 2)], [], lambda count: None
        self.model = lambda x: {"scores": x}

    def answer(self, request):
        if request is None:
            return {"name": "fraud", "inputs": self.inputs, "outputs": []}
        given = {one["name"]: np.reshape(one["data"], one["shape"]) for one in request["inputs"]}
        outputs, kinds = self.model(*given.values()), {"f": "FP64", "i": "INT64", "U": "BYTES"}
        return {
            "outputs": [
                tensor(name, kinds[y.dtype.kind], *y.shape) | {"data": y.ravel().tolist()}
                for name, y in outputs.items()
            ]
        }

    def handle_error(self, *_):
        """A client that has timed out has hung up."""

    def rows(self):
        return [request["inputs"][0]["shape"][0] for *_, request in self.requests if request]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, self.headers.get("Authorization"), request))
        fault = self.server.fault(len(self.server.requests))
        status, body, headers = fault or (200, self.server.answer(request), {})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(loader, "time", type("Clock", (), {"sleep": (asked := []).append}))
    return asked


def test_it_finds_the_known_distances_in_batches_of_the_stated_size(server):
    result = af.evaluate(server.url, DATA, "linf", server_batch=7, **QUICK)
    assert result.distances("linf") == pytest.approx(NEAREST, rel=0.02)
    assert max(server.rows()) == 7
    assert {path for path, *_ in server.requests} == {"/v2/models/fraud", "/v2/models/fraud/infer"}


def test_a_fixed_batch_size_is_kept_and_metadata_may_list_no_inputs(server):
    server.inputs = [tensor("x", "FP32", 3, 2)]
    assert af.check(server.url, DATA, "linf").clean_accuracy == 1 and set(server.rows()) == {3}
    server.inputs = []
    assert af.check(f"{server.url}/versions/2/infer", DATA, "linf").clean_accuracy == 1
    assert server.requests[-1][0] == "/v2/models/fraud/versions/2/infer"


def test_labels_as_text_and_beside_scores(server):
    names = np.array(["fine", "fraud"])
    server.model = lambda x: {"label": names[x.argmax(1)]}
    result = af.evaluate(server.url, (X, names[DATA[1]]), "linf", **QUICK)
    assert (result.adversarials("linf").argmax(1) != DATA[1]).all()
    server.model = lambda x: {"label": x.argmax(1)[:, None], "scores": x}
    assert af.check(server.url, DATA, "linf").clean_accuracy == 1
    server.model = lambda x: {"label": (x[:, 1] > 0.3).astype(int), "scores": x}
    with pytest.raises(af.InputError, match="--output"):
        af.check(server.url, DATA, "linf")


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_a_table_goes_column_by_column_in_the_declared_types(form, server, tmp_path):
    server.inputs = [tensor("zip", "BYTES", -1), tensor("tries", "INT32", -1, 1), tensor("sum", "FP64", -1)]

    def model(code, tries, amount):
        assert set(code) <= {"01", "02"} and tries.dtype.kind == "i" and amount.dtype.kind == "f"
        return {"score": tries[:, 0] - 4.5 + 100 * (code == "02")}

    server.model = model
    columns = {"sum": [0.5, 2.5, 1.5, 3.5], "tries": [0, 3, 8, 1], "zip": ["01", "01", "01", "02"]}
    data = pd.DataFrame(columns | {"y": [0, 0, 1, 1]})
    if form == "csv":
        data.to_csv(data := tmp_path / "data.csv", index=False)
    result = af.evaluate(server.url, data, "linf", label="y", **QUICK)
    assert result.distances("linf") == pytest.approx([5 / 8, 2 / 8, 4 / 8, 1], rel=1e-3)


def test_a_missing_number_is_null_and_missing_text_is_empty(server):
    server.inputs = [tensor("sum", "FP32", -1), tensor("kind", "BYTES", -1), tensor("new", "BOOL", -1)]
    server.model = lambda amount, kind, new: {"label": (np.equal(amount, None) | (kind == "") | new) + 0}
    columns = {"sum": [1, np.nan, 3, 2], "kind": ["a", "b", None, "a"], "new": [False, False, False, True]}
    assert af.check(server.url, pd.DataFrame(columns | {"y": [0, 1, 1, 1]}), label="y").clean_accuracy == 1


def test_ids_and_dates_reach_the_server_unchanged_and_are_not_said_to_be_ignored(server, tmp_path):
    server.inputs = [tensor("id", "INT64", -1), tensor("day", "BYTES", -1), tensor("sum", "FP32", -1)]
    days = pd.date_range("2024-01-01", periods=40).astype(str)
    data = pd.DataFrame({"id": 2**60 + np.arange(40), "day": days, "sum": np.linspace(0, 1, 40)})
    known = set(zip(data["id"], days, strict=True))
    server.model = lambda *x: {
        "label": np.array([int(row in known) for row in zip(*x[:2], strict=True)]) * (x[2] > 0.5)
    }
    data.assign(y=(data["sum"] > 0.5) + 0).to_csv(tmp_path / "data.csv", index=False)
    with open_problem(server.url, tmp_path / "data.csv", None, Options(label="y")) as problem:
        assert problem.correct_among(40) == 40
        assert any("were not attacked" in note for note in problem.notes)


def test_it_waits_ever_longer_and_as_long_as_the_server_asks(server, waits):
    later = formatdate(time.time() + 40, usegmt=True)
    faults = {3: (503, {}, {}), 4: (200, b'{"outp', {}), 5: (429, {}, {"Retry-After": "7"})}
    server.fault = (faults | {6: (503, {}, {"Retry-After": later}), 7: (429, {}, {"Retry-After": "999"})}).get
    assert af.check(server.url, DATA, "linf").clean_accuracy == 1
    assert waits == [0.25, 0.5, 7, pytest.approx(35, abs=5), 60]


FAULTS = {
    "status 503": (503, {"error": "overloaded"}, {}),
    "status 404": (404, {}, {}),
    "lacks a row": (200, {"outputs": [tensor("scores", "FP32", 0, 2) | {"data": []}]}, {}),
    "cap of": None,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("cause", FAULTS)
def test_a_run_that_is_cut_off_is_inconclusive_and_resumes(cause, server, tmp_path):
    whole = af.evaluate(server.url, DATA, ["l2", "linf"], **QUICK)
    total = len(server.requests)
    server.requests.clear()
    cut = 3 * total // 4
    server.fault = lambda count: FAULTS[cause] if count > cut else None
    cap = {"server_requests": cut} if FAULTS[cause] is None else {}
    with pytest.warns(RuntimeWarning) as said:
        stopped = af.evaluate(server.url, DATA, ["l2", "linf"], out=tmp_path, **QUICK, **cap)
    assert stopped.verdict == "inconclusive" and any(cause in str(one.message) for one in said)
    assert len(server.requests) == cut + (not cap)
    assert sorted(stopped.robust_accuracy(norm, 0.01) for norm in ("l2", "linf")) == [0, 1]

    server.requests.clear()
    server.fault = lambda count: None
    resumed = af.evaluate(server.url, DATA, ["l2", "linf"], out=tmp_path, **QUICK)
    assert resumed.verdict == whole.verdict and len(server.requests) < cut
    for norm in ("l2", "linf"):
        assert resumed.distances(norm) == pytest.approx(whole.distances(norm), rel=0.02)


def test_an_audit_keeps_to_one_cap_and_names_it(server, tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=DATA[1])
    plan = {
        "model": {"path": server.url, "server_requests": 60},
        "data": {"path": str(tmp_path / "data.npz")},
        "gates": {"min_robust_accuracy": 0.1},
        "threats": {"linf": {"eps": 0.01}, "l2": {"eps": 0.01}},
    }
    record = af.audit(plan, out=tmp_path / "audit", workers=2)
    assert record.verdict == "inconclusive" and "--server-requests" in record.model_dump_json()
    assert len(server.requests) == 60


def test_a_server_that_now_answers_otherwise_is_not_resumed(server, tmp_path):
    af.evaluate(server.url, DATA, "linf", out=tmp_path, **QUICK)
    server.model = lambda x: {"scores": x + np.array([0.01, 0])}
    with pytest.raises(af.InputError, match="model"):
        af.evaluate(server.url, DATA, "linf", out=tmp_path, **QUICK)


def test_a_server_that_never_answers_gives_no_result(server):
    server.fault = lambda count: time.sleep(0.5)
    with pytest.raises(af.ModelError, match=r"timed out after 0\.05 s"):
        af.evaluate(server.url, DATA, "linf", server_timeout=0.05, **QUICK)


def test_the_token_is_sent_and_appears_nowhere_else(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", TOKEN)
    server.fault = lambda count: (500, {"error": f"bad {TOKEN}"}, {}) if count > 60 else None
    with pytest.warns(RuntimeWarning) as said:
        af.evaluate(server.url, DATA, "linf", out=tmp_path, server_token_variable="TOKEN", **QUICK)
    assert {token for _, token, _ in server.requests} == {f"Bearer {TOKEN}"}
    told = " ".join([*(str(one.message) for one in said), *capsys.readouterr()])
    assert "bad [token]" in told and TOKEN not in told
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((307, {}, {"Location": "/elsewhere"}), "never followed"),
        ((401, {"error": TOKEN}, {}), r"status 401\. Check the token"),
        ((200, b" " * 2000, {}), "over the limit"),
        (
            (200, {"name": "m", "inputs": [tensor("a", "FP32", -1, 2), tensor("b", "FP32", -1)]}, {}),
            "a' takes",
        ),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_after_one_request(fault, message, server, monkeypatch):
    monkeypatch.setattr(loader, "MOST_REPLY_BYTES", 1000)
    server.fault = lambda count: fault
    with pytest.raises(af.InputError, match=message):
        af.check(server.url, DATA)
    assert len(server.requests) == 1


def test_bad_settings_are_refused_before_any_request(server):
    for url, options, message in [
        (server.url.replace("v2/models", "v1"), {}, "names no model"),
        (server.url.replace("//", "//me:secret@"), {}, "holds a user"),
        (server.url, {"server_token_variable": "NO_SUCH_VARIABLE"}, "is not set"),
        (server.url, {"server_timeout": 0}, "seconds above 0"),
        (server.url, {"server_batch": 0}, "--server-batch"),
    ]:
        with pytest.raises(af.InputError, match=message):
            af.check(url, DATA, **options)
    assert not server.requests
