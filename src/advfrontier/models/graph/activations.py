"""Finding activations that are spelt out, such as `a * sigmoid(a)` or `where(a > 0, a, 0)`.

Smoothing their parts one by one would give a wrong slope, so each becomes one function of one unit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.models.graph.graph import Graph, Node, ancestors, aten, batch
from advfrontier.models.graph.smoothing import soft_curve

STAIRS = {"round", "floor", "ceil", "trunc", "remainder", "fmod", "frac", "floor_divide"}

_AFFINE = {"add", "sub", "rsub", "neg", "mul", "div", "to_copy"}
_POINTWISE = {
    "where",
    "masked_fill",
    "to_copy",
    "hardswish",
    "hardsigmoid",
    "hardtanh",
    "softplus",
    "elu",
    "mish",
}
_GRID = torch.linspace(-4.5, 4.5, 1001, dtype=torch.float64).sinh() + 1e-3
"""Out to 45, beyond which exponentials overflow."""
_LOOKUPS = {"index", "take", "bucketize", "searchsorted"}
_LEAST_TABLE_WIDTH = 0.1
_MOST_SLOPE_RATIO = 8
_MOST_CONSTANTS = 4096


def with_activations(graph: Graph, least_width: float) -> Graph:
    """`least_width` is the smoothing that they get even in an exact pass."""
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.varies and _is_pointwise(node):
            sources = {roots.get(source, source) for source in node.sources if not _is_fill(source)}
            if len(sources) == 1 and (root := sources.pop()).shape == node.shape and root.is_float:
                roots[node] = root
    read_outside = {graph.output} | {
        source for node in graph.nodes for source in node.sources if roots.get(node) is not roots.get(source)
    }
    found = {
        node: activation
        for node, root in roots.items()
        if node in read_outside and node.is_float and (activation := _activation(node, root))
    }
    if not found:
        return graph
    new: dict[Node, Node] = {graph.input: graph.input}
    for node in graph.nodes:
        if node in found:
            units, function = found[node]
            is_relu = function is torch.relu
            is_table = not is_relu and any(part.name in _LOOKUPS for part in function.nodes)
            least = max(least_width, _LEAST_TABLE_WIDTH * is_table)
            arguments = (aten.relu.default,) if is_relu else (soft_curve, function, least)
            new[node] = node.calling(*arguments, new[units])
        elif node is not graph.input:
            new[node] = node.mapped(lambda part: new[part] if isinstance(part, Node) else part)
    return graph.ending_at(new[graph.output])


def is_affine(node: Node) -> bool:
    """In the one source that depends on the input, element by element."""
    varying = [source for source in node.sources if source.varies]
    is_plain_division = node.name != "div" or (varying == [node.args[0]] and not node.kwargs)
    return (
        node.name in _AFFINE
        and len(varying) == 1
        and is_plain_division
        and node.is_float
        and varying[0].is_float
    )


def _is_pointwise(node: Node) -> bool:
    if node.name in _LOOKUPS:
        return [part.ndim for part in node.args if isinstance(part, Tensor)] == [1]
    return torch.Tag.pointwise in getattr(node.op, "tags", ()) or node.name in _POINTWISE


def _is_fill(node: Node) -> bool:
    return node.name == "expand" and not node.sources


def _has_limits(function: Graph) -> bool:
    """Whether it has a number that no spelling of a ReLU needs, which may act beyond the grid."""
    arguments = (part for node in function.nodes for part in (*node.args, *node.kwargs.values()))
    numbers = (torch.as_tensor(part) for part in arguments if isinstance(part, int | float | Tensor))
    return not all(set(part.flatten().tolist()) <= {-1, 0, 0.5, 1, 2} for part in numbers)


def _activation(output: Node, root: Node) -> tuple[Node, Any] | None:
    """Its input and its function, if the way from `root` to `output` is more than one known operator."""
    parts = [node for node in ancestors(output, until=lambda node: node is root) if node.varies][1:]
    is_table = any(part.name in _LOOKUPS for part in parts)
    while (
        not is_table
        and parts[1:]
        and is_affine(parts[0])
        and not any(root in part.sources for part in parts[1:])
    ):
        root, parts = parts[0], parts[1:]
    has_stairs = any(part.name in STAIRS or part.dtype not in (torch.bool, output.dtype) for part in parts)
    if (has_stairs and not is_table) or sum(not is_affine(part) for part in parts) < 2:
        return None
    new = {root: root.calling(batch)}

    def inside(part: Any) -> Any:
        return part if not isinstance(part, Node) else part.args[0] if _is_fill(part) else new[part]

    for part in parts:
        new[part] = part.mapped(inside)
    function = Graph(new[root], new[output])
    if (table := _on_a_grid(function)) is None:
        return None
    grid, values = table
    if values.equal(grid.relu()) and not _has_limits(function):
        return root, torch.relu
    slopes = (values.diff(dim=0) / grid.diff(dim=0)).abs().float()
    moving, middle = slopes[slopes > 0], slopes[len(slopes) // 4 : -len(slopes) // 4]
    jumps = 5 * len(moving) < slopes.numel() or moving.max() > _MOST_SLOPE_RATIO * moving.quantile(0.9)
    grows = slopes[[0, -1]].max() > 4 * middle.max()
    return (root, function) if is_table or not (jumps or grows) else None


def _on_a_grid(function: Graph) -> tuple[Tensor, Tensor] | None:
    """Inputs along the first axis, and their values. None unless it is finite everywhere."""
    constants = [arg for node in function.nodes for arg in node.args if isinstance(arg, Tensor)]
    tables = {id(arg) for node in function.nodes if node.name in _LOOKUPS for arg in node.args}
    shapes = (constant.shape for constant in constants if id(constant) not in tables)
    shape = np.broadcast_shapes((1,) * len(function.input.shape), *shapes)
    if not shape or shape[0] != 1 or np.prod(shape) > _MOST_CONSTANTS:
        return None
    device = next((constant.device for constant in constants if constant.ndim), None)
    grid = _GRID.to(device, function.input.dtype).view(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[1:])
    try:
        values = function(grid.contiguous())
    except (IndexError, RuntimeError):  # a table that does not reach so far
        return None
    return (grid, values) if values.shape == grid.shape and values.isfinite().all() else None
