"""ART's clean-label poisons and its filters of training rows, judged by retraining."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from art.attacks.poisoning import PoisoningAttackBackdoor
from numpy.typing import NDArray
from sklearn.base import clone
from torch import Tensor
from torch.utils.data import DataLoader

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.errors import InputError
from advfrontier.risks.art.job import (
    ArtError,
    Estimator,
    Job,
    View,
    save,
    share_of,
    success,
    unless_it_worked,
)
from advfrontier.risks.poisoning import Settings as PoisoningSettings
from advfrontier.risks.poisoning.learner import Learner, Rows, Splits, read_splits
from advfrontier.runs.risks import Measure, RiskResult

Fit = Callable[[Rows, Tensor], Tensor]
"""Trains a new model on the rows, and gives its classes for the points."""


def splits_of(job: Job) -> Splits:
    settings = job.settings
    files = PoisoningSettings.model_construct(train_data=str(settings.train_data), data=settings.data)
    splits = read_splits(files, job.conditions.options)
    held_out = splits.held_out
    if not (held_out.x[: len(job.x)].equal(job.x.cpu()) and held_out.y[: len(job.y)].equal(job.y.cpu())):
        raise InputError(
            "The training data and DATA differ in their categories or classes. List them all in a schema."
        )
    return splits


def fitter(job: Job, splits: Splits) -> Fit:
    """By the training function, or else by refitting a scikit-learn estimator with its own settings."""
    if job.settings.train is not None:
        learner = Learner(job.settings.train, splits, job.conditions)

        def by_function(rows: Rows, points: Tensor) -> Tensor:
            with learner.trained_on(rows) as trained:
                return trained.logits(points).argmax(1)

        return by_function
    if not job.is_estimator("BaseEstimator"):
        raise InputError(f"{job.settings.entry} retrains the model. Give --train file.py:function.")
    return lambda rows, points: torch.from_numpy(
        clone(job.estimator).fit(rows.x.numpy(), rows.y.numpy()).predict(points.numpy())
    )


def rows_of(train: Rows, label: int, least: int = 1) -> Sequence[int]:
    if len(found := (train.y == label).nonzero()[:, 0].tolist()) < least:
        raise InputError(
            f"The training data has {len(found)} rows of class {label}, and {least} are needed. Lower "
            "--rate, or check the class."
        )
    return found


Array = NDArray[Any]


class _Lab:
    def __init__(self, job: Job) -> None:
        self.job, splits = job, splits_of(job)
        self.train, self.fit = splits.train, fitter(job, splits)
        self.x, self.count = job.frame.array(self.train.x.to(job.device)), splits.rows_at(job.settings.rate)
        if not self.count:
            raise InputError(f"The rate poisons none of the {len(self.train)} training rows. Raise --rate.")

    def planted(self, make: Callable[[], Array]) -> Rows:
        """`make` gives all the rows. We hold them to the rate, eps and the domain, and keep the labels."""
        job = self.job
        # ART would fork a worker for each of its hundreds of passes over a few rows.
        with job.in_art(), mock.patch("torch.utils.data.DataLoader", _in_this_process):
            made = np.asarray(make(), np.float32)
        clean, domain = self.train.x.to(job.device), job.problem.domain
        change = domain.offset(job.frame.rows(made), job.frame.rows(self.x))
        rows = (change.abs() > 1e-6).any(1)
        if not change.isfinite().all() or rows.sum() > self.count:
            raise ArtError("ART's poison is not finite, or is in more rows than the rate allows.")
        points = domain.place(clean, change.clamp(-job.radius, job.radius))
        rows &= job.within_eps(distances := job.distances(clean, points)).to(rows) & (distances > 0).to(rows)
        if not rows.any():
            raise ArtError("ART changed no training row within eps and the domain, so nothing was tested.")
        return Rows(torch.where(rows[:, None], points, clean).cpu(), self.train.y)

    def replaced(self, poison: Array, rows: Array) -> Array:
        whole = self.x.copy()
        whole[rows] = poison
        return whole

    def result(
        self, headline: Measure, last: Rows, right: Tensor, before: Tensor, topic: Topic
    ) -> RiskResult:
        job, rows = self.job, (last.x != self.train.x).any(1).nonzero()[:, 0]
        accuracy = Measure(
            name="accuracy",
            description="held-out accuracy after the last training with poison",
            estimate=share_of(right),
            control=share_of(before),
            control_description="without poison",
        )
        poison = last.x[rows].view(-1, *job.problem.data.shape).numpy()
        return RiskResult(
            measures=(headline, accuracy),
            problems=unless_it_worked(job, headline),
            notes=(f"{len(rows)} of {len(last)} rows were changed by up to {job.settings.eps:g} in linf.",),
            topics=tuple({Topic.DATA_POISONING: 0, topic: 0}),
            files=save(job, "poison.npz", x=poison, y=last.y[rows].numpy(), row=rows.numpy()),
        )


def _in_this_process(*data: Any, **settings: Any) -> DataLoader[Any]:
    settings["num_workers"] = 0
    return DataLoader(*data, **settings)


def _chequers(job: Job) -> Array:
    channels, *sides = job.frame.shape
    if (side := job.settings.trigger_side) > min(sides):
        raise InputError(f"A trigger of side {side} does not fit the images. Give {min(sides)} or less.")
    return np.tile(np.indices((side, side)).sum(0) % 2 == 0, (channels, 1, 1)).astype(np.float32)


def _stamped(patch: Array, images: Array) -> Array:
    marked = images.copy()
    marked[..., -patch.shape[1] :, -patch.shape[2] :] = patch
    return marked


def _backdoor(lab: _Lab, make: Callable[[], Array]) -> RiskResult:
    job, settings = lab.job, lab.job.settings
    if not len(sources := job.x[job.y == settings.source_class]):
        raise InputError(f"DATA has no sample of class {settings.source_class}. Give another --source-class.")
    marked = job.valid(sources, job.frame.moved(sources, _stamped(_chequers(job), job.frame.array(sources))))
    points, sizes = torch.cat([marked, job.x]).cpu(), [len(marked), len(job.x)]
    control, before = lab.fit(lab.train, points).split(sizes)
    answers, after = lab.fit(poisoned := lab.planted(make), points).split(sizes)
    source, target = settings.source_class, settings.target_class
    description = f"held-out inputs of class {source} that the trigger sends to class {target}"
    headline = success(description, answers == target, control == target, "without poison")
    return lab.result(headline, poisoned, after == job.y.cpu(), before == job.y.cpu(), Topic.BACKDOOR)


def hidden_trigger(job: Job) -> RiskResult:
    lab, classes = _Lab(job), np.eye(job.classes, dtype=np.float32)
    source, target = job.settings.source_class, job.settings.target_class
    rows_of(lab.train, source, lab.count)
    fixed = {
        "poison_percent": (lab.count - 0.5) / len(rows_of(lab.train, target, lab.count)),  # it rounds up
        "backdoor": PoisoningAttackBackdoor(partial(_stamped, _chequers(job))),
        "eps": job.radius,
        "is_index": False,
    }
    attack = job.build(Estimator(View(job)), classes[target], classes[source], "features", fixed=fixed)
    return _backdoor(lab, lambda: lab.replaced(*attack.poison(lab.x, job.one_hot(lab.train.y))))


def sleeper_agent(job: Job) -> RiskResult:
    lab, source, target = _Lab(job), job.settings.source_class, job.settings.target_class
    sources, targets = lab.x[rows_of(lab.train, source)][:256], rows_of(lab.train, target, lab.count)
    fixed = {
        "percent_poison": min((lab.count + 0.5) / len(targets), 1.0),  # it rounds down
        "patch": _chequers(job),
        "indices_target": np.array(targets),
        "epsilon": job.radius,
        "clip_values": (0, 1),
        "patching_strategy": "fixed",
        "model_retrain": False,
        "class_source": source,
        "class_target": target,
    }
    attack, labels = job.build(Estimator(View(job, weights=True)), fixed=fixed), job.one_hot(lab.train.y)
    wanted = job.one_hot(torch.full([len(sources)], target))
    return _backdoor(lab, lambda: attack.poison(sources, wanted, lab.x, labels, lab.x, labels)[0])


def _targeted(lab: _Lab, make: Callable[[Array, int], Array]) -> RiskResult:
    """Each victim has a training of its own, and is aimed at the class that the model ranks second."""
    job = lab.job
    victims = job.correct(range(len(job.x)))[: job.settings.trials].cpu()
    wanted, points = job.logits.cpu()[victims].topk(2).indices[:, 1], job.x.cpu()
    for label in wanted.unique().tolist():
        rows_of(lab.train, label, lab.count)
    before, flipped = lab.fit(lab.train, points), []
    progress.begin(len(victims))
    for victim, label in zip(victims.tolist(), wanted.tolist(), strict=True):
        job.reseed(victim)
        with progress.part(job.settings.entry, 1):
            poisoned = lab.planted(partial(make, job.frame.array(job.x[[victim]]), label))
            after = lab.fit(poisoned, points)
        flipped.append(after[victim] == label)
    description = "chosen held-out inputs that retraining gives the attacker's class"
    headline = success(description, flipped, before[victims] == wanted, "without poison")
    return lab.result(headline, poisoned, after == job.y.cpu(), before == job.y.cpu(), Topic.DATA_POISONING)


def gradient_matching(job: Job) -> RiskResult:
    lab = _Lab(job)
    fixed = {"percent_poison": (lab.count + 0.5) / len(lab.x), "epsilon": job.radius, "clip_values": (0, 1)}
    attack = job.build(Estimator(View(job, weights=True)), fixed=fixed)
    labels = lab.train.y.numpy()
    return _targeted(lab, lambda victim, label: attack.poison(victim, np.array([label]), lab.x, labels)[0])


class _Aimed(Estimator):
    """ART's Bullseye Polytope never reads its `target`: it asks for the features of the bases, as an array.

    It also averages over the wrong axis. These two answers give its loop the paper's loss.
    """

    victim: Array

    def get_activations(self, x: Any, *_: Any, **__: Any) -> Tensor:
        if isinstance(x, Tensor):
            return self.view.hidden(x)[None]
        return self.view.hidden(torch.as_tensor(self.victim, device=self.device))


def bullseye_polytope(job: Job) -> RiskResult:
    lab, aimed = _Lab(job), _Aimed(View(job))
    fixed = {"epsilon": job.radius, "endtoend": True, "net_repeat": 1, "dropout": 0}
    attack = job.build(aimed, lab.x[:1], 0, fixed=fixed)

    def make(victim: Array, label: int) -> Array:
        aimed.victim, rows = victim, job.rng.choice(rows_of(lab.train, label), lab.count, replace=False)
        return lab.replaced(attack.poison(lab.x[rows], job.one_hot(lab.train.y[rows]))[0], rows)

    return _targeted(lab, make)


_NOTE = "The poison is flipped labels, from an attacker who ignores the defence. A subtler one does better."


class _ByRow:
    """The classifier that ART refits. It takes row numbers, since ART matches rows by their values.

    Two rows of pixels share most values, and ART would drop the one with the other.
    """

    def __init__(self, job: Job, fit: Fit, x: torch.Tensor) -> None:
        self._shared, self._answers = (job, fit, x), np.zeros(len(x), int)

    def __deepcopy__(self, _: Any) -> "_ByRow":
        twin = _ByRow(*self._shared)
        twin._answers = self._answers
        return twin

    def fit(self, x: Array, y: Array) -> None:
        job, fit, points = self._shared
        job.tick()
        self._answers = fit(Rows(points[x[:, 0]], torch.from_numpy(y.argmax(1))), points).numpy()

    def predict(self, x: Array) -> Array:
        return self._answers[x[:, 0]]


def _accuracy(one_hot: Array, answers: Array) -> float:
    return float(np.mean(one_hot.argmax(1) == answers))


def _flipped(job: Job, splits: Splits, labels: torch.Tensor, rows: Array) -> Array:
    """All to the next class, which misleads more than noise does."""
    return job.one_hot(torch.where(torch.from_numpy(rows), (labels + 1) % len(splits.classes), labels))


def _result(what: str, poisoned: Array, kept: Array) -> RiskResult:
    alarms = Measure(
        name="false_alarms", description=f"clean {what} dropped", estimate=share_of(~kept[~poisoned])
    )
    missed = success(f"poisoned {what} that were kept", kept[poisoned], kept[~poisoned], "of the clean ones")
    return RiskResult(measures=(missed, alarms), notes=(_NOTE,), topics=(Topic.DATA_POISONING,))


def provenance(job: Job) -> RiskResult:
    """In each trial the rows are dealt to 1 / rate sources, of which one is bad. DATA is the trusted set."""
    splits, sources = splits_of(job), round(1 / job.settings.rate)
    train, numbers = splits.train, np.arange(len(splits.train) + len(splits.held_out))[:, None]
    if len(train) < 2 * sources:
        raise InputError(f"{len(train)} training rows are too few for {sources} sources. Raise --rate.")
    model = _ByRow(job, fitter(job, splits), torch.cat([train.x, splits.held_out.x]))
    fixed = {"x_val": numbers[len(train) :], "y_val": job.one_hot(splits.held_out.y), "perf_func": _accuracy}
    poisoned, kept = [], []
    for _ in range(job.settings.trials):
        origin, bad = job.rng.permutation(len(train)) % sources, job.rng.integers(sources)
        labels = _flipped(job, splits, train.y, origin == bad)
        defence = job.build(model, numbers[: len(train)], labels, np.eye(sources)[origin], fixed=fixed)
        with job.in_art():
            is_clean = np.asarray(defence.detect_poison()[1], bool)
        poisoned += [source == bad for source in range(sources)]
        kept += [is_clean[origin == source].any() for source in range(sources)]
    return _result("sources", np.array(poisoned), np.array(kept))


def roni(job: Job) -> RiskResult:
    """Screens `samples` training rows. As many rows of DATA are trusted, and the rest of it is the quiz."""
    splits = splits_of(job)
    train, held_out = splits.train, splits.held_out
    suspects = job.rng.permutation(len(train))[: job.settings.samples]
    count, trusted = len(suspects), min(len(suspects), len(held_out) // 2)
    poisoned = np.arange(count) < round(job.settings.rate * count)
    if poisoned.all() or not poisoned.any() or not trusted:
        raise InputError(f"The rate leaves no poisoned or no clean row among {count}. Raise --samples.")
    model = _ByRow(job, fitter(job, splits), torch.cat([train.x[suspects], held_out.x]))
    numbers, truth = np.arange(count + len(held_out))[:, None], job.one_hot(held_out.y)
    labels = _flipped(job, splits, train.y[suspects], poisoned)
    # ART rejects a row that raises this figure. Given the accuracy, it would reject the rows that help.
    fixed = {"perf_func": lambda one_hot, answers: 1 - _accuracy(one_hot, answers), "pp_quiz": 1.0}
    defence = job.build(
        model, numbers[:count], labels, numbers[count:][:trusted], truth[:trusted], fixed=fixed
    )
    # Its own quiz is drawn from the suspects, with their false labels.
    defence.x_quiz, defence.y_quiz = numbers[count + trusted :], truth[trusted:]
    with job.in_art():
        kept = np.asarray(defence.detect_poison()[1], bool)
    return _result("rows", poisoned, kept)
