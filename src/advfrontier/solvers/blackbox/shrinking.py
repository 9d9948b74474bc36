"""Random search as a minimum-norm solver. A step is one query, and needs scores but no gradient.

A proposal is kept unless it raises the margin. Each success shrinks the radius, by as much as the margin
suggests, and the search goes on from the shrunken point. Until the first success the radius grows.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.dice import Dice
from advfrontier.solvers.solver import per_row
from advfrontier.threats.rowwise import TINY, overwrite_

PUBLISHED_STEPS = 10_000
"""The length of run for which the papers say when proposals become smaller."""

_MOST_PATIENCE = 8
"""Steps between two growths of the radius."""


@dataclass
class State:
    delta: Tensor
    radius: Tensor
    margin: Tensor
    """At `delta`, and infinite until that has been evaluated."""
    clean_margin: Tensor


@dataclass(frozen=True)
class ShrinkingSearch(ABC):
    steps: int
    dice: Dice

    @abstractmethod
    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor: ...

    @abstractmethod
    def propose(self, state: State, oracle: Oracle, index: int) -> Tensor: ...

    @abstractmethod
    def resized(self, state: State, factor: Tensor, oracle: Oracle, index: int) -> tuple[Tensor, Tensor]:
        """The perturbation and the radius at about `factor` times the radius."""

    def init(self, start: Tensor, oracle: Oracle) -> State:
        size = oracle.norm.size(start)
        first = oracle.norm.size(oracle.box.reach().clamp_max_(1)) / 50
        first = first.ceil() if oracle.norm.discrete else first
        delta = torch.where(size > 0, start, self.first_point(first, oracle))
        return State(
            delta, torch.where(size > 0, size, first), per_row(start, torch.inf), oracle.clean_margin()
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        proposal = self.propose(state, oracle, index)
        overwrite_(proposal, state.delta, state.margin.isinf())
        margin = oracle.look(proposal)
        overwrite_(state.delta, proposal, margin <= state.margin)
        state.margin = state.margin.minimum(margin)

        success, patience = margin < 0, min(max(self.steps // 30, 2), _MOST_PATIENCE)
        resizing = success | (oracle.best.distance.isinf() & (index % patience == patience - 1))
        if not state.delta.is_cpu or bool(resizing.any()):
            reached = state.clean_margin / (state.clean_margin - margin).clamp_min(TINY)
            factor = reached.clamp_(0.7, 1) * (0.97 + 0.025 * index / self.steps)
            delta, radius = self.resized(state, torch.where(success, factor, 1.3), oracle, index)
            overwrite_(state.delta, delta, resizing)
            state.radius = torch.where(resizing, radius, state.radius)
            state.margin = state.margin.masked_fill(resizing, torch.inf)

    def stage(self, index: int) -> int:
        """How many of the points at which both papers make their proposals smaller have been passed."""
        marks = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
        return sum(PUBLISHED_STEPS * index / self.steps > mark for mark in marks)
