"""Steepest steps of one length on the cross-entropy, in l2 or linf.

One whole step is FGSM (Goodfellow, Shlens and Szegedy, 2015), several are BIM (Kurakin, Goodfellow and
Bengio, 2017), and from a random start they are PGD (Madry et al., 2018).
"""

from dataclasses import dataclass

from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import BallState, ball_around
from advfrontier.threats.norms import DenseNorm


@dataclass(frozen=True)
class Pgd:
    """Takes one step more than it has updates, to classify the last iterate."""

    updates: int
    stride: float
    """As a share of the radius."""
    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> BallState:
        return ball_around(start, oracle)

    def step(self, state: BallState, oracle: Oracle, index: int) -> None:
        if index == self.updates:
            oracle.margin(state.inward(state.delta))
            return
        gradient = oracle.query(state.inward(state.delta), losses.log_odds).gradient
        state.delta.addcmul_(self.norm.steepest(gradient), state.radius, value=-self.stride)
        state.delta = self.norm.confine_(state.delta, state.radius, oracle.box)
