"""Ids, dates and free text that a model takes. They reach it unchanged, as one immutable feature each.

A text, a date, or a number that float32 would spoil is *verbatim*: its feature holds the number of the row,
by which the value is looked up. Other numbers stay themselves, so that trees and relations can read them.
"""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data import categories
from advfrontier.data.categories import Categorical, Fitted, agree
from advfrontier.data.own_rows import features_and_own_rows
from advfrontier.data.samples import OwnRows
from advfrontier.data.schema import Schema
from advfrontier.data.table_files import Table
from advfrontier.data.tables import DATES, DISTINCT, FEW, MAX_CATEGORIES, Texts, texts_in, why_no_categories
from advfrontier.errors import InputError, first_few
from advfrontier.runs.columns import Columns, at_rows

_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 1 << 24, 1 << 53
_TRIED_ROWS = 256
_LEAST_WORDS = 4
_NAMED = 20
_ID_NAME = re.compile(r"(?i:(.*[\W_])?[ug]?u?id)|.*[a-z]I[dD]")
_TIME_NAME = re.compile(r"(?i:time|date|epoch|(^|[\W_])(ts|at)$)")
_EPOCH_SECONDS = (6e8, 4.2e9)
"""From 1989 to 2103."""


@dataclass(frozen=True)
class PassThrough:
    verbatim: dict[str, Any] = field(default_factory=dict)
    """Each as a pandas Series of the whole table."""
    frozen: tuple[str, ...] = ()
    """Those that the schema does not mark as immutable."""
    unused: tuple[str, ...] = ()
    """Those that the model does not take, and that cannot be categories."""

    @classmethod
    def of(
        cls, table: Table, names: Sequence[str], schema: Schema, fitted: Fitted, numbering: Collection[str]
    ) -> "PassThrough":
        """`numbering` are the columns that only tell the rows apart."""
        if table.frame_at is None or not (fitted.names or fitted.answer):
            return cls()
        texts = {name: one for name in names if (one := texts_in(table, name, schema)) is not None}
        unused = [
            name
            for name, column in texts.items()
            if fitted.names
            and not fitted.has(name)
            and name not in schema.columns
            and _is_no_category(column)
        ]
        if not fitted.names and fitted.width not in (None, len(names)):
            return cls()
        kinds = _Kinds(table, schema, texts, numbering)
        kept = [name for name in names if name not in unused]
        found = [name for name in kept if (not fitted.names or fitted.has(name)) and kinds.passes(name, None)]
        if not found:
            return cls(unused=tuple(unused))
        first = {n: np.array(texts[n].texts[:8], object) if n in texts else np.zeros(8) for n in kept}
        trained = fitted.categories(first, True) if fitted.categories else {}
        found = [name for name in found if kinds.passes(name, trained.get(name))]
        large = [name for name in found if name not in texts and kinds.is_large(name)]
        verbatim = {}
        if large or texts.keys() & found:
            frame = _whole_frame(table, kept)
            exact = [name for name in large if name in trained or _needs_every_digit(frame, name, fitted)]
            verbatim = {name: frame[name] for name in found if name in texts or name in exact}
            verbatim |= _as_written(table, [n for n in exact if n in trained and trained[n].is_text])
        # A number that the model's own library reads is attacked, whatever its name suggests.
        frozen = tuple(
            name
            for name in found
            if not schema.rule_for(name).immutable
            and (name in {*verbatim, *trained, *fitted.dropped} or fitted.has_own_steps)
        )
        return cls(verbatim, frozen, tuple(unused))

    def read(
        self, table: Table, names: Sequence[str], schema: Schema, fitted: Fitted
    ) -> tuple["PassThrough", NDArray[Any], Columns, OwnRows | None]:
        """The table's features, with these columns in the first form that the model takes."""
        schema = schema.with_rules({name: {"immutable": True} for name in self.frozen})
        tried = []
        for verbatim in self._forms(table):
            numbered = _with_row_numbers(table, verbatim), names, schema, _seeing(verbatim, fitted)
            x, columns, own = features_and_own_rows(*numbered, verbatim)
            tried.append((replace(self, verbatim=verbatim), x, columns, own))
            if not verbatim or own is None or fitted.answer_to(own.frame) is not None:
                return tried[-1]
        return tried[0]

    def _forms(self, table: Table) -> Iterator[dict[str, Any]]:
        """A file of text has no types, and its user may have had pandas parse dates or keep ids as text."""
        import pandas  # slow to import

        yield self.verbatim
        if table.lines is None:
            return
        numbers, dates = [name for name, one in self.verbatim.items() if one.dtype.kind in "iuf"], {}
        for name in self.verbatim.keys() - numbers:
            with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
                dates[name] = pandas.to_datetime(self.verbatim[name], format="ISO8601")
        written = _as_written(table, numbers)
        forms = (dates, written, dates and written and dates | written)
        yield from (self.verbatim | form for form in forms if form)

    def heeded(self, fitted: Fitted) -> tuple[str, ...]:
        """The frozen columns that the model may read. No trial could show that it does not."""
        return tuple(name for name in self.frozen if name not in fitted.dropped)


def warnings_on_frozen(heeded: Sequence[str]) -> Iterator[str]:
    if heeded:
        yield (
            "As ids, dates or free text, these columns were not attacked, though the model may read them: "
            f"{first_few(heeded, _NAMED)}. The results hold only if an attacker cannot change them. If so, "
            "mark them immutable in a schema; if not, give each a range or categories there."
        )


@dataclass(frozen=True)
class _Kinds:
    table: Table
    schema: Schema
    texts: Mapping[str, Texts]
    numbering: Collection[str]

    def passes(self, name: str, trained: Categorical | None) -> bool:
        """A column that can be attacked as categories is, unless it is plainly something else."""
        rule, column = self.schema.rule_for(name), self.texts.get(name)
        is_ruled = rule.categories or rule.derived or any(name in group for group in self.schema.one_hot)
        if is_ruled or (name in self.schema.columns and not rule.immutable):
            return False
        is_encoded = trained is not None or name in self.table.categorical
        if column is None:
            return self._is_plainly_fixed(name, is_encoded) if not rule.immutable else self.is_large(name)
        count, is_id = len(column.texts), bool(_ID_NAME.fullmatch(name))
        if rule.immutable:
            return count > (MAX_CATEGORIES if is_encoded else FEW) or why_no_categories(column) is not None
        if fault := why_no_categories(column):
            return fault in (DATES, DISTINCT)
        is_prose = np.median([len(text.split()) for text in column.sample()]) >= _LEAST_WORDS
        if is_encoded:
            return bool(is_id or is_prose) and count > MAX_CATEGORIES
        return count > (FEW if is_id or is_prose else MAX_CATEGORIES)

    def _is_plainly_fixed(self, name: str, is_encoded: bool) -> bool:
        """Of a column of numbers. A relation that names it shows that it is meant to move."""
        is_id = bool(_ID_NAME.fullmatch(name))
        if not (is_id or name in self.numbering or _TIME_NAME.search(name)) or self._is_related(name):
            return False
        if not len(values := self._numbers(name)):
            return False
        if name in self.numbering and (is_id or len(values) > FEW):
            return True
        if is_id:
            are_many = len(np.unique(values)) > (MAX_CATEGORIES if is_encoded else FEW)
            return not np.any(values % 1) and (are_many or values.max() > _EXACT_IN_FLOAT64)
        low, high = _EPOCH_SECONDS
        return any(low * unit <= values.min() and values.max() <= high * unit for unit in (1, 1e3, 1e6, 1e9))

    def is_large(self, name: str) -> bool:
        """Whether it has numbers of which float32 cannot hold even the whole part."""
        return np.abs(self._numbers(name)).max(initial=0) > _EXACT_IN_FLOAT32 and not self._is_related(name)

    def _numbers(self, name: str) -> NDArray[np.float64]:
        import pandas  # slow to import

        values = np.asarray(pandas.to_numeric(self.table.columns[name], errors="coerce"), float)
        return values.compress(np.isfinite(values))

    def _is_related(self, name: str) -> bool:
        formulas = (rule.derived or "" for rule in self.schema.columns.values())
        word = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)")
        return any(map(word.search, (*self.schema.constraints, *formulas)))


def _is_no_category(column: Texts) -> bool:
    return len(column.texts) > MAX_CATEGORIES or why_no_categories(column) is not None


def _whole_frame(table: Table, names: list[str]) -> Any:
    import pandas  # slow to import

    assert table.frame_at is not None
    if (rows := len(table.columns[names[0]])) > _EXACT_IN_FLOAT32:
        limit = f"the limit of {_EXACT_IN_FLOAT32:,} for one with ids, dates or text"
        raise InputError(f"The table has {rows:,} rows, over {limit}. Save fewer.")
    with suppress(KeyError, ValueError), warnings.catch_warnings(action="ignore"):
        return table.frame_at(np.arange(rows))[names].reset_index(drop=True)
    frame = pandas.DataFrame(
        {name: table.columns[name] for name in names}
    )  # pandas alone cannot read the file
    return frame.mask(frame == "")


def _as_written(table: Table, names: list[str]) -> dict[str, Any]:
    if not names or table.cells_at is None:
        return {}
    cells = table.cells_at(np.arange(len(table.columns[names[0]])))[names]
    return dict(cells.mask(cells == "").items())


def _needs_every_digit(frame: Any, name: str, fitted: Fitted) -> bool:
    """Code of the user's may read the last digits in rows that are not tried here."""
    if (
        fitted.has_own_steps
        or frame[name].dtype.kind not in "iuf"
        or frame[name].abs().max() > _EXACT_IN_FLOAT64
    ):
        return True
    rows = frame.iloc[:: len(frame) // _TRIED_ROWS + 1]
    rounded = rows.assign(**{name: rows[name].astype(np.float32).astype(float)})
    return (expected := fitted.answer_to(rows)) is None or not agree(expected, fitted.answer_to(rounded))


def _with_row_numbers(table: Table, verbatim: Mapping[str, Any]) -> Table:
    numbers = {name: np.arange(len(column), dtype=float) for name, column in verbatim.items()}
    return replace(table, columns=table.columns | numbers)


def _seeing(verbatim: Mapping[str, Any], fitted: Fitted) -> Fitted:
    """The model as it is asked about a table that has row numbers in place of these columns."""
    answer, trained = fitted.answer, fitted.categories

    def answer_to_values(table: categories.Table) -> Any:
        assert answer is not None
        if not isinstance(table, dict):  # the user's own rows
            return answer(table)
        return answer(table | {name: at_rows(column, table[name]) for name, column in verbatim.items()})

    def others(
        table: categories.Table, is_named: bool, typed: Collection[str] = ()
    ) -> dict[str, Categorical]:
        assert trained is not None
        return {name: one for name, one in trained(table, is_named, typed).items() if name not in verbatim}

    return (
        replace(fitted, answer=answer and answer_to_values, categories=trained and others)
        if verbatim
        else fitted
    )
