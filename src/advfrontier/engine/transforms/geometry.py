"""Rotation and shift (Engstrom et al., 2019) and flow fields (Xiao et al., 2018), both bilinear."""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.threats import FlowSpec, SpatialSpec
from advfrontier.engine.transforms.canvas import Canvas
from advfrontier.engine.transforms.family import FieldFamily, ImageFamily

_SHIFTS = 5
_LEAST_ANGLES_A_SIDE = 15
_DEGREES_APART = 2


def _centres(images: Tensor) -> tuple[Tensor, Tensor]:
    """Of the pixels, from the image's own: to the right as a row, and down as a column."""
    height, width = images.shape[2:]
    across, down = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    return across.view(1, 1, -1), down.view(1, -1, 1)


def moved(images: Tensor, degrees: Tensor, right: Tensor, down: Tensor, padding: str = "black") -> Tensor:
    """Each image turned anticlockwise about its centre, and then shifted by so many pixels."""
    height, width = images.shape[2:]
    angle, (x, y) = degrees.deg2rad().view(-1, 1, 1), _centres(images)
    x, y = x - right.view(-1, 1, 1), y - down.view(-1, 1, 1)
    cos, sin = angle.cos(), angle.sin()
    source = [cos * x * (2 / width) - sin * y * (2 / width), sin * x * (2 / height) + cos * y * (2 / height)]
    mode = "zeros" if padding == "black" else "border"
    return F.grid_sample(images, torch.stack(source, 1).permute(0, 2, 3, 1), "bilinear", mode, False)


class Spatial(ImageFamily):
    """Degrees, pixels to the right, and pixels down."""

    def __init__(self, canvas: Canvas, spec: SpatialSpec) -> None:
        super().__init__(canvas, [spec.degrees, spec.pixels, spec.pixels])
        self._spec = spec

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        return moved(images, parameters[:, 0], parameters[:, 1], parameters[:, 2], self._spec.padding)

    def grid(self, fineness: int) -> Tensor:
        angles = max(_LEAST_ANGLES_A_SIDE, math.ceil(self._spec.degrees / _DEGREES_APART))
        return self.lattice([2 * angles + 1, _SHIFTS, _SHIFTS] if fineness else [3, 3, 3])


class Flow(FieldFamily):
    """For each pixel, how far to the right and then how far down it is read from."""

    unit = "half-sides"

    def __init__(self, canvas: Canvas, spec: FlowSpec) -> None:
        super().__init__(canvas, (2, canvas.height, canvas.width), spec.bound)
        self.pace = self.reach / 2

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        x, y = _centres(images)
        own = torch.stack(torch.broadcast_tensors(x * (2 / x.numel()), y * (2 / y.numel())), 1)
        source = own + parameters.view(-1, *self.shape)
        return F.grid_sample(images, source.permute(0, 2, 3, 1), "bilinear", "border", False)

    def opening(self, clean: Tensor, ascent: Tensor, share: Tensor) -> Tensor:
        """Each pixel's best of nine moves. At the identity the gradient would see one side alone."""
        images, slopes = self.canvas.images(clean), self.canvas.slopes(ascent)
        moves = torch.tensor(list(product((0, -1, 1), repeat=2))).to(clean) * self.limit
        fields = moves.repeat_interleave(self.size // 2, 1)
        gains = [(self.change(images, field * share) * slopes).sum(1) for field in fields]
        return moves[torch.stack(gains, 3).argmax(3)].permute(0, 3, 1, 2).flatten(1)
