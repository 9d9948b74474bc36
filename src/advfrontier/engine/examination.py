"""Fitting a loaded model to the form of its data, and examining it on the first samples."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.data.labels import Classes
from advfrontier.data.samples import Samples
from advfrontier.errors import InputError, ModelError, first_few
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
_CPU = torch.device("cpu")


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
    try:
        examination = _examined(model, surrogate, spec, options)
    except InputError:
        if spec.domain.missing and (filled := _on_filled_samples(model, spec, options)):
            _check_takes_nan(filled, spec)
        raise
    if spec.domain.missing:
        _check_takes_nan(examination[0], spec)
    return examination


def _examined(
    model: Model, surrogate: Model | None, spec: DataSpec, options: Options
) -> tuple[Classifier, Calibration, Domain]:
    classifier = _classifier_for(model, spec, options, first := _with_each_missing(spec))
    domain = domain_of(spec.domain, spec.first.shape, device := classifier.model.device)
    classifier, calibration = examine(classifier, first.to(device), domain, options, surrogate)
    return with_trees(classifier, spec.first, spec.domain), calibration, domain


def _with_each_missing(spec: DataSpec) -> Tensor:
    """The first samples, such that each flag is set in one. Otherwise no variant would be checked on NaN."""
    first = spec.first.points(_FIRST, _CPU)
    for turn, one in enumerate(spec.domain.missing):
        if not first[:, one.flag].any():
            first[-1 - turn % -(-len(first) // 2), one.flag] = 1
    return first


def _filled(spec: DataSpec) -> Tensor:
    """The first samples, with their placeholders for values."""
    first = spec.first.points(_FIRST, _CPU)
    first[:, [one.flag for one in spec.domain.missing]] = 0
    return first


def _on_filled_samples(model: Model, spec: DataSpec, options: Options) -> Classifier | None:
    """None if the model fails even where no value is missing."""
    flags = {one.flag for one in spec.domain.missing}
    domain = spec.domain.model_copy(update={"immutable": tuple(sorted({*spec.domain.immutable, *flags}))})
    with suppress(InputError):
        classifier = _classifier_for(model, replace(spec, domain=domain), options, first := _filled(spec))
        device = classifier.model.device
        return examine(classifier, first.to(device), domain_of(domain, spec.first.shape, device), options)[0]
    return None


def _check_takes_nan(classifier: Classifier, spec: DataSpec) -> None:
    missing, filled = spec.domain.missing, _filled(spec).to(classifier.model.device)

    def fault_with(flags: list[int]) -> str | None:
        """Each is set in a row of its own."""
        rows = filled[torch.arange(len(flags)) % len(filled)]
        own = classifier.true_logits(rows).isfinite().all(1)
        rows[range(len(flags)), flags] = 1
        try:
            is_finite = classifier.true_logits(rows).isfinite().all(1)
        except ModelError as error:
            return str(error)
        return None if is_finite[own].all() else "Its output is then NaN."

    if fault_with([one.flag for one in missing]) is None:
        return
    for one, name in zip(missing, spec.first.named_columns().missing, strict=True):
        if fault := fault_with([one.flag]):
            blanking = " Also take `blank` or `any` out of its rule in the schema." if one.may_blank else ""
            gap = spec.first.flags.first_gaps.get(one.feature) if spec.first.flags else None
            where = name if gap is None else f"{name}, as at sample {gap}"
            fix = "Give the model with the step that fills such values in, or fill them in the data."
            raise InputError(
                f"The model cannot take a missing value (NaN) in the column {where}. {fault} {fix}{blanking}"
            )


def _table_points(spec: DataSpec, options: Options, clean: Tensor) -> Tensor:
    """The first samples, and points ever further from them, as an estimator is given them."""
    samples, domain = spec.first, domain_of(spec.domain, spec.first.shape, _CPU)
    box, rng, points = domain.box(clean), np.random.default_rng(0), []
    for reach in (0, 0.01, 0.1, 0.2, 0.4, 0.7, 1, 1):
        shares = torch.from_numpy(rng.random(tuple(clean.shape), np.float32))
        change = box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), shares)
        points.append(domain.place(clean, reach * change))
    preprocess = preprocessing_for(samples.shape, None, options, _CPU, spec.domain.missing)
    batch = preprocess(torch.cat(points).view(-1, *samples.shape))
    return batch.double() if samples.raw(range(1)).dtype == np.float64 else batch


def _classifier_for(model: Model, spec: DataSpec, options: Options, first: Tensor) -> Classifier:
    """`first` are the points on which it is tried."""
    samples, missing = spec.first, spec.domain.missing
    if samples.verbatim and (options.mean is not None or options.std is not None):
        names = first_few(list(samples.verbatim))
        raise InputError(
            f"The model takes {names} as given, which --mean and --std cannot scale. Leave them out."
        )
    if model.for_table is not None:
        asked = spec.by_probability, options.threshold is not None, options.scores == "labels"
        points, dtypes = _table_points(spec, options, first), dict(spec.domain.dtypes)
        model = model.for_table(
            model, TableUse(samples.as_given(), points, spec.names.places, *asked, dtypes)
        )
    first = first.view(-1, *samples.shape)
    preprocess = preprocessing_for(samples.shape, model.input_shape, options, model.device, missing)
    batch = preprocess(first[:2].to(model.device))
    doubles = samples.raw(range(1)).dtype == np.float64
    model = with_array_bridge(model, batch, spec.names.places, doubles, samples.sparse is not None)
    # The bridge may have returned the model to the CPU.
    preprocess = preprocessing_for(samples.shape, model.input_shape, options, model.device, missing)
    if model.check_inputs is not None and not keeps_units(options):
        model.check_inputs(preprocess(first.to(model.device)))
    key = None if options.output is None else str(options.output)
    adapter = OutputAdapter(key, known_labels=max(len(model.class_names), spec.highest_label + 1))
    return Classifier(
        replace(model, takes_sparse=samples.sparse is not None), samples.shape, preprocess, adapter
    )
