"""Choosing the differentiable variant of a model whose gradient best tells where its answers change."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, ModelError, describe
from advfrontier.models.classifier import MODEL, NOISY, Classifier, Read, View
from advfrontier.models.graph.cuts import member_logits
from advfrontier.models.inside import CAPTURED, STRAIGHT_THROUGH, Inside
from advfrontier.models.model import Forward, Model
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.threats.domain import Domain
from advfrontier.threats.rowwise import in_double, total

_NUDGES = (1e-3, 1e-2, 1e-1, 1e-4, 0.3)
"""Of the input's range. Each model is nearly linear at its own scale, and a rounded one at a coarse one."""
EXACT = 0.95
_OWN = "own-gradient"
_WORTH_A_CHANGE = 0.05
_LEAST_FIDELITY = 0.8
_LEAST_USEFUL = 0.3
"""The fidelity below which a gradient is of no use."""
_LEAST_AGREEMENT = 0.5


@dataclass(frozen=True)
class Variant:
    """It has the model's decisions."""

    forward: Forward
    repairs: tuple[str, ...] = ()
    views: tuple[View, ...] = (MODEL,)
    """What the race searches."""
    has_steps: bool = False
    """Whether the model is known to round its input or the like."""
    fidelity: float | None = None
    """None if the model is random, and its draws cannot be repeated."""
    misleads: bool = False
    """Whether its gradient does not tell how its margins change."""
    was_lost: bool = False
    """Whether the model as it is has no gradient at all."""
    both_ways: tuple[Tensor, Tensor] | None = field(default=None, compare=False)
    """What the classifier's method of that name gave at the calibration points, if a repeat would too."""


@dataclass(frozen=True, eq=False)
class _Gradients:
    """A variant's logits at the calibration points, and the gradients of their leading margins."""

    name: str
    forward: Forward
    logits: Tensor
    values: Tensor
    raw: Tensor
    """With the rows that are not finite, which are 0 in `values`."""
    fidelity: float | None = None

    @property
    def score(self) -> float:
        return 1.0 if self.fidelity is None else self.fidelity

    def point_like(self, other: "_Gradients", share: float = 0.9) -> bool:
        """Whether the two have one direction, at so many of the points."""
        cosines = torch.cosine_similarity(in_double(self.values), in_double(other.values), eps=1e-300)
        neither = ~(self.values.any(1) | other.values.any(1))
        return float(((cosines > 0.99).to(neither) | neither).float().mean()) >= share


@dataclass(frozen=True)
class _CalibrationBatch:
    """The points on which variants and views are compared."""

    classifier: Classifier
    points: Tensor
    domain: Domain
    by_size: bool = False
    """Whether changes must also have the predicted size. On two points, chance often gives a correlation."""

    def gradients(self, forward: Forward, name: str = "") -> _Gradients:
        """Raises `ModelError` if there are none."""
        logits, gradient = self.classifier.both_ways(self.points, forward)
        usable = gradient.isfinite().all(1) & (gradient != 0).any(1)
        if not usable.any():
            raise ModelError("Its backward pass gives only zeros, or values that are not finite.")
        return _Gradients(name, forward, logits, gradient.nan_to_num(0, 0, 0) * usable[:, None], gradient)

    def fidelity(self, found: _Gradients, along_gradient: bool = False) -> float | None:
        """The correlation of the changes that the gradients predict with the real ones, under random nudges.

        None if the model is random, and its draws cannot be repeated.
        """
        classifier, points, free = self.classifier, self.points, self.domain.relaxed()
        logits_at = partial(classifier.repeatable_logits, forward=found.forward)
        if classifier.is_random and not torch.allclose(logits_at(points), logits_at(points), 1e-4, 1e-6):
            return None
        gradient, contrast = self.domain.pull_back_(found.values.clone()), classifier.contrast(found.logits)
        noise = np.random.default_rng(0).standard_normal(tuple(points.shape), dtype=np.float32)
        direction = gradient.sign() if along_gradient else torch.from_numpy(noise).to(points)
        fidelity = -1.0
        for nudge in _NUDGES:
            ends = [free.place(points, sign * nudge * direction) for sign in (1, -1)]
            above, below = map(logits_at, ends)
            real = total((above - below) * contrast).nan_to_num(0, 0, 0).cpu().double()
            predicted = total(found.values * (ends[0] - ends[1])).cpu().double()
            lengths = torch.stack([real.norm(), predicted.norm()])
            sizes = lengths.square().mean() if self.by_size else lengths.prod()
            fidelity = max(fidelity, float((real * predicted).sum() / sizes) if sizes > 0 else 0.0)
            if fidelity >= EXACT:
                break
        return fidelity

    def candidates(self, forwards: Iterable[tuple[str, Forward]]) -> tuple[list[_Gradients], str]:
        """The variants that have a gradient, and why the last without one has none."""
        found, failure = list[_Gradients](), "It has no backward pass."
        for name, forward in forwards:
            try:
                gradients = self.gradients(forward, name)
                twin = next((one for one in found if one.point_like(gradients, 1)), None)
                found.append(replace(gradients, fidelity=twin.fidelity if twin else self.fidelity(gradients)))
            except (ModelError, InputError) as error:
                failure = str(error)
        return found, failure

    def passes(self, found: _Gradients, least: float, least_along: float = _LEAST_FIDELITY) -> bool:
        """A codec drops most of a random nudge, but not one along the gradient."""
        return found.score >= least or (self.fidelity(found, along_gradient=True) or 0) >= least_along

    def runs(self, view: View) -> bool:
        points = self.points[:2].detach().requires_grad_()
        try:
            logits = self.classifier.logits(points, view.forward)
            return bool(self.classifier.gradient(logits, points, torch.ones_like(logits)).isfinite().any())
        except ModelError:
            return False

    def agrees(self, view: View) -> bool:
        """Whether the view mostly gives the model's decisions."""
        with torch.no_grad():
            own = self.classifier.logits(self.points, view.mean).argmax(1)
        same = own == self.classifier.true_logits(self.points).argmax(1)
        return float(same.float().mean()) >= _LEAST_AGREEMENT

    def is_faithful(self, view: View) -> bool:
        found = self.candidates([(view.name, view.mean)])[0]
        return any(self.passes(one, _LEAST_FIDELITY) for one in found)

    def distinct(self, views: list[View], best: _Gradients, may_hide: bool) -> Iterator[View]:
        """Those that differ from the searched variant, or that may do so at points which were not tried."""
        for view in views:
            with suppress(ModelError):
                gradients = self.gradients(view.mean)
                own, searched = (F.normalize(z - z.mean(1, True)) for z in (gradients.logits, best.logits))
                is_same = gradients.point_like(best, 1) and own.allclose(searched, atol=1e-3)
                if (may_hide or not is_same) and self.agrees(view):
                    yield view

    def other_passes(self, candidates: list[_Gradients], best: _Gradients, may_hide: bool) -> Iterator[View]:
        """The other backward passes that are worth a search."""
        seen = [best]
        for one in candidates:
            is_precaution = may_hide and one.name == STRAIGHT_THROUGH and one is not best
            if is_precaution or (not any(map(one.point_like, seen)) and self.passes(one, _LEAST_USEFUL)):
                seen.append(one)
                yield View(one.name, one.forward)


def best_variant(
    classifier: Classifier,
    inside: Inside | None,
    points: Tensor,
    domain: Domain,
    classes: int,
    surrogate: Model | None = None,
    by_size: bool = False,
) -> Variant:
    """Raises `ModelError` if no variant has a gradient."""
    model, batch = classifier.model, _CalibrationBatch(classifier, points, domain, by_size)
    stand_ins = list(_stand_ins(surrogate, batch, classes))
    inner = inside.views(classes) if inside else []

    forwards = list(inside.variants()) if inside else []
    if model.gradients:
        forwards.append((_OWN, model.forward))
    candidates, failure = batch.candidates(forwards if classifier.adapter.kind != "labels" else ())
    own = next((one for one in candidates if one.name == _OWN), None)
    # Solvers other than the race take one variant, so that may have to take a view's gradient.
    sources = stand_ins or ([] if candidates else list(filter(batch.agrees, inner))[:1])
    steered = ((view.name, _with_gradient_of(classifier, view.mean, points)) for view in sources)
    if not (everyone := candidates + batch.candidates(steered)[0]):
        raise ModelError(failure)
    best = everyone[0]  # the capture, which also passes what the calibration points do not show
    for candidate in everyone:
        best = candidate if candidate.score > best.score + _WORTH_A_CHANGE else best

    may_hide, has_steps = (inside.chooses, inside.has_steps) if inside else (False, False)
    steering = [*stand_ins, *batch.distinct(inner, best, may_hide)]
    steering = [replace(view, is_faithful=batch.is_faithful(view)) for view in steering]
    routes = list(filter(batch.runs, inside.route_views(classes))) if inside else []
    if len(routes) > 2:  # each exit or expert is then searched on its own route
        steering = [view for view in steering if not view.name.startswith(("member", "majority"))]
    others = list(batch.other_passes(candidates, best, may_hide))
    is_unsaturated = isinstance(best.forward, Read)
    is_changed = best in candidates and not (own and own.point_like(best))
    repairs = [STRAIGHT_THROUGH] if is_changed and (has_steps or not is_unsaturated) else []
    if is_unsaturated:
        repairs.append("logits")
    step_views = inside.step_views(classes) if inside else []
    is_outdone = bool(step_views) and best.score < _LEAST_FIDELITY  # those are its better variants
    searched = [MODEL] if (best.score >= _LEAST_USEFUL or not steering) and not is_outdone else []
    if best is own:  # nothing inside it is smoothed
        searched.append(NOISY)
    return Variant(
        best.forward,
        (*repairs, *(view.name for view in stand_ins)),
        (*searched, *step_views, *steering[:1], *others, *routes, *steering[1:]),
        has_steps,
        best.fidelity,
        misleads=not batch.passes(best, _LEAST_FIDELITY) if best in candidates else best.score < EXACT,
        was_lost=own is None,
        both_ways=(best.logits, best.raw) if best.name == CAPTURED and not may_hide else None,
    )


def measured(variant: Variant, classifier: Classifier, points: Tensor, domain: Domain) -> Variant:
    """A variant whose backward pass is a stand-in that was written for the model, with its fidelity."""
    batch = _CalibrationBatch(classifier, points, domain)
    gradients = batch.gradients(variant.forward)
    fidelity = batch.fidelity(gradients)
    is_useful = batch.passes(replace(gradients, fidelity=fidelity), _LEAST_USEFUL, _LEAST_USEFUL)
    return replace(variant, fidelity=fidelity, misleads=variant.misleads or not is_useful, both_ways=None)


def _stand_ins(surrogate: Model | None, batch: _CalibrationBatch, classes: int) -> Iterator[View]:
    if (model := batch.classifier.model).approximation is not None:
        with suppress(InputError):  # the model is then a black box
            yield replace(_view_of("approximation", model, batch, classes), is_of_the_model=True)
    if surrogate is not None:
        yield _view_of("surrogate", surrogate, batch, classes)


def _view_of(name: str, stand_in: Model, batch: _CalibrationBatch, classes: int) -> View:
    """The stand-in is captured and repaired like any model."""
    classifier = _in_place_of(batch.classifier, stand_in, batch.points, classes)
    try:
        inside = Inside.of(classifier, batch.points)
        columns = classifier.true_logits(batch.points[:1]).shape[1]
        forward = best_variant(classifier, inside, batch.points, batch.domain, columns).forward
    except ModelError as error:
        raise InputError(f"The {name} gives no gradient. {error} Give one that does.") from error
    read = forward if isinstance(forward, Read) else Read(forward, classifier.adapter.logits)
    return View(name, Read(read.program, lambda scores: member_logits(classes, read.logits(scores))), True)


def _in_place_of(classifier: Classifier, stand_in: Model, points: Tensor, classes: int) -> Classifier:
    """A classifier of the stand-in that takes the model's inputs, and has its columns of logits."""
    run, place = stand_in.approximation or stand_in.forward, (stand_in.device, stand_in.dtype)
    try:
        with torch.no_grad():
            output = run(classifier.batch_of(points).to(*place, copy=True))
    except Exception as error:
        cause = "The surrogate must take the model's inputs, but fails on them."
        raise InputError(f"{cause} It raised {describe(error)}.") from error
    own = classifier.adapter
    adapter = OutputAdapter(own.key if stand_in is classifier.model else None).keyed(output, len(points))
    scores = adapter.scores(output, len(points))
    adapter = adapter.fitted(scores, Options(), 1e-4, differentiable=True)
    if adapter.threshold is not None and adapter.kind == own.kind:
        adapter = replace(adapter, threshold=own.threshold)
    guessed, wanted = adapter.logits(scores).shape[1], own.classes_among(classes)
    if guessed < wanted or (guessed > wanted and own.kind != "labels"):
        fix = "Give one with the model's classes."
        raise InputError(f"The surrogate has {guessed} classes and the model {wanted}. {fix}")

    def moved(batch: Tensor) -> Tensor:
        return adapter.scores(run(batch.to(*place)), len(batch)).to(batch.device)

    forward = run if place == (points.device, classifier.model.dtype) else moved
    model = Model(stand_in.name, stand_in.digest, forward, forward, points.device, classifier.model.dtype)
    return Classifier(model, classifier.shape, classifier.preprocessing, adapter)


def _with_gradient_of(classifier: Classifier, stand_in: Forward, points: Tensor) -> Forward:
    """The model's own values. The stand-in's derivative is brought to their scale."""
    with torch.no_grad():
        real, guessed = classifier.true_logits(points), classifier.logits(points, stand_in)
    scale = float(real.std(1).mean() / guessed.std(1).mean().clamp_min(1e-30))

    def forward(batch: Tensor) -> Logits:
        with torch.no_grad():
            output = classifier.model.original(batch.detach().clone())
            values = classifier.adapter.logits_in(output, len(batch))
        if not batch.requires_grad:
            return Logits(values)
        smooth = stand_in(batch).values
        return Logits(values + scale * (smooth - smooth.detach()).nan_to_num(0, 0, 0))

    return forward
