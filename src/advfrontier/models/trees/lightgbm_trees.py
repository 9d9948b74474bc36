"""LightGBM's trees, from its model as text. It sends a value left if, in float64, it is no greater."""

import re
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from advfrontier.models.trees.ensemble import LEAF
from advfrontier.models.trees.splits import (
    Floats,
    Indices,
    Link,
    Nodes,
    Splits,
    UnreadableError,
    below,
    by_class,
    check_size,
    identity,
    numbers,
    starts_of,
    with_codes,
)

_ZERO = float(np.float32(1e-35))
"""In a dense table, a number of at most this size is 0. In any table, it is missing where 0 is."""
_IS_CATEGORICAL, _DEFAULT_LEFT = 1, 2
"""Bits of a node's decision type. The next two say what is missing."""
_NONE_MISSING, _ZERO_MISSING = 0, 1


def read_lightgbm(given: Any) -> Splits:
    booster = getattr(given, "booster_", given)
    if hasattr(given, "get_params") and given.get_params().get("pred_early_stop"):
        raise UnreadableError("With pred_early_stop, LightGBM leaves some trees out of a prediction.")
    # Like `predict`, this stops at the best round.
    head, *blocks = re.split(r"\nTree=\d+\n", booster.model_to_string().partition("\nend of trees")[0])
    settings, trees = _fields(head), [_fields(block) for block in blocks]
    if any(tree.get("is_linear") == "1" for tree in trees):
        raise UnreadableError("With linear_tree, LightGBM's leaves are linear models and not constants.")
    outputs = int(settings["num_tree_per_iteration"])
    rounds = len(trees) // outputs if "average_output" in settings else 1
    link = _link(settings.get("objective", ""), outputs)

    def columns(table: Any, wanted: Indices) -> Floats:
        if isinstance(table, np.ndarray) and table.dtype.kind in "iu":
            table = table.astype(np.float32)
        values = numbers(with_codes(table, booster.pandas_categorical or ()), wanted)
        return values if scipy.sparse.issparse(table) else np.where(np.abs(values) <= _ZERO, 0, values)

    return Splits(
        _nodes(trees, outputs),
        np.zeros(max(outputs, 2)),
        np.float64,
        columns,
        lambda table: given.predict(table, raw_score=True),
        None if link is None else lambda sums: link(sums / rounds),
        gaps=(float(below(-_ZERO)), _ZERO),
    )


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.splitlines())}


def _link(objective: str, outputs: int) -> Link | None:
    name, *options = objective.split(" ")
    if outputs > 1:
        return scipy.special.expit if name == "multiclass" else None
    if name in ("binary", "cross_entropy"):
        slope = next((float(one.partition(":")[2]) for one in options if one.startswith("sigmoid:")), 1.0)
        return lambda margins: scipy.special.expit(slope * margins)
    if name == "cross_entropy_lambda":
        return lambda margins: np.logaddexp(0, margins)
    if "sqrt" in options:
        return lambda margins: margins * np.abs(margins)
    return np.exp if name in ("poisson", "gamma", "tweedie") else identity


def _nodes(trees: list[dict[str, str]], outputs: int) -> Nodes:
    """Each tree's splits, and then its leaves. A negative child is the complement of a leaf's number."""

    def joined(key: str, dtype: Any = np.intp) -> NDArray[Any]:
        return np.array(" ".join(tree.get(key, "") for tree in trees).split(), dtype)

    splits = joined("num_leaves") - 1
    sizes = 2 * splits + 1
    check_size(count := int(sizes.sum()), max(outputs, 2))
    roots, tree_of = starts_of(sizes), np.arange(len(trees)).repeat(sizes)
    is_split = np.arange(count) - roots[tree_of] < splits[tree_of]
    at = np.flatnonzero(is_split)

    def for_all_nodes(of_splits: NDArray[Any], of_leaves: Any) -> NDArray[Any]:
        values = np.empty(count, of_splits.dtype)
        values[is_split], values[~is_split] = of_splits, of_leaves
        return values

    def children(key: str) -> Indices:
        child = joined(key)
        return for_all_nodes(roots[tree_of[at]] + np.where(child < 0, splits[tree_of[at]] + ~child, child), 0)

    kinds, limits = joined("decision_type"), joined("threshold", np.float64)
    has_set, default_right, missing = kinds & _IS_CATEGORICAL > 0, kinds & _DEFAULT_LEFT == 0, kinds >> 2 & 3
    zero_right = limits < 0
    zero_apart = at[~has_set & (missing == _ZERO_MISSING) & (default_right != zero_right)]
    flips: list[tuple[Indices, ArrayLike]] = [
        (at, np.where(has_set, -np.inf, limits)),
        (zero_apart, below(-_ZERO)),
        (zero_apart, _ZERO),
    ]
    for node, which in zip(at[has_set], limits[has_set].astype(int), strict=True):
        codes = _codes(trees[tree_of[node]], which)
        # A listed code goes left, and so does any number that is truncated to it.
        bounds = np.concatenate([np.where(codes == 0, -1, below(codes)), below(codes + 1)])
        flips.append((np.full(len(bounds), node), bounds))
    leaves = for_all_nodes(np.zeros(len(at)), joined("leaf_value", np.float64))
    return Nodes(
        roots,
        for_all_nodes(joined("split_feature"), LEAF),
        children("left_child"),
        children("right_child"),
        for_all_nodes(has_set | np.where(missing == _NONE_MISSING, zero_right, default_right), False),
        by_class(leaves, tree_of % outputs, outputs),
        flips,
    )


def _codes(tree: dict[str, str], which: int) -> Indices:
    first, end = map(int, tree["cat_boundaries"].split()[which : which + 2])
    words = np.array(tree["cat_threshold"].split()[first:end], "<u4")
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
