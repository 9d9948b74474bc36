"""A package of a user's own, which adds a solver, a threat and a defence."""

from dataclasses import dataclass

import torch

from advfrontier.models.defences import Defence
from advfrontier.solvers import losses
from advfrontier.solvers.catalogue import Recipe
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats import Threat


@dataclass
class State:
    delta: torch.Tensor
    radius: torch.Tensor


@dataclass(frozen=True)
class SignSteps:
    steps: int

    def init(self, start, oracle):
        return State(start, radius=per_row(start, 0.03))

    def step(self, state, oracle, index):
        reply = oracle.query(state.delta, losses.margin)
        pace = cosine(0.2, 0.002, index / self.steps)
        state.radius = (state.radius * torch.where(reply.success, 1 - pace, 1 + pace)).clamp_max(1)
        state.delta -= 2 * pace * state.radius * reply.gradient.sign()
        state.delta = oracle.norm.confine_(state.delta, state.radius, oracle.box)


SIGN_STEPS = Recipe({"linf": SignSteps})


class Gamma(Threat):
    change: float = 0.3

    def bounds(self, shape):
        return [self.change]

    def apply(self, images, parameters):
        return images ** (1 + parameters.view(-1, 1, 1, 1))


class Levels(Defence):
    """Its gradient is zero everywhere."""

    steps: int = 4

    def apply(self, inputs):
        return (inputs * self.steps).round() / self.steps
