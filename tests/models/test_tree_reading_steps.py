"""Trees behind the steps of a pipeline, and in an ONNX graph."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, feature_selection, preprocessing, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, OneHotEncoder, OrdinalEncoder
from tree_reading_kit import check_reading, opened, pick, table, why_not

pytestmark = pytest.mark.filterwarnings("ignore")
GRADES = [("b", "c", "a", "e", "d"), (0, 1, 2, 3, 4), (5, 20, 10, 7), ("b", np.nan, "a", "c")]


def forest():
    return ensemble.RandomForestClassifier(4, max_depth=5, random_state=0)


def booster():
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1)


def light_booster():
    return pytest.importorskip("lightgbm").LGBMClassifier(
        n_estimators=5, min_child_samples=5, n_jobs=1, verbose=-1
    )


OF_NUMBERS = {
    "standard": lambda: [preprocessing.StandardScaler(copy=False)],
    "robust and min-max": lambda: [preprocessing.RobustScaler(), preprocessing.MinMaxScaler(clip=True)],
    "power": lambda: [preprocessing.PowerTransformer()],
    "quantiles": lambda: [preprocessing.QuantileTransformer(n_quantiles=20, output_distribution="normal")],
    "binarizer": lambda: [preprocessing.MaxAbsScaler(), preprocessing.Binarizer(threshold=0.2)],
    "some bins": lambda: [
        preprocessing.StandardScaler(),
        KBinsDiscretizer(6),
        feature_selection.SelectKBest(k=7),
    ],
    "ordinal bins": lambda: [KBinsDiscretizer(4, encode="ordinal"), OneHotEncoder(drop="first")],
    "magnitudes": lambda: [FunctionTransformer(np.abs), FunctionTransformer(np.log1p)],
    "roots": lambda: [FunctionTransformer(np.sqrt), SimpleImputer()],
    "a number for missing": lambda: [SimpleImputer(missing_values=0.25, strategy="constant", fill_value=-9)],
    "union": lambda: [
        make_union(FunctionTransformer(np.negative), MissingIndicator(missing_values=0, features="all"))
    ],
}
ENCODERS = [
    OneHotEncoder,
    lambda: OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=3, sparse_output=False),
    lambda: OrdinalEncoder(encoded_missing_value=-1),
    preprocessing.TargetEncoder,
]


@pytest.mark.sampled(13)
@pytest.mark.parametrize("kind", OF_NUMBERS)
@pytest.mark.parametrize("seed", range(4))
def test_pipelines(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    x, y = table(rng, pick(rng, [2, 3]), True, pick(rng, GRADES))
    numbers = make_pipeline(SimpleImputer(add_indicator=rng.random() < 0.5), *OF_NUMBERS[kind]())
    columns = make_column_transformer(
        (pick(rng, ENCODERS)(), ["grade"]),
        (numbers, ["b", "a"]),
        remainder="passthrough",
        sparse_threshold=pick(rng, [0, 1]),
    )
    check_reading(make_pipeline(columns, pick(rng, [forest, booster, light_booster])()).fit(x, y), x, y)


def test_a_zero_in_a_sparse_output_is_missing_to_xgboost():
    x = table(np.random.default_rng(0), grades=GRADES[0])[0]
    y = 1 * (x.a == 0)
    columns = make_column_transformer(
        (OneHotEncoder(), ["grade"]), remainder="passthrough", sparse_threshold=1
    )
    edges = check_reading(make_pipeline(columns, booster()).fit(x, y), x, y).variables[0].edges
    assert {0, -np.finfo(x.a.dtype).smallest_subnormal} <= set(edges)


def test_an_objective_of_the_users_gives_margins_and_is_called_in_float64():
    def logistic(labels, margins):
        shares = 1 / (1 + np.exp(-margins))
        return shares - labels, shares * (1 - shares)

    x, y = table(np.random.default_rng(0), dtype=np.float32)
    model = make_pipeline(preprocessing.StandardScaler(), light_booster().set_params(objective=logistic))
    model.fit(x := x.to_numpy(), y)
    served = SimpleNamespace(predict=lambda rows: 1 * (model.predict(rows.astype(float)) > 0))
    check_reading(model, x, y, served, bounds=(-9, 60))


@pytest.mark.thorough
def test_frames_between_the_steps_and_a_selector_that_predicts():
    x, y = table(np.random.default_rng(1), grades=GRADES[0])
    columns = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["grade"]), remainder="passthrough"
    )
    model = make_pipeline(columns, "passthrough", feature_selection.RFE(forest(), n_features_to_select=5))
    check_reading(model.set_output(transform="pandas").fit(x, y), x, y)


def test_any_function_of_one_column_of_categories_or_whole_numbers():
    x, y = table(np.random.default_rng(2), grades=("a", "bb", "ccc", "dddd"))
    x["c"] = x.c.round()
    columns = make_column_transformer(
        (FunctionTransformer(lambda part: part.map(len) % 2), ["grade"]),
        (FunctionTransformer(np.sin), ["c"]),
        remainder="passthrough",
    )
    model = make_pipeline(columns, forest()).fit(x, y)
    check_reading(model, x, y, schema={"columns": {"c": {"integer": True}}})
    assert why_not(model, x, y).startswith("The column c goes through FunctionTransformer(sin), ")


def test_a_derived_column_has_edges_outside_its_range():
    x, _ = table(np.random.default_rng(3), dtype=np.float64)
    x["twice"] = 2 * x.c
    model = make_pipeline(preprocessing.StandardScaler(), forest()).fit(x[["twice"]], y := 1 * (x.c > 40))
    schema = {"columns": {"c": {"range": [0, 60]}, "twice": {"derived": "2 * c", "range": [0, 60]}}}
    trees = opened(model, x[x.c < 30], y[x.c < 30], schema=schema)[0].trees
    assert 78 < trees.variables[0].edges.min() < 82


def test_ids_dates_and_text_that_pass_through():
    x, y = table(np.random.default_rng(3))
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * np.arange(len(x)) + 3 * y, "D")
    x = x.assign(id=[f"row {k}" for k in range(len(x))], day=days)
    weekday = FunctionTransformer(lambda part: part.day.dt.weekday.to_frame())
    columns = make_column_transformer((weekday, ["day"]), ("passthrough", ["a", "b"]))
    schema = {"columns": {"id": {"immutable": True}, "day": {"immutable": True}}}
    trees = check_reading(make_pipeline(columns, forest()).fit(x, y), x, y, schema=schema)
    assert trees.variables[-1].features == (4,)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("step", [PCA(2), preprocessing.Normalizer(), preprocessing.PolynomialFeatures()])
def test_a_step_that_mixes_columns_is_named(step):
    x, y = table(np.random.default_rng(0))
    reason = why_not(make_pipeline(step, preprocessing.StandardScaler(), forest()).fit(x, y), x, y)
    assert reason == f"The trees split a value that {type(step).__name__} makes from the columns a, b, c."


def test_a_step_whose_outputs_no_tree_splits_does_not_matter():
    x, y = table(np.random.default_rng(0))
    columns = make_union(FunctionTransformer(), FunctionTransformer(np.zeros_like))
    check_reading(make_pipeline(columns, forest()).fit(x, y), x, y)


def saved(proto, folder, classes=(0, 1)):
    """The file, and what onnxruntime answers to a table."""
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names = [value.name for value in session.get_inputs()]

    def outputs(x):
        if not isinstance(x, pd.DataFrame):
            return session.run(None, {names[0]: x})
        x = x.astype(dict.fromkeys("abc", np.float32))
        return session.run(None, {name: x[[name]].to_numpy() for name in names})

    def shares(x):
        return pd.DataFrame(outputs(x)[-1]).to_numpy()

    def predict(x):
        return outputs(x)[0] if len(session.get_outputs()) > 1 else shares(x).argmax(1)

    return path, SimpleNamespace(predict=predict, predict_proba=shares, classes_=classes)


EXPORTED = [
    forest,
    lambda: tree.DecisionTreeClassifier(random_state=0),
    lambda: ensemble.GradientBoostingClassifier(n_estimators=5, learning_rate=0.5, random_state=0),
    lambda: ensemble.HistGradientBoostingClassifier(max_iter=5, learning_rate=0.5),
]
EXPORTED_STEPS = [
    lambda: [],
    lambda: [SimpleImputer(), preprocessing.StandardScaler()],
    lambda: [
        SimpleImputer(missing_values=0.25),
        preprocessing.MinMaxScaler(),
        feature_selection.SelectKBest(k=2),
    ],
    lambda: [preprocessing.RobustScaler(), preprocessing.MaxAbsScaler()],
    lambda: [preprocessing.Binarizer(threshold=0.3)],
]


@pytest.mark.sampled(11)
@pytest.mark.parametrize("seed", range(40))
def test_onnx_pipelines(seed, tmp_path):
    rng = np.random.default_rng(seed)
    classes, grades, steps = pick(rng, [2, 2, 3]), pick(rng, [None, *GRADES[:3]]), EXPORTED_STEPS[seed % 5]()
    x, y = table(rng, classes, seed % 5 == 1 or seed % 20 == 15, grades, np.float32)
    if grades:
        numbers = make_pipeline(*steps) if steps else "passthrough"
        encoder = pick(rng, [OneHotEncoder(sparse_output=False), OrdinalEncoder()])
        steps = [make_column_transformer((encoder, ["grade"]), (numbers, ["c", "b", "a"]))]
    x = x if grades else x.to_numpy()
    model = make_pipeline(*steps, EXPORTED[seed % 4]()).fit(x, y)
    path, served = saved(pytest.importorskip("skl2onnx").to_onnx(model, x[:1]), tmp_path, range(classes))
    options = {"threshold": 0.4} if classes == 2 and rng.random() < 0.5 else {}
    check_reading(path, x, y, served, **options, **({} if grades else {"bounds": (-9, 60)}))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("classes", [2, 3])
def test_onnx_from_catboost(classes, tmp_path):
    x, y = table(np.random.default_rng(0), classes, dtype=np.float32)
    model = pytest.importorskip("catboost").CatBoostClassifier(
        5, depth=3, verbose=0, allow_writing_files=False
    )
    model.fit(x := x.to_numpy(), y).save_model(str(tmp_path / "own.onnx"), "onnx")
    path, served = saved(pytest.importorskip("onnx").load(tmp_path / "own.onnx"), tmp_path, range(classes))
    check_reading(path, x, y, served, bounds=(-9, 60))


def random_graph(rng, operator, dtype, **more):
    """Three trees with every kind of comparison. In each, two splits lead to the same leaf."""
    onnx = pytest.importorskip("onnx")
    tensor, is_new = onnx.numpy_helper.from_array, operator == "TreeEnsemble"
    modes, features = rng.permutation(np.resize(np.arange(6 + is_new), 9)), rng.integers(2, size=9)
    limits, tracks, weights = rng.integers(-1, 3, 9) / 4, rng.integers(2, size=9), rng.standard_normal(9)
    true, false = np.array([1, 3, 3]), np.array([2, 4, 5])  # from 3 on they are leaves
    if is_new:
        starts = np.arange(3).repeat(3) * 3
        settings = {
            "nodes_featureids": np.where(modes == 6, 2, features),
            "nodes_modes": tensor(modes.astype(np.uint8)),
            "nodes_splits": tensor(limits.astype(dtype)),
            "nodes_missing_value_tracks_true": tracks,
            "membership_values": tensor(np.array([3, 4, 9, 20, 41, np.nan], dtype)),
            "tree_roots": [0, 3, 6],
            "leaf_targetids": np.arange(9) % 2,
            "leaf_weights": tensor(weights.astype(dtype)),
        }
        for side, children in (("true", np.tile(true, 3)), ("false", np.tile(false, 3))):
            settings |= {f"nodes_{side}nodeids": starts + children % 3, f"nodes_{side}leafs": children // 3}
    else:

        def with_leaves(values, fill=0):
            return np.pad(np.reshape(values, (3, 3)), ((0, 0), (0, 3)), constant_values=fill).ravel()

        names = [*(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")), "LEAF"]
        settings = {
            "nodes_treeids": np.arange(3).repeat(6),
            "nodes_nodeids": np.tile(np.arange(6), 3),
            "nodes_featureids": with_leaves(features),
            "nodes_modes": [names[mode] for mode in with_leaves(modes, 6)],
            "nodes_values": with_leaves(limits).tolist(),
            "nodes_missing_value_tracks_true": with_leaves(tracks),
            "nodes_truenodeids": with_leaves(np.tile(true, 3)),
            "nodes_falsenodeids": with_leaves(np.tile(false, 3)),
            "target_treeids": np.arange(3).repeat(3),
            "target_nodeids": np.tile([3, 4, 5], 3),
            "target_ids": [0, 0, 0, 1, 1, 1, *rng.integers(2, size=3)],
            "target_weights": weights.tolist(),
            "base_values": [0.1, -0.1],
        }
    node = onnx.helper.make_node(operator, ["x"], ["y"], domain="ai.onnx.ml", n_targets=2, **settings, **more)
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (
        onnx.helper.make_tensor_value_info(*one)
        for one in (("x", kind, [None, 3]), ("y", kind if is_new else onnx.TensorProto.FLOAT, [None, 2]))
    )
    versions = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("ai.onnx.ml", 5 if is_new else 3)]
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], "g", [x], [y]), opset_imports=versions, ir_version=10
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("operator", ["TreeEnsemble", "TreeEnsembleRegressor"])
@pytest.mark.parametrize("seed", [3, 4, 5, 7, 8])  # at which both classes are predicted
def test_every_comparison_of_onnx(operator, seed, tmp_path):
    rng = np.random.default_rng(seed)
    x = table(rng, missing=True)[0].round({"c": 0}).to_numpy()
    average = {"aggregate_function": 0 if operator == "TreeEnsemble" else "AVERAGE"} if seed % 2 else {}
    path, served = saved(random_graph(rng, operator, x.dtype, **average), tmp_path)
    options = {"bounds": (-9, 60), "schema": {"columns": {"2": {"integer": True}}}}
    check_reading(path, x, served.predict(x), SimpleNamespace(predict=served.predict), **options)


def test_arithmetic_and_slices_before_the_trees(tmp_path):
    onnx, rng = pytest.importorskip("onnx"), np.random.default_rng(1)
    x, proto = (
        table(rng, dtype=np.float32)[0].to_numpy(),
        random_graph(rng, "TreeEnsembleRegressor", np.float32),
    )
    constants = {"last": [-1], "end": [-9], "axis": [1], "four": np.float32(4)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    before = [
        onnx.helper.make_node("Slice", ["x", "last", "end", "axis", "last"], ["reversed"]),
        onnx.helper.make_node("Split", ["reversed"], ["c", "b", "a"], axis=1, num_outputs=3),
        onnx.helper.make_node("Abs", ["b"], ["size"]),
        onnx.helper.make_node("Div", ["four", "c"], ["ratio"]),
        onnx.helper.make_node("Concat", ["size", "ratio", "a"], ["table"], axis=1),
    ]
    proto.graph.node[0].input[0] = "table"
    for node in reversed(before):
        proto.graph.node.insert(0, node)
    path, served = saved(proto, tmp_path)
    trees = check_reading(
        path, x, served.predict(x), SimpleNamespace(predict=served.predict), bounds=(-9, 60)
    )
    assert [variable.features for variable in trees.variables] == [(1,), (2,)]


def followed_by(steps, x, y):
    """A regressor's graph, and then each operator with its inputs, of which `None` is the score."""
    onnx, model = pytest.importorskip("onnx"), ensemble.GradientBoostingRegressor(n_estimators=8).fit(x, y)
    graph = (proto := pytest.importorskip("skl2onnx").to_onnx(model, x[:1], target_opset=17)).graph
    for k, (kind, *given) in enumerate(steps):
        names = [graph.output[0].name if one is None else f"constant{k}" for one in given]
        numbers = [np.float32([one]) for one in given if one is not None]
        graph.initializer.extend(onnx.numpy_helper.from_array(one, f"constant{k}") for one in numbers)
        graph.node.append(onnx.helper.make_node(kind, names, [f"step{k}"]))
        graph.output[0].name = f"step{k}"
    if not any(one.domain == "" for one in proto.opset_import):
        proto.opset_import.append(onnx.helper.make_opsetid("", 17))
    return proto


@pytest.mark.parametrize(
    ("steps", "threshold"),
    [
        ([("Sub", None, 0.5), ("Mul", 4, None), ("Sigmoid", None)], 0.6),
        ([("Div", None, 3), ("Exp", None), ("Add", 2, None)], 3.2),
    ],
)
def test_arithmetic_after_the_trees(steps, threshold, tmp_path):
    x, y = table(np.random.default_rng(0), dtype=np.float32)
    path, served = saved(followed_by(steps, x := x.to_numpy(), y), tmp_path)
    check_reading(path, x, y, served, threshold=threshold, bounds=(-9, 60))


@pytest.mark.parametrize("step", [("Sub", 1, None), ("Div", 1, None), ("Mul", None, -1), ("Abs", None)])
def test_arithmetic_that_may_turn_the_order_is_named(step, tmp_path):
    x, y = table(np.random.default_rng(0), dtype=np.float32)
    path, _ = saved(followed_by([step], x := x.to_numpy(), y), tmp_path)
    assert f"{step[0]} node after its trees" in why_not(path, x, y, bounds=(-9, 60))


def test_numbers_that_a_graph_looks_up_as_text_are_all_tried(tmp_path):
    onnx, x = pytest.importorskip("onnx"), np.tile(np.float32([[0], [1], [5000]]), 3)
    proto = followed_by([], x, [0, 1, 0])
    lookup = {"keys_strings": ["4321"], "values_floats": [1.0], "default_float": 0.0, "domain": "ai.onnx.ml"}
    before = [
        onnx.helper.make_node("Cast", ["X"], ["whole"], to=onnx.TensorProto.INT64),
        onnx.helper.make_node("Cast", ["whole"], ["text"], to=onnx.TensorProto.STRING),
        onnx.helper.make_node("LabelEncoder", ["text"], ["table"], **lookup),
    ]
    proto.graph.node[0].input[0] = "table"
    for node in reversed(before):
        proto.graph.node.insert(0, node)
    next(one for one in proto.opset_import if one.domain).version = 2
    schema = {"columns": {name: {"integer": True} for name in "012"}}
    trees = opened(saved(proto, tmp_path)[0], x, [0, 1, 0], schema=schema, bounds=(0, 5000))[0].trees
    assert {tuple(variable.edges) for variable in trees.variables} - {()} == {(4320, 4321)}


@pytest.mark.thorough
def test_what_cannot_be_read_in_a_graph_is_named(tmp_path):
    x, y = table(rng := np.random.default_rng(0), dtype=np.float32)
    x, to_onnx = x.to_numpy(), pytest.importorskip("skl2onnx").to_onnx
    graphs = {
        "MatMul node": to_onnx(make_pipeline(PCA(2), forest()).fit(x, y), x[:1]),
        "combines 2": to_onnx(ensemble.BaggingClassifier(n_estimators=2).fit(x, y), x[:1]),
        "is MAX": random_graph(rng, "TreeEnsembleRegressor", x.dtype, aggregate_function="MAX"),
    }
    for cause, proto in graphs.items():
        assert cause in why_not(saved(proto, tmp_path)[0], x, y, bounds=(-9, 60))
