"""Risks beyond evasion. These names are all that a plug-in needs; docs/extending.md shows one."""

from advfrontier.config.risk import File, RiskSettings
from advfrontier.metrics.statistics import share
from advfrontier.risks.risk import Conditions, Risk
from advfrontier.runs.findings import Finding as Problem
from advfrontier.runs.risks import Estimate, Measure, RiskResult, RiskTable

__all__ = [
    "Conditions",
    "Estimate",
    "File",
    "Measure",
    "Problem",
    "Risk",
    "RiskResult",
    "RiskSettings",
    "RiskTable",
    "share",
]
