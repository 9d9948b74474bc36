"""Which of a sample's features stand for each column of a table, and the way back to the user's values."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from advfrontier.config.documents import Strict
from advfrontier.errors import refusing

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def with_nan(rows: NDArray[Any], places: Sequence[int]) -> NDArray[Any]:
    """Without the last features, which are the flags of those at `places`, and with NaN where one is set."""
    if not places:
        return rows
    values, flags = rows[:, : -len(places)].copy(), rows[:, -len(places) :]
    values[:, places] = np.where(flags > 0.5, np.nan, values[:, places])
    return values


def at_rows(column: "Series", rows: NDArray[Any]) -> "Series":
    """Of a column whose index rises. A check's noise may have moved a number off its row."""
    places = np.searchsorted(column.index, np.rint(rows)).clip(max=len(column) - 1)
    return column.iloc[places].reset_index(drop=True)


class Verbatim(Strict):
    """A column that reaches the model as it was given. Its feature holds the number of the row."""

    dtype: str
    """As pandas calls it."""
    values: dict[NonNegativeInt, str | None]
    """By row of the data, as text."""

    @classmethod
    def of(cls, column: "Series") -> Self:
        import pandas  # slow to import

        kind = column.dtype.categories.dtype if column.dtype == "category" else column.dtype
        if kind == np.dtype(object) and pandas.api.types.infer_dtype(column) in ("integer", "datetime"):
            kind = column.dropna().astype(object).infer_objects().dtype
        texts = (str(value).encode(errors="replace").decode() for value in column.astype(object))
        cells = zip(column.index, texts, column.isna(), strict=True)
        return cls(dtype=str(kind), values={row: None if is_nan else text for row, text, is_nan in cells})

    def restored(self) -> "Series":
        import pandas  # slow to import

        with refusing(f"A stored column is not of the type {self.dtype!r:.60}", "Evaluate again."):
            dtype = pandas.api.types.pandas_dtype(self.dtype)
            readers = {"i": int, "u": int, "f": float, "M": pandas.Timestamp, "m": pandas.Timedelta}
            read = readers.get(dtype.kind, str)
            values = [np.nan if text is None else read(text) for text in self.values.values()]
            column = pandas.Series(values, list(self.values), object).sort_index()
            return column.astype("Int64" if column.hasnans and dtype == np.int64 else dtype)


class Columns(Strict):
    """A table's columns. Each is one feature, or one for each of its categories. Any flags come last."""

    names: tuple[str, ...]
    categories: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    numbered: tuple[str, ...] = ()
    """Those whose categories are numbers in the data."""
    typed: tuple[str, ...] = ()
    """Those that have pandas' type for categories."""
    integers: tuple[str, ...] = ()
    """Those that have a type of integers, or in a file of text only whole numbers."""
    booleans: tuple[str, ...] = ()
    verbatim: dict[str, Verbatim] = {}  # noqa: RUF012
    missing: tuple[str, ...] = ()
    """Those that have a flag, which is 1 where the value is missing."""

    @cached_property
    def features(self) -> list[str]:
        values = [feature for name in self.names for feature in self._features_of(name)]
        return values + [f"{name} is missing" for name in self.missing]

    @cached_property
    def feature_places(self) -> dict[str, int]:
        return {feature: place for place, feature in enumerate(self.features)}

    @cached_property
    def _starts(self) -> dict[str, int]:
        widths = (len(self._features_of(name)) for name in self.names)
        return dict(zip(self.names, accumulate(widths, initial=0), strict=False))

    def positions(self, name: str) -> list[int]:
        return [self._starts[name] + k for k in range(len(self._features_of(name)))]

    def _features_of(self, name: str) -> list[str]:
        return [f"{name}_{category}" for category in self.categories.get(name, ())] or [name]

    def replaced(self, **changes: Any) -> "Columns":
        """Unlike `model_copy`, it keeps nothing that was cached."""
        return Columns(**{key: getattr(self, key) for key in Columns.model_fields} | changes)

    def decoded(self, rows: NDArray[Any]) -> "DataFrame":
        """The user's own columns and values, from rows of features with their flags."""
        import pandas  # slow to import

        x = with_nan(rows, [self._starts[name] for name in self.missing])
        frame = pandas.DataFrame(
            {name: self._values(name, x[:, self.positions(name)]) for name in self.names}
        )
        return frame.astype(dict.fromkeys(self.typed, "category"))

    def _values(self, name: str, x: NDArray[Any]) -> Any:
        import pandas  # slow to import

        if name in self.categories:
            texts = pandas.Series([text or np.nan for text in self.categories[name]], dtype=object)
            values = pandas.to_numeric(texts) if name in self.numbered else texts.infer_objects()
            return values.array.take(x.argmax(1))
        if name in self.verbatim:
            return at_rows(self.verbatim[name].restored(), x[:, 0])
        if name in self.booleans and np.isin(np.nan_to_num(x), (0, 1)).all():
            return pandas.array(x[:, 0], "boolean" if name in self.missing else bool)
        is_whole = name in self.integers and bool(np.all((x % 1 == 0) & (np.abs(x) < 2**63)))
        return x[:, 0].astype(np.int64) if is_whole else x[:, 0]
