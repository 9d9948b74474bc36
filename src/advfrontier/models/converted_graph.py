"""Removing work from a graph that came from ONNX, whose converter translates each node by itself.

Nodes are known by the converter's names for them. If those change, nothing matches and nothing is lost.
"""

import copy
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, fx


def is_converted(model: object) -> TypeGuard[fx.GraphModule]:
    """A graph with hooks is left alone, since a copy would not call them."""
    if not isinstance(model, fx.GraphModule) or model._forward_hooks or model._forward_pre_hooks:
        return False
    return any(_is(node, "_gemm") or _is(node, "_conv") for node in model.graph.nodes)


class Simplifier:
    """Call it on one batch, and `simplified` is a copy of the graph that shares the untouched weights."""

    def __init__(self, model: fx.GraphModule) -> None:
        self.simplified = fx.GraphModule(model, copy.deepcopy(model.graph))

    def __call__(self, batch: Tensor) -> Tensor:
        with torch.no_grad():
            self._interpreter = fx.Interpreter(self.simplified, garbage_collect_values=False)
            output: Tensor = self._interpreter.run(batch)
            for node in list(self.simplified.graph.nodes):
                if _is(node, "_gemm"):
                    self._to_linear(node)
                elif _is(node, "_conv"):
                    self._absorb_division(node)
        self.simplified.graph.eliminate_dead_code()
        self.simplified.recompile()
        return output

    def _to_linear(self, node: fx.Node) -> None:
        """One call in place of four. After a flatten, it reads channels-last features as they lie."""
        features, weight, bias, *settings = node.args
        if settings != [1.0, 1.0, 0, 1] or not isinstance(features, fx.Node):
            return
        node.target, node.args = F.linear, (features, weight, bias)
        matrix = self._constant(weight)
        if matrix is None or not _is(features, "_flatten_to_2d") or len(features.users) > 1:
            return
        maps, axis = features.args
        if axis == 1 and isinstance(maps, fx.Node) and len(shape := self._interpreter.env[maps].shape) == 4:
            features.target, features.args = _flatten_channels_last, (maps,)
            self._replace_weight(node, _flatten_channels_last(matrix.reshape(-1, *shape[1:])))

    def _absorb_division(self, conv: fx.Node) -> None:
        """A division by channel, as in normalising, moves into the weights. Zero padding is unaffected."""
        source = conv.args[0]
        if not isinstance(source, fx.Node) or not _is(source, "_onnx_div"):
            return
        weight, divisor = self._constant(conv.args[1]), self._constant(source.args[1])
        if weight is not None and divisor is not None and divisor.shape == (1, weight.shape[1], 1, 1):
            conv.update_arg(0, source.args[0])
            self._replace_weight(conv, weight / divisor)

    def _constant(self, node: object) -> Tensor | None:
        if isinstance(node, fx.Node) and node.op == "get_attr":
            return getattr(self.simplified, str(node.target), None)
        return None

    def _replace_weight(self, node: fx.Node, weight: Tensor) -> None:
        name = f"{node.name}_simplified_weight"
        self.simplified.register_buffer(name, weight)
        with self.simplified.graph.inserting_before(node):
            node.update_arg(1, self.simplified.graph.get_attr(name))


def _is(node: fx.Node, name: str) -> bool:
    target = node.target
    return getattr(target, "__name__", "") == name and target.__module__.startswith("onnx2fx")


def _flatten_channels_last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1)
