"""The only way from a solver to the model. It counts, decides success, and keeps the best point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import TALLIES, Indices, Ledger
from advfrontier.threats.rowwise import length, may_hold, overwrite_, total

_STEPS_PER_DETOUR = 8
_PRIME = 1_000_037  # cubing permutes its residues, and their cubes fit in 64 bits


class Scores(NamedTuple):
    """What a loss is made from. `true` includes the safety tolerance, so margins are 0 where success is."""

    logits: Tensor
    wrong: Tensor
    """The logits, with the true class at minus infinity."""
    true: Tensor
    margin: Tensor
    """The lead of the true class over the best wrong one. A point is misclassified when it is negative."""
    targets: Tensor | None


Loss = Callable[[Scores], Tensor]


class Reply(NamedTuple):
    loss: Tensor
    gradient: Tensor
    """Of the loss; finite, and the solver's to overwrite."""
    slope: Tensor
    """The l2 length of the gradient."""
    margin: Tensor
    success: Tensor
    size: Tensor
    """The distance of the point that was evaluated."""
    improved: Tensor
    """Whether that point is now the row's best."""


@dataclass
class Best:
    """The nearest misclassified point that each row has evaluated."""

    distance: Tensor
    point: Tensor


class Oracle:
    """Answers for a batch of rows. Row `i` attacks sample `samples[i]` of the ledger's shard."""

    def __init__(
        self,
        classifier: Classifier,
        ledger: Ledger,
        samples: Indices,
        targets: Tensor | None = None,
        best: Best | None = None,
    ) -> None:
        shard, index = ledger.shard, ledger.shard.index(samples)
        self.classifier, self.ledger, self.samples, self.targets = classifier, ledger, samples, targets
        self.norm = ledger.norm
        self.clean = shard.clean[index]
        self.box = shard.domain.box(self.clean)
        self._labels, self._tolerance = shard.labels[index], shard.tolerance[index]
        self._hide_true = torch.zeros_like(shard.logits[index]).scatter_(1, self._labels, -torch.inf)
        self._rows_of_sample = np.bincount(samples, minlength=len(shard))
        self.best = best or Best(torch.full_like(self._tolerance, torch.inf), self.clean.clone())
        self._tallies = {name: torch.zeros_like(self._labels) for name in TALLIES}
        self._ids = shard.index(shard.ids[samples]).view(-1, 1)

    @cached_property
    def diameter(self) -> Tensor:
        """The largest distance that fits in each row's box."""
        return self.norm.size(self.box.reach())

    def query(self, delta: Tensor, loss: Loss) -> Reply:
        """One forward and one backward pass: two queries for each row."""
        self.ledger.charge(2 * self._rows_of_sample)
        point = self.ledger.shard.domain.place(self.clean, delta)
        leaf = point.detach().requires_grad_()
        scores = self._scores(self.classifier.logits(leaf))
        value = loss(scores)
        gradient = self.classifier.gradient(value, leaf)
        margin, success, size, improved = self._record(point, scores)
        gradient, slope = self._usable(gradient)
        return Reply(
            value.detach().nan_to_num(0.0, 0.0, 0.0), gradient, slope, margin, success, size, improved
        )

    def close(self, finder: str) -> None:
        """Enter the rows' best points and faults in the ledger. The host waits for the device here."""
        self.ledger.offer(self.samples, self.best.distance.view(-1), self.best.point, finder)
        for name, counts in self._tallies.items():
            np.add.at(self.ledger.tallies[name], self.samples, counts.view(-1).cpu().numpy())
            counts.zero_()

    def narrowed(self, rows: Indices) -> "Oracle":
        """An oracle for some of these rows. Close this one first."""
        index = self.ledger.shard.index(rows)
        targets = None if self.targets is None else self.targets[index]
        best = Best(self.best.distance[index], self.best.point[index])
        return Oracle(self.classifier, self.ledger, self.samples[rows], targets, best)

    def _scores(self, logits: Tensor) -> Scores:
        wrong = logits + self._hide_true
        true = logits.gather(1, self._labels) + self._tolerance
        return Scores(logits, wrong, true, true - wrong.max(1, keepdim=True).values, self.targets)

    def _record(self, point: Tensor, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        margin = scores.margin.detach()
        garbled = (total(scores.logits.detach()) * 0).isnan()
        if may_hold(garbled):
            self._tallies["non_finite"] += garbled
            margin = torch.where(garbled, self._tolerance, margin)
        success = margin < 0
        size = self.norm.size(point - self.clean)
        improved = success & (size < self.best.distance)
        if may_hold(improved):
            self.best.distance = torch.where(improved, size, self.best.distance)
            overwrite_(self.best.point, point, improved)
        return margin, success, size, improved

    def _usable(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Replace a dead gradient: by a random direction while the row is still searching, else by 0."""
        slope = length(gradient)
        dead = (slope / slope).isnan()
        self._tallies["live_gradients"] += ~dead
        if not may_hold(dead):
            return gradient, slope
        lost = dead & self.best.distance.isinf()
        self._tallies["detours"] += lost
        stand_in = self._detour() * lost if may_hold(lost) else torch.zeros_like(gradient)
        overwrite_(gradient, stand_in, dead)
        return gradient, length(gradient)

    def _detour(self) -> Tensor:
        """Noise that is a function of the sample and the row's history, so the batch cannot affect it."""
        turn = self._tallies["detours"] // _STEPS_PER_DETOUR
        if self.targets is not None:
            turn += 97 * self.targets
        features = torch.arange(self.clean.shape[1], device=self.clean.device)
        seed = (40503 * features + (69069 * self._ids + 104729 * turn + 12345)) % _PRIME
        return (seed * seed * seed % _PRIME) / (_PRIME / 2) - 1
