"""Results as HTML for a notebook. It has no scripts, so it also shows where they are stripped."""

import base64
import html
from collections.abc import Iterable, Iterator

from advfrontier.frontiers.leaderboard import Board
from advfrontier.frontiers.ranking import Rankings
from advfrontier.report import run_tables
from advfrontier.report.attack_tables import leaderboard_table
from advfrontier.report.charts.curves import frontier_curves, overview, visible_end
from advfrontier.report.charts.figure import Figure
from advfrontier.report.ranking_tables import ranking_table
from advfrontier.report.table import Table
from advfrontier.report.text import printable
from advfrontier.report.verdicts import gain_lines, verdict_line
from advfrontier.run import Run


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
    return _joined(parts, run.cautions(), run.faults())


def rankings_html(rankings: Rankings) -> str:
    def parts() -> Iterator[str | Table | Figure]:
        yield verdict_line(rankings.verdict)
        models = next(iter(rankings.standings.values())).names
        for standing in rankings.standings.values():
            yield ranking_table(standing)
            yield frontier_curves(
                standing, list(dict.fromkeys(models + standing.names)), visible_end(standing)
            )

    return _joined(parts(), rankings.cautions, rankings.faults)


def board_html(board: Board) -> str:
    return _joined((leaderboard_table(board, norm) for norm in board.rows), board.cautions, board.faults)


def _joined(parts: Iterable[str | Table | Figure], cautions: list[str], faults: list[str]) -> str:
    warnings = [f"Inconclusive: {fault}" for fault in faults] + [
        f"Warning: {caution}" for caution in cautions
    ]
    # MathJax would otherwise typeset a name with dollar signs in it.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html, [*warnings, *parts]))}</div>'


def _html(part: str | Table | Figure) -> str:
    if isinstance(part, Figure):
        svg = base64.b64encode(part.svg().encode()).decode()
        return f'<p><img alt="{part.name}" src="data:image/svg+xml;base64,{svg}"></p>'
    return part.as_html() if isinstance(part, Table) else f"<p>{html.escape(printable(part))}</p>"
