"""The linear maps between a network's nodes. Each takes and gives rows of flat values."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.acceleration import StridedConv

_THIN_CHANNELS = 8


class _Variants:
    """A weight or its magnitudes in a precision, each computed once."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._known: dict[tuple[torch.dtype, bool], Tensor] = {}

    def __call__(self, dtype: torch.dtype, absolute: bool) -> Tensor:
        if (dtype, absolute) not in self._known:
            self._known[dtype, absolute] = (self._weight.abs() if absolute else self._weight).to(dtype)
        return self._known[dtype, absolute]


class LinearMap:
    """As it stands, the identity."""

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        """With `absolute`, each coefficient of the map is replaced by its magnitude."""
        return rows

    def transposed(self, rows: Tensor) -> Tensor:
        """A map that is not symmetric must override this."""
        return self(rows)

    def scaled(self, factors: Tensor) -> "LinearMap | None":
        """This map followed by a factor for each output, if that is a map of the same kind."""
        return None

    def of_scaled(self, factors: Tensor) -> "LinearMap | None":
        """Likewise, after a factor for each input."""
        return None


def _shared(factors: Tensor, count: int, is_last_axis: bool = False) -> Tensor | None:
    """So many factors along the first or last axis, if they repeat along the others."""
    table = factors.view(-1, count) if is_last_axis else factors.view(count, -1).T
    return table[0] if (table == table[0]).all() else None


class Scale(LinearMap):
    def __init__(self, factors: Tensor) -> None:
        self.factors = factors.flatten()
        self._factors = _Variants(self.factors)

    def scaled(self, factors: Tensor) -> LinearMap:
        return Scale(self.factors * factors)

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return rows * self._factors(rows.dtype, absolute)


class Dense(LinearMap):
    """Multiplies the last axis by an `[inputs, outputs]` matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = _Variants(matrix)

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, absolute))

    def transposed(self, rows: Tensor) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, False).T)

    def scaled(self, factors: Tensor) -> LinearMap | None:
        matrix = self._matrix(torch.float64, False)
        return None if (own := _shared(factors, matrix.shape[1], True)) is None else Dense(matrix * own)

    def of_scaled(self, factors: Tensor) -> LinearMap | None:
        matrix = self._matrix(torch.float64, False)
        return None if (own := _shared(factors, len(matrix), True)) is None else Dense(matrix * own[:, None])


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return (rows.reshape(-1, len(matrix)) @ matrix).view(len(rows), -1)


@dataclass(frozen=True)
class Selection(LinearMap):
    """Copies the values at `sources`, times a factor, to distinct `places`, and leaves zeros elsewhere."""

    sources: Tensor
    places: Tensor
    inputs: int
    outputs: int
    factor: float = 1.0

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return _moved(
            rows, self.sources, self.places, self.outputs, abs(self.factor) if absolute else self.factor
        )

    def transposed(self, rows: Tensor) -> Tensor:
        return _moved(rows, self.places, self.sources, self.inputs, self.factor)

    def scaled(self, factors: Tensor) -> LinearMap | None:
        return (
            None if (own := _shared(factors, 1)) is None else replace(self, factor=self.factor * float(own))
        )

    @cached_property
    def origins(self) -> Tensor:
        """Each output's source, or -1."""
        return torch.full((self.outputs,), -1).scatter_(0, self.places, self.sources)


def _moved(rows: Tensor, sources: Tensor, places: Tensor, size: int, factor: float) -> Tensor:
    taken = rows.gather(1, sources.expand(len(rows), -1))
    taken = taken if factor == 1 else taken.mul_(factor)
    return rows.new_zeros(len(rows), size).scatter_add_(1, places.expand_as(taken), taken)


@dataclass(frozen=True)
class Sum(LinearMap):
    """Over some axes of `shape`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def output_shape(self) -> torch.Size:
        return torch.Size(1 if axis in self.axes else size for axis, size in enumerate(self.shape))

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return rows.reshape(-1, *self.shape).sum([axis + 1 for axis in self.axes]).reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, *self.output_shape).expand(-1, *self.shape).reshape(len(rows), -1)


@dataclass(frozen=True)
class Pooling(LinearMap):
    """An aten operator that is linear in a batch of `shape`, and has no negative coefficient."""

    operator: str
    """Its name, since the operator itself cannot be pickled."""
    settings: tuple[Any, ...]
    shape: tuple[int, ...]

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        batch = rows.reshape(-1, *self.shape[1:])
        output: Tensor = getattr(torch.ops.aten, self.operator)(batch, *self.settings)
        return output.reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            inputs = rows.new_zeros(len(rows), math.prod(self.shape)).requires_grad_()
            return torch.autograd.grad(self(inputs), inputs, rows)[0].contiguous()


class Convolution(LinearMap):
    """`settings` are stride, padding, dilation, transposed, output padding and groups, as aten has them."""

    def __init__(self, weight: Tensor, settings: tuple[Any, ...], shapes: tuple[torch.Size, ...]) -> None:
        self._weight, self.settings, self._shapes = _Variants(weight), settings, shapes
        self.input_shape, self.output_shape = (shape[1:] for shape in shapes)
        self.kernel, self._groups = weight.shape[2:], settings[5]
        self._is_plain = shapes[0][0] == 1 and not settings[3]
        self._thin = None
        match settings:
            case [stride, across], [top, left], [1, 1], False, _, 1:
                if stride == across > 1 and weight.shape[1] <= _THIN_CHANNELS:
                    self._thin = StridedConv.of(weight.float(), None, stride, (top, left))

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        batch, weight = rows.reshape(-1, *self.input_shape), self._weight(rows.dtype, absolute)
        output: Tensor = torch.ops.aten.convolution(batch, weight, None, *self.settings)
        return output.reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        batch = rows.reshape(-1, *self.output_shape)
        like = rows.new_empty(len(batch), *self.input_shape)
        if self._thin and rows.dtype == torch.float32:
            return self._thin.input_gradient(batch, like.shape).reshape(len(rows), -1)
        gradient: Tensor = torch.ops.aten.convolution_backward(
            batch, like, self._weight(rows.dtype, False), None, *self.settings, [True, False, False]
        )[0]
        return gradient.reshape(len(rows), -1)

    @property
    def is_planar(self) -> bool:
        """Whether it slides over one feature map in two dimensions, and is not transposed."""
        return self._is_plain and len(self.kernel) == 2

    @cached_property
    def by_taps(self) -> _Variants:
        """The weight as `[groups, inputs * taps, outputs]`."""
        weight = self._weight(torch.float64, False)
        return _Variants(weight.flatten(1).unflatten(0, (self._groups, -1)).mT.contiguous())

    def scaled(self, factors: Tensor) -> LinearMap | None:
        own = _shared(factors, self.output_shape[0]) if self._is_plain else None
        return None if own is None else self._times(own[:, None])

    def of_scaled(self, factors: Tensor) -> LinearMap | None:
        own = _shared(factors, self.input_shape[0]) if self._is_plain and self._groups == 1 else None
        return None if own is None else self._times(own[None])

    def _times(self, by_channel: Tensor) -> "Convolution":
        factors = by_channel.reshape(*by_channel.shape, *[1] * len(self.kernel))
        return Convolution(self._weight(torch.float64, False) * factors, self.settings, self._shapes)
