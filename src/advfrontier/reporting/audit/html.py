"""report.html: the whole audit, with its charts, on one page that needs no network."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import altair as alt

from advfrontier.reporting.audit import tables
from advfrontier.reporting.charts import COLOURS, MOST_LINES, Figure, line_styles, only_first, plot
from advfrontier.reporting.page import Part, Section, render_page
from advfrontier.reporting.table import Table, clipped, printable
from advfrontier.runs.audit import AuditRecord, Drift, Summary, ThreatResult, share_text, stopped
from advfrontier.runs.risks import RiskTable

_MOST_CORNERS = 400
_LONG_TAIL = 12
_PERCENT: dict[str, Any] = {"format": "%", "tickCount": 5}


def intervals(record: AuditRecord, summary: Summary) -> Figure:
    thresholds = {
        gate.subject or gate.rule.removesuffix("-accuracy"): gate.threshold
        for gate in record.gates
        if gate.rule.endswith("-accuracy")
    }
    each = [(one.name, one.robust, bool(one.problems)) for one in record.threats]
    in_doubt = any(doubted for *_, doubted in each)
    found = [("clean", summary.clean, False), *each]
    found += [("average", summary.average, in_doubt), ("union", summary.union, in_doubt)]
    points = [
        estimate.model_dump()
        | {
            "measure": _short(name) + " (in doubt)" * doubted,
            "accuracy": share_text(estimate),
            "threshold": thresholds.get(name),
            "colour": "#999" if doubted else COLOURS[0],
        }
        for name, estimate, doubted in found
    ]
    base = plot(points, width=230, height=26 * len(points)).encode(
        y=alt.Y("measure:N", title=None, sort=None)
    )
    coloured = base.encode(color=alt.Color("colour:N", scale=None), tooltip=["measure:N", "accuracy:N"])
    axis = alt.X("low:Q", title="accuracy").scale(domain=[0, 1]).axis(**_PERCENT)
    chart = alt.layer(
        coloured.mark_rule(strokeWidth=2).encode(x=axis, x2="high:Q"),
        coloured.mark_circle(size=60, opacity=1).encode(x="value:Q"),
        base.transform_filter("isValid(datum.threshold)")
        .mark_tick(color=COLOURS[1], thickness=2, size=20, opacity=1)
        .encode(x="threshold:Q"),
    )
    subtitle = ["An orange mark is a gate's threshold."] * any(p["threshold"] is not None for p in points)
    return Figure.of("intervals", chart, "Accuracy, with 95% intervals", subtitle)


def curve(name: str, threat: ThreatResult) -> Figure:
    limit, corners = threat.limit, _corners(threat)
    end = 1.04 * max(corners[-1][0], limit or 0) or 1.0
    is_rooted = bool(limit and end > _LONG_TAIL * limit)
    unit = f"{threat.name} radius" if threat.is_norm else threat.unit or "strength"
    title = _short(unit) + ", on a square-root scale" * is_rooted
    x = alt.X("strength:Q", title=title).axis(tickCount=5, format="~g", labelOverlap=True, labelSeparation=6)
    x = x.scale(type="sqrt" if is_rooted else "linear", domain=[0, end], nice=False)
    y = alt.Y("share:Q", title="robust accuracy").scale(domain=[0, 1]).axis(**_PERCENT)
    line = plot([{"strength": strength, "share": value} for strength, value in corners]).encode(x=x, y=y)
    layers = [line.mark_line(interpolate="step-after", color="#999" if threat.problems else COLOURS[0])]
    subtitle = [f"{share_text(threat.robust)} at the budget."]
    if limit is not None:
        budget = plot([{"strength": limit, "share": threat.robust.value}]).encode(x=x)
        layers.append(budget.mark_rule(color=COLOURS[1], strokeDash=[5, 3], strokeWidth=1.5))
        layers.append(budget.mark_circle(color=COLOURS[1], size=50, opacity=1).encode(y=y))
    if threat.problems:
        subtitle.append(
            "The search did not finish." if stopped(threat.problems) else "The search is in doubt."
        )
    chart = alt.layer(*layers).properties(width=270, height=190)
    return Figure.of(name, chart, clipped(f"{threat.name}, budget {threat.budget}", 48), subtitle)


def _corners(threat: ThreatResult) -> list[tuple[float, float]]:
    """A few hundred at most, up to the budget or where 1% is left. Thinning never raises the curve."""
    corners, limit = list(threat.curve), threat.limit or 0
    if corners[-1][0] < limit:
        corners.append((limit, min(corners[-1][1], threat.robust.value)))
    last = next((k for k, (at, left) in enumerate(corners) if at >= limit and left <= 0.01), len(corners) - 1)
    step = math.ceil((last + 1) / _MOST_CORNERS)
    kept = [(corners[k][0], corners[min(k + step, last) - 1][1]) for k in range(0, last, step)]
    return [*kept, corners[last]]


def history(drift: Drift) -> Figure:
    measures = list(dict.fromkeys(name for moment in drift.history for name in moment.accuracies))
    points = [
        {
            "audit": number,
            "date": printable(moment.date),
            "model": printable(moment.model),
            "measure": printable(measure),
            "accuracy": accuracy,
        }
        for number, moment in enumerate(drift.history, 1)
        for measure, accuracy in moment.accuracies.items()
        if measure in measures[:MOST_LINES]
    ]
    styles = line_styles("measure", measures[:MOST_LINES])
    # Audits are numbered, since several may share a date.
    base = plot(points, width=min(640, 160 + 30 * len(drift.history)), height=220).encode(
        x=alt.X("audit:O", title="audit; the last is this one").axis(labelAngle=0, labelOverlap=True),
        y=alt.Y("accuracy:Q").scale(domain=[0, 1]).axis(**_PERCENT),
        color=styles["color"],
        tooltip=["date:N", "model:N", "measure:N", alt.Tooltip("accuracy:Q", format=".1%")],
    )
    chart = base.mark_line(strokeWidth=1.8).encode(**styles) + base.mark_circle(size=36, opacity=1)
    span = f"From {drift.history[0].date[:10]} to {drift.history[-1].date[:10]}."
    return Figure.of("history", chart, "Accuracy over time", [span, *only_first(len(measures), "measures")])


def risk_curve(name: str, table: RiskTable) -> Figure:
    lines = list(map(_short, table.columns[1 : 1 + MOST_LINES]))
    points = [
        {"at": row[0], "line": line, "share": value}
        for row in table.rows
        for line, value in zip(lines, row[1:], strict=False)
        if isinstance(value, int | float)
    ]
    styles, kind = line_styles("line", lines), "N" if isinstance(table.rows[0][0], str) else "Q"
    base = plot(points, width=270, height=190).encode(
        x=alt.X(f"at:{kind}", title=_short(table.columns[0]), sort=None),
        y=alt.Y("share:Q", title=None).scale(domain=[0, 1]).axis(**_PERCENT),
        color=styles["color"],
    )
    chart = base.mark_line(strokeWidth=1.8).encode(**styles) + base.mark_circle(size=30, opacity=1)
    return Figure.of(name, chart, clipped(table.title, 60), only_first(len(table.columns) - 1, "lines"))


def _short(text: str) -> str:
    return printable(clipped(text, 40))


def render(record: AuditRecord) -> str:
    sections = [
        replace(section, parts=list(filter(_has_content, section.parts))) for section in _sections(record)
    ]
    return render_page(
        "audit.html",
        [section for section in sections if section.parts or section.lead],
        __package__,
        record=record,
        wording=tables,
        headline=tables.headline(record.summary) if record.summary else [],
    )


def _has_content(part: Part) -> bool:
    return not isinstance(part.item, Table) or bool(part.item.rows)


def _sections(record: AuditRecord) -> Iterator[Section]:
    yield Section("Gates", [Part(tables.gates(record)), Part(tables.problems(record))])
    yield _threats(record)
    yield Section("Defences", [Part(tables.defences(record)), Part(tables.defended_threats(record))])
    curves = [table for risk in record.risks for table in risk.result.tables if table.is_curve and table.rows]
    drawn = [Part(risk_curve(f"risk-curve-{number}", table)) for number, table in enumerate(curves, 1)]
    yield Section("Risks", [*map(Part, tables.risks(record, in_full=True)), *drawn])
    if drift := record.drift:
        chart = [Part(history(drift))] if drift.history else []
        yield Section("Drift", [Part(tables.drift(drift)), *chart, Part(tables.history(drift), "Each audit")])
    figures = [tables.score(record.summary), tables.competitiveness(record.summary)] if record.summary else []
    yield Section("Scores", list(map(Part, [*figures, tables.prescreen(record)])))
    editions = [
        Part(tables.evidence(f"evidence-{number}", edition, items), printable(edition))
        for number, (edition, items) in enumerate(tables.by_edition(record).items(), 1)
    ]
    yield Section("Evidence", [Part(tables.coverage(record)), *editions])
    yield Section("Provenance", [Part(tables.provenance(record))])


def _threats(record: AuditRecord) -> Section:
    if record.summary is None:
        return Section("Threats", lead=tables.NOTHING_MEASURED)
    parts = [Part(tables.threats(record)), Part(intervals(record, record.summary))]
    parts += [Part(curve(f"curve-{k}", one)) for k, one in enumerate(record.threats, 1) if one.curve]
    parts += [Part(tables.sweeps(record)), Part(tables.stages(record))]
    without = ", ".join(printable(one.name) for one in record.threats if not one.curve)
    lead = "The true curve lies on or below each line, and a dashed line marks the budget. "
    lead *= any(one.curve for one in record.threats)
    return Section("Threats", parts, lead=f"{lead}No curve for {without}." if without else lead)
