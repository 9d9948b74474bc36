"""How each command prints what its function returned, and which exit code it ends with."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import advfrontier as af
from advfrontier.api.command import folder_for
from advfrontier.cli.flags import Exit, Style
from advfrontier.config import commands as config
from advfrontier.config.quantities import parse_radii
from advfrontier.config.settings import path_of
from advfrontier.reporting import terminal
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.certificates import Smoothed
from advfrontier.runs.findings import Finding, inconclusive, messages
from advfrontier.runs.table import Status

if TYPE_CHECKING:
    from advfrontier.runs.audit import AuditRecord

_WRITERS = {Style.MARKDOWN: Table.as_markdown, Style.LATEX: Table.as_latex}


def tables(found: af.Report, given: object, style: Style) -> None:
    if style is Style.TABLE:
        terminal.print_tables(found.tables)
    elif style is Style.JSON:
        print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
    elif style is Style.CSV:
        print(Table.stacked(found.tables).as_csv(), end="")
    else:
        print("\n".join(map(_WRITERS[style], found.tables)), end="")
    terminal.print_warnings(
        found.findings, found.verdict, terminal.plain_console(stderr=style is not Style.TABLE)
    )
    _end(found.findings)


def evaluate(result: af.Result, given: config.EvaluateConfig) -> None:
    if given.shard is None:
        _summarise(result, given.out)
        return
    # A part has no verdict. It succeeds if it is ready to be merged.
    run = result._run
    own = [sample for rows in run.manifest.own_shards().values() for sample in rows]
    if any(Status.UNFINISHED in run.column(norm, "status")[own] for norm in run.norms):
        print(f"Inconclusive: part {given.shard} is unfinished. Run the same command again.")
        raise typer.Exit(Exit.INCONCLUSIVE)
    print(
        f"Part {given.shard} is done: {len(own):,} of {run.manifest.data.samples:,} samples. Join all the "
        "parts with `advfrontier merge`, which gives the results and the verdict."
    )


def merge(result: af.Result, given: config.MergeConfig) -> None:
    if any(finding.check == "unfinished" for finding in result.findings):
        print("The checks need the whole run. Repeat the evaluation without --shard, with this --out.")
    _summarise(result, given.out)


def demo(results: dict[str, af.Result], given: config.DemoConfig) -> None:
    for result in results.values():
        terminal.print_summary(result._run, result._radii)
        print()
    _say("Runs", ", ".join(str(path_of(given.out) / name) for name in results))
    _draw(list(results.values()), given.out)
    _end([finding for result in results.values() for finding in result.findings])


def certify(found: af.Certification, given: config.CertifyConfig) -> None:
    norms, asked = list(found.radii), list(found.samples)
    radii = parse_radii(given.eps, norms)
    if found.result is None:
        terminal.print_smoothed(Smoothed.read(folder_for(given.out)), norms, asked, radii)
    else:
        terminal.print_bands(found.result._run, norms, asked, radii, given.method or "bab")
        _draw([found.result], given.out)
    _end(found.findings)


def export(found: af.Export, given: object) -> None:
    print(found.text, end="")
    for message in messages(found.findings):
        _say("Warning", message, stderr=True)


def report(found: af.Report, given: config.ReportConfig) -> None:
    _say("Report", path_of(given.out))
    if given.figures is not None:
        _say("Charts and tables", given.figures)
    terminal.print_warnings(found.findings, found.verdict)
    _end(found.findings)


def allocate(found: "af.Allocation", given: object, style: Style) -> None:
    print(f"Use it with --ensemble {printable(str(found.ensemble))}", file=sys.stderr)
    tables(found, given, style)


def strategies(found: af.Report, given: config.StrategiesConfig, style: Style) -> None:
    if given.only_list and style in (Style.TABLE, Style.CSV):
        print(found.tables[0].as_csv(), end="")
        return
    if given.out and not given.only_list:
        from advfrontier.tasks.strategies.study import PAGE_NAME

        _say("Report", path_of(given.out) / PAGE_NAME, stderr=True)
    tables(found, given, style)


def train(found: "af.TrainedModel", given: object) -> None:
    print(f"Test accuracy: {found.test_accuracy:.1%} of {found.test_samples:,} samples.")
    words = ["advfrontier", "evaluate", str(found.model), str(found.test_data), "--out", "DIR"]
    _say("Evaluate it with", shlex.join(words))


def init(file: Path, given: object) -> None:
    shown = printable(str(file))
    if (schema := file.with_suffix(".schema.yaml")).name in file.read_text("utf-8"):
        print(f"Check the ranges in {printable(str(schema))}: they say what an attacker can do.")
    print(f"Wrote {shown}. Set its radii and gates, then run: advfrontier audit {shown} --out audit")


def _print_schema(asked: bool) -> None:
    if asked:
        from advfrontier.tasks.audit.risks import json_schema

        print(json.dumps(json_schema(), indent=1))
        raise typer.Exit


_SCHEMA = typer.Option("--schema", callback=_print_schema, is_eager=True, help="Print its JSON Schema.")


def audit(record: "AuditRecord", given: config.AuditConfig, schema: Annotated[bool, _SCHEMA] = False) -> None:
    """Exit codes: 0 passed (warnings included), 1 a gate failed, 2 bad usage or input, 3 inconclusive."""
    from advfrontier.reporting.audit.text import print_audit

    print_audit(record)
    _say("Reports", given.out)
    codes = {"pass": 0, "warn": 0, "fail": Exit.GATE_FAILED, "inconclusive": Exit.INCONCLUSIVE}
    raise typer.Exit(codes[record.verdict])


def risk(found: "af.RiskReport", given: object, style: Style) -> None:
    try:
        tables(found, given, style)
    finally:
        if "fail" in found.gates.values():
            raise typer.Exit(Exit.GATE_FAILED)


def _summarise(result: af.Result, out: config.Out) -> None:
    terminal.print_summary(result._run, result._radii)
    _draw([result], out)
    _end(result.findings)


def _draw(results: Sequence[af.Result], out: config.Out) -> None:
    """An attack at one radius has no curve."""
    if out is not None and results[0]._run.with_curves:
        from advfrontier.reporting.charts import NO_ROOM, can_draw, write_curves

        runs = [result._run for result in results]
        _say("Chart", write_curves(runs, path_of(out)) if can_draw() else NO_ROOM)


def _say(heading: str, value: object, stderr: bool = False) -> None:
    print(f"{heading}: {printable(str(value))}", file=sys.stderr if stderr else sys.stdout)


def _end(findings: Sequence[Finding]) -> None:
    if inconclusive(findings):
        raise typer.Exit(Exit.INCONCLUSIVE)
