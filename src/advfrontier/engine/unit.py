"""The unit of work: one shard in one norm or threat, from what the folder holds to what it should hold."""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.config.threats import ThreatSpec
from advfrontier.engine.ensembles.by_need import MOST_QUERIES, search_by_need
from advfrontier.engine.ensembles.need_plan import PLANS
from advfrontier.engine.ensembles.threats import ThreatEnsemble
from advfrontier.engine.executor import OnCharge
from advfrontier.engine.loop import Attack, Ensemble, KnownPoint, Search
from advfrontier.engine.verification import margins_over_draws, survives_rounding, verify
from advfrontier.errors import TimeUpError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.models.classifier import MODEL, Classifier
from advfrontier.models.model import seed_models
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.packing import with_clean, without_clean
from advfrontier.runs.store import Arrays, Record
from advfrontier.runs.table import MILESTONES, NO_CLASS, Status, as_float32
from advfrontier.solvers.ledger import NEAR_MISS, TALLIES, Doubles, Indices, Ledger, Shard
from advfrontier.threats.catalogue import transformation_of
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal
from advfrontier.threats.norms import Norm, norms_on
from advfrontier.threats.transformation import Transformation

FAITHFUL = 0.9
"""The least fidelity of a gradient that describes its model."""
MAX_PAUSED_BYTES = 1 << 20
"""For each sample and norm. Larger solver state is not stored, and an extension rebuilds it instead."""
POINT_COLUMNS = frozenset({"point", "distance", "predicted", "survives_8_bit"})
_COUNTS = ("solver", "queries", "backward", "rejected", "stretched")
_NOISE_DRAWS = 24
_STRETCHED = 1.01
_DRIFT_PER_FEATURE = 2e-9
"""Of an l2 length that is summed in float32."""

Stored = Record | None


@dataclass(frozen=True)
class Job:
    classifier: Classifier
    ensemble: Ensemble
    manifest: Manifest
    domain: Domain
    extendable: bool
    threats: Mapping[str, ThreatSpec] = field(default_factory=dict)
    """Those beyond norms. They have an ensemble of their own."""
    resumes: bool = False
    """Whether its folder holds results that have been checked on this model."""

    @property
    def is_plain(self) -> bool:
        """Whether all of the model was seen, and nothing in it is known to mislead a gradient."""
        classifier, model = self.classifier, self.manifest.model
        is_seen = classifier.capture is not None and classifier.capture.is_static
        is_faithful = not model.has_steps and (model.fidelity or 0) >= FAITHFUL
        return is_seen and is_faithful and classifier.views == (MODEL,)

    @property
    def can_tell_its_need(self) -> bool:
        """Where gradients may mislead, a search that has stopped gaining need not be near its end."""
        return self.is_plain and not (self.domain.is_discrete or self.classifier.is_random)

    def usual_queries(self, norm: str) -> int:
        """For one sample, for estimates of the time."""
        return PLANS[norm].usual_queries if self.manifest.by_need else self.manifest.budget

    def search(self, ledger: Ledger) -> Search:
        return Search(self.classifier, ledger, self.manifest.settings.seed, self.manifest.layout.batch_rows)


def norms_of(job: Job) -> list[Norm]:
    """From dense to sparse, whatever order was asked for, so that each norm can start from the last."""
    by_name = norms_on(job.manifest.data)
    return [norm for name, norm in reversed(by_name.items()) if name in job.manifest.settings.norms]


def shard_of(job: Job, inputs: Arrays, rows: Indices, ids: Indices) -> Shard:
    """These rows of an inputs file, whose positions in the data are `ids`."""
    classifier, raw = job.classifier, inputs["x"][rows]

    def column(name: str) -> Tensor:
        return torch.from_numpy(inputs[name][rows]).to(classifier.model.device)

    targets = column("target").view(-1, 1) if "target" in inputs else None
    goal = Goal(job.manifest.data.goal, column("label").view(-1, 1), targets)
    clean, logits = torch.from_numpy(as_float32(raw)).flatten(1).to(goal.labels.device), column("logits")
    largest = logits.abs().amax(1, keepdim=True)
    if "logits" in job.manifest.model.repairs and len(rows):
        with torch.no_grad():
            logits = torch.cat(list(map(classifier.logits, clean.split(job.manifest.layout.batch_rows))))
        largest = largest.maximum(logits.abs().amax(1, keepdim=True))
    tolerance = (classifier.relative_tolerance * largest).clamp_min(job.manifest.model.tolerance)
    spec, are_taken = job.manifest.data.domain, classifier.takes_exactly(raw)
    doubles = Doubles(raw, are_taken) if are_taken or (raw.dtype == np.float64 and spec.has_limits) else None
    shard = Shard(
        ids,
        clean,
        goal.defended,
        goal.view(logits),
        tolerance,
        job.domain,
        goal,
        doubles,
        spec=spec,
        classes=logits.shape[1],
        neighbours=_starting_points(inputs, clean.device),
    )
    return _allowing_for_luck(shard, job) if classifier.is_random and len(rows) else shard


def _starting_points(inputs: Arrays, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The rows of the other classes that are stored where only one is attacked."""
    if "start" not in inputs:
        return None
    labels = torch.from_numpy(inputs["start_label"]).reshape(-1, 1).to(device)
    return torch.from_numpy(as_float32(inputs["start"])).reshape(len(labels), -1).to(device), labels


def _allowing_for_luck(shard: Shard, job: Job) -> Shard:
    """The search keeps the luckiest of many noisy answers, so it must ask for more than luck can give.

    Verification then draws the point back in. At one radius there is no room for that, so less is asked.
    """
    everyone = torch.arange(len(shard), device=shard.clean.device)
    rows = job.manifest.layout.batch_rows
    margins = margins_over_draws(job.classifier, shard, everyone, shard.clean, _NOISE_DRAWS, rows)
    noise = margins.std(1, keepdim=True)
    luck = noise / job.classifier.draws**0.5
    wanted = noise / 4 + (1 if job.manifest.settings.fixed_radius else 3) * luck
    never_when_clean = 6 * luck - margins.mean(1, keepdim=True)
    return replace(shard, tolerance=shard.tolerance.maximum(wanted).maximum(never_when_clean))


def blank_unit(inputs: Arrays, clean: np.ndarray) -> Record:
    """A unit that was never begun."""
    predicted = inputs["predicted"]
    wrong = (predicted != inputs["label"]) & (predicted != NO_CLASS)
    blank: Arrays = {
        "status": np.where(wrong, Status.MISCLASSIFIED, Status.ERROR).astype(np.int8),
        "distance": np.where(wrong, 0.0, np.nan),
        "point": clean,
        "predicted": predicted,
        "milestones": np.where(wrong, 0, np.inf).astype(np.float32)[:, None].repeat(len(MILESTONES), 1),
        **{name: np.zeros(len(wrong), np.int64) for name in (*_COUNTS, *TALLIES)},
    }
    return Record(blank, {"budget": 0, "solvers": [""], "overhead": {}, "seconds": 0.0})


def assign_statuses(arrays: Arrays, attacked: Indices, focus: float | None) -> None:
    """An attack that could not do its work is an error, and never passes for robustness.

    A sample may be broken within the focus before its first gradient, and then needs none.
    """
    found = np.isfinite(arrays["distance"])
    is_settled = arrays["distance"] <= ON_THE_BALL * (focus or 0)
    failed = (arrays["rejected"] > 0) | ((arrays["live_gradients"] == 0) & ~is_settled)
    failed |= ~found & (arrays["non_finite"] > 0)
    status = np.select([failed, found], [Status.ERROR, Status.BROKEN], Status.UNBROKEN)
    distance = np.select([found, failed], [arrays["distance"], np.nan], np.inf)
    arrays["status"][attacked], arrays["distance"][attacked] = status[attacked], distance[attacked]


def extras_of(search: Search, unit: float, extendable: bool) -> Arrays:
    """The trajectories, and the paused state if it is wanted and small enough."""
    extras = {f"trajectory/{run}": marks * unit for run, marks in (search.trajectories or {}).items()}
    paused = {f"paused/{run}/{key}": state[key] for run, state in search.paused.items() for key in state}
    size = sum(tensor.nbytes for tensor in paused.values())
    if extendable and size <= MAX_PAUSED_BYTES * len(search.ledger.shard):
        extras |= paused
    return {name: tensor.cpu().numpy() for name, tensor in extras.items()}


def restore_extras(search: Search, arrays: Arrays, unit: float) -> None:
    device = search.ledger.point.device
    for name, array in arrays.items():
        kind, *path = name.split("/")
        if kind == "paused":
            search.paused.setdefault(path[0], {})[path[1]] = torch.tensor(array).to(device)
        elif kind == "trajectory" and search.trajectories is not None:
            search.trajectories[path[0]] = torch.tensor(array).to(device) / unit


def run_unit(
    inputs: Record, ids: range, name: str, earlier: Stored, neighbour: Stored, job: Job, on_charge: OnCharge
) -> Record:
    return Unit(job, inputs, ids, name).run(earlier, neighbour, on_charge)


def remedy_unit(
    inputs: Record, ids: range, norm: str, earlier: Record, remedy: Attack, job: Job, on_charge: OnCharge
) -> Record:
    return Unit(job, inputs, ids, norm).remedied(earlier, remedy, on_charge)


class Unit:
    def __init__(self, job: Job, inputs: Record, ids: Sequence[int], name: str) -> None:
        """`ids` are the samples' positions in the data, and `name` is a norm's or a threat's."""
        data, device = job.manifest.data, job.classifier.model.device
        if name in job.threats:
            # Near its limit a threat has no room for the further margin that a lower precision needs.
            ensemble = ThreatEnsemble(job.manifest.settings.threats[name].tier)
            job = replace(job, classifier=replace(job.classifier, mixed_precision=None), ensemble=ensemble)
            norm: Norm = transformation_of(name, job.threats[name], data, job.domain, device)
        else:
            norm = norms_on(data)[name]
        self._job, self._inputs, self._norm = job, inputs.arrays, norm
        self._attacked: Indices = np.flatnonzero(self._inputs["predicted"] == self._inputs["label"])
        self._clean = as_float32(self._inputs["x"]).reshape(len(self._inputs["label"]), -1)
        self._focus = (job.manifest.settings.focus or {}).get(norm.name)
        self._stamp = job.manifest.stamp(ids[0], norm.name)
        self._passes_before = job.classifier.passes
        if job.classifier.is_random:
            seed_models(zlib.crc32(f"{job.manifest.settings.seed} {ids[0]} {norm.name}".encode()))
        self.shard = shard_of(job, self._inputs, self._attacked, np.array(ids)[self._attacked])
        self._is_threat, self._origin = isinstance(norm, Transformation), self._clean
        if isinstance(norm, Transformation):
            self._origin = np.zeros((len(self._clean), norm.dimension), np.float32)
            identity = self.shard.clean.new_zeros(1, norm.dimension).expand(len(self.shard), -1)
            self.shard = replace(self.shard, clean=identity, originals=self.shard.clean, domain=norm)
        self.unit = 1.0 if norm.discrete else self.shard.domain.unit

    def run(self, earlier: Stored, neighbour: Stored, on_charge: OnCharge) -> Record:
        """Search up to the run's budget, going on from `earlier`, and verify what is new.

        `neighbour` is this shard's unit in another norm, whose points the ensemble may start from.
        """
        began = time.perf_counter()
        search, earlier = self._resume(earlier, on_charge)
        search.warm_start = self._known_point(neighbour)
        try:
            if len(self._attacked):
                (search_by_need if self._job.manifest.by_need else self._job.ensemble.spend)(search)
        except TimeUpError as error:
            search.paused, search.trajectories = {}, None
            error.partial = self._conclude(search, earlier, began)
            error.partial.arrays["status"][self._attacked] = Status.UNFINISHED
            error.partial.metadata["budget"] = 0
            raise
        return self._conclude(search, earlier, began)

    def remedied(self, earlier: Stored, remedy: Attack, on_charge: OnCharge) -> Record:
        """A finished unit, with whatever the remedy improves."""
        began = time.perf_counter()
        search, earlier = self._resume(earlier, on_charge)
        if len(self._attacked):
            remedy.spend(search)
        return self._conclude(search, earlier, began)

    def _on_device(self, column: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(column[self._attacked]).to(self._job.classifier.model.device)

    def _points_in(self, arrays: Arrays) -> Tensor:
        return self._on_device(with_clean(arrays["point"], self._clean))

    def _known_point(self, unit: Record | None) -> KnownPoint | None:
        if unit is None:
            return None
        rivals = self._on_device(unit.arrays["predicted"]).view(-1, 1)
        if "target" in self._inputs:
            rivals = torch.ones_like(rivals)
        return KnownPoint(self._points_in(unit.arrays), rivals)

    def _resume(self, stored: Stored, on_charge: OnCharge) -> tuple[Search, Record]:
        earlier = stored or blank_unit(self._inputs, self._clean)
        manifest, arrays, attacked = self._job.manifest, earlier.arrays, self._attacked
        drift = _DRIFT_PER_FEATURE * self._clean.shape[1] if self._norm.name == "l2" else 0
        focus = self._focus and self._focus / self.unit * (1 - drift if drift > 1e-5 else 1)
        cap = MOST_QUERIES if manifest.by_need else manifest.budget
        search = self._job.search(ledger := Ledger(self.shard, self._norm, cap, on_charge, focus))
        search.overhead.update(earlier.metadata["overhead"])
        if self._is_threat:  # its stages depend on the budget, so only the better points of a search are kept
            arrays.setdefault("parameters", self._origin)
            if stored is not None:
                search.overhead["smaller budgets"] += int(arrays["queries"].sum())
            return search, earlier
        ledger.spent, ledger.point = arrays["queries"][attacked], self._points_in(arrays)
        ledger.distance = self._known(arrays) / self.unit
        ledger.finder = [earlier.metadata["solvers"][code] for code in arrays["solver"][attacked]]
        ledger.backward, ledger.milestones = arrays["backward"][attacked], arrays["milestones"][attacked]
        ledger.milestones /= self.unit
        ledger.tallies = {name: arrays[name][attacked] for name in TALLIES}
        search.earlier_budget, search.incumbent = earlier.metadata["budget"], self._known_point(stored)
        if self._job.ensemble.proves:
            search.proved = arrays.setdefault("proved", np.zeros(len(self._clean)))[attacked]
        search.trajectories = {} if manifest.settings.trajectories else None
        restore_extras(search, arrays, self.unit)
        return search, earlier

    def _conclude(self, search: Search, earlier: Record, began: float) -> Record:
        ledger, attacked = search.ledger, self._attacked
        arrays = {name: array.copy() for name, array in earlier.arrays.items() if "/" not in name}
        solvers = np.array(earlier.metadata["solvers"], dtype=object)[arrays["solver"]]
        arrays["milestones"][attacked] = ledger.milestones * self.unit
        for name, counts in (ledger.tallies | {"queries": ledger.spent, "backward": ledger.backward}).items():
            arrays[name][attacked] = counts
        if "proved" in arrays:
            arrays["proved"][attacked] = search.proved

        known, most = self._known(arrays), 0 if self._job.ensemble.proves else 1
        news = np.flatnonzero(ledger.distance < known / self.unit)
        with search.outside_budget("verification"):
            points = ledger.point[self.shard.index(news)]
            points, predicted = verify(search.classifier, self.shard, news, points, search.batch_rows, most)
        rows = attacked[news]
        change = self.shard.domain.change(points.cpu().numpy(), self._origin[rows])
        exact = self._norm.size(change).view(-1).numpy()
        # Work on a sample stops within the focus, so it must not count as robust if it then ends up outside.
        is_outside = exact > ON_THE_BALL * (self._focus or np.inf)
        slipped = (ledger.distance[news] <= ledger.good_enough) & is_outside & (not self._norm.discrete)
        if search.classifier.is_random:  # whose points always move, and often a little too far
            claimed = np.array(ledger.finder, object)[news] != NEAR_MISS
            arrays["rejected"][rows], arrays["stretched"][rows] = (predicted == NO_CLASS) & claimed, slipped
        else:
            arrays["rejected"][rows] = (predicted == NO_CLASS) | slipped
            searched = np.maximum(ledger.distance[news], 1e-18)  # float32 cannot square a smaller one
            arrays["stretched"][rows] = exact > _STRETCHED * self.unit * searched
        better = (predicted != NO_CLASS) & (exact < known[news])
        rows = rows[better]
        arrays["distance"][rows], arrays["predicted"][rows] = exact[better], predicted[better]
        solvers[rows] = [ledger.finder[sample] for sample in news[better]]
        if len(rows):
            self._store_points(search, arrays, news[better], points[self.shard.index(better)])

        if self._job.manifest.model.repairs or search.classifier.is_random:
            search.overhead["remedies"] += self._unaccounted(search, earlier)
        assign_statuses(arrays, attacked, self._focus)
        arrays["point"] = without_clean(arrays["point"], self._clean)
        names, arrays["solver"] = np.unique(solvers.astype(str), return_inverse=True)
        metadata = {
            "stamp": self._stamp,
            "budget": self._job.manifest.budget,
            "solvers": names.tolist(),
            "overhead": dict(search.overhead),
            "seconds": earlier.metadata["seconds"] + time.perf_counter() - began,
        }
        if self._is_threat:
            metadata["stages"] = search.stages
        return Record(arrays | extras_of(search, self.unit, self._job.extendable), metadata)

    def _store_points(self, search: Search, arrays: Arrays, samples: Indices, points: Tensor) -> None:
        rows, shard = self._attacked[samples], self.shard
        inputs = shard.inputs_at(shard.index(samples), points)
        arrays["point"][rows] = inputs.cpu().numpy()
        if self._is_threat:
            arrays["parameters"][rows] = points.cpu().numpy()
        if self._job.manifest.data.is_picture and not search.classifier.is_random:
            with search.outside_budget("rounding"):
                survives = survives_rounding(search.classifier, shard, samples, inputs, search.batch_rows)
            arrays.setdefault("survives_8_bit", np.zeros(len(arrays["point"]), np.int8))[rows] = survives

    def _unaccounted(self, search: Search, earlier: Record) -> int:
        """The passes that averaging over draws and preparing the shard added."""
        queries = search.ledger.spent.sum() - earlier.arrays["queries"].sum()
        overhead = search.overhead.total() - sum(earlier.metadata["overhead"].values())
        return max(0, int(search.classifier.passes - self._passes_before - queries - overhead))

    def _known(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.nan_to_num(arrays["distance"][self._attacked], nan=np.inf, posinf=np.inf)


def share_points(job: Job, folder: RunFolder, shard: int) -> None:
    """Among a shard's finished units. Repeating this changes nothing, so it may be interrupted."""
    inputs = Record.existing(folder.inputs_file(shard), "x".__eq__).arrays["x"]
    clean, everyone = as_float32(inputs).reshape(len(inputs), -1), np.arange(len(inputs))
    units = {one: unit for one in norms_of(job) if (unit := Record.read(folder.unit_file(shard, one.name)))}
    for norm, unit in units.items():
        changed = False
        for other in [other for other in units if other is not norm]:
            offered, finder = units[other].arrays, f"{job.ensemble.name}:{other.name}"
            sizes = norm.size(job.domain.change(with_clean(offered["point"], clean), clean)).view(-1).numpy()
            points = offered | {"distance": np.where(offered["status"] == Status.BROKEN, sizes, np.inf)}
            changed |= adopt_points(unit, everyone, points, [finder] * len(everyone))
        if changed:
            unit.write(folder.unit_file(shard, norm.name))


def adopt_points(unit: Record, rows: Indices, points: Arrays, finders: Sequence[str]) -> bool:
    """Give these rows those of the verified points that are nearer than theirs. Returns whether any was."""
    arrays, solvers = unit.arrays, unit.metadata["solvers"]
    better = np.isfinite(points["distance"]) & ~(points["distance"] >= arrays["distance"][rows])
    rows, finders = rows[better], np.array(finders, str)[better].tolist()
    for name in arrays.keys() & points.keys() & POINT_COLUMNS:
        arrays[name][rows] = points[name][better]
    solvers += [finder for finder in dict.fromkeys(finders) if finder not in solvers]
    arrays["solver"][rows] = [solvers.index(finder) for finder in finders]
    arrays["status"][rows[arrays["status"][rows] == Status.UNBROKEN]] = Status.BROKEN
    return bool(finders)
