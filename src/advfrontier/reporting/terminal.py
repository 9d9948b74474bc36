"""Results in a terminal."""

import io
from collections.abc import Sequence
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from advfrontier.config.quantities import Radius
from advfrontier.reporting.run_tables import gain_lines, summary, verdict_line
from advfrontier.reporting.table import Table, printable, too_wide
from advfrontier.runs.findings import Finding, inconclusive, warnings_in
from advfrontier.runs.run import Run

_UNLIMITED = 10_000
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}


def print_summary(run: Run, radii: Sequence[Radius], console: Console | None = None) -> None:
    console = console or plain_console()
    console.print(printable(run.manifest.model.name), style="bold")
    print_tables(summary(run, radii), console)
    findings = run.findings() + too_wide(radii, run.norms, run.manifest.data)
    _print_findings(findings, run.verdict(), console)
    print_tables(gain_lines(run), console)


def summary_text(run: Run, radii: Sequence[Radius]) -> str:
    text = io.StringIO()
    print_summary(
        run, radii, Console(file=text, width=_UNLIMITED, color_system=None, force_jupyter=False, **_PLAIN)
    )
    return text.getvalue().rstrip()


def print_tables(parts: Sequence[Table | str], console: Console | None = None) -> None:
    """Tables, and lines of text among them. A note that tables share is printed after the last of them."""
    console = console or plain_console()
    last_with = {part.note: part for part in parts if isinstance(part, Table)}
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part))
            continue
        shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        headings, *body = part.texts()
        for heading, column in zip(headings, part.columns, strict=True):
            shown.add_column(heading, justify="right" if column.number else "left", overflow="fold")
        for row in body:
            shown.add_row(*row)
        if part.title:
            console.print(printable(part.title), style="bold")
        console.print(shown)
        if part.note and last_with[part.note] is part:
            console.print(f"\n{printable(part.note)}")
        console.print()


def print_warnings(findings: Sequence[Finding], verdict: str | None = None, stderr: bool = False) -> None:
    _print_findings(findings, verdict, plain_console(stderr))


def _print_findings(findings: Sequence[Finding], verdict: str | None, console: Console) -> None:
    for finding in warnings_in(findings):
        console.print(f"Warning: {printable(str(finding))}", style="yellow")
    for finding in inconclusive(findings):
        console.print(f"Inconclusive: {printable(str(finding))}", style="red")
    if verdict is not None:
        console.print(verdict_line(verdict), style="bold green" if verdict == "trusted" else "bold red")


def plain_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, **_PLAIN)
    if isinstance(console.file, io.TextIOWrapper):  # a log's encoding may lack a character of a name
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:  # a log has no edge to fold at
        console.width = _UNLIMITED
    return console
