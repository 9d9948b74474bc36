"""Models and weights as users bring them. Numbers are those of the list of user cases."""

import argparse
import random
from collections import namedtuple
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from problems import affine, assert_points_hold, convnet, exact_affine_distances, labelled, opaque, seeded
from torch import nn

import advfrontier as af
from tests.data.test_cases_of_data import EXACT, MODEL, X, Y, assert_exact


def test_6_dropout_is_turned_off_and_dependence_on_the_batch_is_refused():
    result = af.evaluate(nn.Sequential(nn.Dropout(), affine(3)).train(), (X, Y), "l2")
    assert_exact(result)
    assert "training mode" in result.warnings[0]
    with pytest.raises(af.InputError, match="depend on the other samples in the batch"):
        af.evaluate(nn.Sequential(affine(3), nn.BatchNorm1d(3, track_running_stats=False)), (X, Y))


@pytest.mark.parametrize(
    ("model", "output", "named"),
    [
        (lambda x: (x.view(-1, 2, 3, 4), MODEL(x), MODEL(x).argmax(1)), None, "1"),
        (lambda x: {"features": x, "logits": MODEL(x)}, None, "logits"),
        (lambda x: SimpleNamespace(logits=MODEL(x)), None, "logits"),
        (lambda x: namedtuple("Out", "main aux")(MODEL(x), -MODEL(x)), "main", "main"),
        (lambda x: [x, {"head": MODEL(x)}], "1.head", "1.head"),
    ],
)
def test_7_the_scores_are_found_among_other_outputs(model, output, named):
    result = af.evaluate(model, (X, Y), "l2", output=output)
    assert_exact(result)
    assert f"from output {named}." in result.facts[0]


def test_7_two_candidates_are_listed():
    with pytest.raises(af.InputError, match=r"tuple with 0 \(16, 3\), 1 \(16, 24\).*--output"):
        af.evaluate(lambda x: (MODEL(x), x), (X, Y))


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: 1000 * z,
        lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
    ],
)
@pytest.mark.sampled(3)
def test_8_probabilities_and_scale_give_a_networks_plain_curve(head, problem):
    model, data = problem
    plain, other = (af.evaluate(one, data, ["linf", "l2"]) for one in (model, lambda x: head(model(x))))
    for norm in plain.norms:
        assert other.distances(norm).mean() == pytest.approx(plain.distances(norm).mean(), rel=0.01)


@pytest.mark.parametrize("head", [lambda z: (1e3 * z).softmax(1), lambda z: (30 * z[:, :2].diff()).sigmoid()])
def test_8_saturated_probabilities_that_cannot_be_seen_into_are_inconclusive(head):
    with pytest.warns(RuntimeWarning):
        result = af.evaluate(opaque(lambda x: head(MODEL(x))), (X, Y % 2), "l2", budget=100, remedies=False)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("head", "threshold"),
    [
        (lambda z: z, None),
        (lambda z: z[:, 0].sigmoid(), None),
        (lambda z: z + 3, 3),
        (lambda z: (z + np.log(4)).sigmoid(), 0.8),
    ],
)
def test_9_one_output_is_two_classes(head, threshold):
    pair = affine(2)
    x, y = labelled(pair, (24,), 12)
    result = af.evaluate(lambda x: head(pair(x).diff()), (x, y), threshold=threshold, budget=500)
    for norm in result.norms:
        np.testing.assert_allclose(
            result.distances(norm), exact_affine_distances(pair, x, y, norm), rtol=0.01
        )
    assert any("class 1 above" in fact for fact in result.facts)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(4, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3, bias=False)

    def forward(self, x):
        states = self.cell(x.view(-1, 6, 4))[0].mean(1) - self.cell(torch.full_like(x, 0.5).view(-1, 6, 4))[
            0
        ].mean(1)
        return 10 * self.head(states)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_10_the_autograd_context_changes_nothing(context):
    model = seeded(Recurrent)
    expected = af.evaluate(model, X, "l2", budget=100, labels="model").distances("l2")
    assert np.isfinite(expected).all()
    with context():
        found = af.evaluate(model, X.clone(), "l2", budget=100, labels="model").distances("l2")
        built_inside = af.evaluate(affine(3), (X.clone(), Y.clone()), "l2")
    assert_exact(built_inside)
    assert built_inside.warnings == built_inside.facts == []
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: MODEL((x * 255).round() / 255),
        lambda x: MODEL(torch.from_numpy(x.detach().numpy())),
    ],
)
def test_11_a_fragile_model_behind_a_mask_that_stays_comes_out_fragile(model):
    model = opaque(model)
    result = af.evaluate(model, (X, Y), "l2", budget=2000)
    assert "gradient is zero or missing for 16 of 16" in result.warnings[0]
    assert result.distances("l2").mean() == pytest.approx(EXACT["l2"].mean(), rel=0.03)
    with pytest.raises(af.InputError, match="fmn needs gradients"):
        af.evaluate(model, (X, Y), "l2", solver="fmn")


def test_11_a_straight_through_backward_pass_is_accepted():
    result = af.evaluate(lambda x: MODEL(x + ((x * 255).round() / 255 - x).detach()), (X, Y), "l2")
    assert result.findings == [] and result.distances("l2").mean() == pytest.approx(
        EXACT["l2"].mean(), rel=0.02
    )


@pytest.mark.parametrize(
    ("dtype", "slack"), [(torch.float64, 0.005), (torch.float16, 0.03), (torch.bfloat16, 0.2)]
)
def test_12_points_hold_in_the_models_own_precision(dtype, slack):
    model = affine(3).to(dtype)
    result = af.evaluate(model, (X, Y), "l2")
    assert result.adversarials("l2").dtype == np.float32
    assert result.distances("l2").mean() == pytest.approx(EXACT["l2"].mean(), rel=slack)
    assert_points_hold(result, lambda x: model(x.to(dtype)).float(), X, Y)


def test_13_a_random_model_without_gradients_never_passes_as_robust():
    weight, bias = MODEL.weight.detach().numpy(), MODEL.bias.detach().numpy()
    with pytest.warns(RuntimeWarning, match="is random and gives no gradient"):
        result = af.evaluate(
            lambda x: np.random.normal(x, 0.02) @ weight.T + bias,
            (X.numpy()[:4], Y[:4]),
            "l2",
            budget=100,
            remedies=False,
        )
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
def test_14_nothing_of_the_callers_changes_even_after_an_exception(problem, failure):
    model, (x, y) = problem
    model.train()[4].eval()
    model(x).sum().backward()
    calls = []

    def hook(*_):
        calls.append(random.random() + np.random.random() + torch.rand(1))
        if failure and len(calls) > 25:
            raise failure

    def state():
        tensors = [
            x,
            y,
            torch.get_rng_state(),
            *model.state_dict().values(),
            *(p.grad for p in model.parameters()),
        ]
        flags = (
            [part.training for part in model.modules()],
            torch.is_grad_enabled(),
            torch.backends.cudnn.enabled,
        )
        generators = random.getstate(), [np.ravel(part).tolist() for part in np.random.get_state()]
        return [tensor.numpy().tobytes() for tensor in tensors], flags, generators, torch.get_default_dtype()

    model.register_forward_hook(hook)
    loader, before = (
        torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 5, shuffle=True),
        deepcopy(state()),
    )
    if failure:
        with pytest.raises((KeyboardInterrupt, af.ModelError)):
            af.evaluate(model, loader, budget=100)
    else:
        af.evaluate(model, loader, budget=100)
    assert len(calls) > 25 and state() == before


STATE = affine(3).state_dict()


@pytest.fixture
def with_weights(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(24, 3)")

    def run(stored, **options):
        path = tmp_path / "weights.bin"
        path.write_bytes(stored) if isinstance(stored, bytes) else torch.save(stored, path)
        return af.evaluate(f"{tmp_path}/net.py:build", (X, Y), "l2", budget=200, weights=path, **options)

    return run


@pytest.mark.parametrize(
    "stored",
    [
        safetensors.torch.save(STATE),
        {"epoch": 3, "state_dict": {f"module._orig_mod.{key}": value for key, value in STATE.items()}},
    ],
    ids=["safetensors", "nested"],
)
def test_25_weights_load_from_wrappers_and_checkpoints(with_weights, stored):
    assert_exact(with_weights(stored))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (
            {"weight": STATE["weight"].T, "extra": STATE["bias"]},
            r"bias is missing; extra is not .*; weight has shape \(24, 3\)",
        ),
        ({"model": STATE, "ema": STATE}, "several sets .* model, ema"),
        ({"model": STATE, "args": argparse.Namespace()}, "--allow-pickle"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "an HTML page, not weights"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (safetensors.torch.save(STATE)[:-9], "not a complete file"),
    ],
    ids=["mismatch", "two", "pickle", "html", "lfs", "cut"],
)
def test_25_weights_that_do_not_fit_wholly_are_refused(with_weights, stored, cause):
    with pytest.raises(af.InputError, match=cause):
        with_weights(stored)


def test_25_pickles_load_on_request_alone(with_weights, tmp_path):
    assert_exact(with_weights({"model": STATE, "args": argparse.Namespace()}, allow_pickle=True))
    torch.save(affine(3), tmp_path / "whole.pt")
    (tmp_path / "model.joblib").write_bytes(b"never read")
    for name in ("whole.pt", "model.joblib"):
        with pytest.raises(af.InputError, match="--allow-pickle"):
            af.evaluate(tmp_path / name, (X, Y))
    assert_exact(af.evaluate(tmp_path / "whole.pt", (X, Y), "l2", allow_pickle=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["script", "export", "export of one size"])
@pytest.mark.sampled(2)
def test_saved_torch_programs_give_the_modules_curve(problem, tmp_path, form):
    _, (x, y) = problem
    if form == "script":
        torch.jit.script(convnet()).save(path := tmp_path / "net.pt")
    else:
        free = ({0: torch.export.Dim("batch")},) if form == "export" else None
        torch.export.save(
            torch.export.export(convnet(), (x[:8],), dynamic_shapes=free), path := tmp_path / "net.pt2"
        )
    result, plain = (
        af.evaluate(model, (x, y), "l2", solver="ddn", budget=200, allow_pickle=True)
        for model in (path, convnet())
    )
    assert result.distances("l2").mean() == pytest.approx(plain.distances("l2").mean(), rel=0.01)
    assert_points_hold(result, convnet(), x, y)
