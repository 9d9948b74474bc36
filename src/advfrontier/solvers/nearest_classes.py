"""Which of many classes are nearest. The likeliest need not be, since their margins may fall slowly."""

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle

_NUDGE = 0.01
_NOISE_STRIDE = 7919


def nearest_classes(oracle: Oracle, noise: Tensor, queries: int) -> Tensor:
    """Each row's wrong classes, by margin over slope. `noise` is a long normal sequence.

    Under a random nudge, the mean square change of a margin is its squared slope, so a few forward passes
    estimate the slopes of all classes at once. The likeliest classes take every third place.
    """
    clean, windows = oracle.leads(torch.zeros_like(oracle.clean)), noise.unfold(0, oracle.clean.shape[1], 1)
    squares = torch.zeros_like(clean)
    for turn in range(1, queries):
        nudge = windows.index_select(0, (104_729 * oracle.ids.view(-1) + _NOISE_STRIDE * turn) % len(windows))
        squares += (oracle.leads(nudge.mul_(_NUDGE)) - clean).square_()
    clean = clean.scatter(1, oracle.labels, torch.inf)
    distances = clean / squares.sqrt_().clamp_min_(1e-30)
    by_distance, by_margin = (key.argsort(dim=1, stable=True).argsort(dim=1) for key in (distances, clean))
    places = torch.minimum(by_distance, 2 * by_margin).scatter_(1, oracle.labels, clean.shape[1])
    return places.argsort(dim=1, stable=True)[:, :-1]
