"""An audit's record, report.json. Every other report of an audit is made from it alone."""

from collections.abc import Iterable
from typing import Final, Literal, get_args

from pydantic import FiniteFloat, NonNegativeInt, PositiveInt

from advfrontier.config.audit import Framework, Tier
from advfrontier.config.documents import DocumentKind, Key, Strict, Tree
from advfrontier.runs.findings import Finding
from advfrontier.runs.hardening import CellChange, ColumnUse, Gain
from advfrontier.runs.risks import Estimate, RiskResult

VERSION: Final = 3
_RobustnessRule = Literal["union-accuracy", "threat-accuracy", "class-accuracy", "success-rate"]
ROBUSTNESS_RULES = get_args(_RobustnessRule)
NOT_RUN = ("crash", "timeout", "unfinished", "error")
"""The checks that mean missing work."""
TOO_NARROW = ("tier", "domain")
"""The checks that mean that the work was done, but can only fail a model."""
CONTRADICTION = "certificate"
"""The check that means that a verified point lies within a certified radius."""
INCOMPLETE = (*NOT_RUN, *TOO_NARROW, CONTRADICTION)
"""The checks that the gate `complete` answers for. Every other is a sign of a failed attack."""

State = Literal["pass", "warn", "fail", "inconclusive"]


class Place(Strict):
    """In the configuration file, counted from 1. `end_column` is one past the last character."""

    line: PositiveInt = 1
    column: PositiveInt = 1
    end_column: PositiveInt = 2

    @classmethod
    def of(cls, tree: Tree, key: Key) -> "Place":
        return cls(**tree.span(key)._asdict())


class Stage(Strict):
    """One search, run on the samples that the earlier ones left unbroken."""

    name: str
    access: Literal["gradients", "queries", "transfer", "trees"]
    tried: NonNegativeInt
    broke: NonNegativeInt
    seconds: FiniteFloat


class ThreatResult(Strict):
    name: str
    """A norm, or a transformation such as `spatial`."""
    is_norm: bool
    budget: str
    """In words, such as `2/255` or `30 degrees and 3 pixels`."""
    limit: FiniteFloat | None
    """The budget on the curve's axis. None if the threat has no strength."""
    unit: str
    robust: Estimate
    """A sample that did not finish counts as broken."""
    success_rate: FiniteFloat | None
    curve: tuple[tuple[FiniteFloat, FiniteFloat], ...] = ()
    """Strength and robust accuracy. Each accuracy holds from its strength up to the next."""
    sweep: tuple[tuple[str, Estimate], ...] = ()
    """At further budgets, which are shown and never gated."""
    certified: Estimate | None = None
    certified_curve: tuple[tuple[FiniteFloat, FiniteFloat], ...] = ()
    """As `curve`, of the proved radii."""
    stages: tuple[Stage, ...] = ()
    problems: tuple[Finding, ...] = ()
    place: Place = Place()
    allowed: str = ""
    """What the attacker was allowed to do, in plain words."""

    @property
    def label(self) -> str:
        return f"{self.name} at {self.budget}" if self.budget else self.name


class ClassResult(Strict):
    name: str
    in_data: NonNegativeInt
    """Its rows in all the data, audited or not."""
    samples: NonNegativeInt
    """Those that were audited."""
    recall: Estimate | None
    robust: Estimate | None
    """Against all the threats. None if the class was not attacked."""
    by_threat: dict[str, FiniteFloat]


class AuditScore(Strict):
    """Shown, never gated. A part that was not measured is None, and counts as 0."""

    value: FiniteFloat
    clean: FiniteFloat
    union: FiniteFloat
    certified: FiniteFloat | None


class Competitiveness(Strict):
    """Dai et al. (2023), against the reference accuracies that the user gave."""

    average: FiniteFloat
    worst: FiniteFloat
    pooled_average: FiniteFloat
    pooled_worst: FiniteFloat
    stability: FiniteFloat | None


class AttackedClass(Strict):
    name: str
    recall: Estimate
    """With no attack."""


class Summary(Strict):
    clean: Estimate
    union: Estimate
    """The samples that survive every threat."""
    average: Estimate
    worst: Estimate
    worst_threat: str
    success_rate: FiniteFloat | None
    score: AuditScore
    certified: Estimate | None = None
    """The samples that are proved to survive every threat, if each has proofs."""
    competitiveness: Competitiveness | None = None
    mean_recall: Estimate | None = None
    mean_union: Estimate | None = None
    """This and the last are means over the classes. A report of version 1 has neither."""
    attacked: AttackedClass | None = None
    """If only one class was. `clean` and `mean_recall` are still of all, and the rest of that one."""


class Prescreen(Strict):
    """Shown, never gated."""

    samples: NonNegativeInt
    rdi: FiniteFloat | None
    gradient_norm: FiniteFloat | None
    notes: tuple[str, ...] = ()


class DefendedThreat(Strict):
    threat: str
    naive: Estimate | None
    """Against an attacker who does not know of the defence."""
    adaptive: Estimate
    problems: tuple[Finding, ...] = ()


class DefenceResult(Strict):
    name: str
    description: str
    verdict: Literal["fragile", "no gain", "helps", "inconclusive"]
    clean: Estimate | None
    union: Estimate | None
    threats: tuple[DefendedThreat, ...] = ()
    problems: tuple[Finding, ...] = ()
    place: Place = Place()


class MeasuredRisk(Strict):
    name: str
    """Its key in the configuration."""
    risk: str
    result: RiskResult
    seconds: FiniteFloat
    place: Place = Place()


class Change(Strict):
    measure: str
    """`clean`, `union`, a threat's name, or `certified` and a threat's name."""
    before: Estimate
    after: Estimate
    p_value: FiniteFloat
    """One-sided, of a fall at least this large by chance."""
    state: State
    by_class: bool = False
    """Whether the figures are means over the classes, since those have fallen more gravely."""


class Moment(Strict):
    """One point of the history chart."""

    date: str
    model: str
    model_sha256: str
    accuracies: dict[str, FiniteFloat]
    """By measure."""


class Drift(Strict):
    kind: Literal["same samples", "new data"]
    baseline: str
    changes: tuple[Change, ...]
    rdi_before: FiniteFloat | None = None
    history: tuple[Moment, ...] = ()
    """Oldest first. The last is this audit."""


class WhatToFix(Strict):
    """In a table. Shown, never gated."""

    usage: dict[str, tuple[ColumnUse, ...]]
    """By norm, of the points within its radius."""
    changes: dict[str, tuple[CellChange, ...]]
    """Likewise, of the samples with the smallest distances."""
    gains: tuple[Gain, ...] = ()
    notes: tuple[str, ...] = ()


class Gate(Strict):
    rule: Literal[
        "clean-accuracy",
        "class-recall",
        _RobustnessRule,
        "certified-accuracy",
        "classes",
        "drift",
        "masking",
        "complete",
        "risk",
    ]
    subject: str | None = None
    """The threat, class, measure or risk, for a rule that has one gate for each."""
    state: State
    message: str
    """Its first sentence stands alone."""
    value: FiniteFloat | None = None
    threshold: FiniteFloat | None = None
    place: Place = Place()

    @property
    def name(self) -> str:
        return self.rule if self.subject is None else f"{self.rule} ({self.subject})"


class EvidenceItem(Strict):
    framework: Framework
    edition: str
    identifier: str
    title: str
    state: Literal["tested", "failed", "inconclusive", "not covered"]
    evidence: str


class Provenance(Strict):
    date: str
    config: str
    """The file's path from the root of its repository, with forward slashes."""
    config_sha256: str
    model: str
    seed: int
    tier: Tier
    model_sha256: str = ""
    """This and the next five are of the threats' model and data, and are blank if there are only risks."""
    data: str = ""
    data_sha256: str = ""
    samples: NonNegativeInt = 0
    budget: NonNegativeInt = 0
    by_need: bool = False
    seconds: FiniteFloat
    environment: dict[str, str]


class AuditRecord(Strict):
    format: Literal["advfrontier-audit"] = "advfrontier-audit"
    version: Literal[1, 2, 3] = VERSION
    verdict: State
    provenance: Provenance
    prescreen: Prescreen
    summary: Summary | None
    """None if the plan has no threats."""
    attacker: str = ""
    """What the attacker knew, and what counted as a success."""
    threats: tuple[ThreatResult, ...]
    classes: tuple[ClassResult, ...] = ()
    defences: tuple[DefenceResult, ...] = ()
    risks: tuple[MeasuredRisk, ...] = ()
    drift: Drift | None = None
    hardening: WhatToFix | None = None
    gates: tuple[Gate, ...]
    evidence: tuple[EvidenceItem, ...] = ()
    warnings: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()
    """How the model and the data were understood, and what was reused from an earlier audit."""

    @property
    def is_empty(self) -> bool:
        return self.summary is None and not self.risks


RECORD_FILE = DocumentKind("audit report", AuditRecord, VERSION, 64, "Run the audit again.")


def stopped(problems: Iterable[Finding]) -> bool:
    return any(problem.check in NOT_RUN for problem in problems)


def problems_behind(gate: Gate, record: AuditRecord) -> list[tuple[str, Finding]]:
    """The threats' problems that explain a gate and are not in its message, each with its threat's name."""
    return [
        (threat.name, problem)
        for threat in record.threats
        for problem in threat.problems
        if gate.subject in (None, threat.name)
        and gate.rule == ("complete" if problem.check in INCOMPLETE else "masking")
        and problem.message not in gate.message
    ]


def gates_of(record: AuditRecord) -> list[Gate]:
    """The record's gates, and one more if they all miss that the audit is broken.

    CI systems read SARIF and JUnit without the verdict, and take a file with no finding for a pass.
    """
    gates = list(record.gates)
    if any(gate.state in ("fail", "inconclusive") for gate in gates):
        return gates
    unsettled = [threat for threat in record.threats if threat.problems]
    has_problems = unsettled or any(one.result.problems for one in record.risks)
    if record.is_empty or has_problems or record.verdict in ("fail", "inconclusive"):
        place = unsettled[0].place if unsettled else Place()
        message = "The gates do not account for all that the audit found. Read report.json."
        gates.append(Gate(rule="complete", state="inconclusive", message=message, place=place))
    return gates
