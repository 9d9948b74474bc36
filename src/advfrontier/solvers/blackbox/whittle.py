"""Two searches that need only the predicted class, and work in every norm and domain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.dice import Dice
from advfrontier.solvers.solver import per_row
from advfrontier.threats.rowwise import TINY, overwrite_, peak, total


@dataclass
class ScatterState:
    finished: Tensor


@dataclass(frozen=True)
class Scatter:
    """Tries noise, corners of the box and blank inputs, until one succeeds."""

    dice: Dice

    def init(self, start: Tensor, oracle: Oracle) -> ScatterState:
        return ScatterState(oracle.best.distance.isfinite())

    def step(self, state: ScatterState, oracle: Oracle, index: int) -> None:
        shares = self.dice.uniform(oracle, index, 0)
        if index % 3 == 1:
            shares = (shares < self.dice.uniform(oracle, index, 1, 1)).float()
        elif index % 9 == 2:
            shares = shares[:, :1]
        oracle.look(torch.lerp(oracle.box.lower, oracle.box.upper, shares))
        state.finished = oracle.best.distance.isfinite()


@dataclass
class State:
    delta: Tensor
    share: Tensor
    """Of the changed features, how many a step takes. It follows the rate of success."""


@dataclass(frozen=True)
class Whittle:
    """Takes back some of a successful change, wholly or in part, wherever it still succeeds."""

    dice: Dice

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(start, per_row(start, 0.3))

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        norm, magnitude = oracle.norm, state.delta.abs()
        luck, cut = self.dice.uniform(oracle, index, 0), self.dice.uniform(oracle, index, 1, 1)
        count = (state.share * total(magnitude.sign())).ceil_()
        weight = (
            magnitude.sign()
            if norm.discrete or index % 2
            else (magnitude / peak(magnitude).clamp_min_(TINY)).square_()
        )
        chosen = norm.leading(luck.mul_(weight), count)
        if not (norm.discrete or index % 4 == 1):
            chosen.mul_(cut.pow_(1 + index % 3))
        proposal = state.delta * (1 - chosen)
        if not norm.discrete and index % 8 == 0:
            proposal = norm.project_(state.delta.clone(), norm.size(state.delta) * (1 - cut / 2))
        success = oracle.look(proposal) < 0
        overwrite_(state.delta, proposal, success)
        state.share = (state.share * torch.where(success, 1.3, 0.88)).clamp_(1e-6, 0.5)
