"""Optimised bounds and branching, against points, MILP, dense grids and planted counterexamples."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from problems import ORDERS, labelled, seeded
from scipy import sparse
from test_certify_bounds import KINDS, NORMS, claims, random_network
from test_certify_curves import LAYERS, network_around
from torch import nn

import advfrontier as af
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.tasks.certify.bab import branching, radius_search, substitution
from advfrontier.tasks.certify.bab.branching import Outcome
from advfrontier.tasks.certify.bab.counterexamples import Population
from advfrontier.tasks.certify.bab.matrices import Matrix
from advfrontier.tasks.certify.bab.optimisation import bound_rivals
from advfrontier.tasks.certify.bab.radius_search import Bracket
from advfrontier.tasks.certify.bab.relaxation import Domains
from advfrontier.tasks.certify.bounds import certified_radius
from advfrontier.tasks.certify.milp import exact_radius
from advfrontier.tasks.certify.region import farthest

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def without_attack(monkeypatch):
    """A counterexample would end the search before a wrong bound could show."""
    monkeypatch.setattr(branching.Search, "_evolve", lambda *_: None)


def bracket(claim, branches=True, distance=math.inf):
    return Bracket(claim, certified_radius(claim, True), distance, None, CPU, branches, Deadline.after(600))


def mlp(widths, seed):
    def build():
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        network = nn.Sequential(*layers[:-1])
        for layer in network[::2]:
            nn.init.kaiming_normal_(layer.weight)
        network[0].bias -= network[0].weight.sum(1) / 2
        network[-1].bias -= network(torch.rand(64, widths[0])).mean(0)
        return network

    return seeded(build, seed)


def far_from_the_boundary(kinds, seed):
    """A network, and two copies of a sample that is many unstable neurons away from another class."""
    model = random_network(kinds, seed)
    x, y = (part[[0, 0]] for part in labelled(model, (2, 5, 5), 2, seed))
    model[1].bias[y[0]] += 2 * model(seeded(lambda: torch.rand(64, 2, 5, 5))).std()
    return model, x, y


def gains_at(claim, moves):
    logits = claim.network.values(claim.clean[0] + claim.region.scale * moves)[claim.network.output]
    return (logits - claim.clean[claim.network.output]) @ claim.rivals.T - claim.gaps


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("columns", [1, 8, 13, 200])
def test_a_sparse_product_is_the_dense_one(monkeypatch, native, columns):
    monkeypatch.setenv("ADVFRONTIER_NATIVE_KERNELS", native)
    matrix = sparse.random_array((70, 50), density=0.1, format="csr", dtype=np.float32, rng=0)
    matrix.data -= 0.5
    dense, values = torch.from_numpy(matrix.toarray()), seeded(lambda: torch.randn(90, columns))
    forward, backward = Matrix.both_ways(matrix, CPU)
    torch.testing.assert_close(forward.magnitudes.times(values), dense.abs() @ values[:50])
    total = values.clone()
    backward.add_times(values, total)
    torch.testing.assert_close(total, torch.cat([values[:50] + dense.T @ values[:70], values[50:]]))


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_the_farthest_move_in_a_box_off_the_centre_attains_its_bound(norm):
    rows, low = seeded(lambda: torch.randn(2, 200, 5).double())
    low, high = low / 5 - 0.1, low / 5 + 0.3
    bound, move = farthest(norm, rows, low, high, 1.0)
    meets = (low.clamp_min(0) + high.clamp_max(0)).norm(ORDERS[norm], 1) < 1
    assert meets.sum() > 150 and (move.norm(ORDERS[norm], 1) <= 1 + 1e-9)[meets].all()
    assert ((low - 1e-12 <= move) & (move <= high + 1e-12)).all()
    torch.testing.assert_close((rows * move).sum(1)[meets], bound[meets], atol=1e-3, rtol=0)


@settings(max_examples=12, phases=[Phase.generate])
@given(KINDS, st.integers(0, 10**6), st.sampled_from([*NORMS, "linf", "linf"]), st.floats(1.2, 8))
def test_any_parameters_bound_every_point_in_the_ball(kinds, seed, norm, factor):
    claim = claims(*far_from_the_boundary(kinds, seed), norm)[0]
    radius = min(factor * certified_radius(claim, True), claim.region.widest)
    relaxation = substitution.relax(claim, claim.bounds(radius, True), CPU, False, 60, NO_DEADLINE)
    domains = relaxation.roots(torch.arange(2).repeat(8))
    solution = bound_rivals(relaxation, domains, 20, 0.4)
    assert (domains.bounds[:2] <= (claim.gap_shares(claim.bounds(radius, True)) - 0.99) * claim.gaps).all()

    directions = torch.cat([seeded(lambda: torch.randn(500, 50), seed), solution.moves.T])
    moves = farthest(norm, directions, *relaxation.box, radius)[1]
    reached = gains_at(claim, torch.cat([moves, solution.moves.T]).double()).amax(0)[domains.rivals]
    assert (reached <= domains.bounds).all()
    for parameters, least in ((domains.choices, 0), (domains.shares, 0), (domains.tilts, -1)):
        seeded(lambda own=parameters, least=least: own.uniform_(least - 1, 2).clamp_(least, 1), seed)
        assert (reached <= bound_rivals(relaxation, domains, 0, 0).last).all()


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_every_cut_lies_above_the_network_at_each_corner_of_the_box(monkeypatch, seed, leaks):
    monkeypatch.setattr(substitution, "_LEAST_TIGHTNESS", 0)
    monkeypatch.setattr(substitution, "_WORTH_A_LEAK", math.inf if leaks else 0)
    model, x = mlp([9, 5, 4, 2], seed), torch.full((2, 9), 0.5)
    (
        model[2].weight.abs_(),
        model[4].weight[0].zero_(),
        model[4].weight[1].abs_(),
    )  # convex, so a corner is worst
    model[2].bias -= model[:3](x)[0] + 0.3
    model[4].bias.copy_(torch.tensor([1, 0]))
    claim = claims(model, x, [0, 0], "linf")[0]
    relaxation = substitution.relax(claim, claim.bounds(0.3, True), CPU, False, 60, NO_DEADLINE)
    assert (
        all(layer.hull for layer in relaxation.layers) and (relaxation.layers[0].leaks is not None) == leaks
    )
    exact = gains_at(claim, torch.cartesian_prod(*[torch.tensor([-0.3, 0.3]).double()] * 9)).max()
    domains = relaxation.roots(torch.zeros(256, dtype=torch.long))
    seeded(lambda: domains.tilts.uniform_(-2, 2).clamp_(-1, 1), seed)
    with_cuts = bound_rivals(relaxation, domains, 40, 0.4).bounds
    domains.shares.zero_()
    assert exact <= with_cuts.min() < bound_rivals(relaxation, domains, 0, 0).last.min()


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_an_ellipsoid_tightens_a_sum_of_relus_to_its_known_largest(monkeypatch, norm, layers):
    """The sum of n ReLUs gains root n in l2. Their chords allow three times that, at this size."""
    turns = [seeded(lambda: torch.linalg.qr(torch.randn(25, 25))[0], seed) for seed in range(layers)]
    turns = [torch.eye(25), *turns[1:]] if norm == "l1" else turns

    def model(x):
        x = x - 0.5
        for turn in turns:
            x = (x @ turn).relu()
        return torch.stack([10 + 0 * x[:, 0], x.sum(1)], 1)

    claim = claims(model, torch.full((2, 25), 0.5), [0, 0], norm)[0]
    radius, found = 0.2, []
    for rows in (100, 0):
        monkeypatch.setattr(substitution, "MOST_ROWS", rows)
        relaxation = substitution.relax(claim, claim.bounds(radius, True), CPU, False, 60, NO_DEADLINE)
        found.append(
            float(bound_rivals(relaxation, relaxation.roots(torch.tensor([0])), 30, 0.4).bounds) + 10
        )
    population = Population(relaxation, math.inf, torch.Generator().manual_seed(0))
    population.start(torch.zeros(25, 1), torch.tensor([0]))
    assert population.best + 10 <= found[0] < 0.6 * found[1]
    if (norm, layers) == ("l2", 1):
        assert (population.best + 10, found[0]) == pytest.approx((5 * radius, 5 * radius), rel=0.03)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("norm", ["l1", "linf"])
@pytest.mark.parametrize("features", [4, 12])
def test_branching_comes_to_the_exact_radius_and_never_passes_it(without_attack, features, norm, seed):
    model = mlp([features, 10, 10, 3], seed)
    claim = claims(model, *labelled(model, (features,), 2, seed), norm)[0]
    exact, is_exact = exact_radius(claim, certified_radius(claim, True), 600)
    optimised, branched = bracket(claim, False), bracket(claim)
    optimised.close()
    assert is_exact and certified_radius(claim, True) <= optimised.proved <= exact * 1.0003
    assert branched.attempt(0.99 * exact) == Outcome.PROVED
    assert branched.attempt(1.001 * exact, 0.5) != Outcome.PROVED


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(9))
def test_clipping_loses_no_counterexample(without_attack, monkeypatch, seed):
    monkeypatch.setattr(branching, "_RESTART_SHARE", 0)
    monkeypatch.setattr(branching, "_LEAST_CLIPPED_LAYERS", 0)
    model = mlp([12, 12, 12, 3], seed)
    claim = claims(model, *labelled(model, (12,), 2, seed), "linf")[0]
    exact = exact_radius(claim, certified_radius(claim, True), 600)[0]
    assert bracket(claim).attempt(1.001 * exact, 1) != Outcome.PROVED
    assert bracket(claim).attempt(0.98 * exact) == Outcome.PROVED


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["plain", "grouped", "residual", "max", "average", "clamp"])
def test_each_kind_of_relu_layer_is_never_proved_beyond_a_counterexample(kind, seed, request):
    model, x, y = far_from_the_boundary([kind], seed)
    claim = claims(model, x, y, "linf")[0]
    attacked = bracket(claim)
    assert attacked.attempt(claim.region.widest) == Outcome.BROKEN
    assert model(attacked.adversarial.float().view(1, 2, 5, 5)).argmax() != y[0]
    assert (attacked.adversarial - x[0].flatten()).abs().max() == pytest.approx(attacked.broken)
    request.getfixturevalue("without_attack")
    assert bracket(claim).attempt(attacked.broken, 0.5) != Outcome.PROVED


@pytest.mark.sampled(3)
@pytest.mark.parametrize("splits_inputs", [False, True])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(LAYERS)))
def test_each_curve_is_proved_up_to_a_dense_grid(without_attack, monkeypatch, seed, name, splits_inputs):
    monkeypatch.setattr(radius_search, "_FEW_FEATURES", 2 * splits_inputs)
    model, norm = network_around(LAYERS[name], seed), NORMS[seed % 3]
    x = torch.tensor([[0.3, 0.65], [0.8, 0.1]])
    claim = claims(model, x, labels := model(x).argmax(1), norm)[0]
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 301)] * 2)
    nearest = float((grid[model(grid).argmax(1) != labels[0]] - x[0]).norm(ORDERS[norm], 1).min())
    found = bracket(claim, False)
    found.close()
    assert certified_radius(claim, True) <= found.proved <= nearest
    assert bracket(claim).attempt(nearest * 1.0001, 0.5) != Outcome.PROVED
    if splits_inputs:
        assert bracket(claim).attempt(0.95 * (nearest - 0.007)) == Outcome.PROVED


def least_room_on_the_way_to(claim, moves, norm, rounds):
    """Splits only the domains that hold a point. Returns how near their bounds came to its gain."""
    gains, radius = gains_at(claim, moves[None])[0], float(moves.norm(ORDERS[norm]))
    relaxation = substitution.relax(claim, claim.bounds(radius, True), CPU, False, 60, NO_DEADLINE)
    values, inputs = torch.zeros_like(relaxation.half), []
    values[: len(moves), 0] = moves
    for layer in relaxation.layers:
        inputs.append(layer.rows.at(values))
        values[layer.outputs] = inputs[-1].relu() - (0 if layer.leaks is None else layer.leaks * inputs[-1])
    inputs, rival, rooms = torch.cat(inputs), gains.argmax(), []
    assert float(relaxation.gains.matrix[rival] @ values + relaxation.gains.constant[rival]) == pytest.approx(
        float(gains[rival]), abs=1e-4
    )
    search = branching.Search(relaxation, rival[None], None, 1, NO_DEADLINE)
    for count in range(rounds):
        domains = Domains.joined(search._open)
        holds = ((domains.low <= inputs + 1e-5) & (inputs - 1e-5 <= domains.high)).all(0)
        rooms.append(float(domains.bounds[holds].max() - gains[rival]))
        assert rooms[-1] >= 0
        if search._leaves:
            break
        part = search._pop(2)
        search._stack = [part.taken(domains.bounds.where(holds, -1).argmax()[None])]
        search._branch(1, NO_DEADLINE if count % 16 == 15 else None)
    return min(rooms) / rooms[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["plain", "residual", "max", "clamp"])
def test_the_bounds_close_in_on_the_nearest_counterexample_and_never_lose_it(kind, norm):
    model, x, y = far_from_the_boundary([kind, "plain"], 3)
    point = torch.from_numpy(af.evaluate(model, (x, y), norm, budget=500).adversarials(norm)[0])
    assert (
        least_room_on_the_way_to(claims(model, x, y, norm)[0], (point - x[0]).flatten().double(), norm, 100)
        < 0.3
    )


@pytest.mark.thorough
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["mnist-cnna-pgd", "cifar10-cnna-pgd2"])
def test_the_same_holds_on_the_hard_images(shared, name, norm):
    with np.load(shared / f"data/hard/{name}.npz") as data:
        x, y = torch.from_numpy(data["x"][:2]).float() / 255, data["y"][:2]
    model = shared / f"zoo/{name}.onnx"
    points = torch.from_numpy(af.evaluate(model, (x, y), norm).adversarials(norm))
    for claim, moves in zip(claims(model, x, y, norm), (points - x).flatten(1).double(), strict=True):
        assert least_room_on_the_way_to(claim, moves, norm, 300 if norm == "linf" else 15) < (
            0.2 if norm == "linf" else 1
        )


def with_a_spike(features, place, width=0.004):
    """Class 0 everywhere up to a first feature of 0.9, but for a narrow peak that has no slope around it."""

    def model(x):
        peak = (1 - (x[:, : len(place)] - torch.tensor(place)).abs().sum(1) / width).relu()
        return torch.stack([0.9 - x[:, 0] + 0 * x[:, features - 1], 5 * peak], 1)

    return model


@pytest.mark.parametrize("features", [3, 20])
@pytest.mark.parametrize("norm", NORMS)
def test_a_planted_counterexample_is_found_and_the_band_closed_on_it(norm, features):
    place, x = [0.45, 0.58, 0.53], torch.full((2, features), 0.5)
    claim = claims(with_a_spike(features, place), x, [0, 0], norm)[0]
    found, planted = bracket(claim, distance=0.4), float((torch.tensor(place) - 0.5).norm(ORDERS[norm]))
    found.close()
    assert 0.99 * (planted - 0.004) < found.proved < found.broken <= planted


def test_a_relaxation_that_does_not_fit_keeps_what_was_proved(monkeypatch):
    model = mlp([12, 20, 20, 3], 0)
    claim = claims(model, *labelled(model, (12,), 2), "linf")[0]
    monkeypatch.setattr(substitution, "MOST_COEFFICIENTS", 10)
    (found := bracket(claim)).close()
    assert found.proved == pytest.approx(certified_radius(claim, True), rel=0.01)
    monkeypatch.undo()

    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(branching.Search, "_branch", fail)
    (short := bracket(claim)).close()
    assert 1.01 * found.proved < short.proved <= exact_radius(claim, found.proved, 600)[0]
