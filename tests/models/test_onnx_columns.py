"""An skl2onnx pipeline with an input for each column runs on the user's table, and onnxruntime decides."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem

skl2onnx = pytest.importorskip("skl2onnx")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "amount (€)": RNG.random(200).astype(np.float32),
        "2nd try": RNG.integers(0, 9, 200),
        "a+b": RNG.random(200),
        "kind": RNG.choice(["a", "b", "c"], 200),
        "zip": RNG.choice(["01", "02"], 200),
        "code": RNG.choice([10, 20, 35], 200),
        "is new": RNG.random(200) > 0.5,
        "note": RNG.choice(["x", "y"], 200),
    }
)


@pytest.fixture
def exported(tmp_path):
    def export(pipeline, frame):
        (path := tmp_path / "model.onnx").write_bytes(
            skl2onnx.to_onnx(pipeline, frame[:1]).SerializeToString()
        )
        return path

    return export


def pipeline_of(y, frame=FRAME):
    columns = make_column_transformer(
        (StandardScaler(), ["amount (€)", "2nd try"]),
        ("passthrough", ["a+b", "is new"]),
        (
            make_pipeline(SimpleImputer(missing_values="", strategy="most_frequent"), OneHotEncoder()),
            ["kind", "zip"],
        ),
        (OneHotEncoder(), ["code"]),
    )
    return make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(frame, y)


def opened(model, data, **options):
    with open_problem(model, data, None, Options(**options)) as problem:
        return problem.classify(range(len(problem.samples)), 64)[1], problem.samples.columns


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_every_type_and_name_reaches_its_input(form, exported, tmp_path):
    y = RNG.integers(0, 2, 200)  # the tree learns these by heart, so it needs every column
    path = exported(pipeline_of(y), FRAME)
    data = FRAME.drop(columns="note").iloc[:, ::-1].assign(y=y)
    if form == "csv":
        data.to_csv(data := tmp_path / "data.csv", index=False)
    assert (opened(path, data, label="y")[0] == y).all()


def test_categories_come_from_the_encoders_also_behind_an_imputer(exported):
    y = (FRAME["kind"] == "c").astype(int)
    path = exported(pipeline_of(y), FRAME)
    data = FRAME.assign(y=y).query("kind == 'a' and code == 10")[:6]
    categories = opened(path, data, label="y")[1].categories
    assert categories["kind"] == ("a", "b", "c") and categories["code"] == ("10", "20", "35")
    assert (af.evaluate(path, data, "l0", label="y", budget=200).distances("l0") == 1).all()


def test_an_integer_input_takes_whole_values(exported):
    y = (FRAME["2nd try"] > 4).astype(int)
    path, data = exported(pipeline_of(y), FRAME), FRAME.assign(y=y)[:6]
    schema = {"default": {"immutable": True}, "columns": {"2nd try": {"range": [0, 8], "immutable": False}}}
    result = af.evaluate(path, data, "linf", label="y", schema=schema, budget=200)
    steps = np.where(data["y"], data["2nd try"] - 4, 5 - data["2nd try"])
    assert result.distances("linf") == pytest.approx(steps / 8, rel=1e-4)


def test_columns_with_like_names_go_by_their_order(exported):
    frame = pd.DataFrame(RNG.random((50, 3)).astype(np.float32), columns=["x<5", "x>5", "z"])
    scaled = make_column_transformer((StandardScaler(), list(frame)))
    pipeline = make_pipeline(scaled, LogisticRegression()).fit(frame, frame["x<5"] > frame["x>5"])
    path, data = exported(pipeline, frame), frame.assign(y=pipeline.predict(frame).astype(int))
    assert (opened(path, data, label="y")[0] == data["y"]).all()
    assert (opened(path, (frame.to_numpy(), data["y"].to_numpy()))[0] == data["y"]).all()
    with pytest.raises(af.InputError, match="order in which it was exported"):
        opened(path, data.iloc[:, ::-1], label="y")


def test_one_column_of_text(exported):
    frame, y = FRAME[["kind"]], (FRAME["kind"] == "b").astype(int)
    path = exported(make_pipeline(OrdinalEncoder(), DecisionTreeClassifier()).fit(frame, y), frame)
    assert (opened(path, frame.assign(y=y), label="y")[0] == y).all()


def test_a_column_that_is_read_must_be_there(exported):
    path = exported(pipeline_of(FRAME["is new"].astype(int)), FRAME)
    with pytest.raises(af.InputError, match="columns kind, which the data lacks"):
        opened(path, FRAME.drop(columns="kind").assign(y=0), label="y")
