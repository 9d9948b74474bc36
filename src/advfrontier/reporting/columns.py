"""Which columns the attacks use, each row's change and the gains of hardening: as tables and DataFrames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.changes import Changes
from advfrontier.metrics.gains import findings_on, gains_in
from advfrontier.reporting.table import Column, Rows, Table, columns, inert
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.hardening import MOST_CHANGES, CellChange, ColumnUse, Gain, HardenedDistances, Value
from advfrontier.runs.run import Run

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_COLUMNS = 30
STALE = warning(
    "The run has changed since `harden` was run on it, so its gains are left out. Run that again."
)


def usage_table(name: str, title: str, uses: Sequence[ColumnUse], most: int = MOST_COLUMNS) -> Table:
    rows: Rows = [
        [
            *(one.column, one.share, one.frequency),
            *(one.rises or None, _amount(one.median_rise), _amount(one.largest_rise)),
            *(one.falls or None, _amount(one.median_fall), _amount(one.largest_fall)),
            _remarks(one),
        ]
        for one in uses[:most]
    ]
    headings = columns("column", "share of the distance:.1%", "changed in:.0%")
    headings += columns("rises:,", "median rise:,.10g", "largest rise:,.10g")
    headings += columns("falls:,", "median fall:,.10g", "largest fall:,.10g", "note")
    points = round(uses[0].samples / uses[0].frequency) if uses else 0
    note = f"Over {points:,} adversarial points. Rises and falls are in each column's own units."
    if len(uses) > most:
        note += f" {len(uses) - most:,} more columns have smaller shares."
    return _without_empty_columns(Table(name, title, headings, rows, note))


def _remarks(use: ColumnUse) -> str | None:
    remarks = [] if use.follows is None else [f"follows {use.follows}"]
    remarks += [f"most often {use.switch}"] if use.switch else []
    remarks += [f"{n:,} {what}" for what, n in (("filled", use.filled), ("blanked", use.blanked)) if n]
    return "; ".join(remarks) or None


def _amount(number: float | None) -> float | None:
    """To four digits, or to a whole number, so that a large amount is written out."""
    return None if number is None else round(number) if abs(number) >= 1000 else float(f"{number:.4g}")


def changes_table(name: str, title: str, changes: Sequence[CellChange]) -> Table:
    rows: Rows = [
        [
            *(one.sample, one.row, one.column, _shown(one.before), _shown(one.after)),
            *(_amount(one.change), one.share, None if one.follows is None else f"follows {one.follows}"),
        ]
        for one in changes
    ]
    headings = columns("sample:d", "row:d", "column", "before:.12g", "after:.12g", "change:+,.10g")
    headings += columns("share of the distance:.0%", "note")
    note = (
        f"The samples with the smallest distances, each with up to {MOST_CHANGES} of its changes. Rows of "
        "the data count from 0. `advfrontier export --changes` gives them all."
    )
    return _without_empty_columns(Table(name, title, headings, rows, note))


def _shown(value: Value) -> str | float:
    """A value that the search gave has no more digits than tell it from its neighbours in float32."""
    if value is None or isinstance(value, str | bool):
        return "missing" if value is None else str(value)
    is_single = abs(value) < 1e38 and float(np.float32(value)) == value and not float(value).is_integer()
    return float(str(np.float32(value))) if is_single else value


def gains_table(name: str, title: str, gains: Sequence[Gain], is_recall: bool) -> Table:
    rows: Rows = [
        [
            *(
                one.column,
                one.norm,
                one.eps,
                one.samples,
                one.before.value if one.before else None,
                one.after,
            ),
            100 * (one.after.value - one.before.value) if one.before and one.after else None,
            *(one.median_before, one.median_after, one.verdict),
        ]
        for one in gains
    ]
    headings = columns("immutable", "norm", "eps:.4g", "used by:,", "before:.1%", "after:s")
    headings += [
        *columns("gain:+.1f", "median before:.4g", "median after:.4g"),
        Column("verdict", is_state=True),
    ]
    note = (
        "The samples whose point uses the column were searched again without it. Before, after and the gain "
        f"in points are of the {'recall under attack' if is_recall else 'robust accuracy'} at eps. Gains do "
        "not add up, and the model is not retrained."
    )
    return _without_empty_columns(Table(name, title, headings, rows, note))


def _without_empty_columns(table: Table) -> Table:
    kept = [k for k in range(len(table.columns)) if any(row[k] is not None for row in table.rows)]
    if not table.rows:
        return table
    rows = [[row[k] for k in kept] for row in table.rows]
    return Table(table.name, table.title, [table.columns[k] for k in kept], rows, table.note)


def gains_of(run: Run, norm: str, hardened: HardenedDistances, radii: Sequence[Radius]) -> list[Gain]:
    """At these radii, or else at those that `harden` was given."""
    return gains_in(run, norm, hardened, [one for one in radii if one.applies_to(norm)] or hardened.radii)


def findings_on_gains(run: Run, norms: Sequence[str]) -> list[Finding]:
    """For a report, whose own verdict does not rest on the gains."""
    if (hardened := HardenedDistances.read(run)) is None:
        return []
    found = (
        [one for norm in norms for one in findings_on(run, norm, hardened)]
        if hardened.is_of(run)
        else [STALE]
    )
    return [warning(str(one.about(run.manifest.model.name))) for one in found]


def usage_frame(uses: Sequence[ColumnUse]) -> "DataFrame":
    import pandas as pd

    amounts = [f"{size}_{way}" for size in ("median", "largest") for way in ("rise", "fall")]
    frame = pd.DataFrame([dict(one) for one in uses], columns=list(ColumnUse.model_fields))
    return frame.astype(dict.fromkeys(amounts, float))


def changes_frame(run: Run, norm: str, eps: float | None = None) -> "DataFrame":
    import pandas as pd

    records = Changes.of([run], norm, eps).records(run.rows)
    frame = pd.DataFrame(list(records), columns=list(CellChange.model_fields), dtype=object)
    return frame.astype({"sample": "int64", "row": "int64", "change": float, "share": float})


def exported_changes(run: Run, is_csv: bool) -> "DataFrame":
    """In all the norms."""
    import pandas as pd

    parts = {norm: changes_frame(run, norm) for norm in run.norms}
    table = pd.concat(parts, names=["norm"]).reset_index(0).reset_index(drop=True)
    texts = ("column", "before", "after", "follows") if is_csv else ()
    return table.assign(**{name: pd.Series(map(inert, table[name]), dtype=object) for name in texts})


def gain_records(gains: Sequence[Gain]) -> list[dict[str, Any]]:
    def record(one: Gain) -> dict[str, Any]:
        before, after = (None if part is None else part.value for part in (one.before, one.after))
        gain = None if before is None or after is None else after - before
        own = {name: getattr(one, name) for name in ("column", "norm", "eps", "samples")}
        medians = {"median_before": one.median_before, "median_after": one.median_after}
        return own | {"before": before, "after": after, "gain": gain} | medians | {"verdict": one.verdict}

    return list(map(record, gains))
