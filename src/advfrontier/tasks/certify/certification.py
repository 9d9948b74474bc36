"""Certifying samples into a run folder: by bounds or MILP on the model itself, or by randomised smoothing."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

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
from advfrontier.runs.certificates import SETTINGS_FILE, OpenCertificates, SmoothingNoise, SmoothingSettings
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import GoalSpec, Manifest, subject_differences
from advfrontier.runs.run import Run
from advfrontier.runs.table import NO_CLASS
from advfrontier.tasks.certify.effort import Effort
from advfrontier.tasks.certify.layers.extraction import Extracted, extract
from advfrontier.tasks.certify.milp import check_fits_milp
from advfrontier.tasks.certify.prover import Prover
from advfrontier.tasks.certify.region import scale_of
from advfrontier.tasks.certify.scheduling import Schedule

_BATCH_VALUES, _MOST_ROWS = 1 << 18, 2048


def certify_run(
    request: Request, effort: Effort, folder: RunFolder, deadline: Deadline = NO_DEADLINE
) -> Rows:
    """Add proved radii to a run. A new folder gets the default evaluation first.

    Returns which of the run's samples were asked for.
    """
    earlier, norms = folder.existing_manifest(), list(request.norms or ())
    if earlier and (absent := [norm for norm in norms if norm not in earlier.settings.norms]):
        raise InputError(
            f"{folder.path} holds a run in {', '.join(earlier.settings.norms)}, with no {absent[0]}. Name "
            "one of its norms, or use another folder."
        )
    limit = _samples_to_open(earlier, request.samples)
    with open_problem(request.model, request.data, limit, request.options) as problem:
        if problem.classifier.trees is not None:
            return _certify_trees(
                replace(request, model=problem, samples=limit), earlier, folder, request.samples
            )
        _check_same(folder, earlier, problem)
        if earlier:
            folder.check_same(stored_differences(problem, folder, earlier))
        model, asked = network_for(problem, effort.method), fair_rows(problem.labels, request.samples)
        if earlier is None or _was_interrupted(earlier, request, folder):
            run_evaluation(replace(request, model=problem, samples=limit), folder)
        with folder.locked():
            _check_same(folder, folder.manifest(), problem)
            device = problem.classifier.model.device  # only CUDA has both sparse matrices and float64
            prover = Prover(model, problem.data, str(device) if device.type == "cuda" else "cpu")
            Schedule(problem, prover, folder, asked, effort, request.executor, deadline).run(norms)
    return asked


def network_for(problem: Problem, method: str) -> Extracted:
    """Raises `InputError` if the method cannot take this model or domain."""
    _check_limits(problem.data.domain, method)
    model = extract(problem)
    if method == "milp":
        check_fits_milp(model.network)
    return model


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
            asked = fair_rows(problem.labels, request.samples)
            store = OpenCertificates(settings.files(folder), dict.fromkeys(certificates.COLUMNS, NO_CLASS))
            if problem.samples.rows is not None:
                store.add_column("row", problem.samples.rows)
            owed = asked[store.column("label")[asked] == NO_CLASS].tolist()
            progress.begin(len(owed))
            try:
                for sample in owed:
                    with progress.part(f"smoothing, sample {sample}", 1):
                        store.enter(sample, _votes(problem, noise, sample))
            finally:
                store.write()
    return asked


def _votes(problem: Problem, noise: SmoothingNoise, sample: int) -> dict[str, int]:
    """The noise is added before any normalisation, and not clipped. An output with NaN votes for nothing."""
    classifier = problem.classifier
    deviation = (noise.sigma * scale_of(problem.data)).to(classifier.model.device, torch.float32)
    point = torch.from_numpy(problem.samples.flat(range(sample, sample + 1))).to(deviation.device)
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
    return {"label": int(problem.labels[sample]), "chosen": chosen, "votes": int(votes(noise.draws)[chosen])}


def _samples_to_open(stored: Manifest | SmoothingSettings | None, asked: int | None) -> int | None:
    """A folder's data is known by the hash of all its samples, however few of them are certified."""
    return max(stored.data.samples, asked or 0) if stored else asked


def _check_same(folder: RunFolder, stored: Manifest | SmoothingSettings | None, problem: Problem) -> None:
    if stored:
        model = problem.identified()
        folder.check_same(subject_differences(stored.model, stored.data, model, problem.data))
