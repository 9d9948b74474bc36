"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from advfrontier.api import benchmark, evaluate
from advfrontier.comparisons import Leaderboard, Ranking, rank
from advfrontier.errors import InputError, ModelError
from advfrontier.result import Result, load
from advfrontier.version import VERSION

__all__ = [
    "InputError",
    "Leaderboard",
    "ModelError",
    "Ranking",
    "Result",
    "benchmark",
    "evaluate",
    "load",
    "rank",
]
__version__ = VERSION
