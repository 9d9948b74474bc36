"""The band between what is proved and what the attack found, and the one rule for "certified at eps"."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.runs.run import Run

PRECISION = 3e-3
"""A band within this share of the distance is closed."""


@dataclass(frozen=True)
class Band:
    """Each sample's true distance lies between its proved radius and the attack's distance.

    >>> band = Band(proved=np.array([0.1, 0.2, np.nan, 0]), attacked=np.array([0.3, 0.2, 0.5, 0]))
    >>> [band.accuracy(eps) for eps in (0, 0.1, 0.2)]
    [0.5, 0.5, 0.0]
    """

    proved: Floats
    """NaN for a sample that has no certificate."""
    attacked: Floats
    """0 for a sample that is misclassified, and NaN for one of which the attack says nothing."""

    @classmethod
    def of_run(cls, run: Run, norm: str) -> "Band":
        """A sample that is unfinished or in error is never robust, and so is not certified either."""
        proved, distances = run.certified(norm), run.column(norm, "distance")
        return cls(proved, np.where(run.finished(norm) | (proved > distances), distances, np.nan))

    @classmethod
    def without_proofs(cls, attacked: Floats) -> "Band":
        return cls(np.full(len(attacked), np.nan), attacked)

    @classmethod
    def without_attack(cls, proved: Floats) -> "Band":
        """For a smoothed classifier, which has a radius of 0 wherever it is wrong or abstains."""
        return cls(proved, np.where(proved > 0, np.inf, 0.0))

    @property
    def certificates(self) -> int:
        """How many samples a method has been run on."""
        return int(np.sum(~np.isnan(self.proved)))

    @property
    def contradicted(self) -> NDArray[np.bool_]:
        """One such sample shows that the proofs are not of this model, so that none of them counts."""
        return self.proved > self.attacked

    @property
    def lower(self) -> Floats:
        is_known = (self.proved <= self.attacked) & ~self.contradicted.any()
        return np.where(is_known, self.proved, 0.0)

    @property
    def upper(self) -> Floats:
        return np.where(np.isnan(self.attacked), np.inf, self.attacked)

    def certified(self, eps: float | Floats) -> NDArray[np.bool_]:
        """A proof covers the closed ball. A sample must also be robust there, which at 0 means correct."""
        return np.asarray(
            (self.proved >= eps) & (self.attacked > ON_THE_BALL * eps) & ~self.contradicted.any()
        )

    def accuracy(self, eps: float) -> float:
        return float(self.certified(eps).mean())


def aims(proved: Floats, distances: Floats, radii: Sequence[float]) -> Floats:
    """Each sample's least undecided radius, or NaN if it has none. Without radii, 0 if its band is open."""
    if not radii:
        return np.where(proved < distances * (1 - PRECISION), 0, np.nan)
    wanted = np.array(radii)[:, None]
    is_undecided = (proved < wanted) & (distances > ON_THE_BALL * wanted)
    return np.asarray(np.fmin.reduce(np.where(is_undecided, wanted, np.nan)))
