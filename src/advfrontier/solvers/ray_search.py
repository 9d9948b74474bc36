"""Bisection along the ray through a point near the boundary, at one forward pass a step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import per_row


@dataclass
class RayState:
    direction: Tensor
    inside: Tensor
    """The largest scale known to be classified correctly, or 0."""
    outside: Tensor
    """The smallest scale known to be misclassified, or infinity."""
    scale: Tensor


@dataclass(frozen=True)
class RaySearch:
    """Moves ever faster from a scale of 1 until it has crossed the boundary, then bisects."""

    first_step: float
    rounding_down: bool = False
    """On a grid, no feature then moves farther than the ray does."""

    def init(self, start: Tensor, oracle: Oracle) -> RayState:
        return RayState(start, per_row(start, 0), per_row(start, torch.inf), per_row(start, 1))

    def step(self, state: RayState, oracle: Oracle, index: int) -> None:
        delta = state.direction * state.scale
        if self.rounding_down and oracle.domain.is_discrete:
            delta = delta.abs().sub_(0.499 * oracle.domain.grain(delta)).clamp_min_(0).copysign_(delta)
        success = oracle.margin(delta) < 0
        state.outside = torch.where(success, state.scale, state.outside)
        state.inside = torch.where(success, state.inside, state.scale)
        factor = 1 + min(self.first_step * 4**index, 3)
        expanded = torch.where(success, state.scale / factor, state.scale * factor)
        bracketed = (state.inside > 0) & (state.outside < torch.inf)
        state.scale = torch.where(bracketed, (state.inside + state.outside) / 2, expanded)
