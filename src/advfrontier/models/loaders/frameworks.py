"""Models on NumPy, JAX, TensorFlow and Keras, as functions on tensors."""

import hashlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, needed
from advfrontier.models.loaders.torch_files import pickle_refusal
from advfrontier.models.model import Forward, Model

Arrays = dict[str, NDArray[Any]]
Differentiable = Callable[[NDArray[Any], bool], tuple[Arrays, Callable[[Sequence[NDArray[Any]]], Any]]]
"""Gives the outputs by name, and if asked the vector-Jacobian product of those that are floats."""
_SAFE_KERAS = (3, 14)
"""Earlier versions have published ways round their safe mode, such as CVE-2025-1550 and CVE-2026-1462."""


def with_array_bridge(
    model: Model, batch: Tensor, class_names: Mapping[str, int], doubles: bool, sparse: bool = False
) -> Model:
    """Calls a plain function to learn which arrays it works on, and bridges it if they are not torch's.

    `doubles` is whether the data is float64, and `sparse` whether it is a sparse matrix.
    """
    function: Callable[[Any], Any] = model.original
    if not model.is_plain_function or _works_in_torch(function, batch):
        return model
    if sparse:
        function = partial(_on_sparse, function)
    try:
        output = function(batch.cpu().numpy().copy())
    except Exception:
        return model  # the checks will quote what it says to a tensor
    packages = {type(part).__module__.partition(".")[0] for part in _by_name(output).values()}
    if "torch" in packages:
        return model
    if packages & {"jax", "jaxlib"}:
        forward = through_jax(function)
    elif "tensorflow" in packages:
        forward = through_tensorflow(function)
    else:
        forward = through_numpy(function, class_names)
        model = replace(model, gradients=False, dtype=torch.float64 if doubles else model.dtype)
    return replace(model, forward=forward, original=forward, device=torch.device("cpu"))


def _on_sparse(function: Callable[[Any], Any], batch: NDArray[Any]) -> Any:
    return function(scipy.sparse.csr_matrix(batch))


def _works_in_torch(function: Forward, batch: Tensor) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            output = function(batch.clone().requires_grad_().clone())
    except Exception:
        return False
    return any(isinstance(part, Tensor) for part in _by_name(output).values()) or hasattr(output, "logits")


def _by_name(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(key): part for key, part in output.items()}
    is_list = isinstance(output, list) and all(len(getattr(part, "shape", ())) > 1 for part in output)
    is_several = is_list or isinstance(output, tuple)
    return {str(key): part for key, part in enumerate(output)} if is_several else {"": output}


def _returned(parts: Mapping[str, Tensor]) -> Any:
    return next(iter(parts.values())) if len(parts) == 1 else dict(parts)


def through_numpy(function: Callable[[Any], Any], class_names: Mapping[str, int] | None = None) -> Forward:
    """A label that is text becomes its index by `class_names`, or else the next. None becomes -1."""
    places = {"None": -1, **(class_names or {})}

    def index(name: str) -> int:
        if name in places or name.isdigit():
            return places[name] if name in places else int(name)
        if not class_names:
            raise ValueError(f"it gives the label {name!r}, but no class has a name. List them in a schema")
        return places.get("*", max(places.values()) + 1)

    def tensor(part: Any) -> Tensor:
        array, columns = np.array(part), list(map(str, getattr(part, "columns", ())))
        is_named = columns != list(map(str, range(len(columns))))  # a DataFrame numbers them by default
        if is_named and all(name in places for name in columns):
            array = array[:, np.argsort([places[name] for name in columns], kind="stable")]
        if array.dtype.kind in "OUS":
            array = np.array([index(name) for name in array.astype(str).ravel().tolist()])
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "bu" else array)

    def forward(batch: Tensor) -> Any:
        output = function(batch.detach().cpu().numpy().copy())
        return _returned({key: tensor(part) for key, part in _by_name(output).items()})

    return forward


def through_jax(function: Callable[[Any], Any]) -> Forward:
    jax = sys.modules["jax"]

    def differentiable(batch: NDArray[Any], differentiates: bool) -> Any:
        rows = len(batch)
        spare = (1 << (rows - 1).bit_length()) - rows  # JAX compiles for each batch size

        def padded(array: NDArray[Any], **mode: Any) -> Any:
            return np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1), **mode)

        def backward(gradients: Sequence[NDArray[Any]]) -> Any:
            return np.array(vjp(list(map(padded, gradients)))[0])[:rows]

        def split(inputs: Any) -> tuple[list[Any], dict[str, Any]]:
            named = dict(sorted(_by_name(function(inputs)).items()))  # as JAX orders a mapping
            return [part for part in named.values() if np.issubdtype(part.dtype, np.floating)], named

        inputs = jax.numpy.asarray(padded(batch, mode="edge"))
        if differentiates:
            _, vjp, outputs = jax.vjp(split, inputs, has_aux=True)
        else:
            outputs = _by_name(function(inputs))
        return {key: np.array(part)[:rows] for key, part in outputs.items()}, backward

    return _bridged(differentiable)


def through_tensorflow(function: Callable[[Any], Any]) -> Forward:
    tf = sys.modules["tensorflow"]

    def differentiable(batch: NDArray[Any], differentiates: bool) -> Any:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs := tf.constant(batch))
            outputs = {k: part for k, part in _by_name(function(inputs)).items() if part.dtype != tf.string}

        def backward(gradients: Sequence[NDArray[Any]]) -> Any:
            floats = [part for part in outputs.values() if part.dtype.is_floating]
            return tape.gradient(floats, inputs, list(map(tf.constant, gradients))).numpy()

        return {key: part.numpy() for key, part in outputs.items()}, backward

    return _bridged(differentiable)


def _bridged(differentiable: Differentiable) -> Forward:
    def forward(batch: Tensor) -> Any:
        outputs, vjp = differentiable(batch.detach().numpy(), batch.requires_grad)
        return _returned(dict(zip(outputs, _Bridge.apply(batch, list(outputs.values()), vjp), strict=True)))

    return forward


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: Tensor, outputs: list[NDArray[Any]], vjp: Any) -> tuple[Tensor, ...]:
        ctx.vjp, ctx.floats = vjp, [place for place, part in enumerate(outputs) if part.dtype.kind == "f"]
        return tuple(torch.tensor(output) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return torch.tensor(ctx.vjp([gradients[place].numpy() for place in ctx.floats])), None, None


def is_keras(given: object) -> bool:
    return "keras" in sys.modules and isinstance(given, sys.modules["keras"].Layer)


def from_keras(network: Any) -> Model:
    bridges = {"jax": through_jax, "tensorflow": through_tensorflow}
    forward: Forward = partial(network, training=False)
    bridge = bridges.get(sys.modules["keras"].backend.backend())
    shape = getattr(network, "input_shape", None)
    model = _model(network.name, bridge(forward) if bridge else forward, network.get_weights(), shape)
    weights = () if bridge else network.parameters()
    return replace(model, device=next((weight.device for weight in weights), model.device), contents=network)


def load_keras(path: Path, options: Options) -> Model:
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "torch")
    is_legacy = path.suffix.lower() != ".keras"
    if is_legacy and not options.allow_pickle:
        raise pickle_refusal(path, "is in Keras's older format")
    keras = needed("keras", f"A {path.suffix} file")
    version = tuple(map(int, keras.__version__.split(".")[:2]))
    if version < _SAFE_KERAS and not options.allow_pickle:
        raise InputError(
            f"In Keras {keras.__version__}, loading {path} can run any code even in safe mode. Install "
            f"keras>={'.'.join(map(str, _SAFE_KERAS))}, or add --allow-pickle if you trust the file."
        )
    try:
        network = keras.saving.load_model(path, compile=False, safe_mode=not options.allow_pickle)
    except (ValueError, TypeError) as error:
        if not options.allow_pickle and re.search("safe_mode|unsafe_deserialization", str(error)):
            raise pickle_refusal(path, "holds Python code") from error
        raise
    return from_keras(network)


def load_saved_model(path: Path, options: Options) -> Model:
    if not options.allow_pickle:
        raise pickle_refusal(path, "is a TensorFlow program")
    loaded = needed("tensorflow", "A SavedModel").saved_model.load(str(path))
    signature = loaded.signatures.get("serving_default")
    inputs = signature.structured_input_signature[1] if signature else {}
    if len(inputs) != 1:
        raise InputError(f"{path} has no serving_default signature with one input. Export it with one.")
    ((name, specification),) = inputs.items()

    # The signature does not keep its variables alive, so the function holds their owner.
    def function(batch: Any, owner: object = loaded) -> Any:
        return signature(**{name: sys.modules["tensorflow"].cast(batch, specification.dtype)})

    weights = [variable.numpy() for variable in signature.variables]
    model = _model(path.name, through_tensorflow(function), weights, tuple(specification.shape))
    return replace(model, contents=(model.digest, path / "saved_model.pb"))


def _model(name: str, forward: Forward, weights: Iterable[Any], shape: object) -> Model:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(np.ascontiguousarray(weight).tobytes())
    sample = shape[1:] if isinstance(shape, tuple) else None
    return Model(name, digest.hexdigest(), forward, forward, input_shape=sample)
