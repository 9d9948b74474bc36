"""CatBoost's statistics of several columns, against its own answers for every row of a small grid."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tree_reading_kit import opened, why_not

import advfrontier as af
from advfrontier.models.trees import combinations, splits
from advfrontier.models.trees.ensemble import LEAF
from advfrontier.solvers.trees.native import library

catboost = pytest.importorskip("catboost")

VALUES = {
    "a": [0.0, 1.0, 2.0, 3.0],
    "b": [0.0, 1.0, 2.0, 3.0, np.nan],
    "flag": ["no", "yes"],
    "kind": list("pqr"),
    "grade": list("abcde"),
    "code": list(range(10, 16)),
}
CATEGORIES = ["flag", "kind", "grade", "code"]
EVERY_ROW = pd.DataFrame(product(*VALUES.values()), columns=list(VALUES))
SCHEMA = {"columns": {"a": {"integer": True}, "b": {"integer": True, "missing": "any"}}}
SETTINGS = [{}, {"nan_mode": "Max", "one_hot_max_size": 3}, {"max_ctr_complexity": 2, "depth": 3}]


def training_set(seed, classes=2):
    """The label needs pairs of columns. Some pairs of categories, and one category, are never seen."""
    rng = np.random.default_rng(seed)
    is_seen = (EVERY_ROW.code != 13) & ~((EVERY_ROW.kind == "p") & (EVERY_ROW.grade == "a"))
    x = EVERY_ROW[is_seen].sample(500, random_state=seed)
    codes = {name: pd.factorize(x[name], use_na_sentinel=False)[0] for name in x}
    pairs = [("kind", "grade"), ("flag", "code"), ("b", "grade"), ("a", "code"), ("grade", "code")]
    signal = sum(rng.normal(size=(6, 6))[codes[one], codes[other]] for one, other in pairs)
    return x, pd.qcut(signal + rng.normal(0, 0.1, len(x)), classes, labels=False)


def booster(**settings):
    """With few iterations, CatBoost's default is to combine nothing."""
    usual = {"iterations": 25, "max_ctr_complexity": 4, "learning_rate": 0.3, "cat_features": CATEGORIES}
    return catboost.CatBoostClassifier(
        thread_count=1, verbose=0, allow_writing_files=False, **(usual | settings)
    )


def check_every_row(model, x, own, **options):
    """`own` are the model's scores."""
    classifier, domain, samples = opened(model, x, model.predict(x).ravel(), **options)
    trees = classifier.trees
    assert trees is not None, classifier.why_no_trees
    rows = samples.raw(range(len(samples)))
    for one in domain.missing:
        rows[rows[:, one.flag] == 1, one.feature] = np.nan
    assert trees.scores(rows) == pytest.approx(splits.with_two_classes(own.reshape(len(x), -1)), abs=1e-12)
    return trees, rows


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", range(12))
def test_every_row_has_the_models_own_scores(seed, tmp_path):
    model = booster(**SETTINGS[seed % 3]).fit(*training_set(seed, 2 + seed % 2))
    model.set_scale_and_bias(1.5, [0.2, -0.1, 0.3][: 1 + 2 * (seed % 2)])
    model.save_model(path := tmp_path / "model.json", "json")
    statistics = [one["elements"] for one in json.loads(path.read_text())["features_info"]["ctrs"]]
    assert max(map(len, statistics)) > 1

    trees, _ = check_every_row(model, EVERY_ROW, model.predict(EVERY_ROW, "RawFormulaVal"))

    assert len(trees.roots) == model.tree_count_


def test_a_rewritten_tree_has_no_leaf_out_of_reach_and_no_needless_split():
    model = booster().fit(*training_set(0))
    trees, rows = check_every_row(model, EVERY_ROW, model.predict(EVERY_ROW, "RawFormulaVal"))
    last = np.arange(trees.roots[-1], len(trees.left))
    leaves, above = last[trees.variable[last] == LEAF], last[trees.variable[last] != LEAF]
    assert set(trees.leaves(rows)[:, -1]) == set(leaves)
    above = above[np.isin(trees.left[above], leaves) & np.isin(trees.right[above], leaves)]
    assert (trees.values[trees.left[above]] != trees.values[trees.right[above]]).any(1).all()


@pytest.mark.parametrize("policy", ["Depthwise", "Lossguide"])
def test_trees_that_are_not_symmetric(policy):
    model = booster(grow_policy=policy).fit(*training_set(0))
    check_every_row(model, EVERY_ROW, model.predict(EVERY_ROW, "RawFormulaVal"))


def test_a_threshold_far_from_a_half():
    model = booster(iterations=3, learning_rate=1, l2_leaf_reg=0.1).fit(*training_set(0))
    model.shrink(3, 2)  # a tree with combinations, alone
    plain, high = (opened(model, *training_set(0), **one)[0].trees for one in ({}, {"threshold": 0.9}))
    assert plain.base[1] - high.base[1] == pytest.approx(np.log(9))


def test_behind_a_pipeline():
    steps = make_column_transformer(
        ("passthrough", CATEGORIES[::-1]), (StandardScaler(), ["b", "a"]), verbose_feature_names_out=False
    )
    model = make_pipeline(steps.set_output(transform="pandas"), booster()).fit(*training_set(1))
    check_every_row(model, EVERY_ROW, model.predict(EVERY_ROW, prediction_type="RawFormulaVal"))


def test_codes_in_an_array():
    x, y = training_set(2)
    every_row = EVERY_ROW.apply(lambda cells: pd.factorize(cells, use_na_sentinel=False)[0]).to_numpy()
    model = booster(cat_features=[2, 3, 4, 5]).fit(every_row[x.index], y)
    check_every_row(model, every_row, model.predict(every_row, "RawFormulaVal"), bounds=(0, 5))


@pytest.mark.skipif(library() is None, reason="the exact search needs a C compiler")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(6))
def test_the_least_distances_agree_with_enumeration(seed):
    model = booster(**SETTINGS[seed % 3]).fit(*training_set(seed, 2 + seed % 2))
    answers, numbers, texts = model.predict(EVERY_ROW).ravel(), ["a", "b", "code"], CATEGORIES[:-1]

    result = af.evaluate(model, (EVERY_ROW, answers), schema=SCHEMA, samples=12)

    for k, row in enumerate(result.rows):
        clean, others = EVERY_ROW.iloc[row], EVERY_ROW[answers != answers[row]]
        rises = (others[numbers] - clean[numbers].astype(float)).fillna(0).abs() / [3, 3, 5]
        flips, switches = others.b.isna() != pd.isna(clean.b), others[texts] != clean[texts]
        for norm, order in {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}.items():
            moves = np.column_stack([rises, flips, switches, switches * (order > 0)])
            least = np.linalg.norm(moves, order, axis=1).min()
            assert result.distances(norm)[k] == pytest.approx(least, rel=1e-5)
            assert least * (1 - 1e-5) <= result.certified(norm)[k] <= least


@pytest.mark.parametrize(
    ("limit", "most", "unit"),
    [
        ("most_nodes", lambda classes: 500, "500 nodes"),
        ("MAX_TURNS", 500, "500 runs"),
        ("MAX_CHOICES", 20, "20 predictions"),
        ("MAX_CATEGORIES", 5, "5 values"),
    ],
)
def test_past_a_limit_the_remedy_is_named(limit, most, unit, monkeypatch):
    x, y = training_set(0)
    monkeypatch.setattr(combinations, limit, most)
    reason = why_not(booster().fit(x, y), x, y)
    assert "max_ctr_complexity=1" in reason
    assert unit in reason
