"""Torchattacks. It takes images alone."""

from typing import Any

from torch import Tensor

from advfrontier.bench.libraries.library import DENSE, Adapter, Library, steps_within
from advfrontier.bench.meter import Meter


def _pgd(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    kind = attacks.PGD if norm == "linf" else attacks.PGDL2
    return kind(model, eps=eps, alpha=eps / 4, steps=steps_within(budget))(x, y)


def _apgd(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    return attacks.APGD(model, norm.capitalize(), eps, steps_within(budget))(x, y)


def _fab(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
    steps = steps_within(budget, model.classes + 2)
    return attacks.FAB(model, norm.capitalize(), x[0].numel(), steps, n_classes=model.classes)(x, y)


def _deepfool(attacks: Any, model: Meter, x: Tensor, y: Tensor) -> Any:
    return attacks.DeepFool(model)(x, y)


def _cw(attacks: Any, model: Meter, x: Tensor, y: Tensor, budget: int) -> Any:
    return attacks.CW(model, steps=steps_within(budget))(x, y)


def _ead(attacks: Any, model: Meter, x: Tensor, y: Tensor, budget: int) -> Any:
    steps = steps_within(budget, cost=3, rounds=5)
    return attacks.EADL1(model, binary_search_steps=5, max_iterations=steps, initial_const=0.1, beta=0.01)(
        x, y
    )


def _sparsefool(attacks: Any, model: Meter, x: Tensor, y: Tensor) -> Any:
    return attacks.SparseFool(model)(x, y)


LIBRARY = Library(
    "torchattacks",
    "pip install --no-deps torchattacks",
    {
        "pgd": Adapter(_pgd, DENSE),
        "apgd": Adapter(_apgd, DENSE),
        "fab": Adapter(_fab, DENSE),  # its l1 form raises
        "deepfool": Adapter(_deepfool, ("l2",)),
        "cw": Adapter(_cw, ("l2",)),
        "ead": Adapter(_ead, ("l1",)),
        "sparsefool": Adapter(_sparsefool, ("l0", "l1")),
    },
)
