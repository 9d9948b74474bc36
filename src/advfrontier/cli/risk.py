"""advfrontier risk. Each risk's flags are made from its settings, and only when it is named."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from advfrontier.cli import options
from advfrontier.cli.options import DATA, GATE_FAILED, MODEL, THREAT, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching
from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_duration, whole_number
from advfrontier.config.risk import RiskSettings
from advfrontier.errors import InputError
from advfrontier.files import write_atomically
from advfrontier.progress import Deadline
from advfrontier.reporting.risks import judgements, tables_of
from advfrontier.risks.catalogue import risk_named, risk_names
from advfrontier.risks.risk import Conditions, Risk
from advfrontier.runs.findings import warning
from advfrontier.runs.risks import RiskResult
from advfrontier.runs.store import Store

PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def risk(context: typer.Context) -> None:
    """Measure a risk beyond evasion: poisoning, theft, privacy, speech, text, or a language model's."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    is_overview = context.args[:1] in ([], ["--help"])
    for name in risk_names() if is_overview else context.args[:1]:
        app.command(name, help=risk_named(name).summary)(_command_for(name, risk_named(name)))
    app.callback(help=risk.__doc__)(lambda: None)
    app(context.args or ["--help"], prog_name="advfrontier risk")


def _command_for(name: str, chosen: Risk) -> Callable[..., None]:
    schema = chosen.settings

    def command(
        *,
        out: Annotated[Path | None, typer.Option(help="A folder for risk.json and any saved inputs.")] = None,
        seed: options.Seed = 0,
        time_limit: Annotated[str | None, typer.Option(help="Stop after 30s, 10m or 2h.")] = None,
        style: Format = Style.TABLE,
        as_json: Json = False,
        given: Options,
        **flags: Any,
    ) -> None:
        settings = _settings(schema, {key: value for key, value in flags.items() if value not in (None, [])})
        deadline = Deadline.after(parse_duration(time_limit) if time_limit else None)
        with TemporaryDirectory(prefix="advfrontier-") as scratch, searching():
            folder = out.expanduser() if out else Path(scratch)
            with Store(folder).locked():
                (folder / "risk.json").unlink(missing_ok=True)
                conditions = Conditions(folder, whole_number(seed, "seed", 0), given, deadline)
                result = chosen.run(settings, conditions)
        _conclude(name, settings, result, out and folder, Style.JSON if as_json else style)

    own = [one for one in inspect.signature(command).parameters.values() if one.name != "flags"]
    command.__signature__ = inspect.Signature([*_parameters(schema), *own])  # type: ignore[attr-defined]
    shared = MODEL | DATA | {key: THREAT[key] for key in ("bounds", "schema")} if schema.takes_options else {}
    return taking({key: kind for key, kind in shared.items() if key not in schema.model_fields})(command)


def _parameters(schema: type[RiskSettings]) -> Iterator[inspect.Parameter]:
    fields = schema.model_fields
    for name in dict.fromkeys((*schema.arguments, *list(fields)[2:], "max", "min")):
        field, is_argument = fields[name], name in schema.arguments
        usual = "" if field.is_required() or field.default in (None, {}, ()) else _usual(field.default)
        flag = (typer.Argument if is_argument else typer.Option)(help=f"{field.description or ''}{usual}")
        yield inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else None,
            annotation=Annotated[_kind(field), flag],
        )


def _usual(default: Any) -> str:
    return f" [default: {', '.join(map(str, default)) if isinstance(default, tuple) else default}]"


def _kind(field: FieldInfo) -> Any:
    if get_origin(field.annotation) in (tuple, list, dict):
        return list[str] | None
    return bool | None if field.annotation is bool else str | None


def _settings(schema: type[RiskSettings], flags: dict[str, Any]) -> RiskSettings:
    try:
        return schema.model_validate(flags)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".").replace("Input", "It", 1)
        flag = (
            f"--{str(fault['loc'][0]).replace('_', '-')} is {fault['input']!r:.60}: " if fault["loc"] else ""
        )
        raise InputError(f"{flag}{cause}.") from error


def _conclude(name: str, settings: RiskSettings, result: RiskResult, out: Path | None, style: Style) -> None:
    gates = list(judgements(name, settings, result))
    document = {
        **{measure.name: measure.estimate.value for measure in result.measures},
        "format": "advfrontier-risk",
        "version": 1,
        "risk": name,
        "verdict": "inconclusive" if result.problems else "trusted",
        "gates": [gate._asdict() for gate in gates],
        **result.model_dump(exclude=None if out else {"files"}),
    }
    if out:
        write_atomically(out / "risk.json", json.dumps(document, indent=2).encode() + b"\n")
    notes = [
        *result.notes,
        *(f"Gate: {gate.state}. {gate.message}" for gate in gates if gate.state != "pass"),
    ]
    try:
        conclude(style, tables_of(name, result), document, [*map(warning, notes), *result.problems])
    finally:
        if any(gate.state == "fail" for gate in gates):
            raise typer.Exit(GATE_FAILED)
