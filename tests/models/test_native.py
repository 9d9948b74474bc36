import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from problems import assert_points_hold, labelled, seeded
from torch import nn

import advfrontier as af
from advfrontier.compiling import compiled
from advfrontier.config.problem import Options
from advfrontier.models.checks import examine
from advfrontier.models.classifier import Classifier
from advfrontier.models.fast_copy import tuned
from advfrontier.models.graph import kernels, layers, native, steps
from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.graph.smoothing import smoothing
from advfrontier.models.model import from_callable
from advfrontier.threats.domain import Domain

pytestmark = pytest.mark.skipif(kernels.kernels() is None, reason="the kernels cannot be built here")

SHAPE = (3, 12, 12)


@pytest.fixture(autouse=True, scope="module")
def _at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_LEAST_PRODUCTS", 1)
        yield


def both_ways(graph, x, width=None):
    x = x.detach().requires_grad_()
    with smoothing(width):
        output = graph(x)
    derivative = torch.arange(output[0].numel()).cos().view_as(output[0]).expand_as(output)
    return output.detach(), torch.autograd.grad(output, x, derivative)[0]


def graphs(model, shape, uses_winograd=True):
    x = seeded(lambda: torch.randn(7, *shape))
    graph = Program(Capture.of(model, x), is_accelerated=True).graph
    return x, graph, native.with_native(graph, uses_winograd)


def assert_is_torchs(model, shape, in_torch=0, uses_winograd=True):
    """The exact pass is the model's own, and the smoothed one is torch's to the precision of a gate."""
    x, graph, ours = graphs(model, shape, uses_winograd)
    assert sum(isinstance(node.op, native.Native) for node in ours.nodes) == 1
    assert len(ours.nodes) == 2 + in_torch
    width = torch.linspace(0.02, 1, len(x))
    exact, smooth = both_ways(model, x), both_ways(graph, x, width)
    pairs = [*zip(both_ways(ours, x), exact, strict=True), (ours(x), exact[0])]
    pairs += zip(both_ways(ours, x, width), smooth, strict=True)
    for (found, expected), share in zip(pairs, (1e-5, 1e-5, 1e-5, 1e-5, 1e-2), strict=True):
        assert found.shape == expected.shape and (found - expected).norm() <= share * expected.norm()


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


channels = st.sampled_from([1, 3, 5, 8, 16, 20, 48])


@given(channels, channels, pairs(1, 5), pairs(1, 3), pairs(0, 3), pairs(2, 11), st.booleans())
def test_any_convolution_is_torchs(inputs, outputs, kernel, stride, padding, size, is_first):
    assume(all(size[k] + 2 * padding[k] >= kernel[k] for k in (0, 1)))
    before = [] if is_first else [lambda: nn.Conv2d(inputs, inputs, 1), nn.ReLU]
    parts = [*before, lambda: nn.Conv2d(inputs, outputs, kernel, stride, padding)]
    assert_is_torchs(seeded(lambda: nn.Sequential(*(part() for part in parts))), (inputs, *size))


@given(*[st.sampled_from([8, 16, 20, 48, 70])] * 2, pairs(0, 3), pairs(6, 13))
def test_winograds_convolution_is_torchs(inputs, outputs, padding, size):
    assert_is_torchs(seeded(lambda: nn.Conv2d(inputs, outputs, 3, 1, padding)), (inputs, *size))


@given(st.booleans(), channels, pairs(2, 3), pairs(1, 3), pairs(0, 1), pairs(3, 9), st.booleans())
def test_any_pool_is_torchs(is_mean, width, kernel, stride, padding, size, rounds_up):
    window = kernel, stride, padding
    pool = nn.AvgPool2d(*window) if is_mean else nn.MaxPool2d(*window, ceil_mode=rounds_up)
    assert_is_torchs(seeded(lambda: nn.Sequential(nn.Conv2d(2, width, 1), pool)), (2, *size))


class Residual(nn.Module):
    """With a batch norm that cannot be folded, and a shortcut that slices and pads."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12)
        self.inner, self.down = nn.Conv2d(12, 12, 3, padding=1), nn.Conv2d(12, 24, 3, 2, 1)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(216, 20), nn.LeakyReLU(0.1), nn.Linear(20, 5))
        self.norm.running_mean += torch.randn(12)
        self.eval()

    def forward(self, x):
        x = self.stem((x - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.25)
        x = x + self.inner(self.norm(x).relu())
        x = F.relu(self.down(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 6, 6)))
        return self.head(F.max_pool2d(x, 2))


def sequence(*parts):
    return seeded(lambda: nn.Sequential(*(part if isinstance(part, nn.Module) else part() for part in parts)))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("instructions", ["AVX512", "AVX2"])
@pytest.mark.parametrize("uses_winograd", [False, True])
def test_a_residual_network_is_one_call(instructions, uses_winograd, monkeypatch):
    if instructions == "AVX512" != torch.backends.cpu.get_cpu_capability():
        pytest.skip("this CPU lacks AVX-512")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert_is_torchs(seeded(Residual), SHAPE, uses_winograd=uses_winograd)


@pytest.mark.parametrize(
    ("function", "in_torch"),
    [
        (lambda x: x + x, 0),
        (lambda x: (0.5 - x) * torch.arange(10.0), 0),
        (lambda x: x.permute(0, 3, 1, 2).relu() + x.permute(0, 3, 1, 2), 0),
        (lambda x: x[:, 2:5].relu().flatten(1), 0),
        (lambda x: x.mean((2, 3)), 0),
        (lambda x: x.mean((-1, -2), keepdim=True), 0),
        (lambda x: x.tanh().flatten(1), 2),
        (lambda x: x.relu() + x.flip(1).tanh(), 4),
        (lambda x: x - x.mean(0, keepdim=True), 2),
        (lambda x: F.pad(x, (1, 1), value=2.0), 1),
        (lambda x: F.max_pool2d(x, 2, dilation=2), 1),
        (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 1),
    ],
)
def test_what_the_kernels_lack_is_left_to_torch(function, in_torch):
    assert_is_torchs(sequence(lambda: nn.Conv2d(3, 6, 3), Calling(function)), SHAPE, in_torch)


@pytest.mark.parametrize("scale", [0.1, 3.0, 200.0])
@pytest.mark.parametrize(
    ("function", "is_known"),
    [
        (F.silu, True),
        (F.gelu, True),
        (lambda x: x * x.sigmoid(), True),
        (lambda x: x * 0.5 * (1 + (x / 2**0.5).erf()), True),
        (lambda x: F.gelu(x, approximate="tanh"), False),
        (lambda x: x * (1.702 * x).sigmoid(), False),
        (lambda x: F.silu(x).clamp_max(20), False),
    ],
)
def test_a_curve_is_known_by_its_values(function, is_known, scale):
    x, graph, ours = graphs(sequence(lambda: nn.Conv2d(3, 6, 3), Calling(function)), SHAPE)
    assert isinstance(ours.output.op, native.Native) == is_known
    for width in (None, torch.linspace(0.02, 1, len(x))):
        found, expected = (both_ways(one, scale * x, width) for one in (ours, graph))
        for a, b, share in zip(found, expected, (1e-6, 1e-2), strict=True):
            assert (a - b).norm() <= share * b.norm()


def test_a_stretch_may_begin_inside_the_model():
    assert_is_torchs(sequence(nn.Tanh(), Residual, nn.Sigmoid()), SHAPE, 2)


@pytest.mark.parametrize("shares_steps", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(shares_steps, monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_SHARED_PRODUCTS", 0 if shares_steps else 10**12)
    _, _, ours = graphs(seeded(Residual), SHAPE)
    x, width = seeded(lambda: (torch.randn(61, *SHAPE), torch.rand(61)))
    expected = both_ways(ours, x, width)
    for threads, rows in ((2, slice(61)), (3, slice(5, 6)), (4, slice(7, 9)), (3, slice(20, 27))):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert all(
            a.equal(b[rows]) for a, b in zip(both_ways(ours, x[rows], width[rows]), expected, strict=True)
        )


def test_passes_may_overlap_and_be_carried_back_twice():
    x, _, ours = graphs(model := seeded(Residual), SHAPE)
    leaves = [part.clone().requires_grad_() for part in (x, -x)]
    for leaf, output in [(leaf, ours(leaf)) for leaf in leaves]:
        for column in (0, 1):
            found, expected = (
                torch.autograd.grad(logits[:, column].sum(), leaf, retain_graph=True)
                for logits in (output, model(leaf))
            )
            torch.testing.assert_close(found, expected)
    with ThreadPoolExecutor(3) as pool:
        assert all(output.equal(ours(x)) for output in pool.map(ours, [x] * 30))


def test_a_nan_reaches_the_output_of_its_own_row_alone():
    x, _, ours = graphs(seeded(Residual), SHAPE)
    spoilt = x.clone()
    spoilt[2, 1, 5, 5] = torch.nan
    expected = ours(x)
    assert ours(spoilt).isnan().any(1).tolist() == [row == 2 for row in range(len(x))]
    assert ours(x).equal(expected)


def test_inputs_of_another_shape_or_none_go_to_torch():
    _, _, ours = graphs(model := sequence(lambda: nn.Conv2d(3, 6, 3), nn.ReLU()), SHAPE)
    for x in (torch.ones(2, 3, 5, 5), torch.ones(0, *SHAPE)):
        torch.testing.assert_close(ours(x), model(x))


def kind_of(model):
    points = labelled(model, SHAPE, 8)[0].flatten(1)
    classifier, calibration = examine(Classifier(from_callable(model), SHAPE), points, Domain(), Options())
    fast, kind, _ = tuned(classifier, calibration)
    torch.testing.assert_close(fast.logits(calibration.points), calibration.logits)
    return kind


def test_kernels_that_differ_are_dropped(monkeypatch):
    model, transform, relu = seeded(Residual), layers._weight_transform(), layers.Layers.activation
    monkeypatch.setattr(layers, "_weight_transform", lambda: 1.001 * transform)
    assert kind_of(model) == "native"
    monkeypatch.setattr(layers.Layers, "activation", lambda *given: relu(*given[:3], 0.001))
    assert kind_of(model) == "channels-last"


def test_kernels_that_do_not_smooth_are_dropped(monkeypatch):
    monkeypatch.setattr(native, "width_for", lambda units: None)
    assert kind_of(seeded(Residual)) == "channels-last"


@pytest.mark.parametrize(
    ("name", "value"), [("CC", "no-such-compiler"), ("CC", "false"), ("ADVFRONTIER_NATIVE_KERNELS", "0")]
)
def test_without_a_compiler_torch_serves(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert kind_of(seeded(Residual)) == "channels-last"


def test_code_is_cached_only_where_others_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, source = tmp_path / "advfrontier" / "kernels", tmp_path / "answer.c"
    source.write_text("int answer(void) { return 1; }")
    assert compiled(source, os.environ.get("CC", "gcc"), []).answer() == 1
    (cached,) = folder.iterdir()
    source.write_text("int answer(void) { return 2; }")
    folder.chmod(0o777)
    assert compiled(source, os.environ.get("CC", "gcc"), []).answer() == 2
    assert list(folder.iterdir()) == [cached]


def test_a_run_that_torch_compiled_goes_on_with_the_kernels(tmp_path):
    x, y = labelled(model := seeded(Residual), SHAPE, 4)
    af.evaluate(model, (x, y), "l2", budget=100, out=tmp_path)
    manifest = json.loads((path := tmp_path / "manifest.json").read_text())
    manifest["layout"]["fast_copy"] = "compiled"
    path.write_text(json.dumps(manifest))
    result = af.evaluate(model, (x, y), "l2", budget=120, out=tmp_path)
    assert json.loads(path.read_text())["layout"]["fast_copy"] == "native"
    assert_points_hold(result, model, x, y)
