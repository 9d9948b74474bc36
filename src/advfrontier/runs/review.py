"""review.json: what the checks on a run's results measured, and which remedies followed."""

from typing import Annotated, Final, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from advfrontier.runs.documents import DocumentKind, Sealed, Strict, write_document
from advfrontier.runs.folder import RunFolder

_NAME = "review.json"
_VERSION: Final = 2
CHALLENGERS: Final = 2
"""Numbers the set of challengers that this release uses."""


class Indicator(Strict):
    value: Annotated[FiniteFloat, Field(gt=-1e100, lt=1e100)]
    limit: FiniteFloat | None
    """None if it is only shown."""
    samples: NonNegativeInt
    interval: tuple[FiniteFloat, FiniteFloat] | None = None
    """At 95%, if the value is a mean over the probes."""
    largest: FiniteFloat | None = None
    """On any one probe."""

    @property
    def fires(self) -> bool:
        return self.limit is not None and self.value > self.limit


class NormReview(Strict):
    budget: PositiveInt
    """Of the results that were checked."""
    rounds: tuple[tuple[str, ...], ...] = ()
    """The remedies, in the order in which they were decided on."""
    challengers: PositiveInt = 1
    """The set that was used."""
    done: bool = False
    indicators: dict[str, Indicator] = {}  # noqa: RUF012
    """As measured after the last remedy."""
    diagnosis: dict[str, Indicator] = {}  # noqa: RUF012
    """What `diagnose` measured besides."""
    passes: NonNegativeInt = 0

    @property
    def remedies(self) -> list[str]:
        return [remedy for round_ in self.rounds for remedy in round_]


class Review(Sealed):
    format: Literal["advfrontier-review"] = "advfrontier-review"
    version: Literal[1, 2] = _VERSION
    norms: dict[str, NormReview] = {}  # noqa: RUF012


_FILE = DocumentKind("review", Review, _VERSION, 1, "Delete it, and run the same evaluation again.")


def read_review(folder: RunFolder, budget: int) -> dict[str, NormReview]:
    """By norm. Of a review of the results at another budget, only its cost is left."""
    path = folder.path / _NAME
    stored = _FILE.read(path).norms if path.exists() else {}
    return {
        norm: review if review.budget == budget else NormReview(budget=budget, passes=review.passes)
        for norm, review in stored.items()
    }


def write_review(folder: RunFolder, norm: str, review: NormReview) -> None:
    write_document(folder.path / _NAME, Review(norms=read_review(folder, review.budget) | {norm: review}))
