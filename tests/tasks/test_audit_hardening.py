"""What an audit of a table says about its columns."""

import json
import pickle

import pandas as pd
import pytest
import yaml
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.errors import TimeUpError
from advfrontier.runs.audit import RECORD_FILE
from advfrontier.tasks.audit import hardening

LINKS = "<b>links</b>|"
ROWS = [[6, 6, 0], [6, 9, 0], [9, 6, 0], [6, 9, 1], [9, 9, 0], [0, 0, 0]]
"""A row is flagged if both of its first values are above 5. The last one is not."""


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [LINKS, "age", "noise"]
    grid = pd.DataFrame([[a, b, 0] for a in range(11) for b in range(11)], columns=names)
    tree = DecisionTreeClassifier(random_state=0).fit(
        grid, ((grid[LINKS] > 5) & (grid["age"] > 5)).astype(int)
    )
    (tmp_path / "tree.pkl").write_bytes(pickle.dumps(tree))
    pd.DataFrame(ROWS, columns=names).assign(label=[1, 1, 1, 1, 1, 0]).to_csv("rows.csv", index=False)
    (tmp_path / "schema.yaml").write_text(
        yaml.dump({"default": {"range": [0, 10], "integer": True, "scale": 1}})
    )
    plan = {
        "model": {"path": "tree.pkl", "allow_pickle": True},
        "data": {"path": "rows.csv", "table_schema": "schema.yaml"},
        "goal": {"attack_class": 1},
        "threats": {"l1": 2},
        "gates": {"min_robust_accuracy": 0.1, "min_clean_accuracy": 0.5},
        "output": {"formats": ["json"]},
    }
    return lambda **changes: af.audit(plan | changes, out="audit")


def gains_in(record):
    return {(one.norm, one.column): (one.before.value, one.after.value) for one in record.hardening.gains}


def test_by_default_the_most_used_columns_are_tried_and_every_format_shows_them(audit, tmp_path):
    record = audit(threats={"l1": 2, "l0": 1}, output={"formats": ["markdown", "html"]})
    assert gains_in(record) == {
        ("l1", LINKS): (0.2, 0.6),
        ("l1", "age"): (0.2, 0.4),
        **{(norm, name): (0, 0) for norm in ("l0", "l1 + l0") for name in (LINKS, "age")},
    }
    assert {one.verdict for one in record.hardening.gains} == {"trusted"}
    assert RECORD_FILE.read(tmp_path / "audit/report.json") == record
    stored = json.loads((tmp_path / "audit/report.json").read_text())["hardening"]
    assert {(one["before"], one["after"], one["change"]) for one in stored["changes"]["l1"]} == {(6, 5, -1)}
    assert {(one["falls"] > 0, one["largest_fall"]) for one in stored["usage"]["l1"]} == {(True, 1)}
    for name in ("report.md", "report.html"):
        text = (tmp_path / "audit" / name).read_text()
        assert "immutable would gain" in text and "attacks use in l1 at 2" in text and "change in l0" in text
        assert "&lt;b&gt;links" in text and "<b>links" not in text


def test_the_exact_searchs_proofs_can_be_gated_with_no_certify(audit):
    gates = {"min_certified_accuracy": {"l0": 0.1, "l1": 0.1}}
    record = audit(threats={"l0": 1, "l1": 2}, gates=gates, hardening={"top": 0, "rows": 0})
    found = {one.subject: (one.state, one.value) for one in record.gates if one.rule == "certified-accuracy"}
    assert found == {"l0": ("fail", 0), "l1": ("warn", 0.2)}


def test_the_exact_search_certifies_whether_or_not_that_is_asked(audit):
    record = audit(threats={"l0": 1, "l1": {"eps": 2, "certify": "crown"}}, hardening={"top": 0, "rows": 0})
    assert {one.name: one.certified.value for one in record.threats} == {"l0": 0, "l1": 0.2}
    assert {stage.access for one in record.threats for stage in one.stages} == {"trees"}
    assert not record.hardening.gains and not record.hardening.changes["l1"] and record.hardening.usage["l1"]


@pytest.mark.parametrize("error", [RuntimeError("boom"), TimeUpError()])
def test_a_search_that_stops_shows_no_gain_and_changes_no_gate(audit, monkeypatch, error):
    real = hardening.search_norms

    def stopping(*arguments):
        real(*arguments)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(hardening, "search_norms", stopping)
        stopped = audit(hardening={"columns": [LINKS]})
    assert gains_in(stopped) == {("l1", LINKS): (0.2, 0.2)}
    assert stopped.hardening.gains[0].verdict == "inconclusive" and LINKS in stopped.hardening.notes[0]
    whole = audit(hardening={"columns": [LINKS]})
    assert gains_in(whole) == {("l1", LINKS): (0.2, 0.6)} and not whole.hardening.notes
    assert (stopped.gates, stopped.verdict) == (whole.gates, whole.verdict)


def test_an_unknown_column_is_refused_before_any_attack(audit, tmp_path):
    with pytest.raises(af.InputError, match="Did you mean age"):
        audit(hardening={"columns": ["agee"]})
    assert not (tmp_path / "audit/runs").exists()
