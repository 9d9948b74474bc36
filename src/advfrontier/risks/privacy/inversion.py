"""Model inversion. The reconstructions are scored against real records, and never by the model.

Fredrikson, Jha and Ristenpart (2015), https://doi.org/10.1145/2810103.2813677.
"""

from dataclasses import dataclass

import numpy as np
import torch

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.engine.diagnostics.model_checks import unreliable_because
from advfrontier.errors import InputError
from advfrontier.files import replacing
from advfrontier.metrics.statistics import interval, student_half_width
from advfrontier.risks.privacy import InversionSettings
from advfrontier.risks.privacy.target import Floats, Indices, Records, TargetModel, open_target
from advfrontier.risks.report import RiskOutput, share_of
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate, RiskResult

_FILE = "reconstructions.npz"
_LUCK = "with classes dealt at random"
_ROWS = 64
_SHUFFLES = 1000
_QUERY_PAIRS = 16
"""Pairs of queries in place of one gradient."""
_LEAST_REACHED = 0.5


@dataclass(frozen=True)
class _Population:
    """What the attacker knows: figures of all the records together, and nothing of any class."""

    mean: Floats
    scale: Floats
    low: Floats
    high: Floats
    radius: float
    """Of a typical record from the mean, in units of the scale."""

    @classmethod
    def of(cls, records: Records) -> "_Population":
        x = records.flat()
        spread = x.std(0, dtype=float)
        scale = np.where(spread > 0, spread, 1) if records.x.ndim == 2 else np.ones_like(spread)
        return cls(x.mean(0, dtype=float), scale, x.min(0), x.max(0), float(np.linalg.norm(spread / scale)))

    def point(self, offset: Floats) -> Floats:
        return (self.mean + offset * self.scale).clip(self.low, self.high)

    def noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        """Offsets of about the length of the radius."""
        return np.asarray(self.radius / np.sqrt(shape[-1]) * rng.standard_normal(shape))

    def offset(self, point: Floats) -> Floats:
        return (point - self.mean) / self.scale


def measure(settings: InversionSettings, conditions: Conditions) -> RiskResult:
    report = RiskOutput(files=[_FILE])
    with open_target(settings, conditions, settings.data) as target:
        records = target.records()
        counts = np.bincount(records.y)
        commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        classes = np.sort(commonest[: settings.classes])
        records = records[np.isin(records.y, classes)]
        population = _Population.of(records)
        if len(classes) < 2 or not population.radius:
            raise InputError("The records are all of one class, or all alike. Give those of several classes.")
        report.check_accuracy(records.y, target.logits(records).argmax(1), target.classes, strict=True)
        rebuilt = _reconstruct(target, population, classes, settings.steps)
        reached = target.logits(Records(rebuilt, classes)).argmax(1) == classes
        report.problems += (
            Finding.from_text("gradients", text) for text in unreliable_because(target.problem)
        )
    if reached.mean() <= _LEAST_REACHED:
        message = f"The model takes only {reached.sum()} of {len(reached)} reconstructions for their class."
        next_step = "Raise --steps, or give a differentiable stand-in as --surrogate."
        report.add_problem("unfinished", message, next_step)
    with replacing(conditions.folder / _FILE) as stream:
        np.savez(stream, x=rebuilt.reshape(-1, *records.x.shape[1:]).astype(np.float32), y=classes)

    real, own = population.offset(records.flat()), classes.searchsorted(records.y)
    means = np.array([real[own == place].mean(0) for place in range(len(classes))])
    offsets = population.offset(rebuilt)
    directions = _unit(offsets - offsets.mean(0))
    recognised = ((real - means.mean(0)) @ directions.T).argmax(1)
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (recognised, own), 1 / len(own))
    cosines = directions @ _unit(means - means.mean(0)).T
    meaning = "real records that are most like their own class's reconstruction"
    report.add("recognition", meaning, share_of(recognised == own), _by_chance(confusion, target.rng), _LUCK)
    meaning = "cosine of a reconstruction and its class's mean, both centred"
    control = _by_chance(cosines / len(classes), target.rng)
    report.add("likeness", meaning, _mean(cosines.diagonal()), control, _LUCK, is_share=False)
    names = {place: name for name, place in target.problem.names.places.items()}
    rows = (
        (names.get(label, str(label)), float(cosines[k, k]), float(np.mean(recognised[own == k] == k)))
        for k, label in enumerate(classes.tolist())
    )
    report.add_table("By class", ("class", "likeness", "recognised"), rows)
    return report.result(Topic.INVERSION)


def _reconstruct(target: TargetModel, population: _Population, classes: Indices, steps: int) -> Floats:
    """Raises each class's centred logit under noise, to favour typical features over adversarial ones."""
    offsets = np.zeros((len(classes), len(population.mean)))
    gradient = _gradient if target.problem.classifier.has_gradients else _estimate
    progress.begin(steps)
    for _ in range(steps):
        target.conditions.check_time()
        offsets += _unit(gradient(target, population, offsets, classes)) * 2 * population.radius / steps
        offsets = population.offset(population.point(offsets))
        offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True) / population.radius, 1)
        progress.advance(1)
    return population.point(offsets)


def _gradient(target: TargetModel, population: _Population, offsets: Floats, classes: Indices) -> Floats:
    classifier, parts = target.problem.classifier, []
    noisy = population.point(offsets + population.noise(offsets.shape, target.rng))
    points = torch.from_numpy(noisy).float().to(classifier.model.device)
    for part, wanted in zip(points.split(_ROWS), torch.from_numpy(classes).split(_ROWS), strict=True):
        logits = classifier.logits(part := part.clone().requires_grad_())
        weights = torch.nn.functional.one_hot(wanted, logits.shape[1]).to(logits) - 1 / logits.shape[1]
        parts.append(classifier.gradient(logits, part, weights).nan_to_num(0, 0, 0).cpu().numpy())
    return np.asarray(np.concatenate(parts) * population.scale)


def _estimate(target: TargetModel, population: _Population, offsets: Floats, classes: Indices) -> Floats:
    """Of the gradient, by finite differences."""
    noise = population.noise((_QUERY_PAIRS, *offsets.shape), target.rng)
    points = population.point(offsets + np.stack([noise, -noise])).reshape(-1, offsets.shape[1])
    wanted = np.tile(classes, 2 * _QUERY_PAIRS)
    logits = target.logits(Records(points, wanted), averaged=False)
    ahead, behind = (logits[np.arange(len(wanted)), wanted] - logits.mean(1)).reshape(2, _QUERY_PAIRS, -1, 1)
    return np.asarray(((ahead - behind) * noise).sum(0))


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300))


def _by_chance(credit: Floats, rng: np.random.Generator) -> Estimate:
    """What luck gives: the mean and the central 95% when the reconstructions go to the classes at random."""
    places = np.arange(len(credit))
    totals = credit[places, rng.permuted(np.tile(places, (_SHUFFLES, 1)), axis=1)].sum(1)
    low, high = interval(totals).tolist()
    return Estimate(value=float(credit.sum() / len(credit)), low=low, high=high, samples=_SHUFFLES)


def _mean(cosines: Floats) -> Estimate:
    """With Student's interval over the classes. Two centred classes mirror each other, and count as one."""
    count, value = len(cosines), float(cosines.mean())
    reach = student_half_width(cosines) if count > 2 else 2
    return Estimate(value=value, low=max(value - reach, -1), high=min(value + reach, 1), samples=count)
