"""The rule for each operator, in terms of linear maps, ReLUs and products.

A rule gets the call and its arguments, with a `Symbol` for each tensor that depends on the input.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from advfrontier.models.graph.acceleration import BATCH_NORMS
from advfrontier.tasks.certify.layers import maps
from advfrontier.tasks.certify.layers.curves import RECIPROCAL
from advfrontier.tasks.certify.layers.network import Operand, Symbol, SymbolGraph, as_constant, scaled


class NoRuleError(Exception):
    """The operator has a rule, but not for such arguments."""


@dataclass(frozen=True)
class RuleCall:
    graph: SymbolGraph
    operator: Any
    shape: torch.Size
    """Of its first output."""


def constant(value: Operand) -> Tensor:
    if isinstance(value, Symbol):
        raise NoRuleError
    return as_constant(value)


def _symbol_first(first: Operand, second: Operand) -> tuple[Symbol, Operand]:
    if isinstance(first, Symbol):
        return first, second
    assert isinstance(second, Symbol)
    return second, first


def _add(call: RuleCall, first: Operand, second: Operand, alpha: float = 1) -> Symbol:
    symbol, other = _symbol_first(first, scaled(second, alpha))
    return symbol + other


def _multiply(call: RuleCall, first: Operand, second: Operand) -> Symbol:
    symbol, other = _symbol_first(first, second)
    return symbol.times(other) if isinstance(other, Symbol) else symbol * other


def _divide(call: RuleCall, first: Operand, second: Operand, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is not None:
        raise NoRuleError
    inverse = second.curve(RECIPROCAL) if isinstance(second, Symbol) else 1 / constant(second)
    return _multiply(call, first, inverse)


def matrix_product(call: RuleCall, first: Operand, second: Operand) -> Symbol:
    if isinstance(first, Symbol) and isinstance(second, Symbol):
        if len(second.shape) == 1:
            return first.times(second).sum([-1]).reshape(first.shape[:-1])
        left, right = first.with_names(first.names[..., None]), second.names.unsqueeze(-3)
        product = left.times(second.with_names(right)).sum([-2])
        return product.with_names(product.names.squeeze(-2))
    if isinstance(first, Symbol):
        matrix = constant(second)
        if matrix.ndim == 3 and not (matrix == matrix[:1]).all():
            call.graph.reserve(first.shape.numel() * matrix.shape[-1])
            spread = first.with_names(first.names[..., None]) * matrix[:, None]
            return spread.sum([-2]).reshape(call.shape)
        matrix = matrix[0] if matrix.ndim == 3 else matrix.reshape(len(matrix), -1)
        return first.mapped(maps.Dense(matrix), call.shape)
    assert isinstance(second, Symbol)
    columns = second if len(second.shape) == 1 else second.with_names(second.names.mT)
    turned = replace(call, shape=torch.Size([*columns.shape[:-1], constant(first).shape[-2]]))
    product = matrix_product(turned, columns, constant(first).mT)
    return product if len(second.shape) == 1 else product.with_names(product.names.mT)


def _add_product(
    call: RuleCall, bias: Operand, first: Operand, second: Operand, beta: float = 1, alpha: float = 1
) -> Symbol:
    if not isinstance(first, Symbol) and not isinstance(second, Symbol):
        return _add(call, constant(first) @ constant(second) * alpha, bias, beta)
    product = matrix_product(call, first, second) * alpha
    return product + scaled(bias, beta) if beta else product


def maximum(call: RuleCall, first: Operand, second: Operand) -> Symbol:
    symbol, other = _symbol_first(first, second)
    return symbol.maximum(other) if isinstance(other, Symbol) else (symbol - other).relu() + other


def _minimum(call: RuleCall, first: Operand, second: Operand) -> Symbol:
    return maximum(call, scaled(first, -1), scaled(second, -1)) * -1


def _clamp(call: RuleCall, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Symbol:
    clamped = call.graph.lifted(x)
    for limit, rule, none in ((low, maximum, -torch.inf), (high, _minimum, torch.inf)):
        if isinstance(limit, Symbol) or (limit is not None and (as_constant(limit) != none).any()):
            clamped = rule(call, clamped, limit)
    return clamped


def _leaky_relu(call: RuleCall, x: Symbol, slope: Operand = 0.01) -> Symbol:
    slopes = constant(slope)
    return x * slopes + x.relu() * (1 - slopes)


def _by_channel(values: Operand, call: RuleCall) -> Tensor:
    return constant(values).view(-1, *[1] * (len(call.shape) - 2))


def _convolution(call: RuleCall, x: Symbol, weight: Operand, bias: Operand | None, *settings: Any) -> Symbol:
    output = x.mapped(maps.Convolution(constant(weight), settings[:6], (x.shape, call.shape)), call.shape)
    return output if bias is None else output + _by_channel(bias, call)


def _batch_norm(call: RuleCall, x: Symbol, *arguments: Any) -> Symbol:
    """Its variants differ only in whether a flag for training comes before the momentum and epsilon."""
    if len(arguments) not in (6, 7) or (len(arguments) == 7 and arguments[4]):
        raise NoRuleError
    weight, bias, mean, variance = (
        _by_channel(default if given is None else given, call)
        for given, default in zip(arguments, (1, 0, 0, 1), strict=False)
    )
    factor: Tensor = weight / (variance + arguments[-1]).sqrt()
    return x * factor + (bias - mean * factor)


def _pool(call: RuleCall, x: Symbol, *settings: Any) -> Symbol:
    if any(isinstance(setting, int) and setting < 0 for setting in settings):  # a divisor
        raise NoRuleError
    pooling = maps.Pooling(call.operator.overloadpacket.__name__, settings, tuple(x.shape))
    return x.mapped(pooling, call.shape)


def _sum(call: RuleCall, x: Symbol, axes: Any = None, keep: bool = False, dtype: Any = None) -> Symbol:
    return x.sum(list(axes or range(len(x.shape)))).reshape(call.shape) if x.shape else x


def _mean(call: RuleCall, x: Symbol, *arguments: Any, **options: Any) -> Symbol:
    return _sum(call, x, *arguments, **options) * (call.shape.numel() / x.shape.numel())


def _max_pool(
    call: RuleCall, x: Symbol, kernel: Any, stride: Any = (), pad: Any = (0,), dilation: Any = (1,), *_: Any
) -> Symbol:
    kernel, stride, pad, dilation = ((list(one) * 2)[:2] for one in (kernel, stride or kernel, pad, dilation))
    # With `ceil_mode`, the last windows hang over the edge.
    windows = F.pad(x.names, [pad[1], pad[1] + stride[1], pad[0], pad[0] + stride[0]], value=-1)
    for side in (0, 1):
        axis, span = len(x.shape) - 2 + side, dilation[side] * (kernel[side] - 1) + 1
        windows = windows.unfold(axis, span, stride[side]).narrow(axis, 0, call.shape[axis])
        windows = windows[..., :: dilation[side]]
    names = windows.flatten(-2)
    # The candidates come first, so that each round is a feature map.
    best = names.where(names >= 0, names.amax(-1, keepdim=True)).movedim(-1, 0)
    while (count := len(best)) > 1:
        first, second = map(x.with_names, (best[: count // 2], best[count // 2 : count - count % 2]))
        best = torch.cat([first.maximum(second).names, best[count - count % 2 :]])
    return x.with_names(best[0])


def _move(call: RuleCall, values: Any, *settings: Any) -> Symbol:
    """The names pass through float64, for which every operator has a kernel, and which holds them exactly."""
    names = tree_map_only((Symbol, Tensor), lambda part: call.graph.lifted(part).names.double(), values)
    settings = tree_map_only(Symbol, constant, tree_map_only(Tensor, Tensor.cpu, settings))
    return Symbol(call.graph, call.operator(names, *settings).long())


def _pad(call: RuleCall, x: Symbol, widths: list[int], value: float = 0) -> Symbol:
    return x.with_names(F.pad(x.names, widths, value=int(call.graph.lifted(value).names)))


def _where(call: RuleCall, condition: Operand, chosen: Operand, other: Operand) -> Symbol:
    first, second = (call.graph.lifted(part).names for part in (chosen, other))
    return Symbol(call.graph, torch.where(constant(condition) != 0, first, second))


def _write(call: RuleCall, whole: Operand, *settings: Any) -> Symbol:
    *geometry, part = settings
    names = call.operator(call.graph.lifted(whole).names, *geometry, call.graph.lifted(part).names)
    return Symbol(call.graph, names)


_MOVES = (
    *("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "pixel_shuffle"),
    *("pixel_unshuffle", "channel_shuffle", "upsample_nearest1d", "upsample_nearest2d"),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
)
RULES: dict[str, Callable[..., Symbol]] = {
    "add": _add,
    "sub": lambda call, first, second, alpha=1: _add(call, first, second, -alpha),
    "rsub": lambda call, first, second, alpha=1: _add(call, second, first, -alpha),
    "neg": lambda call, x: x * -1,
    "mul": _multiply,
    "div": _divide,
    **dict.fromkeys(("mm", "bmm", "mv"), matrix_product),
    "dot": matrix_product,
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "relu": lambda call, x: x.relu(),
    "abs": lambda call, x: x.relu() + (x * -1).relu(),
    **dict.fromkeys(("leaky_relu", "prelu_kernel"), _leaky_relu),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda call, x, high: _clamp(call, x, None, high),
    "hardtanh": lambda call, x, low=-1, high=1: _clamp(call, x, low, high),
    "hardsigmoid": lambda call, x: _clamp(call, x * (1 / 6) + 0.5, 0, 1),
    "maximum": maximum,
    "minimum": _minimum,
    "convolution": _convolution,
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"), _pool),
    "upsample_bilinear2d": _pool,
    "sum": _sum,
    "mean": _mean,
    "max_pool2d_with_indices": _max_pool,
    **dict.fromkeys(_MOVES, _move),
    "constant_pad_nd": _pad,
    "where": _where,
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "write_strided": _write,
    "to_copy": lambda call, x, **_: x,
}
"""By the operator's name, without the underscores around it."""
