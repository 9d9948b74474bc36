"""Sparse-RS (Croce, Andriushchenko, Singh, Flammarion and Hein, 2022): swapping changed features."""

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.blackbox.shrinking import ShrinkingSearch, State

_FIRST_SHARE = 0.3
_DIVISORS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 20)


class SparseRs(ShrinkingSearch):
    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor:
        return self._with_count(torch.zeros_like(oracle.clean), radius * 0, radius, oracle, 0, 4)

    def propose(self, state: State, oracle: Oracle, index: int) -> Tensor:
        swapped = (state.radius * (_FIRST_SHARE / _DIVISORS[self.stage(index)])).floor_().clamp_min_(1)
        return self._with_count(state.delta, state.radius - swapped, state.radius, oracle, index, 0)

    def resized(self, state: State, factor: Tensor, oracle: Oracle, index: int) -> tuple[Tensor, Tensor]:
        scaled = state.radius * factor
        radius = torch.where(factor < 1, scaled.floor(), scaled.ceil()).minimum(oracle.diameter).clamp_min_(1)
        return self._with_count(state.delta, radius, radius, oracle, index, 4), radius

    def _with_count(
        self, delta: Tensor, kept: Tensor, count: Tensor, oracle: Oracle, index: int, throw: int
    ) -> Tensor:
        """Keep so many of the changes, at random, and add others at the box's edges up to `count`."""
        norm, box = oracle.norm, oracle.box
        luck = self.dice.uniform(oracle, index, throw)
        staying = norm.leading(luck * (delta != 0), kept)
        direction = self.dice.normal(oracle, index, throw + 1)
        edges = box.corner(direction)
        # A value that is at one edge already has only the other to go to.
        edges = torch.where(edges == 0, box.corner(-direction), edges)
        luck = self.dice.uniform(oracle, index, throw + 2) * (box.reach() > 0) * (1 - staying)
        joining = norm.leading(luck, count - norm.size(staying))
        return torch.addcmul(delta * staying, edges, joining)
