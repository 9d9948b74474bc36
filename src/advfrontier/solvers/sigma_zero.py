"""Sigma-zero, a gradient attack in l0."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import AdamState, cosine, per_row
from advfrontier.threats.rowwise import TINY, at_least, peak

_SIGMA = 1e-3


@dataclass
class SigmaZeroState(AdamState):
    threshold: Tensor


@dataclass(frozen=True)
class SigmaZero:
    """Cinà et al. (2025), https://arxiv.org/abs/2402.01879.

    Adam descends the margin plus a smooth count of the changed features, `delta^2 / (delta^2 + sigma)`.
    Changes below a threshold are erased; the threshold rises after a success and falls otherwise.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l0", eps=None, solver="sigma-zero", steps=100)
    >>> round(float(torch.dist(found, x, 0)), 2)
    1.0
    """

    steps: int

    def init(self, start: Tensor, oracle: Oracle) -> SigmaZeroState:
        return SigmaZeroState(start, torch.zeros_like(start), torch.zeros_like(start), per_row(start, 0.3))

    def step(self, state: SigmaZeroState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.margin)
        delta = state.delta
        spare = delta.square().add_(_SIGMA).square_()
        gradient = reply.gradient.mul_((~reply.success).float())
        gradient.addcdiv_(delta, spare, value=2 * _SIGMA / delta.shape[1])
        gradient.div_(peak(torch.abs(gradient, out=spare)).clamp_min_(TINY))
        state.descend_(gradient, cosine(1, 0.1, index / self.steps), index)
        oracle.box.clip_(delta)

        change = 0.01 * cosine(1, 0.1, (index + 1) / self.steps)
        state.threshold.add_(torch.where(reply.success, change, -change)).clamp_(0, 1)
        delta.mul_(at_least(torch.abs(delta, out=spare), state.threshold))
