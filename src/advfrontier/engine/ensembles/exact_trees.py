"""The default search on tree ensembles, which gives a point and a proved lower bound. See docs/trees.md."""

from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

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
from advfrontier.threats.goal import is_success

_WORK_PER_QUERY = 400_000
"""So the default budget is about two seconds of one core."""
_BELOW = 1 - 1e-6
"""A proved radius stays below the least distance, however either is rounded."""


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
        ledger, prover = search.ledger, _Attempt(search, in_float32=False)
        assert search.proved is not None
        is_closed = search.proved >= _BELOW**4 * prover.unit * ledger.distance
        failed = prover.run(np.flatnonzero(~is_closed & (ledger.still_open | (ledger.focus is None))))
        if len(failed):
            _Attempt(search, in_float32=True).run(failed)
        ledger.tallies["live_gradients"] += 1


class _Attempt:
    """A search of one shard in one norm.

    The first proves the bounds. Its point may be one that float32 cannot hold, or have a margin too small
    for the model to confirm. Another is then sought `in_float32`, and the model is asked about each.
    """

    def __init__(self, search: Search, in_float32: bool) -> None:
        self._search, self._ledger, self._shard = search, search.ledger, search.ledger.shard
        trees, shard = search.classifier.trees, self._shard
        assert trees is not None and search.proved is not None
        self._classes, self._proved, self._proves = len(trees.base), search.proved, not in_float32
        self.unit = 1.0 if self._ledger.norm.discrete else shard.domain.unit
        self._rows: NDArray[Any] = (
            shard.clean.numpy() if shard.doubles is None else shard.doubles.raw.reshape(shard.clean.shape)
        )
        takes_doubles = bool(shard.doubles and shard.doubles.are_taken)
        self._cells = Cells(trees, shard.spec, shard.clean.shape[1], takes_doubles, in_float32)
        self._own = self._cells.own_cells(self._rows)
        self._tree_search = TreeSearch(trees, self._cells, shard.spec, self._ledger.norm.name)
        self._asked, self._lock = np.zeros(len(shard), np.int64), Lock()

    def run(self, samples: Indices) -> Indices:
        """Enters the points and the bounds. Returns the samples whose point the model did not confirm."""
        ledger, found = self._ledger, dict[int, Bracket]()
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            for sample, bracket in zip(samples.tolist(), pool.map(self._bracket, samples), strict=True):
                found[sample] = bracket
                ledger.on_charge(ledger.budget - self._search.earlier_budget if self._proves else 0)
        finally:
            pool.shutdown(cancel_futures=True)
            failed = self._enter(found)
        return failed

    def _ways(self, sample: int) -> NDArray[np.int64]:
        """In each way of meeting the goal, one class beats some others."""
        goal, classes = self._shard.goal, set(range(self._classes))
        assert goal is not None
        guards = classes & {int(goal.labels[sample]), goal.spec.abstain_class}
        if goal.targets is not None:
            guards = classes - {int(goal.targets[sample])}
        return np.array([[(k, guard) for guard in guards] for k in classes - guards])

    def _bracket(self, sample: int) -> Bracket:
        def ask(cells: NDArray[np.int32], values: Floats) -> bool:
            with self._lock:
                self._asked[sample] += 1
                if self._proves:
                    return not self._is_refuted(sample, cells, values)
                return bool(self._are_confirmed(np.array([sample]), self._point(sample, cells, values))[0])

        ledger, proved = self._ledger, self._proved[sample]
        return self._tree_search.bracket(
            self._cells.reach(self._rows[sample], self._own[sample], self._tree_search.order),
            self._ways(sample),
            ask,
            work=ledger.budget * _WORK_PER_QUERY,
            lower=np.ceil(proved) if ledger.norm.discrete else proved,
            focus=(ledger.focus or 0) * self.unit * (1 + ON_THE_BALL) / 2,
            always_asks=not self._proves,
        )

    def _point(self, sample: int, cells: NDArray[np.int32], values: Floats) -> Tensor:
        return torch.from_numpy(self._cells.point(self._rows[sample], cells, values)[None])

    def _is_refuted(self, sample: int, cells: NDArray[np.int32], values: Floats) -> bool:
        """Whether the model, given a point in these very cells, is not fooled by any margin at all."""
        shard, index = self._shard, self._shard.index(np.array([sample]))
        given = shard.judged(index, self._point(sample, cells, values))[0]
        if (self._cells.own_cells(given.numpy()) != cells).any():
            return False
        return not is_success(
            shard.view_of(index)(self._search.classifier.true_logits(given)), shard.labels[index]
        )

    def _are_confirmed(self, samples: Indices, points: Tensor) -> NDArray[np.bool_]:
        classifier, rows = self._search.classifier, self._search.batch_rows
        return np.asarray(verify(classifier, self._shard, samples, points, rows, most=0)[1] != NO_CLASS)

    def _enter(self, found: dict[int, Bracket]) -> Indices:
        ledger, shard = self._ledger, self._shard
        samples = np.array([sample for sample in found if found[sample].upper < np.inf], np.int64)
        points = torch.cat(
            [shard.clean[:0], *(self._point(k, found[k].cells, found[k].values) for k in samples)]
        )
        is_confirmed = self._are_confirmed(samples, points)
        self._asked[samples] += 1
        ledger.spent = ledger.spent + self._asked
        sizes = ledger.norm.size(shard.domain.change(points.numpy(), shard.clean[samples].numpy())).view(-1)
        distances = (sizes / self.unit).where(torch.from_numpy(is_confirmed), torch.inf)
        ledger.offer(samples, distances, points, EXACT_TREES)
        if self._proves:
            lower = {sample: bracket.lower for sample, bracket in found.items()}
            for sample, size, is_good in zip(samples.tolist(), sizes.tolist(), is_confirmed, strict=True):
                if is_good:  # which is measured in float32, and so may be a little nearer
                    lower[sample] = min(lower[sample], size)
                elif self._is_refuted(sample, found[sample].cells, found[sample].values):
                    lower[sample] = self._proved[sample] = 0  # the trees do not describe the model there
            rows = list(lower)
            self._proved[rows] = np.maximum(self._proved[rows], _BELOW * np.array([*lower.values()]))
        return samples[~is_confirmed]
