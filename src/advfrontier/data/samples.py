"""Labelled samples, checked once against their domain and then read a shard at a time."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.data.arrays import StoredArray
from advfrontier.data.schema import Schema
from advfrontier.data.streams import MAX_SAMPLES, as_array, check_sample_shape
from advfrontier.errors import InputError
from advfrontier.runs.manifest import Columns, DomainSpec, spread
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32

_SCAN_VALUES = 1 << 19


class ValueCheck:
    """Refuses samples that do not lie in the domain, and names the first."""

    def __init__(self, domain: DomainSpec, shape: Sequence[int], features: Sequence[str]) -> None:
        self._domain, self._features = domain, features
        low, high = (spread(edge, shape, "bound") for edge in (domain.low, domain.high))
        self._low, self._high = low.astype(np.float32), high.astype(np.float32)
        widths = self._high.astype(float) - self._low
        self._allowed_rounding = 1e-4 * np.minimum(spread(domain.scale, shape, "scale") * domain.unit, widths)
        self._allowed_rounding[[*domain.immutable, *np.flatnonzero(low == high)]] = np.inf

    def __call__(self, raw: NDArray[Any], first: int) -> None:
        """`first` is the index of the first of these samples."""
        values = as_float32(raw).reshape(len(raw), -1)
        domain, finite = self._domain, np.isfinite(values).all(1)
        if not finite.all():
            where = ", ".join(str(first + row) for row in np.flatnonzero(~finite)[:5])
            raise InputError(f"The inputs x hold NaN or infinite values, at sample {where}. Remove them.")

        def refuse(wrong: NDArray[Any], fault: str, places: Sequence[int] = range(values.shape[1])) -> None:
            if wrong.any():
                row, column = np.argwhere(wrong)[0]
                place = places[column]
                name = self._features[place] if self._features else f"feature {place}"
                raise InputError(f"Sample {first + row} has {values[row, place]:.8g} for {name}, {fault}")

        whole, outside = values[:, domain.integer], (values < self._low) | (values > self._high)
        refuse(whole != whole.round(), "which the schema says is whole. Mend one of them.", domain.integer)
        if len(domain.scale) > 1 or self._features:
            refuse(outside, "which is outside its range. Widen the range, or remove the sample.")
        elif outside.any():
            self._refuse_range(values, first + int(outside.any(1).argmax()))
        if raw.dtype == np.float64 and len(domain.scale) > 1:
            coarse = np.abs(raw.reshape(values.shape) - values) > self._allowed_rounding
            fix = "Subtract an offset from the column, or mark it immutable."
            refuse(coarse, f"which the search's float32 rounds too far. {fix}")
        for group in domain.one_hot:
            part = values[:, group]
            broken = (part.sum(1, keepdims=True) != 1) | (part != part.round())
            refuse(broken, "in a group that must hold one 1 and otherwise 0. Mend it.", group)
        if domain.eight_bit:
            levels = 255 * (values - self._low) / np.maximum(self._high - self._low, 1e-30)
            between = np.abs(levels - levels.round()) > 1e-3
            refuse(between, "which is no 8-bit value. Round the data, or drop --8-bit.")

    def _refuse_range(self, values: NDArray[np.float32], sample: int) -> None:
        low, high, least, most = values.min(), values.max(), self._low.min(), self._high.max()
        if max((self._low - values).max(), (values - self._high).max()) < 1e-3 * (most - least):
            fix = "That looks like rounding: clip them."
        elif low >= 0 and 2 * most < high <= 255:
            fix = "They look like 0..255: give --bounds 0,255 if the model takes that, or divide them by 255."
        else:
            fix = "They look standardised: give raw inputs with --mean and --std, or declare --bounds."
        raise InputError(
            f"The inputs span {low:.8g}..{high:.8g} (first at sample {sample}), but the bounds are "
            f"{least:g}..{most:g}. {fix}"
        )


@dataclass(frozen=True)
class InputsOfRun:
    """The clean inputs that a run has stored, read like an array."""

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
    count: int
    labels: NDArray[Any] | None
    """As given, for all the data even if fewer samples are used. None if the model's are to serve."""
    bounds: tuple[float, float] = (0.0, 1.0)
    """The bounds that hold unless others are declared."""
    bytes_are_shares: bool = True
    """Whether uint8's 0..255 stands for 0..1, and not for itself."""
    columns: Columns | None = None
    schema: Schema | None = None
    steps: tuple[str, ...] = ()
    """What was done to the inputs as they were read, in words."""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.count

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[1:])

    def raw(self, rows: range) -> NDArray[Any]:
        """Inputs as uint8 in 0..1, float32 or float64, whichever keeps them as they were given."""
        part = as_array(self.source[rows.start : min(rows.stop, len(self))], "inputs x")
        if part.dtype == np.uint8 and self.bytes_are_shares:
            return part
        is_double = part.dtype.kind == "f" and part.dtype.itemsize >= 8
        return part.astype(np.float64 if is_double else np.float32, order="C")

    def parts(self) -> Iterator[range]:
        step = max(1, _SCAN_VALUES // math.prod(self.shape))
        return (range(start, start + step) for start in range(0, len(self), step))

    def flat(self, rows: range) -> NDArray[np.float32]:
        return as_float32(self.raw(rows)).reshape(-1, math.prod(self.shape))

    def points(self, rows: range, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(self.flat(rows)).to(device)

    def extremes(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each feature's least and largest finite value, over all the data, whatever --samples is."""
        low, high = np.full(math.prod(self.shape), np.inf), np.full(math.prod(self.shape), -np.inf)
        whole = replace(self, count=self.source.shape[0])
        for part in map(whole.raw, whole.parts()):
            part = (as_float32(part) if part.dtype == np.uint8 else part).reshape(-1, len(low)).astype(float)
            low = np.minimum(low, part.min(0, initial=np.inf, where=np.isfinite(part)))
            high = np.maximum(high, part.max(0, initial=-np.inf, where=np.isfinite(part)))
        return np.where(low <= high, low, 0), np.where(low <= high, high, 0)

    def check_and_hash(self, check: ValueCheck, labels: NDArray[np.int64]) -> str:
        digest = hashlib.sha256(repr(self.shape).encode() + labels.tobytes())
        for rows in self.parts():
            check(raw := self.raw(rows), rows.start)
            digest.update(as_float32(raw).data)
        return digest.hexdigest()


def paired(x: Source, y: NDArray[Any] | None, limit: int | None, x_is_cut: bool = False) -> Samples:
    """`x_is_cut` says that only the first `limit` inputs were read, so there may be more labels."""
    shape = tuple(x.shape)
    if x.is_complex() if isinstance(x, torch.Tensor) else x.dtype.kind not in "biuf":
        raise InputError(f"The inputs x are of type {x.dtype}. Give floats, or uint8 in 0..255.")
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"The inputs x have shape {shape}. Give (samples, features, ...), with none empty.")
    check_sample_shape(shape[1:])
    if (count := min(shape[0], limit or shape[0])) > MAX_SAMPLES:
        raise InputError(f"{count:,} samples are over the limit of {MAX_SAMPLES:,}. Give --samples.")
    if y is not None and y.shape[:1] != shape[:1] and not (x_is_cut and y.shape[:1] > shape[:1]):
        raise InputError(f"x has {shape[0]} samples, but y has shape {y.shape}. Give one label for each.")
    return Samples(x, count, y)
