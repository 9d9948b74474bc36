"""The rounds of the race in each norm, and how they shrink to fit a budget. docs/race.md explains them."""

import math
from dataclasses import dataclass, replace
from functools import partial

from advfrontier.solvers.arms import QUERIES_PER_PROBE
from advfrontier.solvers.solver import QUERIES_PER_STEP

FULL_HEAT = 1000
"""The rounds below are written for about this many queries."""

SCOUTED_CLASSES = 9

_SCREENED_CLASSES = 32
_NARROWING = 0.4
_SCOUT_NARROWING = 0.2


@dataclass(frozen=True)
class Entry:
    """One arm of a round. With the defaults it simply goes on from where its parent did best."""

    parent: int
    """A place among the contenders, from 0."""
    afresh: bool = False
    """Start again from the clean input. `parent` then counts distinct targets."""
    inflation: float = 0.0
    """Begin at this multiple of the leader's distance, and shrink to it. 0 follows Newton's rule."""
    softer: float = 1.0
    """Scales the parent's smoothing, for this arm and its descendants."""
    boldness: float = 1.0
    noise: float = 0.0

    @property
    def branches_off(self) -> bool:
        """A branch runs beside its parent. Any other entry takes its parent's place."""
        return self.afresh or self.inflation > 0


@dataclass(frozen=True)
class Round:
    entries: tuple[Entry, ...]
    """The most valuable first, since a small budget drops the last."""
    steps: int
    smoothing: tuple[float, float] | None
    strides: tuple[float, float] = (1, 1)
    within: float = math.inf
    """An arm is a contender while its estimate is within this multiple of the leader's."""
    scouting: bool = False
    """Each arm keeps to one of the likeliest wrong classes."""
    probing: bool = False
    """The arms are probers. Several of them each keep to their own target."""
    exploring_share: float = 0.55
    """Of the steps, if the round has branches."""

    @property
    def queries_per_step(self) -> int:
        return (QUERIES_PER_PROBE if self.probing else QUERIES_PER_STEP) * len(self.entries)

    @property
    def queries(self) -> int:
        return self.queries_per_step * self.steps


def _anew(target: int, inflation: float, **style: float) -> Entry:
    return Entry(target, True, inflation, **style)


def _leaders(count: int, noise: float = 0.0) -> tuple[Entry, ...]:
    return tuple(Entry(place, noise=noise) for place in range(count))


def _dense_rounds() -> tuple[Round, ...]:
    soft, noisy = partial(_anew, inflation=2, softer=3), partial(_anew, inflation=1.3, noise=1)
    first, second, third, fourth = _leaders(4)
    sifting = (first, second, soft(0), third, noisy(0), fourth, soft(1))
    searching = (first, noisy(0), second, noisy(1), noisy(0, noise=2, softer=0.3), third)
    return (
        Round(_leaders(SCOUTED_CLASSES), 5, strides=(1, 0.5), smoothing=(0.3, 0.3), scouting=True),
        Round(sifting, 12, strides=(1, 0.2), smoothing=(0.3, 0.1), within=1.6),
        Round(searching, 22, strides=(1, 0.1), smoothing=(0.2, 0.03), within=1.2),
        Round(_leaders(4), 30, strides=(1, 0.05), smoothing=(0.07, 0.01), within=1.05),
        Round(_leaders(2), 30, strides=(0.4, 0.03), smoothing=None, within=1.01),
        Round(_leaders(1), 50, strides=(0.15, 0.004), smoothing=None),
    )


def _focused_dense_rounds() -> tuple[Round, ...]:
    """Long, noisy runs at the one radius that matters take the place of most of the polish."""
    hunter = partial(_anew, inflation=1, noise=1)
    shaken = Entry(0, inflation=1, noise=1)
    hunting = (hunter(0), shaken, hunter(1), hunter(0, noise=2, softer=0.3), hunter(2))
    return (
        *_dense_rounds()[:2],
        Round(hunting, 60, strides=(1, 0.15), smoothing=(0.3, 0.04), within=1.6, exploring_share=0.7),
        Round(_leaders(2), 35, strides=(0.5, 0.02), smoothing=(0.05, 0.01), within=1.05),
    )


def _l1_rounds() -> tuple[Round, ...]:
    """Shallow networks reward bold strides, deep ones timid strides, and flat ones more smoothing."""

    def anew(target: int, boldness: float, inflation: float = 3, softer: float = 1) -> Entry:
        return Entry(target, afresh=True, inflation=inflation, noise=0.3, boldness=boldness, softer=softer)

    def shaken(place: int, boldness: float) -> Entry:
        return Entry(place, inflation=3, noise=0.3, boldness=boldness)

    bold, timid = 3, 0.12
    first, second, third = (Entry(place, boldness=0.4) for place in range(3))
    sifting = (
        *(anew(0, bold), anew(0, 1, softer=3), anew(0, timid, 2), anew(1, bold), anew(2, bold)),
        *(anew(1, 1, softer=3), anew(1, timid, 2), anew(3, bold), anew(2, 0.5, softer=2), anew(4, bold)),
    )
    searching = (
        *(first, anew(0, bold, 5), anew(0, timid, 2, softer=1.6), anew(1, bold), second, shaken(0, 0.5)),
        *(anew(1, timid), anew(2, 1), anew(0, bold, 5, softer=0.5), anew(0, timid, 4, softer=0.5)),
        *(shaken(1, 2), third),
    )
    return (
        Round(_leaders(SCOUTED_CLASSES), 5, strides=(0.6, 0.3), smoothing=(0.3, 0.3), scouting=True),
        Round(sifting, 13, strides=(1, 0.4), smoothing=(0.3, 0.1), within=2.5),
        Round(searching, 14, strides=(1, 0.3), smoothing=(0.3, 0.08), within=1.5),
        Round(_leaders(5), 18, strides=(0.35, 0.08), smoothing=(0.15, 0.03), within=1.3),
        Round(_leaders(2), 22, strides=(0.2, 0.03), smoothing=(0.05, 0.01), within=1.08),
        Round(_leaders(1), 30, strides=(0.12, 0.004), smoothing=None),
    )


def _l0_rounds() -> tuple[Round, ...]:
    """Probers win on convolutional networks, and plain arms on dense ones. Whole numbers need no polish."""
    noise = 0.42
    anew = partial(_anew, noise=noise)
    first, second, third, fourth = _leaders(4, noise)
    sifting = (
        *(first, anew(0, 2, softer=2.4), second, anew(0, 2, softer=0.2)),
        *(third, anew(1, 2, softer=2.4), fourth, anew(1, 8, softer=0.3)),
    )
    return (
        Round(_leaders(SCOUTED_CLASSES, noise / 2), 5, smoothing=(0.7, 0.7), scouting=True),
        Round(sifting, 15, smoothing=(0.7, 0.35), within=3),
        Round(_leaders(3), 30, smoothing=(0.2, 0.2), within=3, probing=True),
        Round(_leaders(1), 90, smoothing=(0.2, 0.2), probing=True),
        Round(_leaders(2, noise), 32, smoothing=(0.5, 0.14), within=3),
    )


ROUNDS = {"l0": _l0_rounds(), "l1": _l1_rounds(), "l2": _dense_rounds(), "linf": _dense_rounds()}


FOCUSED_ROUNDS = ROUNDS | {"l2": _focused_dense_rounds(), "linf": _focused_dense_rounds()}


def plan_heat(norm: str, classes: int, queries: int, focused: bool) -> list[Round]:
    """The rounds for so many queries. A smaller heat has both fewer arms and fewer steps."""
    scouts, *later = (FOCUSED_ROUNDS if focused else ROUNDS)[norm]
    share = min(1.0, queries / FULL_HEAT)
    rounds = [_narrowed(scouts, share**_SCOUT_NARROWING, classes - 1)]
    rounds += [_narrowed(round_, share**_NARROWING, len(round_.entries)) for round_ in later]
    if classes - 1 > len(scouts.entries):  # one gradient for each of many classes says which to scout
        screening = replace(scouts, entries=_leaders(_SCREENED_CLASSES), steps=1)
        screening = _narrowed(screening, share**0.6, classes - 1)
        rounds[:0] = [screening] if len(screening.entries) > len(rounds[0].entries) else []
    return _fitted(rounds, queries)


def plan_descent(norm: str, queries: int) -> list[Round]:
    """One arm, from a point that may be far from any optimum."""
    rounds = [round_ for round_ in ROUNDS[norm] if not round_.scouting and not round_.entries[0].branches_off]
    return _fitted([replace(round_, entries=round_.entries[:1]) for round_ in rounds], queries)


def _fitted(rounds: list[Round], queries: int) -> list[Round]:
    fitted = []
    for position, round_ in enumerate(rounds):
        stretch = queries / sum(rest.queries for rest in rounds[position:])
        width = round_.queries_per_step
        if steps := min(max(round(stretch * round_.steps), min(round_.steps, 2)), queries // width):
            fitted.append(replace(round_, steps=steps))
            queries -= width * steps
    return fitted


def _narrowed(round_: Round, share: float, most: int) -> Round:
    return replace(round_, entries=round_.entries[: min(max(1, round(share * len(round_.entries))), most)])
