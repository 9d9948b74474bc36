"""Some rows of a table as the user's own calls give them to an estimator, to check ours against."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.categories import Fitted, agree, booleans_of, texts_of
from advfrontier.data.samples import OwnRows
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.data.table_files import Table
from advfrontier.data.tables import features_of
from advfrontier.runs.columns import Columns
from advfrontier.runs.manifest import label_texts

_ROWS = 256
_MOST_CODES, _MOST_TRIALS = 16, 64
_UNSEEN = "\N{SUBSTITUTE}"


def features_and_own_rows(
    table: Table, names: Sequence[str], schema: Schema, fitted: Fitted, verbatim: Mapping[str, Any]
) -> tuple[NDArray[Any], Columns, OwnRows | None]:
    """Digits in a file that the estimator takes only as text are categories."""
    x, columns = features_of(table, names, schema, fitted)
    own, rules = _own_rows(table, x, columns, fitted, verbatim), {}
    for name in names if own and table.cells_at else ():
        if (
            own
            and name not in (*columns.categories, *columns.booleans, *verbatim)
            and own.frame[name].dtype.kind == "O"
        ):
            texts = tuple(sorted(texts_of(np.unique(x[:, columns.feature_places[name]]))))
            declared = {"categories": texts, "range": None, "integer": False}
            rules[name] = schema.columns.get(name, ColumnRule()).model_copy(update=declared)
    if rules:
        schema = schema.model_copy(update={"columns": schema.columns | rules})
        x, columns = features_of(table, names, schema, fitted)
        own = _own_rows(table, x, columns, fitted, verbatim)
    return x, columns, own


def _own_rows(
    table: Table, x: NDArray[Any], columns: Columns, fitted: Fitted, verbatim: Mapping[str, Any]
) -> OwnRows | None:
    """From all over the table, and with each of its categories. None if the model is no estimator."""
    if fitted.answer is None or table.frame_at is None:
        return None
    firsts = [x[:, k].argmax() for name in columns.categories for k in columns.positions(name)]
    firsts += np.isnan(x).argmax(0).tolist()
    rows = np.unique([*np.linspace(0, len(x) - 1, _ROWS).astype(int), *firsts])
    if not len(rows := rows[~np.isinf(x[rows]).any(1)]):
        return None
    names = list(columns.names)
    if table.cells_at is None:
        return OwnRows(table.frame_at(rows)[names], x[rows])
    try:
        frame, cells = table.frame_at(rows)[names], table.cells_at(rows)[names]
    except (KeyError, ValueError):  # pandas alone does not read every file
        return None
    frame = frame.assign(**{name: column.array[rows] for name, column in verbatim.items()})
    return OwnRows(_File(frame, cells, x[rows], columns, fitted, verbatim).as_trained(x), x[rows])


@dataclass(frozen=True)
class _File:
    """A file of text has no types. It is read as pandas reads it, unless the estimator shows otherwise."""

    frame: Any
    cells: Any
    """As they are written."""
    x: NDArray[Any]
    columns: Columns
    fitted: Fitted
    verbatim: Collection[str]
    """The columns that are in their final form."""

    def as_trained(self, whole: NDArray[Any]) -> Any:
        frame, columns = self.frame, self.columns
        for name in set(columns.names) - {*columns.categories, *self.verbatim}:
            kind, place = frame[name].dtype.kind, columns.feature_places[name]
            if name in columns.booleans:
                frame[name] = booleans_of(self.x[:, place], bool(np.isnan(whole[:, place]).any()))
            elif kind not in "biuf" or (kind != "f" and (whole[:, place] % 1).any()):
                frame[name] = self.x[:, place]  # amounts that pandas leaves as text, or fractions elsewhere
        listed = self._listed()
        for name, values in listed.items():
            frame[name] = values
        unknown = [name for name in columns.names if name not in listed and name not in self.verbatim]
        frame = self._with_digits_as_text(frame, unknown)
        for name in columns.categories:
            if name not in listed:
                frame[name] = self._known_spelling(frame, name)
        return frame

    def _listed(self) -> dict[str, list[Any]]:
        """The columns whose categories the estimator lists, in its spelling."""
        categories, texts = self.columns.categories, {}
        for name in self.columns.names:
            values = self.x[:, self.columns.positions(name)]
            is_text = name in categories
            texts[name] = np.array(categories[name], object)[values.argmax(1)] if is_text else values[:, 0]
        trained = self.fitted.categories(texts, True) if self.fitted.categories else {}
        return {
            name: list(map(model.value_for, label_texts(texts[name])))
            for name, model in trained.items()
            if model.values and (name in categories or not model.is_text)
        }

    def _with_digits_as_text(self, frame: Any, names: list[str]) -> Any:
        """In the fewest columns with which it no longer raises, and where a number is like any new text."""
        answer = self.fitted.answer_to
        counts = frame[[name for name in names if frame[name].dtype.kind in "biu"]].nunique()
        digits = list(counts.nsmallest(_MOST_CODES).index) if len(counts) else []
        choices = chain.from_iterable(combinations(digits, size) for size in range(len(digits) + 1))
        for chosen in islice(choices, _MOST_TRIALS):
            if (expected := answer(tried := frame.assign(**self.cells[list(chosen)]))) is not None:
                break
        else:
            return frame
        for name in digits:
            if name not in chosen and agree(expected, answer(tried.assign(**{name: _UNSEEN}))):
                found = answer(as_text := tried.assign(**self.cells[[name]]))
                if found is not None and not agree(expected, found):
                    tried, expected = as_text, found
        return tried

    def _known_spelling(self, frame: Any, name: str) -> Any:
        """A text such as `None` or `01` is a category where the estimator tells it from one that is new."""
        read, written = frame[name], self.cells[name]
        for texts in (written.str.strip(), written):
            texts = texts.mask(texts == "")
            if not (differs := texts.notna() & (texts != read)).any():
                continue
            own, unseen = (
                self.fitted.answer_to(frame.assign(**{name: one}))
                for one in (texts, texts.mask(differs, _UNSEEN))
            )
            if own is not None and not agree(own, unseen):
                return texts
        return read
