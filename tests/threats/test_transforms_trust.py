"""The threats beyond norms on awkward models, goals and folders. None may pass for robustness."""

import shutil
import time
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from problems import Counted, Threshold, convnet, labelled, opaque
from pydantic import ValidationError
from torch import nn
from transforms_kit import attacked, opened, spec

from advfrontier.config.threats import TransformThreats
from advfrontier.engine.transforms import check, rebuild
from advfrontier.errors import InputError
from advfrontier.progress import Deadline, listening
from advfrontier.runs.store import Record
from advfrontier.runs.table import Status

FIRST_FILE = "000000000.safetensors"
STORED = Path(__file__).parents[1] / "stored" / "transform-1"
NEEDS = np.array([0.05, 0.1, 0.15, 0.3], np.float32)


def by_mean(x):
    """Class 1 once the mean passes a half."""
    lead = 20 * (x.flatten(1).mean(1, keepdim=True) - 0.5)
    return torch.cat([0 * lead, lead], 1)


def greys(needs=NEEDS):
    """Images that need so much more brightness."""
    return np.tile((0.5 - needs)[:, None, None, None], (1, 1, 4, 4)), np.zeros(len(needs), int)


def checks(outcome):
    return {finding.check for finding in outcome.findings}


def test_budgets_are_read_from_text_and_described():
    given = {"spatial": "", "flow": "0.02", "contrast": "20%", "patch": "1", "universal": {"linf": "4/255"}}
    described = [budget.describe() for budget in TransformThreats.model_validate(given).transforms().values()]
    assert described == [
        "30 degrees and 3 pixels",
        "0.02 of half the side",
        "x0.8 to x1.2",
        "1 by 1 pixel",
        "linf 4/255, fitted on the audited samples",
    ]
    jsonschema.validate(given | {"spatial": {}, "hue": 30}, TransformThreats.model_json_schema())


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("spatial", "3"),
        ("spatial", {"degrees": "0", "pixels": "0"}),
        ("hue", "181"),
        ("brightness", "0"),
        ("flow", "nan"),
        ("patch", "2.5"),
        ("recolour", {"points": "1000"}),
        ("composite", dict.fromkeys(["hue", "saturation", "brightness", "contrast"], "0")),
        ("universal", {"linf": "0.1", "l2": "1"}),
    ],
)
def test_a_budget_that_is_empty_or_absurd_is_refused(name, budget):
    with pytest.raises(ValidationError):
        spec(name, budget)


@pytest.mark.parametrize(
    ("name", "shape", "options", "cause"),
    [
        ("spatial", (12,), {}, "is for images"),
        ("flow", (1, 50), {}, "is for images"),
        ("brightness", (4, 4), {"schema": {"columns": {"0": {"immutable": True}}}}, "is a table"),
        ("hue", (1, 6, 6), {}, "these are grey"),
        ("composite", (6, 6), {}, "hue: 0"),
        ("recolour", (6, 6, 4), {}, "4 channels"),
        ("patch", (3, 4, 4), {}, "fewer pixels"),
        ("contrast", (3, 4, 4), {"bounds": "none"}, "Give its bounds"),
    ],
)
def test_a_threat_that_does_not_suit_the_data_is_refused(name, shape, options, cause):
    with (
        opened(by_mean, labelled(by_mean, shape, 4), **options) as problem,
        pytest.raises(InputError, match=cause),
    ):
        check(problem, name, spec(name))


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({}, 0.05),
        ({"target": 2}, 0.15),
        ({"top_k": 2}, 0.1),
        ({"abstain": 1}, 0.15),
        ({"abstain": 0.99}, 0.15 + np.log(99) / 100),
    ],
)
def test_the_goal_decides_what_breaks_a_sample(options, needed, tmp_path):
    def model(x):
        change = x.flatten(1).mean(1, keepdim=True) - 0.5
        return 100 * torch.cat([0 * change, change - 0.05, 2 * change - 0.2], 1)

    outcome = attacked(model, greys(np.float32([0.03, 0.05])), "brightness", 0.3, tmp_path, **options)
    np.testing.assert_allclose(outcome.strength, [needed + 0.03, needed + 0.05], atol=5e-4)


@pytest.mark.parametrize("answer", [lambda scores: scores, lambda scores: scores.argmax(1)])
def test_without_gradients_only_a_small_search_is_conclusive(answer, tmp_path):
    def model(x):
        return answer(by_mean(torch.as_tensor(np.asarray(x)))).numpy()

    outcome = attacked(model, greys(), "brightness", 0.2, tmp_path / "few")
    np.testing.assert_allclose(outcome.strength, [*NEEDS[:3], np.inf], atol=5e-4)
    assert not outcome.findings
    for name, budget in {"recolour": 0.12, "patch": 2, "universal": 0.12}.items():
        outcome = attacked(model, greys(), name, budget, tmp_path / name, tier="fast")
        assert outcome.survives[3] and "no-gradients" in checks(outcome)
        assert outcome.status[0] == Status.BROKEN or model(greys()[0]).ndim == 1  # labels give no direction
        assert {stage.access for stage in outcome.stages} == {"queries"}


def test_rounding_in_the_model_hides_nothing(problem, tmp_path):
    model, data = problem
    plain = attacked(model, data, "flow", 0.02, tmp_path / "plain", tier="fast")
    rounded = attacked(lambda x: model((x * 255).round() / 255), data, "flow", 0.02, tmp_path, tier="fast")
    assert rounded.stages[0].broke >= plain.stages[0].broke - 1 > 2


def test_a_surrogate_gives_the_gradients(tmp_path):
    hidden = opaque(lambda x: by_mean(x.detach()))
    outcome = attacked(hidden, greys(), "recolour", 0.2, tmp_path, surrogate=by_mean)
    np.testing.assert_allclose(outcome.strength, [*NEEDS[:3], np.inf], rtol=0.01)
    assert outcome.stages[0].broke == 3 and not outcome.findings


@pytest.mark.parametrize("name", ["recolour", "universal"])
@pytest.mark.parametrize(("slope", "finding"), [(-1, "gradient-free"), (0, "dead-gradients")])
def test_gradients_that_fail_off_the_data_are_found_out(name, slope, finding, tmp_path):
    """The first samples, on which the model is examined, have sound gradients."""

    @opaque
    def model(x):
        is_sound = x.flatten(1).mean(1).view(-1, 1, 1, 1) < 0.25
        return by_mean(x.detach() + (x - x.detach()) * torch.where(is_sound, 1, slope))

    outcome = attacked(model, greys(np.float32([0.4] * 16 + [0.2] * 4 + [0.02] * 6)), name, 0.04, tmp_path)
    assert finding in checks(outcome) and not outcome.survives[20:].any()


def test_a_random_model_is_judged_by_its_majority(tmp_path):
    def model(x):
        return by_mean(x + 0.03 * torch.randn(len(x), 1, 1, 1))

    data = greys(np.float32([0.1, 0.215]))  # the second is fooled on 31% of the draws at most
    outcome = attacked(model, data, "brightness", 0.2, tmp_path, tier="fast")
    assert 0.1 < outcome.strength[0] < 0.13 and outcome.survives[1]
    with opened(model, data) as problem:
        assert rebuild(problem, tmp_path)[0].mean() > 0.5


@pytest.mark.parametrize(("name", "budget"), [("flow", 0.05), ("universal", {"l2": 0.3})])
def test_eight_bit_inputs_stay_on_their_grid(name, budget, problem, tmp_path):
    model, (x, y) = problem
    data = ((x * 255).round().byte(), y)
    assert Status.BROKEN in attacked(model, data, name, budget, tmp_path, tier="fast", eight_bit=True).status
    with opened(model, data, eight_bit=True) as stored:
        levels = rebuild(stored, tmp_path) * 255
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
    assert (
        name == "flow"
        or np.linalg.norm((levels - data[0].numpy()).reshape(12, -1), axis=1).max() <= 0.3 * 255
    )


@pytest.mark.parametrize("name", ["brightness", "universal"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_model_that_fails_under_attack_gives_errors(name, raises, tmp_path):
    def model(x):
        is_far = x.flatten(1).mean(1, keepdim=True) > 0.42
        if raises and is_far.any():
            raise RuntimeError("too bright")
        return by_mean(x).masked_fill(is_far, torch.nan)

    outcome = attacked(model, greys(np.float32([0.25, 0.26])), name, 0.2, tmp_path, tier="fast")
    assert (
        (outcome.status == Status.ERROR).all() and not outcome.survives.any() and checks(outcome) == {"error"}
    )
    assert ("too bright" in outcome.findings[0].message) == raises


def test_a_search_that_ran_out_of_time_is_unfinished_and_resumes(tmp_path, monkeypatch):
    model, data = Counted(by_mean).eval(), greys(np.linspace(0.01, 0.4, 200, dtype=np.float32))
    whole = attacked(model, data, "brightness", {}, tmp_path / "whole")
    passes, model.passes = model.passes, 0
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: model.passes)
        cut = attacked(model, data, "brightness", {}, tmp_path, deadline=Deadline(0.8 * passes))
    assert checks(cut) == {"unfinished"} and (cut.status[128:] == Status.UNFINISHED).all()
    assert not cut.survives[128:].any() and not cut.strength[128:].any()
    model.passes = 0
    resumed = attacked(model, data, "brightness", {}, tmp_path)
    assert model.passes < 0.6 * passes and not resumed.findings
    np.testing.assert_array_equal(resumed.strength, whole.strength)
    assert checks(attacked(model, data, "universal", 0.2, tmp_path / "late", deadline=Deadline(0))) == {
        "unfinished"
    }


def test_draws_depend_on_the_seed_and_not_on_the_batch(tmp_path):
    model = convnet()
    x, y = labelled(model, (3, 8, 8), 10)
    strengths = [
        attacked(model, (x[:count], y[:count]), "spatial", {}, tmp_path, tier="fast", seed=seed).strength[:4]
        for count, seed in ((10, 0), (4, 0), (4, 1))
    ]
    np.testing.assert_allclose(strengths[0], strengths[1], rtol=1e-4)
    assert not np.allclose(strengths[1], strengths[2], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "budget", "column", "value"),
    [
        ("brightness", 0.2, 0, 0.21),  # fools the model, outside the budget
        ("brightness", 0.2, 0, 0.04),
        ("brightness", 0.2, 0, np.nan),
        ("patch", 2, 2, 3),
        ("patch", 2, 0, 3),
        ("composite", {"hue": 0, "saturation": 0}, 5, 2),
        ("composite", {"hue": 0, "saturation": 0}, 4, 1),
        ("universal", 0.12, 0, 0.13),
    ],
)
def test_tampered_parameters_do_not_verify(name, budget, column, value, tmp_path):
    before = attacked(by_mean, greys(), name, budget, tmp_path, tier="fast")
    record = Record.read(tmp_path / FIRST_FILE)
    record.arrays["parameters"][0, column] = value
    record.write(tmp_path / FIRST_FILE)
    with opened(by_mean, greys()) as problem, pytest.raises(InputError, match="sample 0 do not verify"):
        rebuild(problem, tmp_path)
    with listening((heard := []).append):
        after = attacked(by_mean, greys(), name, budget, tmp_path, tier="fast")
    assert "recomputed" in heard[0]
    np.testing.assert_array_equal(after.status, before.status)


def test_a_damaged_or_foreign_file_is_recomputed(tmp_path):
    attacked(by_mean, greys(), "brightness", 0.07, tmp_path)
    assert attacked(by_mean, greys(), "brightness", 0.2, tmp_path).survives.sum() == 1
    assert attacked(lambda x: by_mean(x + 0.15), greys(), "brightness", 0.2, tmp_path).survives.sum() == 0
    (tmp_path / FIRST_FILE).write_bytes((tmp_path / FIRST_FILE).read_bytes()[:-9])
    with opened(by_mean, greys()) as problem:
        for folder, cause in ((tmp_path, "damaged"), (tmp_path / "none", "no results")):
            with pytest.raises(InputError, match=cause):
                rebuild(problem, folder)
    assert attacked(by_mean, greys(), "brightness", 0.2, tmp_path).survives.sum() == 1


def test_the_first_stored_format_opens_and_a_later_one_is_kept(tmp_path):
    model, folder = (
        nn.Sequential(nn.Flatten(), Threshold(0)).eval(),
        shutil.copytree(STORED, tmp_path / "copy"),
    )
    with opened(model, greys()) as problem:
        np.testing.assert_allclose(rebuild(problem, folder).mean((1, 2, 3)), [0.5, 0.5, 0.5, 0.2], atol=1e-3)
    record = Record.read(folder / FIRST_FILE)
    Record(record.arrays, record.metadata | {"version": 2}).write(folder / FIRST_FILE)
    with pytest.raises(InputError, match="Upgrade"):
        attacked(model, greys(), "brightness", 0.2, folder)
