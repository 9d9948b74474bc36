"""The greedy allocation, and the command that fits tiers with it."""

import json
from itertools import product

import numpy as np
import pytest
from problems import affine, labelled

import advfrontier as af
from advfrontier.engine.ensembles.tiers import SolverRun
from advfrontier.metrics.allocation import Prerequisite, allocate_greedily
from advfrontier.metrics.areas import aoi, aoi_losses
from advfrontier.tasks.allocate import constraints_of
from tests.runs.test_run_folder import contents

RUNS = [
    *(SolverRun("fmn"), SolverRun("fmn", restart=1)),
    *(SolverRun("fmn", target=1), SolverRun("fmn", target=2), SolverRun("pdpgd")),
]


def obeys(levels, total):
    base, restart, first, second, _ = levels
    return sum(levels) <= total and second <= first and (base > 0 or restart == 0)


def test_on_tiny_pools_the_greedy_tiers_obey_every_constraint_and_come_near_brute_force():
    totals, ratios = (3, 6, 9), []
    choices = np.array(list(product(range(4), repeat=len(RUNS))))
    allowed = [[obeys(levels, total) for levels in choices] for total in totals]
    for seed in range(40):
        rng = np.random.default_rng(seed)
        marks = np.minimum.accumulate(rng.lognormal(size=12) * rng.uniform(1, 2, (len(RUNS), 4, 12)), 1)
        marks[:, 0] = np.inf
        frontier = marks.min((0, 1))
        tiers = allocate_greedily(aoi_losses(marks, frontier), constraints_of(RUNS), totals)
        assert np.all(np.diff(tiers, axis=0) >= 0)
        limit, ensembles = frontier.max(), marks[np.arange(len(RUNS)), choices].min(1)
        scores = (limit - np.minimum(ensembles, limit)).sum(1) / (limit - frontier).sum()
        for levels, total, feasible in zip(tiers, totals, allowed, strict=True):
            assert obeys(levels, total)
            ratios.append(aoi(marks[np.arange(len(RUNS)), levels].min(0), frontier) / scores[feasible].max())
    assert max(ratios) <= 1 + 1e-9 and min(ratios) > 0.9 and np.mean(ratios) > 0.99


def test_the_greedy_step_leaps_over_a_level_that_gains_nothing_and_stops_when_none_does():
    late, early = [[1.0], [1.0], [0.0], [0.0]], [[1.0], [0.7], [0.7], [0.7]]
    tiers = allocate_greedily(np.array([late, early]), [Prerequisite(), Prerequisite()], [2, 6])
    assert tiers.tolist() == [[2, 0], [2, 0]]


@pytest.fixture
def allocate(command, tmp_path):
    x, y = labelled(affine(4), (24,), 8)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    for name, tilt in (("first", 0), ("twin", 0), ("second", 0.1)):
        lines = "from problems import affine", "def build():", "    model = affine(4)"
        tail = f"    model.bias.data[0] += {tilt}", "    return model"
        (tmp_path / f"{name}.py").write_text("\n".join([*lines, *tail]))

    def run(*options, held_out="second"):
        return command(
            *(
                "allocate",
                "--fit",
                f"{tmp_path}/first.py:build",
                "--hold-out",
                f"{tmp_path}/{held_out}.py:build",
            ),
            *("--data", tmp_path / "data.npz", "--norm", "l0", "--targets", 1, "--restarts", 0),
            *("--tier", 300, "--tier", 600, "--out", tmp_path / "fit", *options),
        )

    return run


def test_a_fitted_file_gives_the_score_that_was_reported_and_a_second_call_repeats_nothing(
    allocate, tmp_path
):
    code, out, _ = allocate("--json")
    scores = {(s["method"], s["queries"]): s["aoi"] for s in json.loads(out)["scores"] if s["held_out"]}
    assert code == 0 and {"fitted tiers", "published tiers", "race"} < {method for method, _ in scores}
    frontier = af.load(tmp_path / "fit/pools/second/l0").distances("l0")
    problem = f"{tmp_path}/second.py:build", tmp_path / "data.npz"
    for method, ensemble in (("fitted tiers", tmp_path / "fit/ensemble.json"), ("race", "race")):
        for budget in (300, 600):
            result = af.evaluate(*problem, "l0", ensemble=ensemble, budget=budget)
            assert aoi(result.distances("l0"), frontier) == pytest.approx(scores[method, budget])

    def shards():
        return {path: data for path, data in contents(tmp_path / "fit").items() if "shards" in path.parts}

    before = shards()
    assert allocate("--json")[1] == out and shards() == before

    first = (tmp_path / "fit/ensemble.json").read_bytes()
    scores = json.loads(allocate("--json", "--tier", "4k")[1])["scores"]
    assert {s["method"] for s in scores if s["queries"] == 4000} == {"fitted tiers", "race"}
    assert next(tmp_path.glob("fit/earlier-*.json")).read_bytes() == first


@pytest.mark.parametrize(("name", "cause"), [("first", "not both"), ("twin", "same model as first")])
def test_a_model_cannot_be_both_fitted_and_held_out(allocate, tmp_path, name, cause):
    code, _, err = allocate(held_out=name)
    assert code == 2 and cause in err and not (tmp_path / "fit").exists()


@pytest.mark.thorough
def test_a_strategy_joins_the_pool(allocate, tmp_path):
    assert allocate("--solver", "strategy-576")[0] == 2
    assert allocate("--solver", "strategy-3")[0] == 0
    assert "strategy-3" in af.load(tmp_path / "fit/pools/second/l0").trajectories("l0")
