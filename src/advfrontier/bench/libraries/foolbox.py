"""Foolbox."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from advfrontier.bench.libraries.library import CONVEX, DENSE, Adapter, Library, steps_within
from advfrontier.bench.meter import Meter


def _run(foolbox: Any, attack: Any, model: Meter, x: Tensor, y: Tensor, **radius: float) -> Any:
    return attack.run(foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device), x, y, **radius)


def _minimal(build: Callable[[Any, str, int], Any]) -> Callable[..., Any]:
    def attack(foolbox: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int) -> Any:
        return _run(foolbox, build(foolbox.attacks, norm, budget), model, x, y)

    return attack


def _fmn(attacks: Any, norm: str, budget: int) -> Any:
    if norm == "linf":
        return attacks.LInfFMNAttack(steps=steps_within(budget), max_stepsize=10)
    return getattr(attacks, f"{norm.capitalize()}FMNAttack")(steps=steps_within(budget))


def _cw(attacks: Any, norm: str, budget: int) -> Any:
    return attacks.L2CarliniWagnerAttack(5, steps_within(budget, rounds=5), stepsize=0.1, initial_const=0.1)


def _ead(attacks: Any, norm: str, budget: int) -> Any:
    return attacks.EADAttack(5, steps_within(budget, rounds=5), initial_const=0.1, decision_rule="L1")


def _pgd(foolbox: Any, model: Meter, x: Tensor, y: Tensor, norm: str, budget: int, eps: float) -> Any:
    kind = "SparseL1DescentAttack" if norm == "l1" else f"{norm.capitalize()}PGD"
    return _run(foolbox, getattr(foolbox.attacks, kind)(steps=steps_within(budget)), model, x, y, epsilon=eps)


LIBRARY = Library(
    "foolbox",
    "pip install foolbox",
    {
        "fmn": Adapter(_minimal(_fmn)),
        "ddn": Adapter(_minimal(lambda attacks, _, q: attacks.DDNAttack(steps=steps_within(q))), ("l2",)),
        "deepfool": Adapter(
            _minimal(lambda attacks, norm, _: getattr(attacks, f"{norm.capitalize()}DeepFoolAttack")()), DENSE
        ),
        "cw": Adapter(_minimal(_cw), ("l2",)),
        "ead": Adapter(_minimal(_ead), ("l1",)),
        "pgd": Adapter(_pgd, CONVEX),
    },
    unused=("git", "requests"),
)
