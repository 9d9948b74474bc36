"""APGD, at a fixed radius and with a radius that adapts.

APGD at a fixed radius: Croce and Hein (2020), and in l1 Croce and Hein (2021).

A run takes one step more than it has updates, because it evaluates its start and its last iterate.

The updates of APGD (Croce and Hein, 2020 and 2021), whether its radius is fixed or adapts.

Gradients are of a loss that falls towards the boundary, and a stride is a share of the radius.

APGD-min: the updates of APGD (Croce and Hein, 2020 and 2021) inside a radius that adapts as in FMN.

The method is from "Adversarial Frontiers: Minimum-Norm Attack Ensembles for Robustness Evaluation",
which gives no code or constants. Ours are borrowed from FMN and APGD.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Loss, Oracle, Reply
from advfrontier.solvers.solver import BallState, ball_around, cosine, inner_radius, per_row
from advfrontier.threats.domain import Box
from advfrontier.threats.norms import DenseNorm, Norm
from advfrontier.threats.rowwise import TINY, at_least, kth_largest, may_hold, overwrite_, total

FIRST_SHARE = 0.2


class _Dense(Protocol):
    delta: Tensor
    radius: Tensor
    stride: Tensor
    previous: Tensor


class _Sparse(Protocol):
    delta: Tensor
    radius: Tensor
    stride: Tensor
    share: Tensor
    support: Tensor
    hint: Tensor


@cache
def dense_checkpoints(steps: int) -> dict[int, int]:
    """The number of updates after which each window ends, and that window's length."""
    window, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    windows, end = {}, window
    while end <= steps:
        windows[end] = window
        window = max(window - shrink, shortest)
        end += window
    return windows


def dense_move_(state: _Dense, gradient: Tensor, norm: DenseNorm, box: Box, index: int) -> None:
    """The steepest step, with momentum from the second on."""
    moved = torch.addcmul(state.delta, norm.steepest(gradient), -state.stride * state.radius)
    moved = norm.confine_(moved, state.radius, box)
    if index:
        coasting = state.previous.lerp_(state.delta, 2.0)
        moved = norm.confine_(moved.lerp_(coasting, 0.25), state.radius, box)
    state.previous, state.delta = state.delta, moved


def is_sparse_checkpoint(index: int, steps: int) -> bool:
    return index > 0 and index % max(steps * 4 // 100, 1) == 0


def follow_support_(state: _Sparse, changed: Tensor) -> Tensor:
    """Adapt to the features that the best point changes. Returns the rows in which they became fewer."""
    support = total(changed).float().clamp_min(1)
    thinned = support < 0.95 * state.support
    state.stride = torch.where(thinned, 1.0, (state.stride / 1.5).clamp_min(0.1))
    state.share, state.support = support / (1.5 * changed.shape[1]), support
    return thinned


def sparse_move_(state: _Sparse, gradient: Tensor, norm: Norm, box: Box) -> None:
    """A sign step on the steepest few features."""
    steepness = gradient.abs()
    count = (state.share * gradient.shape[1]).ceil()
    chosen = at_least(steepness, kth_largest(steepness, count).clamp_min_(TINY))
    stride = state.stride * state.radius / total(chosen).clamp_min_(1)
    state.delta.addcmul_(chosen.copysign_(gradient), -stride)
    state.delta = norm.confine_(state.delta, state.radius, box, state.hint)


@dataclass
class State(BallState):
    stride: Tensor
    """As a share of the radius."""
    least_loss: Tensor
    best: Tensor
    """The iterate that had the least loss."""
    gradient_at_best: Tensor

    def evaluate_(self, oracle: Oracle, loss: Loss) -> Reply:
        reply = oracle.query(self.inward(self.delta), loss)
        lower = reply.loss < self.least_loss
        self.least_loss = torch.where(lower, reply.loss, self.least_loss)
        overwrite_(self.best, self.delta, lower)
        overwrite_(self.gradient_at_best, reply.gradient, lower)
        return reply

    def return_to_best_(self, reply: Reply, rows: Tensor) -> None:
        overwrite_(self.delta, self.best, rows)
        overwrite_(reply.gradient, self.gradient_at_best, rows)


@dataclass
class DenseState(State):
    previous: Tensor
    last_loss: Tensor
    falls: Tensor
    """How many updates of this window lowered the loss."""
    loss_to_beat: Tensor
    """The least loss at the last checkpoint, or infinity if that halved the stride."""


@dataclass
class SparseState(State):
    share: Tensor
    """Of the features, to be moved in one step."""
    support: Tensor
    hint: Tensor


def _first_state(ball: BallState, stride: float) -> State:
    return State(
        **vars(ball),
        stride=per_row(ball.delta, stride),
        least_loss=per_row(ball.delta, torch.inf),
        best=ball.delta.clone(),
        gradient_at_best=torch.zeros_like(ball.delta),
    )


@dataclass(frozen=True)
class DenseApgd:
    """For l2 and linf. A checkpoint halves the stride of each row that has stalled."""

    updates: int
    loss: Loss
    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> DenseState:
        state = _first_state(ball_around(start, oracle), stride=2)
        return DenseState(
            **vars(state),
            previous=state.delta.clone(),
            last_loss=per_row(start, -torch.inf),
            falls=per_row(start, 0),
            loss_to_beat=per_row(start, torch.inf),
        )

    def step(self, state: DenseState, oracle: Oracle, index: int) -> None:
        reply = state.evaluate_(oracle, self.loss)
        state.falls, state.last_loss = state.falls + (reply.loss < state.last_loss), reply.loss
        if window := dense_checkpoints(self.updates).get(index):
            stalled = (state.falls <= 0.75 * window) | (state.least_loss >= state.loss_to_beat)
            state.stride = torch.where(stalled, state.stride / 2, state.stride)
            state.loss_to_beat = state.least_loss.masked_fill(stalled, torch.inf)
            state.falls = torch.zeros_like(state.falls)
            state.return_to_best_(reply, stalled)
        dense_move_(state, reply.gradient, self.norm, oracle.box, index)


@dataclass(frozen=True)
class SparseApgd:
    """For l1. Each phase is a run from the best point of the phase before."""

    phases: tuple[tuple[int, int], ...]
    """Each one's multiple of the radius, and its number of updates."""
    loss: Loss

    @cached_property
    def schedule(self) -> list[tuple[int, int, int]]:
        """For each step, its phase and its number in that phase."""
        return [(multiple, updates, turn) for multiple, updates in self.phases for turn in range(updates + 1)]

    def init(self, start: Tensor, oracle: Oracle) -> SparseState:
        return SparseState(
            **vars(_first_state(ball_around(start, oracle, self.phases[0][0]), stride=1)),
            share=per_row(start, FIRST_SHARE),
            support=per_row(start, start.shape[1]),
            hint=per_row(start, 0),
        )

    def step(self, state: SparseState, oracle: Oracle, index: int) -> None:
        multiple, updates, turn = self.schedule[index]
        if turn == 0 and len(self.phases) > 1:
            state.radius = per_row(state.delta, multiple * inner_radius(oracle))
            state.delta = oracle.norm.confine_(state.best.clone(), state.radius, oracle.box)
            follow_support_(state, state.delta != 0)
            state.stride, state.least_loss = per_row(state.delta, 1), per_row(state.delta, torch.inf)
        reply = state.evaluate_(oracle, self.loss)
        if is_sparse_checkpoint(turn, updates):
            state.return_to_best_(reply, follow_support_(state, state.best != 0))
        sparse_move_(state, reply.gradient, oracle.norm, oracle.box)


@dataclass
class MinState:
    delta: Tensor
    radius: Tensor
    stride: Tensor
    """As a share of the radius."""
    gradient_at_best: Tensor


@dataclass
class DenseMinState(MinState):
    previous: Tensor


@dataclass
class SparseMinState(MinState):
    share: Tensor
    """Of the features, to be moved in one step."""
    support: Tensor
    hint: Tensor


@dataclass(frozen=True)
class _ApgdMin:
    steps: int
    loss: Loss

    def _query_and_resize(self, state: MinState, oracle: Oracle, index: int) -> Reply:
        reply = oracle.query(state.delta, self.loss)
        overwrite_(state.gradient_at_best, reply.gradient, reply.improved)
        best, change = oracle.best.distance, self._change(index)
        grown = state.radius * (1 + change)
        if may_hold(searching := best.isinf()):
            # Log-odds vanish before the boundary when several wrong classes share the probability.
            by_margin = self.loss is losses.log_odds and oracle.targets is None
            gap = (reply.margin if by_margin else reply.loss).abs()
            boundary = reply.size + gap / oracle.norm.dual(reply.gradient).clamp_min(TINY)
            boundary = boundary.clamp(grown, 2 * state.radius) if index else boundary
            grown = torch.where(searching, boundary, grown)
        radius = torch.where(reply.success, torch.minimum(state.radius * (1 - change), best), grown)
        state.radius = torch.minimum(radius.clamp_min(1e-12), oracle.diameter)
        return reply

    def _return_to_best(
        self, state: MinState, oracle: Oracle, reply: Reply, rows: Tensor, index: int
    ) -> None:
        overwrite_(state.delta, oracle.best.point - oracle.clean, rows)
        overwrite_(reply.gradient, state.gradient_at_best, rows)
        state.radius = torch.where(rows, oracle.best.distance * (1 - self._change(index)), state.radius)

    def _change(self, index: int) -> float:
        return cosine(0.05, 0.001, index / self.steps)


@dataclass(frozen=True)
class DenseApgdMin(_ApgdMin):
    """For l2 and linf: steepest steps with momentum, halved at each checkpoint."""

    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> DenseMinState:
        return DenseMinState(
            start, self.norm.size(start), per_row(start, 2), torch.zeros_like(start), start.clone()
        )

    def step(self, state: DenseMinState, oracle: Oracle, index: int) -> None:
        reply = self._query_and_resize(state, oracle, index)
        if index in dense_checkpoints(self.steps):
            state.stride = state.stride / 2
            found = oracle.best.distance.isfinite()
            self._return_to_best(state, oracle, reply, found, index)
            overwrite_(state.previous, state.delta, found)
        dense_move_(state, reply.gradient, self.norm, oracle.box, index)


class SparseApgdMin(_ApgdMin):
    """For l1: sign steps on the steepest few features, whose number follows the best point's support."""

    def init(self, start: Tensor, oracle: Oracle) -> SparseMinState:
        return SparseMinState(
            delta=start,
            radius=oracle.norm.size(start),
            stride=per_row(start, 1),
            gradient_at_best=torch.zeros_like(start),
            share=per_row(start, FIRST_SHARE),
            support=per_row(start, start.shape[1]),
            hint=per_row(start, 0),
        )

    def step(self, state: SparseMinState, oracle: Oracle, index: int) -> None:
        reply = self._query_and_resize(state, oracle, index)
        if is_sparse_checkpoint(index, self.steps):
            found = oracle.best.distance.isfinite()
            changed = torch.where(found, oracle.best.point != oracle.clean, state.delta != 0)
            thinned = follow_support_(state, changed)
            self._return_to_best(state, oracle, reply, thinned & found, index)
        sparse_move_(state, reply.gradient, oracle.norm, oracle.box)
