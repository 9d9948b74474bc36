"""The `advfrontier` command: which function and which output each subcommand has, and how errors end it."""

import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

import advfrontier as af
from advfrontier.allocator import sweep_less
from advfrontier.cli import output
from advfrontier.cli.flags import Exit, command_for, risk_flags
from advfrontier.errors import InputError, ModelError, describe, ran_out_of_memory
from advfrontier.reporting.table import printable
from advfrontier.risks.catalogue import RISKS, risk_named

COMMANDS: dict[str, tuple[Callable[..., Any], Callable[..., None]]] = {
    "demo": (af.demo, output.demo),
    "check": (af.check, output.tables),
    "evaluate": (af.evaluate, output.evaluate),
    "merge": (af.merge, output.merge),
    "diagnose": (af.diagnose, output.tables),
    "certify": (af.certify, output.certify),
    "export": (af.export, output.export),
    "rank": (af.rank, output.tables),
    "compare": (af.compare, output.tables),
    "report": (af.report, output.report),
    "init": (af.init, output.init),
    "audit": (af.audit, output.audit),
    "bench": (af.benchmark, output.tables),
    "leaderboard": (af.leaderboard, output.tables),
    "allocate": (af.allocate, output.allocate),
    "strategies": (af.strategies, output.strategies),
    "train": (af.train, output.train),
    "list": (af.catalogue, output.tables),
}
_PLAIN: Any = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _summary(function: object) -> str:
    return (function.__doc__ or "").partition("\n")[0]


app = typer.Typer(no_args_is_help=True, **_PLAIN)
for name, (function, show) in COMMANDS.items():
    text = f"{_summary(function)}\n\n{show.__doc__ or ''}"
    app.command(name, help=text, short_help=_summary(function))(command_for(function, show))


@app.command("risk", short_help=_summary(af.risk), context_settings=_PASSING_ON)
def _risk(context: typer.Context) -> None:
    """A risk is loaded, and its flags are made, only when it is named."""
    risks = typer.Typer(**_PLAIN)
    for name in RISKS.names() if context.args[:1] in ([], ["--help"]) else context.args[:1]:
        risks.command(name, help=risk_named(name).summary)(risk_command(name))
    risks.callback(help=_summary(af.risk))(lambda: None)
    risks(context.args or ["--help"], prog_name="advfrontier risk")


def risk_command(name: str) -> Callable[..., None]:
    schema = risk_named(name).settings

    def gather(flags: dict[str, Any]) -> dict[str, Any]:
        own = {key: flags.pop(key) for key in schema.model_fields if key in flags}
        return flags | {"name": name, "settings": own}

    return command_for(af.risk, output.risk, risk_flags(schema), gather)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"advfrontier {af.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")


@app.callback()
def _overview(version: Annotated[bool, _VERSION] = False) -> None:
    """Measure how robust a classifier is: the whole curve, in l0, l1, l2 and linf.

    Exit codes: 0 done, 1 a gate failed, 2 bad usage or input, 3 inconclusive.
    """


def main() -> None:
    sweep_less()
    try:
        app(prog_name="advfrontier")
    except Exception as error:  # Python's own exit code would read as a failed gate
        is_bad_input = isinstance(error, InputError | OSError)
        print(f"{'Error' if is_bad_input else 'Inconclusive'}: {printable(_cause(error))}", file=sys.stderr)
        sys.exit(Exit.BAD_INPUT if is_bad_input else Exit.INCONCLUSIVE)


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        place = f" ({error.filename!s:.200})" if error.filename else ""
        return f"{error.strerror or describe(error)}{place}. Check the path."
    if isinstance(error, ModelError):
        kept = "Finished work is kept, and the rest does not count as robust."
        return f"{error} {kept} Mend the cause, then run the same command again."
    if ran_out_of_memory(error):
        return f"Memory ran out ({describe(error)}). Free some, then run the same command again."
    traceback.print_exception(error)
    return "this is a fault in advfrontier. Please report it."
