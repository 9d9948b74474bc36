"""A network on one sample, as linear maps, ReLUs and curves, and the symbols from which it is built.

A symbol is a tensor of integers, each of which names one value of the network. Reshaping, slicing or padding
a symbol therefore needs no rule of its own: the same call rearranges the names.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.acceleration import StridedConv
from advfrontier.tasks.certify.curves import PRODUCT, SQUARE, Function

INPUT = 0
MOST_PAIRS = 1 << 22
"""Of varying values: those that are multiplied, or compared in a softmax."""
_CHUNK_VALUES = 1 << 18
_THIN_CHANNELS = 8
_PLACE_BITS = 32
"""A name is its node's place in the high bits, and its position there in these low ones."""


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


class Scale(LinearMap):
    def __init__(self, factors: Tensor) -> None:
        self._factors = _Variants(factors.flatten())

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
        self._weight, self._settings = _Variants(weight), settings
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


@dataclass(frozen=True)
class Curve:
    """Any other nonlinear function, of each value. Its source is read as `[function.arity, size]`."""

    size: int
    source: int
    function: Function

    @property
    def sources(self) -> list[int]:
        return [self.source]


AtNonlinear = Callable[[int, Tensor], Tensor | None]
"""Given a ReLU's or a curve's place and coefficients on its output: those on its source, or None to stop."""


@dataclass(frozen=True)
class Network:
    nodes: dict[int, Affine | Relu | Curve]
    """By their places, in order. The last has the logits."""
    curved_layers: tuple[str, ...] = ()
    """The names of the model's layers that its curves come from."""

    @property
    def output(self) -> int:
        return next(reversed(self.nodes))

    @cached_property
    def relus(self) -> dict[int, Relu]:
        return {place: node for place, node in self.nodes.items() if isinstance(node, Relu)}

    @cached_property
    def nonlinear(self) -> dict[int, Relu | Curve]:
        return {place: node for place, node in self.nodes.items() if not isinstance(node, Affine)}

    @cached_property
    def hidden_dtype(self) -> torch.dtype:
        """The precision in which hidden neurons may be bounded."""
        is_steep = any(isinstance(node, Curve) and node.function.is_steep for node in self.nodes.values())
        return torch.float64 if is_steep else torch.float32

    def values(self, points: Tensor) -> dict[int, Tensor]:
        values = {INPUT: points}
        for place, node in self.nodes.items():
            if isinstance(node, Relu):
                values[place] = values[node.source].relu()
            elif isinstance(node, Curve):
                values[place] = node.function(values[node.source].unflatten(1, (-1, node.size)).movedim(1, 0))
            elif place != INPUT:
                start = points.new_zeros(len(points), node.size) + node.bias
                values[place] = sum((linear(values[source]) for source, linear in node.terms), start)
        return values

    def pull_back(self, start: int, rows: Tensor, at_nonlinear: AtNonlinear) -> Tensor:
        """From coefficients on the change in a node to coefficients on the change in the input."""
        pending = {start: rows}
        while (place := max(pending, default=INPUT)) != INPUT:
            node, own = self.nodes[place], pending.pop(place)
            if not isinstance(node, Affine):
                parts = [(node.source, at_nonlinear(place, own))]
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
        """The nodes that are a nonlinear node's source, and come after none."""
        affine = {INPUT}
        for place, node in self.nodes.items():
            if isinstance(node, Affine) and affine.issuperset(node.sources):
                affine.add(place)
        return sorted(affine & {node.source for node in self.nonlinear.values()})

    def originals(self, place: int) -> Tensor | None:
        """If a node only copies values: for each of its own, the first that is a copy of the same."""
        node = self.nodes[place]
        if not isinstance(node, Affine) or not node.terms:
            return None
        names = torch.full((node.size,), -1)
        for source, linear in node.terms:
            if not isinstance(linear, Selection) or (names[linear.places] >= 0).any():
                return None
            names[linear.places] = linear.sources + (source << _PLACE_BITS)
        kinds, positions = names.unique(return_inverse=True)[1], torch.arange(node.size)
        return positions.scatter_reduce(0, kinds, positions, "amin", include_self=False)[kinds]


@dataclass(frozen=True)
class Opaque:
    """The output of a layer that cannot be bounded. It does no harm unless the logits depend on it."""

    size: int
    sources: list[int]
    layer: str


class TooLargeError(Exception):
    """The graph would hold over `MOST_PAIRS`."""


@dataclass
class SymbolGraph:
    nodes: list[Affine | Relu | Curve | Opaque] = field(default_factory=list)
    layers: dict[int, str] = field(default_factory=dict)
    """For each node's place, the model's layer that made it."""
    heads: dict[int, tuple[str, "Symbol"]] = field(default_factory=dict)
    """For a node that keeps the order of the classes along the last axis: its operator and argument."""
    pairs: int = 0

    def reserve(self, pairs: int) -> None:
        if self.pairs + pairs > MOST_PAIRS:
            raise TooLargeError
        self.pairs += pairs

    def add(self, node: Affine | Relu | Curve | Opaque, shape: torch.Size) -> "Symbol":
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

    def reshape(self, shape: tuple[int, ...]) -> "Symbol":
        return self.with_names(self.names.reshape(shape))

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

    def curve(self, function: Function) -> "Symbol":
        return self.graph.add(Curve(self.names.numel(), self.place(), function), self.shape)

    def times(self, other: "Symbol") -> "Symbol":
        if self.names.equal(other.names):
            return self.curve(SQUARE)
        first, second = torch.broadcast_tensors(self.names, other.names)
        self.graph.reserve(first.numel())
        operands = self.with_names(torch.stack([first, second]))
        return self.graph.add(Curve(first.numel(), operands.place(), PRODUCT), first.shape)

    def sum(self, axes: list[int]) -> "Symbol":
        """The axes are kept."""
        total = Sum(tuple(self.shape), tuple(axis % len(self.shape) for axis in axes))
        return self.mapped(total, total.output_shape)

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
