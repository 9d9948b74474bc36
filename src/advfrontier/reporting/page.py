"""The report as one HTML file that needs no network, as files for a paper, and as HTML for a notebook."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from advfrontier.config.quantities import Radius
from advfrontier.metrics.allocation import FitScores
from advfrontier.metrics.changes import Changes, is_table
from advfrontier.metrics.gains import radii_in
from advfrontier.metrics.leaderboard import Board, growth_of_attacks, growth_of_runs, growth_of_tiers
from advfrontier.metrics.ranking import NormRanking, Rankings
from advfrontier.reporting import charts, columns, ranking_tables, run_tables
from advfrontier.reporting.charts import Figure
from advfrontier.reporting.pictures import fragile_samples
from advfrontier.reporting.table import TEXT_FORMATS, Table, printable
from advfrontier.runs import upgrade
from advfrontier.runs.findings import Finding
from advfrontier.runs.hardening import HardenedDistances
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.outputs import Outputs
from advfrontier.version import VERSION

_SLIDER_STOPS = 200
_MOST_GALLERIES = 12
_MOST_ROWS = 50
_WIDEST_TABLE = 500
_HOW_TO_HARDEN = "To see what making a column immutable would gain, run: advfrontier harden MODEL DIR --eps R"

Item = Figure | Table


@dataclass(frozen=True)
class CurveSlider:
    """Curves with a slider, and each model's exact robust accuracy at each of its stops."""

    live: Figure
    still: Figure
    data: dict[str, Any]


@dataclass
class PageSection:
    title: str
    shown: list[Item] = field(default_factory=list)
    folded: dict[str, Item] = field(default_factory=dict)
    """What is closed at first, by its label."""
    introduction: str = ""
    slider: CurveSlider | None = None

    @property
    def contents(self) -> list[Item]:
        return [*([self.slider.still] if self.slider else []), *self.shown, *self.folded.values()]


def model_sections(rankings: Rankings, radii: Sequence[Radius]) -> Iterator[PageSection]:
    introduction = run_tables.setting(rankings.runs[0].manifest)[0]
    for norm, ranking in rankings.by_norm.items():
        section = PageSection(f"Models in {norm}", introduction=introduction)
        if any(run.at_one_radius(norm) for run in ranking.runs.values()):  # it has no curve
            section.shown.append(ranking_tables.single_model_table(ranking, radii))
        else:
            _fill(section, ranking, rankings.model_names, radii)
        for place, (model, run) in enumerate(ranking.runs.items(), 1):
            table = run_tables.checks_table(run, norm)
            section.folded[f"The checks on {model}"] = replace(table, name=f"{table.name}-{place}")
        yield section
        if _has_columns(rankings.runs[0].manifest):
            yield _columns_section(ranking, radii)


def _has_columns(manifest: Manifest) -> bool:
    """An array that is wider than any table holds a picture or the like."""
    return is_table(manifest) and bool(manifest.columns or manifest.data.shape[0] <= _WIDEST_TABLE)


def _columns_section(ranking: NormRanking, radii: Sequence[Radius]) -> PageSection:
    """The first model's tables are open, and the others' are folded."""
    norm = ranking.norm
    section = PageSection(f"What to fix in {norm}")
    for place, (model, run) in enumerate(list(ranking.runs.items())[:_MOST_GALLERIES], 1):
        eps, hardened, suffix = radii_in(run, norm, radii), HardenedDistances.read(run), f"{norm}-{place}"
        if hardened and not eps:
            eps = radii_in(run, norm, hardened.radii)
        changes = Changes.of([run], norm, max(eps, default=None))
        where = f"{model} in {norm}" + (f", within {max(eps):.4g}" if eps else "")
        uses = changes.usage()
        usage = columns.usage_table(f"columns-{suffix}", f"The columns that the attacks use on {where}", uses)
        parts: list[Table] = [usage]
        if hardened and hardened.searches:
            title = f"What making a column immutable would gain for {model}"
            gains = columns.gains_of(run, norm, hardened, radii)
            parts.append(columns.gains_table(f"gains-{suffix}", title, gains, bool(ranking.attacked_class)))
        if place == 1:
            chart = [charts.column_shares(f"shares-{suffix}", uses)] if uses else []
            section.shown += [*chart, *parts]
            section.introduction = "" if uses else f"No adversarial point was found for {where}. "
            section.introduction += "" if len(parts) > 1 else _HOW_TO_HARDEN
        else:
            section.folded |= {table.title: table for table in parts}
        nearest = changes.nearest(run.rows, run.column(norm, "distance"), _MOST_ROWS)
        title = f"Each row's change for {where}"
        section.folded[title] = columns.changes_table(f"changes-{suffix}", title, nearest)
    return section


def attack_sections(board: Board) -> Iterator[PageSection]:
    for norm in board.rows:
        shown: list[Item] = [ranking_tables.leaderboard_table(board, norm)]
        if growth := growth_of_attacks(board, norm):
            subtitle = "The best found so far in one run, as a mean over the models."
            shown.append(charts.aoi_by_budget("attacks-by-budget", norm, growth, subtitle))
        yield PageSection(f"Attacks in {norm}", shown)


def fit_section(scores: FitScores, norm: str) -> PageSection:
    which = "held-out" if scores.means(norm, held_out=True) else "fitting"
    subtitle = f"The mean over the {which} models, against the frontier of the whole pool."
    figure = charts.aoi_by_budget("tiers-by-budget", norm, growth_of_tiers(scores, norm), subtitle)
    return PageSection(f"Ensembles in {norm}", [ranking_tables.fit_table(scores, norm), figure])


def _fill(section: PageSection, ranking: NormRanking, models: list[str], radii: Sequence[Radius]) -> None:
    norm, classes = ranking.norm, ranking_tables.class_table(ranking)
    shown, folded, section.slider = section.shown, section.folded, _slider(ranking, models, radii)
    if len(ranking.names) > 1:
        shown += [ranking_tables.ranking_table(ranking, radii), charts.doi_intervals(ranking)]
        shown.append(charts.rank_by_radius(ranking, models))
        folded["How far ranks move with the radius"] = ranking_tables.rank_by_radius_table(ranking)
    else:
        shown.append(ranking_tables.single_model_table(ranking, radii))
    note = "Each search so far, against the best found on its model. A line still rising needs more queries."
    shown.append(charts.aoi_by_budget("aoi-by-budget", norm, growth_of_runs(ranking), note, models))
    shown.append(charts.class_areas(ranking, classes))
    folded["Each class, as a table"] = classes
    for place, (model, run) in enumerate(list(ranking.runs.items())[:_MOST_GALLERIES], 1):
        if (figure := fragile_samples(f"fragile-{norm}-{place}", model, run, norm)) and place == 1:
            shown.append(figure)
        elif figure:
            folded[f"The most fragile samples of {model}"] = figure


def _slider(ranking: NormRanking, models: list[str], radii: Sequence[Radius]) -> CurveSlider:
    named = {radius.value: radius.text for radius in radii if radius.applies_to(ranking.norm)}
    for run in ranking.runs.values():
        if (focus := run.focus(ranking.norm)) is not None:
            named = {focus: f"{focus:.4g}"} | named
    end = min(max([charts.visible_end(ranking), *(1.04 * radius for radius in named)]), ranking.searched)
    grid = end * np.linspace(0, 1, _SLIDER_STOPS + 1) ** (2 if charts.has_long_tail(ranking, end) else 1)
    rounded = np.floor(grid) if ranking.norm == "l0" else [float(f"{radius:.3g}") for radius in grid]
    stops = np.unique(np.minimum([*rounded, *named], ranking.searched))
    first = next(iter(named), ranking.deciles[len(ranking.deciles) // 2])
    start = int(np.abs(stops - first).argmin())
    data = {
        "radii": stops.tolist(),
        "labels": [named.get(stop, f"{stop:g}") for stop in stops.tolist()],
        "start": start,
        "measure": "recall under attack" if ranking.attacked_class else "robust accuracy",
        "models": list(map(printable, ranking.names)),
        "shares": ranking.accuracies(stops).tolist(),
        "certified": ranking.certified_accuracies(stops).tolist() if ranking.has_certificates else None,
    }
    live, still = (charts.frontier_curves(ranking, models, end, at) for at in (float(stops[start]), None))
    return CurveSlider(live, still, data)


class PageFiles:
    """Where a command's page goes, and its charts and tables if they are wanted as files too."""

    def __init__(self, page: Path, figures: Path | None, command: str) -> None:
        (self._outputs, self._name), self._figures = Outputs.beside(page, command), None
        if figures is not None:
            self._figures = Outputs(figures, command, job=f"{page.absolute().parent.name}/{page.name}")
            for name, content in upgrade.tables_in_page(page).items():
                self._figures.expect(name, content)

    def check(self, stems: Iterable[str]) -> None:
        """Before long work. `stems` are patterns for the names that its charts and tables can have."""
        self._outputs.check(self._name)
        if self._figures:
            patterns = (f"{stem}.{end}" for stem in stems for end in ("svg", "png", "pdf", *TEXT_FORMATS))
            self._figures.check(*self._figures.matching(patterns))

    def write(
        self, title: str, sections: Sequence[PageSection], findings: Sequence[Finding], verdict: str | None
    ) -> None:
        """The earlier page's charts and tables go with it."""
        values = {"title": title, "findings": findings, "verdict": verdict, "wording": run_tables}
        page = render_page("report.html", sections, **values).encode()
        self._outputs.expect(self._name, page)
        self._outputs.check(self._name)
        if self._figures:
            files = dict(file for section in sections for item in section.contents for file in _files(item))
            self._figures.write_all(files)
            self._figures.prune(keep=files)
        self._outputs.write(self._name, page)


def render_page(template: str, sections: Sequence[PageSection], **values: Any) -> str:
    """`template` extends page.html."""
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.tests["figure"] = lambda item: isinstance(item, Figure)
    templates.filters.update(downloads=_downloads, printable=printable)
    page = templates.get_template(template).render(sections=sections, vega=_vega(), version=VERSION, **values)
    return page.lstrip()  # a blank first line marks a page from before the record of outputs


def _files(item: Item) -> Iterable[tuple[str, bytes]]:
    if isinstance(item, Figure):
        return item.files().items()
    return ((f"{item.name}.{suffix}", render(item).encode()) for suffix, render in TEXT_FORMATS.items())


@cache
def _vega() -> str:
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    # Either sequence would end or derail the script element that holds the bundle.
    return re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)


def _downloads(table: Table) -> dict[str, str]:
    return {name: f"data:text/plain;base64,{base64.b64encode(text).decode()}" for name, text in _files(table)}
