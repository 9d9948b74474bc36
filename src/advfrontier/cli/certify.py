"""advfrontier certify"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, INCONCLUSIVE, MODEL, THREAT, taking
from advfrontier.cli.output import searching
from advfrontier.config.problem import Options
from advfrontier.config.quantities import ORDERS, parse_duration, parse_radii, parse_radius, whole_number
from advfrontier.errors import InputError, unknown_choice
from advfrontier.reporting.certificates import Band, print_bands, print_smoothed
from advfrontier.reporting.table import printable
from advfrontier.runs.certificates import Noise, Smoothed
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run

_MOST_DRAWS = 10**9


class Method(StrEnum):
    IBP = "ibp"
    CROWN = "crown"
    MILP = "milp"
    SMOOTHING = "smoothing"


@taking(MODEL, DATA, THREAT)
def certify(
    model: options.Model,
    data: options.Data,
    out: Annotated[
        Path, typer.Option(help="A run folder to add to, or a new one. The same command resumes.")
    ],
    norm: Annotated[
        list[str] | None,
        typer.Option(
            help="l1, l2 or linf. Repeat for several. [default: the run's, or all; l2 for smoothing]"
        ),
    ] = None,
    method: Annotated[
        Method, typer.Option(case_sensitive=False, help="Intervals, linear bounds, exact, or by noise.")
    ] = Method.CROWN,
    eps: options.Radii = None,
    samples: options.Samples = None,
    time_limit: Annotated[
        str | None, typer.Option(help="For milp, on each sample: 30s, 10m or 2h. [default: 60s]")
    ] = None,
    sigma: Annotated[
        str | None, typer.Option(help="For smoothing, the noise's deviation. [default: 0.25]")
    ] = None,
    draws: Annotated[
        int | None, typer.Option(help="For smoothing, on each sample. [default: 100000]")
    ] = None,
    alpha: Annotated[
        float | None,
        typer.Option(help="For smoothing, the chance that a certificate is wrong. [default: 0.001]"),
    ] = None,
    seed: options.Seed = 0,
    *,
    given: Options,
) -> None:
    """Prove, for each sample, a radius within which no change fools the model."""
    owners = {"time-limit": (time_limit, Method.MILP)} | {
        flag: (value, Method.SMOOTHING)
        for flag, value in (("sigma", sigma), ("draws", draws), ("alpha", alpha))
    }
    for flag, (value, owner) in owners.items():
        if value is not None and method is not owner:
            raise InputError(f"--{flag} is for --method {owner}, not {method}. Leave it out.")
    folder = RunFolder(out.expanduser())
    norms = _norms(norm or [], method, folder)
    radii, seconds = parse_radii(eps or [], norms), parse_duration(time_limit or 60)
    noise = _noise(sigma, draws, alpha, seed)
    if samples is not None:
        whole_number(samples, "number of samples", 1)

    from advfrontier.engine.evaluation import Request
    from advfrontier.reporting.charts import write_curves
    from advfrontier.tasks.certify.certification import certify_run
    from advfrontier.tasks.certify.smoothing import certify_smoothed

    request = Request(model, data, norms, seed=seed, samples=samples, options=given, reviewed=True)
    if method is Method.SMOOTHING:
        with searching():
            certify_smoothed(request, noise, folder)
        smoothed = Smoothed.read(folder)
        print_smoothed(smoothed, norms, len(smoothed.label[:samples]), radii)
        return
    with searching():
        certify_run(request, method.value, seconds, folder)
    run = Run(folder)
    contradictions = print_bands(
        [Band(run, name, len(run.correct[:samples])) for name in norms], radii, method
    )
    if not run.manifest.settings.fixed_radius:
        print(f"Chart: {printable(str(write_curves([run], folder.path)))}")
    if contradictions:
        raise typer.Exit(INCONCLUSIVE)


def _norms(given: list[str], method: Method, folder: RunFolder) -> list[str]:
    offered = ["l1", "linf"] if method is Method.MILP else ["l1", "l2", "linf"]
    norms = list(dict.fromkeys(map(str.lower, given)))
    if not norms:
        run = folder.existing_manifest()
        usual = ["l2"] if method is Method.SMOOTHING else list(run.settings.norms) if run else offered
        norms = [norm for norm in usual if norm in offered] or usual
    for norm in norms:
        if norm not in ORDERS:
            raise unknown_choice("norm", norm, offered)
        if norm not in offered:
            raise InputError(f"{method} cannot certify in {norm}. Give --norm {' or '.join(offered)}.")
    return norms


def _noise(sigma: str | None, draws: int | None, alpha: float | None, seed: int) -> Noise:
    try:
        deviation = parse_radius(0.25 if sigma is None else sigma)
    except InputError:
        deviation = 0
    if not 1e-30 < deviation < 1e30:
        raise InputError(f"--sigma is {sigma!r}. Give a number above 0, such as 0.25.")
    draws, alpha = 100_000 if draws is None else draws, 0.001 if alpha is None else alpha
    if not 1 <= draws <= _MOST_DRAWS:
        raise InputError(f"--draws is {draws}. Give a whole number from 1 to {_MOST_DRAWS:,}.")
    if not 0 < alpha < 0.5:
        raise InputError(f"--alpha is {alpha:g}. Give a probability between 0 and 0.5, such as 0.001.")
    return Noise(sigma=deviation, draws=draws, alpha=alpha, seed=whole_number(seed, "seed", 0))
