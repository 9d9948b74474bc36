"""The set of valid inputs, and the room that it leaves around each of them."""

from dataclasses import dataclass

import torch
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


@dataclass(frozen=True)
class Domain:
    low: float = 0.0
    high: float = 1.0

    def box(self, clean: Tensor) -> Box:
        return Box(self.low - clean, self.high - clean, self.high - self.low)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        """The valid input for a perturbation. Clipping again matters, because `clean + delta` rounds."""
        return (clean + delta).clamp_(self.low, self.high)
