"""From a classifier to its trees, checked against its own answers."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier.data.samples import Samples
from advfrontier.errors import describe
from advfrontier.models.classifier import Classifier, PassCounter
from advfrontier.models.trees.cells import TreeModel, in_cells
from advfrontier.models.trees.ensemble import Trees
from advfrontier.models.trees.space import Space
from advfrontier.models.trees.splits import Floats, Splits, UnreadableError, cut_where, with_two_classes
from advfrontier.runs.domain_spec import DomainSpec

_LEAST_ROWS, _MOST_ROWS, _LEAVES = 256, 2048, 100_000
"""The check has as many rows as reach that many leaves, within those limits."""
_LINK_ROUNDING = 1e-6


def with_trees(classifier: Classifier, samples: Samples, domain: DomainSpec) -> Classifier:
    """With `trees` or `why_no_trees`, if it is a tree ensemble."""
    if (read := classifier.model.read_trees) is None:
        return classifier
    space = Space(samples, domain, classifier.preprocessing, classifier.takes_exactly(samples.raw(range(1))))
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if (model := read(space.batch_of(space.clean))) is None:
                return classifier
            return replace(classifier, trees=_checked_trees(classifier, model, space))
    except UnreadableError as error:
        return replace(classifier, why_no_trees=str(error))
    except Exception as error:  # a step may refuse a value, and another release may keep its trees otherwise
        return replace(classifier, why_no_trees=f"Reading the trees raised {describe(error)}.")


def _checked_trees(classifier: Classifier, model: TreeModel, space: Space) -> Trees:
    if classifier.is_random:
        raise UnreadableError("The model's answers are random.")
    if classifier.preprocessing.axes is not None:
        raise UnreadableError("The model takes its channels in another order than the data has them.")
    if classifier.adapter.kind == "labels":
        raise UnreadableError("The model's output is read as labels, and not as the scores of its trees.")
    cut = _cut(model.splits, classifier.adapter.threshold)
    trees, sides = in_cells(model, space)
    if not (np.isfinite(trees.values).all() and np.isfinite(trees.base).all()):
        raise UnreadableError("Some leaves of the trees are not finite.")
    points = _points_to_check(trees, sides, space)
    scores, rounding = trees.scores(space.with_nan(points)), _rounding(trees)
    own = np.asarray(model.splits.own_scores(model.stage.of(space.batch_of(points))))
    _check_scores(scores, with_two_classes(own.reshape(len(points), -1)), rounding)
    shift = cut * (np.arange(len(trees.base)) == 1)
    _check_decisions(classifier, model.splits, points, scores, shift, rounding)
    return replace(trees, base=trees.base - shift)


def _cut(splits: Splits, threshold: float | None) -> float:
    if threshold is None:
        return splits.cut
    if (link := splits.link) is None:
        raise UnreadableError(
            "The probability that --threshold is compared with is no function of one margin."
        )
    return cut_where(lambda lead: link(lead) > threshold, splits)


def _points_to_check(trees: Trees, sides: list[NDArray[Any]], space: Space) -> NDArray[Any]:
    """The samples; points beside an edge in every variable at once; and mixtures of those and others."""
    rng = np.random.default_rng(0)
    rows = int(np.clip(_LEAVES // max(len(trees.roots), 1), _LEAST_ROWS, _MOST_ROWS))
    random, at_edges = space.random_rows(rows, rng), space.random_rows(rows, rng)
    for variable, values in zip(trees.variables, sides, strict=True):
        if len(values):
            space.put(at_edges, variable.features, rng.permutation(np.resize(rng.permutation(values), rows)))
    # The trees are deepest where the data is, and a point far from it does not reach those nodes.
    clean = space.clean[np.arange(rows) % len(space.clean)]
    owners = np.array([space.group_of(k)[0] for k in range(space.width)])
    owners[list(space.flags.values())] = list(space.flags)
    draws = rng.random((rows, space.width))[:, owners]
    share = np.linspace(0.1, 2, rows)[:, None]
    return np.vstack([space.clean, np.where(draws < share, at_edges, np.where(draws < 0.9, clean, random))])


def _rounding(trees: Trees) -> float:
    """How far two sums of the same leaves may differ. Each tree's nodes follow those of the one before."""
    sizes = np.abs(trees.values).max(1, initial=0)
    total = np.maximum.reduceat(sizes, trees.roots).sum() + np.abs(trees.base).max() + 1
    return float(4 * np.finfo(trees.precision).eps * np.sqrt(len(trees.roots) + 4) * total)


def _check_scores(scores: Floats, own: Floats, rounding: float) -> None:
    gap = np.abs((scores - scores[:, :1]) - (own - own[:, :1])).max() if own.shape == scores.shape else np.inf
    if not gap <= rounding:
        raise UnreadableError(
            f"The trees as they were read differ from the model's own scores, by {gap:.3g}."
        )


def _check_decisions(
    classifier: Classifier,
    splits: Splits,
    points: NDArray[Any],
    scores: Floats,
    shift: Floats,
    rounding: float,
) -> None:
    with torch.no_grad():
        output = replace(classifier, counter=PassCounter()).scores(
            torch.from_numpy(points), classifier.model.original
        )
    # The adapter refuses a score outside 0..1 if it has guessed that one is a probability.
    adapter = replace(classifier.adapter, kind="logits") if output.shape[1] == 1 else classifier.adapter
    logits, shifted = adapter.logits(output).numpy(), scores - shift
    if logits.shape != scores.shape:
        raise UnreadableError(f"The trees have {scores.shape[1]} classes, and the model {logits.shape[1]}.")
    behind = shifted.max(1) - shifted[np.arange(len(points)), logits.argmax(1)]
    if (behind > rounding).any():
        raise UnreadableError("The trees as they were read give other classes than the model's own predict.")
    if classifier.adapter.threshold is not None and splits.link is not None:
        lead, own = scores[:, 1] - scores[:, 0], output[:, -1].numpy()
        slack = _LINK_ROUNDING * np.maximum(np.abs(own), 1)
        if (
            (own < splits.link(lead - rounding) - slack) | (own > splits.link(lead + rounding) + slack)
        ).any():
            raise UnreadableError(
                "The model's output is not the function of its trees that its objective names."
            )
