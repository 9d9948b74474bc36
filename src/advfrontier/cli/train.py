"""advfrontier train"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.output import searching
from advfrontier.config.quantities import whole_number
from advfrontier.config.training import RECIPES, TAKES, Choices, recipe_named
from advfrontier.errors import InputError
from advfrontier.reporting.table import printable

_DEFAULTS = "; ".join(
    f"{method}: {', '.join(f'{name}={one.default:g}' for name, one in takes.parameters.items())}"
    for method, takes in TAKES.items()
    if takes.parameters
)


def train(
    dataset: Annotated[str, typer.Argument(help=f"{', '.join(RECIPES)}.")],
    files: Annotated[Path, typer.Argument(help="The folder with that data set's files, as published.")],
    out: Annotated[Path, typer.Option(help="The model's .safetensors file. The test split goes beside it.")],
    method: Annotated[str, typer.Option(help=f"{', '.join(TAKES)}.")] = "plain",
    norm: Annotated[
        list[str] | None,
        typer.Option(help="linf, l2 or l1. Repeat for worst-case. [default: linf; all for worst-case]"),
    ] = None,
    eps: Annotated[
        list[str] | None,
        typer.Option(
            help="The radius to train at: 8/255, or linf=8/255 for each of several norms. "
            "[default: the usual one for those images]"
        ),
    ] = None,
    parameters: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help=f"Repeatable. {_DEFAULTS}.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="[default: the recipe's]")] = None,
    pgd_steps: Annotated[
        int | None,
        typer.Option(min=1, help="Of the attack on each batch. [default: 10; the recipe's for pgd alone]"),
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Train on only so many samples.")] = None,
    seed: options.Seed = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier model.")] = False,
) -> None:
    """Train a small model, plainly or with a defence."""
    recipe, out = recipe_named(dataset.lower()), out.expanduser()
    recipe = replace(recipe, epochs=epochs or recipe.epochs, pgd_steps=pgd_steps or recipe.pgd_steps)
    if out.suffix.lower() != ".safetensors" or out.is_dir():
        raise InputError(f"{out} cannot be the model's file. Name one that ends in .safetensors.")
    choices = Choices(method.lower(), norm or (), eps or (), pgd_steps, parameters or ())
    seed = whole_number(seed, "seed", 0)

    from advfrontier.tasks.train.datasets import read_dataset
    from advfrontier.tasks.train.fit import Training, test_file_of

    if not overwrite and (taken := [file for file in (out, test_file_of(out)) if file.exists()]):
        raise InputError(f"{taken[0]} exists already. Give another --out, or add --overwrite.")
    splits = read_dataset(dataset.lower(), files.expanduser())
    settings = choices.settings(dataset.lower(), splits.train.x.shape[1:])
    training = Training(recipe, choices.method, seed, samples, settings)
    with searching():
        accuracy = training.run(splits, out)
    print(f"Test accuracy: {accuracy:.1%} of {len(splits.test.y):,} samples.")
    command = shlex.join(["advfrontier", "evaluate", str(out), str(test_file_of(out)), "--out", "DIR"])
    print(f"Evaluate it with: {printable(command)}")
