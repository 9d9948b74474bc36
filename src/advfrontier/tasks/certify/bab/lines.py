"""The lines that bound one layer's units in some domains, and the gradient step on their parameters.

`backward` turns coefficients on the outputs into coefficients on the inputs, and adds the offsets to `total`.
`forward` gives the outputs that those same lines have at some inputs. A bound's gradient in a line is its
coefficient times that output, so `forward` also moves each line to where it is tighter at those inputs.
"""

import torch
from torch import Tensor

from advfrontier.tasks.certify.bab.relaxation import (
    ROUNDING,
    UNDERFLOW,
    Curves,
    Domains,
    Hull,
    Layer,
    Relaxation,
)

_TINY = 1e-30
_MULTIPLIER_STEPS = 3
_STEEPNESS, _SHARE_STEEPNESS = 2.5, 10
"""An input takes a whole step once it is beyond the kink by its range over this."""


def lines_of(relaxation: Relaxation, layer: Layer, domains: Domains) -> "ReluLines | CurveLines":
    if layer.curves is not None:
        return CurveLines(relaxation, layer, layer.curves, domains)
    kind = CutLines if layer.hull else ParabolaLines if layer.ellipsoid else ReluLines
    return kind(relaxation, layer, domains)


class ReluLines:
    """Above is the chord. Below is a line through 0, whose slope is the choice."""

    def __init__(self, relaxation: Relaxation, layer: Layer, domains: Domains) -> None:
        above, below = domains.high[layer.inputs].clamp_min(0), domains.low[layer.inputs].neg().clamp_min_(0)
        width = (above + below).clamp_min_(_TINY)
        self._slope = above / width
        self._offset, self._is_unstable = self._slope * below, above.sign_().mul_(below.sign_())
        self._choices, self._inverse_width = domains.choices[layer.units], width.reciprocal_()
        self._leaks = layer.leaks

    def backward(self, own: Tensor, total: Tensor) -> Tensor:
        self._falling = own.clamp_max(0).mul_(self._is_unstable)
        rising = own - self._falling
        total += torch.linalg.vecdot(rising, self._offset, dim=0)
        rising.mul_(self._slope).addcmul_(self._falling, self._choices)
        return rising if self._leaks is None else rising.addcmul_(own, self._leaks, value=-1)

    def forward(self, inputs: Tensor, outputs: Tensor, step: Tensor) -> None:
        self._above(inputs, outputs, step)
        outputs.lerp_(self._choices * inputs, self._falling.sign_().neg_())
        if self._leaks is not None:
            outputs.addcmul_(inputs, self._leaks, value=-1)
        descent = (inputs * self._inverse_width).clamp_(-1 / _STEEPNESS, 1 / _STEEPNESS)
        self._choices.addcmul_(descent, step, value=_STEEPNESS).clamp_(0, 1)

    def _above(self, inputs: Tensor, outputs: Tensor, step: Tensor) -> None:
        torch.addcmul(self._offset, self._slope, inputs, out=outputs)


class CutLines(ReluLines):
    """Above is a mixture of the chord and a cut, which uses that the ReLU's own inputs lie in a box.

    Write those inputs as `middle + half * t`, with each t in -1..1, and the ReLU's input as
    `centre + sum(w * t)`, so that `reach = sum(|w|)`. For any slopes g in 0..1 with
    `sum(g * |w|) = (centre + reach) / 2`, the ReLU lies below `(centre + reach) / 2 + sum(g * w * t)`. These
    planes make up its convex hull (Anderson et al. 2020, https://arxiv.org/abs/1811.01988).

    A slope for each weight would be too dear. Here `g = slope - turn * sign(w) * tilt`, with one tilt for
    each variable, which all ReLUs share. A cut then costs a product with the matrix's magnitudes.
    """

    def __init__(self, relaxation: Relaxation, layer: Layer, domains: Domains) -> None:
        super().__init__(relaxation, layer, domains)
        assert layer.hull is not None
        self._hull: Hull = layer.hull
        self._rows, self._shares = layer.rows, domains.shares[layer.units]
        self._chord, self.variables = (self._slope, self._offset), layer.outputs.start
        top = (self._hull.centre + self._hull.reach) / 2
        self._untilted = (top / self._hull.reach).clamp_(0, 1)
        self._height = top + ROUNDING * layer.rows.magnitude[:, None]

    def tilt(self, scaled_tilts: Tensor, own: Tensor, capacities: Tensor) -> None:
        """Before `backward`. Adds to how far a whole tilt would move each variable's coefficient."""
        lean = self._rows.matrix.times(scaled_tilts).div_(self._hull.reach)
        self._turn = torch.minimum(self._untilted / (1 - lean), (1 - self._untilted) / (1 + lean))
        self._cut_slope = torch.addcmul(self._untilted, self._turn, lean)
        self._cut_offset = torch.addcmul(self._height, self._cut_slope, self._hull.centre, value=-1)
        self._share = self._shares * self._is_unstable
        self._slope = self._chord[0].lerp(self._cut_slope, self._share)
        self._offset = self._chord[1].lerp(self._cut_offset, self._share)
        self._rows.transposed.magnitudes.add_times(
            own.clamp_min(0).mul_(self._share).mul_(self._turn), capacities
        )

    def note(self, agreement: Tensor) -> None:
        """Before `forward`: each variable's tilt times its distance from the middle."""
        self._drop = self._rows.matrix.magnitudes.times(agreement).mul_(self._turn)

    def _above(self, inputs: Tensor, outputs: Tensor, step: Tensor) -> None:
        torch.addcmul(self._chord[1], self._chord[0], inputs, out=outputs)
        gain = self._drop.add_(outputs).sub_(self._cut_offset).addcmul_(self._cut_slope, inputs, value=-1)
        outputs.addcmul_(gain, self._share, value=-1)
        gain.mul_(self._inverse_width).clamp_(-1 / _SHARE_STEEPNESS, 1 / _SHARE_STEEPNESS)
        self._shares.addcmul_(gain, step, value=_SHARE_STEEPNESS).clamp_(0, 1)


class ParabolaLines(ReluLines):
    """Above is the chord, or a line plus a square, where that is lower at the clean point.

    A ReLU lies below `slope * z + offset + (z - centre) ** 2 / (4 * span)`. The spans are such that the
    squares add up to the layer's ellipsoid times one multiplier, which therefore pays for them all. This is
    the offset of SDP-CROWN (Chiu et al. 2025, https://arxiv.org/abs/2506.06665).
    """

    def __init__(self, relaxation: Relaxation, layer: Layer, domains: Domains) -> None:
        super().__init__(relaxation, layer, domains)
        assert layer.ellipsoid is not None
        (self._centre, self._squared_axes), self._chord = layer.ellipsoid, (self._slope, self._offset)
        self._height = torch.addcmul(self._offset, self._slope, self._centre)
        self._rounding = ROUNDING * layer.rows.magnitude[:, None]
        self._multiplier: Tensor | None = None

    def backward(self, own: Tensor, total: Tensor) -> Tensor:
        """The multiplier takes fixed-point steps towards the least sum of the lines at the clean point."""
        rising = own.clamp_min(0).mul_(self._is_unstable)
        loads, steps = rising * self._squared_axes, _MULTIPLIER_STEPS if self._multiplier is None else 1
        at_the_kink = torch.linalg.vecdot(rising, loads, dim=0).sqrt_().div_(4).clamp_min_(_TINY)
        for _ in range(steps):
            paid = at_the_kink if self._multiplier is None else self._multiplier.maximum(at_the_kink / 64)
            spans = (loads / (4 * paid)).clamp_min_(_TINY)
            slope = (self._centre / spans).add_(1).mul_(0.5).clamp_(0, 1)
            rest = 1 - slope
            offset = (slope * spans).sub_(self._centre).mul_(slope)
            offset = offset.maximum((rest * spans).add_(self._centre).mul_(rest))
            saved = (self._height - offset).addcmul_(slope, self._centre, value=-1).clamp_min_(0)
            is_lower = saved.sign().mul_(self._is_unstable)
            wanted = torch.linalg.vecdot(rest.mul_(slope).mul_(spans), rising * is_lower, dim=0)
            self._multiplier = (paid * wanted.maximum(paid / 16)).sqrt_()
        is_worth = (torch.linalg.vecdot(saved, rising, dim=0) > paid).float()
        total += is_worth * paid * (1 + ROUNDING)
        self._slope = self._chord[0].lerp(slope, is_lower.mul_(is_worth))
        self._offset = self._chord[1].lerp(offset.add_(self._rounding), is_lower)
        return super().backward(own, total)


class CurveLines:
    """The choice, from -1 to 1, mixes the usual plane with one of its two neighbours."""

    def __init__(self, relaxation: Relaxation, layer: Layer, curves: Curves, domains: Domains) -> None:
        self._choices, self._planes = (
            domains.choices[layer.units],
            planes_in(relaxation, layer, curves, domains),
        )

    def backward(self, own: Tensor, total: Tensor) -> Tensor:
        self._sign, self._side = own.sign(), torch.where(own > 0, self._planes[1], self._planes[0])
        neighbour = torch.where(self._choices > 0, self._side[2], self._side[0])
        self._plane = self._side[1].lerp(neighbour, self._choices.abs())
        total += torch.linalg.vecdot(own, self._plane[-1], dim=0)
        total += ROUNDING * torch.linalg.vecdot(own.abs(), self._plane[-1].abs().add_(UNDERFLOW), dim=0)
        return (self._plane[:-1] * own).flatten(0, 1)

    def forward(self, inputs: Tensor, outputs: Tensor, step: Tensor) -> None:
        inputs = inputs.view(-1, *outputs.shape)
        outputs.copy_((self._plane[:-1] * inputs).sum(0) + self._plane[-1])
        first, usual, last = ((self._side[:, :-1] * inputs).sum(1) + self._side[:, -1]) * self._sign
        tightest = (usual - last).clamp_min_(0).sub_((usual - first).clamp_min_(0)).sign_()
        self._choices.lerp_(tightest, step / 2)


def planes_in(relaxation: Relaxation, layer: Layer, curves: Curves, domains: Domains) -> Tensor:
    """`[2, 3, arity + 1, units, domains]`. Only those of narrowed units are computed again."""
    assert layer.planes is not None
    shape, root = (*curves.clean.shape[:2], -1), relaxation.root
    low, high = domains.low[layer.inputs].view(shape), domains.high[layer.inputs].view(shape)
    is_narrowed = (low != root.low[layer.inputs].view(shape)) | (high != root.high[layer.inputs].view(shape))
    units, columns = is_narrowed.any(0).nonzero().T
    if not len(units):
        return layer.planes
    planes, low, high = (
        layer.planes.repeat(1, 1, 1, 1, low.shape[2]),
        low[:, units, columns],
        high[:, units, columns],
    )
    planes[..., units, columns] = curves.planes(low.minimum(high), high, units)
    return planes
