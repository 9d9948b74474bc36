"""The race: many cheap arms for each sample, and the rest of its budget for those that lead."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.loop import Batch, advance, in_batches, take_rows
from advfrontier.engine.on_grid import search_on_grid
from advfrontier.engine.race_plan import FULL_HEAT, Entry, Round, plan_heat
from advfrontier.engine.search import Lead, Search
from advfrontier.engine.standings import Standings
from advfrontier.models.oracle import Oracle
from advfrontier.solvers.arm import Arm
from advfrontier.solvers.arm_moves import MOVES
from advfrontier.solvers.prober import Prober
from advfrontier.solvers.ray_search import RaySearch
from advfrontier.solvers.solver import Solver

NAME = "race"

_NOISE_WINDOWS = 1 << 16
_LAST_LOOKS = 8
_KEPT_ARMS = 12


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
        earlier_heats = round(search.earlier_budget / FULL_HEAT)
        for number in range(heats):
            rng = np.random.default_rng([search.seed, search.earlier_budget, number])
            # Each kind of heat breaks samples that the other misses, so a focus takes them in turn.
            hunting = search.ledger.focus is not None and (earlier_heats + number) % 2 == 0
            champion = _Heat(search, rng).run(extra // heats, champion, hunting)


def _standing_of(search: Search, lead: Lead | None) -> Standings | None:
    if lead is None:
        return None
    anchor = search.ledger.shard.domain.offset(lead.point, search.ledger.shard.clean)
    size = search.ledger.norm.size(anchor)
    estimate = torch.where(size > 0, size, torch.inf)
    return Standings(*(part[:, None] for part in (estimate, anchor, lead.predicted, torch.ones_like(size))))


def _by_entry(entries: tuple[Entry, ...], setting: str, standings: Standings) -> Tensor:
    """Each entry's setting as a `[samples, entries, 1]` tensor."""
    values = standings.estimate.new_tensor([float(getattr(entry, setting)) for entry in entries])
    return values.view(1, -1, 1).expand(len(standings.estimate), -1, -1)


class _Heat:
    def __init__(self, search: Search, rng: np.random.Generator) -> None:
        self._search, self._ledger, self._shard, self._rng = search, search.ledger, search.ledger.shard, rng
        draws = rng.standard_normal(_NOISE_WINDOWS + self._shard.clean.shape[1], dtype=np.float32)
        self._noise = torch.from_numpy(draws).to(self._shard.clean.device)

    def run(self, queries: int, champion: Standings | None, hunting: bool) -> Standings:
        """Spend at most so many queries on each sample. Returns each sample's best arm."""
        norm = self._ledger.norm
        looks = 0 if norm.discrete else min(queries, _LAST_LOOKS)
        rounds = plan_heat(norm.name, self._shard.logits.shape[1], queries - looks, hunting)
        scouting = [round_ for round_ in rounds if round_.scouting]
        standings = self._likeliest_classes(max((len(round_.entries) for round_ in scouting), default=1))
        for round_ in scouting:
            standings = self._play(round_, standings)
        if champion is not None:
            standings = champion.joined(standings).ranked(_KEPT_ARMS)
        visitor = _standing_of(self._search, self._search.visitor)
        for round_ in rounds[len(scouting) :]:
            standings, visitor = self._play(round_, standings, visitor), None
        standings = standings.ranked(1)
        self._finish(standings, looks)
        return standings

    def _likeliest_classes(self, count: int) -> Standings:
        clean, targets = self._shard.clean, self._shard.rivals()[:, :count, None]
        estimate = clean.new_full(targets.shape, torch.finfo(clean.dtype).max)
        anchor = clean.new_zeros(1, 1, 1).expand(len(clean), count, clean.shape[1])
        return Standings(estimate, anchor, targets, torch.ones_like(estimate))

    def _play(self, round_: Round, standings: Standings, visitor: Standings | None = None) -> Standings:
        """The standings after one round. `visitor` takes the place of the round's last entry."""
        arms, wanted = self._line_up(round_, standings)
        if visitor is not None and len(round_.entries) > 2:
            round_ = replace(round_, entries=(*round_.entries[:-1], Entry(parent=0, inflation=1)))
            for name, values in vars(visitor).items():
                getattr(arms, name)[:, -1] = values[:, 0]
            wanted[:, -1] = visitor.estimate[:, 0, 0].isfinite()
        wanted &= self._shard.index(self._ledger.still_open)[:, None]
        self._run_arms(round_, arms, self._styles(round_.entries, standings, arms), wanted)

        arms.estimate.masked_fill_(~wanted[..., None], torch.inf)
        continued = [entry.parent for entry in round_.entries if not entry.branches_off]
        waiting = np.setdiff1d(np.arange(standings.estimate.shape[1]), continued)
        parked = standings.picked(self._shard.index(waiting).expand(len(self._shard), -1))
        return arms.joined(parked).ranked(_KEPT_ARMS)

    def _run_arms(self, round_: Round, arms: Standings, styles: dict[str, Tensor], wanted: Tensor) -> None:
        """Step the wanted arms in batches, and write what each reached back into `arms`."""
        entries, index, solver = round_.entries, self._shard.index, self._solver(round_)
        by_row = {name: values.flatten(0, 1) for name, values in (vars(arms) | styles).items()}
        for rows in in_batches(np.flatnonzero(wanted.cpu().numpy()), self._search.batch_rows):
            known, samples = take_rows(by_row, index(rows)), rows // len(entries)
            oracle = Oracle(self._search.classifier, self._ledger, samples, known.pop("target"))
            state = solver.init(known.pop("anchor"), oracle)
            state = replace(state, **{name: known[name] for name in known.keys() & vars(state)})
            batch = Batch(solver, NAME, state, oracle, rows)
            advance(batch, range(round_.steps))
            reached = index(batch.rows // len(entries)), index(batch.rows % len(entries))
            for name, values in vars(arms).items():
                values[reached] = getattr(batch.state, name)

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

    def _line_up(self, round_: Round, standings: Standings) -> tuple[Standings, Tensor]:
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

    def _styles(self, entries: tuple[Entry, ...], standings: Standings, arms: Standings) -> dict[str, Tensor]:
        """The rest of the arms' first state. Branches forget their parents' estimates."""
        each = partial(_by_entry, entries, standings=standings)
        arms.anchor.mul_(1 - each("afresh"))
        arms.softness.mul_(each("softer"))
        arms.estimate.masked_fill_(each("branches_off") > 0, torch.inf)
        known = arms.estimate.new_tensor(self._ledger.distance).view(-1, 1, 1)
        leading = torch.minimum(standings.estimate[:, :1], known).clamp_max(1e9)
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

    def _finish(self, winners: Standings, looks: int) -> None:
        solver = RaySearch(first_leap=5e-4)
        for samples in in_batches(self._ledger.open_samples(), self._search.batch_rows) if looks else []:
            oracle = Oracle(self._search.classifier, self._ledger, samples)
            state = solver.init(winners.anchor[self._shard.index(samples), 0], oracle)
            advance(Batch(solver, NAME, state, oracle, samples), range(looks))
