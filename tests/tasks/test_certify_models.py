"""Which models can be bounded: each is read exactly, or refused by name."""

import random
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import affine, convnet, labelled
from torch import nn

from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError
from advfrontier.tasks.certify.layers.extraction import extract

SHAPE = (4, 6, 6)
X = torch.rand(8, *SHAPE, generator=torch.Generator().manual_seed(0))
KERNEL = torch.randn(4, 4, 3, 3, generator=torch.Generator().manual_seed(1)) / 4
GENERATOR = np.random.default_rng(0)


def extracted(model, x=X, **options):
    with open_problem(model, x, None, Options(labels="model", **options)) as problem:
        return extract(problem).network


def assert_is_read_exactly(model, reference=None, x=X, **options):
    """Its values, the transpose of its maps, and the magnitudes of their coefficients."""
    network = extracted(model, x, **options)
    points = (3 * x - 1).flatten(1).double()
    values = network.values(points)
    torch.testing.assert_close(
        values[network.output].float(), (reference or model)(3 * x - 1), atol=1e-4, rtol=0
    )
    for node in network.nodes.values():
        for source, linear in getattr(node, "terms", ()):
            unit = torch.eye(network.nodes[source].size).double()
            matrix = linear(unit)
            torch.testing.assert_close(linear(unit, absolute=True), matrix.abs())
            for dtype in (torch.float32, torch.float64):
                torch.testing.assert_close(
                    linear.transposed(torch.eye(node.size, dtype=dtype)), matrix.T.to(dtype)
                )


def around(stage):
    last = affine(3, stage(X.clone())[0].numel())
    return lambda x: last(stage(x * 2 - 1).flatten(1))


def writing_in_place(x):
    kept, buffer = x[:, :2], torch.ones(len(x), 5, 6, 6)
    x.relu_()
    x[:, 1] *= -3
    buffer[:, 1:3] = kept
    buffer[:, 2:] += x[:, 1:]
    return buffer.transpose(1, 3).reshape(len(x), -1)


def writing_elsewhere(x):
    factors = torch.zeros(6)
    factors.numpy()[:] = np.arange(6) / 6
    out = torch.mul(x.data, factors, out=torch.empty(0)).add_(x.detach().double())
    first, second = out.chunk(2, 1)
    first.diagonal(0, 2, 3).fill_(0.5)
    second.unbind(2)[1].copy_(first[:, :, 0]).clamp_(max=0.2)
    return out


STAGES = {
    "strides": lambda x: F.conv2d(x, KERNEL, KERNEL[0, :, 0, 0], 2, (2, 0)).relu(),
    "dilation and groups": lambda x: F.conv2d(x, KERNEL[:, :2], None, 1, "same", 2, 2).abs(),
    "1-d": lambda x: F.max_pool1d(F.avg_pool1d(F.conv1d(x.flatten(2), KERNEL[..., 0], stride=2), 2), 3),
    "transposed": lambda x: F.conv_transpose2d(x[..., :3, :3], KERNEL, stride=2, output_padding=1),
    "batch norm": lambda x: F.batch_norm(x, KERNEL[0, :, 0, 0], KERNEL[1, :, 0, 0].abs(), KERNEL[2, :, 0, 0]),
    "max pooling": lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True),
    "averages": lambda x: (
        F.adaptive_avg_pool2d(x, 4) - x.mean((2, 3), keepdim=True) + x.sum(1)[:, None, :4, :4]
    ),
    "a shortcut": lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 1, 0, 1, 1), value=0.5),
    "moves": lambda x: torch.cat([F.pad(x, (1, 1, 0, 0), "reflect").flip(2), x[:, [1, 1, 0, 2]]], 3),
    "clamps": lambda x: (
        F.relu6(9 * x) / 3 - torch.minimum(1 - x, x.roll(1, 2)) + F.prelu(x, KERNEL[0, :, 0, 0])
    ),
    "products": lambda x: torch.einsum("nchw,dc->ndhw", x, KERNEL[..., 0, 0]) @ X[0, 0],
    "a matrix for each channel": lambda x: X[0] @ x @ X[1],
    "constant masks": lambda x: x.masked_fill(X[0] > 0.5, 2) + torch.where(X[1] > 0.5, x, -x),
    "in place": writing_in_place,
    "out= and parts": writing_elsewhere,
}


@pytest.mark.parametrize("name", STAGES)
def test_a_supported_layer_is_read_exactly(name):
    assert_is_read_exactly(around(STAGES[name]))


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z.softmax(1),
        lambda z: z.softmax(-1).log(),
        lambda z: {"logits": z, "best": (z / 20).tanh().argmax(1)},
    ],
)
def test_a_last_softmax_and_other_outputs_are_left_out(head):
    model = around(torch.relu)
    assert_is_read_exactly(lambda x: head(model(x)), model)


def test_one_probability_is_read_against_its_threshold():
    model = around(torch.relu)
    expected = lambda x: F.pad(model(x)[:, :1] / 9 - np.log(3), (1, 0))  # noqa: E731
    assert_is_read_exactly(lambda x: (model(x)[:, 0] / 9).sigmoid(), expected, threshold=0.75)


def test_two_logits_are_read_against_a_threshold_on_their_probability():
    model = around(torch.relu)
    expected = lambda x: model(x)[:, :2] - torch.tensor([1.0, 3.0]).log()  # noqa: E731
    assert_is_read_exactly(lambda x: model(x)[:, :2], expected, threshold=0.75)


@pytest.mark.parametrize("kind", ["pt2", "script", "trace"])
def test_a_saved_model_is_read_with_its_normalisation(tmp_path, kind):
    model = convnet()
    x, path = labelled(model, (3, 8, 8), 8)[0], tmp_path / ("model.pt2" if kind == "pt2" else "model.pt")
    with warnings.catch_warnings(action="ignore"):
        if kind == "pt2":
            torch.export.save(torch.export.export(nn.Sequential(model, nn.LogSoftmax(1)), (x[:2],)), path)
        else:
            (torch.jit.script(model) if kind == "script" else torch.jit.trace(model, x)).save(path)
    assert_is_read_exactly(path, lambda x: model((x - 0.25) / 2), x, mean=0.25, std=2, allow_pickle=True)


def swallowing_errors(x):
    try:
        return -x if x.max() > 50 else x
    except RuntimeError:
        return x


def truncating(x):
    with suppress(RuntimeError):
        x.data.view(torch.int32).bitwise_and_(-2)
        return x + 0
    return x


def watching_a_buffer(x):
    array = (buffer := torch.zeros(x.shape)).numpy()
    buffer.copy_(x.detach())
    return -x if array.max() > 50 else x


LIBRARY = torch.library.Library("certify_test", "DEF")
LIBRARY.define("peek(Tensor x) -> Tensor")
LIBRARY.impl("peek", torch.clone, "CPU")
SCRIPT = "def stage(x):\n    far: bool = (x.max() > 50).tolist()\n    return -x if far else x\n"

REFUSED = {
    "unsupported layer: Softshrink": nn.Softshrink(),
    "unsupported layer: Softplus": nn.Softplus(threshold=1),
    "unsupported layer: Pow": lambda x: x**5,
    "unsupported layer: Softmax": lambda x: (x - 1e9).softmax(-1),
    "unsupported layer: Round": lambda x: x + ((x * 1e6).round() / 1e6 - x).detach(),
    "unsupported layer: .*Where": lambda x: torch.where(x > 50, -x, x),
    "unsupported layer: .*a cast to torch.float16": lambda x: x.half().float(),
    "control flow": lambda x: -x if x.max() > 50 else x,
    "control flow that": swallowing_errors,
    "shapes that depend": lambda x: x * (1 + len(x[x > 50])),
    "after `numpy`": lambda x: -x if x.detach().numpy().max() > 50 else x,
    "after `tolist`": lambda x: -x if max(x.flatten().tolist()) > 50 else x,
    "NumPy stage": lambda x: torch.from_numpy(np.abs(x.detach().numpy())),
    "random": lambda x: x + 1e-9 * torch.randn_like(x),
    "is random": lambda x: x + 0.1 * torch.rand_like(x),
    "draws random numbers": lambda x: -x if random.random() < 1e-9 else x,
    "draws random numbers, in Rand": lambda x: (torch.rand(1), x)[1],
    "takes a Python number": lambda x: x * (1 + torch.tensor([x.max() > 50])),
    "outside torch, after `numpy`": watching_a_buffer,
    "outside torch, after `tolist`": torch.jit.CompilationUnit(SCRIPT).stage,
    "reinterprets its values as torch.int32": lambda x: (x.detach().view(torch.int32), x)[1],
    "reinterprets its values": truncating,
    "custom operator": lambda x: (torch.ops.certify_test.peek(x.detach()), x)[1],
    "on each pass|random": lambda x: x + 1e-9 * GENERATOR.random(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_anything_else_is_refused_by_name(cause):
    with pytest.raises(InputError, match=cause):
        extracted(around(REFUSED[cause]))


def test_values_that_the_scores_do_not_need_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("advfrontier.tasks.certify.layers.extraction.MOST_VALUES", 1000)
    extracted(around(torch.relu))
    with pytest.raises(InputError, match="over 1,000 values"):
        extracted(around(lambda x: (x.repeat(1, 9, 1, 1), x)[1]))


def test_a_model_that_its_layers_do_not_explain_is_refused():
    model = around(torch.relu)
    with pytest.raises(InputError, match="differs by"):
        extracted(lambda x: model(x) * (1.004 if len(x) == 1 else 1))


def test_sigmoids_of_several_logits_are_no_harmless_ending():
    model = around(torch.relu)
    assert extracted(lambda x: (model(x) / 9).sigmoid()).curved_layers == ("Sigmoid",)


def test_products_have_a_limit(monkeypatch):
    monkeypatch.setattr("advfrontier.tasks.certify.layers.network.MOST_PAIRS", 800)
    with pytest.raises(InputError, match="Bmm beyond the limit"):
        extracted(around(lambda x: x @ x))
