"""From the `ensemble` and `solver` settings to the ensemble that will run."""

import os
from collections.abc import Sequence
from pathlib import Path

from advfrontier.engine.race import Race
from advfrontier.engine.search import Ensemble
from advfrontier.engine.tier_file import Allocation, TierFile, read_tier_file
from advfrontier.engine.tiers import Tiers
from advfrontier.errors import InputError, unknown_choice
from advfrontier.solvers.catalogue import SOLVERS, recipe_for

_PUBLISHED = Path(__file__).parent / "ensembles"


def choose_ensemble(
    ensemble: str | os.PathLike[str] | None, solver: str | None, norms: Sequence[str]
) -> Ensemble:
    if solver is not None:
        if ensemble is not None:
            raise InputError("Both an ensemble and a solver were given. Give one of them.")
        return _alone(solver, norms)
    if ensemble in (None, "race"):
        return Race()
    if ensemble == "paper":
        return Tiers(read_tier_file(_PUBLISHED / "paper.json"))
    path = Path(ensemble or "").expanduser()
    if not path.is_file():
        raise unknown_choice("ensemble", str(ensemble), ["race", "paper", "the path of an ensemble file"])
    return Tiers(read_tier_file(path))


def _alone(solver: str, norms: Sequence[str]) -> Tiers:
    """One whole run. A larger budget goes on to the solver's targets and restarts."""
    if solver not in SOLVERS:
        raise unknown_choice("solver", solver, SOLVERS)
    for norm in norms:
        recipe_for(solver, norm)
    whole: tuple[Allocation, ...] = (Allocation(solver=solver, queries=(1000,)),)
    runs = dict.fromkeys(SOLVERS[solver].by_norm, whole)
    return Tiers(TierFile(format="advfrontier-ensemble", version=1, name=solver, tiers=(1000,), norms=runs))
