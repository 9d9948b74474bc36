"""The greedy allocation of queries to runs, from "Adversarial Frontiers"."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advfrontier.metrics.curves import Floats

Levels = NDArray[np.int64]


@dataclass(frozen=True)
class Constraint:
    """What a run waits for."""

    not_above: int | None = None
    """It may not have more than this run has."""
    after: int | None = None
    """It may have nothing until this run has something."""

    def highest(self, levels: Levels, top: int) -> int:
        if self.after is not None and not levels[self.after]:
            return 0
        return top if self.not_above is None else int(levels[self.not_above])


def allocate_greedily(losses: Floats, constraints: Sequence[Constraint], totals: Sequence[int]) -> Levels:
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
