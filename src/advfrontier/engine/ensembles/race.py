"""The race: many cheap arms for each sample, and the rest of its budget for the best. See docs/race.md."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.ensembles import race_plan
from advfrontier.engine.ensembles.gradient_free import search_on_grid
from advfrontier.engine.ensembles.race_plan import FULL_BRACKET, TRIED_TARGETS, Candidate, Round
from advfrontier.engine.loop import Batch, Ensemble, KnownPoint, Search, in_batches, run_solver, take_rows
from advfrontier.models.classifier import MODEL, View
from advfrontier.solvers.arms import MOVES, ArmState, DescentArm, MidpointArm, noise_at
from advfrontier.solvers.ledger import Indices, Mask
from advfrontier.solvers.oracle import Correction, Oracle
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import DRAW_GAP, SAMPLE_GAP, Solver
from advfrontier.threats.rowwise import TINY

NAME = "race"

_NOISE_WINDOWS = 1 << 16
_LAST_BISECTIONS = 8
_KEPT_ARMS = 12
_AIM_BELOW = 0.93
_NUDGE, _MOST_NUDGES = 0.01, 24
_PILOT_SHARE, _MOST_PILOT_SHARE = 0.12, 0.6
"""Of the budget: for the pilot run in one view, and for those in all."""
_LEAST_PILOT_QUERIES = 70
_SAME_PLACE = 0.95
"""The cosine above which two arms with one target count as one."""


class ArmRanking(NamedTuple):
    """Each sample's arms, as tensors `[samples, arms, ...]`. An empty place has an infinite estimate."""

    estimate: Tensor
    anchor: Tensor
    target: Tensor
    width_scale: Tensor
    offset: Tensor
    """Of a view's margin from the model's."""

    def picked(self, places: Tensor) -> "ArmRanking":
        """The arms at `places`, which has shape `[samples, arms]`."""
        samples = torch.arange(len(places), device=places.device)[:, None]
        return ArmRanking(*(values[samples, places] for values in self))

    def joined(self, other: "ArmRanking") -> "ArmRanking":
        return ArmRanking(*(torch.cat(pair, 1) for pair in zip(self, other, strict=True)))

    def where(self, samples: Mask, other: "ArmRanking") -> "ArmRanking":
        """These arms for the marked samples, and the other's for the rest."""
        marked = torch.from_numpy(samples).to(self.anchor.device).view(-1, 1, 1)
        return ArmRanking(*(torch.where(marked, *pair) for pair in zip(self, other, strict=True)))

    def ranked(self, most: int) -> "ArmRanking":
        """The best so many, after striking out each arm that has arrived where a better one is."""
        by_estimate = self.picked(self.estimate[..., 0].argsort(dim=1, stable=True))
        products = by_estimate.anchor @ by_estimate.anchor.mT
        lengths = products.diagonal(dim1=1, dim2=2).sqrt()
        cosines = products / (lengths[:, :, None] * lengths[:, None, :]).clamp_min(TINY)
        alike = (cosines > _SAME_PLACE) & (by_estimate.target == by_estimate.target.mT)
        by_estimate.estimate.masked_fill_(alike.tril(-1).any(2, keepdim=True), torch.inf)
        return by_estimate.picked(by_estimate.estimate[..., 0].argsort(dim=1, stable=True)[:, :most])

    def contenders(self, within: float, one_for_each_target: bool) -> tuple[Tensor, Tensor]:
        """The places of the arms within this multiple of the best estimate, and how many there are."""
        out = ~(self.estimate <= within * self.estimate[:, :1]) | self.estimate.isinf()
        if one_for_each_target:
            out |= (self.target == self.target.mT).tril(-1).any(2, keepdim=True)
        return out[..., 0].int().argsort(dim=1, stable=True), (~out).sum(1).clamp_min_(1)


def _by_nearness(oracle: Oracle, noise: Tensor, queries: int) -> Tensor:
    """Each row's wrong classes, by margin over gradient norm, since the likeliest need not be the nearest.

    Under a random nudge from `noise`, the mean square change of a margin is its squared gradient norm, so a
    few forward passes estimate those of all classes at once. The likeliest classes take every third place.
    """
    clean = oracle.class_margins(torch.zeros_like(oracle.clean))
    squares = torch.zeros_like(clean)
    for turn in range(1, queries):
        nudge = noise_at(noise, SAMPLE_GAP * oracle.ids + DRAW_GAP * turn, oracle.clean.shape[1])
        squares += (oracle.class_margins(nudge.mul_(_NUDGE)) - clean).square_()
    clean = clean.scatter(1, oracle.labels, torch.inf)
    distances = clean / squares.sqrt_().clamp_min_(1e-30)
    by_distance, by_margin = (key.argsort(dim=1, stable=True).argsort(dim=1) for key in (distances, clean))
    places = torch.minimum(by_distance, 2 * by_margin).scatter_(1, oracle.labels, clean.shape[1])
    return places.argsort(dim=1, stable=True)[:, :-1]


class Race(Ensemble):
    """The default ensemble: successive halving over arms, in brackets of about 1,000 queries.

    It stores no solver state, so a release with other rounds can finish or extend any run.
    """

    name = NAME
    norms = tuple(sorted(MOVES))
    least_budget = 100
    default_budget = FULL_BRACKET
    shares_points = True

    def spend(self, search: Search) -> None:
        if search.ledger.shard.domain.is_discrete:
            search_on_grid(search, self.spend)
            return
        extra = search.ledger.budget - search.earlier_budget
        brackets, incumbent = max(1, round(extra / FULL_BRACKET)), _ranking_of(search, search.incumbent)
        earlier_brackets, views = round(search.earlier_budget / FULL_BRACKET), search.classifier.views
        chosen, tried = np.zeros(len(search.ledger.shard), np.int64), None
        if len(views) > 1:
            chosen, tried, cost = _try_views(search, extra)
            extra -= cost
        for number in range(brackets):
            # Each kind of bracket breaks samples that the other misses, so a focus takes them in turn.
            focused = search.ledger.focus is not None and (earlier_brackets + number) % 2 == 0
            winners = None
            for place in np.unique(chosen).tolist():
                bracket = _Bracket(search, search.generator(number), views[place], chosen == place)
                won = bracket.run(extra // brackets, incumbent, focused, tried)
                winners = won if winners is None else won.where(chosen == place, winners)
            incumbent, tried = winners, None


def descend_from(search: Search, start: KnownPoint, queries: int) -> None:
    """One bracket without target selection, from these points alone."""
    ranking = _ranking_of(search, start)
    assert ranking is not None
    entered = ranking.estimate.isfinite().view(-1).cpu().numpy()
    _Bracket(search, search.generator(), search.classifier.views[0], entered).descend(queries, ranking)


def search_below(search: Search) -> None:
    """Long noisy runs at one radius, a little below each sample's distance.

    Newton's rule keeps an arm at the boundary that it has found. Behind steps, a nearer one gives it no hint.
    """
    bracket = _Bracket(search, search.generator(), search.classifier.views[0], search.ledger.distance > 0)
    bracket.aim = _AIM_BELOW
    bracket.run(search.ledger.budget, None, focused=True)


def _try_views(search: Search, queries: int) -> tuple[Indices, ArmRanking, int]:
    """A short bracket in each view that the budget covers.

    Returns the view in which each sample came nearest on the model itself, its arm there, and the cost.
    """
    views, everyone = list(search.classifier.views), np.ones(len(search.ledger.shard), bool)
    most = int(_MOST_PILOT_SHARE * queries)
    room = max(2, most // _LEAST_PILOT_QUERIES)
    if len(views) > room:  # the less promising take turns, by the seed
        others = search.generator().permutation(len(views) - room // 2)
        views = views[: room // 2] + [views[room // 2 + k] for k in sorted(others[: room - room // 2])]
    each = min(max(int(_PILOT_SHARE * queries), _LEAST_PILOT_QUERIES), most // len(views))
    results = []
    for place, view in enumerate(views):
        bracket = _Bracket(search, search.generator(0, place), view, everyone)
        winner = bracket.run(each, None, focused=False)
        results.append(winner._replace(estimate=bracket.reached.view(-1, 1, 1).clamp_max(1e30)))
    joined = reduce(ArmRanking.joined, results)
    best = joined.estimate[..., 0].argmin(1, keepdim=True)
    places = np.array([search.classifier.views.index(view) for view in views])
    return places[best.view(-1).cpu().numpy()], joined.picked(best), each * len(views)


def _ranking_of(search: Search, known: KnownPoint | None) -> ArmRanking | None:
    if known is None:
        return None
    anchor = search.ledger.shard.domain.offset(known.point, search.ledger.shard.clean)
    size = search.ledger.norm.size(anchor)
    estimate = torch.where(size > 0, size, torch.inf)
    parts = estimate, anchor, known.predicted, torch.ones_like(size), torch.zeros_like(size)
    return ArmRanking(*(part[:, None] for part in parts))


def _each(round_: Round, setting: str, ranking: ArmRanking) -> Tensor:
    """Each candidate's setting, as a `[samples, candidates, 1]` tensor."""
    values = ranking.estimate.new_tensor([float(getattr(one, setting)) for one in round_.candidates])
    return values.view(1, -1, 1).expand(len(ranking.estimate), -1, -1)


class _Bracket:
    """Searches one view, for the samples that `entered` marks."""

    aim = 1.0
    """Branches search at this multiple of the known distance."""

    def __init__(self, search: Search, rng: np.random.Generator, view: View, entered: Mask) -> None:
        self._search, self._ledger, self._shard, self._rng = search, search.ledger, search.ledger.shard, rng
        self._classifier, self._entered = search.classifier.through(view), entered
        self._name = NAME if view is MODEL else f"{NAME}:{view.name}"
        self.reached = torch.full_like(self._shard.clean[:, 0], torch.inf)
        """The least distance that this bracket has found on the model itself."""
        draws = rng.standard_normal(_NOISE_WINDOWS + self._shard.clean.shape[1], dtype=np.float32)
        self._noise = torch.from_numpy(draws).to(self._shard.clean.device)

    def run(
        self, queries: int, incumbent: ArmRanking | None, focused: bool, tried: ArmRanking | None = None
    ) -> ArmRanking:
        """Spend at most so many queries on each sample. Returns each sample's best arm.

        `tried` joins only after the last branches, since its short run should not crowd out other classes.
        """
        norm = self._ledger.norm
        bisections = 0 if norm.discrete else min(queries, _LAST_BISECTIONS)
        classes = self._shard.logits.shape[1]
        nudges = min(_MOST_NUDGES, queries // 12) if classes - 1 > TRIED_TARGETS else 0
        rounds = race_plan.plan_bracket(norm.name, classes, queries - bisections - nudges, focused)
        selection = [round_ for round_ in rounds if round_.selects_targets]
        targets = max((len(round_.candidates) for round_ in selection), default=1)
        ranking = self._nearest_classes(targets, nudges)
        for round_ in selection:
            ranking = self._run_round(round_, ranking, None)
        if incumbent is not None:
            ranking = incumbent.joined(ranking).ranked(_KEPT_ARMS)
        warm_start = _ranking_of(self._search, self._search.warm_start)
        for round_ in rounds[len(selection) :]:
            if tried is not None and not round_.has_branches:
                ranking, tried = tried.joined(ranking).ranked(_KEPT_ARMS), None
            ranking, warm_start = self._run_round(round_, ranking, warm_start), None
        ranking = ranking.ranked(1)
        self._finish(ranking, bisections)
        return ranking

    def descend(self, queries: int, ranking: ArmRanking) -> None:
        bisections = 0 if self._ledger.norm.discrete else _LAST_BISECTIONS
        for round_ in race_plan.plan_descent(self._ledger.norm.name, queries - bisections):
            ranking = self._run_round(round_, ranking, None)
        self._finish(ranking.ranked(1), bisections)

    def _nearest_classes(self, count: int, nudges: int) -> ArmRanking:
        clean, targets = self._shard.clean, self._shard.rivals()
        for samples in self._batches() if nudges > 1 else ():
            oracle = Oracle(self._classifier, self._ledger, samples)
            targets[self._shard.index(samples)] = _by_nearness(oracle, self._noise, nudges)
            oracle.close(self._name)
        targets = targets[:, :count, None]
        estimate = clean.new_full(targets.shape, torch.finfo(clean.dtype).max)
        anchor = clean.new_zeros(1, 1, 1).expand(len(clean), count, clean.shape[1])
        return ArmRanking(estimate, anchor, targets, torch.ones_like(estimate), torch.zeros_like(estimate))

    def _batches(self) -> list[Indices]:
        return in_batches(np.flatnonzero(self._ledger.still_open & self._entered), self._search.batch_rows)

    def _run(self, solver: Solver[Any], start: Tensor, oracle: Oracle, steps: int, rows: Indices) -> Batch:
        batch = run_solver(solver, self._name, start, oracle, steps, rows)
        samples, distances = self._shard.index(batch.oracle.samples), batch.oracle.best.distance.view(-1)
        self.reached.scatter_reduce_(0, samples, distances, "amin")
        return batch

    def _run_round(self, round_: Round, ranking: ArmRanking, warm_start: ArmRanking | None) -> ArmRanking:
        """The ranking after one round. `warm_start` takes the place of the round's last candidate."""
        arms, wanted = self._parents(round_, ranking)
        if warm_start is not None and len(round_.candidates) > 2:
            candidates = (*round_.candidates[:-1], Candidate(parent=0, radius_factor=1))
            round_ = replace(round_, candidates=candidates)
            for values, known in zip(arms, warm_start, strict=True):
                values[:, -1] = known[:, 0]
            wanted[:, -1] = warm_start.estimate[:, 0, 0].isfinite()
        wanted &= self._shard.index(self._ledger.still_open & self._entered)[:, None]
        self._run_arms(round_, arms, self._settings(round_, ranking, arms), wanted)

        arms.estimate.masked_fill_(~wanted[..., None], torch.inf)
        continued = [candidate.parent for candidate in round_.candidates if not candidate.branches_off]
        waiting = np.setdiff1d(np.arange(ranking.estimate.shape[1]), continued)
        parked = ranking.picked(self._shard.index(waiting).expand(len(self._shard), -1))
        return arms.joined(parked).ranked(_KEPT_ARMS)

    def _run_arms(self, round_: Round, arms: ArmRanking, settings: dict[str, Tensor], wanted: Tensor) -> None:
        """Step the wanted arms in batches, and write what each reached back into `arms`."""
        width, index = len(round_.candidates), self._shard.index
        by_row = {name: values.flatten(0, 1) for name, values in (arms._asdict() | settings).items()}
        for rows in in_batches(np.flatnonzero(wanted.cpu().numpy()), self._search.batch_rows):
            known = take_rows(by_row, index(rows))
            correction, targets = Correction.starting_at(known.pop("offset")), known["target"].clone()
            oracle = Oracle(self._classifier, self._ledger, rows // width, targets, correction=correction)
            solver = self._solver(round_, ArmState(**known))
            batch = self._run(solver, known["anchor"].clone(), oracle, round_.steps, rows)
            ends = vars(batch.state) | {"offset": batch.oracle.correction.offset}
            reached = index(batch.rows // width), index(batch.rows % width)
            for name, values in arms._asdict().items():
                values[reached] = ends[name]

    def _solver(self, round_: Round, known: ArmState) -> Solver[Any]:
        if round_.by_midpoints:
            guided = len(round_.candidates) > 1
            return MidpointArm(known, round_.steps, round_.smoothing, self._noise, guided)
        noise = self._noise if any(candidate.noise for candidate in round_.candidates) else None
        move, exploring = MOVES[self._ledger.norm.name], round_.exploring_share if round_.has_branches else 0
        schedule = round_.steps, round_.step_sizes, round_.smoothing
        return DescentArm(known, move, *schedule, exploring, noise, guided=round_.selects_targets)

    def _parents(self, round_: Round, ranking: ArmRanking) -> tuple[ArmRanking, Tensor]:
        """Each candidate's parent, and whether it is worth running for that sample."""
        places = _each(round_, "parent", ranking).long()[..., 0]
        arms, arm_count = ranking.contenders(round_.within, one_for_each_target=False)
        targets, target_count = ranking.contenders(round_.within, one_for_each_target=True)
        # A branch whose parent is no contender grows from one that is.
        afresh = _each(round_, "afresh", ranking)[..., 0] > 0
        parents = targets.gather(1, places % target_count).where(afresh, arms.gather(1, places % arm_count))
        wanted = (places < arm_count) | (_each(round_, "branches_off", ranking)[..., 0] > 0)
        return ranking.picked(parents), wanted

    def _settings(self, round_: Round, ranking: ArmRanking, arms: ArmRanking) -> dict[str, Tensor]:
        """The rest of the arms' first state. Branches forget their parents' estimates."""
        each = partial(_each, round_, ranking=ranking)
        arms.anchor.mul_(1 - each("afresh"))
        arms.width_scale.mul_(each("width_factor"))
        arms.estimate.masked_fill_(each("branches_off") > 0, torch.inf)
        known = arms.estimate.new_tensor(self._ledger.distance).view(-1, 1, 1)
        to_beat = torch.minimum(ranking.estimate[:, :1], self.aim * known).clamp_max(1e9)
        if self._ledger.focus:  # but a sample first needs some point, however far
            inside = to_beat.clamp_max(self._ledger.good_enough * (1 - 1e-5))
            to_beat = torch.where(known.isfinite(), inside, to_beat)
            known = torch.where(known.isfinite(), known.clamp_max(self._ledger.good_enough // 1 + 1), known)
        gaps, shifts = self._rng.integers(1, _NOISE_WINDOWS, (2, len(round_.candidates)))
        offsets = self._shard.ids[:, None] * (2 * gaps + 1) + shifts
        return {
            "step_scale": each("step_scale"),
            "noisiness": each("noise"),
            "noise_offset": self._shard.index(offsets)[..., None],
            "radius_from": to_beat * each("radius_factor"),
            "radius_to": to_beat * each("radius_factor").sign(),
            "ceiling": known.expand_as(arms.estimate),
        }

    def _finish(self, winners: ArmRanking, bisections: int) -> None:
        for samples in self._batches() if bisections else []:
            start, oracle = winners.anchor[self._shard.index(samples), 0], self._search.oracle(samples)
            self._run(RaySearch(first_step=5e-4), start, oracle, bisections, samples)
