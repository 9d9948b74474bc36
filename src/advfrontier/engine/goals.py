"""From the user's options to the goal, and to each sample's target."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.labels import check_label_range, class_indices
from advfrontier.data.samples import as_array
from advfrontier.errors import InputError, refusing
from advfrontier.options import Options
from advfrontier.quantities import whole_number
from advfrontier.runs.problem import GoalFacts

Labels = NDArray[np.int64]


def goal_of(options: Options, labels: Labels, classes: int) -> tuple[GoalFacts, Labels | None]:
    top_k = whole_number(options.top_k, "top-k", 1)
    if top_k > 1 and (top_k >= classes or options.target is not None or options.abstain is not None):
        raise InputError(
            f"--top-k must be below the {classes} classes, and takes neither --target nor --abstain."
        )
    abstention = _abstention(options.abstain, labels, classes)
    description, targets = (
        (None, None) if options.target is None else _targets(options.target, labels, classes)
    )
    if targets is not None:
        check_label_range(targets, classes)
        if (wrong := (targets == labels) | (targets == abstention.get("abstain_class"))).any():
            raise InputError(
                f"The target of sample {wrong.argmax()}, {targets[wrong.argmax()]}, is its label or the "
                "abstention. Leave such samples out, or give each sample its own target."
            )
    return GoalFacts(target=description, top_k=top_k, own_labels=options.own_labels, **abstention), targets


def _abstention(given: object, labels: Labels, classes: int) -> dict[str, Any]:
    if given is None:
        return {}
    with refusing(f"--abstain is {given!r}", "Give a class, or a probability between 0 and 1."):
        value = float(str(given))
        if 0 < value < 1:
            return {"abstain_below": value}
        place = range(classes)[int(str(given))]
    if place in labels:
        raise InputError(f"Class {place} is both the abstention and a label. Leave those samples out.")
    return {"abstain_class": place}


def _targets(given: Any, labels: Labels, classes: int) -> tuple[str, Labels]:
    if isinstance(given, str) and given == "next":
        return "the class after the label", (labels + 1) % classes
    if isinstance(given, int | np.integer) or (isinstance(given, str) and given.isdigit()):
        return f"class {int(given)}", np.full_like(labels, min(int(given), 2**62))
    if isinstance(given, str | os.PathLike):
        with refusing(
            f"The target {given} cannot be read", "Give a class, next, or an .npy file of classes."
        ):
            given = np.lib.format.open_memmap(Path(given).expanduser(), mode="r")
    targets = class_indices(as_array(given, "targets"))[: len(labels)]
    if len(targets) < len(labels):
        raise InputError(f"There are {len(targets)} targets for {len(labels)} samples. Give one for each.")
    return f"each sample's target (sha256 {hashlib.sha256(targets.tobytes()).hexdigest()[:12]})", targets
