"""The columns that only tell a table's rows apart, and whether a model takes them all the same."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.categories import Fitted
from advfrontier.data.schema import Schema
from advfrontier.data.table_files import UNNAMED, Table

_FEW_ROWS = 25
"""In no more than these, a feature may rise from row to row by chance."""
_INDEX_NAMES = re.compile(r"index|level_\d|X(\.\d)?|\.\.\.\d|row[._]?names?|Unnamed\.\.0")
_ID_NAMES = re.compile(r"(?i:(.*[\W_])?(id|idx|index|key|no\.?|nr)|row_?(id|num(ber)?))|.*[a-z]I[dD]")


def index_columns(table: Table, schema: Schema) -> list[str]:
    """Those that pandas or R wrote to tell the rows apart, and empty ones without a name."""
    found = [name for name in table.columns if name in table.index or name.startswith("__index_level_")]
    for place, (name, values) in enumerate(table.columns.items()):
        leads, is_numeric = place <= len(found), values.dtype.kind in "iuf"
        if UNNAMED.fullmatch(name):
            is_index = leads or (is_numeric and bool(np.isnan(values).all()))
        else:
            is_index = leads and bool(_INDEX_NAMES.fullmatch(name)) and _are_row_names(name, values)
        if is_index:
            found.append(name)
    return [name for name in dict.fromkeys(found) if name not in schema.columns]


def _are_row_names(name: str, values: NDArray[Any]) -> bool:
    """Tables that were joined count from the start again. `X` is also a usual name of a feature."""
    if values.dtype.kind not in "iuf":
        return name.startswith(("row", "...")) and len(set(map(str, values))) == len(values)
    if not _are_whole(values):
        return False
    steps = np.diff(values.astype(float))
    are_counted = 2 * np.count_nonzero(steps == 1) > len(values)
    if name.startswith("X"):
        return bool(are_counted or (len(values) > _FEW_ROWS and (steps > 0).all()))
    return bool(are_counted) or len(np.unique(values)) == len(values)


def _are_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iuf" and bool(np.isfinite(values).all()) and not np.any(values % 1)


def id_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Those of whole numbers that seem only to tell the rows apart, though a model may take them."""

    def is_id(name: str) -> bool:
        values, leads = table.columns[name], name == names[0]
        if not (leads or _ID_NAMES.fullmatch(name)) or not _are_whole(values):
            return False
        if leads and _INDEX_NAMES.fullmatch(name):
            return 4 * len(np.unique(values)) > max(len(values), _FEW_ROWS)
        if _ID_NAMES.fullmatch(name):
            return len(np.unique(values)) == len(values) > 1
        return len(values) > _FEW_ROWS and values[0] in (0, 1) and bool((np.diff(values) == 1).all())

    return list(filter(is_id, names))


def feature_columns(
    table: Table, names: Sequence[str], schema: Schema, fitted: Fitted, width_of: Callable[[str], int]
) -> tuple[list[str], tuple[str, ...]]:
    """Without an index or an id, unless the model takes it. Also those that stay.

    Where the model shows nothing, an index is left out and an id stays.
    """
    if fitted.by_position and set(fitted.by_position) <= set(names):
        return list(fitted.by_position), ()
    index = [name for name in index_columns(table, schema) if name in names]
    ids = id_columns(table, [name for name in names if name not in index])
    left_out, unruled = index, [name for name in ids if name not in schema.columns]
    if fitted.names:
        left_out = [name for name in index + unruled if not fitted.has(name)]
    elif fitted.width and (index or unruled):
        widths = {name: width_of(name) for name in names}
        for choice in (index, index + unruled, list(filter(UNNAMED.fullmatch, index))):
            if fitted.width in (len(names) - len(choice), sum(widths[n] for n in names if n not in choice)):
                left_out = choice
                break
    staying = tuple(name for name in index + ids if name not in left_out)
    return [name for name in names if name not in left_out], staying


def numbering_fact(name: str) -> str:
    return (
        f"The column {name} seems only to number the rows, but is a feature. If the model learnt from the "
        "order of its training rows, these results do not carry over to new data."
    )
