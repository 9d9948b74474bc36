"""Reading the captured graph of one pass into symbols, which name the values of a network."""

import operator
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advfrontier.certify.arithmetic import Call, UnsupportedError
from advfrontier.certify.layers import RULES
from advfrontier.certify.network import Affine
from advfrontier.certify.symbols import Graph, Opaque, Symbol
from advfrontier.models.graph.capture import CaptureError, Recording, on_a_copy, record
from advfrontier.models.graph.graph import Node, aten, leaves

MOST_VALUES = 1 << 24
_PRECISE = (torch.float32, torch.float64)
_HEADS = ("softmax", "log_softmax", "sigmoid", "log", "exp")
_VIEWS = {
    *("reshape", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "unbind"),
    *("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unfold", "diagonal"),
    *("contiguous", "read_strided"),
}
"""The same call moves the names."""


class RefusalError(Exception):
    """What the model does that no fixed network can."""


def traced(function: Callable[[Tensor], Tensor], point: Tensor) -> Symbol:
    """The function's output, in a new graph whose first node is the input."""
    try:
        recording = record(function, point, modules=True)
    except CaptureError as error:
        raise RefusalError(error.cause) from error
    _check(recording)
    captured, graph = recording.graph, Graph()
    values: dict[Node, Any] = {captured.input: graph.add(Affine(point.numel()), point.shape)}
    readers = Counter(source for node in captured.nodes for source in node.sources)

    def value_of(part: Any) -> Any:
        return values[part] if isinstance(part, Node) else part

    for node in captured.nodes:
        if node is not captured.input:
            call = node.mapped(value_of)
            values[node] = _read(graph, call) if node.varies else call.op(*call.args, **call.kwargs)
        for source in node.sources:
            readers[source] -= 1
            if not readers[source]:
                del values[source]
    return graph.lifted(value_of(captured.output))


def _check(recording: Recording) -> None:
    """Of every call, since one that the output does not need here may decide what runs elsewhere."""
    for call in recording.calls:
        if call.is_random:
            raise RefusalError(f"draws random numbers, in {_layer(call)}")
        if call.varies and getattr(call.op, "namespace", None) != "aten":
            raise RefusalError(f"uses the custom operator {call.op}")
        if call.varies and call.op is aten.view.dtype and call.dtype != call.args[0].dtype:
            raise RefusalError(f"reinterprets its values as {call.dtype}")
    if recording.branches:
        raise RefusalError(recording.branches)
    if recording.values > MOST_VALUES:
        raise RefusalError(f"computes over {MOST_VALUES:,} values for one sample, which is the limit")


def _read(graph: Graph, call: Node) -> Symbol | Node:
    """A call with several outputs is read when one of them is taken, since only then is its shape known."""
    if call.dtype is None:
        return call
    place = None
    if call.op is operator.getitem:
        whole, place = call.args
        call = call.calling(whole.op, *whole.args, **whole.kwargs)
    elif call.op is on_a_copy:
        call = call.calling(*call.args, **call.kwargs)
    if call.name in _VIEWS:
        symbol, *settings = call.args
        names = call.op(symbol.names, *settings, **call.kwargs)
        return Symbol(graph, names if place is None else names[place])
    if not place and call.size and call.name in RULES and call.dtype in _PRECISE:
        with suppress(UnsupportedError):
            return RULES[call.name](Call(graph, call.op, torch.Size(call.shape)), *call.args, **call.kwargs)
    return _opaque(graph, call)


def _opaque(graph: Graph, call: Node) -> Symbol:
    sources = [part for part in leaves((*call.args, *call.kwargs.values())) if isinstance(part, Symbol)]
    layer = f"a cast to {call.dtype}" if call.name == "to_copy" else _layer(call)
    is_head = call.name in _HEADS and (len(call.args) == 1 or call.args[1] in (-1, len(call.shape) - 1))
    head = (call.name, sources[0]) if is_head and call.dtype in _PRECISE else ()
    places = [source.place() for source in sources]
    return graph.add(Opaque(call.size, places, layer, *head), torch.Size(call.shape))


def _layer(call: Node) -> str:
    """The operator's name, with the innermost module that was running."""
    name = call.name.title().replace("_", "")
    if call.module.lower() == name.lower():
        return call.module
    return f"{name} (in {call.module})" if call.module else name
