"""Columns whose types a model declares, as an ONNX graph, an MLflow signature and a server do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.runs.manifest import label_texts

_BOOLEANS = {"true": 1, "false": 0}


def as_declared(values: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """`dtype` is `object` for text, in which a missing value is the empty text."""
    x = np.asarray(values)
    if dtype.kind == "O":
        cells = ("" if cell is None or cell != cell else cell for cell in x.ravel().tolist())
        return np.array(label_texts(cells), object).reshape(x.shape)
    if dtype.kind == "M":
        import pandas  # slow to import

        return np.asarray(pandas.to_datetime(x, format="mixed"), dtype)
    if x.dtype.kind in "OU":
        numbers = [_BOOLEANS.get(str(cell).lower(), cell) for cell in x.ravel().tolist()]
        x = np.array(numbers, float).reshape(x.shape)
    if dtype.kind != "f" and x.dtype.kind == "f":
        if np.isnan(x).any():
            raise ValueError(f"{name} takes {dtype.name}, which has no missing value")
        x = x.round()
    return x.astype(dtype, copy=False)


def whole_features(inputs: Inputs, dtypes: Sequence[np.dtype[Any]]) -> dict[int, str]:
    """The features that go to a column of integers or Booleans, and so take only whole values."""
    pairs = zip(inputs.columns, dtypes, strict=True)
    return {one.places[0]: dtype.name for one, dtype in pairs if one.is_number and dtype.kind in "biu"}
