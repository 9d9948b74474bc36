"""Choosing the fastest copy and the lowest precision that still give the original's answers."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advfrontier.errors import InputError, ModelError
from advfrontier.models.checks import Calibration
from advfrontier.models.classifier import Classifier, Read, View
from advfrontier.models.graph.acceleration import accelerated, row_bytes
from advfrontier.models.graph.program import Program
from advfrontier.models.model import Forward
from advfrontier.runs.manifest import MixedPrecision

_REQUIRED_GAIN = 1.15
_MOST_DRIFT = 1e-3


@dataclass(frozen=True)
class FastCopy:
    forward: Forward
    kind: str
    """One of "folded", "channels-last", "compiled" and "original"."""
    row_bytes: int
    """The memory that one row's activations take."""


def tune(classifier: Classifier, trial: Calibration) -> FastCopy:
    """The accelerated form if it matches the trial, or else the searched one. The views follow it."""
    plain = classifier.searched
    programs = (_program_in(forward) for forward in (plain, *(view.forward for view in classifier.views)))
    if (program := next(filter(None, programs), None)) is None:
        return FastCopy(plain, "original", 0)
    graph, candidate = program.capture.example, _accelerated(plain)
    if not program.capture.is_static or not trial.is_matched_by(classifier, candidate):
        return FastCopy(plain, "original", row_bytes(graph))
    classifier.views = tuple(_with_fast_copy(view, classifier, trial) for view in classifier.views)
    return FastCopy(candidate, accelerated(graph)[1], row_bytes(graph))


def _program_in(forward: Forward | None) -> Program | None:
    inner = forward.program if isinstance(forward, Read) else forward
    return inner if isinstance(inner, Program) else None


def _accelerated(forward: Forward) -> Forward:
    if isinstance(forward, Read):
        return replace(forward, program=_accelerated(forward.program))
    return (
        replace(forward, is_accelerated=forward.capture.is_static)
        if isinstance(forward, Program)
        else forward
    )


def _with_fast_copy(view: View, classifier: Classifier, trial: Calibration) -> View:
    if view.forward is None:
        return view
    forms, answers = (view.forward, _accelerated(view.forward)), []
    for forward in forms:
        classifier.repeat_draw()
        with torch.no_grad():
            answers.append(classifier.logits(trial.points[:2], forward))
    is_same = (answers[0] - answers[1]).abs().max() <= _MOST_DRIFT * answers[0].abs().max()
    return replace(view, forward=forms[bool(is_same)])


def compiled(classifier: Classifier, trial: Calibration, eager: FastCopy, rows: int | None) -> FastCopy:
    """The compiled model if it matches the trial and, when `rows` is given, beats `eager` on so many."""
    candidate = torch.compile(classifier.model.forward, dynamic=True)
    if not trial.is_matched_by(classifier, candidate):  # a missing compiler lands here too
        return eager
    if rows is not None:
        batch = trial.points[torch.arange(rows) % len(trial.points)]
        if _REQUIRED_GAIN * _seconds(classifier, batch, candidate) > _seconds(
            classifier, batch, eager.forward
        ):
            return eager
    return FastCopy(candidate, "compiled", eager.row_bytes)


def _seconds(classifier: Classifier, batch: Tensor, forward: Forward) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        classifier.both_ways(batch, forward)[1].sum().item()
        times.append(time.perf_counter() - start)
    return min(times)


_SAFETY = 2.0
"""The search keeps the luckiest of many roundings, and the trial sees only a few."""
_MOST_MARGIN_LOST = 0.1
_MOST_GRADIENT_DRIFT = 0.3


def mixed_precision_for(classifier: Classifier, trial: Calibration) -> MixedPrecision | None:
    """None if autocast fails on the model, does nothing to it, or is too coarse for it."""
    if not classifier.has_gradients or classifier.is_random:
        return None
    # float16 keeps three more bits, and every GPU has it.
    chosen = MixedPrecision(dtype="float16" if trial.points.is_cuda else "bfloat16", slack=0)
    try:
        logits, gradient = _both_ways(classifier, trial, chosen)
    except (ModelError, InputError):
        return None
    leading = trial.searched.topk(2)
    errors = logits - trial.searched
    slack = _SAFETY * float((errors - errors.gather(1, leading.indices[:, :1])).abs().max())
    margin = float(-leading.values.diff().median())
    drift = (gradient - trial.gradient).norm(dim=1) / trial.gradient.norm(dim=1).clamp_min(1e-30)
    is_sound = gradient.isfinite().ge(trial.gradient.isfinite()).all() and slack <= _MOST_MARGIN_LOST * margin
    if trial.agrees_with(logits) or not (is_sound and drift.nanmedian() <= _MOST_GRADIENT_DRIFT):
        return None
    return chosen.model_copy(update={"slack": slack})


def check_repeats(classifier: Classifier, trial: Calibration, earlier: MixedPrecision) -> None:
    try:
        _both_ways(classifier, trial, earlier)
    except ModelError as error:
        raise InputError(
            f"The run began in {earlier.dtype}, in which the model fails here. {error} Resume it on the "
            "device that it began on, or use another folder."
        ) from error


def _both_ways(
    classifier: Classifier, trial: Calibration, precision: MixedPrecision
) -> tuple[Tensor, Tensor]:
    """The logits of a plain pass and its gradient. A smoothed one only has to run."""
    points, dtype = trial.points.detach().requires_grad_(), getattr(torch, precision.dtype)
    for width in (torch.full_like(trial.logits[:, :1], 0.3), None):
        logits = classifier.eager_pass(points, width, dtype)
        gradient = classifier.gradient(logits, points, classifier.contrast(logits))
    return logits.detach(), gradient
