"""The commands that gate and harden a model: init, audit, risk, train, and the catalogue."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from advfrontier.api.command import Report, command, folder_for
from advfrontier.config import commands as config
from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_duration
from advfrontier.config.risk import RiskSettings
from advfrontier.config.settings import path_of
from advfrontier.config.training import recipe_for
from advfrontier.errors import InputError, unknown_choice
from advfrontier.files import write_atomically
from advfrontier.progress import Deadline
from advfrontier.reporting.catalogue import CATALOGUE
from advfrontier.reporting.table import Table, columns
from advfrontier.risks.catalogue import risk_named
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding, fact, warning
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.risks import Estimate
from advfrontier.watchdog import in_time_to_begin

if TYPE_CHECKING:
    from advfrontier.runs.audit import AuditRecord


@dataclass(repr=False, kw_only=True)
class RiskReport(Report):
    """What `risk` returns: each measure beside its control, and the state of each limit.

    A limit passes only if the strongest attack's whole interval is within it, and the test finished.
    """

    measures: dict[str, Estimate]
    """Each has a `value`, and the `low` and `high` ends of its 95% interval."""
    gates: dict[str, str]
    """For each limit, as in "max auc": "pass", "warn", "fail" or "inconclusive"."""


@dataclass(frozen=True)
class TrainedModel:
    """What `train` returns. `evaluate` takes its two files."""

    model: Path
    """The weights, with the network's description."""
    test_data: Path
    """The data set's test split, which training did not see."""
    test_accuracy: float
    test_samples: int


@command(config.InitConfig)
def init(given: config.InitConfig) -> Path:
    """Check a model and its data, and write a commented configuration for `audit`.

    The configuration names the model and the data, so both must be files. For a table it also writes a schema
    beside it, with the ranges and categories that it found. It returns the configuration's path::

        af.audit(af.init("model.onnx", "test.npz"), out="audit")
    """
    _check_is_new(out := path_of(given.out))
    files = (given.model, given.data, given.surrogate or "", given.schema or "")
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError("A configuration can only name files. Save each object, and give its path.")

    from advfrontier.tasks.audit.starter import starter_for

    with in_time_to_begin():
        texts = starter_for(os.fspath(given.model), os.fspath(given.data), given.part(Options), out)
    for file in texts:
        _check_is_new(file)
    for file, text in texts.items():
        write_atomically(file, text.encode())
    return out


def _check_is_new(file: Path) -> None:
    if file.exists():
        raise InputError(f"{file} exists, and is left as it is. Give another file as --out.")


@command(config.AuditConfig)
def audit(given: config.AuditConfig) -> "AuditRecord":
    """Attack a model as a configuration says, hold it to that configuration's gates, and leave the evidence.

    The configuration is a file, or a mapping with the same keys, whose paths are relative to the working
    directory. It returns what report.json holds. A failed gate raises nothing, so read the `verdict`::

        record = af.audit({
            "model": {"path": "model.onnx"},
            "data": {"path": "test.npz"},
            "threats": {"linf": 8 / 255},
            "gates": {"min_robust_accuracy": 0.4},
        })
        assert record.verdict in ("pass", "warn"), record.gates
    """
    from advfrontier.config.audit import read_configuration
    from advfrontier.tasks.audit.folder import CONCLUSIONS, REPORTS, withdraw

    withdraw((folder := folder_for(given.out)).path, REPORTS)
    source = given.config if isinstance(given.config, Mapping) else path_of(given.config)
    try:
        configuration = read_configuration(source)
    except InputError:
        withdraw(folder.path, CONCLUSIONS)
        raise

    from advfrontier.engine.executor import make_executor
    from advfrontier.tasks.audit.pipeline import run_audit

    with make_executor(given.workers, given.ray) as executor:
        return run_audit(configuration, folder.path, executor)


@command(config.RiskConfig)
def risk(given: config.RiskConfig) -> RiskReport:
    """Measure a risk beyond evasion: poisoning, theft, privacy, speech, text, or a language model's.

    Each risk has settings of its own, which `advfrontier risk NAME --help` lists. `max` and `min` set limits
    on its measures. A limit that is broken raises nothing, so read the `gates`::

        settings = {"model": "model.onnx", "members": "train.npz", "non_members": "test.npz", "max": 0.6}
        found = af.risk("membership", settings)
        found.measures["auc"].value, found.gates["max auc"]
    """
    from advfrontier.reporting.risks import limit_checks, tables_of

    chosen, options = risk_named(given.name), given.part(Options)
    settings = _risk_settings(chosen.settings, given.settings)
    if not settings.takes_options and (unused := options.stated()):
        raise InputError(f"The keyword {min(unused)} has no effect on the risk {given.name}. Leave it out.")
    deadline = Deadline.after(parse_duration(given.time_limit) if given.time_limit else None)
    folder = folder_for(given.out)
    with folder.locked():
        (outputs := Outputs(folder.path, "risk")).check("risk.json")
        try:
            chosen.claim(folder.path, settings)
        finally:
            outputs.remove("risk.json")
        result = chosen.run(settings, Conditions(folder.path, given.seed, options, deadline))

    gates = list(limit_checks(given.name, settings, result))
    undecided = [Finding.from_text("trials", one.message) for one in gates if one.state == "inconclusive"]
    problems = result.problems or undecided
    measures = {measure.name: measure.estimate for measure in result.measures}
    document = {
        **{name: estimate.value for name, estimate in measures.items()},
        "format": "advfrontier-risk",
        "version": 1,
        "risk": given.name,
        "verdict": "inconclusive" if problems else "trusted",
        "gates": [gate._asdict() for gate in gates],
        **result.model_dump(exclude={"facts"} if given.out else {"facts", "files"}),
        "notes": (*result.facts, *result.notes),
    }
    outputs.write("risk.json", json.dumps(document, indent=2).encode() + b"\n")
    shown = ("fail", "warn", "inconclusive") if result.problems else ("fail", "warn")
    notes = [*result.notes, *(f"Gate: {one.state}. {one.message}" for one in gates if one.state in shown)]
    states: dict[str, str] = {f"{gate.side} {gate.measure}": gate.state for gate in gates}
    findings = [*map(fact, result.facts), *map(warning, notes), *problems]
    return RiskReport(tables_of(given.name, result), document, findings, measures=measures, gates=states)


def _risk_settings(schema: type[RiskSettings], given: Any) -> RiskSettings:
    if isinstance(given, Mapping):
        given = {key: os.fspath(one) if isinstance(one, os.PathLike) else one for key, one in given.items()}
        if unknown := [key for key in given if key not in schema.model_fields]:
            raise unknown_choice("setting", unknown[0], schema.model_fields)
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".").replace("Input", "It", 1)
        if not fault["loc"]:
            raise InputError(f"{cause}.") from error
        if fault["type"] == "missing":
            raise InputError(f"The setting {fault['loc'][0]} is missing. Add it.") from error
        flag = str(fault["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag} is {fault['input']!r:.60}: {cause}.") from error


@command(config.TrainConfig)
def train(given: config.TrainConfig) -> TrainedModel:
    """Train a small model, plainly or with a defence.

    Each data set has a recipe for its network and optimiser. `parameters` may be a mapping::

        trained = af.train("mnist", "data/", method="trades", parameters={"beta": 3}, out="m.safetensors")
        af.evaluate(trained.model, trained.test_data, "linf")
    """
    dataset, out = given.dataset.lower(), path_of(given.out)
    recipe = recipe_for(dataset, given.epochs, given.pgd_steps)
    if out.suffix.lower() != ".safetensors" or out.is_dir():
        raise InputError(f"{out} cannot be the model's file. Name one that ends in .safetensors.")

    from advfrontier.tasks.train.datasets import read_dataset
    from advfrontier.tasks.train.fit import Training, test_file_of

    if not given.overwrite and (taken := [file for file in (out, test_file_of(out)) if file.exists()]):
        raise InputError(f"{taken[0]} exists already. Give another --out, or add --overwrite.")
    splits = read_dataset(dataset, path_of(given.files))
    settings = given.settings(dataset, splits.train.x.shape[1:])
    accuracy = Training(recipe, given.method, given.seed, given.samples, settings).run(splits, out)
    return TrainedModel(out, test_file_of(out), accuracy, len(splits.test.y))


@command(config.CatalogueConfig)
def catalogue(given: config.CatalogueConfig) -> Report:
    """List every attack and defence as native, through ART, or absent with the reason.

    This is `advfrontier list`.

    >>> import advfrontier as af
    >>> {entry["how"] for entry in af.catalogue("deepfool", how="native").to_dict()["entries"]}
    {'native'}
    """
    tables, entries, word = [], [], given.word.casefold()
    for group, items in CATALOGUE.items():
        mentions = (item for item in items if word in " ".join((group, *item)).casefold())
        if chosen := [item for item in mentions if given.how in (None, item.how)]:
            tables.append(Table(group, group, columns(*chosen[0]._fields), chosen))
            entries += [{"group": group, **item._asdict()} for item in chosen]
    if not entries:
        raise InputError(f"No such entry mentions {given.word!r:.60}. Leave the word out to see them all.")
    return Report(tables, {"format": "advfrontier-catalogue", "version": 1, "entries": entries})
