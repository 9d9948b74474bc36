"""Charts of curves and rankings. One Vega-Lite definition gives the interactive chart, SVG, PDF and PNG."""

import base64
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import altair as alt
import numpy as np
import psutil
import vl_convert

from advfrontier.config.quantities import Radius
from advfrontier.errors import InputError
from advfrontier.metrics.areas import upper_limit
from advfrontier.metrics.band import Band
from advfrontier.metrics.curves import Curve
from advfrontier.metrics.leaderboard import Growth
from advfrontier.metrics.ranking import NormRanking, Rankings
from advfrontier.metrics.statistics import places
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.hardening import ColumnUse
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.run import Run

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""
_DASHES = [[1, 0], [7, 3], [2, 2]]
MOST_LINES = len(COLOURS) * len(_DASHES)
MOST_CORNERS = 500
LONG_TAIL = 12
"""An axis that is this many times the typical radius gets a square-root scale."""
_MOST_CLASSES = 20
_MOST_BARS = 12
_LEGEND = alt.Legend(title=None, symbolType="stroke", symbolSize=500, symbolStrokeWidth=2)
_TRUE_CURVE = "The true curve lies on or below each line."
_DOI_BOUNDS = {"min": "at least", "max": "at most"}
_RENDERER_BYTES = 66 << 30
NO_ROOM = "not drawn, since the renderer reserves 64 GB of address space, and `ulimit -v` allows less."


@cache
def can_draw() -> bool:
    """The renderer hardly uses what it reserves, but ends the process if that is refused."""
    if sys.platform == "win32":
        return True
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return limit == resource.RLIM_INFINITY or limit > _RENDERER_BYTES + psutil.Process().memory_info().vms


@dataclass(frozen=True)
class Figure:
    name: str
    """For files."""
    specification: dict[str, Any]

    @classmethod
    def of(cls, name: str, chart: Any, title: str = "", subtitle: Sequence[str] = ()) -> "Figure":
        styled = (
            (_titled(chart, title, subtitle) if title else chart)
            .configure_axis(gridColor="#ececec", titleFontWeight="normal", labelLimit=260, labelFontSize=11)
            .configure_legend(labelLimit=300, labelFontSize=11, symbolLimit=0, titleFontWeight="normal")
            .configure_title(subtitleColor="#555", offset=10)
            .configure_view(stroke=None)
        )
        return cls(name, styled.to_dict(validate=False))

    def svg(self) -> str:
        if not can_draw():
            raise InputError(f"The chart {self.name} was {NO_ROOM} Run this without that limit.")
        return vl_convert.vegalite_to_svg(self.specification, allowed_base_urls=[])

    def as_html(self) -> str:
        """An image, which needs no script."""
        if not can_draw():
            return f"<p>A chart was {NO_ROOM}</p>"
        svg = base64.b64encode(self.svg().encode()).decode()
        return f'<p><img alt="{self.name}" src="data:image/svg+xml;base64,{svg}"></p>'

    def files(self, with_pdf: bool = True) -> dict[str, bytes]:
        svg = self.svg()
        files = {f"{self.name}.svg": svg.encode(), f"{self.name}.png": vl_convert.svg_to_png(svg, scale=3)}
        return files | {f"{self.name}.pdf": vl_convert.svg_to_pdf(svg)} if with_pdf else files


def _titled(chart: Any, title: str, subtitle: Sequence[str]) -> Any:
    lines = list(map(printable, subtitle))
    return chart.properties(title=alt.Title(printable(title), subtitle=lines, anchor="start"))


def plot(rows: Sequence[Mapping[str, Any]], **size: Any) -> Any:
    """A chart of these rows, whose text is made printable."""
    values = [{k: printable(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    return alt.Chart({"values": values}, **size)


def line_styles(field: str, names: Sequence[str], among: Sequence[str] = ()) -> dict[str, Any]:
    """A colour and a dash for each name, by its place in `among`, so that all charts agree."""
    among = among if 0 < len(among) <= MOST_LINES else names
    order, domain = [among.index(name) for name in names], list(map(printable, names))
    colours = alt.Scale(domain=domain, range=[COLOURS[k % len(COLOURS)] for k in order])
    dashes = alt.Scale(domain=domain, range=[_DASHES[k // len(COLOURS) % len(_DASHES)] for k in order])
    return {
        "color": alt.Color(f"{field}:N", scale=colours, legend=_LEGEND),
        "strokeDash": alt.StrokeDash(f"{field}:N", scale=dashes, legend=_LEGEND),
    }


def share_axis(field: str, title: str | None, channel: Any = alt.Y) -> Any:
    return channel(f"{field}:Q", title=title, stack=None).scale(domain=[0, 1]).axis(format="%", tickCount=5)


def dotted_lines(base: Any, styles: Mapping[str, Any], clip: bool = False) -> Any:
    dots = base.mark_circle(size=32, opacity=1, clip=clip).encode(color=styles["color"])
    return base.mark_line(strokeWidth=1.8, clip=clip).encode(**styles) + dots


def cell_labels(base: Any, field: str, number: str, dark_above: float) -> Any:
    """The values of a heat map, in white on its dark cells."""
    ink = alt.condition(f"abs(datum.{field}) > {dark_above}", alt.value("white"), alt.value("black"))
    labels = base.transform_filter(f"isValid(datum.{field})").mark_text(fontSize=10)
    return labels.encode(text=alt.Text(f"{field}:Q", format=number), color=ink)


def only_first(count: int, noun: str) -> list[str]:
    return [f"Only the first {MOST_LINES} of {count} {noun} are drawn."] if count > MOST_LINES else []


def column_shares(name: str, uses: Sequence[ColumnUse]) -> Figure:
    """Of the columns with the largest shares. Each keeps a bar of its own, however its name is cut."""
    bars = [
        {"column": f"{place}. {one.column}", "share": one.share, "changed in": one.frequency}
        for place, one in enumerate(uses[:_MOST_BARS], 1)
        if one.follows is None
    ]
    chart = plot(bars, width=420, height=alt.Step(20)).mark_bar(color=COLOURS[0])
    chart = chart.encode(
        x=alt.X("share:Q", title="mean share of a point's distance").axis(format="%", tickCount=5),
        y=alt.Y("column:N", title=None, sort=None).axis(labelExpr="replace(datum.value, /^[0-9]+. /, '')"),
        tooltip=["column:N", alt.Tooltip("share:Q", format=".1%"), alt.Tooltip("changed in:Q", format=".0%")],
    )
    return Figure.of(name, chart, "The most used columns")


def write_curves(runs: Sequence[Run], folder: Path) -> Path:
    """Write curves.svg and curves.png, and return the path of the second."""
    outputs = Outputs(folder, "evaluate")
    stem = outputs.free_name("curves", (".svg", ".png"))
    outputs.write_all(Figure.of(stem, overview(runs, runs[0].with_curves, shown=str)).files(with_pdf=False))
    return folder / f"{stem}.png"


def _inert(text: str) -> str:
    """Altair shows a chart by writing its data, unescaped, into a script element."""
    return re.sub("<(?=[/!])", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", text)


def overview(
    runs: Sequence[Run],
    norms: Sequence[str],
    radii: Sequence[Radius] = (),
    shown: Callable[[str], str] = _inert,
) -> Any:
    """A panel for each norm, a line for each of some runs with the same settings, and a rule at each radius.

    The chart has no `config`, with which Altair would refuse to layer or concatenate it. Its colours
    have no domain, so that a line which is layered on later gets the next one. Users' text passes through
    `shown`.
    """
    colour = alt.Color("model:N", legend=_LEGEND, sort=None).scale(range=COLOURS)
    measure = _measure(runs[0].manifest.attacked_class)

    def panel(norm: str) -> Any:
        named = {shown(_legend_name(run, norm)): run for run in runs}
        curves = {name: Curve.of_run(run, norm) for name, run in named.items()}
        marks = [radius.value for radius in radii if radius.applies_to(norm)]
        end = 1.04 * max(*marks, *(upper_limit(curve.distances) for curve in curves.values()), 0) or 1.0
        end = min(end, runs[0].limit(norm))
        frame = _steps(curves, norm, end, measure).encode(color=colour)
        layers = [*_bands(named, norm, end, frame), frame.mark_line(interpolate="step-after", strokeWidth=2)]
        if marks:
            rules = plot([{"radius": mark} for mark in marks]).mark_rule(color="#555", strokeDash=[4, 3])
            layers.append(rules.encode(x="radius:Q"))
        return alt.layer(*layers).properties(width=320, height=200)

    manifest = runs[0].manifest
    effort = f"{manifest.data.samples:,} samples; {manifest.settings.ensemble}, {manifest.effort}."
    subtitle = [f"{shown(effort)} {_TRUE_CURVE}", *_caveats(runs, norms)]
    chart = alt.concat(*map(panel, norms), columns=2) if len(norms) > 1 else panel(norms[0])
    return _titled(chart, f"{measure.capitalize()} at every radius", subtitle)


def _legend_name(run: Run, norm: str) -> str:
    """A chart that is layered on another loses its subtitle, so the legend carries the warning too."""
    name = run.manifest.model.name
    return f"{name} (inconclusive)" if inconclusive(run.findings([norm])) else name


def frontier_curves(ranking: NormRanking, models: Sequence[str], end: float, marker: float | None) -> Figure:
    """`marker` adds a rule that follows the signal `radius`."""
    curves = dict(zip(ranking.names[:MOST_LINES], ranking.curves, strict=False))
    measure = _measure(ranking.attacked_class)
    steps = partial(_steps, norm=ranking.norm, end=end, measure=measure, rooted=has_long_tail(ranking, end))
    frame = steps(curves).encode(**line_styles("model", list(curves), models))
    lines = frame.mark_line(interpolate="step-after", strokeWidth=1.8, clip=True)
    drawn = {name: run for name, run in ranking.runs.items() if name in curves}
    layers = [*_bands(drawn, ranking.norm, end, frame), lines.encode(tooltip="model:N")]
    subtitle = [f"{len(ranking.frontier):,} samples. {_TRUE_CURVE}"]
    if len(ranking.names) > 1:
        frontier = steps({"frontier": Curve.of(ranking.frontier)})
        edge = {"color": "#999", "strokeWidth": 1}
        layers.insert(0, frontier.mark_area(interpolate="step-after", color="#f1f1f1", line=edge, clip=True))
        explained = "Grey is the defence frontier: the best model for each sample."
        subtitle.append(f"{explained} The legend is in order of DOI.")
    if marker is not None:
        rule = plot([{}]).mark_rule(color="#222").add_params(alt.param(name="radius", value=marker))
        layers.append(rule.encode(x=alt.XDatum(alt.expr("radius"), type="quantitative")))
    subtitle += only_first(len(ranking.names), "models")
    subtitle += _caveats(list(ranking.runs.values()), [ranking.norm])
    chart = alt.layer(*layers).properties(width=460, height=300)
    return Figure.of(f"curves-{ranking.norm}", chart, f"{measure.capitalize()} in {ranking.norm}", subtitle)


def ranking_curves(rankings: Rankings) -> list[Figure]:
    names = rankings.model_names
    return [frontier_curves(one, names, visible_end(one), None) for one in rankings.by_norm.values()]


def visible_end(ranking: NormRanking) -> float:
    """Far enough to show all but the last 1% of the samples, whose long tail would squeeze the rest."""
    top = np.nan_to_num([one.distances for one in ranking.models], posinf=0).max(0)
    return 1.04 * float(np.quantile(top[top > 0], 0.99, method="higher")) if top.any() else 1.0


def has_long_tail(ranking: NormRanking, end: float) -> bool:
    """Whether most of what happens would be squeezed against the axis on a linear scale."""
    return bool(end > LONG_TAIL * np.median(ranking.deciles))


def _caveats(runs: Sequence[Run], norms: Sequence[str]) -> list[str]:
    focus = {norm: radius for norm in norms for run in runs if (radius := run.focus(norm)) is not None}
    loose = "the curve below that radius is loose"
    found = [f"Focused on {norm} radius {radius:.4g}: {loose}." for norm, radius in focus.items()]
    covered = [~np.isnan(run.certified(norm)) for run in runs for norm in norms]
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
        if not (proofs := Band.of_run(run, norm)).certificates:
            continue
        sides = [one.corners(MOST_CORNERS) for one in (Curve.of(proofs.lower), Curve.of_run(run, norm))]
        corners = np.unique([*sides[0][0], *sides[1][0], end])
        floor, top = (shares[np.searchsorted(own, corners, side="right") - 1] for own, shares in sides)
        rows = np.transpose([corners, floor, top]).tolist()
        points = [{"model": name, "radius": at, "share": low, "attacked": high} for at, low, high in rows]
        band, steps = frame.properties(data=plot(points).data), {"interpolate": "step-after", "clip": True}
        layers.append(area := band.mark_area(fillOpacity=0.18, **steps).encode(y2="attacked:Q"))
        area.encoding.strokeDash = alt.Undefined  # an area has none, and the browser would warn of it
        layers.append(band.mark_line(strokeWidth=0.8, **steps))
    return layers


def _measure(attacked_class: str | None) -> str:
    return "robust accuracy" if attacked_class is None else "recall under attack"


def _steps(curves: Mapping[str, Curve], norm: str, end: float, measure: str, rooted: bool = False) -> Any:
    points = []
    for name, curve in curves.items():
        radii, shares = curve.corners(MOST_CORNERS)
        corners = zip([*radii, max(end, radii[-1])], [*shares, shares[-1]], strict=True)
        points += [{"model": name, "radius": float(r), "share": float(share)} for r, share in corners]
    whole = {"tickMinStep": 1, "format": "d"} if norm == "l0" else {}
    axis: dict[str, Any] = {"tickCount": 6, **whole}
    if rooted:
        ticks = {float(f"{end * (k / 6) ** 2:.1g}") for k in range(7)}
        axis = {"values": sorted(set(map(round, ticks)) if whole else ticks), "format": ".2~r"}
    x = radius_axis("radius", f"{norm} radius", end, rooted).axis(**axis)
    return plot(points).encode(x=x, y=share_axis("share", measure))


def radius_axis(field: str, title: str, end: float, rooted: bool) -> Any:
    x = alt.X(f"{field}:Q", title=f"{title}, on a square-root scale" if rooted else title)
    return x.scale(type="sqrt" if rooted else "linear", domain=[0, end], nice=False)


def aoi_by_budget(name: str, norm: str, growth: Growth, subtitle: str, among: Sequence[str] = ()) -> Figure:
    lines = list(growth)[:MOST_LINES]
    points: list[dict[str, Any]] = [
        {"line": line, "queries": queries, "aoi": aoi}
        for line in lines
        for queries, aoi in growth[line].items()
    ]
    # The axis is cut below the lowest line's end, since lines that start from 0 differ near the top.
    ends = [growth[line][max(growth[line])] for line in lines]
    top = max(1.0, *ends)
    bottom = max(min(point["aoi"] for point in points), min(ends) - max(0.08, (top - min(ends)) / 2))
    padding = max(top - bottom, 0.01) / 25
    ticks = [step * 10**power for power in range(1, 8) for step in (1, 2, 5)]
    x = alt.X("queries:Q", title="queries for each sample").scale(type="log", nice=False, padding=10)
    y = alt.Y("aoi:Q", title="AOI").scale(domain=[bottom - padding, top + padding], nice=False)
    base = plot(points, width=400, height=260).encode(
        x=x.axis(values=ticks, format=",d"),
        y=y.axis(format="~%", tickCount=6),
        tooltip=["line:N", "queries:Q", alt.Tooltip("aoi:Q", format=".2%")],
    )
    chart = dotted_lines(base, line_styles("line", lines, among), clip=True)
    notes = [subtitle, *only_first(len(growth), "lines")]
    return Figure.of(f"{name}-{norm}", chart, f"AOI against budget in {norm}", notes)


def doi_intervals(ranking: NormRanking) -> Figure:
    rows = [{key: row[key] for key in row if key == "model" or key.startswith("doi")} for row in ranking.rows]
    base = plot(rows, width=300, height=alt.Step(22)).encode(y=_rows_of(ranking.names))
    x = alt.X("doi_low:Q", title="DOI").scale(zero=False)
    whiskers = base.mark_rule(color=COLOURS[0], strokeWidth=2).encode(x=x, x2="doi_high:Q")
    dots = base.mark_circle(color=COLOURS[0], size=70, opacity=1)
    chart = whiskers + dots.encode(x="doi:Q", tooltip=alt.Tooltip("doi:Q", format=".3f"))
    subtitle = ["With 95% bootstrap intervals. Overlap is no tie: the table tests each pair."]
    if ranking.has_certificates:
        ends = [alt.Tooltip(f"doi_{end}:Q", title=title, format=".3f") for end, title in _DOI_BOUNDS.items()]
        bounds = base.mark_rule(color=COLOURS[0], strokeWidth=14, opacity=0.2)
        chart = (
            bounds.encode(x=alt.X("doi_min:Q", title="DOI").scale(zero=False), x2="doi_max:Q", tooltip=ends)
            + chart
        )
        subtitle.append("On these samples, the true DOI lies in the pale band, by the certificates.")
    return Figure.of(f"doi-{ranking.norm}", chart, f"Defence Optimality Index in {ranking.norm}", subtitle)


def rank_by_radius(ranking: NormRanking, models: Sequence[str]) -> Figure:
    norm, names = ranking.norm, ranking.names[:MOST_LINES]
    ranks = places(ranking.accuracies(ranking.deciles))[:MOST_LINES]
    points = [
        {"model": name, "radius": float(radius), "rank": int(rank)}
        for name, own in zip(names, ranks, strict=True)
        for radius, rank in zip(ranking.deciles, own, strict=True)
    ]
    lowest = max(2, int(ranks.max()))
    y = alt.Y("rank:Q").scale(domain=[lowest + 0.4, 0.6], nice=False)
    base = plot(points, width=460, height=min(24 * lowest + 20, 420)).encode(
        x=alt.X("radius:O", title=f"{norm} radius").axis(format=".3~g", labelAngle=0),
        y=y.axis(values=list(range(1, lowest + 1)), format="d"),
        tooltip=["model:N", "rank:Q"],
    )
    subtitle = ["The radii are the deciles of all distances. Equal accuracies share a rank."]
    subtitle += only_first(len(ranking.names), "models")
    chart = dotted_lines(base, line_styles("model", names, models))
    return Figure.of(f"rank-by-radius-{norm}", chart, f"Rank against {norm} radius", subtitle)


def class_areas(ranking: NormRanking, classes: Table) -> Figure:
    names, totals = ranking.names[:MOST_LINES], defaultdict[Any, float](float)
    rows: list[Any] = [row for row in classes.rows if row[0] in names]
    for _, label, *_, area in rows:
        totals[label] += area
    shown = set(sorted(totals, key=totals.__getitem__)[:_MOST_CLASSES])
    cells = [
        {"model": model, "class": label, "samples": samples, "clean": clean, "area": area}
        for model, label, samples, clean, _, area in rows
        if label in shown
    ]
    top = max(cell["area"] for cell in cells) or 1.0
    base = plot(cells, width=alt.Step(46), height=alt.Step(24))
    base = base.encode(x=alt.X("class:O").axis(labelAngle=0), y=_rows_of(names))
    tiles = base.mark_rect(stroke="white").encode(
        color=alt.Color("area:Q", legend=None).scale(scheme="blues", domain=[0, top]),
        tooltip=["model:N", "class:O", "samples:Q", alt.Tooltip("clean:Q", format=".1%")],
    )
    labels = cell_labels(base, "area", f".{max(0, 2 - math.floor(math.log10(top)))}f", 0.6 * top)
    subtitle = ["The area under each class's curve, which is its mean distance. Darker is more robust."]
    if len(totals) > _MOST_CLASSES:
        subtitle.append(f"The {_MOST_CLASSES} weakest of {len(totals)} classes.")
    subtitle += only_first(len(ranking.names), "models")
    return Figure.of(classes.name, tiles + labels, f"Robustness of each class in {ranking.norm}", subtitle)


def _rows_of(names: Sequence[str]) -> Any:
    y = alt.Y("model:N", title=None).scale(domain=list(map(printable, names)))
    return y.axis(ticks=False, domain=False, labelPadding=6)
