"""The one rule for turning stored inputs into the values that the model sees."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_float32(raw: NDArray[Any]) -> NDArray[np.float32]:
    """A fresh array, in which uint8's 0..255 has become 0..1."""
    with np.errstate(over="ignore"):
        values = raw.astype(np.float32, order="C")
    return values / np.float32(255) if raw.dtype == np.uint8 else values
