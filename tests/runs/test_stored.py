"""What users have stored must open in every later release. The files in stored/ are never rewritten."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import advfrontier as af
from advfrontier.runs import certificates

STORED = Path(__file__).parents[1] / "stored"
DATA = [[0.9, 0.2, 0.1, 0.6], [0.1, 0.9, 0.2, 0.8], [0.2, 0.4, 0.9, 0.1], [0.9, 0.1, 0.1, 0.5]], [0, 1, 2, 2]
DISTANCES = {"race": [0.676464, 0.338067, 0.333403, 0], "paper": [0.677008, 0.338736, 0.333931, 0]}


def model(x):
    return x @ torch.tensor([[3.0, -2, 0], [-1, 2, 1], [0, -1, 2], [1, 1, -2]]) * 2


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED / "v1", tmp_path / "v1"))


@pytest.mark.parametrize("ensemble", DISTANCES)
def test_a_run_without_the_optional_arrays_opens_and_extends(stored, ensemble):
    old = af.load(stored / ensemble)
    assert old.distances("l2") == pytest.approx(DISTANCES[ensemble], abs=1e-6)
    assert model(torch.tensor(old.adversarials("l2")).float()).argmax(1).ne(torch.tensor(DATA[1])).all()
    options = {"ensemble": ensemble, "trajectories": ensemble == "paper", "out": stored / ensemble}
    new = af.evaluate(model, DATA, old.norms, budget=300, **options)
    assert np.all(new.distances("l2") <= old.distances("l2")) and new.queries("l2").max() > 200


def test_runs_a_pool_a_benchmark_and_fitted_tiers_make_one_report(stored, command):
    folders = [stored / name for name in ("race", "paper", "bench", "fit")]
    assert command("report", *folders, "--pool", stored / "pool.json", "--out", stored / "r.html")[0] == 0
    first = af.rank(stored / "paper", pool=stored / "pool.json").to_dict()["rankings"]["l2"][0]
    expected = np.minimum(DISTANCES["paper"], max(DISTANCES["race"])).sum() / sum(DISTANCES["race"])
    assert first["doi"] == pytest.approx(expected, abs=1e-5)
    rows = json.loads(command("leaderboard", stored / "bench", "--json")[1])["leaderboards"]["l2"]
    assert [row["aoi"] for row in rows] == pytest.approx([1, 0.998237], abs=1e-6)
    assert af.evaluate(model, DATA, ensemble=stored / "fit/ensemble.json", budget=20).norms == ("linf",)


NAMED = pd.DataFrame(DATA[0], columns=list("abcd")).assign(label=["x", "y", "z", "z"])
TABLE_OPTIONS = {
    "schema": {"default": {"range": [0, 2]}, "columns": {"a": {"immutable": True}}},
    "target": "next",
}


def test_a_run_on_a_table_keeps_its_domain_and_goal(tmp_path):
    folder = shutil.copytree(STORED / "v2/table", tmp_path / "run")
    old = af.load(folder)
    assert old.distances("l1") == pytest.approx(np.abs(old.adversarials("l1") - DATA[0]).sum(1) / 2, abs=1e-6)
    new = af.evaluate(model, NAMED, "l1", budget=200, out=folder, **TABLE_OPTIONS)
    assert np.all(new.distances("l1") <= old.distances("l1"))
    assert model(torch.tensor(new.adversarials("l1")[:3]).float()).argmax(1).tolist() == [1, 2, 0]


def test_the_gains_of_hardening_open_and_are_added_to(tmp_path):
    old = af.load(folder := shutil.copytree(STORED / "hardening-1", tmp_path / "run"))
    (gain,) = old.hardening().to_dict()["gains"]
    assert (gain["column"], gain["eps"], gain["before"], gain["after"]) == ("a", 0.3, 0.25, 0.5)
    af.harden(model, folder, columns="d")
    assert set(af.load(folder).hardening().to_dataframe()["column"]) == {"a", "d"}


@pytest.mark.challenged
def test_a_reviewed_run_keeps_its_repairs_remedies_and_verdict(tmp_path):
    folder = shutil.copytree(STORED / "v3/rounded", tmp_path / "run")
    old = af.load(folder)
    assert old.verdict == "trusted" and "remedies outside the budget" in old.warnings[-1]
    new = af.evaluate(rounded, DATA, "l2", budget=200, out=folder)
    assert np.all(new.distances("l2") <= old.distances("l2")) and new.verdict == "trusted"


def test_a_review_keeps_its_gain_and_only_an_earlier_releases_is_called_weaker():
    run, earlier = af.load(STORED / "review-2"), af.load(STORED / "v3/rounded")
    assert (run.verdict, run.gain("l2"), earlier.gain("l2")) == ("trusted", (0, 0, 0), None)
    assert run.distances("l2") == pytest.approx([0.553399, 0.276134, 0.180278, 0], abs=1e-6)
    assert [any("weaker checks" in line for line in one.warnings) for one in (run, earlier)] == [False, True]


def test_a_stamped_run_opens_with_its_votes_and_resumes(tmp_path):
    old = af.load(folder := shutil.copytree(STORED / "review-3", tmp_path / "run"))
    assert old.verdict == "trusted" and old.distances("l2") == pytest.approx(DISTANCES["race"], abs=2e-3)
    assert af.export(folder, smoothed=True).text.count("certified") >= 3
    assert np.all(
        af.evaluate(model, DATA, "l2", budget=200, out=folder).distances("l2") <= 1.01 * old.distances("l2")
    )


def wide(x):
    return model(x[:, ::256])


def test_packed_inputs_and_points_open_and_extend(tmp_path):
    x = np.round(255 * np.float32(DATA[0])).repeat(256, 1) / np.float32(255)
    old = af.load(folder := shutil.copytree(STORED / "v4/packed", tmp_path / "run"))
    assert (old.adversarials("l0") != x).sum(1).tolist() == old.distances("l0").tolist() == [1, 1, 1, 0]
    assert wide(torch.tensor(old.adversarials("l0"))).argmax(1).ne(torch.tensor(DATA[1])).all()
    assert af.evaluate(wide, (x, DATA[1]), "l0", budget=200, out=folder).distances("l0").max() == 1


def rounded(x):
    return model((4 * x).round() / 4)


def test_a_schema_file_still_names_scales_and_fixes_columns(tmp_path):
    (tmp_path / "rows.csv").write_text("7,0.1,0.9,0.2,0.8,y\n")
    result = af.evaluate(
        model, tmp_path / "rows.csv", "linf", budget=200, schema=STORED / "schema-1/schema.yaml"
    )
    # Class 2 trails class 1 by -2a + b - 3c + 3d = 2.5. In a distance t, b moves by t / 2, and c and d by t.
    assert result.distances("linf")[0] == pytest.approx(2.5 / 6.5, rel=0.01)
    assert result.adversarials("linf")[0, 0] == 0.1


def paths_in(document, path=""):
    """Of every key, with the kind of its value."""
    if isinstance(document, dict):
        return {found for key, value in document.items() for found in paths_in(value, f"{path}.{key}")}
    if isinstance(document, list):
        return {found for value in document for found in paths_in(value, f"{path}[]")}
    return {f"{path}: {type(document).__name__}"}


NETWORK = STORED / "network-1.safetensors", STORED / "network-1.test.npz"


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("catalogue-1/list.json", ["list", "FGSM"]),
        ("risk-1/risk.json", ["risk", "inversion", *NETWORK, "--steps", 5, "--max", 0.99]),
    ],
)
def test_a_format_that_only_others_read_keeps_its_keys(command, file, arguments):
    old, new = json.loads((STORED / file).read_text()), json.loads(command(*arguments, "--json")[1])
    assert new["version"] == old["version"] and paths_in(old) <= paths_in(new)


NAME_AND_VERSION = r'"format": ?"(advfrontier-[\w-]+)",\s*"version": ?(\d+)'
UNNAMED = {
    "Architecture": "network-*.safetensors",
    "AuditPlan": "audit-*/audit.yaml",
    "Schema": "schema-*/schema.yaml",
    "certificates": "certified-*/certificates/*",
}
"""The formats whose files do not name them."""


def versions_in_the_source():
    package = Path(af.__file__).parent
    yield from (("certificates", version + 1) for version in range(certificates.VERSION))
    for file in package.rglob("*.py"):
        yield from ((name, int(version)) for name, version in re.findall(NAME_AND_VERSION, file.read_text()))
        if not re.search(r"^    version: ", file.read_text(), re.MULTILINE):
            continue
        module = import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
        for name, kind in vars(module).items():
            if "version" in getattr(kind, "model_fields", ()) and kind.__module__ == module.__name__:
                keys = kind.model_json_schema()["properties"]
                rule = keys["version"]
                latest = rule.get("const") or rule.get("maximum") or max(rule["enum"])
                yield from ((keys.get("format", {}).get("const", name), k + 1) for k in range(latest))


def versions_stored():
    def text_of(file):
        return file.read_text("latin-1").replace("\\", "")  # safetensors holds JSON inside JSON

    for file in filter(Path.is_file, STORED.rglob("*")):
        yield from ((name, int(version)) for name, version in re.findall(NAME_AND_VERSION, text_of(file)))
    for name, pattern in UNNAMED.items():
        yield from ((name, int(re.search(r'version"?: ?(\d+)', text_of(f))[1])) for f in STORED.glob(pattern))


def test_every_version_of_every_format_has_a_stored_example():
    assert set(versions_in_the_source()) == set(versions_stored()), (
        "Store a small file, and a test that reads it."
    )
