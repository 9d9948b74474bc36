"""Operators that are recorded as their parts, since they hide work, write to `out=` or have no derivative."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.graph.graph import aten, name_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def decomposition(op: Any, args: Any) -> Callable[..., Any] | None:
    """What to call in the operator's place, with the same arguments."""
    if op is aten.rrelu_with_noise.default or op is aten.rrelu_with_noise_.default:
        is_training = len(args) > 4 and args[4]
        return None if is_training else partial(_fixed_rrelu, op is aten.rrelu_with_noise_.default)
    return _decomposition(op)


@cache
def _decomposition(op: Any) -> Callable[..., Any] | None:
    if not hasattr(op, "_schema"):
        return _cond if name_of(op) == "cond" else None
    if op.namespace != "aten":
        return None
    # In inference mode, nothing has taken a composite operator apart yet.
    if op.has_kernel_for_dispatch_key(_COMPOSITE) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    ):
        return partial(op._op_dk, _COMPOSITE)
    if outs := [argument.name for argument in op._schema.arguments if argument.is_out]:
        twins = (getattr(op.overloadpacket, overload) for overload in op.overloadpacket.overloads())
        fitting = (twin for twin in twins if not twin._schema.is_mutable and _inputs(twin) == _inputs(op))
        return next((partial(_copied_out, twin, outs) for twin in fitting), None)
    return _FUSED.get(name_of(op))


def _inputs(op: Any) -> list[tuple[str, str]]:
    arguments = (part for part in op._schema.arguments if not part.is_out)
    return [(part.name, str(part.type)) for part in arguments if part.name not in _FACTORY_OPTIONS]


def _copied_out(twin: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    outs = [kwargs.pop(name) for name in names]
    is_list = isinstance(outs[0], list)
    taken = {argument.name for argument in twin._schema.arguments if argument.kwarg_only}
    for option in taken & {"dtype", "device"}:
        kwargs.setdefault(option, getattr(outs[0], option))
    results = twin(*args, **kwargs)
    results = [results] if isinstance(results, Tensor) else results
    for out, result in zip(outs[0] if is_list else outs, results, strict=True):
        (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return None if is_list else outs[0] if len(outs) == 1 else tuple(outs)


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def _fixed_rrelu(
    in_place: bool, units: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, *_: Any
) -> Tensor:
    return F.leaky_relu(units, (low + high) / 2, in_place)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A mask of type 1 hides keys, for each row. The others broadcast against the scores."""
    query, key, value = (
        F.linear(part, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for part, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *settings: Any) -> Tensor:
    projections, (is_gelu, is_norm_first, eps), norms = settings[:4], settings[4:7], settings[7:11]
    dense, (mask, mask_type) = settings[11:15], (*settings[15:], None, None)[:2]

    def attend(h: Tensor) -> Tensor:
        return _attention(h, h, h, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, *dense[:2])
        return F.linear(F.gelu(h) if is_gelu else h.relu(), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if is_norm_first else norm(x + block(x))
    return x


_FUSED: dict[str, Callable[..., Any]] = {
    "native_multi_head_attention": _attention,
    "transformer_encoder_layer_fwd": _encoder_layer,
}
"""What scripted attention calls where no gradient is asked for."""
