"""An evolution strategy that turns a successful perturbation towards the nearest point of the boundary.

Each step adds noise to a direction, maps it to a perturbation of the current size in the box, and asks the
model. The direction moves towards a probe that succeeds and away from one that fails, which is a natural
evolution strategy (Wierstra et al., 2014) with one sample for each update. The size falls after a success and
rises after a failure, so that it stays where half the probes succeed (Robbins and Monro, 1951). No query goes
to bisection until the last few, and every probe is itself a candidate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.solvers.blackbox.noise import AdaptiveNoise, NoiseState, root_mean_square
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import per_row
from advfrontier.threats.rowwise import TINY, length, total

_BISECTIONS = 10
_LINF_SCALE, _L1_SCALE = (0.8, 1.3), (1.5, 4)
_GAIN = (2.0, 0.8)
_LARGEST_RATE = 0.12
_ALTERNATION = 0.56
"""The share of answers that should differ from the one before."""


@dataclass
class State(NoiseState):
    direction: Tensor
    """With a root mean square of 1."""
    radius: Tensor
    radius_step: Tensor
    """In the logarithm of the radius."""
    last_sign: Tensor
    mean_probe: Tensor
    """Of the recent probes, each divided by its radius."""
    mean_margin: Tensor
    """Of their margins' magnitudes. Only scores keep it."""
    hint: Tensor
    """What the last mapping to the sphere found, to start the next."""


def _to_l2(direction: Tensor, state: State, oracle: Oracle, progress: float) -> Tensor:
    scale = torch.where(state.hint > 0, state.hint, state.radius / math.sqrt(direction.shape[1]))
    state.hint = scale * (state.radius / length(oracle.box.clip_(direction * scale))).clamp_max_(2)
    state.hint.clamp_max_(1e3 * oracle.box.width)
    return oracle.box.clip_(direction.mul_(state.hint))


def _to_linf(direction: Tensor, state: State, oracle: Oracle, progress: float) -> Tensor:
    """Ever more of the features reach the radius."""
    return oracle.box.clip_(
        direction.mul_(_geometric(_LINF_SCALE, progress)).clamp_(-1, 1).mul_(state.radius)
    )


def _to_l1(direction: Tensor, state: State, oracle: Oracle, progress: float) -> Tensor:
    """The projection is from ever farther away, and so ever sparser."""
    scale = _geometric(_L1_SCALE, progress) * state.radius / total(state.direction.abs()).clamp_min_(TINY)
    return oracle.norm.confine_(direction.mul_(scale), state.radius, oracle.box, state.hint)


def _to_l0(direction: Tensor, state: State, oracle: Oracle, progress: float) -> Tensor:
    corner = oracle.box.corner(direction)
    return corner.mul_(oracle.norm.leading(direction.mul_(corner), state.radius.round().clamp_min_(1)))


class _Geometry(NamedTuple):
    to_sphere: Callable[[Tensor, State, Oracle, float], Tensor]
    spread: tuple[float, float]
    """Of the noise, at the first step and the last."""
    noise_share: float = 0.0
    """Of an update, what follows the noise and not the probe. It frees features that stick at a limit."""


_GEOMETRIES = {
    "l2": _Geometry(_to_l2, (0.4, 0.2)),
    "linf": _Geometry(_to_linf, (0.5, 0.25), 0.45),
    "l1": _Geometry(_to_l1, (0.8, 0.4), 0.3),
    "l0": _Geometry(_to_l0, (1.0, 0.5)),
}


@dataclass(frozen=True)
class EvolutionStrategy:
    """It must start near the boundary."""

    steps: int
    noise: AdaptiveNoise
    by_scores: bool = False
    """Whether a probe is weighted by its margin. Otherwise only the margin's sign is read."""

    def init(self, start: Tensor, oracle: Oracle) -> State:
        radius = oracle.norm.size(start).clamp_min_(TINY)
        return State(
            **vars(self.noise.init(oracle)),
            direction=start / root_mean_square(start),
            radius=radius,
            radius_step=per_row(start, 0.02),
            last_sign=per_row(start, 0),
            mean_probe=start / radius,
            mean_margin=per_row(start, 0),
            hint=per_row(start, 0),
        )

    def step(self, state: State, oracle: Oracle, index: int) -> None:
        to_sphere, spreads, noise_share = _GEOMETRIES[oracle.norm.name]
        probes = self.steps - min(_BISECTIONS, self.steps // 4)
        if index >= probes:
            success = oracle.margin(to_sphere(state.direction.clone(), state, oracle, 1)) < 0
            state.radius = (
                state.radius * torch.where(success, -0.1, 0.1).mul_(0.55 ** (index - probes)).exp_()
            )
            return
        spread = _geometric(spreads, progress := index / probes)
        noise = self.noise.draw(state, oracle, index)
        probe = to_sphere(state.direction.add(noise, alpha=spread), state, oracle, progress)
        margin = oracle.margin(probe)
        sign = weight = torch.where(margin < 0, 1.0, -1.0)
        if self.by_scores:
            state.mean_margin.lerp_(margin.abs(), max(0.1, 1 / (index + 1)))
            weight = (margin / state.mean_margin.clamp_min(TINY)).neg_().clamp_(-3, 3)
        # The radius's step settles at the scatter of the probes' own radii. Over the spread, that is the
        # slope of the radius in the direction, so a point far from its optimum turns fast. That estimate is
        # noisy, so the rate is its geometric mean with the rate of a plain average.
        gain = _geometric(_GAIN, progress) / spread / math.sqrt(index + 30)
        rate = (state.radius_step * gain).sqrt_().clamp_max_(_LARGEST_RATE)
        if noise_share:
            state.direction.addcmul_(noise, weight * rate, value=noise_share)
        probe = oracle.landing(probe) if oracle.domain.is_discrete else probe
        self._turn(state, probe, weight, rate * (1 - noise_share))
        self._resize(state, weight, sign, oracle)

    def _turn(self, state: State, probe: Tensor, weight: Tensor, rate: Tensor) -> None:
        """Credits the answer to what is left of the noise after the box and the projection."""
        move = probe.div_(state.radius).sub_(state.mean_probe)
        state.mean_probe.add_(move, alpha=0.1)
        state.path += move.mul_(weight / root_mean_square(move))
        state.direction.addcmul_(move, rate).div_(root_mean_square(state.direction))

    def _resize(self, state: State, weight: Tensor, sign: Tensor, oracle: Oracle) -> None:
        """The step grows while answers repeat, and shrinks while they alternate (after Kesten, 1958)."""
        radius = state.radius * (-state.radius_step * weight).exp_()
        state.radius = radius.minimum(oracle.diameter).clamp_min_(1 if oracle.norm.discrete else 1e-9)
        growth = (sign * state.last_sign).add_(2 * _ALTERNATION - 1).mul_(0.1).exp_()
        state.radius_step, state.last_sign = growth.mul_(state.radius_step).clamp_(1e-4, 0.1), sign


def _geometric(ends: tuple[float, float], progress: float) -> float:
    return ends[0] * math.pow(ends[1] / ends[0], progress)
