"""The shape that every solver has, and the small parts that several of them share."""

import math
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle

QUERIES_PER_STEP = 2

StateT = TypeVar("StateT")


class Solver(Protocol[StateT]):
    """The state is a dataclass of tensors whose first axis is the row.

    The engine can therefore stack runs, drop rows, and save and reload a solver without knowing it.
    A step makes one `oracle.query` and never reads a value back from the device. A solver that can end
    early keeps a boolean `finished` in its state, and the engine soon drops those rows.
    """

    def init(self, start: Tensor, oracle: Oracle) -> StateT:
        """The state of rows that begin at the perturbation `start`. Makes no query."""

    def step(self, state: StateT, oracle: Oracle, index: int) -> None:
        """Take step number `index`, counted from 0, in place."""


def cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2


def per_row(like: Tensor, value: float) -> Tensor:
    return like.new_full((len(like), 1), value)


@dataclass
class AdamState:
    delta: Tensor
    mean: Tensor
    square: Tensor

    def descend_(self, gradient: Tensor, rate: float, index: int) -> Tensor:
        """Move `delta` by one step of Adam. Returns its denominator, in the memory of `gradient`."""
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square_(), 0.001)
        denominator = torch.div(self.square, 1 - 0.999 ** (index + 1), out=gradient).sqrt_().add_(1e-8)
        self.delta.addcdiv_(self.mean, denominator, value=-rate / (1 - 0.9 ** (index + 1)))
        return denominator
