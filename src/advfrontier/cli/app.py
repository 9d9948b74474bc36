"""The `advfrontier` command, and how it ends."""

import sys
import traceback
from typing import Annotated

import typer

from advfrontier import __version__
from advfrontier.allocator import sweep_less
from advfrontier.cli.allocate import allocate
from advfrontier.cli.audit import audit, init
from advfrontier.cli.bench import bench, leaderboard
from advfrontier.cli.certify import certify
from advfrontier.cli.check import check
from advfrontier.cli.compare import compare
from advfrontier.cli.demo import demo
from advfrontier.cli.diagnose import diagnose
from advfrontier.cli.evaluate import evaluate
from advfrontier.cli.export import export
from advfrontier.cli.list import list_catalogue
from advfrontier.cli.merge import merge
from advfrontier.cli.options import BAD_INPUT, INCONCLUSIVE
from advfrontier.cli.rank import rank
from advfrontier.cli.report import report
from advfrontier.cli.risk import PASSING_ON, risk
from advfrontier.cli.strategies import strategies
from advfrontier.cli.train import train
from advfrontier.errors import InputError, ModelError, describe, ran_out_of_memory
from advfrontier.reporting.table import printable


def _summary(command: object) -> str:
    """Typer would cut it to one line."""
    return (command.__doc__ or "").partition("\n")[0]


app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    *(demo, check, evaluate, merge, diagnose, certify, export, rank, compare, report),
    *(init, audit, bench, leaderboard, allocate, strategies, train),
):
    app.command(short_help=_summary(command))(command)
app.command(short_help=_summary(risk), context_settings=PASSING_ON)(risk)
app.command("list", short_help=_summary(list_catalogue))(list_catalogue)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"advfrontier {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure how robust a classifier is: the whole curve, in l0, l1, l2 and linf.

    Exit codes: 0 done, 1 a gate failed, 2 bad usage or input, 3 inconclusive.
    """


def main() -> None:
    sweep_less()
    try:
        app(prog_name="advfrontier")
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except ModelError as error:
        print(
            f"Inconclusive: {printable(str(error))} Finished work is kept, and the rest does not count as "
            "robust. Mend the cause, then run the same command again.",
            file=sys.stderr,
        )
        sys.exit(INCONCLUSIVE)
    except OSError as error:
        place = f" ({printable(str(error.filename)):.200})" if error.filename else ""
        print(f"Error: {error.strerror or describe(error)}{place}. Check the path.", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception as error:  # Python's own exit code would read as a failed gate
        if ran_out_of_memory(error):
            cause = f"Memory ran out ({describe(error)}). Free some, then run the same command again."
        else:
            traceback.print_exc()
            cause = "this is a fault in advfrontier. Please report it."
        print(f"Inconclusive: {printable(cause)}", file=sys.stderr)
        sys.exit(INCONCLUSIVE)
