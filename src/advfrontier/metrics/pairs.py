"""How models on the same samples differ: by resampling, and by where their curves cross."""

import numpy as np
from numpy.typing import NDArray

from advfrontier.metrics.curves import Floats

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
