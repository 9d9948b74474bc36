"""The one rule of success, and goals, which turn the model's logits into those that the rule judges.

On a goal's view of the logits, success is plain misclassification. Every solver then serves every goal
without knowing of it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.runs.manifest import ABSTAINED, GoalSpec
from advfrontier.threats.rowwise import not_finite, total


def compare(
    logits: Tensor, labels: Tensor, tolerance: Tensor | float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The wrong logits; the true one plus the tolerance; its margin; and the best wrong class."""
    wrong = logits.scatter(1, labels, -torch.inf)
    true = logits.gather(1, labels).add_(tolerance)
    best_wrong, rival = wrong.max(1, keepdim=True)
    return wrong, true, true - best_wrong, rival


def margin_of(logits: Tensor, labels: Tensor, tolerance: Tensor | float = 0.0) -> Tensor:
    """The true logit plus the tolerance, minus the best wrong one. NaN where a logit is not finite."""
    return compare(logits, labels, tolerance)[2].masked_fill(not_finite(total(logits)), torch.nan)


def is_success(logits: Tensor, labels: Tensor, tolerance: Tensor | float = 0.0) -> Tensor:
    """Whether all logits are finite, and a wrong one exceeds the true one by more than the tolerance.

    The labels, the answer and a tolerance that is a tensor are columns. For a goal, give it
    `goal.view(logits)` and `goal.defended`.

    >>> logits = torch.tensor([[0.0, 1.0], [1.0, 1.0], [0.0, torch.inf]])
    >>> is_success(logits, torch.tensor([[0], [0], [0]])).view(-1).tolist()
    [True, False, False]
    """
    return margin_of(logits, labels, tolerance) < 0


@dataclass(frozen=True)
class Goal:
    """For some rows. `labels` and `targets` are columns."""

    spec: GoalSpec
    labels: Tensor
    targets: Tensor | None = None

    def of_rows(self, index: Tensor) -> "Goal":
        return Goal(self.spec, self.labels[index], None if self.targets is None else self.targets[index])

    @property
    def defended(self) -> Tensor:
        """The column of `view` that another must pass."""
        return self.labels if self.targets is None else torch.zeros_like(self.labels)

    def view(self, logits: Tensor) -> Tensor:
        spec, labels = self.spec, self.labels
        abstains = spec.abstain_class is not None or spec.abstain_below is not None
        if self.targets is None and spec.top_k == 1 and not abstains:
            return logits
        guard, wrong = logits.gather(1, labels), logits
        if spec.abstain_below is not None:
            guard = guard.maximum(logits.logsumexp(1, keepdim=True) + math.log(spec.abstain_below))
        if self.targets is not None:
            others = logits.scatter(1, self.targets, -torch.inf).amax(1, keepdim=True)
            return torch.cat([guard.maximum(others), logits.gather(1, self.targets)], 1)
        if spec.abstain_class is not None:
            guard = guard.maximum(logits[:, spec.abstain_class, None])
            last = logits.detach().amin(1, keepdim=True) - 1
            wrong = logits.scatter(1, torch.full_like(labels, spec.abstain_class), last)
        if spec.top_k > 1:
            wrong = wrong.minimum(wrong.scatter(1, labels, -torch.inf).topk(spec.top_k).values[:, -1:])
        return wrong.scatter(1, labels, guard)

    def answers(self, logits: Tensor) -> Tensor:
        """The class that each row is taken to have predicted: its label wherever that counts as correct."""
        answers = logits.argmax(1, keepdim=True)
        if self.spec.top_k > 1:
            above = (logits > logits.gather(1, self.labels)).sum(1, keepdim=True)
            answers = torch.where(above < self.spec.top_k, self.labels, answers)
        if self.spec.abstain_below is not None:
            unsure = logits.softmax(1).amax(1, keepdim=True) < self.spec.abstain_below
            answers = answers.masked_fill(unsure, ABSTAINED)
        return answers.view(-1)
