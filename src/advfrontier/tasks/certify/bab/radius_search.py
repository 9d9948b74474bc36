"""Which radii to try for one sample, between what is proved and the attack's distance.

Every attempt builds a relaxation of its own, since a smaller region has fewer unstable neurons.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import TimeUpError, ran_out_of_memory
from advfrontier.metrics.band import PRECISION
from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bab.branching import Outcome, Search
from advfrontier.tasks.certify.bab.counterexamples import Population
from advfrontier.tasks.certify.bab.substitution import TooLargeError, relax
from advfrontier.tasks.certify.bounds import Claim
from advfrontier.tasks.certify.layers.network import INPUT

_FEW_FEATURES = 6
_NEEDED_ALLOWANCES = 1.6
"""Verification asks a counterexample to pass by half an allowance, and a gap already lacks a whole one."""
_TIGHTENING_SHARE, _SHORT_SHARE = 0.25, 0.1
"""Of the time."""
_MOST_GROWTH, _TOP_BUILDS = 10, 12
"""Of an attempt's time: over the last proof's, and at the top over that of building a relaxation."""
_FIRST_STEP = 0.15
"""Of the band."""
_ROOT_POWER, _BEYOND_THE_ROOT = 0.45, 1.07
"""After a proof with no split, the radius grows as this power of what it had to spare, times this."""
_MOST_ATTEMPTS = 40


@dataclass
class Bracket:
    """One sample's proved radius, and the least at which there can be no proof."""

    claim: Claim
    proved: float
    broken: float
    adversarial: Tensor | None
    """The point at that distance."""
    device: torch.device
    branches: bool
    deadline: Deadline
    seed: int = 0
    has_new_point: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._safe = torch.full_like(self.claim.gaps, self.proved)
        """For each rival. A class that is far is dropped once, at a large radius."""
        self._generator = torch.Generator().manual_seed(self.seed)
        self._root_bound, self._building_seconds = math.nan, 0.0

    def decide(self, radii: Sequence[float]) -> bool:
        """Tries each radius that lies in the band. Returns whether more time would be of no use."""
        is_finished = True
        for index, radius in enumerate(radii := sorted(radii)):
            if self.proved < radius < self.broken:
                seconds = self.deadline.seconds_left / sum(one < self.broken for one in radii[index:])
                is_finished &= self.attempt(radius, seconds) != Outcome.OUT_OF_TIME
        return is_finished

    def close(self) -> bool:
        """Raises the proved radius as far as the time allows. Returns whether more would be of no use."""
        return self._close_by_branching() if self.branches else self._close_by_bounds()

    @property
    def _top(self) -> float:
        return min(self.broken * (1 - PRECISION / 2), self.claim.region.widest)

    @property
    def _root_share(self) -> float:
        """In the last attempt, about the share of its gap that the worst rival could close without splits."""
        return max(1 + self._root_bound / float(self.claim.gaps.min()), 0.1)

    def _is_below(self, radius: float) -> bool:
        return self.proved < radius * (1 if radius == self.claim.region.widest else 1 - PRECISION / 2)

    def _close_by_bounds(self) -> bool:
        """By secants on the logarithm of the share of its gap that the worst rival could close."""
        failed, radius, last = self._top, 1.1 * self.proved, None
        for _ in range(_MOST_ATTEMPTS):
            if not self._is_below(failed):
                break
            radius = min(max(radius, self.proved * (1 + PRECISION / 2)), failed)
            if (outcome := self.attempt(radius)) == Outcome.OUT_OF_TIME:
                return False
            if outcome != Outcome.PROVED:
                failed = radius * (1 - PRECISION / 2)
            here = math.log(radius), math.log(self._root_share)
            slope = (here[1] - last[1]) / (here[0] - last[0]) if last and here[0] != last[0] else 2
            radius, last = math.exp(here[0] - here[1] / max(slope, 0.5) - PRECISION / 4), here
            if (not self.proved < radius < failed and outcome != Outcome.PROVED) or math.isnan(radius):
                radius = math.sqrt(self.proved * failed)
        return True

    def _close_by_branching(self) -> bool:
        """From below, since a proof's time grows about exponentially with its radius.

        Each step follows the growth of the last two times, and one that overshoots is soon cut off.
        """
        shortest, stuck, late = _SHORT_SHARE * self.deadline.seconds_left, math.inf, math.inf
        step, last, has_tried_top = _FIRST_STEP * min(self._top - self.proved, 1.5 * self.proved), 0.0, False
        while self._is_below(top := min(self._top, stuck)):
            if (left := self.deadline.seconds_left - self._building_seconds) <= 0:
                return False
            is_top_in_reach = top < 2 * self.proved and left > _TOP_BUILDS * self._building_seconds
            if last and is_top_in_reach and not has_tried_top:
                has_tried_top = True  # it may close the band, find a counterexample, or drop classes
                self.attempt(top, min(shortest / 2, _TOP_BUILDS * self._building_seconds))
                continue
            late = late if self._is_below(late * (1 - PRECISION)) else math.inf
            radius = min(self.proved + max(step, PRECISION * self.proved), (self.proved + min(top, late)) / 2)
            if not self._is_below(radius) or top == self.claim.region.widest <= self.proved + step:
                radius = top
            step, began, allowed = radius - self.proved, time.monotonic(), max(_MOST_GROWTH * last, shortest)
            outcome = self.attempt(radius, allowed if 1.5 * allowed < left else left)
            seconds = max(
                time.monotonic() - began - self._building_seconds, self._building_seconds / 10, 1e-3
            )
            if outcome == Outcome.PROVED:
                growth = math.log(seconds / last) if last else 0
                wanted = math.log(min(max(self.deadline.seconds_left, 1e-3) / seconds / 2, _MOST_GROWTH))
                step, last = step * min(max(wanted / max(growth, 1.5), 0.3), 1.5), seconds
                if self._root_share < 1:
                    step = radius * (_BEYOND_THE_ROOT * self._root_share**-_ROOT_POWER - 1)
            elif outcome == Outcome.OUT_OF_TIME:
                late, step, shortest = radius, step / 2.5, 1.5 * shortest
            elif outcome == Outcome.STUCK:
                stuck = radius * (1 - PRECISION / 4)
        return True

    def attempt(self, radius: float, seconds: float = math.inf) -> Outcome:
        """With so many seconds of branching. Whatever ends it early, only what was proved is entered."""
        try:
            return self._attempt(radius, seconds)
        except TimeUpError:
            return Outcome.OUT_OF_TIME
        except Exception as error:
            if not (isinstance(error, TooLargeError) or ran_out_of_memory(error)):
                raise
            self._root_bound = math.nan
            return Outcome.STUCK
        finally:
            self.proved = float(self._safe.min())

    def _attempt(self, radius: float, seconds: float) -> Outcome:
        claim, deadline, began = self.claim, self.deadline, time.monotonic()
        bounds = claim.bounds(radius, True, None, deadline)
        shares = claim.gap_shares(bounds)
        self._safe[(shares < 1) & (self._safe < radius)] = radius
        self._root_bound = float(((shares - 1) * claim.gaps).max())
        if not len(rivals := (self._safe < radius).nonzero()[:, 0]):
            return Outcome.PROVED
        features = int((bounds.region.fall + bounds.region.rise > 0).sum())
        splits_inputs, tightening = (
            self.branches and features <= _FEW_FEATURES,
            _TIGHTENING_SHARE * deadline.seconds_left,
        )
        relaxation = relax(claim, bounds, self.device, splits_inputs, tightening, deadline)
        population = Population(relaxation, _NEEDED_ALLOWANCES * claim.allowance, self._generator)
        search = Search(relaxation, rivals.to(self.device), population, float(claim.gaps.min()), deadline)
        self._root_bound, self._building_seconds = search.root_bound, time.monotonic() - began
        if search.open_rivals and self.branches:
            self._start_from_attack(population, radius)
            outcome = search.run(Deadline.after(min(seconds, deadline.seconds_left)))
        else:
            outcome = Outcome.STUCK if search.open_rivals else Outcome.PROVED
        self._safe[sorted(set(rivals.tolist()) - search.open_rivals)] = radius
        if outcome == Outcome.BROKEN:
            moves = population.nearest(deadline).cpu().double()
            moves *= min(radius / float(moves.norm(ORDERS[claim.region.norm]).clamp_min(1e-300)), 1)
            self.broken = float(moves.norm(ORDERS[claim.region.norm]))
            self.adversarial, self.has_new_point = claim.clean[INPUT] + claim.region.scale * moves, True
        return outcome

    def _start_from_attack(self, population: Population, radius: float) -> None:
        """The attack's point, drawn in to the radius, against its own class."""
        if self.adversarial is None or radius < 0.9 * self.broken:
            return
        claim, region = self.claim, self.claim.region
        logits = claim.network.values(self.adversarial[None])[claim.network.output][0]
        moves = ((self.adversarial - claim.clean[INPUT]) / region.scale).where(region.scale > 0, 0)
        moves *= min(radius / float(moves.norm(ORDERS[region.norm]).clamp_min(1e-300)), 1)
        moves = moves.clamp(-region.fall, region.rise).to(self.device, torch.float32)
        population.start(moves[:, None], (claim.rivals @ logits).argmax()[None].to(self.device))
