"""Further searches outside the budget. Each goes on from the best points known."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from advfrontier.engine.expedition import Expedition
from advfrontier.engine.gradient_free import AUTOMATIC, boundary_walk
from advfrontier.engine.race import Race, descend_from, search_below
from advfrontier.engine.search import Lead, Search
from advfrontier.engine.stairs import climb_stairs
from advfrontier.models.ledger import Ledger
from advfrontier.models.views import NOISY, View

NEAR_THE_RADIUS = 1.1
LEAST_DESCENT = 60


def _more_steps(search: Search) -> None:
    (Race() if search.classifier.has_gradients else AUTOMATIC).spend(search)


def _averaged_gradients(search: Search) -> None:
    """The mean gradient over nearby points sees past a rough surface (Tramer et al., 2020).

    It needs no sight of the model's inside, and so shares no fault of the capture.
    """
    with search.classifier.through(NOISY):
        Race().spend(search)


def _nearest_class(search: Search) -> None:
    """From the far side: to the boundary on the way to a near sample of another class, then down."""
    ledger, shard = search.ledger, search.ledger.shard
    own = Ledger(shard, ledger.norm, ledger.budget, ledger.on_charge, ledger.focus)
    trip = Expedition(search := replace(search, ledger=own), ledger.budget)
    trip.along(trip.donors(search.seed % 2), "nearest-class")
    descend_from(search, _best_so_far(search), trip.left)
    ledger.offer(np.arange(len(shard)), torch.from_numpy(own.distance), own.point, "nearest-class")


def _other_views(search: Search) -> None:
    """Each view goes on from the best point, since a short trial may have chosen the wrong one."""
    views = search.classifier.views[: max(1, search.ledger.budget // LEAST_DESCENT)]
    for view in views:
        with search.classifier.through(view):
            descend_from(search, _best_so_far(search), search.ledger.budget // len(views))


def _best_so_far(search: Search) -> Lead:
    shard, points = search.ledger.shard, search.ledger.point.clone()
    with torch.no_grad():
        logits = torch.cat(list(map(search.classifier.logits, points.split(search.batch_rows))))
    wrong = shard.view_of(torch.arange(len(shard)))(logits).scatter(1, shard.labels, -torch.inf)
    return Lead(points, wrong.argmax(1, keepdim=True))


def _decisions(search: Search) -> None:
    """By the labels of the unmodified model alone."""
    with search.classifier.through(View("original", search.classifier.model.original)):
        boundary_walk(search)


def without_gradients(search: Search) -> None:
    trip = Expedition(search, search.ledger.budget)
    if search.classifier.reading.kind == "labels" or len(search.classifier.shape) == 1:
        AUTOMATIC.spend(search)
    else:
        trip.random_search(trip.left)


def _unbounded(search: Search) -> None:
    """For the samples with no point: any success at all, however far, and a search from there."""
    ledger, shard = search.ledger, search.ledger.shard
    ledger.distance[np.isfinite(ledger.distance)] = 0
    Expedition(search, ledger.budget // 2).first_success(ledger.budget // 4)
    rivals = shard.rivals()[:, :1]
    spent = ledger.budget // 2
    _more_steps(replace(search, earlier_budget=spent, incumbent=Lead(ledger.point.clone(), rivals)))


def _near_the_radius(search: Search) -> None:
    """For the survivors of a focus that a slightly better search would break."""
    ledger = search.ledger
    ledger.distance[ledger.distance > NEAR_THE_RADIUS * ledger.good_enough] = 0
    _more_steps(search)


REMEDIES: dict[str, Callable[[Search], None]] = {
    "unbounded": _unbounded,
    "averaged-gradients": _averaged_gradients,
    "more-steps": _more_steps,
    "other-views": _other_views,
    "near-the-radius": _near_the_radius,
    "smaller-radius": search_below,
    "nearest-class": _nearest_class,
    "gradient-free": without_gradients,
    "decisions": _decisions,
    "black-box": AUTOMATIC.spend,
    "steps": climb_stairs,
}
"""In the order in which they are applied."""


@dataclass(frozen=True)
class Remedy:
    name: str
    queries: int
    """For each sample."""
    attempt: int = 0
    """Each has its own random draws."""

    def spend(self, search: Search) -> None:
        label = f"{self.name} {self.attempt}"
        search_aside(search, REMEDIES[self.name], self.name, self.queries, label)


@dataclass(frozen=True)
class Restart:
    """The default search once more, from scratch and with other draws."""

    queries: int
    attempt: int
    has_steps: bool = False

    def spend(self, search: Search) -> None:
        search_aside(search, _more_steps, "restart", self.queries, f"restart {self.attempt}")
        if self.has_steps:
            search_aside(search, climb_stairs, "restart", self.queries, "")


def search_aside(
    search: Search,
    attack: Callable[[Search], None],
    name: str,
    queries: int,
    label: str,
    afresh: bool = False,
) -> None:
    """Run `attack` on an account of its own, and keep what it improves. `label` decides its draws.

    `afresh` hides the known points of the samples that are still open, so that earlier searches have no say.
    """
    ledger = search.ledger
    scratch = Ledger(ledger.shard, ledger.norm, queries, ledger.on_charge, ledger.focus)
    known = ~ledger.still_open if afresh else np.ones(len(ledger.shard), bool)
    scratch.distance[known] = ledger.distance[known]
    scratch.point[ledger.shard.index(known)] = ledger.point[ledger.shard.index(known)]
    seed = zlib.crc32(f"{search.seed} {label} {ledger.budget}".encode())
    aside = replace(search, ledger=scratch, seed=seed, earlier_budget=0, visitor=None, paused={})
    # At the model's own precision, so that the checks see what a mixed-precision search has lost.
    with search.outside_budget("remedies"), search.classifier.at_full_precision():
        attack(replace(aside, incumbent=None) if afresh else aside)
    found = np.flatnonzero([bool(finder) for finder in scratch.finder])
    distances = torch.from_numpy(scratch.distance[found])
    ledger.offer(found, distances, scratch.point[ledger.shard.index(found)], name)
