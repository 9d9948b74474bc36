"""AOI, DOI and the statistics on pairs of models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap

from advfrontier.metrics import areas, statistics
from advfrontier.metrics.curves import Curve

INF = np.inf
FRONTIER = np.array([0.0, 1, 2, 4])


@st.composite
def attacks(draw):
    """`[attacks, samples]` distances on one model, with ties, failures and clean errors."""
    samples = draw(st.integers(1, 12))
    size = st.one_of(st.sampled_from([1.0, 2.0, INF]), st.floats(0.01, 50))
    rows = draw(st.lists(st.lists(size, min_size=samples, max_size=samples), min_size=1, max_size=4))
    return np.where(draw(st.lists(st.booleans(), min_size=samples, max_size=samples)), 0.0, rows)


@pytest.mark.parametrize(
    ("found", "exact", "trapezoid"), [([0, 2, 2, INF], 0.8, 1), ([0, *[INF] * 3], 0, 6 / 7)]
)
def test_aoi_has_the_published_values(found, exact, trapezoid):
    assert areas.aoi(np.array(found), FRONTIER) == pytest.approx(exact)
    assert areas.trapezoid_aoi(np.array(found), FRONTIER) == pytest.approx(trapezoid)


@pytest.mark.parametrize(("first", "whole"), [([1.0, 2, 3], 2 + 2 + 6), ([1.0, 3, 2], 2 + 3 + 6)])
def test_doi_is_the_area_over_that_of_the_best_model_for_each_sample(first, whole):
    models = np.array([first, [2, 0, 6]])
    found = [areas.doi(row, models.max(0), areas.defence_limit(models)) for row in models]
    assert found == pytest.approx([6 / whole, 8 / whole])


def test_excess_counts_a_failure_as_twice_as_far():
    assert areas.excess(np.array([0, 1.5, 2, INF]), FRONTIER) == pytest.approx((0.5 + 0 + 1) / 3)


def test_where_every_best_distance_is_one_value_aoi_is_the_share_that_reach_it():
    assert areas.aoi(np.array([0.0, 1, 1, 1, 2]), np.array([0.0, 1, 1, 1, 1])) == 0.75


@given(attacks(), st.lists(st.floats(0, 60), min_size=2, max_size=6))
def test_a_curve_never_rises_and_its_area_is_its_integral(table, radii):
    curve = Curve(np.sort(table[0]))
    assert np.all(np.diff([curve.at(radius) for radius in sorted(radii)]) <= 0)
    edges = np.unique([0, *np.minimum(table[0], radii[0]), radii[0]])
    integral = np.diff(edges) @ [curve.at(edge) for edge in edges[:-1]]
    assert areas.area(table[0], radii[0]) == pytest.approx(integral)


@given(attacks())
def test_the_frontier_scores_one_and_an_ensemble_no_less_than_a_member(table):
    frontier, ensemble = table.min(0), table[:2].min(0)
    assert areas.aoi(frontier, frontier) == 1 and areas.excess(frontier, frontier) == 0
    for member in table[:2]:
        assert -1e-9 <= areas.aoi(member, frontier) <= areas.aoi(ensemble, frontier) + 1e-9 <= 1 + 2e-9
        assert areas.excess(member, frontier) >= areas.excess(ensemble, frontier) - 1e-9


@given(attacks(), st.randoms(use_true_random=False))
def test_the_order_of_samples_changes_nothing(table, random):
    def scores(table):
        best, worst, limit = table.min(0), table.max(0), areas.defence_limit(table)
        attack = [score(table[0], best) for score in (areas.aoi, areas.trapezoid_aoi, areas.excess)]
        resampled = statistics.resampled_ratios(np.minimum(table, limit), np.minimum(worst, limit))
        return [*attack, areas.doi(table[0], worst, limit), *statistics.interval(resampled).ravel()]

    order = random.sample(range(table.shape[1]), table.shape[1])
    assert scores(table[:, order]) == pytest.approx(scores(table), abs=1e-12)


def test_the_interval_agrees_with_scipys_paired_bootstrap():
    rng = np.random.default_rng(1)
    table = rng.lognormal(size=300) * rng.lognormal(0, 0.4, (2, 300))
    theirs = bootstrap(
        (table[0], table.max(0)),
        lambda part, whole, axis: part.sum(axis) / whole.sum(axis),
        paired=True,
        method="percentile",
        random_state=rng,
    )
    ours = statistics.interval(statistics.resampled_ratios(table, table.max(0)))[:, 0]
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.005)


@given(attacks(), st.integers(1, 3))
def test_being_ahead_somewhere_agrees_with_reading_the_curves(table, by):
    by = min(by, table.shape[1])
    counts = (table[:, :, None] > np.append(table[np.isfinite(table)], 0)).sum(1)
    expected = (counts[:, None] - counts[None] >= by).any(2)
    np.testing.assert_array_equal(statistics.ahead_somewhere(np.sort(table), by), expected)
