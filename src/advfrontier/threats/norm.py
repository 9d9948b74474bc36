"""What a solver may ask of a norm."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.threats.domain import Box
from advfrontier.threats.rowwise import TINY, largest_mask, peak


class Norm(ABC):
    """Vectors have shape `[rows, features]`; radii, weights and sizes have shape `[rows, 1]`.

    A method whose name ends in `_` may overwrite its first argument. A `hint` is a value for each row
    that a threshold search starts from and updates, so a solver keeps one in its state.
    """

    name: ClassVar[str]
    discrete: ClassVar[bool] = False
    """Whether sizes are whole numbers, so that nothing improves on a size of 1."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """The most that a linear function can gain from a move of size 1."""

    @abstractmethod
    def project_(self, delta: Tensor, radius: Tensor, hint: Tensor | None = None) -> Tensor:
        """The nearest point of the ball."""

    def confine_(self, delta: Tensor, radius: Tensor, box: Box, hint: Tensor | None = None) -> Tensor:
        """A near point that lies in both the ball and the box."""
        return box.clip_(self.project_(delta, radius, hint))

    @abstractmethod
    def prox_(self, delta: Tensor, weight: Tensor, hint: Tensor | None = None) -> Tensor:
        """The minimiser of `|u - delta|^2 / 2 + weight * penalty(u)`, for this norm's penalty."""

    def leading(self, scores: Tensor, count: Tensor) -> Tensor:
        """1.0 on the `count` parts with the largest positive scores. A part is what l0 counts."""
        return largest_mask(scores, count)

    def best_single(self, gains: Tensor) -> Tensor:
        """The largest gain of any one part."""
        return peak(gains)

    def step_to_plane(self, normal: Tensor, gap: Tensor, box: Box) -> Tensor:
        """The smallest step in the box with `<normal, step> = gap`, or the nearest corner if none exists.

        Croce and Hein (2020), "Minimally distorted adversarial examples with a fast adaptive boundary
        attack".
        """
        corner = box.corner(normal * gap.sign())
        slopes = normal.abs()
        scale = peak(slopes).clamp_min_(TINY)
        moves = self._cheapest_moves(slopes.div_(scale), corner.abs(), gap.abs() / scale)
        return torch.copysign(moves, corner)

    @abstractmethod
    def _cheapest_moves(self, slopes: Tensor, room: Tensor, gap: Tensor) -> Tensor:
        """The smallest `0 <= moves <= room` with `sum(slopes * moves) = gap`; slopes are at most 1."""

    @abstractmethod
    def draw(
        self, rng: np.random.Generator, radius: float, lower: NDArray[np.float32], upper: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        """One perturbation, uniform in the ball. `lower` and `upper` are that row's box."""
