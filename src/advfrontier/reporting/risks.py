"""A risk's result against its limits, and as the tables that every format is written from."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from advfrontier.config.risk import RiskSettings
from advfrontier.reporting.table import Cell, Column, Table
from advfrontier.runs.risks import Estimate, Measure, RiskResult, RiskTable

_ROUNDING = 1e-12


class Judgement(NamedTuple):
    measure: str
    side: Literal["max", "min"]
    state: Literal["pass", "warn", "fail", "inconclusive"]
    message: str
    value: float | None
    threshold: float


def shown(measure: Measure, value: float) -> str:
    return f"{value:.1%}" if measure.is_share else f"{value:.3g}"


def judgements(name: str, settings: RiskSettings, result: RiskResult) -> Iterator[Judgement]:
    found = {measure.name: measure for measure in result.measures}
    sides: dict[Literal["max", "min"], dict[str, float]] = {"max": settings.max, "min": settings.min}
    for side, limits in sides.items():
        for key, limit in limits.items():
            if key in found:
                yield _judged(name, found[key], side, limit, bool(result.problems))
            else:
                yield Judgement(key, side, "inconclusive", f"In {name}, {key} was not measured.", None, limit)


def _judged(
    name: str, measure: Measure, side: Literal["max", "min"], limit: float, doubted: bool
) -> Judgement:
    estimate, sign = measure.estimate, 1 if side == "max" else -1
    reach = estimate.high if side == "max" else estimate.low
    message = (
        f"In {name}, {measure.name} is {shown(measure, estimate.value)}, and the "
        f"{'most' if side == 'max' else 'least'} allowed is {shown(measure, limit)}."
    )
    state: Literal["pass", "warn", "fail", "inconclusive"] = "pass"
    # Missing work can hide an attack's successes, but not make them up.
    if sign * (estimate.value - limit) > _ROUNDING and (side == "max" or not doubted):
        state = "fail"
    elif doubted:
        state, message = "inconclusive", f"{message} The test did not finish or cannot be trusted."
    elif sign * (reach - limit) > _ROUNDING:
        state = "warn"
        message += f" Its 95% interval reaches {shown(measure, reach)}. More trials would settle it."
    return Judgement(measure.name, side, state, message, estimate.value, limit)


def with_interval(measure: Measure, estimate: Estimate) -> str:
    value, low, high = (shown(measure, one) for one in (estimate.value, estimate.low, estimate.high))
    return f"{value} [{low}, {high}]"


def tables_of(name: str, result: RiskResult) -> list[Table]:
    rows: list[list[Cell]] = [
        [
            one.name,
            with_interval(one, one.estimate),
            one.estimate.samples,
            f"{with_interval(one, one.control)} {one.control_description}".strip() if one.control else None,
            one.description,
        ]
        for one in result.measures
    ]
    columns = [Column("measure"), Column("value"), Column("of", ",d"), Column("control"), Column("meaning")]
    measures = [Table(name, name, columns, rows, "Brackets hold 95% intervals.")] * bool(rows)
    return measures + [_table(f"{name}-{place + 1}", table) for place, table in enumerate(result.tables)]


def _table(name: str, table: RiskTable) -> Table:
    def column(place: int, heading: str) -> Column:
        cells = [row[place] for row in table.rows if row[place] is not None]
        if any(isinstance(cell, str) for cell in cells):
            return Column(heading)
        if table.is_curve and place:
            return Column(heading, ".1%")
        return Column(heading, ",d" if all(isinstance(cell, int) for cell in cells) else ".3g")

    columns = [column(place, heading) for place, heading in enumerate(table.columns)]
    return Table(name, table.title, columns, table.rows, table.note)
