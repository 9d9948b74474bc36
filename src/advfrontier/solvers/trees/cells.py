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
    """They are numbered through all the variables: those of the trees, and then any that only limits read."""

    def __init__(self, trees: Trees, spec: DomainSpec, features: int) -> None:
        self.variables = variables = (*trees.variables, *_further_variables(trees, spec))
        self.first = np.cumsum([0, *(variable.cells for variable in variables)], dtype=np.int32)
        self._variable = np.arange(len(variables)).repeat(np.diff(self.first))
        self._is_number = np.array([variable.edges is not None for variable in variables], bool)
        self._place = place = np.array([variable.features[0] for variable in variables], np.intp)
        self._feature = np.array([k for variable in variables for k in _features_of_cells(variable)], np.intp)
        self._is_category = ~self._is_number[self._variable]
        self._last = self.first[1:] - 1

        low, high, scale = (spread(side, (features,), "domain") for side in (spec.low, spec.high, spec.scale))
        self._range = _float32_from(low, 1)[place], _float32_from(high, -1)[place]
        self.is_derived = np.isin(place, [one.feature for one in spec.derived])
        self.is_whole = np.isin(place, spec.integer) & ~self.is_derived
        self._may_rise = ~np.isin(np.arange(features), [*spec.immutable, *spec.falling])
        self._may_fall = ~np.isin(np.arange(features), [*spec.immutable, *spec.rising])
        self._up, self._down = 1 / scale, 1 / scale
        for feature, up, down in spec.costs:
            self._up[feature], self._down[feature] = up / scale[feature], down / scale[feature]
        self._up[place[self.is_derived]] = self._down[place[self.is_derived]] = 0

        by_feature = {one.feature: one for one in spec.missing}
        flags = [by_feature.get(feature) for feature in place.tolist()]
        self._flag = np.array([one.flag if one else -1 for one in flags], np.intp)
        may_flip = ~np.isin(self._flag, spec.immutable) & ~np.isin(place, spec.immutable)
        self._may_fill = np.array([bool(one and one.may_fill) for one in flags], bool) & may_flip
        self._may_blank = np.array([bool(one and one.may_blank) for one in flags], bool) & may_flip
        self._low, self._high = self._float32_ends()
        self.is_narrow = (self._low > self._high) & ~self.is_whole[self._variable]
        """The cells that lie between two values of float32. They count in a proof, but give no point."""
        self._high[self.is_narrow] = self._low[self.is_narrow]

    def _float32_ends(self) -> tuple[Floats, Floats]:
        below, top = np.full((2, self.first[-1]), np.nan)
        for variable, first, last in zip(self.variables, self.first, self._last, strict=False):
            if variable.edges is not None:
                below[first:last], top[first:last] = [-np.inf, *variable.edges], [*variable.edges, np.inf]
        is_whole = self.is_whole[self._variable]
        low = np.where(is_whole, np.floor(below) + 1, np.nextafter(below, np.inf))
        return _float32_from(low, 1), _float32_from(np.where(is_whole, np.floor(top), top), -1)

    def own_cells(self, x: NDArray[Any]) -> NDArray[np.int32]:
        """`[rows, variables]`, for rows of features in the precision in which the model gets them."""
        cells = np.array([variable.cell_of(x) for variable in self.variables], np.int32).T + self.first[:-1]
        is_missing = (self._flag >= 0) & (x[:, self._flag] == 1)
        return np.ascontiguousarray(np.where(is_missing, self._last, cells), np.int32)

    def reach(self, row: NDArray[np.float32], own: NDArray[np.int32], order: float) -> Reach:
        """`order` is the norm's."""
        of, clean = self._variable, row[self._place].astype(np.float64)
        is_missing = self._is_number & (own == self._last)
        least = np.where(self._may_fall[self._place] | is_missing, np.minimum(self._range[0], clean), clean)
        most = np.where(self._may_rise[self._place] | is_missing, np.maximum(self._range[1], clean), clean)
        least[self.is_derived], most[self.is_derived] = -_LARGEST, _LARGEST
        low, high = np.maximum(self._low, least[of]), np.minimum(self._high, most[of])

        # A value that is left alone goes to the model as it was given, so it leads to the clean cell alone.
        is_present, here = ~is_missing[of], row[self._place][of]
        is_above = np.arange(len(of)) > own[of]
        low = np.where(is_present & is_above, np.maximum(low, np.nextafter(here, np.float32(np.inf))), low)
        high = np.where(
            is_present & ~is_above, np.minimum(high, np.nextafter(here, np.float32(-np.inf))), high
        )
        stays = self._is_number & ~is_missing
        low[own[stays]] = np.minimum(np.maximum(self._low[own], least), clean)[stays]
        high[own[stays]] = np.maximum(np.minimum(self._high[own], most), clean)[stays]

        up, down = self._up[self._place] * ~is_missing, self._down[self._place] * ~is_missing
        size = np.maximum(np.maximum((low - here) * up[of], (here - high) * down[of]), 0)
        size = np.where(is_present, size, np.where(self._may_fill, self._down[self._flag], np.inf)[of])
        size[low > high] = np.inf
        size[self._last] = np.where(self._may_blank, self._up[self._flag], np.inf)
        cost = _cost(size, order)
        new, old = self._feature[self._is_category], self._feature[own][of][self._is_category]
        ends = _cost(self._up[new], order), _cost(self._down[old], order)
        switch = np.maximum(*ends) if order in (0, np.inf) else np.add(*ends)
        cost[self._is_category] = np.where(self._may_rise[new] & self._may_fall[old], switch, np.inf)
        cost[own] = 0
        return Reach(cost, low, high, own, clean, up, down)

    def point(
        self, row: NDArray[np.float32], cells: NDArray[np.int32], values: Floats
    ) -> NDArray[np.float32]:
        point, is_present = row.copy(), ~np.isnan(values)
        point[self._place[is_present]] = values[is_present]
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


def _further_variables(trees: Trees, spec: DomainSpec) -> Iterator[Variable]:
    programs = [*(one.program for one in spec.derived), *(one.program for one in spec.relations)]
    read = {feature for program in programs for feature in features_in(program)}
    known = {feature for variable in trees.variables for feature in variable.features}
    wanted = (read | {one.feature for one in spec.derived} | {0}) - known  # so that there is at least one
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
