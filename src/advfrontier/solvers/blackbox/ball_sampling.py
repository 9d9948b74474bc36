"""Independent random changes of one size. They find islands of another class to which no slope leads."""

from dataclasses import dataclass

from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.dice import Dice
from advfrontier.threats.rowwise import TINY


@dataclass
class State:
    radius: Tensor


@dataclass(frozen=True)
class BallSampling:
    """Draws changes as large as the start, with any number of features. A step is one query."""

    dice: Dice

    def init(self, start: Tensor, oracle: Oracle) -> State:
        return State(oracle.norm.size(start))

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        norm, box = oracle.norm, oracle.box
        count, evenness = self.dice.uniform(oracle, index, 0, 2).split(1, 1)
        room = box.corner(self.dice.normal(oracle, index, 1))
        luck = self.dice.uniform(oracle, index, 2) * (room != 0)
        lengths = self.dice.uniform(oracle, index, 3).pow_((2 * evenness - 0.5).clamp_min_(0))
        if norm.discrete:
            oracle.look(room * lengths * norm.leading(luck, state.radius.ceil() - 1))
            return
        shares = luck / luck.amax(1, keepdim=True).clamp_min_(TINY)
        delta = lengths.mul_(shares >= 1 - count.sqrt()).mul_(room.sign())
        for _ in range(2):  # the second gives to other features what the box has cut off
            delta = box.clip_(delta.mul_(state.radius / norm.size(delta).clamp_min_(TINY)))
        oracle.look(delta)
