"""The unit of work: one shard in one norm, from what the run folder holds to what it should hold."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.engine.search import Ensemble, Lead, Search
from advfrontier.engine.verification import survives_rounding, verify
from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import TALLIES, Indices, Ledger, Shard
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.milestones import MILESTONES
from advfrontier.runs.record import Arrays, Record
from advfrontier.runs.status import Status
from advfrontier.runs.table import NO_CLASS
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal
from advfrontier.threats.norm import Norm

MAX_PAUSED_BYTES = 1 << 20
"""For each sample and norm. Larger solver state is not stored, and an extension rebuilds it instead."""

_COUNTS = ("solver", "queries", "backward", "rejected")


class TimeUpError(Exception):
    partial: Record | None = None
    """What the interrupted unit had found, verified."""


@dataclass(frozen=True)
class Job:
    """What all the units of a run share."""

    classifier: Classifier
    ensemble: Ensemble
    manifest: Manifest
    domain: Domain
    extendable: bool


class Unit:
    def __init__(self, job: Job, inputs: Record, first_sample: int, norm: Norm) -> None:
        self._job, self._inputs, self._norm = job, inputs.arrays, norm
        self._attacked: Indices = np.flatnonzero(self._inputs["predicted"] == self._inputs["label"])
        self._clean = as_float32(self._inputs["x"]).reshape(len(self._inputs["label"]), -1)
        raw = self._inputs["x"]
        self._unit = 1.0 if norm.discrete else job.domain.unit
        logits, labels = self._on_device(self._inputs["logits"]), self._on_device(self._inputs["label"])
        targets = self._on_device(self._inputs["target"]).view(-1, 1) if "target" in self._inputs else None
        goal = Goal(job.manifest.data.goal, labels.view(-1, 1), targets)
        tolerance = job.classifier.relative_tolerance * logits.abs().amax(1, keepdim=True)
        self._shard = Shard(
            ids=first_sample + self._attacked,
            clean=self._on_device(self._clean),
            labels=goal.defended,
            logits=goal.view(logits),
            tolerance=tolerance.clamp_min(job.manifest.model.tolerance),
            domain=job.domain,
            goal=goal,
            exact=self._on_device(raw).flatten(1) if job.classifier.takes_exactly(raw) else None,
        )

    def run(
        self, earlier: Record | None, neighbour: Record | None, on_charge: Callable[[int], None]
    ) -> Record:
        """Search up to the run's budget, going on from `earlier`, and verify what is new.

        `neighbour` is this shard's unit in another norm, whose points the ensemble may start from.
        """
        began = time.perf_counter()
        incumbent, earlier = self._lead(earlier), self._completed(earlier)
        search = self._resume(earlier, on_charge)
        search.incumbent, search.visitor = incumbent, self._lead(neighbour)
        try:
            if len(self._attacked):
                self._job.ensemble.spend(search)
        except TimeUpError as error:
            search.paused, search.trajectories = {}, None
            error.partial = self._conclude(search, earlier, began)
            error.partial.arrays["status"][self._attacked] = Status.UNFINISHED
            error.partial.facts["budget"] = 0
            raise
        return self._conclude(search, earlier, began)

    def _on_device(self, column: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(column[self._attacked]).to(self._job.classifier.model.device)

    def _lead(self, unit: Record | None) -> Lead | None:
        if unit is None:
            return None
        rivals = self._on_device(unit.arrays["predicted"]).view(-1, 1)
        if "target" in self._inputs:
            rivals = torch.ones_like(rivals)
        return Lead(self._on_device(unit.arrays["point"]), rivals)

    def _completed(self, earlier: Record | None) -> Record:
        """With the optional arrays that its writer left out."""
        blank = self._untouched()
        if earlier is None:
            return blank
        unknown = earlier.facts["budget"] > MILESTONES
        blank.arrays["milestones"] = np.where(unknown, np.nan, earlier.arrays["distance"][:, None]).astype(
            "f4"
        )
        return Record(blank.arrays | earlier.arrays, earlier.facts)

    def _untouched(self) -> Record:
        predicted = self._inputs["predicted"]
        wrong = (predicted != self._inputs["label"]) & (predicted != NO_CLASS)
        arrays: Arrays = {
            "status": np.where(wrong, Status.MISCLASSIFIED, Status.ERROR).astype(np.int8),
            "distance": np.where(wrong, 0.0, np.nan),
            "point": self._clean,
            "predicted": predicted,
            "milestones": np.where(wrong, 0, np.inf).astype(np.float32)[:, None].repeat(len(MILESTONES), 1),
            **{name: np.zeros(len(wrong), np.int64) for name in (*_COUNTS, *TALLIES)},
        }
        return Record(arrays, {"budget": 0, "solvers": [""], "overhead": {}, "seconds": 0.0})

    def _resume(self, earlier: Record, on_charge: Callable[[int], None]) -> Search:
        manifest, arrays, attacked = self._job.manifest, earlier.arrays, self._attacked
        focus = (manifest.settings.focus or {}).get(self._norm.name)
        ledger = Ledger(self._shard, self._norm, manifest.budget, on_charge, focus and focus / self._unit)
        ledger.spent, ledger.point = arrays["queries"][attacked], self._on_device(arrays["point"])
        ledger.distance = self._known(arrays) / self._unit
        ledger.finder = [earlier.facts["solvers"][code] for code in arrays["solver"][attacked]]
        ledger.backward, ledger.milestones = arrays["backward"][attacked], arrays["milestones"][attacked]
        ledger.milestones /= self._unit
        ledger.tallies = {name: arrays[name][attacked] for name in TALLIES}
        search = Search(
            self._job.classifier,
            ledger,
            manifest.settings.seed,
            manifest.layout.batch_rows,
            earlier_budget=earlier.facts["budget"],
            trajectories={} if manifest.settings.trajectories else None,
            overhead=Counter(earlier.facts["overhead"]),
        )
        for name, array in arrays.items():
            kind, *path = name.split("/")
            if kind == "paused":
                search.paused.setdefault(path[0], {})[path[1]] = torch.tensor(array).to(ledger.point.device)
            elif kind == "trajectory" and search.trajectories is not None:
                search.trajectories[path[0]] = torch.tensor(array).to(ledger.point.device) / self._unit
        return search

    def _conclude(self, search: Search, earlier: Record, began: float) -> Record:
        ledger, attacked = search.ledger, self._attacked
        arrays = {name: array.copy() for name, array in earlier.arrays.items() if "/" not in name}
        solvers = np.array(earlier.facts["solvers"], dtype=object)[arrays["solver"]]
        accounts = {
            "queries": ledger.spent,
            "backward": ledger.backward,
            "milestones": ledger.milestones * self._unit,
        }
        for name, counts in (ledger.tallies | accounts).items():
            arrays[name][attacked] = counts

        known = self._known(arrays)
        news = np.flatnonzero(ledger.distance < known / self._unit)
        with search.outside_budget("verification"):
            points = ledger.point[self._shard.index(news)]
            points, predicted = verify(search.classifier, self._shard, news, points, search.batch_rows)
        rows = attacked[news]
        exact = (
            self._norm.size(self._job.domain.change(points.cpu().numpy(), self._clean[rows])).view(-1).numpy()
        )
        arrays["rejected"][rows] = predicted == NO_CLASS
        better = (predicted != NO_CLASS) & (exact < known[news])
        rows = rows[better]
        arrays["point"][rows], arrays["predicted"][rows] = points.cpu().numpy()[better], predicted[better]
        arrays["distance"][rows] = exact[better]
        solvers[rows] = [ledger.finder[sample] for sample in news[better]]
        if self._job.manifest.data.is_picture and len(rows):
            with search.outside_budget("rounding"):
                kept = points[self._shard.index(better)]
                survives = survives_rounding(
                    search.classifier, self._shard, news[better], kept, search.batch_rows
                )
            arrays.setdefault("survives_8_bit", np.zeros(len(solvers), np.int8))[rows] = survives

        self._assign_statuses(arrays)
        names, arrays["solver"] = np.unique(solvers.astype(str), return_inverse=True)
        facts = {
            "budget": ledger.budget,
            "solvers": names.tolist(),
            "overhead": dict(search.overhead),
            "seconds": earlier.facts["seconds"] + time.perf_counter() - began,
        }
        return Record(arrays | self._extras(search), facts)

    def _known(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.nan_to_num(arrays["distance"][self._attacked], nan=np.inf, posinf=np.inf)

    def _assign_statuses(self, arrays: Arrays) -> None:
        """An attack that could not do its work is an error, and never passes for robustness."""
        found = np.isfinite(arrays["distance"])
        failed = (
            (arrays["rejected"] > 0) | (arrays["live_gradients"] == 0) | (~found & (arrays["non_finite"] > 0))
        )
        status = np.select([failed, found], [Status.ERROR, Status.BROKEN], Status.UNBROKEN)
        distance = np.select([found, failed], [arrays["distance"], np.nan], np.inf)
        arrays["status"][self._attacked] = status[self._attacked]
        arrays["distance"][self._attacked] = distance[self._attacked]

    def _extras(self, search: Search) -> Arrays:
        extras = {
            f"trajectory/{run}": marks * self._unit for run, marks in (search.trajectories or {}).items()
        }
        paused = {
            f"paused/{run}/{key}": value
            for run, state in search.paused.items()
            for key, value in state.items()
        }
        size = sum(tensor.nbytes for tensor in paused.values())
        if self._job.extendable and size <= MAX_PAUSED_BYTES * len(self._attacked):
            extras |= paused
        return {name: tensor.cpu().numpy() for name, tensor in extras.items()}
