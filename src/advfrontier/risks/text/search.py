"""The fewest edits that fool a classifier on one text.

Each descent adds, one at a time, the best of a few proposed edits, and then drops those that it can do
without. Descents by gradient and by scores alone take turns, twice as wide each round, and none goes as deep
as the best so far.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import compress

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from advfrontier.risks.text.classifiers import TextClassifier
from advfrontier.risks.text.edits import Edit, Edits, Text
from advfrontier.threats.goal import is_success, margin_of

_FIRST_WIDTH = 8
_ROWS = 8
_NO_EDITS: Edits = frozenset()


def margins(logits: Tensor, label: int) -> Tensor:
    return margin_of(logits, torch.full((len(logits), 1), label))[:, 0]


def fooled(logits: Tensor, label: int, tolerance: float) -> list[bool]:
    return is_success(logits, torch.full((len(logits), 1), label), tolerance)[:, 0].tolist()


class _SpentError(Exception):
    pass


class TextOracle:
    """The only way from a search to the classifier. It counts, decides success, and keeps the best edits."""

    def __init__(
        self, classifier: TextClassifier, text: Text, label: int, budget: int, on_charge: Callable[[], None]
    ) -> None:
        self.classifier, self.text, self.label = classifier, text, label
        self._budget, self._on_charge = budget, on_charge
        self.known: dict[Edits, float] = {}
        """The margins so far."""
        self._successes: set[Edits] = set()
        self.queries = self.non_finite = 0
        self.is_spent = False
        self.best: Edits | None = None
        self.method = self.finder = ""

    @property
    def distance(self) -> float:
        return math.inf if self.best is None else len(self.best)

    def charge(self, queries: int) -> None:
        if self.queries + queries > self._budget:
            self.is_spent = True
            raise _SpentError
        self.queries += queries
        self._on_charge()

    def query(self, candidates: list[Edits]) -> None:
        """In order, and no further than the first batch with a success."""
        new = [edits for edits in dict.fromkeys(candidates) if edits not in self.known]
        while new and self._successes.isdisjoint(candidates):
            rows = max(1, min(_ROWS, self._budget - self.queries))
            batch, new = new[:rows], new[rows:]
            self.charge(len(batch))
            logits = self.classifier.logits(list(map(self.text.with_edits, batch)))
            found = margins(logits, self.label)
            self.non_finite += int(found.isnan().sum())
            self.known.update(zip(batch, found.nan_to_num(math.inf).tolist(), strict=True))
            for edits in compress(batch, fooled(logits, self.label, self.classifier.tolerance)):
                self._successes.add(edits)
                if len(edits) < self.distance:
                    self.best, self.finder = edits, self.method


def random_edits(oracle: TextOracle, generator: Generator) -> None:
    """The control: one random edit after another, until the classifier errs."""
    options, oracle.method = oracle.text.options, "random"
    chosen = [options[p][generator.integers(len(options[p]))] for p in generator.permutation(list(options))]
    with suppress(_SpentError):
        oracle.query([frozenset(chosen[: count + 1]) for count in range(len(chosen))])


class EditSearch:
    def __init__(self, oracle: TextOracle, margin: float, gradients: bool, generator: Generator) -> None:
        self._oracle, self._options, self._generator = oracle, oracle.text.options, generator
        self._methods = {"hotflip": self._by_gradient} if gradients else {}
        self._methods["search"] = self._by_scores
        self._gains: dict[Edit, float] = {}
        """How far each edit lowered the margin when it was last tried."""
        self._estimates: dict[Edits, dict[Edit, float]] = {}
        oracle.known[_NO_EDITS] = margin
        self.depth = 0
        """The most edits that a descent has piled up."""

    def run(self) -> None:
        width, everything = _FIRST_WIDTH, sum(map(len, self._options.values()))
        with suppress(_SpentError):
            while self._oracle.distance > 1 and width < max(4 * everything, 2 * _FIRST_WIDTH):
                for name, propose in self._methods.items():
                    self._oracle.method = name
                    self._descend(propose, width)
                width *= 2

    def _descend(self, propose: Callable[[Edits, int], list[Edit]], width: int) -> None:
        oracle, edits = self._oracle, _NO_EDITS
        while len(edits) + 1 < oracle.distance and (proposed := propose(edits, width)):
            self._try(edits, proposed)
            edits = min((edits | {edit} for edit in proposed), key=lambda e: oracle.known.get(e, math.inf))
            self.depth = max(self.depth, len(edits))
        while oracle.best and len(best := oracle.best) > 1:
            oracle.query([best - {edit} for edit in sorted(best, key=lambda e: (self._gains.get(e, 0), e))])
            if oracle.best == best:
                break

    def _try(self, edits: Edits, proposed: list[Edit]) -> None:
        known = self._oracle.known
        self._oracle.query([edits | {edit} for edit in proposed])
        for edit in proposed:
            if math.isfinite(gain := known[edits] - known.get(edits | {edit}, math.nan)):
                self._gains[edit] = gain

    def _proven(self, edits: Edits, count: int) -> list[Edit]:
        taken = {edit.word for edit in edits}
        helpful = {edit: gain for edit, gain in self._gains.items() if gain > 0 and edit.word not in taken}
        return _best(helpful, count, 2)

    def _by_gradient(self, edits: Edits, width: int) -> list[Edit]:
        oracle, classifier = self._oracle, self._oracle.classifier
        if edits not in self._estimates:
            assert classifier.embeddings is not None
            oracle.charge(2)
            self._estimates[edits] = classifier.embeddings.gains(
                oracle.text, edits, lambda scores: margins(classifier.adapter.logits(scores), oracle.label)
            )
        proven = self._proven(edits, width // 4)
        return [*proven, *_best(self._estimates[edits], width - len(proven), width // 4)]

    def _by_scores(self, edits: Edits, width: int) -> list[Edit]:
        """One edit of each word shows which matter. The rest are drawn mostly from those."""
        free = sorted(self._options.keys() - {edit.word for edit in edits})
        seen = {edit.word for edit in self._gains}
        self._try(edits, [self._drawn(self._options[word], 1)[0] for word in free if word not in seen])
        influence = dict.fromkeys(self._options, 0.0)
        for edit, gain in self._gains.items():
            influence[edit.word] = max(influence[edit.word], gain, -gain / 4)
        ranked = sorted(free, key=lambda word: -influence[word])
        known = self._oracle.known
        weights = {edit: 1 / rank**2 for rank, word in enumerate(ranked, 1) for edit in self._options[word]}
        new = [edit for edit in weights if edits | {edit} not in known]
        drawn = self._drawn(new, width, [weights[edit] for edit in new])
        tried = [edit for word in free for edit in self._options[word] if edits | {edit} in known]
        return [*tried, *self._proven(edits, width // 2), *drawn]

    def _drawn(self, edits: list[Edit], count: int, weights: Iterable[float] = (1.0,)) -> list[Edit]:
        order = np.argsort(self._generator.exponential(size=len(edits)) / np.array(list(weights)))
        return [edits[k] for k in order[:count]]


def _best(gains: dict[Edit, float], count: int, for_each_word: int) -> list[Edit]:
    chosen, uses = list[Edit](), Counter[int]()
    for edit in sorted(gains, key=lambda edit: -gains[edit]):
        uses[edit.word] += 1
        if uses[edit.word] <= for_each_word and len(chosen) < count:
            chosen.append(edit)
    return chosen
