"""XGBoost, LightGBM and CatBoost: their files, the boosters that are no classifiers, and their categories."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.data.categories import Categorical, Table, spelling
from advfrontier.errors import InputError, first_few, needed
from advfrontier.runs.manifest import label_texts

_FORMATS = {
    "dump": rb'booster\[\d+\]|\[\s*["\']|\d+:(\[|leaf)|\[?\s*\{\s*"(nodeid|bias)"|'
    rb'bias:|\{\s*"name":\s*"tree"|\|--- |digraph ',
    "xgboost": rb'binf|\{.{0,16}(learner|Config)|\{\s*"(learner|Config)"',
    "lightgbm": rb"tree\r?\n",
    "catboost": rb"CBM1",
    "catboost-json": rb'\{\s*"(ctr_data|features_info|model_info)"',
}
"""By a file's first bytes, since these libraries save under any name."""
_USUAL_FORMATS = {".json": "xgboost", ".ubj": "xgboost", ".txt": "lightgbm", ".cbm": "catboost"}

Function = Callable[[Any], NDArray[Any]]


def format_of(path: Path) -> str | None:
    """None if it is no booster's file."""
    with path.open("rb") as stream:
        start = stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    found = (name for name, pattern in _FORMATS.items() if re.match(pattern, start, re.DOTALL))
    return next(found, _USUAL_FORMATS.get(path.suffix.lower()))


def load_booster(path: Path, kind: str) -> tuple[Any, tuple[str, ...]]:
    """The booster as its library's classifier would reload it, and the facts of that."""
    if kind == "dump":
        raise InputError(
            f"{path} is a dump of trees, which is for people to read and which no library loads. Save the "
            "model with its save_model method, or a scikit-learn one with joblib.dump."
        )
    if kind == "lightgbm":  # from text, so that line ends changed on Windows do not shift its offsets
        return needed("lightgbm", "This model").Booster(model_str=path.read_text("utf-8-sig")), ()
    if kind != "xgboost":
        layout = "json" if kind == "catboost-json" else "cbm"
        return needed("catboost", "This model").CatBoost().load_model(str(path), layout), ()
    content = bytearray(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    booster = needed("xgboost", "This model").Booster(model_file=content)
    best, rounds = booster.attr("best_iteration"), booster.num_boosted_rounds()
    if best is None or _is_linear(booster) or int(best) + 1 >= rounds:
        return booster, ()
    kept = booster[: int(best) + 1]
    kept.set_attr(scikit_learn=booster.attr("scikit_learn"))
    fact = f"Training stopped early, so the first {int(best) + 1} of {rounds} rounds were used"
    return kept, (f"{fact}, as XGBClassifier uses them.",)


def is_a(given: object, package: str, name: str) -> bool:
    kinds = type(given).__mro__
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == package for kind in kinds)


@dataclass(frozen=True)
class _Scorer:
    """A booster that gives scores alone, as one with an objective of the user's does."""

    predict: Function


@dataclass(frozen=True)
class _Classifier:
    """It predicts the likeliest class, as the library's own classifier does."""

    decision_function: Function
    probabilities: Function

    def predict_proba(self, x: Any) -> NDArray[Any]:
        shares = self.probabilities(x)
        return np.column_stack([1 - shares, shares]) if shares.ndim == 1 else shares

    def predict(self, x: Any) -> Any:
        return self.predict_proba(x).argmax(1)


def as_classifier(given: Any) -> Any:
    """With the methods of a scikit-learn classifier, if it is a booster whose objective classifies."""
    if is_a(given, "xgboost", "Booster"):
        return _of_xgboost(given)
    if is_a(given, "lightgbm", "Booster"):
        objective = str(given.dump_model(num_iteration=1).get("objective")).partition(" ")[0]
        if objective in ("binary", "multiclass", "multiclassova", "cross_entropy"):
            return _Classifier(lambda x: given.predict(x, raw_score=True), given.predict)
        return _Scorer(given.predict)
    if is_a(given, "catboost", "CatBoost") and not hasattr(given, "predict_proba") and given.is_fitted():
        loss = given.get_all_params().get("loss_function", "").partition(":")[0]
        if len(given.classes_) or loss == "CrossEntropy":
            return needed("catboost", "This model").to_classifier(given)
    return given


def _learner(booster: Any) -> Any:
    return json.loads(booster.save_config())["learner"]


def _is_linear(booster: Any) -> bool:
    return bool(_learner(booster)["gradient_booster"]["name"] == "gblinear")


def is_linear_booster(given: Any) -> bool:
    booster = given.get_booster() if is_a(given, "xgboost", "XGBModel") else given
    return is_a(booster, "xgboost", "Booster") and _is_linear(booster)


def _of_xgboost(booster: Any) -> Any:
    objective, is_linear = _learner(booster)["objective"]["name"], _is_linear(booster)

    def output(x: Any, kind: str = "value") -> Any:
        if not is_linear:
            return booster.inplace_predict(x, predict_type=kind, validate_features=False)
        matrix = needed("xgboost", "This model").DMatrix(x)
        return booster.predict(matrix, output_margin=kind == "margin", validate_features=False)

    def margins(x: Any) -> Any:
        return output(x, "margin")

    if objective in ("binary:logistic", "reg:logistic", "multi:softprob"):
        return _Classifier(margins, output)
    if objective == "multi:softmax":
        return _Classifier(margins, lambda x: scipy.special.softmax(margins(x).astype(float), 1))
    if objective == "binary:logitraw" and "classifier" in (booster.attr("scikit_learn") or ""):
        return _Classifier(lambda x: margins(x) - 0.5, margins)  # XGBClassifier takes it for a probability
    if objective == "binary:logitraw":
        return _Classifier(margins, lambda x: scipy.special.expit(margins(x).astype(float)))
    return _Scorer(margins if objective == "binary:hinge" else output)


def booster_categories(
    step: Any, sources: Sequence[str | None], table: Table, typed: Collection[str]
) -> dict[int, Categorical]:
    """By position, the columns that a booster takes for categories. Empty for any other step."""
    if not any(sources):
        return {}
    if is_a(step, "xgboost", "XGBModel") or is_a(step, "xgboost", "Booster"):
        found = _in_xgboost(
            step.get_booster() if hasattr(step, "get_booster") else step, sources, table, typed
        )
    elif is_a(step, "lightgbm", "LGBMModel") or is_a(step, "lightgbm", "Booster"):
        found = _in_lightgbm(getattr(step, "booster_", step), sources, table, typed)
    elif is_a(step, "catboost", "CatBoost"):
        places = [*step.get_cat_feature_indices(), *step.get_text_feature_indices()]
        return dict.fromkeys(places, Categorical(as_text=True))
    else:
        return {}
    for k, name in enumerate(sources):
        cells = table[name] if name is not None and k not in found else np.empty(0)
        if cells.dtype == object and all(isinstance(spelling(cell), str) for cell in cells):
            fix = "Give it as the numbers that the model was trained on."
            raise InputError(f"The column {name} holds text, but the model takes a number there. {fix}")
    return found


def _in_xgboost(
    booster: Any, sources: Sequence[str | None], table: Table, typed: Collection[str]
) -> dict[int, Categorical]:
    """Since 3.1 it keeps the categories of a DataFrame, and finds each one's code by itself."""
    places = [k for k, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places:
        return {}
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc")

    def column(k: int) -> Categorical:
        values, ends = (stored[k]["values"], stored[k].get("offsets")) if stored else ([], None)
        if ends and min(values, default=0) >= 0:
            return Categorical(tuple(bytes(values[a:b]).decode() for a, b in pairwise(ends)), True, True)
        if values and not ends:
            return Categorical(tuple(values), is_strict=True, as_dtype=True)
        name = sources[k]
        if ends and name is not None and name not in typed:
            return Categorical(_completed(values, ends, name, set(map(str, table[name]))), True, True)
        return Categorical(as_dtype=name is not None and table[name].dtype == object)

    return {k: column(k) for k in places}


def _completed(values: list[int], ends: list[int], name: str, given: set[str]) -> tuple[str, ...]:
    """Beyond ASCII, XGBoost keeps one byte a character, and errs unless the order is that of training."""
    start = bytes(value % 256 for value in values).decode(errors="ignore")
    texts, is_guessed = list[str](), False
    for a, b in pairwise(ends):
        fitting = sorted(
            text for text in given - {*texts} if len(text) == b - a and text.startswith(start[a:b])
        )
        texts += [start[a:b]] if b <= len(start) else fitting[:1]
        is_guessed |= len(fitting) > 1
    if len(texts) < len(ends) - 1 or (is_guessed and texts != sorted(texts)):
        raise InputError(
            f"XGBoost has not stored all the categories of the column {name}, since some are not ASCII. Give "
            "a DataFrame with the dtypes that the model was trained on."
        )
    return tuple(texts)


def _in_lightgbm(
    booster: Any, sources: Sequence[str | None], table: Table, typed: Collection[str]
) -> dict[int, Categorical]:
    """It keeps the categories of a DataFrame's columns in their order, but not which columns those were."""
    features, names = booster.dump_model(num_iteration=1)["feature_infos"], booster.feature_name()
    found = {k: Categorical() for k, name in enumerate(names) if features.get(name, {}).get("values")}
    lists = list(booster.pandas_categorical or ())
    known = [set(map(spelling, values)) for values in lists]

    def evidence(k: int, which: int) -> int:
        """That a column had these categories, or 0 if it cannot have. The booster then saw their codes."""
        if (name := sources[k]) is None or k >= len(names):
            return 0
        cells, seen = set(map(spelling, table[name].tolist())), features.get(names[k], {})
        are_codes = seen.get("min_value", 0) >= -1 and seen.get("max_value", 0) < len(lists[which])
        signs = [name in typed, table[name].dtype == object]
        if not (any(signs) or (are_codes and cells & known[which])):
            return 0
        signs += [k in found, cells <= known[which] | {""}, bool(seen), True]
        return sum((len(lists) + 1) ** power for power, sign in enumerate(reversed(signs)) if sign)

    first, *others = _best_matches(evidence, len(sources), len(lists)) or [()]
    for other in others:
        for a, b, values in zip(first, other, lists, strict=True):
            if a != b and values != list(range(len(values))):  # such categories are their own codes
                raise InputError(
                    f"The model has the categories {first_few(label_texts(values))}, which fit both the "
                    f"columns {sources[a]} and {sources[b]}. Give a DataFrame with the dtypes that it was "
                    "trained on, or list the categories of the right column in a schema."
                )
    return found | {k: Categorical(tuple(own), as_dtype=True) for k, own in zip(first, lists, strict=False)}


def _best_matches(evidence: Callable[[int, int], int], columns: int, lists: int) -> list[tuple[int, ...]]:
    """A column for each list, in rising order, with the most evidence. Of equal ones, the two extremes."""
    best: dict[int, tuple[int, list[tuple[int, ...]]]] = {0: (0, [()])}  # by the number of lists matched
    for k in range(columns):
        for done in sorted(best, reverse=True):
            if done < lists and (gain := evidence(k, done)):
                total, matches = best[done][0] + gain, [(*match, k) for match in best[done][1]]
                rival, earlier = best.get(done + 1, (0, []))
                if total >= rival:
                    best[done + 1] = total, matches if total > rival else [earlier[0], matches[-1]]
    return best.get(lists, (0, []))[1]
