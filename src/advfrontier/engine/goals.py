"""From the options to a run's goal and its samples' targets."""

import hashlib
import os
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.config.quantities import whole_number
from advfrontier.data.drawing import Rows
from advfrontier.data.labels import Classes
from advfrontier.data.streams import as_array
from advfrontier.errors import InputError, refusing
from advfrontier.models.detector import Detector
from advfrontier.models.outputs import OutputAdapter
from advfrontier.runs.manifest import (
    GoalSpec,
)

Labels = NDArray[np.int64]


def goal_of(
    options: Options, labels: Labels, rows: Rows | None, names: Classes, adapter: OutputAdapter, columns: int
) -> tuple[GoalSpec, Labels | None]:
    classes = adapter.classes_among(columns)
    top_k = whole_number(options.top_k, "top-k", 1)
    if top_k > 1 and (top_k >= classes or options.target is not None or options.abstain is not None):
        raise InputError(
            f"--top-k must be below the {classes} classes, and takes neither --target nor --abstain."
        )
    abstention = _abstention(options, labels, names, columns)
    description, targets = None, None
    if options.target is not None:
        description, targets = _targets(options.target, labels, rows, names, classes)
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
    return GoalSpec(target=description, top_k=top_k, own_labels=options.own_labels, **abstention), targets


def abstains_by_probability(options: Options) -> bool:
    try:
        return 0 < float(str(options.abstain)) < 1
    except ValueError:
        return False


def _abstention(options: Options, labels: Labels, names: Classes, columns: int) -> dict[str, Any]:
    given = None if Detector.named_by(options.abstain) else options.abstain
    if given is None or abstains_by_probability(options):
        return {} if given is None else {"abstain_below": float(given)}
    with refusing(f"--abstain is {given!r}", "Give a class, a probability between 0 and 1, or output:KEY."):
        place = range(columns)[names.places[str(given)] if str(given) in names.places else int(str(given))]
    if place in labels:
        raise InputError(f"Class {place} is both the abstention and a label. Leave those samples out.")
    return {"abstain_class": place}


def _targets(
    given: Any, labels: Labels, rows: Rows | None, names: Classes, classes: int
) -> tuple[str, Labels]:
    if isinstance(given, str) and given == "next":
        return "the class after the label", (labels + 1) % classes
    names_a_class = isinstance(given, str) and (given in names.places or given.lstrip("-").isdigit())
    if names_a_class or isinstance(given, Real):
        return f"class {given}", names.indices_of_goal(np.array([given])).repeat(len(labels))
    if isinstance(given, str | os.PathLike):
        fix = "Give a class, next, or an .npy file of classes."
        with refusing(f"The target {given} cannot be read", fix):
            given = np.lib.format.open_memmap(Path(given).expanduser(), mode="r")
    targets = names.indices_of_goal(as_array(given, "targets"))
    if rows is not None and len(targets) <= rows.max():
        raise InputError(
            f"There are {len(targets)} targets, but the samples are drawn from all the data, and are not its "
            f"first {len(labels)}. Give a target for each row of the data."
        )
    targets = targets[: len(labels)] if rows is None else targets[rows]
    if len(targets) < len(labels):
        raise InputError(f"There are {len(targets)} targets for {len(labels)} samples. Give one for each.")
    return f"each sample's target (sha256 {hashlib.sha256(targets.tobytes()).hexdigest()[:12]})", targets
