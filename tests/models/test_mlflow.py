"""A folder that MLflow saved answers here as `mlflow.pyfunc` does."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"amount": RNG.random(120), "tries": RNG.integers(0, 9, 120), "age": RNG.random(120)})
Y = (FRAME["amount"] + FRAME["tries"] / 8 + 0.2 * RNG.standard_normal(120) > 1).to_numpy(int)
X = FRAME.to_numpy(np.float32)
UNSAFE = {"allow_pickle": True}


def mlflow():
    """It is slow to import, so collecting the tests does not."""
    return pytest.importorskip("mlflow")


@pytest.fixture
def saved(tmp_path):
    def save(flavour, model, **settings):
        arguments = {"python_model": model} if flavour == "pyfunc" else {}
        given = [] if arguments else [model]
        path = tmp_path / "model"
        getattr(mlflow(), flavour).save_model(
            *given, path=str(path), pip_requirements=[], **arguments, **settings
        )
        return path

    return save


def served(path, x):
    answer = mlflow().pyfunc.load_model(str(path)).predict(x)
    answer = np.asarray(answer["label"] if isinstance(answer, dict) else answer)
    return answer.argmax(1) if answer.ndim == 2 else (answer > 0.5).astype(int)


def opened(path, data, **options):
    """Our predictions, and the problem."""
    with open_problem(path, data, None, Options(**options)) as problem:
        return problem.classify(range(len(problem.samples)), 64)[1], problem


def xgboost_classifier():
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, n_jobs=1).fit(FRAME, Y)


def xgboost_stopped_early():
    xgboost = pytest.importorskip("xgboost")
    booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(FRAME, Y), 20)
    booster.best_iteration = 0
    return booster


def lightgbm_booster():
    lightgbm = pytest.importorskip("lightgbm")
    return lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(FRAME.to_numpy(), Y), 5)


def lightgbm_classifier():
    return pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, verbose=-1).fit(FRAME, Y)


def catboost_classifier():
    quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostClassifier(5, **quiet).fit(FRAME, Y)


@pytest.mark.parametrize(
    ("flavour", "build", "options"),
    [
        ("xgboost", xgboost_classifier, {}),
        ("xgboost", xgboost_stopped_early, {}),
        ("lightgbm", lightgbm_booster, {}),
        ("lightgbm", lightgbm_classifier, UNSAFE),
        ("catboost", catboost_classifier, {}),
        ("sklearn", lambda: LogisticRegression().fit(FRAME.to_numpy(), Y), UNSAFE),
    ],
)
def test_a_flavour_is_read_from_its_file_with_the_signatures_columns(flavour, build, options, saved):
    path = saved(flavour, build(), signature=mlflow().models.infer_signature(FRAME))
    data = FRAME.iloc[:, ::-1].assign(other=1.5, y=Y)
    predicted, problem = opened(path, data, label="y", **options)
    assert (predicted == served(path, data)).all()
    assert f"The MLflow model was read from its {flavour} flavour." in problem.facts
    assert problem.data.domain.integer == (problem.samples.columns.feature_places["tries"],)
    assert problem.classifier.trees is not None or flavour == "sklearn"
    if options:
        with pytest.raises(af.InputError, match="--allow-pickle"):
            opened(path, data, label="y")


def test_a_point_that_is_found_fools_mlflow_too(saved):
    path = saved("xgboost", xgboost_classifier(), signature=mlflow().models.infer_signature(FRAME))
    y = served(path, FRAME[:8])
    points = af.evaluate(path, FRAME[:8].assign(y=y), "linf", label="y", budget=200).adversarials("linf")
    points = pd.DataFrame(points, columns=FRAME.columns)
    assert (points["tries"] % 1 == 0).all() and (served(path, points.astype(FRAME.dtypes)) != y).all()


def test_an_onnx_flavour_needs_no_flag(saved):
    proto = pytest.importorskip("skl2onnx").to_onnx(
        LogisticRegression().fit(X, Y), X[:1], options={"zipmap": False}
    )
    path = saved("onnx", proto, signature=mlflow().models.infer_signature(X))
    assert (opened(path, (X, Y), bounds="0,8")[0] == served(path, X)).all()


@pytest.mark.parametrize("layout", ["pickle", pytest.param("pt2", marks=pytest.mark.thorough)])
def test_a_network_keeps_its_gradients(layout, saved):
    torch.manual_seed(0)
    path = saved("pytorch", torch.nn.Linear(3, 2), serialization_format=layout, input_example=X[:3])
    predicted, problem = opened(path, (X, Y), bounds="0,8", **UNSAFE)
    assert (predicted == served(path, X)).all() and problem.classifier.has_gradients
    with pytest.raises(af.InputError, match="--allow-pickle"):
        opened(path, (X, Y), bounds="0,8")


def test_bundled_code_runs_only_with_the_flag(saved, tmp_path, monkeypatch):
    (code := tmp_path / "bundled_step.py").write_text("def halved(x):\n    return x / 2\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        step = pytest.importorskip("sklearn.preprocessing").FunctionTransformer(__import__(code.stem).halved)
        model = make_pipeline(step, LogisticRegression()).fit(X, Y)
        path = saved("sklearn", model, code_paths=[str(code)], serialization_format="pickle")
    del sys.modules[code.stem]
    with pytest.raises(af.InputError, match="--allow-pickle"):
        opened(path, (X, Y), bounds="0,8")
    assert code.stem not in sys.modules
    assert (opened(path, (X, Y), bounds="0,8", **UNSAFE)[0] == model.predict(X)).all()


@pytest.mark.parametrize("has_signature", [True, False])
def test_a_python_function_is_called_through_mlflow(has_signature, saved, tmp_path):
    frame = FRAME.assign(kind=RNG.choice(["a", "b"], 120))
    if has_signature:
        frame = frame.assign(zip=RNG.choice(["01", "02"], 120), new=RNG.random(120) > 0.5)
    columns = make_column_transformer(
        (OneHotEncoder(), ["kind", "zip"][: 1 + has_signature]), remainder="passthrough"
    )
    y = RNG.integers(0, 2, 120)
    pipeline = make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(frame, y)

    class Wrapper(mlflow().pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return pd.DataFrame(pipeline.predict_proba(model_input), columns=["fine", "fraud"])

    path = saved(
        "pyfunc", Wrapper(), signature=mlflow().models.infer_signature(frame) if has_signature else False
    )
    frame.assign(y=y).to_csv(data := tmp_path / "data.csv", index=False)
    assert (opened(path, data, label="y", **UNSAFE)[0] == served(path, frame)).all()
    with pytest.raises(af.InputError, match="--allow-pickle"):
        opened(path, data, label="y")


@pytest.mark.parametrize("form", ["signature", "no signature", "function"])
def test_scores_that_are_named_as_the_classes_go_by_name(form, saved):
    def scores(x):
        age = np.asarray(x)[:, list(FRAME).index("age")] - FRAME["age"].median() + 1e-3
        return pd.DataFrame({"ok": -age, "fraud": age}, dtype=float)

    class Rule(mlflow().pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return scores(model_input)

    signature = mlflow().models.infer_signature(FRAME) if form == "signature" else False
    model = scores if form == "function" else saved("pyfunc", Rule(), signature=signature)
    labels = scores(FRAME).idxmax(axis=1)
    assert (opened(model, FRAME.assign(y=labels), label="y", **UNSAFE)[0] == (labels == "ok")).all()


def test_a_signature_with_a_date_a_missing_value_and_an_optional_column(saved, tmp_path):
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=120), age=FRAME["age"].mask(Y == 1))

    class Rule(mlflow().pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return (model_input["age"].isna() ^ (model_input["day"].dt.day > 15)).astype(int)

    signature = mlflow().models.infer_signature(frame.assign(note=frame["age"]))
    path = saved("pyfunc", Rule(), signature=signature)
    frame.assign(y=(y := served(path, frame))).to_csv(data := tmp_path / "data.csv", index=False)
    assert (opened(path, data, label="y", **UNSAFE)[0] == y).all()


def test_a_network_gets_the_signatures_columns_in_its_order(saved):
    torch.manual_seed(0)
    layer, signature = torch.nn.Linear(3, 2), mlflow().models.infer_signature(FRAME)
    layer.weight.data = torch.tensor([[0.0, 0, 1], [1, 0, 0]])
    path = saved("pytorch", layer, serialization_format="pickle", signature=signature)
    data = FRAME.iloc[:, ::-1].assign(y=Y)
    assert (opened(path, data, label="y", **UNSAFE)[0] == served(path, data)).all()
    with pytest.raises(af.InputError, match="lacks age"):
        opened(path, data.drop(columns="age"), label="y", **UNSAFE)


def test_a_loader_of_the_users_is_not_passed_over(saved):
    path = saved("xgboost", xgboost_classifier())
    (file := path / "MLmodel").write_text(file.read_text().replace("mlflow.xgboost", "own_loader"))
    with pytest.raises(af.InputError, match="--allow-pickle"):
        opened(path, FRAME.assign(y=Y), label="y")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flavors: {xgboost: {data: ../outside.json}}", "outside its folder"),
        ("flavors: {xgboost: {data: link.json}}", "outside its folder"),
        ("flavors: {python_function: {artifacts: {a: {path: ..}}}}", "outside its folder"),
        ("flavors: {xgboost: {data: absent.json}}", "cannot be read"),
        ("flavors: {spark: {}}", "no flavour that can be read"),
        ("flavors: !!python/object:dict {}", "MLmodel, line 1"),
        ("signature: {inputs: '['}", "is invalid"),
    ],
)
def test_a_bad_description_is_refused(text, message, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside.json").write_text("{}")
    (folder / "link.json").symlink_to(tmp_path / "outside.json")
    (folder / "MLmodel").write_text(text)
    with pytest.raises(af.InputError, match=message):
        opened(folder, (X, Y), **UNSAFE)
