"""The rules for convolutions, normalisation, pooling and moves, and the table of all rules."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from advfrontier.certify.arithmetic import ARITHMETIC, Call, UnsupportedError, constant, maximum
from advfrontier.certify.maps import Convolution, Pooling
from advfrontier.certify.symbols import Operand, Symbol
from advfrontier.models.graph.acceleration import BATCH_NORMS


def _by_channel(values: Operand, call: Call) -> Tensor:
    return constant(values).view(-1, *[1] * (len(call.shape) - 2))


def _convolution(call: Call, x: Symbol, weight: Operand, bias: Operand | None, *settings: Any) -> Symbol:
    output = x.mapped(Convolution(constant(weight), settings[:6], (x.shape, call.shape)), call.shape)
    return output if bias is None else output + _by_channel(bias, call)


def _batch_norm(call: Call, x: Symbol, *arguments: Any) -> Symbol:
    """Its variants differ only in whether a flag for training comes before the momentum and epsilon."""
    if len(arguments) not in (6, 7) or (len(arguments) == 7 and arguments[4]):
        raise UnsupportedError
    weight, bias, mean, variance = (
        _by_channel(default if given is None else given, call)
        for given, default in zip(arguments, (1, 0, 0, 1), strict=False)
    )
    factor: Tensor = weight / (variance + arguments[-1]).sqrt()
    return x * factor + (bias - mean * factor)


def _pool(call: Call, x: Symbol, *settings: Any) -> Symbol:
    if any(isinstance(setting, int) and setting < 0 for setting in settings):  # a divisor
        raise UnsupportedError
    pooling = Pooling(lambda rows: call.operator(rows.flatten(0, 1), *settings), tuple(x.shape))
    return x.mapped(pooling, call.shape)


def _sum(
    call: Call, x: Symbol, axes: list[int] | None = None, keep: bool = False, dtype: Any = None
) -> Symbol:
    if not x.shape:
        return x
    shifted = [axis % len(x.shape) + 1 for axis in axes or range(len(x.shape))]
    return x.mapped(Pooling(lambda rows: rows.sum(shifted), tuple(x.shape)), call.shape)


def _mean(call: Call, x: Symbol, *arguments: Any, **options: Any) -> Symbol:
    return _sum(call, x, *arguments, **options) * (call.shape.numel() / x.shape.numel())


def _max_pool(
    call: Call, x: Symbol, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
) -> Symbol:
    kernel, stride, padding, dilation = (
        (list(pair) * 2)[:2] for pair in (kernel, stride or kernel, padding, dilation)
    )
    # With `ceil_mode`, the last windows hang over the edge.
    windows = F.pad(
        x.names, [padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]], value=-1
    )
    for side in (0, 1):
        axis, span = len(x.shape) - 2 + side, dilation[side] * (kernel[side] - 1) + 1
        windows = windows.unfold(axis, span, stride[side]).narrow(axis, 0, call.shape[axis])
        windows = windows[..., :: dilation[side]]
    names = windows.flatten(-2)
    best = x.with_names(names.where(names >= 0, names.amax(-1, keepdim=True)))
    while (count := best.shape[-1]) > 1:
        halves = best.names[..., : count // 2], best.names[..., count // 2 : count - count % 2]
        winners = maximum(call, *map(x.with_names, halves))
        best = x.with_names(torch.cat([winners.names, best.names[..., count - count % 2 :]], -1))
    return x.with_names(best.names[..., 0])


def _move(call: Call, values: Any, *settings: Any) -> Symbol:
    """The names pass through float64, for which every operator has a kernel, and which holds them exactly."""
    names = tree_map_only((Symbol, Tensor), lambda part: call.graph.lifted(part).names.double(), values)
    settings = tree_map_only(Symbol, constant, tree_map_only(Tensor, Tensor.cpu, settings))
    return Symbol(call.graph, call.operator(names, *settings).long())


def _pad(call: Call, x: Symbol, widths: list[int], value: float = 0) -> Symbol:
    return x.with_names(F.pad(x.names, widths, value=int(call.graph.lifted(value).names)))


def _write(call: Call, whole: Operand, *settings: Any) -> Symbol:
    *geometry, part = settings
    names = call.operator(call.graph.lifted(whole).names, *geometry, call.graph.lifted(part).names)
    return Symbol(call.graph, names)


_MOVES = (
    *("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "pixel_shuffle"),
    *("pixel_unshuffle", "channel_shuffle", "upsample_nearest1d", "upsample_nearest2d"),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
)
RULES: dict[str, Callable[..., Symbol]] = {
    **ARITHMETIC,
    "convolution": _convolution,
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"), _pool),
    "upsample_bilinear2d": _pool,
    "sum": _sum,
    "mean": _mean,
    "max_pool2d_with_indices": _max_pool,
    **dict.fromkeys(_MOVES, _move),
    "constant_pad_nd": _pad,
    "write_strided": _write,
    "to_copy": lambda call, x, **_: x,
}
"""By the operator's name, without the underscores around it."""
