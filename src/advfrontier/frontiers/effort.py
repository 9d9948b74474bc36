"""The search behind a model's distances, and whether two models met the same one."""

from collections.abc import Sequence
from typing import Self

from pydantic import PositiveInt

from advfrontier.runs.documents import Strict
from advfrontier.runs.manifest import Manifest, NormName


class Effort(Strict):
    ensemble: str
    budget: PositiveInt
    norms: tuple[NormName, ...]
    """All that the run had, sorted."""
    definition: str
    """The hash of the ensemble's definition in those norms."""
    release: str

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(
            ensemble=manifest.settings.ensemble,
            budget=manifest.budget,
            norms=tuple(sorted(manifest.settings.norms)),
            definition=manifest.settings.ensemble_sha256,
            release=manifest.environment.get("advfrontier", ""),
        )

    @property
    def label(self) -> str:
        return f"{self.ensemble} at {self.budget:,} queries"


def unequal_effort(efforts: Sequence[Effort], norm: str) -> str | None:
    if (difference := _difference(efforts)) is None:
        return None
    return (
        f"{norm}: unequal effort ({difference}). A model that met a weaker search looks more robust than it "
        "is. Evaluate all in the same way."
    )


def _difference(efforts: Sequence[Effort]) -> str | None:
    if len(labels := dict.fromkeys(effort.label for effort in efforts)) > 1:
        return "; ".join(labels)
    ensemble, norm_sets = efforts[0].ensemble, dict.fromkeys(" ".join(effort.norms) for effort in efforts)
    if len({effort.definition for effort in efforts}) > len(norm_sets):
        return f"different ensembles, all called {ensemble}"
    if ensemble == "race" and len(releases := sorted({effort.release for effort in efforts})) > 1:
        return f"the races of releases {' and '.join(releases)}"
    if ensemble == "race" and len(norm_sets) > 1:
        return f"a race's norms help each other, and these runs had {'; '.join(norm_sets)}"
    return None
