"""Other libraries' attacks, at AttackBench's settings."""

import importlib.util
import math
import sys
import types
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]


def adv_lib_solvers(norm: str, steps: int = 500) -> dict[str, Attack]:
    """adv-lib's version of each of our solvers in this norm. A step is two queries."""
    for unused in ("visdom", "torchvision"):  # it imports these for logging and LPIPS alone
        if unused not in sys.modules and importlib.util.find_spec(unused) is None:
            sys.modules[unused] = types.ModuleType(unused)
            sys.modules[unused].models = None
    from adv_lib import attacks

    order = ORDERS[norm]
    # Its name for the l(2/3) prox is 23.
    step_size = {"\N{GREEK SMALL LETTER ALPHA}_init": 10.0 if norm == "linf" else 1.0}
    solvers: dict[str, Attack] = {
        "fmn": partial(attacks.fmn, norm=order, steps=steps, **step_size),
        "pdpgd": partial(
            attacks.pdpgd, norm=order, num_steps=steps, proximal_operator=23 if norm == "l0" else None
        ),
    }
    if norm in ("l1", "l2"):
        first = 0.5 if norm == "l1" else 0.1
        solvers["alma"] = partial(attacks.alma, distance=norm, num_steps=steps, init_lr_distance=first)
    if norm == "l2":
        solvers["ddn"] = partial(attacks.ddn, steps=steps, levels=None)
        solvers["pdgd"] = partial(attacks.pdgd, num_steps=steps)
    if norm == "l0":
        solvers["sigma-zero"] = partial(attacks.sigma_zero, num_steps=steps)
    return solvers


def distances(model: nn.Module, x: Tensor, y: Tensor, points: Tensor, norm: str) -> NDArray[np.float64]:
    """Infinite where a point is not misclassified. A near tie counts for the peer, which keeps no margin."""
    with torch.no_grad():
        logits = model(points)
    margin = logits.scatter(1, y[:, None], -math.inf).amax(1) - logits.gather(1, y[:, None])[:, 0]
    sizes = torch.linalg.vector_norm((points.detach().double() - x).flatten(1), ORDERS[norm], dim=1)
    return torch.where((margin > -1e-5) & (sizes > 0), sizes, math.inf).numpy()


def autoattack_survivors(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float, version: str = "standard"
) -> list[int]:
    """The samples that AutoAttack leaves robust."""
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, version=version)
    points, _ = attack.run_standard_evaluation(x, y)
    with torch.no_grad():
        return (model(points).argmax(1) == y).nonzero().view(-1).tolist()
