"""The set of valid inputs: bounds and scales, fixed features, whole numbers, categories, and other limits.

Points stay in the user's own units, so that a feature that is left alone keeps its bits. Only
perturbations are rescaled, to the ranges of about 1 for which the solvers' constants are written.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread
from advfrontier.threats.relations import Relations, Values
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


class LimitedDomain(ConstrainedDomain):
    """With one-way features, costs, relations, derived features or missing values.

    A perturbation is the change times its cost, so that norms stay symmetric, and is 0 in a derived feature.
    Relations and formulas are worked out on the host.
    """

    may_spread = True
    """Whether a repair may change more than the solver did, such as the other side of a sum."""

    def __init__(self, spec: DomainSpec, shape: Sequence[int], device: torch.device) -> None:
        self._derived = [derived.feature for derived in spec.derived]
        kept = [entry.flag for entry in spec.missing if not (entry.may_fill or entry.may_blank)]
        kept += [entry.flag for entry in spec.missing if entry.feature in spec.immutable]
        fixed, whole = (
            (*spec.immutable, *self._derived, *kept),
            (*spec.integer, *(m.flag for m in spec.missing)),
        )
        super().__init__(spec.model_copy(update={"immutable": fixed, "integer": whole}), shape, device)
        self.spec, self.relations, count = spec, Relations(spec), len(self._movable)
        self.is_discrete |= bool(spec.relations)
        self.is_whole = (self._exact_levels == 1) & ~np.isin(np.arange(count), self._derived)

        def marks(features: Sequence[int]) -> Tensor:
            return torch.from_numpy(np.isin(np.arange(count), features)).to(device)

        self._values = [entry.feature for entry in spec.missing]
        self._flags = [entry.flag for entry in spec.missing]
        self._never_falls = marks([*spec.rising, *(m.flag for m in spec.missing if not m.may_fill)])
        self._never_rises = marks([*spec.falling, *(m.flag for m in spec.missing if not m.may_blank)])
        self._one_way_groups = [group for group in self._groups if self._never_falls[group].any()]
        self._is_flag, self._is_relaxed = marks(self._flags), False
        self._fills = marks([m.feature for m in spec.missing if m.may_fill and self._movable[m.flag]])
        self._exact_costs = np.ones((2, count))
        for feature, *costs in spec.costs:
            self._exact_costs[:, feature] = costs
        self._rise, self._fall = torch.from_numpy(self._exact_costs).to(self._low)
        widths = (self._high - self._low) * self._inverse
        self._width = float((widths * self._rise.maximum(self._fall)).max()) or 1.0
        self._free = torch.ones_like(widths)
        self._free[self._values] = (_FREE * widths[self._flags] / widths[self._values]).nan_to_num(1, 1)
        self._free[self._free == 0] = 1
        self.repair = None
        if spec.relations or spec.derived:
            self.repair = Repair(self.relations, self.is_whole, self._exact_scale)

    def is_missing(self, point: Tensor) -> Tensor:
        """At the features of the values, not at their flags."""
        missing = torch.zeros_like(point, dtype=torch.bool)
        missing[:, self._values] = point[:, self._flags] > 0.5
        return missing

    def edges(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the largest value that each feature of each row may take."""
        is_fixed = (self._scale == 0) | (self._is_flag & self._is_relaxed)
        never_falls, never_rises = is_fixed | self._never_falls, is_fixed | self._never_rises
        if self._flags:
            missing, stays = self.is_missing(clean), is_fixed | ~self._fills | self._is_relaxed
            never_falls, never_rises = stays.where(missing, never_falls), stays.where(missing, never_rises)
        for group in self._one_way_groups:
            is_held = torch.zeros_like(clean, dtype=torch.bool)
            is_held[:, group] = (self._never_falls[group] & (clean[:, group] > 0)).any(1, keepdim=True)
            never_rises = never_rises | is_held
        low, high = self._low.minimum(clean), self._high.maximum(clean)
        return clean.where(never_falls, low), clean.where(never_rises, high)

    def _costs(self, rises: Tensor, clean: Tensor) -> Tensor:
        costs = self._rise.where(rises, self._fall)
        return self._free.where(self.is_missing(clean), costs) if self._flags else costs

    def box(self, clean: Tensor) -> Box:
        low, high = self.edges(clean)
        return Box(self.offset(low, clean), self.offset(high, clean), self._width)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        clean, delta = clean.detach(), delta.detach()
        low, high = self.edges(clean)
        delta = delta.where(low < high, 0) / self._costs(delta > 0, clean)
        return self._settled(super().place(clean, delta), clean, low, high)

    def settled(self, point: Tensor, clean: Tensor) -> Tensor:
        """The valid point for one that has whole numbers and allowed categories where they are due."""
        return self._settled(point, clean, *self.edges(clean))

    def _settled(self, point: Tensor, clean: Tensor, low: Tensor, high: Tensor) -> Tensor:
        if self._flags:
            missing = self.is_missing(point.clamp(low, high))
            low, high = clean.where(missing, low), clean.where(missing, high)
        point = point.clamp(low, high)
        if self.repair is None:
            return point
        x, origin = on_host(point), on_host(clean)
        if len(rows := np.flatnonzero(self.repair.suspects(x, origin))):
            index = torch.from_numpy(rows).to(point.device)
            ways = (self._is_flag.new_tensor(way).expand(len(rows), x.shape[1]) for way in (True, False))
            rise, fall = (on_host(self._costs(rises, clean[index]) * self._inverse) for rises in ways)
            suspects = Rows(x[rows], origin[rows], on_host(low[index]), on_host(high[index]), rise, fall)
            x[rows] = self.repair(suspects, self.may_spread)
        return torch.from_numpy(x).to(point)

    def offset(self, point: Tensor, clean: Tensor, out: Tensor | None = None) -> Tensor:
        return super().offset(point, clean, out).mul_(self._costs(point > clean, clean))

    def stretched(self, point: Tensor, clean: Tensor, share: float) -> Tensor:
        further = super().place(point, share * super().offset(point, clean))
        return self.settled(further, clean)

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        others = point.clone()
        others[:, self._derived] = clean[:, self._derived]
        valid = self._keeps_to(others, clean, *self.edges(clean))
        valid &= ((point == clean) | ~self.is_missing(point)).all(1)
        x, origin = on_host(point), on_host(clean)
        follows = (self.relations.derive_(x.copy(), origin) == x).all(1) & np.isfinite(x).all(1)
        holds = (self.relations.hold(x) | ~self.relations.hold(origin)).all(1)
        return valid & torch.from_numpy(follows & holds).to(valid)

    def pull_back_at_(self, gradient: Tensor, point: Tensor, clean: Tensor) -> Tensor:
        if self._derived:
            gradient.copy_(torch.from_numpy(self.relations.pull_back_(on_host(gradient), on_host(point))))
        if self._flags:  # the model has no gradient in whether a value is there
            gradient.masked_fill_(self._is_flag | self.is_missing(point) | self.is_missing(clean), 0)
        rises = (point > clean).where(point != clean, gradient < 0)
        return self.pull_back_(gradient).div_(self._costs(rises, clean))

    def change(self, point: NDArray[Any], clean: NDArray[Any]) -> Tensor:
        change = super().change(point, clean).numpy()
        change *= np.where(change > 0, *self._exact_costs)
        change[:, self._derived] = 0
        change[:, self._values] *= (point[:, self._flags] < 0.5) & (clean[:, self._flags] < 0.5)
        return torch.from_numpy(change)

    def grain(self, like: Tensor) -> Tensor:
        return super().grain(like) * self._rise.maximum(self._fall)

    def relaxed(self) -> Domain:
        """Without relations too, and with missing values as they are."""
        relaxed = copy(self)
        relaxed.is_discrete, relaxed._is_relaxed = False, True
        relaxed.relations = Relations(self.spec.model_copy(update={"relations": ()}))
        relaxed.repair = (
            Repair(relaxed.relations, self.is_whole, self._exact_scale) if self._derived else None
        )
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
