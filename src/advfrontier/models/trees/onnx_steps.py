"""Following the data's columns through the nodes of an ONNX graph, as `steps` does through a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from advfrontier.models.loaders.onnx_columns import decoded, listed
from advfrontier.models.trees.splits import Floats, Indices, UnreadableError, around, numbers
from advfrontier.models.trees.steps import Cuts, Source, Stage, merged

Feed = Callable[[NDArray[Any]], dict[str, NDArray[Any]]]
"""From a batch to the graph's inputs."""

_RESHAPING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_MONOTONE = {
    *("Scaler", "Imputer", "Cast", "Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Where", "Relu"),
    *("Exp", "Sigmoid", "Tanh", "Floor", "Ceil", "Round", "Sign", "Log", "Sqrt", "Abs", "Reciprocal"),
}
"""In any one input while the others stand still, and between its cuts."""
_TESTS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "Binarizer"}
_LOOKUPS = {"LabelEncoder", "CategoryMapper", "OneHotEncoder", "Equal"}
_ELEMENTWISE = {*_MONOTONE, *_TESTS, *_LOOKUPS, "Not", "And", "Or", "Xor", "Pow"}


def settings_of(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value)) if value and isinstance(value[0], bytes) else value
        return numpy_helper.to_array(value) if isinstance(value, TensorProto) else decoded(value)

    return {one.name: plain(helper.get_attribute_value(one)) for one in node.attribute}


class Part:
    """Some nodes of a graph, in onnxruntime."""

    def __init__(
        self, proto: ModelProto, nodes: list[NodeProto], inputs: list[ValueInfoProto], outputs: Sequence[str]
    ) -> None:
        read = {name for node in nodes for name in node.input}
        constants = [tensor for tensor in proto.graph.initializer if tensor.name in read]
        graph = helper.make_graph(nodes, "part", inputs, [ValueInfoProto(name=n) for n in outputs], constants)
        model = helper.make_model(
            graph, opset_imports=proto.opset_import, ir_version=max(proto.ir_version, 4)
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def run(self, given: Mapping[str, NDArray[Any]], output: str) -> NDArray[Any]:
        return np.asarray(self.session.run([output], given)[0])


@dataclass(frozen=True)
class _Element:
    """Of a tensor, for a batch of one row."""

    source: Source
    moves: bool
    """Whether it may change while nothing crosses a cut."""


_CONSTANT = _Element(Source(frozenset()), False)


def stage_at(
    proto: ModelProto,
    name: str,
    feed: Feed,
    sources: Mapping[str, Sequence[Source]] | None,
    batch: NDArray[Any],
) -> Stage:
    """The tensor of this name, as a table."""
    nodes, first = _nodes_before(proto, name), feed(batch[:1])
    inputs = [
        helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None)
        for value in proto.graph.input
        if value.name in first
    ]
    made = [output for node in nodes for output in node.output]
    part = Part(proto, nodes, inputs, made) if nodes else None
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer} | first
    values |= dict(zip(made, part.session.run(made, first), strict=True)) if part else {}

    def table(tensor: str, rows: NDArray[Any]) -> NDArray[Any]:
        given = feed(rows)
        return (part.run(given, tensor) if part and tensor in made else given[tensor]).reshape(len(rows), -1)

    def read(tensor: str, rows: NDArray[Any], wanted: Indices) -> Floats:
        return numbers(table(tensor, rows), wanted)

    elements = {key: np.full(np.shape(value), _CONSTANT) for key, value in values.items()}
    for key, value in first.items():
        if sources is None:
            is_plain = value.dtype == batch.dtype
            own: Sequence[Source] = [Source(frozenset([k]), is_plain=is_plain) for k in range(value.size)]
        else:
            own = sources.get(key, [_CONSTANT.source])
        elements[key] = np.array([_Element(source, True) for source in own]).reshape(value.shape)
    cuts = []
    for node in nodes:
        elements |= zip(node.output, _outputs(node, elements, values), strict=True)
        for tensor, at in _cuts(node, values):
            columns = {
                k: (one.source, at) for k, one in enumerate(elements[tensor].flat) if one.source.features
            }
            cuts += [Cuts(partial(read, tensor), columns)] if columns and len(at) else []
    last = [element.source for element in elements[name].flat]
    return Stage(partial(table, name), table(name, batch), last, tuple(cuts))


def _nodes_before(proto: ModelProto, name: str) -> list[NodeProto]:
    needed, nodes = {name}, []
    for node in reversed(proto.graph.node):
        if needed.intersection(node.output):
            if any(one.HasField("g") for one in node.attribute):
                raise UnreadableError(
                    f"The graph has a {node.op_type} node, with a graph inside, before its trees."
                )
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _outputs(
    node: NodeProto, elements: Mapping[str, NDArray[Any]], values: Mapping[str, NDArray[Any]]
) -> list[NDArray[Any]]:
    kind, shapes = node.op_type, [values[name].shape for name in node.output]
    given, settings = [elements[name] for name in node.input if name], settings_of(node)
    is_fixed = all(one is _CONSTANT for part in given[1:] for one in part.flat)
    if kind == "Shape" or not given:
        return [np.full(shape, _CONSTANT) for shape in shapes]
    if kind == "Concat":
        return [np.concatenate(given, settings["axis"])]
    if kind in _RESHAPING and is_fixed:
        return [given[0].reshape(shapes[0])]
    if kind in ("Gather", "ArrayFeatureExtractor") and is_fixed:
        axis = settings.get("axis", 0) if kind == "Gather" else -1
        return [np.reshape(given[0].take(values[node.input[1]], axis), shapes[0])]
    if kind == "Split" and is_fixed:
        axis = settings.get("axis", 0)
        return np.split(given[0], np.cumsum([shape[axis] for shape in shapes])[:-1], axis)
    if kind == "Slice" and is_fixed and len(given) == len(node.input) > 1:
        starts, ends, *rest = (values[name].tolist() for name in node.input[1:])
        axes, steps = rest[0] if rest else range(len(starts)), rest[1] if rest[1:] else [1] * len(starts)
        slices = {
            axis % given[0].ndim: slice(*one) for axis, *one in zip(axes, starts, ends, steps, strict=True)
        }
        return [given[0][tuple(slices.get(axis, slice(None)) for axis in range(given[0].ndim))]]
    if kind in _ELEMENTWISE:
        kind = "Cast to text" if settings.get("to") == TensorProto.STRING else kind  # which has no order
        own = np.vectorize(lambda *parts: _element(kind, parts), [object])(*given)
        return [own.repeat(np.prod(shapes[0]) // own.size).reshape(shapes[0])]
    whole = _element(kind, [one for part in given for one in part.flat])
    return [np.full(shape, whole) for shape in shapes]


def _element(kind: str, parts: Sequence[_Element]) -> _Element:
    if not (sources := [part.source for part in parts if part.source.features]):
        return _CONSTANT
    moving = sum(part.moves for part in parts)
    is_known = not moving or (moving == 1 and kind in (*_MONOTONE, *_TESTS, *_LOOKUPS))
    is_known &= not (kind == "Equal" and len(sources) > 1) and not (kind == "Where" and parts[0].moves)
    if not is_known or len({source.features for source in sources}) > 1 or any(one.step for one in sources):
        return _Element(merged(sources, f"the graph's {kind} node"), True)
    return _Element(sources[0].changed(), bool(moving) and kind in _MONOTONE)


def _cuts(node: NodeProto, values: Mapping[str, NDArray[Any]]) -> list[tuple[str, Floats]]:
    """Tensors, each with cuts for all its elements."""
    kind, settings = node.op_type, settings_of(node)
    if kind in _TESTS:
        return [(node.output[0], np.array([0.5]))]
    if kind in ("Log", "Sqrt", "Abs", "Reciprocal", "Div") or settings.get("to") == TensorProto.BOOL:
        return [(node.input[-1], around([0]))]
    if kind == "Imputer":
        replaced = settings.get("replaced_value_float", settings.get("replaced_value_int64", 0))
        return [(node.input[0], around([replaced]))]
    if kind == "Equal":
        return [
            (one, around(values[other].ravel().tolist())) for one, other in (node.input, node.input[::-1])
        ]
    if kind in _LOOKUPS and values[node.input[0]].dtype != object:
        keys = listed(node, "keys_") or listed(node, "cats_int")
        # OneHotEncoder truncates a float.
        return [(node.input[0], around([key + k for key in keys for k in (-1, 0, 1)]))]
    return []
