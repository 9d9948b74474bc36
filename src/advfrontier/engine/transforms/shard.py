"""The search of one shard, from its clean pass to its verified winners."""

import time

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.engine.transforms.arena import Arena
from advfrontier.engine.transforms.box_recipes import FewParameters, Fields
from advfrontier.engine.transforms.effort import Effort
from advfrontier.engine.transforms.family import FieldFamily, ImageFamily
from advfrontier.engine.transforms.judge import Judge
from advfrontier.engine.transforms.outcome import Part, Stage
from advfrontier.engine.transforms.patch import Patch
from advfrontier.engine.transforms.patch_recipe import Patches
from advfrontier.runs.table import Status


def search_shard(
    judge: Judge,
    family: ImageFamily,
    shard: range,
    status: NDArray[np.int8],
    effort: Effort,
    seed: tuple[int, ...],
) -> Part:
    """`status` is from the clean pass, and leaves some samples to attack."""
    attacked, inputs = np.flatnonzero(status == Status.UNFINISHED), judge.inputs(shard)
    arena = Arena(judge, family, inputs.of_rows(torch.from_numpy(attacked).to(inputs.clean.device)), seed)
    recipe = (
        Patches if isinstance(family, Patch) else Fields if isinstance(family, FieldFamily) else FewParameters
    )
    stages = []
    for step in recipe(arena, effort).steps():
        rows, standing = arena.fallen() if step.shrinks else arena.standing(), len(arena.standing())
        began = time.perf_counter()
        if len(rows):
            step.search(rows)
        broke = standing - len(arena.standing())
        stages.append(Stage(step.name, step.access, len(rows), broke, time.perf_counter() - began))

    broken = _verify(arena)
    failed = (arena.strength.isfinite() | (arena.garbled > 0)).cpu().numpy()
    part = Part.unsearched(status.copy(), family.size)
    part.status[attacked] = np.select([broken, failed], [Status.BROKEN, Status.ERROR], Status.UNBROKEN)
    part.queries[attacked], part.dead[attacked] = (
        arena.queries.cpu().numpy(),
        arena.live_balance.cpu().numpy() < 0,
    )
    return Part(part.status, arena.winner.cpu().numpy()[broken], part.queries, part.dead, tuple(stages))


def _verify(arena: Arena) -> NDArray[np.bool_]:
    """The weakest success lies on the boundary, so the first takes its place should it not hold."""
    passed = torch.zeros_like(arena.everyone, dtype=torch.bool)
    rows = arena.fallen()
    for parameters in (arena.winner, arena.first_winner):
        arena.winner[rows] = parameters[rows]
        passed[rows] = arena.judge.verified(
            arena.family, arena.inputs.of_rows(rows), parameters[rows], again=True
        )
        rows = rows[~passed[rows]]
    return passed.cpu().numpy()
