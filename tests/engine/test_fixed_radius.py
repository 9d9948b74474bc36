"""The fixed-radius attacks, against exact answers and against other libraries' iterates."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import (
    Counted,
    affine,
    assert_points_hold,
    distance_to_halfspace,
    exact_affine_distances,
    labelled,
    reported_passes,
    seeded,
    sizes,
)
from torch import nn

import advfrontier as af
from advfrontier.engine.ensembles import fixed_radius
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS, FixedRadius
from advfrontier.engine.loop import Search
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import from_callable
from advfrontier.solvers.apgd import dense_checkpoints
from advfrontier.solvers.ledger import Ledger, Shard
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import inner_radius
from advfrontier.threats.domain import Domain
from advfrontier.threats.norms import NORMS
from tests.models.test_devices import oracle_on

PAIRS = [(name, norm) for name, attack in FIXED_RADIUS.items() for norm in attack.norms]
EVERY_NORM = ["l1", "l2", "linf"]


def attack(model, data, norm, name, eps, **settings):
    return af.evaluate(model, data, norm, ensemble=name, eps=eps, **settings)


def broken(result, norm, eps):
    """Nothing is in error, and no point lies outside the ball."""
    statuses = result.statuses(norm)
    assert set(statuses) <= {"broken", "unbroken", "misclassified"}
    assert (result.distances(norm)[statuses == "broken"] <= eps).all()
    return statuses == "broken"


def widest_gap(distances):
    """A radius between two of the middle distances."""
    middle = np.sort(distances)[2:-2]
    place = np.argmax(middle[1:] / middle[:-1])
    return float(middle[place : place + 2].mean())


class Spy(nn.Module):
    """Keeps every batch that it is given."""

    def __init__(self, model):
        super().__init__()
        self.model, self.points = model, []

    def forward(self, x):
        self.points.append(x.detach().clone())
        return self.model(x)


def smooth_network(bias=0.0):
    """With so large a bias for class 0, an attack runs to its end."""
    network = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(48, 32), nn.Tanh(), nn.Linear(32, 5)))
    network[1].weight.data *= 12
    network[3].bias.data[0] += bias
    return network.eval()


X, Y = labelled(smooth_network(), (3, 4, 4), 6)


def search_on(model, x, y, norm, eps, first_id=0):
    parts = x.flatten(1), y[:, None], model(x).detach(), torch.full((len(x), 1), 1e-7)
    ledger = Ledger(Shard(first_id + np.arange(len(x)), *parts, Domain()), NORMS[norm], 30_000, focus=eps)
    return Search(Classifier(from_callable(model), x.shape[1:]), ledger, 0, 64)


@pytest.fixture
def short_square(monkeypatch):
    monkeypatch.setattr(fixed_radius, "_PROPOSALS", 50)


@pytest.fixture
def alone(monkeypatch):
    """Registers one component as an attack, and returns its name."""

    def register(component):
        monkeypatch.setitem(FIXED_RADIUS, "alone", FixedRadius("alone", lambda norm: [component]))
        return "alone"

    return register


@pytest.mark.parametrize(("name", "norm"), PAIRS)
def test_two_classes_of_an_affine_model_break_exactly_within_the_radius(name, norm, short_square):
    model = affine(2)
    x, y = labelled(model, (24,), 10)
    exact = exact_affine_distances(model, x, y, norm)
    result = attack(model, (x, y), norm, name, eps := widest_gap(exact))
    np.testing.assert_array_equal(broken(result, norm, eps), exact < eps)
    assert result.robust_accuracy(norm, eps) == np.mean(exact > eps)
    assert_points_hold(result, model, x, y)


@pytest.mark.parametrize(("classes", "norm"), [(3, "l1"), (3, "linf"), (4, "l2"), (10, "l1"), (12, "linf")])
def test_autoattack_is_exact_on_affine_models(classes, norm, short_square):
    model = affine(classes)
    x, y = labelled(model, (24,), 16)
    exact = exact_affine_distances(model, x, y, norm)
    result = attack(model, (x, y), norm, "autoattack", eps := widest_gap(exact))
    np.testing.assert_array_equal(broken(result, norm, eps), exact < eps)


@pytest.mark.parametrize("norm", EVERY_NORM)
@pytest.mark.parametrize(
    "component", [fixed_radius.targeted_fab(), fixed_radius.untargeted_fab(1)], ids=lambda part: part.name
)
def test_fab_alone_is_exact(component, norm, alone):
    model = affine(5)
    x, y = labelled(model, (24,), 10)
    exact = exact_affine_distances(model, x, y, norm)
    result = attack(model, (x, y), norm, alone(component), eps := widest_gap(exact))
    np.testing.assert_array_equal(broken(result, norm, eps), exact < eps)


@pytest.mark.parametrize("shape", [(24,), (2, 4, 3), (6, 2, 2)])
@pytest.mark.parametrize("norm", EVERY_NORM)
def test_square_alone_breaks_what_is_well_within_the_radius(norm, shape):
    model = nn.Sequential(nn.Flatten(), linear := affine(2))
    x, y = labelled(model, shape, 8)
    exact = exact_affine_distances(linear, x.flatten(1), y, norm)
    search = search_on(model, x, y, norm, eps := float(np.median(exact)))
    replace(fixed_radius.square(), steps=300).attack(search)
    found = np.isfinite(search.ledger.distance)
    assert found[exact < eps / 3].all() and found.any() and not found[exact > eps].any()
    assert (search.ledger.distance[found] <= eps).all()


def test_the_budget_covers_the_whole_attack_and_a_smaller_one_is_refused():
    model = Counted(affine(12))
    x, y = labelled(model.model, (24,), 1)
    result = attack(model, (x, y), "linf", "autoattack", 1e-6)
    assert result.queries("linf").tolist() == [9721]
    assert model.passes == reported_passes(result)
    assert FIXED_RADIUS["autoattack"].least_budget == 9761
    with pytest.raises(af.InputError, match="too small for autoattack"):
        attack(model, (x, y), "linf", "autoattack", 1e-6, budget=9000)


def test_plus_spends_its_whole_budget_and_no_more_on_a_thousand_classes(short_square):
    model = affine(1000)
    result = attack(model, labelled(model, (24,), 1), "l2", "autoattack-plus", 1e-6)
    shortened = FixedRadius("shortened", FIXED_RADIUS["autoattack-plus"].components)
    assert result.queries("l2").tolist() == [shortened.least_budget]


def test_a_larger_budget_changes_nothing(problem, tmp_path):
    first = attack(*problem, "l2", "pgd", 0.3, out=tmp_path)
    before = first.distances("l2"), first.queries("l2")
    assert 0 < broken(first, "l2", 0.3).sum() < 11
    second = attack(*problem, "l2", "pgd", 0.3, out=tmp_path, budget=1000)
    np.testing.assert_array_equal(before, (second.distances("l2"), second.queries("l2")))


def test_a_success_ends_all_the_runs_of_its_sample_and_no_others(alone):
    """Class 1 is likelier, but out of reach. Only the run that aims at class 2 can succeed."""
    linear = affine(5, features=2)
    linear.weight.data = torch.tensor([[0.0, 0], [0, 1e-3], [10, 0], [0, 1e-3], [0, 1e-3]])
    linear.bias.data = torch.tensor([0, -0.1, -6, -8, -9])
    x, y = torch.tensor([[0.55, 0.5], [0.2, 0.5]]), torch.zeros(2, dtype=torch.long)
    result = attack(linear, (x, y), "linf", alone(fixed_radius.targeted_fab()), 0.1)
    assert result.queries("linf").tolist() == [300 + 3 * 15, 4 * 300]


def test_a_success_retires_its_sample_at_once(problem):
    result = attack(*problem, "linf", "autoattack", 0.4)
    assert broken(result, "linf", 0.4).sum() == 11 and result.queries("linf").max() <= 20


@pytest.mark.parametrize("eps", [None, 0])
def test_an_attack_without_a_radius_is_refused(problem, eps):
    with pytest.raises(af.InputError, match="one radius"):
        attack(*problem, "l2", "apgd-ce", eps)


@pytest.mark.parametrize(("name", "norm"), [("pgd", "l1"), ("autoattack", "l0")])
def test_a_norm_that_the_attack_lacks_is_refused(problem, name, norm):
    with pytest.raises(af.InputError, match=f"not in {norm}"):
        attack(*problem, norm, name, 1)


def test_square_finds_what_a_wrong_gradient_hides():
    linear = affine(2)
    x, y = labelled(linear, (24,), 6)
    search = search_on(lambda batch: linear(2 * batch.detach() - batch), x, y, "linf", 0.3)
    for component in (fixed_radius.pgd("bim"), fixed_radius.square()):
        component.attack(search)
    assert search.ledger.finder == ["square"] * 6


@pytest.mark.parametrize("norm", EVERY_NORM)
def test_a_sample_is_attacked_alike_in_any_batch(norm, short_square):
    def visits(first, batch_rows):
        model = Spy(smooth_network())
        search = search_on(model, X[first:], Y[first:], norm, 0.01, first)
        search.batch_rows = batch_rows
        for component in FIXED_RADIUS["autoattack"].components(norm):
            replace(component, steps=2).attack(search)
        points = torch.cat(model.points[1:])
        own = points[(points - X[-1]).abs().flatten(1).amax(1) < 0.04]
        return np.sort(sizes(own - X[-1] + X[0], "l1")), search.ledger.spent[-1]

    (together, spent), (apart, spent_apart) = visits(0, 64), visits(len(X) - 1, 1)
    assert spent == spent_apart and len(together) > 5
    np.testing.assert_allclose(together, apart, rtol=1e-6)


@given(st.sampled_from(EVERY_NORM), st.floats(-5, 0), st.integers(0, 99))
def test_no_rounded_point_leaves_the_ball(norm, power, seed):
    model = Spy(smooth_network())
    search = search_on(model, X, Y, norm, eps := 10**power, seed)
    for component in (fixed_radius.apgd(norm, "apgd-ce", three_radii=False), fixed_radius.square()):
        first = len(model.points)
        search.ledger.distance[:] = np.inf
        replace(component, steps=4).attack(search)
        for points in model.points[first:]:
            assert sizes(points.double() - X, norm).max() <= search.ledger.good_enough < eps


def test_a_point_of_a_large_image_counts_as_broken_in_l2():
    """In float32, the length of so many equal values is off by up to 0.01%."""
    x, y = torch.full((1, 3, 224, 224), 0.25), torch.zeros(1, dtype=torch.long)

    def model(batch):
        return (batch.mean((1, 2, 3))[:, None] - 0.251) * torch.tensor([0, 1000])

    for eps in np.linspace(1, 2, 20):
        search = search_on(model, x, y, "l2", eps)
        fixed_radius.fgsm().attack(search)
        assert 0.999 * eps < sizes(search.ledger.point.double() - 0.25, "l2")[0] <= eps


@pytest.mark.parametrize("norm", EVERY_NORM)
def test_a_feature_with_coarse_rounding_costs_the_others_no_radius(norm):
    """The last feature is about a million, where float32 has steps of 1/16."""
    linear = affine(2)
    linear.weight.data[:, -1] /= 1000
    x, y = labelled(linear, (24,), 10)
    exact = exact_affine_distances(linear, x, y, norm)
    shift = 1e6 * torch.eye(24)[-1]
    bounds, eps = (shift.numpy(), shift.numpy() + 1), widest_gap(exact)
    result = attack(lambda batch: linear(batch - shift), (x + shift, y), norm, "apgd-ce", eps, bounds=bounds)
    plain = broken(attack(linear, (x, y), norm, "apgd-ce", eps), norm, eps)
    assert plain.any() and (broken(result, norm, eps) == plain).all()


def test_other_bounds_and_a_target(short_square):
    linear = affine(2)
    x, y = labelled(linear, (24,), 10)
    weight, gaps = linear.weight.detach().double().numpy(), linear(x).detach().diff().abs()[:, 0]
    normals = weight[1 - y] - weight[y]
    exact = 200 * np.array(
        [distance_to_halfspace(*case, "l2") for case in zip(x.numpy(), normals, gaps.tolist(), strict=True)]
    )
    data, eps = (200 * x - 100, y), widest_gap(exact)
    settings = {"bounds": (-100, 100), "target": "next"}
    result = attack(lambda batch: linear(batch / 200 + 0.5), data, "l2", "autoattack", eps, **settings)
    np.testing.assert_array_equal(broken(result, "l2", eps), exact < eps)


def test_the_checkpoints_are_the_published_ones():
    assert list(dense_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert list(dense_checkpoints(100).values()) == [22, 19, 16, 13, 10, 7, 6, 6]
    assert list(dense_checkpoints(500)) == [110, 205, 285, 350, 400, 435, 465, 495]


@pytest.mark.parametrize("norm", EVERY_NORM)
def test_a_step_never_reads_a_value_from_the_device(norm):
    """The steps chosen take in a checkpoint, a proposal, and the last of FGSM."""
    cases = [
        (fixed_radius.targeted_apgd(norm), [0, 22]),
        (fixed_radius.untargeted_fab(1), [0]),
        (fixed_radius.square(), [0, 1]),
    ]
    for component, indices in cases + ([] if norm == "l1" else [(fixed_radius.fgsm(), [0, 1])]):
        oracle = oracle_on("meta", norm, component.targeted)
        oracle.ledger.focus = 0.1
        solver = component.solver(Search(oracle.classifier, oracle.ledger, 0, 8))
        state = solver.init(torch.zeros_like(oracle.clean), oracle)
        for index in indices:
            solver.step(state, oracle, index)
        assert all(value.is_meta and len(value) == 3 for value in vars(state).values())


def iterates(component, network, y, norm, eps, start=None):
    """The points of one run as `[steps, samples, ...]`, and the radius that it kept to."""
    search = search_on(model := Spy(network), X, y, norm, eps)
    targets = search.ledger.shard.rivals()[:, :1] if component.targeted else None
    oracle = Oracle(search.classifier, search.ledger, np.arange(len(X)), targets)
    solver = component.solver(search)
    state = solver.init(torch.zeros_like(oracle.clean) if start is None else start.flatten(1).clone(), oracle)
    for index in range(component.steps):
        solver.step(state, oracle, index)
    return torch.stack(model.points[1:]), inner_radius(oracle)


def steps_in_common(ours, theirs):
    """For each sample. Rounding parts two runs sooner or later, when it decides a comparison."""
    return ((ours - theirs).abs().flatten(2).amax(2) < 1e-3).cumprod(0).sum(0).tolist()


@pytest.mark.parametrize(
    ("name", "norm", "eps"), [("fgsm", "linf", 0.1), ("bim", "linf", 0.1), ("bim", "l2", 0.2)]
)
def test_fgsm_and_bim_follow_torchattacks(name, norm, eps):
    torchattacks = pytest.importorskip("torchattacks")
    ours, radius = iterates(FIXED_RADIUS[name].components(norm)[0], smooth_network(), Y, norm, eps)
    peer = torchattacks.PGD if norm == "linf" else torchattacks.PGDL2
    step_size, steps = (radius, 1) if name == "fgsm" else (radius / 4, 100)
    theirs = peer(smooth_network(), radius, step_size, steps, random_start=False)(X, Y)
    assert len(ours) == steps + 1
    torch.testing.assert_close(ours[-1], theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("norm", "eps"), [("l1", 2), ("l2", 1), ("linf", 0.2)])
@pytest.mark.parametrize(
    ("name", "loss"), [("apgd-ce", "ce"), ("apgd-dlr", "dlr"), ("apgd-t", "dlr-targeted")]
)
def test_apgd_follows_pyautoattack(name, loss, norm, eps, monkeypatch):
    base = pytest.importorskip("pyautoattack.autopgd_base")
    network, y = smooth_network(bias=6), torch.zeros_like(Y)
    noise = seeded(lambda: torch.randn_like(X))
    ours, radius = iterates(fixed_radius.apgd(norm, name), network, y, norm, eps, noise)

    peer = base.APGDAttack_targeted(model := Spy(network), norm=norm.capitalize(), eps=radius)
    peer.loss, peer.y_target = loss, network(X)[:, 1:].argmax(1) + 1
    peer.init_hyperparam(X)
    if norm == "l1":
        # Its projection leaves specks of rounding, which it counts as changed features.
        monkeypatch.setattr(base, "L0_norm", lambda delta: (delta.abs() > 1e-6).flatten(1).sum(1) - 1e-3)
        seeded(lambda: peer.decr_eps_pgd(X, y, [3 * radius, 2 * radius, radius], [30, 30, 40]))
    else:
        seeded(lambda: peer.attack_single_run(X, y, x_init=ours[0]))
    assert np.median(steps_in_common(ours, torch.stack(model.points))) >= 75


@pytest.mark.parametrize("norm", EVERY_NORM)
@pytest.mark.parametrize("targeted", [True, False])
def test_fab_follows_pyautoattack(targeted, norm):
    fab = pytest.importorskip("pyautoattack.fab_pt")
    component = replace(fixed_radius.targeted_fab() if targeted else fixed_radius.untargeted_fab(1), steps=10)
    ours = iterates(component, smooth_network(), Y, norm, 1e-6)[0].unflatten(0, (10, -1))[:, -1]

    peer = fab.FABAttack_PT(model := Spy(smooth_network()), norm.capitalize(), n_iter=10)
    peer.target_class = 2
    peer.attack_single_run(X, Y, is_targeted=targeted)
    assert np.median(steps_in_common(ours, torch.stack(model.points[-19::2]))) == 10
