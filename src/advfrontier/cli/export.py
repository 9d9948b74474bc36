"""advfrontier export"""

import io
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.errors import InputError
from advfrontier.files import replacing
from advfrontier.reporting.export import (
    Cell,
    run_rows,
    smoothed_rows,
    write_csv,
    write_json,
    write_npz,
    write_pngs,
)
from advfrontier.reporting.table import printable
from advfrontier.runs.certificates import Smoothed
from advfrontier.runs.findings import messages
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run


class Format(StrEnum):
    CSV = "csv"
    JSON = "json"
    NPZ = "npz"
    PNG = "png"


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    kind: Annotated[
        Format | None,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="csv and json hold the table, npz and png the inputs. [default: by --out's suffix, or csv]",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write, or the folder for png. [default: stdout]")
    ] = None,
    clean: Annotated[bool, typer.Option("--clean", help="In npz, add the clean inputs as `clean`.")] = False,
    smoothed: Annotated[
        bool, typer.Option("--smoothed", help="The smoothed classifier's table, in a folder with a run too.")
    ] = False,
) -> None:
    """Write a run's per-sample table, or its adversarial inputs."""
    kind = kind or next((known for known in Format if out and out.suffix.lower() == f".{known}"), Format.CSV)
    source, out = RunFolder(folder.expanduser()), out and out.expanduser()
    if kind is Format.PNG:
        if out is None or source.owns(out):
            raise InputError("The png format needs a folder of its own. Add --out DIR.")
    elif out is None:
        if kind is Format.NPZ:
            raise InputError("The npz format is binary, and needs a file. Add --out FILE.npz.")
    elif out.is_dir() or source.owns(out):
        raise InputError(f"{out} is a folder, or part of the run itself. Name another file with --out.")

    if smoothed or (source.smoothing_file.exists() and source.existing_manifest() is None):
        if kind in (Format.PNG, Format.NPZ):
            raise InputError("A smoothed classifier has no adversarial inputs. Give --format csv or json.")
        votes = Smoothed.read(source)
        _write_table(smoothed_rows(votes), kind, out)
        warnings = [votes.settings.describe()]
    else:
        run = Run(source)
        if out and kind is Format.PNG:
            print("\n".join(write_pngs(run, out)))
        elif out and kind is Format.NPZ:
            with replacing(out) as stream:
                write_npz(run, stream, clean)
        else:
            _write_table(run_rows(run), kind, out)
        apart = "The smoothed classifier's certificates are not in this table. Add --smoothed for them."
        warnings = messages(run.findings()) + [apart] * source.smoothing_file.exists()
    for text in warnings:
        print(f"Warning: {printable(text)}", file=sys.stderr)


def _write_table(rows: Iterable[list[Cell]], kind: Format, out: Path | None) -> None:
    write = write_json if kind is Format.JSON else write_csv
    if out is None:
        write(rows, sys.stdout)
        return
    with replacing(out) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        write(rows, text)
        text.detach()
