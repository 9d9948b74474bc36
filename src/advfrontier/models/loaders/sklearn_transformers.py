"""scikit-learn's fitted transformers as differentiable functions on float64 tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.data.categories import number_in

Map = Callable[[Tensor], Tensor]
Categories = list[Sequence[Any] | None]
"""For each column, its categories or None. In a tensor, a column with categories is one-hot."""

_SCALERS = {"StandardScaler", "RobustScaler"}
_PROJECTIONS = {
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FactorAnalysis", "FastICA", "SparsePCA", "PLSSVD"),
    *("GaussianRandomProjection", "SparseRandomProjection"),
    *("LinearDiscriminantAnalysis", "NeighborhoodComponentsAnalysis"),
}
SELECTORS = {
    *("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFpr", "SelectFdr", "SelectFwe"),
    *("GenericUnivariateSelect", "SelectFromModel", "RFE", "RFECV", "SequentialFeatureSelector"),
}
ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_ELEMENTWISE: dict[Any, Map] = {np.log1p: torch.log1p, np.log: torch.log, np.tanh: torch.tanh}
_LONG_STEP = 2.0**30
"""An affine map is read off over this step, so that a large offset costs its weights no digits."""
_PROBE_ROWS = 512


def kind_of(step: object) -> str:
    """The name of the scikit-learn class that it behaves as, or "" if any method but `fit` is replaced."""
    if any(hasattr(type(step), name) for name, value in vars(step).items() if callable(value)):
        return ""
    for kind in type(step).__mro__:
        if kind.__module__.startswith("sklearn."):
            return kind.__name__
        own = (name for name, value in vars(kind).items() if hasattr(value, "__get__") or callable(value))
        # scikit-learn gives each subclass its own set_output wrapper and set_*_request methods.
        if any(name not in ("__init__", "fit") and not name.startswith("set_") for name in own):
            break
    return ""


def tensor(values: Any) -> Tensor:
    return torch.from_numpy(
        np.array(values.toarray() if scipy.sparse.issparse(values) else values, np.float64, order="C")
    )


def chained(*maps: Map) -> Map:
    def chain(x: Tensor) -> Tensor:
        for step in maps:
            x = step(x)
        return x

    return chain


def transformer_map(step: Any, columns: Categories) -> tuple[Map, Categories]:
    """The function, and the columns that it gives. Raises `NotImplementedError`."""
    if step is None or step == "passthrough":
        return chained(), columns
    kind = kind_of(step)
    if kind == "Pipeline":
        return pipeline_map([part for _, part in step.steps], columns)
    if kind == "FrozenEstimator":
        return transformer_map(step.estimator, columns)
    if kind == "ColumnTransformer":
        inputs = step._transformer_to_input_indices
        parts = [(name, part, inputs[name]) for name, part, _ in step.transformers_]
        return _side_by_side(parts, step.transformer_weights, columns)
    if kind == "FeatureUnion":
        parts = [(name, part, range(len(columns))) for name, part in step.transformer_list]
        return _side_by_side(parts, step.transformer_weights, columns)
    if kind == "FunctionTransformer" and step.func is None:
        return chained(), columns
    if kind in SELECTORS:
        return _selected(step.get_support(indices=True), columns)
    if kind == "SimpleImputer":
        return _imputer(step, columns)
    if kind in ENCODERS:
        function = _encoder(step, columns)
    else:
        function = chained(as_numbers(columns), _numeric(step, kind, len(columns)))
    outputs = function(torch.ones(1, _starts(columns)[-1], dtype=torch.float64)).shape[1]
    return function, [None] * outputs


def pipeline_map(steps: Sequence[Any], columns: Categories) -> tuple[Map, Categories]:
    maps = []
    for step in steps:
        function, columns = transformer_map(step, columns)
        maps.append(function)
    return chained(*maps), columns


def as_numbers(columns: Categories) -> Map:
    """Categories that spell numbers may reach a step that takes them for their values."""
    if not any(columns):
        return chained()
    if any(number_in(category) is None for column in columns for category in column or ()):
        raise NotImplementedError("text reaches a step that needs numbers")
    values = torch.block_diag(*(tensor(column or [1])[:, None] for column in columns))
    return lambda x: x @ values


def _starts(columns: Categories) -> list[int]:
    return list(accumulate((len(column) if column else 1 for column in columns), initial=0))


def _selected(kept: Sequence[int], columns: Categories) -> tuple[Map, Categories]:
    starts = _starts(columns)
    index = torch.tensor([place for k in kept for place in range(starts[k], starts[k + 1])], dtype=torch.long)
    return (lambda x: x.index_select(1, index)), [columns[k] for k in kept]


def _side_by_side(
    parts: Sequence[tuple[str, Any, Sequence[int]]], weights: dict[str, float] | None, columns: Categories
) -> tuple[Map, Categories]:
    maps: list[tuple[Map, float]] = []
    outputs: Categories = []
    for name, part, inputs in parts:
        if part != "drop" and len(inputs):
            select, selected = _selected(inputs, columns)
            function, given = transformer_map(part, selected)
            maps.append((chained(select, function), (weights or {}).get(name, 1.0)))
            outputs += given
    return (lambda x: torch.cat([weight * function(x) for function, weight in maps], 1)), outputs


def _imputer(step: Any, columns: Categories) -> tuple[Map, Categories]:
    if not (isinstance(step.missing_values, float) and np.isnan(step.missing_values)):
        raise NotImplementedError("an imputer that replaces a number")
    flagged, fills = step.indicator_.features_ if step.add_indicator else (), step.statistics_
    if any(columns[k] for k in flagged):
        raise NotImplementedError("an imputer that flags a missing category")
    filled: Categories = [
        column and [value if value == value else fill for value in column]
        for column, fill in zip(columns, fills, strict=True)
    ]
    select, kept = _selected([k for k, fill in enumerate(fills) if fill == fill], filled)
    starts, numeric = _starts(columns), [k for k, column in enumerate(columns) if not column]
    fill = torch.zeros(starts[-1], dtype=torch.float64)
    fill[[starts[k] for k in numeric]] = tensor([fills[k] for k in numeric]).nan_to_num()
    shown = torch.tensor([starts[k] for k in flagged], dtype=torch.long)

    def imputed(x: Tensor) -> Tensor:
        return torch.cat([select(fill.where(x.isnan(), x)), x.index_select(1, shown).isnan().to(x.dtype)], 1)

    return imputed, kept + [None] * len(flagged)


def _transformed(step: Any, rows: NDArray[Any]) -> Tensor:
    if (names := getattr(step, "feature_names_in_", None)) is None:
        return tensor(step.transform(rows))
    import pandas  # slow to import

    return tensor(step.transform(pandas.DataFrame(rows, columns=names).infer_objects()))


def _encoder(step: Any, columns: Categories) -> Map:
    """It encodes each column apart, so what each category adds is read off by changing one at a time."""
    if not all(columns):
        raise NotImplementedError("an encoder of a column that has no categories")
    given = [column for column in columns if column]
    first = [column[0] for column in given]
    rows = [[*first[:k], category, *first[k + 1 :]] for k, column in enumerate(given) for category in column]
    codes = _transformed(step, np.array(rows, object))
    added = codes - codes[0]
    return lambda x: torch.addmm(codes[0], x, added)


def _numeric(step: Any, kind: str, width: int) -> Map:
    if kind in _SCALERS or kind in _PROJECTIONS:
        return _affine(step, width, is_diagonal=kind in _SCALERS)
    if kind in ("MinMaxScaler", "MaxAbsScaler"):
        return _range_scaler(step)
    if kind == "Normalizer":
        order = {"l1": 1, "l2": 2, "max": torch.inf}[step.norm]
        return lambda x: torch.nn.functional.normalize(x, order)
    if kind == "PolynomialFeatures":
        return _polynomial(step.powers_)
    if kind == "RBFSampler":
        weights, phases = tensor(step.random_weights_), tensor(step.random_offset_)
        return lambda x: torch.addmm(phases, x, weights).cos() * (2 / len(phases)) ** 0.5
    if kind == "FunctionTransformer" and step.func in _ELEMENTWISE and not step.kw_args:
        return _ELEMENTWISE[step.func]
    raise NotImplementedError(type(step).__name__)


def _affine(step: Any, width: int, is_diagonal: bool) -> Map:
    offset = _transformed(step, np.zeros((1, width)))[0]
    if is_diagonal:
        scale = (_transformed(step, np.full((1, width), _LONG_STEP))[0] - offset) / _LONG_STEP
        return lambda x: x * scale + offset
    axes = (np.eye(min(_PROBE_ROWS, width - k), width, k) for k in range(0, width, _PROBE_ROWS))
    weights = (torch.cat([_transformed(step, _LONG_STEP * rows) for rows in axes]) - offset) / _LONG_STEP
    return lambda x: torch.addmm(offset, x, weights)


def _range_scaler(step: Any) -> Map:
    if hasattr(step, "min_"):
        scale, offset, limits = tensor(step.scale_), tensor(step.min_), step.feature_range
    else:
        scale, offset, limits = 1 / tensor(step.scale_), tensor(0), (-1, 1)
    if getattr(step, "clip", False):
        return lambda x: (x * scale + offset).clamp(*limits)
    return lambda x: x * scale + offset


def _polynomial(powers: NDArray[Any]) -> Map:
    """Each term is a product of equally many factors, of which the spare ones are 1."""
    width, degree = powers.shape[1], max(int(powers.sum(1).max()), 1)
    with_spare = np.c_[powers, degree - powers.sum(1)].astype(np.int64)
    factors = torch.from_numpy(np.stack([np.repeat(np.arange(width + 1), term) for term in with_spare], 1))

    def terms(x: Tensor) -> Tensor:
        x = torch.nn.functional.pad(x, (0, 1), value=1.0)
        product = x.index_select(1, factors[0])
        for factor in factors[1:]:
            product = product * x.index_select(1, factor)
        return product

    return terms
