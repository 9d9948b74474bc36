"""The nonlinear functions other than ReLU, with their intervals and the planes that bound them over a box.

Boxes are float64 `[arity, ...]`. Where a function has a pole in the box, or might overflow, its bounds are
NaN, which proves nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGEST = 1e30
"""Of a function's inputs and outputs, well short of where the model's own float32 overflows."""
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_HULL_POINTS, _BISECTIONS = 12, 11
_CHUNK_BOXES = 1 << 12


class Function(Protocol):
    """Elementwise, from `[arity, ...]` to `[...]`."""

    @property
    def arity(self) -> int: ...

    @property
    def is_steep(self) -> bool:
        """Whether its slopes are unbounded, so that float32 may not hold their products."""

    def __call__(self, inputs: Tensor) -> Tensor: ...

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]: ...

    def planes(self, low: Tensor, high: Tensor) -> Tensor:
        """`[2, 3, arity + 1, ...]`: below and above; three choices; the slopes and then the offset.

        Each choice holds over the whole box. The middle one leaves the least room, and the others are
        tightest at opposite ends of the box.
        """


def _or_nan(bounds: Tensor, largest: float, *values: Tensor) -> Tensor:
    return bounds.where(torch.stack(values).abs().amax(0) <= largest, torch.nan)


class Product:
    """Its planes are the two of McCormick (1976) on each side, and their mean."""

    arity, is_steep = 2, True

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        corners = torch.stack([first[0] * second[1] for first in (low, high) for second in (low, high)])
        ends = corners.amin(0), corners.amax(0)
        least, most = _or_nan(torch.stack(ends), _LARGEST, *ends, *low, *high)
        return least, most

    def planes(self, low: Tensor, high: Tensor) -> Tensor:
        least, most = self.interval(low, high)
        slack, sides = _ROUNDING * least.abs().maximum(most.abs()), []
        for sign, corners in ((-1, ((low, low), (high, high))), (1, ((low, high), (high, low)))):
            one, other = (torch.stack([y[1], x[0], sign * slack - x[0] * y[1]]) for x, y in corners)
            sides.append(torch.stack([one, (one + other) / 2, other]))
        return torch.stack(sides).where(~slack.isnan(), torch.nan)


@dataclass(frozen=True)
class Univariate:
    """A continuous function that is convex and concave by turns.

    A line's slope is read from the convex hull of some points, which only decides how tight it is. Its offset
    is then bounded over the whole range, piece by piece.
    """

    value: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    starts_convex: bool = True
    inflections: tuple[float, ...] = ()
    minimum: float | None = None
    """Where it turns from falling to rising, if it does."""
    pole: float | None = None
    is_steep: bool = False
    largest: float = _LARGEST
    arity = 1

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.value(inputs[0])

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        low, high = low[0], high[0]
        turn = [] if self.minimum is None else [low.clamp_min(self.minimum).minimum(high)]
        values = self.value(torch.stack([low, high, *turn]))
        ends = _or_nan(torch.stack([values.amin(0), values.amax(0)]), self.largest, *values, low, high)
        if self.pole is not None:
            ends = ends.where((low > self.pole) | (high < self.pole), torch.nan)
        return ends[0], ends[1]

    def planes(self, low: Tensor, high: Tensor) -> Tensor:
        chunks = zip(low.flatten().split(_CHUNK_BOXES), high.flatten().split(_CHUNK_BOXES), strict=True)
        planes = torch.cat([self._lines(*chunk) for chunk in chunks], -1).view(2, 3, 2, *low.shape[1:])
        return planes.where(~self.interval(low, high)[0].isnan(), torch.nan)

    def _lines(self, low: Tensor, high: Tensor) -> Tensor:
        points = low.lerp(
            high, torch.linspace(0, 1, _HULL_POINTS, dtype=low.dtype, device=low.device)[:, None]
        )
        values, half = self.value(points), _HULL_POINTS // 2
        first, last = slice(None, 1), slice(-1, None)

        def secants(left: slice, right: slice) -> Tensor:
            return (values[right] - values[left, None]) / (points[right] - points[left, None])

        from_low, to_high = secants(first, slice(1, None))[0], secants(slice(-1), last)[:, 0]
        across = secants(slice(half), slice(half, None))
        below = torch.stack([from_low.amin(0), across.amin(1).amax(0), to_high.amax(0)])
        above = torch.stack([from_low.amax(0), across.amax(1).amin(0), to_high.amin(0)])
        # Secants over a narrow range are mostly rounding.
        is_narrow = high - low <= 1e-7 * low.abs().maximum(high.abs()).clamp_min(0 if self.is_steep else 1)
        tangent, sides = self.derivative(points[half]).nan_to_num(0, 0, 0), []
        for sign, hull in ((1, below), (-1, above)):
            slopes = tangent.where(is_narrow, hull)
            slack = _ROUNDING * (values.abs().amax(0) + slopes.abs() * low.abs().maximum(high.abs()))
            sides.append(torch.stack([slopes, sign * (self._least(sign, slopes, low, high) - slack)], 1))
        return torch.stack(sides)

    def _least(self, sign: int, slopes: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """A lower bound on `sign * (value(x) - slopes * x)` from `low` to `high`."""

        def excess(x: Tensor) -> Tensor:
            return sign * (self.value(x) - slopes * x)

        edges = [low, *(low.clamp_min(inflection).minimum(high) for inflection in self.inflections), high]
        least = torch.stack([excess(edge) for edge in edges]).amin(0)
        for piece, (start, end) in enumerate(pairwise(edges)):
            if ((piece % 2 == 0) == self.starts_convex) != (sign > 0):
                continue  # a concave piece is least at an edge
            middle, half = ((start + end) / 2).expand_as(slopes), (end - start) / 2
            for _ in range(_BISECTIONS + math.frexp(float(half.nan_to_num(0).max().clamp(1, 1e9)))[1]):
                half = half / 2
                middle = torch.addcmul(middle, (self.derivative(middle) - slopes).sign_(), half, value=-sign)
            # The minimum is within `half` of the middle, and a convex function lies above its tangent.
            drop = ((self.derivative(middle) - slopes).abs() * half).where(half > 0, 0)
            least = least.minimum(excess(middle.clamp(start, end)) - drop)
        return least


def _sigmoid_derivative(x: Tensor) -> Tensor:
    return x.sigmoid() * (-x).sigmoid()


def _normal_density(x: Tensor) -> Tensor:
    return (x.square() / -2).exp() / math.sqrt(2 * math.pi)


def _normal_share(x: Tensor) -> Tensor:
    return torch.erfc(x / -math.sqrt(2)) / 2


def _tanh_gelu_logit(x: Tensor) -> Tensor:
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)


def _tanh_gelu_derivative(x: Tensor) -> Tensor:
    logit, growth = _tanh_gelu_logit(x), math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x.square())
    return logit.sigmoid() + x * _sigmoid_derivative(logit) * growth


def _hardswish_derivative(x: Tensor) -> Tensor:
    return (x / 3 + 0.5).where(x.abs() < 3, x > 0)


def _elu_derivative(x: Tensor, alpha: float) -> Tensor:
    return (alpha * x.exp()).where(x < 0, 1)


def elu(alpha: float) -> Univariate:
    """For a positive `alpha`. Its straight part counts as concave, since the kink may be."""
    return Univariate(partial(F.elu, alpha=alpha), partial(_elu_derivative, alpha=alpha), inflections=(0,))


PRODUCT = Product()
SIGMOID = Univariate(torch.sigmoid, _sigmoid_derivative, inflections=(0,))
TANH = Univariate(torch.tanh, lambda x: 4 * _sigmoid_derivative(2 * x), inflections=(0,))
ERF = Univariate(torch.erf, lambda x: (-x.square()).exp() * 2 / math.sqrt(math.pi), inflections=(0,))
GELU = Univariate(
    lambda x: x * _normal_share(x),
    lambda x: _normal_share(x) + x * _normal_density(x),
    starts_convex=False,
    inflections=(-math.sqrt(2), math.sqrt(2)),
    minimum=-0.7517915246935645,
)
TANH_GELU = Univariate(
    lambda x: x * _tanh_gelu_logit(x).sigmoid(),
    _tanh_gelu_derivative,
    starts_convex=False,
    inflections=(-1.418504008790828, 1.418504008790828),
    minimum=-0.7524614220710162,
)
SILU = Univariate(
    F.silu,
    lambda x: x.sigmoid() + x * _sigmoid_derivative(x),
    starts_convex=False,
    inflections=(-2.399357280515468, 2.399357280515468),
    minimum=-1.278464542761074,
)
HARDSWISH = Univariate(
    F.hardswish, _hardswish_derivative, starts_convex=False, inflections=(-3, 3), minimum=-1.5
)
SOFTPLUS = Univariate(lambda x: x.logaddexp(x.new_zeros(())), torch.sigmoid)
SQUARE = Univariate(torch.square, lambda x: 2 * x, minimum=0, is_steep=True)
EXP = Univariate(torch.exp, torch.exp, is_steep=True)
LOG = Univariate(torch.log, torch.reciprocal, starts_convex=False, is_steep=True)
SQRT = Univariate(torch.sqrt, lambda x: x.rsqrt() / 2, starts_convex=False, is_steep=True)
RSQRT = Univariate(torch.rsqrt, lambda x: x.rsqrt() / x / -2, is_steep=True)
RECIPROCAL = Univariate(
    torch.reciprocal, lambda x: -1 / x / x, starts_convex=False, inflections=(0,), pole=0, is_steep=True
)
