"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="An .onnx file, or file.py:function that returns the model.")]
Data = Annotated[str, typer.Argument(help="An .npz file with x (floats in 0..1, or uint8) and y.")]
Norms = Annotated[
    list[str] | None, typer.Option(help="l0, l1, l2 or linf. Repeat for several. [default: all]")
]
Radii = Annotated[
    list[str] | None,
    typer.Option(help="Report robust accuracy here: 8/255, or linf=8/255 for one norm. Repeatable."),
]
Samples = Annotated[int | None, typer.Option(help="Use only the first so many samples.")]
Seed = Annotated[int, typer.Option(help="Decides every random draw.")]
Name = Annotated[str | None, typer.Option(help="The model's name. [default: its file's stem]")]
Pool = Annotated[Path | None, typer.Option(help="Score against this frozen pool's frontier.")]
Trapezoid = Annotated[bool, typer.Option("--trapezoid", help="Score by AttackBench's trapezoids.")]
