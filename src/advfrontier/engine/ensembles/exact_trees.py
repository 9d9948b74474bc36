"""The default search on tree ensembles, which gives a point and a proved lower bound. See docs/trees.md."""

from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.loop import Ensemble, Search
from advfrontier.engine.verification import verify
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.models.classifier import Classifier
from advfrontier.runs.certificates import EXACT_TREES
from advfrontier.runs.manifest import DataMetadata
from advfrontier.runs.table import NO_CLASS
from advfrontier.solvers.ledger import Indices
from advfrontier.solvers.trees.cells import Cells, Floats
from advfrontier.solvers.trees.native import Bracket, TreeSearch, library
from advfrontier.threats.domain import LimitedDomain
from advfrontier.threats.goal import is_success
from advfrontier.threats.relations import relations_hold

_WORK_PER_QUERY = 400_000
"""So the default budget is about two seconds of one core."""
_BELOW = 1 - 1e-6
"""A proved radius stays below the least distance, however either is rounded."""
_MOST_SLACK = 1 + 1e-3


def why_not_exact(classifier: Classifier, data: DataMetadata) -> str | None:
    """As a sentence, for a tree ensemble."""
    if classifier.trees is None:
        return classifier.why_no_trees or "The model is no tree ensemble that can be read."
    if data.goal.top_k > 1 or data.goal.abstain_below is not None:
        return "The exact search takes neither --top-k nor abstention by probability."
    if data.domain.eight_bit or data.domain.l0 == "pixels":
        return "The exact search takes neither --8-bit nor --l0 pixels."
    if library() is None:
        return "The exact search needs Linux or macOS, and a C compiler as `cc` or named by CC."
    return None


class ExactTrees(Ensemble):
    name = EXACT_TREES
    norms = ("l0", "l1", "l2", "linf")
    least_budget = 100
    default_budget = 5000
    shares_points = True
    proves = True

    def spend(self, search: Search) -> None:
        samples, ledger = _Samples(search), search.ledger
        if search.proved is None:
            search.proved = np.zeros(len(ledger.shard))
        with np.errstate(invalid="ignore"):
            is_open = ~(search.proved >= _BELOW**4 * samples.unit * ledger.distance)
        is_open &= ledger.still_open | (ledger.focus is None)
        # Only now and then is a margin too small for the model to confirm. It is then asked about each point.
        failed = samples.search(np.flatnonzero(is_open), always_asks=False)
        samples.search(failed, always_asks=True)
        ledger.tallies["live_gradients"] += 1


class _Samples:
    """Those of one shard, in one norm."""

    def __init__(self, search: Search) -> None:
        self._search, self._ledger, self._shard = search, search.ledger, search.ledger.shard
        trees, spec, shard = search.classifier.trees, search.spec, self._shard
        assert trees is not None
        self.unit = 1.0 if self._ledger.norm.discrete else shard.domain.unit
        self._clean, self._classes = shard.clean.numpy(), len(trees.base)
        self._cells = Cells(trees, spec, self._clean.shape[1])
        self._own = self._cells.own_cells(self._clean if shard.exact is None else shard.exact.numpy())
        self._is_waived = np.pad(~relations_hold(spec, self._clean), ((0, 0), (len(spec.derived), 0)))
        self._tree_search = TreeSearch(trees, self._cells, spec, self._ledger.norm.name)
        self._asked, self._lock = np.zeros(len(shard), np.int64), Lock()

    def search(self, samples: Indices, always_asks: bool) -> Indices:
        """Enters the points and the bounds. Returns the samples whose point the model did not confirm."""
        ledger, found = self._ledger, dict[int, Bracket]()
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            brackets = pool.map(lambda sample: self._bracket(sample, always_asks), samples)
            for sample, bracket in zip(samples.tolist(), brackets, strict=True):
                found[sample] = bracket
                ledger.on_charge(0 if always_asks else ledger.budget - self._search.earlier_budget)
        finally:
            pool.shutdown(cancel_futures=True)
            failed = self._enter(found, proves=not always_asks)
        return failed

    def _ways(self, sample: int) -> NDArray[np.int64]:
        """In each way of meeting the goal, one class beats some others."""
        goal = self._shard.goal
        assert goal is not None
        guards = {int(goal.labels[sample]), goal.spec.abstain_class} - {None}
        if goal.targets is not None:
            guards = set(range(self._classes)) - {int(goal.targets[sample])}
        return np.array([[(k, guard) for guard in guards] for k in range(self._classes) if k not in guards])

    def _bracket(self, sample: int, always_asks: bool) -> Bracket:
        ledger, proved = self._ledger, self._search.proved
        assert proved is not None

        def ask(cells: NDArray[np.int32], values: Floats) -> bool:
            point = self._cells.point(self._clean[sample], cells, values)
            with self._lock:
                self._asked[sample] += 1
                if always_asks:
                    return bool(self._are_confirmed(np.array([sample]), torch.from_numpy(point[None]))[0])
                # What cannot be put to the model must count, or the bound would not hold.
                return self._cells.is_narrow[cells].any().item() or self._fools(sample, point)

        return self._tree_search.bracket(
            self._cells.reach(self._clean[sample], self._own[sample], self._tree_search.order),
            self._ways(sample),
            self._is_waived[sample],
            ask,
            work=ledger.budget * _WORK_PER_QUERY,
            lower=np.ceil(proved[sample]) if ledger.norm.discrete else proved[sample],
            focus=(ledger.focus or 0) * self.unit * (1 + ON_THE_BALL) / 2,
            always_asks=always_asks,
        )

    def _fools(self, sample: int, point: NDArray[np.float32]) -> bool:
        """By any margin, where verification asks for one beyond rounding."""
        shard, index = self._shard, self._shard.index(np.array([sample]))
        logits = self._search.classifier.true_logits(shard.as_given(index, torch.from_numpy(point[None])))
        return bool(is_success(shard.view_of(index)(logits), shard.labels[index]))

    def _are_confirmed(self, samples: Indices, points: Tensor) -> NDArray[np.bool_]:
        search = self._search
        return (
            verify(search.classifier, self._shard, samples, points, search.batch_rows, most=0)[1] != NO_CLASS
        )

    def _sizes(self, samples: Indices, points: Tensor) -> Tensor:
        return self._ledger.norm.size(self._shard.domain.change(points.numpy(), self._clean[samples])).view(
            -1
        )

    def _enter(self, found: dict[int, Bracket], proves: bool) -> Indices:
        ledger, domain, proved = self._ledger, self._shard.domain, self._search.proved
        assert proved is not None
        for sample, bracket in found.items() if proves else ():
            proved[sample] = max(proved[sample], _BELOW * bracket.lower)
        samples = np.array([sample for sample in found if found[sample].upper < np.inf], np.int64)
        rows = [self._cells.point(self._clean[k], found[k].cells, found[k].values) for k in samples]
        points = torch.from_numpy(np.array(rows, np.float32).reshape(-1, self._clean.shape[1]))
        forms = [points]
        if isinstance(domain, LimitedDomain) and domain.spec.relations and len(samples):
            # The search uses the rounding that a relation allows. A point that needs none is better.
            settled = domain.settled(points, self._shard.clean[samples])
            sizes, own = self._sizes(samples, settled), self._sizes(samples, points)
            stays = (sizes <= _MOST_SLACK * own) & (
                (sizes <= (focus := self.unit * (ledger.focus or 0))) | (own > focus)
            )
            forms.insert(0, settled.where(stays[:, None], points))
        pending = np.arange(len(samples))
        for form in forms:
            self._asked[samples[pending]] += 1
            is_confirmed = self._are_confirmed(samples[pending], form[pending])
            done, pending = pending[is_confirmed], pending[~is_confirmed]
            ledger.spent, self._asked = ledger.spent + self._asked, np.zeros_like(self._asked)
            ledger.offer(
                samples[done], self._sizes(samples[done], form[done]) / self.unit, form[done], EXACT_TREES
            )
        for row in pending if proves else ():
            sample = int(samples[row])
            if not (self._cells.is_narrow[found[sample].cells].any() or self._fools(sample, rows[row])):
                proved[sample] = 0  # the trees do not describe the model there
        return samples[pending]
