"""A separate package adds a solver, a threat and a defence. Every expected value is in closed form."""

import importlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import TESTS

import advfrontier as af
from advfrontier.models.defences import Defence
from advfrontier.threats import Threat

GREYS = np.array([0.32, 0.36, 0.44, 0.47], np.float32)
X, Y = np.broadcast_to(GREYS[:, None, None, None], (4, 1, 4, 4)).copy(), np.zeros(4, np.int64)
LINF = 0.55 - GREYS
GAMMA = 1 - np.log(0.55) / np.log(GREYS)
# Behind five steps, the mean passes 0.55 only if most pixels are rounded up to 0.6.
BEHIND_LEVELS = 0.5 - GREYS
MODEL = """
import torch

def build():
    layer = torch.nn.Linear(16, 2)
    layer.weight.data = torch.tensor([[0.0], [1.0]]).repeat(1, 16)
    layer.bias.data = torch.tensor([16 * 0.55, 0.0])
    return torch.nn.Sequential(torch.nn.Flatten(), layer).eval()
"""
SUBJECT = ("model.py:build", "data.npz")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(TESTS / "plugin_package", folder / "source")
    install = [
        "install",
        "--quiet",
        "--no-index",
        "--no-build-isolation",
        "--target",
        folder / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def extras(installed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    np.savez("data.npz", x=X, y=Y)
    return importlib.import_module("extras")


CASES = [
    ("--norm linf --solver sign-steps", {"norms": "linf", "solver": "sign-steps"}, "linf", LINF),
    ("--threat gamma=0.9", {"threats": {"gamma": 0.9}}, "gamma", GAMMA),
    ("--norm linf --defence levels=5", {"norms": "linf", "defence": {"levels": 5}}, "linf", BEHIND_LEVELS),
]


@pytest.mark.parametrize(("flags", "keywords", "column", "exact"), CASES, ids=["solver", "threat", "defence"])
def test_from_the_command_and_from_python(command, flags, keywords, column, exact):
    assert command("evaluate", *SUBJECT, *flags.split(), "--out", "run")[0] == 0
    found = af.load("run").distances(column)
    assert (found >= exact - 1e-6).all()
    np.testing.assert_allclose(found, exact, rtol=0.02)
    np.testing.assert_array_equal(af.evaluate(*SUBJECT, **keywords).distances(column), found)


def test_from_an_audit(command, tmp_path, extras, monkeypatch):
    plan = {
        "model": {"path": SUBJECT[0]},
        "data": {"path": SUBJECT[1]},
        "threats": {"linf": {"eps": 0.1, "attacks": ["sign-steps"]}, "gamma": 0.3},
        "defences": {"levels": 5},
        "attack": {"budget": 200},
        "gates": {"min_robust_accuracy": 0.9},
        "output": {"formats": ["json"]},
    }
    (tmp_path / "audit.yaml").write_text(json.dumps(plan))
    assert command("audit", "audit.yaml", "--out", "audit")[0] == 1
    report = json.loads((tmp_path / "audit/report.json").read_text())
    linf, gamma = report["threats"]
    assert linf["robust"]["value"] == np.mean(LINF > 0.1) == 0.75
    assert ("sign-steps", 3) in [(stage["name"], stage["tried"]) for stage in linf["stages"]]
    assert gamma["robust"]["value"] == np.mean(GAMMA > 0.3) == 0.5
    (defence,) = report["defences"]
    assert defence["description"] == "steps 5"
    assert defence["threats"][0]["adaptive"]["value"] == np.mean(BEHIND_LEVELS > 0.1) == 0.5

    monkeypatch.setattr(extras.Gamma, "apply", lambda self, images, change: images + change.view(-1, 1, 1, 1))
    monkeypatch.setattr(extras.Levels, "apply", lambda self, inputs: inputs + 0.11)
    command("audit", "audit.yaml", "--out", "audit")
    report = json.loads((tmp_path / "audit/report.json").read_text())
    assert (report["threats"][1]["robust"]["value"], report["threats"][1]["problems"]) == (0, [])
    assert report["defences"][0]["threats"][0]["adaptive"]["value"] == 0.25


def test_as_objects_which_reach_the_workers(extras, fake_backend):
    given = {"solver": extras.SignSteps, "threats": extras.Gamma(change=0.9), "workers": 2}
    result = af.evaluate(*SUBJECT, "linf", **given)
    np.testing.assert_allclose(result.distances("linf"), LINF, rtol=0.02)
    np.testing.assert_allclose(result.distances("gamma"), GAMMA, rtol=0.02)
    defended = af.evaluate(*SUBJECT, "linf", defence=extras.Levels(steps=5), workers=2)
    np.testing.assert_allclose(defended.distances("linf"), BEHIND_LEVELS, rtol=0.02)
    assert fake_backend.messages


def test_a_run_is_not_resumed_with_other_code_or_settings(extras):
    af.evaluate(*SUBJECT, "linf", solver=extras.SignSteps, defence=extras.Levels(), budget=40, out="run")

    class SignSteps(extras.SignSteps):
        def step(self, state, oracle, index):
            pass

    for solver, defence in [(SignSteps, "levels"), (extras.SignSteps, "levels=9"), (extras.SignSteps, None)]:
        with pytest.raises(af.InputError, match="differs"):
            af.evaluate(*SUBJECT, "linf", solver=solver, defence=defence, budget=40, out="run")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"solver": "missing"}, "The solver missing cannot be loaded"),
        ({"solver": "wrong-kind"}, "It must name a Recipe"),
        ({"solver": "sign-step"}, "sign-steps"),
        ({"solver": "sign-steps", "norms": "l2"}, "works in linf, not in l2"),
        ({"solver": 3}, "Give a name, a Recipe"),
        ({"threats": "gama"}, "gamma"),
        ({"defence": "levels:step=3"}, "Its keys are steps"),
        ({"defence": ["levels", "median"]}, "Several defences"),
    ],
)
def test_bad_plug_ins_and_names_are_refused(keywords, message):
    with pytest.raises(af.InputError, match=message):
        af.evaluate(*SUBJECT, **keywords)


def defined_without_a_file(source, **names):
    exec(source, names := {"Threat": Threat, "Defence": Defence, "__name__": "__main__"} | names)
    return names["Own"]


def test_a_threat_that_moves_or_a_changed_constant_starts_no_old_run(extras):
    dot = """
class Own(Threat):
    def bounds(self, shape): return [0.3]
    def apply(self, images, parameters): return images + parameters.view(-1, 1, 1, 1) * MASK
"""
    solver = "class Own(Base):\n    def step(self, state, oracle, index): oracle.margin(state.delta + SIZE)"
    defence = "class Own(Defence):\n    def apply(self, inputs): return inputs.clamp(max=1 - SIZE / 9)"
    for option, kinds in {
        "threats": [defined_without_a_file(dot, MASK=torch.eye(16)[k].view(4, 4))() for k in (0, 5)],
        "solver": [defined_without_a_file(solver, Base=extras.SignSteps, SIZE=size) for size in (0.3, 0.4)],
        "defence": [defined_without_a_file(defence, SIZE=size)() for size in (0.3, 0.4)],
    }.items():
        for _ in range(2):
            af.evaluate(*SUBJECT, "linf", budget=200, out=option, **{option: kinds[0]})
        with pytest.raises(af.InputError, match="differs"):
            af.evaluate(*SUBJECT, "linf", budget=200, out=option, **{option: kinds[1]})


def test_a_defence_without_a_source_file_reaches_the_workers(fake_backend):
    defence = defined_without_a_file("class Own(Defence):\n    def apply(self, inputs): return inputs + 0.05")
    found = af.evaluate(*SUBJECT, "linf", defence=defence(), workers=2).distances("linf")
    np.testing.assert_allclose(found, LINF - 0.05, rtol=0.01)


def test_a_defence_must_return_a_tensor():
    defence = defined_without_a_file(
        "class Own(Defence):\n    def apply(self, inputs): return inputs.numpy()"
    )
    with pytest.raises(af.InputError, match="defence own returns a ndarray"):
        af.evaluate(*SUBJECT, defence=defence())


def test_a_threat_with_dead_gradients_is_inconclusive_though_it_breaks_every_sample():
    class Columns(Threat):
        def bounds(self, shape):
            return [0.9] * 4

        def apply(self, images, parameters):
            return images + (parameters[:, None, None] * 255).round() / 255

    result = af.evaluate(*SUBJECT, threats=Columns())
    assert set(result.statuses("columns")) == {"broken"}
    assert "dead-gradients" in [finding.check for finding in result.findings]


@pytest.mark.parametrize("defence", ["detector", "cutoff=0.6"])
def test_a_run_behind_a_defence_that_rejects_can_be_given_again(defence):
    run = af.evaluate(*SUBJECT, "linf", defence=defence, budget=100)
    again = af.compare(SUBJECT[0], run, defence=defence, tiers=100, out="again", name="again").result
    np.testing.assert_array_equal(again.distances("linf"), run.distances("linf"))


def test_a_run_of_ones_own_solver_can_be_given_again(extras):
    run = af.evaluate(*SUBJECT, "linf", solver=extras.SignSteps, budget=100)
    with pytest.raises(af.InputError, match="its class as solver"):
        af.diagnose(SUBJECT[0], run)
    again = af.compare(SUBJECT[0], run, solver=extras.SignSteps, tiers=100, out="again", name="again").result
    np.testing.assert_array_equal(again.distances("linf"), run.distances("linf"))
