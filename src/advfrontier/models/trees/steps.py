"""Following the data's columns through the steps of a scikit-learn pipeline.

No step is imitated. All that is known of one is which input each output comes from, and that the output
never turns back between certain cuts in that input. The step's own `transform` gives the values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from advfrontier.data.categories import Categorical
from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.models.loaders.sklearn_transformers import ENCODERS, SELECTORS, kind_of
from advfrontier.models.trees.splits import Floats, Indices, around, below, numbers

_MONOTONE = {
    *("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler"),
    *("PowerTransformer", "QuantileTransformer", "Binarizer"),
}
_FUNCTIONS: dict[Any, tuple[float, ...]] = {
    **dict.fromkeys((np.exp, np.exp2, np.expm1, np.tanh, np.arctan, np.arcsinh, np.cbrt, np.negative), ()),
    **dict.fromkeys((np.floor, np.ceil, np.rint, np.trunc, np.round, np.sign, np.nan_to_num, np.isnan), ()),
    **dict.fromkeys((np.log, np.log2, np.log10, np.sqrt, np.abs, np.fabs, np.square, np.reciprocal), (0,)),
    np.log1p: (-1,),
}
"""With the values on either side of which each is monotone."""


@dataclass(frozen=True)
class Source:
    """Where a column comes from."""

    features: frozenset[int]
    step: str | None = None
    """The first step on its way of which nothing is known."""
    is_plain: bool = False
    """Whether it is the value of its feature, as a float."""

    def changed(self) -> "Source":
        return replace(self, is_plain=False)


def merged(sources: Iterable[Source], step: str) -> Source:
    """Of a column that may be any function of these."""
    sources = list(sources)
    features = frozenset[int]().union(*(source.features for source in sources))
    return Source(features, next((source.step for source in sources if source.step), step))


@dataclass(frozen=True)
class Cuts:
    """Some columns at one stage. While none crosses a cut, the next step's outputs are monotone."""

    read: Callable[[NDArray[Any], Indices], Floats]
    """Their values for a batch."""
    columns: Mapping[int, tuple[Source, Floats]]
    """By their places. The cuts are rising, and a value that equals one is below it."""


@dataclass(frozen=True)
class Stage:
    """The table that a step is given."""

    of: Callable[[NDArray[Any]], Any]
    """From a batch, as the model is given it."""
    example: Any
    sources: Sequence[Source]
    cuts: tuple[Cuts, ...] = ()
    """Those of the steps so far."""

    def then(self, function: Callable[[Any], Any]) -> "Stage":
        """Its sources are still to be set."""
        return replace(self, of=lambda batch: function(self.of(batch)), example=function(self.example))

    def cut_at(self, cuts: Iterable[tuple[int, Floats]]) -> "Stage":
        if not (columns := {k: (self.sources[k], own) for k, own in cuts if len(own)}):
            return self
        more = Cuts(lambda batch, wanted: numbers(self.of(batch), wanted), columns)
        return replace(self, cuts=(*self.cuts, more))

    @property
    def width(self) -> int:
        shape = self.example.shape if scipy.sparse.issparse(self.example) else np.shape(self.example)
        return int(shape[1]) if len(shape) > 1 else 1


def sources_of(inputs: Inputs) -> list[Source]:
    return [Source(frozenset(c.places), is_plain=c.is_number and c.dtype is None) for c in inputs.columns]


def coded_features(inputs: Inputs) -> dict[int, Categorical]:
    """Those whose numbers stand for categories, or for the rows of a column that passes through."""
    coded = {c.places[0]: c.trained for c in inputs.columns if c.trained and c.values is None}
    passed = (column for column in inputs.columns if column.verbatim is not None)
    return coded | {c.places[0]: Categorical(tuple(c.verbatim.index), is_strict=True) for c in passed}


def is_pipeline(step: Any) -> bool:
    """That of imbalanced-learn also has resamplers, which do nothing in a prediction."""
    kind = type(step)
    return kind_of(step) == "Pipeline" or (kind.__module__, kind.__name__) == (
        "imblearn.pipeline",
        "Pipeline",
    )


def through(step: Any, stage: Stage) -> Stage:
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
        return stage
    if is_pipeline(step):
        for _, part in step.steps:
            stage = through(part, stage)
        return stage
    if (kind := kind_of(step)) == "FrozenEstimator":
        return through(step.estimator, stage)
    after = stage.then(step.transform)
    if kind in ("ColumnTransformer", "FeatureUnion"):
        branches = list(_branches(step, kind, stage))
        sources = [source.changed() for branch in branches for source in branch.sources]
        cuts = (*stage.cuts, *(own for branch in branches for own in branch.cuts))
    else:
        places, own_cuts = _known_step(step, kind, len(stage.sources), after.width)
        sources = [stage.sources[k].changed() for k in places]
        cuts = stage.cut_at(enumerate(own_cuts)).cuts
    if len(sources) != after.width:
        return replace(after, sources=[merged(stage.sources, _name_of(step))] * after.width)
    return replace(after, sources=sources, cuts=cuts)


def _name_of(step: Any) -> str:
    name, function = type(step).__name__, getattr(getattr(step, "func", None), "__name__", None)
    return f"{name}({function})" if function else name


def _branches(step: Any, kind: str, stage: Stage) -> Iterable[Stage]:
    from sklearn.utils import _safe_indexing  # slow to import

    stage = replace(stage, cuts=())
    if kind == "FeatureUnion":
        yield from (through(part, stage) for _, part in step.transformer_list if part != "drop")
        return
    for name, part, columns in step.transformers_:
        if (span := step.output_indices_[name]).stop > span.start:
            taken = stage.then(lambda table, key=columns: _safe_indexing(table, key, axis=1))  # type: ignore[misc]
            sources = [stage.sources[k] for k in step._transformer_to_input_indices[name]]
            yield through(part, replace(taken, sources=sources))


def _known_step(step: Any, kind: str, inputs: int, outputs: int) -> tuple[Iterable[int], list[Floats]]:
    """The input that each output comes from, and each input's cuts. No outputs if nothing is known."""
    each = np.arange(inputs)
    if kind in _MONOTONE or (kind == "FunctionTransformer" and step.func is None):
        return each, []
    if kind == "FunctionTransformer" and not step.kw_args:
        turns = next((turns for function, turns in _FUNCTIONS.items() if function is step.func), None)
        return ((), []) if turns is None else (each, [around(turns)] * inputs)
    if kind in SELECTORS:
        return step.get_support(indices=True), []
    if kind == "SimpleImputer":
        flagged = list(step.indicator_.features_) if step.add_indicator else []
        is_whole = outputs == inputs + len(flagged)
        kept = [k for k, fill in enumerate(step.statistics_) if is_whole or fill == fill]
        return kept + flagged, [around([step.missing_values])] * inputs
    if kind == "MissingIndicator":
        return step.features_, [around([step.missing_values])] * inputs
    if kind in ENCODERS:
        widths = step._n_features_outs if kind == "OneHotEncoder" else outputs // inputs
        return each.repeat(widths), [around(list(known)) for known in step.categories_]
    if kind == "KBinsDiscretizer":
        if step.encode == "ordinal":
            return each, []
        return each.repeat(step.n_bins_), [below(edges[1:-1]) for edges in step.bin_edges_]
    return (), []
