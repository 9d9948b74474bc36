"""Refusing samples that do not lie in their domain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread
from advfrontier.runs.table import as_float32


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
            where = ", ".join(f"sample {first + row}" for row in np.flatnonzero(~finite)[:5])
            place = int(np.isfinite(values).all(0).argmin())
            column = f", as in the column {self._features[place]}" if self._features else ""
            raise InputError(f"The inputs x hold NaN or infinite values, at {where}{column}. Remove them.")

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
