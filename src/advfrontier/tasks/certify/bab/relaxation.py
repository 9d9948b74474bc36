"""A network on one region, with its stable neurons substituted away, and the parts of that region.

What is left are the variables: the features' moves, and then the outputs of the units, which are the unstable
ReLUs and the curves. Each layer's inputs are one matrix times the variables before it. A convolution's matrix
is sparse, and is stored so. Tensors are float32, and have a column for each domain or point.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.tasks.certify.bab.matrices import Matrix
from advfrontier.tasks.certify.layers.curves import Function
from advfrontier.tasks.certify.region import Region

ROUNDING = 1e-5
"""What a bound allows for float32, as a share of the magnitudes of all the terms that it sums."""
LARGEST, UNDERFLOW = 1e12, 1e-16
"""Of any number in a relaxation, and what is added to a magnitude for those that float32 flushes to 0."""
_BATCH_VALUES, _ON_AN_ACCELERATOR = 3 << 17, 48
_LANES, _MOST_COLUMNS = 16, 2048


class Rows(NamedTuple):
    """Linear functions of the variables."""

    matrix: Matrix
    transposed: Matrix
    constant: Tensor
    magnitude: Tensor
    """The most that the magnitudes of a row's terms add up to."""

    def at(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        out = values.new_empty(len(self.constant), values.shape[1]) if out is None else out
        return self.matrix.add_times(values, out.copy_(self.constant[:, None]))


class Gains(NamedTuple):
    """By how much each rival passes the label, as `Rows` with a dense matrix."""

    matrix: Tensor
    constant: Tensor
    magnitude: Tensor


class Hull(NamedTuple):
    """For cuts: the middle and the half-width of each ReLU's input, over the box of the variables."""

    centre: Tensor
    reach: Tensor


class Ellipsoid(NamedTuple):
    """It holds the inputs of a layer of ReLUs."""

    centre: Tensor
    squared_axes: Tensor


class Curves(NamedTuple):
    """A layer of curves. Its inputs and outputs are changes from the clean ones."""

    function: Function
    clean: Tensor
    """`[arity, size, 1]`, in float64."""

    def planes(self, low: Tensor, high: Tensor, units: Tensor | slice) -> Tensor:
        """As `Function.planes`, of these units over boxes `[arity, units]`."""
        clean = self.clean[:, units, 0]
        planes = self.function.planes((clean + low).cpu(), (clean + high).cpu()).to(clean.device, copy=True)
        planes[:, :, -1] += (planes[:, :, :-1] * clean).sum(2) - self.function(clean)
        return planes.float()


@dataclass(frozen=True)
class Layer:
    """The units of one node."""

    rows: Rows
    inputs: slice
    """Among the inputs of all units."""
    units: slice
    outputs: slice
    """Among the variables."""
    hull: Hull | None = None
    ellipsoid: Ellipsoid | None = None
    leaks: Tensor | None = None
    """If given, a ReLU's variable is its output less its leak times its input. Later rows have the rest."""
    curves: Curves | None = None
    planes: Tensor | None = None
    """Of the curves, over the whole region."""


class Domains(NamedTuple):
    """Parts of the region, each for one rival class, with the parameters of its last bound."""

    low: Tensor
    high: Tensor
    """Of the units' inputs."""
    box_low: Tensor
    box_high: Tensor
    """Of the moves. They have no rows where the box is the region's own."""
    choices: Tensor
    """Each unit's line: a ReLU's lower slope, or a mixture of a curve's planes."""
    shares: Tensor
    """Of each ReLU's cut, in its upper line."""
    tilts: Tensor
    """How the cuts lean on each variable, from -1 to 1."""
    splits: Tensor
    points: Tensor
    scales: Tensor
    multipliers: Tensor
    """A split's input is above its point if its scale is positive, below if negative, and free if 0."""
    depths: Tensor
    rates: Tensor
    rivals: Tensor
    bounds: Tensor
    """On how far the rival passes the label. Below 0 is a proof."""

    @property
    def size(self) -> int:
        return len(self.bounds)

    def taken(self, columns: Tensor) -> Self:
        return type(self)(*(part.gather(-1, columns.expand(*part.shape[:-1], -1)) for part in self))

    def with_room(self, depth: int) -> Self:
        """For so many splits."""
        if (more := depth - len(self.splits)) <= 0:
            return self
        names = "splits", "points", "scales", "multipliers"
        return self._replace(**{name: F.pad(getattr(self, name), (0, 0, 0, more)) for name in names})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        depth = max(len(part.splits) for part in parts)
        return cls(*(torch.cat(own, -1) for own in zip(*(p.with_room(depth) for p in parts), strict=True)))


@dataclass
class Relaxation:
    region: Region
    root: Domains
    """The whole region, as one column."""
    box: tuple[Tensor, Tensor]
    """The least and the largest moves."""
    middle: Tensor
    half: Tensor
    """A box that holds all the variables."""
    layers: list[Layer] = field(default_factory=list)
    gains: Gains = field(init=False)

    @classmethod
    def of_box(cls, region: Region, low: Tensor, high: Tensor) -> Self:
        """With no layers yet."""
        none, one, zero = low.new_zeros(0, 1), low.new_ones(1), low.new_zeros(1, dtype=torch.long)
        root = Domains._make([none] * len(Domains._fields))._replace(
            tilts=low.new_zeros(len(low), 1),
            splits=none.long(),
            depths=zero,
            rates=one,
            rivals=zero,
            bounds=torch.inf * one,
        )
        return cls(region, root, (low, high), (low + high)[:, None] / 2, (high - low)[:, None] / 2)

    def append(self, layer: Layer, low: Tensor, high: Tensor, middle: Tensor, half: Tensor) -> None:
        """With the bounds on its inputs, and the box of its outputs."""
        self.layers.append(layer)
        self.middle, self.half = torch.cat([self.middle, middle]), torch.cat([self.half, half])
        low, high = torch.cat([self.root.low, low]), torch.cat([self.root.high, high])
        choices, tilts = self.usual_choices(low, high), torch.zeros_like(self.half)
        self.root = self.root._replace(
            low=low, high=high, choices=choices, shares=torch.ones_like(choices), tilts=tilts
        )

    @property
    def features(self) -> int:
        return len(self.region.scale)

    @property
    def batch(self) -> int:
        """The columns that are worked on together."""
        values = _BATCH_VALUES * (1 if self.half.is_cpu else _ON_AN_ACCELERATOR)
        columns = values // (self.features + len(self.root.low)) // _LANES * _LANES
        return min(max(columns, _LANES), _MOST_COLUMNS)

    def roots(self, rivals: Tensor) -> Domains:
        return self.root.taken(torch.zeros_like(rivals))._replace(rivals=rivals)

    def usual_choices(self, low: Tensor, high: Tensor) -> Tensor:
        """CROWN's lines."""
        choices = low.new_zeros(len(self.half) - self.features, low.shape[1])
        for layer in self.layers:
            if layer.curves is None:
                choices[layer.units] = high[layer.inputs] > -low[layer.inputs]
        return choices
