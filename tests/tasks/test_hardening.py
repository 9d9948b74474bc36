"""Which columns the attacks use, each row's change, and what an immutable column gains: on known answers."""

import io
import json
import shutil
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import convnet
from sklearn.ensemble import RandomForestClassifier

import advfrontier as af
from advfrontier.errors import TimeUpError
from advfrontier.runs.run import open_run
from advfrontier.runs.store import Record
from advfrontier.tasks import hardening

WEIGHTS = np.array([1.0, 4, 2, 0])
"""Of each column in its own scale. The rows are far from the edges, so a distance is a margin over a norm."""
SCALES = np.array([10.0, 1000, 1, 1])
NAMES = ["age", "amount", "links", "noise"]
MARGINS = np.array([1.0, 2, 3, 4, -1.5, -2.5, 0.5])
SCHEMA = {
    "columns": {
        name: {"range": [-20 * scale, 20 * scale], "scale": scale}
        for name, scale in zip(NAMES, SCALES.tolist(), strict=True)
    }
}
DUAL = {"l1": np.inf, "l2": 2, "linf": 1}


def model(x):
    score = x @ x.new_tensor(WEIGHTS / SCALES)
    return torch.stack([torch.zeros_like(score), score], 1)


def table():
    """The last row is misclassified."""
    rows = pd.DataFrame(0.0, range(len(MARGINS)), NAMES).assign(amount=MARGINS / 4 * 1000)
    return rows.assign(label=[1, 1, 1, 1, 0, 0, 0])


def exact(norm, without=()):
    weights = [weight for name, weight in zip(NAMES, WEIGHTS, strict=True) if name not in without]
    return np.append(np.abs(MARGINS[:-1]), 0) / np.linalg.norm(weights, DUAL[norm])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("advfrontier.engine.diagnostics.review.challenges", lambda *arguments: {})
        out = tmp_path_factory.mktemp("hardening") / "run"
        return af.evaluate(model, table(), ["l1", "linf"], budget=100, schema=SCHEMA, out=out, name="m")


@pytest.fixture
def result(made, tmp_path):
    return af.load(shutil.copytree(made, tmp_path / "run"))


@pytest.fixture
def searched(monkeypatch):
    """The immutable features and the rows of each search."""
    calls, real = [], hardening.run_evaluation

    def noting(request, folder, deadline):
        rows = request.model.samples.rows
        rows = range(len(request.model.samples)) if rows is None else rows
        calls.append((request.model.data.domain.immutable, list(rows)))
        real(request, folder, deadline)

    monkeypatch.setattr(hardening, "run_evaluation", noting)
    return calls


def test_usage_and_changes_are_in_the_users_units(made):
    top = made.column_usage("l1").iloc[0]
    assert (top["column"], top["samples"], top["rises"], top["falls"]) == ("amount", 6, 2, 4)
    sizes = top[["share", "median_rise", "largest_rise", "median_fall", "largest_fall"]].tolist()
    assert sizes == pytest.approx([1, 500, 625, 625, 1000], rel=0.02)
    assert made.column_usage("l1", eps=0.45).iloc[0][["samples", "frequency"]].tolist() == [2, 1]
    changes = made.changes("l1").query("column == 'amount'")
    assert changes["row"].tolist() == list(range(6))
    assert changes["before"].tolist() == table()["amount"][:6].tolist()
    assert changes["change"].to_numpy() == pytest.approx(-250 * MARGINS[:6], rel=0.02)


def test_no_point_gives_empty_frames_with_their_columns(made):
    assert list(made.column_usage("l1", 0)) == list(made.column_usage("l1"))
    assert made.changes("l1", 0).empty and list(made.changes("l1", 0)) == list(made.changes("l1"))


def mixed(seed):
    """A linear model, and a table with categories, a group that is one-hot already and whole numbers."""
    rng = np.random.default_rng(seed)
    north = rng.integers(2, size=6)
    frame = pd.DataFrame(
        {"a": rng.random(6), "home": ["own", "rent", "=x"] * 2, "n": rng.integers(9, size=6)}
    )
    frame = frame.assign(north=north, south=1 - north)
    weights = torch.from_numpy(rng.normal(size=(7, 2))).float()
    weights[0], weights[4] = torch.tensor([0.5, -0.5]), weights[4] / 5
    schema = {"columns": {"a": {"range": [-9, 9]}, "n": {"integer": True}}, "one_hot": [["north", "south"]]}
    return (lambda x: x @ weights), frame, schema


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from(["l0", "l1", "l2"]))
def test_the_changes_lead_to_the_points_and_their_shares_to_the_distances(seed, norm):
    linear, frame, schema = mixed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("advfrontier.engine.diagnostics.review.challenges", lambda *arguments: {})
        found = af.evaluate(linear, frame, norm, labels="model", budget=100, schema=schema, remedies=False)
    rows = frame.assign(**{"north/south": np.where(frame["north"], "north", "south")}).astype(object)
    spans, power = {"a": 18, "n": np.ptp(frame["n"])}, 2 if norm == "l2" else 1
    for one in found.changes(norm).itertuples():
        assert rows.loc[one.row, one.column] == one.before != one.after
        rows.loc[one.row, one.column] = one.after
        size = (
            1 if norm == "l0" else abs(one.change / spans[one.column]) ** power if one.column in spans else 2
        )
        assert one.share * found.distances(norm)[one.sample] ** power == pytest.approx(
            size, rel=1e-3, abs=1e-7
        )
    assert len(found.changes(norm)) >= len(frame)
    homes = [rows["home"] == name for name in ("=x", "own", "rent")]
    sides = [rows["north/south"] == name for name in ("north", "south")]
    encoded = np.array([rows["a"], *homes, rows["n"], *sides], float).T
    assert np.array_equal(encoded, found.adversarials(norm))


def test_the_gain_is_that_of_a_model_without_the_column(result, searched):
    found = af.harden(model, result, eps={"l1": 0.6}, columns=["amount", "noise"])
    for norm in ("l1", "linf"):
        assert found.distances("amount", norm) == pytest.approx(exact(norm, ["amount"]), rel=0.02)
        assert found.distances("noise", norm) == pytest.approx(exact(norm), rel=0.02)
    assert searched[0] == ((1,), list(range(6)))
    frame = found.to_dataframe()
    assert frame[["column", "norm", "verdict"]].to_numpy().tolist() == [
        [name, "l1", "trusted"] for name in ("amount", "noise")
    ]
    figures = frame[["before", "after", "gain", "median_before", "median_after"]].to_numpy()
    assert figures[0] == pytest.approx([3 / 7, 5 / 7, 2 / 7, 2.25 / 4, 2.25 / 2], rel=0.02)
    assert figures[1, 2] == 0


def test_the_default_columns_in_linf_are_those_that_the_model_relies_on(result):
    found = af.harden(model, result, eps={"linf": 0.5}, top=2)
    assert found.to_dataframe()["column"].tolist() == ["amount", "links"]


def test_columns_together_and_all_of_them(result, searched):
    found = af.harden(model, result, columns=["links", "amount"], together=True)
    assert found.distances("amount + links", "l1") == pytest.approx(exact("l1", NAMES[1:3]), rel=0.02)
    everything = af.harden(model, result, eps=9, columns=NAMES, together=True)
    assert everything.to_dataframe()["after"].tolist() == [6 / 7] * 2 and len(searched) == 1
    assert everything.to_dict()["gains"][0]["median_after"] is None
    assert len(result.hardening().to_dataframe()) == 4


def test_a_focused_run_is_searched_only_where_it_is_broken(searched):
    run = af.evaluate(model, table(), "l1", budget=100, schema=SCHEMA, focus=0.6)
    found = af.harden(model, run, columns="amount").to_dataframe().iloc[0]
    assert searched == [((1,), [0, 1, 4])]
    (search,) = run._run.folder.searches()
    assert set(next(open_run(search.path).stored(None, "start_label")).flat) == {0, 1}
    assert (found["eps"], found["before"], found["after"]) == (0.6, 3 / 7, 5 / 7)
    assert np.isnan(found["median_after"])
    with pytest.raises(af.InputError, match=r"made for eps 0\.6"):
        af.harden(model, run, eps=0.3)


def test_a_weak_search_is_corrected_by_another_searchs_points(result, monkeypatch):
    real = hardening.with_immutable
    monkeypatch.setattr(hardening, "with_immutable", lambda features, problem: real([0, 1], problem))
    found = af.harden(model, result, columns="age")
    # That search lacked amount too, but the run's points in l1 use amount alone.
    assert found.distances("age", "linf") == pytest.approx(exact("linf", ["age", "links"]), rel=0.03)
    monkeypatch.setattr(hardening, "with_immutable", real)
    af.harden(model, result, columns=["age", "noise"], together=True)
    assert result.hardening().distances("age", "linf") == pytest.approx(exact("linf", ["age"]), rel=0.03)


def test_an_unfinished_search_shows_no_gain_and_resumes(result, monkeypatch):
    def stop(*arguments, **options):
        raise TimeUpError

    for place in ("tasks.hardening.run_evaluation", "engine.evaluation.run_units"):
        with (
            monkeypatch.context() as patch,
            pytest.warns(RuntimeWarning, match="amount immutable.*unfinished"),
        ):
            patch.setattr(f"advfrontier.{place}", stop)
            found = af.harden(model, result, eps=0.6, columns="amount")
        assert found.verdict == "inconclusive" and found.to_dataframe()["gain"].tolist() == [0, 0]
    assert af.harden(model, result, eps=0.6, columns="amount").verdict == "trusted"
    monkeypatch.setattr("advfrontier.engine.evaluation.run_unit", stop)
    assert af.harden(model, result, eps=0.6, columns="amount").to_dataframe()["gain"].min() > 0


def test_the_results_are_saved_with_the_run_and_go_stale_with_it(result, tmp_path):
    expected = af.harden(model, result, eps=0.6, columns="amount").to_dict()
    result.save(copy := tmp_path / "copy")
    assert af.load(copy).hardening().to_dict() == expected
    (search,) = open_run(copy).folder.searches()
    assert af.load(search.path).verdict == "trusted"
    extended = af.evaluate(model, table(), ["l1", "linf"], budget=150, schema=SCHEMA, out=copy)
    with pytest.raises(af.InputError, match="has changed since `harden`"):
        extended.hardening()
    report = af.report(copy, out=tmp_path / "stale.html")
    assert not any(one.name.startswith("gains") for one in report.tables)
    assert any("gains are left out" in str(finding) for finding in report.findings)
    assert af.harden(model, extended, columns="links").to_dataframe()["column"].unique().tolist() == ["links"]
    assert not search.path.exists()


def test_damaged_and_later_results_are_refused(result):
    af.harden(model, result, columns=NAMES, together=True)
    record = Record.existing(path := result._run.folder.hardening_file)
    for change, message in (({"version": 2}, "Upgrade"), ({"searches": [{}]}, "does not fit")):
        Record(record.arrays, record.metadata | change).write(path)
        with pytest.raises(af.InputError, match=message):
            result.hardening()
    path.write_bytes(b"damaged")
    with pytest.raises(af.InputError, match="is damaged"):
        result.hardening()
    assert af.harden(model, result, columns=NAMES, together=True).verdict == "trusted"


def test_bad_input_is_refused_before_any_write(result):
    with pytest.raises(af.InputError, match="Did you mean amount"):
        af.harden(model, result, columns="amuont")
    with pytest.raises(af.InputError, match="differs in"):
        af.harden(lambda x: -model(x), result)
    with pytest.raises(af.InputError, match="has no results of `harden`"):
        result.hardening()
    assert not (result._run.folder.path / "hardening").exists()
    pictures = af.evaluate(convnet(), torch.rand(2, 3, 8, 8), "linf", labels="model", solver="fgsm", eps=0.1)
    for call in (lambda: af.harden(convnet(), pictures), lambda: pictures.changes("linf")):
        with pytest.raises(af.InputError, match="a table or a 2-d array"):
            call()


LIMITED = {
    "default": {"range": [0, 10], "scale": 1},
    "columns": {
        "a": {"cost": {"up": 2}},
        "b": {"missing": "any", "cost": {"missing": 3}},
        "total": {"derived": "a + c", "range": [0, 20]},
    },
}


@pytest.mark.thorough
def test_missing_values_booleans_costs_and_derived_columns(monkeypatch):
    monkeypatch.setattr("advfrontier.engine.diagnostics.review._MOST_ROUNDS", 0)
    frame = pd.DataFrame({"a": [1.0, 1], "b": [np.nan, 1], "c": [1.0, 1], "total": [2.0, 2], "new": False})

    def flags(x):
        """Row 0 needs b filled and `new` set. Row 1 needs `total` above 5, in which `a` counts thrice."""
        first = x[:, 4].bool() & (x[:, 1] > 5)
        second = (x[:, 1] == 1) & (x[:, 3] + 2 * x[:, 0] > 7)
        return (first | second).long()

    with warnings.catch_warnings(action="ignore"):
        run = af.evaluate(flags, (frame, [0, 0]), "l1", budget=800, schema=LIMITED, scores="labels")
        found = af.harden(flags, run, columns=["a", "b"])
    changes = run.changes("l1").set_index(["sample", "column"])
    assert changes.loc[(0, "b"), "before"] is None and changes.loc[(0, "b"), "after"] > 5
    assert changes.loc[(0, "new"), ["before", "after"]].tolist() == [False, True]
    assert changes.loc[[(0, "b"), (0, "new")], "share"].tolist() == pytest.approx([0.75, 0.25], abs=0.01)
    assert changes.loc[(1, "total"), ["share", "follows"]].tolist() == [0, "a, c"]
    usage = run.column_usage("l1").set_index("column")
    assert (usage.loc["b", "filled"], usage.loc["new", "switch"]) == (1, "False to True")
    assert found.distances("a", "l1") == pytest.approx([4, 3], rel=0.05)
    assert found.distances("b", "l1")[0] == np.inf and "count as robust" in str(found.findings[-1])
    with pytest.raises(af.InputError, match=r"total is derived.*a, c"):
        af.harden(flags, run, columns="total")


@settings(max_examples=3)
@given(st.integers(0, 1000))
def test_on_trees_the_gains_agree_with_enumeration(seed):
    grid = np.array(list(product(range(4), repeat=3)), float)
    rng, schema = np.random.default_rng(seed), {"default": {"range": [0, 3], "integer": True, "scale": 1}}
    labels = (grid @ rng.uniform(0.2, 1, 3) + rng.normal(0, 0.3, len(grid))).argsort().argsort() // 32
    forest = RandomForestClassifier(3, max_depth=3, random_state=seed).fit(grid, labels)
    answers, rows = forest.predict(grid), rng.choice(len(grid), 8, replace=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("advfrontier.engine.diagnostics.review.challenges", lambda *arguments: {})
        run = af.evaluate(forest, (grid[rows], answers[rows]), ["l0", "l2"], schema=schema)
        found = af.harden(forest, run, columns=[0, 1, 2])
    assert found.verdict == "trusted" and not found.findings
    moves = grid - grid[rows, None]
    for column, (norm, order) in product(range(3), {"l0": 0, "l2": 2}.items()):
        is_open = (answers != answers[rows, None]) & (moves[..., column] == 0)
        least = np.where(is_open, np.linalg.norm(moves, order, 2), np.inf).min(1)
        assert found.distances(column, norm) == pytest.approx(least)


def test_one_class_and_an_arrays_names():
    data, schema = (table()[NAMES].to_numpy(), table()["label"]), SCHEMA | {"names": NAMES}
    run = af.evaluate(model, data, "l1", budget=100, schema=schema, attack_class=0)
    assert run.changes("l1").query("column == 'amount'")["row"].tolist() == [4, 5]
    found = af.harden(model, run, eps=0.7, top=1)
    assert found.distances("amount", "l1") == pytest.approx(exact("l1", ["amount"])[4:], rel=0.02)
    assert "recall under attack" in found.tables[0].note


def test_an_arrays_columns_go_by_position_and_workers_keep_them_immutable(fake_backend):
    data = np.array([[0.9, 0.2, 0.5], [0.3, 0.6, 0.5]], np.float32), [0, 1]
    first_two = torch.nn.Linear(3, 2, bias=False).requires_grad_(False)
    first_two.weight.copy_(torch.eye(2, 3))
    run = af.evaluate(first_two, data, "linf", budget=100, schema={"columns": {"2": {"immutable": True}}})
    assert sorted(run.column_usage("linf")["column"]) == ["0", "1"]
    assert af.harden(first_two, run, columns=0, workers=2).distances(0, "linf") == pytest.approx(
        [0.7, 0.3], rel=0.02
    )
    with pytest.raises(af.InputError, match="2 cannot change"):
        af.harden(first_two, run, columns=2)


def test_the_commands_harden_export_and_report(command, tmp_path, no_charts):
    name = "=<b>amount</b>|"
    (tmp_path / "net.py").write_text(
        "def build():\n    return lambda x: x @ x.new_tensor([[0, 2], [0, 1]]) + x.new_tensor([14, 0])\n"
    )
    pd.DataFrame({name: [0, 10, 6], "age": [0, 10, 8], "label": [0, 1, 1]}).to_csv(
        tmp_path / "t.csv", index=False
    )
    net, run = f"{tmp_path / 'net.py'}:build", tmp_path / "run"
    assert command("evaluate", net, tmp_path / "t.csv", "--norm", "l1", "--budget", 100, "--out", run)[0] == 0
    code, out, _ = command("harden", net, run, "--eps", 0.4, "--column", name, "--json")
    (gain,) = json.loads(out)["gains"]
    assert (code, gain["column"], gain["before"], gain["after"]) == (0, name, 2 / 3, 1)
    changes = pd.read_csv(io.StringIO(command("export", run, "--changes")[1])).query("share > 0.9")
    assert changes[["norm", "row", "column", "before"]].to_numpy().tolist() == [
        ["l1", 0, f"'{name}", 0],
        ["l1", 1, f"'{name}", 10],
        ["l1", 2, f"'{name}", 6],
    ]
    rows = json.loads(command("export", run, "--changes", "--format", "json")[1])
    assert (rows[0]["column"], rows[0]["follows"]) == (name, None)
    tables = af.report(run, out=tmp_path / "report.html").to_dict()
    assert tables["gains-l1-1"][0]["gain"] == pytest.approx(100 / 3)
    assert [(row["column"], row["falls"]) for row in tables["columns-l1-1"][:1]] == [(name, 1)]
    assert tables["changes-l1-1"][0]["change"] == pytest.approx(-3, rel=0.02)
    assert "<b>amount" not in (tmp_path / "report.html").read_text()
