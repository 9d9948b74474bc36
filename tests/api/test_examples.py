import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from advfrontier.runs.run import open_run

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["torch_model", "training_loop", "gradient_boosting"])
def test_an_example_finds_its_model_accurate_and_less_than_wholly_robust(name, capsys):
    with torch.random.fork_rng([]):
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["result"]
    shares = [int(share) for share in re.findall(r"(\d+)%", capsys.readouterr().out)]
    assert result.clean_accuracy > 0.85 and 0 < shares[-1] < 100 * result.clean_accuracy
    assert set(result.statuses(result.norms[0])) <= {"misclassified", "broken"}


def test_the_gate_on_fraud_passes_and_its_points_are_valid_rows_that_evade(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    made = runpy.run_path(str(EXAMPLES / "fraud_gate.py"))
    record, model, test = made["record"], made["model"], made["test"].reset_index(drop=True)
    is_right = model.predict(test) == test.outcome
    assert (record.verdict, record.warnings) == ("pass", ())
    assert record.summary.clean.value == pytest.approx(is_right.mean())
    assert record.summary.attacked.recall.value == pytest.approx(is_right[test.outcome == "fraud"].mean())
    assert record.summary.union.value < record.summary.attacked.recall.value

    (run,) = map(open_run, (made["folder"] / "audit" / "runs").glob("curves-*"))
    broken = np.flatnonzero(run.correct & np.isfinite(run.column("l1", "distance")))
    rows = run.columns.decoded(run.points("l1", broken))
    clean = test.loc[run.rows[broken]].reset_index(drop=True)
    assert set(clean.outcome) == {"fraud"} and set(model.predict(rows)) == {"normal"}
    assert (rows.id == clean.id).all() and (pd.to_datetime(rows.date) == clean.date).all()
    assert np.array_equal(rows.account_days.isna(), clean.account_days.isna())
    assert not (rows.account_days < clean.account_days).any() and (rows.declined <= rows.attempts).all()
