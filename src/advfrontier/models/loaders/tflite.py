"""TFLite files: run in LiteRT for every decision, and read into torch for gradients."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

from advfrontier.errors import InputError, describe, refusing
from advfrontier.models.fixed_batch import InGroups
from advfrontier.models.loaders.quantisation import Quantiser, without_gradients
from advfrontier.models.loaders.tflite_graph import FloatForm
from advfrontier.models.model import Forward, Model

_FREE_SIZE = 32
"""Stands for an axis of any length in the trial of the float form."""


def load_tflite(path: Path) -> Model:
    content = path.read_bytes()
    with refusing(
        f"{path} is not a complete TFLite model that LiteRT can run",
        "Copy it again, or convert it with built-in operators alone.",
    ):
        runtime = _Runtime(path, content)
    judge = InGroups(runtime, runtime.rows)
    model = Model(
        path.stem,
        hashlib.sha256(content).hexdigest(),
        judge,
        judge,
        torch.device("cpu"),
        torch.float32,
        gradients=False,
        input_shape=runtime.sample_shape,
    )
    quantiser = runtime.quantiser
    try:
        form = FloatForm(content, runtime.names).eval()
        quantiser = quantiser or form.input_quantiser
        forward = _for_any_batch(form, runtime.rows, [size or _FREE_SIZE for size in runtime.sample_shape])
    except Exception as error:
        model = replace(model, doubts=(without_gradients(path, describe(error)),))
    else:
        if form.is_quantised or quantiser:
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
        self.sample_shape = tuple(
            int(size) if size > 0 else None for size in self._input["shape_signature"][1:]
        )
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


def _for_any_batch(form: FloatForm, rows: int, sample_shape: list[int]) -> Forward:
    """The form itself, unless the file's batch size is built into its operators."""
    trial = torch.rand(rows + 2, *sample_shape, generator=torch.Generator().manual_seed(0))
    grouped = InGroups(form, rows)
    expected = grouped(trial)
    try:
        torch.testing.assert_close(form(trial), expected, rtol=1e-3, atol=1e-4)
    except Exception:
        return grouped
    return form
