"""A gradient search in a domain with whole numbers, categories or 8-bit values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from advfrontier.engine.expedition import RAY_LOOKS, Expedition
from advfrontier.engine.gradient_free import by_scores
from advfrontier.engine.search import Search
from advfrontier.models.ledger import TALLIES, Ledger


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

    trip = Expedition(search, queries - int(relaxed.spent.max()))
    trip.along(shard.domain.offset(relaxed.point, shard.clean), "race")
    if is_table or np.isinf(ledger.distance).any():
        by_scores(trip)
    trip.whittle(trip.left)
