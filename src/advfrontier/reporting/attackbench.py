"""Writing our results as AttackBench's analysis scripts read them. Its JSON has a bare `Infinity`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import InputError
from advfrontier.files import write_atomically
from advfrontier.metrics.areas import trapezoid_aoi
from advfrontier.metrics.entries import Entry, file_name
from advfrontier.metrics.leaderboard import Board, Field
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32

_PREFIXES = {
    "adv-lib": "adv_lib",
    "foolbox": "fb",
    "torchattacks": "ta",
    "art": "art",
    "autoattack": "original",
}


def write_attackbench(board: Board, root: Path, dataset: str) -> None:
    """Our own finished runs, with the best distances and the compiled scores of each model and norm."""
    if root.is_file() or (root.is_dir() and any(root.iterdir())):
        raise InputError(f"{root} is not empty, and results there could be overwritten. Name a new folder.")
    dataset = file_name(dataset)
    for field in board.fields:
        own = [(e, e.source) for e in field.entries if isinstance(e.source, Run) and not e.failure]
        if not own or not field.can_be_scored:
            continue
        model, batch = file_name(field.model), own[0][1].manifest.layout.shard_samples
        records, best = [], np.full(own[0][1].manifest.data.samples, np.inf)
        for entry, run in own:
            library, name = _library_and_name(entry.attack)
            folder = root / dataset / field.norm / model / f"batch_size_{batch}" / f"{library}_{name}" / "1"
            info = _info(entry, run)
            config = {
                "model": {"dataset": dataset, "name": field.model, "num_max_propagations": entry.budget},
                "dataset": {"batch_size": batch},
                "attack": {"threat_model": field.norm, "name": name, "source": library},
                "seed": run.manifest.settings.seed,
            }
            _write(folder / "config.json", config)
            _write(folder / "info.json", info)
            records.append(
                {"dataset": dataset, "attack": name, "library": library} | _scores(entry, field, info)
            )
            best = np.minimum(best, run.column(field.norm, "distance"))
        ensemble = dict(zip(own[0][0].hashes(), best.tolist(), strict=True))
        _write(root / f"{dataset}-{field.norm}-{model}-{batch}.json", ensemble)
        _write(root / "compiled" / dataset / f"{model}_{field.norm}.json", records)


def _library_and_name(attack: str) -> tuple[str, str]:
    library, _, name = attack.partition(":")
    if library in _PREFIXES and re.fullmatch(r"[a-z-]+", name):
        return _PREFIXES[library], name
    return "advfrontier", file_name(attack)


def _info(entry: Entry, run: Run) -> dict[str, Any]:
    """A run keeps only the best point, so that also stands for the returned one."""
    success = np.isfinite(run.column(entry.norm, "distance"))
    sizes: dict[str, list[float]] = {norm: [] for norm in ORDERS}
    for samples in run.manifest.shards():
        delta = run.points(entry.norm, samples).astype(np.float64) - as_float32(run.inputs(samples))
        for norm, order in ORDERS.items():
            sizes[norm] += np.linalg.norm(delta.reshape(len(delta), -1), order, axis=1).tolist()
    shards = run.manifest.shards()
    stored = zip(run.stored(entry.norm, "backward"), shards, strict=True)
    backward = np.concatenate(
        [np.zeros(len(rows), np.int64) if part is None else part for part, rows in stored]
    )
    return {
        "hashes": entry.hashes(),
        "targeted": False,
        "accuracy": float(run.correct.mean()),
        "ASR": float(success.mean()),
        "ori_success": (~run.correct).tolist(),
        "adv_success": success.tolist(),
        "box_failures": [False] * len(success),
        "num_forwards": (run.column(entry.norm, "queries") - backward).tolist(),
        "num_backwards": backward.tolist(),
        "distances": sizes,
        "best_optim_distances": {
            norm: np.where(success, size, np.inf).tolist() for norm, size in sizes.items()
        },
        "times": [entry.seconds * len(rows) / len(success) for rows in shards],
        "batch_failures": [False] * len(shards),
    }


def _scores(entry: Entry, field: Field, info: dict[str, Any]) -> dict[str, Any]:
    return {
        "model": field.model,
        "threat_model": field.norm,
        "ASR": info["ASR"],
        "optimality": trapezoid_aoi(entry.distances, field.frontier),
        "n_forwards": float(np.mean(info["num_forwards"])),
        "n_backwards": float(np.mean(info["num_backwards"])),
        "time": float(np.mean(info["times"])),
    }


def _write(path: Path, document: object) -> None:
    write_atomically(path, json.dumps(document).encode())
