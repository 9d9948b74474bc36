"""From a batch of features to what an estimator was fitted on: its columns, and their categories."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.data.categories import (
    Categorical,
    Table,
    agree,
    attempted,
    booleans_of,
    first_rows,
    is_missing,
    number_in,
    spelling,
    with_dtypes,
)
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError, refusing
from advfrontier.models.loaders.boosters import as_classifier, booster_categories, is_linear_booster
from advfrontier.models.loaders.sklearn_transformers import ENCODERS, SELECTORS
from advfrontier.runs.columns import at_rows

_CHECKED_ROWS = 64
_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost", "imblearn", "builtins", "advfrontier")
_LISTS_OF_STEPS = ("steps", "transformers_", "transformer_list")

Sources = Sequence[str | None]
"""For each column that a step takes, the data's column that it still is. None if it was computed."""


def feature_names(estimator: Any) -> list[str] | None:
    """None if it was fitted on an array. The boosters then make names up."""
    for attribute in ("feature_names_in_", "feature_names_", "feature_names", "feature_name"):
        if (names := getattr(estimator, attribute, None)) is not None:
            names = list(map(str, names() if callable(names) else names))
            made_up = ([f"{prefix}{k}" for k in range(len(names))] for prefix in ("", "Column_"))
            return None if names in made_up else names
    return None


def categories_of(
    estimator: Any, table: Table, is_named: bool, typed: Collection[str] = ()
) -> dict[str, Categorical]:
    """The columns that it takes for categories. Unless the table `is_named`, they go by position."""
    with refusing(
        f"The columns of this {type(estimator).__name__} cannot be read", "Check that it is fitted."
    ):
        if is_named and (names := feature_names(estimator)):
            return dict(_categories_in(estimator, _matched(names, list(table)), table, typed))
        is_encoded = width_of(estimator, len(table)) != len(table)  # it was fitted on the one-hot features
        return {} if is_encoded else dict(_categories_in(estimator, list(table), table, typed))


def answer_to_table(estimator: Any, names: list[str] | None, table: Table) -> Any:
    import pandas  # slow to import

    frame, is_own = pandas.DataFrame(table), isinstance(table, pandas.DataFrame)
    frame = frame if is_own else frame.mask(frame == "")
    if names:
        return _scores(estimator, frame[_matched(names, list(table))].set_axis(names, axis=1))
    return _scores(estimator, frame if is_own else frame.to_numpy())


def _scores(estimator: Any, given: Any) -> Any:
    """Or else its labels."""
    ways, classifier = ("decision_function", "predict_proba", "predict"), as_classifier(estimator)
    return next(getattr(classifier, way) for way in ways if hasattr(classifier, way))(given)


def width_of(estimator: Any, default: int) -> int:
    for attribute in ("n_features_in_", "num_features", "num_feature"):
        if width := getattr(estimator, attribute, None):
            return int(width() if callable(width) else width)
    return len(getattr(estimator, "feature_names_", None) or ()) or default


def _matched(names: list[str], present: list[str]) -> Sources:
    """LightGBM writes an underscore for each space in a name, and pandas keeps the space after a comma."""
    known = {re.sub(r"\s", "_", name): name for name in present} | {name: name for name in present}
    return [known.get(name) or known.get(name.strip().replace("_ ", "_")) for name in names]


def _kinds(step: Any) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}


def _categories_in(
    step: Any, sources: Sources, table: Table, typed: Collection[str]
) -> Iterator[tuple[str, Categorical]]:
    """Follows the data's columns through a fitted step, to those that take them for categories."""
    kinds, found = _kinds(step), booster_categories(step, sources, table, typed)
    if kinds & ENCODERS:
        is_strict = getattr(step, "handle_unknown", None) == "error"
        found = {k: Categorical(tuple(own), is_strict=is_strict) for k, own in enumerate(step.categories_)}
    elif "CategoricalNB" in kinds:
        found = {k: Categorical(tuple(range(count))) for k, count in enumerate(step.n_categories_)}
    yield from ((name, one) for k, one in found.items() if k < len(sources) and (name := sources[k]))
    for part, given in _parts(step, sources):
        yield from _categories_in(part, given, table, typed)


def _parts(step: Any, sources: Sources) -> Iterator[tuple[Any, Sources]]:
    """The steps inside one, with the columns that each takes."""
    kinds = _kinds(step)
    if "Pipeline" in kinds:
        for _, part in step.steps:
            yield part, sources
            sources = _passed_on(part, sources)
    elif "ColumnTransformer" in kinds:
        for name, part, _ in step.transformers_:
            if len(inputs := step._transformer_to_input_indices[name]) and sources:
                yield part, [sources[k] for k in inputs]
    elif "FeatureUnion" in kinds:
        yield from ((part, sources) for _, part in step.transformer_list)
    elif "FrozenEstimator" in kinds:
        yield step.estimator, sources
    elif kinds & {"RFE", "RFECV"}:
        yield step.estimator_, _passed_on(step, sources)
    elif not kinds & {"BaseBagging", "SelectFromModel"}:  # whose members see other columns, or decide nothing
        # `_preprocessor` is where histogram gradient boosting keeps its encoder.
        own = [getattr(step, name, None) for name in ("best_estimator_", "estimator_", "_preprocessor")]
        own += [fold.estimator for fold in getattr(step, "calibrated_classifiers_", ())]
        own += list(getattr(step, "estimators_", ()))
        yield from ((part, sources) for part in own if _is_fitted_on(part, len(sources)))


def has_own_steps(estimator: Any) -> bool:
    """Whether code of the user's sees the columns, and so may depend on their types and on every digit."""
    is_function = getattr(estimator, "func", None) is not None
    package = type(estimator).__module__.partition(".")[0]
    if is_function or package not in _LIBRARIES:
        return True
    parts = [one[1] for key in _LISTS_OF_STEPS for one in getattr(estimator, key, ())]
    parts += [getattr(estimator, key, None) for key in ("best_estimator_", "estimator")]
    return any(has_own_steps(part) for part in parts if part is not None)


def dropped_columns(estimator: Any, names: Sequence[str]) -> set[str]:
    """Those that a first `ColumnTransformer` gives to none of its steps."""
    first = getattr(estimator, "best_estimator_", estimator)
    while "Pipeline" in _kinds(first):
        first = first.steps[0][1]
    if "ColumnTransformer" not in _kinds(first):
        return set()
    return set(names).difference(*(given for part, given in _parts(first, names) if part != "drop"))


def _is_fitted_on(part: Any, width: int) -> bool:
    return hasattr(part, "__dict__") and width_of(part, 0) == width > 0


def _passed_on(step: Any, sources: Sources) -> Sources:
    """The columns that a transformer gives, as far as they are still the data's."""
    kinds = _kinds(step)
    is_identity = "FunctionTransformer" in kinds and step.func is None
    if not sources or step in (None, "passthrough") or is_identity or hasattr(step, "fit_resample"):
        return sources
    if "SimpleImputer" in kinds:
        kept = [name for name, fill in zip(sources, step.statistics_, strict=False) if fill == fill]
        return kept + [None] * (len(step.indicator_.features_) if step.add_indicator else 0)
    if kinds & SELECTORS:
        return [sources[k] for k in step.get_support(indices=True)]
    if "Pipeline" in kinds:
        return _passed_on(*list(_parts(step, sources))[-1])
    if "ColumnTransformer" in kinds:
        outputs: list[str | None] = []
        for name, part, _ in step.transformers_:
            span, inputs = step.output_indices_[name], step._transformer_to_input_indices[name]
            if width := span.stop - span.start:
                outputs += _passed_on(part, [sources[k] for k in inputs]) or [None] * width
        return outputs
    return []


@dataclass(frozen=True)
class Column:
    places: list[int]
    """Among a sample's features: one, or one for each category."""
    values: list[Any] | None = None
    """What the estimator calls each of the data's categories."""
    trained: Categorical | None = None
    dtype: Any = None
    """That which the estimator is to get, if it is not the usual one for its values."""
    nullable: Any = None
    """The data's type for numbers, if that is one of pandas' with a missing value of its own."""
    verbatim: Any = None
    """A pandas Series of its values, if its feature holds the number of a row."""

    @property
    def is_number(self) -> bool:
        return self.values is None and self.trained is None and self.verbatim is None

    @property
    def is_free_text(self) -> bool:
        """Whether it has texts of which the estimator shows nothing."""
        return self.trained is None and any(isinstance(value, str) for value in self.values or ())

    def of(self, x: NDArray[Any]) -> Any:
        if self.values is not None:
            return self._typed(self.values, x[:, self.places].argmax(1))
        numbers = x[:, self.places[0]]
        if self.verbatim is not None:
            return at_rows(self.verbatim, numbers)
        if self.trained is None:
            return self._numbers(numbers)
        known = {number_in(value): value for value in self.trained.values}
        distinct, codes = np.unique(numbers, return_inverse=True)
        as_given = (int(number) if number.is_integer() else number for number in distinct.tolist())
        return self._typed([known.get(number, number) for number in as_given], codes)

    def _numbers(self, numbers: NDArray[Any]) -> Any:
        if self.dtype is None or np.dtype(self.dtype).kind == "f":
            return numbers.astype(self.dtype or numbers.dtype, copy=False)
        if self.nullable is not None:
            import pandas  # slow to import

            return pandas.array(numbers.round().astype(float)).astype(self.nullable)
        if np.isnan(numbers).any():
            return booleans_of(numbers, True) if self.dtype == "bool" else numbers.round()
        return numbers.round().astype(self.dtype)

    def _typed(self, values: list[Any], codes: NDArray[Any]) -> Any:
        import pandas  # slow to import

        if isinstance(self.dtype, pandas.CategoricalDtype):
            own = self.dtype.categories.get_indexer(values)
            return pandas.Categorical.from_codes(own[codes], dtype=self.dtype)
        if self.dtype is not None:
            return pandas.Series(np.array(values, object)[codes], dtype=self.dtype)
        is_text = any(isinstance(value, str | None) for value in values)
        trained = self.trained.values if self.trained else ()
        has_objects = any(isinstance(value, bool) for value in trained) and any(map(is_missing, trained))
        return np.array(values, object if is_text or has_objects else None)[codes]


@dataclass(frozen=True)
class Inputs:
    """Called with a batch, it gives an array, a sparse matrix or a DataFrame."""

    columns: list[Column]
    names: list[str] | None
    is_sparse: bool = False
    takes_arrays: bool = False
    """Whether plain numbers need no names. XGBoost takes longer to read a DataFrame than to predict."""

    @classmethod
    def of(cls, estimator: Any, samples: Samples, dtypes: Mapping[int, str]) -> "Inputs":
        """Of the forms that it may have been fitted on, the first that serves."""
        categories = with_dtypes(partial(categories_of, estimator), samples.dtypes)
        trained = categories(first_rows(samples), samples.columns is not None)
        usual = cls.named(names := feature_names(estimator), samples, trained)
        takes_arrays = type(estimator).__module__.startswith("xgboost.") and not is_linear_booster(estimator)
        forms = [replace(usual, takes_arrays=takes_arrays)]
        if samples.columns is not None and names is None:  # a step of the user's may keep no names
            forms.append(cls.named(list(samples.columns.names), samples, trained))
        if not samples.dtypes and any(column.is_free_text for column in forms[-1].columns):
            columns = [
                replace(c, dtype=_dtype(c.values or ())) if c.is_free_text else c for c in forms[-1].columns
            ]
            forms.append(replace(forms[-1], columns=columns))
        data = samples.columns
        if data is not None and data.booleans and names and has_own_steps(estimator):
            booleans = {data.feature_places[name]: "bool" for name in data.booleans} | dict(dtypes)
            forms = [form.typed(types) for types in (booleans, dtypes) for form in forms]
        else:
            forms = [form.typed(dtypes) for form in forms]
        if len(forms) == 1:
            return forms[0]
        x = samples.own.x if samples.own else samples.flat(range(_CHECKED_ROWS))
        expected, serving = own_answer(estimator, samples), []
        for form in forms:
            if (found := form.answer(estimator, x)) is not None:
                if expected is None or agree(expected, found):
                    return form
                serving.append(form)
        return (serving or forms)[0]

    def typed(self, dtypes: Mapping[int, str]) -> "Inputs":
        columns = [replace(c, dtype=dtypes.get(c.places[0])) if c.is_number else c for c in self.columns]
        return replace(self, columns=columns)

    def answer(self, estimator: Any, x: NDArray[Any]) -> NDArray[Any] | None:
        """None if it raises."""
        return attempted(lambda rows: _scores(estimator, self(rows)), x.astype(float))

    @classmethod
    def named(cls, names: list[str] | None, samples: Samples, trained: Mapping[str, Categorical]) -> "Inputs":
        data, present = samples.columns, list(first_rows(samples))
        if data is None:
            if names and len(names) != len(present):
                fix = "Give data with the model's columns."
                raise InputError(f"The model has {len(names)} columns, and a sample {len(present)}. {fix}")
            columns = [_of_numbers(k, trained.get(name)) for k, name in enumerate(present)]
            return cls(columns, names, samples.sparse is not None)
        by_column = present if trained or samples.verbatim else []
        wanted = _matched(names, [*data.features, *data.names]) if names else by_column
        if absent := [name for name, found in zip(names or (), wanted, strict=False) if found is None]:
            raise InputError(
                f"The model was fitted with the columns {', '.join(absent[:5])}, which the data lacks. "
                "Rename them, or list the missing categories in a schema. An index is kept if the schema has "
                "a rule for it."
            )
        columns = [
            _of_texts(name, samples, trained.get(name))
            if name in data.categories
            else Column(data.positions(name), verbatim=samples.verbatim[name])
            if name in samples.verbatim
            else _of_numbers(data.feature_places[name], trained.get(name), samples.dtypes.get(name))
            for name in filter(None, wanted)
        ]
        return cls(columns or [Column([k]) for k in range(len(data.features))], names)

    @cached_property
    def _plain(self) -> NDArray[Any] | None:
        """The features that it takes, if all are floats."""
        is_plain = all(column.is_number and column.dtype is None for column in self.columns)
        return np.array([column.places[0] for column in self.columns]) if is_plain else None

    def __call__(self, batch: NDArray[Any]) -> Any:
        x, plain = batch.reshape(len(batch), -1), self._plain
        if self.is_sparse:
            return scipy.sparse.csr_matrix(x)
        if plain is not None and self.names is None:
            return x
        if plain is not None and self.takes_arrays:
            return x.take(plain, 1)
        import pandas  # slow to import

        if plain is not None:
            return pandas.DataFrame(x[:, plain], columns=self.names)
        names = self.names or range(len(self.columns))
        frame = pandas.DataFrame({name: one.of(x) for name, one in zip(names, self.columns, strict=True)})
        needs_frame = any(
            one.trained and (one.trained.as_dtype or one.trained.as_text) for one in self.columns
        )
        if self.names or needs_frame:
            return frame
        values = frame.to_numpy()
        is_typed = any((one.is_number and one.dtype) or one.verbatim is not None for one in self.columns)
        return values if values.dtype == object or is_typed else values.astype(x.dtype)


def _of_numbers(place: int, trained: Categorical | None, given: Any = None) -> Column:
    column = Column([place], trained=trained, nullable=given if hasattr(given, "numpy_dtype") else None)
    return replace(column, dtype=_dtype(trained.values)) if trained and trained.as_dtype else column


def _of_texts(name: str, samples: Samples, trained: Categorical | None) -> Column:
    assert samples.columns is not None
    places, texts = samples.columns.positions(name), samples.columns.categories[name]
    cells = samples.own.frame[name] if samples.own else None
    given = samples.dtypes.get(name) if cells is None else cells.dtype
    if trained and trained.values:
        values = [trained.value_for(text) for text in texts]
        return Column(
            places, values, trained, _dtype([*trained.values, *values]) if trained.as_dtype else None
        )
    if trained and trained.as_text:
        return Column(places, list(texts), trained)
    # Nothing says how the estimator was trained, so it gets what pandas makes of the user's data.
    is_declared = bool(samples.schema and samples.schema.rule_for(name).categories)
    own = getattr(given, "categories", None)
    are_numbers = is_declared if given is None else (given if own is None else own.dtype).kind in "biuf"
    values = [np.nan if is_missing(text, in_csv=given is None) else text for text in texts]
    if given is not None and own is not None:
        spelt = {spelling(value): value for value in own}
        values = [spelt.get(spelling(value), value) for value in values]
        return Column(places, values, trained, _dtype([*own, *values], given.ordered))
    if are_numbers and all(number_in(value) is not None or value != value for value in values):
        values = [value if value != value else number_in(value) for value in values]
    if samples.own is not None and cells is not None:
        for row, k in enumerate(samples.own.x[:, places].argmax(1)):
            values[k] = cells.iloc[row]
    if trained and trained.as_dtype:
        return Column(places, values, trained, _dtype(values))
    return Column(places, values, trained, given if cells is not None and cells.dtype.kind == "O" else None)


def _dtype(values: Sequence[Any], ordered: bool = False) -> Any:
    import pandas  # slow to import

    return pandas.CategoricalDtype(list(dict.fromkeys(v for v in values if not pandas.isna(v))), ordered)


def own_answer(estimator: Any, samples: Samples) -> NDArray[Any] | None:
    """To the user's own frame. None if there is none, or if the estimator does not take it."""
    answer = partial(answer_to_table, estimator, feature_names(estimator))
    return None if samples.own is None else attempted(answer, samples.own.frame)
