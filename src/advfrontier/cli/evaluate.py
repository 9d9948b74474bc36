"""advfrontier evaluate"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli.allocator import keep_freed_memory, release_freed_memory
from advfrontier.cli.exits import INCONCLUSIVE
from advfrontier.report.radii import one_for_each_norm, parse_radii
from advfrontier.report.text import printable
from advfrontier.result import Run
from advfrontier.runs.folder import RunFolder


def evaluate(
    model: Annotated[str, typer.Argument(help="An .onnx file, or file.py:function that returns the model.")],
    data: Annotated[str, typer.Argument(help="An .npz file with x (floats in 0..1, or uint8) and y.")],
    out: Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")],
    norm: Annotated[
        list[str] | None, typer.Option(help="l0, l1, l2 or linf. Repeat for several. [default: all]")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(help="Queries for each sample and norm, such as 4k. [default: 1000, or the first tier]"),
    ] = None,
    ensemble: Annotated[
        str | None, typer.Option(help="race, paper, or an ensemble file. [default: race]")
    ] = None,
    solver: Annotated[
        str | None,
        typer.Option(
            help="One solver alone: fmn, ddn, alma, pdgd, pdpgd, sigma-zero, apgd-min-ce, apgd-min-dlr."
        ),
    ] = None,
    eps: Annotated[
        list[str] | None,
        typer.Option(help="Report robust accuracy here: 8/255, or linf=8/255 for one norm. Repeatable."),
    ] = None,
    focus: Annotated[
        bool, typer.Option("--focus", help="Retire a sample once it is broken within --eps. Loose below it.")
    ] = False,
    samples: Annotated[int | None, typer.Option(help="Use only the first so many samples.")] = None,
    seed: Annotated[int, typer.Option(help="Decides every random draw.")] = 0,
    name: Annotated[str | None, typer.Option(help="The model's name. [default: its file's stem]")] = None,
    trajectories: Annotated[
        bool, typer.Option("--trajectories", help="Record each run's best distance every 10 queries.")
    ] = False,
) -> None:
    """Find the smallest change that fools the model, for each sample."""
    radii = parse_radii(eps or [], norm or [])
    keep_freed_memory()

    from advfrontier.engine.evaluation import Request, run_evaluation
    from advfrontier.report.progress import progress_display
    from advfrontier.report.terminal import print_summary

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
        focus=one_for_each_norm(radii, norm or []) if focus else None,
    )
    folder = RunFolder(out.expanduser())
    with progress_display(visible=True) as display, contextlib.redirect_stdout(sys.stderr):
        run_evaluation(request, folder, display)
    release_freed_memory()
    run = Run(folder)
    print_summary(run, radii)

    from advfrontier.report.chart import write_curves

    print(f"Chart: {printable(str(write_curves([run], folder.path)))}")
    if run.faults():
        raise typer.Exit(INCONCLUSIVE)
