"""PGD just inside the distance to beat, with each gradient taken at a valid point.

A search on free values leans on fractions of steps that no valid point can take. Here a free iterate only
gives a direction. It is rounded with random thresholds and scaled until it fills the radius, the finer
features take up what the coarse ones leave, and whatever a repair then changes is adopted.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, geometric, per_row
from advfrontier.threats.domain import Box
from advfrontier.threats.norms import Linf
from advfrontier.threats.rowwise import TINY, length, peak

_INSIDE = 0.99
_FIRST_STEP, _LAST_STEP = 1.5, 0.15
"""As shares of the radius."""
_HALVINGS, _MOST_STRETCH = 7, 4.0
_COARSE = (0.25, 0.03)
"""Of the radius: the steps above which features are settled after each pass."""


@dataclass
class GridDescentState:
    iterate: Tensor
    aim: Tensor
    """After a success: the size at which its margin would be used up."""


@dataclass(frozen=True)
class GridDescent:
    """For l1, l2 and linf. A step is two queries."""

    steps: int
    rng: SampleRng

    def init(self, start: Tensor, oracle: Oracle) -> GridDescentState:
        return GridDescentState(start.clone(), per_row(start, torch.inf))

    def step(self, state: GridDescentState, oracle: Oracle, index: int) -> None:
        norm, box = oracle.norm, oracle.box
        radius = (_INSIDE * oracle.best.distance).minimum(oracle.diameter).minimum(state.aim)
        rise, fall = oracle.domain.grains(state.iterate)
        reach = [torch.where(one > 0, (radius / one).floor_() * one, radius) for one in (rise, fall)]
        box = Box(box.lower.maximum(-reach[1]), box.upper.minimum(reach[0]), box.width)
        iterate = norm.confine_(box.clip_(state.iterate), radius, box)
        grain = rise.where(iterate > 0, fall)
        rounded = self._rounded(iterate, grain, radius, box, oracle, self.rng.uniform(oracle, index, 0))
        reply = oracle.query(rounded, losses.margin)
        aim = (reply.size + reply.margin / norm.dual(descent := reply.gradient.neg_())).fmax(reply.size / 2)
        state.aim = aim.where(reply.success, torch.inf)
        iterate += oracle.last_change - rounded

        descent *= iterate.where(descent > 0, -iterate) < box.upper.where(descent > 0, -box.lower)
        share = geometric(_FIRST_STEP, _LAST_STEP, index / max(self.steps - 1, 1))
        direction = descent.sign() if isinstance(norm, Linf) else descent / length(descent).clamp_min_(TINY)
        state.iterate = iterate.addcmul_(direction, radius, value=share)

    @staticmethod
    def _rounded(
        iterate: Tensor, grain: Tensor, radius: Tensor, box: Box, oracle: Oracle, draws: Tensor
    ) -> Tensor:
        sizes, room, thresholds = iterate.abs(), box.corner(iterate).abs_(), 0.2 + 0.6 * draws
        on_grid, grain = grain > 0, grain.clamp_min(TINY)
        settled, is_settled = torch.zeros_like(sizes), torch.zeros_like(on_grid)

        def at(scale: Tensor) -> Tensor:
            free = sizes * scale
            moves = torch.where(on_grid, (free / grain).add_(thresholds).floor_().mul_(grain), free)
            return settled.where(is_settled, moves.minimum(room))

        if isinstance(oracle.norm, Linf):
            return at(radius / peak(sizes).clamp_min_(TINY)).copysign_(iterate)
        for coarse in (*_COARSE, 0):
            scale = torch.zeros_like(radius)
            for halving in range(1, _HALVINGS + 1):
                step = _MOST_STRETCH * 0.5**halving
                scale += step * (oracle.norm.size(at(scale + step)) <= radius)
            settled, is_settled = at(scale), grain > coarse * radius
        return settled.copysign_(iterate)
