"""Views of one model: differentiable functions that the race searches, while the model judges each point."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.graph.smoothing import with_backward_of
from advfrontier.models.model import Forward
from advfrontier.models.reading import Logits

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
    """None for the searched form of the model."""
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
