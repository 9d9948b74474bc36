"""An arm of the race: a short descent along the decision boundary that can tell how well it is doing.

The radius follows Newton's rule, so the arm stays near the boundary from its first steps. The same rule
gives an estimate of the distance that it would reach, by which arms are ranked before any has succeeded.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle, Reply, Scores
from advfrontier.solvers import losses
from advfrontier.solvers.arm_moves import Motion, Move, Order
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import may_hold, overwrite_

_NOISE_STRIDE = 7919


@dataclass
class State(Motion):
    estimate: Tensor
    anchor: Tensor
    """The perturbation that gave the estimate."""
    target: Tensor
    softness: Tensor
    """Scales the round's smoothing."""
    boldness: Tensor
    """Scales the round's stride."""
    noisiness: Tensor
    noise_offset: Tensor
    detour_from: Tensor
    detour_to: Tensor
    """While the arm explores, its radius goes from one to the other. 0 leaves it to Newton's rule."""
    ceiling: Tensor
    """A distance that the sample has already."""


@dataclass(frozen=True)
class Arm:
    move: Move
    steps: int
    strides: tuple[float, float]
    smoothing: tuple[float, float] | None
    exploring_share: float
    """Of the steps. While it explores, an arm keeps to its own target and radius, and follows its noise."""
    noise: Tensor | None
    """One long sequence of normal draws, from which each row reads at its own offset."""
    guided: bool = False

    def init(self, start: Tensor, oracle: Oracle) -> State:
        """An arm with no history and no style. The race overwrites what it knows better."""
        assert oracle.targets is not None
        return State(
            delta=start,
            momentum=torch.zeros_like(start),
            memory=self.move.memory(start),
            estimate=per_row(start, torch.inf),
            anchor=start.clone(),
            target=oracle.targets.clone(),
            softness=per_row(start, 1),
            boldness=per_row(start, 1),
            noisiness=per_row(start, 0),
            noise_offset=torch.zeros_like(oracle.targets),
            detour_from=per_row(start, 0),
            detour_to=per_row(start, 0),
            ceiling=per_row(start, torch.inf),
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        progress = index / max(self.steps - 1, 1)
        exploring = max(0.0, 1 - progress / self.exploring_share) if self.exploring_share else 0.0
        guided = self.guided or exploring > 0
        width = None
        if self.smoothing is not None:
            first, last = self.smoothing
            width = state.softness * (first * (last / first) ** progress)
        reply = oracle.query(state.delta, losses.margin if guided else _any_margin, width)
        ascent = reply.gradient.neg_()
        slope = self.move.slope(state.delta, ascent, reply, oracle).clamp_min_(1e-20)
        shortfall = reply.loss / slope
        self._update_estimate(state, reply, shortfall, guided)

        stride = state.boldness * cosine(*self.strides, progress)
        radius = self._next_radius(state, reply, shortfall, stride, oracle)
        if exploring:
            detour = state.detour_to * (state.detour_from / state.detour_to) ** exploring
            radius = torch.where(state.detour_to > 0, detour, radius)
        radius = torch.minimum(radius, oracle.diameter)
        order = Order(radius, stride, self._noise(state, index, progress, exploring), index)
        self.move.take(state, ascent, slope, reply, order, oracle)

    def _update_estimate(self, state: State, reply: Reply, shortfall: Tensor, guided: bool) -> None:
        # A promise is discounted in both directions, and one made at the clean input is a last resort.
        size = reply.size
        estimate = size + torch.maximum(1.5 * shortfall, torch.maximum(0.5 * shortfall, -0.3 * size))
        estimate = torch.where(reply.success, torch.minimum(estimate, size), estimate)
        estimate = torch.where(size == 0, 100 * estimate, estimate)
        better = estimate < state.estimate
        state.estimate = torch.minimum(estimate, state.estimate)
        overwrite_(state.anchor, state.delta, better)
        if not guided:
            overwrite_(state.target, reply.rival, better)

    def _next_radius(
        self, state: State, reply: Reply, shortfall: Tensor, stride: Tensor, oracle: Oracle
    ) -> Tensor:
        size = reply.size
        change = torch.addcmul(0.7 * shortfall, stride * size, shortfall.sign(), value=self.move.least_change)
        radius = size + change.clamp_(-0.3 * size, size)
        if may_hold(at_clean := size == 0):
            radius = torch.where(at_clean, shortfall.minimum(self.move.first_radius(oracle.diameter)), radius)
        if not oracle.norm.discrete:
            return radius.clamp_min_(1e-12)
        known = torch.minimum(oracle.best.distance, state.ceiling)
        return torch.minimum(radius.add_(0.5).floor_(), known - 1).clamp_min_(1)

    def _noise(self, state: State, index: int, progress: float, exploring: float) -> Tensor | None:
        amount = 1 - progress / 2 if self.move.needs_noise else exploring
        if self.noise is None or not amount:
            return None
        windows = self.noise.unfold(0, state.delta.shape[1], 1)
        offsets = (state.noise_offset.view(-1) + _NOISE_STRIDE * index) % len(windows)
        return windows.index_select(0, offsets).mul_(state.noisiness * amount)


def _any_margin(scores: Scores) -> tuple[Tensor, Tensor]:
    return losses.margin(scores._replace(targets=None))
