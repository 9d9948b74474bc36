"""From splits in the library's columns to cells of the data's own.

A column that reaches the trees is a function of one column of the data. That function is evaluated, by the
model's own steps, at every value of a finite column. Otherwise it is monotone between known cuts, so two
values at which nothing has crossed a cut have none between them that has, and bisection finds every edge.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.categories import Categorical
from advfrontier.errors import first_few
from advfrontier.models.trees.combinations import with_combined
from advfrontier.models.trees.ensemble import LEAF, Trees, Variable
from advfrontier.models.trees.space import Space
from advfrontier.models.trees.splits import (
    MAX_TURNS,
    Floats,
    Indices,
    Nodes,
    Splits,
    UnreadableError,
    around,
    ranges,
    rounded_down,
    starts_of,
)
from advfrontier.models.trees.steps import Cuts, Source, Stage, merged

MAX_LISTED = 100_000
"""The most whole numbers in a column's range, if the model has to be asked about each."""
_LARGEST = float(np.finfo(np.float32).max)
_ROWS = 512
"""A pass through a pipeline costs about as much for this many rows as for one."""
_BATCH_VALUES = 1 << 22


@dataclass(frozen=True)
class TreeModel:
    splits: Splits
    stage: Stage
    """The table that the library is given."""
    coded: Mapping[int, Categorical] = field(default_factory=dict)
    """The features whose numbers the model takes for categories."""


@dataclass
class _Axis:
    """One column of the data, and the values of it that have been tried."""

    features: tuple[int, ...]
    columns: list[tuple[int, int]] = field(default_factory=list)
    """The `Cuts` and the place of each column that comes from it."""
    is_listed: bool = True
    """Whether the first values to be tried are all that it takes."""
    values: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    """Rising, with any NaN last. For a one-hot group, the number of the feature that is 1."""
    cells: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 0), np.int32))
    """`[values, columns]`: how many of its cuts a column is above, and one more than all if it is NaN."""


def in_cells(model: TreeModel, space: Space) -> tuple[Trees, list[NDArray[Any]]]:
    """The trees, and for each variable the values on both sides of its edges."""
    nodes, combined = model.splits.nodes, model.splits.combined
    flips = _flips_by_column(nodes)
    cuts = {k: _distinct(np.append(above, model.splits.gaps)) for k, (_, above) in flips.items()}
    last = Cuts(
        lambda batch, wanted: model.splits.columns(model.stage.of(batch), wanted),
        {k: (_source_of(k, model), own) for k, own in cuts.items()},
    )
    known = ((k, around(values)) for k, values in model.splits.categories.items() if values)
    stages = [last, *model.stage.cut_at(known).cuts]
    axes = _axes(stages, space)
    _search(axes, [_first_values(axis, stages, model.coded, space) for axis in axes], stages, space)

    variables, sides, turning, variable_of = [], [], [np.empty(0, np.int64)], np.full(len(nodes.left), LEAF)
    looked_up = {(0, k) for k in combined.categories.values()} if combined else set()
    for number, axis in enumerate(axes):
        variable, tried, keys = _variable(axis, flips, cuts, space, not looked_up.isdisjoint(axis.columns))
        variables.append(variable)
        sides.append(tried)
        turning.append(keys)
        for stage, k in axis.columns:
            if not stage:
                variable_of[flips[k][0]] = number
    turns = np.sort(np.concatenate(turning))
    is_leaf = nodes.column == LEAF
    trees = Trees(
        tuple(variables),
        model.splits.base,
        model.splits.precision,
        nodes.roots.astype(np.int32),
        (turns & 0xFFFFFFFF).astype(np.int32),
        np.searchsorted(turns >> 32, np.arange(len(is_leaf) + 1)).astype(np.int32),
        variable_of.astype(np.int32),
        np.where(is_leaf, LEAF, nodes.left).astype(np.int32),
        np.where(is_leaf, LEAF, nodes.right).astype(np.int32),
        np.where(is_leaf[:, None], nodes.values, 0),
    )

    def ask(chosen: Sequence[int], cells: Sequence[Indices], wanted: Indices) -> NDArray[np.bool_]:
        values = [
            _value_in_each_cell(axes[v], variables[v])[own] for v, own in zip(chosen, cells, strict=True)
        ]
        step, found = max(1, _BATCH_VALUES // max(space.width, len(wanted))), []
        for start in range(0, len(cells[0]), step):
            points = space.first_rows(min(step, len(cells[0]) - start))
            for v, own in zip(chosen, values, strict=True):
                space.put(points, axes[v].features, own[start : start + step])
            found.append(last.read(space.batch_of(points), wanted) > 0)
        return np.vstack(found)

    return with_combined(trees, combined, ask) if combined else trees, sides


def _value_in_each_cell(axis: _Axis, variable: Variable) -> NDArray[Any]:
    """If no value is ever missing, the last cell goes with the one before."""
    if variable.edges is None:
        return axis.values
    last = axis.values[-2:] if np.isnan(axis.values[-1]) else axis.values[-1:]
    return np.append(variable.edges.astype(last.dtype), np.resize(last, 2))


def _flips_by_column(nodes: Nodes) -> dict[int, tuple[Indices, Floats]]:
    """NaN, which comes after all numbers, is a flip too where a missing value goes the other way."""
    at = np.concatenate([own for own, _ in nodes.flips])
    above = np.concatenate([np.broadcast_to(values, own.shape) for own, values in nodes.flips], dtype=float)
    is_split, counts = nodes.column != LEAF, np.bincount(at, minlength=len(nodes.left))
    # Two flips cancel, and give a node that has none its place among the others.
    apart, idle = (np.flatnonzero(is_split & one) for one in (counts % 2 != nodes.missing_right, counts == 0))
    at = np.concatenate([at, apart, idle, idle])
    above = np.append(above, np.full(len(at) - len(above), np.nan))
    order = np.argsort(nodes.column[at], kind="stable")
    columns, starts = np.unique(nodes.column[at[order]], return_index=True)
    return {
        int(k): (at[own], above[own]) for k, own in zip(columns, np.split(order, starts[1:]), strict=False)
    }


def _distinct(values: Floats) -> Floats:
    return np.unique(values[~np.isnan(values)])


def _source_of(column: int, model: TreeModel) -> Source:
    splits = model.splits
    source = model.stage.sources[read := column if splits.reads is None else splits.reads[column]]
    if splits.categories.get(read, ()) is None:
        return merged([source], splits.lookup)
    return source.changed() if read in splits.categories else source


def _axes(stages: list[Cuts], space: Space) -> list[_Axis]:
    """The data's columns on which the trees depend."""
    axes: dict[tuple[int, ...], _Axis] = {}
    for k, (source, _) in stages[0].columns.items():
        groups = sorted({space.group_of(feature) for feature in source.features}) or [space.group_of(0)]
        if len(groups) > 1:
            names = first_few([space.name_of(group) for group in groups])
            raise UnreadableError(
                f"The trees split a value that {source.step} makes from the columns {names}."
            )
        axes.setdefault(groups[0], _Axis(groups[0])).columns.append((0, k))
    for number, stage in enumerate(stages[1:], 1):
        for k, (source, _) in stage.columns.items():
            if source.step is None and len(source.features) == 1:
                (feature,) = source.features
                if (feature,) in axes and not space.is_group((feature,)):
                    axes[feature,].columns.append((number, k))
    return [axes[group] for group in sorted(axes)]


def _first_values(
    axis: _Axis, stages: list[Cuts], coded: Mapping[int, Categorical], space: Space
) -> NDArray[Any]:
    if space.is_group(axis.features):
        return np.arange(len(axis.features))
    (feature,), columns = axis.features, [stages[stage].columns[k] for stage, k in axis.columns]
    low, high = space.range_of(feature)
    codes, step = coded.get(feature), next((source.step for source, _ in columns if source.step), None)
    is_whole = space.is_whole(feature) or bool(codes and codes.as_text)
    if codes and codes.is_strict and codes.values and space.keeps_values:  # it raises on any other
        values = np.array([number for number in codes.numbers if low <= number <= high])
    elif (step or codes) and is_whole and high - low <= MAX_LISTED:
        values = np.arange(np.ceil(low), np.floor(high) + 1)
    elif (step or codes) and low == high:
        values = np.array([low])
    elif step or (codes and codes.values and not space.keeps_values):
        raise UnreadableError(
            f"The column {space.name_of(axis.features)} goes through {step or 'an encoder'}, "
            f"which can be read only for categories, or for a range of at most {MAX_LISTED:,} whole numbers."
        )
    else:
        axis.is_listed = False
        is_plain = space.keeps_values and all(source.is_plain for source, _ in columns)
        low, high = (-_LARGEST, _LARGEST) if is_plain else (low, high)
        known = [cuts for source, cuts in columns if source.is_plain and space.keeps_values]
        edges = rounded_down(np.concatenate([around(codes.numbers if codes else ()), *known]), space.dtype)
        edges = edges[(low <= edges) & (edges < high)]
        values = np.concatenate([edges, np.nextafter(edges, np.inf), [low, np.clip(0, low, high), high]])
    missing = [np.nan] if feature in space.flags else []
    return np.unique(np.append(values, missing).astype(space.dtype) + 0)  # which makes -0 into 0


def _search(axes: list[_Axis], first: list[NDArray[Any]], stages: list[Cuts], space: Space) -> None:
    """No two axes share a column, so one batch tries values of them all."""
    for axis, values in zip(axes, first, strict=True):
        axis.values, axis.cells = values[:0], np.empty((0, len(axis.columns)), np.int32)
    pending = list(zip(axes, first, strict=True))
    while pending:
        for (axis, values), cells in zip(pending, _cells_at(pending, stages, space), strict=True):
            places = np.searchsorted(axis.values, values)
            axis.values = np.insert(axis.values, places, values)
            axis.cells = np.insert(axis.cells, places, cells, 0)
        pending = [
            (axis, more) for axis, _ in pending if not axis.is_listed and (more := _between(axis)).size
        ]


def _cells_at(
    pending: list[tuple[_Axis, NDArray[Any]]], stages: list[Cuts], space: Space
) -> list[NDArray[np.int32]]:
    found = [np.empty((len(values), len(axis.columns)), np.int32) for axis, values in pending]
    rows = max(map(len, found))
    step = max(1, _BATCH_VALUES // max(space.width, len(stages[0].columns)))
    for start in range(0, rows, step):
        points = space.first_rows(min(step, rows - start))
        wanted: dict[int, list[tuple[int, NDArray[np.int32]]]] = defaultdict(list)
        for (axis, values), cells in zip(pending, found, strict=True):
            if len(part := values[start : start + step]):
                space.put(points[: len(part)], axis.features, part)
                for place, (stage, k) in enumerate(axis.columns):
                    wanted[stage].append((k, cells[start : start + step, place]))
        batch = space.batch_of(points)
        for stage, columns in wanted.items():
            table = stages[stage].read(batch, np.array([k for k, _ in columns]))
            for (k, out), seen in zip(columns, table.T, strict=True):
                cuts, own = stages[stage].columns[k][1], seen[: len(out)].clip(np.finfo(float).min)
                out[:] = np.searchsorted(cuts, own) + np.isnan(own)
    return found


def _between(axis: _Axis) -> NDArray[Any]:
    """Values between those neighbours that differ in a cell. It drops the values that bound nothing."""
    differs = (axis.cells[1:] != axis.cells[:-1]).any(1) | np.isnan(axis.values[1:])
    # Zero stays, so that the distance between two neighbours' bits fits in an integer.
    is_kept = np.append(True, differs) | np.append(differs, True) | (axis.values == 0)
    axis.values, axis.cells = axis.values[is_kept], axis.cells[is_kept]
    is_number = ~np.isnan(axis.values)
    values, cells = axis.values[is_number], axis.cells[is_number]
    whole = np.dtype(f"i{values.itemsize}")
    keys = np.abs(values).view(whole).astype(np.int64) * np.where(values < 0, -1, 1)
    gaps = np.diff(keys)
    if not (open_ := np.flatnonzero((gaps > 1) & (cells[1:] != cells[:-1]).any(1))).size:
        return np.empty(0)
    parts = np.minimum(gaps[open_], max(2, _ROWS // len(open_)))
    counts = ranges(np.ones_like(parts), parts - 1)
    tried = keys[open_].repeat(parts - 1) + counts * (gaps[open_] // parts).repeat(parts - 1)
    return np.asarray(np.copysign(np.abs(tried).astype(whole).view(values.dtype), tried), values.dtype)


def _variable(
    axis: _Axis,
    flips: Mapping[int, tuple[Indices, Floats]],
    cuts: Mapping[int, Floats],
    space: Space,
    is_looked_up: bool,
) -> tuple[Variable, NDArray[Any], NDArray[np.int64]]:
    """Also the values beside its edges, and each turn as its node above its cell in one integer."""
    crossings, room = [], MAX_TURNS
    for place, (stage, k) in enumerate(axis.columns):
        if not stage:
            crossings.append(_crossings(*flips[k], cuts[k], axis.cells[:, place], room))
            room -= len(crossings[-1])
    keys, counts = np.unique(np.concatenate(crossings), return_counts=True)
    keys = keys[counts % 2 == 1]
    if space.is_group(axis.features):
        return Variable(axis.features, None), axis.values, keys
    # Neighbours between which no node turns are one cell, unless a combination may tell them apart.
    starts_cell = np.full(len(axis.values), is_looked_up)
    starts_cell[keys & 0xFFFFFFFF] = True
    is_missing, starts_cell[0] = np.isnan(axis.values), False
    after = np.flatnonzero(starts_cell & ~is_missing)
    cell = np.cumsum(starts_cell | is_missing)
    sides = np.concatenate([axis.values[after - 1], axis.values[after], axis.values[is_missing]])
    variable = Variable(axis.features, axis.values[after - 1].astype(np.float64))
    return variable, sides, keys >> 32 << 32 | cell[keys & 0xFFFFFFFF]


def _crossings(
    nodes: Indices, above: Floats, cuts: Floats, cells: NDArray[np.int32], room: int
) -> NDArray[np.int64]:
    """Each flip's node, with each value of the axis at which its column has just crossed it."""
    before = np.append(0, cells[:-1])
    sizes = np.abs(cells - before)
    crossed, at = ranges(np.minimum(cells, before), sizes), np.arange(len(cells)).repeat(sizes)
    at, counts = at[np.argsort(crossed, kind="stable")], np.bincount(crossed, minlength=len(cuts) + 1)
    if counts[own := np.searchsorted(cuts, above)].sum() > room:
        raise UnreadableError(
            f"The splits on one column have over {MAX_TURNS:,} runs of neighbouring values."
        )
    return np.asarray(
        nodes.repeat(counts[own]).astype(np.int64) << 32 | at[ranges(starts_of(counts)[own], counts[own])]
    )
