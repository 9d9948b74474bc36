"""AOI against the queries spent."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from advfrontier.frontiers.convergence import Growth
from advfrontier.report.charts.figure import MOST_LINES, Figure, line_styles, only_first, plot
from advfrontier.report.text import printable


def aoi_by_budget(name: str, norm: str, growth: Growth, subtitle: str, among: Sequence[str] = ()) -> Figure:
    lines = list(growth)[:MOST_LINES]
    points: list[dict[str, Any]] = [
        {"line": printable(line), "queries": queries, "aoi": value}
        for line in lines
        for queries, value in growth[line].items()
    ]
    # The axis is cut below the lowest line's end, since lines that start from 0 differ near the top.
    ends = [growth[line][max(growth[line])] for line in lines]
    top = max(1.0, *ends)
    bottom = max(min(point["aoi"] for point in points), min(ends) - max(0.08, (top - min(ends)) / 2))
    padding, styles = max(top - bottom, 0.01) / 25, line_styles("line", lines, among)
    ticks = [step * 10**power for power in range(1, 8) for step in (1, 2, 5)]
    base = plot(points, width=400, height=260).encode(
        x=alt.X("queries:Q", title="queries for each sample")
        .scale(type="log", nice=False, padding=10)
        .axis(values=ticks, format=",d"),
        y=alt.Y("aoi:Q", title="AOI")
        .scale(domain=[bottom - padding, top + padding], nice=False)
        .axis(format="~%", tickCount=6),
        color=styles["color"],
        tooltip=["line:N", "queries:Q", alt.Tooltip("aoi:Q", format=".2%")],
    )
    chart = base.mark_line(strokeWidth=1.8, clip=True).encode(**styles) + base.mark_circle(
        size=22, opacity=1, clip=True
    )
    return Figure.of(
        f"{name}-{norm}",
        chart,
        f"AOI against budget in {norm}",
        [subtitle, *only_first(len(growth), "lines")],
    )
