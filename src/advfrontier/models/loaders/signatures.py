"""A model that is known only by its signature: the names and types of its inputs, and a way to call it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.data.categories import Fitted
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError, first_few, refusing
from advfrontier.models.loaders.declared_types import as_declared
from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.models.loaders.frameworks import through_numpy
from advfrontier.models.model import Model, TableUse
from advfrontier.runs.domain_spec import DomainSpec

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Signature:
    """Either a type for each column, or one tensor. Text has the type `object`."""

    columns: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """The columns that the data need not have."""
    dtype: np.dtype[Any] | None = None
    """Of the tensor, if it is declared."""
    shape: tuple[int | None, ...] | None = None
    """Of one sample in the tensor."""

    @property
    def precision(self) -> torch.dtype | None:
        """None unless all its numbers are floats of one type."""
        kinds = {one for one in (*self.columns.values(), self.dtype) if one is not None and one.kind != "O"}
        return {"float32": torch.float32, "float64": torch.float64}.get(" ".join(map(str, kinds)))

    def names_for(self, samples: Samples) -> list[str]:
        table = samples.columns
        return [
            name for name in self.columns if name not in self.optional or not table or name in table.names
        ]

    def narrow_features(self, samples: Samples, domain: DomainSpec) -> dict[int, str]:
        """Those whose type does not hold every value of the search: integers, Booleans, and lone floats."""
        table, width = samples.columns, int(np.prod(samples.shape))
        if self.dtype is not None and self.dtype.kind != "f":
            if len(samples.shape) > 1:
                raise InputError(f"The model takes {self.dtype}. Serve it with a floating-point input.")
            return dict.fromkeys(range(width), self.dtype.name)
        places = table.feature_places if table else dict(zip(self.columns, range(width), strict=False))
        return {
            places[name]: dtype.name
            for name, dtype in self.columns.items()
            if name in places and dtype.kind in "biuf" and dtype != np.float64 and not self.precision
        }

    def check_texts(self, table: Any) -> NDArray[Any]:
        """Stands in for an answer, by which digits in a file are known for text. It calls no model."""
        for name in (name for name, dtype in self.columns.items() if dtype.kind == "O" and name in table):
            if (cells := np.asarray(table[name])).dtype.kind in "iuf" and not np.isnan(cells).all():
                raise InputError(
                    f"The model takes text in the column {name}, which was read as numbers. Give the data "
                    "as a table, and list that column's categories in a schema."
                )
        return np.zeros(1)

    def typed(self, frame: Any) -> Columns:
        self.check_texts(frame)
        return {name: as_declared(frame[name], self.columns[name], name) for name in frame}


def from_signature(digest: str, signature: Signature, call: Callable[[Any], Any]) -> Model:
    """`call` gets an array, or else one for each column by name. It gives one array, or several by name."""

    def for_table(model: Model, use: TableUse) -> Model:
        samples, dtype = use.samples, signature.precision or use.points.dtype
        given: Callable[[NDArray[Any]], Any] = np.asarray
        if signature.columns:
            inputs = Inputs.named(signature.names_for(samples), samples, {}).typed(use.dtypes)
            given, dtype = (lambda x: signature.typed(inputs(x))), signature.precision or torch.float64
        elif (declared := signature.dtype) is not None:
            given = lambda x: as_declared(x, declared, "the model")  # noqa: E731
        forward = through_numpy(lambda x: call(given(x)), use.class_places)
        if signature.shape in (None, tuple(use.points.shape[1:])):  # or the checks name the shapes
            with refusing("The model fails on the data", "Give it the columns and types of its signature."):
                forward(use.points.to(dtype))
        return replace(model, forward=forward, original=forward, dtype=dtype)

    fitted = Fitted(
        names=list(signature.columns),
        answer=signature.check_texts if signature.columns else None,
        dtypes=signature.narrow_features,
        has_own_steps=True,
    )
    model = Model("", digest, call, call, gradients=False, input_shape=signature.shape, fitted=fitted)
    return replace(model, for_table=for_table, categories=lambda *_: {})


def with_signature(model: Model, signature: Signature) -> Model:
    """A model that our own loaders have read, and that is served behind this signature."""
    own, by_position = model.fitted, bool(signature.columns) and not model.fitted.names

    def dtypes(samples: Samples, domain: DomainSpec) -> dict[int, str]:
        return {
            **(own.dtypes(samples, domain) if own.dtypes else {}),
            **signature.narrow_features(samples, domain),
        }

    def for_table(loaded: Model, use: TableUse) -> Model:
        table, names = use.samples.columns, list(signature.columns)
        if by_position and table is not None and list(table.names) != names:
            lacking = [name for name in names if name not in table.names]
            fix = f"The data lacks {first_few(lacking)}." if lacking else "Give only those, in that order."
            raise InputError(f"The model's signature has the columns {first_few(names)}. {fix}")
        use = replace(use, points=use.points.to(signature.precision or use.points.dtype))
        return model.for_table(loaded, use) if model.for_table else loaded

    fitted = replace(own, dtypes=dtypes, by_position=tuple(signature.columns) if by_position else ())
    return replace(model, fitted=fitted, for_table=for_table, categories=model.categories or (lambda *_: {}))
