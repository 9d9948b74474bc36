"""From a model's captured graph to a network that can be bounded, checked against the model itself."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, describe
from advfrontier.models.classifier import Classifier
from advfrontier.models.graph.capture import CaptureError, Recording, on_a_copy, record
from advfrontier.models.graph.graph import Node, aten, leaves
from advfrontier.tasks.certify.layers.curve_rules import CURVE_RULES
from advfrontier.tasks.certify.layers.folding import folded
from advfrontier.tasks.certify.layers.maps import Selection
from advfrontier.tasks.certify.layers.network import (
    INPUT,
    MOST_PAIRS,
    Affine,
    Curve,
    Network,
    Opaque,
    Symbol,
    SymbolGraph,
    TooLargeError,
)
from advfrontier.tasks.certify.layers.rules import RULES, NoRuleError, RuleCall

MOST_VALUES = 1 << 24
MOST_FEATURES = 1 << 16
_RULES = RULES | CURVE_RULES
_PRECISE = (torch.float32, torch.float64)
_HEADS = ("softmax", "log_softmax", "sigmoid", "log", "exp")
_VIEWS = {
    *("reshape", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "unbind"),
    *("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unfold", "diagonal"),
    *("contiguous", "read_strided"),
}
"""Operators that only rearrange values, so that the same call rearranges a symbol's names."""
_MOST_MISMATCH = 1e-3
"""Of the largest logit."""
_ROUNDING_FACTOR = 8
_HEAD_FUNCTIONS: dict[tuple[str, ...], Callable[[Tensor], Tensor]] = {
    (): lambda logits: logits,
    ("sigmoid",): torch.sigmoid,
    **dict.fromkeys([("softmax",), ("log_softmax", "exp")], lambda logits: logits.softmax(1)),
    **dict.fromkeys([("log_softmax",), ("softmax", "log")], lambda logits: logits.log_softmax(1)),
}


class RefusalError(InputError):
    """The model does something that no fixed network of supported layers can."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The model {cause}. ibp, crown, alpha-crown, bab and milp need a fixed network of supported "
            "layers. --method smoothing takes any model, and certifies its smoothed version."
        )


def traced(function: Callable[[Tensor], Tensor], point: Tensor) -> Symbol:
    """The function's output, in a new graph whose first node is the input."""
    try:
        recording = record(function, point, modules=True)
    except CaptureError as error:
        raise RefusalError(error.cause) from error
    _check(recording)
    captured, graph = recording.graph, SymbolGraph()
    values: dict[Node, Any] = {captured.input: graph.add(Affine(point.numel()), point.shape)}
    readers = Counter(source for node in captured.nodes for source in node.sources)

    def value_of(part: Any) -> Any:
        return values[part] if isinstance(part, Node) else part

    for node in captured.nodes:
        if node is not captured.input:
            call = node.mapped(value_of)
            values[node] = _read(graph, call) if node.varies else call.op(*call.args, **call.kwargs)
        for source in node.sources:
            readers[source] -= 1
            if not readers[source]:
                del values[source]
    return graph.lifted(value_of(captured.output))


def _check(recording: Recording) -> None:
    """Of every call, since one that the output does not need here may decide what runs elsewhere."""
    for call in recording.calls:
        if call.is_random:
            raise RefusalError(f"draws random numbers, in {_layer(call)}")
        if call.varies and getattr(call.op, "namespace", None) != "aten":
            raise RefusalError(f"uses the custom operator {call.op}")
        if call.varies and call.op is aten.view.dtype and call.dtype != call.args[0].dtype:
            raise RefusalError(f"reinterprets its values as {call.dtype}")
    if recording.branches:
        raise RefusalError(recording.branches)
    if recording.values > MOST_VALUES:
        raise RefusalError(f"computes over {MOST_VALUES:,} values for one sample, which is the limit")


def _read(graph: SymbolGraph, call: Node) -> Symbol | Node:
    """A call with several outputs is read when one of them is taken, since only then is its shape known."""
    if call.dtype is None:
        return call
    place = None
    if call.op is operator.getitem:
        whole, place = call.args
        call = call.calling(whole.op, *whole.args, **whole.kwargs)
    elif call.op is on_a_copy:
        call = call.calling(*call.args, **call.kwargs)
    if call.name in _VIEWS:
        symbol, *settings = call.args
        names = call.op(symbol.names, *settings, **call.kwargs)
        return Symbol(graph, names if place is None else names[place])
    start = len(graph.nodes)
    symbol = _opaque(graph, call, _layer(call)) if place else _by_rule(graph, call)
    graph.layers |= dict.fromkeys(range(start, len(graph.nodes)), _layer(call))
    is_head = call.name in _HEADS and (len(call.args) == 1 or call.args[1] in (-1, len(call.shape) - 1))
    if is_head and call.dtype in _PRECISE:
        graph.heads[symbol.place()] = call.name, call.args[0]
    return symbol


def _by_rule(graph: SymbolGraph, call: Node) -> Symbol:
    layer = f"a cast to {call.dtype}" if call.name == "to_copy" else _layer(call)
    if call.size and call.name in _RULES and call.dtype in _PRECISE:
        try:
            return _RULES[call.name](
                RuleCall(graph, call.op, torch.Size(call.shape)), *call.args, **call.kwargs
            )
        except TooLargeError:
            layer += f" beyond the limit of {MOST_PAIRS:,} pairs of values in products and softmaxes"
        except NoRuleError:
            pass
    return _opaque(graph, call, layer)


def _opaque(graph: SymbolGraph, call: Node, layer: str) -> Symbol:
    sources = [part for part in leaves((*call.args, *call.kwargs.values())) if isinstance(part, Symbol)]
    return graph.add(Opaque(call.size, [source.place() for source in sources], layer), torch.Size(call.shape))


def _layer(call: Node) -> str:
    """The operator's name, with the innermost module that was running."""
    name = call.name.title().replace("_", "")
    if call.module.lower() == name.lower():
        return call.module
    return f"{name} (in {call.module})" if call.module else name


@dataclass(frozen=True)
class Extracted:
    """A model as a network, and how far the two may differ by rounding."""

    network: Network
    rounding: float
    """How far the model's own arithmetic may move a margin, whatever the logits' size."""
    resolution: float
    """The same, as a share of the largest logit."""

    def allowance(self, logits: Tensor) -> float:
        """The margin that a proof must leave to the label."""
        return max(self.rounding, self.resolution * float(logits.topk(2).values.abs().max()))


def extract(problem: Problem) -> Extracted:
    """Raises `InputError` unless the model is a fixed network that gives the same scores."""
    classifier, calibration, adapter = problem.classifier, problem.calibration, problem.classifier.adapter
    _check_kind(classifier)
    points = _test_points(problem)
    (scores, heads), (again, _) = (_without_heads(_traced(classifier, points[row])) for row in (0, -1))
    network, other, exact = _network_of(scores), _network_of(again), points.cpu().double()
    logits, repeated = network.values(exact)[network.output], other.values(exact)[other.output]
    if logits.shape != repeated.shape or not logits.equal(repeated):
        raise RefusalError("computes something else on each pass, or gives values that are not finite")

    with torch.no_grad():
        real = classifier.scores(points, classifier.model.original).cpu().double()
    ranked = slice(None) if adapter.masked is None else ~adapter.masked.cpu()
    mismatch = float((_HEAD_FUNCTIONS[heads](logits) - real)[:, ranked].abs().max())
    scale = float(logits[:, ranked].abs().max()) + (1 if heads else 0)
    if not mismatch <= _MOST_MISMATCH * scale:
        raise RefusalError(f"differs by {mismatch:.3g} in a score from the layers that were read from it")
    resolution = calibration.resolution
    rounding = max(resolution * calibration.scale, _ROUNDING_FACTOR * max(mismatch, calibration.rounding))
    if (threshold := adapter.threshold) is not None:
        if adapter.kind == "probabilities" and adapter.columns == 2 and not heads and threshold != 0.5:
            raise RefusalError("has a threshold on two probabilities that come from no last softmax")
        if heads or adapter.columns == 2:
            if not 0 < threshold < 1:
                raise RefusalError(f"ends in a sigmoid, which never passes the threshold {threshold:g}")
            rounding += resolution / (threshold * (1 - threshold))
            threshold = math.log(threshold / (1 - threshold))
        network = _with_two_classes(network, threshold, adapter.columns)
    return Extracted(network, rounding + resolution if heads else rounding, resolution)


def _check_kind(classifier: Classifier) -> None:
    model = classifier.model
    if classifier.is_random:
        raise RefusalError("is random")
    if classifier.adapter.kind == "labels":
        raise RefusalError("gives labels, not scores")
    if not model.gradients:
        raise RefusalError("has no layers that torch can read, as with trees or a NumPy stage")
    if torch.finfo(precision := model.precision or model.dtype).bits < 32:
        raise RefusalError(f"computes in {precision}, which rounds too coarsely")
    if math.prod(classifier.shape) > MOST_FEATURES:
        raise RefusalError(f"takes over {MOST_FEATURES:,} features, which is the limit")


def _test_points(problem: Problem) -> Tensor:
    """On the data, near it, and far from it."""
    near, domain = problem.calibration.points, problem.domain
    box = domain.box(near)
    shares = torch.from_numpy(np.random.default_rng(0).random(tuple(near.shape), np.float32)).to(near.device)
    far = box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), shares)
    return torch.cat([near, domain.place(near, far)])


def _traced(classifier: Classifier, point: Tensor) -> Symbol:
    try:
        return traced(lambda x: classifier.scores(x, classifier.model.forward), point[None])
    except RefusalError:
        raise
    except Exception as error:
        raise RefusalError(f"cannot be traced ({describe(error)})") from error


def _without_heads(scores: Symbol) -> tuple[Symbol, tuple[str, ...]]:
    """What goes into a last softmax or sigmoid, which changes no decision."""
    inner, heads, count = scores, tuple[str, ...](), scores.names.numel()
    while True:
        owners, positions = inner.addresses()
        if int(owners[0]) not in scores.graph.heads or (owners != owners[0]).any():
            break
        head, argument = scores.graph.heads[int(owners[0])]
        is_one_row = argument.shape[-1:] == (count,) and len((positions // count).unique()) == 1
        if "softmax" in head and not is_one_row:
            break
        inner, heads = inner.with_names(argument.names.flatten()[positions]), (head, *heads)
    # Sigmoids of several large logits all round to 1, so that the first of them wins.
    fits = heads in _HEAD_FUNCTIONS and (heads == ("sigmoid",)) == (count == 1)
    return (inner, heads) if fits else (scores, ())


def _network_of(scores: Symbol) -> Network:
    needed, nodes = {INPUT, output := scores.place()}, scores.graph.nodes
    for place in range(output, 0, -1):
        needed.update(nodes[place].sources if place in needed else ())
    kept = {place: nodes[place] for place in sorted(needed)}
    if layers := dict.fromkeys(node.layer for node in kept.values() if isinstance(node, Opaque)):
        raise RefusalError(f"has an unsupported layer: {', '.join(list(layers)[:6])}")
    curved = dict.fromkeys(scores.graph.layers[place] for place in kept if isinstance(kept[place], Curve))
    bounded = {place: node for place, node in kept.items() if not isinstance(node, Opaque)}
    return folded(Network(bounded, tuple(curved), scores.graph.grids))


def _with_two_classes(network: Network, threshold: float, columns: int) -> Network:
    second = Selection(torch.arange(columns), torch.arange(2)[-columns:], columns, 2)
    logits = Affine(2, ((network.output, second),), torch.tensor([0, -threshold], dtype=torch.float64))
    return replace(network, nodes=network.nodes | {network.output + 1: logits})
