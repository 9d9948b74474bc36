"""Recording one pass of a model as ATen operators, in which modules, TorchScript, .pt2 and ONNX all end.

Values are followed by their memory, so views and writes in place become plain calls. `detach`, `no_grad`
and checkpointing leave no trace, and a gradient that the model takes itself is recorded like any other work.
"""

import inspect
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.jit._fuser import optimized_execution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from advfrontier.models.graph.graph import (
    Graph,
    Node,
    ancestors,
    aten,
    batch,
    is_random,
    leaves,
    mapped,
    name_of,
    varies,
)

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]

_COPIES = {"detach", "alias", "clone", "lift_fresh_copy"}
_FILLS = {
    "zeros_like": 0,
    "new_zeros": 0,
    "empty_like": 0,
    "new_empty": 0,
    "zero": 0,
    "ones_like": 1,
    "new_ones": 1,
}
_EXPORTS = {"numpy", "__array__", "tolist", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True)
class Recording:
    graph: Graph
    output: Tensor
    branches: str | None
    """How the operators that ran may depend on the input, in words. Another input then needs another pass."""


def record(
    function: Callable[[Tensor], Tensor], inputs: Tensor, keeps_draws: bool = False, modules: bool = False
) -> Recording:
    """`keeps_draws` makes constants of random numbers, and `modules` fills in `Node.module`."""
    inputs = inputs.detach().clone(memory_format=torch.contiguous_format)
    recorder, source = _Recorder(keeps_draws, modules), Node(batch, (), {}, tuple(inputs.shape), inputs.dtype)
    recorder.write(inputs, source)
    before = _outside_generators()
    with torch.no_grad(), optimized_execution(False), _Exports(recorder), recorder:
        output = function(inputs)
    if _outside_generators() != before:
        recorder.branches = recorder.branches or "draws random numbers"
    graph = Graph(source, recorder.read(output), tuple(recorder.exports))
    return Recording(graph, output.detach(), recorder.branches)


def _outside_generators() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


@dataclass
class _Memory:
    storage: torch.UntypedStorage
    """Kept, so that its address is not reused."""
    whole: Any = None
    """The value that fills it, with its axes' order in memory."""
    order: tuple[int, ...] = (0,)
    views: dict[tuple[Geometry, torch.dtype], Any] = field(default_factory=dict)


class _Recorder(TorchDispatchMode):
    def __init__(self, keeps_draws: bool, modules: bool) -> None:
        super().__init__()
        self.exports: list[Any] = []
        self.branches: str | None = None
        self._keeps_draws, self._modules = keeps_draws, modules
        self._memories: dict[int, _Memory] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first pass would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # in inference mode, nothing has taken it apart yet
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, changes_view = name_of(op), torch.Tag.inplace_view in op.tags
        target = kwargs.get("out", args[0] if args else None) if op._schema.is_mutable else None
        if isinstance(target, Tensor) and not changes_view:
            self._claim(target)
        call = Node(
            op, mapped(args, self.read), {key: mapped(part, self.read) for key, part in kwargs.items()}
        )
        result = op(*args, **kwargs)
        self._note_branch(call, result)
        if self._modules:
            call.module = _innermost_module()
        if isinstance(result, Tensor):
            call.shape, call.dtype = tuple(result.shape), result.dtype
            value = result.clone() if self._keeps_draws and is_random(op) and not _draws_from(call) else None
            if name == "lift_fresh":
                self.write(result, result.clone())
            elif target is not None and not changes_view:
                self.write(result, _plain(_out_of_place(call), result) if value is None else value)
            else:
                call = _out_of_place(call) if changes_view else call
                self._bind(result, _plain(call, result) if value is None else value, args)
        elif isinstance(result, tuple | list):
            for place, part in enumerate(result):
                if isinstance(part, Tensor):
                    item = Node(
                        operator.getitem, (call, place), {}, tuple(part.shape), part.dtype, call.module
                    )
                    self._bind(part, item, args)
        elif target is not None and call.varies:
            raise NotImplementedError(f"it writes in place with {name}")
        return result

    def _note_branch(self, call: Node, result: Any) -> None:
        if not call.sources:
            return
        if isinstance(result, Number) and not call.name.startswith("sym_"):
            if call.varies or _is_drawn(call):
                self.branches = "has control flow that depends on its input, or takes a Python number from it"
        elif torch.Tag.dynamic_output_shape in call.op.tags:  # type: ignore[attr-defined]
            masks = [part for part in call.sources if part.dtype == torch.bool and part is not call.args[0]]
            if any(map(varies, masks if call.name == "index" else call.sources)):
                self.branches = f"has shapes that depend on its input, by {call.name}"

    def read(self, value: Any) -> Any:
        """The node or constant that an argument stands for."""
        if not isinstance(value, Tensor):
            return value
        if (memory := self._memories.get(_address(value))) is None or not value.numel():
            return _constant(value)
        key = _geometry(value), value.dtype
        if key not in memory.views:
            if memory.whole is None:
                return _constant(value)
            if memory.whole.dtype != value.dtype:
                raise NotImplementedError(f"it reinterprets its values as {value.dtype}")
            arguments = (memory.whole, memory.order, *key[0])
            memory.views[key] = Node(read_strided, arguments, {}, tuple(value.shape), value.dtype)
        return memory.views[key]

    def write(self, tensor: Tensor, value: Any) -> None:
        memory, geometry = self._memory(tensor), _geometry(tensor)
        order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
        cells = memory.storage.nbytes() // tensor.element_size()
        if tensor.numel() == cells and tensor.permute(order).is_contiguous():
            memory.whole, memory.order = value, order
        else:
            whole = tensor.new_zeros(cells) if memory.whole is None else memory.whole
            arguments = (whole, memory.order, *geometry, value)
            memory.whole, memory.order = Node(write_strided, arguments, {}, (cells,), tensor.dtype), (0,)
        memory.views = {(geometry, tensor.dtype): value}

    def _bind(self, tensor: Tensor, value: Any, args: Any) -> None:
        address = _address(tensor)
        if any(isinstance(part, Tensor) and _address(part) == address for part in leaves(args)):
            self._memory(tensor).views[_geometry(tensor), tensor.dtype] = value
        else:
            self.write(tensor, value)

    def _claim(self, tensor: Tensor) -> None:
        """Before a write to memory that the model brought with it, take a copy of what is there."""
        if (memory := self._memory(tensor)).whole is None:
            cells = memory.storage.nbytes() // tensor.element_size()
            memory.whole, memory.views = tensor.detach().as_strided((cells,), (1,), 0).clone(), {}

    def _memory(self, tensor: Tensor) -> _Memory:
        if (address := _address(tensor)) not in self._memories:
            self._memories[address] = _Memory(tensor.untyped_storage())
        return self._memories[address]


class _Exports(TorchFunctionMode):
    """Reading a tensor's memory is no operator, so the recorder alone would not see it."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is F.one_hot and (classes := (*args[1:], *kwargs.values(), -1)[0]) > 0:
            # Its own check of the indices would pass for control flow.
            return args[0].new_zeros(*args[0].shape, classes).scatter(-1, args[0].unsqueeze(-1), 1)
        if name in _EXPORTS:
            with torch._C._DisableTorchDispatch():
                value = self._recorder.read(args[0])
            if isinstance(value, Node):
                self._recorder.exports.append(value)
                if value.varies or _is_drawn(value):
                    self._recorder.branches = f"computes outside torch, after `{name}` (as for a NumPy stage)"
        return function(*args, **kwargs)


def read_strided(whole: Tensor, order: list[int], *geometry: Any) -> Tensor:
    return whole.permute(order).clone(memory_format=torch.contiguous_format).as_strided(*geometry)


def write_strided(
    whole: Tensor, order: list[int], size: Any, stride: Any, offset: int, part: Tensor
) -> Tensor:
    flat = whole.permute(order).clone(memory_format=torch.contiguous_format).view(-1)
    flat.as_strided(size, stride, offset).copy_(part)
    return flat


def on_a_copy(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(target.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _out_of_place(call: Node) -> Any:
    op: Any = call.op
    if "out" in call.kwargs:
        return call.calling(
            op.overloadpacket, *call.args, **{k: v for k, v in call.kwargs.items() if k != "out"}
        )
    if call.name == "copy":
        cast = Node(
            aten._to_copy.default,
            call.args[1:2],
            {"dtype": call.dtype},
            tuple(call.args[1].shape),
            call.dtype,
        )
        return call.calling(aten.expand.default, cast, list(call.shape))
    packet = getattr(getattr(torch.ops, op.namespace), op.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(packet, op._overloadname, None)
    types = {part.dtype for part in call.args if isinstance(part, Node | Tensor)}
    is_same = types <= {call.dtype, torch.bool, torch.int64} and (call.is_float or len(types) == 1)
    if (
        twin is None
        or is_random(op)
        or not is_same
        or _names(twin) != _names(op)
        or call.name in _COMPARISONS
    ):
        return call.calling(on_a_copy, op, *call.args, **call.kwargs)
    return call.calling(twin, *call.args, **call.kwargs)


def _plain(call: Node, result: Tensor) -> Any:
    """One spelling for what has several, and no tie to a tensor of which only the shape is used."""
    name, shape = call.name, list(call.shape)
    if name in _COPIES:
        return call.args[0]
    if name in ("view", "unsafe_view") and not isinstance(call.args[1], torch.dtype):
        return call.calling(aten.reshape.default, *call.args)
    if name in _FILLS or name in ("full_like", "new_full", "empty", "empty_strided"):
        value = call.args[-1] if "full" in name else _FILLS.get(name, 0)
        return call.calling(aten.expand.default, result.new_full((), value), shape)
    if name.endswith("_like"):
        blank = call.calling(aten.expand.default, result.new_zeros(()), shape)
        return call.calling(call.op, blank, *call.args[1:], **call.kwargs)
    return call


def _draws_from(call: Node) -> bool:
    """Whether the input sets a distribution's parameters, as in `torch.normal(x, 0.1)`."""
    return call.varies and call.name == "normal" and not call.op._schema.is_mutable  # type: ignore[attr-defined]


def _is_drawn(node: Node) -> bool:
    return any(part.is_random for part in ancestors(node))


def _constant(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.clone() if tensor.is_inference() else tensor.detach()


def _names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@cache
def _is_composite(op: Any) -> bool:
    return (
        op.namespace == "aten"
        and bool(op.has_kernel_for_dispatch_key(_COMPOSITE))
        and (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))
    )


def _address(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _innermost_module() -> str:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and not isinstance(owner, fx.GraphModule | torch.jit.ScriptModule):
            return type(owner).__name__
    return ""
