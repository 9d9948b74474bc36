"""Ten times the samples, and what the driver can keep up with."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from advfrontier.engine.evaluation import evaluated, run_units
from advfrontier.engine.executor import make_executor
from advfrontier.engine.loop import Ensemble, Search
from advfrontier.engine.preparation import Request
from advfrontier.runs.folder import RunFolder
from benchmarks import zoo
from benchmarks.measuring import print_table
from benchmarks.scaling.commands import evaluation, run

MODEL = "mnist-mlp6x100-standard"


def growth() -> None:
    with TemporaryDirectory() as scratch:
        few, many = (
            run(*evaluation(MODEL, count, "--norm", "linf", "--out", Path(scratch, str(count))))
            for count in (1_000, 10_000)
        )
    print_table(
        ["", "1,000 samples", "10,000", "ratio"],
        (
            [name, f"{one:.0f}", f"{other:.0f}", f"{other / one:.2f}"]
            for name, one, other in zip(("seconds", "peak MB"), few[1:], many[1:], strict=True)
        ),
    )


@dataclass(frozen=True)
class _Idle(Ensemble):
    """An ensemble that never asks the model, which therefore costs nothing."""

    name: str = "idle"
    norms: tuple[str, ...] = zoo.NORMS
    least_budget: int = 1
    default_budget: int = 1
    shares_points: bool = True

    def spend(self, search: Search) -> None:
        pass


def driver() -> None:
    def rows() -> Iterator[list[object]]:
        for shape, count in (((1, 28, 28), 10_000), ((3, 224, 224), 320)):
            x = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
            yield [shape, *_handing_out(x)]

    print_table(["sample", "samples to a unit", "units", "a second", "driver's CPU ms for each"], rows())


def _handing_out(x: np.ndarray) -> list[object]:
    """Timed on a second pass, once the workers are up."""

    def model(batch: torch.Tensor) -> torch.Tensor:
        return batch.flatten(1)[:, :2] + torch.tensor([2.0, 0.0])

    with TemporaryDirectory() as scratch, make_executor(2, None) as executor:
        folder, request = (
            RunFolder(Path(scratch)),
            Request(model, (x, np.zeros(len(x))), attack=_Idle(), executor=executor),
        )
        with evaluated(request, folder) as dispatcher:
            shards = dispatcher.job.manifest.own_shards()
            for file in (units := [folder.unit_file(k, norm) for k in shards for norm in zoo.NORMS]):
                file.unlink()
            began, cpu = time.perf_counter(), time.process_time()
            run_units(dispatcher, {shard: len(rows) for shard, rows in shards.items()}, folder)
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return [len(shards[0]), len(units), f"{len(units) / seconds:.0f}", f"{1000 * cpu / len(units):.1f}"]
