"""A run, as users read it."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from advfrontier.config.quantities import Radii, parse_radii, parse_radius
from advfrontier.errors import InputError
from advfrontier.metrics.curves import ON_THE_BALL, Curve
from advfrontier.runs.findings import Finding, inconclusive, messages
from advfrontier.runs.run import Run, open_run
from advfrontier.runs.table import Status
from advfrontier.runs.verdict import ALL_CHALLENGERS


class Result:
    """What `evaluate` and `load` return. Each array has one entry for each sample, in input order."""

    def __init__(self, run: Run, keep_alive: object = None, *, eps: Radii = None) -> None:
        self._run, self._radii = run, parse_radii(eps, run.norms)
        self._keep_alive = keep_alive  # a temporary folder is removed when its last result goes

    def __repr__(self) -> str:
        manifest = self._run.manifest
        return (
            f"<Result of {manifest.model.name!r}: {manifest.data.samples} samples, {', '.join(self.norms)}>"
        )

    def __fspath__(self) -> str:
        """Its run folder, so that a result can be given wherever a folder can."""
        return str(self._run.folder.path)

    def _repr_html_(self) -> str:
        from advfrontier.reporting.page import run_html

        return run_html(self._run)

    @property
    def norms(self) -> tuple[str, ...]:
        """Those that were searched."""
        return self._run.norms

    @property
    def clean_accuracy(self) -> float:
        """The share of the samples that the model gets right with no attack."""
        return float(self._run.correct.mean())

    @property
    def overhead(self) -> dict[str, int]:
        """Passes through the model outside the budget, by purpose, summed over samples and norms."""
        return self._run.overhead

    @property
    def verdict(self) -> Literal["trusted", "inconclusive"]:
        """Whether every check for a failed attack ran and passed."""
        return self._run.verdict()

    @property
    def findings(self) -> list[Finding]:
        """Why the result is inconclusive. Each has a `check`, a `norm`, a `message` and a `next_step`."""
        return inconclusive(self._run.findings())

    @property
    def warnings(self) -> list[str]:
        """What the command prints below its table: why the run is inconclusive, and then any cautions."""
        return messages(self._run.findings())

    def gain(self, norm: str) -> tuple[float, float, float] | None:
        """What the verdict's challengers took off the results, and the two ends of its 95% interval.

        That is the mean share of the distances or, with a focus, the robust accuracy. None if none ran.
        """
        found = self._run.indicators(norm).get(ALL_CHALLENGERS)
        return (found.value, *found.interval) if found and found.interval else None

    def distances(self, norm: str) -> NDArray[np.float64]:
        """The smallest change found: 0 if misclassified when clean, infinite if the search found none.

        A sample that is unfinished or in error, and has no point, has NaN, which exceeds no radius.
        """
        return self._run.column(norm, "distance")

    def certified(self, norm: str) -> NDArray[np.float64]:
        """The radii that `advfrontier certify` proved safe. NaN where it has proved none."""
        return self._run.certified(norm)

    def queries(self, norm: str) -> NDArray[np.int64]:
        """The forward and backward passes that each sample took of its budget."""
        return self._run.column(norm, "queries")

    def statuses(self, norm: str) -> NDArray[np.str_]:
        """Each is misclassified, broken, unbroken, unfinished or error."""
        return np.array([Status(code).name.lower() for code in self._run.column(norm, "status")])

    def adversarials(self, norm: str) -> NDArray[np.floating[Any]]:
        """The points behind the distances, shaped like x. The clean input stands where there is none."""
        return np.concatenate(list(self._run.adversarial_shards(norm)))

    def robust_accuracy(self, norm: str, eps: float | str | ArrayLike) -> float:
        """The share of all samples that finished with a distance above `eps`, or above their own."""
        if np.ndim(eps):
            is_whole = not self._run.focus(norm)
            radii, distances = (
                np.array([parse_radius(one) for one in np.ravel(eps)]),
                self._run.robust_distances(norm),
            )
            if len(radii) != len(distances) or not is_whole:
                raise InputError(
                    f"Give one eps, or one for each of the {len(distances)} samples of a run without a focus."
                )
            return float(np.mean(distances > ON_THE_BALL * radii))
        curve, radius = Curve.of_run(self._run, norm), parse_radius(eps)
        if (focus := self._run.focus(norm)) is not None and radius not in (0, focus):
            if self._run.manifest.settings.fixed_radius:
                raise InputError(
                    f"This attack ran at eps {focus:.6g}, and says nothing of {radius:.6g}. Use the race for "
                    "the whole curve."
                )
            message = f"This run is focused on eps {focus:.6g}, and overstates robustness at any other."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return curve.at(radius)

    def trajectories(self, norm: str) -> dict[str, NDArray[np.float32]]:
        """For each run, a `[samples, queries // 10]` array of its best distance after every 10 queries."""
        return self._run.trajectories(norm)


def load(path: str | os.PathLike[str]) -> Result:
    """Open a run folder, finished or not. Needs neither the model nor torch."""
    return Result(open_run(Path(path).expanduser().absolute()))
