"""Each sample's arms between rounds, best first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.threats.rowwise import TINY

_SAME_PLACE = 0.95
"""The cosine above which two arms with one target count as one."""


@dataclass
class Standings:
    """Tensors of shape `[samples, arms, ...]`. A place that is empty has an infinite estimate."""

    estimate: Tensor
    anchor: Tensor
    target: Tensor
    softness: Tensor
    offset: Tensor
    """Of a view's margin from the model's."""

    def picked(self, places: Tensor) -> "Standings":
        """The arms at `places`, which has shape `[samples, arms]`."""
        samples = torch.arange(len(places), device=places.device)[:, None]
        return Standings(**{name: values[samples, places] for name, values in vars(self).items()})

    def joined(self, other: "Standings") -> "Standings":
        return Standings(
            **{name: torch.cat([mine, getattr(other, name)], 1) for name, mine in vars(self).items()}
        )

    def where(self, samples: Tensor, other: "Standings") -> "Standings":
        """These arms for the marked samples, and the other's for the rest."""
        marked = samples.view(-1, 1, 1)
        return Standings(
            **{name: mine.where(marked, getattr(other, name)) for name, mine in vars(self).items()}
        )

    def ranked(self, most: int) -> "Standings":
        """The best so many, after striking out each arm that has arrived where a better one is."""
        by_estimate = self.picked(self.estimate[..., 0].argsort(dim=1, stable=True))
        products = by_estimate.anchor @ by_estimate.anchor.mT
        lengths = products.diagonal(dim1=1, dim2=2).sqrt()
        cosines = products / (lengths[:, :, None] * lengths[:, None, :]).clamp_min(TINY)
        alike = (cosines > _SAME_PLACE) & (by_estimate.target == by_estimate.target.mT)
        by_estimate.estimate.masked_fill_(alike.tril(-1).any(2, keepdim=True), torch.inf)
        return by_estimate.picked(by_estimate.estimate[..., 0].argsort(dim=1, stable=True)[:, :most])

    def contenders(self, within: float, one_for_each_target: bool) -> tuple[Tensor, Tensor]:
        """The places of the arms within this multiple of the leader's estimate, and how many there are."""
        out = ~(self.estimate <= within * self.estimate[:, :1]) | self.estimate.isinf()
        if one_for_each_target:
            out |= (self.target == self.target.mT).tril(-1).any(2, keepdim=True)
        return out[..., 0].int().argsort(dim=1, stable=True), (~out).sum(1).clamp_min_(1)
