"""Making points meet the relations, by the cheapest moves of single features or by taking changes back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advfrontier.runs.domain_spec import features_in
from advfrontier.runs.relations import Flags, Relations, Values
from advfrontier.threats.comparisons import Comparisons, Junction, Sides

_UNDOING = 6.0
"""How much dearer a move is for each earlier one, the solver's included, that it runs against."""
_NEW_FEATURE = 0.02
"""What changing one more feature costs, as a share of the row's largest change."""
_LEAST_MOVE = 1e-6
"""Of a feature's scale: how far a strict comparison is passed."""
_MOST_ROUNDS = 48


@dataclass
class Rows:
    """Points in float64 that float32 can hold, the room that they have, and the cost of a move of 1."""

    x: Values
    applies: Flags
    """The relations that the clean row does not break."""
    clean: Values
    low: Values
    high: Values
    rise: Values
    fall: Values

    def __getitem__(self, rows: Flags | int) -> "Rows":
        return Rows(*(values[rows] for values in vars(self).values()))


class Repair:
    def __init__(self, relations: Relations, is_whole: Flags, scale: Values) -> None:
        spec = relations.spec
        self.relations, self.comparisons = relations, Comparisons(relations, is_whole)
        self._groups = [np.array(group) for group in spec.one_hot]
        self._derived = [derived.feature for derived in spec.derived]
        self._comparison, self._feature = np.nonzero(self.comparisons.reads)
        """An entry is a feature that a comparison reads."""
        self._is_whole, self._least = is_whole[self._feature], _LEAST_MOVE * scale[self._feature]
        self._entries = [np.flatnonzero(self._comparison == k) for k in range(len(self.comparisons.reads))]
        self._rounds = min(10 + 2 * len(self.comparisons.clauses) + len(self._feature) // 4, _MOST_ROUNDS)

        programs = [one.program for one in spec.relations] + [one.program for one in spec.derived]
        self._involved = np.zeros((len(programs), len(is_whole)), np.float32)
        """For each relation and derived feature: all that must be clean for it to be as in the clean row."""
        for number, program in enumerate(programs):
            flags = relations.flags_of(features_in(program))
            self._involved[number, [*relations.sources(program), *flags]] = 1
        for group in self._groups:
            self._involved[:, group] = self._involved[:, group].max(1, keepdims=True)

    @np.errstate(all="ignore")
    def __call__(self, rows: Rows, may_spread: bool) -> Values:
        """Overwrites `rows.x` with valid points near them.

        Unless it `may_spread`, a repair only takes back a part of the change.
        """
        repaired, places, work = self.relations.derive_(rows.x, rows.clean), np.arange(len(rows.x)), rows
        is_valid, fees = np.zeros(len(places), bool), np.zeros((len(places), 1))
        for turn in range(self._rounds):
            sides, met, broken = self._broken(work)
            is_valid[places] = ~(is_broken := np.asarray(broken.any(1)))
            if not is_broken.any():
                break
            work, places = work[is_broken], places[is_broken]
            if not turn:
                fees[places] = self._begin_(work, may_spread)
            sides = Sides(*(side[is_broken] for side in sides))
            moved = self._move_(work, sides, met[is_broken], broken[is_broken], fees[places], turn)
            repaired[places] = self.relations.derive_(work.x, work.clean)
            if not moved.all():
                work, places = work[moved], places[moved]
        if (rest := ~(is_valid & np.isfinite(repaired[:, self._derived]).all(1))).any():
            repaired[rest] = self._taken_back(rows[rest])
        return repaired

    def _begin_(self, rows: Rows, may_spread: bool) -> Values:
        """Makes it dear to undo the solver's change. Returns what changing one more feature costs."""
        change = rows.x - rows.clean
        largest = np.fmax.reduce(np.fmax(change * rows.rise, -change * rows.fall), 1, keepdims=True)
        rows.rise[change < 0] *= _UNDOING
        rows.fall[change > 0] *= _UNDOING
        if not may_spread:
            rows.low, rows.high = np.minimum(rows.x, rows.clean), np.maximum(rows.x, rows.clean)
        return np.asarray(_NEW_FEATURE * largest)

    def _broken(self, rows: Rows, with_slack: bool = True) -> tuple[Sides, Flags, Flags]:
        """The comparisons' sides, which of them are met, and which clauses bind and are broken."""
        comparisons, changed = self.comparisons, (rows.x != rows.clean).astype(np.float32)
        met = comparisons.met(sides := comparisons.sides(rows.x), changed, with_slack)
        binds = (changed @ self._involved[: rows.applies.shape[1]].T > 0) & rows.applies
        binds &= ~self.relations.read_missing(rows.x)
        return sides, met, ~comparisons.clauses_met(met) & binds[:, comparisons.relation_of]

    def _move_(self, rows: Rows, sides: Sides, met: Flags, broken: Flags, fee: Values, turn: int) -> Flags:
        """Each row makes the cheapest move for its dearest clause. Returns which rows had one to make."""
        values, prices = self._offers(rows, sides, fee, turn)
        everyone = np.arange(len(values))

        def cheapest(condition: Junction | int) -> tuple[Values, NDArray[np.int64]]:
            if isinstance(condition, int):
                if not len(entries := self._entries[condition]):
                    return np.where(met[:, condition], 0, np.inf), np.zeros_like(everyone)
                entry = entries[prices[:, entries].argmin(1)]
                return np.where(met[:, condition], 0, prices[everyone, entry]), entry
            costs, entries = map(np.array, zip(*map(cheapest, condition.parts), strict=True))
            part = costs.argmin(0) if condition.is_either else costs.argmax(0)
            return costs.min(0) if condition.is_either else costs.sum(0), entries[part, everyone]

        dearest, entry = np.zeros(len(values)), np.zeros_like(everyone)
        for number in np.flatnonzero(broken.any(0)):
            cost, its_entry = cheapest(self.comparisons.clauses[number])
            is_dearer = broken[:, number] & (cost > dearest) & np.isfinite(cost)
            dearest, entry = np.where(is_dearer, cost, dearest), np.where(is_dearer, its_entry, entry)
        moved = everyone[dearest > 0]
        feature, value = self._feature[entry[moved]], values[moved, entry[moved]]
        rises = value > rows.x[moved, feature]
        rows.fall[moved, feature] *= _UNDOING**rises
        rows.rise[moved, feature] *= _UNDOING**~rises
        rows.x[moved, feature] = value
        for group in self._groups:
            if (is_member := (feature[:, None] == group).any(1)).any():
                self._switch_(rows, moved[is_member], group, feature[is_member], rises[is_member])
        return dearest > 0

    def _offers(self, rows: Rows, sides: Sides, fee: Values, turn: int) -> tuple[Values, Values]:
        """For each entry: the value that would meet its comparison, as far as it has room, and its price."""
        comparisons, which, feature = self.comparisons, self._comparison, self._feature
        gradients = np.tile(comparisons.normals[which, feature], (len(rows.x), 1))
        for number in comparisons.nonlinear:
            entries = self._entries[number]
            gradients[:, entries] = comparisons.gradient(number, rows.x)[:, feature[entries]]
        excess = sides.left - sides.right + 2 * sides.slack * ~comparisons.is_eq
        apart = 3 * comparisons.rounding * np.abs(sides.left) + 1e-30
        excess = np.where(comparisons.is_ne, apart * (-1) ** turn, excess)[:, which]
        is_eq, is_strict = comparisons.is_eq[which], (comparisons.is_lt | comparisons.is_ne)[which]
        way = -np.sign(gradients) * np.where(excess < 0, -1, 1)
        needed = np.abs(excess / gradients) + is_strict * np.where(self._is_whole, 1e-6, self._least)
        whole = np.where(is_eq, np.rint(needed), np.maximum(np.ceil(needed - 1e-9), 1))
        x = rows.x[:, feature]
        wanted = x + way * np.where(self._is_whole, whole, needed)
        values = wanted.astype(np.float32)
        falls_short = (way * (wanted - values) > 0) & ~is_eq
        values = np.where(falls_short, np.nextafter(values, (way * np.inf).astype(np.float32)), values)
        values = np.clip(values, rows.low[:, feature], rows.high[:, feature])
        length = np.abs(values - x)
        share = np.where(is_eq, 1 - np.abs(length / needed - 1), np.minimum(length / needed, 1))
        prices = length * np.where(way > 0, rows.rise[:, feature], rows.fall[:, feature])
        prices = (prices + fee * (x == rows.clean[:, feature])) / share
        return values, np.where(prices > 0, prices, np.inf)

    @staticmethod
    def _switch_(
        rows: Rows,
        moved: NDArray[np.int64],
        group: NDArray[np.int64],
        feature: NDArray[np.int64],
        rises: Flags,
    ) -> None:
        """A category that is left gives way to the clean one, or else to the cheapest other."""
        prices = rows.rise[moved[:, None], group] * (1 - rows.clean[moved[:, None], group])
        prices[(feature[:, None] == group) | (rows.high[moved[:, None], group] == 0)] = np.inf
        winner = np.where(rises | np.isinf(prices.min(1)), feature, group[prices.argmin(1)])
        rows.x[moved[:, None], group] = winner[:, None] == group

    def _taken_back(self, rows: Rows) -> Values:
        """Whatever a broken relation or formula reads becomes clean again, until nothing is broken."""
        while True:
            broken = ~self.relations.hold(rows.x)
            which, clauses = np.nonzero(self._broken(rows, with_slack=False)[2])
            broken[which, self.comparisons.relation_of[clauses]] = True
            undefined = ~np.isfinite(rows.x[:, self._derived])
            broken &= rows.applies & ~undefined.any(1, keepdims=True)
            is_reset = (np.hstack([broken, undefined]) @ self._involved > 0) & (rows.x != rows.clean)
            if not is_reset.any():
                return rows.x
            rows.x = self.relations.derive_(np.where(is_reset, rows.clean, rows.x), rows.clean)
