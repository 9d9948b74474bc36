"""The defences that an audit can put round a model, as a configuration states them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, GetJsonSchemaHandler, model_validator

from advfrontier.config.documents import Strict
from advfrontier.config.quantities import Number

Bits = Annotated[int, Field(ge=1, le=8)]
Window = Annotated[int, Field(ge=2, le=7)]


class DefenceSpec(Strict):
    """A bare value stands for the first field, and an empty one for the defaults."""

    @abstractmethod
    def describe(self) -> str: ...

    @model_validator(mode="before")
    @classmethod
    def _spelt_out(cls, given: Any) -> Any:
        if isinstance(given, Mapping | BaseModel):
            return given
        return {} if given == "" else {next(iter(cls.model_fields)): given}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        written = handler(core)
        schema = handler.resolve_ref_schema(written)
        if "properties" in schema:
            in_full = dict(schema)
            schema.clear()
            schema["anyOf"] = [in_full, next(iter(in_full["properties"].values()))]
        return written


class BitDepth(DefenceSpec):
    bits: Bits = Field(4, description="Each feature is rounded to one of 2^bits levels across its range.")

    def describe(self) -> str:
        return f"inputs rounded to {_counted(self.bits, 'bit')}"


class Median(DefenceSpec):
    window: Window = Field(3, description="The side of the square window, in pixels.")

    def describe(self) -> str:
        return f"a {self.window} x {self.window} median filter"


class Jpeg(DefenceSpec):
    quality: int = Field(50, ge=1, le=100, description="Pillow's JPEG quality. Lower discards more.")

    def describe(self) -> str:
        return f"JPEG at quality {self.quality}"


class TotalVariation(DefenceSpec):
    weight: Number = Field(0.03, ge=1e-4, le=1, description="Of the total variation. Higher smooths more.")
    steps: int = Field(10, ge=1, le=200, description="Iterations of the solver.")

    def describe(self) -> str:
        return f"total-variation denoising with weight {self.weight:g}, in {_counted(self.steps, 'step')}"


class Thermometer(DefenceSpec):
    levels: int = Field(16, ge=2, le=256, description="The length of each feature's code.")

    def describe(self) -> str:
        return f"thermometer coding with {self.levels} levels, decoded again"


class Noise(DefenceSpec):
    sigma: Number = Field(
        0.05, ge=1e-3, le=1, description="The standard deviation, as a share of each feature's range."
    )

    def describe(self) -> str:
        return f"Gaussian noise of standard deviation {self.sigma:g} on the inputs"


class OutputRounding(DefenceSpec):
    decimals: int = Field(2, ge=1, le=6, description="The decimal places kept of each probability.")

    def describe(self) -> str:
        return f"probabilities rounded to {_counted(self.decimals, 'decimal')}"


class Cutoff(DefenceSpec):
    confidence: Number = Field(
        0.9, gt=0, lt=1, description="The model gives no answer if its top probability is below this."
    )

    def describe(self) -> str:
        return f"no answer below a probability of {self.confidence:g}"


class Detector(DefenceSpec):
    false_positive_rate: Number = Field(
        0.05, ge=0, le=0.5, description="The share of the clean samples that it may reject."
    )
    bits: Bits = Field(5, description="The bit depth of one squeezed copy.")
    window: Window = Field(2, description="The median filter of the other copy, which only images have.")

    def describe(self) -> str:
        return (
            f"a feature-squeezing detector ({_counted(self.bits, 'bit')}; for images also a {self.window} x "
            f"{self.window} median) that rejects up to {100 * self.false_positive_rate:g}% of clean samples"
        )


class Defences(Strict):
    """Each is put round the model by itself, and attacked by an attacker who knows it."""

    bit_depth: BitDepth | None = Field(None, description="Round the inputs to fewer bits.")
    median: Median | None = Field(None, description="Smooth images with a median filter.")
    jpeg: Jpeg | None = Field(None, description="Compress images as JPEG.")
    total_variation: TotalVariation | None = Field(None, description="Denoise images by total variation.")
    thermometer: Thermometer | None = Field(None, description="Pass the inputs through a thermometer code.")
    noise: Noise | None = Field(None, description="Add fresh Gaussian noise to every input.")
    output_rounding: OutputRounding | None = Field(None, description="Round the model's probabilities.")
    cutoff: Cutoff | None = Field(None, description="Give no answer where the model is unsure.")
    detector: Detector | None = Field(None, description="Reject inputs whose answer changes when squeezed.")

    def chosen(self) -> dict[str, DefenceSpec]:
        return {name: spec for name, spec in self if spec is not None}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
