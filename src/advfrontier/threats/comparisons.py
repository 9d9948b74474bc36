"""A domain's relations, taken apart into comparisons so that a search can tell how to meet them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from advfrontier.runs.domain_spec import DomainSpec, Program, features_in
from advfrontier.runs.manifest import spread
from advfrontier.runs.relations import (
    COMPARISONS,
    UNARY,
    Flags,
    Relations,
    Values,
    evaluate,
    gradient_of,
    is_within,
)

_FLOAT32_ROUNDING = 1.5e-7
_MOST_LOST = 1e-2


class Junction(NamedTuple):
    """An `and` or an `or`. A part is another, or the number of a comparison."""

    is_either: bool
    parts: tuple["Junction | int", ...]


class Sides(NamedTuple):
    """`[rows, comparisons]`."""

    left: Values
    right: Values
    slack: Values
    """How far rounding could move their difference, once a point is exported beside the user's own values."""


class Comparisons:
    """A clause is a comparison or an `or`, and a relation holds if all its clauses do."""

    def __init__(self, relations: Relations, is_whole: Flags) -> None:
        self.relations = relations
        self._parts: list[tuple[str, float, Program, Program]] = []
        self.clauses: list[Junction | int] = []
        owners = []
        for number, relation in enumerate(relations.spec.relations):
            clauses = list(_flattened(self._condition(relation.program), is_either=False))
            self.clauses += clauses
            owners += [number] * len(clauses)
        self.relation_of = np.array(owners, np.int64)
        """Each clause's."""
        operators = np.array([part[0] for part in self._parts], str)
        self.is_lt, self.is_le, self.is_eq, self.is_ne = (operators == name for name in COMPARISONS)
        self.rounding = np.array([part[1] for part in self._parts])

        count, origin = len(self._parts), np.zeros((1, len(is_whole)))
        self.reads = np.zeros((count, len(is_whole)), bool)
        """The features that each depends on, other than derived ones."""
        weights, self._constants = np.zeros((2, *self.reads.shape)), np.zeros((2, count))
        self.nonlinear: list[int] = []
        for number, (_, _, *sides) in enumerate(self._parts):
            self.reads[number, sources := relations.sources(sides[0] + sides[1])] = True
            if sources != features_in(sides[0] + sides[1]) or not all(map(_is_linear, sides)):
                self.nonlinear.append(number)
                continue
            for side, program in enumerate(sides):
                weights[side, number] = gradient_of(program, origin)[0]
                self._constants[side, number] = evaluate(program, origin)[0]
        self.normals = weights[0] - weights[1]
        """The gradient of left minus right, for those that are linear."""
        self._features = sorted({k for part in self._parts for k in features_in(part[2] + part[3])})
        self._weights = weights[..., self._features].reshape(2 * count, len(self._features)).T
        self._sizes = np.abs(self._weights[:, :count]) + np.abs(self._weights[:, count:])
        self._read_by = self.reads.T.astype(np.float32)
        self._largest_exact = np.where(is_whole[self._features], 2**24, 2**18)
        """Up to here, a multiple of a quarter is taken to be what the user's data holds."""
        self._in_curves = {
            k: np.isin(self._features, features_in(self._parts[k][2] + self._parts[k][3]))
            for k in self.nonlinear
        }
        self._firsts = np.array([next(members(clause)) for clause in self.clauses], np.int64)

    def _condition(self, program: Program) -> Junction | int:
        formulas: list[Program] = []
        conditions: list[Junction | int] = []
        for step in program:
            operator, number = step
            if operator in ("and", "or"):
                is_either = operator == "or"
                parts = (part for side in conditions[-2:] for part in _flattened(side, is_either))
                conditions[-2:] = [Junction(is_either, tuple(parts))]
            elif operator == "isnan":  # only NaN differs from itself
                conditions.append(len(self._parts))
                self._parts.append(("ne", 0, formulas[-1], formulas.pop()))
            elif operator in COMPARISONS:
                conditions.append(len(self._parts))
                self._parts.append((operator, number, formulas.pop(-2), formulas.pop()))
            else:
                first = len(formulas) - _arity(operator)
                formulas[first:] = [(*(part for formula in formulas[first:] for part in formula), step)]
        return conditions[0]

    def sides(self, x: Values) -> Sides:
        sizes = np.abs(read := x[:, self._features])
        both = read @ self._weights + self._constants.reshape(-1)
        left, right = both[:, : len(self._parts)], both[:, len(self._parts) :]
        sizes *= (4 * read != np.rint(4 * read)) | (sizes > self._largest_exact)
        slack = _FLOAT32_ROUNDING * (sizes @ self._sizes)
        for number in self.nonlinear:
            _, _, first, second = self._parts[number]
            left[:, number], right[:, number] = evaluate(first, x), evaluate(second, x)
            size = np.nan_to_num(np.abs(left[:, number]) + np.abs(right[:, number]), posinf=0)
            slack[:, number] = 2 * _FLOAT32_ROUNDING * size * (sizes @ self._in_curves[number] > 0)
        return Sides(left, right, slack)

    @cached_property
    def gaps(self) -> list[Program]:
        """Each comparison's left side minus its right."""
        return [(*left, *right, ("sub", 0)) for _, _, left, right in self._parts]

    def gradient(self, number: int, x: Values) -> Values:
        """Of one comparison's left side minus its right, through any derived features."""
        return self.relations.pull_back_(gradient_of(self.gaps[number], x), x)

    def met(self, sides: Sides, changed: NDArray[np.float32], with_slack: bool = True) -> Flags:
        """A comparison that reads a changed feature gets no allowance, unless it is an equality."""
        left, right, slack = sides
        is_touched = changed @ self._read_by > 0
        gap, needed = right - left, slack * is_touched * with_slack
        share = np.where(is_touched, np.where(self.is_ne, 1.5, 0.6), 1)
        is_equal = is_within(left, right, self.rounding * share)
        is_below = gap > needed + 1e-12 * is_touched * np.minimum(np.abs(left), np.abs(right))
        is_at_most = (gap >= needed) | (is_equal & ~is_touched)
        return np.where(self.is_le, is_at_most, np.where(self.is_lt, is_below, is_equal == self.is_eq))

    def clauses_met(self, met: Flags) -> Flags:
        held = met[:, self._firsts]
        for number, clause in enumerate(self.clauses):
            if isinstance(clause, Junction):
                held[:, number] = _holds(clause, met)
        return held


def lost_in_float32(spec: DomainSpec, raw: Values) -> str | None:
    """A formula or relation that rounding these rows changes by much, beside what an attacker can do."""
    relations, rounded, features = Relations(spec), raw.astype(np.float32).astype(np.float64), raw.shape[1]
    steps = (
        spread(spec.scale, (features,), "scale") * spec.unit * ~np.isin(np.arange(features), spec.immutable)
    )
    programs = [(one.text, one.program) for one in spec.derived]
    for relation in spec.relations:
        alone = Relations(spec.model_copy(update={"relations": (relation,)}))
        programs += [(relation.text, gap) for gap in Comparisons(alone, np.zeros(features, bool)).gaps]
    for text, program in programs:
        exact, found = evaluate(program, raw), evaluate(program, rounded)
        reach = (np.abs(relations.pull_back_(gradient_of(program, raw), raw)) * steps).max(1)
        with np.errstate(invalid="ignore"):
            if (np.abs(found - exact) > _MOST_LOST * np.maximum(reach, np.abs(exact)))[reach > 0].any():
                return text
    return None


def members(condition: Junction | int) -> Iterator[int]:
    if isinstance(condition, int):
        yield condition
    else:
        for part in condition.parts:
            yield from members(part)


def _holds(condition: Junction | int, met: Flags) -> Flags:
    if isinstance(condition, int):
        return met[:, condition]
    held = _holds(condition.parts[0], met)
    for part in condition.parts[1:]:
        held = held | _holds(part, met) if condition.is_either else held & _holds(part, met)
    return held


def _flattened(condition: Junction | int, is_either: bool) -> tuple[Junction | int, ...]:
    is_alike = isinstance(condition, Junction) and condition.is_either == is_either
    return condition.parts if isinstance(condition, Junction) and is_alike else (condition,)


def _arity(operator: str) -> int:
    return 0 if operator in ("feature", "number") else 1 if operator in UNARY else 2


def _is_linear(program: Program) -> bool:
    varies: list[bool] = []
    for operator, _ in program:
        first = len(varies) - _arity(operator)
        operands = varies[first:]
        is_scaling = (operator == "mul" and not all(operands)) or (operator == "div" and not operands[1])
        if any(operands) and operator not in ("add", "sub", "neg") and not is_scaling:
            return False
        varies[first:] = [operator == "feature" or any(operands)]
    return True
