"""The set of valid inputs: bounds and scales, fixed features, whole numbers and categories.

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

    def box(self, clean: Tensor) -> Box:
        return Box(0 - clean, 1 - clean, 1.0)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        """The valid input for a perturbation. Clipping again matters, because `clean + delta` rounds."""
        return (clean + delta).clamp_(0, 1)

    def offset(self, point: Tensor, clean: Tensor, out: Tensor | None = None) -> Tensor:
        """The perturbation that leads to a point."""
        return torch.sub(point, clean, out=out)

    def inputs(self, clean: Tensor, point: Tensor) -> Tensor:
        """What the model is given. That is the point itself, unless points are a threat's parameters."""
        return point

    def origin(self, point: Tensor, clean: Tensor) -> Tensor:
        """The start of the ray along which a point grows weaker or stronger."""
        return clean

    def pull_back_(self, gradient: Tensor) -> Tensor:
        """From a gradient in the point to one in the perturbation."""
        return gradient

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
        self._exact_scale, self._exact_levels = scale, levels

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


def _float32_above(values: NDArray[np.float64]) -> NDArray[np.float32]:
    rounded = values.astype(np.float32)
    return np.where(rounded < values, np.nextafter(rounded, np.float32(np.inf)), rounded)
