"""Labelled samples, checked once and then read a shard at a time."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.data.labels import class_indices
from advfrontier.data.npz import StoredArray, open_npz
from advfrontier.errors import InputError, describe
from advfrontier.run import Run
from advfrontier.runs.inputs import as_float32
from advfrontier.threats.domain import Domain

MAX_FEATURES = 1 << 24
"""Counts of features are kept in float32, which is exact up to here."""

_SCAN_VALUES = 1 << 19


@dataclass(frozen=True)
class InputsOfRun:
    run: Run

    @property
    def shape(self) -> tuple[int, ...]:
        return self.run.manifest.data.samples, *self.run.manifest.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self[:1].dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.run.inputs(range(self.shape[0])[rows])


Source = StoredArray | InputsOfRun | NDArray[Any] | torch.Tensor


@dataclass(frozen=True)
class Samples:
    source: Source
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[1:])

    @property
    def device(self) -> torch.device | None:
        return self.source.device if isinstance(self.source, torch.Tensor) else None

    def raw(self, rows: range) -> NDArray[Any]:
        """Inputs as uint8, float32 or float64, whichever keeps them as they were given."""
        part = _as_array(self.source[rows.start : min(rows.stop, len(self))], "inputs x")
        if part.dtype.kind == "f" and part.dtype.itemsize >= 8:
            return part.astype(np.float64)
        return part if part.dtype == np.uint8 else as_float32(part)

    def check_and_hash(self, domain: Domain) -> str:
        digest = hashlib.sha256(repr(self.shape).encode() + self.labels.tobytes())
        stride = max(1, _SCAN_VALUES // math.prod(self.shape))
        for start in range(0, len(self), stride):
            values = as_float32(self.raw(range(start, start + stride)))
            _check_values(values.reshape(len(values), -1), start, domain)
            digest.update(values.data)
        return digest.hexdigest()


@contextmanager
def open_samples(data: object, limit: int | None) -> Iterator[Samples]:
    if isinstance(data, str | os.PathLike):
        with open_npz(Path(data).expanduser()) as (x, y):
            yield _paired(x, y, limit)
    elif isinstance(data, Run):
        yield _paired(InputsOfRun(data), data.clean.label, limit)
    elif isinstance(data, tuple | list) and len(data) == 2:
        inputs = data[0] if isinstance(data[0], torch.Tensor) else _as_array(data[0], "inputs x")
        yield _paired(inputs, _as_array(data[1], "labels y"), limit)
    else:
        raise InputError(
            f"The data is of type {type(data).__name__}. Give a pair (x, y) of arrays or tensors, or an "
            ".npz file with x and y."
        )


def _as_array(values: object, what: str) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The {what} are not one array ({describe(error)}). Stack them.") from error


def _paired(x: Source, y: NDArray[Any], limit: int | None) -> Samples:
    shape = tuple(x.shape)
    if x.is_complex() if isinstance(x, torch.Tensor) else x.dtype.kind not in "biuf":
        raise InputError(f"The inputs x are of type {x.dtype}. Give floats in 0..1, or uint8 in 0..255.")
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"The inputs x have shape {shape}. Give (samples, features, ...), with none empty.")
    if math.prod(shape[1:]) > MAX_FEATURES:
        raise InputError(
            f"A sample has shape {shape[1:]}, over the limit of {MAX_FEATURES:,} values. Shrink it."
        )
    if y.shape[:1] != shape[:1]:
        raise InputError(
            f"x has {shape[0]} samples, but y has shape {y.shape}. Give one label for each sample."
        )
    return Samples(x, class_indices(y[:limit]))


def _check_values(values: NDArray[np.float32], first_sample: int, domain: Domain) -> None:
    finite = np.isfinite(values).all(1)
    if not finite.all():
        where = ", ".join(str(first_sample + row) for row in np.flatnonzero(~finite)[:5])
        raise InputError(
            f"The inputs x hold NaN or infinite values, at sample {where}. Repair or remove them."
        )
    outside = ((values < domain.low) | (values > domain.high)).any(1)
    if not outside.any():
        return
    low, high = float(values.min()), float(values.max())
    if low > domain.low - 1e-3 and high < domain.high + 1e-3:
        fix = "That looks like rounding: clip them."
    elif low >= 0 and 2 < high <= 255:
        fix = "They look like 0..255: store them as uint8, or divide them by 255."
    else:
        fix = "They look standardised: give raw inputs in 0..1, and move the normalisation into the model."
    raise InputError(
        f"The inputs span {low:.8g}..{high:.8g} (first at sample {first_sample + np.argmax(outside)}), but "
        f"the bounds are {domain.low:g}..{domain.high:g}. {fix}"
    )
