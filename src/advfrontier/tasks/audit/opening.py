"""Loading what a configuration names. Bad input is refused before any attack."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from advfrontier.config.audit import AuditPlan, Configuration
from advfrontier.config.documents import DocumentKind, Strict, write_document
from advfrontier.config.problem import options_of
from advfrontier.config.threats import written
from advfrontier.engine.defended import check_defence
from advfrontier.engine.evaluation import check_request, prepared
from advfrontier.engine.executor import Executor
from advfrontier.engine.preparation import Request, is_run_of
from advfrontier.errors import InputError
from advfrontier.metrics.changes import column_named
from advfrontier.progress import Deadline
from advfrontier.runs.audit import Stage
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.run import Run
from advfrontier.tasks.audit.attacker import NormThreat, check_changes_a_sample
from advfrontier.tasks.audit.baseline import Baseline, read_baseline
from advfrontier.tasks.audit.classes import Clean, CountedSamples
from advfrontier.tasks.audit.folder import CONCLUSIONS, PREVIOUS, withdraw
from advfrontier.tasks.certify.certification import network_for

_FAST_BUDGET = 100
_MODEL_OPTIONS = ("output", "scores", "threshold", "mean", "std", "mixed_precision")


class _Notes(Strict):
    format: Literal["advfrontier-memory"]
    version: Literal[1]
    stages: dict[str, dict[str, Stage]]
    """By model, threat and budget, and then by name: its latest result."""


_MEMORY_FILE = DocumentKind("attack memory", _Notes, 1, 16, "Delete it, or name another file.")


class Memory:
    """How each attack did on this model in earlier audits. Without a path, nothing is kept."""

    def __init__(self, path: Path | None, model: str, budgets: Mapping[str, str]) -> None:
        self._path, self._keys = path, {name: f"{model} {name} {budget}" for name, budget in budgets.items()}
        self._known = self._read()

    def promise(self, threat: str, attack: str) -> float:
        """Samples broken in a second. One that was never tried goes first."""
        stage = self._known.get(self._keys[threat], {}).get(attack)
        return float("inf") if stage is None else stage.broke / max(stage.seconds, 1e-3)

    def remember(self, stages: Mapping[str, Sequence[Stage]]) -> None:
        if self._path:
            known = self._read()
            for threat, ran in stages.items():
                known.setdefault(self._keys[threat], {}).update({one.name: one for one in ran if one.tried})
            write_document(self._path, _Notes(format="advfrontier-memory", version=1, stages=known))

    def _read(self) -> dict[str, dict[str, Stage]]:
        return _MEMORY_FILE.read(self._path).stages if self._path and self._path.exists() else {}


@dataclass(frozen=True)
class OpenAudit:
    """What the parts of an audit of threats share."""

    configuration: Configuration
    request: Request
    """Its model is an open problem: the bare one, or the one behind `defence`."""
    manifest: Manifest
    samples: CountedSamples
    all_classes: CountedSamples
    """Those that the clean figures are of. They are `samples`, unless only one class is attacked."""
    baseline: Baseline | None
    memory: Memory
    out: Path
    deadline: Deadline
    defence: str | None = None
    warnings: list[Finding] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)

    @property
    def plan(self) -> AuditPlan:
        return self.configuration.plan

    def clean_in(self, run: Run) -> Clean:
        """`run` is one of the request's model that classified all its samples."""
        problem = self.request.model
        if problem.all_classes is None:
            return Clean(self.samples, run.correct)
        return Clean(self.all_classes, problem.clean_predictions == self.all_classes.labels)

    def folder_for(self, name: str, *settings: object) -> RunFolder:
        """Named for what it is of, so that a changed audit leaves the earlier one's runs in place."""
        problem, options = self.request.model, self.request.options
        reading = [getattr(options, name) for name in _MODEL_OPTIONS]
        subject = [problem.identity.sha256, problem.identity.surrogate_sha256, problem.data.model_dump_json()]
        text = json.dumps([subject, repr(reading), self.plan.attack.seed, *settings], sort_keys=True)
        name = f"{self.defence}-{name}" if self.defence else name
        return RunFolder(self.out / "runs" / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}")


def take_over(folder: RunFolder, request: Request) -> None:
    """An earlier release named its runs otherwise. One that is this request's moves to `folder`."""
    for path in sorted(folder.path.parent.glob(folder.path.name[:-12] + 12 * "?")):
        with suppress(InputError):
            old = RunFolder(path)
            if not (folder.path.exists() or old.manifest().model.weights_sha256) and is_run_of(request, old):
                path.rename(folder.path)


@contextmanager
def open_audit(
    configuration: Configuration, out: Path, executor: Executor, deadline: Deadline
) -> Iterator[OpenAudit]:
    plan, tree, baseline = configuration.plan, configuration.tree, _baseline(configuration, out)
    withdraw(out, CONCLUSIONS)
    assert plan.model and plan.data
    request = Request(
        model=configuration.located(plan.model.path),
        data=configuration.located(plan.data.path),
        norms=list(plan.threats.norms()) or None,
        budget=plan.attack.budget or (_FAST_BUDGET if plan.attack.tier == "fast" else None),
        seed=plan.attack.seed,
        samples=plan.data.samples,
        name=plan.model.name,
        options=options_of(plan.model, plan.data, plan.goal, tree.path.parent),
        extendable=False,
        own_ranges=True,
        replaces=True,
        reviewed=plan.attack.tier != "fast",
        executor=executor,
    )
    with prepared(request) as (job, problem):
        manifest = job.manifest
        for key, value in (("input_shape", manifest.data.shape), ("classes", manifest.model.classes)):
            if (stated := getattr(plan.model, key)) not in (None, value):
                message = f"model.{key} is {stated}, but {value} was found. Check the model and the data."
                raise tree.error(("model", key), message)
        opened = replace(request, model=problem, budget=manifest.given_budget)
        _check_threats(configuration, opened, job.ensemble.proves)
        for position, column in enumerate(plan.hardening.columns):
            with tree.blaming(("hardening", "columns", position)):
                column_named(manifest, column)
        samples = CountedSamples.of(problem)
        all_classes = CountedSamples.of(problem.of_all_classes()) if problem.all_classes else samples
        for key in ("min_class_accuracy", "min_class_recall"):
            for name in getattr(plan.gates, key).keys() - {"*"}:
                with tree.blaming(("gates", key, name)):
                    if not samples.could_be_attacked(samples.place_of(name)) and key == "min_class_accuracy":
                        fix = "Gate its clean recall with min_class_recall."
                        raise InputError(f"Only class {samples.attacked} is attacked, and not {name}. {fix}")
        if baseline and (reason := baseline.why_incomparable(plan, manifest.data, manifest.budget)):
            fix = "Restore the settings, or make a new baseline."
            if problem.samples.columns and "domain's" in reason:
                fix = (
                    "Ranges and categories that no schema states follow the audited rows and the model. Name "
                    "the schema that `advfrontier init` writes, and make a new baseline if it still differs."
                )
            raise tree.error(("drift",), f"the baseline cannot be compared: {reason}. {fix}")
        with tree.blaming(("attack", "memory")):
            path = Path(configuration.located(plan.attack.memory)) if plan.attack.memory else None
            memory = Memory(path, manifest.model.name, plan.threats.budgets())
        yield OpenAudit(
            configuration, opened, manifest, samples, all_classes, baseline, memory, out, deadline
        )


def _baseline(configuration: Configuration, out: Path) -> Baseline | None:
    if (drift := configuration.plan.drift) is None:
        return None
    path, out = Path(configuration.located(drift.baseline)), out.resolve()
    with configuration.tree.blaming(("drift", "baseline")):
        real = path.resolve()
        replaced = (out, out / PREVIOUS, *out.glob(f"{PREVIOUS}-[0-9]*"))
        if (real.parent if real.name in CONCLUSIONS else real) in replaced:
            raise InputError("This audit would replace its own baseline. Copy that out of the --out folder.")
        return read_baseline(path)


def _check_threats(configuration: Configuration, request: Request, is_exact: bool) -> None:
    """An exact search gives certificates of its own."""
    plan, tree, problem = configuration.plan, configuration.tree, request.model
    for norm, spec in plan.threats.norms().items():
        with tree.blaming(("threats", norm)):
            NormThreat(problem, norm, spec.eps).check_allows_a_change()
        for position, name in enumerate(spec.attacks):
            with tree.blaming(("threats", norm, "attacks", position)):
                check_request(replace(request, norms=[norm], solver=name, budget=None, focus=spec.eps))
        if spec.certify and not is_exact:
            with tree.blaming(("threats", norm, "certify")):
                if spec.certify == "milp" and norm == "l2":
                    raise InputError("milp cannot certify in l2. Use bab.")
                network_for(problem, spec.certify)
    for gated in () if is_exact else plan.gates.min_certified_accuracy:
        for norm in plan.proved_for(gated):
            if not (spec := plan.threats.norms()[norm]).certify:
                fix = f"Write {norm}: {{eps: {written(spec.eps)}, certify: crown}}, or remove the gate."
                if norm == "l0":
                    fix = "Only a tree ensemble can be in l0. Gate the other norms by name."
                raise tree.error(
                    ("gates", "min_certified_accuracy", gated), f"{norm} is not certified. {fix}"
                )
    for name, transform in plan.threats.transforms().items():
        with tree.blaming(("threats", name)):
            check_changes_a_sample(problem, name, transform)
    for name, defence in plan.defences.chosen().items():
        with tree.blaming(("defences", name)):
            check_defence(problem, name, defence)
