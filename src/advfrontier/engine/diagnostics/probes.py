"""The few samples of a finished run on which its results are challenged: half suspect, half at random."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.loop import Attack, in_batches
from advfrontier.engine.unit import POINT_COLUMNS, Job, Unit
from advfrontier.metrics import statistics
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.models.batches import most_samples
from advfrontier.models.classifier import MODEL, View
from advfrontier.runs.packing import with_clean
from advfrontier.runs.run import Run
from advfrontier.runs.store import Arrays, Record
from advfrontier.runs.table import Status, as_float32
from advfrontier.runs.verdict import Indicator
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.solvers.oracle import Oracle
from advfrontier.threats.norms import Norm, norms_on

_LEAST_PROBES = 6
_MOST_VALUES = 1 << 25
"""Of all the probes' inputs, which are held with two points for each."""
_MOST_LOST_ACCURACY = 0.02
_RESAMPLES = 1000
_NOISE = 0.03
"""Of the length of a sample's change."""
_NOISE_DRAWS = 4
_MOST_INSTABILITY = 0.1


def choose_probes(run: Run, norm: str, most: int, attempt: int) -> tuple[Indices, Floats]:
    """Their positions in order, and how many samples each stands for.

    They come from the samples that a focus leaves robust, or else from all that have a point.
    """
    if (focus := run.focus(norm)) is None:
        candidates = np.flatnonzero(run.column(norm, "status") == Status.BROKEN)
    else:
        candidates = np.flatnonzero(run.robust_distances(norm) > ON_THE_BALL * focus)
    if len(candidates) <= most:
        return candidates, np.ones(len(candidates))
    rng = np.random.default_rng([run.manifest.settings.seed, attempt])
    signs = np.array(_warning_signs(run, norm))[:, candidates]
    rankings = candidates[np.argsort(-signs, kind="stable")[:, :most]]
    ranked = list(dict.fromkeys(rankings.T.ravel().tolist()))
    # The first suspects keep their points, so a later attempt turns to others.
    suspects = np.array(ranked[: most // 2 * (2 if attempt else 1)], np.int64)
    suspects = rng.permutation(suspects)[: most // 2]
    others = _across_classes(rng.permutation(np.setdiff1d(candidates, suspects)), run.clean.label)
    others = others[: most - len(suspects)]
    ids = np.sort(np.concatenate([suspects, others]))
    return ids, np.where(np.isin(ids, suspects), 1.0, (len(candidates) - len(suspects)) / len(others))


def _across_classes(shuffled: Indices, labels: NDArray[np.int64]) -> Indices:
    """Reordered so that any first part has each class in about its own share."""
    own = labels[shuffled]
    by_class = np.argsort(own, kind="stable")
    _, first, counts = np.unique(own[by_class], return_index=True, return_counts=True)
    turns = np.arange(len(own)) - first.repeat(counts)
    offsets = (by_class[first] + 0.5) / len(own) * counts % 1
    places = (turns + offsets.repeat(counts)) / counts.repeat(counts)
    return shuffled[by_class[np.argsort(places, kind="stable")]]


def _warning_signs(run: Run, norm: str) -> list[Floats]:
    """Each is the larger, the likelier it is that a sample's search fell short."""
    distances, margins = run.column(norm, "distance"), _clean_margins(run)
    with np.errstate(all="ignore"):
        if run.manifest.settings.fixed_radius:
            return [-margins]
        history = list(run.by_queries(norm).items())
        spent = run.mean_queries(norm) if run.manifest.by_need else run.manifest.budget
        halfway = [found for queries, found in history if 2 * queries <= spent] or [distances]
        signs = [distances / margins, halfway[-1] / distances, distances]
        signs = signs if run.focus(norm) is None else [-distances, signs[0]]
    return [np.nan_to_num(sign, nan=0) for sign in signs]


def _clean_margins(run: Run) -> Floats:
    margins = np.ones(run.manifest.data.samples)
    for rows, logits in zip(run.manifest.shards(), run.stored(None, "logits"), strict=True):
        if logits is not None:
            leading = np.partition(logits, -2, axis=1)[:, -2:]
            margins[rows.start : rows.stop] = leading[:, 1] - leading[:, 0]
    return margins


@dataclass(frozen=True)
class Drawn:
    """What the run folder holds on the probes, so that a worker can do without it."""

    norm: str
    attempt: int
    ids: Indices
    weights: Floats
    """How many samples each stands for."""
    inputs: Arrays
    results: Arrays

    def part(self, rows: Indices) -> "Drawn":
        inputs, results = _rows_of(self.inputs, rows), _rows_of(self.results, rows)
        return Drawn(self.norm, self.attempt, self.ids[rows], self.weights[rows], inputs, results)


def _rows_of(arrays: Arrays, rows: Indices) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def draw(run: Run, norm: str, most: int, attempt: int) -> Drawn:
    most = min(most, max(_MOST_VALUES // math.prod(run.manifest.data.shape), _LEAST_PROBES))
    ids, weights = choose_probes(run, norm, most, attempt)
    inputs, results = (run.gathered(kind, ids) if len(ids) else {} for kind in (None, norm))
    return Drawn(norm, attempt, ids, weights, inputs, results)


@dataclass(frozen=True)
class Probes:
    job: Job
    drawn: Drawn
    on_charge: Callable[[int], None] = lambda queries: None
    neighbours: tuple[Tensor, Tensor] | None = None
    """If these are a part of the probes: the inputs and labels of them all."""

    @cached_property
    def norm(self) -> Norm:
        return norms_on(self.job.manifest.data)[self.drawn.norm]

    @property
    def focus(self) -> float | None:
        return (self.job.manifest.settings.focus or {}).get(self.drawn.norm)

    @cached_property
    def unit(self) -> Unit:
        unit = Unit(self.job, Record(self.drawn.inputs, {}), self.drawn.ids.tolist(), self.drawn.norm)
        unit.shard = replace(unit.shard, neighbours=unit.shard.neighbours or self.neighbours)
        return unit

    def parts(self) -> Iterator[tuple[Indices, "Probes"]]:
        """As many as may be searched together, with their places among these."""
        everyone, classifier = np.arange(len(self.drawn.ids)), self.job.classifier
        if len(groups := in_batches(everyone, most_samples(classifier))) == 1:
            yield everyone, self
            return
        inputs, labels = (
            torch.from_numpy(array).to(classifier.model.device).view(len(everyone), -1)
            for array in (as_float32(self.drawn.inputs["x"]), self.drawn.inputs["label"])
        )
        for rows in groups:
            yield rows, replace(self, drawn=self.drawn.part(rows), neighbours=(inputs, labels))

    def _each(self, measure: Callable[["Probes"], Tensor]) -> Tensor:
        return torch.cat([measure(part).view(-1) for _, part in self.parts()])

    @cached_property
    def results(self) -> Record:
        metadata = {"budget": self.job.manifest.budget, "solvers": [""], "overhead": {}, "seconds": 0.0}
        return Record(self.drawn.results | {"solver": np.zeros_like(self.drawn.ids)}, metadata)

    @property
    def changes(self) -> Tensor:
        return self.changes_in(self.drawn.results)

    def changes_in(self, results: Arrays) -> Tensor:
        shard, points = self.unit.shard, with_clean(results["point"], as_float32(self.drawn.inputs["x"]))
        return shard.domain.offset(torch.from_numpy(points).to(shard.clean), shard.clean)

    def oracle(self, budget: int, view: View = MODEL) -> Oracle:
        shard, classifier = self.unit.shard, self.job.classifier.through(view)
        return Oracle(classifier, Ledger(shard, self.norm, budget), np.arange(len(shard)))

    @cached_property
    def best(self) -> Arrays:
        """The nearest points that the run or any challenger has found, and who found them."""
        columns = self.drawn.results.keys() & POINT_COLUMNS
        finders = np.full(len(self.drawn.ids), "", object)
        return {name: self.drawn.results[name].copy() for name in columns} | {"finder": finders}

    @property
    def headroom(self) -> float:
        """With a focus, the share that could come off every probe's distance without breaking one."""
        nearest = float(self.best["distance"].min())
        return 0.0 if self.focus is None or not 0 < nearest < np.inf else 1 - self.focus / nearest

    def challenge(self, attack: Attack, limit: float) -> Indicator:
        """How much the attack gains on the run's own points."""
        return self.gain(self.distances_by(attack, self.results), limit)

    def disagreement(self, found: Floats, spared: int = 0) -> Floats:
        """For each probe, the share by which another search's distance differs, beyond `spared`."""
        known = self.results.arrays["distance"]
        larger, smaller = np.maximum(known, found), np.minimum(known, found)
        with np.errstate(invalid="ignore"):
            shares = np.where(larger == smaller, 0, np.maximum(1 - (smaller + spared) / larger, 0))
        return np.nan_to_num(shares, nan=1)

    def distances_by(self, attack: Attack, start: Record | None = None) -> Floats:
        """What the attack finds from `start`, or from scratch. Its points are verified like any others."""
        distances = np.empty(len(self.drawn.ids))
        for rows, part in self.parts():
            own = start and Record(_rows_of(start.arrays, rows), start.metadata)
            record = part.unit.remedied(own, attack, self.on_charge)
            finders = np.array(record.metadata["solvers"], object)[record.arrays["solver"]]
            found = record.arrays | {"finder": finders}
            better = found["distance"] < self.best["distance"][rows]
            for name in self.best.keys() & found.keys():
                self.best[name][rows[better]] = found[name][better]
            distances[rows] = found["distance"]
        return distances

    def gain(self, found: Floats, limit: float) -> Indicator:
        """The mean share by which distances shrink, or with a focus the robust accuracy that is lost."""
        if self.focus is None:
            # In l0 the first feature that comes off is not counted.
            shares = self.disagreement(found, self.norm.discrete)
            return self.mean(np.where(found < self.results.arrays["distance"], shares, 0), limit)
        broken, weights = found <= ON_THE_BALL * self.focus, self.drawn.weights
        # Of a few probes, one stands for more accuracy than it can vouch for.
        lost = (weights @ broken - (weights[broken].max(initial=1) - 1) / 2) / self.job.manifest.own_samples
        share = weights.sum() / self.job.manifest.own_samples
        low, high = (share * end for end in statistics.clopper_pearson(int(broken.sum()), len(broken)))
        interval = min(low, lost), max(high, lost)
        return Indicator(value=lost, limit=_MOST_LOST_ACCURACY, samples=len(broken), interval=interval)

    def mean(self, shares: Floats, limit: float) -> Indicator:
        """Over all samples, with a 95% bootstrap interval."""
        weights = self.drawn.weights
        rows = np.random.default_rng(0).integers(len(shares), size=(_RESAMPLES, len(shares)))
        low, high = statistics.interval(np.average(shares[rows], 1, weights[rows]))
        value, count = float(np.average(shares, weights=weights)), len(shares)
        return Indicator(value=value, limit=limit, samples=count, interval=(low, high), largest=shares.max())

    def rounding_share(self, limit: float) -> Indicator:
        """The margin that a point needs against rounding, as a share of its fall from the clean input."""
        shares = self._each(lambda part: part.unit.shard.tolerance / part.oracle(1).clean_margin())
        value = float(np.average(shares.nan_to_num(1).clamp(0, 1).cpu().numpy(), weights=self.drawn.weights))
        return Indicator(value=value, limit=max(limit, self.headroom), samples=len(shares))

    def boundary_gap(self, view: View) -> float:
        """The view's margin at the run's points, as a share of its fall from the clean input: the median.

        Near 0, the view's boundary is the model's, so that its gradient can vouch for those points.
        """
        gaps = self._each(lambda part: part._gaps(view))
        return float(gaps.median()) if len(gaps) else 0.0

    def _gaps(self, view: View) -> Tensor:
        changes, oracle = self.changes, self.oracle(1, view)
        clean, there = oracle.view_margins(torch.zeros_like(changes)), oracle.view_margins(changes)
        return (there / (clean - there)).abs().nan_to_num(1, 1).clamp_max(1)[changes.any(1)]

    def instability(self) -> Indicator | None:
        """How far noise on a point moves the margin, as a share of its fall from the clean input."""
        if not len(shares := self._each(Probes._instabilities)):
            return None
        return Indicator(value=float(shares.mean()), limit=_MOST_INSTABILITY, samples=len(shares))

    def _instabilities(self) -> Tensor:
        """Of the probes that have a point."""
        changes, oracle = self.changes, self.oracle(1 + _NOISE_DRAWS)
        if not (moved := changes.any(1)).any():
            return changes.new_zeros(0)

        def margin_at(change: Tensor) -> Tensor:
            self.job.classifier.repeat_draw()
            return oracle.margin(change)

        margin, rng = margin_at(changes), np.random.default_rng(0)
        spread = _NOISE * changes.square().mean(1, keepdim=True).sqrt()
        draws = (rng.standard_normal(tuple(changes.shape), np.float32) for _ in range(_NOISE_DRAWS))
        noisy = (changes + spread * torch.from_numpy(draw).to(changes) for draw in draws)
        strays = torch.cat([margin_at(change) - margin for change in noisy], 1).abs()
        shares = (strays.mean(1, keepdim=True) / (oracle.clean_margin() - margin).abs()).nan_to_num(0, 1)
        return shares[moved].clamp_max(1)
