"""A whole evaluation: prepare it, classify the clean samples, then run each unit that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from advfrontier.data.samples import Samples, open_samples
from advfrontier.engine.preparation import Plan, Request, make_plan, prepare
from advfrontier.engine.sharing import adopt_better_points
from advfrontier.engine.unit import Job, Unit
from advfrontier.errors import InputError
from advfrontier.models.loading import load_model
from advfrontier.models.model import borrowed
from advfrontier.report.progress import Display
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.record import DamagedRecordError, Record
from advfrontier.runs.table import NO_CLASS
from advfrontier.threats.catalogue import NORMS

__all__ = ["Request", "check_request", "run_evaluation"]


def run_evaluation(request: Request, folder: RunFolder, display: Display) -> None:
    plan = make_plan(request)
    earlier = folder.existing_manifest()
    with _prepared(request, plan, folder) as (job, samples), folder.locked():
        if folder.existing_manifest() != earlier:
            raise InputError(f"Another process has just written to {folder.path}. Try again.")
        folder.write_manifest(job.manifest)
        correct = _classify_clean(job, samples, folder, display)
        _run_units(job, correct, folder, display)


def check_request(request: Request) -> Manifest:
    """Raise whatever `run_evaluation` would refuse in a new folder, or return what it would write there."""
    plan = make_plan(request)
    with TemporaryDirectory() as empty, _prepared(request, plan, RunFolder(Path(empty))) as (job, _):
        return job.manifest


@contextmanager
def _prepared(request: Request, plan: Plan, folder: RunFolder) -> Iterator[tuple[Job, Samples]]:
    with open_samples(request.data, plan.sample_limit) as samples, torch.inference_mode(False):
        with torch.random.fork_rng([]):  # building a model draws its first weights
            model = load_model(request.model, samples.device)
        with borrowed(model) as was_training:
            yield prepare(request, plan, model, samples, folder, was_training), samples


def _read_or_discard(path: Path, display: Display) -> Record | None:
    try:
        return Record.read(path)
    except DamagedRecordError:
        display.say(f"{path} is damaged, and will be recomputed.")
        path.unlink()
        return None


def _classify_clean(job: Job, samples: Samples, folder: RunFolder, display: Display) -> list[int]:
    """Store each shard's inputs with the model's answers. Returns how many of each shard are correct."""
    correct = []
    for shard, rows in enumerate(job.manifest.shards()):
        record = _read_or_discard(folder.inputs_file(shard), display)
        if record is None:
            raw = samples.raw(rows)
            clean = torch.from_numpy(as_float32(raw)).flatten(1).to(job.classifier.model.device)
            logits = job.classifier.true_logits(clean, job.manifest.layout.batch_rows).cpu().numpy()
            predicted = np.where(np.isfinite(logits).all(1), logits.argmax(1), NO_CLASS)
            labels = samples.labels[rows.start : rows.stop]
            record = Record({"x": raw, "label": labels, "logits": logits, "predicted": predicted}, {})
            record.write(folder.inputs_file(shard))
        correct.append(int(np.sum(record.arrays["predicted"] == record.arrays["label"])))
    display.say(f"Clean accuracy: {sum(correct) / len(samples):.1%} of {len(samples)} samples.")
    return correct


def _run_units(job: Job, correct: list[int], folder: RunFolder, display: Display) -> None:
    manifest = job.manifest
    # From dense to sparse, whatever order was asked for, so that each norm can start from the last.
    norms = [norm for name, norm in reversed(NORMS.items()) if name in manifest.settings.norms]
    owed = {}
    for shard, samples in enumerate(correct):
        for norm in norms:
            earlier = _read_or_discard(folder.unit_file(shard, norm.name), display)
            if missing := manifest.budget - (earlier.facts["budget"] if earlier else 0):
                owed[shard, norm.name] = missing * samples
    display.begin(sum(owed.values()))

    for shard, rows in enumerate(manifest.shards()):
        inputs = Record.read(folder.inputs_file(shard))
        assert inputs is not None
        units: dict[str, Record] = {}
        for norm in norms:
            path = folder.unit_file(shard, norm.name)
            record = Record.read(path)
            if record is None or (shard, norm.name) in owed:
                neighbour = next(reversed(units.values()), None)
                with display.part(
                    f"{norm.name}, samples {rows.start}-{rows.stop - 1}", owed[shard, norm.name]
                ):
                    record = Unit(job, inputs, rows.start, norm).run(record, neighbour, display.advance)
                record.write(path)
            if job.ensemble.shares_points:
                units[norm.name] = record
        for name, unit in units.items():  # repeating this changes nothing, so it may be interrupted
            others = {other: record for other, record in units.items() if other != name}
            if adopt_better_points(unit, NORMS[name], others, inputs):
                unit.write(folder.unit_file(shard, name))
