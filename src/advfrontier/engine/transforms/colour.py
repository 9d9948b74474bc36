"""Changes of colour. Each takes images in 0..1 and one amount for each image, of which 0 changes nothing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.threats import RecolourSpec
from advfrontier.engine.transforms.canvas import Canvas
from advfrontier.engine.transforms.family import FieldFamily, ImageFamily

Operation = Callable[[Tensor, Tensor], Tensor]

_STEPS_A_SIDE = (4, 16, 64)
_TINY = 1e-12


def _value_and_chroma(images: Tensor) -> tuple[Tensor, Tensor]:
    red, green, blue = images.split(1, 1)
    value = red.maximum(green).maximum(blue)
    return value, value - red.minimum(green).minimum(blue)


def hue(images: Tensor, degrees: Tensor) -> Tensor:
    """HSV's hue, turned from red towards green."""
    (red, green, blue), (value, chroma) = images.split(1, 1), _value_and_chroma(images)
    scale = chroma.clamp_min(_TINY)
    sextant = torch.where(
        red == value,
        (green - blue) / scale,
        torch.where(green == value, (blue - red) / scale + 2, (red - green) / scale + 4),
    )
    phase = sextant + (degrees.view(-1, 1, 1, 1) / 60 + images.new_tensor([5, 3, 1]).view(3, 1, 1))
    phase = phase - 6 * (phase.detach() / 6).floor()
    return value - chroma * phase.minimum(4 - phase).clamp(0, 1)


def saturation(images: Tensor, change: Tensor) -> Tensor:
    """HSV's saturation times `1 + change`, up to 1."""
    value, chroma = _value_and_chroma(images)
    return value - (value - images) * (1 + change.view(-1, 1, 1, 1)).minimum(value / chroma.clamp_min(_TINY))


def brightness(images: Tensor, change: Tensor) -> Tensor:
    return (images + change.view(-1, 1, 1, 1)).clamp(0, 1)


def contrast(images: Tensor, change: Tensor) -> Tensor:
    """Every value times `1 + change`, as Hsiung et al. (2023) have it."""
    return (images * (1 + change.view(-1, 1, 1, 1))).clamp(0, 1)


class Adjustment(ImageFamily):
    """One operation's amount."""

    def __init__(self, canvas: Canvas, operation: Operation, limit: float, unit: str) -> None:
        super().__init__(canvas, [limit])
        self._operation, self.limit, self.unit = operation, limit, unit

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self._operation(images, parameters[:, 0])

    def grid(self, fineness: int) -> Tensor:
        return self.lattice([2 * _STEPS_A_SIDE[fineness] * (3 if self._operation is hue else 1) + 1])


class Recolour(FieldFamily):
    """For each channel, its change at each node of an even lattice over red, green and blue, or over grey.

    After Laidlaw and Feizi (2019). The map is smooth because the lattice is coarse, and has no penalty.
    """

    unit = "share of the range"

    def __init__(self, canvas: Canvas, spec: RecolourSpec) -> None:
        super().__init__(canvas, (canvas.channels, *[spec.points] * canvas.channels), spec.bound)

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        table, place = parameters.view(-1, *self.shape), (2 * images - 1).permute(0, 2, 3, 1)
        if self.canvas.channels == 1:
            return images + F.grid_sample(table[:, :, None], F.pad(place, (0, 1)), "bilinear", "border", True)
        return images + F.grid_sample(table, place.flip(3)[:, None], "bilinear", "border", True)[:, :, 0]
