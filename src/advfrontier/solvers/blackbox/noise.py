"""Gaussian probes whose covariance follows the gradient that they reveal.

Models differ in where their gradient lies: at low or high frequencies, in one region, on the lattice of a
strided convolution. The covariance is a power spectrum between two masks, so it takes linear memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from advfrontier.runs.manifest import channel_axis
from advfrontier.solvers.blackbox.square import is_vector
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng
from advfrontier.threats.rowwise import TINY, length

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
    """The sum of recent probes, each weighted by its answer. The solver adds to it."""
    spectrum: Tensor
    mask: Tensor
    field: Tensor


@dataclass(frozen=True)
class AdaptiveNoise:
    """A vector's features have no neighbours, so it gets white noise."""

    dice: SampleRng
    shape: tuple[int, ...]

    def init(self, oracle: Oracle) -> NoiseState:
        spectrum = self._prior.sqrt().expand(len(oracle.clean), *self._prior.shape).clone()
        path = torch.zeros_like(oracle.clean)
        return NoiseState(path, spectrum, oracle.box.reach().sign_(), path.clone())

    def draw(self, state: NoiseState, oracle: Oracle, index: int) -> Tensor:
        """A probe with a root mean square of about 1."""
        if is_vector(self.shape):
            return self.dice.normal(oracle, index, 0).mul_(state.mask)
        if index % _STEPS_PER_FIT == 0 and index:
            self._fit(state, oracle)
        if (turn := index % _STEPS_PER_FIELD) == 0:
            field = self._inverse(self._transform(self.dice.normal(oracle, index, 0)).mul_(state.spectrum))
            state.field = field.div_(root_mean_square(field))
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
        state.mask = mask.div_(root_mean_square(mask))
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
        axes = [torch.fft.fftfreq(size, device=self.dice.sequence.device).abs() for size in self.shape]
        return torch.meshgrid(axes, indexing="ij")

    @cached_property
    def _grey(self) -> Tensor:
        axis = channel_axis(self.shape)
        return (
            torch.ones_like(self._frequencies[0]) if axis is None else self._frequencies[axis].eq(0).float()
        )

    def _squared_distance(self, along: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Over the spatial axes, from a function of each one's frequencies and size."""
        spatial = (axis for axis in range(len(self.shape)) if axis != channel_axis(self.shape))
        return torch.stack([along(self._frequencies[axis], self.shape[axis]) ** 2 for axis in spatial]).sum(0)

    def _half(self, spectrum: Tensor) -> Tensor:
        return spectrum[..., : self.shape[-1] // 2 + 1].contiguous()


def root_mean_square(values: Tensor) -> Tensor:
    return length(values).div_(math.sqrt(values.shape[1])).clamp_min_(1e-12)


def _relative(values: Tensor) -> Tensor:
    return values / values.mean(1, keepdim=True).clamp_min_(TINY)
