"""FAB: Croce and Hein (2020), the fast adaptive boundary attack.

Each step projects both the current point and the clean input onto the linearised boundary inside the
box, and mixes the two. An unguided run is targeted FAB on each of the likeliest classes in turn.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers import losses
from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import total

_MOST_PULL = 0.1
_OVERSHOOT = 1.05
_PULL_BACK = 0.9


@dataclass
class State:
    delta: Tensor
    start: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Fab:
    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(start, start.clone(), oracle.likeliest_targets())

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        turns = state.targets.shape[1]
        turn = index * turns // self.steps
        if turn != (index - 1) * turns // self.steps:
            state.delta = state.start.clone()
        reply = oracle.query(state.delta, losses.margin_towards(state.targets[:, turn, None]))
        norm, box, normal = oracle.norm, oracle.box, reply.gradient

        # The plane found here also serves the point that a success pulls back, which saves a pass.
        gap_at_clean = total(normal * state.delta) - reply.loss
        delta = state.delta.mul_(torch.where(reply.success, _PULL_BACK, 1.0))
        room = Box((box.lower - delta).clamp_max_(0), (box.upper - delta).clamp_min_(0), box.width)
        from_here = norm.step_to_plane(normal, gap_at_clean - total(normal * delta), room)
        from_clean = norm.step_to_plane(normal, gap_at_clean, box)
        near, far = (norm.size(step).clamp_min_(1e-8) for step in (from_here, from_clean))
        pull = (near / (near + far)).clamp_max_(_MOST_PULL)
        box.clip_(delta.add_(from_here, alpha=_OVERSHOOT).lerp_(from_clean.mul_(_OVERSHOOT), pull))
