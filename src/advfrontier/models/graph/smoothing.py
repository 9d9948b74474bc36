"""A backward pass that sees past the flat parts of activations and gates. The forward pass stays exact.

A gradient is blind to a ReLU that is just switched off and to a sigmoid that is saturated, though a
perturbation of the size that an attack needs will move both. So each such operator gets its derivative
averaged over logistic noise of scale `s = width * mean|a|`, where `a` is its input in one row.

Some activations are spelt out, such as `a * sigmoid(a)` or `where(a > 0, a, 0)`. Smoothing their parts one
by one would give a wrong derivative, so each first becomes one function of one unit.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.graph.graph import Graph, Node, ancestors, aten, batch, varies

QUANTISERS = {"round", "floor", "ceil", "trunc", "remainder", "fmod", "frac", "floor_divide"}

_WIDTH: ContextVar[Tensor | None] = ContextVar("width", default=None)
_QUOTIENTS = ((1.7, 0.7), (5.0, 0.3))
"""Half-widths and weights of two uniform kernels, whose mixture has the logistic one's peak and variance."""
_CURVES = {
    *("gelu", "silu", "mish", "softplus", "elu", "celu", "hardswish", "hardsigmoid", "log_sigmoid"),
    *("softshrink", "hardshrink", "threshold", "sin", "cos"),
}
_SQUASHERS = {"sigmoid", "tanh", "erf", "atan"}
_AFFINE = {"add", "sub", "rsub", "neg", "mul", "div", "to_copy"}
_POINTWISE = {
    *("where", "masked_fill", "to_copy"),
    *("hardswish", "hardsigmoid", "hardtanh", "softplus", "elu", "mish"),
}
"""Those that lack torch's tag for it."""
_GRID = torch.linspace(-4.5, 4.5, 1001, dtype=torch.float64).sinh() + 1e-3
"""Out to 45, beyond which exponentials overflow."""
_LOOKUPS = {"index", "take", "bucketize", "searchsorted"}
_LEAST_TABLE_WIDTH = 0.1
_JUMP_RATIO = 8
_MOST_CONSTANTS = 4096


@contextmanager
def smoothing(width: Tensor | None) -> Iterator[None]:
    """Inside, smoothed graphs use this width for each row. Outside, their derivatives are exact."""
    token = _WIDTH.set(None if width is None else width.view(-1))
    try:
        yield
    finally:
        _WIDTH.reset(token)


def width_for(units: Tensor, least: float = 0.0) -> Tensor | None:
    """None if the derivative is to be exact."""
    if not units.requires_grad:
        return None
    if (width := _WIDTH.get()) is None and least:
        return units.new_full((len(units) if units.ndim else 1,), least)
    return width


def widths_of(places: int, width: Tensor) -> Tensor:
    """A row may take several places on the first axis."""
    if places == (rows := len(width)):
        return width
    return width.repeat_interleave(places // rows) if places % rows == 0 else width.mean().expand(places)


def noise_scale(magnitudes: Tensor, width: Tensor) -> Tensor:
    """Each row's mean magnitude times its width."""
    width = widths_of(len(magnitudes) if magnitudes.ndim else 1, width)
    axes = tuple(range(1, magnitudes.ndim))
    mean = magnitudes.mean(axes, keepdim=True) if axes else magnitudes.clone()
    # A row with a missing value gets the exact derivative.
    return mean.nan_to_num_(0).mul_(width.view_as(mean)).clamp_min_(torch.finfo(mean.dtype).tiny)


def with_derivative(values: Tensor, units: Tensor, derivative: Tensor) -> Tensor:
    """These values, with this derivative in the units."""
    joined: Tensor = _WithDerivative.apply(units, values, derivative)
    return joined


def with_backward_of(values: Tensor, stand_in: Tensor) -> Tensor:
    return with_derivative(values, stand_in, stand_in.new_ones(()))


class _WithDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Tensor, values: Tensor, derivative: Tensor) -> Tensor:
        ctx.derivative = derivative
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.derivative * gradient, None, None


def _gate(units: Tensor, width: Tensor) -> Tensor:
    gate = units.abs()
    # Past the clamp the sigmoid would give denormal numbers, which slow every later layer down.
    return torch.div(units, noise_scale(gate, width), out=gate).clamp_min_(-20).sigmoid_()


class _SmoothRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Tensor, width: Tensor, in_place: bool) -> Tensor:
        ctx.gate = _gate(units, width)
        if not in_place:
            return units.relu()
        ctx.mark_dirty(units)
        return units.relu_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gate.mul_(gradient), None, None


def smooth_relu(units: Tensor, in_place: bool) -> Tensor:
    if (width := width_for(units)) is None:
        return units.relu_() if in_place else units.relu()
    rectified: Tensor = _SmoothRelu.apply(units, width, in_place)
    return rectified


def smooth_kink(op: Any, left: Any, units: Tensor, *args: Any) -> Any:
    """For a function with the derivative `left` below 0, and 1 above."""
    if (width := width_for(units)) is None:
        return op(units, *args)
    plain = units.detach()
    return with_derivative(op(plain, *args), units, _gate(plain, width).mul_(1 - left).add_(left))


def smooth_clamp(units: Tensor, low: Any, high: Any) -> Tensor:
    """A limit that no unit of a row passes is only a safeguard, and is not smoothed."""
    if (width := width_for(units)) is None:
        return units.clamp(low, high)
    plain = units.detach()
    values, axes = plain.clamp(low, high), tuple(range(1, plain.ndim))
    scale = noise_scale((plain - plain.new_zeros(()).clamp(low, high)).abs_(), width)

    def share_above(limit: Any, sign: int) -> Tensor:
        above = plain - limit
        farthest = (above.amin if sign > 0 else above.amax)(axes, keepdim=True) if axes else above
        passed = sign * farthest < 0
        share: Tensor = above.div_(scale).clamp_min_(-20).sigmoid_()
        return share.where(passed, float(sign > 0))

    derivative = plain.new_ones(()) if low is None else share_above(low, 1)
    derivative = derivative if high is None else derivative - share_above(high, -1)
    return with_derivative(values, units, derivative)


def smooth_curve(function: Callable[[Tensor], Tensor], least: float, units: Tensor) -> Tensor:
    """Any function of one unit, by central differences. `least` is its width outside `smoothing`."""
    if (width := width_for(units, least)) is None:
        return function(units)
    plain = units.detach()
    scale = noise_scale(plain.abs().nan_to_num_(0), width).clamp_min_(1e-6)
    steps = ((half_width * scale, weight) for half_width, weight in _QUOTIENTS)
    near, far = ((function(plain + h) - function(plain - h)).mul_(weight / 2 / h) for h, weight in steps)
    return with_derivative(function(plain), units, near.add_(far).nan_to_num_(0, 0, 0))


def smooth_squash(op: Any, units: Tensor) -> Any:
    """The derivative of a copy that is stretched by `1 + s / 2`."""
    if (width := width_for(units)) is None:
        return op(units)
    plain = units.detach()
    return with_backward_of(op(plain), op(units / (1 + noise_scale(plain.abs(), width) / 2)))


def _deviation(units: Tensor, axes: Any, width: Tensor) -> Tensor:
    plain = units.detach().nan_to_num(0, 0, 0)
    plain = plain.masked_fill(plain < -1e4, 0)  # a mask, as in attention
    return noise_scale((plain - plain.mean(axes, keepdim=True)).abs_(), width)


def smooth_softmax(units: Tensor, axis: int) -> Tensor:
    """Only one that saturates gets a higher temperature."""
    if (width := width_for(units)) is None:
        return units.softmax(axis)
    temperature = _deviation(units, axis, width).clamp_min_(1)
    return with_backward_of(units.detach().softmax(axis), (units / temperature).softmax(axis))


def smooth_extreme(sign: int, units: Tensor, axes: Any = (), keep: bool = False) -> Tensor:
    """The largest or, with a sign of -1, the least value, with the derivative of a log-sum-exp."""
    axes = [axes] if isinstance(axes, int) else axes or list(range(units.ndim))
    reduce = torch.amax if sign > 0 else torch.amin
    if (width := width_for(units)) is None:
        return reduce(units, axes, keep)
    plain = units.detach()
    weights = (plain - reduce(plain, axes, True)).mul_(sign).div_(_deviation(units, axes, width))
    weights = weights.clamp_min_(-20).exp_().nan_to_num_(0)
    mean = with_derivative(plain, units, weights / weights.sum(axes, keepdim=True)).sum(axes, keep)
    return with_backward_of(reduce(plain, axes, keep), mean)


def smooth_maximum(sign: int, first: Tensor, second: Tensor) -> Tensor:
    op = torch.maximum if sign > 0 else torch.minimum
    gap = first - second
    if (width := width_for(gap)) is None:
        return op(first, second)
    share = _gate((sign * gap.detach()).nan_to_num_(0, 1e6, -1e6), width)
    return with_backward_of(op(first, second).detach(), first * share + second * (1 - share))


def smooth_max_pool(units: Tensor, *settings: Any) -> Tensor:
    if (width := width_for(units)) is None:
        return aten.max_pool2d_with_indices(units, *settings)[0]  # type: ignore[no-any-return]
    pooled: Tensor = _MaxPool.apply(units, width, settings)
    return pooled


class _MaxPool(torch.autograd.Function):
    """Each window's gradient is shared among its cells by a softmax."""

    @staticmethod
    def forward(ctx: Any, units: Tensor, width: Tensor, settings: Any) -> Tensor:
        pooled: Tensor = aten.max_pool2d(units, *settings)
        given = (*settings, *([], [0], [1])[len(settings) - 1 :])
        kernel, stride, padding, dilation = ((list(pair or given[0]) * 2)[:2] for pair in given[:4])
        reach = [dilation[k] * (kernel[k] - 1) + stride[k] * (pooled.shape[k - 2] - 1) + 1 for k in (0, 1)]
        pads = [pad for k in (1, 0) for pad in (padding[k], reach[k] - padding[k] - units.shape[k - 2])]
        padded = F.pad(units, pads, value=-torch.inf) if any(pads) else units
        ctx.cells = [
            (..., *(slice(at[k] * dilation[k], None, stride[k]) for k in (0, 1)))
            for at in itertools.product(*map(range, kernel))
        ]
        scale = noise_scale(units.abs(), width)
        window = (..., slice(pooled.shape[-2]), slice(pooled.shape[-1]))
        gaps = (padded[cell][window] - pooled for cell in ctx.cells)
        ctx.weights = [gap.div_(scale).clamp_min_(-20).exp_() for gap in gaps]
        ctx.padded, ctx.pads, ctx.window = padded, pads, window
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shared, total = gradient / sum(ctx.weights), torch.zeros_like(ctx.padded)
        for cell, weight in zip(ctx.cells, ctx.weights, strict=True):
            total[cell][ctx.window].addcmul_(weight, shared)
        return F.pad(total, [-pad for pad in ctx.pads]) if any(ctx.pads) else total, None, None


def smoothed(graph: Graph) -> Graph:
    """The same values. Inside `smoothing`, its activations have averaged derivatives."""
    return graph.rewritten(lambda node: _smoothed_call(node) or node)


def _smoothed_call(node: Node) -> Node | None:
    if not (node.varies and node.is_float):
        return None
    name, (units, *rest) = node.name, node.args or (None,)
    if node.op is operator.getitem:
        return _smooth_first_output(node, units) if rest == [0] else None
    if name in ("maximum", "minimum"):
        sign = 1 if name == "maximum" else -1
        if all(map(varies, node.args)):
            return node.calling(smooth_maximum, sign, *node.args)
        units, limit = node.args if varies(units) else node.args[::-1]
        limits = [limit, None][::sign]
        return node.calling(smooth_clamp, units, *limits) if units.shape == node.shape else None
    if not varies(units) or not units.is_float or any(map(varies, node.sources[1:])):
        return None
    if name == "relu":
        return node.calling(smooth_relu, units, node.op is aten.relu_.default)
    if name in ("leaky_relu", "prelu_kernel", "abs"):
        return node.calling(smooth_kink, node.op, -1 if name == "abs" else (*rest, 0.01)[0], *node.args)
    if name in ("clamp", "clamp_min", "clamp_max", "hardtanh") and units.shape == node.shape:
        limits = [None, *rest] if name == "clamp_max" else rest
        defaults = (-1, 1) if name == "hardtanh" else (None, None)
        return node.calling(smooth_clamp, units, *limits, *defaults[len(limits) :])
    if name in _CURVES:
        return node.calling(smooth_curve, lambda inputs: node.op(inputs, *rest, **node.kwargs), 0.0, units)
    if name in _SQUASHERS:
        return node.calling(smooth_squash, node.op, units)
    if name == "softmax":
        return node.calling(smooth_softmax, units, rest[0])
    if name in ("amax", "amin"):
        return node.calling(smooth_extreme, 1 if name == "amax" else -1, *node.args)
    return None


def _smooth_first_output(node: Node, call: Node) -> Node | None:
    if call.name == "max_pool2d_with_indices":
        return node.calling(smooth_max_pool, *call.args)
    if call.name in ("max", "min"):
        return node.calling(smooth_extreme, 1 if call.name == "max" else -1, *call.args)
    if call.name == "log_sigmoid_forward":
        return node.calling(smooth_curve, F.logsigmoid, 0.0, call.args[0])
    return None


def with_activations(graph: Graph, least_width: float) -> Graph:
    """Makes one call of each spelt-out activation. It is smoothed by `least_width` even in an exact pass."""
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.varies and _is_pointwise(node):
            sources = {roots.get(source, source) for source in node.sources if not _is_fill(source)}
            if len(sources) == 1 and (root := sources.pop()).shape == node.shape and root.is_float:
                roots[node] = root
    read_outside = {graph.output}
    for node in graph.nodes:
        read_outside.update(source for source in node.sources if roots.get(node) is not roots.get(source))
    ends = (node for node in roots if node in read_outside and node.is_float)
    found = {node: activation for node in ends if (activation := _activation(node, roots[node]))}

    def as_one_call(node: Node, new: Mapping[Node, Any]) -> Node | None:
        if node not in found:
            return None
        units, function = found[node]
        if function is torch.relu:
            return node.calling(aten.relu.default, new[units])
        is_table = any(part.name in _LOOKUPS for part in function.nodes)
        least = max(least_width, _LEAST_TABLE_WIDTH) if is_table else least_width
        return node.calling(smooth_curve, function, least, new[units])

    return graph.substituted(as_one_call) if found else graph


def is_affine(node: Node) -> bool:
    """Whether it is affine, element by element, in the one source that depends on the input."""
    varying = [source for source in node.sources if source.varies]
    if node.name not in _AFFINE or len(varying) != 1 or not (node.is_float and varying[0].is_float):
        return False
    return node.name != "div" or (varying[0] is node.args[0] and not node.kwargs)


def _is_pointwise(node: Node) -> bool:
    if node.name in _LOOKUPS:
        return [part.ndim for part in node.args if isinstance(part, Tensor)] == [1]
    return torch.Tag.pointwise in getattr(node.op, "tags", ()) or node.name in _POINTWISE


def _is_fill(node: Node) -> bool:
    return node.name == "expand" and not node.sources


def _has_limits(function: Graph) -> bool:
    """Whether it has a number that no spelling of a ReLU needs, which may act beyond the grid."""
    arguments = (part for node in function.nodes for part in (*node.args, *node.kwargs.values()))
    numbers = (torch.as_tensor(part) for part in arguments if isinstance(part, int | float | Tensor))
    return not all(set(part.flatten().tolist()) <= {-1, 0, 0.5, 1, 2} for part in numbers)


def _activation(output: Node, root: Node) -> tuple[Node, Any] | None:
    """Its input and its function, if the way from `root` to `output` is more than one known operator."""
    parts = [node for node in ancestors(output, until=lambda node: node is root) if node.varies][1:]
    is_table = any(part.name in _LOOKUPS for part in parts)
    while not is_table and parts[1:] and is_affine(parts[0]):
        if any(root in part.sources for part in parts[1:]):
            break
        root, parts = parts[0], parts[1:]
    types = (torch.bool, output.dtype)
    is_quantised = any(part.name in QUANTISERS or part.dtype not in types for part in parts)
    if (is_quantised and not is_table) or sum(not is_affine(part) for part in parts) < 2:
        return None
    new = {root: root.calling(batch)}

    def inside(part: Any) -> Any:
        return part if not isinstance(part, Node) else part.args[0] if _is_fill(part) else new[part]

    for part in parts:
        new[part] = part.mapped(inside)
    function = Graph(new[root], new[output])
    if (table := _on_a_grid(function)) is None:
        return None
    grid, values = table
    if values.equal(grid.relu()) and not _has_limits(function):
        return root, torch.relu
    quotients = (values.diff(dim=0) / grid.diff(dim=0)).abs().float()
    moving, middle = quotients[quotients > 0], quotients[len(quotients) // 4 : -len(quotients) // 4]
    jumps = 5 * len(moving) < quotients.numel() or moving.max() > _JUMP_RATIO * moving.quantile(0.9)
    grows = quotients[[0, -1]].max() > 4 * middle.max()
    return (root, function) if is_table or not (jumps or grows) else None


def _on_a_grid(function: Graph) -> tuple[Tensor, Tensor] | None:
    """Inputs along the first axis, and their values. None unless it is finite everywhere."""
    constants = [arg for node in function.nodes for arg in node.args if isinstance(arg, Tensor)]
    tables = {id(arg) for node in function.nodes if node.name in _LOOKUPS for arg in node.args}
    shapes = (constant.shape for constant in constants if id(constant) not in tables)
    shape = np.broadcast_shapes((1,) * len(function.input.shape), *shapes)
    if not shape or shape[0] != 1 or np.prod(shape) > _MOST_CONSTANTS:
        return None
    device = next((constant.device for constant in constants if constant.ndim), None)
    grid = _GRID.to(device, function.input.dtype).view(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[1:])
    try:
        values = function(grid.contiguous())
    except (IndexError, RuntimeError):  # a table that does not reach so far
        return None
    return (grid, values) if values.shape == grid.shape and values.isfinite().all() else None
