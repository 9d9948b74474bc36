"""Bounds on every neuron of a deep ReLU network at once, which spare CROWN the neurons that are stable.

Intervals widen with each layer until they settle nothing. But with each ReLU held on or off as at the clean
point, the network is linear in the input and in the ReLUs' errors, and only an unstable ReLU has an error.
So one forward pass for each feature and each unstable ReLU bounds all neurons, as a zonotope would.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from advfrontier.progress import Deadline
from advfrontier.tasks.certify.layers.network import INPUT, Affine, Network
from advfrontier.tasks.certify.region import Region


class Linearisation:
    """Of a network without curves, at one point."""

    def __init__(self, network: Network, clean: Mapping[int, Tensor], region: Region) -> None:
        self.network, self._clean, self._region = network, clean, region
        self._reach: dict[int, Tensor] = {}

    def work(self, start: int, count: int) -> int:
        """How many ReLUs so many passes from a node go through."""
        return count * sum(relu.size for place, relu in self.network.relus.items() if place > start)

    def reach(self, deadline: Deadline) -> dict[int, Tensor]:
        """By each ReLU's place: how far its inputs move for a change of size 1, were there no errors."""
        if not self._reach:
            norm, totals = self._region.norm, self.zeros()
            for place, moves in self.moves(INPUT, self._region.scale, deadline):
                if norm == "l1":
                    totals[place] = totals[place].maximum(moves.abs().amax(0))
                elif norm == "l2":
                    totals[place] += moves.double().square_().sum(0)
                else:
                    totals[place] += moves.abs().sum(0)
            self._reach = {place: total.sqrt() if norm == "l2" else total for place, total in totals.items()}
        return self._reach

    def zeros(self) -> dict[int, Tensor]:
        return {place: torch.zeros(relu.size).double() for place, relu in self.network.relus.items()}

    def moves(self, start: int, sizes: Tensor, deadline: Deadline) -> Iterator[tuple[int, Tensor]]:
        """For later ReLUs, in chunks: their inputs' change as each value of a node rises by its size."""
        network, movers = self.network, sizes.nonzero()[:, 0]
        is_on = {place: (self._clean[place] > 0).float() for place in network.relus}
        last_readers = {source: place for place, node in network.nodes.items() for source in node.sources}
        for chunk in network.chunks(len(movers)):
            deadline.check()
            changes = {
                start: network.unit_rows(start, movers[chunk], torch.float32).mul_(sizes[movers[chunk], None])
            }
            for place, node in network.nodes.items():
                if changes.keys().isdisjoint(node.sources):
                    continue
                if isinstance(node, Affine):
                    first, *rest = (
                        linear(changes[source]) for source, linear in node.terms if source in changes
                    )
                    changes[place] = sum(rest, first)
                else:
                    yield place, changes[node.source]
                    changes[place] = changes[node.source] * is_on[place]
                changes = {
                    source: rows for source, rows in changes.items() if last_readers.get(source, 0) > place
                }


class Screen:
    """Follows one pass of CROWN through the layers, and offers bounds when they are worth their cost.

    That is when CROWN has spent about as much on neurons that turned out stable. Work is counted in values
    that pass a ReLU, so that the same call always gives the same bounds.
    """

    def __init__(self, linearisation: Linearisation, radius: float, deadline: Deadline) -> None:
        self._linear, self._radius, self._deadline = linearisation, radius, deadline
        self._errors: dict[int, Tensor] = {}
        self._falls, self._rises = linearisation.zeros(), linearisation.zeros()
        # The passes for the features serve every radius that is tried.
        self._cost = linearisation.work(INPUT, linearisation.network.nodes[INPUT].size) / 3
        self._wasted = self._waste_of_one = 0.0

    def note(self, place: int, errors: Tensor, candidates: int, work: int) -> None:
        """CROWN took `work` for so many neurons of a ReLU, and left each with at most this error."""
        unstable = int(errors.count_nonzero())
        self._errors[place] = errors
        self._cost += self._linear.work(place, unstable)
        if candidates:
            waste = work * (candidates - unstable) / (candidates + unstable)
            self._wasted, self._waste_of_one = self._wasted + waste, waste / candidates

    def is_worthwhile(self, candidates: int) -> bool:
        return candidates > 0 and self._wasted + candidates * self._waste_of_one >= self._cost

    def limits(self, place: int) -> tuple[Tensor, Tensor]:
        """How far a ReLU's inputs can fall and rise. Every earlier ReLU must have been noted."""
        for start, errors in self._errors.items():
            for later, moves in self._linear.moves(start, errors, self._deadline):
                if later >= place:
                    self._falls[later] -= moves.clamp_max(0).sum(0)
                    self._rises[later] += moves.clamp_min(0).sum(0)
        self._errors, self._cost, self._wasted = {}, 0, 0
        reach = self._linear.reach(self._deadline)[place] * self._radius
        return reach + self._falls[place], reach + self._rises[place]
