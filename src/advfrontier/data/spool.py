"""The limits on the size of samples, and a temporary file for those that come one after another."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError, refusing

MAX_FEATURES = 1 << 24
"""Counts of features are kept in float32, which is exact up to here."""
MAX_SAMPLES = 100_000_000
MAX_WHOLE_BYTES = 2 << 30
"""The most that is read in one piece: the labels, or an array stored in Fortran order."""
MAX_SPOOL_BYTES = 64 << 30


def check_sample_shape(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_FEATURES:
        raise InputError(
            f"A sample has shape {tuple(shape)}, over the limit of {MAX_FEATURES:,} values. Shrink it."
        )


def check_whole_size(size: int, what: object, fix: str = "Save fewer samples.") -> None:
    if size > MAX_WHOLE_BYTES:
        raise InputError(
            f"{what} would have to be read whole, and is over the limit of {MAX_WHOLE_BYTES >> 30} GB. {fix}"
        )


def check_spool_size(size: int) -> None:
    if size > MAX_SPOOL_BYTES:
        raise InputError(f"The data is over the limit of {MAX_SPOOL_BYTES >> 30} GB. Give --samples.")


class Spool:
    def __init__(self, batches: Iterable[NDArray[Any]], stack: ExitStack, expected: int = 0) -> None:
        """If at least `expected` samples are known to come, too much is refused at the first."""
        self._file, count = stack.enter_context(TemporaryFile()), 0  # noqa: SIM115
        self.shape: tuple[int, ...] = (0, 0)
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        for batch in batches:
            if count and (batch.shape[1:], batch.dtype) != (self.shape[1:], self.dtype):
                raise InputError(
                    f"Sample {count} is {batch.dtype} of shape {batch.shape[1:]}, but those before it are "
                    f"{self.dtype} of shape {self.shape[1:]}. Make them alike; for images, give --size."
                )
            if batch.dtype.kind not in "biuf":
                raise InputError(f"The inputs are of type {batch.dtype}. Give numbers.")
            check_sample_shape(batch.shape[1:])
            check_spool_size(max(count + len(batch), expected) * math.prod(batch.shape[1:]) * batch.itemsize)
            with refusing(
                "The samples cannot be kept in a temporary file", "Free some space, or set TMPDIR."
            ):
                self._file.write(batch.tobytes())
            count += len(batch)
            self.shape, self.dtype = (count, *batch.shape[1:]), batch.dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(start * row_bytes)
        values = np.frombuffer(self._file.read((stop - start) * row_bytes), self.dtype)
        return values.reshape(stop - start, *self.shape[1:])
