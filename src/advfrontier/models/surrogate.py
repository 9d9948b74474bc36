"""A stand-in for a model: the user's surrogate, or the approximation that a loader brings."""

import torch
from torch import Tensor

from advfrontier.errors import InputError, ModelError
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import Forward, Model
from advfrontier.models.reading import Logits, Reading


def surrogate_classifier(
    classifier: Classifier, surrogate: Model, points: Tensor, classes: int
) -> Classifier:
    """It takes the model's inputs, and its logits have the model's columns."""
    reading = Reading()

    def moved(batch: Tensor) -> Tensor:
        """It may be on another device than the model."""
        output = surrogate.forward(batch.to(surrogate.device, surrogate.dtype))
        return reading.scores(output, len(batch)).to(batch.device)

    is_at_hand = (surrogate.device, surrogate.dtype) == (points.device, classifier.model.dtype)
    forward = surrogate.forward if is_at_hand else moved
    model = Model(surrogate.name, surrogate.digest, forward, forward, points.device, classifier.model.dtype)
    stand_in = Classifier(model, classifier.shape, classifier.feed, reading)
    try:
        with torch.no_grad():
            scores = stand_in.scores(points, forward)
    except ModelError as error:
        raise InputError(f"The surrogate must take the model's inputs, but fails on them. {error}") from error
    reading.learn_like(scores, classifier.reading)
    guessed, own = reading.logits(scores).shape[1], classifier.reading
    wanted = own.known_labels if own.kind == "labels" else classes
    if guessed < wanted or (guessed > wanted and own.kind != "labels"):
        raise InputError(
            f"The surrogate has {guessed} classes and the model {wanted}. Give one with the model's classes."
        )
    return stand_in


def with_gradient_of(classifier: Classifier, stand_in: Forward, points: Tensor) -> Forward:
    """The model's own values. The stand-in's derivative is brought to their scale."""
    own = classifier.reading
    with torch.no_grad():
        real, guessed = classifier.true_logits(points), classifier.logits(points, stand_in)
    scale = float(real.std(1).mean() / guessed.std(1).mean().clamp_min(1e-30))

    def forward(batch: Tensor) -> Logits:
        with torch.no_grad():
            values = own.logits(own.scores(classifier.model.original(batch.detach().clone()), len(batch)))
        if not batch.requires_grad:
            return Logits(values)
        slopes = stand_in(batch).values
        return Logits(values + scale * (slopes - slopes.detach()).nan_to_num(0, 0, 0))

    return forward
