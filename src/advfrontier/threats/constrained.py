"""Domains other than the unit box: any bounds and scales, fixed features, whole numbers and categories.

Points stay in the user's own units, so that a feature that is left alone keeps its bits. Only
perturbations are rescaled, to the ranges of about 1 for which the solvers' constants are written.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.runs.problem import DomainFacts, spread
from advfrontier.threats.domain import Box, Domain


def domain_of(facts: DomainFacts, shape: Sequence[int], device: torch.device) -> Domain:
    return Domain() if facts == DomainFacts(l0=facts.l0) else ConstrainedDomain(facts, shape, device)


class ConstrainedDomain(Domain):
    def __init__(self, facts: DomainFacts, shape: Sequence[int], device: torch.device) -> None:
        low, high, scale = (
            spread(values, shape, "domain") for values in (facts.low, facts.high, facts.scale)
        )
        movable, levels = high > low, np.zeros_like(low)
        movable[list(facts.immutable)] = False
        levels[[*facts.integer, *(k for group in facts.one_hot for k in group)]] = 1
        if facts.eight_bit:
            levels = 255 / np.where(high > low, high - low, 1)

        def tensor(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values.astype(np.float32)).to(device)

        self.unit, self.is_discrete = facts.unit, bool(levels[movable].any())
        self._low, self._high = tensor(_float32_above(low)), tensor(-_float32_above(-high))
        self._scale, self._inverse = (
            tensor(movable * scale * facts.unit),
            tensor(movable / scale / facts.unit),
        )
        self._width = float(np.max(movable * (high - low) / scale / facts.unit)) or 1.0
        self._origin, self._levels = tensor(low * facts.eight_bit), tensor(np.where(levels > 0, levels, 1))
        self._on_grid = tensor(levels) > 0
        self._groups = [torch.tensor(group, device=device) for group in facts.one_hot if movable[group[0]]]
        self._exact_scale, self._exact_levels = scale, levels

    def box(self, clean: Tensor) -> Box:
        lower, upper = ((edge - clean).mul_(self._inverse) for edge in (self._low, self._high))
        return Box(lower.clamp_max_(0), upper.clamp_min_(0), self._width)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        free = torch.addcmul(clean, delta, self._scale)
        free.clamp_(self._low.minimum(clean), self._high.maximum(clean))
        if not self.is_discrete:
            return free
        level, own = ((values - self._origin).mul_(self._levels).round_() for values in (free, clean))
        snapped = torch.where(level == own, clean, level / self._levels + self._origin)
        point = torch.where(
            self._on_grid, snapped.clamp_(self._low.minimum(clean), self._high.maximum(clean)), free
        )
        for group in self._groups:  # a tie goes to the newcomer, so that one feature's move can switch
            winner = (free[:, group] - 1e-3 * clean[:, group]).argmax(1, keepdim=True)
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
