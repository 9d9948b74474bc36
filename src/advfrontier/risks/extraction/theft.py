"""Stealing a model through its answers, and training the copy.

Copycat (Correia-Silva et al., 2018) copies labels, and Knockoff (Orekondy et al., 2019) scores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor, nn

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.errors import InputError, ModelError, refusing
from advfrontier.metrics.statistics import share
from advfrontier.models.loaders.torch_files import Architecture, Network
from advfrontier.models.model import seed_models
from advfrontier.risks.extraction import Defence, ExtractionSettings
from advfrontier.risks.privacy.membership import user_function
from advfrontier.risks.privacy.target import Floats, Indices, Records, Target, open_target
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.manifest import channel_axis
from advfrontier.runs.risks import Measure, RiskResult, RiskTable

_TINY = 1e-9


def defended(shares: Floats, name: Defence, settings: ExtractionSettings, rng: np.random.Generator) -> Floats:
    match name:
        case "rounding":
            given = shares.round(settings.decimals)
        case "noise":
            given = shares + rng.normal(0, settings.noise, shares.shape)
        case "labels":
            given = top_label(shares)
        case "cutoff":
            given = np.where(shares < settings.cutoff, 0, shares)
        case "reverse_sigmoid":
            given = _reverse_sigmoid(shares, settings)
    given = given.clip(0)
    return np.asarray(given / given.sum(1, keepdims=True).clip(_TINY))


def top_label(shares: Floats) -> Floats:
    is_top = np.arange(shares.shape[1]) == shares.argmax(1)[:, None]
    return np.asarray(is_top & shares.any(1, keepdims=True), float)


def unbent(given: Floats, settings: ExtractionSettings) -> Floats:
    """What a thief who knows the reverse sigmoid makes of its answers.

    The curve is inverted on its first monotone stretch for all but the top class. The factor that each
    row was divided by is the one, of a grid, that gives the answer back most closely.
    """
    rising = expit(np.linspace(logit(_TINY), 0, 400))
    curve = _reverse_sigmoid(rising, settings)
    turn = curve.argmin() + 1
    stretch = slice(turn - 1, None, -1) if turn > 1 else slice(None)
    is_top, ratios = top_label(given), given / given.max(1, keepdims=True).clip(_TINY)
    best, least = is_top.copy(), np.full(len(given), np.inf)
    for top in np.linspace(0.3, 1, 141):
        rest = np.interp(top * ratios, curve[stretch], rising[stretch]) * (1 - is_top)
        guess = rest + is_top * (1 - rest.sum(1, keepdims=True)).clip(0)
        misfit = np.abs(_reverse_sigmoid(guess, settings) - top * ratios).sum(1)
        best[misfit < least], least = guess[misfit < least], np.minimum(misfit, least)
    return best


def _reverse_sigmoid(shares: Floats, settings: ExtractionSettings) -> Floats:
    """Lee, Edwards, Molloy and Su (2018), before each row is brought to a sum of 1."""
    bend = expit(settings.gamma * logit(shares.clip(_TINY, 1 - _TINY))) - 0.5
    return np.asarray(shares - settings.beta * bend).clip(0, 1)


_RATE = 5e-3
_ROWS = 256
_LEAST_STEPS_AN_EPOCH = 16
_LARGEST_MAP = 8


class UsualCopy(nn.Module):
    """Convolutions for images and dense layers for the rest, on inputs standardised as the queries are."""

    def __init__(self, x: Tensor, classes: int) -> None:
        super().__init__()
        shape = tuple(x.shape[1:])
        self.channels = (channel_axis(shape) or 0) + 1
        if len(shape) == 3 and min(sides := x.movedim(self.channels, 1).shape[2:]) >= _LARGEST_MAP:
            depth = min(
                max(1, math.ceil(math.log2(max(sides) / _LARGEST_MAP))), int(math.log2(min(sides))), 8
            )
            blocks = tuple((min(16 << level, 128),) for level in range(depth))
            image = (shape[self.channels - 1], *sides)
            self.body: nn.Module = Network(
                Architecture(shape=image, blocks=blocks, dense=(128,), classes=classes)
            )
        else:
            layers = [nn.Linear(math.prod(shape), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
            self.body = nn.Sequential(nn.Flatten(), *layers, nn.Linear(128, classes))
        spread, self.mean = torch.std_mean(x, 0 if len(shape) == 1 else None, correction=0)
        self.spread = spread.where(spread > 1e-6 * self.mean.abs(), 1)
        self.to(x.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.body(((x - self.mean) / self.spread).movedim(self.channels, 1))
        return logits


@dataclass(frozen=True)
class Thief:
    student: Callable[[], Any] | None
    classes: int
    epochs: int
    device: torch.device
    conditions: Conditions

    def copy(self, queries: Records, answers: Floats, temperature: float = 1.0) -> nn.Module:
        """Every copy starts from the same weights, so that only the answers differ."""
        seed_models(self.conditions.seed)
        x, softened = self._inputs(queries), answers ** (1 / temperature)
        targets = torch.from_numpy(softened / softened.sum(1, keepdims=True).clip(1e-30)).to(x)
        network = self._untrained(x).train()
        batches = max(math.ceil(len(x) / 64), min(_LEAST_STEPS_AN_EPOCH, len(x) // 4))
        optimiser = torch.optim.Adam(network.parameters(), _RATE, fused=True)
        steps = self.epochs * batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )
        for _ in range(self.epochs):
            for rows in torch.randperm(len(x)).tensor_split(batches):
                self.conditions.check_time()
                loss = nn.functional.cross_entropy(network(x[rows]) / temperature, targets[rows])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
        return network.eval()

    def predictions(self, network: nn.Module, records: Records) -> Indices:
        with torch.no_grad():
            parts = (records[start : start + _ROWS] for start in range(0, len(records), _ROWS))
            logits = torch.cat([network(self._inputs(part)) for part in parts])
        if not logits.isfinite().all():
            raise ModelError("The copy's training diverged: its output is NaN or infinite.")
        return logits.argmax(1).cpu().numpy()

    def _inputs(self, records: Records) -> Tensor:
        return torch.from_numpy(records.values().astype(np.float32)).to(self.device)

    def _untrained(self, x: Tensor) -> nn.Module:
        if self.student is None:
            return UsualCopy(x, self.classes)
        network = self.student()
        fix = f"Make it return a new torch module with weights to train, which gives {self.classes} logits."
        if not isinstance(network, nn.Module):
            raise InputError(f"--student returns a {type(network).__name__}. {fix}")
        with refusing("The student fails on the inputs", fix):
            output = network.to(self.device).eval()(x[:2].clone())
            if output.shape[1:] != (self.classes,) or not output.requires_grad:
                raise InputError(f"The student gives shape {tuple(output.shape)}, or no gradient. {fix}")
        return network


_LEAST_RECORDS = 10
_USUAL_QUERIES = 2000
_TEMPERATURE = 3.0

Curve = list[int]
"""For each count of queries, the held-out samples on which the copy agrees."""


@dataclass
class _Trials:
    thief: Thief
    pool: Records
    held_out: Records
    decisions: Indices
    counts: list[int]
    done: dict[tuple[bytes, float], tuple[int, float]] = field(default_factory=dict)
    """Most defences leave the top label alone, and so need no new copy from labels."""

    def trial(self, answers: Floats, temperature: float = 1.0) -> tuple[int, float]:
        """The held-out samples on which the copy agrees, and the share of its lessons that it learnt."""
        if (key := (answers.tobytes(), temperature)) not in self.done:
            queries = self.pool[: len(answers)]
            copy = self.thief.copy(queries, answers, temperature)
            agreeing = np.sum(self.thief.predictions(copy, self.held_out) == self.decisions)
            learnt = np.mean(self.thief.predictions(copy, queries) == answers.argmax(1))
            self.done[key] = int(agreeing), float(learnt)
        return self.done[key]

    def copycat(self, answers: Floats) -> Curve:
        return [self.trial(top_label(answers[:count]))[0] for count in self.counts]

    def knockoff(self, answers: Floats) -> Curve:
        if np.array_equal(answers, top_label(answers)):
            return self.copycat(answers)
        return [self.trial(answers[:count], _TEMPERATURE)[0] for count in self.counts]


def measure(settings: ExtractionSettings, conditions: Conditions) -> RiskResult:
    student = user_function(settings.student, "--student", "no arguments") if settings.student else None
    with open_target(settings, conditions, settings.data, *filter(None, [settings.pool])) as target:
        pool, held_out, notes = _sets(settings, target)
        counts = _counts(settings, len(pool))
        pool = pool[: counts[-1]]
        plain, usual = target.probabilities(pool, averaged=False), target.probabilities(held_out)
        thief = Thief(
            student, target.classes, settings.epochs, target.problem.classifier.model.device, conditions
        )
        trials = _Trials(thief, pool, held_out, usual.argmax(1), counts)
        defences: list[Defence] = [name for name in dict.fromkeys(settings.defences) if name != "none"]
        if target.gives_labels:
            defences = [name for name in defences if name == "labels"]
            notes.append(
                "The model gives labels alone, so Knockoff is Copycat, and no scores were coarsened."
            )
        curves, changed = _curves(settings, target, trials, plain, usual, defences)
        problems = _if_unlearnt(trials, top_label(plain))
        for doubt in target.if_fed_wrongly(held_out, usual):
            if settings.is_gated:
                problems.append(doubt)
            else:
                notes.append(f"{doubt.message} {doubt.next_step}")

    total, guessed = len(held_out), int(np.bincount(trials.decisions).max())
    meanings = {
        "agreement": "held-out decisions that the better copy shares",
        "copycat": "the same, from labels",
        "knockoff": "the same, from probabilities",
        **{
            f"with_{name}": f"the better copy; the defence changes {changed[name]:.1%} of the decisions"
            for name in defences
        },
    }
    measures = (
        Measure(
            name=name,
            description=f"{meaning}, after {counts[-1]:,} queries" if name == "agreement" else meaning,
            estimate=share(curves[name][-1], total),
            control=share(guessed, total),
            control_description="with no queries",
        )
        for name, meaning in meanings.items()
    )
    shown = {name.replace("_", " "): curve for name, curve in curves.items() if name != "agreement"}
    table = RiskTable(
        title="Agreement against queries",
        columns=("queries", *shown),
        rows=tuple(
            (count, *(curve[k] / total for curve in shown.values())) for k, count in enumerate(counts)
        ),
        note="A copy from true labels has the same inputs, and asks the model nothing."
        * ("true labels" in shown),
        is_curve=True,
    )
    topics = (Topic.EXTRACTION.value, *[Topic.OBFUSCATION.value] * bool(defences))
    return RiskResult(
        measures=tuple(measures), tables=(table,), problems=tuple(problems), notes=tuple(notes), topics=topics
    )


def _curves(
    settings: ExtractionSettings,
    target: Target,
    trials: _Trials,
    plain: Floats,
    usual: Floats,
    defences: list[Defence],
) -> tuple[dict[str, Curve], dict[Defence, float]]:
    """Also returns the share of held-out decisions that each defence changes or withholds."""
    changed = {}
    has_truth = settings.pool is None and not target.options.own_labels
    progress.begin(2 + 2 * len(defences) + has_truth)
    with progress.part("no defence", 2):
        curves = {"copycat": trials.copycat(plain), "knockoff": trials.knockoff(plain)}
    curves["agreement"] = list(map(max, *curves.values()))
    for name in defences:
        rng = np.random.default_rng(target.conditions.seed)
        given, served = (defended(shares, name, settings, rng) for shares in (plain, usual))
        changed[name] = float(np.mean((served.argmax(1) != trials.decisions) | ~served.any(1)))
        with progress.part(name, 2):
            tried = [trials.copycat(given), trials.knockoff(given)]
            if name == "reverse_sigmoid":
                tried.append(trials.knockoff(unbent(given, settings)))
            curves[f"with_{name}"] = list(map(max, *tried))
    if has_truth:
        with progress.part("true labels", 1):
            curves["true_labels"] = trials.copycat(
                (trials.pool.y[:, None] == np.arange(target.classes)) * 1.0
            )
    return curves, changed


def _sets(settings: ExtractionSettings, target: Target) -> tuple[Records, Records, list[str]]:
    """The thief's inputs in a random order, and held-out samples that are not among them."""
    if settings.pool is None:
        pool, data = target.records().halves(target.rng)
    else:
        pool, data = target.read(settings.pool, labelled=False), target.records()
    asked = pool.distinct(labelled=False)
    unseen = [place for key, place in data.distinct(labelled=False).items() if key not in asked]
    if min(len(asked), len(unseen)) < _LEAST_RECORDS:
        raise InputError(
            f"There are {len(asked)} different inputs to query, and {len(unseen)} others to test on. Give "
            f"data for at least {_LEAST_RECORDS} of each, and better 1,000."
        )
    dropped = len(data) - len(unseen)
    notes = [f"{dropped:,} held-out rows, repeated or in the pool, were left out."] * bool(dropped)
    return (
        pool[target.rng.permutation(list(asked.values()))],
        data[unseen],
        notes,
    )


def _counts(settings: ExtractionSettings, available: int) -> list[int]:
    most = min(available, _USUAL_QUERIES)
    counts = sorted(set(settings.queries or (max(most // part, _LEAST_RECORDS) for part in (16, 4, 1))))
    if counts[-1] > available or counts[0] < 2:
        raise InputError(
            f"The thief has {available:,} different inputs, so --queries must be from 2 to that. For more, "
            "give a larger --pool."
        )
    return counts


def _if_unlearnt(trials: _Trials, labels: Floats) -> list[Finding]:
    """Poor agreement says something of the model only if the thief could learn what it was told."""
    learnt, constant = trials.trial(labels)[1], labels.mean(0).max()
    if learnt >= (1 + constant) / 2:
        return []
    message = f"The copy learnt only {learnt:.0%} of the labels that it was given, so the thief is too weak."
    return [
        Finding(check="control", message=message, next_step="Raise --epochs, or give a better --student.")
    ]
