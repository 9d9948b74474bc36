"""Simulated annealing by moves of one or two features, for boundaries along the axes, such as a tree's.

The energy is the margin that is left, plus the size of the change over an exchange rate. The rate grows while
the point fails and falls while it succeeds, so that the search crosses the boundary back and forth. With
labels alone there is no margin to follow, and the point stays a success. A feature that has moved is soon
bisected back to the threshold that it crossed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, per_row
from advfrontier.threats.rowwise import TINY, overwrite_, total

_COOLING = 0.2
"""The last temperature over the first."""
_SWAPS, _GROWTHS, _REPEATS = 0.4, 0.85, 0.35
"""Of the steps, how many shorten a move to pay for another, and how many lengthen one; of those, how many
take a feature that has moved already."""
_DISCOUNT = 0.5
"""On the cost of a longer move, much of which bisection will give back."""
_MOST_OVERSHOOT = 1.2


@dataclass
class AnnealingState:
    delta: Tensor
    slack: Tensor
    """How much of each feature's move may yet prove needless."""
    cost: Tensor
    margin: Tensor
    """As a share of the clean input's, and 0 for a success."""
    rate: Tensor
    """The size that the whole clean margin is worth."""
    clean_margin: Tensor
    usefulness: Tensor
    """For each feature upwards and then each downwards, how much such moves have helped."""


class _Change(NamedTuple):
    delta: Tensor
    feature: Tensor
    slack: Tensor
    """Of that feature, if the change is accepted."""


@dataclass(frozen=True)
class Annealing:
    """Must start from the row's best point. A step is one query."""

    steps: int
    rng: SampleRng
    features: int
    """How many can move."""
    by_scores: bool
    cubic: bool
    """For linf, whose size most moves leave as it is. The l4 norm stands in for it."""

    def init(self, start: Tensor, oracle: Oracle) -> AnnealingState:
        return AnnealingState(
            delta=start.clone(),
            slack=0.1 * start.abs(),
            cost=self._cost(start, oracle),
            margin=per_row(start, 0),
            rate=oracle.best.distance.clone(),
            clean_margin=oracle.clean_margin().clamp_min(TINY),
            usefulness=torch.cat([oracle.box.upper, -oracle.box.lower], 1).sign_(),
        )

    def step(self, state: AnnealingState, oracle: Oracle, index: int) -> None:
        kind, care, chance, *draws = self.rng.uniform(oracle, index, 0, 8).split(1, 1)
        allowance = state.margin - self._temperature(index, oracle) * chance.log()
        magnitude = state.delta.abs()
        waste = state.slack * magnitude
        urgency = (3 * total(waste) / total(magnitude.square()).clamp_min_(TINY)).clamp_max_(0.7)
        bisects, swaps = (care < urgency) & (not oracle.norm.discrete), kind < _SWAPS

        shorter = self._shorter(state, oracle, bisects, waste, draws[:2])
        move, longer = self._longer(state, oracle, shorter.delta.where(swaps, state.delta), draws[2:])
        cost = self._cost(longer.delta, oracle)
        grows = (kind > 1 - _GROWTHS) & ~bisects & ((cost - state.cost) * _DISCOUNT <= allowance * state.rate)
        if not self.cubic:
            grows &= cost <= state.cost.maximum(_MOST_OVERSHOOT * oracle.best.distance)
        grows |= state.cost == 0
        proposal = longer.delta.where(grows, shorter.delta)
        if oracle.domain.is_discrete:
            proposal = oracle.landing(proposal)

        cost = self._cost(proposal, oracle)
        margin = (oracle.margin(proposal) / state.clean_margin).clamp_min_(0)
        if self.by_scores:
            helped, rise = margin < state.margin, cost - state.cost
            energy = torch.where(helped & (rise > 0), _DISCOUNT * rise, rise) / state.rate + margin
            accepted = (energy <= allowance) & (~bisects | (margin <= state.margin))
        else:
            helped = accepted = margin == 0

        worth = torch.where(helped, 1.0 + 2 * accepted, 0.1)
        state.usefulness.scatter_(1, move, state.usefulness.gather(1, move).lerp(worth, 0.5 * grows))
        for change, made in ((shorter, bisects | (accepted & (swaps | ~grows))), (longer, accepted & grows)):
            slack = change.slack.where(made, state.slack.gather(1, change.feature))
            state.slack.scatter_(1, change.feature, slack)
        overwrite_(state.delta, proposal, accepted)
        state.slack = state.slack.minimum(state.delta.abs())
        state.cost, state.margin = cost.where(accepted, state.cost), margin.where(accepted, state.margin)
        best, pace = oracle.best.distance, 1 + 3 / (self.features + 10)
        rate = state.rate * torch.where(state.margin > 0, pace, 1 / pace)
        state.rate = rate.clamp_(best / 2, 4 * best) if self.by_scores else best

    def _temperature(self, index: int, oracle: Oracle) -> float:
        first = (0.4 if self.by_scores else 2) * (4 if oracle.norm.discrete else 1) / (self.features + 10)
        return float(first * _COOLING ** (index / self.steps))

    def _cost(self, delta: Tensor, oracle: Oracle) -> Tensor:
        size = oracle.norm.size(delta)
        if not self.cubic:
            return size
        shares = (delta / size.clamp_min(TINY)).abs_().clamp_min_(1e-3)  # smaller powers would be denormal
        return size * total(shares.square_().square_()).sqrt_().sqrt_()

    def _shorter(
        self, state: AnnealingState, oracle: Oracle, bisects: Tensor, waste: Tensor, draws: list[Tensor]
    ) -> _Change:
        """Takes back half of a feature's slack where it `bisects`, and elsewhere some or all of its move."""
        choice, cut = draws
        magnitude, restored = state.delta.abs(), 0.8 if oracle.norm.discrete else 0.4
        weights = magnitude.sign() if oracle.norm.discrete else magnitude
        feature = _choose(waste.where(bisects, weights), choice)
        old, half = state.delta.gather(1, feature), state.slack.gather(1, feature) / 2
        kept = ((cut - restored) / (1 - restored)).clamp_min_(0).sqrt_()
        new = torch.where(bisects, old - half.copysign(old), old * kept)
        return _Change(state.delta.scatter(1, feature, new), feature, half.where(bisects, 0.3 * new.abs()))

    def _longer(
        self, state: AnnealingState, oracle: Oracle, delta: Tensor, draws: list[Tensor]
    ) -> tuple[Tensor, _Change]:
        """Moves a feature farther. Also returns that move's place in `usefulness`."""
        choice, repeat, extent = draws
        width, moved = delta.shape[1], _choose(state.delta.abs().sign_(), choice)
        value = state.delta.gather(1, moved)
        repeats = (repeat < _REPEATS) & (value != 0)
        move = torch.where(repeats, moved + width * (value < 0), _choose(state.usefulness, choice))
        feature, sign = move % width, 1 - 2 * (move // width)
        room = oracle.box.upper.gather(1, feature).where(sign > 0, -oracle.box.lower.gather(1, feature))
        old = (delta.gather(1, feature) * sign).clamp_min_(0)
        if oracle.norm.discrete:
            growth = (room - old) * (2 * extent).clamp_max_(1)
        else:
            growth = (room.minimum(0.998 * oracle.best.distance) - old).clamp_min_(0) * extent**1.5
        if oracle.domain.is_discrete:
            growth = growth.maximum(oracle.domain.grain(delta)[feature]).minimum(room - old)
        return move, _Change(delta.scatter(1, feature, sign * (old + growth)), feature, growth)


def _choose(weights: Tensor, draw: Tensor) -> Tensor:
    sums = weights.cumsum(1)
    return torch.searchsorted(sums, draw * sums[:, -1:]).clamp_max_(weights.shape[1] - 1)
