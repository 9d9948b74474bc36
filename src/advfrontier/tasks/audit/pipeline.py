"""A whole audit: load, attack under each threat, defences, risks, gates, evidence, reports."""

import hashlib
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from advfrontier.config.audit import AuditPlan, Configuration
from advfrontier.config.documents import write_document
from advfrontier.config.threats import written
from advfrontier.engine.executor import IN_PROCESS, Executor
from advfrontier.engine.problem import Problem
from advfrontier.metrics.curves import ON_THE_BALL, Curve
from advfrontier.metrics.statistics import rdi
from advfrontier.progress import Deadline
from advfrontier.reporting.audit import write_reports
from advfrontier.reporting.audit.evidence import evidence_for
from advfrontier.runs.audit import AuditRecord, Gate, Moment, Place, Prescreen, Provenance, ThreatResult
from advfrontier.runs.findings import Finding
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.run import near_chance
from advfrontier.tasks.audit import baseline
from advfrontier.tasks.audit.attacks import attack_all, classify
from advfrontier.tasks.audit.defences import attack_defence
from advfrontier.tasks.audit.gates import (
    Flags,
    Survival,
    gates_on,
    share_of,
    success_rate,
    summary_of,
    union_of,
    verdict_of,
)
from advfrontier.tasks.audit.opening import AuditFolder, Context, Opened, noting_failure, open_audit
from advfrontier.tasks.audit.risks import planned_risks
from advfrontier.version import VERSION

_ROWS = 32
_CURVE_CORNERS = 200
_NO_PRESCREEN = Prescreen(samples=0, rdi=None, gradient_norm=None)


@dataclass(frozen=True)
class Evasion:
    fields: dict[str, Any]
    """Its part of the record."""
    gates: tuple[Gate, ...]
    baseline: baseline.Baseline | None
    """None unless every attack finished and can be trusted."""


_NO_THREATS = Evasion({"prescreen": _NO_PRESCREEN, "summary": None, "threats": ()}, (), None)


def audit_threats(
    configuration: Configuration,
    opened: Opened,
    folder: AuditFolder,
    deadline: Deadline,
    date: str,
) -> Evasion:
    plan, manifest = configuration.plan, opened.manifest
    context = Context(plan, opened.request, opened.identity, folder, opened.memory, deadline)
    opened.memory.remember({})  # a file that cannot be written is refused before the work
    correct, screen = _prescreen(opened, plan.prescreen.samples)
    threats, run = attack_all(context, correct)
    opened.memory.remember({name: one.stages for name, one in threats.items()})
    union = union_of(threats.values())
    defences = tuple(
        attack_defence(context, opened.problem, name, spec, union, run).model_copy(
            update={"place": Place.of(configuration.tree, ("defences", name))}
        )
        for name, spec in plan.defences.chosen().items()
    )
    survivors = {"clean": correct} | {name: one.survives for name, one in threats.items()}
    accuracies = {
        name: float(flags.mean()) for name, flags in (survivors | {"union": union.survives}).items()
    }
    moment = Moment(
        date=date, model=manifest.model.name, model_sha256=manifest.model.sha256, accuracies=accuracies
    )
    change = None
    if opened.baseline and plan.drift:
        change = baseline.compare(opened.baseline, plan.drift, manifest.data, correct, threats, moment)
        context.warnings.extend(
            baseline.warnings_on(change, plan.drift, screen.rdi, opened.baseline.data, manifest.data)
        )
    fields = {
        "prescreen": screen,
        "summary": summary_of(correct, threats, plan.reference),
        "threats": tuple(_result(configuration, name, one, correct) for name, one in threats.items()),
        "defences": defences,
        "drift": change,
        "warnings": (*_warnings(plan, manifest, correct), *context.warnings),
    }
    history = change.history if change else (moment,)
    kept = baseline.baseline_of(plan, manifest, survivors, screen.rdi, history)
    return Evasion(
        fields, gates_on(configuration, correct, threats, defences, change), None if union.problems else kept
    )


def _prescreen(opened: Opened, samples: int) -> tuple[Flags, Prescreen]:
    """Which samples are correct, and cheap figures on the first few, which never lead to less testing."""
    problem, stopped = opened.problem, list[Finding]()
    correct, logits = classify(problem, opened.manifest, samples)
    screen = _NO_PRESCREEN
    with noting_failure(stopped):
        finite = logits[np.isfinite(logits).all(1)]
        has_scores = problem.classifier.adapter.kind != "labels" and len(finite) > 0
        screen = Prescreen(
            samples=len(logits),
            rdi=rdi(finite, finite.argmax(1)) if has_scores else None,
            gradient_norm=_gradient_norm(problem, len(logits), opened.manifest.model.draws),
        )
    notes = (*opened.manifest.notes, *(f"The pre-screen stopped. {one.message}" for one in stopped))
    return correct, screen.model_copy(update={"notes": notes})


def _gradient_norm(problem: Problem, count: int, draws: int) -> float | None:
    """The mean l2 length of the cross-entropy's gradient."""
    classifier, lengths = replace(problem.classifier, draws=draws), []
    if not classifier.has_gradients or not count:
        return None
    for start in range(0, count, _ROWS):
        rows = range(start, min(start + _ROWS, count))
        points = torch.from_numpy(problem.samples.flat(rows)).to(classifier.model.device).requires_grad_()
        logits = classifier.logits(points)
        labels = torch.from_numpy(problem.labels[rows]).to(points.device)
        derivative = logits.detach().softmax(1) - F.one_hot(labels, logits.shape[1])
        lengths.append(classifier.gradient(logits, points, derivative).norm(dim=1))
    mean = torch.cat(lengths).mean()
    return float(mean) if mean.isfinite() else None


def _warnings(plan: AuditPlan, manifest: Manifest, correct: Flags) -> Iterator[str]:
    gates, unit = plan.gates, manifest.data.domain.unit
    if manifest.data.goal.own_labels:
        yield "The labels are the model's own predictions, so this measures stability, not accuracy."
    limits = (gates.min_robust_accuracy, gates.max_attack_success_rate, plan.drift)
    if all(limit is None for limit in limits) and not gates.min_threat_accuracy:
        yield "No gate judges robust accuracy."
    for norm, spec in plan.threats.norms().items():
        if norm != "l0" and spec.eps < unit / 1000:
            yield (
                f"The {norm} radius is under a thousandth of a feature's range of {unit:g}. Radii are in the "
                "data's own units."
            )
    if chance := near_chance(int(correct.sum()), len(correct), manifest.model.classes):
        yield chance


def _result(configuration: Configuration, name: str, found: Survival, correct: Flags) -> ThreatResult:
    threats = configuration.plan.threats
    spec, curve, sweep = threats.norms().get(name), list[tuple[float, float]](), []
    strengths = None if found.strengths is None else np.where(correct, found.strengths, 0.0)
    if strengths is not None:
        corners = Curve(np.sort(strengths)).corners(_CURVE_CORNERS)
        curve = list(zip(*(part.tolist() for part in corners), strict=True))
        radii = sorted(set(spec.sweep)) if spec else []
        sweep = [(written(radius), share_of(strengths > ON_THE_BALL * radius)) for radius in radii]
    return ThreatResult(
        name=name,
        is_norm=spec is not None,
        budget=threats.budgets()[name],
        limit=spec.eps if spec else found.limit,
        unit=found.unit,
        robust=found.accuracy,
        success_rate=success_rate(found, correct),
        curve=tuple(curve),
        sweep=tuple(sweep),
        certified=None if found.certified is None else share_of(found.certified),
        stages=found.stages,
        problems=found.problems,
        place=Place.of(configuration.tree, ("threats", name)),
    )


def run_audit(configuration: Configuration, out: Path, executor: Executor = IN_PROCESS) -> AuditRecord:
    plan, folder, risks = configuration.plan, AuditFolder(out), planned_risks(configuration)
    began, date = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    deadline = Deadline.after(plan.attack.time_limit or None)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(plan.attack.threads or torch.get_num_threads())
        opened = (
            stack.enter_context(open_audit(configuration, out, executor)) if plan.threats.names() else None
        )
        manifest = opened.manifest if opened else None
        stack.enter_context(folder.claimed())
        evasion = audit_threats(configuration, opened, folder, deadline, date) if opened else _NO_THREATS
        measured = [risk.measure(out, deadline) for risk in risks]
        gates = (*evasion.gates, *(gate for _, own in measured for gate in own))
        record = AuditRecord(
            **evasion.fields,
            gates=gates,
            verdict=verdict_of(gates),
            provenance=_provenance(configuration, manifest, date, time.monotonic() - began),
            risks=tuple(risk for risk, _ in measured),
        )
        record = record.model_copy(update={"evidence": evidence_for(record, plan.evidence.frameworks)})
        write_reports(record, out, list(dict.fromkeys((*plan.output.formats, "json"))))
        if evasion.baseline:
            write_document(out / baseline.NAME, evasion.baseline)
        return record


def _provenance(
    configuration: Configuration, manifest: Manifest | None, date: str, seconds: float
) -> Provenance:
    plan, path = configuration.plan, configuration.tree.path
    named = (plan.model.name or Path(plan.model.path).stem) if plan.model else path.stem
    environment = {
        "advfrontier": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    subject: dict[str, Any] = {"model": named, "environment": environment}
    if manifest and plan.data:
        subject = {
            "model": manifest.model.name,
            "model_sha256": manifest.model.sha256,
            "data": Path(plan.data.path).name,
            "data_sha256": manifest.data.sha256,
            "samples": manifest.data.samples,
            "budget": manifest.budget,
            "environment": manifest.environment,
        }
    return Provenance(
        date=date,
        config=_from_repository_root(path.resolve()),
        config_sha256=hashlib.sha256(configuration.tree.content).hexdigest(),
        seed=plan.attack.seed,
        tier=plan.attack.tier,
        seconds=seconds,
        **subject,
    )


def _from_repository_root(path: Path) -> str:
    """Outside a repository, its name alone, so that the working directory does not alter a fingerprint."""
    root = next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)
    return path.relative_to(root).as_posix().encode(errors="replace").decode()
