"""A whole evaluation: prepare it, run the units that are missing, and review the results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from advfrontier.engine.dispatch import Dispatcher, threads_of
from advfrontier.engine.first_pass import classify_clean, run_units
from advfrontier.engine.opening import open_problem
from advfrontier.engine.preparation import Request, make_plan, prepare
from advfrontier.engine.problem import Problem
from advfrontier.engine.review import review_all
from advfrontier.engine.shards import Job
from advfrontier.errors import InputError, TimeUpError
from advfrontier.report.progress import Display
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest

__all__ = ["Request", "check_request", "evaluated", "prepared", "run_evaluation"]


def run_evaluation(request: Request, folder: RunFolder, display: Display) -> None:
    with evaluated(request, folder, display):
        pass


@contextmanager
def evaluated(request: Request, folder: RunFolder, display: Display) -> Iterator[Dispatcher]:
    """Inside, the evaluation is over, the model is still set up, and the folder is still locked."""
    plan, earlier = make_plan(request), folder.existing_manifest()
    deadline = time.monotonic() + plan.seconds
    with (
        threads_of(request.crew),
        open_problem(request.model, request.data, plan.sample_limit, request.options) as problem,
    ):
        job = prepare(request, problem, folder)
        dispatcher = Dispatcher(job, problem.origin, request.crew, display, deadline, folder.write_manifest)

        def finish() -> None:
            run_units(dispatcher, classify_clean(dispatcher.job, problem, folder, display), folder)
            if job.manifest.reviewed:
                review_all(dispatcher, folder, request.remedies)

        with folder.locked():
            if folder.existing_manifest() != earlier:
                raise InputError(f"Another process has just written to {folder.path}. Try again.")
            folder.write_manifest(job.manifest)
            try:
                dispatcher.persevere(finish)
            except TimeUpError:
                display.say("The time limit has passed, so the results are partial.")
            yield dispatcher


def check_request(request: Request) -> Manifest:
    """Raise whatever `run_evaluation` would refuse in a new folder, or return what it would write there."""
    with prepared(request) as (job, _):
        return job.manifest


@contextmanager
def prepared(request: Request) -> Iterator[tuple[Job, Problem]]:
    limit = make_plan(request).sample_limit
    with (
        TemporaryDirectory() as empty,
        open_problem(request.model, request.data, limit, request.options) as problem,
    ):
        yield prepare(request, problem, RunFolder(Path(empty)), will_search=False), problem
