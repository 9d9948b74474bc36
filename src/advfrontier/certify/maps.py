"""The linear maps that a network is made of. Each takes flat rows, and works in their precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from advfrontier.models.graph.strided_conv import StridedConv

_THIN_CHANNELS = 8


class LinearMap(Protocol):
    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        """With `absolute`, each coefficient of the map is replaced by its magnitude."""

    def transposed(self, rows: Tensor) -> Tensor: ...


def _forms_of(weight: Tensor) -> Callable[[torch.dtype, bool], Tensor]:
    return cache(lambda dtype, absolute: (weight.abs() if absolute else weight).to(dtype))


class Identity:
    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return rows

    def transposed(self, rows: Tensor) -> Tensor:
        return rows


class Scale:
    def __init__(self, factors: Tensor) -> None:
        self._factors = _forms_of(factors.flatten())

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return rows * self._factors(rows.dtype, absolute)

    def transposed(self, rows: Tensor) -> Tensor:
        return self(rows)


class Dense:
    """Multiplies the last axis by an `[inputs, outputs]` matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = _forms_of(matrix)

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, absolute))

    def transposed(self, rows: Tensor) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, False).T)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return (rows.reshape(-1, len(matrix)) @ matrix).view(len(rows), -1)


@dataclass(frozen=True)
class Selection:
    """Copies the values at `sources` to `places`, and leaves zeros elsewhere."""

    sources: Tensor
    places: Tensor
    inputs: int
    outputs: int

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return _moved(rows, self.sources, self.places, self.outputs)

    def transposed(self, rows: Tensor) -> Tensor:
        return _moved(rows, self.places, self.sources, self.inputs)


def _moved(rows: Tensor, sources: Tensor, places: Tensor, size: int) -> Tensor:
    taken = rows.gather(1, sources.expand(len(rows), -1))
    return rows.new_zeros(len(rows), size).scatter_add_(1, places.expand_as(taken), taken)


@dataclass(frozen=True)
class Pooling:
    """A linear function of `[rows, *shape]` that has no negative coefficient."""

    function: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return self.function(rows.reshape(-1, *self.shape)).reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            inputs = rows.new_zeros(len(rows), math.prod(self.shape)).requires_grad_()
            return torch.autograd.grad(self(inputs), inputs, rows)[0].contiguous()


class Convolution:
    """`settings` are stride, padding, dilation, transposed, output padding and groups, as aten has them."""

    def __init__(self, weight: Tensor, settings: tuple[Any, ...], shapes: tuple[torch.Size, ...]) -> None:
        self._weight, self._settings = _forms_of(weight), settings
        self._input_shape, self._output_shape = (shape[1:] for shape in shapes)
        self._thin = None
        match settings:
            case [stride, across], [top, left], [1, 1], False, _, 1:
                if stride == across > 1 and weight.shape[1] <= _THIN_CHANNELS:
                    self._thin = StridedConv.of(weight.float(), None, stride, (top, left))

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        batch, weight = rows.reshape(-1, *self._input_shape), self._weight(rows.dtype, absolute)
        output: Tensor = torch.ops.aten.convolution(batch, weight, None, *self._settings)
        return output.reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        batch = rows.reshape(-1, *self._output_shape)
        like = rows.new_empty(len(batch), *self._input_shape)
        if self._thin and rows.dtype == torch.float32:
            return self._thin.input_gradient(batch, like.shape).reshape(len(rows), -1)
        gradient: Tensor = torch.ops.aten.convolution_backward(
            batch, like, self._weight(rows.dtype, False), None, *self._settings, [True, False, False]
        )[0]
        return gradient.reshape(len(rows), -1)
