"""The settings of each threat, and the table of threats by name. docs/threats.md defines them."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from advfrontier.config.documents import Strict
from advfrontier.config.plugins import Spec, parse_specs, spec_registry
from advfrontier.config.quantities import Fraction, NonNegative, Positive, Seconds, Section, listed
from advfrontier.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

NORMS = ("linf", "l2", "l1", "l0")
_USUAL_UNIVERSAL_RADIUS = 8 / 255

_Radius = Annotated[Positive, Field(le=1e12)]
_Padding = Annotated[Literal["black", "edge"], Field(description="What lies outside the image.")]
_Degrees = Annotated[NonNegative, Field(le=180)]
_Share = Annotated[Positive, Field(le=1)]
_Whole = Annotated[int, WithJsonSchema({"type": ["integer", "string"], "minimum": 1})]


def _amount(value: float) -> str:
    levels = value * 255
    is_levels = value < 1 and round(value, 4) != value and abs(levels - round(levels)) < 1e-9
    return f"{round(levels)}/255" if is_levels else f"{value:g}"


def counted(value: float, noun: str) -> str:
    return f"1 {noun}" if value == 1 else f"{value:g} {noun}s"


def _padded(description: str, padding: str) -> str:
    return f"{description}, edge padding" if padding == "edge" else description


def _factors(change: float) -> str:
    return f"x{1 - change:g} to x{1 + change:g}"


class ThreatSpec(Spec):
    """The budget of one threat."""

    unit: ClassVar[str] = "share of the budget"
    """Of its strength."""
    channels: ClassVar[tuple[int, ...]] = ()
    """The numbers of channels that it takes, if not any."""

    def in_words(self, name: str) -> str:
        """What the attacker may do."""
        what = re.split(r"\.(\s|$)", (type(self).__doc__ or name).strip())[0]
        return f"{what}. Its budget: {self.describe()}."


class Threat(ThreatSpec):
    """A threat of your own: a change of images with bounded parameters, of which zeros change nothing.

    Its fields are its settings. If its bounds are all equal, its strength is the size of the largest
    parameter, and otherwise the largest share of a bound that is used.

    >>> class Gamma(Threat):
    ...     change: float = 0.3
    ...
    ...     def bounds(self, shape):
    ...         return [self.change]
    ...
    ...     def apply(self, images, parameters):
    ...         return images ** (1 + parameters.view(-1, 1, 1, 1))
    >>> Gamma(change=0.5).describe()
    'change 0.5'
    """

    unit = ""

    @abstractmethod
    def bounds(self, shape: tuple[int, int, int]) -> Sequence[float]:
        """How far from 0 each parameter may be, for images of `(channels, height, width)`."""

    @abstractmethod
    def apply(self, images: "Tensor", parameters: "Tensor") -> "Tensor":
        """Change `[rows, channels, height, width]` in 0..1 by `[rows, parameters]`. The result is clipped.

        With more than three parameters it must be differentiable in them.
        """


class SpatialSpec(ThreatSpec):
    """A rotation about the centre, and then a shift."""

    degrees: _Degrees = Field(30, description="The largest rotation, either way.")
    pixels: NonNegative = Field(3, le=4096, description="The largest shift along each axis.")
    padding: _Padding = "black"

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if not (self.degrees or self.pixels):
            raise ValueError("degrees and pixels are both 0, which tests nothing. Raise one")
        return self

    def describe(self) -> str:
        moves = f"{counted(self.degrees, 'degree')} and {counted(self.pixels, 'pixel')}"
        return _padded(moves, self.padding)


class RotationSpec(ThreatSpec):
    """A rotation about the centre."""

    shorthand = unit = "degrees"
    degrees: Positive = Field(30, le=180, description="The largest rotation, either way.")
    padding: _Padding = "black"

    def describe(self) -> str:
        return _padded(counted(self.degrees, "degree"), self.padding)


class TranslationSpec(ThreatSpec):
    """A shift along each axis."""

    shorthand = unit = "pixels"
    pixels: Positive = Field(3, le=4096, description="The largest shift along each axis.")
    padding: _Padding = "black"

    def describe(self) -> str:
        return _padded(counted(self.pixels, "pixel"), self.padding)


class FlowSpec(ThreatSpec):
    """Each pixel is read from a place of its own nearby."""

    shorthand, unit = "bound", "half-sides"
    bound: _Share = Field(
        0.05, description="The largest move along each axis, in half-sides: 0.05 is 0.8 pixels of 32."
    )

    def describe(self) -> str:
        return f"{self.bound:g} of half the side"


class HueSpec(ThreatSpec):
    """A turn of every pixel's hue. Needs RGB."""

    shorthand, unit, channels = "degrees", "degrees", (3,)
    degrees: Positive = Field(180, le=180, description="The largest turn, either way. 180 is any hue.")

    def describe(self) -> str:
        return counted(self.degrees, "degree")


class _FactorSpec(ThreatSpec):
    shorthand, unit = "change", "change of the factor"
    change: _Share = Field(0.3, description="How far the factor may be from 1: 0.3 is x0.7 to x1.3.")

    def describe(self) -> str:
        return _factors(self.change)


class SaturationSpec(_FactorSpec):
    """A factor on every pixel's saturation. Needs RGB."""

    channels = (3,)


class ContrastSpec(_FactorSpec):
    """One factor on every value."""


class BrightnessSpec(ThreatSpec):
    """One amount added to every value."""

    shorthand, unit = "change", "share of the range"
    change: _Share = Field(0.2, description="The most to add or take away, as a share of the range.")

    def describe(self) -> str:
        return f"{_amount(self.change)} of the range"


class RecolourSpec(ThreatSpec):
    """One smooth map from colours to colours, for all the pixels of an image."""

    shorthand, unit, channels = "bound", "share of the range", (1, 3)
    bound: _Share = Field(0.06, description="The largest change of a channel, as a share of the range.")
    points: _Whole = Field(
        8, ge=2, le=32, description="The map's nodes along each channel. Fewer is smoother."
    )

    def describe(self) -> str:
        return f"{_amount(self.bound)} of the range, on {self.points} nodes a channel"


class CompositeSpec(ThreatSpec):
    """Several changes in any order, and then noise. A part at 0 is left out."""

    hue: _Degrees = Field(180, description="The largest turn of the hue, in degrees.")
    saturation: Fraction = Field(0.3, description="How far the factor on saturation may be from 1.")
    brightness: Fraction = Field(0.2, description="The most to add or take away, as a share of the range.")
    contrast: Fraction = Field(0.3, description="How far the factor on every value may be from 1.")
    rotation: _Degrees = Field(0, description="The largest rotation in degrees. 10 is usual.")
    linf: Fraction = Field(0, description="The largest noise, as a share of the range. 8/255 is usual.")

    @model_validator(mode="after")
    def _changes(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("every part is 0, which tests nothing. Raise one")
        return self

    def describe(self) -> str:
        parts = {
            "hue": counted(self.hue, "degree"),
            "saturation": _factors(self.saturation),
            "brightness": _amount(self.brightness),
            "contrast": _factors(self.contrast),
            "rotation": counted(self.rotation, "degree"),
            "linf": _amount(self.linf),
        }
        return ", ".join(f"{name} {budget}" for name, budget in parts.items() if getattr(self, name))


class PatchSpec(ThreatSpec):
    """A square of any content at any place, chosen for each image."""

    shorthand, unit = "pixels", "pixels a side"
    pixels: _Whole = Field(5, ge=1, le=256, description="The square's largest side.")

    def describe(self) -> str:
        return f"{self.pixels} by {counted(self.pixels, 'pixel')}"


class UniversalSpec(ThreatSpec):
    """One perturbation for all the samples, fitted on those samples."""

    shorthand, unit = "linf", ""
    linf: Positive | None = Field(None, description="Its radius in linf. 8/255 if neither norm is given.")
    l2: Positive | None = Field(None, description="Its radius in l2.")

    @model_validator(mode="after")
    def _one_norm(self) -> Self:
        if self.linf and self.l2:
            raise ValueError("it has both linf and l2. Keep one")
        if self.radius > 1e9:
            raise ValueError("the radius is over the limit of 1e9")
        return self

    @property
    def norm(self) -> str:
        return "l2" if self.l2 else "linf"

    @property
    def radius(self) -> float:
        return self.l2 or self.linf or _USUAL_UNIVERSAL_RADIUS

    def describe(self) -> str:
        return f"{self.norm} {_amount(self.radius)}, fitted on the audited samples"


_OWN: dict[str, type[ThreatSpec]] = {
    "spatial": SpatialSpec,
    "rotation": RotationSpec,
    "translation": TranslationSpec,
    "flow": FlowSpec,
    "hue": HueSpec,
    "saturation": SaturationSpec,
    "brightness": BrightnessSpec,
    "contrast": ContrastSpec,
    "recolour": RecolourSpec,
    "composite": CompositeSpec,
    "patch": PatchSpec,
    "universal": UniversalSpec,
}
THREATS = spec_registry("threat", ThreatSpec, _OWN)
"""The threats beyond norms, by name. Python, the command line and audits all look them up here."""


def parse_threats(given: object) -> dict[str, ThreatSpec]:
    """From a mapping of names to settings or to threat objects, or from the command line's texts.

    >>> found = parse_threats(["hue", "rotation=10", "spatial:degrees=5,pixels=1"])
    >>> [spec.describe() for spec in found.values()]
    ['180 degrees', '10 degrees', '5 degrees and 1 pixel']
    """
    for name in given if isinstance(given, Mapping) else listed(given):
        if (norm := str(name).partition("=")[0]) in NORMS:
            raise InputError(f"{norm} is a norm, and is searched at every radius. Give it among the norms.")
    return parse_specs(THREATS, ThreatSpec, given)


class NormSpec(Section):
    """A bare number stands for `eps`."""

    eps: _Radius = Field(description="The radius that the gates apply to.")
    sweep: tuple[_Radius, ...] = Field((), max_length=32, description="More radii, which are only shown.")
    attacks: tuple[str, ...] = Field((), max_length=32, description="Solvers to run on the survivors too.")
    certify: Literal["ibp", "crown", "alpha-crown", "bab", "milp"] | None = Field(
        None, description="Prove a lower bound so."
    )
    certify_time_limit: Seconds | None = Field(
        None, description="For each sample's proof: 30s, 10m or 2h. By default 60s. Not for ibp or crown."
    )

    @field_validator("certify_time_limit")
    @classmethod
    def _limits_a_search(cls, seconds: float | None, info: ValidationInfo) -> float | None:
        if seconds and "certify" in info.data and info.data["certify"] in (None, "ibp", "crown"):
            raise ValueError(
                "it is for alpha-crown, bab and milp. Give one as `certify`, or remove the limit"
            )
        return seconds

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, list):
            raise ValueError("a gate needs one radius. Write {eps: RADIUS, sweep: [the others]}")
        return given if isinstance(given, dict) else {"eps": given}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        handler.resolve_ref_schema(schema)["type"] = ["object", "number", "string"]
        return schema


class Threats(Strict):
    """An audit's `threats`. `audit_schema` adds a key for each entry of `THREATS`."""

    linf: NormSpec | None = Field(None, description="The largest change of any feature.")
    l2: NormSpec | None = Field(None, description="The Euclidean length of the change.")
    l1: NormSpec | None = Field(None, description="The sum of the changes' sizes.")
    l0: NormSpec | None = Field(None, description="The number of features changed.")

    @field_validator("l0")
    @classmethod
    def _counts(cls, spec: NormSpec | None) -> NormSpec | None:
        if spec and (spec.eps % 1 or spec.certify):
            raise ValueError("it counts features. Give a whole number, and no `certify`")
        return spec

    def norms(self) -> dict[str, NormSpec]:
        return {name: spec for name in NORMS if (spec := getattr(self, name))}

    def transforms(self) -> dict[str, ThreatSpec]:
        """The threats beyond norms that were asked for, by name."""
        return {name: spec for name, spec in self if isinstance(spec, ThreatSpec)}

    def names(self) -> list[str]:
        return [*self.norms(), *self.transforms()]

    def budgets(self) -> dict[str, str]:
        """By threat, in words. Equal words mean an equal threat."""
        radii = {name: written(spec.eps) for name, spec in self.norms().items()}
        return radii | {name: spec.describe() for name, spec in self.transforms().items()}


def written(radius: float) -> str:
    levels = radius * 255
    is_levels = radius < 1 and round(radius, 6) != radius and 0 < round(levels) == round(levels, 9)
    return f"{round(levels)}/255" if is_levels else f"{radius:.10g}"
