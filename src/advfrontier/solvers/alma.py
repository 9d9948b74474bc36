"""ALMA, the augmented Lagrangian attack."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import per_row
from advfrontier.threats.norms import L1, L2
from advfrontier.threats.rowwise import may_hold

_constraint = partial(losses.logit_ratio, offset=1e-4, floor=1e-8)


@dataclass
class AlmaState:
    delta: Tensor
    momentum: Tensor
    square: Tensor
    multiplier: Tensor
    stiffness: Tensor
    first_rate: Tensor
    checked_constraint: Tensor
    first_success: Tensor


@dataclass(frozen=True)
class Alma:
    """Rony, Granger, Pedersoli and Ben Ayed (2021), https://arxiv.org/abs/2011.11857.

    Minimises the distance plus a penalty on the misclassification constraint, by RMSProp with momentum,
    and moves the penalty's multiplier towards its derivative at every step. `settle_from` is our addition.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="alma", steps=200)
    >>> round(float(torch.dist(found, x, 2)), 2)
    0.28
    """

    steps: int
    norm: L1 | L2
    first_distance: float
    settle_from: float = 1.0
    """After this share of the steps, a feature that crosses zero stops there. In l1 the features that do
    not matter would otherwise swing about zero to the end, and each swing adds to the distance."""

    def init(self, start: Tensor, oracle: Oracle) -> AlmaState:
        return AlmaState(
            delta=start,
            momentum=torch.zeros_like(start),
            square=torch.ones_like(start),
            multiplier=per_row(start, 1),
            stiffness=per_row(start, 1),
            first_rate=per_row(start, 1),
            checked_constraint=per_row(start, 0),
            first_success=per_row(start, torch.inf),
        )

    def step(self, state: AlmaState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, _constraint)
        constraint = reply.loss
        if index == 0:
            state.checked_constraint = constraint
        if (index + 1) % 10 == 0:
            stalled = state.first_success.isinf() & (constraint >= 0.95 * state.checked_constraint)
            state.stiffness = torch.where(stalled, 1.2 * state.stiffness, state.stiffness).clamp_max_(1e12)
            state.checked_constraint = constraint
        if index > 0:
            state.multiplier.lerp_(_penalty_derivative(constraint, state), 0.1).clamp_(1e-6, 1e12)
        state.first_success = state.first_success.clamp_max(index).where(reply.success, state.first_success)

        weight = _penalty_derivative(constraint, state).clamp_max_(1e15)  # its square must stay finite
        gradient = self.norm.subgradient(state.delta).addcmul_(reply.gradient, weight)
        if index == 0:
            state.first_rate = self._rate_for_first_distance(gradient, oracle)
        since = state.first_success.clamp_max(index)
        rate = state.first_rate * 0.01 ** ((index - since) / (self.steps - since))

        state.square.lerp_(torch.square(gradient, out=reply.gradient).clamp_max_(1e36), 0.1)
        state.momentum.mul_(0.9).addcdiv_(gradient, torch.sqrt(state.square, out=reply.gradient).add_(1e-8))
        sides = state.delta.sign() if index >= self.settle_from * self.steps else None
        oracle.box.clip_(state.delta.addcmul_(state.momentum, -rate))
        if sides is not None:
            stayed = sides.mul_(state.delta).ge_(0)
            state.delta.mul_(stayed)
            state.momentum.mul_(stayed)

    def _rate_for_first_distance(self, gradient: Tensor, oracle: Oracle) -> Tensor:
        def falls_short(rate: Tensor) -> Tensor:
            return self.norm.size(oracle.box.clip_(gradient * -rate)) < self.first_distance

        low, high = per_row(gradient, 0), per_row(gradient, 1)
        for _ in range(60):
            if not may_hold(short := falls_short(high)):
                break
            low, high = torch.where(short, high, low), torch.where(short, 2 * high, high)
        for _ in range(20):
            middle = (low + high) / 2
            short = falls_short(middle)
            low, high = torch.where(short, middle, low), torch.where(short, high, middle)
        return (low + high) / 2


def _penalty_derivative(constraint: Tensor, state: AlmaState) -> Tensor:
    scaled = state.stiffness * constraint
    violated = state.multiplier * (1 + 2 * scaled) + scaled.square() / 2
    return torch.where(constraint >= 0, violated, state.multiplier / (1 - scaled.clamp_max(0)).square())
