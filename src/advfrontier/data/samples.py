"""Labelled samples, checked once against their domain and then read a shard at a time."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from advfrontier.data.arrays import StoredArray
from advfrontier.data.drawing import DRAWN, Rows, are_first, drawing_fact, fair_rows, probed_rows
from advfrontier.data.labels import Classes
from advfrontier.data.missing import Flags, first_gaps, medians, within
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.data.streams import (
    MAX_SAMPLES,
    FileRows,
    affordable,
    as_array,
    batches_at,
    check_sample_shape,
    spooled,
)
from advfrontier.data.value_check import ValueCheck
from advfrontier.errors import InputError, first_few
from advfrontier.runs.columns import Columns, Verbatim
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32

MAX_VERBATIM_BYTES = 32 << 20

_SPARSE = "sparse inputs, whose zeros are left out"
_SCAN_VALUES = 1 << 19
_MOST_PREDICTIONS = 1000


@dataclass(frozen=True)
class InputsOfRun:
    """The clean inputs that a run has stored, read like an array."""

    run: Run
    places: Rows | range
    """Among the run's samples."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.places), *self.run.manifest.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self[:1].dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.run.inputs(list(self.places[rows]))


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix, read like an array."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    def __getitem__(self, rows: slice) -> Any:
        return self.matrix[rows].toarray()

    def with_stored_zeros(self) -> Any:
        """The first such rows."""
        rows = np.searchsorted(self.matrix.indptr, np.flatnonzero(self.matrix.data == 0), "right") - 1
        return self.matrix[np.unique(rows)[:256]]


@dataclass(frozen=True)
class WithoutFlags:
    """Rows that hold their flags, read like an array with NaN."""

    flagged: "Source"
    flags: Flags

    @property
    def shape(self) -> tuple[int, ...]:
        return self.flagged.shape[0], self.flags.width

    @property
    def dtype(self) -> Any:
        return self.flagged.dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.flags.taken_from(np.asarray(self.flagged[rows]))


@dataclass(frozen=True)
class Drawn:
    """Some rows of an array, copied out of it and read like one."""

    part: FileRows | NDArray[Any]
    whole: "Source"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.part.dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.part[rows]


Source = (
    StoredArray | FileRows | InputsOfRun | Drawn | SparseRows | WithoutFlags | NDArray[Any] | torch.Tensor
)
Reader = Callable[[Rows | range], tuple[Source, NDArray[Any] | None]]
"""From rows of the data to a source that begins with their inputs, and their labels if they have any."""


@dataclass(frozen=True)
class OwnRows:
    """Some rows of a table as a DataFrame of the user's, and as our features."""

    frame: Any
    x: NDArray[Any]


@dataclass(frozen=True)
class Samples:
    source: Source
    count: int
    labels: NDArray[Any] | None
    """As given: the samples', and then those of any other rows. None if the model's are to serve."""
    bounds: tuple[float, float] = (0.0, 1.0)
    """The bounds that hold unless others are declared."""
    bytes_are_shares: bool = True
    """Whether uint8's 0..255 stands for 0..1, and not for itself."""
    are_pictures: bool = False
    """Whether they were decoded from images, to 1 or 3 channels."""
    columns: Columns | None = None
    schema: Schema | None = None
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """Of the columns, if they were a DataFrame's."""
    own: OwnRows | None = None
    sparse: Any = None
    """If the inputs were a sparse matrix, as a model then gets them: some rows of it that store a zero."""
    steps: tuple[str, ...] = ()
    """What was done to the inputs as they were read, in words."""
    facts: tuple[str, ...] = ()
    """What a reader should know of how they were chosen and understood."""
    own_ranges: bool = False
    """Whether ranges are taken from these samples alone, and not from all the data."""
    rows: Rows | None = None
    """Each sample's row in the data, from 0. None if they are its first."""
    total: int | None = None
    """The number of rows in the data, if that is known."""
    unlabelled: tuple[Reader, int] | None = None
    """How to read the data, and how many rows, if it had no labels by which to choose the samples."""
    flags: Flags | None = None
    """Of the missing values. They are added as the source is read."""
    verbatim: Mapping[str, Any] = field(default_factory=dict)
    """The columns whose feature is the number of a row, each as a pandas Series by that number."""
    frozen: tuple[str, ...] = ()
    """The ids, dates and texts that are immutable, though the schema does not say so."""
    heeded: tuple[str, ...] = ()
    """Those of them on which the model's answers depend, or may."""

    def __len__(self) -> int:
        return self.count

    @property
    def shape(self) -> tuple[int, ...]:
        flags = self.flags
        return tuple(self.source.shape[1:]) if flags is None else (flags.width + len(flags.places),)

    def named_columns(self) -> Columns:
        """An array's are named by its schema, or else by their positions."""
        if self.columns is not None:
            return self.columns
        width = self.flags.width if self.flags else math.prod(self.shape)
        names = (self.schema.names if self.schema else ()) or tuple(map(str, range(width)))
        return Columns(names=names, missing=tuple(names[k] for k in self.flags.places) if self.flags else ())

    def implied_schema(self) -> Schema:
        """The user's, with the rules that follow from the kinds of the columns."""
        schema, columns = self.schema or Schema(), self.columns or Columns(names=())
        rules: dict[str, dict[str, Any]] = {
            name: {"immutable": True, "range": None, "integer": False} for name in self.frozen
        }
        for name, stored in columns.verbatim.items():
            rules[name] = {"immutable": True, "range": (0, max(stored.values, default=0)), "scale": 1}
        for name in columns.booleans:
            stated = schema.columns.get(name, ColumnRule()).model_fields_set
            implied = {"range": (0, 1), "integer": True, "scale": None}
            rules[name] = {key: value for key, value in implied.items() if key not in stated}
        return schema.with_rules(rules)

    def with_own_verbatim(self) -> "Samples":
        """Its columns, which a run stores, get the verbatim values of these samples and of no other row."""
        if self.columns is None or not self.verbatim:
            return self
        rows = np.unique(self._row_numbers())
        stored = {
            name: Verbatim.of(column[column.index.isin(rows)]) for name, column in self.verbatim.items()
        }
        size = sum(len(json.dumps(one.values, indent=8)) for one in stored.values())
        if size > MAX_VERBATIM_BYTES:
            raise InputError(
                f"The samples' ids, dates and texts take {size >> 20} MB, over the limit of "
                f"{MAX_VERBATIM_BYTES >> 20} MB that a run stores. Give fewer --samples."
            )
        return replace(self, columns=self.columns.replaced(verbatim=stored))

    def _row_numbers(self) -> list[int]:
        assert self.columns is not None
        place = self.columns.positions(next(iter(self.verbatim)))[0]
        return [int(row) for rows in self.parts() for row in self.raw(rows)[:, place]]

    def check_are_plain(self, task: str) -> None:
        """For a task that takes each feature for a value of the user's."""
        if missing := self.flags and self.named_columns().missing:
            raise InputError(
                f"{task} cannot take missing values (NaN), as in the column {missing[0]}. Fill them in, or "
                "remove those rows, and let no rule of a schema blank them."
            )
        if self.verbatim:
            raise InputError(
                f"{task} cannot take ids, dates or free text, as in {first_few(list(self.verbatim))}. Give "
                "the model and the data from after the step that turns them into numbers."
            )

    def as_given(self) -> "Samples":
        """As the model gets them: with NaN for a missing value, and no flags."""
        if (flags := self.flags) is None:
            return self
        source = WithoutFlags(self.source, flags) if self.source.shape[1] > flags.width else self.source
        return replace(
            self, source=source, flags=None, columns=self.columns and self.columns.replaced(missing=())
        )

    def with_flags(self) -> "Samples":
        """One for each column of numbers that is missing in a sample, or that may be blanked."""
        given, schema = self.as_given(), self.implied_schema()
        if len(given.shape) > 1 or given.raw(range(1)).dtype == np.uint8:
            return given
        gaps = first_gaps(map(given.raw, given.parts()))
        if not gaps and not any(rule.may_blank for rule in (schema.default, *schema.columns.values())):
            return given
        if len((columns := given.named_columns()).features) != given.shape[0]:
            return given  # the domain refuses its schema
        others = {*columns.categories, *columns.verbatim, *(name for one in schema.one_hot for name in one)}
        names = {columns.positions(name)[0]: name for name in columns.names if name not in others}
        rules = {k: schema.rule_for(name) for k, name in names.items()}
        if not (flagged := tuple(k for k, rule in rules.items() if k in gaps or rule.may_blank)):
            return given
        values, whole = medians(map(given.raw, given.parts()), flagged), given.whole()
        values |= {k: low for k in flagged if k not in values and (low := within(rules[k])) is not None}
        values |= medians(map(whole.raw, whole.parts()), set(flagged) - values.keys())
        flags = Flags(given.shape[0], flagged, tuple(values.get(k, 0) for k in flagged), gaps)
        missing = tuple(names[k] for k in flagged)
        return replace(given, flags=flags, columns=given.columns and columns.replaced(missing=missing))

    def class_counts(self, names: Classes) -> dict[int, int] | None:
        """By class index, in all the data. None if not all its labels were read."""
        if self.labels is None or len(self.labels) != self.total:
            return None
        labels, counts = (
            self.labels.astype(str) if self.labels.dtype == object else self.labels,
            Counter[int](),
        )
        distinct, sizes = np.unique(labels, return_counts=True, axis=0 if labels.ndim > 1 else None)
        for label, size in zip(distinct[:, None], sizes.tolist(), strict=True):
            with suppress(InputError):  # a row that is not used may have no class
                counts[int(names.indices(label)[0])] += size
        return dict(sorted(counts.items()))

    def as_sparse(self, with_zeros: Any) -> "Samples":
        return replace(self, sparse=with_zeros, steps=(*self.steps, _SPARSE))

    def taking(self, places: Rows) -> "Samples":
        """These of the samples, in this order."""
        if are_first(places):
            return replace(self, count=len(places)).with_own_verbatim()
        labels = None if self.labels is None else _with_first(self.labels, places)
        rows = places if self.rows is None else self.rows[places]
        part = replace(self, source=_part(self.source, places), count=len(places), labels=labels, rows=rows)
        return part.with_own_verbatim()

    def chosen_by(self, predict: Callable[["Samples"], NDArray[Any]]) -> "Samples":
        """Where the data has no labels, a model's answers show whether its first rows are a fair sample."""
        if self.unlabelled is None:
            return self
        read, total = self.unlabelled

        def labels_at(rows: Rows) -> NDArray[Any]:
            return predict(replace(self, source=read(rows)[0], count=len(rows)))

        probes = min(affordable(self.raw(range(1)).nbytes), _MOST_PREDICTIONS)
        if are_first(rows := probed_rows(labels_at, total, len(self), probes)):
            return replace(self, unlabelled=None)
        facts = (drawing_fact(len(rows), total), *self.facts)
        chosen = replace(self, source=read(rows)[0], rows=rows, facts=facts, unlabelled=None)
        return chosen.with_own_verbatim().with_flags()

    def raw(self, rows: range) -> NDArray[Any]:
        """Inputs as uint8 in 0..1, float32 or float64, whichever keeps them as they were given."""
        part = as_array(self.source[rows.start : min(rows.stop, len(self))], "inputs x")
        if part.dtype == np.uint8 and self.bytes_are_shares:
            return np.ascontiguousarray(part)
        is_double = part.dtype.kind == "f" and part.dtype.itemsize >= 8
        part = part.astype(np.float64 if is_double else np.float32, order="C")
        return part if self.flags is None else self.flags.added_to(part)

    def parts(self) -> Iterator[range]:
        step = max(1, _SCAN_VALUES // math.prod(self.shape))
        return (range(start, start + step) for start in range(0, len(self), step))

    def flat(self, rows: range) -> NDArray[np.float32]:
        return as_float32(self.raw(rows)).reshape(-1, math.prod(self.shape))

    def points(self, rows: range, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(self.flat(rows)).to(device)

    def whole(self) -> "Samples":
        """The inputs of all the data; or, of a folder or a stream, those that were read."""
        source = self.source.whole if isinstance(self.source, Drawn) else self.source
        return replace(self, source=source, count=source.shape[0], labels=None, rows=None)

    def extremes(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each feature's least and largest finite value: by default over all the data, not the samples."""
        low, high = np.full(math.prod(self.shape), np.inf), np.full(math.prod(self.shape), -np.inf)
        whole = self if self.own_ranges else self.whole()
        for part in map(whole.raw, whole.parts()):
            part = (as_float32(part) if part.dtype == np.uint8 else part).reshape(-1, len(low)).astype(float)
            low = np.minimum(low, part.min(0, initial=np.inf, where=np.isfinite(part)))
            high = np.maximum(high, part.max(0, initial=-np.inf, where=np.isfinite(part)))
        return np.where(low <= high, low, 0), np.where(low <= high, high, 0)

    def check_and_hash(self, check: ValueCheck, labels: NDArray[np.int64]) -> str:
        digest = hashlib.sha256(repr(self.shape).encode() + labels.tobytes())
        for rows in self.parts():
            check(raw := self.raw(rows), rows.start)
            digest.update(as_float32(raw).data)
        for column in self.columns.verbatim.values() if self.columns else ():
            digest.update(json.dumps(list(map(column.values.get, self._row_numbers()))).encode())
        return digest.hexdigest()


def paired(x: Source, y: NDArray[Any] | None, limit: int | None) -> Samples:
    _check_inputs(x)
    return sampled(lambda rows: (_part(x, rows), None if y is None else y[rows]), x.shape[0], limit, y)


def of_run(run: Run, limit: int | None) -> Samples:
    samples = paired(InputsOfRun(run, range(run.manifest.data.samples)), run.clean.label, limit)
    if run.is_drawn:
        rows = run.rows[: len(samples)] if samples.rows is None else run.rows[samples.rows]
        earlier = tuple(fact for fact in run.manifest.facts if DRAWN in fact)
        samples = replace(samples, rows=rows, facts=(*earlier, *samples.facts))
    if _SPARSE in run.manifest.preprocessing:
        samples = samples.as_sparse(scipy.sparse.csr_matrix((0, *samples.shape)))
    flags = Flags.of_domain(run.manifest.data.domain, samples.shape[0])
    columns = run.manifest.columns
    verbatim = {name: one.restored() for name, one in columns.verbatim.items()} if columns else {}
    return replace(samples, columns=columns, flags=flags, verbatim=verbatim)


def sampled(
    read: Reader,
    total: int,
    limit: int | None,
    listed: NDArray[Any] | None,
    labels_at: Callable[[Rows], NDArray[Any]] | None = None,
) -> Samples:
    """A fair sample of `limit` rows. Their classes are `listed`, or else cost a call of `labels_at`."""
    if (count := min(total, limit or total)) > MAX_SAMPLES:
        raise InputError(f"{count:,} samples are over the limit of {MAX_SAMPLES:,}. Give --samples.")
    if listed is not None and listed.shape[:1] != (total,):
        raise InputError(f"x has {total} samples, but y has shape {listed.shape}. Give one label for each.")
    rows: Rows | range = range(count)
    if count < total and listed is not None:
        rows = fair_rows(listed, count)
    elif count < total and labels_at is not None:
        first, label = read(range(1))
        if label is not None and (probes := affordable(first[:1].nbytes)) < total:
            rows = probed_rows(labels_at, total, count, probes)
        elif label is not None:
            rows = fair_rows(listed := labels_at(np.arange(total)), count)
    drawn = None if are_first(rows) else np.asarray(rows)
    with naming_rows(drawn):
        x, y = read(range(count) if drawn is None else drawn)
    _check_inputs(x)
    if y is not None and listed is not None and _are_same(y, listed[rows]):  # a data set may relabel them
        y = listed if drawn is None else _with_first(listed, drawn)
    facts = () if drawn is None else (drawing_fact(count, total),)
    unlabelled = (read, total) if y is None and count < total else None
    return Samples(x, min(count, x.shape[0]), y, facts=facts, rows=drawn, total=total, unlabelled=unlabelled)


def _check_inputs(x: Source) -> None:
    shape = tuple(x.shape)
    if x.is_complex() if isinstance(x, torch.Tensor) else x.dtype.kind not in "biuf":
        raise InputError(f"The inputs x are of type {x.dtype}. Give floats, or uint8 in 0..255.")
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"The inputs x have shape {shape}. Give (samples, features, ...), with none empty.")
    check_sample_shape(shape[1:])


def _are_same(labels: NDArray[Any], others: NDArray[Any]) -> bool:
    return np.array_equal(labels, others, equal_nan=labels.dtype.kind == others.dtype.kind == "f")


def _with_first(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    return np.concatenate([labels[rows], np.delete(labels, rows, axis=0)])


def _part(source: Source, rows: Rows | range) -> Source:
    """A source that begins with these rows. An archive is read once, and forwards."""
    if are_first(rows):
        return source
    if isinstance(source, InputsOfRun):
        return replace(source, places=np.asarray(source.places)[rows])
    rising, step = np.sort(rows), max(1, _SCAN_VALUES // math.prod(source.shape[1:]))
    part = spooled(batches_at(source, rising, step))
    whole = source.whole if isinstance(source, Drawn) else source
    return Drawn(part if np.array_equal(rising, rows) else part[:][np.searchsorted(rising, rows)], whole)


@contextmanager
def naming_rows(rows: Rows | None) -> Iterator[None]:
    """Where samples were drawn, a refusal that names one of them also names its row in the data."""

    def with_row(found: re.Match[str]) -> str:
        assert rows is not None
        is_sample = int(found[1]) < len(rows)
        return f"{found[0]} (row {rows[int(found[1])]} of the data, from 0)" if is_sample else found[0]

    try:
        yield
    except InputError as error:
        if rows is not None:
            error.args = (re.sub(r"\b[Ss]ample (\d+)\b", with_row, str(error)),)
        raise
