"""Keras 3 on any backend, and TensorFlow's SavedModel."""

import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advfrontier.errors import InputError, needed
from advfrontier.models.foreign import through_jax, through_tensorflow
from advfrontier.models.model import Forward, Model
from advfrontier.options import Options


def is_keras(given: object) -> bool:
    return "keras" in sys.modules and isinstance(given, sys.modules["keras"].Layer)


def from_keras(network: Any) -> Model:
    bridges = {"jax": through_jax, "tensorflow": through_tensorflow}
    forward: Forward = partial(network, training=False)
    bridge = bridges.get(sys.modules["keras"].backend.backend())
    shape = getattr(network, "input_shape", None)
    model = _model(network.name, bridge(forward) if bridge else forward, network.get_weights(), shape)
    weights = () if bridge else network.parameters()
    return replace(model, device=next((weight.device for weight in weights), model.device))


def load_keras(path: Path, options: Options) -> Model:
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = needed("keras", "A .keras file")
    return from_keras(keras.saving.load_model(path, compile=False, safe_mode=not options.allow_pickle))


def load_saved_model(path: Path, options: Options) -> Model:
    loaded = needed("tensorflow", "A SavedModel").saved_model.load(str(path))
    signature = loaded.signatures.get("serving_default")
    inputs = signature.structured_input_signature[1] if signature else {}
    if len(inputs) != 1:
        raise InputError(f"{path} has no serving_default signature with one input. Export it with one.")
    ((name, specification),) = inputs.items()

    def function(
        batch: Any, owner: object = loaded
    ) -> Any:  # the signature does not keep its variables alive
        return signature(**{name: sys.modules["tensorflow"].cast(batch, specification.dtype)})

    weights = [variable.numpy() for variable in signature.variables]
    return _model(path.name, through_tensorflow(function), weights, tuple(specification.shape))


def _model(name: str, forward: Forward, weights: Iterable[Any], shape: object) -> Model:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(np.ascontiguousarray(weight).tobytes())
    sample = shape[1:] if isinstance(shape, tuple) else None
    return Model(
        name, digest.hexdigest(), forward, forward, torch.device("cpu"), torch.float32, input_shape=sample
    )
