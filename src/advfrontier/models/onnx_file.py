"""ONNX files: converted to torch for gradients, and run in onnxruntime for every decision."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx2fx
import onnxruntime
import torch
from onnx import external_data_helper, numpy_helper
from torch import Tensor

from advfrontier.errors import InputError, describe
from advfrontier.models.model import Forward, Model

_DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT16: torch.float16,
}


def load_onnx(path: Path) -> Model:
    try:
        proto = onnx.load(path, load_external_data=False)
        digest = _digest(path, proto)
        external_data_helper.load_external_data_for_model(proto, str(path.parent))
        session = _open_session(path)
    except Exception as error:
        raise InputError(
            f"{path} is not a complete ONNX model ({describe(error)}). Copy or export it again, and keep "
            "any .data file beside it."
        ) from error
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if len(inputs) != 1 or len(outputs) != 1:
        raise InputError(
            f"{path} has {len(inputs)} inputs and {len(outputs)} outputs. Export it with one input, the "
            "batch, and one output, the logits."
        )
    entry = next(value for value in proto.graph.input if value.name == inputs[0].name)
    dtype = _DTYPES.get(entry.type.tensor_type.elem_type)
    if dtype is None:
        raise InputError(f"{path} takes {inputs[0].type}. Export it with a floating-point input in 0..1.")
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]

    def original(batch: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {entry.name: batch.detach().numpy()})[0])

    try:
        forward: Forward = onnx2fx.convert(proto)
    except Exception as error:
        raise InputError(
            f"{path} cannot be converted for gradients ({describe(error)}). Give the torch model as "
            "file.py:function instead."
        ) from error
    judge: Forward = original
    if shape and shape[0] is not None:
        judge = _in_groups(original, shape[0])
        forward = _for_any_batch(proto, forward, judge, [size or 32 for size in shape], dtype)
    return Model(path.stem, digest, forward, judge, torch.device("cpu"), dtype)


def _digest(path: Path, proto: onnx.ModelProto) -> str:
    """Covers the files of weights too, which today's exporter writes beside the graph."""
    locations = {
        external_data_helper.ExternalDataInfo(tensor).location
        for tensor in proto.graph.initializer
        if external_data_helper.uses_external_data(tensor)
    }
    digest = hashlib.sha256()
    for file in [path, *(path.parent / location for location in sorted(locations))]:
        if not file.is_file():
            raise FileNotFoundError(f"its weights, {file}, are missing")
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    # Its idle threads would otherwise spin on the cores that the search needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _grouped(batch: Tensor, size: int) -> Tensor:
    padding = batch[-1:].detach().expand(-len(batch) % size, *batch.shape[1:])
    return torch.cat([batch, padding]).view(-1, size, *batch.shape[1:])


def _in_groups(forward: Forward, size: int) -> Forward:
    return lambda batch: torch.cat([forward(group) for group in _grouped(batch, size)])[: len(batch)]


def _for_any_batch(
    proto: onnx.ModelProto, converted: Forward, judge: Forward, shape: list[int], dtype: torch.dtype
) -> Forward:
    """The fastest form of a fixed-batch graph that agrees with onnxruntime on another batch size."""
    size = shape[0]
    trial = torch.rand(size + 2, *shape[1:], generator=torch.Generator().manual_seed(0)).to(dtype)

    def candidates() -> Iterator[Forward]:
        yield onnx2fx.convert(_with_free_batch_axis(proto, size))
        yield lambda batch: torch.vmap(converted)(_grouped(batch, size)).flatten(0, 1)[: len(batch)]

    for candidate in candidates():
        try:
            expected = judge(trial)
            if (candidate(trial) - expected).abs().max() <= 1e-3 * expected.abs().max():
                return candidate
        except Exception:  # a shape is baked in somewhere; the next form keeps it
            continue
    return _in_groups(converted, size)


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
