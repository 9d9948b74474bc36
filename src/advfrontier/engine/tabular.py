"""The search on tables for models that give no gradient. docs/gradient-free.md explains it."""

from collections.abc import Callable

import torch

from advfrontier.engine.expedition import RAY_LOOKS, Expedition

_MOST_FEATURES = 512
_SECANTS = ((0.02, True), (0.02, False), (0.3, True), (0.1, False), (1.0, True), (0.02, False))
_SECANT_SHARE = 0.65


def is_table(trip: Expedition) -> bool:
    return len(trip.search.classifier.shape) == 1 and len(trip.movable) <= _MOST_FEATURES


def search_table(trip: Expedition) -> None:
    (_by_labels if trip.search.classifier.reading.kind == "labels" else _by_scores)(trip)


def _by_scores(trip: Expedition) -> None:
    queries, cost = trip.left, len(trip.movable) + 1 + RAY_LOOKS
    secants = ((1.0, True), *_SECANTS[:-2]) if trip.ledger.norm.discrete else _SECANTS
    share = _SECANT_SHARE / 2 if 4 * cost < queries else _SECANT_SHARE
    for stride, from_clean in secants[: int(share * queries / cost)]:
        trip.secant(stride, from_clean)
    trip.first_success(trip.left // 4)
    _from_donors(trip, 5, part := trip.left // 24)
    for _ in range(3):
        trip.random_search(2 * part, torch.zeros_like(trip.shard.clean))
    _improve_in_turns(trip, trip.random_search, part)


def _by_labels(trip: Expedition) -> None:
    trip.first_success(trip.left // 4)
    norm, part = trip.ledger.norm, trip.left // 24
    _from_donors(trip, 18 if norm.discrete else 8, part)
    _improve_in_turns(trip, trip.whittle if norm.discrete else trip.hop_skip_jump, part)


def _from_donors(trip: Expedition, parts: int, part: int) -> None:
    """Trees are flat almost everywhere and have many local optima, so a table takes many starts."""
    steps = max(1, min(part, 4 * len(trip.movable)))
    for rank in range(parts * part // steps):
        (trip.trim if rank % 2 or steps < part else trip.whittle)(steps, trip.donors(rank))


def _improve_in_turns(trip: Expedition, improve: Callable[[int], None], trimming: int) -> None:
    for _ in range(3):
        improve(trip.left // 4)
        trip.trim(trimming)
    trip.whittle(trip.left // 2)
    trip.trim(trip.left)
