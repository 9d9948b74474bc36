"""The file format of an ensemble with fixed, nested tiers."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from advfrontier.errors import InputError, describe
from advfrontier.solvers.catalogue import recipe_for
from advfrontier.solvers.solver import QUERIES_PER_STEP
from advfrontier.threats.catalogue import NORMS

MAX_BYTES = 1 << 20
VERSION = 1

_Count = Annotated[StrictInt, Field(ge=0, le=10_000_000)]


class Allocation(BaseModel):
    """One run, and the queries that it has had by the end of each tier."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    solver: str
    target: _Count = 0
    restart: _Count = 0
    queries: tuple[_Count, ...]


class TierFile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal["advfrontier-ensemble"]
    version: Literal[1]
    name: Annotated[str, Field(min_length=1, max_length=100)]
    source: str = ""
    steps: Annotated[StrictInt, Field(ge=10, le=100_000)] = 500
    tiers: Annotated[tuple[_Count, ...], Field(min_length=1)]
    norms: Annotated[dict[str, Annotated[tuple[Allocation, ...], Field(min_length=1)]], Field(min_length=1)]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(low >= high for low, high in pairwise((0, *self.tiers))):
            raise ValueError("tiers must be positive and rising")
        for norm, runs in self.norms.items():
            if norm not in NORMS:
                raise ValueError(f"{norm!r} is not one of the norms {', '.join(NORMS)}")
            for position, run in enumerate(runs):
                if fault := self._fault_in(run, norm):
                    raise ValueError(f"norms.{norm}.{position}: {fault}")
            if len({(run.solver, run.target, run.restart) for run in runs}) < len(runs):
                raise ValueError(f"{norm} lists a run twice")
            for tier, budget in enumerate(self.tiers):
                if not 0 < (queries := sum(run.queries[tier] for run in runs)) <= budget:
                    raise ValueError(f"the runs of {norm} take {queries} queries in the tier of {budget}")
        return self

    def _fault_in(self, run: Allocation, norm: str) -> str | None:
        most = QUERIES_PER_STEP * self.steps
        if run.restart and not recipe_for(run.solver, norm).restarts:
            return f"{run.solver} has no restarts"
        recipe_for(run.solver, norm)
        if run.restart and run.target:
            return "a run has a target or a restart, not both"
        if len(run.queries) != len(self.tiers):
            return f"queries needs one entry for each of the {len(self.tiers)} tiers"
        if any(low > high for low, high in pairwise(run.queries)):
            return "queries may not fall from one tier to the next"
        if any(queries % QUERIES_PER_STEP or queries > most for queries in run.queries):
            return f"queries must be even and at most {most}"
        return None


def read_tier_file(path: Path) -> TierFile:
    fix = "The format is described in docs/ensembles.md."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MB")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The ensemble {path} is not readable JSON ({describe(error)}). {fix}") from error
    if (
        isinstance(document, dict)
        and isinstance(document.get("version"), int)
        and document["version"] > VERSION
    ):
        raise InputError(
            f"The ensemble {path} has format version {document['version']}. Upgrade advfrontier."
        )
    try:
        return TierFile.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(
            f"The ensemble {path} is invalid: {place}{': ' * bool(place)}{cause}. {fix}"
        ) from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    seen: dict[str, object] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice")
        seen[key] = value
    return seen
