"""What sweeps of strategies found: the Pareto ensemble attack, and tests of which part does the work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.config.strategies import FAMILIES, Strategy, values_of
from advfrontier.metrics.curves import Floats

MEASURES = ("l0", "l2", "linf")
THETAS = tuple(tenths / 10 for tenths in range(21))
LEVEL = 0.01
_ROUNDING = 7
"""Areas that agree to so many decimals are tied."""


class TimedThreat(NamedTuple):
    """The budget is `size + theta * time`. The whole box has size 1, and the slowest whole run time 1."""

    norm: str
    theta: float

    @property
    def limit(self) -> float:
        """No success costs more."""
        return 1 + self.theta

    def __str__(self) -> str:
        return f"{self.norm} + {self.theta:g} T" if self.theta else self.norm


THREATS = tuple(TimedThreat(norm, theta) for norm in MEASURES for theta in THETAS)


@dataclass(frozen=True)
class Successes:
    """Those of one trial. Each has a strategy, a sample, a time, and a size in each norm."""

    strategies: int
    correct: NDArray[np.bool_]
    strategy: NDArray[np.int64]
    sample: NDArray[np.int64]
    time: Floats
    size: Floats

    def budgets(self, threat: TimedThreat) -> Floats:
        """`[strategies, samples]`: the cheapest success; infinite without one, and 0 for a clean error."""
        least = np.tile(np.where(self.correct, np.inf, 0.0), self.strategies)
        costs = self.size[:, MEASURES.index(threat.norm)] + threat.theta * self.time
        np.minimum.at(least, self._cells, costs)
        return least.reshape(self.strategies, -1)

    @cached_property
    def _cells(self) -> NDArray[np.int64]:
        return self.strategy.astype(np.int64) * len(self.correct) + self.sample


def envelope(budgets: Floats) -> Floats:
    """The budgets, sorted, of an attack whose curve is at each point the lowest of the strategies' curves.

    A curve takes its k-th drop at its k-th smallest budget, so the lowest takes it at the least of those.
    """
    return np.asarray(np.sort(budgets, axis=1).min(0))


def areas_to_envelope(budgets: Floats, limit: float) -> Floats:
    """Exact, from a budget of 0 to `limit`."""
    ordered = np.sort(np.minimum(budgets, limit), axis=1)
    return np.asarray((ordered - ordered.min(0)).mean(1))


class Hypothesis(NamedTuple):
    """That one of two values of a family has the smaller area, under a condition."""

    family: str
    first: str
    second: str
    condition: str
    pairs: int
    wins: float
    """The share of the pairs in which the first has the smaller area: its effect size."""
    losses: float
    p_value: float
    winner: str | None
    """None unless the test is significant after Bonferroni's correction."""


class Contrast(NamedTuple):
    family: str
    first: str
    second: str
    pairs: NDArray[np.int64]
    """`[pairs, 2]`: the places of strategies that are alike but for these values."""

    def differences(self, areas: Floats) -> Floats:
        return np.asarray(np.round(areas[self.pairs[:, 0]] - areas[self.pairs[:, 1]], _ROUNDING))


def contrasts(strategies: Sequence[Strategy]) -> Iterator[Contrast]:
    places = {strategy: place for place, strategy in enumerate(strategies)}
    for family in FAMILIES:
        for first, second in combinations(values_of(family, strategies), 2):
            twins = {one: one._replace(**{family: second}) for one in places if getattr(one, family) == first}
            if pairs := [(places[one], places[twin]) for one, twin in twins.items() if twin in places]:
                yield Contrast(family, first, second, np.array(pairs))


def hypotheses(areas: Floats, datasets: Sequence[str], strategies: Sequence[Strategy]) -> list[Hypothesis]:
    """`areas` is `[datasets, threats, strategies]`.

    Areas are averaged over what a condition leaves open. The 63 threat models of one pair of strategies are
    nearly copies of each other, and as separate pairs they would make chance look significant.
    """
    whole, parts = areas.mean((0, 1)), np.array(strategies)
    by_condition = {f"data={name}": part for name, part in zip(datasets, areas.mean(1), strict=True)}
    by_condition |= {f"threat={threat}": part for threat, part in zip(THREATS, areas.mean(0), strict=True)}
    tests: list[tuple[Contrast, str, Floats]] = []
    for contrast in contrasts(strategies):
        tests += [(contrast, name, contrast.differences(part)) for name, part in by_condition.items()]
        overall = contrast.differences(whole)
        for family, values in zip(FAMILIES, parts[contrast.pairs[:, 0]].T, strict=True):
            held = dict.fromkeys(values if family != contrast.family else ())
            tests += [(contrast, f"{family}={value}", overall[values == value]) for value in held]
    return [_tested(*test, threshold=LEVEL / len(tests)) for test in tests]


def _tested(contrast: Contrast, condition: str, differences: Floats, threshold: float) -> Hypothesis:
    untied, p_value, winner = differences[differences != 0], 1.0, None
    if len(untied):
        p_value = float(scipy.stats.wilcoxon(untied, method="approx").pvalue)
    if p_value < threshold:
        signed_ranks = np.sign(untied) @ scipy.stats.rankdata(np.abs(untied))
        winner = contrast.first if signed_ranks < 0 else contrast.second
    wins, losses = float(np.mean(differences < 0)), float(np.mean(differences > 0))
    return Hypothesis(*contrast[:3], condition, len(differences), wins, losses, p_value, winner)


def ranks(areas: Floats) -> Floats:
    """From 1 for the smallest along the last axis. Ties share their mean."""
    return np.asarray(scipy.stats.rankdata(np.round(areas, _ROUNDING), axis=-1))


def spearman(areas: Floats) -> Floats:
    """Between each two rows. A row in which all are tied has no correlation, and gives NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.corrcoef(ranks(areas)))


@dataclass(frozen=True)
class SweepResult:
    """Of one model."""

    dataset: str
    robust: bool
    title: str
    numbers: list[int]
    strategies: list[Strategy]
    steps: int
    seconds_per_step: Floats
    trials: list[Successes]
    race: dict[int, Floats]
    """By budget, the race's distances: `[samples, norms]`, as shares of the box."""

    def areas_under(self, threat: TimedThreat) -> Floats:
        """Each strategy's area to the envelope: the median of the trials."""
        each = [areas_to_envelope(trial.budgets(threat), threat.limit) for trial in self.trials]
        return np.asarray(np.median(each, axis=0))

    @cached_property
    def areas(self) -> Floats:
        """`[threats, strategies]`"""
        return np.array([self.areas_under(threat) for threat in THREATS])

    @cached_property
    def missed(self) -> NDArray[np.int64]:
        """The correctly classified samples that no strategy broke in any trial."""
        broken = np.concatenate([trial.sample for trial in self.trials])
        return np.setdiff1d(np.flatnonzero(self.trials[0].correct), broken)

    def race_in(self, norm: str, budget: int) -> Floats:
        return self.race[budget][:, MEASURES.index(norm)]


@dataclass(frozen=True)
class SweepComparison:
    """Of several models, on the strategies that all of them have run."""

    outcomes: Sequence[SweepResult]

    @cached_property
    def strategies(self) -> list[Strategy]:
        shared = set.intersection(*(set(outcome.strategies) for outcome in self.outcomes))
        return [strategy for strategy in self.outcomes[0].strategies if strategy in shared]

    def areas(self, outcome: SweepResult) -> Floats:
        places = {strategy: place for place, strategy in enumerate(outcome.strategies)}
        return outcome.areas[:, [places[strategy] for strategy in self.strategies]]

    def by_dataset(self, robust: bool) -> dict[str, SweepResult]:
        return {outcome.dataset: outcome for outcome in self.outcomes if outcome.robust == robust}

    @cached_property
    def twins(self) -> dict[str, tuple[SweepResult, SweepResult]]:
        """The plain and the robust model of each data set that has both."""
        robust = self.by_dataset(True)
        return {name: (one, robust[name]) for name, one in self.by_dataset(False).items() if name in robust}

    def correlations(self, first: SweepResult, second: SweepResult) -> Floats:
        """Spearman's, between two models' rankings under each threat model."""
        return np.diagonal(spearman(np.vstack([self.areas(first), self.areas(second)])), len(THREATS))

    @cached_property
    def tests(self) -> dict[bool, list[Hypothesis]]:
        """The hypotheses on the plain models, and apart from them on the robust ones."""
        kinds = sorted({outcome.robust for outcome in self.outcomes})
        return {robust: self._tested(list(self.by_dataset(robust).values())) for robust in kinds}

    @cached_property
    def shifts(self) -> list[tuple[Hypothesis, Hypothesis]]:
        """Each hypothesis on plain and on robust models of the same data, largest change of effect first."""
        if not self.twins:
            return []
        plain, robust = (
            self.tests[kind] if len(models) == len(self.by_dataset(kind)) else self._tested(models)
            for kind, models in zip((False, True), zip(*self.twins.values(), strict=True), strict=True)
        )
        repeats = {test[:4]: test for test in robust}
        pairs = [(test, repeats[test[:4]]) for test in plain]
        return sorted(pairs, key=lambda pair: -abs(pair[0].wins - pair[1].wins))

    def _tested(self, models: Sequence[SweepResult]) -> list[Hypothesis]:
        areas = np.array([self.areas(model) for model in models])
        return hypotheses(areas, [model.dataset for model in models], self.strategies) if areas.size else []
