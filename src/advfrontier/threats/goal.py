"""What counts as a success, expressed as logits on which success is plain misclassification.

Every solver then serves every goal without knowing of it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.runs.manifest import ABSTAINED, GoalSpec


@dataclass(frozen=True)
class Goal:
    """For some rows. `labels` and `targets` are columns."""

    metadata: GoalSpec
    labels: Tensor
    targets: Tensor | None = None

    def of_rows(self, index: Tensor) -> "Goal":
        return Goal(self.metadata, self.labels[index], None if self.targets is None else self.targets[index])

    @property
    def defended(self) -> Tensor:
        """The column of `view` that another must pass."""
        return self.labels if self.targets is None else torch.zeros_like(self.labels)

    def view(self, logits: Tensor) -> Tensor:
        metadata, labels = self.metadata, self.labels
        if self.targets is None and (metadata.top_k, metadata.abstain_class, metadata.abstain_below) == (
            1,
            None,
            None,
        ):
            return logits
        guard, wrong = logits.gather(1, labels), logits
        if metadata.abstain_below is not None:
            guard = guard.maximum(logits.logsumexp(1, keepdim=True) + math.log(metadata.abstain_below))
        if self.targets is not None:
            others = logits.scatter(1, self.targets, -torch.inf).amax(1, keepdim=True)
            return torch.cat([guard.maximum(others), logits.gather(1, self.targets)], 1)
        if metadata.abstain_class is not None:
            guard = guard.maximum(logits[:, metadata.abstain_class, None])
            last = logits.detach().amin(1, keepdim=True) - 1
            wrong = logits.scatter(1, torch.full_like(labels, metadata.abstain_class), last)
        if metadata.top_k > 1:
            wrong = wrong.minimum(wrong.scatter(1, labels, -torch.inf).topk(metadata.top_k).values[:, -1:])
        return wrong.scatter(1, labels, guard)

    def answers(self, logits: Tensor) -> Tensor:
        """The class that each row is taken to have predicted: its label wherever that counts as correct."""
        answers = logits.argmax(1, keepdim=True)
        if self.metadata.top_k > 1:
            above = (logits > logits.gather(1, self.labels)).sum(1, keepdim=True)
            answers = torch.where(above < self.metadata.top_k, self.labels, answers)
        if self.metadata.abstain_below is not None:
            unsure = logits.softmax(1).amax(1, keepdim=True) < self.metadata.abstain_below
            answers = answers.masked_fill(unsure, ABSTAINED)
        return answers.view(-1)
