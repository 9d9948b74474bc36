"""Ensembles that give every sample the same independent runs, in nested tiers, and their file format.

The tiers unroll into one fixed sequence of work, and a budget is just a place to stop in it. That is why any
budget works, and why extending a run gives what the larger budget would have given.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, StrictInt, model_validator
from torch import Tensor

from advfrontier.config.documents import DocumentKind, Strict
from advfrontier.config.quantities import MAX_BUDGET
from advfrontier.engine import loop
from advfrontier.engine.loop import Batch, Ensemble, Search, advance, in_batches, stack_rows, take_rows
from advfrontier.errors import InputError
from advfrontier.solvers import losses
from advfrontier.solvers.catalogue import Recipe, recipe_for, recipe_named
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.solvers.oracle import Best, Oracle
from advfrontier.solvers.solver import QUERIES_PER_STEP, Solver
from advfrontier.threats.norms import NORMS
from advfrontier.threats.rowwise import total

_Count = Annotated[StrictInt, Field(ge=0, le=10_000_000)]
QUERIES_PER_MARK = 10
_POOL_TARGETS = 9


class RunQuota(Strict):
    """One run, and the queries that it has had by the end of each tier."""

    solver: str
    target: _Count = 0
    restart: _Count = 0
    queries: tuple[_Count, ...]


class TierFile(Strict):
    format: Literal["advfrontier-ensemble"]
    version: Literal[1]
    name: Annotated[str, Field(min_length=1, max_length=100)]
    source: str = ""
    steps: Annotated[StrictInt, Field(ge=10, le=100_000)] = 500
    tiers: Annotated[tuple[_Count, ...], Field(min_length=1)]
    norms: Annotated[dict[str, Annotated[tuple[RunQuota, ...], Field(min_length=1)]], Field(min_length=1)]

    @property
    def run_queries(self) -> int:
        """Of a whole run. A solver whose step takes several backward passes has fewer steps."""
        return QUERIES_PER_STEP * self.steps

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(low >= high for low, high in pairwise((0, *self.tiers))):
            raise ValueError("tiers must be positive and rising")
        for norm, runs in self.norms.items():
            if norm not in NORMS:
                raise ValueError(f"{norm!r} is not one of the norms {', '.join(NORMS)}")
            for position, run in enumerate(runs):
                if fault := self._fault_in(run, norm):
                    raise ValueError(f"norms.{norm}.{position}: {fault}")
            if len({(run.solver, run.target, run.restart) for run in runs}) < len(runs):
                raise ValueError(f"{norm} lists a run twice")
            for tier, budget in enumerate(self.tiers):
                if not 0 < (queries := sum(run.queries[tier] for run in runs)) <= budget:
                    raise ValueError(f"the runs of {norm} take {queries} queries in the tier of {budget}")
        return self

    def _fault_in(self, run: RunQuota, norm: str) -> str | None:
        most = self.run_queries
        if run.restart and not recipe_for(run.solver, norm).restarts:
            return f"{run.solver} has no restarts"
        if not recipe_for(run.solver, norm).targets and run.target:
            return f"{run.solver} has no targets"
        if run.restart and run.target:
            return "a run has a target or a restart, not both"
        if len(run.queries) != len(self.tiers):
            return f"queries needs one entry for each of the {len(self.tiers)} tiers"
        if any(low > high for low, high in pairwise(run.queries)):
            return "queries may not fall from one tier to the next"
        if any(queries % QUERIES_PER_STEP or queries > most for queries in run.queries):
            return f"queries must be even and at most {most}"
        return None


TIER_FILE = DocumentKind("ensemble", TierFile, 1, 1, "The format is described in docs/ensembles.md.")


class SolverRun(NamedTuple):
    solver: str
    target: int = 0
    """Guides the run to the likeliest wrong class if 1, the next if 2, and so on."""
    restart: int = 0

    @property
    def name(self) -> str:
        variant = f"@{self.target}" if self.target else f"#{self.restart}" if self.restart else ""
        return self.solver + variant


@dataclass(frozen=True)
class Segment:
    """Steps that several runs of one solver take side by side."""

    runs: tuple[SolverRun, ...]
    queries: range
    """Of each run. Those that do not make up a whole step are left unspent."""
    recipe: Recipe
    classes: int
    unfinished: frozenset[SolverRun] = frozenset()
    """The runs that a later segment continues."""

    @property
    def queries_per_step(self) -> int:
        return self.recipe.queries_per_step(self.classes)

    @property
    def steps(self) -> range:
        return range(self.queries.start // self.queries_per_step, self.queries.stop // self.queries_per_step)


def segments_between(tiers: "Tiers", norm: str, classes: int, spent: int, budget: int) -> Iterator[Segment]:
    """The part of the schedule that `budget` pays for and `spent` did not."""
    for segment in _schedule(tiers, norm, classes):
        width = len(segment.runs)
        part = replace(segment, queries=segment.queries[max(spent, 0) // width : budget // width])
        if part.steps:
            cut_short = part.steps.stop < segment.steps.stop
            yield replace(part, unfinished=frozenset(segment.runs)) if cut_short else part
        spent, budget = spent - width * len(segment.queries), budget - width * len(segment.queries)
        if budget <= 0:
            return


def _schedule(tiers: "Tiers", norm: str, classes: int) -> Iterator[Segment]:
    file, recipes, allocated = tiers.file, tiers.recipes, _allocations(tiers, norm, classes)
    for tier in range(len(file.tiers)):
        groups: dict[tuple[str, bool, bool, range], list[SolverRun]] = {}
        for run, edges in allocated.items():
            if edges[tier] < edges[tier + 1]:
                kind = (run.solver, run.target > 0, run.restart > 0, range(edges[tier], edges[tier + 1]))
                groups.setdefault(kind, []).append(run)
        for (solver, *_, span), runs in groups.items():
            unfinished = frozenset(run for run in runs if allocated[run][-1] > span.stop)
            yield Segment(tuple(runs), span, recipes[solver], classes, unfinished)
    for run in _further_runs(list(allocated), recipes, classes):
        yield Segment((run,), range(file.run_queries), recipes[run.solver], classes)


def _allocations(tiers: "Tiers", norm: str, classes: int) -> dict[SolverRun, list[int]]:
    """Each run's queries at each tier's edge. A target that the model lacks becomes a fresh restart."""
    entries = [entry for entry in tiers.file.norms[norm] if entry.queries[-1]]
    restartable = [entry.solver for entry in entries if tiers.recipes[entry.solver].restarts]
    fresh = count(1 + max(entry.restart for entry in entries))
    allocated = {}
    for entry in entries:
        run = SolverRun(entry.solver, entry.target, entry.restart)
        if run.target >= classes:
            if not restartable:
                continue
            run = SolverRun(run.solver if run.solver in restartable else restartable[0], restart=next(fresh))
        allocated[run] = [0, *entry.queries]
    return allocated


def _further_runs(used: list[SolverRun], recipes: Mapping[str, Recipe], classes: int) -> Iterator[SolverRun]:
    """Past the last tier: the targets and restarts not yet run, in turn."""
    solvers = list(dict.fromkeys(run.solver for run in used))
    restartable = [solver for solver in solvers if recipes[solver].restarts]
    guidable = [solver for solver in solvers if recipes[solver].targets]
    for number in count(1):
        guided = guidable if classes > 2 and number <= min(_POOL_TARGETS, classes - 1) else []
        if not guided and not restartable:
            return
        runs = [SolverRun(solver, target=number) for solver in guided]
        runs += [SolverRun(solver, restart=number) for solver in restartable]
        yield from (run for run in runs if run not in used)


class RestartPoints:
    """Uniform in a ball, whose radius is by default the distance to the linearised boundary."""

    def __init__(self, search: Search, radius: float | None = None) -> None:
        self._search, self._radius = search, radius

    def of(self, runs: list[SolverRun], samples: Indices) -> Tensor:
        """The first perturbation of each row: zero, unless its run is a restart."""
        ledger = self._search.ledger
        clean = ledger.shard.clean[ledger.shard.index(samples)]
        if not any(run.restart for run in runs):
            return torch.zeros_like(clean)
        box = ledger.shard.domain.box(clean)
        lower, upper = box.lower.cpu().numpy(), box.upper.cpu().numpy()
        starts = np.zeros_like(lower)
        for row, (run, sample) in enumerate(zip(runs, samples.tolist(), strict=True)):
            if run.restart:
                rng = self._search.random_stream(run.name, sample)
                radius = self._radius or self._radii[sample]
                starts[row] = ledger.norm.draw(rng, radius, lower[row], upper[row])
        return box.clip_(torch.from_numpy(starts).to(clean.device))

    @cached_property
    def _radii(self) -> list[float]:
        """From one gradient that all restarts share, so that no run depends on another's results."""
        search, shard, norm = self._search, self._search.ledger.shard, self._search.ledger.norm
        scratch, radii = Ledger(shard, norm, budget=2), []
        with search.outside_budget("probe"):
            for samples in in_batches(np.arange(len(shard)), search.batch_rows):
                oracle = Oracle(search.classifier, scratch, samples)
                reply = oracle.query(torch.zeros_like(oracle.clean), losses.margin)
                step = norm.step_to_plane(reply.gradient, -reply.margin, oracle.box)
                reaches = -total(step * reply.gradient) >= 0.999 * reply.margin
                oracle.close("restart")
                reaches &= shard.index(scratch.tallies["live_gradients"][samples]).view(-1, 1) > 0
                radii += torch.where(reaches, norm.size(step), oracle.diameter / 20).view(-1).tolist()
        return radii


@dataclass
class Tiers(Ensemble):
    file: TierFile
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """Of its solvers. They go to the workers with it, since a worker may not know their names."""

    def __post_init__(self) -> None:
        for name in {run.solver for runs in self.file.norms.values() for run in runs} - self.recipes.keys():
            self.recipes[name] = recipe_named(name)
        self.name, self.norms, first_tier = self.file.name, tuple(self.file.norms), self.file.tiers[0]
        firsts = (next(segments_between(self, norm, 2**31, 0, MAX_BUDGET)) for norm in self.norms)
        ten_steps = 10 * QUERIES_PER_STEP * max(len(segment.runs) for segment in firsts)
        self.least_budget = min(ten_steps, max(first_tier, 20))
        self.default_budget = max(first_tier, self.least_budget)

    def definition(self, norm: str) -> str:
        if norm not in self.norms:
            raise InputError(f"The ensemble {self.name} has no runs for {norm}. Use {', '.join(self.norms)}.")
        runs = [(run.solver, run.target, run.restart, run.queries) for run in self.file.norms[norm]]
        return repr((self.file.steps, runs)) + "".join(self.recipes[run[0]].identity for run in runs)

    def spend(self, search: Search) -> None:
        ledger, starts = search.ledger, RestartPoints(search)
        norm, classes = ledger.norm.name, ledger.shard.logits.shape[1]
        for segment in segments_between(self, norm, classes, search.earlier_budget, ledger.budget):
            solver = segment.recipe.by_norm[norm](self.file.run_queries // segment.queries_per_step)
            for run in segment.runs:
                if segment.steps.start and run.name not in search.paused:
                    _replay(search, solver, run, segment, starts)
            _run_segment(search, solver, segment, starts)


def _replay(
    search: Search, solver: Solver[Any], run: SolverRun, segment: Segment, starts: RestartPoints
) -> None:
    """Rebuild the state of a run that was too large to store. Its queries were charged the first time."""
    earlier = replace(segment, runs=(run,), queries=range(segment.queries.start), unfinished=frozenset({run}))
    scratch = Ledger(search.ledger.shard, search.ledger.norm, budget=segment.queries.start)
    scratch.distance[:] = search.ledger.distance
    _run_segment(replace(search, ledger=scratch), solver, earlier, starts)
    search.overhead["replay"] += int(scratch.spent.sum())


def _run_segment(search: Search, solver: Solver[Any], segment: Segment, starts: RestartPoints) -> None:
    shard, random_start = search.ledger.shard, segment.recipe.random_start
    run_of_row, samples, saved = _rows_of(search, segment)
    ranks = np.array([run.target for run in segment.runs])[run_of_row]
    targets = shard.rivals()[shard.index(samples), shard.index(ranks - 1)] if segment.runs[0].target else None
    marks = None if search.trajectories is None else _Marks(search, segment, run_of_row, samples)

    kept: list[dict[str, Tensor]] = []
    for rows in in_batches(np.arange(len(samples)), search.batch_rows):
        index = shard.index(rows)
        aims = None if targets is None else targets[index, None]
        oracle = search.oracle(samples[rows], aims)
        if saved is None:
            start = starts.of([segment.runs[k] for k in run_of_row[rows]], samples[rows])
            state = solver.init(loop.with_random_start(search, random_start, samples[rows], start), oracle)
        else:
            fields = take_rows(saved, index)
            oracle.best = Best(fields.pop("best_distance"), fields.pop("best_point"))
            kind = type(solver.init(torch.zeros_like(oracle.clean), oracle))
            names = {stored: name for name, stored in getattr(kind, "stored_names", {}).items()}
            state = kind(**{names.get(stored, stored): values for stored, values in fields.items()})
        batch = Batch(solver, segment.runs[0].solver, state, oracle, rows)
        advance(batch, segment.steps, marks)
        if segment.unfinished:
            best, names = batch.oracle.best, getattr(batch.state, "stored_names", {})
            fields = {names.get(name, name): values for name, values in vars(batch.state).items()}
            fields |= {"best_distance": best.distance, "best_point": best.point}
            kept.append(fields | {"row": shard.index(batch.rows)})

    if marks is not None:
        marks.file_by_run()
    if segment.unfinished:
        _pause(search, segment, kept, run_of_row, samples)


def _rows_of(search: Search, segment: Segment) -> tuple[Indices, Indices, dict[str, Tensor] | None]:
    """Each row's run and sample, and the rows' saved state if the segment continues earlier ones."""
    ledger = search.ledger
    # A trajectory shows what a run finds by itself, so it may not skip a sample that another has solved.
    wanted = ledger.open_samples() if search.trajectories is None else np.arange(len(ledger.shard))
    if segment.steps.start == 0:
        return np.repeat(np.arange(len(segment.runs)), len(wanted)), np.tile(wanted, len(segment.runs)), None
    paused = [search.paused.pop(run.name) for run in segment.runs]
    run_of_row = np.repeat(np.arange(len(paused)), [len(state["sample"]) for state in paused])
    if not len(run_of_row):
        return run_of_row, run_of_row, None
    saved = stack_rows([state for state in paused if len(state["sample"])])
    samples = saved.pop("sample").cpu().numpy()
    live = np.flatnonzero(np.isin(samples, wanted))
    return run_of_row[live], samples[live], take_rows(saved, ledger.shard.index(live))


def _pause(
    search: Search, segment: Segment, kept: list[dict[str, Tensor]], runs: Indices, samples: Indices
) -> None:
    index = search.ledger.shard.index
    state = stack_rows(kept) if kept else {"row": index(np.empty(0, np.int64))}
    rows = state.pop("row").cpu().numpy()
    state["sample"] = index(samples[rows])
    for position, run in enumerate(segment.runs):
        if run in segment.unfinished:
            search.paused[run.name] = take_rows(state, index(np.flatnonzero(runs[rows] == position)))


class _Marks:
    """Notes each row's best distance after every ten queries."""

    def __init__(self, search: Search, segment: Segment, run_of_row: Indices, samples: Indices) -> None:
        self._search, self._segment = search, segment
        shard = search.ledger.shard
        self._first = self._settled_by(segment.steps.start)
        count = self._settled_by(segment.steps.stop) - self._first
        self._marks = shard.clean.new_full((len(segment.runs), len(shard), count), torch.inf)
        self._slots = run_of_row * len(shard) + samples

    def __call__(self, batch: Batch, index: int) -> None:
        for mark in range(self._settled_by(index), self._settled_by(index + 1)):
            slots = self._search.ledger.shard.index(self._slots[batch.rows])
            self._marks.flatten(0, 1)[slots, mark - self._first] = batch.oracle.best.distance.view(-1)

    def _settled_by(self, steps: int) -> int:
        """The marks that fall before the end of the next step."""
        return steps and (self._segment.queries_per_step * (steps + 1) - 1) // QUERIES_PER_MARK

    def file_by_run(self) -> None:
        trajectories = self._search.trajectories
        assert trajectories is not None
        for run, marks in zip(self._segment.runs, self._marks, strict=True):
            earlier = trajectories.get(run.name, marks)[:, : self._first]
            trajectories[run.name] = torch.cat([earlier, marks], 1).cummin(1).values
