"""An audit's results as evidence towards the provisions of laws and standards. None of it is compliance."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from advfrontier.config.audit import Framework
from advfrontier.config.risk import Topic
from advfrontier.reporting.audit.provisions import EDITIONS, Edition, Provision
from advfrontier.reporting.audit.tables import attacked_class, union_title
from advfrontier.reporting.risks import number_format
from advfrontier.reporting.table import with_interval
from advfrontier.runs import audit
from advfrontier.runs.audit import ROBUSTNESS_RULES, AuditRecord, EvidenceItem, Gate, stopped

EvidenceState = Literal["tested", "inconclusive", "failed"]

_BY_GRAVITY: tuple[EvidenceState, ...] = ("tested", "inconclusive", "failed")
_OF_STATE: dict[audit.State, EvidenceState] = {
    "pass": "tested",
    "warn": "tested",
    "fail": "failed",
    "inconclusive": "inconclusive",
}
_CLEAN_RULES = ("clean-accuracy", "class-recall", "classes")
_GEOMETRIC = ("spatial", "rotation", "translation", "flow")
_NATURAL = (*_GEOMETRIC, "hue", "saturation", "brightness", "contrast", "recolour", "composite")
_ACCESS = {
    Topic.GRADIENTS: ("gradients", "With gradients"),
    Topic.QUERIES: ("queries", "With queries alone"),
    Topic.TRANSFER: ("transfer", "By transfer"),
}
_MITIGATIONS = {
    Topic.RESTORATION: ("bit_depth", "median", "jpeg", "total_variation", "thermometer"),
    Topic.OBFUSCATION: ("output_rounding", "cutoff"),
    Topic.DETECTION: ("detector",),
}


class _TopicResult(NamedTuple):
    text: str
    states: Sequence[EvidenceState] = ()
    """Of the gates or comparisons that bear on the topic."""
    caveats: Sequence[str] = ()
    """Why the figures may be too high. They do not undo a failure: a stronger attack could only find more."""

    @property
    def state(self) -> EvidenceState:
        return _gravest([*self.states, "inconclusive" if self.caveats else "tested"])


_Results = dict[Topic, list[_TopicResult]]


def evidence_for(record: AuditRecord, frameworks: Sequence[Framework]) -> tuple[EvidenceItem, ...]:
    results: _Results = defaultdict(list)
    for source in (_on_threats, _on_audit, _on_defences, _on_risks):
        for topic, result in source(record):
            results[topic].append(result)
    return tuple(
        _item(edition, provision, results)
        for framework in dict.fromkeys(frameworks)
        for edition in EDITIONS
        if edition.framework == framework
        for provision in edition.provisions
    )


def _item(edition: Edition, provision: Provision, results: _Results) -> EvidenceItem:
    identifier, title, *topics = provision
    found = [result for topic in topics for result in results.get(topic, ())]
    sentences = list(dict.fromkeys(result.text for result in found))
    if caveats := dict.fromkeys(caveat for result in found for caveat in result.caveats):
        sentences.append(f"Caveats: {'; '.join(caveats)}.")
    if missing := [topic for topic in topics if topic not in results]:
        sentences.append(f"Not measured: {', '.join(missing)}.")
    return EvidenceItem(
        framework=edition.framework,
        edition=edition.name,
        identifier=identifier,
        title=title,
        state=_gravest(result.state for result in found) if found else "not covered",
        evidence=" ".join(sentences) or "This tool has no test for it.",
    )


def _on_threats(record: AuditRecord) -> Iterator[tuple[Topic, _TopicResult]]:
    threats, caveats = record.threats, _caveats(record)
    chosen = ", ".join(threat.label for threat in threats)
    if summary := record.summary:
        text = f"Clean accuracy {with_interval(summary.clean)} on {summary.clean.samples:,} samples."
        yield Topic.CLEAN, _gated(text, _gates(record, *_CLEAN_RULES))
        if threats:
            text = f"{union_title(summary)} {with_interval(summary.union)} under {chosen}."
            yield Topic.EVASION, _gated(text, _gates(record, *ROBUSTNESS_RULES), caveats)
    if threats:
        text = f"{_accuracies(record, threats)} Brackets hold 95% intervals."
        yield Topic.INTERVALS, _TopicResult(text, (), caveats)
        text = f"Threats chosen: {chosen}. The items not covered list the rest."
        yield Topic.PLAN, _TopicResult(text, (), caveats)
    for topic, (access, opening) in _ACCESS.items():
        if result := _by_access(record, access, opening):
            yield topic, result
    if result := _by_access(record, "trees", "With the trees in hand, which bounds any weaker attacker too"):
        yield from ((topic, result) for topic in (Topic.GRADIENTS, Topic.QUERIES))
    if natural := [threat for threat in threats if threat.name in _NATURAL]:
        yield Topic.NATURAL, _natural(record, natural)
    if certified := [threat for threat in threats if threat.certified]:
        figures = "; ".join(f"{t.label}: {with_interval(t.certified)}" for t in threats if t.certified)
        text = f"Certified accuracy under {figures}."
        gates, caveats = _gates(record, "certified-accuracy"), _caveats(record, certified)
        yield Topic.CERTIFICATES, _gated(text, gates, caveats) if gates else _TopicResult(text, (), caveats)
    if norms := [threat for threat in threats if threat.is_norm]:
        text = f"Checks for a failed attack apply to {', '.join(threat.name for threat in norms)}."
        yield Topic.INDICATORS, _gated(text, _gates(record, "masking"), _caveats(record, norms))


def _on_audit(record: AuditRecord) -> Iterator[tuple[Topic, _TopicResult]]:
    made, caveats = record.provenance, _caveats(record)
    if thresholds := _gates(
        record, "clean-accuracy", "class-recall", "certified-accuracy", *ROBUSTNESS_RULES
    ):
        yield Topic.THRESHOLDS, _gated("", thresholds, caveats)
    unmet = ", ".join(gate.name for gate in record.gates if gate.state != "pass")
    text = f"The verdict is {record.verdict}{f', because of {unmet}' if unmet else ''}."
    yield Topic.VERDICT, _TopicResult(text, [_OF_STATE[record.verdict]], caveats)
    if made.model_sha256:
        text = (
            f"The report records the SHA-256 of the model ({made.model_sha256[:12]}), the data "
            f"({made.data_sha256[:12]}) and the configuration, with the seed, the budgets and the "
            "versions used."
        )
        yield Topic.PROVENANCE, _TopicResult(text)
    if (drift := record.drift) and (changes := drift.changes):
        figures = (f"{c.measure} {c.before.value:.1%} to {c.after.value:.1%}, {c.state}" for c in changes)
        states = [_OF_STATE[one.state] for one in changes]
        states += [_OF_STATE[gate.state] for gate in _gates(record, "drift")]
        result = _TopicResult(f"Against a baseline ({drift.kind}): {'; '.join(figures)}.", states, caveats)
        yield Topic.DRIFT, result
        if drift.kind == "same samples":
            yield Topic.UPDATE, result


def _on_defences(record: AuditRecord) -> Iterator[tuple[Topic, _TopicResult]]:
    """Finding a defence useless is still a comparison. A mitigation fails unless some defence may help."""
    for topic, names in {Topic.DEFENCES: None, **_MITIGATIONS}.items():
        if not (defences := [one for one in record.defences if names is None or one.name in names]):
            continue
        text = f"Defences, attacked through: {'; '.join(f'{one.name}: {one.verdict}' for one in defences)}."
        caveats = [
            f"the attack on {one.name} is not settled"
            for one in defences
            if one.verdict == "inconclusive" or one.problems or any(part.problems for part in one.threats)
        ]
        has_failed = names is not None and all(one.verdict in ("fragile", "no gain") for one in defences)
        yield topic, _TopicResult(text, ["failed" if has_failed else "tested"], caveats)


def _on_risks(record: AuditRecord) -> Iterator[tuple[Topic, _TopicResult]]:
    for risk in record.risks:
        figures = (f"{m.name} {with_interval(m.estimate, number_format(m))}" for m in risk.result.measures)
        text = f"The risk {risk.name}: {'; '.join(figures) or 'nothing was measured'}."
        gates = [gate for gate in _gates(record, "risk") if str(gate.subject).startswith(f"{risk.name}.")]
        caveats = [f"the test of {risk.name} is not conclusive"] if risk.result.problems else []
        yield from ((topic, _gated(text, gates, caveats)) for topic in Topic if topic in risk.result.topics)


def _by_access(record: AuditRecord, access: str, opening: str) -> _TopicResult | None:
    ran = [(t, stage) for t in record.threats for stage in t.stages if stage.access == access and stage.tried]
    if not ran:
        return None
    counts = "; ".join(f"{stage.broke:,} of {stage.tried:,} in {t.name} ({stage.name})" for t, stage in ran)
    attacked, broken = {one.name for one, _ in ran}, {one.name for one, stage in ran if stage.broke}
    gates = [gate for gate in _gates(record, *ROBUSTNESS_RULES) if _is_on(gate, attacked)]
    result = _gated(f"{opening}, samples broken of those tried: {counts}.", gates, _caveats(record))
    is_a_cause = broken and any(gate.state == "fail" and _is_on(gate, broken) for gate in gates)
    if result.state == "failed" and not is_a_cause:
        caveats = [*result.caveats, "other searches broke the samples that failed the gate"]
        return _TopicResult(result.text, (), caveats)
    return result


def _is_on(gate: Gate, threats: Collection[str]) -> bool:
    return gate.rule != "threat-accuracy" or gate.subject in threats


def _natural(record: AuditRecord, threats: Sequence[audit.ThreatResult]) -> _TopicResult:
    lowest, names = min(threat.robust.value for threat in threats), [threat.name for threat in threats]
    highest_rate = max(threat.success_rate or 0 for threat in threats)
    own = [gate for gate in _gates(record, "threat-accuracy") if gate.subject in names]
    # A gate on the union counts for these threats if it holds, or if one of them misses it alone.
    shared = [
        gate
        for gate in _gates(record, "union-accuracy", "class-accuracy", "success-rate")
        if _OF_STATE[gate.state] == "tested"
        or len(threats) == len(record.threats)
        or (gate.rule == "union-accuracy" and lowest < (gate.threshold or 0))
        or (gate.rule == "success-rate" and highest_rate > (gate.threshold or 0))
    ]
    return _gated(_accuracies(record, threats), [*own, *shared], _caveats(record, threats))


def _caveats(record: AuditRecord, threats: Sequence[audit.ThreatResult] = ()) -> list[str]:
    """Why the figures of these threats, or of the whole audit, may be too high."""
    caveats = [
        f"{threat.name} {'did not finish' if stopped(threat.problems) else 'has an unresolved check'}"
        for threat in threats or record.threats
        if any(problem.check != "tier" for problem in threat.problems)
    ]
    checks = {problem.check for threat in record.threats for problem in threat.problems}
    if (record.provenance.tier == "fast" and record.threats) or "tier" in checks:
        caveats.append("the fast tier is too weak to show robustness")
    if record.is_empty:
        caveats.append("no threat was planned")
    if any(_OF_STATE[gate.state] != "tested" for gate in _gates(record, "classes")):
        caveats.append("the model was not shown to beat a constant answer on samples of every class")
    names = [threat.name for threat in threats or record.threats]
    ungated = [one.subject for one in _gates(record, "threat-accuracy") if one.threshold is None]
    caveats += [f"{name} has no gate" for name in ungated if name in names]
    if caveats or checks:
        return caveats
    general = [gate for gate in _gates(record, "complete", "masking") if gate.subject is None]
    return [f"the gate {gate.name} did not pass" for gate in general if _OF_STATE[gate.state] != "tested"]


def _gated(text: str, gates: Sequence[Gate], caveats: Sequence[str] = ()) -> _TopicResult:
    outcomes = "; ".join(f"{gate.name}: {gate.state}" for gate in gates)
    sentence = f"{'Gates' if len(gates) > 1 else 'Gate'} {outcomes}." if gates else "No threshold applies."
    return _TopicResult(f"{text} {sentence}".strip(), [_OF_STATE[gate.state] for gate in gates], caveats)


def _accuracies(record: AuditRecord, threats: Sequence[audit.ThreatResult]) -> str:
    figures = (f"{t.label}: {'none' if stopped(t.problems) else with_interval(t.robust)}" for t in threats)
    measure = f"Recall of class {name}" if (name := attacked_class(record)) else "Robust accuracy"
    return f"{measure} under {'; '.join(figures)}."


def _gates(record: AuditRecord, *rules: str) -> list[Gate]:
    return [gate for gate in record.gates if gate.rule in rules]


def _gravest(states: Iterable[EvidenceState]) -> EvidenceState:
    return max(states, key=_BY_GRAVITY.index)
