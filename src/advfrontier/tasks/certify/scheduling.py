"""Which sample is proved next, by which method and for how long, and keeping what comes of it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier import progress
from advfrontier.data.drawing import Rows
from advfrontier.engine.executor import Chain, Executor, Task
from advfrontier.engine.problem import Problem
from advfrontier.metrics.band import aims
from advfrontier.metrics.curves import Floats
from advfrontier.progress import Deadline
from advfrontier.runs import certificates
from advfrontier.runs.certificates import OPTIMISED, OpenCertificates
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32
from advfrontier.tasks.certify.adoption import adopt_found
from advfrontier.tasks.certify.effort import Effort
from advfrontier.tasks.certify.prover import Assignment, Proof, Prover

_SHORTEST_SECONDS = 2.0
"""That a sample is given of the total time."""
_WORTHWHILE_GROWTH = 1.5
_FIRST_ROUND_SHARE = 0.3
"""Samples that are soon done leave their time to the others, in further rounds."""


class _Band(NamedTuple):
    norm: str
    sample: int
    proved: float = 0
    distance: float = math.inf
    time_limit: float = 0
    """The seconds that have run out on it."""

    def order(self) -> tuple[float, int]:
        return 1 if self.proved == self.distance else self.proved / self.distance, self.sample


@dataclass
class Schedule:
    problem: Problem
    prover: Prover
    folder: RunFolder
    asked: Rows
    effort: Effort
    executor: Executor
    deadline: Deadline
    """Past it, `TimeUpError` is raised. Past the effort's total, the work only ends."""
    _end: float = field(default=math.inf, init=False)
    _spent: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float), init=False)
    _stores: dict[tuple[str, str], OpenCertificates] = field(default_factory=dict, init=False)

    def run(self, norms: Sequence[str]) -> None:
        """Each method starts from the radii of the cheaper ones, so that every sample soon has one."""
        effort = self.effort
        total = math.inf if effort.total_seconds is None else effort.total_seconds
        self._end = time.time() + total if effort.limits_crown else math.inf
        if effort.method == "ibp" or self._end < math.inf:
            self._sweep(norms, "ibp", effort.each)
        if effort.method != "ibp":
            self._sweep(norms, "crown", effort.seconds or math.inf)
        self._end = min(self._end, time.time() + total)
        if effort.method not in ("ibp", "crown"):
            share = _FIRST_ROUND_SHARE
            while self._round(norms, share) and self._end < math.inf:
                share = 1

    @cached_property
    def _correct(self) -> NDArray[np.bool_]:
        """By the model that is open now."""
        manifest, correct = self.folder.manifest(), np.zeros(len(self.problem.labels), bool)
        for rows in manifest.shards():
            if np.isin(rows, self.asked).any():
                correct[rows] = (
                    self.problem.classify(rows, manifest.layout.batch_rows)[1] == self.problem.labels[rows]
                )
        return correct

    def _store(self, norm: str, method: str) -> OpenCertificates:
        if (norm, method) not in self._stores:
            files = certificates.proof_files(self.folder, self.folder.manifest(), norm, method)
            blank = {"radius": math.nan, "time_limit": 0.0} | ({"aim": 0.0} if method in OPTIMISED else {})
            self._stores[norm, method] = OpenCertificates(files, blank)
        return self._stores[norm, method]

    def _run(self, chains: list[Chain]) -> None:
        progress.begin(len(chains))
        try:
            self.executor.run(self.prover, chains, self.deadline)
        finally:
            for store in self._stores.values():
                store.write()

    def _sweep(self, norms: Sequence[str], method: str, seconds: float) -> None:
        limits = {norm: self._store(norm, method).column("time_limit")[self.asked] for norm in norms}
        owed = [_Band(norm, int(sample)) for norm in norms for sample in self.asked[limits[norm] < seconds]]
        self._run([self._proving(band, method, seconds) for band in owed])

    def _round(self, norms: Sequence[str], share: float) -> bool:
        """Of the samples whose band is open, the widest first. Returns whether another round may help."""
        run, effort = Run(self.folder), self.effort
        bands = sorted((band for norm in norms for band in self._open_bands(run, norm)), key=_Band.order)
        workers, left = self.executor.capacity(self.prover.needs_gpu), self._end - time.time()
        fair = left if len(bands) <= workers else max(share * left * workers / len(bands), _SHORTEST_SECONDS)
        chains = []
        for band in bands if left > 0 else ():
            seconds = min(fair, effort.each - self._spent[band.norm, band.sample])
            if seconds > band.time_limit * (1 if seconds == effort.each else _WORTHWHILE_GROWTH):
                chains.append(self._proving(band, effort.method, seconds, run))
        self._run(chains)
        return bool(chains) or (share < 1 and bool(bands))

    def _open_bands(self, run: Run, norm: str) -> Iterator[_Band]:
        self._store(norm, self.effort.method)  # a damaged file starts again before the run reads it
        proved, distances = np.nan_to_num(run.certified(norm), posinf=np.inf), _distances(run, norm)
        limits = self._limits(norm, proved, distances)
        for sample in self.asked.tolist():
            if self._correct[sample] and limits[sample] < self.effort.each:
                yield _Band(norm, sample, float(proved[sample]), float(distances[sample]), limits[sample])

    def _aims(self, norm: str, proved: Floats, distances: Floats) -> Floats:
        if self.effort.method not in OPTIMISED:
            return np.zeros_like(proved)
        return aims(proved, distances, self.effort.radii.get(norm, ()))

    def _limits(self, norm: str, proved: Floats, distances: Floats) -> Floats:
        """The seconds that have run out on what each sample is now wanted for. Infinite if on nothing."""
        store, wanted = self._store(norm, self.effort.method), self._aims(norm, proved, distances)
        limits = store.column("time_limit")
        if self.effort.method in OPTIMISED:
            limits = np.where(store.column("aim") == wanted, limits, 0)
        return np.where(np.isnan(wanted), np.inf, limits)

    def _proving(self, band: _Band, method: str, seconds: float, run: Run | None = None) -> Chain:
        """The `run` is given to the methods that use the attack's points."""
        norm, sample, proved, distance, _ = band
        self.deadline.check()
        if not self._correct[sample]:
            self._enter(norm, sample, method, Proof(0, math.inf))
            progress.advance(1)
            return
        if time.time() >= self._end:
            return
        raw = self.problem.samples.raw(range(sample, sample + 1))
        assignment = Assignment(
            method,
            norm,
            sample,
            np.array(raw if self.problem.classifier.takes_exactly(raw) else as_float32(raw)),
            int(self.problem.labels[sample]),
            seconds,
            min(self._end, time.time() + self.deadline.seconds_left),
            proved,
            distance,
            run.points(norm, [sample]) if run and distance < math.inf else None,
            self.effort.radii.get(norm, ()),
            self.effort.seed,
        )
        proof: Proof = yield Task(f"{method} in {norm}, sample {sample}", 1, assignment)
        if proof.point is not None:
            found = adopt_found(
                self.problem, self.folder, norm, sample, torch.from_numpy(proof.point), method
            )
            distance = min(distance, found)
        if run is not None:
            self._spent[norm, sample] += proof.seconds
        aim = self._aims(norm, np.array([max(proved, proof.radius)]), np.array([distance]))[0]
        self._enter(norm, sample, method, proof, aim)
        self.deadline.check()

    def _enter(self, norm: str, sample: int, method: str, proof: Proof, aim: float = 0) -> None:
        if not proof.time_limit:
            return
        store = self._store(norm, method)
        row = {"radius": np.fmax(proof.radius, store.value("radius", sample)), "time_limit": proof.time_limit}
        store.enter(sample, row | ({"aim": aim} if method in OPTIMISED else {}))


def _distances(run: Run, norm: str) -> Floats:
    """Infinite where no point is known."""
    return np.asarray(np.nan_to_num(run.column(norm, "distance"), nan=np.inf, posinf=np.inf))
