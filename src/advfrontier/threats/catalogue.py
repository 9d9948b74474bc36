"""Norms by name."""

from advfrontier.errors import unknown_choice
from advfrontier.runs.manifest import DataFacts
from advfrontier.threats.dense import L2, Linf
from advfrontier.threats.norm import Norm
from advfrontier.threats.pixels import PixelL0
from advfrontier.threats.sparse import L0, L1

NORMS: dict[str, Norm] = {norm.name: norm for norm in (L0(), L1(), L2(), Linf())}


def norm_named(name: str) -> Norm:
    if not isinstance(name, str) or name.lower() not in NORMS:
        raise unknown_choice("norm", name, NORMS)
    return NORMS[name.lower()]


def norms_on(data: DataFacts) -> dict[str, Norm]:
    return NORMS | {"l0": PixelL0(data.shape)} if data.domain.l0 == "pixels" else NORMS
