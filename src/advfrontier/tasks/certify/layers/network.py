"""A network on one sample, as linear maps, ReLUs and curves, and the symbols from which it is built.

A symbol is a tensor of integers, each of which names one value of the network. Reshaping, slicing or padding
a symbol therefore needs no rule of its own: the same call rearranges the names.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from advfrontier.tasks.certify.layers.curves import PRODUCT, SQUARE, Function
from advfrontier.tasks.certify.layers.maps import LinearMap, Scale, Selection, Sum

INPUT = 0
MOST_PAIRS = 1 << 22
"""Of varying values: those that are multiplied, or compared in a softmax."""
_CHUNK_VALUES = 1 << 18
_PLACE_BITS = 32
"""A name is its node's place in the high bits, and its position there in these low ones."""
Grid = tuple[int, int, int]
"""A feature map's channels, height and width."""


@dataclass(frozen=True)
class Affine:
    """The bias, plus each map of its source. The input is such a node, with no terms."""

    size: int
    terms: tuple[tuple[int, LinearMap], ...] = ()
    bias: Tensor | float = 0.0

    @property
    def sources(self) -> list[int]:
        return [source for source, _ in self.terms]

    def value(self, values: Mapping[int, Tensor]) -> Tensor:
        start = values[INPUT].new_zeros(len(values[INPUT]), self.size) + self.bias
        return sum((linear(values[source]) for source, linear in self.terms), start)


@dataclass(frozen=True)
class Maximum(Affine):
    """`relu(a - b) + b`. Intervals are tighter on the operands themselves, which count b once."""

    operands: tuple[Affine, ...] = ()

    @property
    def sources(self) -> list[int]:
        return [source for node in (self, *self.operands) for source, _ in node.terms]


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
    grids: dict[int, Grid] = field(default_factory=dict)
    """Of the nodes that are feature maps."""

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
                values[place] = node.value(values)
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

    @cached_property
    def chunk_rows(self) -> int:
        return max(_CHUNK_VALUES // max(node.size for node in self.nodes.values()), 8)

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of so many rows, each small enough for the processor's cache."""
        return (slice(start, start + self.chunk_rows) for start in range(0, count, self.chunk_rows))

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
            if not isinstance(linear, Selection) or linear.factor != 1 or (names[linear.places] >= 0).any():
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
    grids: dict[int, Grid] = field(default_factory=dict)
    pairs: int = 0

    def reserve(self, pairs: int) -> None:
        if self.pairs + pairs > MOST_PAIRS:
            raise TooLargeError
        self.pairs += pairs

    def add(self, node: Affine | Relu | Curve | Opaque, shape: torch.Size) -> "Symbol":
        if len(shape) >= 4 and node.size:
            self.grids[len(self.nodes)] = shape[:-2].numel(), shape[-2], shape[-1]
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
        owner = int(owners[0]) if size else INPUT
        if nodes[owner].size == size and (owners == owner).all() and positions.equal(torch.arange(size)):
            return owner
        self.graph.add(self.selection(), self.shape)
        return len(nodes) - 1

    def selection(self) -> Affine:
        """A node of these values, which is not in the graph."""
        (owners, positions), terms = self.addresses(), []
        for source in owners.unique().tolist():
            places, inputs = (owners == source).nonzero()[:, 0], self.graph.nodes[source].size
            terms.append((source, Selection(positions[places], places, inputs, len(owners))))
        return Affine(len(owners), tuple(terms))

    def mapped(self, linear: LinearMap, shape: torch.Size) -> "Symbol":
        return self.graph.add(Affine(shape.numel(), ((self.place(), linear),)), shape)

    def relu(self) -> "Symbol":
        return self.graph.add(Relu(self.names.numel(), self.place()), self.shape)

    def maximum(self, other: "Symbol") -> "Symbol":
        first, second = self._spread(other.shape), other._spread(self.shape)
        terms = ((first - second).relu().place(), LinearMap()), (second.place(), LinearMap())
        operands = first.selection(), second.selection()
        return self.graph.add(Maximum(first.names.numel(), terms, operands=operands), first.shape)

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
