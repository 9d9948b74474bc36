"""The report as one HTML file that needs no network, as files for a paper, and as HTML for a notebook."""

import base64
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import vl_convert
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from advfrontier.config.quantities import Radius
from advfrontier.files import write_atomically
from advfrontier.metrics.allocation import FitScores
from advfrontier.metrics.leaderboard import Board, growth_of_attacks, growth_of_runs, growth_of_tiers
from advfrontier.metrics.ranking import Rankings, Standing
from advfrontier.reporting import charts, ranking_tables, run_tables
from advfrontier.reporting.charts import (
    Figure,
    aoi_by_budget,
    frontier_curves,
    has_long_tail,
    overview,
    visible_end,
)
from advfrontier.reporting.pictures import fragile_samples
from advfrontier.reporting.ranking_tables import fit_table, leaderboard_table, ranking_table
from advfrontier.reporting.run_tables import UPPER_BOUNDS, checks_table, gain_lines, setting, verdict_line
from advfrontier.reporting.table import TEXT_FORMATS, Table, printable
from advfrontier.runs.findings import Finding, inconclusive, warnings_in
from advfrontier.runs.run import Run
from advfrontier.version import VERSION

_SLIDER_STOPS = 200
_MOST_GALLERIES = 12


@dataclass(frozen=True)
class Part:
    item: Figure | Table
    folded_as: str | None = None
    """The label of a part that is closed at first."""


@dataclass(frozen=True)
class Explorer:
    """Curves with a slider, and each model's exact robust accuracy at each of its stops."""

    live: Figure
    still: Figure
    data: dict[str, Any]


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part] = field(default_factory=list)
    explorer: Explorer | None = None
    lead: str = ""


def model_sections(rankings: Rankings, radii: Sequence[Radius]) -> Iterator[Section]:
    models = list(dict.fromkeys(name for standing in rankings.standings.values() for name in standing.names))
    for norm, standing in rankings.standings.items():
        title, lead = f"Models in {norm}", setting(rankings.runs[0].manifest)[0]
        with_runs = [(one.name, one.run) for one in standing.contenders if one.run]
        checks = [
            Part(checks_table(run, norm, f"checks-{norm}-{place}"), f"The checks on {printable(model)}")
            for place, (model, run) in enumerate(with_runs, 1)
        ]
        if rankings.runs[0].manifest.settings.fixed_radius:  # it has no curve
            yield Section(
                title, [Part(ranking_tables.single_model_table(standing, radii)), *checks], lead=lead
            )
        else:
            parts = [*_model_parts(standing, models, radii), *checks]
            yield Section(title, parts, _explorer(standing, models, radii), lead)


def attack_sections(board: Board) -> Iterator[Section]:
    for norm in board.rows:
        parts = [Part(leaderboard_table(board, norm))]
        if growth := growth_of_attacks(board, norm):
            subtitle = "The best found so far in one run, as a mean over the models."
            parts.append(Part(aoi_by_budget("attacks-by-budget", norm, growth, subtitle)))
        yield Section(f"Attacks in {norm}", parts)


def fit_section(scores: FitScores, norm: str) -> Section:
    which = "held-out" if scores.means(norm, held_out=True) else "fitting"
    subtitle = f"The mean over the {which} models, against the frontier of the whole pool."
    figure = aoi_by_budget("tiers-by-budget", norm, growth_of_tiers(scores, norm), subtitle)
    return Section(f"Ensembles in {norm}", [Part(fit_table(scores, norm)), Part(figure)])


def _model_parts(standing: Standing, models: list[str], radii: Sequence[Radius]) -> Iterator[Part]:
    norm, classes = standing.norm, ranking_tables.class_table(standing)
    if len(standing.names) > 1:
        yield Part(ranking_tables.ranking_table(standing, radii))
        yield Part(charts.doi_intervals(standing))
        yield Part(charts.rank_by_radius(standing, models))
    else:
        yield Part(ranking_tables.single_model_table(standing, radii))
    subtitle = (
        "Each search so far, against the best found on its model. A line still rising needs more queries."
    )
    yield Part(aoi_by_budget("aoi-by-budget", norm, growth_of_runs(standing), subtitle, models))
    yield Part(charts.class_areas(standing, classes))
    if len(standing.names) > 1:
        yield Part(ranking_tables.rank_by_radius_table(standing), "How far ranks move with the radius")
    yield Part(classes, "Each class, as a table")
    with_runs = [(one.name, one.run) for one in standing.contenders if one.run]
    for place, (model, run) in enumerate(with_runs[:_MOST_GALLERIES], 1):
        if figure := fragile_samples(f"fragile-{norm}-{place}", model, run, norm):
            yield Part(figure, None if place == 1 else f"The most fragile samples of {printable(model)}")


def _explorer(standing: Standing, models: list[str], radii: Sequence[Radius]) -> Explorer:
    named = {radius.value: radius.text for radius in radii if radius.applies_to(standing.norm)}
    for one in standing.contenders:
        if one.run and (focus := one.run.focus(standing.norm)) is not None:
            named = {focus: f"{focus:.4g}"} | named
    end = max([visible_end(standing), *(1.04 * radius for radius in named)])
    grid = end * np.linspace(0, 1, _SLIDER_STOPS + 1) ** (2 if has_long_tail(standing, end) else 1)
    rounded = np.floor(grid) if standing.norm == "l0" else [float(f"{radius:.3g}") for radius in grid]
    stops = np.unique([*rounded, *named])
    first = next(iter(named), standing.deciles[len(standing.deciles) // 2])
    start = int(np.abs(stops - first).argmin())
    data = {
        "radii": stops.tolist(),
        "labels": [named.get(stop, f"{stop:g}") for stop in stops.tolist()],
        "start": start,
        "models": list(map(printable, standing.names)),
        "shares": standing.accuracies(stops).tolist(),
    }
    return Explorer(
        frontier_curves(standing, models, end, float(stops[start])),
        frontier_curves(standing, models, end),
        data,
    )


def write_page(
    path: Path,
    sections: Sequence[Section],
    findings: Sequence[Finding],
    verdict: str | None,
    title: str = "Robustness report",
) -> None:
    notices = {"findings": findings, "verdict": verdict, "upper_bounds": UPPER_BOUNDS}
    page = render_page("report.html", sections, __package__, title=title, **notices)
    write_atomically(path, page.encode())


def render_page(template: str, sections: Sequence[Section], package: str = __package__, **values: Any) -> str:
    """`template` is in the templates of `package`, and extends page.html."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
    )
    templates.tests["figure"] = lambda item: isinstance(item, Figure)
    templates.filters.update(downloads=_downloads, printable=printable, verdict_line=verdict_line)
    return templates.get_template(template).render(sections=sections, vega=_vega(), version=VERSION, **values)


def write_files(folder: Path, sections: Sequence[Section]) -> None:
    for section in sections:
        stills = [section.explorer.still] if section.explorer else []
        for item in (*stills, *(part.item for part in section.parts)):
            if isinstance(item, Figure):
                item.write(folder)
                continue
            for suffix, render in TEXT_FORMATS.items():
                write_atomically(folder / f"{item.name}.{suffix}", render(item).encode())


@cache
def _vega() -> str:
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    # Either sequence would end or derail the script element that holds the bundle.
    return re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)


def _downloads(table: Table) -> dict[str, str]:
    encoded = {suffix: base64.b64encode(render(table).encode()) for suffix, render in TEXT_FORMATS.items()}
    return {f"{table.name}.{key}": f"data:text/plain;base64,{text.decode()}" for key, text in encoded.items()}


def run_html(run: Run) -> str:
    clean = run_tables.share(int(run.correct.sum()), run.manifest.data.samples)
    heading = f"{run.manifest.model.name}: {run_tables.effort(run)}. Clean accuracy: {clean}."
    parts: list[str | Table | Figure] = [
        verdict_line(run.verdict()),
        *gain_lines(run),
        heading,
        *run_tables.setting(run.manifest),
    ]
    curves = run_tables.by_radius(run, []) if run.manifest.settings.fixed_radius else overview([run])
    parts += [run_tables.by_norm(run), curves, run_tables.UPPER_BOUNDS]
    return _joined(parts, run.findings())


def rankings_html(rankings: Rankings) -> str:
    def parts() -> Iterator[str | Table | Figure]:
        yield verdict_line(rankings.verdict)
        models = next(iter(rankings.standings.values())).names
        for standing in rankings.standings.values():
            yield ranking_table(standing)
            yield frontier_curves(
                standing, list(dict.fromkeys(models + standing.names)), visible_end(standing)
            )

    return _joined(parts(), rankings.findings)


def board_html(board: Board) -> str:
    return _joined((leaderboard_table(board, norm) for norm in board.rows), board.findings)


def _joined(parts: Iterable[str | Table | Figure], findings: Sequence[Finding]) -> str:
    warnings = [f"{one.severity.title()}: {one}" for one in inconclusive(findings) + warnings_in(findings)]
    # MathJax would otherwise typeset a name with dollar signs in it.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html, [*warnings, *parts]))}</div>'


def _html(part: str | Table | Figure) -> str:
    if isinstance(part, Figure):
        svg = base64.b64encode(part.svg().encode()).decode()
        return f'<p><img alt="{part.name}" src="data:image/svg+xml;base64,{svg}"></p>'
    return part.as_html() if isinstance(part, Table) else f"<p>{html.escape(printable(part))}</p>"
