"""The boundary to one class as a plane, learnt from the side on which each query falls. Labels are enough.

The belief about the plane is a diagonal Gaussian, updated by assumed density filtering. Every
query lies on the mean plane, and so halves the belief. Queries vary most in the features on which the nearest
points of planes drawn from the belief disagree, which suits them to the norm and the box. The anchor around
which they are made drifts to the nearest point of the mean plane, and old answers fade, so that the plane
follows a curved boundary.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, geometric
from advfrontier.threats.rowwise import TINY, length, total

_AIM_EVERY = 6
_PRIOR = 2.0
"""The normal's first variance, summed over the features."""
_FADING = (0.3, 0.005)
"""What that sum regains in as many queries as there are features, at the first step and at the last."""
_SPREAD = (1.0, 0.1)
"""A query's distance from the anchor, over the anchor's from the clean input."""
_DRIFT = (1.5, 0.3)
"""How fast the anchor follows the plane, in the same time."""


@dataclass
class PlaneBelief:
    anchor: Tensor
    centre: Tensor
    """The mean of the recent queries. The plane is `<normal, delta - centre> + offset = 0`."""
    normal: Tensor
    """Of length 1, and pointing to the target class."""
    variance: Tensor
    offset: Tensor
    offset_variance: Tensor
    disagreement: Tensor
    """For each feature, the mean square distance from the anchor to the nearest points of drawn planes."""
    aim: Tensor
    """The nearest point of the mean plane."""


@dataclass(frozen=True)
class CuttingPlanes:
    """Needs a target for each row, and a start near the boundary. A step is one query."""

    steps: int
    rng: SampleRng
    features: int
    """How many can move."""

    def init(self, start: Tensor, oracle: Oracle) -> PlaneBelief:
        free, size = oracle.box.reach().sign_(), length(start).clamp_min_(1e-15)
        return PlaneBelief(
            anchor=start.clone(),
            centre=start.clone(),
            normal=start / size,
            variance=free * (_PRIOR / self.features),
            offset=torch.zeros_like(size),
            offset_variance=(0.01 * size).square(),
            disagreement=free * size.square() / self.features,
            aim=start.clone(),
        )

    def step(self, state: PlaneBelief, oracle: Oracle, index: int) -> None:
        assert oracle.targets is not None
        if index % _AIM_EVERY == 0:
            self._move_anchor(state, oracle, index)
        tries_sparser = oracle.norm.discrete and index % _AIM_EVERY == _AIM_EVERY - 1
        delta = (self._sparser if tries_sparser else self._on_mean_plane)(state, oracle, index)
        margins = oracle.class_margins(delta)
        margin, least = margins.gather(1, oracle.targets), margins.amin(1, keepdim=True)
        # A label of a third class says nothing about this plane.
        side = -margin.sign() * ((least >= 0) | (margin != margins.gather(1, oracle.labels)))
        self._cut(state, delta, side)

    def _move_anchor(self, state: PlaneBelief, oracle: Oracle, index: int) -> None:
        share = _AIM_EVERY / (self.features + _AIM_EVERY)
        scale = length(state.normal).clamp_min_(TINY)
        fade = geometric(*_FADING, index / self.steps) * share / self.features
        state.normal, state.offset = state.normal / scale, state.offset / scale
        variance = state.variance / scale.square() + fade * state.variance.sign()
        state.variance = variance.clamp_max_(4 * _PRIOR / self.features)
        state.offset_variance = state.offset_variance / scale.square()

        def nearest(normal: Tensor) -> Tensor:
            least = 0.2 * total(normal * state.anchor).abs_()  # the clean input is known to fall short
            gap = (total(normal * state.centre) - state.offset).maximum(least)
            return oracle.norm.step_to_plane(normal, gap, oracle.box)

        state.aim = nearest(state.normal)
        drawn = nearest(state.normal + state.variance.sqrt() * self.rng.normal(oracle, index, 1))
        state.disagreement.lerp_((drawn - state.aim).square_(), min(share, 0.2))
        state.anchor = state.anchor.lerp(state.aim, min(share * geometric(*_DRIFT, index / self.steps), 0.5))

    def _sparser(self, state: PlaneBelief, oracle: Oracle, index: int) -> Tensor:
        """For l0: the most that a drawn plane gains from one feature less than the best point has."""
        normal = state.normal + state.variance.sqrt() * self.rng.normal(oracle, index, 1)
        corner = oracle.box.corner(normal)
        count = oracle.best.distance.clamp_max(self.features) - 1
        return oracle.landing(corner * oracle.norm.leading(normal * corner, count))

    def _on_mean_plane(self, state: PlaneBelief, oracle: Oracle, index: int) -> Tensor:
        """A random point near the anchor, brought to the mean plane within the box."""
        weights = state.disagreement / total(state.disagreement).clamp_min_(TINY)
        weights = weights.add_(0.1 / self.features).sqrt_()
        spread = weights.mul_(geometric(*_SPREAD, index / self.steps) * length(state.anchor))
        if oracle.domain.is_discrete:
            spread = spread.maximum(0.3 * oracle.domain.grain(spread))
        delta = oracle.box.clip_(torch.addcmul(state.anchor, spread, self.rng.normal(oracle, index, 0)))
        for _ in range(2):
            height = total(state.normal * (delta - state.centre)) + state.offset
            way = state.normal * -height.sign()
            way.mul_(torch.where(way > 0, delta < oracle.box.upper, delta > oracle.box.lower)).mul_(spread)
            rise = total(way * state.normal).abs_().clamp_min_(1e-15)
            delta = oracle.box.clip_(delta.addcmul_(way, height.abs_() / rise))
        return oracle.landing(delta) if oracle.domain.is_discrete else delta

    def _cut(self, state: PlaneBelief, delta: Tensor, side: Tensor) -> None:
        """Match the moments of the belief's half on `side`. A side of 0 changes nothing."""
        lever = delta - state.centre
        pull = state.variance * lever
        spread = total(pull * lever)
        deviation = (1.05 * spread + state.offset_variance).sqrt_().clamp_min_(1e-15)
        height = total(state.normal * lever) + state.offset
        score = (side * height / deviation).clamp_(-2, 5)
        hazard = (-score.square() / 2).exp_() / (math.sqrt(2 * math.pi) * torch.special.ndtr(score))
        gain, loss = side * hazard / deviation, side.abs() * hazard * (hazard + score) / deviation.square()
        state.normal.addcmul_(pull, gain)
        state.variance.addcmul_(pull.square_(), loss, value=-1)
        state.offset.addcmul_(state.offset_variance, gain)
        # A curved boundary does not keep to one offset.
        state.offset_variance = state.offset_variance * (1 - state.offset_variance * loss) + 0.02 * spread
        state.offset.add_(total(state.normal * lever), alpha=0.05)
        state.centre.add_(lever, alpha=0.05)
