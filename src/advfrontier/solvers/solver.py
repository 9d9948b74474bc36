"""The shape that every solver has, and the small parts that several of them share."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.threats.rowwise import StateT, may_hold

QUERIES_PER_STEP = 2

_WINDOWS = 1 << 18
_DRAWS_PER_STEP = 8
SAMPLE_GAP, DRAW_GAP = 104_729, 7919
"""Primes: how far apart two samples, and two draws of one sample, read a long random sequence."""
_SPARE = 3e-5
"""Of the radius: a third for an inexact projection, one for rounding the point, one for its measurement."""
_L2_DRIFT = 2.0**-29
"""More, for each feature: torch adds up the squares of an l2 length one after another."""
_FLOAT32_ROUNDING = 2.0**-24


class Solver(Protocol[StateT]):
    """The state is a dataclass of tensors whose first axis is the row.

    The engine can therefore stack runs, drop rows, and save and reload a solver without knowing it.
    A step makes one `oracle.query` and never reads a value back from the device. A solver that can end
    early keeps a boolean `finished` in its state, and the engine soon drops those rows. Fields are stored
    under their names, so a state that renames one maps it to the old name in a class variable `stored_names`.
    """

    def init(self, start: Tensor, oracle: Oracle) -> StateT:
        """The state of rows that begin at the perturbation `start`. Makes no query."""

    def step(self, state: StateT, oracle: Oracle, index: int) -> None:
        """Take step number `index`, counted from 0, in place."""


def cosine(first: float, last: float, progress: float) -> float:
    """A schedule along half a cosine wave, from `first` at a progress of 0 to `last` at 1."""
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2


def geometric(first: float, last: float, progress: float) -> float:
    return first * math.pow(last / first, progress)


def per_row(like: Tensor, value: float) -> Tensor:
    """A column that holds `value` for each row of `like`."""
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


@dataclass(frozen=True)
class SampleRng:
    """A generator for each sample, whatever its batch: each row reads one sequence at its own offset."""

    sequence: Tensor
    shift: int = 0

    @classmethod
    def drawn(cls, rng: np.random.Generator, like: Tensor) -> "SampleRng":
        draws = rng.standard_normal(_WINDOWS + max(like.shape[1], 64), dtype=np.float32)
        return cls(torch.from_numpy(draws).to(like.device))

    def after(self, steps: int) -> "SampleRng":
        return SampleRng(self.sequence, self.shift + steps)

    def normal(self, oracle: Oracle, step: int, draw: int, width: int | None = None) -> Tensor:
        """`width` values for each row, by default one for each feature. A step may make draws 0 to 7."""
        windows = self.sequence.unfold(0, width or oracle.clean.shape[1], 1)
        position = DRAW_GAP * (_DRAWS_PER_STEP * (step + self.shift) + draw)
        return windows.index_select(0, (SAMPLE_GAP * oracle.ids.view(-1) + position) % (_WINDOWS - 5))

    def uniform(self, oracle: Oracle, step: int, draw: int, width: int | None = None) -> Tensor:
        shares: Tensor = torch.special.ndtr(self.normal(oracle, step, draw, width))
        return shares.clamp_(1e-7, 1 - 1e-7)


@dataclass
class BallState:
    delta: Tensor
    radius: Tensor
    rounding: Tensor
    """By how much each feature may move when the perturbation is added to the clean input.

    It is 0 in a row whose spare radius covers that, and has no columns if all rows are known to be such.
    """

    def inward(self, delta: Tensor) -> Tensor:
        """What to query, so that no feature lands further out than `delta` has it."""
        if not self.rounding.shape[1]:
            return delta
        return delta.abs().sub_(self.rounding).clamp_min_(0).copysign_(delta)


def ball_around(start: Tensor, oracle: Oracle, multiple: float = 1) -> BallState:
    """At `start`, brought into so many times the radius. A success within the radius retires its row."""
    radius = per_row(start, multiple * inner_radius(oracle))
    rounding = oracle.domain.offset(oracle.clean.abs().mul_(_FLOAT32_ROUNDING), torch.zeros_like(start))
    coarse = oracle.norm.size(rounding) > inner_radius(oracle) * _SPARE / 3
    rounding = rounding.mul_(coarse) if may_hold(coarse) else rounding[:, :0]
    for _ in range(2):  # from far outside, one projection is only as exact as the start is large
        start = oracle.norm.confine_(start, radius, oracle.box)
    return BallState(start, radius, rounding)


def inner_radius(oracle: Oracle) -> float:
    if oracle.norm.discrete:
        return oracle.ledger.good_enough
    drift = _L2_DRIFT * oracle.clean.shape[1] * (oracle.norm.name == "l2")
    return oracle.ledger.good_enough * (1 - _SPARE - drift)
