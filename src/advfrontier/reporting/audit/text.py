"""An audit in brief: as Markdown that fits in a comment on a pull request, and in a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from advfrontier.reporting.audit import tables
from advfrontier.reporting.table import Table, clipped, columns, markdown, printable, with_interval
from advfrontier.reporting.terminal import plain_console, print_tables, print_warnings
from advfrontier.runs.audit import AuditRecord, gates_of
from advfrontier.runs.findings import fact, warning

MOST_BYTES = 60_000
"""GitHub takes 65,536 characters. The rest is for whatever a bot adds."""

_MOST_CHARACTERS = 500
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "inconclusive": "magenta"}
_SIGNS = {"pass": "✅", "warn": "⚠️", "fail": "❌", "inconclusive": "❓"}


def as_markdown(record: AuditRecord) -> str:
    """Each table is cut to fewer rows until the whole fits. Gates are sorted with the gravest first."""
    for most_rows in (200, 50, 20, 8, 3):
        text = "\n".join(_blocks(record, most_rows))
        if len(text.encode()) <= MOST_BYTES:
            return text
    return "\n".join([*_opening(record), "The details are too long to show here. Read report.json.\n"])


def _opening(record: AuditRecord) -> Iterator[str]:
    yield f"## {_SIGNS[record.verdict]} Robustness audit: {record.verdict}\n"
    yield f"{tables.MEANINGS[record.verdict]}\n"
    yield f"Model {_text(record.provenance.model)}; {_text(tables.effort(record))}\n"
    if summary := record.summary:
        others = [f"{name} {one.value:.1%}" for name, one, _ in tables.headline(summary) if name != "union"]
        union = f"{_text(tables.union_title(summary))} {_text(with_interval(summary.union))}"
        yield f"**{union}**; {', '.join(others)}.\n"
    else:
        yield f"{tables.NOTHING_MEASURED}\n"


def _blocks(record: AuditRecord, most_rows: int) -> Iterator[str]:
    def shown(*found: Table) -> list[str]:
        return [_cut(table, most_rows).as_markdown() for table in found if table.rows]

    def folded(label: str, blocks: Sequence[str]) -> Iterator[str]:
        if blocks:
            yield "\n".join([f"<details><summary>{label}</summary>\n", *blocks, "</details>\n"])

    yield from _opening(record)
    warnings = Table("", "Warnings", columns("warning"), [[text] for text in tables.warnings(record)])
    yield from shown(tables.gates(record), tables.problems(record), warnings, tables.threats(record))
    yield from shown(
        tables.attacker(record), tables.classes(record, tables.FEW_CLASSES), *tables.risks(record)
    )
    yield from shown(tables.gains(record))
    yield from folded("The most used columns", shown(*tables.column_usage(record, tables.FEW_COLUMNS)))
    yield from folded("Each row's change", shown(*tables.changes(record)))
    if summary := record.summary:
        figures = [tables.accuracy(summary), tables.score(summary), tables.competitiveness(summary)]
        yield from folded("Accuracy and score", shown(*figures))
    searches = shown(tables.stages(record), tables.sweeps(record), tables.prescreen(record))
    yield from folded("Searches", searches)
    yield from folded("Defences", shown(tables.defences(record), tables.defended_threats(record)))
    if record.drift:
        yield from folded("Drift", shown(tables.drift(record.drift)))
    yield from folded("Evidence", shown(tables.coverage(record), _open_provisions(record)))
    yield from folded("Provenance", shown(tables.facts(record), tables.provenance(record)))
    yield f"{tables.UPPER_BOUNDS}\n"


def _open_provisions(record: AuditRecord) -> Table:
    rows = [
        [state, edition, ", ".join(names)]
        for state in ("failed", "inconclusive")
        for edition, items in tables.by_edition(record).items()
        if (names := [item.identifier for item in items if item.state == state])
    ]
    return Table("", "Failed and inconclusive provisions", columns("state", "framework", "provisions"), rows)


def _cut(table: Table, most_rows: int) -> Table:
    rows = [
        [clipped(cell, _MOST_CHARACTERS) if isinstance(cell, str) else cell for cell in row]
        for row in table.rows[:most_rows]
    ]
    note = clipped(table.note, _MOST_CHARACTERS)
    if left_out := len(table.rows) - len(rows):
        note = f"{note} {left_out:,} more rows are in report.json.".strip()
    return replace(table, rows=rows, note=note)


def _text(text: str) -> str:
    return markdown(clipped(text, _MOST_CHARACTERS))


def print_audit(record: AuditRecord) -> None:
    """The verdict comes last, where a long log ends."""
    console = plain_console()
    console.print(f"Audit of {printable(record.provenance.model)}", style="bold")
    console.print(printable(tables.effort(record)), end="\n\n")
    if record.summary:
        for name, estimate, meaning in tables.headline(record.summary):
            console.print(f"{name.capitalize():9}{with_interval(estimate):>24}  {printable(meaning)}")
        console.print(tables.UPPER_BOUNDS, end="\n\n")
    else:
        console.print(tables.NOTHING_MEASURED, end="\n\n")

    found = [tables.threats(record), tables.classes(record, tables.FEW_CLASSES)]
    found += [tables.defences(record), tables.defended_threats(record), *tables.risks(record)]
    found.append(tables.gains(record))
    if record.drift:
        found.append(tables.drift(record.drift))
    print_tables([table for table in found if table.rows])

    if (attacker := tables.attacker(record)).rows:  # as lines, since a log does not fold a table's cells
        console.print(attacker.title, style="bold")
        print_tables([*(f"{name}: {allowed}" for name, allowed in attacker.rows), attacker.note, ""], console)
    console.print("Gates", style="bold")
    for gate in gates_of(record):
        console.print(f"{gate.state:13}", style=_COLOURS[gate.state], end="")
        console.print(printable(f"{gate.name}: {gate.message}"))
    console.print()
    print_warnings([*map(fact, tables.fact_sentences(record)), *map(warning, tables.warnings(record))])
    for where, problem in tables.problem_sentences(record):
        console.print(printable(f"Problem in {where}: {problem.message}"), style="red")
        if problem.next_step:
            console.print(printable(f"  Next step: {problem.next_step}"))
    verdict = f"Verdict: {record.verdict}. {tables.MEANINGS[record.verdict]}"
    console.print(verdict, style=f"bold {_COLOURS[record.verdict]}")
