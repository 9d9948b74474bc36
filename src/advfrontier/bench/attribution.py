"""Which sample each row of an outside attack's batch belongs to. Attacks drop and repeat rows at will."""

import torch
from torch import Tensor

from advfrontier.threats.rowwise import TINY

_CLEAR_LEAD = 0.3
"""A lead is 1 at a clean input, and 0 half-way from there to the next nearest."""
_MOST_DOUBT = 0.05
_ROWS_OF_GRACE = 5


class OneAtATime(BaseException):
    """These samples cannot be metered together. It is no `Exception`, so that no library swallows it."""


class Attribution:
    def __init__(self, clean: Tensor) -> None:
        self._clean, self._squares = clean, clean.square().sum(1)
        self._rows = self._doubtful = 0

    def owners(self, points: Tensor) -> Tensor:
        """For each row, a position in `clean`. Raises `OneAtATime` once too many rows have been in doubt."""
        self._rows += len(points)
        if len(self._clean) == 1:
            return torch.zeros_like(points[:, 0], dtype=torch.int64)
        gaps = torch.addmm(self._squares, points, self._clean.T, alpha=-2)
        if len(points) == len(self._clean) and _in_order(gaps):
            return torch.arange(len(points), device=points.device)
        two, (nearest, second) = (part.T for part in gaps.topk(2, largest=False))
        apart = (self._clean[nearest] - self._clean[second]).square().sum(1)
        self._doubtful += int((two[1] - two[0] < _CLEAR_LEAD * apart + TINY).sum())
        if self._doubtful > _MOST_DOUBT * max(self._rows, _ROWS_OF_GRACE * len(self._clean)):
            raise OneAtATime
        owners: Tensor = nearest
        return owners


def _in_order(gaps: Tensor) -> bool:
    """Whether the rows' own inputs are much nearer to them than inputs are on average."""
    least = gaps.amin(1)
    return bool((gaps.diagonal() - least).sum() < 0.5 * (gaps.mean(1) - least).sum())
