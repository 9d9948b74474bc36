"""Data sets and loaders, read once and in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset

from advfrontier.data.arrays import as_array
from advfrontier.data.spool import Spool
from advfrontier.errors import InputError, refusing

_INPUT_KEYS = ("x", "input", "inputs", "image", "img", "pixel_values", "features", "data")
_LABEL_KEYS = ("y", "label", "labels", "target")


def read_stream(
    data: Any, label: object, limit: int | None, picture: Callable[[Any], NDArray[Any]], stack: ExitStack
) -> tuple[Spool, NDArray[Any] | None]:
    """`picture` turns a Pillow image into an array."""
    by_index = not isinstance(data, Iterable)
    one_by_one = by_index or isinstance(data, Dataset | IterableDataset) or hasattr(data, "features")
    labels: list[NDArray[Any]] = []

    def batches() -> Iterator[NDArray[Any]]:
        left = limit or np.iinfo(np.int64).max
        for item in map(data.__getitem__, range(len(data))) if by_index else data:
            given, y = _pair(item, label)
            is_picture = hasattr(given, "getbands")
            x = picture(given) if is_picture else as_array(given, "inputs")
            y = None if y is None else as_array(y, "labels")
            if one_by_one or is_picture or (y is not None and y.ndim == 0):
                x, y = x[None], None if y is None else y[None]
            labels.extend([] if y is None else [y[:left]])
            yield x[:left]
            if (left := left - len(x)) <= 0:
                return

    with refusing(
        "Reading the data set failed", "It must give (input, label) pairs, one by one or in batches."
    ):
        expected = _least_samples(data, one_by_one)
        return Spool(batches(), stack, min(expected, limit or expected)), np.concatenate(
            labels
        ) if labels else None


def _least_samples(data: Any, one_by_one: bool) -> int:
    try:
        batch = data.batch_size if isinstance(data, DataLoader) else None
        return len(data) if one_by_one else (len(data) - 1) * (batch or 1)
    except (TypeError, NotImplementedError):  # a stream need not know its length
        return 0


def _pair(item: Any, label: object) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    label_key = next((key for key in (_LABEL_KEYS if label is None else [label]) if key in item), None)
    others = [key for key in item if key != label_key]
    inputs = [key for key in others if key in _INPUT_KEYS] or others
    if len(inputs) != 1 or (label is not None and label_key is None):
        raise InputError(
            f"A sample has the keys {', '.join(map(str, item))}. Call its input x or image, and name its "
            "label with --label."
        )
    return item[inputs[0]], item.get(label_key)
