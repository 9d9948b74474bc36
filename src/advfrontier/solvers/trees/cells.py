"""The cells of a tree ensemble under a domain: which a sample can reach, at what values and at what cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.models.trees.ensemble import Trees, Variable
from advfrontier.runs.domain_spec import DomainSpec, features_in
from advfrontier.runs.manifest import spread

Floats = NDArray[np.float64]

_LARGEST = float(np.finfo(np.float32).max)
_LEAST_MOVE = 1e-100


@dataclass(frozen=True)
class Reach:
    """For one sample. A cost is a distance, or in l2 its square."""

    cost: Floats
    """Of each cell. Infinite if it is out of reach."""
    low: Floats
    high: Floats
    """Of each cell, the least and largest value in reach. NaN for a category and for the missing value."""
    own: NDArray[np.int32]
    """Of each variable, its clean cell."""
    clean: Floats
    up: Floats
    down: Floats
    """Of each variable, the distance of a rise and of a fall by 1."""


class Cells:
    """They are numbered through all the variables: those of the trees, and then any that only limits read.

    Points are float32, so a cell's values end at float32 values, or at an end of the range. A proof must also
    cover the cells and the large whole numbers that float32 cannot hold. `in_float32` leaves those out.
    """

    def __init__(
        self, trees: Trees, spec: DomainSpec, features: int, takes_doubles: bool, in_float32: bool = False
    ) -> None:
        self.takes_doubles, self.in_float32 = takes_doubles, in_float32
        self.variables = variables = (*trees.variables, *_further_variables(trees, spec))
        self.first = np.cumsum([0, *(variable.cells for variable in variables)], dtype=np.int32)
        self._variable = np.arange(len(variables)).repeat(np.diff(self.first))
        self._is_number = np.array([variable.edges is not None for variable in variables], bool)
        self._place = place = np.array([variable.features[0] for variable in variables], np.intp)
        self._feature = np.array([k for variable in variables for k in _features_of_cells(variable)], np.intp)
        self._is_category, self._last = ~self._is_number[self._variable], self.first[1:] - 1
        self._is_read = np.isin(place, _features_read(spec))
        self.is_derived = np.isin(place, [one.feature for one in spec.derived])
        self.is_whole = np.isin(place, spec.integer) & ~self.is_derived

        low, high, scale = (spread(side, (features,), "domain") for side in (spec.low, spec.high, spec.scale))
        self._least, self._most = (
            np.where(self.is_derived, far, side[place] if takes_doubles else side[place].astype(np.float32))
            for side, far in ((low, np.float64(-_LARGEST)), (high, np.float64(_LARGEST)))
        )
        self._low, self._high = self._ends()
        self._may_rise = ~np.isin(np.arange(features), [*spec.immutable, *spec.falling])
        self._may_fall = ~np.isin(np.arange(features), [*spec.immutable, *spec.rising])
        self._up, self._down = 1 / scale, 1 / scale
        for feature, up, down in spec.costs:
            self._up[feature], self._down[feature] = up / scale[feature], down / scale[feature]
        derived = place[self.is_derived]
        self._up[derived] = self._down[derived] = 0
        self._may_rise[derived] = self._may_fall[derived] = True

        by_feature = {one.feature: one for one in spec.missing}
        flags = [by_feature.get(feature) for feature in place.tolist()]
        self._flag = np.array([one.flag if one else -1 for one in flags], np.intp)
        may_flip = ~np.isin(self._flag, spec.immutable) & ~np.isin(place, spec.immutable)
        follows = self.is_derived & (self._flag >= 0)
        may_fill, may_blank = np.array(
            [(one.may_fill, one.may_blank) if one else (False, False) for one in flags]
        ).T
        self._fill = np.select([follows, may_fill & may_flip], [0, self._down[self._flag]], np.inf)
        self._blank = np.select([follows, may_blank & may_flip], [0, self._up[self._flag]], np.inf)

    def _ends(self) -> tuple[Floats, Floats]:
        """Of each cell, within its variable's range. The low end is above the high one if nothing is."""
        below, top = np.full((2, self.first[-1]), np.nan)
        for variable, first, last in zip(self.variables, self.first, self._last, strict=False):
            if variable.edges is not None:
                below[first:last], top[first:last] = [-np.inf, *variable.edges], [*variable.edges, np.inf]
        least, most, is_whole = (one[self._variable] for one in (self._least, self._most, self.is_whole))
        above = np.nextafter(below, np.inf)
        low = np.maximum(above if self.takes_doubles else _float32_from(above, 1), least)
        high = np.minimum(top, most)
        low, high = np.where(is_whole, np.ceil(low), low), np.where(is_whole, np.floor(high), high)
        first = np.where(low == least, low, np.minimum(_float32_from(low, 1), most))
        last = np.where(high == most, high, np.maximum(_float32_from(high, -1), least))
        is_rounded = self.in_float32 | ((first <= last) & ~is_whole)
        is_rounded &= (low <= high) & ~self.is_derived[self._variable]
        return np.where(is_rounded, first, low), np.where(is_rounded, last, high)

    def own_cells(self, x: NDArray[Any]) -> NDArray[np.int32]:
        """`[rows, variables]`, for rows of features as they were given."""
        x = x if self.takes_doubles else x.astype(np.float32)
        cells = np.array([variable.cell_of(x) for variable in self.variables], np.int32).T + self.first[:-1]
        is_missing = (self._flag >= 0) & (x[:, self._flag] == 1)
        return np.ascontiguousarray(np.where(is_missing, self._last, cells), np.int32)

    def reach(self, row: NDArray[Any], own: NDArray[np.int32], order: float) -> Reach:
        """`order` is the norm's. Distances are measured from the row in float32, as they are reported."""
        of, place, rounded = self._variable, self._place, row[self._place].astype(np.float32)
        clean = np.where(self._is_read, row[place], rounded).astype(np.float64)
        is_missing = self._is_number & (own == self._last)
        may_rise, may_fall = self._may_rise[place], self._may_fall[place]
        side = np.sign(np.arange(len(of)) - own[of]) * ~is_missing[of]

        # A value that is left alone goes to the model as it was given, so it leads to the clean cell alone.
        above, below = (np.nextafter(rounded, np.float32(way))[of] for way in (np.inf, -np.inf))
        is_moved = ~self.is_derived[of] & (self.in_float32 | ~self.is_whole[of])
        may_rest_above, may_rest_below = (
            self.in_float32 | (above <= self._high),
            self.in_float32 | (below >= self._low),
        )
        low = np.where(is_moved & (side > 0) & may_rest_above, np.maximum(self._low, above), self._low)
        high = np.where(is_moved & (side < 0) & may_rest_below, np.minimum(self._high, below), self._high)
        stays, is_free = self._is_number & ~is_missing, low[own] <= high[own]
        low[own[stays]] = np.where(may_fall & is_free, np.minimum(low[own], clean), clean)[stays]
        high[own[stays]] = np.where(may_rise & is_free, np.maximum(high[own], clean), clean)[stays]

        up, down = self._up[place] * ~is_missing, self._down[place] * ~is_missing
        size = np.where(side > 0, (low - rounded[of]) * up[of], (rounded[of] - high) * down[of])
        size = np.maximum(size, _LEAST_MOVE) * ~self.is_derived[of]
        size = np.where(is_missing[of], self._fill[of], size)
        size[(low > high) | ((side > 0) & ~may_rise[of]) | ((side < 0) & ~may_fall[of])] = np.inf
        size[self._last] = self._blank
        cost = _cost(size, order)
        new, old = self._feature[self._is_category], self._feature[own][of][self._is_category]
        ends = _cost(self._up[new], order), _cost(self._down[old], order)
        switch = np.maximum(*ends) if order in (0, np.inf) else np.add(*ends)
        cost[self._is_category] = np.where(self._may_rise[new] & self._may_fall[old], switch, np.inf)
        cost[own] = 0
        return Reach(cost, low, high, own, clean, up, down)

    def point(self, row: NDArray[Any], cells: NDArray[np.int32], values: Floats) -> NDArray[np.float32]:
        """An end of the range is rounded outwards, and so stands for that end itself."""
        clean, is_present = row.astype(np.float32), ~np.isnan(values)
        is_end = (values != row[self._place]) & (values != clean[self._place])
        values = np.where(is_end & (values == self._most), _float32_from(values, 1), values)
        values = np.where(is_end & (values == self._least), _float32_from(values, -1), values)
        point = clean.copy()
        point[self._place[is_present]] = values[is_present] + 0.0  # never -0
        point[self._feature[self._is_category]] = 0
        point[self._feature[cells[~self._is_number]]] = 1
        point[self._flag[self._flag >= 0]] = ~is_present[self._flag >= 0]
        return point

    def operand(self, feature: int) -> tuple[int, int | None]:
        """The variable of a feature and, if it is a category, its cell."""
        cell = int(np.argmax(self._feature == feature))
        return int(self._variable[cell]), cell if self._is_category[cell] else None


def _cost(size: Floats, order: float) -> Floats:
    return np.where(np.isinf(size), size, np.sign(size)) if order == 0 else size**2 if order == 2 else size


def _features_of_cells(variable: Variable) -> tuple[int, ...]:
    return variable.features if variable.edges is None else variable.features * variable.cells


def _features_read(spec: DomainSpec) -> list[int]:
    """By relations and formulas, with those that are derived."""
    programs = [*(one.program for one in spec.derived), *(one.program for one in spec.relations)]
    return [
        *(k for program in programs for k in features_in(program)),
        *(one.feature for one in spec.derived),
    ]


def _further_variables(trees: Trees, spec: DomainSpec) -> Iterator[Variable]:
    known = {feature for variable in trees.variables for feature in variable.features}
    wanted = {*_features_read(spec), 0} - known  # so that there is at least one
    groups = [group for group in spec.one_hot if wanted.intersection(group)]
    yield from (Variable(group, None) for group in groups)
    yield from (Variable((feature,), np.empty(0)) for feature in sorted(wanted.difference(*groups)))


def _float32_from(values: Floats, direction: int) -> Floats:
    """The nearest finite float32 from each value on, up or down."""
    rounded = values.clip(-_LARGEST, _LARGEST).astype(np.float32)
    is_short = ((values - rounded) * direction > 0) & (np.abs(rounded) < _LARGEST)
    return np.nextafter(rounded, np.where(is_short, np.float32(direction * np.inf), rounded)).astype(
        np.float64
    )
