"""advfrontier diagnose"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, MODEL, SEARCH, THREAT, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching
from advfrontier.config.problem import Options
from advfrontier.config.quantities import one_for_each_norm, parse_radii
from advfrontier.errors import InputError
from advfrontier.reporting.run_tables import checks_table, verdict_json
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run, open_run


@taking(MODEL, SEARCH, DATA, THREAT)
def diagnose(
    model: options.Model,
    data: Annotated[str, typer.Argument(help="Data, as for `evaluate`, or a run folder of this model.")],
    out: Annotated[Path | None, typer.Option(help="A run folder to make or resume. [default: none]")] = None,
    norm: options.Norms = None,
    budget: options.Budget = None,
    ensemble: options.Ensemble = None,
    solver: options.Solver = None,
    eps: options.Radii = None,
    focus: options.Focus = False,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    transfer_from: Annotated[
        str | None, typer.Option(help="A model whose points are tried on this one. [default: a fitted one]")
    ] = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
    *,
    given: Options,
) -> None:
    """Evaluate, run every check for a failed attack, and say whether the result can be trusted."""
    radii = parse_radii(eps or [], norm or [])

    from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
    from advfrontier.engine.evaluation import Request
    from advfrontier.engine.preparation import request_for
    from advfrontier.tasks.diagnose import run_diagnosis

    request = Request(model, data, norm or None, budget, ensemble, solver, seed, samples, options=given)
    if (Path(data).expanduser() / "manifest.json").is_file():
        if out or norm or budget or solver or radii or samples or seed:
            raise InputError(
                f"{data} is a run folder, and has its own settings. Give only the model's options."
            )
        request, out = request_for(open_run(data), request), Path(data)
    elif focus or (solver or ensemble) in FIXED_RADIUS:
        request = replace(request, focus=one_for_each_norm(radii, norm or []))
    with TemporaryDirectory(prefix="advfrontier-") as scratch:
        folder = RunFolder(out.expanduser() if out else Path(scratch))
        with searching():
            run_diagnosis(request, folder, transfer_from)
        run = Run(folder)
        tables = [checks_table(run, name) for name in run.norms]
        conclude(
            Style.JSON if as_json else style,
            tables,
            verdict_json(run),
            run.findings(),
            run.verdict(),
        )
