"""The samples of an audit: their classes, and the weights by which repeats count once."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from advfrontier.engine.goals import Labels
from advfrontier.engine.problem import Problem
from advfrontier.errors import unknown_choice
from advfrontier.metrics.curves import Floats
from advfrontier.metrics.statistics import class_mean
from advfrontier.reporting.export import class_names
from advfrontier.runs.audit import ClassResult
from advfrontier.runs.manifest import class_name
from advfrontier.runs.risks import Estimate

Flags = NDArray[np.bool_]

_FEW_CLASSES = 20


@dataclass(frozen=True)
class CountedSamples:
    """The samples that have the same input share a weight of 1. An audit's figures are weighted so."""

    weights: Floats
    labels: Labels
    names: tuple[str, ...]
    """Of all the model's classes."""
    in_data: Labels
    """By class, the rows of all the data, audited or not. Of the samples, if the other labels are unknown."""
    attacked: str | None = None
    """The name of their class, if the samples were chosen for it."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        samples = problem.samples
        inputs = [
            hashlib.sha256(values.data).digest()
            for rows in samples.parts()
            for values in samples.flat(rows) + 0.0  # -0.0 becomes 0.0
        ]
        copies = Counter(inputs)
        classes = problem.classifier.adapter.classes_among(problem.calibration.classes)
        names = tuple(map(str, class_names(range(classes), problem.names.places)))
        known = samples.class_counts(problem.names) or Counter(problem.labels.tolist())
        in_data = np.array([known.get(label, 0) for label in range(classes)], np.int64)
        chosen = problem.data.attack_class
        attacked = None if chosen is None else class_name(chosen.index, problem.names.places)
        return cls(np.array([1 / copies[one] for one in inputs]), problem.labels, names, in_data, attacked)

    def place_of(self, name: str) -> int:
        """Of a class that is given by its name, or else by its index."""
        places = {str(k): k for k in range(len(self.names))} | {one: k for k, one in enumerate(self.names)}
        name = name if name in places else {"false": "0", "true": "1"}.get(name.lower(), name)
        if name not in places:
            raise unknown_choice("class", name[:60], self.names[:30])
        return places[name]

    @property
    def distinct(self) -> int:
        return round(float(self.weights.sum()))

    def counts(self) -> Labels:
        return np.bincount(self.labels, minlength=len(self.names))

    def share(self, outcomes: Flags | Floats, among: Flags | bool = True) -> Estimate:
        """Outcomes between 0 and 1 vary less than coin tosses do, so the interval holds for them too."""
        return self._mean_over(np.zeros_like(self.labels), outcomes, among)

    def mean_over_classes(self, outcomes: Flags, among: Flags | bool = True) -> Estimate:
        return self._mean_over(self.labels, outcomes, among)

    def _mean_over(self, groups: Labels, outcomes: Flags | Floats, among: Flags | bool) -> Estimate:
        weights = self.weights * among
        return class_mean(np.bincount(groups, weights * outcomes), np.bincount(groups, weights))

    def could_be_attacked(self, label: int) -> bool:
        return self.attacked is None or label == self.labels[0]

    def results(
        self, correct: Flags, clean: "Clean", union: Flags, threats: Mapping[str, Flags]
    ) -> tuple[ClassResult, ...]:
        def result(label: int, count: int) -> ClassResult:
            own = self.labels == label
            counted, right = (self, correct) if count else clean
            among = counted.labels == label
            return ClassResult(
                name=self.names[label],
                in_data=int(self.in_data[label]),
                samples=int(among.sum()),
                recall=counted.share(right, among) if among.any() else None,
                robust=self.share(union, own) if count else None,
                by_threat={name: self.share(held, own).value for name, held in threats.items() if count},
            )

        counts = enumerate(self.counts().tolist())
        return tuple(result(*one) for one in counts if self.in_data[one[0]] or self.has_few_classes)

    @property
    def has_few_classes(self) -> bool:
        """Whether those that the data lacks are worth naming."""
        return len(self.names) <= _FEW_CLASSES


class Clean(NamedTuple):
    """What the clean figures are of: the attacked samples, or those of all classes if one is attacked."""

    samples: CountedSamples
    correct: Flags

    @property
    def accuracy(self) -> Estimate:
        return self.samples.share(self.correct)

    @property
    def mean_recall(self) -> Estimate:
        return self.samples.mean_over_classes(self.correct)

    def chance(self, top_k: int) -> float:
        """The mean recall of a constant answer."""
        return top_k / int(np.count_nonzero(self.samples.counts()))
