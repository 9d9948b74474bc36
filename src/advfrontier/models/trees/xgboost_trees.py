"""XGBoost's trees, from its model in JSON. It casts a value to float32, and sends it left if it is less."""

import json
from itertools import chain
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.splits import (
    Floats,
    Indices,
    Link,
    Nodes,
    Splits,
    UnreadableError,
    before_float32,
    below,
    by_class,
    check_size,
    identity,
    logistic32,
    numbers,
    starts_of,
    unfolded,
    with_codes,
    with_two_classes,
)

_LOGISTIC = ("binary:logistic", "reg:logistic")
_EXPONENTIAL = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")


def read_xgboost(given: Any) -> Splits:
    """From a Booster, or from an estimator, which stops at its best round."""
    is_estimator = hasattr(given, "get_booster")
    booster = given.get_booster() if is_estimator else given
    learner = json.loads(booster.save_raw("json"))["learner"]
    kind, objective = learner["gradient_booster"], learner["objective"]["name"]
    model, settings = kind.get("gbtree", kind)["model"], learner["learner_model_param"]
    if is_estimator and (best := booster.attr("best_iteration")) is not None:
        model["trees"] = model["trees"][: model["iteration_indptr"][int(best) + 1]]
    outputs = max(int(settings["num_class"]), int(settings.get("num_target", 1)), 1)
    missing = float(given.missing) if is_estimator and given.missing is not None else np.nan

    def columns(table: Any, wanted: Indices) -> Floats:
        values = numbers(with_codes(table), wanted, absent=np.nan)
        if not np.isnan(missing):
            values[values.astype(np.float32) == np.float32(missing)] = np.nan
        return values

    def own_scores(table: Any) -> Any:
        if is_estimator:
            return given.predict(table, output_margin=True)
        return booster.inplace_predict(table, predict_type="margin", validate_features=False)

    takes_margin_for_probability = objective == "binary:logitraw" and (
        hasattr(given, "predict_proba") or "classifier" in (booster.attr("scikit_learn") or "")
    )
    return Splits(
        _nodes(model, kind.get("weight_drop"), outputs),
        with_two_classes(np.broadcast_to(_base(settings["base_score"], objective), outputs)),
        np.float32,
        columns,
        own_scores,
        identity if takes_margin_for_probability else _link(objective, outputs, is_estimator),
        cut=0.5 * takes_margin_for_probability,
        gaps=(float(below(0)), 0.0, *([] if np.isnan(missing) else [float(np.float32(missing))])),
    )


def _base(text: str, objective: str) -> NDArray[np.float32]:
    """It is stored in the units of the output."""
    score = np.array(json.loads(text), np.float32)
    if objective in _LOGISTIC:
        return np.asarray(-np.log(1 / score - 1))
    return np.log(score) if objective in _EXPONENTIAL else score


def _link(objective: str, outputs: int, is_estimator: bool) -> Link | None:
    if outputs > 1:
        return logistic32 if objective.startswith("multi:") else None
    if objective in _LOGISTIC:
        return logistic32
    if objective == "binary:logitraw" and not is_estimator:
        return scipy.special.expit  # type: ignore[no-any-return]
    if objective == "binary:hinge" and is_estimator:
        return lambda margins: 1.0 * (margins > 0)
    return np.exp if objective in _EXPONENTIAL else identity


def _nodes(model: Any, weights: list[float] | None, outputs: int) -> Nodes:
    trees = model["trees"]

    def joined(key: str, dtype: Any = np.intp) -> NDArray[Any]:
        return np.fromiter(chain.from_iterable(tree.get(key, ()) for tree in trees), dtype)

    sizes = np.array([len(tree["left_children"]) for tree in trees], np.intp)
    check_size(int(sizes.sum()), max(outputs, 2))
    roots, left, right = starts_of(sizes), joined("left_children"), joined("right_children")
    offsets, is_leaf, conditions = roots.repeat(sizes), left < 0, joined("split_conditions", np.float32)

    widths = {int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees}
    if len(widths) > 1:
        raise UnreadableError("The XGBoost model has trees of two kinds of multi_strategy.")
    if True not in widths:
        values = by_class(conditions, np.repeat(model["tree_info"][: len(trees)], sizes).astype(int), outputs)
    elif "leaf_weights" in trees[0]:  # since 3.2, where a leaf's right child is its row among them
        rows = right + starts_of([len(tree["leaf_weights"]) // outputs for tree in trees]).repeat(sizes)
        values = joined("leaf_weights", np.float32).reshape(-1, outputs)[rows * is_leaf].astype(np.float64)
    else:
        values = joined("base_weights", np.float32).reshape(-1, outputs).astype(np.float64)
    if weights:
        values *= np.array(weights[: len(trees)], np.float32).repeat(sizes)[:, None]

    # A listed code goes right, and so does any number that is truncated to it.
    with_sets = joined("categories_nodes") + roots.repeat([len(tree["categories_nodes"]) for tree in trees])
    owners, codes = with_sets.repeat(joined("categories_sizes")), joined("categories")
    is_ordered = ~is_leaf
    is_ordered[with_sets] = False
    flips = [(np.flatnonzero(is_ordered), conditions[is_ordered]), (owners, codes), (owners, codes + 1)]
    nodes = Nodes(
        roots,
        np.where(is_leaf, LEAF, joined("split_indices")),
        left + offsets,
        right + offsets,
        ~joined("default_left", bool),
        values,
        [(at, before_float32(below(limits))) for at, limits in flips],
    )
    # Nodes that were pruned stay in the lists.
    return nodes if len(left) == 2 * np.count_nonzero(~is_leaf) + len(trees) else unfolded(nodes)
