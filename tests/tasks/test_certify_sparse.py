"""What makes CROWN fast on large networks must leave its bounds as they are, or tighten them soundly."""

import pytest
import torch
import torch.nn.functional as F
from problems import ORDERS, labelled, seeded
from test_certify_bounds import NORMS, claims
from torch import nn

from advfrontier.tasks.certify import windows
from advfrontier.tasks.certify.bounds import certified_radius, first_layer_reach
from advfrontier.tasks.certify.layers.network import Affine
from advfrontier.tasks.certify.linearisation import Screen

SHAPE = (2, 17, 14)
KERNEL = torch.randn(4, 4, 3, 3, generator=torch.Generator().manual_seed(1)) / 4
STAGES = {
    "strides": lambda z: F.conv2d(z, KERNEL[..., :2], None, (2, 3), (2, 0)),
    "padding alone": lambda z: F.conv2d(z, KERNEL[..., :1, :1], None, 2, 3),
    "dilation and groups": lambda z: F.conv2d(z, KERNEL[:, :2], None, 1, "same", 2, 2),
    "residual": lambda z: z - F.conv2d(F.conv2d(z, KERNEL, padding=1).relu(), KERNEL, padding=1),
    "shortcut": lambda z: F.pad(z[:, :2, ::2, ::2], (0, 0, 0, 0, 1, 1)) + F.conv2d(z, KERNEL, None, 2, 1),
    "max pooling": lambda z: F.max_pool2d(z, 3, 2, 1),
    "moves": lambda z: torch.cat([F.pad(z, (1, 1, 0, 0), "reflect").flip(2), -z.roll(1, 3)], 3).mT,
    "scales": lambda z: F.prelu(z * torch.linspace(-1, 2, 14), KERNEL[0, :, 0, 0]),
    "reshaped": lambda z: z.reshape(-1, 4, 14, 17),
    "no windows": lambda z: F.conv_transpose2d(F.avg_pool2d(z, 2), KERNEL),
    "curves": lambda z: F.silu(z) * F.conv2d(z, KERNEL, padding=1).sigmoid(),
}


def claim_around(stage, norm):
    first, second = seeded(lambda: nn.ModuleList([nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 3, 2)]))

    def model(x):
        return second(stage(first(2 * x - 1).relu())).relu().mean((2, 3))

    return claims(model, *labelled(model, SHAPE, 2), norm)[0]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(STAGES)))
def test_windows_give_the_bounds_of_whole_maps(seed, name, monkeypatch):
    norm = NORMS[seed % 3]
    claim, radius = claim_around(STAGES[name], norm), {"l1": 0.3, "l2": 0.2, "linf": 0.03}[norm]
    monkeypatch.setattr(Screen, "is_worthwhile", lambda *_: False)
    found = []
    for share, chunks in ((0, 3), (0.75, 0.2)):
        monkeypatch.setattr(windows, "_WIDEST_SHARE", share)
        monkeypatch.setattr(windows, "_GROUP_CHUNKS", chunks)
        layers = claim.bounds(radius, True).layers.values()
        reach = first_layer_reach(claim.network, "l2", claim.region.scale).values()
        found.append(torch.cat([*reach, *(side for layer in layers for side in (layer.fall, layer.rise))]))
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-6)


def deep_claim(norm, features):
    def build():
        layers = [nn.Linear(features, 24), *(one for _ in range(8) for one in (nn.ReLU(), nn.Linear(24, 24)))]
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        return nn.Sequential(*layers, nn.Unflatten(1, (6, 4)), nn.MaxPool1d(4), nn.Flatten()).eval()

    model = seeded(build)
    return claims(model, *labelled(model, (features,), 2), norm)[0]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("radius", [1e-3, 0.03, 0.2])
def test_screened_bounds_hold_on_a_grid(norm, radius, monkeypatch):
    monkeypatch.setattr(Screen, "is_worthwhile", lambda *_: True)
    claim, square = deep_claim(norm, 2), torch.cartesian_prod(*[torch.linspace(-1, 1, 61).double()] * 2)
    ball = square / square.norm(ORDERS[norm], 1, keepdim=True).clamp_min(1)
    values = claim.network.values((claim.clean[0] + radius * ball).clamp(0, 1))
    for place, layer in claim.bounds(radius, True).layers.items():
        changes = values[claim.network.relus[place].source] - layer.clean
        assert (changes <= layer.rise + 1e-12).all() and (-changes <= layer.fall + 1e-12).all()
        assert radius > 1e-3 or layer.rise.sum() < 1.2 * changes.amax(0).sum()


def test_screening_costs_no_radius(monkeypatch):
    found = []
    for answer in (False, True):
        monkeypatch.setattr(Screen, "is_worthwhile", lambda *_, answer=answer: answer)
        found.append(certified_radius(deep_claim("linf", 5), True))
    assert found[1] >= 0.995 * found[0] > 0


def test_the_interval_of_max_pooling_is_exact():
    def model(x):
        return F.max_pool2d(x, 3).flatten(1).relu()

    x, y = labelled(model, (1, 6, 6), 2)
    *_, layer = claims(model, x, y, "linf")[0].bounds(0.2, False).layers.values()
    for end, move in ((layer.clean - layer.fall, -0.2), (layer.clean + layer.rise, 0.2)):
        torch.testing.assert_close(end, model((x.double() + move).clamp(0, 1))[0])


def test_scales_biases_and_batch_norm_fold_into_their_layers():
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2)
    model = nn.Sequential(*layers).eval()
    network = claims(model, *labelled(model, (2, 4, 4), 2), "linf", mean=0.5, std=0.2)[0].network
    assert [type(node) is Affine for node in network.nodes.values()] == [True, True, False, True]
