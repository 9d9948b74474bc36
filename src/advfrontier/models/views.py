"""Views of one model: differentiable functions that the race searches, while the model judges each point."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.graph.cuts import Front, has_post_processing, member_logits, members
from advfrontier.models.graph.graph import Graph, Node
from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.model import Forward
from advfrontier.models.reading import Logits, Reading


@dataclass(frozen=True)
class Read:
    """A function whose output is read in another way than the model's."""

    program: Forward
    logits: Callable[[Tensor], Tensor] = lambda logits: logits

    def __call__(self, batch: Tensor) -> Logits:
        return Logits(self.logits(self.program(batch)))


@dataclass(frozen=True)
class View:
    name: str
    forward: Forward | None = None
    """None for the searched form of the model."""
    has_own_margins: bool = False
    """If so, `forward` gives `[members, rows, classes]` logits, whose boundary is not quite the model's."""
    quantile: float | None = None
    """Of the members' margins: 0.5 for a majority, and 1 to fool all. None is their mean."""
    noise: float = 0.0
    """If above 0, gradients are taken at points with noise on them, of this multiple of the width."""
    draws: int = 1

    def mean(self, batch: Tensor) -> Logits:
        """Of the members, for a view with margins of its own."""
        assert self.forward is not None
        return Logits(self.forward(batch).values.mean(0))

    def combined(self, logits: Tensor, labels: Tensor) -> Tensor:
        """From the members' logits to one set, whose margins to the label are the wanted ones."""
        if self.quantile is None:
            return logits.mean(0)
        margins = logits.gather(2, labels.expand(len(logits), -1, -1)) - logits
        return -margins.kthvalue(min(int(self.quantile * len(logits)) + 1, len(logits)), 0).values


MODEL = View("model")
NOISY = View("noisy-gradients", noise=2.0, draws=2)


def views_inside(
    capture: Capture, searched: Graph, front: Front | None, reading: Reading, classes: int
) -> list[View]:
    """Those with margins of their own, the most promising first. `searched` ends where the search reads."""
    known = reading.known_labels if reading.kind == "labels" else classes

    def view(
        name: str, pick: slice = slice(None), quantile: float | None = None, skip: Front | None = None
    ) -> View:
        def cut(graph: Graph) -> Graph:
            graph = skip.skipped(graph) if skip else graph
            found = members(graph, known)
            parts = found[pick] or found or [Node(reading.logits, (graph.output,))]
            shape = (len(parts), graph.rows, classes)
            return graph.ending_at(Node(member_logits, (classes, *parts), {}, shape, torch.float32))

        return View(name, Read(Program(capture, cut, keeps_values=False)), True, quantile)

    is_processed = not capture.is_static or has_post_processing(searched) or reading.kind == "labels"
    count = len(members(capture.example, known)) if is_processed else 0
    found = [view("core", skip=front)] if front else []
    if count == 1:
        found.append(view("logits"))
    if count > 1:
        found.append(view("mean"))
        found += [view("majority", quantile=0.5)] if count > 2 else []
        found.append(view("all-members", quantile=1))
        found += (view(f"member-{k + 1}", slice(k, k + 1)) for k in range(count))
    return found
