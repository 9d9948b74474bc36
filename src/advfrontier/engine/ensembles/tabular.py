"""The search on tables for models that give no gradient. docs/gradient-free.md explains it."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.ensembles.sequence import RAY_STEPS, SPARSIFICATION, BlackBoxSequence
from advfrontier.engine.loop import Batch, Search, advance, in_batches, stack_rows
from advfrontier.solvers.blackbox.annealing import Annealing
from advfrontier.solvers.blackbox.cutting_planes import CuttingPlanes
from advfrontier.solvers.blackbox.sparsification import BallSampling, Sparsification, Trim
from advfrontier.solvers.blackbox.square import random_search_in
from advfrontier.solvers.ledger import Indices
from advfrontier.solvers.oracle import Best, Oracle
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import SampleRng, Solver
from advfrontier.threats.rowwise import StateT, rows_of

_MOST_FEATURES = 512
_LEAST_QUERIES = 150
"""For more than one start."""
_MOST_RAYS, _RAY_STEPS = 48, 7
_EDGE_STEPS, _AXIS_TESTS = 19, 5
_MOST_PLANES, _PLANE_RAY_STEPS = 12, 10
_GENERATIONS = 3
_ID_GAP = 7001
_RETIRE_EVERY = 50


@dataclass
class MultiStart:
    """Several starts for each sample, stepped as rows of one batch and thinned out between rounds.

    Every sample has as many rows as the others, next to each other. Each row keeps its own best point.
    """

    search: Search
    samples: Indices
    """Of each row."""
    width: int
    """Rows for each sample."""
    best: Best
    targets: Tensor | None = None
    state: Any = None
    """Of the solver that is under way."""

    @classmethod
    def unbroken(cls, search: Search, samples: Indices, width: int) -> "MultiStart":
        shard, rows = search.ledger.shard, samples.repeat(width)
        clean = shard.clean[shard.index(rows)]
        return cls(search, rows, width, Best(torch.full_like(clean[:, :1], torch.inf), clean))

    @property
    def delta(self) -> Tensor:
        shard = self.search.ledger.shard
        return shard.domain.offset(self.best.point, shard.clean[shard.index(self.samples)])

    def oracle(self, rows: Indices) -> Oracle:
        index = self.search.ledger.shard.index(rows)
        targets, best = None if self.targets is None else self.targets[index], rows_of(self.best, index)
        oracle = Oracle(self.search.classifier, self.search.ledger, self.samples[rows], targets, best)
        oracle.ids += _ID_GAP * (index.view(-1, 1) % self.width)  # so that each row has its own random draws
        return oracle

    def batches(self) -> list[Indices]:
        return in_batches(np.arange(len(self.samples)), self.search.batch_rows)

    def begun(self, solver: Solver[StateT], delta: Tensor) -> StateT:
        states = [solver.init(delta[rows], self.oracle(rows)) for rows in self.batches()]
        return type(states[0])(**stack_rows([vars(state) for state in states]))

    def advance(self, solver: Solver[Any], name: str, state: Any, steps: range) -> None:
        """Costs each sample `width` queries a step. A row whose sample needs no more work is left behind."""
        ledger = self.search.ledger
        for first in range(0, len(steps), _RETIRE_EVERY):
            for rows in in_batches(np.flatnonzero(ledger.still_open[self.samples]), self.search.batch_rows):
                index, oracle = ledger.shard.index(rows), self.oracle(rows)
                batch = Batch(solver, name, rows_of(state, index), oracle, rows, retires=False)
                advance(batch, steps[first : first + _RETIRE_EVERY])
                self.best.distance[index], self.best.point[index] = oracle.best.distance, oracle.best.point
                for field, values in vars(batch.state).items():
                    getattr(state, field)[index] = values

    def run(self, solver: Solver[StateT], name: str, steps: int, delta: Tensor | None = None) -> StateT:
        """From `delta`, or else from each row's best point."""
        state = self.begun(solver, self.delta if delta is None else delta)
        self.advance(solver, name, state, range(steps))
        return state

    def offer_incumbent(self) -> None:
        """Each sample's worst row gives way to the best point of all, unless a row has that."""
        ledger, sizes = self.search.ledger, self.best.distance.view(-1, self.width)
        samples = self.samples[:: self.width]
        known = sizes.new_tensor(ledger.distance[samples])
        better = (known < sizes.amin(1)).nonzero().view(-1)
        rows = better * self.width + sizes.argmax(1)[better]
        self.best.distance[rows, 0] = known[better]
        self.best.point[rows] = ledger.point[ledger.shard.index(samples)[better]]

    def best_rows(self, width: int, ranks: Tensor | None = None) -> "MultiStart":
        """The rows of least rank, by default the nearest. One of infinite rank gives way to the first."""
        ranks = (self.best.distance if ranks is None else ranks).view(-1, self.width)
        order = ranks.argsort(dim=1, stable=True)[:, :width]
        order = order.where(ranks.gather(1, order).isfinite(), order[:, :1])
        firsts = torch.arange(0, len(self.samples), self.width, device=order.device).view(-1, 1)
        return self._taken((firsts + order).view(-1), order.shape[1])

    def joined(self, other: "MultiStart") -> "MultiStart":
        """With further rows for the same samples."""
        samples = self.samples[:: self.width]

        def both(name: str) -> Tensor:
            parts = [getattr(starts.best, name).unflatten(0, (len(samples), -1)) for starts in (self, other)]
            return torch.cat(parts, 1).flatten(0, 1)

        width = self.width + other.width
        return MultiStart(self.search, samples.repeat(width), width, Best(both("distance"), both("point")))

    def of(self, chosen: NDArray[np.bool_]) -> "MultiStart":
        """Those of some samples."""
        rows = np.flatnonzero(chosen.repeat(self.width))
        return self._taken(self.search.ledger.shard.index(rows), self.width)

    def _taken(self, rows: Tensor, width: int) -> "MultiStart":
        samples, best = self.samples[rows.cpu().numpy()], rows_of(self.best, rows)
        targets = None if self.targets is None else self.targets[rows]
        state = self.state and rows_of(self.state, rows)
        return MultiStart(self.search, samples, width, best, targets, state)


def is_table(sequence: BlackBoxSequence) -> bool:
    return len(sequence.search.classifier.shape) == 1 and len(sequence.movable) <= _MOST_FEATURES


def search_table(sequence: BlackBoxSequence) -> None:
    search, ledger = sequence.search, sequence.ledger
    table = _Table(sequence, SampleRng.drawn(search.generator(1 << 21), sequence.shard.clean))
    if ledger.norm.discrete and 8 * len(sequence.movable) <= sequence.left:
        _try_single_features(sequence)
    cost = len(sequence.movable) + 1 + RAY_STEPS
    share = 0.33 if 4 * cost < sequence.left else 0.65
    secants = sequence.secants()[: int(share * sequence.left / cost)] if table.by_scores else ()
    at_once = 1 if sequence.left >= 10 * _LEAST_QUERIES else len(secants)
    for secant in secants[:at_once]:
        sequence.secant(*secant)
    sequence.first_success(sequence.left // 4)

    if sequence.left >= _LEAST_QUERIES and len(found := sequence.improvable()):
        with sequence.charging():
            starts = _boundary_points(sequence, found, min(_MOST_RAYS, sequence.left // 60))
            axis_shares = table.axis_shares(starts)
        if axis_shares.mean() < 0.75:
            for secant in secants[at_once:]:
                sequence.secant(*secant)
        with sequence.charging():
            table.refine(starts, axis_shares, sequence.left - sequence.left // 25)
    elif table.by_scores:
        sequence.random_search(sequence.left * 2 // 3)
    sequence.sparsify(sequence.left // 3)
    sequence.trim(sequence.left)


def has_axis_aligned_boundary(sequence: BlackBoxSequence) -> bool:
    """Whether the model is like a tree around most of the samples. Takes up to 100 queries."""
    sequence.first_success(30)
    if not len(found := sequence.improvable()):
        return True
    table = _Table(sequence, SampleRng.drawn(np.random.default_rng(0), sequence.shard.clean))
    return bool(table.axis_shares(_boundary_points(sequence, found, 4)).mean() >= 0.5)


def _try_single_features(sequence: BlackBoxSequence) -> None:
    """Each at either end of its range. On a table, that is often all that l0 needs."""
    search = sequence.search
    for oracle in map(search.oracle, in_batches(search.ledger.open_samples(), search.batch_rows)):
        for feature, end in product(sequence.movable, (oracle.box.lower, oracle.box.upper)):
            delta = torch.zeros_like(end)
            delta[:, feature] = end[:, feature]
            oracle.margin(delta)
        oracle.close("single-features")
    sequence.left -= 2 * len(sequence.movable)


def _boundary_points(sequence: BlackBoxSequence, samples: Indices, rays: int) -> MultiStart:
    """Where the boundary is met on the way to samples of other classes, to corners and to random points."""
    shard, search = sequence.shard, sequence.search
    index, box = shard.index(samples), shard.domain.box(shard.clean)
    streams = (search.random_stream(f"survey {search.earlier_budget}", sample) for sample in samples)
    draws = [stream.random((3, rays, shard.clean.shape[1]), np.float32) for stream in streams]
    place, chance, density = torch.from_numpy(np.stack(draws, 1)).to(shard.clean)
    lower, upper = box.lower[index, None], box.upper[index, None]
    directions = torch.where(place < 0.5, lower, upper) * (chance < density[..., :1].sqrt())
    directions[:, 3::4] = torch.lerp(lower, upper, place)[:, 3::4]

    others = torch.stack([sequence.starting_points(rank)[index] for rank in range((rays + 1) // 2)], 1)
    repeated = (others[:, 1:] == others[:, :1]).all(2, keepdim=True).cumsum(1) > 0
    others[:, 1:] *= torch.where(repeated, 1.5 * (chance[:, 2::2] < 0.7), 1)
    directions[:, ::2] = others.where(others.any(2, keepdim=True), directions[:, ::2])

    starts = MultiStart.unbroken(search, samples, rays)
    starts.run(RaySearch(1), "ray", _RAY_STEPS, directions.flatten(0, 1))
    starts.offer_incumbent()
    return starts


class _Table:
    """Each method that takes `queries` spends at most that many on a sample, over all its rows."""

    def __init__(self, sequence: BlackBoxSequence, rng: SampleRng) -> None:
        self.search, self.rng, self.features = sequence.search, rng, max(len(sequence.movable), 1)
        self.by_scores = sequence.search.classifier.adapter.kind != "labels"

    def axis_shares(self, starts: MultiStart) -> NDArray[np.float64]:
        """For each sample, the share of the queries that goes to moves of single features."""
        ledger = self.search.ledger
        if ledger.shard.domain.is_discrete:  # every boundary then runs along the axes
            return np.full(len(starts.samples) // starts.width, 0.5)
        return np.where(self._runs_along_axes(starts), 1.0, 0.25 * ledger.norm.discrete)

    def refine(self, starts: MultiStart, axis_shares: NDArray[np.float64], queries: int) -> None:
        if self.by_scores and len(missing := np.flatnonzero(np.isinf(self.search.ledger.distance))):
            self.random_search(MultiStart.unbroken(self.search, missing, 1), queries)
        for share in np.unique(axis_shares):
            group = starts.of(axis_shares == share)
            if share < 1:
                self.follow_planes(group, int((1 - share) * queries))
            if share > 0:
                self.search_along_axes(group, int(share * queries))

    def _runs_along_axes(self, starts: MultiStart) -> NDArray[np.bool_]:
        """Whether one feature alone decides at a point of the boundary, as it does on a tree.

        Then, of two halves of the change, exactly one cannot be shortened, and both can be lengthened.
        """
        changed = starts.delta.count_nonzero(1).view(-1, 1)
        starts = starts.best_rows(1, torch.where(starts.best.distance.isfinite(), -changed, torch.inf))
        ray = starts.run(RaySearch(0.1), "ray", _EDGE_STEPS)
        edges, passed = ray.direction * ray.outside.nan_to_num(posinf=1), []
        for rows in starts.batches():
            oracle, edge, answers = starts.oracle(rows), edges[rows], []
            for turn in range(_AXIS_TESTS):
                chance = self.rng.uniform(oracle, turn, 0).masked_fill_(edge == 0, torch.nan)
                half = chance <= chance.nanmedian(1, keepdim=True).values
                moves = [edge * (1 + step * part) for step in (-3e-4, 3e-4) for part in (half, ~half)]
                first, second, third, fourth = (oracle.margin(move) < 0 for move in moves)
                answers.append((first != second) & third & fourth)
            oracle.close("ray")
            passed.append(torch.cat(answers, 1).sum(1) >= _AXIS_TESTS - 1)
        return torch.cat(passed).cpu().numpy()

    def follow_planes(self, starts: MultiStart, queries: int) -> None:
        """Cutting planes, with successive halving. Each class that was met gets a row before any gets two."""
        starts.offer_incumbent()
        starts = starts.best_rows(max(queries // 30, 1))
        delta = starts.delta
        margins = torch.cat([starts.oracle(rows).class_margins(delta[rows]) for rows in starts.batches()])
        starts.targets, queries = margins.argmin(1, keepdim=True), queries - starts.width
        classes = starts.targets.view(-1, starts.width)
        nearer_of_class = (classes[:, :, None] == classes[:, None]).tril_(-1).sum(2)
        most = min(max(int(0.4 * queries) // (2 * self.features + 40), 1), _MOST_PLANES)
        starts = starts.best_rows(most, nearer_of_class)

        most = starts.width
        halving = [(0.4, most), (0.25, (most + 2) // 3), (0.2, (most + 5) // 6), (0.15, 1)]
        rounds, rays = halving if most > 1 else [(1.0, 1)], 2 * _PLANE_RAY_STEPS
        plan = [(width, max(int(share * queries) // width - rays, 0)) for share, width in rounds]
        solver, done = CuttingPlanes(sum(steps for _, steps in plan), self.rng, self.features), 0
        starts.state = starts.begun(solver, starts.delta)
        for width, steps in plan:
            starts = starts.best_rows(width)
            starts.advance(solver, "cutting-planes", starts.state, range(done, done := done + steps))
            for direction in (starts.state.aim, starts.state.anchor):
                starts.run(RaySearch(0.02), "cutting-planes", _PLANE_RAY_STEPS, direction)

    def search_along_axes(self, boundary: MultiStart, queries: int) -> None:
        """Trees have many local optima, so much goes to starts that owe nothing to each other."""

        def rows_and_steps(share: float, least_steps: int) -> tuple[int, int]:
            width = min(max(int(share * queries) // least_steps, 1), boundary.width)
            return width, int(share * queries) // width

        boundary.offer_incumbent()
        width, steps = rows_and_steps(0.08 if self.by_scores else 0.2, 2 * self.features + 10)
        starts, left = boundary.best_rows(width), queries - width * steps
        self._sparsify(starts, steps)
        for _ in range(_GENERATIONS if self.by_scores else 2):
            if self.by_scores:
                width, steps = rows_and_steps(0.5 / _GENERATIONS, self.features * 5 // 4 + 70)
            else:
                width, steps = rows_and_steps(0.12, 40)
            # A row that has a point keeps its radius, and the farthest points are the easiest to improve on.
            fresh = boundary.best_rows(width, -boundary.best.distance.nan_to_num(posinf=-torch.inf))
            if self.by_scores:
                self.random_search(fresh, steps, self._noise(fresh, 2))
            else:
                fresh.run(BallSampling(self._next_rng(steps)), "ball-sampling", steps, self._noise(fresh, 1))
            starts, left = starts.joined(fresh), left - width * steps

        most = min(max(left // (12 * (self.features + 15)), 2), starts.width)
        cubic = self.search.ledger.norm.name == "linf"
        rounds = ((0.5, most), (0.3, (most + 1) // 2), (0.2, (most + 3) // 4))
        for round_, (share, width) in enumerate(rounds):
            starts, steps = starts.best_rows(width), int(share * left) // width
            if self.by_scores and cubic and round_:
                self.random_search(starts, steps)
                continue
            moves = steps - steps // 12
            solver = Annealing(moves, self._next_rng(moves), self.features, self.by_scores, cubic)
            starts.run(solver, "annealing", moves)
            starts.run(Trim(self._next_rng(steps)), "trim", steps - moves)

    def random_search(self, starts: MultiStart, steps: int, delta: Tensor | None = None) -> None:
        norm, shape = self.search.ledger.norm, self.search.classifier.shape
        moves, rng = steps - steps // (8 if norm.name == "linf" else 3), self._next_rng(steps)
        solver = random_search_in(norm.name, moves, rng, shape)
        starts.run(solver, solver.name, moves, delta)
        self._sparsify(starts, steps - moves)

    def _sparsify(self, starts: MultiStart, steps: int) -> None:
        starts.run(Sparsification(self._next_rng(steps)), SPARSIFICATION, steps - steps // 3)
        starts.run(Trim(self._next_rng(steps)), "trim", steps // 3)

    def _noise(self, starts: MultiStart, scale: float) -> Tensor:
        """A random change of `scale` times the size of the sample's best."""
        ledger, oracle = self.search.ledger, starts.oracle(np.arange(len(starts.samples)))
        radius = scale * oracle.clean.new_tensor(ledger.distance[starts.samples]).view(-1, 1)
        rng = self._next_rng(1)
        signs = oracle.box.corner(rng.normal(oracle, 0, 0)).sign_()
        noise = signs * (rng.uniform(oracle, 0, 1) if ledger.norm.discrete else radius)
        return oracle.box.clip_(ledger.norm.project_(noise, radius))

    def _next_rng(self, steps: int) -> SampleRng:
        rng, self.rng = self.rng, self.rng.after(steps)
        return rng
