"""A run, as users read it."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.errors import InputError
from advfrontier.metrics.curves import Curve
from advfrontier.quantities import parse_radius
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.record import Record
from advfrontier.runs.status import Status
from advfrontier.runs.table import NO_CLASS, NormTable, read_clean_table, read_norm_table

_MASKED_SHARE = 0.5


class Run:
    """The tables of a run folder, as they were when it was opened. Reports are made from this."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self.norms = self.manifest.settings.norms
        self.clean = read_clean_table(folder, self.manifest)
        self._tables = {norm: read_norm_table(folder, self.manifest, norm, self.clean) for norm in self.norms}

    def table(self, norm: str) -> NormTable:
        if norm not in self._tables:
            raise InputError(f"This run has no norm {norm!r}. It has {', '.join(self.norms)}.")
        return self._tables[norm]

    def column(self, norm: str, name: str) -> NDArray[Any]:
        return self.table(norm).columns[name].copy()

    def finished(self, norm: str) -> NDArray[np.bool_]:
        return ~np.isin(self.column(norm, "status"), (Status.UNFINISHED, Status.ERROR))

    def curve(self, norm: str) -> Curve:
        return Curve.of(self.column(norm, "distance"), self.finished(norm))

    @property
    def correct(self) -> NDArray[np.bool_]:
        correct: NDArray[np.bool_] = (self.clean.predicted == self.clean.label) & (
            self.clean.label != NO_CLASS
        )
        return correct

    @property
    def overhead(self) -> dict[str, int]:
        passes = Counter(checks=self.manifest.check_passes, clean=int(np.sum(self.clean.label != NO_CLASS)))
        for table in self._tables.values():
            passes.update(table.overhead)
        return dict(passes)

    def faults(self) -> list[str]:
        """Why the results cannot be taken as they stand. Empty if they can."""
        return [fault for norm in self.norms for fault in self._faults_in(norm)]

    def _faults_in(self, norm: str) -> Iterator[str]:
        columns = self.table(norm).columns
        of_all = f"of {self.manifest.data.samples} samples"
        if count := np.sum(columns["status"] == Status.UNFINISHED):
            yield (
                f"{norm}: {count} {of_all} are unfinished, and do not count as robust. Run the same "
                "evaluation again to finish them."
            )
        if len(failed := np.flatnonzero(columns["status"] == Status.ERROR)):
            yield (
                f"{norm}: {len(failed)} {of_all} (first: sample {failed[0]}) ended in an error, and do not "
                "count as robust. The model gave them non-finite outputs, no gradient, or another answer "
                "on verification; check it on those samples."
            )
        asked = columns["detours"] + columns["live_gradients"]
        if count := np.sum(
            (columns["detours"] > _MASKED_SHARE * asked) & (columns["status"] != Status.ERROR)
        ):
            yield (
                f"{norm}: most gradients were zero or not finite for {count} {of_all}, so their distances "
                "may be far too large. Give the model a backward pass that does not vanish."
            )

    def cautions(self) -> list[str]:
        """What a reader should know, though the results stand."""
        found = list(self.manifest.notes)
        accuracy, classes = float(self.correct.mean()), self.manifest.model.classes
        if len(self.correct) >= 20 and accuracy <= 1.2 / classes and NO_CLASS not in self.clean.label:
            found.append(
                f"Clean accuracy is {accuracy:.1%}, near chance for {classes} classes. Check the labels, and "
                "that the model takes inputs in 0..1 and does any normalisation itself."
            )
        for norm, radius in (self.manifest.settings.focus or {}).items():
            found.append(
                f"{norm}: this run is focused on eps {radius:.6g}. The curve below that is loose, and "
                "overstates robustness, as does the median. Above it the curve is less tight than usual."
            )
        for norm in self.norms:
            if count := np.sum(self.column(norm, "status") == Status.UNBROKEN):
                found.append(
                    f"{norm}: {count} samples were not broken at any radius, and count as robust at all. "
                    "Unless the model has one answer everywhere, the attack fell short: raise the budget, "
                    "use the race, or check that the model returns logits."
                )
            if count := np.count_nonzero(self.column(norm, "non_finite")):
                found.append(f"{norm}: the model gave non-finite outputs near {count} samples; none counted.")
        return found

    def adversarial_shards(self, norm: str) -> Iterator[NDArray[Any]]:
        """Each shard's points, in float64 if the data was, and otherwise in float32."""
        distances = self.column(norm, "distance")
        for shard, samples in enumerate(self.manifest.shards()):
            inputs = Record.read(self.folder.inputs_file(shard), "x".__eq__)
            if inputs is None:
                raise InputError(f"{self.folder.path} lacks some inputs. Run the same evaluation again.")
            raw = inputs.arrays["x"]
            clean = points = as_float32(raw)
            if unit := Record.read(self.folder.unit_file(shard, norm), {"point", "distance"}.__contains__):
                stored, known = unit.arrays["distance"], distances[samples.start : samples.stop]
                if not np.array_equal(stored[np.isfinite(stored)], known[np.isfinite(stored)]):
                    raise InputError(f"{self.folder.path} has changed since it was opened. Load it again.")
                points = unit.arrays["point"].reshape(raw.shape)
            yield np.where(points == clean, raw, points) if raw.dtype == np.float64 else points

    def trajectories(self, norm: str) -> dict[str, NDArray[np.float32]]:
        self.table(norm)
        if not self.manifest.settings.trajectories:
            raise InputError(
                "This run has no trajectories. Evaluate with trajectories=True or --trajectories."
            )
        if Status.UNFINISHED in self.column(norm, "status"):
            raise InputError(f"{self.folder.path} is unfinished. Run the same evaluation again first.")
        traces: dict[str, NDArray[np.float32]] = {}
        unattacked = np.where(self.column(norm, "distance") == 0, 0, np.inf).astype(np.float32)
        for shard, samples in enumerate(self.manifest.shards()):
            unit = Record.read(
                self.folder.unit_file(shard, norm), lambda name: name.startswith("trajectory/")
            )
            for name, part in unit.arrays.items() if unit else ():
                run = name.removeprefix("trajectory/")
                if run not in traces:
                    traces[run] = np.repeat(unattacked[:, None], part.shape[1], axis=1)
                traces[run][samples.start : samples.stop][self.correct[samples.start : samples.stop]] = part
        return traces


class Result:
    """What `evaluate` and `load` return. Each array has one entry for each sample, in input order."""

    def __init__(self, run: Run, keep_alive: object = None) -> None:
        self._run = run
        self._keep_alive = keep_alive  # a temporary folder is removed when its last result goes

    def __repr__(self) -> str:
        manifest = self._run.manifest
        return (
            f"<Result of {manifest.model.name!r}: {manifest.data.samples} samples, {', '.join(self.norms)}>"
        )

    @property
    def norms(self) -> tuple[str, ...]:
        return self._run.norms

    @property
    def clean_accuracy(self) -> float:
        return float(self._run.correct.mean())

    @property
    def overhead(self) -> dict[str, int]:
        """Passes through the model outside the budget, by purpose, summed over samples and norms."""
        return self._run.overhead

    @property
    def warnings(self) -> list[str]:
        return self._run.faults() + self._run.cautions()

    def distances(self, norm: str) -> NDArray[np.float64]:
        """The smallest change found: 0 if misclassified when clean, infinite if the search found none.

        A sample that is unfinished or in error, and has no point, has NaN, which exceeds no radius.
        """
        return self._run.column(norm, "distance")

    def queries(self, norm: str) -> NDArray[np.int64]:
        return self._run.column(norm, "queries")

    def statuses(self, norm: str) -> NDArray[np.str_]:
        """Each is misclassified, broken, unbroken, unfinished or error."""
        return np.array([Status(code).name.lower() for code in self._run.column(norm, "status")])

    def adversarials(self, norm: str) -> NDArray[np.floating[Any]]:
        """The points behind the distances, shaped like x. The clean input stands where there is none."""
        return np.concatenate(list(self._run.adversarial_shards(norm)))

    def robust_accuracy(self, norm: str, eps: float | str) -> float:
        """The share of all samples that finished with a distance above `eps`."""
        curve, radius = self._run.curve(norm), parse_radius(eps)
        focus = (self._run.manifest.settings.focus or {}).get(norm, radius)
        if radius not in (0, focus):
            message = f"This run is focused on eps {focus:.6g}, and overstates robustness at any other."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return curve.at(radius)

    def trajectories(self, norm: str) -> dict[str, NDArray[np.float32]]:
        """For each run, a `[samples, queries // 10]` array of its best distance after every 10 queries."""
        return self._run.trajectories(norm)


def load(path: str | os.PathLike[str]) -> Result:
    """Open a run folder, finished or not. Needs neither the model nor torch."""
    return Result(Run(RunFolder(Path(path).expanduser().absolute())))
