"""An attack that could not work must never make a model look robust."""

import numpy as np
import pytest
import torch
from problems import affine, assert_points_hold, exact_affine_distances, labelled, opaque
from torch import nn
from torch.utils.checkpoint import checkpoint

import advfrontier as af

MODEL = affine(3)
X, Y = labelled(MODEL, (24,), 10)
BOTH = pytest.mark.parametrize(
    "settings", [{"solver": "fmn", "budget": 200}, {"budget": 200}], ids=["fmn", "race"]
)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: MODEL(x + 0.01 * torch.randn_like(x) - x.mean(0)), "other samples in the batch"),
        (lambda x: MODEL(x).squeeze().log_softmax(1), "any batch size"),
        (lambda x: MODEL(x - x.mean(0)), "other samples in the batch"),
        (lambda x: MODEL(x) * torch.nan, "NaN or infinite"),
        (lambda x: MODEL(x)[:, 0], "the model has 2 outputs"),
        (lambda x: MODEL(x).T, "one row of scores"),
        (nn.Linear(5, 3), r"batch of shape \(16, 24\)"),
        (nn.Linear, "instance of torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_be_attacked_is_refused_before_the_run(model, cause, tmp_path):
    with pytest.raises(af.InputError, match=cause):
        af.evaluate(model, (X, Y), "l2", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@BOTH
def test_nan_around_one_sample_is_its_error_alone(settings):
    def model(x):
        gap = (x - X[9]).abs().amax(1, keepdim=True)
        others = (x[:, None] - X[None, :9]).norm(dim=2).amin(1, keepdim=True) < 0.9
        return MODEL(x) * torch.where((gap == 0) | others, 1, torch.nan)

    with pytest.warns(RuntimeWarning, match="first: sample 9"):
        result = af.evaluate(model, (X, Y), "l2", **settings)
    assert result.statuses("l2").tolist() == ["broken"] * 9 + ["error"]
    assert np.isnan(result.distances("l2")[9])
    assert result.robust_accuracy("l2", 0) == 0.9


@BOTH
def test_a_sample_that_never_gets_a_gradient_is_an_error(settings):
    x = torch.cat([X, torch.zeros(1, 24)])

    def model(batch):
        elsewhere = torch.tensor([50.0, 0, 0])
        near_data = (batch[:, None] - X[None]).norm(dim=2).amin(1, keepdim=True) < 0.7
        return torch.where(near_data, MODEL(batch), elsewhere)

    with pytest.warns(RuntimeWarning, match="sample 10"):
        result = af.evaluate(opaque(model), (x, torch.cat([Y, torch.tensor([0])])), "l2", **settings)
    assert result.statuses("l2")[10] == "error"
    assert result.robust_accuracy("l2", 5) == 0


@BOTH
def test_a_model_that_truly_cannot_be_fooled_is_unbroken(settings):
    with pytest.warns(RuntimeWarning, match="not broken at any radius"):
        result = af.evaluate(lambda x: MODEL(x) + torch.tensor([99.0, 0, 0]), (X, 0 * Y), **settings)
    for norm in result.norms:
        assert set(result.statuses(norm)) == {"unbroken"} and np.isposinf(result.distances(norm)).all()
        assert result.robust_accuracy(norm, 24) == 1
        assert any(warning.startswith(f"{norm}: 10 samples were not broken") for warning in result.warnings)
        np.testing.assert_array_equal(result.adversarials(norm), X)


def differing_when_verified(shift):
    """Like a fast copy that agrees on the calibration batch and drifts near the boundary."""

    def model(x):
        logits = MODEL(x)
        if torch.is_grad_enabled() or len(x) != 10:
            return logits
        return logits + shift * nn.functional.one_hot(Y, 3)

    return model


def test_a_point_that_fails_verification_is_moved_out_until_it_holds():
    result = af.evaluate(differing_when_verified(1e-3), (X, Y), "l2", solver="fmn")
    assert result.overhead["verification"] > 10
    assert (result.distances("l2") > af.evaluate(MODEL, (X, Y), "l2", solver="fmn").distances("l2")).all()
    assert_points_hold(result, MODEL, X, Y)


def test_a_point_that_never_verifies_is_an_error_and_not_a_distance():
    with pytest.warns(RuntimeWarning, match="10 of 10 samples"):
        result = af.evaluate(differing_when_verified(1e3), (X, Y), "l2", solver="fmn", budget=100)
    assert np.isnan(result.distances("l2")).all() and result.robust_accuracy("l2", 0) == 0


def test_a_point_that_verifies_only_outside_the_focus_is_not_robustness(monkeypatch):
    monkeypatch.setattr("advfrontier.engine.verification._STRETCHES", (0.1,))
    with pytest.warns(RuntimeWarning, match="ended in an error"):
        result = af.evaluate(MODEL, (X, Y), "l2", solver="apgd-t", eps=1.0)
    assert exact_affine_distances(MODEL, X, Y, "l2").max() < 1 and result.robust_accuracy("l2", 1) == 0


def overwriting(x):
    return MODEL(x.sub_(0.5).add_(0.5))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 1000 * MODEL(x),
        lambda x: MODEL(x) / 1000,
        lambda x: MODEL(x).softmax(1),
        lambda x: MODEL(x).squeeze(),
        lambda x: nn.functional.pad(MODEL(x), (0, 1), value=-1e9),
        lambda x: nn.functional.pad(MODEL(x), (0, 2), value=-torch.inf),
        lambda x: checkpoint(lambda b: MODEL((b + 1).relu() - 1), x, use_reentrant=False),
        overwriting,
        affine(3).double(),
    ],
)
def test_equivalent_models_give_the_exact_distances(model):
    result = af.evaluate(model, (X, Y), ["l1", "l2", "linf"])
    for norm in result.norms:
        np.testing.assert_allclose(
            result.distances(norm), exact_affine_distances(MODEL, X, Y, norm), rtol=5e-3
        )


def test_the_callers_model_tensors_and_random_state_are_left_alone(problem):
    model, (x, y) = problem
    expected = af.evaluate(model, (x, y), "l2", budget=100).distances("l2")
    model.train()[1].eval()
    state, inputs = {k: v.clone() for k, v in model.state_dict().items()}, x.clone()
    random_states = torch.get_rng_state(), np.random.get_state()[1].copy()
    with torch.inference_mode():
        result = af.evaluate(model, (x.clone(), y), "l2", budget=100)
    np.testing.assert_array_equal(result.distances("l2"), expected)
    assert "training mode" in result.warnings[0]
    assert [part.training for part in model] == [True, False] + [True] * 7
    assert all(torch.equal(state[k], v) and v.is_contiguous() for k, v in model.state_dict().items())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert torch.equal(x, inputs) and torch.equal(torch.get_rng_state(), random_states[0])
    np.testing.assert_array_equal(np.random.get_state()[1], random_states[1])


class KnowsItsMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.shift = affine(3), 1.0

    def train(self, mode=True):
        self.shift = float(mode)
        return super().train(mode)

    def forward(self, x):
        return self.model(x - self.shift)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("build", [KnowsItsMode, lambda: torch.jit.freeze(torch.jit.script(affine(3)))])
def test_evaluation_mode_is_set_as_the_model_defines_it(build):
    model = build()
    distances = af.evaluate(model, (X, Y), "l2").distances("l2")
    np.testing.assert_allclose(distances, exact_affine_distances(MODEL, X, Y, "l2"), rtol=5e-3)
    assert getattr(model, "shift", 1) == 1
