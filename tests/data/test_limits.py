"""Relations and formulas are read as Python would read them, or refused with their place."""

import math

import numpy as np
import pandas as pd
import pytest

from advfrontier.config.problem import Options
from advfrontier.data.bounds import domain_spec
from advfrontier.data.limits import broken_by_clean_rows
from advfrontier.data.opening import open_samples
from advfrontier.errors import InputError
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.relations import Relations, evaluate, gradient_of

FRAME = pd.DataFrame(
    {
        "a": [1, 2, 3, 4],
        "b": [2, 2, 2, 0],
        "c": [0.5, 1.0, 1.5, 2.5],
        "odd name": [0.0, 1.0, 2.0, 3.0],
        "proto": ["tcp", "udp", "tcp", "udp"],
        "label": [0, 1, 0, 1],
    }
)


def opened(*constraints, **columns):
    whole = {"integer": True}
    rules = {"a": whole, "b": whole} | columns
    options = Options.of({"schema": {"label": "label", "columns": rules, "constraints": list(constraints)}})
    with open_samples(FRAME, None, options) as samples:
        spec = domain_spec(samples, options).spec
        return spec, samples.flat(range(4)), list(broken_by_clean_rows(spec, samples))


def random_formula(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", "c", "2", "0.25", "1e1"])
    forms = ["{} + {}", "{} - {}", "{} * {}", "({} - {})", "{} / 4", "-{}", "abs({})", "({}) ** 2"]
    forms += ["min({}, {})", "max({}, {}, 1)", "floor({})"]
    return rng.choice(forms).format(random_formula(rng, depth - 1), random_formula(rng, depth - 1))


def random_condition(rng, depth):
    if not depth:
        sides = [
            f"a + {random_formula(rng, 2)}",
            *(random_formula(rng, 2) for _ in range(rng.integers(1, 3))),
        ]
        return (
            "".join(f"{side} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} " for side in sides[1:])
            + sides[0]
        )
    form = rng.choice(["{} and {}", "{} or {}", "not {}", "not ({} or {})", "({} or {})"])
    return form.format(random_condition(rng, depth - 1), random_condition(rng, rng.integers(depth)))


def test_random_relations_mean_what_they_do_in_python():
    rng = np.random.default_rng(0)
    texts = [str(random_condition(rng, rng.integers(4))) for _ in range(300)]
    spec, x, _ = opened(*texts)
    rows = FRAME[["a", "b", "c"]].to_dict("records")
    expected = [[bool(eval(text, {"floor": math.floor}, row)) for text in texts] for row in rows]
    assert Relations(spec).hold(x.astype(float)).tolist() == expected
    assert 0.3 < np.mean(expected) < 0.7
    assert DomainSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('proto == "tcp"', [1, 0, 1, 0]),
        ("not 'udp' != proto and a > 2", [0, 0, 0, 1]),
        ("`odd name` + 1 == a", [1, 1, 1, 1]),
        ("a / b <= 1", [1, 1, 0, 0]),
        ("a / b == 1", [0, 1, 0, 0]),
        ("0 / b <= 1", [1, 1, 1, 0]),
        ("not (0 / b < 0.1)", [0, 0, 0, 1]),
        ("not (1 >= 0 / b and a > 1)", [1, 0, 0, 1]),
        ("not not 0 / b < 0.1", [1, 1, 1, 0]),
        ("log(c - 1) < 9", [0, 1, 1, 1]),
        ("exp(log(c)) == sqrt(c ^ 2)", [1, 1, 1, 1]),
        ("c ** -2 >= 1", [1, 1, 0, 0]),
        ("c + 1000.0001 - 1000 - c == 0", [1, 1, 1, 1]),
        ("1000000 * a + 1 <= 1000000 * b", [1, 0, 0, 0]),
        ("a == true", [1, 0, 0, 0]),
    ],
)
def test_the_meaning_of_a_relation(text, expected):
    spec, x, _ = opened(text)
    assert Relations(spec).hold(x.astype(float))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a + <= b", "character 5: '<=' stands where a column"),
        ("a <= (b", "character 8: it ends where \\)"),
        ("a <= bb", "character 6: 'bb' is no column.*Perhaps b "),
        ("a + b", "character 1: this is no condition"),
        ("a < b and c", "character 11: this is no condition"),
        ("(a < b) + 1 < 2", "a condition stands where a number must"),
        ("1 < 2", "names no column"),
        ("", "it ends where"),
        ("a = b", "Write == for equality"),
        ("a < b & b < c", "Write `and`"),
        ("odd name < 1", "backticks"),
        ("proto < 1", "holds categories"),
        ('proto == "icmp"', "character 10: this is no category of proto"),
        ('a == "tcp"', "text can only be compared"),
        ("a ** 0.5 < 1", "a power is whole"),
        ("a ** b < 1", "a power is whole"),
        ("min(a) < 1", "two numbers or more"),
        ("a < 1e999", "too large"),
        ("__import__('os').getcwd() < a", "no function"),
        ("a.real < 1", "character 2"),
        ("(" * 999 + "a" + ")" * 999 + " < 1", "nested more than 20"),
        ("-" * 999 + "a < 1", "nested more than 20"),
        ("not " * 999 + "a < 1", "nested more than 20"),
        ("(" * 9 + "a" + "**8)" * 9 + " < 1", "4,000 operations"),
        ("a + " * 9999 + "a < 1", "10,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_relation_is_refused_with_its_number_and_place(text, said):
    with pytest.raises(InputError, match=f"^Constraint 2 of the schema.*{said}") as refusal:
        opened("a > 0", text)
    assert len(str(refusal.value)) < 400


def test_any_text_is_read_or_refused():
    rng, read = np.random.default_rng(1), 0
    words = [*'abc1(),+-*/^<`"', "<=", "==", "and", "or", "not", "min", "abs", "proto", '"tcp"', "a", "<"]
    for _ in range(150):
        try:
            spec, x, _ = opened(" ".join(["a", "<", "b", *rng.choice(words, rng.integers(5))]))
        except InputError:
            continue
        read += Relations(spec).hold(x.astype(float)).shape == (4, 1)
    assert 20 < read < 100


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"a": {"derived": "c + 1"}, "c": {"derived": "a"}}, "depends on itself"),
        ({"c": {"derived": "a < b"}}, "The formula of c.*a condition stands"),
        ({"c": {"derived": "a", "direction": "up"}}, "follows its formula"),
        ({"proto": {"direction": "up"}}, "holds categories"),
        ({"c": {"cost": {"up": 1e30}}}, "give a direction"),
    ],
)
def test_a_rule_without_meaning_is_refused(columns, said):
    with pytest.raises(InputError, match=said):
        opened(**columns)


def test_the_domain_holds_the_limits_with_derived_columns_in_order():
    rules = {
        "a": {"derived": "2 * c"},
        "c": {"derived": "b / 2"},
        "b": {"direction": "up", "cost": {"up": 3}},
    }
    spec = opened("b >= 0", **rules)[0]
    assert (spec.rising, spec.costs, [derived.feature for derived in spec.derived]) == (
        (1,),
        ((1, 3, 1),),
        [2, 0],
    )
    assert "1 one-way, 1 with costs, 2 derived, 1 relation," in spec.describe()


def test_clean_rows_that_break_a_relation_or_a_formula_are_named():
    relation, formula = opened("a > 0", "a <= b", c={"derived": "a / 2"})[2]
    assert "Constraint 2, 'a <= b', is broken by 2 of the 4 samples" in relation and "row 2, 3)" in relation
    assert "The column c differs from its formula" in formula and "row 3)" in formula


def test_a_gradient_is_the_derivative():
    formula = "a * b / sqrt(`odd name`) - max(log(a), exp(-b)) + abs(a - 3) ** 3 + min(a, b)"
    program = opened(c={"derived": formula})[0].derived[0].program
    x = np.random.default_rng(0).uniform(0.5, 5, (20, 6))
    slopes = [(evaluate(program, x + h) - evaluate(program, x - h)) / 2e-6 for h in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(gradient_of(program, x), np.array(slopes).T, atol=1e-6)
