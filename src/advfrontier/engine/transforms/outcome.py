"""What became of each sample under one threat, and whether that can be trusted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from advfrontier.engine.diagnostics.model_checks import unreliable_because
from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms.family import Family
from advfrontier.runs.findings import Finding
from advfrontier.runs.table import Status

Access = Literal["gradients", "queries", "transfer"]

CROSS_CHECK = "random search"
"""The stage that shows, where gradients are needed, whether they misled."""
_LEAST_TELLING_GAIN = 3
_SURROGATE = "Give a smooth, differentiable version of the model as its surrogate."


@dataclass(frozen=True)
class Stage:
    name: str
    access: Access
    tried: int
    broke: int
    seconds: float


@dataclass(frozen=True)
class Part:
    """The results of some consecutive samples."""

    status: NDArray[np.int8]
    parameters: NDArray[np.float32]
    """A row for each broken sample, or one that they all share."""
    queries: NDArray[np.int64]
    dead: NDArray[np.bool_]
    """Whether most of a sample's gradients were zero or not finite."""
    stages: tuple[Stage, ...] = ()

    @classmethod
    def unsearched(cls, status: NDArray[np.int8], size: int) -> "Part":
        count = len(status)
        return cls(status, np.zeros((0, size), np.float32), np.zeros(count, np.int64), np.zeros(count, bool))


@dataclass(frozen=True)
class Outcome:
    status: NDArray[np.int8]
    """Each sample's `Status`."""
    strength: NDArray[np.float64] | None
    """The least that broke each sample. Infinite if unbroken; 0 if misclassified, unfinished or in error."""
    limit: float | None
    unit: str
    queries: NDArray[np.int64]
    stages: tuple[Stage, ...]
    findings: tuple[Finding, ...]
    """Any one makes the outcome inconclusive."""

    @property
    def survives(self) -> NDArray[np.bool_]:
        return np.equal(self.status, Status.UNBROKEN)


def merged(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    totals: dict[str, Stage] = {}
    for stage in stages:
        was = totals.get(stage.name) or replace(stage, tried=0, broke=0, seconds=0)
        totals[stage.name] = replace(
            was,
            tried=was.tried + stage.tried,
            broke=was.broke + stage.broke,
            seconds=was.seconds + stage.seconds,
        )
    return tuple(totals.values())


def findings_on_status(name: str, status: NDArray[np.int8], crash: str | None) -> Iterator[Finding]:
    of_all = f"of {len(status)} samples"
    if count := np.sum(status == Status.UNFINISHED):
        message = f"{count} {of_all} are unfinished, and do not count as robust."
        yield Finding(
            check="unfinished",
            norm=name,
            message=message,
            next_step="Run the same audit again to finish them.",
        )
    if len(failed := np.flatnonzero(status == Status.ERROR)):
        cause = crash or "The model gave them non-finite outputs, or another answer on verification."
        message = (
            f"{len(failed)} {of_all} (first: sample {failed[0]}) ended in an error, and do not count as "
            "robust."
        )
        yield Finding(
            check="error", norm=name, message=f"{message} {cause}", next_step="Check it on those samples."
        )


def findings_on_gradients(
    problem: Problem,
    name: str,
    family: Family,
    status: NDArray[np.int8],
    dead: NDArray[np.bool_],
    stages: Sequence[Stage],
) -> Iterator[Finding]:
    """They matter where queries cannot cover the parameters, and some sample is left to be called robust."""
    standing = status == Status.UNBROKEN
    if not family.needs_gradients or not standing.any():
        return
    if not problem.classifier.has_gradients:
        message = (
            f"the model gives no gradient, and a search without one in {family.size:,} parameters may leave "
            "it looking far more robust than it is."
        )
        yield Finding(check="no-gradients", norm=name, message=message, next_step=_SURROGATE)
        return
    for doubt in unreliable_because(problem):
        yield Finding.from_text("model", doubt, name)
    if count := np.sum(dead & standing):
        message = (
            f"most gradients were zero or not finite for {count} of the {standing.sum()} unbroken samples."
        )
        yield Finding(check="dead-gradients", norm=name, message=message, next_step=_SURROGATE)
    gain, attacked = (
        sum(s.broke for s in stages if s.name == CROSS_CHECK),
        np.sum(standing | (status == Status.BROKEN)),
    )
    if gain >= max(family.usual_gain * attacked, _LEAST_TELLING_GAIN):
        message = (
            f"a search without gradients broke {gain} of {attacked} samples that gradients had not, which "
            "points to masked gradients."
        )
        yield Finding(
            check="gradient-free",
            norm=name,
            message=message,
            next_step=f"Use the exhaustive tier. Or {_SURROGATE.lower()}",
        )
