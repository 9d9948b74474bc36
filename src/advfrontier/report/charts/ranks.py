"""Where models stand: by DOI, at each radius, and in each class."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import altair as alt

from advfrontier.frontiers.standing import Standing
from advfrontier.metrics.pairs import places
from advfrontier.report.charts.figure import COLOURS, MOST_LINES, Figure, line_styles, only_first, plot
from advfrontier.report.table import Table
from advfrontier.report.text import printable

_MOST_CLASSES = 20


def doi_intervals(standing: Standing) -> Figure:
    rows = [
        {key: row[key] for key in ("doi", "doi_low", "doi_high")} | {"model": printable(row["model"])}
        for row in standing.rows
    ]
    base = plot(rows, width=300, height=alt.Step(22)).encode(y=_rows_of([row["model"] for row in rows]))
    whiskers = base.mark_rule(color=COLOURS[0], strokeWidth=2).encode(
        x=alt.X("doi_low:Q", title="DOI").scale(zero=False), x2="doi_high:Q"
    )
    dots = base.mark_circle(color=COLOURS[0], size=70, opacity=1).encode(
        x="doi:Q", tooltip=alt.Tooltip("doi:Q", format=".3f")
    )
    subtitle = ["With 95% bootstrap intervals. Overlap is no tie: the table tests each pair."]
    return Figure.of(
        f"doi-{standing.norm}", whiskers + dots, f"Defence Optimality Index in {standing.norm}", subtitle
    )


def rank_by_radius(standing: Standing, models: Sequence[str]) -> Figure:
    names, ranks = standing.names[:MOST_LINES], places(standing.accuracies(standing.deciles))
    points = [
        {"model": printable(name), "radius": float(radius), "rank": int(rank)}
        for name, own in zip(names, ranks, strict=False)
        for radius, rank in zip(standing.deciles, own, strict=True)
    ]
    styles, lowest = line_styles("model", names, models), max(2, int(ranks[:MOST_LINES].max()))
    base = plot(points, width=460, height=min(24 * lowest + 20, 420)).encode(
        x=alt.X("radius:O", title=f"{standing.norm} radius").axis(format=".3~g", labelAngle=0),
        y=alt.Y("rank:Q")
        .scale(domain=[lowest + 0.4, 0.6], nice=False)
        .axis(values=list(range(1, lowest + 1)), format="d"),
        color=styles["color"],
        tooltip=["model:N", "rank:Q"],
    )
    chart = base.mark_line(strokeWidth=2).encode(**styles) + base.mark_circle(size=40, opacity=1)
    subtitle = ["The radii are the deciles of all distances. Equal accuracies share a rank."]
    subtitle += only_first(len(standing.names), "models")
    return Figure.of(
        f"rank-by-radius-{standing.norm}", chart, f"Rank against {standing.norm} radius", subtitle
    )


def class_areas(standing: Standing, classes: Table) -> Figure:
    names, totals = standing.names[:MOST_LINES], defaultdict[Any, float](float)
    rows: list[Any] = [row for row in classes.rows if row[0] in names]
    for _, label, *_, area in rows:
        totals[label] += area
    shown = set(sorted(totals, key=totals.__getitem__)[:_MOST_CLASSES])
    cells = [
        {"model": printable(model), "class": label, "samples": samples, "clean": clean, "area": area}
        for model, label, samples, clean, _, area in rows
        if label in shown
    ]
    top = max(cell["area"] for cell in cells) or 1.0
    digits = f".{max(0, 2 - math.floor(math.log10(top)))}f"
    base = plot(cells, width=alt.Step(46), height=alt.Step(24)).encode(
        x=alt.X("class:O").axis(labelAngle=0), y=_rows_of(list(map(printable, names)))
    )
    tiles = base.mark_rect(stroke="white").encode(
        color=alt.Color("area:Q", legend=None).scale(scheme="blues", domain=[0, top]),
        tooltip=["model:N", "class:O", "samples:Q", alt.Tooltip("clean:Q", format=".1%")],
    )
    labels = base.mark_text(fontSize=10).encode(
        text=alt.Text("area:Q", format=digits),
        color=alt.condition(f"datum.area > {0.6 * top}", alt.value("white"), alt.value("black")),
    )
    subtitle = ["The area under each class's curve, which is its mean distance. Darker is more robust."]
    subtitle += [f"The {_MOST_CLASSES} weakest of {len(totals)} classes."] * (len(totals) > _MOST_CLASSES)
    subtitle += only_first(len(standing.names), "models")
    return Figure.of(classes.name, tiles + labels, f"Robustness of each class in {standing.norm}", subtitle)


def _rows_of(names: Sequence[str]) -> Any:
    return (
        alt.Y("model:N", title=None).scale(domain=list(names)).axis(ticks=False, domain=False, labelPadding=6)
    )
