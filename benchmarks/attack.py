"""What `af.attack` costs beside a hand-written loop, as PGD-10 in linf on 64 CIFAR-10 images."""

import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import advfrontier as af
from benchmarks import zoo
from benchmarks.measuring import print_table
from benchmarks.parts import run_parts

EPS, STEP_SIZE, STEPS, SAMPLES = 8 / 255, 2 / 255, 10, 64
REPEATS = 11


def by_hand(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    point = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(STEPS):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
        point = point.detach() + STEP_SIZE * gradient.sign()
        point = (x + (point - x).clamp(-EPS, EPS)).clamp(0, 1)
    return point


def ours(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return af.attack(model, x, y, "linf", EPS, steps=STEPS, step_size=STEP_SIZE)


def _row(name: str, model: nn.Module) -> list[str]:
    x, y = zoo.samples("cifar10", SAMPLES)

    def measure(attack: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> tuple[float, float]:
        start = time.process_time()
        found = attack(model, x, y)
        seconds = time.process_time() - start
        with torch.no_grad():
            return seconds, float((model(found).argmax(1) == y).float().mean())

    torch.manual_seed(0)
    ours(model, x[:2], y[:2])  # the first call pays for imports
    seconds, accuracy = np.array([(measure(ours), measure(by_hand)) for _ in range(REPEATS)]).T
    return [
        name,
        " / ".join(f"{one.mean():.3f}" for one in seconds),
        f"{seconds[0].mean() / seconds[1].mean():.2f}",
        f"{seconds[0].min() / seconds[1].min():.2f}",
        " / ".join(f"{one.mean():.1%}" for one in accuracy),
    ]


def speed() -> None:
    models = ("cifar10-resnet20-pgd8", "cifar10-convsmall-pgd")
    headings = [
        "model",
        "seconds, ours / by hand",
        "ratio",
        "of the fastest",
        "robust accuracy, ours / by hand",
    ]
    print_table(headings, (_row(name, zoo.module(name)) for name in models))


if __name__ == "__main__":
    run_parts("attack", "Time af.attack beside a hand-written PGD.", speed)
