"""A model that was exported for one batch size, as a graph that takes any."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advfrontier.models.graph.capture import record
from advfrontier.models.graph.graph import Graph, Node, Rows

_SHAPED = {"reshape": 1, "expand": 1, "zeros": 0, "ones": 0, "full": 0}
"""The operators that are given their result's shape, and where."""
_DRIFT = 1e-4


def with_free_batch(
    function: Callable[[Tensor], Tensor], size: int, inputs: Tensor, expected: Tensor
) -> Graph | None:
    """Guesses that shapes begin with the batch. None unless a guess gives `expected` for `inputs`."""
    recording = record(function, inputs[torch.arange(size) % len(inputs)])
    for also_constants in () if recording.branches else (False, True):
        graph = recording.graph.rewritten(partial(_freed, size, also_constants)).folded()
        try:
            with torch.no_grad():
                found = graph(inputs)
        except (IndexError, RuntimeError):
            continue
        allowed = _DRIFT * float(expected.nan_to_num(0, 0, 0).abs().max())
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=allowed):
            return graph
    return None


def _freed(size: int, also_constants: bool, node: Node) -> Node:
    """The first axis may hold several places for each row, such as its tokens or heads."""
    if (place := _SHAPED.get(node.name)) is None or not node.shape or node.shape[0] % size:
        return node
    if not node.varies and not (also_constants and node.name != "reshape" and node.shape[0] == size):
        return node
    shape = [Rows(node.shape[0] // size, 0), *node.shape[1:]]
    return replace(node, args=(*node.args[:place], shape, *node.args[place + 1 :]))
