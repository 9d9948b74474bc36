"""Attacking one class alone. The model predicts the larger of its inputs, so every answer is known."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = 120
BRIEFLY = {"norms": "linf", "budget": 100}


def table(rows=ROWS, seed=0, classes=2):
    """A tenth of the rows of class 0 are mislabelled, so accuracy and the recall of class 1 differ."""
    x = np.random.default_rng(seed).random((rows, classes), np.float32)
    x[:, 0] = np.sqrt(x[:, 0])
    y = x.argmax(1)
    y[np.flatnonzero(y == 1)[::3]] = 0
    y[np.flatnonzero(x.argmax(1) == 0)[:2]] = 1
    return x, y


class Biased(torch.nn.Module):
    def __init__(self, bias=0.0):
        super().__init__()
        self.register_buffer("bias", torch.tensor([0, bias]))

    def forward(self, x):
        return x + self.bias


def opened(data, limit, **options):
    return open_problem(torch.nn.Identity(), data, limit, Options(**options))


def test_the_result_holds_the_class_and_the_clean_figures_all_rows(tmp_path):
    x, y = table()
    rows, correct = np.flatnonzero(y == 1), x.argmax(1) == y
    af.evaluate(Biased(), (x, y), attack_class=1, out=tmp_path / "run", **BRIEFLY)
    result = af.load(tmp_path / "run", eps=0.1)
    gaps = np.maximum(x[rows, 1] - x[rows, 0], 0) / 2
    assert result.rows.tolist() == rows.tolist() == result.to_dataframe()["row"].tolist()
    np.testing.assert_allclose(result.distances("linf"), gaps, atol=2e-3)
    assert (result.attack_class, result.clean_accuracy) == (1, correct.mean())
    assert result.clean_recall == correct[rows].mean() == result.curve("linf").accuracy[0] != correct.mean()
    assert result.clean_interval == af.evaluate(Biased(), (x, y), **BRIEFLY).clean_interval
    for words in ("on 120 samples of all classes", "Clean recall of class 1", "recall under attack"):
        assert words in result.summary()


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([30, 400]), st.booleans(), st.integers(0, 2))
@settings(max_examples=12, deadline=None, derandomize=True)
def test_so_many_samples_are_of_the_class_in_any_order(seed, wanted, rows, is_sorted, index):
    x, y = table(rows, seed, 3)
    order = y.argsort() if is_sorted else np.arange(rows)
    x, y = x[order], y[order]
    expected = np.flatnonzero(y == index)[:wanted]
    with opened((x, y), wanted, attack_class=index) as problem:
        np.testing.assert_array_equal(problem.samples.raw(range(rows)), x[expected])
        assert problem.counts_on_all_classes().correct == np.sum(x.argmax(1) == y)
        starts = problem.starting_points(range(len(expected)))
    known = dict(zip(map(bytes, x), y, strict=True))
    labels = [known[bytes(one)] for one in starts["start"].reshape(-1, 3)]
    assert labels == starts["start_label"].ravel().tolist()
    assert set(labels) == {0, 1, 2} - {index}


@pytest.mark.parametrize("kind", ["arrays", "data set", "endless stream", "own labels"])
def test_a_rare_class_is_found_beyond_the_first_rows(kind, monkeypatch):
    monkeypatch.setattr("advfrontier.engine.attack_class._MOST_ROWS", 100)
    y = (np.random.default_rng(0).random(3000) < 0.02).astype(int)
    x = np.eye(2, dtype=np.float32)[y] * np.linspace(0.5, 1, len(y), dtype=np.float32)[:, None]
    data = {
        "data set": torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)),
        "endless stream": itertools.cycle(zip(np.split(x, 30), np.split(y, 30), strict=True)),
    }.get(kind, (x, y))
    with opened(data, 15, attack_class=1, labels="model" if kind == "own labels" else None) as problem:
        assert problem.labels.tolist() == [1] * 15
        np.testing.assert_array_equal(problem.samples.raw(range(15)), x[problem.samples.rows])
        assert 500 < problem.counts_on_all_classes().samples < len(y)


@pytest.mark.parametrize("called", ["fraud", "Fraud ", 0, "0"])
def test_a_class_is_called_by_name_or_index_and_ranges_are_of_all_rows(called):
    frame = pd.DataFrame({"a": [5.0, 6, 1, 2], "b": [2.0, 3, 8, 9], "is": ["fraud", "fraud", "ok", "ok"]})
    with opened(frame, None, label="is", attack_class=called) as problem:
        assert problem.labels.tolist() == [0, 0]
        assert (problem.data.domain.low, problem.data.domain.high) == ((1, 2), (6, 9))


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    ("called", "cause"),
    [
        *((called, "class to attack") for called in (7, -1, 0.5, [0, 1], "fraud")),
        (1, "None of the 300 samples is of class 1"),
    ],
)
def test_an_unknown_or_empty_class_is_refused(called, cause, limit):
    x, y = table(300, classes=3)
    with (
        pytest.raises(InputError, match=cause),
        opened((x, np.where(y == 1, 2, y)), limit, attack_class=called),
    ):
        pass


def test_a_target_may_be_the_label_of_other_rows():
    x, y = table(classes=3)
    targets = np.arange(ROWS) % 2 * 2
    with opened((x, y), None, attack_class=1, target=targets) as problem:
        assert problem.targets.tolist() == targets[y == 1].tolist()
    with pytest.raises(InputError, match="is its label"), opened((x, y), None, attack_class=1, target=1):
        pass


def test_the_expected_accuracy_is_of_all_rows():
    x, y = table(2000)
    accuracy, recall = np.mean(x.argmax(1) == y), np.mean(x[y == 1].argmax(1) == 1)
    found = af.check(Biased(), (x, y), "linf", attack_class=1, expect_accuracy=accuracy)
    assert found.clean_accuracy == pytest.approx(accuracy, abs=0.04)
    assert found.to_dict()["clean_recall"] == pytest.approx(recall, abs=0.01)
    with pytest.raises(InputError, match="was expected"):
        af.check(Biased(), (x, y), "linf", attack_class=1, expect_accuracy=recall)


def test_a_constant_model_is_found_out_by_the_other_rows():
    x, y = table()
    always = af.evaluate(Biased(5), (x, y), attack_class=1, samples=4, **BRIEFLY)
    assert (always.clean_recall, always.clean_accuracy) == (1, y.mean())
    assert all(any(words in text for text in always.warnings) for words in ("near chance", "same answer"))
    never = af.evaluate(Biased(-5), (x, y), attack_class=1, samples=4, **BRIEFLY)
    assert never.verdict == "inconclusive"
    assert "recall of class 1 is 0.0%" in never.findings[0].message


def test_a_search_on_labels_starts_from_the_other_classes():
    """Class 0 fills a part of the box that no random point falls in."""
    rng = np.random.default_rng(0)
    centre = rng.uniform(0.1, 0.9, 12)
    x = np.vstack([rng.random((3, 12)), centre + rng.uniform(-0.01, 0.01, (20, 12))]).astype(np.float32)

    def model(batch):
        return (np.abs(np.asarray(batch) - centre).max(1) > 0.02).astype(int)

    result = af.evaluate(model, (x, model(x)), "linf", budget=200, scores="labels", attack_class=1)
    np.testing.assert_allclose(result.distances("linf"), np.abs(x[:3] - centre).max(1) - 0.02, atol=0.03)


def test_a_run_resumes_only_for_the_same_class_and_rows(tmp_path):
    x, y = table()
    options = BRIEFLY | {"out": tmp_path, "samples": 6}
    first = af.evaluate(Biased(), (x, y), attack_class=1, **options)
    again = af.evaluate(Biased(), (x, y), attack_class="1", **options)
    assert again.clean_accuracy == first.clean_accuracy
    assert any("reused" in fact for fact in again.facts)
    for other in (0, None):
        with pytest.raises(InputError, match="attack class"):
            af.evaluate(Biased(), (x, y), attack_class=other, **options)
    with pytest.raises(InputError, match="other rows"):
        af.evaluate(Biased(), (np.where(y[:, None] == 0, x[:, ::-1], x), y), attack_class=1, **options)


@pytest.mark.usefixtures("small_shards")
def test_parts_merge_into_the_whole_run(tmp_path):
    data, options = table(), BRIEFLY | {"attack_class": 1}
    parts = [af.evaluate(Biased(), data, shard=f"{k}/2", out=tmp_path / str(k), **options) for k in range(2)]
    merged, whole = af.merge(parts, out=tmp_path / "all"), af.evaluate(Biased(), data, **options)
    assert (merged.clean_accuracy, merged.rows.tolist()) == (whole.clean_accuracy, whole.rows.tolist())
    np.testing.assert_array_equal(merged.distances("linf"), whole.distances("linf"))


@pytest.mark.thorough
def test_workers_give_the_same_result():
    data, options = table(), BRIEFLY | {"attack_class": 1, "target": 0, "ensemble": "gradient-free"}
    here, there = (af.evaluate(torch.nn.Identity(), data, workers=k, **options) for k in (None, 2))
    np.testing.assert_array_equal(here.distances("linf"), there.distances("linf"))
    assert here.clean_accuracy == there.clean_accuracy


@pytest.mark.usefixtures("brief_challenges")
def test_a_folder_is_diagnosed_certified_and_compared(tmp_path):
    data, model = table(), torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    result = af.evaluate(model, data, attack_class=1, samples=8, out=tmp_path / "run", **BRIEFLY)
    diagnosed = af.diagnose(model, result).result
    assert (diagnosed.clean_accuracy, diagnosed.attack_class) == (result.clean_accuracy, 1)
    radii = af.certify(model, data, "linf", method="crown", attack_class=1, out=result).radii["linf"]
    np.testing.assert_allclose(radii, result.distances("linf"), atol=2e-3)
    with pytest.raises(InputError, match="attack class"):
        af.certify(model, data, "linf", method="crown", out=result)

    af.compare(Biased(5), result, out=tmp_path / "constant")
    candidate = af.load(tmp_path / "constant")
    assert candidate.rows.tolist() == result.rows.tolist()
    assert candidate.clean_accuracy == pytest.approx(data[1].mean(), abs=0.02)
    assert any("same answer" in text for text in candidate.warnings)


def test_runs_are_ranked_by_the_recall_of_one_class(tmp_path):
    x, y = table()
    runs = [
        af.evaluate(Biased(bias), (x, y), attack_class=index, name=f"m{bias}", samples=10, **BRIEFLY)
        for bias, index in ((0.0, 1), (0.2, 1), (0.0, 0))
    ]
    ranking = af.rank(runs[:2])
    ranking.freeze(tmp_path / "pool.json")
    for found in (ranking, af.rank(runs[:1], pool=tmp_path / "pool.json")):
        best = found.to_dict()["rankings"]["linf"][0]
        assert (best["clean_accuracy"], best["clean_recall"]) == (
            runs[1].clean_accuracy,
            runs[1].clean_recall,
        )
        assert "10 samples of class 1" in found.tables[0].title
    with pytest.raises(InputError, match="attack class"):
        af.rank([runs[0], runs[2]])
    eager = af.evaluate(Biased(0.8), (x, y), attack_class=1, name="eager", samples=10, **BRIEFLY)
    assert any("by flagging more" in str(finding) for finding in af.rank([runs[0], eager]).findings)


def test_a_manifest_with_impossible_counts_is_refused(tmp_path):
    af.evaluate(Biased(), table(), attack_class=1, samples=2, out=tmp_path, **BRIEFLY)
    manifest = json.loads((path := tmp_path / "manifest.json").read_text())
    manifest["all_classes"]["correct"] = ROWS + 1
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="above the number of samples"):
        af.load(tmp_path)


def test_ids_and_missing_values_of_the_other_classes_reach_a_candidate(tmp_path):
    x, y = table()
    frame = pd.DataFrame({"id": [f"P-{k}" for k in range(ROWS)], "a": x[:, 0], "b": x[:, 1]})
    frame.loc[np.flatnonzero(y == 0)[::4], "b"] = np.nan
    dropping = make_column_transformer(("drop", ["id"]), remainder="passthrough")
    model = make_pipeline(dropping, DecisionTreeClassifier(random_state=0)).fit(frame, y)
    result = af.evaluate(model, (frame, y), "linf", attack_class=1, samples=5, out=tmp_path / "run")
    assert "median certified" in result.summary() and "not certificates" not in result.summary()
    stored = af.load(result)._run.manifest.columns.verbatim["id"].values
    assert len(stored) == 5 + 65 and all(text == f"P-{row}" for row, text in stored.items())

    assert 0 < af.check(model, (frame, y), attack_class=1, samples=5).estimated_seconds < 20
    other = make_pipeline(dropping, DecisionTreeClassifier(random_state=1, splitter="random")).fit(frame, y)
    assert (
        af.compare(other, result).result.clean_accuracy
        == af.diagnose(model, result).result.clean_accuracy
        == 1
    )


def test_a_class_that_is_sorted_by_a_column_is_drawn_from_all_over():
    x = np.column_stack([np.linspace(1, 0, 400), np.full(400, 0.3)]).astype(np.float32)
    result = af.evaluate(lambda rows: rows, (x, x.argmax(1)), "linf", attack_class=0, samples=20, budget=100)
    assert result.rows.max() > 200 and "picked with a fixed seed" in " ".join(result.facts)
