"""A model as the engine sees it: flat float32 rows in, float32 logits out, every pass counted."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advfrontier.errors import InputError, ModelError, describe
from advfrontier.models.model import Forward, Model
from advfrontier.models.smoothing import SmoothBackward
from advfrontier.models.tuned_layers import under


@dataclass
class Classifier:
    model: Model
    shape: tuple[int, ...]
    probabilities: bool = False
    """Whether outputs are probabilities, whose logarithm then serves as the logits."""
    masked: Tensor | None = None
    """Classes that the model rules out by a huge negative constant, which must not set the logits' scale."""
    overwrites_input: bool = True
    bears_smoothing: bool = True
    passes: int = 0
    """Forward and backward passes so far, one for each row."""
    fast: Forward = field(init=False)
    fast_eager: Forward = field(init=False)
    """The same, unless that is compiled. Smoothing has to see the model's calls."""

    def __post_init__(self) -> None:
        self.fast = self.fast_eager = self.model.forward

    def logits(self, points: Tensor, forward: Forward | None = None) -> Tensor:
        """A differentiable pass, through the fast copy unless another form is given."""
        batch = points.view(-1, *self.shape).to(self.model.dtype, copy=self.overwrites_input)
        self.passes += len(batch)
        try:
            output = (self.fast if forward is None else forward)(batch)
        except Exception as error:
            raise ModelError(f"The model raised {describe(error)}.") from error
        scores = _scores_in(output, len(batch)).float()
        if self.masked is not None:
            last = scores.detach().masked_fill(self.masked, torch.inf).amin(1, keepdim=True)
            scores = torch.where(self.masked, last - last.abs() / 2, scores)
        return scores.clamp_min(1e-37).log() if self.probabilities else scores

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


def _scores_in(output: Any, rows: int) -> Tensor:
    scores = output if isinstance(output, Tensor) else getattr(output, "logits", output)
    if not isinstance(scores, Tensor):
        raise InputError(f"The model returns a {type(output).__name__}. Make it return a tensor of logits.")
    if rows == 1 and scores.ndim == 1:  # a model that ends in squeeze()
        scores = scores.unsqueeze(0)
    while scores.ndim > 2 and scores.shape[-1] == 1:
        scores = scores.squeeze(-1)
    if scores.ndim != 2 or len(scores) != rows or scores.shape[1] < 2 or not scores.is_floating_point():
        raise InputError(
            f"The model returns {scores.dtype} of shape {tuple(scores.shape)} for {rows} samples, but "
            f"logits of shape ({rows}, classes) are needed, for two classes or more. Turn a single "
            "logit z into the pair (0, z)."
        )
    return scores
