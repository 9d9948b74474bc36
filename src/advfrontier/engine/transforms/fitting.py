"""Fitting a universal perturbation to break as many of the audited samples as it can."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.transforms.effort import BLIND_FACTOR, Effort
from advfrontier.engine.transforms.family import THROWS
from advfrontier.engine.transforms.judge import Inputs, Judge
from advfrontier.engine.transforms.outcome import CROSS_CHECK, Part, Stage
from advfrontier.engine.transforms.universal import Universal
from advfrontier.runs.table import Status

_MOST_HELD_VALUES = 1 << 26
_MOMENTUM = 0.7
_WIDE, _NARROW = 0.5, 0.2
"""The first width over which a margin's sign is smoothed, as a share of the median clean margin.

A wide one suits a radius that breaks most samples, and a narrow one a radius that breaks few.
"""


class Score(NamedTuple):
    broken: int
    nearly: float
    """The same count, smoothed."""


class Fit(NamedTuple):
    score: Score
    parameters: Tensor


class Fitter:
    """Each step takes all the correct samples, so the batch does not matter and every count is exact."""

    def __init__(
        self, judge: Judge, family: Universal, shards: Sequence[range], status: NDArray[np.int8]
    ) -> None:
        self._judge, self._family, self._shards, self._status = judge, family, shards, status.copy()
        self._attacked = status == Status.UNFINISHED
        self._held = list(self._read()) if self._attacked.sum() * family.size <= _MOST_HELD_VALUES else None
        self._queries, self._live_balance = 1, np.zeros(len(status), np.int64)
        self._garbled = np.zeros(len(status), bool)
        nearest = [judge.leads(batch.clean, batch.goal).min(1) for batch in self._batches()]
        margins, self._rivals = map(torch.cat, zip(*nearest, strict=True))
        self._scale = max(float(margins.nanmedian().nan_to_num(1)), 1e-12)
        self._nothing = margins.new_zeros(1, family.size)

    def run(self, effort: Effort, seed: tuple[int, ...]) -> Part:
        count, has_gradients = int(self._attacked.sum()), self._judge.classifier.has_gradients
        best, stages, began = Fit(Score(0, 0), self._nothing), [], time.perf_counter()
        if has_gradients:
            best = self._ascended(effort)
            stages.append(
                Stage("gradient ascent", "gradients", count, best.score.broken, time.perf_counter() - began)
            )
        if (before := best.score.broken) < count:
            began, steps = (
                time.perf_counter(),
                effort.queries // 2 if has_gradients else effort.queries * BLIND_FACTOR,
            )
            best = max(best, self._wandered(steps, seed), key=lambda fit: fit.score)
            stages.append(
                Stage(
                    CROSS_CHECK,
                    "queries",
                    count - before,
                    best.score.broken - before,
                    time.perf_counter() - began,
                )
            )
        for batch in self._batches():
            self._status[batch.ids] = self._verdicts(batch, best.parameters.expand(len(batch), -1))
        queries = self._queries * self._attacked.astype(np.int64)
        return Part(
            self._status, best.parameters.cpu().numpy(), queries, self._live_balance < 0, tuple(stages)
        )

    def _verdicts(self, batch: Inputs, parameters: Tensor) -> NDArray[np.int64]:
        fooled = self._judge.verified(self._family, batch, parameters).cpu().numpy()
        margins = (
            self._judge.leads(self._family.points(batch.clean, parameters), batch.goal).amin(1).cpu().numpy()
        )
        is_disputed = (
            np.isnan(margins)
            | self._garbled[batch.ids]
            | ((margins < 0) & (not self._judge.classifier.is_random))
        )
        return np.select([fooled, is_disputed], [Status.BROKEN, Status.ERROR], Status.UNBROKEN)

    def _ascended(self, effort: Effort) -> Fit:
        """A short run towards each likely class, since one tends to take most samples, and the best go on."""
        tally = self._rivals.bincount()
        classes = tally.argsort(descending=True, stable=True)[
            : min(3 * effort.rivals + 1, int((tally > 0).sum()))
        ]
        targets = [None, *classes.tolist()] if effort.rivals and len(classes) > 1 else [None]
        starts = [self._climbed(self._nothing, target, effort.steps // 2, 1, _WIDE) for target in targets]
        starts.sort(key=lambda fit: fit.score, reverse=True)
        ends = [
            self._climbed(fit.parameters, None, 2 * effort.steps, 0.5, width)
            for fit in starts[: max(effort.rivals // 3, 1)]
            for width in (_WIDE, _NARROW)
        ]
        return max(ends, key=lambda fit: fit.score)

    def _climbed(
        self, parameters: Tensor, target: int | None, steps: int, first_step: float, first_width: float
    ) -> Fit:
        best, momentum = Fit(Score(-1, 0), parameters), torch.zeros_like(parameters, dtype=torch.float64)
        for step in range(steps):
            left = (1 + math.cos(math.pi * step / steps)) / 2
            width = self._scale * first_width * 0.1 ** (1 - left)
            score, ascent = self._slope(parameters, target, width)
            best = max(best, Fit(score, parameters), key=lambda fit: fit.score)
            if score.broken == self._attacked.sum():
                break
            momentum = _MOMENTUM * momentum + ascent / ascent.norm().clamp_min(1e-300)
            parameters = self._family.stepped(parameters, momentum, first_step * (0.05 + 0.95 * left))
        return best

    def _slope(self, parameters: Tensor, target: int | None, width: float) -> tuple[Score, Tensor]:
        """The gradient of the sum of `sigmoid(-margin / width)`."""
        margins, total = [], torch.zeros_like(parameters, dtype=torch.float64)
        for batch in self._batches():
            points = self._family.points(batch.clean, parameters)
            aim = None if target is None else torch.full_like(batch.goal.labels, target)
            margin, aimed, ascent = self._judge.slopes(points, batch.goal, "nearest" if aim is None else aim)
            if target is None:
                self._live_balance[batch.ids] += np.where(ascent.abs().amax(1).cpu().numpy() > 0, 1, -1)
            weights = (aimed.double() / (2 * width)).clamp(-100, 100).cosh().pow(-2).nan_to_num(0)
            total += weights @ self._family.pulled_back(ascent, batch.clean, parameters).double()
            margins.append(margin)
        self._queries += 2
        return self._score(torch.cat(margins)), total

    def _wandered(self, steps: int, seed: tuple[int, ...]) -> Fit:
        """From no perturbation, so that it owes nothing to the gradients."""
        throws = torch.from_numpy(np.random.default_rng(seed).random((steps, 1, THROWS), np.float32))
        held = best = Fit(Score(0, 0), self._nothing)
        for step in range(steps):
            tried = self._family.proposed(held.parameters, throws[step].to(self._nothing), step / steps)
            leads = [
                self._judge.leads(self._family.points(batch.clean, tried), batch.goal)
                for batch in self._batches()
            ]
            fit = Fit(self._score(torch.cat([lead.amin(1) for lead in leads])), tried)
            held, best = (
                fit if fit.score.nearly >= held.score.nearly else held,
                max(best, fit, key=lambda fit: fit.score),
            )
            self._queries += 1
            if best.score.broken == self._attacked.sum():
                break
        return best

    def _score(self, margins: Tensor) -> Score:
        self._garbled[self._attacked] |= margins.isnan().cpu().numpy()
        nearly = (-margins.double() / (self._scale * _NARROW)).sigmoid().nansum()
        return Score(int((margins < 0).sum()), float(nearly))

    def _batches(self) -> Iterator[Inputs]:
        return self._read() if self._held is None else iter(self._held)

    def _read(self) -> Iterator[Inputs]:
        for shard in self._shards:
            if len(rows := np.flatnonzero(self._attacked[shard])):
                inputs = self._judge.inputs(shard)
                yield from map(
                    inputs.of_rows, torch.from_numpy(rows).to(inputs.clean.device).split(self._judge.rows)
                )
