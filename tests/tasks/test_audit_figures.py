import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from advfrontier.metrics import statistics
from advfrontier.metrics.statistics import rdi
from advfrontier.runs.findings import Finding
from advfrontier.tasks.audit.classes import Clean, CountedSamples
from advfrontier.tasks.audit.defences import verdict_on_defence
from advfrontier.tasks.audit.gates import Survival, summary_of

PROBLEM = Finding(check="more-steps", message="", next_step="")


def survival(flags, *problems):
    return Survival(np.array(flags, bool), ~np.array(flags, bool), problems)


@given(st.integers(1, 2000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_the_interval_is_the_exact_one(counts):
    assert statistics.clopper_pearson(*counts) == pytest.approx(binomtest(*counts).proportion_ci(), abs=1e-9)


@pytest.mark.parametrize(
    ("counts", "rates"), [((970, 30), (1, 0.5)), ((50, 5), (0.9, 0.7)), ((3,) * 20, (0.6,) * 20)]
)
def test_the_interval_of_a_mean_over_classes_covers_it(counts, rates):
    hits = np.random.default_rng(0).binomial(counts, rates, (1000, len(counts)))
    found = [statistics.class_mean(one, np.array(counts)) for one in hits]
    assert np.mean([one.low <= np.mean(rates) <= one.high for one in found]) >= 0.94


def test_the_tests_of_a_fall_match_counts_of_arrangements():
    assert statistics.paired_fall(5, 0) == pytest.approx(1 / 32)
    assert statistics.paired_fall(7, 1) == pytest.approx(9 / 256)
    assert statistics.paired_fall(0, 0) == statistics.paired_fall(0, 9) == 1
    assert statistics.unpaired_fall(3, 4, 1, 4) == pytest.approx(17 / 70)


def test_the_score_and_rdi_have_their_worked_values():
    assert statistics.security_score(0.95, 0, None) == pytest.approx(38)
    assert statistics.security_score(0.9, 0.5, 0.25) == pytest.approx(61)
    assert rdi(np.array([[-3.0], [-1], [1], [3]]), np.array([0, 0, 1, 1])) == pytest.approx(0.5)


def test_competitiveness_and_stability_are_those_of_dai():
    own = {"clean": 0.8, "linf": 0.4, "l2": 0.3, "l1": 0.13}
    best = {"clean": 1.0, "linf": 0.5, "l2": 0.6, "l1": 0.52}
    assert statistics.competitiveness(own, best) == pytest.approx(
        {"average": 58.75, "worst": 25, "pooled_average": 163 / 2.62, "pooled_worst": 26}
    )
    assert statistics.stability(own, best, ["clean", "linf"]) == pytest.approx(0.27 / 0.02)
    assert statistics.stability(own, best, ["clean", "l2"]) is None
    assert statistics.competitiveness(dict.fromkeys(best, 0.01), best)["average"] < 2


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=30))
def test_the_union_is_never_above_the_worst_threat_nor_that_above_the_average(rows):
    threats = {name: survival(column) for name, column in zip("abc", zip(*rows, strict=True), strict=True)}
    labels = np.zeros(len(rows), int)
    samples = CountedSamples(np.ones(len(rows)), labels, ("0",), np.bincount(labels))
    correct = np.ones(len(rows), bool)
    summary = summary_of(samples, correct, Clean(samples, correct), threats, None)
    assert summary.union.value == sum(map(all, rows)) / len(rows)
    assert summary.average.value == pytest.approx(np.mean(rows))
    assert summary.union.value <= summary.worst.value <= summary.average.value + 1e-12
    assert summary.success_rate == pytest.approx(1 - summary.union.value)


@pytest.mark.parametrize(
    ("defended", "bare", "problems", "verdict"),
    [
        (9, 0, (PROBLEM,), "fragile"),
        (15, 14, (PROBLEM,), "no gain"),
        (15, 2, (PROBLEM,), "inconclusive"),
        (15, 2, (), "helps"),
    ],
)
def test_only_a_trusted_attack_can_show_that_a_defence_helps(defended, bare, problems, verdict):
    first = np.arange(20)
    assert (
        verdict_on_defence(survival(first < defended, *problems), survival(first < bare), first >= 0)
        == verdict
    )
