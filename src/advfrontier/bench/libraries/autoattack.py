"""AutoAttack and its parts, from the pyautoattack package."""

from typing import Any

from torch import Tensor

from advfrontier.bench.libraries.library import CONVEX, Adapter, Library, steps_within
from advfrontier.bench.meter import Meter


def _suite(library: Any, model: Meter, x: Tensor, norm: str, eps: float) -> Any:
    suite = library.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=x.device)
    suite.apgd_targeted.n_target_classes = min(suite.apgd_targeted.n_target_classes, model.classes - 1)
    suite.fab.n_target_classes = min(suite.fab.n_target_classes, model.classes - 1)
    return suite


def _standard(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, eps: float) -> Any:
    return _suite(library, model, x, norm, eps).run_standard_evaluation(x, y, batch_size=len(x))[0]


def _apgd_ce(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    attack = _suite(library, model, x, norm, eps).apgd
    attack.n_iter = attack.n_iter_orig = steps_within(budget - 6)
    attack.n_restarts = 1
    return attack.perturb(x, y)


def _apgd_t(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    attack = _suite(library, model, x, norm, eps).apgd_targeted
    attack.n_target_classes = min(attack.n_target_classes, max(1, budget // 60))
    attack.n_iter = attack.n_iter_orig = steps_within(budget, rounds=attack.n_target_classes)
    attack.n_restarts = 1
    return attack.perturb(x, y)


def _fab_t(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
    # It skips a sample that is broken within its radius. With none that small, every target is tried.
    attack = _suite(library, model, x, norm, 0.0).fab
    attack.targeted, attack.n_iter = True, steps_within(budget, cost=3, rounds=attack.n_target_classes)
    return attack.perturb(x, y)


def _square(library: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    attack = _suite(library, model, x, norm, eps).square
    attack.n_queries, attack.rescale_schedule = steps_within(budget, cost=1), True
    return attack.perturb(x, y)


LIBRARY = Library(
    "pyautoattack",
    "pip install --no-deps pyautoattack",
    {
        "standard": Adapter(_standard, CONVEX),
        "apgd-ce": Adapter(_apgd_ce, CONVEX),
        "apgd-t": Adapter(_apgd_t, CONVEX),
        "fab-t": Adapter(_fab_t, CONVEX),
        "square": Adapter(_square, CONVEX),
    },
)
