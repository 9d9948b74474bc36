"""The fewest edits that fool a classifier on one text.

Each descent adds, one at a time, the best of a few proposed edits, and then drops those that it can do
without. Descents by gradient and by scores alone take turns, twice as wide each round, and none goes as deep
as the best so far.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from advfrontier.risks.text.classifiers import TextClassifier
from advfrontier.risks.text.edits import Edit, Edits, Text

_FIRST_WIDTH = 8
_ROWS = 8
_NO_EDITS: Edits = frozenset()


def margins(logits: Tensor, label: int) -> Tensor:
    """The label's lead over the best other class."""
    return logits[:, label] - logits.index_fill(1, torch.tensor(label), -torch.inf).amax(1)


class _SpentError(Exception):
    pass


class Judge:
    """The only way from a search to the classifier. It counts, decides success, and keeps the best edits."""

    def __init__(
        self, classifier: TextClassifier, text: Text, label: int, budget: int, on_charge: Callable[[], None]
    ) -> None:
        self.classifier, self.text, self.label = classifier, text, label
        self._budget, self._on_charge = budget, on_charge
        self.known: dict[Edits, float] = {}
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

    def fools(self, edits: Edits) -> bool:
        return self.known.get(edits, math.inf) < -self.classifier.tolerance

    def look(self, candidates: list[Edits]) -> None:
        """In order, and no further than the first batch with a success."""
        new = [edits for edits in dict.fromkeys(candidates) if edits not in self.known]
        while new and not any(map(self.fools, candidates)):
            rows = max(1, min(_ROWS, self._budget - self.queries))
            batch, new = new[:rows], new[rows:]
            self.charge(len(batch))
            logits = self.classifier.logits(list(map(self.text.with_edits, batch)))
            finite = logits.isfinite().all(1)
            self.non_finite += int((~finite).sum())
            leads = margins(logits, self.label).where(finite, torch.inf)
            self.known.update(zip(batch, leads.tolist(), strict=True))
            for edits in filter(self.fools, batch):
                if len(edits) < self.distance:
                    self.best, self.finder = edits, self.method


def random_edits(judge: Judge, generator: np.random.Generator) -> None:
    """The control: one random edit after another, until the classifier errs."""
    options, judge.method = judge.text.options, "random"
    chosen = [options[p][generator.integers(len(options[p]))] for p in generator.permutation(list(options))]
    with suppress(_SpentError):
        judge.look([frozenset(chosen[: count + 1]) for count in range(len(chosen))])


class Search:
    def __init__(self, judge: Judge, margin: float, gradients: bool, generator: np.random.Generator) -> None:
        self._judge, self._options, self._generator = judge, judge.text.options, generator
        self._methods = {"hotflip": self._by_gradient} if gradients else {}
        self._methods["search"] = self._by_scores
        self._gains: dict[Edit, float] = {}
        """How far each edit lowered the margin when it was last tried."""
        self._estimates: dict[Edits, dict[Edit, float]] = {}
        judge.known[_NO_EDITS] = margin
        self.depth = 0
        """The most edits that a descent has piled up."""

    def run(self) -> None:
        width, everything = _FIRST_WIDTH, sum(map(len, self._options.values()))
        with suppress(_SpentError):
            while self._judge.distance > 1 and width < max(4 * everything, 2 * _FIRST_WIDTH):
                for name, propose in self._methods.items():
                    self._judge.method = name
                    self._descend(propose, width)
                width *= 2

    def _descend(self, propose: Callable[[Edits, int], list[Edit]], width: int) -> None:
        judge, edits = self._judge, _NO_EDITS
        while len(edits) + 1 < judge.distance and (proposed := propose(edits, width)):
            self._try(edits, proposed)
            edits = min((edits | {edit} for edit in proposed), key=lambda e: judge.known.get(e, math.inf))
            self.depth = max(self.depth, len(edits))
        while judge.best and len(best := judge.best) > 1:
            judge.look([best - {edit} for edit in sorted(best, key=lambda e: (self._gains.get(e, 0), e))])
            if judge.best == best:
                break

    def _try(self, edits: Edits, proposed: list[Edit]) -> None:
        known = self._judge.known
        self._judge.look([edits | {edit} for edit in proposed])
        for edit in proposed:
            if math.isfinite(gain := known[edits] - known.get(edits | {edit}, math.nan)):
                self._gains[edit] = gain

    def _proven(self, edits: Edits, count: int) -> list[Edit]:
        taken = {edit.word for edit in edits}
        return _best(
            {e: gain for e, gain in self._gains.items() if gain > 0 and e.word not in taken}, count, 2
        )

    def _by_gradient(self, edits: Edits, width: int) -> list[Edit]:
        judge, classifier = self._judge, self._judge.classifier
        if edits not in self._estimates:
            assert classifier.embeddings is not None
            judge.charge(2)
            self._estimates[edits] = classifier.embeddings.gains(
                judge.text, edits, lambda scores: margins(classifier.adapter.logits(scores), judge.label)
            )
        proven = self._proven(edits, width // 4)
        return [*proven, *_best(self._estimates[edits], width - len(proven), width // 4)]

    def _by_scores(self, edits: Edits, width: int) -> list[Edit]:
        """One edit of each word shows which matter. The rest are drawn mostly from those."""
        free = sorted(self._options.keys() - {edit.word for edit in edits})
        probed = {edit.word for edit in self._gains}
        probes = [self._drawn(self._options[word], 1)[0] for word in free if word not in probed]
        self._try(edits, probes)
        sway = dict.fromkeys(self._options, 0.0)
        for edit, gain in self._gains.items():
            sway[edit.word] = max(sway[edit.word], gain, -gain / 4)
        ranked = sorted(free, key=lambda word: -sway[word])
        pool = [(edit, 1 / rank**2) for rank, word in enumerate(ranked, 1) for edit in self._options[word]]
        pool = [(edit, weight) for edit, weight in pool if edits | {edit} not in self._judge.known]
        drawn = self._drawn([edit for edit, _ in pool], width, [weight for _, weight in pool])
        tried = [edit for word in free for edit in self._options[word] if edits | {edit} in self._judge.known]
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
