"""A ReLU network on one sample, as linear maps and ReLUs, and the symbols from which it is built.

A symbol is a tensor of integers, each of which names one value of the network. Reshaping, slicing or padding
a symbol therefore needs no rule of its own: the same call rearranges the names.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.acceleration import StridedConv

INPUT = 0
_CHUNK_VALUES = 1 << 18
_THIN_CHANNELS = 8
_PLACE_BITS = 32
"""A name is its node's place in the high bits, and its position there in these low ones."""


def _variants_of(weight: Tensor) -> Callable[[torch.dtype, bool], Tensor]:
    """The weight or its magnitudes in a precision, each computed once."""
    return cache(lambda dtype, absolute: (weight.abs() if absolute else weight).to(dtype))


class LinearMap:
    """As it stands, the identity."""

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        """With `absolute`, each coefficient of the map is replaced by its magnitude."""
        return rows

    def transposed(self, rows: Tensor) -> Tensor:
        """A map that is not symmetric must override this."""
        return self(rows)


class Scale(LinearMap):
    def __init__(self, factors: Tensor) -> None:
        self._factors = _variants_of(factors.flatten())

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return rows * self._factors(rows.dtype, absolute)


class Dense(LinearMap):
    """Multiplies the last axis by an `[inputs, outputs]` matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = _variants_of(matrix)

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, absolute))

    def transposed(self, rows: Tensor) -> Tensor:
        return _times(rows, self._matrix(rows.dtype, False).T)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return (rows.reshape(-1, len(matrix)) @ matrix).view(len(rows), -1)


@dataclass(frozen=True)
class Selection(LinearMap):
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
class Pooling(LinearMap):
    """A linear function of `[rows, *shape]` that has no negative coefficient."""

    function: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]

    def __call__(self, rows: Tensor, absolute: bool = False) -> Tensor:
        return self.function(rows.reshape(-1, *self.shape)).reshape(len(rows), -1)

    def transposed(self, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            inputs = rows.new_zeros(len(rows), math.prod(self.shape)).requires_grad_()
            return torch.autograd.grad(self(inputs), inputs, rows)[0].contiguous()


class Convolution(LinearMap):
    """`settings` are stride, padding, dilation, transposed, output padding and groups, as aten has them."""

    def __init__(self, weight: Tensor, settings: tuple[Any, ...], shapes: tuple[torch.Size, ...]) -> None:
        self._weight, self._settings = _variants_of(weight), settings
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


@dataclass(frozen=True)
class Affine:
    """The bias, plus each map of its source. The input is such a node, with no terms."""

    size: int
    terms: tuple[tuple[int, LinearMap], ...] = ()
    bias: Tensor | float = 0.0

    @property
    def sources(self) -> list[int]:
        return [source for source, _ in self.terms]


@dataclass(frozen=True)
class Relu:
    size: int
    source: int

    @property
    def sources(self) -> list[int]:
        return [self.source]


AtRelu = Callable[[int, Tensor], Tensor | None]
"""Given a ReLU's place and coefficients on its output: those on its input, or None to stop there."""


@dataclass(frozen=True)
class Network:
    nodes: dict[int, Affine | Relu]
    """By their places, in order. The last has the logits."""

    @property
    def output(self) -> int:
        return next(reversed(self.nodes))

    @cached_property
    def relus(self) -> dict[int, Relu]:
        return {place: node for place, node in self.nodes.items() if isinstance(node, Relu)}

    def values(self, points: Tensor) -> dict[int, Tensor]:
        values = {INPUT: points}
        for place, node in self.nodes.items():
            if isinstance(node, Relu):
                values[place] = values[node.source].relu()
            elif place != INPUT:
                start = points.new_zeros(len(points), node.size) + node.bias
                values[place] = sum((linear(values[source]) for source, linear in node.terms), start)
        return values

    def pull_back(self, start: int, rows: Tensor, at_relu: AtRelu) -> Tensor:
        """From coefficients on the change in a node to coefficients on the change in the input."""
        pending = {start: rows}
        while (place := max(pending, default=INPUT)) != INPUT:
            node, own = self.nodes[place], pending.pop(place)
            if isinstance(node, Relu):
                parts = [(node.source, at_relu(place, own))]
            else:
                parts = [(source, linear.transposed(own)) for source, linear in node.terms]
            for source, part in parts:
                if part is not None:
                    pending[source] = pending[source] + part if source in pending else part
        return pending[INPUT] if pending else rows.new_zeros(len(rows), self.nodes[INPUT].size)

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of so many rows, each small enough for the processor's cache."""
        step = max(_CHUNK_VALUES // max(node.size for node in self.nodes.values()), 8)
        return (slice(start, start + step) for start in range(0, count, step))

    def unit_rows(self, place: int, neurons: Tensor, dtype: torch.dtype) -> Tensor:
        rows = torch.zeros(len(neurons), self.nodes[place].size, dtype=dtype)
        return rows.scatter_(1, neurons[:, None], 1.0)

    @cached_property
    def first_layers(self) -> list[int]:
        """The nodes that are a ReLU's input, and come after none."""
        affine = {INPUT}
        for place, node in self.nodes.items():
            if isinstance(node, Affine) and affine.issuperset(node.sources):
                affine.add(place)
        return sorted(affine & {relu.source for relu in self.relus.values()})


@dataclass(frozen=True)
class Opaque:
    """The output of a layer that cannot be bounded. It does no harm unless the logits depend on it."""

    size: int
    sources: list[int]
    layer: str
    head: str | None = None
    """Its operator, if that keeps the order of the classes along the last axis."""
    argument: "Symbol | None" = None


@dataclass
class SymbolGraph:
    nodes: list[Affine | Relu | Opaque] = field(default_factory=list)

    def add(self, node: Affine | Relu | Opaque, shape: torch.Size) -> "Symbol":
        self.nodes.append(node)
        return Symbol(self, torch.arange(node.size).view(shape) + (len(self.nodes) - 1 << _PLACE_BITS))

    def lifted(self, value: "Operand") -> "Symbol":
        if isinstance(value, Symbol):
            return value
        constant = as_constant(value)
        return self.add(Affine(constant.numel(), (), constant.flatten()), constant.shape)


def as_constant(value: Tensor | float) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().clone()


@dataclass(frozen=True)
class Symbol:
    graph: SymbolGraph
    names: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.names.shape

    def with_names(self, names: Tensor) -> "Symbol":
        return Symbol(self.graph, names)

    def addresses(self) -> tuple[Tensor, Tensor]:
        """Each element's node, and its position there."""
        flat = self.names.flatten()
        return flat >> _PLACE_BITS, flat & (1 << _PLACE_BITS) - 1

    def place(self) -> int:
        """The place of a node that holds just these values, in this order."""
        nodes, size = self.graph.nodes, self.names.numel()
        owners, positions = self.addresses()
        sources = owners.unique().tolist()
        if len(sources) == 1 and nodes[sources[0]].size == size and positions.equal(torch.arange(size)):
            return int(sources[0])
        terms = []
        for source in sources:
            places = (owners == source).nonzero()[:, 0]
            terms.append((source, Selection(positions[places], places, nodes[source].size, size)))
        nodes.append(Affine(size, tuple(terms)))
        return len(nodes) - 1

    def mapped(self, linear: LinearMap, shape: torch.Size) -> "Symbol":
        return self.graph.add(Affine(shape.numel(), ((self.place(), linear),)), shape)

    def relu(self) -> "Symbol":
        return self.graph.add(Relu(self.names.numel(), self.place()), self.shape)

    def _spread(self, shape: torch.Size) -> "Symbol":
        return self.with_names(self.names.expand(torch.broadcast_shapes(self.shape, shape)))

    def __mul__(self, factor: Tensor | float) -> "Symbol":
        factors = as_constant(factor)
        own = self._spread(factors.shape)
        return own if (factors == 1).all() else own.mapped(Scale(factors.expand(own.shape)), own.shape)

    def __add__(self, other: "Operand") -> "Symbol":
        addend = other if isinstance(other, Symbol) else as_constant(other)
        own = self._spread(addend.shape)
        size, term = own.names.numel(), (own.place(), LinearMap())
        if isinstance(addend, Symbol):
            node = Affine(size, (term, (addend._spread(own.shape).place(), LinearMap())))
        else:
            node = Affine(size, (term,), addend.expand(own.shape).flatten())
        return self.graph.add(node, own.shape)

    def __sub__(self, other: "Operand") -> "Symbol":
        return self + scaled(other, -1)


Operand = Symbol | Tensor | float


def scaled(value: Operand, factor: Tensor | float) -> Symbol | Tensor:
    return (value if isinstance(value, Symbol) else as_constant(value)) * factor
