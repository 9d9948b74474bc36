"""Every check on an evaluation: the usual ones at length, and those that cost too much for every run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from advfrontier.diagnostics.binarisation import binarisation
from advfrontier.diagnostics.stationarity import gradient_indicators
from advfrontier.diagnostics.transfer import Transfer
from advfrontier.engine.challenges import challenges, most_gain
from advfrontier.engine.evaluation import Request, evaluated
from advfrontier.engine.opening import open_problem
from advfrontier.engine.probes import Probes, draw
from advfrontier.engine.shards import norms_of
from advfrontier.errors import InputError
from advfrontier.metrics.separation import rdi
from advfrontier.models.classifier import Classifier
from advfrontier.report.progress import Display
from advfrontier.run import Run
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.review import Indicator, write_review

_PROBES = 32
_EFFORT = 4
_MOST_RDI_SHARDS = 32


def run_diagnosis(
    request: Request, folder: RunFolder, display: Display, transfer_from: object = None
) -> None:
    """Evaluate or resume, and add the diagnosis to the folder's review."""
    with (
        _source(transfer_from, request) as source,
        evaluated(replace(request, reviewed=True), folder, display) as dispatcher,
    ):
        job, run = dispatcher.job, Run(folder)
        for norm in norms_of(job):
            if (review := run.reviews.get(norm.name)) is None or not review.done:
                continue
            display.say(f"{norm.name}: running every check on up to {_PROBES} samples.")
            before, drawn = job.classifier.passes, draw(run, norm.name, _PROBES, attempt=_PROBES)
            found = _on_probes(Probes(job, drawn), source) if len(drawn.ids) else {}
            if (separation := _separation(run)) is not None:
                found["rdi"] = separation
            passes = review.passes + job.classifier.passes - before
            diagnosed = review.model_copy(update={"diagnosis": found, "passes": passes})
            write_review(folder, norm.name, diagnosed)


@contextmanager
def _source(model: object, request: Request) -> Iterator[Classifier | None]:
    if model is None:
        yield None
        return
    options = replace(request.options, weights=None, surrogate=None, expect_accuracy=None)
    with open_problem(model, request.data, request.samples, options) as problem:
        if not problem.classifier.has_gradients:
            raise InputError("The model to transfer from gives no gradient. Give one that does.")
        yield problem.classifier


def _on_probes(probes: Probes, source: Classifier | None) -> dict[str, Indicator]:
    found = challenges(probes, lambda queries: None, _EFFORT)
    found["transfer"] = probes.challenge(
        Transfer(source), most_gain(probes.job, probes.norm), lambda queries: None
    )
    if probes.job.classifier.has_gradients:
        found |= gradient_indicators(probes)
    sizes = probes.norm.size(probes.changes).median()
    radius = float(sizes) if probes.focus is None else probes.focus / probes.unit.unit
    return found | binarisation(probes, radius)


def _separation(run: Run) -> Indicator | None:
    """Of the clean logits, grouped by the predicted class."""
    logits = np.concatenate(
        [part for part in islice(run.stored(None, "logits"), _MOST_RDI_SHARDS) if part is not None]
    )
    logits = logits[np.isfinite(logits).all(1)]
    value = rdi(logits, logits.argmax(1))
    return None if value is None else Indicator(value=value, limit=None, samples=len(logits))
