"""Follow-up attacks outside the budget: a verdict's challengers and remedies, and an audit's stages."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.config.quantities import ORDERS
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC, boundary_walk
from advfrontier.engine.ensembles.race import Race, descend_from, search_below
from advfrontier.engine.ensembles.sequence import BlackBoxSequence
from advfrontier.engine.executor import Chain, Task
from advfrontier.engine.loop import KnownPoint, Search, in_batches
from advfrontier.engine.unit import remedy_unit
from advfrontier.models.classifier import NOISY, View
from advfrontier.models.inside import layer_input
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.store import Record
from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.threats.rowwise import TINY

NEAR_THE_RADIUS = 1.1
LEAST_DESCENT = 60
_HALVINGS = 14
_COST_EXPONENTS = (1, 1, 0.5, 1.5)
"""How much a move's cost counts in each round, since no one greedy order is best."""
_PAST_THE_STEP = 1.0001

Codes = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FollowUp:
    """An attack that runs on a ledger of its own. The search keeps what it improves."""

    name: str
    attack: Callable[[Search], None]
    queries: int
    """For each sample."""
    stream: str
    """Decides its random draws."""
    afresh: bool = False
    """Whether the known points of the samples that are still open are hidden from it."""
    then: "FollowUp | None" = None

    def spend(self, search: Search) -> None:
        ledger, aside = search.ledger, search.aside(self.queries)
        known = np.flatnonzero(~ledger.still_open) if self.afresh else slice(None)
        aside.ledger.distance[known], aside.ledger.point[known] = ledger.distance[known], ledger.point[known]
        # At the model's own precision, so that the checks see what a mixed-precision search has lost.
        aside.classifier = replace(search.classifier, mixed_precision=None)
        aside.seed = zlib.crc32(f"{search.seed} {self.stream} {ledger.budget}".encode())
        aside.earlier_budget, aside.paused = 0, {}
        aside.incumbent, aside.warm_start = None if self.afresh else search.incumbent, None
        with search.outside_budget("remedies"):
            self.attack(aside)
        ledger.adopt(aside.ledger, self.name)
        if self.then is not None:
            self.then.spend(search)


def run_follow_up(
    follow_up: FollowUp,
    dispatcher: Dispatcher,
    folder: RunFolder,
    norm: str,
    owed: Callable[[Record], int],
    note: Callable[[Record, Record], dict[str, Any]],
) -> None:
    """Run it on the finished units of one norm, so that a resumed run repeats none of it.

    `owed` says for how many samples a unit still needs it. `note` is given the unit before and after, and
    returns the metadata by which `owed` will know that it is done.
    """
    shards, pending = dispatcher.job.manifest.own_shards(), {}
    for shard in shards:
        if samples := owed(Record.existing(folder.unit_file(shard, norm), "distance".__eq__)):
            pending[shard] = samples * follow_up.queries

    def on_shard(shard: int, queries: int) -> Chain:
        path = folder.unit_file(shard, norm)
        before, inputs = Record.existing(path), Record.existing(folder.inputs_file(shard))
        work = partial(remedy_unit, inputs, shards[shard], norm, before, follow_up)
        after = yield Task(f"{norm}, {follow_up.name}", queries, work)
        Record(after.arrays, before.metadata | after.metadata | note(before, after)).write(path)

    if pending:
        samples = sum(pending.values()) // follow_up.queries
        progress.say(f"{norm}: following up with {follow_up.name} on {samples} samples.")
        progress.begin(sum(pending.values()))
        dispatcher.run(starmap(on_shard, pending.items()))


def remedy(name: str, queries: int, attempt: int) -> FollowUp:
    """One of `REMEDIES`, which goes on from the best points known. Each attempt has its own draws."""
    return FollowUp(name, REMEDIES[name], queries, f"{name} {attempt}")


def restart(attack: Callable[[Search], None], queries: int, attempt: int) -> FollowUp:
    """For a search from scratch, whose distances are compared with the run's."""
    return FollowUp("restart", attack, queries, f"restart {attempt}")


def cross_quantisation_steps(search: Search) -> None:
    """For a model that rounds each feature: move features just past their steps, and no farther.

    Rounding exposes a model in l1 and l2, since a feature that lies near a step gives a whole step's effect
    for a tiny move. Gradients cannot see that, but the input of the first layer shows it.
    """
    ledger = search.ledger
    for samples in in_batches(ledger.open_samples(), search.batch_rows):
        oracle = search.resumed(samples)
        if read := _feature_codes(oracle):
            _cross_steps(oracle, read)
        oracle.close("steps")


def _feature_codes(oracle: Oracle) -> Codes | None:
    """Gives a value for each feature that changes exactly when the first layer sees that feature change.

    The layer may get several values for each feature, as with a thermometer code. None if it mixes features.
    """
    classifier, features = oracle.classifier, oracle.clean.shape[1]
    forward, channels = layer_input(classifier, last=False), classifier.shape[0]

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


def _least_share(oracle: Oracle, read: Codes, delta: Tensor, to_first_step: bool) -> Tensor:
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


def _cross_steps(oracle: Oracle, read: Codes) -> None:
    best = oracle.domain.offset(oracle.best.point, oracle.clean)
    oracle.margin(best * _least_share(oracle, read, best, False))
    if (order := ORDERS[oracle.norm.name]) not in (1, 2):
        return
    down, up = (
        edge * _least_share(oracle, read, edge, True) for edge in (oracle.box.lower, oracle.box.upper)
    )
    heights = torch.where(up * down != 0, up - down, 2 * (up - down))
    ascent = torch.zeros_like(best)
    for exponent in _COST_EXPONENTS:
        best = oracle.domain.offset(oracle.best.point, oracle.clean)
        ascent -= oracle.query(best, losses.margin).gradient
        moves = _PAST_THE_STEP * torch.where(ascent > 0, up, down)
        costs = moves.abs().pow(exponent * order).clamp_min(TINY)
        worth = (ascent.abs() * heights / costs).where(moves != 0, 0)
        low, high = torch.zeros_like(best[:, :1]), torch.full_like(best[:, :1], best.shape[1])
        for _ in range(min(best.shape[1].bit_length(), 20)):
            count = ((low + high) / 2).ceil()
            enough = oracle.margin(moves * oracle.norm.leading(worth, count)) < 0
            low, high = low.where(enough, count), count.where(enough, high)


def _through(view: View, search: Search) -> Search:
    return replace(search, classifier=search.classifier.through(view))


def more_steps(search: Search) -> None:
    (Race() if search.classifier.has_gradients else AUTOMATIC).spend(search)


def _averaged_gradients(search: Search) -> None:
    """The mean gradient over nearby points sees past a rough surface (Tramer et al., 2020).

    It needs no sight of the model's inside, and so shares no fault of the capture.
    """
    Race().spend(_through(NOISY, search))


def _nearest_class(search: Search) -> None:
    """From the far side: to the boundary on the way to a near sample of another class, then down."""
    sequence = BlackBoxSequence(aside := search.aside(search.ledger.budget), search.ledger.budget)
    sequence.along(sequence.starting_points(search.seed % 2), "nearest-class")
    descend_from(aside, _best_so_far(aside), sequence.left)
    search.ledger.adopt(aside.ledger, "nearest-class")


def _other_views(search: Search) -> None:
    """Each view goes on from the best point, since a short comparison may have chosen the wrong one."""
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
    if search.classifier.adapter.kind == "labels" or len(search.classifier.shape) == 1:
        AUTOMATIC.spend(search)
    else:
        BlackBoxSequence(search, search.ledger.budget).random_search(search.ledger.budget)


def _unbounded(search: Search) -> None:
    """For the samples with no point: any success at all, however far, and a search from there."""
    ledger, shard = search.ledger, search.ledger.shard
    ledger.distance[np.isfinite(ledger.distance)] = 0
    BlackBoxSequence(search, ledger.budget // 2).first_success(ledger.budget // 4)
    incumbent = KnownPoint(ledger.point.clone(), shard.rivals()[:, :1])
    more_steps(replace(search, earlier_budget=ledger.budget // 2, incumbent=incumbent))


def _near_the_radius(search: Search) -> None:
    """For the survivors of a focus that a slightly better search would break."""
    ledger = search.ledger
    ledger.distance[ledger.distance > NEAR_THE_RADIUS * ledger.good_enough] = 0
    more_steps(search)


REMEDIES: dict[str, Callable[[Search], None]] = {
    "unbounded": _unbounded,
    "averaged-gradients": _averaged_gradients,
    "more-steps": more_steps,
    "other-views": _other_views,
    "near-the-radius": _near_the_radius,
    "smaller-radius": search_below,
    "nearest-class": _nearest_class,
    "gradient-free": without_gradients,
    "decisions": _decisions,
    "black-box": AUTOMATIC.spend,
    "steps": cross_quantisation_steps,
}
"""In the order in which they are applied."""
