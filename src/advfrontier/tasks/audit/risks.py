"""The `risks:` of an audit. Each is measured anew every time, since what it tests can change unseen."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advfrontier import progress
from advfrontier.config.audit import PARTS, Configuration, audit_schema, subject_of
from advfrontier.config.problem import GoalPlan, Options, options_of
from advfrontier.config.risk import RiskSettings
from advfrontier.errors import InputError
from advfrontier.progress import Deadline
from advfrontier.reporting.risks import limit_checks
from advfrontier.risks.catalogue import RISKS, risk_named
from advfrontier.risks.risk import Conditions, Risk
from advfrontier.runs.audit import Gate, MeasuredRisk, Place


@dataclass(frozen=True)
class PlannedRisk:
    configuration: Configuration
    name: str
    kind: str
    risk: Risk
    settings: RiskSettings
    options: Options

    def measure(self, out: Path, deadline: Deadline) -> tuple[MeasuredRisk, list[Gate]]:
        tree, key, began = self.configuration.tree, ("risks", self.name), time.monotonic()
        (folder := out / "risks" / self.name).mkdir(parents=True, exist_ok=True)
        progress.say(f"Measuring the risk {self.name}.")
        conditions = Conditions(folder, self.configuration.plan.attack.seed, self.options, deadline)
        try:
            result = self.risk.run(self.settings, conditions)
        except InputError as error:
            # To refuse now would throw away what the audit has found, a failed gate included.
            message = f"{tree.path.name}, line {tree.span(key).line}: {error}"
            result = self.risk.stopped(self.settings, "error", message, "Then run the audit again.")
        gates = [
            Gate(
                rule="risk",
                subject=f"{self.name}.{one.measure}",
                state=one.state,
                message=one.message,
                value=one.value,
                threshold=one.threshold,
                place=Place.of(tree, (*key, one.side, one.measure)),
            )
            for one in limit_checks(self.name, self.settings, result)
        ]
        place, message = Place.of(tree, key), f"The test of {self.name} finished."
        for problem in result.problems[:1]:
            message = f"The test of {self.name} is not conclusive. {problem.message} {problem.next_step}"
        state: Any = "inconclusive" if result.problems else "pass"
        gates.append(Gate(rule="complete", subject=self.name, state=state, message=message, place=place))
        seconds = time.monotonic() - began
        return MeasuredRisk(
            name=self.name, risk=self.kind, result=result, seconds=seconds, place=place
        ), gates


def planned_risks(configuration: Configuration) -> list[PlannedRisk]:
    return [_planned(configuration, name, dict(entry)) for name, entry in configuration.plan.risks.items()]


def _planned(configuration: Configuration, name: str, entry: dict[str, Any]) -> PlannedRisk:
    tree, kind = configuration.tree, str(entry.pop("risk", name))
    with tree.blaming(("risks", name, "risk")):
        risk = risk_named(kind)
    settings, model, data = subject_of(configuration, name, risk.settings, entry)
    options = options_of(model, data, GoalPlan(), tree.path.parent)
    return PlannedRisk(configuration, name, kind, risk, settings, options)


def json_schema() -> dict[str, Any]:
    """Of the whole configuration, with the settings of our own risks."""
    schema = audit_schema().model_json_schema()
    known = {name: risk_named(name).settings.model_json_schema() for name in RISKS}
    for name, settings in known.items():
        for key in (
            PARTS.keys() & settings["properties"].keys() if risk_named(name).settings.takes_options else ()
        ):
            forms = [{"type": "string"}, {"$ref": f"#/$defs/{PARTS[key].__name__}"}]
            settings["properties"][key] = {
                "description": settings["properties"][key]["description"],
                "anyOf": forms,
            }
        schema["$defs"] |= settings.pop("$defs", {})
        settings["required"] = [key for key in settings.get("required", ()) if key not in ("model", "data")]
    schema["properties"]["risks"]["properties"] = known
    for section in (*schema["$defs"].values(), *known.values()):
        for key in section.get("properties", {}).values():
            _allow_one_value(key)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _allow_one_value(key: dict[str, Any]) -> None:
    if key.get("type") == "array" and "items" in key:
        key["anyOf"] = [{"type": key.pop("type"), "items": key.pop("items")}]
    forms = key.get("anyOf", [])
    forms += [form["items"] for form in forms if form.get("type") == "array" and "items" in form]
