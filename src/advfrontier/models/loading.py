"""From what the user named to a `Model`."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import torch

from advfrontier.errors import InputError, describe
from advfrontier.models.model import Model, from_callable

_FORMS = "Give an .onnx file, or file.py:function for a function that returns the model."


def load_model(source: object, device: torch.device | None = None) -> Model:
    if not isinstance(source, str | os.PathLike):
        return from_callable(source, device=device)
    text = os.fspath(source)
    file, _, function = text.rpartition(":")
    if file.lower().endswith(".py"):
        return _from_python(_existing(file), function)
    path = _existing(text)
    if path.suffix.lower() == ".py":
        raise InputError(f"Name the function in {path} that returns the model, as in {path}:build.")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path} is not a kind of model file that can be read. {_FORMS}")
    try:
        from advfrontier.models.onnx_file import load_onnx
    except ImportError as error:
        raise InputError(
            f"Reading ONNX needs an extra ({describe(error)}). Install it with "
            "`pip install 'advfrontier[onnx]'`, or `pip install '.[onnx]'` in a checkout."
        ) from error
    return load_onnx(path)


def _existing(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. Check the path. {_FORMS}")
    return path


def _from_python(path: Path, function: str) -> Model:
    spec = importlib.util.spec_from_file_location(f"_advfrontier_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} cannot be imported. {_FORMS}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as when the file is run, so that it can import its neighbours
    try:
        with contextlib.redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
            build = getattr(module, function, None)
            built = build() if callable(build) else None
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{path}:{function} raised {describe(error)}. It must return the model when called with no "
            "arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not callable(build):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == spec.name]
        raise InputError(f"{path} has no function {function!r}. It defines: {', '.join(own) or 'nothing'}.")
    return from_callable(built, name=path.stem)
