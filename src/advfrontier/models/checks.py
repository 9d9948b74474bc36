"""What a few passes reveal about a model, and the faults for which a run must not start."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advfrontier.errors import InputError, ModelError
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import Forward
from advfrontier.models.reading import masked_classes, saturated_share
from advfrontier.options import Options
from advfrontier.threats.domain import Domain

TRIAL_SAMPLES = 8
_SIGNATURE_CLASSES = 16
_MOST_SATURATED = 0.125


@dataclass(frozen=True)
class Trial:
    """The model's own answers on a few points, against which any other form of it is checked."""

    points: Tensor
    logits: Tensor
    gradient: Tensor
    rounding: float
    """The largest change in a logit that another batch size or runtime caused."""
    resolution: float
    """The relative error in a logit that the model's precision allows."""
    doubts: tuple[str, ...] = ()

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    @property
    def scale(self) -> float:
        return float(self.logits.abs().amax(1).median())

    @property
    def signature(self) -> list[float]:
        """Logits off the data, which expose a change in code that leaves the weights alone."""
        return self.logits[-4:, :_SIGNATURE_CLASSES].flatten().tolist()

    def agrees_with(self, logits: Tensor) -> bool:
        allowed = max(4 * self.rounding, self.resolution * float(self.logits.abs().max()))
        return bool((logits - self.logits).abs().max() <= allowed)

    def is_matched_by(self, classifier: Classifier, forward: Forward) -> bool:
        try:
            logits, gradient = pass_both_ways(classifier, self.points, forward)
        except (ModelError, InputError):
            return False
        # A unit that sits at its kink may switch, so gradients need agree only in the typical row.
        drift = (gradient - self.gradient).norm(dim=1) / self.gradient.norm(dim=1).clamp_min(1e-30)
        return self.agrees_with(logits) and bool(drift.nanmedian() <= 0.02)


def pass_both_ways(classifier: Classifier, points: Tensor, forward: Forward) -> tuple[Tensor, Tensor]:
    points = points.detach().requires_grad_()
    logits = classifier.logits(points, forward)
    if not logits.requires_grad:
        raise ModelError("Its output is detached from its input.")
    first_against_all = torch.full_like(logits, -1 / logits.shape[1])
    first_against_all[:, 0] += 1
    return logits.detach(), classifier.gradient(logits, points, first_against_all)


def examine(classifier: Classifier, clean: Tensor, domain: Domain, options: Options) -> Trial:
    """Learn how the model behaves, set `classifier` up to match, and refuse what cannot be evaluated."""
    try:
        return _examine(classifier, clean, domain, options)
    except ModelError as error:
        raise InputError(
            f"The model fails on some batches. {error} It must take any batch size, from 1."
        ) from error


def bears_smoothing(classifier: Classifier, trial: Trial) -> bool:
    """A model that recomputes its activations in the backward pass, for one, does not."""
    try:
        smoothed = classifier.smoothed(torch.full_like(trial.logits[:, :1], 0.3))
        return trial.agrees_with(pass_both_ways(classifier, trial.points, smoothed)[0])
    except ModelError:
        return False


def _examine(classifier: Classifier, clean: Tensor, domain: Domain, options: Options) -> Trial:
    points, reading = torch.cat([clean, _shaken(clean, domain)]), classifier.reading
    outputs = _first_pass(classifier, points)
    reading.masked = masked_classes(outputs)
    finite = (outputs if reading.masked is None else outputs[:, ~reading.masked]).isfinite().all(1)
    if not finite[: len(clean)].any():
        raise InputError(
            f"The model's output is NaN or infinite for each of the first {len(clean)} samples. Check its "
            "weights, and the range of inputs that it takes."
        )
    points, outputs = points[finite], outputs[finite]
    resolution = max(classifier.relative_tolerance, 2 * torch.finfo(classifier.model.dtype).eps)
    evidence = outputs
    if outputs.shape[1] == 1:  # a logit can stay within 0..1 all over the data, but hardly in the corners
        with torch.no_grad():
            far = classifier.scores(_corners(clean, domain), classifier.model.original)
        evidence = torch.cat([outputs, far[far.isfinite().all(1)]])
    reading.learn(evidence, options, resolution, classifier.model.gradients)

    logits = classifier.true_logits(points)
    allowed = max(5e-3, 8 * resolution) * float(logits.abs().max())

    def change(other: Tensor, cause: str) -> float:
        largest = float((other - logits[: len(other)]).abs().max())
        if not largest <= allowed:
            raise InputError(cause.format(f"{largest:.3g}"))
        return largest

    repeated = change(
        classifier.true_logits(points),
        "The model is random: two passes on the same inputs differ by {} in a logit. Evaluate it with its "
        "randomness off; a function that calls a module needs module.eval() first.",
    )
    dependent = (
        "Predictions depend on the other samples in the batch, by {} in a logit. Use running statistics; a "
        "function that calls a module needs module.eval() first."
    )
    rebatched = max(change(classifier.true_logits(points[:rows]), dependent) for rows in (2, 1))
    searched, gradient, doubts = logits, torch.zeros_like(points), list(classifier.model.doubts)
    classifier.has_gradients = classifier.model.gradients and reading.kind != "labels"
    if classifier.has_gradients:
        if (share := saturated_share(outputs)) >= _MOST_SATURATED:
            doubts.append(
                f"The model's probabilities are exactly 0 or 1 at {share:.0%} of the points tried, so "
                "gradients are lost there. Make it return logits."
            )
        try:
            searched, gradient = _gradient_pass(classifier, points)
        except ModelError as error:
            classifier.has_gradients = False
            doubts.append(
                f"The gradient is zero or missing for {len(points)} of {len(points)} points tried. {error} A "
                "gradient-free search was run, which may leave the model looking more robust than it is. "
                "Remove the step that blocks gradients (no_grad, detach, rounding, NumPy), or give it a "
                "straight-through backward pass."
            )
    converted = change(
        searched,
        "The differentiable form of the model differs from the original by {} in a logit. For an ONNX "
        "file, give the torch model as file.py:function instead.",
    )
    return Trial(points, logits, gradient, max(repeated, rebatched, converted), resolution, tuple(doubts))


def _corners(clean: Tensor, domain: Domain) -> Tensor:
    rows = clean[:1].expand(2 * TRIAL_SAMPLES, -1)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (TRIAL_SAMPLES, clean.shape[1]))
    return domain.place(
        rows, domain.box(rows).corner(torch.from_numpy(np.vstack([signs, -signs])).to(clean.device))
    )


def _shaken(clean: Tensor, domain: Domain) -> Tensor:
    noise = torch.from_numpy(np.random.default_rng(0).random(tuple(clean.shape), dtype=np.float32)).to(
        clean.device
    )
    box = domain.box(clean)
    return domain.place(clean, 0.1 * box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), noise))


def _first_pass(classifier: Classifier, points: Tensor) -> Tensor:
    classifier.overwrites_input = False
    given = points.clone()
    try:
        with torch.no_grad():
            outputs = classifier.scores(given, classifier.model.original)
    except ModelError as error:
        shape = classifier.shape
        channels_last = len(shape) == 3 and shape[2] in (1, 3) and shape[0] > 3
        fix = (
            "Put channels first: x.transpose(0, 3, 1, 2)."
            if channels_last
            else "Make x and the model agree in shape and type."
        )
        raise InputError(
            f"The model fails on a {classifier.model.dtype} batch of shape {(len(points), *shape)}. "
            f"{error} {fix}"
        ) from error
    classifier.overwrites_input = given._version > 0
    return outputs


def _gradient_pass(classifier: Classifier, points: Tensor) -> tuple[Tensor, Tensor]:
    logits, gradient = pass_both_ways(classifier, points, classifier.model.forward)
    if not (gradient.isfinite().all(1) & (gradient != 0).any(1)).any():
        raise ModelError("Its backward pass gives only zeros, or values that are not finite.")
    return logits, gradient
