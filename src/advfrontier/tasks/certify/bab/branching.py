"""Branch and bound at one radius: split the domains that are not proved, and bound both halves, in batches.

The search goes depth first, into the worst domains. That keeps few of them in memory, and leads the attack
to where a counterexample would be.
"""

import math
import time
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bab.counterexamples import Population
from advfrontier.tasks.certify.bab.leaves import with_best_multipliers
from advfrontier.tasks.certify.bab.lines import planes_in
from advfrontier.tasks.certify.bab.optimisation import (
    Solution,
    bound_rivals,
    input_rows,
    largest,
    largest_if_passed,
)
from advfrontier.tasks.certify.bab.relaxation import ROUNDING, Domains, Relaxation

_ROOT_STEPS, _STEPS, _LEAF_STEPS, _CLIPPING_STEPS = 30, 6, 60, 6
_RATE = 0.4
_MULTIPLIER_SCALE = 3
_PRIOR_SPLITS = 2
_BOXES = 32
"""That are split together. Each takes a column for both ends of every unstable unit."""
_MOST_BYTES, _MOST_DEPTH, _FEWEST = 1 << 29, 1000, 8
"""Past half of the bytes, only the fewest domains are split together, so that the stack grows slowly."""
_RESTART_SHARE, _RESTART_SECONDS = 0.1, 3
"""The search then starts again from the roots, with the pseudo-costs that it has learnt."""
_CLIPPED_INPUTS, _LEAST_CLIPPED_LAYERS, _MOST_CLIPPED_AMONG = 64, 4, 1024
"""Clipping repays its time only in deep, narrow networks."""
_ATTACK_SHARES, _NEAR = (0.05, 0.4), 0.03
"""Of the time: usually, and once the attack has come within this share of the rival's gap."""
_SECONDS_WITHOUT_ATTACK = 0.25
"""Most searches end sooner."""
_GENERATIONS, _MOST_GENERATIONS = 4, 40


class Outcome(Enum):
    PROVED = auto()
    BROKEN = auto()
    """The population has a counterexample."""
    STUCK = auto()
    """More time would not help: the margin is within rounding, or the domains cannot be split or kept."""
    OUT_OF_TIME = auto()


class _Open(NamedTuple):
    """Domains that await a split, the worst last."""

    domains: Domains
    plan: Tensor
    """For each: the row to split (an input of a unit, or a feature), its score, and a multiplier's scale."""

    def taken(self, columns: Tensor) -> "_Open":
        return _Open(self.domains.taken(columns), self.plan[:, columns])


class PseudoCosts:
    """What splitting each input has gained, for its score (Benichou et al. 1971). Layers give the prior."""

    def __init__(self, relaxation: Relaxation) -> None:
        self._totals = relaxation.half.new_zeros(2, len(relaxation.root.low))
        self._layers, self._splits = [layer.inputs for layer in relaxation.layers], 0

    def note(self, rows: Tensor, gains: Tensor, scores: Tensor) -> None:
        self._totals.index_add_(1, rows, torch.stack([gains, scores]))
        self._splits += len(rows)

    def factors(self) -> Tensor:
        gains, scores = self._totals
        weight = _PRIOR_SPLITS * scores.sum() / max(self._splits, 1) + 1e-30
        prior = torch.empty_like(gains)
        for rows in self._layers:
            prior[rows] = (gains[rows].sum() + weight / 100) / (scores[rows].sum() + weight / 100)
        return torch.clamp_min((gains + weight * prior) / (scores + weight), 1e-3)[:, None]


class Search:
    """For some rivals on one relaxation. `open_rivals` are those that are not proved yet."""

    def __init__(
        self, relaxation: Relaxation, rivals: Tensor, population: Population, gap: float, deadline: Deadline
    ) -> None:
        """Bounds the roots. `gap` is the least at the clean point. May raise `TimeUpError`."""
        self._relaxation, self._population, self._gap = relaxation, population, gap
        self._costs, self._splits_inputs = PseudoCosts(relaxation), len(relaxation.root.box_low) > 0
        self._stack: list[_Open] = []
        self._leaves: list[Domains] = []
        self._attack_seconds = 0.0
        self.root_bound = -math.inf
        """Of the worst rival, before any split."""
        for batch in rivals.split(relaxation.batch):
            deadline.check()
            roots = relaxation.roots(batch)
            self._push(roots, bound_rivals(relaxation, roots, _ROOT_STEPS, _RATE))
            self.root_bound = max(self.root_bound, float(roots.bounds.max()))

    @property
    def open_rivals(self) -> set[int]:
        return {rival for domains in self._open for rival in domains.rivals.unique().tolist()}

    @property
    def _open(self) -> list[Domains]:
        return [*(one.domains for one in self._stack), *self._leaves]

    def run(self, deadline: Deadline) -> Outcome:
        began, seconds, population = time.monotonic(), deadline.seconds_left, self._population
        restart, may_clip = Deadline.after(min(_RESTART_SHARE * seconds, _RESTART_SECONDS)), False
        roots, rounds = [] if self._splits_inputs else list(self._stack), 0
        while self._open and population.best < 0:
            if deadline.seconds_left <= 0:
                return Outcome.OUT_OF_TIME
            if self._leaves:
                if self._close_leaf(deadline) or deadline.seconds_left <= 0:
                    continue
                break
            if (held := sum(part.nbytes for domains in self._open for part in domains)) > _MOST_BYTES:
                break
            if roots and restart.seconds_left < 0:
                self._restart(roots)
                roots, rounds, may_clip = [], 0, self._is_deep_and_narrow
            count = _BOXES if self._splits_inputs else self._relaxation.batch // 2
            self._branch(
                count if 2 * held < _MOST_BYTES else _FEWEST,
                deadline if may_clip and rounds % 2 == 0 else None,
            )
            rounds += 1
            self._attack(time.monotonic() - began, deadline)
        if not self._open:
            return Outcome.PROVED
        self._evolve(_MOST_GENERATIONS, deadline)
        return Outcome.BROKEN if population.has_counterexample else Outcome.STUCK

    @property
    def _is_deep_and_narrow(self) -> bool:
        relaxation = self._relaxation
        return (
            len(relaxation.layers) >= _LEAST_CLIPPED_LAYERS
            and len(relaxation.root.low) <= _MOST_CLIPPED_AMONG
        )

    def _restart(self, roots: list[_Open]) -> None:
        rivals = torch.tensor(sorted(self.open_rivals), device=self._relaxation.half.device)
        kept = (one.taken(torch.isin(one.domains.rivals, rivals).nonzero()[:, 0]) for one in roots)
        self._stack = [one for one in kept if one.domains.size]

    def _attack(self, elapsed: float, deadline: Deadline) -> None:
        share, began = _ATTACK_SHARES[self._population.best > -_NEAR * self._gap], time.monotonic()
        if self._stack and elapsed > _SECONDS_WITHOUT_ATTACK and self._attack_seconds <= share * elapsed:
            self._evolve(_GENERATIONS, deadline)
            self._attack_seconds += time.monotonic() - began

    def _evolve(self, generations: int, deadline: Deadline) -> None:
        for generation in range(generations):
            if self._population.has_counterexample or (generation and deadline.seconds_left <= 0):
                return
            if generation % _GENERATIONS:
                self._population.evolve()
            else:
                self._population.start(*self._worst)

    def _pop(self, count: int) -> _Open:
        parts = []
        while self._stack and count:
            part = self._stack.pop()
            if (kept := part.domains.size - count) > 0:
                columns = torch.arange(part.domains.size, device=part.plan.device)
                self._stack.append(part.taken(columns[:kept]))
                part = part.taken(columns[kept:])
            parts.append(part)
            count -= part.domains.size
        return _Open(
            Domains.joined([one.domains for one in parts]), torch.cat([one.plan for one in parts], 1)
        )

    def _branch(self, count: int, clipping: Deadline | None) -> None:
        relaxation = self._relaxation
        parents, (rows, scores, scales) = self._pop(count)
        rows, count = rows.long(), parents.size
        children = self._halves(parents, rows, scales.float())
        solution = bound_rivals(relaxation, children, _STEPS, _RATE)
        if not self._splits_inputs:
            gains = (parents.bounds - children.bounds.view(2, count)).nan_to_num_(0, 0, 0).clamp_min_(0)
            self._costs.note(rows, gains.prod(0).sqrt(), scores.float())
        if clipping is not None and len(columns := (children.bounds >= 0).nonzero()[:, 0]):
            children = children.taken(columns)
            self._clip(children, solution.coefficients[:, columns], clipping)
            solution = bound_rivals(relaxation, children, _STEPS, _RATE)
        self._push(children, solution)

    def _halves(self, parents: Domains, rows: Tensor, scales: Tensor) -> Domains:
        """First all the upper halves, and then all the lower ones."""
        count, own = parents.size, torch.arange(parents.size, device=rows.device)
        children = parents.taken(own.repeat(2))
        low, high = (
            (children.box_low, children.box_high) if self._splits_inputs else (children.low, children.high)
        )
        points = (low[rows, own] + high[rows, own]) / 2
        for layer in () if self._splits_inputs else self._relaxation.layers:
            if layer.curves is None:
                points.masked_fill_((rows >= layer.inputs.start) & (rows < layer.inputs.stop), 0)
        low[rows, own], high[rows, own + count] = points, points
        if self._splits_inputs:
            region, nearest = self._relaxation.region, low.clamp_min(0) + high.clamp_max(0)
            children.bounds[nearest.norm(ORDERS[region.norm], dim=0) > region.radius * (1 + ROUNDING)] = -1
            self._bound_hidden(children)
        else:
            children = children.with_room(int(parents.depths.max()) + 1)
            place = children.depths, torch.arange(2 * count, device=rows.device)
            children.splits[place], children.points[place] = rows.repeat(2), points.repeat(2)
            children.scales[place] = torch.cat([scales, -scales])
        children.depths.add_(1)
        return children

    def _bound_hidden(self, domains: Domains) -> None:
        """Again, for the smaller boxes. The first layer's bounds are then exact."""
        relaxation = self._relaxation
        for layer in relaxation.layers:
            is_open = (domains.low[layer.inputs] < 0) & (domains.high[layer.inputs] > 0)
            rows, columns = (is_open | (layer.curves is not None)).nonzero().T
            for inputs, signs, own in self._both_ends(rows + layer.inputs.start, columns):
                objective = input_rows(relaxation, inputs, signs, layer.outputs.start)
                _narrow(domains, inputs, signs, own, largest(relaxation, *objective, domains.taken(own), 0))

    def _clip(self, domains: Domains, coefficients: Tensor, deadline: Deadline) -> None:
        """Narrows the inputs that cost most to where the rival can still pass."""
        scores = self._scores(domains, coefficients)
        scores, rows = scores.topk(min(_CLIPPED_INPUTS, len(scores)), 0)
        columns, ranks = (scores.T > 0).nonzero().T
        for inputs, signs, own in self._both_ends(rows[ranks, columns], columns):
            if deadline.seconds_left > 0:
                ends = largest_if_passed(self._relaxation, inputs, signs, domains.taken(own), _CLIPPING_STEPS)
                _narrow(domains, inputs, signs, own, ends)
        domains.bounds.masked_fill_((domains.low > domains.high).any(0), -1)

    def _both_ends(self, rows: Tensor, columns: Tensor) -> list[tuple[Tensor, ...]]:
        signs = torch.tensor([1.0, -1.0], device=rows.device).repeat(len(rows))
        parts = rows.repeat_interleave(2), signs, columns.repeat_interleave(2)
        batches = zip(*(part.split(self._relaxation.batch) for part in parts), strict=True)
        return list(batches) if len(rows) else []

    def _scores(self, domains: Domains, coefficients: Tensor) -> Tensor:
        """What each unit's lines add to the bound (Bunel et al. 2020), by input. 0 forbids a split."""
        scores = torch.empty_like(domains.low)
        for layer in self._relaxation.layers:
            low, high = domains.low[layer.inputs], domains.high[layer.inputs]
            own = coefficients[layer.outputs]
            if layer.curves is None:
                above, below = high.clamp_min(0), low.neg().clamp_min_(0)
                room = (above * below).div_(above.add_(below).clamp_min_(1e-30))
                scores[layer.inputs] = room.mul_(own.clamp_min(0).add_(own.abs(), alpha=1e-4).add_(1e-12))
                continue
            shape, root = (*layer.curves.clean.shape[:2], -1), self._relaxation.root
            planes = planes_in(self._relaxation, layer, layer.curves, domains)[:, 1]
            between = planes[1] - planes[0]
            room = (between[:-1] * ((low + high) / 2).view(shape)).sum(0) + between[-1]
            left = ((high - low) / (root.high - root.low)[layer.inputs].clamp_min(1e-30)).view(shape)
            scores[layer.inputs] = (room * own.abs() * (left == left.amax(0)) * (left > 1e-4)).flatten(0, 1)
        return scores.nan_to_num_(0, 0, 0)

    def _push(self, domains: Domains, solution: Solution) -> None:
        """Chooses the split of each domain that is not proved."""
        columns = (domains.bounds >= 0).nonzero()[:, 0]
        if not len(columns):
            return
        columns = columns[domains.bounds[columns].argsort()]
        domains, coefficients = domains.taken(columns), solution.coefficients[:, columns]
        self._worst = solution.moves[:, columns.flip(0)], domains.rivals.flip(0)
        plan = (
            self._plan_inputs(domains, coefficients)
            if self._splits_inputs
            else self._plan(domains, coefficients)
        )
        is_leaf = ~(plan[1] > 0) | (domains.depths >= _MOST_DEPTH)
        if is_leaf.any():
            self._leaves.append(domains.taken(is_leaf.nonzero()[:, 0]))
            domains, plan = _Open(domains, plan).taken((~is_leaf).nonzero()[:, 0])
        if domains.size:
            self._stack.append(_Open(domains, plan))

    def _close_leaf(self, deadline: Deadline) -> bool:
        """The worst of the domains that cannot be split. It stays among them unless it is proved."""
        relaxation, leaves = self._relaxation, self._leaves[-1]
        columns = torch.arange(leaves.size, device=leaves.bounds.device)
        leaf = leaves.taken(columns[-1:])
        is_stable = not ((leaf.low < 0) & (leaf.high > 0)).any()
        is_linear = is_stable and all(layer.curves is None for layer in relaxation.layers)
        if is_linear and len(leaf.low) and not self._splits_inputs:
            leaf, move = with_best_multipliers(relaxation, leaf, deadline)
            self._worst = move[:, None], leaf.rivals
        bound_rivals(relaxation, leaf, 0 if is_linear else _LEAF_STEPS, _RATE)
        if is_proved := bool(leaf.bounds < 0):
            self._leaves[-1:] = [leaves.taken(columns[:-1])] if leaves.size > 1 else []
        return is_proved

    def _plan(self, domains: Domains, coefficients: Tensor) -> Tensor:
        if not len(domains.low):
            return coefficients.new_zeros(3, domains.size).double()
        scores = self._scores(domains, coefficients)
        own = torch.arange(domains.size, device=scores.device)
        rows = (scores * self._costs.factors()).argmax(0)
        low, high, scores = domains.low[rows, own], domains.high[rows, own], scores[rows, own]
        scales = 4 * scores / (high - low)
        for layer in self._relaxation.layers:
            if layer.curves is None:
                units = (rows - layer.inputs.start).clamp(0, len(layer.rows.constant) - 1)
                is_here = units + layer.inputs.start == rows
                sizes = coefficients[layer.outputs].abs()
                scales = sizes[units, own].maximum(sizes.mean(0) / 10).where(is_here, scales)
        return torch.stack([rows.double(), scores.double(), _MULTIPLIER_SCALE * scales.double()])

    def _plan_inputs(self, domains: Domains, coefficients: Tensor) -> Tensor:
        """The feature whose width most widens the lines, as passed back by the matrices' magnitudes."""
        relaxation, scores = self._relaxation, self._scores(domains, coefficients)
        influence = torch.zeros_like(coefficients)
        for layer in reversed(relaxation.layers):
            widths = (domains.high[layer.inputs] - domains.low[layer.inputs]).clamp_min_(1e-30)
            own = (scores[layer.inputs] / widths).view(-1, *influence[layer.outputs].shape)
            own = own + influence[layer.outputs] * (1 if layer.curves else domains.high[layer.inputs] > 0)
            layer.rows.transposed.magnitudes.add_times(own.flatten(0, 1), influence)
        widths, (low, high) = domains.box_high - domains.box_low, relaxation.box
        scores, rows = (
            influence[: relaxation.features] * widths * (widths > 1e-6 * (high - low)[:, None])
        ).max(0)
        return torch.stack([rows.double(), scores.double(), scores.double()])


def _narrow(domains: Domains, inputs: Tensor, signs: Tensor, columns: Tensor, ends: Tensor) -> None:
    """`ends` bound each sign times its input from above."""
    place = inputs[signs > 0], columns[signs > 0]
    domains.high[place] = domains.high[place].minimum(ends[signs > 0])
    place = inputs[signs < 0], columns[signs < 0]
    domains.low[place] = domains.low[place].maximum(-ends[signs < 0])
