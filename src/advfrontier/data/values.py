"""Clean inputs must lie in their domain. They are never clipped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.problem import DomainFacts, spread


class ValueCheck:
    def __init__(self, domain: DomainFacts, shape: Sequence[int], features: Sequence[str]) -> None:
        self._domain, self._features = domain, features
        self._low, self._high = (
            spread(edge, shape, "bound").astype(np.float32) for edge in (domain.low, domain.high)
        )
        widths = self._high.astype(float) - self._low
        self._allowed_rounding = 1e-4 * np.minimum(spread(domain.scale, shape, "scale") * domain.unit, widths)
        self._allowed_rounding[list(domain.immutable)] = np.inf
        self._allowed_rounding[
            np.equal(*(spread(edge, shape, "bound") for edge in (domain.low, domain.high)))
        ] = np.inf

    def __call__(self, raw: NDArray[Any], first_sample: int) -> None:
        values = as_float32(raw).reshape(len(raw), -1)
        domain, finite = self._domain, np.isfinite(values).all(1)
        if not finite.all():
            where = ", ".join(str(first_sample + row) for row in np.flatnonzero(~finite)[:5])
            raise InputError(
                f"The inputs x hold NaN or infinite values, at sample {where}. Repair or remove them."
            )

        def refuse(wrong: NDArray[Any], places: Sequence[int], fault: str) -> None:
            if wrong.any():
                row, column = np.argwhere(wrong)[0]
                name = self._features[places[column]] if self._features else f"feature {places[column]}"
                raise InputError(
                    f"Sample {first_sample + row} has {values[row, places[column]]:.8g} for {name}, {fault}"
                )

        everywhere, outside = range(values.shape[1]), (values < self._low) | (values > self._high)
        whole = values[:, domain.integer]
        refuse(
            whole != whole.round(), domain.integer, "which the schema says is whole. Mend one or the other."
        )
        if len(domain.scale) > 1 or self._features:
            refuse(outside, everywhere, "which is outside its range. Widen the range, or remove the sample.")
        elif outside.any():
            self._refuse_range(values, first_sample + int(outside.any(1).argmax()))
        if raw.dtype == np.float64 and len(domain.scale) > 1:
            coarse = np.abs(raw.reshape(values.shape) - values) > self._allowed_rounding
            refuse(
                coarse,
                everywhere,
                "which the search's float32 rounds too far. Subtract an offset from the column, or mark it "
                "immutable.",
            )
        for group in domain.one_hot:
            part = values[:, group]
            broken = (part.sum(1, keepdims=True) != 1) | (part != part.round())
            refuse(broken, group, "in a group that must hold one 1 and otherwise 0. Mend it.")
        if domain.eight_bit:
            levels = 255 * (values - self._low) / np.maximum(self._high - self._low, 1e-30)
            refuse(
                np.abs(levels - levels.round()) > 1e-3,
                everywhere,
                "which is no 8-bit value. Round the data, or drop --8-bit.",
            )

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
