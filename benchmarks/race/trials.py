"""Running the race on zoo models, and scoring it."""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import advfrontier as af
from benchmarks import zoo

TUNING = (
    "cifar10-cnna-pgd4",
    "cifar10-resnet2b-pgd",
    "cifar10-ovaldeep-certified",
    "mnist-mlp2x20-standard",
    "mnist-fastcnn-pgd",
    "mnist-kwsmall-certified-linf01",
)


def race(
    model: str, norms: str | tuple[str, ...], count: int = 64, variant: str = "test", **options: Any
) -> af.Result:
    """Every point is checked again here, in a separate onnxruntime session at another batch size."""
    x, y = zoo.samples(model, count, variant)
    result = af.evaluate(zoo.model_file(model), (x, y), norms, remedies=False, **options)
    session = onnxruntime.InferenceSession(zoo.model_file(model))
    for norm in result.norms:
        found = np.isfinite(result.distances(norm))
        for point, label in zip(result.adversarials(norm)[found], y[found], strict=True):
            if session.run(None, {session.get_inputs()[0].name: point[None]})[0].argmax() == label:
                raise AssertionError(f"onnxruntime classifies a point of {model} in {norm} correctly")
    return result


def excess(distances: NDArray[np.float64], reference: NDArray[np.float64]) -> float:
    """In per cent, over the correct samples. One with no distance counts as twice as far."""
    correct = reference > 0
    ratios = np.where(distances == reference, 1, distances / np.where(correct, reference, 1))
    return 100 * float(np.fmin(ratios[correct], 2).mean() - 1)


def signed(values: list[float]) -> list[str]:
    return [f"{value:+.2f}" for value in values]
