"""ART's evasion attacks, judged beside noise of the same size and beside our own search."""

import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.attacks.evasion.laser_attack.laser_attack import LaserBeam, LaserBeamGenerator
from numpy.typing import NDArray
from torch import Tensor

from advfrontier import progress
from advfrontier.api.result import Result
from advfrontier.config.risk import Topic
from advfrontier.engine.evaluation import Request, run_evaluation
from advfrontier.errors import InputError
from advfrontier.metrics.statistics import median_measure
from advfrontier.risks.art.job import (
    ArtError,
    Estimator,
    Job,
    View,
    as_scikit_learn,
    elsewhere,
    found_nothing,
    save,
    share_of,
    success,
)
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.risks import Measure, RiskResult
from advfrontier.runs.run import Run

Array = NDArray[Any]
_ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
_VISIBLE_NANOMETRES = (380.0, 750.0)


class Attack:
    """Calling it gives ART's points for some samples, as rows in the user's units."""

    def __init__(self, job: Job) -> None:
        self.job, name = job, job.settings.entry
        self.is_raw = name == "tree"
        self.estimator = (
            as_scikit_learn(job, "DecisionTreeClassifier") if self.is_raw else Estimator(View(job, pads=True))
        )
        self._generate = _RECIPES.get(name, _plain)(self)

    def __call__(self, index: Tensor) -> Tensor:
        clean = self.job.x[index]
        found = np.array(self._generate(self.array(clean), index), np.float32)
        return torch.from_numpy(found).view_as(clean) if self.is_raw else self.job.frame.moved(clean, found)

    def array(self, rows: Tensor) -> Array:
        return rows.numpy().copy() if self.is_raw else self.job.frame.array(rows)

    def build(self, fixed: dict[str, Any] | None = None, **ours: Any) -> Any:
        return self.job.build(self.estimator, fixed=fixed, **ours)

    def one_hot(self, labels: Tensor) -> Array:
        return self.job.one_hot(labels, self.estimator.nb_classes)

    def guides(self) -> Callable[[Tensor], tuple[Array, Array]]:
        """For each sample, the nearest that the model puts in another class, and that class."""
        job, answers = self.job, self.job.logits.argmax(1)
        if len(answers.unique()) < 2:
            raise InputError(f"{job.settings.entry} starts from a sample of another class. Add some to DATA.")

        def nearest(index: Tensor) -> tuple[Array, Array]:
            apart = torch.cdist(job.x[index] / job.frame.width, job.x / job.frame.width)
            chosen = apart.masked_fill(answers[index, None] == answers, torch.inf).argmin(1)
            return self.array(job.x[chosen]), self.one_hot(answers[chosen])

        return nearest


Generate = Callable[[Array, Tensor], Array]


def _plain(attack: Attack, fixed: dict[str, Any] | None = None, **ours: Any) -> Generate:
    built = attack.build(fixed, **ours)
    return lambda x, _: built.generate(x)


def _conjugate_gradient(attack: Attack) -> Generate:
    job = attack.job
    return _plain(attack, {"norm": _ORDERS[job.norm], "eps": job.radius}, eps_step=2 * job.radius)


def _brendel_bethge(attack: Attack) -> Generate:
    built, guides = attack.build({"norm": _ORDERS[attack.job.norm]}), attack.guides()
    return lambda x, index: built.generate(x, starting_points=guides(index)[0])


def _evolution(attack: Attack) -> Generate:
    """ART counts whole pixels, or levels out of 255. Without a limit it searches for the least."""
    job = attack.job
    channels = job.frame.shape[0] if job.problem.data.domain.l0 == "values" else 1
    limit = math.floor((job.radius / channels if job.norm == "l0" else job.radius * 255) + 1e-6)
    if job.settings.eps and limit < 1:
        least = channels if job.norm == "l0" else job.problem.domain.unit / 255
        raise InputError(f"The least change that {job.settings.entry} makes is {least:.3g}. Raise --eps.")
    built = attack.build({"th": limit or None})

    def generate(x: Array, _: Tensor) -> Any:
        with mock.patch.object(np.random, "seed"):  # CMA-ES would seed from the clock
            return built.generate(x)

    return generate


def _boundary(attack: Attack) -> Generate:
    """Its own start is unseeded noise, which many models never get wrong."""
    built, guides = attack.build(), attack.guides()
    return lambda x, index: built.generate(x, x_adv_init=guides(index)[0])


def _zoo(attack: Attack) -> Generate:
    return _plain(attack, nb_parallel=min(128, attack.job.x.shape[1]))


def _geoda(attack: Attack) -> Generate:
    job = attack.job
    if job.frame.shape[1] != job.frame.shape[2]:
        raise InputError("geoda is for square images. Try boundary or sign-opt.")
    built = attack.build(norm=_ORDERS[job.norm] or 1, sub_dim=min(10, job.frame.shape[1]))

    def generate(x: Array, _: Tensor) -> Any:
        # It stores its basis, and would load any file of that name. It also calls what NumPy 2 removed.
        with elsewhere(), mock.patch.object(np, "mat", np.asmatrix, create=True):
            return built.generate(x)

    return generate


def _wasserstein(attack: Attack) -> Generate:
    """ART exponentiates 3,000 times the gradient, which overflows unless that is small."""
    own = attack.estimator.loss_gradient

    def levelled(x: Array, y: Array) -> Any:
        slope = own(x, y)
        return 0.1 * slope / (np.abs(slope).max((1, 2, 3), keepdims=True) + 1e-30)

    attack.estimator.loss_gradient = levelled
    return _plain(attack)


class _Beams(LaserBeamGenerator):  # type: ignore[misc]
    """ART's own calls `np.asfarray`, which NumPy 2 removed, and draws all four values from one number."""

    @staticmethod
    def _random_direction() -> Array:
        return np.random.permutation(4) < np.random.randint(1, 3)

    def random(self) -> Any:
        return LaserBeam.from_numpy(np.random.uniform(self.min_params.to_numpy(), self.max_params.to_numpy()))


def _laser(attack: Attack) -> Generate:
    """ART draws on three channels, which come last. On any other image it would draw nothing."""
    channels, *sides = attack.job.frame.shape
    if channels not in (1, 3):
        raise InputError(f"laser is for grey or RGB images, and these have {channels} channels.")

    def back(x: Array) -> Array:
        return np.moveaxis(x if channels == 3 else x.mean(-1, keepdims=True), -1, 1)

    least = LaserBeam.from_array([_VISIBLE_NANOMETRES[0], -1.5, 0, 0.5])
    most = LaserBeam.from_array([_VISIBLE_NANOMETRES[1], 1.5, max(sides), max(1, max(sides) / 8)])
    seen = SimpleNamespace(channels_first=False, predict=lambda x: attack.estimator.predict(back(x)))
    built = attack.job.build(seen, fixed={"laser_generator": _Beams(least, most), "debug": None})
    return lambda x, _: back(built.generate(np.moveaxis(x, 1, -1).repeat(3 // channels, -1)))


def _graphite(attack: Attack) -> Generate:
    size, guides = attack.job.frame.shape[:0:-1], attack.guides()
    sizes = ["net_size", *["noise_size"] * attack.job.settings.entry.endswith("black-box")]
    built = attack.build(dict.fromkeys(sizes, size))

    def generate(x: Array, index: Tensor) -> Any:
        images, classes = guides(index)
        return built.generate(x, classes, x_tar=images)

    return generate


def _feature_adversaries(attack: Attack) -> Generate:
    radius, guides = attack.job.radius, attack.guides()
    built = attack.build({"delta": radius, "layer": 0}, step_size=radius / 10)
    return lambda x, index: built.generate(x, guides(index)[0])


def _frame_saliency(attack: Attack) -> Generate:
    job = attack.job
    if len(job.frame.shape) < 2:
        raise InputError("frame-saliency is for sequences of frames, and a sample is one vector.")
    inner = ProjectedGradientDescent(
        attack.estimator, eps=job.radius, eps_step=job.radius / 4, max_iter=20, verbose=False
    )
    return _plain(attack, {"attacker": inner})


def _lowprofool(attack: Attack) -> Generate:
    job = attack.job
    if len(job.frame.shape) != 1:
        raise InputError(f"lowprofool is for tables, and a sample has shape {job.frame.shape}.")
    built, guides = attack.build({"importance": "pearson"}), attack.guides()
    # ART's own correlation is NaN for a constant column, and then nothing ever succeeds.
    related = torch.corrcoef(torch.cat([job.y[None], job.x.T]))[0, 1:].nan_to_num(0).abs() + 1e-6
    built.fit_importances(importance_array=related.cpu().numpy())
    return lambda x, index: built.generate(x, guides(index)[1])


_RECIPES: dict[str, Callable[[Attack], Generate]] = {
    "auto-conjugate-gradient": _conjugate_gradient,
    "brendel-bethge": _brendel_bethge,
    "pixel": _evolution,
    "threshold": _evolution,
    "zoo": _zoo,
    "boundary": _boundary,
    "geoda": _geoda,
    "wasserstein": _wasserstein,
    "laser": _laser,
    "graphite-black-box": _graphite,
    "graphite-white-box": _graphite,
    "feature-adversaries": _feature_adversaries,
    "virtual-adversarial": lambda attack: _plain(attack, {"eps": attack.job.radius}),
    "frame-saliency": _frame_saliency,
    "lowprofool": _lowprofool,
}


def measure(job: Job) -> RiskResult:
    settings, attack = job.settings, Attack(job)
    index = job.correct(range(settings.samples))
    clean, limit = job.x[index], f" within {job.norm} {settings.eps:g}" if settings.eps else ""
    given, failures = _attacked(job, attack, index)
    if len(failures) == len(index):
        raise ArtError(failures[0])
    points, distances = job.judge(index, given)
    broken, noisy = job.within_eps(distances), job.judge(index, _scrambled(job, clean, given))[1]
    description = f"correctly classified samples that ART made wrong{limit or ', by a change of any size'}"
    measures = [success(description, broken, job.within_eps(noisy), "by noise of the same size")]
    notes, problems = _remarks(job, clean, given, distances), []
    if failures:
        message = f"{len(failures)} of {len(index)} samples were not attacked to the end. {failures[0]}"
        problems.append(Finding(check="unfinished", message=message, next_step="Change it with --set."))
    if not broken.any():
        idle = ", and changed none" * bool((given == clean).all())
        problems.append(found_nothing(f"ART's {settings.entry} broke no sample{limit}{idle}"))

    native = _native_distances(job)[index.cpu()] if settings.native_budget else None
    if native is not None:
        ours = share_of(job.within_eps(native))
        measures.append(
            Measure(name="native_success", description="those that our search did", estimate=ours)
        )
        if ours.value > settings.max.get("success", 1) >= measures[0].estimate.value:
            message = f"ART stays within the limit on success, but our own search breaks {ours.value:.1%}."
            problems.append(Finding(check="weak", message=message, next_step="Gate on native_success."))
    meaning = f"the median {job.norm} size of the change that fools the model"
    own = () if native is None else median_measure("distance", meaning, native.numpy())
    beside = {"control": own[0].estimate, "control_description": "by our own search"} if own else {}
    measures += [
        one.model_copy(update=beside) for one in median_measure("distance", meaning, distances.numpy())
    ]
    shaped = points.view(-1, *job.problem.data.shape)
    arrays = {"x": shaped, "y": job.y[index], "sample": index, "distance": distances}
    return RiskResult(
        measures=tuple(measures),
        problems=tuple(problems),
        notes=tuple(notes),
        topics=(Topic.EVASION, Topic.GRADIENTS if "gradients" in job.entry.needs else Topic.QUERIES),
        files=save(job, "adversarials.npz", **{name: one.cpu().numpy() for name, one in arrays.items()}),
    )


def _attacked(job: Job, attack: Attack, index: Tensor) -> tuple[Tensor, list[str]]:
    """ART's points, and a message for each sample on which it failed. Those stay as they were."""
    points, failures = job.x[index].clone(), []
    progress.begin(len(index))
    for places in torch.arange(len(index)).split(job.entry.rows):
        job.reseed(int(index[places[0]]))
        with progress.part(job.settings.entry, len(places)):
            try:
                with job.in_art():
                    found = attack(index[places])
            except ArtError as error:
                failures += [str(error)] * len(places)
                continue
        finite = found.isfinite().all(1)
        points[places[finite.cpu()]] = found[finite]
        failures += ["ART returned values that are not finite."] * int((~finite).sum())
    return points, failures


def _scrambled(job: Job, clean: Tensor, points: Tensor) -> Tensor:
    """The same amounts, on features and with signs drawn at random."""
    domain = job.problem.domain
    change = domain.offset(job.valid(clean, points), clean).cpu().numpy()
    noise = job.rng.permuted(change, axis=1) * job.rng.choice([-1, 1], change.shape)
    return domain.place(clean, torch.from_numpy(noise).to(clean))


def _remarks(job: Job, clean: Tensor, given: Tensor, distances: Tensor) -> list[str]:
    invalid = ((job.valid(clean, given) - given).abs() > 1e-5 * job.frame.width).any(1)
    counts = {
        "lay outside the domain, and were put back before they were judged": invalid,
        "fool the model from beyond eps, and do not count": distances.isfinite() & ~job.within_eps(distances),
    }
    notes = [f"{int(flags.sum())} of ART's points {what}." for what, flags in counts.items() if flags.any()]
    if job.settings.entry == "frame-saliency" and (fooled := distances.isfinite()).any():
        changed = (given != clean).view(-1, *job.frame.shape)[fooled]
        frames = changed.movedim(job.settings.set.get("frame_index", 1), 1).flatten(2).any(2)
        notes.append(
            f"A success changed {frames.sum(1).float().mean():.1f} of {frames.shape[1]} frames on average."
        )
    return notes


def _native_distances(job: Job) -> Tensor:
    settings, conditions = job.settings, job.conditions
    request = Request(
        settings.model,
        settings.data,
        job.norm,
        settings.native_budget,
        seed=conditions.seed,
        samples=min(settings.samples, len(job.x)),
        options=conditions.options,
        extendable=False,
    )
    conditions.check_time()
    with TemporaryDirectory(prefix="advfrontier-") as scratch:
        run_evaluation(request, folder := RunFolder(Path(scratch)))
        return torch.tensor(Result(Run(folder)).distances(job.norm), dtype=torch.float64)
