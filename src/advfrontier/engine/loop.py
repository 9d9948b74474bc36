"""The one loop that drives every solver, and what an ensemble is given to work with."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import InputError
from advfrontier.models.classifier import Classifier
from advfrontier.solvers.composed.parts import RandomStart
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.solvers.oracle import Best, Oracle
from advfrontier.solvers.solver import Solver
from advfrontier.threats.rowwise import rows_of, take


@dataclass
class Batch:
    """Rows that step together."""

    solver: Solver[Any]
    name: str
    state: Any
    oracle: Oracle
    rows: Indices
    """The caller's number for each row that is still at work."""
    retire_every: int = 20
    retires_samples: bool = False
    """Whether a row also ends once another has done enough for its sample."""
    queries_per_step: int = 0
    """If given, a row also ends once its sample cannot pay for the steps up to the next retirement."""
    retires: bool = True
    """If not, every row takes every step."""


def advance(batch: Batch, steps: range, after_step: Callable[[Batch, int], None] | None = None) -> None:
    """Take the given steps, dropping finished rows on the way, and enter what was found in the ledger."""
    for index in steps:
        if batch.retires and index % batch.retire_every == 0 and not _retire_finished(batch):
            return
        batch.solver.step(batch.state, batch.oracle, index)
        if after_step is not None:
            after_step(batch, index)
    batch.oracle.close(batch.name)


def run_solver(
    solver: Solver[Any], name: str, start: Tensor, oracle: Oracle, steps: int, rows: Indices
) -> Batch:
    """A whole run of the oracle's rows from `start`. `rows` are the caller's numbers for them."""
    advance(batch := Batch(solver, name, solver.init(start, oracle), oracle, rows), range(steps))
    return batch


def _retire_finished(batch: Batch) -> bool:
    """Returns whether any row is left. This is the loop's only wait for the device."""
    oracle = batch.oracle
    oracle.close(batch.name)
    at_work = oracle.best.distance > oracle.ledger.good_enough
    if hasattr(batch.state, "finished"):
        at_work &= ~batch.state.finished
    wanted = oracle.ledger.still_open[oracle.samples] if batch.retires_samples else True
    keep = np.flatnonzero(at_work.view(-1).cpu().numpy() & wanted)
    if batch.queries_per_step:
        ledger, samples = oracle.ledger, oracle.samples[keep]
        cost = batch.retire_every * batch.queries_per_step * np.bincount(samples)[samples]
        keep = keep[ledger.spent[samples] + cost <= ledger.budget]
    if len(keep) < len(batch.rows):
        batch.state = rows_of(batch.state, oracle.ledger.shard.index(keep))
        batch.oracle, batch.rows = oracle.narrowed(keep), batch.rows[keep]
    return len(keep) > 0


def take_rows(tensors: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    return {name: take(tensor, rows) for name, tensor in tensors.items()}


def stack_rows(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def in_batches(rows: Indices, most: int) -> list[Indices]:
    """Split into the fewest batches that fit, of nearly equal size."""
    return np.array_split(rows, -(-len(rows) // most)) if len(rows) else []


class KnownPoint(NamedTuple):
    """A known point for each sample, and its class. The clean input stands where there is none."""

    point: Tensor
    predicted: Tensor


@dataclass
class Search:
    """The work on one shard in one norm or threat."""

    classifier: Classifier
    ledger: Ledger
    seed: int
    batch_rows: int
    earlier_budget: int = 0
    """The budget that this unit has had already, if it is being extended."""
    incumbent: KnownPoint | None = None
    """What that earlier budget found."""
    warm_start: KnownPoint | None = None
    """What the search in the neighbouring norm found."""
    paused: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The state of each run that a larger budget would continue."""
    trajectories: dict[str, Tensor] | None = None
    overhead: Counter[str] = field(default_factory=Counter)
    stages: dict[str, list[Any]] = field(default_factory=dict)
    """Of a threat's search: each one's access, the samples that it tried and broke, and its seconds."""
    proved: NDArray[np.float64] | None = None
    """For each sample, a reported distance within which there is no success, if the ensemble proves that."""

    def resumed(self, samples: Indices, targets: Tensor | None = None) -> Oracle:
        """An oracle whose rows begin with the best points that these samples have."""
        ledger = self.ledger
        distance = ledger.point.new_tensor(ledger.distance[samples]).view(-1, 1)
        best = Best(distance, take(ledger.point, ledger.shard.index(samples)))
        return Oracle(self.classifier, ledger, samples, targets, best)

    def oracle(self, samples: Indices, targets: Tensor | None = None) -> Oracle:
        """One whose rows begin with no best point."""
        return Oracle(self.classifier, self.ledger, samples, targets)

    def aside(self, budget: int, **changes: Any) -> "Search":
        """The same search on an empty ledger of its own, which differs from this one's by `changes`."""
        return replace(self, ledger=replace(self.ledger, budget=budget, **changes))

    def generator(self, *keys: int) -> np.random.Generator:
        """For draws that all samples share. An extension of the run draws anew."""
        return np.random.default_rng([self.seed, self.earlier_budget, *keys])

    def random_stream(self, run: str, sample: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(run.encode()), self.ledger.shard.ids[sample]])

    @contextmanager
    def outside_budget(self, purpose: str) -> Iterator[None]:
        before = self.classifier.passes
        yield
        self.overhead[purpose] += self.classifier.passes - before


class Attack(Protocol):
    def spend(self, search: Search) -> None: ...


class Ensemble(ABC):
    name: str
    norms: tuple[str, ...]
    least_budget: int
    default_budget: int
    shares_points: bool = False
    """Whether the norms of one run may use each other's points."""
    proves: bool = False
    """Whether it also gives lower bounds, on which the verdict then rests."""

    def definition(self, norm: str) -> str:
        """Runs with the same text may be continued. Raises `InputError` for a norm not covered."""
        if norm not in self.norms:
            raise InputError(f"{self.name} works in {', '.join(self.norms)}, not in {norm}. Use those.")
        return f"{self.name} 1 {norm}"

    @abstractmethod
    def spend(self, search: Search) -> None:
        """Go on from `search.earlier_budget` to the ledger's budget."""


def with_random_start(search: Search, draw: RandomStart | None, samples: Indices, start: Tensor) -> Tensor:
    """`start` plus each sample's draw, in the box. All strategies draw alike, which pairs their results."""
    if draw is None:
        return start
    shard = search.ledger.shard
    draws = [draw(search.random_stream("scatter", sample), start.shape[1]) for sample in samples.tolist()]
    moved = start + torch.from_numpy(np.array(draws, np.float32)).to(start.device)
    return shard.domain.box(shard.clean[shard.index(samples)]).clip_(moved)
