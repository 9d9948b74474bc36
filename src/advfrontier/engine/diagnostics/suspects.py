"""Which samples' results are challenged: half that look suspect, and half at random from every class."""

from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.models.ledger import Indices
from advfrontier.run import Run
from advfrontier.runs.status import Status


def choose_probes(run: Run, norm: str, most: int, attempt: int) -> tuple[Indices, Floats]:
    """Their positions in order, and how many samples each stands for.

    They come from the samples that a focus leaves robust, or else from all that have a point.
    """
    if (focus := run.focus(norm)) is None:
        candidates = np.flatnonzero(run.column(norm, "status") == Status.BROKEN)
    else:
        candidates = np.flatnonzero(run.robust_distances(norm) > ON_THE_BALL * focus)
    if len(candidates) <= most:
        return candidates, np.ones(len(candidates))
    rng = np.random.default_rng([run.manifest.settings.seed, attempt])
    rankings = [
        candidates[np.argsort(-signs[candidates], kind="stable")] for signs in _warning_signs(run, norm)
    ]
    ranked = dict.fromkeys(
        chain.from_iterable(zip(*(ranking[:most].tolist() for ranking in rankings), strict=True))
    )
    # The first suspects keep their points, so a later attempt turns to others.
    suspects = np.array(list(islice(ranked, most // 2 * (1 + (attempt > 0)))), np.int64)
    suspects = rng.permutation(suspects)[: most // 2]
    others = _across_classes(rng.permutation(np.setdiff1d(candidates, suspects)), run.clean.label)
    others = others[: most - len(suspects)]
    ids = np.sort(np.concatenate([suspects, others]))
    return ids, np.where(np.isin(ids, suspects), 1.0, (len(candidates) - len(suspects)) / len(others))


def _across_classes(shuffled: Indices, labels: NDArray[np.int64]) -> Indices:
    """Reordered so that any first part has each class in about its own share."""
    own = labels[shuffled]
    by_class = np.argsort(own, kind="stable")
    _, first, counts = np.unique(own[by_class], return_index=True, return_counts=True)
    turns = np.arange(len(own)) - first.repeat(counts)
    offsets = (by_class[first] + 0.5) / len(own) * counts % 1
    return shuffled[
        by_class[np.argsort((turns + offsets.repeat(counts)) / counts.repeat(counts), kind="stable")]
    ]


def _warning_signs(run: Run, norm: str) -> list[Floats]:
    """Each is the larger, the likelier it is that a sample's search fell short."""
    distances, margins = run.column(norm, "distance"), _clean_margins(run)
    with np.errstate(all="ignore"):
        if run.manifest.settings.fixed_radius:
            return [-margins]
        history = list(run.by_queries(norm).items())
        halfway = [found for queries, found in history if 2 * queries <= run.manifest.budget] or [distances]
        signs = [distances / margins, halfway[-1] / distances, distances]
        signs = signs if run.focus(norm) is None else [-distances, signs[0]]
    return [np.nan_to_num(sign, nan=0) for sign in signs]


def _clean_margins(run: Run) -> Floats:
    margins = np.ones(run.manifest.data.samples)
    for rows, logits in zip(run.manifest.shards(), run.stored(None, "logits"), strict=True):
        if logits is not None:
            leading = np.partition(logits, -2, axis=1)[:, -2:]
            margins[rows.start : rows.stop] = leading[:, 1] - leading[:, 0]
    return margins
