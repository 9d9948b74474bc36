"""Threats beyond norms as the oracle sees them: what parameters do to an input, and their strength."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from advfrontier.errors import InputError
from advfrontier.runs.manifest import DataMetadata, channel_axis, spread
from advfrontier.threats.domain import Box, Domain
from advfrontier.threats.norms import Linf

UNIFORMS = 16
"""The uniform numbers that one random proposal may use."""
_MOST_UNITS_IN_A_RANGE = 100
"""Data with no bounds is given a range of 201 times its own."""

Change = Callable[[Tensor, Tensor], Tensor]
"""From images in 0..1, and a row of parameters for each, to images."""


class Transformation(Linf, Domain):
    """A box of parameters about 0, which is the identity. It is both the norm and the domain of its search.

    A solver's perturbation is a row of parameters, and its size is the strength: the largest share of a bound
    that is used, times `limit`. Only `inputs` leads from there to what the model is given.
    """

    needs_gradients = False
    """Whether it has too many parameters for a search by queries to be trusted."""
    usual_gain = 0.05
    """The most that such a search should then add to sound gradients, as a share of the samples attacked."""
    signature: tuple[float, ...] = ()
    """Of a user's threat: figures that change if its code does."""

    def __init__(self, name: str, bounds: Sequence[float], limit: float, device: torch.device) -> None:
        self.name, self.limit, self.dimension = name, limit, len(bounds)
        self.bounds = torch.tensor(bounds, dtype=torch.float32, device=device)
        """0 marks a parameter that a change of strength leaves alone, such as a patch's place."""
        self.step_sizes = self.bounds
        """Of the first step along a gradient."""
        self._is_free = self.bounds > 0

    @abstractmethod
    def inputs(self, clean: Tensor, point: Tensor) -> Tensor:
        """The valid inputs for these rows of parameters, in which they are differentiable."""

    def share(self, parameters: Tensor) -> Tensor:
        """Of the limit, as a column."""
        bounds = self.bounds.to(parameters)
        return torch.where(bounds > 0, parameters.abs() / bounds, 0).amax(1, keepdim=True)

    def size(self, delta: Tensor) -> Tensor:
        return self.share(delta) * self.limit

    def scaled(self, parameters: Tensor, factor: Tensor | float) -> Tensor:
        return torch.where(self._is_free, parameters * factor, parameters)

    def clipped(self, parameters: Tensor) -> Tensor:
        return torch.where(self._is_free, parameters.clamp(-self.bounds, self.bounds), parameters)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * self.step_sizes

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        edge = self.bounds * (radius / self.limit)
        return torch.where(self._is_free, delta.clamp(-edge, edge), delta)

    def box(self, clean: Tensor) -> Box:
        edge = self.bounds.where(self._is_free, torch.inf).expand_as(clean)
        return Box(-edge, edge, 2 * self.limit)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        return self.clipped(clean + delta)

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        """`inputs` makes a valid input of any parameters."""
        return point.isfinite().all(1)

    def origin(self, point: Tensor, clean: Tensor) -> Tensor:
        return self.scaled(point, 0)

    def proposed(self, parameters: Tensor, uniforms: Tensor, progress: float) -> Tensor:
        """A random neighbour, the nearer the further the search has come."""
        step = (2 * uniforms[:, : self.dimension] - 1) ** 3 * 0.8 * 0.1**progress
        return self.clipped(parameters + step * self.bounds)


class Canvas:
    """Samples as images `[rows, channels, height, width]` in 0..1, whatever their layout and bounds."""

    def __init__(self, threat: str, data: DataMetadata, domain: Domain, device: torch.device) -> None:
        shape, spec = data.shape, data.domain
        self.threat, self.device, self._domain = threat, device, domain
        self._is_last = channel_axis(shape) == 2
        planes = (shape[2], *shape[:2]) if self._is_last else (1,) * (3 - len(shape)) + shape
        if spec.immutable or spec.one_hot or spec.has_limits:
            raise InputError(f"{threat} changes whole images, but the data is a table. Leave {threat} out.")
        if len(planes) != 3 or min(planes[1:]) < 2:
            raise InputError(f"{threat} is for images, but a sample has shape {shape}. Leave {threat} out.")
        self.shape = self.channels, self.height, self.width = planes

        edges = np.array([spread(edge, shape, "bound") for edge in (spec.low, spec.high)], np.float32)
        planes_of_edges = self._planes(torch.from_numpy(edges).to(device))
        corners = planes_of_edges[:, :, :1, :1]
        self._low, self._span = corners[0], corners[1] - corners[0]
        widest = _MOST_UNITS_IN_A_RANGE * spec.unit * max(spec.scale)
        if (planes_of_edges != corners).any() or not 0 < self._span.min() < widest:
            raise InputError(
                f"{threat} needs to know black and white, but the data has no one range for each channel. "
                "Give its bounds."
            )
        self._is_unit_box = set(spec.low) == {0} and set(spec.high) == {1}

    def check_channels(self, allowed: Sequence[int], fix: str = "") -> None:
        if allowed and self.channels not in allowed:
            wanted = " or ".join({1: "grey", 3: "RGB"}.get(count, f"{count}-channel") for count in allowed)
            has = "are grey" if self.channels == 1 else f"have {self.channels} channels"
            fix = fix or f"Leave {self.threat} out."
            raise InputError(f"{self.threat} needs {wanted} images, but these {has}. {fix}")

    def check_fits(self, what: str, side: float) -> None:
        if side > min(self.height, self.width):
            raise InputError(
                f"{what} is too much for images of {self.height} by {self.width}. Give fewer pixels."
            )

    def images(self, points: Tensor) -> Tensor:
        planes = self._planes(points)
        return planes if self._is_unit_box else ((planes - self._low) / self._span).clamp(0, 1)

    def gradients(self, gradient: Tensor) -> Tensor:
        """From a gradient in the points to one in the images."""
        return self._planes(gradient) * self._span

    def points(self, images: Tensor, clean: Tensor) -> Tensor:
        """The valid inputs that show these images. A gradient passes straight through any rounding."""
        planes = images.clamp(0, 1)
        if not self._is_unit_box:
            planes = self._planes(clean) + (planes - self.images(clean)) * self._span
        points = (planes.permute(0, 2, 3, 1) if self._is_last else planes).flatten(1).contiguous()
        if self._is_unit_box and not self._domain.is_discrete:
            return points
        valid = self._domain.place(clean, self._domain.offset(points.detach(), clean))
        return valid + (points - points.detach())

    def _planes(self, points: Tensor) -> Tensor:
        if self._is_last:
            return points.reshape(-1, self.height, self.width, self.channels).permute(0, 3, 1, 2)
        return points.reshape(-1, self.channels, self.height, self.width)


class ImageTransformation(Transformation):
    def __init__(self, canvas: Canvas, change: Change, bounds: Sequence[float], limit: float) -> None:
        super().__init__(canvas.threat, bounds, limit, canvas.device)
        self.canvas, self.apply = canvas, change

    def inputs(self, clean: Tensor, point: Tensor) -> Tensor:
        return self.canvas.points(self.apply(self.canvas.images(clean), point), clean)


class FewParameters(ImageTransformation):
    """So few that queries can cover them. For each fineness, `steps` has the grid's steps a side, by axis."""

    def __init__(
        self,
        canvas: Canvas,
        change: Change,
        bounds: Sequence[float],
        limit: float,
        steps: Sequence[Sequence[int]],
    ) -> None:
        super().__init__(canvas, change, bounds, limit)
        self._steps = steps
        self.whole_pixels = self.half_pixels = self.bounds.new_zeros(0, self.dimension)
        """Parameters that shift by whole pixels and by half pixels, which a grid may miss."""

    def with_nodes(self, whole_pixels: Tensor, half_pixels: Tensor) -> Self:
        self.whole_pixels, self.half_pixels = whole_pixels.to(self.bounds), half_pixels.to(self.bounds)
        return self

    def grid(self, fineness: int) -> Tensor:
        """From weak to strong, without the identity. Of equal strengths, corners are first."""
        axes = [
            torch.linspace(-1, 1, 2 * steps + 1, dtype=torch.float64).tolist() if free else [0.0]
            for steps, free in zip(self._steps[fineness], self._is_free.tolist(), strict=True)
        ]
        nodes = sorted(product(*axes), key=lambda node: (round(max(map(abs, node)), 9), -math.hypot(*node)))
        return torch.tensor(nodes[1:]).to(self.bounds) * self.bounds

    def drawn(self, uniforms: Tensor) -> Tensor:
        """Anywhere in the box, and often on its faces."""
        return self.clipped((3 * uniforms[:, : self.dimension] - 1.5) * self.bounds)


class Field(ImageTransformation):
    """Many parameters, laid out as `shape`: channels, and then any axes along which neighbours act alike."""

    needs_gradients = True

    def __init__(
        self, canvas: Canvas, change: Change, bounds: Sequence[float], limit: float, shape: Sequence[int]
    ) -> None:
        super().__init__(canvas, change, bounds, limit)
        self.shape = shape

    def first_guess(self, clean: Tensor, ascent: Tensor, share: Tensor) -> Tensor:
        """Parameters at the limit that, scaled to `share`, move the input far along `ascent`."""
        identity = clean.new_zeros(len(clean), self.dimension, requires_grad=True)
        (gradient,) = torch.autograd.grad(self.inputs(clean, identity), identity, ascent)
        return gradient.nan_to_num().sign() * self.bounds

    def proposed(self, parameters: Tensor, uniforms: Tensor, progress: float) -> Tensor:
        return with_block(parameters, random_block(self.shape, uniforms, progress) * self.bounds)


def random_block(shape: Sequence[int], uniforms: Tensor, progress: float, largest: float = 0.6) -> Tensor:
    """Rows of a field `(channels, ...)`: a sign for each channel inside a box, and 0 outside it.

    The box's side falls from the share `largest` of the field's. It may overhang, so that edges are not rare.
    """
    channels, *sides = shape
    picks = torch.arange(channels, device=uniforms.device) % (uniforms.shape[1] - len(sides))
    block = torch.where(uniforms[:, len(sides) + picks] < 0.5, -1.0, 1.0)
    for axis, side in enumerate(sides):
        width = max(1, round(side * largest * 0.15**progress))
        start = (uniforms[:, axis, None] * (side + width - 1)).floor() - (width - 1)
        places = torch.arange(side, device=uniforms.device)
        inside = (places >= start) & (places < start + width)
        block = block[..., None] * inside.view(len(uniforms), *[1] * (axis + 1), side)
    return block.flatten(1)


def with_block(field: Tensor, block: Tensor) -> Tensor:
    """The block's values inside it, or their opposites if the field has them all already."""
    inside = block != 0
    is_idle = ((field == block) | ~inside).all(1, keepdim=True)
    return torch.where(inside, torch.where(is_idle, -block, block), field)
