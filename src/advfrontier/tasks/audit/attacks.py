"""Every threat of an audit against one model, bare or behind a defence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from advfrontier import progress
from advfrontier.config.audit import Tier
from advfrontier.config.threats import ThreatSpec
from advfrontier.engine.diagnostics.remedies import FollowUp, run_follow_up, without_gradients
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
from advfrontier.engine.ensembles.gradient_free import GRADIENT_FREE
from advfrontier.engine.evaluation import evaluated, run_evaluation
from advfrontier.engine.loop import Search
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem as Subject
from advfrontier.engine.unit import Job, norms_of, share_points
from advfrontier.errors import TimeUpError
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.runs.audit import Stage
from advfrontier.runs.findings import Finding, inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.run import Run
from advfrontier.runs.store import Record
from advfrontier.runs.table import NO_CLASS
from advfrontier.tasks.audit.gates import Flags, Survival, problems_of
from advfrontier.tasks.audit.opening import Context, noting_failure
from advfrontier.tasks.certify.certification import certify_run

Access = Literal["gradients", "queries"]

_CURVE_SHARE = 4
_LEAST_QUERIES = 100
_MILP_SECONDS = 60
_LARGER = 4
_CHECK = "gradient-free check"


def access_of(ensemble: str) -> Access:
    return "queries" if ensemble in GRADIENT_FREE else "gradients"


def later_stages(
    job: Job, norm: str, tier: Tier, named: Sequence[str], promise: Callable[[str], float]
) -> list[tuple[FollowUp, Access]]:
    """The attacks that follow the first search in a norm, each on the samples that still survive."""
    classifier, budget, first, stages = job.classifier, job.manifest.budget, job.ensemble, []

    def add(name: str, kind: str, attack: Callable[[Search], None], queries: int) -> None:
        # Each starts afresh, so that their order cannot change the result.
        stages.append((FollowUp(name, attack, queries, name, afresh=True), access_of(kind)))

    for name in named:
        solver = choose_ensemble(None, name, [norm])
        add(name, name, solver.spend, solver.default_budget)
    if tier == "exhaustive":
        add(f"{first.name} x{_LARGER}", first.name, first.spend, _LARGER * budget)
        reference = FIXED_RADIUS["autoattack-rand" if classifier.is_random else "autoattack"]
        if classifier.has_gradients and norm in reference.norms and not job.domain.is_discrete:
            for part in reference.components(norm):
                add(f"autoattack {part.name}", part.name, part.attack, part.runs * part.queries)
    # Those with gradients go first, since a later break by queries alone is a sign of masking.
    stages.sort(key=lambda stage: (stage[1] == "queries", -promise(stage[0].name)))
    if tier != "fast" and classifier.has_gradients:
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


def _stages_run(run: Run, name: str) -> list[Stage]:
    return [Stage(name=stage, **totals._asdict()) for stage, totals in run.table(name).stages.items()]


def attack_norms(context: Context, correct: Flags) -> tuple[dict[str, Survival], Run | None]:
    """By norm, and the run that holds the points."""
    specs, problems = context.plan.threats.norms(), list[Finding]()
    if not specs:
        return {}, None
    radii = {norm: spec.eps for norm, spec in specs.items()}
    named = {norm: spec.attacks for norm, spec in specs.items()}
    request = replace(context.request, norms=list(specs), focus=radii)
    folder = RunFolder(context.place_for("norms", radii, named, request.budget, context.plan.attack.tier))
    with noting_failure(problems):
        _search(context, request, folder)
    if not (run := _opened(folder)):
        return {norm: Survival.unmeasured(correct, problems[0]) for norm in specs}, None
    curves = None
    if not problems and not context.defence:
        with noting_failure(problems):
            _certify(context, request, folder)
            curves = _trace_curves(context, request)
        run = Run(folder)
    found = {norm: _survival(context, run, curves, norm, problems) for norm in specs}
    return found, run


def _opened(folder: RunFolder) -> Run | None:
    return Run(folder) if folder.existing_manifest() else None


def _search(context: Context, request: Request, folder: RunFolder) -> None:
    specs, tier = context.plan.threats.norms(), context.plan.attack.tier
    with evaluated(request, folder, context.deadline) as dispatcher:
        _check_finished(Run(folder))
        job = dispatcher.job
        for norm in norms_of(job):
            promise = partial(context.memory.promise, norm.name)
            for stage, access in later_stages(job, norm.name, tier, specs[norm.name].attacks, promise):
                dispatcher.retry_on_oom(partial(_run_stage, stage, access, dispatcher, folder, norm.name))


def _check_finished(run: Run) -> None:
    if any(finding.check == "unfinished" for finding in run.findings()):
        raise TimeUpError


def _certify(context: Context, request: Request, folder: RunFolder) -> None:
    for norm, spec in context.plan.threats.norms().items():
        if spec.certify:
            alone = replace(request, norms=[norm])
            certify_run(alone, spec.certify, _MILP_SECONDS, folder, context.deadline)


def _trace_curves(context: Context, request: Request) -> Run | None:
    """The search at one radius leaves a sample once it is broken, so the curves need one of their own."""
    if context.plan.attack.tier == "fast":
        return None
    budget = max(int(request.budget or 0) // _CURVE_SHARE, _LEAST_QUERIES)
    folder = RunFolder(context.place_for("curves", request.norms, budget))
    progress.say("Tracing the whole curves.")
    run_evaluation(replace(request, focus=None, budget=budget), folder, context.deadline)
    _check_finished(run := Run(folder))
    context.warnings.extend(
        f"Away from the gated radius, the curve may be loose. {one}" for one in inconclusive(run.findings())
    )
    return run


def _survival(context: Context, run: Run, curves: Run | None, norm: str, stopped: list[Finding]) -> Survival:
    spec = context.plan.threats.norms()[norm]
    edge, distances = ON_THE_BALL * spec.eps, run.column(norm, "distance")
    stages = list(_stages(run, norm, int(np.sum(distances <= edge))))
    findings = [
        one for one in inconclusive(run.findings([norm])) if not (stopped and one.check == "unfinished")
    ]
    problems = (*stopped, *problems_of(findings), *_masking(context, stages, len(distances)))
    if curves is not None:
        standing, traced = distances > edge, curves.column(norm, "distance")
        distances = np.where(run.finished(norm), np.fmin(distances, traced), distances)
        tried, broke = int(standing.sum()), int(np.sum(standing & (traced <= edge)))
        access, seconds = access_of(curves.manifest.settings.ensemble), curves.table(norm).seconds
        stages.append(Stage(name="curve", access=access, tried=tried, broke=broke, seconds=seconds))
    return Survival(
        survives=run.finished(norm) & (distances > edge),
        broken=distances <= edge,
        problems=problems,
        stages=tuple(stages),
        strengths=np.where(run.finished(norm), distances, 0.0) if curves else None,
        limit=spec.eps,
        unit=norm,
        certified=run.certified(norm) >= spec.eps if spec.certify and not context.defence else None,
    )


def _stages(run: Run, norm: str, broken: int) -> Iterator[Stage]:
    later, name = _stages_run(run, norm), run.manifest.settings.ensemble
    yield Stage(
        name=name,
        access=access_of(name),
        tried=int(np.sum(run.correct & (run.column(norm, "queries") > 0))),
        broke=max(
            broken - int(np.sum(run.column(norm, "distance") == 0)) - sum(one.broke for one in later), 0
        ),
        seconds=max(run.table(norm).seconds - sum(one.seconds for one in later), 0),
    )
    yield from later


def _masking(context: Context, stages: list[Stage], samples: int) -> Iterator[Finding]:
    broke = sum(stage.broke for stage in stages if stage.access == "queries")
    allowed = max(context.plan.gates.max_gradient_free_gain * samples, 1)
    if stages[0].access == "gradients" and broke > allowed:
        yield Finding(
            check="gradient-free",
            message=f"A search without gradients broke {broke} of {samples} samples that gradients did not, "
            "so the gradients may be masked.",
            next_step="Use attack.tier: exhaustive, or give a smooth form of the model as model.surrogate.",
        )


_ONLY_A_SCREEN = Finding(
    check="tier",
    message="The fast tier can show that a model is fragile, but not that it is robust.",
    next_step="Use attack.tier: standard.",
)


def classify(subject: Subject, manifest: Manifest, kept: int = 0) -> tuple[Flags, Floats]:
    """Which samples are correct, and the logits of the first `kept`."""
    correct, logits = [], []
    for rows in manifest.shards():
        outputs, predicted = subject.classify(rows, manifest.layout.batch_rows)
        correct.append((predicted == subject.labels[rows]) & (predicted != NO_CLASS))
        logits.append(outputs[: max(kept - rows.start, 0)].numpy().astype(np.float64))
    return np.concatenate(correct), np.concatenate(logits)


def attack_all(context: Context, correct: Flags) -> tuple[dict[str, Survival], Run | None]:
    found, run = attack_norms(context, correct)
    for name, spec in context.plan.threats.transforms().items():
        found[name] = _attack_threat(context, correct, name, spec)
    weak = (_ONLY_A_SCREEN,) * (context.plan.attack.tier == "fast")
    return {
        name: replace(one.less(~correct), problems=one.problems + weak) for name, one in found.items()
    }, run


def _attack_threat(context: Context, correct: Flags, name: str, spec: ThreatSpec) -> Survival:
    """Each threat beyond norms has a run of its own, which outlasts a change to the others."""
    tier, problems = context.plan.attack.tier, list[Finding]()
    request = replace(context.request, norms=None, threats={name: spec}, budget=None, tier=tier)
    folder = RunFolder(context.place_for(name, spec.describe(), tier))
    with noting_failure(problems):
        run_evaluation(request, folder, context.deadline)
        _check_finished(Run(folder))
    if not (run := _opened(folder)):
        return Survival.unmeasured(correct, problems[0])
    threat, finished, distances = run.threats[name], run.finished(name), run.column(name, "distance")
    findings = [one for one in inconclusive(run.findings()) if not (problems and one.check == "unfinished")]
    return Survival(
        survives=finished & np.isinf(distances),
        broken=np.isfinite(distances),
        problems=(*problems, *problems_of(findings)),
        stages=tuple(_stages_run(run, name)),
        strengths=None if threat.is_universal else np.where(finished, distances, 0.0),
        limit=None if threat.is_universal else threat.limit,
        unit=threat.unit,
    )
