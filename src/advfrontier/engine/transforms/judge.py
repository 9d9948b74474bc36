"""The searches' only way to the model, and the last word on what they find."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms.family import ROUNDING, Family
from advfrontier.models.fast_copy import lay_out
from advfrontier.progress import Deadline
from advfrontier.runs.manifest import FRESH_DRAWS, LEAST_FOOLED
from advfrontier.runs.table import NO_CLASS, Status
from advfrontier.threats.goal import Goal

Aim = Tensor | Literal["any", "nearest"]
"""A column of classes as the goal shows them; all wrong classes, by their probabilities; or the likeliest."""

_SATURATED_LEAD = 40.0
_FIRST_DRAWS = 48


@dataclass(frozen=True)
class Inputs:
    ids: NDArray[np.int64]
    """Positions in the data."""
    clean: Tensor
    goal: Goal

    def __len__(self) -> int:
        return len(self.ids)

    def of_rows(self, rows: Tensor) -> "Inputs":
        return Inputs(self.ids[rows.cpu().numpy()], self.clean[rows], self.goal.of_rows(rows))


class Slopes(NamedTuple):
    margin: Tensor
    aimed: Tensor
    """The margin against the class that was aimed at."""
    ascent: Tensor
    """The gradient in the points that lowers `aimed`. 0 where it is not finite."""


class Judge:
    """A margin is the true class's lead plus a tolerance: negative for a success, NaN for garbled logits."""

    def __init__(self, problem: Problem, rows: int, deadline: Deadline) -> None:
        self.problem, self.classifier, self.rows, self._deadline = problem, problem.classifier, rows, deadline
        self.on_queries: Callable[[int], None] = lambda queries: None
        # A random model's mean lead must be a quarter of its noise, to win about 60% of the draws.
        self._least_tolerance = max(problem.model_metadata().tolerance, problem.calibration.noise / 4)

    def check_time(self) -> None:
        self._deadline.check()

    def inputs(self, rows: range) -> Inputs:
        problem, ids = self.problem, np.arange(rows.start, rows.stop)

        def tensor(values: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(values).to(self.classifier.model.device)

        targets = None if problem.targets is None else tensor(problem.targets[ids, None])
        goal = Goal(problem.data.goal, tensor(problem.labels[ids, None]), targets)
        return Inputs(ids, tensor(problem.samples.flat(rows)), goal)

    def clean_status(self, rows: range) -> NDArray[np.int8]:
        """Those that are left to attack are unfinished."""
        predicted = self.problem.classify(rows, self.rows)[1]
        cases = [predicted == NO_CLASS, predicted == self.problem.labels[rows]]
        return np.select(cases, [Status.ERROR, Status.UNFINISHED], Status.MISCLASSIFIED).astype(np.int8)

    def leads(self, points: Tensor, goal: Goal) -> Tensor:
        """The margin against each class, which is infinite for the true one."""
        self._charge(len(points))
        with torch.no_grad():
            return self._leads(self.classifier.logits(points), goal)

    def slopes(self, points: Tensor, goal: Goal, aim: Aim) -> Slopes:
        self._charge(2 * len(points))
        leaf = points.detach().requires_grad_()
        leads = self._leads(self.classifier.logits(leaf), goal)
        fixed = leads.detach()
        if isinstance(aim, str):
            nearest = fixed.argmin(1, keepdim=True)
            hot = (-fixed).softmax(1) if aim == "any" else torch.zeros_like(fixed).scatter_(1, nearest, 1.0)
        else:
            nearest, hot = aim, torch.zeros_like(fixed).scatter_(1, aim, 1.0)
        ascent = self.classifier.gradient(leads, leaf, -hot).nan_to_num_(0, 0, 0)
        return Slopes(fixed.amin(1), fixed.gather(1, nearest)[:, 0], ascent)

    def verified(self, family: Family, inputs: Inputs, parameters: Tensor, again: bool = False) -> Tensor:
        """Whether each row is in the budget, and gives a valid input that the unmodified model gets wrong.

        A random model's vote can fall either way, so `again` asks only that new draws do not refute it.
        """
        passed = family.allows(parameters)
        for rows in passed.nonzero()[:, 0].split(self.rows) if passed.any() else ():
            part = inputs.of_rows(rows)
            with torch.no_grad():
                points = family.points(part.clean, parameters[rows])
            domain = self.problem.domain
            box, change = domain.box(part.clean), domain.offset(points, part.clean)
            is_valid = ((change >= box.lower * ROUNDING) & (change <= box.upper * ROUNDING)).all(1)
            passed[rows] = is_valid & self._fooled(
                points.where(is_valid[:, None], part.clean), part.goal, again
            )
        return passed

    def _fooled(self, points: Tensor, goal: Goal, again: bool) -> Tensor:
        if not self.classifier.is_random:
            logits = self.classifier.true_logits(points, self.rows)
            ceiling = _SATURATED_LEAD if self.classifier.adapter.kind == "probabilities" else math.inf
            # The search asked for the whole tolerance, so rounding alone fails no point.
            return self._wrong_lead(logits, goal) > (self._tolerance(logits)[:, 0] / 2).clamp_max(ceiling)
        rows = torch.arange(len(points), device=points.device)
        passed = torch.zeros_like(rows, dtype=torch.bool)
        if not again:
            rows = rows[2 * self._votes(points, goal, rows, _FIRST_DRAWS) >= _FIRST_DRAWS]
        least = FRESH_DRAWS - LEAST_FOOLED if again else LEAST_FOOLED
        passed[rows] = self._votes(points, goal, rows, FRESH_DRAWS) >= least
        return passed

    def _votes(self, points: Tensor, goal: Goal, rows: Tensor, draws: int) -> Tensor:
        """One draw a pass, since a model may share its noise across a batch."""
        votes, points, goal = torch.zeros_like(rows), points[rows], goal.of_rows(rows)
        for _ in range(draws if len(rows) else 0):
            votes += self._wrong_lead(self.classifier.true_logits(points, self.rows), goal) > 0
        return votes

    @staticmethod
    def _wrong_lead(logits: Tensor, goal: Goal) -> Tensor:
        seen = goal.view(logits)
        lead = seen.amax(1) - seen.gather(1, goal.defended)[:, 0]
        return lead.where(logits.isfinite().all(1), 0)

    def _tolerance(self, logits: Tensor) -> Tensor:
        largest = logits.detach().abs().amax(1, keepdim=True)
        return (self.classifier.relative_tolerance * largest).clamp_min(self._least_tolerance)

    def _leads(self, logits: Tensor, goal: Goal) -> Tensor:
        seen, garbled = goal.view(logits), (0 * logits.detach()).sum(1, keepdim=True)
        leads = seen.gather(1, goal.defended) - seen + (self._tolerance(logits) + garbled)
        return leads.scatter(1, goal.defended, torch.inf)

    def _charge(self, queries: int) -> None:
        self.check_time()
        self.on_queries(queries)


@contextmanager
def judging(problem: Problem, deadline: Deadline) -> Iterator[Judge]:
    """Inside, the classifier has its fast copy, and averages the draws of a random model."""
    classifier, layout = lay_out(problem.classifier, problem.calibration, 1, None)
    classifier = replace(classifier, draws=problem.model_metadata().draws)
    yield Judge(replace(problem, classifier=classifier), layout.batch_rows, deadline)
