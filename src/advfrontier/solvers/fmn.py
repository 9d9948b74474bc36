"""FMN, the fast minimum-norm attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import TINY, may_hold


@dataclass
class FmnState:
    delta: Tensor
    radius: Tensor
    hint: Tensor


@dataclass(frozen=True)
class Fmn:
    """Pintor, Roli, Brendel and Biggio (2021), https://arxiv.org/abs/2102.12827.

    Each step follows the normalised gradient and projects onto a ball, whose radius shrinks after a
    success and grows after a failure. Until a row's first success we depart from the paper twice. The
    radius always grows, since aiming exactly at the linearised boundary can approach it for ever without
    crossing. And the point is stretched to fill the radius, since short steps stall in flat regions.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "linf", eps=None, solver="fmn", steps=100)
    >>> round(float(torch.dist(found, x, torch.inf)), 2)
    0.2
    """

    steps: int
    first_step_size: float = 1.0

    def init(self, start: Tensor, oracle: Oracle) -> FmnState:
        radius = oracle.norm.size(start).clamp_min(1) if oracle.norm.discrete else per_row(start, torch.inf)
        return FmnState(start, radius, hint=per_row(start, 0))

    def step(self, state: FmnState, oracle: Oracle, index: int) -> None:
        step_size = cosine(self.first_step_size, self.first_step_size / 100, index / self.steps)
        change = cosine(0.05, 0.001, index / self.steps)
        reply = oracle.query(state.delta, losses.margin)
        searching = oracle.best.distance == torch.inf

        shrunk, grown = state.radius * (1 - change), state.radius * (1 + change)
        if oracle.norm.discrete:
            shrunk = torch.minimum(shrunk.floor(), state.radius - 1).clamp_min(1)
            grown = torch.maximum(grown.floor(), state.radius + 1)
        elif may_hold(searching):
            boundary = reply.size + reply.loss.abs() / oracle.norm.dual(reply.gradient).clamp_min(TINY)
            grown = torch.where(searching, torch.maximum(boundary, grown) if index else boundary, grown)
        radius = torch.where(reply.success, torch.minimum(shrunk, oracle.best.distance), grown)
        state.radius = torch.minimum(radius, oracle.diameter)

        state.delta.addcmul_(reply.gradient, 1 / reply.gradient_norm.clamp_min(TINY), value=-step_size)
        if not oracle.norm.discrete and may_hold(searching):
            stretch = (state.radius / oracle.norm.size(state.delta).clamp_min_(TINY)).clamp_min_(1)
            state.delta.mul_(torch.where(searching, stretch, 1.0))
        state.delta = oracle.box.clip_(oracle.norm.project_(state.delta, state.radius, state.hint))
