"""Every threat of an audit against one model, bare or behind a defence."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from advfrontier import progress
from advfrontier.config.fingerprint import fingerprint
from advfrontier.config.threats import NormSpec, Threat, ThreatSpec
from advfrontier.engine.diagnostics.remedies import FollowUp, run_follow_up, without_gradients
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
from advfrontier.engine.ensembles.gradient_free import GRADIENT_FREE
from advfrontier.engine.evaluation import evaluated, run_evaluation
from advfrontier.engine.loop import Search
from advfrontier.engine.preparation import Request
from advfrontier.engine.unit import Job, norms_of, share_points
from advfrontier.errors import InputError, ModelError, TimeUpError, describe
from advfrontier.metrics.band import Band
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.progress import Deadline
from advfrontier.runs.audit import CONTRADICTION, Stage
from advfrontier.runs.certificates import EXACT_TREES, METHODS, method_column
from advfrontier.runs.findings import Finding, inconclusive, warning
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import REUSED
from advfrontier.runs.run import Run
from advfrontier.runs.store import Record
from advfrontier.runs.table import NO_CLASS
from advfrontier.solvers.catalogue import is_solver, recipe_named
from advfrontier.tasks.audit.gates import Survival, union_of
from advfrontier.tasks.audit.opening import OpenAudit, take_over
from advfrontier.tasks.certify.certification import certify_run
from advfrontier.tasks.certify.effort import Effort
from advfrontier.watchdog import enforced

Access = Literal["gradients", "queries"]

_CURVE_SHARE, _LEAST_QUERIES = 4, 100
_LARGER = 4
_CHECK = "gradient-free check"
_TIMEOUT = Finding(
    check="timeout",
    message="The time limit passed before the work was done.",
    next_step="Raise attack.time_limit and run the same command again. Finished batches are kept.",
)
_CONTRADICTED = Finding(
    check=CONTRADICTION,
    message="The search for the curve found a point within a certified radius, so the certified network is "
    "not the model that was attacked.",
    next_step="Trust no certificate of this audit, and report the fault.",
)
_ONLY_A_SCREEN = Finding(
    check="tier",
    message="The fast tier can show that a model is fragile, but not that it is robust.",
    next_step="Use attack.tier: standard.",
)


@contextmanager
def noting_failure(problems: list[Finding], deadline: Deadline) -> Iterator[None]:
    """A crash or a timeout becomes a finding, and the audit goes on to say so in its reports."""
    try:
        with enforced(deadline):
            yield
    except TimeUpError:
        problems.append(_TIMEOUT)
    except (Exception, SystemExit) as error:
        is_ours = isinstance(error, ModelError | InputError)
        text = str(error) if is_ours else f"The attack raised {describe(error)}."
        problems.append(Finding(check="crash", message=text, next_step="Mend the cause, and run it again."))


def attack_all(audit: OpenAudit) -> tuple[dict[str, Survival], Run]:
    """By threat, and the first run that classified all the clean samples, whose answers hold for them all."""
    found = _attack_norms(audit) if audit.plan.threats.norms() else {}
    found |= {name: _attack(audit, name, spec) for name, spec in audit.plan.threats.transforms().items()}
    runs = [one.run for one in found.values() if one.run and NO_CLASS not in one.run.clean.label]
    reused = [name for name, one in found.items() if one.run and name in one.run.manifest.reused]
    if reused:
        behind = f" behind {audit.defence}" if audit.defence else ""
        audit.facts.append(f"Results for {', '.join(reused)}{behind} {REUSED.format('audit in this folder')}")
    if not runs:
        raise ModelError(union_of(found.values()).problems[0].message)
    if audit.plan.attack.tier == "fast":
        found = {name: replace(one, problems=(*one.problems, _ONLY_A_SCREEN)) for name, one in found.items()}
    return {name: one.less(~runs[0].correct) for name, one in found.items()}, runs[0]


def _attack_norms(audit: OpenAudit) -> dict[str, Survival]:
    specs, stopped, curves = audit.plan.threats.norms(), list[Finding](), None
    radii = {norm: spec.eps for norm, spec in specs.items()}
    named = {norm: spec.attacks for norm, spec in specs.items()}
    request = replace(audit.request, focus=radii)
    solvers = (recipe_named(name) for names in named.values() for name in names if is_solver(name))
    code = [recipe.identity for recipe in solvers if recipe.identity]
    folder = audit.folder_for("norms", radii, named, audit.manifest.budget, audit.plan.attack.tier, *code)
    earlier = folder.existing_manifest()
    with noting_failure(stopped, audit.deadline):
        take_over(folder, request)
        search_norms(audit, request, folder)
        for norm, spec in specs.items():
            if spec.certify and not audit.defence and folder.manifest().settings.ensemble != EXACT_TREES:
                alone = replace(request, norms=[norm])
                effort = Effort(spec.certify, spec.certify_time_limit, radii={norm: [spec.eps]})
                certify_run(alone, effort, folder, audit.deadline)
        if audit.plan.attack.tier != "fast" and not audit.defence:
            curves = _trace_curves(audit)
    if folder.existing_manifest() == earlier:  # nothing there has been checked on this model
        return dict.fromkeys(specs, _unmeasured(audit, stopped))
    run = Run(folder)
    return {norm: _survival(audit, run, curves, norm, stopped) for norm in specs}


def search_norms(audit: OpenAudit, request: Request, folder: RunFolder) -> None:
    """At the gated radii, with every stage."""
    with evaluated(request, folder, audit.deadline) as dispatcher:
        _finished(folder)
        for norm in [one.name for one in norms_of(dispatcher.job)]:
            for stage, access in _later_stages(audit, dispatcher.job, norm):
                dispatcher.retry_on_oom(partial(_run_stage, stage, access, dispatcher, folder, norm))


def problems_in(audit: OpenAudit, stopped: Sequence[Finding], run: Run, norm: str) -> tuple[Finding, ...]:
    """Of a run of `search_norms`."""
    return _survival(audit, run, None, norm, list(stopped)).problems


def _attack(audit: OpenAudit, name: str, spec: ThreatSpec) -> Survival:
    """Each threat beyond norms has a run of its own, which outlasts a change to the others."""
    tier, stopped = audit.plan.attack.tier, list[Finding]()
    request = replace(audit.request, norms=None, threats={name: spec}, budget=None, tier=tier)
    code = fingerprint(spec) if isinstance(spec, Threat) else ""
    folder = audit.folder_for(name, spec.describe(), tier, code)
    earlier = folder.existing_manifest()
    with noting_failure(stopped, audit.deadline):
        run_evaluation(request, folder, audit.deadline)
        _finished(folder)
    if folder.existing_manifest() == earlier:
        return _unmeasured(audit, stopped)
    run = Run(folder)
    threat, finished, distances = run.threats[name], run.finished(name), run.column(name, "distance")
    return Survival(
        survives=finished & np.isinf(distances),
        broken=np.isfinite(distances),
        problems=_problems(run, name, stopped),
        stages=_stages_run(run, name),
        strengths=None if threat.is_universal else np.where(finished, distances, 0.0),
        limit=None if threat.is_universal else threat.limit,
        unit=threat.unit,
        run=run,
    )


def _finished(folder: RunFolder) -> Run:
    run = Run(folder)
    if any(finding.check == "unfinished" for finding in run.findings()):
        raise TimeUpError
    return run


def _unmeasured(audit: OpenAudit, stopped: Sequence[Finding]) -> Survival:
    nobody = np.zeros(audit.manifest.data.samples, bool)
    return Survival(nobody, nobody, tuple(stopped))


def _problems(run: Run, threat: str, stopped: Sequence[Finding]) -> tuple[Finding, ...]:
    """Why the work stopped, if it did, and the run's own findings as sentences."""
    own = [
        Finding(check=one.check, message=one.message[:1].upper() + one.message[1:], next_step=one.next_step)
        for one in inconclusive(run.findings([threat]))
        if not (stopped and one.check == "unfinished")
    ]
    return *stopped, *own


def _access_of(ensemble: str) -> Access:
    return "queries" if ensemble in (*GRADIENT_FREE, EXACT_TREES) else "gradients"


def _stage(name: str, ensemble: str, access: Access, **figures: Any) -> Stage:
    """A unit knows only whether its stage had gradients. The exact search has the trees instead."""
    return Stage(name=name, access="trees" if ensemble.startswith(EXACT_TREES) else access, **figures)


def _later_stages(audit: OpenAudit, job: Job, norm: str) -> list[tuple[FollowUp, Access]]:
    """The attacks that follow the first search in a norm, each on the samples that still survive."""
    classifier, budget, first, stages = job.classifier, job.manifest.budget, job.ensemble, []

    def add(name: str, kind: str, attack: Callable[[Search], None], queries: int) -> None:
        # Each starts afresh, so that their order cannot change the result.
        stages.append((FollowUp(name, attack, queries, name, afresh=True), _access_of(kind)))

    for name in audit.plan.threats.norms()[norm].attacks:
        solver = choose_ensemble(None, name, [norm])
        add(name, name, solver.spend, solver.default_budget)
    if audit.plan.attack.tier == "exhaustive":
        add(f"{first.name} x{_LARGER}", first.name, first.spend, _LARGER * budget)
        reference = FIXED_RADIUS["autoattack-rand" if classifier.is_random else "autoattack"]
        if classifier.has_gradients and norm in reference.norms and not job.domain.is_discrete:
            for part in reference.components(norm):
                add(f"autoattack {part.name}", part.name, part.attack, part.runs * part.queries)
    # Those with gradients go first, since a later break by queries alone is a sign of masking.
    stages.sort(key=lambda stage: (stage[1] == "queries", -audit.memory.promise(norm, stage[0].name)))
    if audit.plan.attack.tier != "fast" and classifier.has_gradients:
        stages.append((FollowUp(_CHECK, without_gradients, budget, _CHECK), "queries"))
    return stages


def _run_stage(stage: FollowUp, access: Access, dispatcher: Dispatcher, folder: RunFolder, norm: str) -> None:
    job = dispatcher.job
    edge = ON_THE_BALL * (job.manifest.settings.focus or {})[norm]

    def survivors(unit: Record) -> int:
        return int(np.sum(unit.arrays["distance"] > edge))

    def owed(unit: Record) -> int:
        return 0 if stage.name in unit.metadata.get("stages", {}) else survivors(unit)

    def note(before: Record, after: Record) -> dict[str, Any]:
        seconds = after.metadata["seconds"] - before.metadata["seconds"]
        account = [access, survivors(before), survivors(before) - survivors(after), seconds]
        return {"stages": before.metadata.get("stages", {}) | {stage.name: account}}

    run_follow_up(stage, dispatcher, folder, norm, owed, note)
    for shard in job.manifest.own_shards() if job.ensemble.shares_points else ():
        share_points(job, folder, shard)


def _trace_curves(audit: OpenAudit) -> Run:
    """The search at one radius leaves a sample once it is broken, so the curves need one of their own."""
    budget = max(audit.manifest.budget // _CURVE_SHARE, _LEAST_QUERIES)
    folder = audit.folder_for("curves", audit.request.norms, budget)
    progress.say("Tracing the whole curves.")
    take_over(folder, request := replace(audit.request, budget=budget))
    run_evaluation(request, folder, audit.deadline)
    for finding in inconclusive((run := _finished(folder)).findings()):
        audit.warnings.append(warning(f"Away from the gated radius, the curve may be loose. {finding}"))
    return run


def _survival(audit: OpenAudit, run: Run, curves: Run | None, norm: str, stopped: list[Finding]) -> Survival:
    spec, finished = audit.plan.threats.norms()[norm], run.finished(norm)
    edge, distances = ON_THE_BALL * spec.eps, run.column(norm, "distance")
    stages = [_first_stage(run, norm, edge), *_stages_run(run, norm)]
    problems = (*_problems(run, norm, stopped), *_masking(audit, stages, len(distances)))
    if missed := _broken_by_proofs(run, norm, edge):
        text = f"In {norm}, the proofs met verified points for {missed} samples that the attacks had left."
        audit.warnings.append(warning(f"{text} They count as broken, and the attacks may have missed more."))
    if curves is not None:
        standing, traced = distances > edge, curves.column(norm, "distance")
        distances = np.where(finished, np.fmin(distances, traced), distances)
        tried, broke = int(standing.sum()), int(np.sum(standing & (traced <= edge)))
        search, seconds = curves.manifest.settings.ensemble, curves.table(norm).seconds
        stages.append(_stage("curve", search, _access_of(search), tried=tried, broke=broke, seconds=seconds))
    found = Survival(
        survives=finished & (distances > edge),
        broken=distances <= edge,
        problems=problems,
        stages=tuple(stages),
        strengths=np.where(finished, distances, 0.0) if curves else None,
        limit=spec.eps,
        unit=norm,
        run=run,
        curves=curves,
    )
    is_certified = (spec.certify or run.manifest.settings.ensemble == EXACT_TREES) and not audit.defence
    return _with_proofs(found, run, norm, spec, distances) if is_certified else found


def _with_proofs(found: Survival, run: Run, norm: str, spec: NormSpec, distances: Floats) -> Survival:
    """`distances` are the least of all the searches, so they may contradict more than the run's own do."""
    own, problems = Band.of_run(run, norm), found.problems
    band, has_ended = (
        replace(own, attacked=np.minimum(own.attacked, distances)),
        np.zeros(len(distances), bool),
    )
    if not band.contradicted.any():
        if spec.certify and run.manifest.settings.ensemble != EXACT_TREES:
            limits = method_column(run.folder, run.manifest, norm, spec.certify, "time_limit")
            has_ended = np.isinf(limits) & run.finished(norm)
    elif not own.contradicted.any():
        problems += (_CONTRADICTED,)
    certified = band.certified(spec.eps)
    undecided = ~(certified | found.broken | has_ended)
    return replace(found, problems=problems, certified=certified, undecided=undecided, proved=band.lower)


def _stages_run(run: Run, name: str) -> tuple[Stage, ...]:
    return tuple(_stage(stage, stage, **totals._asdict()) for stage, totals in run.table(name).stages.items())


def _first_stage(run: Run, norm: str, edge: float) -> Stage:
    """The run's own search, which did whatever the later stages did not."""
    later, distances = _stages_run(run, norm), run.column(norm, "distance")
    name, tried = run.manifest.settings.ensemble, int(np.sum(run.correct & (run.column(norm, "queries") > 0)))
    broke = int(np.sum((distances > 0) & (distances <= edge))) - sum(one.broke for one in later)
    broke -= _broken_by_proofs(run, norm, edge)
    seconds = max(run.table(norm).seconds - sum(one.seconds for one in later), 0)
    return _stage(name, name, _access_of(name), tried=tried, broke=max(broke, 0), seconds=seconds)


def _broken_by_proofs(run: Run, norm: str, edge: float) -> int:
    return int(np.sum(np.isin(run.column(norm, "solver"), METHODS) & (run.column(norm, "distance") <= edge)))


def _masking(audit: OpenAudit, stages: list[Stage], samples: int) -> Iterator[Finding]:
    broke = sum(stage.broke for stage in stages if stage.access == "queries")
    if stages[0].access == "gradients" and broke > max(audit.plan.gates.max_gradient_free_gain * samples, 1):
        yield Finding(
            check="gradient-free",
            message=f"A search without gradients broke {broke} of {samples} samples that gradients did not, "
            "so the gradients may be masked.",
            next_step="Use attack.tier: exhaustive, or give a smooth copy of the model as model.surrogate.",
        )
