"""scikit-learn, XGBoost, LightGBM and CatBoost, through their scores, or else their labels."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.errors import InputError, needed
from advfrontier.models.foreign import through_numpy
from advfrontier.models.model import Forward, Model
from advfrontier.runs.problem import Columns, label_texts

Predict = Callable[[Any], Any]


def is_estimator(given: object) -> bool:
    return hasattr(given, "predict") and not callable(given)


def from_estimator(estimator: Any) -> Model:
    if type(estimator).__module__.startswith("sklearn") and not hasattr(estimator, "classes_"):
        raise InputError(
            f"This {type(estimator).__name__} is not a fitted classifier. Fit it, or give another."
        )
    classes = getattr(estimator, "classes_", ())
    names = _feature_names(estimator)

    def for_table(columns: Columns | None, probabilities: bool) -> tuple[Forward, Forward]:
        def taking_arrays(predict: Predict) -> Predict:
            return through_numpy(lambda x: predict(_as_fitted(x.reshape(len(x), -1), names, columns)))

        _check_columns(names, columns)
        search, judge = _predictors(estimator, np.asarray(classes), probabilities)
        return taking_arrays(search), taking_arrays(judge)

    return Model(
        name=type(estimator).__name__,
        digest=hashlib.sha256(type(estimator).__name__.encode()).hexdigest(),
        forward=estimator.predict,
        original=estimator.predict,
        device=torch.device("cpu"),
        dtype=torch.float64,
        gradients=False,
        class_names=tuple(label_texts(classes)),
        for_table=for_table,
    )


def _predictors(estimator: Any, classes: NDArray[Any], probabilities: bool) -> tuple[Predict, Predict]:
    """One for the search, and one for the verdict, in which `predict` has the last word."""
    package = type(estimator).__module__.partition(".")[0]
    if type(estimator).__name__ == "Booster" and package == "xgboost":
        return (margins := lambda x: estimator.inplace_predict(x, predict_type="margin")), margins
    if type(estimator).__name__ == "Booster" and package == "lightgbm":
        return (margins := lambda x: estimator.predict(x, raw_score=True)), margins
    if not len(classes):
        predict = getattr(estimator, "predict_proba", estimator.predict)
        return predict, predict

    if probabilities and not hasattr(estimator, "predict_proba"):
        raise InputError("The model has no predict_proba, so it cannot abstain by probability. Calibrate it.")

    def labels(x: Any) -> Any:
        return (np.ravel(estimator.predict(x))[:, None] == classes).argmax(1)

    def scores(x: Any) -> Any:
        if hasattr(estimator, "decision_function") and not probabilities:
            values = np.asarray(estimator.decision_function(x), float).reshape(len(x), -1)
            return np.hstack([0 * values, values]) if values.shape[1] == 1 else values
        return np.log(np.asarray(estimator.predict_proba(x), float) + 1e-30)

    def judged(x: Any) -> Any:
        """Votes and tuned thresholds can overrule the scores."""
        values, rows, predicted = scores(x), np.arange(len(x)), labels(x)
        values[rows, predicted] += 2 * (values.max(1) - values[rows, predicted])
        return values

    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    has_scores = hasattr(estimator, "decision_function") or hasattr(estimator, "predict_proba")
    if not has_scores or getattr(last, "decision_function_shape", None) == "ovo":
        return labels, labels
    may_overrule = "Threshold" in type(last).__name__ or hasattr(last, "support_vectors_")
    return (judged if may_overrule else scores), judged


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


def _as_fitted(x: NDArray[Any], names: list[str] | None, columns: Columns | None) -> Any:
    if names is None:
        return x
    pandas = needed("pandas", "A model that was fitted on named columns")
    if columns is None:
        return pandas.DataFrame(x, columns=names)
    if not set(names) & set(columns.categories):
        return pandas.DataFrame(x[:, [columns.feature_places[name] for name in names]], columns=names)

    def column(name: str) -> Any:
        if name not in columns.categories:
            return x[:, columns.feature_places[name]]
        codes, categories = x[:, columns.positions(name)].argmax(1), columns.categories[name]
        whole = all(category.lstrip("-").isdigit() for category in categories)
        return pandas.Categorical.from_codes(codes, list(map(int, categories)) if whole else categories)

    return pandas.DataFrame({name: column(name) for name in names})
