"""Results in a terminal."""

import io
from collections.abc import Sequence

import rich.table
from rich import box
from rich.console import Console

from advfrontier.config.quantities import Radius
from advfrontier.reporting import run_tables
from advfrontier.reporting.run_tables import gain_lines, verdict_line
from advfrontier.reporting.table import Table, printable, too_wide
from advfrontier.runs.findings import Finding, inconclusive, warnings_in
from advfrontier.runs.run import Run

_UNLIMITED = 10_000


def print_summary(run: Run, radii: Sequence[Radius]) -> None:
    console, manifest = plain_console(), run.manifest
    console.print(printable(manifest.model.name), style="bold")
    console.print(printable(run_tables.effort(run)))
    for line in run_tables.setting(manifest):
        console.print(printable(line))
    console.print(f"Clean accuracy: {run_tables.share(int(run.correct.sum()), manifest.data.samples)}\n")
    print_tables([run_tables.by_norm(run), *([run_tables.by_radius(run, radii)] if radii else [])])
    overhead = ", ".join(f"{purpose} {passes:,}" for purpose, passes in run.overhead.items())
    console.print(f"Overhead, outside the budget: {sum(run.overhead.values()):,} passes ({overhead}).")
    console.print("Brackets hold 95% intervals. Medians and queries are of the correctly classified samples.")
    console.print(run_tables.UPPER_BOUNDS)

    print_warnings(run.findings() + too_wide(radii, run.norms, manifest.data), run.verdict())
    for line in gain_lines(run):
        plain_console().print(line)


def print_tables(tables: Sequence[Table]) -> None:
    """A note that several tables share is printed once, after the last of them."""
    console = plain_console()
    for position, table in enumerate(tables):
        shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        headings, *body = table.texts()
        for heading, column in zip(headings, table.columns, strict=True):
            shown.add_column(heading, justify="right" if column.number else "left", overflow="fold")
        for row in body:
            shown.add_row(*row)
        if table.title:
            console.print(printable(table.title), style="bold")
        console.print(shown)
        if table.note and all(later.note != table.note for later in tables[position + 1 :]):
            console.print(f"\n{printable(table.note)}")
        console.print()


def print_warnings(findings: Sequence[Finding], verdict: str | None = None, stderr: bool = False) -> None:
    console = plain_console(stderr)
    for finding in warnings_in(findings):
        console.print(f"Warning: {printable(str(finding))}", style="yellow")
    for finding in inconclusive(findings):
        console.print(f"Inconclusive: {printable(str(finding))}", style="red")
    if verdict is not None:
        console.print(verdict_line(verdict), style="bold green" if verdict == "trusted" else "bold red")


def plain_console(stderr: bool = False) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    if isinstance(console.file, io.TextIOWrapper):  # a log's encoding may lack a character of a name
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:  # a log has no edge to fold at
        console.width = _UNLIMITED
    return console
