"""PDGD and PDPGD: Matyasko and Chau (2021), https://arxiv.org/abs/2106.01538.

Both weigh the distance against a soft margin, and move the weight towards the margin while the point
is still classified correctly.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle, Reply
from advfrontier.solvers.solver import AdamState, per_row
from advfrontier.threats.rowwise import TINY, length, may_hold, overwrite_, peak

_DUAL_LIMIT = math.log(1e6)
_PROX_ROUNDS = 5


@dataclass
class PrimalDualState(AdamState):
    dual: Tensor
    distance_weight: Tensor
    loss_weight: Tensor
    hint: Tensor


@dataclass(frozen=True)
class _PrimalDual:
    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> PrimalDualState:
        return PrimalDualState(
            delta=start,
            mean=torch.zeros_like(start),
            square=torch.zeros_like(start),
            dual=per_row(start, math.log(100)),
            distance_weight=per_row(start, 1 / 101),
            loss_weight=per_row(start, 100 / 101),
            hint=per_row(start, 0),
        )

    def _rate(self, index: int) -> float:
        return 0.1 * math.pow(0.01, index / self.steps)

    def _update_dual(self, state: PrimalDualState, reply: Reply, index: int) -> None:
        rate = 0.1 * (1 - 0.9 * index / max(self.steps - 1, 1))
        state.dual.add_(reply.margin.sign(), alpha=rate).clamp_(-_DUAL_LIMIT, _DUAL_LIMIT)
        state.distance_weight.lerp_(torch.sigmoid(-state.dual), 0.1)
        state.loss_weight.lerp_(torch.sigmoid(state.dual), 0.1)


class Pdgd(_PrimalDual):
    """Primal-dual gradient descent: Adam on the weighted sum of the l2 distance and the soft margin.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="pdgd", steps=200)
    >>> round(float(torch.dist(found, x, 2)), 1)
    0.3
    """

    def step(self, state: PrimalDualState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.soft_margin)
        gradient = reply.gradient.mul_(state.loss_weight)
        gradient.addcmul_(state.delta, state.distance_weight / length(state.delta).clamp_min_(TINY))
        state.descend_(gradient, self._rate(index), index)
        oracle.box.clip_(state.delta)
        self._update_dual(state, reply, index)


class Pdpgd(_PrimalDual):
    """Primal-dual proximal gradient descent: Adam on the soft margin, then the norm's proximal operator.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "linf", eps=None, solver="pdpgd", steps=200)
    >>> round(float(torch.dist(found, x, torch.inf)), 1)
    0.2
    """

    def step(self, state: PrimalDualState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.soft_margin)
        metric = state.descend_(reply.gradient, self._rate(index), index)
        largest = peak(metric)
        weight = state.distance_weight / state.loss_weight * self._rate(index) / largest
        state.delta = _scaled_prox(oracle.box.clip_(state.delta), metric.div_(largest), weight, state, oracle)
        self._update_dual(state, reply, index)


def _scaled_prox(
    goal: Tensor, metric: Tensor, weight: Tensor, state: PrimalDualState, oracle: Oracle
) -> Tensor:
    """The prox in Adam's metric, by proximal gradient steps (Melchior, Joseph and Moolekamp, 2019).

    A row settles once it moves by less than 1% of its length, or reaches zero.
    """
    current, settled = goal, torch.zeros_like(weight, dtype=torch.bool)
    for round_ in range(_PROX_ROUNDS):
        hint = state.hint.clone()
        pulled = current.lerp(goal, metric) if round_ else goal.clone()
        following = oracle.box.clip_(oracle.norm.prox_(pulled, weight, hint))
        overwrite_(hint, state.hint, settled)
        overwrite_(following, current, settled)
        state.hint = hint
        if round_ == _PROX_ROUNDS - 1:
            break
        size = length(following)
        change = length(current.sub_(following) if round_ else current - following)
        current, settled = following, change.mul_(size.sign()) <= size.mul_(0.01)
        if not may_hold(~settled):
            break
    return following
