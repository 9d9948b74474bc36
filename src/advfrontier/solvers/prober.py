"""An arm of the race in l0 that learns what each feature is worth by trying it.

The gradient at a feature's clean value says little about a jump to the box's edge, and in a deep network
almost nothing. The gradient half-way there says much (the midpoint rule), and one backward pass gives it
for dozens of features at once. A step is one such probe, then a forward pass on the features that lead.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.entrant import Entrant, margin_to, promised
from advfrontier.threats.rowwise import total

QUERIES_PER_PROBE = 3

_CANDIDATES = 24
_DOUBTED_SHARE = 0.35
_MEMORY = 0.97
_LEAST_SLOPE = 1e-12


@dataclass
class State(Entrant):
    slopes: Tensor
    """By how much the margin falls for each unit that a feature rises, on its way to the edge."""
    visits: Tensor
    """How often each feature has been probed lately."""
    radius: Tensor
    lean: Tensor
    """Sends a feature that has no slope at all to its farther edge."""


@dataclass(frozen=True)
class Prober:
    steps: int
    smoothing: tuple[float, float] | None
    noise: Tensor
    guided: bool = False

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(
            **Entrant.newcomer(start, oracle),
            slopes=start.sign().mul_(_LEAST_SLOPE),
            visits=torch.zeros_like(start),
            radius=oracle.norm.size(start),
            lean=(oracle.box.upper + oracle.box.lower).add_(1e-3).mul_(_LEAST_SLOPE / 100),
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        count = state.whole_radius(state.radius, oracle)
        rival = self._probe(state, count, oracle, index)

        moves = oracle.box.corner(state.slopes)
        worth = state.slopes * moves
        chosen = oracle.norm.leading(
            worth.addcmul(worth, state.draws(self.noise, 2 * index + 1), value=0.2), count
        )
        shortfall = oracle.look(moves.mul_(chosen)) / _mean_of(worth, chosen, count)
        state.consider(promised(count, shortfall), moves, None if self.guided else rival)
        state.radius = (count + (0.7 * shortfall).clamp_(-0.3 * count, count)).minimum(oracle.diameter)

    def _probe(self, state: State, count: Tensor, oracle: Oracle, index: int) -> Tensor:
        """Keep most of the leading features, and move the rest and some candidates half-way."""
        moves, draws = oracle.box.corner(state.slopes + state.lean), state.draws(self.noise, 2 * index)
        worth = state.slopes * moves
        leading = oracle.norm.leading(worth, count)
        typical = _mean_of(worth, leading, count)
        doubted = _DOUBTED_SHARE + 0.5 / count if index else torch.ones_like(count)
        kept = torch.gt(draws, torch.special.ndtri(doubted), out=torch.empty_like(draws)).mul_(leading)

        # What a gradient misses grows with the square of the move. A feature just probed can wait.
        hope = draws.add_(1).mul_(typical / 2).mul_(moves.square()).add_(worth).div_(3 * state.visits + 1)
        loose = 1 - kept
        priority = hope.addcmul_(leading, typical, value=1e3).mul_(loose)
        probed = oracle.norm.leading(priority, _CANDIDATES + count * doubted)
        width = state.width(self.smoothing, index / max(self.steps - 1, 1))
        reply = oracle.query(kept.add_(probed, alpha=0.5).mul_(moves), margin_to(self.guided), width)

        # A probe replaces a guess and is averaged with a measurement. Other gradients only nudge either.
        guessed = torch.lt(state.visits, 0.01, out=worth)
        nudge = (guessed * (max(0.3, 1 / (index + 1)) - 0.08)).add_(0.08).mul_(loose)
        state.slopes.lerp_(reply.gradient.neg_(), nudge.lerp_(guessed.add_(1).div_(2), probed))
        state.visits.mul_(_MEMORY).add_(probed)
        return reply.rival


def _mean_of(worth: Tensor, mask: Tensor, count: Tensor) -> Tensor:
    return total(worth * mask).div_(count).clamp_min_(_LEAST_SLOPE / 10)
