"""The searches for a patch's place, content and least side."""

from typing import NamedTuple

import torch
from torch import Tensor

from advfrontier.engine.transforms.outcome import CROSS_CHECK
from advfrontier.engine.transforms.patch import Patch
from advfrontier.engine.transforms.recipe import LEAST_STRENGTH, Recipe, Step
from advfrontier.engine.transforms.searches import climb, scan, wander


class _Runs(NamedTuple):
    """Each is `[runs, rows, ...]`."""

    parameters: Tensor
    aims: Tensor
    margins: Tensor

    def best(self, count: int) -> "_Runs":
        order = self.margins.argsort(dim=0, stable=True)[:count]
        return _Runs(*(column.take_along_dim(order, 0) for column in self))


class Patches(Recipe):
    def steps(self) -> list[Step]:
        side = self._patch.largest
        return [
            *[Step("gradient ascent", "gradients", lambda rows: self._ascend(rows, side))]
            * self.has_gradients,
            Step(CROSS_CHECK, "queries", lambda rows: self._wander(rows, side)),
            Step(
                LEAST_STRENGTH, "gradients" if self.has_gradients else "queries", self._shrink, shrinks=True
            ),
        ]

    @property
    def _patch(self) -> Patch:
        assert isinstance(self.arena.family, Patch)
        return self.arena.family

    def _left(self, rows: Tensor, side: int) -> Tensor:
        return rows[self.arena.strength[rows] > side]

    def _ascend(self, rows: Tensor, side: int) -> None:
        """Successive halving: many places and classes get one look, some a short run, a few a long one."""
        arena, effort = self.arena, self.effort
        runs: _Runs | None = None
        for aim in arena.rivals(effort.rivals + 1):
            if not (left := arena.strength[rows] > side).any():
                return
            rows, looks = rows[left], self._looks(rows[left], aim, side)
            if runs is not None:
                looks = _Runs(*(torch.cat([old[:, left], new]) for old, new in zip(runs, looks, strict=True)))
            runs = looks.best(effort.places // 2)
        assert runs is not None
        for steps in (effort.steps // 5, effort.steps * 3 // 4):
            for start, aim, margin in zip(*runs, strict=True):
                left, aims = arena.strength[rows] > side, torch.zeros_like(arena.everyone[:, None])
                start[left], margin[left, 0] = climb(
                    arena, rows[left], start[left], aims.index_copy(0, rows, aim), steps
                )
            runs = runs.best(max(effort.places // 8, 1))

    def _looks(self, rows: Tensor, aim: Tensor, side: int) -> "_Runs":
        arena = self.arena
        ascent = arena.slopes(rows, None, aim).ascent
        starts = self._patch.openings(arena.inputs.clean[rows], ascent, side, self.effort.places)
        margins = arena.margins(rows.repeat(len(starts)), starts.flatten(0, 1)).view(len(starts), -1, 1)
        looks = _Runs(starts, aim[rows].expand(len(starts), -1, -1), margins)
        first = looks.best(1)
        arena.record(rows, first.parameters[0], first.margins[0, :, 0])
        return looks

    def _wander(self, rows: Tensor, side: int) -> None:
        closest = self.arena.closest[rows]
        has_one = self._patch.strength(closest)[:, None] == side
        wander(self.arena, rows, closest.where(has_one, self._patch.blank(len(rows), side)), self.queries)

    def _shrink(self, rows: Tensor) -> None:
        """One side after another, until a sample withstands one."""
        arena, side = self.arena, self._patch.largest
        while side > 1 and len(rows := rows[arena.strength[rows] <= side]):
            side -= 1
            arena.closest_margin[rows] = torch.inf
            self._crop(rows, side)
            if self.has_gradients:
                left = self._left(rows, side)
                climb(arena, left, arena.closest[left], "nearest", self.effort.steps // 2)
                self._ascend(rows, side)
            else:
                self._wander(self._left(rows, side), side)

    def _crop(self, rows: Tensor, side: int) -> None:
        corners = torch.stack(self._patch.cropped(self.arena.winner[rows], side))
        scan(self.arena, rows, len(corners), lambda numbers, at: corners[numbers, at])
