"""The unit of work: one shard in one norm, from what the run folder holds to what it should hold."""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.engine.search import Attack, Lead, Search
from advfrontier.engine.shards import Job, shard_of
from advfrontier.engine.unit_records import assign_statuses, completed, extras_of, restore_extras
from advfrontier.engine.verification import survives_rounding, verify
from advfrontier.errors import TimeUpError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.models.ledger import TALLIES, Indices, Ledger
from advfrontier.models.model import seed_models
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.record import Arrays, Record
from advfrontier.runs.status import Status
from advfrontier.runs.table import NO_CLASS
from advfrontier.threats.catalogue import norms_on
from advfrontier.threats.norm import Norm
from advfrontier.workers.tasks import OnCharge

_STRETCHED = 1.01
_DRIFT_PER_FEATURE = 2e-9
"""Of an l2 length that is summed in float32."""


def run_unit(
    inputs: Record,
    ids: range,
    norm: str,
    earlier: Record | None,
    neighbour: Record | None,
    job: Job,
    on_charge: OnCharge,
) -> Record:
    return Unit(job, inputs, ids, norms_on(job.manifest.data)[norm]).run(earlier, neighbour, on_charge)


def remedy_unit(
    inputs: Record, ids: range, norm: str, earlier: Record, remedy: Attack, job: Job, on_charge: OnCharge
) -> Record:
    return Unit(job, inputs, ids, norms_on(job.manifest.data)[norm]).remedied(earlier, remedy, on_charge)


class Unit:
    def __init__(self, job: Job, inputs: Record, ids: Sequence[int], norm: Norm) -> None:
        """`ids` are the samples' positions in the data."""
        self._job, self._inputs, self._norm = job, inputs.arrays, norm
        self._attacked: Indices = np.flatnonzero(self._inputs["predicted"] == self._inputs["label"])
        self._clean = as_float32(self._inputs["x"]).reshape(len(self._inputs["label"]), -1)
        self.unit = 1.0 if norm.discrete else job.domain.unit
        self._focus = (job.manifest.settings.focus or {}).get(norm.name)
        self._stamp = job.manifest.stamp(ids[0], norm.name)
        self._passes_before = job.classifier.passes
        if job.classifier.is_random:
            seed_models(zlib.crc32(f"{job.manifest.settings.seed} {ids[0]} {norm.name}".encode()))
        self.shard = shard_of(job, self._inputs, self._attacked, np.array(ids)[self._attacked])

    def run(
        self, earlier: Record | None, neighbour: Record | None, on_charge: Callable[[int], None]
    ) -> Record:
        """Search up to the run's budget, going on from `earlier`, and verify what is new.

        `neighbour` is this shard's unit in another norm, whose points the ensemble may start from.
        """
        began = time.perf_counter()
        search, earlier = self._resume(earlier, on_charge)
        search.visitor = self._lead(neighbour)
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

    def remedied(self, earlier: Record | None, remedy: Attack, on_charge: Callable[[int], None]) -> Record:
        """A finished unit, with whatever the remedy improves."""
        began = time.perf_counter()
        search, earlier = self._resume(earlier, on_charge)
        if len(self._attacked):
            remedy.spend(search)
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

    def _resume(self, stored: Record | None, on_charge: Callable[[int], None]) -> tuple[Search, Record]:
        earlier = completed(stored, self._inputs, self._clean)
        manifest, arrays, attacked = self._job.manifest, earlier.arrays, self._attacked
        drift = _DRIFT_PER_FEATURE * self._clean.shape[1] if self._norm.name == "l2" else 0
        focus = self._focus and self._focus / self.unit * (1 - drift if drift > 1e-5 else 1)
        ledger = Ledger(self.shard, self._norm, manifest.budget, on_charge, focus)
        ledger.spent, ledger.point = arrays["queries"][attacked], self._on_device(arrays["point"])
        ledger.distance = self._known(arrays) / self.unit
        ledger.finder = [earlier.facts["solvers"][code] for code in arrays["solver"][attacked]]
        ledger.backward, ledger.milestones = arrays["backward"][attacked], arrays["milestones"][attacked]
        ledger.milestones /= self.unit
        ledger.tallies = {name: arrays[name][attacked] for name in TALLIES}
        search = Search(
            self._job.classifier,
            ledger,
            manifest.settings.seed,
            manifest.layout.batch_rows,
            earlier_budget=earlier.facts["budget"],
            incumbent=self._lead(stored),
            trajectories={} if manifest.settings.trajectories else None,
            overhead=Counter(earlier.facts["overhead"]),
        )
        restore_extras(search, arrays, self.unit)
        return search, earlier

    def _conclude(self, search: Search, earlier: Record, began: float) -> Record:
        ledger, attacked = search.ledger, self._attacked
        arrays = {name: array.copy() for name, array in earlier.arrays.items() if "/" not in name}
        solvers = np.array(earlier.facts["solvers"], dtype=object)[arrays["solver"]]
        accounts = {
            "queries": ledger.spent,
            "backward": ledger.backward,
            "milestones": ledger.milestones * self.unit,
        }
        for name, counts in (ledger.tallies | accounts).items():
            arrays[name][attacked] = counts

        known = self._known(arrays)
        news = np.flatnonzero(ledger.distance < known / self.unit)
        with search.outside_budget("verification"):
            points = ledger.point[self.shard.index(news)]
            points, predicted = verify(search.classifier, self.shard, news, points, search.batch_rows)
        rows = attacked[news]
        exact = (
            self._norm.size(self._job.domain.change(points.cpu().numpy(), self._clean[rows])).view(-1).numpy()
        )
        # Work on a sample stops within the focus, so it must not count as robust if it then ends up outside.
        slipped = (ledger.distance[news] <= ledger.good_enough) & (
            exact > ON_THE_BALL * (self._focus or np.inf)
        )
        slipped &= not self._norm.discrete
        if search.classifier.is_random:  # whose points always move, and often a little too far
            arrays["rejected"][rows], arrays["stretched"][rows] = predicted == NO_CLASS, slipped
        else:
            arrays["rejected"][rows] = (predicted == NO_CLASS) | slipped
            arrays["stretched"][rows] = exact > _STRETCHED * self.unit * ledger.distance[news]
        better = (predicted != NO_CLASS) & (exact < known[news])
        rows = rows[better]
        arrays["point"][rows], arrays["predicted"][rows] = points.cpu().numpy()[better], predicted[better]
        arrays["distance"][rows] = exact[better]
        solvers[rows] = [ledger.finder[sample] for sample in news[better]]
        if self._job.manifest.data.is_picture and len(rows) and not search.classifier.is_random:
            with search.outside_budget("rounding"):
                kept = points[self.shard.index(better)]
                survives = survives_rounding(
                    search.classifier, self.shard, news[better], kept, search.batch_rows
                )
            arrays.setdefault("survives_8_bit", np.zeros(len(solvers), np.int8))[rows] = survives

        if self._job.manifest.model.repairs or search.classifier.is_random:
            search.overhead["remedies"] += self._unaccounted(search, earlier)
        assign_statuses(arrays, attacked)
        names, arrays["solver"] = np.unique(solvers.astype(str), return_inverse=True)
        facts = {
            "stamp": self._stamp,
            "budget": ledger.budget,
            "solvers": names.tolist(),
            "overhead": dict(search.overhead),
            "seconds": earlier.facts["seconds"] + time.perf_counter() - began,
        }
        return Record(arrays | extras_of(search, self.unit, self._job.extendable), facts)

    def _unaccounted(self, search: Search, earlier: Record) -> int:
        """The passes that averaging over draws and preparing the shard added."""
        queries = search.ledger.spent.sum() - earlier.arrays["queries"].sum()
        overhead = search.overhead.total() - sum(earlier.facts["overhead"].values())
        return max(0, int(search.classifier.passes - self._passes_before - queries - overhead))

    def _known(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.nan_to_num(arrays["distance"][self._attacked], nan=np.inf, posinf=np.inf)
