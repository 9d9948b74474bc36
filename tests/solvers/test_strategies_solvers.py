"""Strategies by number, and as ordinary solvers."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from problems import (
    NORMS,
    Counted,
    affine,
    assert_points_hold,
    exact_affine_distances,
    labelled,
    reported_passes,
    seeded,
)
from torch import nn

import advfrontier as af
from advfrontier.config.strategies import NAMES, PUBLISHED, STRATEGIES, select
from advfrontier.engine.preparation import Request
from advfrontier.solvers.catalogue import recipe_named
from advfrontier.solvers.composed import Optimiser, Saliency, SaliencyMap, add_part
from advfrontier.solvers.composed.parts import PARTS
from advfrontier.solvers.ledger import BudgetSpentError
from advfrontier.tasks.allocate import TierFitting
from tests.models.test_devices import oracle_on
from tests.solvers.test_strategies_parts import oracle_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:l(0|1|2|inf). :RuntimeWarning"),  # most strategies are weak
]

ORDERS = [
    "sgd adam bwsgd mbs",
    "off on",
    "off on",
    "il ce cwl dlr",
    "identity jacobian deepfool",
    "l0 l2 linf",
]
NAMED = {
    "JSMA": (3, "sgd off off il jacobian l0"),
    "DF": (7, "sgd off off il deepfool l2"),
    "BIM": (11, "sgd off off ce identity linf"),
    "PGD": (83, "sgd on off ce identity linf"),
    "CW": (199, "adam off on cwl identity l2"),
    "FAB": (295, "bwsgd off off il deepfool l2"),
    "APGD-CE": (515, "mbs on off ce identity linf"),
    "APGD-DLR": (533, "mbs on off dlr identity linf"),
}


@pytest.fixture
def own_parts(monkeypatch):
    """Forgets the parts that a test adds."""
    for family, parts in PARTS.items():
        monkeypatch.setitem(PARTS, family, dict(parts))
    yield
    del STRATEGIES[len(PUBLISHED) :]


def test_the_list_maps_numbers_and_parts_both_ways_as_the_paper_does(command):
    code, text, _ = command("strategies", "--list")
    header, *rows = csv.reader(io.StringIO(text))
    assert code == 0 and header[:3] == ["number", "solver", "name"] and len(rows) == 576
    for number, (shown, solver, _, *parts) in enumerate(rows):
        digits = [order.split().index(part) for order, part in zip(ORDERS, parts, strict=True)]
        assert (
            np.dot(digits, [144, 72, 36, 9, 3, 1]) == int(shown) == number and solver == f"strategy-{number}"
        )
        assert select(where=[f"{a}={b}" for a, b in zip(header[3:], parts, strict=True)]) == [number]
    assert {name: (int(number), " ".join(parts)) for number, _, name, *parts in rows if name} == NAMED
    assert json.loads(command("strategies", "--list", "--json")[1])[83]["name"].lower() == "pgd"
    assert select(["PGD, 4-6", "strategy-575"]) == [4, 5, 6, 83, 575] and select(["named"]) == list(NAMES)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("shape", [(12,), (1, 11, 11)], ids=["table", "images"])
@pytest.mark.sampled(3)
def test_all_576_move_stay_in_the_box_and_give_no_nan(shape, classes):
    def build():
        first = nn.Linear(12, 16) if len(shape) == 1 else nn.Conv2d(1, 4, 7, stride=4)
        return nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(16, classes))

    model = seeded(build)
    x = (1.4 * labelled(model, shape, 4)[0] - 0.2).clamp(0, 1)
    for number in range(576):
        oracle, recipe = oracle_for(model, x, model(x).argmax(1)), recipe_named(f"strategy-{number}")
        start = torch.zeros_like(oracle.clean)
        if recipe.random_start:
            oracle.box.clip_(
                start.add_(torch.from_numpy(recipe.random_start(np.random.default_rng(0), start.shape[1])))
            )
        solver = recipe.by_norm["l2"](500)
        first = (state := solver.init(start, oracle)).delta.clone()
        for index in range(2):
            solver.step(state, oracle, index)
            assert index or not state.delta.equal(first), number
        point = oracle.clean + state.delta
        assert not any(value.isnan().any() for value in vars(state).values()), number
        assert point.min() >= -1e-6 and point.max() <= 1 + 1e-6, number
        assert oracle.ledger.spent.tolist() == [2 * recipe.queries_per_step(classes)] * 4


@pytest.mark.parametrize("number", [*NAMES, 546])
def test_a_step_never_reads_a_value_from_the_device(number):
    oracle, solver = oracle_on("meta", "l2"), recipe_named(f"strategy-{number}").by_norm["l2"](4)
    state = solver.init(torch.zeros_like(oracle.clean), oracle)
    for index in range(2):
        solver.step(state, oracle, index)
    assert all(value.is_meta and len(value) == 3 for value in vars(state).values())


def test_a_backward_pass_past_the_budget_is_not_made():
    oracle = oracle_on("cpu", "l2", budget=2)
    at = oracle.jacobian(torch.zeros_like(oracle.clean))
    at.gradient(at.logits, at.true)
    with pytest.raises(BudgetSpentError):
        at.gradient(at.logits, at.true)
    assert oracle.classifier.passes == 6


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("number", [3, 7, 83])
def test_a_strategy_works_in_every_norm_and_every_pass_is_charged(number, classes):
    x, y = labelled(affine(classes), (24,), 5)
    model = Counted(affine(classes))
    result = af.evaluate(model, (x, y), solver=f"strategy-{number}", budget=125)
    assert set(result.norms) == set(NORMS) and model.passes == reported_passes(result)
    assert all(result.queries(norm).max() <= 125 for norm in NORMS) and result.queries("l2").min() > 115
    assert_points_hold(result, model, x, y)


@pytest.mark.parametrize(("number", "norm"), [(7, "l2"), (8, "linf")])
def test_deepfool_finds_the_exact_distances_of_an_affine_model(number, norm):
    model = affine(10)
    x = 0.3 + 0.4 * labelled(model, (24,), 12)[0]
    y = model(x).argmax(1)
    found = af.evaluate(model, (x, y), norm, solver=f"strategy-{number}", budget=30).distances(norm)
    np.testing.assert_allclose(found, exact_affine_distances(model, x, y, norm) + 1e-4, atol=1e-5)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("number", [79, 544])
@pytest.mark.sampled(2)
def test_extending_gives_what_the_larger_budget_gives(problem, tmp_path, monkeypatch, number, stored):
    if not stored:
        monkeypatch.setattr("advfrontier.engine.unit.MAX_PAUSED_BYTES", 0)
    options = {"solver": f"strategy-{number}", "norms": "l2", "trajectories": True}
    whole = af.evaluate(*problem, budget=100, **options)
    af.evaluate(*problem, budget=47, out=tmp_path, **options)
    extended = af.evaluate(*problem, budget=100, out=tmp_path, **options)
    assert np.isfinite(whole.distances("l2")[1:]).any()
    np.testing.assert_array_equal(extended.distances("l2"), whole.distances("l2"))
    (marks,) = extended.trajectories("l2").values()
    np.testing.assert_array_equal(marks, whole.trajectories("l2")[f"strategy-{number}"])
    at_40 = af.evaluate(*problem, budget=40, **options).distances("l2")
    assert marks.shape == (12, 10) and marks[:, 3] == pytest.approx(at_40, rel=1e-4)


def test_only_a_random_start_depends_on_the_seed(problem):
    def distances(number, seed):
        return af.evaluate(*problem, "l2", solver=f"strategy-{number}", budget=40, seed=seed).distances("l2")

    assert np.array_equal(distances(11, 0), distances(11, 1))
    assert not np.array_equal(distances(83, 0), distances(83, 1))


@pytest.mark.parametrize("options", [{"bounds": "none"}, {"bounds": (-1, 3)}, {"target": "next"}])
def test_strategies_serve_other_domains_and_goals(options):
    model = affine(4)
    x, y = labelled(model, (24,), 6)
    result = af.evaluate(model, (x, y), "l2", solver="strategy-43", budget=200, **options)
    reached = model(torch.as_tensor(result.adversarials("l2"))).argmax(1)
    assert (reached == (y + 1) % 4).all() if "target" in options else (reached != y).all()


def test_strategies_enter_an_ensemble_file_and_a_leaderboard(files, tmp_path, command):
    runs = [{"solver": name, "queries": [40]} for name in ("strategy-7", "strategy-84", "fmn")]
    ensemble = {"format": "advfrontier-ensemble", "version": 1, "name": "mixed", "tiers": [120], "steps": 20}
    (file := tmp_path / "mixed.json").write_text(json.dumps(ensemble | {"norms": {"l2": runs}}))
    bench = "bench", *files, "--norm", "l2", "--budget", 300, "--out", tmp_path / "b", "--attack", file
    code, text, _ = command(*bench, "--attack", "strategy-295")
    assert code == 0 and "strategy-295" in text and "mixed" in text
    file.write_text(json.dumps(ensemble | {"norms": {"l2": [runs[0] | {"target": 1}]}}))
    assert "strategy-7 has no targets" in command(*bench)[2]


def test_strategies_join_a_pool_and_are_fitted_by_their_queries(tmp_path, monkeypatch):
    monkeypatch.setattr("advfrontier.tasks.allocate._SOLVERS", ())
    request = Request(model := affine(7), labelled(model, (24,), 5), "l2")
    scores = TierFitting([request], [], [100, 200], 1, 0, tmp_path, ["strategy-7"]).run()
    pool = af.load(next(tmp_path.glob("pools/*/l2")))
    assert pool.trajectories("l2")["strategy-7"].shape == (5, 100) and set(pool.queries("l2")) == {7 * 142}
    assert scores.scores and "strategy-7" in (tmp_path / "ensemble.json").read_text()


@pytest.mark.parametrize("name", ["strategy-576", "strategy-083", "strategy-", "strategy83"])
def test_a_wrong_name_gets_a_short_message(problem, name):
    with pytest.raises(af.InputError, match="strategy-") as refusal:
        af.evaluate(*problem, solver=name)
    assert len(str(refusal.value)) < 500


def test_an_added_part_gets_all_its_combinations_and_keeps_the_old_numbers(own_parts, problem):
    class LongSteps(Optimiser):
        def move(self, state, heading, index, steps):
            state.position -= 3 * heading.stride * heading.direction

    assert add_part("loss", "probability", lambda at: at.logits.softmax(1)) == range(576, 720)
    assert (
        add_part("optimiser", "long-steps", LongSteps()) == range(720, 900)
        and tuple(STRATEGIES[:576]) == PUBLISHED
    )
    (number,) = select(["720-764"], ["loss=probability", "saliency_map=identity", "norm=linf"])
    found = af.evaluate(*problem, "linf", solver=f"strategy-{number}", budget=60).distances("linf")
    assert found[1:].min() == pytest.approx(0.03, abs=1e-6)
    for bad in (("loss", "ce", abs), ("optimiser", "x", abs), ("lost", "x", abs), ("loss", "X y", abs)):
        with pytest.raises(af.InputError):
            add_part(*bad)


def test_a_map_may_not_take_more_passes_than_it_declares(own_parts, problem):
    greedy = SaliencyMap(lambda at: Saliency(at.gradient(at.true) - at.gradient(1 - at.true)))
    with pytest.raises(af.InputError, match="backward passes"):
        af.evaluate(*problem, "l2", solver=f"strategy-{add_part('saliency_map', 'greedy', greedy)[0]}")


def test_a_strategy_without_a_direction_is_an_error_and_never_robustness(own_parts):
    flat = add_part("loss", "flat", lambda at: at.logits * torch.nan)[1]
    result = af.evaluate(affine(3), labelled(affine(3), (24,), 4), "l2", solver=f"strategy-{flat}", budget=20)
    assert set(result.statuses("l2")) == {"error"} and result.robust_accuracy("l2", 0.01) == 0
