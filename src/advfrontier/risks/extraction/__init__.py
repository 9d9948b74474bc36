"""Theft of a model through its answers. docs/privacy.md explains the attacks."""

from typing import Literal, get_args

from pydantic import Field, PositiveInt

from advfrontier.config.quantities import Fraction, Positive
from advfrontier.config.risk import SHARE, File, Topic
from advfrontier.risks.privacy import OfClassifier
from advfrontier.risks.risk import Risk

Defence = Literal["rounding", "noise", "labels", "cutoff", "reverse_sigmoid"]
DEFENCES: tuple[Defence, ...] = get_args(Defence)


class ExtractionSettings(OfClassifier):
    measures = ("agreement", "copycat", "knockoff", *(f"with_{name}" for name in DEFENCES))
    ranges = dict.fromkeys(measures, SHARE)

    data: File = Field(description="Held-out data, on which a copy must agree with the model.")
    pool: File | None = Field(default=None, description="The thief's inputs. By default half of the data.")
    queries: tuple[PositiveInt, ...] = Field(
        default=(), max_length=32, description="Each count to try. By default three, up to 2,000."
    )
    defences: tuple[Defence | Literal["none"], ...] = Field(
        default=DEFENCES, description="Each output defence to try, or none."
    )
    student: File | None = Field(
        default=None, description="file.py:function that returns the thief's untrained torch module."
    )
    epochs: int = Field(default=20, ge=1, le=10_000, description="For which each copy is trained.")
    decimals: int = Field(default=1, ge=0, le=8, description="That rounding keeps.")
    noise: Positive = Field(default=0.1, description="The deviation of the noise on each probability.")
    cutoff: Fraction = Field(default=0.25, description="A probability below this is given as 0.")
    beta: Positive = Field(default=1.0, le=2, description="The reverse sigmoid's magnitude.")
    gamma: Positive = Field(default=0.1, description="The reverse sigmoid's steepness.")


EXTRACTION = Risk(
    "How closely a copy that is trained on the model's answers agrees with it.",
    ExtractionSettings,
    "advfrontier.risks.extraction.theft:measure",
    lambda settings: (Topic.EXTRACTION, *[Topic.OBFUSCATION] * bool(set(settings.defences) - {"none"})),
)
