"""A backward pass that also sees the ReLUs that are just switched off. The forward pass stays exact."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RELUS = {F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}
"""Each way to call a ReLU, and whether it always works in place."""
OPT = {}


class SmoothBackward(TorchFunctionMode):
    """Gives a ReLU the derivative `sigmoid(a / (width * rms(a)))`, with the rms over a row's layer."""

    def __init__(self, width: Tensor) -> None:
        super().__init__()
        self._sharpness = 1 / width.view(-1).clamp_min(1e-4)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RELUS and args and args[0].requires_grad and args[0].ndim > 1:
            if len(args[0]) == len(self._sharpness):
                return _SmoothRelu.apply(
                    args[0], self._sharpness, _RELUS[func] or kwargs.get("inplace", False)
                )
        return func(*args, **kwargs)


class _SmoothRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Tensor, sharpness: Tensor, in_place: bool) -> Tensor:
        axes = tuple(range(1, units.ndim))
        sh = sharpness.view(-1, *(1 for _ in axes))
        how = OPT.get("scale", "abs")
        if how == "chan" and units.ndim == 4:
            scale = units.abs().mean((2, 3), keepdim=True)
        elif how == "rms":
            scale = torch.linalg.vector_norm(units, dim=axes, keepdim=True) / math.sqrt(units[0].numel())
        else:
            scale = units.abs().mean(axes, keepdim=True)
        if OPT.get("first") and units.ndim == 2:
            scale = scale * OPT["first"]
        ctx.gate = (units * (sh / scale.clamp_min_(1e-20))).sigmoid_()
        if in_place:
            ctx.mark_dirty(units)
            return units.relu_()
        return units.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gate * gradient, None, None
