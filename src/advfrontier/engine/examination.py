"""Fitting a loaded model to the form of its data, and examining it on the first samples."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.data.labels import Classes
from advfrontier.data.samples import Samples
from advfrontier.models.checks import CALIBRATION_SAMPLES, Calibration, examine
from advfrontier.models.classifier import Classifier
from advfrontier.models.loaders.frameworks import with_array_bridge
from advfrontier.models.model import (
    Model,
    TableUse,
)
from advfrontier.models.outputs import OutputAdapter
from advfrontier.models.preprocessing import keeps_units, preprocessing_for
from advfrontier.models.trees.reading import with_trees
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.threats.domain import Domain, domain_of

_FIRST = range(CALIBRATION_SAMPLES)


@dataclass(frozen=True)
class DataSpec:
    """As much of the data as examining a model takes."""

    first: Samples
    domain: DomainSpec
    names: Classes
    highest_label: int
    by_probability: bool


def examined(
    model: Model, surrogate: Model | None, spec: DataSpec, options: Options
) -> tuple[Classifier, Calibration, Domain]:
    samples = spec.first
    if model.for_table is not None:
        asked = spec.by_probability, options.threshold is not None, options.scores == "labels"
        model = model.for_table(
            model,
            TableUse(
                samples, _table_points(spec, options), spec.names.places, *asked, dict(spec.domain.dtypes)
            ),
        )
    classifier = _classifier_for(model, spec, options)
    domain = domain_of(spec.domain, samples.shape, device := classifier.model.device)
    classifier, calibration = examine(classifier, samples.points(_FIRST, device), domain, options, surrogate)
    return with_trees(classifier, samples, spec.domain), calibration, domain


def _table_points(spec: DataSpec, options: Options) -> Tensor:
    """The first samples, and points ever further from them, as an estimator is given them."""
    samples, cpu = spec.first, torch.device("cpu")
    domain, clean = domain_of(spec.domain, samples.shape, cpu), samples.points(_FIRST, cpu)
    box, rng, points = domain.box(clean), np.random.default_rng(0), []
    for reach in (0, 0.01, 0.1, 0.2, 0.4, 0.7, 1, 1):
        shares = torch.from_numpy(rng.random(tuple(clean.shape), np.float32))
        change = box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), shares)
        points.append(domain.place(clean, reach * change))
    batch = preprocessing_for(samples.shape, None, options, cpu)(torch.cat(points).view(-1, *samples.shape))
    return batch.double() if samples.raw(range(1)).dtype == np.float64 else batch


def _classifier_for(model: Model, spec: DataSpec, options: Options) -> Classifier:
    samples = spec.first
    preprocess = preprocessing_for(samples.shape, model.input_shape, options, model.device)
    batch = preprocess(samples.points(range(2), model.device).view(-1, *samples.shape))
    doubles = samples.raw(range(1)).dtype == np.float64
    model = with_array_bridge(model, batch, spec.names.places, doubles, samples.sparse is not None)
    # The bridge may have returned the model to the CPU.
    preprocess = preprocessing_for(samples.shape, model.input_shape, options, model.device)
    if model.check_inputs is not None and not keeps_units(options):
        model.check_inputs(preprocess(samples.points(_FIRST, model.device).view(-1, *samples.shape)))
    key = None if options.output is None else str(options.output)
    adapter = OutputAdapter(key, known_labels=max(len(model.class_names), spec.highest_label + 1))
    return Classifier(
        replace(model, takes_sparse=samples.sparse is not None), samples.shape, preprocess, adapter
    )
