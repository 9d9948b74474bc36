"""Online LiRA (Carlini, Chien, Nasr, Song, Terzis and Tramèr, 2022)."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata

from advfrontier.engine.opening import open_problem
from advfrontier.errors import InputError
from advfrontier.models.model import seed_models
from advfrontier.models.python_file import as_if_run, function_in, names_a_function
from advfrontier.options import Options
from advfrontier.risks.privacy.records import Floats, Records
from advfrontier.risks.privacy.target import Target, log_odds

_POOLED_WEIGHT = 8
"""A record's variance is drawn towards that of all records, as if by so many more shadows."""


def user_function(name: str, flag: str, arguments: str) -> Callable[..., Any]:
    if not names_a_function(name):
        raise InputError(f"{flag} is {name!r:.80}. Give file.py:function, for a function of {arguments}.")
    function = function_in(name)

    def call(*given: Any) -> Any:
        with as_if_run(Path(name.rpartition(":")[0]), f"{name} raised {{}}. It is called with {arguments}."):
            return function(*given)

    return call


def split(shadows: int, members: int, records: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """`[shadows, records]`: who trains on what. Each shadow gets about as many records as the model had."""
    least = max(2, shadows // 4)
    inside = np.clip(round(shadows * members / records), least, shadows - least)
    chosen: NDArray[np.bool_] = rng.random((shadows, records)).argsort(0) < inside
    return chosen


def shadow_odds(target: Target, train: Callable[..., Any], pool: Records, inside: NDArray[Any]) -> Floats:
    display, odds = target.conditions.display, []
    _, one_of_each = np.unique(pool.y, return_index=True)
    display.begin(len(inside))
    for number, chosen in enumerate(inside, 1):
        target.conditions.check_time()
        with display.part(f"shadow model {number} of {len(inside)}", 1):
            # An estimator has no output for a class that it never saw.
            unseen = one_of_each[~np.isin(pool.y[one_of_each], pool.y[chosen])]
            taught = pool[target.rng.permutation(np.append(np.flatnonzero(chosen), unseen))]
            seed_models(int(target.rng.integers(2**31)))
            odds.append(_odds_under(train(taught.values(), taught.y), target, pool))
    return np.array(odds)


def _odds_under(model: object, target: Target, pool: Records) -> Floats:
    try:
        with open_problem(model, (pool.values(), pool.y), None, Options(bounds="none")) as problem:
            return log_odds(replace(target, problem=problem).logits(pool), problem.labels)
    except InputError as error:
        raise InputError(f"The training function's result cannot be used. {error}") from error


def likelihood_ratios(observed: Floats, odds: Floats, inside: NDArray[np.bool_]) -> Floats:
    """In logarithms, between the Gaussians of the shadows that saw each record and of those that did not."""
    observed, odds = _normal_scores(observed), _normal_scores(odds)

    def log_density(chosen: NDArray[np.bool_]) -> Floats:
        count, mean = chosen.sum(0), np.mean(odds, 0, where=chosen)
        squares = np.sum((odds - mean) ** 2, 0, where=chosen)
        pooled = squares.sum() / (count - 1).sum() + 1e-9
        variance = (squares + _POOLED_WEIGHT * pooled) / (count - 1 + _POOLED_WEIGHT) * (1 + 1 / count)
        density: Floats = -((observed - mean) ** 2 / variance + np.log(variance)) / 2
        return density

    return log_density(inside) - log_density(~inside)


def _normal_scores(odds: Floats) -> Floats:
    """By rank within each model, which tames probabilities of exactly 0 or 1, and a difference in scale."""
    scores: Floats = ndtri(rankdata(odds, axis=-1) / (odds.shape[-1] + 1))
    return scores
