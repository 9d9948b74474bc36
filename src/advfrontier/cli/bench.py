"""advfrontier bench, and advfrontier leaderboard"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, MODEL, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching_with
from advfrontier.config.problem import Options
from advfrontier.metrics.leaderboard import Board, read_entries
from advfrontier.reporting.attackbench import write_attackbench
from advfrontier.reporting.ranking_tables import leaderboard_table

_ATTACK_HELP = (
    "race, paper, a solver, an ensemble file, file.py:function, or LIBRARY:NAME from adv-lib, foolbox, "
    "torchattacks, art or autoattack. Repeatable."
)


@taking(MODEL, DATA)
def bench(
    model: options.Model,
    data: options.Data,
    attack: Annotated[list[str], typer.Option(help=_ATTACK_HELP)],
    out: Annotated[Path, typer.Option(help="The benchmark folder. What it holds is not run again.")],
    norm: options.Norms = None,
    budget: Annotated[str, typer.Option(help="The cap on queries for each sample.")] = "2000",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    name: options.Name = None,
    trapezoid: options.Trapezoid = False,
    style: Format = Style.TABLE,
    as_json: Json = False,
    workers: options.Workers = None,
    ray: options.Ray = None,
    *,
    given: Options,
) -> None:
    """Run attacks under one query cap, and rank them."""
    from advfrontier.engine.evaluation import Request
    from advfrontier.tasks.bench.running import run_attacks

    with searching_with(workers, ray) as executor:
        request = Request(
            model,
            data,
            norm or None,
            budget,
            seed=seed,
            samples=samples,
            name=name,
            options=given,
            executor=executor,
        )
        run_attacks(request, attack, out.expanduser())
    leaderboard([out], trapezoid, style=style, as_json=as_json)


def leaderboard(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Benchmark folders, run folders, or AttackBench's results."),
    ],
    trapezoid: options.Trapezoid = False,
    to_attackbench: Annotated[
        Path | None, typer.Option(help="Also write our runs here, in its format.")
    ] = None,
    dataset: Annotated[str, typer.Option(help="The data set's name in that format.")] = "data",
    style: Format = Style.TABLE,
    as_json: Json = False,
) -> None:
    """Rank attacks that have been run already."""
    board = Board(read_entries(folders), trapezoid)
    if to_attackbench is not None:
        write_attackbench(board, to_attackbench.expanduser(), dataset)
    tables = [leaderboard_table(board, norm) for norm in board.rows]
    conclude(Style.JSON if as_json else style, tables, board.as_json(), board.findings)
