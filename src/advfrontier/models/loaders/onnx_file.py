"""ONNX files: converted to torch for gradients, and run in onnxruntime for every decision.

A quantised graph is first rewritten as its float variant. That reads what `onnxruntime.quantization` writes:
QDQ, QOperator, dynamic and weight-only graphs.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx2fx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import NodeProto, external_data_helper, helper, numpy_helper, version_converter
from torch import Tensor

from advfrontier.errors import InputError, describe, refusing
from advfrontier.models.loaders.onnx_classifiers import from_classifier, is_classifier
from advfrontier.models.loaders.onnx_columns import as_input
from advfrontier.models.loaders.quantisation import Quantiser, probe_batch, without_gradients
from advfrontier.models.model import Forward, InGroups, JoinOnDevice, Model, grouped
from advfrontier.models.trees.onnx_trees import read_onnx

_DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT16: torch.float16,
}
_USING_THE_HOST = ("Shape", "Size", "ConstantOfShape", "Range", "Gather", "Scatter")
"""The converter makes shapes and indices on the host, wherever the data is."""
_MOST_SERIALISED_BYTES = 1900 << 20
"""A protobuf message holds 2 GB."""
_GATHERS: dict[object, int] = {"Gather": 1, "GatherElements": 2}
"""Which of three converted arguments holds the indices. The other after the data is the axis."""
_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")
_SIGNS = ("uantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
_REGULAR = ("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
"""Their QLinear versions take each input with its scale and zero point, and then those of the output."""
_WITHIN_RANGE = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")


def load_onnx(path: Path, device: torch.device | None = None) -> Model:
    """`device` is for the converted graph. onnxruntime stays on the CPU."""
    device = device or torch.device("cpu")
    fix = "Copy or export it again, and keep any .data file beside it."
    with refusing(f"{path} is not a complete ONNX model", fix):
        proto = onnx.load(path, load_external_data=False)
        digest = _digest(path, proto)
        outside = _read_weights(path, proto)
        session = _open_session(proto.SerializeToString() if 0 < outside < _MOST_SERIALISED_BYTES else path)
    if is_classifier(proto):
        return from_classifier(path.stem, digest, proto, session)
    inputs, names = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(inputs) != 1:
        raise InputError(f"{path} has {len(inputs)} inputs. Export it with one, the batch.")
    entry = next(value for value in proto.graph.input if value.name == inputs[0].name)
    if (dtype := _DTYPES.get(entry.type.tensor_type.elem_type)) is None:
        raise InputError(f"{path} takes {inputs[0].type}. Export it with a floating-point input.")
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]

    if _random_nodes(proto):
        session = _SeededSession(proto)

    def original(batch: Tensor) -> Any:
        given = {entry.name: batch.detach().cpu().contiguous().numpy()}
        parts = [_tensor(part, batch.device) for part in session.run(None, given)]
        named = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
        return parts[0] if len(parts) == 1 else named

    rows = shape[0] if shape else None
    runtime: Forward = original if rows is None else InGroups(original, rows)
    nodes = _nodes_in(proto.graph)
    if any(node.op_type.startswith("DynamicQuantize") for node in nodes):  # its range is the whole batch's
        runtime = InGroups(runtime, 1)
    sample = tuple(shape[1:]) or None
    model = Model(path.stem, digest, runtime, runtime, dtype=dtype, gradients=False, input_shape=sample)
    if any(node.domain == "ai.onnx.ml" for node in proto.graph.node):
        read = partial(read_onnx, proto, lambda x: {entry.name: as_input(entry, x)}, None, {})
        return replace(model, read_trees=read)
    if any(map(_is_quantised_node, nodes)):
        try:
            rewriter = _Rewriter(proto)
            proto, quantiser = _modernised(rewriter.rewritten()), rewriter.quantisers.get(entry.name)
            variant = _named(_converted(proto, model.device), names)
            if sample and None not in sample:  # some operators fail only when they run
                variant(torch.zeros([size or 1 for size in shape], dtype=dtype))
            variant = _for_any_batch(model, proto, variant, rows, InGroups(variant, rows or 1))
        except Exception as error:
            return without_gradients(model, path, describe(error))
        check = quantiser.check_inputs if quantiser else None
        return replace(model, approximation=variant, check_inputs=check)
    try:
        forward = _named(_converted(proto := _modernised(proto), device), names)
        weights = sum(math.prod(tensor.dims) for tensor in proto.graph.initializer)
        converted = replace(model, device=device, gradients=True, weights=weights)
        return replace(converted, forward=_for_any_batch(converted, proto, forward, rows, runtime))
    except Exception as error:
        return without_gradients(model, path, describe(error), "Give the torch model as file.py:function.")


def _converted(proto: onnx.ModelProto, device: torch.device) -> Forward:
    graph: torch.fx.GraphModule = onnx2fx.convert(proto)
    _allow_negative_indices(graph)
    if device.type == "cpu":
        return graph
    for module in graph.modules():
        for name, constant in module.named_buffers(recurse=False):
            if constant.dtype != torch.int64:  # these are shapes, and reading one back would stall the device
                setattr(module, name, constant.to(device))
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(device)
    uses_host = any(node.op_type.startswith(_USING_THE_HOST) for node in proto.graph.node)
    return partial(JoinOnDevice().run, graph) if uses_host else graph


def _allow_negative_indices(module: torch.fx.GraphModule) -> None:
    """ONNX counts them from the end. The torch functions that its gathers are converted to refuse them."""
    for node in list(module.graph.nodes):
        if (place := _GATHERS.get(node.meta.get("onnx_op_type"))) and len(node.args) == 3:
            data, indices, axis = node.args[0], node.args[place], node.args[3 - place]
            with module.graph.inserting_before(node):
                node.update_arg(place, module.graph.call_function(_from_start, (indices, data, axis)))
    module.recompile()


def _from_start(indices: Tensor, data: Tensor, axis: int) -> Tensor:
    return indices.long() % data.shape[axis]


def _tensor(part: Any, device: torch.device) -> Tensor | None:
    """scikit-learn's exporter gives each sample's probabilities as a mapping, and may give labels as text."""
    array = np.array([list(row.values()) for row in part]) if isinstance(part, list) else part
    return torch.from_numpy(array).to(device) if array.dtype.kind in "biuf" else None


def _named(converted: Forward, names: list[str]) -> Forward:
    return converted if len(names) == 1 else lambda batch: dict(zip(names, converted(batch), strict=True))


def _modernised(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Before opset 13, several operators took as attributes what they now take as inputs."""
    if any(entry.version < 13 for entry in proto.opset_import if entry.domain in ("", "ai.onnx")):
        with suppress(Exception):  # the conversion is checked against onnxruntime either way
            return version_converter.convert_version(proto, 17)
    return proto


def weights_beside(path: Path, proto: onnx.ModelProto | None = None) -> list[str]:
    """The files of weights that today's exporter writes beside the graph, relative to its folder."""
    proto = proto or onnx.load(path, load_external_data=False)
    locations = {external_data_helper.ExternalDataInfo(tensor).location for tensor in _external(proto)}
    for location in locations:
        if (place := PureWindowsPath(location)).anchor or ".." in place.parts:  # it knows both separators
            raise InputError(f"{path} takes weights from {location}, outside its folder. Export it again.")
    return sorted(locations)


def _external(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    settings = [setting for graph in graphs for node in _nodes_in(graph) for setting in node.attribute]
    inner = (tensor for one in settings for tensor in (one.t, *one.tensors, *one.g.initializer))
    return list(filter(external_data_helper.uses_external_data, (*proto.graph.initializer, *inner)))


def _read_weights(path: Path, proto: onnx.ModelProto) -> int:
    """Into the graph. Returns their bytes. onnx's own reader refuses the links that caches are made of."""
    total = 0
    for tensor in _external(proto):
        info = external_data_helper.ExternalDataInfo(tensor)
        file, start = path.parent / info.location, info.offset or 0
        length = file.stat().st_size - start if info.length is None else info.length
        if not 0 <= start <= start + length <= file.stat().st_size:
            raise ValueError(f"its weights, {file}, are cut short")
        with file.open("rb") as stream:
            stream.seek(start)
            tensor.raw_data = stream.read(length)
        tensor.data_location, total = onnx.TensorProto.DEFAULT, total + length
        del tensor.external_data[:]
    return total


def _digest(path: Path, proto: onnx.ModelProto) -> str:
    digest = hashlib.sha256()
    for file in [path, *(path.parent / location for location in weights_beside(path, proto))]:
        if not file.is_file():
            raise FileNotFoundError(f"its weights, {file}, are missing")
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _for_any_batch(
    model: Model, proto: onnx.ModelProto, converted: Forward, size: int | None, reference: Forward
) -> Forward:
    """The fastest variant of a graph for batches of this size that agrees with `reference` on another."""
    if size is None:
        return converted
    batch = probe_batch(size, model.input_shape or ()).to(model.device, model.dtype)

    def candidates() -> Iterator[Forward]:
        # A branch that one sample chooses would be taken by the whole batch, and one test may not show it.
        if not any(node.op_type in ("If", "Loop") for node in proto.graph.node):
            yield _converted(_with_free_batch_axis(proto, size), model.device)
        yield lambda x: torch.vmap(converted)(grouped(x, size)).flatten(0, 1)[: len(x)]

    for candidate in candidates():
        with suppress(Exception):  # a shape is baked in somewhere; the next variant keeps it
            expected = reference(batch)
            if (candidate(batch) - expected).abs().max() <= 1e-3 * expected.abs().max():
                return candidate
    return InGroups(converted, size)


def _with_free_batch_axis(proto: onnx.ModelProto, size: int) -> onnx.ModelProto:
    """A copy in which each reshape to `[size, ...]` keeps the batch axis of its input instead."""
    freed = deepcopy(proto)
    constants = {tensor.name: tensor for tensor in freed.graph.initializer}
    for position, node in enumerate(freed.graph.node):
        if node.op_type != "Reshape" or len(node.input) < 2 or node.input[1] not in constants:
            continue
        target = numpy_helper.to_array(constants[node.input[1]]).copy()
        if target.size and target[0] == size:
            target[0] = 0
            node.input[1] = f"{node.input[1]}_free_{position}"
            freed.graph.initializer.append(numpy_helper.from_array(target, node.input[1]))
            del node.attribute[:]  # without `allowzero`, 0 means "as the input"
    return freed


def _open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    # Its idle threads would otherwise spin on the cores that the search needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> list[NodeProto]:
    return [part for node in graph.node for part in (node, *_inside(node))]


def _inside(node: NodeProto) -> list[NodeProto]:
    """The nodes of its branches or its loop."""
    return [part for setting in node.attribute if setting.HasField("g") for part in _nodes_in(setting.g)]


def _random_nodes(proto: onnx.ModelProto) -> list[NodeProto]:
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    return [node for graph in graphs for node in _nodes_in(graph) if _is_random(node)]


def _is_random(node: NodeProto) -> bool:
    """Only a dropout that may be in training mode has a third input."""
    return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and any(node.input[2:]))


class _SeededSession:
    """Runs a graph that has random nodes, so that the same seed of torch gives the same draws.

    onnxruntime seeds a node only when a session opens. So a new session is opened, with seeds drawn from
    torch, whenever torch's generator is not where the last one left it.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = deepcopy(proto)
        self._state: torch.Tensor | None = None

    def run(self, names: None, inputs: dict[str, Any]) -> Any:
        if self._state is None or not torch.get_rng_state().equal(self._state):
            for node in _random_nodes(self._proto):
                kept = [attribute for attribute in node.attribute if attribute.name != "seed"]
                kind = int if node.op_type == "Dropout" else float
                seed = kind(torch.randint(1, 2**24, (), device="cpu"))  # a float32 holds it
                del node.attribute[:]
                node.attribute.extend([*kept, helper.make_attribute("seed", seed)])
            self._session = _open_session(self._proto.SerializeToString())
            self._state = torch.get_rng_state()
        return self._session.run(names, inputs)


def _is_quantised_node(node: NodeProto) -> bool:
    return any(sign in node.op_type for sign in _SIGNS)


class _Rewriter:
    """Each quantised activation keeps its name, and holds its integers unrounded, as floats.

    Where those are dequantised at once, as nearly all are, the two conversions cancel and are pruned.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.quantisers: dict[str, Quantiser] = {}
        """By the name of the float tensor that they read."""
        self._proto = proto
        self._nodes: list[NodeProto] = []
        self._names = (f"float_variant_{number}" for number in count())
        self._constants, self._varying = _folded(proto)
        self._sources: dict[str, tuple[str, Quantiser]] = {}
        self._saturated: dict[str, Quantiser] = {}
        self._softmaxes: set[str] = set()

    def rewritten(self) -> onnx.ModelProto:
        for node in self._varying:
            if any(map(_is_quantised_node, _inside(node))):
                raise NotImplementedError(f"quantised operators inside {node.op_type}")
            if _is_quantised_node(node):
                self._rewrite(node)
            else:
                self._append(node)
        graph = self._proto.graph
        needed, kept = {output.name for output in graph.output}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(name for part in (node, *_inside(node)) for name in part.input)
        weights = [numpy_helper.from_array(v, name) for name, v in self._constants.items() if name in needed]
        inputs = [value for value in graph.input if value.name not in self._constants]
        return _model_like(self._proto, helper.make_graph(kept[::-1], "float", inputs, graph.output, weights))

    def _rewrite(self, node: NodeProto) -> None:
        given, output = [*node.input, *[""] * 12], node.output[0]
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if settings.pop("channels_last", 0):
            raise NotImplementedError(f"{node.op_type} with channels last")
        settings.pop("opset", None)
        real, plain = self._dequantised, node.op_type.removeprefix("QLinear")
        match node.op_type:
            case "QuantizeLinear":
                self._quantise(given[0], given[1], given[2], output, settings.get("output_dtype"))
            case "DequantizeLinear":
                self._add("Identity", [real(*given[:3])], output)
            case "QLinearConv":
                bias = self._bias(given[8], given[1], given[4])
                result = self._add("Conv", [real(*given[:3]), real(*given[3:6], axis=0), *bias], **settings)
                self._quantise(result, given[6], given[7], output)
            case "QGemm":
                weight = real(*given[3:6], axis=0 if settings.get("transB") else 1)
                bias = self._bias(given[6], given[1], given[4])
                operands, beta = [real(*given[:3]), weight, *bias], settings.get("alpha", 1.0)
                result = self._add("Gemm", operands, "" if given[7] else output, beta=beta, **settings)
                if given[7]:
                    self._quantise(result, given[7], given[8], output)
            case "QLinearConcat":
                parts = [real(*given[start : start + 3]) for start in range(2, len(node.input), 3)]
                self._quantise(self._add("Concat", parts, **settings), given[0], given[1], output)
            case "QLinearWhere":
                result = self._add("Where", [given[0], real(*given[1:4]), real(*given[4:7])])
                self._quantise(result, given[7], given[8], output)
            case _ if plain in _REGULAR:
                end = 6 if plain in ("Add", "Mul", "MatMul") else 3
                parts = [real(*given[start : start + 3]) for start in range(0, end, 3)]
                self._quantise(self._add(plain, parts, **settings), given[end], given[end + 1], output)
            case "DynamicQuantizeLinear":  # its range is that of its input, so nothing saturates
                self._add("Identity", given[:1], output)
                self._constants |= {node.output[1]: np.ones((), "f"), node.output[2]: np.zeros((), "f")}
            case "MatMulInteger":
                self._add("MatMul", [real(given[0], "", given[2]), real(given[1], "", given[3])], output)
            case "ConvInteger":
                operands = [real(given[0], "", given[2]), real(given[1], "", given[3], axis=0)]
                self._add("Conv", operands, output, **settings)
            case "DynamicQuantizeMatMul":
                self._add_affine(given[0], real(*given[1:4]), given[4], output)
            case "MatMulIntegerToFloat":
                self._add_affine(real(*given[0:6:2]), real(*given[1:6:2]), given[6], output)
            case "MatMulNBits":
                self._add_affine(given[0], self._unpacked(node, settings), given[5], output)
            case "DynamicQuantizeLSTM":
                weights = [self._recurrent(given[1], *given[8:10]), self._recurrent(given[2], *given[10:12])]
                operands = [given[0], *weights, *given[3:8]]
                self._append(helper.make_node("LSTM", operands, node.output, **settings))
            case _:
                raise NotImplementedError(f"the operator {node.op_type}")

    def _append(self, node: NodeProto) -> None:
        self._nodes.append(node)
        if node.op_type in _WITHIN_RANGE and node.input[0] in self._saturated:
            self._saturated[node.output[0]] = self._saturated[node.input[0]]
        elif node.op_type == "Softmax":
            self._softmaxes.add(node.output[0])

    def _add(self, operator: str, inputs: Sequence[str], output: str = "", **settings: Any) -> str:
        output = output or next(self._names)
        self._append(helper.make_node(operator, inputs, [output], **settings))
        return output

    def _add_affine(self, features: str, weight: str, bias: str, output: str) -> None:
        product = self._add("MatMul", [features, weight], "" if bias else output)
        if bias:
            self._add("Add", [product, bias], output)

    def _constant(self, value: Any, dtype: Any = np.float32) -> str:
        self._constants[name := next(self._names)] = np.asarray(value, dtype)
        return name

    def _value(self, name: str, default: Any = None) -> NDArray[Any]:
        if name and name not in self._constants:
            raise NotImplementedError(f"{name} is not a constant")
        return self._constants[name] if name else np.asarray(default)

    def _quantise(self, values: str, scale: str, zero_point: str, output: str, kind: Any = None) -> None:
        """`kind` is the ONNX type of the integers, if no zero point shows it."""
        default = np.zeros((), helper.tensor_dtype_to_np_dtype(kind or onnx.TensorProto.UINT8))
        step, zero = self._value(scale), self._value(zero_point, default)
        integers = np.iinfo(zero.dtype)
        quantiser = self.quantisers[values] = Quantiser(step.item(), zero.item(), integers.min, integers.max)
        # A softmax's range ends one level short of 1, and a clamp there would flatten every sure answer.
        if values not in self._softmaxes and self._saturated.get(values) != quantiser:
            limits = [self._constant(end, step.dtype) for end in quantiser.limits]
            values = self._add("Clip", [values, *limits])
            self._saturated[values] = quantiser
        self._add("Add", [self._add("Div", [values, scale]), self._constant(zero, step.dtype)], output)
        self._sources[output] = values, quantiser

    def _dequantised(self, integers: str, scale: str, zero_point: str, *, axis: int = -1) -> str:
        step, zero = self._value(scale, np.float32(1)), self._value(zero_point, 0)
        if integers in self._constants:
            weight = self._constants[integers].astype(np.float64)
            shape = [-1 if place == axis % weight.ndim else 1 for place in range(weight.ndim)]
            return self._constant((weight - zero.reshape(shape)) * step.reshape(shape), step.dtype)
        values, quantiser = self._sources.get(integers, ("", None))
        if quantiser and (quantiser.scale, quantiser.zero_point) == (step.item(), zero.item()):
            return values
        if zero.item():
            integers = self._add("Sub", [integers, self._constant(zero.item(), step.dtype)])
        return self._add("Mul", [integers, self._constant(step.item(), step.dtype)]) if scale else integers

    def _bias(self, integers: str, input_scale: str, weight_scale: str) -> list[str]:
        if not integers:
            return []
        return [self._constant(self._value(integers) * self._value(input_scale) * self._value(weight_scale))]

    def _recurrent(self, integers: str, scale: str, zero_point: str) -> str:
        weight = self._value(integers).astype(np.float32).transpose(0, 2, 1)
        step, zero = (self._value(name).reshape(len(weight), -1, 1) for name in (scale, zero_point))
        return self._constant((weight - zero) * step)

    def _unpacked(self, node: NodeProto, settings: dict[str, Any]) -> str:
        """The matrix of a MatMulNBits is its product with the identity, however it is packed."""
        dtype = self._value(node.input[2]).dtype
        inputs = [self._constant(np.eye(settings["K"]), dtype), *node.input[1:5]]
        exact: dict[str, Any] = settings | {"accuracy_level": 0}
        product = helper.make_node(node.op_type, inputs, ["matrix"], domain=node.domain, **exact)
        weights = [numpy_helper.from_array(self._value(name), name) for name in inputs if name]
        return self._constant(_evaluated(self._proto, [product], weights, ["matrix"])["matrix"], dtype)


def _folded(proto: onnx.ModelProto) -> tuple[dict[str, NDArray[Any]], list[NodeProto]]:
    """The constants, among them the dequantised weights of a QDQ graph, and the other nodes."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    known, fixed, varying = {"", *constants}, [], []
    for node in proto.graph.node:
        if known.issuperset(node.input) and not _is_random(node) and not _inside(node):
            known.update(node.output)
            fixed.append(node)
        else:
            varying.append(node)
    read = {name for node in varying for part in (node, *_inside(node)) for name in part.input}
    wanted = [name for node in fixed for name in node.output if name and name in read]
    if wanted:
        constants |= _evaluated(proto, fixed, proto.graph.initializer, wanted)
    return constants, varying


def _evaluated(
    proto: onnx.ModelProto, nodes: list[NodeProto], weights: Sequence[onnx.TensorProto], names: list[str]
) -> dict[str, NDArray[Any]]:
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    model = _model_like(proto, helper.make_graph(nodes, "constants", [], outputs, weights))
    return dict(zip(names, _open_session(model.SerializeToString()).run(names, {}), strict=True))


def _model_like(proto: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    version = max(proto.ir_version, 4)  # before that, each initializer had to be an input too
    opsets = proto.opset_import
    return helper.make_model(graph, opset_imports=opsets, ir_version=version, functions=proto.functions)
