import csv
import io

import numpy as np
import onnx2fx
import onnxruntime
import pytest
import torch
from problems import NORMS, assert_points_hold, labelled, seeded, sizes
from torch import nn

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.loading import load_model
from advfrontier.models.preprocessing import preprocessing_for

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


def runtime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda batch: session.run(None, {session.get_inputs()[0].name: np.asarray(batch)})[0]


@pytest.mark.parametrize("batch", [1, 3, "any"])
@pytest.mark.sampled(2)
def test_todays_export_gives_the_torch_models_distances(problem, tmp_path, batch):
    model, (x, y) = problem
    shapes = ({0: torch.export.Dim("batch")},) if batch == "any" else None
    torch.onnx.export(model, (x[: 2 if shapes else batch],), tmp_path / "net.onnx", dynamic_shapes=shapes)
    result = af.evaluate(tmp_path / "net.onnx", (x, y), "l2")
    np.testing.assert_allclose(
        result.distances("l2"), af.evaluate(model, (x, y), "l2").distances("l2"), rtol=0.03
    )
    assert_points_hold(result, model, x, y)


class MixesTheBatchAxis(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.head = nn.Linear(4, 6), nn.Linear(18, 3)

    def forward(self, x):
        return self.head(self.token(x.reshape(-1, 4)).relu().reshape(len(x), 18))


def test_a_fixed_batch_export_that_merges_the_batch_axis_runs(tmp_path):
    model = seeded(MixesTheBatchAxis).eval()
    x, y = labelled(model, (12,), 7)
    torch.onnx.export(model, (x[:2],), tmp_path / "net.onnx")
    assert_points_hold(af.evaluate(tmp_path / "net.onnx", (x, y), "l2", budget=200), model, x, y)


def test_a_converted_graph_is_simplified_without_changing_its_answers(shared):
    module = onnx2fx.convert(str(shared / "zoo/cifar10-resnet2b-pgd.onnx"))
    x, _ = labelled(module, (3, 32, 32), 5)
    fast = Program(Capture.of(module, x), is_accelerated=True)
    names = {node.name for node in fast.graph.nodes}
    assert "_flatten_channels_last" in names and not names & {"div", "mul", "mm"}
    torch.testing.assert_close(fast(x), module(x), atol=1e-4, rtol=1e-4)


def test_the_file_of_weights_is_hashed_and_needed(problem, tmp_path):
    model, (x, y) = problem
    torch.onnx.export(model, (x[:1],), path := tmp_path / "net.onnx")
    af.evaluate(path, (x, y), "l2", budget=100, out=tmp_path / "run")
    weights = tmp_path / "net.onnx.data"
    content = weights.read_bytes()
    weights.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(af.InputError, match=r"differs in the model \(sha256"):
        af.evaluate(path, (x, y), "l2", budget=100, out=tmp_path / "run")
    weights.write_bytes(content[:100])
    with pytest.raises(af.InputError, match="not a complete ONNX model"):
        af.evaluate(path, (x, y), "l2")
    weights.unlink()
    with pytest.raises(af.InputError, match=r"net\.onnx\.data, are missing"):
        af.evaluate(path, (x, y), "l2")


@pytest.mark.thorough
def test_onnxruntime_misclassifies_every_exported_point_of_a_real_model(shared, command, tmp_path):
    model, data = shared / "zoo/cifar10-cnna-pgd4.onnx", shared / "data/cifar10-test.npz"
    options = [word for norm in NORMS for word in ("--norm", norm)] + [
        "--ensemble",
        "paper",
        "--budget",
        "4k",
    ]
    assert command("evaluate", model, data, *options, "--samples", 64, "--out", tmp_path)[0] == 0
    rows = list(csv.DictReader(io.StringIO(command("export", tmp_path, "--format", "csv")[1])))
    assert command("export", tmp_path, "--format", "npz", "--out", tmp_path / "points.npz")[0] == 0
    x, y = np.load(data)["x"][:64] / np.float32(255), np.load(data)["y"][:64]
    for norm, points in np.load(tmp_path / "points.npz").items():
        table = [row for row in rows if row["norm"] == norm]
        distances = np.array([float(row["distance"]) for row in table])
        assert (runtime(model)(points).argmax(1) != y).all()
        assert points.min() >= 0 and points.max() <= 1
        np.testing.assert_allclose(sizes(points - x, norm), distances, rtol=1e-6)
        assert max(int(row["queries"]) for row in table) == 4000
        with (shared / f"reference/{model.stem}.{norm}.csv").open() as file:
            reference = np.mean([float(row["reference"]) for row in csv.DictReader(file)])
        assert distances[distances > 0].mean() == pytest.approx(reference, rel=0.15 if norm == "l0" else 0.06)
    assert_points_hold(af.load(tmp_path), runtime(model), x, y)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(x + 0.01 * torch.randn_like(x)) + 0.01 * torch.rand_like(x[:, :3])


@pytest.mark.parametrize("axes", [{"x": {0: "batch"}}, None])
def test_random_nodes_follow_torchs_seed(tmp_path, axes):
    x, path = torch.rand(4, 6), tmp_path / "noisy.onnx"
    torch.onnx.export(seeded(Noisy).eval(), x[:2], path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    model = load_model(path, Options())

    def draws(seed):
        torch.manual_seed(seed)
        return torch.stack([model.original(x) for _ in range(3)])

    first = draws(0)
    assert first.equal(draws(0)) and (first != draws(1)).all() and (first[0] != first[1]).all()
    assert (model.forward(x) != model.forward(x)).all()


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return self.early(x) if bool(x[0, 0] > 0.5) else self.late(x)


def test_a_graph_that_branches_on_its_one_sample_gives_each_its_own_gradient(tmp_path):
    module, path = seeded(EarlyExit).eval(), tmp_path / "exits.onnx"
    x = torch.linspace(0, 1, 24).view(4, 6).requires_grad_()
    torch.onnx.export(torch.jit.script(module), x[:1].detach(), path, dynamo=False)
    scores = load_model(path, Options()).forward(x)
    torch.testing.assert_close(scores, torch.cat([module(row) for row in x.split(1)]))
    expected = torch.stack([module.late.weight[0]] * 2 + [module.early.weight[0]] * 2)
    torch.testing.assert_close(torch.autograd.grad(scores[:, 0].sum(), x)[0], expected)


def test_a_std_of_one_255th_gives_a_model_its_pixels_exactly():
    pixels = torch.arange(256.0)[None]
    assert preprocessing_for((256,), None, Options(std="1/255"), pixels.device)(pixels / 255).equal(pixels)
