"""Gates that send a whole sample one way or another: among experts, to an early exit, or by a rule.

No gradient tells what another route would answer. So each route gets a graph in which it is always taken.
"""

import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from advfrontier.models.graph.graph import Graph, Node, varies

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_SELECTIONS = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_MOST_ROUTES = 16
_MOST_LIKE_CLASSES = 4


@dataclass(frozen=True)
class Route:
    choices: dict[Node, int]
    """For each gate on the way."""

    def output_in(self, graph: Graph) -> Any:
        new: dict[Node, Any] = {graph.input: graph.input}
        for node in graph.nodes:
            if node in self.choices:
                new[node] = node.calling(torch.full_like, node, self.choices[node])
            elif varies(branch := self.branch_of(node)) and branch.shape == node.shape:
                new[node] = new[branch]
            elif node not in new:
                new[node] = node.mapped(lambda part: new[part] if isinstance(part, Node) else part)
        return new[graph.output]

    def branch_of(self, node: Node) -> Any:
        """What a `where` gives on this route. None for any other node, or if that is open."""
        condition: Any = node.args[0] if node.name == "where" else None
        while varies(condition) and condition.name in ("unsqueeze", "reshape", "expand"):
            condition = condition.args[0]
        is_chosen = isinstance(condition, Node) and condition in self.choices
        return node.args[2 - self.choices[condition]] if is_chosen else None

    def shortfalls(self) -> Node:
        """A column for each gate, which is below 0 where the gate itself makes this route's choice."""
        columns = []
        for gate, choice in self.choices.items():
            if gate.dtype == torch.bool:
                sign = _COMPARISONS[gate.name] * (1 if choice else -1)
                columns.append(Node(_shortfall_of_condition, (sign, *gate.args)))
            else:
                call = _selection(gate)
                columns.append(Node(_shortfall_of_score, (_SELECTIONS[call.name], call.args[0], choice)))
        return Node(torch.cat, (columns, 1))


def _shortfall_of_condition(sign: int, first: Tensor, second: Tensor) -> Tensor:
    return (sign * (second - first)).reshape(-1, 1).float()


def _shortfall_of_score(sign: int, scores: Tensor, choice: int) -> Tensor:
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
        if node.name in _COMPARISONS:
            return 2 * all(source.is_float for source in node.sources)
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
