"""What each threat lets the attacker do, in plain words, and whether that is enough to pass a model on."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.config.threats import ThreatSpec, counted, written
from advfrontier.data.bounds import columns_of
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, first_few
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.runs.columns import Columns
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.manifest import spread
from advfrontier.threats.catalogue import Universal, transformation_of

_SWITCH = {"linf": 1, "l2": math.sqrt(2), "l1": 2}
"""The size of a switch of category, which changes two features by 1."""
_FLOAT32_STEP = 2.0**-24
"""As a share of a feature's range. The search rounds a smaller change away."""
_ROUNDING = 1e-5
"""Of an image's range: what a transformation may change though it is the identity."""
_REACH = {
    "linf": "Change every {noun} by up to {radius}",
    "l2": "Change any {noun}s, by a Euclidean length of up to {radius}",
    "l1": "Change any {noun}s, by up to {radius} in all",
}


def attacker_in_words(problem: Problem) -> str:
    """What holds under every threat."""
    seen = "labels" if problem.classifier.adapter.kind == "labels" else "scores"
    access = "has the model's gradients" if problem.classifier.has_gradients else f"sees the model's {seen}"
    return f"The attacker {access}, and wins if {problem.data.goal.describe()}."


def check_changes_a_sample(problem: Problem, name: str, spec: ThreatSpec) -> None:
    """Of a threat beyond norms. A turn of the hue, for one, does nothing to grey images."""
    device, rng = problem.classifier.model.device, np.random.default_rng(0)
    threat = transformation_of(name, spec, problem.data, problem.domain, device)
    if threat.discrete:  # a patch covers at least one pixel
        return
    sizes = threat.limit if isinstance(threat, Universal) else threat.bounds
    for rows in problem.samples.parts():
        clean = problem.samples.points(rows, device)
        shares = torch.from_numpy(2 * rng.random((len(clean), threat.dimension), np.float32) - 1).to(device)
        for parameters in (shares * sizes, shares.sign() * sizes):
            if problem.domain.offset(threat.inputs(clean, parameters), clean).abs().max() > _ROUNDING:
                return
    raise InputError(
        f"{name} changes none of these samples, so it would test nothing. Raise it or remove it."
    )


def untested_columns(threats: Collection["NormThreat"]) -> Iterator[Finding]:
    stuck = [threat.out_of_reach() for threat in threats]
    if stuck and (names := [name for name in stuck[0] if all(name in others for others in stuck[1:])]):
        yield warning(
            f"The schema lets {first_few(names)} change, but no threat reaches that far. Add the threat l0, "
            "or mark them as immutable."
        )


class NormThreat:
    """A norm and a radius on one problem. Each array has an entry for each feature."""

    def __init__(self, problem: Problem, norm: str, radius: float) -> None:
        self._problem, self._norm, self._radius = problem, norm, radius
        spec, shape = problem.data.domain, problem.data.shape
        low, high, scale = (spread(values, shape, "domain") for values in (spec.low, spec.high, spec.scale))
        self._scale, self._is_free, samples = scale, high > low, problem.samples
        is_table = samples.columns or (samples.schema and len(shape) == 1)
        self._columns = columns_of(samples) if is_table else None
        self._is_free[list(spec.immutable)] = False
        self._is_category = np.zeros(len(low), bool)
        for group in spec.one_hot:
            self._is_category[list(group)] = True
            self._is_free[list(group)] &= len(group) > 1
        self._step = (high - low) / 255 if spec.eight_bit else _FLOAT32_STEP * spec.unit * scale
        self._step[list(spec.integer)] = 1
        self._step[self._is_category] = _SWITCH.get(norm, 1)

    def check_allows_a_change(self) -> None:
        if not self._can_take(self._step).any():
            least = float(np.min((self._step / self._scale)[self._is_free], initial=np.inf))
            raise InputError(
                f"{self._norm} {written(self._radius)} allows no change, so it would test nothing: the least "
                f"that a valid input can change by is {written(least)}. Give that or more, or use l0."
            )

    def reaches_another_value(self) -> bool:
        return bool(self._can_take(self._whole_step).any())

    def out_of_reach(self, if_whole: bool = False) -> list[str]:
        """The columns that may change, but not within this radius."""
        step = self._whole_step if if_whole else self._step
        return self._names(self._is_free & ~self._can_take(step), self._columns)

    def limits(self) -> Iterator[Finding]:
        """Why a model can fail under this threat, but not pass."""
        problem = self._problem
        if problem.guessed:
            yield Finding(
                check="domain",
                message=f"The ranges or categories of {first_few(problem.guessed)} were taken from the "
                "audited samples, and the real ones may be wider.",
                next_step="State them as data.table_schema. `advfrontier init` writes one to start from.",
            )
        # A black and white image in 0..1 could as well hold greys.
        could_be_counts = len(problem.data.shape) == 1 or max(problem.data.domain.high) > 1
        if could_be_counts and not self.reaches_another_value():
            yield Finding(
                check="domain",
                message=f"The samples hold only whole numbers, and {self._norm} {written(self._radius)} "
                "takes none of them to the next.",
                next_step="Radii are in the data's own units. Raise this one, or use l0.",
            )

    def in_words(self) -> str:
        spec, columns = self._problem.data.domain, self._columns
        noun = "pixel" if self._norm == "l0" and spec.l0 == "pixels" else "column" if columns else "value"
        if self._norm == "l0":
            text = f"Set any {counted(self._radius, noun)} to anything valid"
        else:
            text = _REACH[self._norm].format(noun=noun, radius=written(self._radius))
        can_move = self._can_take(self._step)
        if self._norm != "l0" and set(spec.scale) != {1} and columns:
            places = np.flatnonzero(can_move & ~self._is_category)
            moves = [f"{columns.features[k]} by {self._radius * self._scale[k]:.4g}" for k in places[:6]]
            text += f", in units of each column's scale{f' (at most {first_few(moves)})' if moves else ''}"
        is_one_range = len(set(spec.low)) == len(set(spec.high)) == 1
        text += f", within {spec.low[0]:g}..{spec.high[0]:g}" if is_one_range else ", within each one's range"
        text += " and on its 256 levels." if spec.eight_bit else "."
        stuck = {"are fixed": ~self._is_free, "need a larger radius to change": self._is_free & ~can_move}
        if len(self._problem.data.shape) == 1:
            stuck["hold whole numbers, and may take fractions but not reach the next"] = (
                can_move & ~self._can_take(self._whole_step)
            )
        for why, which in stuck.items():
            if names := self._names(which, columns):
                text += f" These {why} ({len(names):,}): {first_few(names)}."
        return text

    def _can_take(self, step: Floats) -> NDArray[np.bool_]:
        if self._norm == "l0":
            return self._is_free
        return self._is_free & (step / self._scale <= ON_THE_BALL * self._radius)

    @cached_property
    def _whole_step(self) -> Floats:
        """The least step, if the features that hold only whole numbers must stay whole."""
        samples, whole = self._problem.samples, np.ones(len(self._step), bool)
        for rows in samples.parts():
            whole &= ~np.any(samples.flat(rows) % 1, 0)
            if not whole.any():
                break
        return np.asarray(np.maximum(self._step, whole))

    def _names(self, which: NDArray[np.bool_], columns: Columns | None) -> list[str]:
        if columns is None:
            return [f"value {place}" for place in np.flatnonzero(which)]
        return [name for name in columns.names if which[columns.positions(name)[0]]]
