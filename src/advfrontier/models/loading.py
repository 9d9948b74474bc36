"""From what the user named to a `Model`."""

import hashlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from advfrontier.config.problem import Options
from advfrontier.config.server import is_address
from advfrontier.errors import InputError, needed, refusing
from advfrontier.models.loaders import torch_files
from advfrontier.models.loaders.boosters import format_of, load_booster
from advfrontier.models.loaders.estimators import from_estimator, is_estimator
from advfrontier.models.loaders.frameworks import from_keras, is_keras, load_keras, load_saved_model
from advfrontier.models.loaders.hubs import HUBS, load_from_hub
from advfrontier.models.loaders.mlflow_folder import MLMODEL, load_mlflow
from advfrontier.models.loaders.quantised_torch import from_torch
from advfrontier.models.loaders.server import load_server, name_at
from advfrontier.models.model import Model, device_named, moved, name_of

_PICKLES = (".joblib", ".pkl", ".pickle")
_WHAT_TO_GIVE = (
    "Give an .onnx, .tflite, .pt2, TorchScript or .keras file, a .safetensors file from `advfrontier train`, "
    "a SavedModel, a saved booster, an MLflow model's folder, a server's URL, timm:NAME, hf:NAME, or "
    "file.py:function for a function that returns the model."
)


def load_model(source: object, options: Options, device: torch.device | None = None) -> Model:
    """`device` is that of the data, which a function without weights follows unless the options name one."""
    wanted = device_named(options.device)
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    hub, _, name = (text or "").partition(":")
    if hub in HUBS and name:
        model = moved(load_from_hub(hub, name, options), wanted)
    elif text is not None and not is_address(text) and torch_files.names_a_function(text):
        model = _from_python(text, options, wanted)
    elif options.weights is not None:
        raise InputError("--weights is for file.py:function and for a hub's names. This model has its own.")
    elif text is None:
        model = _from_object(source, wanted or device)
    elif is_address(text):
        model = load_server(text, options)
    else:
        model = _from_file(_existing(text), options)
    if wanted not in (None, model.device):
        raise InputError(
            f"The device is {options.device}, but this model runs on {model.device}. A model object stays "
            "where it is, and so does a model that is not in torch or converted to it. Leave out --device."
        )
    return replace(model, name=default_name(source))


def leaves_a_gpu_idle(source: object, model: Model, options: Options) -> bool:
    """Whether the CPU was only the default, for a model that `device` could have moved."""
    is_ours = isinstance(source, str | os.PathLike) and options.device is None
    is_movable = model.forward is not model.original or isinstance(model.forward, nn.Module)
    is_on_cpu = model.device.type == "cpu"
    return is_ours and is_movable and model.gradients and is_on_cpu and torch.cuda.is_available()


def default_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        return name_of(source)
    text = os.fspath(source)
    if text.partition(":")[0] in HUBS:
        return text.partition(":")[2]
    if is_address(text):
        return name_at(text)
    path = Path(text.rpartition(":")[0] if torch_files.names_a_function(text) else text)
    return path.name if path.is_dir() else path.stem


def _from_object(given: object, device: torch.device | None = None) -> Model:
    if is_keras(given):
        return from_keras(given)
    return (
        replace(from_estimator(given), contents=given) if is_estimator(given) else from_torch(given, device)
    )


def _from_python(text: str, options: Options, device: torch.device | None) -> Model:
    path, build = _existing(text.rpartition(":")[0]), torch_files.function_in(text)
    failure = f"{text} raised {{}}. It must return the model when called with no arguments."
    with torch_files.as_if_run(path, failure):
        built = build()
    if options.weights is not None:
        if is_keras(built) or not isinstance(built, nn.Module):
            raise InputError(f"--weights needs a torch module, but {text} returns a {type(built).__name__}.")
        torch_files.load_weights(built, options)
    return moved(_from_object(built, device), device)


def _existing(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.exists():
        raise InputError(f"The model file {path} does not exist. Check the path. {_WHAT_TO_GIVE}")
    return path


def _from_file(path: Path, options: Options) -> Model:
    if (path / MLMODEL).is_file():
        return load_mlflow(path, options, _from_file)
    if path.name == MLMODEL:
        raise InputError(f"{path} only describes a model. Give its folder.")
    suffix, is_saved_model = path.suffix.lower(), (path / "saved_model.pb").is_file()
    if not is_saved_model:
        if suffix == ".py":
            raise InputError(f"Name the function in {path} that returns the model, as in {path}:build.")
        if not path.is_file() or (suffix not in _LOADERS and not format_of(path)):
            raise InputError(f"{path} is not a kind of model file that can be read. {_WHAT_TO_GIVE}")
        torch_files.check_model_file(path, "a model")
    with refusing(f"{path} cannot be loaded as a model", "Copy or save it again."):
        return (
            load_saved_model(path, options)
            if is_saved_model
            else _LOADERS.get(suffix, _estimator)(path, options)
        )


def _onnx(path: Path, options: Options) -> Model:
    with _needing_extra("ONNX"):
        from advfrontier.models.loaders.onnx_file import load_onnx
    return load_onnx(path, device_named(options.device))


def _tflite(path: Path, options: Options) -> Model:
    with _needing_extra("TFLite"):
        from advfrontier.models.loaders.tflite import load_tflite
    return load_tflite(path)


def _needing_extra(kind: str) -> AbstractContextManager[None]:
    extra = f"[{kind.lower()}]"
    fix = f"Install it with `pip install 'advfrontier{extra}'`, or `pip install '.{extra}'` in a checkout."
    return refusing(f"Reading {kind} needs an extra", fix)


def _estimator(path: Path, options: Options) -> Model:
    facts: tuple[str, ...] = ()
    if kind := format_of(path):
        stored, facts = load_booster(path, kind)
    elif options.allow_pickle:
        stored = needed("joblib", "A pickled model").load(path)
    else:
        raise torch_files.pickle_refusal(path)
    with path.open("rb") as stream:
        model = replace(_from_object(stored), digest=hashlib.file_digest(stream, "sha256").hexdigest())
    return replace(model, contents=None, facts=facts) if kind else model


_LOADERS: dict[str, Callable[[Path, Options], Model]] = {
    ".onnx": _onnx,
    ".tflite": _tflite,
    **dict.fromkeys((".keras", ".h5", ".hdf5"), load_keras),
    **dict.fromkeys((".pt2", ".pt", ".pth", ".ts", ".ckpt", ".safetensors"), torch_files.load_torch_file),
    **dict.fromkeys((".json", ".ubj", ".txt", ".cbm", *_PICKLES), _estimator),
}
