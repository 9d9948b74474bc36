"""The components of the fixed-radius attacks, at their published settings."""

import zlib

import numpy as np
from numpy.typing import NDArray

from advfrontier.engine.component import Component
from advfrontier.engine.search import Search
from advfrontier.models.ledger import Ledger
from advfrontier.quantities import ORDERS
from advfrontier.solvers import losses
from advfrontier.solvers.apgd import DenseApgd, SparseApgd
from advfrontier.solvers.blackbox.fixed_square import FixedSquare
from advfrontier.solvers.blackbox.shrinking import PUBLISHED_STEPS
from advfrontier.solvers.blackbox.square import square_in
from advfrontier.solvers.dice import Dice
from advfrontier.solvers.fab import FullFab
from advfrontier.solvers.pgd import Pgd
from advfrontier.solvers.solver import QUERIES_PER_STEP
from advfrontier.threats.dense import L2, Linf

_UPDATES = 100
_TARGETS = 9
_PROPOSALS = 5000
_THREE_RADII = ((3, 30), (2, 30), (1, 40))
_DENSE = {norm.name: norm for norm in (L2(), Linf())}


def fgsm(norm: str) -> Component:
    return Component("fgsm", lambda _: Pgd(1, 1.0, _DENSE[norm]), 2, QUERIES_PER_STEP + 1)


def pgd(norm: str, name: str = "pgd") -> Component:
    """Or by the name `bim`, which starts at the clean input."""
    solver, start = Pgd(_UPDATES, 0.25, _DENSE[norm]), None if name == "bim" else _in_ball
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
        ledger, rng = search.ledger, np.random.default_rng([search.seed, zlib.crc32(b"square")])
        dice = Dice.cast(rng, ledger.shard.clean)
        return FixedSquare(square_in(ledger.norm.name, PUBLISHED_STEPS, dice, search.classifier.shape))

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
