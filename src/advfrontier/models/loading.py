"""From what the user named to a `Model`."""

import os
from pathlib import Path

import torch

from advfrontier.errors import InputError, describe
from advfrontier.models.model import Model, from_callable, name_of
from advfrontier.models.python_file import as_if_run, function_in, names_a_function

_FORMS = "Give an .onnx file, or file.py:function for a function that returns the model."


def load_model(source: object, device: torch.device | None = None) -> Model:
    if not isinstance(source, str | os.PathLike):
        return from_callable(source, device=device)
    text = os.fspath(source)
    if names_a_function(text):
        return _from_python(text, _existing(text.rpartition(":")[0]))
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


def default_name(source: object) -> str:
    """What `load_model` would call the model."""
    if not isinstance(source, str | os.PathLike):
        return name_of(source)
    text = os.fspath(source)
    return Path(text.rpartition(":")[0] if names_a_function(text) else text).stem


def _existing(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. Check the path. {_FORMS}")
    return path


def _from_python(text: str, path: Path) -> Model:
    build = function_in(text)
    with as_if_run(path, f"{text} raised {{}}. It must return the model when called with no arguments."):
        built = build()
    return from_callable(built, name=path.stem)
