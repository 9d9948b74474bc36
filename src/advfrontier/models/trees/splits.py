"""A tree ensemble as its library sees it: in the columns that reach it, after any pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from advfrontier.models.trees.ensemble import LEAF

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Link = Callable[[Floats], NDArray[Any]]

MAX_NODES = 4_000_000
MAX_VALUES = 40_000_000
"""Nodes times classes."""
MAX_TURNS = 40_000_000
"""A split on many categories may have thousands."""


class UnreadableError(Exception):
    """Its message is one sentence, which names the step or the setting."""


@dataclass(frozen=True)
class Nodes:
    """Of one tree after another. A value goes right if it is above an odd number of its node's flips."""

    roots: Indices
    column: Indices
    """That which the node splits, or `LEAF`."""
    left: Indices
    right: Indices
    missing_right: NDArray[np.bool_]
    values: Floats
    """`[nodes, classes]`. Those of splits are not read."""
    flips: Sequence[tuple[Indices, ArrayLike]]
    """Nodes, and for each a number. They are compared in float64, so they include the library's rounding."""


@dataclass(frozen=True)
class Combined:
    """Oblivious trees in which some splits combine several columns. A split is known by a number."""

    trees: Sequence[tuple[Sequence[int], Floats]]
    """Its splits, and `[leaves, classes]`."""
    stumps: Mapping[int, int]
    """The node of each split on one column. They are the last trees of the nodes, and stand in for these."""
    categories: Mapping[int, int]
    """The stumps that stand for telling all the values of a column apart, each with that column."""
    combinations: Mapping[tuple[int, ...], Mapping[int, int]]
    """For some stumps, the splits that depend on them alone, each with its column of 0 and 1."""
    name: str
    """What a message calls them."""


@dataclass(frozen=True)
class Splits:
    """Each function of a table takes what the library's `predict` would be given."""

    nodes: Nodes
    base: Floats
    precision: type[np.floating[Any]]
    columns: Callable[[Any, Indices], Floats]
    """Some of the columns that the nodes split, with NaN for whatever the library takes for missing."""
    own_scores: Callable[[Any], NDArray[Any]]
    """The library's own sums. For two classes, it may give their difference alone."""
    link: Link | None
    """From that difference to the output with which a threshold is compared. It never falls."""
    cut: float = 0.0
    """The difference above which `predict` gives the second class."""
    reads: Sequence[int] | None = None
    """For each column of the nodes, the table's column that it comes from. None if they are the same."""
    gaps: tuple[float, ...] = ()
    """Bounds of the numbers that `columns` may turn into NaN or 0."""
    categories: Mapping[int, Sequence[Any] | None] = field(default_factory=dict)
    """The table's columns whose values `columns` looks up, with the known values if they are listed."""
    lookup: str = ""
    """What a message calls a function of categories that are not listed."""
    combined: Combined | None = None


def most_nodes(classes: int) -> int:
    return min(MAX_NODES, MAX_VALUES // classes)


def check_size(nodes: int, classes: int) -> None:
    if nodes > (most := most_nodes(classes)):
        raise UnreadableError(
            f"The trees have {nodes:,} nodes, and with {classes} classes at most {most:,} are read."
        )


def below(values: ArrayLike) -> Floats:
    return np.nextafter(np.asarray(values, np.float64), -np.inf)


def rounded_down(values: Floats, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
        return np.where(near > values, np.nextafter(near, dtype(-np.inf)), near)


def before_float32(limits: ArrayLike) -> Floats:
    """The largest numbers that are at most these limits once they have been cast to float32.

    >>> edge = before_float32([0.1])
    >>> [bool(np.float32(x[0]) < np.float32(0.1)) for x in (edge, np.nextafter(edge, 1))]
    [True, False]
    """
    last = rounded_down(np.asarray(limits, np.float64), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        middle = (last.astype(np.float64) + np.nextafter(last, np.float32(np.inf))) / 2
        return np.where(middle.astype(np.float32) > last, below(middle), middle)


def around(values: Sequence[Any]) -> Floats:
    """Cuts that give each number among these values a cell of its own, in either precision."""
    exact = np.array([v for v in values if isinstance(v, int | float | np.number | np.bool_)], np.float64)
    with np.errstate(over="ignore"):
        both = np.concatenate([exact, exact.astype(np.float32)])
    both = both[np.isfinite(both)]
    return np.unique(np.concatenate([below(both), both]))


def numbers(table: Any, columns: Indices, absent: float = 0.0) -> Floats:
    """Some columns of an array, a DataFrame, or a sparse matrix that leaves out the value `absent`."""
    if scipy.sparse.issparse(table):
        part = table.tocsr()[:, columns].tocoo()
        values = np.full(part.shape, absent)
        values[part.row, part.col] = part.data
        return values
    if hasattr(table, "iloc"):
        return np.array(table.iloc[:, columns].to_numpy(np.float64, na_value=np.nan))
    return np.asarray(table)[:, columns].astype(np.float64, copy=False)


def with_codes(table: Any, categories: Sequence[Sequence[Any]] = ()) -> Any:
    """With a code for each of pandas' categories: its place in `categories`, or else in its own type."""
    if not hasattr(table, "iloc"):
        return table
    places = [k for k, dtype in enumerate(table.dtypes) if dtype.name == "category"]
    coded = table.copy() if places else table
    for which, k in enumerate(places):
        cells = table.iloc[:, k]
        codes = (cells.cat.set_categories(categories[which]) if categories else cells).cat.codes.to_numpy()
        coded.isetitem(k, np.where(codes < 0, np.nan, codes))
    return coded


def starts_of(sizes: ArrayLike) -> Indices:
    """Where each of these runs begins, when they are laid end to end."""
    return np.asarray(np.cumsum(sizes) - sizes, np.intp)


def ranges(starts: Indices, sizes: Indices) -> Indices:
    """`arange(start, start + size)` for each, laid end to end."""
    return np.asarray(np.arange(sizes.sum()) + (starts - starts_of(sizes)).repeat(sizes))


def unfolded(nodes: Nodes) -> Nodes:
    """As trees that follow one another, with one copy of a node for each way from a root to it."""
    levels, trees, count = [nodes.roots], [np.arange(len(nodes.roots))], 0
    while (is_split := nodes.column[levels[-1]] != LEAF).any():
        check_size(count := count + 2 * int(is_split.sum()), nodes.values.shape[1])
        if len(levels) > len(nodes.left):
            raise UnreadableError("The nodes of a tree form a loop.")
        splits = levels[-1][is_split]
        levels.append(np.column_stack([nodes.left[splits], nodes.right[splits]]).ravel())
        trees.append(trees[-1][is_split].repeat(2))
    by_level, order = np.concatenate(levels), np.argsort(np.concatenate(trees), kind="stable")
    place, old, is_split = np.argsort(order), by_level[order], nodes.column[by_level] != LEAF
    first_child = np.where(is_split, len(nodes.roots) + 2 * (np.cumsum(is_split) - 1), 0)[order]
    copies, counts = np.argsort(old, kind="stable"), np.bincount(old, minlength=len(nodes.left))
    flips = [
        (
            copies[ranges(starts_of(counts)[at], counts[at])],
            np.broadcast_to(above, at.shape).repeat(counts[at]),
        )
        for at, above in nodes.flips
    ]
    roots, left = place[: len(nodes.roots)], place[first_child]
    return Nodes(roots, nodes.column[old], left, left + 1, nodes.missing_right[old], nodes.values[old], flips)


def by_class(leaves: Floats, classes: Indices, outputs: int) -> Floats:
    """From one value for each node, and the output that it adds to."""
    values = np.zeros((len(leaves), outputs))
    values[np.arange(len(leaves)), classes] = leaves
    return with_two_classes(values)


def with_two_classes(values: ArrayLike) -> Floats:
    """A single output is the second class's score, and the first class's is 0."""
    values = np.asarray(values, np.float64)
    return np.concatenate([np.zeros_like(values), values], -1) if values.shape[-1] == 1 else values


def identity(values: Floats) -> Floats:
    return values


def logistic32(margins: Floats) -> NDArray[np.float32]:
    """In float32, whose steps near a probability of 1 are far wider than the rounding of a margin."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-margins.astype(np.float32))))


def cut_where(holds: Link, splits: Splits) -> float:
    """The difference between two classes' scores above which a condition holds."""
    nodes, combined = splits.nodes, splits.combined.trees if splits.combined else ()
    most = len(nodes.roots) * np.abs(nodes.values).max(initial=0)
    high = float(
        2 * sum((np.abs(leaves).max() for _, leaves in combined), most) + np.abs(splits.base).sum() + 1
    )
    low = -high
    with np.errstate(over="ignore"):
        for _ in range(9):
            tried = np.linspace(low, high, 257)
            first = int(np.count_nonzero(~holds(tried)))
            low, high = tried[max(first - 1, 0)], tried[min(first, 256)]
    return float(low)
