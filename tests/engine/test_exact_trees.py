"""The default search on tree ensembles from each library, against enumeration and published optima."""

import io
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.engine import examination
from advfrontier.engine.ensembles import exact_trees
from advfrontier.reporting.export import as_csv, rows_table
from advfrontier.solvers.trees.native import library

xgboost = pytest.importorskip("xgboost")
pytestmark = [
    pytest.mark.skipif(library() is None, reason="the exact search needs a C compiler"),
    pytest.mark.filterwarnings("ignore:.*Raise --budget:RuntimeWarning"),
]

NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
KINDS = pd.CategoricalDtype(["ftp", "http", "smtp", "ssh"])
EVERY_ROW = pd.DataFrame(
    product(range(5), range(5), [0, 1, 2, 3, 4, np.nan], KINDS.categories), columns=["a", "b", "c", "kind"]
).astype({"a": float, "b": float, "kind": KINDS})
RELATIONS = ["a + b <= 6", "a <= 1 or b > 0", "a * b <= 9", "kind == 'ssh' or a <= b + 2"]


def _lightgbm(seed):
    settings = {"min_child_samples": 2, "min_data_per_group": 2, "cat_smooth": 1, "verbose": -1, "n_jobs": 1}
    return pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=6, num_leaves=6, **settings)


def _catboost(seed):
    settings = {"cat_features": ["kind"], "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostClassifier(8, depth=3, one_hot_max_size=4, **settings)


def _forest(seed):
    """Its votes often tie."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    steps = make_column_transformer(
        (numbers, ["a", "b", "c"]), (OneHotEncoder(sparse_output=False), ["kind"])
    )
    return make_pipeline(steps, RandomForestClassifier(4, random_state=seed))


LIBRARIES = {
    "xgboost": lambda seed: xgboost.XGBClassifier(n_estimators=8, max_depth=3, enable_categorical=True),
    "lightgbm": _lightgbm,
    "catboost": _catboost,
    "histogram": lambda seed: HistGradientBoostingClassifier(max_iter=6, min_samples_leaf=2),
    "forest": _forest,
}


def least_distances(row, successes, schema):
    """By pandas alone. A range of 0..4 is a distance of 1."""
    rules, is_valid = schema["columns"], np.ones(len(successes), bool)
    for relation in schema["constraints"]:
        if row.to_frame().T.infer_objects().eval(relation).item():
            is_valid &= successes.eval(relation)
    rises = successes[["a", "b", "c"]] - row[["a", "b", "c"]].astype(float)
    is_valid &= (rises["a"] >= 0) | (rules["a"]["direction"] is None)
    flips = successes["c"].isna() != pd.isna(row["c"])
    is_valid &= ~flips | (rules["c"]["missing"] in ("any", "fill" if pd.isna(row["c"]) else "blank"))
    rises["b"] *= np.where(rises["b"] > 0, rules["b"]["cost"]["up"], 1)
    switches = successes["kind"] != row["kind"]
    moves = np.column_stack([rises.fillna(0).abs() / 4, flips, switches, switches])[is_valid]
    return [
        np.linalg.norm(moves[:, :-1] if order == 0 else moves, order, axis=1).min(initial=np.inf)
        for order in NORMS.values()
    ]


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(12))
def test_each_library_agrees_with_enumeration(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    rows = EVERY_ROW.sample(150, random_state=seed).reset_index(drop=True)
    features = np.column_stack(
        [rows[["a", "b", "c"]].fillna(rng.uniform(-2, 6)), 3 * pd.get_dummies(rows["kind"])]
    )
    scores = (features - features.mean(0)) @ rng.normal(size=(7, rng.choice([2, 3])))
    model = LIBRARIES[name](seed).fit(rows, (scores + rng.normal(size=scores.shape)).argmax(1))
    columns = {
        "a": {"direction": [None, "up"][rng.integers(2)]},
        "b": {"cost": {"up": rng.uniform(0.5, 3)}},
        "c": {"missing": str(rng.choice(["keep", "fill", "blank", "any"]))},
    }
    columns = {key: rule | {"range": [0, 4], "integer": True} for key, rule in columns.items()}
    schema = {"columns": columns, "constraints": rng.choice(RELATIONS, 2, replace=False).tolist()}
    clean, answers = rows[:16], model.predict(EVERY_ROW).ravel()
    labels = model.predict(clean).ravel()

    result = af.evaluate(model, (clean, labels), schema=schema)

    expected = [least_distances(clean.iloc[k], EVERY_ROW[answers != labels[k]], schema) for k in range(16)]
    assert result.verdict == "trusted"
    for norm, least in zip(NORMS, np.transpose(expected), strict=True):
        assert result.distances(norm) == pytest.approx(least, rel=6e-4)
        assert (result.certified(norm) <= least).all()
        assert result.certified(norm) == pytest.approx(least, rel=6e-4)


def test_nsl_kdd_with_native_categories_agrees_with_every_change_of_two_columns(shared):
    table = pd.read_csv(shared / "data/tabular/nsl-kdd/KDDTrain+_20Percent.txt", header=None).add_prefix("c")
    labels = (table.pop("c41") != "normal").astype(int)
    table = table.drop(columns="c42").astype(dict.fromkeys(("c1", "c2", "c3"), "category"))
    numbers = list(table.select_dtypes("number"))
    table = table.astype(dict.fromkeys(numbers, np.float32))
    model = xgboost.XGBClassifier(n_estimators=30, max_depth=4, enable_categorical=True).fit(table, labels)
    splits = model.get_booster().trees_to_dataframe().query("Feature != 'Leaf'").groupby("Feature")["Split"]
    values = {
        name: np.unique([table[name].min(), *own]) if name in numbers else table[name].cat.categories
        for name, own in splits
    }
    # With every column free, one change breaks most rows. Some need more once the likeliest are fixed.
    for fixed in ((), ("c4", "c5", "c2")):
        schema = {"columns": {name: {"immutable": True} for name in fixed}}
        result = af.evaluate(model, (table, labels), "l0", attack_class=1, samples=12, schema=schema)
        free = [name for name in values if name not in fixed]
        groups = [*combinations(free, 1), *combinations(free, 2)]
        changes = [
            dict(zip(names, new, strict=True)) for names in groups for new in product(*map(values.get, names))
        ]
        counts, changes = np.array(list(map(len, changes))), pd.DataFrame(changes)
        for row, distance, proved in zip(
            result.rows, result.distances("l0"), result.certified("l0"), strict=True
        ):
            tried = table.iloc[[row] * (len(counts) + 1)].reset_index(drop=True)
            for name in changes:
                given = changes[name].dropna()
                tried.loc[given.index, name] = given.astype(table[name].dtype)
            least = np.append(counts, 0)[model.predict(tried) == 0].min(initial=3)
            assert min(distance, 3) == least and proved == pytest.approx(distance, rel=1e-5)
        assert result.verdict == "trusted"


@pytest.mark.parametrize(
    "name", ["diabetes-forest", "ijcnn-forest", "webspam-forest", "higgs-forest", "higgs-robust"]
)
def test_the_references_of_other_exact_solvers_are_met_and_proved(shared, name):
    data, known = np.load(shared / f"trees/{name}.npz"), pd.read_csv(shared / f"trees/{name}.reference.csv")
    data = data["x"][:20], data["y"][:20]
    result = af.evaluate(shared / f"trees/{name}.ubj", data, set(known["norm"]), bounds=(0, 1))
    both = known.merge(result.to_dataframe(), on=["sample", "norm"], suffixes=("_known", ""))
    assert len(both) == len(known) and result.verdict == "trusted"
    assert (both["distance"] <= 1.002 * both["distance_known"]).all()
    assert (both["certified"] <= both["distance_known"]).all()
    assert (both["certified"] >= 0.9999 * both["distance"]).all()


@pytest.fixture(scope="module")
def boosted():
    rng = np.random.default_rng(0)
    x = rng.random((1500, 12), np.float32)
    model = xgboost.XGBClassifier(n_estimators=60, max_depth=5, learning_rate=0.15).fit(x, x.sum(1) > 6)
    far = np.argsort(-np.abs(x.sum(1) - 6))[100:108]
    return model, (x[far], model.predict(x[far]))


def test_what_is_not_closed_stays_a_bracket_and_a_larger_budget_closes_it(boosted, tmp_path, monkeypatch):
    monkeypatch.setattr(exact_trees, "_WORK_PER_QUERY", 6000)
    brief = af.evaluate(*boosted, "l1", budget=100, out=tmp_path)
    lower, upper = brief.certified("l1"), brief.distances("l1")
    assert [finding.check for finding in brief.findings] == ["bracket"]
    whole = af.evaluate(*boosted, "l1", budget=500_000, out=tmp_path)
    least = whole.distances("l1")
    assert whole.verdict == "trusted" and whole.certified("l1") == pytest.approx(least, rel=1e-5)
    assert (lower < least).all() and (least <= upper).all()

    focused = af.evaluate(*boosted, "l1", budget=100, focus=0.99 * least.min())
    assert [finding.check for finding in focused.findings] == ["undecided"]


def test_a_focus_decides_each_sample_even_at_its_very_distance(boosted):
    least = af.evaluate(*boosted, "l2").distances("l2")
    focused = af.evaluate(*boosted, "l2", focus=(radius := np.sort(least)[3]))
    assert focused.verdict == "trusted" and focused.robust_accuracy("l2", radius) == 0.5
    assert np.array_equal(focused.certified("l2") >= radius, least > radius)


def test_targets_and_abstention_agree_with_enumeration():
    grid = np.array(list(product(range(5), repeat=3)), float)
    labels = np.random.default_rng(0).integers(4, size=len(grid))
    answers = (model := RandomForestClassifier(6, max_depth=4, random_state=0).fit(grid, labels)).predict(
        grid
    )
    x, schema = grid[answers == 0][:12], {"default": {"integer": True, "range": [0, 4], "scale": 1}}
    for goal, wanted in (({"target": 2}, [2]), ({"abstain": 3}, [1, 2])):
        result = af.evaluate(model, (x, np.zeros(len(x), int)), "l1", schema=schema, **goal)
        least = np.abs(x[:, None] - grid[np.isin(answers, wanted)]).sum(2).min(1)
        assert result.distances("l1") == pytest.approx(least) == result.certified("l1") / (1 - 2e-6)


def test_a_sample_that_nothing_allowed_can_break_is_proved_so():
    x = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    model = DecisionTreeClassifier().fit(x, y := np.array([0, 0, 0, 1]))
    result = af.evaluate(model, (x, y), "l0", schema={"default": {"direction": "up"}})
    assert result.distances("l0").tolist() == [2, 1, 1, np.inf] and result.certified("l0")[3] == np.inf
    assert result.verdict == "trusted" and "No allowed change breaks 1 of them." in " ".join(result.facts)


def test_a_cell_that_float32_cannot_reach_still_counts_against_the_proof():
    lightgbm = pytest.importorskip("lightgbm")
    x = np.repeat([0.1, 0.3 - 2e-10, 0.3, 0.3 + 2e-10, 0.9], 20)[:, None]
    y = np.repeat([0, 0, 1, 0, 1], 20)
    model = lightgbm.LGBMClassifier(n_estimators=20, min_child_samples=2, verbose=-1).fit(x, y)
    assert model.predict([[0.3]]) == 1
    result = af.evaluate(model, (x[:1], y[:1]), "linf")
    assert result.certified("linf")[0] <= 0.2 + 1e-7 and result.distances("linf")[0] == pytest.approx(0.5)
    assert result.verdict == "inconclusive"


def test_trees_that_are_not_the_model_prove_nothing(boosted, monkeypatch):
    def misread(*given):
        classifier = with_trees(*given)
        return replace(
            classifier, trees=replace(classifier.trees, base=classifier.trees.base + np.array([0, 1]))
        )

    with_trees, (model, (x, y)) = examination.with_trees, boosted
    monkeypatch.setattr(examination, "with_trees", misread)
    result = af.evaluate(model, (x[y == 0], y[y == 0]), "linf", budget=100)
    assert result.verdict == "inconclusive" and not result.certified("linf").any()


def test_what_cannot_be_searched_exactly_is_a_black_box_and_says_so(boosted, monkeypatch):
    model, (x, y) = boosted
    mixed = make_pipeline(PCA(2), DecisionTreeClassifier()).fit(x, y)
    result = af.evaluate(mixed, (x, y), "linf", budget=100, remedies=False)
    assert "PCA" in next(text for text in result.warnings if "black-box" in text)
    assert np.isnan(result.certified("linf")).all()
    with pytest.raises(af.InputError, match="PCA"):
        af.evaluate(mixed, (x, y), ensemble="exact-trees")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler" in " ".join(af.evaluate(model, (x, y), "linf", budget=100, remedies=False).warnings)


def test_a_stopped_run_resumes_to_the_same_table(boosted, tmp_path):
    whole = af.evaluate(*boosted, "linf")
    stopped = af.evaluate(*boosted, "linf", out=tmp_path)
    (unit,) = tmp_path.glob("shards/*linf*")
    unit.unlink()
    resumed = af.evaluate(*boosted, "linf", out=tmp_path)
    assert np.array_equal(resumed.certified("linf"), whole.certified("linf"))
    assert np.array_equal(resumed.distances("linf"), stopped.distances("linf"))


@pytest.mark.challenged
def test_a_diagnosis_finds_nothing_nearer(boosted, brief_challenges):
    model, (x, y) = boosted
    diagnosis = af.diagnose(model, (x[:2], y[:2]), "linf")
    assert (
        diagnosis.verdict == "trusted"
        and diagnosis.to_dict()["checks"]["linf"]["gradient-free"]["value"] == 0
    )


def _evaluated(model, x, rules=None, **schema):
    schema = {"default": rules or {}} | schema
    return af.evaluate(model, (x, model.predict(x)), "l1", schema=schema)


@pytest.mark.parametrize(("top", "dtype"), [(0.3, float), (0.7, float), (0.3, np.float32)])
def test_the_end_of_a_range_is_in_reach_though_float32_cannot_hold_it(top, dtype):
    x = pd.DataFrame({"rate": np.tile([0.1, top, 0.2, top], 10)}, dtype=dtype)
    model = make_pipeline(StandardScaler(), xgboost.XGBClassifier(n_estimators=5)).fit(x, x["rate"] > 0.25)
    result = _evaluated(model, x[:1], {"range": [0, top], "scale": 1})
    assert result.distances("l1") == pytest.approx([top - 0.1]) and result.verdict == "trusted"
    point = result.adversarial_rows("l1").astype(dtype)
    assert model.predict(point) == 1 and point["rate"].item() <= dtype(top)


def test_a_derived_ratio_on_a_threshold_goes_the_way_that_it_does_in_float64(tmp_path):
    def table(a, b):
        return pd.DataFrame({"a": a, "b": b, "r": a / b})

    grid = table(*np.indices((21, 20)).reshape(2, -1) + np.array([[0], [1]]))
    x = grid.sample(300, random_state=0)
    model = make_pipeline(StandardScaler(), xgboost.XGBClassifier(n_estimators=20))
    answers, x = model.fit(x, (x["r"] >= 0.7) ^ (x["r"] > 1.6)).predict(grid), x[:100]
    whole = {"integer": True, "scale": 1}
    columns = {"a": whole | {"range": [0, 20]}, "b": whole | {"range": [1, 20]}, "r": {"derived": "a / b"}}
    for _ in range(2):  # resuming checks the stored points again
        result = af.evaluate(model, (x, answers[x.index]), "l1", schema={"columns": columns}, out=tmp_path)
    steps = np.abs(x.to_numpy()[:, None, :2] - grid.to_numpy()[:, :2]).sum(2)
    least = np.where(answers[x.index, None] != answers, steps, np.inf).min(1)
    assert result.distances("l1").tolist() == least.tolist() and (result.certified("l1") < least).all()
    points = result.adversarial_rows("l1")
    assert (points["r"] == points["a"] / points["b"]).all()


def test_whole_numbers_that_float32_cannot_hold_count_against_the_proof():
    x = pd.DataFrame({"sent": [1000, 60_000_000], "received": [41, 0], "total": [1041, 60_000_000]})
    model = DecisionTreeClassifier().fit(x.assign(received=0, total=0), [0, 1])
    limits = {"columns": {"received": {"immutable": True}}, "constraints": ["total == sent + received"]}
    result = _evaluated(model, x[:1], {"integer": True, "range": [0, 1e8]}, **limits)
    assert result.certified("l1")[0] == pytest.approx(0.6, rel=1e-3) and result.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("rows", "rules", "relation"),
    [
        ([[351.0, 361.0], [380.0, 400.0]], {"range": [290, 410], "cost": {"down": 0.1}}, "a <= b"),
        ([[1.7e9 + 1, 1.7e9 + 31], [1.709e9, 1.709e9 + 30]], {"range": [1.7e9, 1.71e9]}, "a < b"),
        ([[2.0, 1.0], [0.0, 0.0]], {"range": [0, 3], "integer": True}, "not (a / b < 2)"),
    ],
)
def test_points_pass_a_strict_check_in_pandas(rows, rules, relation):
    x = pd.DataFrame(rows, columns=["a", "b"])
    result = _evaluated(DecisionTreeClassifier().fit(x.assign(b=0), [0, 1]), x, rules, constraints=[relation])
    points = result.adversarial_rows("l1")
    assert len(points) == 2 and points.eval(relation).all()
    assert result.verdict == "trusted" and not result.warnings


def test_certify_gives_the_bounds_of_the_exact_search(boosted, tmp_path):
    proved = af.certify(*boosted, "linf", out=tmp_path).radii["linf"]
    assert proved == pytest.approx(af.load(tmp_path).distances("linf"), rel=1e-5)
    assert np.array_equal(af.certify(*boosted, "linf", out=tmp_path).radii["linf"], proved)


def test_formulas_read_timestamps_in_float64_or_are_refused():
    x = pd.DataFrame({"size": [100, 900], "start": 1.7e9 + 1, "end": 1.7e9 + 11, "rate": [10.0, 90.0]})
    model = DecisionTreeClassifier().fit(x.assign(size=0), [0, 1])
    columns = {
        "size": {"range": [0, 1000], "integer": True, "scale": 1},
        "rate": {"derived": "size / (end - start)"},
    }
    columns |= {name: {"immutable": True} for name in ("start", "end")}
    result = _evaluated(model, x, columns=columns)
    assert result.distances("l1").tolist() == [401, 400] and not result.warnings
    with pytest.raises(af.InputError, match="rounds the columns of 'size / "):
        af.evaluate(model, (x, [0, 1]), schema={"columns": columns}, ensemble="gradient-free")


@pytest.mark.parametrize("ensemble", ["exact-trees", "gradient-free"])
def test_a_ratio_is_missing_just_where_it_has_no_value(ensemble):
    def table(failed, tries):
        share = pd.Series(failed) / pd.Series(tries)
        return pd.DataFrame({"failed": failed, "tries": tries, "share": share, "twice": 2 * share})

    grid = table(*np.indices((6, 6)).reshape(2, -1)).query("failed <= tries")
    model = DecisionTreeClassifier().fit(
        grid.assign(failed=0, tries=0, share=0), grid["twice"].isna() | (grid["twice"] > 1.7)
    )
    whole, answers = {"range": [0, 5], "integer": True, "scale": 1}, model.predict(grid)
    columns = {
        "failed": whole,
        "tries": whole,
        "share": {"derived": "failed / tries"},
        "twice": {"derived": "2 * share"},
    }
    schema = {"columns": columns, "constraints": ["failed <= tries"]}
    result = af.evaluate(
        model, (grid, answers), "l1", schema=schema, ensemble=ensemble, budget=300, remedies=False
    )
    steps = np.abs(grid.to_numpy()[:, None, :2] - grid.to_numpy()[:, :2]).sum(2)
    assert result.distances("l1").tolist() == np.where(answers[:, None] != answers, steps, 99).min(1).tolist()
    points = result.adversarial_rows("l1").reset_index(drop=True)
    pd.testing.assert_frame_equal(points, table(points["failed"], points["tries"]))


def test_a_focus_just_below_a_step_is_decided_under_relations():
    x = pd.DataFrame({"a": [0, 4], "b": [4, 4]})
    schema = {"default": {"integer": True, "range": [0, 10]}, "constraints": ["a <= b"]}
    model = DecisionTreeClassifier().fit(x, [0, 1])
    result = af.evaluate(model, (x, [0, 1]), "linf", schema=schema, focus=0.19995)
    assert result.verdict == "trusted" and result.robust_accuracy("linf", 0.19995) == 1


def test_points_hold_behind_a_mean_and_a_std_in_float64():
    x = np.random.default_rng(0).integers(0, 30, (300, 3)) / 10
    mean, std = x.mean(0), x.std(0)
    model = xgboost.XGBClassifier(n_estimators=10).fit((x - mean) / std, x.sum(1) > 4.4)
    labels = model.predict((x[:40] - mean) / std)
    result = af.evaluate(model, (x[:40], labels), "l1", bounds=(0, 3), mean=mean, std=std)
    assert (
        result.clean_accuracy == 1
        and (model.predict((result.adversarials("l1") - mean) / std) != labels).all()
    )


def test_a_derived_column_comes_back_in_its_own_type():
    x = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (300, 2)), columns=["a", "b"], dtype="float32")
    x["r"] = x["a"] / x["b"]
    model = _lightgbm(0).fit(x, x["r"] > 1.3)
    points = _evaluated(
        model, x[:40], {"range": [1, 9]}, columns={"r": {"derived": "a / b", "range": [0, 9]}}
    ).adversarial_rows("l1")
    assert (model.predict(points) != model.predict(x[:40])).all()


def test_a_bracket_of_one_step_of_float32_is_trusted():
    x = pd.DataFrame({"bytes": np.tile([5, 600_000_064], 20)})
    model = xgboost.XGBClassifier(n_estimators=3).fit(x, x["bytes"] > 5)
    result = _evaluated(model, x[1:2], {"integer": True, "range": [0, 1e9]})
    assert result.certified("l1")[0] < 0.9 * result.distances("l1")[0] and result.verdict == "trusted"


@pytest.mark.parametrize("narrow", [["a", "b"], ["b"]])
def test_rows_come_back_in_the_precision_that_a_scaler_was_given(narrow):
    x = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (300, 2)), columns=["a", "b"])
    x = x.astype(dict.fromkeys(narrow, "float32"))
    model = make_pipeline(StandardScaler(), xgboost.XGBClassifier(n_estimators=10)).fit(x, x.sum(axis=1) > 10)
    result = _evaluated(model, x[:40], {"range": [1, 9]})
    points = result.adversarial_rows("l1")
    assert points.dtypes.equals(x.dtypes) and (model.predict(points) != model.predict(x[:40])).all()
    saved = pd.read_csv(io.StringIO(as_csv(rows_table(result._run, True))), dtype=object)
    assert np.array_equal(saved[["a", "b"]].map(float), points)
