"""DDN: Rony et al. (2019), "Decoupling direction and norm for efficient gradient-based L2 attacks".

The perturbation lives on a sphere that shrinks by 5% after a success and grows by 5% otherwise.
Points are not rounded to 8 bits, since every other solver works in the continuous box.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import TINY, length


@dataclass
class State:
    delta: Tensor
    radius: Tensor


@dataclass(frozen=True)
class Ddn:
    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(start, radius=per_row(start, 1))

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.log_odds)
        state.radius = torch.minimum(state.radius * torch.where(reply.success, 0.95, 1.05), oracle.diameter)
        stride = cosine(1, 0.01, index / self.steps)
        state.delta.addcmul_(reply.gradient, reply.gradient_norm.clamp_min(TINY).reciprocal_(), value=-stride)
        oracle.box.clip_(state.delta.mul_(state.radius / length(state.delta).clamp_min_(TINY)))
