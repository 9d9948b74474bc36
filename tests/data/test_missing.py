"""Missing numbers and Booleans reach each kind of model as its user would give them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.data.opening import open_samples
from advfrontier.engine.problem import open_problem
from advfrontier.runs.run import open_run

pytestmark = pytest.mark.filterwarnings("error:l.*(error|gradients):RuntimeWarning")

NAN = np.nan
X = np.array([[0.7, 0.6], [0.9, NAN], [NAN, 0.2], [0.1, 0.3]], np.float32)
Y = np.array([1, 1, 0, 0])
UNIT = {"default": {"range": [0, 1]}}


class Imputing(torch.nn.Module):
    """Class 1 if the sum is above 1. A missing value counts as a half."""

    def forward(self, x):
        total = torch.where(x.isnan(), 0.5, x).sum(1)
        return torch.stack([torch.ones_like(total), total], 1)


def in_numpy(x):
    total = np.nan_to_num(np.asarray(x), nan=0.5).sum(1)
    return np.stack([np.ones_like(total), total], 1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.normal(50, 10, 120).round(2), "count": rng.integers(0, 9, 120)})
    frame["known"], frame["checked"] = rng.random((2, 120)) < 0.5
    y = (frame.amount + 3 * frame["count"] - 9 * frame.known > 57).astype(int)
    frame = frame.astype({"count": "Int64", "checked": "boolean"})
    for name in ("amount", "count", "checked"):
        frame[name] = frame[name].mask(rng.random(120) < 0.3)
    return frame, y


@pytest.mark.parametrize("model", [Imputing(), in_numpy])
def test_a_missing_value_is_kept_and_the_rest_must_move_further(model, tmp_path, command):
    result = af.evaluate(model, (X, Y), norms=["linf"], budget=300, out=tmp_path / "run")
    assert result.distances("linf") == pytest.approx([0.15, 0.4, 0.3, 0.3], rel=0.02)
    points = result.adversarials("linf")
    assert np.array_equal(np.isnan(points), np.isnan(X)) and (in_numpy(points).argmax(1) != Y).all()
    command("export", tmp_path / "run", "--format", "npz", "--out", tmp_path / "points.npz")
    assert np.array_equal(np.load(tmp_path / "points.npz")["linf"], points, equal_nan=True)


def test_a_network_keeps_its_gradient_and_its_normalisation():
    with open_problem(Imputing(), (X, Y), None, Options(mean=[0.1, 0.2], std=[2, 4])) as problem:
        points = problem.samples.points(range(4), torch.device("cpu"))
        assert points.isfinite().all() and problem.classifier.has_gradients
        given = problem.classifier.batch_of(points).numpy()
        assert given == pytest.approx((X - [0.1, 0.2]) / [2, 4], nan_ok=True, abs=1e-6)
        gradient = problem.classifier.both_ways(points, problem.classifier.searched)[1]
        assert gradient.abs().tolist() == [
            [0.5, 0.25, 0, 0],
            [0.5, 0, 0, 0],
            [0, 0.25, 0, 0],
            [0.5, 0.25, 0, 0],
        ]


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: torch.where(x.isnan(), 0.5, x),
        lambda x: x.masked_fill(x != x, 0.5),
        lambda x: x.clamp(0.05, 2).nan_to_num(0.5),
        lambda x: (x - 0.05).relu().log1p().nan_to_num(0.5),
    ],
)
def test_a_smoothed_gradient_survives_a_missing_value(fill):
    with open_problem(lambda x: Imputing()(fill(x)), (X, Y), None, Options()) as problem:
        points = problem.samples.points(range(4), torch.device("cpu")).requires_grad_()
        logits = problem.classifier.search_pass(points, torch.full((4, 1), 0.1))
        gradient = torch.autograd.grad(logits[:, 1].sum(), points)[0]
    assert gradient.isfinite().all() and np.array_equal(gradient[:, :2] > 0.3, ~np.isnan(X))


def test_the_domain_has_a_flag_for_each_column_that_is_missing_or_may_be_blanked():
    frame = pd.DataFrame({"a": [1, NAN, 4, 9], "b": [1, 2, 3, 4], "c": [NAN, 1, 2, 3], "d": [1, 2, 3, 4]})
    rules = {"a": {"missing": "fill", "integer": True}, "b": {"missing": "blank", "cost": {"missing": 4}}}
    with open_problem(Imputing(), (frame, Y), None, Options(schema={"columns": rules})) as problem:
        spec = problem.data.domain
        assert problem.samples.raw(range(2)).tolist() == [[1, 1, 2, 1, 0, 0, 1], [4, 2, 1, 2, 1, 0, 0]]
    found = [(one.feature, one.flag, one.may_fill, one.may_blank) for one in spec.missing]
    assert found == [(0, 4, True, False), (1, 5, False, True), (2, 6, False, False)]
    assert (spec.low[4:], spec.high[4:], spec.scale[4:]) == ((0, 0, 0), (1, 1, 1), (1, 0.25, 1))
    assert (spec.integer, spec.immutable) == ((0, 4, 5, 6), (6,))


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
@pytest.mark.parametrize("kind", ["boosted", "imputed"])
def test_an_estimator_is_fooled_by_the_decoded_rows(table, form, kind, tmp_path):
    frame, y = table
    steps = [HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=5)]
    steps = steps if kind == "boosted" else [SimpleImputer(add_indicator=True), LogisticRegression()]
    model, data = make_pipeline(*steps).fit(frame, y), frame.assign(label=y)
    if form != "frame":
        getattr(data, f"to_{form}")(data := tmp_path / f"rows.{form}", index=False)
    af.evaluate(model, data, norms=["l1"], samples=10, budget=150, out=tmp_path / "run")
    run = open_run(tmp_path / "run")
    clean, broken = frame.iloc[run.rows].reset_index(drop=True), run.column("l1", "distance")
    assert np.array_equal(run.clean.predicted, model.predict(clean))
    points = run.columns.decoded(run.points("l1", range(10)))
    assert points.isna().equals(clean.isna()) and clean.isna().any().sum() == 3
    assert (points.known.dtype, points.checked.dtype) == (bool, "boolean")
    assert np.isfinite(broken).sum() > 5 and (model.predict(points) != run.clean.label)[broken < np.inf].all()


@pytest.mark.parametrize(
    ("rule", "reached"), [("keep", [0, 0]), ("fill", [0, 1]), ("blank", [1, 0]), ("any", [1, 1])]
)
def test_a_missing_category_is_kept_unless_its_rule_frees_it(rule, reached):
    frame = pd.DataFrame({"shop": ["web", None, "till", None] * 5, "size": [0.0, 1.0, 1.0, 0.0] * 5})
    y = frame.shop.isna().astype(int)
    encoder = make_column_transformer((OneHotEncoder(), ["shop"]))
    model = make_pipeline(encoder, LogisticRegression()).fit(frame, y)
    schema = {"columns": {"shop": {"missing": rule}}}
    result = af.evaluate(model, (frame[:2], y[:2]), norms=["l0"], budget=100, schema=schema)
    assert (result.distances("l0") == 1).tolist() == reached


def test_decoded_rows_have_the_types_that_a_booster_needs():
    frame = pd.DataFrame({"shop": pd.Categorical(["web", "till", None]), "count": [3, 2**40, 1], "label": 0})
    with open_samples(frame, None, Options()) as samples:
        pd.testing.assert_frame_equal(samples.columns.decoded(samples.raw(range(3))), frame.iloc[:, :2])


def test_a_boolean_needs_no_range_and_reaches_a_pipeline_as_one(table, tmp_path):
    frame, y = table
    frame, seen = frame[["amount", "known"]].fillna(50), set()

    def noting(rows):
        seen.add(rows.known.dtype.name)
        return rows.astype(float)

    model = make_pipeline(FunctionTransformer(noting), LogisticRegression()).fit(frame, y)
    (tmp_path / "a.csv").write_text(
        frame.assign(label=y).to_csv(index=False).upper().replace("AMOUNT,KNOWN", "amount,known")
    )
    with open_problem(model, tmp_path / "a.csv", None, Options()) as problem:
        spec = problem.data.domain
        assert (spec.integer, spec.low[1], spec.high[1], problem.guessed) == ((1,), 0, 1, ("amount",))
        seen.clear()
        problem.classify(range(4), 4)
    assert seen == {"bool"}


@pytest.mark.parametrize("first", [0, 50])
@pytest.mark.parametrize("raises", [True, False])
def test_a_model_that_cannot_take_nan_is_refused_by_column(first, raises):
    frame = pd.DataFrame(np.random.default_rng(0).random((60, 3)), columns=["a", "b", "c"])
    y = (frame.a > 0.5).astype(int)
    model = LogisticRegression().fit(frame, y) if raises else torch.nn.Linear(3, 2)
    frame.loc[first:, "b"] = NAN
    frame.loc[30, "b"] = 0.5
    with pytest.raises(
        af.InputError, match=rf"(?s)cannot take a missing .* b, as at sample {first}\..*fill them"
    ):
        af.check(model, (frame, y))


def test_blanking_is_refused_for_a_model_that_cannot_take_nan():
    with pytest.raises(af.InputError, match=r"column 1\. Its output is then NaN.*take `blank`"):
        af.check(torch.nn.Linear(2, 2), (np.nan_to_num(X), Y), schema={"columns": {1: {"missing": "any"}}})


@pytest.mark.parametrize("x", [X.reshape(4, 1, 2), np.nan_to_num(X, nan=np.inf)])
def test_nan_in_images_and_infinities_stay_refused(x):
    with pytest.raises(af.InputError, match="NaN or infinite values, at sample 1, sample 2"):
        af.check(lambda x: Imputing()(x.flatten(1)), (x, Y))


def test_a_run_is_resumed_and_its_folder_serves_as_data(tmp_path):
    data, out = (pd.DataFrame(X, columns=["a", "b"]), Y), tmp_path / "run"
    first = af.evaluate(Imputing(), data, norms=["l2"], budget=100, schema=UNIT, out=out)
    again = af.evaluate(Imputing(), data, norms=["l2"], budget=100, schema=UNIT, out=out)
    assert np.array_equal(first.adversarials("l2"), again.adversarials("l2"), equal_nan=True)
    with open_problem(Imputing(), run := open_run(out), None, Options()) as problem:
        assert problem.data == run.manifest.data and problem.correct_among(4) == 4
        assert np.array_equal(problem.samples.as_given().raw(range(4)), X, equal_nan=True)


@pytest.mark.parametrize("seed", range(20))
def test_decoding_undoes_reading(seed, tmp_path):
    rng = np.random.default_rng(seed)
    makers = {
        "real": lambda: rng.normal(size=30).round(3),
        "whole": lambda: pd.array(rng.integers(-5, 5, 30), "Int64"),
        "flag": lambda: pd.array(rng.random(30) < 0.5, "boolean"),
        "word": lambda: rng.choice(["red", "green", "blue"], 30),
    }
    frame = pd.DataFrame({f"{kind}{k}": makers[kind]() for k, kind in enumerate(rng.choice([*makers], 5))})
    data = frame = frame.mask(rng.random(frame.shape) < rng.choice([0, 0.3], 5))
    if seed % 2:
        frame.assign(y=0).to_csv(data := tmp_path / "a.csv", index=False, na_rep="")
    with open_samples(data if seed % 2 else frame.assign(y=0), None, Options()) as samples:
        decoded = samples.columns.decoded(rows := samples.raw(range(30)))
    assert np.isfinite(rows).all() and decoded.isna().equals(frame.isna())
    assert all(decoded[name].dropna().tolist() == frame[name].dropna().tolist() for name in frame)


@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"columns": {0: {"immutable": True, "missing": "fill"}}}, "0 is immutable"),
        ({"columns": {0: {"immutable": True, "direction": "up"}}}, "0 is immutable"),
        ({"columns": {0: {"derived": "2", "missing": "fill"}}}, "a derived column"),
        ({"default": {"derived": "2"}}, "not for the default"),
        ({"default": {"immutable": True}, "columns": {0: {"direction": "up"}}}, "0 is immutable"),
        ({"one_hot": [[0, 1]], "columns": {0: {"missing": "any"}}}, "0 is one-hot"),
    ],
)
def test_rules_that_contradict_each_other_are_refused(schema, fault):
    with pytest.raises(af.InputError, match=fault):
        af.check(Imputing(), (X, Y), schema=schema)
