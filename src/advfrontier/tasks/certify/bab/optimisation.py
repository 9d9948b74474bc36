"""Upper bounds on linear functions of a relaxation's variables, tightened by projected gradient steps.

The lines are optimised as in alpha-CROWN (Xu et al. 2021, https://arxiv.org/abs/2011.13824), and the splits'
multipliers as in beta-CROWN (Wang et al. 2021, https://arxiv.org/abs/2103.06624). Unlike there, every bound
has parameters of its own, and the gradient needs no autograd: it is read off the point at which the relaxed
network gains most. The bound of every step holds, whether or not the steps converge.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.tasks.certify.bab.lines import CutLines, lines_of
from advfrontier.tasks.certify.bab.relaxation import ROUNDING, Domains, Relaxation
from advfrontier.tasks.certify.region import farthest

_TINY = 1e-30
_STEEPNESS = 2.5
_INNER_MOVE, _OUTER_MOVE = 0.3, 2
_SLOWER, _FASTER, _SLOWEST = 0.5, 1.1, 0.01
_HIDDEN_RATE = 0.6
_FIRST_CUTOFF, _CUTOFF_STEP = 0.2, 1.5


class Solution(NamedTuple):
    bounds: Tensor
    """The least of all steps."""
    last: Tensor
    coefficients: Tensor
    """On the variables, in the last step."""
    moves: Tensor
    """Where the relaxed network gained most, on average."""


class _Dual:
    """One set of parameters for each objective, which belong to the domains and are changed in place."""

    def __init__(self, relaxation: Relaxation, objective: Tensor, domains: Domains) -> None:
        self._relaxation, self._domains, root = relaxation, domains, relaxation.root
        self._layers = [layer for layer in relaxation.layers if layer.outputs.stop <= len(objective)]
        self._lines = [lines_of(relaxation, layer, domains) for layer in self._layers]
        self._features = slice(0, relaxation.features)
        self._box = (domains.box_low.T, domains.box_high.T) if len(domains.box_low) else relaxation.box
        tilted = max((line.variables for line in self._lines if isinstance(line, CutLines)), default=0)
        self._tilts, self._middle, self._half = (
            part[:tilted] for part in (domains.tilts, relaxation.middle, relaxation.half)
        )
        self._capacities, self._agreement = torch.empty_like(self._tilts), torch.empty_like(self._tilts)
        self._inputs = objective.new_zeros(len(root.low), objective.shape[1])
        widths = (domains.high - domains.low).gather(0, domains.splits) if len(domains.splits) else 0
        self._split_steps = -_STEEPNESS * domains.scales.sign() / (widths + _TINY)
        self.coefficients, self.values = torch.empty_like(objective), torch.empty_like(objective)

    def bound(self, objective: Tensor, constant: Tensor) -> Tensor:
        domains, coefficients, total = self._domains, self.coefficients.copy_(objective), constant.clone()
        if has_splits := len(domains.splits) > 0:
            multipliers = domains.multipliers * domains.scales
            self._inputs.zero_().scatter_add_(0, domains.splits, multipliers)
            terms = multipliers * domains.points
            total += (ROUNDING * terms.abs() - terms).sum(0)
        self._capacities.zero_()
        scaled_tilts = self._tilts * self._half
        for layer, line in zip(reversed(self._layers), reversed(self._lines), strict=True):
            self._apply_tilts(layer.outputs, total)
            if isinstance(line, CutLines):
                line.tilt(scaled_tilts, coefficients[layer.outputs], self._capacities)
            own = line.backward(coefficients[layer.outputs], total)
            if has_splits:
                own += self._inputs[layer.inputs]
            layer.rows.transposed.add_times(own, coefficients)
            total.addmv_(own.T, layer.rows.constant).addmv_(
                own.abs_().T, layer.rows.magnitude, alpha=ROUNDING
            )
        self._apply_tilts(self._features, total)
        region = self._relaxation.region
        gain, moves = farthest(region.norm, coefficients[self._features].T, *self._box, region.radius)
        self.values[self._features] = moves.T
        return total.add_(gain).nan_to_num_(math.inf, math.inf, math.inf)

    def _apply_tilts(self, part: slice, total: Tensor) -> None:
        if part.start < len(self._tilts):
            shift = self._capacities[part] * self._tilts[part]
            self.coefficients[part] -= shift
            total.addmv_(shift.T, self._middle[part, 0])

    def descend(self, step: Tensor) -> None:
        domains, values = self._domains, self.values
        if len(self._tilts):
            self._cancel_on_features()
        for layer, line in zip(self._layers, self._lines, strict=True):
            if isinstance(line, CutLines):
                line.note(self._agreement)
            line.forward(layer.rows.at(values, self._inputs[layer.inputs]), values[layer.outputs], step)
            if (part := layer.outputs).start < len(self._tilts):
                away = values[part] - self._middle[part]
                torch.mul(away, self._tilts[part], out=self._agreement[part])
                self._tilts[part].addcmul_(away.div_(self._half[part] + _TINY), step).clamp_(-1, 1)
        if len(domains.splits):
            breach = (self._inputs.gather(0, domains.splits) - domains.points).mul_(self._split_steps)
            domains.multipliers.addcmul_(breach.clamp_(-1, 1), step).clamp_min_(0)

    def _cancel_on_features(self) -> None:
        """A feature's best tilt cancels its coefficient. Where one can, the move is inside the box."""
        part = self._features
        tilts = self._tilts[part]
        wanted = torch.addcdiv(tilts, self.coefficients[part], self._capacities[part].add_(_TINY))
        wanted.clamp_(-2, 2)
        reached = wanted.clamp(-1, 1)
        away = wanted.mul_(_OUTER_MOVE + _INNER_MOVE).sub_(reached, alpha=_OUTER_MOVE).clamp_(-1, 1)
        torch.add(self._middle[part], away.mul_(self._half[part]), out=self.values[part])
        torch.mul(away, tilts, out=self._agreement[part])
        tilts.copy_(reached)


def _steps(domains: Domains, count: int, rate: float) -> list[Tensor]:
    return [domains.rates * (rate * (1 - step / count)) for step in range(count)]


def maximise(
    relaxation: Relaxation, objective: Tensor, constant: Tensor, domains: Domains, steps: int, rate: float
) -> Solution:
    """The objective may stop at the end of any layer. The domains' parameters are left at the last step's."""
    dual = _Dual(relaxation, objective, domains)
    best = last = dual.bound(objective, constant)
    moves = dual.values[: relaxation.features].clone()
    for count, step in enumerate(_steps(domains, steps, rate), 1):
        dual.descend(step)
        moves.lerp_(dual.values[: relaxation.features], 1 / count)
        best = best.minimum(last := dual.bound(objective, constant))
    return Solution(best, last, dual.coefficients, moves)


def gain_rows(relaxation: Relaxation, domains: Domains) -> tuple[Tensor, Tensor]:
    gains, rivals = relaxation.gains, domains.rivals
    return gains.matrix[rivals].T.contiguous(), (gains.constant + ROUNDING * gains.magnitude)[rivals]


def bound_rivals(relaxation: Relaxation, domains: Domains, steps: int, rate: float) -> Solution:
    """Lowers the domains' bounds. One whose steps did not lower it takes shorter ones from then on."""
    solution = maximise(relaxation, *gain_rows(relaxation, domains), domains, steps, rate)
    domains.rates.mul_(torch.where(solution.last > domains.bounds, _SLOWER, _FASTER)).clamp_(_SLOWEST, 1)
    torch.minimum(domains.bounds, solution.bounds, out=domains.bounds)
    return solution


def largest(
    relaxation: Relaxation, objective: Tensor, constant: Tensor, domains: Domains, steps: int
) -> Tensor:
    """Of hidden values, from CROWN's lines. There is one domain for all, or one for each."""
    own = {"choices": relaxation.usual_choices(domains.low, domains.high), "shares": domains.shares}
    own["tilts"] = torch.zeros_like(domains.tilts)
    fresh = domains._replace(**{name: part.expand(-1, len(constant)).clone() for name, part in own.items()})
    return maximise(relaxation, objective, constant, fresh, steps, _HIDDEN_RATE).bounds


def input_rows(
    relaxation: Relaxation, inputs: Tensor, signs: Tensor, variables: int
) -> tuple[Tensor, Tensor]:
    """Each sign times the input of a unit, as an objective on so many variables and its constant."""
    objective, constant = signs.new_zeros(variables, len(signs)), torch.zeros_like(signs)
    for layer in relaxation.layers:
        if len(columns := ((inputs >= layer.inputs.start) & (inputs < layer.inputs.stop)).nonzero()[:, 0]):
            rows, own = (
                inputs[columns] - layer.inputs.start,
                signs.new_zeros(len(layer.rows.constant), len(signs)),
            )
            own[rows, columns] = signs[columns]
            layer.rows.transposed.add_times(own, objective)
            constant[columns] = (
                layer.rows.constant[rows] * signs[columns] + ROUNDING * layer.rows.magnitude[rows]
            )
    return objective, constant


def largest_if_passed(
    relaxation: Relaxation, inputs: Tensor, signs: Tensor, domains: Domains, steps: int
) -> Tensor:
    """Of each sign times a unit's input, over those points of its domain at which the rival passes.

    A proof need cover no others (Kotha et al. 2023, https://arxiv.org/abs/2302.01404). The rival's gain is
    added to the objective, times a multiplier.
    """
    objective, constant = input_rows(relaxation, inputs, signs, len(relaxation.half))
    gains, offset = gain_rows(relaxation, domains)
    widths, room = (domains.high - domains.low).gather(0, inputs[None])[0], domains.bounds.clamp_min(_TINY)
    multipliers, dual = _FIRST_CUTOFF * widths / room, _Dual(relaxation, objective, domains)
    domains.scales.mul_(multipliers)
    domains.rates.fill_(1)
    best = torch.full_like(constant, math.inf)
    for step in _steps(domains, steps, _HIDDEN_RATE):
        bounds = dual.bound(objective.addcmul(gains, multipliers), constant.addcmul(offset, multipliers))
        best = best.minimum(bounds)
        dual.descend(step)
        passed = torch.linalg.vecdot(gains, dual.values, dim=0) + offset
        multipliers *= (-2 * passed / room).clamp_(-1, 1).mul_(_CUTOFF_STEP * step).exp_()
    return best
