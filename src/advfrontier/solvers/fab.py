"""FAB, the fast adaptive boundary attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle, Reply
from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import TINY, overwrite_, total

_MOST_PULL = 0.1
_OVERSHOOT = 1.05
_PULL_BACK = 0.9


@dataclass
class FabState:
    delta: Tensor
    start: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Fab:
    """Croce and Hein (2020), https://arxiv.org/abs/1907.02044.

    Each step projects both the current point and the clean input onto the linearised boundary inside the
    box, and mixes the two. To keep to two queries a step, an unguided run is targeted FAB on each of the
    likeliest classes in turn, and a success is pulled back without a new plane. `FullFab` does neither.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l1", eps=None, solver="fab", steps=100)
    >>> round(float(torch.dist(found, x, 1)), 2)
    0.4
    """

    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> FabState:
        return FabState(start, start.clone(), oracle.likeliest_targets())

    def step(self, state: FabState, oracle: Oracle, index: int) -> None:
        turns = state.targets.shape[1]
        turn = index * turns // self.steps
        if turn != (index - 1) * turns // self.steps:
            state.delta = state.start.clone()
        reply = oracle.query(state.delta, losses.margin_towards(state.targets[:, turn, None]))

        # The plane found here also serves the point that a success pulls back, which saves a pass.
        gap_at_clean = total(reply.gradient * state.delta) - reply.loss
        state.delta.mul_(torch.where(reply.success, _PULL_BACK, 1.0))
        _approach_plane_(state.delta, reply.gradient, gap_at_clean, oracle)


@dataclass
class FullFabState:
    delta: Tensor


@dataclass(frozen=True)
class FullFab:
    """As published: a step classifies its new point, and finds the next plane where that is pulled back."""

    rivals: int = 1
    """Of how many of the likeliest wrong classes an unguided row takes the nearest plane."""

    def init(self, start: Tensor, oracle: Oracle) -> FullFabState:
        return FullFabState(oracle.box.clip_(start))

    def step(self, state: FullFabState, oracle: Oracle, index: int) -> None:
        delta = state.delta
        plane = oracle.query(delta, losses.margin) if self.rivals == 1 else self._nearest(delta, oracle)
        _approach_plane_(delta, plane.gradient, total(plane.gradient * delta) - plane.loss, oracle)
        delta.mul_(torch.where(oracle.margin(delta) < 0, _PULL_BACK, 1.0))

    def _nearest(self, delta: Tensor, oracle: Oracle) -> Reply:
        def plane_of(rank: int) -> tuple[Reply, Tensor]:
            reply = oracle.query(delta, losses.margin_to_rival(rank, self.rivals))
            return reply, reply.loss.abs() / oracle.norm.dual(reply.gradient).clamp_min_(TINY)

        nearest, least = plane_of(0)
        for reply, distance in map(plane_of, range(1, self.rivals)):
            overwrite_(nearest.gradient, reply.gradient, distance < least)
            overwrite_(nearest.loss, reply.loss, distance < least)
            least = least.minimum(distance)
        return nearest


def _approach_plane_(delta: Tensor, normal: Tensor, gap_at_clean: Tensor, oracle: Oracle) -> None:
    norm, box = oracle.norm, oracle.box
    room = Box((box.lower - delta).clamp_max_(0), (box.upper - delta).clamp_min_(0), box.width)
    from_here = norm.step_to_plane(normal, gap_at_clean - total(normal * delta), room)
    from_clean = norm.step_to_plane(normal, gap_at_clean, box)
    near, far = (norm.size(step).clamp_min_(1e-8) for step in (from_here, from_clean))
    pull = (near / (near + far)).clamp_max_(_MOST_PULL)
    box.clip_(delta.add_(from_here, alpha=_OVERSHOOT).lerp_(from_clean.mul_(_OVERSHOOT), pull))
