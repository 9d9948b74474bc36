"""advfrontier merge"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.evaluate import conclude_run
from advfrontier.config.quantities import parse_radii
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.merging import merge_parts
from advfrontier.runs.run import Run


def merge(
    parts: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Every folder that `evaluate --shard` wrote.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the whole run.")],
    eps: options.Radii = None,
) -> None:
    """Join the parts of an evaluation. Gaps and overlaps are refused."""
    folders, whole = [RunFolder(part.expanduser()) for part in parts], RunFolder(out.expanduser())
    radii = parse_radii(eps or [], folders[0].manifest().settings.norms)
    merge_parts(folders, whole)
    run = Run(whole)
    if any(finding.check == "unfinished" for finding in run.findings()):
        print("The checks need the whole run. Repeat the evaluation without --shard, with this --out.")
    conclude_run(run, radii)
