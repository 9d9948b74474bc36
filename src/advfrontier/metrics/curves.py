"""The robustness curve: the share of samples whose distance exceeds each radius."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advfrontier.runs.run import Run

Floats = NDArray[np.float64]

ON_THE_BALL = 1 + 1e-9
"""A distance up to this multiple of a radius is within it, so that 8/255 on a grid is not above 8/255."""


@dataclass(frozen=True)
class Curve:
    distances: Floats
    """Sorted, with 0 for each sample that has no result, so that it is never robust."""
    limit: float = np.inf
    """The largest radius that was searched, at which the curve ends."""

    @classmethod
    def of(cls, distances: Floats, finished: NDArray[np.bool_] | bool = True) -> "Curve":
        return cls(np.sort(np.where(finished, distances, 0.0)))

    @classmethod
    def of_run(cls, run: Run, norm: str) -> "Curve":
        return cls(np.sort(run.robust_distances(norm)), run.limit(norm))

    def robust_count(self, radius: float) -> int:
        return len(self.distances) - int(np.searchsorted(self.distances, radius * ON_THE_BALL, side="right"))

    def at(self, radius: float) -> float:
        return self.robust_count(radius) / len(self.distances)

    def steps(self) -> tuple[Floats, NDArray[np.int64]]:
        """The radii from 0 at which the curve drops, and how many samples are robust from each on."""
        radii = np.unique(np.minimum(np.append(self.distances, 0.0), self.limit))
        radii = radii[np.isfinite(radii)]
        return radii, len(self.distances) - np.searchsorted(self.distances, radii * ON_THE_BALL, side="right")

    def corners(self, most: int) -> tuple[Floats, Floats]:
        """At most `most` + 1 radii, and the robust accuracy from each on, to draw the curve by."""
        radii, counts = self.steps()
        return thinned(radii, counts / len(self.distances), most)


def thinned(radii: Floats, heights: Floats, most: int) -> tuple[Floats, Floats]:
    """Where steps are merged, the lower height is taken early, so that the outline is never too high."""
    if len(radii) <= most + 1:
        return radii, heights
    starts = np.append(0, np.unique(np.linspace(1, len(radii) - 1, most).astype(np.int64)))
    return radii[starts], np.minimum.reduceat(heights, starts)
