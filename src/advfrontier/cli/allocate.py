"""advfrontier allocate"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.output import Format, Json, Style, conclude, searching_with
from advfrontier.config.quantities import parse_budget
from advfrontier.errors import InputError
from advfrontier.reporting.ranking_tables import fit_table
from advfrontier.reporting.table import printable
from advfrontier.runs.findings import warning


def allocate(
    fit: Annotated[
        list[str], typer.Option(help="A model to fit on, or MODEL@DATA with its own data. Repeatable.")
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for the pools and the results. The same command resumes.")
    ],
    hold_out: Annotated[
        list[str] | None, typer.Option(help="A model to judge on, likewise. Repeatable.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The data for models that have none of their own.")] = None,
    norm: options.Norms = None,
    tier: Annotated[
        list[str] | None, typer.Option(help="A budget. Repeatable. [default: 4k, 8k, 12k]")
    ] = None,
    targets: Annotated[int, typer.Option(min=0, max=99, help="Guided runs of each solver.")] = 9,
    restarts: Annotated[int, typer.Option(min=0, max=99, help="Restarts of each solver.")] = 5,
    solver: Annotated[
        list[str] | None, typer.Option(help="A solver to add to the pool, such as strategy-83. Repeatable.")
    ] = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    ray: options.Ray = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
) -> None:
    """Fit an ensemble with nested tiers to your own models."""
    tiers, out = sorted({parse_budget(text) for text in tier or ["4k", "8k", "12k"]}), out.expanduser()
    fitting, held_out = ([_with_data(text, data) for text in texts or []] for texts in (fit, hold_out))

    from advfrontier.engine.evaluation import Request
    from advfrontier.tasks.allocate import ENSEMBLE_NAME, Study

    with searching_with(workers, ray) as executor:
        request = partial(Request, norms=norm or None, seed=seed, samples=samples, executor=executor)
        models = [request(*pair) for pair in fitting], [request(*pair) for pair in held_out]
        scores = Study(*models, tiers, targets, restarts, out, solver or ()).run()
    print(f"Use it with --ensemble {printable(str(out / ENSEMBLE_NAME))}", file=sys.stderr)
    findings = (
        []
        if held_out
        else [warning("No model was held out, so these scores flatter the fit. Add --hold-out.")]
    )
    tables = [fit_table(scores, norm) for norm in scores.norms]
    conclude(Style.JSON if as_json else style, tables, scores.model_dump(), findings)


def _with_data(text: str, shared: str | None) -> tuple[str, str]:
    model, _, own = text.rpartition("@")
    if model and not Path(text).exists() and (shared is None or Path(own).expanduser().exists()):
        return model, own
    if shared is None:
        raise InputError(f"The model {text} has no data. Give --data, or write MODEL@DATA.")
    return text, shared
