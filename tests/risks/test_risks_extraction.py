import json

import numpy as np
import pytest
import torch
from privacy_kit import blobs, by_name, covers, run, stored  # noqa: F401
from problems import affine
from torch import nn

from advfrontier.errors import InputError
from advfrontier.progress import Deadline
from advfrontier.risks.privacy import DEFENCES, ExtractionSettings
from advfrontier.risks.privacy.extraction import defended, inverted

# ruff: noqa: F811

VICTIM, DATA = affine(4, 10), blobs(500, 0, features=10, spread=0.2)
QUICK = {"model": VICTIM, "data": DATA, "epochs": 4, "queries": (40,), "defences": ("none",)}


def test_defences_give_known_answers():
    settings = ExtractionSettings(model="m", data="d", cutoff=0.5, gamma=0.5)
    shares = np.array([[0.64, 0.36, 0.0], [0.2, 0.36, 0.44]])
    given = {name: defended(shares, name, settings, np.random.default_rng(0)) for name in DEFENCES}
    assert given["rounding"] == pytest.approx(np.array([[0.6, 0.4, 0], [0.2, 0.4, 0.4]]))
    assert given["labels"].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert given["cutoff"].tolist() == [[1, 0, 0], [0, 0, 0]]
    # With gamma 1/2 the sigmoid is sqrt(p) / (sqrt(p) + sqrt(1 - p)).
    assert given["reverse_sigmoid"][0] * 1.5 == pytest.approx([1.14 - 4 / 7, 0.86 - 3 / 7, 0.5], abs=1e-4)
    noisy = defended(np.full((4000, 2), 0.5), "noise", settings, np.random.default_rng(0))
    assert noisy.std() == pytest.approx(0.1 / 2**0.5, rel=0.1)


def test_an_informed_thief_undoes_the_reverse_sigmoid():
    settings, rng = ExtractionSettings(model="m", data="d"), np.random.default_rng(0)
    logits = rng.normal(0, 2, (100, 10)) + 12 * np.eye(10)[rng.integers(10, size=100)]
    shares = torch.tensor(logits).softmax(1).numpy()
    recovered = inverted(defended(shares, "reverse_sigmoid", settings, rng), settings)
    assert np.median(np.abs(np.log(recovered / shares))) < 0.2


def test_agreement_grows_with_queries_and_scores_tell_more_than_labels(command, stored):
    flags = ["--queries", 12, "--queries", 48, "--epochs", 4, "--json"]
    state = torch.get_rng_state()
    code, out, _ = command("risk", "extraction", stored("model", VICTIM), stored("data", DATA), *flags)
    report = json.loads(out)
    columns, (few, many) = report["tables"][0]["columns"], report["tables"][0]["rows"]
    headline = report["measures"][0]
    assert code == 0
    assert report["agreement"] == report["knockoff"] > 0.8
    assert report["with_labels"] == report["copycat"] < headline["estimate"]["low"]
    assert all(report[f"with_{name}"] > headline["control"]["high"] for name in DEFENCES)
    assert many[columns.index("knockoff")] > few[columns.index("knockoff")]
    assert many[columns.index("true labels")] < report["copycat"]
    assert torch.equal(state, torch.get_rng_state())


def test_only_the_counted_queries_reach_the_thief(run):
    seen = set()

    class Watched(nn.Linear):
        def forward(self, x):
            seen.update(map(tuple, x.tolist()) if self.training else ())
            return super().forward(x)

    pool = blobs(100, 1, features=10)
    overlapping = tuple(np.concatenate([own, asked[:7]]) for own, asked in zip(DATA, pool, strict=True))
    result = run(
        "extraction", **QUICK | {"data": overlapping, "pool": pool, "student": lambda: Watched(10, 4)}
    )
    assert len(seen) == 40
    assert seen <= set(map(tuple, pool[0].tolist()))
    assert result.measures[0].estimate.samples == 500


def test_a_model_that_answers_by_a_hash_cannot_be_copied(run):
    def hashed(rows):
        return (np.asarray(rows, np.float32).view(np.int32).sum(1) // 7 % 3).astype(np.int64)

    found = by_name(run("extraction", **QUICK | {"model": hashed, "epochs": 10, "defences": DEFENCES}))
    assert covers(found["agreement"].estimate, 1 / 3)
    assert list(found) == ["agreement", "copycat", "knockoff", "with_labels"]


@pytest.mark.parametrize("shape", [(1, 8, 8), (9, 8, 3)])
def test_images_are_copied_with_the_channels_at_either_end(run, shape):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=120)
    x = (rng.integers(150, size=(120, *shape)) + 100 * y.reshape(-1, 1, 1, 1)).astype(np.uint8)
    model = {"model": lambda batch: 50 * (batch.mean((1, 2, 3))[:, None] - 0.49) * torch.tensor([-1, 1])}
    found = by_name(run("extraction", **QUICK | model | {"data": (x, y), "epochs": 2}))
    assert found["copycat"].estimate.low > 0.9 > found["copycat"].control.high


def test_a_thief_that_cannot_learn_or_finish_is_a_problem(run):
    class Deaf(nn.Linear):
        def forward(self, x):
            return super().forward(0 * x)

    assert run("extraction", **QUICK, student=lambda: Deaf(10, 4)).problems[0].check == "control"
    late = run("extraction", **QUICK | {"epochs": 10_000}, deadline=Deadline.after(0.2))
    assert (late.problems[0].check, late.measures) == ("timeout", ())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": (251,)}, "250 different inputs"),
        ({"pool": DATA}, "0 others to test on"),
        ({"pool": blobs(50, 0)}, "has shape"),
        ({"student": lambda: None}, "returns a NoneType"),
        ({"student": lambda: nn.Linear(10, 7)}, "4 logits"),
        ({"student": lambda: nn.Linear(3, 4)}, "fails on the inputs"),
    ],
)
def test_bad_input_is_refused(run, change, message):
    with pytest.raises(InputError, match=message):
        run("extraction", **QUICK | change)
