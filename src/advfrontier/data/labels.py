"""Labels in any of their usual forms, as class indices."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError, refusing, unknown_choice
from advfrontier.runs.problem import label_texts


def indices_by_name(
    labels: NDArray[Any], declared: Mapping[str, int], models: Sequence[str]
) -> dict[str, int] | None:
    """The index of each label that is a name, by the schema, else by the model, else in sorted order.

    None if the labels are indices already.
    """
    if labels.ndim != 1 and labels.shape[1:] != (1,):
        return None
    present = sorted(set(label_texts(np.unique(labels) if labels.dtype.kind in "biuf" else labels.ravel())))
    known = dict(declared) or {name: place for place, name in enumerate(models)}
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d*)?(e.\d+)?|nan|-?inf", name) for name in present)
    if "*" in known or set(present) <= known.keys():
        return {name: known.get(name, known.get("*", 0)) for name in present}
    if are_numbers and not declared:
        return None
    if known:
        raise unknown_choice("class", min(set(present) - known.keys()), list(known)[:30])
    return {name: place for place, name in enumerate(present)}


def class_indices(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Accepts integers, whole floats, a column of either, and one-hot rows."""
    if labels.dtype.kind not in "biuf":
        with refusing(
            f"The labels y are of type {labels.dtype}", "Give each sample its class index, from 0."
        ):
            labels = labels.astype(str).astype(float)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2:
        one_hot = np.isin(labels, (0, 1)).all(1) & (np.count_nonzero(labels, axis=1) == 1)
        if not one_hot.all():
            raise InputError(
                f"The labels y have shape {labels.shape}, but row {np.argmin(one_hot)} is not one-hot. Give "
                "each sample one class index; soft and multiple labels are not supported."
            )
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"The labels y have shape {labels.shape}. Give one class index for each sample.")
    values = labels.astype(np.float64)
    whole = (values == np.round(values)) & (np.abs(values) < 2**53)
    if not whole.all():
        first = np.argmin(whole)
        raise InputError(f"The label at sample {first} is {labels[first]}. Give whole class indices, from 0.")
    return labels.astype(np.int64)


def check_label_range(labels: NDArray[np.int64], classes: int) -> None:
    outside = (labels < 0) | (labels >= classes)
    if outside.any():
        first = np.argmax(outside)
        raise InputError(
            f"Found label {labels[first]} at sample {first}, but the model has {classes} outputs "
            f"(0..{classes - 1}). Number the classes from 0, in the order of the model's outputs."
        )
