"""Any batch, for a model that takes one size alone."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from advfrontier.models.model import Forward


def grouped(batch: Tensor, size: int) -> Tensor:
    padding = batch[-1:].detach().expand(-len(batch) % size, *batch.shape[1:])
    return torch.cat([batch, padding]).view(-1, size, *batch.shape[1:])


def in_groups(forward: Forward, size: int) -> Forward:
    def for_any(batch: Tensor) -> Any:
        outputs = [forward(group) for group in grouped(batch, size)]
        return tree_map(lambda *parts: torch.cat(parts)[: len(batch)], *outputs)

    return for_any


def row_by_row(forward: Forward) -> Forward:
    """For a model whose answer depends on the rest of the batch, as with dynamic quantisation."""
    return in_groups(forward, 1)
