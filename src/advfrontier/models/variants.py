"""Choosing the differentiable variant of a model whose gradient best tells where its answers change."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, ModelError, describe
from advfrontier.models.classifier import MODEL, NOISY, Classifier, Read, View
from advfrontier.models.graph.cuts import member_logits
from advfrontier.models.inside import STRAIGHT_THROUGH, Inside
from advfrontier.models.model import Forward, Model
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.threats.domain import Domain
from advfrontier.threats.rowwise import total

_NUDGES = (1e-3, 1e-2, 1e-1, 1e-4, 0.3)
"""Of the input's range. Each model is nearly linear at its own scale, and a rounded one at a coarse one."""
EXACT = 0.95


@dataclass(frozen=True)
class Gradients:
    """A variant's logits at the calibration points, and the gradients of their leading margins."""

    classifier: Classifier
    forward: Forward
    points: Tensor
    logits: Tensor
    values: Tensor

    @classmethod
    def of(cls, classifier: Classifier, forward: Forward, points: Tensor) -> "Gradients":
        """Raises `ModelError` if there are none."""
        classifier.repeat_draw()
        logits, gradient = classifier.both_ways(points, forward)
        usable = gradient.isfinite().all(1) & (gradient != 0).any(1)
        if not usable.any():
            raise ModelError("Its backward pass gives only zeros, or values that are not finite.")
        return cls(classifier, forward, points, logits, gradient.nan_to_num(0, 0, 0) * usable[:, None])

    def point_like(self, other: "Gradients", share: float = 0.9) -> bool:
        """Whether the two have one direction, at so many of the points."""
        cosines = torch.cosine_similarity(self.values.double(), other.values.double(), eps=1e-300)
        neither = ~(self.values.any(1) | other.values.any(1))
        return float(((cosines > 0.99) | neither).float().mean()) >= share

    def fidelity(self, domain: Domain, along_gradient: bool = False) -> float | None:
        """The correlation of the changes that the gradients predict with the real ones, under random nudges.

        None if the model is random, and its draws cannot be repeated.
        """
        classifier, points, free = self.classifier, self.points, domain.relaxed()
        if classifier.is_random and not torch.allclose(self._at(points), self._at(points), 1e-4, 1e-6):
            return None
        gradient, contrast = domain.pull_back_(self.values.clone()), classifier.contrast(self.logits)
        noise = np.random.default_rng(0).standard_normal(tuple(points.shape), dtype=np.float32)
        direction = gradient.sign() if along_gradient else torch.from_numpy(noise).to(points)
        fidelity = -1.0
        for nudge in _NUDGES:
            ends = [free.place(points, sign * nudge * direction) for sign in (1, -1)]
            above, below = map(self._at, ends)
            real = total((above - below) * contrast).nan_to_num(0, 0, 0).cpu().double()
            predicted = total(gradient * free.offset(*ends)).cpu().double()
            sizes = real.norm() * predicted.norm()
            fidelity = max(fidelity, float((real * predicted).sum() / sizes) if sizes > 0 else 0.0)
            if fidelity >= EXACT:
                break
        return fidelity

    def _at(self, points: Tensor) -> Tensor:
        self.classifier.repeat_draw()
        with torch.no_grad():
            return self.classifier.logits(points, self.forward)


def surrogate_classifier(
    classifier: Classifier, surrogate: Model, points: Tensor, classes: int
) -> Classifier:
    """It takes the model's inputs, and its logits have the model's columns."""
    try:
        with torch.no_grad():
            batch = classifier.preprocessing(points.view(-1, *classifier.shape))
            output = surrogate.forward(batch.to(surrogate.device, surrogate.dtype, copy=True))
    except Exception as error:
        raise InputError(
            f"The surrogate must take the model's inputs, but fails on them. It raised {describe(error)}."
        ) from error
    adapter, own = OutputAdapter().keyed(output, len(points)), classifier.adapter
    scores = adapter.scores(output, len(points))
    adapter = adapter.fitted(scores, Options(), 1e-4, differentiable=True)
    if adapter.threshold is not None and adapter.kind == own.kind:
        adapter = replace(adapter, threshold=own.threshold)

    def moved(batch: Tensor) -> Tensor:
        """It may be on another device than the model."""
        output = surrogate.forward(batch.to(surrogate.device, surrogate.dtype))
        return adapter.scores(output, len(batch)).to(batch.device)

    is_at_hand = (surrogate.device, surrogate.dtype) == (points.device, classifier.model.dtype)
    forward = surrogate.forward if is_at_hand else moved
    model = Model(surrogate.name, surrogate.digest, forward, forward, points.device, classifier.model.dtype)
    guessed = adapter.logits(scores).shape[1]
    wanted = own.classes_among(classes)
    if guessed < wanted or (guessed > wanted and own.kind != "labels"):
        raise InputError(
            f"The surrogate has {guessed} classes and the model {wanted}. Give one with the model's classes."
        )
    return Classifier(model, classifier.shape, classifier.preprocessing, adapter)


def with_gradient_of(classifier: Classifier, stand_in: Forward, points: Tensor) -> Forward:
    """The model's own values. The stand-in's derivative is brought to their scale."""
    own = classifier.adapter
    with torch.no_grad():
        real, guessed = classifier.true_logits(points), classifier.logits(points, stand_in)
    scale = float(real.std(1).mean() / guessed.std(1).mean().clamp_min(1e-30))

    def forward(batch: Tensor) -> Logits:
        with torch.no_grad():
            values = own.logits(own.scores(classifier.model.original(batch.detach().clone()), len(batch)))
        if not batch.requires_grad:
            return Logits(values)
        smooth = stand_in(batch).values
        return Logits(values + scale * (smooth - smooth.detach()).nan_to_num(0, 0, 0))

    return forward


_OWN = "own-gradient"
_WORTH_A_CHANGE = 0.05
_LEAST_FIDELITY = 0.8
_LEAST_USEFUL_FIDELITY = 0.3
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


@dataclass(frozen=True, eq=False)
class _Candidate:
    name: str
    gradients: Gradients
    fidelity: float | None

    @property
    def score(self) -> float:
        return 1.0 if self.fidelity is None else self.fidelity


@dataclass(frozen=True)
class _Batch:
    """The calibration batch, on which variants and views are compared."""

    classifier: Classifier
    points: Tensor
    domain: Domain

    def candidates(self, forwards: Iterable[tuple[str, Forward]]) -> tuple[list[_Candidate], str]:
        """The variants that have a gradient, and why the last without one has none."""
        found: list[_Candidate] = []
        failure = "It has no backward pass."
        for name, forward in forwards:
            try:
                gradients = Gradients.of(self.classifier, forward, self.points)
                twin = next((one for one in found if one.gradients.point_like(gradients, 1)), None)
                fidelity = twin.fidelity if twin else gradients.fidelity(self.domain)
                found.append(_Candidate(name, gradients, fidelity))
            except (ModelError, InputError) as error:
                failure = str(error)
        return found, failure

    def passes(self, candidate: _Candidate, least: float) -> bool:
        """A codec drops most of a random nudge, but not one along the gradient."""
        if candidate.score >= least:
            return True
        return (candidate.gradients.fidelity(self.domain, along_gradient=True) or 0) >= _LEAST_FIDELITY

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

    def differs(self, view: View, searched: Gradients) -> bool:
        """Raises `ModelError` if the view has no gradient."""
        gradients = Gradients.of(self.classifier, view.mean, self.points)
        logits = (F.normalize(z - z.mean(1, True)) for z in (gradients.logits, searched.logits))
        return not (gradients.point_like(searched, 1) and next(logits).allclose(next(logits), atol=1e-3))


def best_variant(
    classifier: Classifier, inside: Inside | None, points: Tensor, domain: Domain, surrogate: Model | None
) -> Variant:
    """Raises `ModelError` if no variant has a gradient."""
    model, batch = classifier.model, _Batch(classifier, points, domain)
    classes = classifier.true_logits(points[:1]).shape[1]
    stand_ins = list(_stand_ins(model, surrogate, batch, classes))
    inner = inside.views(classes) if inside else []

    forwards = list(inside.variants()) if inside else []
    if model.gradients:
        forwards.append((_OWN, model.forward))
    candidates, failure = batch.candidates(forwards if classifier.adapter.kind != "labels" else ())
    own = next((one for one in candidates if one.name == _OWN), None)
    # Solvers other than the race take one variant, so that may have to take a view's gradient.
    sources = stand_ins or ([] if candidates else list(filter(batch.agrees, inner))[:1])
    steered = ((view.name, with_gradient_of(classifier, view.mean, points)) for view in sources)
    if not (everyone := candidates + batch.candidates(steered)[0]):
        raise ModelError(failure)
    best = everyone[0]  # the capture, which also passes what the calibration points do not show
    for candidate in everyone:
        best = candidate if candidate.score > best.score + _WORTH_A_CHANGE else best

    may_hide, has_steps = (inside.chooses, inside.has_steps) if inside else (False, False)
    steering = [*stand_ins, *_distinct_views(inner, best, may_hide, batch)]
    steering = [replace(view, is_faithful=batch.is_faithful(view)) for view in steering]
    routes = list(filter(batch.runs, inside.route_views(classes))) if inside else []
    if len(routes) > 2:  # each exit or expert is then searched on its own route
        steering = [view for view in steering if not view.name.startswith(("member", "majority"))]
    others = _other_backward_passes(candidates, best, may_hide, batch)
    is_unsaturated = isinstance(best.gradients.forward, Read)
    is_changed = best in candidates and not (own and own.gradients.point_like(best.gradients))
    repairs = [STRAIGHT_THROUGH] if is_changed and (has_steps or not is_unsaturated) else []
    if is_unsaturated:
        repairs.append("logits")
    searched = [MODEL] if best.score >= _LEAST_USEFUL_FIDELITY or not steering else []
    step_views = inside.step_views(classes) if inside else []
    searched = (
        [] if step_views and best.score < _LEAST_FIDELITY else searched
    )  # those are its better variants
    if best is own:  # nothing inside it is smoothed
        searched.append(NOISY)
    return Variant(
        best.gradients.forward,
        (*repairs, *(view.name for view in stand_ins)),
        (*searched, *step_views, *steering[:1], *others, *routes, *steering[1:]),
        has_steps,
        best.fidelity,
        misleads=not batch.passes(best, _LEAST_FIDELITY) if best in candidates else best.score < EXACT,
        was_lost=own is None,
    )


def measured(variant: Variant, classifier: Classifier, points: Tensor, domain: Domain) -> Variant:
    """A variant whose backward pass is a stand-in that was written for the model, with its fidelity."""
    gradients = Gradients.of(classifier, variant.forward, points)
    fidelity = gradients.fidelity(domain)
    misleads = fidelity is not None and fidelity < _LEAST_USEFUL_FIDELITY
    misleads = misleads and (gradients.fidelity(domain, along_gradient=True) or 0) < _LEAST_USEFUL_FIDELITY
    return replace(variant, fidelity=fidelity, misleads=variant.misleads or misleads)


def _distinct_views(views: list[View], best: _Candidate, may_hide: bool, batch: _Batch) -> Iterator[View]:
    """Those that differ from the searched variant, or that may do so at points which were not tried."""
    for view in views:
        with suppress(ModelError):
            if (batch.differs(view, best.gradients) or may_hide) and batch.agrees(view):
                yield view


def _other_backward_passes(
    candidates: list[_Candidate], best: _Candidate, may_hide: bool, batch: _Batch
) -> list[View]:
    seen, views = [best.gradients], []
    for one in candidates:
        is_new = not any(map(one.gradients.point_like, seen))
        is_precaution = may_hide and one.name == STRAIGHT_THROUGH and one is not best
        if is_precaution or (is_new and batch.passes(one, _LEAST_USEFUL_FIDELITY)):
            views.append(View(one.name, one.gradients.forward))
            seen.append(one.gradients)
    return views


def _stand_ins(model: Model, surrogate: Model | None, batch: _Batch, classes: int) -> Iterator[View]:
    if model.approximation is not None:
        with suppress(InputError):  # the model is then a black box
            view = _view_of("approximation", replace(model, forward=model.approximation), batch, classes)
            yield replace(view, is_of_the_model=True)
    if surrogate is not None:
        forward = surrogate.approximation or surrogate.forward
        yield _view_of("surrogate", replace(surrogate, forward=forward), batch, classes)


def _view_of(name: str, stand_in: Model, batch: _Batch, classes: int) -> View:
    """The stand-in is captured and repaired like any model."""
    classifier = surrogate_classifier(batch.classifier, stand_in, batch.points, classes)
    try:
        inside = Inside.of(classifier, batch.points)
        forward = best_variant(classifier, inside, batch.points, batch.domain, None).forward
    except ModelError as error:
        raise InputError(f"The {name} gives no gradient. {error} Give one that does.") from error
    read = forward if isinstance(forward, Read) else Read(forward, classifier.adapter.logits)
    return View(name, Read(read.program, lambda scores: member_logits(classes, read.logits(scores))), True)
