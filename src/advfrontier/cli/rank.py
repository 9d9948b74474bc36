"""advfrontier rank"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.output import Format, Json, Style, conclude
from advfrontier.config.quantities import parse_radii
from advfrontier.metrics.ranking import rank_runs
from advfrontier.reporting.ranking_tables import ranking_table
from advfrontier.reporting.table import too_wide
from advfrontier.runs.run import open_run


def rank(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, on the same samples.")
    ],
    norm: options.Norms = None,
    eps: options.Radii = None,
    pool: options.Pool = None,
    freeze: Annotated[Path | None, typer.Option(help="Write these models to a new pool file.")] = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
) -> None:
    """Rank models by their whole curves, without choosing a radius."""
    radii = parse_radii(eps or [], norm or [])
    rankings = rank_runs(list(map(open_run, folders)), norm or [], pool and pool.expanduser())
    if freeze is not None:
        rankings.freeze(freeze.expanduser())
    tables = [ranking_table(standing, radii) for standing in rankings.standings.values()]
    rankings.findings.extend(too_wide(radii, rankings.standings, rankings.runs[0].manifest.data))
    document = rankings.as_json()
    for name, standing in rankings.standings.items() if radii else ():
        for row, curve in zip(document["rankings"][name], standing.curves, strict=True):
            row["robust_accuracy"] = {r.text: curve.at(r.value) for r in radii if r.applies_to(name)}
    conclude(
        Style.JSON if as_json else style,
        tables,
        document,
        rankings.findings,
        rankings.verdict,
    )
