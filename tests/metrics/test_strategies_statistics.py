from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from advfrontier.config.strategies import PUBLISHED
from advfrontier.metrics.strategies import (
    THREATS,
    Successes,
    SweepComparison,
    SweepResult,
    TimedThreat,
    areas_to_envelope,
    envelope,
    hypotheses,
    spearman,
)
from advfrontier.tasks.strategies.study import findings_table

budget_tables = arrays(float, (4, 6), elements=st.integers(0, 12).map(lambda k: k / 10 if k < 12 else np.inf))


@given(budget_tables)
def test_the_envelope_is_the_lowest_curve_everywhere_and_areas_are_its_exact_gaps(budgets):
    grid = np.arange(10) / 10 + 0.05
    curves = (budgets[:, :, None] > grid).mean(1)
    lowest = (envelope(budgets)[:, None] > grid).mean(0)
    assert np.all(lowest <= curves) and np.array_equal(lowest, curves.min(0))
    assert areas_to_envelope(budgets, 1) == pytest.approx((curves - lowest).sum(1) / 10, abs=1e-12)


def test_a_budget_is_the_cheapest_success_and_time_can_change_which_that_is():
    sizes, times = np.array([[1, 0.5, 1], [1, 0.2, 1], [1, 0.3, 1]]), np.array([0.1, 0.6, 0.2])
    found = Successes(
        2, np.array([True, False, True]), np.array([0, 0, 1]), np.array([0, 0, 2]), times, sizes
    )
    assert len(set(THREATS)) == 63
    np.testing.assert_allclose(found.budgets(TimedThreat("l2", 0)), [[0.2, 0, np.inf], [np.inf, 0, 0.3]])
    np.testing.assert_allclose(found.budgets(TimedThreat("l2", 2)), [[0.7, 0, np.inf], [np.inf, 0, 0.7]])


def synthetic_areas(datasets):
    """As in real results, a strategy's areas are much alike across threat models. Adam gains with CE."""
    rng = np.random.default_rng(0)
    areas = rng.random((datasets, 1, 576)) + 0.05 * rng.random((datasets, 63, 576))
    return areas - 0.8 * np.array([(one.optimiser, one.loss) == ("adam", "ce") for one in PUBLISHED])


def test_seven_data_sets_give_1690_hypotheses_and_a_planted_effect_is_found():
    areas = synthetic_areas(7)
    tests = hypotheses(areas, list("abcdefg"), PUBLISHED)
    assert len({test[:4] for test in tests}) == len(tests) == 1690
    assert Counter(test.family for test in tests)["loss"] == 6 * 84
    assert {test.winner for test in tests} == {"adam", "ce", None}
    by_claim = {test[1:4]: test for test in tests}
    planted, absent = by_claim["sgd", "adam", "loss=ce"], by_claim["sgd", "adam", "loss=il"]
    assert (planted.winner, planted.pairs, planted.wins, planted.losses) == ("adam", 36, 0, 1)
    assert absent.winner is None
    sgd, adam = areas[2].mean(0)[:288].reshape(2, 144)
    assert by_claim["sgd", "adam", "data=c"].p_value == pytest.approx(stats.wilcoxon(sgd, adam).pvalue)
    assert by_claim["sgd", "adam", "data=c"].wins == np.mean(sgd < adam)


def test_shuffled_results_give_no_effect():
    shuffled = synthetic_areas(7)[..., np.random.default_rng(1).permutation(576)]
    assert not any(test.winner for test in hypotheses(shuffled, list("abcdefg"), PUBLISHED))


def test_correlations_are_those_of_scipy_even_with_ties():
    areas = np.random.default_rng(0).integers(0, 6, (4, 30)).astype(float)
    np.testing.assert_allclose(spearman(areas), stats.spearmanr(areas, axis=1).statistic, atol=1e-12)
    assert np.isnan(spearman(np.vstack([areas, np.ones(30)]))[-1]).all()


def test_the_findings_follow_the_results():
    def outcome(dataset, robust, favoured):
        sizes = np.array([[0.2 if one.optimiser == favoured else 0.5] * 3 for one in PUBLISHED])
        reach = np.flatnonzero([one.optimiser != "bwsgd" for one in PUBLISHED])
        trial = Successes(576, np.array([True]), reach, 0 * reach, 0.0 * reach, sizes[reach])
        return SweepResult(
            dataset, robust, dataset, list(range(576)), list(PUBLISHED), 9, np.ones(576), [trial], {}
        )

    study = SweepComparison(
        [
            outcome("mnist", False, "adam"),
            outcome("mnist", True, "sgd"),
            outcome("fashion-mnist", False, "adam"),
        ]
    )
    rows = {claim.partition(" (")[0]: rest for claim, *rest in findings_table(study).rows}
    assert rows["MNIST: BWSGD never gets there"] == ["held", "0 of 144 get there"]
    assert rows["MNIST, l2: likewise"][0] == rows["Rankings differ between norms"][0] == "not held"
    assert rows["Adam wins most"][0] == rows["SGD and Adam beat BWSGD on MNIST"][0] == "held"
    assert rows["linf: MNIST ranks like Fashion-MNIST"] == ["held", "1.00"]
    assert rows["CIFAR-10 ranks unlike the rest"][0] == "not tested"
    assert [(test.wins, again.wins) for test, again in study.shifts[:1]] == [(0, 1)]
