"""The set of valid inputs, and the room that it leaves around each of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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
