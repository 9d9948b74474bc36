"""Evaluating a candidate tier by tier, until it is plainly worse than a reference or has had as much."""

from collections.abc import Sequence
from dataclasses import replace

from advfrontier import progress
from advfrontier.engine.ensembles.tiers import Tiers
from advfrontier.engine.evaluation import run_evaluation
from advfrontier.engine.preparation import Plan, Request, make_plan, with_search_of
from advfrontier.metrics.ranking import CurveComparison, compare_curves
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run


def compare_in_tiers(
    request: Request, reference: Run, tiers: Sequence[int], folder: RunFolder
) -> list[CurveComparison]:
    """The verdicts of each tier that ran. `request` says what differs from the reference's settings."""
    request = with_search_of(reference, request)
    plan = make_plan(request)
    tiers = sorted(set(tiers)) or _default_tiers(plan, reference.manifest.budget)
    begun = manifest.budget if (manifest := folder.existing_manifest()) else 0
    found: list[CurveComparison] = []
    for budget in [tier for tier in tiers if tier >= begun] or [begun]:
        progress.say(f"The candidate at {budget:,} queries")
        run_evaluation(replace(request, budget=budget), folder)
        candidate = Run(folder)
        found += (latest := [compare_curves(candidate, reference, norm) for norm in plan.settings.norms])
        # More queries only lower a curve. A sample in error counts as broken, and so proves nothing.
        if all(verdict.curve == "below" for verdict in latest) and not inconclusive(candidate.findings()):
            break
    return found


def _default_tiers(plan: Plan, full: int) -> list[int]:
    if isinstance(plan.ensemble, Tiers):
        return [*(tier for tier in plan.ensemble.file.tiers if tier < full), full]
    # A race in two parts is weaker than one in one, so the second part is as long as the whole reference.
    first = full // 4
    return [first, first + full] if first >= plan.ensemble.least_budget else [full]
