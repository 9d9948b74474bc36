"""The contract that every solver keeps, on problems whose optimum is known."""

import json

import numpy as np
import pytest
import torch
from problems import NORMS, affine, assert_points_hold, exact_affine_distances, labelled

import advfrontier as af
from advfrontier.models.classifier import Classifier
from advfrontier.solvers import losses
from advfrontier.solvers.catalogue import SOLVERS
from advfrontier.solvers.oracle import Scores

PAIRS = [(solver, norm) for solver, recipe in SOLVERS.items() for norm in recipe.by_norm]


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize(("solver", "norm"), PAIRS)
@pytest.mark.sampled(2)
def test_a_solver_comes_near_the_exact_distance_and_never_below(solver, norm, classes):
    model = affine(classes)
    x, y = labelled(model, (24,), 16)
    result = af.evaluate(model, (x, y), norm, solver=solver)
    ratios = result.distances(norm) / exact_affine_distances(model, x, y, norm)
    assert ratios.min() >= 1
    assert np.median(ratios) <= (1.08 if classes == 2 else 1.25)
    assert_points_hold(result, model, x, y)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.sampled(4)
def test_the_12k_tier_is_within_one_percent_of_the_exact_distance(norm, classes):
    model = affine(classes, features=64)
    x, y = labelled(model, (64,), 24)
    result = af.evaluate(model, (x, y), norm, ensemble="paper", budget="12k")
    ratios = result.distances(norm) / exact_affine_distances(model, x, y, norm)
    assert ratios.min() >= 1
    assert ratios.mean() <= (1.05 if norm == "l0" else 1.01)
    assert result.queries(norm).max() == 12000


def one_run(path, norm, **run):
    runs = {norm: [{**run, "queries": [1000]}]}
    document = {"format": "advfrontier-ensemble", "version": 1, "name": "one", "tiers": [1000], "norms": runs}
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(("solver", "norm"), PAIRS)
def test_a_guided_run_reaches_a_class_that_the_base_run_overlooks(solver, norm, tmp_path):
    def model(x):
        """Class 1 is likeliest but far; class 2 is unlikely, and passes class 0 when x[0] reaches 0.7."""
        true = 0 * x[:, 0]
        return torch.stack([true, 0.1 * (x[:, 1:].sum(1) - 6.5), 10 * (x[:, 0] - 0.7), true - 50], 1)

    data = np.full((1, 8), 0.5, np.float32), [0]
    guided = af.evaluate(
        model, data, norm, ensemble=one_run(tmp_path / "e.json", norm, solver=solver, target=2)
    )
    assert guided.distances(norm)[0] == pytest.approx(1 if norm == "l0" else 0.2, rel=0.06)


@pytest.mark.parametrize(("solver", "norm"), [pair for pair in PAIRS if SOLVERS[pair[0]].restarts])
def test_a_restart_depends_on_the_seed_and_the_sample_but_not_on_the_batch(
    solver, norm, tmp_path, monkeypatch
):
    model = affine(4)
    x, y = labelled(model, (24,), 6)
    ensemble = one_run(tmp_path / "e.json", norm, solver=solver, restart=1)

    once = Classifier._once

    def starts(labels, seed):
        seen = []

        def watched(self, points, forward):
            if points.requires_grad:
                seen.append(points.detach().clone())
            return once(self, points, forward)

        monkeypatch.setattr(Classifier, "_once", watched)
        af.evaluate(model, (x, labels), norm, ensemble=ensemble, budget=20, seed=seed)
        return seen[-10]  # the first of the ten steps that the budget pays for

    together = starts(y, seed=0)
    alone = starts(torch.cat([(y[:5] + 1) % 4, y[5:]]), seed=0)
    assert len(together) == 6 and len(alone) == 1
    assert not torch.equal(together[-1], x[-1])
    torch.testing.assert_close(alone[0], together[-1])
    assert not torch.allclose(starts(y, seed=1)[-1], together[-1])


def scores_of(logits, target=None):
    """Class 0 is the true one."""
    hot = torch.zeros_like(logits).index_fill(1, torch.tensor(0), 1)
    wrong = logits.masked_fill(hot > 0, -torch.inf)
    best_wrong, rival = wrong.max(1, keepdim=True)
    targets = None if target is None else torch.full_like(rival, target)
    return Scores(logits, wrong, logits[:, :1], logits[:, :1] - best_wrong, rival, hot, targets)


DEFINITIONS = {
    (losses.margin, None): lambda z, top: z[0] - z[1:].max(),
    (losses.margin, 2): lambda z, top: z[0] - z[2],
    (losses.log_odds, None): lambda z, top: z[0] - z[1:].logsumexp(0),
    (losses.soft_margin, None): lambda z, top: (z[0] - z[1:].max()).exp().log1p(),
    (losses.logit_ratio, None): lambda z, top: (z[0] - z[1:].max()) / (top[0] - top[2]),
    (losses.logit_ratio, 2): lambda z, top: (z[0] - z[2]) / (top[0] - (top[2] + top[3]) / 2),
}


@pytest.mark.parametrize(("loss", "target"), DEFINITIONS)
@pytest.mark.parametrize("true", [5.0, 3.0, 1.0, -0.5, -3.0])
def test_a_loss_and_its_derivative_match_autograd_on_its_definition(loss, target, true):
    logits = torch.tensor([true, 4.0, 2.0, 0.0, -1.0], requires_grad=True)
    expected = DEFINITIONS[loss, target](logits, logits.sort(descending=True).values)
    (gradient,) = torch.autograd.grad(expected, logits)
    if (loss, target, true) == (losses.logit_ratio, None, 1.0):  # the plateau, where the margin takes over
        gradient = torch.tensor([1 / 3, -1 / 3, 0, 0, 0])
    value, derivative = loss(scores_of(logits.detach()[None], target))
    torch.testing.assert_close((value[0, 0], derivative[0]), (expected.detach(), gradient))
