"""What each threat lets the attacker do, in plain words, and whether that is enough to pass a model on."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.config.threats import ThreatSpec, counted, written
from advfrontier.data.bounds import columns_of
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, first_few
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.runs.columns import Columns
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.manifest import spread
from advfrontier.threats.catalogue import Universal, transformation_of
from advfrontier.threats.domain import LimitedDomain
from advfrontier.threats.norms import norms_on

_SWITCH = {"linf": 1, "l2": math.sqrt(2), "l1": 2}
"""The size of a switch of category, which changes two features by 1."""
_FLOAT32_STEP = 2.0**-24
"""As a share of a feature's range. The search rounds a smaller change away."""
_ROUNDING = 1e-5
"""Of an image's range: what a transformation may change though it is the identity."""
_PROBED_SAMPLES, _PROBED_STEPS = 256, (1, 2, 3, 8, 64)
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
        self._is_derived = np.isin(np.arange(len(low)), [derived.feature for derived in spec.derived])
        self._is_blocked = np.zeros(len(low), bool)
        """Whether the relations keep it from moving within the radius, though its own step would fit."""
        if isinstance(problem.domain, LimitedDomain):
            self._follow_limits(problem.domain)

    def _follow_limits(self, domain: LimitedDomain) -> None:
        """A scale becomes the move of size 1 in the cheaper direction in which some sample has room."""
        problem, costs = self._problem, np.ones((2, len(self._scale)))
        for feature, *both in domain.spec.costs:
            costs[:, feature] = both
        has_room, device = np.zeros(costs.shape, bool), problem.classifier.model.device
        for rows in problem.samples.parts():
            box = domain.box(problem.samples.points(rows, device))
            has_room |= torch.stack([box.upper > 0, box.lower < 0]).any(1).cpu().numpy()
        cheapest = np.where(has_room, costs, np.inf).min(0)
        for group in map(list, domain.spec.one_hot):
            rise_and_fall = np.where(has_room, costs, np.inf)[:, group].min(1)
            cheapest[group] = np.linalg.norm(rise_and_fall, ORDERS[self._norm] or 1) / _SWITCH.get(
                self._norm, 1
            )
        self._is_free &= np.isfinite(cheapest)
        self._scale = self._scale / np.where(self._is_free, cheapest, 1)
        if domain.spec.relations and domain.repair is not None:
            related = domain.repair.comparisons.reads.any(0) & self._can_take(self._step)
            clean = problem.samples.points(range(_PROBED_SAMPLES), device)
            self._is_blocked = related & ~self._moved_by_probes(domain, clean, related)

    def _moved_by_probes(
        self, domain: LimitedDomain, clean: Tensor, features: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Which features change within the radius, when each of these is moved and the point is repaired."""
        norm, moved = norms_on(self._problem.data)[self._norm], np.zeros(len(features), bool)
        box, grain = domain.box(clean), domain.grain(clean)
        for steps, sign, feature in product(_PROBED_STEPS, (1, -1), np.flatnonzero(features).tolist()):
            if moved[feature]:
                continue
            delta, whole = torch.zeros_like(clean), box.width if norm.discrete else self._radius / domain.unit
            delta[:, feature] = sign * max(steps * float(grain[feature]), min(whole, box.width) * steps / 64)
            point, origin = domain.place(clean, delta).cpu().numpy(), clean.cpu().numpy()
            fits = norm.size(domain.change(point, origin)).numpy() <= ON_THE_BALL * self._radius
            moved |= ((point != origin) & fits).any(0)
        return moved

    def check_allows_a_change(self) -> None:
        if not self._can_take(self._step).any():
            least = float(np.min((self._step / self._scale)[self._is_free], initial=np.inf))
            if self._is_blocked.any() or not self._is_free.any():
                raise InputError(
                    f"{self._norm} {written(self._radius)} allows no change that was found to keep to the "
                    "schema's limits, so it would test nothing. Raise it, or loosen them."
                )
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
        if problem.samples.heeded:
            yield Finding(
                check="domain",
                message=f"The model may read {first_few(problem.samples.heeded)}, which were taken for ids, "
                "dates or free text, and so were not attacked.",
                next_step="If an attacker cannot change them, mark them immutable in data.table_schema.",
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
        if count := len(spec.relations):
            text += f" Keep to the schema's {counted(count, 'constraint')}."
        places, is_fixed = np.arange(len(can_move)), ~(self._is_free | self._is_derived)
        is_one_way = can_move & ~self._is_category
        stuck = {
            "are fixed": is_fixed,
            "need a larger radius to change": self._is_free & ~can_move,
            "may only rise": is_one_way & np.isin(places, spec.rising),
            "may only fall": is_one_way & np.isin(places, spec.falling),
            "have costs of their own": can_move & np.isin(places, [feature for feature, *_ in spec.costs]),
            "follow their formulas": self._is_derived,
            "may be filled": np.isin(places, [entry.feature for entry in spec.missing if entry.may_fill]),
            "may be blanked": np.isin(places, [entry.feature for entry in spec.missing if entry.may_blank]),
        }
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
            return self._is_free & ~self._is_blocked
        return self._is_free & ~self._is_blocked & (step / self._scale <= ON_THE_BALL * self._radius)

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
