"""Each part against values that are worked out without it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from problems import affine, labelled
from scipy.special import logsumexp

from advfrontier.config.strategies import STRATEGIES, Strategy
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import from_callable
from advfrontier.solvers.composed.parts import PARTS, Heading, Landscape, checkpoints
from advfrontier.solvers.composed.solver import Composed, Surface, Traveller
from advfrontier.solvers.ledger import Ledger, Shard
from advfrontier.solvers.oracle import Oracle
from advfrontier.threats.domain import Box, Domain
from advfrontier.threats.norms import NORMS


def oracle_for(model, x, y, budget=10**6):
    logits, tolerance = model(x).detach(), torch.full((len(x), 1), 1e-6)
    shard = Shard(np.arange(len(x)), x.flatten(1), y[:, None], logits, tolerance, Domain())
    classifier = Classifier(from_callable(model), tuple(x.shape[1:]))
    return Oracle(classifier, Ledger(shard, NORMS["l2"], budget), np.arange(len(x)))


class Watched(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, []
        self.eval()

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return self.model(x)


def by_formula(loss, z, delta, label):
    margins = np.array([z[j] - np.delete(z, j).max() for j in range(len(z))])
    hinged = np.where(np.arange(len(z)) == label, np.maximum(margins, 0), margins)
    top = np.sort(z)[::-1]
    return {
        "il": z,
        "ce": z - logsumexp(z),
        "cwl": np.linalg.norm(delta) + hinged,
        "dlr": margins / (top[0] - top[2] if len(z) > 2 else 1),
    }[loss]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("il", [1, 4, 2]),
        ("ce", [-3.169846, -0.169846, -2.169846]),
        ("cwl", [5, 7, 3]),
        ("dlr", [-1, 2 / 3, -2 / 3]),
    ],
)
def test_each_loss_has_its_worked_values(loss, expected):
    logits, true, delta = (torch.tensor([row]) for row in ([1.0, 4, 2], [1.0, 0, 0], [3.0, 4]))
    assert PARTS["loss"][loss](SimpleNamespace(logits=logits, true=true, delta=delta))[0].tolist() == (
        pytest.approx(expected)
    )


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("number", range(36))
def test_each_surface_matches_its_formulae_on_a_jacobian_from_finite_differences(number, classes):
    loss, saliency_map, norm = STRATEGIES[number].surface
    model = affine(classes)
    x, y = labelled(model, (24,), 3)
    x = 0.1 + 0.8 * x
    delta = 0.01 * torch.randn(x.shape, generator=torch.Generator().manual_seed(2))
    oracle = oracle_for(model, x, y)
    heading = Surface.of(STRATEGIES[number]).heading(delta, torch.ones_like(x), oracle)
    weight, bias = model.weight.detach().double().numpy(), model.bias.detach().double().numpy()
    for row, (clean, shift, label) in enumerate(
        zip(x.numpy(), delta.double().numpy(), y.tolist(), strict=True)
    ):

        def losses(shift, clean=clean, label=label):
            return by_formula(loss, weight @ (clean + shift) + bias, shift, label)

        jacobian = np.array([losses(shift + h) - losses(shift - h) for h in 1e-7 * np.eye(24)]).T / 2e-7
        g, step_size = jacobian[label], {"l0": 1, "l2": 0.01 * 24**0.5, "linf": 0.01}[norm]
        if saliency_map == "jacobian":
            others = jacobian.sum(0) - g
            g = np.where(g * others < 0, g * np.abs(others), 0)
        elif saliency_map == "deepfool":
            normals, gaps = (np.delete(part[label] - part, label, 0) for part in (jacobian, losses(shift)))
            reach = np.abs(gaps) / np.linalg.norm(normals, {"l0": 0, "l2": 2, "linf": 1}[norm], axis=1)
            g, step_size = normals[reach.argmin()], step_size if norm == "l0" else reach.min() + 1e-4
        expected = {
            "l0": np.sign(g) * (np.abs(g) == np.abs(g).max()),
            "l2": g / np.linalg.norm(g),
            "linf": np.sign(g),
        }
        np.testing.assert_allclose(heading.direction[row], expected[norm], atol=1e-4)
        assert heading.stride[row].item() == pytest.approx(step_size, rel=1e-3)
        assert heading.loss[row].item() == pytest.approx(losses(shift)[label], abs=1e-5)
    backward = {"identity": 1, "jacobian": 2, "deepfool": classes - 1}[saliency_map]
    assert oracle.ledger.backward.tolist() == [backward] * 3
    assert oracle.ledger.spent.sum() == oracle.classifier.passes == 3 * (1 + backward)


def test_the_jacobian_map_keeps_the_features_that_hurt_the_label_and_help_the_rest():
    jacobian, true = (
        torch.tensor([[2.0, 1, -3, 0], [-1, 1, 1, 5], [-3, 1, 1, 1]]),
        torch.tensor([[1.0, 0, 0]]),
    )
    at = Landscape(true, true, true, lambda weights: weights @ jacobian, PARTS["norm"]["l0"])
    assert (4 * PARTS["saliency_map"]["jacobian"].read(at).vector).tolist() == [[8, 0, -6, 0]]


def test_the_l0_layer_moves_a_hundredth_of_the_features_and_skips_those_at_their_edge():
    saliency, clean = torch.zeros(1, 150), torch.full((1, 150), 0.5)
    saliency[0, :5], clean[0, :3] = torch.tensor([9.0, -8, -7, 6, 5]), torch.tensor([0.0, 1, 0])
    direction = PARTS["norm"]["l0"].direction(saliency, torch.zeros_like(clean), Domain().box(clean))
    assert direction[0].tolist() == [0, 0, -1, 1] + [0] * 146


def path_of(optimiser, directions, losses=None, successes=None, steps=1000):
    traveller = Traveller.of(Strategy(optimiser, "off", "off", "il", "identity", "l2"), steps)
    zero = torch.zeros(1, len(directions[0]))
    state, path = traveller.init(zero.clone(), Box(zero - 99, zero + 99, 198)), []
    for index, direction in enumerate(directions):
        loss, success = (losses[index] if losses else -index), bool(successes and successes[index])
        values = direction, [0.1], [float(loss)], [success]
        traveller.move(state, Heading(*(torch.tensor([value]) for value in values)), index)
        path.append(state.delta[0].tolist())
    return np.array(path)


@pytest.mark.parametrize(
    ("name", "peer", "rate"), [("sgd", torch.optim.SGD, 0.1), ("adam", torch.optim.Adam, 0.01)]
)
def test_sgd_and_adam_match_those_of_torch(name, peer, rate):
    directions = np.random.default_rng(0).normal(size=(20, 4)).tolist()
    optimiser = peer([point := torch.zeros(4)], lr=rate)
    for direction, ours in zip(directions, path_of(name, directions), strict=True):
        point.grad = torch.tensor(direction)
        optimiser.step()
        np.testing.assert_allclose(ours, point, atol=1e-6)


def test_bwsgd_shrinks_only_after_a_success():
    path = path_of("bwsgd", [[-1.0]] * 4, successes=[False, True, False, True])
    assert path[:, 0] == pytest.approx([0.1, 0.18, 0.28, 0.342])


def test_mbs_has_momentum_and_returns_to_its_best_at_half_the_step_size():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    falling = path_of("mbs", [[-1.0]] * 4, steps=10)  # the first checkpoint is at 3
    assert falling[:, 0] == pytest.approx([0.075, 0.16875, 0.2671875, 0.366796875])
    stalling = path_of("mbs", [[-1.0]] * 5, losses=[5, 3, 4, 3.5, 3], steps=10)
    assert stalling[:, 0] == pytest.approx([0.075, 0.16875, 0.2671875, 0.075, 0.075 + 0.0375])


def test_mbs_halves_its_step_size_if_the_loss_falls_but_the_best_stays():
    losses = [0, *range(100, 78, -1), *range(60, 40, -1)]
    path = path_of("mbs", [[-1.0]] * 43, losses, steps=100)[:, 0]
    assert path[22] == 0 and path[23] == pytest.approx(0.0375)
    assert path[41] > path[40]  # not twice in a row for that reason


def test_the_change_of_variables_is_tanh_and_leaves_a_still_feature_its_bits():
    clean, variables = torch.tensor([[0.0, 0.2, 0.5, 0.93, 1.0]]), PARTS["change_of_variables"]["on"]
    state = SimpleNamespace(**variables.enter(torch.zeros_like(clean), Domain().box(clean)))
    variables.settle(state)
    assert not state.delta.any()
    w = np.arctanh(0.999999 * (2 * clean.double().numpy() - 1)) + (move := np.array([[6, -1, 0.3, 2, -8]]))
    state.position += torch.from_numpy(move)
    variables.settle(state)
    np.testing.assert_allclose(clean + state.delta, (np.tanh(w) + 1) / 2, atol=2e-6)
    np.testing.assert_allclose(state.slope, (1 - np.tanh(w) ** 2) / 2, rtol=1e-4)


def _by_autograd(model, x, y):
    for _ in range(12):
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x.requires_grad_()), y), x)
        x = (x + 0.01 * gradient.sign()).clamp(0, 1).detach()


def _by_torchattacks(model, x, y):
    pytest.importorskip("torchattacks", reason="needs scripts/peers").BIM(model, 1, 0.01, 12)(x, y)


@pytest.mark.parametrize("peer", [_by_autograd, _by_torchattacks])
def test_bim_visits_the_same_points_as_a_peer(problem, peer):
    model, (x, y) = problem
    ours, theirs = Watched(model), Watched(model)
    peer(theirs, x.clone(), y)
    oracle, solver = oracle_for(ours, x, y), Composed(STRATEGIES[11], 12)
    state = solver.init(torch.zeros_like(oracle.clean), oracle)
    for index in range(12):
        solver.step(state, oracle, index)
    assert (ours.seen[-1] - x).abs().max() > 0.1
    torch.testing.assert_close(
        torch.stack(ours.seen[-12:]), torch.stack(theirs.seen[-12:]), rtol=0, atol=1e-6
    )
