"""CatBoost's trees, from its model in JSON. It casts a value to float32, and sends it right if it is greater.

A split on categories goes by their hashes and by statistics of the training set. Neither is imitated: a
model with that split alone is made, and CatBoost says which way each row goes.
"""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy

from advfrontier.errors import needed
from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.splits import (
    Floats,
    Indices,
    Link,
    Nodes,
    Splits,
    UnreadableError,
    before_float32,
    check_size,
    identity,
    numbers,
    starts_of,
    with_two_classes,
)

_Tree = tuple[Indices, Indices, Indices, Floats]
"""For each node: the number of its split or `LEAF`, its two children, and its values."""


def read_catboost(given: Any) -> Splits:
    if given.get_text_feature_indices() or given.get_embedding_feature_indices():
        raise UnreadableError("CatBoost's text_features and embedding_features cannot be read.")
    with TemporaryDirectory() as folder:
        given.save_model(str(path := Path(folder) / "model.json"), "json")
        model = json.loads(path.read_text("utf-8"))
    scale, bias = model["scale_and_bias"]
    outputs, splits = len(bias), dict[int, Any]()

    def number(split: Any) -> int:
        return int(splits.setdefault(split["split_index"], split)["split_index"])

    if "oblivious_trees" in model:
        check_size(sum(2 << len(tree["splits"] or ()) for tree in model["oblivious_trees"]), max(outputs, 2))
        trees = [_oblivious(tree, outputs, number) for tree in model["oblivious_trees"]]
    else:
        trees = [_nested(tree, outputs, number) for tree in model["trees"]]
    sizes = np.array([len(tree[0]) for tree in trees])
    check_size(int(sizes.sum()), max(outputs, 2))
    split, left, right, values = (np.concatenate(part) for part in zip(*trees, strict=True))

    # The nodes' columns are the table's, and then one of 0 and 1 for each split on categories.
    features, width = model["features_info"], len(given.feature_names_)
    floats, reads = features.get("float_features", ()), [[k] for k in range(width)]
    count, on_categories = max(splits, default=0) + 1, []
    column, borders, missing_right = np.zeros(count, np.intp), np.full(count, 0.5), np.zeros(count, bool)
    for k, one in splits.items():
        if one["split_type"] == "FloatFeature":
            feature = floats[one["float_feature_index"]]
            column[k], borders[k] = feature["flat_feature_index"], np.float32(one["border"])
            missing_right[k] = feature["nan_value_treatment"] == "AsTrue"
        else:
            column[k] = len(reads)
            reads.append(_columns_of(one, features))
            on_categories.append(one)
    stumps = _stumps(model, on_categories, outputs) if on_categories else None

    def columns(table: Any, wanted: Indices) -> Floats:
        is_number = wanted < width
        found = np.empty((table.shape[0], len(wanted)))
        found[:, is_number] = numbers(table, wanted[is_number])
        if stumps is not None and not is_number.all():
            found[:, ~is_number] = stumps.calc_leaf_indexes(table)[:, wanted[~is_number] - width]
        return found

    roots, at = starts_of(sizes), np.flatnonzero(split != LEAF)
    threshold = float(dict(given.get_metadata()).get("binclass_probability_threshold", 0.5))
    return Splits(
        Nodes(
            roots,
            np.where(split == LEAF, LEAF, column[split]),
            left + roots.repeat(sizes),
            right + roots.repeat(sizes),
            missing_right[split],
            with_two_classes(scale * values),
            [(at, before_float32(borders)[split[at]])],
        ),
        with_two_classes(bias),
        np.float64,
        columns,
        lambda table: given.predict(table, prediction_type="RawFormulaVal"),
        _link(given, outputs),
        cut=float(scipy.special.logit(np.clip(threshold, 1e-300, 1 - 1e-16))) if outputs == 1 else 0.0,
        reads=reads,
        categories=dict.fromkeys(given.get_cat_feature_indices()),
        lookup="CatBoost's hash of categories",
        combination="a combination of CatBoost's (max_ctr_complexity=1 allows none)",
    )


def _link(given: Any, outputs: int) -> Link | None:
    loss = given.get_all_params().get("loss_function", "").partition(":")[0]
    if outputs > 1:
        return scipy.special.expit if loss == "MultiClass" else None
    if len(given.classes_) or loss == "CrossEntropy":
        return scipy.special.expit  # type: ignore[no-any-return]
    return np.exp if loss in ("Poisson", "Tweedie") and type(given).__name__ != "CatBoost" else identity


def _oblivious(tree: Any, outputs: int, number: Callable[[Any], int]) -> _Tree:
    """Split k gives bit k of a leaf's number, so the last is at the root."""
    levels = [*map(number, reversed(tree["splits"] or ())), LEAF]
    split = np.repeat(levels, 1 << np.arange(len(levels)))
    values, children = np.zeros((len(split), outputs)), 2 * np.arange(len(split))
    values[len(split) // 2 :] = np.reshape(tree["leaf_values"], (-1, outputs))
    return split, children + 1, children + 2, values


def _nested(tree: Any, outputs: int, number: Callable[[Any], int]) -> _Tree:
    nodes, left = [tree], []
    for node in nodes:  # which grows meanwhile
        left.append(len(nodes))
        nodes += [node["left"], node["right"]] if "split" in node else []
    split = np.array([number(node["split"]) if "split" in node else LEAF for node in nodes])
    values = np.zeros((len(nodes), outputs))
    values[split == LEAF] = np.reshape(
        [node["value"] for node in nodes if "split" not in node], (-1, outputs)
    )
    return split, np.array(left), np.array(left) + 1, values


def _columns_of(split: Any, features: Any) -> list[int]:
    """Splits are numbered through the borders of numbers, the one-hot values, and the statistics' borders."""
    floats, categorical = features.get("float_features", ()), features["categorical_features"]
    parts = [split]
    if split["split_type"] != "OneHotFeature":
        before = sum(len(one.get("borders") or ()) for one in floats)
        before += sum(len(one.get("values", ())) for one in categorical)
        statistics = [one for one in features["ctrs"] for _ in one["borders"]]
        parts = statistics[split["split_index"] - before]["elements"]
    owners = (
        categorical[one["cat_feature_index"]]
        if "cat_feature_index" in one
        else floats[one["float_feature_index"]]
        for one in parts
    )
    return sorted({owner["flat_feature_index"] for owner in owners})


def _stumps(model: Any, splits: list[Any], outputs: int) -> Any:
    trees = [{"splits": [one], "leaf_values": [0.0] * 2 * outputs, "leaf_weights": [1, 1]} for one in splits]
    rest = {key: value for key, value in model.items() if key != "trees"}
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "stumps.json").write_text(json.dumps(rest | {"oblivious_trees": trees}))
        return needed("catboost", "This model").CatBoost().load_model(str(path), "json")
