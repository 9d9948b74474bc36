"""DeepFool and SuperDeepFool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Oracle, Reply, Scores
from advfrontier.solvers.solver import per_row
from advfrontier.threats.norms import DenseNorm
from advfrontier.threats.rowwise import TINY, overwrite_, total

_OVERSHOOT = 1.02
_LEAST_MOVE = 1e-4
_BISECTIONS = 10


@dataclass
class DeepFoolState:
    delta: Tensor
    targets: Tensor
    turn: Tensor
    """Which of the targets is asked for next."""
    nearest: Tensor
    direction: Tensor
    """Towards the nearest boundary seen from this point."""
    finished: Tensor


@dataclass(frozen=True)
class DeepFool:
    """Moosavi-Dezfooli, Fawzi and Frossard (2016), https://arxiv.org/abs/1511.04599.

    It moves to the nearest of the classes' linearised boundaries, and 2% beyond, until it is across. A step
    here asks for one of the nine likeliest classes, so a move takes as many steps as there are classes.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "linf", eps=None, solver="deepfool")
    >>> round(float(torch.dist(found, x, torch.inf)), 2)
    0.2
    """

    steps: int
    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> DeepFoolState:
        turn, nearest, zeros = per_row(start, 0).long(), per_row(start, torch.inf), torch.zeros_like(start)
        return DeepFoolState(start, oracle.likeliest_targets(), turn, nearest, zeros, finished=turn.bool())

    def step(self, state: DeepFoolState, oracle: Oracle, index: int) -> None:
        reply = oracle.query(state.delta, losses.margin_towards(state.targets.gather(1, state.turn)))
        state.finished = state.finished | reply.success
        self.consider(state, reply, oracle, active=~state.finished)

    def consider(self, state: DeepFoolState, reply: Reply, oracle: Oracle, active: Tensor) -> None:
        """Note one class's boundary, and move once all have been seen."""
        reach = reply.loss.abs() / self.norm.dual(reply.gradient).clamp_min_(TINY)
        reach = reach.minimum(oracle.diameter)
        overwrite_(state.direction, self.norm.steepest(reply.gradient), reach < state.nearest)
        nearest = state.nearest.minimum(reach)
        state.turn = (state.turn + 1) % state.targets.shape[1] * active
        move = (nearest + _LEAST_MOVE) * ((state.turn == 0) & active)
        oracle.box.clip_(state.delta.addcmul_(state.direction, move, value=-_OVERSHOOT))
        state.nearest = nearest.masked_fill_(state.turn == 0, torch.inf)


@dataclass
class SuperDeepFoolState(DeepFoolState):
    projected: Tensor
    """Whether `delta` is a projection that has not been tried yet."""
    scale: Tensor
    leap: Tensor
    """The next change of `scale` in the last bisection, and 0 before that begins."""


@dataclass(frozen=True)
class SuperDeepFool:
    """Abdollahpoorrostam, Abroshan and Moosavi-Dezfooli (2024), https://arxiv.org/abs/2303.12481.

    Each point that DeepFool finds is projected onto the boundary's normal, until that is across too; a
    bisection ends the run. We project inside the box, since a clipped projection can stay short for ever.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="superdeepfool")
    >>> round(float(torch.dist(found, x, 2)), 2)
    0.28
    """

    steps: int
    norm: DenseNorm

    def init(self, start: Tensor, oracle: Oracle) -> SuperDeepFoolState:
        plain = DeepFool(self.steps, self.norm).init(start, oracle)
        return SuperDeepFoolState(
            **vars(plain), projected=plain.finished.clone(), scale=per_row(start, 1), leap=per_row(start, 0)
        )

    def step(self, state: SuperDeepFoolState, oracle: Oracle, index: int) -> None:
        asked = state.targets.gather(1, state.turn)

        def margin(scores: Scores) -> tuple[Tensor, Tensor]:
            return losses.margin_towards(torch.where(scores.margin < 0, scores.rival, asked))(scores)

        reply = oracle.query(state.delta * state.scale, margin)
        state.leap = torch.where(state.projected & reply.success, 0.5, state.leap)
        bisecting = state.leap > 0
        state.scale += torch.where(reply.success, -state.leap, state.leap)
        state.finished = bisecting & (state.leap < 0.5**_BISECTIONS)
        state.leap = torch.where(state.finished, state.leap, state.leap / 2)

        state.projected = reply.success & ~bisecting
        gap = total(reply.gradient * state.delta)
        overwrite_(state.delta, self.norm.step_to_plane(reply.gradient, gap, oracle.box), state.projected)
        DeepFool(self.steps, self.norm).consider(state, reply, oracle, active=~(bisecting | reply.success))
