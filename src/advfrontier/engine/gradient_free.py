"""The searches for models that give no gradient. docs/gradient-free.md explains them."""

from collections.abc import Callable
from dataclasses import dataclass

from advfrontier.engine.expedition import RAY_LOOKS, Expedition
from advfrontier.engine.search import Search
from advfrontier.engine.tabular import is_table, search_table
from advfrontier.errors import InputError
from advfrontier.threats.catalogue import NORMS

NAME = "gradient-free"

_SECANTS = ((0.02, True), (0.02, False), (0.3, True), (0.1, False), (1.0, True), (0.02, False))
"""Each one's stride, and whether it starts from the clean input."""
_SECANT_SHARE = 0.65
_MOST_DONORS = 8


def by_scores(trip: Expedition) -> None:
    if is_table(trip):
        search_table(trip)
        return
    queries, cost = trip.left, len(trip.movable) + 1 + RAY_LOOKS
    secants = ((1.0, True), *_SECANTS[:-2]) if trip.ledger.norm.discrete else _SECANTS
    for stride, from_clean in secants[: int(_SECANT_SHARE * queries / cost)]:
        trip.secant(stride, from_clean)
    trip.random_search(trip.left - queries // 20)
    trip.first_success(trip.left // 2)
    trip.whittle(trip.left)


def by_labels(trip: Expedition) -> None:
    if is_table(trip):
        search_table(trip)
        return
    _by_decisions(trip)


def boundary_walk(search: Search) -> None:
    """Improve the ledger's best points from the model's decisions alone, whatever else it gives."""
    _by_decisions(Expedition(search, search.ledger.budget - search.earlier_budget))


def _by_decisions(trip: Expedition) -> None:
    trip.first_success(trip.left // 4)
    # Noise moves a whole number or a tree's input too seldom or too far, so those end feature by feature.
    last = trip.left // (4 if is_table(trip) else 10 if trip.shard.domain.is_discrete else 40)
    if trip.ledger.norm.discrete:
        sparse = trip.in_norm(NORMS["l1"], 2 * (trip.left - last) // 5, _from_nearest_start)
        trip.evolve(trip.left - last, sparse)
    else:
        _from_nearest_start(trip, last)
    if is_table(trip):
        trip.trim(trip.left // 2)
    trip.whittle(trip.left)


def _from_nearest_start(trip: Expedition, spare: int = 0) -> None:
    trip.to_boundary()
    trip.towards_donors(min(trip.left // 100, _MOST_DONORS))
    trip.evolve(trip.left - spare)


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
