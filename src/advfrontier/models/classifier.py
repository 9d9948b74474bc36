"""A model as the engine sees it: flat float32 rows in, float32 logits out, every pass counted."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import ModelError, describe
from advfrontier.models.feed import Feed
from advfrontier.models.model import Forward, Model
from advfrontier.models.reading import Reading
from advfrontier.models.smoothing import SmoothBackward
from advfrontier.models.tuned_layers import under


@dataclass
class Classifier:
    model: Model
    shape: tuple[int, ...]
    feed: Feed = field(default_factory=Feed)
    reading: Reading = field(default_factory=Reading)
    has_gradients: bool = True
    overwrites_input: bool = True
    bears_smoothing: bool = True
    passes: int = 0
    """Forward and backward passes so far, one for each row."""
    fast: Forward = field(init=False)
    fast_eager: Forward = field(init=False)
    """The same, unless that is compiled. Smoothing has to see the model's calls."""

    def __post_init__(self) -> None:
        self.fast = self.fast_eager = self.model.forward

    @property
    def relative_tolerance(self) -> float:
        """Of the largest logit. With double precision, only our own rounding of the logits is left."""
        return (8 if self.model.dtype == torch.float64 else 64) * torch.finfo(torch.float32).eps

    def takes_exactly(self, raw: NDArray[Any]) -> bool:
        """Whether these inputs go to the model in float64, as they were given."""
        return self.model.dtype == torch.float64 and raw.dtype == np.float64

    def logits(self, points: Tensor, forward: Forward | None = None) -> Tensor:
        """A differentiable pass, through the fast copy unless another form is given."""
        return self.reading.logits(self.scores(points, self.fast if forward is None else forward))

    def scores(self, points: Tensor, forward: Forward) -> Tensor:
        batch = self.feed(points.view(-1, *self.shape)).to(self.model.dtype, copy=self.overwrites_input)
        self.passes += len(batch)
        try:
            output = forward(batch)
        except Exception as error:
            raise ModelError(f"The model raised {describe(error)}.") from error
        return self.reading.scores(output, len(batch))

    def smoothed(self, width: Tensor) -> Forward:
        return under(SmoothBackward(width), self.fast_eager) if self.bears_smoothing else self.fast

    def true_logits(self, points: Tensor, rows: int = 64) -> Tensor:
        """A pass through the user's own unmodified model."""
        with torch.no_grad():
            return torch.cat([self.logits(part, self.model.original) for part in points.split(rows)])

    def gradient(self, logits: Tensor, points: Tensor, derivative: Tensor) -> Tensor:
        """Carry a derivative in the logits back to the points. Weights get no gradient."""
        self.passes += len(points)
        try:
            return torch.autograd.grad(logits, points, derivative)[0].contiguous()
        except Exception as error:
            raise ModelError(f"The model's backward pass raised {describe(error)}.") from error
