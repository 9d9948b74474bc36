"""The training and held-out data, the user's training function, and the models that it returns."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.data.bounds import domain_spec
from advfrontier.data.labels import Classes
from advfrontier.data.opening import open_samples
from advfrontier.data.samples import Samples
from advfrontier.data.schema import Schema
from advfrontier.data.value_check import ValueCheck
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.errors import InputError, unknown_choice
from advfrontier.models.checks import CALIBRATION_SAMPLES
from advfrontier.models.inside import layer_input
from advfrontier.models.model import seed_models
from advfrontier.risks import Conditions
from advfrontier.risks.models import BATCH, Records, outputs_of, training_function
from advfrontier.risks.poisoning import PoisoningSettings
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.threats.domain import Domain, domain_of

_FOR_ANY_MODEL = ("output", "scores", "threshold", "mean", "std")
_MODEL = "The trained model"


@dataclass(frozen=True)
class TrainTest:
    train: Records
    held_out: Records
    shape: tuple[int, ...]
    columns: Columns | None
    spec: DomainSpec
    domain: Domain
    classes: list[str]
    target: int
    facts: tuple[str, ...] = ()

    @property
    def others(self) -> Tensor:
        """The held-out inputs that do not belong to the attacker's class."""
        return torch.as_tensor(self.held_out.x[self.held_out.y != self.target])

    def rows_at(self, rate: float) -> int:
        return round(rate * len(self.train))


def read_splits(settings: PoisoningSettings, options: Options) -> TrainTest:
    if options.own_labels:
        raise InputError("Poisoning needs true labels, and not the model's own. Give labelled data.")
    train, held_out = _both(settings, options)
    if train.columns and held_out.columns and train.columns != held_out.columns:
        train, held_out = _both(settings, _with_all_categories(options, train, held_out))
    if train.shape != held_out.shape:
        shapes = f"A training sample has shape {train.shape}, but a held-out one {held_out.shape}"
        raise InputError(f"{shapes}. Match them.")
    x = np.concatenate([part.flat(range(len(part))) for part in (train, held_out)])
    spec = domain_spec(replace(train, source=x.reshape(-1, *train.shape), count=len(x)), options).spec
    check = ValueCheck(spec, train.shape, train.columns.features if train.columns else ())
    for name, part in (("training", x[: len(train)]), ("held-out", x[len(train) :])):
        try:
            check(part, 0)
        except InputError as error:
            raise InputError(f"In the {name} data: {error}") from error

    y, classes = _numbered(train, held_out)
    if settings.target is not None and settings.target not in classes:
        raise unknown_choice("target class", settings.target[:60], classes[:30])
    target = classes.index(settings.target or classes[0])
    if (y[len(train) :] == target).all():
        raise InputError(f"The held-out data is all of the target class, {classes[target]}. Give another.")
    points, labels = (torch.from_numpy(array).split([len(train), len(held_out)]) for array in (x, y))
    domain = domain_of(spec, train.shape, torch.device("cpu"))
    first, second = map(Records, points, labels)
    facts = [f"Training data: {fact}" for fact in train.facts] + [
        f"Held-out data: {fact}" for fact in held_out.facts
    ]
    return TrainTest(first, second, train.shape, train.columns, spec, domain, classes, target, tuple(facts))


def _both(settings: PoisoningSettings, options: Options) -> tuple[Samples, Samples]:
    def read(data: str, limit: int | None, labels: object) -> Samples:
        with open_samples(data, limit, replace(options, labels=labels)) as samples:  # type: ignore[arg-type]
            samples.check_are_plain("Poisoning")
            return replace(samples, source=np.array(samples.raw(range(len(samples)))))

    try:
        train = read(settings.train_data, settings.train_samples, settings.train_labels)
    except InputError as error:
        cause = re.sub(r" With --labels model.*", "", str(error)).replace("--labels", "--train-labels")
        raise InputError(f"In the training data: {cause}") from error
    return train, read(settings.data, settings.samples, options.labels)


def _with_all_categories(options: Options, train: Samples, held_out: Samples) -> Options:
    """Each file alone would encode only the categories that it happens to hold."""
    assert train.columns and held_out.columns
    own, other = train.columns, held_out.columns
    if own.names != other.names or own.categories.keys() != other.categories.keys():
        odd = sorted(set(own.names) ^ set(other.names) or own.categories.keys() ^ other.categories.keys())
        raise InputError(
            f"The training and the held-out table differ in {', '.join(odd[:5]) or 'the order of columns'}. "
            "Give both the same columns, of the same types and in the same order."
        )
    schema = (train.schema or Schema()).model_dump(exclude_unset=True)
    for name, categories in own.categories.items():
        if categories != other.categories[name]:
            rule = schema.setdefault("columns", {}).setdefault(name, {})
            rule["categories"] = tuple(sorted({*categories, *other.categories[name]}))
    return replace(options, schema=schema)


def _numbered(train: Samples, held_out: Samples) -> tuple[NDArray[np.int64], list[str]]:
    """All labels as 0, 1, ... with no gap, so that they are also the columns of any model's scores."""
    assert train.labels is not None and held_out.labels is not None
    names = Classes.of(train.labels, train.schema.class_indices if train.schema else {}, ())
    own, other = names.indices(train.labels[: len(train)]), names.indices(held_out.labels[: len(held_out)])
    name_at = {place: name for name, place in reversed(list(names.places.items()))}
    present = np.unique(own)
    if len(present) < 2:
        raise InputError("The training data has one class. Give more rows, or shuffle them.")
    if len(absent := np.setdiff1d(other, present)):
        raise InputError(
            f"The class {name_at.get(absent[0], absent[0])} is in the held-out data, but not in the training "
            "data. Give more training rows, or shuffle them."
        )
    classes = [name_at.get(place, str(place)) for place in present.tolist()]
    return np.searchsorted(present, np.concatenate([own, other])), classes


class ReusedModelError(InputError):
    """One training would carry another's poison, so no later figure would mean anything."""


class Retrained:
    """Takes and gives tensors on the CPU, wherever the model is."""

    def __init__(self, problem: Problem, check_time: Callable[[], None]) -> None:
        self._classifier, self._check_time = problem.classifier, check_time
        self._points = problem.calibration.points[:2]
        self.gradients_mislead = bool(problem.classifier.misleads)

    def logits(self, points: Tensor) -> Tensor:
        """Of the user's own unmodified model."""
        return outputs_of(lambda part: self._classifier.true_logits(self._sent(part), BATCH), points, _MODEL)

    def features(self, points: Tensor) -> Tensor:
        return outputs_of(self.differentiable_features, points, _MODEL)

    def differentiable_logits(self, points: Tensor) -> Tensor:
        return self._classifier.logits(self._sent(points)).cpu()

    def differentiable_features(self, points: Tensor) -> Tensor:
        """What the last linear layer is given."""
        return self._classifier.logits(self._sent(points), layer_input(self._classifier, last=True)).cpu()

    def rules_out(self, moves_rows: bool) -> dict[str, str]:
        """The attacks and detectors that cannot work on this model, and why."""
        reasons = {}
        if self._classifier.adapter.kind == "labels":
            reasons["strip"] = "the model gives labels alone"
        if not self.features(self._points).shape[1]:
            reason = "the model shows no last linear layer in torch to read features from"
            reasons |= dict.fromkeys(("collision", "spectral", "clustering"), reason)
        if not self._classifier.has_gradients:
            reasons["collision"] = reasons["recovery"] = reason = "the model has no gradients"
            if moves_rows:
                reasons["clean-label"] = f"{reason} (--eps 0 runs a weaker attack without them)"
        return reasons

    def _sent(self, points: Tensor) -> Tensor:
        self._check_time()
        return points.to(self._classifier.model.device)


class Learner:
    def __init__(self, name: str, splits: TrainTest, conditions: Conditions) -> None:
        self._name, self._function = name, training_function(name)
        self._splits, self._conditions = splits, conditions
        self._last: object = None

    @contextmanager
    def trained_on(self, rows: Records) -> Iterator[Retrained]:
        """Every training starts from the same seed, so that only the poison differs."""
        self._conditions.check_time()
        seed_models(self._conditions.seed)
        shape, spec, train = (-1, *self._splits.shape), self._splits.spec, self._splits.train
        model = self._function(rows.x.reshape(shape).numpy().copy(), rows.y.numpy().copy())
        if model is None or isinstance(model, str | os.PathLike | tuple):
            raise InputError(f"{self._name} returned a {type(model).__name__}. Make it return the model.")
        if model is self._last:
            raise ReusedModelError(f"{self._name} returned the same model twice. Make it build a new one.")
        self._last = model
        # The model is examined on a few rows, with its highest class among them.
        few = [*range(min(CALIBRATION_SAMPLES, len(train))), int(train.y.argmax())]
        kept = {key: getattr(self._conditions.options, key) for key in _FOR_ANY_MODEL}
        options = Options(**kept, bounds=(spec.low, spec.high))
        with open_problem(model, (train.x[few].reshape(shape), train.y[few]), None, options) as problem:
            yield Retrained(problem, self._conditions.check_time)
