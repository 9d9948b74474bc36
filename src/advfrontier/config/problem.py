"""What users can say about their model, their data, the domain and the goal.

What users can say about their model, their data, the domain and the goal. docs/ explains each.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, WithJsonSchema

from advfrontier.config.quantities import Fraction, Number, Section
from advfrontier.errors import unknown_choice

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    weights: File | None = None
    allow_pickle: bool = False
    output: str | int | None = None
    scores: str | None = None
    threshold: float | None = None
    mean: Any = None
    std: Any = None
    surrogate: Any = None
    device: Any = None
    mixed_precision: bool = False

    label: str | int | None = None
    labels: File | None = None
    drop: Sequence[str | int] = ()
    decimal: str | None = None
    size: int | None = None
    expect_accuracy: float | None = None

    bounds: Any = None
    schema: File | Mapping[str, Any] | None = None
    l0: str = "values"
    eight_bit: bool = False

    target: Any = None
    top_k: int = 1
    abstain: int | float | str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        names = [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise unknown_choice("option", unknown[0], names)
        stated = {name: value for name, value in given.items() if value is not None}
        return cls(
            **stated | {"drop": [drop]} if isinstance(drop := stated.get("drop"), str | int) else stated
        )

    def for_surrogate(self) -> "Options":
        """Those that apply to loading the surrogate too."""
        return Options(allow_pickle=self.allow_pickle, device=self.device)

    @property
    def own_labels(self) -> bool:
        """Whether the model's clean predictions serve as the labels."""
        return isinstance(self.labels, str) and self.labels == "model"


HUBS = ("timm:", "hf:", "robustbench:")


def _as_a_flag(given: Any) -> Any:
    if isinstance(given, list) and all(isinstance(part, list) for part in given):
        return ":".join(",".join(map(str, part)) for part in given)
    return ",".join(map(str, given)) if isinstance(given, list) else given


Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Word = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
Numbers = Annotated[str, BeforeValidator(_as_a_flag), WithJsonSchema({"type": ["array", "string", "number"]})]


class ModelPlan(Section):
    path: Location = Field(description="A model file, file.py:function, or timm:, hf: or robustbench:NAME.")
    name: Word | None = Field(default=None, description="For the reports. By default its file's stem.")
    weights: Location | None = Field(default=None, description="For file.py:function or a hub's name.")
    allow_pickle: bool = Field(default=False, description="Load pickled objects, which can run any code.")
    output: Word | None = Field(default=None, description="The key or position of the scores, among several.")
    scores: Literal["logits", "probabilities", "labels"] | None = Field(
        default=None, description="Else detected."
    )
    threshold: Number | None = Field(default=None, description="Above this, a single output means class 1.")
    mean: Numbers | None = Field(
        default=None, description="Subtracted before the model, for all or each channel."
    )
    std: Numbers | None = Field(default=None, description="The inputs are then divided by this.")
    surrogate: Location | None = Field(default=None, description="A model whose backward pass stands in.")
    device: str | None = Field(
        default=None, pattern=r"^(cpu|cuda(:[0-9]{1,3})?)$", description="cpu, cuda or cuda:N."
    )
    mixed_precision: bool = Field(default=False, description="Take the search's steps in 16 bits.")
    input_shape: tuple[PositiveInt, ...] | None = Field(
        default=None, description="Stop unless a sample has it."
    )
    classes: PositiveInt | None = Field(default=None, description="Stop unless the model has so many.")


class DataPlan(Section):
    path: Location = Field(description="Labelled held-out data: arrays, a table, or a folder.")
    samples: PositiveInt | None = Field(default=None, lt=2**31, description="Use only the first so many.")
    label: Word | None = Field(default=None, description="The column of the labels, by name or position.")
    labels: Location | None = Field(
        default=None, description="A file of labels, or `model` for its predictions."
    )
    drop: tuple[Word, ...] = Field(default=(), description="Columns that are no features.")
    decimal: str | None = Field(default=None, description="A table's decimal mark, where that is ambiguous.")
    size: PositiveInt | None = Field(
        default=None, description="The side of images, or the length of recordings."
    )
    expect_accuracy: Fraction | None = Field(default=None, description="Stop unless clean accuracy agrees.")
    bounds: Numbers | None = Field(
        default=None, description="[LOW, HIGH] of the inputs, or none. By default 0..1."
    )
    table_schema: Location | None = Field(
        default=None, description="A table's ranges, scales and constraints."
    )
    l0: Literal["values", "pixels"] = Field(default="values", description="What l0 counts.")
    eight_bit: bool = Field(default=False, description="Search only images that 8 bits can hold.")


class GoalPlan(Section):
    target: Word | None = Field(default=None, description="The class to reach, `next`, or an .npy file.")
    top_k: PositiveInt = Field(default=1, description="A success must push the label out of the top so many.")
    abstain: Word | None = Field(
        default=None, description="The class, or the probability, that means abstention."
    )


def located(name: str, folder: Path) -> str:
    """A path is relative to the configuration's folder."""
    if name.startswith(HUBS):
        return name
    return str(folder / (Path(name).expanduser() if name.startswith("~/") else name))


def options_of(model: ModelPlan | None, data: DataPlan | None, goal: GoalPlan, folder: Path) -> Options:
    model, data = model or ModelPlan(path="."), data or DataPlan(path=".")
    given = (
        model.model_dump(exclude={"path", "name", "input_shape", "classes"})
        | data.model_dump(exclude={"path", "samples", "table_schema"})
        | goal.model_dump()
        | {"schema": data.table_schema}
    )
    files = ["weights", "surrogate", "schema"]
    files += ["labels"] * (data.labels != "model") + ["target"] * str(goal.target).lower().endswith(".npy")
    return Options.of(given | {name: located(str(given[name]), folder) for name in files if given[name]})
