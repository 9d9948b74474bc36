"""Losses that fall towards the decision boundary. A guided row aims at its target class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.models.oracle import Scores


def margin(scores: Scores) -> Tensor:
    if scores.targets is None:
        return scores.margin
    return scores.true - scores.logits.gather(1, scores.targets)


def log_odds(scores: Scores) -> Tensor:
    """Has the gradient direction of cross-entropy, but does not underflow on a confident model."""
    if scores.targets is None:
        return scores.true - scores.wrong.logsumexp(1, keepdim=True)
    return margin(scores)


def soft_margin(scores: Scores) -> Tensor:
    return F.softplus(margin(scores))


def logit_ratio(scores: Scores, offset: float = 0.0, floor: float = 1e-12) -> Tensor:
    """The margin over the spread of the leading logits: minus the DLR loss of Croce and Hein (2020).

    With too few classes for a spread (3, or 4 when guided) it is the plain margin.
    """
    lead = margin(scores) + offset
    needed = 3 if scores.targets is None else 4
    if scores.logits.shape[1] < needed:
        return lead
    top = scores.logits.topk(needed, dim=1).values
    spread = top[:, :1] - top[:, 2:].mean(1, keepdim=True) + floor
    if scores.targets is None:
        # With the true class exactly third the ratio is constant, and only the margin gives a direction.
        plateau = (scores.wrong >= top[:, 2:]).sum(1, keepdim=True) == 2
        spread = torch.where(plateau & (scores.margin < 0), spread.detach(), spread)
    return lead / spread
