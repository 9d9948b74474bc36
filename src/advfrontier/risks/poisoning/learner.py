"""The user's training function, and the models that it returns."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from advfrontier.engine.opening import open_problem
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, ModelError
from advfrontier.models.checks import TRIAL_SAMPLES
from advfrontier.models.layer_inputs import last_layer_input
from advfrontier.models.model import seed_models
from advfrontier.models.python_file import as_if_run, function_in, names_a_function
from advfrontier.options import Options
from advfrontier.risks import Conditions
from advfrontier.risks.poisoning.splits import Rows, Splits

BATCH = 256


class ReusedModelError(InputError):
    """One training would carry another's poison, so no later figure would mean anything."""


class Trained:
    """Takes and gives tensors on the CPU, wherever the model is."""

    def __init__(self, problem: Problem, check_time: Callable[[], None]) -> None:
        self._classifier, self._check_time = problem.classifier, check_time
        self._points = problem.trial.points[:2]
        self.gradients_mislead = bool(problem.trial.form and problem.trial.form.misleads)

    def logits(self, points: Tensor) -> Tensor:
        """Of the user's own unmodified model."""
        return self._in_batches(lambda part: self._classifier.true_logits(self._sent(part), BATCH), points)

    def features(self, points: Tensor) -> Tensor:
        return self._in_batches(self.differentiable_features, points)

    def differentiable_logits(self, points: Tensor) -> Tensor:
        return self._classifier.logits(self._sent(points)).cpu()

    def differentiable_features(self, points: Tensor) -> Tensor:
        """What the last linear layer is given."""
        return self._classifier.logits(self._sent(points), last_layer_input(self._classifier)).cpu()

    @cached_property
    def lacks(self) -> dict[str, str]:
        """Why, for each of scores, gradients and features that the model does not give."""
        with torch.no_grad():
            has_features = self.differentiable_features(self._points).shape[1] > 0
        reasons = {
            "scores": ("the model gives labels alone", self._classifier.reading.kind != "labels"),
            "gradients": ("the model has no gradients", self._classifier.has_gradients),
            "features": ("the model shows no last linear layer in torch to read features from", has_features),
        }
        return {need: reason for need, (reason, is_met) in reasons.items() if not is_met}

    def _sent(self, points: Tensor) -> Tensor:
        self._check_time()
        return points.to(self._classifier.model.device)

    @torch.no_grad()
    def _in_batches(self, read: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        values = torch.cat([read(part).cpu() for part in points.split(BATCH)])
        if not values.isfinite().all():
            raise ModelError("The trained model gives NaN or infinite values for some inputs.")
        return values


class Learner:
    def __init__(self, name: str, splits: Splits, conditions: Conditions) -> None:
        if not names_a_function(name):
            raise InputError(f"{name} names no training function. Write it as file.py:function.")
        self._name, self._function = name, function_in(name)
        self._splits, self._conditions = splits, conditions
        self._last: object = None

    @contextmanager
    def trained_on(self, rows: Rows) -> Iterator[Trained]:
        """Every training starts from the same seed, so that only the poison differs."""
        self._conditions.check_time()
        seed_models(self._conditions.seed)
        path = Path(self._name.rpartition(":")[0]).expanduser()
        with as_if_run(path, f"{self._name} raised {{}}. It must take arrays x and y, and return a model."):
            model = self._function(self._shaped(rows.x).numpy().copy(), rows.y.numpy().copy())
        if model is None or isinstance(model, str | os.PathLike | tuple):
            raise InputError(f"{self._name} returned a {type(model).__name__}. Make it return the model.")
        if model is self._last:
            raise ReusedModelError(
                f"{self._name} returned the same model twice. Make it build a new one each time."
            )
        self._last = model
        with open_problem(model, self._specimens, None, self._options) as problem:
            yield Trained(problem, self._conditions.check_time)

    def _shaped(self, points: Tensor) -> Tensor:
        return points.reshape(-1, *self._splits.shape)

    @property
    def _specimens(self) -> tuple[Tensor, Tensor]:
        """A few rows to try the model on, with its highest class among them."""
        train = self._splits.train
        rows = [*range(min(TRIAL_SAMPLES, len(train))), int(train.y.argmax())]
        return self._shaped(train.x[rows]), train.y[rows]

    @property
    def _options(self) -> Options:
        given, facts = self._conditions.options, self._splits.facts
        reading = {key: getattr(given, key) for key in ("output", "scores", "threshold", "mean", "std")}
        return Options(**reading, bounds=(facts.low, facts.high))
