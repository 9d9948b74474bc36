"""Certifying a run's samples by bounds or by MILP, and adding the radii to its folder.

What the methods share: checking that a folder is of this problem, and storing work as it is done.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier import progress
from advfrontier.engine.evaluation import Request, run_evaluation
from advfrontier.engine.preparation import make_plan
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.errors import InputError
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.runs.certificates import stamp
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import DataMetadata, Manifest, ModelMetadata, subject_differences
from advfrontier.runs.store import Arrays, Record
from advfrontier.runs.table import Status, as_float32
from advfrontier.tasks.certify.bounds import (
    Claim,
    Region,
    certified_radius,
    first_layer_reach,
    full_precision,
    scale_of,
)
from advfrontier.tasks.certify.extraction import Extracted, extract
from advfrontier.tasks.certify.milp import check_fits_milp, exact_radius

_SECONDS_BETWEEN_WRITES = 10


def samples_to_open(stored: DataMetadata | None, asked: int | None) -> int | None:
    """A folder's data is known by the hash of all its samples, however few of them are certified."""
    return max(stored.samples, asked or 0) if stored else asked


def check_same(folder: RunFolder, model: ModelMetadata, data: DataMetadata, problem: Problem) -> None:
    folder.check_same(subject_differences(model, data, problem.model_metadata(), problem.data))


def among_first(count: int, rows: range, is_missing: NDArray[np.bool_]) -> list[int]:
    """The missing rows of a shard that are among the first so many samples of all."""
    return [row for row in np.flatnonzero(is_missing).tolist() if rows[row] < count]


class Sheet:
    """One file's arrays, as an earlier process left them. They are written now and then, and on leaving."""

    def __init__(self, path: Path, metadata: dict[str, Any], blank: Arrays) -> None:
        if (earlier := Record.resume(path, metadata)) is None:
            path.unlink(missing_ok=True)
        self._path, self._record = path, earlier or Record(blank, metadata)
        self.arrays = self._record.arrays
        self._written, self._is_behind = time.monotonic(), False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._write()

    def set(self, row: int, **values: float) -> None:
        for name, value in values.items():
            self.arrays[name][row] = value
        self._is_behind = True
        if time.monotonic() > self._written + _SECONDS_BETWEEN_WRITES:
            self._write()

    def _write(self) -> None:
        if self._is_behind:
            self._record.write(self._path)
        self._written, self._is_behind = time.monotonic(), False


def certify_run(
    request: Request,
    method: str,
    seconds: float,
    folder: RunFolder,
    deadline: Deadline = NO_DEADLINE,
) -> None:
    """`seconds` is MILP's limit for each sample. A new folder is given the default evaluation first."""
    earlier, norms = folder.existing_manifest(), list(request.norms or ())
    if earlier and (absent := [norm for norm in norms if norm not in earlier.settings.norms]):
        raise InputError(
            f"{folder.path} holds a run in {', '.join(earlier.settings.norms)}, with no {absent[0]}. Name "
            "one of its norms, or use another folder."
        )
    limit = samples_to_open(earlier.data if earlier else None, request.samples)
    with open_problem(request.model, request.data, limit, request.options) as problem:
        if earlier:
            check_same(folder, earlier.model, earlier.data, problem)
        model = extract(problem)
        if method == "milp":
            check_fits_milp(model.network)
        if earlier is None or _was_interrupted(earlier, request, folder):
            run_evaluation(replace(request, samples=limit), folder)
        with folder.locked(), torch.no_grad(), full_precision():
            manifest = folder.manifest()
            check_same(folder, manifest.model, manifest.data, problem)
            job = _Job(problem, model, folder, manifest, method, seconds if method == "milp" else math.inf)
            for norm in norms:
                job.run(norm, request.samples or manifest.data.samples, deadline)


def _was_interrupted(manifest: Manifest, request: Request, folder: RunFolder) -> bool:
    """Whether the folder holds a part of the very evaluation that a new one would be given."""
    plan, shards = make_plan(request), range(len(manifest.shards()))
    return (plan.settings, plan.budget) == (manifest.settings, manifest.budget) and not all(
        folder.unit_file(shard, norm).exists() for shard in shards for norm in manifest.settings.norms
    )


@dataclass(frozen=True)
class _Job:
    problem: Problem
    model: Extracted
    folder: RunFolder
    manifest: Manifest
    method: str
    seconds: float

    def run(self, norm: str, count: int, deadline: Deadline) -> None:
        manifest, owed = self.manifest, {}
        for shard, rows in enumerate(manifest.shards()):
            metadata = stamp(manifest.model, manifest.data, norm=norm, method=self.method, start=rows.start)
            blank = {"radius": np.full(len(rows), np.nan), "time_limit": np.zeros(len(rows))}
            sheet = Sheet(self.folder.certificate_file(shard, norm, self.method), metadata, blank)
            if missing := among_first(count, rows, sheet.arrays["time_limit"] < self.seconds):
                owed[shard] = sheet, rows, missing
        progress.begin(sum(len(missing) for *_, missing in owed.values()))

        reach = first_layer_reach(self.model.network, norm, scale_of(manifest.data)) if owed else {}
        for shard, (sheet, rows, missing) in owed.items():
            claims, leads = self._claims(rows, norm, reach), self._attack_points(shard, norm)
            with sheet:
                for row in missing:
                    deadline.check()
                    with progress.part(f"{self.method} in {norm}, sample {rows[row]}", 1):
                        radius, is_finished = self._prove(claims(row), leads.get(row))
                    best = np.fmax(radius, sheet.arrays["radius"][row])
                    sheet.set(row, radius=best, time_limit=math.inf if is_finished else self.seconds)

    def _claims(self, rows: range, norm: str, reach: dict[int, Tensor]) -> Callable[[int], Claim | None]:
        """For each row of a shard. A sample that the model gets wrong has none."""
        problem = self.problem
        raw, labels = problem.samples.raw(rows), problem.labels[rows]
        points = torch.from_numpy(raw if problem.classifier.takes_exactly(raw) else as_float32(raw))
        correct = problem.classify(rows, self.manifest.layout.batch_rows)[1] == labels

        def claim(row: int) -> Claim | None:
            point = points[row].flatten().double()
            region = Region.around(point, norm, problem.data)
            return Claim(self.model, point, int(labels[row]), region, reach) if correct[row] else None

        return claim

    def _attack_points(self, shard: int, norm: str) -> dict[int, Tensor]:
        wanted = {"point", "status"}.__contains__
        if self.method != "milp" or not (unit := Record.read(self.folder.result_file(shard, norm), wanted)):
            return {}
        broken = np.flatnonzero(unit.arrays["status"] == Status.BROKEN).tolist()
        return {row: torch.tensor(unit.arrays["point"][row]).double() for row in broken}

    def _prove(self, claim: Claim | None, lead: Tensor | None) -> tuple[float, bool]:
        if claim is None:
            return 0.0, True
        radius = certified_radius(claim, is_linear=self.method != "ibp")
        return exact_radius(claim, radius, self.seconds, lead) if self.method == "milp" else (radius, True)
