"""HopSkipJump (Chen, Jordan and Wainwright, 2020), which needs only the predicted class.

Each round bisects to the boundary, estimates its normal from random probes, and steps along that. All rows
keep to one timetable, a query at a time. It must start from a point that succeeds.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Literal

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, per_row
from advfrontier.threats.rowwise import TINY, length, overwrite_

_BISECTIONS = 10
_LEAPS = 3
_PROBES = 30

Task = Literal["bisect", "probe", "leap"]


@dataclass
class State:
    delta: Tensor
    """Always a success."""
    inside: Tensor
    outside: Tensor
    signed_sum: Tensor
    plain_sum: Tensor
    balance: Tensor
    """The probes that succeeded, less those that did not."""
    landed: Tensor


@dataclass(frozen=True)
class HopSkipJump:
    steps: int
    dice: SampleRng
    cubic: bool
    """For linf. Otherwise the geometry is that of l2."""

    @cached_property
    def _timetable(self) -> list[tuple[Task, int, int, int]]:
        """Each step's task, its round from 1, its turn in the task, and the task's number of turns."""
        table: list[tuple[Task, int, int, int]] = []
        for round_ in count(1):
            table += [("bisect", round_, turn, _BISECTIONS) for turn in range(_BISECTIONS)]
            left = self.steps - len(table) - _LEAPS - _BISECTIONS
            probes = int(_PROBES * math.sqrt(round_))
            probes = left if left < 1.5 * probes else probes
            if probes < 4:
                break
            table += [("probe", round_, turn, probes) for turn in range(probes)]
            table += [("leap", round_, turn, _LEAPS) for turn in range(_LEAPS)]
        return table + [("bisect", 0, 0, 1)] * (self.steps - len(table))

    def init(self, start: Tensor, oracle: Oracle) -> State:
        sums = torch.zeros_like(start), torch.zeros_like(start)
        return State(
            start, per_row(start, 0), per_row(start, 1), *sums, per_row(start, 0), per_row(start, 0).bool()
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        task, round_, turn, turns = self._timetable[index]
        if task == "bisect":
            self._bisect(state, oracle, last=turn == turns - 1)
        elif task == "probe":
            self._probe(state, oracle, index)
            if turn == turns - 1:
                self._estimate_normal(state, turns)
        else:
            self._leap(state, oracle, 3**-turn / math.sqrt(round_))

    def _drawn_in(self, delta: Tensor, share: Tensor, oracle: Oracle) -> Tensor:
        return (
            oracle.norm.project_(delta.clone(), share * oracle.norm.size(delta))
            if self.cubic
            else delta * share
        )

    def _bisect(self, state: State, oracle: Oracle, last: bool) -> None:
        middle = (state.inside + state.outside) / 2
        success = oracle.margin(self._drawn_in(state.delta, middle, oracle)) < 0
        state.outside, state.inside = (
            torch.where(success, middle, state.outside),
            torch.where(success, state.inside, middle),
        )
        if last:
            state.delta = self._drawn_in(state.delta, state.outside, oracle)
            state.inside, state.outside = torch.zeros_like(middle), torch.ones_like(middle)
            for accumulated in (state.signed_sum, state.plain_sum, state.balance, state.landed):
                accumulated.zero_()

    def _probe(self, state: State, oracle: Oracle, index: int) -> None:
        """Along the normal, a probe moves a few times as far as the bisection may have missed by."""
        spread = (length(state.delta) * (4 * 2**-_BISECTIONS)).clamp_min_(1e-5)
        moved = oracle.box.clip_(self.dice.normal(oracle, index, 0).mul_(spread).add_(state.delta))
        signs = torch.where(oracle.margin(moved) < 0, 1.0, -1.0)
        state.signed_sum.addcmul_(moved.sub_(state.delta), signs)
        state.plain_sum += moved
        state.balance += signs

    def _estimate_normal(self, state: State, probes: int) -> None:
        baseline = torch.where(state.balance.abs() < probes, state.balance / probes, 0)
        normal = state.signed_sum.addcmul_(state.plain_sum, baseline, value=-1)
        state.signed_sum = normal.sign_() if self.cubic else normal.div_(length(normal).clamp_min_(TINY))

    def _leap(self, state: State, oracle: Oracle, share: float) -> None:
        size = oracle.norm.size(state.delta) if self.cubic else length(state.delta)
        moved = oracle.box.clip_(state.delta.addcmul(state.signed_sum, size, value=share))
        success = oracle.margin(moved) < 0
        overwrite_(state.delta, moved, success & ~state.landed)
        state.landed = state.landed | success
