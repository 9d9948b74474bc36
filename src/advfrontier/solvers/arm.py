"""An arm of the race: a short descent along the decision boundary that can tell how well it is doing.

The radius follows Newton's rule, so the arm stays near the boundary from its first steps. The same rule
gives an estimate of the distance that it would reach.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle, Reply
from advfrontier.solvers.arm_moves import Motion, Move, Order
from advfrontier.solvers.entrant import Entrant, margin_to, promised
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import may_hold

_PAST_A_FAILURE = 1.1


@dataclass
class State(Motion, Entrant):
    boldness: Tensor
    """Scales the round's stride."""
    noisiness: Tensor
    detour_from: Tensor
    detour_to: Tensor
    """While the arm explores, its radius goes from one to the other. 0 leaves it to Newton's rule."""


@dataclass(frozen=True)
class Arm:
    move: Move
    steps: int
    strides: tuple[float, float]
    smoothing: tuple[float, float] | None
    exploring_share: float
    """Of the steps. While it explores, an arm keeps to its own target and radius, and follows its noise."""
    noise: Tensor | None
    guided: bool = False

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(
            **Entrant.newcomer(start, oracle),
            delta=start,
            momentum=torch.zeros_like(start),
            memory=self.move.memory(start),
            boldness=per_row(start, 1),
            noisiness=per_row(start, 0),
            detour_from=per_row(start, 0),
            detour_to=per_row(start, 0),
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        progress = index / max(self.steps - 1, 1)
        exploring = max(0.0, 1 - progress / self.exploring_share) if self.exploring_share else 0.0
        guided = self.guided or exploring > 0
        reply = oracle.query(state.delta, margin_to(guided), state.width(self.smoothing, progress))
        ascent = reply.gradient.neg_()
        slope = self.move.slope(state.delta, ascent, reply, oracle).clamp_min_(1e-20)
        shortfall = reply.loss / slope
        if reply.refuted is not None:  # what the view promised up to this size was not so
            least = torch.minimum(_PAST_A_FAILURE * reply.size, oracle.best.distance)
            state.estimate = torch.where(reply.refuted, state.estimate.maximum(least), state.estimate)
        state.consider(_estimate(reply, shortfall), state.delta, None if guided else reply.rival)

        stride = state.boldness * cosine(*self.strides, progress)
        radius = self._next_radius(state, reply, shortfall, stride, oracle)
        if exploring:
            detour = state.detour_to * (state.detour_from / state.detour_to) ** exploring
            radius = torch.where(state.detour_to > 0, detour, radius)
        radius = torch.minimum(radius, oracle.diameter)
        order = Order(radius, stride, self._noise(state, index, progress, exploring), index)
        self.move.take(state, ascent, slope, reply, order, oracle)

    def _next_radius(
        self, state: State, reply: Reply, shortfall: Tensor, stride: Tensor, oracle: Oracle
    ) -> Tensor:
        size = reply.size
        change = torch.addcmul(0.7 * shortfall, stride * size, shortfall.sign(), value=self.move.least_change)
        radius = size + change.clamp_(-0.3 * size, size)
        if may_hold(at_clean := size == 0):
            radius = torch.where(at_clean, shortfall.minimum(self.move.first_radius(oracle.diameter)), radius)
        return state.whole_radius(radius, oracle) if oracle.norm.discrete else radius.clamp_min_(1e-12)

    def _noise(self, state: State, index: int, progress: float, exploring: float) -> Tensor | None:
        amount = 1 - progress / 2 if self.move.needs_noise else exploring
        if self.noise is None or not amount:
            return None
        return state.draws(self.noise, index).mul_(state.noisiness * amount)


def _estimate(reply: Reply, shortfall: Tensor) -> Tensor:
    estimate = promised(reply.size, shortfall)
    estimate = torch.where(reply.success, torch.minimum(estimate, reply.size), estimate)
    return torch.where(
        reply.size == 0, 100 * estimate, estimate
    )  # a promise made so far off is a last resort
