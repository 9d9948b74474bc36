"""The columns that a model takes for categories, and what follows for the data and its domain."""

import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.data.bounds import FoundDomain, domain_spec
from advfrontier.data.samples import Samples
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.errors import InputError
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import label_texts, spread

Table = dict[str, NDArray[Any]]
_FIRST = range(8)
_ROUNDING = 1e-4
_EMPTY = {"", "nan", "<NA>"}
_READ_AS_EMPTY = {"NA", "N/A", "n/a", "#N/A", "NaN", "None", "NULL", "null"}
"""By pandas, in a CSV."""


def number_in(value: Any) -> int | float | None:
    """That which it is or spells."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def is_missing(value: Any, in_csv: bool = False) -> bool:
    return value is None or str(value) in _EMPTY or (in_csv and value in _READ_AS_EMPTY)


def spelling(value: Any) -> str | float:
    """The same for 1, 1.0 and "01", for every missing value, and for a text as our reader of CSV gives it."""
    if (number := number_in(value)) is not None:
        return number
    return "" if is_missing(value) else normalize("NFC", str(value).strip())


def texts_of(numbers: Iterable[float]) -> list[str]:
    """As categories, of which a missing one is ""."""
    return ["" if number != number else label_texts([number])[0] for number in numbers]


def booleans_of(numbers: NDArray[Any], may_be_missing: bool) -> NDArray[Any]:
    """As pandas reads them from a file: beside NaN, they are objects."""
    values = numbers > 0.5
    return np.where(np.isnan(numbers), np.nan, values.astype(object)) if may_be_missing else values


@dataclass(frozen=True)
class Categorical:
    """How a model takes a column of categories."""

    values: tuple[Any, ...] = ()
    """As it was trained on them. Empty if it does not list them."""
    is_strict: bool = False
    """Whether it raises on any other."""
    as_dtype: bool = False
    """Whether it needs pandas' type for categories."""
    as_text: bool = False
    """Whether it needs text or integers, even for a missing value."""

    @cached_property
    def _known(self) -> dict[str | float, Any]:
        exact = {value: value for value in self.values if isinstance(value, str)}
        return {spelling(value): value for value in self.values} | exact

    def value_for(self, text: str) -> Any:
        """What the model calls one of the data's categories."""
        for key in (text, spelling(text)):
            if key in self._known:
                return self._known[key]
        if is_missing(text, in_csv=True):
            return self._known.get("", np.nan)
        return text if self.is_text or number_in(text) is None else number_in(text)

    def are_all(self, texts: Iterable[str]) -> bool:
        """Whether these are its categories, no more and no fewer, apart from a missing value."""
        given, own = (
            {v for v in values if not is_missing(v)} for values in (map(self.value_for, texts), self.values)
        )
        return given == own

    @property
    def is_text(self) -> bool:
        return any(isinstance(value, str) for value in self.values)

    @cached_property
    def numbers(self) -> list[float]:
        return sorted(number for number in map(number_in, self.values) if number is not None)

    @property
    def has_gaps(self) -> bool:
        """Whether a range of whole numbers would hold others than its own, or miss some."""
        return any(number != int(self.numbers[0]) + k for k, number in enumerate(self.numbers))


class TrainedCategories(Protocol):
    def __call__(
        self, table: Table, is_named: bool, typed: Collection[str] = ()
    ) -> Mapping[str, Categorical]:
        """The columns of these rows that are categories. Those `typed` have pandas' type for that."""


def attempted(answer: Callable[[Any], Any], given: Any) -> NDArray[Any] | None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # whatever the user's steps raise
        return np.asarray(answer(given))
    return None


def agree(expected: NDArray[Any], found: NDArray[Any] | None) -> bool:
    """Of two answers to the same rows. Scores may differ by what float32 leaves of them."""
    if found is None or found.shape != expected.shape:
        return False
    if not expected.dtype.kind == found.dtype.kind == "f":
        return np.array_equal(found, expected)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(found, expected, rtol=0, atol=_ROUNDING * largest, equal_nan=True)


@dataclass(frozen=True)
class Fitted:
    """What a model shows of the columns that it was fitted on."""

    categories: TrainedCategories | None = None
    names: Sequence[str] = ()
    width: int | None = None
    answer: Callable[[Table], Any] | None = None
    """Its scores, or else its labels, for columns as the user gave them."""
    dtypes: Callable[[Samples, DomainSpec], Mapping[int, str]] | None = None
    """The features that it needs in the data's own type."""
    has_own_steps: bool = False
    """Whether code of the user's sees the columns."""
    dropped: Collection[str] = ()
    """The columns that it takes and is known not to read."""
    by_position: Sequence[str] = ()
    """The only columns that it takes, in its order, if it gets them as an array."""

    def has(self, name: str) -> bool:
        return re.sub(r"\W", "_", name) in self._plain_names

    @cached_property
    def _plain_names(self) -> set[str]:
        """Some libraries write an underscore for each other sign."""
        return {re.sub(r"\W", "_", name.strip()) for name in self.names}

    def needing_text(self, table: Table, numbers: Table) -> list[str]:
        """The columns whose texts it takes, and answers otherwise than the `numbers` that they spell."""
        expected = self.answer_to(table)
        if expected is not None and agree(expected, self.answer_to(table | numbers)):
            return []
        rest = table if expected is not None else table | numbers
        answers = ((name, self.answer_to(rest | {name: table[name]})) for name in numbers)
        return [
            name
            for name, own in answers
            if own is not None and not agree(own, self.answer_to(rest | {name: numbers[name]}))
        ]

    def answer_to(self, table: Table) -> NDArray[Any] | None:
        """None if it raises."""
        return attempted(self.answer, table) if self.answer else None


def with_dtypes(categories: TrainedCategories, dtypes: Mapping[str, Any]) -> TrainedCategories:
    """Where the model lists none, numbers of pandas' type for categories are categories all the same."""
    own = {name: dtype.categories for name, dtype in dtypes.items() if hasattr(dtype, "categories")}
    given = {name: tuple(values) for name, values in own.items() if values.dtype.kind in "biuf"}

    def joined(table: Table, is_named: bool, typed: Collection[str] = ()) -> Mapping[str, Categorical]:
        found = dict(categories(table, is_named, {*typed, *own}))
        for name in given.keys() & table.keys():
            if name not in found or not (found[name].values or found[name].as_text):
                found[name] = Categorical(given[name], as_dtype=True)
        return found

    return joined


def first_rows(samples: Samples) -> Table:
    """A column of categories holds each of them instead. An array's columns are named by position."""
    x, columns = samples.as_given().flat(_FIRST), samples.columns
    if columns is None:
        return {str(k): values for k, values in enumerate(x.T)}
    return {
        name: np.array(columns.categories[name], object)
        if name in columns.categories
        else x[:, columns.feature_places[name]]
        for name in columns.names
    }


def with_trained_categories(table: Table, schema: Schema, categories: TrainedCategories, most: int) -> Schema:
    """Declares the model's categories with the data's, for each column of which the schema says nothing.

    Codes without a gap stay one feature, and so do more than `most` of them.
    """
    rules = dict(schema.columns)
    first = {name: cells if cells.dtype == object else cells[: len(_FIRST)] for name, cells in table.items()}
    for name, model in categories(first, True).items():
        cells, rule = table[name], schema.rule_for(name)
        is_text = cells.dtype == object
        is_ruled = rule.categories or (not is_text and (rule.immutable or (name in rules and rule.range)))
        if is_ruled or not 0 < len(model.values) <= most or not (is_text or model.is_text or model.has_gaps):
            continue
        present = cells.tolist() if is_text else texts_of(np.unique(cells))
        taken = {model.value_for(text) for text in present}
        others = label_texts(value for value in model.values if value not in taken and not is_missing(value))
        declared = {"categories": tuple(sorted({*present, *others})), "range": None, "integer": False}
        rules[name] = rules.get(name, ColumnRule()).model_copy(update=declared)
    return schema.model_copy(update={"columns": rules})


def domain_for(fitted: Fitted, samples: Samples, options: Options) -> FoundDomain:
    """That of the samples, with what a model knows of their categories and needs of their types."""
    categories = fitted.categories
    if categories is None:
        return domain_spec(samples, options)
    columns, schema = samples.columns, samples.schema or Schema()
    trained = with_dtypes(categories, samples.dtypes)(first_rows(samples), columns is not None)
    listed = {  # these are not guessed from the data
        name: schema.columns.get(name, ColumnRule()).model_copy(update={"categories": texts})
        for name, texts in (columns.categories if columns else {}).items()
        if name in trained and trained[name].are_all(texts)
    }
    schema = schema.model_copy(update={"columns": schema.columns | listed})
    found = domain_spec(replace(samples, schema=schema) if listed else samples, options)
    spec = _with_whole_codes(found.spec, samples, trained)
    if fitted.dtypes and options.mean is None and options.std is None:
        spec = _with_dtypes_kept(spec, samples.shape, fitted.dtypes(samples.as_given(), spec))
    return found._replace(spec=spec)


def whole_range(dtype: str) -> tuple[float, float]:
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _with_dtypes_kept(spec: DomainSpec, shape: Sequence[int], dtypes: Mapping[int, str]) -> DomainSpec:
    """Integers and Booleans then take only the values of their type."""
    spec = spec.model_copy(update={"dtypes": tuple(sorted(dtypes.items()))})
    fixed = {*spec.immutable, *(k for group in spec.one_hot for k in group)}
    if not (whole := [k for k in dtypes if k not in fixed and np.dtype(dtypes[k]).kind != "f"]):
        return spec
    low, high = (spread(edge, shape, "bound") for edge in (spec.low, spec.high))
    for k in whole:
        low[k], high[k] = np.clip([np.ceil(low[k]), np.floor(high[k])], *whole_range(dtypes[k]))
    integer = tuple(sorted({*spec.integer, *whole}))
    return spec.model_copy(
        update={"low": tuple(low.tolist()), "high": tuple(high.tolist()), "integer": integer}
    )


def _with_whole_codes(spec: DomainSpec, samples: Samples, trained: Mapping[str, Categorical]) -> DomainSpec:
    """A column of numbers that stand for categories takes whole values, among those that the model knows."""
    columns = samples.columns
    low, high = (spread(edge, samples.shape, "bound") for edge in (spec.low, spec.high))
    fixed = {*spec.immutable, *np.flatnonzero(low == high), *(k for group in spec.one_hot for k in group)}
    places = {name: int(name) if columns is None else columns.positions(name)[0] for name in trained}
    if not (free := {name: k for name, k in places.items() if k not in fixed}):
        return spec
    least, most = samples.extremes()
    integer = set(spec.integer)
    for name, k in free.items():
        model = trained[name]
        if model.has_gaps and model.is_strict:
            listed = ", ".join(label_texts(model.numbers[:5]))
            raise InputError(
                f"The model takes column {name} for categories such as {listed}, and raises on the numbers "
                "between them. Give the data as a DataFrame or a CSV, with no range for that column."
            )
        if any(number % 1 for number in model.numbers):
            continue
        low[k], high[k] = np.ceil(low[k]), np.floor(high[k])
        if model.numbers:
            low[k] = max(low[k], min(model.numbers[0], least[k]))
            high[k] = min(high[k], max(model.numbers[-1], most[k]))
        integer.add(k)
    changes = {"low": tuple(low.tolist()), "high": tuple(high.tolist()), "integer": tuple(sorted(integer))}
    return spec.model_copy(update=changes)
