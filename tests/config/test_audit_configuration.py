import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from conftest import TESTS
from hypothesis import given
from hypothesis import strategies as st

from advfrontier import InputError
from advfrontier.config.audit import read_configuration
from advfrontier.config.documents import read_tree
from advfrontier.config.problem import options_of
from advfrontier.tasks.audit.risks import json_schema

DOCS = TESTS.parent / "docs"
SMALLEST = """\
model: {path: model.onnx}
data: {path: test.npz, samples: 200}
threats: {linf: 2/255, l2: 0.25}
gates: {min_robust_accuracy: 0.40}
"""


def read(tmp_path, content):
    path = tmp_path / "audit.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_configuration(path)


def test_the_smallest_file_means_what_it_says(tmp_path):
    configuration = read(tmp_path, SMALLEST)
    plan = configuration.plan
    assert {norm: spec.eps for norm, spec in plan.threats.norms().items()} == {"linf": 2 / 255, "l2": 0.25}
    assert plan.threats.budgets() == {"linf": "2/255", "l2": "0.25"}
    assert (plan.data.samples, plan.gates.min_robust_accuracy, plan.attack.tier) == (200, 0.4, "standard")
    assert Path(configuration.located(plan.model.path)) == tmp_path / "model.onnx"
    assert configuration.tree.span(("threats", "l2")) == (3, 24, 26)


@pytest.mark.parametrize(
    "saved",
    [
        SMALLEST.replace("\n", "\r\n").encode("utf-8-sig"),
        SMALLEST.encode("utf-16"),
        SMALLEST.replace("\n", "\r"),
        f"# modèle\n{SMALLEST}".encode("cp1252"),
        f"---\n{SMALLEST}...\n",
        f"{SMALLEST}---\n",
        SMALLEST.replace("\n", "\t# note\n").replace(": {", ":\t{"),
        SMALLEST.replace(" ", "\N{NO-BREAK SPACE}"),
        SMALLEST.replace("0.40", "40%").replace("0.25", "25e-2").replace("2/255", "'2 / 255'"),
        SMALLEST.replace("0.25", "{<<: &usual {eps: 0.25}}") + "attack:\n",
        json.dumps(yaml.safe_load(SMALLEST), indent=2),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved).plan == read(tmp_path, SMALLEST).plan


def test_a_threat_left_blank_is_never_dropped(tmp_path):
    assert read(tmp_path, SMALLEST.replace("l2: 0.25", "spatial: ")).plan.threats.names() == [
        "linf",
        "spatial",
    ]
    with pytest.raises(InputError, match=r"line 3: threats\.l2\.eps is missing"):
        read(tmp_path, SMALLEST.replace("0.25", "null"))


def test_paths_are_relative_to_the_file_and_names_are_not(tmp_path):
    text = SMALLEST.replace("model.onnx", "timm:resnet18, weights: w.safetensors, mean: [0.5, 0.25]")
    plan = read(tmp_path, text.replace("200", "9, labels: model, bounds: [[0, 1], [2, 3]]")).plan
    options = options_of(plan.model, plan.data, plan.goal, tmp_path)
    assert (options.weights, options.labels) == (str(tmp_path / "w.safetensors"), "model")
    assert (options.mean, options.bounds) == ("0.5,0.25", "0,1:2,3")
    assert read(tmp_path, text).located(plan.model.path) == "timm:resnet18"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min_robust_accuracy", "min_robust_acuracy", "line 4: .* nearest valid key is min_robust_accuracy"),
        ("threats", "treats", "line 3: unknown key 'treats'. The nearest valid key is threats"),
        ("linf", "Linf", "line 3: .* nearest valid key is linf"),
        ("0.25", "{eps: 1, swep: [2]}", "in threats.l2. The nearest valid key is sweep"),
        ("l2: 0.25", "spatial: {degree: 3}", "nearest valid key is degrees"),
        ("samples: 200", "seed: 1", "line 2: .* did you mean attack.seed"),
        ("{linf: 2/255, l2: 0.25}", "{}", "line 3: the plan is empty"),
        ("{linf: 2/255, l2: 0.25}", "", "the plan is empty"),
        ("{linf: 2/255, l2: 0.25}", "[linf]", "threats must hold keys"),
        ("{min_robust_accuracy: 0.40}", "{}", "line 4: no gate has a threshold"),
        ("0.40", "40", "less than or equal to 1"),
        ("0.40", "nan", "finite"),
        ("0.40", "", "min_robust_accuracy has no value"),
        ("0.25", "0", "greater than 0"),
        ("0.25", "1/0", "not a number"),
        ("0.25", "[1, 2]", "a gate needs one radius"),
        ("l2", "l0", "whole number"),
        ("l2", "linf", "line 3: the key 'linf' appears twice"),
        ("min_robust_accuracy: 0.40", "min_threat_accuracy: {l1: 0.4}", "line 4: Unknown threat"),
        ("gates:", "attack: {tier: standart}\ngates:", "line 4: .* Did you mean standard"),
        ("gates:", "attack: {time_limit: soon}\ngates:", "line 4: .* 30s, 10m or 2h"),
        ("gates:", "reference: {accuracies: {clean: 0.9}}\ngates:", "no accuracy for linf, l2"),
        ("gates:", "version: 2\ngates:", "Upgrade advfrontier"),
        ("gates:", "---\ngates:", "line 5: a second document"),
        ("gates:", "attack:\n\tseed: 1\ngates:", "line 5: .* Indent with spaces"),
        (SMALLEST, "", "the plan is empty"),
        ("model: {path: model.onnx}", "", "model is missing"),
        (SMALLEST, "\x00\x01", "not text"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, SMALLEST.replace(old, new))


_LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(12))
_TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("hostile", "message"),
    [
        (_LAUGHS, "limit of 5,000 values"),
        (_TOWER, "limit of 16 levels"),
        ("a: &a [*a]", "limit of 16 levels"),
        ("a: *b", "undefined alias"),
        ("a: " + "[" * 30_000, "limit of 16 levels"),
        ("- " * 30_000, "limit of 16 levels"),
        ("? " * 30_000, "limit of 16 levels"),
        ("a: [" + "1," * 30_000, "limit of 5,000 values"),
        ("---\n" * 16_000, "limit of 5,000 values"),
        ("#" * 70_000, "limit of 64 KB"),
        ("model: !!python/object/apply:builtins.print [ran]", "tag"),
        ('a: "\\UFFFFFFFF"', "out of range"),
    ],
    ids=lambda value: value[:12],
)
def test_hostile_yaml_is_refused_by_a_stated_limit(command, tmp_path, hostile, message):
    (tmp_path / "audit.yaml").write_text(hostile)
    code, out, error = command("audit", tmp_path / "audit.yaml", "--out", tmp_path / "out")
    assert (code, out) == (2, "") and message in error and len(error) < 500
    assert not (tmp_path / "out").exists()


_WORDS = st.text("abc01 :#-'\"é", min_size=1, max_size=5)


@given(st.recursive(_WORDS, lambda inner: st.lists(inner) | st.dictionaries(_WORDS, inner), max_leaves=12))
def test_the_reader_agrees_with_pyyaml(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"a": value, "b": value}))
    assert read_tree(path).document == {"a": value, "b": value}


@given(st.integers(0, len(SMALLEST)), st.integers(0, 9), st.text("{}[]:,&*!|>-?%#'\"\\\n\t a1.", max_size=6))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, start, length, noise):
    try:
        damaged = SMALLEST[:start] + noise + SMALLEST[start + length :]
        assert read(tmp_path_factory.getbasetemp(), damaged).plan.threats.names()
    except InputError as error:
        assert re.search(r"line \d+: ", str(error))


def test_the_published_schema_is_current_and_agrees_with_the_reader(command, tmp_path):
    schema = json.loads((DOCS / "audit.schema.json").read_text())
    assert json.loads(command("audit", "--schema")[1]).keys() == schema.keys()
    assert _keys_in(schema) == _keys_in(json_schema()), "advfrontier audit --schema > docs/audit.schema.json"
    examples = re.findall(r"```yaml\n(model:.*?)```", (DOCS / "audit.md").read_text(), re.DOTALL)
    assert len(examples) > 1
    for example in examples:
        read(tmp_path, example)
        jsonschema.validate(yaml.safe_load(example), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SMALLEST.replace("samples", "sample")), schema)


def _keys_in(schema):
    """Unlike the whole text, these do not depend on the version of Pydantic."""
    parts = {"": schema} | schema["$defs"] | schema["properties"]["risks"]["properties"]
    return {
        name: {key: one.get("default") for key, one in part.get("properties", {}).items()}
        for name, part in parts.items()
    }
