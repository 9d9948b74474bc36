"""The points at which a reading of trees asks the model, and how they reach it."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.data.categories import whole_range
from advfrontier.data.samples import Samples
from advfrontier.models.preprocessing import Preprocessing
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread

_ROWS = 64
_FAR = 1e18
"""The range of a derived feature, which need not keep to its own. It fits in int64."""


class Space:
    """A point is a row of the data's features, in the precision of the user's own calls."""

    def __init__(
        self, samples: Samples, domain: DomainSpec, preprocessing: Preprocessing, doubles: bool
    ) -> None:
        self.dtype: type[np.floating[Any]] = np.float64 if doubles else np.float32
        self.width = math.prod(samples.shape)
        self.clean = (samples.raw if doubles else samples.flat)(range(_ROWS)).reshape(-1, self.width)
        self.flags = {one.feature: one.flag for one in domain.missing}
        self.keeps_values = preprocessing.mean is None
        self._shape, self._columns, self._preprocessing = samples.shape, samples.columns, preprocessing
        self._low, self._high = (spread(edge, samples.shape, "bound") for edge in (domain.low, domain.high))
        self._groups = {feature: tuple(group) for group in domain.one_hot for feature in group}
        whole_types = {k: dtype for k, dtype in domain.dtypes if np.dtype(dtype).kind != "f"}
        self._whole, self._fixed = {*domain.integer, *whole_types}, set(domain.immutable)
        self._derived = {one.feature: whole_types.get(one.feature) for one in domain.derived}

    def group_of(self, feature: int) -> tuple[int, ...]:
        return self._groups.get(feature, (feature,))

    def is_group(self, features: tuple[int, ...]) -> bool:
        return features[0] in self._groups

    def is_whole(self, feature: int) -> bool:
        return feature in self._whole and (feature not in self._derived or bool(self._derived[feature]))

    def name_of(self, features: tuple[int, ...]) -> str:
        columns = self._columns
        owners = (name for name in columns.names if features[0] in columns.positions(name)) if columns else ()
        return next(iter(owners), str(features[0]))

    def range_of(self, feature: int) -> tuple[float, float]:
        """The data is checked against its range in float32, so a double may lie a little outside it."""
        if feature in self._derived:
            least, most = whole_range(dtype) if (dtype := self._derived[feature]) else (-_FAR, _FAR)
            return (max(least, -_FAR), min(most, _FAR))
        low, high = float(self._low[feature]), float(self._high[feature])
        if self.dtype is np.float32 or self.is_whole(feature):
            return float(self.dtype(low)), float(self.dtype(high))
        slack = float(np.finfo(np.float32).eps)
        return low - slack * abs(low), high + slack * abs(high)

    def first_rows(self, count: int) -> NDArray[Any]:
        return self.clean[:1].repeat(count, 0)

    def random_rows(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        """The clean rows in turn, with any valid value in each feature that may change."""
        clean = self.clean[np.arange(count) % len(self.clean)]
        values = rng.uniform(self._low, self._high, clean.shape)
        whole, kept = list(self._whole), [*self._fixed, *self._groups, *self.flags.values()]
        values[:, whole] = (
            values[:, whole].round().clip(np.ceil(self._low[whole]), np.floor(self._high[whole]))
        )
        points = values.astype(self.dtype)
        points[:, kept] = clean[:, kept]
        for group in sorted(set(self._groups.values())):
            if group[0] not in self._fixed:
                self.put(points, group, rng.integers(len(group), size=count))
        return points

    def put(self, points: NDArray[Any], features: tuple[int, ...], values: NDArray[Any]) -> None:
        """A value is a number, NaN, or the place of a category in its group."""
        if self.is_group(features):
            points[:, features] = values[:, None] == np.arange(len(features))
        elif (flag := self.flags.get(features[0])) is None:
            points[:, features[0]] = values
        else:
            points[:, flag] = is_missing = np.isnan(values)
            points[:, features[0]] = np.where(is_missing, points[:, features[0]], values)

    def with_nan(self, points: NDArray[Any]) -> NDArray[Any]:
        """As `Trees` takes them."""
        marked, features = points.copy(), list(self.flags)
        marked[:, features] = np.where(points[:, list(self.flags.values())] == 1, np.nan, points[:, features])
        return marked

    def batch_of(self, points: NDArray[Any]) -> NDArray[Any]:
        return self._preprocessing(torch.from_numpy(points).view(-1, *self._shape)).numpy()
