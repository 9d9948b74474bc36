"""APGD, at a fixed radius and with a radius that adapts.

Gradients are of a loss that falls towards the boundary, and a step size is a share of the radius.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Loss, Oracle, Reply
from advfrontier.solvers.solver import BallState, ball_around, cosine, inner_radius, per_row
from advfrontier.threats.domain import Box
from advfrontier.threats.norms import DenseNorm, Norm
from advfrontier.threats.rowwise import TINY, at_least, kth_largest, may_hold, overwrite_, total

_FIRST_SHARE = 0.2


@dataclass
class ApgdState(BallState):
    step_size: Tensor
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
class DenseState(ApgdState):
    previous: Tensor
    last_loss: Tensor
    falls: Tensor
    """How many updates of this window lowered the loss."""
    loss_to_beat: Tensor
    """The least loss at the last checkpoint, or infinity if that halved the step size."""


@dataclass
class Support:
    """What a step in l1 needs besides."""

    share: Tensor
    """Of the features, to be moved in one step."""
    support: Tensor
    hint: Tensor

    @staticmethod
    def whole(start: Tensor) -> dict[str, Tensor]:
        return vars(Support(per_row(start, _FIRST_SHARE), per_row(start, start.shape[1]), per_row(start, 0)))


@dataclass
class SparseState(Support, ApgdState):
    pass


@dataclass
class MinState:
    stored_names: ClassVar = {"step_size": "stride"}

    delta: Tensor
    radius: Tensor
    step_size: Tensor
    gradient_at_best: Tensor


@dataclass
class DenseMinState(MinState):
    previous: Tensor


@dataclass
class SparseMinState(Support, MinState):
    pass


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


def dense_move_(
    state: DenseState | DenseMinState, gradient: Tensor, norm: DenseNorm, box: Box, index: int
) -> None:
    """The steepest step, with momentum from the second on."""
    moved = torch.addcmul(state.delta, norm.steepest(gradient), -state.step_size * state.radius)
    moved = norm.confine_(moved, state.radius, box)
    if index:
        coasting = state.previous.lerp_(state.delta, 2.0)
        moved = norm.confine_(moved.lerp_(coasting, 0.25), state.radius, box)
    state.previous, state.delta = state.delta, moved


def is_sparse_checkpoint(index: int, steps: int) -> bool:
    return index > 0 and index % max(steps * 4 // 100, 1) == 0


def follow_support_(state: SparseState | SparseMinState, changed: Tensor) -> Tensor:
    """Adapt to the features that the best point changes. Returns the rows in which they became fewer."""
    support = total(changed).float().clamp_min(1)
    thinned = support < 0.95 * state.support
    state.step_size = torch.where(thinned, 1.0, (state.step_size / 1.5).clamp_min(0.1))
    state.share, state.support = support / (1.5 * changed.shape[1]), support
    return thinned


def sparse_move_(state: SparseState | SparseMinState, gradient: Tensor, norm: Norm, box: Box) -> None:
    """A sign step on the steepest few features."""
    steepness = gradient.abs()
    count = (state.share * gradient.shape[1]).ceil()
    chosen = at_least(steepness, kth_largest(steepness, count).clamp_min_(TINY))
    step_size = state.step_size * state.radius / total(chosen).clamp_min_(1)
    state.delta.addcmul_(chosen.copysign_(gradient), -step_size)
    state.delta = norm.confine_(state.delta, state.radius, box, state.hint)


def _first_state(ball: BallState, step_size: float) -> ApgdState:
    size, loss = per_row(ball.delta, step_size), per_row(ball.delta, torch.inf)
    best, gradient = ball.delta.clone(), torch.zeros_like(ball.delta)
    return ApgdState(**vars(ball), step_size=size, least_loss=loss, best=best, gradient_at_best=gradient)


@dataclass(frozen=True)
class DenseApgd:
    """APGD in l2 and linf: Croce and Hein (2020), https://arxiv.org/abs/2003.01690.

    PGD with momentum, from a step size of twice the radius. At each checkpoint, a row that has stalled halves
    its step size and returns to its best point. A run takes one step more than it has updates, because it
    evaluates its start and its last iterate.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "linf", eps=0.1, solver="apgd", steps=20)
    >>> round(float(found[0, 0] - found[0, 1]), 2)
    0.2
    """

    updates: int
    loss: Loss
    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> DenseState:
        state = _first_state(ball_around(start, oracle), step_size=2)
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
            state.step_size = torch.where(stalled, state.step_size / 2, state.step_size)
            state.loss_to_beat = state.least_loss.masked_fill(stalled, torch.inf)
            state.falls = torch.zeros_like(state.falls)
            state.return_to_best_(reply, stalled)
        dense_move_(state, reply.gradient, self.norm, oracle.box, index)


@dataclass(frozen=True)
class SparseApgd:
    """APGD in l1: Croce and Hein (2021), https://arxiv.org/abs/2103.01208.

    A sign step on the steepest few features, whose number follows the best point's, and then the exact
    projection onto ball and box. Each phase is a run from the best point of the phase before.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l1", eps=0.1, solver="apgd", steps=20)
    >>> round(float(found[0, 0] - found[0, 1]), 2)
    0.3
    """

    phases: tuple[tuple[int, int], ...]
    """Each one's multiple of the radius, and its number of updates."""
    loss: Loss

    @cached_property
    def schedule(self) -> list[tuple[int, int, int]]:
        """For each step, its phase and its number in that phase."""
        return [(multiple, updates, turn) for multiple, updates in self.phases for turn in range(updates + 1)]

    def init(self, start: Tensor, oracle: Oracle) -> SparseState:
        ball = ball_around(start, oracle, self.phases[0][0])
        return SparseState(**vars(_first_state(ball, step_size=1)), **Support.whole(start))

    def step(self, state: SparseState, oracle: Oracle, index: int) -> None:
        multiple, updates, turn = self.schedule[index]
        if turn == 0 and len(self.phases) > 1:
            state.radius = per_row(state.delta, multiple * inner_radius(oracle))
            state.delta = oracle.norm.confine_(state.best.clone(), state.radius, oracle.box)
            follow_support_(state, state.delta != 0)
            state.step_size, state.least_loss = per_row(state.delta, 1), per_row(state.delta, torch.inf)
        reply = state.evaluate_(oracle, self.loss)
        if is_sparse_checkpoint(turn, updates):
            state.return_to_best_(reply, follow_support_(state, state.best != 0))
        sparse_move_(state, reply.gradient, oracle.norm, oracle.box)


@dataclass(frozen=True)
class _ApgdMin:
    """APGD-min: the updates of APGD inside a radius that adapts as in FMN.

    The method is from "Adversarial Frontiers: Minimum-Norm Attack Ensembles for Robustness Evaluation",
    which gives no code or constants. Ours are those of FMN and APGD.
    """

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

    def _back_to_best(self, state: MinState, oracle: Oracle, reply: Reply, rows: Tensor, index: int) -> None:
        overwrite_(state.delta, oracle.best.point - oracle.clean, rows)
        overwrite_(reply.gradient, state.gradient_at_best, rows)
        state.radius = torch.where(rows, oracle.best.distance * (1 - self._change(index)), state.radius)

    def _change(self, index: int) -> float:
        return cosine(0.05, 0.001, index / self.steps)


@dataclass(frozen=True)
class DenseApgdMin(_ApgdMin):
    """APGD-min in l2 and linf: steepest steps with momentum, halved at each checkpoint.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "linf", eps=None, solver="apgd-min-ce", steps=100)
    >>> round(float(torch.dist(found, x, torch.inf)), 2)
    0.2
    """

    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> DenseMinState:
        radius, gradient = self.norm.size(start), torch.zeros_like(start)
        return DenseMinState(start, radius, per_row(start, 2), gradient, previous=start.clone())

    def step(self, state: DenseMinState, oracle: Oracle, index: int) -> None:
        reply = self._query_and_resize(state, oracle, index)
        if index in dense_checkpoints(self.steps):
            state.step_size = state.step_size / 2
            found = oracle.best.distance.isfinite()
            self._back_to_best(state, oracle, reply, found, index)
            overwrite_(state.previous, state.delta, found)
        dense_move_(state, reply.gradient, self.norm, oracle.box, index)


class SparseApgdMin(_ApgdMin):
    """APGD-min in l1: sign steps on the steepest few features, whose number follows the best point's.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l1", eps=None, solver="apgd-min-dlr", steps=100)
    >>> round(float(torch.dist(found, x, 1)), 2)
    0.4
    """

    def init(self, start: Tensor, oracle: Oracle) -> SparseMinState:
        radius, gradient = oracle.norm.size(start), torch.zeros_like(start)
        return SparseMinState(start, radius, per_row(start, 1), gradient, **Support.whole(start))

    def step(self, state: SparseMinState, oracle: Oracle, index: int) -> None:
        reply = self._query_and_resize(state, oracle, index)
        if is_sparse_checkpoint(index, self.steps):
            found = oracle.best.distance.isfinite()
            changed = torch.where(found, oracle.best.point != oracle.clean, state.delta != 0)
            thinned = follow_support_(state, changed)
            self._back_to_best(state, oracle, reply, thinned & found, index)
        sparse_move_(state, reply.gradient, oracle.norm, oracle.box)
