"""Simple searches that need only the predicted class, and work in every norm and domain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng, per_row
from advfrontier.threats.rowwise import TINY, overwrite_, peak, total


@dataclass
class RandomSamplingState:
    finished: Tensor


@dataclass(frozen=True)
class RandomSampling:
    """Tries noise, corners of the box and blank inputs, until one succeeds."""

    rng: SampleRng

    def init(self, start: Tensor, oracle: Oracle) -> RandomSamplingState:
        return RandomSamplingState(oracle.best.distance.isfinite())

    def step(self, state: RandomSamplingState, oracle: Oracle, index: int) -> None:
        shares = self.rng.uniform(oracle, index, 0)
        if index % 3 == 1:
            shares = (shares < self.rng.uniform(oracle, index, 1, 1)).float()
        elif index % 9 == 2:
            shares = shares[:, :1]
        oracle.margin(torch.lerp(oracle.box.lower, oracle.box.upper, shares))
        state.finished = oracle.best.distance.isfinite()


@dataclass
class SparsificationState:
    delta: Tensor
    share: Tensor
    """Of the changed features, how many a step takes. It follows the rate of success."""


@dataclass(frozen=True)
class Sparsification:
    """Takes back some of a successful change, wholly or in part, wherever it still succeeds."""

    rng: SampleRng

    def init(self, start: Tensor, oracle: Oracle) -> SparsificationState:
        return SparsificationState(start, per_row(start, 0.3))

    def step(self, state: SparsificationState, oracle: Oracle, index: int) -> None:
        norm, magnitude = oracle.norm, state.delta.abs()
        draws, cut = self.rng.uniform(oracle, index, 0), self.rng.uniform(oracle, index, 1, 1)
        count = (state.share * total(magnitude.sign())).ceil_()
        alike = norm.discrete or index % 2
        weight = magnitude.sign() if alike else (magnitude / peak(magnitude).clamp_min_(TINY)).square_()
        chosen = norm.leading(draws.mul_(weight), count)
        if not (norm.discrete or index % 4 == 1):
            chosen.mul_(cut.pow_(1 + index % 3))
        proposal = state.delta * (1 - chosen)
        if not norm.discrete and index % 8 == 0:
            proposal = norm.project_(state.delta.clone(), norm.size(state.delta) * (1 - cut / 2))
        success = oracle.margin(proposal) < 0
        overwrite_(state.delta, proposal, success)
        state.share = (state.share * torch.where(success, 1.3, 0.88)).clamp_(1e-6, 0.5)


@dataclass
class TrimState:
    delta: Tensor
    too_little: Tensor
    """For each feature, the largest move that has failed, or -1."""


@dataclass(frozen=True)
class Trim:
    """First tries to restore a feature, and then bisects it. The widest interval goes next."""

    rng: SampleRng

    def init(self, start: Tensor, oracle: Oracle) -> TrimState:
        return TrimState(oracle.landing(start), torch.full_like(start, -1))

    def step(self, state: TrimState, oracle: Oracle, index: int) -> None:
        magnitude, untried = state.delta.abs(), state.too_little < 0
        interval = magnitude - state.too_little.clamp_min(0)
        interval.mul_(untried | (interval > 1.5 * oracle.domain.grain(interval)))
        gain = interval * untried if oracle.norm.discrete else interval.mul_(magnitude).mul_(1 + 3 * untried)
        feature = gain.mul_(self.rng.uniform(oracle, index, 0)).argmax(1, keepdim=True)
        tried = torch.where(untried, 0, (magnitude + state.too_little) / 2).gather(1, feature)
        proposal = state.delta.scatter(1, feature, tried.copysign(state.delta.gather(1, feature)))
        success = oracle.margin(proposal) < 0
        overwrite_(state.delta, oracle.landing(proposal), success)
        overwrite_(state.too_little, state.too_little.scatter(1, feature, tried), ~success)


@dataclass
class BallSamplingState:
    radius: Tensor


@dataclass(frozen=True)
class BallSampling:
    """Draws changes as large as the start, with any number of features. A step is one query."""

    rng: SampleRng

    def init(self, start: Tensor, oracle: Oracle) -> BallSamplingState:
        return BallSamplingState(oracle.norm.size(start))

    def step(self, state: BallSamplingState, oracle: Oracle, index: int) -> None:
        norm, box = oracle.norm, oracle.box
        count, evenness = self.rng.uniform(oracle, index, 0, 2).split(1, 1)
        room = box.corner(self.rng.normal(oracle, index, 1))
        draws = self.rng.uniform(oracle, index, 2) * (room != 0)
        lengths = self.rng.uniform(oracle, index, 3).pow_((2 * evenness - 0.5).clamp_min_(0))
        if norm.discrete:
            oracle.margin(room * lengths * norm.leading(draws, state.radius.ceil() - 1))
            return
        shares = draws / draws.amax(1, keepdim=True).clamp_min_(TINY)
        delta = lengths.mul_(shares >= 1 - count.sqrt()).mul_(room.sign())
        for _ in range(2):  # the second gives to other features what the box has cut off
            delta = box.clip_(delta.mul_(state.radius / norm.size(delta).clamp_min_(TINY)))
        oracle.margin(delta)
