"""A strided convolution with a faster input gradient.

CPU kernels vectorise over channels, so the gradient into a layer of one or three channels wastes most
of each register. The same gradient is a plain convolution with `stride ** 2` times as many output
channels, one for each position in a stride cell, followed by a shuffle of channels into pixels.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class StridedConv:
    weight: Tensor
    bias: Tensor | None
    stride: int
    padding: tuple[int, int]
    cell_weight: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, int]) -> "StridedConv":
        outputs, inputs, height, width = weight.shape
        whole_cells = F.pad(weight, (0, -width % stride, 0, -height % stride))
        rows, columns = whole_cells.shape[2] // stride, whole_cells.shape[3] // stride
        cells = whole_cells.reshape(outputs, inputs, rows, stride, columns, stride).flip(2, 4)
        cells = cells.permute(3, 5, 1, 0, 2, 4).reshape(stride * stride * inputs, outputs, rows, columns)
        return cls(weight, bias, stride, padding, cells.contiguous(memory_format=torch.channels_last))

    def __call__(self, batch: Tensor) -> Tensor:
        output: Tensor = _Convolve.apply(batch, self) if batch.requires_grad else self.forward(batch)
        return output

    def forward(self, batch: Tensor) -> Tensor:
        return F.conv2d(batch, self.weight, self.bias, self.stride, self.padding)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        rows, channels, height, width = shape
        overlap = (self.cell_weight.shape[2] - 1, self.cell_weight.shape[3] - 1)
        weight = self.cell_weight.to(gradient.dtype)  # under autocast they differ
        cells = F.conv2d(gradient, weight, padding=overlap).permute(0, 2, 3, 1)
        _, down, across, _ = cells.shape
        cells = cells.reshape(rows, down, across, self.stride, self.stride * channels).transpose(2, 3)
        padded = cells.reshape(rows, down * self.stride, across * self.stride, channels).permute(0, 3, 1, 2)
        top, left = self.padding
        inner = padded[:, :, top : top + height, left : left + width]
        if inner.shape != shape:  # the last pixels fell outside every window
            inner = F.pad(inner, (0, width - inner.shape[3], 0, height - inner.shape[2]))
        return inner


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: Tensor, conv: StridedConv) -> Tensor:
        ctx.conv, ctx.shape, ctx.channels_first = conv, batch.shape, batch.is_contiguous()
        return conv.forward(batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = torch.contiguous_format if ctx.channels_first else torch.channels_last
        return ctx.conv.input_gradient(gradient, ctx.shape).contiguous(memory_format=layout), None
