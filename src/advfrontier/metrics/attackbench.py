"""Reading AttackBench's result folders (Cinà, Rony et al., 2025)."""

from collections.abc import Sized
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, model_validator

from advfrontier.config.documents import DocumentKind
from advfrontier.errors import InputError
from advfrontier.metrics.entries import Entry

_DEEPEST = 7
_FIX = "Give results as AttackBench wrote them."


class _Model(BaseModel):
    name: str
    dataset: str = ""
    num_max_propagations: NonNegativeInt | None = None


class _Attack(BaseModel):
    threat_model: Literal["l0", "l1", "l2", "linf"]


class _Config(BaseModel):
    model: _Model
    attack: _Attack


class _Info(BaseModel):
    hashes: Annotated[list[str], Field(min_length=1)]
    ori_success: list[bool]
    adv_success: list[bool]
    num_forwards: list[NonNegativeInt]
    num_backwards: list[NonNegativeInt]
    best_optim_distances: dict[str, list[NonNegativeFloat]]
    times: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]]
    batch_failures: list[bool] = []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        columns: list[Sized] = [self.ori_success, self.adv_success, self.num_forwards, self.num_backwards]
        if any(len(column) != len(self.hashes) for column in (*columns, *self.best_optim_distances.values())):
            raise ValueError("its lists must have one entry for each hash")
        if {"l0", "l1", "l2", "linf"} - set(self.best_optim_distances):
            raise ValueError("best_optim_distances must have all four norms")
        return self


_CONFIG_FILE = DocumentKind("configuration", _Config, None, 1, _FIX)
_INFO_FILE = DocumentKind("result", _Info, None, 256, _FIX)


def result_folders(root: Path) -> list[Path]:
    """A run that died has only run.json beside its configuration."""
    patterns = ("*/" * depth + name for depth in range(_DEEPEST + 1) for name in ("info.json", "run.json"))
    return list(dict.fromkeys(file.parent for pattern in patterns for file in root.resolve().glob(pattern)))


def read_attackbench(root: Path) -> list[Entry]:
    """Of an attack's numbered runs, the last counts."""
    folders = sorted(result_folders(root), key=lambda folder: (folder.parent, len(folder.name), folder.name))
    latest = {(folder.parent if folder.name.isdigit() else folder): folder for folder in folders}
    configs = {attack: _CONFIG_FILE.read(folder / "config.json") for attack, folder in latest.items()}
    if len(datasets := sorted({config.model.dataset for config in configs.values()})) > 1:
        raise InputError(f"{root} has results on {' and '.join(datasets)}. Name the folder of one data set.")
    return [_entry(attack.name, configs[attack], folder / "info.json") for attack, folder in latest.items()]


def _entry(attack: str, config: _Config, file: Path) -> Entry:
    if not file.exists() or file.stat().st_size <= len("{}\r\n"):
        model, norm = config.model.name, config.attack.threat_model
        return Entry(attack, model, norm, np.empty(0), None, 0.0, 0.0, "crashed: it left no results", [])
    info = _INFO_FILE.read(file)
    found = np.where(info.adv_success, info.best_optim_distances[config.attack.threat_model], np.inf)
    queries = np.add(info.num_forwards, info.num_backwards)[~np.array(info.ori_success)]
    failed = sum(info.batch_failures)
    return Entry(
        attack=attack,
        model=config.model.name,
        norm=config.attack.threat_model,
        distances=np.where(info.ori_success, 0.0, found),
        budget=config.model.num_max_propagations,
        mean_queries=float(queries.sum() / max(len(queries), 1)),
        seconds=sum(info.times),
        failure=f"crashed on {failed} of {len(info.batch_failures)} batches" if failed else None,
        source=info.hashes,
    )
