"""The last word on every point belongs to the user's own unmodified model."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import Indices, Shard

_STRETCHES = (0.0, *(1e-5 * 4**power for power in range(9)))


def verify(
    classifier: Classifier, shard: Shard, samples: Indices, points: Tensor, batch_rows: int
) -> tuple[Tensor, NDArray[np.int64]]:
    """The points, moved outwards where they needed it, and their classes: -1 where nothing helped.

    The search asked for the whole tolerance and this asks for half, so rounding alone fails no point.
    """
    index = shard.index(samples)
    clean, labels, tolerance = shard.clean[index], shard.labels[index], shard.tolerance[index]
    accepted = points.clone()
    predicted = torch.full_like(index, -1)
    pending = torch.arange(len(index), device=index.device)
    for stretch in _STRETCHES:
        if not len(pending):
            break
        tried = shard.domain.place(points[pending], stretch * (points[pending] - clean[pending]))
        logits = classifier.true_logits(tried, batch_rows)
        top, winner = logits.max(1, keepdim=True)
        lead = top - logits.gather(1, labels[pending])
        passed = (lead > tolerance[pending] / 2).view(-1) & logits.isfinite().all(1)
        accepted[pending[passed]], predicted[pending[passed]] = tried[passed], winner.view(-1)[passed]
        pending = pending[~passed]
    return accepted, predicted.cpu().numpy()
