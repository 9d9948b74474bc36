"""Choosing the form of a model whose gradient best tells where its answers change, and its other views."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.errors import InputError, ModelError, ran_out_of_memory
from advfrontier.models.classifier import Classifier
from advfrontier.models.fidelity import Gradients
from advfrontier.models.graph.cuts import BeforeSquashing, Front, member_logits
from advfrontier.models.graph.graph import varies
from advfrontier.models.graph.program import Capture, Program
from advfrontier.models.graph.repairs import passes_steps
from advfrontier.models.model import Forward, Model
from advfrontier.models.surrogate import surrogate_classifier, with_gradient_of
from advfrontier.models.views import MODEL, NOISY, Read, View, views_inside
from advfrontier.threats.domain import Domain

_WORTH_A_CHANGE = 0.05
_LEAST_FIDELITY = 0.8
_LEAST_USEFUL_FIDELITY = 0.3
_LEAST_AGREEMENT = 0.5
_STEP_WIDTH = 0.3


@dataclass(frozen=True)
class Form:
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
    """Whether no view has a gradient that tells how its margins change."""
    was_lost: bool = False
    """Whether the model as it is has no gradient at all."""


@dataclass(frozen=True)
class _Candidate:
    name: str
    gradients: Gradients
    fidelity: float | None

    @property
    def score(self) -> float:
        return 1.0 if self.fidelity is None else self.fidelity


def best_form(classifier: Classifier, points: Tensor, domain: Domain, surrogate: Model | None) -> Form:
    """Raises `ModelError` if no form has a gradient."""
    model, classes = classifier.model, classifier.true_logits(points[:1]).shape[1]
    inside = _Inside(classifier, points) if model.approximation is None else None
    views = inside.views(classes) if inside else []
    for name, stand_in in (("surrogate", surrogate), ("approximation", _approximation_of(model))):
        if stand_in is not None:
            views.insert(0, _view_of_stand_in(name, classifier, stand_in, points, domain, classes))

    candidates: list[_Candidate] = []
    failures = {}
    for name, forward in inside.forms() if inside and classifier.reading.kind != "labels" else ():
        try:
            candidates.append(_candidate(name, classifier, forward, points, domain, candidates))
        except (ModelError, InputError) as error:
            failures[name] = error
    for view in views[:1] if not candidates or (views[:1] and views[0].name == "surrogate") else ():
        with suppress(ModelError):
            forward = with_gradient_of(classifier, view.mean, points)
            candidates.append(_candidate(view.name, classifier, forward, points, domain, candidates))
    if not candidates:
        raise ModelError(str(failures.get("own") or "It has no backward pass."))

    best = candidates[0]
    for candidate in candidates:
        best = candidate if candidate.score > best.score + _WORTH_A_CHANGE else best
    own = next((one for one in candidates if one.name == "own"), None)
    is_stand_in = any(best.name == view.name for view in views)
    is_repaired = not is_stand_in and not (own and own.gradients.point_like(best.gradients))
    is_unsaturated = isinstance(best.gradients.forward, Read)
    has_steps = inside is not None and inside.has_steps()
    repairs = {
        "straight-through": is_repaired and (has_steps or not is_unsaturated),
        "logits": is_unsaturated,
        "surrogate": surrogate is not None,
        "approximation": model.approximation is not None,
    }
    views = _distinct(best, candidates, views, inside, domain)
    is_useless = best.score < _LEAST_USEFUL_FIDELITY and any(view.has_own_margins for view in views)
    is_faithful = best.score >= _LEAST_FIDELITY or _passes_along_gradient(best.gradients, domain)
    is_opaque = not isinstance(getattr(best.gradients.forward, "program", best.gradients.forward), Program)
    return Form(
        best.gradients.forward,
        tuple(name for name, applies in repairs.items() if applies),
        (*[MODEL] * (not is_useless), *[NOISY] * (is_opaque and not is_stand_in), *views),
        has_steps=has_steps,
        fidelity=best.fidelity,
        misleads=not is_faithful
        and not any(_agrees(classifier, v, points) for v in views if v.has_own_margins),
        was_lost=own is None,
    )


def measured(form: Form, classifier: Classifier, points: Tensor, domain: Domain) -> Form:
    """A form whose backward pass is a stand-in that was written for the model, with its fidelity."""
    gradients = Gradients.of(classifier, form.forward, points)
    fidelity = gradients.fidelity(domain)
    misleads = fidelity is not None and (
        max(fidelity, gradients.fidelity(domain, along_gradient=True) or 0) < _LEAST_USEFUL_FIDELITY
    )
    return replace(form, fidelity=fidelity, misleads=form.misleads or misleads)


def _candidate(
    name: str,
    classifier: Classifier,
    forward: Forward,
    points: Tensor,
    domain: Domain,
    others: list[_Candidate],
) -> _Candidate:
    gradients = Gradients.of(classifier, forward, points)
    twin = next((one for one in others if one.gradients.point_like(gradients, 1)), None)
    return _Candidate(name, gradients, twin.fidelity if twin else gradients.fidelity(domain))


def _passes_along_gradient(gradients: Gradients, domain: Domain) -> bool:
    """A codec drops most of a random nudge, but not one that matters."""
    return (gradients.fidelity(domain, along_gradient=True) or 0) >= _LEAST_FIDELITY


def _agrees(classifier: Classifier, view: View, points: Tensor) -> bool:
    with torch.no_grad():
        same = classifier.logits(points, view.mean).argmax(1) == classifier.true_logits(points).argmax(1)
    return float(same.float().mean()) >= _LEAST_AGREEMENT


def _distinct(
    best: _Candidate,
    candidates: list[_Candidate],
    views: list[View],
    inside: "_Inside | None",
    domain: Domain,
) -> list[View]:
    """The views that differ from the searched form, or that may do so at points which were not tried."""
    classifier, points, may_hide = (
        best.gradients.classifier,
        best.gradients.points,
        inside and inside.chooses(),
    )
    kept, seen = [], [best.gradients]
    for view in views:
        with suppress(ModelError):
            gradients = Gradients.of(classifier, view.mean, points)
            own, searched = (
                F.normalize(z - z.mean(1, True)) for z in (gradients.logits, best.gradients.logits)
            )
            is_same = gradients.point_like(best.gradients, 1) and torch.allclose(own, searched, atol=1e-3)
            is_given = view.name in ("surrogate", "approximation")
            if is_given or ((may_hide or not is_same) and _agrees(classifier, view, points)):
                kept.append(view)
    for one in candidates:
        is_new = not any(one.gradients.point_like(other) for other in seen)
        is_useful = is_new and (
            one.score >= _LEAST_USEFUL_FIDELITY or _passes_along_gradient(one.gradients, domain)
        )
        if one is not best and (is_useful or (may_hide and one.name == "straight-through")):
            name = "own-gradient" if one.name == "own" else one.name
            if all(view.name != name for view in kept):
                kept.insert(min(len(kept), 1), View(name, one.gradients.forward))
            seen.append(one.gradients)
    return kept


def _approximation_of(model: Model) -> Model | None:
    return model.approximation and replace(model, forward=model.approximation)


def _view_of_stand_in(
    name: str, classifier: Classifier, surrogate: Model, points: Tensor, domain: Domain, classes: int
) -> View:
    stand_in = surrogate_classifier(classifier, surrogate, points, classes)
    try:
        forward = best_form(stand_in, points, domain, None).forward
    except ModelError as error:
        raise InputError(f"The {name} gives no gradient. {error} Give one that does.") from error
    classifier.passes += stand_in.passes
    inner = forward if isinstance(forward, Read) else Read(forward, stand_in.reading.logits)
    read = Read(inner.program, lambda scores: member_logits(classes, inner.logits(scores)))
    return View(name, read, has_own_margins=True)


class _Inside:
    """What can be seen of a model in its capture."""

    def __init__(self, classifier: Classifier, points: Tensor) -> None:
        self._classifier, self._points, reading = classifier, points, classifier.reading
        self._capture: Capture | None = None
        self._front: Front | None = None
        self._unsquash: BeforeSquashing | None = None
        inputs = classifier.feed(points.view(-1, *classifier.shape)).to(classifier.model.dtype)

        def scores(batch: Tensor) -> Any:
            return reading.scores(classifier.model.forward(batch), len(batch))

        try:
            capture = Capture.of(classifier.counting(scores), inputs, classifier.is_random)
            if varies(capture.example.output):
                with torch.no_grad():
                    self._front = Front.of(capture.example, inputs)
                    if reading.kind == "probabilities":
                        self._unsquash = BeforeSquashing.of(capture.example, inputs)
                self._capture = classifier.capture = replace(capture, function=scores)
        except Exception as error:  # the model is then searched as it is, with noise in place of smoothing
            if ran_out_of_memory(error):
                raise

    def forms(self) -> Iterator[tuple[str, Forward]]:
        """With the model's values. The first is preferred, since it passes what the trial may not show."""
        if self._capture is not None:
            yield "captured", self._form()
            if passes_steps(Program(self._capture).graph):
                yield "soft-steps", self._form(least_width=_STEP_WIDTH)
            if self._front is not None:
                yield "straight-through", self._form(self._front.straight_through, _STEP_WIDTH)
        if self._classifier.model.gradients:
            yield "own", self._classifier.model.forward

    def _form(self, cut: Any = lambda graph: graph, least_width: float = 0.0) -> Forward:
        assert self._capture is not None
        if (unsquash := self._unsquash) is None:
            return Program(self._capture, cut, True, least_width)
        program = Program(self._capture, lambda graph: unsquash(cut(graph)), False, least_width)
        return Read(program, self._classifier.reading.unsquashed)

    def views(self, classes: int) -> list[View]:
        if self._capture is None:
            return []
        graph, reading = self._capture.example, self._classifier.reading
        graph = self._unsquash(graph) if self._unsquash else graph
        return views_inside(self._capture, graph, self._front, reading, classes)

    def has_steps(self) -> bool:
        return self._capture is not None and (
            passes_steps(Program(self._capture).graph) or bool(self._capture.reentries.ties)
        )

    def chooses(self) -> bool:
        """Whether it may treat some inputs in another way than those that were tried."""
        return self._capture is not None and (
            not self._capture.is_static
            or any(
                node.varies and node.dtype in (torch.bool, torch.int64)
                for node in self._capture.example.nodes
            )
        )
