"""A strategy as a solver: a surface says where to go, and a traveller goes there (the paper's words)."""

from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Self

from torch import Tensor

from advfrontier.config.strategies import Strategy
from advfrontier.errors import InputError
from advfrontier.solvers.composed import parts
from advfrontier.solvers.composed.parts import PARTS
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import per_row
from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import total

_OVERSHOOT = 1e-4
_LONGEST_STEP = 1e6


@dataclass(frozen=True)
class Surface:
    loss: parts.ClassLoss
    map: parts.SaliencyMap
    layer: parts.Layer

    @classmethod
    def of(cls, strategy: Strategy) -> Self:
        loss, saliency_map, norm = strategy.surface
        return cls(PARTS["loss"][loss], PARTS["saliency_map"][saliency_map], PARTS["norm"][norm])

    def queries_per_step(self, classes: int) -> int:
        return 1 + self.map.passes(classes)

    def heading(self, delta: Tensor, derivative: Tensor, oracle: Oracle) -> parts.Heading:
        at = oracle.jacobian(delta)
        losses, taken, allowed = self.loss(at), count(), self.map.passes(at.logits.shape[1])
        if losses.shape != at.logits.shape:
            raise InputError(f"A loss has shape {tuple(losses.shape)}. Give a value for each row and class.")

        def gradient(weights: Tensor) -> Tensor:
            if next(taken) == allowed:
                raise InputError(f"A saliency map takes over {allowed} backward passes. Raise its `passes`.")
            return at.gradient(losses, weights).mul_(derivative)

        values = losses.detach()
        landscape = parts.Landscape(at.logits.detach(), values, at.true, gradient, self.layer)
        vector, distance = self.map.read(landscape)
        direction = self.layer.direction(oracle.usable_(vector), delta, oracle.box)
        step_size = per_row(delta, usual := self.layer.stride(delta.shape[1]))
        if distance is not None and self.layer.keeps_distance:
            step_size = (distance + _OVERSHOOT).nan_to_num_(usual, usual).clamp_max_(_LONGEST_STEP)
        return parts.Heading(direction, step_size, total(values * at.true), at.success)


@dataclass(frozen=True)
class Traveller:
    optimiser: parts.Optimiser
    variables: parts.Variables
    steps: int

    @classmethod
    def of(cls, strategy: Strategy, steps: int) -> Self:
        variables = PARTS["change_of_variables"][strategy.change_of_variables]
        return cls(PARTS["optimiser"][strategy.optimiser], variables, steps)

    def init(self, start: Tensor, box: Box) -> SimpleNamespace:
        fields = self.variables.enter(start, box)
        state = SimpleNamespace(**fields, **self.optimiser.memory(fields["position"]))
        self.variables.settle(state)
        return state

    def move(self, state: SimpleNamespace, heading: parts.Heading, index: int) -> None:
        self.optimiser.move(state, heading, index, self.steps)
        self.variables.settle(state)


class Composed:
    """One of the strategies of Sheatsley, Hoak, Pauley and McDaniel (2023), https://arxiv.org/abs/2209.04521.

    A step is loss, saliency map, norm layer, optimiser, and a clip to the box. docs/strategies.md lists the
    parts, and where we depart from the paper. Strategy 7 resembles DeepFool:

    >>> import torch
    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])  # the inputs are their own logits
    >>> found = af.attack(torch.nn.Identity(), x, y, "l2", eps=None, solver="strategy-7", steps=10)
    >>> round(float(torch.dist(found, x, 2)), 2)
    0.28
    """

    def __init__(self, strategy: Strategy, steps: int) -> None:
        self._surface, self._traveller = Surface.of(strategy), Traveller.of(strategy, steps)

    def init(self, start: Tensor, oracle: Oracle) -> SimpleNamespace:
        return self._traveller.init(start, oracle.box)

    def step(self, state: SimpleNamespace, oracle: Oracle, index: int) -> None:
        self._traveller.move(state, self._surface.heading(state.delta, state.slope, oracle), index)
