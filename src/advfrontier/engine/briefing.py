"""What a worker is told, and how it makes the driver's job of that. It never sees the data set."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from advfrontier.engine.layout import lay_out
from advfrontier.engine.opening import examined
from advfrontier.engine.problem import Origin, Problem, Terms
from advfrontier.engine.search import Ensemble
from advfrontier.engine.shards import Job
from advfrontier.errors import InputError
from advfrontier.models.model import borrowed
from advfrontier.models.parcel import Label
from advfrontier.options import Options
from advfrontier.runs.manifest import DataFacts, Manifest
from advfrontier.solvers.composed.parts import PARTS, add_part, added_parts
from advfrontier.version import VERSION
from advfrontier.workers.tasks import Files


@dataclass(frozen=True, eq=False)
class JobBriefing:
    job: Job
    origin: Origin

    @property
    def parcel_name(self) -> str:
        sources = (self.origin.source, self.origin.options.surrogate)
        names = [str(one) if isinstance(one, str | Path) else id(one) for one in sources]
        return hashlib.sha256(repr((names, self.origin.model.digest)).encode()).hexdigest()[:16]

    @property
    def needs_gpu(self) -> bool:
        return self.origin.model.device.type == "cuda"

    def parcel(self) -> Files:
        origin, (model, surrogate) = self.origin, self._labels()
        files = model.packed(origin.source, origin.model)
        if origin.surrogate is not None and surrogate is not None:
            files |= surrogate.packed(origin.options.surrogate, origin.surrogate)
        return files

    def opener(self) -> Callable[[Path], AbstractContextManager[Job]]:
        origin, job = self.origin, self.job
        return _Opener(
            *self._labels(),
            replace(origin.options, surrogate=None, labels=None, target=None),
            origin.terms,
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

    def _labels(self) -> tuple[Label, Label | None]:
        surrogate = self.origin.options.surrogate
        return (
            Label.of(self.origin.source, "model"),
            None if surrogate is None else Label.of(surrogate, "surrogate"),
        )


@dataclass(frozen=True)
class _Opener:
    model: Label
    surrogate: Label | None
    options: Options
    terms: Terms
    data: DataFacts
    wraps: tuple[Callable[[Problem], Problem], ...]
    ensemble: Ensemble
    manifest: Manifest
    extendable: bool
    has_gradients: bool
    parts: list[tuple[str, str, object]]
    threads: int
    version: str

    @contextmanager
    def __call__(self, parcel: Path) -> Iterator[Job]:
        if self.version != VERSION:
            raise InputError(f"A worker has advfrontier {VERSION}. Install {self.version} on every node.")
        torch.set_num_threads(self.threads)
        for family, name, part in self.parts:
            if name not in PARTS[family]:
                add_part(family, name, part)
        with ExitStack() as stack:
            problem = self._problem(parcel, stack)
            self._check_is_same(problem)
            lay_out(problem.classifier, problem.trial, 1, self.manifest.layout)
            problem.classifier.draws = self.manifest.model.draws
            yield Job(problem.classifier, self.ensemble, self.manifest, problem.domain, self.extendable)

    def _problem(self, parcel: Path, stack: ExitStack) -> Problem:
        options, terms = self.options, self.terms
        model = self.model.unpacked(parcel, options)
        stack.enter_context(borrowed(model))
        surrogate = None
        if self.surrogate is not None:
            surrogate = self.surrogate.unpacked(parcel, options.for_surrogate())
            stack.enter_context(borrowed(surrogate))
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
        facts, expected = problem.model_facts(), self.manifest.model
        if not (
            self.manifest.is_of(facts)
            and facts.repairs == expected.repairs
            and problem.classifier.is_random == (expected.draws > 1)
            and problem.classifier.has_gradients == self.has_gradients
        ):
            raise InputError(
                "The model behaves differently in a worker. Give it as a file, install the same packages on "
                "every node, or leave out --workers and --ray."
            )
