"""The methods of training: each gives the loss of one batch. docs/train.md lists them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfrontier.config.training import MethodSettings
from advfrontier.models.loaders.torch_files import Architecture, Network
from advfrontier.models.model import in_evaluation_mode
from advfrontier.solvers.pgd import pgd
from advfrontier.threats.norms import NORMS, Linf, Norm
from advfrontier.threats.rowwise import TINY

Forward = Callable[[Tensor], Tensor]
StepSize = float | None
"""In radii. By default the steps add up to `_PATH`."""

_PATH = 2.5
"""The steps' total length in radii, so that they can cross the ball."""
_RECIPE_STEP_SIZE = 0.01
_TRADES_START = 0.001
_CHECK_STEPS = 10
# OAAT's shares of the radius, of the training, and of the target.
_FIRST_RADIUS, _FAR_RADIUS = 0.25, 1.5
_WEIGHTS_FROM, _ALTERNATE_FROM = 1 / 11, 0.75
_LAST_SOFTENING = 0.2
_WARM_UP = 1 / 30


class Step(NamedTuple):
    """An update's place in the whole training, counted from 1."""

    number: int
    total: int

    def between(self, start: float, end: float) -> float:
        """0 until the share `start` of training is done, rising to 1 when the share `end` is."""
        done = self.number / self.total
        return 1.0 if done >= end else 0.0 if done <= start else (done - start) / (end - start)


class Method(MethodSettings):
    """As it stands, plain training."""

    def adapt(self, architecture: Architecture) -> Architecture:
        return architecture

    def initialise(self, network: Network) -> None:
        """May draw other first weights than the recipe's."""

    def prepared(self, train: Callable[["Method"], Network]) -> Self:
        """`train` makes another network by the same recipe."""
        return self

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x), y)

    def roll_back(self, network: Network, x: Tensor, y: Tensor) -> int | None:
        """Sees the same training samples after each epoch. To stop, restores an epoch and returns it."""
        return None


def new_generator() -> np.random.Generator:
    """It follows torch's generator, so that one seed decides every draw."""
    return np.random.default_rng(int(torch.randint(1 << 62, ())))


class Gaussian(Method):
    """The noise is not clipped, as in randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x + self.sigma * torch.randn_like(x)), y)


class LabelSmoothing(Method):
    """Warde-Farley and Goodfellow (2016): the other classes share `smoothing` of each target."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        classes = network.architecture.classes
        # Torch gives the label a share too.
        return F.cross_entropy(network(x), y, label_smoothing=self.smoothing * classes / (classes - 1))


class Distillation(Method):
    """Papernot et al. (2016). The student is saved without its temperature, so its softmax saturates."""

    teacher: Network | None = None
    """None while the teacher itself is trained, on the labels."""

    def prepared(self, train: Callable[[Method], Network]) -> Self:
        return replace(self, teacher=train(self).eval())

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        with torch.no_grad():
            targets = y if self.teacher is None else (self.teacher(x) / self.temperature).softmax(1)
        return F.cross_entropy(network(x) / self.temperature, targets)


class Cutout(Method):
    """DeVries and Taylor (2017): one black square in each image."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(x.masked_fill(_patches(x, len(x), self.side), 0)), y)


class Mixup(Method):
    """Zhang et al. (2018): each sample is blended with another of its batch, and so is its label."""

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


class Intervals(Method):
    """Training on interval bounds (Gowal et al., 2018).

    `certify` bounds one sample at a time, with frozen weights. These are the same bounds for a batch, with
    gradients for the weights.
    """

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


@dataclass(frozen=True)
class Ball:
    norm: Norm
    radius: float

    def noise(self, x: Tensor) -> Tensor:
        """Uniform in the ball."""
        rng, rows = new_generator(), x.flatten(1).numpy()
        draws = np.stack([self.norm.draw(rng, self.radius, -row, 1 - row) for row in rows])
        return torch.from_numpy(draws).to(x.dtype).view(x.shape)

    def maximise(self, gain: Forward, x: Tensor, start: Tensor, steps: int, size: StepSize = None) -> Tensor:
        """The last iterate of PGD from `x + start`."""
        step_sizes = [self.radius * (_PATH / steps if size is None else size)] * steps
        return pgd(lambda point: -gain(point), x, self.norm, self.radius, step_sizes, start)

    def attack(
        self,
        network: nn.Module,
        x: Tensor,
        y: Tensor,
        steps: int,
        size: StepSize = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """PGD on the cross-entropy, by default from a random start."""
        gain = partial(F.cross_entropy, target=y, reduction="sum")
        start = self.noise(x) if start is None else start
        with in_evaluation_mode(network):
            return self.maximise(lambda point: gain(network(point)), x, start, steps, size)


def balls(eps: Mapping[str, float], share: float = 1) -> list[Ball]:
    return [Ball(NORMS[norm], share * radius) for norm, radius in eps.items()]


class RecipePgd(Method):
    """As in the recipes' source there is no ball: the start and the steps set the reach."""

    start: float

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        start = torch.empty_like(x).uniform_(-self.start, self.start)
        point = Ball(Linf(), 1).attack(network, x, y, self.steps, _RECIPE_STEP_SIZE, start)
        return F.cross_entropy(network(point), y)


class PgdTraining(Method):
    """Madry et al. (2018). With several norms, each sample takes its worst (Tramer and Boneh, 2019)."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return F.cross_entropy(network(self.worst(network, x, y, step)), y)

    def worst(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        share = step.between(0, self.ramp)
        found = [ball.attack(network, x, y, self.steps) for ball in balls(self.eps, share)]
        if len(found) == 1:
            return found[0]
        with torch.no_grad(), in_evaluation_mode(network):
            losses = torch.stack([F.cross_entropy(network(point), y, reduction="none") for point in found])
        return torch.stack(found)[losses.argmax(0), torch.arange(len(x))]


class Fast(Method):
    """One step from a random start (Wong, Rice and Kolter, 2020).

    The network may suddenly learn to resist that step alone, which shows as a fall in accuracy under PGD.
    """

    _accuracies: list[float] = field(default_factory=list, init=False)
    _best_weights: dict[str, Tensor] = field(default_factory=dict, init=False)

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        (ball,) = balls(self.eps)
        return F.cross_entropy(network(ball.attack(network, x, y, 1, self.stride)), y)

    def roll_back(self, network: Network, x: Tensor, y: Tensor) -> int | None:
        (ball,) = balls(self.eps)
        with in_evaluation_mode(network):
            predicted = network(ball.attack(network, x, y, _CHECK_STEPS)).argmax(1)
        self._accuracies.append(accuracy := float((predicted == y).float().mean()))
        best = max(self._accuracies)
        if best - accuracy > self.fall:
            network.load_state_dict(self._best_weights)
            return len(self._accuracies) - self._accuracies[::-1].index(best)
        if accuracy == best:
            self._best_weights.update({name: weight.clone() for name, weight in network.state_dict().items()})
        return None


class Trades(Method):
    """Zhang et al. (2019): the clean loss, plus `beta` times the largest divergence in the ball."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        (ball,) = balls(self.eps, step.between(0, self.ramp))
        with in_evaluation_mode(network):
            clean, start = network(x).detach().log_softmax(1), _TRADES_START * torch.randn_like(x)
            point = ball.maximise(lambda point: divergence(clean, network(point)), x, start, self.steps)
        return trades_loss(network, x, point, y, self.beta)


class Awp(PgdTraining):
    """Wu, Xia and Wang (2020): PGD training, with the weights attacked too."""

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        point = self.worst(network, x, y, step)
        forward = with_worse_weights(network, F.cross_entropy(network(point), y), self.gamma)
        return F.cross_entropy(forward(point), y)


def divergence(log_target: Tensor, logits: Tensor) -> Tensor:
    """The mean of KL(target, softmax(logits)). Gradients reach both."""
    return F.kl_div(logits.log_softmax(1), log_target, reduction="batchmean", log_target=True)


def trades_loss(forward: Forward, x: Tensor, point: Tensor, y: Tensor, beta: float) -> Tensor:
    clean = forward(x).log_softmax(1)
    return F.nll_loss(clean, y) + beta * divergence(clean, forward(point))


def with_worse_weights(network: Network, loss: Tensor, gamma: float) -> Forward:
    """Each layer's weights move up `loss` by `gamma` of their own length. Biases stay.

    The move is a constant, so a gradient taken at the moved weights lands on the real ones.
    """
    weights = {name: weight for name, weight in network.named_parameters() if weight.ndim > 1}
    gradients = torch.autograd.grad(loss, list(weights.values()))
    moved = {
        name: weight + gradient / gradient.norm().clamp_min(TINY) * (gamma * weight.detach().norm())
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
    }
    return partial(torch.func.functional_call, network, moved)


class Oaat(Method):
    """Oracle-aligned adversarial training (Addepalli et al., 2022), for radii large enough to change a label.

    The radius grows throughout. In the last quarter, batches alternate between an attack that is kept
    perceptually close, and a larger one whose prediction softens the target. The constants are those of the
    authors' settings for a ResNet-18 on CIFAR-10.
    """

    def loss(self, network: Network, x: Tensor, y: Tensor, step: Step) -> Tensor:
        done, late = step.between(0, 1), step.between(_ALTERNATE_FROM, 1)
        (ball,), beta = balls(self.eps, max(done, _FIRST_RADIUS)), self.beta * (1 + late)

        def worsened(point: Tensor) -> Forward:
            if done < _WEIGHTS_FROM:
                return network
            return with_worse_weights(network, trades_loss(network, x, point, y, beta), self.gamma)

        if not late:
            point = self._attack(ball, network, x, y)
            return trades_loss(worsened((2 * point - x).clamp(0, 1)), x, point, y, beta)
        if step.number % 2 == 0:
            point = self._close_attack(ball, network, x, y, late)
            return trades_loss(worsened(point), x, point, y, beta)
        far = self._attack(balls(self.eps, _FAR_RADIUS)[0], network, x, y)
        forward, softening = worsened(far), _LAST_SOFTENING * late
        clean, near = forward(x).log_softmax(1), far.clamp(x - ball.radius, x + ball.radius)
        blend = clean + math.log1p(-softening), forward(far).log_softmax(1) + math.log(softening)
        return F.nll_loss(clean, y) + beta * divergence(torch.logaddexp(*blend), forward(near))

    def _attack(self, ball: Ball, network: Network, x: Tensor, y: Tensor) -> Tensor:
        return ball.attack(network, x, y, self.steps, start=balls(self.eps, _FIRST_RADIUS)[0].noise(x))

    def _close_attack(self, ball: Ball, network: Network, x: Tensor, y: Tensor, weight: float) -> Tensor:
        def gain(point: Tensor) -> Tensor:
            logits, features = perceived(network, point)
            distances = torch.linalg.vector_norm(features - clean, dim=1)
            loss: Tensor = F.cross_entropy(logits, y) - weight * distances.mean()
            return loss

        with in_evaluation_mode(network):
            clean = perceived(network, x)[1].detach()
            return ball.maximise(gain, x, ball.noise(x), self.steps)


def perceived(network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and features whose l2 distance is LPIPS: each place's channels, scaled to length 1."""
    features = []
    for layer in network.layers:
        x = layer(x)
        if isinstance(layer, nn.ReLU) and x.ndim == 4:
            features.append(F.normalize(x, dim=1).flatten(1) / math.sqrt(x[0, 0].numel()))
    return x, torch.cat(features, 1)


METHODS: dict[str, type[Method]] = {
    "plain": Method,
    "pgd": PgdTraining,
    "fast": Fast,
    "trades": Trades,
    "awp": Awp,
    "oaat": Oaat,
    "worst-case": PgdTraining,
    "ibp": Intervals,
    "gaussian": Gaussian,
    "label-smoothing": LabelSmoothing,
    "distillation": Distillation,
    "cutout": Cutout,
    "mixup": Mixup,
    "cutmix": CutMix,
}
