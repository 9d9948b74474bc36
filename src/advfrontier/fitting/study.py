"""The whole of `allocate`: run the pools, fit the tiers, and score them on models held out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from advfrontier.engine.evaluation import Request, check_request, run_evaluation
from advfrontier.engine.preparation import make_plan
from advfrontier.engine.schedule import SolverRun
from advfrontier.engine.tier_file import TierFile
from advfrontier.engine.tiers import Tiers
from advfrontier.errors import InputError, ModelError
from advfrontier.fitting.fit import QUERIES_PER_LEVEL, fit_tiers
from advfrontier.fitting.full_pool import full_pool
from advfrontier.fitting.scoring import budgets_to_score, rivals, score_of, scores_on
from advfrontier.fitting.trajectories import Trajectories
from advfrontier.frontiers.bench_folder import file_name
from advfrontier.frontiers.fit_scores import SCORES_NAME, FitScores, Score
from advfrontier.models.loading import default_name
from advfrontier.report.progress import Display
from advfrontier.run import Run
from advfrontier.runs.documents import write_document
from advfrontier.runs.folder import RunFolder

ENSEMBLE_NAME = "ensemble.json"


@dataclass(frozen=True)
class Study:
    fit: Sequence[Request]
    held_out: Sequence[Request]
    """Each has a model, its data, and the settings that all share."""
    tiers: Sequence[int]
    targets: int
    restarts: int
    out: Path
    display: Display

    def run(self) -> FitScores:
        norms = self._check()
        allocations, scores, budgets = {}, list[Score](), budgets_to_score(self.tiers)
        for norm in norms:
            whole = full_pool(norm, self.targets, self.restarts)
            runs = [SolverRun(run.solver, run.target, run.restart) for run in whole.norms[norm]]
            fit = [self._pool(request, norm, whole) for request in self.fit]
            allocations[norm] = tuple(fit_tiers(fit, runs, self.tiers))
            fitted = TierFile(
                format="advfrontier-ensemble",
                version=1,
                name="fitted",
                source=f"Fitted greedily to {', '.join(map(_name, self.fit))}.",
                tiers=tuple(self.tiers),
                norms=allocations,
            )
            files = rivals(fitted, fit, list(dict.fromkeys(run.solver for run in runs)))
            for request, pool in zip(self.fit, fit, strict=True):
                scores += scores_on(pool, _name(request), files, budgets, held_out=False)
            for request in self.held_out:
                pool = self._pool(request, norm, whole)
                scores += scores_on(pool, _name(request), files, budgets, held_out=True)
                scores += self._race_scores(request, pool, budgets)
        summary = FitScores(format="advfrontier-fit", version=1, tiers=tuple(self.tiers), scores=scores)
        write_document(self.out / ENSEMBLE_NAME, fitted, exclude_defaults=True)
        write_document(self.out / SCORES_NAME, summary)
        return summary

    def _check(self) -> tuple[str, ...]:
        """What can be refused is refused before hours are spent. Returns the norms."""
        if self.tiers[0] < QUERIES_PER_LEVEL:
            raise InputError(
                f"A tier of {self.tiers[0]} queries is too small. Give {QUERIES_PER_LEVEL} or more."
            )
        norms = make_plan(self.fit[0]).settings.norms
        names = [_name(request) for request in (*self.fit, *self.held_out)]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise InputError(
                f"Two models are called {min(repeated)}. A model is for fitting or held out, not both; "
                "if they differ, rename a file."
            )
        for request in (*self.fit, *self.held_out):
            check_request(replace(request, norms=norms))
        return norms

    def _pool(self, request: Request, norm: str, whole: TierFile) -> Trajectories:
        folder = RunFolder(self.out / "pools" / file_name(_name(request)) / norm)
        request = replace(request, norms=norm, attack=Tiers(whole), trajectories=True)
        self.display.say(
            f"The pool of {_name(request)} in {norm}: {whole.tiers[-1]:,} queries for each sample"
        )
        begun = folder.existing_manifest()
        for budget in [tier for tier in whole.tiers[:-1] if not begun or tier >= begun.budget] + [
            whole.tiers[-1]
        ]:
            run_evaluation(replace(request, budget=budget), folder, self.display)
        return Trajectories(_sound(Run(folder)), norm)

    def _race_scores(self, request: Request, pool: Trajectories, budgets: Sequence[int]) -> Iterator[Score]:
        name, norm = _name(request), pool.norm
        for budget in budgets:
            folder = RunFolder(self.out / "races" / file_name(name) / f"{norm}-{budget}")
            self.display.say(f"The race on {name} in {norm}, at {budget:,} queries")
            run_evaluation(replace(request, norms=norm, budget=budget), folder, self.display)
            yield score_of(_sound(Run(folder)).column(norm, "distance"), pool, name, "race", budget, True)


def _name(request: Request) -> str:
    return request.name or default_name(request.model)


def _sound(run: Run) -> Run:
    if not all(run.finished(norm).all() for norm in run.norms):
        raise ModelError(f"{run.folder.path}: {run.faults()[0]}")
    return run
