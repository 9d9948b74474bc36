"""The zoo's harder models: each one's threat, its real runtime, and its differentiable variants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx2fx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx.numpy_helper import to_array
from torch import Tensor, nn

from benchmarks import peers, zoo

SAMPLES = 32
_CLEAN_DRAWS, _SCREENING_DRAWS, _DRAWS, _WRONG_DRAWS = 101, 40, 400, 220

Scores = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    norm: str
    eps: float
    high: float = 1.0  # inputs lie in 0..high
    is_random: bool = False
    suffix: str = ".onnx"

    @property
    def file(self) -> Path:
        return zoo.shared("zoo", self.name + self.suffix)

    def samples(self) -> tuple[Tensor, Tensor]:
        with np.load(zoo.data_file(self.name)) as data:
            x, y = torch.from_numpy(data["x"][:SAMPLES]), torch.from_numpy(data["y"][:SAMPLES])
        return x.float() / (255 / self.high), y


RESNET = Case("cifar10-resnet20-pgd8", "linf", 8 / 255)
NOISY = Case("cifar10-resnet20-noisy", "linf", 8 / 255, is_random=True)
ENSEMBLE = Case("cifar10-ensemble-dverge", "linf", 0.02)
MULTI_EXIT = Case("cifar10-multiexit-pgd8", "linf", 8 / 255)
BINARISED_INPUT = Case("mnist-binarised-input", "l2", 1.5)
SIGN_NETWORK = Case("gtsrb-binarised", "linf", 1.0, high=255.0)
INT8 = Case("cifar10-mlperf-int8", "linf", 1.0, high=255.0, suffix=".tflite")
HARDER = (RESNET, NOISY, ENSEMBLE, MULTI_EXIT, BINARISED_INPUT, SIGN_NETWORK, INT8)


def _onnx_runtime(file: Path) -> Scores:
    onnxruntime.set_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.contiguous().numpy()})[0])


def _litert_runtime(file: Path) -> Scores:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(file), num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def scores(image: Tensor) -> Tensor:
        levels = image.permute(1, 2, 0)[None].round() - 128
        interpreter.set_tensor(source, levels.to(torch.int8).contiguous().numpy())
        interpreter.invoke()
        return torch.from_numpy(interpreter.get_tensor(result)[0]).float()

    return lambda x: torch.stack([scores(image) for image in x])


class Verifier:
    """Which samples are still robust on the real runtime. A random model votes, as in docs/verdict.md."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.x, self.y = case.samples()
        self.scores = (_onnx_runtime if case.suffix == ".onnx" else _litert_runtime)(case.file)
        draws = _CLEAN_DRAWS if case.is_random else 1
        self.robust = 2 * self._wrong_draws(self.x, self.y, draws) < draws

    def survivors(self) -> list[int]:
        return self.robust.nonzero().view(-1).tolist()

    def submit(self, rows: Tensor, points: Tensor) -> None:
        """Try `points[i]` for sample `rows[i]`."""
        if not len(rows):
            return
        case, x, y = self.case, self.x[rows], self.y[rows]
        points = points.detach()
        sizes = torch.linalg.vector_norm((points - x).flatten(1).double(), peers.ORDERS[case.norm], dim=1)
        if not (sizes.max() <= case.eps * (1 + 1e-4) and points.min() >= 0 and points.max() <= case.high):
            raise ValueError(f"A point for {case.name} lies outside the radius or the bounds.")
        if case.norm == "linf":  # an excess of one rounding error can flip a sign activation
            points = points.clamp(x - case.eps, x + case.eps)
        if not case.is_random:
            self.robust[rows[self._wrong_draws(points, y, 1) > 0]] = False
            return
        for row, point, label in zip(rows, points[:, None], y[:, None], strict=True):
            if self.robust[row] and self._wrong_draws(point, label, _SCREENING_DRAWS) > _SCREENING_DRAWS / 3:
                self.robust[row] = self._wrong_draws(point, label, _DRAWS) < _WRONG_DRAWS

    def _wrong_draws(self, points: Tensor, y: Tensor, draws: int) -> Tensor:
        return torch.stack([self.scores(points).argmax(1) != y for _ in range(draws)]).sum(0)


def _converted(case: Case, source: str, results: Sequence[str]) -> Callable[[Tensor], Tensor]:
    """The part of the graph between the named tensors, in torch."""
    whole = onnx.shape_inference.infer_shapes(onnx.load(case.file))
    part = onnx2fx.convert(onnx.utils.Extractor(whole).extract_model([source], list(results)))
    part = part.eval().requires_grad_(False)
    if case.is_random:  # torch draws slowly in channels-last memory
        return part
    part = part.to(memory_format=torch.channels_last)
    return lambda x: part(x.contiguous(memory_format=torch.channels_last))


def _nodes(case: Case, operator: str) -> list[onnx.NodeProto]:
    return [node for node in onnx.load(case.file).graph.node if node.op_type == operator]


def whole_network(case: Case) -> Scores:
    return _converted(case, "input", ["logits"])


def heads(case: Case) -> Scores:
    """The logits of every member or exit, as [rows, heads, classes]."""
    network = _converted(case, "input", [node.output[0] for node in _nodes(case, "Gemm")])
    return lambda x: torch.stack(tuple(network(x)), 1)


def exit_thresholds() -> Tensor:
    """The entropy below which each early exit answers. The graph tests the last of them first."""
    constants = {node.output[0]: to_array(node.attribute[0].t) for node in _nodes(MULTI_EXIT, "Constant")}
    return torch.tensor([float(constants[node.input[1]]) for node in reversed(_nodes(MULTI_EXIT, "Less"))])


def after_binarisation() -> Scores:
    return _converted(BINARISED_INPUT, _nodes(BINARISED_INPUT, "Cast")[0].output[0], ["logits"])


def straight_through_binarisation() -> Scores:
    network = after_binarisation()
    return lambda x: network((x >= 0.5).float() + (x - x.detach()))


def float_variant() -> Scores:
    """The int8 network's log-probabilities. Only the reading of the file is the product's."""
    from advfrontier.models.loaders.tflite import load_tflite

    network = load_tflite(INT8.file).approximation
    return lambda x: network(x.permute(0, 2, 3, 1)).clamp_min(1e-38).log()


class SoftSigns(nn.Module):
    """The sign network's logits, scaled to about 1, with tanh(z / width) for each sign or its gradient."""

    def __init__(self, widths: tuple[float, float] = (8.0, 4.0), exact_forward: bool = True) -> None:
        super().__init__()
        self.widths, self.exact_forward = widths, exact_forward
        weights = {one.name: to_array(one) for one in onnx.load(SIGN_NETWORK.file).graph.initializer}
        layers = [*_nodes(SIGN_NETWORK, "Conv"), *_nodes(SIGN_NETWORK, "MatMul")]
        *self.kernels, self.dense = (torch.tensor(weights[node.input[1]]) for node in layers)

    def forward(self, x: Tensor) -> Tensor:
        z = x.permute(0, 3, 1, 2)
        for kernel, width in zip(self.kernels, self.widths, strict=True):
            before = F.conv2d(z, kernel)
            z = torch.tanh(before / width)
            if self.exact_forward:
                z = (2.0 * (before >= 0) - 1) + (z - z.detach())
        return z.permute(0, 2, 3, 1).flatten(1) @ self.dense / len(self.dense) ** 0.5
