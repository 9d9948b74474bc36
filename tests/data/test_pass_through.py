"""Ids, dates and free text reach a pipeline as they were given, and come back with its run."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem
from advfrontier.runs.columns import Verbatim
from advfrontier.runs.run import open_run

ROWS, ATTACKED = 1200, 10
FIXED = ["event_id", "user", "seen", "created_at", "note"]


def parsed(rows):
    """Needs the last digit of an id and of a timestamp."""
    day = pd.to_datetime(rows["seen"]).dt.day_of_week
    return pd.DataFrame({"odd": rows["event_id"] % 2, "second": rows["created_at"] % 2, "day": day})


@pytest.fixture(scope="module")
def raw():
    rng = np.random.default_rng(0)
    words = rng.choice(["pay", "now", "hello", "invoice", "urgent", "thanks", "=cmd"], (ROWS, 6))
    frame = pd.DataFrame(
        {
            "event_id": 2**62 + rng.permutation(ROWS),
            "user": [f"u{k:05d}" for k in rng.permutation(ROWS)],
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, ROWS), "s"),
            "amount": np.where(rng.random(ROWS) < 0.2, np.nan, rng.normal(size=ROWS).round(3)),
            "created_at": 1_700_000_000_000 + rng.integers(0, 10**9, ROWS),
            "note": [" ".join(row) for row in words],
            "size": rng.normal(size=ROWS).round(3),
        }
    )
    signal = frame["size"] + frame.event_id % 2 + frame.created_at % 2 + frame.note.str.count("urgent") / 2
    return frame, (signal + frame.seen.dt.day_of_week / 6 > 2).astype(int)


def pipeline_for(frame, y, parse=parsed):
    steps = make_column_transformer(
        (FunctionTransformer(parse), ["event_id", "seen", "created_at"]),
        (CountVectorizer(), "note"),
        (SimpleImputer(), ["amount", "size"]),
    )
    return make_pipeline(steps, LogisticRegression()).fit(frame, y)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_they_pass_through_and_come_back(raw, form, tmp_path):
    frame, y = raw
    model, data, out = pipeline_for(frame, y), frame.assign(label=y), tmp_path / "run"
    if form != "frame":
        getattr(data, f"to_{form}")(data := tmp_path / f"rows.{form}", index=False)
    result = af.evaluate(model, data, norms=["l0"], samples=ATTACKED, budget=100, out=out)
    run = open_run(out)
    clean, points = (
        frame.iloc[run.rows].reset_index(drop=True),
        run.columns.decoded(run.points("l0", range(ATTACKED))),
    )
    assert run.manifest.data.shape == (8,) and set(result.distances("l0")) <= {0, 1}
    assert points[FIXED].astype(str).equals(clean[FIXED].astype(str))
    assert (model.predict(points) != run.clean.label).all()
    assert result.adversarials("l0")[:, 4].tolist() == clean.created_at.tolist()
    assert len(run.columns.verbatim["note"].values) == ATTACKED
    assert "may read them: event_id, seen, created_at, note." in " ".join(result.warnings)
    assert "The model drops user, which were passed on unchanged." in result.facts
    with open_problem(model, run, None, Options()) as problem:
        assert problem.data == run.manifest.data
        assert np.allclose(
            problem.classify(range(ATTACKED), 6)[0].diff()[:, 0], model.decision_function(clean), atol=1e-5
        )


def test_dates_in_a_file_are_parsed_for_a_model_that_needs_that(raw, tmp_path):
    frame, y = raw
    model = pipeline_for(frame, y, lambda rows: rows["seen"].dt.day_of_week.to_frame())
    frame.assign(label=y).to_csv(tmp_path / "a.csv", index=False)
    with open_problem(model, tmp_path / "a.csv", 50, Options()) as problem:
        assert np.array_equal(problem.classify(range(50), 50)[1], model.predict(frame[:50]))


def test_another_text_is_other_data(raw):
    frame, y = raw
    model, other = (
        pipeline_for(frame, y),
        frame.assign(note=frame.note.mask(frame.index == 3, "pay pay pay pay")),
    )
    digests = set()
    for rows in (frame, other):
        with open_problem(model, (rows, y), 10, Options()) as problem:
            digests.add(problem.data.sha256)
    assert len(digests) == 2


def frozen_in(column, schema=None, encoded=False):
    """The names of the immutable columns, of a table with this one."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(column).assign(size=rng.normal(size=200))
    step = OneHotEncoder(handle_unknown="ignore") if encoded else "drop"
    steps = make_column_transformer((step, list(column)), ("passthrough", ["size"]))
    model = make_pipeline(steps, LogisticRegression()).fit(frame, y := (frame["size"] > 0).astype(int))
    with open_problem(model, (frame, y), None, Options(schema=schema)) as problem:
        columns = problem.samples.columns
        return [columns.features[k] for k in problem.data.domain.immutable]


K = np.arange(200)


@pytest.mark.parametrize(
    "column",
    [
        {"id": K[::-1]},
        {"customerId": 10**9 + K % 50},
        {"account_id": [f"A{k % 50}" for k in K]},
        {"timestamp": 1.7e9 + K / 2},
        {"day": ["2024-01-05", "2024-01-06"] * 100},
        {"body": [f"please pay invoice {k % 50} today" for k in K]},
    ],
)
def test_what_is_plainly_an_id_a_date_or_text_is_frozen(column):
    assert frozen_in(column) == list(column)


@pytest.mark.parametrize(
    ("column", "how"),
    [
        ({"bytes": 1.7e9 + 1000 * K**2}, {}),
        ({"paid": K % 50}, {}),
        ({"response_time": K % 50}, {}),
        ({"protocol_id": K % 5}, {}),
        ({"city": [f"town{k % 50}" for k in K]}, {}),
        ({"merchant_id": [f"M{k % 50}" for k in K]}, {"encoded": True}),
        ({"id": K[::-1]}, {"schema": {"columns": {"id": {"range": [0, 500]}}}}),
        ({"id": K[::-1]}, {"schema": {"constraints": ["id >= 0"]}}),
    ],
)
def test_what_an_attacker_could_change_is_not(column, how):
    assert frozen_in(column, **how) == []


@pytest.mark.parametrize("column", [{"merchant_id": 100 + K}, {"session_time_ns": 1e9 + 1e7 * K}])
def test_a_number_that_the_model_reads_is_attacked_whatever_its_name(column):
    frame = pd.DataFrame(column).assign(size=K % 7)
    model = DecisionTreeClassifier().fit(frame, y := (K >= 100).astype(int))
    assert af.evaluate(model, (frame, y), "l0", samples=4).distances("l0").tolist() == [1] * 4


def test_booleans_with_gaps_reach_an_encoder_as_objects():
    frame = pd.DataFrame({"opted": [True, False, np.nan, True] * 50, "size": K % 7})
    steps = make_column_transformer((OneHotEncoder(), ["opted"]), remainder="passthrough")
    model = make_pipeline(steps, DecisionTreeClassifier()).fit(frame, y := (K % 4 == 1).astype(int))
    assert af.evaluate(model, (frame[:2], y[:2]), "l0").distances("l0").tolist() == [1, 1]


def test_amounts_with_units_pass_only_if_they_are_marked():
    column = {"weight": [f"{k}.5 kg" for k in K]}
    with pytest.raises(af.InputError, match="mark it immutable"):
        frozen_in(column)
    assert frozen_in(column, {"columns": {"weight": {"immutable": True}}}) == ["weight"]


def test_a_text_that_the_model_does_not_take_is_left_out(raw):
    frame, y = raw
    model = LogisticRegression().fit(frame[["size"]], y)
    with open_problem(model, (frame[["user", "seen", "size"]], y), 10, Options()) as problem:
        assert problem.samples.columns.names == ("size",)


def test_the_limits_are_stated(raw, monkeypatch):
    frame, y = raw
    model = pipeline_for(frame, y)
    with pytest.raises(af.InputError, match="which --mean and --std cannot scale"):
        af.check(model, (frame, y), samples=10, std=2)
    monkeypatch.setattr("advfrontier.data.samples.MAX_VERBATIM_BYTES", 1000)
    with pytest.raises(af.InputError, match="Give fewer --samples"):
        af.check(model, (frame, y), samples=100)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([2**63 - 1, -5]),
        pd.Series([2**64 - 1, 5], dtype="uint64"),
        pd.Series([2**62 + 1, None], dtype="Int64"),
        pd.Series([1.7e9 + 0.1, np.nan]),
        pd.Series(["é\n=1", None]),
        pd.Series(["007", "a"], dtype=object),
        pd.Series(pd.to_datetime(["2024-01-05 10:00:00.123456789", None])),
        pd.Series(pd.date_range("2024-03-31", periods=4, freq="h", tz="Europe/Paris")),
        pd.Series(pd.to_timedelta([90, None], "s")),
    ],
    ids=lambda column: str(column.dtype),
)
def test_a_stored_column_keeps_its_values(column):
    stored = Verbatim.model_validate_json(Verbatim.of(column).model_dump_json())
    pd.testing.assert_series_equal(stored.restored(), column, check_index_type=False, check_exact=True)
