"""The commands on a table as it is kept, with ids, dates, Booleans and missing values."""

import io
import pickle
import re

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import advfrontier as af
from advfrontier.config.defences import parse_defence
from advfrontier.config.problem import Options
from advfrontier.engine.defended import behind_defence
from advfrontier.engine.examination import examined
from advfrontier.engine.problem import open_problem

ROWS = 200
TRUSTED = {"allow_pickle": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("raw")
    total = rng.integers(1, 100, ROWS)
    frame = pd.DataFrame(
        {
            "id": 2**60 + rng.permutation(ROWS),
            "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, ROWS), "D")).astype(str),
            "subject": [f"=please {rng.choice(['pay', 'read'])} item {k}" for k in range(ROWS)],
            "total": total,
            "sent #": np.where(rng.random(ROWS) < 0.2, np.nan, rng.integers(0, total)),
            "row": rng.normal(size=ROWS).round(3),
            "known": rng.random(ROWS) < 0.5,
            "shop": pd.Series(rng.choice(["web", "till"], ROWS)).mask(rng.random(ROWS) < 0.2),
        }
    )
    y = (frame.total / 30 + frame.row + frame.subject.str.contains("pay") > 2).astype(int)
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["total", "sent #", "row", "known"]),
        (OneHotEncoder(), ["shop"]),
        (CountVectorizer(vocabulary=["pay"]), "subject"),
    )
    joblib.dump(make_pipeline(steps, LogisticRegression()).fit(frame, y), folder / "model.joblib")
    frame.assign(label=y).to_csv(folder / "rows.csv", index=False)
    return folder / "model.joblib", folder / "rows.csv"


@pytest.fixture(scope="module")
def run(files):
    out = files[0].parent / "run"
    with pytest.MonkeyPatch.context() as patch:  # as in each test, which this outlives
        patch.setattr("advfrontier.engine.diagnostics.review.challenges", lambda *arguments: {})
        af.evaluate(*files, norms=["l1"], samples=12, budget=100, out=out, **TRUSTED)
    return out


def test_init_proposes_a_schema_that_is_accepted_and_marks_its_guesses(files, tmp_path):
    af.init(*files, out=tmp_path / "ci.yaml", **TRUSTED)
    text = (tmp_path / "ci.schema.yaml").read_text()
    rules, frame = yaml.safe_load(text)["columns"], pd.read_csv(files[1])
    assert rules == {name: {"immutable": True} for name in ("id", "day")} | {
        "total": {"range": [frame.total.min(), frame.total.max()], "integer": True},
        "sent #": {"range": [0, frame["sent #"].max()], "integer": True, "missing": "keep"},
        "row": {"range": [frame.row.min(), frame.row.max()]},
        "known": {"range": [0, 1], "integer": True},
        "shop": {"categories": ["", "till", "web"], "missing": "keep"},
    }
    lines = [line for line in text.splitlines() if line.startswith("  ")]
    assert ["# guess" in line for line in lines] == ['"known"' not in line for line in lines]
    assert ["which the model may read" in line for line in lines[:3]] == [False, False, True]
    schema = yaml.safe_load(re.sub(r'# (constraints:|  - |"subject")', r"\1", text))
    assert schema["constraints"] == ["`sent #` <= total"]
    with open_problem(*files, 50, Options(schema=schema, **TRUSTED)) as problem:
        assert not (problem.guessed or problem.samples.frozen or problem.notes)
        assert list(problem.samples.verbatim) == ["id", "day", "subject"]


def test_exported_rows_fool_the_model_and_keep_their_text(files, run, command):
    model, frame = joblib.load(files[0]), pd.read_csv(files[1])
    points = af.load(run).adversarial_rows("l1")
    clean = frame.loc[points.index]
    assert len(points) > 8 and (model.predict(points) != clean.label).all()
    assert points[["id", "day", "subject"]].to_numpy().tolist() == clean.iloc[:, :3].to_numpy().tolist()
    assert np.array_equal(points.isna(), clean.iloc[:, :-1].isna())
    saved = pd.read_csv(io.StringIO(command("export", run, "--rows")[1]))
    assert list(saved)[:3] == ["_norm", "_row", "id"] and saved.id.tolist() == clean.id.tolist()
    assert saved.subject.str.startswith("'=please").all()
    assert '"subject": "=please' in command("export", run, "--rows", "--format", "json")[1]


def test_a_worker_gives_the_model_the_same_rows(files):
    with open_problem(*files, 40, Options(**TRUSTED)) as problem:
        origin, points = problem.origin, problem.samples.points(range(40), torch.device("cpu"))
        classifier = examined(origin.model, None, pickle.loads(pickle.dumps(origin.spec)), origin.options)[0]
        assert torch.equal(classifier.true_logits(points), problem.classifier.true_logits(points))


@pytest.mark.thorough
def test_an_audit_of_the_proposed_schema_passes_once_its_text_is_confirmed_immutable(files, tmp_path):
    file = af.init(*files, out=tmp_path / "ci.yaml", **TRUSTED)
    plan = yaml.safe_load(file.read_text()) | {"threats": {"linf": 0.02}, "output": {"formats": ["markdown"]}}
    plan["data"]["samples"] = 40
    file.write_text(yaml.safe_dump(plan | {"attack": {"budget": 100}}))
    assert af.audit(file).verdict == "inconclusive"
    schema = tmp_path / "ci.schema.yaml"
    schema.write_text(schema.read_text().replace('# "subject"', '"subject"'))
    assert af.audit(file).verdict == "pass"


def test_a_defence_leaves_flags_and_row_numbers_alone(files):
    with open_problem(*files, 40, Options(**TRUSTED)) as bare:
        ((name, spec),) = parse_defence({"bit_depth": 1}).items()
        defended, frame = behind_defence(bare, name, spec), pd.read_csv(files[1])[:40]
        for column in ("total", "sent #", "row"):
            low, high = pd.read_csv(files[1])[column].agg(["min", "max"])
            frame[column] = low + (high - low) * ((frame[column] - low) / (high - low)).round()
        expected = joblib.load(files[0]).decision_function(frame)
        assert defended.classify(range(40), 40)[0].diff()[:, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_the_risks_refuse_missing_values_by_name(files, command):
    code, _, error = command(
        "risk", "membership", files[0], "--members", files[1], "--non-members", files[1], "--allow-pickle"
    )
    assert code == 2 and "missing values (NaN), as in the column sent #" in " ".join(error.split())
