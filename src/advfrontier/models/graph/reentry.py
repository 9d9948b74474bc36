"""A backward pass over a stage that torch cannot see (BPDA: Athalye, Carlini and Wagner, 2018).

Values that come back from NumPy or an image codec are tied to the tensor that they most resemble.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.graph import LAYERS, Graph, Node, varies

Shape = tuple[int, ...]

LEAST_FIT = 0.3
_MOST_OWN_SLOPES = 512


@dataclass(frozen=True)
class Tie:
    """An affine stand-in for whatever turned one tensor into another with as many values."""

    channels: tuple[int, int] | None
    """The axis that moved, and where to."""
    shape: Shape
    """Of one row of the result."""
    slope: Tensor
    intercept: Tensor
    fit: float
    """The share of the variance that it explains."""

    def __call__(self, source: Tensor) -> Tensor:
        arranged = (source.movedim(*self.channels) if self.channels else source).reshape(-1, *self.shape)
        return torch.addcmul(self.intercept, arranged.to(self.slope), self.slope)

    def straight_through(self, values: Tensor, source: Tensor) -> Tensor:
        stand_in = self(source)
        return values.detach() + (stand_in - stand_in.detach())

    @classmethod
    def between(cls, source: Tensor, values: Tensor) -> "Tie | None":
        ties = cls._candidates(source.detach(), values.detach()) if source.numel() == values.numel() else ()
        return max((tie for tie in ties if tie.fit >= LEAST_FIT), key=lambda tie: tie.fit, default=None)

    @classmethod
    def _candidates(cls, source: Tensor, values: Tensor) -> Iterator["Tie"]:
        # One slope for each channel undoes a normalisation, and one for each feature a table's scaler.
        own_slopes = values.ndim > 2 or values.shape[1] <= _MOST_OWN_SLOPES
        axes, after = [0, *range(1 + own_slopes, values.ndim)], values.double()
        variance = (after - after.mean(axes, keepdim=True)).square().sum().clamp_min(1e-30)
        for channels in (None, (1, -1), (-1, 1)) if source.ndim > 3 else (None,):
            before = (source.movedim(*channels) if channels else source).reshape(after.shape).to(after)
            centred = before - before.mean(axes, keepdim=True)
            spread = centred.square().sum(axes, keepdim=True).clamp_min(1e-30)
            slope = (centred * after).sum(axes, keepdim=True) / spread
            intercept = (after - slope * before).mean(axes, keepdim=True)
            error = (after - slope * before - intercept).square().sum()
            if (after - before).square().sum() <= 2 * error:  # a purifier, and no change of units
                slope, intercept = torch.ones_like(slope), torch.zeros_like(slope)
            fit = float(1 - error / variance)
            yield cls(channels, tuple(after.shape[1:]), slope.to(values), intercept.to(values), fit)


@dataclass
class Reentries:
    ties: dict[Shape, tuple[Shape | None, Tie]] = field(default_factory=dict)
    """By the shape of a row that came back: that of the export to tie it to, or None for the input."""

    def tied(self, graph: Graph, inputs: Tensor, learning: bool = False) -> Graph:
        """With each layer's input, and the output, tied back if it seems not to depend on the input."""
        sources: dict[Shape | None, Node] = {None: graph.input}

        def tie(value: Any) -> Any:
            if varies(value) or len(value.shape) < 2 or value.shape[0] != graph.rows:
                return value
            shape = tuple(value.shape[1:])
            if learning and shape not in self.ties and value.dtype.is_floating_point:
                self._learn(graph.ending_at(value)(inputs), sources, graph, inputs)
            if shape not in self.ties or self.ties[shape][0] not in sources:
                return value
            key, found = self.ties[shape]
            return Node(found.straight_through, (value, sources[key]), {}, tuple(value.shape), value.dtype)

        def rule(node: Node) -> Node:
            if node.name in LAYERS and not node.varies:
                place = LAYERS[node.name]
                args = (*node.args[:place], tie(node.args[place]), *node.args[place + 1 :])
                node = node.calling(node.op, *args, **node.kwargs)
            return node

        exports = set(graph.exports)

        def note(old: Node, new: Node) -> None:
            if old in exports and new.varies and new.is_float and new.shape[:1] == (graph.rows,):
                sources[new.shape[1:]] = new

        return graph.ending_at(tie(graph.rewritten(rule, note).output))

    def _learn(self, values: Tensor, sources: dict[Shape | None, Node], graph: Graph, inputs: Tensor) -> None:
        found = [
            (key, tie)
            for key, source in sources.items()
            if source.size == values.numel() and (tie := Tie.between(graph.ending_at(source)(inputs), values))
        ]
        if found:
            self.ties[tuple(values.shape[1:])] = max(found, key=lambda pair: pair[1].fit)
