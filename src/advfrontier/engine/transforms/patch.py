"""A square of any content at any place in the image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.threats import PatchSpec
from advfrontier.engine.transforms.canvas import Canvas
from advfrontier.engine.transforms.family import ImageFamily, random_block, with_block

_TOP, _LEFT, _SIDE, _CONTENT = range(4)
_MOVES = 0.25


class Patch(ImageFamily):
    """The top row, the left column, the side, and the content from -1 (black) to 1 (white).

    The content is as large as the largest patch. A smaller one takes its top left corner.
    """

    unit = "pixels a side"
    needs_gradients = True
    usual_gain = 0.15  # no gradient leads to a better place

    def __init__(self, canvas: Canvas, spec: PatchSpec) -> None:
        super().__init__(canvas, [0] * _CONTENT + [1] * (canvas.channels * spec.pixels**2))
        self.limit = self.largest = spec.pixels
        self._shape = (canvas.channels, spec.pixels, spec.pixels)
        self._sides = torch.tensor([canvas.height, canvas.width], device=canvas.device)

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        down, across = (
            torch.arange(side, device=images.device) - parameters[:, axis, None].long()
            for axis, side in enumerate(images.shape[2:])
        )
        down, across, side = down[:, :, None], across[:, None], parameters[:, _SIDE, None, None]
        inside = ((down >= 0) & (down < side)) & ((across >= 0) & (across < side))
        place = down.clamp(0, self.largest - 1) * self.largest + across.clamp(0, self.largest - 1)
        content = (parameters[:, _CONTENT:].view(len(images), -1, self.largest**2) + 1) / 2
        spread = content.gather(2, place.flatten(1)[:, None].expand(-1, images.shape[1], -1))
        return torch.where(inside[:, None], spread.view(images.shape), images)

    def strength(self, parameters: Tensor) -> Tensor:
        return parameters[:, _SIDE]

    def allows(self, parameters: Tensor) -> Tensor:
        place, side = parameters[:, :_CONTENT], parameters[:, _SIDE, None]
        fits = (place[:, :_SIDE] + side <= self._sides) & (side <= self.largest)
        is_whole = (place == place.round()) & (place >= 0)
        return fits.all(1) & is_whole.all(1) & (parameters[:, _CONTENT:].abs() <= 1).all(1)

    def openings(self, clean: Tensor, ascent: Tensor, side: int, most: int) -> Tensor:
        """The patches that move the input farthest along `ascent`, each well apart from those before it."""
        images, slopes = self.canvas.images(clean), self.canvas.slopes(ascent)
        gain = torch.maximum(slopes * (1 - images), -slopes * images).sum(1, keepdim=True)
        gain = F.avg_pool2d(F.avg_pool2d(gain, (side, 1), 1), (1, side), 1)[:, 0]
        tops, lefts = (torch.arange(size, device=clean.device) for size in gain.shape[1:])
        found = []
        for _ in range(min(most, math.prod(math.ceil(size / (side // 2 + 1)) for size in gain.shape[1:]))):
            best = gain.flatten(1).argmax(1, keepdim=True)
            top, left = best // len(lefts), best % len(lefts)
            found.append(self._cut(slopes.sign(), top, left, side))
            near = ((tops - top).abs() <= side // 2)[:, :, None] & ((lefts - left).abs() <= side // 2)[
                :, None
            ]
            gain = gain.masked_fill(near, -1)
        return torch.stack(found)

    def blank(self, rows: int, side: int) -> Tensor:
        """A grey patch in the middle."""
        parameters = self.reach.new_zeros(rows, self.size)
        parameters[:, :_SIDE], parameters[:, _SIDE] = (self._sides - side) // 2, side
        return parameters

    def cropped(self, parameters: Tensor, side: int) -> list[Tensor]:
        """The four corners of patches that are larger than `side`."""
        content, spare = (
            parameters[:, _CONTENT:].view(-1, *self._shape),
            parameters[:, _SIDE, None].long() - side,
        )
        corners = [
            self._cut(content, down * spare, right * spare, side) for down in (0, 1) for right in (0, 1)
        ]
        for corner in corners:
            corner[:, :_SIDE] += parameters[:, :_SIDE]
        return corners

    def proposed(self, parameters: Tensor, throws: Tensor, progress: float) -> Tensor:
        """A move or a block of one colour, as in Sparse-RS (Croce et al., 2022). All rows have one side."""
        side = int(parameters[0, _SIDE])
        block = random_block((self._shape[0], side, side), throws[:, 3:], progress, largest=1)
        block = F.pad(block.view(len(throws), -1, side, side), (0, self.largest - side) * 2).flatten(1)
        painted = torch.cat([parameters[:, :_CONTENT], with_block(parameters[:, _CONTENT:], block)], 1)
        room, moved = self._sides - side, parameters.clone()
        jump = (2 * throws[:, :2] - 1) * (0.6 * room * 0.05**progress + 1)
        moved[:, :_SIDE] = (parameters[:, :_SIDE] + jump.round()).clamp_min(0).minimum(room)
        return moved.where(throws[:, 2:3] < _MOVES, painted)

    def _cut(self, planes: Tensor, top: Tensor, left: Tensor, side: int) -> Tensor:
        """Patches at these places, whose content is the planes' there."""
        steps, rows = (
            torch.arange(side, device=planes.device),
            torch.arange(len(planes), device=planes.device),
        )
        window = planes[rows[:, None, None], :, (top + steps)[:, :, None], (left + steps)[:, None]]
        content = F.pad(window.permute(0, 3, 1, 2), (0, self.largest - side) * 2)
        return torch.cat([top, left, torch.full_like(top, side), content.flatten(1)], 1)
