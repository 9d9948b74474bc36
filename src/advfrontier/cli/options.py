"""The arguments that several commands take, and the exit codes."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from advfrontier.config.problem import Options

Model = Annotated[
    str, typer.Argument(help="A model file, file.py:function, timm:NAME, hf:NAME or robustbench:NAME.")
]
Data = Annotated[
    str, typer.Argument(help="Arrays (.npz with x and y), a table, or a folder of images or recordings.")
]
Budget = Annotated[
    str | None,
    typer.Option(
        help="Queries for each sample and norm, such as 4k. [default: 1000; 5000 without gradients]"
    ),
]
Norms = Annotated[
    list[str] | None, typer.Option(help="l0, l1, l2 or linf. Repeat for several. [default: all]")
]
Radii = Annotated[
    list[str] | None,
    typer.Option(help="Report robust accuracy here: 8/255, or linf=8/255 for one norm. Repeatable."),
]
Ensemble = Annotated[
    str | None,
    typer.Option(
        help="race, paper, gradient-free or a file; or, with --eps, autoattack, autoattack-rand or "
        "autoattack-plus. [default: by the model]"
    ),
]
Solver = Annotated[
    str | None,
    typer.Option(
        help="One solver alone: fmn, ddn, alma, pdgd, pdpgd, sigma-zero, apgd-min-ce, apgd-min-dlr, fab, "
        "deepfool, superdeepfool, cw, ead, square, sparse-rs, hopskipjump or strategy-N; or, with --eps, "
        "fgsm, bim, pgd, apgd-ce, apgd-dlr or apgd-t."
    ),
]
Focus = Annotated[
    bool, typer.Option("--focus", help="Retire a sample once it is broken within --eps. Loose below it.")
]
Samples = Annotated[int | None, typer.Option(help="Use only the first so many samples.")]
Seed = Annotated[int, typer.Option(help="Decides every random draw.")]
Name = Annotated[str | None, typer.Option(help="The model's name. [default: its file's stem]")]
Pool = Annotated[Path | None, typer.Option(help="Score against this frozen pool's frontier.")]
Trapezoid = Annotated[bool, typer.Option("--trapezoid", help="Score by AttackBench's trapezoids.")]
Workers = Annotated[
    int | None, typer.Option(help="So many processes, each with a GPU or a share of the cores. [default: 1]")
]
Ray = Annotated[
    str | None,
    typer.Option(help="Run the workers on Ray: local for a private instance, auto, or the head's HOST:PORT."),
]


def _option(kind: Any, text: str, *flags: str) -> Any:
    return Annotated[kind, typer.Option(*flags, help=text)]


MODEL = {
    "weights": _option(Path | None, "safetensors or a checkpoint, for file.py:function or a hub's name."),
    "allow_pickle": _option(bool, "Load pickled objects, which can run any code.", "--allow-pickle"),
    "output": _option(str | None, "The key or position of the scores, among several outputs."),
    "scores": _option(str | None, "logits, probabilities or labels. [default: detected]"),
    "threshold": _option(float | None, "Above this, a single output means class 1. [default: 0, or 0.5]"),
    "mean": _option(str | None, "Subtract this before the model: one number, or one for each channel."),
    "std": _option(str | None, "Then divide by this."),
    "surrogate": _option(str | None, "A differentiable model whose backward pass stands in for this one's."),
    "device": _option(str | None, "Where to put the model: cpu, cuda or cuda:N. [default: cpu]"),
}
SEARCH = {
    "mixed_precision": _option(
        bool, "Take the search's steps in 16 bits. Points are still verified in full.", "--mixed-precision"
    ),
}
DATA = {
    "label": _option(str | None, "The column of the labels, by name or position."),
    "labels": _option(str | None, "A file of labels, or `model` for the model's own predictions."),
    "drop": _option(list[str] | None, "A column that is no feature. Repeatable."),
    "decimal": _option(str | None, "A table's decimal mark, where that is ambiguous."),
    "size": _option(
        int | None, "Resize and crop images to this side, or cut and pad recordings to this length."
    ),
    "expect_accuracy": _option(float | None, "Stop unless clean accuracy agrees with this share."),
}
THREAT = {
    "bounds": _option(
        str | None, "LOW,HIGH of the inputs; LOW,LOW,LOW:HIGH,HIGH,HIGH; or none. [default: 0,1]"
    ),
    "schema": _option(Path | None, "A table's ranges, scales and constraints, in YAML or JSON."),
    "l0": _option(str | None, "What l0 counts: values or pixels. [default: values]"),
    "eight_bit": _option(bool, "Search only images that 8 bits can hold.", "--8-bit"),
    "target": _option(str | None, "The class to reach, `next`, or an .npy file with one for each sample."),
    "top_k": _option(int | None, "A success must push the label out of the top so many."),
    "abstain": _option(
        str | None, "The class that means abstention, or the probability below which it abstains."
    ),
}


def taking(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags, and hands them to it as its keyword `given`."""
    kinds = {name: kind for group in groups for name, kind in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_flags(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in kinds}
            command(**arguments, given=Options.of(values))

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "given"]
        defaults = {name: False if kind.__origin__ is bool else None for name, kind in kinds.items()}
        keyword = inspect.Parameter.KEYWORD_ONLY
        flags = [
            inspect.Parameter(name, keyword, default=defaults[name], annotation=kinds[name]) for name in kinds
        ]
        with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
        return with_flags

    return decorate


GATE_FAILED = 1
BAD_INPUT = 2
INCONCLUSIVE = 3
INTERRUPTED = 130
