"""From the problem of a bare model to that of the same model behind a defence."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.config import defences as specs
from advfrontier.config.problem import Options
from advfrontier.data.samples import InputsOfRun
from advfrontier.engine.problem import Problem, with_goal
from advfrontier.errors import InputError, refusing
from advfrontier.models.checks import CALIBRATION_SAMPLES, examine
from advfrontier.models.classifier import MODEL, Classifier, Read, View
from advfrontier.models.defences import inputs, outputs
from advfrontier.models.defences.inputs import Transform, jpeg, median, total_variation
from advfrontier.models.fast_copy import tuned
from advfrontier.models.model import Forward, Model, seed_models
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.runs.manifest import DataMetadata, channel_axis, spread

_WIDEST_BOUNDS = 100
"""In the domain's units. Only `bounds: none` is wider."""
_MOST_CALIBRATION_SAMPLES = 2048
_ROWS = 64
_LONGEST_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class UnitScale:
    """Gives a defence values in 0..1, and images with their channels first."""

    data: DataMetadata

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Channels, height and width, if a sample is an image."""
        shape = self.data.shape
        if len(shape) == 2:
            shape = (1, *shape)
        elif channel_axis(shape):
            shape = (shape[-1], *shape[:-1])
        return shape if len(shape) == 3 and min(shape[1:]) > 1 else None

    @property
    def is_bounded(self) -> bool:
        domain = self.data.domain
        widths = self._each(domain.high) - self._each(domain.low)
        return bool(np.median(widths / self._each(domain.scale)) <= _WIDEST_BOUNDS * domain.unit)

    def on_values(self, transform: Transform) -> Transform:
        domain = self.data.domain
        if (set(domain.low), set(domain.high)) == ({0}, {1}):
            return lambda batch: transform(_in_full_precision(batch))
        low, high = (torch.from_numpy(self._each(edge)) for edge in (domain.low, domain.high))

        def rescaled(batch: Tensor) -> Tensor:
            batch = _in_full_precision(batch)
            start, width = low.to(batch), (high - low).to(batch)
            return start + width * transform((batch - start) / width.where(width > 0, 1))

        return rescaled

    def on_images(self, transform: Transform) -> Transform:
        if len(self.data.shape) == 2:
            return self.on_values(lambda batch: transform(batch[:, None])[:, 0])
        if channel_axis(self.data.shape):
            return self.on_values(lambda batch: transform(batch.movedim(3, 1).contiguous()).movedim(1, 3))
        return self.on_values(transform)

    def _each(self, values: tuple[float, ...]) -> np.ndarray:
        return spread(values, self.data.shape, "domain").reshape(self.data.shape)


def _in_full_precision(batch: Tensor) -> Tensor:
    return batch.to(torch.promote_types(batch.dtype, torch.float32))


@dataclass(frozen=True)
class _Wrapper:
    """One of our defences, with the backward pass that was written for it."""

    name: str
    description: str
    identity: str
    """Every setting, exactly. It enters the model's digest."""
    around: Callable[[Transform], Transform]
    """From the model, as a function of inputs in the user's units, to the defended one."""
    has_steps: bool = False
    decides: bool = False
    """Whether it needs logits and gives logits. Otherwise the model's output passes through as it is."""
    rejects: bool = False
    """Whether it adds a last class, for the inputs that it rejects."""

    def __call__(self, problem: Problem) -> Problem:
        bare, variant = tuned(problem.classifier, problem.calibration)[0], problem.calibration.variant
        classifier, options = self._classifier(bare)
        if variant is not None:
            searched = self._defended(bare.logits, bare.searched)
            variant = replace(variant, forward=lambda batch: Logits(searched(batch)), views=self._views(bare))
            variant = replace(variant, has_steps=variant.has_steps or self.has_steps)
        if self.rejects:
            goal = problem.data.goal.model_copy(update={"abstain_class": problem.calibration.classes})
            problem = replace(problem, data=problem.data.model_copy(update={"goal": goal}))
        return _with_classifier(problem, self, classifier, options, written=variant)

    def _views(self, bare: Classifier) -> tuple[View, ...]:
        """A defence that decides by itself needs the model's own logits, and so has no other view."""

        def defended(view: View) -> View:
            if view.forward is None:
                return view
            return replace(view, forward=Read(self._defended(bare.logits, view.forward)))

        return (MODEL,) if self.decides else tuple(map(defended, bare.views))

    def _classifier(self, bare: Classifier) -> tuple[Classifier, Options]:
        """The bare one's normalisation runs inside the defence, so this one has none of its own."""
        around = partial(self._defended, bare.logits if self.decides else bare.scores)
        model = _behind(bare.model, around, bare, self.name, self.description, self.identity)
        model = replace(model, gradients=bare.has_gradients)
        adapter = OutputAdapter() if self.decides else replace(bare.adapter, key=None)
        options = Options(scores=adapter.kind, threshold=adapter.threshold)
        return Classifier(model, bare.shape, adapter=adapter), options

    def _defended(self, read: Callable[[Tensor, Forward], Tensor], forward: Forward) -> Transform:
        return self.around(lambda batch: read(batch.flatten(1).contiguous(), forward))


def _behind_own(name: str, spec: specs.Defence, problem: Problem) -> Problem:
    """Nothing is known of the user's defence, so it is examined as a part of the model."""
    bare, origin = problem.classifier, problem.origin

    def defended(model: Model) -> Model:
        def around(forward: Forward) -> Forward:
            return lambda batch: forward(bare.preprocessing(spec.apply(batch)).to(model.dtype))

        behind = _behind(model, around, bare, name, f"{name} with {spec.describe()}", name)
        approximation = model.approximation and around(model.approximation)
        return replace(behind, approximation=approximation, contents=(behind.contents, spec))

    adapter = OutputAdapter(bare.adapter.key, known_labels=bare.adapter.known_labels)
    surrogate, wrap = origin.surrogate and defended(origin.surrogate), partial(_behind_own, name, spec)
    classifier = Classifier(defended(bare.model), bare.shape, adapter=adapter)
    return _with_classifier(problem, wrap, classifier, origin.options, surrogate=surrogate)


def _behind(
    model: Model, around: Callable[[Forward], Forward], bare: Classifier, name: str, said: str, identity: str
) -> Model:
    """`said` describes the defence in the run's list of preprocessing steps."""
    original = around(model.original)
    return replace(
        model,
        name=f"{model.name} + {name}",
        digest=hashlib.sha256(f"{model.digest} {identity}".encode()).hexdigest(),
        contents=(model.digest if model.contents is None else model.contents, identity),
        forward=original if model.forward is model.original else around(model.forward),
        original=original,
        preprocessing=(f"defended by {said}", *bare.preprocessing.steps, *model.preprocessing),
    )


def _with_classifier(
    problem: Problem, wrap: Callable[[Problem], Problem], classifier: Classifier, options: Options, **how: Any
) -> Problem:
    """`how` is passed to `examine`. A worker repeats `wrap` on its own copy of the bare problem."""
    first = problem.origin.spec.first.points(range(CALIBRATION_SAMPLES), classifier.model.device)
    classifier, calibration = examine(classifier, first, problem.domain, options, **how)
    calibration = replace(calibration, lost=calibration.lost or problem.calibration.lost)
    origin = replace(problem.origin, wraps=(*problem.origin.wraps, wrap))
    passes = problem.passes + classifier.passes
    return replace(problem, classifier=classifier, calibration=calibration, origin=origin, passes=passes)


def check_defence(problem: Problem, name: str, spec: specs.DefenceSpec) -> None:
    """Raise `InputError` if the defence does not suit the bare model or its data."""
    for fault in _faults(problem, spec):
        raise InputError(f"The defence {name} {fault}")


def _spared(problem: Problem) -> list[int]:
    """The features that are no values: the flags of missing ones, and the row numbers of verbatim columns."""
    columns = problem.samples.columns
    numbers = [columns.positions(name)[0] for name in columns.verbatim] if columns else []
    return numbers + [one.flag for one in problem.data.domain.missing]


def _sparing(transform: Transform, places: list[int]) -> Transform:
    def spare(batch: Tensor) -> Tensor:
        is_spared = torch.zeros(batch.shape[1], dtype=torch.bool, device=batch.device)
        is_spared[places] = True
        return batch.where(is_spared, transform(batch))

    return spare if places else transform


def _faults(problem: Problem, spec: specs.DefenceSpec) -> Iterator[str]:
    if isinstance(spec, specs.Defence | specs.Detector) and _spared(problem):
        yield "cannot take missing values, ids, dates or free text. Make it a step of the model."
    if isinstance(spec, specs.Defence):
        batch = problem.calibration.points.view(-1, *problem.data.shape).clone()
        with refusing("The defence's `apply` fails on a batch", "Mend it."):
            changed = spec.apply(batch)
        if not isinstance(changed, Tensor):
            yield f"returns a {type(changed).__name__}. Make its `apply` return a tensor."
        return
    scale, adapter, goal = UnitScale(problem.data), problem.classifier.adapter, problem.data.goal
    image, shape = scale.image_shape, problem.data.shape
    if isinstance(spec, specs.Median | specs.Jpeg | specs.TotalVariation) and image is None:
        yield f"is for images, but a sample has shape {shape}. Leave it out."
    if image and isinstance(spec, specs.Jpeg) and (image[0] not in (1, 3) or max(image) > _LONGEST_JPEG_SIDE):
        yield f"is for grey or RGB images that JPEG can hold, but a sample has shape {shape}. Leave it out."
    if image and isinstance(spec, specs.Median | specs.Detector) and spec.window > min(image[1:]):
        yield f"has a window of {spec.window}, but a sample has shape {shape}. Give a smaller window."
    if not isinstance(spec, specs.OutputRounding | specs.Cutoff) and not scale.is_bounded:
        yield "works on each feature's range, and the data has none. Give its bounds."
    if not isinstance(spec, specs.OutputRounding | specs.Cutoff | specs.Detector):
        return
    if adapter.kind == "labels":
        yield "needs probabilities, and the model gives labels alone. Make it return scores, or leave it out."
    if adapter.threshold not in (None, 0.5 if adapter.kind == "probabilities" else 0.0):
        yield "decides by the likeliest class, and the model has a threshold of its own. Leave one out."
    if goal.top_k > 1 or goal.abstain_class is not None or goal.abstain_below is not None:
        yield "makes one decision of its own, which suits neither top-k nor abstention. Leave one out."
    if isinstance(spec, specs.Cutoff) and isinstance(problem.samples.source, InputsOfRun):
        yield "changes the goal, which a run folder fixes. Give the data itself."


def behind_defence(problem: Problem, name: str, spec: specs.DefenceSpec) -> Problem:
    """The same model and data, behind the defence."""
    if isinstance(spec, specs.Cutoff) and problem.data.goal.abstain_below == spec.confidence:
        return problem  # as with the samples of a run that had this defence
    check_defence(problem, name, spec)
    if isinstance(spec, specs.Defence):
        return _behind_own(name, spec, problem)
    if isinstance(spec, specs.Cutoff):
        return with_goal(problem, replace(problem.origin.options, abstain=spec.confidence))
    defence = partial(_Wrapper, name, spec.describe())
    if isinstance(spec, specs.OutputRounding):
        rounded = partial(outputs.after_rounding, decimals=spec.decimals)
        wrap = defence(repr(spec), lambda model: lambda batch: rounded(model(batch)), decides=True)
    elif isinstance(spec, specs.Detector):
        wrap = _detector(name, spec, problem)
    else:
        transform = _sparing(transform_for(spec, UnitScale(problem.data)), _spared(problem))
        has_steps = isinstance(spec, specs.BitDepth | specs.Thermometer | specs.Jpeg)
        wrap = defence(repr(spec), lambda model: lambda batch: model(transform(batch)), has_steps)
    return wrap(problem)


def transform_for(spec: specs.DefenceSpec, scale: UnitScale) -> Transform:
    match spec:
        case specs.BitDepth():
            return scale.on_values(partial(inputs.bit_depth, bits=spec.bits))
        case specs.Thermometer():
            return scale.on_values(partial(inputs.thermometer, levels=spec.levels))
        case specs.Noise():
            return scale.on_values(partial(inputs.noise, sigma=spec.sigma))
        case specs.Median():
            return scale.on_images(partial(median, window=spec.window))
        case specs.Jpeg():
            return scale.on_images(partial(jpeg, quality=spec.quality))
        case specs.TotalVariation():
            return scale.on_images(partial(total_variation, weight=spec.weight, steps=spec.steps))
    raise TypeError(f"{type(spec).__name__} does not transform inputs")


def _detector(name: str, spec: specs.Detector, problem: Problem) -> _Wrapper:
    scale = UnitScale(problem.data)
    kinds: list[specs.DefenceSpec] = [specs.BitDepth(bits=spec.bits)]
    if scale.image_shape:
        kinds.append(specs.Median(window=spec.window))
    squeezers = [transform_for(kind, scale) for kind in kinds]
    threshold = _calibrated(problem, squeezers, spec.false_positive_rate)

    def around(model: Transform) -> Transform:
        squeezed = partial(outputs.with_squeezed, model, squeezers)
        return lambda batch: outputs.after_detection(squeezed(batch), threshold)

    description = f"{spec.describe()}, at a threshold of {threshold:.4g}"
    # The threshold follows from the model and the data, whose own digests stand for it.
    return _Wrapper(name, description, repr(spec), around, has_steps=True, decides=True, rejects=True)


def _calibrated(problem: Problem, squeezers: list[Transform], false_positive_rate: float) -> float:
    classifier, samples = problem.classifier, problem.fair_part(_MOST_CALIBRATION_SAMPLES).samples

    def logits(batch: Tensor) -> Tensor:
        return classifier.true_logits(batch.flatten(1).contiguous())

    seed_models(0)
    scores = []
    for start in range(0, len(samples), _ROWS):
        clean = samples.points(range(start, start + _ROWS), classifier.model.device)
        squeezed = outputs.with_squeezed(logits, squeezers, clean.view(-1, *classifier.shape))
        scores.append(outputs.suspicion(squeezed).cpu())
    return outputs.threshold_for(torch.cat(scores).numpy(), false_positive_rate)
