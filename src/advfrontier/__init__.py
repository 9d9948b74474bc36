"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from importlib import import_module
from typing import TYPE_CHECKING

from advfrontier import telemetry
from advfrontier.errors import InputError, ModelError
from advfrontier.version import VERSION

__all__ = [
    "Allocation",
    "Certification",
    "Check",
    "Comparison",
    "Diagnosis",
    "Export",
    "Hardening",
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
    "harden",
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

telemetry.turn_off()  # every process of ours comes this way before it imports a library or a user's file

if TYPE_CHECKING:
    from advfrontier.api.attack import attack
    from advfrontier.api.auditing import RiskReport, TrainedModel, audit, catalogue, init, risk, train
    from advfrontier.api.command import Report
    from advfrontier.api.comparing import allocate, benchmark, compare, leaderboard, rank, report, strategies
    from advfrontier.api.evaluating import certify, check, demo, diagnose, evaluate, export, merge
    from advfrontier.api.hardening import Hardening, harden
    from advfrontier.api.rankings import Allocation, Comparison, Leaderboard, Ranking
    from advfrontier.api.result import Certification, Check, Diagnosis, Export, Result, RobustnessCurve, load
else:

    def __getattr__(name: str) -> object:
        """A name is imported when it is first used. `attack` comes last, since it needs torch."""
        modules = "result", "evaluating", "hardening", "comparing", "auditing", "attack"
        for module in modules if name in __all__ else ():
            if found := getattr(import_module(f"advfrontier.api.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
