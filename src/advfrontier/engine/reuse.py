"""The rule for reusing stored results, since no digest can cover all that a model depends on.

1. The model must still give the stored clean outputs, and be fooled by the stored points. Otherwise it is
   another model.
2. Its digest must be the stored one too. Otherwise it may differ where nothing was stored, and all is
   searched again.
3. Whatever ended in an error is searched again.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.engine.problem import CLEAN_ROWS, Problem
from advfrontier.errors import ModelError, ran_out_of_memory
from advfrontier.models.model import seed_models
from advfrontier.runs.doubles import in_precision_of
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import CLEAN_DRAWS, Manifest
from advfrontier.runs.packing import with_clean
from advfrontier.runs.store import Arrays, DamagedRecordError, Record
from advfrontier.runs.table import NO_CLASS, Status, as_float32
from advfrontier.threats.goal import Goal, margin_of

_DEVIATIONS = 7
"""Chance alone goes beyond so many standard errors once in 10^11 logits."""
_LEAST_FOOLED = 20
"""Of `CLEAN_DRAWS`. A point that fools half of all draws falls short of this once in 10^10."""
_STRETCH = 1e-3


def stored_differences(problem: Problem, folder: RunFolder, manifest: Manifest) -> list[str]:
    """How the model departs from the results of a run on the same data and goal, in the user's terms."""
    try:
        return _first_difference(problem, folder, manifest, manifest.layout.batch_rows)
    except ModelError as error:
        if not ran_out_of_memory(error):
            raise
    return _first_difference(problem, folder, manifest, min(CLEAN_ROWS, manifest.layout.batch_rows))


def _first_difference(problem: Problem, folder: RunFolder, manifest: Manifest, batch_rows: int) -> list[str]:
    for shard, rows in manifest.own_shards().items():
        seed_models(rows.start)
        raw = problem.samples.raw(rows)
        inputs = _usable(folder.inputs_file(shard), manifest.stamp(rows.start, "inputs"), "logits")
        if inputs and (changed := _changed_outputs(problem, manifest, raw, inputs["logits"], batch_rows)):
            return [f"what the model does (it gives other outputs, as for sample {rows[changed[0]]})"]
        for norm in manifest.settings.norms:
            stamp = manifest.stamp(rows.start, norm)
            unit = _usable(folder.result_file(shard, norm), stamp, "point", "distance")
            if unit and (failed := _failed_points(problem, manifest, raw, rows, unit, batch_rows)):
                return [
                    f"what the model does (the {norm} point of sample {rows[failed[0]]} no longer fools it)"
                ]
    return []


def _usable(path: Path, stamp: str, *names: str) -> Arrays | None:
    """What cannot be read is recomputed, and so needs no check."""
    with suppress(DamagedRecordError):
        if (record := Record.read(path, names.__contains__, stamp)) and len(record.arrays) == len(names):
            return record.arrays
    return None


def _as_given(problem: Problem, raw: np.ndarray) -> Tensor:
    return torch.from_numpy(raw if problem.classifier.takes_exactly(raw) else as_float32(raw)).flatten(1)


def _draws(problem: Problem, points: Tensor, batch_rows: int) -> Tensor:
    """`[draws, points, classes]`, with one draw unless the model is random."""
    classifier, points = problem.classifier, points.to(problem.classifier.model.device)
    draws = range(CLEAN_DRAWS if classifier.is_random else 1)
    return torch.stack([classifier.true_logits(points, batch_rows).cpu() for _ in draws])


def _changed_outputs(
    problem: Problem, manifest: Manifest, raw: np.ndarray, logits: np.ndarray, batch_rows: int
) -> list[int]:
    """The rows, among those that had an output. A random model's mean is compared with the stored mean."""
    rows = np.flatnonzero(np.isfinite(logits).all(1))
    stored, draws = (
        torch.from_numpy(logits[rows]),
        _draws(problem, _as_given(problem, raw), batch_rows)[:, rows],
    )
    if stored.shape != draws.shape[1:] or not len(rows):
        return rows.tolist()
    gaps = draws - stored
    allowed = torch.from_numpy(manifest.model.rounding_at(stored.abs().amax(1, keepdim=True).numpy()))
    if len(draws) > 1:
        # A shift that is too small to show in one sample may show in the mean of them all.
        if not (gaps.mean((0, 1)).abs() <= allowed.mean() + _by_chance(gaps.mean(1))).all():
            return rows.tolist()
        allowed = allowed + _by_chance(gaps)
    return [int(row) for row in rows[~(gaps.mean(0).abs() <= allowed).all(1).numpy()]]


def _by_chance(draws: Tensor) -> Tensor:
    """How far apart two means of so many draws can be. The second term allows for rare outcomes."""
    widest = (draws - draws.mean(0)).abs().max()
    return _DEVIATIONS * (draws.std(0) * math.sqrt(2 / len(draws)) + 3 * widest / len(draws))


def _failed_points(
    problem: Problem, manifest: Manifest, raw: np.ndarray, rows: range, unit: Arrays, batch_rows: int
) -> list[int]:
    """A point at a step of the model may fall on its other side by rounding, so each has a second try."""
    pending = np.flatnonzero(np.isfinite(unit["distance"]) & (unit["distance"] > 0))
    clean, device = _as_given(problem, raw), problem.classifier.model.device
    targets = None if problem.targets is None else torch.from_numpy(problem.targets[rows, None])
    everyone = Goal(problem.data.goal, torch.from_numpy(problem.labels[rows, None]), targets)
    for stretch in (0, _STRETCH):
        if not len(pending):
            break
        points, origins = (
            torch.from_numpy(with_clean(unit["point"][pending], as_float32(raw[pending]))),
            clean[pending],
        )
        if stretch:
            points = problem.domain.stretched(points.to(device), origins.float().to(device), stretch).cpu()
        given = in_precision_of(raw[pending], points.numpy(), problem.data.domain)
        draws = _draws(problem, _as_given(problem, given), batch_rows)
        goal = everyone.of_rows(torch.from_numpy(pending))
        margins = torch.cat([margin_of(goal.view(logits), goal.defended) for logits in draws], 1)
        fooled = (margins < manifest.model.tolerance).sum(1).numpy()
        pending = pending[fooled < min(_LEAST_FOOLED, len(draws))]
    return [int(row) for row in pending]


def reopen(
    folder: RunFolder, manifest: Manifest, has_same_digest: bool, shares_points: bool
) -> dict[str, int]:
    """Make whatever cannot be reused due again. Returns by norm for how many samples the results are kept."""
    norms, shards = manifest.settings.norms, manifest.own_shards()
    due = {*_lost(folder, manifest), *_spoilt(folder, manifest)}
    if not has_same_digest:
        progress.say("The model's code or what it holds has changed, so every sample is searched again.")
        folder.remove_conclusions()
        due = set(product(shards, norms))
    for shard in {shard for shard, _ in due}:
        inputs = _usable(
            folder.inputs_file(shard), manifest.stamp(shards[shard].start, "inputs"), "predicted"
        )
        if inputs and NO_CLASS in inputs["predicted"]:
            due |= set(product([shard], norms))
    together = set(norms) - manifest.settings.threats.keys() if shares_points else set()
    due |= {(shard, other) for shard, norm in due if norm in together for other in together}
    for shard, norm in due:
        _set_aside(folder, shard, norm, manifest.stamp(shards[shard].start, norm))
    kept = dict.fromkeys(norms, 0)
    for (shard, rows), norm in product(shards.items(), norms):
        if _usable(folder.unit_file(shard, norm), manifest.stamp(rows.start, norm), "status"):
            kept[norm] += len(rows)
    return {norm: count for norm, count in kept.items() if count}


def count_need_as_overhead(folder: RunFolder, manifest: Manifest) -> None:
    """Before a search by need goes on under a budget. Its points stay, and each sample has the whole budget.

    Repeating this changes nothing, so it may be interrupted.
    """
    for shard, norm in product(manifest.own_shards(), manifest.settings.norms):
        if unit := Record.read(path := folder.unit_file(shard, norm)):
            overhead = Counter(unit.metadata["overhead"]) + Counter(
                {"by need": int(unit.arrays["queries"].sum())}
            )
            counts = {name: np.zeros_like(unit.arrays[name]) for name in ("queries", "backward")}
            Record(unit.arrays | counts, unit.metadata | {"budget": 0, "overhead": dict(overhead)}).write(
                path
            )


def _lost(folder: RunFolder, manifest: Manifest) -> Iterator[tuple[int, str]]:
    for shard, rows in manifest.own_shards().items():
        if manifest.complete and not (path := folder.inputs_file(shard)).exists():
            progress.say(f"{path} is missing, and is computed again.")
        for norm in manifest.settings.norms:
            if not (path := folder.unit_file(shard, norm)).exists():
                if manifest.complete:
                    progress.say(f"{path} is missing, and is computed again.")
                    yield shard, norm
            elif Record.resume(path, manifest.stamp(rows.start, norm)) is None:
                path.unlink()
                yield shard, norm


def _spoilt(folder: RunFolder, manifest: Manifest) -> list[tuple[int, str]]:
    """If any sample ended in an error, each unit that met a fault of the model's, which may have passed."""
    errors, faults = [], []
    for (shard, rows), norm in product(manifest.own_shards().items(), manifest.settings.norms):
        if unit := _usable(
            folder.unit_file(shard, norm), manifest.stamp(rows.start, norm), "status", "non_finite"
        ):
            errors += [(shard, norm)] if Status.ERROR in unit["status"] else []
            faults += [(shard, norm)] if unit["non_finite"].any() else []
    if errors:
        progress.say("Some samples had ended in an error, so their shards are searched again.")
    return errors and errors + faults


def _set_aside(folder: RunFolder, shard: int, norm: str, stamp: str) -> None:
    """Until it has been searched again, its points are reported as those of an unfinished unit."""
    folder.probes_file(norm).unlink(missing_ok=True)
    if unit := Record.read(path := folder.unit_file(shard, norm), lambda name: "/" not in name, stamp):
        Record(unit.arrays, unit.metadata | {"budget": 0}).write(folder.partial_file(shard, norm))
        path.unlink()
