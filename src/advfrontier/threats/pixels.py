"""l0 by pixels: all the channels at one place count as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advfrontier.runs.problem import channel_axis
from advfrontier.threats.rowwise import largest_mask, peak, total
from advfrontier.threats.sparse import L0


class PixelL0(L0):
    def __init__(self, shape: Sequence[int]) -> None:
        axis = channel_axis(shape)
        channels = 1 if axis is None else shape[axis]
        self._axis, self._split = (2, (-1, channels)) if axis else (1, (channels, -1))

    def size(self, delta: Tensor) -> Tensor:
        return total(self._by_pixel(delta.abs()).sign_())

    def leading(self, scores: Tensor, count: Tensor) -> Tensor:
        return self._by_value(largest_mask(self._by_pixel(scores.clamp_min(0)), count))

    def best_single(self, gains: Tensor) -> Tensor:
        return peak(self._by_pixel(gains))

    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        return delta.mul_(self.leading(delta.square(), radius))

    def _cheapest_moves(self, slopes: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        gains = self._by_pixel(slopes * room)
        return self._by_value(super()._cheapest_moves(gains, torch.ones_like(gains), gap)) * room

    def _by_pixel(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, self._split).sum(self._axis)

    def _by_value(self, values: Tensor) -> Tensor:
        return values.unsqueeze(self._axis).expand(-1, *self._split).flatten(1).clone()
