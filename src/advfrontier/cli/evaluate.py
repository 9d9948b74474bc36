"""advfrontier evaluate"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, INCONCLUSIVE, MODEL, SEARCH, THREAT, taking
from advfrontier.cli.output import searching_with
from advfrontier.config.problem import Options
from advfrontier.config.quantities import Radius, one_for_each_norm, parse_radii
from advfrontier.reporting.table import printable
from advfrontier.reporting.terminal import print_summary
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run
from advfrontier.runs.table import Status


@taking(MODEL, SEARCH, DATA, THREAT)
def evaluate(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")],
    norm: options.Norms = None,
    budget: options.Budget = None,
    ensemble: options.Ensemble = None,
    solver: options.Solver = None,
    eps: options.Radii = None,
    focus: options.Focus = False,
    remedies: Annotated[
        bool, typer.Option(help="Whether a failed check leads to more searching, outside the budget.")
    ] = True,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    name: options.Name = None,
    trajectories: Annotated[
        bool, typer.Option("--trajectories", help="Record each run's best distance every 10 queries.")
    ] = False,
    time_limit: Annotated[
        str | None, typer.Option(help="Stop after 30s, 10m or 2h, with partial results.")
    ] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    shard: Annotated[
        str | None, typer.Option(help="Do only part i of n, as in 2/8, for `merge` to join.")
    ] = None,
    *,
    given: Options,
) -> None:
    """Find the smallest change that fools the model, for each sample."""
    radii = parse_radii(eps or [], norm or [])

    from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
    from advfrontier.engine.evaluation import Request, run_evaluation

    at_one_radius = (solver or ensemble) in FIXED_RADIUS
    request = Request(
        model=model,
        data=data,
        norms=norm or None,
        budget=budget,
        ensemble=ensemble,
        solver=solver,
        seed=seed,
        samples=samples,
        name=name,
        trajectories=trajectories,
        focus=one_for_each_norm(radii, norm or []) if focus or at_one_radius else None,
        reviewed=True,
        remedies=remedies,
        time_limit=time_limit,
        options=given,
        shard=shard,
    )
    folder = RunFolder(out.expanduser())
    with searching_with(workers, ray) as executor:
        run_evaluation(replace(request, executor=executor), folder)
    if shard is None:
        conclude_run(Run(folder), radii)
    else:
        _conclude_part(Run(folder), shard)


def conclude_run(run: Run, radii: Sequence[Radius]) -> None:
    print_summary(run, radii)
    if not run.manifest.settings.fixed_radius:
        from advfrontier.reporting.charts import write_curves

        print(f"Chart: {printable(str(write_curves([run], run.folder.path)))}")
    if inconclusive(run.findings()):
        raise typer.Exit(INCONCLUSIVE)


def _conclude_part(run: Run, name: str) -> None:
    """A part has no verdict. It succeeds if it is ready to be merged."""
    own = [sample for rows in run.manifest.own_shards().values() for sample in rows]
    if any(Status.UNFINISHED in run.column(norm, "status")[own] for norm in run.norms):
        print(f"Inconclusive: part {name} is unfinished. Run the same command again.")
        raise typer.Exit(INCONCLUSIVE)
    print(
        f"Part {name} is done: {len(own):,} of {run.manifest.data.samples:,} samples. Join all the parts "
        "with `advfrontier merge`, which gives the results and the verdict."
    )
