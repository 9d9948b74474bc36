"""The searches for models that give no gradient. docs/gradient-free.md explains them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from advfrontier.engine.expedition import RAY_LOOKS, Expedition
from advfrontier.engine.search import Search
from advfrontier.errors import InputError

NAME = "gradient-free"

_SECANTS = ((0.02, True), (0.02, False), (0.3, True), (0.1, False), (1.0, True), (0.02, False))
"""Each one's stride, and whether it starts from the clean input."""
_SECANT_SHARE = 0.65
_MOST_TABLE_FEATURES = 512


def by_scores(trip: Expedition) -> None:
    queries, cost, norm = trip.left, len(trip.movable) + 1 + RAY_LOOKS, trip.ledger.norm
    is_table = len(trip.search.classifier.shape) == 1 and len(trip.movable) <= _MOST_TABLE_FEATURES
    secants = ((1.0, True), *_SECANTS[:-2]) if norm.discrete else _SECANTS
    affordable = int(
        (_SECANT_SHARE / 2 if is_table and 3 * cost < queries else _SECANT_SHARE) * queries / cost
    )
    for stride, from_clean in secants[:affordable]:
        trip.secant(stride, from_clean)
    if is_table:
        _on_a_table(trip, trip.random_search)
        return
    trip.random_search(trip.left - queries // 20)
    trip.first_success(queries // 50)
    trip.whittle(trip.left)


def by_labels(trip: Expedition) -> None:
    trip.first_success(trip.left // 5)
    if len(trip.search.classifier.shape) == 1 and len(trip.movable) <= _MOST_TABLE_FEATURES:
        _on_a_table(trip, None if trip.ledger.norm.discrete else trip.hop_skip_jump)
        return
    if not trip.ledger.norm.discrete:
        on_grid_or_sparse = trip.shard.domain.is_discrete or trip.ledger.norm.name == "l1"
        trip.hop_skip_jump(trip.left // 2 if on_grid_or_sparse else trip.left)
    trip.whittle(trip.left)


def _on_a_table(trip: Expedition, improve: Callable[[int], None] | None) -> None:
    """Trees are flat almost everywhere and have many local optima, so this takes many starts."""
    part = trip.left // 24
    trip.first_success(part)
    for rank in range(5 if improve else 18):
        trip.whittle(part, trip.donors(rank))
    if improve == trip.random_search:
        for _ in range(3):
            trip.random_search(2 * part, torch.zeros_like(trip.shard.clean))
    for _ in range(3 if improve else 0):
        assert improve is not None
        improve(trip.left // 4)
        trip.whittle(part)
    trip.whittle(trip.left)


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
