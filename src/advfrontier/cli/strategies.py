"""advfrontier strategies"""

import hashlib
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import DATA, MODEL, THREAT, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching_with
from advfrontier.config.problem import Options
from advfrontier.config.quantities import whole_number
from advfrontier.config.strategies import select
from advfrontier.errors import InputError, unknown_choice
from advfrontier.metrics.strategies import MEASURES, Threat
from advfrontier.reporting.catalogue import listing
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.findings import inconclusive, messages
from advfrontier.tasks.strategies.results import MOST_SAMPLES, MOST_STEPS, MOST_TRIALS

_Texts = list[str] | None
_DOMAIN = {name: THREAT[name] for name in ("bounds", "schema")}
_USUAL_SAMPLES = 100
_USUAL_STEPS = 100


@taking(MODEL, DATA, _DOMAIN)
def strategies(
    model: Annotated[str | None, typer.Argument(help="As for `evaluate`. Without it, only report.")] = None,
    data: Annotated[str | None, typer.Argument(help="As for `evaluate`.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder of results. The same command resumes.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Print the strategies as CSV, and stop.")] = False,
    study: Annotated[Path | None, typer.Option(help="Repeat the paper's study on the data in here.")] = None,
    only: Annotated[
        _Texts, typer.Option(help="Numbers, ranges and names, as in 0-95,pgd. Repeatable.")
    ] = None,
    where: Annotated[_Texts, typer.Option(help="A filter on a part, as in loss=ce,dlr. Repeatable.")] = None,
    parts: Annotated[str | None, typer.Option(help="file.py:function that adds your own parts.")] = None,
    steps: Annotated[int, typer.Option(min=2, max=MOST_STEPS, help="Of each strategy.")] = _USUAL_STEPS,
    trials: Annotated[int | None, typer.Option(min=1, max=MOST_TRIALS, help="[default: 1]")] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_SAMPLES, help=f"The first so many. [default: {_USUAL_SAMPLES}]"),
    ] = None,
    seed: options.Seed = 0,
    dataset: Annotated[str | None, typer.Option(help="The data set's name. [default: the model's]")] = None,
    robust: Annotated[bool, typer.Option("--robust", help="This is that data set's robust model.")] = False,
    norm: Annotated[_Texts, typer.Option(help="Name the best in l0, l2 or linf. [default: each]")] = None,
    theta: Annotated[list[float] | None, typer.Option(help="With this weight on time. [default: 0]")] = None,
    figures: Annotated[Path | None, typer.Option(help="Also write the charts and tables here.")] = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
    workers: options.Workers = None,
    ray: options.Ray = None,
    *,
    given: Options,
) -> None:
    """Run the 576 attacks that a dozen parts make, and find which parts do the work."""
    digest = "" if parts is None else _add_parts(parts)
    numbers, threats = select(only or [], where or []), _threats(norm or list(MEASURES), theta or [0.0])
    style = Style.JSON if as_json else style
    if only_list:
        table = listing(numbers)
        if style in (Style.TABLE, Style.CSV):
            print(table.as_csv(), end="")
        else:
            conclude(style, [table], _rows_of(table))
        return
    if out is None:
        raise InputError("There is no --out. Name a folder for the results, or give --list.")
    if (model is None) != (data is None) or (study and model):
        raise InputError("Give a MODEL with its DATA, or --study, or neither to report on --out.")
    shapes_a_sweep = only or where or trials or samples or seed or steps != _USUAL_STEPS
    if model is None and (dataset or robust or given != Options() or (shapes_a_sweep and not study)):
        raise InputError("Some of these options have no effect without a MODEL and its DATA. Leave them out.")
    out, seed = out.expanduser(), whole_number(seed, "seed", 0)

    with searching_with(workers, ray) as executor:
        if study is not None:
            from advfrontier.tasks.strategies.study import Study

            Study(study.expanduser(), numbers, steps, seed, samples, trials, digest, executor).run(out)
        elif model is not None:
            from advfrontier.engine.evaluation import Request
            from advfrontier.models.loading import default_name
            from advfrontier.tasks.strategies.sweep import Sweep

            request = Request(
                model, data, seed=seed, samples=samples or _USUAL_SAMPLES, options=given, executor=executor
            )
            name = dataset or default_name(model)
            Sweep(request, name, robust, numbers, steps, trials or 1, digest).run(out)
    _report(out, threats, figures and figures.expanduser(), style)


def _report(out: Path, threats: list[Threat], figures: Path | None, style: Style) -> None:
    from advfrontier.tasks.strategies.results import read_results
    from advfrontier.tasks.strategies.study import PAGE_NAME, write_report

    results = read_results(out)
    tables = write_report(results, threats, out, figures)
    print(f"Report: {printable(str(out / PAGE_NAME))}", file=sys.stderr)
    document = {table.name: _rows_of(table) for table in tables}
    conclude(style, tables, document | {"faults": messages(inconclusive(results.findings))}, results.findings)


def _rows_of(table: Table) -> list[dict[str, object]]:
    return [dict(zip((one.heading for one in table.columns), row, strict=True)) for row in table.rows]


def _threats(norms: list[str], thetas: list[float]) -> list[Threat]:
    if unknown := [norm for norm in norms if norm.lower() not in MEASURES]:
        raise unknown_choice("norm", unknown[0], MEASURES)
    if wrong := [theta for theta in thetas if not 0 <= theta < math.inf]:
        raise InputError(f"theta is {wrong[0]}. Give a number from 0 up, such as 0.5.")
    return list(dict.fromkeys(Threat(norm.lower(), theta) for norm in norms for theta in thetas))


def _add_parts(text: str) -> str:
    """Returns the digest of the file."""
    from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function

    if not names_a_function(text):
        raise InputError(f"--parts is {text}. Name the function that adds the parts, as in parts.py:add.")
    path, add = Path(text.rpartition(":")[0]).expanduser(), function_in(text)
    with as_if_run(path, f"{text} raised {{}}. Mend the file."):
        add()
    return hashlib.sha256(path.read_bytes()).hexdigest()
