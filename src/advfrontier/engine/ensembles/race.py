"""The race: many cheap arms for each sample, and the rest of its budget for those that lead.

Each sample's arms between rounds, best first.

Which of many classes are nearest. The likeliest need not be, since their margins may fall slowly.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.ensembles.gradient_free import search_on_grid
from advfrontier.engine.ensembles.race_plan import (
    FULL_HEAT,
    SCOUTED_CLASSES,
    Entry,
    Round,
    plan_descent,
    plan_heat,
)
from advfrontier.engine.loop import Batch, KnownPoint, Search, advance, in_batches, take_rows
from advfrontier.models.classifier import MODEL, View
from advfrontier.solvers.arms import MOVES, Arm, Prober
from advfrontier.solvers.ledger import Indices
from advfrontier.solvers.oracle import Correction, Oracle
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import Solver
from advfrontier.threats.rowwise import TINY

_SAME_PLACE = 0.95
"""The cosine above which two arms with one target count as one."""


@dataclass
class ArmRanking:
    """Tensors of shape `[samples, arms, ...]`. A place that is empty has an infinite estimate."""

    estimate: Tensor
    anchor: Tensor
    target: Tensor
    softness: Tensor
    offset: Tensor
    """Of a view's margin from the model's."""

    def picked(self, places: Tensor) -> "ArmRanking":
        """The arms at `places`, which has shape `[samples, arms]`."""
        samples = torch.arange(len(places), device=places.device)[:, None]
        return ArmRanking(**{name: values[samples, places] for name, values in vars(self).items()})

    def joined(self, other: "ArmRanking") -> "ArmRanking":
        return ArmRanking(
            **{name: torch.cat([mine, getattr(other, name)], 1) for name, mine in vars(self).items()}
        )

    def where(self, samples: Tensor, other: "ArmRanking") -> "ArmRanking":
        """These arms for the marked samples, and the other's for the rest."""
        marked = samples.view(-1, 1, 1)
        return ArmRanking(
            **{name: mine.where(marked, getattr(other, name)) for name, mine in vars(self).items()}
        )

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
        """The places of the arms within this multiple of the leader's estimate, and how many there are."""
        out = ~(self.estimate <= within * self.estimate[:, :1]) | self.estimate.isinf()
        if one_for_each_target:
            out |= (self.target == self.target.mT).tril(-1).any(2, keepdim=True)
        return out[..., 0].int().argsort(dim=1, stable=True), (~out).sum(1).clamp_min_(1)


_NUDGE = 0.01
_NOISE_STRIDE = 7919


def nearest_classes(oracle: Oracle, noise: Tensor, queries: int) -> Tensor:
    """Each row's wrong classes, by margin over slope. `noise` is a long normal sequence.

    Under a random nudge, the mean square change of a margin is its squared slope, so a few forward passes
    estimate the slopes of all classes at once. The likeliest classes take every third place.
    """
    clean, windows = (
        oracle.class_margins(torch.zeros_like(oracle.clean)),
        noise.unfold(0, oracle.clean.shape[1], 1),
    )
    squares = torch.zeros_like(clean)
    for turn in range(1, queries):
        nudge = windows.index_select(0, (104_729 * oracle.ids.view(-1) + _NOISE_STRIDE * turn) % len(windows))
        squares += (oracle.class_margins(nudge.mul_(_NUDGE)) - clean).square_()
    clean = clean.scatter(1, oracle.labels, torch.inf)
    distances = clean / squares.sqrt_().clamp_min_(1e-30)
    by_distance, by_margin = (key.argsort(dim=1, stable=True).argsort(dim=1) for key in (distances, clean))
    places = torch.minimum(by_distance, 2 * by_margin).scatter_(1, oracle.labels, clean.shape[1])
    return places.argsort(dim=1, stable=True)[:, :-1]


NAME = "race"

_NOISE_WINDOWS = 1 << 16
_LAST_LOOKS = 8
_KEPT_ARMS = 12
_AIM_BELOW = 0.93
_SLOPE_PROBES = 24
_TRIAL_SHARE = 0.12
_LEAST_TRIAL = 70
_MOST_TRIAL_SHARE = 0.6
"""Of the budget: for the trial of one view, and for those of all. In between, the least queries for one."""


class Race:
    name = NAME
    norms = tuple(sorted(MOVES))
    least_budget = 100
    default_budget = FULL_HEAT
    shares_points = True

    def definition(self, norm: str) -> str:
        # The race stores no solver state, so a release with other rounds can finish or extend any run.
        return f"{NAME} 1 {norm}"

    def spend(self, search: Search) -> None:
        if search.ledger.shard.domain.is_discrete:
            search_on_grid(search, self.spend)
            return
        extra = search.ledger.budget - search.earlier_budget
        heats, champion = max(1, round(extra / FULL_HEAT)), _standing_of(search, search.incumbent)
        earlier_heats, views = round(search.earlier_budget / FULL_HEAT), search.classifier.views
        chosen, tried = np.zeros(len(search.ledger.shard), np.int64), None
        if len(views) > 1:
            chosen, tried, cost = _try_views(search, extra)
            extra -= cost
        for number in range(heats):
            # Each kind of heat breaks samples that the other misses, so a focus takes them in turn.
            hunting = search.ledger.focus is not None and (earlier_heats + number) % 2 == 0
            winners = None
            for place in np.unique(chosen).tolist():
                rng = np.random.default_rng([search.seed, search.earlier_budget, number])
                heat = _Heat(search, rng, views[place], chosen == place)
                won = heat.run(extra // heats, champion, hunting, tried)
                winners = won if winners is None else won.where(heat.entered, winners)
            champion, tried = winners, None


def descend_from(search: Search, start: KnownPoint, queries: int) -> None:
    """One heat without scouting, from these points alone."""
    rng = np.random.default_rng([search.seed, search.earlier_budget])
    standings = _standing_of(search, start)
    assert standings is not None
    entered = standings.estimate.isfinite().view(-1).cpu().numpy()
    _Heat(search, rng, search.classifier.views[0], entered).descend(queries, standings)


def search_below(search: Search) -> None:
    """Long noisy runs at one radius, a little below each sample's distance.

    Newton's rule keeps an arm at the boundary that it has found. Behind steps, a nearer one gives it no hint.
    """
    rng, everyone = np.random.default_rng([search.seed, search.earlier_budget]), search.ledger.distance > 0
    heat = _Heat(search, rng, search.classifier.views[0], everyone, aim=_AIM_BELOW)
    heat.run(search.ledger.budget, None, hunting=True)


def _try_views(search: Search, queries: int) -> tuple[Indices, ArmRanking, int]:
    """A short heat in each view that the budget covers.

    Returns the view in which each sample came nearest on the model itself, its arm there, and the cost.
    """
    views, everyone = list(search.classifier.views), np.ones(len(search.ledger.shard), bool)
    room = max(2, int(_MOST_TRIAL_SHARE * queries) // _LEAST_TRIAL)
    if len(views) > room:  # the less promising take turns, by the seed
        others = np.random.default_rng([search.seed, search.earlier_budget]).permutation(
            len(views) - room // 2
        )
        views = views[: room // 2] + [views[room // 2 + k] for k in sorted(others[: room - room // 2])]
    each = min(max(int(_TRIAL_SHARE * queries), _LEAST_TRIAL), int(_MOST_TRIAL_SHARE * queries) // len(views))
    results = []
    for place, view in enumerate(views):
        heat = _Heat(
            search, np.random.default_rng([search.seed, search.earlier_budget, 0, place]), view, everyone
        )
        winner = heat.run(each, None, hunting=False)
        winner.estimate = heat.reached.view(-1, 1, 1).clamp_max(1e30)
        results.append(winner)
    joined = reduce(ArmRanking.joined, results)
    best = joined.estimate[..., 0].argmin(1, keepdim=True)
    places = np.array([search.classifier.views.index(view) for view in views])
    return places[best.view(-1).cpu().numpy()], joined.picked(best), each * len(views)


def _standing_of(search: Search, lead: KnownPoint | None) -> ArmRanking | None:
    if lead is None:
        return None
    anchor = search.ledger.shard.domain.offset(lead.point, search.ledger.shard.clean)
    size = search.ledger.norm.size(anchor)
    estimate = torch.where(size > 0, size, torch.inf)
    parts = estimate, anchor, lead.predicted, torch.ones_like(size), torch.zeros_like(size)
    return ArmRanking(*(part[:, None] for part in parts))


def _by_entry(entries: tuple[Entry, ...], setting: str, standings: ArmRanking) -> Tensor:
    """Each entry's setting as a `[samples, entries, 1]` tensor."""
    values = standings.estimate.new_tensor([float(getattr(entry, setting)) for entry in entries])
    return values.view(1, -1, 1).expand(len(standings.estimate), -1, -1)


class _Heat:
    """Searches one view, for the samples that `entered` marks."""

    def __init__(
        self,
        search: Search,
        rng: np.random.Generator,
        view: View,
        entered: NDArray[np.bool_],
        aim: float = 1.0,
    ) -> None:
        self._search, self._ledger, self._shard, self._rng = search, search.ledger, search.ledger.shard, rng
        self._view, self._entered, self.entered = view, entered, self._shard.index(entered)
        self._aim = aim
        """Branches search at this multiple of the known distance."""
        self._name = NAME if view is MODEL else f"{NAME}:{view.name}"
        self.reached = torch.full_like(self._shard.clean[:, 0], torch.inf)
        """The least distance that this heat has found on the model itself."""
        draws = rng.standard_normal(_NOISE_WINDOWS + self._shard.clean.shape[1], dtype=np.float32)
        self._noise = torch.from_numpy(draws).to(self._shard.clean.device)

    def run(
        self, queries: int, champion: ArmRanking | None, hunting: bool, tried: ArmRanking | None = None
    ) -> ArmRanking:
        """Spend at most so many queries on each sample. Returns each sample's best arm.

        `tried` joins only after the last branches, since its short run should not crowd out other classes.
        """
        norm = self._ledger.norm
        looks = 0 if norm.discrete else min(queries, _LAST_LOOKS)
        classes = self._shard.logits.shape[1]
        probes = min(_SLOPE_PROBES, queries // 12) * (classes - 1 > SCOUTED_CLASSES)
        rounds = plan_heat(norm.name, classes, queries - looks - probes, hunting)
        scouting = [round_ for round_ in rounds if round_.scouting]
        standings = self._nearest_classes(
            max((len(round_.entries) for round_ in scouting), default=1), probes
        )
        for round_ in scouting:
            standings = self._play(round_, standings)
        if champion is not None:
            standings = champion.joined(standings).ranked(_KEPT_ARMS)
        warm_start = _standing_of(self._search, self._search.warm_start)
        for round_ in rounds[len(scouting) :]:
            if tried is not None and not any(entry.branches_off for entry in round_.entries):
                standings, tried = tried.joined(standings).ranked(_KEPT_ARMS), None
            standings, warm_start = self._play(round_, standings, warm_start), None
        standings = standings.ranked(1)
        self._finish(standings, looks)
        return standings

    def descend(self, queries: int, standings: ArmRanking) -> None:
        looks = 0 if self._ledger.norm.discrete else _LAST_LOOKS
        for round_ in plan_descent(self._ledger.norm.name, queries - looks):
            standings = self._play(round_, standings)
        self._finish(standings.ranked(1), looks)

    def _nearest_classes(self, count: int, probes: int) -> ArmRanking:
        clean, targets = self._shard.clean, self._shard.rivals()
        for samples in self._batches() if probes > 1 else ():
            oracle = self._oracle(samples)
            targets[self._shard.index(samples)] = nearest_classes(oracle, self._noise, probes)
            oracle.close(self._name)
        targets = targets[:, :count, None]
        estimate = clean.new_full(targets.shape, torch.finfo(clean.dtype).max)
        anchor = clean.new_zeros(1, 1, 1).expand(len(clean), count, clean.shape[1])
        return ArmRanking(estimate, anchor, targets, torch.ones_like(estimate), torch.zeros_like(estimate))

    def _batches(self) -> list[Indices]:
        return in_batches(np.flatnonzero(self._ledger.still_open & self._entered), self._search.batch_rows)

    def _oracle(
        self, samples: Indices, targets: Tensor | None = None, offset: Tensor | None = None
    ) -> Oracle:
        correction = None if offset is None else Correction.starting_at(offset)
        return Oracle(
            self._search.classifier.through(self._view), self._ledger, samples, targets, correction=correction
        )

    def _advance(self, batch: Batch, steps: int) -> None:
        advance(batch, range(steps))
        samples, distances = self._shard.index(batch.oracle.samples), batch.oracle.best.distance.view(-1)
        self.reached.scatter_reduce_(0, samples, distances, "amin")

    def _play(self, round_: Round, standings: ArmRanking, warm_start: ArmRanking | None = None) -> ArmRanking:
        """The standings after one round. `warm_start` takes the place of the round's last entry."""
        arms, wanted = self._line_up(round_, standings)
        if warm_start is not None and len(round_.entries) > 2:
            round_ = replace(round_, entries=(*round_.entries[:-1], Entry(parent=0, inflation=1)))
            for name, values in vars(warm_start).items():
                getattr(arms, name)[:, -1] = values[:, 0]
            wanted[:, -1] = warm_start.estimate[:, 0, 0].isfinite()
        wanted &= self._shard.index(self._ledger.still_open & self._entered)[:, None]
        self._run_arms(round_, arms, self._styles(round_.entries, standings, arms), wanted)

        arms.estimate.masked_fill_(~wanted[..., None], torch.inf)
        continued = [entry.parent for entry in round_.entries if not entry.branches_off]
        waiting = np.setdiff1d(np.arange(standings.estimate.shape[1]), continued)
        parked = standings.picked(self._shard.index(waiting).expand(len(self._shard), -1))
        return arms.joined(parked).ranked(_KEPT_ARMS)

    def _run_arms(self, round_: Round, arms: ArmRanking, styles: dict[str, Tensor], wanted: Tensor) -> None:
        """Step the wanted arms in batches, and write what each reached back into `arms`."""
        entries, index, solver = round_.entries, self._shard.index, self._solver(round_)
        by_row = {name: values.flatten(0, 1) for name, values in (vars(arms) | styles).items()}
        for rows in in_batches(np.flatnonzero(wanted.cpu().numpy()), self._search.batch_rows):
            known, samples = take_rows(by_row, index(rows)), rows // len(entries)
            oracle = self._oracle(samples, known.pop("target"), known.pop("offset"))
            state = solver.init(known.pop("anchor"), oracle)
            state = replace(state, **{name: known[name] for name in known.keys() & vars(state)})
            self._advance(batch := Batch(solver, self._name, state, oracle, rows), round_.steps)
            ends = vars(batch.state) | {"offset": batch.oracle.correction.offset}
            reached = index(batch.rows // len(entries)), index(batch.rows % len(entries))
            for name, values in vars(arms).items():
                values[reached] = ends[name]

    def _solver(self, round_: Round) -> Solver[Any]:
        entries = round_.entries
        if round_.probing:
            return Prober(round_.steps, round_.smoothing, self._noise, guided=len(entries) > 1)
        return Arm(
            move=MOVES[self._ledger.norm.name],
            steps=round_.steps,
            strides=round_.strides,
            smoothing=round_.smoothing,
            exploring_share=round_.exploring_share if any(entry.branches_off for entry in entries) else 0,
            noise=self._noise if any(entry.noise for entry in entries) else None,
            guided=round_.scouting,
        )

    def _line_up(self, round_: Round, standings: ArmRanking) -> tuple[ArmRanking, Tensor]:
        """Each entry's parent, and whether the entry is worth running for that sample."""
        places = _by_entry(round_.entries, "parent", standings).long()[..., 0]
        arms, arm_count = standings.contenders(round_.within, one_for_each_target=False)
        targets, target_count = standings.contenders(round_.within, one_for_each_target=True)
        # A branch whose parent is out of the running grows from a contender instead.
        parents = torch.where(
            _by_entry(round_.entries, "afresh", standings)[..., 0] > 0,
            targets.gather(1, places % target_count),
            arms.gather(1, places % arm_count),
        )
        wanted = (places < arm_count) | (_by_entry(round_.entries, "branches_off", standings)[..., 0] > 0)
        return standings.picked(parents), wanted

    def _styles(
        self, entries: tuple[Entry, ...], standings: ArmRanking, arms: ArmRanking
    ) -> dict[str, Tensor]:
        """The rest of the arms' first state. Branches forget their parents' estimates."""
        each = partial(_by_entry, entries, standings=standings)
        arms.anchor.mul_(1 - each("afresh"))
        arms.softness.mul_(each("softer"))
        arms.estimate.masked_fill_(each("branches_off") > 0, torch.inf)
        known = arms.estimate.new_tensor(self._ledger.distance).view(-1, 1, 1)
        leading = torch.minimum(standings.estimate[:, :1], self._aim * known).clamp_max(1e9)
        if self._ledger.focus:  # but a sample first needs some point, however far
            inside = leading.clamp_max(self._ledger.good_enough * (1 - 1e-5))
            leading = torch.where(known.isfinite(), inside, leading)
            known = torch.where(known.isfinite(), known.clamp_max(self._ledger.good_enough // 1 + 1), known)
        scatter = self._rng.integers(1, _NOISE_WINDOWS, (2, len(entries)))
        offsets = self._shard.ids[:, None] * (2 * scatter[0] + 1) + scatter[1]
        return {
            "boldness": each("boldness"),
            "noisiness": each("noise"),
            "noise_offset": self._shard.index(offsets)[..., None],
            "detour_from": leading * each("inflation"),
            "detour_to": leading * each("inflation").sign(),
            "ceiling": known.expand_as(arms.estimate),
        }

    def _finish(self, winners: ArmRanking, looks: int) -> None:
        solver = RaySearch(first_leap=5e-4)
        for samples in self._batches() if looks else []:
            oracle = Oracle(self._search.classifier, self._ledger, samples)
            state = solver.init(winners.anchor[self._shard.index(samples), 0], oracle)
            self._advance(Batch(solver, self._name, state, oracle, samples), looks)
