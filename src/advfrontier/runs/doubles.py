"""Points are searched and stored in float32. This is what one stands for, where the data is in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread
from advfrontier.runs.relations import Relations
from advfrontier.runs.table import as_float32


def in_precision_of(raw: NDArray[Any], points: NDArray[np.float32], spec: DomainSpec) -> NDArray[Any]:
    """The points of these clean inputs, in the same shape.

    In float64, a value that was left alone has all its digits, one that is rounded past an end of its range
    is that end, and a derived one is computed from those. A column of a narrower type is rounded to that.
    """
    if raw.dtype != np.float64:
        return points
    low, high = (
        spread(side, raw.shape[1:], "domain").reshape(raw.shape[1:]) for side in (spec.low, spec.high)
    )
    rounded = points.reshape(raw.shape)
    given = np.where(rounded == as_float32(raw), raw, rounded.clip(low, high))
    flat = given.reshape(len(raw), low.size)
    if spec.derived:
        Relations(spec).derive_(flat, raw.reshape(flat.shape), np.float64)
    for feature, dtype in spec.narrow_floats.items():
        flat[:, feature] = flat[:, feature].astype(dtype)
    return flat.reshape(points.shape)
