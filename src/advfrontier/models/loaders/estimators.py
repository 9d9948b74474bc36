"""scikit-learn, XGBoost, LightGBM and CatBoost: as a torch variant, or by their scores, or by their labels.

In each case the estimator's own `predict` decides the class of every point.
"""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import InputError, describe
from advfrontier.models.loaders.frameworks import through_numpy
from advfrontier.models.loaders.sklearn_classifiers import TorchVariant, against_others, classifier_variant
from advfrontier.models.loaders.sklearn_transformers import Categories, Map, chained, kind_of, tensor
from advfrontier.models.model import Model
from advfrontier.runs.manifest import Columns, label_texts

_LOG = logging.getLogger("advfrontier.models.estimators")  # the manual gives this name
_TIE = 2 * torch.finfo(torch.float32).eps
"""Scores that differ by less than this share of their size may be equal as the engine's logits."""
_MARGIN_OF_A_TIE = 1e-3
"""What the predicted class is given, so that its margin is beyond the tolerance that a point must clear."""
_LEAST_PROBABILITY = 1e-30
_LEAST_ACCURATE_PROBABILITY = 1e-8
"""A smaller one may be 1 - p, which has lost most of its digits."""
_AGREEMENT = 1e-5
"""Of the largest score: by how much a torch variant may differ from its estimator."""


def is_estimator(given: object) -> bool:
    return hasattr(given, "predict") and not callable(given)


def from_estimator(estimator: Any) -> Model:
    name = type(estimator).__name__
    if type(estimator).__module__.startswith("sklearn") and not hasattr(estimator, "classes_"):
        raise InputError(f"This {name} is not a fitted classifier. Fit it, or give another.")

    def for_table(model: Model, columns: Columns | None, probabilities: bool, points: Tensor) -> Model:
        answers = _Answers(estimator, _feature_names(estimator), columns, probabilities)
        _check_columns(answers.names, columns)
        if (native := _native_scores(estimator)) is not None:
            forward = through_numpy(lambda x: native(answers.inputs(x)))
            return replace(model, forward=forward, original=forward)
        if probabilities and not hasattr(estimator, "predict_proba"):
            raise InputError("The model has no predict_proba, which --abstain needs here. Calibrate it.")
        return _in_torch(model, answers, points) or _as_black_box(model, answers, points)

    digest, predict = hashlib.sha256(name.encode()).hexdigest(), estimator.predict
    model = Model(name, digest, predict, predict, dtype=torch.float64, gradients=False, for_table=for_table)
    return replace(model, class_names=tuple(label_texts(getattr(estimator, "classes_", ()))))


def _native_scores(estimator: Any) -> Callable[[Any], Any] | None:
    """For one that lists no classes, and so has no `predict` to overrule its scores."""
    package = type(estimator).__module__.partition(".")[0]
    if type(estimator).__name__ == "Booster" and package == "xgboost":
        return lambda x: estimator.inplace_predict(x, predict_type="margin")
    if type(estimator).__name__ == "Booster" and package == "lightgbm":
        return lambda x: estimator.predict(x, raw_score=True)
    if not len(getattr(estimator, "classes_", ())):
        return getattr(estimator, "predict_proba", None) or estimator.predict  # type: ignore[no-any-return]
    return None


@dataclass(frozen=True)
class _Answers:
    """What the estimator itself says of a batch."""

    estimator: Any
    names: list[str] | None
    columns: Columns | None
    needs_probabilities: bool

    @property
    def by_probability(self) -> bool:
        return self.needs_probabilities or not hasattr(self.estimator, "decision_function")

    def inputs(self, x: NDArray[Any]) -> Any:
        return _as_fitted(x.reshape(len(x), -1), self.names, self.columns)

    def labels(self, x: Tensor) -> Tensor:
        predicted = np.ravel(self.estimator.predict(self.inputs(x.detach().numpy().copy())))
        return torch.from_numpy((predicted[:, None] == np.asarray(self.estimator.classes_)).argmax(1))

    def scores(self, x: Tensor) -> Tensor:
        inputs, classes = self.inputs(x.detach().numpy().astype(np.float64)), len(self.estimator.classes_)
        if self.by_probability:
            return (tensor(self.estimator.predict_proba(inputs)) + _LEAST_PROBABILITY).log()
        values = tensor(self.estimator.decision_function(inputs)).reshape(len(x), -1)
        if values.shape[1] == 1:
            return torch.nn.functional.pad(values, (1, 0))
        if getattr(_parts(self.estimator)[-1], "decision_function_shape", None) == "ovo":
            decisions = against_others(values, classes)
            # The votes, and less than half a vote for their sizes.
            return (decisions > 0).sum(2) + torch.nn.functional.softsign(decisions.sum(2)) / 3
        return values

    def with_decision(self, x: Tensor) -> Tensor:
        """Its scores, changed so that their argmax is `predict`."""
        return _raised_to_win(self.scores(x), self.labels(x))

    def untied(self, x: Tensor) -> Tensor:
        """As `with_decision`, for an estimator whose `predict` only has to be asked about ties."""
        scores = self.scores(x)
        if (tied := _is_tied(scores)).any():
            scores[tied] = _raised_to_win(scores[tied], self.labels(x[tied]))
        return scores


def _parts(estimator: Any) -> list[Any]:
    """The estimator, and each inside it to which the last hands its decision."""
    if hasattr(estimator, "steps"):
        return [estimator, *_parts(estimator.steps[-1][1])]
    if hasattr(estimator, "best_estimator_"):
        return [estimator, *_parts(estimator.best_estimator_)]
    if kind_of(estimator) in ("FrozenEstimator", "RFE", "RFECV"):
        return [estimator, *_parts(getattr(estimator, "estimator_", estimator.estimator))]
    return [estimator]


def _may_overrule(part: Any) -> bool:
    """Whether its `predict` may be other than the argmax of its scores."""
    if type(part).__module__.partition(".")[0] in ("xgboost", "lightgbm", "catboost"):
        return False
    kind = kind_of(part)
    return kind in ("", "SVC", "NuSVC", "NearestCentroid") or "Threshold" in kind


def _is_tied(scores: Tensor) -> Tensor:
    best = scores.amax(1, keepdim=True)
    return (scores >= best - _TIE * best.abs()).sum(1) > 1


def _raised_to_win(scores: Tensor, labels: Tensor) -> Tensor:
    """The scores, with those of `labels` raised where they are not the largest."""
    values, labels = scores.detach(), labels[:, None]
    own, largest = values.gather(1, labels), values.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    behind = values.scatter(1, labels, -torch.inf).amax(1, keepdim=True) - own
    margin = behind.maximum(_MARGIN_OF_A_TIE * largest.clamp_min(1))
    return scores.scatter_add(1, labels, (behind + margin).where(behind >= -_TIE * own.abs(), 0))


def _as_black_box(model: Model, answers: _Answers, points: Tensor) -> Model:
    estimator = answers.estimator
    has_scores = hasattr(estimator, "decision_function") or hasattr(estimator, "predict_proba")
    if not has_scores or _scores_other_things(answers, points):
        return replace(model, forward=(labels := answers.labels), original=labels)
    if any(map(_may_overrule, _parts(estimator))):
        return replace(model, forward=(decided := answers.with_decision), original=decided)
    return replace(model, forward=answers.untied, original=answers.with_decision)


def _scores_other_things(answers: _Answers, points: Tensor) -> bool:
    """Whether there is not one score for each class, as with an ensemble of machines that score pairs."""
    try:
        return answers.scores(points[:1]).shape[1] != len(answers.estimator.classes_)
    except Exception:
        return False  # the checks will quote what it says


def _in_torch(model: Model, answers: _Answers, points: Tensor) -> Model | None:
    """None unless each step has a torch variant, and the whole agrees with the estimator on `points`."""
    try:
        variant = _variant_of(answers, math.prod(points.shape[1:]))
        exact = variant.log_proba if answers.by_probability else variant.decision_function
        if variant.approximation is not None and not answers.needs_probabilities:
            opened = replace(_as_black_box(model, answers, points), approximation=variant.approximation)
            agrees = _decisions_agree(variant.approximation(points), answers.labels(points.double()))
        elif exact is not None:
            opened = _with_exact_variant(model, answers, exact, points)
            agrees = _scores_agree(opened.forward(points), opened.original(points.double()))
        else:
            return None
    except Exception as error:  # another release of scikit-learn may keep its fitted state otherwise
        _LOG.info("%s has no torch variant: %s", model.name, describe(error))
        return None
    if not agrees:
        _LOG.info("The torch variant of %s disagrees with it, and is not used.", model.name)
        return None
    # A search with gradients ends so near the boundary that the precision of the user's own calls matters.
    return replace(opened, dtype=points.dtype)


def _variant_of(answers: _Answers, features: int) -> TorchVariant:
    """It takes a batch as the data has it, and reads its columns as `_as_fitted` does."""
    names, columns = answers.names, answers.columns
    places: list[int] = []
    categories: Categories = []
    if names is None or columns is None:
        places, categories = list(range(features)), [None] * features
    else:
        for name in names:
            is_categorical = name in columns.categories
            places += columns.positions(name) if is_categorical else [columns.feature_places[name]]
            categories.append(_categories(columns, name) if is_categorical else None)
    variant = classifier_variant(answers.estimator, categories)
    if places != list(range(features)):
        index = torch.tensor(places)
        variant = variant.after(lambda x: x.index_select(1, index))
    return variant.after(lambda x: x.reshape(len(x), -1).double())


def _with_exact_variant(model: Model, answers: _Answers, scores: Map, points: Tensor) -> Model:
    seen = scores(points)
    if answers.by_probability and (seen < 10 * math.log(_LEAST_PROBABILITY)).any():
        scores = chained(scores, _compressed)
    may_tie = (points == points.round()).all(0).any() or _is_tied(seen).any()

    def untied(x: Tensor) -> Tensor:
        """On whole numbers a tie may be the nearest success. `predict` gives it to the first class."""
        values = scores(x)
        is_tied = _is_tied(values.detach()).any()
        return _raised_to_win(values, values.detach().argmax(1)) if is_tied else values

    def original(x: Tensor) -> Tensor:
        values, least = answers.scores(x), math.log(_LEAST_ACCURATE_PROBABILITY)
        if answers.by_probability and (is_rounded := values < least).any():
            values = scores(x.detach()).clamp_max(least).where(is_rounded, values)
        return _raised_to_win(values, answers.labels(x))

    return replace(model, forward=untied if may_tie else scores, original=original, gradients=True)


def _compressed(log_proba: Tensor) -> Tensor:
    """Keeps the order and the gradient of negligible probabilities, without letting them set the scale."""
    floor = math.log(_LEAST_PROBABILITY)
    return log_proba.clamp_min(floor) - (floor - log_proba).relu().log1p()


def _scores_agree(scores: Tensor, own: Tensor) -> bool:
    finite = own.isfinite().all(1)
    allowed = _AGREEMENT * own[finite].abs().amax(1).clamp_min(own[finite].abs().median())
    return bool(((scores - own)[finite].abs().amax(1) <= allowed).all())


def _decisions_agree(scores: Tensor, labels: Tensor) -> bool:
    """Ties may go either way."""
    behind = scores.amax(1) - scores.gather(1, labels[:, None])[:, 0]
    return bool((behind <= _AGREEMENT * (scores.amax(1) - scores.amin(1)).max()).all())


def _feature_names(estimator: Any) -> list[str] | None:
    """None if it was fitted on an array. LightGBM and CatBoost then make names up."""
    for attribute in ("feature_names_in_", "feature_names_", "feature_names", "feature_name"):
        if (names := getattr(estimator, attribute, None)) is not None:
            names = list(map(str, names() if callable(names) else names))
            made_up = ([f"{prefix}{k}" for k in range(len(names))] for prefix in ("", "Column_"))
            return None if names in made_up else names
    return None


def _check_columns(names: list[str] | None, columns: Columns | None) -> None:
    if names and columns and (absent := [n for n in names if n not in {*columns.names, *columns.features}]):
        raise InputError(
            f"The model was fitted with the columns {', '.join(absent[:5])}, which the data lacks. Rename "
            "them, or list the missing categories in a schema."
        )


def _categories(columns: Columns, name: str) -> list[Any]:
    categories = columns.categories[name]
    whole = all(category.lstrip("-").isdigit() for category in categories)
    return list(map(int if whole else str, categories))


def _as_fitted(x: NDArray[Any], names: list[str] | None, columns: Columns | None) -> Any:
    if names is None:
        return x
    import pandas  # slow to import

    if columns is None:
        return pandas.DataFrame(x, columns=names)
    if not set(names) & set(columns.categories):
        return pandas.DataFrame(x[:, [columns.feature_places[name] for name in names]], columns=names)

    def column(name: str) -> Any:
        if name not in columns.categories:
            return x[:, columns.feature_places[name]]
        codes = x[:, columns.positions(name)].argmax(1)
        return pandas.Categorical.from_codes(codes, _categories(columns, name))

    return pandas.DataFrame({name: column(name) for name in names})
