"""scikit-learn's fitted classifiers as differentiable functions on float64 tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.loaders import sklearn_transformers
from advfrontier.models.loaders.sklearn_transformers import Categories, Map, chained, kind_of, tensor

_LINEAR = (
    *("LogisticRegression", "LogisticRegressionCV", "SGDClassifier", "RidgeClassifier", "RidgeClassifierCV"),
    *("Perceptron", "PassiveAggressiveClassifier", "LinearSVC", "LinearDiscriminantAnalysis"),
)
_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_ACTIVATIONS = {"identity": chained(), "relu": torch.relu, "tanh": torch.tanh, "logistic": torch.sigmoid}
_BLOCK_POINTS = 4096
"""Distances are computed to so many training points at a time, which bounds the memory that they take."""
_ORDERS = {
    **dict.fromkeys(("manhattan", "cityblock", "l1"), 1.0),
    **dict.fromkeys(("euclidean", "l2", "sqeuclidean", "cosine", "seuclidean", "mahalanobis"), 2.0),
    **dict.fromkeys(("chebyshev", "infinity"), torch.inf),
}


@dataclass(frozen=True)
class TorchVariant:
    """Each function gives one score for each class, and is None where there is no such variant."""

    decision_function: Map | None = None
    """With two classes, 0 and the estimator's one value."""
    log_proba: Map | None = None
    approximation: Map | None = None
    """Scores whose argmax is `predict`, if that is not the argmax of the estimator's own."""

    def after(self, transform: Map) -> "TorchVariant":
        functions = (self.decision_function, self.log_proba, self.approximation)
        return TorchVariant(*(function and chained(transform, function) for function in functions))


def classifier_variant(estimator: Any, columns: Categories) -> TorchVariant:
    """Raises `NotImplementedError` if a step is of a kind that has no torch variant."""
    kind = kind_of(estimator)
    if kind == "Pipeline":
        *steps, last = (step for _, step in estimator.steps)
        transform, columns = sklearn_transformers.pipeline_map(steps, columns)
        return classifier_variant(last, columns).after(transform)
    if kind in ("RFE", "RFECV"):
        transform, columns = sklearn_transformers.transformer_map(estimator, columns)
        return classifier_variant(estimator.estimator_, columns).after(transform)
    if kind in _SEARCHES:
        return classifier_variant(estimator.best_estimator_, columns)
    if kind == "FrozenEstimator":
        return classifier_variant(estimator.estimator, columns)
    if kind in _WRAPPERS:
        return _WRAPPERS[kind](estimator, columns)
    if kind in _MODELS:
        return _MODELS[kind](estimator).after(sklearn_transformers.as_numbers(columns))
    raise NotImplementedError(type(estimator).__name__)


def _by_class(scores: Tensor) -> Tensor:
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def _log_softmax(scores: Tensor) -> Tensor:
    return scores.log_softmax(1)


def _of_logits(*steps: Map) -> TorchVariant:
    return TorchVariant(log_proba=chained(*steps, _log_softmax))


def _normalised_sigmoids(scores: Tensor) -> Tensor:
    return (scores if scores.shape[1] == 2 else F.logsigmoid(scores)).log_softmax(1)


def _dense(weights: Any, bias: Any) -> Map:
    matrix = torch.atleast_2d(tensor(weights))
    offset = tensor(bias).reshape(-1).expand(len(matrix)).contiguous()
    return lambda x: F.linear(x, matrix, offset)


def _linear(estimator: Any) -> TorchVariant:
    decision = chained(_dense(estimator.coef_, estimator.intercept_), _by_class)
    settings = vars(estimator)
    if settings.get("loss") == "modified_huber":  # whose probabilities are clipped
        return TorchVariant(decision)
    is_one_against_rest = settings.get("multi_class") == "ovr" or settings.get("solver") == "liblinear"
    normalised = _normalised_sigmoids if is_one_against_rest or "loss" in settings else _log_softmax
    return TorchVariant(decision, chained(decision, normalised))


def _multilayer_perceptron(estimator: Any) -> TorchVariant:
    layers: list[Map] = []
    for weights, bias in zip(estimator.coefs_, estimator.intercepts_, strict=True):
        layers += [_dense(weights.T, bias), _ACTIVATIONS[estimator.activation]]
    return _of_logits(*layers[:-1], _by_class)


def _kernel(estimator: Any, vectors: Tensor) -> Map:
    gamma, shift = float(estimator._gamma), float(estimator.coef0)
    if estimator.kernel == "rbf":
        return chained(_squared_distances(vectors), lambda squares: (-gamma * squares).exp())
    if estimator.kernel == "poly":
        return lambda x: (F.linear(gamma * x, vectors) + shift) ** estimator.degree
    if estimator.kernel == "sigmoid":
        return lambda x: (F.linear(gamma * x, vectors) + shift).tanh()
    raise NotImplementedError("a kernel that is not built in")


def _support_vector_machine(estimator: Any) -> TorchVariant:
    classes = len(estimator.classes_)
    if estimator.kernel == "linear":
        pairs = _dense(estimator.coef_, estimator.intercept_)
    else:
        kernel = _kernel(estimator, tensor(estimator.support_vectors_))
        pairs = chained(kernel, _pairwise_decisions(estimator, classes))
    if classes == 2:
        return TorchVariant(chained(pairs, _by_class))
    return _by_pairs(pairs, classes, estimator.break_ties)


def _pairwise_decisions(estimator: Any, classes: int) -> Map:
    """From the kernel's values. A class's support vectors have a coefficient against each other class."""
    sizes, intercepts = estimator.n_support_.tolist(), tensor(estimator.intercept_)
    blocks = tensor(estimator.dual_coef_).T.contiguous().split(sizes)
    first, second = torch.triu_indices(classes, classes, 1)

    def decisions(kernel: Tensor) -> Tensor:
        parts = zip(kernel.split(sizes, 1), blocks, strict=True)
        sums = torch.stack([values @ block for values, block in parts], 1)
        return sums[:, first, second - 1] + sums[:, second, first] + intercepts

    return decisions


def _nearest_centroid(estimator: Any) -> TorchVariant:
    centroids, priors = tensor(estimator.centroids_), getattr(estimator, "class_prior_", None)
    scale, bias = tensor(1), tensor(0)
    if priors is not None and not np.allclose(priors, 1 / len(priors)):  # then a discriminant decides
        spread = tensor(estimator.within_class_std_dev_)
        scale, bias = 1 / spread.where(spread != 0, 1), 2 * tensor(priors).log()

    def scores(x: Tensor) -> Any:
        offsets = (x[:, None] - centroids) * scale
        is_manhattan = estimator.metric == "manhattan"
        return bias - (offsets.abs().sum(2).square() if is_manhattan else offsets.square().sum(2))

    return TorchVariant(approximation=scores)


def _quadratic_discriminant(estimator: Any) -> TorchVariant:
    variances, means = list(map(tensor, estimator.scalings_)), tensor(estimator.means_)
    whitenings = [tensor(axes) * v.rsqrt() for axes, v in zip(estimator.rotations_, variances, strict=True)]
    bias = tensor(estimator.priors_).log() - torch.stack([v.log().sum() for v in variances]) / 2

    def decision(x: Tensor) -> Tensor:
        squares = [((x - mean) @ w).square().sum(1) for mean, w in zip(means, whitenings, strict=True)]
        scores = bias - torch.stack(squares, 1) / 2
        return scores - scores[:, :1] if len(means) == 2 else scores

    return TorchVariant(decision, chained(decision, _log_softmax))


def _gaussian_bayes(estimator: Any) -> TorchVariant:
    means, variances = tensor(estimator.theta_), tensor(estimator.var_)
    bias = tensor(estimator.class_prior_).log() - variances.log().sum(1) / 2
    return _of_logits(lambda x: bias - ((x[:, None] - means) ** 2 / variances).sum(2) / 2)


def _counting_bayes(estimator: Any) -> TorchVariant:
    bias = 0 if kind_of(estimator) == "ComplementNB" else estimator.class_log_prior_
    return _of_logits(_dense(estimator.feature_log_prob_, bias))


def _required(function: Map | None) -> Map:
    if function is None:
        raise NotImplementedError("a wrapper round scores that have no exact variant")
    return function


def _response(estimator: Any, columns: Categories) -> Map:
    """What scikit-learn's wrappers read: `decision_function`, or else `predict_proba`."""
    variant = classifier_variant(estimator, columns)
    if hasattr(estimator, "decision_function"):
        return _required(variant.decision_function)
    return chained(_required(variant.log_proba), torch.exp)


def _of_second_class(functions: list[Map]) -> Map:
    return lambda x: torch.stack([function(x)[:, 1] for function in functions], 1)


def _one_against_rest(estimator: Any, columns: Categories) -> TorchVariant:
    variants = [classifier_variant(part, columns) for part in estimator.estimators_]
    if len(variants) == 1:
        return variants[0]
    if any(variant.approximation for variant in variants):
        raise NotImplementedError("one against the rest, of votes")
    decisions = [variant.decision_function for variant in variants if variant.decision_function]
    shares = [variant.log_proba for variant in variants if variant.log_proba]
    log_proba = chained(_of_second_class(shares), _log_softmax) if shares else None
    return TorchVariant(_of_second_class(decisions) if decisions else None, log_proba)


def _one_against_one(estimator: Any, columns: Categories) -> TorchVariant:
    variants = [classifier_variant(part, columns) for part in estimator.estimators_]
    pairs = _of_second_class([_required(variant.decision_function) for variant in variants])
    return _by_pairs(chained(pairs, torch.neg), len(estimator.classes_), break_ties=True)


def _mean_probability(members: list[Map], weights: Any = None) -> TorchVariant:
    shares = tensor([1] * len(members) if weights is None else weights).log().view(-1, 1, 1)
    return _of_logits(lambda x: (torch.stack([member(x) for member in members]) + shares).logsumexp(0))


def _soft_vote(estimator: Any, columns: Categories) -> TorchVariant:
    if estimator.voting != "soft":
        raise NotImplementedError("a hard vote")
    members = [_required(classifier_variant(part, columns).log_proba) for part in estimator.estimators_]
    return _mean_probability(members, estimator._weights_not_none)


def _calibrated(estimator: Any, columns: Categories) -> TorchVariant:
    def member(fold: Any) -> Map:
        response = _response(fold.estimator, columns)
        if estimator.method == "sigmoid":
            scales, shifts = tensor([(part.a_, part.b_) for part in fold.calibrators]).T
            last = -len(scales)
            return lambda x: _normalised_sigmoids(_by_class(-(response(x)[:, last:] * scales + shifts)))
        if estimator.method == "temperature" and hasattr(fold.estimator, "decision_function"):
            # Two classes get the logits -f and f.
            scale = float(fold.calibrators[0].beta_) * (2 if len(estimator.classes_) == 2 else 1)
            return lambda x: _log_softmax(scale * response(x))
        raise NotImplementedError(f"{estimator.method} calibration")

    return _mean_probability([member(fold) for fold in estimator.calibrated_classifiers_])


def _thresholded(estimator: Any, columns: Categories) -> TorchVariant:
    inner = getattr(estimator, "estimator_", estimator.estimator)
    variant = classifier_variant(inner, columns)
    if hasattr(estimator, "best_threshold_"):
        threshold, positive = estimator.best_threshold_, estimator._curve_scorer._get_pos_label()
    else:
        threshold, positive = estimator.threshold, estimator.pos_label
    if estimator.response_method != "decision_function" and hasattr(inner, "predict_proba"):
        scores = _required(variant.log_proba)
        level = 0.0 if threshold == "auto" else math.log(threshold / (1 - threshold))
    else:
        scores, level = _required(variant.decision_function), 0.0 if threshold == "auto" else float(threshold)
    shift = tensor([level, 0] if positive is not None and positive == inner.classes_[0] else [0, level])
    return TorchVariant(approximation=lambda x: scores(x) - shift)


def _of(values: Tensor, winner: Tensor) -> Tensor:
    """Each row's entry for its winner, with an axis of classes of length 1."""
    return values.take_along_dim(winner.view(-1, *[1] * (values.ndim - 1)), 1)


def _plurality_scores(support: Tensor, tie_break: Tensor | None = None) -> Tensor:
    """Differentiable scores for a count of votes: of nearest neighbours, or of pairs of classes.

    A count is flat, so it is replaced by order statistics. `support[row, c, m - 1]` is a continuous number
    that is positive exactly if class c has at least m votes. Class c outvotes the winner w if, for some m, c
    has m votes and w has not, which is the sign of

        max over m of min(support[c, m], -support[w, m]).

    That is the score of c, and the winner's is 0. So the argmax is the vote's, and the margin reaches 0 at
    the real boundary. A tie in votes goes to the higher `tie_break`, or without one to the first class.
    """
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


def _by_pairs(pairs: Map, classes: int, break_ties: bool) -> TorchVariant:
    """With `break_ties`, a tie in votes goes to the class with the largest sum of decisions."""

    def scores(x: Tensor) -> Tensor:
        decisions = against_others(pairs(x), classes)
        support = decisions.sort(2, descending=True).values
        return _plurality_scores(support, decisions.sum(2) if break_ties else None)

    return TorchVariant(approximation=scores)


def _neighbour_scores(estimator: Any) -> Map:
    """For a fitted `KNeighborsClassifier`."""
    if estimator.weights not in (None, "uniform", "distance") or estimator.outputs_2d_:
        raise NotImplementedError("neighbours with weights of their own, or several outputs")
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
        return _plurality_scores(_support(distances))

    return scores


def _squared_distances(points: Tensor) -> Map:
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
        _squared_distances(block) if order == 2 else partial(torch.cdist, x2=block, p=order)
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
        raise NotImplementedError(f"the metric {name}")
    if name == "cosine":
        return F.normalize, order, 2
    if name == "mahalanobis":
        inverse = tensor(settings["VI"]) if "VI" in settings else tensor(settings["V"]).inverse()
        values, vectors = torch.linalg.eigh((inverse + inverse.T) / 2)
        root = vectors * values.clamp_min(0).sqrt()
        return (lambda x: x @ root), order, 1
    if name == "seuclidean":
        return partial(torch.mul, other=tensor(settings["V"]).rsqrt()), order, 1
    if settings.get("w") is not None:
        return partial(torch.mul, other=tensor(settings["w"]) ** (1 / order)), order, 1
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

    def margin(n: Tensor) -> Tensor:
        outweighs = (held.take_along_dim(n, 2) - own) * counts
        return outweighs.minimum(lacking.take_along_dim(n, 2))

    with torch.no_grad():  # one n at a time, or memory would grow as k squared
        best_n, best = torch.zeros_like(own, dtype=torch.long), torch.full_like(own, -torch.inf)
        for n in torch.arange(k + 1):
            value = margin(n.view(1, 1, 1))
            best_n, best = n.where(value > best, best_n), best.maximum(value)
    return support.minimum(margin(best_n)).amax(2).scatter(1, winner, 0.0)


_MODELS: dict[str, Callable[[Any], TorchVariant]] = {
    **dict.fromkeys(_LINEAR, _linear),
    **dict.fromkeys(("SVC", "NuSVC"), _support_vector_machine),
    **dict.fromkeys(("MultinomialNB", "ComplementNB"), _counting_bayes),
    "GaussianNB": _gaussian_bayes,
    "KNeighborsClassifier": lambda estimator: TorchVariant(approximation=_neighbour_scores(estimator)),
    "MLPClassifier": _multilayer_perceptron,
    "NearestCentroid": _nearest_centroid,
    "QuadraticDiscriminantAnalysis": _quadratic_discriminant,
}
_WRAPPERS: dict[str, Callable[[Any, Categories], TorchVariant]] = {
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV"), _thresholded),
    "CalibratedClassifierCV": _calibrated,
    "OneVsOneClassifier": _one_against_one,
    "OneVsRestClassifier": _one_against_rest,
    "VotingClassifier": _soft_vote,
}
