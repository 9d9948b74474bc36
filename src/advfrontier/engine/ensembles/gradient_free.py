"""The searches for models that give no gradient, and the search on a grid. See docs/gradient-free.md."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from advfrontier.engine.ensembles.limited import needs_more_stages, search_with_limits
from advfrontier.engine.ensembles.sequence import RAY_STEPS, BlackBoxSequence
from advfrontier.engine.ensembles.tabular import is_table, search_table
from advfrontier.engine.ensembles.zeros import try_zeros
from advfrontier.engine.loop import Ensemble, Search
from advfrontier.solvers.ledger import TALLIES, Ledger
from advfrontier.threats.norms import NORMS

NAME = "gradient-free"

_MOST_STARTING_POINTS = 8
_PILOT_STEPS, _MOST_PILOTS = 120, 9
"""Of the short runs from different classes, the best of which goes on."""


def _by_scores(sequence: BlackBoxSequence) -> None:
    queries, sparse = sequence.left, sequence.ledger.norm.discrete
    share = (len(sequence.movable) + 1 + RAY_STEPS) / max(queries, 1)
    # The first settles a linear model, and so may take more of the budget than the others.
    for step_size, from_clean in sequence.secants()[: 1 if 0.3 < share <= 0.65 else int(0.3 / share)]:
        sequence.secant(step_size, from_clean)
    sequence.first_success(sequence.left // 20)
    # A random search's point is a worse start than another class's sample, even where it is nearer.
    if np.isinf(sequence.ledger.distance).any():
        sequence.random_search(sequence.left // 4)
        sequence.first_success(sequence.left // 10)
    _evolve(sequence, spare=sequence.left // (5 if sparse else 12), by_scores=True)
    sequence.random_search(sequence.left - queries // 50)
    sequence.sparsify(sequence.left)


def boundary_walk(search: Search) -> None:
    """Improve the ledger's best points from the model's decisions alone, whatever else it gives."""
    _by_decisions(BlackBoxSequence(search, search.ledger.budget - search.earlier_budget))


def _by_decisions(sequence: BlackBoxSequence) -> None:
    sequence.first_success(sequence.left // 4)
    # Noise leaves small changes that a tree or a grid ignores, so those end feature by feature.
    divisor = 4 if is_table(sequence) else 10 if sequence.shard.domain.is_discrete else 40
    _evolve(sequence, spare=sequence.left // divisor)
    if is_table(sequence):
        sequence.trim(sequence.left // 2)
    sequence.sparsify(sequence.left)


def _evolve(sequence: BlackBoxSequence, spare: int, by_scores: bool = False) -> None:
    """Spends all but `spare` queries. A count of features has no gradient, so l0 first searches in l1."""
    if sequence.ledger.norm.discrete:
        queries = 2 * (sequence.left - spare) // 5
        start = sequence.in_norm(NORMS["l1"], queries, lambda in_l1: _evolve(in_l1, 0, by_scores))
        sequence.evolve(sequence.left - spare, start, by_scores)
        return
    # With fewer queries than features, one run needs them all.
    share = min(0.27, 0.15 * sequence.left / max(len(sequence.movable), 1))
    pilots = min(int(share * (sequence.left - spare) / _PILOT_STEPS), _MOST_PILOTS)
    sequence.bisect_to_starting_points(min(sequence.left // 100, _MOST_STARTING_POINTS))
    if pilots > 1:
        sequence.evolve(_PILOT_STEPS, sequence.to_boundary(sequence.best), by_scores)
        for rank in range(1, pilots):
            start = sequence.to_boundary(sequence.starting_points(rank, varied=True))
            sequence.evolve(_PILOT_STEPS, start, by_scores)
    start = sequence.to_boundary(sequence.best)
    sequence.evolve(sequence.left - spare, start, by_scores)


def _automatic(sequence: BlackBoxSequence) -> None:
    if not sequence.search.classifier.model.takes_sparse:
        _by_kind(sequence)
        return
    spare = sequence.left // 8
    try_zeros(sequence, sequence.left // 4, with_noise=False)
    sequence.left -= spare
    _by_kind(sequence)
    sequence.left += spare
    try_zeros(sequence, sequence.left, with_noise=True)


def _by_kind(sequence: BlackBoxSequence) -> None:
    search_with_limits(sequence, _by_shape)


def _by_shape(sequence: BlackBoxSequence) -> None:
    if is_table(sequence):
        search_table(sequence)
    elif sequence.search.classifier.adapter.kind == "labels":
        _by_decisions(sequence)
    else:
        _by_scores(sequence)


def _random_search(sequence: BlackBoxSequence) -> None:
    sequence.random_search(sequence.left)


def _hop_skip_jump(sequence: BlackBoxSequence) -> None:
    sequence.first_success(sequence.left // 5)
    sequence.hop_skip_jump(sequence.left)


@dataclass(frozen=True)
class GradientFree(Ensemble):
    name: str
    norms: tuple[str, ...]
    plan: Callable[[BlackBoxSequence], None]
    needs_scores: bool = False
    shares_points: bool = False
    least_budget: int = 100
    default_budget: int = 5000

    def spend(self, search: Search) -> None:
        ledger, before = search.ledger, search.ledger.spent.copy()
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
    """With whole numbers: search as if all values were free, then along that change, then locally."""
    ledger, shard = search.ledger, search.ledger.shard
    queries = ledger.budget - search.earlier_budget
    is_vector = len(search.classifier.shape) == 1
    share = 0.9 if not is_vector else 0.2 if needs_more_stages(shard.domain) else 0.4
    free = max(0, min(int(queries * share), queries - RAY_STEPS))
    relaxed_shard = replace(shard, domain=shard.domain.relaxed())
    relaxed = Ledger(relaxed_shard, ledger.norm, search.earlier_budget + free, ledger.on_charge)
    continuous(replace(search, ledger=relaxed))
    ledger.spent, ledger.backward = ledger.spent + relaxed.spent, ledger.backward + relaxed.backward
    for name in TALLIES:
        ledger.tallies[name] += relaxed.tallies[name]

    sequence = BlackBoxSequence(search, queries - int(relaxed.spent.max()))
    sequence.along(change := shard.domain.offset(relaxed.point, shard.clean), "race")
    if is_vector or np.isinf(ledger.distance).any():
        search_with_limits(sequence, search_table if is_table(sequence) else _by_scores, change)
    sequence.sparsify(sequence.left)
