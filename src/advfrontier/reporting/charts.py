"""Charts of curves and rankings. One Vega-Lite definition gives the interactive form, SVG, PDF and PNG."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import altair as alt
import numpy as np
import vl_convert

from advfrontier.files import write_atomically
from advfrontier.metrics.areas import upper_limit
from advfrontier.metrics.curves import Curve
from advfrontier.metrics.leaderboard import Growth
from advfrontier.metrics.ranking import Standing
from advfrontier.metrics.statistics import places
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.run import Run

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""

_DASHES = [[1, 0], [7, 3], [2, 2]]
MOST_LINES = len(COLOURS) * len(_DASHES)


@dataclass(frozen=True)
class Figure:
    name: str
    """For files."""
    specification: dict[str, Any]

    @classmethod
    def of(cls, name: str, chart: Any, title: str, subtitle: Sequence[str] = ()) -> "Figure":
        heading = alt.Title(printable(title), subtitle=list(map(printable, subtitle)), anchor="start")
        styled = (
            chart.properties(title=heading)
            .configure_axis(gridColor="#ececec", titleFontWeight="normal", labelLimit=260, labelFontSize=11)
            .configure_legend(labelLimit=300, labelFontSize=11, symbolLimit=0, titleFontWeight="normal")
            .configure_title(subtitleColor="#555", offset=10)
            .configure_view(stroke=None)
        )
        return cls(name, styled.to_dict(validate=False))

    def svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.specification, allowed_base_urls=[])

    def write(self, folder: Path, formats: Sequence[str] = ("svg", "pdf", "png")) -> None:
        svg = self.svg()
        renderers = {
            "svg": svg.encode,
            "pdf": lambda: vl_convert.svg_to_pdf(svg),
            "png": lambda: vl_convert.svg_to_png(svg, scale=3),
        }
        for suffix in formats:
            write_atomically(folder / f"{self.name}.{suffix}", renderers[suffix]())


def line_styles(field: str, names: Sequence[str], among: Sequence[str] = ()) -> dict[str, Any]:
    """A colour and a dash for each name, by its place in `among`, so that all charts agree."""
    among = among if 0 < len(among) <= MOST_LINES else names
    places, domain = [among.index(name) for name in names], list(map(printable, names))
    legend = alt.Legend(title=None, symbolType="stroke", symbolSize=500, symbolStrokeWidth=2)
    colours = alt.Scale(domain=domain, range=[COLOURS[k % len(COLOURS)] for k in places])
    dashes = alt.Scale(domain=domain, range=[_DASHES[k // len(COLOURS) % len(_DASHES)] for k in places])
    return {
        "color": alt.Color(f"{field}:N", scale=colours, legend=legend),
        "strokeDash": alt.StrokeDash(f"{field}:N", scale=dashes, legend=legend),
    }


def plot(values: Sequence[dict[str, Any]], **size: Any) -> Any:
    return alt.Chart({"values": values}, **size)


def only_first(count: int, noun: str) -> list[str]:
    return [f"Only the first {MOST_LINES} of {count} {noun} are drawn."] if count > MOST_LINES else []


_MOST_CORNERS = 500
_TRUE_CURVE = "The true curve lies on or below each line."


def write_curves(runs: Sequence[Run], folder: Path) -> Path:
    """Write curves.svg and curves.png, and return the path of the second."""
    overview(runs).write(folder, ("svg", "png"))
    return folder / "curves.png"


def overview(runs: Sequence[Run]) -> Figure:
    """A panel for each norm, and a line for each of some runs with the same settings."""

    def panel(norm: str) -> Any:
        curves = {run.manifest.model.name: Curve.of_run(run, norm) for run in runs}
        end = 1.04 * max(upper_limit(curve.distances) for curve in curves.values()) or 1.0
        frame = _steps(curves, norm, end).encode(**line_styles("model", list(curves)))
        lines = frame.mark_line(interpolate="step-after", strokeWidth=2)
        bands = _bands({run.manifest.model.name: run for run in runs}, norm, end, frame)
        return (alt.layer(*bands, lines) if bands else lines).properties(width=320, height=200)

    manifest = runs[0].manifest
    effort = f"{manifest.data.samples:,} samples; {manifest.settings.ensemble}, {manifest.budget:,} queries."
    subtitle = [f"{effort} {_TRUE_CURVE}", *_caveats(runs, runs[0].norms)]
    chart = alt.concat(*map(panel, runs[0].norms), columns=2)
    return Figure.of("curves", chart, "Robust accuracy at every radius", subtitle)


def frontier_curves(
    standing: Standing, models: Sequence[str], end: float, marker: float | None = None
) -> Figure:
    """`marker` adds a rule that follows the signal `radius`."""
    curves = dict(zip(standing.names[:MOST_LINES], standing.curves, strict=False))
    steps = partial(_steps, norm=standing.norm, end=end, rooted=has_long_tail(standing, end))
    frame = steps(curves).encode(**line_styles("model", list(curves), models))
    lines = frame.mark_line(interpolate="step-after", strokeWidth=1.8, clip=True)
    runs = {one.name: one.run for one in standing.contenders if one.run}
    drawn = {name: run for name, run in runs.items() if name in curves}
    layers = [*_bands(drawn, standing.norm, end, frame), lines.encode(tooltip="model:N")]
    subtitle = [f"{len(standing.frontier):,} samples. {_TRUE_CURVE}"]
    if len(standing.names) > 1:
        frontier = steps({"frontier": Curve(np.sort(standing.frontier))})
        edge = {"color": "#999", "strokeWidth": 1}
        layers.insert(0, frontier.mark_area(interpolate="step-after", color="#f1f1f1", line=edge, clip=True))
        subtitle.append(
            "Grey is the defence frontier: the best model for each sample. The legend is in order of DOI."
        )
    if marker is not None:
        radius = alt.param(name="radius", value=marker)
        layers.append(
            plot([{}])
            .mark_rule(color="#222")
            .encode(x=alt.XDatum(alt.expr("radius"), type="quantitative"))
            .add_params(radius)
        )
    subtitle += only_first(len(standing.names), "models") + _caveats(list(runs.values()), [standing.norm])
    chart = alt.layer(*layers).properties(width=460, height=300)
    return Figure.of(f"curves-{standing.norm}", chart, f"Robust accuracy in {standing.norm}", subtitle)


def visible_end(standing: Standing) -> float:
    """Far enough to show all but the last 1% of the samples, whose long tail would squeeze the rest."""
    top = np.max(
        [np.where(np.isfinite(one.distances), one.distances, 0) for one in standing.contenders], axis=0
    )
    return 1.04 * float(np.quantile(top[top > 0], 0.99, method="higher")) if top.any() else 1.0


def has_long_tail(standing: Standing, end: float) -> bool:
    """Whether most of what happens would be squeezed against the axis on a linear scale."""
    return bool(end > 12 * np.median(standing.deciles))


def _caveats(runs: Sequence[Run], norms: Sequence[str]) -> list[str]:
    focus = {norm: radius for run in runs for norm, radius in (run.manifest.settings.focus or {}).items()}
    found = [
        f"Focused on {norm} radius {focus[norm]:.4g}: the curve below that radius is loose."
        for norm in norms
        if norm in focus
    ]
    covered = [np.isfinite(run.certified(norm)) for run in runs for norm in norms]
    if covered := [samples for samples in covered if samples.any()]:
        found.append("The true curve lies in the coloured band, whose thin lower edge is certified.")
        if not all(samples.all() for samples in covered):
            found.append("Some samples were left out of the certification, and count as not certified.")
    if any(inconclusive(run.findings(norms)) for run in runs):
        found.append("Inconclusive: the attack failed or did not finish on some samples.")
    return found


def _bands(runs: Mapping[str, Run], norm: str, end: float, frame: Any) -> list[Any]:
    """For each run with certificates, the area from the certified curve up to the attacked one.

    `frame` is a chart with the axes and colours to use.
    """
    layers = []
    for name, run in runs.items():
        radii = run.certified(norm)
        if np.isnan(radii).all():
            continue
        sides = [
            curve.corners(_MOST_CORNERS) for curve in (Curve.of(radii, radii > 0), Curve.of_run(run, norm))
        ]
        corners = np.unique([*sides[0][0], *sides[1][0], end])
        floor, top = (shares[np.searchsorted(own, corners, side="right") - 1] for own, shares in sides)
        points = [
            {"model": printable(name), "radius": radius, "share": low, "attacked": high}
            for radius, low, high in zip(corners.tolist(), floor.tolist(), top.tolist(), strict=True)
        ]
        band, look = frame.properties(data={"values": points}), {"interpolate": "step-after", "clip": True}
        layers.append(band.mark_area(fillOpacity=0.18, **look).encode(y2="attacked:Q"))
        layers.append(band.mark_line(strokeWidth=0.8, **look))
    return layers


def _steps(curves: Mapping[str, Curve], norm: str, end: float, rooted: bool = False) -> Any:
    points = []
    for name, curve in curves.items():
        radii, shares = curve.corners(_MOST_CORNERS)
        corners = zip([*radii, max(end, radii[-1])], [*shares, shares[-1]], strict=True)
        points += [
            {"model": printable(name), "radius": float(r), "share": float(share)} for r, share in corners
        ]
    whole = {"tickMinStep": 1, "format": "d"} if norm == "l0" else {}
    axis: dict[str, Any] = {"tickCount": 6, **whole}
    if rooted:
        ticks = {float(f"{end * (k / 6) ** 2:.1g}") for k in range(7)}
        axis = {"values": sorted(set(map(round, ticks)) if whole else ticks), "format": ".2~r"}
    title = f"{norm} radius" + ", on a square-root scale" * rooted
    return plot(points).encode(
        x=alt.X("radius:Q", title=title, axis=axis).scale(
            type="sqrt" if rooted else "linear", domain=[0, end], nice=False
        ),
        y=alt.Y("share:Q", title="robust accuracy", stack=None)
        .scale(domain=[0, 1])
        .axis(format="%", tickCount=5),
    )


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
