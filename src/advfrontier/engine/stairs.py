"""For a model that rounds each feature: moving features just past their steps, and no farther.

Rounding does not protect a model in l1 or l2. It exposes it, since a feature that lies near a step gives a
whole step's effect for a tiny move. Gradients cannot see that, but the input of the first layer shows it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.loop import in_batches
from advfrontier.engine.search import Search
from advfrontier.models.layer_inputs import first_layer_input
from advfrontier.models.oracle import Best, Oracle
from advfrontier.quantities import ORDERS
from advfrontier.solvers import losses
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
    oracle.look(best * _least_share(oracle, read, best, False))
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
            enough = oracle.look(moves * oracle.norm.leading(worth, count)) < 0
            low, high = low.where(enough, count), count.where(enough, high)
