"""The gate on certified accuracy, on models whose distances are known."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from conftest import TESTS

from advfrontier.errors import TimeUpError
from advfrontier.runs.audit import RECORD_FILE
from advfrontier.runs.run import Run
from advfrontier.tasks.audit import attacks

MODELS = """
import torch

def plain():
    return lambda x: x[:, :1] - 0.5

def loose():
    '''The same function. Intervals take the last two terms for unrelated, and so prove a third of it.'''
    return lambda x: x[:, :1] - 0.5 + torch.relu(x[:, 1:] + 1) - torch.relu(2 * x[:, 1:] + 2) / 2

def needle():
    '''Class 0 in a strip of width 0.0001, at 0.07 from each sample, to which no gradient leads.'''
    return lambda x: x[:, :1] - 0.5 - torch.relu(1 - 2e4 * (x[:, 1:] - 0.57).abs())

def folded():
    '''The same again. The last two terms have a kink at each sample, which only a split removes.'''
    return lambda x: x[:, :1] - 0.5 + 2 * torch.relu(x[:, 1:] - 0.5) - torch.relu(2 * x[:, 1:] - 1)
"""
DISTANCES = np.repeat([0.05, 0.15, 0.25, 0.35], 10) + np.arange(40) / 4000
"""At 0.1, 75% are robust, and 25% are robust at three times that."""


def linf(certify="crown", **keys):
    return {"linf": {"eps": 0.1, "certify": certify} | keys}


@pytest.fixture
def audit(command, tmp_path, monkeypatch):
    """Returns the exit code, and the record or the error."""
    monkeypatch.setattr("advfrontier.reporting.audit.html.as_html", lambda record: "")
    y = np.arange(40) % 2
    x = np.stack([0.5 + (2 * y - 1) * DISTANCES, np.full(40, 0.5)], 1)
    np.savez(tmp_path / "data.npz", x=x.astype(np.float32), y=y)
    (tmp_path / "models.py").write_text(MODELS)

    def run(least, model="plain", out="out", **sections):
        plan = {
            "model": {"path": f"models.py:{model}"},
            "data": {"path": "data.npz"},
            "threats": linf(),
            "attack": {"budget": 100},
            "gates": {"min_certified_accuracy": least},
        }
        (tmp_path / "audit.yaml").write_text(yaml.safe_dump(plan | sections))
        code, _, error = command("audit", tmp_path / "audit.yaml", "--out", tmp_path / out)
        return code, error if code == 2 else RECORD_FILE.read(tmp_path / out / "report.json")

    return run


def gate(record, rule="certified-accuracy", subject="linf"):
    (found,) = [one for one in record.gates if (one.rule, one.subject) == (rule, subject)]
    return found


def ran_out_of_time(monkeypatch):
    """As if each sample's limit had ended its proof."""
    monkeypatch.setattr(attacks, "method_column", lambda *_: np.full(40, 60.0))


def test_the_gate_decides_at_its_threshold_and_is_gate_enough_for_its_threat(audit):
    for least, code, state in ((0.5, 0, "pass"), (0.75, 0, "warn"), (0.76, 1, "fail")):
        found, record = audit({"linf": least})
        assert (found, record.verdict, gate(record).state, gate(record).value) == (code, state, state, 0.75)
    assert "no method could prove that much" in gate(record).message
    for radius, accuracy in record.threats[0].certified_curve:
        assert accuracy == pytest.approx(np.mean(radius < DISTANCES), abs=0.08)
    assert audit({"linf": 0})[0] == 3


def test_a_weak_method_fails_a_robust_model_in_every_format_and_a_stronger_one_passes_it(audit, tmp_path):
    code, record = audit({"linf": 0.5}, "loose", threats=linf("ibp"))
    assert (code, record.threats[0].robust.value, gate(record).value) == (1, 0.75, 0.25)
    assert "The attacks leave 75.0%" in gate(record).message
    (run,) = json.loads((tmp_path / "out/report.sarif").read_text())["runs"]
    (result,) = run["results"]
    assert (
        result["ruleId"] == run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == "certified-accuracy"
    )
    line = result["locations"][0]["physicalLocation"]["region"]["startLine"]
    assert (tmp_path / "audit.yaml").read_text().splitlines()[line - 1].strip() == "linf: 0.5"
    failed = ElementTree.parse(tmp_path / "out/report.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["certified-accuracy (linf)"]
    assert [item.state for item in record.evidence if item.identifier == "24029-2"] == ["failed"]
    assert audit({"linf": 0.5}, "loose")[0] == 0


def test_branching_proves_at_the_threats_radius_what_bounds_alone_cannot(audit, monkeypatch):
    efforts, certify_run = [], attacks.certify_run

    def recorded(request, effort, *others):
        efforts.append((effort.seconds, effort.radii))
        return certify_run(request, effort, *others)

    monkeypatch.setattr(attacks, "certify_run", recorded)
    for method, code in (("alpha-crown", 1), ("bab", 0)):
        found, record = audit({"linf": 0.55}, "folded", threats=linf(method, certify_time_limit="20s"))
        assert (found, gate(record).value == 0.75) == (code, method == "bab")
    assert efforts == 2 * [(20, {"linf": [0.1]})]


def test_a_point_that_only_the_branching_finds_is_a_break(audit):
    assert audit({"linf": 0.1}, "needle")[1].threats[0].robust.value > 0.6
    _, record = audit({"linf": 0.1}, "needle", threats=linf("bab"))
    (threat,) = record.threats
    assert threat.robust.value == threat.certified.value == 0.375 and threat.stages[0].broke < 15
    assert any("the proofs met verified points" in line for line in record.warnings)


def test_a_bare_number_gates_the_union(audit):
    code, record = audit("30%", threats=linf() | {"l2": {"eps": 0.2, "certify": "crown"}})
    assert (code, gate(record, subject="union").value, record.summary.certified.value) == (0, 0.5, 0.5)


@pytest.mark.parametrize(
    ("least", "threats", "words"),
    [
        ({"linf": 0.5}, {"linf": 0.1}, "linf is not certified. Write linf: {eps: 0.1, certify: crown}"),
        (0.5, linf() | {"l2": 0.1}, "l2 is not certified"),
        (0.5, linf() | {"l0": 1}, "Only a tree ensemble"),
        (0.5, linf() | {"hue": 10}, "hue is no norm"),
        ({"l2": 0.5}, linf(), "l2"),
        ({"linf": 2}, linf(), "min_certified_accuracy"),
        (0.5, linf(certify_time_limit="5s"), "remove the limit"),
        (0.5, linf("milp", certify_time_limit="soon"), "as in 30s"),
    ],
)
def test_a_gate_that_no_proof_could_meet_is_refused_before_any_attack(audit, tmp_path, least, threats, words):
    code, error = audit(least, threats=threats)
    assert code == 2 and words in " ".join(error.split()) and not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize("error", [TimeUpError(), MemoryError()])
def test_proofs_that_stop_are_inconclusive(audit, monkeypatch, error):
    def stop(*_):
        raise error

    monkeypatch.setattr(attacks, "certify_run", stop)
    code, record = audit({"linf": 0.1})
    assert (code, gate(record).state, gate(record).value) == (3, "inconclusive", 0)


def test_a_proof_that_ran_out_of_time_neither_passes_nor_fails_a_gate(audit, monkeypatch):
    ran_out_of_time(monkeypatch)
    for least, state in ((0.05, "pass"), (0.5, "inconclusive"), (0.8, "fail")):
        found = gate(audit({"linf": least}, "loose", threats=linf("ibp"))[1])
        assert (found.state, found.value) == (state, 0.25)
        assert ("certify_time_limit" in found.message) == (state == "inconclusive")


@pytest.mark.parametrize("search", ["norms", "curves"])
def test_a_point_within_a_certified_radius_is_inconclusive_whichever_search_found_it(
    audit, monkeypatch, search
):
    column = Run.column

    def closer(run, norm, name):
        is_changed = name == "distance" and run.folder.path.name.startswith(search)
        return np.append(column(run, norm, name)[:-1], 0.2) if is_changed else column(run, norm, name)

    monkeypatch.setattr(Run, "column", closer)
    code, record = audit({}, gates={"min_certified_accuracy": {"linf": 0.1}, "masking": "fail"})
    assert (code, gate(record).state, record.threats[0].certified.value) == (3, "inconclusive", 0)
    assert "not the model that was attacked" in gate(record).message


def test_a_fall_in_certified_accuracy_alone_is_drift(audit, tmp_path, monkeypatch):
    def later(model, threats):
        return audit({}, model, "later", threats=threats, drift={"baseline": "out"})

    assert audit({"linf": 0.5}, threats=linf("ibp"))[0] == later("plain", linf("ibp"))[0] == 0
    code, record = later("loose", linf("ibp"))
    states = {change.measure: change.state for change in record.drift.changes}
    assert code == 1 and states == {"clean": "pass", "linf": "pass", "certified linf": "fail"}
    code, error = later("plain", {"linf": 0.1})
    assert code == 2 and "linf was certified" in " ".join(error.split())
    ran_out_of_time(monkeypatch)
    code, record = later("loose", linf("ibp"))
    assert code == 3 and "ran out of time" in gate(record, "drift", "certified linf").message


@pytest.mark.parametrize(("version", "compared"), [(2, []), (3, ["certified linf"])])
def test_a_stored_baseline_is_compared_in_what_it_has(command, tmp_path, version, compared):
    stored = shutil.copytree(TESTS / "stored" / f"audit-{version}", tmp_path / "stored")
    assert RECORD_FILE.read(stored / "out/report.json").version == version
    plan = yaml.safe_load((stored / "audit.yaml").read_text()) | {
        "threats": linf(),
        "drift": {"baseline": "out"},
    }
    (stored / "later.yaml").write_text(yaml.safe_dump(plan))
    assert command("audit", stored / "later.yaml", "--out", tmp_path / "later")[0] == 0
    changes = RECORD_FILE.read(tmp_path / "later/report.json").drift.changes
    assert [change.measure for change in changes] == ["clean", "linf", *compared]
