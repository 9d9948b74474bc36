"""An MLflow model's folder. Its flavour's own file is read where `mlflow.pyfunc` only passes the call on."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, Json

from advfrontier.config.documents import DocumentKind
from advfrontier.config.problem import Options
from advfrontier.errors import InputError, first_few, needed, refusing
from advfrontier.models.loaders.estimators import from_estimator
from advfrontier.models.loaders.signatures import Signature, from_signature, with_signature
from advfrontier.models.loaders.torch_files import as_if_run, check_model_file, pickle_refusal
from advfrontier.models.model import Model

MLMODEL = "MLmodel"
_PYFUNC = "python_function"
_FILE_KEYS = {
    "xgboost": "data",
    "lightgbm": "data",
    "catboost": "data",
    "onnx": "data",
    "sklearn": "pickled_model",
    "pytorch": "model_data",
}
"""For each flavour that is read without MLflow, the key that names its file."""
_PATH_KEYS = {*_FILE_KEYS.values(), "code", "model_path", "python_model"}
_DTYPES = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "object",
    "datetime": "datetime64[ns]",
}
_EXTRA = "'advfrontier[mlflow]'"

LoadFile = Callable[[Path, Options], Model]


class _TensorSpec(BaseModel):
    dtype: str = Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|object|str)$")
    shape: list[int]


class _Input(BaseModel):
    type: str
    name: str | int | None = None
    required: bool = True
    tensor: _TensorSpec | None = Field(None, alias="tensor-spec")


class _Signature(BaseModel):
    inputs: Json[list[_Input]] | None = None
    params: Json[list[Any]] | None = None


class _Description(BaseModel):
    flavors: dict[str, dict[str, Any]]
    signature: _Signature | None = None


_DESCRIPTION = DocumentKind("description", _Description, None, 8, "Save the model again.", is_yaml=True)


def load_mlflow(path: Path, options: Options, load_file: LoadFile) -> Model:
    """`load_file` is the loader of any file that the user could have named."""
    folder = _Folder(path, _DESCRIPTION.read(path / MLMODEL), options)
    with refusing(f"{path} cannot be loaded as an MLflow model", "Copy or save it again."):
        folder.check_paths()
        signature, flavour = folder.signature(), folder.served_flavour()
        native = folder.native(flavour, load_file) if flavour else None
        model = with_signature(native, signature) if native else folder.pyfunc(signature)
        how = f"read from its {flavour} flavour" if native else "called through mlflow.pyfunc, as a black box"
        return replace(model, digest=folder.digest(), facts=(f"The MLflow model was {how}.", *model.facts))


@dataclass(frozen=True)
class _Folder:
    path: Path
    description: _Description
    options: Options

    def inside(self, name: object) -> Path:
        if not (path := self.path / str(name)).resolve().is_relative_to(self.path.resolve()):
            cause = f"{self.path / MLMODEL} names {str(name)!r:.200}, which is outside its folder"
            raise InputError(f"{cause}. Save the model again, or copy it without links.")
        return path

    def check_paths(self) -> None:
        for flavour in self.description.flavors.values():
            artifacts = [one["path"] for one in (flavour.get("artifacts") or {}).values()]
            for name in filter(None, [*map(flavour.get, _PATH_KEYS), *artifacts]):
                self.inside(name)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in sorted(self.path.rglob("*")):
            if file.is_file() and "__pycache__" not in (place := file.relative_to(self.path)).parts:
                with file.open("rb") as stream:
                    digest.update(place.as_posix().encode() + hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def signature(self) -> Signature:
        inputs = (self.description.signature and self.description.signature.inputs) or []
        if len(inputs) == 1 and (tensor := inputs[0].tensor) and tensor.dtype not in ("object", "str"):
            shape = tuple(size if size > 0 else None for size in tensor.shape[1:])
            return Signature(dtype=np.dtype(tensor.dtype), shape=shape or None)
        if any(one.name is None for one in inputs):
            dtypes = set(map(self._dtype, inputs))
            return Signature(
                dtype=dtypes.pop() if len(dtypes) == 1 and np.dtype(object) not in dtypes else None
            )
        optional = frozenset(str(one.name) for one in inputs if not one.required)
        return Signature({str(one.name): self._dtype(one) for one in inputs}, optional)

    def _dtype(self, one: _Input) -> np.dtype[Any]:
        if one.tensor and (one.name is None or all(size == 1 for size in one.tensor.shape[1:])):
            return np.dtype(object if one.tensor.dtype == "str" else one.tensor.dtype)
        if one.type not in _DTYPES:
            raise InputError(
                f"The input {one.name!r:.60} of {self.path} is of type {one.type!r:.20}, which is no single "
                "column. Give file.py:function for a function that builds the model's inputs from an array."
            )
        return np.dtype(_DTYPES[one.type])

    def served_flavour(self) -> str | None:
        """None if a loader of the user's, or the signature's parameters, may change its answers."""
        flavours, signature = self.description.flavors, self.description.signature
        loader = flavours.get(_PYFUNC, {}).get("loader_module")
        served = (name for name in _FILE_KEYS if name in flavours and loader in (None, f"mlflow.{name}"))
        return None if signature and signature.params else next(served, None)

    def native(self, name: str, load_file: LoadFile) -> Model | None:
        """None if only MLflow can tell what it answers."""
        flavour = self.description.flavors[name]
        file, kind = self.inside(flavour[_FILE_KEYS[name]]), str(flavour.get("model_class") or "")
        if name == "pytorch":
            saved = file.relative_to(self.path) / (
                "model.pth" if (file / "model.pth").exists() else "model.pt2"
            )
            with self._running_code(flavour, "is a pickled or exported torch model"):
                return load_file(self.inside(saved), self.options)
        check_model_file(file, "a model")
        if name == "sklearn" or (name == "lightgbm" and kind not in ("", "lightgbm.basic.Booster")):
            with self._running_code(flavour, "holds pickled objects"):
                estimator = _unpickled(file, flavour.get("serialization_format"))
            method = self.description.flavors.get(_PYFUNC, {}).get("predict_fn", "predict")
            is_served = method == "predict" or (
                method == "predict_proba" and _predicts_the_likeliest(estimator)
            )
            return replace(from_estimator(estimator), contents=estimator) if is_served else None
        if name == "xgboost" and kind in ("", "xgboost.core.Booster"):  # it uses every tree, unlike the file
            return from_estimator(needed("xgboost", "This model").Booster(model_file=str(file)))
        if name == "xgboost" and not kind.startswith("xgboost.sklearn."):
            return None
        return load_file(file, self.options)

    @contextmanager
    def _running_code(self, flavour: Mapping[str, Any], kind: str) -> Iterator[None]:
        """Inside, the code that is bundled with the model can be imported."""
        if not self.options.allow_pickle:
            raise pickle_refusal(self.path, kind)
        with ExitStack() as stack:
            if code := flavour.get("code"):
                failure = f"Loading {self.path} raised {{}}. Install what its requirements.txt lists."
                stack.enter_context(as_if_run(self.inside(code) / "__init__.py", failure))
            yield

    def pyfunc(self, signature: Signature) -> Model:
        if _PYFUNC not in self.description.flavors:
            listed = ", ".join(_FILE_KEYS)
            raise InputError(f"{self.path} has no flavour that can be read. Save it as {listed} or pyfunc.")
        if not self.options.allow_pickle:
            raise pickle_refusal(self.path, "is a Python function of MLflow's")
        pyfunc = needed("mlflow.pyfunc", "This model", _EXTRA)
        with refusing(f"MLflow cannot load {self.path}", "Install what its requirements.txt lists."):
            loaded = pyfunc.load_model(str(self.path.absolute()))
        inputs = (self.description.signature and self.description.signature.inputs) or []

        def call(given: Any) -> Any:
            return _arrays(loaded.predict(_as_served(given, inputs)), self.options.output)

        def predict(given: Any) -> Any:
            return _one_of(call(given), self.options.output)

        if signature.columns or signature.dtype is not None:
            return from_signature("", signature, call)
        return from_estimator(SimpleNamespace(predict=predict))  # whose columns and types are found by trial


def _unpickled(file: Path, layout: object) -> Any:
    """skops can run code too, since the file's own list says which types are trusted."""
    if layout != "skops":
        return needed("joblib", "A pickled model").load(file)
    skops = needed("skops.io", "This model", _EXTRA)
    return skops.load(file, trusted=skops.get_untrusted_types(file=file))


def _predicts_the_likeliest(estimator: Any) -> bool:
    parts = [one for one in (estimator, *estimator.get_params().values()) if hasattr(one, "predict")]
    names = [f"{type(one).__module__}.{type(one).__name__}" for one in parts]
    return all(re.match(r"(sklearn|xgboost|lightgbm)\.(?!.*(SVC|Threshold))", name) for name in names)


def _as_served(given: Any, inputs: list[_Input]) -> Any:
    """Columns are a DataFrame, in which missing text is None, unless the signature has tensors by name."""
    import pandas  # slow to import

    if inputs and inputs[0].tensor and inputs[0].name is not None:
        if not isinstance(given, dict):
            return {inputs[0].name: given}
        tensors = ((str(one.name), one.tensor) for one in inputs if one.tensor)
        return {name: given[name].reshape(-1, *tensor.shape[1:]) for name, tensor in tensors}
    if not isinstance(given, dict):
        return given
    names = {str(one.name): one.name for one in inputs}
    return pandas.DataFrame(
        {
            names[name]: pandas.Series(np.where(x == "", None, x), dtype=object) if x.dtype.kind == "O" else x
            for name, x in given.items()
        }
    )


def _one_of(outputs: Any, chosen: object) -> Any:
    if not isinstance(outputs, dict):
        return outputs
    if len(outputs) > 1 and chosen not in outputs:
        raise InputError(f"The model gives {first_few(list(map(str, outputs)))}. Name one with --output.")
    return outputs.get(chosen, next(iter(outputs.values())))


def _arrays(output: Any, chosen: object = None) -> Any:
    """A table of floats is one row of scores for each sample. Other columns, or a chosen one, go by name."""
    import pandas  # slow to import

    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        output = pandas.DataFrame(output)
    if isinstance(output, pandas.DataFrame) and isinstance(chosen, str) and chosen in output:
        output = dict(output)
    if isinstance(output, pandas.DataFrame) and any(dtype.kind != "f" for dtype in output.dtypes):
        floats = output.select_dtypes("floating")
        others = {name: output[name] for name in output if name not in floats}
        output = others | (dict(floats) if floats.shape[1] < 2 else {"scores": floats})
    if isinstance(output, Mapping):
        return {name: _arrays(part) for name, part in output.items()}
    return output if isinstance(output, pandas.DataFrame) else np.asarray(output)
