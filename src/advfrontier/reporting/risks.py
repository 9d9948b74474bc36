"""A risk's result against its limits, and as the tables that every format is written from."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from advfrontier.config.risk import RiskSettings
from advfrontier.reporting.table import Column, Rows, Table, columns, with_interval
from advfrontier.runs.audit import State
from advfrontier.runs.risks import Measure, RiskResult, RiskTable

Side = Literal["max", "min"]
_ROUNDING = 1e-12


class LimitCheck(NamedTuple):
    measure: str
    side: Side
    state: State
    message: str
    value: float | None
    threshold: float


def number_format(measure: Measure) -> str:
    return ".1%" if measure.is_share else ".3g"


def limit_checks(name: str, settings: RiskSettings, result: RiskResult) -> Iterator[LimitCheck]:
    found = {measure.name: measure for measure in result.measures}
    sides: dict[Side, dict[str, float]] = {"max": settings.max, "min": settings.min}
    for side, limits in sides.items():
        for key, limit in limits.items():
            absent = LimitCheck(key, side, "inconclusive", f"In {name}, {key} was not measured.", None, limit)
            yield _checked(name, found[key], side, limit, bool(result.problems)) if key in found else absent


def _checked(name: str, measure: Measure, side: Side, limit: float, has_problems: bool) -> LimitCheck:
    estimate, number = measure.estimate, number_format(measure)
    sign, reach, extreme = (1, estimate.high, "most") if side == "max" else (-1, estimate.low, "least")
    message = f"In {name}, {measure.name} is {estimate.value:{number}}, and the {extreme} allowed is "
    message += f"{limit:{number}}."
    state: State = "pass"
    # Missing work can hide an attack's successes, but not make them up.
    if sign * (estimate.value - limit) > _ROUNDING and (side == "max" or not has_problems):
        state = "fail"
    elif has_problems:
        state, message = "inconclusive", f"{message} The test did not finish or cannot be trusted."
    elif sign * (reach - limit) > _ROUNDING:
        state = "warn"
        message += f" Its 95% interval reaches {reach:{number}}. More trials would settle it."
    return LimitCheck(measure.name, side, state, message, estimate.value, limit)


def tables_of(name: str, result: RiskResult) -> list[Table]:
    rows: Rows = []
    for one in result.measures:
        number = number_format(one)
        control = one.control and f"{with_interval(one.control, number)} {one.control_description}".strip()
        value = with_interval(one.estimate, number)
        rows.append([one.name, value, one.estimate.samples, control, one.description])
    headings = columns("measure", "value", "of:,d", "control", "meaning")
    measures = [Table(name, name, headings, rows, "Brackets hold 95% intervals.")] if rows else []
    return measures + [_table(f"{name}-{place}", table) for place, table in enumerate(result.tables, 1)]


def _table(name: str, table: RiskTable) -> Table:
    def column(place: int, heading: str) -> Column:
        cells = [row[place] for row in table.rows if row[place] is not None]
        if any(isinstance(cell, str) for cell in cells):
            return Column(heading)
        if table.is_curve and place:
            return Column(heading, ".1%")
        return Column(heading, ",d" if all(isinstance(cell, int) for cell in cells) else ".3g")

    headings = [column(place, heading) for place, heading in enumerate(table.columns)]
    return Table(name, table.title, headings, table.rows, table.note)
