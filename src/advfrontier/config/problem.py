"""What users can say about their model, their data, the domain and the goal."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, WithJsonSchema

from advfrontier.config.quantities import Fraction, Number, Section, listed
from advfrontier.config.server import ServerOptions, is_address
from advfrontier.config.settings import File, Flag, SettingGroup, YamlKey, settings_of, with_keys_of

HUBS = ("timm:", "hf:", "robustbench:")


def _as_a_flag(given: Any) -> Any:
    if isinstance(given, list) and all(isinstance(part, list) for part in given):
        return ":".join(",".join(map(str, part)) for part in given)
    return ",".join(map(str, given)) if isinstance(given, list) else given


def _as_a_tuple(given: object) -> tuple[Any, ...]:
    return tuple(listed(given))


Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Word = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
Numbers = Annotated[str, BeforeValidator(_as_a_flag), WithJsonSchema({"type": ["array", "string", "number"]})]
_Device = Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:[0-9]{1,3})?)$")]


class ModelOptions(SettingGroup):
    weights: Annotated[File | None, YamlKey(Location)] = None
    """safetensors or a checkpoint, for file.py:function or a hub's name."""
    allow_pickle: bool = False
    """Load files that can run any code: pickles, .pt2, TorchScript, SavedModel and .h5."""
    output: Annotated[str | int | None, YamlKey(Word)] = None
    """The key or position of the scores, among several outputs. The others are ignored."""
    scores: Annotated[str | None, YamlKey(Literal["logits", "probabilities", "labels"])] = None
    """logits, probabilities or labels. By default it is detected."""
    threshold: Annotated[float | None, YamlKey(Number)] = None
    """Class 1 is predicted where its probability, or the model's one score, is above this."""
    mean: Annotated[Any, YamlKey(Numbers)] = None
    """Subtract this before the model: one number, or one for each channel."""
    std: Annotated[Any, YamlKey(Numbers)] = None
    """Divide by this, after the mean is subtracted."""
    surrogate: Annotated[Any, YamlKey(Location)] = None
    """A differentiable model whose backward pass stands in for this one's."""
    device: Annotated[Any, YamlKey(_Device)] = None
    """Where to put the model: cpu, cuda, cuda:N or mps. By default a file is loaded on the CPU."""


class PrecisionOptions(SettingGroup):
    mixed_precision: bool = False
    """Take the search's steps in 16 bits. Points are still verified in full."""


class DataOptions(SettingGroup):
    label: Annotated[str | int | None, YamlKey(Word)] = None
    """The column, array or part of an item that holds the labels, by name or position."""
    labels: Annotated[File | None, Flag(kind=str), YamlKey(Location)] = None
    """A file of labels, or `model` for the model's own predictions."""
    drop: Annotated[Sequence[str | int], YamlKey(tuple[Word, ...]), _as_a_tuple] = ()
    """The columns that are no features."""
    decimal: str | None = None
    """A table's decimal mark, where that is ambiguous."""
    size: Annotated[int | None, YamlKey(PositiveInt)] = None
    """Resize and crop images to this side, or cut and pad recordings to this length."""
    expect_accuracy: Annotated[float | None, YamlKey(Fraction)] = None
    """Stop unless clean accuracy agrees with this share."""
    bounds: Annotated[Any, YamlKey(Numbers)] = None
    """LOW,HIGH of the inputs; LOW,LOW,LOW:HIGH,HIGH,HIGH by channel; or none. By default 0,1."""
    schema: Annotated[File | Mapping[str, Any] | None, YamlKey(Location, "table_schema")] = None
    """A table's ranges, scales and constraints, in YAML or JSON."""


class ImageOptions(SettingGroup):
    l0: Annotated[str, YamlKey(Literal["values", "pixels"])] = "values"
    """What l0 counts: values or pixels."""
    eight_bit: Annotated[bool, Flag("--8-bit")] = False
    """Search only images that 8 bits can hold."""


class GoalOptions(SettingGroup):
    attack_class: Annotated[Any, YamlKey(Word)] = None
    """Attack only the samples of this class, by name or index. Clean accuracy is still of all classes."""
    target: Annotated[Any, YamlKey(Word)] = None
    """The class to reach, `next`, or an .npy file with a class for each sample."""
    top_k: Annotated[int, YamlKey(PositiveInt)] = 1
    """A success must push the label out of the top so many."""
    abstain: Annotated[int | float | str | None, YamlKey(Word)] = None
    """The class that means abstention, the probability below which it abstains, or a flag: output:KEY."""


class Options(ModelOptions, ServerOptions, PrecisionOptions, DataOptions, ImageOptions, GoalOptions):
    """All that opening a problem takes, besides the model and the data."""

    def for_surrogate(self) -> "Options":
        """Those that apply to loading the surrogate too."""
        return Options(allow_pickle=self.allow_pickle, device=self.device)

    @property
    def own_labels(self) -> bool:
        """Whether the model's clean predictions serve as the labels."""
        return isinstance(self.labels, str) and self.labels == "model"

    def with_paths(self, moved: Callable[[str], str]) -> Self:
        """The same, with `moved` applied to each option that names a file."""
        files = {"weights": self.weights, "surrogate": self.surrogate, "schema": self.schema}
        if not self.own_labels:
            files["labels"] = self.labels
        if str(self.target).lower().endswith(".npy"):
            files["target"] = self.target
        changes: Any = {name: moved(os.fspath(file)) for name, file in files.items() if file}
        return replace(self, **changes)


@with_keys_of(ModelOptions, ServerOptions, PrecisionOptions)
class ModelPlan(Section):
    path: Location = Field(
        description="A file or folder, file.py:function, a server's URL, or timm:, hf: or robustbench:NAME."
    )
    name: Word | None = Field(default=None, description="For the reports. By default its file's stem.")
    input_shape: tuple[PositiveInt, ...] | None = Field(
        default=None, description="Stop unless a sample has it."
    )
    classes: PositiveInt | None = Field(default=None, description="Stop unless the model has so many.")


@with_keys_of(DataOptions, ImageOptions)
class DataPlan(Section):
    path: Location = Field(description="Labelled held-out data: arrays, a table, or a folder.")
    samples: PositiveInt | None = Field(
        default=None, lt=2**31, description="Use only so many, in the file's class shares."
    )


@with_keys_of(GoalOptions)
class GoalPlan(Section):
    pass


def located(name: str, folder: Path) -> str:
    """A path is relative to the configuration's folder."""
    if name.startswith(HUBS) or is_address(name):
        return name
    return str(folder / (Path(name).expanduser() if name.startswith("~/") else name))


def options_of(model: ModelPlan | None, data: DataPlan | None, goal: GoalPlan, folder: Path) -> Options:
    keys = dict(model or ()) | dict(data or ()) | dict(goal)
    given = {name: keys.get(setting.key_name) for name, setting in settings_of(Options).items()}
    return Options.of(given).with_paths(lambda name: located(name, folder))
