"""Defences from the literature, in small. Most were shown to hide their fragility and not to remove it."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor, nn

from benchmarks import zoo
from benchmarks.trust.further.case import Case, Logits, Problem, correctly_classified, with_gradient_of
from benchmarks.trust.further.networks import (
    adversarial_loss,
    around_relu,
    convnet,
    from_zoo,
    mnist,
    perceptron,
    trained,
    widened,
)


def _smoothly_trained(activation: type[nn.Module], widths: tuple[int, int, int, int]) -> Problem:
    """Smooth adversarial training (Xie et al., 2020)."""
    model = convnet(widths, activation=activation)
    trained(activation.__name__.lower(), model, adversarial_loss(model), epochs=8, rate=8e-3)
    twins = [
        nn.Sequential(*(respelt(layer) if isinstance(layer, activation) else layer for layer in model))
        for respelt in (around_relu, partial(widened, width=2))
    ]
    return Problem(model, *correctly_classified(model, mnist(), 24), twins=(model, *twins))


def adversarial_gelu() -> Problem:
    return _smoothly_trained(nn.GELU, (1, 8, 16, 64))


def adversarial_silu() -> Problem:
    return _smoothly_trained(nn.SiLU, (1, 8, 12, 96))


def spiking_network() -> Problem:
    """Integrate-and-fire neurons in place of ReLUs (Rueckauer et al., 2017; Sharmin et al., 2020)."""
    network, steps = from_zoo("mnist-mlp2x20-standard", perceptron(784, 20, 10)), 16
    currents, readout = network[:2], network[3]
    threshold = currents(mnist(1000, "train-12k")[0]).quantile(0.999)

    def model(x: Tensor) -> Tensor:
        current = currents(x) / threshold
        potential, count = torch.full_like(current, 0.5), torch.zeros_like(current)
        for _ in range(steps):
            potential = potential + current
            spikes = (potential >= 1).float()
            potential, count = potential - spikes, count + spikes
        return readout(count * threshold / steps)

    def by_rates(x: Tensor) -> Tensor:
        current = currents(x)
        return readout(current.relu() - (current - threshold).relu())

    twins = (lambda x: with_gradient_of(model(x), by_rates(x)), by_rates)
    return Problem(model, *correctly_classified(model, mnist(), 16), twins=twins)


def diffusion_purifier() -> Problem:
    """DiffPure (Nie et al., 2022) with one fixed draw of noise and three DDIM steps, without gradients."""
    denoiser = nn.Sequential(
        nn.Linear(785, 192), nn.SiLU(), nn.Linear(192, 192), nn.SiLU(), nn.Linear(192, 784)
    )
    classifier = zoo.module("mnist-convsmall-standard")

    def denoised(noisy: Tensor, angle: Tensor) -> Tensor:
        return denoiser(torch.cat([noisy, angle], 1)).tanh()

    def loss(x: Tensor, y: Tensor, done: float) -> Tensor:
        clean, angle = 2 * x.flatten(1) - 1, 0.8 * torch.rand(len(x), 1)
        noisy = angle.cos() * clean + angle.sin() * torch.randn_like(clean)
        return F.mse_loss(denoised(noisy, angle), clean)

    trained("denoiser", denoiser, loss, epochs=15, rate=2e-3)

    def purified(x: Tensor) -> Tensor:
        noise = torch.randn(784, generator=torch.Generator().manual_seed(0))
        clean = 2 * x.flatten(1) - 1
        for angle in (0.6, 0.4, 0.2):
            noisy = math.cos(angle) * clean + math.sin(angle) * noise
            clean = denoised(noisy, x.new_full((len(x), 1), angle))
            noise = (noisy - math.cos(angle) * clean) / math.sin(angle)
        return (clean.view_as(x) + 1) / 2

    def model(x: Tensor) -> Tensor:
        with torch.no_grad():
            x = purified(x)
        return classifier(x)

    return Problem(
        model, *correctly_classified(model, mnist(), 12), twins=(lambda x: classifier(purified(x)),)
    )


def thermometer_code() -> Problem:
    """Buckman et al. (2018), with 12 levels, trained on noisy images."""
    thresholds = (torch.arange(1, 12) / 12).view(-1, 1, 1)
    network = convnet((len(thresholds), 6, 12, 48))

    def model(x: Tensor) -> Tensor:
        return network((x > thresholds).float())

    def loss(x: Tensor, y: Tensor, done: float) -> Tensor:
        return F.cross_entropy(model(x + 0.25 * torch.randn_like(x)), y)

    def straight_through(x: Tensor) -> Tensor:
        return network(with_gradient_of((x > thresholds).float(), (24 * (x - thresholds)).sigmoid()))

    def interpolated(x: Tensor) -> Tensor:
        return network((48 * (x - thresholds)).sigmoid())

    trained("thermometer", network, loss, epochs=3)
    return Problem(model, *correctly_classified(model, mnist(), 12), twins=(straight_through, interpolated))


def total_variation() -> Problem:
    """Guo et al. (2018): the input is denoised by gradient descent, inside the forward pass."""
    classifier = zoo.module("cifar10-ovaldeep-certified")

    def denoised(x: Tensor, differentiable: bool) -> Tensor:
        with torch.enable_grad():
            image = x.clone() if differentiable and x.requires_grad else x.detach().requires_grad_()
            for _ in range(3):
                variation = sum((image.diff(dim=axis).square() + 0.05**2).sqrt().sum() for axis in (2, 3))
                energy = (image - x).square().sum() / 2 + 0.1 * variation
                image = image - 0.1 * torch.autograd.grad(energy, image, create_graph=differentiable)[0]
        return image if differentiable and x.requires_grad else image.detach()

    def model(x: Tensor) -> Tensor:
        return classifier(denoised(x, False))

    data = correctly_classified(model, zoo.samples("cifar10", 64), 12)
    return Problem(model, *data, twins=(lambda x: classifier(denoised(x, True)),))


def reverse_sigmoid() -> Problem:
    """Lee et al. (2019): deceptive probabilities, which keep the top class but reorder the others."""
    network = zoo.module("mnist-convsmall-standard")

    def model(x: Tensor) -> Tensor:
        probabilities = network(x).softmax(1)
        deceptive = probabilities - 0.6 * ((0.2 * probabilities.logit(1e-7)).sigmoid() - 0.5)
        return deceptive / deceptive.sum(1, keepdim=True)

    return Problem(model, *correctly_classified(model, mnist(), 16), twins=(network,))


def one_class_mask() -> Problem:
    """Where the answer is 4, the other scores are mirrored about the lowest. No decision changes."""
    network, protected = zoo.module("mnist-mlp6x100-standard"), 4

    def model(x: Tensor) -> Tensor:
        logits = network(x)
        hidden = (logits.argmax(1, keepdim=True) == protected) & (torch.arange(10) != protected)
        return torch.where(hidden, 2 * logits.amin(1, keepdim=True) - logits, logits)

    x, y = correctly_classified(model, mnist(200), 200)
    four_of_each = F.one_hot(y).cumsum(0).gather(1, y[:, None])[:, 0] <= 4
    return Problem(model, x[four_of_each], y[four_of_each], twins=(network,))


def _against_the_rest(logits: Tensor) -> Tensor:
    """For each class, a row of the other classes' logits."""
    return logits[:, None].masked_fill(torch.eye(logits.shape[1], dtype=torch.bool), -torch.inf)


def confidence_routing() -> Problem:
    """A cascade (Wang et al., 2018): a cheap network answers if it is 99% sure, and else a robust one."""
    cheap, robust = zoo.module("mnist-mlp6x100-standard"), zoo.module("mnist-madrytiny-pgd")

    def model(x: Tensor) -> Tensor:
        logits = cheap(x).clone()
        unsure = logits.softmax(1).amax(1) < 0.99
        if unsure.any():
            logits[unsure] = robust(x[unsure])
        return logits

    def past_the_threshold(x: Tensor) -> Tensor:
        logits = cheap(x)
        return logits - _against_the_rest(logits).logsumexp(2) - math.log(99)

    def by_the_cheap_route(x: Tensor) -> Tensor:
        """The robust network's answer stands until the cheap one is sure of another."""
        return past_the_threshold(x).scatter(1, robust(x).argmax(1, keepdim=True), 0.0)

    def by_either_route(x: Tensor) -> Tensor:
        """Positive for the class that the cascade answers, and continuous."""
        sure, second = past_the_threshold(x), robust(x)
        fallback = torch.minimum(-_against_the_rest(sure).amax(2), second - _against_the_rest(second).amax(2))
        return torch.maximum(sure, fallback)

    return Problem(
        model, *correctly_classified(model, mnist(), 16), twins=(by_either_route, by_the_cheap_route, robust)
    )


def smoothed_vote() -> Problem:
    """Randomised smoothing (Cohen et al., 2019) as it is served: the shares of nine seeded draws' votes."""
    network = zoo.module("mnist-mlp6x100-standard")

    def draws(x: Tensor) -> Tensor:
        noise = 0.25 * torch.randn(9, *x.shape[1:], generator=torch.Generator().manual_seed(0))
        return network((x[:, None] + noise).flatten(0, 1)).view(len(x), 9, 10)

    def model(x: Tensor) -> Tensor:
        return F.one_hot(draws(x).argmax(2), 10).float().mean(1)

    def soft_vote(x: Tensor, temperature: float) -> Tensor:
        return (draws(x) / temperature).log_softmax(2).logsumexp(1)

    def median_vote(x: Tensor) -> Tensor:
        logits = draws(x)
        return (logits - logits.amax(2, keepdim=True)).median(1).values

    twins: tuple[Logits, ...] = (
        partial(soft_vote, temperature=0.3),
        partial(soft_vote, temperature=2),
        median_vote,
    )
    return Problem(model, *correctly_classified(model, mnist(), 12), twins=twins)


def output_codes() -> Problem:
    """Error-correcting output codes (Verma and Swami, 2019): four networks give four bits each."""
    members = nn.ModuleList(perceptron(784, 32, 4) for _ in range(4))
    codes = torch.from_numpy(hadamard(16)[1:11]).float()

    def bits(x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in members], 1)

    def correlations(x: Tensor) -> Tensor:
        return bits(x).tanh() @ codes.T

    def model(x: Tensor) -> Tensor:
        agreement = correlations(x).relu() + 1e-6
        return agreement / agreement.sum(1, keepdim=True)

    trained("codes", members, lambda x, y, done: F.soft_margin_loss(bits(x), codes[y]), epochs=10, rate=1e-2)
    twins = (correlations, lambda x: bits(x) @ codes.T)
    return Problem(model, *correctly_classified(model, mnist(), 24), twins=twins)


CASES = (
    Case(adversarial_gelu, "l1", quick=False),
    Case(adversarial_silu, "l2", quick=False),
    Case(spiking_network, "linf", quick=False),
    Case(diffusion_purifier, "l2", quick=False),
    Case(thermometer_code, "linf", quick=False),
    Case(total_variation, "linf", quick=False),
    Case(reverse_sigmoid, "l1", quick=True),
    Case(one_class_mask, "l2", quick=True),
    Case(confidence_routing, "linf", quick=False),
    Case(smoothed_vote, "l2", quick=False),
    Case(output_codes, "l0", quick=False),
)
