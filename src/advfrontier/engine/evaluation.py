"""A whole evaluation: classify the clean samples, run the units that are missing, and review the results."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from advfrontier import progress
from advfrontier.config.defences import parse_defence
from advfrontier.engine.diagnostics.review import review_all
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.executor import Chain, Task
from advfrontier.engine.preparation import Request, make_plan, prepare
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.engine.reuse import count_need_as_overhead, reopen
from advfrontier.engine.unit import Job, norms_of, run_unit, share_points
from advfrontier.errors import ModelError, ServerError, TimeUpError
from advfrontier.progress import Deadline
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import MANIFEST, Manifest
from advfrontier.runs.run import near_chance
from advfrontier.runs.store import Record
from advfrontier.runs.table import NO_CLASS
from advfrontier.runs.verdict import read_review, write_review
from advfrontier.watchdog import enforced


def classify_clean(job: Job, problem: Problem, folder: RunFolder) -> dict[int, int]:
    """Store each shard's inputs with the model's answers. Returns how many of each shard are correct."""
    correct, manifest = {}, job.manifest
    for shard, rows in manifest.own_shards().items():
        stamp = manifest.stamp(rows.start, "inputs")
        record = Record.resume(folder.inputs_file(shard), stamp)
        if record is None or _awaits_outputs(record, manifest, folder, shard):
            logits, predicted = problem.classify(rows, manifest.layout.batch_rows)
            arrays = {"x": problem.samples.raw(rows), "label": problem.labels[rows], "logits": logits.numpy()}
            targets = {} if problem.targets is None else {"target": problem.targets[rows]}
            arrays |= {} if problem.samples.rows is None else {"row": problem.samples.rows[rows]}
            arrays |= problem.starting_points(rows)
            record = Record(arrays | targets | {"predicted": predicted}, {"stamp": stamp})
            record.write(folder.inputs_file(shard))
        correct[shard] = int(np.sum(record.arrays["predicted"] == record.arrays["label"]))
    right, count = sum(correct.values()), manifest.own_samples
    if manifest.all_classes:
        right, count = manifest.all_classes.correct, manifest.all_classes.samples
    if count:
        progress.say(f"Clean accuracy: {right / count:.1%} of {count} samples.")
    if warning := near_chance(right, count, manifest.model.classes):
        progress.say(f"Warning: {warning}")
    return correct


def _awaits_outputs(inputs: Record, manifest: Manifest, folder: RunFolder, shard: int) -> bool:
    """Whether some were not finite, and no unit rests on that."""
    is_searched = any(folder.unit_file(shard, norm).exists() for norm in manifest.settings.norms)
    return NO_CLASS in inputs.arrays["predicted"] and not is_searched


def run_units(dispatcher: Dispatcher, correct: Mapping[int, int], folder: RunFolder) -> None:
    job, owed = dispatcher.job, {}
    budget, shards = job.manifest.budget, job.manifest.own_shards()
    for shard, samples in correct.items():
        spent = {norm.name: _budget_spent(folder, shard, norm.name) for norm in norms_of(job)}
        owed[shard] = {
            norm: (job.usual_queries(norm) - had) * samples for norm, had in spent.items() if had != budget
        }
    for name, review in read_review(folder, budget).items():
        if review.done and any(name in norms for norms in owed.values()):  # its remedies are owed again
            write_review(folder, name, review.model_copy(update={"done": False}))
    threats = [
        (name, part, budget * sum(correct[shard] for shard in part))
        for name in job.threats
        for part in _owed_under(name, job.manifest, folder)
    ]
    progress.begin(sum(sum(norms.values()) for norms in owed.values()) + sum(size for *_, size in threats))

    if job.ensemble.shares_points:
        groups = list(owed.items())
    else:
        groups = [(shard, {norm: size}) for shard, norms in owed.items() for norm, size in norms.items()]
    dispatcher.run(_units_of(job, folder, shard, shards[shard], norms) for shard, norms in groups)
    dispatcher.run(_threat_unit(job.manifest, folder, *unit) for unit in threats)


def _budget_spent(folder: RunFolder, shard: int, name: str) -> int:
    unit = Record.read(folder.unit_file(shard, name), "status".__eq__)
    return int(unit.metadata["budget"]) if unit else 0


def _units_of(job: Job, folder: RunFolder, shard: int, rows: range, owed: Mapping[str, int]) -> Chain:
    before = None
    for norm in norms_of(job):
        if norm.name in owed:
            inputs, path = Record.existing(folder.inputs_file(shard)), folder.unit_file(shard, norm.name)
            neighbour = Record.read(before) if before and job.ensemble.shares_points else None
            work = partial(run_unit, inputs, rows, norm.name, Record.read(path), neighbour)
            with _keeping(folder.partial_file(shard, norm.name)):
                label = f"{norm.name}, samples {rows.start}-{rows.stop - 1}"
                (yield Task(label, owed[norm.name], work)).write(path)
        before = folder.unit_file(shard, norm.name)
    # Once the review has begun, it shares the points itself, at its end.
    if job.ensemble.shares_points and len(norms_of(job)) > 1 and (owed or not _is_under_review(job, folder)):
        share_points(job, folder, shard)


def _owed_under(threat: str, manifest: Manifest, folder: RunFolder) -> list[dict[int, range]]:
    """The shards of each unit that is missing. A universal perturbation has one unit for them all."""
    shards = manifest.own_shards()
    owed = [{k: rows} for k, rows in shards.items() if _budget_spent(folder, k, threat) != manifest.budget]
    return [shards] if owed and manifest.settings.threats[threat].is_universal else owed


def _threat_unit(
    manifest: Manifest, folder: RunFolder, threat: str, shards: Mapping[int, range], size: int
) -> Chain:
    first, ids = min(shards), range(shards[min(shards)].start, shards[max(shards)].stop)
    parts = [Record.existing(folder.inputs_file(shard)).arrays for shard in shards]
    inputs = Record({name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}, {})
    is_universal = manifest.settings.threats[threat].is_universal
    earlier = None if is_universal else Record.read(folder.unit_file(first, threat))
    work = partial(run_unit, inputs, ids, threat, earlier, None)
    with nullcontext() if is_universal else _keeping(folder.partial_file(first, threat)):
        unit = yield Task(f"{threat}, samples {ids.start}-{ids.stop - 1}", size, work)
        for shard, rows in shards.items():
            own = slice(rows.start - ids.start, rows.stop - ids.start)
            arrays = {name: array[own] for name, array in unit.arrays.items()}
            metadata = unit.metadata | {"stamp": manifest.stamp(rows.start, threat)}
            Record(arrays, metadata).write(folder.unit_file(shard, threat))
            unit.metadata |= {"overhead": {}, "seconds": 0.0, "stages": {}}  # the first shard has the totals


def _is_under_review(job: Job, folder: RunFolder) -> bool:
    has_rounds = any(review.rounds for review in read_review(folder, job.manifest.budget).values())
    return has_rounds or any(folder.probes_file(norm).exists() for norm in job.manifest.settings.norms)


@contextmanager
def _keeping(partial_file: Path) -> Iterator[None]:
    try:
        yield
    except TimeUpError as error:
        if error.partial is not None:
            error.partial.write(partial_file)
        raise
    partial_file.unlink(missing_ok=True)


def run_evaluation(request: Request, folder: RunFolder, deadline: Deadline | None = None) -> None:
    with evaluated(request, folder, deadline):
        pass


@contextmanager
def evaluated(request: Request, folder: RunFolder, deadline: Deadline | None = None) -> Iterator[Dispatcher]:
    """Inside, the evaluation is over, the model is still set up, and the folder is still locked.

    A `deadline` takes the place of the request's time limit.
    """
    plan, earlier = make_plan(request), folder.existing_manifest()
    has_own_deadline = deadline is None
    deadline = Deadline.after(plan.seconds) if deadline is None else deadline
    with ExitStack() as stack:
        with enforced(deadline):
            problem = stack.enter_context(problem_of(request, plan.sample_limit))
            with progress.phase("Checking the earlier results" if earlier else "Preparing the search"):
                job = prepare(request, problem, folder)
            counts = problem.counts_on_all_classes()
            job = replace(job, manifest=job.manifest.model_copy(update={"all_classes": counts}))
        # An earlier manifest stays until the files that cannot be reused have gone.
        first = earlier.model_copy(update={"complete": False}) if earlier else job.manifest
        stack.enter_context(folder.writing(MANIFEST, earlier, first))
        if earlier and job.resumes:
            is_unchanged = earlier.model.has_digest_of(problem.identified())
            reused = reopen(folder, earlier, is_unchanged, job.ensemble.shares_points)
            job = replace(job, manifest=job.manifest.model_copy(update={"reused": reused}))
            if earlier.by_need and not job.manifest.by_need:
                count_need_as_overhead(folder, earlier)
        elif earlier:
            folder.clear()
        if earlier:
            folder.write_manifest(job.manifest)
        dispatcher = Dispatcher(job, problem.origin, request.executor, deadline, folder.write_manifest)

        def finish() -> None:
            with progress.phase("Classifying the clean samples"):
                correct = classify_clean(dispatcher.job, problem, folder)
            run_units(dispatcher, correct, folder)
            if job.manifest.reviewed:
                review_all(dispatcher, folder, request.remedies)

        try:
            with enforced(deadline):
                dispatcher.retry_on_oom(finish)
            folder.write_manifest(dispatcher.job.manifest.model_copy(update={"complete": True}))
        except ServerError as error:
            if not has_own_deadline:  # an audit or a risk reports the cause itself
                raise ModelError(str(error)) from None
            manifest = dispatcher.job.manifest
            folder.write_manifest(manifest.model_copy(update={"doubts": (str(error), *manifest.doubts)}))
        except TimeUpError:
            progress.say("The time limit has passed, so the results are partial.")
        yield dispatcher


@contextmanager
def problem_of(request: Request, limit: int | None) -> Iterator[Problem]:
    """The request's open problem, behind its defence if it has one."""
    with (
        request.executor.matching_threads(),
        open_problem(request.model, request.data, limit, request.options, request.own_ranges) as problem,
    ):
        for name, defence in parse_defence(request.defence).items():
            from advfrontier.engine.defended import behind_defence

            with progress.phase(f"Checking the model behind {name}"):
                problem = behind_defence(problem, name, defence)
        yield problem


def check_request(request: Request) -> Manifest:
    """Raise whatever `run_evaluation` would refuse in a new folder, or return what it would write there."""
    with prepared(request) as (job, _):
        return job.manifest


@contextmanager
def prepared(request: Request) -> Iterator[tuple[Job, Problem]]:
    with TemporaryDirectory() as empty, problem_of(request, make_plan(request).sample_limit) as problem:
        with progress.phase("Preparing the search"):
            job = prepare(request, problem, RunFolder(Path(empty)))
        yield job, problem
