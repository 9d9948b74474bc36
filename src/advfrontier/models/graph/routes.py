"""Gates that send a whole sample one way or another, as in a mixture of experts or a rule on one feature.

No gradient tells what another route would answer. So each route gets a graph in which it is always taken.
"""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.graph.graph import Graph, Node

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_MOST_CONDITIONS = 2
_MOST_ROUTES = 16
_MOST_LIKE_CLASSES = 4


@dataclass(frozen=True)
class Route:
    gate: Node
    choice: int

    def taken(self, graph: Graph) -> Graph:
        return graph.replacing(self.gate, self.gate.calling(torch.full_like, self.gate, self.choice))

    def shortfall(self) -> Node:
        """A column that is below 0 where the gate itself chooses this route."""
        if self.gate.dtype == torch.bool:
            sign = _COMPARISONS[self.gate.name] * (1 if self.choice else -1)
            return Node(_shortfall_of_condition, (sign, *self.gate.args))
        call = _selection(self.gate)
        return Node(_shortfall_of_score, (1 if "max" in call.name else -1, call.args[0], self.choice))


def _shortfall_of_condition(sign: int, first: Tensor, second: Tensor) -> Tensor:
    return (sign * (second - first)).reshape(-1, 1).float()


def _shortfall_of_score(sign: int, scores: Tensor, choice: int) -> Tensor:
    scores = sign * scores.float()
    others = torch.cat([scores[:, :choice], scores[:, choice + 1 :]], 1)
    return others.amax(1, keepdim=True) - scores[:, choice, None]


def _selection(gate: Node) -> Node:
    call: Node = gate.args[0] if gate.op is operator.getitem else gate
    return call


def _is_prediction(gate: Node, graph: Graph, classes: int) -> bool:
    """Whether it may be an argmax of the classes' own scores, which the views of members see past."""
    width = _selection(gate).args[0].shape[1]
    votes = any(node.name == "scatter" for node in graph.nodes)
    return (
        width == 1 or gate is graph.output or (width == classes and (votes or classes > _MOST_LIKE_CLASSES))
    )


def routes(graph: Graph, classes: int) -> list[Route]:
    conditions, found = [], []
    for node in graph.nodes:
        if not node.varies or node.size != graph.rows or node.shape[:1] != (graph.rows,):
            continue
        if node.name in _COMPARISONS and all(source.is_float for source in node.sources):
            conditions.append(node)
        elif node.dtype == torch.int64 and (call := _selection(node)).name in (
            "argmax",
            "argmin",
            "max",
            "min",
        ):
            scores = call.args[0]
            if scores.is_float and len(scores.shape) == 2 and not _is_prediction(node, graph, classes):
                found += (Route(node, choice) for choice in range(scores.shape[1]))
    if len(conditions) <= _MOST_CONDITIONS:
        found += (Route(node, choice) for node in conditions for choice in (1, 0))
    return found if len(found) <= _MOST_ROUTES else []
