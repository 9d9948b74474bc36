"""scikit-learn's fitted classifiers as differentiable functions on float64 tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.loaders.sklearn_transformers import (
    Categories,
    Map,
    UnsupportedError,
    as_numbers,
    chained,
    kind_of,
    pipeline_form,
    tensor,
    transformer_form,
)
from advfrontier.models.loaders.sklearn_votes import (
    neighbour_scores,
    one_against_one_scores,
    squared_distances,
)

# fmt: off
_LINEAR = (
    "LogisticRegression", "LogisticRegressionCV", "SGDClassifier", "RidgeClassifier", "RidgeClassifierCV",
    "Perceptron", "PassiveAggressiveClassifier", "LinearSVC", "LinearDiscriminantAnalysis",
)
# fmt: on
_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_ACTIVATIONS: dict[str, Map] = {
    "identity": chained(),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
}


@dataclass(frozen=True)
class TorchForm:
    """Each function gives one score for each class, and is None where there is no such form."""

    decision_function: Map | None = None
    """With two classes, 0 and the estimator's one value."""
    log_proba: Map | None = None
    approximation: Map | None = None
    """Scores whose argmax is `predict`, if that is not the argmax of the estimator's own."""

    def after(self, transform: Map) -> "TorchForm":
        functions = (self.decision_function, self.log_proba, self.approximation)
        return TorchForm(*(function and chained(transform, function) for function in functions))


def classifier_form(estimator: Any, columns: Categories) -> TorchForm:
    """Raises `UnsupportedError` if a step is of a kind that has no torch form."""
    kind = kind_of(estimator)
    if kind == "Pipeline":
        *steps, last = (step for _, step in estimator.steps)
        transform, columns = pipeline_form(steps, columns)
        return classifier_form(last, columns).after(transform)
    if kind in ("RFE", "RFECV"):
        transform, columns = transformer_form(estimator, columns)
        return classifier_form(estimator.estimator_, columns).after(transform)
    if kind in _SEARCHES:
        return classifier_form(estimator.best_estimator_, columns)
    if kind == "FrozenEstimator":
        return classifier_form(estimator.estimator, columns)
    if kind in _WRAPPERS:
        return _WRAPPERS[kind](estimator, columns)
    if kind in _MODELS:
        return _MODELS[kind](estimator).after(as_numbers(columns))
    raise UnsupportedError(type(estimator).__name__)


def _by_class(scores: Tensor) -> Tensor:
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def _log_softmax(scores: Tensor) -> Tensor:
    return scores.log_softmax(1)


def _normalised_sigmoids(scores: Tensor) -> Tensor:
    return (scores if scores.shape[1] == 2 else F.logsigmoid(scores)).log_softmax(1)


def _dense(weights: Any, bias: Any) -> Map:
    matrix = torch.atleast_2d(tensor(weights))
    offset = tensor(bias).reshape(-1).expand(len(matrix)).contiguous()
    return lambda x: F.linear(x, matrix, offset)


def _linear(estimator: Any) -> TorchForm:
    decision = chained(_dense(estimator.coef_, estimator.intercept_), _by_class)
    settings = vars(estimator)
    if settings.get("loss") == "modified_huber":  # whose probabilities are clipped
        return TorchForm(decision)
    is_one_against_rest = (
        "loss" in settings or settings.get("multi_class") == "ovr" or settings.get("solver") == "liblinear"
    )
    return TorchForm(
        decision, chained(decision, _normalised_sigmoids if is_one_against_rest else _log_softmax)
    )


def _multilayer_perceptron(estimator: Any) -> TorchForm:
    layers: list[Map] = []
    for weights, bias in zip(estimator.coefs_, estimator.intercepts_, strict=True):
        layers += [_dense(weights.T, bias), _ACTIVATIONS[estimator.activation]]
    return TorchForm(log_proba=chained(*layers[:-1], _by_class, _log_softmax))


def _kernel(estimator: Any, vectors: Tensor) -> Map:
    gamma, shift = float(estimator._gamma), float(estimator.coef0)
    if estimator.kernel == "rbf":
        return chained(squared_distances(vectors), lambda squares: (-gamma * squares).exp())
    if estimator.kernel == "poly":
        return lambda x: (F.linear(gamma * x, vectors) + shift) ** estimator.degree
    if estimator.kernel == "sigmoid":
        return lambda x: (F.linear(gamma * x, vectors) + shift).tanh()
    raise UnsupportedError("a kernel that is not built in")


def _support_vector_machine(estimator: Any) -> TorchForm:
    classes = len(estimator.classes_)
    if estimator.kernel == "linear":
        pairs = _dense(estimator.coef_, estimator.intercept_)
    else:
        kernel = _kernel(estimator, tensor(estimator.support_vectors_))
        pairs = chained(kernel, _pairwise_decisions(estimator, classes))
    if classes == 2:
        return TorchForm(chained(pairs, _by_class))
    return TorchForm(approximation=lambda x: one_against_one_scores(pairs(x), classes, estimator.break_ties))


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


def _nearest_centroid(estimator: Any) -> TorchForm:
    centroids, priors = tensor(estimator.centroids_), getattr(estimator, "class_prior_", None)
    scale, bias = tensor(1), tensor(0)
    if priors is not None and not np.allclose(priors, 1 / len(priors)):  # then a discriminant decides
        spread = tensor(estimator.within_class_std_dev_)
        scale, bias = 1 / spread.where(spread != 0, 1), 2 * tensor(priors).log()
    order = 1 if estimator.metric == "manhattan" else 2

    def scores(x: Tensor) -> Tensor:
        offsets = (x[:, None] - centroids) * scale
        squares = offsets.abs().sum(2).square() if order == 1 else offsets.square().sum(2)
        values: Tensor = bias - squares
        return values

    return TorchForm(approximation=scores)


def _quadratic_discriminant(estimator: Any) -> TorchForm:
    variances, means = list(map(tensor, estimator.scalings_)), tensor(estimator.means_)
    whitenings = [tensor(axes) * v.rsqrt() for axes, v in zip(estimator.rotations_, variances, strict=True)]
    bias = tensor(estimator.priors_).log() - torch.stack([v.log().sum() for v in variances]) / 2

    def decision(x: Tensor) -> Tensor:
        squares = [((x - mean) @ w).square().sum(1) for mean, w in zip(means, whitenings, strict=True)]
        scores = bias - torch.stack(squares, 1) / 2
        return scores - scores[:, :1] if len(means) == 2 else scores

    return TorchForm(decision, chained(decision, _log_softmax))


def _gaussian_bayes(estimator: Any) -> TorchForm:
    means, variances = tensor(estimator.theta_), tensor(estimator.var_)
    bias = tensor(estimator.class_prior_).log() - variances.log().sum(1) / 2
    return TorchForm(
        log_proba=lambda x: _log_softmax(bias - ((x[:, None] - means) ** 2 / variances).sum(2) / 2)
    )


def _counting_bayes(estimator: Any) -> TorchForm:
    bias = 0 if kind_of(estimator) == "ComplementNB" else estimator.class_log_prior_
    return TorchForm(log_proba=chained(_dense(estimator.feature_log_prob_, bias), _log_softmax))


def _required(function: Map | None) -> Map:
    if function is None:
        raise UnsupportedError("a wrapper round scores that have no exact form")
    return function


def _response(estimator: Any, columns: Categories) -> Map:
    """What scikit-learn's wrappers read: `decision_function`, or else `predict_proba`."""
    form = classifier_form(estimator, columns)
    if hasattr(estimator, "decision_function"):
        return _required(form.decision_function)
    return chained(_required(form.log_proba), torch.exp)


def _of_second_class(functions: list[Map]) -> Map:
    return lambda x: torch.stack([function(x)[:, 1] for function in functions], 1)


def _one_against_rest(estimator: Any, columns: Categories) -> TorchForm:
    forms = [classifier_form(part, columns) for part in estimator.estimators_]
    if len(forms) == 1:
        return forms[0]
    if any(form.approximation for form in forms):
        raise UnsupportedError("one against the rest, of votes")
    decisions = [form.decision_function for form in forms if form.decision_function]
    shares = [form.log_proba for form in forms if form.log_proba]
    return TorchForm(
        _of_second_class(decisions) if decisions else None,
        chained(_of_second_class(shares), _log_softmax) if shares else None,
    )


def _one_against_one(estimator: Any, columns: Categories) -> TorchForm:
    forms = [classifier_form(part, columns) for part in estimator.estimators_]
    pairs = _of_second_class([_required(form.decision_function) for form in forms])
    return TorchForm(approximation=lambda x: one_against_one_scores(-pairs(x), len(estimator.classes_), True))


def _mean_probability(members: list[Map], weights: Any = None) -> TorchForm:
    shares = tensor([1] * len(members) if weights is None else weights).log().view(-1, 1, 1)
    return TorchForm(
        log_proba=lambda x: _log_softmax((torch.stack([f(x) for f in members]) + shares).logsumexp(0))
    )


def _soft_vote(estimator: Any, columns: Categories) -> TorchForm:
    if estimator.voting != "soft":
        raise UnsupportedError("a hard vote")
    members = [_required(classifier_form(part, columns).log_proba) for part in estimator.estimators_]
    return _mean_probability(members, estimator._weights_not_none)


def _calibrated(estimator: Any, columns: Categories) -> TorchForm:
    def member(fold: Any) -> Map:
        response = _response(fold.estimator, columns)
        if estimator.method == "sigmoid":
            slopes, shifts = tensor([(part.a_, part.b_) for part in fold.calibrators]).T
            return lambda x: _normalised_sigmoids(
                _by_class(-(response(x)[:, -len(slopes) :] * slopes + shifts))
            )
        if estimator.method == "temperature" and hasattr(fold.estimator, "decision_function"):
            # Two classes get the logits -f and f.
            scale = float(fold.calibrators[0].beta_) * (2 if len(estimator.classes_) == 2 else 1)
            return lambda x: _log_softmax(scale * response(x))
        raise UnsupportedError(f"{estimator.method} calibration")

    return _mean_probability([member(fold) for fold in estimator.calibrated_classifiers_])


def _thresholded(estimator: Any, columns: Categories) -> TorchForm:
    inner = getattr(estimator, "estimator_", estimator.estimator)
    form = classifier_form(inner, columns)
    if hasattr(estimator, "best_threshold_"):
        threshold, positive = estimator.best_threshold_, estimator._curve_scorer._get_pos_label()
    else:
        threshold, positive = estimator.threshold, estimator.pos_label
    if estimator.response_method != "decision_function" and hasattr(inner, "predict_proba"):
        scores = _required(form.log_proba)
        level = 0.0 if threshold == "auto" else math.log(threshold / (1 - threshold))
    else:
        scores, level = _required(form.decision_function), 0.0 if threshold == "auto" else float(threshold)
    shift = tensor([level, 0] if positive is not None and positive == inner.classes_[0] else [0, level])
    return TorchForm(approximation=lambda x: scores(x) - shift)


_MODELS: dict[str, Callable[[Any], TorchForm]] = {
    **dict.fromkeys(_LINEAR, _linear),
    **dict.fromkeys(("SVC", "NuSVC"), _support_vector_machine),
    **dict.fromkeys(("MultinomialNB", "ComplementNB"), _counting_bayes),
    "GaussianNB": _gaussian_bayes,
    "KNeighborsClassifier": lambda estimator: TorchForm(approximation=neighbour_scores(estimator)),
    "MLPClassifier": _multilayer_perceptron,
    "NearestCentroid": _nearest_centroid,
    "QuadraticDiscriminantAnalysis": _quadratic_discriminant,
}
_WRAPPERS: dict[str, Callable[[Any, Categories], TorchForm]] = {
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV"), _thresholded),
    "CalibratedClassifierCV": _calibrated,
    "OneVsOneClassifier": _one_against_one,
    "OneVsRestClassifier": _one_against_rest,
    "VotingClassifier": _soft_vote,
}
