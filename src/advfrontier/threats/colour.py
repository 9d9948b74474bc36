"""Threats that change colours, alone or together.

Each plain change takes images in 0..1 and one amount for each image, of which 0 changes nothing.
"""

import math
from itertools import permutations

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.threats import CompositeSpec, RecolourSpec
from advfrontier.threats.geometry import rotated
from advfrontier.threats.transformation import Canvas, Change, FewParameters, Field, random_block, with_block

_TINY = 1e-12
_PARTS = _ORDER = 5
_NOISE = 6
_SHARE_OF_REORDERINGS = 0.2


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


def adjustment(canvas: Canvas, change: Change, limit: float) -> FewParameters:
    """One amount. The hue gets three times the steps, since it may go round the whole circle."""
    steps = [[3 * count if change is hue else count] for count in (4, 16, 64)]
    return FewParameters(canvas, change, [limit], limit, steps)


def recolouring(canvas: Canvas, spec: RecolourSpec) -> Field:
    """For each channel, its change at each node of an even lattice over red, green and blue, or over grey.

    After Laidlaw and Feizi (2019), https://arxiv.org/abs/1906.00001. The map is smooth because the lattice is
    coarse, and has no penalty.
    """
    shape = (canvas.channels, *[spec.points] * canvas.channels)

    def recoloured(images: Tensor, parameters: Tensor) -> Tensor:
        table, place = parameters.view(-1, *shape), (2 * images - 1).permute(0, 2, 3, 1)
        if canvas.channels == 1:
            return images + F.grid_sample(table[:, :, None], F.pad(place, (0, 1)), "bilinear", "border", True)
        return images + F.grid_sample(table, place.flip(3)[:, None], "bilinear", "border", True)[:, :, 0]

    return Field(canvas, recoloured, [spec.bound] * math.prod(shape), spec.bound, shape)


class Composite(FewParameters):
    """Several changes in any order, and then noise: Hsiung et al. (2023), https://arxiv.org/abs/2202.04235.

    The parameters are the five amounts, the number of the order, and any noise as an image.
    """

    usual_gain = 0.15  # no gradient leads to a better order, or to a far hue
    _changes: tuple[Change, ...] = (hue, saturation, brightness, contrast, rotated)

    def __init__(self, canvas: Canvas, spec: CompositeSpec) -> None:
        if spec.hue or spec.saturation:
            canvas.check_channels([3], "Give it hue: 0 and saturation: 0.")
        amounts = [spec.hue, spec.saturation, spec.brightness, spec.contrast, spec.rotation]
        self.needs_gradients = spec.linf > 0
        noise = [spec.linf] * math.prod(canvas.shape) if spec.linf else []
        steps = [[3 * count, count, count, count, count] for count in (2, 8, 24)]
        super().__init__(canvas, self._in_order, [*amounts, 0, *noise], 1, steps)
        self._used = [part for part, amount in enumerate(amounts) if amount]
        self._orders = torch.tensor(list(permutations(self._used)), device=canvas.device)
        self.step_sizes = torch.cat([self.bounds[:1] / 12, self.bounds[1:_NOISE] / 3, self.bounds[_NOISE:]])

    def _in_order(self, images: Tensor, parameters: Tensor) -> Tensor:
        for parts in self._orders[parameters[:, _ORDER].long()].unbind(1):
            groups = [(part, rows) for part in self._used if len(rows := (parts == part).nonzero()[:, 0])]
            changed = [self._changes[part](images[rows], parameters[rows, part]) for part, rows in groups]
            images = torch.cat(changed)[torch.cat([rows for _, rows in groups]).argsort()]
        return images + parameters[:, _NOISE:].view(images.shape) if self.needs_gradients else images

    def grid(self, fineness: int) -> Tensor:
        """Each part alone."""
        rows = [self.bounds.new_zeros(0, self.dimension)]
        for part in self._used:
            count = self._steps[fineness][part]
            shares = torch.arange(1, count + 1).to(self.bounds) / count
            rows.append(self.bounds.new_zeros(2 * count, self.dimension))
            rows[-1][:, part] = torch.cat([shares, -shares]) * self.bounds[part]
        nodes = torch.cat(rows)
        return nodes[self.share(nodes)[:, 0].argsort(stable=True)]

    def drawn(self, uniforms: Tensor) -> Tensor:
        parameters = uniforms.new_zeros(len(uniforms), self.dimension)
        stretch = uniforms.new_tensor([1, 2, 2, 2, 2])  # the worst hue is anywhere, and the rest are extremes
        parameters[:, :_PARTS] = (2 * uniforms[:, :_PARTS] - 1) * stretch * self.bounds[:_PARTS]
        parameters[:, _ORDER] = self._order_for(uniforms[:, _ORDER])
        return self.clipped(parameters)

    def proposed(self, parameters: Tensor, uniforms: Tensor, progress: float) -> Tensor:
        near, choice = parameters.clone(), uniforms[:, _NOISE]
        near[:, :_PARTS] += (2 * uniforms[:, :_PARTS] - 1) ** 3 * 0.8 * 0.1**progress * self.bounds[:_PARTS]
        order = self._order_for(uniforms[:, _ORDER])
        near[:, _ORDER] = order.where(choice < _SHARE_OF_REORDERINGS, near[:, _ORDER])
        if self.needs_gradients:
            block = random_block(self.canvas.shape, uniforms[:, _NOISE + 1 :], progress)
            noise = with_block(parameters[:, _NOISE:], block * self.bounds[_NOISE:])
            near = torch.cat([parameters[:, :_NOISE], noise], 1).where(choice[:, None] > 0.5, near)
        return self.clipped(near)

    def _order_for(self, uniforms: Tensor) -> Tensor:
        return (uniforms * len(self._orders)).floor().clamp_max(len(self._orders) - 1)
