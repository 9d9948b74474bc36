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

from advfrontier.tasks.certify.curves import Function
from advfrontier.tasks.certify.region import Region

ROUNDING = 1e-5
"""What a bound allows for float32, as a share of the magnitudes of all the terms that it sums."""
_BATCH_VALUES, _ON_AN_ACCELERATOR = 1 << 18, 64
_LANES, _MOST_COLUMNS = 16, 2048


class Rows(NamedTuple):
    """Linear functions of the variables."""

    matrix: Tensor
    transposed: Tensor
    constant: Tensor
    magnitude: Tensor
    """The most that the magnitudes of a row's terms add up to."""

    def at(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.addmm(self.constant[:, None], self.matrix, values[: len(self.transposed)], out=out)

    def pull_back(self, own: Tensor, coefficients: Tensor) -> None:
        """Adds what coefficients on these rows put on the variables."""
        earlier = coefficients[: len(self.transposed)]
        torch.addmm(earlier, self.transposed, own, out=earlier)


class Hull(NamedTuple):
    """What the cuts of a layer of ReLUs need. All are taken over the box of the variables."""

    magnitudes: Tensor
    transposed: Tensor
    """Both are of the magnitudes of the layer's matrix."""
    centre: Tensor
    reach: Tensor
    """The middle and the half-width of each input."""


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
        return self._make(part.gather(-1, columns.expand(*part.shape[:-1], -1)) for part in self)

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
    gains: Rows = field(init=False)
    """By how much each rival passes the label. Its matrix is dense."""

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
