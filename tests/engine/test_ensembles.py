import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import NORMS, Counted, reported_passes
from safetensors.numpy import load_file

import advfrontier as af
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.engine.ensembles.tiers import TIER_FILE, Tiers, segments_between

PAPER = choose_ensemble("paper", None, ()).file

PUBLISHED = {  # base, restarts and targets, each at 4k, 8k and 12k, in hundreds of queries
    ("l0", "sigma-zero"): ((8, 9, 9), (24, 34, 44), (0, 16, 32)),
    ("l0", "pdpgd"): ((6, 7, 7), (0, 0, 5), (0, 12, 20)),
    ("l0", "fmn"): ((2, 2, 2), (0, 0, 1), (0, 0, 0)),
    ("l1", "apgd-min-ce"): ((10, 10, 10), (9, 20, 40), (0, 0, 0)),
    ("l1", "apgd-min-dlr"): ((10, 10, 10), (0, 20, 30), (0, 0, 0)),
    ("l1", "pdpgd"): ((4, 6, 6), (4, 11, 21), (0, 0, 0)),
    ("l1", "fmn"): ((1, 1, 1), (2, 2, 2), (0, 0, 0)),
    ("l2", "alma"): ((10, 10, 10), (0, 0, 0), (0, 0, 20)),
    ("l2", "pdgd"): ((4, 5, 10), (10, 16, 26), (0, 22, 25)),
    ("l2", "apgd-min-dlr"): ((4, 7, 7), (7, 11, 11), (0, 0, 0)),
    ("l2", "apgd-min-ce"): ((5, 6, 6), (0, 3, 3), (0, 0, 2)),
    ("linf", "fmn"): ((8, 10, 10), (0, 0, 0), (0, 0, 0)),
    ("linf", "pdpgd"): ((0, 0, 8), (0, 0, 27), (0, 0, 0)),
    ("linf", "apgd-min-ce"): ((7, 7, 7), (1, 21, 24), (0, 0, 1)),
    ("linf", "apgd-min-dlr"): ((7, 7, 7), (17, 35, 36), (0, 0, 0)),
}


def steps_taken(norm, classes, spent, budget):
    segments = segments_between(Tiers(PAPER), norm, classes, spent, budget)
    return Counter((run, step) for segment in segments for run in segment.runs for step in segment.steps)


@pytest.mark.parametrize(("norm", "solver"), PUBLISHED)
def test_the_schedule_spends_the_published_totals(norm, solver):
    for tier, budget in enumerate((4000, 8000, 12000)):
        runs = [run for run, _ in steps_taken(norm, 10, 0, budget) if run.solver == solver]
        kinds = Counter(1 if run.restart else 2 if run.target else 0 for run in runs)
        assert [2 * kinds[kind] for kind in range(3)] == [100 * row[tier] for row in PUBLISHED[norm, solver]]


@given(st.sampled_from(NORMS), st.integers(2, 12), st.integers(20, 20000), st.integers(0, 9000))
def test_any_budget_is_nearly_spent_and_an_extension_repeats_nothing(norm, classes, first, more):
    whole = steps_taken(norm, classes, 0, first + more)
    assert steps_taken(norm, classes, 0, first) + steps_taken(norm, classes, first, first + more) == whole
    assert set(whole.values()) == {1}
    assert first + more - 10 < 2 * len(whole) <= first + more
    assert all(run.target < classes for run, _ in whole)


def test_trajectories_are_each_runs_best_after_every_ten_queries(problem, tmp_path):
    model, data = problem
    options = {"norms": ["l0", "l2"], "ensemble": "paper", "trajectories": True}
    short = af.evaluate(model, data, budget=126, out=tmp_path, **options)
    at_120 = af.evaluate(model, data, budget=120, **options)
    result = af.evaluate(model, data, budget="4k", out=tmp_path, **options)
    assert short.queries("l2").max() == 126
    for norm, first_run in (("l0", "sigma-zero"), ("l2", "apgd-min-dlr")):
        traces = result.trajectories(norm)
        assert sum(trace.shape[1] for trace in traces.values()) == 400
        assert all((trace[:, 1:] <= trace[:, :-1]).all() and not trace[0].any() for trace in traces.values())
        np.testing.assert_allclose(traces[first_run][:, 11], at_120.distances(norm), rtol=1e-5)
        best = np.min([trace[:, -1] for trace in traces.values()], axis=0)
        np.testing.assert_allclose(best, result.distances(norm), rtol=1e-5)


@pytest.mark.parametrize("ensemble", ["paper", "race"])
@pytest.mark.sampled(2)
def test_passes_counted_outside_equal_queries_plus_overhead(problem, ensemble):
    model = Counted(problem[0])
    budget = 3010 if ensemble == "paper" else 333
    result = af.evaluate(model, problem[1], ensemble=ensemble, budget=budget)
    assert model.passes == reported_passes(result)
    assert result.overhead["clean"] == 12 and result.overhead["verification"] >= 44
    for norm in NORMS:
        assert result.queries(norm)[0] == 0
        assert 0.5 * budget <= result.queries(norm).max() <= budget


def test_a_sample_solved_with_one_value_stops_spending(problem):
    result = af.evaluate(*problem, "l0", ensemble="paper", budget=2000)
    solved = result.distances("l0") == 1
    assert solved.any() and result.queries("l0")[solved].min() < 1000
    assert (result.queries("l0")[result.distances("l0") > 1] == 2000).all()


def document(**changes):
    runs = {"l2": [{"solver": "fmn", "queries": [100, 200]}]}
    return {
        "format": "advfrontier-ensemble",
        "version": 1,
        "name": "mine",
        "tiers": [100, 200],
        "norms": runs,
    } | changes


def with_run(**run):
    return json.dumps(document(norms={"l2": [{"solver": "fmn", "queries": [100, 200]} | run]}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_ensemble_runs_however_it_was_saved(problem, tmp_path, encoding):
    (tmp_path / "mine.json").write_text(json.dumps(document(), indent=2), encoding=encoding, newline="\r\n")
    result = af.evaluate(*problem, ensemble=tmp_path / "mine.json")
    alone = af.evaluate(*problem, "l2", solver="fmn", budget=100)
    np.testing.assert_array_equal(result.distances("l2"), alone.distances("l2"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not readable JSON"),
        ("[" * 100_000, "not readable JSON"),
        (" " * (2 << 20), "limit of 1 MB"),
        ('{"name": 1, "name": 2}', "'name' appears twice"),
        ("[]", "valid dictionary"),
        (json.dumps(document(version=2)), "Upgrade"),
        (json.dumps(document(tiers=[200, 100])), "rising"),
        (json.dumps(document(tiers=[50, 200])), "100 queries in the tier of 50"),
        (json.dumps(document(colour="red")), "colour"),
        (with_run(solver="fnm"), "Did you mean fmn"),
        (with_run(solver="sigma-zero"), "not in l2"),
        (with_run(solver="ddn", restart=1), "no restarts"),
        (with_run(queries=[100]), "each of the 2 tiers"),
        (with_run(queries=[100, 50]), "may not fall"),
        (with_run(queries=[99, 200]), "even"),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_ensemble_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "e.json").write_text(text)
    with pytest.raises(af.InputError, match=cause):
        TIER_FILE.read(tmp_path / "e.json")


def test_a_budget_too_small_for_the_first_runs_is_refused(problem, tmp_path):
    runs = [{"solver": "fmn", "restart": k, "queries": [100]} for k in range(1, 13)]
    (tmp_path / "e.json").write_text(json.dumps(document(tiers=[1200], norms={"l2": runs})))
    with pytest.raises(af.InputError, match="Give 240 or more"):
        af.evaluate(*problem, ensemble=tmp_path / "e.json", budget=20)


def test_a_renamed_field_is_paused_under_its_stored_name(problem, tmp_path):
    options = {"norms": "l2", "solver": "apgd-min-ce", "remedies": False}
    af.evaluate(*problem, budget=20, out=tmp_path, **options)
    keys = load_file(next(tmp_path.glob("shards/*.l2.safetensors")))
    assert "paused/apgd-min-ce/stride" in keys and "paused/apgd-min-ce/step_size" not in keys
    extended, whole = (af.evaluate(*problem, budget=40, out=out, **options) for out in (tmp_path, None))
    np.testing.assert_array_equal(extended.distances("l2"), whole.distances("l2"))
