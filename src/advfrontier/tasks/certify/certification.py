"""Certifying samples into a run folder: by bounds or MILP on the model itself, or by randomised smoothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier import progress
from advfrontier.data.drawing import Rows, fair_rows
from advfrontier.engine.evaluation import run_evaluation
from advfrontier.engine.preparation import Request, make_plan, request_for
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.engine.reuse import stored_differences
from advfrontier.errors import InputError
from advfrontier.models.model import seed_models
from advfrontier.progress import NO_DEADLINE, Deadline
from advfrontier.runs import certificates
from advfrontier.runs.certificates import SETTINGS_FILE, CertificateFile, SmoothingNoise, SmoothingSettings
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import GoalSpec, Manifest, subject_differences
from advfrontier.runs.packing import with_clean
from advfrontier.runs.run import Run
from advfrontier.runs.store import Arrays, Record
from advfrontier.runs.table import NO_CLASS, Status, as_float32
from advfrontier.tasks.certify import bounds
from advfrontier.tasks.certify.extraction import Extracted, extract
from advfrontier.tasks.certify.milp import check_fits_milp, exact_radius
from advfrontier.tasks.certify.region import Region, scale_of

_SECONDS_BETWEEN_WRITES = 10
_BATCH_VALUES, _MOST_ROWS = 1 << 18, 2048
_UNPROVED = {"radius": np.nan, "time_limit": 0.0}
_UNCOUNTED = dict.fromkeys(certificates.COLUMNS, NO_CLASS)

_Certifier = Callable[[int, Arrays], None]
"""Certifies one row of a shard, and enters that in the shard's columns."""
_Owed = dict[int, tuple[CertificateFile, Record, list[int]]]
"""By shard: its file, what that holds so far, and the rows that are missing."""


def certify_run(
    request: Request, method: str, seconds: float, folder: RunFolder, deadline: Deadline = NO_DEADLINE
) -> Rows:
    """Add radii proved by `ibp`, `crown` or `milp` to a run. A new folder gets the default evaluation first.

    `seconds` is MILP's limit for each sample. Returns which of the run's samples were asked for.
    """
    earlier, norms = folder.existing_manifest(), list(request.norms or ())
    if earlier and (absent := [norm for norm in norms if norm not in earlier.settings.norms]):
        raise InputError(
            f"{folder.path} holds a run in {', '.join(earlier.settings.norms)}, with no {absent[0]}. Name "
            "one of its norms, or use another folder."
        )
    limit, seconds = _samples_to_open(earlier, request.samples), seconds if method == "milp" else math.inf
    with open_problem(request.model, request.data, limit, request.options) as problem:
        if problem.classifier.trees is not None:
            return _certify_trees(
                replace(request, model=problem, samples=limit), earlier, folder, request.samples
            )
        _check_limits(problem.data.domain, method)
        _check_same(folder, earlier, problem)
        if earlier:
            folder.check_same(stored_differences(problem, folder, earlier))
        model, asked = extract(problem), fair_rows(problem.labels, request.samples)
        if method == "milp":
            check_fits_milp(model.network)
        if earlier is None or _was_interrupted(earlier, request, folder):
            run_evaluation(replace(request, model=problem, samples=limit), folder)
        with folder.locked(), torch.no_grad(), bounds.full_precision():
            _check_same(folder, manifest := folder.manifest(), problem)
            for norm in norms:
                files = certificates.proof_files(folder, manifest, norm, method)
                owed = _owed(files, _UNPROVED, lambda known: known["time_limit"] < seconds, asked)
                provers = _provers(problem, model, folder, norm, method, seconds, deadline)
                _fill(owed, provers, f"{method} in {norm}", deadline)
    return asked


def _certify_trees(
    request: Request, earlier: Manifest | None, folder: RunFolder, samples: int | None
) -> Rows:
    """Their search proves its own bounds, whatever the method."""
    request = request_for(Run(folder), request) if earlier else request
    run_evaluation(replace(request, ensemble=certificates.EXACT_TREES, solver=None), folder)
    return fair_rows(request.model.labels, samples)


def _check_limits(domain: DomainSpec, method: str) -> None:
    """A change that has no cost lies in no ball, so a radius would not cover it."""
    if domain.derived or any(entry.may_fill or entry.may_blank for entry in domain.missing):
        raise InputError(
            f"{method} cannot prove a radius where columns are derived, filled or blanked, since such a "
            "change has no size of its own. Use `advfrontier evaluate`, which proves its distances on trees."
        )
    if domain.missing and method != "smoothing":
        raise InputError(f"{method} cannot bound a missing value. Fill them, or use --method smoothing.")


def _was_interrupted(manifest: Manifest, request: Request, folder: RunFolder) -> bool:
    """Whether the folder holds a part of the very evaluation that a new one would be given."""
    plan, shards = make_plan(request), range(len(manifest.shards()))
    return (plan.settings, plan.budget) == (manifest.settings, manifest.budget) and not all(
        folder.unit_file(shard, norm).exists() for shard in shards for norm in manifest.settings.norms
    )


def _provers(
    problem: Problem,
    model: Extracted,
    folder: RunFolder,
    norm: str,
    method: str,
    seconds: float,
    deadline: Deadline,
) -> Callable[[int, range], _Certifier]:
    batch_rows = folder.manifest().layout.batch_rows
    reach = cache(lambda: bounds.first_layer_reach(model.network, norm, scale_of(problem.data)))

    def on_shard(shard: int, rows: range) -> _Certifier:
        raw, labels = problem.samples.raw(rows), problem.labels[rows]
        points = torch.from_numpy(raw if problem.classifier.takes_exactly(raw) else as_float32(raw))
        correct = problem.classify(rows, batch_rows)[1] == labels
        adversarial = _adversarial_points(folder, shard, norm) if method == "milp" else {}

        def prove(row: int, columns: Arrays) -> None:
            radius, is_finished, allowed = 0.0, True, min(seconds, max(deadline.seconds_left, 0))
            if correct[row]:
                point = points[row].flatten().double()
                region = Region.around(point, norm, problem.data)
                claim = bounds.Claim(model, point, int(labels[row]), region, reach())
                radius = bounds.certified_radius(claim, is_linear=method != "ibp")
                if method == "milp":
                    radius, is_finished = exact_radius(claim, radius, allowed, adversarial.get(row))
            columns["radius"][row] = np.fmax(radius, columns["radius"][row])
            columns["time_limit"][row] = math.inf if is_finished else allowed

        return prove

    return on_shard


def _adversarial_points(folder: RunFolder, shard: int, norm: str) -> dict[int, Tensor]:
    if not (unit := Record.read(folder.result_file(shard, norm), {"point", "status"}.__contains__)):
        return {}
    broken = np.flatnonzero(unit.arrays["status"] == Status.BROKEN).tolist()
    clean = as_float32(Record.existing(folder.inputs_file(shard), "x".__eq__).arrays["x"])
    points = with_clean(unit.arrays["point"], clean)
    return {row: torch.tensor(points[row]).double() for row in broken}


def certify_smoothed(request: Request, noise: SmoothingNoise, folder: RunFolder) -> Rows:
    """Count the model's answers under Gaussian noise, from which the smoothed classifier's radii follow.

    This is the procedure CERTIFY of Cohen et al. (2019), https://arxiv.org/abs/1902.02918.
    """
    run, earlier = folder.existing_manifest(), folder.read(SETTINGS_FILE)
    if earlier:
        now = dict(noise)
        changes = [f"{key} (was {old:g}, now {now[key]:g})" for key, old in earlier.noise if old != now[key]]
        folder.check_same(changes, "a smoothed classifier")
    stored = earlier or run
    limit = _samples_to_open(stored, request.samples)
    with open_problem(request.model, request.data, limit, request.options) as problem:
        _check_limits(problem.data.domain, "smoothing")
        _check_same(folder, stored, problem)
        if run and run.data == problem.data:
            folder.check_same(stored_differences(problem, folder, run))
        if (goal := problem.data.goal) != GoalSpec(own_labels=goal.own_labels):
            raise InputError(
                "Smoothing certifies plain misclassification. Leave out --target, --top-k and --abstain."
            )
        norms: Any = dict.fromkeys([*(earlier.norms if earlier else ()), *(request.norms or ["l2"])])
        model = stored.model if stored else problem.identified()
        settings = SmoothingSettings(model=model, data=problem.data, noise=noise, norms=tuple(norms))
        with folder.writing(SETTINGS_FILE, earlier, settings):
            files, asked = settings.files(folder), fair_rows(problem.labels, request.samples)
            owed = _owed(files, _UNCOUNTED, lambda known: known["label"] == NO_CLASS, asked)
            if problem.samples.rows is not None:
                for file, record, _ in owed.values():
                    record.arrays["row"] = problem.samples.rows[file.rows]
            _fill(owed, lambda _, rows: partial(_vote, problem, noise, rows), "smoothing", NO_DEADLINE)
    return asked


def _vote(problem: Problem, noise: SmoothingNoise, rows: range, row: int, columns: Arrays) -> None:
    """The noise is added before any normalisation, and not clipped. An output with NaN votes for nothing."""
    classifier, sample = problem.classifier, rows[row]
    deviation = (noise.sigma * scale_of(problem.data)).to(classifier.model.device, torch.float32)
    point = torch.from_numpy(problem.samples.flat(rows[row : row + 1])).to(deviation.device)
    generator = np.random.default_rng([noise.seed, sample])
    seed_models(int(generator.integers(2**32)))
    batch_rows = min(max(_BATCH_VALUES // point.shape[1], 1), _MOST_ROWS)

    def votes(draws: int) -> NDArray[np.int64]:
        counts = 0
        for start in range(0, draws, batch_rows):
            normal = generator.standard_normal((min(batch_rows, draws - start), point.shape[1]), np.float32)
            noisy = point.addcmul(torch.from_numpy(normal).to(point.device), deviation)
            logits = classifier.true_logits(noisy, batch_rows)
            answers = logits.argmax(1)[~logits.isnan().any(1)]
            counts = counts + answers.bincount(minlength=logits.shape[1]).cpu().numpy()
        return np.asarray(counts)

    chosen = int(votes(certificates.SELECTION_DRAWS).argmax())
    columns["votes"][row], columns["chosen"][row] = votes(noise.draws)[chosen], chosen
    columns["label"][row] = problem.labels[sample]


def _samples_to_open(stored: Manifest | SmoothingSettings | None, asked: int | None) -> int | None:
    """A folder's data is known by the hash of all its samples, however few of them are certified."""
    return max(stored.data.samples, asked or 0) if stored else asked


def _check_same(folder: RunFolder, stored: Manifest | SmoothingSettings | None, problem: Problem) -> None:
    if stored:
        model = problem.identified()
        folder.check_same(subject_differences(stored.model, stored.data, model, problem.data))


def _owed(
    files: Sequence[CertificateFile], blank: Any, is_missing: Callable[[Arrays], Any], asked: Rows
) -> _Owed:
    """Among the samples asked for. A file that cannot be used starts again, from `blank` columns."""
    owed = {}
    for shard, file in enumerate(files):
        if (record := Record.resume(file.path, file.stamp)) is None:
            file.path.unlink(missing_ok=True)
            record = Record({name: np.full(len(file.rows), one) for name, one in blank.items()}, file.stamp)
        is_asked = np.isin(file.rows, asked)
        if missing := np.flatnonzero(is_missing(record.arrays) & is_asked).tolist():
            owed[shard] = file, record, missing
    return owed


def _fill(owed: _Owed, on_shard: Callable[[int, range], _Certifier], label: str, deadline: Deadline) -> None:
    """A file is written often, and on any error."""
    progress.begin(sum(len(missing) for *_, missing in owed.values()))
    for shard, ((path, rows, _), record, missing) in owed.items():
        certify, next_write, is_written = on_shard(shard, rows), Deadline.after(_SECONDS_BETWEEN_WRITES), True
        try:
            for row in missing:
                deadline.check()
                with progress.part(f"{label}, sample {rows[row]}", 1):
                    certify(row, record.arrays)
                if is_written := next_write.seconds_left < 0:
                    record.write(path)
                    next_write = Deadline.after(_SECONDS_BETWEEN_WRITES)
        finally:
            if not is_written:
                record.write(path)
