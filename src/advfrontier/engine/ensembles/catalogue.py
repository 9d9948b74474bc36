"""From the `ensemble` and `solver` settings to the ensemble that will run."""

import os
from collections.abc import Sequence
from pathlib import Path

from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
from advfrontier.engine.ensembles.gradient_free import GRADIENT_FREE
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.ensembles.tiers import TIER_FILE, Allocation, TierFile, Tiers
from advfrontier.engine.loop import Ensemble
from advfrontier.errors import InputError, unknown_choice
from advfrontier.solvers.catalogue import SOLVER_NAMES, is_solver, recipe_for, recipe_named

_PUBLISHED = Path(__file__).parent


def choose_ensemble(
    ensemble: str | os.PathLike[str] | None, solver: str | None, norms: Sequence[str]
) -> Ensemble:
    if solver is not None and ensemble is not None:
        raise InputError("Both an ensemble and a solver were given. Give one of them.")
    if (name := solver or ensemble) in GRADIENT_FREE:
        return GRADIENT_FREE[str(name)]
    if name in FIXED_RADIUS:
        return FIXED_RADIUS[str(name)]
    if solver is not None:
        if not is_solver(solver):
            raise unknown_choice("solver", solver, [*SOLVER_NAMES, *list(GRADIENT_FREE)[1:], *FIXED_RADIUS])
        for norm in norms:
            recipe_for(solver, norm)
        return Tiers(solver_alone(solver))
    if ensemble in (None, "race"):
        return Race()
    if ensemble == "paper":
        return Tiers(published_tiers())
    path = Path(ensemble or "").expanduser()
    if not path.is_file():
        names = ["race", "paper", "gradient-free", "autoattack", "autoattack-rand", "autoattack-plus"]
        raise unknown_choice("ensemble", str(ensemble), [*names, "the path of an ensemble file"])
    return Tiers(TIER_FILE.read(path))


def published_tiers() -> TierFile:
    return TIER_FILE.read(_PUBLISHED / "paper.json")


def solver_alone(solver: str) -> TierFile:
    """One whole run. A larger budget goes on to the solver's targets and restarts."""
    whole: tuple[Allocation, ...] = (Allocation(solver=solver, queries=(1000,)),)
    runs = dict.fromkeys(recipe_named(solver).by_norm, whole)
    return TierFile(format="advfrontier-ensemble", version=1, name=solver, tiers=(1000,), norms=runs)
