"""Getting a job's tasks done by an executor. Its workers rebuild the job, and never see the data set."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advfrontier import progress
from advfrontier.config.problem import Options
from advfrontier.config.server import is_address
from advfrontier.engine.examination import examined
from advfrontier.engine.executor import IN_PROCESS, Chain, Executor, Files, Opener, pickled
from advfrontier.engine.problem import Origin, Problem
from advfrontier.engine.unit import Job
from advfrontier.errors import InputError, OutOfMemoryError, describe, ran_out_of_memory
from advfrontier.models.fast_copy import lay_out
from advfrontier.models.loaders.hubs import HUBS
from advfrontier.models.loaders.quantised_torch import picklable
from advfrontier.models.loaders.torch_files import names_a_function
from advfrontier.models.loading import load_model
from advfrontier.models.model import Model, evaluation_mode
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.runs.manifest import Manifest
from advfrontier.solvers.composed.parts import PARTS, add_part, added_parts
from advfrontier.version import VERSION

_PICKLE = "model.pickle"
_LEFT_OUT: Any = None
"""Stands for what a worker builds again."""


@dataclass
class Dispatcher:
    """Hands tasks to the executor, and halves the job's batch when memory runs out."""

    job: Job
    origin: Origin
    executor: Executor
    deadline: Deadline = NO_DEADLINE
    keep: Callable[[Manifest], None] = lambda manifest: None
    """Is told of a smaller batch, so that the manifest has the one that was used."""
    _initialiser: "JobInitialiser | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        if is_address(self.origin.source) and self.executor is not IN_PROCESS:
            progress.say("A server is asked from this process alone, so that one count of requests holds.")
            self.executor = IN_PROCESS

    def run(self, chains: Iterable[Chain]) -> None:
        """Each task's work is given the job."""
        if self._initialiser is None or self._initialiser.job is not self.job:
            self._initialiser = JobInitialiser(self.job, self.origin)
        self.executor.run(self._initialiser, chains, self.deadline)

    def retry_on_oom(self, resumable: Callable[[], None]) -> None:
        while True:
            try:
                return resumable()
            except Exception as error:
                if not ran_out_of_memory(error):
                    raise
                if self.job.manifest.layout.batch_rows == 1:
                    message = f"Memory ran out even with batches of one row ({describe(error)})."
                    raise OutOfMemoryError(message) from error
            self._halve()

    def _halve(self) -> None:
        if replay := self.job.classifier.replay:
            replay.give_up()  # its recordings would keep the memory of the larger batches
        manifest = self.job.manifest
        layout = manifest.layout.model_copy(update={"batch_rows": manifest.layout.batch_rows // 2})
        progress.say(f"Memory ran out. Going on with batches of {layout.batch_rows}.")
        self.job = replace(self.job, manifest=manifest.model_copy(update={"layout": layout}))
        self.keep(self.job.manifest)


@dataclass(frozen=True, eq=False)
class JobInitialiser:
    """The `WorkerInitialiser` of an evaluation."""

    job: Job
    origin: Origin

    @property
    def needs_gpu(self) -> bool:
        return self.origin.model.device.type == "cuda"

    @property
    def model_key(self) -> str:
        names = [_name_of(one) or id(one) for one in (self.origin.source, self.origin.options.surrogate)]
        return hashlib.sha256(repr((names, self.origin.model.digest)).encode()).hexdigest()[:16]

    def serialised_model(self) -> Files:
        files = _serialised(self.origin.source, self.origin.model, "model")
        if self.origin.surrogate is not None:
            files |= _serialised(self.origin.options.surrogate, self.origin.surrogate, "surrogate")
        return files

    def opener(self) -> Opener:
        origin, job = self.origin, replace(self.job, classifier=_LEFT_OUT, domain=_LEFT_OUT)
        source, surrogate = _name_of(origin.source), _name_of(origin.options.surrogate)
        options = replace(origin.options, surrogate=surrogate, labels=None, target=None)
        sent = replace(origin, source=source, model=_LEFT_OUT, surrogate=None, options=options)
        classifier = self.job.classifier
        return _JobOpener(
            sent, job, origin.surrogate is not None, classifier.has_gradients, classifier.model.digest
        )


@dataclass(frozen=True)
class _JobOpener:
    """Is made in the driver, and called in a worker."""

    origin: Origin
    job: Job
    has_surrogate: bool
    has_gradients: bool
    digest: str
    parts: list[tuple[str, str, object]] = field(default_factory=added_parts)
    threads: int = field(default_factory=torch.get_num_threads)
    version: str = VERSION

    @contextmanager
    def __call__(self, folder: Path) -> Iterator[Job]:
        if self.version != VERSION:
            raise InputError(f"A worker has advfrontier {VERSION}. Install {self.version} on every node.")
        torch.set_num_threads(self.threads)
        for family, name, part in self.parts:
            if name not in PARTS[family]:
                add_part(family, name, part)
        with ExitStack() as stack:
            problem, manifest = self._problem(folder, stack), self.job.manifest
            self._check_is_same(problem)
            classifier = lay_out(problem.classifier, problem.calibration, manifest.layout)[0]
            classifier = replace(classifier, draws=manifest.model.draws)
            yield replace(self.job, classifier=classifier, domain=problem.domain)

    def _problem(self, folder: Path, stack: ExitStack) -> Problem:
        options, spec, surrogate = self.origin.options, self.origin.spec, None
        model = _deserialised(self.origin.source, folder / "model", options)
        stack.enter_context(evaluation_mode(model))
        if self.has_surrogate:
            surrogate = _deserialised(options.surrogate, folder / "surrogate", options.for_surrogate())
            stack.enter_context(evaluation_mode(surrogate))
        origin = replace(self.origin, model=model, surrogate=surrogate)
        no_labels = np.empty(0, np.int64)
        examination = examined(model, surrogate, spec, options)
        problem = Problem(*examination, spec.first, spec.names, no_labels, None, origin.data, (), origin)
        for wrap in origin.wraps:
            problem = wrap(problem)
        return problem

    def _check_is_same(self, problem: Problem) -> None:
        metadata, expected = problem.model_metadata(), self.job.manifest.model
        if not (
            metadata.sha256 == self.digest
            and expected.answers_like(metadata)
            and metadata.repairs == expected.repairs
            and problem.classifier.is_random == (expected.draws > 1)
            and problem.classifier.has_gradients == self.has_gradients
        ):
            raise InputError(
                "The model behaves differently in a worker. Give it as a file, install the same packages on "
                "every node, or leave out --workers and --ray."
            )


def _name_of(source: object) -> str | None:
    """None for a model that was given as an object."""
    if path := _file_of(source):
        return str(path.absolute())
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _file_of(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fspath(source)
    return None if names_a_function(text) or text.partition(":")[0] in HUBS else Path(text).expanduser()


def _serialised(source: object, model: Model, folder: str) -> dict[str, bytes]:
    """Its own files, or else a pickle, or else nothing if a worker can load it by its name."""
    if path := _file_of(source):
        path = path.absolute()
        files = [file for file in (path, *path.rglob("*")) if file.is_file()]
        if path.suffix.lower() == ".onnx":
            from advfrontier.models.loaders.onnx_file import weights_beside

            files += [path.parent / name for name in weights_beside(path)]
        return {f"{folder}/{file.relative_to(path.parent).as_posix()}": file.read_bytes() for file in files}
    try:
        with picklable(model):
            return {f"{folder}/{_PICKLE}": pickled(model, with_own_code=True)}
    except Exception as error:
        if _name_of(source) is None:
            raise InputError(
                f"The model cannot be sent to a worker ({describe(error)}). Give it as a file, or as "
                "file.py:function."
            ) from error
        return {}


def _deserialised(name: object, folder: Path, options: Options) -> Model:
    if path := _file_of(name):
        return load_model(folder / path.name, options)
    try:
        model: Model = pickle.loads((folder / _PICKLE).read_bytes())
    except Exception:
        if name is None:
            raise
        return load_model(name, options)
    return model
