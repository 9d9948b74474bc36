"""One pass of successive halving: the ranking of each sample's arms, and the rounds that change it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.ensembles import race_plan
from advfrontier.engine.ensembles.race_plan import TRIED_TARGETS, Candidate, Round
from advfrontier.engine.loop import Batch, KnownPoint, Search, in_batches, run_solver
from advfrontier.models.classifier import MODEL, View
from advfrontier.solvers.arms import MOVES, ArmState, DescentArm, MidpointArm, TrialArm, noise_at
from advfrontier.solvers.ledger import Indices, Mask
from advfrontier.solvers.oracle import Correction, Oracle
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import DRAW_GAP, SAMPLE_GAP, Solver
from advfrontier.threats.rowwise import TINY

NAME = "race"
LAST_BISECTIONS = 8
_KEPT_ARMS = 12

_NOISE_WINDOWS = 1 << 16
_NUDGE, _MOST_NUDGES = 0.01, 24
_SETTINGS = (*(one.name for one in fields(Candidate)), "branches_off", "always_runs")
_SAME_PLACE = 0.95
"""The cosine above which two arms with one target count as one."""


@dataclass(frozen=True)
class ArmRanking:
    """Some samples' arms, as tensors `[samples, arms, ...]`. An empty place has an infinite estimate."""

    samples: Indices
    estimate: Tensor
    anchor: Tensor
    target: Tensor
    width_scale: Tensor
    offset: Tensor
    """Of a view's margin from the model's."""

    @classmethod
    def of_points(cls, search: Search, known: KnownPoint) -> "ArmRanking":
        """One arm for each sample of the shard."""
        anchor = search.ledger.shard.domain.offset(known.point, search.ledger.shard.clean)
        size = search.ledger.norm.size(anchor)
        estimate = torch.where(size > 0, size, torch.inf)
        parts = estimate, anchor, known.predicted, torch.ones_like(size), torch.zeros_like(size)
        return cls(np.arange(len(size)), *(part[:, None] for part in parts))

    @classmethod
    def stacked(cls, parts: Sequence["ArmRanking"]) -> "ArmRanking":
        """Of other samples, with equally many arms. The samples come out in order."""
        samples = np.concatenate([part.samples for part in parts])
        tensors = (torch.cat(same) for same in zip(*(part.tensors.values() for part in parts), strict=True))
        return cls(samples, *tensors).rows(np.argsort(samples))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: values for name, values in vars(self).items() if name != "samples"}

    @property
    def best(self) -> np.ndarray:
        """Each sample's first estimate."""
        return self.estimate[:, 0, 0].cpu().numpy()

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "ArmRanking":
        return ArmRanking(self.samples, *map(change, self.tensors.values()))

    def rows(self, rows: Indices | Mask) -> "ArmRanking":
        if np.array_equal(samples := self.samples[rows], self.samples):
            return self
        index = torch.from_numpy(rows).to(self.anchor.device)
        return replace(self._mapped(lambda values: values[index]), samples=samples)

    def of(self, samples: Indices) -> "ArmRanking":
        return self.rows(np.searchsorted(self.samples, samples))

    def picked(self, places: Tensor) -> "ArmRanking":
        """The arms at `places`, which has shape `[samples, arms]`."""
        rows = torch.arange(len(places), device=places.device)[:, None]
        return self._mapped(lambda values: values[rows, places])

    def leading(self, count: int) -> "ArmRanking":
        """A copy of the first so many places, with empty ones if there are fewer."""
        places = torch.arange(count, device=self.anchor.device)
        arms = self._mapped(lambda values: values[:, places.clamp_max(values.shape[1] - 1)])
        arms.estimate[:, self.estimate.shape[1] :] = torch.inf
        return arms

    def joined(self, other: "ArmRanking") -> "ArmRanking":
        """With more arms for the other's samples."""
        pairs = zip(self.of(other.samples).tensors.values(), other.tensors.values(), strict=True)
        return ArmRanking(other.samples, *(torch.cat(pair, 1) for pair in pairs))

    def ranked(self) -> "ArmRanking":
        """The best `_KEPT_ARMS`, without each that has arrived where a better one is."""
        if self.estimate.shape[1] == 1:
            return self
        estimate, order = self.estimate[..., 0].sort(dim=1, stable=True)
        products = self.anchor @ self.anchor.mT
        lengths = products.diagonal(dim1=1, dim2=2).sqrt()
        cosines = products / (lengths[:, :, None] * lengths[:, None, :]).clamp_min(TINY)
        places = order.argsort(dim=1)[..., None]
        repeats = ((cosines > _SAME_PLACE) & (self.target == self.target.mT) & (places > places.mT)).any(2)
        estimate.masked_fill_(repeats.gather(1, order), torch.inf)
        estimate, kept = estimate.sort(dim=1, stable=True)
        most = min(_KEPT_ARMS, max(1, int(estimate.isfinite().any(0).sum())))
        return replace(self.picked(order.gather(1, kept[:, :most])), estimate=estimate[:, :most, None])

    def contenders(self, within: float | Tensor, one_for_each_target: bool) -> tuple[Tensor, Tensor]:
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


def _settings_of(round_: Round, ranking: ArmRanking) -> dict[str, Tensor]:
    """Each of the candidates' settings, as a `[samples, candidates, 1]` tensor."""
    table = np.array(list(map(attrgetter(*_SETTINGS), round_.candidates)), float).T[:, None, :, None]
    values = ranking.estimate.new_tensor(table).expand(-1, len(ranking.samples), -1, -1)
    return dict(zip(_SETTINGS, values, strict=True))


class Bracket:
    """Runs rounds in one view.

    Branches search at `aim` times the known distance. One that `explores` keeps them however small it is.
    """

    def __init__(
        self, search: Search, rng: np.random.Generator, view: View, aim: float = 1.0, explores: bool = False
    ) -> None:
        self._aim, self._explores = aim, explores
        self._search, self._ledger, self._shard, self._rng = search, search.ledger, search.ledger.shard, rng
        self._classifier = search.classifier.through(view)
        self._name = NAME if view is MODEL else f"{NAME}:{view.name}"
        self.reached = torch.full_like(self._shard.clean[:, 0], torch.inf)
        """The least distance that this bracket has found on the model itself."""
        draws = rng.standard_normal(_NOISE_WINDOWS + self._shard.clean.shape[1], dtype=np.float32)
        self._noise = torch.from_numpy(draws).to(self._shard.clean.device)
        self.bisections = 0 if self._ledger.norm.discrete else LAST_BISECTIONS

    def run(
        self,
        samples: Indices,
        queries: int,
        incumbent: ArmRanking | None,
        focused: bool,
        tried: ArmRanking | None = None,
    ) -> ArmRanking:
        """Spend at most so many queries on each of these samples. Returns each one's best arm.

        `tried` joins only after the last branches, since its short run should not crowd out other classes.
        """
        bisections, nudges = min(queries, self.bisections), self.nudges(queries)
        classes, left = self._shard.logits.shape[1], queries - bisections - nudges
        features, explores = self._shard.clean.shape[1], self._explores or incumbent is not None
        rounds = race_plan.plan_bracket(self._ledger.norm.name, classes, features, left, focused, explores)
        selection = [round_ for round_ in rounds if round_.selects_targets]
        targets = max((len(round_.candidates) for round_ in selection), default=1)
        ranking = self.nearest_classes(samples, targets, nudges)
        for round_ in selection:
            ranking = self.after(round_, ranking)
        if incumbent is not None:
            ranking = incumbent.joined(ranking).ranked()
        warm_start = self.warm_start()
        for round_ in rounds[len(selection) :]:
            if tried is not None and not round_.has_branches:
                ranking, tried = tried.joined(ranking).ranked(), None
            ranking, warm_start = self.after(round_, ranking, warm_start), None
        self.finish(ranking, bisections)
        return ranking.leading(1)

    def descend(self, queries: int, ranking: ArmRanking) -> None:
        for round_ in race_plan.plan_descent(self._ledger.norm.name, queries - self.bisections):
            ranking = self.after(round_, ranking)
        self.finish(ranking, self.bisections)

    def warm_start(self) -> ArmRanking | None:
        known = self._search.warm_start
        return None if known is None else ArmRanking.of_points(self._search, known)

    def nudges(self, queries: int) -> int:
        """The forward passes that screen the classes, out of so many queries."""
        return min(_MOST_NUDGES, queries // 12) if self._shard.logits.shape[1] - 1 > TRIED_TARGETS else 0

    def nearest_classes(self, samples: Indices, count: int, nudges: int) -> ArmRanking:
        """An arm at the clean input for each of so many classes."""
        clean, targets = self._shard.clean, self._shard.rivals()
        for batch in self._batches(samples) if nudges > 1 else ():
            oracle = Oracle(self._classifier, self._ledger, batch)
            targets[self._shard.index(batch)] = _by_nearness(oracle, self._noise, nudges)
            oracle.close(self._name)
        targets = targets[self._shard.index(samples), :count, None]
        estimate = clean.new_full(targets.shape, torch.finfo(clean.dtype).max)
        anchor = clean.new_zeros(1, 1, 1).expand(*targets.shape[:2], clean.shape[1])
        ones = torch.ones_like(estimate)
        return ArmRanking(samples, estimate, anchor, targets, ones, torch.zeros_like(ones))

    def after(self, round_: Round, ranking: ArmRanking, warm_start: ArmRanking | None = None) -> ArmRanking:
        """The ranking after one round."""
        return self.played(round_, ranking, warm_start).ranked()

    def played(self, round_: Round, ranking: ArmRanking, warm_start: ArmRanking | None = None) -> ArmRanking:
        """Each candidate's arm after the round, and then the arms that none of them continued.

        `warm_start` takes the place of the round's last candidate.
        """
        is_warm = warm_start is not None and len(round_.candidates) > 2
        if is_warm:
            round_ = replace(round_, candidates=(*round_.candidates[:-1], Candidate(0, radius_factor=1)))
        each = _settings_of(round_, ranking)
        arms, wanted = self._parents(round_, each, ranking)
        if warm_start is not None and is_warm:
            warm_start = warm_start.of(ranking.samples)
            for values, known in zip(arms.tensors.values(), warm_start.tensors.values(), strict=True):
                values[:, -1] = known[:, 0]
            wanted[:, -1] = warm_start.estimate[:, 0, 0].isfinite()
        wanted &= self._shard.index(self._ledger.still_open[ranking.samples])[:, None]
        self._run_arms(round_, arms, self._first_state(round_, each, ranking, arms), wanted)

        arms.estimate.masked_fill_(~wanted[..., None], torch.inf)
        continued = [candidate.parent for candidate in round_.candidates if not candidate.branches_off]
        waiting = np.setdiff1d(np.arange(ranking.estimate.shape[1]), continued)
        if not len(waiting):
            return arms
        return arms.joined(ranking.picked(self._shard.index(waiting).expand(len(ranking.samples), -1)))

    def finish(self, ranking: ArmRanking, bisections: int) -> None:
        """Bisect along the ray through each sample's first arm."""
        for samples in self._batches(ranking.samples) if bisections else []:
            start = ranking.anchor[self._shard.index(np.searchsorted(ranking.samples, samples)), 0]
            self._run(RaySearch(first_step=5e-4), start, self._search.oracle(samples), bisections, samples)

    def _batches(self, samples: Indices) -> list[Indices]:
        return in_batches(samples[self._ledger.still_open[samples]], self._search.batch_rows)

    def _run(self, solver: Solver[Any], start: Tensor, oracle: Oracle, steps: int, rows: Indices) -> Batch:
        batch = run_solver(solver, self._name, start, oracle, steps, rows)
        samples, distances = self._shard.index(batch.oracle.samples), batch.oracle.best.distance.view(-1)
        self.reached.scatter_reduce_(0, samples, distances, "amin")
        return batch

    def _run_arms(self, round_: Round, arms: ArmRanking, settings: dict[str, Tensor], wanted: Tensor) -> None:
        """Step the wanted arms in batches, and write what each reached back into `arms`."""
        width, index = len(round_.candidates), self._shard.index
        for rows in in_batches(np.flatnonzero(wanted.cpu().numpy()), self._search.batch_rows):
            places = index(rows // width), index(rows % width)
            known = {name: values[places] for name, values in (arms.tensors | settings).items()}
            correction, targets = Correction.starting_at(known.pop("offset")), known["target"].clone()
            samples = arms.samples[rows // width]
            oracle = Oracle(self._classifier, self._ledger, samples, targets, correction=correction)
            state = ArmState(**known)
            start = state.random_point(self._noise, oracle) if round_.scatters else state.anchor.clone()
            batch = self._run(self._solver(round_, state), start, oracle, round_.steps, rows)
            ends = vars(batch.state) | {"offset": batch.oracle.correction.offset}
            if round_.pauses:
                ends["anchor"] = ends["delta"]
            reached = index(batch.rows // width), index(batch.rows % width)
            for name, values in arms.tensors.items():
                values[reached] = ends[name]

    def _solver(self, round_: Round, known: ArmState) -> Solver[Any]:
        if round_.by_midpoints:
            guided = len(round_.candidates) > 1
            return MidpointArm(known, round_.steps, round_.smoothing, self._noise, guided)
        noise = self._noise if any(one.noise or one.tests for one in round_.candidates) else None
        move, exploring = MOVES[self._ledger.norm.name], round_.exploring_share if round_.has_branches else 0
        schedule = round_.steps, round_.step_sizes, round_.smoothing
        kind = TrialArm if any(one.tests for one in round_.candidates) else DescentArm
        return kind(known, move, *schedule, exploring, noise, guided=round_.selects_targets)

    def _parents(
        self, round_: Round, each: dict[str, Tensor], ranking: ArmRanking
    ) -> tuple[ArmRanking, Tensor]:
        """Each candidate's parent, and whether it is worth running for that sample."""
        places = each["parent"].long()[..., 0]
        within = round_.within * self._shortfall(ranking) if round_.allows_for_shortfall else round_.within
        arms, count = ranking.contenders(within, one_for_each_target=False)
        # A branch whose parent is no contender grows from one that is.
        parents = arms.gather(1, places % count)
        if any(one.afresh for one in round_.candidates):
            targets, target_count = ranking.contenders(within, one_for_each_target=True)
            afresh = each["afresh"][..., 0] > 0
            parents = targets.gather(1, places % target_count).where(afresh, parents)
            count = target_count.where(afresh, count)
        wanted = (places < count) | (each["always_runs"][..., 0] > 0)
        return ranking.picked(parents), wanted

    def _shortfall(self, ranking: ArmRanking) -> Tensor:
        """By what factor each sample's best estimate lies beyond where that arm has been."""
        size = self._ledger.norm.size(ranking.anchor[:, 0]).clamp_min_(TINY)
        return (ranking.estimate[:, :1] / size[:, None]).clamp_min_(1)

    def _first_state(
        self, round_: Round, each: dict[str, Tensor], ranking: ArmRanking, arms: ArmRanking
    ) -> dict[str, Tensor]:
        """The rest of the arms' first state. Branches forget their parents' estimates."""
        if round_.has_branches:
            arms.anchor.mul_(1 - each["afresh"])
        arms.width_scale.mul_(each["width_factor"])
        arms.estimate.masked_fill_(each["branches_off"] > 0, torch.inf)
        known = arms.estimate.new_tensor(self._ledger.distance[arms.samples]).view(-1, 1, 1)
        to_beat = torch.minimum(ranking.estimate[:, :1], self._aim * known).clamp_max(1e9)
        if self._ledger.focus:  # but a sample first needs some point, however far
            inside = to_beat.clamp_max(self._ledger.good_enough * (1 - 1e-5))
            to_beat = torch.where(known.isfinite(), inside, to_beat)
            known = torch.where(known.isfinite(), known.clamp_max(self._ledger.good_enough // 1 + 1), known)
        gaps, shifts = self._rng.integers(1, _NOISE_WINDOWS, (2, len(round_.candidates)))
        offsets = self._shard.ids[arms.samples, None] * (2 * gaps + 1) + shifts
        return {
            "step_scale": each["step_scale"],
            "noisiness": each["noise"],
            "tests": each["tests"],
            "noise_offset": self._shard.index(offsets)[..., None],
            "radius_from": to_beat * each["radius_factor"],
            "radius_to": to_beat * each["radius_factor"].sign(),
            "ceiling": known.expand_as(arms.estimate),
        }
