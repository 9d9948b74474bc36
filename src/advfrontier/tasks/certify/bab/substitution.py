"""Building a relaxation, layer by layer: each one's rows, tighter bounds on them, and what is then stable."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bab.ellipsoids import MOST_ROWS, row_lengths, scaled_blocks, semi_axes
from advfrontier.tasks.certify.bab.matrices import Matrix
from advfrontier.tasks.certify.bab.optimisation import largest
from advfrontier.tasks.certify.bab.relaxation import (
    LARGEST,
    ROUNDING,
    UNDERFLOW,
    Curves,
    Ellipsoid,
    Gains,
    Hull,
    Layer,
    Relaxation,
    Rows,
)
from advfrontier.tasks.certify.bounds import Bounds, Claim, CurveInputs, ReluInputs
from advfrontier.tasks.certify.layers.network import INPUT
from advfrontier.tasks.certify.windows import Patch, cropped, neighbours, pull_back_neurons

MOST_COEFFICIENTS = 1 << 26
_MOST_WITH_CUTS, _LEAST_TIGHTNESS = 1 << 22, 0.6
"""Cuts gain little where a layer's bounds are far inside those that the box of the variables gives."""
_SAMPLED_ROWS, _WORTH_A_LEAK = 32, 0.92
_LOOSEST_ELLIPSOID = 0.7
"""Of the one that merely holds the box."""
_MOST_STEPS, _LEAST_STEPS = 8, 3
_PRODUCTS_PER_SECOND, _PRODUCTS_PER_VARIABLE, _ON_AN_ACCELERATOR = 3e9, 24, 20
"""Rough figures for a step on one core, which only share out the time."""

_Blocks = list[tuple[int, Patch]]
"""Coefficients on the outputs of nonlinear nodes, by their places."""


class TooLargeError(Exception):
    """The relaxation would take too much memory, or float32 cannot hold its numbers."""


class _Part(NamedTuple):
    """Rows that are still on the host, in a matrix of SciPy's."""

    matrix: Any
    constant: Tensor
    magnitude: Tensor

    def taken(self, rows: Tensor) -> "_Part":
        return _Part(self.matrix[rows.numpy()], self.constant[rows], self.magnitude[rows])


def _stacked(parts: list[_Part]) -> _Part:
    matrices, constants, magnitudes = zip(*parts, strict=True)
    return _Part(sparse.vstack(matrices, format="csr"), torch.cat(constants), torch.cat(magnitudes))


def relax(
    claim: Claim,
    bounds: Bounds,
    device: torch.device,
    splits_inputs: bool,
    seconds: float,
    deadline: Deadline,
) -> Relaxation:
    """About so many `seconds` go to tightening the hidden bounds. May raise `TimeUpError`."""
    builder = _Builder(claim, bounds, device, splits_inputs, deadline)
    for index, (place, known) in enumerate(bounds.layers.items()):
        seconds -= builder.add(place, known, 2 * seconds / (len(bounds.layers) - index + 1))
    relaxation = builder.finished()
    if splits_inputs:
        low, high = relaxation.box
        relaxation.root = relaxation.root._replace(box_low=low[:, None], box_high=high[:, None])
    return relaxation


class _Builder:
    def __init__(
        self, claim: Claim, bounds: Bounds, device: torch.device, splits_inputs: bool, deadline: Deadline
    ) -> None:
        self._network, self._claim, self._region = claim.network, claim, bounds.region
        self._known, self._device, self._deadline = bounds.layers, device, deadline
        fall, rise = self._region.fall, self._region.rise
        self._relaxation = Relaxation.of_box(
            self._region, -_rounded_up(fall).to(device), _rounded_up(rise).to(device)
        )
        self._columns = {INPUT: torch.arange(len(fall))}
        """For each node, its values' places among the variables, or -1."""
        self._slopes: dict[int, Tensor] = {}
        """For each node, how much of each input goes past the variables: 1 for an active ReLU, or a leak."""
        self._clean, self._largest = torch.zeros_like(fall), fall.maximum(rise)
        """Each variable's value at the clean point, and a bound on its magnitude."""
        self._coefficients = 0
        self._axes: list[Tensor] = []
        """For the features and each layer: the semi-axes of an ellipsoid round their variables' changes."""
        self._cuts = self._region.norm == "linf" and not splits_inputs
        if not (self._cuts or splits_inputs) and len(self._network.relus) == len(self._known):
            radius, longest = self._region.radius, float(self._largest.max())
            length = radius if self._region.norm == "l2" else math.sqrt(radius * longest)
            self._axes.append(torch.where(self._largest > 0, length, 0))

    def add(self, place: int, known: ReluInputs | CurveInputs, seconds: float) -> float:
        """Returns the seconds that tightening should have taken."""
        node, is_relu = self._network.nonlinear[place], isinstance(known, ReluInputs)
        start = known.clean if is_relu else torch.zeros_like(known.clean)
        low, high = -_rounded_up(known.fall - start), _rounded_up(known.rise + start)
        neurons = known.is_unstable.nonzero()[:, 0] if is_relu else torch.arange(len(start))
        if is_relu and (grid := self._network.grids.get(node.source)):  # neighbours read the same variables
            neurons = neurons[(neurons % (grid[1] * grid[2])).argsort(stable=True)]
        spent, rows = 0.0, None
        if len(neurons):
            rows = self._rows_of(node.source, neurons, start)
            centre, reach = self._interval(rows)
            least = low[neurons].fmax(-_rounded_up(reach - centre))
            most = high[neurons].fmin(_rounded_up(centre + reach))
            if self._axes:
                reach = row_lengths(scaled_blocks(rows.matrix, self._axes)).sum(0) + ROUNDING * rows.magnitude
                least = least.fmax(-_rounded_up(reach - start[neurons]))
                most = most.fmin(_rounded_up(start[neurons] + reach))
            spent = self._tighten(rows, least, most, is_relu, seconds)
            low[neurons], high[neurons] = least, most
            if is_relu:
                kept = (~((least >= 0) | (most <= 0))).nonzero()[:, 0]
                rows, neurons = rows.taken(kept), neurons[kept]
        units = neurons if is_relu else torch.arange(node.size)
        self._slopes[place] = (low >= 0).float() if is_relu else torch.zeros(node.size)
        self._columns[place] = torch.full((node.size,), -1)
        self._columns[place][units] = len(self._clean) + torch.arange(len(units))
        if rows is not None and len(units):
            low, high = low[neurons], high[neurons]
            if not high.maximum(-low).max() < LARGEST:
                raise TooLargeError
            if isinstance(known, ReluInputs):
                self._add_relus(place, rows, low, high, known.clean[units], units)
            else:
                self._add_curves(rows, replace(known, fall=-low.double(), rise=high.double()))
        return spent

    def finished(self) -> Relaxation:
        network, claim, parts = self._network, self._claim, []
        if not claim.gaps.min() > 1 / LARGEST:
            raise TooLargeError
        for chunk in network.chunks(len(claim.gaps)):
            parts.append(
                self._part(*self._pulled_back(network.output, claim.rivals[chunk]), -claim.gaps[chunk])
            )
        matrix, *rest = _stacked(parts)
        self._relaxation.gains = Gains(
            *(part.to(self._device) for part in (torch.from_numpy(matrix.toarray()), *rest))
        )
        return self._relaxation

    def _rows_of(self, place: int, neurons: Tensor, start: Tensor) -> _Part:
        parts, groups = [], list(neighbours(self._network, place, neurons))
        for group in groups:
            self._deadline.check()
            blocks, ones = _Blocks(), torch.ones(len(group), dtype=self._network.hidden_dtype)
            moves = pull_back_neurons(self._network, place, group, ones, partial(self._through, blocks))
            parts.append(self._part(blocks, moves, start[group]))
        return _stacked(parts).taken(torch.cat(groups).argsort()[neurons.argsort().argsort()])

    def _pulled_back(self, place: int, rows: Tensor) -> tuple[_Blocks, Patch]:
        blocks = _Blocks()
        moves = self._network.pull_back(
            place, rows, lambda node, own: self._through(blocks, node, Patch(own))
        )
        return blocks, Patch(moves)

    def _through(self, blocks: _Blocks, place: int, own: Patch) -> Tensor:
        if place not in self._slopes:  # a later node with no unstable neuron, while a leak is being weighed
            return own.rows * (self._known[place].clean > 0)
        blocks.append((place, own))
        passed = own.rows * cropped(self._slopes[place], own.window)
        known = self._known[place]
        return passed.repeat(1, known.function.arity) if isinstance(known, CurveInputs) else passed

    def _on_variables(self, blocks: _Blocks, moves: Patch) -> tuple[Tensor, Tensor]:
        """The coefficients on some of the variables, and which those are. The features come first."""
        pieces = [moves.rows * cropped(self._region.scale, moves.window).to(moves.rows.dtype)]
        places = [cropped(self._columns[INPUT], moves.window)]
        for place, patch in reversed(blocks):
            columns = cropped(self._columns[place], patch.window)
            pieces.append(patch.rows[:, columns >= 0])
            places.append(columns[columns >= 0])
        return torch.cat(pieces, 1).float(), torch.cat(places)

    def _part(self, blocks: _Blocks, moves: Patch, clean: Tensor) -> _Part:
        """From coefficients on changes. The constant is such that the rows are exact at the clean point."""
        (dense, columns), features = self._on_variables(blocks, moves), moves.rows.shape[1]
        constant = clean - dense[:, features:].double() @ self._clean[columns[features:]]
        absolute, largest_values = dense.abs(), self._largest[columns].float()
        magnitude = absolute[:, :features] @ largest_values[:features]
        if self._region.norm != "linf":
            dual = absolute[:, :features].norm(math.inf if self._region.norm == "l1" else 2, dim=1)
            magnitude = magnitude.fmin(self._region.radius * dual)
        magnitude += absolute[:, features:] @ largest_values[features:] + constant.abs() + UNDERFLOW
        is_used = (dense != 0).numpy()
        starts = np.append(0, is_used.sum(1).cumsum()).astype(np.int32)
        self._coefficients += int(starts[-1])
        if self._coefficients > MOST_COEFFICIENTS or not magnitude.max().maximum(absolute.max()) < LARGEST:
            raise TooLargeError
        arrays = (
            dense.numpy()[is_used],
            np.broadcast_to(columns.int().numpy(), is_used.shape)[is_used],
            starts,
        )
        return _Part(
            sparse.csr_array(arrays, shape=(len(dense), len(self._clean))), constant.float(), magnitude
        )

    def _interval(self, rows: _Part) -> tuple[Tensor, Tensor]:
        """The middle and the half-width of each row, over the box of the variables."""
        middle, half = (
            part[:, 0].cpu().double().numpy() for part in (self._relaxation.middle, self._relaxation.half)
        )
        centre, reach = torch.from_numpy(rows.matrix @ middle), torch.from_numpy(abs(rows.matrix) @ half)
        return centre + rows.constant, reach + ROUNDING * rows.magnitude

    def _tighten(self, rows: _Part, low: Tensor, high: Tensor, is_relu: bool, seconds: float) -> float:
        """First the end that is nearer to the kink, and then the other for those that are still unstable."""
        relaxation = self._relaxation
        products = self._coefficients - rows.matrix.nnz + _PRODUCTS_PER_VARIABLE * len(self._clean)
        each = (
            2
            * len(low)
            * products
            / _PRODUCTS_PER_SECOND
            / (1 if relaxation.half.is_cpu else _ON_AN_ACCELERATOR)
        )
        if not relaxation.layers or (steps := int(min(seconds / each, _MOST_STEPS))) < _LEAST_STEPS:
            return 0
        first = torch.where(high < -low, 1.0, -1.0)
        for signs in (first, -first):
            wanted = (((low < 0) & (high > 0)) | (not is_relu)).nonzero()[:, 0]
            for which in wanted.split(relaxation.batch) if len(wanted) else ():
                self._deadline.check()
                own, part = signs[which], rows.taken(which)
                objective = torch.from_numpy(part.matrix.T.toarray(order="C")).mul_(own).to(self._device)
                constant = (part.constant * own + ROUNDING * part.magnitude).to(self._device)
                ends = largest(relaxation, objective, constant, relaxation.root, steps).cpu()
                high[which] = high[which].fmin(ends).where(own > 0, high[which])
                low[which] = low[which].fmax(-ends).where(own < 0, low[which])
        return float(steps * each)

    def _add_relus(
        self, place: int, rows: _Part, low: Tensor, high: Tensor, clean: Tensor, units: Tensor
    ) -> None:
        centre, reach = self._interval(rows)
        is_tight = ((high - low) / (2 * reach)).median() > _LEAST_TIGHTNESS
        layer = self._layer(rows, len(units))
        if self._cuts and is_tight and rows.matrix.nnz <= _MOST_WITH_CUTS:
            layer = replace(
                layer, hull=Hull(*(part.to(self._device, torch.float32)[:, None] for part in (centre, reach)))
            )
        leaks, chords = torch.zeros_like(low), high / (high - low)
        if self._cuts and self._is_worth_leaking(place, units, chords, low, high):
            leaks = chords
        elif self._axes and (found := self._ellipsoid(rows, low, high, clean)):
            layer, leaks = replace(layer, ellipsoid=found[0]), found[1]
        if leaks.any():
            layer = replace(layer, leaks=leaks[:, None].to(self._device))
        self._slopes[place][units], half = leaks, _half_range(low, high, leaks)
        self._append(layer, low, high, half, half, clean.relu() - leaks * clean, high.maximum(2 * half))

    def _ellipsoid(
        self, rows: _Part, low: Tensor, high: Tensor, clean: Tensor
    ) -> tuple[Ellipsoid, Tensor] | None:
        """With leaks in the middle of the slopes that lead from the clean point, which leave the least.

        After a layer that has no useful one, none is sought.
        """
        axes = semi_axes(scaled_blocks(rows.matrix, self._axes)) if len(low) <= MOST_ROWS else None
        if axes is None or (
            axes / (high - clean).maximum(clean - low)
        ).median() ** 2 > _LOOSEST_ELLIPSOID * len(low):
            self._axes = []
            return None
        least, most = clean.relu() / (clean.relu() - low), high / (high + (-clean).relu())
        self._axes.append(axes * ((most - least) / 2 + ROUNDING))
        parts = (part.to(self._device, torch.float32)[:, None] for part in (clean, axes.square()))
        return Ellipsoid(*parts), ((least + most) / 2).float()

    def _is_worth_leaking(self, place: int, units: Tensor, chords: Tensor, low: Tensor, high: Tensor) -> bool:
        """Whether what the ReLUs have beyond their chords' slopes makes the better box for later cuts.

        That box is a zonotope's (Singh et al. 2018). It is the tighter one where paths through the units
        cancel those through the active neurons. A sample of the next layer tells.
        """
        later = [node for node, known in self._known.items() if node > place and known.is_unstable.any()]
        if not later or len(self._network.relus) < len(self._known):
            return False
        source, neurons = (
            self._network.nonlinear[later[0]].source,
            self._known[later[0]].is_unstable.nonzero()[:, 0],
        )
        rows, reaches = (
            self._network.unit_rows(source, neurons[:: 1 + len(neurons) // _SAMPLED_ROWS], torch.float32),
            [],
        )
        for leaks in (torch.zeros_like(chords), chords):
            self._slopes[place][units] = leaks
            dense, columns = self._on_variables(*self._pulled_back(source, rows))
            halves = torch.cat([self._relaxation.half[:, 0].cpu(), _half_range(low, high, leaks)])
            reaches.append(float(dense.abs().sum(0) @ halves[columns]))
        return reaches[1] < _WORTH_A_LEAK * reaches[0]

    def _add_curves(self, rows: _Part, known: CurveInputs) -> None:
        (middle, half), arity = known.output_interval, known.function.arity
        half, low, high = _rounded_up(half + ROUNDING * middle.abs()), -known.fall.float(), known.rise.float()
        curves = Curves(known.function, known.clean.view(arity, -1, 1).to(self._device))
        planes = curves.planes(
            low.view(arity, -1).to(self._device), high.view(arity, -1).to(self._device), slice(None)
        )
        if not (planes.abs().max() < LARGEST and half.max() < LARGEST):
            raise TooLargeError
        layer = replace(self._layer(rows, len(half)), curves=curves, planes=planes[..., None])
        self._append(layer, low, high, middle, half, torch.zeros_like(middle), middle.abs() + half)

    def _layer(self, rows: _Part, units: int) -> Layer:
        root, variables = self._relaxation.root, len(self._clean)
        return Layer(
            Rows(*Matrix.both_ways(rows.matrix, self._device), *(part.to(self._device) for part in rows[1:])),
            slice(len(root.low), len(root.low) + len(rows.constant)),
            slice(len(root.choices), len(root.choices) + units),
            slice(variables, variables + units),
        )

    def _append(
        self,
        layer: Layer,
        low: Tensor,
        high: Tensor,
        middle: Tensor,
        half: Tensor,
        clean: Tensor,
        most: Tensor,
    ) -> None:
        self._relaxation.append(
            layer, *(part.to(self._device, torch.float32)[:, None] for part in (low, high, middle, half))
        )
        self._clean, self._largest = torch.cat([self._clean, clean]), torch.cat([self._largest, most])


def _half_range(low: Tensor, high: Tensor, leaks: Tensor) -> Tensor:
    """Of `relu(z) - leak * z`, which starts from 0."""
    return ((1 - leaks) * high).maximum(-leaks * low) / 2 + ROUNDING * high


def _rounded_up(values: Tensor) -> Tensor:
    narrow = values.float()
    return narrow.where(narrow >= values, narrow.nextafter(narrow.new_tensor(math.inf)))
