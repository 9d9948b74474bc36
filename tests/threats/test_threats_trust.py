"""The threats beyond norms on awkward models, goals and folders. None may pass for robustness."""

import time
from contextlib import nullcontext

import jsonschema
import numpy as np
import pytest
import torch
from problems import Counted, convnet, labelled, opaque, reported_passes
from threat_kit import NEEDS, attacked, by_mean, checks, greys, stages, survives

import advfrontier as af
from advfrontier.config.audit import audit_schema
from advfrontier.config.threats import THREATS, parse_threats
from advfrontier.errors import InputError, ModelError
from advfrontier.progress import Deadline


def test_budgets_are_read_from_text_and_described():
    given = {"spatial": "", "flow": "0.02", "contrast": "20%", "patch": 1, "universal": {"linf": "4/255"}}
    described = [budget.describe() for budget in parse_threats(given).values()]
    assert described == [
        "30 degrees and 3 pixels",
        "0.02 of half the side",
        "x0.8 to x1.2",
        "1 by 1 pixel",
        "linf 4/255, fitted on the audited samples",
    ]
    jsonschema.validate({"threats": given | {"spatial": {}, "hue": 30}}, audit_schema().model_json_schema())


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
    with pytest.raises(InputError, match=f"The threat {name} is invalid"):
        parse_threats({name: budget})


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
    with pytest.raises(InputError, match=cause):
        af.evaluate(by_mean, labelled(by_mean, shape, 4), threats=name, **options)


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

    result = attacked(model, greys(np.float32([0.03, 0.05])), "brightness", 0.3, tmp_path, **options)
    np.testing.assert_allclose(result.distances("brightness"), [needed + 0.03, needed + 0.05], atol=5e-4)


@pytest.mark.parametrize("answer", [lambda scores: scores, lambda scores: scores.argmax(1)])
def test_without_gradients_only_a_small_search_is_conclusive(answer, tmp_path):
    def model(x):
        return answer(by_mean(torch.as_tensor(np.asarray(x)))).numpy()

    result = attacked(model, greys(), "brightness", 0.2, tmp_path / "few")
    np.testing.assert_allclose(result.distances("brightness"), [*NEEDS[:3], np.inf], atol=5e-4)
    assert not result.findings
    for name, budget in {"recolour": 0.12, "patch": 2, "universal": 0.12}.items():
        result = attacked(model, greys(), name, budget, tmp_path / name, tier="fast")
        assert survives(result)[3] and "no-gradients" in checks(result)
        assert not survives(result)[0] or model(greys()[0]).ndim == 1  # labels give no direction
        assert {stage.access for stage in stages(result)} == {"queries"}


def test_rounding_in_the_model_hides_nothing(problem, tmp_path):
    model, data = problem
    plain = attacked(model, data, "flow", 0.02, tmp_path / "plain", tier="fast")
    rounded = attacked(lambda x: model((x * 255).round() / 255), data, "flow", 0.02, tmp_path, tier="fast")
    assert stages(rounded)[0].broke >= stages(plain)[0].broke - 1 > 2


def test_a_surrogate_gives_the_gradients(tmp_path):
    hidden = opaque(lambda x: by_mean(x.detach()))
    result = attacked(hidden, greys(), "recolour", 0.2, tmp_path, surrogate=by_mean)
    np.testing.assert_allclose(result.distances("recolour"), [*NEEDS[:3], np.inf], rtol=0.01)
    assert stages(result)[0].broke == 3 and not result.findings


@pytest.mark.parametrize("name", ["recolour", "universal"])
@pytest.mark.parametrize(("factor", "finding"), [(-1, "gradient-free"), (0, "dead-gradients")])
def test_gradients_that_fail_off_the_data_are_found_out(name, factor, finding, tmp_path):
    """The first samples, on which the model is examined, have sound gradients."""

    @opaque
    def model(x):
        is_sound = x.flatten(1).mean(1).view(-1, 1, 1, 1) < 0.25
        return by_mean(x.detach() + (x - x.detach()) * torch.where(is_sound, 1, factor))

    result = attacked(model, greys(np.float32([0.4] * 16 + [0.2] * 4 + [0.02] * 6)), name, 0.04, tmp_path)
    assert finding in checks(result) and not survives(result)[20:].any()


def test_a_random_model_is_judged_by_its_majority(tmp_path):
    def model(x):
        return by_mean(x + 0.03 * torch.randn(len(x), 1, 1, 1))

    data = greys(np.float32([0.1, 0.215]))  # the second is fooled on 31% of the draws at most
    result = attacked(model, data, "brightness", 0.2, tmp_path, tier="fast")
    assert 0.1 < result.distances("brightness")[0] < 0.13 and survives(result)[1]
    assert result.adversarials("brightness")[0].mean() > 0.5


@pytest.mark.parametrize("name", ["brightness", "recolour", "universal"])
def test_a_random_model_that_is_only_just_fooled_at_the_limit_is_broken(name, tmp_path):
    def model(x):
        return by_mean(x + 0.03 * torch.randn(len(x), 1, 1, 1))

    data = greys(np.float32([0.185] * 30 + [0.23]))  # at the limit, on 69% and on 16% of the draws
    result = attacked(model, data, name, 0.2, tmp_path, tier="fast")
    assert result.statuses(name).tolist() == ["broken"] * 30 + ["unbroken"]


@pytest.mark.parametrize(("name", "budget"), [("flow", 0.05), ("universal", {"l2": 0.3})])
def test_eight_bit_inputs_stay_on_their_grid(name, budget, problem, tmp_path):
    model, (x, y) = problem
    data = ((x * 255).round().byte(), y)
    result = attacked(model, data, name, budget, tmp_path, tier="fast", eight_bit=True)
    assert "broken" in result.statuses(name)
    levels = result.adversarials(name) * 255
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

    with pytest.raises(ModelError, match="too bright") if raises else nullcontext():
        attacked(model, greys(np.float32([0.25, 0.26])), name, 0.2, tmp_path, tier="fast")
    result, status = af.load(tmp_path), "unfinished" if raises else "error"
    assert set(result.statuses(name)) == checks(result) == {status} and result.robust_accuracy(name, 0.2) == 0


@pytest.mark.usefixtures("small_shards")
def test_a_search_that_ran_out_of_time_is_unfinished_and_resumes(tmp_path, monkeypatch):
    model, data = Counted(by_mean).eval(), greys(np.linspace(0.01, 0.4, 32, dtype=np.float32))
    whole = attacked(model, data, "brightness", {}, tmp_path / "whole")
    passes, model.passes = model.passes, 0
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: model.passes)
        cut = attacked(model, data, "brightness", {}, tmp_path, deadline=Deadline(0.8 * passes))
    assert checks(cut) == {"unfinished"} and set(cut.statuses("brightness")[16:]) == {"unfinished"}
    assert cut.robust_accuracy("brightness", 0) == 0.5
    model.passes = 0
    resumed = attacked(model, data, "brightness", {}, tmp_path)
    assert model.passes <= passes - whole.queries("brightness")[:16].sum() and not resumed.findings
    np.testing.assert_array_equal(resumed.distances("brightness"), whole.distances("brightness"))
    assert checks(attacked(model, data, "universal", 0.2, tmp_path / "late", deadline=Deadline(0))) == {
        "unfinished"
    }


def test_draws_depend_on_the_seed_and_not_on_the_batch(tmp_path):
    model = convnet()
    x, y = labelled(model, (3, 8, 8), 10)
    strengths = [
        attacked(
            model, (x[:count], y[:count]), "spatial", {}, tmp_path / f"{count}-{seed}", tier="fast", seed=seed
        ).distances("spatial")[:4]
        for count, seed in ((10, 0), (4, 0), (4, 1))
    ]
    np.testing.assert_allclose(strengths[0], strengths[1], rtol=1e-4)
    assert not np.allclose(strengths[1], strengths[2], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("name", THREATS)
def test_the_least_budget_is_a_true_cap_and_every_pass_is_counted(name, gradients, problem):
    network, data = problem
    model = (
        Counted(network).eval()
        if gradients
        else lambda x: network(torch.as_tensor(np.asarray(x))).detach().numpy()
    )
    threats = {name: {"patch": 3, "flow": 0.01, "spatial": {"degrees": 3, "pixels": 0.1}}.get(name, {})}
    with pytest.raises(InputError, match=f"too small for {name}") as refusal:
        af.evaluate(model, data, threats=threats, budget=2)
    least, model.passes = int(str(refusal.value).split("Give ")[1].split()[0]), 0
    result = af.evaluate(model, data, threats=threats, budget=least)
    assert 0 < result.queries(name).max() <= least
    assert checks(result) - {"no-gradients"} == {"tier"}
    assert not gradients or model.passes == reported_passes(result)


def test_a_damaged_unit_is_recomputed_and_another_threat_is_refused(tmp_path):
    attacked(by_mean, greys(), "brightness", 0.2, tmp_path)
    with pytest.raises(InputError, match=r"the threat brightness \(was 0.2 of the range, now 0.07"):
        attacked(by_mean, greys(), "brightness", 0.07, tmp_path)
    unit = tmp_path / "shards" / "000000.brightness.safetensors"
    unit.write_bytes(unit.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        af.load(tmp_path)
    assert survives(attacked(by_mean, greys(), "brightness", 0.2, tmp_path)).sum() == 1
