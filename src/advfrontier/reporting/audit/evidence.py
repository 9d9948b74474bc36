"""An audit's results as evidence towards the provisions of laws and standards. None of it is compliance."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from advfrontier.config.audit import Framework
from advfrontier.config.risk import Topic
from advfrontier.reporting.audit.provisions import CATALOGUES, Provision
from advfrontier.reporting.risks import with_interval
from advfrontier.runs.audit import (
    ROBUSTNESS_RULES,
    AuditRecord,
    DefenceResult,
    EvidenceItem,
    Gate,
    MeasuredRisk,
    State,
    ThreatResult,
    gate_name,
    is_empty,
    label,
    share_text,
    stopped,
)

Outcome = Literal["tested", "inconclusive", "failed"]

_BY_GRAVITY: tuple[Outcome, ...] = ("tested", "inconclusive", "failed")
OF_STATE: dict[State, Outcome] = {
    "pass": "tested",
    "warn": "tested",
    "fail": "failed",
    "inconclusive": "inconclusive",
}


class TopicResult(NamedTuple):
    state: Outcome
    text: str
    doubts: Sequence[str] = ()


def gravest(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=_BY_GRAVITY.index, default="tested")


def gates_under(record: AuditRecord, rules: Collection[str]) -> list[Gate]:
    return [gate for gate in record.gates if gate.rule in rules]


def doubts_in(record: AuditRecord, threats: Sequence[ThreatResult] | None = None) -> list[str]:
    """Why the figures of these threats, or of the whole audit, may be too high."""
    doubts = [
        f"{threat.name} {'did not finish' if stopped(threat.problems) else 'has an unresolved check'}"
        for threat in threats or record.threats
        if any(problem.check != "tier" for problem in threat.problems)
    ]
    checks = {problem.check for threat in record.threats for problem in threat.problems}
    if (record.provenance.tier == "fast" and record.threats) or "tier" in checks:
        doubts.append("the fast tier is too weak to show robustness")
    if is_empty(record):
        doubts.append("no threat was planned")
    explained = doubts or checks
    unmet = [
        gate
        for gate in gates_under(record, ("complete", "masking"))
        if OF_STATE[gate.state] != "tested" and gate.subject is None
    ]
    return doubts if explained else [f"the gate {gate_name(gate)} did not pass" for gate in unmet]


def judged(text: str, gates: Sequence[Gate], doubts: Sequence[str] = ()) -> TopicResult:
    """Doubt does not undo a failed gate, since a stronger attack could only find more."""
    outcomes = "; ".join(f"{gate_name(gate)}: {gate.state}" for gate in gates)
    judgement = f"Gate{'s' * (len(gates) > 1)} {outcomes}." if gates else "No threshold applies."
    state = gravest(OF_STATE[gate.state] for gate in gates)
    return doubted(TopicResult(state, f"{text} {judgement}".strip()), doubts)


def doubted(finding: TopicResult, doubts: Sequence[str]) -> TopicResult:
    return TopicResult(gravest([finding.state, "inconclusive"]), finding.text, doubts) if doubts else finding


_NATURAL = ("spatial", "flow", "hue", "saturation", "brightness", "contrast", "recolour", "composite")
_RESTORING = ("bit_depth", "median", "jpeg", "total_variation", "thermometer")
_OBFUSCATING = ("output_rounding", "cutoff")
_DETECTING = ("detector",)


def findings_of(record: AuditRecord) -> dict[Topic, TopicResult]:
    drift, thresholds = _drift(record), gates_under(record, ("clean-accuracy", *ROBUSTNESS_RULES))
    found = {
        Topic.CLEAN: _clean(record),
        Topic.EVASION: _evasion(record),
        Topic.GRADIENTS: _by_access(record, "gradients", "With gradients"),
        Topic.QUERIES: _by_access(record, "queries", "With queries alone"),
        Topic.TRANSFER: _by_access(record, "transfer", "By transfer"),
        Topic.NATURAL: _natural(record),
        Topic.INTERVALS: _intervals(record),
        Topic.CERTIFICATES: _certificates(record),
        Topic.INDICATORS: _indicators(record),
        Topic.PLAN: _plan(record),
        Topic.THRESHOLDS: judged("", thresholds, doubts_in(record)) if thresholds else None,
        Topic.VERDICT: _verdict(record),
        Topic.PROVENANCE: _provenance(record),
        Topic.DRIFT: drift,
        Topic.UPDATE: drift if record.drift and record.drift.kind == "same samples" else None,
        Topic.DEFENCES: _compared(record.defences),
        Topic.RESTORATION: _mitigation(record, _RESTORING),
        Topic.OBFUSCATION: _mitigation(record, _OBFUSCATING),
        Topic.DETECTION: _mitigation(record, _DETECTING),
    }
    for risk in record.risks:
        for topic in set(Topic) & set(risk.result.topics):
            found[Topic(topic)] = _joined(found.get(Topic(topic)), _risk(risk, record))
    return {topic: finding for topic, finding in found.items() if finding}


def _risk(risk: MeasuredRisk, record: AuditRecord) -> TopicResult:
    figures = "; ".join(f"{one.name} {with_interval(one, one.estimate)}" for one in risk.result.measures)
    gates = [gate for gate in gates_under(record, ["risk"]) if str(gate.subject).startswith(f"{risk.name}.")]
    doubts = [f"the test of {risk.name} is not conclusive"] * bool(risk.result.problems)
    return judged(f"The risk {risk.name}: {figures or 'nothing was measured'}.", gates, doubts)


def _joined(first: TopicResult | None, second: TopicResult) -> TopicResult:
    if first is None:
        return second
    state = gravest([first.state, second.state])
    return TopicResult(state, f"{first.text} {second.text}", [*first.doubts, *second.doubts])


def _accuracies(threats: Sequence[ThreatResult]) -> str:
    figures = (
        f"{label(one)}: {'none' if stopped(one.problems) else share_text(one.robust)}" for one in threats
    )
    return f"Robust accuracy under {'; '.join(figures)}."


def _clean(record: AuditRecord) -> TopicResult | None:
    if not (summary := record.summary):
        return None
    text = f"Clean accuracy {share_text(summary.clean)} on {summary.clean.samples:,} samples."
    return judged(text, gates_under(record, ["clean-accuracy"]))


def _evasion(record: AuditRecord) -> TopicResult | None:
    if not (record.summary and record.threats):
        return None
    text = f"Union accuracy {share_text(record.summary.union)} under {', '.join(map(label, record.threats))}."
    return judged(text, gates_under(record, ROBUSTNESS_RULES), doubts_in(record))


def _by_access(record: AuditRecord, access: str, opening: str) -> TopicResult | None:
    ran = [
        (threat, stage)
        for threat in record.threats
        for stage in threat.stages
        if stage.access == access and stage.tried
    ]
    if not ran:
        return None
    counts = "; ".join(
        f"{stage.broke:,} of {stage.tried:,} in {one.name} ({stage.name})" for one, stage in ran
    )
    attacked, broken = {one.name for one, _ in ran}, {one.name for one, stage in ran if stage.broke}
    gates = [gate for gate in gates_under(record, ROBUSTNESS_RULES) if gate.subject in (None, *attacked)]
    finding = judged(f"{opening}, samples broken of those tried: {counts}.", gates, doubts_in(record))
    is_a_cause = broken and any(gate.state == "fail" and gate.subject in (None, *broken) for gate in gates)
    if finding.state == "failed" and not is_a_cause:
        doubts = [*finding.doubts, "other searches broke the samples that failed the gate"]
        return TopicResult("inconclusive", finding.text, doubts)
    return finding


def _natural(record: AuditRecord) -> TopicResult | None:
    threats = [threat for threat in record.threats if threat.name in _NATURAL]
    if not threats:
        return None
    lowest, names = min(threat.robust.value for threat in threats), [threat.name for threat in threats]
    own = [gate for gate in gates_under(record, ["threat-accuracy"]) if gate.subject in names]
    # A gate on the union judges these threats if it holds, or if one of them misses it alone.
    shared = [
        gate
        for gate in gates_under(record, ["union-accuracy", "success-rate"])
        if OF_STATE[gate.state] == "tested"
        or len(threats) == len(record.threats)
        or (gate.rule == "union-accuracy" and lowest < (gate.threshold or 0))
        or (
            gate.rule == "success-rate"
            and any((t.success_rate or 0) > (gate.threshold or 0) for t in threats)
        )
    ]
    return judged(_accuracies(threats), [*own, *shared], doubts_in(record, threats))


def _intervals(record: AuditRecord) -> TopicResult | None:
    if not record.threats:
        return None
    text = f"{_accuracies(record.threats)} Brackets hold 95% intervals."
    return doubted(TopicResult("tested", text), doubts_in(record))


def _certificates(record: AuditRecord) -> TopicResult | None:
    certified = [(threat, threat.certified) for threat in record.threats if threat.certified]
    if not certified:
        return None
    figures = "; ".join(f"{label(threat)}: {share_text(estimate)}" for threat, estimate in certified)
    doubts = doubts_in(record, [threat for threat, _ in certified])
    return doubted(TopicResult("tested", f"Certified accuracy under {figures}."), doubts)


def _indicators(record: AuditRecord) -> TopicResult | None:
    if not (norms := [threat for threat in record.threats if threat.is_norm]):
        return None
    text = f"Checks for a failed attack apply to {', '.join(threat.name for threat in norms)}."
    return judged(text, gates_under(record, ["masking"]), doubts_in(record, norms))


def _plan(record: AuditRecord) -> TopicResult | None:
    if not record.threats:
        return None
    text = f"Threats chosen: {', '.join(map(label, record.threats))}. The items not covered list the rest."
    return doubted(TopicResult("tested", text), doubts_in(record))


def _verdict(record: AuditRecord) -> TopicResult:
    unmet = ", ".join(gate_name(gate) for gate in record.gates if gate.state != "pass")
    text = f"The verdict is {record.verdict}{f', because of {unmet}' if unmet else ''}."
    return doubted(TopicResult(OF_STATE[record.verdict], text), doubts_in(record))


def _provenance(record: AuditRecord) -> TopicResult | None:
    if not record.provenance.model_sha256:
        return None
    model, data = record.provenance.model_sha256[:12], record.provenance.data_sha256[:12]
    return TopicResult(
        "tested",
        f"The report records the SHA-256 of the model ({model}), the data ({data}) and the configuration, "
        "with the seed, the budgets and the versions used.",
    )


def _drift(record: AuditRecord) -> TopicResult | None:
    if not (record.drift and (changes := record.drift.changes)):
        return None
    figures = "; ".join(
        f"{c.measure} {c.before.value:.1%} to {c.after.value:.1%}, {c.state}" for c in changes
    )
    states = [*(change.state for change in changes), *(gate.state for gate in gates_under(record, ["drift"]))]
    text = f"Against a baseline ({record.drift.kind}): {figures}."
    return doubted(TopicResult(gravest(OF_STATE[state] for state in states), text), doubts_in(record))


def _compared(defences: Sequence[DefenceResult]) -> TopicResult | None:
    """A comparison that finds a defence useless has still been made."""
    if not defences:
        return None
    text = f"Defences, attacked through: {'; '.join(f'{one.name}: {one.verdict}' for one in defences)}."
    return doubted(TopicResult("tested", text), list(_unsettled(defences)))


def _unsettled(defences: Sequence[DefenceResult]) -> Iterator[str]:
    for one in defences:
        if one.verdict == "inconclusive" or one.problems or any(part.problems for part in one.threats):
            yield f"the attack on {one.name} is not settled"


def _mitigation(record: AuditRecord, names: Collection[str]) -> TopicResult | None:
    """Failed unless some defence of this kind helps, or still may."""
    defences = [defence for defence in record.defences if defence.name in names]
    finding = _compared(defences)
    if finding and all(defence.verdict in ("fragile", "no gain") for defence in defences):
        return finding._replace(state="failed")
    return finding


__all__ = ["evidence_for"]


def evidence_for(record: AuditRecord, frameworks: Sequence[Framework]) -> tuple[EvidenceItem, ...]:
    findings = findings_of(record)
    return tuple(
        _item(framework, catalogue.edition, provision, findings)
        for framework in dict.fromkeys(frameworks)
        for catalogue in CATALOGUES
        if catalogue.framework == framework
        for provision in catalogue.provisions
    )


def _item(
    framework: Framework, edition: str, provision: Provision, findings: Mapping[Topic, TopicResult]
) -> EvidenceItem:
    identifier, title, *topics = provision
    found = [findings[topic] for topic in topics if topic in findings]
    sentences = list(dict.fromkeys(finding.text for finding in found))
    if doubts := dict.fromkeys(doubt for finding in found for doubt in finding.doubts):
        sentences.append(f"In doubt: {'; '.join(doubts)}.")
    if missing := [topic for topic in topics if topic not in findings]:
        sentences.append(f"Not measured: {', '.join(missing)}.")
    return EvidenceItem(
        framework=framework,
        edition=edition,
        identifier=identifier,
        title=title,
        state=gravest(finding.state for finding in found) if found else "not covered",
        evidence=" ".join(sentences) or "This tool has no test for it.",
    )
