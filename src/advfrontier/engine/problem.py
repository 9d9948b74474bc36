"""A model with its data, ready for a search."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advfrontier.data.labels import Classes
from advfrontier.data.samples import Samples
from advfrontier.engine.goals import Labels
from advfrontier.engine.votes import majority_answers
from advfrontier.models.checks import Trial
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import Model, seed_models
from advfrontier.options import Options
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.manifest import DataFacts, ModelFacts
from advfrontier.runs.problem import DomainFacts
from advfrontier.runs.table import NO_CLASS
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal

CLEAN_ROWS = 16
_LEAST_DRAWS = 8


@dataclass(frozen=True)
class Terms:
    """As much of the data as examining a model takes."""

    first: Samples
    domain: DomainFacts
    names: Classes
    highest_label: int
    by_probability: bool


@dataclass(frozen=True)
class Origin:
    """What a problem was made from, so that a worker can make it again."""

    source: object
    model: Model
    surrogate: Model | None
    options: Options
    terms: Terms
    data: DataFacts
    wraps: tuple[Callable[["Problem"], "Problem"], ...] = ()


@dataclass(frozen=True)
class Problem:
    classifier: Classifier
    trial: Trial
    samples: Samples
    names: Classes
    labels: Labels
    targets: Labels | None
    data: DataFacts
    domain: Domain
    notes: tuple[str, ...]
    origin: Origin

    def model_facts(self, name: object = None, draws: int = 1) -> ModelFacts:
        """`draws` is how many the search asks for, should the model be random."""
        model, trial, form = self.classifier.model, self.trial, self.trial.form
        return ModelFacts(
            name=str(name or model.name).encode(errors="replace").decode(),
            sha256=model.digest,
            classes=trial.classes,
            signature=trial.signature,
            tolerance=max(trial.resolution * trial.scale, 8 * trial.rounding, 1e-30),
            repairs=form.repairs if form else (),
            fidelity=form.fidelity if form else None,
            has_steps=bool(form and form.has_steps),
            draws=max(draws, _LEAST_DRAWS) if self.classifier.is_random else 1,
        )

    def classify(self, rows: range, batch_rows: int) -> tuple[Tensor, Labels]:
        """The clean logits, and the predictions as the goal counts them."""
        model, raw = self.classifier.model, self.samples.raw(rows)
        exact = self.classifier.takes_exactly(raw)
        clean = torch.from_numpy(raw if exact else as_float32(raw)).flatten(1).to(model.device)
        goal = Goal(self.data.goal, torch.from_numpy(self.labels[rows.start : rows.stop, None]))
        if self.classifier.is_random:
            seed_models(rows.start)
            logits, answers = majority_answers(self.classifier, goal, clean, batch_rows)
        else:
            answers = goal.answers(logits := self.classifier.true_logits(clean, batch_rows).cpu())
        return logits, torch.where(logits.isfinite().all(1), answers, NO_CLASS).numpy()

    def correct_among(self, count: int) -> int:
        parts = (
            range(start, min(start + 4 * CLEAN_ROWS, count)) for start in range(0, count, 4 * CLEAN_ROWS)
        )
        return sum(int(np.sum(self.classify(rows, CLEAN_ROWS)[1] == self.labels[rows])) for rows in parts)


@dataclass(frozen=True)
class Wrapped:
    """Stands where a model does. That is loaded and checked bare, and `wrap` then puts a defence round it."""

    source: object
    wrap: Callable[[Problem], Problem]
