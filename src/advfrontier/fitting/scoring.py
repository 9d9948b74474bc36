"""The fitted tiers beside the published ones, the best single solver and the race, at equal queries."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from advfrontier.engine.choice import published_tiers, solver_alone
from advfrontier.engine.tier_file import TierFile
from advfrontier.fitting.trajectories import Trajectories
from advfrontier.frontiers.fit_scores import Score
from advfrontier.metrics.areas import aoi, excess
from advfrontier.metrics.curves import Floats

_FITTED = "fitted tiers"


def budgets_to_score(tiers: Sequence[int]) -> list[int]:
    return sorted({*tiers, *(queries for queries in (1000, 2000) if queries < tiers[0])})


def rivals(fitted: TierFile, fit: Sequence[Trajectories], solvers: Sequence[str]) -> dict[str, TierFile]:
    """The single solver is the best over all tiers on the fitting models, with its targets and restarts."""

    def merit(solver: str) -> float:
        file = solver_alone(solver)
        return sum(aoi(pool.of_ensemble(file, tier), pool.frontier) for pool in fit for tier in fitted.tiers)

    best = max(solvers, key=merit)
    return {_FITTED: fitted, "published tiers": published_tiers(), f"{best} alone": solver_alone(best)}


def scores_on(
    pools: Mapping[str, Trajectories], files: Mapping[str, TierFile], budgets: Sequence[int], held_out: bool
) -> Iterator[Score]:
    """A rival that some pool does not cover has no score, since it would be short of queries."""
    for (method, file), queries in product(files.items(), budgets):
        if method == _FITTED or all(pool.covers(file, queries) for pool in pools.values()):
            for model, pool in pools.items():
                yield score_of(pool.of_ensemble(file, queries), pool, model, method, queries, held_out)


def score_of(
    found: Floats, pool: Trajectories, model: str, method: str, queries: int, held_out: bool
) -> Score:
    return Score(
        norm=pool.norm,
        model=model,
        held_out=held_out,
        method=method,
        queries=queries,
        aoi=aoi(found, pool.frontier),
        excess=excess(found, pool.frontier),
    )
