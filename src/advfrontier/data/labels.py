"""Labels, however they are written, as class indices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError, refusing, unknown_choice
from advfrontier.runs.manifest import label_texts


@dataclass(frozen=True)
class Classes:
    """How labels, targets and a model's answers become indices."""

    places: Mapping[str, int] = field(default_factory=dict)
    """By name, with "*" for any other. Empty if labels are indices already."""
    is_guessed: bool = False
    """Whether names were numbered in sorted order, since nothing declared theirs."""

    @classmethod
    def of(cls, labels: NDArray[Any] | None, declared: Mapping[str, int], models: Sequence[str]) -> "Classes":
        """By the model's own names, else by the schema's, else in sorted order."""
        own = {name: place for place, name in enumerate(models)}
        if labels is None or (labels.ndim != 1 and labels.shape[1:] != (1,)):
            return cls({} if labels is not None else own or declared)
        distinct = np.unique(labels) if labels.dtype.kind in "biuf" else labels.ravel()
        present = sorted(set(label_texts(distinct)))
        if set(present) <= own.keys():
            return cls(own)
        if declared or not all(re.fullmatch(r"-?\d+(\.\d*)?(e.\d+)?|nan|-?inf", name) for name in present):
            sorted_names = {name: place for place, name in enumerate(present)}
            return cls(declared or own or sorted_names, is_guessed=not (declared or own))
        return cls()

    def indices(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        if not self.places:
            return class_indices(labels)
        names = label_texts(labels.ravel())
        if "*" not in self.places and (strange := set(names) - self.places.keys()):
            raise unknown_choice("class", min(strange), list(self.places)[:30])
        return np.array([self.places.get(name, self.places.get("*")) for name in names], np.int64)

    def indices_of_goal(self, given: NDArray[Any]) -> NDArray[np.int64]:
        """Where classes are named by words, a number can only be an index."""
        by_words = not any(name.lstrip("-").isdigit() for name in self.places)
        are_numbers = given.dtype.kind in "iuf" or all(str(name).isdigit() for name in given.ravel())
        return class_indices(given) if by_words and are_numbers else self.indices(given)


def class_indices(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Accepts integers, whole floats, a column of either, and one-hot rows."""
    if labels.dtype.kind not in "biuf":
        with refusing(f"The labels y are of type {labels.dtype}", "Give class indices, from 0."):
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
