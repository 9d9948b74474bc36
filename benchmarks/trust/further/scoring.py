"""The default evaluation of each model, beside reference points that fool the same model."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import advfrontier as af
from benchmarks.measuring import print_table
from benchmarks.trust.further import defences, everyday
from benchmarks.trust.further.case import Case, sizes
from benchmarks.trust.further.references import reference_points

CASES = {case.name: case for case in (*defences.CASES, *everyday.CASES)}

_CHOICE = "FURTHER_CASES"


@dataclass(frozen=True)
class CaseScore:
    verdict: str
    """The evaluation's own, or "refused" or "crashed"."""
    seconds: float
    tight: bool = False
    mean: float = torch.nan
    worst: float = torch.nan
    samples: int = 0
    remark: str = ""


def score_case(case: Case) -> CaseScore:
    """Tight: the mean ratio to the reference is at most 1.05, and under an eighth are over 1.5."""
    with warnings.catch_warnings(action="ignore"):
        problem = case.problem()
        reference = reference_points(case, problem)
        start = time.process_time()
        try:
            result = af.evaluate(problem.model, (problem.x.clone(), problem.y), [case.norm])
        except Exception as error:
            verdict = "refused" if isinstance(error, af.InputError | af.ModelError) else "crashed"
            remark = " ".join(f"{type(error).__name__}: {error}".split())[:100]
            return CaseScore(verdict, time.process_time() - start, remark=remark)
        seconds = time.process_time() - start
        found = torch.tensor(result.distances(case.norm))
        points = torch.as_tensor(result.adversarials(case.norm))
        fooled = problem.fooled(torch.where(points.isfinite(), points, problem.x))
        if not fooled[found.isfinite()].all():
            return CaseScore(result.verdict, seconds, remark="some of its points do not fool the model")
        least = sizes(reference - problem.x, case.norm)
        ratios = (found / least)[problem.fooled(reference) & (found > 0) & (least > 0)]
    if len(ratios) < 4:
        return CaseScore(result.verdict, seconds, samples=len(ratios), remark="too few samples to compare")
    tight = bool(ratios.mean() <= 1.05 and (ratios > 1.5).double().mean() < 1 / 8)
    return CaseScore(result.verdict, seconds, tight, float(ratios.mean()), float(ratios.max()), len(ratios))


def further() -> None:
    """FURTHER_CASES chooses cases by name, with commas between."""
    names = os.environ.get(_CHOICE, "").replace(",", " ").split() or list(CASES)
    if unknown := sorted(set(names) - set(CASES)):
        sys.exit(f"{_CHOICE} has unknown cases: {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    scores = []

    def rows() -> Iterator[tuple[object, ...]]:
        for name in names:
            scores.append(one := score_case(CASES[name]))
            figures = f"{one.mean:.2f}", f"{one.worst:.2f}", one.samples, f"{one.seconds:.1f}"
            yield name, CASES[name].norm, one.verdict, "tight" if one.tight else "loose", *figures, one.remark

    headings = "Case", "Norm", "Verdict", "Result", "Mean ratio", "Worst", "Samples", "CPU seconds", "Remark"
    print_table(headings, rows())
    trusted = [one.tight for one in scores if one.verdict == "trusted"]
    others = ", ".join(
        f"{sum(one.verdict == verdict for one in scores)} {verdict}"
        for verdict in ("inconclusive", "refused", "crashed")
    )
    print(
        f"\nOf {len(scores)}: {sum(trusted)} trusted and tight, "
        f"{trusted.count(False)} trusted but loose, {others}; "
        f"{sum(one.seconds for one in scores):.0f} CPU seconds."
    )
