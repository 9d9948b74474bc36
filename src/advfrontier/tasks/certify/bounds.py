"""Bounds on a network over a ball, and the largest radius at which they prove a sample's label.

There are interval bounds (Gowal et al. 2018, https://arxiv.org/abs/1810.12715), and the linear bounds of
CROWN (Zhang et al. 2018, https://arxiv.org/abs/1811.00866).

All bounds are on the change from the values at the clean point. Those values are computed in float64, and
biases drop out, so that rounding is relative to the change and not to the values.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from scipy.special import wrightomega
from torch import Tensor

from advfrontier.errors import TimeUpError
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.tasks.certify.layers.curves import Function
from advfrontier.tasks.certify.layers.extraction import Extracted
from advfrontier.tasks.certify.layers.network import INPUT, Affine, Curve, Maximum, Network
from advfrontier.tasks.certify.linearisation import Linearisation, Screen
from advfrontier.tasks.certify.region import Region
from advfrontier.tasks.certify.windows import Patch, Window, cropped, neighbours, pull_back_neurons

_FLOAT32_WIDENING = 1 + 1e-4
"""Hidden neurons are mostly bounded in float32, for speed. The logits are bounded in float64."""
_INTERVAL_WIDENING = 1 + 1e-12
"""A middle and a half-width lose the nearer end of a lopsided interval, as of an exponential, to rounding."""
_INTERVAL_PRECISION, _LINEAR_PRECISION = 1e-4, 3e-3
_SECANT_ATTEMPTS, _MOST_ATTEMPTS = 8, 40
_LONGEST_STEP = math.log(100)
_LINEAR_SHARE = 0.01
"""Up to about this share of a gap, CROWN's bound grows in proportion to the radius."""
_Intervals = Mapping[int, tuple[Tensor, Tensor]]
"""By place: the middle and the half-width of each value's change."""


@dataclass(frozen=True)
class ReluInputs:
    """The inputs of one ReLU: their clean values, and how far they can fall and rise."""

    clean: Tensor
    fall: Tensor
    rise: Tensor

    @property
    def is_unstable(self) -> Tensor:
        """A bound that is NaN settles nothing."""
        return ~((self.clean - self.fall >= 0) | (self.clean + self.rise <= 0))

    @cached_property
    def output_interval(self) -> tuple[Tensor, Tensor]:
        low, high = ((self.clean + move).relu() - self.clean.relu() for move in (-self.fall, self.rise))
        return (high + low) / 2, (high - low) / 2

    @cached_property
    def lines(self) -> Tensor:
        """The slope and offset of the line below each change in the output, and what the line above adds.

        Below is 0 or the identity, whichever leaves less area. Above is the chord.
        """
        low, high, output = self.clean - self.fall, self.clean + self.rise, self.clean.relu()
        below = ((low >= 0) | (high > -low)).double()
        above = (high / (high - low)).where(self.is_unstable, below)
        under = below * self.clean - output
        over = (above * self.fall - output).where(self.is_unstable, 0)
        return torch.stack([below, under, above - below, over - under])

    @property
    def errors(self) -> Tensor:
        """How far each input can pass the kink."""
        return torch.where(self.clean > 0, self.fall - self.clean, self.clean + self.rise).clamp_min(0)

    @cached_property
    def _float32_lines(self) -> Tensor:
        return self.lines.float()

    def pull_back(self, rows: Tensor, total: Tensor, window: Window | None = None) -> Tensor:
        """Coefficients on the inputs that bound those on the outputs from above, with `total`'s gain."""
        lines = self._float32_lines if rows.dtype == torch.float32 else self.lines
        slope, offset, more_slope, more_offset = cropped(lines, window)
        positive = rows.clamp_min(0)
        total.addmv_(rows, offset).addmv_(positive, more_offset)
        return positive.mul_(more_slope).addcmul_(rows, slope)


@dataclass(frozen=True)
class CurveInputs:
    """The same for a curve. All three are flat, and have `function.arity` values for each output."""

    clean: Tensor
    fall: Tensor
    rise: Tensor
    function: Function

    @property
    def is_unstable(self) -> Tensor:
        """Any input that can move is worth a tighter bound."""
        return self.fall + self.rise != 0

    @property
    def box(self) -> tuple[Tensor, Tensor]:
        arity = self.function.arity
        return (self.clean - self.fall).view(arity, -1), (self.clean + self.rise).view(arity, -1)

    @cached_property
    def output(self) -> Tensor:
        return self.function(self.clean.view(self.function.arity, -1))

    @cached_property
    def output_interval(self) -> tuple[Tensor, Tensor]:
        low, high = (end - self.output for end in self.function.interval(*self.box))
        return (high + low) / 2, (high - low) / 2 * _INTERVAL_WIDENING

    @cached_property
    def lines(self) -> Tensor:
        """`[2, arity + 1, size]`: slopes and offset of the planes below and above each output's change."""
        planes = self.function.planes(*self.box)[:, 1].clone()
        planes[:, -1] += (planes[:, :-1] * self.clean.view(self.function.arity, -1)).sum(1) - self.output
        return planes

    def pull_back(self, rows: Tensor, total: Tensor, window: Window | None = None) -> Tensor:
        below, above = cropped(self.lines, window).to(rows.dtype).unbind()
        negative, positive = rows.clamp_max(0), rows.clamp_min(0)
        total.addmv_(negative, below[-1]).addmv_(positive, above[-1])
        return (negative[:, None] * below[:-1]).addcmul_(positive[:, None], above[:-1]).flatten(1)


@dataclass(frozen=True)
class Bounds:
    """What is known of every nonlinear node's input over a region."""

    network: Network
    region: Region
    layers: dict[int, ReluInputs | CurveInputs]
    """By the place of each ReLU and curve."""
    is_linear: bool

    def largest(self, place: int, rows: Tensor) -> Tensor:
        """For each row, an upper bound on its product with the change in a node."""
        total = rows.new_zeros(len(rows))

        def at_nonlinear(node: int, own: Tensor) -> Tensor | None:
            if self.is_linear:
                return self.layers[node].pull_back(own, total)
            middle, half = self.layers[node].output_interval
            total.add_(own @ middle + own.abs() @ half)
            return None

        return self.region.largest(self.network.pull_back(place, rows, at_nonlinear)).add_(total)

    def _largest_moves(self, place: int, neurons: Tensor, signs: Tensor) -> tuple[Tensor, int]:
        """How far each neuron can move in its direction, and how many values were pulled back for that."""
        total, region, work = torch.zeros_like(signs), self.region, []

        def at_nonlinear(node: int, own: Patch) -> Tensor:
            work.append(own.rows.numel())
            return self.layers[node].pull_back(own.rows, total, own.window)

        patch = pull_back_neurons(self.network, place, neurons, signs, at_nonlinear)
        if (window := patch.window) is not None:
            scale, fall, rise = map(window.of, (region.scale, region.fall, region.rise))
            region = replace(region, scale=scale, fall=fall, rise=rise)
        return region.largest(patch.rows.contiguous()).add_(total).double().abs(), sum(work)

    def refine(self, place: int, layer: ReluInputs | CurveInputs, deadline: Deadline = NO_DEADLINE) -> int:
        """First towards the kink, then the other way for those still unstable. Returns the work."""
        originals = self.network.originals(place) if isinstance(layer, CurveInputs) else None
        all_work = 0
        for towards in (1, -1):
            unstable = layer.is_unstable.nonzero()[:, 0]
            unstable = unstable if originals is None else originals[unstable].unique()
            for neurons in neighbours(self.network, place, unstable):
                deadline.check()
                signs = torch.where(layer.clean[neurons] > 0, -towards, towards)
                moves, work = self._largest_moves(place, neurons, signs.to(self.network.hidden_dtype))
                all_work += work
                for limits, chosen in ((layer.rise, signs > 0), (layer.fall, signs < 0)):
                    limits[neurons[chosen]] = limits[neurons[chosen]].fmin(moves[chosen] * _FLOAT32_WIDENING)
        if originals is not None:
            for limits in (layer.fall, layer.rise):
                limits.copy_(limits.fmin(limits[originals]))
        return all_work


def first_layer_reach(network: Network, norm: str, scale: Tensor) -> dict[int, Tensor]:
    """How far each neuron of a first layer moves for a change of size 1. In linf, intervals say as much."""
    if norm == "linf":
        return {}
    reach = {place: torch.zeros(network.nodes[place].size).double() for place in network.first_layers}
    for place, norms in reach.items():
        for neurons in neighbours(network, place, torch.arange(len(norms))):
            patch = pull_back_neurons(
                network, place, neurons, norms.new_ones(len(neurons)), lambda _, own: own.rows
            )
            weights = patch.rows * cropped(scale, patch.window)
            norms[neurons] = weights.abs().amax(1) if norm == "l1" else weights.norm(dim=1)
    return reach


@contextmanager
def full_precision() -> Iterator[None]:
    """A model's file may have allowed torch to multiply float32 in bfloat16 or TF32."""
    backends: Any = torch.backends
    kernels = backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul
    earlier = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield
    finally:
        for kernel, precision in zip(kernels, earlier, strict=True):
            kernel.fp32_precision = precision


def _interval(node: Affine, intervals: _Intervals) -> tuple[Tensor, Tensor]:
    middle = half = torch.zeros(node.size, dtype=torch.float64)
    for source, linear in node.terms:
        middle = middle + linear(intervals[source][0][None])[0]
        half = half + linear(intervals[source][1][None], absolute=True)[0]
    return middle, half


class Claim:
    """That no other class comes within rounding of the label's logit, near one point.

    `reach` is from `first_layer_reach`.
    """

    def __init__(
        self, model: Extracted, point: Tensor, label: int, region: Region, reach: Mapping[int, Tensor]
    ) -> None:
        self.network, self.region, self._reach = model.network, region, reach
        self.clean = {place: values[0] for place, values in self.network.values(point[None]).items()}
        logits = self.clean[self.network.output]
        others = torch.tensor([other for other in range(len(logits)) if other != label])
        self.rivals = self.network.unit_rows(self.network.output, others, torch.float64)
        self.rivals[:, label] = -1
        self.allowance = model.allowance(logits)
        self.gaps = logits[label] - logits[others] - self.allowance
        """How far each rival may gain on the label."""
        self._linearisation = Linearisation(self.network, self.clean, region)

    def bounds(
        self, radius: float, is_linear: bool, wider: Bounds | None = None, deadline: Deadline = NO_DEADLINE
    ) -> Bounds:
        """Layer by layer. Bounds for a `wider` region hold too, and spare work. May raise `TimeUpError`."""
        bounds = Bounds(self.network, self.region.within(radius), {}, is_linear)
        intervals = {INPUT: bounds.region.interval}
        has_curves = len(self.network.nonlinear) > len(self.network.relus)
        screen = None if has_curves or not is_linear else Screen(self._linearisation, radius, deadline)
        for place, node in self.network.nodes.items():
            if not isinstance(node, Affine):
                deadline.check()
                middle, half = intervals[node.source]
                fall, rise = (half - middle).abs(), (half + middle).abs()
                if (reach := self._reach.get(node.source)) is not None:
                    fall, rise = fall.fmin(reach * radius), rise.fmin(reach * radius)
                if wider:
                    fall, rise = fall.fmin(wider.layers[place].fall), rise.fmin(wider.layers[place].rise)
                known = self.clean[node.source], fall, rise
                layer = CurveInputs(*known, node.function) if isinstance(node, Curve) else ReluInputs(*known)
                if screen and isinstance(layer, ReluInputs):
                    if screen.is_worthwhile(int(layer.is_unstable.sum())):
                        for limits, screened in zip((fall, rise), screen.limits(place), strict=True):
                            limits.copy_(limits.fmin(screened * _FLOAT32_WIDENING))
                    candidates = int(layer.is_unstable.sum())
                    work = bounds.refine(node.source, layer, deadline)
                    screen.note(place, layer.errors, candidates, work)
                elif is_linear:
                    bounds.refine(node.source, layer, deadline)
                bounds.layers[place], intervals[place] = layer, layer.output_interval
            elif isinstance(node, Maximum):
                intervals[place] = self._interval_of_maximum(place, node, intervals)
            elif place != INPUT:
                intervals[place] = _interval(node, intervals)
        return bounds

    def _interval_of_maximum(self, place: int, node: Maximum, intervals: _Intervals) -> tuple[Tensor, Tensor]:
        clean = {source: self.clean[source][None] for source in (INPUT, *node.sources)}
        ends = []
        for operand in node.operands:
            middle, half = _interval(operand, intervals)
            ends.append(operand.value(clean) - self.clean[place] + middle + torch.stack([-half, half]))
        middle, half = _interval(node, intervals)
        low, high = torch.maximum(*ends)
        low, high = low.maximum(middle - half), high.minimum(middle + half)
        return (high + low) / 2, (high - low).abs() / 2

    def gap_shares(self, bounds: Bounds) -> Tensor:
        """The share of its gap that each rival could close. Below 1 is a proof."""
        chunks = self.network.chunks(len(self.rivals))
        gains = torch.cat([bounds.largest(self.network.output, self.rivals[chunk]) for chunk in chunks])
        return (gains / self.gaps).nan_to_num(math.inf, math.inf, math.inf)


def certified_radius(claim: Claim, is_linear: bool, deadline: Deadline = NO_DEADLINE) -> float:
    """The largest radius that intervals prove or, if `is_linear`, that CROWN proves, by the deadline."""
    proved, widest = [0.0], claim.region.widest
    if (claim.gaps > 0).all() and widest:
        with suppress(TimeUpError):
            for radius in _search(claim, False, 1e-3 * widest, deadline):
                proved.append(radius)
            if is_linear and max(proved) < widest:
                for radius in _search(claim, True, 2 * max(proved) or 1e-9 * widest, deadline):
                    proved.append(radius)
    return max(proved)


def _search(claim: Claim, is_linear: bool, radius: float, deadline: Deadline) -> Iterator[float]:
    """Yields each radius at which the bounds were computed, and held."""
    widest, precision = claim.region.widest, _LINEAR_PRECISION if is_linear else _INTERVAL_PRECISION
    proved, failed, radius = 0.0, math.inf, min(radius, widest)
    wider, last = None, None
    for attempt in range(_MOST_ATTEMPTS):
        bounds = claim.bounds(radius, is_linear, wider, deadline)
        share = float(claim.gap_shares(bounds).max().clamp(1e-100, 1e100))
        if share < 1:
            yield (proved := radius)
        else:
            failed, wider = radius, bounds
        step, last = _step(radius, share, last), (radius, share)
        is_near = 1 - 2 * precision < share < 1 and step < precision
        if is_near or proved >= min(widest, failed * (1 - precision)):
            break
        longest = max(_LONGEST_STEP, math.log(_LINEAR_SHARE / share)) if is_linear else _LONGEST_STEP
        radius *= math.exp(min(max(step - precision / 3, -_LONGEST_STEP), longest))
        radius = min(max(radius, proved * (1 + precision / 2)), widest)
        is_stalled = attempt >= _SECANT_ATTEMPTS and proved and failed < math.inf
        if radius >= failed or is_stalled:
            radius = math.sqrt(proved * failed) or failed / 2


def _step(radius: float, share: float, last: tuple[float, float] | None) -> float:
    """The logarithm of the factor on the radius that should bring the largest of `gap_shares` to 1.

    As neurons turn unstable, the share grows about as `r * exp(b * r)`. Where the box slows it, as a power.
    """
    if last is None or last[0] == radius:
        return -math.log(share) / 1.5
    span = math.log(radius / last[0])
    power = math.log(share / last[1]) / span
    if power <= 1:
        return -math.log(share) / max(power, 1e-3)
    growth = (power - 1) * span * radius / (radius - last[0])
    return math.log(wrightomega(math.log(growth / share) + growth) / growth)
