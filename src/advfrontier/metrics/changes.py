"""What the points of a run change in a table, in the user's own columns and units."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError, unknown_choice
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import features_in
from advfrontier.runs.doubles import in_precision_of
from advfrontier.runs.hardening import MOST_CHANGES, CellChange, ColumnUse, Value
from advfrontier.runs.manifest import Manifest, spread
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32

Places = NDArray[np.int64]

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class TableColumn:
    """A column as the user knows it. A group that was one-hot already counts as one."""

    name: str
    features: tuple[int, ...]
    categories: tuple[Value, ...] = ()
    """One for each feature, if it has any."""
    flag: int | None = None
    """The feature that says whether its value is missing."""
    follows: str | None = None
    is_boolean: bool = False
    members: tuple[str, ...] = ()
    """The columns of the data that it stands for, if it is such a group."""

    @property
    def all_features(self) -> list[int]:
        return [*self.features, *([] if self.flag is None else [self.flag])]

    def codes(self, rows: NDArray[Any]) -> Floats:
        """Each row's number, or the place of its category. NaN is a missing value."""
        values = rows[:, self.features].argmax(1) if self.categories else rows[:, self.features[0]]
        values = values.astype(float)
        return values if self.flag is None else np.where(rows[:, self.flag] > 0.5, np.nan, values)

    def is_kept(self, clean: NDArray[Any], points: NDArray[Any]) -> NDArray[np.bool_]:
        return _are_same(self.codes(clean), self.codes(points))

    def value_of(self, code: float) -> Value:
        if np.isnan(code):
            return None
        if self.categories:
            return self.categories[int(code)]
        return bool(code) if self.is_boolean and code in (0, 1) else code


def _are_same(before: Floats, after: Floats) -> NDArray[np.bool_]:
    return np.asarray((before == after) | (np.isnan(before) & np.isnan(after)))


def is_table(manifest: Manifest) -> bool:
    return len(manifest.data.shape) == 1 and not manifest.settings.threats


def columns_in(manifest: Manifest) -> list[TableColumn]:
    """An array's are named by its schema, or else by their positions."""
    if not is_table(manifest):
        raise InputError(
            f"This needs the columns of a table or a 2-d array, and a sample of this run has shape "
            f"{manifest.data.shape}. Look at its points with `report` or `adversarials`."
        )
    spec = manifest.data.domain
    width = manifest.data.shape[0] - len(spec.missing)
    names = manifest.names if len(manifest.names) == width else tuple(map(str, range(width)))
    named = manifest.columns or Columns(names=names)
    flags = {one.feature: one.flag for one in spec.missing}
    found = {}
    for name in named.names:
        places = tuple(named.positions(name))
        read = float if name in named.numbered else str
        categories = tuple(read(text) if text else None for text in named.categories.get(name, ()))
        flag, is_boolean = flags.get(places[0]), name in named.booleans
        found[places[0]] = TableColumn(name, places, categories, flag, is_boolean=is_boolean)
    for derived in spec.derived:
        follows = ", ".join(named.features[place] for place in features_in(derived.program))
        found[derived.feature] = replace(found[derived.feature], follows=follows)
    for group in spec.one_hot:
        if not found[group[0]].categories:
            members = tuple(found.pop(place).name for place in group)
            found[group[0]] = TableColumn("/".join(members), group, members, members=members)
    return [found[place] for place in sorted(found)]


def free_columns(manifest: Manifest) -> dict[str, TableColumn]:
    """Those that the attacker sets."""
    spec, shape = manifest.data.domain, manifest.data.shape
    is_free = spread(spec.high, shape, "bound") > spread(spec.low, shape, "bound")
    for one in spec.missing:
        is_free[one.flag] = one.may_fill or one.may_blank
    is_free[[*spec.immutable, *(one.feature for one in spec.derived)]] = False
    return {one.name: one for one in columns_in(manifest) if is_free[one.all_features].any()}


def column_named(manifest: Manifest, given: object) -> str:
    """A member of a one-hot group stands for its group."""
    columns, free = columns_in(manifest), free_columns(manifest)
    groups = {member: one for one in columns for member in one.members}
    if (column := (groups | {one.name: one for one in columns}).get(str(given))) is None:
        raise unknown_choice("column", str(given)[:100], list(free)[:60])
    if column.follows is not None:
        raise InputError(f"{column.name} is derived. Name the columns that it follows: {column.follows}.")
    if column.name not in free:
        raise InputError(f"{column.name} cannot change in this run as it is. Name another column.")
    return column.name


def has_point(run: Run, norm: str, eps: float | None = None) -> NDArray[np.bool_]:
    distances = run.column(norm, "distance")
    is_within = np.isfinite(distances) if eps is None else distances <= ON_THE_BALL * eps
    return np.asarray((distances > 0) & is_within)


def points_of(run: Run, norm: str, samples: Places) -> Iterator[tuple[Places, NDArray[Any], NDArray[Any]]]:
    """Some of the samples at a time, with their clean inputs as they were stored, and their points."""
    step = max(1, _VALUES_AT_ONCE // run.manifest.data.shape[0])
    for start in range(0, len(samples), step):
        part = samples[start : start + step]
        yield part, run.inputs(part.tolist()), run.points(norm, part.tolist())


@dataclass(frozen=True)
class Changes:
    """An entry for each value that a point changes, by sample and then by column."""

    columns: Sequence[TableColumn]
    sample: Places
    column: Places
    before: Floats
    after: Floats
    """As `TableColumn.codes` gives them."""
    share: Floats
    """Of its sample's distance."""

    @classmethod
    def of(cls, runs: Sequence[Run], norm: str, eps: float | None = None) -> Self:
        """Of each sample's nearest point among these runs on the same samples, if that is within `eps`."""
        columns = columns_in(runs[0].manifest)
        distances = [
            np.where(has_point(run, norm, eps), run.column(norm, "distance"), np.inf) for run in runs
        ]
        nearest = np.where(np.isfinite(distances).any(0), np.argmin(distances, 0), -1)
        parts: list[tuple[Any, ...]] = [(*np.empty((2, 0), np.int64), *np.empty((3, 0)))]
        for number, run in enumerate(runs):
            for samples, raw, points in points_of(run, norm, np.flatnonzero(nearest == number)):
                rows, *entries = _entries(run.manifest, columns, norm, raw, points)
                parts.append((samples[rows], *entries))
        arrays = [np.concatenate(part) for part in zip(*parts, strict=True)]
        order = np.argsort(arrays[0], kind="stable")
        return cls(columns, *(array[order] for array in arrays))

    def usage(self) -> list[ColumnUse]:
        """Of each column that some point changes, with the largest share of the distance first."""
        points, order = len(np.unique(self.sample)), np.argsort(self.column, kind="stable")
        used, starts = np.unique(self.column[order], return_index=True)
        groups = zip(used.tolist(), np.split(order, starts)[1:], strict=True)
        found = [self._use(self.columns[place], entries, points) for place, entries in groups]
        return sorted(found, key=lambda one: (-round(one.share, 9), -one.samples))

    def _use(self, column: TableColumn, entries: Places, points: int) -> ColumnUse:
        before, after, switch = self.before[entries], self.after[entries], None
        moves = np.empty(0) if column.categories or column.is_boolean else after - before
        missing = [place for place, name in enumerate(column.categories) if name is None]
        if column.categories or column.is_boolean:
            pairs = zip(map(column.value_of, before), map(column.value_of, after), strict=True)
            commonest = Counter(pairs).most_common(1)[0][0]
            switch = " to ".join(map(_in_words, commonest))
        figures: dict[str, Any] = {}
        for way, sizes in (("rise", moves[moves > 0]), ("fall", -moves[moves < 0])):
            figures[f"{way}s"] = len(sizes)
            figures[f"median_{way}"] = np.median(sizes) if len(sizes) else None
            figures[f"largest_{way}"] = sizes.max() if len(sizes) else None
        return ColumnUse(
            column=column.name,
            samples=len(entries),
            frequency=len(entries) / points,
            share=self.share[entries].sum() / points,
            filled=int(np.sum(np.isnan(before) | np.isin(before, missing))),
            blanked=int(np.sum(np.isnan(after) | np.isin(after, missing))),
            switch=switch,
            follows=column.follows,
            **figures,
        )

    def records(self, rows: Places, entries: Places | None = None) -> Iterator[dict[str, Any]]:
        """The fields of `CellChange` for these entries, or for all. `rows` are the samples' in the data."""
        arrays = self.sample, self.column, self.before, self.after, self.share
        chosen = (array.tolist() if entries is None else array[entries].tolist() for array in arrays)
        for sample, place, before, after, share in zip(*chosen, strict=True):
            column = self.columns[place]
            is_amount = not (column.categories or column.is_boolean or np.isnan(after - before))
            yield {
                "sample": sample,
                "row": int(rows[sample]),
                "column": column.name,
                "before": column.value_of(before),
                "after": column.value_of(after),
                "change": after - before if is_amount else None,
                "share": share,
                "follows": column.follows,
            }

    def nearest(self, rows: Places, distances: Floats, samples: int) -> list[CellChange]:
        """Of so many samples with the smallest distances, the few changes with the largest shares."""
        own = np.unique(self.sample)
        entries = [np.empty(0, np.int64)]
        for sample in own[np.argsort(distances[own], kind="stable")[:samples]]:
            span = np.flatnonzero(self.sample == sample)
            entries.append(span[np.argsort(-self.share[span].round(4), kind="stable")[:MOST_CHANGES]])
        return [CellChange(**record) for record in self.records(rows, np.concatenate(entries))]


def _in_words(value: Value) -> str:
    return "missing" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def _entries(
    manifest: Manifest, columns: Sequence[TableColumn], norm: str, raw: NDArray[Any], points: NDArray[Any]
) -> tuple[NDArray[Any], ...]:
    """The row, the column, the two codes and the share of each change."""
    clean = as_float32(raw)
    original = raw if raw.dtype == np.float64 else clean
    moved = in_precision_of(raw, points, manifest.data.domain)
    before, after = (np.stack([one.codes(rows) for one in columns], 1) for rows in (original, moved))
    is_changed = ~_are_same(before, after)
    if norm == "l0":
        weights = is_changed * np.array([one.follows is None for one in columns], float)
    else:
        costs = _costs(manifest, clean, points) ** (2 if norm == "l2" else 1)
        weights = np.stack([costs[:, one.all_features].sum(1) for one in columns], 1)
    shares = weights / np.maximum(weights.sum(1, keepdims=True), np.finfo(float).tiny)
    return *np.nonzero(is_changed), before[is_changed], after[is_changed], shares[is_changed]


def _costs(manifest: Manifest, clean: NDArray[np.float32], points: NDArray[np.float32]) -> Floats:
    """The size of each feature's change, as l1, l2 and linf count it."""
    spec, change = manifest.data.domain, points.astype(float) - clean
    costs = np.abs(change) / spread(spec.scale, manifest.data.shape, "scale")
    for feature, up, down in spec.costs:
        costs[:, feature] *= np.where(change[:, feature] > 0, up, down)
    costs[:, spec.computed] = 0
    for one in spec.missing:
        costs[:, one.feature] *= (clean[:, one.flag] == 0) & (points[:, one.flag] == 0)
    return np.asarray(costs)
