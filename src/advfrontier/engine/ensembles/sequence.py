"""Forward-only solvers, one after another, each going on from the best point so far."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.loop import Batch, Search, advance, in_batches
from advfrontier.solvers.blackbox.evolution_strategy import EvolutionStrategy
from advfrontier.solvers.blackbox.hop_skip_jump import HopSkipJump
from advfrontier.solvers.blackbox.noise import AdaptiveNoise
from advfrontier.solvers.blackbox.secant import Secant
from advfrontier.solvers.blackbox.sparsification import RandomStart, Sparsification, Trim
from advfrontier.solvers.blackbox.square import SparseRs, square_in
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.solvers.oracle import Best, Oracle
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import SampleRng, Solver
from advfrontier.threats.norms import Norm

RAY_LOOKS = 18


class BlackBoxSequence:
    """Spends at most `queries` on each sample. Each method takes no more than is left."""

    def __init__(self, search: Search, queries: int) -> None:
        self.search, self.ledger, self.shard, self.left = search, search.ledger, search.ledger.shard, queries
        rng = np.random.default_rng([search.seed, search.earlier_budget, 1 << 20])
        self._dice = SampleRng.cast(rng, self.shard.clean)

    @cached_property
    def movable(self) -> tuple[int, ...]:
        return tuple(self.shard.domain.box(self.shard.clean).reach().amax(0).nonzero().view(-1).tolist())

    @property
    def best(self) -> Tensor:
        return self.shard.domain.offset(self.ledger.point, self.shard.clean)

    def first_success(self, steps: int) -> None:
        """For the samples that have none."""
        for rank in range(2):
            if np.isinf(self.ledger.distance).any():
                self._run(RaySearch(1), "donor", 1, self.donors(rank), self._unbroken())
        before, left = self.ledger.spent, self.left
        self._run(RandomStart(self._dice), "noise", steps, samples=self._unbroken())
        self.left = left - int((self.ledger.spent - before).max())

    def along(self, direction: Tensor, name: str) -> None:
        self._run(RaySearch(1e-3, self.ledger.norm.name == "linf"), name, RAY_LOOKS, direction)

    def secant(self, stride: float, from_clean: bool) -> None:
        aims = torch.zeros_like(self.shard.clean)
        start = aims.clone() if from_clean else None
        for batch in self._run(Secant(self.movable, stride), "secant", len(self.movable) + 1, start):
            aims[self.shard.index(batch.rows)] = batch.state.aim
        self.along(aims, "secant")

    def random_search(self, steps: int, start: Tensor | None = None) -> None:
        steps, norm, shape = min(steps, self.left), self.ledger.norm.name, self.search.classifier.shape
        if norm == "l0":
            self._run(SparseRs(steps, self._dice), "sparse-rs", steps, start)
        else:
            self._run(square_in(norm, steps, self._dice, shape), "square", steps, start)

    def hop_skip_jump(self, steps: int) -> None:
        solver = HopSkipJump(steps := min(steps, self.left), self._dice, self.ledger.norm.name == "linf")
        self._run(solver, "hopskipjump", steps, samples=self._improvable())

    def evolve(self, steps: int, start: Tensor | None = None, by_scores: bool = False) -> None:
        """For the samples that have a success."""
        noise = AdaptiveNoise(self._dice, self.search.classifier.shape)
        solver = EvolutionStrategy(steps := min(steps, self.left), noise, by_scores)
        self._run(solver, "evolution-strategy", steps, start, self._improvable())

    def to_boundary(self, start: Tensor) -> Tensor:
        """For the samples that have a success: roughly where the ray through `start` crosses the boundary.

        Where it is not seen to cross, the best point stands in.
        """
        crossing = self.best
        for batch in self._run(RaySearch(0.2), "bisection", 7, start, self._improvable()):
            index, scale = self.shard.index(batch.rows), batch.state.outside
            crossing[index] = torch.where(scale.isfinite(), batch.state.direction * scale, crossing[index])
        return crossing

    def towards_donors(self, count: int) -> None:
        """Bisects the way to each of the nearest, from the distance to beat."""
        norm = self.ledger.norm
        for rank in range(count):
            direction = self.donors(rank)
            share = (norm.size(self.best) / norm.size(direction)).nan_to_num_(1.0).clamp_max_(1)
            self._run(RaySearch(0.3), "donor", 5, direction.mul_(share), self._improvable())

    def in_norm(self, norm: Norm, queries: int, plan: Callable[["BlackBoxSequence"], None]) -> Tensor:
        """Follow `plan` from the best points as if `norm` measured them. Returns the changes found."""
        ledger, queries = self.ledger, min(queries, self.left)
        other = Ledger(self.shard, norm, queries, ledger.on_charge)
        other.point = ledger.point.clone()
        sizes = np.where(np.isinf(ledger.distance), np.inf, norm.size(self.best).view(-1).cpu().numpy())
        other.distance = np.where(ledger.still_open, sizes.astype(np.float64), 0)
        trip = BlackBoxSequence(replace(self.search, ledger=other), queries)
        trip._dice = self._dice
        plan(trip)
        self.left, self._dice = self.left - queries + trip.left, trip._dice
        ledger.spent = ledger.spent + other.spent
        ledger.tallies["non_finite"] += other.tallies["non_finite"]
        found = np.flatnonzero([bool(finder) for finder in other.finder])
        index = self.shard.index(found)
        ledger.offer(
            found, ledger.norm.size(trip.best[index]).view(-1), other.point[index], "evolution-strategy"
        )
        return trip.best

    def whittle(self, steps: int, start: Tensor | None = None) -> None:
        self._run(Sparsification(self._dice), "whittle", steps, start)

    def trim(self, steps: int, start: Tensor | None = None) -> None:
        self._run(Trim(self._dice), "trim", steps, start)

    def donors(self, rank: int, varied: bool = False) -> Tensor:
        """The change towards a near sample of the shard that has the wanted class, if there is one.

        If `varied`, the nearest of each class comes before the second of any.
        """
        clean, domain = self.shard.clean, self.shard.domain
        turns = rank % self._may_donate.sum(1, keepdim=True).clamp_min_(1)
        donors = (self._varied_donors if varied else self._nearest_donors).gather(1, turns).view(-1)
        return domain.offset(clean[donors], clean).mul_(self._may_donate.any(1, keepdim=True))

    @cached_property
    def _nearest_donors(self) -> Tensor:
        clean = self.shard.clean
        places = self.shard.domain.offset(clean, clean[:1].expand_as(clean))
        return (
            torch.cdist(places, places).masked_fill_(~self._may_donate, math.inf).argsort(dim=1, stable=True)
        )

    @cached_property
    def _varied_donors(self) -> Tensor:
        ranks, count = self._nearest_donors.argsort(dim=1), len(self.shard)
        classes = self._labels.view(-1).unique(return_inverse=True)[1].expand(count, -1)
        first = torch.full_like(ranks, count).scatter_reduce_(1, classes, ranks, "amin").gather(1, classes)
        return (ranks + count * ((ranks > first) | ~self._may_donate)).argsort(dim=1)

    @property
    def _labels(self) -> Tensor:
        return self.shard.labels if self.shard.goal is None else self.shard.goal.labels

    @cached_property
    def _may_donate(self) -> Tensor:
        goal, labels = self.shard.goal, self._labels
        return labels != labels.T if goal is None or goal.targets is None else goal.targets == labels.T

    def _unbroken(self) -> Indices:
        return np.flatnonzero(np.isinf(self.ledger.distance))

    def _improvable(self) -> Indices:
        return np.setdiff1d(self.ledger.open_samples(), self._unbroken())

    def _run(
        self,
        solver: Solver[Any],
        name: str,
        steps: int,
        start: Tensor | None = None,
        samples: Indices | None = None,
    ) -> list[Batch]:
        steps, start, ledger = (
            max(min(steps, self.left), 0),
            self.best if start is None else start,
            self.ledger,
        )
        self.left, self._dice, batches = self.left - steps, self._dice.after(steps), []
        for rows in in_batches(ledger.open_samples() if samples is None else samples, self.search.batch_rows):
            index = self.shard.index(rows)
            best = Best(ledger.point.new_tensor(ledger.distance[rows]).view(-1, 1), ledger.point[index])
            oracle = Oracle(self.search.classifier, ledger, rows, best=best)
            batches.append(Batch(solver, name, solver.init(start[index], oracle), oracle, rows))
            advance(batches[-1], range(steps))
        return batches
