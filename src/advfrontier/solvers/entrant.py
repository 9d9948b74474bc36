"""What every kind of arm in the race has in common: how it is ranked, smoothed and shaken."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.models.oracle import Loss, Oracle
from advfrontier.solvers import losses
from advfrontier.solvers.solver import per_row
from advfrontier.threats.rowwise import overwrite_

_NOISE_STRIDE = 7919


@dataclass
class Entrant:
    estimate: Tensor
    """Of the distance that the arm would reach. Arms are ranked by it before any has succeeded."""
    anchor: Tensor
    """The perturbation that gave the estimate."""
    target: Tensor
    softness: Tensor
    """Scales the round's smoothing."""
    noise_offset: Tensor
    ceiling: Tensor
    """In l0, only sizes below this are worth finding."""

    @staticmethod
    def newcomer(start: Tensor, oracle: Oracle) -> dict[str, Tensor]:
        """These fields for an arm with no history. The race overwrites what it knows better."""
        assert oracle.targets is not None
        return {
            "estimate": per_row(start, torch.inf),
            "anchor": start.clone(),
            "target": oracle.targets.clone(),
            "softness": per_row(start, 1),
            "noise_offset": torch.zeros_like(oracle.targets),
            "ceiling": per_row(start, torch.inf),
        }

    def consider(self, estimate: Tensor, delta: Tensor, rival: Tensor | None) -> None:
        better = estimate < self.estimate
        self.estimate = torch.minimum(estimate, self.estimate)
        overwrite_(self.anchor, delta, better)
        if rival is not None:
            overwrite_(self.target, rival, better)

    def width(self, smoothing: tuple[float, float] | None, progress: float) -> Tensor | None:
        if smoothing is None:
            return None
        first, last = smoothing
        width: Tensor = self.softness * (first * (last / first) ** progress)
        return width

    def draws(self, noise: Tensor, index: int) -> Tensor:
        """Normal noise for each feature. Each row reads one long sequence at its own offset."""
        windows = noise.unfold(0, self.anchor.shape[1], 1)
        return windows.index_select(0, (self.noise_offset.view(-1) + _NOISE_STRIDE * index) % len(windows))

    def whole_radius(self, radius: Tensor, oracle: Oracle) -> Tensor:
        """The nearest whole number that would be an improvement."""
        known = torch.minimum(oracle.best.distance, self.ceiling)
        return torch.minimum(radius.add(0.5).floor_(), known - 1).clamp_min_(1)


def promised(size: Tensor, shortfall: Tensor) -> Tensor:
    """The distance that Newton's rule promises, discounted in both directions."""
    return size + torch.maximum(1.5 * shortfall, torch.maximum(0.5 * shortfall, -0.3 * size))


def margin_to(own_target: bool) -> Loss:
    return losses.margin if own_target else losses.margin_towards(None)
