"""Random search on scores: Square and Sparse-RS, as minimum-norm solvers and at a fixed radius."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from advfrontier.runs.manifest import channel_axis
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import BallState, SampleRng, ball_around, inner_radius, per_row
from advfrontier.threats.rowwise import TINY, may_hold, overwrite_

PUBLISHED_STEPS = 10_000
"""The length of run for which the papers say when proposals become smaller."""

_MOST_PATIENCE = 8
"""Steps between two growths of the radius."""
_LONGEST_VECTOR = 512
"""A longer one is taken for a signal."""
_FIRST_SHARE = 0.3
_DIVISORS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 20)


@dataclass
class SquareState:
    delta: Tensor
    radius: Tensor
    margin: Tensor
    """At `delta`, and infinite until that has been evaluated."""
    clean_margin: Tensor


@dataclass(frozen=True)
class ShrinkingSearch(ABC):
    """Random search as a minimum-norm solver. A step is one query, and needs scores but no gradient.

    A proposal is kept unless it raises the margin. Each success shrinks the radius, by as much as the margin
    suggests, and the search goes on from the shrunken point. Until the first success the radius grows. The
    sources work at one radius.
    """

    name: ClassVar[str] = "square"
    steps: int
    rng: SampleRng
    shape: tuple[int, ...]

    @abstractmethod
    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor: ...

    @abstractmethod
    def propose(self, state: SquareState, oracle: Oracle, index: int) -> Tensor: ...

    @abstractmethod
    def resized(self, state: SquareState, factor: Tensor, oracle: Oracle, index: int) -> tuple[Tensor, ...]:
        """The perturbation and the radius at about `factor` times the radius."""

    def init(self, start: Tensor, oracle: Oracle) -> SquareState:
        size = oracle.norm.size(start)
        first = oracle.norm.size(oracle.box.reach().clamp_max_(1)) / 50
        first = first.ceil() if oracle.norm.discrete else first
        delta = torch.where(size > 0, start, self.first_point(first, oracle))
        radius = torch.where(size > 0, size, first)
        return SquareState(delta, radius, per_row(start, torch.inf), oracle.clean_margin())

    def step(self, state: SquareState, oracle: Oracle, index: int) -> None:
        proposal = self.propose(state, oracle, index)
        overwrite_(proposal, state.delta, state.margin.isinf())
        margin = oracle.margin(proposal)
        overwrite_(state.delta, proposal, margin <= state.margin)
        state.margin = state.margin.minimum(margin)

        success, patience = margin < 0, min(max(self.steps // 30, 2), _MOST_PATIENCE)
        resizing = success | (oracle.best.distance.isinf() & (index % patience == patience - 1))
        if may_hold(resizing):
            reached = state.clean_margin / (state.clean_margin - margin).clamp_min(TINY)
            factor = reached.clamp_(0.7, 1) * (0.97 + 0.025 * index / self.steps)
            delta, radius = self.resized(state, torch.where(success, factor, 1.3), oracle, index)
            overwrite_(state.delta, delta, resizing)
            state.radius = torch.where(resizing, radius, state.radius)
            state.margin = state.margin.masked_fill(resizing, torch.inf)

    def stage(self, index: int) -> int:
        """How many of the points at which both papers make their proposals smaller have been passed."""
        marks = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
        return sum(PUBLISHED_STEPS * index / self.steps > mark for mark in marks)


def is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and shape[0] <= _LONGEST_VECTOR


class _Square(ShrinkingSearch):
    """Square: Andriushchenko, Croce, Flammarion and Hein (2020), https://arxiv.org/abs/1912.00049.

    A proposal redraws one window: a square of an image, an interval of a signal, or any few features of a
    vector. Each sample has its own windows. In l1 it follows Croce and Hein (2021).

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4], [0.3, 0.5]]), torch.tensor([0, 1])  # inputs are their own logits
    >>> result = af.evaluate(torch.nn.Identity(), (x, y), "linf", solver="square", budget=100, focus=0.15)
    >>> result.robust_accuracy("linf", 0.15)
    0.5
    """

    @cached_property
    def grid(self) -> Tensor:
        """Each feature's position, laid out as channels, height and width."""
        positions = torch.arange(math.prod(self.shape), device=self.rng.sequence.device).view(self.shape)
        if (axis := channel_axis(self.shape)) is None:
            return positions.view(1, -1, self.shape[-1])
        return positions.movedim(axis, 0).flatten(1, -2).contiguous()

    @property
    def is_vector(self) -> bool:
        return is_vector(self.shape)

    def resized(self, state: SquareState, factor: Tensor, oracle: Oracle, index: int) -> tuple[Tensor, ...]:
        radius = torch.where(factor < 1, oracle.norm.size(state.delta), state.radius)
        return oracle.box.clip_(state.delta * factor), (radius * factor).minimum(oracle.diameter)

    def sides(self, index: int, least: int) -> tuple[int, int]:
        _, height, width = self.grid.shape
        area = 0.8 * height * width / 2 ** self.stage(index)
        if self.is_vector:
            return 1, min(max(round(area), 1 + index % 3), width)
        side = max(round(math.sqrt(area)), least) | (least > 1)
        rows = min(side, height)
        return rows, min(side * side // rows, width)

    def window(self, sides: tuple[int, int], oracle: Oracle, index: int, draw: int) -> Tensor:
        """`[rows, channels, cells]` positions."""
        if self.is_vector:
            draws = self.rng.uniform(oracle, index, draw) * (oracle.box.reach() > 0)
            return draws.topk(sides[1], dim=1).indices[:, None]
        first, places, strides = self._first_window(sides)
        corner = self.rng.uniform(oracle, index, draw, 2).mul_(places).long().mul_(strides)
        return first + corner.sum(1).view(-1, 1, 1)

    @cached_property
    def _first_window(self) -> Callable[[tuple[int, int]], tuple[Tensor, Tensor, Tensor]]:
        """The window at the top left; and for both axes, its number of places and the stride between them."""
        grid, (_, height, width) = self.grid, self.grid.shape
        strides = torch.stack([grid[0, 1 % height, 0], grid[0, 0, 1 % width]])

        @cache
        def of_sides(sides: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
            places = grid.new_tensor([height - sides[0] + 1, width - sides[1] + 1]).float()
            return grid[:, : sides[0], : sides[1]].flatten(1), places, strides

        return of_sides

    def signs(self, window: Tensor, oracle: Oracle, index: int) -> Tensor:
        if self.is_vector:
            return self.rng.normal(oracle, index, 2, window.shape[2]).sign_()[:, None]
        return self.rng.normal(oracle, index, 2, window.shape[1]).sign_()[..., None]

    def tiled(self, cell: Tensor, oracle: Oracle) -> Tensor:
        """Copies of `cell` over the whole input, with a fair sign for each copy and channel."""
        channels, height, width = self.grid.shape
        down, across = -(-height // cell.shape[0]), -(-width // cell.shape[1])
        signs = self.rng.normal(oracle, 0, 3, channels * down * across).sign_()
        signs = signs.view(-1, channels, down, 1, across, 1)
        image = (signs * cell[:, None].to(signs)).flatten(4).flatten(2, 3)[:, :, :height, :width]
        return torch.empty_like(oracle.clean).index_copy_(1, self.grid.view(-1), image.flatten(1))


class LinfSquare(_Square):
    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor:
        return oracle.box.clip_(self.tiled(torch.ones(self.grid.shape[1], 1), oracle).mul_(radius))

    def propose(self, state: SquareState, oracle: Oracle, index: int) -> Tensor:
        window = self.window(self.sides(index, 1), oracle, index, 0)
        cells, radius = window.flatten(1), state.radius[..., None]
        lower, upper, old = (_at(part, window) for part in (oracle.box.lower, oracle.box.upper, state.delta))
        new = self.signs(window, oracle, index) * radius
        if self.is_vector and index % 4 == 0:  # a tree may want a value between the ends
            new = new * self.rng.uniform(oracle, index, 4, 1)[..., None]
        unchanged = (new.clamp(lower, upper) == old).flatten(1).all(1)[:, None, None]
        return state.delta.scatter(1, cells, torch.where(unchanged, -new, new).clamp(lower, upper).flatten(1))


@dataclass(frozen=True)
class MassSquare(_Square):
    """Moves the mass of one window into another, in l2 or l1."""

    order: int

    def mosaic(self, oracle: Oracle) -> Tensor:
        _, height, width = self.grid.shape
        cell = _pattern(min(max(height // 5, 2), height), min(max(width // 5, 2), width), self.order)
        return self.tiled(torch.ones(1, 1) if self.is_vector else cell, oracle).mul_(oracle.box.reach() > 0)

    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor:
        delta = self.mosaic(oracle)
        return oracle.box.clip_(delta.mul_(radius / oracle.norm.size(delta).clamp_min_(TINY)))

    def propose(self, state: SquareState, oracle: Oracle, index: int) -> Tensor:
        sides, order = self.sides(index, 3), self.order
        into, out_of = (self.window(sides, oracle, index, draw) for draw in (0, 1))
        old, channels = _at(state.delta, into), into.shape[1]
        if self.is_vector:
            shape = self.rng.normal(oracle, index, 5, sides[1])[:, None]
        else:
            pattern = _pattern(*sides[::-1], order).T if index % 2 else _pattern(*sides, order)
            shape = pattern.reshape(-1).to(old)
        new = self.signs(into, oracle, index) * shape + old / _length(old, order)

        cleared = state.delta.scatter(1, into.flatten(1), 0.0)
        freed = _length(old, order) ** order + _length(_at(cleared, out_of), order) ** order
        unused = (state.radius**order - oracle.norm.size(state.delta) ** order).clamp_min_(0)[..., None]
        mass = (freed + unused / channels) ** 0.5 if order == 2 else channels * freed + unused
        cleared.scatter_(1, out_of.flatten(1), 0.0)
        cleared.scatter_(1, into.flatten(1), (new * mass / _length(new, order)).flatten(1))
        return oracle.norm.confine_(cleared, state.radius, oracle.box)


def random_search_in(norm: str, steps: int, rng: SampleRng, shape: tuple[int, ...]) -> ShrinkingSearch:
    if norm in ("l1", "l2"):
        return MassSquare(steps, rng, shape, order=int(norm[1]))
    return (LinfSquare if norm == "linf" else SparseRs)(steps, rng, shape)


def _at(values: Tensor, window: Tensor) -> Tensor:
    return values.gather(1, window.flatten(1)).view_as(window)


def _length(values: Tensor, order: int) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(values, order, dim=-1, keepdim=True)
    return length.clamp_min_(1e-12)


@cache
def _pattern(height: int, width: int, order: int) -> Tensor:
    """A peak above a trough, of norm 1."""

    def mound(rows: int) -> np.ndarray:
        rings = np.maximum.outer(np.abs(np.arange(rows) - rows // 2), np.abs(np.arange(width) - width // 2))
        increments = np.arange(1.0, max(rows, width) // 2 + 2) ** (-2 if order == 2 else -4)
        heights = np.cumsum(increments[::-1])[::-1][rings]
        return np.asarray(heights / np.linalg.norm(heights.ravel(), order))

    pattern = mound(1) if height == 1 else np.vstack([mound(height // 2), -mound(height - height // 2)])
    return torch.from_numpy(pattern / np.linalg.norm(pattern.ravel(), order)).float()


@dataclass
class FixedSquareState(BallState, SquareState):
    pass


@dataclass(frozen=True)
class FixedSquare:
    """Step 0 evaluates the first point, and each later one a proposal. A step is one query."""

    square: ShrinkingSearch

    def init(self, start: Tensor, oracle: Oracle) -> FixedSquareState:
        if isinstance(self.square, MassSquare) and self.square.order == 1:
            start = self.square.mosaic(oracle)
        else:
            start = self.square.first_point(per_row(start, inner_radius(oracle)), oracle)
        ball, unknown = ball_around(start, oracle), per_row(start, torch.inf)
        return FixedSquareState(**vars(ball), margin=unknown, clean_margin=oracle.clean_margin())

    def step(self, state: FixedSquareState, oracle: Oracle, index: int) -> None:
        proposal = self.square.propose(state, oracle, index - 1) if index else state.delta
        margin = oracle.margin(state.inward(proposal))
        overwrite_(state.delta, proposal, margin < state.margin)
        state.margin = state.margin.minimum(margin)


class SparseRs(ShrinkingSearch):
    """Croce, Andriushchenko, Singh, Flammarion and Hein (2022), https://arxiv.org/abs/2006.12834.

    A proposal swaps some of the changed features for others, which go to an edge of the box.

    >>> import advfrontier as af
    >>> x, y = torch.tensor([[0.8, 0.4], [0.3, 0.5]]), torch.tensor([0, 1])  # inputs are their own logits
    >>> result = af.evaluate(torch.nn.Identity(), (x, y), "l0", solver="sparse-rs", budget=300)
    >>> result.distances("l0").round(2).tolist()
    [1.0, 1.0]
    """

    name = "sparse-rs"

    def first_point(self, radius: Tensor, oracle: Oracle) -> Tensor:
        return self._with_count(torch.zeros_like(oracle.clean), radius * 0, radius, oracle, 0, 4)

    def propose(self, state: SquareState, oracle: Oracle, index: int) -> Tensor:
        swapped = (state.radius * (_FIRST_SHARE / _DIVISORS[self.stage(index)])).floor_().clamp_min_(1)
        return self._with_count(state.delta, state.radius - swapped, state.radius, oracle, index, 0)

    def resized(self, state: SquareState, factor: Tensor, oracle: Oracle, index: int) -> tuple[Tensor, ...]:
        scaled = state.radius * factor
        radius = torch.where(factor < 1, scaled.floor(), scaled.ceil()).minimum(oracle.diameter).clamp_min_(1)
        return self._with_count(state.delta, radius, radius, oracle, index, 4), radius

    def _with_count(
        self, delta: Tensor, kept: Tensor, count: Tensor, oracle: Oracle, index: int, draw: int
    ) -> Tensor:
        """Keep so many of the changes, at random, and add others at the box's edges up to `count`."""
        norm, box = oracle.norm, oracle.box
        draws = self.rng.uniform(oracle, index, draw)
        staying = norm.leading(draws * (delta != 0), kept)
        direction = self.rng.normal(oracle, index, draw + 1)
        edges = box.corner(direction)
        # A value that is at one edge already has only the other to go to.
        edges = torch.where(edges == 0, box.corner(-direction), edges)
        draws = self.rng.uniform(oracle, index, draw + 2) * (box.reach() > 0) * (1 - staying)
        joining = norm.leading(draws, count - norm.size(staying))
        return torch.addcmul(delta * staying, edges, joining)
