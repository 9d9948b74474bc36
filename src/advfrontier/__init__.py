"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from advfrontier.api import benchmark, evaluate
from advfrontier.api.rankings import Leaderboard, Ranking, rank
from advfrontier.api.result import Result, load
from advfrontier.errors import InputError, ModelError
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
