"""Checking a request against its problem and folder. All that can be refused is, before any write."""

import hashlib
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import torch

from advfrontier.config import quantities
from advfrontier.config.commands import Evaluation
from advfrontier.config.problem import Options
from advfrontier.config.quantities import ORDERS, listed, parse_budget, parse_part, parse_radii, parse_radius
from advfrontier.config.threats import ThreatSpec, parse_threats
from advfrontier.data.drawing import DRAWN
from advfrontier.engine.diagnostics import model_checks
from advfrontier.engine.diagnostics.model_checks import unreliable_because, why_no_gradient
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.engine.ensembles.exact_trees import ExactTrees, why_not_exact
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS, FixedRadius
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC, GRADIENT_FREE, GradientFree
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.ensembles.threats import TIERS, ThreatEnsemble, queries_needed
from advfrontier.engine.ensembles.tiers import Tiers
from advfrontier.engine.executor import IN_PROCESS, Executor
from advfrontier.engine.loop import Ensemble
from advfrontier.engine.problem import Problem
from advfrontier.engine.reuse import stored_differences
from advfrontier.engine.unit import Job
from advfrontier.errors import InputError
from advfrontier.models.classifier import PassCounter
from advfrontier.models.fast_copy import lay_out
from advfrontier.models.model import Model
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import (
    MOST_PARTS,
    DataMetadata,
    Manifest,
    ModelMetadata,
    Settings,
    ThreatMetadata,
)
from advfrontier.runs.run import Run
from advfrontier.runs.store import DamagedRecordError, Record
from advfrontier.solvers.catalogue import is_solver
from advfrontier.threats.catalogue import Universal, transformation_of
from advfrontier.threats.comparisons import lost_in_float32
from advfrontier.threats.norms import norm_named
from advfrontier.threats.transformation import Transformation
from advfrontier.version import VERSION

_HEADROOM = 10
"""With a tier that is named, the default budget is so many times its need, and hardly ever binds."""
_FOR_THE_CURVE = 1.5
"""Otherwise it is so many times the standard tier's, which leaves queries to lower a late success."""


class Request(Evaluation):
    """The settings of an evaluation, with what only the engine's callers can give."""

    budget: int | str | None = field(default=None, kw_only=False)
    options: Options = field(default_factory=Options)
    extendable: bool = True
    replaces: bool = False
    """Whether a folder that holds another model's run is begun again, and not refused."""
    reviewed: bool = False
    """Whether the results are checked, and so can be trusted."""
    own_ranges: bool = False
    """Whether undeclared ranges are those of the samples alone, and not of all the data."""
    attack: Ensemble | None = None
    """Takes the place of `ensemble` and `solver`."""
    executor: Executor = IN_PROCESS
    tier: str | None = None
    """Of the search of each threat beyond norms. By default the highest that the budget covers."""


@dataclass(frozen=True)
class Plan:
    ensemble: Ensemble
    settings: Settings
    budget: int
    sample_limit: int | None
    seconds: float
    threats: dict[str, ThreatSpec]


def make_plan(request: Request) -> Plan:
    """Check the settings, which needs neither the model nor the data."""
    norms = tuple(dict.fromkeys(norm_named(name).name for name in listed(request.norms)))
    if request.norms is not None and not norms:
        raise InputError("The list of norms is empty. Name at least one of l0, l1, l2 and linf.")
    threats = parse_threats(request.threats)
    if request.threats is not None and not (threats or norms):
        raise InputError("There are no threats and no norms. Name one, as in --threat rotation=30.")
    if threats and not norms:
        if request.ensemble or request.solver or request.focus:
            raise InputError("An ensemble, a solver and a focus are for norms. Name one, or leave those out.")
        ensemble: Ensemble = ThreatEnsemble()
    else:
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
        norms=(*norms, *threats),
        ensemble=ensemble.name,
        ensemble_sha256=hashlib.sha256(definition.encode()).hexdigest(),
        seed=request.seed,
        trajectories=bool(request.trajectories),
        focus=_focus_of(request, norms, isinstance(ensemble, FixedRadius)),
        fixed_radius=isinstance(ensemble, FixedRadius),
        part=None if request.shard is None else parse_part(request.shard, MOST_PARTS),
    )
    if settings.fixed_radius and not (settings.focus and all(settings.focus.values())):
        raise InputError(f"{ensemble.name} works at one radius above 0. Give it, as in --eps 8/255.")
    if settings.trajectories and (settings.focus or not isinstance(ensemble, Tiers)):
        raise InputError(
            "Trajectories are of whole, independent runs, which neither the race nor a focus makes. Use "
            "--ensemble paper or --solver, without --focus."
        )
    seconds = math.inf if request.time_limit is None else quantities.parse_duration(request.time_limit)
    return Plan(ensemble, settings, budget, request.samples, seconds, threats)


def _focus_of(request: Request, norms: tuple[str, ...], at_one_radius: bool) -> dict[str, float] | None:
    """`eps` gives the radius if `focus` is True, or if the attack needs one and `focus` names none."""
    focus, radii = request.focus, parse_radii(request.eps, [*ORDERS, *parse_threats(request.threats)])
    if focus is None or isinstance(focus, bool):
        if not focus and not (at_one_radius and radii):
            return None
        focus = quantities.one_for_each_norm(radii, norms)
    if not isinstance(focus, Mapping):
        focus = dict.fromkeys(norms, focus)
    focus = {str(norm).lower(): radius for norm, radius in focus.items()}
    if missing := ", ".join(norm for norm in norms if norm not in focus):
        raise InputError(f"The focus has no radius for {missing}. Give one, or leave that norm out.")
    by_norm = {norm: parse_radius(focus[norm]) for norm in norms}
    for norm, value in by_norm.items():
        if others := [one.text for one in radii if one.applies_to(norm) and one.value != value]:
            raise InputError(
                f"A search that is focused on {value:g} in {norm} overstates robustness at eps {others[0]}. "
                "Leave out focus or eps."
            )
    return by_norm


def prepare(request: Request, problem: Problem, folder: RunFolder) -> Job:
    data, model, passes_before = problem.data, problem.classifier.model, problem.classifier.passes
    earlier = folder.existing_manifest()
    if earlier and not _can_go_on(earlier, request, problem, folder):
        earlier = None
    plan, metadata = _planned(request, problem, earlier)
    if earlier is not None:
        if plan.budget < earlier.budget:
            _check_budget_is_no_smaller(plan.budget, earlier, folder)
        metadata = metadata.model_copy(update=_kept_of(earlier.model, metadata))
    # At one radius there is no room for the further margin that a lower precision needs.
    mixed = request.options.mixed_precision and not plan.settings.fixed_radius
    classifier = replace(
        problem.classifier, counter=PassCounter(problem.passes + problem.classifier.passes - passes_before)
    )
    stored = earlier.layout if earlier else None
    classifier, layout = lay_out(classifier, problem.calibration, stored, mixed)
    if earlier is None and plan.settings.fixed_radius:
        # Most samples drop out at once, and what is left of a shard should still fill a batch.
        layout = layout.model_copy(update={"shard_samples": 2 * layout.shard_samples})
    classifier = replace(classifier, draws=metadata.draws)
    reviewed = request.reviewed or bool(earlier and earlier.reviewed)
    notes = model_checks.notes_on(problem, plan.ensemble, reviewed)
    settings = earlier.settings if earlier else plan.settings
    manifest = Manifest(
        model=metadata,
        data=data,
        settings=settings.model_copy(update={"threats": plan.settings.threats}),
        budget=plan.budget,
        layout=layout,
        environment=earlier.environment if earlier else _environment(model),
        notes=(*notes, *model_checks.notes_on_precision(layout, request.options.mixed_precision)),
        doubts=tuple(unreliable_because(problem, reviewed)) if plan.ensemble.norms else (),
        facts=tuple(model_checks.facts_on(replace(problem, classifier=classifier), plan.ensemble)),
        reviewed=reviewed,
        preprocessing=(*problem.samples.steps, *classifier.preprocessing.steps, *model.preprocessing),
        columns=problem.samples.columns,
        names=(problem.samples.schema and problem.samples.schema.names) or (earlier.names if earlier else ()),
        classes=dict(problem.names.places),
        stamp_key=earlier.stamp_key if earlier else _stamp_key(metadata, data, settings),
        check_passes=classifier.passes + (earlier.check_passes if earlier else 0),
    )
    resumes = earlier is not None
    job = Job(classifier, plan.ensemble, manifest, problem.domain, request.extendable, plan.threats, resumes)
    has_no_budget = request.budget is None and (earlier is None or earlier.by_need) and not plan.threats
    by_need = has_no_budget and isinstance(plan.ensemble, Race) and job.can_tell_its_need
    return replace(job, manifest=manifest.model_copy(update={"by_need": by_need}))


def _planned(request: Request, problem: Problem, earlier: Manifest | None) -> tuple[Plan, ModelMetadata]:
    plan = _with_threats(_plan_for(request, problem, earlier), request, problem)
    draws = plan.ensemble.draws if isinstance(plan.ensemble, FixedRadius) else 1
    return plan, problem.identified(request.name or (earlier and earlier.model.name), draws)


def _can_go_on(earlier: Manifest, request: Request, problem: Problem, folder: RunFolder) -> bool:
    """A run of another model, data set or setting is refused, unless the request `replaces` it."""
    _check_is_drawn_too(problem, earlier, folder)
    plan, model = _planned(request, problem, earlier)
    alike = model
    if problem.classifier.model.contents is not None:  # whose digest may change while the model does not
        alike = model.model_copy(update=earlier.model.model_dump(include={"sha256", "weights_sha256"}))
    found = earlier.differences(alike, problem.data, plan.settings) or stored_differences(
        problem, folder, earlier
    )
    if found and not request.replaces:
        folder.check_same(
            list(dict.fromkeys(earlier.differences(model, problem.data, plan.settings) + found))
        )
    return not found


def is_run_of(request: Request, folder: RunFolder) -> bool:
    """Whether the folder holds what this request on an open problem asks for, and that passes the checks."""
    earlier, problem = folder.manifest(), request.model
    plan, model = _planned(request, problem, earlier)
    is_alike = (earlier.budget, earlier.reviewed) == (plan.budget, request.reviewed)
    is_alike &= earlier.model.has_digest_of(model)
    return is_alike and _can_go_on(earlier, replace(request, replaces=True), problem, folder)


def _kept_of(earlier: ModelMetadata, model: ModelMetadata) -> dict[str, object]:
    """What the stored files rest on, and the first answers, so that small changes cannot add up."""
    answers = model.answers or earlier.answers
    if len(earlier.answers) == len(model.answers):  # otherwise they are at other points
        answers = tuple(old or new for old, new in zip(earlier.answers, model.answers, strict=True))
    kept = earlier.model_dump(include={"signature", "tolerance"})
    return kept | {"weights_sha256": earlier.first_sha256, "answers": answers}


def _stamp_key(model: ModelMetadata, data: DataMetadata, settings: Settings) -> str:
    """The parts of one run share it."""
    threats = {name: threat.description for name, threat in settings.threats.items()}
    search = settings.model_dump_json(exclude={"part", "threats"})
    subject = f"{model.sha256} {model.surrogate_sha256} {data.model_dump_json()} {search} {threats}"
    return hashlib.sha256(subject.encode()).hexdigest()[:12]


def _plan_for(request: Request, problem: Problem, earlier: Manifest | None) -> Plan:
    """The default search follows the model, or the run so far. One that was named must suit the model."""
    classifier, named = problem.classifier, request.attack or request.ensemble or request.solver
    # A run that began without gradients goes on so, even if the backward pass can now be repaired.
    began_without = earlier and earlier.settings.ensemble == AUTOMATIC.name and earlier.model.fidelity is None
    with_gradients = classifier.has_gradients and not began_without
    default: Ensemble | None = None if with_gradients else AUTOMATIC
    why_not = why_not_exact(classifier, problem.data)
    if not why_not and (earlier is None or request.replaces or earlier.settings.ensemble == ExactTrees.name):
        default = ExactTrees()
    plan = make_plan(request if named else replace(request, attack=default))
    ensemble = plan.ensemble
    if ensemble.proves and why_not:
        raise InputError(f"{why_not} Leave out {ensemble.name}.")
    if isinstance(ensemble, Race | Tiers | FixedRadius) and not classifier.has_gradients:
        cause = " ".join(why_no_gradient(problem)) or "The model gives no gradient."
        raise InputError(f"{ensemble.name} needs gradients. {cause} Give --ensemble gradient-free.")
    if isinstance(ensemble, GradientFree) and ensemble.needs_scores and classifier.adapter.kind == "labels":
        raise InputError(f"{ensemble.name} needs scores, and the model gives labels. Name no solver.")
    if isinstance(ensemble, Tiers | FixedRadius) and problem.domain.is_discrete:
        raise InputError(
            f"{ensemble.name} cannot keep to whole numbers, categories, 8 bits or relations. Use the race."
        )
    is_plain = (domain := problem.data.domain) == DomainSpec()
    if (domain.relations or domain.derived) and not ensemble.proves:
        _check_fits_float32(problem)
    if (
        not isinstance(ensemble, Race | Tiers | GradientFree | ExactTrees | FixedRadius | ThreatEnsemble)
        and not is_plain
    ):
        raise InputError(
            f"The outside attack {ensemble.name} changes any value freely in 0..1, and cannot keep to this "
            f"domain ({domain.describe()}). Give an array in 0..1 with no other rule, or use our own attacks."
        )
    return plan


def _check_fits_float32(problem: Problem) -> None:
    for raw in map(problem.samples.raw, problem.samples.parts()):
        if raw.dtype == np.float64 and (
            text := lost_in_float32(problem.data.domain, raw.reshape(len(raw), -1))
        ):
            raise InputError(
                f"The search is in float32, which rounds the columns of {text!r:.200} too far. Subtract an "
                "offset from large values such as timestamps, or give their difference as a column."
            )


def _with_threats(plan: Plan, request: Request, problem: Problem) -> Plan:
    """Each threat must suit the data. By default the budget covers the standard tier of all of them."""
    classifier, threats, needs = problem.classifier, {}, {}
    for name, spec in plan.threats.items():
        threats[name] = transformation_of(name, spec, problem.data, problem.domain, classifier.model.device)
        tiers = [request.tier] if request.tier else TIERS
        needs[name] = {tier: queries_needed(threats[name], tier, classifier.has_gradients) for tier in tiers}
    budget, described = plan.budget, {}
    if request.budget is None and needs:
        most = max(need[request.tier or "standard"] for need in needs.values())
        budget = max(budget, 1000 * math.ceil(most * (_HEADROOM if request.tier else _FOR_THE_CURVE) / 1000))
    for name, spec in plan.threats.items():
        if not (covered := [tier for tier, need in needs[name].items() if need <= budget]):
            raise InputError(
                f"A budget of {budget} queries is too small for {name}. Give {min(needs[name].values())} or "
                "more, or leave it out."
            )
        described[name] = _described(spec, threats[name], covered[-1], problem)
        if described[name].is_universal and plan.settings.part:
            raise InputError(f"{name} is fitted on all the samples at once. Leave out --shard.")
        for radius in parse_radii(request.eps, plan.settings.norms):
            if radius.applies_to(name):
                described[name].check_radius(name, radius.value)
    return replace(plan, budget=budget, settings=plan.settings.model_copy(update={"threats": described}))


def _described(spec: ThreatSpec, threat: Transformation, tier: str, problem: Problem) -> ThreatMetadata:
    causes = {"model": tuple(unreliable_because(problem))}
    if not problem.classifier.has_gradients:
        cause = (
            f"the model gives no gradient, and a search without one in {threat.dimension:,} parameters may "
            "leave it looking far more robust than it is. Give a smooth version of the model as --surrogate."
        )
        causes = {"no-gradients": (cause,)}
    return ThreatMetadata(
        description=spec.describe(),
        limit=threat.limit,
        unit=spec.unit,
        tier=tier,
        is_universal=isinstance(threat, Universal),
        signature=threat.signature,
        usual_gain=threat.usual_gain if threat.needs_gradients else None,
        doubts=causes if threat.needs_gradients else {},
    )


def _check_is_drawn_too(problem: Problem, earlier: Manifest, folder: RunFolder) -> None:
    is_drawn, was_drawn = (any(DRAWN in fact for fact in one.facts) for one in (problem, earlier))
    if (
        is_drawn
        and not was_drawn
        and problem.data.samples == earlier.data.samples
        and problem.data != earlier.data
    ):
        raise InputError(
            f"{folder.path} holds a run on the first {earlier.data.samples:,} samples of its data, and those "
            "do not have the class shares of this data. Use another folder."
        )


def _check_budget_is_no_smaller(budget: int, earlier: Manifest, folder: RunFolder) -> None:
    """Than that of any finished unit."""
    spent = 0
    for shard, norm in product(earlier.own_shards(), earlier.settings.norms):
        with suppress(DamagedRecordError):
            unit = Record.existing(folder.unit_file(shard, norm), "status".__eq__)
            spent = max(spent, unit.metadata["budget"])
    if budget < spent:
        held = "a search by need, which stands for" if earlier.by_need else "results at"
        raise InputError(
            f"{folder.path} holds {held} a budget of {spent}, above the {budget} asked for. Ask for "
            f"{spent} or more, or use another folder."
        )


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
    """The run's samples and seed, and its search unless the request names one."""
    name = run.manifest.settings.ensemble
    if run.threats:
        raise InputError(
            f"{run.folder.path} holds {', '.join(run.threats)}, and this works on norms alone. Evaluate the "
            "norms into a folder of their own."
        )
    request = replace(request, data=run, seed=run.manifest.settings.seed)
    if request.ensemble is not None or request.solver is not None:
        return request
    if is_solver(name) or name in GRADIENT_FREE or name in FIXED_RADIUS:
        return replace(request, solver=name)
    if name not in ("race", "paper", ExactTrees.name):
        raise InputError(
            f"{run.folder.path} used {name}. Give its file as --ensemble, or its class as solver."
        )
    return replace(request, ensemble=name)


def request_for(run: Run, request: Request) -> Request:
    """One that resumes the run."""
    settings, budget = run.manifest.settings, run.manifest.given_budget
    request = replace(with_search_of(run, request), norms=settings.norms, budget=budget)
    return replace(request, focus=settings.focus, trajectories=settings.trajectories)
