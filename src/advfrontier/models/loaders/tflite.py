"""TFLite files: run in LiteRT for every decision, and read into torch, channels last, for gradients."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, nn

from advfrontier.errors import InputError, describe, refusing
from advfrontier.models.loaders.quantisation import Quantiser, probe_batch, without_gradients
from advfrontier.models.model import Forward, InGroups, Model


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


_OPERATOR_NAMES, _TYPE_NAMES = _names(schema.BuiltinOperator), _names(schema.TensorType)
_ACTIVATION_NAMES = _names(schema.ActivationFunctionType)
_RANGES = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
"""Of the activations that can be fused into an operator."""
_WITHIN_RANGE = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESHAPE", "TRANSPOSE", "PAD", "STRIDED_SLICE", "SLICE")
_BOUNDED = ("SOFTMAX", "LOGISTIC", "TANH")
"""Their range ends one level short of 1, and a clamp there would flatten every sure answer."""
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_BINARY = ("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM")
_UNARY = ("TANH", "ABS", "NEG", "EXP", "LOG", "SQRT", "RSQRT", "SQUARE")
"""torch knows both kinds by the same names."""


def load_tflite(path: Path) -> Model:
    content = path.read_bytes()
    fix = "Copy it again, or convert it with built-in operators alone."
    with refusing(f"{path} is not a complete TFLite model that LiteRT can run", fix):
        runtime = _Runtime(path, content)
    original, digest = InGroups(runtime, runtime.rows), hashlib.sha256(content).hexdigest()
    model = Model(path.stem, digest, original, original, gradients=False, input_shape=runtime.sample_shape)
    quantiser = runtime.quantiser
    try:
        variant = _FloatGraph(content, runtime.names).eval()
        quantiser = quantiser or variant.input_quantiser
        forward = _for_any_batch(variant, runtime.rows, probe_batch(runtime.rows, runtime.sample_shape))
    except Exception as error:
        model = without_gradients(model, path, describe(error))
    else:
        if variant.is_quantised or quantiser:
            model = replace(model, approximation=forward)
        else:
            model = replace(model, forward=forward, gradients=True)
    return replace(model, check_inputs=quantiser.check_inputs if quantiser else None)


class _Runtime:
    """The interpreter at the file's own batch size, with real values in and out."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=1)
        inputs, self._outputs = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        if len(inputs) != 1:
            raise InputError(f"{path} has {len(inputs)} inputs. Convert it with one, the batch.")
        self._input = inputs[0]
        self._shape = tuple(self._input["shape"].tolist())
        dtype = np.dtype(self._input["dtype"])
        if len(self._shape) < 2 or not (dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)):
            raise InputError(
                f"{path} takes {dtype} of shape {self._shape}. Convert it to take a batch of floats, or of "
                "quantised values."
            )
        self.rows: int = self._shape[0]
        declared = self._input["shape_signature"][1:].tolist()
        self.sample_shape = tuple(size if size > 0 else None for size in declared)
        self.quantiser = None
        if dtype.kind != "f":
            scale, zero_point = self._input["quantization"]
            self.quantiser = Quantiser(scale or 1.0, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
        self.names = self._output_names()
        self._interpreter.allocate_tensors()

    def __call__(self, batch: Tensor) -> Any:
        interpreter, values = self._interpreter, batch.detach()
        if values.shape != self._shape:
            interpreter.resize_tensor_input(self._input["index"], values.shape, strict=True)
            interpreter.allocate_tensors()
            self._shape = tuple(values.shape)
        if self.quantiser is not None:
            values = self.quantiser.quantised(values)
        interpreter.reset_all_variables()  # a recurrent layer would carry its state over to the next sample
        interpreter.set_tensor(self._input["index"], values.numpy().astype(self._input["dtype"], order="C"))
        interpreter.invoke()
        parts = [self._real(output) for output in self._outputs]
        return parts[0] if len(parts) == 1 else dict(zip(self.names, parts, strict=True))

    def _real(self, output: dict[str, Any]) -> Tensor:
        array, (scale, zero_point) = self._interpreter.get_tensor(output["index"]), output["quantization"]
        return torch.from_numpy((array.astype(np.float32) - zero_point) * scale if scale else array)

    def _output_names(self) -> list[str]:
        """Those of its one signature, which are the source model's own, or else the tensors' names."""
        names = {output["index"]: output["name"] for output in self._outputs}
        if len(self._interpreter.get_signature_list()) == 1:
            details = self._interpreter.get_signature_runner().get_output_details()
            names |= {output["index"]: name for name, output in details.items()}
        return [names[output["index"]] for output in self._outputs]


def _for_any_batch(variant: "_FloatGraph", rows: int, batch: Tensor) -> Forward:
    """The variant itself, unless the file's batch size is built into its operators."""
    grouped = InGroups(variant, rows)
    expected = grouped(batch)
    try:
        torch.testing.assert_close(variant(batch), expected, rtol=1e-3, atol=1e-4)
    except Exception:
        return grouped
    return variant


@dataclass(frozen=True)
class _Call:
    operator: str
    options: Any
    inputs: list[int]
    """Indices of tensors, and -1 for one that is left out."""
    outputs: list[int]
    shape: list[int]
    """Of the first output, at the file's batch size."""
    limits: list[tuple[float, float]]
    """Of each output, from the fused activation and the quantisation."""


class _FloatGraph(nn.Module):
    """The graph in torch, without rounding. Raises `NotImplementedError` for an unknown operator."""

    def __init__(self, content: bytes, output_names: Sequence[str]) -> None:
        super().__init__()
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        graph = model.subgraphs[0]
        self._input, self._outputs = int(graph.inputs[0]), dict(zip(output_names, graph.outputs, strict=True))
        quantisers = [_quantiser(tensor) for tensor in graph.tensors]
        self._input_limits = entry.limits if (entry := quantisers[self._input]) else None
        self.is_quantised = any(quantisers)
        self.input_quantiser: Quantiser | None = None
        """If it takes floats, and quantises them at once."""
        self._steps: list[_Call] = []
        needed = set(graph.outputs)
        for operator in reversed(graph.operators or []):
            if needed.intersection(operator.outputs):
                step = _step(operator, model.operatorCodes[operator.opcodeIndex], graph.tensors, quantisers)
                self._steps.insert(0, step)
                needed.update(step.inputs)
                if step.operator == "QUANTIZE" and step.inputs == [self._input]:
                    self.input_quantiser = quantisers[step.outputs[0]]
        for index in sorted(needed - {-1}):
            if (weight := _weight(graph.tensors[index], model.buffers, content)) is not None:
                self.register_buffer(str(index), weight)

    def forward(self, batch: Tensor) -> Any:
        values: dict[int, Any] = {int(index): weight for index, weight in self._buffers.items()}
        values |= {-1: None, self._input: batch.clamp(*self._input_limits) if self._input_limits else batch}
        for step in self._steps:
            result = _OPERATORS[step.operator](step, *(values[index] for index in step.inputs))
            parts = [result] if isinstance(result, Tensor) else result
            for index, part, limits in zip(step.outputs, parts, step.limits, strict=True):
                values[index] = _clamped(part, *limits)
        outputs = {name: values[index] for name, index in self._outputs.items()}
        return outputs if len(outputs) > 1 else outputs.popitem()[1]


def _clamped(values: Tensor, low: float, high: float) -> Tensor:
    if high == np.inf:
        return values.relu() if low == 0 else values
    return values.clamp(low, high)


def _step(operator: Any, code: Any, tensors: list[Any], quantisers: list[Quantiser | None]) -> _Call:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = code.customCode.decode() if code.customCode else _OPERATOR_NAMES.get(number, str(number))
    fused = _ACTIVATION_NAMES[getattr(operator.builtinOptions, "fusedActivationFunction", 0)]
    if name not in _OPERATORS or fused not in _RANGES:
        raise NotImplementedError(f"the operator {name}" if fused in _RANGES else f"{name} with {fused}")
    inputs, outputs = ([int(index) for index in part] for part in (operator.inputs, operator.outputs))
    if name == "CAST" and _dtype(tensors[outputs[0]]).kind != "f":
        raise NotImplementedError("a CAST to integers")
    limits = []
    for index in outputs:
        (low, high), quantiser = _RANGES[name if name in _RANGES else fused], quantisers[index]
        keeps_range = name in _WITHIN_RANGE + _RESHAPES and quantiser == quantisers[inputs[0]]
        if quantiser is not None and name not in _BOUNDED and not keeps_range:
            low, high = max(low, quantiser.limits[0]), min(high, quantiser.limits[1])
        limits.append((low, high))
    if name in _RESHAPES:  # the output's shape is known, so whatever computes it is not needed
        inputs = inputs[:1]
    return _Call(name, operator.builtinOptions, inputs, outputs, _shape(tensors[outputs[0]]), limits)


def _shape(tensor: Any) -> list[int]:
    return [] if tensor.shape is None else [int(size) for size in tensor.shape]


def _dtype(tensor: Any) -> np.dtype[Any]:
    name = _TYPE_NAMES[tensor.type].lower()
    if name not in ("float16", "float32", "bool", "int8", "uint8", "int16", "int32", "int64"):
        raise NotImplementedError(f"tensors of type {name}")
    return np.dtype(name)


def _quantiser(tensor: Any) -> Quantiser | None:
    """Of an activation. A weight may have one for each channel, of which this is the first."""
    scale = getattr(tensor.quantization, "scale", None)
    if scale is None or not len(scale) or _dtype(tensor).kind == "f":
        return None
    parameters, integers = tensor.quantization, np.iinfo(_dtype(tensor))
    return Quantiser(float(parameters.scale[0]), int(parameters.zeroPoint[0]), integers.min, integers.max)


def _weight(tensor: Any, buffers: list[Any], content: bytes) -> Tensor | None:
    """None unless the tensor is a constant."""
    buffer = buffers[tensor.buffer]
    data = content[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else buffer.data
    if data is None or not len(data):
        return None
    if tensor.sparsity is not None:
        raise NotImplementedError("sparse weights")
    array = np.frombuffer(bytes(data), _dtype(tensor)).reshape(_shape(tensor))
    if _quantiser(tensor) is not None:
        parameters = tensor.quantization
        axis = parameters.quantizedDimension if array.ndim > 1 else 0
        shape = [-1 if place == axis else 1 for place in range(array.ndim)]
        array = (array - parameters.zeroPoint.reshape(shape)) * parameters.scale.reshape(shape)
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)


def _first(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


def _last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _padded(maps: Tensor, options: Any, window: Sequence[int], value: float = 0.0) -> Tensor:
    """TensorFlow's SAME padding, which puts an odd row or column at the end. The channels are first."""
    if options.padding != schema.Padding.SAME:
        return maps
    sides: list[int] = []
    for size, reach, stride in zip(maps.shape[2:], window, (options.strideH, options.strideW), strict=True):
        total = max(reach - (size % stride or stride), 0)
        sides = [total // 2, total - total // 2, *sides]
    return F.pad(maps, sides, value=value) if any(sides) else maps


def _convolution(step: _Call, maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    options = step.options
    weight = weight.permute(3, 0, 1, 2) if step.operator == "DEPTHWISE_CONV_2D" else _first(weight)
    strides = (options.strideH, options.strideW)
    dilations = (options.dilationHFactor, options.dilationWFactor)
    window = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    maps, padding = _first(maps), [0, 0]
    if options.padding == schema.Padding.SAME and strides == (1, 1) and all(size % 2 for size in window):
        padding = [size // 2 for size in window]  # saves a copy of the maps
    else:
        maps = _padded(maps, options, window)
    return _last(F.conv2d(maps, weight, bias, strides, padding, dilations, maps.shape[1] // weight.shape[1]))


def _pool(step: _Call, maps: Tensor) -> Tensor:
    options, maps = step.options, _first(maps)
    window, strides = (options.filterHeight, options.filterWidth), (options.strideH, options.strideW)
    if step.operator == "MAX_POOL_2D":
        return _last(F.max_pool2d(_padded(maps, options, window, -np.inf), window, strides))
    means, shares = (
        F.avg_pool2d(_padded(part, options, window), window, strides)
        for part in (maps, maps.new_ones(1, 1, *maps.shape[2:]))
    )
    return _last(means / shares)  # the padding does not count


def _fully_connected(step: _Call, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    keeps_axes = step.options is not None and step.options.keepNumDims
    return F.linear(features if keeps_axes else features.reshape(-1, weight.shape[1]), weight, bias)


def _matmul(step: _Call, left: Tensor, right: Tensor) -> Tensor:
    return (left.mT if step.options.adjX else left) @ (right.mT if step.options.adjY else right)


def _reduction(reduce: Callable[..., Tensor], step: _Call, values: Tensor, axes: Tensor) -> Tensor:
    return reduce(values, axes.flatten().tolist(), step.options is not None and step.options.keepDims)


def _pad(step: _Call, values: Tensor, sides: Tensor, value: Tensor | None = None) -> Tensor:
    return F.pad(values, sides.flip(0).flatten().tolist(), value=0.0 if value is None else value.item())


def _slice(step: _Call, values: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    return values[tuple(slice(start, None if size < 0 else start + size) for start, size in spans)]


def _strided_slice(step: _Call, values: Tensor, starts: Tensor, ends: Tensor, strides: Tensor) -> Tensor:
    options = step.options
    if options.ellipsisMask or options.newAxisMask or options.offset:
        raise NotImplementedError("STRIDED_SLICE with an ellipsis, a new axis or offsets")
    index = []
    for axis, (start, end, stride) in enumerate(torch.stack([starts, ends, strides], 1).tolist()):
        bit = 1 << axis
        start, end = None if options.beginMask & bit else start, None if options.endMask & bit else end
        index.append((start or 0) if options.shrinkAxisMask & bit else slice(start, end, stride))
    return values[tuple(index)]


def _resize(step: _Call, maps: Tensor, size: Tensor) -> Tensor:
    """Along one axis after the other, since torch lacks TensorFlow's default grid."""
    options = step.options
    for axis, new in enumerate(size.tolist(), 1):
        old, half = maps.shape[axis], 0.5 * options.halfPixelCenters
        ratio = (old - 1) / (new - 1) if options.alignCorners and new > 1 else old / new
        places = (torch.arange(new) + half) * ratio
        if step.operator == "RESIZE_NEAREST_NEIGHBOR":
            maps = maps.index_select(axis, (places + 0.5 * options.alignCorners).long().clamp_max(old - 1))
        else:
            places = (places - half).clamp(0, old - 1)
            below, above = (maps.index_select(axis, ends.long()) for ends in (places.floor(), places.ceil()))
            maps = below + (above - below) * places.frac().view(-1, *[1] * (3 - axis))
    return maps


def _gelu(step: _Call, units: Tensor) -> Tensor:
    return F.gelu(units, approximate="tanh" if step.options and step.options.approximate else "none")


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda step, *operands: function(*operands)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _pool),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    **dict.fromkeys(_RESHAPES, lambda step, x: x.reshape(-1, *step.shape[1:])),
    # What these do is in the step's limits.
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1"), lambda step, x: x),
    "CAST": lambda step, x: x.float(),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _matmul,
    "MEAN": partial(_reduction, torch.mean),
    "SUM": partial(_reduction, torch.sum),
    "REDUCE_MAX": partial(_reduction, torch.amax),
    "REDUCE_MIN": partial(_reduction, torch.amin),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "CONCATENATION": lambda step, *parts: torch.cat(parts, step.options.axis),
    "PACK": lambda step, *parts: torch.stack(parts, step.options.axis),
    "UNPACK": lambda step, x: x.unbind(step.options.axis),
    "SPLIT": lambda step, axis, x: x.chunk(step.options.numSplits, axis.item()),
    "TRANSPOSE": lambda step, x, axes: x.permute(axes.tolist()),
    "SOFTMAX": lambda step, x: (x if step.options.beta == 1 else step.options.beta * x).softmax(-1),
    "LOG_SOFTMAX": lambda step, x: x.log_softmax(-1),
    "L2_NORMALIZATION": lambda step, x: F.normalize(x, dim=-1, eps=1e-6),
    "LEAKY_RELU": lambda step, x: F.leaky_relu(x, step.options.alpha),
    "PRELU": lambda step, x, slope: x.relu() - slope * (-x).relu(),
    "RELU_0_TO_1": lambda step, x: x.clamp(0, 1),
    "GELU": _gelu,
    "SQUARED_DIFFERENCE": lambda step, x, y: (x - y).square(),
    "LOGISTIC": _plain(torch.sigmoid),
    "ELU": _plain(F.elu),
    "HARD_SWISH": _plain(F.hardswish),
    **{name: _plain(getattr(torch, name.lower())) for name in _BINARY + _UNARY},
}
