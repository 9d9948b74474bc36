"""A backward pass through steps that have none. Their values stay exact.

A backward pass through steps that have none. Their values stay exact.

Rounding gets the identity as its derivative (Bengio, Leonard and Courville, 2013). A single step, such as a
sign or a comparison, gets a Student kernel, and a one-hot argmax the derivative of a softmax. Booleans and
integers carry no gradient, so each has a floating-point twin that does.

A backward pass over a stage that torch cannot see (BPDA: Athalye, Carlini and Wagner, 2018).

Values that come back from NumPy or an image codec are tied to the tensor that they most resemble.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.graph import LAYERS, Graph, Node, aten, mapped, varies
from advfrontier.models.graph.smoothing import (
    STAIRS,
    is_affine,
    spread,
    width_for,
    with_backward_of,
    with_slope,
)

_LEAST_STEP_WIDTH = 0.05
_WIDTHS_OF_CHANGE = (0.025, 0.7)
_MOST_FILL = 1e4
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_CARRIERS = {
    *("reshape", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "cat"),
    *("stack", "sum", "add", "sub", "rsub", "mul", "div", "neg", "clamp", "cumsum", "mean"),
}
"""The operators that mean the same on a twin."""


@dataclass
class CleanGaps:
    """What each step was given for the clean inputs, in the order of the calls.

    With these, a step is smoothed by as much as the perturbation has moved its inputs.
    """

    relaxes: bool
    """Whether the values are smoothed too."""
    gaps: list[Tensor] = field(default_factory=list)
    turn: int | None = None
    """None during the clean pass."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The first pass inside must be the clean one."""
        token = _REFERENCE.set(self)
        try:
            yield
        finally:
            _REFERENCE.reset(token)
            self.turn = 0

    def next_gap(self, gap: Tensor) -> Tensor | None:
        if self.turn is None:
            self.gaps.append(gap)
            return None
        self.turn += 1
        return self.gaps[self.turn - 1]


_REFERENCE: ContextVar[CleanGaps | None] = ContextVar("reference", default=None)


def step_rounding(values: Tensor, units: Tensor) -> Tensor:
    """`values` are the units, rounded."""
    values = values.detach().to(units.dtype)
    return with_backward_of(values, units) if units.requires_grad else values


def step_remainder(values: Tensor) -> Tensor:
    """What rounding leaves over."""
    return values.detach()


def step_fake_quantisation(call: Any, units: Tensor, *args: Any) -> Tensor:
    values, inside = call(units.detach(), *args)
    return with_slope(values, units, inside.to(units)) if units.requires_grad else values


def step_threshold(values: Tensor, gap: Tensor, height: float, least: float) -> Tensor:
    """`values` rises by `height` where `gap` passes 0."""
    values, plain = values.detach().to(gap.dtype), gap.detach().nan_to_num(0, 0, 0)
    clean = reference.next_gap(plain) if (reference := _REFERENCE.get()) else None
    if (width := width_for(gap, least)) is None:
        return values
    scale = spread(plain.abs(), width.clamp_min(_LEAST_STEP_WIDTH)).clamp_min_(1e-12)
    if clean is not None:  # about half of the change at first, and less as the width falls
        moved = spread((plain - clean).abs_(), width.clamp(*_WIDTHS_OF_CHANGE).sqrt())
        scale = moved.where(moved > 1e-4 * scale, scale)
    if reference and reference.relaxes and clean is not None:
        return values + height * ((gap / scale).sigmoid() - (plain > 0).to(gap))
    kernel = (plain / scale).square_().div_(6).add_(1).pow_(-3)
    return with_slope(values, gap, kernel.mul_(height / 2.9 / scale))


def step_one_hot(values: Tensor, scores: Tensor, least: float) -> Tensor:
    values = values.to(scores.dtype)
    if (width := width_for(scores, least)) is None:
        return values
    plain = scores.detach()
    temperature = spread((plain - plain.mean(-1, keepdim=True)).abs_(), 1 + width)
    return with_backward_of(values, (scores / temperature).softmax(-1))


def _choosing(values: Tensor, twin: Tensor, first: Any, second: Any) -> Tensor:
    """`values` are `first` where the condition holds, and else `second`."""
    if not twin.requires_grad:
        return values
    with torch.no_grad():
        jump = torch.as_tensor(first - second).nan_to_num(0, 0, 0)
    return values + (twin - twin.detach()) * jump.masked_fill(jump.abs() > _MOST_FILL, 0)


def repaired(graph: Graph, least_width: float) -> Graph:
    """With a `least_width` of 0, single steps have a derivative only while the pass is smoothed."""
    twins: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if not node.varies or node.dtype is None:
            return node
        if node.is_float:
            return _through(node, twins, least_width) or node
        if twin := _twin(node, twins, least_width):
            twins[node] = twin
        return node

    rewritten = graph.rewritten(rule)
    return rewritten.ending_at(twins.get(rewritten.output, rewritten.output)) if twins else rewritten


def passes_steps(graph: Graph) -> bool:
    return any(node.name.startswith("step_") for node in graph.nodes)


def _float(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    return Node(op, args, kwargs, like.shape, torch.float32)


def _with_twin(values: Tensor, twin: Tensor) -> Tensor:
    """A twin's own values may differ, since integers overflow."""
    return with_backward_of(values.detach(), twin.to(values.dtype)) if twin.requires_grad else values


def _through(node: Node, twins: dict[Node, Node], least: float) -> Node | None:
    """For a node with floating-point values."""
    name, first = node.name, node.args[0]
    if name in ("where", "masked_fill"):
        condition, *choices = node.args if name == "where" else (node.args[1], node.args[2], first)
        return node.calling(_choosing, node, twins[condition], *choices) if _has(condition, twins) else None
    if (twin := _carried(node, twins) or _one_hot(node, least)) is not None:
        return node.calling(_with_twin, node, twin)
    if name == "getitem" and first.name.startswith("fake_quantize") and node.args[1] == 0:
        return node.calling(step_fake_quantisation, first.op, *first.args)
    if name == "dequantize" and varies(first) and first.name.startswith("quantize_per"):
        return node.calling(step_rounding, node, first.args[0])
    if not varies(first) or not first.is_float:
        return None
    if name in ("sign", "sgn", "heaviside"):
        if (first.sources[0] if is_affine(first) else first).op is step_threshold:  # it only settles a 0
            return node.calling(step_rounding, node, first)
        return node.calling(step_threshold, node, first, 1 if name == "heaviside" else 2, least)
    if name in ("remainder", "fmod", "frac"):
        return node.calling(step_remainder, node)
    if name == "floor_divide" or (name == "div" and node.kwargs.get("rounding_mode")):
        return node.calling(step_rounding, node, node.calling(torch.div, *node.args))
    if name in STAIRS:
        return node.calling(step_rounding, node, first)
    return None


def _twin(node: Node, twins: dict[Node, Node], least: float) -> Node | None:
    """For a node with booleans or integers."""
    name, first = node.name, node.args[0]
    if name in _COMPARISONS:
        sides = [twins.get(part, part) if isinstance(part, Node) else part for part in node.args]
        if any(varies(side) and side.is_float for side in sides):
            gap = _float(node, _difference, *sides[:: _COMPARISONS[name]])
            return _float(node, step_threshold, node, gap, 1, least)
    if name == "to_copy" and first.is_float and node.dtype != torch.bool:
        return _float(node, step_rounding, node, first)
    if node.dtype == torch.bool and all(_has(part, twins) for part in node.args):
        if name in ("logical_not", "bitwise_not"):
            return _float(node, torch.rsub, twins[first], 1)
        if name in ("logical_and", "bitwise_and", "mul", "logical_or", "bitwise_or", "add"):
            return _float(node, _joined, node, *(twins[part] for part in node.args))
    return _carried(node, twins) or _one_hot(node, least)


def _difference(first: Any, second: Any) -> Any:
    return first - second


def _joined(values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """A conjunction or disjunction rises with each side, even where neither alone could turn it."""
    return step_rounding(values, (first + second) / 2)


def _has(value: Any, twins: dict[Node, Node]) -> bool:
    return isinstance(value, Node) and value in twins


def _carried(node: Node, twins: dict[Node, Node]) -> Node | None:
    """The same call on its sources' twins."""
    if not any(source in twins for source in node.sources):
        return None
    if node.name == "to_copy" and (node.dtype != torch.bool or node.args[0].dtype == torch.bool):
        return twins[node.args[0]]
    if node.name not in _CARRIERS or node.kwargs.get("rounding_mode"):
        return None
    args = mapped(node.args, lambda part: twins[part] if _has(part, twins) else part)
    return _float(node, node.op, *args, **{key: part for key, part in node.kwargs.items() if key != "dtype"})


def _one_hot(node: Node, least: float) -> Node | None:
    if node.op is not aten.scatter.value or varies(node.args[0]) or node.args[3] != 1:
        return None
    index = node.args[2]
    while varies(index) and index.name in ("unsqueeze", "reshape", "getitem"):
        index = index.args[0]
    if not varies(index) or index.name not in ("argmax", "max") or index.args[0].shape != node.shape:
        return None
    return _float(node, step_one_hot, node, index.args[0], least)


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
