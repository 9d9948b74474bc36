"""Each defence's settings and forward pass, against answers that owe nothing to it."""

import io

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError
from scipy.ndimage import median_filter
from scipy.optimize import minimize

from advfrontier.config.audit import audit_schema
from advfrontier.engine.defended import UnitScale, transform_for
from advfrontier.models.defences import outputs
from advfrontier.runs.manifest import DataMetadata

seeds = st.integers(0, 2**16)


def random(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


Defences = audit_schema().model_fields["defences"].annotation


def through(name, settings, x):
    spec = Defences.model_validate({name: settings}).chosen()[name]
    return transform_for(spec, UnitScale(DataMetadata(sha256="", samples=len(x), shape=x.shape[1:])))(x)


def test_settings_as_people_write_them():
    written = {"jpeg": "30", "noise": "8/255", "median": {}, "cutoff": "", "detector": {"bits": "1"}}
    chosen = Defences.model_validate(written).chosen()
    assert list(chosen) == ["median", "jpeg", "noise", "cutoff", "detector"]
    assert (chosen["jpeg"].quality, chosen["noise"].sigma, chosen["median"].window) == (30, 8 / 255, 3)
    assert chosen["jpeg"].describe() == "JPEG at quality 30" and "1 bit;" in chosen["detector"].describe()


@pytest.mark.parametrize(
    "written",
    [
        {"jpeg": 101},
        {"jpeg": [50]},
        {"median": {"size": 3}},
        {"bit_depth": 0},
        {"jpg": 50},
        {"noise": "much"},
    ],
)
def test_bad_settings_fail_both_the_model_and_its_schema(written):
    schema = Defences.model_json_schema()
    jsonschema.validate({"jpeg": 50, "median": {"window": 5}, "noise": "8/255", "cutoff": {}}, schema)
    with pytest.raises(ValidationError):
        Defences.model_validate(written)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written, schema)


@given(seeds, st.integers(2, 7), st.integers(7, 12), st.integers(7, 12), st.sampled_from([3, 256]))
def test_median_is_scipys(seed, window, height, width, levels):
    x = (random(seed, 2, 3, height, width) * levels).floor() / levels
    expected = median_filter(x.numpy(), (1, 1, window, window))
    np.testing.assert_array_equal(through("median", window, x), expected)
    np.testing.assert_array_equal(through("median", window, x.movedim(1, 3)).movedim(3, 1), expected)
    np.testing.assert_array_equal(through("median", window, x[:, 0]), expected[:, 0])


@given(seeds, st.integers(1, 100), st.sampled_from([1, 3]), st.integers(5, 20), st.booleans())
def test_jpeg_is_pillows(seed, quality, channels, height, with_gradient):
    pixels = (256 * random(seed, 2, height, 11, channels)).byte()
    x = (pixels.movedim(3, 1) / 255).requires_grad_(with_gradient)
    for ours, picture in zip(through("jpeg", quality, x).detach(), pixels.numpy(), strict=True):
        Image.fromarray(picture.squeeze()).save(stream := io.BytesIO(), "JPEG", quality=quality)
        np.testing.assert_array_equal((255 * ours).round().movedim(0, 2), np.atleast_3d(Image.open(stream)))


@pytest.mark.filterwarnings("ignore")
def test_forward_passes_are_arts():
    art = pytest.importorskip("art.defences.preprocessor")
    x = (256 * random(0, 2, 3, 16, 16)).floor() / 255
    common = {"clip_values": (0, 1), "channels_first": True}
    code = art.ThermometerEncoding(num_space=10, **common)(x.numpy())[0]
    peers = {
        ("bit_depth", 3): art.FeatureSqueezing((0, 1), 3)(x.numpy())[0],
        ("median", 3): art.SpatialSmoothing(3, **common)(x.numpy())[0],
        ("jpeg", 50): art.JpegCompression(quality=50, **common)(x.numpy() + 1e-6 * (x.numpy() < 1))[0],
    }
    for (name, settings), expected in peers.items():
        np.testing.assert_allclose(through(name, settings, x), expected, atol=1e-6)
    clear = (10 * x).frac() > 1e-4  # a value on a threshold depends on its precision
    decoded = (code.reshape(2, 3, 10, 16, 16).sum(2) - 0.5) / 10
    np.testing.assert_allclose(through("thermometer", 10, x)[clear], decoded[clear], atol=1e-6)


def test_total_variation_reaches_the_minimum():
    x, weight = random(0, 2, 1, 4, 5).double(), 0.1

    def objective(flat):
        z = torch.from_numpy(flat).view_as(x).requires_grad_()
        down, across = z.diff(dim=2, append=z[:, :, -1:]), z.diff(dim=3, append=z[..., -1:])
        value = (z - x).square().sum() / 2 + weight * (down**2 + across**2 + 1e-9).sqrt().sum()
        return value.item(), torch.autograd.grad(value, z)[0].numpy().ravel()

    best = minimize(objective, x.numpy().ravel(), jac=True, method="BFGS").x.reshape(x.shape)
    np.testing.assert_allclose(
        through("total_variation", {"weight": weight, "steps": 200}, x), best, atol=1e-3
    )
    np.testing.assert_allclose(through("total_variation", weight, x), best, atol=0.02)


def test_noise_has_its_deviation_and_stays_in_range():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        middle, edge = through("noise", "0.1", torch.tensor([[0.5], [1.0]]).expand(2, 20_000))
    assert middle.std() == pytest.approx(0.1, rel=0.02) and edge.max() == 1 and edge.min() < 0.8


@given(seeds, st.integers(1, 3))
def test_rounding_decides_as_rounded_probabilities_do(seed, decimals):
    logits = random(seed, 64, 5)
    expected = np.round(logits.double().softmax(1).numpy(), decimals).argmax(1)
    np.testing.assert_array_equal(outputs.after_rounding(logits, decimals).argmax(1), expected)


@given(seeds, st.floats(1e-3, 1.9), st.sampled_from([0.1, 3, 30]))
def test_the_detector_decides_by_its_threshold(seed, threshold, scale):
    logits = scale * random(seed, 3, 64, 4)
    shares = logits.double().softmax(2).numpy()
    scores = np.abs(shares[1:] - shares[0]).sum(2).max(0)
    expected = np.where(scores > threshold, 4, shares[0].argmax(1))
    np.testing.assert_array_equal(outputs.after_detection(logits, threshold).argmax(1), expected)


@given(seeds, st.integers(1, 200), st.integers(0, 50))
def test_the_threshold_keeps_to_the_false_positive_rate(seed, count, percent):
    scores = 2 * random(seed, count).double().numpy()
    assert np.sum(scores > outputs.threshold_for(scores, percent / 100)) == percent * count // 100
    tied = scores.round()
    assert np.sum(tied > outputs.threshold_for(tied, percent / 100)) <= percent * count // 100


def pulled_back(name, settings, x, derivative):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(through(name, settings, x), x, derivative)[0]


@pytest.mark.parametrize(("name", "settings"), [("total_variation", {"steps": 100}), ("median", 3)])
def test_the_backward_pass_of_a_continuous_defence_is_near_its_derivative(name, settings):
    x, derivative = 0.2 + 0.6 * random(0, 1, 1, 5, 5).double(), random(1, 1, 1, 5, 5).double() - 0.5
    nudged = x + 1e-7 * torch.eye(25).view(25, 1, 5, 5)
    exact = ((through(name, settings, nudged) - through(name, settings, x)) * derivative).sum(
        (1, 2, 3)
    ) / 1e-7
    assert (pulled_back(name, settings, x, derivative).flatten() - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize(("name", "settings", "step"), [("bit_depth", 2, 1 / 6), ("thermometer", 4, 1 / 4)])
def test_the_slope_of_rounding_peaks_at_a_step_and_is_one_on_average(name, settings, step):
    x = torch.linspace(0, 1, 1201)[None]
    slopes = pulled_back(name, settings, x, torch.ones_like(x))[0]
    assert slopes.mean() == pytest.approx(1, abs=0.01) and slopes.min() > 0
    assert slopes[round(1200 * step)] == pytest.approx(slopes.max()) and slopes.max() > 3


def test_the_finest_jpeg_passes_brightness_back_unchanged():
    for channels in (1, 3):
        x, derivative = random(0, 2, channels, 16, 32), random(1, 2, 1, 16, 32).expand(-1, channels, -1, -1)
        brightness = pulled_back("jpeg", 100, x, derivative).sum(1)
        torch.testing.assert_close(brightness, derivative.sum(1), atol=2e-3, rtol=0)
