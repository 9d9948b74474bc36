"""Rewriting oblivious trees whose splits combine several columns as trees whose splits read one each.

The model says which way a combination sends each choice of cells. That table becomes a reduced decision
diagram (Bryant, 1986), with one order of the variables for all. A tree is then the product of its splits'
diagrams, in which equal subtrees are one, and no leaf is out of reach. A set of cells is an integer's bits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from advfrontier.models.trees.ensemble import LEAF, Trees
from advfrontier.models.trees.splits import (
    MAX_TURNS,
    Combined,
    Floats,
    Indices,
    Nodes,
    UnreadableError,
    most_nodes,
    unfolded,
)

MAX_CHOICES = 2_000_000
"""The most choices of cells that the model is asked about, over all combinations."""
MAX_CATEGORIES = 10_000

Ask = Callable[[Sequence[int], Sequence[Indices], Indices], NDArray[np.bool_]]
"""From variables, the cells of each in every row, and columns of the nodes, to `[rows, columns]`."""
_Axes = list[tuple[int, list[int]]]
"""Variables, each with the sets of cells that a split cannot tell apart."""
_Branches = tuple[tuple[int, int], ...]
"""The children of a node, each with the cells that lead to it."""


def with_combined(trees: Trees, combined: Combined, ask: Ask) -> Trees:
    """With the combined trees in place of the stumps."""
    kept, name = min(combined.stumps.values()), combined.name
    products = _Products(_Diagrams(trees, combined, ask), most_nodes(len(trees.base)), kept, name)
    nodes = unfolded(_binary(products, [products.tree(*tree) for tree in combined.trees], name))
    ((owners, turns),), first = nodes.flips, trees.first_turn[kept]
    order, is_leaf = np.lexsort((np.asarray(turns), owners)), nodes.column == LEAF

    def joined(old: NDArray[np.int32], new: Indices) -> NDArray[np.int32]:
        return np.append(old, new).astype(np.int32)

    return Trees(
        trees.variables,
        trees.base,
        trees.precision,
        joined(trees.roots[trees.roots < kept], nodes.roots + kept),
        joined(trees.turns[:first], np.asarray(turns)[order]),
        joined(trees.first_turn[:kept], first + np.searchsorted(owners[order], np.arange(len(is_leaf) + 1))),
        joined(trees.variable[:kept], nodes.column),
        joined(trees.left[:kept], np.where(is_leaf, LEAF, nodes.left + kept)),
        joined(trees.right[:kept], np.where(is_leaf, LEAF, nodes.right + kept)),
        np.vstack([trees.values[:kept], nodes.values]),
    )


def _too_large(name: str, what: str) -> UnreadableError:
    return UnreadableError(f"To read {name} would take more than {what}.")


def _lowest(cells: int) -> int:
    return (cells & -cells).bit_length() - 1


class _Diagrams:
    """Of the splits. Node 0 is for left and node 1 for right, and any other tests one variable."""

    def __init__(self, trees: Trees, combined: Combined, ask: Ask) -> None:
        self._trees, self._combined, self._ask = trees, combined, ask
        looked_up = set(trees.variable[[combined.stumps[split] for split in combined.categories]])
        if (most := max(trees.variables[v].cells for v in looked_up)) > MAX_CATEGORIES:
            raise _too_large(combined.name, f"{MAX_CATEGORIES:,} values of one column")
        self._each = [1 << cell for cell in range(most)]
        # A combination's other parts are splits of the same tree, so to test them first adds no leaves.
        self.order = sorted(
            range(len(trees.variables)), key=lambda v: (v in looked_up, trees.variables[v].cells)
        )
        self.level = [len(self.order)] * 2
        """Of each node: its variable's place in the order."""
        self.branches: list[_Branches] = [(), ()]
        self._known: dict[tuple[int, _Branches], int] = {}
        self._roots = {split: self._of_stump(node) for split, node in combined.stumps.items()}
        self._axes = {parts: self._axes_of(parts) for parts in combined.combinations}
        self._parts = {split: parts for parts, splits in combined.combinations.items() for split in splits}
        if sum(math.prod(len(sets) for _, sets in axes) for axes in self._axes.values()) > MAX_CHOICES:
            raise _too_large(combined.name, f"{MAX_CHOICES:,} predictions")

    def root(self, split: int) -> int:
        if split not in self._roots:
            axes, splits = self._axes[parts := self._parts[split]], self._combined.combinations[parts]
            grid = np.meshgrid(*(list(map(_lowest, sets)) for _, sets in axes), indexing="ij")
            sides = self._ask(
                [v for v, _ in axes], [cells.ravel() for cells in grid], np.array(list(splits.values()))
            )
            for one, table in zip(splits, sides.T, strict=True):
                self._roots[one] = self._of_table(table.tobytes(), axes)
        return self._roots[split]

    def _sides(self, node: int) -> list[int]:
        """The cells that a stump sends left, and those that it sends right."""
        trees, right = self._trees, 0
        every = (1 << trees.variables[trees.variable[node]].cells) - 1
        for turn in trees.turns[trees.first_turn[node] : trees.first_turn[node + 1]].tolist():
            right ^= every >> turn << turn
        return [every ^ right, right]

    def _axes_of(self, parts: Iterable[int]) -> _Axes:
        sets: dict[int, list[int]] = {}
        for split in parts:
            variable = int(self._trees.variable[node := self._combined.stumps[split]])
            if split in self._combined.categories:
                sets[variable] = self._each[: self._trees.variables[variable].cells]
            else:
                old, sides = sets.get(variable, [-1]), self._sides(node)
                sets[variable] = [both for cells in old for side in sides if (both := cells & side)]
        return [(variable, sets[variable]) for variable in self.order if variable in sets]

    def _of_stump(self, node: int) -> int:
        branches = tuple((side, cells) for side, cells in enumerate(self._sides(node)) if cells)
        return self._node(int(self._trees.variable[node]), branches)

    def _of_table(self, table: bytes, axes: _Axes) -> int:
        if not axes:
            return table[0]
        (variable, sets), by_rest = axes[0], defaultdict[bytes, int](int)
        size = len(table) // len(sets)
        for k, cells in enumerate(sets):
            by_rest[table[k * size : (k + 1) * size]] |= cells
        return self._node(
            variable, tuple((self._of_table(rest, axes[1:]), cells) for rest, cells in by_rest.items())
        )

    def _node(self, variable: int, branches: _Branches) -> int:
        if len(branches) == 1:
            return branches[0][0]
        node = self._known.setdefault((variable, branches), len(self.level))
        if node == len(self.level):
            self.level.append(self.order.index(variable))
            self.branches.append(branches)
        return node


class _Products:
    """The trees, as diagrams. All are counted before any is made binary, which takes longer."""

    def __init__(self, diagrams: _Diagrams, most: int, taken: int, name: str) -> None:
        self._diagrams, self._most, self._taken, self._name = diagrams, most, taken, name
        self.leaves: dict[int, tuple[float, ...]] = {}
        self.choices: dict[int, tuple[int, _Branches]] = {}
        """The other nodes, each after its children, and with its variable."""
        self._sizes: list[int] = []
        """Of the binary tree below each node."""

    def tree(self, splits: Sequence[int], leaves: Floats) -> int:
        """Split k gives bit k of a leaf's number."""
        level, branches, order = self._diagrams.level, self._diagrams.branches, self._diagrams.order
        values, leaf, choice = list(map(tuple, leaves.tolist())), cache(self._leaf), cache(self._choice)

        @cache
        def below(state: tuple[int, ...]) -> int:
            """The state is the node that each split's diagram has reached."""
            if (first := min(map(level.__getitem__, state))) == len(order):
                return leaf(values[sum(side << k for k, side in enumerate(state))])
            parts = [(state, -1)]
            for k, node in enumerate(state):
                if level[node] == first:
                    parts = [
                        ((*part[:k], child, *part[k + 1 :]), both)
                        for part, cells in parts
                        for child, own in branches[node]
                        if (both := cells & own)
                    ]
            by_child = defaultdict[int, int](int)
            for part, cells in sorted(parts, key=lambda one: one[1] & -one[1]):
                by_child[below(part)] |= cells
            return choice(order[first], tuple(by_child.items()))

        root = below(tuple(map(self._diagrams.root, splits)))
        below.cache_clear()  # at once, since it refers to itself
        self._taken += self._sizes[root]
        return root

    def _new(self, size: int) -> int:
        if self._taken + size > self._most:
            raise _too_large(self._name, f"{self._most:,} nodes")
        self._sizes.append(size)
        return len(self._sizes) - 1

    def _leaf(self, values: tuple[float, ...]) -> int:
        self.leaves[node := self._new(1)] = values
        return node

    def _choice(self, variable: int, branches: _Branches) -> int:
        if len(branches) == 1:
            return branches[0][0]
        node = self._new(sum(self._sizes[child] + 1 for child, _ in branches) - 1)
        self.choices[node] = variable, branches
        return node


def _binary(products: _Products, roots: list[int], name: str) -> Nodes:
    """The columns are variables, and the flips are turns. Equal subtrees are still one."""
    turns_between, first = cache(_turns_between), len(products.leaves)
    splits, turns = [(LEAF, LEAF, LEAF)] * first, list[list[int]]()
    made = {leaf: (node, 0) for node, leaf in enumerate(products.leaves)}

    def halved(variable: int, branches: _Branches) -> tuple[int, int, int]:
        """The node, the number of turns in the tree below it, and the cells that lead to it."""
        if not (half := len(branches) // 2):
            return *made[branches[0][0]], branches[0][1]
        left, left_turns, left_cells = halved(variable, branches[:half])
        right, right_turns, right_cells = halved(variable, branches[half:])
        splits.append((variable, left, right))
        turns.append(own := turns_between(left_cells, right_cells))
        return len(splits) - 1, len(own) + left_turns + right_turns, left_cells | right_cells

    total, whole_trees = 0, set(roots)
    for node, choice in products.choices.items():
        made[node] = halved(*choice)[:2]
        if total + made[node][1] > MAX_TURNS:
            raise _too_large(name, f"{MAX_TURNS:,} runs of neighbouring values")
        total += made[node][1] if node in whole_trees else 0
    column, left, right = np.array(splits).T
    owners = np.arange(first, len(splits)).repeat(list(map(len, turns)))
    return Nodes(
        np.array([made[root][0] for root in roots]),
        column,
        left,
        right,
        np.zeros(len(splits), bool),
        np.pad(list(products.leaves.values()), ((0, len(turns)), (0, 0))),
        [(owners, np.fromiter(chain.from_iterable(turns), np.int32))],
    )


def _turns_between(left: int, right: int) -> list[int]:
    """The fewest that send these cells their ways, whatever becomes of the others.

    >>> _turns_between(0b100011, 0b001000)
    [3, 5]
    """
    turns = []
    while right:
        turns.append(turn := _lowest(right))
        left, right = right, left >> turn << turn
    return turns
