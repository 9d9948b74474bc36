"""The per-sample columns of a run, gathered from its shards."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.store import REAL, Record, does_not_fit

NO_CLASS = -1
MILESTONES = np.array([step * 10**power for power in range(6) for step in (10, 15, 20, 30, 50, 70)])
"""The numbers of queries after which a unit records each distance."""
_COUNTS = ("queries", "live_gradients", "detours", "non_finite", "rejected", "stretched")
_CLEAN = ("label", "predicted")


class Status(IntEnum):
    MISCLASSIFIED = 0
    BROKEN = 1
    UNBROKEN = 2
    UNFINISHED = 3
    ERROR = 4


class _UnitMetadata(BaseModel, defer_build=True):
    budget: int
    solvers: list[str]
    overhead: dict[str, int]
    seconds: float
    stages: dict[str, tuple[Literal["gradients", "queries"], int, int, float]] = {}


class StageTotals(NamedTuple):
    access: Literal["gradients", "queries"]
    tried: int = 0
    broke: int = 0
    seconds: float = 0.0


@dataclass
class CleanTable:
    label: NDArray[np.int64]
    predicted: NDArray[np.int64]
    """`NO_CLASS` where the output was not finite. Both columns have it where a shard was never begun."""

    @classmethod
    def read(cls, folder: RunFolder, manifest: Manifest) -> Self:
        """The files are checked first, so that a damaged count of samples takes no memory."""
        shards, parts = manifest.shards(), []
        if (beyond := folder.inputs_file(len(shards))).exists():
            raise does_not_fit(beyond)
        for shard, samples in enumerate(shards):
            path, stamp = folder.inputs_file(shard), manifest.stamp(samples.start, "inputs")
            if record := Record.read(path, _CLEAN.__contains__, stamp):
                parts.append((samples, record.whole_columns(path, _CLEAN, len(samples))))
        table = cls(*np.full((2, manifest.data.samples), NO_CLASS, np.int64))
        for rows, part in parts:
            table.label[rows.start : rows.stop], table.predicted[rows.start : rows.stop] = part
        return table


@dataclass
class NormTable:
    columns: dict[str, NDArray[Any]]
    overhead: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    stages: dict[str, StageTotals] = field(default_factory=dict)
    """Those of a threat's search, or those that followed the first search in a norm."""

    @classmethod
    def read(cls, folder: RunFolder, manifest: Manifest, norm: str, clean: CleanTable) -> Self:
        """Whatever has not had the run's whole budget is unfinished."""
        wrong = (clean.predicted != clean.label) & (clean.predicted != NO_CLASS)
        count = manifest.data.samples
        columns: dict[str, NDArray[Any]] = {
            "status": np.where(wrong, Status.MISCLASSIFIED, Status.UNFINISHED),
            "distance": np.where(wrong, 0.0, np.nan),
            "predicted": clean.predicted.copy(),
            "solver": np.full(count, "", dtype=object),
            **{name: np.zeros(count, np.int64) for name in _COUNTS},
        }
        table = cls(columns)
        for shard, samples in enumerate(manifest.shards()):
            path, stamp = folder.result_file(shard, norm), manifest.stamp(samples.start, norm)
            if (record := Record.read(path, columns.__contains__, stamp)) is None:
                continue
            part, metadata = record.arrays, _checked_metadata(record, path, len(samples))
            part["solver"] = np.array(metadata.solvers, dtype=object)[part["solver"].astype(np.int64)]
            if metadata.budget < manifest.budget:
                attacked = np.isin(part["status"], (Status.BROKEN, Status.UNBROKEN))
                part["status"] = np.where(attacked, Status.UNFINISHED, part["status"])
                part["distance"] = np.where(np.isinf(part["distance"]), np.nan, part["distance"])
            for name, values in part.items():
                columns[name][samples.start : samples.stop] = values
            table.overhead.update(metadata.overhead)
            table.seconds += metadata.seconds
            for name, (access, *figures) in metadata.stages.items():
                _, *before = table.stages.get(name, StageTotals(access))
                table.stages[name] = StageTotals(access, *map(operator.add, before, figures))
        return table


def _checked_metadata(unit: Record, path: Path, rows: int) -> _UnitMetadata:
    others = {"predicted", "queries", *unit.arrays} - {"distance"}
    status, solver, *_ = unit.whole_columns(path, ("status", "solver", *others), rows)
    distance = unit.array(path, "distance", REAL, rows)
    try:
        metadata = _UnitMetadata.model_validate(unit.metadata)
    except ValidationError as error:
        raise does_not_fit(path) from error
    is_sound = np.select(
        [status == Status.MISCLASSIFIED, status == Status.BROKEN, status == Status.UNBROKEN],
        [distance == 0, (distance >= 0) & (distance < np.inf), distance == np.inf],
        np.isin(status, (Status.UNFINISHED, Status.ERROR)),
    )
    if not (is_sound & (solver >= 0) & (solver < len(metadata.solvers))).all():
        raise does_not_fit(path)
    return metadata


def as_float32(raw: NDArray[Any]) -> NDArray[np.float32]:
    """A fresh array, in which uint8's 0..255 has become 0..1."""
    with np.errstate(over="ignore"):
        values = raw.astype(np.float32, order="C")
    return values / np.float32(255) if raw.dtype == np.uint8 else values
