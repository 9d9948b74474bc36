"""The model as an outside attack sees it: an ordinary module whose every pass is entered in the ledger."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from advfrontier.bench.attribution import Attribution, OneAtATime
from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import Indices, Ledger


class Settled(BaseException):
    """Ends an attack that has nothing left to do. It is no `Exception`, so that no library swallows it."""


class Meter(nn.Module):
    """Serves the samples `group`, until each has spent `cap` queries in all or is broken within its goal.

    Past its cap a sample gets one-hot logits of its label and no gradient, as in AttackBench.
    """

    def __init__(
        self,
        classifier: Classifier,
        ledger: Ledger,
        finder: str,
        group: Indices,
        cap: int,
        goals: NDArray[np.float64] | float = 0.0,
    ) -> None:
        super().__init__()
        self._classifier, self._ledger, self._finder = classifier, ledger, finder
        self._group, self._cap, self._goals, self._idle_calls = group, cap, goals, 0
        index = ledger.shard.index(group)
        self._clean = ledger.shard.clean[index]
        self._attribution = Attribution(self._clean)
        self.x, self.y = self._clean.view(-1, *classifier.shape), ledger.shard.labels[index].view(-1)
        self.classes = ledger.shard.logits.shape[1]
        # Libraries find a model's device by its first parameter.
        self.placeholder = nn.Parameter(self._clean.new_zeros(1), requires_grad=False)
        self.eval()

    def forward(self, batch: Tensor) -> Tensor:
        ledger, shard = self._ledger, self._ledger.shard
        if ((ledger.spent[self._group] >= self._cap) | (ledger.distance[self._group] <= self._goals)).all():
            raise Settled
        points = self._in_box(batch)
        samples = self._group[self._attribution.owners(points.detach()).cpu().numpy()]
        labels = shard.labels[shard.index(samples)]
        logits = points.new_zeros(len(points), self.classes).scatter_(1, labels, 1.0) + 0 * points[:, :1]
        if len(rows := self._affordable(samples)):
            ledger.charge(self._counts(samples[rows]))
            np.add.at(ledger.tallies["live_gradients"], samples[rows], 1)
            index = shard.index(rows)
            logits = logits.index_copy(0, index, _Pass.apply(points[index], self, samples[rows]))
        self._idle_calls = 0 if len(rows) else self._idle_calls + 1
        if self._idle_calls > self._cap:  # it is waiting for a success that a spent sample cannot give
            raise OneAtATime
        return logits

    def judge(self, points: Tensor, samples: Indices) -> Tensor:
        """Logits in which the true class has the tolerance added, so that the attack's boundary is ours."""
        shard, index = self._ledger.shard, self._ledger.shard.index(samples)
        labels = shard.labels[index]
        logits = self._classifier.logits(points).scatter_add(1, labels, shard.tolerance[index])
        with torch.no_grad():
            finite = logits.isfinite().all(1)
            fooled = (logits.amax(1) > logits.gather(1, labels)[:, 0]) & finite
            sizes = self._ledger.norm.size(points - shard.clean[index]).view(-1)
            self._ledger.offer(samples, torch.where(fooled, sizes, torch.inf), points, self._finder)
        np.add.at(self._ledger.tallies["non_finite"], samples, (~finite).cpu().numpy())
        return logits

    def judge_returned(self, batch: Tensor) -> None:
        """What the attack returns is checked free of charge."""
        with torch.no_grad():
            self.judge(points := self._in_box(batch), self._group)
        # An attack that makes no query has still tried, if it changed the input.
        self._ledger.tallies["live_gradients"][self._group] += (points != self._clean).any(1).cpu().numpy()

    def pay_for_backward(self, samples: Indices) -> Tensor:
        """Which of these rows get their gradient."""
        paid = np.zeros(len(samples), bool)
        paid[self._affordable(samples)] = True
        self._ledger.charge(0, self._counts(samples[paid]))
        return self._ledger.shard.index(paid)[:, None]

    def _in_box(self, batch: Tensor) -> Tensor:
        return batch.reshape(-1, self._clean.shape[1]).float().clamp(0, 1)

    def _counts(self, samples: Indices) -> Indices:
        return np.bincount(samples, minlength=len(self._ledger.shard))

    def _affordable(self, samples: Indices) -> Indices:
        """The rows that their samples can pay for, earlier rows first."""
        order = np.argsort(samples, kind="stable")
        turn = np.empty_like(order)
        turn[order] = np.arange(len(order)) - np.searchsorted(samples[order], samples[order])
        return np.flatnonzero(self._ledger.spent[samples] + turn < self._cap)


class _Pass(torch.autograd.Function):
    """Hides the model's graph, so that each backward pass is charged and no weight gets a gradient."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, meter: Meter, samples: Indices) -> Tensor:
        with torch.set_grad_enabled(ctx.needs_input_grad[0]):
            ctx.leaf, ctx.meter, ctx.samples = points.detach().requires_grad_(), meter, samples
            ctx.logits = meter.judge(ctx.leaf, samples)
        logits: Tensor = ctx.logits.detach().clone()
        return logits

    @staticmethod
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = torch.autograd.grad(ctx.logits, ctx.leaf, derivative, retain_graph=True)
        return gradient * ctx.meter.pay_for_backward(ctx.samples), None, None
