"""From an estimator, through its pipeline and its wrappers, to the trees that decide."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.models.loaders.boosters import is_a, is_linear_booster
from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.models.loaders.sklearn_transformers import kind_of
from advfrontier.models.trees.catboost_trees import read_catboost
from advfrontier.models.trees.cells import TreeModel
from advfrontier.models.trees.lightgbm_trees import read_lightgbm
from advfrontier.models.trees.sklearn_trees import READERS
from advfrontier.models.trees.splits import Floats, Link, Splits, UnreadableError, cut_where, identity
from advfrontier.models.trees.steps import Stage, coded_features, is_pipeline, sources_of, through
from advfrontier.models.trees.xgboost_trees import read_xgboost

_BOOSTERS: dict[tuple[str, str], Callable[[Any], Splits]] = {
    ("xgboost", "Booster"): read_xgboost,
    ("xgboost", "XGBModel"): read_xgboost,
    ("lightgbm", "Booster"): read_lightgbm,
    ("lightgbm", "LGBMModel"): read_lightgbm,
    ("catboost", "CatBoost"): read_catboost,
}
_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_ANSWERS = {"predict", "predict_proba", "decision_function", "inplace_predict"}


def read_estimator(estimator: Any, inputs: Inputs, dtype: Any, batch: NDArray[Any]) -> TreeModel | None:
    """`dtype` is that in which it is called. None if no tree has a say in its predictions."""
    if not has_trees(estimator):
        return None

    def table(rows: NDArray[Any]) -> Any:
        return inputs(rows.astype(dtype))  # a copy, since a step may write into its input

    first = Stage(table, table(batch), sources_of(inputs))
    return TreeModel(*_followed(estimator, first), coded_features(inputs))


def _members(estimator: Any) -> list[Any]:
    """The fitted estimators to which it hands its decision."""
    own = vars(estimator)
    if hasattr(estimator, "steps"):
        return [estimator.steps[-1][1]]
    if isinstance(own.get("estimators_"), list):
        return [*own["estimators_"], own.get("final_estimator_")]
    if "calibrated_classifiers_" in own:
        return [fold.estimator for fold in own["calibrated_classifiers_"]]
    holds_a_fitted_one = kind_of(estimator) in ("FrozenEstimator", "FixedThresholdClassifier")
    names = ["best_estimator_", "estimator_", *(["estimator"] if holds_a_fitted_one else [])]
    return [own[name] for name in names if name in own][:1]


def has_trees(estimator: Any) -> bool:
    if not hasattr(estimator, "__dict__"):
        return False
    if any(is_a(estimator, *name) for name in _BOOSTERS):
        return not is_linear_booster(estimator)
    kinds = ("BaseDecisionTree", "BaseGradientBoosting", "BaseHistGradientBoosting")
    return any(is_a(estimator, "sklearn", kind) for kind in kinds) or any(map(has_trees, _members(estimator)))


def _followed(estimator: Any, stage: Stage) -> tuple[Splits, Stage]:
    kind, name = kind_of(estimator), type(estimator).__name__
    for (package, booster), read in _BOOSTERS.items():
        if is_a(estimator, package, booster):
            _check_own_methods(estimator, package)
            return read(estimator), stage
    if kind in READERS:
        return READERS[kind](estimator), stage
    if is_pipeline(estimator):
        for _, step in estimator.steps[:-1]:
            stage = through(step, stage)
    elif kind in ("RFE", "RFECV"):
        stage = through(estimator, stage)
    elif kind in ("FixedThresholdClassifier", "TunedThresholdClassifierCV", "CalibratedClassifierCV"):
        splits, stage = _followed(inner := _members(estimator)[0], stage)
        adjusted = _calibrated if kind == "CalibratedClassifierCV" else _thresholded
        return adjusted(estimator, inner, splits), stage
    elif kind not in (*_SEARCHES, "FrozenEstimator", "SelfTrainingClassifier"):
        raise UnreadableError(f"The trees are inside a {name}, whose way of deciding is not known.")
    return _followed(_members(estimator)[0], stage)


def _check_own_methods(booster: Any, package: str) -> None:
    own = [
        kind
        for kind in type(booster).__mro__
        if kind.__module__.partition(".")[0] not in (package, "sklearn")
    ]
    if replaced := sorted(_ANSWERS & {name for owner in (booster, *own) for name in vars(owner)}):
        raise UnreadableError(f"This {type(booster).__name__} has a {replaced[0]} method of its own.")


def _link_of(splits: Splits, wrapper: Any) -> Link:
    if splits.link is None or len(splits.base) > 2:
        raise UnreadableError(f"A {type(wrapper).__name__} is read only over one score for two classes.")
    return splits.link


def _thresholded(wrapper: Any, inner: Any, splits: Splits) -> Splits:
    """It gives its positive class from the threshold on. Its probabilities are those of `inner`."""
    by_probability = wrapper.response_method != "decision_function" and hasattr(inner, "predict_proba")
    if hasattr(wrapper, "best_threshold_"):
        threshold, positive = wrapper.best_threshold_, wrapper._curve_scorer._get_pos_label()
    else:
        threshold = 0.5 * by_probability if wrapper.threshold == "auto" else wrapper.threshold
        positive = wrapper.pos_label
    link = _link_of(splits, wrapper) if by_probability else identity

    def is_second(lead: Floats) -> NDArray[Any]:
        if positive is None or positive == wrapper.classes_[1]:
            return np.asarray(link(lead) >= threshold)
        return np.asarray(int(by_probability) - link(lead) < threshold)

    return replace(splits, cut=cut_where(is_second, splits))


def _calibrated(wrapper: Any, inner: Any, splits: Splits) -> Splits:
    """One rising curve only moves the threshold."""
    folds, inner_link = wrapper.calibrated_classifiers_, _link_of(splits, wrapper)
    if len(folds) > 1:
        raise UnreadableError(
            f"This CalibratedClassifierCV averages {len(folds)} models, each behind its own curve; with "
            "ensemble=False it has one."
        )
    curve = folds[0].calibrators[0]
    if wrapper.method not in ("sigmoid", "isotonic") or getattr(curve, "a_", -1) >= 0:
        raise UnreadableError("The curve of this CalibratedClassifierCV is no rising sigmoid, nor isotonic.")

    def link(lead: Floats) -> NDArray[Any]:
        return np.asarray(curve.predict(lead if hasattr(inner, "decision_function") else inner_link(lead)))

    return replace(splits, link=link, cut=cut_where(lambda lead: link(lead) > 0.5, splits))
