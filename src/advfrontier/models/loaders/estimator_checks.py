"""Whether an estimator answers our inputs as it does the user's own rows, and the dtypes that this takes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.categories import Fitted, agree, whole_range
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError, refusing
from advfrontier.models.loaders.estimator_inputs import (
    Column,
    Inputs,
    answer_to_table,
    dropped_columns,
    feature_names,
    has_own_steps,
    own_answer,
    width_of,
)
from advfrontier.models.trees.estimator_trees import has_trees
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread

_PROBES = 256


def fitted_of(estimator: Any) -> Fitted:
    with refusing(
        f"The columns of this {type(estimator).__name__} cannot be read", "Check that it is fitted."
    ):
        names, width = feature_names(estimator), width_of(estimator, 0) or None
    return Fitted(
        names=names or (),
        width=width,
        answer=partial(answer_to_table, estimator, names),
        dtypes=partial(needed_dtypes, estimator),
        has_own_steps=has_own_steps(estimator),
        dropped=dropped_columns(estimator, names or ()),
    )


def check_against_own_rows(estimator: Any, inputs: Inputs, samples: Samples) -> None:
    """Every other check goes through `inputs` on both sides, and so cannot see a wrong conversion."""
    own, expected = samples.own, own_answer(estimator, samples)
    if own is None or expected is None or agree(expected, inputs.answer(estimator, own.x)):
        return
    if not agree(expected, own_answer(estimator, samples)):  # it answers at random
        return
    assert samples.columns is not None
    names = {samples.columns.positions(name)[0]: name for name in samples.columns.names}

    def is_at_fault(column: Column) -> bool:
        frame = own.frame.reset_index(drop=True).assign(**{names[column.places[0]]: column.of(own.x)})
        return not agree(expected, own_answer(estimator, replace(samples, own=replace(own, frame=frame))))

    faulty = (names[c.places[0]] for c in inputs.columns if c.places[0] in names and is_at_fault(c))
    which = f"the column {name}" if (name := next(faulty, None)) else "its columns"
    raise InputError(
        f"The model answers the data as given otherwise than when it gets {which} as the search would give "
        "it. Give the data with the values and dtypes that the model was trained on, or wrap the model in "
        "a function of an array."
    )


def needed_dtypes(estimator: Any, samples: Samples, domain: DomainSpec) -> dict[int, str]:
    """The data's types, for the features in which floats of the same values change the answers."""
    if not (groups := _given_dtypes(samples)):
        return {}
    kept = {k: dtype for group in groups for k, dtype in group.items()}
    inputs = Inputs.of(estimator, samples, kept)
    x = samples.own.x if samples.own else samples.raw(range(_PROBES))
    probes = [x, _with_other_whole_values(x, kept, domain)]
    answers = [(rows, found) for rows in probes if (found := inputs.answer(estimator, rows)) is not None]

    def serves(dtypes: Mapping[int, str]) -> bool:
        return all(agree(found, inputs.typed(dtypes).answer(estimator, rows)) for rows, found in answers)

    # Beside a tree's threshold, a step's precision decides, though no probe may show that.
    floats = (
        {k: dtype for k, dtype in kept.items() if np.dtype(dtype).kind == "f"} if has_trees(estimator) else {}
    )
    if not serves(kept):  # it answers at random
        return {}
    if serves(floats):
        return floats
    for group in groups:
        if serves(others := {k: dtype for k, dtype in kept.items() if k not in group} | floats):
            kept = others
    return kept


def _given_dtypes(samples: Samples) -> list[dict[int, str]]:
    """Those other than float64: of each column of a table, or of all an array's at once."""
    if samples.own is not None and samples.columns is not None:
        places, dtypes = samples.columns.feature_places, samples.own.frame.infer_objects().dtypes
        dtypes[list(samples.columns.booleans)] = np.dtype(bool)
        plain = {name: getattr(dtype, "numpy_dtype", dtype) for name, dtype in dtypes.items()}
        return [
            {places[name]: dtype.name}
            for name, dtype in plain.items()
            if name not in {*samples.columns.categories, *samples.verbatim} and _is_narrow(dtype, "biuf")
        ]
    dtype: Any = samples.source.dtype
    is_dense_vector = len(samples.shape) == 1 and samples.sparse is None
    if is_dense_vector and _is_narrow(dtype, "biu") and samples.raw(range(1)).dtype != np.uint8:
        return [dict.fromkeys(range(samples.shape[0]), dtype.name)]
    return []


def _is_narrow(dtype: Any, kinds: str) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in kinds and (dtype.kind != "f" or dtype.itemsize < 8)


def _with_other_whole_values(x: NDArray[Any], dtypes: Mapping[int, str], domain: DomainSpec) -> NDArray[Any]:
    """A value that these rows lack may be the only one that the estimator tells from its float."""
    shape = [x.shape[1] + len(domain.missing)]
    low, high = (spread(edge, shape, "bound") for edge in (domain.low, domain.high))
    rng, x = np.random.default_rng(0), x[np.arange(_PROBES) % len(x)].astype(float)
    for k, dtype in dtypes.items():
        if np.dtype(dtype).kind != "f" and k not in domain.immutable:
            drawn = rng.uniform(low[k], high[k], _PROBES).round().clip(*whole_range(dtype))
            x[:, k] = np.where(rng.random(_PROBES) < 0.5, drawn, x[:, k])
    return x
