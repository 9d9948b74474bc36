"""Samples that come one after another, as from a data set or a loader, and the limits on their size."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, bfloat16
from torch.utils.data import DataLoader, Dataset, IterableDataset

from advfrontier.errors import InputError, refusing

MAX_FEATURES = 1 << 24
"""Counts of features are kept in float32, which is exact up to here."""
MAX_SAMPLES = 100_000_000
MAX_WHOLE_BYTES = 2 << 30
"""The most that is read in one piece: the labels, or an array stored in Fortran order."""
MAX_SPOOL_BYTES = 64 << 30

_INPUT_KEYS = ("x", "input", "inputs", "image", "img", "pixel_values", "features", "data")
_LABEL_KEYS = ("y", "label", "labels", "target")


def check_sample_shape(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_FEATURES:
        limit = f"the limit of {MAX_FEATURES:,} values"
        raise InputError(f"A sample has shape {tuple(shape)}, over {limit}. Shrink it.")


def check_whole_size(size: int, what: object, fix: str = "Save fewer samples.") -> None:
    if size > MAX_WHOLE_BYTES:
        limit = f"the limit of {MAX_WHOLE_BYTES >> 30} GB"
        raise InputError(f"{what} would have to be read whole, and is over {limit}. {fix}")


def check_spool_size(size: int) -> None:
    if size > MAX_SPOOL_BYTES:
        raise InputError(f"The data is over the limit of {MAX_SPOOL_BYTES >> 30} GB. Give --samples.")


def as_array(values: object, what: str) -> NDArray[Any]:
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == bfloat16 else tensor).numpy()
    with refusing(f"The {what} are not one array", "Stack them."):
        return np.asarray(values)


def spooled(batches: Iterable[NDArray[Any]], expected: int = 0) -> NDArray[Any]:
    """The batches as one array, mapped from a temporary file that goes when the array does.

    If at least `expected` samples are known to come, too much is refused at the first batch.
    """
    count, shape, dtype = 0, tuple[int, ...]([0]), np.dtype(np.float32)
    with TemporaryFile(buffering=0) as file:
        for batch in batches:
            if count and (batch.shape[1:], batch.dtype) != (shape, dtype):
                raise InputError(
                    f"Sample {count} is {batch.dtype} of shape {batch.shape[1:]}, but those before it are "
                    f"{dtype} of shape {shape}. Make them alike; for images, give --size."
                )
            count, shape, dtype = count + len(batch), batch.shape[1:], batch.dtype
            if dtype.kind not in "biuf":
                raise InputError(f"The inputs are of type {dtype}. Give numbers.")
            check_sample_shape(shape)
            check_spool_size(max(count, expected) * math.prod(shape) * dtype.itemsize)
            with refusing("The samples do not fit in a temporary file", "Free some space, or set TMPDIR."):
                np.ascontiguousarray(batch).tofile(file)
        shape = count, *shape
        return np.memmap(file, dtype, "r", shape=shape) if file.tell() else np.empty(shape, dtype)


def read_stream(
    data: Any, label: object, limit: int | None, picture: Callable[[Any], NDArray[Any]]
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The inputs and their labels, if any. `picture` turns a Pillow image into an array."""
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
            if y is not None:
                labels.append(y[:left])
            yield x[:left]
            if (left := left - len(x)) <= 0:
                return

    with refusing("Reading the data set failed", "It must give (input, label) pairs, singly or in batches."):
        expected = _least_samples(data, one_by_one)
        x = spooled(batches(), min(expected, limit or expected))
        return x, np.concatenate(labels) if labels else None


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
        fix = "Call its input x or image, and name its label with --label."
        raise InputError(f"A sample has the keys {', '.join(map(str, item))}. {fix}")
    return item[inputs[0]], item.get(label_key)
