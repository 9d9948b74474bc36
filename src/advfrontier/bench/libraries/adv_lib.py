"""Rony's adversarial-library."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from advfrontier.bench.libraries.library import CONVEX, DENSE, Adapter, Library, steps_within
from advfrontier.bench.meter import Meter
from advfrontier.quantities import ORDERS

_ALPHA = "\N{GREEK SMALL LETTER ALPHA}"


def _minimal(function: str, options: Callable[[str, int, int], dict[str, Any]]) -> Callable[..., Any]:
    def attack(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
        return getattr(attacks, function)(model, x, y, **options(norm, budget, model.classes))

    return attack


def _fmn(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {
        "norm": ORDERS[norm],
        "steps": steps_within(budget),
        f"{_ALPHA}_init": 10 if norm == "linf" else 1,
    }


def _pdpgd(norm: str, budget: int, classes: int) -> dict[str, Any]:
    two_thirds = 23 if norm == "l0" else None
    return {"norm": ORDERS[norm], "num_steps": steps_within(budget), "proximal_operator": two_thirds}


def _alma(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {
        "distance": norm,
        "num_steps": steps_within(budget),
        "init_lr_distance": 0.5 if norm == "l1" else 0.1,
    }


def _fab(norm: str, budget: int, classes: int) -> dict[str, Any]:
    return {"norm": ORDERS[norm], "n_iter": steps_within(budget, classes + 1)}


def _apgd(attacks: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: Tensor) -> Any:
    loss = "dlr" if model.classes > 2 else "ce"
    options = {"n_iter": steps_within(budget - 6), "loss_function": loss, "use_large_reps": norm == "l1"}
    return attacks.apgd(model, x, y, eps, ORDERS[norm], **options)


LIBRARY = Library(
    "adv_lib.attacks",
    "pip install tqdm && pip install --no-deps adv-lib",
    {
        "fmn": Adapter(_minimal("fmn", _fmn)),
        "pdpgd": Adapter(_minimal("pdpgd", _pdpgd)),
        "alma": Adapter(_minimal("alma", _alma), ("l1", "l2")),
        "ddn": Adapter(_minimal("ddn", lambda _, q, c: {"steps": steps_within(q), "levels": None}), ("l2",)),
        "pdgd": Adapter(_minimal("pdgd", lambda _, q, c: {"num_steps": steps_within(q)}), ("l2",)),
        "sigma-zero": Adapter(
            _minimal("sigma_zero", lambda _, q, c: {"num_steps": steps_within(q)}), ("l0",)
        ),
        "vfga": Adapter(_minimal("vfga", lambda *_: {"targeted": False}), ("l0",)),
        "fab": Adapter(_minimal("fab", _fab), CONVEX),
        "deepfool": Adapter(_minimal("df", lambda norm, q, c: {"norm": ORDERS[norm]}), DENSE),
        "superdeepfool": Adapter(_minimal("sdf", lambda *_: {}), ("l2",)),
        "apgd": Adapter(_apgd, CONVEX, takes_many_radii=True),
    },
    unused=("visdom", "torchvision"),
)
