"""Models from `torch.ao.quantization`: eager, FX, TorchScript and exported, static or dynamic."""

import copyreg
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from advfrontier.models.fixed_batch import InGroups, row_by_row
from advfrontier.models.loaders.quantisation import without_gradients
from advfrontier.models.loaders.quantised_operators import FloatForm, is_known
from advfrontier.models.model import Model, from_callable, name_of

_OPERATOR = re.compile(r"\b(quantized(?:_decomposed)?|aten|torch)(?:::|\.)(\w+)(?:\.\w+)?(?:\[.*?\])?\(")
"""As TorchScript and FX print a call."""
_DYNAMIC = re.compile(r"dynamic(?!_fp16)|choose_qparams|quantized_(lstm|gru)")


def from_torch(forward: object, device: torch.device | None = None, rows: int | None = None) -> Model:
    """Like `from_callable`, but it knows quantised modules. `rows` is the one batch size that it takes."""
    parts = _quantised_parts(forward) if isinstance(forward, nn.Module) else []
    if not isinstance(forward, nn.Module) or not parts:
        model = from_callable(forward, device=device)
        grouped = model.forward if rows is None else InGroups(model.forward, rows)
        return replace(model, forward=grouped, original=grouped)
    judge = _Rebatched(forward, rows, any(map(_DYNAMIC.search, parts)))
    model = Model(name_of(forward), _digest(forward), judge, judge, torch.device("cpu"), torch.float32, False)
    if unknown := [part for part in parts if "::" in part and not is_known(part)]:
        return replace(model, doubts=(without_gradients("The model", f"it has the operator {unknown[0]}"),))
    form = FloatForm(forward)
    return replace(model, approximation=form if rows is None else InGroups(form, rows))


def _quantised_parts(module: nn.Module) -> list[str]:
    """Its quantised operators, as `namespace::name`, and the Python modules of its quantised layers."""
    found = []
    for part in module.modules():
        home = next(
            (kind.__module__ for kind in type(part).__mro__ if kind.__module__.startswith("torch.ao.nn")), ""
        )
        # FloatFunctional only marks where a float model may be quantised later.
        if ".quantized" in home and "FloatFunctional" not in type(part).__name__:
            found.append(home)
    for code in _listings(module):
        for space, name in _OPERATOR.findall(code):
            if space.startswith("quantized") or name.startswith("quantize"):
                found.append(f"{space.replace('torch', 'aten')}::{name}")
    return found


def _listings(module: nn.Module) -> Iterator[str]:
    if (
        isinstance(module, torch.jit.ScriptModule)
        and hasattr(module, "forward")
        and module._c._has_method("forward")
    ):
        yield str(module.inlined_graph)
        return
    if isinstance(module, fx.GraphModule):
        yield module.code
    for child in module.children():
        yield from _listings(child)


class _Rebatched(nn.Module):
    """The model itself, on the batches that it needs. As a module, it is put in evaluation mode with it."""

    def __init__(self, module: nn.Module, rows: int | None, is_dynamic: bool) -> None:
        super().__init__()
        self.module, self.rows, self.is_dynamic = module, rows, is_dynamic
        self.training = False

    def forward(self, batch: Tensor) -> Any:
        forward = self.module if self.rows is None else InGroups(self.module, self.rows)
        with torch.no_grad():
            return (row_by_row(forward) if self.is_dynamic else forward)(batch.detach())


@contextmanager
def picklable(model: Model) -> Iterator[None]:
    """torch's own way to pickle a quantised convolution drops what makes it a module."""
    parts = model.original.modules() if isinstance(model.original, _Rebatched) else ()
    kinds = {type(part) for part in parts if "_packed_params" in vars(part)} - set(copyreg.dispatch_table)
    for kind in kinds:
        copyreg.pickle(kind, lambda part: (_rebuilt, (type(part), vars(part))))
    try:
        yield
    finally:
        for kind in kinds:
            del copyreg.dispatch_table[kind]


def _rebuilt(kind: type[nn.Module], attributes: dict[str, Any]) -> nn.Module:
    module = object.__new__(kind)
    vars(module).update(attributes)
    return module


def _digest(module: nn.Module) -> str:
    """Packed weights are neither parameters nor buffers, and TorchScript may hold them as constants."""
    digest = hashlib.sha256()
    for name, part in module.named_modules():
        digest.update(f"{name}:{type(part).__name__};".encode())
    scripted = [value for part in module.modules() for value in _script_values(part)]
    for piece in _pieces([list(module.state_dict().items()), scripted]):
        digest.update(piece)
    return digest.hexdigest()


def _script_values(module: nn.Module) -> Iterator[Any]:
    """The constants and attributes that a scripted module's `forward` reads."""
    if not isinstance(module, torch.jit.ScriptModule) or not module._c._has_method("forward"):
        return
    graph: Any = module.inlined_graph
    yield from (node.output().toIValue() for node in graph.findAllNodes("prim::Constant"))
    owners = {next(graph.inputs()).unique(): module._c}
    for node in graph.findAllNodes("prim::GetAttr"):
        if (owner := owners.get(node.input().unique())) is not None and node.s("name") != "training":
            value = owner.getattr(node.s("name"))
            if isinstance(value, torch._C.ScriptModule):
                owners[node.output().unique()] = value
            else:
                yield value


def _pieces(value: Any) -> Iterator[bytes]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.ScriptObject) and leaf._has_method("__getstate__"):  # type: ignore[attr-defined]
            yield from _pieces(leaf.__getstate__())
        elif isinstance(leaf, Tensor):
            values = leaf.dequantize() if leaf.is_quantized else leaf.detach()
            yield f"{leaf.dtype}:{tuple(leaf.shape)};".encode()
            yield values.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        elif isinstance(leaf, str | int | float | torch.dtype):
            yield f"{leaf};".encode()
