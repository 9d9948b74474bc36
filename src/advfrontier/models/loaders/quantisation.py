"""Affine quantisation, `value = scale * (integer - zero_point)` (Jacob et al. 2018, arXiv:1712.05877).

The float variant of a quantised model has its dequantised weights and does not round activations. It keeps
their saturation, since converters fold each ReLU into the range of the tensor that follows it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advfrontier.errors import InputError
from advfrontier.models.model import Model

_FEWEST_LEVELS = 8
_MOST_SATURATED = 0.5
_FREE_SIZE = 32
"""Stands for an axis of any length, in a batch that tests a conversion."""


@dataclass(frozen=True)
class Quantiser:
    scale: float
    zero_point: int
    lowest: int
    highest: int

    @property
    def span(self) -> tuple[float, float]:
        return self.scale * (self.lowest - self.zero_point), self.scale * (self.highest - self.zero_point)

    @property
    def limits(self) -> tuple[float, float]:
        """Where the float variant saturates: at a ReLU's 0, or else where rounding to the last level ends.

        Clamping at the last level itself could take the gradient from a white pixel, by a rounding error.
        """
        low, high = self.span
        return low and low - self.scale / 2, high and high + self.scale / 2

    def quantised(self, values: Tensor) -> Tensor:
        """Whole numbers, still as floats."""
        return ((values / self.scale).round() + self.zero_point).clamp(self.lowest, self.highest)

    def check_inputs(self, batch: Tensor) -> None:
        """Refuses data in other units than the model's, most of which its first rounding would erase."""
        (low, high), least, most = self.span, float(batch.min()), float(batch.max())
        steps = batch / self.scale
        outside = (batch < low - self.scale) | (batch > high + self.scale)
        if 0 < most - least < _FEWEST_LEVELS * self.scale and (steps - steps.round()).abs().max() > 1e-3:
            levels = len(self.quantised(batch).unique())
            fault = f"falls on {levels} of its {self.highest - self.lowest + 1} levels"
        elif outside.sum() > _MOST_SATURATED * batch.count_nonzero():
            fault = "lies mostly outside that"
        else:
            return
        mean = f"--mean {-low / (high - low):.4g} " if low else ""
        raise InputError(
            f"The model quantises its input over {low:.4g}..{high:.4g}, but the data reaches it as "
            f"{least:.4g}..{most:.4g} and {fault}. Give the model's preprocessing as --mean and --std: "
            f"{mean}--std 1/{high - low:.4g} maps 0..1 onto its range. If the data is right as it is, give "
            "--std 1."
        )


def probe_batch(rows: int, sample: Sequence[int | None]) -> Tensor:
    """Of another size than a file's own `rows`, to test whether its conversion takes any."""
    shape = [size or _FREE_SIZE for size in sample]
    return torch.rand(rows + 2, *shape, generator=torch.Generator().manual_seed(0))


def without_gradients(
    model: Model, subject: object, cause: str, fix: str = "Give a float torch model as --surrogate."
) -> Model:
    """The model, with the warning that only its own runtime can run it."""
    warning = (
        f"{subject} cannot be converted for gradients ({cause}), so a gradient-free search was run, which "
        f"may leave it looking more robust than it is. {fix}"
    )
    return replace(model, warnings=(warning,))
