"""Searching a table's samples again with a column immutable, to find what protecting that column gains.

Each search is an ordinary run, with the first run's settings, on the samples whose points use the column.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier import progress
from advfrontier.config.quantities import Radius
from advfrontier.engine.attack_class import AllClasses, places_of_starts
from advfrontier.engine.evaluation import problem_of, run_evaluation
from advfrontier.engine.preparation import Request, prepare, request_for
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, TimeUpError
from advfrontier.metrics.changes import Changes, Places, TableColumn, free_columns, has_point, points_of
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.metrics.gains import radii_in
from advfrontier.progress import Deadline
from advfrontier.runs.findings import Finding, inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.hardening import ColumnSearch, HardenedDistances, results_digest
from advfrontier.runs.run import Run
from advfrontier.runs.store import DamagedRecordError
from advfrontier.runs.table import NO_CLASS, as_float32
from advfrontier.threats.domain import domain_of
from advfrontier.threats.goal import Goal, margin_of
from advfrontier.threats.norms import norms_on
from advfrontier.watchdog import enforced

Flags = NDArray[np.bool_]
Names = tuple[str, ...]
"""Of columns that are made immutable together."""

_REVERTED_ROWS = 4096
_LEAST_POINTS = 8
_NOT_BEGUN = Finding(
    check="unfinished",
    message="the search is unfinished, so it shows no gain.",
    next_step="Run the same command again.",
)


def with_immutable(features: Sequence[int], problem: Problem) -> Problem:
    """The model is not examined again, since the new domain lies within the old. A worker repeats this."""
    spec, kept = problem.data.domain, {"may_fill": False, "may_blank": False}
    missing = tuple(one.model_copy(update=kept) if one.feature in features else one for one in spec.missing)
    immutable = tuple(sorted({*spec.immutable, *features}))
    data = problem.data.model_copy(
        update={"domain": spec.model_copy(update={"immutable": immutable, "missing": missing})}
    )
    domain = domain_of(data.domain, data.shape, problem.classifier.model.device)
    origin = replace(problem.origin, wraps=(*problem.origin.wraps, partial(with_immutable, features)))
    return replace(problem, domain=domain, data=data, origin=origin)


def harden_run(
    request: Request,
    run: Run,
    columns: Sequence[str] | int,
    together: bool,
    radii: Sequence[Radius],
    deadline: Deadline,
) -> list[Names]:
    """For these columns, or for so many of the most used. Returns those of each search."""
    if any(finding.check == "unfinished" for finding in run.findings()):
        raise InputError(f"{run.folder.path} is unfinished. Run the same evaluation again first.")
    request = request_for(run, request)
    with problem_of(request, None) as problem, run.folder.locked():
        request = replace(request, model=problem, defence=None, name=run.manifest.model.name)
        with enforced(deadline), progress.phase("Checking the earlier results"):
            if results_digest(Run(run.folder)) != results_digest(run):
                raise InputError(f"Another process has just written to {run.folder.path}. Try again.")
            prepare(request, problem, run.folder)  # which refuses another model
            hardener = Hardener(request, run)
            asked = [norm for norm in run.norms if radii_in(run, norm, radii)] or run.norms
            reach = {norm: max(radii_in(run, norm, radii), default=None) for norm in asked}
            names = hardener.most_used(reach, columns) if isinstance(columns, int) else columns
        if not names:
            raise InputError(f"{run.folder.path} has no adversarial point, so there is nothing to harden.")
        in_order = tuple(name for name in free_columns(run.manifest) if name in names)
        groups: list[Names] = [in_order] if together else [(name,) for name in names]
        hardener.harden(groups, radii, partial(run_evaluation, deadline=deadline))
    return groups


def _problems_in(run: Run, norm: str) -> list[Finding]:
    return inconclusive(run.findings([norm]))


@dataclass(frozen=True)
class Hardener:
    request: Request
    """One that resumes the run. Its model is the open problem."""
    run: Run
    others: Sequence[Run] = ()
    """Further runs on the same samples, whose points count too."""
    problems_in: Callable[[Run, str], Sequence[Finding]] = _problems_in
    """Why a search is inconclusive in a norm."""

    @property
    def _problem(self) -> Problem:
        problem: Problem = self.request.model
        return problem

    @cached_property
    def _columns(self) -> dict[str, TableColumn]:
        return free_columns(self.run.manifest)

    def most_used(self, radii: Mapping[str, float | None], count: int) -> list[str]:
        """By their shares in these norms, of the points within each radius, or of all if it has none."""
        if not count:
            return []
        runs, scores = [self.run, *self.others], Counter[str]()
        for norm, eps in radii.items():
            eps = eps if any(has_point(run, norm, eps).any() for run in runs) else self.run.focus(norm)
            shares = {use.column: use.share for use in Changes.of(runs, norm, eps).usage()}
            scores.update((norm == "linf" and self._shares_of_margin(norm, eps)) or shares)
        return [name for name, score in scores.most_common() if score > 0 and name in self._columns][:count]

    def _shares_of_margin(self, norm: str, eps: float | None) -> dict[str, float]:
        """By column, of the margin that the model regains when that alone is put back.

        In linf a network's point moves every column equally far, so the distance cannot tell them apart.
        """
        problem, run, names = self._problem, self.run, list(self._columns)
        samples = np.flatnonzero(has_point(run, norm, eps))
        most, device = max(_LEAST_POINTS, _REVERTED_ROWS // len(names)), problem.classifier.model.device
        if not len(samples := samples[:: max(1, -(-len(samples) // most))]):
            return {}
        clean, points = as_float32(run.inputs(samples.tolist())), run.points(norm, samples.tolist())
        targets = None if problem.targets is None else torch.from_numpy(problem.targets[samples, None])
        goal = Goal(problem.data.goal, torch.from_numpy(problem.labels[samples, None]), targets)

        def margins(reverted: list[int]) -> Floats:
            tried = points.copy()
            tried[:, reverted] = clean[:, reverted]
            logits = problem.classifier.true_logits(
                torch.from_numpy(tried).to(device), run.manifest.layout.batch_rows
            )
            return margin_of(goal.view(logits.cpu()), goal.defended).view(-1).double().numpy()

        regained = np.stack([margins(self._columns[name].all_features) for name in names]) - margins([])
        regained = np.nan_to_num(regained, posinf=0).clip(0)
        shares = (regained / np.maximum(regained.sum(0), 1e-30)).mean(1)
        return {name: float(share) for name, share in zip(names, shares, strict=True) if share > 0}

    def harden(
        self, groups: Sequence[Names], radii: Sequence[Radius], search: Callable[[Request, RunFolder], None]
    ) -> HardenedDistances:
        """Run or resume a search for each group, and store the results beside those of earlier groups."""
        run, earlier = self.run, list[Names]()
        with suppress(DamagedRecordError):
            if stored := HardenedDistances.read(run):
                earlier = [one.columns for one in stored.searches if set(one.columns) <= self._columns.keys()]
        run.folder.remove_searches(but_of=self._digest)
        searches = {group: self._planned(group) for group in (*earlier, *groups)}
        for group in groups:
            if (one := searches[group]).is_needed:
                progress.say(f"With {' + '.join(group)} immutable: {len(one.samples):,} samples.")
                problem = with_immutable(one.features, _part_of(self._problem, one.samples))
                with suppress(TimeUpError):
                    search(replace(self.request, model=problem, replaces=True), one.folder)
        runs = {group: _opened(one.folder) for group, one in searches.items() if one.is_needed}
        sources = [(one, np.arange(run.manifest.data.samples)) for one in (run, *self.others)]
        sources += [(found, searches[group].samples) for group, found in runs.items() if found]
        nearest = self._nearest_without(list(searches), sources)
        results = [self._result(one, runs.get(group), nearest[group]) for group, one in searches.items()]
        summaries, distances = tuple(one for one, _ in results), tuple(one for _, one in results)
        (hardened := HardenedDistances(self._digest, tuple(radii), summaries, distances)).write(run)
        return hardened

    @cached_property
    def _digest(self) -> str:
        return results_digest(self.run)

    @cached_property
    def _changes(self) -> dict[str, Changes]:
        """By norm. Beyond its focus, a run has no result that a search could change."""
        return {norm: Changes.of([self.run], norm, self.run.focus(norm)) for norm in self.run.norms}

    def _planned(self, group: Names) -> "_Search":
        uses = {}
        for norm, changes in self._changes.items():
            places = [place for place, one in enumerate(changes.columns) if one.name in group]
            uses[norm] = np.zeros(self.run.manifest.data.samples, bool)
            uses[norm][changes.sample[np.isin(changes.column, places)]] = True
            uses[norm] &= self.run.finished(norm)
        features = sorted(feature for name in group for feature in self._columns[name].all_features)
        folder = self.run.folder.search_folder(
            self._digest, hashlib.sha256(repr(features).encode()).hexdigest()
        )
        return _Search(group, features, uses, folder, leaves_any=bool(self._columns.keys() - set(group)))

    def _nearest_without(
        self, groups: Sequence[Names], sources: Sequence[tuple[Run, Places]]
    ) -> dict[Names, dict[str, Floats]]:
        """By group and norm, the least distance of any verified point that leaves those columns alone."""
        data = self.run.manifest.data
        norms = {name: norm for name, norm in norms_on(data).items() if name in self.run.norms}
        nearest = {group: {name: np.full(data.samples, np.inf) for name in norms} for group in groups}
        for samples, clean, points in _all_points(sources):
            change = self._problem.domain.change(points, clean)
            sizes = {name: norm.size(change).view(-1).numpy() for name, norm in norms.items()}
            for group in groups:
                avoids = np.all([self._columns[name].is_kept(clean, points) for name in group], 0)
                for name, size in sizes.items():
                    np.minimum.at(nearest[group][name], samples[avoids], size[avoids])
        return nearest

    def _result(
        self, search: "_Search", found: Run | None, nearest: Mapping[str, Floats]
    ) -> tuple[ColumnSearch, dict[str, Floats]]:
        """A sample gains nothing unless its search has finished."""
        distances, problems = {}, dict[str, tuple[Finding, ...]]()
        unbroken = dict.fromkeys(search.uses, 0)
        for norm, uses in search.uses.items():
            own, problems[norm] = self.run.robust_distances(norm), ()
            if not search.leaves_any:
                own[uses] = np.inf
            elif found is None:
                problems[norm] = (_NOT_BEGUN,) if uses.any() else ()
            elif uses.any():
                is_new = uses[search.samples] & found.finished(norm)
                own[search.samples[is_new]] = found.column(norm, "distance")[is_new]
                is_open = np.isinf(np.minimum(own, nearest[norm])[search.samples]) & is_new
                unbroken[norm] = int(np.sum(is_open & ~np.isinf(found.certified(norm))))
                problems[norm] = tuple(self.problems_in(found, norm))
            # Measuring a point again may round otherwise, and that is no nearer point.
            distances[norm] = np.where(ON_THE_BALL * nearest[norm] < own, nearest[norm], own)
        counts = {norm: int(uses.sum()) for norm, uses in search.uses.items()}
        summary = ColumnSearch(columns=search.columns, problems=problems, samples=counts, unbroken=unbroken)
        return summary, distances


@dataclass(frozen=True)
class _Search:
    columns: Names
    features: Sequence[int]
    uses: Mapping[str, Flags]
    """By norm, whether each sample's point uses the columns."""
    folder: RunFolder
    leaves_any: bool
    """Whether the attacker has any other column."""

    @cached_property
    def samples(self) -> Places:
        return np.flatnonzero(np.any(list(self.uses.values()), 0))

    @property
    def is_needed(self) -> bool:
        return self.leaves_any and len(self.samples) > 0


def _part_of(problem: Problem, samples: Places) -> Problem:
    """A search without gradients starts from rows of other classes, which these samples alone may lack."""
    if problem.all_classes is None and len(samples) < len(problem.samples):
        starts = places_of_starts(NO_CLASS, problem.labels, len(samples))
        problem = replace(problem, all_classes=AllClasses.of(problem.samples, problem.labels, starts))
    return problem.taking(samples)


def _opened(folder: RunFolder) -> Run | None:
    with suppress(DamagedRecordError):
        return Run(folder) if folder.existing_manifest() else None
    return None


def _all_points(
    sources: Sequence[tuple[Run, Places]],
) -> Iterator[tuple[Places, NDArray[np.float32], NDArray[np.float32]]]:
    """Each source is a run, and the place of each of its samples in the first run."""
    for run, places in sources:
        for norm in run.norms:
            for samples, raw, points in points_of(run, norm, np.flatnonzero(has_point(run, norm))):
                yield places[samples], as_float32(raw), points
