"""How each of ART's evasion attacks is built and called."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.attacks.evasion.laser_attack.laser_attack import LaserBeam, LaserBeamGenerator
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.errors import InputError
from advfrontier.risks.art.job import Job, elsewhere
from advfrontier.risks.art.views import Estimator, View, as_scikit_learn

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
