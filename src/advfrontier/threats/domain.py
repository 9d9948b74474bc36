"""The set of valid inputs: bounds and scales, fixed features, whole numbers, categories, and other limits.

Points stay in the user's own units, so that a feature that is left alone keeps its bits. Only
perturbations are rescaled, to the ranges of about 1 for which the solvers' constants are written.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread
from advfrontier.runs.relations import Relations, Values
from advfrontier.threats.repair import Repair, Rows

_FREE = 1e-4
"""What solvers see the whole range of a filled value cost, as a share of the cost of filling it."""


@dataclass(frozen=True)
class Box:
    """Limits on a perturbation, feature by feature: `lower <= delta <= upper`, with 0 inside."""

    lower: Tensor
    upper: Tensor
    width: float

    def clip_(self, delta: Tensor) -> Tensor:
        return delta.clamp_(self.lower, self.upper)

    def corner(self, direction: Tensor) -> Tensor:
        """The perturbation that moves every feature as far as it can go along `direction`."""
        signs = direction.sign()
        return self.clip_(signs if self.width <= 1 else signs.mul_(self.width))

    def reach(self) -> Tensor:
        """The longest move that each feature can make."""
        return torch.maximum(self.upper, -self.lower)


class Domain:
    """The unit box. A perturbation is in the solvers' units, and a point in the user's."""

    unit = 1.0
    """The reported distance of a perturbation of size 1."""
    is_discrete = False
    """Whether the valid points do not fill the box, so that a solver's point may be moved to reach one."""

    def box(self, clean: Tensor) -> Box:
        return Box(0 - clean, 1 - clean, 1.0)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        """The valid input for a perturbation. Clipping again matters, because `clean + delta` rounds."""
        return (clean + delta).clamp_(0, 1)

    def offset(self, point: Tensor, clean: Tensor, out: Tensor | None = None) -> Tensor:
        """The perturbation that leads to a point."""
        return torch.sub(point, clean, out=out)

    def stretched(self, point: Tensor, clean: Tensor, share: float) -> Tensor:
        """A valid point that lies further out along its ray, by this share."""
        return self.place(point, share * self.offset(point, self.origin(point, clean)))

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        """For each row, whether the attacker may turn the clean input into the point."""
        return ((point == clean) | ((point >= 0) & (point <= 1))).all(1)

    def is_in_reach(self, point: Tensor, clean: Tensor) -> Tensor:
        """The same, but for relations and formulas."""
        return self.is_valid(point, clean)

    def inputs(self, clean: Tensor, point: Tensor) -> Tensor:
        """What the model is given. That is the point itself, unless points are a threat's parameters."""
        return point

    def origin(self, point: Tensor, clean: Tensor) -> Tensor:
        """The start of the ray along which a point grows weaker or stronger."""
        return clean

    def pull_back_(self, gradient: Tensor) -> Tensor:
        """From a gradient in the point to one in the perturbation, as far as the scales go."""
        return gradient

    def pull_back_at_(self, gradient: Tensor, point: Tensor, clean: Tensor) -> Tensor:
        """The same with costs and derived features, for a loss that is to fall."""
        return self.pull_back_(gradient)

    def change(self, point: NDArray[Any], clean: NDArray[Any]) -> Tensor:
        """In float64, the change whose norm is the reported distance."""
        return torch.from_numpy(point.astype(np.float64) - clean)

    def grain(self, like: Tensor) -> Tensor:
        """Each feature's least move, or 0 if it has none."""
        return torch.zeros_like(like[0])

    def grains(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The least rise and the least fall. `grain` is the larger."""
        return self.grain(like), self.grain(like)

    def relaxed(self) -> "Domain":
        """Without whole numbers and categories."""
        return self


def domain_of(spec: DomainSpec, shape: Sequence[int], device: torch.device) -> Domain:
    if spec.has_limits:
        return LimitedDomain(spec, shape, device)
    return Domain() if spec == DomainSpec(l0=spec.l0) else ConstrainedDomain(spec, shape, device)


class ConstrainedDomain(Domain):
    def __init__(self, spec: DomainSpec, shape: Sequence[int], device: torch.device) -> None:
        low, high, scale = (spread(values, shape, "domain") for values in (spec.low, spec.high, spec.scale))
        movable, levels = high > low, np.zeros_like(low)
        movable[list(spec.immutable)] = False
        levels[[*spec.integer, *(k for group in spec.one_hot for k in group)]] = 1
        if spec.eight_bit:
            levels = 255 / np.where(high > low, high - low, 1)

        def tensor(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values.astype(np.float32)).to(device)

        self.unit, self.is_discrete = spec.unit, bool(levels[movable].any())
        self._low, self._high = tensor(_float32_above(low)), tensor(-_float32_above(-high))
        self._outer_low, self._outer_high = tensor(-_float32_above(-low)), tensor(_float32_above(high))
        self._scale, self._inverse = tensor(movable * scale * spec.unit), tensor(movable / scale / spec.unit)
        self._width = float(np.max(movable * (high - low) / scale / spec.unit)) or 1.0
        self._origin, self._levels = tensor(low * spec.eight_bit), tensor(np.where(levels > 0, levels, 1))
        self._on_grid = tensor(levels) > 0
        self._groups = [torch.tensor(group, device=device) for group in spec.one_hot if movable[group[0]]]
        self._exact_scale, self._exact_levels, self._movable = scale, levels, movable

    def box(self, clean: Tensor) -> Box:
        lower, upper = ((edge - clean).mul_(self._inverse) for edge in (self._low, self._high))
        return Box(lower.clamp_max_(0), upper.clamp_min_(0), self._width)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        low, high = self._low.minimum(clean), self._high.maximum(clean)
        free = torch.addcmul(clean, delta, self._scale).clamp_(low, high)
        if not self.is_discrete:
            return free
        level, own = ((values - self._origin).mul_(self._levels).round_() for values in (free, clean))
        snapped = torch.where(level == own, clean, level / self._levels + self._origin)
        point = torch.where(self._on_grid, snapped.clamp_(low, high), free)
        for group in self._groups:  # raising one other category switches to it, and raising none stays
            own = 1e-3 * clean[:, group]
            winner = (free[:, group] - own).maximum(own).argmax(1, keepdim=True)
            point[:, group] = torch.zeros_like(point[:, group]).scatter_(1, winner, 1.0)
        return point

    def offset(self, point: Tensor, clean: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.sub(point, clean, out=out).mul_(self._inverse)

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        return self._keeps_to(point, clean, self._low, self._high)

    def _keeps_to(self, point: Tensor, clean: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """An end of a range that float32 cannot hold may be rounded outwards."""
        low = self._outer_low.minimum(low).where(low <= self._low, low)
        high = self._outer_high.maximum(high).where(high >= self._high, high)
        level = (point - self._origin) * self._levels
        is_level = (level - level.round()).abs() <= torch.where(self._levels == 1, 0, 0.01)
        allowed = (self._scale > 0) & (low <= point) & (point <= high) & (is_level | ~self._on_grid)
        valid = ((point == clean) | allowed).all(1)
        for group in self._groups:
            valid &= point[:, group].sum(1) == 1
        return valid

    def pull_back_(self, gradient: Tensor) -> Tensor:
        return gradient.mul_(self._scale)

    def change(self, point: NDArray[Any], clean: NDArray[Any]) -> Tensor:
        delta, levels = point.astype(np.float64) - clean, self._exact_levels
        whole = np.rint(delta * levels) / np.where(levels > 0, levels, 1)
        return torch.from_numpy(np.where(levels > 0, whole, delta) / self._exact_scale)

    def grain(self, like: Tensor) -> Tensor:
        return self._inverse / self._levels * self._on_grid

    def relaxed(self) -> Domain:
        relaxed = copy(self)
        relaxed.is_discrete = False
        return relaxed


@dataclass(frozen=True)
class _Room:
    """What each feature of some clean rows may do: its least and largest value, and its two costs."""

    clean: Tensor
    low: Tensor
    high: Tensor
    rise: Tensor
    fall: Tensor
    on_host: Rows

    def costs(self, rises: Tensor) -> Tensor:
        return self.rise.where(rises, self.fall)


class LimitedDomain(ConstrainedDomain):
    """With one-way features, costs, relations, derived features or missing values.

    A perturbation is the change times its cost, so that norms stay symmetric, and is 0 in a derived feature.
    Relations and formulas are worked out on the host.
    """

    may_spread = True
    """Whether a repair may change more than the solver did, such as the other side of a sum."""

    def __init__(self, spec: DomainSpec, shape: Sequence[int], device: torch.device) -> None:
        self._derived = spec.computed
        self._values = [entry.feature for entry in spec.missing]
        self._flags = [entry.flag for entry in spec.missing]
        kept = [
            m.flag for m in spec.missing if m.feature in spec.immutable or not (m.may_fill or m.may_blank)
        ]
        fixed, whole = (*spec.immutable, *self._derived, *kept), (*spec.integer, *self._flags)
        super().__init__(spec.model_copy(update={"immutable": fixed, "integer": whole}), shape, device)
        self.spec, self.relations, features = spec, Relations(spec), np.arange(len(self._movable))
        self.is_discrete |= bool(spec.relations)
        self.is_whole = (self._exact_levels == 1) & ~np.isin(features, self._derived)
        self.repair = self._repair()

        def marks(chosen: Sequence[int]) -> Tensor:
            return torch.from_numpy(np.isin(features, chosen)).to(device)

        self._never_falls = marks([*spec.rising, *(m.flag for m in spec.missing if not m.may_fill)])
        self._never_rises = marks([*spec.falling, *(m.flag for m in spec.missing if not m.may_blank)])
        self._one_way_groups = [group for group in self._groups if self._never_falls[group].any()]
        self._is_flag, self._is_fixed = marks(self._flags), self._scale == 0
        self._fills = marks([m.feature for m in spec.missing if m.may_fill]) & ~self._is_fixed
        self.switches = self._is_flag & ~self._is_fixed
        """The flags that may change."""

        self._exact_costs = np.ones((2, len(features)))
        for feature, *costs in spec.costs:
            self._exact_costs[:, feature] = costs
        self._rise, self._fall = torch.from_numpy(self._exact_costs).to(self._low)
        widths = (self._high - self._low) * self._inverse
        self._width = float((widths * self._rise.maximum(self._fall)).max()) or 1.0
        self._free = torch.ones_like(widths)
        self._free[self._values] = (_FREE * widths[self._flags] / widths[self._values]).nan_to_num(1, 1)
        self._free[self._free == 0] = 1
        self._last_room: _Room | None = None

    def _repair(self) -> Repair | None:
        is_needed = self.relations.spec.relations or self._derived
        return Repair(self.relations, self.is_whole, self._exact_scale) if is_needed else None

    def _is_missing(self, point: Tensor) -> Tensor:
        """At the features of the values, not at their flags."""
        missing = torch.zeros_like(point, dtype=torch.bool)
        missing[:, self._values] = point[:, self._flags] > 0.5
        return missing

    def _room(self, clean: Tensor) -> _Room:
        """A solver asks about the same rows at every step."""
        if (room := self._last_room) is not None and room.clean.equal(clean):
            return room
        clean = clean.detach().clone()
        missing = self._is_missing(clean)
        never_falls, never_rises = (
            torch.where(missing, ~self._fills, self._is_fixed | way)
            for way in (self._never_falls, self._never_rises)
        )
        for group in self._one_way_groups:
            never_rises[:, group] |= (self._never_falls[group] & (clean[:, group] > 0)).any(1, keepdim=True)
        low = clean.where(never_falls, self._low.minimum(clean))
        high = clean.where(never_rises, self._high.maximum(clean))
        rise, fall = (self._free.where(missing, costs) for costs in (self._rise, self._fall))
        x, *others = map(on_host, (clean, low, high, rise * self._inverse, fall * self._inverse))
        rows = Rows(x, self.relations.hold(x), x, *others)
        self._last_room = room = _Room(clean, low, high, rise, fall, rows)
        return room

    def edges(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the largest value that each feature of each row may take."""
        room = self._room(clean)
        return room.low.clone(), room.high.clone()

    def rows(self, point: Tensor, clean: Tensor) -> Rows:
        """On the host. A value that is missing at the point has no room."""
        rows = replace(self._room(clean).on_host, x=on_host(point))
        if self._flags:
            missing = self._is_missing(point).cpu().numpy()
            rows.low, rows.high = (np.where(missing, rows.clean, edge) for edge in (rows.low, rows.high))
        return rows

    def box(self, clean: Tensor) -> Box:
        room = self._room(clean)
        return Box(self.offset(room.low, clean), self.offset(room.high, clean), self._width)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        room, delta = self._room(clean), delta.detach().where(~self._is_fixed, 0)
        if self.spec.costs or self._flags:
            delta /= room.costs(delta > 0)
        if self._groups:  # a category that cannot be entered must not keep another from winning
            delta *= room.low < room.high
        return self._settled(super().place(room.clean, delta), room)

    def settled(self, point: Tensor, clean: Tensor) -> Tensor:
        """The valid point for one that has whole numbers and allowed categories where they are due."""
        return self._settled(point, self._room(clean))

    def _settled(self, point: Tensor, room: _Room) -> Tensor:
        point = point.clamp(room.low, room.high)
        if self._flags:
            point = room.clean.where(self._is_missing(point), point)
        if self.repair is None:
            return point
        return torch.from_numpy(self.repair(self.rows(point, room.clean), self.may_spread)).to(point)

    def offset(self, point: Tensor, clean: Tensor, out: Tensor | None = None) -> Tensor:
        offset = super().offset(point, clean, out)
        if not (self.spec.costs or self._flags):
            return offset
        return offset.mul_(
            self._free.where(self._is_missing(clean), self._rise.where(point > clean, self._fall))
        )

    def stretched(self, point: Tensor, clean: Tensor, share: float) -> Tensor:
        """A filled value stays, since it is no part of the distance."""
        outwards = super().offset(point, clean).masked_fill_(self._is_missing(clean), 0)
        return self.settled(super().place(point, share * outwards), clean)

    def is_in_reach(self, point: Tensor, clean: Tensor) -> Tensor:
        room, others = self._room(clean), point.clone()
        others[:, self._derived] = clean[:, self._derived]
        is_left = ((point == clean) | ~self._is_missing(point)).all(1)
        return self._keeps_to(others, clean, room.low, room.high) & is_left

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        rows, x = self._room(clean).on_host, on_host(point)
        follows = (self.relations.derive_(x.copy(), rows.clean) == x).all(1) & np.isfinite(x).all(1)
        holds = (self.relations.hold(x) | ~rows.applies).all(1)
        return self.is_in_reach(point, clean) & torch.from_numpy(follows & holds).to(point.device)

    def pull_back_at_(self, gradient: Tensor, point: Tensor, clean: Tensor) -> Tensor:
        if self._derived:
            gradient.copy_(torch.from_numpy(self.relations.pull_back_(on_host(gradient), on_host(point))))
        if self._flags:  # the model has no gradient in whether a value is there, and a filled one is free
            gradient.masked_fill_(self._is_flag | self._is_missing(point) | self._is_missing(clean), 0)
        return self.pull_back_(gradient).div_(self._costs_ahead(gradient, point, clean))

    def push_forward(self, gradient: Tensor, point: Tensor, clean: Tensor) -> Tensor:
        """From what `pull_back_at_` gave to the gradient in the features that can move."""
        return gradient.mul(self._inverse).mul_(self._costs_ahead(gradient, point, clean))

    def _costs_ahead(self, gradient: Tensor, point: Tensor, clean: Tensor) -> Tensor:
        """A feature that has not moved is about to move against the gradient."""
        return torch.where((point > clean).where(point != clean, gradient < 0), self._rise, self._fall)

    def change(self, point: NDArray[Any], clean: NDArray[Any]) -> Tensor:
        change = super().change(point, clean).numpy()
        change *= np.where(change > 0, *self._exact_costs)
        change[:, self._derived] = 0
        change[:, self._values] *= (point[:, self._flags] < 0.5) & (clean[:, self._flags] < 0.5)
        return torch.from_numpy(change)

    def grain(self, like: Tensor) -> Tensor:
        return super().grain(like).mul(self._rise.maximum(self._fall))

    def grains(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return super().grain(like) * self._rise, super().grain(like) * self._fall

    def relaxed(self) -> Domain:
        """Without relations too, and with missing values as they are."""
        relaxed = copy(self)
        relaxed.is_discrete, relaxed._last_room = False, None
        relaxed._is_fixed, relaxed._fills = self._is_fixed | self._is_flag, torch.zeros_like(self._fills)
        relaxed.relations = Relations(self.spec.model_copy(update={"relations": ()}))
        relaxed.repair = relaxed._repair()
        return relaxed

    def without_spreading(self) -> "LimitedDomain":
        """The same points, reached by repairs that only take back a part of the change."""
        domain = copy(self)
        domain.may_spread = False
        return domain


def on_host(values: Tensor) -> Values:
    return values.detach().cpu().numpy().astype(np.float64)


def _float32_above(values: NDArray[np.float64]) -> NDArray[np.float32]:
    rounded = values.astype(np.float32)
    return np.where(rounded < values, np.nextafter(rounded, np.float32(np.inf)), rounded)
