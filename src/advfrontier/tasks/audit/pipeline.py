"""A whole audit: load, attack under each threat, defences, risks, gates, evidence, reports."""

import hashlib
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from advfrontier.config.audit import Configuration
from advfrontier.config.documents import document_bytes
from advfrontier.config.threats import UniversalSpec, written
from advfrontier.engine.executor import IN_PROCESS, Executor
from advfrontier.engine.problem import Problem
from advfrontier.errors import first_few
from advfrontier.metrics.curves import ON_THE_BALL, Curve, Floats, thinned
from advfrontier.metrics.statistics import rdi
from advfrontier.progress import Deadline
from advfrontier.reporting.audit import write_reports
from advfrontier.reporting.audit.evidence import evidence_for
from advfrontier.runs.audit import AuditRecord, Moment, Place, Prescreen, Provenance, ThreatResult
from advfrontier.runs.findings import Finding, messages, warning
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.run import OWN_LABELS, Run, on_clean_accuracy
from advfrontier.tasks.audit import gates
from advfrontier.tasks.audit.attacker import NormThreat, attacker_in_words, untested_columns
from advfrontier.tasks.audit.attacks import attack_all, noting_failure
from advfrontier.tasks.audit.baseline import MOST_HISTORY, Baseline
from advfrontier.tasks.audit.classes import CountedSamples, Flags
from advfrontier.tasks.audit.defences import attack_defence
from advfrontier.tasks.audit.folder import BASELINE_NAME, claimed
from advfrontier.tasks.audit.gates import Survival
from advfrontier.tasks.audit.hardening import what_to_fix
from advfrontier.tasks.audit.opening import OpenAudit, open_audit
from advfrontier.tasks.audit.risks import planned_risks
from advfrontier.tasks.diagnose import separation
from advfrontier.version import VERSION
from advfrontier.watchdog import enforced, in_time_to_begin

_ROWS = 32
_CURVE_CORNERS = 200
_NO_PRESCREEN = Prescreen(samples=0, rdi=None, gradient_norm=None)
_NO_THREATS: dict[str, Any] = {"prescreen": _NO_PRESCREEN, "summary": None, "threats": (), "gates": ()}


def run_audit(configuration: Configuration, out: Path, executor: Executor = IN_PROCESS) -> AuditRecord:
    plan, risks = configuration.plan, planned_risks(configuration)
    began, date = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    deadline, audit = Deadline.after(plan.attack.time_limit or None), None
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(plan.attack.threads or torch.get_num_threads())
        if plan.threats.names():
            with in_time_to_begin(), enforced(deadline):
                audit = stack.enter_context(open_audit(configuration, out, executor, deadline))
        stack.enter_context(claimed(out))
        for one in risks:
            one.risk.claim(out / "risks" / one.name, one.settings)
        fields, baseline, threats = _audit_threats(audit, date) if audit else (dict(_NO_THREATS), None, {})
        measured = {risk: risk.measure(out, deadline) for risk in risks}
        fields["gates"] += tuple(gate for risk, found in measured.items() for gate in risk.gates_on(found))
        verdict = gates.verdict_of(fields["gates"])
        fields["hardening"] = what_to_fix(audit, threats) if audit else None
        provenance = _provenance(configuration, audit.manifest if audit else None, date, began)
        record = AuditRecord(**fields, verdict=verdict, provenance=provenance, risks=tuple(measured.values()))
        record = record.model_copy(update={"evidence": evidence_for(record, plan.evidence.frameworks)})
        write_reports(record, out, list(dict.fromkeys((*plan.output.formats, "json"))))
        if baseline and verdict in ("pass", "warn"):
            Outputs(out, "audit").write(BASELINE_NAME, document_bytes(baseline))
        return record


def _audit_threats(audit: OpenAudit, date: str) -> tuple[dict[str, Any], Baseline, dict[str, Survival]]:
    """Their part of the record, the baseline that they would make, and what became of each sample."""
    configuration, plan, drift = audit.configuration, audit.plan, None
    audit.memory.remember({})  # a file that cannot be written is refused before the work
    problem, samples, allowed = audit.request.model, audit.samples, dict[str, str]()
    threats, clean = attack_all(audit)
    in_norms = {norm: NormThreat(problem, norm, spec.eps) for norm, spec in plan.threats.norms().items()}
    for norm, threat in in_norms.items():
        threats[norm] = replace(threats[norm], problems=(*threats[norm].problems, *threat.limits()))
        allowed[norm] = threat.in_words()
    allowed |= {name: spec.in_words(name) for name, spec in plan.threats.transforms().items()}
    audit.memory.remember({name: one.stages for name, one in threats.items()})
    defences = tuple(attack_defence(audit, name, threats) for name in plan.defences.chosen())
    correct, union = clean.correct, gates.union_of(threats.values())
    screen, unattacked = _prescreen(audit, clean), audit.clean_in(clean)
    measures = {"clean": Survival(unattacked.correct, ~unattacked.correct), **threats, "union": union}
    measures |= {gates.CERTIFIED + name: threats[name].by_proof() for name in plan.certified_threats()}
    survivors = {name: one.survives for name, one in threats.items()}
    scope = f" Only samples of class {samples.attacked} are changed." if samples.attacked else ""
    baseline = _baseline(audit, measures, screen.rdi, date)
    if audit.baseline and plan.drift:
        drift = audit.baseline.drift_to(baseline, measures, plan.drift)
        audit.warnings.extend(audit.baseline.warnings_on(baseline, drift, plan.drift))
    on_trust = gates.gates_on_trust(configuration, threats, defences)
    fields = {
        "prescreen": screen,
        "summary": gates.summary_of(samples, correct, unattacked, threats, plan.reference),
        "attacker": attacker_in_words(problem) + scope,
        "threats": tuple(_result(audit, k, one, correct, allowed[k]) for k, one in threats.items()),
        "classes": samples.results(correct, unattacked, union.survives, survivors),
        "defences": defences,
        "drift": drift,
        "gates": (*gates.gates_on(configuration, samples, correct, unattacked, measures, drift), *on_trust),
        "warnings": messages(
            [*_warnings(audit, clean), *untested_columns(in_norms.values()), *audit.warnings]
        ),
        "facts": (*_facts(audit), *audit.facts),
    }
    return fields, baseline, threats


def _baseline(audit: OpenAudit, measures: dict[str, Survival], rdi: float | None, date: str) -> Baseline:
    model, threats = audit.manifest.model, audit.plan.threats.budgets()
    accuracies = {name: float(one.survives.mean()) for name, one in measures.items()}
    moment = Moment(date=date, model=model.name, model_sha256=model.sha256, accuracies=accuracies)
    digits = {name: "".join(np.where(one.survives, "1", "0")) for name, one in measures.items()}
    return Baseline(
        format="advfrontier-baseline",
        version=3,
        data=audit.manifest.data,
        tier=audit.plan.attack.tier,
        budget=audit.manifest.budget,
        threats=threats,
        survivors={key: digits[key] for key in ("clean", *threats)},
        certified={key: digits[gates.CERTIFIED + key] for key in audit.plan.certified_threats()},
        labels=tuple(audit.samples.labels.tolist()),
        clean_labels=tuple(audit.all_classes.labels.tolist()) if audit.samples.attacked else None,
        rdi=rdi,
        history=(*audit.baseline.history, moment)[-MOST_HISTORY:] if audit.baseline else (moment,),
    )


def _prescreen(audit: OpenAudit, clean: Run) -> Prescreen:
    """Cheap figures on a few samples, which are only shown."""
    problem, screen, stopped = audit.request.model, _NO_PRESCREEN, list[Finding]()
    if count := min(audit.plan.prescreen.samples, len(audit.all_classes.labels)):
        with noting_failure(stopped, audit.deadline):
            length = _gradient_norm(problem.fair_part(count), count, audit.manifest.model.draws)
            screen = Prescreen(samples=count, rdi=_rdi(problem, clean, count), gradient_norm=length)
    notes = (*audit.manifest.notes, *(f"The pre-screen stopped. {one.message}" for one in stopped))
    return screen.model_copy(update={"notes": notes})


def _rdi(problem: Problem, clean: Run, count: int) -> float | None:
    if problem.classifier.adapter.kind == "labels":
        return None
    if problem.all_classes is None:
        return found.value if (found := separation(clean, count)) else None
    part = problem.fair_part(count)
    logits = torch.cat([part.classify(rows, _ROWS)[0] for rows in part.data.shards(_ROWS)]).numpy()
    logits = logits[np.isfinite(logits).all(1)]
    return rdi(logits, logits.argmax(1))


def _gradient_norm(problem: Problem, count: int, draws: int) -> float | None:
    """The mean l2 length of the cross-entropy's gradient."""
    classifier, lengths = replace(problem.classifier, draws=draws), []
    if not classifier.has_gradients:
        return None
    classifier.repeat_draw()
    for start in range(0, count, _ROWS):
        rows = range(start, min(start + _ROWS, count))
        points = torch.from_numpy(problem.samples.flat(rows)).to(classifier.model.device).requires_grad_()
        logits = classifier.logits(points)
        labels = torch.from_numpy(problem.labels[rows]).to(points.device)
        derivative = logits.detach().softmax(1) - F.one_hot(labels, logits.shape[1])
        lengths.append(classifier.gradient(logits, points, derivative).norm(dim=1))
    mean = torch.cat(lengths).mean()
    return float(mean) if mean.isfinite() else None


def _facts(audit: OpenAudit) -> Iterator[str]:
    if steps := audit.manifest.preprocessing:
        yield f"Preprocessing: {'; '.join(steps)}."
    yield from audit.manifest.facts
    if repeats := audit.manifest.data.samples - audit.samples.distinct:
        yield f"{repeats:,} of the {audit.manifest.data.samples:,} samples repeat another, and count once."
    if audit.samples.attacked and audit.plan.risks:
        yield "goal.attack_class applies to the threats. The risks are measured on all classes."


def _warnings(audit: OpenAudit, clean: Run) -> Iterator[Finding]:
    plan, samples, data = audit.plan, audit.samples, clean.manifest.data
    unit, absent = data.domain.unit, set(np.flatnonzero(samples.in_data == 0).tolist())
    if (absent := absent - {data.goal.abstain_class}) and samples.has_few_classes:
        names = first_few([samples.names[label] for label in sorted(absent)])
        yield warning(
            f"Of the model's classes, the data lacks {names}. Add samples of them, to test those too."
        )
    if data.goal.own_labels:
        yield warning(OWN_LABELS)
    radii = {norm: spec.eps for norm, spec in plan.threats.norms().items() if norm != "l0"}
    radii |= {name: one.radius for name, one in plan.threats if isinstance(one, UniversalSpec)}
    for norm, radius in radii.items():
        if radius < unit / 1000:
            text = f"The {norm} radius is under a thousandth of a feature's range of {unit:g}."
            yield warning(f"{text} Radii are in the data's own units: check that this one is meant.")
    if samples.attacked and not (plan.gates.min_clean_accuracy or plan.gates.min_class_recall):
        yield warning(
            f"No gate limits false alarms, and a model that predicts class {samples.attacked} more often "
            "has a higher recall under attack. Give gates.min_clean_accuracy or gates.min_class_recall."
        )
    counts = clean.clean_counts
    yield from on_clean_accuracy(counts.correct, counts.samples, clean.manifest.model.classes)


def _result(audit: OpenAudit, name: str, found: Survival, correct: Flags, allowed: str) -> ThreatResult:
    threats, samples = audit.plan.threats, audit.samples
    spec, curve, sweep = threats.norms().get(name), list[tuple[float, float]](), []
    strengths = None if found.strengths is None else np.where(correct, found.strengths, 0.0)
    if strengths is not None:
        curve = _curve(strengths, samples)
        radii = sorted(set(spec.sweep)) if spec else []
        sweep = [(written(radius), samples.share(strengths > ON_THE_BALL * radius)) for radius in radii]
    return ThreatResult(
        name=name,
        is_norm=spec is not None,
        budget=threats.budgets()[name],
        limit=spec.eps if spec else found.limit,
        unit=found.unit,
        robust=samples.share(found.survives),
        success_rate=gates.success_rate(samples, found, correct),
        curve=tuple(curve),
        sweep=tuple(sweep),
        certified=None if found.certified is None else samples.share(found.certified),
        certified_curve=tuple(_curve(found.proved, samples) if curve and found.proved is not None else ()),
        stages=found.stages,
        problems=found.problems,
        place=Place.of(audit.configuration.tree, ("threats", name)),
        allowed=allowed,
    )


def _curve(strengths: Floats, samples: CountedSamples) -> list[tuple[float, float]]:
    steps, standing = Curve.of(strengths).steps()
    weights = np.append(0, samples.weights[np.argsort(-strengths)].cumsum())
    corners = thinned(steps, weights[standing] / weights[-1], _CURVE_CORNERS)
    return list(zip(*(part.tolist() for part in corners), strict=True))


def _provenance(configuration: Configuration, run: Manifest | None, date: str, began: float) -> Provenance:
    plan, path = configuration.plan, configuration.tree.path
    named = (plan.model.name or Path(plan.model.path).stem) if plan.model else path.stem
    versions = {"advfrontier": VERSION, "torch": str(torch.__version__), "python": platform.python_version()}
    subject: dict[str, Any] = {"model": named, "environment": versions}
    if run and plan.data:
        subject = {
            "model": run.model.name,
            "model_sha256": run.model.sha256,
            "data": Path(plan.data.path).name,
            "data_sha256": run.data.sha256,
            "samples": run.data.samples,
            "budget": run.budget,
            "by_need": run.by_need,
            "environment": run.environment,
        }
    return Provenance(
        date=date,
        config=_from_repository_root(path.resolve()),
        config_sha256=hashlib.sha256(configuration.tree.content).hexdigest(),
        seed=plan.attack.seed,
        tier=plan.attack.tier,
        seconds=time.monotonic() - began,
        **subject,
    )


def _from_repository_root(path: Path) -> str:
    """Outside a repository, its name alone, so that the working directory does not alter a fingerprint."""
    root = next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)
    return path.relative_to(root).as_posix().encode(errors="replace").decode()
