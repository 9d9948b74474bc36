"""A captured model as a function: from one graph for all batches, or else from a new graph on each pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.capture import record
from advfrontier.models.graph.graph import Graph, Node, Rows
from advfrontier.models.graph.reentry import Reentries

Rewrite = Callable[[Graph], Graph]

_SIZES = (3, 5)
_DRIFT = 1e-4


class _DiffersError(Exception):
    pass


@dataclass(frozen=True)
class Capture:
    function: Callable[[Tensor], Tensor]
    example: Graph
    """Of the trial batch, if the model is not static."""
    is_static: bool
    """Whether the same operators run for every input. The model's own code then need not run again."""
    reentries: Reentries

    @classmethod
    def of(cls, function: Callable[[Tensor], Tensor], inputs: Tensor) -> "Capture":
        """`inputs` is a varied batch."""
        reentries = Reentries()
        if (graph := _for_any_batch(function, inputs)) is not None:
            return cls(function, graph, True, reentries)
        recorded = record(function, inputs, keeps_draws=True).graph
        return cls(function, reentries.tied(recorded, inputs, learning=True).folded(), False, reentries)

    def graph_at(self, inputs: Tensor) -> tuple[Graph, Tensor]:
        """For these inputs alone, with the model's own output."""
        recording = record(self.function, inputs, keeps_draws=True)
        return self.reentries.tied(recording.graph, inputs).folded(), recording.output


@dataclass(frozen=True)
class Program:
    """A capture after some rewrites."""

    capture: Capture
    rewrite: Rewrite
    graph: Graph
    keeps_values: bool
    """Whether the rewrites change only the backward pass."""

    @classmethod
    def of(cls, capture: Capture, rewrite: Rewrite, keeps_values: bool = False) -> "Program":
        return cls(capture, rewrite, rewrite(capture.example), keeps_values)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.capture.is_static:
            try:
                if len(output := self.graph(inputs)) == len(inputs):
                    return output  # type: ignore[no-any-return]
            except (RuntimeError, IndexError):  # as for a model that splits large batches
                pass
        if self.keeps_values and not inputs.requires_grad:
            return self.capture.function(inputs.clone())
        graph, exact = self.capture.graph_at(inputs)
        output = self.rewrite(graph)(inputs)
        return exact + (output - output.detach()).nan_to_num(0, 0, 0) if self.keeps_values else output


def _for_any_batch(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Graph | None:
    """Two passes on other inputs and batch sizes must differ in sizes alone, and then foretell two more."""
    recordings = []
    for start, rows in zip((0, _SIZES[0]), _SIZES, strict=True):
        recordings.append(record(function, inputs[torch.arange(start, start + rows) % len(inputs)]))
        if recordings[-1].branches:
            return None
    first, second = (replace(recording.graph, exports=()) for recording in recordings)
    try:
        graph = _generalised(first, second).folded()
    except _DiffersError:
        return None
    is_random = any(node.is_random for node in graph.nodes)
    for part in (inputs, inputs[-1:]):
        with torch.no_grad():
            expected = function(part.clone())
            try:
                found = graph(part)
            except (RuntimeError, IndexError):
                return None
        allowed = _DRIFT * float(expected.nan_to_num(0, 0, 0).abs().max())
        if found.shape != expected.shape or not (
            is_random or torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
        ):
            return None
    return graph


def _generalised(first: Graph, second: Graph) -> Graph:
    if len(first.nodes) != len(second.nodes) or not first.nodes:
        raise _DiffersError
    partners, new = dict(zip(first.nodes, second.nodes, strict=True)), {second.input: second.input}

    def merged(one: Any, other: Any) -> Any:
        if type(one) is not type(other):
            raise _DiffersError
        if isinstance(one, Node):
            if partners[one] is other:
                return new[other]
        elif isinstance(one, tuple | list):
            if len(one) == len(other):
                return type(one)(map(merged, one, other))
        elif isinstance(one, Tensor):
            if one.shape == other.shape and (one.is_set_to(other) or one.equal(other)):
                return other
        elif one == other:
            return other
        elif type(one) is int and (other - one) % (second.rows - first.rows) == 0:
            slope = (other - one) // (second.rows - first.rows)
            return Rows(slope, one - slope * first.rows)
        raise _DiffersError

    for one, other in partners.items():
        if one.op != other.op or one.kwargs.keys() != other.kwargs.keys():
            raise _DiffersError
        if other is not second.input:
            kwargs = {key: merged(one.kwargs[key], value) for key, value in other.kwargs.items()}
            new[other] = replace(other, args=merged(one.args, other.args), kwargs=kwargs)
    return Graph(second.input, new[second.output])
