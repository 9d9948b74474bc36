"""Putting a model on the device that was asked for, and keeping float32 exact there."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from advfrontier.errors import InputError


def device_named(name: object) -> torch.device | None:
    """With its index, as the tensors on it will give it."""
    if name is None:
        return None
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", str(name))):
        raise InputError(f"The device is {name!r}. Give cpu, cuda, or cuda:N for the GPU of that number.")
    if match[0] == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        fix = "Check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install its CUDA build"
        raise InputError(f"The device is {name}, but torch sees no GPU. {fix}, or leave out --device.")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}. The last that torch sees is cuda:{count - 1}.")
    return torch.device("cuda", index)


@contextmanager
def exact_float32(with_cudnn: bool) -> Iterator[None]:
    """By default cuDNN convolves float32 with 10 bits of mantissa, and may sum in any order.

    A point that was found so need not fool the model anywhere else, and a resumed run would differ.
    """
    cudnn: Any = torch.backends.cudnn
    wanted: list[tuple[object, str, object]] = [
        (cudnn, "enabled", cudnn.enabled and with_cudnn),
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", True),
    ]
    with suppress(RuntimeError):  # torch refuses to read its older switch while the newer ones disagree
        wanted += [(cudnn, "allow_tf32", False)] * cudnn.allow_tf32
    wanted += [(layers, "fp32_precision", "ieee") for layers in (cudnn.conv, cudnn.rnn)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for owner, name, value in wanted:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def joining_on_device(forward: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def joined(batch: Tensor) -> Any:
        with JoinOnDevice():
            return forward(batch)

    return joined


class JoinOnDevice(TorchFunctionMode):
    """A tensor on the host that meets one on an accelerator is sent there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        away = [tensor.device for tensor in tensors if not tensor.is_cpu]
        if 0 < len(away) < len(tensors):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(away[0]), (args, kwargs))
        return func(*args, **kwargs)
