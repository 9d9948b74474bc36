"""Checking a request and laying out its run. All that can be refused is, before the run folder is touched.

How a run is cut up, and which form of the model it searches on.

Nothing here looks at the budget, so that a run that is extended is laid out like one that was not.
"""

import hashlib
import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_budget, parse_duration, parse_part, parse_radius, whole_number
from advfrontier.engine.diagnostics.model_checks import (
    doubts_on,
    notes_on,
    notes_on_precision,
    why_no_gradient,
)
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS, FixedRadius
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC, GRADIENT_FREE, GradientFree
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.ensembles.tiers import Tiers
from advfrontier.engine.executor import IN_PROCESS, Executor
from advfrontier.engine.loop import Ensemble
from advfrontier.engine.problem import Problem
from advfrontier.engine.unit import Job
from advfrontier.errors import InputError, ModelError
from advfrontier.models.checks import Calibration
from advfrontier.models.classifier import Classifier
from advfrontier.models.fast_copy import FastCopy, check_repeats, compiled, mixed_precision_for, tune
from advfrontier.models.model import Model
from advfrontier.models.replay import CudaRecorder, Recorder, Replay
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import (
    MOST_PARTS,
    DataMetadata,
    DomainSpec,
    GoalSpec,
    Layout,
    Manifest,
    ModelMetadata,
    Settings,
)
from advfrontier.runs.run import Run
from advfrontier.runs.store import DamagedRecordError, Record
from advfrontier.solvers.catalogue import is_solver
from advfrontier.threats.norms import norm_named
from advfrontier.version import VERSION

_SOLVER_VECTORS = 12
_CPU_WORKING_BYTES = 32 << 20
_ACCELERATOR_WORKING_BYTES = 2 << 30
_MOST_REPLAYED_BYTES = 512 << 20
"""A larger batch should keep a GPU busy without help, and padding it would only cost time and memory."""
_NOMINAL_BUDGET = 1000
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1e14, "cuda": 2e15}
"""Each is about a quarter of an hour on two cores, or some minutes on a GPU; compiling takes about one."""


def lay_out(
    classifier: Classifier,
    trial: Calibration,
    searches: int,
    earlier: Layout | None,
    mixed_precision: bool = False,
) -> Layout:
    """Choose a layout for so many (sample, norm) pairs, or repeat one. Sets the classifier up for it."""
    classifier.mixed_precision = None
    fast = FastCopy(classifier.searched, "original", 0)
    if classifier.has_gradients:
        fast = tune(classifier, trial)
        classifier.fast_eager = fast.forward
    if earlier is None:
        layout = _choose(classifier, trial, fast, searches, mixed_precision)
    else:
        layout = _repeat(classifier, trial, fast, earlier)
    classifier.mixed_precision = layout.mixed_precision
    classifier.replay = _replay_for(classifier, trial, fast.row_bytes)
    return layout


def _repeat(classifier: Classifier, trial: Calibration, fast: FastCopy, earlier: Layout) -> Layout:
    if earlier.fast_copy == "compiled":
        fast = compiled(classifier, trial, fast, rows=None)
    classifier.fast = fast.forward
    if earlier.mixed_precision is not None:
        check_repeats(classifier, trial, earlier.mixed_precision)
    return earlier.model_copy(update={"fast_copy": fast.kind})


def _choose(classifier: Classifier, trial: Calibration, fast: FastCopy, searches: int, mixed: bool) -> Layout:
    features = math.prod(classifier.shape)
    # Activations outside torch cannot be seen, and are taken to be those of a usual network.
    unseen = 64 * features * (len(classifier.shape) > 2)
    row_bytes = (fast.row_bytes or unseen) + 4 * _SOLVER_VECTORS * features
    if classifier.model.device.type == "cpu":
        batch_rows = _power_of_two(_CPU_WORKING_BYTES / row_bytes, 8, 512)
        shard_samples = _power_of_two(min(2 * batch_rows, 2**19 / features), 16, 256)
    else:
        batch_rows = _power_of_two(_ACCELERATOR_WORKING_BYTES / row_bytes, 8, 4096)
        shard_samples = min(batch_rows, 1024)
    if _repays_compiling(classifier, trial, searches, fast.row_bytes):
        fast = compiled(classifier, trial, fast, batch_rows)
    classifier.fast = fast.forward
    return Layout(
        shard_samples=shard_samples,
        batch_rows=batch_rows,
        fast_copy=fast.kind,
        mixed_precision=mixed_precision_for(classifier, trial) if mixed else None,
    )


def _replay_for(classifier: Classifier, trial: Calibration, row_bytes: int) -> Replay | None:
    """A recording would freeze a random model's draws from NumPy and Python."""
    is_wanted = os.environ.get("ADVFRONTIER_GRAPH_REPLAY") != "0"
    if not is_wanted or not classifier.has_gradients or classifier.is_random:
        return None
    if (recorder := _recorder_on(classifier.model.device)) is None:
        return None
    # The copy keeps alive the weights that the recordings read, and takes the count of their passes.
    private = copy(classifier)
    private.replay = None
    most_rows = _MOST_REPLAYED_BYTES // max(row_bytes, 64 * trial.points.shape[1])
    return Replay(private.eager_pass, recorder, trial.points, most_rows)


def _recorder_on(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def for_survivors(layout: Layout) -> Layout:
    """At one radius most samples drop out at once, and what is left of a shard should still fill a batch."""
    return layout.model_copy(update={"shard_samples": 2 * layout.shard_samples})


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(max(1 << max(round(math.log2(near)), 0), least), most)


def _repays_compiling(classifier: Classifier, trial: Calibration, searches: int, row_bytes: int) -> bool:
    needed = _FLOPS_THAT_REPAY_COMPILING.get(classifier.model.device.type, math.inf) / (
        searches * _NOMINAL_BUDGET
    )
    if 2000 * row_bytes < needed:  # no usual layer does more for each byte, and counting is slow to start
        return False
    counter = FlopCounterMode(display=False)
    try:
        with counter, torch.no_grad():
            classifier.logits(trial.points[:1], classifier.model.forward)
    except ModelError:
        return False
    return counter.get_total_flops() >= needed


@dataclass(frozen=True)
class Request:
    """The arguments of `evaluate`, as the user gave them."""

    model: object
    data: object
    norms: str | Sequence[str] | None = None
    budget: int | str | None = None
    ensemble: str | os.PathLike[str] | None = None
    solver: str | None = None
    seed: int = 0
    samples: int | None = None
    name: str | None = None
    trajectories: bool = False
    focus: object = None
    time_limit: float | str | None = None
    options: Options = field(default_factory=Options)
    extendable: bool = True
    reviewed: bool = False
    """Whether the results are checked, and so can be trusted."""
    remedies: bool = True
    """Whether a failed check leads to more searching. It does only for the default searches."""
    attack: Ensemble | None = None
    """Takes the place of `ensemble` and `solver`."""
    shard: str | None = None
    """As in "2/8"."""
    executor: Executor = IN_PROCESS


@dataclass(frozen=True)
class Plan:
    ensemble: Ensemble
    settings: Settings
    budget: int
    sample_limit: int | None
    seconds: float


def make_plan(request: Request) -> Plan:
    """Check the settings, which needs neither the model nor the data."""
    given = request.norms
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names: Any = given if is_several else [] if given is None else [given]
    norms = tuple(dict.fromkeys(norm_named(name).name for name in names))
    if given is not None and not norms:
        raise InputError("The list of norms is empty. Name at least one of l0, l1, l2 and linf.")
    ensemble = request.attack or choose_ensemble(request.ensemble, request.solver, norms)
    norms = norms or ensemble.norms
    definition = "\n".join(ensemble.definition(norm) for norm in sorted(norms))
    budget = ensemble.default_budget if request.budget is None else parse_budget(request.budget)
    if budget < ensemble.least_budget:
        raise InputError(
            f"A budget of {budget} queries is too small for {ensemble.name}. Give {ensemble.least_budget} or "
            f"more; {ensemble.default_budget} is usual."
        )
    settings = Settings(
        norms=norms,
        ensemble=ensemble.name,
        ensemble_sha256=hashlib.sha256(definition.encode()).hexdigest(),
        seed=whole_number(request.seed, "seed", 0),
        trajectories=bool(request.trajectories),
        focus=_focus_by_norm(request.focus, norms),
        fixed_radius=isinstance(ensemble, FixedRadius),
        part=None if request.shard is None else parse_part(request.shard, MOST_PARTS),
    )
    if settings.fixed_radius and not all((settings.focus or {"": 0}).values()):
        raise InputError(f"{ensemble.name} works at one radius above 0. Give it, as in --eps 8/255.")
    if settings.trajectories and (settings.focus or not isinstance(ensemble, Tiers)):
        raise InputError(
            "Trajectories are of whole, independent runs, which neither the race nor a focus makes. Use "
            "--ensemble paper or --solver, without --focus."
        )
    limit = None if request.samples is None else whole_number(request.samples, "number of samples", 1)
    return Plan(
        ensemble,
        settings,
        budget,
        limit,
        math.inf if request.time_limit is None else parse_duration(request.time_limit),
    )


def _focus_by_norm(focus: object, norms: tuple[str, ...]) -> dict[str, float] | None:
    if focus is None:
        return None
    if not isinstance(focus, Mapping):
        return dict.fromkeys(norms, parse_radius(focus))
    focus = {str(norm).lower(): radius for norm, radius in focus.items()}
    if missing := [norm for norm in norms if norm not in focus]:
        raise InputError(
            f"The focus has no radius for {', '.join(missing)}. Give one, or leave that norm out."
        )
    return {norm: parse_radius(focus[norm]) for norm in norms}


def prepare(request: Request, problem: Problem, folder: RunFolder, will_search: bool = True) -> Job:
    classifier, trial, data, model = (
        problem.classifier,
        problem.calibration,
        problem.data,
        problem.classifier.model,
    )
    earlier = folder.existing_manifest()
    plan = _plan_for(request, problem, earlier)
    draws = plan.ensemble.draws if isinstance(plan.ensemble, FixedRadius) else 1
    metadata = problem.model_metadata(request.name or (earlier and earlier.model.name), draws)
    if earlier is not None:
        _check_continues(earlier, metadata, data, plan, folder)
        metadata = metadata.model_copy(update=earlier.model.model_dump(include={"signature", "tolerance"}))
    searches = (
        data.samples * len(plan.settings.norms) if will_search else 1
    )  # a check must not wait to compile
    # At one radius there is no room for the further lead that a lower precision needs.
    mixed = request.options.mixed_precision and not plan.settings.fixed_radius
    layout = lay_out(classifier, trial, searches, earlier.layout if earlier else None, mixed)
    if earlier is None and plan.settings.fixed_radius:
        layout = for_survivors(layout)

    classifier.draws, reviewed = metadata.draws, request.reviewed or bool(earlier and earlier.reviewed)
    manifest = Manifest(
        model=metadata,
        data=data,
        settings=earlier.settings if earlier else plan.settings,
        budget=plan.budget,
        layout=layout,
        environment=earlier.environment if earlier else _environment(model),
        notes=(*notes_on(problem, plan.ensemble, reviewed), *notes_on_precision(layout, request.options)),
        doubts=tuple(doubts_on(problem, reviewed)),
        reviewed=reviewed,
        preprocessing=(*problem.samples.steps, *classifier.preprocessing.steps, *model.preprocessing),
        columns=problem.samples.columns,
        classes=dict(problem.names.places),
        check_passes=classifier.passes + (earlier.check_passes if earlier else 0),
    )
    return Job(classifier, plan.ensemble, manifest, problem.domain, request.extendable)


def _plan_for(request: Request, problem: Problem, earlier: Manifest | None) -> Plan:
    """The default search follows the model, or the run so far. One that was named must suit the model."""
    classifier, named = problem.classifier, request.attack or request.ensemble or request.solver
    # Before format 3 no backward pass was repaired, so such a run may have begun without gradients.
    began_without = earlier and earlier.settings.ensemble == AUTOMATIC.name and earlier.model.fidelity is None
    with_gradients = classifier.has_gradients and not began_without
    plan = make_plan(request if named or with_gradients else replace(request, attack=AUTOMATIC))
    ensemble = plan.ensemble
    if isinstance(ensemble, Race | Tiers | FixedRadius) and not classifier.has_gradients:
        cause = " ".join(why_no_gradient(problem)) or "The model gives no gradient."
        raise InputError(f"{ensemble.name} needs gradients. {cause} Give --ensemble gradient-free.")
    if isinstance(ensemble, GradientFree) and ensemble.needs_scores and classifier.adapter.kind == "labels":
        raise InputError(f"{ensemble.name} needs scores, and the model gives labels. Name no solver.")
    if isinstance(ensemble, Tiers | FixedRadius) and problem.domain.is_discrete:
        raise InputError(f"{ensemble.name} cannot keep to whole numbers, categories or 8 bits. Use the race.")
    is_plain = (problem.data.domain, problem.data.goal) == (DomainSpec(), GoalSpec())
    if not isinstance(ensemble, Race | Tiers | GradientFree | FixedRadius) and not is_plain:
        raise InputError(
            f"The outside attack {ensemble.name} takes inputs in 0..1 alone. Give an array in 0..1."
        )
    return plan


def _check_continues(
    earlier: Manifest, model: ModelMetadata, data: DataMetadata, plan: Plan, folder: RunFolder
) -> None:
    if differences := earlier.differences(model, data, plan.settings):
        raise folder.differing(differences)
    if plan.budget < earlier.budget and plan.budget < (spent := _largest_budget_spent(earlier, folder)):
        raise InputError(
            f"{folder.path} holds results at a budget of {spent}, above the {plan.budget} asked for. Ask "
            f"for {spent} or more, or use another folder."
        )


def _largest_budget_spent(manifest: Manifest, folder: RunFolder) -> int:
    largest = 0
    for shard in manifest.own_shards():
        for norm in manifest.settings.norms:
            try:
                record = Record.read(folder.unit_file(shard, norm), "status".__eq__)
            except DamagedRecordError:
                continue
            largest = max(largest, record.metadata["budget"] if record else 0)
    return largest


def _environment(model: Model) -> dict[str, str]:
    return {
        "advfrontier": VERSION,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": str(model.device),
        "dtype": str(model.dtype),
        "threads": str(torch.get_num_threads()),
    }


def with_search_of(run: Run, request: Request) -> Request:
    """The run's samples and seed, and its search unless the request names an ensemble."""
    name = run.manifest.settings.ensemble
    request = replace(request, data=run, seed=run.manifest.settings.seed)
    if request.ensemble is not None:
        return request
    if is_solver(name) or name in GRADIENT_FREE or name in FIXED_RADIUS:
        return replace(request, solver=name)
    if name not in ("race", "paper"):
        raise InputError(f"{run.folder.path} used the ensemble {name}. Give its file as --ensemble.")
    return replace(request, ensemble=name)


def request_for(run: Run, request: Request) -> Request:
    """One that resumes the run."""
    settings = run.manifest.settings
    return replace(
        with_search_of(run, request),
        norms=settings.norms,
        budget=run.manifest.budget,
        focus=settings.focus,
        trajectories=settings.trajectories,
    )
