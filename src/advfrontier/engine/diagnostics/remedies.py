"""Further searches outside the budget. Each goes on from the best points known.

For a model that rounds each feature: moving features just past their steps, and no farther.

Rounding does not protect a model in l1 or l2. It exposes it, since a feature that lies near a step gives a
whole step's effect for a tiny move. Gradients cannot see that, but the input of the first layer shows it.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC, boundary_walk
from advfrontier.engine.ensembles.race import Race, descend_from, search_below
from advfrontier.engine.ensembles.sequence import BlackBoxSequence
from advfrontier.engine.loop import KnownPoint, Search, in_batches
from advfrontier.models.classifier import NOISY, View
from advfrontier.models.inside import first_layer_input
from advfrontier.solvers import losses
from advfrontier.solvers.ledger import Ledger
from advfrontier.solvers.oracle import Best, Oracle
from advfrontier.threats.rowwise import TINY

Reader = Callable[[Tensor], Tensor]

_HALVINGS = 14
_THRIFTS = (1, 1, 0.5, 1.5)
"""How much a move's cost counts in each round, since no one greedy order is best."""
_PAST_THE_STEP = 1.0001


def climb_stairs(search: Search) -> None:
    ledger = search.ledger
    for samples in in_batches(ledger.open_samples(), search.batch_rows):
        index = ledger.shard.index(samples)
        best = Best(ledger.point.new_tensor(ledger.distance[samples]).view(-1, 1), ledger.point[index])
        oracle = Oracle(search.classifier, ledger, samples, best=best)
        if read := _reader(oracle):
            _climb(oracle, read)
        oracle.close("steps")


def _reader(oracle: Oracle) -> Reader | None:
    """Gives a value for each feature that changes exactly when the first layer sees that feature change.

    The layer may get several values for each feature, as with a thermometer code. None if it mixes features.
    """
    classifier, features = oracle.classifier, oracle.clean.shape[1]
    forward, channels = first_layer_input(classifier), classifier.shape[0]

    def read(layout: tuple[int, ...], points: Tensor) -> Tensor:
        with torch.no_grad():
            codes = classifier.logits(points, forward).view(len(points), layout[0], -1, layout[1])
        return (codes * torch.arange(1, codes.shape[2] + 1).to(codes)[:, None]).sum(2).flatten(1)

    with torch.no_grad():
        width = classifier.logits(oracle.clean[:1], forward).shape[1]
    if not width or width % features:
        return None
    moved = torch.from_numpy(np.random.default_rng(0).random(features) < 0.5).to(oracle.clean.device)
    far = oracle.domain.place(oracle.clean, oracle.box.corner(oracle.box.upper + oracle.box.lower) * moved)
    for layout in ((1, features), (channels, features // channels), (features, 1)):
        changed = read(layout, far) != read(layout, oracle.clean)
        if changed.any() and not (changed & ~moved).any():
            return partial(read, layout)
    return None


def _least_share(oracle: Oracle, read: Reader, delta: Tensor, to_first_step: bool) -> Tensor:
    """Of each feature's move: the least that changes what is seen, or that gives what the whole move does."""

    def seen(share: Tensor | float) -> Tensor:
        return read(oracle.domain.place(oracle.clean, share * delta))

    start, end = seen(0), seen(1)
    low, high = torch.zeros_like(delta), torch.ones_like(delta)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        enough = seen(middle) != start if to_first_step else seen(middle) == end
        low, high = low.where(enough, middle), middle.where(enough, high)
    return high * (start != end)


def _climb(oracle: Oracle, read: Reader) -> None:
    best = oracle.domain.offset(oracle.best.point, oracle.clean)
    oracle.margin(best * _least_share(oracle, read, best, False))
    if (order := ORDERS[oracle.norm.name]) not in (1, 2):
        return
    down, up = (
        edge * _least_share(oracle, read, edge, True) for edge in (oracle.box.lower, oracle.box.upper)
    )
    heights = torch.where(up * down != 0, up - down, 2 * (up - down))
    ascent = torch.zeros_like(best)
    for thrift in _THRIFTS:
        best = oracle.domain.offset(oracle.best.point, oracle.clean)
        ascent -= oracle.query(best, losses.margin).gradient
        moves = _PAST_THE_STEP * torch.where(ascent > 0, up, down)
        worth = (ascent.abs() * heights / moves.abs().pow(thrift * order).clamp_min(TINY)).where(
            moves != 0, 0
        )
        low, high = torch.zeros_like(best[:, :1]), torch.full_like(best[:, :1], best.shape[1])
        for _ in range(min(best.shape[1].bit_length(), 20)):
            count = ((low + high) / 2).ceil()
            enough = oracle.margin(moves * oracle.norm.leading(worth, count)) < 0
            low, high = low.where(enough, count), count.where(enough, high)


NEAR_THE_RADIUS = 1.1
LEAST_DESCENT = 60


def _through(view: View, search: Search) -> Search:
    return replace(search, classifier=search.classifier.through(view))


def _more_steps(search: Search) -> None:
    (Race() if search.classifier.has_gradients else AUTOMATIC).spend(search)


def _averaged_gradients(search: Search) -> None:
    """The mean gradient over nearby points sees past a rough surface (Tramer et al., 2020).

    It needs no sight of the model's inside, and so shares no fault of the capture.
    """
    Race().spend(_through(NOISY, search))


def _nearest_class(search: Search) -> None:
    """From the far side: to the boundary on the way to a near sample of another class, then down."""
    ledger, shard = search.ledger, search.ledger.shard
    own = Ledger(shard, ledger.norm, ledger.budget, ledger.on_charge, ledger.focus)
    trip = BlackBoxSequence(search := replace(search, ledger=own), ledger.budget)
    trip.along(trip.donors(search.seed % 2), "nearest-class")
    descend_from(search, _best_so_far(search), trip.left)
    ledger.offer(np.arange(len(shard)), torch.from_numpy(own.distance), own.point, "nearest-class")


def _other_views(search: Search) -> None:
    """Each view goes on from the best point, since a short trial may have chosen the wrong one."""
    views = search.classifier.views[: max(1, search.ledger.budget // LEAST_DESCENT)]
    for view in views:
        descend_from(_through(view, search), _best_so_far(search), search.ledger.budget // len(views))


def _best_so_far(search: Search) -> KnownPoint:
    shard, points = search.ledger.shard, search.ledger.point.clone()
    with torch.no_grad():
        logits = torch.cat(list(map(search.classifier.logits, points.split(search.batch_rows))))
    wrong = shard.view_of(torch.arange(len(shard)))(logits).scatter(1, shard.labels, -torch.inf)
    return KnownPoint(points, wrong.argmax(1, keepdim=True))


def _decisions(search: Search) -> None:
    """By the labels of the unmodified model alone."""
    boundary_walk(_through(View("original", search.classifier.model.original), search))


def without_gradients(search: Search) -> None:
    trip = BlackBoxSequence(search, search.ledger.budget)
    if search.classifier.adapter.kind == "labels" or len(search.classifier.shape) == 1:
        AUTOMATIC.spend(search)
    else:
        trip.random_search(trip.left)


def _unbounded(search: Search) -> None:
    """For the samples with no point: any success at all, however far, and a search from there."""
    ledger, shard = search.ledger, search.ledger.shard
    ledger.distance[np.isfinite(ledger.distance)] = 0
    BlackBoxSequence(search, ledger.budget // 2).first_success(ledger.budget // 4)
    rivals = shard.rivals()[:, :1]
    spent = ledger.budget // 2
    _more_steps(replace(search, earlier_budget=spent, incumbent=KnownPoint(ledger.point.clone(), rivals)))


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
    # At the model's own precision, so that the checks see what a mixed-precision search has lost.
    search = replace(search, classifier=replace(search.classifier, mixed_precision=None))
    aside = replace(search, ledger=scratch, seed=seed, earlier_budget=0, warm_start=None, paused={})
    with search.outside_budget("remedies"):
        attack(replace(aside, incumbent=None) if afresh else aside)
    found = np.flatnonzero([bool(finder) for finder in scratch.finder])
    distances = torch.from_numpy(scratch.distance[found])
    ledger.offer(found, distances, scratch.point[ledger.shard.index(found)], name)
