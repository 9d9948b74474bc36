"""An audit's result in a terminal."""

from advfrontier.reporting.audit import tables
from advfrontier.reporting.table import printable, with_interval
from advfrontier.reporting.terminal import plain_console, print_tables, print_warnings
from advfrontier.runs.audit import AuditRecord, gate_name, gates_of
from advfrontier.runs.findings import warning

_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "inconclusive": "magenta"}


def show(record: AuditRecord) -> None:
    """The verdict comes last, where a long log ends."""
    console = plain_console()
    console.print(f"Audit of {printable(record.provenance.model)}", style="bold")
    console.print(printable(tables.effort(record)), end="\n\n")
    if record.summary:
        for name, estimate, meaning in tables.headline(record.summary):
            console.print(f"{name.capitalize():8}{with_interval(estimate):>24}  {printable(meaning)}")
        console.print(tables.UPPER_BOUNDS, end="\n\n")
    else:
        console.print(tables.NOTHING_MEASURED, end="\n\n")

    found = [tables.threats(record), tables.defences(record), tables.defended_threats(record)]
    found += tables.risks(record)
    if record.drift:
        found.append(tables.drift(record.drift))
    print_tables([table for table in found if table.rows])

    console.print("Gates", style="bold")
    for gate in gates_of(record):
        console.print(f"{gate.state:13}", style=_COLOURS[gate.state], end="")
        console.print(printable(f"{gate_name(gate)}: {gate.message}"))
    console.print()
    print_warnings(list(map(warning, tables.cautions(record))))
    for where, problem in tables.problem_sentences(record):
        console.print(printable(f"Problem in {where}: {problem.message}"), style="red")
        if problem.next_step:
            console.print(printable(f"  Next step: {problem.next_step}"))
    verdict = f"Verdict: {record.verdict}. {tables.MEANINGS[record.verdict]}"
    console.print(verdict, style=f"bold {_COLOURS[record.verdict]}")
