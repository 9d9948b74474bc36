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
from advfrontier.errors import InputError, needed, refusing
from advfrontier.models.loaders.estimators import from_estimator, is_estimator
from advfrontier.models.loaders.frameworks import from_keras, is_keras, load_keras, load_saved_model
from advfrontier.models.loaders.hubs import HUBS, load_from_hub
from advfrontier.models.loaders.quantised_torch import from_torch
from advfrontier.models.loaders.torch_files import (
    as_if_run,
    check_model_file,
    function_in,
    load_torch_file,
    load_weights,
    names_a_function,
    pickle_refusal,
)
from advfrontier.models.model import Model, device_named, moved, name_of

_WHAT_TO_GIVE = (
    "Give an .onnx, .tflite, .pt2, TorchScript or .keras file, a .safetensors file from `advfrontier train`, "
    "a SavedModel, a saved booster, timm:NAME, hf:NAME, or file.py:function for a function that returns the "
    "model."
)


def load_model(source: object, options: Options, device: torch.device | None = None) -> Model:
    """`device` is that of the data, which a function without weights follows unless the options name one."""
    wanted = device_named(options.device)
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    hub, _, name = (text or "").partition(":")
    if hub in HUBS and name:
        model = moved(load_from_hub(hub, name, options), wanted)
    elif text is not None and names_a_function(text):
        model = _from_python(text, options, wanted)
    elif options.weights is not None:
        raise InputError("--weights is for file.py:function and for a hub's names. This model has its own.")
    elif text is None:
        model = _from_object(source, wanted or device)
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
    path = Path(text.rpartition(":")[0] if names_a_function(text) else text)
    return path.name if path.is_dir() else path.stem


def _from_object(given: object, device: torch.device | None = None) -> Model:
    if is_keras(given):
        return from_keras(given)
    return from_estimator(given) if is_estimator(given) else from_torch(given, device)


def _from_python(text: str, options: Options, device: torch.device | None) -> Model:
    path, build = _existing(text.rpartition(":")[0]), function_in(text)
    with as_if_run(path, f"{text} raised {{}}. It must return the model when called with no arguments."):
        built = build()
    if options.weights is not None:
        if is_keras(built) or not isinstance(built, nn.Module):
            raise InputError(f"--weights needs a torch module, but {text} returns a {type(built).__name__}.")
        load_weights(built, options)
    return moved(_from_object(built, device), device)


def _existing(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.exists():
        raise InputError(f"The model file {path} does not exist. Check the path. {_WHAT_TO_GIVE}")
    return path


def _from_file(path: Path, options: Options) -> Model:
    load: Callable[[Path, Options], Model]
    if (path / "saved_model.pb").is_file():
        load = load_saved_model
    elif path.suffix.lower() == ".py":
        raise InputError(f"Name the function in {path} that returns the model, as in {path}:build.")
    elif path.is_file() and path.suffix.lower() in _LOADERS:
        check_model_file(path, "a model")
        load = _LOADERS[path.suffix.lower()]
    else:
        raise InputError(f"{path} is not a kind of model file that can be read. {_WHAT_TO_GIVE}")
    with refusing(f"{path} cannot be loaded as a model", "Copy or save it again."):
        return load(path, options)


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


def _hashed(read: Callable[[Path, Options], object]) -> Callable[[Path, Options], Model]:
    def load(path: Path, options: Options) -> Model:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return replace(_from_object(read(path, options)), digest=digest)

    return load


def _pickled(path: Path, options: Options) -> object:
    if not options.allow_pickle:
        raise pickle_refusal(path)
    return needed("joblib", "A pickled model").load(path)


def _xgboost(path: Path, options: Options) -> object:
    return needed("xgboost", f"A {path.suffix} model").Booster(model_file=str(path))


def _lightgbm(path: Path, options: Options) -> object:
    # From text, so that line ends changed on Windows do not shift its offsets.
    return needed("lightgbm", "A .txt model").Booster(model_str=path.read_text("utf-8-sig"))


def _catboost(path: Path, options: Options) -> object:
    return needed("catboost", "A .cbm model").CatBoostClassifier().load_model(str(path))


_LOADERS: dict[str, Callable[[Path, Options], Model]] = {
    ".onnx": _onnx,
    ".tflite": _tflite,
    **dict.fromkeys((".pt2", ".pt", ".pth", ".ts", ".ckpt", ".safetensors"), load_torch_file),
    ".keras": load_keras,
    **dict.fromkeys((".json", ".ubj"), _hashed(_xgboost)),
    ".txt": _hashed(_lightgbm),
    ".cbm": _hashed(_catboost),
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), _hashed(_pickled)),
}
