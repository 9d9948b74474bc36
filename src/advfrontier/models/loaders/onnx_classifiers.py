"""ONNX files of scikit-learn's classifiers and of boosters. Their label output decides every point."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from torch import Tensor

from advfrontier.data.categories import Fitted
from advfrontier.errors import InputError, refusing
from advfrontier.models.loaders.estimator_inputs import Inputs
from advfrontier.models.loaders.onnx_columns import KEEPING_VALUES, ColumnInputs, as_input, decoded, listed
from advfrontier.models.model import InGroups, Model, TableUse
from advfrontier.models.outputs import raised_to_win
from advfrontier.models.trees.cells import TreeModel
from advfrontier.models.trees.onnx_trees import read_onnx
from advfrontier.models.trees.steps import coded_features, sources_of
from advfrontier.runs.manifest import label_texts

_LABEL_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.STRING, TensorProto.BOOL)


def is_classifier(proto: onnx.ModelProto) -> bool:
    return any(node.domain == "ai.onnx.ml" for node in proto.graph.node) and bool(_label_output(proto))


def _label_output(proto: onnx.ModelProto) -> str | None:
    """The first, since the list of all classes may follow."""
    outputs = proto.graph.output
    return next((value.name for value in outputs if value.type.tensor_type.elem_type in _LABEL_TYPES), None)


def from_classifier(name: str, digest: str, proto: onnx.ModelProto, session: Any) -> Model:
    """`session` runs the graph in onnxruntime."""
    graph = _Graph(proto, session)
    # A booster's classes are numbered, whatever they mean.
    is_numbered = graph.classes == label_texts(range(len(graph.classes)))
    whole = None if graph.by_column else graph.inputs[0].type.tensor_type
    return Model(
        name,
        digest,
        session.run,
        session.run,
        dtype=torch.float32 if whole and whole.elem_type == TensorProto.FLOAT else torch.float64,
        gradients=False,
        input_shape=tuple(axis.dim_value or None for axis in whole.shape.dim[1:]) or None if whole else None,
        class_names=() if is_numbered else tuple(graph.classes),
        for_table=graph.for_table,
        categories=graph.by_column.categories if graph.by_column else lambda *_: {},
        fitted=graph.by_column.fitted if graph.by_column else Fitted(),
    )


class _Graph:
    def __init__(self, proto: onnx.ModelProto, session: Any) -> None:
        self._graph, self._session, self._label = proto.graph, session, _label_output(proto)
        self._proto = proto
        constants = {tensor.name for tensor in proto.graph.initializer}
        self.inputs = [value for value in proto.graph.input if value.name not in constants]
        self.by_column = ColumnInputs.of(proto.graph, self.inputs)
        self.classes = label_texts(self._listed_classes())
        self.has_map = any(node.op_type == "ZipMap" for node in proto.graph.node)
        has_trees = any(node.op_type.startswith("TreeEnsemble") for node in proto.graph.node)
        self.rounding = 1e-4 if has_trees else 0.0
        """The margin that a tie in votes may have, once they have been summed in float32."""

    def _listed_classes(self) -> list[Any]:
        """In the order of the scores: by the node that makes the label, or else by a ZipMap's keys."""
        makers = {name: node for node in self._graph.node for name in node.output}
        node = makers.get(str(self._label))
        while node is not None and node.op_type in KEEPING_VALUES:
            node = makers.get(node.input[0])
        if node is not None and node.op_type in ("ArrayFeatureExtractor", "Gather"):
            for tensor in self._graph.initializer:
                if tensor.name == node.input[0]:
                    return list(map(decoded, numpy_helper.to_array(tensor).ravel().tolist()))
        maps = [one for one in self._graph.node if one.op_type == "ZipMap"]
        return next((found for one in [node, *maps] if one and (found := listed(one, "classlabels_"))), [])

    def for_table(self, model: Model, use: TableUse) -> Model:
        inputs = self.by_column.for_samples(use.samples) if self.by_column else None
        if not use.wants_labels:
            model = replace(model, read_trees=partial(self._read_trees, inputs))

        def reading(run: _Run) -> Model:
            rows = [axis.dim_value for axis in self.inputs[0].type.tensor_type.shape.dim[:1]]
            forward = InGroups(run, rows[0]) if any(rows) else run
            return replace(model, forward=forward, original=forward)

        both = reading(run := _Run(self, inputs, "both")).original
        with refusing("The model fails on the data", "Give it the columns that it was exported with."):
            labels, scores = both(use.points)
        fits = scores.shape[1] == (len(self.classes) or scores.shape[1]) > int(labels.max())
        are_shares = fits and bool(scores.min() >= -1e-4 and ((scores.sum(1) - 1).abs() <= 1e-4).all())
        if (use.has_threshold or use.abstains) and not are_shares:
            option = "--threshold" if use.has_threshold else "--abstain"
            raise InputError(f"The model gives no probabilities, which {option} needs. Calibrate it.")
        if use.wants_labels or not fits:
            return reading(replace(run, gives="labels"))
        if are_shares:
            return reading(replace(run, gives="positive" if use.has_threshold else "probabilities"))
        # A machine for two classes gives its decision to the first, with the sign of the second.
        is_inverted = (scores.argmin(1) == labels).sum() > (scores.argmax(1) == labels).sum()
        return reading(replace(run, gives="inverted" if is_inverted else "scores"))

    def _read_trees(self, inputs: Inputs | None, batch: NDArray[Any]) -> TreeModel | None:
        feed = partial(self._feed, inputs)
        if inputs is None or self.by_column is None:
            return read_onnx(self._proto, feed, None, {}, batch)
        pairs = zip(self.by_column.read, sources_of(inputs), strict=True)
        sources = {value.name: [source.changed()] for value, source in pairs}
        return read_onnx(self._proto, feed, sources, coded_features(inputs), batch)

    def _feed(self, inputs: Inputs | None, x: NDArray[Any]) -> dict[str, NDArray[Any]]:
        if inputs is None or self.by_column is None:
            return {self.inputs[0].name: as_input(self.inputs[0], x)}
        return self.by_column.feed([column.of(x.reshape(len(x), -1)) for column in inputs.columns])

    def answer(self, inputs: Inputs | None, x: NDArray[Any]) -> tuple[Tensor, Tensor]:
        """The labels as indices, and the scores in the order of the classes."""
        given = self._feed(inputs, x)
        names = (value.name for value in self._graph.output)
        outputs = dict(zip(names, self._session.run(None, given), strict=True))
        distinct, codes = np.unique(outputs.pop(str(self._label)).ravel(), return_inverse=True)
        places = [self.classes.index(name) if self.classes else int(name) for name in label_texts(distinct)]
        parts = [np.empty((len(codes), 0), np.float32)]
        for part in outputs.values():
            if isinstance(part, list):  # onnxruntime sorts a ZipMap's keys
                keys = dict(zip(label_texts(part[0]), part[0], strict=True))
                order = [keys[name] for name in self.classes] if set(self.classes) == set(keys) else part[0]
                part = np.array([[row[key] for key in order] for row in part])
            if part.dtype.kind == "f":
                parts.append(part.reshape(len(codes), -1))
        scores = torch.from_numpy(np.hstack(parts))
        return torch.tensor(places)[codes], F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


@dataclass(frozen=True)
class _Run:
    graph: _Graph
    inputs: Inputs | None
    """None if the graph takes all the features at once."""
    gives: Literal["both", "labels", "positive", "probabilities", "scores", "inverted"]

    def __call__(self, batch: Tensor) -> Any:
        labels, scores = self.graph.answer(self.inputs, batch.detach().numpy())
        # A threshold is compared with a ZipMap's scores as its callers get them, in float64.
        scores = scores.float() if self.graph.has_map and self.gives != "positive" else scores
        match self.gives:
            case "both":
                return labels, scores
            case "labels":
                return labels
            case "positive":
                return (scores[:, 1:] if scores.shape[1] == 2 else scores).clamp(0, 1)
            case "probabilities":
                return raised_to_win(scores.clamp_min(1e-37).log(), labels, self.graph.rounding).softmax(1)
        return raised_to_win(-scores if self.gives == "inverted" else scores, labels, self.graph.rounding)
