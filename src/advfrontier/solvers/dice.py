"""Random numbers that depend on a row's sample and step, and never on its batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advfrontier.models.oracle import Oracle

_WINDOWS = 1 << 18
_STRIDE = 7919
_THROWS_PER_STEP = 8


@dataclass(frozen=True)
class Dice:
    """Each row reads one long normal sequence at its own offset."""

    sequence: Tensor
    shift: int = 0

    @classmethod
    def cast(cls, rng: np.random.Generator, like: Tensor) -> "Dice":
        draws = rng.standard_normal(_WINDOWS + max(like.shape[1], 64), dtype=np.float32)
        return cls(torch.from_numpy(draws).to(like.device))

    def after(self, steps: int) -> "Dice":
        return Dice(self.sequence, self.shift + steps)

    def normal(self, oracle: Oracle, step: int, throw: int, width: int | None = None) -> Tensor:
        """`width` values for each row, by default one for each feature. A step may number eight throws."""
        windows = self.sequence.unfold(0, width or oracle.clean.shape[1], 1)
        position = _STRIDE * (_THROWS_PER_STEP * (step + self.shift) + throw)
        return windows.index_select(0, (104_729 * oracle.ids.view(-1) + position) % (_WINDOWS - 5))

    def uniform(self, oracle: Oracle, step: int, throw: int, width: int | None = None) -> Tensor:
        shares: Tensor = torch.special.ndtr(self.normal(oracle, step, throw, width))
        return shares.clamp_(1e-7, 1 - 1e-7)
