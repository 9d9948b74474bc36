"""Where a graph can be cut: at the logits before its post-processing, after its purifier, and at its gates.

A gate sends a whole sample one way or another: among experts, to an early exit, or by a rule. No gradient
tells what another route would answer, so each route gets a graph in which it is always taken.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.acceleration import BATCH_NORMS
from advfrontier.models.graph.graph import COMPARISONS, LAYERS, Graph, Node, ancestors, varies
from advfrontier.models.graph.repairs import AffineFit
from advfrontier.models.graph.smoothing import is_affine

_MOVES = {"reshape", "squeeze", "unsqueeze", "permute", "transpose", "t", "expand"}
_POOLS = {"mean", "sum", "avg_pool2d", "adaptive_avg_pool2d"}
_MOST_MEMBERS = 16
_SQUASHING_TOLERANCE = 1e-2
_SELECTIONS = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_MOST_ROUTES = 16
_MOST_LIKE_CLASSES = 4


def is_layer(node: Node) -> bool:
    return node.varies and node.name in LAYERS and sum(map(varies, node.sources)) == 1


def _is_linear_step(node: Node) -> bool:
    name = node.args[0].name if node.op is operator.getitem else node.name
    return is_affine(node) or name in _MOVES | _POOLS or name in BATCH_NORMS


def head_of(graph: Graph) -> list[Node]:
    """The last layers, and all that follows them."""
    return [node for node in ancestors(graph.output, until=is_layer) if node.varies]


def has_post_processing(graph: Graph) -> bool:
    """Whether the margins of the output may be other than linear in those of the last layers."""

    def keeps_margins(node: Node) -> bool:
        is_fixed_mask = node.name in ("masked_fill", "where") and sum(map(varies, node.sources)) == 1
        is_sum = node.name in ("add", "sub", "stack", "cat", "slice", "select", "index", "log_softmax")
        return node.is_float and (is_fixed_mask or is_sum)

    head = (node for node in head_of(graph) if node is not graph.input)
    return not all(is_layer(node) or _is_linear_step(node) or keeps_margins(node) for node in head)


def members(graph: Graph, classes: int) -> list[Node]:
    """The logits of each last layer: one network's, or those of the members or exits of an ensemble.

    They may lack a last class, which the post-processing adds to abstain.
    """
    head, readers, found = head_of(graph), defaultdict(list), []
    for node in head:
        for source in () if is_layer(node) else node.sources:
            readers[source].append(node)
    for node in filter(is_layer, head):
        chain = [node]
        while len(after := readers[chain[-1]]) == 1 and _is_linear_step(after[0]):
            chain.append(after[0])
        fitting = [part for part in chain if _member_axis(part, graph.rows, classes) is not False]
        if not fitting:
            continue
        if (axis := _member_axis(last := fitting[-1], graph.rows, classes)) is None:
            found.append(last)
        else:
            result = (graph.rows, last.shape[-1]), last.dtype
            found += (Node(torch.select, (last, axis, k), {}, *result) for k in range(last.shape[axis]))
    return found[:_MOST_MEMBERS]


def _member_axis(node: Node, rows: int, classes: int) -> int | bool | None:
    """None for one member's logits, and False if these are no logits."""
    if not node.is_float or not node.shape or node.shape[-1] not in (classes, classes - 1):
        return False
    if len(node.shape) == 3 and rows in node.shape[:2]:
        return int(node.shape[0] == rows)
    return None if node.shape[:-1] == (rows,) else False


def member_logits(classes: int, *parts: Tensor) -> Tensor:
    """`[members, rows, classes]`. A class that a member lacks comes far behind its others."""

    def completed(logits: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if (missing := classes - logits.shape[1]) <= 0:
            return logits[:, :classes]
        lowest = 2 * logits.detach().amin(1, True) - logits.detach().amax(1, True)
        return torch.cat([logits, lowest.expand(-1, missing)], 1)

    return torch.stack([completed(part.float()) for part in parts])


def _shaped_like_output(graph: Graph) -> list[Node]:
    return [node for node in head_of(graph) if node.is_float and node.shape == graph.output.shape]


@dataclass(frozen=True)
class BeforeSquashing:
    """Ends a graph at the logits behind its probabilities, which a softmax or sigmoid may round away."""

    place: int
    """Counted from the end, among the tensors that are shaped like the output."""

    def __call__(self, graph: Graph) -> Graph:
        candidates = _shaped_like_output(graph)
        return graph.ending_at(candidates[max(self.place, -len(candidates))])

    @classmethod
    def of(cls, graph: Graph, inputs: Tensor) -> "BeforeSquashing | None":
        """None if anything between the two can choose by the input, which one batch might not show."""
        candidates = _shaped_like_output(graph) if varies(graph.output) else []
        *values, shares = graph.ending_at([*candidates, graph.output])(inputs) if candidates else [inputs]
        for place, (node, logits) in enumerate(zip(candidates, values, strict=True)):
            squashed = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
            between = ancestors(graph.output, until=lambda part, end=node: part is end)  # type: ignore[misc]
            chooses = any(part.varies and part.dtype == torch.bool for part in between)
            if not chooses and torch.allclose(squashed.float(), shares.float(), _SQUASHING_TOLERANCE, 1e-6):
                return cls(place - len(candidates))
        return None


def bottlenecks(graph: Graph) -> list[Node]:
    """The tensors of the input's size that every way to the output passes, last first, and not rescaled."""
    nodes = [node for node in graph.nodes if node.varies]
    last_read = {source: place for place, node in enumerate(nodes) for source in node.sources}
    found, reach = [], 0
    for place, node in enumerate(nodes[:-1]):
        is_sized = node.size == graph.input.size and node.shape[:1] == (graph.rows,) and node.is_float
        is_rescaled = is_affine(node) or (node.name in _MOVES and node.args[0].size == node.size)
        if reach <= place and is_sized and not is_rescaled and node is not graph.input:
            found.append(node)
        reach = max(reach, last_read.get(node, 0))
    return found[::-1]


@dataclass(frozen=True)
class Purifier:
    """The stage before a model's core whose result still resembles the input, such as a denoiser."""

    place: int
    fit: AffineFit

    @classmethod
    def of(cls, graph: Graph, inputs: Tensor) -> "Purifier | None":
        for place, values in enumerate(graph.ending_at(bottlenecks(graph))(inputs)):
            if fit := AffineFit.between(inputs, values):
                return cls(place, fit)
        return None

    def output_in(self, graph: Graph) -> Node | None:
        fitting = [node for node in bottlenecks(graph)[self.place :] if node.shape[1:] == self.fit.shape]
        return fitting[0] if fitting else None

    def skipped(self, graph: Graph) -> Graph:
        """The core alone."""
        end = self.output_in(graph)
        return graph if end is None else graph.replacing(end, end.calling(self.fit, graph.input))

    def straight_through(self, graph: Graph) -> Graph:
        """The same values, with a backward pass that goes from the core straight to the input."""
        if (end := self.output_in(graph)) is None:
            return graph
        purified = end.calling(_without_gradient, graph.ending_at(end), graph.input)
        return graph.replacing(end, end.calling(self.fit.straight_through, purified, graph.input))


@torch.no_grad()
def _without_gradient(graph: Graph, inputs: Tensor) -> Any:
    return graph(inputs.detach())


def layer_input(graph: Graph, last: bool) -> Graph:
    """Ends at what the first layer, or the last linear one, is given. That is empty if none can be seen."""
    layers = (node for node in graph.nodes if is_layer(node) and not (last and node.name == "convolution"))
    given = [part for node in layers if varies(part := node.args[LAYERS[node.name]])]
    given = [part for part in given if part.shape[:1] == (graph.rows,)]
    no_columns = Node(lambda inputs: inputs.flatten(1)[:, :0], (graph.input,))
    return graph.ending_at(given[-1 if last else 0] if given else no_columns)


@dataclass(frozen=True)
class Route:
    choices: dict[Node, int]
    """For each gate on the way."""

    def output_in(self, graph: Graph) -> Any:
        def forced(node: Node, new: Mapping[Node, Any]) -> Any:
            if node in self.choices:
                return node.calling(torch.full_like, node, self.choices[node])
            branch = self.branch_of(node)
            return new[branch] if varies(branch) and branch.shape == node.shape else None

        return graph.substituted(forced).output

    def branch_of(self, node: Node) -> Any:
        """What a `where` gives on this route. None for any other node, or if that is open."""
        condition: Any = node.args[0] if node.name == "where" else None
        while varies(condition) and condition.name in ("unsqueeze", "reshape", "expand"):
            condition = condition.args[0]
        is_chosen = isinstance(condition, Node) and condition in self.choices
        return node.args[2 - self.choices[condition]] if is_chosen else None

    def gate_margins(self) -> Node:
        """A column for each gate, which is below 0 where the gate itself makes this route's choice."""
        columns = []
        for gate, choice in self.choices.items():
            if gate.dtype == torch.bool:
                sign = COMPARISONS[gate.name] * (1 if choice else -1)
                columns.append(Node(_condition_margin, (sign, *gate.args)))
            else:
                call = _selection(gate)
                columns.append(Node(_score_margin, (_SELECTIONS[call.name], call.args[0], choice)))
        return Node(torch.cat, (columns, 1))


def _condition_margin(sign: int, first: Tensor, second: Tensor) -> Tensor:
    return (sign * (second - first)).reshape(-1, 1).float()


def _score_margin(sign: int, scores: Tensor, choice: int) -> Tensor:
    scores = sign * scores.float()
    others = torch.cat([scores[:, :choice], scores[:, choice + 1 :]], 1)
    return others.amax(1, keepdim=True) - scores[:, choice, None]


def _selection(gate: Node) -> Node:
    call: Node = gate.args[0] if gate.op is operator.getitem else gate
    return call


def routes(graph: Graph, classes: int) -> list[Route]:
    """Empty if there is no gate, or if there are too many routes to try each."""
    votes = any(node.name == "scatter" for node in graph.nodes)

    def ways_at(node: Node) -> int:
        """0 if it is no gate."""
        if node.size != graph.rows or node.shape[:1] != (graph.rows,) or node is graph.output:
            return 0
        if node.name in COMPARISONS:
            return 2 if all(source.is_float for source in node.sources) else 0
        if node.dtype != torch.int64 or _selection(node).name not in _SELECTIONS:
            return 0
        scores = _selection(node).args[0]
        ways = scores.shape[1] if scores.is_float and len(scores.shape) == 2 else 0
        # An argmax of the classes' own scores is a prediction, which the views of members see past.
        return 0 if ways == 1 or (ways == classes and (votes or classes > _MOST_LIKE_CLASSES)) else int(ways)

    def completed(route: Route) -> Iterator[Route]:
        """Branches at the open gate that is nearest to the output."""
        queue, seen = deque([graph.output]), set()
        while queue:
            if not varies(node := queue.popleft()) or node in seen or node in route.choices:
                continue
            if ways := ways_at(node):
                for choice in reversed(range(ways)):
                    yield from completed(Route(route.choices | {node: choice}))
                return
            seen.add(node)
            queue += node.sources if (branch := route.branch_of(node)) is None else [branch]
        yield route

    found = list(islice(completed(Route({})), _MOST_ROUTES + 1))
    return found if 1 < len(found) <= _MOST_ROUTES else []
