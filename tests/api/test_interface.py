"""Programs, scripts and configurations that work today must go on working.

interface.txt lists each public name with what it takes. `2:norms` is taken by position too, and `!` marks
what must be given. Additions pass. To record them, or a deliberate break, run this file with Python.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import pytest
from commands import commands, flags_of
from pydantic import BaseModel

from advfrontier.data.schema import Schema
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
from advfrontier.engine.ensembles.gradient_free import GRADIENT_FREE
from advfrontier.solvers.catalogue import SOLVERS
from advfrontier.tasks.audit.risks import json_schema

SNAPSHOT = Path(__file__).with_name("interface.txt")
MODULES = (
    "advfrontier",
    "advfrontier.risks",
    "advfrontier.solvers.composed",
    "advfrontier.threats",
    "advfrontier.models.defences",
)
MADE_BY_US = (
    *("Result", "Report", "Ranking", "Leaderboard", "Check", "Diagnosis", "Certification", "Comparison"),
    *("Allocation", "Export", "RiskReport", "TrainedModel", "Conditions", "InputError", "ModelError"),
)


def arguments_of(function):
    if fields := getattr(function, "model_fields", None):
        yield from (f"{name}{'!' * field.is_required()}" for name, field in fields.items())
        return
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters):
        place = "" if one.kind is one.KEYWORD_ONLY else f"{position}:"
        yield f"{place}{one.name}{'!' * (one.default is one.empty)}"


def members_of(kind):
    if issubclass(kind, BaseModel):
        return dict.fromkeys(sorted(kind.__class_vars__))
    fields = [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    ours = (base for base in reversed(kind.__mro__) if base.__module__.startswith("advfrontier"))
    own = {name: value for base in ours for name, value in vars(base).items()}
    return {name: own.get(name) for name in (*fields, *own) if not name.startswith("_")}


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_called = (inspect.isfunction(thing) or inspect.isclass(thing)) and name not in MADE_BY_US
            yield path, arguments_of(thing) if is_called else ()
            for member, value in members_of(thing).items() if inspect.isclass(thing) else ():
                is_method = inspect.isfunction(value)
                yield f"{path}.{member}{'()' * is_method}", arguments_of(value) if is_method else ()


def command_line(command):
    positional = [one for one in command.params if not flags_of(one)]
    yield from (f"{position}:{one.name}{'!' * one.required}" for position, one in enumerate(positional))
    yield from (f"{flag}{'!' * one.required}" for one in command.params for flag in flags_of(one))


def sections(path, node, definitions):
    """Each mapping of a JSON Schema, with its keys."""
    for option in node.get("anyOf", [node]):
        section = definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option
        if "anyOf" in section:
            yield from sections(path, section, definitions)
        if keys := section.get("properties"):
            yield path, [f"{key}{'!' * (key in section.get('required', ()))}" for key in keys]
            for key, value in keys.items():
                yield from sections(f"{path}.{key}", value, definitions)


def interface():
    entries = [*python_names(), *((name, command_line(one)) for name, one in commands().items())]
    entries.append(("solvers and ensembles", [*SOLVERS, *GRADIENT_FREE, *FIXED_RADIUS]))
    for name, schema in (("configuration", json_schema()), ("schema", Schema.model_json_schema())):
        entries += sections(name, schema, schema["$defs"])
    return {name: list(taken) for name, taken in entries}


def breaks(old, new):
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        kept = {form for one in new[name] for form in (one.rstrip("!"), one.rstrip("!").rpartition(":")[2])}
        yield from (f"{name} has lost {one}" for one in before if one.rstrip("!") not in kept)
        yield from (f"{name} now needs {one}" for one in new[name] if one.endswith("!") and one not in before)


def test_nothing_public_is_removed_renamed_moved_or_newly_required():
    lines = (line.partition(" =") for line in SNAPSHOT.read_text().splitlines())
    recorded = {name: taken.split() for name, _, taken in lines}
    assert "--norm" in recorded["advfrontier evaluate"] and "bounds" in recorded["advfrontier.evaluate"]
    assert list(breaks(recorded, interface())) == []


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        (lambda model, norms=None, *, seed=0, workers=1: None, []),
        (lambda model=None, norms=None, seed=0: None, []),
        (lambda model, norms=None, *, random_seed=0: None, ["f has lost seed"]),
        (lambda model, budget=0, norms=None, *, seed=0: None, ["f has lost 1:norms"]),
        (lambda model, norms=None, *, seed=0, out: None, ["f now needs out!"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(changed, faults):
    old = {"f": list(arguments_of(lambda model, norms=None, *, seed=0: None))}
    assert list(breaks(old, {"f": list(arguments_of(changed))})) == faults
    assert list(breaks(old, {"g": old["f"]})) == ["f is gone"]


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(" ".join([name, "=", *taken]) + "\n" for name, taken in interface().items()))
