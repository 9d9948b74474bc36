"""Single arrays in files: .npy and IDX, and pairs in safetensors."""

import gzip
import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from advfrontier.data.samples import MAX_FEATURES, as_array
from advfrontier.data.spool import MAX_SPOOL_BYTES, Spool
from advfrontier.errors import InputError, refusing

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_BATCH_BYTES = 1 << 22


def is_idx(path: Path) -> bool:
    return "idx" in path.name.lower() or "ubyte" in path.name.lower()


def read_array(path: Path, stack: ExitStack) -> Spool | NDArray[Any]:
    if path.suffix.lower() != ".npy":
        with refusing(f"{path} is not a complete IDX file", "Copy it again."):
            return Spool(_idx_batches(path), stack)
    with refusing(
        f"{path} is not a complete .npy file of numbers", "Save it with numpy.save; pickles are not read."
    ):
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
        return array


def idx_labels_beside(images: Path) -> Path | None:
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if labels != images and labels.is_file() else None


def _idx_batches(path: Path) -> Iterator[NDArray[Any]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        zero, code, axes = struct.unpack(">HBB", stream.read(4))
        if zero or code not in _IDX_TYPES:
            raise ValueError("its first four bytes are not those of IDX")
        count, *shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
        dtype = np.dtype(_IDX_TYPES[code])
        row_bytes = math.prod(shape) * dtype.itemsize
        if not 0 < math.prod(shape) <= MAX_FEATURES or count * row_bytes > MAX_SPOOL_BYTES:
            raise InputError(
                f"{path} declares {count} samples of shape {shape}, which is past the limits. Check it."
            )
        stride = max(1, _BATCH_BYTES // row_bytes)
        for start in range(0, count, stride):
            rows = min(stride, count - start)
            yield np.frombuffer(stream.read(rows * row_bytes), dtype).reshape(
                rows, *[1] * (len(shape) == 2), *shape
            )


def read_safetensors(path: Path, limit: int | None, stack: ExitStack) -> tuple[Spool, NDArray[Any] | None]:
    fix = "Save the inputs as x and the labels as y."
    with (
        refusing(f"{path} is not a complete safetensors file of samples", fix),
        safe_open(path, "pt") as file,
    ):
        x, names = file.get_slice("x"), file.keys()
        count, *shape = x.get_shape()
        if "y" in names and file.get_slice("y").get_shape()[:1] != [count]:
            raise InputError(f"x and y in {path} differ in length. Give one label for each sample.")
        count, stride = min(count, limit or count), max(1, _BATCH_BYTES // (4 * math.prod(shape)))
        batches = (
            as_array(x[start : min(start + stride, count)], "inputs x") for start in range(0, count, stride)
        )
        return Spool(batches, stack), as_array(
            file.get_tensor("y")[:count], "labels y"
        ) if "y" in names else None
