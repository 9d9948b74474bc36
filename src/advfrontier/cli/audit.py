"""advfrontier audit, and advfrontier init"""

import json
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, GATE_FAILED, INCONCLUSIVE, MODEL, SEARCH, THREAT, taking
from advfrontier.cli.output import searching, searching_with
from advfrontier.config.audit import read_configuration
from advfrontier.config.problem import Options
from advfrontier.errors import InputError
from advfrontier.files import write_atomically
from advfrontier.reporting.table import printable


def _print_schema(asked: bool) -> None:
    if asked:
        from advfrontier.tasks.audit.risks import json_schema

        print(json.dumps(json_schema(), indent=1))
        raise typer.Exit


def audit(
    config: Annotated[Path, typer.Argument(help="A YAML file. `advfrontier init` writes one.")],
    out: Annotated[Path, typer.Option(help="The folder for the reports. The same command resumes it.")],
    schema: Annotated[
        bool, typer.Option("--schema", callback=_print_schema, is_eager=True, help="Print its JSON Schema.")
    ] = False,
    workers: options.Workers = None,
    ray: options.Ray = None,
) -> None:
    """Attack a model as a file says, judge it by the file's gates, and leave the evidence.

    Exit codes: 0 passed (warnings included), 1 a gate failed, 2 bad usage or input, 3 inconclusive.
    """
    configuration = read_configuration(config.expanduser())

    from advfrontier.reporting.audit.terminal import show
    from advfrontier.tasks.audit.pipeline import run_audit

    with searching_with(workers, ray) as executor:
        record = run_audit(configuration, out.expanduser(), executor)
    show(record)
    print(f"Reports: {printable(str(out))}")
    raise typer.Exit(
        {"pass": 0, "warn": 0, "fail": GATE_FAILED, "inconclusive": INCONCLUSIVE}[record.verdict]
    )


@taking(MODEL, SEARCH, DATA, THREAT)
def init(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The file to write. It must not exist.")] = Path("audit.yaml"),
    *,
    given: Options,
) -> None:
    """Check a model and its data, and write a commented configuration for `audit`."""
    out = out.expanduser()
    if out.exists():
        raise InputError(f"{out} exists, and is left as it is. Give another file as --out.")

    from advfrontier.tasks.audit.starter import starter_for

    with searching():
        text = starter_for(model, data, given, out.parent)
    write_atomically(out, text.encode())
    shown = printable(str(out))
    print(f"Wrote {shown}. Set its radii and gates, then run: advfrontier audit {shown} --out audit")
