"""What a run says about a table's columns, and the stored results of making some of them immutable."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt, ValidationError

from advfrontier.config.documents import Strict
from advfrontier.config.quantities import Radius
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate
from advfrontier.runs.run import Run
from advfrontier.runs.store import REAL, Record, does_not_fit

MOST_CHANGES = 8
"""Of one sample, in a report."""

Value = bool | FiniteFloat | str | None
"""A number, a Boolean or a category. None is a missing value."""


class ColumnUse(Strict):
    """How the points of one norm change one column. Rises and falls are in the column's own units."""

    column: str
    samples: NonNegativeInt
    frequency: FiniteFloat
    """The share of the points that change it."""
    share: FiniteFloat
    """Its mean share of a point's distance."""
    rises: NonNegativeInt
    median_rise: FiniteFloat | None
    largest_rise: FiniteFloat | None
    falls: NonNegativeInt
    median_fall: FiniteFloat | None
    largest_fall: FiniteFloat | None
    filled: NonNegativeInt
    blanked: NonNegativeInt
    switch: str | None
    """The commonest, if it has categories."""
    follows: str | None
    """What it is computed from, if it is derived."""


class CellChange(Strict):
    """One value of one row, before and after the attack."""

    sample: NonNegativeInt
    row: NonNegativeInt
    column: str
    before: Value
    after: Value
    change: FiniteFloat | None
    share: FiniteFloat
    follows: str | None


class Gain(Strict):
    """What making a column immutable does to the results in one norm."""

    column: str
    norm: str
    eps: FiniteFloat | None
    samples: NonNegativeInt | None
    """Those whose point uses the column. None for several norms together."""
    before: Estimate | None
    after: Estimate | None
    """The robust accuracies at `eps`."""
    median_before: float | None = None
    median_after: float | None = None
    """Of the correctly classified samples. A run that was made for one radius has none."""
    verdict: Literal["trusted", "inconclusive"]


class ColumnSearch(Strict):
    """The run's own search, repeated with these columns immutable."""

    columns: Annotated[tuple[str, ...], Field(min_length=1)]
    problems: dict[str, tuple[Finding, ...]]
    """By norm, why it is inconclusive."""
    samples: dict[str, NonNegativeInt]
    """By norm, how many of the run's points use the columns."""
    unbroken: dict[str, NonNegativeInt]
    """By norm, for how many of those it found no change, and did not prove that there is none."""

    @property
    def name(self) -> str:
        return " + ".join(self.columns)


class _Metadata(Strict):
    format: Literal["advfrontier-hardening"] = "advfrontier-hardening"
    version: Literal[1] = 1
    run: str
    radii: tuple[Radius, ...]
    searches: tuple[ColumnSearch, ...]


def results_digest(run: Run) -> str:
    """It changes with any of the run's results."""
    manifest = run.manifest
    digest = hashlib.sha256(f"{manifest.stamp_key} {manifest.model.sha256} {manifest.effort}".encode())
    for norm in run.norms:
        digest.update(run.robust_distances(norm).astype("<f8").tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class HardenedDistances:
    """The content of hardening/results.safetensors."""

    run_digest: str
    radii: tuple[Radius, ...]
    """Those that were last asked for."""
    searches: tuple[ColumnSearch, ...]
    distances: tuple[dict[str, NDArray[np.float64]], ...]
    """For each search and by norm, every sample's distance with those columns immutable."""

    def is_of(self, run: Run) -> bool:
        return self.run_digest == results_digest(run)

    def only(self, groups: Collection[tuple[str, ...]]) -> Self:
        """With the searches of these columns alone."""
        kept = [k for k, search in enumerate(self.searches) if search.columns in groups]
        searches = tuple(self.searches[k] for k in kept)
        return replace(self, searches=searches, distances=tuple(self.distances[k] for k in kept))

    def write(self, run: Run) -> None:
        arrays = {f"{k}.{norm}": one for k, part in enumerate(self.distances) for norm, one in part.items()}
        metadata = _Metadata(run=self.run_digest, radii=self.radii, searches=self.searches)
        Record(arrays, metadata.model_dump(mode="json")).write(run.folder.hardening_file)

    @classmethod
    def read(cls, run: Run) -> Self | None:
        """None if there is no such file. If it is of other results than the run's, it has no searches."""
        path = run.folder.hardening_file
        record = Record.read(path, stamp={"format": "advfrontier-hardening", "version": 1})
        if record is None:
            return None
        try:
            stored = _Metadata.model_validate(record.metadata)
        except ValidationError as error:
            raise does_not_fit(path) from error
        if stored.run != results_digest(run):
            return cls(stored.run, (), (), ())
        by_norm = (part for one in stored.searches for part in (one.problems, one.samples, one.unbroken))
        if any(part.keys() != set(run.norms) for part in by_norm):
            raise does_not_fit(path)
        distances = tuple(
            {norm: record.array(path, f"{k}.{norm}", REAL, run.manifest.data.samples) for norm in run.norms}
            for k in range(len(stored.searches))
        )
        return cls(stored.run, stored.radii, stored.searches, distances)
