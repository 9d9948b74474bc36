"""One threat against one problem, a file at a time, and the way back from the files to the inputs."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier import progress
from advfrontier.config.quantities import whole_number
from advfrontier.config.threats import TransformSpec
from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms import store
from advfrontier.engine.transforms.catalogue import family_of
from advfrontier.engine.transforms.effort import EFFORTS
from advfrontier.engine.transforms.family import Family, ImageFamily
from advfrontier.engine.transforms.fitting import Fitter
from advfrontier.engine.transforms.judge import Judge, judging
from advfrontier.engine.transforms.outcome import (
    Outcome,
    Part,
    findings_on_gradients,
    findings_on_status,
    merged,
)
from advfrontier.engine.transforms.shard import search_shard
from advfrontier.engine.transforms.universal import Universal
from advfrontier.errors import InputError, ModelError, TimeUpError, unknown_choice
from advfrontier.models.model import seed_models
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.runs.store import DamagedRecordError
from advfrontier.runs.table import Status

_NOMINAL_QUERIES = 1000


def attack(
    problem: Problem,
    name: str,
    spec: TransformSpec,
    folder: Path,
    *,
    seed: int,
    tier: str,
    deadline: Deadline,
) -> Outcome:
    """Search whatever `folder` does not hold yet. Past `deadline`, the rest is left unfinished."""
    if tier not in EFFORTS:
        raise unknown_choice("tier", tier, EFFORTS)
    family = family_of(problem, name, spec)
    header = store.Header.of(problem, name, spec, whole_number(seed, "seed", 0), tier)
    parts, crashes = [], []
    progress.begin(_NOMINAL_QUERIES * problem.data.samples)
    with judging(problem, deadline) as judge:
        for span in store.spans_of(problem, family):
            status = np.full(len(span), Status.UNFINISHED, np.int8)
            with progress.part(
                f"{name}, samples {span.start}-{span.stop - 1}", size := _NOMINAL_QUERIES * len(span)
            ):
                judge.on_queries = _advancing(size)
                try:
                    part = _stored(folder, header, span, judge, family)
                    if part is None:
                        part = _searched(header, name, span, status, judge, family)
                        store.write_part(folder, header, span, part)
                except TimeUpError:
                    part = Part.unsearched(status, family.size)
                except ModelError as error:
                    crashes.append(str(error))
                    status[status == Status.UNFINISHED] = Status.ERROR
                    part = Part.unsearched(status, family.size)
            parts.append((replace(part, parameters=part.parameters[:0].copy()), _strengths(family, part)))

    status, queries, dead = (
        np.concatenate([getattr(part, column) for part, _ in parts])
        for column in ("status", "queries", "dead")
    )
    stages = merged([stage for part, _ in parts for stage in part.stages])
    findings = (
        *findings_on_status(name, status, crashes[0] if crashes else None),
        *findings_on_gradients(problem, name, family, status, dead, stages),
    )
    if family.limit is None:
        return Outcome(status, None, None, family.unit, queries, stages, findings)
    strength = np.concatenate([strengths for _, strengths in parts])
    return Outcome(status, strength, float(family.limit), family.unit, queries, stages, findings)


def rebuild(problem: Problem, folder: Path) -> NDArray[np.float32]:
    """The winning inputs, each verified again, shaped like the data. Clean inputs stand in for the rest."""
    folder, fix = Path(folder), "Run the audit to its end, on the same model and data."
    try:
        if (first := store.read_file(store.file_of(folder, 0))) is None:
            raise DamagedRecordError(f"{folder} holds no results of a transformation.")
        ((name, spec),) = first[0].threat.transforms().items()
        family, header = (
            family_of(problem, name, spec),
            store.Header.of(problem, name, spec, first[0].seed, first[0].tier),
        )
        points = problem.samples.flat(range(problem.data.samples)).copy()
        with judging(problem, NO_DEADLINE) as judge:
            for span in store.spans_of(problem, family):
                seed_models(span.start)
                if (part := store.read_part(folder, header, span, judge, family)) is None:
                    raise DamagedRecordError(f"{folder} lacks the samples from {span.start}.")
                for inputs, parameters in store.winners(judge, family, span, part):
                    points[inputs.ids] = family.points(inputs.clean, parameters).cpu().numpy()
    except DamagedRecordError as error:
        raise InputError(f"{_cause(error)} {fix}") from error
    return points.reshape(-1, *problem.data.shape)


def _stored(folder: Path, header: store.Header, span: range, judge: Judge, family: Family) -> Part | None:
    try:
        seed_models(span.start)
        return store.read_part(folder, header, span, judge, family)
    except DamagedRecordError as error:
        progress.say(f"{_cause(error)} It will be recomputed.")
        return None


def _searched(
    header: store.Header, name: str, span: range, status: NDArray[np.int8], judge: Judge, family: Family
) -> Part:
    """Fills `status` in from the clean pass first, so that it outlasts an interruption."""
    shards = store.shards_of(judge.problem) if isinstance(family, Universal) else [span]
    for shard in shards:
        judge.check_time()
        status[shard.start - span.start : shard.stop - span.start] = judge.clean_status(shard)
    if Status.UNFINISHED not in status:
        return Part.unsearched(status, family.size)
    effort, seed = EFFORTS[header.tier], (header.seed, zlib.crc32(name.encode()))
    seed_models(zlib.crc32(f"{seed} {span.start}".encode()))
    if isinstance(family, Universal):
        return Fitter(judge, family, shards, status).run(effort, seed)
    assert isinstance(family, ImageFamily)
    return search_shard(judge, family, span, status, effort, seed)


def _strengths(family: Family, part: Part) -> NDArray[np.float64]:
    """From the parameters alone, so that no stored figure can disagree with them."""
    strength = np.where(part.status == Status.UNBROKEN, np.inf, 0.0)
    if isinstance(family, ImageFamily):
        found = family.strength(torch.from_numpy(part.parameters).to(family.canvas.device)).cpu().numpy()
        strength[part.status == Status.BROKEN] = np.clip(
            found.astype(float), np.finfo(np.float32).tiny, family.limit
        )
    return strength


def _advancing(size: int) -> Callable[[int], None]:
    """A search's cost is not known beforehand, so the bar nears the part's end and never passes it."""
    left = size

    def advance(queries: int) -> None:
        nonlocal left
        step = min(queries * left // size, left)
        left -= step
        progress.advance(step)

    return advance


def _cause(error: DamagedRecordError) -> str:
    return str(error).partition(" Run the same evaluation")[0]
