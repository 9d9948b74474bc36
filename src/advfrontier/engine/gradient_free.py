"""The searches for models that give no gradient. docs/gradient-free.md explains them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from advfrontier.engine.expedition import RAY_LOOKS, Expedition
from advfrontier.engine.search import Search
from advfrontier.engine.tabular import is_table, search_table
from advfrontier.errors import InputError
from advfrontier.threats.catalogue import NORMS

NAME = "gradient-free"

_SECANTS = ((0.02, True), (0.02, False), (0.3, True), (0.1, False), (1.0, True), (0.02, False))
"""Each one's step size, and whether it starts from the clean input."""
_MOST_DONORS = 8
_TRIAL_STEPS, _MOST_TRIALS = 120, 9
"""Of the short runs from different classes, the best of which goes on."""


def by_scores(trip: Expedition) -> None:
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


def by_labels(trip: Expedition) -> None:
    (search_table if is_table(trip) else _by_decisions)(trip)


def boundary_walk(search: Search) -> None:
    """Improve the ledger's best points from the model's decisions alone, whatever else it gives."""
    _by_decisions(Expedition(search, search.ledger.budget - search.earlier_budget))


def _by_decisions(trip: Expedition) -> None:
    trip.first_success(trip.left // 4)
    # Noise leaves small changes that a tree or a grid ignores, so those end feature by feature.
    _evolve(trip, spare=trip.left // (4 if is_table(trip) else 10 if trip.shard.domain.is_discrete else 40))
    if is_table(trip):
        trip.trim(trip.left // 2)
    trip.whittle(trip.left)


def _evolve(trip: Expedition, spare: int, by_scores: bool = False) -> None:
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


def _automatic(trip: Expedition) -> None:
    (by_labels if trip.search.classifier.reading.kind == "labels" else by_scores)(trip)


def _random_search(trip: Expedition) -> None:
    trip.random_search(trip.left)


def _hop_skip_jump(trip: Expedition) -> None:
    trip.first_success(trip.left // 5)
    trip.hop_skip_jump(trip.left)


@dataclass(frozen=True)
class GradientFree:
    name: str
    norms: tuple[str, ...]
    plan: Callable[[Expedition], None]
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
        self.plan(Expedition(search, ledger.budget - search.earlier_budget))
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
