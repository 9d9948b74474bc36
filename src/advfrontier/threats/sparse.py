"""The norms whose smallest perturbations move few features: l0 and l1."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.threats.domain import Box
from advfrontier.threats.norm import Norm
from advfrontier.threats.rowwise import TINY, at_least, largest_mask, peak, total, water_level


def _fill_in_order(priority: Tensor, slopes: Tensor, room: Tensor, gap: Tensor) -> Tensor:
    """Saturate features by falling priority; the last one takes only what is left of the gap."""
    order = priority.argsort(dim=1, descending=True, stable=True)
    slopes, room = slopes.gather(1, order), room.gather(1, order)
    gains = slopes * room
    left = gap - (gains.cumsum(1) - gains)
    moves = torch.minimum(left.clamp_min_(0) / slopes.clamp_min(TINY), room)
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

    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        shrinkage = torch.minimum(delta, weight)
        return delta.sub_(torch.maximum(shrinkage, -weight, out=shrinkage))

    def _cheapest_moves(self, slopes: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return _fill_in_order(slopes, slopes, room, gap)

    def draw(
        self, rng: np.random.Generator, radius: float, lower: NDArray[np.float32], upper: NDArray[np.float32]
    ) -> NDArray[np.float64]:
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

    def _cheapest_moves(self, slopes: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        return _fill_in_order(slopes * room, slopes, room, gap)

    def draw(
        self, rng: np.random.Generator, radius: float, lower: NDArray[np.float32], upper: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        chosen = rng.choice(lower.size, min(math.ceil(radius), lower.size), replace=False)
        delta = np.zeros(lower.size)
        delta[chosen] = rng.uniform(lower[chosen], upper[chosen])
        return delta
