"""The race: many cheap arms for each sample, and the rest of its budget for the best. See docs/race.md."""

from dataclasses import replace
from functools import reduce

import numpy as np

from advfrontier.engine.ensembles.bracket import NAME, ArmRanking, Bracket
from advfrontier.engine.ensembles.gradient_free import search_on_grid
from advfrontier.engine.ensembles.race_plan import FULL_BRACKET
from advfrontier.engine.loop import Ensemble, KnownPoint, Search
from advfrontier.solvers.arms import MOVES
from advfrontier.solvers.ledger import Indices

_AIM_BELOW = 0.93
_PILOT_SHARE, _MOST_PILOT_SHARE = 0.12, 0.6
"""Of the budget: for the pilot run in one view, and for those in all."""
_LEAST_PILOT_QUERIES = 70
_LEAST_QUERIES_TO_EXPLORE = 100


class Race(Ensemble):
    """The race for a given budget: successive halving over arms, in brackets of about 1,000 queries.

    It stores no solver state, so a release with other rounds can finish or extend any run.
    """

    name = NAME
    norms = tuple(sorted(MOVES))
    least_budget = 100
    default_budget = FULL_BRACKET
    shares_points = True

    def spend(self, search: Search) -> None:
        ledger, views = search.ledger, search.classifier.views
        if ledger.shard.domain.is_discrete:
            search_on_grid(search, self.spend)
            return
        extra = ledger.budget - search.earlier_budget
        brackets, earlier_brackets = (
            max(1, round(extra / FULL_BRACKET)),
            round(search.earlier_budget / FULL_BRACKET),
        )
        incumbent = search.incumbent and ArmRanking.of_points(search, search.incumbent)
        chosen, tried = np.zeros(len(ledger.shard), np.int64), None
        if len(views) > 1:
            chosen, tried, cost = _try_views(search, extra)
            extra -= cost
        for number in range(brackets):
            # Each kind of bracket breaks samples that the other misses, so a focus takes them in turn.
            focused = ledger.focus is not None and (earlier_brackets + number) % 2 == 0
            entered = ledger.still_open
            winners = []
            for place in np.unique(chosen[entered]).tolist():
                bracket = Bracket(search, search.generator(number), views[place])
                samples = np.flatnonzero(entered & (chosen == place))
                winners.append(bracket.run(samples, extra // brackets, incumbent, focused, tried))
            if not winners:
                return
            incumbent, tried = ArmRanking.stacked(winners), None


def descend_from(search: Search, start: KnownPoint, queries: int) -> None:
    """One bracket without target selection, from these points alone."""
    ranking = ArmRanking.of_points(search, start)
    if (entered := np.isfinite(ranking.best)).any():
        Bracket(search, search.generator(), search.classifier.views[0]).descend(
            queries, ranking.rows(entered)
        )


def search_below(search: Search) -> None:
    """Long noisy runs at one radius, a little below each sample's distance.

    Newton's rule keeps an arm at the boundary that it has found. Behind steps, a nearer one gives it no hint.
    """
    bracket = Bracket(search, search.generator(), search.classifier.views[0], aim=_AIM_BELOW)
    if len(samples := search.ledger.open_samples()):
        bracket.run(samples, search.ledger.budget, None, focused=True)


def _try_views(search: Search, queries: int) -> tuple[Indices, ArmRanking, int]:
    """A short bracket in each view that the budget covers.

    Returns the view in which each sample came nearest on the model itself, its arm there, and the cost.
    """
    views, everyone = list(search.classifier.views), np.arange(len(search.ledger.shard))
    most = int(_MOST_PILOT_SHARE * queries)
    room = max(2, most // _LEAST_PILOT_QUERIES)
    if len(views) > room:  # the less promising take turns, by the seed
        others = search.generator().permutation(len(views) - room // 2)
        views = views[: room // 2] + [views[room // 2 + k] for k in sorted(others[: room - room // 2])]
    each = min(max(int(_PILOT_SHARE * queries), _LEAST_PILOT_QUERIES), most // len(views))
    results = []
    for place, view in enumerate(views):
        bracket = Bracket(
            search, search.generator(0, place), view, explores=each >= _LEAST_QUERIES_TO_EXPLORE
        )
        winner = bracket.run(everyone, each, None, focused=False)
        results.append(replace(winner, estimate=bracket.reached.view(-1, 1, 1).clamp_max(1e30)))
    joined = reduce(ArmRanking.joined, results)
    best = joined.estimate[..., 0].argmin(1, keepdim=True)
    places = np.array([search.classifier.views.index(view) for view in views])
    return places[best.view(-1).cpu().numpy()], joined.picked(best), each * len(views)
