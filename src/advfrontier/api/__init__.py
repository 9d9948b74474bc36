"""The entry points that run a model. The engine, and with it torch, is imported only when a run starts."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from advfrontier.api.rankings import Leaderboard
from advfrontier.api.result import Result
from advfrontier.config.problem import Options
from advfrontier.metrics.leaderboard import Board, read_entries
from advfrontier.runs.findings import inconclusive, messages
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run


def evaluate(
    model: Any,
    data: Any,
    norms: str | Sequence[str] | None = None,
    *,
    budget: int | str | None = None,
    ensemble: str | os.PathLike[str] | None = None,
    solver: str | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    name: str | None = None,
    focus: float | str | Mapping[str, float | str] | None = None,
    eps: float | str | Mapping[str, float | str] | None = None,
    remedies: bool = True,
    trajectories: bool = False,
    time_limit: float | str | None = None,
    progress: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    **options: Any,
) -> Result:
    """Find, for each sample and norm, the smallest change that fools the model.

    Args:
        model: A torch module, a function on torch, NumPy, JAX or TensorFlow arrays, a Keras model, a fitted
            estimator, a model file, or a name such as "timm:resnet18". It is evaluated in evaluation mode, on
            its own device, and left as it was.
        data: A pair `(x, y)` of arrays or tensors, a data set, a loader, a DataFrame, a file or a folder.
        norms: Any of "l0", "l1", "l2" and "linf". By default, all that the ensemble covers.
        budget: Queries for each sample and norm, such as 1000 or "4k". One forward or one backward pass
            is a query. By default 1,000, or the first tier of an ensemble that has tiers.
        ensemble: "race" (default), "paper", "gradient-free", an ensemble file, or with `eps` "autoattack".
        solver: One solver's name, in place of an ensemble.
        seed: Decides every random draw.
        out: A run folder. The same call resumes it, and a larger budget extends it.
        samples: Use only the first so many.
        name: What reports call the model.
        focus: The one radius that matters, or one for each norm. A sample is retired once it is broken
            within it, so the curve below it is loose.
        eps: The radius of an attack that works at one, such as "pgd" or "autoattack". The same as `focus`.
        remedies: Whether a failed check leads to more searching, outside the budget.
        trajectories: Record each run's best distance every 10 queries.
        time_limit: Seconds, or text such as "10m". The results are then partial, and say so.
        progress: Show progress on stderr.
        workers: So many processes do the search, each with a GPU or a share of the cores.
        ray: Run them on Ray: "local" for a private instance, "auto", or the head's address.
        **options: The command's options for the model, the data, the domain and the goal, such as `mean`,
            `label`, `bounds`, `schema` and `target`.

    Raises:
        InputError: The model, data, settings or folder cannot be used. Nothing was changed.
        ModelError: The model raised during the search. What was finished is kept in `out`.
    """
    from advfrontier.engine.evaluation import Request, run_evaluation
    from advfrontier.engine.executor import make_executor
    from advfrontier.reporting.progress import progress_display

    scratch = TemporaryDirectory(prefix="advfrontier-") if out is None else None
    folder = RunFolder(Path(scratch.name if scratch else out or ".").expanduser().absolute())
    request = Request(
        model=model,
        data=data,
        norms=norms,
        budget=budget,
        ensemble=ensemble,
        solver=solver,
        seed=seed,
        samples=samples,
        name=name,
        trajectories=trajectories,
        focus=eps if focus is None else focus,
        reviewed=True,
        remedies=bool(remedies),
        time_limit=time_limit,
        options=Options.of(options),
        extendable=out is not None,
    )
    with progress_display(progress), make_executor(workers, ray) as executor:
        run_evaluation(replace(request, executor=executor), folder)
    run = Run(folder)
    for fault in messages(inconclusive(run.findings())):
        warnings.warn(fault, RuntimeWarning, stacklevel=2)
    return Result(run, keep_alive=scratch)


def benchmark(
    model: Any,
    data: Any,
    attacks: Sequence[Any] | Mapping[str, Any],
    norms: str | Sequence[str] | None = None,
    *,
    budget: int | str = 2000,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    name: str | None = None,
    progress: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    **options: Any,
) -> Leaderboard:
    """Run attacks under one query cap, and score each against the best that any of them found.

    Args:
        attacks: Each is "race", "paper", a solver's name, an ensemble file, "library:name", or a function
            `attack(model, x, y)` that may also take `norm`, `budget` and `eps`. A mapping names them.
        budget: The cap on queries for each sample, attack and norm.
        out: A benchmark folder. The attacks and models already there are scored too, and not run again.

    The other arguments are those of `evaluate`. An attack that raises is shown as crashed, with a warning.
    """
    from advfrontier.engine.evaluation import Request
    from advfrontier.engine.executor import make_executor
    from advfrontier.reporting.progress import progress_display
    from advfrontier.tasks.bench.running import run_attacks

    request = Request(
        model, data, norms, budget, seed=seed, samples=samples, name=name, options=Options.of(options)
    )
    with (
        TemporaryDirectory(prefix="advfrontier-") as scratch,
        progress_display(progress),
        make_executor(workers, ray) as executor,
    ):
        folder = Path(scratch if out is None else out).expanduser()
        run_attacks(replace(request, executor=executor), attacks, folder)
        board = Board(read_entries([folder]))
    for fault in messages(inconclusive(board.findings)):
        warnings.warn(fault, RuntimeWarning, stacklevel=2)
    return Leaderboard(board)
