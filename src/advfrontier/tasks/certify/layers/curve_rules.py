"""The rules for operators that need more than linear maps and ReLUs: smooth activations, norms, attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advfrontier.tasks.certify.layers import curves
from advfrontier.tasks.certify.layers.network import Affine, Operand, Symbol, as_constant
from advfrontier.tasks.certify.layers.rules import NoRuleError, RuleCall, constant, matrix_product

_MASK = -1000.0
"""A score to which so much is added has no weight in a softmax, unless another term overflows."""
_SMOOTH_THRESHOLD = 20
"""From here on, softplus is its input to within float32's rounding."""
# A model's own softmax does not overflow, so its parts may use the range of float64.
_WIDE_EXP, _WIDE_LOG, _WIDE_RECIPROCAL = (
    replace(function, largest=1e300) for function in (curves.EXP, curves.LOG, curves.RECIPROCAL)
)
_POWERS = {2: curves.SQUARE, 0.5: curves.SQRT, -0.5: curves.RSQRT, -1: curves.RECIPROCAL}


def _elementwise(function: curves.Function, call: RuleCall, x: Symbol) -> Symbol:
    return x.curve(function)


def _gelu(call: RuleCall, x: Symbol, approximate: str = "none") -> Symbol:
    return x.curve(curves.TANH_GELU if approximate == "tanh" else curves.GELU)


def _elu(call: RuleCall, x: Symbol, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbol:
    if min(alpha, input_scale) <= 0:
        raise NoRuleError
    return (x * input_scale).curve(curves.elu(alpha * input_scale)) * (scale / input_scale)


def _softplus(call: RuleCall, x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    if threshold < _SMOOTH_THRESHOLD or not beta:
        raise NoRuleError
    return (x * beta).curve(curves.SOFTPLUS) * (1 / beta)


def _glu(call: RuleCall, x: Symbol, axis: int = -1) -> Symbol:
    values, gates = map(x.with_names, x.names.chunk(2, axis))
    return values.times(gates.curve(curves.SIGMOID))


def _power(call: RuleCall, x: Operand, exponent: Operand) -> Symbol:
    if not isinstance(x, Symbol) or len(exponents := constant(exponent).unique()) != 1:
        raise NoRuleError
    x, power = x.with_names(x.names.expand(call.shape)), float(exponents)
    if power in (1, 3):
        return x if power == 1 else x.times(x.times(x))
    if power not in _POWERS:
        raise NoRuleError
    return x.curve(_POWERS[power])


def _centred(x: Symbol, axes: list[int]) -> tuple[Symbol, Symbol]:
    """Less its mean, and its variance."""
    share = 1 / math.prod(x.shape[axis] for axis in axes)
    centred = x - x.sum(axes) * share
    return centred, centred.times(centred).sum(axes) * share


def _variance(
    call: RuleCall, x: Symbol, axes: Any = None, correction: Any = None, keepdim: Any = 0
) -> Symbol:
    axes = list(axes or range(len(x.shape)))
    count = math.prod(x.shape[axis] for axis in axes)
    if (freedom := count - (1 if correction is None else correction)) <= 0:
        raise NoRuleError
    return (_centred(x, axes)[1] * (count / freedom)).reshape(call.shape)


def _normalised(x: Symbol, count: int, weight: Any, bias: Any, eps: float) -> Symbol:
    """Each run of `count` values on its own."""
    centred, variance = _centred(x.reshape((-1, count)), [1])
    output = centred.times((variance + eps).curve(curves.RSQRT)).reshape(x.shape)
    output = output if weight is None else output * constant(weight)
    return output if bias is None else output + constant(bias)


def _layer_norm(call: RuleCall, x: Operand, shape: list[int], weight: Any, bias: Any, eps: float) -> Symbol:
    return _normalised(call.graph.lifted(x), math.prod(shape), weight, bias, eps)


def _group_norm(call: RuleCall, x: Operand, weight: Any, bias: Any, *settings: Any) -> Symbol:
    rows, channels, pixels, groups, eps = settings
    weight, bias = (None if part is None else constant(part)[:, None] for part in (weight, bias))
    flat = call.graph.lifted(x).reshape((rows, channels, pixels))
    return _normalised(flat, channels // groups * pixels, weight, bias, eps).reshape(call.shape)


def _length(call: RuleCall, x: Symbol, order: float = 2, axes: Any = None, *_: Any, **__: Any) -> Symbol:
    if order != 2:
        raise NoRuleError
    return x.times(x).sum(list(axes or range(len(x.shape)))).curve(curves.SQRT).reshape(call.shape)


def _unmasked(scores: Symbol) -> tuple[Symbol, Tensor]:
    """The scores without a mask that was last added or filled in, and where it leaves them open."""
    graph, (owners, positions) = scores.graph, scores.addresses()
    names, is_open = scores.names.flatten().clone(), torch.ones(len(owners), dtype=torch.bool)
    for owner in owners.unique().tolist():
        node, own = graph.nodes[owner], owners == owner
        if isinstance(node, Affine) and (hidden := (bias := as_constant(node.bias)) <= _MASK).any():
            plain = graph.add(replace(node, bias=bias.where(~hidden, 0)), torch.Size([node.size]))
            names[own], is_open[own] = plain.names[positions[own]], ~hidden.expand(node.size)[positions[own]]
    return scores.with_names(names.view(scores.shape)), is_open.view(scores.shape)


def _softmax(call: RuleCall, x: Symbol, axis: int, *_: Any, is_log: bool = False, **__: Any) -> Symbol:
    """As `1 / sum_j exp(x_j - x_i)`: Wei et al. (2023), https://arxiv.org/abs/2303.01713."""
    if not x.shape or (count := x.shape[axis]) == 1:
        return x * 0 + (0 if is_log else 1)
    call.graph.reserve(x.shape.numel() * (count - 1))
    scores, is_open = _unmasked(x.with_names(x.names.movedim(axis, -1)))
    if not (is_open.all() if is_log else is_open.any(-1).all()):
        raise NoRuleError
    others = (torch.arange(count)[:, None] + torch.arange(1, count)) % count
    gaps = x.with_names(scores.names[..., others]) - x.with_names(scores.names[..., None])
    totals = ((gaps.curve(_WIDE_EXP) * is_open[..., others]).sum([-1]) + 1).reshape(scores.shape)
    output = totals.curve(_WIDE_LOG) * -1 if is_log else totals.curve(_WIDE_RECIPROCAL) * is_open
    return x.with_names(output.names.movedim(-1, axis))


def _attention(call: RuleCall, *arguments: Any, attn_mask: Any = None, scale: float | None = None) -> Symbol:
    query, key, value = map(call.graph.lifted, arguments[:3])
    dropout, is_causal = (*arguments[3:], 0, False)[:2]
    if dropout or query.shape[-3] % key.shape[-3]:
        raise NoRuleError
    shared = query.shape[-3] // key.shape[-3]
    key, value = (part.with_names(part.names.repeat_interleave(shared, -3)) for part in (key, value))
    scores = matrix_product(call, query, key.with_names(key.names.mT))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.full(scores.shape[-2:], -torch.inf if is_causal else 0.0).triu(1)
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf)
    if isinstance(attn_mask, Symbol):
        scores, attn_mask = scores + attn_mask, None
    scores = scores + (mask if attn_mask is None else mask + constant(attn_mask))
    return matrix_product(call, _softmax(call, scores, -1), value)


_ELEMENTWISE = {
    "sigmoid": curves.SIGMOID,
    "tanh": curves.TANH,
    "erf": curves.ERF,
    "silu": curves.SILU,
    "hardswish": curves.HARDSWISH,
    "exp": curves.EXP,
    "log": curves.LOG,
    "sqrt": curves.SQRT,
    "rsqrt": curves.RSQRT,
    "reciprocal": curves.RECIPROCAL,
}
CURVE_RULES: dict[str, Callable[..., Symbol]] = {
    **{name: partial(_elementwise, function) for name, function in _ELEMENTWISE.items()},
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda call, x, alpha=1: _elu(call, x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda call, x: _softplus(call, x, -1),
    "mish": lambda call, x: x.times(x.curve(curves.SOFTPLUS).curve(curves.TANH)),
    "glu": _glu,
    "pow": _power,
    "var": _variance,
    "std": lambda *arguments, **options: _variance(*arguments, **options).curve(curves.SQRT),
    "linalg_vector_norm": _length,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    **dict.fromkeys(("softmax", "safe_softmax"), _softmax),
    "log_softmax": partial(_softmax, is_log=True),
    "scaled_dot_product_flash_attention_for_cpu": _attention,
    "scaled_dot_product_efficient_attention": lambda call, q, k, v, mask, _, *rest, scale=None: _attention(
        call, q, k, v, *rest, attn_mask=mask, scale=scale
    ),
}
"""As `rules.RULES`."""
