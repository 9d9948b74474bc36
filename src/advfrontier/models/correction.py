"""Keeping a view's margins in line with the model's decisions."""

from dataclasses import dataclass

import torch
from torch import Tensor

_FIRST_STEP = 0.03
_STEPS = (0.002, 0.5)


@dataclass
class Correction:
    """Each row's offset, which is added to the view's margin so that it is 0 at the model's own boundary.

    Where the two disagree, the offset moves the margin one step to the model's side. The step grows while
    they keep disagreeing in one direction, and shrinks once the model's boundary has been crossed.
    """

    offset: Tensor
    step: Tensor
    """A share of the margin's scale, with the sign of the last change."""

    @classmethod
    def starting_at(cls, offset: Tensor) -> "Correction":
        return cls(offset, torch.zeros_like(offset))

    def update(self, margin: Tensor, success: Tensor, scale: Tensor) -> Tensor:
        """The change of the offset. `margin` includes the offset so far."""
        direction = torch.where(success, -1.0, 1.0) * (success != (margin < 0))
        size = self.step.abs() * torch.where(self.step * direction > 0, 1.5, 0.4)
        size = torch.where(self.step == 0, _FIRST_STEP, size).clamp_(*_STEPS)
        is_across = success == (self.step > 0)
        self.step = torch.where(direction != 0, direction * size, self.step / (1 + is_across.float()))
        change = (direction * size * scale - margin).mul_(direction.abs()).nan_to_num_(0, 0, 0)
        self.offset = self.offset + change
        return change

    def of_rows(self, index: Tensor) -> "Correction":
        return Correction(self.offset[index], self.step[index])
