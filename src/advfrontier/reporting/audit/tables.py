"""An audit's results as tables and sentences that all formats share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from advfrontier.reporting.columns import MOST_COLUMNS, changes_table, gains_table, usage_table
from advfrontier.reporting.risks import tables_of
from advfrontier.reporting.table import Column, Rows, Table, columns, duration
from advfrontier.runs.audit import (
    TOO_NARROW,
    AuditRecord,
    Drift,
    EvidenceItem,
    State,
    Summary,
    gates_of,
    stopped,
)
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import Estimate

MEANINGS: dict[State, str] = {
    "pass": "Every gate passed.",
    "warn": "No gate failed, but at least one warns.",
    "fail": "At least one gate failed.",
    "inconclusive": "The audit could not show that the model passes. Do not rely on its figures.",
}
UPPER_BOUNDS = (
    "Robust accuracies are upper bounds: a stronger attack may find more. Brackets hold 95% intervals."
)
NOT_COMPLIANCE = (
    "This is evidence towards each provision, not a finding of compliance. "
    "The mapping is this tool's own, and is not the whole of any framework."
)
NOTHING_MEASURED = "No threat was planned, so robustness was not measured."
FEW_CLASSES = 20
FEW_COLUMNS = 8
_STATE = Column("state", is_state=True)
_GRAVEST_FIRST = ("fail", "inconclusive", "warn", "pass")
_EVIDENCE_STATES: Final = ("tested", "failed", "inconclusive", "not covered")
_SEARCH = Column("search", is_state=True)


def effort(record: AuditRecord) -> str:
    made = record.provenance
    if not made.samples:
        return f"{', '.join(one.name for one in record.risks)}; {duration(made.seconds)}."
    source = f"class {name} in {made.data}" if (name := attacked_class(record)) else made.data
    return f"{made.samples:,} samples of {source}; {made.tier} tier; {duration(made.seconds)}."


def attacked_class(record: AuditRecord) -> str | None:
    return record.summary.attacked.name if record.summary and record.summary.attacked else None


def union_title(summary: Summary) -> str:
    return f"Recall of class {summary.attacked.name} under attack" if summary.attacked else "Union accuracy"


def robust_heading(record: AuditRecord) -> str:
    return "recall under attack" if attacked_class(record) else "robust accuracy"


def explained(where: str, problem: Finding) -> str:
    return f"{where}: {problem.message} {problem.next_step}".strip()


def problem_sentences(record: AuditRecord) -> Iterator[tuple[str, Finding]]:
    """Each with where it arose."""
    for threat in record.threats:
        yield from ((threat.name, problem) for problem in threat.problems)
    for risk in record.risks:
        yield from ((f"risk {risk.name}", problem) for problem in risk.result.problems)
    for defence in record.defences:
        yield from ((f"defence {defence.name}", problem) for problem in defence.problems)
        for part in defence.threats:
            yield from ((f"defence {defence.name}, {part.threat}", problem) for problem in part.problems)


def warnings(record: AuditRecord) -> list[str]:
    on_risks = [f"{risk.name}: {note}" for risk in record.risks for note in risk.result.notes]
    on_fixes = record.hardening.notes if record.hardening else ()
    return list(dict.fromkeys([*record.warnings, *record.prescreen.notes, *on_risks, *on_fixes]))


def gates(record: AuditRecord) -> Table:
    ordered = sorted(gates_of(record), key=lambda gate: _GRAVEST_FIRST.index(gate.state))
    rows: Rows = [[gate.state, gate.name, gate.message] for gate in ordered]
    return Table("gates", "Gates", [_STATE, *columns("gate", "finding")], rows)


def problems(record: AuditRecord) -> Table:
    rows: Rows = [[where, one.check, one.message, one.next_step] for where, one in problem_sentences(record)]
    return Table("problems", "Problems", columns("where", "check", "problem", "next step"), rows)


def headline(summary: Summary) -> list[tuple[str, Estimate, str]]:
    clean, union = "with no attack", f"survives every threat{_by_class(summary.mean_union)}"
    recall = []
    if attacked := summary.attacked:
        clean, union = f"of all classes, {clean}", f"the recall of class {attacked.name} under every threat"
        recall = [("recall", attacked.recall, f"of class {attacked.name}, with no attack")]
    return [
        ("clean", summary.clean, f"{clean}{_by_class(summary.mean_recall)}"),
        *recall,
        ("union", summary.union, union),
        *([("certified", summary.certified, "proved to survive every threat")] if summary.certified else []),
        ("worst", summary.worst, f"the worst threat, {summary.worst_threat}"),
        ("average", summary.average, "the mean over the threats"),
    ]


def _by_class(mean: Estimate | None) -> str:
    return f"; {mean.value:.1%} as a mean over the classes" if mean else ""


def classes(record: AuditRecord, most: int | None = None) -> Table:
    """If there are too many to show, the least robust come first."""
    found, threats = list(record.classes), [one.name for one in record.threats if len(record.threats) > 1]
    if len(found) > FEW_CLASSES:
        found.sort(key=lambda one: one.robust.value if one.robust else 2)
    rows: Rows = [
        [one.name, one.in_data, one.samples, one.recall, one.robust, *map(one.by_threat.get, threats)]
        for one in found[:most]
    ]
    headings = columns("class", "in the data:,", "audited:,", "recall", robust_heading(record))
    note = f"{len(found) - len(rows):,} more classes are in report.json." if len(rows) < len(found) else ""
    return Table("classes", "Classes", headings + [Column(name, ".1%") for name in threats], rows, note)


def attacker(record: AuditRecord) -> Table:
    rows: Rows = [[one.name, one.allowed] for one in record.threats if one.allowed]
    return Table("attacker", "What the attacker may do", columns("threat", "allowed"), rows, record.attacker)


def fact_sentences(record: AuditRecord) -> list[str]:
    return [*record.facts, *(f"{risk.name}: {text}" for risk in record.risks for text in risk.result.facts)]


def facts(record: AuditRecord) -> Table:
    rows: Rows = [[text] for text in fact_sentences(record)]
    return Table("facts", "How the inputs were understood", columns("fact"), rows)


def accuracy(summary: Summary) -> Table:
    return Table("accuracy", "Accuracy", columns("measure", "accuracy", "meaning"), headline(summary))


def threats(record: AuditRecord) -> Table:
    """A column that would be empty is left out."""
    headings = [
        *columns("threat", "budget", robust_heading(record), "certified", "attack success:.1%"),
        _SEARCH,
    ]
    found = record.threats
    rows = [(t.name, t.budget, t.robust, t.certified, t.success_rate, _trust(t.problems)) for t in found]
    kept = [k for k in range(len(headings)) if any(row[k] is not None for row in rows)]
    is_partial = any(stopped(one.problems) for one in found)
    note = "A sample that did not finish counts as broken." if is_partial else ""
    if any(one.certified for one in found):
        note = f"The true figure lies between the certified one and the attack's. {note}".strip()
    cells = [[row[k] for k in kept] for row in rows]
    return Table("threats", "Threats", [headings[k] for k in kept], cells, note)


def sweeps(record: AuditRecord) -> Table:
    rows: Rows = [[one.name, budget, found] for one in record.threats for budget, found in one.sweep]
    headings = columns("threat", "budget", robust_heading(record))
    return Table("sweeps", "Further budgets", headings, rows, "Shown, never gated.")


def stages(record: AuditRecord) -> Table:
    rows = [(t.name, s.name, s.access, s.tried, s.broke, s.seconds) for t in record.threats for s in t.stages]
    headings = columns("threat", "stage", "access", "tried:,", "broke:,", "seconds:,.1f")
    note = "A sample counts as broken by the first stage that broke it."
    return Table("stages", "Stages", headings, rows, note)


def gains(record: AuditRecord) -> Table:
    found = record.hardening.gains if record.hardening else ()
    title = "What making a column immutable would gain"
    return gains_table("gains", title, found, attacked_class(record) is not None)


def column_usage(record: AuditRecord, most: int = MOST_COLUMNS) -> list[Table]:
    return [
        usage_table(
            f"columns-{threat.name}", f"The columns that the attacks use in {threat.label}", uses, most
        )
        for threat in record.threats
        if record.hardening and (uses := record.hardening.usage.get(threat.name))
    ]


def changes(record: AuditRecord) -> list[Table]:
    return [
        changes_table(f"changes-{threat.name}", f"Each row's change in {threat.label}", found)
        for threat in record.threats
        if record.hardening and (found := record.hardening.changes.get(threat.name))
    ]


def defences(record: AuditRecord) -> Table:
    rows: Rows = [[one.name, one.verdict, one.clean, one.union, one.description] for one in record.defences]
    if rows and record.summary:
        rows.insert(0, ["none", None, record.summary.clean, record.summary.union, "The model."])
    headings = [Column("defence"), Column("verdict", is_state=True), *columns("clean", "union", "what it is")]
    return Table("defences", "Defences", headings, rows)


def defended_threats(record: AuditRecord) -> Table:
    bare = {threat.name: threat.robust.value for threat in record.threats if not stopped(threat.problems)}
    rows: Rows = [
        [one.name, t.threat, bare.get(t.threat), t.naive, t.adaptive, _trust(one.problems + t.problems)]
        for one in record.defences
        for t in one.threats
    ]
    headings = [*columns("defence", "threat", "undefended:.1%", "naive", "adaptive"), _SEARCH]
    note = "The naive attacker does not know of the defence. Only the adaptive figure counts."
    return Table("defended", "Robust accuracy behind each defence", headings, rows, note)


def risks(record: AuditRecord, in_full: bool = False) -> list[Table]:
    each = (tables_of(one.name, one.result) for one in record.risks)
    return [table for found in each for table in (found if in_full else found[:1])]


def drift(found: Drift) -> Table:
    rows: Rows = [
        [c.state, name, c.before, c.after, 100 * (c.after.value - c.before.value), c.p_value]
        for c in found.changes
        for name in [f"{c.measure}, mean over classes" if c.by_class else c.measure]
    ]
    samples = "the same samples" if found.kind == "same samples" else found.kind
    note = f"Against {found.baseline}, on {samples}. p is the chance of so large a fall by luck."
    headings = [_STATE, *columns("measure", "baseline", "now", "points:+.1f", "p:.2g")]
    return Table("drift", "Drift", headings, rows, note)


def history(found: Drift) -> Table:
    measures = list(dict.fromkeys(name for moment in found.history for name in moment.accuracies))
    rows: Rows = [
        [number, one.date, one.model, one.model_sha256[:12], *map(one.accuracies.get, measures)]
        for number, one in enumerate(found.history, 1)
    ]
    headings = columns("audit:d", "date", "model", "SHA-256") + [Column(name, ".1%") for name in measures]
    return Table("history", "History", headings, rows)


def score(summary: Summary) -> Table:
    found = summary.score
    parts = [("clean", 40, found.clean), ("union", 40, found.union), ("certified", 20, found.certified)]
    rows: Rows = [
        [name, "not measured" if value is None else value, weight, weight * (value or 0)]
        for name, weight, value in parts
    ]
    headings = columns("part", "accuracy:.1%", "weight:d", "points:.1f")
    note = "Shown, never gated. A part that was not measured counts as 0."
    return Table("score", "Security score", headings, [*rows, ["score", None, 100, found.value]], note)


def competitiveness(summary: Summary) -> Table:
    if not (found := summary.competitiveness):
        rows: Rows = [["competitiveness ratio", "not available"], ["stability constant", "not available"]]
        note = "Both need reference accuracies, from a model trained for each threat alone."
    else:
        rows = [
            ["competitiveness ratio, average", found.average],
            ["competitiveness ratio, worst", found.worst],
            ["pooled, average", found.pooled_average],
            ["pooled, worst", found.pooled_worst],
            ["stability constant", "not available" if found.stability is None else found.stability],
        ]
        note = "After Dai et al. (2023). A ratio of 100 matches the references. A lower constant is better."
    return Table("competitiveness", "Competitiveness", columns("measure", "value:.2f"), rows, note)


def prescreen(record: AuditRecord) -> Table:
    found, before = record.prescreen, record.drift.rdi_before if record.drift else None
    shown = {"RDI": found.rdi, "RDI of the baseline": before, "mean input-gradient norm": found.gradient_norm}
    rows: Rows = [[name, value] for name, value in shown.items() if value is not None]
    note = f"On {found.samples:,} samples. Shown, never gated: neither measures robustness."
    return Table("prescreen", "Pre-screen", columns("measure", "value:.3g"), rows, note)


def by_edition(record: AuditRecord) -> dict[str, list[EvidenceItem]]:
    grouped: dict[str, list[EvidenceItem]] = {}
    for item in record.evidence:
        grouped.setdefault(item.edition, []).append(item)
    return grouped


def coverage(record: AuditRecord) -> Table:
    counts = {edition: Counter(item.state for item in items) for edition, items in by_edition(record).items()}
    rows: Rows = [[name, *(count[state] for state in _EVIDENCE_STATES)] for name, count in counts.items()]
    headings = columns("framework", *(f"{state}:d" for state in _EVIDENCE_STATES))
    return Table("coverage", "Provisions in each state", headings, rows, NOT_COMPLIANCE)


def evidence(name: str, edition: str, items: Sequence[EvidenceItem]) -> Table:
    rows: Rows = [[item.state, item.identifier, item.title, item.evidence] for item in items]
    return Table(name, edition, [_STATE, *columns("provision", "subject", "evidence")], rows)


def provenance(record: AuditRecord) -> Table:
    made = record.provenance
    values = {
        "date": made.date,
        "model": made.model,
        "model SHA-256": made.model_sha256,
        "data": made.data,
        "data SHA-256": made.data_sha256,
        "configuration": made.config,
        "configuration SHA-256": made.config_sha256,
        "samples": f"{made.samples:,}",
        **({"attacked class": name} if (name := attacked_class(record)) else {}),
        "seed": str(made.seed),
        "tier": made.tier,
        "queries for each sample and norm": "by need" if made.by_need else f"{made.budget:,}",
        "time": duration(made.seconds),
    }
    if not made.samples:
        kept = ("date", "configuration", "configuration SHA-256", "seed", "time")
        values = {key: values[key] for key in kept}
    rows = [*values.items(), *made.environment.items()]
    return Table("provenance", "Provenance", columns("item", "value"), rows)


def _trust(found: Sequence[Finding]) -> str:
    if stopped(found):
        return "did not finish"
    if any(one.check not in TOO_NARROW for one in found):
        return "unreliable"
    return "too narrow" if found else "finished"
