"""A strategy as a solver: a surface says where to go, and a traveller goes there."""

from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Self

from torch import Tensor

from advfrontier.config.strategies import Strategy
from advfrontier.errors import InputError
from advfrontier.solvers.composed.parts import (
    PARTS,
    ClassLoss,
    Heading,
    Landscape,
    Layer,
    Optimiser,
    SaliencyMap,
    Variables,
)
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import per_row
from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import total

_OVERSHOOT = 1e-4
_LONGEST_STRIDE = 1e6


@dataclass(frozen=True)
class Surface:
    loss: ClassLoss
    map: SaliencyMap
    layer: Layer

    @classmethod
    def of(cls, strategy: Strategy) -> Self:
        loss, saliency_map, norm = strategy.surface
        return cls(PARTS["loss"][loss], PARTS["saliency_map"][saliency_map], PARTS["norm"][norm])

    def queries_per_step(self, classes: int) -> int:
        return 1 + self.map.passes(classes)

    def survey(self, delta: Tensor, slope: Tensor, oracle: Oracle) -> Heading:
        at = oracle.jacobian(delta)
        losses, taken, allowed = self.loss(at), count(), self.map.passes(at.logits.shape[1])
        if losses.shape != at.logits.shape:
            raise InputError(f"A loss has shape {tuple(losses.shape)}. Give a value for each row and class.")

        def gradient(weights: Tensor) -> Tensor:
            if next(taken) == allowed:
                raise InputError(f"A saliency map takes over {allowed} backward passes. Raise its `passes`.")
            return at.gradient(losses, weights).mul_(slope)

        values = losses.detach()
        vector, distance = self.map.read(Landscape(at.logits.detach(), values, at.true, gradient, self.layer))
        direction = self.layer.direction(oracle.usable_(vector), delta, oracle.box)
        stride = per_row(delta, usual := self.layer.stride(delta.shape[1]))
        if distance is not None and self.layer.keeps_distance:
            stride = (distance + _OVERSHOOT).nan_to_num_(usual, usual).clamp_max_(_LONGEST_STRIDE)
        return Heading(direction, stride, total(values * at.true), at.success)


@dataclass(frozen=True)
class Traveller:
    optimiser: Optimiser
    variables: Variables
    steps: int

    @classmethod
    def of(cls, strategy: Strategy, steps: int) -> Self:
        variables = PARTS["change_of_variables"][strategy.change_of_variables]
        return cls(PARTS["optimiser"][strategy.optimiser], variables, steps)

    def set_out(self, start: Tensor, box: Box) -> SimpleNamespace:
        fields = self.variables.enter(start, box)
        state = SimpleNamespace(**fields, **self.optimiser.memory(fields["position"]))
        self.variables.settle(state)
        return state

    def follow(self, state: SimpleNamespace, heading: Heading, index: int) -> None:
        self.optimiser.move(state, heading, index, self.steps)
        self.variables.settle(state)


class Composed:
    def __init__(self, strategy: Strategy, steps: int) -> None:
        self._surface, self._traveller = Surface.of(strategy), Traveller.of(strategy, steps)

    def init(self, start: Tensor, oracle: Oracle) -> SimpleNamespace:
        return self._traveller.set_out(start, oracle.box)

    def step(self, state: SimpleNamespace, oracle: Oracle, index: int) -> None:
        self._traveller.follow(state, self._surface.survey(state.delta, state.slope, oracle), index)
