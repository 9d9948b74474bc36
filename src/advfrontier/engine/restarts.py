"""Random starts, uniform in a ball whose radius is the linearised distance to the boundary."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.loop import in_batches
from advfrontier.engine.schedule import SolverRun
from advfrontier.engine.search import Search
from advfrontier.models.ledger import Indices, Ledger
from advfrontier.models.oracle import Oracle
from advfrontier.solvers import losses
from advfrontier.threats.rowwise import total


class Starts:
    def __init__(self, search: Search) -> None:
        self._search = search

    def of(self, runs: list[SolverRun], samples: Indices) -> Tensor:
        """The first perturbation of each row: zero, unless its run is a restart."""
        ledger = self._search.ledger
        clean = ledger.shard.clean[ledger.shard.index(samples)]
        if not any(run.restart for run in runs):
            return torch.zeros_like(clean)
        box = ledger.shard.domain.box(clean)
        lower, upper = box.lower.cpu().numpy(), box.upper.cpu().numpy()
        starts = np.zeros_like(lower)
        for row, (run, sample) in enumerate(zip(runs, samples.tolist(), strict=True)):
            if run.restart:
                stream = self._search.random_stream(run.name, sample)
                starts[row] = ledger.norm.draw(stream, self._radii[sample], lower[row], upper[row])
        return box.clip_(torch.from_numpy(starts).to(clean.device))

    @cached_property
    def _radii(self) -> list[float]:
        """From one probe that all restarts share, so that no run depends on another's results."""
        search, shard, norm = self._search, self._search.ledger.shard, self._search.ledger.norm
        scratch, radii = Ledger(shard, norm, budget=2), []
        with search.outside_budget("probe"):
            for samples in in_batches(np.arange(len(shard)), search.batch_rows):
                oracle = Oracle(search.classifier, scratch, samples)
                reply = oracle.query(torch.zeros_like(oracle.clean), losses.margin)
                step = norm.step_to_plane(reply.gradient, -reply.margin, oracle.box)
                reaches = -total(step * reply.gradient) >= 0.999 * reply.margin
                oracle.close("probe")
                reaches &= shard.index(scratch.tallies["live_gradients"][samples]).view(-1, 1) > 0
                radii += torch.where(reaches, norm.size(step), oracle.diameter / 20).view(-1).tolist()
        return radii
