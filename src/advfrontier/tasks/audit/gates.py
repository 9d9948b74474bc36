"""The figures and gates of an audit. A gate fails only on verified breaks, and passes only if trusted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from advfrontier.config.audit import AuditPlan, Configuration, DriftPlan, ReferencePlan
from advfrontier.config.documents import Key
from advfrontier.errors import first_few
from advfrontier.metrics import statistics
from advfrontier.metrics.curves import Floats
from advfrontier.runs import audit as records
from advfrontier.runs.audit import (
    CONTRADICTION,
    INCOMPLETE,
    NOT_RUN,
    Change,
    DefenceResult,
    Drift,
    Gate,
    Place,
    Stage,
    State,
    Summary,
)
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate
from advfrontier.runs.run import Run
from advfrontier.tasks.audit.classes import Clean, CountedSamples, Flags

CERTIFIED = "certified "
"""Before a threat's name, it names the measure of that threat's proofs."""
_WORST_FIRST: tuple[State, ...] = ("fail", "inconclusive", "warn", "pass")
_ROUNDING = 1e-12
_SAMPLES_FOR_EACH_CLASS = 10
"""With so many on average, a class of the data that has none was left out for being rare."""
_UNTRUSTED = "The attacks did not finish, were too narrow or cannot be trusted, so this may be too kind"
_UNFINISHED_PROOFS = (
    "Some proofs ran out of time. Raise the threat's certify_time_limit, or a tree ensemble's attack.budget."
)
_DRIFT_MEANINGS = {
    "pass": "That is within chance or within what is allowed.",
    "warn": "That may be a real fall. More samples would settle it.",
    "fail": "That is a real fall.",
    "inconclusive": f"{_UNTRUSTED}.",
}


@dataclass(frozen=True)
class Survival:
    """What became of each sample under one threat.

    One that neither survives nor is broken did not finish. It counts as broken, but cannot fail a gate.
    """

    survives: Flags
    broken: Flags
    """Misclassified when clean, or at a verified point."""
    problems: tuple[Finding, ...] = ()
    stages: tuple[Stage, ...] = ()
    strengths: Floats | None = None
    """The least found to break each sample, with 0 for one that did not finish."""
    limit: float | None = None
    unit: str = ""
    certified: Flags | None = None
    undecided: Flags | bool = False
    """Neither certified nor broken, with a proof that did not run to its end."""
    proved: Floats | None = None
    """Each sample's certified radius, with 0 where it has none."""
    run: Run | None = None
    """It holds the points."""
    curves: Run | None = None
    """The search for a norm's whole curve, whose points are nearer."""

    def less(self, broken: Flags) -> "Survival":
        certified = None if self.certified is None else self.certified & ~broken
        return replace(
            self, survives=self.survives & ~broken, broken=self.broken | broken, certified=certified
        )

    def by_proof(self) -> "Survival":
        """As if a sample survived only by its certificate, and were broken once it can no longer get one."""
        if self.certified is None:
            return Survival(np.zeros_like(self.survives), self.broken, self.problems)
        return Survival(self.certified, self.broken | ~(self.certified | self.undecided), self.problems)


def union_of(threats: Iterable[Survival]) -> Survival:
    parts = list(threats)
    proofs = [part.certified for part in parts if part.certified is not None]
    return Survival(
        survives=np.logical_and.reduce([part.survives for part in parts]),
        broken=np.logical_or.reduce([part.broken for part in parts]),
        problems=tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
        certified=np.logical_and.reduce(proofs) if len(proofs) == len(parts) else None,
        undecided=~np.logical_or.reduce([part.by_proof().broken for part in parts])
        & np.logical_or.reduce([~part.by_proof().survives for part in parts]),
    )


def success_rate(samples: CountedSamples, found: Survival, correct: Flags) -> float | None:
    return samples.share(found.broken, correct).value if correct.any() else None


def summary_of(
    samples: CountedSamples,
    correct: Flags,
    unattacked: Clean,
    threats: Mapping[str, Survival],
    reference: ReferencePlan | None,
) -> Summary:
    union, clean, name = union_of(threats.values()), unattacked.accuracy, samples.attacked
    own = {name: samples.share(threat.survives).value for name, threat in threats.items()}
    worst = min(own, key=own.__getitem__)
    proved = None if union.certified is None else samples.share(union.certified)
    certified = proved.value if proved else None
    score = statistics.security_score(clean.value, robust := samples.share(union.survives).value, certified)
    return Summary(
        clean=clean,
        union=samples.share(union.survives),
        average=samples.share(np.mean([threat.survives for threat in threats.values()], 0)),
        worst=samples.share(threats[worst].survives),
        worst_threat=worst,
        success_rate=success_rate(samples, union, correct),
        score=records.AuditScore(value=score, clean=clean.value, union=robust, certified=certified),
        certified=proved,
        competitiveness=_competitiveness({"clean": clean.value} | own, reference) if reference else None,
        mean_recall=unattacked.mean_recall,
        mean_union=None if name else samples.mean_over_classes(union.survives),
        attacked=records.AttackedClass(name=name, recall=samples.share(correct)) if name else None,
    )


def _competitiveness(own: Mapping[str, float], plan: ReferencePlan) -> records.Competitiveness:
    stability = statistics.stability(own, plan.accuracies, ("clean", *plan.trained_for))
    return records.Competitiveness(**statistics.competitiveness(own, plan.accuracies), stability=stability)


def verdict_of(gates: Iterable[Gate]) -> State:
    return min((gate.state for gate in gates), key=_WORST_FIRST.index, default="inconclusive")


def gates_on(
    configuration: Configuration,
    samples: CountedSamples,
    correct: Flags,
    unattacked: Clean,
    measures: Mapping[str, Survival],
    drift: Drift | None,
) -> Iterator[Gate]:
    """Those on the figures. `measures` are `clean`, each threat, `union`, and the certified ones.

    A limit that nothing could miss is no gate, and a threat without a gate cannot pass.
    """

    def gate(rule: Any, key: Key, fields: dict[str, Any], subject: str | None = None) -> Gate:
        return Gate(rule=rule, subject=subject, place=Place.of(configuration.tree, key), **fields)

    plan, clean, union = configuration.plan.gates, measures["clean"], measures["union"]
    robust = f"Recall of class {samples.attacked}" if samples.attacked else "Robust accuracy"
    if least := plan.min_robust_accuracy:
        fields = _at_least(f"{robust} against all threats", union, least, samples)
        yield gate("union-accuracy", ("gates", "min_robust_accuracy"), fields)
    for name, least in plan.min_threat_accuracy.items():
        if least:
            fields = _at_least(f"{robust} against {name}", measures[name], least, samples)
            yield gate("threat-accuracy", ("gates", "min_threat_accuracy", name), fields, name)
    proved = f"Certified recall of class {samples.attacked}" if samples.attacked else "Certified accuracy"
    for name, least in plan.min_certified_accuracy.items():
        if least:
            what = f"{proved} against {'all threats' if name == 'union' else name}"
            fields = _certified_at_least(what, measures[name], least, samples)
            yield gate("certified-accuracy", ("gates", "min_certified_accuracy", name), fields, name)
    if least := plan.min_clean_accuracy:
        fields = _at_least("Clean accuracy", clean, least, unattacked.samples)
        yield gate("clean-accuracy", ("gates", "min_clean_accuracy"), fields)
    for rule, key, what, measure, counted in (
        ("class-accuracy", "min_class_accuracy", "Robust accuracy on", union, samples),
        ("class-recall", "min_class_recall", "Recall of", clean, unattacked.samples),
    ):
        for place, least in _limits_by_class(getattr(plan, key), counted).items():
            name = counted.names[place]
            fields = _at_least(f"{what} class {name}", measure, least, counted, counted.labels == place)
            yield gate(rule, ("gates", key, name), fields, name)
    if plan.max_attack_success_rate not in (None, 1):
        fields = _success_at_most(union, plan.max_attack_success_rate, samples, correct)
        yield gate("success-rate", ("gates", "max_attack_success_rate"), fields)
    for name in _ungated(configuration.plan, samples, drift):
        message = f"No gate that could fail limits {name}. Give gates.min_robust_accuracy above 0."
        yield gate("threat-accuracy", ("threats", name), {"state": "inconclusive", "message": message}, name)
    yield gate("classes", ("data",), _on_classes(unattacked, dict(configuration.plan.goal)["top_k"]))
    if drift is None:
        return
    for change in drift.changes:
        before, after = change.before.value, change.after.value
        which = f"{change.measure} accuracy" + (", as a mean over the classes," if change.by_class else "")
        if samples.attacked and change.measure != "clean":
            which += f" on class {samples.attacked}"
        is_undecided = change.state == "inconclusive" and not measures[change.measure].problems
        meaning = _UNFINISHED_PROOFS if is_undecided else _DRIFT_MEANINGS[change.state]
        message = (
            f"The {which} was {before:.1%} and is {after:.1%}, on {drift.kind} "
            f"(p = {change.p_value:.2g}). {meaning}"
        )
        fields = {"state": change.state, "message": message, "value": after, "threshold": before}
        yield gate("drift", ("drift",), fields, change.measure)


def gates_on_trust(
    configuration: Configuration, threats: Mapping[str, Survival], defences: Sequence[DefenceResult]
) -> Iterator[Gate]:
    """That no attack shows a sign of having failed, and that every one finished."""
    problems = [(name, problem) for name, threat in threats.items() for problem in threat.problems]
    failures = [(name, problem) for name, problem in problems if problem.check not in INCOMPLETE]
    gaps = [one for one in problems if one not in failures] + list(_undecided(defences))
    plan, tree = configuration.plan.gates, configuration.tree

    state: State = "pass"
    message = f"No sign of a failed attack is left{' in the work that was done' if gaps else ''}."
    if failures:
        state = plan.masking
        message = f"The attacks may have failed where the model did not hold. {_listed(failures)}"
    yield Gate(rule="masking", state=state, message=message, place=Place.of(tree, ("gates", "masking")))

    state = "inconclusive" if gaps else "pass"
    message = f"The audit is not complete. {_listed(gaps)}" if gaps else "Every planned attack finished."
    yield Gate(rule="complete", state=state, message=message, place=Place.of(tree, ("threats",)))


def _limits_by_class(limits: Mapping[str, float], samples: CountedSamples) -> dict[int, float]:
    """By index. A key is a class's name, its index, or "*" for the data's other classes."""
    found = dict.fromkeys(np.flatnonzero(samples.in_data).tolist(), limits.get("*", 0.0))
    found |= {samples.place_of(name): least for name, least in limits.items() if name != "*"}
    return {place: least for place, least in found.items() if least and samples.could_be_attacked(place)}


def _ungated(plan: AuditPlan, samples: CountedSamples, drift: Drift | None) -> list[str]:
    gates = plan.gates
    on_union = gates.min_robust_accuracy or _limits_by_class(gates.min_class_accuracy, samples)
    if on_union or gates.max_attack_success_rate not in (None, 1):
        return []
    gated = {name for name, least in gates.min_threat_accuracy.items() if least}
    for key, least in gates.min_certified_accuracy.items():
        gated.update(plan.proved_for(key) if least else ())
    if drift and plan.drift:
        gated |= {change.measure for change in drift.changes if _could_fall(change, plan.drift)}
    return [name for name in plan.threats.names() if name not in gated]


def _could_fall(change: Change, plan: DriftPlan) -> bool:
    """Whether the loss of every survivor would be a fall that the test can see."""
    survivors = round(change.before.value * change.before.samples)
    return change.before.value > plan.max_drop and statistics.paired_fall(survivors, 0) <= plan.significance


def is_like_a_constant(clean: Clean, top_k: int) -> bool:
    return clean.mean_recall.value <= clean.chance(top_k) + _ROUNDING


def _on_classes(clean: Clean, top_k: int) -> dict[str, Any]:
    """A constant answer withstands every attack, so the model must be shown to do better than one."""
    samples, correct = clean
    counts, recall = samples.counts(), clean.mean_recall
    present = int(np.count_nonzero(counts))
    if present <= top_k:
        message = (
            f"The samples are all of {first_few([samples.names[k] for k in np.flatnonzero(counts)])}, so a "
            "constant answer would get them all right. Audit samples of every class."
        )
        return {"state": "inconclusive", "message": message}
    state, chance = "pass", clean.chance(top_k)
    measured = f"Mean recall over {present:,} classes is {recall.value:.1%}"
    message = f"{measured}, where a constant answer has {chance:.1%}."
    unseen = [samples.names[k] for k in np.flatnonzero((samples.in_data > 0) & (counts == 0))]
    if is_like_a_constant(clean, top_k):
        state, message = "fail", f"{measured}, no better than the {chance:.1%} of a constant answer."
    elif recall.low <= chance:
        state = "inconclusive"
        message += f" Its 95% interval reaches down to {recall.low:.1%}. Audit more samples of each class."
    elif unseen:
        is_rare = len(correct) >= _SAMPLES_FOR_EACH_CLASS * (present + len(unseen))
        state = "inconclusive" if is_rare else "warn"
        message = (
            f"No sample was audited of {len(unseen):,} of the data's classes: {first_few(unseen)}. Raise "
            f"data.samples. {message}"
        )
    return {"state": state, "message": message, "value": recall.value, "threshold": chance}


@dataclass(frozen=True)
class _Share:
    """One way to count the samples that held."""

    how: str
    """In words. Empty for the plain figure."""
    found: Estimate
    at_best: float
    """If every unfinished sample were to hold."""
    most_shown: float
    """The lower end of the interval if every sample held."""

    def state(self, least: float, is_trusted: bool) -> State:
        if self.at_best < least - _ROUNDING:
            return "fail"
        if not is_trusted or self.most_shown < least or self.found.value < least - _ROUNDING:
            return "inconclusive"
        return "warn" if self.found.low < least else "pass"

    @property
    def more(self) -> str:
        return f"Audit more distinct samples{' of the rare classes' if self.how else ''}, or ease the gate."


def _decisive(
    survival: Survival, least: float, samples: CountedSamples, among: Flags
) -> tuple[State, _Share, _Share]:
    """The state, the share that decides it, and the plain one. An input that is common must not be lost."""
    by_row = replace(samples, weights=np.ones(len(among)))
    ways = (
        ("", samples.share),
        ("as a mean over the classes", samples.mean_over_classes),
        ("if repeats are counted", by_row.share),
        ("as a mean over the classes if repeats are counted", by_row.mean_over_classes),
    )
    shares = [
        _Share(
            how,
            count(survival.survives, among),
            count(~survival.broken, among).value,
            count(among, among).low,
        )
        for how, count in ways
    ]
    worst = min(shares, key=lambda one: _WORST_FIRST.index(one.state(least, not survival.problems)))
    return worst.state(least, not survival.problems), worst, shares[0]


def _at_least(
    what: str, survival: Survival, least: float, samples: CountedSamples, among: Flags | None = None
) -> dict[str, Any]:
    among = np.ones(len(samples.labels), bool) if among is None else among
    if not among.any():
        message = f"{what} is unknown, as no sample has it. Audit some that do."
        return {"state": "inconclusive", "message": message, "threshold": least}
    state, worst, whole = _decisive(survival, least, samples, among)
    message = _against_threshold(what, state, worst, whole, least)
    if state == "fail":
        if worst.at_best > worst.found.value:
            message += f" It could be at most {worst.at_best:.1%} with the unfinished samples."
    elif survival.problems:
        message = f"{what} is not established, and {least:.1%} is required."
        message += f" So far {whole.found.value:.1%} have held. {_UNTRUSTED} or too harsh."
    else:
        message += _on_too_few_samples(state, worst)
    return {"state": state, "message": message, "value": worst.found.value, "threshold": least}


def _against_threshold(what: str, state: str, worst: _Share, whole: _Share, least: float) -> str:
    measured = f"{what} is {whole.found.value:.1%} of {whole.found.samples:,} samples"
    if worst.how:
        measured += f", and {worst.found.value:.1%} {worst.how}"
    if state == "fail":
        return f"{measured}, below the required {least:.1%}."
    return f"{measured}, and {least:.1%} is required."


def _on_too_few_samples(state: str, worst: _Share) -> str:
    if state == "inconclusive":
        return f" Even a perfect score would show only {worst.most_shown:.1%}. {worst.more}"
    if state == "warn":
        return f" Its 95% interval reaches down to {worst.found.low:.1%}. More samples would settle it."
    return ""


def _certified_at_least(
    what: str, survival: Survival, least: float, samples: CountedSamples
) -> dict[str, Any]:
    """It fails if the proofs fall short even with the unfinished ones, which never help it to pass."""
    everyone = np.ones(len(samples.labels), bool)
    state, worst, whole = _decisive(survival.by_proof(), least, samples, everyone)
    message = _against_threshold(what, state, worst, whole, least)
    if state == "fail":
        if _decisive(survival, least, samples, everyone)[0] == "fail":
            message += " The attacks alone break too many, so no method could prove that much."
        else:
            left = samples.share(~survival.broken).value
            message += f" The attacks leave {left:.1%}, so a stronger method may prove more."
    elif survival.problems:
        first = min(survival.problems, key=lambda problem: problem.check != CONTRADICTION)
        message = f"{what} is not established, and {least:.1%} is required. {first.message}"
    elif worst.found.value < least - _ROUNDING:
        message += f" It could reach {worst.at_best:.1%}. {_UNFINISHED_PROOFS}"
    else:
        message += _on_too_few_samples(state, worst)
    return {"state": state, "message": message, "value": worst.found.value, "threshold": least}


def _success_at_most(union: Survival, most: float, samples: CountedSamples, correct: Flags) -> dict[str, Any]:
    if not correct.any():
        message = "The attack success rate is undefined, as no sample is correct. Check the labels."
        return {"state": "inconclusive", "message": message, "threshold": most}
    state, worst, whole = _decisive(union, 1 - most, samples, correct)
    measured = f"The attacks break {1 - whole.at_best:.1%} of the {whole.found.samples:,} correct samples"
    if worst.how:
        measured += f", and {1 - worst.at_best:.1%} {worst.how}"
    message = f"{measured}, and {most:.1%} is allowed."
    if state == "fail":
        message = f"{measured}, above the allowed {most:.1%}."
    elif union.problems:
        message += f" {_UNTRUSTED}."
    elif state == "inconclusive":
        message += f" Even a perfect score would show only {1 - worst.most_shown:.1%}. {worst.more}"
    elif state == "warn":
        message += f" Its 95% interval reaches up to {1 - worst.found.low:.1%}. More samples would settle it."
    return {"state": state, "message": message, "value": 1 - worst.at_best, "threshold": most}


def _undecided(defences: Sequence[DefenceResult]) -> Iterator[tuple[str, Finding]]:
    for defence in defences:
        problems = [*defence.problems, *(one for threat in defence.threats for one in threat.problems)]
        for problem in problems:
            if defence.verdict == "inconclusive" or problem.check in NOT_RUN:
                yield f"the defence {defence.name}", problem


def _listed(problems: Sequence[tuple[str, Finding]]) -> str:
    """The first, with all that have it, and how many others there are."""
    first, others = problems[0][1], len({problem for _, problem in problems}) - 1
    names = ", ".join(dict.fromkeys(name for name, problem in problems if problem == first))
    more = f" The report lists {others} more." if others else ""
    return f"For {names}: {first.message} {first.next_step}{more}"
