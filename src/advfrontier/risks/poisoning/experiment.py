"""Training once without poison and once for each attack and rate, and what that showed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.errors import InputError, ModelError
from advfrontier.metrics.statistics import share
from advfrontier.models.model import random_state_kept
from advfrontier.risks.poisoning import ATTACKS, DETECTORS, Settings, success_of
from advfrontier.risks.poisoning.attacks import Attacker, Poison, trigger_for
from advfrontier.risks.poisoning.detectors import LEAST_CLASSES, Defender
from advfrontier.risks.poisoning.learner import Learner, ReusedModelError, Rows, Splits, Trained, read_splits
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate, Measure, RiskResult, RiskTable

_NEEDS = {
    "trigger": (),
    "clean-label": ("gradients to move rows",),
    "collision": ("gradients", "features", "eps"),
    "spectral": ("features",),
    "clustering": ("features",),
    "strip": ("scores",),
    "recovery": ("gradients", "classes"),
}


@dataclass(frozen=True)
class Scope:
    attacks: list[str]
    detectors: list[str]
    left_out: dict[str, str]
    """Why, for each that would run by default but cannot."""


def scope_of(settings: Settings, classes: int, model_lacks: dict[str, str]) -> Scope:
    """Refuses one that was asked for by name and does not apply."""
    lacks = dict(model_lacks)
    if classes < LEAST_CLASSES:
        lacks["classes"] = f"it compares classes, and needs {LEAST_CLASSES} or more"
    if not settings.eps:
        lacks["eps"] = "--eps 0 lets it change nothing"
    elif "gradients" in lacks:
        lacks["gradients to move rows"] = f"{lacks['gradients']} (--eps 0 runs a weaker form without them)"

    left_out = {}

    def applying(named: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
        wanted = [name for name in known if name in (named or known)]
        for name in wanted:
            if reasons := [lacks[need] for need in _NEEDS[name] if need in lacks]:
                if named:
                    raise InputError(f"{name} cannot run: {reasons[0]}. Leave it out.")
                left_out[name] = reasons[0]
        return [name for name in wanted if name not in left_out]

    return Scope(applying(settings.attacks, ATTACKS), applying(settings.detectors, DETECTORS), left_out)


class Detection(NamedTuple):
    detector: str
    flagged: int
    caught: int
    suspects: list[int] | None


class PoisonResult(NamedTuple):
    attack: str
    rate: float
    rows: int
    success: Estimate
    control: Estimate
    accuracy: Estimate
    detections: list[Detection]


def _percent(rate: float) -> str:
    return f"{100 * rate:.4g}%"


def _shown(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} [{estimate.low:.1%}, {estimate.high:.1%}]"


def _beside(name: str, meaning: str, estimate: Estimate, control: Estimate, kind: str) -> Measure:
    return Measure(
        name=name, description=meaning, estimate=estimate, control=control, control_description=kind
    )


@dataclass
class Findings:
    settings: Settings
    splits: Splits
    scope: Scope
    trigger: str
    accuracy: Estimate
    false_alarms: dict[str, Estimate]
    outcomes: list[PoisonResult] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def result(self) -> RiskResult:
        stated = [one for one in self.outcomes if one.rate == self.settings.rate]
        has_trigger = any(attack != "collision" for attack in self.scope.attacks)
        topics = [Topic.DATA_POISONING, *[Topic.BACKDOOR] * has_trigger]
        return RiskResult(
            measures=(*self._attacks(stated), *self._detectors(stated[0])) if stated else (),
            tables=tuple(table for table in (self._curve(), self._trainings(), self._found()) if table.rows),
            problems=tuple(self.problems),
            notes=(*self._notes(stated), *self.notes),
            topics=tuple(topic.value for topic in topics),
        )

    def _attacks(self, stated: list[PoisonResult]) -> Iterator[Measure]:
        target, clean = self.splits.classes[self.splits.target], "without poison"
        best = max(stated, key=lambda one: one.success.value)
        # An attack with few trials may be the strongest although it did not come first.
        highest = best.success.model_copy(update={"high": max(one.success.high for one in stated)})
        meaning = f"the strongest attack at {_percent(best.rate)} poison: {best.attack}"
        yield _beside("success", meaning, highest, best.control, clean)
        for one in stated:
            probes = "chosen inputs" if one.attack == "collision" else "triggered inputs"
            meaning = f"{probes} of other classes taken for {target}"
            yield _beside(success_of(one.attack), meaning, one.success, one.control, clean)
        worst = min(stated, key=lambda one: one.accuracy.value)
        meaning = f"the lowest held-out accuracy: after {worst.attack}"
        yield _beside("clean_accuracy", meaning, worst.accuracy, self.accuracy, clean)

    def _detectors(self, outcome: PoisonResult) -> Iterator[Measure]:
        for name, flagged, caught, _ in outcome.detections:
            meaning, recall = (
                f"rows poisoned by {outcome.attack} that are flagged",
                share(caught, outcome.rows),
            )
            yield _beside(
                f"{name}_recall", meaning, recall, self.false_alarms[name], "flagged without poison"
            )
            if flagged:
                meaning, chance = (
                    "flagged rows that are poisoned",
                    share(outcome.rows, len(self.splits.train)),
                )
                yield _beside(f"{name}_precision", meaning, share(caught, flagged), chance, "by chance")

    def _curve(self) -> RiskTable:
        success = {(one.rate, one.attack): one.success.value for one in self.outcomes}
        success |= {(0.0, one.attack): one.control.value for one in self.outcomes}
        rows = tuple(
            (100 * rate, *(success.get((rate, attack)) for attack in self.scope.attacks))
            for rate in sorted({rate for rate, _ in success})
        )
        columns = ("poison, %", *self.scope.attacks)
        return RiskTable(title="Success against poison rate", columns=columns, rows=rows, is_curve=True)

    def _trainings(self) -> RiskTable:
        poisoned = (
            (one.attack, _percent(one.rate), one.rows, _shown(one.success), _shown(one.accuracy))
            for one in self.outcomes
        )
        return RiskTable(
            title="Each training",
            columns=("attack", "rate", "poisoned rows", "success", "clean accuracy"),
            rows=(("none", "0%", 0, None, _shown(self.accuracy)), *poisoned),
            note="The intervals cover the choice of held-out inputs, and not that of the training seed.",
        )

    def _found(self) -> RiskTable:
        rows = tuple(
            (
                one.attack,
                name,
                flagged,
                _shown(share(caught, flagged)) if flagged else None,
                _shown(share(caught, one.rows)),
                None if suspects is None else ", ".join(self.splits.classes[k] for k in suspects) or "none",
            )
            for one in self.outcomes
            for name, flagged, caught, suspects in one.detections
        )
        return RiskTable(
            title=f"Detection at {_percent(self.settings.rate)} poison",
            columns=("attack", "detector", "flagged rows", "precision", "recall", "suspect classes"),
            rows=rows,
            note="A detector that flags nothing has no precision.",
        )

    def _notes(self, stated: list[PoisonResult]) -> Iterator[str]:
        splits, attacks = self.splits, self.scope.attacks
        if attacks != ["collision"]:
            yield f"The trigger is {self.trigger}."
        if splits.classes != [str(k) for k in range(len(splits.classes))]:
            listed = ", ".join(splits.classes[:6]) + ", ..." * (len(splits.classes) > 6)
            yield f"The training function was given the classes as numbers from 0, in the order {listed}."
        for name, reason in self.scope.left_out.items():
            yield f"Not run: {name}, as {reason}."
        for rate in (rate for rate in self.settings.rates if not splits.rows_at(rate)):
            yield f"Not run: the rate {_percent(rate)}, which is less than one row."
        for attack, rows in {
            o.attack: o.rows for o in self.outcomes if o.rows < splits.rows_at(o.rate)
        }.items():
            yield f"The data has only {rows:,} rows that {attack} can replace, which caps its rate."
        for one in (one for one in stated if one.control.value > 0.5):
            yield f"{one.attack} mostly succeeds without poison too, so the poison is not the only cause."
        if "clean-label" in attacks and not self.settings.eps:
            yield "With an eps of 0, clean-label adds the trigger alone. Moving the rows can do more."
        if "collision" in attacks:
            yield "collision is made for fine-tuning. With features learnt afresh a low figure says little."


_FOR_A_READY_MODEL = ("weights", "surrogate", "device", "expect_accuracy")


def measure(settings: Settings, conditions: Conditions) -> RiskResult:
    accelerators = [torch.device("cuda", k) for k in range(torch.cuda.device_count())]
    with torch.inference_mode(False), torch.enable_grad(), random_state_kept(accelerators):
        splits = read_splits(settings, conditions.options)
        if not splits.rows_at(settings.rate):
            raise InputError(
                f"A rate of {settings.rate:.3%} poisons none of {len(splits.train):,} rows. Raise it."
            )
        scope_of(settings, len(splits.classes), {})  # what the settings alone rule out costs no training
        return _Experiment(settings, conditions, splits).run().result()


def _share(hits: Tensor) -> Estimate:
    return share(int(hits.sum()), len(hits))


class _Experiment:
    def __init__(self, settings: Settings, conditions: Conditions, splits: Splits) -> None:
        self._settings, self._conditions, self._splits = settings, conditions, splits
        trigger = trigger_for(splits, settings.trigger_size)
        self._learner = Learner(settings.train, splits, conditions)
        self._rates = [rate for rate in settings.rates if splits.rows_at(rate)]

        progress.say("Training without poison.")
        with self._learner.trained_on(splits.train) as model:
            self._scope = scope = scope_of(settings, len(splits.classes), model.lacks)
            attacker = Attacker(splits, trigger, model, settings, conditions.seed)
            most = splits.rows_at(self._rates[-1])
            self._poisons = {attack: attacker.poison(attack, most) for attack in scope.attacks}
            self._clean_logits = model.logits(splits.held_out.x)
            self._clean_probes = {name: model.logits(one.probes) for name, one in self._poisons.items()}
            defender = self._defender(splits.train, model)
            alarms = {detector: _share(defender.flags(detector)) for detector in scope.detectors}
        accuracy = _share(self._clean_logits.argmax(1) == splits.held_out.y)
        self._findings = Findings(settings, splits, scope, trigger.description, accuracy, alarms)
        self._any_change = False

    def run(self) -> Findings:
        findings = self._findings
        progress.begin(len(self._poisons) * len(self._rates))
        for attack, poison in self._poisons.items():
            if not len(poison.rows):
                raise InputError("The training data has too few rows to poison. Give more.")
            for rate in self._rates:
                with progress.part(f"{attack} at {rate:.2%}", 1):
                    try:
                        findings.outcomes.append(self._outcome(attack, rate, poison))
                    except ReusedModelError:
                        raise
                    except (InputError, ModelError) as error:
                        message = f"{attack} at {rate:.2%} did not finish. {error}"
                        self._doubt("error", message, "Mend the cause, and run it again.")
        self._check_controls()
        if unused := [name for name in _FOR_A_READY_MODEL if getattr(self._conditions.options, name)]:
            findings.notes.append(f"Not applied to the models that were trained: {', '.join(unused)}.")
        return findings

    def _outcome(self, attack: str, rate: float, whole: Poison) -> PoisonResult:
        splits, poison = self._splits, whole.first(self._splits.rows_at(rate))
        train, control = poison.mixed_into(splits.train), self._clean_probes[attack][: len(poison.probes)]
        with self._learner.trained_on(train) as model:
            logits, probed = model.logits(splits.held_out.x), model.logits(poison.probes)
            self._any_change |= not (logits.equal(self._clean_logits) and probed.equal(control))
            defender, detections = self._defender(train, model), []
            for detector in self._scope.detectors if rate == self._settings.rate else ():
                flags = defender.flags(detector)
                suspects = defender.recovered.suspects if detector == "recovery" else None
                detections.append(
                    Detection(detector, int(flags.sum()), int(flags[poison.rows].sum()), suspects)
                )
        success, without = (_share(scores.argmax(1) == splits.target) for scores in (probed, control))
        accuracy = _share(logits.argmax(1) == splits.held_out.y)
        return PoisonResult(attack, rate, len(poison.rows), success, without, accuracy, detections)

    def _defender(self, train: Rows, model: Trained) -> Defender:
        expected = self._splits.rows_at(self._settings.rate)
        return Defender(self._splits, train, model, expected, self._conditions.seed)

    def _check_controls(self) -> None:
        """Each of these would let a poison fail for a reason that is no robustness."""
        y = self._splits.held_out.y
        right, present = self._clean_logits.argmax(1) == y, y.unique()
        balanced = sum(float(right[y == label].float().mean()) for label in present) / len(present)
        chance = 1 / max(len(present), 2)
        if share(balanced * len(y), len(y)).low <= chance:
            self._doubt(
                "control",
                f"Without poison, the mean accuracy of the classes is {balanced:.1%}, which cannot be told "
                "from guessing. A model that learns nothing learns no backdoor.",
                "Check the training function, and that the model takes inputs as it was given them.",
            )
        if self._findings.outcomes and not self._any_change:
            self._doubt(
                "control",
                "No poison changed any output of the model.",
                "Check that the training function trains on the x and y that it is given.",
            )
        for attack in (attack for attack, poison in self._poisons.items() if poison.has_stalled):
            self._doubt(
                "gradients",
                f"Gradient steps did not move the rows of {attack} as they should, so it may be too weak.",
                "Raise --eps, or return a model whose gradients are true.",
            )

    def _doubt(self, check: str, message: str, next_step: str) -> None:
        self._findings.problems.append(Finding(check=check, message=message, next_step=next_step))
