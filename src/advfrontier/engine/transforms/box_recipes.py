"""The searches for families whose strength is the size of a box."""

import torch
from torch import Tensor

from advfrontier.engine.transforms.composite import Composite
from advfrontier.engine.transforms.judge import Aim
from advfrontier.engine.transforms.outcome import CROSS_CHECK
from advfrontier.engine.transforms.recipe import LEAST_STRENGTH, Recipe, Step
from advfrontier.engine.transforms.searches import bisect, climb, descend, scan, wander


class FewParameters(Recipe):
    """A handful of parameters, which queries can cover. A composite uses gradients too."""

    def steps(self) -> list[Step]:
        climbs = self.has_gradients and isinstance(self.arena.family, Composite)
        return [
            Step("grid", "queries", self._grid),
            *[Step("random draws", "queries", self._draws)] * self._has_draws,
            *[Step("gradient ascent", "gradients", self._ascend)] * climbs,
            Step(
                CROSS_CHECK if self.arena.family.needs_gradients else "local search", "queries", self._wander
            ),
            Step(LEAST_STRENGTH, "gradients" if climbs else "queries", self._shrink, shrinks=True),
        ]

    @property
    def _has_draws(self) -> bool:
        family = self.arena.family
        return isinstance(family, Composite) or (family.size > 1 and self.effort.fineness != 1)

    def _grid(self, rows: Tensor) -> None:
        nodes = self.arena.family.grid(self.effort.fineness)
        scan(self.arena, rows, len(nodes), lambda numbers, _: nodes[numbers])

    def _draws(self, rows: Tensor) -> None:
        throws = self.arena.throws(rows, "draws", self.effort.draws)
        scan(self.arena, rows, len(throws), lambda numbers, at: self.arena.family.drawn(throws[numbers, at]))

    def _ascend(self, rows: Tensor) -> None:
        for aim in self.aims() if self.arena.family.needs_gradients else self.aims()[:1]:
            rows = rows[self.arena.strength[rows].isinf()]
            climb(self.arena, rows, self.arena.closest[rows], aim, self.effort.steps)

    def _wander(self, rows: Tensor) -> None:
        steps = self.queries // (16 if self.arena.family.size == 1 else 2)
        wander(self.arena, rows, self.arena.closest[rows], max(steps, 4))

    def _shrink(self, rows: Tensor) -> None:
        arena, family, effort = self.arena, self.arena.family, self.effort
        bisect(arena, rows, effort.bisections if family.size == 1 else effort.bisections // 2)
        if family.size == 1:  # the other sign may succeed sooner
            opposites, before = -arena.winner[rows], arena.strength[rows]
            scan(arena, rows, 1, lambda _, at: family.scaled(opposites[at], 0.999))
            bisect(arena, rows[arena.strength[rows] < before], effort.bisections)
            return
        for turn in range(1 + effort.fineness * 2):
            self._draw_weaker(rows, turn)
        if self.has_gradients and isinstance(family, Composite):
            descend(arena, rows, self.at_full_budget(rows), "nearest", effort.steps)
        wander(arena, rows, self.at_full_budget(rows), self.queries // 4, shrinking=True)
        bisect(arena, rows, effort.bisections)

    def _draw_weaker(self, rows: Tensor, turn: int) -> None:
        arena, family, before = self.arena, self.arena.family, self.arena.strength[rows]
        throws = arena.throws(rows, f"weaker draws {turn}", max(self.effort.draws // 8, 4))
        share = 0.95 * family.share(arena.winner[rows])
        scan(
            arena,
            rows,
            len(throws),
            lambda numbers, at: family.scaled(family.drawn(throws[numbers, at]), share[at]),
        )
        bisect(arena, rows[arena.strength[rows] < before], self.effort.bisections // 2)


class Fields(Recipe):
    def steps(self) -> list[Step]:
        return [
            *[Step("gradient ascent", "gradients", self._ascend)] * self.has_gradients,
            Step(CROSS_CHECK, "queries", self._wander),
            Step(
                LEAST_STRENGTH, "gradients" if self.has_gradients else "queries", self._shrink, shrinks=True
            ),
        ]

    def _opening(self, rows: Tensor, aim: Aim, share: Tensor) -> Tensor:
        ascent = self.arena.slopes(rows, None, aim).ascent
        return self.arena.family.opening(self.arena.inputs.clean[rows], ascent, share)

    def _ascend(self, rows: Tensor) -> None:
        for aim in self.aims():
            if len(rows := rows[self.arena.strength[rows].isinf()]):
                whole = torch.ones_like(self.arena.strength[rows, None])
                climb(self.arena, rows, self._opening(rows, aim, whole), aim, self.effort.steps)

    def _wander(self, rows: Tensor) -> None:
        wander(self.arena, rows, self.arena.closest[rows], self.queries)

    def _shrink(self, rows: Tensor) -> None:
        arena, effort = self.arena, self.effort
        bisect(arena, rows, effort.bisections // 2)
        if self.has_gradients:
            for aim in self.aims()[1:]:
                start = self._opening(rows, aim, arena.family.share(arena.winner[rows]))
                descend(arena, rows, start, aim, effort.steps // 2)
            descend(arena, rows, self.at_full_budget(rows), "nearest", effort.steps)
        else:
            wander(arena, rows, self.at_full_budget(rows), self.queries, shrinking=True)
        bisect(arena, rows, effort.bisections)
