"""What `check` finds: how the model and the data were understood, and what a run would cost."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from advfrontier import progress
from advfrontier.data.drawing import fair_rows
from advfrontier.engine.evaluation import prepared
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem
from advfrontier.engine.unit import Job, run_unit
from advfrontier.metrics.statistics import share
from advfrontier.models.checks import heaviness
from advfrontier.reporting.table import Table, columns, duration, with_interval
from advfrontier.runs.findings import Finding, facts_in, messages
from advfrontier.runs.run import no_recall, on_clean_accuracy
from advfrontier.runs.store import Record

_MOST_SAMPLES, _LEAST_SAMPLES = 512, 4
_HEAVY_SAMPLES, _HEAVY_TIMED_ROWS = 64, 8
"""At a heaviness of 1. A heavier model gets fewer in proportion."""
_SOLVER_SHARE = 1.3
"""A step takes about this multiple of the model's own time."""
_LEAST_STEP_SECONDS = 4e-4
_RACE_ARMS = 4
_TRIED_SAMPLES, _TRIED_BUDGET, _CLOSED = 8, 250, 0.998


def inspect(request: Request) -> tuple[Table, dict[str, Any], list[Finding]]:
    """What was understood, as a table and as JSON, and what is amiss."""
    with prepared(request) as (job, problem), progress.phase("Measuring the accuracy and the speed"):
        most = _affordable(job, min(_MOST_SAMPLES, 8 * job.manifest.layout.batch_rows), _HEAVY_SAMPLES)
        correct, count = _clean(problem.of_all_classes(), most)
        recalled, attacked = _clean(problem, most) if problem.all_classes else (correct, count)
        seconds = (
            _exact_seconds(job, problem)
            if job.ensemble.proves
            else _seconds(job, problem, recalled / attacked)
        )
    manifest, data, findings = job.manifest, job.manifest.data, job.manifest.findings()
    findings += on_clean_accuracy(correct, count, manifest.model.classes)
    if correct and not recalled:
        findings.append(no_recall(manifest))
    name, recall = (
        manifest.attacked_class,
        f"{with_interval(share(recalled, attacked))} on {attacked:,} samples",
    )
    found: dict[str, Any] = {
        "model": manifest.model.name,
        "samples": data.samples,
        "shape": list(data.shape),
        "domain": data.domain.describe(),
        "preprocessing": list(manifest.preprocessing),
        "classes": manifest.model.classes,
        "output": (output := job.classifier.adapter.describe()),
        "gradients": job.classifier.has_gradients,
        "random": manifest.model.draws > 1,
        "repairs": list(manifest.model.repairs),
        "success": data.goal.describe(),
        "clean_accuracy": correct / count,
        **({"attack_class": name, "clean_recall": recalled / attacked} if name else {}),
        "search": manifest.settings.ensemble,
        "budget": manifest.budget,
        "by_need": manifest.by_need,
        "norms": list(manifest.settings.norms),
        "estimated_seconds": seconds,
        "warnings": messages(findings),
        "facts": facts_in(findings),
    }
    rows = {
        "data": f"{data.samples:,} samples of shape {data.shape}",
        "domain": found["domain"],
        "preprocessing": "; ".join(found["preprocessing"]) or "none",
        "output": output if output == "labels" else f"{output}, for {found['classes']} classes",
        "gradients": "yes" if found["gradients"] else "no",
        "randomness": "yes" if found["random"] else "none: repeated passes and other batch sizes agree",
        "clean accuracy": f"{with_interval(share(correct, count))} on {count:,} samples",
        **({"attacked": f"class {name} alone", "its clean recall": recall} if name else {}),
        "a success": found["success"],
        "search": f"{found['search']}, {manifest.effort} in {', '.join(found['norms'])}",
        "time": f"about {duration(seconds)}",
    }
    table = Table("check", found["model"], columns("what", "understood as"), list(rows.items()))
    return table, found, findings


def _clean(problem: Problem, most: int) -> tuple[int, int]:
    """How many samples are correct, and of how many."""
    rows = fair_rows(problem.labels, max(most, _LEAST_SAMPLES))
    return problem.taking(rows).correct_among(len(rows)), len(rows)


def _affordable(job: Job, wanted: int, when_heavy: int) -> int:
    cost = heaviness(job.classifier)
    return max(1, wanted if cost < 1 else min(wanted, int(when_heavy / cost)))


def _seconds(job: Job, problem: Problem, accuracy: float) -> float:
    """From the time of one batch of the size that the search would use."""
    manifest, classifier, points = job.manifest, job.classifier, problem.calibration.points
    at_once = accuracy * min(manifest.data.samples, manifest.layout.shard_samples)
    arms = _RACE_ARMS if classifier.has_gradients else 1
    rows = _affordable(job, min(round(arms * at_once), manifest.layout.batch_rows), _HEAVY_TIMED_ROWS)
    batch, times = points[torch.arange(rows) % len(points)], []
    for _ in range(_affordable(job, 3, 3)):
        start = time.perf_counter()
        if classifier.has_gradients:
            classifier.both_ways(batch, classifier.searched)[1].sum().item()
        else:
            with torch.no_grad():
                classifier.logits(batch).sum().item()
        times.append(time.perf_counter() - start)
    queries = accuracy * manifest.data.samples * sum(map(job.usual_queries, manifest.settings.norms))
    queries_in_a_step = len(batch) * (2 if classifier.has_gradients else 1)
    return (_SOLVER_SHARE * min(times) + _LEAST_STEP_SECONDS) * queries / queries_in_a_step


def _exact_seconds(job: Job, problem: Problem) -> float:
    """From a short search of a few samples. One that it leaves open is taken to need the whole budget."""
    manifest, part = job.manifest, problem.taking(fair_rows(problem.labels, _TRIED_SAMPLES))
    rows, budget, seconds = range(len(part.labels)), min(manifest.budget, _TRIED_BUDGET), 0.0
    logits, predicted = part.classify(rows, len(rows))
    arrays = {
        "x": part.samples.raw(rows),
        "label": part.labels,
        "logits": logits.numpy(),
        "predicted": predicted,
    }
    inputs = Record(arrays | ({} if part.targets is None else {"target": part.targets}), {})
    brief = replace(job, manifest=manifest.model_copy(update={"budget": budget}))
    for norm in set(manifest.settings.norms) - job.threats.keys():
        unit = run_unit(inputs, rows, norm, None, None, brief, lambda queries: None)
        is_open = np.any(unit.arrays["proved"] < _CLOSED * unit.arrays["distance"])
        seconds += unit.metadata["seconds"] * (manifest.budget / budget if is_open else 1)
    return seconds * manifest.data.samples / len(rows)
