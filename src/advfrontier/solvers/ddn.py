"""DDN, which decouples the direction and the norm of an l2 perturbation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import TINY, length


@dataclass
class DdnState:
    delta: Tensor
    radius: Tensor


@dataclass(frozen=True)
class Ddn:
    """Rony et al. (2019), https://arxiv.org/abs/1811.09600.

    A step follows the normalised gradient, and returns to a sphere that shrinks by 5% after a success and
    grows by 5% otherwise. Points are not rounded to 8 bits, since all solvers work in the continuous box.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="ddn", steps=100)
    >>> round(float(torch.dist(found, x, 2)), 2)
    0.28
    """

    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> DdnState:
        return DdnState(start, radius=per_row(start, 1))

    def step(self, state: DdnState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.log_odds)
        state.radius = torch.minimum(state.radius * torch.where(reply.success, 0.95, 1.05), oracle.diameter)
        step_size = cosine(1, 0.01, index / self.steps)
        state.delta.addcmul_(reply.gradient, 1 / reply.gradient_norm.clamp_min(TINY), value=-step_size)
        oracle.box.clip_(state.delta.mul_(state.radius / length(state.delta).clamp_min_(TINY)))
