"""Attacks at one radius, the ledger's focus, at their published settings. See docs/fixed-radius.md."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.config.quantities import ORDERS
from advfrontier.engine.loop import Batch, Ensemble, Search, advance, in_batches
from advfrontier.errors import InputError
from advfrontier.solvers import losses
from advfrontier.solvers.apgd import DenseApgd, SparseApgd
from advfrontier.solvers.blackbox.square import PUBLISHED_STEPS, FixedSquare, random_search_in
from advfrontier.solvers.fab import FullFab
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.solvers.pgd import Pgd
from advfrontier.solvers.solver import QUERIES_PER_STEP, SampleRng, Solver
from advfrontier.threats.norms import L2, Linf

Start = Callable[[np.random.Generator, Ledger, int], NDArray[np.float64]]
"""The first perturbation of the run with the given number. The solver brings it into the box."""

_RETIRE_EVERY = 5
_UPDATES = 100
_TARGETS = 9
_PROPOSALS = 5000
_THREE_RADII = ((3, 30), (2, 30), (1, 40))
_DENSE = {norm.name: norm for norm in (L2(), Linf())}


@dataclass(frozen=True)
class Component:
    """One attack of a fixed sequence. It sees only the samples that are still unbroken."""

    name: str
    solver: Callable[[Search], Solver[Any]]
    steps: int
    queries: int
    """The most that one run costs a sample."""
    start: Start | None = None
    runs: int = 1
    targeted: bool = False
    """Whether the runs aim at the likeliest wrong classes, as far as there are so many."""

    def attack(self, search: Search) -> None:
        ledger, solver = search.ledger, self.solver(search)
        count = min(self.runs, ledger.shard.logits.shape[1] - 1) if self.targeted else self.runs
        # The first run breaks most of what will break. The others step side by side, and those of one
        # sample always in one batch, so that the layout does not decide which of them wins.
        for runs in filter(len, np.split(np.arange(count), [1])):
            for samples in in_batches(ledger.open_samples(), max(search.batch_rows // len(runs), 1)):
                self._run(search, solver, samples.repeat(len(runs)), np.tile(runs, len(samples)))

    def _run(self, search: Search, solver: Solver[Any], samples: Indices, runs: Indices) -> None:
        ledger, shard = search.ledger, search.ledger.shard
        targets = shard.rivals()[shard.index(samples), shard.index(runs), None] if self.targeted else None
        oracle = search.oracle(samples, targets)
        start = np.zeros(oracle.clean.shape, np.float32)
        if self.start is not None:
            for row, (sample, run) in enumerate(zip(samples.tolist(), runs.tolist(), strict=True)):
                start[row] = self.start(search.random_stream(f"{self.name} {run}", sample), ledger, run)
        state = solver.init(torch.from_numpy(start).to(oracle.clean.device), oracle)
        batch = Batch(solver, self.name, state, oracle, samples, _RETIRE_EVERY, retires_samples=True)
        advance(batch, range(self.steps))


def fgsm() -> Component:
    return Component("fgsm", lambda _: Pgd(1, 1.0), 2, QUERIES_PER_STEP + 1)


def pgd(name: str = "pgd") -> Component:
    """Or by the name `bim`, which starts at the clean input."""
    solver, start = Pgd(_UPDATES, 0.25), None if name == "bim" else _in_ball
    return Component(name, lambda _: solver, _UPDATES + 1, QUERIES_PER_STEP * _UPDATES + 1, start)


def apgd(norm: str, name: str, runs: int = 1, three_radii: bool = True) -> Component:
    """`name` is apgd-ce, apgd-dlr or apgd-t. Only l1 has a schedule of three radii."""
    loss = losses.log_odds if name == "apgd-ce" else losses.logit_ratio
    solver: DenseApgd | SparseApgd
    if norm == "l1":
        solver = SparseApgd(_THREE_RADII if three_radii else ((1, _UPDATES),), loss)
        steps, start = len(solver.schedule), _noise
    else:
        solver = DenseApgd(_UPDATES, loss, _DENSE[norm])
        steps, start = _UPDATES + 1, _on_sphere
    return Component(name, lambda _: solver, steps, QUERIES_PER_STEP * steps, start, runs, name == "apgd-t")


def targeted_apgd(norm: str) -> Component:
    return apgd(norm, "apgd-t", 5 if norm == "l1" else _TARGETS)


def targeted_fab() -> Component:
    queries = _UPDATES * (QUERIES_PER_STEP + 1)
    return Component("fab-t", lambda _: FullFab(), _UPDATES, queries, runs=_TARGETS, targeted=True)


def untargeted_fab(runs: int) -> Component:
    """Each step weighs every wrong class, or the nine likeliest at its point if there are more."""

    def solver(search: Search) -> FullFab:
        return FullFab(rivals=min(_TARGETS, search.ledger.shard.logits.shape[1] - 1))

    return Component("fab", solver, _UPDATES, _UPDATES * (QUERIES_PER_STEP * _TARGETS + 1), _halfway, runs)


def square() -> Component:
    def solver(search: Search) -> FixedSquare:
        ledger, stream = search.ledger, np.random.default_rng([search.seed, zlib.crc32(b"square")])
        rng = SampleRng.drawn(stream, ledger.shard.clean)
        return FixedSquare(random_search_in(ledger.norm.name, PUBLISHED_STEPS, rng, search.classifier.shape))

    return Component("square", solver, _PROPOSALS + 1, _PROPOSALS + 1)


def _in_ball(stream: np.random.Generator, ledger: Ledger, run: int) -> NDArray[np.float64]:
    unused_box = np.zeros(ledger.shard.clean.shape[1], np.float32)
    return ledger.norm.draw(stream, ledger.good_enough, unused_box, unused_box)


def _noise(stream: np.random.Generator, ledger: Ledger, run: int) -> NDArray[np.float64]:
    features = ledger.shard.clean.shape[1]
    return stream.uniform(-1, 1, features) if ledger.norm.name == "linf" else stream.standard_normal(features)


def _on_sphere(stream: np.random.Generator, ledger: Ledger, run: int) -> NDArray[np.float64]:
    noise = _noise(stream, ledger, run)
    return noise * float(ledger.good_enough / np.linalg.norm(noise, ORDERS[ledger.norm.name]))


def _halfway(stream: np.random.Generator, ledger: Ledger, run: int) -> NDArray[np.float64]:
    """The first run starts at the clean input."""
    return _on_sphere(stream, ledger, run) * (0.5 if run else 0.0)


@dataclass
class FixedRadius(Ensemble):
    """Components in turn, as in AutoAttack: Croce and Hein (2020), https://arxiv.org/abs/2003.01690."""

    name: str
    components: Callable[[str], list[Component]]
    """Those for a norm, in order."""
    norms: tuple[str, ...] = ("l1", *_DENSE)
    draws: int = 1
    """Over how many passes a random model's gradient is to be averaged."""

    def __post_init__(self) -> None:
        """The budget covers the whole attack, since a part would overstate robustness under its name."""
        needs = [sum(part.runs * part.queries for part in self.components(norm)) for norm in self.norms]
        self.least_budget = self.default_budget = max(needs)

    def spend(self, search: Search) -> None:
        ledger = search.ledger
        if ledger.focus is None:
            raise InputError(f"{self.name} attacks at one radius. Give it, as in --eps 8/255.")
        if search.earlier_budget:  # which was enough for all of it
            return
        try:
            for component in self.components(ledger.norm.name):
                component.attack(search)
        finally:  # FAB and the wider radii of l1 also find points outside the ball, which are no successes
            ledger.distance[ledger.distance > ledger.focus] = np.inf
            ledger.milestones[ledger.milestones > ledger.focus] = np.inf


def _standard(norm: str) -> list[Component]:
    untargeted = apgd(norm, "apgd-ce", runs=5 if norm == "l1" else 1)
    return [untargeted, targeted_apgd(norm), targeted_fab(), square()]


def _both_losses(norm: str, runs: int = 1) -> list[Component]:
    return [apgd(norm, name, runs, three_radii=False) for name in ("apgd-ce", "apgd-dlr")]


def _plus(norm: str) -> list[Component]:
    targeted = [apgd(norm, "apgd-t", runs=9, three_radii=False), targeted_fab()]
    return [*_both_losses(norm, runs=5), untargeted_fab(runs=5), square(), *targeted]


FIXED_RADIUS = {
    attack.name: attack
    for attack in (
        FixedRadius("fgsm", lambda norm: [fgsm()], tuple(_DENSE)),
        FixedRadius("bim", lambda norm: [pgd("bim")], tuple(_DENSE)),
        FixedRadius("pgd", lambda norm: [pgd()], tuple(_DENSE)),
        FixedRadius("apgd-ce", lambda norm: [apgd(norm, "apgd-ce")]),
        FixedRadius("apgd-dlr", lambda norm: [apgd(norm, "apgd-dlr")]),
        FixedRadius("apgd-t", lambda norm: [targeted_apgd(norm)]),
        FixedRadius("autoattack", _standard),
        FixedRadius("autoattack-rand", _both_losses, draws=20),
        FixedRadius("autoattack-plus", _plus),
    )
}
