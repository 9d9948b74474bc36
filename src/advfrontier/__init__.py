"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from typing import TYPE_CHECKING

from advfrontier.api.auditing import RiskReport, TrainedModel, audit, catalogue, init, risk, train
from advfrontier.api.command import Report
from advfrontier.api.comparing import allocate, benchmark, compare, leaderboard, rank, report, strategies
from advfrontier.api.evaluating import certify, check, demo, diagnose, evaluate, export, merge
from advfrontier.api.rankings import Allocation, Comparison, Leaderboard, Ranking
from advfrontier.api.result import Certification, Check, Diagnosis, Export, Result, RobustnessCurve, load
from advfrontier.errors import InputError, ModelError
from advfrontier.version import VERSION

__all__ = [
    "Allocation",
    "Certification",
    "Check",
    "Comparison",
    "Diagnosis",
    "Export",
    "InputError",
    "Leaderboard",
    "ModelError",
    "Ranking",
    "Report",
    "Result",
    "RiskReport",
    "RobustnessCurve",
    "TrainedModel",
    "allocate",
    "attack",
    "audit",
    "benchmark",
    "catalogue",
    "certify",
    "check",
    "compare",
    "demo",
    "diagnose",
    "evaluate",
    "export",
    "init",
    "leaderboard",
    "load",
    "merge",
    "rank",
    "report",
    "risk",
    "strategies",
    "train",
]
__version__ = VERSION

if TYPE_CHECKING:
    from advfrontier.api.attack import attack
else:

    def __getattr__(name: str) -> object:
        """`attack` is written in torch's types, and so is imported when it is first used."""
        if name != "attack":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from advfrontier.api.attack import attack

        return attack

    def __dir__() -> list[str]:
        return [*globals(), "attack"]
