"""An audit's configuration. docs/audit.md explains every key."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, WithJsonSchema, create_model

from advfrontier.config.commands import MOST_HARDENED
from advfrontier.config.defences import DEFENCES, Defences
from advfrontier.config.documents import Key, Tree, checked, read_tree
from advfrontier.config.plugins import Registry
from advfrontier.config.problem import DataPlan, GoalPlan, Location, ModelPlan, Word, located
from advfrontier.config.quantities import Fraction, Positive, Seconds, Section, parse_budget
from advfrontier.config.risk import RiskSettings
from advfrontier.config.threats import NORMS, THREATS, Threats
from advfrontier.errors import refusing, unknown_choice

VERSION: Final = 1
Tier = Literal["fast", "standard", "exhaustive"]
Format = Literal["json", "markdown", "html", "sarif", "junit"]
Framework = Literal[
    "eu-ai-act",
    "nist-ai-rmf",
    "nist-ai-100-2",
    "nist-ai-600-1",
    "owasp",
    "mitre-atlas",
    "etsi-en-304-223",
    "iso-24029",
    "iso-42001",
    "maestro",
]

PARTS: dict[str, type[ModelPlan | DataPlan]] = {"model": ModelPlan, "data": DataPlan}
_OF_ONE_FILE = ("weights", "surrogate", "allow_pickle", "labels")
"""A risk that names another file does not inherit these. That includes the trust in a pickle."""
_Keys = tuple[tuple[str, Any], ...]
_OF_THREATS = ("name", "input_shape", "classes", "samples")
"""Only the threats read these, so a risk's own model or data must not give them."""

_WRITTEN = WithJsonSchema({"type": ["number", "string"]})
_Queries = Annotated[int, Field(ge=100), BeforeValidator(parse_budget), _WRITTEN]
_Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]
_ByThreat = Annotated[
    dict[str, Fraction],
    BeforeValidator(lambda given: given if isinstance(given, dict) else {"union": given}),
    WithJsonSchema({"type": ["object", "number", "string"], "additionalProperties": _WRITTEN.json_schema}),
]


class AttackPlan(Section):
    tier: Tier = Field(
        "standard", description="How hard to search. `fast` can fail a model, but not pass it."
    )
    budget: _Queries | None = Field(None, description="A cap on the queries for each sample and norm.")
    seed: NonNegativeInt = Field(0, lt=2**31, description="Decides every random draw.")
    time_limit: Seconds | None = Field(None, description="Stop after 30s, 10m or 2h, inconclusive.")
    threads: int | None = Field(None, ge=1, le=1024, description="By default one for each core.")
    memory: Location | None = Field(None, description="A file that remembers which attacks to try first.")


class PrescreenPlan(Section):
    samples: NonNegativeInt = Field(500, description="For RDI and the gradient norm. 0 leaves them out.")


class GatesPlan(Section):
    min_robust_accuracy: Fraction | None = Field(
        None, description="Of the union of all the threats. With goal.attack_class, that class's recall."
    )
    min_threat_accuracy: dict[str, Fraction] = Field({}, description="Robust accuracy, by threat.")
    min_certified_accuracy: _ByThreat = Field(
        {}, description="Proved robust, by threat. A bare number is of the union. The threats need `certify`."
    )
    min_clean_accuracy: Fraction | None = Field(None, description="Without any attack.")
    min_class_accuracy: dict[str, Fraction] = Field(
        {}, description="Robust accuracy against all the threats, by class. '*' is every other class."
    )
    min_class_recall: dict[str, Fraction] = Field({}, description="Likewise, without any attack.")
    max_attack_success_rate: Fraction | None = Field(None, description="Of the union, on correct samples.")
    masking: Literal["inconclusive", "fail"] = Field(
        "inconclusive", description="What an unresolved sign of a failed attack leads to."
    )
    max_gradient_free_gain: Fraction = Field(
        0.02, le=0.15, description="The accuracy that queries alone may take after gradients have had a turn."
    )


class DriftPlan(Section):
    baseline: Location = Field(description="An earlier audit's baseline.json, or its folder.")
    max_drop: Fraction = Field(0.01, description="A fall in accuracy up to this is allowed.")
    significance: Positive = Field(
        0.05, le=0.5, description="The chance of a false alarm, over all measures."
    )
    max_rdi_drop: Positive = Field(0.1, description="A larger fall in RDI warns.")


class ReferencePlan(Section):
    """For the competitiveness ratio and the stability constant."""

    accuracies: dict[str, Annotated[Positive, Field(le=1)]] = Field(
        description="For `clean` and each threat, the accuracy of a model trained for that alone."
    )
    trained_for: tuple[str, ...] = Field((), description="The threats that your model saw in training.")


class HardeningPlan(Section):
    """What to fix in a table. Shown, never gated."""

    columns: tuple[Word, ...] = Field(
        (), max_length=MOST_HARDENED, description="Find what making each of these immutable would gain."
    )
    top: int = Field(3, ge=0, le=MOST_HARDENED, description="If none is named, so many of the most used.")
    rows: int = Field(10, ge=0, le=1000, description="Show the changed values of so many samples.")


class EvidencePlan(Section):
    frameworks: tuple[Framework, ...] = Field(get_args(Framework), description="The mappings to give.")


class OutputPlan(Section):
    formats: tuple[Format, ...] = Field(get_args(Format), description="report.json is always written.")


class AuditPlan(Section):
    """The configuration of `advfrontier audit`. Paths are relative to the file."""

    version: int = Field(VERSION, ge=1, le=VERSION, description="Of this format.")
    model: ModelPlan | None = None
    data: DataPlan | None = None
    goal: GoalPlan = GoalPlan.model_validate({})
    threats: Threats = Threats.model_validate({})
    attack: AttackPlan = AttackPlan.model_validate({})
    prescreen: PrescreenPlan = PrescreenPlan.model_validate({})
    defences: Defences = Defences.model_validate({})
    risks: dict[_Label, dict[str, Any]] = Field({}, description="Each risk's settings, by its name.")
    gates: GatesPlan = GatesPlan.model_validate({})
    drift: DriftPlan | None = None
    reference: ReferencePlan | None = None
    hardening: HardeningPlan = HardeningPlan.model_validate({})
    evidence: EvidencePlan = EvidencePlan.model_validate({})
    output: OutputPlan = OutputPlan.model_validate({})

    def proved_for(self, gated: str) -> list[str]:
        """The threats whose proofs a key of `min_certified_accuracy` rests on."""
        return self.threats.names() if gated == "union" else [gated]

    def certified_threats(self) -> list[str]:
        """Those whose certified accuracy is asked for. A tree ensemble has it with no `certify`."""
        gated = {name for key in self.gates.min_certified_accuracy for name in self.proved_for(key)}
        return [name for name, spec in self.threats.norms().items() if spec.certify or name in gated]


def audit_schema(tree: Tree | None = None) -> type[AuditPlan]:
    """`AuditPlan`, with a key for each threat and defence: ours, and the plug-ins that `tree` names."""
    return _with_keys(_keys(THREATS, "threats", tree), _keys(DEFENCES, "defences", tree))


def _keys(registry: Registry[Any], section: str, tree: Tree | None) -> _Keys:
    kinds = dict(registry)
    named = tree.document.get(section) if tree and isinstance(tree.document, dict) else None
    if tree and isinstance(named, dict):
        for name in sorted((named.keys() - {*kinds, *NORMS}) & set(registry.names())):
            with tree.blaming((section, name)):
                kinds[name] = registry.named(name)
    return tuple(kinds.items())


@cache
def _with_keys(threats: _Keys, defences: _Keys) -> type[AuditPlan]:
    sections: dict[str, Any] = {}
    for section, base, table in (("threats", Threats, threats), ("defences", Defences, defences)):
        keys: dict[str, Any] = {name: (kind | None, None) for name, kind in table}
        model = create_model(base.__name__, __base__=base, **keys)
        sections[section] = (model, model.model_validate({}))
    return create_model("AuditPlan", __base__=AuditPlan, __doc__=AuditPlan.__doc__, **sections)


@dataclass(frozen=True)
class Configuration:
    plan: AuditPlan
    tree: Tree

    def located(self, name: str) -> str:
        return located(name, self.tree.path.parent)


def read_configuration(source: Path | Mapping[str, Any]) -> Configuration:
    tree = read_tree(source) if isinstance(source, Path) else _tree_of(source)
    version = str(tree.document.get("version") if isinstance(tree.document, dict) else "")
    if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
        raise tree.error(("version",), f"this has format version {version}. Upgrade advfrontier.")
    plan = checked(tree, audit_schema(tree), tree.document)
    _check_sections(plan, tree)
    _check_gates(plan, tree)
    if plan.reference:
        _check_reference(plan.reference, plan.threats.names(), tree)
    return Configuration(plan, tree)


def _tree_of(mapping: Mapping[str, Any]) -> Tree:
    """As if read from a file in the working directory: numbers are text, and None is a key left blank."""
    with refusing("The configuration holds an object", "Give numbers, text, lists, mappings and paths."):
        text = json.dumps(dict(mapping), default=os.fspath)

    def with_blanks(pairs: dict[str, Any]) -> dict[str, Any]:
        return {key: {} if value is None else value for key, value in pairs.items()}

    document = json.loads(text, object_hook=with_blanks, parse_int=str, parse_float=str)
    return Tree(Path("configuration"), text.encode(), document, {})


def _check_sections(plan: AuditPlan, tree: Tree) -> None:
    if not plan.threats.names() and not plan.risks:
        message = "the plan is empty, so it can show nothing. Name a threat, as in threats: {linf: 8/255}."
        raise tree.error(("threats",), message)
    if plan.threats.names():
        for name in ("model", "data"):
            if getattr(plan, name) is None:
                raise tree.error(("threats",), f"{name} is missing. Add it, as in {name}: {{path: FILE}}.")
        return
    for name in ("defences", "gates", "drift", "reference", "hardening"):
        if tree.document.get(name):
            raise tree.error((name,), f"{name} needs threats. Name one, or remove it.")
    if dict(plan.goal)["attack_class"] is not None:
        raise tree.error(("goal", "attack_class"), "attack_class needs threats. Name one, or remove it.")


def _check_gates(plan: AuditPlan, tree: Tree) -> None:
    gates = plan.gates
    limits = [gates.min_robust_accuracy, gates.min_clean_accuracy, gates.max_attack_success_rate, plan.drift]
    by_name = gates.min_threat_accuracy or gates.min_class_accuracy or gates.min_class_recall
    by_name = by_name or gates.min_certified_accuracy
    on_risks = any(entry.keys() & {"max", "min"} for entry in plan.risks.values())
    if all(limit is None for limit in limits) and not (by_name or on_risks):
        fix = "gates: {min_robust_accuracy: 0.4}" if plan.threats.names() else "a risk a `max`"
        raise tree.error(("gates",), f"no gate has a threshold. Give {fix}.")
    for name in ("min_clean_accuracy", "min_class_recall"):
        if getattr(gates, name) and plan.data and dict(plan.data)["labels"] == "model":
            message = f"{name} cannot fail if the labels are the model's own. Give true labels, or remove it."
            raise tree.error(("gates", name), message)
    for name in gates.min_threat_accuracy:
        _check_is_planned(name, plan.threats.names(), ("gates", "min_threat_accuracy", name), tree)
    for name in gates.min_certified_accuracy:
        key = ("gates", "min_certified_accuracy", name)
        _check_is_planned(name, [*plan.threats.names(), "union"], key, tree)
        if others := [threat for threat in plan.proved_for(name) if threat not in NORMS]:
            fix = "Gate the norms by name, as in min_certified_accuracy: {linf: 0.3}."
            raise tree.error(key, f"{others[0]} is no norm, and cannot be certified. {fix}")


def _check_reference(reference: ReferencePlan, threats: list[str], tree: Tree) -> None:
    key = ("reference", "accuracies")
    for name in reference.accuracies:
        _check_is_planned(name, ["clean", *threats], (*key, name), tree)
    if missing := [name for name in ("clean", *threats) if name not in reference.accuracies]:
        raise tree.error(key, f"the reference has no accuracy for {', '.join(missing)}. Give one for each.")
    for position, name in enumerate(reference.trained_for):
        _check_is_planned(name, threats, ("reference", "trained_for", position), tree)


def _check_is_planned(name: str, names: list[str], key: Key, tree: Tree) -> None:
    if name not in names:
        raise tree.error(key, str(unknown_choice("threat of this audit", name[:60], names)))


def subject_of(
    configuration: Configuration, name: str, schema: type[RiskSettings], entry: dict[str, Any]
) -> tuple[RiskSettings, ModelPlan | None, DataPlan | None]:
    """A risk's settings, and its model and data: the audit's, with whatever the risk's entry changes."""
    parts: dict[str, Any] = {key: getattr(configuration.plan, key) for key in PARTS}
    fields = [key for key in PARTS if key in schema.model_fields]
    own = [key for key in fields if key in entry and schema.takes_options]
    if own and parts["data"]:  # an accuracy is that of one model on one set
        parts["data"] = parts["data"].model_copy(update={"expect_accuracy": None})
    for key in (key for key in fields if key in entry):
        parts[key] = _changed(configuration, name, key, parts[key], entry[key]) if key in own else None
    paths = {key: parts[key].path for key in fields if parts[key]}
    settings = checked(configuration.tree, schema, entry | paths, ("risks", name))
    data = parts["data"]
    if data and "data" not in fields and (dict(data)["labels"] != "model" or settings.is_gated):
        data = data.model_copy(update={"labels": None})  # such a risk reads other files
    return settings, parts["model"], data


def _changed(
    configuration: Configuration, name: str, key: str, audits: ModelPlan | DataPlan | None, given: Any
) -> ModelPlan | DataPlan:
    tree, at = configuration.tree, ("risks", name, key)
    given = given if isinstance(given, dict) and given else {"path": given}
    if unused := [option for option in _OF_THREATS if option in given and option in PARTS[key].model_fields]:
        message = f"{unused[0]} has no effect in a risk's {key}. Remove it from there."
        raise tree.error((*at, unused[0]), message)
    inherited = audits.model_dump(exclude_unset=True) if audits else {}
    if audits and configuration.located(str(given.get("path"))) != configuration.located(audits.path):
        inherited = {option: value for option, value in inherited.items() if option not in _OF_ONE_FILE}
    inherited.pop("path", None)
    cleared = [option for option, value in given.items() if value == {} and option in inherited]
    merged = {option: value for option, value in (inherited | given).items() if option not in cleared}
    return checked(tree, PARTS[key], merged, at)
