"""A threat's folder: one file for each part of the samples. docs/threats.md describes the format."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from advfrontier.config.documents import Strict
from advfrontier.config.threats import TransformSpec, TransformThreats
from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms.family import Family
from advfrontier.engine.transforms.judge import Inputs, Judge
from advfrontier.engine.transforms.outcome import Part, Stage
from advfrontier.engine.transforms.universal import Universal
from advfrontier.errors import InputError
from advfrontier.runs.manifest import DataMetadata, ModelMetadata, subject_differences
from advfrontier.runs.store import DamagedRecordError, Record
from advfrontier.runs.table import Status

VERSION: Final = 1
_COLUMNS = {"status": np.int8, "queries": np.int64, "dead": np.bool_}
_FINISHED = (Status.MISCLASSIFIED, Status.BROKEN, Status.UNBROKEN, Status.ERROR)


class Header(Strict):
    format: Literal["advfrontier-transform"] = "advfrontier-transform"
    version: Literal[1] = VERSION
    threat: TransformThreats
    """Holds one."""
    seed: int
    tier: str
    model: ModelMetadata
    data: DataMetadata
    preprocessing: tuple[str, ...]
    first_sample: int = 0
    stages: tuple[Stage, ...] = ()

    @classmethod
    def of(cls, problem: Problem, name: str, spec: TransformSpec, seed: int, tier: str) -> "Header":
        threat, steps = TransformThreats.model_validate({name: spec}), problem.classifier.preprocessing.steps
        return cls(
            threat=threat,
            seed=seed,
            tier=tier,
            model=problem.model_metadata(),
            data=problem.data,
            preprocessing=steps,
        )

    def differences(self, other: "Header") -> list[str]:
        found = subject_differences(self.model, self.data, other.model, other.data)
        found += ["the model's backward pass"] * (
            ("surrogate" in self.model.repairs) != ("surrogate" in other.model.repairs)
        )
        names = ("threat", "seed", "tier", "preprocessing")
        return found + [f"the {name}" for name in names if getattr(self, name) != getattr(other, name)]


def shards_of(problem: Problem) -> list[range]:
    count, size = problem.data.samples, min(max(2**19 // math.prod(problem.data.shape), 16), 128)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def spans_of(problem: Problem, family: Family) -> list[range]:
    """The samples of each file. A universal perturbation cannot be cut up."""
    return [range(problem.data.samples)] if isinstance(family, Universal) else shards_of(problem)


def file_of(folder: Path, first_sample: int) -> Path:
    return folder / f"{first_sample:09d}.safetensors"


def write_part(folder: Path, header: Header, span: range, part: Part) -> None:
    metadata = header.model_copy(update={"first_sample": span.start, "stages": part.stages})
    arrays = {name: getattr(part, name) for name in (*_COLUMNS, "parameters")}
    Record(arrays, metadata.model_dump(mode="json", exclude_none=True)).write(file_of(folder, span.start))


def read_file(path: Path) -> tuple[Header, dict[str, Any]] | None:
    record = Record.read(path)
    if record is None:
        return None
    version = record.metadata.get("version") if isinstance(record.metadata, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade advfrontier.")
    try:
        header = Header.model_validate(record.metadata)
    except ValidationError as error:
        raise DamagedRecordError(f"{path} is damaged.") from error
    if len(header.threat.transforms()) != 1:
        raise DamagedRecordError(f"{path} is damaged.")
    return header, record.arrays


def read_part(folder: Path, wanted: Header, span: range, judge: Judge, family: Family) -> Part | None:
    """None if it was never written. Raises `DamagedRecordError` unless every winner verifies again."""
    path = file_of(folder, span.start)
    if (stored := read_file(path)) is None:
        return None
    header, arrays = stored
    if differences := header.differences(wanted):
        raise DamagedRecordError(f"{path} differs in {'; '.join(differences)}.")
    if header.first_sample != span.start or not _is_well_formed(arrays, span, family):
        raise DamagedRecordError(f"{path} is damaged.")
    part = Part(**arrays, stages=header.stages)
    for inputs, parameters in winners(judge, family, span, part):
        if len(failed := inputs.ids[~judge.verified(family, inputs, parameters, again=True).cpu().numpy()]):
            raise DamagedRecordError(f"The parameters in {path} for sample {failed[0]} do not verify.")
    return part


def winners(judge: Judge, family: Family, span: range, part: Part) -> Iterator[tuple[Inputs, Tensor]]:
    """The broken samples with their parameters, a shard at a time."""
    broken = span.start + np.flatnonzero(part.status == Status.BROKEN)
    for shard in shards_of(judge.problem) if isinstance(family, Universal) else [span]:
        if len(places := np.flatnonzero((broken >= shard.start) & (broken < shard.stop))):
            inputs = judge.inputs(shard)
            rows = torch.from_numpy(broken[places] - shard.start).to(inputs.clean.device)
            parameters = part.parameters[0 * places if isinstance(family, Universal) else places]
            yield inputs.of_rows(rows), torch.from_numpy(parameters).to(inputs.clean.device)


def _is_well_formed(arrays: dict[str, Any], span: range, family: Family) -> bool:
    if set(arrays) != {*_COLUMNS, "parameters"}:
        return False
    if any(
        (arrays[name].shape, arrays[name].dtype) != ((len(span),), kind) for name, kind in _COLUMNS.items()
    ):
        return False
    status, parameters = arrays["status"], arrays["parameters"]
    is_shared = isinstance(family, Universal) and np.isin(status, (Status.BROKEN, Status.UNBROKEN)).any()
    rows = 1 if is_shared else np.sum(status == Status.BROKEN)
    return bool(np.isin(status, _FINISHED).all()) and (parameters.shape, parameters.dtype) == (
        (rows, family.size),
        np.float32,
    )
