"""Losses that fall towards the decision boundary. A guided row aims at its target class.

Each returns its value and its derivative in the logits. Autograd could find that derivative, but on a
small network doing so would take as long as the network's own backward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.solvers.oracle import Loss, Scores


def margin(scores: Scores) -> tuple[Tensor, Tensor]:
    if scores.targets is None:
        return scores.margin, scores.true_hot.scatter(1, scores.rival, -1.0)
    difference = scores.true - scores.logits.gather(1, scores.targets)
    return difference, scores.true_hot.scatter(1, scores.targets, -1.0)


def margin_towards(targets: Tensor | None) -> Loss:
    """The margin to these classes, whatever the rows' own targets. None is the nearest wrong class."""
    return lambda scores: margin(scores._replace(targets=targets))


def margin_to_rival(rank: int, among: int) -> Loss:
    """The margin to the wrong class that has this rank, from 0, among so many likeliest at the point."""
    return lambda scores: margin(scores._replace(targets=scores.wrong.topk(among).indices[:, rank, None]))


def log_odds(scores: Scores) -> tuple[Tensor, Tensor]:
    """Has the gradient direction of cross-entropy, but does not underflow on a confident model."""
    if scores.targets is not None:
        return margin(scores)
    shares = scores.wrong.softmax(1)
    return scores.margin + shares.gather(1, scores.rival).log_(), scores.true_hot - shares


def soft_margin(scores: Scores) -> tuple[Tensor, Tensor]:
    difference, derivative = margin(scores)
    return F.softplus(difference), derivative.mul_(difference.sigmoid())


def logit_ratio(scores: Scores, offset: float = 0.0, floor: float = 1e-12) -> tuple[Tensor, Tensor]:
    """The margin over the spread of the largest logits: minus the DLR loss of Croce and Hein (2020).

    With too few classes for a spread (3, or 4 when guided) it is the plain margin.
    """
    difference, derivative = margin(scores)
    difference = difference + offset
    needed = 3 if scores.targets is None else 4
    if scores.logits.shape[1] < needed:
        return difference, derivative
    top, classes = scores.logits.topk(needed, dim=1)
    spread = top[:, :1] - top[:, 2:].mean(1, keepdim=True) + floor
    ratio = pull = difference / spread
    if scores.targets is None:
        # With the true class exactly third the ratio is constant, and only the margin gives a direction.
        pull = torch.addcmul(ratio, ratio, scores.true_hot.gather(1, classes[:, 2:]), value=-1)
    derivative.scatter_add_(1, classes[:, :1], -pull)
    derivative.scatter_add_(1, classes[:, 2:], (pull / (needed - 2)).expand(-1, needed - 2))
    return ratio, derivative.div_(spread)
