"""An audit for CI systems: SARIF 2.1.0 within GitHub's rules, and a JUnit test case for each gate."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from advfrontier.config.risk import Topic
from advfrontier.reporting.audit import tables
from advfrontier.reporting.audit.provisions import EDITIONS
from advfrontier.reporting.table import clipped, printable
from advfrontier.runs.audit import AuditRecord, Gate, gates_of, problems_behind, stopped
from advfrontier.version import VERSION

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MOST_CHARACTERS = 4000
_FAULTS = {"fail": "failure", "inconclusive": "error"}
_HARDEN = "Train the model against the threats that it fails, then audit it again."


class _Category(NamedTuple):
    """How code scanning files a rule's alerts."""

    name: str
    severity: str
    precision: str
    topic: Topic
    """Its provisions go in the rule's properties."""


class _Rule(NamedTuple):
    category: _Category
    title: str
    description: str
    remedy: str

    def descriptor(self, identifier: str, provisions: dict[str, list[str]]) -> dict[str, Any]:
        return {
            "id": identifier,
            "name": self.category.name,
            "shortDescription": {"text": self.title},
            "fullDescription": {"text": self.description},
            "help": {
                "text": f"{self.description} {self.remedy}",
                "markdown": f"{self.description}\n\n**What to do.** {self.remedy}",
            },
            "defaultConfiguration": {"level": "error"},
            "properties": {
                "tags": ["security", "machine-learning", "adversarial-robustness"],
                "security-severity": self.category.severity,
                "precision": self.category.precision,
                "evidenceTowards": provisions,
            },
        }


_RULES = {
    "clean-accuracy": _Rule(
        _Category("CleanAccuracy", "5.0", "very-high", Topic.CLEAN),
        "Clean accuracy must reach its threshold",
        "The share of the samples that the model classifies correctly with no attack.",
        "Check the labels, the input range and the preprocessing. If they are right, improve the model.",
    ),
    "union-accuracy": _Rule(
        _Category("UnionAccuracy", "8.0", "very-high", Topic.EVASION),
        "Accuracy under all threats together must reach its threshold",
        "The share of the samples that stay correct under every threat. Each adversarial example was checked "
        "again on the model itself.",
        _HARDEN,
    ),
    "threat-accuracy": _Rule(
        _Category("ThreatAccuracy", "7.5", "very-high", Topic.EVASION),
        "Accuracy under one threat must reach its threshold",
        "The share of the samples that stay correct under one threat within its budget. Each adversarial "
        "example was checked again on the model itself.",
        _HARDEN,
    ),
    "success-rate": _Rule(
        _Category("AttackSuccessRate", "7.5", "very-high", Topic.EVASION),
        "The attack success rate must stay within its limit",
        "The share of the correctly classified samples that some threat broke.",
        _HARDEN,
    ),
    "drift": _Rule(
        _Category("Drift", "6.5", "high", Topic.DRIFT),
        "Accuracy must not fall from the baseline",
        "Clean and robust accuracy are compared with a stored baseline, allowing for chance.",
        "Find what changed in the model or the data. If the fall is accepted, store a new baseline.",
    ),
    "masking": _Rule(
        _Category("AttackFailure", "6.0", "high", Topic.INDICATORS),
        "The attacks must pass the checks for their own failure",
        "Masked gradients and searches that fall short make a model look more robust than it is.",
        "Follow the next step in the message, then audit the model again.",
    ),
    "complete": _Rule(
        _Category("CompleteAudit", "6.0", "very-high", Topic.PLAN),
        "Every planned attack must run to its end",
        "A crash, a timeout, an empty plan or the fast tier leaves robustness unmeasured.",
        "Remove the cause in the message, then run the audit again with the standard or exhaustive tier.",
    ),
    "risk": _Rule(
        _Category("RiskBeyondEvasion", "7.5", "high", Topic.THRESHOLDS),
        "A measured risk must stay within its limit",
        "Poisoning, theft, privacy, speech, text, or a language model's boundaries, each beside a control.",
        "Read the risk's tables in report.html, apply a mitigation that they support, and audit again.",
    ),
    "classes": _Rule(
        _Category("BetterThanConstant", "8.0", "very-high", Topic.CLEAN),
        "The model must do better than a constant answer, on samples of every class",
        "A constant answer withstands every attack, and is accurate wherever one class is common.",
        "Audit enough samples of each class. If the model still fails, check its threshold, or improve it.",
    ),
    "class-accuracy": _Rule(
        _Category("ClassAccuracy", "7.5", "very-high", Topic.EVASION),
        "Accuracy on one class under all threats must reach its threshold",
        "The share of a class's samples that stay correct under every threat.",
        _HARDEN,
    ),
    "class-recall": _Rule(
        _Category("ClassRecall", "5.0", "very-high", Topic.CLEAN),
        "Recall of one class must reach its threshold",
        "The share of a class's samples that the model classifies correctly with no attack.",
        "Check the model's threshold and the labels. If they are right, improve the model.",
    ),
    "certified-accuracy": _Rule(
        _Category("CertifiedAccuracy", "7.0", "very-high", Topic.CERTIFICATES),
        "Certified accuracy must reach its threshold",
        "The share of the samples that are proved to stay correct within the budget. A sample whose proof "
        "did not succeed may still be robust, and does not count.",
        "Use a stronger `certify`, or give it more time. If attacks break too many, train for the threat.",
    ),
}


def as_sarif(record: AuditRecord) -> str:
    """Code scanning knows alerts by the identifiers of the rules, so those must stay."""
    made = record.provenance
    rules = [rule.descriptor(name, _provisions(rule.category.topic, record)) for name, rule in _RULES.items()]
    run = {
        "tool": {"driver": {"name": "advfrontier", "version": VERSION, "rules": rules}},
        "automationDetails": {"id": f"advfrontier/{_quoted(made.model, safe='')}/"},
        "invocations": [_invocation(record)],
        "columnKind": "unicodeCodePoints",
        "results": list(_results(record)),
        "properties": {"verdict": record.verdict, "provenance": made.model_dump()},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _provisions(topic: Topic, record: AuditRecord) -> dict[str, list[str]]:
    asked = {item.framework for item in record.evidence}
    return {
        edition.name: identifiers
        for edition in EDITIONS
        if edition.framework in asked
        and (identifiers := [provision[0] for provision in edition.provisions if topic in provision[2:]])
    }


def _invocation(record: AuditRecord) -> dict[str, Any]:
    problems = list(tables.problem_sentences(record))
    texts = [("error" if stopped([one]) else "warning", tables.explained(at, one)) for at, one in problems]
    texts += [("warning", text) for text in tables.warnings(record)]
    texts += [("warning", gate.message) for gate in record.gates if gate.state == "warn"]
    notifications = [{"level": level, "message": _message(text)} for level, text in texts]
    # GitHub discards the results of an unsuccessful execution. A search that stopped is a result of its own.
    return {"executionSuccessful": True, "toolExecutionNotifications": notifications}


def _results(record: AuditRecord) -> Iterator[dict[str, Any]]:
    seen: Counter[str] = Counter()
    for gate in gates_of(record):
        identity = _identity(gate, record)
        seen[identity] += 1
        if gate.state not in ("fail", "inconclusive"):
            continue
        causes = [tables.explained(*pair) for pair in problems_behind(gate, record)]
        opening = "Inconclusive: " if gate.state == "inconclusive" else ""
        figures = gate.model_dump(include={"state", "subject", "value", "threshold"}, exclude_none=True)
        yield {
            "ruleId": gate.rule,
            "ruleIndex": list(_RULES).index(gate.rule),
            "level": "error",
            "message": _message(" ".join([opening + gate.message, *causes])),
            "locations": [{"physicalLocation": _location(gate, record)}],
            "partialFingerprints": {"primaryLocationLineHash": f"{identity}:{seen[identity]}"},
            "properties": figures,
        }


def _identity(gate: Gate, record: AuditRecord) -> str:
    """Of what is gated, and of nothing that differs between two runs."""
    budget = next((threat.budget for threat in record.threats if threat.name == gate.subject), None)
    parts = [gate.rule, record.provenance.model, gate.subject, budget]
    parts += [name] if (name := tables.attacked_class(record)) else []
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _location(gate: Gate, record: AuditRecord) -> dict[str, Any]:
    line, column = gate.place.line, gate.place.column
    end = max(gate.place.end_column, column + 1)
    return {
        "artifactLocation": {"uri": _quoted(record.provenance.config, safe="/")},
        "region": {"startLine": line, "startColumn": column, "endLine": line, "endColumn": end},
    }


def _message(text: str) -> dict[str, str]:
    """In SARIF, braces mark a placeholder and brackets a link."""
    plain = printable(clipped(text, _MOST_CHARACTERS))
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", plain))}


def _quoted(name: str, safe: str) -> str:
    return quote(name, safe=safe, errors="backslashreplace")


def as_junit(record: AuditRecord) -> str:
    """An inconclusive gate is an error, never a skip."""
    made, gates = record.provenance, gates_of(record)
    states = [gate.state for gate in gates]
    totals = {
        "tests": str(len(gates)),
        "failures": str(states.count("fail")),
        "errors": str(states.count("inconclusive")),
        "time": f"{made.seconds:.3f}",
    }
    root = Element("testsuites", totals, name="advfrontier audit")
    suite = _add(root, "testsuite", name=f"Audit of {made.model}", skipped="0", **totals)
    properties = _add(suite, "properties")
    for name, value in [("verdict", record.verdict), *tables.provenance(record).rows]:
        _add(properties, "property", name=name, value=value)
    for gate in gates:
        _add_case(suite, gate, record)
    problems = [tables.explained(*pair) for pair in tables.problem_sentences(record)]
    if remarks := tables.warnings(record) + problems:
        _add(suite, "system-out", *remarks)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, gate: Gate, record: AuditRecord) -> None:
    group, file = f"advfrontier.{record.provenance.model}", record.provenance.config
    case = _add(suite, "testcase", name=gate.name, classname=group, time="0", file=file, line=gate.place.line)
    if fault := _FAULTS.get(gate.state):
        causes = (tables.explained(*pair) for pair in problems_behind(gate, record))
        _add(case, fault, gate.message, *causes, message=gate.message, type=gate.state)
    else:
        _add(case, "system-out", f"{gate.state}: {gate.message}")


def _add(parent: Element, tag: str, /, *lines: str, **attributes: object) -> Element:
    """XML has no way to write most control characters, so they are spelt out."""
    child = SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
    child.text = "\n".join(map(printable, lines)) or None
    return child
