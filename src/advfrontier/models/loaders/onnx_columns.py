"""An ONNX graph with an input for each column: which column each is, its type, and its categories."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from advfrontier.data.categories import Categorical, Fitted, Table, first_rows
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError, first_few
from advfrontier.models.loaders.declared_types import as_declared, whole_features
from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.runs.domain_spec import DomainSpec

KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


@dataclass(frozen=True)
class ColumnInputs:
    inputs: list[ValueInfoProto]
    read: list[ValueInfoProto]
    """Without those of the columns that the pipeline drops, which the data need not have."""
    encoded: dict[str, Categorical]
    """By input."""

    @classmethod
    def of(cls, graph: GraphProto, inputs: list[ValueInfoProto]) -> "ColumnInputs | None":
        """None if one input takes all the features at once."""
        if len(inputs) == 1 and not (_dtype(inputs[0]).kind == "O" and _width(inputs[0]) == 1):
            return None
        if wide := [value.name for value in inputs if _width(value) != 1]:
            raise InputError(
                f"The model has several inputs, and {wide[0]} takes more than one column. Export it with an "
                "input for each column, or with one for all."
            )
        used = set(_tensors_read(graph))
        return cls(inputs, [value for value in inputs if value.name in used], _encoded(graph, inputs))

    @property
    def fitted(self) -> Fitted:
        names = [value.name for value in self.read]
        unprefixed = [name[1:] for name in names if re.match("_[0-9]", name)]
        return Fitted(names=names + unprefixed, dtypes=self._whole_features)

    def _columns(self, present: list[str], is_named: bool) -> list[str]:
        """The data's column for each input that is read, or the input's own name where there is none."""
        names = [value.name for value in self.inputs]
        if is_named:
            found = _columns_by_input(names, present)
        else:
            given = names if len(present) == len(names) else [value.name for value in self.read]
            found = dict(zip(given, present, strict=False))
        return [found.get(value.name, value.name) for value in self.read]

    def categories(self, table: Table, is_named: bool, typed: Collection[str] = ()) -> dict[str, Categorical]:
        return {
            name: self.encoded.get(value.name, Categorical(as_text=True))
            for name, value in zip(self._columns(list(table), is_named), self.read, strict=True)
            if name in table and (value.name in self.encoded or _dtype(value).kind == "O")
        }

    def for_samples(self, samples: Samples) -> Inputs:
        """It has a column for each input that is read."""
        table, is_named = first_rows(samples), samples.columns is not None
        names, trained = self._columns(list(table), is_named), self.categories(table, is_named)
        if is_named:
            return Inputs.named(names, samples, trained)
        is_whole = len(table) == len(self.inputs)
        every = Inputs.named([one.name for one in (self.inputs if is_whole else self.read)], samples, trained)
        return Inputs([every.columns[int(name)] for name in names], [value.name for value in self.read])

    def _whole_features(self, samples: Samples, domain: DomainSpec) -> dict[int, str]:
        return whole_features(self.for_samples(samples), [_dtype(value) for value in self.read])

    def feed(self, columns: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """From the values of the inputs that are read. onnxruntime wants the others too."""
        given = {value.name: x for value, x in zip(self.read, columns, strict=True)}
        unread = np.zeros(len(columns[0]), int)
        return {value.name: as_input(value, given.get(value.name, unread)) for value in self.inputs}


def as_input(value: ValueInfoProto, x: Any) -> NDArray[Any]:
    typed = np.ascontiguousarray(as_declared(x, _dtype(value), value.name))
    return typed[:, None] if typed.ndim < len(value.type.tensor_type.shape.dim) else typed


def _dtype(value: ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _width(value: ValueInfoProto) -> int:
    return math.prod(axis.dim_value or 1 for axis in value.type.tensor_type.shape.dim[1:])


def _tensors_read(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for setting in node.attribute:
            if setting.HasField("g"):
                yield from _tensors_read(setting.g)


def _sanitised(column: str) -> str:
    """skl2onnx keeps letters, digits and plus signs, and starts no name with a digit."""
    name = "".join(sign if sign.isalnum() or sign == "+" else "_" for sign in column)
    return f"_{name}" if re.match("[0-9]", name) else name


def _columns_by_input(inputs: list[str], present: list[str]) -> dict[str, str]:
    """Columns that get the same name are numbered, so only their order tells them apart."""
    if set(inputs) <= set(present):
        return {name: name for name in inputs}
    numbered: dict[str, str] = {}
    for column in present:
        base = _sanitised(column)
        names = (f"{base}{k or ''}" for k in range(len(present)))
        numbered[next(name for name in names if name not in numbered)] = column
    shared = [name for name in numbered if name in inputs]
    clashing = [numbered[name] for name in shared if name != _sanitised(numbered[name])]
    if clashing and shared != [name for name in inputs if name in numbered]:
        raise InputError(
            f"The model's inputs do not tell the column {first_few(clashing)} from another with a like name. "
            "Give the columns in the order in which it was exported."
        )
    by_hand = {re.sub(r"\W", "_", column): column for column in present}
    return by_hand | {column: column for column in present} | numbered


def _encoded(graph: GraphProto, inputs: list[ValueInfoProto]) -> dict[str, Categorical]:
    """Follows each input to the encoders that take its values, through joins, selections and imputers."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    sources = {value.name: [value.name] for value in inputs}
    # An imputer of text finds its missing values with an encoder, whose output becomes a condition.
    tests = {n.input[0] for n in graph.node if n.op_type == "Cast" and _setting(n, "to") == TensorProto.BOOL}
    found: dict[str, Categorical] = {}
    for node in graph.node:
        kind, given = node.op_type, [sources.get(name, []) for name in node.input]
        is_by_column = kind == "ArrayFeatureExtractor" or _setting(node, "axis") in (1, -1)
        if kind in (*KEEPING_VALUES, "Imputer", "Where"):
            sources[node.output[0]] = given[2 if kind == "Where" else 0]
        elif kind == "Concat" and is_by_column and all(given):
            sources[node.output[0]] = [name for part in given for name in part]
        elif kind in ("Gather", "ArrayFeatureExtractor") and is_by_column and node.input[1] in constants:
            places = numpy_helper.to_array(constants[node.input[1]]).ravel().tolist() if given[0] else []
            if all(-len(given[0]) <= k < len(given[0]) for k in places):
                sources[node.output[0]] = [given[0][k] for k in places]
        elif kind in ("OneHotEncoder", "LabelEncoder") and node.output[0] not in tests:
            values = listed(node, "cats_") or listed(node, "keys_")
            for name in given[0]:
                known = found.get(name, Categorical())
                is_strict = known.is_strict or _setting(node, "zeros") == 0
                found[name] = Categorical(tuple(dict.fromkeys([*known.values, *values])), is_strict)
    return found


def _setting(node: NodeProto, name: str) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), None)


def decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def listed(node: NodeProto, prefix: str) -> list[Any]:
    """The values of the attributes whose names begin so."""
    found = (helper.get_attribute_value(one) for one in node.attribute if one.name.startswith(prefix))
    lists = (numpy_helper.to_array(one).tolist() if isinstance(one, TensorProto) else one for one in found)
    return [decoded(value) for values in lists if isinstance(values, list) for value in values]
