"""What the training loop asks of a method, and the methods that need no attack."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfrontier.models.loaders.torch_files import Architecture, Network

_WARM_UP = 1 / 30


class Step(NamedTuple):
    """An update's place in the whole training, counted from 1."""

    number: int
    total: int

    def between(self, start: float, end: float) -> float:
        """0 until the share `start` of training is done, rising to 1 when the share `end` is."""
        done = self.number / self.total
        return 1.0 if done >= end else 0.0 if done <= start else (done - start) / (end - start)


class Method:
    """As it stands, plain training."""

    def adapt(self, architecture: Architecture) -> Architecture:
        return architecture

    def initialise(self, network: Network) -> None:
        """May draw other first weights than the recipe's."""

    def prepare(self, train: Callable[["Method"], Network]) -> None:
        """`train` makes another network by the same recipe."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x), y)

    def roll_back(self, network: Network, x: Tensor, y: Tensor) -> int | None:
        """Sees the same training samples after each epoch. To stop, restores an epoch and returns it."""
        return None


def new_generator() -> np.random.Generator:
    """It follows torch's generator, so that one seed decides every draw."""
    return np.random.default_rng(int(torch.randint(1 << 62, ())))


@dataclass
class Gaussian(Method):
    """The noise is not clipped, as in randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

    sigma: float

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x + self.sigma * torch.randn_like(x)), y)


@dataclass
class LabelSmoothing(Method):
    """Warde-Farley and Goodfellow (2016): the other classes share `smoothing` of each target."""

    smoothing: float

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        classes = network.architecture.classes
        # Torch gives the label a share too.
        return F.cross_entropy(network(x), y, label_smoothing=self.smoothing * classes / (classes - 1))


@dataclass
class _Teacher(Method):
    temperature: float

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x) / self.temperature, y)


@dataclass
class Distillation(Method):
    """Papernot et al. (2016). The student is saved without its temperature, so its softmax saturates."""

    temperature: float
    _teacher: Network = field(init=False, repr=False)

    def prepare(self, train: Callable[[Method], Network]) -> None:
        self._teacher = train(_Teacher(self.temperature)).eval()

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        with torch.no_grad():
            targets = (self._teacher(x) / self.temperature).softmax(1)
        return F.cross_entropy(network(x) / self.temperature, targets)


@dataclass
class Cutout(Method):
    """DeVries and Taylor (2017): one black square in each image."""

    side: float
    """As a share of the image's."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x.masked_fill(_patches(x, len(x), self.side), 0)), y)


@dataclass
class Mixup(Method):
    """Zhang et al. (2018): each sample is blended with another of its batch, and so is its label."""

    alpha: float

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        share = self._mask(x, new_generator().beta(self.alpha, self.alpha))
        partners = torch.randperm(len(x))
        logits = network(x.lerp(x[partners], share))
        return F.cross_entropy(logits, y).lerp(F.cross_entropy(logits, y[partners]), share.mean())

    def _mask(self, x: Tensor, share: float) -> Tensor:
        """How much of each value comes from the partner."""
        return x.new_tensor(share)


class CutMix(Mixup):
    """Yun et al. (2019): the partner gives a patch, and its label counts by the pixels that it gave."""

    def _mask(self, x: Tensor, share: float) -> Tensor:
        return _patches(x, 1, math.sqrt(share)).to(x.dtype)


def _patches(x: Tensor, count: int, side: float) -> Tensor:
    """Masks of shape `[count, 1, height, width]`. A centre is any pixel, so an edge may cut a patch."""

    def span(size: int) -> Tensor:
        length = round(side * size)
        places = torch.arange(size) - torch.randint(size, (count, 1)) + length // 2
        return (places >= 0) & (places < length)

    return span(x.shape[2])[:, None, :, None] & span(x.shape[3])[:, None, None, :]


@dataclass
class Intervals(Method):
    """Training on interval bounds (Gowal et al., 2018).

    `certify` bounds one sample at a time, with frozen weights. These are the same bounds for a batch, with
    gradients for the weights.
    """

    eps: Mapping[str, float]
    kappa: float
    """The clean loss's final weight."""
    ramp: float

    def adapt(self, architecture: Architecture) -> Architecture:
        """As in the paper. `certify` would bound max pooling too loosely to prove what was trained."""
        return architecture.with_strides() if architecture.blocks else architecture

    def initialise(self, network: Network) -> None:
        """Shi et al. (2021). With the usual weights, the bounds widen many times over in each layer."""
        for layer in network.layers[:-1].children():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        share = step.between(_WARM_UP, min(_WARM_UP + self.ramp, 1))
        clean = F.cross_entropy(network(x), y)
        worst = F.cross_entropy(logit_gap_bounds(network, x, y, share * self.eps["linf"]), y)
        return torch.lerp(clean, worst, share * (1 - self.kappa))


def logit_gap_bounds(network: Network, x: Tensor, y: Tensor, radius: float) -> Tensor:
    """For each class, a bound on how far its logit can pass the label's, within the ball and the box."""
    *hidden, last = network.layers
    low, high = (x - radius).clamp(0, 1), (x + radius).clamp(0, 1)
    for layer in hidden:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            middle, half, magnitudes = layer((high + low) / 2), (high - low) / 2, layer.weight.abs()
            if isinstance(layer, nn.Linear):
                half = F.linear(half, magnitudes)
            else:
                half = F.conv2d(half, magnitudes, None, layer.stride, layer.padding)
            low, high = middle - half, middle + half
        elif not isinstance(layer, nn.Dropout):  # all the others are monotone
            low, high = layer(low), layer(high)
    assert isinstance(last, nn.Linear)
    # Bounding differences of logits is tighter than subtracting their bounds.
    logits, differences = last((high + low) / 2), last.weight - last.weight[y, None]
    gaps: Tensor = logits - logits.gather(1, y[:, None])
    return gaps + torch.einsum("bcf,bf->bc", differences.abs(), (high - low) / 2)
