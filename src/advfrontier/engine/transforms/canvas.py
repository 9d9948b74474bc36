"""Samples as images `[rows, channels, height, width]` in 0..1, whatever their layout and bounds."""

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError
from advfrontier.runs.manifest import channel_axis, spread

_MOST_UNITS_IN_A_RANGE = 100
"""Data with no bounds is given a range of 201 times its own."""


class Canvas:
    def __init__(self, problem: Problem, threat: str) -> None:
        shape, metadata, leave_out = problem.data.shape, problem.data.domain, f"Leave {threat} out."
        if problem.samples.columns or metadata.immutable or metadata.one_hot:
            raise InputError(f"{threat} changes whole images, but the data is a table. {leave_out}")
        self._is_last = channel_axis(shape) == 2
        planes = (shape[2], *shape[:2]) if self._is_last else (1,) * (3 - len(shape)) + shape
        if len(planes) != 3 or min(planes[1:]) < 2:
            raise InputError(f"{threat} is for images, but a sample has shape {shape}. {leave_out}")
        self.channels, self.height, self.width = planes
        self.device = problem.classifier.model.device

        low, high = (
            self._planes(torch.tensor(spread(edge, shape, "bound"), dtype=torch.float32)[None]).to(
                self.device
            )
            for edge in (metadata.low, metadata.high)
        )
        self._low, self._span = low[:, :, :1, :1], (high - low)[:, :, :1, :1]
        is_even = (low == self._low).all() and (high == high[:, :, :1, :1]).all()
        if not is_even or not 0 < self._span.min() < _MOST_UNITS_IN_A_RANGE * metadata.unit * max(
            metadata.scale
        ):
            raise InputError(
                f"{threat} needs to know black and white, but the data has no one range for each channel. "
                "Give its bounds."
            )
        self._is_unit_box = not np.any(metadata.low) and set(metadata.high) == {1}
        self._domain = problem.domain

    def images(self, points: Tensor) -> Tensor:
        planes = self._planes(points)
        return planes if self._is_unit_box else ((planes - self._low) / self._span).clamp(0, 1)

    def slopes(self, gradient: Tensor) -> Tensor:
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
