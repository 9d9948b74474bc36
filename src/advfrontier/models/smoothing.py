"""A backward pass that sees past flat parts of an activation. The forward pass stays exact.

A gradient is blind to a ReLU that is just switched off and to a sigmoid that is saturated, though a
perturbation of the size that an attack needs will move both.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RELUS = {F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}
"""Each way to call a ReLU, and whether it always works in place."""

_SQUASHERS = {
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), torch.sigmoid),
    **dict.fromkeys((torch.tanh, Tensor.tanh), torch.tanh),
}


class SmoothBackward(TorchFunctionMode):
    """With `s = width * mean|a|` over a row's layer, a ReLU gets the derivative `sigmoid(a / s)`, and a
    sigmoid or tanh gets that of itself stretched by `1 + s / 2`.

    Any other activation keeps its own derivative, and so does a layer whose first axis is not the row.
    """

    def __init__(self, width: Tensor) -> None:
        super().__init__()
        self._width = width.view(-1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RELUS and args and self._has_rows(args[0]):
            return _SmoothRelu.apply(args[0], self._width, _RELUS[func] or kwargs.get("inplace", False))
        if func in _SQUASHERS and args and not kwargs and self._has_rows(args[0]):
            squash, units = _SQUASHERS[func], args[0].detach()
            stretched = squash(args[0] / (1 + _spread(units.abs(), self._width) / 2))
            return squash(units) + (stretched - stretched.detach())
        return func(*args, **kwargs)

    def _has_rows(self, units: Tensor) -> bool:
        return units.requires_grad and units.ndim > 1 and len(units) == len(self._width)


def _spread(magnitudes: Tensor, width: Tensor) -> Tensor:
    mean = magnitudes.mean(tuple(range(1, magnitudes.ndim)), keepdim=True)
    return mean.mul_(width.view_as(mean)).clamp_min_(torch.finfo(mean.dtype).tiny)


class _SmoothRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Tensor, width: Tensor, in_place: bool) -> Tensor:
        gate = units.abs()
        # Past the clamp the sigmoid would give denormal numbers, which slow every later layer down.
        ctx.gate = torch.div(units, _spread(gate, width), out=gate).clamp_min_(-20).sigmoid_()
        if not in_place:
            return units.relu()
        ctx.mark_dirty(units)
        return units.relu_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gate.mul_(gradient), None, None
