"""Bounds and MILP against exact answers, against points in the ball, and against the attack."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from problems import ORDERS, affine, convnet, exact_affine_distances, labelled, seeded
from scipy.optimize import OptimizeResult, linprog, milp, minimize
from torch import nn

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem
from advfrontier.tasks.certify.bounds import Claim, certified_radius, first_layer_reach
from advfrontier.tasks.certify.layers.extraction import extract
from advfrontier.tasks.certify.milp import exact_radius
from advfrontier.tasks.certify.region import Region, scale_of

NORMS = ("l1", "l2", "linf")


def claims(model, x, y, norm, **options):
    with open_problem(model, (x, y), None, Options(**options)) as problem:
        extracted = extract(problem)
    reach = first_layer_reach(extracted.network, norm, scale_of(problem.data))
    return [
        Claim(extracted, point, int(label), Region.around(point, norm, problem.data), reach)
        for point, label in zip(x.flatten(1).double(), y, strict=True)
    ]


def radii(model, x, y, norm, method, **options):
    found = []
    for claim in claims(model, x, y, norm, **options):
        radius = certified_radius(claim, method != "ibp")
        found.append(exact_radius(claim, radius, 600)[0] if method == "milp" else radius)
    return np.array(found)


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm = kind, nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(4, 4, 3, padding=1, groups=2 if kind == "grouped" else 1)
        nn.init.kaiming_normal_(self.conv.weight)
        for values, low in (
            (self.norm.weight, -1),
            (self.norm.running_mean, -1),
            (self.norm.running_var, 0.2),
        ):
            nn.init.uniform_(values, low, 1)

    def forward(self, x):
        z = self.norm(self.conv(x))
        return {
            "plain": lambda: z.relu(),
            "grouped": lambda: F.leaky_relu(z, 0.2),
            "residual": lambda: (z + x).relu(),
            "max": lambda: F.max_pool2d(z, 2, ceil_mode=True),
            "average": lambda: F.avg_pool2d(z.relu(), 3, 1, 1, count_include_pad=False),
            "clamp": lambda: z.clamp(-0.2, 0.3),
        }[self.kind]()


def random_network(kinds, seed):
    def build():
        body = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), *map(Block, kinds), nn.Flatten())
        network = nn.Sequential(body, nn.Linear(body.eval()(torch.zeros(1, 2, 5, 5)).shape[1], 3)).eval()
        network[1].bias.data -= network(torch.rand(32, 2, 5, 5)).mean(0)  # so that every class occurs
        return network

    return seeded(build, seed)


KINDS = st.lists(st.sampled_from(["plain", "grouped", "residual", "max", "average", "clamp"]), max_size=3)


@pytest.mark.parametrize("method", ["ibp", "crown"])
@pytest.mark.parametrize("norm", NORMS)
def test_an_affine_model_gets_its_exact_distance_in_the_box(norm, method):
    model = affine(4)
    x, y = labelled(model, (24,), 8)
    exact, found = exact_affine_distances(model, x, y, norm), radii(model, x, y, norm, method)
    assert np.all(found <= exact) and found == pytest.approx(exact, rel=1e-3)


@given(st.integers(0, 10**6), st.sampled_from(NORMS), st.floats(0.01, 4))
def test_the_largest_product_over_a_ball_in_a_box_is_that_of_a_solver(seed, norm, radius):
    random = np.random.default_rng(seed)
    row, (fall, rise) = random.normal(size=9), random.random((2, 9)) * (random.random((2, 9)) > 0.3)
    region = Region(norm, torch.ones(9).double(), torch.tensor(fall), torch.tensor(rise)).within(radius)
    weights, room = np.abs(row), np.minimum(np.where(row > 0, rise, fall), radius)
    limits, exact = [(0, top) for top in room], weights @ room
    if norm == "l1":
        exact = -linprog(-weights, np.ones((1, 9)), [radius], bounds=limits).fun
    if norm == "l2" and room.any():
        ball = {"type": "ineq", "fun": lambda move: 1 - move @ move / radius**2}
        exact = -minimize(
            lambda move: -weights @ move, 0 * room, bounds=limits, constraints=ball, tol=1e-12
        ).fun
    assert float(region.largest(torch.tensor(row[None]))) == pytest.approx(exact, rel=1e-5, abs=1e-9)


@settings(max_examples=20)
@given(KINDS, st.integers(0, 10**6), st.sampled_from(NORMS), st.floats(0.003, 1))
def test_no_neuron_leaves_its_bounds_under_ascent(kinds, seed, norm, radius):
    model = random_network(kinds, seed)
    x, y = labelled(model, (2, 5, 5), 2, seed)
    claim, point = claims(model, x, y, norm)[0], x[:1].flatten(1).double()
    network, random = claim.network, torch.Generator().manual_seed(seed)
    places = [network.output, *(relu.source for relu in network.relus.values())]

    def changes(moves):
        values = network.values(point + moves)
        return torch.cat([values[place] - claim.clean[place] for place in places], 1)

    moves = torch.zeros(128, 50).double()
    count = changes(moves).shape[1]
    goals = F.one_hot(torch.randint(count, (64,), generator=random), count).double()
    for _ in range(3):
        gradient = torch.func.grad(lambda at: (changes(at) * torch.cat([goals, -goals])).sum())(moves)
        moves = gradient.sign() * gradient.abs() ** {"l1": 30, "l2": 1, "linf": 0}[norm]
        moves = (point + radius * F.normalize(moves, ORDERS[norm], eps=1e-300)).clamp(0, 1) - point
    for is_linear in (False, True):
        bounds = claim.bounds(radius, is_linear, claim.bounds(2 * radius, is_linear))
        falls, rises = (
            torch.cat(
                [
                    bounds.largest(network.output, sign * torch.eye(3).double()),
                    *(getattr(layer, side) for layer in bounds.layers.values()),
                ]
            )
            for sign, side in ((-1, "fall"), (1, "rise"))
        )
        assert (changes(moves) <= rises + 1e-12).all() and (-changes(moves) <= falls + 1e-12).all()


@settings(max_examples=5, phases=[Phase.generate])
@given(KINDS, st.integers(0, 10**6))
def test_no_certificate_exceeds_the_attack_on_a_random_network(kinds, seed):
    model = random_network(kinds, seed)
    x, y = labelled(model, (2, 5, 5), 3, seed)
    result = af.evaluate(model, (x, y), NORMS, budget=100)
    for norm in NORMS:
        by_intervals, linear = (radii(model, x, y, norm, method) for method in ("ibp", "crown"))
        assert np.all(by_intervals > 0) and np.all(by_intervals <= linear)
        assert np.all(linear <= result.distances(norm))


def test_crown_is_far_tighter_than_intervals():
    model = convnet()
    x, y = labelled(model, (3, 8, 8), 4)
    assert np.all(radii(model, x, y, "linf", "crown") > 2 * radii(model, x, y, "linf", "ibp"))


@pytest.mark.parametrize("norm", ["l1", "linf"])
def test_milp_matches_a_search_of_the_whole_plane(norm):
    def build():
        network = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
        network[0].bias.data = -(network[0].weight.data * torch.rand(8, 2)).sum(1)
        network[4].bias.data -= network(torch.rand(256, 2)).mean(0)
        return network.eval()

    model, grid = seeded(build, 3), torch.cartesian_prod(*[torch.linspace(0, 1, 501)] * 2)
    x, y = labelled(model, (2,), 8)
    classes = model(grid).argmax(1)
    nearest = np.array(
        [(grid[classes != c] - p).norm(ORDERS[norm], 1).min() for p, c in zip(x, y, strict=True)]
    )
    exact = radii(model, x, y, norm, "milp")
    led = [
        exact_radius(claim, certified_radius(claim, True), 600, grid[classes != c][0].double())[0]
        for claim, c in zip(claims(model, x, y, norm), y, strict=True)
    ]
    assert led == pytest.approx(exact, rel=5e-4)
    assert np.all(exact <= nearest) and exact == pytest.approx(nearest, abs=5e-3)
    assert np.max(exact - radii(model, x, y, norm, "crown")) > 0.02


@pytest.fixture
def loose_claim():
    """With the radius that bounds prove, and the exact one."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 2)).eval(), 3)
    model[2].bias.data -= model(torch.full((1, 4), 0.5))[0].detach()
    found = [(one, certified_radius(one, False)) for one in claims(model, *labelled(model, (4,), 1), "linf")]
    ((claim, proved),) = found
    exact = exact_radius(claim, proved, 600)[0]
    assert proved < 0.9 * exact < 0.5 * claim.region.widest
    return claim, proved, exact


def answering(monkeypatch, by_presolve):
    """HiGHS, but with this status and message for each setting of presolve that is given."""

    def solver(*arguments, options, **program):
        if (answer := by_presolve.get(options.get("presolve", True))) is None:
            return milp(*arguments, options=options, **program)
        return OptimizeResult(status=answer[0], message=answer[1], x=None)

    monkeypatch.setattr("advfrontier.solvers.highs.milp", solver)


@pytest.mark.parametrize("presolve", [True, False])
def test_milp_is_not_misled_by_one_false_report_of_infeasibility(loose_claim, monkeypatch, presolve):
    claim, proved, exact = loose_claim
    answering(monkeypatch, {presolve: (2, "The problem is infeasible.")})
    assert exact_radius(claim, proved, 600) == (pytest.approx(exact, rel=1e-3), True)


@pytest.mark.parametrize(
    "answer", [(1, "Time limit reached."), (2, "Model error"), (4, "Unbounded or infeasible")]
)
def test_milp_proves_nothing_that_is_not_confirmed(loose_claim, monkeypatch, answer):
    claim, proved, exact = loose_claim
    answering(monkeypatch, {True: (2, "The problem is infeasible."), False: answer})
    radius, is_finished = exact_radius(claim, proved, 600)
    assert proved <= radius < exact and not is_finished


def test_milp_out_of_time_keeps_what_the_bounds_proved():
    model = convnet()
    claim = claims(model, *labelled(model, (3, 8, 8), 2), "linf")[0]
    proved = certified_radius(claim, True)
    assert exact_radius(claim, proved, 1e-9) == (proved, False)


@pytest.mark.parametrize("norm", NORMS)
def test_radii_are_in_the_units_of_a_schema(norm):
    model = affine(3, 5)
    x, y = labelled(model, (5,), 6)
    columns = {"0": {"immutable": True}, "1": {"range": [-1, 3], "scale": 0.5}}
    schema = {"default": {"range": [-2, 2]}, "columns": columns}
    distances = af.evaluate(model, (x, y), norm, budget=300, schema=schema).distances(norm)
    found = radii(model, x, y, norm, "crown", schema=schema)
    assert np.all(found <= distances) and found == pytest.approx(distances, rel=0.01)


def test_a_model_with_one_answer_is_certified_over_the_whole_box():
    model = affine(2)
    model.bias.data[0] += 100
    x, y = labelled(model, (24,), 2)
    assert radii(model, x, y, "l1", "crown") == pytest.approx(torch.maximum(x, 1 - x).sum(1).numpy())
