"""In l1 and l2: an ellipsoid that holds the changes in a layer's inputs.

Each neuron can reach its own bounds, but not all of them at once. The ellipsoid says so.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

MOST_ROWS = 4096
_POWER_STEPS, _MARGINS = 24, (1.03, 1.15, 1.6)
_ROUNDING = 1.01
_DENSE_ABOVE = 0.05


def scaled_blocks(matrix: Any, axes: Sequence[Tensor]) -> list[Any]:
    """The matrix's columns for each block of variables, times the semi-axes of that block's ellipsoid."""
    ends, columns = np.cumsum([0, *map(len, axes)]), matrix.tocsc()
    return [
        columns[:, start:stop] @ sparse.diags_array(own.float().numpy())
        for start, stop, own in zip(ends, ends[1:], axes, strict=False)
    ]


def row_lengths(blocks: Sequence[Any]) -> Tensor:
    """`[blocks, rows]`. Their sum bounds the change in each row."""
    squares = np.array([block.astype(float).power(2).sum(1) for block in blocks])
    return torch.from_numpy(np.sqrt(squares))


def semi_axes(blocks: Sequence[Any]) -> Tensor | None:
    """Of an upright ellipsoid that holds the sum of the blocks' images of the unit ball.

    For shares that sum to 1, it lies in the ellipsoid of `sum(block @ block.T / share)`. With that matrix
    scaled to a unit diagonal, its largest eigenvalue is estimated, and then proved by a factorisation.
    """
    lengths = row_lengths(blocks)
    shares = (lengths / lengths.sum(0).clamp_min(1e-300)).mean(1).clamp_min(1e-6)
    shares /= shares.sum()
    diagonal = (lengths.square() / shares[:, None]).sum(0).sqrt().clamp_min(1e-30)
    whole = sparse.hstack([block / float(share) ** 0.5 for block, share in zip(blocks, shares, strict=True)])
    whole = (sparse.diags_array(1 / diagonal.numpy()) @ whole).astype(np.float32).tocsr()
    if whole.nnz > _DENSE_ABOVE * np.prod(whole.shape):
        dense = torch.from_numpy(whole.toarray())
        gram = dense @ dense.T
    else:
        gram = torch.from_numpy((whole @ whole.T).toarray())
    vectors = torch.randn(len(gram), 8, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_STEPS):
        vectors = gram @ (vectors / vectors.norm(dim=0).clamp_min(1e-30))
    for margin in _MARGINS:
        value = margin * max(float(vectors.norm(dim=0).max()), 1)
        shifted = -gram
        shifted.diagonal().add_(value)
        if torch.linalg.cholesky_ex(shifted).info == 0:
            return torch.mul(diagonal, (_ROUNDING * value) ** 0.5)
    return None
