"""Attacking another model, and carrying its points over."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from advfrontier.engine.diagnostics.substitute import fit_substitute
from advfrontier.engine.expedition import RAY_LOOKS, Expedition
from advfrontier.engine.race import Race
from advfrontier.engine.search import Search
from advfrontier.models.classifier import Classifier
from advfrontier.models.ledger import Ledger

_QUERIES = 300


@dataclass(frozen=True)
class Transfer:
    source: Classifier | None
    """None for a small substitute, fitted to the model's answers (Papernot et al., 2017)."""

    def spend(self, search: Search) -> None:
        ledger, shard = search.ledger, search.ledger.shard
        source = self.source or fit_substitute(search.classifier, shard, search.batch_rows)
        logits = shard.view_of(torch.arange(len(shard)))(source.true_logits(shard.clean))
        there = Ledger(
            replace(shard, logits=logits, tolerance=1e-4 * logits.abs().amax(1, True)), ledger.norm, _QUERIES
        )
        Race().spend(Search(source, there, search.seed, search.batch_rows))
        here = Ledger(shard, ledger.norm, RAY_LOOKS)
        trip = Expedition(replace(search, ledger=here), RAY_LOOKS)
        trip.along(shard.domain.offset(there.point, shard.clean), "transfer")
        ledger.offer(np.arange(len(shard)), torch.from_numpy(here.distance), here.point, "transfer")
