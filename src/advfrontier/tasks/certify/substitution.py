"""Building a relaxation, layer by layer: each one's rows, tighter bounds on them, and what is then stable."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bounds import Bounds, Claim, CurveInputs, ReluInputs
from advfrontier.tasks.certify.network import INPUT
from advfrontier.tasks.certify.optimisation import largest
from advfrontier.tasks.certify.relaxation import ROUNDING, Curves, Domains, Hull, Layer, Relaxation, Rows
from advfrontier.tasks.certify.windows import Patch, cropped, neighbours, pull_back_neurons

MOST_COEFFICIENTS = 1 << 26
_MOST_WITH_CUTS, _LEAST_TIGHTNESS = 1 << 22, 0.6
"""Cuts gain little where a layer's bounds are far inside those that the box of the variables gives."""
_SPARSE_BELOW = 0.2
_LARGEST, _LEAST_GAP = 1e12, 1e-12
"""Products of numbers beyond these would leave the range of float32."""
_MOST_STEPS, _LEAST_STEPS = 8, 3
_PRODUCTS_PER_SECOND, _PRODUCTS_PER_VARIABLE = 2e9, 16
"""Of one step, roughly, on one core."""


class TooLargeError(Exception):
    """The relaxation would take too much memory, or float32 cannot hold its numbers."""


class _Part(NamedTuple):
    """Rows that are still on the host."""

    matrix: Any
    constant: Tensor
    magnitude: Tensor

    def taken(self, rows: Tensor) -> "_Part":
        return _Part(self.matrix[rows.numpy()], self.constant[rows], self.magnitude[rows])

    def times(self, values: Tensor, absolute: bool = False) -> Tensor:
        return torch.from_numpy(
            (abs(self.matrix) if absolute else self.matrix) @ values.cpu().double().numpy()
        )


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
    builder = _Builder(claim, bounds, device, bounds.region.norm == "linf" and not splits_inputs, deadline)
    for index, (place, known) in enumerate(bounds.layers.items()):
        seconds -= builder.add(place, known, 2 * seconds / (len(bounds.layers) - index + 1))
    return builder.finished(splits_inputs)


class _Builder:
    def __init__(
        self, claim: Claim, bounds: Bounds, device: torch.device, cuts: bool, deadline: Deadline
    ) -> None:
        self._network, self._claim, self._region = claim.network, claim, bounds.region
        self._device, self._cuts, self._deadline = device, cuts, deadline
        low, high = -_rounded_up(self._region.fall).to(device), _rounded_up(self._region.rise).to(device)
        none, one, middle = low.new_zeros(0, 1), low.new_ones(1), (low + high)[:, None] / 2
        root = Domains(
            *[none] * 6,
            0 * middle,
            none.long(),
            *[none] * 3,
            0 * one.long(),
            one,
            0 * one.long(),
            math.inf * one,
        )
        self._relaxation = Relaxation(self._region, root, (low, high), middle, (high - low)[:, None] / 2)
        self._columns = {INPUT: torch.arange(len(low))}
        """For each node, its values' places among the variables, or -1."""
        self._is_active: dict[int, Tensor] = {}
        self._clean, self._reach = (
            torch.zeros(len(low)).double(),
            self._region.fall.maximum(self._region.rise),
        )
        self._coefficients = 0

    def add(self, place: int, known: ReluInputs | CurveInputs, seconds: float) -> float:
        """Returns the seconds that tightening should have taken."""
        node, is_relu = self._network.nonlinear[place], isinstance(known, ReluInputs)
        start = known.clean if is_relu else torch.zeros_like(known.clean)
        low, high = -_rounded_up(known.fall - start), _rounded_up(known.rise + start)
        neurons = known.is_unstable.nonzero()[:, 0] if is_relu else torch.arange(len(start))
        spent, rows = 0.0, None
        if len(neurons):
            rows = self._rows_of(node.source, neurons, start)
            centre, reach = self._interval(rows)
            ends = (
                low[neurons].fmax(-_rounded_up(reach - centre)),
                high[neurons].fmin(_rounded_up(centre + reach)),
            )
            spent = self._tighten(rows, *ends, is_relu, seconds)
            low[neurons], high[neurons] = ends
            if is_relu:
                kept = (~((ends[0] >= 0) | (ends[1] <= 0))).nonzero()[:, 0]
                rows, neurons = rows.taken(kept), neurons[kept]
        units = neurons if is_relu else torch.arange(node.size)
        self._is_active[place] = (low >= 0).float() if is_relu else torch.zeros(node.size)
        self._columns[place] = torch.full((node.size,), -1)
        self._columns[place][units] = len(self._clean) + torch.arange(len(units))
        if rows is not None and len(units):
            self._append(rows, low[neurons], high[neurons], known, units)
        return spent

    def finished(self, splits_inputs: bool) -> Relaxation:
        network, claim, relaxation = self._network, self._claim, self._relaxation
        if not claim.gaps.min() > _LEAST_GAP:
            raise TooLargeError
        parts = []
        for chunk in network.chunks(len(claim.gaps)):
            blocks: list[tuple[int, Patch]] = []
            moves = network.pull_back(
                network.output,
                claim.rivals[chunk],
                lambda unit, own, noted=blocks: self._through(noted, unit, Patch(own)),  # type: ignore[misc]
            )
            parts.append(self._part(blocks, Patch(moves), -claim.gaps[chunk]))
        relaxation.gains = self._stored(_stacked(parts), is_dense=True)
        if splits_inputs:
            low, high = relaxation.box
            relaxation.root = relaxation.root._replace(box_low=low[:, None], box_high=high[:, None])
        return relaxation

    def _rows_of(self, place: int, neurons: Tensor, start: Tensor) -> _Part:
        parts, groups = [], list(neighbours(self._network, place, neurons))
        for group in groups:
            self._deadline.check()
            blocks: list[tuple[int, Patch]] = []
            ones = torch.ones(len(group), dtype=self._network.hidden_dtype)
            moves = pull_back_neurons(self._network, place, group, ones, partial(self._through, blocks))
            parts.append(self._part(blocks, moves, start[group]))
        return _stacked(parts).taken(torch.cat(groups).argsort())

    def _through(self, blocks: list[tuple[int, Patch]], unit: int, own: Patch) -> Tensor:
        """Notes the coefficients on a node's units, and passes those on its active neurons."""
        blocks.append((unit, own))
        return own.rows * cropped(self._is_active[unit], own.window)

    def _part(self, blocks: list[tuple[int, Patch]], moves: Patch, clean: Tensor) -> _Part:
        """From coefficients on changes. The constant is such that the rows are exact at the clean point."""
        scaled = moves.rows * cropped(self._region.scale, moves.window).to(moves.rows.dtype)
        pieces, places = [], []
        for place, patch in [(INPUT, Patch(scaled, moves.window)), *reversed(blocks)]:
            columns = cropped(self._columns[place], patch.window)
            pieces.append(patch.rows if place == INPUT else patch.rows[:, columns >= 0])
            places.append(columns[columns >= 0])
        dense, columns, features = torch.cat(pieces, 1).float(), torch.cat(places), scaled.shape[1]
        constant = clean - dense[:, features:].double() @ self._clean[columns[features:]]
        absolute, reach = dense.abs(), self._reach[columns].float()
        magnitude = absolute[:, :features] @ reach[:features]
        if self._region.norm != "linf":
            dual = absolute[:, :features].norm(math.inf if self._region.norm == "l1" else 2, dim=1)
            magnitude = magnitude.fmin(self._region.radius * dual)
        magnitude += absolute[:, features:] @ reach[features:] + constant.abs()
        is_used = (dense != 0).numpy()
        starts, indices = (
            np.append(0, is_used.sum(1).cumsum()),
            np.broadcast_to(columns.int().numpy(), is_used.shape),
        )
        self._coefficients += int(starts[-1])
        if self._coefficients > MOST_COEFFICIENTS or not max(magnitude.max(), absolute.max()) < _LARGEST:
            raise TooLargeError
        arrays = dense.numpy()[is_used], indices[is_used], starts.astype(np.int32)
        return _Part(
            sparse.csr_array(arrays, shape=(len(dense), len(self._clean))), constant.float(), magnitude
        )

    def _interval(self, rows: _Part) -> tuple[Tensor, Tensor]:
        """The middle and the half-width of each row, over the box of the variables."""
        middle, half = self._relaxation.middle[:, 0], self._relaxation.half[:, 0]
        return rows.times(middle) + rows.constant, rows.times(half, True) + ROUNDING * rows.magnitude

    def _tighten(self, rows: _Part, low: Tensor, high: Tensor, is_relu: bool, seconds: float) -> float:
        """First the end that is nearer to the kink, and then the other for those that are still unstable."""
        relaxation = self._relaxation
        products = self._coefficients - rows.matrix.nnz + _PRODUCTS_PER_VARIABLE * len(self._clean)
        each = 2 * len(low) * products / _PRODUCTS_PER_SECOND / (1 if relaxation.half.is_cpu else 20)
        if not relaxation.layers or (steps := int(min(seconds / each, _MOST_STEPS))) < _LEAST_STEPS:
            return 0
        first = torch.where(high < -low, 1.0, -1.0)
        for signs in (first, -first):
            for which in self._batches(((low < 0) & (high > 0)) | (not is_relu)):
                own, part = signs[which], rows.taken(which)
                objective = torch.from_numpy(part.matrix.T.toarray(order="C")).mul_(own).to(self._device)
                constant = (part.constant * own + ROUNDING * part.magnitude).to(self._device)
                ends = largest(relaxation, objective, constant, relaxation.root, steps).cpu()
                high[which] = high[which].fmin(ends).where(own > 0, high[which])
                low[which] = low[which].fmax(-ends).where(own < 0, low[which])
        return steps * each

    def _batches(self, is_wanted: Tensor) -> Iterator[Tensor]:
        for which in is_wanted.nonzero()[:, 0].split(self._relaxation.batch) if is_wanted.any() else ():
            self._deadline.check()
            yield which

    def _append(
        self, rows: _Part, low: Tensor, high: Tensor, known: ReluInputs | CurveInputs, units: Tensor
    ) -> None:
        relaxation, root, before = self._relaxation, self._relaxation.root, len(self._clean)
        if not high.maximum(-low).max() < _LARGEST:
            raise TooLargeError
        layer = Layer(
            self._stored(rows),
            slice(len(root.low), len(root.low) + len(low)),
            slice(len(root.choices), len(root.choices) + len(units)),
            slice(before, before + len(units)),
        )
        if isinstance(known, ReluInputs):
            clean, middle, half = known.clean[units].relu(), high / 2, high / 2
            layer = replace(layer, hull=self._hull(rows, high - low))
        else:
            known = replace(known, fall=-low.double(), rise=high.double())
            clean, (middle, half) = torch.zeros(len(units)).double(), known.output_interval
            half = _rounded_up(half + ROUNDING * middle.abs())
            curves = Curves(known.function, known.clean.view(-1, len(units), 1).to(self._device))
            planes = curves.planes(
                *(end.view(-1, len(units)).to(self._device) for end in (low, high)), slice(None)
            )
            if not max(planes.abs().max(), half.max()) < _LARGEST or half.isnan().any():
                raise TooLargeError
            layer = replace(layer, curves=curves, planes=planes[..., None])
        self._clean, self._reach = (
            torch.cat([self._clean, clean]),
            torch.cat([self._reach, middle.abs() + half]),
        )
        relaxation.layers.append(layer)
        relaxation.middle, relaxation.half, low, high = (
            torch.cat([old, new.to(old)[:, None]])
            for old, new in (
                (relaxation.middle, middle),
                (relaxation.half, half),
                (root.low, low),
                (root.high, high),
            )
        )
        choices, tilts = relaxation.usual_choices(low, high), torch.zeros_like(relaxation.half)
        relaxation.root = root._replace(
            low=low, high=high, choices=choices, shares=torch.ones_like(choices), tilts=tilts
        )

    def _hull(self, rows: _Part, widths: Tensor) -> Hull | None:
        centre, reach = self._interval(rows)
        is_tight = (widths / (2 * reach)).median() > _LEAST_TIGHTNESS
        if not (self._cuts and is_tight and rows.matrix.nnz <= _MOST_WITH_CUTS):
            return None
        magnitudes = self._stored(rows._replace(matrix=abs(rows.matrix)))
        return Hull(
            *magnitudes[:2], *(part.to(self._device, torch.float32)[:, None] for part in (centre, reach))
        )

    def _stored(self, rows: _Part, is_dense: bool = False) -> Rows:
        if is_dense or rows.matrix.nnz > _SPARSE_BELOW * math.prod(rows.matrix.shape):
            matrix = torch.from_numpy(rows.matrix.toarray()).to(self._device)
            transposed = matrix.T
        else:
            matrix, transposed = (
                _as_tensor(one).to(self._device) for one in (rows.matrix, rows.matrix.T.tocsr())
            )
        return Rows(matrix, transposed, rows.constant.to(self._device), rows.magnitude.to(self._device))


def _rounded_up(values: Tensor) -> Tensor:
    narrow = values.float()
    return narrow.where(narrow >= values, narrow.nextafter(narrow.new_tensor(math.inf)))


def _as_tensor(matrix: Any) -> Tensor:
    matrix.sort_indices()
    starts, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # that they are in beta
        return torch.sparse_csr_tensor(starts, columns, values, matrix.shape, check_invariants=False)
