"""The default search under an attacker's limits, against enumeration and against linear programs."""

import numpy as np
import pandas as pd
import pytest
import torch
from limits_kit import (
    LINEAR_RELATIONS,
    NAMES,
    ORDERS,
    TOP,
    WHOLE_RELATIONS,
    costs_of,
    enumerated,
    holds,
    linear_optimum,
    linear_rows,
    network,
    schema_of,
    table_of,
)
from torch import nn

import advfrontier as af
from advfrontier.errors import InputError

thorough = pytest.mark.thorough


def served(model, access):
    def scores(x):
        return model(torch.from_numpy(np.asarray(x, np.float32))).numpy()

    return {"gradients": model, "scores": scores, "labels": lambda x: scores(x).argmax(1)}[access]


def assert_valid(result, norm, model, table, relations):
    points, clean = result.adversarials(norm).astype(float), table[NAMES].to_numpy()
    broken, strict = np.isfinite(result.distances(norm)), [text for text in relations if "==" not in text]
    assert holds(strict, points).all() and (points[:, 0] >= clean[:, 0]).all()
    assert (table_of(model, points).y.to_numpy() != table.y.to_numpy())[broken].all()
    sizes = np.linalg.norm(costs_of(points - clean), ORDERS[norm], axis=1)
    np.testing.assert_allclose(result.distances(norm)[broken], sizes[broken], 1e-6)


def cases(quick, *axes):
    every = pd.MultiIndex.from_product(axes)
    return [pytest.param(*case, marks=() if case in quick else thorough) for case in every]


@pytest.mark.parametrize(
    ("kind", "access", "norm"),
    cases(
        [("sums", "gradients", "linf"), ("sums", "labels", "l0")],
        WHOLE_RELATIONS,
        ["gradients", "labels"],
        ["l0", "l1", "linf"],
    ),
)
def test_whole_numbers_agree_with_enumeration(kind, access, norm):
    model, relations = network(2, classes=3), WHOLE_RELATIONS[kind]
    table, exact = enumerated(model, relations, 12)
    result = af.evaluate(served(model, access), table, norm, schema=schema_of(relations), budget=1000)
    assert_valid(result, norm, model, table, relations)
    assert holds(relations, result.adversarials(norm)).all()
    ratios = result.distances(norm) / exact[norm]
    assert ratios.min() > 1 - 1e-6 and np.sum(ratios > 1 + 1e-6) <= 1


@pytest.mark.parametrize(
    ("access", "norm"),
    cases([("gradients", "l2"), ("scores", "linf"), ("scores", "l0")], ["gradients", "scores"], ORDERS),
)
def test_a_linear_model_gets_the_optimum_of_its_program(access, norm):
    model = network(1, classes=3, hidden=0)
    table = table_of(model, linear_rows(6))
    schema = schema_of(LINEAR_RELATIONS, is_whole=False)
    result = af.evaluate(served(model, access), table, norm, schema=schema, budget=250)
    assert_valid(result, norm, model, table, LINEAR_RELATIONS)
    points = result.adversarials(norm)
    np.testing.assert_allclose(points[:, 3] + points[:, 4], points[:, 5] + 1, 2e-6)
    exact = [linear_optimum(model, row[:6], int(row[6]), norm) for row in table.to_numpy()]
    np.testing.assert_allclose(result.distances(norm), exact, 5e-3)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_the_race_alone_follows_directions_and_costs(norm):
    model, clean = network(1, hidden=0), linear_rows(6)
    table, weight = table_of(model, clean), (model[0].weight[1] - model[0].weight[0]).numpy()
    result = af.evaluate(model, table, norm, schema=schema_of([], is_whole=False))
    for row, label, found in zip(clean, table.y, result.distances(norm), strict=True):
        towards = weight * (1 - 2 * label)
        room = np.where(towards > 0, TOP - row, -row * [0, 1, 1, 1, 1, 1])
        gap, sizes = abs(model(torch.tensor(row).float()).diff().item()), np.abs(costs_of(room))
        rates = np.abs(towards / costs_of(np.sign(towards)))
        speeds = {"l1": (rates / rates.max()) ** 200, "l2": rates, "linf": np.ones(6)}[norm]
        moves = np.minimum(
            np.geomspace(1e-4, 1e250 if norm == "l1" else 1e3, 400_000)[:, None] * speeds, sizes
        )
        exact = np.linalg.norm(moves[np.argmax(moves @ rates >= gap)], ORDERS[norm])
        assert found == pytest.approx(exact, 5e-3)


class Above(nn.Module):
    """Class 1 where the weighted sum is above the level. A missing value counts as -1."""

    def __init__(self, level, *weights):
        super().__init__()
        self.level, self.weights = level, nn.Buffer(torch.tensor(weights))

    def forward(self, x):
        excess = torch.where(x.isnan(), -1, x) @ self.weights - self.level
        return torch.stack([-excess, excess], 1)


RATIOS = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 8], "ratio": [0.25, 0.4, 0.375], "y": 0})
DERIVED = {"a": {"cost": {"up": 2}}, "b": {"immutable": True}, "ratio": {"derived": "a / b"}}


def on_ratios(columns=DERIVED, constraints=()):
    return {"label": "y", "default": {"range": [0, 10]}, "columns": columns, "constraints": constraints}


@pytest.mark.challenged
def test_gradients_flow_through_a_derived_column_which_costs_nothing():
    result = af.evaluate(Above(0.5, 0.0, 0, 1), RATIOS, ["l0", "l2"], schema=on_ratios(), budget=200)
    np.testing.assert_allclose(result.distances("l2"), 2 * (RATIOS.b / 2 - RATIOS.a) / 10, 2e-3)
    points = result.adversarials("l2")
    np.testing.assert_allclose(points[:, 2], points[:, 0] / points[:, 1], 1e-6)
    assert result.distances("l0").tolist() == [1, 1, 1] and result.verdict == "trusted"


def test_tiers_keep_to_costs_and_formulas_and_refuse_relations():
    model = Above(0.5, 0.0, 0, 1)
    result = af.evaluate(model, RATIOS, "l2", schema=on_ratios(), solver="fmn", budget=200)
    np.testing.assert_allclose(result.distances("l2"), 2 * (RATIOS.b / 2 - RATIOS.a) / 10, 0.01)
    with pytest.raises(InputError, match="cannot keep to"):
        af.evaluate(model, RATIOS, "l2", schema=on_ratios(constraints=["a <= b"]), solver="fmn")


@pytest.mark.parametrize("access", ["gradients", "labels"])
@pytest.mark.parametrize(
    ("missing", "expected"), [("keep", [0.6, 0.5]), ("fill", [0.1, 0.5]), ("any", [0.1, 0.1])]
)
def test_missing_values_are_switched_only_where_that_is_allowed(access, missing, expected):
    table = pd.DataFrame({"a": [1.0, 6], "b": [np.nan, 4], "y": [0, 1]})
    columns = {"b": {"missing": missing, "cost": {"missing": 0.1}}}
    model = served(Above(2.5, 0.5, 1), access)
    result = af.evaluate(model, table, "l1", schema=on_ratios(columns), budget=300)
    np.testing.assert_allclose(result.distances("l1"), expected, 5e-3)
    assert np.isnan(result.adversarials("l1")[:, 1]).tolist() == [missing == "keep", missing == "any"]


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_a_fill_is_combined_with_the_move_that_it_still_needs(norm):
    table = pd.DataFrame({"a": [0.0, 1], "b": [np.nan, 1], "y": 0})
    columns = {"b": {"range": [0, 2], "missing": "fill", "cost": {"missing": 0.1}}}
    result = af.evaluate(Above(6, 1.0, 1), table, norm, schema=on_ratios(columns), budget=300)
    np.testing.assert_allclose(result.distances(norm)[0], np.linalg.norm([0.1, 0.4], ORDERS[norm]), 0.01)


@thorough
def test_certify_follows_directions_and_costs_and_refuses_a_derived_column():
    model = nn.Linear(3, 2).requires_grad_(False)
    model.weight[:], model.bias[:] = torch.tensor([[0, 0, 0], [1, -1, 0]]), torch.tensor([0, -2])
    columns = {"a": {"cost": {"up": 0.25, "down": 3}}, "b": {"direction": "up"}}
    proved = af.certify(model, RATIOS, "l1", method="crown", schema=on_ratios(columns))
    exact = 0.25 * (2 + RATIOS.b - RATIOS.a) / 10
    np.testing.assert_allclose(proved.radii["l1"], exact, 5e-3)
    assert (proved.radii["l1"] <= exact).all()
    for method in ("crown", "smoothing"):
        with pytest.raises(InputError, match="columns are derived"):
            af.certify(model, RATIOS, "l2", method=method, schema=on_ratios())


MIXED_RELATIONS = [
    'p != "y" or (c > 4 and a >= 2)',
    'p == "x" or d < 3',
    "a != b",
    "r <= 2",
    "log(c - 1) <= 2",
    "not (sqrt(a - b) > 2)",
    "a + b <= 2 * d",
]


@pytest.mark.parametrize(("norm", "access"), cases([("l2", "gradients")], ORDERS, ["gradients", "scores"]))
def test_all_limits_together_leave_no_invalid_point_and_no_error(norm, access):
    rng, model = np.random.default_rng(0), Above(0, 1.0, -1, 0.5, -1, 2, 1, -2, 0)
    table = pd.DataFrame(rng.integers(1, 9, (12, 2)), columns=["a", "b"])
    table = table.assign(c=rng.uniform(0, 9, 12).round(2), d=rng.uniform(0, 9, 12).round(2))
    table = table.assign(d=table.d.mask(table.index < 3), r=table.c / table.b, p=[*"xyz"] * 4)
    table["y"] = model(torch.tensor(pd.get_dummies(table).to_numpy(np.float32))).argmax(1).numpy()
    columns = {
        "a": {"integer": True, "direction": "up"},
        "b": {"integer": True, "cost": {"down": 2}},
        "d": {"missing": "any", "cost": {"missing": 0.3}},
        "r": {"derived": "c / b"},
        "p": {"range": None, "cost": {"up": 0.2, "down": 0.1}},
    }
    schema = on_ratios(columns, MIXED_RELATIONS)
    result = af.evaluate(served(model, access), table, norm, schema=schema, budget=300)
    assert set(result.statuses(norm)) == {"broken"} and any("Constraint 4" in one for one in result.warnings)
    found, clean = result.adversarials(norm), pd.get_dummies(table.drop(columns="y")).to_numpy(float)
    points = np.where(found == clean.astype(np.float32), clean, found)
    after = pd.DataFrame(points[:, :5], columns=[*"abcdr"]).assign(
        p=np.array([*"xyz"])[points[:, 5:].argmax(1)]
    )
    for text in MIXED_RELATIONS:
        with np.errstate(invalid="ignore"):
            is_waived = ~table.eval(text) | (after.d.isna() & ("d" in text.split()))
            assert (after.eval(text) | is_waived).all(), text
    np.testing.assert_allclose(after.r, after.c / after.b, 1e-6)
    assert (after.a >= table.a).all() and not (after[["a", "b"]] % 1).any(axis=None)
