"""Recording one pass of a model as ATen operators, in which modules, TorchScript, .pt2 and ONNX all end.

Values are followed by their memory, so views and writes in place become plain calls. `detach`, `no_grad`
and checkpointing leave no trace, and a gradient that the model takes itself is recorded like any other work.
Operators that hide work, write to `out=` or have no derivative are recorded as their parts.
"""

import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from numbers import Number
from operator import getitem
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.jit._fuser import optimized_execution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from advfrontier.models.graph.graph import Graph, Node, ancestors, aten, batch, leaves, name_of, varies

_COPIES = {"detach", "alias", "clone", "lift_fresh_copy"}
_FILLS = {
    *("zeros_like", "new_zeros", "zero", "ones_like", "new_ones", "full_like", "new_full"),
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
}
_EXPORTS = {"numpy", "__array__", "tolist", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_"}
_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__", "__complex__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_PREDICATES = {"gt", "ge", "lt", "le", "eq", "ne", "logical_and", "logical_or", "logical_xor", "logical_not"}
_ADDRESSING = {"as_strided", "reshape_alias", "set", "resize", "resize_as"}
"""They name cells of memory, and not elements of their argument."""
_NEEDS_LAYOUT = ("native_group_norm", "mkldnn_rnn", "view_as_complex", "scaled_dot_product", "cdist", "pdist")
_CONTROL_FLOW = "has control flow that depends on its input, or takes a Python number from it"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class CaptureError(NotImplementedError):
    """The model does something that no graph can hold."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"it {cause}")
        self.cause = cause


@dataclass(frozen=True)
class Recording:
    graph: Graph
    output: Tensor
    branches: str | None
    """How the operators that ran may depend on the input, in words. Another input then needs another pass."""
    calls: list[Node]
    """Every operator as it was called, whether or not the output needs it."""
    values: int
    """How many cells of memory came to depend on the input."""


def record(
    function: Callable[[Tensor], Tensor], inputs: Tensor, keeps_draws: bool = False, modules: bool = False
) -> Recording:
    """`keeps_draws` makes constants of random numbers, and `modules` fills in `Node.module`."""
    inputs = inputs.detach().clone(memory_format=torch.contiguous_format)
    recorder, source = _Recorder(keeps_draws, modules), Node(batch, (), {}, tuple(inputs.shape), inputs.dtype)
    recorder.write(inputs, source)
    before = _outside_generators()
    with torch.no_grad(), optimized_execution(False), _uncompiled(), _Exports(recorder), recorder:
        output = function(inputs)
    recorder.note_script()
    if _outside_generators() != before:
        recorder.note("draws random numbers")
    graph = Graph(source, recorder.read(output), tuple(recorder.exports))
    if recorder.failure:  # not raised inside, where the model might catch it
        raise CaptureError(recorder.failure)
    return Recording(graph, output.detach(), recorder.branches, recorder.calls, recorder.values)


def _uncompiled() -> AbstractContextManager[Any]:
    """Nothing has been compiled unless the compiler was imported, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@cache
def _empty_script() -> Any:
    return torch.jit.CompilationUnit("def nothing():\n    return 0\n").nothing


def _outside_generators() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


@dataclass
class _Storage:
    owner: torch.UntypedStorage | Tensor
    """Kept, so that its address is not reused."""
    whole: Any = None
    """The value that fills it, with its axes' order in memory."""
    order: tuple[int, ...] = (0,)
    views: dict[Any, Any] = field(default_factory=dict)
    has_varied: bool = False

    @property
    def is_shared(self) -> bool:
        """With NumPy or the like, which reads and writes it unseen."""
        return not isinstance(self.owner, Tensor) and not self.owner.resizable()


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, keeps_draws: bool, modules: bool) -> None:
        super().__init__()
        self.exports: list[Any] = []
        self.calls: list[Node] = []
        self.values = 0
        self.branches: str | None = None
        self.failure: str | None = None
        self._keeps_draws, self._modules = keeps_draws, modules
        self._memories: dict[int, _Storage] = {}
        self._constants: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._varying_pointers: set[int] = set()
        _empty_script()()  # so that the last script to have run is not from an earlier pass
        self._script = torch._C._last_executed_optimized_graph()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first pass would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.note_script()
        with torch._C.DisableTorchFunction():
            if (parts := _decomposition(op, args)) is not None:
                with self:
                    return parts(*args, **kwargs)
            if not hasattr(op, "_schema"):
                self.fail(f"uses the operator {op}")
                return op(*args, **kwargs)
            return self._record(op, args, kwargs)

    def note(self, branch: str) -> None:
        self.branches = self.branches or branch

    def note_export(self, export: str) -> None:
        self.note(f"computes outside torch, after `{export}` (as for a NumPy stage)")

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause

    def note_script(self) -> None:
        """TorchScript's `tolist` reads memory without an operator or a call from Python."""
        script: Any = torch._C._last_executed_optimized_graph()
        if script is not None and script is not self._script:
            self._script = script
            if script.findNode("prim::tolist") is not None:
                self.note_export("tolist")

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, changes_view = name_of(op), torch.Tag.inplace_view in op.tags
        if name in _ADDRESSING or (name == "lift_fresh" and _address(args[0]) in self._memories):
            return op(*args, **kwargs)
        written = [] if changes_view else _written(op, args, kwargs)
        for tensor in written:
            self._claim(tensor)
        is_raw = op.namespace != "aten" or name.startswith(_NEEDS_LAYOUT) or op is aten.view.dtype
        read = self._read_with_layout if is_raw else self.read
        call = Node(op, args, kwargs).mapped(read)
        result = op(*args, **kwargs)
        self.calls.append(call)
        if call.sources:
            self._note_branch(call, result)
        if self._modules:
            call.module = _innermost_module()
        writes_first = len(written) == 1 and bool(args) and written[0] is args[0]
        is_in_place = writes_first and isinstance(result, Tensor)
        # What torch's own operators update on the side is running statistics.
        if written and not is_in_place and (result is None or op.namespace != "aten" or _outs(op)):
            if call.varies or _is_drawn(call):
                self.fail(f"writes in place with {name}")
            for tensor in written:
                self.write(tensor, _snapshot(tensor))
        elif isinstance(result, Tensor):
            call.shape, call.dtype = tuple(result.shape), result.dtype
            if name == "lift_fresh" or (self._keeps_draws and call.is_random and not _draws_from(call)):
                self.write(result, _snapshot(result))
            elif is_in_place:
                self.write(result, _plain(_out_of_place(call, result), result))
            else:
                pure = _out_of_place(call, result) if changes_view else call
                self._bind(result, _plain(pure, result), args)
        elif isinstance(result, tuple | list):
            for place, part in enumerate(result):
                if isinstance(part, Tensor):
                    item = Node(getitem, (call, place), {}, tuple(part.shape), part.dtype, call.module)
                    self._bind(part, item, args)
        return result

    def _note_branch(self, call: Node, result: Any) -> None:
        name = call.name
        # A model may catch the error that a failed factorisation raises.
        if (isinstance(result, Number) and not name.startswith("sym_")) or name == "linalg_check_errors":
            if _is_unknown(call):
                self.note(_CONTROL_FLOW)
            return
        deciding: Any = ()
        if name == "index":
            masks = (torch.bool, torch.uint8)
            deciding = [part for part in call.args[1] if getattr(part, "dtype", None) in masks]
        elif name == "pack_padded_sequence":
            deciding = call.args[1:]
        elif torch.Tag.dynamic_output_shape in call.op.tags or name.startswith("to_sparse"):  # type: ignore[attr-defined]
            deciding = call.sources
        if any(map(_is_unknown, deciding)):
            self.note(f"has shapes that depend on its input, by {name}")

    def read(self, value: Any) -> Any:
        """The node or constant that an argument stands for."""
        if not isinstance(value, Tensor):
            return value
        shape, memory = tuple(value.shape), self._memories.get(_address(value))
        if value.layout != torch.strided:
            return _constant(value) if memory is None else memory.whole
        if not value.numel() and not value.is_quantized:
            return Node(aten.expand.default, (_scalar(value, 0), list(shape)), {}, shape, value.dtype)
        if memory is None or memory.whole is None:
            view = None if memory is None else memory.views.get(_key(value))
            return self._read_constant(value) if view is None else view
        if memory.is_shared and not _is_unknown(memory.whole):
            return _snapshot(value)
        if (key := _key(value)) not in memory.views:
            if memory.whole.dtype != value.dtype or value.is_conj() or value.is_neg():
                self.fail(f"reinterprets its values as {value.dtype}")
            arguments = (memory.whole, memory.order, *_geometry(value))
            memory.views[key] = Node(read_strided, arguments, {}, shape, value.dtype)
        return memory.views[key]

    def _read_constant(self, tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() in self._varying_pointers:
            self.note_export("to_dlpack")
        self._constants[_address(tensor)].append(constant := _constant(tensor))
        return constant

    def _read_with_layout(self, value: Any) -> Any:
        """A graph leaves copies out, and some kernels rely on the one that made their argument contiguous."""
        node = self.read(value)
        is_dense = isinstance(node, Node) and value.layout == torch.strided
        if is_dense and (value.is_contiguous() or value.stride(-1) == 1):
            return node.calling(aten.contiguous.default, node)
        return node

    def write(self, tensor: Tensor, value: Any) -> None:
        memory = self._memory(tensor)
        if isinstance(memory.owner, Tensor):
            memory.whole = value
            if tensor.is_mkldnn and varies(value):
                self.fail("computes in oneDNN's own layout")
            return
        order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
        cells = memory.owner.nbytes() // tensor.element_size()
        if varies(value) and cells and not memory.has_varied:
            memory.has_varied, self.values = True, self.values + cells
            self._varying_pointers.add(memory.owner.data_ptr())
        if tensor.numel() == cells and tensor.permute(order).is_contiguous():
            memory.whole, memory.order = value, order
        else:
            whole = _scalar(tensor, 0).expand(cells) if memory.whole is None else memory.whole
            if whole.dtype != tensor.dtype:
                self.fail(f"reinterprets its values as {tensor.dtype}")
            arguments = (whole, memory.order, *_geometry(tensor), value)
            memory.whole, memory.order = Node(write_strided, arguments, {}, (cells,), tensor.dtype), (0,)
        memory.views = {_key(tensor): value}
        if memory.is_shared and _is_unknown(value):
            self.note_export("numpy")

    def _bind(self, tensor: Tensor, value: Any, args: Any) -> None:
        address = _address(tensor)
        is_view = any(isinstance(part, Tensor) and _address(part) == address for part in leaves(args))
        if is_view and tensor.layout == torch.strided:
            self._memory(tensor).views[_key(tensor)] = value
        else:
            self.write(tensor, value)

    def _claim(self, tensor: Tensor) -> None:
        """Before a write to memory that the model brought with it or shares, take a copy of what is there."""
        memory = self._memory(tensor)
        if isinstance(memory.owner, Tensor):
            memory.whole = _snapshot(tensor) if memory.whole is None else memory.whole
        elif memory.whole is None or (memory.is_shared and not _is_unknown(memory.whole)):
            cells = memory.owner.nbytes() // tensor.element_size()
            memory.whole = _snapshot(tensor.detach().as_strided((cells,), (1,), 0))
            memory.order, memory.views = (0,), {}
            for constant in self._constants.pop(_address(tensor), ()):
                constant.data = _snapshot(constant)

    def _memory(self, tensor: Tensor) -> _Storage:
        if (address := _address(tensor)) not in self._memories:
            is_dense = tensor.layout == torch.strided
            self._memories[address] = _Storage(tensor.untyped_storage() if is_dense else tensor)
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
        if name == "__deepcopy__":
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if name in _EXPORTS and isinstance(value := self._read(args[0]), Node):
            self._recorder.exports.append(value)
            if _is_unknown(value):
                self._recorder.note_export(name)
        if any(_is_unknown(self._read(part)) for part in leaves(_read_as_numbers(name, args, kwargs))):
            self._recorder.note(_CONTROL_FLOW)
        return function(*args, **kwargs)

    def _read(self, value: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return self._recorder.read(value)


def _read_as_numbers(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments from which torch may take numbers without an operator, as in `torch.tensor([a, b])`."""
    if name in _CONVERSIONS:
        return args
    if name in _CONSTRUCTORS:
        return [part for part in (*args, *kwargs.values()) if isinstance(part, list | tuple)]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], list | tuple):
        return [part for part in args[1] if isinstance(part, list | tuple)]
    return (*args[1:], *kwargs.values()) if name == "tensor_split" else ()


def read_strided(whole: Tensor, order: list[int], *geometry: Any) -> Tensor:
    return whole.permute(order).clone(memory_format=torch.contiguous_format).as_strided(*geometry)


def write_strided(whole: Tensor, order: Any, size: Any, stride: Any, offset: int, part: Tensor) -> Tensor:
    flat = whole.permute(order).clone(memory_format=torch.contiguous_format).view(-1)
    flat.as_strided(size, stride, offset).copy_(part)
    return flat


def on_a_copy(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(target.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _out_of_place(call: Node, result: Tensor) -> Any:
    op: Any = call.op
    if call.name in ("copy", "fill"):
        source = call.args[1] if isinstance(call.args[1], Node | Tensor) else _scalar(result, call.args[1])
        options = {"dtype": call.dtype, "device": result.device}
        cast = Node(aten._to_copy.default, (source,), options, tuple(source.shape), call.dtype, call.module)
        return call.calling(aten.expand.default, cast, list(call.shape))
    packet = getattr(getattr(torch.ops, op.namespace), op.overloadpacket.__name__.removesuffix("_"), None)
    functional = getattr(packet, op._overloadname, None)
    if call.name in _PREDICATES and functional is not None:
        truth = Node(functional, call.args, call.kwargs, call.shape, torch.bool, call.module)
        return call.calling(aten._to_copy.default, truth, dtype=call.dtype)
    types = {part.dtype for part in call.args if isinstance(part, Node | Tensor)}
    is_same = types <= {call.dtype, torch.bool, torch.int64} and (call.is_float or len(types) == 1)
    if functional is None or call.is_random or not is_same or _names(functional) != _names(op):
        return call.calling(on_a_copy, op, *call.args, **call.kwargs)
    return call.calling(functional, *call.args, **call.kwargs)


def _plain(call: Node, result: Tensor) -> Any:
    """One spelling for what has several, and no dependence on a tensor of which only the shape is used."""
    name, shape = call.name, list(call.shape)
    if name in _COPIES:
        return call.args[0]
    if name in ("view", "unsafe_view") and not isinstance(call.args[1], torch.dtype):
        return call.calling(aten.reshape.default, *call.args)
    if result.is_quantized or result.layout != torch.strided:
        return call
    if name in _FILLS:
        value = call.args[-1] if "full" in name else 1 if "ones" in name else 0
        return call.calling(aten.expand.default, _scalar(result, value), shape)
    if name.endswith("_like"):
        blank = call.calling(aten.expand.default, _scalar(result, 0), shape)
        return call.calling(call.op, blank, *call.args[1:], **call.kwargs)
    return call


def _draws_from(call: Node) -> bool:
    """Whether the input sets a distribution's parameters, as in `torch.normal(x, 0.1)`."""
    return call.varies and call.name == "normal" and not call.op._schema.is_mutable  # type: ignore[attr-defined]


def _is_drawn(node: Node) -> bool:
    return any(part.is_random for part in ancestors(node))


def _is_unknown(value: Any) -> bool:
    """Whether it may differ on another pass."""
    return isinstance(value, Node) and (value.varies or _is_drawn(value))


def _constant(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.clone() if tensor.is_inference() else tensor.detach()


def _snapshot(tensor: Tensor) -> Tensor:
    """Autograd cannot keep a constant that was made in inference mode."""
    plain = tensor.detach()
    with torch.inference_mode(False):
        return plain.clone()


def _scalar(like: Tensor, value: Any) -> Tensor:
    return _constant(like.new_full((), value))


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip(_names(op), args, strict=False)) | kwargs
    parts = (given.get(argument.name) for argument in op._schema.arguments if argument.is_write)
    return [part for part in leaves(parts) if isinstance(part, Tensor)]


def _outs(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _key(tensor: Tensor) -> object:
    return _geometry(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _innermost_module() -> str:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and not isinstance(owner, fx.GraphModule | torch.jit.ScriptModule):
            return type(owner).__name__
    return ""


def _decomposition(op: Any, args: Any) -> Callable[..., Any] | None:
    """What to call in the operator's place, with the same arguments."""
    if op is aten.rrelu_with_noise.default or op is aten.rrelu_with_noise_.default:
        is_training = len(args) > 4 and args[4]
        return None if is_training else partial(_fixed_rrelu, op is aten.rrelu_with_noise_.default)
    return _fixed_decomposition(op)


@cache
def _fixed_decomposition(op: Any) -> Callable[..., Any] | None:
    if not hasattr(op, "_schema"):
        return _cond if name_of(op) == "cond" else None
    if op.namespace != "aten":
        return None
    # In inference mode, nothing has taken a composite operator apart yet.
    is_composite = op.has_kernel_for_dispatch_key(_COMPOSITE)
    if is_composite and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        return partial(op._op_dk, _COMPOSITE)
    if outs := _outs(op):
        overloads = (getattr(op.overloadpacket, overload) for overload in op.overloadpacket.overloads())
        fitting = (one for one in overloads if not one._schema.is_mutable and _inputs(one) == _inputs(op))
        return next((partial(_copied_out, functional, outs) for functional in fitting), None)
    # Scripted attention calls these where no gradient is asked for.
    if name_of(op) == "native_multi_head_attention":
        return _attention
    return _encoder_layer if name_of(op) == "transformer_encoder_layer_fwd" else None


def _inputs(op: Any) -> list[tuple[str, str]]:
    arguments = (part for part in op._schema.arguments if not part.is_out)
    return [(part.name, str(part.type)) for part in arguments if part.name not in _FACTORY_OPTIONS]


def _copied_out(functional: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    outs = [kwargs.pop(name) for name in names]
    is_list = isinstance(outs[0], list)
    taken = {argument.name for argument in functional._schema.arguments if argument.kwarg_only}
    for option in taken & {"dtype", "device"}:
        kwargs.setdefault(option, getattr(outs[0], option))
    results = functional(*args, **kwargs)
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


def _attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *settings: Any) -> Any:
    """A mask of type 1 hides keys, for each row. The others broadcast against the scores."""
    in_weight, in_bias, out_weight, out_bias, *given = settings
    mask, need_weights, average_weights, mask_type = given + [None, True, True, None][len(given) :]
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

    def attend(h: Tensor) -> Any:
        return _attention(h, h, h, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, *dense[:2])
        return F.linear(F.gelu(h) if is_gelu else h.relu(), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if is_norm_first else norm(x + block(x))
    return x
