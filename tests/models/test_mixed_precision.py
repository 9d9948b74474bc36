import json

import numpy as np
import pytest
import torch
from problems import NORMS, affine, assert_points_hold, convnet, exact_affine_distances, labelled
from torch import nn

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.evaluation import check_request, run_evaluation
from advfrontier.engine.preparation import Request
from advfrontier.errors import InputError
from advfrontier.models import fast_copy
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import MixedPrecision
from advfrontier.runs.merging import merge_parts
from tests.models.test_devices import needs_cuda

USED, DECLINED = "The search took its steps in", "Mixed precision was not used"
HOPELESS = MixedPrecision(dtype="bfloat16", slack=6)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def says(result, words):
    return any(words in warning for warning in result.warnings)


def searched(folder, model, data, norms, budget, solver=None, mixed=True):
    """Without the checks and their remedies, which would hide a loose search."""
    request = Request(model, data, norms, budget, solver=solver, options=Options(mixed_precision=mixed))
    run_evaluation(request, RunFolder(folder))
    return af.load(folder)


def confident(model, shape, count):
    """The samples farthest from a boundary, which 8 bits of mantissa can resolve."""
    x, y = labelled(model, shape, 200)
    chosen = model(x).topk(2).values.diff().view(-1).argsort()[:count]
    return x[chosen], y[chosen]


@on_each_device
def test_it_finds_the_exact_distances_and_says_that_it_was_used(device, tmp_path):
    model = affine(4)
    x, y = confident(model, (24,), 6)
    result = searched(tmp_path, affine(4).to(device), (x, y), NORMS, 200)
    for norm in NORMS:
        ratios = result.distances(norm) / exact_affine_distances(model, x, y, norm)
        assert ratios.min() >= 1 and np.median(ratios) <= 1.005
    assert_points_hold(result, model, x, y)
    assert says(result, USED) and not result.findings


@on_each_device
def test_a_solver_that_ends_on_a_step_gets_its_slack_back(device, tmp_path):
    model = affine(2)
    x, y = confident(model, (24,), 6)
    result = searched(tmp_path, affine(2).to(device), (x, y), "l2", 200, "fmn")
    ratios = result.distances("l2") / exact_affine_distances(model, x, y, "l2")
    assert says(result, USED) and ratios.min() >= 1 and ratios.max() <= 1.002


@on_each_device
def test_a_folded_strided_network_is_searched_in_it(device, tmp_path):
    model = convnet()
    x, y = confident(model, (3, 8, 8), 4)
    result = searched(tmp_path, convnet().to(device), (x, y), "linf", 100)
    assert says(result, USED)
    assert_points_hold(result, model, x, y)


def test_a_run_keeps_the_precision_that_it_began_in(tmp_path):
    model = affine(4)
    data = confident(model, (24,), 4)

    def run(folder, budget, mixed):
        return searched(tmp_path / folder, model, data, "l1", budget, "fmn", mixed)

    run("asked", 20, True), run("silent", 20, True), run("full", 20, False)
    asked, silent, full = run("asked", 40, True), run("silent", 40, False), run("full", 40, True)
    np.testing.assert_array_equal(asked.adversarials("l1"), silent.adversarials("l1"))
    assert says(silent, USED) and says(full, DECLINED)
    stored = json.loads((tmp_path / "silent" / "manifest.json").read_text())["layout"]["mixed_precision"]
    assert stored["dtype"] == "bfloat16" and stored["slack"] > 0


def test_workers_repeat_it(fake_backend):
    data = confident(affine(4), (24,), 4)
    here, there = (
        af.evaluate(affine(4), data, "l2", budget=100, mixed_precision=True, workers=count)
        for count in (None, 2)
    )
    assert says(there, USED)
    np.testing.assert_array_equal(here.adversarials("l2"), there.adversarials("l2"))


def test_parts_in_different_precisions_are_not_merged(tmp_path):
    data, parts = confident(affine(4), (24,), 4), [RunFolder(tmp_path / name) for name in "01"]
    for index, folder in enumerate(parts):
        options = Options(mixed_precision=bool(index))
        request = Request(affine(4), data, "l2", 20, solver="fmn", options=options, shard=f"{index}/2")
        run_evaluation(request, folder)
    with pytest.raises(InputError, match="the search's precision"):
        merge_parts(parts, RunFolder(tmp_path / "merged"))


def test_l0_is_searched_in_full_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_copy, "mixed_precision_for", lambda *_: HOPELESS)
    model = affine(4)
    x, y = labelled(model, (24,), 6)
    result = searched(tmp_path, model, (x, y), "l0", 100)
    np.testing.assert_array_equal(result.distances("l0"), exact_affine_distances(model, x, y, "l0"))


def with_a_large_offset():
    model = affine(4)
    model.bias.data += 1000
    return model


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.01 * torch.randn_like(x))


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (with_a_large_offset, {"solver": "fmn"}),
        (lambda: affine(4).double(), {"solver": "fmn"}),
        (lambda: Noisy(affine(4)).eval(), {"solver": "fmn"}),
        (lambda: affine(4), {"solver": "pgd", "focus": 0.1}),
    ],
)
def test_it_is_declined_where_it_would_mislead_or_do_nothing(build, settings):
    data = confident(affine(4), (24,), 2)
    manifest = check_request(Request(build(), data, "l2", options=Options(mixed_precision=True), **settings))
    assert manifest.layout.mixed_precision is None and any(DECLINED in note for note in manifest.notes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.challenged
def test_the_checks_run_in_full_precision_and_catch_what_it_lost(monkeypatch):
    monkeypatch.setattr(fast_copy, "mixed_precision_for", lambda *_: HOPELESS)
    model = affine(4)
    x, y = labelled(model, (24,), 6)
    loose = af.evaluate(model, (x, y), "l1", solver="fmn", budget=100, mixed_precision=True)
    assert np.mean(loose.distances("l1") / exact_affine_distances(model, x, y, "l1")) > 1.3
    assert "more-steps" in [finding.check for finding in loose.findings]
