"""ONNX files: converted to torch for gradients, and run in onnxruntime for every decision."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx2fx
import torch
from onnx import external_data_helper, numpy_helper, version_converter
from torch import Tensor

from advfrontier.errors import InputError, describe
from advfrontier.models.loaders.quantisation import without_gradients
from advfrontier.models.loaders.quantised_onnx import (
    SeededSession,
    float_form,
    is_dynamic,
    is_quantised,
    open_session,
    random_nodes,
)
from advfrontier.models.model import Forward, InGroups, Model, grouped, joining_on_device, row_by_row

_DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT16: torch.float16,
}
_USING_THE_HOST = ("Shape", "Size", "ConstantOfShape", "Range", "Gather", "Scatter")
"""The converter makes shapes and indices on the host, wherever the data is."""


def load_onnx(path: Path, device: torch.device | None = None) -> Model:
    """`device` is for the converted graph. onnxruntime stays on the CPU."""
    device = device or torch.device("cpu")
    try:
        proto = onnx.load(path, load_external_data=False)
        digest = _digest(path, proto)
        external_data_helper.load_external_data_for_model(proto, str(path.parent))
        session = open_session(path)
    except Exception as error:
        raise InputError(
            f"{path} is not a complete ONNX model ({describe(error)}). Copy or export it again, and keep "
            "any .data file beside it."
        ) from error
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if len(inputs) != 1:
        raise InputError(f"{path} has {len(inputs)} inputs. Export it with one, the batch.")
    entry = next(value for value in proto.graph.input if value.name == inputs[0].name)
    dtype = _DTYPES.get(entry.type.tensor_type.elem_type)
    if dtype is None:
        raise InputError(f"{path} takes {inputs[0].type}. Export it with a floating-point input.")
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]

    names = [output.name for output in outputs]
    if random_nodes(proto):
        session = SeededSession(proto)

    def original(batch: Tensor) -> Any:
        given = {entry.name: batch.detach().cpu().contiguous().numpy()}
        parts = [_tensor(part, batch.device) for part in session.run(None, given)]
        return (
            parts[0]
            if len(parts) == 1
            else {n: p for n, p in zip(names, parts, strict=True) if p is not None}
        )

    rows = shape[0] if shape else None
    judge: Forward = original if rows is None else InGroups(original, rows)
    if is_dynamic(proto):
        judge = row_by_row(judge)
    model = Model(
        path.stem,
        digest,
        judge,
        judge,
        torch.device("cpu"),
        dtype,
        False,
        input_shape=tuple(shape[1:]) or None,
    )
    if any(node.domain == "ai.onnx.ml" for node in proto.graph.node):
        return model
    trial_shape = [size or 32 for size in shape]
    if is_quantised(proto):
        try:
            return _with_float_form(model, proto, entry.name, names, rows, trial_shape)
        except Exception as error:
            return replace(model, doubts=(without_gradients(path, describe(error)),))
    try:
        proto = _modernised(proto)
        forward = _named(_converted(proto, device), names)
    except Exception as error:
        doubt = (
            f"{path} cannot be converted for gradients ({describe(error)}), so a gradient-free search was "
            "run, which may leave it looking more robust than it is. Give the torch model as "
            "file.py:function."
        )
        return replace(model, doubts=(doubt,))
    if rows is not None:
        forward = _for_any_batch(proto, forward, judge, trial_shape, dtype, device)
    return replace(model, forward=forward, device=device, gradients=True)


def _with_float_form(
    model: Model, proto: onnx.ModelProto, entry: str, names: list[str], rows: int | None, shape: list[int]
) -> Model:
    proto, quantiser = float_form(proto, entry)
    proto = _modernised(proto)
    form = _named(_converted(proto, model.device), names)
    if model.input_shape and None not in model.input_shape:  # some operators fail only when they run
        form(torch.zeros(rows or 1, *shape[1:], dtype=model.dtype))
    if rows is not None:
        form = _for_any_batch(proto, form, InGroups(form, rows), shape, model.dtype, model.device)
    return replace(model, approximation=form, check_inputs=quantiser.check_inputs if quantiser else None)


def _converted(proto: onnx.ModelProto, device: torch.device) -> Forward:
    graph: torch.fx.GraphModule = onnx2fx.convert(proto)
    if device.type == "cpu":
        return graph
    for module in graph.modules():
        for name, constant in module.named_buffers(recurse=False):
            if constant.dtype != torch.int64:  # these are shapes, and reading one back would stall the device
                setattr(module, name, constant.to(device))
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(device)
    uses_host = any(node.op_type.startswith(_USING_THE_HOST) for node in proto.graph.node)
    return joining_on_device(graph) if uses_host else graph


def _tensor(part: Any, device: torch.device) -> Tensor | None:
    """scikit-learn's exporter gives each sample's probabilities as a mapping, and may give labels as text."""
    array = np.array([list(row.values()) for row in part]) if isinstance(part, list) else part
    return torch.from_numpy(array).to(device) if array.dtype.kind in "biuf" else None


def _named(converted: Forward, names: list[str]) -> Forward:
    return converted if len(names) == 1 else lambda batch: dict(zip(names, converted(batch), strict=True))


def _modernised(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Before opset 13, several operators took as attributes what they now take as inputs."""
    if all(entry.version >= 13 for entry in proto.opset_import if entry.domain in ("", "ai.onnx")):
        return proto
    try:
        return version_converter.convert_version(proto, 17)
    except Exception:  # the conversion is checked against onnxruntime either way
        return proto


def weights_beside(path: Path, proto: onnx.ModelProto | None = None) -> list[str]:
    """The files of weights that today's exporter writes beside the graph, relative to its folder."""
    proto = proto or onnx.load(path, load_external_data=False)
    locations = {
        external_data_helper.ExternalDataInfo(tensor).location
        for tensor in proto.graph.initializer
        if external_data_helper.uses_external_data(tensor)
    }
    return sorted(locations)


def _digest(path: Path, proto: onnx.ModelProto) -> str:
    digest = hashlib.sha256()
    for file in [path, *(path.parent / location for location in weights_beside(path, proto))]:
        if not file.is_file():
            raise FileNotFoundError(f"its weights, {file}, are missing")
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _for_any_batch(
    proto: onnx.ModelProto,
    converted: Forward,
    judge: Forward,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Forward:
    """The fastest form of a fixed-batch graph that agrees with `judge` on another batch size."""
    size = shape[0]
    trial = torch.rand(size + 2, *shape[1:], generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def candidates() -> Iterator[Forward]:
        # A branch that one sample chooses would be taken by the whole batch, and a trial may not show it.
        if not any(node.op_type in ("If", "Loop") for node in proto.graph.node):
            yield _converted(_with_free_batch_axis(proto, size), device)
        yield lambda batch: torch.vmap(converted)(grouped(batch, size)).flatten(0, 1)[: len(batch)]

    for candidate in candidates():
        try:
            expected = judge(trial)
            if (candidate(trial) - expected).abs().max() <= 1e-3 * expected.abs().max():
                return candidate
        except Exception:  # a shape is baked in somewhere; the next form keeps it
            continue
    return InGroups(converted, size)


def _with_free_batch_axis(proto: onnx.ModelProto, size: int) -> onnx.ModelProto:
    """A copy in which each reshape to `[size, ...]` keeps the batch axis of its input instead."""
    freed = onnx.ModelProto()
    freed.CopyFrom(proto)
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
