"""A tree ensemble as a function of the data's own columns, whatever library and pipeline it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAF = -1


@dataclass(frozen=True)
class Variable:
    """A column of the data, cut into cells. The model gives one answer for all the values in a cell.

    A column of numbers has `len(edges) + 2` cells. Cell k holds the values above edge k - 1 and up to edge k,
    and the last holds the missing value. A one-hot group has a cell for each of its features.
    """

    features: tuple[int, ...]
    """Its places in a sample: one, or one for each category."""
    edges: NDArray[np.float64] | None
    """Finite and strictly rising. None for a one-hot group."""

    @property
    def cells(self) -> int:
        return len(self.features) if self.edges is None else len(self.edges) + 2

    def cell_of(self, x: NDArray[Any]) -> NDArray[np.intp]:
        if self.edges is None:
            return np.asarray(x[:, self.features].argmax(1))
        values = x[:, self.features[0]].astype(np.float64)
        return np.where(np.isnan(values), self.cells - 1, np.searchsorted(self.edges, values))


@dataclass(frozen=True)
class Trees:
    """The scores are `base` plus a leaf of each tree. The model predicts the class with the largest score.

    That is exact, but for scores that are equal or within rounding. Only the model itself can decide those.
    The arrays from `variable` on have an entry for each node of every tree.
    """

    variables: tuple[Variable, ...]
    """No two share a feature. A feature that is in none has no effect."""
    base: NDArray[np.float64]
    """For each class, in the order of the classifier's logits. It includes any threshold."""
    precision: type[np.floating[Any]]
    """In which the library adds up the leaves."""
    roots: NDArray[np.int32]
    turns: NDArray[np.int32]
    """For one node after another, the rising cells at which its side changes. Cells before the first go left.

    So `[3]` sends cells 0 to 2 left, `[3, 9]` also cell 9 and any after it, and `[0, 3]` all but 0 to 2.
    """
    first_turn: NDArray[np.int32]
    """Where each node's turns begin, and then their total number."""
    variable: NDArray[np.int32]
    """That which the node splits, or `LEAF`."""
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    values: NDArray[np.float64]
    """`[nodes, classes]`, with 0 at the splits. Votes are summed, and not divided by their number."""

    def leaves(self, x: NDArray[Any]) -> NDArray[np.int32]:
        """`[rows, trees]`, for rows in which NaN is a missing value."""
        nodes = np.tile(self.roots, len(x))
        if not self.variables:
            return nodes.reshape(len(x), len(self.roots))
        cells = np.stack([variable.cell_of(x) for variable in self.variables], 1).ravel()
        counts, turns = np.diff(self.first_turn), np.append(self.turns, 0)
        keys = np.arange(len(self.variable)).repeat(counts) << 32 | self.turns
        moving = np.flatnonzero(self.variable[nodes] != LEAF)
        while moving.size:
            at = nodes[moving].astype(np.int64)
            cell = cells[moving // len(self.roots) * len(self.variables) + self.variable[at]]
            passed = (cell >= turns[self.first_turn[at]]).astype(np.int64)
            if (rest := np.flatnonzero(counts[at] != 1)).size:
                ends = np.searchsorted(keys, at[rest] << 32 | cell[rest], "right")
                passed[rest] = ends - self.first_turn[at[rest]]
            nodes[moving] = at = np.where(passed & 1, self.right[at], self.left[at])
            moving = moving[self.variable[at] != LEAF]
        return nodes.reshape(len(x), len(self.roots))

    def scores(self, x: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(self.base + self.values[self.leaves(x)].sum(1))
