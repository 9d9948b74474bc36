"""Bounds on layers other than ReLU, against dense grids."""

import math
import pickle

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from problems import ORDERS, labelled, seeded
from test_certify_bounds import NORMS, claims, random_network
from torch import nn

from advfrontier.errors import InputError, TimeUpError
from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bounds import certified_radius
from advfrontier.tasks.certify.layers import curves
from advfrontier.tasks.certify.milp import check_fits_milp

EVERYWHERE = {
    "sigmoid": (curves.SIGMOID, torch.sigmoid),
    "tanh": (curves.TANH, torch.tanh),
    "erf": (curves.ERF, torch.erf),
    "gelu": (curves.GELU, F.gelu),
    "tanh gelu": (curves.TANH_GELU, nn.GELU("tanh")),
    "silu": (curves.SILU, F.silu),
    "hardswish": (curves.HARDSWISH, F.hardswish),
    "softplus": (curves.SOFTPLUS, nn.Softplus(threshold=40)),
    "square": (curves.SQUARE, torch.square),
    "elu": (curves.elu(0.5), nn.ELU(0.5)),
    "steep elu": (curves.elu(1.7), nn.ELU(1.7)),
}
FUNCTIONS = EVERYWHERE | {
    "exp": (curves.EXP, torch.exp),
    "log": (curves.LOG, torch.log),
    "sqrt": (curves.SQRT, torch.sqrt),
    "rsqrt": (curves.RSQRT, torch.rsqrt),
    "reciprocal": (curves.RECIPROCAL, torch.reciprocal),
}


def boxes(*shape):
    """Of every width from 0 and 1e-16 to 1e6, some with an end at a kink."""
    random = torch.Generator().manual_seed(0)
    draw = lambda: torch.rand(shape, generator=random, dtype=torch.float64)  # noqa: E731
    end = ((2 * draw() - 1) * 10 ** (5 * draw() - 3)).where(draw() < 0.9, 3 * (3 * draw()).floor() - 3)
    width = 10 ** torch.where(draw() < 0.5, 22 * draw() - 16, 3 * draw() - 1.5) * (draw() < 0.95)
    other = end + width * (draw() - 0.5).sign()
    return end.minimum(other), end.maximum(other)


def assert_bounds_hold(function, low, high, points, values):
    """`points` is `[arity, grid, boxes]`. Returns the boxes that have bounds, and the gaps to the planes."""
    (least, most), planes = function.interval(low, high), function.planes(low, high)
    known = ~least.isnan()
    assert planes.shape == (2, 3, function.arity + 1, low.shape[1])
    assert planes[..., known].isfinite().all() and planes[..., ~known].isnan().all()
    rounding = 1e-14 * values.abs() + 1e-14
    assert ((least <= values + rounding) & (values <= most + rounding))[:, known].all()
    heights = (planes[:, :, :-1, None] * points).sum(2) + planes[:, :, -1:]
    gaps = torch.stack([values - heights[0], heights[1] - values])
    assert (gaps >= -rounding)[..., known].all()
    return known, gaps


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_lies_within_its_interval_and_touches_its_lines(name):
    (function, reference), (low, high) = FUNCTIONS[name], boxes(1, 600)
    near_zero = torch.linspace(-6, 6, 121).double()[:, None].clamp(low, high)
    points = torch.cat([low.lerp(high, torch.linspace(0, 1, 201).double()[:, None]), near_zero])
    values = reference(points)
    torch.testing.assert_close(function(points[None]), values, equal_nan=True, rtol=1e-12, atol=1e-13)
    known, gaps = assert_bounds_hold(function, low, high, points[None], values)
    assert known.all() if name in EVERYWHERE else known.sum() > 150
    spread = values.amax(0) - values.amin(0)
    is_close = gaps.amin(2) <= 0.05 * spread + 1e-12 * (1 + values.abs().amax(0))
    assert is_close[..., known & (high - low < 100)[0]].all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_lines_close_in_as_the_square_of_the_width(name):
    low = torch.linspace(0.5, 2.5, 9).double().view(1, 3, 3)
    below, above = FUNCTIONS[name][0].planes(low, low + 1e-3)[:, 1]
    assert ((above[0] - below[0]) * low[0] + above[1] - below[1] < 1e-5).all()


def test_the_lines_below_a_convex_function_are_tangents_at_its_ends_and_middle():
    planes = curves.SQUARE.planes(torch.tensor([1.0]).double(), torch.tensor([3.0]).double())
    assert planes[0, :, 0].tolist() == pytest.approx([2, 4, 6], abs=0.2)
    assert planes[1].flatten().tolist() == pytest.approx([4, -3] * 3)


def test_a_product_lies_within_its_interval_and_planes():
    low, high = boxes(2, 600)
    shares = torch.cartesian_prod(*[torch.linspace(0, 1, 9).double()] * 2).T[..., None]
    points = low[:, None].lerp(high[:, None], shares)
    known, gaps = assert_bounds_hold(curves.PRODUCT, low, high, points, points[0] * points[1])
    assert known.all() and (gaps.amin(2) <= 1e-13 * points.prod(0).abs().amax(0)).all()


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (curves.RECIPROCAL, -1, 1),
        (curves.RECIPROCAL, 0, 1),
        (curves.RSQRT, 0, 1),
        (curves.SQRT, -1e-9, 1),
        (curves.LOG, 0, 1),
        (curves.EXP, 0, 89),
        (curves.SIGMOID, math.nan, 1),
        (curves.TANH, 0, math.inf),
        (curves.PRODUCT, 0, 1e20),
        (curves.PRODUCT, 0, math.nan),
    ],
)
def test_a_pole_or_an_overflow_has_no_bounds(function, low, high):
    box = [torch.full((function.arity, 1), end, dtype=torch.float64) for end in (low, high)]
    assert function.planes(*box).isnan().all() and torch.stack(function.interval(*box)).isnan().all()


CAUSAL, PADDING = torch.ones(3, 3).triu(1).bool(), torch.tensor([False, False, True])
ATTENTION = seeded(lambda: nn.MultiheadAttention(4, 2, batch_first=True).eval())
ENCODER = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True).eval())
LAYERS = {
    "sigmoid and tanh": lambda z: z.sigmoid() - (2 * z).tanh(),
    "gelu": lambda z: F.gelu(z) - F.gelu(-z, approximate="tanh") + z.erf(),
    "silu and mish": lambda z: F.silu(z) - F.mish(z.flip(1)),
    "elu": lambda z: F.elu(z) + F.selu(-z) - F.celu(z, 2),
    "softplus": lambda z: F.softplus(z, 2) + F.logsigmoid(z.flip(2)),
    "hard": lambda z: F.hardswish(4 * z) - F.hardsigmoid(4 * z),
    "powers": lambda z: (z * z + 1).sqrt() - (z**2 + 1).rsqrt() + z**3 / 4 + (1 + z.abs()).log(),
    "division": lambda z: z / (1 + z.flip(1).exp()) + 1 / (-2 - z.relu()),
    "products": lambda z: F.glu(z) * z[..., :1] + (z @ z.mT)[..., :2].relu(),
    "softmax": lambda z: (2 * z).softmax(1) + z.log_softmax(-1),
    "masked softmax": lambda z: (
        z[..., :3].masked_fill(CAUSAL, -math.inf).softmax(-1) + (z[..., 1:] - 1e9 * PADDING).softmax(2)
    ),
    "norms": lambda z: F.layer_norm(z, (4,), torch.arange(4.0) - 1, torch.ones(4), 0.1) + F.group_norm(z, 1),
    "moments": lambda z: F.rms_norm(z, (4,), eps=0.1) + z.var(1, keepdim=True) + z.std((1, 2), keepdim=True),
    "unit length": lambda z: F.normalize(z + 2, dim=-1),
    "attention": lambda z: ATTENTION(z, z, z, attn_mask=CAUSAL)[0],
    "fused attention": lambda z: F.scaled_dot_product_attention(*[z[:, None]] * 3, is_causal=True, scale=2),
    "plain attention": lambda z: F.scaled_dot_product_attention(z, z.flip(1), z, ~CAUSAL),
    "encoder": lambda z: ENCODER(z, src_key_padding_mask=PADDING.expand(len(z), -1)),
}


def network_around(layer, seed):
    """Of two features, with both classes in the unit square."""
    width = layer(torch.ones(1, 3, 4)).numel()
    first, last = seeded(lambda: nn.ModuleList([nn.Linear(2, 12), nn.Linear(width, 2)]), seed)

    def model(x):
        return last(layer(2 * first(x).view(-1, 3, 4)).flatten(1))

    last.bias.data -= model(torch.full((1, 2), 0.5))[0].detach()
    return model


@pytest.mark.parametrize(("seed", "name"), list(enumerate(LAYERS)))
@torch.no_grad()
def test_no_value_leaves_its_bounds_on_a_grid_of_the_plane(seed, name):
    model, norm = network_around(LAYERS[name], seed), NORMS[seed % 3]
    x = torch.tensor([[0.3, 0.65], [0.8, 0.1]])
    claim = claims(model, x, model(x).argmax(1), norm)[0]
    network, point = claim.network, x[0].double()
    square = torch.cartesian_prod(*[torch.linspace(-1, 1, 41).double()] * 2)
    ball = square / square.norm(ORDERS[norm], 1, keepdim=True).clamp_min(1)
    torch.testing.assert_close(network.values(ball)[network.output].float(), model(ball.float()))
    for radius in (1e-7, 0.01, 0.1, 1):
        values = network.values((point + radius * ball).clamp(0, 1))
        for is_linear in (False, True):
            bounds = claim.bounds(radius, is_linear)
            rows = torch.eye(2).double()
            limits = [(network.output, *(bounds.largest(network.output, sign * rows) for sign in (-1, 1)))]
            limits += [(network.nodes[at].source, one.fall, one.rise) for at, one in bounds.layers.items()]
            for place, fall, rise in limits:
                changes = values[place] - claim.clean[place]
                assert not ((changes > rise + 1e-13) | (-changes > fall + 1e-13)).any()
    whole = (square + 1) / 2
    wrong = whole[model(whole.float()).argmax(1) != model(x).argmax(1)[0]]
    nearest = float((wrong - point).norm(ORDERS[norm], 1).min())
    assert max(nearest - 0.05, 0) / 10 < certified_radius(claim, True) <= nearest


@pytest.mark.parametrize("layer", [lambda x: 1e-9 / (x - 0.6), lambda x: (1000 * (x - 0.55)).exp().sigmoid()])
def test_no_radius_reaches_a_pole_or_an_overflow(layer):
    x = torch.full((2, 2), 0.5)
    model = lambda x: torch.stack([5 + layer(x[:, 0]), x[:, 1]], 1)  # noqa: E731
    for is_linear in (False, True):
        assert 0.09 < certified_radius(claims(model, x, [0, 0], "linf")[0], is_linear) < 0.05 + 0.088


def test_milp_refuses_curves_by_name():
    model = network_around(nn.Sequential(nn.GELU(), nn.LayerNorm(4)), 0)
    claim = claims(model, *labelled(model, (2,), 2), "linf")[0]
    with pytest.raises(InputError, match=r"has GELU, .*LayerNorm"):
        check_fits_milp(claim.network)


@pytest.mark.parametrize("has_curves", [False, True])
def test_a_claim_can_be_sent_to_a_worker(has_curves):
    model = network_around(ENCODER, 0) if has_curves else random_network(["average", "max", "plain"], 0)
    claim = claims(model, *labelled(model, (2,) if has_curves else (2, 5, 5), 2), "l2")[0]
    radius = certified_radius(claim, True)
    assert certified_radius(pickle.loads(cloudpickle.dumps(claim)), True) == radius > 0


def test_a_deadline_keeps_what_was_proved(monkeypatch):
    model = network_around(torch.tanh, 0)
    claim = claims(model, *labelled(model, (2,), 2), "linf")[0]
    with pytest.raises(TimeUpError):
        claim.bounds(0.01, True, deadline=Deadline.after(-1))
    assert certified_radius(claim, True, Deadline.after(-1)) == 0
    whole, ticks = certified_radius(claim, True), iter(range(10**6))
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(ticks))
        early = certified_radius(claim, True, Deadline(1.5))
    assert 0 < early < whole
