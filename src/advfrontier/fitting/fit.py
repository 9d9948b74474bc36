"""From the pools of some models to nested tiers."""

from collections.abc import Sequence

import numpy as np

from advfrontier.engine.schedule import SolverRun
from advfrontier.engine.tier_file import Allocation
from advfrontier.errors import InputError
from advfrontier.fitting.full_pool import RUN_QUERIES
from advfrontier.fitting.trajectories import Trajectories
from advfrontier.metrics.allocation import Constraint, allocate_greedily
from advfrontier.metrics.areas import aoi_losses

QUERIES_PER_LEVEL = 100


def fit_tiers(
    pools: Sequence[Trajectories], runs: Sequence[SolverRun], tiers: Sequence[int]
) -> list[Allocation]:
    """The runs that get any queries, those of the earliest tier first."""
    runs = [run for run in runs if all(pool.has(run) for pool in pools)]
    amounts = range(0, RUN_QUERIES + 1, QUERIES_PER_LEVEL)
    losses = [
        aoi_losses(np.array([[pool.of_allocation({run: q}) for q in amounts] for run in runs]), pool.frontier)
        for pool in pools
    ]
    totals = [tier // QUERIES_PER_LEVEL for tier in tiers]
    levels = allocate_greedily(np.concatenate(losses, 2), constraints_of(runs), totals) if runs else None
    if levels is None or not levels[0].any():
        raise InputError(
            f"No run breaks any sample in {pools[0].norm} within {tiers[0]} queries. Raise the first "
            "--tier, or fit on models that classify more samples correctly."
        )
    chosen = [
        Allocation(**run._asdict(), queries=tuple((QUERIES_PER_LEVEL * column).tolist()))
        for run, column in zip(runs, levels.T, strict=True)
        if column.any()
    ]
    return sorted(chosen, key=lambda run: run.queries.count(0))


def constraints_of(runs: Sequence[SolverRun]) -> list[Constraint]:
    """A target gets no more than the one before it, and a restart nothing before its base run."""
    return [
        Constraint(
            not_above=runs.index(run._replace(target=run.target - 1)) if run.target > 1 else None,
            after=runs.index(SolverRun(run.solver)) if run.restart else None,
        )
        for run in runs
    ]
