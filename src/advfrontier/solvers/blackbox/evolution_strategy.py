"""An evolution strategy that turns a successful perturbation towards the nearest point of the boundary.

Each step adds noise to a direction, maps it to a perturbation of the current size in the box, and asks the
model. The direction moves towards a point that succeeds and away from one that fails, which is a natural
evolution strategy (Wierstra et al., 2014, https://arxiv.org/abs/1106.4487) with one sample for each update.
The size falls after a success and rises after a failure, so that it stays where half the queries succeed
(Robbins and Monro, 1951). None goes to bisection until the last few, and each may itself be the best point.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.runs.manifest import channel_axis
from advfrontier.solvers.blackbox.square import is_vector
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, geometric, per_row
from advfrontier.threats.rowwise import TINY, length, total

_BISECTIONS = 10
_LINF_SCALE, _L1_SCALE = (0.8, 1.3), (1.5, 4)
_GAIN = (2.0, 0.8)
_LARGEST_RATE = 0.12
_ALTERNATION = 0.56
"""The share of answers that should differ from the one before."""
_CUTOFF = 0.15
"""In cycles per pixel, of the smooth part of the prior."""
_WHITE_SHARE = 0.2
_GREY_POWER = 4.0
"""Of what the channels have in common, over that of their differences."""
_LAG, _BLUR = 1.5, 3.0
"""In pixels: how far the fitted correlations reach, and over what area the mask is averaged."""
_FEEDBACK = 0.7
"""At 1 or more, chance alone would collapse the covariance."""
_STEPS_PER_FIELD, _STEPS_PER_FIT = 8, 40
_MEMORY = 0.9
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass
class NoiseState:
    path: Tensor
    """The sum of recent offspring, each weighted by its answer. The solver adds to it."""
    spectrum: Tensor
    mask: Tensor
    field: Tensor


@dataclass(frozen=True)
class AdaptiveNoise:
    """Gaussian noise whose covariance follows the gradient that it reveals.

    Models differ in where their gradient lies: at low or high frequencies, in one region, on the lattice of a
    strided convolution. The covariance is a power spectrum between two masks, so it takes linear memory. A
    vector's features have no neighbours, so it gets white noise.
    """

    rng: SampleRng
    shape: tuple[int, ...]

    def init(self, oracle: Oracle) -> NoiseState:
        spectrum = self._prior.sqrt().expand(len(oracle.clean), *self._prior.shape).clone()
        path = torch.zeros_like(oracle.clean)
        return NoiseState(path, spectrum, oracle.box.reach().sign_(), path.clone())

    def draw(self, state: NoiseState, oracle: Oracle, index: int) -> Tensor:
        """Noise with a root mean square of about 1."""
        if is_vector(self.shape):
            return self.rng.normal(oracle, index, 0).mul_(state.mask)
        if index % _STEPS_PER_FIT == 0 and index:
            self._fit(state, oracle)
        if (turn := index % _STEPS_PER_FIELD) == 0:
            field = self._inverse(self._transform(self.rng.normal(oracle, index, 0)).mul_(state.spectrum))
            state.field = field.div_(_root_mean_square(field))
        # A shifted stationary field is nearly independent of itself, and costs no transform.
        return state.field.roll(int(turn * _GOLDEN_RATIO * state.field.shape[1]), 1).mul_(state.mask)

    def _fit(self, state: NoiseState, oracle: Oracle) -> None:
        """Blackman and Tukey's estimate of the path's spectrum, and a local mean of its energy."""
        power = self._transform(state.path).abs().square_().div_(self._prior)
        power = self._transform(self._inverse(power).mul_(self._lag_window)).real
        excess = _relative(power.flatten(1)).clamp_(0.1, 20).view_as(power)
        state.spectrum = excess.pow_(_FEEDBACK).mul_(self._prior).sqrt_()
        energy = self._inverse(self._transform(state.path.square()).mul_(self._blur))
        mask = _relative(energy).clamp_min_(0.05).pow_(_FEEDBACK / 2).mul_(oracle.box.reach() > 0)
        state.mask = mask.div_(_root_mean_square(mask))
        state.path *= _MEMORY

    def _transform(self, values: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfftn(values.view(-1, *self.shape), s=self.shape)
        return spectrum

    def _inverse(self, spectrum: Tensor) -> Tensor:
        values: Tensor = torch.fft.irfftn(spectrum, s=self.shape)
        return values.flatten(1)

    @cached_property
    def _prior(self) -> Tensor:
        smooth = (1 + self._squared_distance(lambda frequency, _: frequency / _CUTOFF)) ** -2
        power = (1 - _WHITE_SHARE) * smooth / smooth.mean() + _WHITE_SHARE
        return self._half(power * (1 + (_GREY_POWER - 1) * self._grey))

    @cached_property
    def _lag_window(self) -> Tensor:
        return self._squared_distance(lambda frequency, size: frequency * size / _LAG).div(-2).exp().view(-1)

    @cached_property
    def _blur(self) -> Tensor:
        """It passes the highest frequency as it does the lowest, and so keeps odd and even pixels apart."""
        distance = self._squared_distance(lambda frequency, _: frequency.minimum(0.5 - frequency) * _BLUR)
        return self._half(distance.mul(-2 * math.pi**2).exp() * self._grey)

    @cached_property
    def _frequencies(self) -> tuple[Tensor, ...]:
        axes = [torch.fft.fftfreq(size, device=self.rng.sequence.device).abs() for size in self.shape]
        return torch.meshgrid(axes, indexing="ij")

    @cached_property
    def _grey(self) -> Tensor:
        axis, frequencies = channel_axis(self.shape), self._frequencies
        return torch.ones_like(frequencies[0]) if axis is None else (frequencies[axis] == 0).float()

    def _squared_distance(self, along: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Over the spatial axes, from a function of each one's frequencies and size."""
        spatial = (axis for axis in range(len(self.shape)) if axis != channel_axis(self.shape))
        return torch.stack([along(self._frequencies[axis], self.shape[axis]) ** 2 for axis in spatial]).sum(0)

    def _half(self, spectrum: Tensor) -> Tensor:
        return spectrum[..., : self.shape[-1] // 2 + 1].contiguous()


def _root_mean_square(values: Tensor) -> Tensor:
    return length(values).div_(math.sqrt(values.shape[1])).clamp_min_(1e-12)


def _relative(values: Tensor) -> Tensor:
    return values / values.mean(1, keepdim=True).clamp_min_(TINY)


@dataclass
class EvolutionState(NoiseState):
    direction: Tensor
    """With a root mean square of 1."""
    radius: Tensor
    radius_step: Tensor
    """In the logarithm of the radius."""
    last_sign: Tensor
    mean_offspring: Tensor
    """Of the recent offspring, each divided by its radius."""
    mean_margin: Tensor
    """Of their margins' magnitudes. Only scores keep it."""
    hint: Tensor
    """What the last mapping to the sphere found, to start the next."""


def _to_l2(direction: Tensor, state: EvolutionState, oracle: Oracle, progress: float) -> Tensor:
    scale = torch.where(state.hint > 0, state.hint, state.radius / math.sqrt(direction.shape[1]))
    state.hint = scale * (state.radius / length(oracle.box.clip_(direction * scale))).clamp_max_(2)
    state.hint.clamp_max_(1e3 * oracle.box.width)
    return oracle.box.clip_(direction.mul_(state.hint))


def _to_linf(direction: Tensor, state: EvolutionState, oracle: Oracle, progress: float) -> Tensor:
    """Ever more of the features reach the radius."""
    shares = direction.mul_(geometric(*_LINF_SCALE, progress)).clamp_(-1, 1)
    return oracle.box.clip_(shares.mul_(state.radius))


def _to_l1(direction: Tensor, state: EvolutionState, oracle: Oracle, progress: float) -> Tensor:
    """The projection is from ever farther away, and so ever sparser."""
    scale = geometric(*_L1_SCALE, progress) * state.radius / total(state.direction.abs()).clamp_min_(TINY)
    return oracle.norm.confine_(direction.mul_(scale), state.radius, oracle.box, state.hint)


def _to_l0(direction: Tensor, state: EvolutionState, oracle: Oracle, progress: float) -> Tensor:
    corner = oracle.box.corner(direction)
    return corner.mul_(oracle.norm.leading(direction.mul_(corner), state.radius.round().clamp_min_(1)))


class _Geometry(NamedTuple):
    to_sphere: Callable[[Tensor, EvolutionState, Oracle, float], Tensor]
    spread: tuple[float, float]
    """Of the noise, at the first step and the last."""
    noise_share: float = 0.0
    """Of an update, what follows the noise and not the offspring. It frees features stuck at a limit."""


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
    """Whether an offspring is weighted by its margin. Otherwise only the margin's sign is read."""

    def init(self, start: Tensor, oracle: Oracle) -> EvolutionState:
        radius = oracle.norm.size(start).clamp_min_(TINY)
        return EvolutionState(
            **vars(self.noise.init(oracle)),
            direction=start / _root_mean_square(start),
            radius=radius,
            radius_step=per_row(start, 0.02),
            last_sign=per_row(start, 0),
            mean_offspring=start / radius,
            mean_margin=per_row(start, 0),
            hint=per_row(start, 0),
        )

    def step(self, state: EvolutionState, oracle: Oracle, index: int) -> None:
        to_sphere, spreads, noise_share = _GEOMETRIES[oracle.norm.name]
        generations = self.steps - min(_BISECTIONS, self.steps // 4)
        if index >= generations:
            success = oracle.margin(to_sphere(state.direction.clone(), state, oracle, 1)) < 0
            state.radius *= torch.where(success, -0.1, 0.1).mul_(0.55 ** (index - generations)).exp_()
            return
        spread = geometric(*spreads, progress := index / generations)
        noise = self.noise.draw(state, oracle, index)
        offspring = to_sphere(state.direction.add(noise, alpha=spread), state, oracle, progress)
        margin = oracle.margin(offspring)
        sign = weight = torch.where(margin < 0, 1.0, -1.0)
        if self.by_scores:
            state.mean_margin.lerp_(margin.abs(), max(0.1, 1 / (index + 1)))
            weight = (margin / state.mean_margin.clamp_min(TINY)).neg_().clamp_(-3, 3)
        # The radius's step settles at the deviation of the offspring's own radii. Over the spread, that is
        # the radius's derivative in the direction, so a point far from its optimum turns fast. That estimate
        # is noisy, so the rate is its geometric mean with the rate of a plain average.
        gain = geometric(*_GAIN, progress) / spread / math.sqrt(index + 30)
        rate = (state.radius_step * gain).sqrt_().clamp_max_(_LARGEST_RATE)
        if noise_share:
            state.direction.addcmul_(noise, weight * rate, value=noise_share)
        offspring = oracle.landing(offspring) if oracle.domain.is_discrete else offspring
        self._turn(state, offspring, weight, rate * (1 - noise_share))
        self._resize(state, weight, sign, oracle)

    def _turn(self, state: EvolutionState, offspring: Tensor, weight: Tensor, rate: Tensor) -> None:
        """Credits the answer to what is left of the noise after the box and the projection."""
        move = offspring.div_(state.radius).sub_(state.mean_offspring)
        state.mean_offspring.add_(move, alpha=0.1)
        state.path += move.mul_(weight / _root_mean_square(move))
        state.direction.addcmul_(move, rate).div_(_root_mean_square(state.direction))

    def _resize(self, state: EvolutionState, weight: Tensor, sign: Tensor, oracle: Oracle) -> None:
        """The step grows while answers repeat, and shrinks while they alternate (after Kesten, 1958)."""
        radius = state.radius * (-state.radius_step * weight).exp_()
        state.radius = radius.minimum(oracle.diameter).clamp_min_(1 if oracle.norm.discrete else 1e-9)
        growth = (sign * state.last_sign).add_(2 * _ALTERNATION - 1).mul_(0.1).exp_()
        state.radius_step, state.last_sign = growth.mul_(state.radius_step).clamp_(1e-4, 0.1), sign
