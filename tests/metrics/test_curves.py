import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from advfrontier.config.quantities import parse_budget, parse_radius
from advfrontier.errors import InputError
from advfrontier.metrics.curves import Curve
from advfrontier.metrics.statistics import clopper_pearson, contradicts, median_of


def test_a_sample_is_robust_only_if_it_finished_beyond_the_radius():
    curve = Curve.of(np.array([0, 1, 2, np.inf, np.nan, 9]), np.array([True] * 4 + [False] * 2))
    assert [curve.robust_count(radius) for radius in (0, 0.99, 1, 2, 1e9)] == [3, 3, 2, 1, 1]
    assert curve.at(0) == 0.5


@given(st.lists(st.floats(0, 10) | st.just(np.inf), min_size=1), st.integers(2, 8), st.floats(0, 11))
def test_a_thinned_outline_falls_and_never_lies_above_the_curve(distances, most, radius):
    curve = Curve.of(np.array(distances), np.ones(len(distances), bool))
    radii, heights = curve.corners(most)
    assert len(radii) <= most + 1 and (np.diff(heights) <= 0).all()
    assert heights[0] == pytest.approx(np.mean(np.array(distances) > 0))
    assert heights[np.searchsorted(radii, radius, side="right") - 1] <= curve.at(radius) + 1e-12


@given(st.integers(0, 500), st.integers(1, 500))
def test_the_interval_is_scipys(successes, more):
    expected = binomtest(successes, successes + more).proportion_ci()
    assert clopper_pearson(successes, successes + more) == pytest.approx(tuple(expected), abs=1e-9)
    lows, highs = clopper_pearson([0, successes, successes + more], successes + more)
    assert (lows[0], lows[1], highs[1], highs[2]) == pytest.approx((0, *expected, 1), abs=1e-9)


@given(st.integers(0, 500), st.integers(1, 500))
def test_an_expected_accuracy_is_contradicted_outside_the_score_interval(successes, more):
    trials = successes + more
    low, high = binomtest(successes, trials).proportion_ci(0.999, "wilson")
    assert not contradicts(successes, trials, low) and not contradicts(successes, trials, high)
    assert contradicts(successes, trials, min(high + 1e-6, 1))
    assert not successes or contradicts(successes, trials, low - 1e-6)


def test_a_medians_interval_is_between_order_statistics():
    found = median_of(np.arange(100, 0, -1))
    assert (found.value, found.low, found.high) == (50.5, 40, 61)
    assert median_of(range(6)).high == 5
    assert median_of([]) is median_of(range(5)) is median_of([0, 1, 2, 3, 4, np.inf]) is None


def test_numbers_are_read_as_people_write_them():
    assert [parse_budget(text) for text in ("4k", "4K", " 4,000", "4_000", 4000.0, np.int32(4000))] == [
        4000
    ] * 6
    assert parse_budget("1.1k") == 1100
    assert parse_radius(" 8 / 255") == 8 / 255 != parse_radius("0.031")


@pytest.mark.parametrize("text", ["nan", "inf", "1,5", "", "1/2/3", None, "-1/2"])
def test_other_text_is_neither_a_budget_nor_a_radius(text):
    for parse in (parse_budget, parse_radius):
        with pytest.raises(InputError):
            parse(text)
