"""Every earlier format, brought up to today's as it is read. No other module knows of one.

A step takes the plain content of a file in one version, and returns it in the next. The file on disk
stays as it is. A step states its own constants, since it describes a format that no longer changes.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Document = dict[str, Any]


def _apply(steps: Mapping[int, Callable[[Document], Document]], document: Document) -> Document:
    """`steps` is by the version that each takes."""
    while (version := document["version"]) in steps:
        document = steps[version](document) | {"version": version + 1}
    return document


def _manifest_1_to_2(old: Document) -> Document:
    """Inputs lay in the unit box, and any wrong class was a success."""
    data = {"domain": {"low": [0.0], "high": [1.0]}, "goal": {"target": None}} | old["data"]
    return {"doubts": []} | old | {"data": data}


def _manifest_2_to_3(old: Document) -> Document:
    """No backward pass was repaired, and nothing checked the results."""
    return {"reviewed": False} | old | {"model": {"repairs": [], "fidelity": None} | old["model"]}


def manifest(document: Document) -> Document:
    return _apply({1: _manifest_1_to_2, 2: _manifest_2_to_3}, document)


def sweep(document: Document) -> Document:
    return document | {"problem": manifest(document["problem"])}


def _review_1_to_2(old: Document) -> Document:
    return old | {"norms": {norm: {"challengers": 1} | one for norm, one in old["norms"].items()}}


def review(document: Document, has_steps: Callable[[], bool]) -> Document:
    """With the first set of challengers, instability was not held against a model that rounds."""
    document = _apply({1: _review_1_to_2}, document)
    for one in document["norms"].values():
        if one["challengers"] == 1 and "instability" in one["indicators"] and has_steps():
            one["indicators"]["instability"]["limit"] = None
    return document


def network(document: Document) -> Document:
    """Version 1, which need not state its number, has no strided blocks."""
    return _apply({1: lambda old: {"strided": False} | old}, {"version": 1} | document)


def record_metadata(metadata: Document, stamp: str) -> Document:
    """A shard from before stamps is taken to belong where it lies."""
    return {"stamp": stamp} | metadata


def is_short_unit(names: Collection[str]) -> bool:
    """Whether these are the arrays of a unit from before the three that `unit_arrays` adds."""
    is_unit = {"status", "distance", "solver"} <= set(names)
    return is_unit and not {"backward", "stretched", "milestones"} <= set(names)


def unit_arrays(arrays: dict[str, NDArray[Any]], budget: int) -> dict[str, NDArray[Any]]:
    """The distance at a milestone below the budget is unknown. From the budget on, it is the last."""
    queries = np.outer(10 ** np.arange(6), (10, 15, 20, 30, 50, 70)).ravel()
    milestones = np.where(queries < budget, np.nan, arrays["distance"][:, None]).astype(np.float32)
    counts = {name: np.zeros(len(milestones), np.int64) for name in ("backward", "stretched")}
    return {"milestones": milestones, **counts, **arrays}
