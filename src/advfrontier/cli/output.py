"""How a command that makes tables prints them and ends."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from advfrontier import progress
from advfrontier.allocator import keep_freed_memory, release_freed_memory
from advfrontier.cli.options import INCONCLUSIVE, INTERRUPTED
from advfrontier.errors import ModelError, describe
from advfrontier.reporting.progress import progress_display
from advfrontier.reporting.table import Table
from advfrontier.reporting.terminal import print_tables, print_warnings
from advfrontier.runs.findings import Finding, inconclusive

if TYPE_CHECKING:
    from advfrontier.engine.executor import Executor


class Style(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"


Format = Annotated[Style, typer.Option("--format", case_sensitive=False, help="How to print the results.")]
Json = Annotated[bool, typer.Option("--json", help="The same as --format json.")]

_WRITERS = {Style.CSV: Table.as_csv, Style.MARKDOWN: Table.as_markdown, Style.LATEX: Table.as_latex}


@contextlib.contextmanager
def searching() -> Iterator[None]:
    """Progress goes to stderr, and so does whatever the user's code prints."""
    keep_freed_memory()
    with progress_display(visible=True), contextlib.redirect_stdout(sys.stderr):
        try:
            yield
        except SystemExit as error:  # its code must not pass for ours
            raise ModelError(f"The model raised {describe(error)}.") from error
        except KeyboardInterrupt as error:
            progress.say("Interrupted. Finished work is kept; run the same command again to go on.")
            raise typer.Exit(INTERRUPTED) from error
    release_freed_memory()


@contextlib.contextmanager
def searching_with(workers: int | None, ray: str | None) -> Iterator["Executor"]:
    from advfrontier.engine.executor import make_executor

    with searching(), make_executor(workers, ray) as executor:
        yield executor


def conclude(
    style: Style,
    tables: Sequence[Table],
    document: Any,
    findings: Sequence[Finding] = (),
    verdict: str | None = None,
) -> None:
    if style is Style.TABLE:
        print_tables(tables)
    elif style is Style.JSON:
        print(json.dumps(document, indent=2, allow_nan=False))
    elif style is Style.CSV:
        print(Table.stacked(tables).as_csv(), end="")
    else:
        print("\n".join(map(_WRITERS[style], tables)), end="")
    print_warnings(findings, verdict, stderr=style is not Style.TABLE)
    if inconclusive(findings):
        raise typer.Exit(INCONCLUSIVE)
