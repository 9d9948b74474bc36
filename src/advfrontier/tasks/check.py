"""What `check` finds: how the model and the data were understood, and what a run would cost."""

import time

import torch

from advfrontier.engine.evaluation import prepared
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem
from advfrontier.engine.unit import Job
from advfrontier.reporting.run_tables import CheckSummary

_MOST_SAMPLES = 512
_SOLVER_SHARE = 1.3
"""A step takes about this multiple of the model's own time."""
_LEAST_STEP_SECONDS = 4e-4
_RACE_ARMS = 4


def inspect(request: Request) -> CheckSummary:
    with prepared(request) as (job, problem):
        count = min(len(problem.samples), _MOST_SAMPLES, 8 * job.manifest.layout.batch_rows)
        correct = problem.correct_among(count)
        seconds = _seconds(job, problem, correct / count)
        return CheckSummary(
            job.manifest,
            job.classifier.adapter.describe(),
            job.classifier.has_gradients,
            correct,
            count,
            seconds,
        )


def _seconds(job: Job, problem: Problem, accuracy: float) -> float:
    """From the time of one batch of the size that the search would use."""
    manifest, classifier, points = job.manifest, job.classifier, problem.calibration.points
    at_once = accuracy * min(manifest.data.samples, manifest.layout.shard_samples)
    arms = _RACE_ARMS if classifier.has_gradients else 1
    batch = points[torch.arange(max(1, min(round(arms * at_once), manifest.layout.batch_rows))) % len(points)]
    times = []
    for _ in range(3):
        start = time.perf_counter()
        if classifier.has_gradients:
            classifier.both_ways(batch, classifier.fast)[1].sum().item()
        else:
            with torch.no_grad():
                classifier.logits(batch).sum().item()
        times.append(time.perf_counter() - start)
    queries = accuracy * manifest.data.samples * manifest.budget * len(manifest.settings.norms)
    return (
        (_SOLVER_SHARE * min(times) + _LEAST_STEP_SECONDS)
        * queries
        / len(batch)
        / (1 + classifier.has_gradients)
    )
