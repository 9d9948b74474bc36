"""The model under attack, and the sets of records that it is attacked on."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from advfrontier.config.problem import Options
from advfrontier.data.bounds import domain_spec
from advfrontier.data.labels import check_label_range
from advfrontier.data.opening import open_samples
from advfrontier.data.samples import Samples
from advfrontier.data.value_check import ValueCheck
from advfrontier.engine.problem import Problem, open_problem, open_samples_for
from advfrontier.errors import InputError
from advfrontier.models.model import seed_models
from advfrontier.risks import Conditions
from advfrontier.risks.models import Records, plain_goal
from advfrontier.risks.privacy import OfClassifier
from advfrontier.risks.report import RiskOutput
from advfrontier.runs.columns import Columns

MAX_VALUES = 1 << 30

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]

_ROWS = 64
_VALUES_AT_ONCE = 1 << 17
_DRAWS = 16
_LOWEST_LOGIT = -1e30


def read_rows(samples: Samples, limit: int | None, rng: np.random.Generator) -> tuple[NDArray[Any], Indices]:
    """Rows and their places. Files are often sorted by class, so the first rows would not do."""
    count = min(limit or len(samples), len(samples))
    if count * math.prod(samples.shape) > MAX_VALUES:
        raise InputError(f"{count:,} samples hold over {MAX_VALUES:,} values. Give a smaller --samples.")
    kept = rng.permutation(len(samples)) < count
    parts = [samples.raw(rows)[kept[rows.start : rows.stop]] for rows in samples.parts()]
    return np.concatenate(parts), np.flatnonzero(kept)


def in_columns(x: NDArray[Any], own: Columns, wanted: Columns, name: str) -> NDArray[Any]:
    """A second table may order its columns otherwise, or lack a category."""
    strange = set(own.names) ^ set(wanted.names) or set(own.features) - set(wanted.features)
    if strange:
        fix = "Give both the same columns, and list the categories in a schema."
        raise InputError(f"{name} and the other table differ in {min(strange)!r}. {fix}")
    placed = np.zeros((len(x), len(wanted.features)), x.dtype)
    placed[:, [wanted.feature_places[feature] for feature in own.features]] = x
    return placed


@dataclass(frozen=True)
class TargetModel:
    problem: Problem
    options: Options
    conditions: Conditions
    limit: int | None
    rng: np.random.Generator
    report: RiskOutput = field(default_factory=RiskOutput)

    @property
    def gives_labels(self) -> bool:
        return self.problem.classifier.adapter.kind == "labels"

    @property
    def classes(self) -> int:
        return self.problem.classifier.adapter.classes_among(self.problem.calibration.classes)

    def records(self) -> Records:
        """Those that the model was opened with."""
        x, places = read_rows(self.problem.samples, self.limit, self.rng)
        return Records(x, self.problem.labels[places])

    def read(self, data: str, labelled: bool = True) -> Records:
        """Another set. Without labels, each is 0."""
        model, first = self.problem.classifier.model, self.problem.samples
        options = self.options if labelled else replace(self.options, labels="model")
        grey = first.shape[0] == 1 if first.are_pictures else None
        with open_samples_for(model, data, None, options, grey) as samples:
            samples.check_are_plain("A privacy risk")
            features = samples.columns.features if samples.columns else ()
            check = ValueCheck(domain_spec(samples, options)[0], samples.shape, features)
            for rows in samples.parts():
                check(samples.raw(rows), rows.start)
            x, places = read_rows(samples, self.limit, self.rng)
        if samples.columns and first.columns:
            x = in_columns(x, samples.columns, first.columns, data)
        if x.shape[1:] != first.shape:
            cause = f"A sample of {data} has shape {x.shape[1:]}, but the other data's have {first.shape}"
            raise InputError(f"{cause}. Prepare both in the same way.")
        if samples.labels is None:
            blank = Records(x, np.zeros(len(x), np.int64))
            return Records(x, self.logits(blank).argmax(1)) if labelled else blank
        check_label_range(labels := self.problem.names.indices(samples.labels), self.classes)
        return Records(x, labels[places])

    def logits(self, records: Records, averaged: bool = True) -> Floats:
        """Of the unmodified model. An attacker can average a random model's noise away."""
        classifier, parts = self.problem.classifier, []
        draws = _DRAWS if averaged and classifier.is_random else 1
        rows = max(_ROWS, _VALUES_AT_ONCE // records.x[0].size) if len(classifier.shape) == 1 else _ROWS
        for start in range(0, len(records), rows):
            self.conditions.check_time()
            flat = records[start : start + rows].flat()
            points = torch.from_numpy(flat if classifier.takes_exactly(flat) else flat.astype(np.float32))
            passes = [classifier.true_logits(points.to(classifier.model.device), rows) for _ in range(draws)]
            parts.append(torch.stack(passes).cpu().double().mean(0).numpy()[:, : self.classes])
        logits: Floats = np.concatenate(parts).clip(_LOWEST_LOGIT)
        if count := np.count_nonzero(~np.isfinite(logits).all(1)):
            raise InputError(f"The model's output is NaN or infinite for {count} samples. Make it finite.")
        return logits

    def probabilities(self, records: Records, averaged: bool = True) -> Floats:
        logits = self.logits(records, averaged)
        return logits if self.gives_labels else softmax(logits, axis=1)


@contextmanager
def open_target(
    settings: OfClassifier, conditions: Conditions, data: str, *others: str, is_held_out: bool = True
) -> Iterator[TargetModel]:
    """`others` are the sets that will be read later. Inside, the global generators are seeded."""
    options = plain_goal(conditions.options)
    if not is_held_out:
        options = replace(options, expect_accuracy=None)
    if options.bounds is None and options.schema is None and _exceed_unit_range([data, *others], options):
        if settings.is_gated and (conditions.options.expect_accuracy is None or options.own_labels):
            raise InputError(
                "The inputs go beyond 0..1, and a model that is given the wrong scale leaks nothing. Scale "
                "them, or confirm the scale with --bounds LOW,HIGH, --bounds none, a schema, or "
                "--expect-accuracy on true labels."
            )
        options = replace(options, bounds="none")
    with open_problem(settings.model, data, None, options) as problem:
        problem.samples.check_are_plain("A privacy risk")
        seed_models(conditions.seed)
        rng = np.random.default_rng(conditions.seed)
        yield TargetModel(problem, options, conditions, settings.samples, rng)


def log_odds(logits: Floats, labels: np.ndarray) -> Floats:
    """Of the label. They rank as the loss does, and go on ranking where that has rounded to 0."""
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    odds = logits[is_label] - logsumexp(np.where(is_label, -np.inf, logits), axis=1)
    return np.asarray(odds.round(5))  # so that float32's error breaks no true tie


def _exceed_unit_range(sets: list[str], options: Options) -> bool:
    """These risks take records as they are, so without a gate floats need no declared bounds."""
    exceeds = False
    for data in sets:
        if Path(data).suffix.lower() not in (".npz", ".npy", ".safetensors"):
            return False
        with open_samples(data, None, replace(options, labels="model")) as samples:
            if samples.raw(range(1)).dtype == np.uint8:
                return False
            low, high = samples.extremes()
            exceeds |= bool(low.min() < 0 or high.max() > 1)
    return exceeds
