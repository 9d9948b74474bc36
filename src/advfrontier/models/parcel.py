"""A model as files that another machine can load it from."""

import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from advfrontier.errors import InputError, describe
from advfrontier.models.hubs import HUBS
from advfrontier.models.loaders.quantised_torch import picklable
from advfrontier.models.loading import load_model
from advfrontier.models.model import Model
from advfrontier.models.python_file import names_a_function
from advfrontier.options import Options
from advfrontier.workers.pickling import pickled

_PICKLE = "model.pickle"


@dataclass(frozen=True)
class Label:
    """Says where in a parcel the model is."""

    folder: str
    file: str | None
    """If it was given as a file."""
    name: str | None
    """If it was given as file.py:function or a hub's name. That serves where it cannot be pickled."""

    @classmethod
    def of(cls, source: object, folder: str) -> "Label":
        if (path := _file_of(source)) is not None:
            return cls(folder, path.absolute().name, None)
        return cls(folder, None, str(source) if isinstance(source, str | os.PathLike) else None)

    def packed(self, source: object, model: Model) -> dict[str, bytes]:
        if (path := _file_of(source)) is not None:
            return {f"{self.folder}/{name}": file.read_bytes() for name, file in self._files(path).items()}
        try:
            with picklable(model):
                return {f"{self.folder}/{_PICKLE}": pickled(model, with_own_code=True)}
        except Exception as error:
            if self.name is None:
                raise InputError(
                    f"The model cannot be sent to a worker ({describe(error)}). Give it as a file, or as "
                    "file.py:function."
                ) from error
            return {}

    def unpacked(self, parcel: Path, options: Options) -> Model:
        folder = parcel / self.folder
        if self.file is not None:
            return load_model(folder / self.file, options)
        with suppress(*[Exception] * (self.name is not None)):
            model: Model = pickle.loads((folder / _PICKLE).read_bytes())
            return model
        return load_model(self.name, options)

    def _files(self, path: Path) -> dict[str, Path]:
        if path.is_dir():
            inside = (file for file in path.rglob("*") if file.is_file())
            return {f"{self.file}/{file.relative_to(path).as_posix()}": file for file in inside}
        names = [path.name]
        if path.suffix.lower() == ".onnx":
            from advfrontier.models.onnx_file import weights_beside

            names += weights_beside(path)
        return {name: path.parent / name for name in names}


def _file_of(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fspath(source)
    return None if names_a_function(text) or text.partition(":")[0] in HUBS else Path(text).expanduser()
