"""From the `ensemble` and `solver` settings to the ensemble that will run."""

import os
from collections.abc import Sequence
from pathlib import Path

from advfrontier.engine.ensembles.exact_trees import ExactTrees
from advfrontier.engine.ensembles.fixed_radius import FIXED_RADIUS
from advfrontier.engine.ensembles.gradient_free import GRADIENT_FREE
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.ensembles.tiers import TIER_FILE, RunQuota, TierFile, Tiers
from advfrontier.engine.loop import Ensemble
from advfrontier.errors import InputError, unknown_choice
from advfrontier.solvers.catalogue import (
    Recipe,
    is_solver,
    own_recipe,
    recipe_for,
    recipe_named,
    solver_names,
)
from advfrontier.threats.norms import norm_named

_PUBLISHED = Path(__file__).parent


def choose_ensemble(
    ensemble: str | os.PathLike[str] | None, solver: object, norms: Sequence[str]
) -> Ensemble:
    if solver is not None and ensemble is not None:
        raise InputError("Both an ensemble and a solver were given. Give one of them.")
    if solver is not None and not isinstance(solver, str):
        recipe = own_recipe(solver)
        name = getattr(next(iter(recipe.by_norm.values())), "__name__", "solver")
        return solver_alone(f"own {name}"[:100], norms, recipe)
    if (name := solver or ensemble) in GRADIENT_FREE:
        return GRADIENT_FREE[str(name)]
    if name == ExactTrees.name:
        return ExactTrees()
    if name in FIXED_RADIUS:
        return FIXED_RADIUS[str(name)]
    if solver is not None:
        if not is_solver(solver):
            raise unknown_choice("solver", solver, [*solver_names(), *list(GRADIENT_FREE)[1:], *FIXED_RADIUS])
        return solver_alone(solver, norms)
    if ensemble in (None, "race"):
        return Race()
    if ensemble == "paper":
        return Tiers(published_tiers())
    path = Path(ensemble or "").expanduser()
    if not path.is_file():
        names = [
            "race",
            "paper",
            "gradient-free",
            ExactTrees.name,
            "autoattack",
            "autoattack-rand",
            "autoattack-plus",
        ]
        raise unknown_choice("ensemble", str(ensemble), [*names, "the path of an ensemble file"])
    return Tiers(TIER_FILE.read(path))


def published_tiers() -> TierFile:
    return TIER_FILE.read(_PUBLISHED / "paper.json")


def solver_alone(name: str, norms: Sequence[str] = (), recipe: Recipe | None = None) -> Tiers:
    """One whole run. A larger budget goes on to the solver's targets and restarts."""
    recipe = recipe or recipe_named(name)
    for norm in norms:
        recipe_for(name, norm, recipe)
    runs = {norm_named(norm).name: (RunQuota(solver=name, queries=(1000,)),) for norm in recipe.by_norm}
    file = TierFile.model_construct(
        format="advfrontier-ensemble", version=1, name=name, tiers=(1000,), norms=runs
    )
    return Tiers(file, {name: recipe})
