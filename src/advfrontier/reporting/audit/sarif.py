"""report.sarif: SARIF 2.1.0 within GitHub's rules. Code scanning knows alerts by the rules' identifiers."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from advfrontier.config.risk import Topic
from advfrontier.reporting.audit import tables
from advfrontier.reporting.audit.provisions import CATALOGUES
from advfrontier.reporting.table import clipped, printable
from advfrontier.runs.audit import AuditRecord, Gate, gates_of, is_empty, problems_behind, stopped
from advfrontier.version import VERSION

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MOST_CHARACTERS = 4000
_HARDEN = "Train the model against the threats that it fails, then audit it again."


class _Rule(NamedTuple):
    name: str
    title: str
    description: str
    remedy: str
    severity: str
    precision: str
    topic: Topic
    """Its provisions go in the rule's properties."""

    def descriptor(self, identifier: str, provisions: dict[str, list[str]]) -> dict[str, Any]:
        return {
            "id": identifier,
            "name": self.name,
            "shortDescription": {"text": self.title},
            "fullDescription": {"text": self.description},
            "help": {
                "text": f"{self.description} {self.remedy}",
                "markdown": f"{self.description}\n\n**What to do.** {self.remedy}",
            },
            "defaultConfiguration": {"level": "error"},
            "properties": {
                "tags": ["security", "machine-learning", "adversarial-robustness"],
                "security-severity": self.severity,
                "precision": self.precision,
                "evidenceTowards": provisions,
            },
        }


RULES = {
    "clean-accuracy": _Rule(
        "CleanAccuracy",
        "Clean accuracy must reach its threshold",
        "The share of the samples that the model classifies correctly with no attack.",
        "Check the labels, the input range and the preprocessing. If they are right, improve the model.",
        "5.0",
        "very-high",
        Topic.CLEAN,
    ),
    "union-accuracy": _Rule(
        "UnionAccuracy",
        "Accuracy under all threats together must reach its threshold",
        "The share of the samples that stay correct under every threat. Each adversarial example was checked "
        "again on the model itself.",
        _HARDEN,
        "8.0",
        "very-high",
        Topic.EVASION,
    ),
    "threat-accuracy": _Rule(
        "ThreatAccuracy",
        "Accuracy under one threat must reach its threshold",
        "The share of the samples that stay correct under one threat within its budget. Each adversarial "
        "example was checked again on the model itself.",
        _HARDEN,
        "7.5",
        "very-high",
        Topic.EVASION,
    ),
    "success-rate": _Rule(
        "AttackSuccessRate",
        "The attack success rate must stay within its limit",
        "The share of the correctly classified samples that some threat broke.",
        _HARDEN,
        "7.5",
        "very-high",
        Topic.EVASION,
    ),
    "drift": _Rule(
        "Drift",
        "Accuracy must not fall from the baseline",
        "Clean and robust accuracy are compared with a stored baseline, allowing for chance.",
        "Find what changed in the model or the data. If the fall is accepted, store a new baseline.",
        "6.5",
        "high",
        Topic.DRIFT,
    ),
    "masking": _Rule(
        "AttackFailure",
        "The attacks must pass the checks for their own failure",
        "Masked gradients and searches that fall short make a model look more robust than it is.",
        "Follow the next step in the message, then audit the model again.",
        "6.0",
        "high",
        Topic.INDICATORS,
    ),
    "complete": _Rule(
        "CompleteAudit",
        "Every planned attack must run to its end",
        "A crash, a timeout, an empty plan or the fast tier leaves robustness unmeasured.",
        "Remove the cause in the message, then run the audit again with the standard or exhaustive tier.",
        "6.0",
        "very-high",
        Topic.PLAN,
    ),
    "risk": _Rule(
        "RiskBeyondEvasion",
        "A measured risk must stay within its limit",
        "Poisoning, theft, privacy, speech, text, or a language model's boundaries, each beside a control.",
        "Read the risk's tables in report.html, apply a mitigation that they support, and audit again.",
        "7.5",
        "high",
        Topic.THRESHOLDS,
    ),
}


def render(record: AuditRecord) -> str:
    made = record.provenance
    rules = [rule.descriptor(name, _provisions(rule.topic, record)) for name, rule in RULES.items()]
    run = {
        "tool": {"driver": {"name": "advfrontier", "version": VERSION, "rules": rules}},
        "automationDetails": {"id": f"advfrontier/{_quoted(made.model, safe='')}/"},
        "invocations": [_invocation(record)],
        "columnKind": "unicodeCodePoints",
        "results": list(_results(record)),
        "properties": {"verdict": record.verdict, "provenance": made.model_dump()},
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _provisions(topic: Topic, record: AuditRecord) -> dict[str, list[str]]:
    asked = {item.framework for item in record.evidence}
    return {
        catalogue.edition: identifiers
        for catalogue in CATALOGUES
        if catalogue.framework in asked
        and (identifiers := [provision[0] for provision in catalogue.provisions if topic in provision[2:]])
    }


def _invocation(record: AuditRecord) -> dict[str, Any]:
    problems = list(tables.problem_sentences(record))
    notifications = [
        {
            "level": "error" if stopped([problem]) else "warning",
            "message": _message(tables.explained(where, problem)),
        }
        for where, problem in problems
    ]
    cautions = [*tables.cautions(record), *(gate.message for gate in record.gates if gate.state == "warn")]
    notifications += [{"level": "warning", "message": _message(text)} for text in cautions]
    return {
        "executionSuccessful": not is_empty(record) and not stopped(one for _, one in problems),
        "toolExecutionNotifications": notifications,
    }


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
            "ruleIndex": list(RULES).index(gate.rule),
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
