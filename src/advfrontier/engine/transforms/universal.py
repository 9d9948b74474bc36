"""One perturbation that is added to every sample (Moosavi-Dezfooli et al., 2017)."""

import math

import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.config.threats import UniversalSpec
from advfrontier.engine.problem import Problem
from advfrontier.engine.transforms.family import ROUNDING, Family, random_block, with_block
from advfrontier.errors import InputError
from advfrontier.runs.manifest import channel_axis

_ON_THE_GRID = 1 + 1e-5


class Universal(Family):
    """The change of each feature, in the units of a distance.

    It has no strength: a sample's least would belong to a perturbation fitted for another radius.
    """

    limit, unit, needs_gradients = None, "", True

    def __init__(self, problem: Problem, spec: UniversalSpec) -> None:
        if problem.data.domain.one_hot:
            raise InputError(
                "universal adds one change to all samples, which categories cannot take. Leave it out."
            )
        shape = problem.data.shape
        self.size, self._domain, self._radius, self._order = (
            math.prod(shape),
            problem.domain,
            spec.radius,
            ORDERS[spec.norm],
        )
        self._is_last = channel_axis(shape) == 2 == len(shape) - 1
        self._field = (
            (shape[2], *shape[:2]) if self._is_last else shape if len(shape) == 3 else (1, self.size)
        )

    def points(self, clean: Tensor, parameters: Tensor) -> Tensor:
        change = parameters / self._domain.unit
        if self._domain.is_discrete:  # rounding to the nearest level could leave the ball
            grain = self._domain.grain(clean)
            change = torch.where(grain > 0, (change / grain * _ON_THE_GRID).trunc() * grain, change)
        return self._domain.place(clean, change)

    def pulled_back(self, ascent: Tensor, clean: Tensor, parameters: Tensor) -> Tensor:
        """A feature that is held at its bound gives no gradient."""
        box, change = self._domain.box(clean), parameters / self._domain.unit
        return self._domain.pull_back_(ascent) * ((change >= box.lower) & (change <= box.upper))

    def allows(self, parameters: Tensor) -> Tensor:
        sizes: Tensor = torch.linalg.vector_norm(parameters.double(), self._order, 1)
        return sizes <= self._radius * ROUNDING

    def stepped(self, parameters: Tensor, direction: Tensor, size: float) -> Tensor:
        """By a share of the radius, and back into the ball."""
        if self._order == math.inf:
            return (parameters + size * self._radius * direction.sign().float()).clamp(
                -self._radius, self._radius
            )
        moved: Tensor = (
            parameters
            + size * self._radius * direction.double() / direction.double().norm().clamp_min(1e-300)
        )
        return (moved * min(1.0, self._radius / max(float(moved.norm()), 1e-300))).float()

    def proposed(self, parameters: Tensor, throws: Tensor, progress: float) -> Tensor:
        block = random_block(self._field, throws, progress)
        if self._is_last:
            block = block.view(1, *self._field).permute(0, 2, 3, 1).flatten(1)
        if self._order == math.inf:
            return with_block(parameters, block * self._radius)
        return self.stepped(parameters, block, 0.7 * 0.3**progress)
