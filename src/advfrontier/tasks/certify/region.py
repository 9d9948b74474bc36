"""The changes that a certificate covers, and the most that a linear function gains over them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.runs.manifest import DataMetadata, spread

_NEWTON_STEPS = 12


def scale_of(data: DataMetadata) -> Tensor:
    """Each feature's move for a distance of 1, in the cheaper direction that it may take: 0 if immutable."""
    spec = data.domain
    scale = torch.from_numpy(spread(spec.scale, data.shape, "domain"))
    for feature, rise, fall in spec.costs:
        scale[feature] /= (
            rise if feature in spec.rising else fall if feature in spec.falling else min(rise, fall)
        )
    scale[[*spec.immutable, *(entry.flag for entry in spec.missing)]] = 0
    return scale


@dataclass(frozen=True)
class Region:
    """A change is `scale` times a move, which has a norm within `radius`, and lies in `-fall..rise`.

    Whole numbers, categories, relations and the dearer of two costs are relaxed, which only adds changes.
    """

    norm: str
    scale: Tensor
    fall: Tensor
    rise: Tensor
    radius: float = math.inf

    @classmethod
    def around(cls, point: Tensor, norm: str, data: DataMetadata) -> Self:
        edges, scale = (data.domain.low, data.domain.high), scale_of(data)
        low, high = (torch.from_numpy(spread(edge, data.shape, "domain")) for edge in edges)
        fall, rise = ((room / scale).where(scale > 0, 0).clamp_min(0) for room in (point - low, high - point))
        fall[list(data.domain.rising)] = rise[list(data.domain.falling)] = 0
        return cls(norm, scale, fall, rise)

    def within(self, radius: float) -> Self:
        fall, rise = self.fall.clamp_max(radius), self.rise.clamp_max(radius)
        return replace(self, fall=fall, rise=rise, radius=radius)

    @property
    def widest(self) -> float:
        """The radius that takes in the whole box."""
        return float(torch.linalg.vector_norm(self.fall.maximum(self.rise), ORDERS[self.norm]))

    @cached_property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The middle and the half-width of each feature's change."""
        return self.scale * (self.rise - self.fall) / 2, self.scale * (self.rise + self.fall) / 2

    def largest(self, rows: Tensor) -> Tensor:
        """For each row, an upper bound on its product with any change."""
        if self.norm == "linf":
            middle, half = (part.to(rows.dtype) for part in self.interval)
            return rows @ middle + rows.abs() @ half
        rising = rows.sign().clamp_min_(0)
        room = torch.addcmul(self.fall.to(rows.dtype) * (1 - rising), self.rise.to(rows.dtype), rising)
        weights = rows.abs().mul_(self.scale.to(rows.dtype)).mul_(room.sign())
        return (_largest_in_l1 if self.norm == "l1" else _largest_in_l2)(weights, room, self.radius)


# Each bound is the value of the Lagrangian dual, which holds at any multiplier. The search only tightens it.


def _largest_in_l1(weights: Tensor, room: Tensor, radius: float) -> Tensor:
    """The best multiplier is the weight at which the heaviest features have used up the radius."""
    count, features = int(4 * radius) + 4, weights.shape[1]
    while True:
        heaviest, order = weights.topk(min(count, features), dim=1)
        is_beyond = room.gather(1, order).cumsum(1) >= radius
        if count >= features or (is_beyond[:, -1] | ~(heaviest[:, -1] > 0)).all():
            break
        count *= 4
    multiplier = (heaviest * is_beyond).amax(1, keepdim=True)
    return multiplier[:, 0] * radius + (weights - multiplier).clamp_min_(0).mul_(room).sum(1)


def _largest_in_l2(weights: Tensor, room: Tensor, radius: float) -> Tensor:
    """The best move is `min(factor * weights, room)`, with the factor that takes it to the ball's edge."""
    limits = torch.finfo(weights.dtype)
    squares, close, most = weights.square(), 1 - limits.eps**0.25, limits.max**0.25
    factor = (radius / squares.sum(1, keepdim=True).sqrt()).clamp_(limits.tiny**0.5, most)
    for step in range(_NEWTON_STEPS):
        move = (weights * factor).clamp_max_(room)
        used = torch.linalg.vecdot(move, move)[:, None]
        if step == _NEWTON_STEPS - 1 or not ((used < close * radius**2) & (factor < most)).any():
            break
        growth = torch.linalg.vecdot(squares, (room - move).sign_())[:, None].clamp_min_(limits.tiny)
        factor = (factor.square() + (radius**2 - used).clamp_min(0) / growth).sqrt().clamp_max_(most)
    bound: Tensor = torch.linalg.vecdot(weights, move) + ((radius**2 - used) / (2 * factor))[:, 0]
    return bound
