"""Getting a job's tasks done, here or by workers, which rebuild the job and never see the data set."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from advfrontier import progress
from advfrontier.config.problem import Options
from advfrontier.engine.executor import Chain, Executor, Files, Opener, pickled
from advfrontier.engine.loop import Ensemble
from advfrontier.engine.problem import DataSpec, Origin, Problem, examined
from advfrontier.engine.unit import Job
from advfrontier.errors import InputError, OutOfMemoryError, describe, ran_out_of_memory
from advfrontier.models.fast_copy import lay_out
from advfrontier.models.loaders.hubs import HUBS
from advfrontier.models.loaders.quantised_torch import picklable
from advfrontier.models.loaders.torch_files import names_a_function
from advfrontier.models.loading import load_model
from advfrontier.models.model import Model, evaluation_mode
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.runs.manifest import DataMetadata, Manifest
from advfrontier.solvers.composed.parts import PARTS, add_part, added_parts
from advfrontier.version import VERSION

_PICKLE = "model.pickle"


@dataclass(frozen=True)
class SerialisedModel:
    """How a model goes to a worker: as its own files, as a pickle, or by its name."""

    folder: str
    file: str | None
    """If it was given as a file."""
    name: str | None
    """If it was given as file.py:function or a hub's name. That serves where it cannot be pickled."""

    @classmethod
    def of(cls, source: object, folder: str) -> "SerialisedModel":
        if (path := _file_of(source)) is not None:
            return cls(folder, path.absolute().name, None)
        return cls(folder, None, str(source) if isinstance(source, str | os.PathLike) else None)

    def packed(self, source: object, model: Model) -> dict[str, bytes]:
        if (path := _file_of(source)) is not None:
            return {f"{self.folder}/{name}": file.read_bytes() for name, file in self._files(path).items()}
        try:
            with picklable(model):
                return {f"{self.folder}/{_PICKLE}": pickled(model, with_own_code=True)}
        except Exception as error:
            if self.name is None:
                raise InputError(
                    f"The model cannot be sent to a worker ({describe(error)}). Give it as a file, or as "
                    "file.py:function."
                ) from error
            return {}

    def unpacked(self, received: Path, options: Options) -> Model:
        folder = received / self.folder
        if self.file is not None:
            return load_model(folder / self.file, options)
        try:
            model: Model = pickle.loads((folder / _PICKLE).read_bytes())
        except Exception:
            if self.name is None:
                raise
            return load_model(self.name, options)
        return model

    def _files(self, path: Path) -> dict[str, Path]:
        if path.is_dir():
            inside = (file for file in path.rglob("*") if file.is_file())
            return {f"{self.file}/{file.relative_to(path).as_posix()}": file for file in inside}
        names = [path.name]
        if path.suffix.lower() == ".onnx":
            from advfrontier.models.loaders.onnx_file import weights_beside

            names += weights_beside(path)
        return {name: path.parent / name for name in names}


def _file_of(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fspath(source)
    return None if names_a_function(text) or text.partition(":")[0] in HUBS else Path(text).expanduser()


@dataclass(frozen=True, eq=False)
class JobInitialiser:
    """The `WorkerInitialiser` of an evaluation."""

    job: Job
    origin: Origin

    @property
    def model_key(self) -> str:
        sources = (self.origin.source, self.origin.options.surrogate)
        names = [str(one) if isinstance(one, str | Path) else id(one) for one in sources]
        return hashlib.sha256(repr((names, self.origin.model.digest)).encode()).hexdigest()[:16]

    @property
    def needs_gpu(self) -> bool:
        return self.origin.model.device.type == "cuda"

    def serialised_model(self) -> Files:
        origin, (model, surrogate) = self.origin, self._models()
        files = model.packed(origin.source, origin.model)
        if origin.surrogate is not None and surrogate is not None:
            files |= surrogate.packed(origin.options.surrogate, origin.surrogate)
        return files

    def opener(self) -> Opener:
        origin, job = self.origin, self.job
        return _Opener(
            *self._models(),
            replace(origin.options, surrogate=None, labels=None, target=None),
            origin.spec,
            origin.data,
            origin.wraps,
            job.ensemble,
            job.manifest,
            job.extendable,
            job.classifier.has_gradients,
            added_parts(),
            torch.get_num_threads(),
            VERSION,
        )

    def _models(self) -> tuple[SerialisedModel, SerialisedModel | None]:
        surrogate = self.origin.options.surrogate
        return (
            SerialisedModel.of(self.origin.source, "model"),
            None if surrogate is None else SerialisedModel.of(surrogate, "surrogate"),
        )


@dataclass(frozen=True)
class _Opener:
    model: SerialisedModel
    surrogate: SerialisedModel | None
    options: Options
    terms: DataSpec
    data: DataMetadata
    wraps: tuple[Callable[[Problem], Problem], ...]
    ensemble: Ensemble
    manifest: Manifest
    extendable: bool
    has_gradients: bool
    parts: list[tuple[str, str, object]]
    threads: int
    version: str

    @contextmanager
    def __call__(self, received: Path) -> Iterator[Job]:
        if self.version != VERSION:
            raise InputError(f"A worker has advfrontier {VERSION}. Install {self.version} on every node.")
        torch.set_num_threads(self.threads)
        for family, name, part in self.parts:
            if name not in PARTS[family]:
                add_part(family, name, part)
        with ExitStack() as stack:
            problem = self._problem(received, stack)
            self._check_is_same(problem)
            classifier = lay_out(problem.classifier, problem.calibration, 1, self.manifest.layout)[0]
            yield Job(
                replace(classifier, draws=self.manifest.model.draws),
                self.ensemble,
                self.manifest,
                problem.domain,
                self.extendable,
            )

    def _problem(self, received: Path, stack: ExitStack) -> Problem:
        options, terms = self.options, self.terms
        model = self.model.unpacked(received, options)
        stack.enter_context(evaluation_mode(model))
        surrogate = None
        if self.surrogate is not None:
            surrogate = self.surrogate.unpacked(received, options.for_surrogate())
            stack.enter_context(evaluation_mode(surrogate))
        origin = Origin(self.model, model, surrogate, options, terms, self.data)
        classifier, trial, domain = examined(model, surrogate, terms, options)
        no_labels = np.empty(0, np.int64)
        problem = Problem(
            classifier, trial, terms.first, terms.names, no_labels, None, self.data, domain, (), origin
        )
        for wrap in self.wraps:
            problem = wrap(problem)
        return problem

    def _check_is_same(self, problem: Problem) -> None:
        metadata, expected = problem.model_metadata(), self.manifest.model
        if not (
            self.manifest.is_of(metadata)
            and metadata.repairs == expected.repairs
            and problem.classifier.is_random == (expected.draws > 1)
            and problem.classifier.has_gradients == self.has_gradients
        ):
            raise InputError(
                "The model behaves differently in a worker. Give it as a file, install the same packages on "
                "every node, or leave out --workers and --ray."
            )


@dataclass
class Dispatcher:
    job: Job
    origin: Origin
    executor: Executor
    deadline: Deadline = NO_DEADLINE
    keep: Callable[[Manifest], None] = lambda manifest: None
    """Is told of a smaller batch, so that a resumed run need not find it again."""
    _initialiser: JobInitialiser | None = field(default=None, init=False)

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
                    raise OutOfMemoryError(
                        f"Memory ran out even with batches of one row ({describe(error)})."
                    ) from error
            self._halve()

    def _halve(self) -> None:
        if replay := self.job.classifier.replay:
            replay.give_up()  # its recordings would keep the memory of the larger batches
        manifest = self.job.manifest
        layout = manifest.layout.model_copy(update={"batch_rows": manifest.layout.batch_rows // 2})
        progress.say(f"Memory ran out. Going on with batches of {layout.batch_rows}.")
        self.job = replace(self.job, manifest=manifest.model_copy(update={"layout": layout}))
        self.keep(self.job.manifest)
