"""The figures and gates of an audit. A gate fails only on verified breaks, and passes only if trusted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.audit import Configuration, ReferencePlan
from advfrontier.config.documents import Key
from advfrontier.metrics import statistics
from advfrontier.metrics.curves import Floats
from advfrontier.metrics.statistics import share
from advfrontier.runs.audit import (
    NOT_RUN,
    AuditScore,
    Competitiveness,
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

Flags = NDArray[np.bool_]

_WORST_FIRST: tuple[State, ...] = ("fail", "inconclusive", "warn", "pass")
_ROUNDING = 1e-12
_UNTRUSTED = "The attacks did not finish or cannot be trusted, so this may be too kind"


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

    @classmethod
    def unmeasured(cls, correct: Flags, problem: Finding) -> "Survival":
        return cls(np.zeros_like(correct), ~correct, (problem,))

    def less(self, broken: Flags) -> "Survival":
        return replace(self, survives=self.survives & ~broken, broken=self.broken | broken)

    @property
    def accuracy(self) -> Estimate:
        return share_of(self.survives)

    @property
    def at_best(self) -> float:
        """The accuracy if every unfinished sample were to survive."""
        return float(np.mean(~self.broken))


def union_of(threats: Iterable[Survival]) -> Survival:
    parts = list(threats)
    proofs = [part.certified for part in parts if part.certified is not None]
    return Survival(
        survives=np.logical_and.reduce([part.survives for part in parts]),
        broken=np.logical_or.reduce([part.broken for part in parts]),
        problems=tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
        certified=np.logical_and.reduce(proofs) if len(proofs) == len(parts) else None,
    )


def share_of(outcomes: Flags | Floats) -> Estimate:
    """Outcomes between 0 and 1 vary less than coin tosses do, so the interval holds for them too."""
    return share(float(outcomes.sum()), len(outcomes))


def success_rate(found: Survival, correct: Flags) -> float | None:
    return float(np.mean(found.broken[correct])) if correct.any() else None


def problems_of(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(
        Finding(check=one.check, message=one.message[:1].upper() + one.message[1:], next_step=one.next_step)
        for one in findings
    )


def summary_of(correct: Flags, threats: Mapping[str, Survival], reference: ReferencePlan | None) -> Summary:
    union, clean = union_of(threats.values()), share_of(correct)
    accuracies = {name: threat.accuracy for name, threat in threats.items()}
    worst = min(accuracies, key=lambda name: accuracies[name].value)
    certified = None if union.certified is None else float(union.certified.mean())
    parts = clean.value, union.accuracy.value, certified
    own = {"clean": clean.value} | {name: accuracy.value for name, accuracy in accuracies.items()}
    return Summary(
        clean=clean,
        union=union.accuracy,
        average=share_of(np.mean([threat.survives for threat in threats.values()], 0)),
        worst=accuracies[worst],
        worst_threat=worst,
        success_rate=success_rate(union, correct),
        score=AuditScore(
            value=statistics.security_score(*parts), clean=parts[0], union=parts[1], certified=certified
        ),
        competitiveness=_competitiveness(own, reference) if reference else None,
    )


def _competitiveness(own: Mapping[str, float], reference: ReferencePlan) -> Competitiveness:
    stability = statistics.stability(own, reference.accuracies, ("clean", *reference.trained_for))
    return Competitiveness(**statistics.competitiveness(own, reference.accuracies), stability=stability)


def verdict_of(gates: Iterable[Gate]) -> State:
    return min((gate.state for gate in gates), key=_WORST_FIRST.index, default="inconclusive")


def gates_on(
    configuration: Configuration,
    correct: Flags,
    threats: Mapping[str, Survival],
    defences: Sequence[DefenceResult],
    drift: Drift | None,
) -> tuple[Gate, ...]:
    def gate(rule: Any, key: Key, fields: dict[str, Any], subject: str | None = None) -> Gate:
        return Gate(rule=rule, subject=subject, place=Place.of(configuration.tree, key), **fields)

    plan, union, found = configuration.plan.gates, union_of(threats.values()), []
    if plan.min_robust_accuracy is not None:
        fields = _at_least("Robust accuracy against all threats", union, plan.min_robust_accuracy)
        found.append(gate("union-accuracy", ("gates", "min_robust_accuracy"), fields))
    for name, least in plan.min_threat_accuracy.items():
        fields = _at_least(f"Robust accuracy against {name}", threats[name], least)
        found.append(gate("threat-accuracy", ("gates", "min_threat_accuracy", name), fields, name))
    if plan.min_clean_accuracy is not None:
        fields = _at_least("Clean accuracy", Survival(correct, ~correct), plan.min_clean_accuracy)
        found.append(gate("clean-accuracy", ("gates", "min_clean_accuracy"), fields))
    if plan.max_attack_success_rate is not None:
        fields = _success_at_most(union, correct, plan.max_attack_success_rate)
        found.append(gate("success-rate", ("gates", "max_attack_success_rate"), fields))
    if drift is not None:
        found += [gate("drift", ("drift",), fields, measure) for measure, fields in _drift(drift)]

    problems = [(name, problem) for name, threat in threats.items() for problem in threat.problems]
    failures = [(name, problem) for name, problem in problems if problem.check not in (*NOT_RUN, "tier")]
    gaps = [one for one in problems if one not in failures] + list(_undecided(defences))
    clear = f"No sign of a failed attack is left{' in the work that was done' if gaps else ''}."
    masking = _listed(
        failures, plan.masking, "The attacks may have failed where the model did not hold.", clear
    )
    complete = _listed(gaps, "inconclusive", "The audit is not complete.", "Every planned attack finished.")
    return *found, gate("masking", ("gates", "masking"), masking), gate("complete", ("threats",), complete)


def _at_least(what: str, survival: Survival, least: float) -> dict[str, Any]:
    estimate, state = survival.accuracy, "pass"
    measured = f"{what} is {estimate.value:.1%} of {estimate.samples:,} samples"
    message = f"{measured}, and {least:.1%} is required."
    if survival.at_best < least - _ROUNDING:
        state, message = "fail", f"{measured}, below the required {least:.1%}."
        if survival.at_best > estimate.value:
            message += f" It could be at most {survival.at_best:.1%} with the unfinished samples."
    elif survival.problems:
        state, message = "inconclusive", f"{what} is not established, and {least:.1%} is required."
        message += f" So far {estimate.value:.1%} have held. {_UNTRUSTED} or too harsh."
    elif estimate.low < least:
        state = "warn"
        message += f" Its 95% interval reaches down to {estimate.low:.1%}. More samples would settle it."
    return {"state": state, "message": message, "value": estimate.value, "threshold": least}


def _success_at_most(union: Survival, correct: Flags, most: float) -> dict[str, Any]:
    if not correct.any():
        message = "The attack success rate is undefined, as no sample is correct. Check the labels."
        return {"state": "inconclusive", "message": message, "threshold": most}
    estimate, state = share_of(union.broken[correct]), "pass"
    measured = f"The attacks break {estimate.value:.1%} of the {estimate.samples:,} correct samples"
    message = f"{measured}, and {most:.1%} is allowed."
    if estimate.value > most + _ROUNDING:
        state, message = "fail", f"{measured}, above the allowed {most:.1%}."
    elif union.problems:
        state, message = "inconclusive", f"{message} {_UNTRUSTED}."
    elif estimate.high > most:
        state = "warn"
        message += f" Its 95% interval reaches up to {estimate.high:.1%}. More samples would settle it."
    return {"state": state, "message": message, "value": estimate.value, "threshold": most}


def _drift(drift: Drift) -> Iterator[tuple[str, dict[str, Any]]]:
    meanings = {
        "pass": "That is within chance or within what is allowed.",
        "warn": "That may be a real fall. More samples would settle it.",
        "fail": "That is a real fall.",
        "inconclusive": f"{_UNTRUSTED}.",
    }
    for change in drift.changes:
        before, after = change.before.value, change.after.value
        message = (
            f"The {change.measure} accuracy was {before:.1%} and is {after:.1%}, on {drift.kind} "
            f"(p = {change.p_value:.2g}). {meanings[change.state]}"
        )
        yield change.measure, {"state": change.state, "message": message, "value": after, "threshold": before}


def _undecided(defences: Sequence[DefenceResult]) -> Iterator[tuple[str, Finding]]:
    for defence in defences:
        problems = [*defence.problems, *(one for threat in defence.threats for one in threat.problems)]
        for problem in problems:
            if defence.verdict == "inconclusive" or problem.check in NOT_RUN:
                yield f"the defence {defence.name}", problem


def _listed(
    problems: Sequence[tuple[str, Finding]], state: State, opening: str, clear: str
) -> dict[str, Any]:
    if not problems:
        return {"state": "pass", "message": clear}
    names = ", ".join(dict.fromkeys(name for name, problem in problems if problem == problems[0][1]))
    first, others = problems[0][1], len({problem for _, problem in problems}) - 1
    more = f" The report lists {others} more." if others else ""
    return {"state": state, "message": f"{opening} For {names}: {first.message} {first.next_step}{more}"}
