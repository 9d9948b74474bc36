"""Loading what a configuration names, and the audit's folder. Bad input is refused before any attack."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, Literal

import numpy as np
import torch

from advfrontier.config.audit import AuditPlan, Configuration
from advfrontier.config.documents import DocumentKind, Strict, write_document
from advfrontier.config.problem import options_of
from advfrontier.engine.defended import check_defence
from advfrontier.engine.evaluation import prepared
from advfrontier.engine.executor import Executor
from advfrontier.engine.preparation import Request, prepare
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, ModelError, TimeUpError, describe
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.models.loaders.torch_files import names_a_function
from advfrontier.progress import Deadline
from advfrontier.reporting.audit import FILE_NAMES
from advfrontier.runs.audit import Stage
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.store import Store, StoredDocument
from advfrontier.tasks.audit import baseline
from advfrontier.tasks.audit.baseline import Baseline, incomparable, read_baseline
from advfrontier.tasks.certify.extraction import extract
from advfrontier.tasks.certify.milp import check_fits_milp
from advfrontier.threats.catalogue import transformation_of

CONCLUSIONS = (*FILE_NAMES.values(), baseline.NAME)


class _Mark(Strict):
    format: Literal["advfrontier-audit-folder"]
    version: Literal[1]


_FILE = StoredDocument(
    "audit folder's file", _Mark, 1, 1, "Use another folder.", name="audit.json", describes=CONCLUSIONS
)


class AuditFolder(Store):
    def run(self, name: str, *settings: object) -> Path:
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return self.path / "runs" / f"{name}-{digest[:12]}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Earlier conclusions are set aside first, so that an audit that is killed leaves no stale pass."""
        previous, mark = self.path / "previous", _Mark(format="advfrontier-audit-folder", version=1)
        with self.writing(_FILE, self.read(_FILE), mark):
            found = [name for name in CONCLUSIONS if (self.path / name).exists()]
            for name in CONCLUSIONS if FILE_NAMES["json"] in found else ():
                (previous / name).unlink(missing_ok=True)
            for name in found:
                previous.mkdir(exist_ok=True)
                (self.path / name).replace(previous / name)
            yield


_IDENTITY_POINTS = 256
_ROWS = 32
_MODEL_OPTIONS = ("output", "scores", "threshold", "mean", "std")


def identity_of(request: Request, problem: Problem, manifest: Manifest) -> str:
    """A model's digest covers its weights, but not its code, nor what a function or an estimator holds."""
    options = [value for name, value in asdict(request.options).items() if name in _MODEL_OPTIONS]
    metadata = [manifest.model.sha256, manifest.data.model_dump_json(), options]
    if request.options.mixed_precision:
        metadata.append("mixed precision")
    digest = hashlib.sha256(repr(metadata).encode())
    model = str(request.model)
    for name in (model if names_a_function(model) else "", str(request.options.surrogate or "")):
        path = Path(name.rpartition(":")[0] if names_a_function(name) else name)
        if path.is_file():
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        else:
            digest.update(name.encode(errors="replace"))
    digest.update(_answers(problem).tobytes())
    return digest.hexdigest()


def _answers(problem: Problem) -> np.ndarray:
    """At points from the samples part of the way to one another, where boundaries lie."""
    classifier, domain, rng, answers = problem.classifier, problem.domain, np.random.default_rng(0), []
    classifier.repeat_draw()
    for start in range(0, _IDENTITY_POINTS, _ROWS):
        first = start % len(problem.samples)
        clean = torch.from_numpy(problem.samples.flat(range(first, min(first + _ROWS, len(problem.samples)))))
        rows, others = (clean[rng.integers(len(clean), size=_ROWS)].to(classifier.model.device) for _ in "ab")
        shares = torch.from_numpy(rng.random((_ROWS, 1), np.float32)).to(rows)
        points = domain.place(rows, shares * domain.offset(others, rows))
        answers.append(classifier.true_logits(points, _ROWS).cpu().numpy())
    return np.concatenate(answers)


_VERSION: Final = 1


class _Notes(Strict):
    format: Literal["advfrontier-memory"]
    version: Literal[1]
    stages: dict[str, dict[str, Stage]]
    """By model, threat and budget, and then by name: its latest result."""


_MEMORY_FILE = DocumentKind("attack memory", _Notes, _VERSION, 16, "Delete it, or name another file.")


@dataclass
class Memory:
    path: Path | None
    model: str
    budgets: Mapping[str, str]

    def __post_init__(self) -> None:
        self._known = self._read()

    def promise(self, threat: str, attack: str) -> float:
        """Samples broken in a second. One that was never tried goes first."""
        stage = self._known.get(self._key(threat), {}).get(attack)
        return float("inf") if stage is None else stage.broke / max(stage.seconds, 1e-3)

    def remember(self, stages: Mapping[str, Sequence[Stage]]) -> None:
        if self.path is None:
            return
        known = self._read()
        for threat, ran in stages.items():
            known.setdefault(self._key(threat), {}).update(
                {stage.name: stage for stage in ran if stage.tried}
            )
        write_document(self.path, _Notes(format="advfrontier-memory", version=_VERSION, stages=known))

    def _read(self) -> dict[str, dict[str, Stage]]:
        return _MEMORY_FILE.read(self.path).stages if self.path and self.path.exists() else {}

    def _key(self, threat: str) -> str:
        return f"{self.model} {threat} {self.budgets[threat]}"


_FAST_BUDGET = 100


@dataclass(frozen=True)
class Opened:
    request: Request
    identity: str
    problem: Problem
    manifest: Manifest
    baseline: Baseline | None
    memory: Memory


@contextmanager
def open_audit(configuration: Configuration, out: Path, executor: Executor) -> Iterator[Opened]:
    plan, baseline = configuration.plan, _baseline(configuration, out)
    assert plan.model and plan.data
    request = Request(
        model=configuration.located(plan.model.path),
        data=configuration.located(plan.data.path),
        norms=list(plan.threats.norms()) or None,
        budget=plan.attack.budget or (_FAST_BUDGET if plan.attack.tier == "fast" else None),
        seed=plan.attack.seed,
        samples=plan.data.samples,
        name=plan.model.name,
        options=options_of(plan.model, plan.data, plan.goal, configuration.tree.path.parent),
        extendable=False,
        reviewed=plan.attack.tier != "fast",
        executor=executor,
    )
    with prepared(request) as (job, problem):
        manifest = job.manifest
        _check_model(configuration, manifest)
        _check_threats(configuration, request, problem)
        if baseline and (reason := incomparable(baseline, plan, manifest.data, manifest.budget)):
            fix = "Restore the settings, or make a new baseline."
            raise configuration.tree.error(("drift",), f"the baseline cannot be compared: {reason}. {fix}")
        with configuration.tree.blaming(("attack", "memory")):
            path = Path(configuration.located(plan.attack.memory)) if plan.attack.memory else None
            memory = Memory(path, manifest.model.name, plan.threats.budgets())
        identity = identity_of(request, problem, manifest)
        request = replace(request, model=problem, budget=manifest.budget)
        yield Opened(request, identity, problem, manifest, baseline, memory)


def _baseline(configuration: Configuration, out: Path) -> Baseline | None:
    if (drift := configuration.plan.drift) is None:
        return None
    path = Path(configuration.located(drift.baseline))
    with configuration.tree.blaming(("drift", "baseline")):
        if _is_rewritten(path.resolve(), out.resolve()):
            raise InputError("This audit would replace its own baseline. Copy that out of the --out folder.")
        return read_baseline(path)


def _is_rewritten(path: Path, out: Path) -> bool:
    return (path.parent if path.name in CONCLUSIONS else path) in (out, out / "previous")


def _check_model(configuration: Configuration, manifest: Manifest) -> None:
    found = {"input_shape": manifest.data.shape, "classes": manifest.model.classes}
    for key, value in found.items():
        if (stated := getattr(configuration.plan.model, key)) not in (None, value):
            message = f"model.{key} is {stated}, but {value} was found. Check the model and the data."
            raise configuration.tree.error(("model", key), message)


def _check_threats(configuration: Configuration, request: Request, problem: Problem) -> None:
    plan = configuration.plan
    for norm, spec in plan.threats.norms().items():
        if problem.data.domain.eight_bit and ON_THE_BALL * spec.eps < problem.domain.unit / 255:
            message = f"{norm} is below one level of 8 bits, so it allows no change. Give 1/255 or more."
            raise configuration.tree.error(("threats", norm), message)
        for position, name in enumerate(spec.attacks):
            with (
                configuration.tree.blaming(("threats", norm, "attacks", position)),
                TemporaryDirectory() as empty,
            ):
                alone = replace(request, norms=[norm], solver=name, budget=None, focus=spec.eps)
                prepare(
                    alone,
                    problem,
                    RunFolder(Path(empty)),
                    False,
                )
        if spec.certify:
            with configuration.tree.blaming(("threats", norm, "certify")):
                network = extract(problem).network
                if spec.certify == "milp" and norm == "l2":
                    raise InputError("milp cannot certify in l2. Use crown.")
                if spec.certify == "milp":
                    check_fits_milp(network)
    for name, transform in plan.threats.transforms().items():
        with configuration.tree.blaming(("threats", name)):
            transformation_of(name, transform, problem.data, problem.domain, problem.classifier.model.device)
    for name, defence in plan.defences.chosen().items():
        with configuration.tree.blaming(("defences", name)):
            check_defence(problem, name, defence)


_TIMEOUT = Finding(
    check="timeout",
    message="The time limit passed before the work was done.",
    next_step="Raise attack.time_limit and run the same command again. Finished batches are kept.",
)


@dataclass(frozen=True)
class Context:
    plan: AuditPlan
    request: Request
    """For the bare model, or for the one behind a defence."""
    identity: str
    folder: AuditFolder
    memory: Memory
    deadline: Deadline
    defence: tuple[str, str] | None = None
    """Its name, and its settings."""
    warnings: list[str] = field(default_factory=list)

    def place_for(self, name: str, *settings: object) -> Path:
        name = f"{self.defence[0]}-{name}" if self.defence else name
        return self.folder.run(name, self.identity, self.defence, self.plan.attack.seed, *settings)


@contextmanager
def noting_failure(problems: list[Finding]) -> Iterator[None]:
    """A crash or a timeout becomes a finding, and the audit goes on to say so in its reports."""
    try:
        yield
    except TimeUpError:
        problems.append(_TIMEOUT)
    except (Exception, SystemExit) as error:
        message = (
            str(error)
            if isinstance(error, ModelError | InputError)
            else f"The attack raised {describe(error)}."
        )
        problems.append(
            Finding(check="crash", message=message, next_step="Mend the cause, and run it again.")
        )
