"""What counts as a success, expressed as logits on which success is plain misclassification.

Every solver then serves every goal without knowing of it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.runs.problem import ABSTAINED, GoalFacts


@dataclass(frozen=True)
class Goal:
    """For some rows. `labels` and `targets` are columns."""

    facts: GoalFacts
    labels: Tensor
    targets: Tensor | None = None

    def of_rows(self, index: Tensor) -> "Goal":
        return Goal(self.facts, self.labels[index], None if self.targets is None else self.targets[index])

    @property
    def defended(self) -> Tensor:
        """The column of `view` that another must pass."""
        return self.labels if self.targets is None else torch.zeros_like(self.labels)

    def view(self, logits: Tensor) -> Tensor:
        facts, labels = self.facts, self.labels
        if self.targets is None and (facts.top_k, facts.abstain_class, facts.abstain_below) == (
            1,
            None,
            None,
        ):
            return logits
        guard, wrong = logits.gather(1, labels), logits
        if facts.abstain_below is not None:
            guard = guard.maximum(logits.logsumexp(1, keepdim=True) + math.log(facts.abstain_below))
        if self.targets is not None:
            others = logits.scatter(1, self.targets, -torch.inf).amax(1, keepdim=True)
            return torch.cat([guard.maximum(others), logits.gather(1, self.targets)], 1)
        if facts.abstain_class is not None:
            guard = guard.maximum(logits[:, facts.abstain_class, None])
            last = logits.detach().amin(1, keepdim=True) - 1
            wrong = logits.scatter(1, torch.full_like(labels, facts.abstain_class), last)
        if facts.top_k > 1:
            wrong = wrong.minimum(wrong.scatter(1, labels, -torch.inf).topk(facts.top_k).values[:, -1:])
        return wrong.scatter(1, labels, guard)

    def answers(self, logits: Tensor) -> Tensor:
        """The class that each row is taken to have predicted: its label wherever that counts as correct."""
        answers = logits.argmax(1, keepdim=True)
        if self.facts.top_k > 1:
            above = (logits > logits.gather(1, self.labels)).sum(1, keepdim=True)
            answers = torch.where(above < self.facts.top_k, self.labels, answers)
        if self.facts.abstain_below is not None:
            unsure = logits.softmax(1).amax(1, keepdim=True) < self.facts.abstain_below
            answers = answers.masked_fill(unsure, ABSTAINED)
        return answers.view(-1)
