"""A few samples from all over a finished run, on which its results are challenged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.search import Attack
from advfrontier.engine.shards import Job
from advfrontier.engine.unit import Unit
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.models.ledger import Indices, Ledger
from advfrontier.models.oracle import Oracle
from advfrontier.run import Run
from advfrontier.runs.record import Arrays, Record
from advfrontier.runs.review import Indicator
from advfrontier.runs.status import Status
from advfrontier.threats.catalogue import norms_on
from advfrontier.threats.norm import Norm

_MOST_LOST_ACCURACY = 0.02
_TREMOR = 0.03
"""Of the length of a sample's change."""
_TREMORS = 4
_MOST_INSTABILITY = 0.1


@dataclass(frozen=True)
class Drawn:
    """What the run folder holds on the probes, so that a worker can do without it."""

    norm: str
    attempt: int
    ids: Indices
    candidates: int
    """How many samples they were drawn from."""
    inputs: Arrays
    results: Arrays


def draw(run: Run, norm: str, most: int, attempt: int) -> Drawn:
    """From the samples that a focus leaves robust, or else all that have a point. Each attempt draws anew."""
    if (focus := run.focus(norm)) is None:
        candidates = np.flatnonzero(run.column(norm, "status") == Status.BROKEN)
    else:
        candidates = np.flatnonzero(run.robust_distances(norm) > ON_THE_BALL * focus)
    ids = np.sort(np.random.default_rng([run.manifest.settings.seed, attempt]).permutation(candidates)[:most])
    inputs, results = (run.gathered(kind, ids) if len(ids) else {} for kind in (None, norm))
    return Drawn(norm, attempt, ids, len(candidates), inputs, results)


@dataclass(frozen=True)
class Probes:
    job: Job
    drawn: Drawn

    @cached_property
    def norm(self) -> Norm:
        return norms_on(self.job.manifest.data)[self.drawn.norm]

    @property
    def focus(self) -> float | None:
        return (self.job.manifest.settings.focus or {}).get(self.drawn.norm)

    @cached_property
    def unit(self) -> Unit:
        return Unit(self.job, Record(self.drawn.inputs, {}), self.drawn.ids.tolist(), self.norm)

    @cached_property
    def results(self) -> Record:
        facts = {"budget": self.job.manifest.budget, "solvers": [""], "overhead": {}, "seconds": 0.0}
        return Record(self.drawn.results | {"solver": np.zeros_like(self.drawn.ids)}, facts)

    @property
    def changes(self) -> Tensor:
        shard = self.unit.shard
        return shard.domain.offset(
            torch.from_numpy(self.results.arrays["point"]).to(shard.clean), shard.clean
        )

    def oracle(self, budget: int) -> Oracle:
        shard = self.unit.shard
        return Oracle(self.job.classifier, Ledger(shard, self.norm, budget), np.arange(len(shard)))

    def challenge(self, attack: Attack, limit: float, on_charge: Callable[[int], None]) -> Indicator:
        """How much the attack gains on the probes, verified like any result. The run keeps none of it."""
        return self.gain(self.unit.remedied(self.results, attack, on_charge).arrays["distance"], limit)

    def gain(self, found: Floats, limit: float) -> Indicator:
        """The mean share by which distances shrink, or with a focus the robust accuracy that is lost."""
        count, candidates = len(self.drawn.ids), self.drawn.candidates
        if self.focus is not None:
            broken = float(np.sum(found <= ON_THE_BALL * self.focus))
            # Of a few probes, one stands for more accuracy than it can vouch for.
            broken -= 0.5 * (broken > 0 and count < candidates)
            lost = broken / count * candidates / self.job.manifest.own_samples
            return Indicator(value=lost, limit=_MOST_LOST_ACCURACY, samples=count)
        known = self.results.arrays["distance"]
        shrinkage = np.fmax(known - found - self.norm.discrete, 0) / np.fmax(known, 1e-30)
        return Indicator(value=float(shrinkage.mean()), limit=limit, samples=count)

    def instability(self) -> Indicator | None:
        """How far the margin strays when a point trembles, as a share of its fall from the clean input."""
        changes, oracle = self.changes, self.oracle(1 + _TREMORS)
        if not (moved := changes.any(1)).any():
            return None

        def margin_at(change: Tensor) -> Tensor:
            self.job.classifier.repeat_draw()
            return oracle.look(change)

        margin, rng = margin_at(changes), np.random.default_rng(0)
        spread = _TREMOR * changes.square().mean(1, keepdim=True).sqrt()
        tremors = torch.from_numpy(rng.standard_normal((_TREMORS, *changes.shape), np.float32)).to(changes)
        strays = torch.cat([margin_at(changes + spread * tremor) - margin for tremor in tremors], 1).abs()
        shares = (strays.mean(1, keepdim=True) / (oracle.clean_margin() - margin).abs()).nan_to_num(0, 1)
        value = float(shares[moved].clamp_max(1).mean())
        return Indicator(value=value, limit=_MOST_INSTABILITY, samples=int(moved.sum()))
