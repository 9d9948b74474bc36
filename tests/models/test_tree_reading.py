"""The trees of each library, as they are read, give the model's own answers at and beside every edge."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy
from sklearn import calibration, ensemble, model_selection, tree
from sklearn.linear_model import LogisticRegression
from tree_reading_kit import check_reading, opened, pick, table, why_not

from advfrontier.models.trees import cells, reading, splits

pytestmark = pytest.mark.filterwarnings("ignore")
SHARED = Path(__file__).parents[3] / "shared" / "trees"
GRADES = [("b", "c", "a", "e", "d"), (0, 1, 2, 3, 4), (5, 20, 10, 7)]


def drawn(seed, may_miss=True, grades=()):
    """A generator, a table, its labels, and options with a threshold for half of those with two classes."""
    rng = np.random.default_rng(seed)
    classes, grades = pick(rng, [2, 2, 3]), pick(rng, [None, *grades])
    x, y = table(rng, classes, may_miss and rng.random() < 0.7, grades)
    options = {"threshold": pick(rng, [0.3, 0.6])} if classes == 2 and rng.random() < 0.5 else {}
    return rng, x.astype({"grade": "category"}) if grades else x, y, options


def scorer(scores, cut=0.5):
    """For a model that gives one number, or one for each class."""

    def shares(x):
        return np.reshape(scores(x), (x.shape[0], -1))

    def predict(x):
        return found.argmax(1) if (found := shares(x)).shape[1] > 1 else 1 * (found[:, 0] > cut)

    return SimpleNamespace(predict=predict, predict_proba=shares)


XGBOOST = [
    {},
    {"booster": "dart", "rate_drop": 0.4},
    {"num_parallel_tree": 3, "subsample": 0.7},
    {"early_stopping_rounds": 2, "learning_rate": 1.5, "n_estimators": 30},
    {"multi_strategy": "multi_output_tree"},
    {"tree_method": "exact", "gamma": 3, "max_depth": 6},
    {"max_cat_to_onehot": 9, "base_score": 0.3},
    {"objective": "multi:softmax"},
]


@pytest.mark.sampled(11)
@pytest.mark.parametrize("seed", range(48))
def test_xgboost(seed, tmp_path):
    settings = {"n_estimators": 6, "max_depth": 3, "n_jobs": 1} | XGBOOST[seed % len(XGBOOST)]
    takes_categories = not {"multi_strategy", "tree_method"} & set(settings)
    rng, x, y, options = drawn(seed, grades=GRADES if takes_categories else ())
    if "objective" in settings:
        settings["num_class"] = y.max() + 1
    model = pytest.importorskip("xgboost").XGBClassifier(enable_categorical=takes_categories, **settings)
    model.fit(x[40:], y[40:], eval_set=[(x[:40], y[:40])], verbose=False)
    model.save_model(path := tmp_path / "model.ubj")
    served = model
    if "objective" in settings:
        served = SimpleNamespace(predict=model.predict, predict_proba=model.predict_proba)
    check_reading(pick(rng, [model, path]), x, y, served, **options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "objective", ["binary:hinge", "binary:logitraw", "reg:squarederror", "count:poisson"]
)
def test_xgboost_objectives(objective):
    xgboost, (x, y) = pytest.importorskip("xgboost"), table(np.random.default_rng(0), missing=True)
    booster = xgboost.train({"objective": objective, "max_depth": 3, "nthread": 1}, xgboost.DMatrix(x, y), 8)
    if objective.startswith("binary"):
        margins = scorer(lambda rows: booster.inplace_predict(rows, predict_type="margin"), 0)
        check_reading(booster, x, y, margins)
        model = xgboost.XGBClassifier(objective=objective, n_estimators=8, max_depth=3, n_jobs=1).fit(x, y)
        check_reading(model, x, y)
    else:
        check_reading(booster, x, y, scorer(booster.inplace_predict), threshold=0.4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [0.0, 0.25])
def test_a_number_that_xgboost_takes_for_missing_is_a_cell(missing, dtype):
    x, y = table(np.random.default_rng(1), dtype=dtype)
    model = (
        pytest.importorskip("xgboost").XGBRFClassifier(missing=missing, n_estimators=6, n_jobs=1).fit(x, y)
    )
    column = check_reading(model, x, y).variables[0]
    assert np.diff(column.cell_of(missing + np.array([[-1e-6], [0], [1e-6]]))).tolist() == [1, 1]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
def test_sparse_inputs(library):
    x, y = table(np.random.default_rng(2))
    x = (x / [1, 1, 50]).to_numpy()
    if library == "sklearn":
        model = ensemble.RandomForestClassifier(4, random_state=0)
    elif library == "xgboost":
        model = pytest.importorskip(library).XGBClassifier(n_estimators=6, n_jobs=1)
    else:
        model = pytest.importorskip(library).LGBMClassifier(n_estimators=6, n_jobs=1, verbose=-1)
    model.fit(scipy.sparse.csr_matrix(x), y)
    check_reading(model, x, y, convert=scipy.sparse.csr_matrix, bounds=(-5, 5))


def test_a_threshold_near_one_follows_the_probability_in_float32():
    x, y = table(np.random.default_rng(0))
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=2, n_jobs=1).fit(x, y)
    plain, high = (opened(model, x, y, **one)[0].trees for one in ({}, {"threshold": 0.99999}))
    cut = plain.base[1] - high.base[1]
    margins = np.float32([cut - 1e-5, cut + 1e-5])
    assert (
        model.predict_proba(x[:2], base_margin=margins - model.predict(x[:2], True, base_margin=0 * margins))[
            :, 1
        ]
        > 0.99999
    ).tolist() == [False, True]


LIGHTGBM = [
    {},
    {"zero_as_missing": True},
    {"use_missing": False},
    {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
    {"boosting_type": "dart"},
    {"sigmoid": 2.5},
    {"objective": "multiclassova"},
    {"max_cat_to_onehot": 9, "min_split_gain": 8},
]


@pytest.mark.sampled(11)
@pytest.mark.parametrize("seed", range(48))
def test_lightgbm(seed):
    rng, x, y, options = drawn(seed, grades=GRADES)
    settings = {"min_child_samples": 4, "min_data_per_group": 4, "cat_smooth": 1} | LIGHTGBM[
        seed % len(LIGHTGBM)
    ]
    if "objective" in settings:
        settings["num_class"], options = y.max() + 1, {}
    model = pytest.importorskip("lightgbm").LGBMClassifier(
        num_leaves=6, learning_rate=0.4, n_estimators=6, n_jobs=1, verbose=-1, **settings
    )
    booster = model.fit(x, y).booster_
    if "objective" in settings or rng.random() < 0.5:
        check_reading(booster, x, y, scorer(booster.predict), **options)
    else:
        check_reading(model, x, y, **options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
def test_a_column_of_codes_in_an_array_has_several_turns(library):
    x, y = table(np.random.default_rng(3), grades=GRADES[1], missing=True)
    x = x.to_numpy()
    if library == "sklearn":
        model = ensemble.HistGradientBoostingClassifier(max_iter=5, categorical_features=[3]).fit(x, y)
    elif library == "xgboost":
        settings = {"feature_types": list("qqqc"), "enable_categorical": True}
        model = pytest.importorskip(library).XGBClassifier(n_estimators=5, n_jobs=1, **settings).fit(x, y)
    else:
        model = pytest.importorskip(library).LGBMClassifier(
            n_estimators=5, min_data_per_group=4, n_jobs=1, verbose=-1
        )
        model.fit(x, y, categorical_feature=[3])
    trees = check_reading(model, x, y, schema={"columns": {"0": {"range": [-1, 1]}}})
    assert np.diff(trees.first_turn)[trees.variable == len(trees.variables) - 1].max() > 2


CATBOOST = [
    {},
    {"nan_mode": "Max"},
    {"grow_policy": "Depthwise"},
    {"grow_policy": "Lossguide", "one_hot_max_size": 9},
    {"one_hot_max_size": 9},
]


@pytest.mark.sampled(11)
@pytest.mark.parametrize("seed", range(30))
def test_catboost(seed, tmp_path):
    rng, x, y, options = drawn(seed, grades=GRADES * 2)
    names = ["grade"] if "grade" in x else []
    x = x.astype({name: x[name].cat.categories.dtype for name in names})
    settings = {"iterations": 8, "depth": 3, "thread_count": 1} | CATBOOST[seed % 5]
    model = pytest.importorskip("catboost").CatBoostClassifier(
        verbose=0, allow_writing_files=False, **settings
    )
    model.fit(x, y, cat_features=names)
    if y.max() == 1 and rng.random() < 0.4:
        model.set_probability_threshold(0.6)
        model.set_scale_and_bias(1.5, 0.2)
    model.save_model(path := tmp_path / "model.cbm")
    check_reading(pick(rng, [model, path]), x, y, model, **options)


def forest():
    return ensemble.RandomForestClassifier(4, random_state=0)


def boosting(**settings):
    return ensemble.GradientBoostingClassifier(n_estimators=5, learning_rate=0.5, random_state=0, **settings)


TAKING_MISSING = {
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": forest,
    "weighted forest": lambda: forest().set_params(class_weight="balanced", max_depth=3),
    "histograms": lambda: ensemble.HistGradientBoostingClassifier(max_iter=5, learning_rate=0.5),
}
OTHERS = {
    "extra tree": lambda: tree.ExtraTreeClassifier(random_state=0),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(4, random_state=0),
    "boosting": boosting,
    "boosting from zero": lambda: boosting(init="zero", subsample=0.8),
    "adaboost": lambda: ensemble.AdaBoostClassifier(tree.DecisionTreeClassifier(max_depth=2), n_estimators=5),
    "bagging": lambda: ensemble.BaggingClassifier(
        n_estimators=5, max_features=2, max_samples=6, random_state=0
    ),
    "search": lambda: model_selection.GridSearchCV(forest(), {"max_depth": [2, 4]}, cv=2),
}


@pytest.mark.sampled(11)
@pytest.mark.parametrize("kind", [*TAKING_MISSING, *OTHERS])
@pytest.mark.parametrize("seed", range(4))
def test_scikit_learn(kind, seed):
    model = (TAKING_MISSING | OTHERS)[kind]()
    _, x, y, options = drawn(
        [seed, len(kind)], kind in TAKING_MISSING, GRADES * 2 if kind == "histograms" else ()
    )
    if getattr(model, "algorithm", None) == "SAMME.R":
        model.set_params(algorithm="SAMME")
    if kind == "histograms":
        model.set_params(categorical_features="from_dtype")
    check_reading(model.fit(x, np.array(["spam", "ham", "eggs"])[y]), x, model.predict(x), **options)


def calibrated(inner, method):
    return calibration.CalibratedClassifierCV(inner, method=method, ensemble=False, cv=2)


fixed, tuned = model_selection.FixedThresholdClassifier, model_selection.TunedThresholdClassifierCV
THRESHOLDED = {
    "a share of the votes": lambda: fixed(forest(), threshold=0.25),
    "of the first class": lambda: fixed(boosting(loss="exponential"), threshold=0.7, pos_label=0),
    "a margin": lambda: fixed(boosting(), threshold=0.4, response_method="decision_function"),
    "a margin of the first class": lambda: fixed(
        boosting(), threshold=0.4, response_method="decision_function", pos_label=0
    ),
    "tuned": lambda: tuned(boosting(), cv=2, thresholds=9, scoring="f1"),
    "sigmoid": lambda: calibrated(forest(), "sigmoid"),
    "isotonic": lambda: fixed(calibrated(boosting(), "isotonic"), threshold=0.35),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", THRESHOLDED)
def test_a_models_own_threshold_and_the_users(kind):
    x, y = table(np.random.default_rng(4))
    model = THRESHOLDED[kind]().fit(x, y)
    check_reading(model, x, y)
    check_reading(model, x, y, threshold=0.65)


def test_a_frozen_estimator():
    x, y = table(np.random.default_rng(4))
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator(boosting().fit(x, y))
    check_reading(fixed(frozen, threshold=0.3).fit(x, y), x, y)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_edges_are_in_the_datas_units_under_a_mean_and_a_std(dtype):
    x, y = table(np.random.default_rng(5), dtype=dtype)
    mean, std = np.float32([0.1, -0.3, 20]), np.float32([0.7, 1.3, 11])
    model = boosting().fit((x.to_numpy() - mean) / std, y)
    served = scorer(lambda rows: model.predict_proba((rows - mean) / std))
    check_reading(model, x.to_numpy(), y, served, mean=mean.tolist(), std=std.tolist(), bounds=(-9, 60))


def test_what_is_no_tree_ensemble_gets_neither_trees_nor_a_reason():
    x, y = table(np.random.default_rng(0))
    x = x.rank(pct=True).to_numpy()
    linear = pytest.importorskip("xgboost").XGBClassifier(booster="gblinear", n_estimators=2)
    for model in (LogisticRegression(), ensemble.BaggingClassifier(LogisticRegression(), 2), linear):
        assert why_not(model.fit(x, y), x, y) is None
    assert why_not(forest().fit(x, y), x, y, scores="labels") is None


class Contrary(ensemble.RandomForestClassifier):
    def predict(self, x):
        return 1 - super().predict(x)


UNREADABLE = {
    "Contrary": lambda: Contrary(3),
    "VotingClassifier": lambda: ensemble.VotingClassifier([("a", LogisticRegression()), ("b", forest())]),
    "averages 2 models": lambda: calibration.CalibratedClassifierCV(forest(), cv=2),
    "init": lambda: boosting(init=LogisticRegression()),
    "single tree": lambda: ensemble.BaggingClassifier(forest(), 2),
    "linear_tree": lambda: pytest.importorskip("lightgbm").LGBMClassifier(
        linear_tree=True, n_jobs=1, verbose=-1
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_cannot_be_read_is_named(cause):
    x, y = table(np.random.default_rng(0))
    assert cause in why_not(UNREADABLE[cause]().fit(x, y), x, y)


def test_the_size_is_limited(monkeypatch):
    x, y = table(np.random.default_rng(0))
    monkeypatch.setattr(cells, "MAX_TURNS", 5)
    assert "over 5 runs" in why_not(forest().fit(x, y), x, y)
    monkeypatch.setattr(splits, "MAX_NODES", 50)
    assert "at most 50 are read" in why_not(forest().fit(x, y), x, y)


def one_step_off(model):
    flips = [
        (at, splits.before_float32(above + 1e-7 * abs(above) + 1e-30)) for at, above in model.nodes.flips
    ]
    return replace(model, nodes=replace(model.nodes, flips=flips))


MISREADINGS = {
    "own scores": one_step_off,
    "differ": lambda read: replace(read, nodes=replace(read.nodes, missing_right=~read.nodes.missing_right)),
    "other classes": lambda read: replace(read, cut=2.5),
    "its objective": lambda read: replace(read, link=lambda lead: read.link(1.01 * lead)),
}


@pytest.mark.parametrize("fault", MISREADINGS)
def test_the_check_finds_a_misreading(fault):
    x, y = table(np.random.default_rng(0), missing=True)
    model = TAKING_MISSING["forest"]().fit(x, y)
    classifier, domain, samples = opened(model, x, y, **({"threshold": 0.5} if "objective" in fault else {}))

    def misread(batch):
        found = classifier.model.read_trees(batch)
        return replace(found, splits=MISREADINGS[fault](found.splits))

    wrong = replace(classifier, model=replace(classifier.model, read_trees=misread), trees=None)
    found = reading.with_trees(wrong, samples, domain)
    assert classifier.trees is not None
    assert found.trees is None
    assert fault in found.why_no_trees


@pytest.mark.skipif(not SHARED.exists(), reason="the shared tree ensembles are not here")
def test_an_ensemble_that_others_trained():
    data, path = np.load(SHARED / "diabetes-forest.npz"), SHARED / "diabetes-forest.ubj"
    booster = pytest.importorskip("xgboost").Booster(model_file=path)
    trees = check_reading(path, data["x"], data["y"], scorer(booster.inplace_predict), bounds=(0, 1))
    assert len(trees.roots) == 25
