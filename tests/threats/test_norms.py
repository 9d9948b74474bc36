import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import NORMS as NAMES
from problems import distance_to_halfspace, sizes
from scipy.optimize import brentq

from advfrontier.threats.domain import Domain
from advfrontier.threats.norms import NORMS
from advfrontier.threats.rowwise import kth_largest, largest_mask

seeds = st.integers(0, 2**31)


def row(*values):
    return torch.tensor([values], dtype=torch.float32)


def random_case(seed, rows=4):
    """Points with some features on the box's faces, and vectors with zeros and ties."""
    rng = np.random.default_rng(seed)
    features = int(rng.integers(1, 60))
    x = rng.uniform(-0.2, 1.2, (rows, features)).clip(0, 1)
    v = rng.normal(size=(rows, features)).round(int(rng.integers(1, 6))) * 10.0 ** rng.integers(-2, 2)
    return rng, torch.tensor(x, dtype=torch.float32), torch.tensor(v, dtype=torch.float32)


def test_l1_projection_with_the_box_has_its_specified_value():
    box = Domain().box(row(0.9, 0.5, 0.2, 0.5))
    projected = NORMS["l1"].confine_(row(0.8, -0.6, -0.5, 0.1), row(0.6), box)
    torch.testing.assert_close(projected, row(0.1, -0.3, -0.2, 0))


def test_two_thirds_prox_has_its_specified_values():
    values = NORMS["l0"].prox_(row(1, 0.5, -0.27, 0.22, 0.25, 0), row(0.1))
    torch.testing.assert_close(values, row(0.931744, 0.410282, -0.142307, 0, 0.111481, 0), atol=2e-6, rtol=0)


def test_two_thirds_prox_keeps_large_features_under_a_tiny_weight():
    torch.testing.assert_close(NORMS["l0"].prox_(row(1, -0.5), row(1e-14)), row(1, -0.5))


def test_linf_prox_has_its_specified_value():
    torch.testing.assert_close(NORMS["linf"].prox_(row(3, -2, 0.5), row(2)), row(1.5, -1.5, 0.5))
    assert not NORMS["linf"].prox_(row(3, -2, 0.5), row(6)).any()


@pytest.mark.parametrize(
    ("norm", "expected"),
    [("linf", (0.1, -0.2, 0.2)), ("l2", (0.1, -0.24, 0.12)), ("l1", (0.1, -0.3, 0)), ("l0", (0, -0.5, 0))],
)
def test_step_to_a_plane_has_its_specified_value(norm, expected):
    step = NORMS[norm].step_to_plane(row(2, -1, 0.5), row(0.5), Domain().box(row(0.9, 0.5, 0.2)))
    torch.testing.assert_close(step, row(*expected))


@pytest.mark.parametrize("norm", NAMES)
@given(seed=seeds)
def test_step_to_a_plane_is_the_optimum_or_the_corner(norm, seed):
    rng, x, normal = random_case(seed)
    box = Domain().box(x)
    most = (normal * box.corner(normal)).sum(1, keepdim=True)
    gap = (most + 1e-3) * torch.tensor([[rng.uniform(0.01, 0.3)], [rng.uniform(0.3, 0.9)], [0.97], [1.5]])
    step = NORMS[norm].step_to_plane(normal, gap, box)
    for k in range(4):
        exact = distance_to_halfspace(x[k].double().numpy(), normal[k].double().numpy(), float(gap[k]), norm)
        if np.isfinite(exact):
            assert sizes(step, norm)[k] == pytest.approx(exact, rel=2e-3)
        assert float(step[k] @ normal[k]) == pytest.approx(min(float(gap[k]), float(most[k])), rel=1e-3)


@pytest.mark.parametrize("boxed", [False, True])
@given(seed=seeds)
def test_l1_projection_matches_a_scalar_root_finder_from_any_hint(boxed, seed):
    rng, x, v = random_case(seed)
    box = Domain().box(x)
    radius = torch.tensor(10 ** rng.uniform(-2, 1.5, (4, 1)), dtype=torch.float32)
    hint = torch.tensor(rng.exponential(1, (4, 1)), dtype=torch.float32)
    l1 = NORMS["l1"]
    found = l1.confine_(v.clone(), radius, box, hint) if boxed else l1.project_(v.clone(), radius, hint)
    for k, values in enumerate(v.double().numpy()):
        room = np.where(values > 0, 1 - x[k].numpy(), x[k].numpy()) if boxed else np.inf

        def surplus(level, values=values, room=room, k=k):
            return np.clip(np.abs(values) - level, 0, room).sum() - float(radius[k])

        level = brentq(surplus, 0, 100) if surplus(0) > 0 else 0
        np.testing.assert_allclose(
            found[k], np.sign(values) * np.clip(np.abs(values) - level, 0, room), atol=4e-4
        )


@given(seed=seeds)
def test_selection_matches_a_stable_sort(seed):
    rng, _, v = random_case(seed)
    scores, count = v.abs(), torch.tensor(rng.integers(0, v.shape[1] + 3, (4, 1)), dtype=torch.float32)
    for k, mask in enumerate(largest_mask(scores, count)):
        order = [j for j in np.argsort(-scores[k].numpy(), kind="stable") if scores[k, j] > 0]
        assert mask.nonzero().view(-1).tolist() == sorted(order[: int(count[k])])
    rank = count.long().clamp(1, v.shape[1])
    assert torch.equal(kth_largest(v, count), v.sort(1, descending=True).values.gather(1, rank - 1))


@pytest.mark.parametrize("name", NAMES)
@given(seed=seeds)
def test_projection_lands_in_the_ball_and_no_row_affects_another(name, seed):
    rng, _, v = random_case(seed)
    norm, radius = NORMS[name], torch.tensor(rng.uniform(0, 5, (4, 1)), dtype=torch.float32)
    projected = norm.project_(v.clone(), radius)
    np.testing.assert_allclose(norm.size(v).view(-1), sizes(v, name), rtol=1e-5)
    assert (sizes(projected, name) <= radius.view(-1).numpy() * 1.0001 + 1e-5).all()
    assert torch.equal(projected[2:3], norm.project_(v[2:3].clone(), radius[2:3]))


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_draws_are_uniform_in_the_ball(norm):
    rng, room = np.random.default_rng(0), np.ones(3, np.float32)
    lengths = sizes([NORMS[norm].draw(rng, 0.5, -room, room) for _ in range(4000)], norm)
    assert lengths.max() <= 0.5
    assert np.mean(lengths <= 0.25) == pytest.approx(1 / 8, abs=0.02)
