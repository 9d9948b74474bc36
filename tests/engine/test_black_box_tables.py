"""The search and the verdict for black boxes on tables, against exact distances."""

import numpy as np
import pytest
import torch
from problems import NORMS, affine, exact_affine_distances, labelled

import advfrontier as af

MODEL = affine(4, features=16)
X, Y = labelled(MODEL, (16,), 8)
WEIGHT, BIAS = MODEL.weight.detach().numpy(), MODEL.bias.detach().numpy()
LOW = torch.rand(8, 6, generator=torch.Generator().manual_seed(0)).numpy() * 0.4


def linear(x):
    return (np.asarray(x) @ WEIGHT.T + BIAS).argmax(1)


def failed(result):
    return {finding.check for finding in result.findings}


@pytest.mark.parametrize("norm", NORMS)
def test_labels_give_the_exact_distances_of_a_linear_model(norm):
    found = af.evaluate(linear, (X, Y), norm, budget=1500).distances(norm)
    ratios = found / exact_affine_distances(MODEL, X, Y, norm)
    assert ratios.min() >= 1 - 1e-6 and ratios.mean() <= 1.01


def test_labels_lead_to_the_nearest_point_of_a_curved_boundary():
    def in_ball(x):
        return (np.linalg.norm(np.asarray(x) - 0.7, axis=1) < 0.55).astype(int)

    x = np.vstack([LOW, np.full((1, 6), 0.75, np.float32)])
    found = af.evaluate(in_ball, (x, in_ball(x)), "l2", bounds=(0, 1), budget=800).distances("l2")
    ratios = found / abs(np.linalg.norm(x - 0.7, axis=1) - 0.55)
    assert ratios.min() >= 1 - 1e-6 and ratios.mean() <= 1.01


def test_labels_give_the_exact_distances_with_whole_numbers_and_a_fixed_feature():
    weights = np.array([9, 5, 3, 2, 1, 1])
    x = np.floor(LOW * 10)
    columns = {k: {"range": [0, 20], "integer": True, "immutable": k == 0} for k in range(6)}
    result = af.evaluate(
        lambda x: (np.asarray(x) @ weights > 80).astype(int),
        (x, [0] * 8),
        "l1",
        schema={"columns": columns},
        budget=1000,
    )
    changes = result.adversarials("l1") - x
    assert np.all(changes[:, 0] == 0) and np.array_equal(abs(changes).sum(1), (80 - x @ weights) // 5 + 1)


@pytest.mark.parametrize("kind", ["labels", "scores"])
def test_a_vote_of_stumps_is_broken_at_its_nearest_thresholds(kind):
    def vote(x):
        margin = (np.asarray(x) > 0.5).sum(1) - 2.5
        return (margin > 0).astype(int) if kind == "labels" else np.column_stack([-margin, margin])

    found = af.evaluate(vote, (LOW, [0] * 8), "l2", bounds=(0, 1), budget=1500).distances("l2")
    ratios = found / np.linalg.norm(np.sort(0.5 - LOW)[:, :3], axis=1)
    assert ratios.min() >= 1 - 1e-6 and ratios.mean() <= 1.02


@pytest.mark.challenged
def test_a_tight_result_is_trusted_by_labels_alone_in_many_features():
    weights = np.linspace(0.1, 1, 80) * (np.arange(80) % 8 == 7)
    x = np.random.default_rng(0).uniform(0.3, 0.45, (4, 80)).astype(np.float32)
    result = af.evaluate(
        lambda x: ((np.asarray(x) - 0.5) @ weights > 0).astype(int),
        (x, [0] * 4),
        "l2",
        bounds=(0, 1),
        budget=1000,
    )
    assert result.verdict == "trusted"
    assert result.distances("l2") == pytest.approx((0.5 - x) @ weights / np.linalg.norm(weights), rel=0.02)


def search_with(monkeypatch, plan):
    """Puts `plan` in place of the table search, in the run and in its checks alike."""
    monkeypatch.setattr("advfrontier.engine.ensembles.gradient_free.search_table", plan)
    with pytest.warns(RuntimeWarning):
        result = af.evaluate(linear, (X, Y), "l2", budget=100)
    assert np.mean(result.distances("l2") / exact_affine_distances(MODEL, X, Y, "l2")) > 1.05
    return result


@pytest.mark.challenged
def test_the_control_fails_a_weak_search_that_always_agrees_with_itself(monkeypatch):
    def two_starting_points(sequence):
        for rank in range(2):
            sequence.along(sequence.starting_points(rank), "ray")

    result = search_with(monkeypatch, two_starting_points)
    assert result.verdict == "inconclusive" and failed(result) == {"control"}


@pytest.mark.challenged
def test_restarts_fail_a_search_that_ends_elsewhere_each_time(monkeypatch):
    def stuck(sequence):
        if np.isinf(sequence.ledger.distance).any():
            sequence.first_success(50)
            sequence.sparsify(20)

    result = search_with(monkeypatch, stuck)
    assert result.verdict == "inconclusive" and "restart" in failed(result)
