"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from advfrontier.api.auditing import RiskReport, TrainedModel, audit, catalogue, init, risk, train
from advfrontier.api.command import Report
from advfrontier.api.comparing import (
    Allocation,
    Comparison,
    allocate,
    benchmark,
    compare,
    leaderboard,
    rank,
    report,
    strategies,
)
from advfrontier.api.evaluating import (
    Certification,
    Check,
    Diagnosis,
    Export,
    certify,
    check,
    demo,
    diagnose,
    evaluate,
    export,
    merge,
)
from advfrontier.api.rankings import Leaderboard, Ranking
from advfrontier.api.result import Result, RobustnessCurve, load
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
