"""The nearest valid point beyond some planes, by a mixed-integer linear program for one row.

It holds whole numbers, categories, directions, costs and relations exactly, with `or` by indicators. A
relation that is not linear is replaced by its tangent. In l2 the squares are bounded below by lines. Once the
whole numbers and the branches are chosen, the rest is a least-distance problem, which reduces to non-negative
least squares (Lawson and Hanson, 1974).
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, nnls

from advfrontier.runs.relations import Values
from advfrontier.solvers.highs import branch_and_bound
from advfrontier.threats.comparisons import Junction
from advfrontier.threats.domain import LimitedDomain
from advfrontier.threats.repair import Rows

_OPTIONS = {"node_limit": 300, "mip_rel_gap": 5e-3}
"""A limit on time would make the result depend on the machine."""
_TANGENTS = 0.62 ** np.arange(7)
"""Shares of the radius at which a square is met by a line."""
_FINE = 1e-3
"""Of the radius. A whole number with a cheaper step, and in no relation, is only rounded afterwards."""
_STRICT = 1e-4
"""Of what a comparison can change by: how far a strict one is passed, beyond the solver's tolerance."""
_ORDERS = {"l1": 1, "l2": 2, "linf": np.inf}


class Plane(NamedTuple):
    """The points with `normal @ (point - clean) <= bound`."""

    normal: Values
    bound: float


def nearest_valid(
    domain: LimitedDomain, row: Rows, planes: list[Plane], norm: str, radius: float
) -> Values | None:
    """None if no point is found that is nearer than `radius`. Tangents are taken at `row.x`.

    Each array of `row` is that of one row. Its missing values stay as they are in `row.x`.
    """
    program = _Program(domain, row, planes, norm, radius)
    return program.solved() if program.may_reach(planes[-1]) else None


class _Program:
    """The first variables are the changes of the features that can move, each in its own `unit`."""

    def __init__(
        self, domain: LimitedDomain, row: Rows, planes: list[Plane], norm: str, radius: float
    ) -> None:
        assert domain.repair is not None
        self._domain, self._row, self._norm, self._planes = domain, row, norm, planes
        self._comparisons = domain.repair.comparisons
        self._normals = np.array([plane.normal for plane in planes])
        is_related = np.asarray(self._comparisons.reads.any(0))
        for group in domain.spec.one_hot:
            is_related[list(group)] = True

        low, high = row.low - row.clean, row.high - row.clean
        flags = [entry.flag for entry in domain.spec.missing]
        low[flags] = high[flags] = 0
        low *= is_related | (self._normals > 0).any(0)
        high *= is_related | (self._normals < 0).any(0)
        with np.errstate(all="ignore"):
            if norm != "l0":
                whole_box = np.linalg.norm(np.maximum(-low * row.fall, high * row.rise), _ORDERS[norm])
                radius = min(radius, 1.001 * float(whole_box))
                low, high = np.fmax(low, -radius / row.fall), np.fmin(high, radius / row.rise)
        low, high = (
            np.where(domain.is_whole, np.ceil(low), low),
            np.where(domain.is_whole, np.floor(high), high),
        )
        self._radius, self._moves = radius, np.flatnonzero(low < high)
        reach = np.maximum(-low, high)
        is_whole = domain.is_whole & (is_related | (reach * _FINE < 1))
        self._unit = np.where(is_whole, 1, reach)[self._moves]
        self._low, self._high = low[self._moves] / self._unit, high[self._moves] / self._unit
        self._rise, self._fall = (cost[self._moves] * self._unit for cost in (row.rise, row.fall))
        self._is_whole = is_whole[self._moves]

        self._tops: list[float] = []
        """Of the further variables, which start at 0."""
        self._binary: list[bool] = []
        self._constraints: list[tuple[Values, float, int | None]] = []
        """`weights @ changes <= bound`, if the indicator of this number is 1."""
        self._rows: list[tuple[list[int], list[float], float]] = []
        """Any other inequalities, as variables, weights and an upper bound."""

    def may_reach(self, plane: Plane) -> bool:
        """By bounds that ignore the relations, and so spare most programs that have no solution."""
        normal = plane.normal[self._moves] * self._unit
        gains = np.maximum(-normal * self._low, -normal * self._high)
        if not len(gains) or not self._radius > 0:
            return False
        if self._norm == "l0":
            most = np.sort(gains)[::-1][: int(min(2 * (self._radius - 1), len(gains)))].sum()
        else:
            rates = np.abs(normal) / np.where(normal < 0, self._rise, self._fall) * (gains > 0)
            dual = np.linalg.norm(rates, {"l1": np.inf, "l2": 2, "linf": 1}[self._norm])
            most = min(gains.sum(), (1 - 1e-3) * self._radius * dual)
        return bool(most >= -plane.bound)

    def solved(self) -> Values | None:
        for normal, bound in self._planes:
            self._constraints.append((normal[self._moves] * self._unit, bound, None))
        for group in self._domain.spec.one_hot:
            if (members := np.isin(self._moves, group)).any():
                self._constraints += [(sign * members.astype(np.float64), 0.0, None) for sign in (1, -1)]
        self._add_relations()
        costs = self._objective()
        for weights, bound, indicator in self._constraints:
            size = float(np.abs(weights).max()) or 1.0
            places = np.flatnonzero(weights).tolist()
            excess = np.maximum(weights * self._low, weights * self._high).sum() - bound
            if excess > 0 and indicator is None:
                self._rows.append((places, (weights[places] / size).tolist(), bound / size))
            elif excess > 0 and indicator is not None:
                shares = [*(weights[places] / size), excess / size]
                self._rows.append(([*places, indicator], shares, (bound + excess) / size))

        variables, values, bounds = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, variables)])
        entries = np.concatenate(values), np.concatenate(variables).astype(np.int32), starts.astype(np.int32)
        solution = branch_and_bound(
            costs,
            _OPTIONS,
            constraints=LinearConstraint(sparse.csr_array(entries, (len(bounds), len(costs))), ub=bounds),
            bounds=Bounds(np.append(self._low, np.zeros(len(self._tops))), np.append(self._high, self._tops)),
            integrality=np.append(self._is_whole, self._binary),
        ).x
        return None if solution is None else self._point(solution)

    def _point(self, solution: Values) -> Values:
        changes = solution[: len(self._moves)]
        changes = np.where(self._is_whole, np.rint(changes), changes * (np.abs(changes) > 3e-6))
        if self._norm == "l2" and not self._is_whole.all():
            changes = self._least_distance(changes, solution)
        changes = changes * self._unit
        is_fine = self._domain.is_whole[self._moves] & ~self._is_whole
        changes[is_fine] = np.copysign(np.ceil(np.abs(changes)), changes)[is_fine]
        point, flags = self._row.clean.copy(), [entry.flag for entry in self._domain.spec.missing]
        point[self._moves] += changes
        point[flags] = self._row.x[flags]
        return point

    def _variable(self, top: float = 1, is_binary: bool = True) -> int:
        self._tops.append(top)
        self._binary.append(is_binary)
        return len(self._moves) + len(self._tops) - 1

    def _add_relations(self) -> None:
        comparisons, row = self._comparisons, self._row
        both = np.array([row.x, row.clean])
        with np.errstate(all="ignore"):
            sides = comparisons.sides(both)
            is_met = comparisons.met(sides, np.zeros(both.shape, np.float32))[1]
            normals, (at_anchor, at_clean) = comparisons.normals.copy(), sides.left - sides.right
            for number in comparisons.nonlinear:
                normals[number] = comparisons.gradient(number, both[:1])[0]
                at_clean[number] = at_anchor[number] - normals[number] @ (row.x - row.clean)
        is_met[comparisons.nonlinear] &= ~(comparisons.reads & (row.x != row.clean)).any(1)[
            comparisons.nonlinear
        ]
        at_clean = np.where(is_met & comparisons.is_le, np.minimum(at_clean, 0), at_clean)
        at_clean[is_met & comparisons.is_eq] = 0
        normals = normals[:, self._moves] * self._unit

        def require(condition: Junction | int, indicator: int | None) -> None:
            if isinstance(condition, Junction):
                count = len(condition.parts)
                indicators = self._one_of(count, indicator) if condition.is_either else [indicator] * count
                for part, its_indicator in zip(condition.parts, indicators, strict=True):
                    require(part, its_indicator)
                return
            normal, value = normals[condition], at_clean[condition]
            if not np.isfinite(value):  # it has no tangent here
                if not is_met[condition]:
                    self._constraints.append((0 * normal, -1, indicator))
                return
            if comparisons.is_ne[condition]:
                for sign, its_indicator in zip((1, -1), self._one_of(2, indicator), strict=True):
                    self._add_strict(sign * normal, sign * value, its_indicator)
            elif comparisons.is_lt[condition]:
                self._add_strict(normal, value, indicator)
            else:
                signs = (1, -1) if comparisons.is_eq[condition] else (1,)
                self._constraints += [(sign * normal, -sign * value, indicator) for sign in signs]

        binds = row.applies & ~self._domain.relations.read_missing(both[:1])[0]
        for clause, relation in zip(comparisons.clauses, comparisons.relation_of, strict=True):
            if binds[relation]:
                require(clause, None)

    def _one_of(self, count: int, indicator: int | None) -> list[int | None]:
        """New indicators, of which one is 1 wherever `indicator` is."""
        new = [self._variable() for _ in range(count)]
        if indicator is None:
            self._rows.append((new, [-1.0] * count, -1))
        else:
            self._rows.append(([*new, indicator], [*[-1.0] * count, 1], 0))
        return [*new]

    def _add_strict(self, normal: Values, value: float, indicator: int | None) -> None:
        if (self._is_whole & (normal % 1 == 0) | (normal == 0)).all():
            bound = np.ceil(-value) - 1
        else:
            gap = _STRICT * float(np.abs(normal).max())
            bound = -value - (min(gap, -value) if value < 0 else gap)
        self._constraints.append((normal, bound, indicator))

    def _objective(self) -> Values:
        """The size, as a share of the radius unless it is a count. Its variables are the last."""
        first = len(self._moves) + len(self._tops)
        self._add_count() if self._norm == "l0" else self._add_size()
        costs = np.zeros(len(self._moves) + len(self._tops))
        costs[first:] = 1
        most = min(self._radius - 1, len(costs)) if self._norm == "l0" else 1 - 1e-3
        self._rows.append((list(range(first, len(costs))), costs[first:].tolist(), most))
        if self._norm == "l0":  # among equal counts, the point farthest beyond the plane
            normal = self._planes[-1].normal[self._moves] * self._unit
            costs[: len(normal)] = 0.5 * normal / (np.abs(normal) @ (self._high - self._low) or 1)
        return costs

    def _add_count(self) -> None:
        columns = {feature: group[0] for group in self._domain.spec.one_hot for feature in group}
        changed: dict[int, int] = {}
        for place, feature in enumerate(self._moves.tolist()):
            if (column := columns.get(feature, feature)) not in changed:
                changed[column] = self._variable()
            for sign, room in ((1.0, self._high[place]), (-1.0, -self._low[place])):
                if room:
                    self._rows.append(([place, changed[column]], [sign, -room], 0))

    def _add_size(self) -> None:
        size = self._variable(is_binary=False)
        for place in range(len(self._moves)):
            if place and self._norm != "linf":
                size = self._variable(is_binary=False)
            for sign, room, costs in (
                (1, self._high[place], self._rise),
                (-1, -self._low[place], self._fall),
            ):
                cost = costs[place] / self._radius
                if room and self._norm != "l2":
                    self._rows.append(([place, size], [sign * cost, -1], 0))
                elif room:
                    knots, step = np.minimum(_TANGENTS / cost, room), float(self._is_whole[place])
                    for knot in np.unique(np.append(np.ceil(knots) - 1, 0) if step else knots).tolist():
                        slope, height = cost**2 * (2 * knot + step), cost**2 * knot * (knot + step)
                        self._rows.append(([place, size], [sign * slope, -1], height))

    def _least_distance(self, changes: Values, solution: Values) -> Values:
        """The best fractions beside these whole numbers, in the branches that the solution took."""
        free = ~self._is_whole
        costs = np.where((changes > 0) | (self._low == 0), self._rise, self._fall) / self._radius
        taken = [
            (w, b) for w, b, on in self._constraints if (on is None or solution[on] > 0.5) and w[free].any()
        ]
        identity = np.eye(len(changes))[free]
        weights = np.vstack([*(w for w, _ in taken), identity, -identity])
        bounds = np.concatenate([[b for _, b in taken], self._high[free], -self._low[free]])
        matrix = np.c_[weights[:, free] / costs[free], bounds - weights[:, ~free] @ changes[~free]]
        matrix /= np.linalg.norm(matrix[:, :-1], axis=1, keepdims=True)
        matrix[:, -1] += 1e-9
        target, better = np.append(np.zeros(free.sum()), 1), changes.copy()
        with suppress(RuntimeError), np.errstate(all="ignore"):  # it ran out of iterations
            residual = -matrix.T @ nnls(-matrix.T, target)[0] - target
            moves = -residual[:-1] / residual[-1]
            if (matrix[:, :-1] @ moves <= matrix[:, -1] + 1e-7).all():
                better[free] = moves / costs[free] * (np.abs(moves) > 1e-8)
        return min(
            better, changes, key=lambda d: float(np.square(d * np.where(d > 0, self._rise, self._fall)).sum())
        )
