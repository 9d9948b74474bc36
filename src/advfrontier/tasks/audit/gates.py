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
from advfrontier.runs import audit as records
from advfrontier.runs.audit import NOT_RUN, DefenceResult, Drift, Gate, Place, Stage, State, Summary
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate
from advfrontier.runs.run import Run

Flags = NDArray[np.bool_]

_WORST_FIRST: tuple[State, ...] = ("fail", "inconclusive", "warn", "pass")
_ROUNDING = 1e-12
_UNTRUSTED = "The attacks did not finish or cannot be trusted, so this may be too kind"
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
    run: Run | None = None
    """It holds the points."""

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


def summary_of(correct: Flags, threats: Mapping[str, Survival], reference: ReferencePlan | None) -> Summary:
    union, clean = union_of(threats.values()), share_of(correct)
    own = {name: threat.accuracy.value for name, threat in threats.items()}
    worst = min(own, key=own.__getitem__)
    certified = None if union.certified is None else float(union.certified.mean())
    score = statistics.security_score(clean.value, robust := union.accuracy.value, certified)
    return Summary(
        clean=clean,
        union=union.accuracy,
        average=share_of(np.mean([threat.survives for threat in threats.values()], 0)),
        worst=threats[worst].accuracy,
        worst_threat=worst,
        success_rate=success_rate(union, correct),
        score=records.AuditScore(value=score, clean=clean.value, union=robust, certified=certified),
        competitiveness=_competitiveness({"clean": clean.value} | own, reference) if reference else None,
    )


def _competitiveness(own: Mapping[str, float], plan: ReferencePlan) -> records.Competitiveness:
    stability = statistics.stability(own, plan.accuracies, ("clean", *plan.trained_for))
    return records.Competitiveness(**statistics.competitiveness(own, plan.accuracies), stability=stability)


def verdict_of(gates: Iterable[Gate]) -> State:
    return min((gate.state for gate in gates), key=_WORST_FIRST.index, default="inconclusive")


def gates_on(
    configuration: Configuration, measures: Mapping[str, Survival], drift: Drift | None
) -> Iterator[Gate]:
    """Those with a threshold. `measures` are `clean`, each threat, and `union`."""

    def gate(rule: Any, key: Key, fields: dict[str, Any], subject: str | None = None) -> Gate:
        return Gate(rule=rule, subject=subject, place=Place.of(configuration.tree, key), **fields)

    plan, clean, union = configuration.plan.gates, measures["clean"], measures["union"]
    if plan.min_robust_accuracy is not None:
        fields = _at_least("Robust accuracy against all threats", union, plan.min_robust_accuracy)
        yield gate("union-accuracy", ("gates", "min_robust_accuracy"), fields)
    for name, least in plan.min_threat_accuracy.items():
        fields = _at_least(f"Robust accuracy against {name}", measures[name], least)
        yield gate("threat-accuracy", ("gates", "min_threat_accuracy", name), fields, name)
    if plan.min_clean_accuracy is not None:
        fields = _at_least("Clean accuracy", clean, plan.min_clean_accuracy)
        yield gate("clean-accuracy", ("gates", "min_clean_accuracy"), fields)
    if plan.max_attack_success_rate is not None:
        fields = _success_at_most(union, clean.survives, plan.max_attack_success_rate)
        yield gate("success-rate", ("gates", "max_attack_success_rate"), fields)
    if drift is None:
        return
    for change in drift.changes:
        before, after = change.before.value, change.after.value
        message = (
            f"The {change.measure} accuracy was {before:.1%} and is {after:.1%}, on {drift.kind} "
            f"(p = {change.p_value:.2g}). {_DRIFT_MEANINGS[change.state]}"
        )
        fields = {"state": change.state, "message": message, "value": after, "threshold": before}
        yield gate("drift", ("drift",), fields, change.measure)


def gates_on_trust(
    configuration: Configuration, threats: Mapping[str, Survival], defences: Sequence[DefenceResult]
) -> Iterator[Gate]:
    """That no attack shows a sign of having failed, and that every one finished."""
    problems = [(name, problem) for name, threat in threats.items() for problem in threat.problems]
    failures = [(name, problem) for name, problem in problems if problem.check not in (*NOT_RUN, "tier")]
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
