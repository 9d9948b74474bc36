"""scikit-learn's trees, forests and boosting. A value goes left if it is no greater than the threshold.

It is first cast to float32, except by histogram gradient boosting.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from advfrontier.models.loaders.sklearn_transformers import kind_of
from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.splits import (
    Floats,
    Indices,
    Nodes,
    Splits,
    UnreadableError,
    before_float32,
    by_class,
    check_size,
    numbers,
    starts_of,
    with_two_classes,
)

SINGLE_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")


def _nodes(
    members: Sequence[Any],
    classes: int,
    leaves: Callable[[int, Floats], Floats],
    features: Sequence[Indices] | None = None,
) -> Nodes:
    """`leaves` gives a member's scores from its number and its own values."""
    trees = [member.tree_ for member in members]
    sizes = np.array([tree.node_count for tree in trees])
    check_size(int(sizes.sum()), classes)

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate([getattr(tree, name) for tree in trees])

    roots, left, column = starts_of(sizes), joined("children_left"), joined("feature")
    if features is not None:
        column = np.concatenate(
            [own[tree.feature.clip(0)] for own, tree in zip(features, trees, strict=True)]
        )
    at = np.flatnonzero(left >= 0)
    return Nodes(
        roots,
        np.where(left < 0, LEAF, column),
        left + roots.repeat(sizes),
        joined("children_right") + roots.repeat(sizes),
        joined("missing_go_to_left") == 0,
        np.concatenate([leaves(k, tree.value[:, 0]) for k, tree in enumerate(trees)]),
        [(at, before_float32(joined("threshold")[at]))],
    )


def _members(ensemble: Any) -> list[Any]:
    if others := [member for member in ensemble.estimators_ if kind_of(member) not in SINGLE_TREES]:
        name, member = type(ensemble).__name__, type(others[0]).__name__
        raise UnreadableError(f"The members of this {name} are each a {member}, and not a single tree.")
    return list(ensemble.estimators_)


def _read_forest(forest: Any) -> Splits:
    """A single tree, or bagging. A member may have seen only some of the classes and the columns."""
    is_single, classes = kind_of(forest) in SINGLE_TREES, len(forest.classes_)
    members = [forest] if is_single else _members(forest)

    def shares(k: int, values: Floats) -> Floats:
        spread = np.zeros((len(values), classes))
        spread[:, slice(None) if is_single else members[k].classes_.astype(int)] = values
        return spread

    return Splits(
        _nodes(members, classes, shares, getattr(forest, "estimators_features_", None)),
        np.zeros(classes),
        np.float64,
        numbers,
        lambda table: len(members) * forest.predict_proba(table),
        lambda lead: (1 + lead / len(members)) / 2,
    )


def _read_adaboost(boosted: Any) -> Splits:
    if getattr(boosted, "algorithm", None) == "SAMME.R":
        raise UnreadableError("AdaBoost is read with the algorithm SAMME, and this one has SAMME.R.")
    members, classes = _members(boosted), boosted.classes_
    weights = boosted.estimator_weights_ / boosted.estimator_weights_.sum()

    def votes(k: int, values: Floats) -> Floats:
        is_chosen = members[k].classes_[values.argmax(1), None] == classes
        return np.asarray(weights[k] * np.where(is_chosen, 1, -1 / (len(classes) - 1)))

    nodes, base = _nodes(members, len(classes), votes), np.zeros(len(classes))
    return Splits(nodes, base, np.float64, numbers, boosted.decision_function, scipy.special.expit)


def _read_gradient_boosting(boosted: Any) -> Splits:
    first, outputs = boosted.init_, boosted.estimators_.shape[1]
    if not isinstance(first, str) and (kind_of(first) != "DummyClassifier" or first.strategy == "stratified"):
        raise UnreadableError(
            f"The init of this gradient boosting is a {type(first).__name__}, not a constant."
        )

    def steps(k: int, values: Floats) -> Floats:
        return by_class(boosted.learning_rate * values[:, 0], np.full(len(values), k % outputs), outputs)

    slope = 2 if boosted.loss == "exponential" else 1
    return Splits(
        _nodes(boosted.estimators_.ravel(), max(outputs, 2), steps),
        with_two_classes(boosted._raw_predict_init(np.zeros((1, boosted.n_features_in_), np.float32))[0]),
        np.float64,
        numbers,
        boosted.decision_function,
        lambda margins: scipy.special.expit(slope * margins),
    )


def _read_histogram_boosting(boosted: Any) -> Splits:
    """With categories, it has an encoder of its own, which moves their columns to the front."""
    trees, outputs = [tree for trees in boosted._predictors for tree in trees], len(boosted._predictors[0])
    sizes = np.array([len(tree.nodes) for tree in trees])
    check_size(int(sizes.sum()), max(outputs, 2))
    roots, tree_of = starts_of(sizes), np.arange(len(trees)).repeat(sizes)
    nodes = np.concatenate([tree.nodes for tree in trees])
    is_leaf, has_set = nodes["is_leaf"] > 0, nodes["is_categorical"] > 0
    at = np.flatnonzero(~is_leaf)
    flips: list[tuple[Indices, ArrayLike]] = [(at, np.where(has_set, -np.inf, nodes["num_threshold"])[at])]
    for node in np.flatnonzero(has_set & ~is_leaf):
        words = trees[tree_of[node]].raw_left_cat_bitsets[nodes["bitset_idx"][node]].astype("<u4")
        codes = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
        flips.append((np.full(2 * len(codes), node), np.concatenate([codes - 0.5, codes + 0.5])))

    reads, categories = None, {}
    if boosted.is_categorical_ is not None:
        reads = np.argsort(~boosted.is_categorical_, kind="stable").tolist()
        known = boosted._preprocessor.named_transformers_["encoder"].categories_
        categories = {k: list(values) for k, values in zip(reads, known, strict=False)}
    return Splits(
        Nodes(
            roots,
            np.where(is_leaf, LEAF, nodes["feature_idx"].astype(np.intp)),
            nodes["left"] + roots[tree_of],
            nodes["right"] + roots[tree_of],
            nodes["missing_go_to_left"] == 0,
            by_class(nodes["value"], tree_of % outputs, outputs),
            flips,
        ),
        with_two_classes(boosted._baseline_prediction.ravel()),
        np.float64,
        lambda table, wanted: numbers(boosted._preprocess_X(table, reset=False), wanted),
        boosted.decision_function,
        scipy.special.expit,
        reads=reads,
        categories=categories,
    )


READERS: dict[str, Callable[[Any], Splits]] = {
    **dict.fromkeys(SINGLE_TREES, _read_forest),
    **dict.fromkeys(("RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier"), _read_forest),
    "AdaBoostClassifier": _read_adaboost,
    "GradientBoostingClassifier": _read_gradient_boosting,
    "HistGradientBoostingClassifier": _read_histogram_boosting,
}
