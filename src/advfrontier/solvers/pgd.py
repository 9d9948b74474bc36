"""Projected gradient descent: the update, the solver, and a function for any other objective."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Loss, Oracle
from advfrontier.solvers.solver import BallState, ball_around, inner_radius, per_row
from advfrontier.threats.domain import Box, Domain
from advfrontier.threats.norms import DenseNorm, Norm
from advfrontier.threats.rowwise import total

Direction = Callable[[Tensor, Tensor, Norm, Box], Tensor]
"""From a gradient, the perturbation and its limits to a move of size 1, which the update subtracts."""

_L1_SHARE = 0.01
_UNIT_BOX = Domain()


def steepest(gradient: Tensor, delta: Tensor, norm: Norm, box: Box) -> Tensor:
    """The gradient's sign in linf, its direction in l2, and in l1 the sign on its largest 1% of values.

    The steepest l1 move of all changes one feature, and soon meets the box. So several move, and only
    those with room left (Tramer and Boneh, 2019, https://arxiv.org/abs/1904.13000).
    """
    if isinstance(norm, DenseNorm):
        return norm.steepest(gradient)
    gains = gradient.abs() * (box.corner(-gradient) != delta)
    chosen = norm.leading(gains, per_row(gradient, math.ceil(_L1_SHARE * gradient.shape[1])))
    return chosen * gradient.sign() / total(chosen).clamp_min(1)


def update_(
    delta: Tensor,
    gradient: Tensor,
    step_size: float,
    norm: Norm,
    radius: Tensor,
    box: Box,
    direction: Direction = steepest,
) -> Tensor:
    return norm.confine_(delta.sub_(direction(gradient, delta, norm, box), alpha=step_size), radius, box)


@dataclass(frozen=True)
class Pgd:
    """PGD at a fixed radius: `delta = project(delta - step_size * radius * steepest(gradient))`.

    One whole step is FGSM (Goodfellow, Shlens and Szegedy, 2015, https://arxiv.org/abs/1412.6572), several
    are BIM (Kurakin, Goodfellow and Bengio, 2017, https://arxiv.org/abs/1607.02533), and from a random start
    they are PGD (Madry et al., 2018, https://arxiv.org/abs/1706.06083).

    It takes one step more than it has updates, to classify the last iterate. The cross-entropy is followed
    as log-odds, which have its direction but do not underflow.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> af.attack(torch.nn.Identity(), x, y, "linf", eps=0.1, solver="pgd")
    tensor([[0.7000, 0.5000]])
    """

    updates: int
    step_size: float
    """As a share of the radius."""
    loss: Loss = losses.log_odds

    def init(self, start: Tensor, oracle: Oracle) -> BallState:
        return ball_around(start, oracle)

    def step(self, state: BallState, oracle: Oracle, index: int) -> None:
        if index == self.updates:
            oracle.margin(state.inward(state.delta))
            return
        gradient = oracle.query(state.inward(state.delta), self.loss).gradient
        step_size = self.step_size * inner_radius(oracle)
        state.delta = update_(state.delta, gradient, step_size, oracle.norm, state.radius, oracle.box)


def pgd(
    loss: Callable[[Tensor], Tensor],
    x: Tensor,
    norm: Norm,
    radius: float,
    step_sizes: Iterable[float],
    start: Tensor | None = None,
    domain: Domain = _UNIT_BOX,
    direction: Direction = steepest,
) -> Tensor:
    """The last iterate of PGD on any objective, with no oracle: nothing is counted, and no best is kept.

    `loss` takes points of the shape of `x`, and the sum of its values is lowered. There is one update for
    each of `step_sizes`, which are in the units of `radius`. `start` is the first perturbation.

    >>> from advfrontier.threats.norms import Linf
    >>> pgd(torch.sum, torch.tensor([[0.5, 0.1]]), Linf(), radius=0.25, step_sizes=[0.1] * 5)
    tensor([[0.2500, 0.0000]])
    """
    clean = x.flatten(1)
    box, radii = domain.box(clean), per_row(clean, radius)
    delta = torch.zeros_like(clean) if start is None else norm.confine_(start.flatten(1).clone(), radii, box)
    for step_size in step_sizes:
        with torch.enable_grad():
            point = domain.place(clean, delta).requires_grad_()
            (gradient,) = torch.autograd.grad(loss(point.view(x.shape)).sum(), point)
        gradient = domain.pull_back_at_(gradient.contiguous(), point, clean).nan_to_num_()
        delta = update_(delta, gradient, step_size, norm, radii, box, direction)
    return domain.place(clean, delta).view(x.shape)
