"""The one loop that trains a network, whether for `train`, the demo, a substitute or a stolen copy."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def fit(
    optimiser: Optimizer,
    batches: Iterable[Tensor],
    loss: Callable[[Tensor], Tensor],
    schedule: LRScheduler | None = None,
) -> None:
    """Make one update for each batch. A batch holds row numbers, and `loss` gives the loss of those rows.

    >>> weight = torch.zeros((), requires_grad=True)
    >>> values = torch.tensor([1.0, 3.0])
    >>> batches = shuffled_batches(len(values), size=2, epochs=20)
    >>> fit(torch.optim.SGD([weight], 0.25), batches, lambda rows: (weight - values[rows]).square().mean())
    >>> round(weight.item(), 3)
    2.0
    """
    with torch.enable_grad():
        for rows in batches:
            value = loss(rows)
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
            if schedule is not None:
                schedule.step()


def shuffled_batches(count: int, size: int, epochs: int = 1) -> Iterator[Tensor]:
    """The row numbers below `count`, in a new order from torch's generator for each epoch."""
    for _ in range(epochs):
        yield from torch.randperm(count).split(size)
