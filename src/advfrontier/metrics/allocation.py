"""The greedy allocation of queries to runs, from "Adversarial Frontiers", and the scores of its result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, PositiveInt

from advfrontier.config.documents import DocumentKind, Sealed, Strict
from advfrontier.metrics.curves import Floats
from advfrontier.runs.manifest import NormName

SCORES_NAME = "scores.json"
Levels = NDArray[np.int64]


@dataclass(frozen=True)
class Prerequisite:
    """What a run waits for."""

    not_above: int | None = None
    """It may not have more than this run has."""
    after: int | None = None
    """It may have nothing until this run has something."""

    def highest(self, levels: Levels, top: int) -> int:
        if self.after is not None and not levels[self.after]:
            return 0
        return top if self.not_above is None else int(levels[self.not_above])


def allocate_greedily(losses: Floats, constraints: Sequence[Prerequisite], totals: Sequence[int]) -> Levels:
    """The runs' levels in nested tiers, as `[tiers, runs]`. A tier's levels sum to at most its total.

    `losses[run, level, sample]` never rises with the level, and an ensemble has the least of its runs'.
    Each move is the raise that gains most for each level that it adds.
    """
    levels, current, tiers = np.zeros(len(losses), np.int64), losses[0, 0], []
    steps = np.arange(losses.shape[1])
    for total in totals:
        while True:
            added = steps - levels[:, None]
            highest = np.array([constraint.highest(levels, steps[-1]) for constraint in constraints])
            allowed = (added > 0) & (added <= total - levels.sum()) & (steps <= highest[:, None])
            rates = np.zeros(allowed.shape)
            rates[allowed] = np.maximum(current - losses[allowed], 0).sum(1) / added[allowed]
            if not rates.max() > 0:
                break
            run, level = np.unravel_index(rates.argmax(), rates.shape)
            levels[run], current = level, np.minimum(current, losses[run, level])
        tiers.append(levels.copy())
    return np.array(tiers)


class TierScore(Strict):
    norm: NormName
    model: str
    held_out: bool
    method: str
    queries: PositiveInt
    aoi: FiniteFloat
    excess: FiniteFloat


class FitScores(Sealed):
    format: Literal["advfrontier-fit"]
    version: Literal[1]
    tiers: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    scores: Annotated[list[TierScore], Field(min_length=1)]

    @property
    def norms(self) -> list[str]:
        return list(dict.fromkeys(score.norm for score in self.scores))

    def means(self, norm: str, held_out: bool) -> dict[tuple[str, int], tuple[float, float]]:
        """The global AOI and the mean excess, by method and queries."""
        groups: dict[tuple[str, int], list[TierScore]] = defaultdict(list)
        for score in self.scores:
            if (score.norm, score.held_out) == (norm, held_out):
                groups[score.method, score.queries].append(score)
        return {key: (fmean(s.aoi for s in own), fmean(s.excess for s in own)) for key, own in groups.items()}


SCORES_FILE = DocumentKind("table of scores", FitScores, 1, 64, "Run the same `allocate` command again.")
