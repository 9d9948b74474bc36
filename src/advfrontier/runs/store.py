"""The store: files of named arrays with checksums, which every task writes its results to."""

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from advfrontier.errors import InputError
from advfrontier.files import write_atomically

Arrays = dict[str, NDArray[Any]]


class DamagedRecordError(InputError):
    pass


@dataclass
class Record:
    arrays: Arrays
    metadata: dict[str, Any]

    def write(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        metadata = json.dumps(self.metadata, allow_nan=False)
        checksums = {name: _checksum(array, metadata) for name, array in arrays.items()}
        write_atomically(path, save(arrays, metadata={"facts": metadata, "checksums": json.dumps(checksums)}))

    @classmethod
    def read(
        cls, path: Path, wanted: Callable[[str], bool] = lambda name: True, stamp: str | None = None
    ) -> "Record | None":
        """The wanted arrays, or None if the file was never written. Older files have no stamp to compare."""
        if not path.exists():
            return None
        try:
            with safe_open(path, framework="numpy") as file:
                header = file.metadata()
                checksums = json.loads(header["checksums"])
                names = list(filter(wanted, checksums))
                # Only an array's checksum covers the metadata, so one is read even if none is wanted.
                arrays = {name: file.get_tensor(name) for name in names or list(checksums)[:1]}
                is_listed = set(checksums) == set(file.keys()) != set()
            metadata = header["facts"]
            if is_listed and all(
                _checksum(array, metadata) == checksums[name] for name, array in arrays.items()
            ):
                record = cls({name: arrays[name] for name in names}, dict(json.loads(metadata)))
                if stamp is None or record.metadata.get("stamp", stamp) == stamp:
                    return record
        except (SafetensorError, OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError):
            pass
        raise DamagedRecordError(f"{path} is damaged. Run the same evaluation again to recompute it.")


def _checksum(array: NDArray[Any], metadata: str) -> int:
    header = f"{metadata}{array.dtype}{array.shape}".encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(header))


WHOLE, REAL = "biu", "f"
"""Kinds of NumPy's types."""


def misfit(path: Path) -> InputError:
    return InputError(
        f"{path} does not fit the rest of its folder, so one of them is damaged or from another run. Restore "
        "it, or use another folder."
    )


def fitting_array(record: Record, path: Path, name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
    """None stands for any length."""
    array = record.arrays.get(name)
    if array is None or array.dtype.kind not in kinds or array.ndim != len(shape):
        raise misfit(path)
    if any(wanted not in (None, length) for wanted, length in zip(shape, array.shape, strict=True)):
        raise misfit(path)
    return array


def whole_columns(record: Record, path: Path, names: Iterable[str], rows: int) -> list[NDArray[Any]]:
    return [fitting_array(record, path, name, WHOLE, rows) for name in names]
