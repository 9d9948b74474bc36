"""Pulling neurons of a feature map back through their receptive field alone.

Neurons that lie close together share one window on each earlier feature map. Their coefficients are held for
that window only, until it fills much of the map or meets a layer that mixes all positions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from advfrontier.tasks.certify.layers.maps import Convolution, LinearMap, Scale, Selection
from advfrontier.tasks.certify.layers.network import INPUT, Affine, Curve, Grid, Network

_WIDEST_SHARE = 0.75
"""Of a feature map. Beyond it, the kernels for whole maps are faster."""
_GROUP_CHUNKS = 3
_MOST_TAP_VALUES = 1 << 22


@lru_cache(64)
def _coordinates(grid: Grid) -> Tensor:
    """Looking them up is several times faster than dividing."""
    return torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij")).flatten(1).int()


@dataclass(frozen=True)
class Window:
    """A rectangle of a feature map, in all its channels."""

    grid: Grid
    down: range
    across: range

    @classmethod
    def around(cls, grid: Grid, positions: Tensor) -> tuple["Window", Tensor]:
        """The least that holds these positions, and where each lies in it."""
        channel, down, across = _coordinates(grid).index_select(1, positions)
        rows, columns = (range(int(low), int(high) + 1) for low, high in (down.aminmax(), across.aminmax()))
        within = (channel * len(rows) + (down - rows.start)) * len(columns) + (across - columns.start)
        return cls(grid, rows, columns), within.long()

    @property
    def shape(self) -> Grid:
        return self.grid[0], len(self.down), len(self.across)

    @property
    def size(self) -> int:
        return self.grid[0] * len(self.down) * len(self.across)

    @property
    def is_wide(self) -> bool:
        return len(self.down) * len(self.across) > _WIDEST_SHARE * self.grid[1] * self.grid[2]

    @cached_property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.down.start, self.down.stop), slice(self.across.start, self.across.stop)

    def of(self, values: Tensor) -> Tensor:
        """Its part of the last axis."""
        return torch.unflatten(values, -1, self.grid)[..., *self.slices].flatten(-3)


def cropped(values: Tensor, window: Window | None) -> Tensor:
    return values if window is None else window.of(values)


@dataclass(frozen=True)
class Patch:
    """Coefficients `[rows, values]` on a window of a node, or on all of it.

    In a window the rows are last in memory, so that even a narrow one is handled in long runs.
    """

    rows: Tensor
    window: Window | None = None

    @classmethod
    def of(cls, block: Tensor, window: Window) -> "Patch":
        patch = cls(block.reshape(window.size, -1).T, window)
        return patch.whole() if window.is_wide else patch

    def block(self, window: Window) -> Tensor:
        return self.rows.T.reshape(*window.shape, -1)

    def whole(self) -> "Patch":
        if (window := self.window) is None:
            return self
        rows = self.rows.new_zeros(len(self.rows), *window.grid)
        rows[..., *window.slices] = self.rows.unflatten(1, window.shape)
        return Patch(rows.flatten(1))

    def __add__(self, other: "Patch") -> "Patch":
        one, two = self.window, other.window
        if one == two:
            return Patch(self.rows + other.rows, one)
        if one is None or two is None or one.grid != two.grid:
            return Patch(self.whole().rows + other.whole().rows)
        union = Window(one.grid, _spanning(one.down, two.down), _spanning(one.across, two.across))
        block = self.rows.new_zeros(*union.shape, len(self.rows))
        for patch, part in ((self, one), (other, two)):
            block[:, _within(part.down, union.down), _within(part.across, union.across)].add_(
                patch.block(part)
            )
        return Patch.of(block, union)


def _spanning(one: range, other: range) -> range:
    return range(min(one.start, other.start), max(one.stop, other.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def neighbours(network: Network, place: int, neurons: Tensor) -> Iterator[Tensor]:
    """The neurons, in groups that lie close together."""
    if (grid := network.grids.get(place)) is None:
        yield from (neurons[chunk] for chunk in network.chunks(len(neurons)))
    elif len(neurons) > _GROUP_CHUNKS * network.chunk_rows:
        axes = _coordinates(grid)[1:, neurons].unbind()
        longer = max(axes, key=lambda axis: int(axis.max() - axis.min()))
        is_first = longer <= (longer.min() + longer.max()) // 2
        for half in neurons.chunk(2) if is_first.all() else (neurons[is_first], neurons[~is_first]):
            yield from neighbours(network, place, half)
    elif len(neurons):
        yield neurons


def pull_back_neurons(
    network: Network,
    start: int,
    neurons: Tensor,
    weights: Tensor,
    at_nonlinear: Callable[[int, Patch], Tensor],
) -> Patch:
    """As `Network.pull_back`, of a row for each neuron, with its weight."""
    if (grid := network.grids.get(start)) is None:
        pending = {start: Patch(network.unit_rows(start, neurons, weights.dtype).mul_(weights[:, None]))}
    else:
        window, within = Window.around(grid, neurons)
        block = weights.new_zeros(window.size, len(neurons)).scatter_(0, within[None], weights[None])
        pending = {start: Patch.of(block, window)}
    while (place := max(pending, default=INPUT)) != INPUT:
        node, own = network.nodes[place], pending.pop(place)
        if isinstance(node, Affine):
            parts = [
                (source, _through(linear, own, network.grids.get(source))) for source, linear in node.terms
            ]
        else:
            own = own.whole() if isinstance(node, Curve) and node.function.arity > 1 else own
            parts = [(node.source, Patch(at_nonlinear(place, own), own.window))]
        for source, part in parts:
            if part is not None:
                pending[source] = pending[source] + part if source in pending else part
    return pending[INPUT] if pending else Patch(weights.new_zeros(len(neurons), network.nodes[INPUT].size))


def _through(linear: LinearMap, patch: Patch, grid: Grid | None) -> Patch | None:
    """`grid` is that of the map's source. None if the window does not depend on that source."""
    if type(linear) is LinearMap:
        return patch
    if (window := patch.window) is not None:
        if isinstance(linear, Scale):
            return Patch(patch.rows * window.of(linear.factors).to(patch.rows.dtype), window)
        if isinstance(linear, Selection) and grid:
            return _through_selection(linear, patch.rows.T, window, grid)
        if isinstance(linear, Convolution) and linear.is_planar and linear.output_shape == window.grid:
            taps = linear.kernel.numel() * linear.input_shape[0] * patch.rows.numel() // window.grid[0]
            if taps <= _MOST_TAP_VALUES:
                return _through_convolution(linear, patch.block(window), window)
    return Patch(linear.transposed(patch.whole().rows))


def _through_selection(selection: Selection, columns: Tensor, window: Window, grid: Grid) -> Patch | None:
    origins = window.of(selection.origins)
    if origins.min() < 0:
        origins, columns = origins[origins >= 0], columns[origins >= 0]
    if not len(origins):
        return None
    window, within = Window.around(grid, origins)
    block = columns.new_zeros(window.size, columns.shape[1])
    columns = columns if selection.factor == 1 else columns * selection.factor
    return Patch.of(block.scatter_add_(0, within[:, None].expand_as(columns), columns), window)


def _through_convolution(convolution: Convolution, block: Tensor, window: Window) -> Patch | None:
    """One product gives what each tap of the kernel adds, and each is then added at its own offset."""
    strides, paddings, dilations = ((list(setting) * 2)[:2] for setting in convolution.settings[:3])
    (channels, *sides), kernel = convolution.input_shape, convolution.kernel
    offsets, reached, kept = [], [], []
    for span, side, taps, stride, padding, dilation in zip(
        (window.down, window.across), sides, kernel, strides, paddings, dilations, strict=True
    ):
        start, length = span.start * stride - padding, (len(span) - 1) * stride + 1
        offsets.append([slice(tap * dilation, tap * dilation + length, stride) for tap in range(taps)])
        reached.append(range(start, start + offsets[-1][-1].stop))
        kept.append(range(max(start, 0), min(reached[-1].stop, side)))
    if not all(kept):
        return None
    matrices = convolution.by_taps(block.dtype, False)
    shares = matrices @ block.reshape(len(matrices), matrices.shape[2], -1)
    by_tap = iter(shares.view(channels, -1, *block.shape[1:]).unbind(1))
    total = block.new_zeros(channels, *map(len, reached), block.shape[-1])
    for down in offsets[0]:
        for across in offsets[1]:
            total[:, down, across].add_(next(by_tap))
    inner = total[:, _within(kept[0], reached[0]), _within(kept[1], reached[1])]
    return Patch.of(inner, Window((channels, sides[0], sides[1]), *kept))
