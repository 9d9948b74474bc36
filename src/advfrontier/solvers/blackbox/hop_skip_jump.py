"""HopSkipJump, which needs only the predicted class."""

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
_JUMPS = 3
_SAMPLES = 30

Task = Literal["bisect", "sample", "jump"]


@dataclass
class HopSkipJumpState:
    delta: Tensor
    """Always a success."""
    inside: Tensor
    outside: Tensor
    signed_sum: Tensor
    plain_sum: Tensor
    balance: Tensor
    """The samples that succeeded, less those that did not."""
    landed: Tensor


@dataclass(frozen=True)
class HopSkipJump:
    """Chen, Jordan and Wainwright (2020), https://arxiv.org/abs/1904.02144. It must start from a success.

    Each round bisects to the boundary, estimates its normal from random samples, and jumps along that. We fix
    the number of bisections and of tries at the jump, so that all rows keep to one schedule.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4], [0.3, 0.5]]), torch.tensor([0, 1])  # inputs are their own logits
    >>> result = af.evaluate(torch.nn.Identity(), (x, y), "linf", solver="hopskipjump", budget=300)
    >>> result.distances("linf").round(2).tolist()
    [0.2, 0.1]
    """

    steps: int
    rng: SampleRng
    cubic: bool
    """For linf. Otherwise the geometry is that of l2."""

    @cached_property
    def _schedule(self) -> list[tuple[Task, int, int, int]]:
        """Each step's task, its round from 1, its turn in the task, and the task's number of turns."""
        table: list[tuple[Task, int, int, int]] = []
        for round_ in count(1):
            table += [("bisect", round_, turn, _BISECTIONS) for turn in range(_BISECTIONS)]
            left = self.steps - len(table) - _JUMPS - _BISECTIONS
            samples = int(_SAMPLES * math.sqrt(round_))
            samples = left if left < 1.5 * samples else samples
            if samples < 4:
                break
            table += [("sample", round_, turn, samples) for turn in range(samples)]
            table += [("jump", round_, turn, _JUMPS) for turn in range(_JUMPS)]
        return table + [("bisect", 0, 0, 1)] * (self.steps - len(table))

    def init(self, start: Tensor, oracle: Oracle) -> HopSkipJumpState:
        sums, zero = (torch.zeros_like(start), torch.zeros_like(start)), per_row(start, 0)
        return HopSkipJumpState(start, zero, per_row(start, 1), *sums, zero.clone(), landed=zero.bool())

    def step(self, state: HopSkipJumpState, oracle: Oracle, index: int) -> None:
        task, round_, turn, turns = self._schedule[index]
        if task == "bisect":
            self._bisect(state, oracle, last=turn == turns - 1)
        elif task == "sample":
            self._sample(state, oracle, index)
            if turn == turns - 1:
                self._estimate_normal(state, turns)
        else:
            self._jump(state, oracle, 3**-turn / math.sqrt(round_))

    def _drawn_in(self, delta: Tensor, share: Tensor, oracle: Oracle) -> Tensor:
        if self.cubic:
            return oracle.norm.project_(delta.clone(), share * oracle.norm.size(delta))
        return delta * share

    def _bisect(self, state: HopSkipJumpState, oracle: Oracle, last: bool) -> None:
        middle = (state.inside + state.outside) / 2
        success = oracle.margin(self._drawn_in(state.delta, middle, oracle)) < 0
        state.outside = torch.where(success, middle, state.outside)
        state.inside = torch.where(success, state.inside, middle)
        if last:
            state.delta = self._drawn_in(state.delta, state.outside, oracle)
            state.inside, state.outside = torch.zeros_like(middle), torch.ones_like(middle)
            for accumulated in (state.signed_sum, state.plain_sum, state.balance, state.landed):
                accumulated.zero_()

    def _sample(self, state: HopSkipJumpState, oracle: Oracle, index: int) -> None:
        """Along the normal, a sample moves a few times as far as the bisection may have missed by."""
        spread = (length(state.delta) * (4 * 2**-_BISECTIONS)).clamp_min_(1e-5)
        moved = oracle.box.clip_(self.rng.normal(oracle, index, 0).mul_(spread).add_(state.delta))
        signs = torch.where(oracle.margin(moved) < 0, 1.0, -1.0)
        state.signed_sum.addcmul_(moved.sub_(state.delta), signs)
        state.plain_sum += moved
        state.balance += signs

    def _estimate_normal(self, state: HopSkipJumpState, samples: int) -> None:
        baseline = torch.where(state.balance.abs() < samples, state.balance / samples, 0)
        normal = state.signed_sum.addcmul_(state.plain_sum, baseline, value=-1)
        state.signed_sum = normal.sign_() if self.cubic else normal.div_(length(normal).clamp_min_(TINY))

    def _jump(self, state: HopSkipJumpState, oracle: Oracle, share: float) -> None:
        size = oracle.norm.size(state.delta) if self.cubic else length(state.delta)
        moved = oracle.box.clip_(state.delta.addcmul(state.signed_sum, size, value=share))
        success = oracle.margin(moved) < 0
        overwrite_(state.delta, moved, success & ~state.landed)
        state.landed = state.landed | success
