"""Whatever a solver asks for, the domain gives a point that keeps to the attacker's limits."""

import numpy as np
import pytest
import torch

from advfrontier.data.limits import with_limits
from advfrontier.data.schema import Schema
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec, Missing
from advfrontier.threats.domain import domain_of
from advfrontier.threats.norms import ColumnL0

COLUMNS = Columns(names=tuple("abcdep"), categories={"p": ("x", "y", "z")})
PLAIN = DomainSpec(
    low=(0,) * 8, high=(10,) * 5 + (1,) * 3, scale=(10,) * 5 + (1,) * 3, integer=(0, 1), one_hot=((5, 6, 7),)
)
RELATIONS = [
    "a + b <= c",
    "a <= 0 or b > 0",
    "c - d == 0.3",
    "c * d <= 20",
    "a + b == 7",
    "a != b",
    'p != "y" or (c > 5 and a >= 2)',
    'p == "x" or p == "z" or d < 1',
    "2 <= e <= 8",
    "floor(c / 3) <= a",
    "log(d - 2) <= 1",
]


def limited(*constraints, spec=PLAIN, **columns):
    spec = with_limits(spec, Schema.model_validate({"columns": columns, "constraints": constraints}), COLUMNS)
    return domain_of(spec, (len(spec.low),), torch.device("cpu"))


def rows(*values):
    return torch.tensor([[*row, 1, 0, 0] for row in values], dtype=torch.float32)


def random_rows(rng, count):
    parts = rng.integers(0, 11, (count, 2)), rng.uniform(0, 10, (count, 3)).round(2)
    x = np.hstack([*parts, np.eye(3)[rng.integers(3, size=count)]])
    x[::2, 1], x[::3, 3] = 7 - x[::2, 0].clip(0, 7), (x[::3, 2] - 0.3).clip(0)
    return x


def holds_in_python(text, x):
    names = {"floor": np.floor, "log": np.log}
    text = text.replace("c - d == 0.3", "abs(c - d - 0.3) < 2e-5")
    rows = [dict(zip("abcde", row, strict=False), p="xyz"[row[5:].argmax()]) for row in x]
    with np.errstate(all="ignore"):
        return np.array([bool(eval(text, names, row)) for row in rows])


@pytest.mark.parametrize("seed", range(12))
def test_every_placed_point_passes_a_strict_check_beside_the_users_own_values(seed):
    rng = np.random.default_rng(seed)
    texts = [str(text) for text in rng.choice(RELATIONS, 4, replace=False)]
    rules = {"a": {"direction": "up"}, "c": {"cost": {"up": 3, "down": 0.5}}, "e": {"derived": "c / (b - 1)"}}
    domain, exact = limited(*texts, **dict(list(rules.items())[seed % 4 :])), random_rows(rng, 300)
    domain = domain.without_spreading() if seed % 3 == 0 else domain
    clean = torch.from_numpy(exact).float()
    delta = rng.normal(size=exact.shape) * rng.choice([0, 0, 0.01, 0.3, 1], exact.shape)
    point = domain.place(clean, torch.from_numpy(delta).float())
    for tried in (point, domain.stretched(point, clean, 0.01)):
        assert domain.is_valid(tried, clean).all()
        exported = np.where(tried == clean, exact, tried)
        for text in texts:
            assert (holds_in_python(text, exported) >= holds_in_python(text, exact)).all(), text
    assert (point != clean).any(1).float().mean() > 0.75
    again = domain.place(clean, domain.offset(point, clean))
    assert torch.isclose(again[:, :4], point[:, :4], atol=1e-3).all(1).float().mean() > 0.98


def test_a_repair_raises_the_other_side_or_else_takes_back_what_is_too_much():
    domain, clean = limited("a + b <= c"), rows([1, 1, 4, 0, 0])
    delta = domain.offset(rows([5, 1, 4, 0, 0]), clean)
    assert (
        domain.place(clean, delta).tolist() == rows([5, 1, 6, 0, 0]).tolist()
        or domain.place(clean, delta).tolist() == rows([5, 0, 5, 0, 0]).tolist()
    )
    assert domain.without_spreading().place(clean, delta).tolist() == rows([3, 1, 4, 0, 0]).tolist()


def test_a_negated_comparison_holds_beside_nan_and_is_repaired_elsewhere():
    domain, clean = limited("not (a / b < 0.5)"), rows(*[[2, 2, 0, 0, 0]] * 2)
    point = domain.place(clean, domain.offset(rows([0, 0, 0, 0, 0], [2, 8, 0, 0, 0]), clean))
    assert point[:, :2].tolist() == [[0, 0], [4, 8]] and domain.is_valid(point, clean).all()


def test_a_relation_that_the_clean_row_breaks_does_not_bind():
    domain, clean = limited("a <= b"), rows([5, 1, 0, 0, 0], [1, 1, 0, 0, 0])
    assert domain.is_valid(rows([9, 1, 0, 0, 0], [9, 1, 0, 0, 0]), clean).tolist() == [True, False]


@pytest.mark.parametrize(
    ("point", "is_valid"),
    [
        ([2, 2, 4, 0, 7], True),
        ([2, 2, 4, 5, 7], True),
        ([3, 2, 4, 0, 7], True),
        ([2, 1, 4, 0, 4], True),
        ([1, 2, 4, 0, 7], False),
        ([2.5, 2, 4, 0, 7], False),
        ([2, 2, 4, 11, 7], False),
        ([2, 2, 4, 0, 2], False),
        ([2, 1, 4, 0, 7], False),
        ([2, 0, 4, 0, np.inf], False),
        ([5, 2, 4, 0, 7], False),
    ],
)
def test_what_is_valid(point, is_valid):
    domain = limited("a <= c", a={"direction": "up"}, e={"derived": "c / b"})
    assert domain.is_valid(rows(point), rows([2, 2, 4, 0, 7])).item() is is_valid


def test_a_cost_multiplies_its_direction_and_a_derived_feature_is_free():
    domain = limited(c={"cost": {"up": 3, "down": 0.5}}, e={"derived": "100 * c"})
    clean, point = rows(*[[0, 0, 4, 0, 400]] * 2), rows([0, 0, 6, 0, 600], [0, 0, 2, 0, 200])
    change = domain.change(point.numpy(), clean.numpy())
    np.testing.assert_allclose(change[:, 2], [0.6, -0.1])
    assert change.count_nonzero() == 2
    torch.testing.assert_close(domain.offset(point, clean), change.float())
    torch.testing.assert_close(domain.place(clean, change.float()), point)
    gradient = domain.pull_back_at_(torch.eye(8)[[4, 4]], point, clean)
    torch.testing.assert_close(gradient, torch.eye(8)[[2, 2]] * torch.tensor([[1000 / 3], [2000]]))


def test_a_category_that_cannot_fall_is_kept_and_one_that_cannot_rise_is_never_entered():
    domain = limited(spec=PLAIN.model_copy(update={"rising": (5,), "falling": (5,)}))
    clean, delta = torch.eye(8)[[5, 6, 6]], torch.tensor([[0, 1, 0], [1, 0, 0], [1, 0, 1]])
    point = domain.place(clean, torch.cat([torch.zeros(3, 5), delta], 1))
    assert point.argmax(1).tolist() == [5, 6, 7] and domain.is_valid(point, clean).all()
    assert not domain.is_valid(torch.eye(8)[[6, 5]], clean[:2]).any()


@pytest.mark.parametrize(("may_fill", "may_blank"), [(False, False), (True, False), (False, True)])
def test_only_the_flag_of_a_missing_value_has_a_cost(may_fill, may_blank):
    missing = (Missing(feature=3, flag=8, may_fill=may_fill, may_blank=may_blank),)
    wider = {"low": (*PLAIN.low, 0), "high": (*PLAIN.high, 1), "scale": (*PLAIN.scale, 4), "missing": missing}
    domain = limited("d <= c", spec=PLAIN.model_copy(update=wider), d={"direction": "up"})
    clean = torch.tensor([[0, 0, 3, 5, 0, 1, 0, 0, 1], [0, 0, 3, 2, 0, 1, 0, 0, 0]], dtype=torch.float32)
    wanted = torch.tensor([[0, 0, 3, 1, 0, 1, 0, 0, 0], [0, 0, 1, 2, 0, 1, 0, 0, 1]], dtype=torch.float32)
    assert domain.is_valid(wanted, clean).tolist() == [may_fill, may_blank]
    point = domain.place(clean, delta := domain.offset(wanted, clean))
    assert domain.is_valid(point, clean).all()
    assert torch.isclose(point, wanted).all(1).tolist() == [may_fill, may_blank]
    assert may_fill or point[0].equal(clean[0])
    np.testing.assert_allclose(domain.change(wanted.numpy(), clean.numpy()).abs().sum(1), [0.25, 0.45])
    assert not may_fill or ColumnL0(9, PLAIN.one_hot, missing).size(delta).view(-1).tolist() == [1, 2]
