"""Attacking one class alone: which rows are read, and what the other classes are still needed for.

The data is opened as usual, as a fair sample of all classes that is large enough to hold the samples that
were asked for. The domain and the clean figures come from all of it. Some rows of the other classes are
stored beside the attacked ones, since a search without gradients starts from them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, tee
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.cells import matched, spelling
from advfrontier.data.drawing import Rows, fair_rows
from advfrontier.data.labels import Classes
from advfrontier.data.samples import Samples
from advfrontier.data.streams import spooled
from advfrontier.engine.goals import Labels
from advfrontier.errors import InputError, unknown_choice
from advfrontier.runs.manifest import AttackClass, label_texts
from advfrontier.runs.run import Run
from advfrontier.runs.store import Arrays

_FEWEST_ROWS, _MOST_ROWS, _VALUES = 100, 20_000, 1 << 21
"""The clean figures get as many rows as hold so many values, within these limits, if the data has them."""
_MARGIN = 1.25
_MOST_STREAMED = 100_000
"""A stream, which may have no end, is taken to lack a class that is not among so many of its samples."""
_FEWEST_STARTS = 64
_MOST_ERRORS = 4
"""Standard errors, by which the first rows' mean of a feature may differ from the class's."""


def index_of(given: object, names: Classes, classes: int) -> int:
    """A class is called as the labels are. Where those are words, a number is its index."""
    (text,) = label_texts([given])
    if name := matched([text], names.places).get(text):
        return names.places[name]
    by_words, number = not any(name.lstrip("-").isdigit() for name in names.places), spelling(text[:60])
    if by_words and number.isdecimal() and len(number) < 10 and int(number) < classes:
        return int(number)
    known = [*names.places, *map(str, range(min(classes, 30) if by_words else 0))]
    raise unknown_choice("class to attack", text[:60], known[:30])


@contextmanager
def enough_of_the_class(
    opened: Callable[[object, int | None], AbstractContextManager[Samples]],
    data: object,
    wanted: int | None,
    count_in: Callable[[Samples], int],
) -> Iterator[Samples]:
    """A fair sample with more than `wanted` rows of the class, or else all the data.

    Asking for every row of the class therefore reads what asking for no number does.
    """
    limit = wanted and max(wanted + 1, _FEWEST_ROWS)
    while True:
        data, copy = tee(data) if limit and isinstance(data, Iterator) else (data, data)
        with opened(copy, limit) as samples:
            if wanted and len(samples) == limit != samples.total:
                found, needed = count_in(samples), min(_VALUES // math.prod(samples.shape), _MOST_ROWS)
                is_absent = not found and samples.total is None and limit >= _MOST_STREAMED
                if found <= wanted and not is_absent:
                    growth = _MARGIN * (wanted + 1) / found if found else 8
                    needed = max(needed, math.ceil(growth * limit))
                if needed > limit:
                    limit = needed
                    continue
            yield samples
            return


def places_of(index: int, name: str, samples: Samples, labels: Labels, wanted: int | None) -> Rows:
    """The class's first rows, unless they differ from its others in more than ids and dates."""
    if not len(places := np.flatnonzero(labels == index)):
        raise InputError(
            f"None of the {len(labels):,} samples is of class {name}, so there is nothing to attack. Give "
            "data that has that class, or attack another."
        )
    if wanted is None or wanted >= len(places):
        return places
    own, mean = samples.taking(places), np.zeros((2, 1))
    for part in map(own.flat, own.parts()):
        mean = mean + np.array([part.sum(0, float), np.square(part, dtype=float).sum(0)]) / len(places)
    first = samples.taking(places[:wanted])
    gap = sum(part.sum(0, float) for part in map(first.flat, first.parts())) / wanted - mean[0]
    variance = (mean[1] - mean[0] ** 2) * (1 / wanted - 1 / len(places))
    ids = [samples.named_columns().positions(name)[0] for name in {*samples.frozen, *samples.verbatim}]
    if np.delete(gap**2 <= _MOST_ERRORS**2 * variance + 1e-12 * mean[1], ids).all():
        return places[:wanted]
    return np.sort(np.random.RandomState(0).permutation(places)[:wanted])


def places_of_starts(index: int, labels: Labels, attacked: int) -> Rows:
    others = np.flatnonzero(labels != index)
    return others[fair_rows(labels[others], attacked * _starts_for_each(attacked))]


@dataclass(frozen=True)
class AllClasses:
    """What is kept of all the classes while one is attacked."""

    samples: Samples
    labels: Labels
    """Of a fair sample of all the classes."""
    starts: Samples
    start_labels: Labels
    """Of some rows of the other classes."""

    @classmethod
    def of(cls, samples: Samples, labels: Labels, starts: Rows) -> Self:
        return cls(samples, labels, samples.taking(starts), labels[starts])

    @classmethod
    def stored_in(cls, run: Run, attacked: Samples, chosen: AttackClass) -> Self:
        """The run has only its own samples and their starting points, which give a smaller fair sample."""

        def stored(name: str) -> Iterator[NDArray[Any]]:
            return (np.concatenate(part) for part in run.stored(None, name) if part is not None)

        def holding(batches: Iterator[NDArray[Any]], count: int) -> Samples:
            return replace(attacked, source=spooled(batches), count=count, labels=None, rows=None)

        start_labels = np.concatenate([np.empty(0, np.int64), *stored("start_label")])[: chosen.starts]
        starts, own = holding(stored("start"), len(start_labels)), chosen.sizes[chosen.index]
        rest = sum(chosen.sizes) - own
        share = min(len(attacked) / own, len(starts) / rest if rest else 1)
        kept, count = fair_rows(start_labels, math.ceil(share * rest)), max(round(share * own), 1)
        parts = starts.taking(kept), attacked.taking(np.arange(count))
        labels = np.append(start_labels[kept], [chosen.index] * count)
        inputs = chain.from_iterable(map(part.raw, part.parts()) for part in parts)
        return cls(holding(inputs, len(labels)), labels, starts, start_labels)

    def starts_for(self, rows: range, attacked: int) -> Arrays:
        """Arrays for an inputs file. Each sample has a few rows, so they go wherever the sample goes."""
        if not len(self.starts):
            return {}
        each = _starts_for_each(attacked)
        places = np.arange(rows.start * each, rows.stop * each) % len(self.starts)
        inputs = np.concatenate([self.starts.raw(range(place, place + 1)) for place in places])
        return {
            "start": inputs.reshape(len(rows), each, *self.starts.shape),
            "start_label": self.start_labels[places].reshape(len(rows), each),
        }


def _starts_for_each(attacked: int) -> int:
    return math.ceil(_FEWEST_STARTS / attacked)
