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
        low, high = -self.fall.to(rows.dtype), self.rise.to(rows.dtype)
        return farthest(self.norm, rows * self.scale.to(rows.dtype), low, high, self.radius)[0]


def farthest(norm: str, rows: Tensor, low: Tensor, high: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """An upper bound on each row's product with the moves in a ball and a box, and a move that nears it.

    In l1 and l2 the bound is the value of the Lagrangian dual, which holds at any multiplier. The search for
    one only tightens it. In linf the box must lie in the ball. Otherwise it need not hold the centre.
    """
    corner = torch.lerp(low, high, rows.sign().clamp_min_(0))
    if norm == "linf":
        return torch.linalg.vecdot(rows, corner), corner
    nearest = low.clamp_min(0) + high.clamp_max(0)
    if norm == "l1":
        return _farthest_in_l1(rows, nearest, corner, radius)
    return _farthest_in_l2(rows, nearest, corner, radius)


def _farthest_in_l1(rows: Tensor, nearest: Tensor, corner: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The best multiplier is the weight at which the heaviest features have used up the radius."""
    way, left = corner.sub_(nearest), radius - nearest.abs().sum(-1, keepdim=True)
    room = way.abs()
    weights, count, features = rows.abs().mul_(room.sign()), int(4 * radius) + 4, rows.shape[1]
    while True:
        heaviest, order = weights.topk(min(count, features), dim=1)
        used = (own := room.gather(1, order)).cumsum(1)
        is_beyond = used >= left
        if count >= features or (is_beyond[:, -1] | ~(heaviest[:, -1] > 0)).all():
            break
        count *= 4
    multiplier = (heaviest * is_beyond).amax(1, keepdim=True)
    bound = (multiplier * left)[:, 0] + weights.sub_(multiplier).clamp_min_(0).mul_(room).sum(1)
    steps = (left - used + own).clamp_min_(0).minimum(own) * way.gather(1, order).sign_()
    move = room.zero_().scatter_(1, order, steps).add_(nearest)
    return bound + torch.linalg.vecdot(rows, nearest), move


def _farthest_in_l2(rows: Tensor, nearest: Tensor, corner: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The best move is `factor * rows` put in the box, with the factor that takes it to the ball's edge."""
    limits, low, high = torch.finfo(rows.dtype), corner.minimum(nearest), corner.maximum(nearest)
    squares, close, most = rows.square(), 1 - limits.eps**0.25, limits.max**0.25
    factor, move = rows.new_full((len(rows), 1), limits.tiny**0.25), nearest.expand_as(rows)
    for step in range(_NEWTON_STEPS + 1):
        used = torch.linalg.vecdot(move, move)[:, None]
        if step == _NEWTON_STEPS or (step and not ((used < close * radius**2) & (factor < most)).any()):
            break
        growth = torch.linalg.vecdot(squares, (corner - move).sign_().abs_())[:, None].clamp_min_(limits.tiny)
        factor = (factor.square() + (radius**2 - used).clamp_min(0) / growth).sqrt().clamp_max_(most)
        move = (rows * factor).clamp_(low, high)
    return torch.linalg.vecdot(rows, move) + ((radius**2 - used) / (2 * factor))[:, 0], move
