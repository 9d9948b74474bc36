"""Takes a successful change back one feature at a time, each as far as it will go. Labels are enough."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.dice import Dice
from advfrontier.threats.rowwise import overwrite_


@dataclass
class State:
    delta: Tensor
    too_little: Tensor
    """For each feature, the largest move that has failed, or -1."""


@dataclass(frozen=True)
class Trim:
    """First tries to restore a feature, and then bisects it. The widest bracket goes next."""

    dice: Dice

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(oracle.landing(start), torch.full_like(start, -1))

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        magnitude, untried = state.delta.abs(), state.too_little < 0
        bracket = magnitude - state.too_little.clamp_min(0)
        bracket.mul_(untried | (bracket > 1.5 * oracle.domain.grain(bracket)))
        gain = (
            bracket.mul_(untried) if oracle.norm.discrete else bracket.mul_(magnitude).mul_(1 + 3 * untried)
        )
        feature = gain.mul_(self.dice.uniform(oracle, index, 0)).argmax(1, keepdim=True)
        tried = torch.where(untried, 0, (magnitude + state.too_little) / 2).gather(1, feature)
        proposal = state.delta.scatter(1, feature, tried.copysign(state.delta.gather(1, feature)))
        success = oracle.look(proposal) < 0
        overwrite_(state.delta, oracle.landing(proposal), success)
        overwrite_(state.too_little, state.too_little.scatter(1, feature, tried), ~success)
