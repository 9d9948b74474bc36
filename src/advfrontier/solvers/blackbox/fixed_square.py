"""Square at a fixed radius, as its authors give it. `square.py` makes the proposals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle
from advfrontier.solvers.ball import BallState, ball_around, inner_radius
from advfrontier.solvers.blackbox import shrinking
from advfrontier.solvers.blackbox.square import LinfSquare, MassSquare
from advfrontier.solvers.solver import per_row
from advfrontier.threats.rowwise import overwrite_


@dataclass
class State(BallState, shrinking.State):
    pass


@dataclass(frozen=True)
class FixedSquare:
    """Step 0 evaluates the first point, and each later one a proposal. A step is one query."""

    square: LinfSquare | MassSquare

    def init(self, start: Tensor, oracle: Oracle) -> State:
        if isinstance(self.square, MassSquare) and self.square.order == 1:
            start = self.square.mosaic(oracle)
        else:
            start = self.square.first_point(per_row(start, inner_radius(oracle)), oracle)
        ball = ball_around(start, oracle)
        return State(**vars(ball), margin=per_row(start, torch.inf), clean_margin=oracle.clean_margin())

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        proposal = self.square.propose(state, oracle, index - 1) if index else state.delta
        margin = oracle.look(state.inward(proposal))
        overwrite_(state.delta, proposal, margin < state.margin)
        state.margin = state.margin.minimum(margin)
