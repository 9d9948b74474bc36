"""advfrontier export"""

import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.errors import InputError
from advfrontier.report.export import write_csv, write_json, write_npz, write_pngs
from advfrontier.report.text import printable
from advfrontier.run import open_run
from advfrontier.runs.atomic import replacing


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
) -> None:
    """Write a run's per-sample table, or its adversarial inputs."""
    kind = kind or next((known for known in Format if out and out.suffix.lower() == f".{known}"), Format.CSV)
    run = open_run(folder)
    write_table = write_json if kind is Format.JSON else write_csv
    if kind is Format.PNG:
        if out is None or run.folder.owns(out.expanduser()):
            raise InputError("The png format needs a folder of its own. Add --out DIR.")
        print("\n".join(write_pngs(run, out.expanduser())))
    elif out is None:
        if kind is Format.NPZ:
            raise InputError("The npz format is binary, and needs a file. Add --out FILE.npz.")
        write_table(run, sys.stdout)
    elif out.expanduser().is_dir() or run.folder.owns(out.expanduser()):
        raise InputError(f"{out} is a folder, or part of the run itself. Name another file with --out.")
    else:
        with replacing(out.expanduser()) as stream:
            if kind is Format.NPZ:
                write_npz(run, stream, clean)
            else:
                text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
                write_table(run, text)
                text.detach()
    for warning in run.faults() + run.cautions():
        print(f"Warning: {printable(warning)}", file=sys.stderr)
