"""From the user's options to the goal, and to each sample's target."""

import hashlib
import os
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.labels import Classes
from advfrontier.data.samples import as_array
from advfrontier.errors import InputError, refusing
from advfrontier.options import Options
from advfrontier.quantities import whole_number
from advfrontier.runs.problem import GoalFacts

Labels = NDArray[np.int64]


def goal_of(
    options: Options, labels: Labels, names: Classes, classes: int, columns: int
) -> tuple[GoalFacts, Labels | None]:
    """A model of labels has more `columns` than real `classes`."""
    top_k = whole_number(options.top_k, "top-k", 1)
    if top_k > 1 and (top_k >= classes or options.target is not None or options.abstain is not None):
        raise InputError(
            f"--top-k must be below the {classes} classes, and takes neither --target nor --abstain."
        )
    abstention = _abstention(options, labels, names, columns)
    description, targets = (
        (None, None) if options.target is None else _targets(options.target, labels, names, classes)
    )
    if targets is not None:
        if (outside := (targets < 0) | (targets >= classes)).any():
            raise InputError(
                f"The target {targets[outside][0]} is not among the known classes, 0..{classes - 1}. Give "
                "one of those; for a model of labels, list all its classes in a schema."
            )
        if (wrong := (targets == labels) | (targets == abstention.get("abstain_class"))).any():
            raise InputError(
                f"The target of sample {wrong.argmax()}, {targets[wrong.argmax()]}, is its label or the "
                "abstention. Leave such samples out, or give each sample its own target."
            )
    return GoalFacts(target=description, top_k=top_k, own_labels=options.own_labels, **abstention), targets


def abstains_by_probability(options: Options) -> bool:
    try:
        return 0 < float(str(options.abstain)) < 1
    except ValueError:
        return False


def _abstention(options: Options, labels: Labels, names: Classes, columns: int) -> dict[str, Any]:
    given = options.abstain
    if given is None or abstains_by_probability(options):
        return {} if given is None else {"abstain_below": float(given)}
    with refusing(f"--abstain is {given!r}", "Give a class, or a probability between 0 and 1."):
        place = range(columns)[names.places[str(given)] if str(given) in names.places else int(str(given))]
    if place in labels:
        raise InputError(f"Class {place} is both the abstention and a label. Leave those samples out.")
    return {"abstain_class": place}


def _targets(given: Any, labels: Labels, names: Classes, classes: int) -> tuple[str, Labels]:
    if isinstance(given, str) and given == "next":
        return "the class after the label", (labels + 1) % classes
    if isinstance(given, Real) or (
        isinstance(given, str) and (given in names.places or given.lstrip("-").isdigit())
    ):
        return f"class {given}", names.indices_of_goal(np.array([given])).repeat(len(labels))
    if isinstance(given, str | os.PathLike):
        with refusing(
            f"The target {given} cannot be read", "Give a class, next, or an .npy file of classes."
        ):
            given = np.lib.format.open_memmap(Path(given).expanduser(), mode="r")
    targets = names.indices_of_goal(as_array(given, "targets"))[: len(labels)]
    if len(targets) < len(labels):
        raise InputError(f"There are {len(targets)} targets for {len(labels)} samples. Give one for each.")
    return f"each sample's target (sha256 {hashlib.sha256(targets.tobytes()).hexdigest()[:12]})", targets
