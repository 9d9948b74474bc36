"""The race without a given budget: each sample goes on while that still pays. See docs/race.md."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from advfrontier.engine.ensembles.bracket import ArmRanking, Bracket
from advfrontier.engine.ensembles.need_plan import PLANS
from advfrontier.engine.ensembles.race_plan import (
    FULL_BRACKET,
    SCREENED_CLASSES,
    TRIED_TARGETS,
    Candidate,
    Round,
    leaders,
    narrowed,
    survey,
)
from advfrontier.engine.loop import Search
from advfrontier.models.classifier import MODEL
from advfrontier.solvers.ledger import Mask

MOST_QUERIES = 16_000
"""For one sample. Standard AutoAttack spends about 10,000 on one that it leaves robust."""

_RESERVE = 3 * FULL_BRACKET
"""Of those, for one more round, the polish and a last bracket."""
_POLISHED_ARMS = 2
_LEAST_GAIN = 0.01
_MOST_ABOVE_ESTIMATE = 1.1
_DOUBT_LEFT_AT_FIRST, _DOUBT_LEFT_LATER = 0.3, 0.6
"""By a confirmation. A short restart succeeds only where the model is smooth, and so says more."""


def search_by_need(search: Search) -> None:
    """The ledger's budget is to be `MOST_QUERIES`."""
    if not search.ledger.still_open.any():
        return
    race = _RaceByNeed(search)
    (race.for_the_curve if search.ledger.focus is None else race.at_the_radius)(race.opening())


class _RaceByNeed:
    def __init__(self, search: Search) -> None:
        self._ledger, self._plan = search.ledger, PLANS[search.ledger.norm.name]
        self._bracket = Bracket(search, search.generator(), MODEL)
        self._warm_start = self._bracket.warm_start()
        self._survey = survey(search.ledger.norm.name, search.ledger.shard.clean.shape[1])
        self._rivals = search.ledger.shard.logits.shape[1] - 1

    def opening(self) -> ArmRanking:
        return self._through(self._survey, self._nearest_classes())

    def _nearest_classes(self) -> ArmRanking:
        """An arm for each of the classes that lie nearest."""
        bracket, plan, rivals = self._bracket, self._plan, self._rivals
        samples, screened = self._ledger.open_samples(), min(rivals, SCREENED_CLASSES)
        classes = bracket.nearest_classes(samples, screened, bracket.nudges(FULL_BRACKET))
        if rivals > TRIED_TARGETS:
            screening = Round(leaders(screened), 1, smoothing=plan.scout.smoothing, selects_targets=True)
            classes = bracket.after(screening, classes)
        scout, tried = bracket.played(plan.scout, classes.leading(1)), min(rivals, TRIED_TARGETS)
        if tried == 1:
            return scout
        classes = replace(classes.leading(tried), estimate=scout.estimate.repeat(1, tried, 1))
        first, *later = (narrowed(round_, 1, tried) for round_ in plan.selection)
        ranking = bracket.played(first, classes).leading(tried).ranked()
        return scout.joined(self._through(later, ranking)).ranked()

    def for_the_curve(self, ranking: ArmRanking) -> None:
        """A sample is settled once a restart confirms its leading arm, or a later cycle gains little."""
        plan, ledger, settled = self._plan, self._ledger, list[ArmRanking]()
        for round_ in chain(plan.cycles, repeat(plan.cycles[-1])):
            before = self._standing(ranking)
            ranking, is_confirmed = self._after(round_, ranking)
            has_gained = self._standing(ranking) < (1 - _LEAST_GAIN) * before
            goes_on = (
                self._may_go_on(ranking) & ~is_confirmed & (has_gained | (len(settled) < plan.trial_cycles))
            )
            settled.append(ranking.rows(~goes_on).leading(_POLISHED_ARMS))
            if not goes_on.any():
                break
            ranking = ranking.rows(goes_on)
        polished = [self._through(plan.brief_polish, settled[0]).leading(1)]
        if later := settled[1:]:
            polished.append(self._through(plan.polish, ArmRanking.stacked(later)).leading(1))
        self._bracket.finish(ranking := ArmRanking.stacked(polished), self._bracket.bisections)
        promised = _MOST_ABOVE_ESTIMATE * ranking.best.astype(float) + ledger.norm.discrete
        self._rescue(ranking, ledger.distance[ranking.samples] > promised)

    def at_the_radius(self, ranking: ArmRanking) -> None:
        """A survivor gets the more queries the nearer it is, and the fewer the more restarts confirm it."""
        plan, ledger, settled = self._plan, self._ledger, list[ArmRanking]()
        doubt = np.full(len(ledger.shard), plan.doubt, float)
        rounds = chain(plan.cycles[:1], plan.brief_polish, plan.rounds_at_radius(self._survey))
        # An opening of few arms, or in few features, can be several times too far.
        far_beyond = np.inf if self._survey or self._rivals < TRIED_TARGETS else plan.far_beyond
        for number, round_ in enumerate(rounds):
            samples, beyond = ranking.samples, self._standing(ranking) / max(ledger.good_enough, 1e-30) - 1
            midway = ledger.spent[samples] + round_.queries / 2
            # Before the first polish, even a confirmed estimate can be several per cent too large.
            allowed = doubt[samples] if number > len(plan.brief_polish) else plan.doubt
            is_in_doubt = midway * beyond < allowed if number else beyond <= far_beyond
            goes_on = self._may_go_on(ranking) & is_in_doubt
            settled.append(ranking.rows(~goes_on).leading(1))
            if not goes_on.any():
                break
            ranking, is_confirmed = self._after(round_, ranking.rows(goes_on))
            doubt[ranking.samples[is_confirmed]] *= _DOUBT_LEFT_LATER if number else _DOUBT_LEFT_AT_FIRST
            if round_ in (plan.brief_polish[-1], plan.polish[-1]):
                self._bracket.finish(ranking, self._bracket.bisections)
        ranking = ArmRanking.stacked(settled)
        self._bracket.finish(
            ranking.rows(np.isinf(ledger.distance[ranking.samples])), self._bracket.bisections
        )
        self._rescue(ranking, np.zeros(len(ranking.samples), bool))

    def _may_go_on(self, ranking: ArmRanking) -> Mask:
        ledger = self._ledger
        return (ledger.still_open & (ledger.spent + _RESERVE <= ledger.budget))[ranking.samples]

    def _standing(self, ranking: ArmRanking) -> NDArray[np.float64]:
        """The distance that each sample has, or is about to have."""
        found = self._ledger.distance[ranking.samples]
        return found if self._ledger.norm.discrete else np.minimum(ranking.best, found)

    def _after(self, round_: Round, ranking: ArmRanking) -> tuple[ArmRanking, Mask]:
        """Also whether its restarts came to the leading arm's estimate, and no arm to a much lower one."""
        restarts = [
            k for k, one in enumerate(round_.candidates) if one.afresh and one.noise and not one.parent
        ]
        warm_start, self._warm_start = self._warm_start, None
        if warm_start is not None:
            round_ = replace(round_, candidates=(*round_.candidates, Candidate(0)))
        played = self._bracket.played(round_, ranking, warm_start)
        shares = (played.estimate[..., 0] / played.estimate[:, :1, 0] - 1).cpu().numpy()
        agrees = (np.abs(shares[:, restarts]) < self._plan.agreement).all(1) & (
            bool(restarts) and not round_.scatters
        )
        return played.ranked(), agrees & (shares.min(1) > -self._plan.agreement)

    def _through(self, rounds: Sequence[Round], ranking: ArmRanking) -> ArmRanking:
        for round_ in rounds if len(ranking.samples) else ():
            ranking = self._bracket.after(round_, ranking)
        return ranking

    def _rescue(self, ranking: ArmRanking, fell_short: Mask) -> None:
        """A whole bracket for these and for those with no point, since their estimates were not borne out."""
        ledger, samples = self._ledger, ranking.samples
        wanted = ledger.still_open[samples] & (fell_short | np.isinf(ledger.distance[samples]))
        if wanted.any():
            self._bracket.run(samples[wanted], FULL_BRACKET, None, focused=False)
