"""Arrays in .npy, .npz, IDX and safetensors files, read by rows. Nothing is ever unpickled."""

import gzip
import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from advfrontier.data.spool import (
    MAX_FEATURES,
    MAX_SPOOL_BYTES,
    Spool,
    check_sample_shape,
    check_spool_size,
    check_whole_size,
)
from advfrontier.errors import InputError, describe, refusing

_MOST_NPY_HEADER_BYTES = 10_000
_BOUNDED_PACKING = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Of the others, zipfile unpacks a whole block at once, however large."""
_SAVE = "Save it with numpy.savez(path, x=inputs, y=labels)."


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zip and npy headers can fail in a dozen ways
        cause = (
            "is not a complete .npz file"
            if isinstance(error, zipfile.BadZipFile | zlib.error)
            else ("cannot be read")
        )
        raise InputError(f"{path} {cause} ({describe(error)}). Copy it again. {_SAVE}") from error


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the type. NumPy would read a header of any length."""
    first_version = np.lib.format.read_magic(stream) == (1, 0)
    length = stream.read(2 if first_version else 4)
    if (size := int.from_bytes(length, "little")) > _MOST_NPY_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {_MOST_NPY_HEADER_BYTES:,} bytes")
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = read(io.BytesIO(length + stream.read(size)))
    if min(shape, default=0) < 0 or not dtype.itemsize or dtype.subdtype:
        raise ValueError(f"no array is {dtype} of shape {shape}")
    return shape, by_columns, dtype


class StoredArray:
    """An array inside an archive. Reading in order is cheap; going back restarts the decompression."""

    def __init__(self, path: Path, name: str, stream: IO[bytes], stored_bytes: int) -> None:
        self._path, self._name, self._stream = path, name, stream
        self.shape, self._by_columns, self.dtype = read_npy_header(stream)
        self._start = stream.tell()
        self._whole: NDArray[Any] | None = None
        if self.dtype.hasobject:
            raise InputError(f"{name} in {path} holds pickled objects, which are never loaded. Save numbers.")
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        if self._bytes > stored_bytes - self._start:
            raise InputError(f"{name} in {path} is truncated: it has less data than its shape needs. {_SAVE}")

    def whole(self) -> NDArray[Any]:
        fix = "Save fewer samples, or use numpy.ascontiguousarray first."
        check_whole_size(self._bytes, f"{self._name} in {self._path}", fix)
        if self._whole is None:
            with _reading(self._path):
                flat = self._read(0, self._bytes)
                self._whole = flat.reshape(self.shape, order="F" if self._by_columns else "C")
        return self._whole

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._by_columns:
            return self.whole()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self._bytes // self.shape[0]
        return self._read(start * row_bytes, (stop - start) * row_bytes).reshape(-1, *self.shape[1:])

    def _read(self, offset: int, count: int) -> NDArray[Any]:
        with _reading(self._path):
            self._stream.seek(self._start + offset)
            return np.frombuffer(self._stream.read(count), self.dtype, count // self.dtype.itemsize)


@contextmanager
def open_npz(path: Path, labelled: bool) -> Iterator[tuple[StoredArray, NDArray[Any] | None]]:
    with ExitStack() as stack:
        with _reading(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            names = "xy" if labelled else "x"
            if missing := [name for name in names if name not in members]:
                held = ", ".join(list(members)[:10]) or "nothing"
                raise InputError(f"{path} has no array named {' or '.join(missing)}; it has {held}. {_SAVE}")
            if any(members[name].compress_type not in _BOUNDED_PACKING for name in names):
                raise InputError(f"{path} is compressed in a way that NumPy does not write. {_SAVE}")
            x, *y = (
                StoredArray(
                    path, name, stack.enter_context(archive.open(members[name])), members[name].file_size
                )
                for name in names
            )
        yield x, y[0].whole() if y else None


def as_array(values: object, what: str) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The {what} are not one array ({describe(error)}). Stack them.") from error


_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_BATCH_BYTES = 1 << 22
_MOST_HEADER_BYTES = 100_000_000
"""That of the safetensors format."""


def is_idx(path: Path) -> bool:
    return "idx" in path.name.lower() or "ubyte" in path.name.lower()


def read_array(path: Path, stack: ExitStack, whole: bool = False) -> Spool | NDArray[Any]:
    """`whole` says that the caller will hold all of it."""
    if path.suffix.lower() != ".npy":
        with refusing(f"{path} is not a complete IDX file", "Copy it again."):
            return Spool(_idx_batches(path, whole), stack)
    with refusing(
        f"{path} is not a complete .npy file of numbers", "Save it with numpy.save; pickles are not read."
    ):
        with path.open("rb") as stream:
            shape, _, dtype = read_npy_header(stream)
        if whole:
            check_whole_size(math.prod(shape) * dtype.itemsize, path)
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
        return array


def idx_labels_beside(images: Path) -> Path | None:
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if labels != images and labels.is_file() else None


def _idx_batches(path: Path, whole: bool) -> Iterator[NDArray[Any]]:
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
        if whole:
            check_whole_size(count * row_bytes, path)
        stride = max(1, _BATCH_BYTES // row_bytes)
        for start in range(0, count, stride):
            rows = min(stride, count - start)
            yield np.frombuffer(stream.read(rows * row_bytes), dtype).reshape(
                rows, *[1] * (len(shape) == 2), *shape
            )


def read_safetensors(path: Path, limit: int | None, stack: ExitStack) -> tuple[Spool, NDArray[Any] | None]:
    fix = "Save the inputs as x and the labels as y."
    with refusing(f"{path} is not a complete safetensors file of samples", fix):
        sizes = _tensor_sizes(path)
        check_whole_size(sizes.get("y", 0), f"y in {path}")
        if limit is None:
            check_spool_size(sizes["x"])
        with safe_open(path, "pt") as file:
            x = file.get_slice("x")
            count, *shape = x.get_shape()
            if "y" in sizes and file.get_slice("y").get_shape()[:1] != [count]:
                raise InputError(f"x and y in {path} differ in length. Give one label for each sample.")
            check_sample_shape(shape)
            count, stride = min(count, limit or count), max(1, _BATCH_BYTES // (4 * math.prod(shape)))
            batches = (as_array(x[k : min(k + stride, count)], "inputs x") for k in range(0, count, stride))
            y = as_array(file.get_tensor("y")[:count], "labels y") if "y" in sizes else None
            return Spool(batches, stack, count), y


def _tensor_sizes(path: Path) -> dict[str, int]:
    """Of x and y, from the header alone, since the library maps the whole file before it tells."""
    with path.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _MOST_HEADER_BYTES)))
    offsets = {name: header[name]["data_offsets"] for name in "xy" if name in header}
    return {name: end - start for name, (start, end) in offsets.items()}
