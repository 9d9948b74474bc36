"""A soft derivative changes the backward pass alone, and does not depend on how an activation is spelt."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from problems import seeded
from torch import nn

from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.graph.smoothing import smoothing

UNITS = seeded(lambda: 3 * torch.randn(8, 40))


def softly(function, units=UNITS, width=0.3, **settings):
    """The values, and the gradient of their sum."""
    calibration = seeded(lambda: 3 * torch.randn(8, *units.shape[1:]))
    program, leaf = Program(Capture.of(function, calibration), **settings), units.clone().requires_grad_()
    with smoothing(None if width is None else torch.as_tensor(width).expand(len(units))):
        values = program(leaf)
    return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]


@pytest.mark.parametrize(
    "relu",
    [
        nn.ReLU(),
        nn.ReLU(inplace=True),
        torch.jit.trace(nn.ReLU(), UNITS),
        lambda a: a.clamp(min=0),
        lambda a: torch.maximum(a, torch.zeros_like(a)),
        lambda a: torch.where(a > 0, a, torch.zeros_like(a)),
        lambda a: a * (a > 0),
        lambda a: a.masked_fill(a < 0, 0),
        lambda a: (a + a.abs()) / 2,
    ],
)
def test_every_spelling_of_a_relu_gets_a_logistic_derivative(relu):
    values, gradient = softly(relu, torch.tensor([[-1.0, 3.0], [-1.0, 3.0]]), [0.5, 1e-6])
    assert values.tolist() == [[0, 3], [0, 3]]
    torch.testing.assert_close(
        gradient, torch.stack([torch.tensor([-1.0, 3]).sigmoid(), torch.tensor([0.0, 1])])
    )


def test_a_sigmoid_stays_exact_and_its_derivative_is_widened():
    values, gradient = softly(nn.Sigmoid(), units := torch.tensor([[-20.0, 20.0]]), 0.9)
    assert values.equal(units.sigmoid()) and gradient[0].tolist() == pytest.approx([0.0104994] * 2, rel=1e-4)


@pytest.mark.parametrize(
    ("named", "spelt"),
    [
        (F.silu, lambda a: a * a.sigmoid()),
        (F.gelu, lambda a: 0.5 * a * (1 + (a / 2**0.5).erf())),
        (F.softplus, lambda a: (1 + a.exp()).log()),
        (F.mish, lambda a: a * F.softplus(a).tanh()),
        (F.elu, lambda a: torch.where(a > 0, a, a.exp() - 1)),
        (F.hardswish, lambda a: a * F.relu6(a + 3) / 6),
    ],
)
def test_an_activation_that_is_spelt_out_is_smoothed_like_the_named_one(named, spelt):
    torch.testing.assert_close(softly(spelt), softly(named), atol=1e-4, rtol=1e-4)


TABLE = torch.linspace(-8, 8, 257).relu()
CURVES = [
    *(nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(), nn.ELU(), nn.SELU(), nn.GELU(), nn.SiLU(), nn.Softplus(20)),
    *(nn.Hardtanh(), nn.Hardsigmoid(), nn.Hardswish(), nn.Softshrink(), nn.LogSigmoid(), torch.abs),
    lambda a: TABLE[(16 * a + 128).clamp(0, 256).long()],
]


@pytest.mark.parametrize("function", CURVES)
def test_the_soft_derivative_is_that_of_the_activation_under_logistic_noise(function):
    values, gradient = softly(function)
    noise = torch.linspace(0, 1, 2002)[1:-1].logit()[:, None, None] * 0.3 * UNITS.abs().mean(1, keepdim=True)
    with torch.no_grad():
        expected = (function(UNITS + noise + 0.1) - function(UNITS + noise - 0.1)).mean(0) / 0.2
        assert values.equal(function(UNITS))
    assert (gradient - expected).abs().mean() < 0.03


@pytest.mark.parametrize("function", CURVES[:-1])
def test_without_a_width_the_derivative_is_exact(function):
    (expected,) = torch.autograd.grad(function(leaf := UNITS.clone().requires_grad_()).sum(), leaf)
    torch.testing.assert_close(softly(function, width=None)[1], expected)


@pytest.mark.parametrize(
    "step",
    [
        torch.sign,
        lambda a: (a > 0.5).float(),
        lambda a: 1 - (a <= 0.5).float(),
        lambda a: torch.where(a > 0, 1.0, -1.0),
        lambda a: ((a > 0) & (a > -1)).to(a.dtype),
        lambda a: a.round(),
        lambda a: a.long() / 1,
        lambda a: a - a % 0.5,
        lambda a: a // 0.5,
        lambda a: torch.fake_quantize_per_tensor_affine(a, 0.5, 0, -128, 127),
        lambda a: torch.quantize_per_tensor(a, 0.5, 0, torch.qint8).dequantize(),
    ],
)
def test_a_rising_step_keeps_its_values_and_gets_a_positive_derivative(step):
    values, gradient = softly(step, width=None, least_width=0.3)
    assert values.equal(step(UNITS)) and (gradient >= 0).all() and (gradient > 0).float().mean() > 0.95


def test_a_vote_rises_with_its_own_score_and_falls_with_the_others():
    values, gradient = softly(lambda z: F.one_hot(z.argmax(1), 40)[:, :1].float())
    assert values[:, 0].equal((UNITS.argmax(1) == 0).float())
    assert (gradient[:, 0] > 0).all() and (gradient[:, 1:] < 0).all()


@given(st.integers(2, 3), st.integers(1, 3), st.booleans(), st.booleans(), st.integers(5, 8))
def test_a_pool_shares_each_windows_gradient_and_narrows_to_torchs(kernel, stride, pads, ceils, side):
    pool = nn.MaxPool2d(kernel, stride, int(pads), ceil_mode=ceils)
    maps = seeded(lambda: torch.randn(3, 2, side, 7))
    values, gradient = softly(pool, maps)
    assert values.equal(pool(maps)) and gradient.sum() == pytest.approx(values.numel(), rel=1e-4)
    (exact,) = torch.autograd.grad(pool(leaf := maps.clone().requires_grad_()).sum(), leaf)
    torch.testing.assert_close(softly(pool, maps, 1e-7)[1], exact)
    assert (gradient > 0).sum() > (exact > 0).sum()


@pytest.mark.parametrize("largest", [lambda a: a.amax(1), lambda a: a.max(1).values, lambda a: -(-a).amin(1)])
def test_a_maximum_gets_the_derivative_of_a_log_sum_exp(largest):
    values, gradient = softly(largest)
    scale = 0.3 * (UNITS - UNITS.mean(1, keepdim=True)).abs().mean(1, keepdim=True)
    assert values.equal(UNITS.amax(1))
    torch.testing.assert_close(gradient, (UNITS / scale).softmax(1))
