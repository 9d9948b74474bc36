"""The manual's examples work, and its links lead somewhere."""

import json
import re
import shutil
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from commands import commands, flags_of
from manual_kit import FENCED, PAGES, blocks_of, commands_in, furnish, prose_of
from problems import affine, exact_affine_distances, labelled
from typer.core import TyperCommand

import advfrontier as af
from advfrontier.config import plugins
from advfrontier.config.audit import read_configuration
from advfrontier.config.problem import Options
from advfrontier.config.strategies import PUBLISHED, STRATEGIES
from advfrontier.data.schema import schema_of
from advfrontier.risks import Risk
from advfrontier.solvers.catalogue import SOLVERS
from advfrontier.solvers.composed.parts import PARTS
from advfrontier.tasks.audit.risks import planned_risks

COMMANDS_RUN = {
    "README": ("check", "evaluate model.onnx", "rank", "init"),
    "usage": ("check", "export"),
    "ranking": ("rank", "compare"),
    "fixed-radius": ("evaluate",),
    "strategies": ("strategies --list",),
}
"""By their first words. The others take too long or need real data, and are only parsed."""
TOO_SLOW = re.compile(r"risk: art|tier: exhaustive")
"""Configurations that are only validated."""
USUAL_SECTIONS = {"threats": {"linf": 0.1}, "attack": {"budget": 100}, "gates": {"min_clean_accuracy": 0.1}}
LESS_EFFORT = {"llm": {"trials": 2}, "poisoning": {"curve": [0], "attacks": ["trigger"]}}


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, furnish(folder)


@pytest.fixture(autouse=True)
def names(furnished, tmp_path, monkeypatch):
    """Works in a copy of the made-up files, and takes back the solvers and parts that an example adds."""
    folder, given = furnished
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    tables = [(table, dict(table)) for table in (SOLVERS, *PARTS.values())]
    yield given | {"__name__": __name__}
    del STRATEGIES[len(PUBLISHED) :]
    for table, before in tables:
        table.clear()
        table.update(before)


def run_python(page, names):
    for block in blocks_of(PAGES[page], "python"):
        if "foolbox:" in block:
            pytest.importorskip("eagerpy", reason="needs Foolbox, which scripts/peers installs")
        exec(compile(block, PAGES[page], "exec", dont_inherit=True), names)
    return SimpleNamespace(**names)


def pages_with(language):
    return [name for name, page in PAGES.items() if blocks_of(page, language)]


def test_every_block_is_in_a_language_that_is_checked():
    for name, page in PAGES.items():
        for language, text in FENCED.findall(page.read_text()):
            assert language in ("sh", "python", "yaml", "json", "toml") or not commands_in(text), name


class ParsedError(BaseException):
    pass


@pytest.mark.parametrize("page", pages_with("sh"))
def test_every_command_parses(page, command, monkeypatch, plug_in):
    def stop(*_):
        raise ParsedError

    def invoke(self, context):
        """A risk's flags are parsed inside `risk`, and validated just before it runs."""
        return real_invoke(self, context) if "risk" in context.command_path.split() else stop()

    real_invoke = TyperCommand.invoke
    monkeypatch.setattr(TyperCommand, "invoke", invoke)
    monkeypatch.setattr(Risk, "run", stop)
    for arguments in commands_in("\n".join(blocks_of(PAGES[page], "sh"))):
        try:
            code, _, error = command(*arguments)
        except ParsedError:
            continue
        assert code == 0, (arguments, error)


def test_commands_in_the_prose_have_their_flags():
    calls = [call for page in PAGES.values() for call in re.findall(r"`(advfrontier [^`]+)`", prose_of(page))]
    assert calls
    for call in calls:
        words = call.split()
        named = commands().get(" ".join(words[:3])) or commands()[" ".join(words[:2])]
        flags = {"--help", *(flag for parameter in named.params for flag in flags_of(parameter))}
        assert set(re.findall(r"--[\w-]+", call)) <= flags, call


@pytest.mark.parametrize("page", COMMANDS_RUN)
def test_the_cheap_commands_run_in_their_order(page, command, no_charts):
    calls = commands_in("\n".join(blocks_of(PAGES[page], "sh")))
    chosen = [call for call in calls if " ".join(call).startswith(COMMANDS_RUN[page])]
    assert len(chosen) >= len(COMMANDS_RUN[page])
    for call in chosen:
        code, _, error = command(*call)
        assert code == 0, (call, error)


def audited(text, command):
    """With the sections that an excerpt leaves out, and no charts."""
    plan = {"model": {"path": "model.onnx"}, "data": {"path": "test.npz"}} | yaml.safe_load(text)
    if "risks" not in plan:
        plan = USUAL_SECTIONS | plan
    for name, settings in plan.get("risks", {}).items():
        settings |= LESS_EFFORT.get(name, {})
    Path("audit.yaml").write_text(json.dumps(plan | {"output": {"formats": ["json"]}}))
    if TOO_SLOW.search(text):
        planned_risks(read_configuration(Path("audit.yaml")))
        return
    code, _, error = command("audit", "audit.yaml", "--out", "audit")
    assert code != 2, error
    assert '"crash"' not in Path("audit/report.json").read_text()


@pytest.mark.parametrize("page", sorted({*pages_with("yaml"), *pages_with("python")}))
def test_the_configurations_and_programs_run(page, names, command):
    for text in blocks_of(PAGES[page], "yaml"):
        if page == "domain":
            assert schema_of(Options(schema=yaml.safe_load(text))).rule_for("age").immutable
        else:
            audited(text, command)
    ran = run_python(page, names)
    if use := USES.get(page):
        use(ran)


def use_the_attack(page):
    board = af.benchmark(page.model, (page.x, page.y), [page.attack], "linf", budget=100)
    assert board.to_dict()["leaderboards"]["linf"][0]["aoi"] == 1


def use_the_solver_and_the_threat(page):
    model = affine(2)
    x, y = labelled(model, (24,), 8)
    found = af.evaluate(model, (x, y), "linf", solver="sign-steps").distances("linf")
    assert found == pytest.approx(exact_affine_distances(model, x, y, "linf"), rel=0.02)
    changed = page.Gamma().apply(torch.full((2, 1, 1, 1), 0.25), torch.tensor([[0], [-0.5]]))
    assert changed.flatten().tolist() == [0.25, 0.5]


def use_the_part(page):
    page.add()
    result = af.evaluate(page.model, (page.x, page.y), "linf", solver="strategy-600", budget=100)
    assert len(STRATEGIES) == 720 and "broken" in result.statuses("linf")


def use_the_training(page):
    x, y = page.x.numpy(), page.y.numpy()
    assert np.array_equal(page.train(x, y).predict(x.reshape(len(x), -1)), y)


def use_the_rotated_inputs(page):
    rotated, broken = page.result.adversarials("rotation"), page.result.statuses("rotation") == "broken"
    assert broken.any() and page.model(torch.as_tensor(rotated)).argmax(1).ne(page.y)[broken].all()


USES = {
    "attacks": use_the_attack,
    "extending": use_the_solver_and_the_threat,
    "privacy": use_the_training,
    "strategies": use_the_part,
    "threats": use_the_rotated_inputs,
}
"""For the pages whose examples define something and do not call it."""


@pytest.fixture
def plug_in(names, monkeypatch):
    """The manual's risk, under the manual's entry point. One trial in ten fails."""
    (source,) = (block for block in blocks_of(PAGES["extending"], "python") if "RISK =" in block)
    Path("my_package").mkdir()
    Path("my_package/refusals.py").write_text(f"{source}\ndef my_test(trial, seed): return trial % 10 == 0")
    monkeypatch.syspath_prepend(Path.cwd())
    groups = tomllib.loads(blocks_of(PAGES["extending"], "toml")[0])["project"]["entry-points"]
    points = EntryPoints(EntryPoint(*point, group) for group in groups for point in groups[group].items())
    monkeypatch.setattr(plugins, "entry_points", points.select)


def test_the_plug_in_is_a_command(plug_in, command):
    (call,) = commands_in(blocks_of(PAGES["extending"], "sh")[0])
    code, out, _ = command(*call, "--json")
    assert (code, json.loads(out)["rate"]) == (1, 0.1)


def test_the_ensemble_file_runs(names):
    Path("mine.json").write_text(blocks_of(PAGES["ensembles"], "json")[0])
    result = af.evaluate(names["model"], (names["x"], names["y"]), ensemble="mine.json", budget=100)
    assert result.norms == ("l2",) and result.queries("l2").max() == 100


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for name, page in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{name}: {path}#{anchor}")
    assert broken == []
