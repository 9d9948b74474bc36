"""A model as the engine sees it: flat float32 rows in, float32 logits out, every pass counted."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import ModelError, describe
from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.graph.smoothing import smoothing, with_backward_of
from advfrontier.models.model import Forward, Model, input_gradient, seed_models
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.models.preprocessing import Preprocessing
from advfrontier.models.replay import Replay
from advfrontier.models.trees.ensemble import Trees
from advfrontier.runs.manifest import MixedPrecision

_ROUTE_TEMPERATURE = 0.15
_MOST_ROUTE_MARGIN = 100
"""Both in units of the usual margin."""


@dataclass(frozen=True)
class Read:
    """A function whose output is read in another way than the model's."""

    program: Forward
    logits: Callable[[Tensor], Tensor] = lambda logits: logits

    def __call__(self, batch: Tensor) -> Logits:
        return Logits(self.logits(self.program(batch)))


@dataclass(frozen=True, eq=False)
class View:
    name: str
    forward: Forward | None = None
    """None for the searched variant of the model."""
    has_own_margins: bool = False
    """If so, `forward` gives `[members, rows, classes]` logits, whose boundary is not quite the model's."""
    is_faithful: bool = False
    """Whether its gradient tells how its own margins change."""
    quantile: float | None = None
    """Of the members' margins: 0.5 for a majority, and 1 to fool all. None is their mean."""
    is_route: bool = False
    """If so, each member after the first holds by how much one gate falls short of choosing that."""
    follows_change: bool = False
    """Whether its steps are smoothed by as much as the perturbation has moved their inputs."""
    noise: float = 0.0
    """If above 0, gradients are taken at points with noise on them, of this multiple of the width."""
    draws: int = 1
    is_of_the_model: bool = False
    """Whether it is the model's own approximation, whose gradient counts even far from its boundary."""

    def mean(self, batch: Tensor) -> Logits:
        """Of the members, for a view with margins of its own."""
        assert self.forward is not None
        return Logits(self.forward(batch).values.mean(0))

    def combined(self, logits: Tensor, labels: Tensor) -> Tensor:
        """From the members' logits to one set, whose margins to the label are the wanted ones."""
        if self.is_route:
            # A class that the route rules out would otherwise set the scale.
            margins = (logits[0].gather(1, labels) - logits[0]).clamp(-_MOST_ROUTE_MARGIN, _MOST_ROUTE_MARGIN)
            conditions = torch.cat([margins[None], logits[1:]])
            # Following the worst alone would zigzag between conditions that all have to hold.
            soft = _ROUTE_TEMPERATURE * (conditions / _ROUTE_TEMPERATURE).logsumexp(0)
            return -with_backward_of(conditions.detach().amax(0), soft).scatter(1, labels, 0)
        if self.quantile is None:
            return logits.mean(0)
        margins = logits.gather(2, labels.expand(len(logits), -1, -1)) - logits
        return -margins.kthvalue(min(int(self.quantile * len(logits)) + 1, len(logits)), 0).values


MODEL = View("model")
NOISY = View("noisy-gradients", noise=2.0, draws=2)


@dataclass
class PassCounter:
    """Forward and backward passes so far, one for each row."""

    count: int = 0


@dataclass(frozen=True)
class Classifier:
    """Immutable. A copy made by `dataclasses.replace` shares the model, and the count of its passes."""

    model: Model
    shape: tuple[int, ...]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    adapter: OutputAdapter = field(default_factory=OutputAdapter)
    has_gradients: bool = True
    misleads: bool = False
    """Whether the searched variant's gradient does not tell how its margins change."""
    is_random: bool = False
    draws: int = 1
    """Passes that the search averages for each query."""
    views: tuple[View, ...] = (MODEL,)
    """What the race searches."""
    view: View = MODEL
    """What an oracle, and so any other solver, searches."""
    capture: Capture | None = None
    """None if the model's inside cannot be seen."""
    variant: Forward | None = None
    """Has the model's decisions, but a repaired backward pass or faster kernels."""
    mixed_precision: MixedPrecision | None = None
    """Of the search's steps, if they have a lower precision than the model."""
    replay: Replay | None = None
    trees: Trees | None = None
    """If the model is a tree ensemble that could be read."""
    why_no_trees: str | None = None
    """If it is one that could not: the cause, as a sentence."""
    counter: PassCounter = field(default_factory=PassCounter)

    @property
    def searched(self) -> Forward:
        return self.model.forward if self.variant is None else self.variant

    @property
    def passes(self) -> int:
        return self.counter.count

    def through(self, view: View) -> "Classifier":
        """The classifier on which every solver, the race included, searches this view alone."""
        return replace(self, view=view, views=(view,))

    @property
    def relative_tolerance(self) -> float:
        """Of the largest logit. With double precision, only our own rounding of the logits is left."""
        return (8 if self.model.dtype == torch.float64 else 64) * torch.finfo(torch.float32).eps

    def takes_exactly(self, raw: NDArray[Any]) -> bool:
        """Whether these inputs go to the model in float64, as they were given."""
        return self.model.dtype == torch.float64 and raw.dtype == np.float64

    def logits(self, points: Tensor, forward: Forward | None = None) -> Tensor:
        """A differentiable pass, through the fast copy unless another function is given."""
        forward = self.searched if forward is None else forward
        if self.draws == 1:
            return self._once(points, forward)
        return torch.stack([self._once(points, forward) for _ in range(self.draws)]).mean(0)

    def search_pass(self, points: Tensor, width: Tensor | None = None, mixed: bool = False) -> Tensor:
        """Smoothed by `width`, and replayed if it can be. `mixed` allows the search's lower precision."""
        dtype = getattr(torch, self.mixed_precision.dtype) if mixed and self.mixed_precision else None
        logits = self.replay(points, width, dtype) if self.replay and self.draws == 1 else None
        if logits is None:
            return self.eager_pass(points, width, dtype)
        self.counter.count += len(points)
        return logits

    def eager_pass(self, points: Tensor, width: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        # A recording cannot use autocast's cache of weights, which is freed on leaving.
        with torch.autocast(points.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
            return self.smoothed_pass(points, width, self.searched)

    def smoothed_pass(self, points: Tensor, width: Tensor | None, forward: Forward) -> Tensor:
        with smoothing(width):
            return self.logits(points, forward)

    def scores(self, points: Tensor, forward: Forward) -> Tensor:
        return self.adapter.scores(self.output(points, forward), len(points))

    def _once(self, points: Tensor, forward: Forward) -> Tensor:
        output = self.output(points, forward)
        return output.values if isinstance(output, Logits) else self.adapter.logits_in(output, len(points))

    def batch_of(self, points: Tensor) -> Tensor:
        return self.preprocessing(points.view(-1, *self.shape))

    def output(self, points: Tensor, forward: Forward) -> Any:
        # The model's own code may write into its input, by ways that leave no trace.
        batch = self.batch_of(points).to(self.model.dtype, copy=not isinstance(forward, Program))
        self.counter.count += len(batch)
        try:
            return forward(batch)
        except ModelError:  # from behind a defence
            raise
        except Exception as error:
            raise ModelError(f"The model raised {describe(error)}.") from error

    def repeat_draw(self) -> None:
        """Makes a random model's next pass comparable with the others that follow this call."""
        if self.is_random:
            seed_models(0)

    def repeatable_logits(self, points: Tensor, forward: Forward) -> Tensor:
        self.repeat_draw()
        with torch.no_grad():
            return self.logits(points, forward)

    def true_logits(self, points: Tensor, rows: int = 64) -> Tensor:
        """A pass through the user's own unmodified model."""
        with torch.no_grad():
            return torch.cat([self._once(part, self.model.original) for part in points.split(rows)])

    def gradient(self, logits: Tensor, points: Tensor, derivative: Tensor) -> Tensor:
        """Carry a derivative in the logits back to the points. Weights get no gradient."""
        self.counter.count += len(points) * self.draws
        try:
            if self.mixed_precision is None:
                return input_gradient(logits, points, derivative).contiguous()
            scale = derivative.abs().amax(1, keepdim=True).clamp_min_(1e-30)  # or float16 would underflow
            return (input_gradient(logits, points, derivative / scale) * scale).contiguous()
        except Exception as error:
            raise ModelError(f"The model's backward pass raised {describe(error)}.") from error

    @staticmethod
    def contrast(logits: Tensor) -> Tensor:
        """The derivative of the leading class's margin over the next."""
        order = logits.detach().argsort(dim=1, descending=True, stable=True)
        return torch.zeros_like(logits).scatter_(1, order[:, :1], 1.0).scatter_(1, order[:, 1:2], -1.0)

    def both_ways(self, points: Tensor, forward: Forward) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of their `contrast`. A random model makes the same draw each time."""
        self.repeat_draw()
        points = points.detach().requires_grad_()
        logits = self.logits(points, forward)
        if not logits.requires_grad:
            raise ModelError("Its output is detached from its input.")
        return logits.detach(), self.gradient(logits, points, self.contrast(logits))
