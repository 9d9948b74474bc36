"""onnxruntime's sessions, with random nodes that follow torch's seed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


def open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    # Its idle threads would otherwise spin on the cores that the search needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Those of branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(_RANDOM)


def random_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    return [node for graph in graphs for node in nodes_in(graph) if is_random(node)]


class SeededSession:
    """Runs a graph that has random nodes, so that the same seed of torch gives the same draws.

    onnxruntime seeds a node only when a session opens. So a new session is opened, with seeds drawn from
    torch, whenever torch's generator is not where the last one left it.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = onnx.ModelProto()
        self._proto.CopyFrom(proto)
        self._state: torch.Tensor | None = None

    def run(self, names: None, inputs: dict[str, Any]) -> Any:
        if self._state is None or not torch.get_rng_state().equal(self._state):
            for node in random_nodes(self._proto):
                kept = [attribute for attribute in node.attribute if attribute.name != "seed"]
                seed = float(torch.randint(1, 2**24, (), device="cpu"))  # ONNX keeps it as a float32
                del node.attribute[:]
                node.attribute.extend([*kept, onnx.helper.make_attribute("seed", seed)])
            self._session = open_session(self._proto.SerializeToString())
            self._state = torch.get_rng_state()
        return self._session.run(names, inputs)
