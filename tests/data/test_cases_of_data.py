"""Inputs, labels and constraints as users bring them. Numbers are those of the list of user cases."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from problems import NORMS, affine, assert_points_hold, exact_affine_distances, labelled, sizes
from torch import nn

import advfrontier as af

MODEL = affine(3)
X, Y = labelled(MODEL, (24,), 12)
EXACT = {norm: exact_affine_distances(MODEL, X, Y, norm) for norm in NORMS}
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)
IMAGES = X.view(-1, 3, 2, 4)


def flat(x):
    return MODEL(x.flatten(1))


def assert_exact(result, unit=1):
    for norm in result.norms:
        np.testing.assert_allclose(
            result.distances(norm), EXACT[norm] * (1 if norm == "l0" else unit), rtol=0.01
        )


@pytest.mark.parametrize(
    ("model", "x", "options", "unit"),
    [
        (lambda x: flat(x / 255), X * 255, {"bounds": "0,255"}, 255),
        (lambda x: flat((x + 1) / 2), 2 * X - 1, {"bounds": (-1, 1)}, 2),
        (lambda x: flat(x * 1e3), X / 1e3, {"bounds": (0, 1e-3)}, 1e-3),
        (lambda x: flat(x * STD + MEAN), IMAGES, {"mean": "0.4,0.5,0.6", "std": STD}, 1),
        (lambda x: flat(x + MEAN), IMAGES - MEAN, {"bounds": "-0.4,-0.5,-0.6:0.6,0.5,0.4"}, 1),
        (
            lambda x: flat(x - torch.arange(24)),
            X + torch.arange(24),
            {"bounds": (range(24), range(1, 25))},
            1,
        ),
    ],
)
def test_1_one_problem_in_any_scale_gives_the_exact_distances(model, x, options, unit):
    assert_exact(af.evaluate(model, (x, Y), budget=500, **options), unit)


def test_1_bytes_are_themselves_under_declared_bounds_and_an_extension_keeps_the_unit(tmp_path):
    x = (X * 255).to(torch.uint8)
    options = {"bounds": (0, 255), "out": tmp_path, "solver": "ddn", "trajectories": True}
    af.evaluate(lambda x: MODEL(x / 255), (x, Y), budget=100, **options)
    result = af.evaluate(lambda x: MODEL(x / 255), (x, Y), budget=400, **options)
    expected = 255 * af.evaluate(MODEL, (x, Y), solver="ddn", budget=400).distances("l2")
    np.testing.assert_allclose(
        [result.distances("l2"), result.trajectories("l2")["ddn"][:, -1]], [expected] * 2, rtol=0.01
    )


def test_1_without_bounds_the_distance_is_that_to_the_plane():
    logits, weight = MODEL(X).detach(), MODEL.weight.detach()
    planes = (logits.gather(1, Y[:, None]) - logits) / (weight[Y][:, None] - weight).norm(dim=2)
    found = af.evaluate(MODEL, (X, Y), "l2", bounds="none").distances("l2")
    np.testing.assert_allclose(found, planes.nan_to_num(np.inf).amin(1), rtol=0.01)


def test_1_data_is_never_clipped_and_a_missed_accuracy_stops_the_run(tmp_path):
    with pytest.raises(af.InputError, match=r"span -1\.\d+\.\.2\.\d+.*standardised.*--mean and --std"):
        af.evaluate(flat, ((IMAGES - MEAN) / STD, Y))
    with pytest.raises(af.InputError, match=r"Clean accuracy is 0\.0% .* 95\.0% was expected"):
        af.evaluate(MODEL, (X, (Y + 1) % 3), expect_accuracy=0.95, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert af.evaluate(MODEL, (X, Y), "l2", budget=100, expect_accuracy=0.95).clean_accuracy == 1


def test_2_the_pipeline_is_recorded_and_resolutions_are_not_ranked_together(command, tmp_path):
    for k in range(2):
        (tmp_path / f"images/{k}").mkdir(parents=True)
        Image.new("RGB", (30 + k, 20), (100 + 60 * k,) * 3).save(tmp_path / f"images/{k}/a.png")
    for size in (4, 8):
        options = {"size": size, "out": tmp_path / str(size), "budget": 100}
        result = af.evaluate(lambda x: x.mean((1, 2, 3)) - 0.5, tmp_path / "images", "l2", **options)
        assert result.distances("l2") == pytest.approx(np.array([27.5, 32.5]) / 255 * size * 3**0.5, rel=0.01)
    assert (
        "cropped to (3, 8, 8)" in json.loads((tmp_path / "8/manifest.json").read_text())["preprocessing"][0]
    )
    command("export", tmp_path / "8", "--clean", "--out", tmp_path / "points.npz")
    with np.load(tmp_path / "points.npz") as stored:
        assert sizes(stored["l2"] - stored["clean"], "l2") == pytest.approx(result.distances("l2"))
    with pytest.raises(af.InputError, match="shape of a sample"):
        af.rank([tmp_path / "4", tmp_path / "8"])


@pytest.mark.parametrize("shape", [(2, 12), (1, 4, 6), (2, 1, 3, 4)])
def test_3_any_shape_gives_the_exact_distances_and_no_batch_is_empty(shape):
    def model(x):
        assert len(x)
        return flat(x).squeeze()

    assert_exact(af.evaluate(model, (X.T.contiguous().T.reshape(-1, *shape), Y), budget=500))


@pytest.mark.parametrize("last", [False, True])
def test_3_l0_counts_pixels_on_request(last):
    linear = affine(2, features=60)
    x, y = labelled(linear, (60,), 12)
    gradients = ((linear.weight[1] - linear.weight[0]) * (1 - 2 * y[:, None])).detach()
    gains = (
        (gradients * ((gradients > 0).float() - x))
        .view(12, *((20, 3) if last else (3, 20)))
        .sum(2 if last else 1)
    )
    margins = linear(x).detach().diff().abs()
    expected = (gains.sort(descending=True).values.cumsum(1) < margins).sum(1) + 1
    images = x.view(12, *((5, 4, 3) if last else (3, 5, 4)))
    result = af.evaluate(lambda x: linear(x.flatten(1)), (images, y), "l0", l0="pixels")
    changed = (result.adversarials("l0") != images.numpy()).any(3 if last else 1).sum((1, 2))
    assert result.distances("l0").tolist() == expected.tolist() == changed.tolist()


def test_3_a_failing_first_pass_suggests_the_channel_order():
    with pytest.raises(af.InputError, match=r"float32 batch of shape \(4, 8, 8, 3\).*channels first"):
        af.evaluate(nn.Conv2d(3, 2, 8), (torch.rand(2, 8, 8, 3), [0, 1]))


def test_4_forms_of_two_class_labels_agree_and_the_models_own_are_called_stability():
    model = affine(2)
    x, y = labelled(model, (24,), 12)
    forms = y, y.bool(), y[:, None].float(), torch.eye(2)[y], np.array(["ham", "spam"])[y]
    results = [af.evaluate(model, (x, form), "l2", budget=100) for form in forms]
    results.append(af.evaluate(model, x, "l2", budget=100, labels="model"))
    assert all(np.array_equal(result.distances("l2"), results[0].distances("l2")) for result in results)
    assert "stability, not accuracy" in results[-1].warnings[0]
    with pytest.raises(af.InputError, match="no labels"):
        af.evaluate(model, x)


SCHEMA = {
    "names": ["age", "income", "children", "red", "green", "blue"],
    "columns": {
        "age": {"immutable": True},
        "income": {"range": [0, 9e4], "scale": 1e4},
        "children": {"range": [0, 6], "scale": 2, "integer": True},
    },
    "one_hot": [["red", "green", "blue"]],
}
WEIGHTS = np.array([0.05, 1e-4, 0.7, 0, 1.9, -1.0])


def least_valid_change(row, norm):
    """By trying every number of children and every colour, and then solving for the income."""
    margin, found = WEIGHTS @ row - 9, []
    for children, colour in product(range(7), np.eye(3)):
        point = np.array([*row[:2], children, *colour])
        if (rest := WEIGHTS @ point - 9) * margin > 0:
            point[1] -= rest / WEIGHTS[1]
        if 0 <= point[1] <= 9e4:
            found.append(sizes([(point - row) / [1, 1e4, 2, 1, 1, 1]], norm)[0])
    return min(found)


@pytest.mark.parametrize("gradients", [True, False])
def test_5_every_point_obeys_the_schema_at_the_least_valid_distance(gradients):
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [
            rng.uniform(20, 70, 16),
            rng.uniform(1e4, 8e4, 16),
            rng.integers(0, 7, 16),
            np.eye(3)[rng.integers(0, 3, 16)],
        ]
    )
    weights = torch.tensor(WEIGHTS).float() if gradients else WEIGHTS
    result = af.evaluate(lambda x: x @ weights - 9, (x, x @ WEIGHTS > 9), schema=SCHEMA, budget=1000)
    for norm in NORMS:
        points, ratios = (
            result.adversarials(norm),
            result.distances(norm) / [least_valid_change(row, norm) for row in x],
        )
        assert np.array_equal(points[:, 0], x[:, 0]) and np.all((points @ WEIGHTS > 9) != (x @ WEIGHTS > 9))
        assert set(points[:, 2]) <= set(range(7)) and 0 <= points[:, 1].min() <= points[:, 1].max() <= 9e4
        assert np.array_equal(np.sort(points[:, 3:]), [[0, 0, 1]] * 16)
        assert sizes((points - x) / [1, 1e4, 2, 1, 1, 1], norm) == pytest.approx(
            result.distances(norm), rel=1e-3
        )
        assert ratios.min() > 1 - 1e-5 and ratios.mean() < 1.02


@pytest.mark.parametrize(
    ("schema", "options", "cause"),
    [
        ({"columns": {"0": {"integer": True}}}, {}, "Sample 0 has .* whole"),
        ({"columns": {"3": {"range": [0, 0.01]}}}, {}, "outside its range"),
        ({"one_hot": [[0, 1]]}, {}, "one 1 and otherwise 0"),
        ({"columns": {"age": {}}}, {}, "Unknown column"),
        ({"columns": {"0": {"monotone": True}}}, {}, "monotone"),
        ({"default": {"immutable": True}}, {}, "No feature may change"),
        ({}, {"eight_bit": True}, "for images"),
    ],
)
def test_5_a_constraint_that_cannot_be_kept_is_refused(schema, options, cause):
    with pytest.raises(af.InputError, match=cause):
        af.evaluate(MODEL, (X, Y), schema=schema, **options)


def test_5_runs_in_different_domains_are_neither_ranked_nor_resumed(tmp_path):
    plain = af.evaluate(MODEL, (X, Y), "l2", budget=100, out=tmp_path)
    assert_points_hold(plain, MODEL, X, Y)
    with pytest.raises(af.InputError, match=r"the domain's low, unit \(0\.\.1.*; and -1\.\.1"):
        af.evaluate(MODEL, (X, Y), "l2", budget=100, out=tmp_path, bounds=(-1, 1))
    with pytest.raises(af.InputError, match="differ in the domain's low"):
        af.rank([plain, af.evaluate(MODEL, (X, Y), "l2", budget=100, bounds=(-1, 1))])
