"""A search that fell short is mended or called inconclusive, and one that did not is trusted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import Counted, affine, exact_affine_distances, labelled, reported_passes

import advfrontier as af
from advfrontier.engine.diagnostics.remedies import FollowUp
from advfrontier.engine.ensembles.race import Race
from advfrontier.metrics.statistics import rdi
from advfrontier.tasks.diagnose import fosc
from advfrontier.threats.domain import Domain
from advfrontier.threats.norms import NORMS

pytestmark = pytest.mark.challenged

MODEL = affine(3)
X, Y = labelled(MODEL, (24,), 8)
EXACT = exact_affine_distances(MODEL, X, Y, "l2")
WEAK = {"solver": "square", "budget": 100}


def test_a_sound_run_is_trusted_and_its_checks_are_counted_outside_the_budget():
    counted = Counted(MODEL).eval()
    result = af.evaluate(counted, (X, Y), budget=200)
    assert (result.verdict, result.findings, result.warnings) == ("trusted", [], [])
    assert reported_passes(result) == counted.passes and not result.overhead.get("remedies")


def test_scores_that_round_coarsely_beside_their_margins_are_inconclusive():
    with pytest.warns(RuntimeWarning, match="round so coarsely"):
        result = af.evaluate(lambda x: MODEL(x) - 1e5, (X, Y), "l2", budget=100)
    assert result.distances("l2").mean() > 1.05 * EXACT.mean() and result.verdict == "inconclusive"


def test_a_named_search_that_is_too_weak_is_flagged_and_left_as_it_is(problem):
    with pytest.warns(RuntimeWarning, match="a further search shortened the distances"):
        result = af.evaluate(*problem, "l2", **WEAK)
    (finding, *_) = result.findings
    assert (result.verdict, finding.check, finding.norm) == ("inconclusive", "more-steps", "l2")
    assert "--budget" in finding.next_step and not result.overhead.get("remedies")


@pytest.fixture
def lazy_race(monkeypatch):
    """The run's own race ends at twice the true distance, or with no point. The remedies' race is whole."""

    def install(factor):
        whole = Race.spend

        def spend(self, search):
            whole(self, search)
            if search.seed == 0:
                ledger = search.ledger
                ledger.point = ledger.shard.clean.lerp(ledger.point, factor).clamp(0, 1)
                ledger.distance = ledger.distance * factor if factor else ledger.distance + np.inf

        monkeypatch.setattr(Race, "spend", spend)

    return install


@pytest.mark.parametrize(("factor", "remedy"), [(2.0, "more-steps"), (0.0, "unbounded")])
def test_the_remedy_brings_a_failed_search_to_the_exact_distances(lazy_race, factor, remedy):
    lazy_race(factor)
    counted = Counted(MODEL).eval()
    result = af.evaluate(counted, (X, Y), "l2", budget=200)
    np.testing.assert_allclose(result.distances("l2"), EXACT, rtol=0.01)
    assert result.verdict == "trusted" and remedy in result.warnings[0]
    assert result.queries("l2").max() <= 200 and reported_passes(result) == counted.passes
    with pytest.warns(RuntimeWarning):
        assert af.evaluate(MODEL, (X, Y), "l2", budget=200, remedies=False).verdict == "inconclusive"


def test_remedies_that_were_held_back_are_applied_when_the_run_is_resumed(lazy_race, tmp_path):
    lazy_race(2.0)
    with pytest.warns(RuntimeWarning):
        af.evaluate(MODEL, (X, Y), "l2", budget=200, remedies=False, out=tmp_path)
    resumed = af.evaluate(MODEL, (X, Y), "l2", budget=200, out=tmp_path)
    np.testing.assert_allclose(resumed.distances("l2"), EXACT, rtol=0.01)


@pytest.mark.parametrize("survives", range(4))
def test_an_interrupted_review_is_inconclusive_and_resumes_to_the_same_end(
    lazy_race, monkeypatch, tmp_path, survives
):
    lazy_race(2.0)
    expected, calls, spend = af.evaluate(MODEL, (X, Y), "l2", budget=100), [], FollowUp.spend

    def interrupted(self, search):
        calls.append(self)
        if len(calls) == survives + 1:
            raise KeyboardInterrupt
        spend(self, search)

    monkeypatch.setattr(FollowUp, "spend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        af.evaluate(MODEL, (X, Y), "l2", budget=100, out=tmp_path)
    assert af.load(tmp_path).verdict == "inconclusive" and af.load(tmp_path).findings[0].check == "unfinished"
    resumed = af.evaluate(MODEL, (X, Y), "l2", budget=100, out=tmp_path)
    np.testing.assert_array_equal(resumed.distances("l2"), expected.distances("l2"))
    assert resumed.verdict == "trusted"


def test_one_step_at_one_radius_is_caught_and_answers_for_no_other():
    def model(x):
        """Class 1 is a thin slab, which one long step jumps over."""
        return torch.cat([0 * x[:, :1], 0.02 - (x[:, :1] - 0.55).abs()], 1)

    x, y, eps = torch.full((4, 2), 0.5), torch.zeros(4, dtype=int), 0.1
    with pytest.warns(RuntimeWarning, match="lowered robust accuracy"):
        result = af.evaluate(model, (x, y), "linf", solver="fgsm", eps=eps)
    with pytest.raises(af.InputError, match="says nothing of"):
        result.robust_accuracy("linf", 2 * eps)
    with pytest.raises(af.InputError, match="one radius"):
        af.evaluate(model, (x, y), "linf", solver="pgd")


@pytest.mark.parametrize(("features", "shown"), [(600, np.asarray), (8, lambda scores: scores.argmax(1))])
@pytest.mark.sampled(2)
def test_a_black_box_that_was_searched_too_briefly_is_inconclusive_in_any_dimension(features, shown):
    weight = np.random.default_rng(0).normal(size=(features, 2))
    x = np.random.default_rng(1).random((8, features), np.float32)
    with pytest.warns(RuntimeWarning, match="from scratch|further search"):
        af.evaluate(lambda x: shown((x - 0.5) @ weight), x, "l1", budget=100, labels="model", remedies=False)


def test_the_verdict_reaches_the_terminal_the_exit_code_and_every_report(command, files, tmp_path):
    weak = "--solver", "square", "--budget", 100
    for name, arguments, code in (("trusted", ("--budget", 200), 0), ("inconclusive", weak, 3)):
        folder, said = tmp_path / name, f"Verdict: {name}"
        ended, out, _ = command("evaluate", *files, "--norm", "l2", *arguments, "--out", folder)
        assert ended == code and said in out
        assert command("report", folder, "--out", tmp_path / "r.html")[0] == code
        assert said in (page := (tmp_path / "r.html").read_text()) and "I4 gain from more steps" in page
        assert json.loads(command("rank", folder, "--json")[1])["verdict"] == name
        assert f"| {name} |" in command("rank", folder, "--format", "markdown")[1]
        assert said in af.load(folder)._repr_html_()


def test_a_fixed_radius_run_prints_one_number_and_draws_no_curve(command, files, tmp_path):
    arguments = "evaluate", *files, "--norm", "linf", "--solver", "apgd-t", "--out", tmp_path / "run"
    assert command(*arguments)[0] == 2
    code, out, _ = command(*arguments, "--eps", "1/255")
    assert code == 0 and "that radius alone" in out and not (tmp_path / "run/curves.png").exists()
    assert command("report", tmp_path / "run", "--out", tmp_path / "r.html")[0] == 0
    assert command("rank", tmp_path / "run")[0] == 2


def test_diagnose_passes_the_race_and_fails_a_weak_attack(command, files, tmp_path):
    code, out, _ = command("diagnose", *files, "--norm", "linf", "--json")
    found = json.loads(out)
    checks = found["checks"]["linf"]
    assert (code, found["verdict"]) == (0, "trusted")
    assert checks["binarisation"]["value"] == checks["binarisation-by-chance"]["value"] == 0
    assert checks["binarisation"]["samples"] == 11 and checks["transfer"]["outcome"] == "passed"
    assert checks["fosc"]["outcome"] == checks["rdi"]["outcome"] == "shown" and checks["fosc"]["value"] < 0.1

    weak = "--norm", "linf", "--solver", "hopskipjump", "--budget", 100
    command("evaluate", *files, *weak, "--out", tmp_path / "run")
    code, out, _ = command("diagnose", files[0], tmp_path / "run", "--transfer-from", files[0])
    assert code == 3 and "planted for it" in out
    assert {"binarisation", "transfer"} <= {finding.check for finding in af.load(tmp_path / "run").findings}


def test_a_run_that_was_never_checked_is_not_trusted_until_it_is_diagnosed(command, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/race", tmp_path / "run")
    assert af.load(folder).verdict == "inconclusive" and "diagnose" in af.load(folder).warnings[0]
    (tmp_path / "net.py").write_text("from test_stored import model\ndef build(): return model")
    assert command("diagnose", f"{tmp_path}/net.py:build", folder)[0] == 0
    assert af.load(folder).verdict == "trusted"


@pytest.mark.parametrize(("delta", "expected"), [((0, 0), 0.3), ((0.1, -0.1), 0), ((0.1, 0), 0.2)])
def test_fosc_has_the_published_values(delta, expected):
    box, ascent = Domain().box(torch.full((1, 2), 0.5)), torch.tensor([[1.0, -2]])
    found = fosc(torch.tensor([delta]).float(), ascent, torch.tensor([[0.1]]), NORMS["linf"], box)
    assert found.item() == pytest.approx(expected, abs=1e-7)


def test_rdi_has_the_published_value():
    outputs = np.array([[-3.0], [-1], [1], [3]])
    assert rdi(outputs, np.array([0, 0, 1, 1])) == 0.5 and rdi(outputs, np.zeros(4, int)) is None
