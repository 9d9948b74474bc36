"""Each gradient-free solver beside a peer's, under one meter and one cap."""

from typing import Any

import numpy as np
from torch import Tensor

import advfrontier as af
from advfrontier.bench.libraries import foolbox
from advfrontier.frontiers.bench_folder import BenchFolder
from benchmarks import zoo
from benchmarks.measuring import CACHE, print_table

BUDGET = 2000
MODELS = ("mnist-convsmall-standard", "cifar10-convsmall-pgd")
FOLDER = BenchFolder(CACHE / "gradient-free")


def foolbox_hop_skip_jump(model: Any, x: Tensor, y: Tensor, norm: str) -> Tensor:
    """It gets the start that ours finds for itself: the nearest sample of another class, free of charge."""
    library = foolbox.LIBRARY.load()
    starts = x[
        (x.flatten(1)[:, None] - x.flatten(1)).norm(dim=2).masked_fill(y[:, None] == y, np.inf).argmin(1)
    ]
    attack = library.attacks.HopSkipJumpAttack(constraint=norm)
    return attack.run(library.PyTorchModel(model, bounds=(0, 1)), x, y, starting_points=starts)


PAIRS = [
    *(("square", norm, "autoattack:square") for norm in ("linf", "l2", "l1")),
    *(("hopskipjump", norm, foolbox_hop_skip_jump) for norm in ("linf", "l2")),
    ("sparse-rs", "l0", None),
]


def gradient_free() -> None:
    def cell(model: str, solver: str, norm: str, peer: Any) -> str:
        attacks = {name: name for name in (solver, "gradient-free", "race")} | (
            {f"peer of {solver}": peer} if peer else {}
        )
        af.benchmark(
            zoo.model_file(model), zoo.samples(model, 64), attacks, norm, budget=BUDGET, out=FOLDER.path
        )
        ours, automatic, race, *theirs = (
            af.load(FOLDER.run_of(model, norm, name).path).distances(norm) for name in attacks
        )
        both = np.isfinite([ours, *theirs]).all(0) & (race > 0)
        against = f"{ours[both].mean() / theirs[0][both].mean():.2f}" if peer else "-"
        unbroken = "/".join(str(np.isinf(found).sum()) for found in (ours, *theirs))
        return f"{against} ({unbroken}); {np.median(automatic[race > 0] / race[race > 0]):.2f}"

    rows = (
        [solver, norm, *(cell(model, solver, norm, peer) for model in MODELS)] for solver, norm, peer in PAIRS
    )
    print_table(["ours / peer (unbroken); automatic / race", "", *MODELS], rows)
