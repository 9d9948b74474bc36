"""Any batch, for a model that takes one size alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from advfrontier.models.model import Forward


def grouped(batch: Tensor, size: int) -> Tensor:
    padding = batch[-1:].detach().expand(-len(batch) % size, *batch.shape[1:])
    return torch.cat([batch, padding]).view(-1, size, *batch.shape[1:])


@dataclass(frozen=True)
class InGroups:
    forward: Forward
    size: int

    def __call__(self, batch: Tensor) -> Any:
        outputs = [self.forward(group) for group in grouped(batch, self.size)]
        return tree_map(lambda *parts: torch.cat(parts)[: len(batch)], *outputs)


def row_by_row(forward: Forward) -> Forward:
    """For a model whose answer depends on the rest of the batch, as with dynamic quantisation."""
    return InGroups(forward, 1)
