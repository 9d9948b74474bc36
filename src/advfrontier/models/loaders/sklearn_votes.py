"""Differentiable scores for classifiers that count votes: of nearest neighbours, or of pairs of classes.

A count is flat, so it is replaced by order statistics. `support[row, c, m - 1]` is a continuous number that
is positive exactly if class c has at least m votes. Class c outvotes the winner w if, for some m, c has m
votes and w has not, which is the sign of

    max over m of min(support[c, m], -support[w, m]).

That is the score of c, and the winner's is 0. So the argmax is the vote's, and the margin reaches 0 at the
real boundary.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.loaders.sklearn_transformers import Map, UnsupportedError, chained, tensor

_BLOCK_POINTS = 4096
"""Distances are computed to so many training points at a time, which bounds the memory that they take."""
_ORDERS = {
    **dict.fromkeys(("manhattan", "cityblock", "l1"), 1.0),
    **dict.fromkeys(("euclidean", "l2", "sqeuclidean", "cosine", "seuclidean", "mahalanobis"), 2.0),
    **dict.fromkeys(("chebyshev", "infinity"), torch.inf),
}


def _of(values: Tensor, winner: Tensor) -> Tensor:
    """Each row's entry for its winner, with an axis of classes of length 1."""
    return values.take_along_dim(winner.view(-1, *[1] * (values.ndim - 1)), 1)


def plurality_scores(support: Tensor, tie_break: Tensor | None = None) -> Tensor:
    """A tie in votes goes to the higher `tie_break`, or without one to the first class."""
    votes = (support.detach() > 0).sum(2)
    if tie_break is None:
        winner = votes.argmax(1, keepdim=True)
    else:
        is_behind = votes < votes.amax(1, keepdim=True)
        winner = tie_break.detach().masked_fill(is_behind, -torch.inf).argmax(1, keepdim=True)
    lacking = -_of(support, winner)
    outvotes = support.minimum(lacking).amax(2)
    draws = torch.cat([support[..., :-1].minimum(lacking[..., 1:]), support[..., -1:]], 2).amax(2)
    if tie_break is None:
        scores = draws.where(torch.arange(support.shape[1]) < winner, outvotes)
    else:
        scores = outvotes.maximum(draws.minimum(tie_break - _of(tie_break, winner)))
    return scores.scatter(1, winner, 0.0)


def against_others(pairs: Tensor, classes: int) -> Tensor:
    """From the decisions on (0, 1), (0, 2), ..., positive for the first, to each class's against the rest."""
    first, second = torch.triu_indices(classes, classes, 1)
    index = torch.empty(classes, classes - 1, dtype=torch.long)
    index[first, second - 1] = torch.arange(len(first))
    index[second, first] = torch.arange(len(first)) + len(first)
    return torch.cat([pairs, -pairs], 1)[:, index]


def one_against_one_scores(pairs: Tensor, classes: int, break_ties: bool) -> Tensor:
    """With `break_ties`, a tie goes to the class with the largest sum of decisions."""
    decisions = against_others(pairs, classes)
    support = decisions.sort(2, descending=True).values
    return plurality_scores(support, decisions.sum(2) if break_ties else None)


def neighbour_scores(estimator: Any) -> Map:
    """For a fitted `KNeighborsClassifier`."""
    if estimator.weights not in (None, "uniform", "distance") or estimator.outputs_2d_:
        raise UnsupportedError("neighbours with weights of their own, or several outputs")
    embed, order, power = _metric(estimator.effective_metric_, estimator.effective_metric_params_)
    labels, k = np.asarray(estimator._y), estimator.n_neighbors
    members = [embed(tensor(estimator._fit_X[labels == label])) for label in range(len(estimator.classes_))]
    searches = [_nearest(points, k, order) for points in members]
    exists = torch.arange(k) < torch.tensor([len(points) for points in members])[:, None]

    def scores(x: Tensor) -> Tensor:
        x = embed(x)
        distances = torch.stack([search(x) for search in searches], 1)
        if not all(len(points) >= k for points in members):  # the missing ones are put too far to vote
            distances = distances.where(exists, 2 * distances.amax((1, 2), keepdim=True))
        if estimator.weights == "distance" and k > 1:
            return _weighted_scores(distances.clamp_min(1e-30) ** (power / 2 if order == 2 else power))
        return plurality_scores(_support(distances))

    return scores


def squared_distances(points: Tensor) -> Map:
    centre = points.mean(0)  # or the expanded square would lose the digits of data far from 0
    centred = points - centre
    lengths = centred.square().sum(1)

    def distances(x: Tensor) -> Tensor:
        x = x - centre
        return torch.addmm(lengths, x, centred.T, alpha=-2) + x.square().sum(1, keepdim=True)

    return distances


def _nearest(points: Tensor, k: int, order: float) -> Map:
    """The k least distances in rising order, and 0 for any that are missing.

    Euclidean ones are squared, since the difference of two is then linear in the input.
    """
    blocks = [
        squared_distances(block) if order == 2 else partial(torch.cdist, x2=block, p=order)
        for block in points.split(_BLOCK_POINTS)
    ]

    def least(distances: Tensor) -> Tensor:
        return distances.topk(min(k, distances.shape[1]), largest=False).values

    def search(x: Tensor) -> Tensor:
        return F.pad(least(torch.cat([least(block(x)) for block in blocks], 1)), (0, max(k - len(points), 0)))

    return search


def _metric(name: Any, settings: dict[str, Any]) -> tuple[Map, float, int]:
    """The metric is a multiple of `|f(a) - f(b)|_p ** power`. Gives f, p and the power."""
    order = float(settings.get("p", 2)) if name in ("minkowski", "p") else _ORDERS.get(name, 0)
    if order < 1:
        raise UnsupportedError(f"the metric {name}")
    if name == "cosine":
        return F.normalize, order, 2
    if name == "mahalanobis":
        inverse = tensor(settings["VI"]) if "VI" in settings else tensor(settings["V"]).inverse()
        values, vectors = torch.linalg.eigh((inverse + inverse.T) / 2)
        root = vectors * values.clamp_min(0).sqrt()
        return (lambda x: x @ root), order, 1
    if name == "seuclidean" or settings.get("w") is not None:
        scale = (
            tensor(settings["V"]).rsqrt() if name == "seuclidean" else tensor(settings["w"]) ** (1 / order)
        )
        return (lambda x: x * scale), order, 1
    return chained(), order, 2 if name == "sqeuclidean" else 1


def _support(distances: Tensor) -> Tensor:
    """A class has m of the k neighbours if its m-th point is nearer than the others' (k + 1 - m)-th."""
    _, classes, k = distances.shape
    flat = distances.flatten(1)
    nearest = flat.detach().topk(2 * k, largest=False).indices  # at least k of these are of other classes
    is_own = nearest[:, None] // k == torch.arange(classes)[:, None]
    others = is_own.byte().argsort(dim=2, stable=True)[..., :k].flip(2)
    return flat.gather(1, nearest.gather(1, others.flatten(1))).view_as(distances) - distances


def _weighted_scores(distances: Tensor) -> Tensor:
    """For votes of weight 1 / distance.

    Class c beats the winner if, for some m and n, it has m votes, the winner has fewer than n + 1, and the m
    nearest points of c outweigh the n nearest of the winner.
    """
    support, k = _support(distances), distances.shape[2]
    # The reciprocal of the m nearest points' weight, which is on the scale of a distance as the support is.
    # It is spelt with ratios, since smoothing a plain reciprocal would reach across its pole.
    own = distances[..., :1] / (distances[..., :1] / distances).cumsum(2)
    winner = own.detach().masked_fill(support.detach() <= 0, torch.inf).amin(2).argmin(1, keepdim=True)
    far = 2 * distances.detach().amax((1, 2), keepdim=True)
    held = torch.cat([far, _of(own, winner)], 2)
    lacking = torch.cat([-_of(support, winner), far], 2)
    counts = torch.arange(1, k + 1)

    def lead(n: Tensor) -> Tensor:
        outweighs = (held.take_along_dim(n, 2) - own) * counts
        return outweighs.minimum(lacking.take_along_dim(n, 2))

    with torch.no_grad():  # one n at a time, or memory would grow as k squared
        best_n, best = torch.zeros_like(own, dtype=torch.long), torch.full_like(own, -torch.inf)
        for n in torch.arange(k + 1):
            value = lead(n.view(1, 1, 1))
            best_n, best = n.where(value > best, best_n), best.maximum(value)
    return support.minimum(lead(best_n)).amax(2).scatter(1, winner, 0.0)
