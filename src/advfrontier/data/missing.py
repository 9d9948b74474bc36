"""Missing numbers as the engine sees them: a valid placeholder, and a flag after all the other features."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.schema import ColumnRule
from advfrontier.runs.columns import with_nan
from advfrontier.runs.domain_spec import DomainSpec, Missing
from advfrontier.runs.manifest import spread


@dataclass(frozen=True)
class Flags:
    width: int
    """Of a sample without them."""
    places: tuple[int, ...]
    """Of the features that have one."""
    placeholders: tuple[float, ...]
    first_gaps: Mapping[int, int] = field(default_factory=dict)
    """By place, the first sample that lacked the value when the data was opened."""

    @classmethod
    def of_domain(cls, spec: DomainSpec, features: int) -> "Flags | None":
        places = tuple(one.feature for one in spec.missing)
        return cls(features - len(places), places, tuple(spec.low[k] for k in places)) if places else None

    def added_to(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Rows that were read once already, or stored by a run, have them."""
        if rows.shape[1] > self.width:
            return rows
        values = rows[:, self.places]
        flagged = np.hstack([rows, is_nan := np.isnan(values)], dtype=rows.dtype)
        flagged[:, self.places] = np.where(is_nan, self.placeholders, values)
        return flagged

    def taken_from(self, rows: NDArray[Any]) -> NDArray[Any]:
        return with_nan(rows, self.places) if rows.shape[1] > self.width else rows


def first_gaps(parts: Iterable[NDArray[Any]]) -> dict[int, int]:
    """For each feature that is missing in some row, the first such row."""
    found, start = dict[int, int](), 0
    for is_nan in map(np.isnan, parts):
        for k in np.flatnonzero(is_nan.any(0)).tolist():
            found.setdefault(k, start + int(is_nan[:, k].argmax()))
        start += len(is_nan)
    return found


def medians(parts: Iterable[NDArray[Any]], places: Iterable[int]) -> dict[int, float]:
    """Each is a value of the first part that has any, and so is whole if they all are."""
    found, wanted = dict[int, float](), set(places)
    for part in parts if wanted else ():
        for k in wanted - found.keys():
            if len(values := part[np.isfinite(part[:, k]), k]):
                found[k] = float(np.quantile(values, 0.5, method="lower"))
        if len(found) == len(wanted):
            break
    return found


def within(rule: ColumnRule) -> float | None:
    """A valid value, for a column that has none in the samples."""
    if rule.range is None:
        return None
    return math.ceil(rule.range[0]) if rule.integer else rule.range[0]


def with_flag_features(spec: DomainSpec, flags: Flags, rules: Mapping[int, ColumnRule]) -> DomainSpec:
    """`spec` is of the other features, and `rules` are by place."""
    low, high, scale = (
        spread(one, [flags.width], "domain").tolist() for one in (spec.low, spec.high, spec.scale)
    )
    missing = [
        Missing(feature=k, flag=flag, may_fill=rules[k].may_fill, may_blank=rules[k].may_blank)
        for flag, k in enumerate(flags.places, flags.width)
    ]
    changes = {
        "low": (*low, *[0.0] * len(missing)),
        "high": (*high, *[1.0] * len(missing)),
        "scale": (*scale, *(1 / rules[k].cost.missing for k in flags.places)),
        "integer": (*spec.integer, *(one.flag for one in missing)),
        "immutable": (*spec.immutable, *(one.flag for one in missing if not (one.may_fill or one.may_blank))),
        "missing": tuple(missing),
    }
    return spec.model_copy(update=changes)
