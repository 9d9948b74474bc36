"""Which function of the API and which output each subcommand has."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import advfrontier as af
from advfrontier.cli import output
from advfrontier.cli.flags import command_for, risk_flags

COMMANDS: dict[str, tuple[str, Callable[..., None]]] = {
    "demo": ("demo", output.demo),
    "check": ("check", output.tables),
    "evaluate": ("evaluate", output.evaluate),
    "merge": ("merge", output.merge),
    "diagnose": ("diagnose", output.tables),
    "certify": ("certify", output.certify),
    "harden": ("harden", output.tables),
    "export": ("export", output.export),
    "rank": ("rank", output.tables),
    "compare": ("compare", output.tables),
    "report": ("report", output.report),
    "init": ("init", output.init),
    "audit": ("audit", output.audit),
    "bench": ("benchmark", output.tables),
    "leaderboard": ("leaderboard", output.tables),
    "allocate": ("allocate", output.allocate),
    "strategies": ("strategies", output.strategies),
    "train": ("train", output.train),
    "list": ("catalogue", output.tables),
}
_PLAIN: Any = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _summary(function: object) -> str:
    return (function.__doc__ or "").partition("\n")[0]


def app_for(word: str = "") -> typer.Typer:
    """With only the command that the word names, since making the others takes time; or else with all."""
    app = typer.Typer(no_args_is_help=True, **_PLAIN)
    app.callback()(_overview)
    for name in [word] if word in COMMANDS else COMMANDS:
        function, show = getattr(af, COMMANDS[name][0]), COMMANDS[name][1]
        text = f"{_summary(function)}\n\n{show.__doc__ or ''}"
        app.command(name, help=text, short_help=_summary(function))(command_for(function, show))
    if word not in COMMANDS:
        app.command("risk", short_help=_summary(af.risk), context_settings=_PASSING_ON)(_risk)
    return app


def _risk(context: typer.Context) -> None:
    """A risk is loaded, and its flags are made, only when it is named."""
    from advfrontier.risks.catalogue import RISKS, risk_named

    risks = typer.Typer(**_PLAIN)
    for name in RISKS.names() if context.args[:1] in ([], ["--help"]) else context.args[:1]:
        risks.command(name, help=risk_named(name).summary)(risk_command(name))
    risks.callback(help=_summary(af.risk))(lambda: None)
    risks(context.args or ["--help"], prog_name="advfrontier risk")


def risk_command(name: str) -> Callable[..., None]:
    from advfrontier.risks.catalogue import risk_named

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


def _overview(version: Annotated[bool, _VERSION] = False) -> None:
    """Measure how robust a classifier is: the whole curve, in l0, l1, l2 and linf.

    Exit codes: 0 done, 1 a gate failed, 2 bad usage or input, 3 inconclusive.
    """
