"""advfrontier report"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import INCONCLUSIVE
from advfrontier.config.quantities import parse_radii
from advfrontier.errors import InputError
from advfrontier.metrics.allocation import SCORES_FILE, SCORES_NAME
from advfrontier.metrics.leaderboard import Board, holds_attacks, read_entries
from advfrontier.metrics.ranking import rank_runs
from advfrontier.reporting.table import printable, too_wide
from advfrontier.reporting.terminal import print_warnings
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.run import open_run


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Run folders, and folders of `bench` or `allocate`."),
    ],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")],
    figures: Annotated[
        Path | None,
        typer.Option(help="Also write charts (SVG, PDF, PNG) and tables (CSV, Markdown, LaTeX) here."),
    ] = None,
    norm: options.Norms = None,
    eps: options.Radii = None,
    pool: options.Pool = None,
    trapezoid: options.Trapezoid = False,
) -> None:
    """Write one interactive HTML file that needs no network."""
    radii, out = parse_radii(eps or [], norm or []), out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"{out} is not the name of an HTML file. Give --out FILE.html.")
    folders = [folder.expanduser() for folder in folders]
    fits = [folder for folder in dict.fromkeys(folders) if (folder / SCORES_NAME).exists()]
    benches = [folder for folder in folders if folder not in fits and holds_attacks(folder)]
    runs = [open_run(folder) for folder in folders if folder not in fits + benches]
    if len(fits) > 1:
        raise InputError(
            f"{fits[0]} and {fits[1]} are both folders of `allocate`. Give each a report of its own."
        )

    if not runs and (pool or radii):
        raise InputError("--pool and --eps apply to run folders, and none was given. Add one, or drop them.")

    def is_wanted(name: str) -> bool:
        return not norm or name in map(str.lower, norm)

    from advfrontier.reporting import page
    from advfrontier.reporting.page import write_files, write_page

    content, findings, verdict = list[page.Section](), [], None
    if runs:  # one run alone is not ranked, so it may be partial or focused
        rankings = rank_runs(runs, norm or [], pool and pool.expanduser(), whole=len(runs) > 1 or bool(pool))
        content += page.model_sections(rankings, radii)
        findings = rankings.findings + too_wide(radii, rankings.standings, runs[0].manifest.data)
        verdict = rankings.verdict
    if benches:
        board = Board([entry for entry in read_entries(benches) if is_wanted(entry.norm)], trapezoid)
        content += page.attack_sections(board)
        findings += board.findings
    for folder in fits:
        scores = SCORES_FILE.read(folder / SCORES_NAME)
        content += [page.fit_section(scores, name) for name in scores.norms if is_wanted(name)]
    if not content:
        raise InputError(f"These folders have no results in {', '.join(norm or [])}. Leave out --norm.")
    verdict = "inconclusive" if inconclusive(findings) else verdict
    write_page(out, content, findings, verdict)
    print(f"Report: {printable(str(out))}")
    if figures is not None:
        write_files(figures.expanduser(), content)
        print(f"Charts and tables: {printable(str(figures))}")
    print_warnings(findings, verdict)
    if inconclusive(findings):
        raise typer.Exit(INCONCLUSIVE)
