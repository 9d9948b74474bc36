"""scikit-learn, XGBoost, LightGBM and CatBoost: as a torch variant, or by their scores, or by their labels.

In each case the estimator's own `predict` decides the class of every point.
"""

import hashlib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.errors import InputError, describe, refusing
from advfrontier.models.loaders.boosters import as_classifier
from advfrontier.models.loaders.estimator_checks import check_against_own_rows, fitted_of
from advfrontier.models.loaders.estimator_inputs import Inputs, categories_of
from advfrontier.models.loaders.frameworks import through_numpy
from advfrontier.models.loaders.sklearn_classifiers import TorchVariant, against_others, classifier_variant
from advfrontier.models.loaders.sklearn_transformers import Map, chained, kind_of, tensor
from advfrontier.models.model import Forward, Model, TableUse
from advfrontier.models.outputs import is_tied, raised_to_win
from advfrontier.models.trees.estimator_trees import read_estimator
from advfrontier.runs.manifest import label_texts

_LOG = logging.getLogger("advfrontier.models.estimators")  # the manual gives this name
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
        if any(key.endswith("_") for key in getattr(_parts(estimator)[-1], "__dict__", ())):
            raise InputError(
                f"This {name} is fitted, but is no classifier: it has no classes. Give a classifier, or a "
                "function that turns its output into a score or a label."
            )
        raise InputError(f"This {name} is not a fitted classifier. Fit it, or give another.")
    classes = getattr(estimator, "classes_", None)
    if any(np.ndim(one) for one in (() if classes is None else classes)):
        raise InputError(f"This {name} predicts several labels at once. Give a classifier of one.")
    digest, predict = hashlib.sha256(name.encode()).hexdigest(), estimator.predict
    model = Model(name, digest, predict, predict, dtype=torch.float64, gradients=False)
    return replace(
        model,
        class_names=tuple(label_texts(() if classes is None else classes)),
        for_table=partial(_for_table, estimator),
        categories=partial(categories_of, estimator),
        fitted=fitted_of(estimator),
    )


def _for_table(given: Any, model: Model, use: TableUse) -> Model:
    estimator, points, inputs = as_classifier(given), use.points, Inputs.of(given, use.samples, use.dtypes)
    with refusing(f"This {model.name} fails on the data", "Give it the columns that it was fitted on."):
        predicted = np.asarray(estimator.predict(inputs(points.numpy().copy())))
        _check_stored_zeros(estimator, use.samples.sparse)
    check_against_own_rows(given, inputs, use.samples)
    has_proba = hasattr(estimator, "predict_proba")
    if predicted.size > len(points) and predicted.dtype.kind in "biu":
        raise InputError(f"This {model.name} predicts several labels at once. Give a classifier of one.")
    is_label = predicted.size == len(points) and (predicted.dtype.kind != "f" or not (predicted % 1).any())
    classifies = is_label and bool(model.class_names or has_proba or hasattr(estimator, "decision_function"))
    if not use.wants_labels:
        dtype = points.numpy().dtype if classifies else np.float64
        model = replace(model, read_trees=partial(read_estimator, given, inputs, dtype))
    if not classifies:
        answer = estimator.predict_proba if has_proba else estimator.predict
        return _as_function(model, through_numpy(lambda x: answer(inputs(x)), use.class_places))
    if (use.has_threshold or use.abstains) and not has_proba:
        option = "--threshold" if use.has_threshold else "--abstain"
        raise InputError(f"The model has no predict_proba, which {option} needs. Calibrate it.")
    own = {name: place for place, name in enumerate(model.class_names)}
    answers = _Answers(estimator, inputs, own or use.class_places, use)
    with refusing("The model's predictions cannot be read", "Make `predict` give one of its `classes_`."):
        labels = answers.labels(points)
    if use.wants_labels:
        return _as_function(model, answers.labels)
    return _in_torch(model, answers, labels) or _as_black_box(model, answers, labels)


def _as_function(model: Model, function: Forward) -> Model:
    return replace(model, forward=function, original=function)


def _check_stored_zeros(estimator: Any, rows: Any) -> None:
    """The search cannot tell a zero that a sparse matrix stores from one that it leaves out."""
    if rows is None or not rows.shape[0]:
        return
    answer, pruned = getattr(estimator, "predict_proba", estimator.predict), rows.copy()
    pruned.eliminate_zeros()
    given, searched = answer(rows), answer(pruned)
    if not (np.allclose if np.asarray(given).dtype.kind == "f" else np.array_equal)(given, searched):
        raise InputError(
            "The sparse x stores some zeros, and the model takes those for values and the others for "
            "missing. Call x.eliminate_zeros() if all are missing, or give x.toarray() if none is."
        )


@dataclass(frozen=True)
class _Answers:
    """What the estimator itself says of a batch."""

    estimator: Any
    inputs: Inputs
    places: Mapping[str, int]
    """Of the classes, by name. Empty if `predict` gives indices."""
    use: TableUse

    @property
    def needs_probabilities(self) -> bool:
        return self.use.abstains or self.use.has_threshold

    @property
    def by_probability(self) -> bool:
        return self.needs_probabilities or not hasattr(self.estimator, "decision_function")

    def _given(self, x: Tensor) -> Any:
        """In the precision of the user's own calls, since a search ends very near the boundary."""
        return self.inputs(x.detach().to(self.use.points.dtype, copy=True).numpy())

    def labels(self, x: Tensor) -> Tensor:
        predicted = np.asarray(self.estimator.predict(self._given(x))).reshape(len(x))
        distinct, codes = np.unique(predicted, return_inverse=True)
        return torch.tensor([self._place(name) for name in label_texts(distinct)])[codes]

    def _place(self, name: str) -> int:
        if name in self.places:
            return self.places[name]
        if name.isdigit() and not len(getattr(self.estimator, "classes_", ())):
            return int(name)
        raise ValueError(f"predict gives {name!r}, which is none of the classes")

    def positive_probability(self, x: Tensor) -> Tensor:
        """As it is given, for the threshold to be compared with. Of more classes, they are all kept."""
        shares = torch.from_numpy(np.array(self.estimator.predict_proba(self._given(x)))).reshape(len(x), -1)
        return shares[:, 1:] if shares.shape[1] == 2 else shares

    def scores(self, x: Tensor) -> Tensor:
        inputs = self.inputs(x.detach().numpy().astype(np.float64))
        if self.by_probability:
            shares = tensor(self.estimator.predict_proba(inputs)).reshape(len(x), -1)
            shares = torch.cat([1 - shares, shares], 1) if shares.shape[1] == 1 else shares
            return (shares.clamp_min(0) + _LEAST_PROBABILITY).log()
        values = tensor(self.estimator.decision_function(inputs)).reshape(len(x), -1)
        if values.shape[1] == 1:
            return torch.nn.functional.pad(values, (1, 0))
        if getattr(_parts(self.estimator)[-1], "decision_function_shape", None) == "ovo":
            decisions = against_others(values, len(self.places))
            # The votes, and less than half a vote for their sizes.
            return (decisions > 0).sum(2) + torch.nn.functional.softsign(decisions.sum(2)) / 3
        return values

    def with_decision(self, x: Tensor, shift: Tensor | float = 0) -> Tensor:
        """Its scores, changed so that their argmax is `predict`."""
        return raised_to_win(self.scores(x) - shift, self.labels(x))

    def untied(self, x: Tensor) -> Tensor:
        """As `with_decision`, for an estimator whose `predict` only has to be asked about ties."""
        scores = self.scores(x)
        if (tied := is_tied(scores)).any():
            scores[tied] = raised_to_win(scores[tied], self.labels(x[tied]))
        return scores


def _parts(estimator: Any) -> list[Any]:
    """The estimator, and each inside it to which the last hands its decision."""
    if hasattr(estimator, "steps"):
        return [estimator, *_parts(estimator.steps[-1][1])]
    if hasattr(estimator, "best_estimator_"):
        return [estimator, *_parts(estimator.best_estimator_)]
    if hasattr(estimator, "final_estimator_"):
        return [estimator, *_parts(estimator.final_estimator_)]
    if kind_of(estimator) in ("FrozenEstimator", "RFE", "RFECV", "SelfTrainingClassifier"):
        return [estimator, *_parts(getattr(estimator, "estimator_", estimator.estimator))]
    return [estimator]


def _may_overrule(part: Any) -> bool:
    """Whether its `predict` may be other than the argmax of its scores."""
    package = type(part).__module__.partition(".")[0]
    if package == "catboost":
        return "binclass_probability_threshold" in part.get_metadata()
    if package in ("xgboost", "lightgbm", "advfrontier"):
        return False
    kind = kind_of(part)
    return kind in ("", "SVC", "NuSVC", "NearestCentroid") or "Threshold" in kind


def _as_black_box(model: Model, answers: _Answers, labels: Tensor) -> Model:
    """`labels` are its predictions at the points on which it is checked."""
    estimator = answers.estimator
    if answers.use.has_threshold:
        return _as_function(model, answers.positive_probability)
    if not (hasattr(estimator, "decision_function") or hasattr(estimator, "predict_proba")):
        return _as_function(model, answers.labels)
    with refusing(f"This {model.name} predicts, but gives no scores", "Mend it, or give --scores labels."):
        scores = answers.scores(answers.use.points)
    # An ensemble of machines that score pairs has not one score for each class.
    if scores.shape[1] != (len(model.class_names) or scores.shape[1]) or labels.max() >= scores.shape[1]:
        return _as_function(model, answers.labels)
    searched: Forward = answers.untied
    if any(map(_may_overrule, _parts(estimator))) or not _decisions_agree(scores, labels):
        shift = 0 if answers.use.abstains else _own_threshold(scores, labels)
        searched = partial(answers.with_decision, shift=shift)
    return replace(model, forward=searched, original=answers.with_decision)


def _own_threshold(scores: Tensor, labels: Tensor) -> Tensor | float:
    """What to take from the scores of two classes, so that they lead a search to where `predict` changes."""
    if scores.shape[1] != 2 or _decisions_agree(scores, labels):
        return 0
    margins = scores.diff()[:, 0]
    below, above = margins[labels == 0].sort().values[-1:], margins[labels == 1].sort().values[:1]
    return (
        0
        if (below >= above).any()
        else torch.nn.functional.pad(torch.cat([below, above]).mean()[None], (1, 0))
    )


def _in_torch(model: Model, answers: _Answers, labels: Tensor) -> Model | None:
    """None unless each step has a torch variant, and the whole agrees with the estimator."""
    points = answers.use.points
    try:
        variant = _variant_of(answers, math.prod(points.shape[1:]))
        exact = variant.log_proba if answers.by_probability else variant.decision_function
        if variant.approximation is not None and not answers.needs_probabilities:
            opened = replace(_as_black_box(model, answers, labels), approximation=variant.approximation)
            agrees = _decisions_agree(variant.approximation(points), labels)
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
    """It takes a batch as the data has it, and reads its columns as `Inputs` does."""
    columns = answers.inputs.columns
    places = [place for column in columns for place in column.places]
    variant = classifier_variant(answers.estimator, [column.values for column in columns])
    if places != list(range(features)):
        index = torch.tensor(places)
        variant = variant.after(lambda x: x.index_select(1, index))
    return variant.after(lambda x: x.reshape(len(x), -1).double())


def _with_exact_variant(model: Model, answers: _Answers, scores: Map, points: Tensor) -> Model:
    seen = scores(points)
    if answers.by_probability and (seen < 10 * math.log(_LEAST_PROBABILITY)).any():
        scores = chained(scores, _compressed)
    may_tie = (points == points.round()).all(0).any() or is_tied(seen).any()

    def untied(x: Tensor) -> Tensor:
        """On whole numbers a tie may be the nearest success. `predict` gives it to the first class."""
        values = scores(x)
        has_tie = is_tied(values.detach()).any()
        return raised_to_win(values, values.detach().argmax(1)) if has_tie else values

    def original(x: Tensor) -> Tensor:
        values, least = answers.scores(x), math.log(_LEAST_ACCURATE_PROBABILITY)
        if answers.by_probability and (is_rounded := values < least).any():
            values = scores(x.detach()).clamp_max(least).where(is_rounded, values)
        return values if answers.use.has_threshold else raised_to_win(values, answers.labels(x))

    return replace(
        model,
        forward=untied if may_tie and not answers.use.has_threshold else scores,
        original=original,
        gradients=True,
    )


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
