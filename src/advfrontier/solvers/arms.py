"""The arms of the race: short descents along the decision boundary that can tell how well they are doing.

An arm of the race: a short descent along the decision boundary that can tell how well it is doing.

The radius follows Newton's rule, so the arm stays near the boundary from its first steps. The same rule
gives an estimate of the distance that it would reach.

An arm of the race in l0 that learns what each feature is worth by trying it.

The gradient at a feature's clean value says little about a jump to the box's edge, and in a deep network
almost nothing. The gradient half-way there says much (the midpoint rule), and one backward pass gives it
for dozens of features at once. A step is one such probe, then a forward pass on the features that lead.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advfrontier.solvers import losses
from advfrontier.solvers.oracle import Loss, Oracle, Reply
from advfrontier.solvers.solver import cosine, per_row
from advfrontier.threats.rowwise import TINY, length, may_hold, overwrite_, peak, total

_FIRST_SHARE = 0.15


@dataclass
class Motion:
    delta: Tensor
    momentum: Tensor
    memory: Tensor
    """Whatever else the norm's move carries from step to step."""


class Order(NamedTuple):
    """What one step is to do."""

    radius: Tensor
    stride: Tensor
    noise: Tensor | None
    """Normal noise for each feature, already scaled by how much the arm wants."""
    step: int


class Move(ABC):
    least_change: ClassVar[float] = 0.01
    """Of the radius, at a stride of 1. Newton's rule alone can close in on the boundary and never cross."""
    needs_noise: ClassVar[bool] = False
    """Whether noise goes on after an arm has stopped exploring."""

    def memory(self, start: Tensor) -> Tensor:
        return torch.zeros_like(start[:, :1])

    def first_radius(self, diameter: Tensor) -> Tensor:
        """A cap on the first step. Where a model is flat, Newton's rule would overshoot many times over."""
        return diameter * (_FIRST_SHARE / 4)

    @abstractmethod
    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        """How fast the margin falls as the radius grows. Features at the box's edge cannot help."""

    @abstractmethod
    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        """Update `motion`. `ascent` is the direction in which the margin falls, and may be overwritten."""


def _unblocked(delta: Tensor, ascent: Tensor, oracle: Oracle) -> Tensor:
    """`ascent`, without the features that it pushes against the box."""
    corner = oracle.box.corner(ascent)
    return torch.ne(corner, delta, out=corner).mul_(ascent)


def _gain_per_size(delta: Tensor, ascent: Tensor, reply: Reply) -> Tensor:
    return total((ascent * delta).abs_()) / reply.size.clamp_min(TINY)


def _growth(order: Order, reply: Reply) -> Tensor:
    return torch.where(reply.size > 0, order.radius / reply.size, 0)


class LinfMove(Move):
    """Adam's step, in which every feature moves about as far."""

    def memory(self, start: Tensor) -> Tensor:
        return torch.zeros_like(start)

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        room = oracle.box.corner(ascent).abs_()
        return total(torch.gt(room, reply.size, out=room).mul_(ascent).abs_())

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        motion.momentum.lerp_(ascent.div_(reply.gradient_norm.clamp_min(TINY)), 0.5)
        motion.memory.lerp_(ascent.square_().add_(1e-24), 0.1)
        direction = torch.rsqrt(motion.memory, out=ascent).mul_(motion.momentum)
        unbias = (1 - 0.9 ** (order.step + 1)) ** 0.5
        if order.noise is not None:
            direction.add_(order.noise, alpha=1 / unbias)
        motion.delta.mul_(_growth(order, reply)).addcmul_(
            direction, order.stride * order.radius, value=unbias
        )
        motion.delta = oracle.norm.confine_(motion.delta, order.radius, oracle.box)


class L2Move(Move):
    """A step along the gradient, then back onto the sphere."""

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        return length(_unblocked(delta, ascent, oracle))

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        motion.momentum.lerp_(ascent.div_(torch.maximum(slope, 1e-3 * reply.gradient_norm)), 0.75)
        stride = order.stride * order.radius
        delta = motion.delta.addcmul_(motion.momentum, stride)
        if order.noise is not None:
            delta.addcmul_(order.noise, stride, value=delta.shape[1] ** -0.5)
        for _ in range(2):  # the second makes up for what the box took from the first
            oracle.box.clip_(delta).mul_(order.radius / length(delta).clamp_min_(1e-20))
        oracle.box.clip_(delta)


class _SparseMove(Move):
    def first_radius(self, diameter: Tensor) -> Tensor:
        return diameter.sqrt() * _FIRST_SHARE


class L1Move(_SparseMove):
    """A projected gradient step, scaled so that a feature at the margin of the support moves by a stride."""

    least_change = 0.05

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        adding, held = peak(_unblocked(delta, ascent, oracle).abs_()), _gain_per_size(delta, ascent, reply)
        return torch.where(reply.size == 0, adding, torch.where(reply.loss > 0, adding.minimum(held), held))

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        direction = motion.momentum.lerp_(ascent.div_(reply.gradient_norm.clamp_min(TINY)), 0.5)
        if order.noise is not None:
            direction = order.noise.exp_().mul_(direction)
        unit = _gain_per_size(motion.delta, direction, reply)
        unit = torch.maximum(unit, peak(_unblocked(motion.delta, direction, oracle).abs_()) / 2)
        stride = order.stride * order.radius.clamp_max(1) / unit.clamp_min_(1e-12)
        motion.delta.mul_(_growth(order, reply).clamp_min_(1)).addcmul_(direction, stride)
        motion.delta = oracle.norm.confine_(motion.delta, order.radius, oracle.box, motion.memory)


class L0Move(_SparseMove):
    """Changes the features whose averaged gradient promises most. Noise breaks the cycles of that rule."""

    least_change = 0.0
    needs_noise = True

    def slope(self, delta: Tensor, ascent: Tensor, reply: Reply, oracle: Oracle) -> Tensor:
        held = _gain_per_size(delta, ascent, reply)
        return torch.where(
            reply.size == 0, oracle.norm.best_single(oracle.box.corner(ascent).mul_(ascent)), held
        )

    def take(
        self, motion: Motion, ascent: Tensor, slope: Tensor, reply: Reply, order: Order, oracle: Oracle
    ) -> None:
        direction = motion.momentum.lerp_(ascent.div_(reply.gradient_norm.clamp_min(TINY)), 0.18)
        values = oracle.box.corner(direction)
        # A new feature goes to the box's edge. One that stays may back off, since the edge can overshoot.
        nudged = oracle.box.clip_(ascent.sign_().mul_(0.15).add_(motion.delta))
        values.lerp_(nudged, motion.delta.mul_(values).gt_(0))
        promise = torch.mul(values, direction, out=nudged).abs_()
        if order.noise is not None:  # the fewer the features, the more of them are worth a try
            promise.addcmul_(promise, order.noise.mul_(order.radius.rsqrt()))
        motion.delta = values.mul_(oracle.norm.leading(promise, order.radius))


MOVES: dict[str, Move] = {"l0": L0Move(), "l1": L1Move(), "l2": L2Move(), "linf": LinfMove()}


_NOISE_STRIDE = 7919


@dataclass
class Candidate:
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


_PAST_A_FAILURE = 1.1


@dataclass
class DescentState(Motion, Candidate):
    boldness: Tensor
    """Scales the round's stride."""
    noisiness: Tensor
    detour_from: Tensor
    detour_to: Tensor
    """While the arm explores, its radius goes from one to the other. 0 leaves it to Newton's rule."""


@dataclass(frozen=True)
class Arm:
    move: Move
    steps: int
    strides: tuple[float, float]
    smoothing: tuple[float, float] | None
    exploring_share: float
    """Of the steps. While it explores, an arm keeps to its own target and radius, and follows its noise."""
    noise: Tensor | None
    guided: bool = False

    def init(self, start: Tensor, oracle: Oracle) -> DescentState:
        return DescentState(
            **Candidate.newcomer(start, oracle),
            delta=start,
            momentum=torch.zeros_like(start),
            memory=self.move.memory(start),
            boldness=per_row(start, 1),
            noisiness=per_row(start, 0),
            detour_from=per_row(start, 0),
            detour_to=per_row(start, 0),
        )

    def step(self, state: DescentState, oracle: Oracle, index: int) -> None:
        progress = index / max(self.steps - 1, 1)
        exploring = max(0.0, 1 - progress / self.exploring_share) if self.exploring_share else 0.0
        guided = self.guided or exploring > 0
        reply = oracle.query(state.delta, margin_to(guided), state.width(self.smoothing, progress))
        ascent = reply.gradient.neg_()
        slope = self.move.slope(state.delta, ascent, reply, oracle).clamp_min_(1e-20)
        shortfall = reply.loss / slope
        if reply.refuted is not None:  # what the view promised up to this size was not so
            least = torch.minimum(_PAST_A_FAILURE * reply.size, oracle.best.distance)
            state.estimate = torch.where(reply.refuted, state.estimate.maximum(least), state.estimate)
        state.consider(_estimate(reply, shortfall), state.delta, None if guided else reply.rival)

        stride = state.boldness * cosine(*self.strides, progress)
        radius = self._next_radius(state, reply, shortfall, stride, oracle)
        if exploring:
            detour = state.detour_to * (state.detour_from / state.detour_to) ** exploring
            radius = torch.where(state.detour_to > 0, detour, radius)
        radius = torch.minimum(radius, oracle.diameter)
        order = Order(radius, stride, self._noise(state, index, progress, exploring), index)
        self.move.take(state, ascent, slope, reply, order, oracle)

    def _next_radius(
        self, state: DescentState, reply: Reply, shortfall: Tensor, stride: Tensor, oracle: Oracle
    ) -> Tensor:
        size = reply.size
        change = torch.addcmul(0.7 * shortfall, stride * size, shortfall.sign(), value=self.move.least_change)
        radius = size + change.clamp_(-0.3 * size, size)
        if may_hold(at_clean := size == 0):
            radius = torch.where(at_clean, shortfall.minimum(self.move.first_radius(oracle.diameter)), radius)
        return state.whole_radius(radius, oracle) if oracle.norm.discrete else radius.clamp_min_(1e-12)

    def _noise(self, state: DescentState, index: int, progress: float, exploring: float) -> Tensor | None:
        amount = 1 - progress / 2 if self.move.needs_noise else exploring
        if self.noise is None or not amount:
            return None
        return state.draws(self.noise, index).mul_(state.noisiness * amount)


def _estimate(reply: Reply, shortfall: Tensor) -> Tensor:
    estimate = promised(reply.size, shortfall)
    estimate = torch.where(reply.success, torch.minimum(estimate, reply.size), estimate)
    return torch.where(
        reply.size == 0, 100 * estimate, estimate
    )  # a promise made so far off is a last resort


QUERIES_PER_PROBE = 3

_CANDIDATES = 24
_DOUBTED_SHARE = 0.35
_MEMORY = 0.97
_LEAST_SLOPE = 1e-12


@dataclass
class ProberState(Candidate):
    slopes: Tensor
    """By how much the margin falls for each unit that a feature rises, on its way to the edge."""
    visits: Tensor
    """How often each feature has been probed lately."""
    radius: Tensor
    lean: Tensor
    """Sends a feature that has no slope at all to its farther edge."""


@dataclass(frozen=True)
class Prober:
    steps: int
    smoothing: tuple[float, float] | None
    noise: Tensor
    guided: bool = False

    def init(self, start: Tensor, oracle: Oracle) -> ProberState:
        return ProberState(
            **Candidate.newcomer(start, oracle),
            slopes=start.sign().mul_(_LEAST_SLOPE),
            visits=torch.zeros_like(start),
            radius=oracle.norm.size(start),
            lean=(oracle.box.upper + oracle.box.lower).add_(1e-3).mul_(_LEAST_SLOPE / 100),
        )

    def step(self, state: ProberState, oracle: Oracle, index: int) -> None:
        count = state.whole_radius(state.radius, oracle)
        rival = self._probe(state, count, oracle, index)

        moves = oracle.box.corner(state.slopes)
        worth = state.slopes * moves
        chosen = oracle.norm.leading(
            worth.addcmul(worth, state.draws(self.noise, 2 * index + 1), value=0.2), count
        )
        shortfall = oracle.margin(moves.mul_(chosen)) / _mean_of(worth, chosen, count)
        state.consider(promised(count, shortfall), moves, None if self.guided else rival)
        state.radius = (count + (0.7 * shortfall).clamp_(-0.3 * count, count)).minimum(oracle.diameter)

    def _probe(self, state: ProberState, count: Tensor, oracle: Oracle, index: int) -> Tensor:
        """Keep most of the leading features, and move the rest and some candidates half-way."""
        moves, draws = oracle.box.corner(state.slopes + state.lean), state.draws(self.noise, 2 * index)
        worth = state.slopes * moves
        leading = oracle.norm.leading(worth, count)
        typical = _mean_of(worth, leading, count)
        doubted = _DOUBTED_SHARE + 0.5 / count if index else torch.ones_like(count)
        kept = torch.gt(draws, torch.special.ndtri(doubted), out=torch.empty_like(draws)).mul_(leading)

        # What a gradient misses grows with the square of the move. A feature just probed can wait.
        hope = draws.add_(1).mul_(typical / 2).mul_(moves.square()).add_(worth).div_(3 * state.visits + 1)
        loose = 1 - kept
        priority = hope.addcmul_(leading, typical, value=1e3).mul_(loose)
        probed = oracle.norm.leading(priority, _CANDIDATES + count * doubted)
        width = state.width(self.smoothing, index / max(self.steps - 1, 1))
        reply = oracle.query(kept.add_(probed, alpha=0.5).mul_(moves), margin_to(self.guided), width)

        # A probe replaces a guess and is averaged with a measurement. Other gradients only nudge either.
        guessed = torch.lt(state.visits, 0.01, out=worth)
        nudge = (guessed * (max(0.3, 1 / (index + 1)) - 0.08)).add_(0.08).mul_(loose)
        state.slopes.lerp_(reply.gradient.neg_(), nudge.lerp_(guessed.add_(1).div_(2), probed))
        state.visits.mul_(_MEMORY).add_(probed)
        return reply.rival


def _mean_of(worth: Tensor, mask: Tensor, count: Tensor) -> Tensor:
    return total(worth * mask).div_(count).clamp_min_(_LEAST_SLOPE / 10)
