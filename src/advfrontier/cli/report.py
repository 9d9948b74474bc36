"""advfrontier report"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.exits import INCONCLUSIVE
from advfrontier.errors import InputError
from advfrontier.frontiers.fit_scores import SCORES_FILE, SCORES_NAME
from advfrontier.frontiers.leaderboard import Board, holds_attacks, read_entries
from advfrontier.frontiers.ranking import rank_runs
from advfrontier.report.radii import parse_radii
from advfrontier.report.terminal import print_warnings
from advfrontier.report.text import printable
from advfrontier.run import open_run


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

    from advfrontier.report import sections
    from advfrontier.report.page import write_files, write_page

    content, cautions, faults = list[sections.Section](), [], []
    if runs:  # one run alone is not ranked, so it may be partial or focused
        rankings = rank_runs(runs, norm or [], pool and pool.expanduser(), whole=len(runs) > 1 or bool(pool))
        content += sections.model_sections(rankings, radii)
        cautions, faults = rankings.cautions, rankings.faults
    if benches:
        board = Board(
            [e for e in read_entries(benches) if not norm or e.norm in map(str.lower, norm)], trapezoid
        )
        content += sections.attack_sections(board)
        cautions, faults = cautions + board.cautions, faults + board.faults
    for folder in fits:
        content += sections.fit_sections(SCORES_FILE.read(folder / SCORES_NAME))
    write_page(out, content, cautions, faults)
    print(f"Report: {printable(str(out))}")
    if figures is not None:
        write_files(figures.expanduser(), content)
        print(f"Charts and tables: {printable(str(figures))}")
    print_warnings(cautions, faults)
    if faults:
        raise typer.Exit(INCONCLUSIVE)
