"""A small network fitted to a model's answers around some samples (Papernot et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import Shard
from advfrontier.models.model import from_callable

_COPIES = 32
_HIDDEN = 128
_STEPS = 200


def fit_substitute(
    classifier: Classifier, shard: Shard, rows: int, changes: Tensor | None = None
) -> Classifier:
    """It learns from mixtures of the samples, which lie on both sides of the model's boundaries.

    Successful `changes` show it a boundary even where all the samples are of one class.
    """
    torch.manual_seed(0)
    clean, domain = shard.clean, shard.domain

    def along(towards: Tensor) -> Tensor:
        return torch.rand_like(clean[:, :1]) * towards

    def mixed() -> Tensor:
        towards = domain.offset(clean[torch.randperm(len(clean))], clean)
        return domain.place(clean, along(towards) + 0.05 * torch.randn_like(clean))

    crossing = (
        [] if changes is None else [domain.place(clean, along(3 * changes)) for _ in range(_COPIES // 4)]
    )
    points = torch.cat([clean, *(mixed() for _ in range(_COPIES)), *crossing])
    answers = classifier.true_logits(points, rows).nan_to_num(0, 0, 0)
    answers = (answers - answers.mean(1, keepdim=True)) / answers.std(1).mean().clamp_min(1e-30)
    centre, spread = points.mean(0), points.std(0).clamp_min(points.std(0).mean() / 10 + 1e-30)
    first, last = nn.Linear(clean.shape[1], _HIDDEN), nn.Linear(_HIDDEN, answers.shape[1])
    network = nn.Sequential(first, nn.ReLU(), last)
    optimiser = torch.optim.AdamW(network.to(clean.device).parameters(), 1e-3)
    for batch in torch.randint(len(points), (_STEPS, 128)):
        optimiser.zero_grad()
        F.mse_loss(network((points[batch] - centre) / spread), answers[batch]).backward()
        optimiser.step()
    network.requires_grad_(False)
    classes = network((clean - centre) / spread).argmax(1)
    if changes is not None and len(classes.unique()) == 1:
        # A fit to answers that are nearly all alike leaves the other classes a sliver of the box, if any.
        logits = network((domain.place(clean, changes) - centre) / spread)
        rivals = logits.index_fill(1, classes[:1], -torch.inf).amax(1)
        last.bias[classes[0]] -= (logits[:, classes[0]] - rivals).median().clamp_min(0)
    model = from_callable(lambda batch: network((batch.flatten(1) - centre) / spread), device=clean.device)
    return Classifier(model, classifier.shape)
