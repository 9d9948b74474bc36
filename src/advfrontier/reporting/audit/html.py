"""report.html: the whole audit, with its charts, on one page that needs no network."""

from collections.abc import Iterator, Sequence

import altair as alt
import numpy as np

from advfrontier.metrics.curves import thinned
from advfrontier.reporting import charts
from advfrontier.reporting.audit import tables
from advfrontier.reporting.charts import COLOURS, MOST_LINES, Figure, line_styles, plot, share_axis
from advfrontier.reporting.page import Item, PageSection, render_page
from advfrontier.reporting.table import clipped, printable, with_interval
from advfrontier.runs.audit import AuditRecord, Drift, Summary, ThreatResult, stopped
from advfrontier.runs.risks import RiskTable

_MOST_CORNERS = 400
_Corners = Sequence[tuple[float, float]]


def as_html(record: AuditRecord) -> str:
    sections = [one for one in _sections(record) if one.introduction or any(map(_has_content, one.shown))]
    return render_page("audit.html", sections, record=record, wording=tables)


def _has_content(item: Item) -> bool:
    return isinstance(item, Figure) or bool(item.rows)


def _sections(record: AuditRecord) -> Iterator[PageSection]:
    yield PageSection("Gates", [tables.gates(record), tables.problems(record)])
    yield _threats(record)
    yield PageSection("Classes", [tables.classes(record)])
    changes: dict[str, Item] = {table.title: table for table in tables.changes(record)}
    yield PageSection("What to fix", [tables.gains(record), *tables.column_usage(record)], changes)
    yield PageSection("Defences", [tables.defences(record), tables.defended_threats(record)])
    curves = [table for risk in record.risks for table in risk.result.tables if table.is_curve and table.rows]
    drawn = [risk_curve(f"risk-curve-{number}", table) for number, table in enumerate(curves, 1)]
    yield PageSection("Risks", [*tables.risks(record, in_full=True), *drawn])
    if drift := record.drift:
        chart = [history(drift)] if drift.history else []
        yield PageSection("Drift", [tables.drift(drift), *chart], {"Each audit": tables.history(drift)})
    figures = [tables.score(record.summary), tables.competitiveness(record.summary)] if record.summary else []
    yield PageSection("Scores", [*figures, tables.prescreen(record)])
    editions: dict[str, Item] = {
        edition: tables.evidence(f"evidence-{number}", edition, items)
        for number, (edition, items) in enumerate(tables.by_edition(record).items(), 1)
    }
    yield PageSection("Evidence", [tables.coverage(record)], editions)
    yield PageSection("Provenance", [tables.facts(record), tables.provenance(record)])


def _threats(record: AuditRecord) -> PageSection:
    if record.summary is None:
        return PageSection("Threats", introduction=tables.NOTHING_MEASURED)
    measure = tables.robust_heading(record)
    curves = [curve(f"curve-{k}", one, measure) for k, one in enumerate(record.threats, 1) if one.curve]
    shown: list[Item] = [
        tables.threats(record),
        tables.attacker(record),
        intervals(record, record.summary),
        *curves,
    ]
    line = "thick line" if any(one.certified_curve for one in record.threats) else "line"
    text = (
        f"The true curve lies on or below each {line}, and a dashed line marks the budget. " if curves else ""
    )
    if without := [one.name for one in record.threats if not one.curve]:
        text += f"No curve for {', '.join(without)}."
    return PageSection("Threats", [*shown, tables.sweeps(record), tables.stages(record)], introduction=text)


def intervals(record: AuditRecord, summary: Summary) -> Figure:
    thresholds = {
        gate.subject or gate.rule.removesuffix("-accuracy"): gate.threshold
        for gate in record.gates
        if gate.rule in ("clean-accuracy", "union-accuracy", "threat-accuracy")
    }
    proofs = (gate for gate in record.gates if gate.rule == "certified-accuracy")
    thresholds |= {f"{gate.subject}, certified": gate.threshold for gate in proofs}
    each = [
        (name, estimate, bool(one.problems))
        for one in record.threats
        for name, estimate in ((one.name, one.robust), (f"{one.name}, certified", one.certified))
        if estimate
    ]
    has_problems = any(one.problems for one in record.threats)
    recall = [("clean recall", summary.attacked.recall, False)] if summary.attacked else []
    found = [("clean", summary.clean, False), *recall, *each]
    found += [("average", summary.average, has_problems), ("union", summary.union, has_problems)]
    if summary.certified and "union, certified" in thresholds:
        found.append(("union, certified", summary.certified, has_problems))
    points = []
    for name, estimate, is_suspect in found:
        measure = f"{_short(name)} (unreliable)" if is_suspect else _short(name)
        shown = {"measure": measure, "accuracy": with_interval(estimate), "threshold": thresholds.get(name)}
        points.append(estimate.model_dump() | shown | {"colour": "#999" if is_suspect else COLOURS[0]})
    y = alt.Y("measure:N", title=None, sort=None)
    base = plot(points, width=230, height=26 * len(points)).encode(y=y)
    coloured = base.encode(color=alt.Color("colour:N", scale=None), tooltip=["measure:N", "accuracy:N"])
    gated = base.transform_filter("isValid(datum.threshold)").encode(x="threshold:Q")
    chart = alt.layer(
        coloured.mark_rule(strokeWidth=2).encode(x=share_axis("low", "accuracy", alt.X), x2="high:Q"),
        coloured.mark_circle(size=60, opacity=1).encode(x="value:Q"),
        gated.mark_tick(color=COLOURS[1], thickness=2, size=20, opacity=1),
    )
    is_gated = any(point["threshold"] is not None for point in points)
    subtitle = ["An orange mark is a gate's threshold."] if is_gated else []
    return Figure.of("intervals", chart, "Accuracy, with 95% intervals", subtitle)


def curve(name: str, threat: ThreatResult, measure: str = "robust accuracy") -> Figure:
    limit, corners = threat.limit, _corners(threat)
    end = 1.04 * max(corners[-1][0], limit or 0) or 1.0
    unit = f"{threat.name} radius" if threat.is_norm else threat.unit or "strength"
    rooted = bool(limit and end > charts.LONG_TAIL * limit)
    x = charts.radius_axis("strength", _short(unit), end, rooted)
    x = x.axis(tickCount=5, format="~g", labelOverlap=True, labelSeparation=6)
    y = share_axis("share", measure)
    line = plot([{"strength": strength, "share": value} for strength, value in corners]).encode(x=x, y=y)
    layers = [line.mark_line(interpolate="step-after", color="#999" if threat.problems else COLOURS[0])]
    subtitle = [f"{with_interval(threat.robust)} at the budget."]
    if threat.certified and threat.certified_curve:
        band = plot(_band(corners, threat.certified_curve)).encode(x=x, y=y)
        steps = {"interpolate": "step-after", "color": "#999" if threat.problems else COLOURS[0]}
        area = band.mark_area(fillOpacity=0.18, **steps).encode(y2="attacked:Q")
        layers = [area, band.mark_line(strokeWidth=0.8, **steps), *layers]
        subtitle.append(f"{threat.certified.value:.1%} certified. The truth lies in the band.")
    if limit is not None:
        budget = plot([{"strength": limit, "share": threat.robust.value}]).encode(x=x)
        layers.append(budget.mark_rule(color=COLOURS[1], strokeDash=[5, 3], strokeWidth=1.5))
        layers.append(budget.mark_circle(color=COLOURS[1], size=50, opacity=1).encode(y=y))
    if threat.problems:
        subtitle.append(f"The search {'did not finish' if stopped(threat.problems) else 'is unreliable'}.")
    chart = alt.layer(*layers).properties(width=270, height=190)
    return Figure.of(name, chart, clipped(f"{threat.name}, budget {threat.budget}", 48), subtitle)


def _corners(threat: ThreatResult) -> list[tuple[float, float]]:
    """A few hundred at most, up to the budget or where 1% is left. Thinning never raises the curve."""
    corners, limit = list(threat.curve), threat.limit or 0
    if corners[-1][0] < limit:
        corners.append((limit, min(corners[-1][1], threat.robust.value)))
    last = next((k for k, (at, left) in enumerate(corners) if at >= limit and left <= 0.01), len(corners) - 1)
    radii, heights = np.array(corners[: last + 1], float).T
    radii, heights = thinned(radii, heights, _MOST_CORNERS)
    return list(zip(radii.tolist(), heights.tolist(), strict=True))


def _band(attacked: _Corners, certified: _Corners) -> list[dict[str, float]]:
    """Both curves at each corner of either, as far as the attacked one is drawn."""
    sides = [np.array(one, float).T for one in (certified, attacked)]
    radii = np.unique(np.minimum(np.append(sides[0][0], sides[1][0]), attacked[-1][0]))
    floor, top = (shares[np.searchsorted(own, radii, side="right") - 1] for own, shares in sides)
    rows = np.transpose([radii, np.minimum(floor, top), top]).tolist()
    return [{"strength": at, "share": low, "attacked": high} for at, low, high in rows]


def history(drift: Drift) -> Figure:
    measures = list(dict.fromkeys(name for moment in drift.history for name in moment.accuracies))
    points = [
        {"audit": number, "date": moment.date, "model": moment.model, "measure": measure, "accuracy": share}
        for number, moment in enumerate(drift.history, 1)
        for measure, share in moment.accuracies.items()
        if measure in measures[:MOST_LINES]
    ]
    # Audits are numbered, since several may share a date.
    base = plot(points, width=min(640, 160 + 30 * len(drift.history)), height=220).encode(
        x=alt.X("audit:O", title="audit; the last is this one").axis(labelAngle=0, labelOverlap=True),
        y=share_axis("accuracy", "accuracy"),
        tooltip=["date:N", "model:N", "measure:N", alt.Tooltip("accuracy:Q", format=".1%")],
    )
    chart = charts.dotted_lines(base, line_styles("measure", measures[:MOST_LINES]))
    span = f"From {drift.history[0].date[:10]} to {drift.history[-1].date[:10]}."
    subtitle = [span, *charts.only_first(len(measures), "measures")]
    return Figure.of("history", chart, "Accuracy over time", subtitle)


def risk_curve(name: str, table: RiskTable) -> Figure:
    lines = list(map(_short, table.columns[1 : 1 + MOST_LINES]))
    points = [
        {"at": row[0], "line": line, "share": value}
        for row in table.rows
        for line, value in zip(lines, row[1:], strict=False)
        if isinstance(value, int | float)
    ]
    field = "at:N" if isinstance(table.rows[0][0], str) else "at:Q"
    x = alt.X(field, title=_short(table.columns[0]), sort=None)
    base = plot(points, width=270, height=190).encode(x=x, y=share_axis("share", None))
    chart = charts.dotted_lines(base, line_styles("line", lines))
    subtitle = charts.only_first(len(table.columns) - 1, "lines")
    return Figure.of(name, chart, clipped(table.title, 60), subtitle)


def _short(text: str) -> str:
    return printable(clipped(text, 40))
