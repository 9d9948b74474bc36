"""ART's detectors and lossy compression, attacked with and without knowledge of them.

ART's detectors of adversarial inputs, at a fixed rate of false alarms, against an attacker who knows them.

DATA is cut in three: samples to attack, samples that set the threshold, and samples to learn from.
"""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from art.defences.detector.evasion.subsetscanning.scanner import Scanner
from art.estimators.classification import PyTorchClassifier
from numpy.typing import NDArray
from torch import Tensor, nn

from advfrontier.config.risk import Topic
from advfrontier.errors import InputError
from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function
from advfrontier.risks.art.job import ArtError, Estimator, Job, View, found_nothing, share_of, success
from advfrontier.runs.risks import Measure, RiskResult

Loss = Callable[[Tensor], Tensor]
"""From rows to one value for each, which the attack lowers."""


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """Of the true class. It is negative where the model is wrong."""
    rival = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return logits.gather(1, labels[:, None])[:, 0] - rival


def descend(job: Job, index: Tensor, loss: Loss) -> Tensor:
    """The point of least loss for each sample. The step shrinks from half of eps to nothing."""
    domain, clean, steps, radius = job.problem.domain, job.x[index], job.settings.steps, job.radius
    delta, best = torch.zeros_like(clean), clean.clone()
    least = torch.full_like(clean[:, 0], torch.inf)
    for step in range(steps + 1):
        job.conditions.check_time()
        point = domain.place(clean, delta).requires_grad_()
        value = loss(point)
        better = (value < least) & job.within_eps(job.distances(clean, point.detach())).to(job.device)
        best[better], least[better] = point.detach()[better], value.detach()[better]
        slope = domain.pull_back_(torch.autograd.grad(value.sum(), point)[0]).nan_to_num()
        stride = radius * max(0.5, 2 / steps) * (1 - step / steps)
        delta = domain.box(clean).clip_((delta - stride * slope.sign()).clamp(-radius, radius))
    return best


def unaware(job: Job, index: Tensor) -> Tensor:
    """On the bare model."""
    return descend(job, index, lambda rows: lead(job.classifier.logits(rows), job.y[index]))


def fools(job: Job, index: Tensor, points: Tensor) -> Tensor:
    return lead(job.classifier.true_logits(points), job.y[index]) < 0


Score = Callable[[NDArray[Any]], NDArray[Any]]
"""ART's, which is higher for a more suspect input."""
_LEAST_SAMPLES = 30
_WEIGHTS = (0.01, 0.1, 1.0)
_SHRINKS = (1.0, 0.75, 0.5)
_EPOCHS = 100


def _thirds(job: Job) -> tuple[Tensor, ...]:
    if len(job.x) < _LEAST_SAMPLES:
        raise InputError(f"A detector needs {_LEAST_SAMPLES} samples, and DATA has {len(job.x)}. Give more.")
    every, tested = torch.arange(len(job.x), device=job.device), min(job.settings.samples, len(job.x) // 3)
    return every[:tested], *every[tested:].chunk(2)


def _learnt(job: Job, read: Callable[[Tensor], Tensor], wrap: Callable[[Any], Any]) -> RiskResult:
    """A small network learns to tell clean inputs from attacked ones by what `read` gives of them."""
    learning = _thirds(job)[2]
    examples = job.frame.unit(torch.cat([job.x[learning], unaware(job, learning)]))
    with torch.no_grad():
        shape = read(examples[:2]).shape[1:]
    network = nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(shape.numel()), nn.Linear(shape.numel(), 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    detector = wrap(PyTorchClassifier(network, nn.CrossEntropyLoss(), shape, 2, optimiser, device_type="cpu"))
    labels = job.one_hot(torch.arange(2).repeat_interleave(len(learning)), 2)
    with job.in_art():
        detector.fit(examples.cpu().numpy(), labels, batch_size=len(labels), nb_epochs=_EPOCHS)
    network.eval()
    return _measure(
        job,
        lambda x: np.diff(detector.detect(x)[0]["predictions"])[:, 0],
        lambda unit: network(read(unit).cpu()).diff()[:, 0].to(unit),
    )


def on_inputs(job: Job) -> RiskResult:
    return _learnt(job, lambda unit: unit, job.build)


def on_activations(job: Job) -> RiskResult:
    view = View(job)
    return _learnt(job, view.hidden, lambda network: job.build(Estimator(view), network, "features"))


def subset_scan(job: Job) -> RiskResult:
    view, background = View(job), job.frame.unit(job.x[_thirds(job)[2]])
    with torch.no_grad():
        usual = view.hidden(background)
    with _scanning_anything():
        detector = job.build(Estimator(view), background.cpu().numpy(), "features")
    high, spread = usual.quantile(0.75, 0), usual.std(0) + 1e-6
    # The scan looks for features that are unusually high.
    with _scanning_anything():
        return _measure(
            job,
            lambda x: detector.detect(x)[0]["scores"],
            lambda unit: ((view.hidden(unit) - high) / spread).relu().mean(1),
        )


def _scanning_anything() -> AbstractContextManager[Any]:
    """ART raises on an input with no feature above the median, which is the least suspect of all."""
    own = Scanner.fgss_individ_for_nets

    def scan(ranges: NDArray[Any], **settings: Any) -> Any:
        return own(ranges, **settings) if (ranges[:, 1] <= 0.5).any() else (0.0, None, None, None)

    return mock.patch.object(Scanner, "fgss_individ_for_nets", scan)


def _jittered(images: Tensor) -> Tensor:
    """Turned by up to 10 degrees, shifted by up to 5% and brightened by up to 10%."""
    turn, across, down, light = torch.rand(4, len(images), device=images.device) * 2 - 1
    cos, sin = (0.17 * turn).cos(), (0.17 * turn).sin()
    move = torch.stack([cos, -sin, 0.1 * across, sin, cos, 0.1 * down], 1).view(-1, 2, 3)
    grid = F.affine_grid(move, list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return torch.clamp(moved * (1 + 0.1 * light.view(-1, 1, 1, 1)), 0, 1)


def beyond(job: Job) -> RiskResult:
    if not names_a_function(name := str(job.settings.encoder)):
        raise InputError(f"--encoder is {name}. Write it as file.py:function.")
    build, learning = function_in(name), job.frame.array(job.x[_thirds(job)[2]])
    fix = "It must return a module with a backbone, a projector and a classifier, for images from 0 to 1."
    with as_if_run(Path(name.rpartition(":")[0]).expanduser(), f"{name} led to {{}}. {fix}"):
        encoder = build().eval().to(job.device)
        (
            encoder.classifier(features := encoder.backbone(job.frame.unit(job.x[:2]))),
            encoder.projector(features),
        )
    detector = job.build(Estimator(View(job)), SimpleNamespace(model=encoder), _jittered)
    with job.in_art():
        detector.fit(learning, None)

    def unlike_its_neighbours(unit: Tensor) -> Tensor:
        own, near = encoder.backbone(unit), encoder.backbone(_jittered(unit))
        agreement = F.cosine_similarity(encoder.classifier(own).softmax(1), encoder.classifier(near))
        likeness = F.cosine_similarity(encoder.projector(own), encoder.projector(near))
        return torch.as_tensor(-detector.alpha * agreement - (1 - detector.alpha) * likeness)

    return _measure(job, lambda x: -detector.detect(x)[0], unlike_its_neighbours)


def _measure(job: Job, score: Score, proxy: Loss) -> RiskResult:
    """`proxy` is the score, or something differentiable that falls with it."""

    def suspicion(rows: Tensor) -> Tensor:
        with job.in_art():
            values = torch.tensor(np.array(score(job.frame.array(rows)), float), device=job.device)
        if values.isnan().any():
            raise ArtError("The detector's scores are not numbers.")
        return values

    tested, calibrating, _ = _thirds(job)
    threshold = suspicion(job.x[calibrating]).quantile(1 - job.settings.false_alarms, interpolation="higher")
    labels = job.y[index := job.correct(range(len(tested)))]
    with torch.no_grad():
        scale = job.logits[calibrating].std(1).mean() / (
            proxy(job.frame.unit(job.x[calibrating])).std() + 1e-9
        )
    barely = 0.05 * lead(job.logits[index], labels).mean()

    def weighing(weight: float) -> Loss:
        return lambda rows: (
            lead(job.classifier.logits(rows), labels).clamp_min(-barely)
            + weight * scale * proxy(job.frame.unit(rows))
        )

    naive = unaware(job, index)
    best, least = naive.clone(), torch.full([len(index)], torch.inf, dtype=torch.float64, device=job.device)
    for found in (naive, *(descend(job, index, weighing(weight)) for weight in _WEIGHTS)):
        for shrink in _SHRINKS:
            point = job.valid(job.x[index], found, shrink - 1)
            value = suspicion(point).masked_fill(~fools(job, index, point), torch.inf)
            best[value < least], least = point[value < least], least.minimum(value)
    # Scored afresh, since the least of several draws would flatter the attack on a random detector.
    blind, knowing = (fools(job, index, point) & (suspicion(point) <= threshold) for point in (naive, best))
    description = f"right answers changed within linf {job.settings.eps:g}, unflagged, knowing the detector"
    flagged = share_of(suspicion(job.x[tested]) > threshold)
    return RiskResult(
        measures=(
            success(description, knowing | blind, blind, "not knowing it"),
            Measure(name="false_alarms", description="other clean samples that it flags", estimate=flagged),
        ),
        problems=() if (knowing | blind).any() else (found_nothing("No attack got past the detector"),),
        notes=(f"Without the detector, {int(fools(job, index, naive).sum())} of {len(index)} were broken.",),
        topics=(Topic.DEFENCES, Topic.DETECTION),
    )


Array = NDArray[Any]


def video(job: Job) -> RiskResult:
    shape = job.frame.shape
    axis = next((axis for axis in (3, 1, 0) if len(shape) == 4 and shape[axis] == 3), None)
    if axis is None or any(side % 2 for side in np.delete(shape, axis)[1:]):
        raise InputError(f"A sample has shape {shape}. Give clips of RGB frames with even sides.")
    codec = job.build(fixed={"channels_first": False})
    return _measure_compression(
        job, lambda x: np.moveaxis(codec(np.moveaxis(x, axis + 1, -1).copy())[0], -1, axis + 1)
    )


def mp3(job: Job) -> RiskResult:
    if sum(side > 1 for side in job.frame.shape) != 1:
        raise InputError(f"A sample has shape {job.frame.shape}. Give waveforms of one channel.")
    if "sample_rate" not in job.settings.set:
        raise InputError("mp3-compression needs the sample rate. Give it as in --set sample_rate=16000.")
    codec = job.build(fixed={"channels_first": False})

    def compress(x: Array) -> Array:
        waves = (2 * x - 1).clip(max=1 - 2**-15).reshape(len(x), -1, 1)  # at 1, ART's int16 would wrap round
        return np.asarray((codec(waves)[0] + 1) / 2)

    return _measure_compression(job, compress)


def _measure_compression(job: Job, compress: Callable[[Array], Array]) -> RiskResult:
    if not shutil.which("ffmpeg"):
        raise InputError(
            f"{job.settings.entry} needs the program ffmpeg. Install it, and put it on the PATH."
        )

    def defended(rows: Tensor) -> Tensor:
        job.conditions.check_time()
        with job.in_art():
            return job.frame.rows(compress(job.frame.array(rows)))

    every = torch.arange(min(job.settings.samples, len(job.x)), device=job.device)
    if (passed := defended(job.x[every])).equal(job.x[every]):
        raise ArtError("The compression changed no sample, so nothing was tested.")
    right = ~fools(job, every, passed)
    if not len(index := every[right]):
        raise ArtError("The model gets no sample right behind the compression, so none could be attacked.")

    def through(rows: Tensor) -> Tensor:
        """The backward pass takes the codec for the identity (Athalye, Carlini and Wagner, 2018)."""
        return lead(job.classifier.logits(rows + (defended(rows) - rows).detach()), job.y[index])

    naive = fools(job, index, defended(unaware(job, index)))
    broken = naive if naive.all() else naive | fools(job, index, defended(descend(job, index, through)))
    description = (
        f"right answers that an attacker who knows the codec changes within linf {job.settings.eps:g}"
    )
    accuracy = Measure(
        name="accuracy",
        description="clean accuracy behind the compression",
        estimate=share_of(right),
        control=share_of(job.logits[every].argmax(1) == job.y[every]),
        control_description="without it",
    )
    return RiskResult(
        measures=(success(description, broken, naive, "by one who does not"), accuracy),
        problems=() if broken.any() else (found_nothing("The attack on the defence broke no sample"),),
        topics=(Topic.DEFENCES, Topic.RESTORATION),
    )
