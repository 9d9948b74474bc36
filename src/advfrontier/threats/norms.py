"""The norms l0, l1, l2 and linf, as objects that answer what a solver may ask of a norm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import unknown_choice
from advfrontier.runs.domain_spec import Missing
from advfrontier.runs.manifest import DataMetadata, channel_axis
from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import (
    TINY,
    at_least,
    find_root,
    largest_mask,
    length,
    may_hold,
    peak,
    total,
    water_level,
)

_FILL_ROUNDS = 16

Row = NDArray[np.float32]


class Norm(ABC):
    """Vectors have shape `[rows, features]`; radii, weights and sizes have shape `[rows, 1]`.

    A method whose name ends in `_` may overwrite its first argument. A `hint` is a value for each row
    that a threshold search starts from and updates, so a solver keeps one in its state.
    """

    name: str
    discrete: ClassVar[bool] = False
    """Whether sizes are whole numbers, so that nothing improves on a size of 1."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """The most that a linear function can gain from a move of size 1."""

    @abstractmethod
    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        """The nearest point of the ball."""

    def confine_(self, delta: Tensor, radius: Tensor, box: Box, hint: Tensor | None = None) -> Tensor:
        """A near point that lies in both the ball and the box."""
        return box.clip_(self.project_(delta, radius, hint))

    @abstractmethod
    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        """The minimiser of `|u - delta|^2 / 2 + weight * penalty(u)`, for this norm's penalty."""

    def leading(self, scores: Tensor, count: Tensor) -> Tensor:
        """1.0 on the `count` parts with the largest positive scores. A part is what l0 counts."""
        return largest_mask(scores, count)

    def best_single(self, gains: Tensor) -> Tensor:
        """The largest gain of any one part."""
        return peak(gains)

    def step_to_plane(self, normal: Tensor, gap: Tensor, box: Box) -> Tensor:
        """The smallest step in the box with `<normal, step> = gap`, or the nearest corner if none exists.

        Croce and Hein (2020), "Minimally distorted adversarial examples with a fast adaptive boundary
        attack".
        """
        corner = box.corner(normal * gap.sign())
        weights = normal.abs()
        scale = peak(weights).clamp_min_(TINY)
        moves = self._cheapest_moves(
            weights.div_(scale), corner.abs(), (gap.abs() / scale).clamp_max_(1 / TINY)
        )
        return torch.copysign(moves, corner)

    @abstractmethod
    def _cheapest_moves(self, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        """The smallest `0 <= moves <= room` with `sum(weights * moves) = gap`; weights are at most 1."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, radius: float, lower: Row, upper: Row) -> NDArray[np.float64]:
        """One perturbation, uniform in the ball. `lower` and `upper` are that row's box."""


class DenseNorm(Norm):
    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The move of size 1 that gains most."""

    def _cheapest_moves(self, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        # The gain of min(time * speeds, room) is concave in time, so Newton's method nears the gap
        # from below and needs no safeguard.
        speeds = self.steepest(weights)
        rates = weights * speeds
        time = (gap / total(rates).clamp_min_(TINY)).clamp_max_(1 / TINY)  # a flat model has a normal of 0
        moves, spare = torch.empty_like(room), torch.empty_like(room)
        for _ in range(_FILL_ROUNDS):
            torch.minimum(torch.mul(speeds, time, out=moves), room, out=moves)
            missing = gap - total(torch.mul(weights, moves, out=spare))
            if not may_hold(unsettled := missing > 1e-6 * gap):
                break
            rate = total(torch.lt(moves, room, out=spare).mul_(rates))
            if not may_hold(unsettled.logical_and_(rate > TINY)):
                break
            time = torch.where(unsettled, time + missing / rate, time).clamp_max_(1 / TINY)
        return moves


class L2(DenseNorm):
    name = "l2"

    def size(self, delta: Tensor) -> Tensor:
        return length(delta)

    def dual(self, gradient: Tensor) -> Tensor:
        return length(gradient)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient / length(gradient).clamp_min_(TINY)

    def subgradient(self, delta: Tensor) -> Tensor:
        return self.steepest(delta)

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        return delta.mul_((radius / length(delta).clamp_min_(TINY)).clamp_max_(1))

    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        return delta.mul_((1 - weight / length(delta).clamp_min_(TINY)).clamp_min_(0))

    def draw(self, rng: np.random.Generator, radius: float, lower: Row, upper: Row) -> NDArray[np.float64]:
        direction = rng.standard_normal(lower.size)
        return direction * float(radius * rng.random() ** (1 / lower.size) / np.sqrt(np.sum(direction**2)))


class Linf(DenseNorm):
    name = "linf"

    def size(self, delta: Tensor) -> Tensor:
        return peak(delta.abs())

    def dual(self, gradient: Tensor) -> Tensor:
        return total(gradient.abs())

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        # Two passes beat one `clamp`, which is not vectorised for limits that broadcast.
        return torch.maximum(torch.minimum(delta, radius, out=delta), -radius, out=delta)

    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        return self.project_(delta, water_level(delta.abs(), weight, hint))

    def draw(self, rng: np.random.Generator, radius: float, lower: Row, upper: Row) -> NDArray[np.float64]:
        return rng.uniform(-radius, radius, lower.size)


def _fill_in_order(priority: Tensor, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
    """Saturate features by falling priority; the last one takes only what is left of the gap."""
    order = priority.argsort(dim=1, descending=True, stable=True)
    weights, room = weights.gather(1, order), room.gather(1, order)
    gains = weights * room
    left = gap - (gains.cumsum(1) - gains)
    moves = torch.minimum(left.clamp_min_(0) / weights.clamp_min(TINY), room)
    return torch.empty_like(moves).scatter_(1, order, moves)


def _two_thirds_root(magnitude: Tensor, weight: Tensor) -> Tensor:
    """The non-zero root of the l(2/3) prox (Cao, Sun and Xu, 2013), in a form that does not cancel."""
    ratio = weight / magnitude.pow(4 / 3)  # the weight for an input scaled to 1, which cannot underflow
    cube_root = (1 / 256 - 8 / 729 * ratio**3).clamp_min_(0).sqrt_().add_(1 / 16).pow_(1 / 3)
    b = 2 * cube_root + 4 / 9 * ratio / cube_root
    root_b = b.sqrt()
    return (2 / root_b - b).clamp_min_(0).sqrt_().add_(root_b).pow_(3).mul_(magnitude / 8)


class L1(Norm):
    name = "l1"

    def size(self, delta: Tensor) -> Tensor:
        return total(delta.abs())

    def dual(self, gradient: Tensor) -> Tensor:
        return peak(gradient.abs())

    def subgradient(self, delta: Tensor) -> Tensor:
        return delta.sign()

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        magnitude = delta.abs()
        return magnitude.sub_(water_level(magnitude, radius, hint)).clamp_min_(0).copysign_(delta)

    def confine_(self, delta: Tensor, radius: Tensor, box: Box, hint: Tensor | None = None) -> Tensor:
        """The exact projection onto ball and box together (Croce and Hein, 2021, "Mind the box")."""
        magnitude = delta.abs()
        level = water_level(magnitude, radius, hint, caps=box.corner(delta).abs_())
        return box.clip_(magnitude.sub_(level).clamp_min_(0).copysign_(delta))

    @staticmethod
    def confine_scaled(delta: Tensor, radius: Tensor, box: Box, scales: Tensor, guess: Tensor) -> Tensor:
        """The same for a preconditioned step: each feature shrinks by its own scale times one level."""
        heights, caps = delta.abs(), box.corner(delta).abs_()
        above, held = torch.empty_like(delta), torch.empty_like(delta)

        def shrunk(level: Tensor) -> Tensor:
            torch.addcmul(heights, scales, level, value=-1, out=above).clamp_min_(0)
            return torch.minimum(above, caps, out=held)

        def measure(level: Tensor) -> tuple[Tensor, Tensor]:
            surplus = total(shrunk(level)) - radius
            return surplus, total(torch.lt(above, caps, out=above).mul_(held.sign_()).mul_(scales))

        high = peak(torch.div(heights, scales, out=above))
        high *= total(torch.minimum(heights, caps, out=held)) > radius
        return shrunk(find_root(measure, high, guess, 1e-5 * radius)).copysign_(delta)

    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        shrinkage = torch.minimum(delta, weight)
        return delta.sub_(torch.maximum(shrinkage, -weight, out=shrinkage))

    def _cheapest_moves(self, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return _fill_in_order(weights, weights, room, gap)

    def draw(self, rng: np.random.Generator, radius: float, lower: Row, upper: Row) -> NDArray[np.float64]:
        shares = rng.laplace(size=lower.size + 1)
        return shares[:-1] * float(radius / np.abs(shares).sum())


class L0(Norm):
    """The number of values that change. Its penalty is the l(2/3) quasi-norm, as in PDPGD."""

    name = "l0"
    discrete = True

    def size(self, delta: Tensor) -> Tensor:
        return total(torch.ne(delta, 0, out=torch.empty_like(delta)))

    def dual(self, gradient: Tensor) -> Tensor:
        return peak(gradient.abs())

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        return delta.mul_(largest_mask(delta.abs(), radius))

    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        # The non-zero root is kept wherever it exists, as PDPGD's authors do. The true minimiser
        # switches to it slightly later, at 1.4756 * weight ** 0.75.
        threshold = (weight.pow(0.75) * (2048 / 729) ** 0.25).clamp_min_(1e-20)
        magnitude = delta.abs()
        kept = at_least(magnitude, threshold)
        if not delta.is_cpu:
            return _two_thirds_root(torch.maximum(magnitude, threshold), weight).mul_(kept).copysign_(delta)
        # Roots are slow on a CPU, and few features survive.
        index = torch.from_numpy(np.flatnonzero(kept.numpy() != 0))
        roots = _two_thirds_root(magnitude.take(index), weight.take(index // delta.shape[1]))
        return kept.put_(index, roots.copysign_(delta.take(index)))

    def _cheapest_moves(self, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return _fill_in_order(weights * room, weights, room, gap)

    def draw(self, rng: np.random.Generator, radius: float, lower: Row, upper: Row) -> NDArray[np.float64]:
        chosen = rng.choice(lower.size, min(math.ceil(radius), lower.size), replace=False)
        delta = np.zeros(lower.size)
        delta[chosen] = rng.uniform(lower[chosen], upper[chosen])
        return delta


class PixelL0(L0):
    def __init__(self, shape: Sequence[int]) -> None:
        axis = channel_axis(shape)
        channels = 1 if axis is None else shape[axis]
        self._axis, self._split = (2, (-1, channels)) if axis else (1, (channels, -1))

    def size(self, delta: Tensor) -> Tensor:
        return total(self._by_pixel(delta.abs()).sign_())

    def leading(self, scores: Tensor, count: Tensor) -> Tensor:
        return self._by_value(largest_mask(self._by_pixel(scores.clamp_min(0)), count))

    def best_single(self, gains: Tensor) -> Tensor:
        return peak(self._by_pixel(gains))

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        return delta.mul_(self.leading(delta.square(), radius))

    def _cheapest_moves(self, weights: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        gains = self._by_pixel(weights * room)
        return self._by_value(super()._cheapest_moves(gains, torch.ones_like(gains), gap)) * room

    def _by_pixel(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, self._split).sum(self._axis)

    def _by_value(self, values: Tensor) -> Tensor:
        return values.unsqueeze(self._axis).expand(-1, *self._split).flatten(1).clone()


class ColumnL0(L0):
    """The number of a table's columns that change, so that a switch of category is one change, not two."""

    def __init__(
        self, features: int, one_hot: Sequence[Sequence[int]], missing: Sequence[Missing] = ()
    ) -> None:
        self._column = torch.arange(features)
        self._is_category = torch.zeros(features, dtype=torch.bool)
        for group in one_hot:
            self._column[list(group)], self._is_category[list(group)] = group[0], True
        for entry in missing:
            self._column[entry.flag] = entry.feature

    def size(self, delta: Tensor) -> Tensor:
        return total(self._by_column(delta.abs()).sign_())

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        """A category is switched by raising the new one. The fall of the old one comes with that."""
        is_category, column = self._is_category.to(delta.device), self._column.to(delta.device)
        moves = self._by_column(delta.clamp_min(0).where(is_category, delta.abs()))
        return delta.mul_(largest_mask(moves, radius)[:, column])

    def _by_column(self, sizes: Tensor) -> Tensor:
        """The largest in each column, at its first feature."""
        column = self._column.to(sizes.device).expand_as(sizes)
        return torch.zeros_like(sizes).scatter_reduce_(1, column, sizes, "amax")


NORMS: dict[str, Norm] = {norm.name: norm for norm in (L0(), L1(), L2(), Linf())}


def norm_named(name: str) -> Norm:
    if not isinstance(name, str) or name.lower() not in NORMS:
        raise unknown_choice("norm", name, NORMS)
    return NORMS[name.lower()]


def norms_on(data: DataMetadata) -> dict[str, Norm]:
    if data.domain.l0 == "columns" or data.domain.missing:
        return NORMS | {"l0": ColumnL0(math.prod(data.shape), data.domain.one_hot, data.domain.missing)}
    return NORMS | {"l0": PixelL0(data.shape)} if data.domain.l0 == "pixels" else NORMS
