"""An attack that is a plain function, made to look like one of our ensembles."""

import inspect
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from advfrontier.bench.attribution import OneAtATime
from advfrontier.bench.meter import Meter, Settled
from advfrontier.engine.search import Search
from advfrontier.errors import InputError, describe
from advfrontier.threats.catalogue import NORMS

_OPTIONS = ("norm", "budget", "eps")
_FIRST_RADIUS = {"l0": 100.0, "l1": 10.0, "l2": 1.0, "linf": 1 / 255}
_ROUNDS = 10


class AttackCrashError(Exception):
    pass


@dataclass(frozen=True)
class OutsideAttack:
    """`function(model, x, y)` also gets those of `norm`, `budget` and `eps` that it names.

    One that names `eps` is a fixed-radius attack, and the least radius is searched for as in AttackBench.
    """

    name: str
    function: Callable[..., Any]
    identity: str
    """Changes when the function does."""
    norms: tuple[str, ...] = tuple(NORMS)
    takes_many_radii: bool = False
    """`eps` may be a tensor with a radius for each sample."""
    least_budget: int = 20
    default_budget: int = 2000
    shares_points: bool = False

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind(None, None, None, **dict.fromkeys(self._options))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The attack {self.name} cannot be called ({describe(error)}). It must take (model, x, y), "
                f"and may also take {', '.join(_OPTIONS)}."
            ) from error

    @property
    def _options(self) -> list[str]:
        return [name for name in _OPTIONS if name in inspect.signature(self.function).parameters]

    def definition(self, norm: str) -> str:
        return f"{self.identity} {norm}"

    def spend(self, search: Search) -> None:
        undo, passes = search.ledger.checkpoint(), search.classifier.passes
        try:
            self._attack(search, together=True)
        except OneAtATime:
            undo()
            search.overhead["discarded"] += (
                search.classifier.passes - passes - search.overhead.pop("returned", 0)
            )
            self._attack(search, together=False)

    def _attack(self, search: Search, together: bool) -> None:
        ledger = search.ledger
        _seed_global_generators(search.seed, int(ledger.shard.ids[0]))
        if "eps" in self._options:
            self._search_radius(search, together)
            return
        everyone = np.arange(len(ledger.shard))
        for group in [everyone] if together else everyone[:, None]:
            meter = Meter(search.classifier, ledger, self.name, group, ledger.budget, ledger.good_enough)
            self._call(search, meter, ledger.budget)

    def _search_radius(self, search: Search, together: bool) -> None:
        """Double each sample's radius until the attack succeeds, then bisect."""
        ledger, shard = search.ledger, search.ledger.shard
        widest = float(ledger.norm.size(torch.ones_like(shard.clean[:1])))
        too_small, enough = np.zeros(len(shard)), np.full(len(shard), np.inf)
        radii = np.full(len(shard), min(_FIRST_RADIUS[ledger.norm.name], widest))
        share = ledger.budget // _ROUNDS
        for round_ in range(_ROUNDS):
            goals = radii * (1 + 1e-4)  # a point on the sphere rounds to either side
            wanted = (radii > too_small) & (ledger.distance > goals)
            kinds = np.zeros_like(radii) if self.takes_many_radii else radii
            kinds = kinds if together else np.arange(len(shard))
            for kind in np.unique(kinds[wanted]):
                group = np.flatnonzero(wanted & (kinds == kind))
                meter = Meter(search.classifier, ledger, self.name, group, share * (round_ + 1), goals[group])
                eps = (
                    shard.clean.new_tensor(radii[group]) if self.takes_many_radii else float(radii[group[0]])
                )
                self._call(search, meter, share, eps)
            broken = ledger.distance <= goals
            too_small, enough = np.where(broken, too_small, radii), np.where(broken, radii, enough)
            radii = np.minimum(np.where(np.isinf(enough), 2 * radii, (too_small + enough) / 2), widest)
            radii = np.floor(radii) if ledger.norm.discrete else radii

    def _call(self, search: Search, meter: Meter, budget: int, eps: object = None) -> None:
        given = {"norm": search.ledger.norm.name, "budget": budget, "eps": eps}
        try:
            with suppress(Settled), torch.enable_grad():
                found = self.function(
                    meter, meter.x.clone(), meter.y.clone(), **{k: given[k] for k in self._options}
                )
                if isinstance(found, tuple | dict):
                    raise TypeError(f"it returned a {type(found).__name__}. Return the points alone, or None")
                if found is not None:
                    points = torch.as_tensor(found).to(meter.x.device)
                    if points.shape != meter.x.shape:
                        raise ValueError(
                            f"it returned shape {tuple(points.shape)} for {tuple(meter.x.shape)}"
                        )
                    with search.outside_budget("returned"):
                        meter.judge_returned(points)
        except (Exception, SystemExit) as error:
            raise AttackCrashError(describe(error)) from error


def _seed_global_generators(*entropy: int) -> None:
    """Outside attacks draw from these. The engine restores them."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
