"""A model with its data and goal, checked against each other and ready for a search."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.allocator import long_lived
from advfrontier.config.problem import Options
from advfrontier.data.bounds import FoundDomain
from advfrontier.data.categories import domain_for
from advfrontier.data.drawing import Rows, fair_rows
from advfrontier.data.labels import Classes, check_label_range
from advfrontier.data.limits import broken_by_clean_rows
from advfrontier.data.opening import device_of, open_samples
from advfrontier.data.pass_through import warnings_on_frozen
from advfrontier.data.pixels import check_no_colour, cropped, in_other_channels
from advfrontier.data.samples import InputsOfRun, Samples, naming_rows
from advfrontier.data.value_check import ValueCheck
from advfrontier.engine.attack_class import (
    AllClasses,
    enough_of_the_class,
    index_of,
    places_of,
    places_of_starts,
)
from advfrontier.engine.examination import DataSpec, examined
from advfrontier.engine.goals import Labels, abstains_by_probability, goal_of
from advfrontier.engine.verification import majority_answers
from advfrontier.errors import InputError, ModelError
from advfrontier.metrics.statistics import contradicts
from advfrontier.models.batches import most_samples
from advfrontier.models.checks import CALIBRATION_SAMPLES, Calibration, examine
from advfrontier.models.classifier import Classifier
from advfrontier.models.detector import Detector
from advfrontier.models.identity import Identity, identify, samples_to_identify
from advfrontier.models.loading import leaves_a_gpu_idle, load_model
from advfrontier.models.model import (
    Model,
    columns_of,
    evaluation_mode,
    random_state_kept,
    seed_models,
)
from advfrontier.models.modes import notes_on_mode
from advfrontier.runs.manifest import (
    CLEAN_DRAWS,
    AttackClass,
    CleanCounts,
    DataMetadata,
    ModelMetadata,
    class_name,
)
from advfrontier.runs.run import Run
from advfrontier.runs.store import Arrays
from advfrontier.runs.table import NO_CLASS, as_float32
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal

CLEAN_ROWS = 16
_MOST_CLEAN_ROWS, _CLEAN_VALUES = 512, 1 << 16
_LEAST_DRAWS = 8
_DRAWN_IN_CLASS = (
    "The class's first rows differ from its others, so its samples were picked with a fixed seed."
)
_FIRST = range(CALIBRATION_SAMPLES)


@dataclass(frozen=True)
class Origin:
    """What a problem was made from, so that a worker can make it again."""

    source: object
    model: Model
    surrogate: Model | None
    options: Options
    spec: DataSpec
    data: DataMetadata
    wraps: tuple[Callable[["Problem"], "Problem"], ...] = ()


@dataclass(frozen=True)
class Problem:
    classifier: Classifier
    calibration: Calibration
    domain: Domain
    samples: Samples
    names: Classes
    labels: Labels
    targets: Labels | None
    data: DataMetadata
    notes: tuple[str, ...]
    origin: Origin
    passes: int = 0
    """Through the model, while it was examined."""
    facts: tuple[str, ...] = ()
    """What a reader should know of how it was understood. Unlike the `notes`, they ask for no action."""
    guessed: tuple[str, ...] = ()
    """The columns that may change, and whose range or categories were taken from the data."""
    all_classes: AllClasses | None = None
    """If the samples are those of one class."""

    def model_metadata(self, name: object = None, draws: int = 1) -> ModelMetadata:
        """`draws` is how many the search asks for, should the model be random."""
        model, calibration, variant = self.classifier.model, self.calibration, self.calibration.variant
        return ModelMetadata(
            name=str(name or model.name).encode(errors="replace").decode(),
            sha256=model.digest,
            classes=calibration.classes,
            signature=calibration.signature,
            tolerance=max(calibration.resolution * calibration.scale, 8 * calibration.rounding, 1e-30),
            repairs=variant.repairs if variant else (),
            fidelity=variant.fidelity if variant else None,
            has_steps=bool(variant and variant.has_steps),
            draws=max(draws, _LEAST_DRAWS) if self.classifier.is_random else 1,
        )

    def taking(self, places: Rows) -> "Problem":
        """With these of its samples, in this order. Its data keeps the hash of them all."""
        data = self.data.model_copy(update={"samples": len(places)})
        targets = None if self.targets is None else self.targets[places]
        samples = self.samples.taking(places)
        return replace(self, samples=samples, labels=self.labels[places], targets=targets, data=data)

    def fair_part(self, count: int) -> "Problem":
        """With at most so many of its samples, in the class shares of them all."""
        whole = self.of_all_classes()
        return whole.taking(fair_rows(whole.labels, count))

    def of_all_classes(self) -> "Problem":
        """With the samples that the clean figures are of. Those are its own, unless one class is attacked."""
        if (kept := self.all_classes) is None:
            return self
        data = self.data.model_copy(update={"samples": len(kept.labels), "attack_class": None})
        own = replace(self, samples=kept.samples, labels=kept.labels, data=data)
        return replace(own, targets=None, all_classes=None)

    @cached_property
    def clean_predictions(self) -> Labels:
        """On the samples of `of_all_classes`."""
        whole, fitting = self.of_all_classes(), _CLEAN_VALUES // math.prod(self.data.shape)
        step = min(max(fitting, CLEAN_ROWS), _MOST_CLEAN_ROWS, most_samples(self.classifier))
        return np.concatenate([whole.classify(rows, step)[1] for rows in whole.data.shards(step)])

    def counts_on_all_classes(self) -> CleanCounts | None:
        """None unless one class is attacked, since a run's own samples then give the clean figures."""
        if self.all_classes is None:
            return None
        source = self.samples.source
        if isinstance(source, InputsOfRun) and source.run.manifest.is_of(self.identified()):
            return source.run.manifest.all_classes
        with progress.phase("Classifying the samples of all classes"):
            return CleanCounts.of(self.all_classes.labels, self.clean_predictions, self.data.goal)

    def starting_points(self, rows: range) -> Arrays:
        """Rows of the other classes for these samples' inputs file, if one class is attacked."""
        return self.all_classes.starts_for(rows, len(self.samples)) if self.all_classes else {}

    @cached_property
    def identity(self) -> Identity:
        classifier, is_brief = self.classifier, self.calibration.is_brief
        first = self.samples.points(range(samples_to_identify(classifier, is_brief)), classifier.model.device)
        return identify(classifier, self.origin.surrogate, first, self.domain, is_brief)

    def identified(self, name: object = None, draws: int = 1) -> ModelMetadata:
        """The model's metadata as it is stored, with all that tells it from another."""
        known = self.identity._asdict() | {"weights_sha256": self.classifier.model.digest}
        return self.model_metadata(name, draws).model_copy(update=known)

    def classify(self, rows: range, batch_rows: int) -> tuple[Tensor, Labels]:
        """The clean logits, and the predictions as the goal counts them."""
        model, raw = self.classifier.model, self.samples.raw(rows)
        exact = self.classifier.takes_exactly(raw)
        clean = torch.from_numpy(raw if exact else as_float32(raw)).flatten(1).to(model.device)
        goal = Goal(self.data.goal, torch.from_numpy(self.labels[rows.start : rows.stop, None]))
        if self.classifier.is_random:
            seed_models(rows.start)
            logits, answers = majority_answers(self.classifier, goal, clean, batch_rows)
        else:
            answers = goal.answers(logits := self.classifier.true_logits(clean, batch_rows).cpu())
        return logits, torch.where(logits.isfinite().all(1), answers, NO_CLASS).numpy()

    def correct_among(self, count: int) -> int:
        step = min(4 * CLEAN_ROWS, most_samples(self.classifier))
        parts = (range(count)[start : start + step] for start in range(0, count, step))
        return sum(int(np.sum(self.classify(rows, CLEAN_ROWS)[1] == self.labels[rows])) for rows in parts)


@contextmanager
def open_samples_for(
    model: Model, data: object, limit: int | None, options: Options, grey: bool | None = None
) -> Iterator[Samples]:
    grey = model.input_shape[0] == 1 if model.crop and model.input_shape else grey
    with open_samples(data, limit, options, model.crop, grey, columns_of(model)) as samples:
        yield cropped(samples, model.crop, bool(grey)) if model.crop and model.crops_arrays else samples


@contextmanager
def open_problem(
    source: object, data: object, limit: int | None, options: Options, own_ranges: bool = False
) -> Iterator[Problem]:
    """Load the model and the data, and check them against each other.

    Inside, the model is set up for a search. A `source` that is an open problem is used as it is, so that
    several tasks share one loading. With `own_ranges`, the data's other rows have no say in the domain.
    """
    if isinstance(source, Problem):
        yield source
        return
    # Building a model or reading a loader may draw at random.
    with torch.inference_mode(False), random_state_kept():
        with progress.phase("Loading the model"), long_lived():
            model = load_model(source, options, device_of(data))
        with ExitStack() as stack:
            one_class = options.attack_class is not None and not isinstance(data, Run)
            with progress.phase("Reading the data"), long_lived():
                opened = _open_for_one_class if one_class else open_samples_for
                samples = stack.enter_context(opened(model, data, limit, options))
            samples = replace(samples, own_ranges=own_ranges)
            notes, facts, surrogate = notes_on_mode(model.original), list(model.facts), None
            stack.enter_context(evaluation_mode(model))
            if options.surrogate is not None:
                surrogate = load_model(options.surrogate, options.for_surrogate(), model.device)
                stack.enter_context(evaluation_mode(surrogate))
            if leaves_a_gpu_idle(source, model, options):
                notes.append("The model ran on the CPU. To use the GPU, give --device cuda.")
            with progress.phase("Checking the model and the data"):
                untargeted = replace(options, target=None) if one_class else options
                problem = _on_a_fair_sample(source, model, surrogate, samples, untargeted)
                if one_class:
                    problem = _of_one_class(problem, options, limit)
                if Detector.named_by(options.abstain):
                    problem = _with_detector(problem)
                if options.expect_accuracy is not None:
                    _check_accuracy(problem.of_all_classes(), options.expect_accuracy)
            if (count := len(problem.samples)) < (limit or 0):
                which = " of the attacked class" if one_class else ""
                facts.append(f"The data has only {count} samples{which}, so all were used.")
            notes += warnings_on_frozen(problem.samples.heeded)
            yield replace(problem, notes=(*notes, *problem.notes), facts=(*facts, *problem.facts))


def _open_for_one_class(
    model: Model, data: object, wanted: int | None, options: Options
) -> AbstractContextManager[Samples]:
    def count_in(samples: Samples) -> int:
        if samples.labels is None:
            with evaluation_mode(model):
                problem = _on_a_fair_sample(None, model, None, samples, replace(options, target=None))
            return int(np.sum(problem.labels == _attacked_index(problem, options)))
        declared = samples.schema.class_indices if samples.schema else {}
        names = Classes.of(samples.labels, declared, model.class_names)
        with naming_rows(samples.rows):
            labels = names.indices(samples.labels[: len(samples)])
        counts = samples.class_counts(names)
        try:
            index = index_of(options.attack_class, names, max(counts or [labels.max()]) + 1)
        except InputError:
            if counts is not None:
                raise
            return 0  # the rows that were not read may have it
        return int(np.sum(labels == index))

    def opened(source: object, limit: int | None) -> AbstractContextManager[Samples]:
        return open_samples_for(model, source, limit, options)

    return enough_of_the_class(opened, data, wanted, count_in)


def _attacked_index(problem: Problem, options: Options) -> int:
    classes = problem.classifier.adapter.classes_among(problem.calibration.classes)
    return index_of(options.attack_class, problem.names, classes)


def _of_one_class(whole: Problem, options: Options, wanted: int | None) -> Problem:
    index, domain = _attacked_index(whole, options), whole.data.domain
    places = places_of(index, class_name(index, whole.names.places), whole.samples, whole.labels, wanted)
    part, starts = whole.taking(places), places_of_starts(index, whole.labels, len(places))
    samples, kept = part.samples, AllClasses.of(whole.samples, whole.labels, starts)
    if samples.verbatim:  # the run stores the ids, dates and texts of the starting points too
        samples = replace(samples, columns=whole.samples.taking(np.union1d(places, starts)).columns)
    with naming_rows(samples.rows):
        adapter, columns = whole.classifier.adapter, whole.calibration.classes
        goal, targets = goal_of(options, part.labels, samples.rows, whole.names, adapter, columns)
    sizes = tuple(np.bincount(whole.labels).tolist())
    chosen = AttackClass(index=index, sha256=whole.data.sha256, sizes=sizes, starts=len(kept.starts))
    digest = samples.check_and_hash(ValueCheck(domain, samples.shape, ()), part.labels)
    data = part.data.model_copy(update={"sha256": digest, "goal": goal, "attack_class": chosen})
    origin, notes = replace(whole.origin, options=options, data=data), broken_by_clean_rows(domain, samples)
    part = replace(part, samples=samples, targets=targets, data=data, origin=origin)
    is_drawn = not np.array_equal(places, np.flatnonzero(whole.labels == index)[:wanted])
    facts = (*part.facts, _DRAWN_IN_CLASS) if is_drawn else part.facts
    return replace(part, notes=tuple(notes), facts=facts, all_classes=kept)


def _with_detector(problem: Problem) -> Problem:
    """The model's flag becomes a last class, which means abstention. A worker repeats this."""
    origin, bare = problem.origin, problem.classifier
    detector = Detector.named_by(origin.options.abstain)
    assert detector is not None
    first = origin.spec.first.points(_FIRST, bare.model.device)
    options = Options(scores="labels" if bare.adapter.kind == "labels" else "logits")
    flagged = detector.added_to(bare, problem.calibration.points)
    classifier, calibration = examine(flagged, first, problem.domain, options, origin.surrogate)
    goal = problem.data.goal.model_copy(update={"abstain_class": calibration.classes - 1})
    data, passes = problem.data.model_copy(update={"goal": goal}), bare.passes + classifier.passes
    origin = replace(origin, wraps=(*origin.wraps, _with_detector))
    return replace(
        problem, classifier=classifier, calibration=calibration, data=data, origin=origin, passes=passes
    )


def with_goal(problem: Problem, options: Options) -> Problem:
    """The same model and data, with the goal of these options. Neither is loaded or hashed again."""
    origin = problem.origin
    spec = replace(origin.spec, by_probability=abstains_by_probability(options))
    classifier, calibration, _ = examined(origin.model, origin.surrogate, spec, options)
    with naming_rows(rows := problem.samples.rows):
        goal, targets = goal_of(
            options, problem.labels, rows, problem.names, classifier.adapter, calibration.classes
        )
    data = problem.data.model_copy(update={"goal": goal})
    origin = replace(origin, options=options, spec=spec, data=data)
    problem = replace(problem, classifier=classifier, calibration=calibration)
    return replace(problem, targets=targets, data=data, origin=origin)


def _on_a_fair_sample(
    source: object, model: Model, surrogate: Model | None, samples: Samples, options: Options
) -> Problem:
    def problem_of(chosen: Samples) -> Problem:
        with naming_rows(chosen.rows):
            return _bring_together(source, model, surrogate, chosen, options)

    problem = problem_of(samples)
    chosen = problem.samples.chosen_by(lambda probes: _answers(problem.classifier, probes, 1))
    return problem if chosen.rows is problem.samples.rows else problem_of(chosen)


def _bring_together(
    source: object, model: Model, surrogate: Model | None, samples: Samples, options: Options
) -> Problem:
    run = samples.source.run if isinstance(samples.source, InputsOfRun) else None
    found = FoundDomain(run.manifest.data.domain) if run else domain_for(columns_of(model), samples, options)
    metadata, guessed, facts = found
    check = ValueCheck(metadata, samples.shape, samples.columns.features if samples.columns else ())
    check(first := samples.raw(_FIRST), 0)

    declared = samples.schema.class_indices if samples.schema else {}
    names = Classes(run.manifest.classes) if run else Classes.of(samples.labels, declared, model.class_names)
    numbering = Classes() if run else names
    labels = None if samples.labels is None else numbering.indices(samples.labels[: len(samples)])
    by_probability = bool(run.manifest.data.goal.abstain_below) if run else abstains_by_probability(options)
    highest = max([*names.places.values(), *declared.values(), 0 if labels is None else int(labels.max())])
    if chosen := run.manifest.data.attack_class if run else None:
        highest = max(highest, len(chosen.sizes) - 1)
    excerpt = replace(samples, source=first, count=len(first), labels=None, rows=None, unlabelled=None)
    spec = DataSpec(excerpt, metadata, names, highest, by_probability)
    try:
        classifier, calibration, _ = examination = examined(model, surrogate, spec, options)
    except InputError:
        if not _takes_other_channels(model, surrogate, spec, options):
            raise
        check_no_colour(samples)
        return _bring_together(source, model, surrogate, in_other_channels(samples), options)
    adapter = classifier.adapter
    if labels is None:
        labels = _own_labels(classifier, samples)
    elif names.is_guessed and adapter.kind != "labels":
        facts = (_numbering_note(list(names.places), calibration.classes), *facts)
    check_label_range(labels, adapter.classes_among(calibration.classes))

    if run:
        parts = [part for part in run.stored(None, "target") if part is not None]
        goal, targets = run.manifest.data.goal, np.concatenate(parts) if parts else None
        if targets is not None and isinstance(samples.source, InputsOfRun):
            targets = targets[samples.source.places]
        if goal.abstain_class == calibration.classes:  # the class that a detector adds to the model's
            goal = goal.model_copy(update={"abstain_class": None})
    else:
        goal, targets = goal_of(options, labels, samples.rows, names, adapter, calibration.classes)
    if adapter.kind == "labels" and (goal.top_k > 1 or goal.abstain_below):
        raise InputError(
            "The model gives labels alone, which have no order or confidence. Make it return scores."
        )
    digest = samples.check_and_hash(check, labels)
    data = DataMetadata(sha256=digest, samples=len(samples), shape=samples.shape, domain=metadata, goal=goal)
    data = data.model_copy(update={"attack_class": chosen})
    origin, passes = Origin(source, model, surrogate, options, spec, data), classifier.passes
    notes = tuple(broken_by_clean_rows(metadata, samples))
    problem = Problem(*examination, samples, names, labels, targets, data, notes, origin, passes)
    kept = AllClasses.stored_in(run, samples, chosen) if run and chosen else None
    return replace(problem, facts=(*samples.facts, *facts), guessed=guessed, all_classes=kept)


def _takes_other_channels(model: Model, surrogate: Model | None, spec: DataSpec, options: Options) -> bool:
    """Grey images are often saved as RGB, and models of RGB are often given grey ones."""
    if spec.first.are_pictures:
        with suppress(InputError):
            return bool(
                examined(model, surrogate, replace(spec, first=in_other_channels(spec.first)), options)
            )
    return False


def _answers(classifier: Classifier, samples: Samples, draws: int) -> Labels:
    device = classifier.model.device
    seed_models(0)

    def commonest(points: Tensor) -> Tensor:
        return torch.stack([classifier.true_logits(points, CLEAN_ROWS).argmax(1) for _ in range(draws)]).mode(
            0
        )[0]

    return torch.cat([commonest(samples.points(rows, device)) for rows in samples.parts()]).cpu().numpy()


def _own_labels(classifier: Classifier, samples: Samples) -> Labels:
    adapter, labels = (
        classifier.adapter,
        _answers(classifier, samples, CLEAN_DRAWS if classifier.is_random else 1),
    )
    if adapter.kind == "labels" and labels.max() >= adapter.known_labels:
        raise InputError(
            "The model gives labels beyond those of the first samples. List its classes in a schema."
        )
    return labels


def _numbering_note(names: list[str], classes: int) -> str:
    listed = ", ".join(names if len(names) <= 6 else [*names[:6], "..."])
    if len(names) != classes:
        raise InputError(
            f"The labels are {len(names)} names ({listed}), but the model has {classes} outputs. Give class "
            "indices, or list the classes in a schema."
        )
    return f"The classes were numbered in sorted order: {listed}."


def _check_accuracy(problem: Problem, expected: float) -> None:
    if not isinstance(expected, int | float) or not 0 <= expected <= 1:
        raise InputError(f"The expected accuracy is {expected!r}. Give a share from 0 to 1, such as 0.95.")
    count = len(problem.samples)
    try:
        correct = problem.correct_among(count)
    except ModelError as error:
        raise InputError(f"The model fails on the clean samples. {error}") from error
    check_expected_accuracy(correct, count, expected)


def check_expected_accuracy(correct: int, count: int, expected: float, kind: str = "Clean") -> None:
    if contradicts(correct, count, expected):
        raise InputError(
            f"{kind} accuracy is {correct / count:.1%} on {count} samples, but {expected:.1%} was expected. "
            "Check the weights, the labels, and that the inputs are normalised exactly once."
        )
