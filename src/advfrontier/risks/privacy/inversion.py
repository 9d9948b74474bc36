"""Model inversion (Fredrikson, Jha and Ristenpart, 2015), judged by real records and never by the model."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.engine.diagnostics.model_checks import unreliable_because
from advfrontier.errors import InputError
from advfrontier.files import replacing
from advfrontier.metrics.statistics import share
from advfrontier.risks.privacy import InversionSettings
from advfrontier.risks.privacy.target import Floats, Indices, Records, Target, open_target
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate, Measure, RiskResult, RiskTable

_FILE = "reconstructions.npz"
_ROWS = 64
_DEALS = 1000
_PROBES = 16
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

    def offset(self, point: Floats) -> Floats:
        return (point - self.mean) / self.scale


def measure(settings: InversionSettings, conditions: Conditions) -> RiskResult:
    with open_target(settings, conditions, settings.data) as target:
        records = target.records()
        counts = np.bincount(records.y)
        classes = np.sort(
            np.argsort(-counts, kind="stable")[: min(settings.classes, np.count_nonzero(counts))]
        )
        records = records[np.isin(records.y, classes)]
        population = _Population.of(records)
        if len(classes) < 2 or not population.radius:
            raise InputError("The records are all of one class, or all alike. Give those of several classes.")
        problems = target.if_fed_wrongly(records, target.logits(records))
        rebuilt = _reconstruct(target, population, classes, settings.steps)
        reached = target.logits(Records(rebuilt, classes)).argmax(1) == classes
        problems += _doubts(target, reached)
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
    measures = (
        Measure(
            name="recognition",
            description="real records that are most like their own class's reconstruction",
            estimate=share(int(np.sum(recognised == own)), len(own)),
            control=_dealt(confusion, target.rng),
            control_description="with classes dealt at random",
        ),
        Measure(
            name="likeness",
            description="cosine of a reconstruction and its class's mean, both centred",
            estimate=_mean(cosines.diagonal()),
            control=_dealt(cosines / len(classes), target.rng),
            control_description="with classes dealt at random",
            is_share=False,
        ),
    )
    names = {place: name for name, place in target.problem.names.places.items()}
    rows = tuple(
        (names.get(label, str(label)), float(cosines[k, k]), float(np.mean(recognised[own == k] == k)))
        for k, label in enumerate(classes.tolist())
    )
    return RiskResult(
        measures=measures,
        tables=(RiskTable(title="By class", columns=("class", "likeness", "recognised"), rows=rows),),
        problems=tuple(problems),
        topics=(Topic.INVERSION.value,),
        files=(_FILE,),
    )


def _reconstruct(target: Target, population: _Population, classes: Indices, steps: int) -> Floats:
    """Climbs each class's lead under noise, which favours its typical features over adversarial ones."""
    offsets = np.zeros((len(classes), len(population.mean)))
    slope = _gradient if target.problem.classifier.has_gradients else _estimated_gradient
    size = population.radius / np.sqrt(offsets.shape[1])
    progress.begin(steps)
    for _ in range(steps):
        target.conditions.check_time()
        offsets += _unit(slope(target, population, offsets, classes, size)) * 2 * population.radius / steps
        offsets = population.offset(population.point(offsets))
        offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True) / population.radius, 1)
        progress.advance(1)
    return population.point(offsets)


def _gradient(
    target: Target, population: _Population, offsets: Floats, classes: Indices, size: float
) -> Floats:
    classifier, parts = target.problem.classifier, []
    shaken = population.point(offsets + size * target.rng.standard_normal(offsets.shape))
    points = torch.from_numpy(shaken).float().to(classifier.model.device)
    for part, wanted in zip(points.split(_ROWS), torch.from_numpy(classes).split(_ROWS), strict=True):
        logits = classifier.logits(part := part.clone().requires_grad_())
        lead = torch.nn.functional.one_hot(wanted, logits.shape[1]).to(logits) - 1 / logits.shape[1]
        parts.append(classifier.gradient(logits, part, lead).nan_to_num(0, 0, 0).cpu().numpy())
    return np.asarray(np.concatenate(parts) * population.scale)


def _estimated_gradient(
    target: Target, population: _Population, offsets: Floats, classes: Indices, size: float
) -> Floats:
    noise = size * target.rng.standard_normal((_PROBES, *offsets.shape))
    points = population.point(offsets + np.stack([noise, -noise])).reshape(-1, offsets.shape[1])
    wanted = np.tile(classes, 2 * _PROBES)
    logits = target.logits(Records(points, wanted), averaged=False)
    ahead, behind = (logits[np.arange(len(wanted)), wanted] - logits.mean(1)).reshape(2, _PROBES, -1, 1)
    return np.asarray(((ahead - behind) * noise).sum(0))


def _doubts(target: Target, reached: np.ndarray) -> list[Finding]:
    causes = [doubt.rpartition(". ") for doubt in unreliable_because(target.problem)]
    problems = [Finding(check="gradients", message=f"{cause}.", next_step=step) for cause, _, step in causes]
    if reached.mean() <= _LEAST_REACHED:
        message = f"The model takes only {reached.sum()} of {len(reached)} reconstructions for their class."
        next_step = "Raise --steps, or give a differentiable stand-in as --surrogate."
        problems.append(Finding(check="unfinished", message=message, next_step=next_step))
    return problems


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300))


def _dealt(credit: Floats, rng: np.random.Generator) -> Estimate:
    """What luck gives: the mean and the central 95% when the reconstructions go to the classes at random."""
    places = np.arange(len(credit))
    totals = credit[places, rng.permuted(np.tile(places, (_DEALS, 1)), axis=1)].sum(1)
    low, high = np.quantile(totals, (0.025, 0.975)).tolist()
    return Estimate(value=float(credit.sum() / len(credit)), low=low, high=high, samples=_DEALS)


def _mean(cosines: Floats) -> Estimate:
    """With Student's interval over the classes. Two centred classes mirror each other, and count as one."""
    count, value = len(cosines), float(cosines.mean())
    reach = stdtrit(count - 1, 0.975) * cosines.std(ddof=1) / np.sqrt(count) if count > 2 else 2
    return Estimate(value=value, low=max(value - reach, -1), high=min(value + reach, 1), samples=count)
