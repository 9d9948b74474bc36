"""A run folder, opened for reading: its tables, and what is wrong with them."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.threats import parse_threats
from advfrontier.errors import InputError, refusing
from advfrontier.runs import upgrade
from advfrontier.runs.certificates import BRANCHING, certified_radii
from advfrontier.runs.columns import Columns, at_rows, with_nan
from advfrontier.runs.doubles import in_precision_of
from advfrontier.runs.findings import Finding, fact, inconclusive, warning
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import CLEAN_DRAWS, CleanCounts, Manifest
from advfrontier.runs.packing import with_clean
from advfrontier.runs.store import REAL, WHOLE, Arrays, Record, lost
from advfrontier.runs.table import MILESTONES, NO_CLASS, CleanTable, NormTable, Status, as_float32
from advfrontier.runs.verdict import CHECKS, Indicator, findings_in, read_review, tallied

OWN_LABELS = (
    "The labels are the model's own predictions, so this measures stability, not accuracy. Give the true "
    "labels if you have them."
)
_CHECK_INPUTS = (
    "Check the labels, and that the inputs are normalised exactly once, by the model or by --mean and --std."
)
_JUST_BEYOND = 1 + 1e-8


class Run:
    """The tables of a run folder, as they were when it was opened. Reports are made from this."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self.norms, self.threats = self.manifest.settings.norms, self.manifest.settings.threats
        self.reviews = read_review(folder, self.manifest.budget)
        self.clean = CleanTable.read(folder, self.manifest)
        self._check_nothing_is_lost()
        self._tables = {norm: NormTable.read(folder, self.manifest, norm, self.clean) for norm in self.norms}
        for review in self.reviews.values():
            if unknown := {*review.indicators, *review.diagnosis} - CHECKS.keys():
                raise InputError(
                    f"The review of {folder.path} has the unknown check {min(unknown)!a:.60}. Upgrade "
                    "advfrontier, or delete review.json and run the same evaluation again."
                )

    def _check_nothing_is_lost(self) -> None:
        """A file is known to have been written if the run was complete, or if later work rests on it."""
        folder, complete = self.folder, self.manifest.complete
        checked = [norm for norm, review in self.reviews.items() if review.done]
        for shard in self.manifest.own_shards():
            units = {norm: folder.result_file(shard, norm) for norm in self.norms}
            begun = [norm for norm, file in units.items() if file.exists()]
            wanted = [file for norm, file in units.items() if complete or norm in checked]
            for file in [folder.inputs_file(shard), *wanted] if begun or wanted else ():
                if not file.exists():
                    raise lost(file)
        if complete and self.manifest.reviewed and set(self.norms) - self.threats.keys() and not self.reviews:
            raise lost(folder.path / "review.json")

    def table(self, norm: str) -> NormTable:
        if norm not in self._tables:
            raise InputError(f"This run has no norm {norm!r}. It has {', '.join(self.norms)}.")
        return self._tables[norm]

    def column(self, norm: str, name: str) -> NDArray[Any]:
        return self.table(norm).columns[name].copy()

    def finished(self, norm: str) -> NDArray[np.bool_]:
        return ~np.isin(self.column(norm, "status"), (Status.UNFINISHED, Status.ERROR))

    def robust_distances(self, norm: str) -> NDArray[np.float64]:
        """The distances, with 0 for each sample that has no result, so that it is never robust.

        Likewise, a sample that a threat left unbroken is robust up to that threat's limit, and no further.
        """
        distances = np.minimum(self.column(norm, "distance"), _JUST_BEYOND * self.limit(norm))
        return np.where(self.finished(norm), distances, 0.0)

    def limit(self, norm: str) -> float:
        """The largest radius that was searched."""
        return self.threats[norm].limit if norm in self.threats else math.inf

    def at_one_radius(self, norm: str) -> bool:
        """Whether the search looked within the focus alone, and so gives no curve."""
        threat = self.threats.get(norm)
        return threat.is_universal if threat else self.manifest.settings.fixed_radius

    @property
    def with_curves(self) -> list[str]:
        return [norm for norm in self.norms if not self.at_one_radius(norm)]

    def mean_queries(self, norm: str) -> float:
        """Over the correctly classified samples."""
        return float(self.column(norm, "queries").sum() / max(self.correct.sum(), 1))

    def stored(self, norm: str | None, name: str) -> Iterator[NDArray[Any] | None]:
        """One array of each shard's unit, or of its inputs. None where it was not written."""
        return (self._array(shard, norm, name) for shard in range(len(self.manifest.shards())))

    @property
    def is_drawn(self) -> bool:
        """Whether the samples are other than the first rows of the data."""
        return any(part is not None for part in self.stored(None, "row"))

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        """Each sample's row in the data, from 0. -1 where that is in a shard that was never begun."""
        if not self.is_drawn:
            return np.where(self.clean.label == NO_CLASS, -1, np.arange(self.manifest.data.samples))
        parts = zip(self.stored(None, "row"), self.manifest.shards(), strict=True)
        return np.concatenate(
            [np.full(len(own), -1) if part is None else part for part, own in parts],
            dtype=np.int64,
            casting="unsafe",
        )

    def inputs(self, samples: Sequence[int]) -> NDArray[Any]:
        """These samples' clean inputs, as they were stored."""
        return self._rows(samples, "x", None)

    def points(self, norm: str, samples: Sequence[int]) -> NDArray[np.float32]:
        points = self._rows(samples, "point", norm).reshape(len(samples), *self.manifest.data.shape)
        return with_clean(points, as_float32(self.inputs(samples)))

    @cached_property
    def columns(self) -> Columns | None:
        """An array's are named by its schema or their positions. None unless a sample is one row."""
        data = self.manifest.data
        if self.manifest.columns is not None or len(data.shape) > 1:
            return self.manifest.columns
        width, given = data.shape[0] - len(data.domain.missing), self.manifest.names
        names = given if len(given) == width else tuple(map(str, range(width)))
        return Columns(names=names, missing=tuple(names[one.feature] for one in data.domain.missing))

    def as_given(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Stored inputs or points as users have them: with NaN for a missing value, and no flags.

        Of the verbatim columns, only numbers can be put back. The others keep the numbers of their rows.
        """
        given = with_nan(rows, [one.feature for one in self.manifest.data.domain.missing])
        if (columns := self.manifest.columns) is None:
            return given
        for name, stored in columns.verbatim.items():
            if (values := stored.restored()).dtype.kind in "iuf":
                place, given = columns.positions(name)[0], given.astype(float)
                given[:, place] = at_rows(values, given[:, place]).astype(float)
        return given

    def parameters(self, threat: str) -> NDArray[np.float32]:
        shards = range(len(self.manifest.shards()))
        return np.concatenate([self._required(shard, threat, "parameters") for shard in shards])

    def gathered(self, norm: str | None, samples: NDArray[np.int64]) -> Arrays:
        """These samples' rows of each array of the units, or of the inputs. They must be in order."""
        shards, rows = np.divmod(samples, self.manifest.layout.shard_samples)
        parts = []
        for shard in np.unique(shards).tolist():
            record = Record.read(self._file(shard, norm), lambda name: "/" not in name)
            assert record is not None
            parts.append({name: array[rows[shards == shard]] for name, array in record.arrays.items()})
        common = set.intersection(*map(set, parts))
        return {name: np.concatenate([part[name] for part in parts]) for name in common}

    def _file(self, shard: int, norm: str | None) -> Path:
        return self.folder.inputs_file(shard) if norm is None else self.folder.result_file(shard, norm)

    def _array(self, shard: int, norm: str | None, name: str) -> NDArray[Any] | None:
        record = Record.read(path := self._file(shard, norm), name.__eq__)
        if record is None or name not in record.arrays:
            return None
        data, size = self.manifest.data, self.manifest.layout.shard_samples
        shapes = {"x": data.shape, "point": (math.prod(data.shape),), "milestones": (len(MILESTONES),)}
        row = shapes.get(name, record.arrays[name].shape[1:])
        return record.array(path, name, WHOLE + REAL, min(size, data.samples - shard * size), *row)

    def _required(self, shard: int, norm: str | None, name: str) -> NDArray[Any]:
        if (array := self._array(shard, norm, name)) is None:
            if (path := self._file(shard, norm)).exists():
                raise InputError(f"This run has stored no `{name}`. Run its evaluation or its audit again.")
            raise lost(path)
        return array

    def _rows(self, samples: Sequence[int], name: str, norm: str | None) -> NDArray[Any]:
        whole = lru_cache(maxsize=1)(self._required)
        places = (divmod(int(sample), self.manifest.layout.shard_samples) for sample in samples)
        return np.array([whole(shard, norm, name)[row].copy() for shard, row in places])

    def by_queries(self, norm: str) -> dict[int, NDArray[np.float64]]:
        """The distances as they stood after rising numbers of queries, up to the budget or the most spent."""
        final, parts = self.column(norm, "distance"), list(self.stored(norm, "milestones"))
        known = [part for part in parts if part is not None]
        columns = np.concatenate(known).T if len(known) == len(parts) else ()
        last = (
            max(int(self.column(norm, "queries").max()), 1) if self.manifest.by_need else self.manifest.budget
        )
        earlier = {
            int(queries): np.fmax(column, final)  # verification may have moved a point outwards
            for queries, column in zip(MILESTONES, columns, strict=False)
            if queries < last and not np.isnan(column).any()
        }
        return earlier | {last: final}

    def within_budget(self, norm: str) -> NDArray[np.float64]:
        """The distances that the attack itself reached, without what the verdict or branching took off."""
        final, review = self.column(norm, "distance"), self.reviews.get(norm)
        parts = [part for part in self.stored(norm, "milestones") if part is not None]
        is_lowered = (review and review.rounds) or BRANCHING in self.column(norm, "solver")
        if not is_lowered or sum(map(len, parts)) < len(final):
            return final
        own = np.concatenate(parts)[:, -1]
        return np.where(own > (1 + 1e-4) * final, own, final)  # milestones are in float32, and not verified

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.asarray((self.clean.predicted == self.clean.label) & (self.clean.label != NO_CLASS))

    @property
    def clean_counts(self) -> CleanCounts:
        """Of all the classes, even if only one was attacked."""
        clean, manifest = self.clean, self.manifest
        return manifest.all_classes or CleanCounts.of(clean.label, clean.predicted, manifest.data.goal)

    @property
    def overhead(self) -> dict[str, int]:
        """Passes through the model outside the budget, by purpose."""
        draws = CLEAN_DRAWS if self.manifest.model.draws > 1 else 1
        clean = draws * int(np.sum(self.clean.label != NO_CLASS))
        clean += draws * self.manifest.all_classes.samples if self.manifest.all_classes else 0
        passes = Counter(checks=self.manifest.check_passes, clean=clean)
        passes["checks"] += sum(review.passes for review in self.reviews.values())
        for table in self._tables.values():
            passes.update(table.overhead)
        return dict(passes)

    def focus(self, norm: str) -> float | None:
        if norm in self.threats:
            return self.limit(norm) if self.at_one_radius(norm) else None
        return (self.manifest.settings.focus or {}).get(norm)

    def indicators(self, norm: str) -> dict[str, Indicator]:
        """Those that the search tallied, and those of a finished review, in the order of `CHECKS`."""
        found = tallied(self, norm)
        if (review := self.reviews.get(norm)) and review.done:
            found |= review.indicators | review.diagnosis
        return {name: found[name] for name in CHECKS if name in found}

    def findings(self, norms: Sequence[str] = ()) -> list[Finding]:
        """Why the results cannot be taken as they stand, if so, and what else a reader should know."""
        in_norms = [finding for norm in norms or self.norms for finding in findings_in(self, norm)]
        return [*self.manifest.findings(), *self._findings_on_whole(), *in_norms]

    def certified(self, norm: str) -> NDArray[np.float64]:
        self.table(norm)
        return certified_radii(self.folder, self.manifest, norm)

    def verdict(self, norms: Sequence[str] = ()) -> Literal["trusted", "inconclusive"]:
        is_trusted = self.manifest.reviewed and not inconclusive(self.findings(norms))
        return "trusted" if is_trusted else "inconclusive"

    def _findings_on_whole(self) -> Iterator[Finding]:
        counts = self.clean_counts
        if NO_CLASS not in self.clean.label:
            yield from on_clean_accuracy(counts.correct, counts.samples, self.manifest.model.classes)
            if counts.correct and not self.correct.any():
                yield no_recall(self.manifest)
            if counts.is_constant:
                yield warning(f"The model gives every sample the same answer. {_CHECK_INPUTS}")
        goal = self.manifest.data.goal
        if goal.own_labels:
            yield warning(OWN_LABELS)
        if goal.abstain_class is not None or goal.abstain_below is not None:
            rate = counts.abstained / counts.samples
            yield fact(f"The model abstains on {rate:.1%} of the clean samples, which count as wrong.")
        if not self.manifest.reviewed:
            yield warning(
                "The checks for a failed attack were not run on these results, so they are not vouched for. "
                "Run `advfrontier diagnose` on the folder."
            )

    def adversarial_shards(self, norm: str) -> Iterator[NDArray[Any]]:
        """Each shard's points, in float64 if the data was, and otherwise in float32."""
        distances = self.column(norm, "distance")
        for shard, samples in enumerate(self.manifest.shards()):
            raw = self._required(shard, None, "x")
            clean = points = as_float32(raw)
            if (flat := self._array(shard, norm, "point")) is not None:
                points, stored = (
                    with_clean(flat.reshape(raw.shape), clean),
                    self._required(shard, norm, "distance"),
                )
                if np.any(np.isfinite(stored) & (stored != distances[samples])):
                    raise InputError(f"{self.folder.path} has changed since it was opened. Load it again.")
            yield in_precision_of(raw, points, self.manifest.data.domain)

    def trajectories(self, norm: str) -> dict[str, NDArray[np.float32]]:
        """For each solver's run, each sample's best distance after every 10 queries."""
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
            unit = Record.read(self._file(shard, norm), lambda name: name.startswith("trajectory/"))
            for name, part in unit.arrays.items() if unit else ():
                run = name.removeprefix("trajectory/")
                if run not in traces:
                    traces[run] = np.repeat(unattacked[:, None], part.shape[1], axis=1)
                traces[run][samples.start + np.flatnonzero(self.correct[samples])] = part
        return traces


def near_chance(correct: int, samples: int, classes: int) -> str | None:
    """A warning if the clean accuracy is about that of guessing."""
    if not samples or correct / samples > 1.2 / classes:
        return None
    return f"Clean accuracy is {correct / samples:.1%}, near chance for {classes} classes. {_CHECK_INPUTS}"


def on_clean_accuracy(correct: int, samples: int, classes: int) -> Iterator[Finding]:
    if not correct:
        message = f"Clean accuracy is 0.0% on {samples:,} samples, so nothing could be attacked."
        yield Finding(check="clean", message=message, next_step=_CHECK_INPUTS)
    elif chance := near_chance(correct, samples, classes):
        yield warning(chance)


def no_recall(manifest: Manifest) -> Finding:
    message = f"The clean recall of class {manifest.attacked_class} is 0.0%, so nothing could be attacked."
    return Finding(check="clean", message=message, next_step=_CHECK_INPUTS)


def open_run(path: str | os.PathLike[str]) -> Run:
    folder = RunFolder(Path(path).expanduser())
    files = [] if folder.existing_manifest() else sorted(folder.path.glob("[0-9]" * 9 + ".safetensors"))
    return _upgraded(files) if files else Run(folder)


def _upgraded(files: Sequence[Path]) -> Run:
    """The files that an audit once kept for one threat beyond norms, as a temporary run folder."""
    folder = RunFolder.temporary()
    for file in files:
        with refusing(f"{file} cannot be read", "Run its audit again."):
            old = Record.read(file)
            if old is None or not upgrade.TRANSFORM.items() <= old.metadata.items():
                raise ValueError("it is of another format")
            ((name, spec),) = parse_threats(old.metadata["threat"]).items()
            manifest = Manifest(**upgrade.transform_manifest(old.metadata, spec.describe(), spec.unit))
            if folder.existing_manifest() not in (None, manifest):
                raise ValueError("it is of another model, data set or setting than the files beside it")
            folder.write_manifest(manifest)
            limit = manifest.settings.threats[name].limit
            inputs, unit, metadata = upgrade.transform_shard(old.metadata, old.arrays, limit)
            shard = old.metadata["first_sample"] // manifest.layout.shard_samples
            Record(inputs, {}).write(folder.inputs_file(shard))
            Record(unit, metadata).write(folder.unit_file(shard, name))
    return Run(folder)
