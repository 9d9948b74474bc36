"""A family of transformations: what a row of parameters does to an input, and how strong it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from advfrontier.engine.transforms.canvas import Canvas

THROWS = 16
"""Uniform numbers that one random proposal may use."""
ROUNDING = 1 + 1e-6
"""A budget is a double, and parameters are singles."""


class Family(ABC):
    size: int
    limit: float | None = 1.0
    unit = "share of the budget"
    needs_gradients = False
    """Whether it has too many parameters for a search by queries to be trusted."""
    usual_gain = 0.05
    """The most that such a search should then add to sound gradients, as a share of the samples attacked."""

    @abstractmethod
    def points(self, clean: Tensor, parameters: Tensor) -> Tensor:
        """Differentiable in the parameters. Both have one row for each input."""

    @abstractmethod
    def allows(self, parameters: Tensor) -> Tensor:
        """Whether each row is within the budget."""

    def strength(self, parameters: Tensor) -> Tensor:
        return torch.zeros_like(parameters[:, 0])


class ImageFamily(Family):
    """Its parameters lie in a box about 0, which is the identity."""

    limit: float

    def __init__(self, canvas: Canvas, reach: Sequence[float]) -> None:
        self.canvas, self.size = canvas, len(reach)
        self.reach = torch.tensor(reach, dtype=torch.float32, device=canvas.device)
        """The box's half-widths. 0 marks a parameter that a change of strength leaves alone."""
        self.pace = self.reach
        """The first step of a gradient search."""
        self._is_free = self.reach > 0

    @abstractmethod
    def change(self, images: Tensor, parameters: Tensor) -> Tensor: ...

    def points(self, clean: Tensor, parameters: Tensor) -> Tensor:
        return self.canvas.points(self.change(self.canvas.images(clean), parameters), clean)

    def share(self, parameters: Tensor) -> Tensor:
        """Of the budget, as a column."""
        return torch.where(self._is_free, parameters.abs() / self.reach, 0).amax(1, keepdim=True)

    def strength(self, parameters: Tensor) -> Tensor:
        return self.share(parameters)[:, 0] * self.limit

    def allows(self, parameters: Tensor) -> Tensor:
        return (parameters.abs() <= self.reach * ROUNDING).all(1)

    def scaled(self, parameters: Tensor, factor: Tensor | float) -> Tensor:
        return torch.where(self._is_free, parameters * factor, parameters)

    def clipped(self, parameters: Tensor) -> Tensor:
        return torch.where(self._is_free, parameters.clamp(-self.reach, self.reach), parameters)

    def grid(self, fineness: int) -> Tensor:
        """From weak to strong. Only a family of few parameters has one."""
        raise NotImplementedError

    def lattice(self, counts: Sequence[int]) -> Tensor:
        """So many even steps along each axis, without the identity. Of equal strengths, corners are first."""
        axes = [
            torch.linspace(-1, 1, count, dtype=torch.float64).tolist() if free else [0.0]
            for count, free in zip(counts, self._is_free.tolist(), strict=True)
        ]
        nodes = sorted(product(*axes), key=lambda node: (round(max(map(abs, node)), 9), -math.hypot(*node)))
        return torch.tensor(nodes[1:]).to(self.reach) * self.reach

    def drawn(self, throws: Tensor) -> Tensor:
        """Anywhere in the box, and often on its faces."""
        return self.clipped((3 * throws[:, : self.size] - 1.5) * self.reach)

    def proposed(self, parameters: Tensor, throws: Tensor, progress: float) -> Tensor:
        """A random neighbour, the nearer the further the search has come."""
        step = (2 * throws[:, : self.size] - 1) ** 3 * 0.8 * 0.1**progress
        return self.clipped(parameters + step * self.reach)

    def opening(self, clean: Tensor, ascent: Tensor, share: Tensor) -> Tensor:
        """Parameters at the full budget that, scaled to `share`, move the input far along `ascent`."""
        identity = clean.new_zeros(len(clean), self.size, requires_grad=True)
        return torch.autograd.grad(self.points(clean, identity), identity, ascent)[0].sign() * self.reach


def random_block(shape: Sequence[int], throws: Tensor, progress: float, largest: float = 0.6) -> Tensor:
    """Rows of a field `(channels, ...)`: a sign for each channel inside a box, and 0 outside it.

    The box's side falls from the share `largest` of the field's. It may overhang, so that edges are not rare.
    """
    channels, *sides = shape
    picks = torch.arange(channels, device=throws.device) % (throws.shape[1] - len(sides))
    block = torch.where(throws[:, len(sides) + picks] < 0.5, -1.0, 1.0)
    for axis, side in enumerate(sides):
        width = max(1, round(side * largest * 0.15**progress))
        start = (throws[:, axis, None] * (side + width - 1)).floor() - (width - 1)
        places = torch.arange(side, device=throws.device)
        inside = (places >= start) & (places < start + width)
        block = block[..., None] * inside.view(len(throws), *[1] * (axis + 1), side)
    return block.flatten(1)


def with_block(field: Tensor, block: Tensor) -> Tensor:
    """The block's values inside it, or their opposites if the field has them all already."""
    inside = block != 0
    is_idle = ((field == block) | ~inside).all(1, keepdim=True)
    return torch.where(inside, torch.where(is_idle, -block, block), field)


class FieldFamily(ImageFamily):
    """A field of parameters, each within one bound."""

    needs_gradients = True

    def __init__(self, canvas: Canvas, shape: tuple[int, ...], bound: float) -> None:
        super().__init__(canvas, [bound] * math.prod(shape))
        self.shape, self.limit = shape, bound

    def proposed(self, parameters: Tensor, throws: Tensor, progress: float) -> Tensor:
        return with_block(parameters, random_block(self.shape, throws, progress) * self.reach)
