"""Verifying every point on the user's unmodified model. A random model is judged by a majority of draws."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.models.classifier import Classifier
from advfrontier.runs.manifest import CLEAN_DRAWS, FRESH_DRAWS, LEAST_FOOLED
from advfrontier.runs.table import NO_CLASS
from advfrontier.solvers.ledger import Indices, Shard
from advfrontier.threats.goal import Goal, is_success, margin_of

_STRETCHES = (0.0, *(1e-5 * 4**power for power in range(9)))
_SATURATED_MARGIN = 40.0
_HALVINGS = 12
_BISECTIONS = 9
_DRAWS_PER_BISECTION = 48
_VOTE_STRETCHES = (0.0, *(0.01 * 1.6**power for power in range(13)))


def majority_answers(classifier: Classifier, goal: Goal, clean: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The mean logits, and the label if most draws give it or else the commonest other answer."""
    mean, answers = torch.zeros(()), []
    for _ in range(CLEAN_DRAWS):
        logits = classifier.true_logits(clean, rows).cpu()
        mean = mean + logits / CLEAN_DRAWS
        answers.append(goal.answers(logits))
    majorities = goal.labels.view(-1).clone()
    for sample, given in enumerate(torch.stack(answers, 1)):
        if 2 * len(others := given[given != majorities[sample]]) >= CLEAN_DRAWS:
            majorities[sample] = others.mode()[0]
    return mean, majorities


def margins_over_draws(
    classifier: Classifier, shard: Shard, index: Tensor, points: Tensor, draws: int, rows: int
) -> Tensor:
    """`[points, draws]` margins, negative where misclassified, on the user's own model."""
    view, labels, inputs = shard.view_of(index), shard.labels[index], shard.inputs_at(index, points)
    margins = [margin_of(view(classifier.true_logits(inputs, rows)), labels) for _ in range(draws)]
    return torch.cat(margins, 1).nan_to_num_(0, 0, 0)


def verify_by_votes(
    classifier: Classifier, shard: Shard, samples: Indices, points: Tensor, rows: int
) -> tuple[Tensor, NDArray[np.int64]]:
    """Like `verify`. Each point moves along its ray to where the vote turns, and is tested on new draws."""
    index, accepted = shard.index(samples), points.clone()
    predicted = torch.full_like(index, NO_CLASS)
    if not len(samples):
        return accepted, predicted.cpu().numpy()
    clean = shard.domain.origin(points, shard.clean[index])
    direction = shard.domain.offset(points, clean)

    def fooled(which: Tensor, tried: Tensor, draws: int) -> Tensor:
        return (margins_over_draws(classifier, shard, index[which], tried, draws, rows) < 0).sum(1)

    pending, scale = torch.arange(len(index), device=index.device), torch.ones_like(clean[:, :1])
    inside, outside = torch.zeros_like(scale), torch.full_like(scale, 4)
    for bisection in range(_BISECTIONS):
        count = fooled(pending, shard.domain.place(clean, scale * direction), _DRAWS_PER_BISECTION)
        enough = 2 * count[:, None] >= _DRAWS_PER_BISECTION
        inside, outside = inside.where(enough, scale), scale.where(enough, outside)
        scale = (inside + outside) / 2 if bisection else torch.where(enough, 0.7, 1.4)

    for stretch in _VOTE_STRETCHES:
        tried = shard.domain.place(clean[pending], ((outside + stretch) * direction)[pending])
        passed = fooled(pending, tried, FRESH_DRAWS) >= LEAST_FOOLED
        accepted[pending[passed]], pending = tried[passed], pending[~passed]
        if not len(pending):
            break
    inputs = shard.inputs_at(index, accepted)
    mean = torch.stack([classifier.true_logits(inputs, rows) for _ in range(8)]).mean(0)
    assert shard.goal is not None
    predicted = mean.scatter(1, shard.goal.labels[index], -torch.inf).argmax(1)
    predicted[pending] = NO_CLASS
    return accepted, predicted.cpu().numpy()


def verify(
    classifier: Classifier, shard: Shard, samples: Indices, points: Tensor, batch_rows: int, most: float = 1
) -> tuple[Tensor, NDArray[np.int64]]:
    """The points, moved outwards by up to the share `most`, and their classes: -1 where nothing helped.

    The search asked for the whole tolerance and this asks for half, so rounding alone fails no point.
    """
    if classifier.is_random:
        return verify_by_votes(classifier, shard, samples, points, batch_rows)
    index, domain = shard.index(samples), shard.domain
    ceiling = _SATURATED_MARGIN if classifier.adapter.kind == "probabilities" else torch.inf
    if classifier.mixed_precision is not None and len(samples):
        points = _drawn_in(classifier, shard, index, points, batch_rows)
    accepted, predicted = points.clone(), torch.full_like(index, NO_CLASS)
    pending = torch.arange(len(index), device=index.device)
    # A label or a tie shows no margin, so its point is moved a little outwards where that keeps it a success.
    lacks_margins = classifier.adapter.kind == "labels" or classifier.adapter.has_ties
    for stretch in (1e-4, *_STRETCHES) if lacks_margins else _STRETCHES:
        if not len(pending) or stretch > most:
            continue
        rows, tried = index[pending], points[pending]
        if stretch:
            tried = domain.stretched(tried, shard.clean[rows], stretch)
        exported, is_valid = shard.judged(rows, tried)
        logits = classifier.true_logits(exported, batch_rows)
        tolerance = (shard.tolerance[rows] / 2).clamp_max(ceiling)
        passed = is_success(shard.view_of(rows)(logits), shard.labels[rows], tolerance).view(-1)
        passed &= logits.isfinite().all(1) & exported.isfinite().all(1)  # a view may leave a logit out
        passed &= is_valid
        accepted[pending[passed]], predicted[pending[passed]] = tried[passed], logits.argmax(1)[passed]
        pending = pending[~passed]
    return accepted, predicted.cpu().numpy()


def _drawn_in(classifier: Classifier, shard: Shard, index: Tensor, points: Tensor, rows: int) -> Tensor:
    """Gives back the further margin that a lower precision needed, by bisection towards the clean input."""
    clean, tolerance = shard.clean[index], shard.tolerance[index]
    direction, scale = shard.domain.offset(points, clean), torch.ones_like(tolerance)
    for halving in range(1, _HALVINGS + 1):
        tried = shard.domain.place(clean, (scale - 0.5**halving) * direction)
        fools = margins_over_draws(classifier, shard, index, tried, 1, rows) < -tolerance
        points, scale = tried.where(fools, points), scale - 0.5**halving * fools
    return points


def survives_rounding(
    classifier: Classifier, shard: Shard, samples: Indices, inputs: Tensor, rows: int
) -> NDArray[np.bool_]:
    """Whether each input in 0..1 is still a success as an 8-bit image."""
    index = shard.index(samples)
    seen = shard.view_of(index)(classifier.true_logits((inputs * 255).round() / 255, rows))
    return is_success(seen, shard.labels[index]).view(-1).cpu().numpy()
