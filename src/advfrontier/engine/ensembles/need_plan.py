"""The rounds of the race by need in each norm, and its thresholds. docs/race.md explains them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle

from advfrontier.engine.ensembles.race_plan import (
    TRIED_TARGETS,
    Candidate,
    Round,
    l1_rounds,
    leaders,
    restart,
)


@dataclass(frozen=True)
class NeedPlan:
    scout: Round
    """One arm towards the likeliest class. It gives the radius at which the classes are compared."""
    selection: tuple[Round, ...]
    cycles: tuple[Round, ...]
    """The first candidate of each goes on from the leading arm. The last cycle is repeated."""
    brief_polish: tuple[Round, ...]
    """For a sample that the first cycle has settled."""
    polish: tuple[Round, ...]
    at_radius: Round
    """With a focus, the long runs for a sample that is still in doubt."""
    agreement: float
    """A restart confirms the leading arm if their estimates differ by less than this share."""
    far_beyond: float
    """With a focus, the opening settles a sample that lies beyond the radius by more than this share."""
    doubt: float
    """Any other may spend this many queries, divided by that share."""
    usual_queries: int
    """For estimates of the time."""
    trial_cycles: int = 1
    """After so many first cycles, a sample goes on even if they gained nothing."""

    def rounds_at_radius(self, survey: Sequence[Round]) -> Iterator[Round]:
        """With a focus, those after the first cycle and its brief polish. They never end."""
        long = self.at_radius
        # Few samples come so far, and a batch of their arms costs little more for being twice as large.
        doubled = replace(long, candidates=(*long.candidates, *long.candidates[1:]))
        once = self.cycles[1], replace(long, steps=2 * long.steps // 3), *self.polish
        return chain(once, cycle((*survey, self.cycles[-1], doubled, *self.polish)))


def _opening(width: float, within: tuple[float, float], noise: float = 0) -> tuple[Round, tuple[Round, ...]]:
    guided = partial(Round, smoothing=(width, width), selects_targets=True)
    classes = tuple(restart(target, 1, noise=noise) for target in range(TRIED_TARGETS))
    nearest = partial(guided, leaders(TRIED_TARGETS, noise), allows_for_shortfall=True)
    return Round(leaders(1, noise), 7, (1, 0.5), (width, width)), (
        guided(classes, 2, pauses=True, exploring_share=100),
        nearest(2, (0.8, 0.7), within=within[0], pauses=True),
        nearest(3, (0.7, 0.5), within=within[1]),
    )


def _dense(far_beyond: float, doubt: float) -> NeedPlan:
    first, second, third, fourth, fifth = leaders(5)
    wide, noisy = restart(0, 2, width_factor=3), partial(restart, noise=1)
    perturbed, noisier = Candidate(0, radius_factor=1, noise=1), noisy(0, 1, noise=2, width_factor=0.3)
    checking = (first, second, third, wide, noisy(0, 1.3))
    widening = (first, noisy(0, 1.1), second, third, fourth, fifth)
    exploring = (first, perturbed, noisy(0, 1.3), second, noisy(1, 1.3, is_optional=True))
    at_radius = (first, noisy(0, 1), perturbed, noisy(1, 1), noisier, noisy(2, 1))
    return NeedPlan(
        *_opening(0.3, (1.35, 1.2)),
        cycles=(
            Round(checking, 10, (1, 0.3), (0.25, 0.07), within=1.15, allows_for_shortfall=True),
            Round(widening, 20, (0.8, 0.15), (0.4, 0.1), within=1.12),
            Round(exploring, 30, (0.6, 0.1), (0.3, 0.1), within=1.08),
        ),
        brief_polish=(Round(leaders(2), 32, (1.3, 0.01), (0.04, 0.001), within=1.03),),
        polish=(
            Round(leaders(2), 20, (0.4, 0.05), (0.2, 0.04), within=1.02),
            Round(leaders(1), 25, (0.25, 0.005), (0.03, 0.002)),
        ),
        at_radius=Round(at_radius, 60, (1, 0.15), (0.3, 0.04), within=1.6, exploring_share=0.7),
        agreement=0.012,
        far_beyond=far_beyond,
        doubt=doubt,
        usual_queries=350,
    )


def _l1() -> NeedPlan:
    _, early, near, far, *polish = l1_rounds(is_optional=True)
    return NeedPlan(
        *_opening(0.3, (1.7, 1.5)),
        cycles=(replace(early, within=1.7, allows_for_shortfall=True), near, far),
        brief_polish=tuple(polish),
        polish=tuple(polish),
        at_radius=near,
        agreement=0.005,
        far_beyond=10,
        doubt=300,
        usual_queries=650,
    )


def _l0() -> NeedPlan:
    noise = 0.42
    wide, narrow = (partial(restart, radius_factor=2, noise=noise, width_factor=one) for one in (2.4, 0.2))
    first, second, third = leaders(3, noise)
    checking = (first, wide(0), second, narrow(0), third, wide(1))
    midpoints = partial(Round, smoothing=(0.2, 0.2), within=2, by_midpoints=True)
    polish = (Round(leaders(2, noise), 20, smoothing=(0.5, 0.14), within=2),)
    return NeedPlan(
        *_opening(0.7, (3, 2), noise / 2),
        cycles=(
            Round(checking, 12, smoothing=(0.7, 0.35), within=3),
            midpoints(leaders(2), 30),
            midpoints(leaders(1), 50),
        ),
        brief_polish=polish,
        polish=polish,
        at_radius=Round(checking, 25, smoothing=(0.7, 0.2), within=3),
        agreement=0,  # counts agree by chance
        far_beyond=4,
        doubt=300,
        usual_queries=600,
        trial_cycles=2,
    )


PLANS = {"l0": _l0(), "l1": _l1(), "l2": _dense(2, 120), "linf": _dense(1, 50)}
