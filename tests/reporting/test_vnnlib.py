"""VNN-LIB exports, read back by a parser of the tests' own and held against the model."""

import csv
import itertools
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import affine, labelled
from torch import nn

import advfrontier as af
from advfrontier.errors import InputError
from advfrontier.reporting.vnnlib import Network, box, properties
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import DataMetadata
from advfrontier.runs.run import open_run

TINY = 1e-4
"""A radius at which no sample is broken."""


@dataclass
class Property:
    low: np.ndarray
    high: np.ndarray
    outputs: int
    conditions: list

    def holds(self, y):
        def value(term):
            if isinstance(term, str):
                return y[int(term[2:])] if term.startswith("Y_") else float(term)
            operator, *parts = term[0], *map(value, term[1:])
            if operator in ("and", "or"):
                return all(parts) if operator == "and" else any(parts)
            return parts[0] >= parts[1] if operator == ">=" else parts[0] <= parts[1]

        return all(map(value, self.conditions))

    def contains(self, x):
        return bool(np.all((self.low <= np.ravel(x)) & (np.ravel(x) <= self.high)))


def parsed(text):
    stack = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r"(?m)^;.*$", "", text)):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        else:
            assert re.fullmatch(r"declare-const|Real|assert|and|or|[<>]=|[XY]_\d+|-?\d+\.\d+", token)
            stack[-1].append(token)
    (commands,) = stack
    names = [one[1] for one in commands if one[0] == "declare-const"]
    inputs = sum(name.startswith("X") for name in names)
    assert names == [f"X_{k}" for k in range(inputs)] + [f"Y_{k}" for k in range(len(names) - inputs)]
    edges, conditions = {">=": np.full(inputs, np.nan), "<=": np.full(inputs, np.nan)}, []
    for _, term in (one for one in commands if one[0] == "assert"):
        if isinstance(term[1], str) and term[1].startswith("X_"):
            edges[term[0]][int(term[1][2:])] = float(term[2])
        else:
            conditions.append(term)
    assert np.all(edges[">="] <= edges["<="])
    return Property(edges[">="], edges["<="], len(names) - inputs, conditions)


def instances(folder):
    with (folder / "instances.csv").open() as table:
        return list(csv.reader(table))


def exported(run, out, eps=TINY, **options):
    af.export(run, format="vnnlib", eps=eps, out=out, **options)
    names = [name for _, name, _ in instances(out)]
    return {int(name.split("_")[1]): parsed((out / name).read_text()) for name in names}


def attacked(model, data, norms="linf", **options):
    return af.evaluate(model, data, norms, budget=40, solver="fmn", remedies=False, **options)


def onnx_of(model, shape, file):
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(model, (torch.zeros(1, *shape),), file, dynamo=False)
    return file


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Sample 0 is misclassified."""
    model, folder = affine(4), tmp_path_factory.mktemp("plain")
    x, y = labelled(model, (24,), 12)
    y[0] = (y[0] + 1) % 4
    return model, x, y, attacked(model, (x, y), ["linf", "l2"], name="=my, model", out=folder)


def test_only_the_undecided_samples_are_written(plain, tmp_path):
    model, x, y, _ = plain
    result = attacked(model, (x, y), out=tmp_path / "run")
    distances = result.distances("linf")
    eps = float(np.sort(distances)[4])
    unbroken = set(np.flatnonzero(distances > eps))
    assert set(exported(result, tmp_path / "out", eps)) == unbroken and len(unbroken) == 7
    certified = af.certify(model, (x, y), "linf", samples=6, out=tmp_path / "run").result.certified("linf")
    left = set(exported(tmp_path / "run", tmp_path / "out", eps))
    assert left == {k for k in unbroken if not certified[k] >= eps} and 0 < len(left) < 7
    assert len(list((tmp_path / "out" / "vnnlib").iterdir())) == len(left)


def test_the_box_is_the_ball_in_the_domain_rounded_outwards(plain, tmp_path):
    _, x, y, result = plain
    found = exported(result, tmp_path, "2/255")
    assert found
    for sample, one in found.items():
        low, high = ((x[sample].double().numpy() + side * 2 / 255).clip(0, 1) for side in (-1, 1))
        assert np.all((one.low <= low) & (one.low > low - 1e-7) & (one.low == one.low.astype("f")))
        assert np.all((one.high >= high) & (one.high < high + 1e-7) & (one.high == one.high.astype("f")))
        assert [one.holds(scores) for scores in np.eye(4)] == [k != y[sample] for k in range(4)]
        assert one.holds(np.zeros(4))


def test_the_box_keeps_to_scales_costs_directions_and_whole_numbers():
    domain = DomainSpec(
        low=(-10.0,),
        high=(10.0,),
        scale=(2.0, 1, 1, 1, 1, 1, 0.5, 0.5, 1),
        immutable=(1,),
        rising=(2,),
        falling=(3,),
        costs=((4, 3.0, 0.5),),
        integer=(5,),
        one_hot=((6, 7),),
    )
    data = DataMetadata(sha256="", samples=1, shape=(9,), domain=domain)
    low, high = box(np.array([0, 1, 1, 1, 1, 4, 0, 1, 9.5], "f"), 1.5, data)
    assert low.tolist() == [-3, 1, 1, -0.5, -2, 3, 0, 1, 8]
    assert high.tolist() == [3, 1, 2.5, 1, 1.5, 5, 0, 1, 10]


def test_the_box_holds_every_level_of_8_bits_and_both_precisions():
    data = DataMetadata(sha256="", samples=1, shape=(256,), domain=DomainSpec(eight_bit=True))
    levels = np.arange(256)
    low, high = box(levels.astype(np.uint8), 8 / 255, data)
    assert np.all(low <= (levels - 8).clip(0).astype("f") / np.float32(255))
    assert np.all(high >= (levels + 8).clip(0, 255).astype("f") / np.float32(255))
    data = DataMetadata(sha256="", samples=1, shape=(1,), domain=DomainSpec(immutable=(0,)))
    assert np.concatenate(box(np.array([0.1]), 0.5, data)).tolist() == [0.1, float(np.float32(0.1))]


def test_an_attack_s_point_satisfies_the_property_at_its_own_distance(tmp_path):
    model = affine(3, 4)
    x, y = labelled(model, (4,), 6)
    rules = {"a": {"direction": "up"}, "b": {"immutable": True}, "c": {"scale": 3}, "d": {"cost": {"up": 2}}}
    schema = {"names": list(rules), "columns": rules}
    result = af.evaluate(model, (x, y), "linf", budget=100, schema=schema, out=tmp_path)
    run, distances, points = open_run(tmp_path), result.distances("linf"), result.adversarials("linf")
    broken = np.flatnonzero(np.isfinite(distances))
    assert len(broken) > 2
    for sample in broken:
        at, below = (
            parsed(*properties(run, Network.of(run.manifest, False), np.array([sample]), eps))
            for eps in distances[sample] * np.array([1, 0.99])
        )
        assert at.contains(points[sample]) and not below.contains(points[sample])
        assert at.holds(model(torch.as_tensor(points[sample])).tolist())


@pytest.mark.parametrize(
    ("goal", "succeeds"),
    [
        ({"target": 2}, lambda order: order[0] == 2),
        ({"top_k": 2}, lambda order: 0 not in order[:2]),
        ({"abstain": 3}, lambda order: order[0] not in (0, 3)),
        ({"abstain": 0.3}, lambda order: order[0] != 0),
    ],
)
def test_each_goal_is_that_of_the_run(goal, succeeds, tmp_path):
    model = affine(4)
    x, y = labelled(model, (24,), 30)
    one, *_ = exported(attacked(model, (x[y == 0], y[y == 0]), **goal), tmp_path).values()
    for order in itertools.permutations(range(4)):
        assert one.holds(-np.argsort(order)) == succeeds(order)


@pytest.mark.parametrize(
    ("classes", "ending", "threshold"),
    [(1, nn.Identity(), None), (1, nn.Identity(), -0.25), (1, nn.Sigmoid(), 0.3), (2, nn.Softmax(1), 0.7)],
)
def test_a_threshold_bounds_the_last_output(classes, ending, threshold, tmp_path):
    model, edge = nn.Sequential(affine(classes), ending).eval(), threshold or 0.0
    x, _ = labelled(model, (24,), 12)
    y = (model(x)[:, -1] > edge).long()
    file = onnx_of(model, (24,), tmp_path / "model.onnx")
    found = exported(attacked(model, (x, y), threshold=threshold), tmp_path, model=file)
    assert set(y[list(found)].tolist()) == {0, 1}
    for sample, one in found.items():
        answers = [one.holds([edge + step] * classes) for step in (-1e-4, 0, 1e-4)]
        assert one.outputs == classes and answers == [bool(y[sample]), True, not y[sample]]


def test_the_bounds_are_in_the_units_and_the_order_of_the_onnx_file(tmp_path):
    mean, std = np.array([0.41234567, 0.5, 0.6]), np.array([1 / 255, 0.2, 0.31234567])
    file = onnx_of(nn.Sequential(nn.Flatten(), affine(3, 90)).eval(), (5, 6, 3), tmp_path / "last.onnx")
    x = np.random.default_rng(0).integers(256, size=(3, 3, 5, 6), dtype=np.uint8)
    result = attacked(file, (x, np.zeros(3, int)), labels="model", mean=mean, std=std)
    found = exported(result, tmp_path / "out", model=file)
    assert len(found) == 3 and instances(tmp_path / "out")[0][0] == "../last.onnx"
    for sample, one in found.items():
        for edge, side in ((one.low, -1), (one.high, 1)):
            wanted = ((x[sample] / 255 + side * TINY).clip(0, 1).transpose(1, 2, 0) - mean) / std
            beyond = side * (edge.reshape(5, 6, 3) - wanted) * std
            assert beyond.min() >= 0 and beyond.max() < 2e-5


def test_a_file_that_is_not_the_run_s_model_is_refused(plain, tmp_path):
    model, _, _, result = plain
    assert exported(result, tmp_path / "fits", model=onnx_of(model, (24,), tmp_path / "same.onnx"))
    (tmp_path / "text.onnx").write_text("no model")
    cases = {
        "does not give the run's outputs": onnx_of(affine(4, seed=1), (24,), tmp_path / "other.onnx"),
        "does not take one": onnx_of(affine(4, 5), (5,), tmp_path / "narrow.onnx"),
        "give 4 scores": onnx_of(affine(5), (24,), tmp_path / "wide.onnx"),
        "cannot be read as ONNX": tmp_path / "text.onnx",
        "does not exist": tmp_path / "absent.onnx",
    }
    for cause, file in cases.items():
        with pytest.raises(InputError, match=cause):
            exported(result, tmp_path / "out", model=file)
    assert not (tmp_path / "out").exists()


def test_a_named_output_needs_a_file_with_that_alone(plain, tmp_path):
    model, x, y, _ = plain
    probabilities = nn.Sequential(model, nn.Softmax(1)).eval()
    result = attacked(lambda batch: {"scores": probabilities(batch), "x": batch}, (x, y), output="scores")
    with pytest.raises(InputError, match="several outputs"):
        exported(result, tmp_path)
    assert exported(result, tmp_path, model=onnx_of(probabilities, (24,), tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("classes", "options", "cause"),
    [
        (4, {"defence": "bit_depth"}, "defended by"),
        (4, {"mean": np.linspace(0, 0.01, 24)}, "first four values"),
        (4, {"norms": "l2"}, "only l2"),
        (2, {"threshold": 0.3}, "two logits"),
        (20, {"top_k": 5}, "11,628 cases"),
    ],
)
def test_what_the_format_cannot_say_is_refused(classes, options, cause, tmp_path):
    model = affine(classes)
    with pytest.raises(InputError, match=cause):
        exported(attacked(model, labelled(model, (24,), 4), **options), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_that_is_no_network_is_refused(plain, tmp_path):
    model, x, y, _ = plain
    cases = {
        "labels alone": (lambda batch: model(batch).argmax(1), {}),
        "is random": (lambda batch: model(batch + 0.01 * torch.randn_like(batch)), {}),
        "abstains where": (lambda batch: (model(batch), batch[:, 0] > 2), {"abstain": "output:1"}),
    }
    for cause, (function, options) in cases.items():
        result = af.evaluate(function, (x[1:3], y[1:3]), "linf", budget=100, remedies=False, **options)
        with pytest.raises(InputError, match=cause):
            exported(result, tmp_path)


def test_what_is_relaxed_is_named(tmp_path):
    model = affine(3)
    x = np.random.default_rng(0).integers(256, size=(3, 24)).astype("f") / 255
    data = x, model(torch.tensor(x)).argmax(1)
    result = af.evaluate(model, data, "linf", budget=100, eight_bit=True, abstain=0.34)
    findings = af.export(result, format="vnnlib", eps=TINY, out=tmp_path).findings
    assert any("leave out 8-bit levels, abstention below a probability" in str(one) for one in findings)


def test_the_command_replaces_only_its_own_files(plain, command, tmp_path):
    arguments = "export", os.fspath(plain[3]), "--format", "vnnlib", "--out", tmp_path
    code, out, error = command(*arguments, "--eps", TINY, "--eps", "linf=1/5000", "--time-limit", "2m")
    assert code == 0 and "linf 1/5000: 11 of 12 samples are undecided" in out and "--model" in error
    rows = instances(tmp_path)
    assert len(rows) == 22 and rows[0] == ["_my__model.onnx", "vnnlib/sample_000001_eps_0.0001.vnnlib", "120"]
    (edited := tmp_path / rows[0][1]).write_text("mine")
    assert command(*arguments, "--eps", TINY)[0] == 2 and instances(tmp_path) == rows
    code, out, _ = command(*arguments, "--eps", 1)
    assert code == 0 and "nothing to verify" in out and instances(tmp_path) == []
    assert list(tmp_path.glob("vnnlib/*")) == [edited]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": None}, "needs a radius"),
        ({"eps": "l2=0.5"}, "not l2"),
        ({"out": None}, "needs a folder"),
        ({"rows": True}, "--rows is not for"),
        ({"time_limit": 0}, "time limit"),
        ({"format": "json"}, "--eps is for --format vnnlib"),
    ],
)
def test_bad_options_are_refused(plain, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        af.export(plain[3], **{"format": "vnnlib", "eps": 0.1, "out": tmp_path / "out"} | options)


def test_it_needs_no_torch(plain, tmp_path):
    code = (
        "import sys, advfrontier as af; af.export(sys.argv[1], format='vnnlib', eps=1e-4, out=sys.argv[2]); "
        "assert not {'torch', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, plain[3], tmp_path], check=True)
    assert len(instances(tmp_path)) == 11
