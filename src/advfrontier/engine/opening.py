"""Bringing a model and its data together, and checking them against each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from advfrontier.data.bounds import domain_facts
from advfrontier.data.labels import Classes, check_label_range
from advfrontier.data.opening import device_of, open_samples
from advfrontier.data.samples import InputsOfRun, Samples
from advfrontier.data.values import ValueCheck
from advfrontier.engine.goals import Labels, abstains_by_probability, goal_of
from advfrontier.engine.problem import CLEAN_ROWS, Origin, Problem, Terms, Wrapped
from advfrontier.errors import InputError, ModelError
from advfrontier.metrics.curves import wilson_interval
from advfrontier.models.checks import TRIAL_SAMPLES, Trial, examine
from advfrontier.models.classifier import Classifier
from advfrontier.models.feed import feed_for, keeps_units
from advfrontier.models.foreign import in_its_own_terms
from advfrontier.models.loading import leaves_a_gpu_idle, load_model
from advfrontier.models.model import Model, borrowed, random_state_kept, seed_models
from advfrontier.models.reading import Reading
from advfrontier.options import Options
from advfrontier.run import Run
from advfrontier.runs.draws import CLEAN_DRAWS
from advfrontier.runs.manifest import DataFacts
from advfrontier.threats.constrained import domain_of
from advfrontier.threats.domain import Domain


@contextmanager
def open_problem(source: object, data: object, limit: int | None, options: Options) -> Iterator[Problem]:
    """Inside, the model is set up for a search. Building it or reading a loader may draw at random."""
    if isinstance(source, Wrapped):
        with open_problem(source.source, data, limit, options) as bare:
            origin = replace(bare.origin, wraps=(*bare.origin.wraps, source.wrap))
            yield replace(source.wrap(bare), origin=origin)
        return
    with torch.inference_mode(False), random_state_kept():
        model = load_model(source, options, device_of(data))
        grey = model.input_shape[0] == 1 if model.crop and model.input_shape else None
        with ExitStack() as stack:
            samples = stack.enter_context(open_samples(data, limit, options, model.crop, grey))
            was_training, surrogate = stack.enter_context(borrowed(model)), None
            if options.surrogate is not None:
                surrogate = load_model(options.surrogate, options.for_surrogate(), model.device)
                stack.enter_context(borrowed(surrogate))
            notes = {
                "The model was in training mode, and was evaluated in evaluation mode.": was_training,
                f"The data has only {len(samples)} samples, so all were used.": len(samples) < (limit or 0),
                "The model ran on the CPU. To use the GPU, give --device cuda.": leaves_a_gpu_idle(
                    source, model, options
                ),
            }
            applying = [note for note, applies in notes.items() if applies]
            yield _bring_together(source, model, surrogate, samples, options, applying)


def _bring_together(
    source: object,
    model: Model,
    surrogate: Model | None,
    samples: Samples,
    options: Options,
    notes: list[str],
) -> Problem:
    run = samples.source.run if isinstance(samples.source, InputsOfRun) else None
    facts, domain_notes = (run.manifest.data.domain, []) if run else domain_facts(samples, options)
    check = ValueCheck(facts, samples.shape, samples.columns.features if samples.columns else ())
    check(first := samples.raw(range(TRIAL_SAMPLES)), 0)

    declared = samples.schema.class_indices if samples.schema else {}
    names = Classes(run.manifest.classes) if run else Classes.of(samples.labels, declared, model.class_names)
    labels = (
        None
        if samples.labels is None
        else (Classes() if run else names).indices(samples.labels[: len(samples)])
    )
    by_probability = bool(run.manifest.data.goal.abstain_below) if run else abstains_by_probability(options)
    highest = max([*names.places.values(), *declared.values(), 0 if labels is None else int(labels.max())])
    excerpt = replace(samples, source=first, count=len(first), labels=None)
    terms = Terms(excerpt, facts, names, highest, by_probability)
    classifier, trial, domain = examined(model, surrogate, terms, options)
    reading = classifier.reading
    if labels is None:
        labels = _own_labels(classifier, samples)
    elif names.is_guessed and reading.kind != "labels":
        notes.append(_numbering_note(list(names.places), trial.classes))
    classes = reading.known_labels if reading.kind == "labels" else trial.classes
    check_label_range(labels, classes)

    goal, targets = (
        (run.manifest.data.goal, _targets_of(run))
        if run
        else goal_of(options, labels, names, classes, trial.classes)
    )
    if classifier.reading.kind == "labels" and (goal.top_k > 1 or goal.abstain_below):
        raise InputError(
            "The model gives labels alone, which have no order or confidence. Make it return scores."
        )
    digest = samples.check_and_hash(check, labels)
    data = DataFacts(sha256=digest, samples=len(samples), shape=samples.shape, domain=facts, goal=goal)
    problem = Problem(
        classifier,
        trial,
        samples,
        names,
        labels,
        targets,
        data,
        domain,
        (*notes, *samples.notes, *domain_notes),
        Origin(source, model, surrogate, options, terms, data),
    )
    if options.expect_accuracy is not None:
        _check_accuracy(problem, options.expect_accuracy)
    return problem


def examined(
    model: Model, surrogate: Model | None, terms: Terms, options: Options
) -> tuple[Classifier, Trial, Domain]:
    samples = terms.first
    if model.for_table is not None:
        model = model.for_table(model, samples.columns, terms.by_probability, _table_points(terms, options))
    classifier = _classifier_for(model, samples, options, terms.names)
    classifier.reading.known_labels = max(len(model.class_names), terms.highest_label + 1)
    domain = domain_of(terms.domain, samples.shape, device := classifier.model.device)
    first = torch.from_numpy(samples.flat(range(TRIAL_SAMPLES))).to(device)
    return classifier, examine(classifier, first, domain, options, surrogate), domain


def _table_points(terms: Terms, options: Options) -> Tensor:
    """The first samples, and points ever further from them, as an estimator is given them."""
    samples, cpu = terms.first, torch.device("cpu")
    domain = domain_of(terms.domain, samples.shape, cpu)
    clean = torch.from_numpy(samples.flat(range(TRIAL_SAMPLES)))
    box, rng = domain.box(clean), np.random.default_rng(0)
    points = []
    for reach in (0, 0.01, 0.1, 0.2, 0.4, 0.7, 1, 1):
        shares = torch.from_numpy(rng.random(tuple(clean.shape), np.float32))
        points.append(
            domain.place(clean, reach * box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), shares))
        )
    batch = feed_for(samples.shape, None, options, cpu)(torch.cat(points).view(-1, *samples.shape))
    return batch.double() if samples.raw(range(1)).dtype == np.float64 else batch


def _classifier_for(model: Model, samples: Samples, options: Options, names: Classes) -> Classifier:
    feed = feed_for(samples.shape, model.input_shape, options, model.device)
    batch = torch.from_numpy(samples.flat(range(2))).to(model.device).view(-1, *samples.shape)
    doubles = samples.raw(range(1)).dtype == np.float64
    reading = Reading(None if options.output is None else str(options.output))
    model = in_its_own_terms(model, feed(batch), names.places, doubles)  # which may return it to the CPU
    feed = feed_for(samples.shape, model.input_shape, options, model.device)
    if model.check_inputs is not None and not keeps_units(options):
        first = torch.from_numpy(samples.flat(range(TRIAL_SAMPLES))).to(model.device)
        model.check_inputs(feed(first.view(-1, *samples.shape)))
    return Classifier(model, samples.shape, feed, reading)


def _own_labels(classifier: Classifier, samples: Samples) -> Labels:
    device, reading = classifier.model.device, classifier.reading
    draws = range(CLEAN_DRAWS if classifier.is_random else 1)
    seed_models(0)

    def commonest(points: Tensor) -> Tensor:
        return torch.stack([classifier.true_logits(points, CLEAN_ROWS).argmax(1) for _ in draws]).mode(0)[0]

    parts = (torch.from_numpy(samples.flat(rows)).to(device) for rows in samples.parts())
    labels = np.concatenate([commonest(points).cpu().numpy() for points in parts])
    if reading.kind == "labels" and labels.max() >= reading.known_labels:
        raise InputError(
            "The model gives labels beyond those of the first samples. List its classes in a schema."
        )
    return labels


def _numbering_note(names: list[str], classes: int) -> str:
    listed = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
    if len(names) != classes:
        raise InputError(
            f"The labels are {len(names)} names ({listed}), but the model has {classes} outputs. Give class "
            "indices, or list the classes in a schema."
        )
    return f"The classes were numbered in sorted order: {listed}."


def _targets_of(run: Run) -> Labels | None:
    parts = [part for part in run.stored(None, "target") if part is not None]
    return np.concatenate(parts) if parts else None


def _check_accuracy(problem: Problem, expected: float) -> None:
    if not isinstance(expected, int | float) or not 0 <= expected <= 1:
        raise InputError(f"The expected accuracy is {expected!r}. Give a share from 0 to 1, such as 0.95.")
    count = len(problem.samples)
    try:
        correct = problem.correct_among(count)
    except ModelError as error:
        raise InputError(f"The model fails on the clean samples. {error}") from error
    low, high = wilson_interval(correct, count, 0.999)
    if not low - 1e-9 <= expected <= high + 1e-9:
        raise InputError(
            f"Clean accuracy is {correct / count:.1%} on {count} samples, but {expected:.1%} was expected. "
            "Check the weights, the labels, and that the inputs are normalised exactly once."
        )
