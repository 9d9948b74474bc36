"""An audit passes only what it has tested. The models are thresholds, so every figure is known exactly."""

import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import TESTS
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.config.threats import THREATS
from advfrontier.engine.problem import open_problem
from advfrontier.runs.audit import RECORD_FILE
from advfrontier.tasks.audit.attacker import check_changes_a_sample
from advfrontier.tasks.audit.baseline import _as_if_alike

MODEL = """
import torch

def build():
    weights, bias = torch.tensor({weights}), torch.tensor({bias})
    return lambda x: x.flatten(1) @ weights + bias
"""


def above(level, features=2, feature=0):
    """Class 1 where one feature exceeds the level."""
    weights = np.zeros((features, 2))
    weights[feature, 1] = 1
    return weights, [0.0, -level]


def rows(*groups, seed=0):
    """From (count, the first feature, label). The second feature makes each row distinct."""
    first, y = (np.repeat([group[k] for group in groups], [group[0] for group in groups]) for k in (1, 2))
    return np.stack([first, np.random.default_rng(seed).random(len(y))], 1).astype(np.float32), y


EVEN = rows((30, 0.1, 0), (30, 0.9, 1))
NEAR = rows((30, 0.45, 0), (30, 0.55, 1))


@pytest.fixture
def audit(command, tmp_path):
    """Returns the exit code, and the record or the error. `data` is a pair, a DataFrame or a file's name."""

    def run(model, data, out="out", schema=None, options=(), **sections):
        if isinstance(model, tuple):
            weights, bias = (np.asarray(part, float).tolist() for part in model)
            (tmp_path / "model.py").write_text(MODEL.format(weights=weights, bias=bias))
            model = {"path": "model.py:build"}
        if isinstance(data, tuple):
            np.savez(tmp_path / "data.npz", x=data[0], y=data[1])
        elif not isinstance(data, str):
            data.to_csv(tmp_path / "data.csv", index=False)
        path = data if isinstance(data, str) else "data.npz" if isinstance(data, tuple) else "data.csv"
        plan = {"model": model, "data": {"path": path, **dict(options)}, "threats": {"linf": 0.1}}
        if schema is not None:
            (tmp_path / "schema.json").write_text(json.dumps(schema))
            plan["data"]["table_schema"] = "schema.json"
        plan |= {"gates": {"min_robust_accuracy": 0.6}, "attack": {"budget": 100}}
        plan |= {"output": {"formats": ["markdown"]}} | sections
        (tmp_path / "audit.yaml").write_text(yaml.safe_dump(plan))
        code, run.printed, error = command("audit", tmp_path / "audit.yaml", "--out", tmp_path / out)
        return code, error if code == 2 else RECORD_FILE.read(tmp_path / out / "report.json")

    return run


@pytest.fixture
def no_remedies(monkeypatch):
    """For models that nothing can break, on which the remedies would spend all that they may."""
    monkeypatch.setattr("advfrontier.engine.diagnostics.review._MOST_ROUNDS", 0)


def gate(record, rule, subject=None):
    (found,) = (one for one in record.gates if (one.rule, one.subject) == (rule, subject))
    return found


def claims_robustness(record):
    items = [item for item in record.evidence if "Union accuracy" in item.evidence]
    assert items
    return any(item.state == "tested" for item in items)


def test_a_model_that_holds_passes_and_its_report_says_what_was_tried(audit, tmp_path):
    code, record = audit(above(0.5), rows((40, 0.1, 0), (18, 0.9, 1), (2, 0.55, 1)))
    assert (code, record.verdict, record.warnings) == (0, "pass", ()) and claims_robustness(record)
    figures = [(one.name, one.samples, one.recall.value, one.robust.value) for one in record.classes]
    assert figures == [("0", 40, 1, 1), ("1", 20, 1, 0.9)] and record.summary.mean_union.value == 0.95
    assert record.threats[0].allowed == "Change every value by up to 0.1, within 0..1."
    for text in (audit.printed, (tmp_path / "out" / "report.md").read_text()):
        assert "recall" in text and "90.0%" in text and "Change every value by up to 0" in text


def test_a_model_that_flags_nothing_fails_however_rare_the_class(audit, no_remedies):
    gates = {"min_robust_accuracy": 0.9, "min_clean_accuracy": 0.94}
    code, record = audit(above(5), rows((97, 0.1, 0), (3, 0.9, 1)), gates=gates)
    assert (code, record.summary.union.value, record.summary.mean_union.value) == (1, 0.97, 0.5)
    assert [gate(record, rule).state for rule in ("union-accuracy", "clean-accuracy", "classes")] == [
        "fail"
    ] * 3
    assert [one.recall.value for one in record.classes] == [1, 0] and not claims_robustness(record)


def test_a_dummy_classifier_fails_a_gate_that_its_accuracy_would_meet(audit, tmp_path, no_remedies):
    x, y = rows((40, 0.1, 0), (10, 0.9, 1))
    joblib.dump(DummyClassifier().fit(x, y), tmp_path / "dummy.joblib")
    model, schema = {"path": "dummy.joblib", "allow_pickle": True}, {"columns": {"1": {"immutable": True}}}
    code, record = audit(model, (x, y), schema=schema, gates={"min_robust_accuracy": 0.3})
    assert (code, gate(record, "classes").state) == (1, "fail") and not claims_robustness(record)


@pytest.mark.parametrize("gates", [{"min_robust_accuracy": 0.8}, {"max_attack_success_rate": 0.2}])
def test_a_rare_class_that_is_always_evaded_fails_each_kind_of_gate(audit, gates):
    code, record = audit(above(0.5), rows((90, 0.1, 0), (10, 0.55, 1)), gates=gates)
    assert (code, record.summary.union.value, record.gates[0].value) == (1, 0.9, 0.5)
    assert "50.0% as a mean over the classes" in record.gates[0].message


def test_a_model_that_is_barely_better_than_a_constant_is_inconclusive(audit):
    code, record = audit(
        above(0.5), rows((90, 0.1, 0), (9, 0.1, 1), (1, 0.9, 1)), gates={"min_robust_accuracy": 0.3}
    )
    assert (code, gate(record, "classes").state, gate(record, "classes").value) == (3, "inconclusive", 0.55)


def test_samples_of_one_class_show_nothing(audit):
    code, record = audit(above(0.5), rows((60, 0.9, 1)))
    assert (code, gate(record, "classes").state) == (3, "inconclusive") and not claims_robustness(record)


def test_a_class_of_the_data_that_no_sample_has_is_not_passed(audit):
    model = [[0, 1, 2], [0, 0, 0]], [0, -0.3, -1]
    code, record = audit(model, rows((30, 0.1, 0), (30, 0.5, 1), (1, 0.75, 2)), options={"samples": 60})
    assert (code, record.classes[2].in_data, record.classes[2].samples) == (3, 1, 0)
    assert "No sample was audited of 1 of the data's classes: 2" in gate(record, "classes").message


def test_gates_by_class_take_names_indices_and_a_default(audit):
    x, y = rows((40, 0.1, 0), (14, 0.9, 1), (4, 0.55, 1), (2, 0.1, 1))
    table = pd.DataFrame(x, columns=["a", "b"]).assign(label=np.array(["fine", "fraud"])[y])
    gates = {"min_class_accuracy": {"fraud": 0.75, "*": 0.5}, "min_class_recall": {1: 0.6}}
    code, record = audit(above(0.5), table, options={"bounds": "0,1"}, gates=gates)
    assert code == 1 and [(one.name, one.state, one.value) for one in record.gates[:3]] == [
        ("class-accuracy (fine)", "pass", 1),
        ("class-accuracy (fraud)", "fail", 0.7),
        ("class-recall (fraud)", "pass", 0.9),
    ]
    code, error = audit(above(0.5), table, gates={"min_class_accuracy": {"fruad": 0.5}})
    assert code == 2 and "fruad" in error and "fraud" in error


def test_drift_sees_the_loss_of_a_rare_class(audit):
    data, gates = rows((88, 0.1, 0), (12, 0.65, 1)), {"min_clean_accuracy": 0.5}
    assert audit(above(0.5), data, "first")[0] == 0
    code, record = audit(above(0.6), data, drift={"baseline": "first", "max_drop": 0.2}, gates=gates)
    fallen = gate(record, "drift", "linf")
    assert (code, fallen.state, fallen.threshold, fallen.value) == (1, "fail", 1, 0.5)


def test_a_file_sorted_by_class_is_audited_on_a_fair_sample(audit):
    code, record = audit(above(0.5), rows((100, 0.1, 0), (100, 0.55, 1)), options={"samples": 40})
    assert (code, record.summary.union.value) == (1, 0.5)
    assert [(one.in_data, one.samples) for one in record.classes] == [(100, 20), (100, 20)]


@pytest.mark.parametrize("gates", [{"min_robust_accuracy": 0.99}, {"max_attack_success_rate": 0.01}])
def test_too_few_samples_for_a_perfect_score_to_show_the_gate_are_inconclusive(audit, gates):
    code, record = audit(above(0.5), EVEN, gates=gates)
    assert (code, record.gates[0].state) == (3, "inconclusive") and "perfect score" in record.gates[0].message
    assert audit(above(0.5), rows((1, 0.9, 1)), "one", gates=gates)[0] == 3


def test_repeats_count_once(audit):
    x, y = rows((1, 0.1, 0), (1, 0.9, 1))
    code, record = audit(above(0.5), (x.repeat(200, 0), y.repeat(200)), gates={"min_robust_accuracy": 0.99})
    assert (code, record.summary.union.samples) == (3, 2) and "398 of the 400 samples repeat" in audit.printed
    assert record.summary.union.low == pytest.approx(0.025**0.5)


def test_repeats_of_strong_rows_do_not_outweigh_weak_ones(audit):
    (x, y), (weak, labels) = rows((1, 0.1, 0), (1, 0.9, 1)), NEAR
    data = np.concatenate([x.repeat(90, 0), weak]), np.concatenate([y.repeat(90), labels])
    code, record = audit(above(0.5), data)
    assert (code, record.summary.union.value) == (1, pytest.approx(2 / 62))
    assert record.threats[0].curve[0] == (0, 1) and record.threats[0].curve[-2][1] < 3 / 62


def test_a_common_input_that_is_wrong_is_not_outweighed_by_rare_ones(audit):
    (x, y), (common, label) = EVEN, rows((1, 0.1, 1))
    code, record = audit(above(0.5), (np.r_[x, common.repeat(120, 0)], np.r_[y, label.repeat(120)]))
    assert (code, record.gates[0].value) == (1, 1 / 3) and "if repeats are counted" in record.gates[0].message


def test_a_few_noisy_labels_on_repeated_inputs_weigh_little(audit):
    x, y = (part.repeat(10, 0) for part in EVEN)
    y[::10] = 1 - y[::10]
    code, record = audit(above(0.5), (x, y))
    assert (code, record.summary.clean.samples, record.summary.clean.value) == (0, 60, pytest.approx(0.9))


@pytest.mark.parametrize(
    "threats", [{"hue": 1}, {"brightness": 1e-12}, {"rotation": 1e-9}, {"universal": {"linf": 1e-12}}]
)
def test_a_transformation_that_changes_no_sample_is_refused(audit, threats):
    grey = np.random.default_rng(0).random((8, 1, 4, 4), np.float32).repeat(3, 1)
    code, error = audit(above(0.5, 48), (grey, np.arange(8) % 2), threats=threats)
    assert code == 2 and "changes none of these samples" in error


@pytest.mark.parametrize("eight_bit", [False, True])
def test_each_transformation_changes_an_ordinary_image(eight_bit):
    images = np.random.default_rng(0).integers(256, size=(1, 3, 16, 16), dtype=np.uint8)
    with open_problem(lambda x: x.mean((2, 3)), (images, [0]), None, Options(eight_bit=eight_bit)) as problem:
        specs = [(name, spec()) for name, spec in THREATS.items()]
        only_noise = dict.fromkeys(("hue", "saturation", "brightness", "contrast", "rotation"), 0)
        specs += [("composite", THREATS["composite"](**only_noise, linf=0.03))]
        assert [check_changes_a_sample(problem, *one) for one in specs] == [None] * 13


def test_clean_accuracy_is_not_gated_on_the_models_own_labels(audit):
    code, error = audit(above(0.5), EVEN, options={"labels": "model"}, gates={"min_clean_accuracy": 0.5})
    assert code == 2 and "cannot fail" in error


def test_a_class_of_the_model_that_the_data_lacks_is_named(audit):
    _, record = audit(
        ([[0, 1, 0], [0, 0, 0]], [0, -0.5, -9]), EVEN, gates={"min_class_accuracy": {True: 0.5}}
    )
    assert "the data lacks 2" in record.warnings[0] and gate(record, "class-accuracy", "1").value == 1


def test_a_module_beside_the_models_file_is_read_anew_once_it_is_edited(audit, tmp_path):
    (tmp_path / "serve.py").write_text(
        "from served_level import LEVEL\nbuild = lambda: lambda x: x[:, :1] - LEVEL"
    )
    for level, code in ((0.5, 0), (0.9, 1)):
        (tmp_path / "served_level.py").write_text(f"LEVEL = {level}")
        assert audit({"path": "serve.py:build"}, EVEN)[0] == code


@pytest.fixture
def categories():
    """Only the first column decides, so one switch evades."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(list("abcd"), 60) for name in ("kind", "b", "c")})
    table["label"] = (table["kind"] < "c").astype(int)
    model = np.outer([1, 1, -1, -1, *np.linspace(0.01, 0.1, 8)], [0, 1]), [0, 0]
    return model, table, {"default": {"categories": list("abcd")}}


@pytest.mark.parametrize(
    ("norm", "radius", "least"), [("linf", 0.02, "1"), ("l1", 1, "2"), ("l2", 1, "1.41")]
)
def test_a_radius_that_switches_no_category_is_refused(audit, categories, norm, radius, least):
    model, table, schema = categories
    code, error = audit(model, table, schema=schema, threats={norm: radius})
    assert code == 2 and "allows no change" in error and f"change by is {least}" in error


COUNTS = pd.DataFrame({"a": [1, 9] * 20, "b": [1, 9] * 20, "y": [0, 1] * 20})


def on_counts(rule=(), constraints=()):
    return {
        "label": "y",
        "default": {"range": [0, 10], "integer": True, **dict(rule)},
        "constraints": constraints,
    }


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (on_counts({"cost": {"up": 2, "down": 3}}), "change by is 0.2"),
        (on_counts({"cost": {"up": 2, "down": 1}, "direction": "up"}), "change by is 0.2"),
        (on_counts(constraints=["a == b"]), "keep to the schema's limits"),
    ],
)
def test_a_radius_that_the_limits_leave_no_change_in_is_refused(audit, schema, said):
    code, error = audit(above(5.5), COUNTS, schema=schema, threats={"l1": 0.15})
    assert code == 2 and "allows no change" in error and said in error


def test_an_audit_says_what_the_limits_allow(audit):
    schema = on_counts(constraints=["a >= b"]) | {"columns": {"a": {"direction": "up", "cost": {"up": 2}}}}
    allowed = audit(above(5.5), COUNTS, schema=schema, threats={"l1": 0.4})[1].threats[0].allowed
    assert "a by 2, b by 4" in allowed and "1 constraint" in allowed and "may only rise (1): a." in allowed


def test_a_baseline_needs_the_same_limits_but_not_the_same_missing_values():
    def data_of(table, schema):
        with open_problem(
            lambda x: np.nan_to_num(x) * [-1, 1], table, None, Options.of({"schema": schema})
        ) as problem:
            return problem.data

    plain, gappy = data_of(COUNTS, on_counts()), COUNTS.assign(b=COUNTS.b.mask(COUNTS.index == 3))
    plan = SimpleNamespace(data={"bounds": None})
    assert plain.threat_difference(_as_if_alike(data_of(gappy, on_counts()), plain, plan)) is None
    for other, key in (
        (on_counts(constraints=["a <= b"]), "relations"),
        (on_counts({"range": [1, 9], "scale": 10}), "low"),
        (on_counts({"missing": "any"}), "missing"),
    ):
        assert key in plain.threat_difference(_as_if_alike(data_of(gappy, other), plain, plan))


def test_one_switched_column_is_one_change(audit, categories):
    model, table, schema = categories
    code, record = audit(model, table, schema=schema, threats={"l0": 1})
    assert (code, record.summary.success_rate) == (1, 1) and "any 1 column" in record.threats[0].allowed


def test_a_radius_below_one_whole_number_cannot_pass(audit):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(60, 8)).astype(np.float32)
    flags, model = (x, x[:, 0].astype(int)), above(0.5, 8)
    assert "allows no change" in audit(model, flags, schema={"default": {"integer": True}})[1]
    code, record = audit(model, flags)
    assert (code, record.threats[0].problems[0].check) == (3, "domain")
    pixels = (255 * x).reshape(60, 1, 2, 4), flags[1]
    assert (
        audit(above(127, 8), pixels, "pixels", options={"bounds": "0,255"}, threats={"linf": "8/255"})[0] == 3
    )
    assert "allows no change" in audit(above(0.5), EVEN, threats={"linf": 1e-9})[1]


def test_the_report_names_the_columns_that_cannot_change(audit):
    x, y = EVEN
    table = pd.DataFrame({"amount": 100 * x[:, 0], "age": x[:, 1], "cards": y, "flag": y, "label": y})
    columns = {
        "amount": {"range": [0, 100]},
        "age": {"immutable": True},
        "cards": {"range": [0, 5], "integer": True},
    }
    code, record = audit(above(50, 4), table, schema={"columns": columns, "default": {"range": [0, 1]}})
    assert code == 0 and record.threats[0].allowed == (
        "Change every column by up to 0.1, in units of each column's scale (at most amount by 10, flag by "
        "0.1), within each one's range. These are fixed (1): age. These need a larger radius to change "
        "(1): cards. These hold whole numbers, and may take fractions but not reach the next (1): flag."
    )
    assert "The schema lets cards change, but no threat reaches that far" in record.warnings[0]


def as_table(x, y):
    return pd.DataFrame(x, columns=["a", "b"]).assign(label=y)


def test_ranges_that_were_guessed_can_fail_a_model_but_not_pass_it(audit):
    narrow, wide = as_table(*NEAR), as_table(*rows((1, 0, 0), (1, 1, 1)))
    found = [
        audit(above(0.5), table, f"out{k}", options={"samples": 60})
        for k, table in enumerate((narrow, pd.concat([narrow, wide])))
    ]
    assert [(code, record.summary.union.value) for code, record in found] == [(3, 1), (3, 1)]
    assert "advfrontier init" in gate(found[0][1], "complete").message and not claims_robustness(found[0][1])
    assert audit(above(0.5), narrow, "declared", schema={"default": {"range": [0, 1]}})[0] == 1
    assert audit(above(0.5), narrow, "failed", threats={"linf": 0.6})[0] == 1


def test_categories_that_were_guessed_cannot_pass(audit, categories, no_remedies):
    model, table, _ = categories
    code, record = audit(model, table, schema={"columns": {"kind": {"immutable": True}}}, threats={"l0": 1})
    assert (code, record.summary.union.value) == (3, 1) and "of b, c were taken" in record.threats[
        0
    ].problems[0].message


def test_init_writes_a_schema_that_holds_when_rows_are_added(audit, command, tmp_path):
    x, y = EVEN
    table = as_table(100 * x, np.array(["no", "yes"])[y]).rename(columns={"b": "b: #1"})
    audit(above(50), table)
    (tmp_path / "own.yaml").write_text("columns: {a: {scale: 50}}")
    files = tmp_path / "model.py:build", tmp_path / "data.csv"
    code, printed, _ = command(
        "init", *files, "--schema", tmp_path / "own.yaml", "--out", tmp_path / "ci.yaml"
    )
    schema = yaml.safe_load((tmp_path / "ci.schema.yaml").read_text())
    assert code == 0 and "ci.schema.yaml" in printed and schema["classes"] == ["no", "yes"]
    assert schema["columns"]["a"] == {"scale": 50, "range": [10, 90], "integer": True}
    with (tmp_path / "ci.yaml").open("a") as file:
        file.write("output: {formats: [json]}\n")
    first = af.audit(tmp_path / "ci.yaml")
    pd.concat([table, table[:1].assign(a=1e6)]).to_csv(files[1], index=False)
    assert (
        first.verdict == "pass"
        and af.audit(tmp_path / "ci.yaml").threats[0].allowed == first.threats[0].allowed
    )
    (tmp_path / "ci.yaml").unlink()
    assert (
        command("init", *files, "--out", tmp_path / "ci.yaml")[0] == 2 and not (tmp_path / "ci.yaml").exists()
    )


def test_init_lets_a_flag_be_switched_and_a_constant_column_change(audit, tmp_path):
    table = pd.DataFrame({"flag": EVEN[1], "size": EVEN[0][:, 1], "unseen": 0, "label": EVEN[1]})
    audit(above(0.5, 3), table)
    file = af.init(f"{tmp_path}/model.py:build", tmp_path / "data.csv", out=tmp_path / "ci.yaml")
    assert yaml.safe_load(file.read_text())["threats"] == {"linf": 0.02, "l0": 1}
    assert yaml.safe_load((tmp_path / "ci.schema.yaml").read_text())["columns"]["unseen"] == {"range": [0, 1]}


def test_the_schema_of_init_keeps_a_baseline_comparable_when_retraining_adds_a_category(tmp_path):
    table = pd.DataFrame(
        {"kind": ["a", "b"] * 30, "size": EVEN[0][:, 0] + EVEN[0][:, 1] / 9, "label": EVEN[1]}
    )
    table.to_csv(tmp_path / "test.csv", index=False)

    def fit(rows):
        encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
        model = make_pipeline(encoder, LogisticRegression()).fit(rows[["kind", "size"]], rows["label"])
        joblib.dump(model, tmp_path / "model.joblib")

    fit(table)
    file = af.init(
        tmp_path / "model.joblib", tmp_path / "test.csv", allow_pickle=True, out=tmp_path / "ci.yaml"
    )
    plan = yaml.safe_load(file.read_text()) | {"threats": {"linf": 0.1}, "output": {"formats": []}}
    file.write_text(yaml.safe_dump(plan | {"attack": {"budget": 100}}))
    assert af.audit(file, out=tmp_path / "first").verdict == "pass"
    fit(pd.concat([table, table[:2].assign(kind="c")]))
    file.write_text(file.read_text() + "drift: {baseline: first}")
    assert [change.state for change in af.audit(file).drift.changes] == ["pass", "pass"]


def test_init_chooses_a_threat_that_can_switch_a_category(audit, command, categories, tmp_path):
    model, table, _ = categories
    audit(model, table)
    assert (
        command("init", tmp_path / "model.py:build", tmp_path / "data.csv", "--out", tmp_path / "ci.yaml")[0]
        == 0
    )
    assert yaml.safe_load((tmp_path / "ci.yaml").read_text())["threats"] == {"l0": 1}


@pytest.mark.parametrize(
    ("gates", "ungated"),
    [
        ({"min_robust_accuracy": 0}, ["linf", "l2"]),
        ({"min_threat_accuracy": {"linf": 0.6}}, ["l2"]),
        ({"min_clean_accuracy": 0.8}, ["linf", "l2"]),
        ({"min_class_accuracy": {"*": 0.5, "0": 0, "1": 0}}, ["linf", "l2"]),
        ({"max_attack_success_rate": 1, "min_threat_accuracy": {"l2": 0}}, ["linf", "l2"]),
    ],
)
def test_a_threat_without_a_gate_that_could_fail_is_not_passed(audit, tmp_path, gates, ungated):
    code, record = audit(above(0.5), EVEN, threats={"linf": 0.1, "l2": 0.9}, gates=gates)
    assert code == 3 and [one.subject for one in record.gates if one.state == "inconclusive"] == ungated
    assert not claims_robustness(record) and not (tmp_path / "out" / "baseline.json").exists()


def test_drift_is_a_gate_only_where_a_fall_is_possible(audit):
    assert audit(above(0.5), EVEN, "first")[0] == 0
    assert audit(above(0.5), EVEN, drift={"baseline": "first"}, gates={})[0] == 0
    assert audit(above(0.5), EVEN, drift={"baseline": "first", "max_drop": 1}, gates={})[0] == 3


def conclusions(out):
    return sorted(file.name for file in out.glob("*.*") if file.name.startswith(("report", "baseline")))


def test_an_audit_that_is_refused_leaves_no_earlier_pass(audit, command, tmp_path):
    (tmp_path / "net.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    for refused in ({"model": {"path": "net.onnx"}}, {"model": above(0.5), "gatse": {}}):
        assert audit(above(0.5), EVEN)[0] == 0
        assert audit(refused.pop("model"), EVEN, **refused)[0] == 2
        assert conclusions(tmp_path / "out") == []
        assert RECORD_FILE.read(tmp_path / "out" / "previous" / "report.json").verdict == "pass"


def test_an_audit_that_is_killed_while_loading_leaves_no_earlier_pass(audit, tmp_path):
    assert audit(above(0.5), EVEN)[0] == 0
    (tmp_path / "model.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(600)")
    words = [sys.executable, "-m", "advfrontier", "audit", "audit.yaml", "--out", "out"]
    with subprocess.Popen(words, cwd=tmp_path) as process:
        while not (tmp_path / "loading").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert (tmp_path / "loading").exists() and conclusions(tmp_path / "out") == []


def test_a_python_file_is_read_anew_though_its_size_and_date_are_the_same(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert audit(above(0.5), EVEN)[0] == 0
    file, before = tmp_path / "model.py", (tmp_path / "model.py").stat()
    file.write_text(file.read_text().replace("-0.5", "-5.0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert audit({"path": "model.py:build"}, EVEN)[0] == 1


def test_a_failed_audit_leaves_no_baseline(audit, tmp_path):
    assert audit(above(0.5), EVEN)[0] == 0 and (tmp_path / "out" / "baseline.json").exists()
    assert audit(above(0.85), EVEN)[0] == 1 and conclusions(tmp_path / "out") == ["report.json", "report.md"]


@pytest.mark.parametrize("count", [1, 16, 40])
def test_a_run_with_no_correct_sample_is_inconclusive(count):
    x, y = EVEN
    with pytest.warns(RuntimeWarning, match="Clean accuracy is 0.0%"):
        result = af.evaluate(lambda x: x[:, :1] - 0.5, (x[:count], 1 - y[:count]), "linf")
    assert (result.verdict, result.findings[0].check) == ("inconclusive", "clean")


def test_a_run_says_that_the_model_flags_nothing_though_it_is_accurate():
    result = af.evaluate(lambda x: x[:, :1] - 0.95, rows((19, 0.1, 0), (1, 0.9, 1)), "linf", budget=100)
    assert result.clean_accuracy == 0.95 and "every sample the same answer" in result.warnings[0]


def test_a_mask_over_a_few_pixels_does_not_excuse_a_search_that_breaks_nothing():
    x, mask = np.full((8, 1, 4, 4), 0.5, np.float32), {"columns": {"3": {"immutable": True}}}
    with pytest.warns(RuntimeWarning, match="not broken at any radius"):
        result = af.evaluate(lambda x: x.mean((2, 3)) - 2, (x, [0] * 8), "linf", budget=100, schema=mask)
    assert result.verdict == "inconclusive"


def test_check_says_that_no_sample_is_correct(audit, command, tmp_path):
    assert audit(above(0.5), (EVEN[0], 1 - EVEN[1]))[0] == 1
    code, printed, _ = command("check", tmp_path / "model.py:build", tmp_path / "data.npz", "--samples", 4)
    assert code == 3 and "nothing could be attacked" in printed


def test_a_stored_report_keeps_its_classes_and_its_baseline_its_labels(command, tmp_path):
    stored = shutil.copytree(TESTS / "stored" / "audit-2", tmp_path / "stored")
    record = RECORD_FILE.read(stored / "out" / "report.json")
    assert [(one.samples, one.robust.value) for one in record.classes] == [(10, 1), (10, 0.9)]
    (stored / "later.yaml").write_text((stored / "audit.yaml").read_text() + "drift: {baseline: out}")
    changes = af.audit(stored / "later.yaml").drift.changes
    assert [(one.before.value, one.after.value) for one in changes] == [(1, 1), (0.95, 0.95)]


def random_gates(rng):
    limits = {"min_robust_accuracy": rng.random() / 2, "max_attack_success_rate": 1 - rng.random() / 2}
    limits["min_threat_accuracy"] = {"linf": rng.random() / 2}
    limits["min_class_accuracy"] = {"0": rng.random() / 2}
    return {key: limits[key] for key in rng.choice(list(limits), rng.integers(1, 3), replace=False).tolist()}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(48))
def test_a_constant_model_never_passes(audit, seed, no_remedies):
    rng = np.random.default_rng(seed)
    classes, count = int(rng.integers(2, 6)), int(rng.choice([1, 8, 60, 200]))
    y = rng.choice(classes, count, p=np.sort(rng.dirichlet(np.full(classes, 0.3)))[::-1])
    # A little slope keeps the gradients alive, and a fixed feature excuses samples that cannot be broken.
    model = rng.normal(size=(3, classes)) * rng.choice([0, 0.01]), -np.arange(classes) * 5
    schema = {"columns": {"2": {"immutable": True}}} if rng.random() < 0.7 else None
    options = [{}, {"labels": "model"}, {"samples": count // 2 + 1}][rng.integers(3)]
    goal = {"top_k": 2} if classes > 2 and rng.random() < 0.3 else {}
    data = rng.random((count, 3), np.float32), y
    code, record = audit(model, data, schema=schema, options=options, goal=goal, gates=random_gates(rng))
    assert code in (1, 3) and gate(record, "classes").state in ("fail", "inconclusive")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(24))
def test_neither_the_order_of_the_rows_nor_other_rows_change_the_verdict(audit, seed):
    rng = np.random.default_rng(seed)
    x, weights = rng.random((40, 2)).round(3) + 1, rng.normal(size=2)
    bias = np.quantile(x @ weights, rng.uniform(0.3, 0.7)) + 1e-4
    y, model = (x @ weights > bias).astype(int), (np.outer(weights, [0, 1]), [0, -bias])
    audited = as_table(x, y).iloc[rng.integers(40, size=50)]
    others = audited.assign(a=rng.uniform(-50, 50, 50), b=rng.uniform(-50, 50, 50))
    settings = {
        "schema": {"default": {"range": [1, 2]}} if seed % 3 else None,
        "options": {"samples": 50},
        "threats": {"linf": float(rng.choice([0.02, 0.1, 0.3]))},
        "gates": {"min_robust_accuracy": rng.uniform(0.4, 0.8)},
    }
    tables = audited, audited.sort_values("label"), pd.concat([audited[::-1], others])
    records = [audit(model, table, f"out{k}", **settings)[1] for k, table in enumerate(tables)]
    assert len({(record.verdict, round(record.summary.union.value, 9)) for record in records}) == 1


ONE_CLASS = {"goal": {"attack_class": 1}}
EXPOSED = rows((60, 0.45, 0), (10, 0.7, 0), (45, 0.9, 1), (4, 0.55, 1), (1, 0.1, 1))
"""At 0.5, class 0 has no robust sample, and class 1 has 45 of 50."""


def test_an_audit_of_one_class_gates_its_recall_and_the_accuracy_of_all(audit, tmp_path):
    gates = {"min_robust_accuracy": 0.7, "min_clean_accuracy": 0.7, "min_class_recall": {"0": 0.7}}
    gates |= {"min_class_accuracy": {"*": 0.7}, "max_attack_success_rate": 0.3}
    formats = {"formats": ["markdown", "html", "sarif", "junit"]}
    code, record = audit(above(0.5), EXPOSED, gates=gates, output=formats, **ONE_CLASS)
    summary = record.summary
    assert (code, record.verdict, record.warnings) == (0, "pass", ())
    assert (summary.union.value, summary.attacked.recall.value) == (45 / 50, 49 / 50)
    assert (summary.clean.value, summary.clean.samples) == (109 / 120, 120)
    assert record.threats[0].curve[0] == (0, 49 / 50)
    assert gate(record, "class-recall", "0").value == pytest.approx(60 / 70)
    assert gate(record, "success-rate").value == pytest.approx(4 / 49)
    assert [one.subject for one in record.gates if one.rule == "class-accuracy"] == ["1"]
    assert [(one.samples, one.robust is None) for one in record.classes] == [(70, True), (50, False)]
    assert record.prescreen.rdi > 0
    for name in ("report.md", "report.html", "report.xml"):
        assert "Recall of class 1 against all threats is 90.0%" in (tmp_path / "out" / name).read_text()
    assert "the recall of class 1 under every threat" in audit.printed


@pytest.mark.usefixtures("no_remedies")
def test_a_model_that_calls_everything_the_attacked_class_fails(audit):
    code, record = audit(above(-1), EXPOSED, options={"samples": 20}, **ONE_CLASS)
    assert (code, gate(record, "classes").state, record.summary.union.samples) == (1, "fail", 20)
    assert any("No gate limits false alarms" in text for text in record.warnings)


def test_drift_of_one_class_sees_more_false_alarms(audit):
    assert audit(above(0.5), EXPOSED, "first", **ONE_CLASS)[0] == 0
    drift, more = {"baseline": "first"}, rows((30, 0.1, 0), (30, 0.45, 0), (10, 0.7, 0))
    code, record = audit(above(0.5), EXPOSED, drift=drift, **ONE_CLASS)
    assert (code, record.drift.kind) == (0, "same samples")
    changed = tuple(np.concatenate([new, old[70:]]) for new, old in zip(more, EXPOSED, strict=True))
    code, record = audit(above(0.4), changed, drift=drift, **ONE_CLASS)
    states = {change.measure: change.state for change in record.drift.changes}
    assert (code, record.drift.kind, states) == (1, "new data", {"clean": "fail", "linf": "pass"})
    assert "attack class" in audit(above(0.5), EXPOSED, drift=drift)[1]


def test_a_defence_of_one_class_has_the_clean_accuracy_of_all(audit):
    data = rows((30, 0.1, 0), (10, 0.48, 0), (20, 0.9, 1))
    record = audit(above(0.45), data, defences={"bit_depth": 1}, **ONE_CLASS)[1]
    assert (record.summary.clean.value, record.defences[0].clean.value) == (50 / 60, 1)
    assert (record.defences[0].clean.samples, record.defences[0].union.samples) == (60, 20)


def test_init_names_the_class_and_a_gate_on_another_is_refused(audit, command, tmp_path):
    code, error = audit(above(0.5), EXPOSED, gates={"min_class_accuracy": {"0": 0.5}}, **ONE_CLASS)
    assert code == 2 and "Only class 1 is attacked" in error
    files = f"{tmp_path}/model.py:build", tmp_path / "data.npz"
    assert command("init", *files, "--attack-class", "0", "--out", tmp_path / "ci.yaml")[0] == 0
    plan = yaml.safe_load((tmp_path / "ci.yaml").read_text())
    assert (plan["goal"], plan["data"]["samples"]) == ({"attack_class": "0"}, 70)
