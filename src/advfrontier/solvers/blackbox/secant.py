"""The boundary as a plane, from moving each feature in turn. For a linear model the answer is exact."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.threats.rowwise import overwrite_, total


@dataclass
class SecantState:
    anchor: Tensor
    targets: Tensor
    margins: Tensor
    """Of the true class over each target, at the anchor."""
    gradients: Tensor
    """`[rows, targets, features]`."""
    aim: Tensor
    """After the last step: the nearest point of the nearest plane."""


@dataclass(frozen=True)
class Secant:
    """Takes one query at the start, and one for each of `features`."""

    features: tuple[int, ...]
    step_size: float

    def init(self, start: Tensor, oracle: Oracle) -> SecantState:
        targets = oracle.likeliest_targets()
        gradients = start.new_zeros(*targets.shape, start.shape[1])
        return SecantState(start, targets, gradients[..., 0].clone(), gradients, torch.zeros_like(start))

    def step(self, state: SecantState, oracle: Oracle, index: int) -> None:
        if index == 0:
            state.margins = oracle.class_margins(state.anchor).gather(1, state.targets)
            return
        feature, box, moved = self.features[index - 1], oracle.box, state.anchor.clone()
        longest = oracle.domain.grain(moved)[feature].clamp_min(self.step_size)
        up, down = box.upper[:, feature] - moved[:, feature], box.lower[:, feature] - moved[:, feature]
        move = torch.where(up >= -down, up.minimum(longest), down.maximum(-longest))
        moved[:, feature] += move
        if oracle.domain.is_discrete:
            move = oracle.landing(moved)[:, feature] - state.anchor[:, feature]
        change = oracle.class_margins(moved).gather(1, state.targets) - state.margins
        state.gradients[..., feature] = (change / move[:, None]).nan_to_num_(0.0, 0.0, 0.0)
        if index == len(self.features):
            self._aim(state, oracle)

    def _aim(self, state: SecantState, oracle: Oracle) -> None:
        nearest = torch.full_like(state.margins[:, :1], torch.inf)
        for normal, margin in zip(state.gradients.unbind(1), state.margins.split(1, 1), strict=True):
            gap = total(normal * state.anchor) - margin
            step = oracle.norm.step_to_plane(normal, gap, oracle.box)
            size = oracle.norm.size(step)
            # A plane that the box keeps out of reach is a last resort.
            size = torch.where(total(normal * step) <= 0.999 * gap, size, 1e6 * (1 + size))
            size.masked_fill_(gap >= 0, 1e30)
            overwrite_(state.aim, step, size < nearest)
            nearest = nearest.minimum(size)
