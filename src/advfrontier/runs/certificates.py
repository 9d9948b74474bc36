"""Stored certificates: the proved radii of a run's own model, and the votes of a smoothed classifier."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from advfrontier.config.documents import Sealed, Strict
from advfrontier.progress import Deadline
from advfrontier.runs import upgrade
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import ABSTAINED, DataMetadata, Manifest, ModelMetadata
from advfrontier.runs.store import REAL, Record, StoredDocument
from advfrontier.runs.table import NO_CLASS

METHODS = ("ibp", "crown", "alpha-crown", "bab", "milp")
OPTIMISED = ("alpha-crown", "bab")
"""They work only where the band is open, and note the radius that they aimed at."""
BRANCHING = "bab"
"""The method whose counterexamples enter the run, with this as their solver."""
EXACT_TREES = "exact-trees"
"""The ensemble whose units hold lower bounds of their own."""
VERSION = 1
SELECTION_DRAWS = 100
COLUMNS = ("label", "chosen", "votes")
"""Of a file of votes."""
_VOTES = "smoothing/*.safetensors"
_SHARD_SAMPLES = 1024
_SECONDS_BETWEEN_WRITES = 10


class CertificateFile(NamedTuple):
    """The place of one shard's certificates. Its stamp ties it to a model, data set, domain and method."""

    path: Path
    rows: range
    stamp: dict[str, Any]


class OpenCertificates:
    """The files of all shards, while rows are entered. One that cannot be used starts again, as `blank`."""

    def __init__(self, files: Sequence[CertificateFile], blank: Mapping[str, float]) -> None:
        self._files, self._records, self._changed = files, list[Record](), set[int]()
        self._next_write = Deadline.after(_SECONDS_BETWEEN_WRITES)
        for path, rows, stamp in files:
            if (record := Record.resume(path, stamp)) is None:
                path.unlink(missing_ok=True)
                record = Record({name: np.full(len(rows), one) for name, one in blank.items()}, stamp)
            self._records.append(record)

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([record.arrays[name] for record in self._records])

    def add_column(self, name: str, values: NDArray[Any]) -> None:
        for file, record in zip(self._files, self._records, strict=True):
            record.arrays[name] = values[file.rows]

    def value(self, name: str, sample: int) -> float:
        shard, row = divmod(sample, len(self._files[0].rows))
        return float(self._records[shard].arrays[name][row])

    def enter(self, sample: int, values: Mapping[str, float]) -> None:
        shard, row = divmod(sample, len(self._files[0].rows))
        for name, value in values.items():
            if (column := self._records[shard].arrays[name])[row] != value:
                column[row] = value
                self._changed.add(shard)
        if self._next_write.seconds_left < 0:
            self.write()

    def write(self) -> None:
        for shard in sorted(self._changed):
            self._records[shard].write(self._files[shard].path)
        self._changed, self._next_write = set(), Deadline.after(_SECONDS_BETWEEN_WRITES)


def _stamp(model: ModelMetadata, data: DataMetadata, **method: object) -> dict[str, Any]:
    limits = data.domain.low, data.domain.high, data.domain.scale, data.domain.immutable
    subject = json.dumps([model.first_sha256, model.signature, data.sha256, *limits])
    return {"version": VERSION, "subject": hashlib.sha256(subject.encode()).hexdigest(), **method}


def proof_files(folder: RunFolder, manifest: Manifest, norm: str, method: str) -> list[CertificateFile]:
    stamp = _stamp(manifest.model, manifest.data, norm=norm, method=method)
    return [
        CertificateFile(folder.certificate_file(shard, norm, method), rows, stamp | {"start": rows.start})
        for shard, rows in enumerate(manifest.shards())
    ]


def method_column(
    folder: RunFolder, manifest: Manifest, norm: str, method: str, name: str = "radius"
) -> NDArray[np.float64]:
    """NaN for each sample that the method has not been run on."""
    column = np.full(manifest.data.samples, np.nan)
    if (folder.path / "certificates").exists():  # most runs have none, and a stamp takes time
        for path, rows, stamp in proof_files(folder, manifest, norm, method):
            if record := Record.read(path, stamp=stamp):
                column[rows] = record.array(path, name, REAL, len(rows))
    return column


def certified_radii(folder: RunFolder, manifest: Manifest, norm: str) -> NDArray[np.float64]:
    """Each sample's best over the methods: 0 if it is misclassified, and NaN if it has none."""
    radii = np.fmax.reduce([method_column(folder, manifest, norm, method) for method in METHODS])
    if manifest.settings.ensemble == EXACT_TREES and norm not in manifest.settings.threats:
        for shard, rows in enumerate(manifest.shards()):
            path = folder.unit_file(shard, norm)
            if unit := Record.read(path, "proved".__eq__, manifest.stamp(rows.start, norm)):
                radii[rows] = np.fmax(radii[rows], unit.array(path, "proved", REAL, len(rows)))
    return np.asarray(radii)


class SmoothingNoise(Strict):
    """The Gaussian noise of a smoothed classifier (Cohen et al. 2019), and how its votes are counted."""

    sigma: PositiveFloat
    draws: PositiveInt
    alpha: Annotated[float, Field(gt=0, lt=1)]
    seed: NonNegativeInt

    def l2_radii(self, votes: NDArray[np.int64]) -> NDArray[np.float64]:
        """From Clopper and Pearson's lower bound on the share of the votes. Negative is an abstention."""
        from scipy.special import betaincinv, ndtri

        share = np.where(votes > 0, betaincinv(np.maximum(votes, 1), self.draws - votes + 1, self.alpha), 0)
        return np.asarray(self.sigma * ndtri(share))


class SmoothingSettings(Sealed):
    format: Literal["advfrontier-smoothing"] = "advfrontier-smoothing"
    version: Literal[2] = 2
    model: ModelMetadata
    data: DataMetadata
    noise: SmoothingNoise
    norms: tuple[Literal["l1", "l2", "linf"], ...]

    @property
    def queries(self) -> int:
        return SELECTION_DRAWS + self.noise.draws

    def files(self, folder: RunFolder) -> list[CertificateFile]:
        stamp = _stamp(self.model, self.data, noise=self.noise.model_dump())
        return [
            CertificateFile(folder.votes_file(shard), rows, stamp | {"start": rows.start})
            for shard, rows in enumerate(self.data.shards(_SHARD_SAMPLES))
        ]

    def radii(self, votes: NDArray[np.int64], norm: str) -> NDArray[np.float64]:
        """Of the largest ball in that norm inside the l2 ball."""
        stretch = math.sqrt(math.prod(self.data.shape)) if norm == "linf" else 1.0
        return np.maximum(self.noise.l2_radii(votes), 0) / stretch

    def cap(self, norm: str) -> float:
        """The radius when every draw agrees."""
        return float(self.radii(np.array([self.noise.draws]), norm)[0])

    def describe(self) -> str:
        noise, chosen = self.noise, self.data.attack_class
        scope = f" The samples are all of the class with index {chosen.index}." if chosen else ""
        return (
            f"These certificates are for {self.model.name} smoothed with sigma {noise.sigma:g}, not for "
            f"the model itself. Each is from {noise.draws:,} draws, and is wrong with probability at most "
            f"{noise.alpha:g}.{scope}"
        )


_FIX = "Run `certify --method smoothing` into a new folder."
SETTINGS_FILE = StoredDocument(
    "smoothing settings",
    SmoothingSettings,
    2,
    64,
    _FIX,
    upgrade.smoothing,
    name="smoothing/settings.json",
    describes=[_VOTES],
)


@dataclass(frozen=True)
class Smoothed:
    """A smoothed classifier's votes. Each column has `NO_CLASS` for a sample that is unfinished."""

    settings: SmoothingSettings
    label: NDArray[np.int64]
    chosen: NDArray[np.int64]
    """The most frequent class of the first draws."""
    votes: NDArray[np.int64]
    """For that class, among the fresh draws."""
    rows: NDArray[np.int64]
    """In the data, from 0."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        settings = SETTINGS_FILE.read(folder.smoothing_file)
        parts = []
        for path, rows, stamp in settings.files(folder):
            if record := Record.read(path, stamp=stamp):
                record.arrays.setdefault("row", np.array(rows))
                parts.append((rows, record.whole_columns(path, (*COLUMNS, "row"), len(rows))))
        columns = np.full((len(COLUMNS) + 1, settings.data.samples), NO_CLASS, np.int64)
        for rows, part in parts:
            columns[:, rows] = part
        return cls(settings, *columns)

    @property
    def predicted(self) -> NDArray[np.int64]:
        return np.where(self.settings.noise.l2_radii(self.votes) > 0, self.chosen, ABSTAINED)

    @property
    def statuses(self) -> NDArray[np.str_]:
        cases = [self.label == NO_CLASS, self.predicted == ABSTAINED, self.predicted != self.label]
        return np.select(cases, ["unfinished", "abstained", "misclassified"], "certified")

    def radii(self, norm: str) -> NDArray[np.float64]:
        """0 where the smoothed classifier abstains or is wrong, and NaN where it is unfinished."""
        radii = np.where(self.chosen == self.label, self.settings.radii(self.votes, norm), 0)
        return np.where(self.label == NO_CLASS, np.nan, radii)
