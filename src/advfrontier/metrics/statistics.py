"""Intervals and tests.

The robustness difference index, RDI (Song et al., 2025).
"""

from collections.abc import Collection, Mapping
from statistics import fmean

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.metrics.curves import Floats
from advfrontier.runs.risks import Estimate

_NEAR = 0.03
"""Dai et al. (2023) compare threats whose reference accuracies differ by less than this."""


def clopper_pearson(successes: float, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    tail, failures = (1 - confidence) / 2, trials - successes
    low = float(scipy.stats.beta.ppf(tail, successes, failures + 1)) if successes > 0 else 0.0
    return low, float(scipy.stats.beta.ppf(1 - tail, successes + 1, failures)) if failures > 0 else 1.0


def share(successes: float, trials: int) -> Estimate:
    """With the Clopper-Pearson interval."""
    low, high = clopper_pearson(successes, trials)
    return Estimate(value=successes / trials, low=low, high=high, samples=trials)


def security_score(clean: float, union: float, certified: float | None) -> float:
    return 100 * (0.4 * clean + 0.4 * union + 0.2 * (certified or 0))


def competitiveness(own: Mapping[str, float], reference: Mapping[str, float]) -> dict[str, float]:
    """The four ratios of Dai et al. (2023), in percent."""
    ratios = [own[name] / reference[name] for name in reference]
    return {
        "average": 100 * fmean(ratios),
        "worst": 100 * min(ratios),
        "pooled_average": 100 * sum(own[name] for name in reference) / sum(reference.values()),
        "pooled_worst": 100 * min(own[name] for name in reference) / min(reference.values()),
    }


def stability(
    own: Mapping[str, float], reference: Mapping[str, float], seen: Collection[str]
) -> float | None:
    """Their stability constant. None if no threat is about as hard as one that training saw."""
    slopes = [
        abs(own[known] - own[other]) / gap
        for known in seen
        for other in reference
        if 0 < (gap := round(abs(reference[known] - reference[other]), 12)) < _NEAR
    ]
    return max(slopes, default=None)


def paired_fall(lost: int, gained: int) -> float:
    """McNemar's exact test, one-sided."""
    return float(scipy.stats.binom.sf(lost - 1, lost + gained, 0.5)) if lost else 1.0


def unpaired_fall(before: int, of: int, after: int, now_of: int) -> float:
    """Fisher's exact test, one-sided."""
    return float(scipy.stats.fisher_exact([[before, of - before], [after, now_of - after]], "greater").pvalue)


RESAMPLES = 2000
_TAIL = 0.025
_RESAMPLES_AT_ONCE = 50


def resampled_ratios(parts: Floats, whole: Floats) -> Floats:
    """`[resamples, models]` ratios of each row's sum to that of `whole`, all on the same draws of samples."""
    table = np.vstack([parts, whole])
    # Samples go into an order of their own, so that the order in which they came changes nothing.
    by_area = np.argsort(np.sort(table, axis=1).sum(1), kind="stable")
    table = table[:, np.argsort(np.sqrt(np.arange(2, len(table) + 2)) @ table[by_area])]
    rng, samples, sums = np.random.default_rng(0), len(whole), []
    counts = np.empty((_RESAMPLES_AT_ONCE, samples))
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        for row in counts:
            row[:] = np.bincount(rng.integers(samples, size=samples), minlength=samples)
        sums.append(counts @ table.T)
    totals = np.concatenate(sums)
    ratios: Floats = totals[:, :-1] / np.where(totals[:, -1:] > 0, totals[:, -1:], np.inf)
    return ratios


def interval(resampled: Floats) -> Floats:
    """The central 95% along the first axis, as its two ends."""
    return np.quantile(resampled, [_TAIL, 1 - _TAIL], axis=0)


def surely_ahead(resampled: Floats) -> NDArray[np.bool_]:
    """Entry `[a, b]` says that the 95% interval of a's lead over b lies above 0."""
    leads = [(column[:, None] > resampled + 1e-12).mean(0) for column in resampled.T]
    return np.array(leads) > 1 - _TAIL


def ahead_somewhere(ordered: Floats, by: int) -> NDArray[np.bool_]:
    """Entry `[a, b]` says that at some radius a keeps at least `by` more samples robust than b.

    Each row of `ordered` is one model's sorted distances.
    """
    lower, upper = ordered[:, : ordered.shape[1] - by + 1], ordered[:, by - 1 :]
    return np.array([(row > upper).any(1) for row in lower])


def places(scores: Floats) -> NDArray[np.int64]:
    """Ranks from 1 for the highest score along the first axis. Equal scores share the better rank."""
    ahead: NDArray[np.int64] = (scores[None] > scores[:, None]).sum(1)
    return ahead + 1


def kendall_tau(first: Floats, second: Floats) -> float | None:
    """Tau-b, or None where either side ranks all models alike."""
    from scipy.stats import kendalltau  # slow to import

    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    return float(kendalltau(first, second).statistic)


def rdi(outputs: Floats, classes: NDArray[np.int64]) -> float | None:
    """From -1 to 1: how far the classes' centres lie apart, against their spread. None with one class."""
    groups = [outputs[classes == one].astype(np.float64) for one in np.unique(classes)]
    if len(groups) < 2:
        return None
    centres = np.array([group.mean(0) for group in groups])
    within = np.mean([np.linalg.norm(group - group.mean(0), axis=1).mean() for group in groups])
    between = np.linalg.norm(centres - centres.mean(0), axis=1).mean()
    return float((between - within) / max(between, within, 1e-300))
