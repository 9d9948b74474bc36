"""How AOI grows with the queries spent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from advfrontier.frontiers.fit_scores import FitScores
from advfrontier.frontiers.leaderboard import Board
from advfrontier.frontiers.standing import Standing
from advfrontier.metrics.areas import aoi
from advfrontier.metrics.curves import Floats
from advfrontier.run import Run

Growth = dict[str, dict[int, float]]
"""For each line, its AOI after so many queries."""


def growth_of_runs(standing: Standing) -> Growth:
    """Each run against the best that any of these runs found on its model."""
    runs = {one.name: one.run for one in standing.contenders if one.run}
    growth = {}
    for name, run in runs.items():
        kin = [other for other in runs.values() if other.manifest.is_of(run.manifest.model)]
        frontier = np.min(
            [_failures_infinite(other.column(standing.norm, "distance")) for other in kin], axis=0
        )
        growth[name] = _growth(run, standing.norm, frontier)
    return growth


def growth_of_attacks(board: Board, norm: str) -> Growth:
    """Global AOI, for the ranked attacks whose runs are our own."""
    by_attack: dict[str, list[dict[int, float]]] = defaultdict(list)
    fields = [field for field in board.fields if field.norm == norm and field.can_be_scored]
    for field in fields:
        if all(isinstance(entry.source, Run) for entry in field.entries):
            for entry in field.entries:
                assert isinstance(entry.source, Run)
                by_attack[entry.attack].append(_growth(entry.source, norm, field.frontier))
    ranked = [row["attack"] for row in board.rows[norm] if row["rank"]]
    return {attack: _mean(by_attack[attack]) for attack in ranked if len(by_attack[attack]) == len(fields)}


def growth_of_tiers(scores: FitScores, norm: str) -> Growth:
    growth: Growth = defaultdict(dict)
    for (method, queries), (value, _) in (scores.means(norm, True) or scores.means(norm, False)).items():
        growth[method][queries] = value
    return dict(growth)


def _growth(run: Run, norm: str, frontier: Floats) -> dict[int, float]:
    return {
        queries: aoi(_failures_infinite(found), frontier) for queries, found in run.by_queries(norm).items()
    }


def _failures_infinite(distances: Floats) -> Floats:
    return np.where(np.isnan(distances), np.inf, distances)


def _mean(lines: Sequence[dict[int, float]]) -> dict[int, float]:
    return {q: fmean(line[q] for line in lines) for q in lines[0] if all(q in line for line in lines)}
