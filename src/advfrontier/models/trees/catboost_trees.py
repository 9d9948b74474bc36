"""CatBoost's trees, from its model in JSON. It casts a value to float32, and sends it right if it is greater.

A split on categories goes by their hashes and by statistics of the training set. Neither is imitated: a
model with that split alone is made, and CatBoost says which way each row goes.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy

from advfrontier.errors import needed
from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.splits import (
    Combined,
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

_COMBINATIONS = "CatBoost's statistics of several columns (max_ctr_complexity=1 allows none)"

_Tree = tuple[Indices, Indices, Indices, Floats]
"""For each node: the number of its split or `LEAF`, its two children, and its values."""


@dataclass(frozen=True)
class _Split:
    read: int = -1
    """The table's column, if it reads just one."""
    border: float | None = None
    """None if it is on categories."""
    missing_right: bool = False
    parts: tuple[int, ...] = ()
    """If it reads several columns, the splits on one column that decide it."""


def read_catboost(given: Any) -> Splits:
    if given.get_text_feature_indices() or given.get_embedding_feature_indices():
        raise UnreadableError("CatBoost's text_features and embedding_features cannot be read.")
    with TemporaryDirectory() as folder:
        given.save_model(str(path := Path(folder) / "model.json"), "json")
        model = json.loads(path.read_text("utf-8"))
    (scale, bias), (splits, of_categories) = model["scale_and_bias"], _splits(model["features_info"])
    outputs, width, categorical = len(bias), len(given.feature_names_), given.get_cat_feature_indices()
    trees, several = [_nested(tree, outputs) for tree in model.get("trees", ())], []
    oblivious = model.get("oblivious_trees", ())
    check_size(sum(2 << len(tree["splits"] or ()) for tree in oblivious), max(outputs, 2))
    for tree in oblivious:
        levels = [one["split_index"] for one in tree["splits"] or ()]
        leaves = np.reshape(tree["leaf_values"], (-1, outputs))
        if any(splits[k].parts for k in levels):
            several.append((levels, with_two_classes(scale * leaves)))
        else:
            trees.append(_oblivious(levels, leaves))
    combining = sorted({k for levels, _ in several for k in levels if splits[k].parts})
    singles = sorted({part for levels, _ in several for k in levels for part in splits[k].parts or [k]})
    trees += [_oblivious([k], np.zeros((2, outputs))) for k in singles]
    sizes = np.array([len(tree[0]) for tree in trees])
    check_size(int(sizes.sum()), max(outputs, 2))
    split, left, right, values = (np.concatenate(part) for part in zip(*trees, strict=True))
    used = np.unique(split[split != LEAF]).tolist()
    if any(splits[k].parts for k in used):
        raise UnreadableError(f"Only in symmetric trees can {_COMBINATIONS} be read.")

    # The nodes' columns are the table's, and then one of 0 and 1 for each split on categories.
    asked = [k for k in used if splits[k].border is None and k not in of_categories] + combining
    column = np.array([one.read for one in splits] + [LEAF])
    column[asked] = width + np.arange(len(asked))
    stumps = _stumps(model, asked, outputs) if asked else None

    def columns(table: Any, wanted: Indices) -> Floats:
        is_number, is_asked = (wanted < width) & ~np.isin(wanted, categorical), wanted >= width
        found = np.zeros((table.shape[0], len(wanted)))
        found[:, is_number] = numbers(table, wanted[is_number])
        if stumps is not None and (own := wanted[is_asked] - width).size:
            first, last = int(own.min()), int(own.max())
            found[:, is_asked] = stumps.calc_leaf_indexes(table, first, last + 1)[:, own - first]
        return found

    roots, at = starts_of(sizes), np.flatnonzero(split != LEAF)
    borders = before_float32([0.5 if one.border is None else one.border for one in splits])
    combinations = defaultdict[tuple[int, ...], dict[int, int]](dict)
    for k in combining:
        combinations[splits[k].parts][k] = int(column[k])
    combined = Combined(
        several,
        dict(zip(singles, roots[len(roots) - len(singles) :].tolist(), strict=True)),
        {k: splits[k].read for k in singles if k in of_categories},
        combinations,
        _COMBINATIONS,
    )
    threshold = float(dict(given.get_metadata()).get("binclass_probability_threshold", 0.5))
    return Splits(
        Nodes(
            roots,
            column[split],
            left + roots.repeat(sizes),
            right + roots.repeat(sizes),
            np.array([one.missing_right for one in splits] + [False])[split],
            with_two_classes(scale * values),
            [(at, borders[split[at]])],
        ),
        with_two_classes(bias),
        np.float64,
        columns,
        lambda table: given.predict(table, prediction_type="RawFormulaVal"),
        _link(given, outputs),
        cut=float(scipy.special.logit(np.clip(threshold, 1e-300, 1 - 1e-16))) if outputs == 1 else 0.0,
        reads=[*range(width), *(splits[k].read for k in asked)],
        categories=dict.fromkeys(categorical),
        lookup="CatBoost's hash of categories",
        combined=combined if several else None,
    )


def _link(given: Any, outputs: int) -> Link | None:
    loss = given.get_all_params().get("loss_function", "").partition(":")[0]
    if outputs > 1:
        return scipy.special.expit if loss == "MultiClass" else None
    if len(given.classes_) or loss == "CrossEntropy":
        return scipy.special.expit  # type: ignore[no-any-return]
    return np.exp if loss in ("Poisson", "Tweedie") and type(given).__name__ != "CatBoost" else identity


def _oblivious(splits: list[int], leaves: Floats) -> _Tree:
    """Split k gives bit k of a leaf's number, so the last is at the root."""
    split = np.repeat([*reversed(splits), LEAF], 1 << np.arange(len(splits) + 1))
    children = 2 * np.arange(len(split))
    return split, children + 1, children + 2, np.pad(leaves, ((len(leaves) - 1, 0), (0, 0)))


def _nested(tree: Any, outputs: int) -> _Tree:
    nodes, left = [tree], []
    for node in nodes:  # which grows meanwhile
        left.append(len(nodes))
        nodes += [node["left"], node["right"]] if "split" in node else []
    split = np.array([node["split"]["split_index"] if "split" in node else LEAF for node in nodes])
    values = np.zeros((len(nodes), outputs))
    values[split == LEAF] = np.reshape(
        [node["value"] for node in nodes if "split" not in node], (-1, outputs)
    )
    return split, np.array(left), np.array(left) + 1, values


def _splits(features: Any) -> tuple[list[_Split], range]:
    """CatBoost numbers them through the borders of numbers, the one-hot values, and the statistics' borders.

    The range is of further ones, each of which stands for all the categories of a column.
    """
    floats, categorical = features.get("float_features", ()), features.get("categorical_features", ())
    singles: dict[tuple[str, int, Any], _Split] = {}
    for k, one in enumerate(floats):
        for border in np.array(one.get("borders") or [], np.float32).tolist():
            is_right = one["nan_value_treatment"] == "AsTrue"
            singles["float_feature", k, border] = _Split(one["flat_feature_index"], border, is_right)
    for k, one in enumerate(categorical):
        for value in one.get("values", ()):
            singles["cat_feature_exact_value", k, value] = _Split(one["flat_feature_index"])
    splits, numbered = list(singles.values()), {key: k for k, key in enumerate(singles)}
    first = len(splits) + sum(len(one["borders"]) for one in features.get("ctrs", ()))
    numbered |= {("cat_feature_value", k, None): first + k for k in range(len(categorical))}
    whole = [_Split(one["flat_feature_index"]) for one in categorical]

    def number(part: Any) -> int:
        if (kind := part["combination_element"]) == "float_feature":
            return numbered[kind, part["float_feature_index"], float(np.float32(part["border"]))]
        return numbered[kind, part["cat_feature_index"], part.get("value")]

    for one in features.get("ctrs", ()):
        parts = tuple(sorted(map(number, one["elements"])))
        splits += [_Split(parts=parts) if len(parts) > 1 else whole[parts[0] - first]] * len(one["borders"])
    return splits + whole, range(first, first + len(whole))


def _stumps(model: Any, splits: list[int], outputs: int) -> Any:
    leaves = {"leaf_values": [0.0] * 2 * outputs, "leaf_weights": [1, 1]}
    trees = [{"splits": [{"split_index": k}], **leaves} for k in splits]
    rest = {key: value for key, value in model.items() if key != "trees"}
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "stumps.json").write_text(json.dumps(rest | {"oblivious_trees": trees}))
        return needed("catboost", "This model").CatBoost().load_model(str(path), "json")
