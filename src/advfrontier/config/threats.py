"""The threats of a configuration: the norms, and the transformations that docs/threats.md defines.

The threats beyond norms, as a configuration states them. docs/threats.md defines each.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, GetJsonSchemaHandler, WithJsonSchema, field_validator, model_validator

from advfrontier.config.documents import Strict
from advfrontier.config.quantities import Fraction, NonNegative, Positive, Section

_USUAL_UNIVERSAL_RADIUS = 8 / 255

_Degrees = Annotated[NonNegative, Field(le=180)]
_Share = Annotated[Positive, Field(le=1)]
_Whole = Annotated[int, WithJsonSchema({"type": "integer", "minimum": 1})]


def _written(value: float) -> str:
    levels = value * 255
    is_levels = value < 1 and round(value, 4) != value and abs(levels - round(levels)) < 1e-9
    return f"{round(levels)}/255" if is_levels else f"{value:g}"


def _counted(value: float, noun: str) -> str:
    return f"{value:g} {noun}{'s' * (value != 1)}"


def _factors(change: float) -> str:
    return f"x{1 - change:g} to x{1 + change:g}"


class TransformSpec(Strict):
    """The budget of one threat. A key with no value takes the usual budget."""

    shorthand: ClassVar[str | None] = None
    """The field that a bare number stands for."""

    def describe(self) -> str:
        raise NotImplementedError

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        if not isinstance(given, str | int | float):
            return given
        if given == "":
            return {}
        if cls.shorthand is None or isinstance(given, bool):
            raise ValueError(f"give {{}} for the usual budget, or any of {', '.join(cls.model_fields)}")
        return {cls.shorthand: given}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        if cls.shorthand is not None:  # `properties` binds objects alone
            handler.resolve_ref_schema(schema)["type"] = ["object", "number", "string"]
        return schema


class SpatialSpec(TransformSpec):
    """A rotation about the centre, and then a shift."""

    degrees: _Degrees = Field(30, description="The largest rotation, either way.")
    pixels: NonNegative = Field(3, le=4096, description="The largest shift along each axis.")
    padding: Literal["black", "edge"] = Field("black", description="What lies outside the image.")

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if not (self.degrees or self.pixels):
            raise ValueError("degrees and pixels are both 0, which tests nothing. Raise one")
        return self

    def describe(self) -> str:
        padding = ", edge padding" * (self.padding == "edge")
        return f"{_counted(self.degrees, 'degree')} and {_counted(self.pixels, 'pixel')}{padding}"


class FlowSpec(TransformSpec):
    """Each pixel is read from a place of its own nearby."""

    shorthand = "bound"
    bound: _Share = Field(
        0.05,
        description="The largest move along each axis, in half-sides: 0.05 is 0.8 pixels of 32.",
    )

    def describe(self) -> str:
        return f"{self.bound:g} of half the side"


class HueSpec(TransformSpec):
    """A turn of every pixel's hue."""

    shorthand = "degrees"
    degrees: Positive = Field(180, le=180, description="The largest turn, either way. 180 is any hue.")

    def describe(self) -> str:
        return _counted(self.degrees, "degree")


class FactorSpec(TransformSpec):
    """A factor on every pixel's saturation, or on its value for contrast."""

    shorthand = "change"
    change: _Share = Field(0.3, description="How far the factor may be from 1: 0.3 is x0.7 to x1.3.")

    def describe(self) -> str:
        return _factors(self.change)


class BrightnessSpec(TransformSpec):
    """One amount added to every value."""

    shorthand = "change"
    change: _Share = Field(0.2, description="The most to add or take away, as a share of the range.")

    def describe(self) -> str:
        return f"{_written(self.change)} of the range"


class RecolourSpec(TransformSpec):
    """One smooth map from colours to colours, for all the pixels of an image."""

    shorthand = "bound"
    bound: _Share = Field(0.06, description="The largest change of a channel, as a share of the range.")
    points: _Whole = Field(
        8, ge=2, le=32, description="The map's nodes along each channel. Fewer is smoother."
    )

    def describe(self) -> str:
        return f"{_written(self.bound)} of the range, on {self.points} nodes a channel"


class CompositeSpec(TransformSpec):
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
            "hue": _counted(self.hue, "degree"),
            "saturation": _factors(self.saturation),
            "brightness": _written(self.brightness),
            "contrast": _factors(self.contrast),
            "rotation": _counted(self.rotation, "degree"),
            "linf": _written(self.linf),
        }
        return ", ".join(f"{name} {budget}" for name, budget in parts.items() if getattr(self, name))


class PatchSpec(TransformSpec):
    """A square of any content at any place, chosen for each image."""

    shorthand = "pixels"
    pixels: _Whole = Field(5, ge=1, le=256, description="The square's largest side.")

    def describe(self) -> str:
        return f"{self.pixels} by {_counted(self.pixels, 'pixel')}"


class UniversalSpec(TransformSpec):
    """One perturbation for all the samples, fitted on those samples."""

    shorthand = "linf"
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
        return f"{self.norm} {_written(self.radius)}, fitted on the audited samples"


class TransformThreats(Strict):
    spatial: SpatialSpec | None = Field(None, description="Rotation and shift.")
    flow: FlowSpec | None = Field(None, description="A small move for each pixel.")
    hue: HueSpec | None = Field(None, description="A turn of the hue. Needs RGB.")
    saturation: FactorSpec | None = Field(None, description="A factor on the saturation. Needs RGB.")
    brightness: BrightnessSpec | None = Field(None, description="One amount added to every value.")
    contrast: FactorSpec | None = Field(None, description="One factor on every value.")
    recolour: RecolourSpec | None = Field(None, description="A smooth map from colours to colours.")
    composite: CompositeSpec | None = Field(None, description="Colour changes together, in any order.")
    patch: PatchSpec | None = Field(None, description="A square of any content at any place.")
    universal: UniversalSpec | None = Field(None, description="One perturbation for all the samples.")

    def transforms(self) -> dict[str, TransformSpec]:
        """Those that were asked for, by name."""
        given = {name: getattr(self, name) for name in TransformThreats.model_fields}
        return {name: spec for name, spec in given.items() if spec is not None}


NORMS = ("linf", "l2", "l1", "l0")
Radius = Annotated[Positive, Field(le=1e12)]


class NormSpec(Section):
    """A bare number stands for `eps`."""

    eps: Radius = Field(description="The radius that the gates judge.")
    sweep: tuple[Radius, ...] = Field((), max_length=32, description="More radii, which are only shown.")
    attacks: tuple[str, ...] = Field((), max_length=32, description="Solvers to run on the survivors too.")
    certify: Literal["ibp", "crown", "milp"] | None = Field(None, description="Prove a lower bound so.")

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


class Threats(TransformThreats):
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
