"""How an arm of the race moves in each norm, and what it expects from a larger radius."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle, Reply
from advfrontier.threats.rowwise import TINY, length, peak, total

_FIRST_SHARE = 0.15


@dataclass
class Motion:
    delta: Tensor
    momentum: Tensor
    memory: Tensor
    """Whatever else the norm's move carries from step to step."""


class Order(NamedTuple):
    """What one step is to do."""

    radius: Tensor
    stride: Tensor
    noise: Tensor | None
    """Normal noise for each feature, already scaled by how much the arm wants."""
    step: int


class Move(ABC):
    least_change: ClassVar[float] = 0.01
    """Of the radius, at a stride of 1. Newton's rule alone can close in on the boundary and never cross."""
    needs_noise: ClassVar[bool] = False
    """Whether noise goes on after an arm has stopped exploring."""

    def memory(self, start: Tensor) -> Tensor:
        return torch.zeros_like(start[:, :1])

    def first_radius(self, diameter: Tensor) -> Tensor:
        """A cap on the first step. Where a model is flat, Newton's rule would overshoot many times over."""
        return diameter * (_FIRST_SHARE / 4)

    @abstractmethod
    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        """How fast the margin falls as the radius grows. Features at the box's edge cannot help."""

    @abstractmethod
    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        """Update `motion`. `ascent` is the direction in which the margin falls, and may be overwritten."""


def _unblocked(delta: Tensor, ascent: Tensor, oracle: Oracle) -> Tensor:
    """`ascent`, without the features that it pushes against the box."""
    corner = oracle.box.corner(ascent)
    return torch.ne(corner, delta, out=corner).mul_(ascent)


def _gain_per_size(delta: Tensor, ascent: Tensor, reply: Reply) -> Tensor:
    return total((ascent * delta).abs_()) / reply.size.clamp_min(TINY)


def _growth(order: Order, reply: Reply) -> Tensor:
    return torch.where(reply.size > 0, order.radius / reply.size, 0)


class LinfMove(Move):
    """Adam's step, in which every feature moves about as far."""

    def memory(self, start: Tensor) -> Tensor:
        return torch.zeros_like(start)

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        room = oracle.box.corner(ascent).abs_()
        return total(torch.gt(room, reply.size, out=room).mul_(ascent).abs_())

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        motion.momentum.lerp_(ascent.div_(reply.slope.clamp_min(TINY)), 0.5)
        motion.memory.lerp_(ascent.square_().add_(1e-24), 0.1)
        direction = torch.rsqrt(motion.memory, out=ascent).mul_(motion.momentum)
        unbias = (1 - 0.9 ** (order.step + 1)) ** 0.5
        if order.noise is not None:
            direction.add_(order.noise, alpha=1 / unbias)
        motion.delta.mul_(_growth(order, reply)).addcmul_(
            direction, order.stride * order.radius, value=unbias
        )
        motion.delta = oracle.norm.confine_(motion.delta, order.radius, oracle.box)


class L2Move(Move):
    """A step along the gradient, then back onto the sphere."""

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        return length(_unblocked(delta, ascent, oracle))

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        motion.momentum.lerp_(ascent.div_(torch.maximum(slope, 1e-3 * reply.slope)), 0.75)
        stride = order.stride * order.radius
        delta = motion.delta.addcmul_(motion.momentum, stride)
        if order.noise is not None:
            delta.addcmul_(order.noise, stride, value=delta.shape[1] ** -0.5)
        for _ in range(2):  # the second makes up for what the box took from the first
            oracle.box.clip_(delta).mul_(order.radius / length(delta).clamp_min_(1e-20))
        oracle.box.clip_(delta)


class _SparseMove(Move):
    def first_radius(self, diameter: Tensor) -> Tensor:
        return diameter.sqrt() * _FIRST_SHARE


class L1Move(_SparseMove):
    """A projected gradient step, scaled so that a feature at the margin of the support moves by a stride."""

    least_change = 0.05

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        adding, held = peak(_unblocked(delta, ascent, oracle).abs_()), _gain_per_size(delta, ascent, reply)
        return torch.where(reply.size == 0, adding, torch.where(reply.loss > 0, adding.minimum(held), held))

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        direction = motion.momentum.lerp_(ascent.div_(reply.slope.clamp_min(TINY)), 0.5)
        if order.noise is not None:
            direction = order.noise.exp_().mul_(direction)
        unit = _gain_per_size(motion.delta, direction, reply)
        unit = torch.maximum(unit, peak(_unblocked(motion.delta, direction, oracle).abs_()) / 2)
        stride = order.stride * order.radius.clamp_max(1) / unit.clamp_min_(1e-12)
        motion.delta.mul_(_growth(order, reply).clamp_min_(1)).addcmul_(direction, stride)
        motion.delta = oracle.norm.confine_(motion.delta, order.radius, oracle.box, motion.memory)


class L0Move(_SparseMove):
    """Changes the features whose averaged gradient promises most. Noise breaks the cycles of that rule."""

    least_change = 0.0
    needs_noise = True

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        held = _gain_per_size(delta, ascent, reply)
        return torch.where(
            reply.size == 0, oracle.norm.best_single(oracle.box.corner(ascent).mul_(ascent)), held
        )

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        direction = motion.momentum.lerp_(ascent.div_(reply.slope.clamp_min(TINY)), 0.18)
        values = oracle.box.corner(direction)
        # A new feature goes to the box's edge. One that stays may back off, since the edge can overshoot.
        nudged = oracle.box.clip_(ascent.sign_().mul_(0.15).add_(motion.delta))
        values.lerp_(nudged, motion.delta.mul_(values).gt_(0))
        promise = torch.mul(values, direction, out=nudged).abs_()
        if order.noise is not None:  # the fewer the features, the more of them are worth a try
            promise.addcmul_(promise, order.noise.mul_(order.radius.rsqrt()))
        motion.delta = values.mul_(oracle.norm.leading(promise, order.radius))


MOVES: dict[str, Move] = {"l0": L0Move(), "l1": L1Move(), "l2": L2Move(), "linf": LinfMove()}
