"""C&W and EAD: a distance plus `weight` times the margin while it is positive.

They work in rounds, between which the weight is bisected. The sources take thousands of steps for a round,
and several rounds to find the weight's scale. To fit one run, the first gradient sets that scale.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle, Reply
from advfrontier.solvers.solver import AdamState, cosine, per_row
from advfrontier.threats.rowwise import TINY, peak

_ROUNDS = 10
_SQUEEZE = 1 - 1e-6
_SHRINKAGE = 0.01


@dataclass
class WeightSearch:
    weight: Tensor
    too_low: Tensor
    enough: Tensor
    succeeded: Tensor
    """In the second half of this round. The first half still shows the last round's weight."""

    @staticmethod
    def unknown(start: Tensor) -> dict[str, Tensor]:
        values = {"weight": 0, "too_low": 0, "enough": math.inf}
        return {"succeeded": per_row(start, 0).bool()} | {k: per_row(start, v) for k, v in values.items()}

    def weighted_gradient(self, reply: Reply, index: int, steps: int) -> Tensor:
        """The gradient of the weighted margin. Also bisects the weight if a round ends here."""
        gradient = reply.gradient.mul_(self.weight * ~reply.success)
        length = max(2, steps // _ROUNDS)
        if index % length >= length // 2:
            self.succeeded = self.succeeded | reply.success
        if index % length == length - 1:
            self.enough = torch.where(self.succeeded, self.weight, self.enough)
            self.too_low = torch.where(self.succeeded, self.too_low, self.weight)
            middle = (self.too_low + self.enough) / 2
            self.weight = torch.where(middle.isinf(), 10 * self.weight, middle).clamp_max_(1e15)
            self.succeeded = torch.zeros_like(self.succeeded)
        return gradient


@dataclass
class TanhState(AdamState, WeightSearch):
    """`delta` is the point itself, in the space whose tanh is the box."""


@dataclass(frozen=True)
class CarliniWagner:
    """Carlini and Wagner (2017), https://arxiv.org/abs/1608.04644.

    Adam lowers the squared l2 distance plus the weighted margin, in the variable whose tanh is the point.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="cw")
    >>> round(float(torch.dist(found, x, 2)), 2)
    0.28
    """

    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> TanhState:
        box = oracle.box
        free = ((start - box.lower) * (2 / box.width) - 1).mul_(_SQUEEZE).atanh_()
        zeros = torch.zeros_like(start)
        return TanhState(**WeightSearch.unknown(start), delta=free, mean=zeros, square=zeros.clone())

    def step(self, state: TanhState, oracle: Oracle, index: int) -> None:
        squashed = state.delta.tanh()
        delta = (squashed + 1).mul_(oracle.box.width / 2).add_(oracle.box.lower)
        reply = oracle.query(delta, losses.margin)
        if index == 0:  # twice the weight that would reach an affine model's boundary
            state.weight = 4 * reply.loss.abs() / reply.gradient_norm.square().clamp_min_(TINY)
            state.weight.clamp_(1e-6, 1e6)
        gradient = state.weighted_gradient(reply, index, self.steps).add_(delta, alpha=2)
        gradient.mul_(squashed.square_().neg_().add_(1))
        state.descend_(gradient, cosine(0.1, 0.001, index / self.steps), index)


@dataclass
class FistaState(WeightSearch):
    delta: Tensor
    ahead: Tensor
    """`delta` carried on by its momentum."""


@dataclass(frozen=True)
class Ead:
    """Chen, Sharma, Zhang, Yi and Hsieh (2018), https://arxiv.org/abs/1709.04114.

    FISTA lowers an elastic net plus the weighted margin, and its soft threshold keeps the change sparse.
    Success is tested where the gradient is taken, which saves a pass.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l1", eps=None, solver="ead")
    >>> round(float(torch.dist(found, x, 1)), 2)
    0.4
    """

    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> FistaState:
        return FistaState(**WeightSearch.unknown(start), delta=start, ahead=start.clone())

    def step(self, state: FistaState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.ahead, losses.margin)
        if index == 0:  # with less than a half of this, no feature would pass the shrinkage
            state.weight = (2 / peak(reply.gradient.abs()).clamp_min_(TINY)).clamp_max_(1e6)
        gradient = state.weighted_gradient(reply, index, self.steps).add_(state.ahead, alpha=2)
        rate = 0.01 * math.sqrt(1 - index / self.steps)
        moved = state.ahead.sub_(gradient, alpha=rate)
        following = oracle.box.clip_(oracle.norm.prox_(moved, per_row(moved, _SHRINKAGE)))
        in_round = index % max(2, self.steps // _ROUNDS)
        state.ahead = oracle.box.clip_(state.delta.lerp_(following, 1 + in_round / (in_round + 3)))
        state.delta = following
