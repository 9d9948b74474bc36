"""The meaning of relations and derived features: their values and gradients, in NumPy and float64.

Every function takes features as `[rows, features]`, with the flags of missing values among them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.runs.domain_spec import DomainSpec, Program, features_in

Values = NDArray[np.float64]
Flags = NDArray[np.bool_]

COMPARISONS = ("lt", "le", "eq", "ne")
UNARY: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "neg": (np.negative, lambda a: -1.0),
    "abs": (np.abs, lambda a: np.where(a < 0, -1.0, 1.0)),
    "sqrt": (np.sqrt, lambda a: 0.5 / np.sqrt(np.maximum(a, 1e-12))),
    "log": (np.log, lambda a: 1 / a),
    "exp": (np.exp, np.exp),
    "floor": (np.floor, lambda a: 1.0),  # its trend, since its own derivative would show no way
}
_BINARY: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (np.add, lambda a, b: (1.0, 1.0)),
    "sub": (np.subtract, lambda a, b: (1.0, -1.0)),
    "mul": (np.multiply, lambda a, b: (b, a)),
    "div": (np.divide, lambda a, b: (1 / b, -a / b / b)),
    "min": (np.minimum, lambda a, b: (a <= b, a > b)),
    "max": (np.maximum, lambda a, b: (a >= b, a < b)),
}
"""Each operator's function and derivatives."""


def is_within(a: Values, b: Values, rounding: Values | float) -> Flags:
    """Whether two sides are equal, up to this share of the larger."""
    gap = np.abs(a - b)
    return np.asarray((a == b) | (np.isfinite(gap) & (gap <= rounding * np.maximum(np.abs(a), np.abs(b)))))


def _combined(operator: str, a: Any, b: Any, rounding: float) -> Any:
    if operator in _BINARY:
        return _BINARY[operator][0](a, b)
    if operator in ("and", "or"):
        return a & b if operator == "and" else a | b
    if operator == "lt":
        return a < b
    equal = is_within(a, b, rounding) if rounding else a == b
    return (a < b) | equal if operator == "le" else equal if operator == "eq" else ~equal


@np.errstate(all="ignore")
def evaluate(program: Program, x: Values) -> NDArray[Any]:
    stack: list[Any] = []
    for operator, number in program:
        if operator == "feature":
            stack.append(x[:, int(number)])
        elif operator == "number":
            stack.append(np.float64(number))
        elif operator in UNARY:
            stack[-1] = UNARY[operator][0](stack[-1])
        elif operator == "isnan":
            stack[-1] = np.isnan(stack[-1])
        else:
            stack[-2:] = [_combined(operator, stack[-2], stack[-1], number)]
    return stack[0] if np.ndim(stack[0]) else np.full(len(x), stack[0])


@np.errstate(all="ignore")
def gradient_of(program: Program, x: Values) -> Values:
    """Of a formula, by reverse accumulation. It is 0 where it is not finite."""
    stack: list[Any] = []
    derivatives: list[tuple[Any, ...]] = []
    for operator, number in program:
        if operator in ("feature", "number"):
            stack.append(x[:, int(number)] if operator == "feature" else np.float64(number))
            derivatives.append(())
        elif operator in UNARY:
            derivatives.append((UNARY[operator][1](stack[-1]),))
            stack[-1] = UNARY[operator][0](stack[-1])
        else:
            derivatives.append(_BINARY[operator][1](*stack[-2:]))
            stack[-2:] = [_BINARY[operator][0](*stack[-2:])]
    gradient, stack = np.zeros_like(x), [1.0]
    for (operator, number), partials in zip(reversed(program), reversed(derivatives), strict=True):
        weight = stack.pop()
        stack += [weight * partial for partial in partials]
        if operator == "feature":
            gradient[:, int(number)] += weight
    return np.nan_to_num(gradient, copy=False, nan=0, posinf=0, neginf=0)


class Relations:
    """A domain's relations and derived features, with what each of them reads."""

    def __init__(self, spec: DomainSpec) -> None:
        self.spec, self._flag = spec, {entry.feature: entry.flag for entry in spec.missing}
        self._flags = [self.flags_of(features_in(relation.program)) for relation in spec.relations]
        self._inputs = [features_in(derived.program) for derived in spec.derived]
        self._sources: dict[int, list[int]] = {}
        for derived in spec.derived:
            self._sources[derived.feature] = self.sources(derived.program)

    def flags_of(self, features: Iterable[int]) -> list[int]:
        return [self._flag[feature] for feature in features if feature in self._flag]

    def sources(self, program: Program) -> list[int]:
        """The features that are not derived, and on which a program depends."""
        return sorted({k for feature in features_in(program) for k in self._sources.get(feature, [feature])})

    def read_missing(self, x: Values) -> Flags:
        """`[rows, relations]`."""
        missing = np.zeros((len(x), len(self._flags)), bool)
        for number, flags in enumerate(self._flags):
            if flags:
                missing[:, number] = x[:, flags].any(1)
        return missing

    def hold(self, x: Values) -> Flags:
        held = self.read_missing(x)
        for number, relation in enumerate(self.spec.relations):
            held[:, number] |= evaluate(relation.program, x)
        return held

    @np.errstate(over="ignore")
    def derive_(self, x: Values, clean: Values, precision: type[np.floating[Any]] = np.float32) -> Values:
        """Gives each derived feature the value that it must have. That may not be finite.

        One that has a flag is missing wherever it has no value. Another keeps its value beside a missing one.
        """
        for derived, inputs in zip(self.spec.derived, self._inputs, strict=True):
            flags, flag = self.flags_of(inputs), self._flag.get(derived.feature)
            is_due, is_absent = (x[:, inputs + flags] != clean[:, inputs + flags]).any(1), x[:, flags].any(1)
            value = evaluate(derived.program, x).astype(precision)
            if flag is not None:
                is_absent |= np.isnan(value)
                x[:, flag] = np.where(is_due, is_absent, clean[:, flag])
            x[:, derived.feature] = np.where(is_due & ~is_absent, value, clean[:, derived.feature])
        return x

    def pull_back_(self, gradient: Values, x: Values) -> Values:
        """Passes the gradient in each derived feature on to those that it reads."""
        for derived, inputs in zip(self.spec.derived[::-1], self._inputs[::-1], strict=True):
            is_present = ~x[:, self.flags_of([*inputs, derived.feature])].any(1)
            own = np.where(is_present, gradient[:, derived.feature], 0)
            gradient[:, inputs] += own[:, None] * gradient_of(derived.program, x)[:, inputs]
            gradient[:, derived.feature] = 0
        return gradient
