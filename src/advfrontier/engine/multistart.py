"""Several starts for each sample, stepped as rows of one batch and thinned out between rounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.loop import in_batches, stack_rows, take_rows
from advfrontier.engine.search import Search
from advfrontier.models.ledger import Indices
from advfrontier.models.oracle import Best, Oracle
from advfrontier.solvers.solver import Solver, StateT

_ID_GAP = 7001
_RETIRE_EVERY = 50


@dataclass
class Starts:
    """Every sample has as many rows as the others, next to each other. Each row keeps its own best point."""

    search: Search
    samples: Indices
    """Of each row."""
    width: int
    """Rows for each sample."""
    best: Best
    targets: Tensor | None = None
    state: Any = None
    """Of the solver that is under way."""

    @classmethod
    def unbroken(cls, search: Search, samples: Indices, width: int) -> "Starts":
        shard, rows = search.ledger.shard, samples.repeat(width)
        clean = shard.clean[shard.index(rows)]
        return cls(search, rows, width, Best(torch.full_like(clean[:, :1], torch.inf), clean))

    @property
    def delta(self) -> Tensor:
        shard = self.search.ledger.shard
        return shard.domain.offset(self.best.point, shard.clean[shard.index(self.samples)])

    def oracle(self, rows: Indices) -> Oracle:
        index = self.search.ledger.shard.index(rows)
        targets = None if self.targets is None else self.targets[index]
        best = Best(self.best.distance[index], self.best.point[index])
        oracle = Oracle(self.search.classifier, self.search.ledger, self.samples[rows], targets, best)
        oracle.ids += _ID_GAP * (index.view(-1, 1) % self.width)  # so that each row has its own random draws
        return oracle

    def batches(self) -> list[Indices]:
        return in_batches(np.arange(len(self.samples)), self.search.batch_rows)

    def begun(self, solver: Solver[StateT], delta: Tensor) -> StateT:
        states = [solver.init(delta[rows], self.oracle(rows)) for rows in self.batches()]
        return type(states[0])(**stack_rows([vars(state) for state in states]))

    def advance(self, solver: Solver[Any], name: str, state: Any, steps: range) -> None:
        """Costs each sample `width` queries a step. A row whose sample needs no more work is left behind."""
        ledger = self.search.ledger
        for first in range(0, len(steps), _RETIRE_EVERY):
            for rows in in_batches(np.flatnonzero(ledger.still_open[self.samples]), self.search.batch_rows):
                index, oracle = ledger.shard.index(rows), self.oracle(rows)
                part = type(state)(**take_rows(vars(state), index))
                for step in steps[first : first + _RETIRE_EVERY]:
                    solver.step(part, oracle, step)
                oracle.close(name)
                self.best.distance[index], self.best.point[index] = oracle.best.distance, oracle.best.point
                for field, values in vars(part).items():
                    getattr(state, field)[index] = values

    def run(self, solver: Solver[StateT], name: str, steps: int, delta: Tensor | None = None) -> StateT:
        """From `delta`, or else from each row's best point."""
        state = self.begun(solver, self.delta if delta is None else delta)
        self.advance(solver, name, state, range(steps))
        return state

    def offer_incumbent(self) -> None:
        """Each sample's worst row gives way to the best point of all, unless a row has that."""
        ledger, sizes = self.search.ledger, self.best.distance.view(-1, self.width)
        samples = self.samples[:: self.width]
        known = sizes.new_tensor(ledger.distance[samples])
        better = (known < sizes.amin(1)).nonzero().view(-1)
        rows = better * self.width + sizes.argmax(1)[better]
        self.best.distance[rows, 0] = known[better]
        self.best.point[rows] = ledger.point[ledger.shard.index(samples)[better]]

    def leading(self, width: int, ranks: Tensor | None = None) -> "Starts":
        """The rows of least rank, by default the nearest. One of infinite rank gives way to the first."""
        ranks = (self.best.distance if ranks is None else ranks).view(-1, self.width)
        order = ranks.argsort(dim=1, stable=True)[:, :width]
        order = order.where(ranks.gather(1, order).isfinite(), order[:, :1])
        firsts = torch.arange(0, len(self.samples), self.width, device=order.device).view(-1, 1)
        return self._taken((firsts + order).view(-1), order.shape[1])

    def joined(self, other: "Starts") -> "Starts":
        """With further rows for the same samples."""
        samples = self.samples[:: self.width]

        def both(name: str) -> Tensor:
            parts = [getattr(starts.best, name).unflatten(0, (len(samples), -1)) for starts in (self, other)]
            return torch.cat(parts, 1).flatten(0, 1)

        width = self.width + other.width
        return Starts(self.search, samples.repeat(width), width, Best(both("distance"), both("point")))

    def of(self, chosen: NDArray[np.bool_]) -> "Starts":
        """Those of some samples."""
        rows = np.flatnonzero(chosen.repeat(self.width))
        return self._taken(self.search.ledger.shard.index(rows), self.width)

    def _taken(self, rows: Tensor, width: int) -> "Starts":
        return Starts(
            self.search,
            self.samples[rows.cpu().numpy()],
            width,
            Best(self.best.distance[rows], self.best.point[rows]),
            None if self.targets is None else self.targets[rows],
            self.state and type(self.state)(**take_rows(vars(self.state), rows)),
        )
