"""The searches for models that give no gradient. docs/gradient-free.md explains them.

A gradient search in a domain with whole numbers, categories or 8-bit values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from advfrontier.engine.ensembles.sequence import RAY_LOOKS, BlackBoxSequence
from advfrontier.engine.ensembles.tabular import is_table, search_table
from advfrontier.engine.loop import Search
from advfrontier.errors import InputError
from advfrontier.solvers.ledger import TALLIES, Ledger
from advfrontier.threats.norms import NORMS

NAME = "gradient-free"

_SECANTS = ((0.02, True), (0.02, False), (0.3, True), (0.1, False), (1.0, True), (0.02, False))
"""Each one's step size, and whether it starts from the clean input."""
_MOST_DONORS = 8
_TRIAL_STEPS, _MOST_TRIALS = 120, 9
"""Of the short runs from different classes, the best of which goes on."""


def by_scores(trip: BlackBoxSequence) -> None:
    if is_table(trip):
        search_table(trip)
        return
    queries, sparse = trip.left, trip.ledger.norm.discrete
    share = (len(trip.movable) + 1 + RAY_LOOKS) / max(queries, 1)
    secants = ((1.0, True), *_SECANTS[:-2]) if sparse else _SECANTS
    # The first settles a linear model, and so may take more of the budget than the others.
    for stride, from_clean in secants[: 1 if 0.3 < share <= 0.65 else int(0.3 / share)]:
        trip.secant(stride, from_clean)
    trip.first_success(trip.left // 20)
    # A random search's point is a worse start than a donor's, even where it is nearer.
    if np.isinf(trip.ledger.distance).any():
        trip.random_search(trip.left // 4)
        trip.first_success(trip.left // 10)
    _evolve(trip, spare=trip.left // (5 if sparse else 12), by_scores=True)
    trip.random_search(trip.left - queries // 50)
    trip.whittle(trip.left)


def by_labels(trip: BlackBoxSequence) -> None:
    (search_table if is_table(trip) else _by_decisions)(trip)


def boundary_walk(search: Search) -> None:
    """Improve the ledger's best points from the model's decisions alone, whatever else it gives."""
    _by_decisions(BlackBoxSequence(search, search.ledger.budget - search.earlier_budget))


def _by_decisions(trip: BlackBoxSequence) -> None:
    trip.first_success(trip.left // 4)
    # Noise leaves small changes that a tree or a grid ignores, so those end feature by feature.
    _evolve(trip, spare=trip.left // (4 if is_table(trip) else 10 if trip.shard.domain.is_discrete else 40))
    if is_table(trip):
        trip.trim(trip.left // 2)
    trip.whittle(trip.left)


def _evolve(trip: BlackBoxSequence, spare: int, by_scores: bool = False) -> None:
    """Spends all but `spare` queries. A count of features has no slope, so l0 starts from a search in l1."""
    if trip.ledger.norm.discrete:
        queries = 2 * (trip.left - spare) // 5
        start = trip.in_norm(NORMS["l1"], queries, lambda in_l1: _evolve(in_l1, 0, by_scores))
        trip.evolve(trip.left - spare, start, by_scores)
        return
    # With fewer queries than features, one run needs them all.
    share = min(0.27, 0.15 * trip.left / max(len(trip.movable), 1))
    trials = min(int(share * (trip.left - spare) / _TRIAL_STEPS), _MOST_TRIALS)
    trip.towards_donors(min(trip.left // 100, _MOST_DONORS))
    if trials > 1:
        trip.evolve(_TRIAL_STEPS, trip.to_boundary(trip.best), by_scores)
        for rank in range(1, trials):
            trip.evolve(_TRIAL_STEPS, trip.to_boundary(trip.donors(rank, varied=True)), by_scores)
    start = trip.to_boundary(trip.best)
    trip.evolve(trip.left - spare, start, by_scores)


def _automatic(trip: BlackBoxSequence) -> None:
    (by_labels if trip.search.classifier.adapter.kind == "labels" else by_scores)(trip)


def _random_search(trip: BlackBoxSequence) -> None:
    trip.random_search(trip.left)


def _hop_skip_jump(trip: BlackBoxSequence) -> None:
    trip.first_success(trip.left // 5)
    trip.hop_skip_jump(trip.left)


@dataclass(frozen=True)
class GradientFree:
    name: str
    norms: tuple[str, ...]
    plan: Callable[[BlackBoxSequence], None]
    needs_scores: bool = False
    shares_points: bool = False
    least_budget: int = 100
    default_budget: int = 5000

    def definition(self, norm: str) -> str:
        if norm not in self.norms:
            raise InputError(
                f"The solver {self.name} works in {', '.join(self.norms)}, not in {norm}. Use those."
            )
        return f"{self.name} 1 {norm}"

    def spend(self, search: Search) -> None:
        ledger = search.ledger
        before = ledger.spent.copy()
        self.plan(BlackBoxSequence(search, ledger.budget - search.earlier_budget))
        ledger.tallies["live_gradients"] += ledger.spent - before


AUTOMATIC = GradientFree(NAME, ("l0", "l1", "l2", "linf"), _automatic, shares_points=True)
GRADIENT_FREE = {
    search.name: search
    for search in (
        AUTOMATIC,
        GradientFree("square", ("l1", "l2", "linf"), _random_search, needs_scores=True),
        GradientFree("sparse-rs", ("l0",), _random_search, needs_scores=True),
        GradientFree("hopskipjump", ("l2", "linf"), _hop_skip_jump),
    )
}


def search_on_grid(search: Search, continuous: Callable[[Search], None]) -> None:
    """Search as if every value were free, then for a valid point along that change, then locally."""
    ledger, shard = search.ledger, search.ledger.shard
    queries = ledger.budget - search.earlier_budget
    is_table = len(search.classifier.shape) == 1
    free = max(0, min(int(queries * (0.4 if is_table else 0.9)), queries - RAY_LOOKS))
    relaxed_shard = replace(shard, domain=shard.domain.relaxed())
    relaxed = Ledger(relaxed_shard, ledger.norm, search.earlier_budget + free)
    relaxed.on_charge = ledger.on_charge
    continuous(replace(search, ledger=relaxed))
    ledger.spent, ledger.backward = ledger.spent + relaxed.spent, ledger.backward + relaxed.backward
    for name in TALLIES:
        ledger.tallies[name] += relaxed.tallies[name]

    trip = BlackBoxSequence(search, queries - int(relaxed.spent.max()))
    trip.along(shard.domain.offset(relaxed.point, shard.clean), "race")
    if is_table or np.isinf(ledger.distance).any():
        by_scores(trip)
    trip.whittle(trip.left)
