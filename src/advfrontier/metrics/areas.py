"""Areas under robustness curves, and the two optimality indices of "Adversarial Frontiers".

A distance is 0 for a clean error and infinite for a failure. The area under a curve up to a limit is
exactly the mean of the distances cut at that limit.
"""

import numpy as np

from advfrontier.metrics.curves import Floats


def upper_limit(frontier: Floats) -> float:
    return float(frontier[np.isfinite(frontier)].max(initial=0.0))


def area(distances: Floats, limit: float) -> float:
    return float(np.sort(np.minimum(distances, limit)).mean())  # sorted, so that order cannot round it


def aoi(distances: Floats, frontier: Floats) -> float:
    """The Attack Optimality Index: 1 on the frontier, and 0 for an attack that never succeeds."""
    return 1 - float(np.sort(aoi_losses(distances, frontier)).sum())


def aoi_losses(distances: Floats, frontier: Floats) -> Floats:
    """What each sample, on the last axis, takes off the AOI.

    If the frontier has one distance for all, as in l0 it may, there is no area to share out. The index
    is then the share of samples on which the attack reaches that distance.
    """
    limit = upper_limit(frontier)
    correct, best = frontier > 0, np.minimum(frontier, limit)
    if room := float(np.sort(limit - best[correct]).sum()):
        return np.where(correct, np.minimum(distances, limit) - best, 0) / room
    return (distances > frontier) / max(1, int(np.sum(correct & np.isfinite(frontier))))


def trapezoid_aoi(distances: Floats, frontier: Floats) -> float:
    """AttackBench's published form of the AOI, which scores a curve with few steps too high."""
    limit, known = upper_limit(frontier), frontier[np.isfinite(frontier)]
    whole = limit * np.count_nonzero(known) / max(len(known), 1)
    if not (room := whole - _trapezoids(known)):
        return aoi(distances, frontier)
    return float((whole - _trapezoids(np.minimum(distances, limit))) / room)


def _trapezoids(distances: Floats) -> float:
    radii = np.unique(distances)
    heights = 1 - np.searchsorted(np.sort(distances), radii, "right") / len(distances)
    return float(np.trapezoid(heights, radii))


def excess(distances: Floats, frontier: Floats) -> float:
    """The mean of `min(distance / frontier, 2) - 1` over the correctly classified samples."""
    distances, frontier = distances[frontier > 0], frontier[frontier > 0]
    ratios = np.divide(distances, frontier, out=np.ones_like(frontier), where=np.isfinite(frontier))
    return float(np.sort(np.minimum(ratios, 2)).mean() - 1) if len(ratios) else 0.0


def defence_limit(distances: Floats) -> float:
    """Where the areas of these `[models, samples]` end: at the frontier's largest finite distance.

    If one model is unbroken wherever another is correct, the frontier has none, and any model's serves.
    """
    return upper_limit(distances.max(0)) or upper_limit(distances) or 1.0


def doi(distances: Floats, frontier: Floats, limit: float) -> float:
    """The Defence Optimality Index. Where no model classifies anything correctly it is 0."""
    whole = area(frontier, limit)
    return area(distances, limit) / whole if whole else 0.0


def doi_bounds(lower: Floats, upper: Floats, limit: float) -> tuple[Floats, Floats]:
    """The least and the greatest DOI of each model, if its distances lie within these `[models, samples]`.

    The frontier is the models' own, so it moves with them. A model's DOI rises with each of its distances,
    and falls with each of the others'. Both ends can therefore be reached.

    >>> doi_bounds(np.array([[1.0], [3.0]]), np.array([[2.0], [4.0]]), limit=4)
    (array([0.25, 1.  ]), array([0.66666667, 1.        ]))
    """

    def against(own: Floats, others: Floats) -> Floats:
        frontiers = (np.maximum(row, np.delete(others, k, 0).max(0, initial=0)) for k, row in enumerate(own))
        return np.array([doi(row, frontier, limit) for row, frontier in zip(own, frontiers, strict=True)])

    return against(lower, upper), against(upper, lower)
