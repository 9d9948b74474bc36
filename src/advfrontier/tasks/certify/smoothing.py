"""Randomised smoothing (Cohen et al. 2019): counting a model's answers under Gaussian noise."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier import progress
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.errors import InputError
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import seed_models
from advfrontier.runs.certificates import COLUMNS, SELECTION_DRAWS, SETTINGS_FILE, Noise, SmoothingSettings
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import GoalSpec
from advfrontier.runs.table import NO_CLASS
from advfrontier.tasks.certify.bounds import scale_of
from advfrontier.tasks.certify.certification import Sheet, among_first, check_same, samples_to_open

_BATCH_VALUES, _MOST_ROWS = 1 << 18, 2048


def certify_smoothed(request: Request, noise: Noise, folder: RunFolder) -> None:
    run, earlier = folder.existing_manifest(), folder.read(SETTINGS_FILE)
    if earlier:
        changes = [
            f"{key} (was {old:g}, now {new:g})"
            for (key, old), (_, new) in zip(earlier.noise, noise, strict=True)
            if old != new
        ]
        folder.check_same(changes, "a smoothed classifier")
    stored = earlier or run
    limit = samples_to_open(stored.data if stored else None, request.samples)
    with open_problem(request.model, request.data, limit, request.options) as problem:
        if stored:
            check_same(folder, stored.model, stored.data, problem)
        if (goal := problem.data.goal) != GoalSpec(own_labels=goal.own_labels):
            raise InputError(
                "Smoothing certifies plain misclassification. Leave out --target, --top-k and --abstain."
            )
        norms: Any = dict.fromkeys([*(earlier.norms if earlier else ()), *(request.norms or ["l2"])])
        model = stored.model if stored else problem.model_metadata()
        settings = SmoothingSettings(model=model, data=problem.data, noise=noise, norms=tuple(norms))
        with folder.writing(SETTINGS_FILE, earlier, settings):
            _vote_on_all(problem, settings, request.samples or len(problem.samples), folder)


def _vote_on_all(problem: Problem, settings: SmoothingSettings, count: int, folder: RunFolder) -> None:
    owed = []
    for shard, rows in enumerate(settings.shards()):
        blank = {name: np.full(len(rows), NO_CLASS) for name in COLUMNS}
        sheet = Sheet(folder.votes_file(shard), settings.metadata(rows), blank)
        owed.append((sheet, rows, among_first(count, rows, sheet.arrays["label"] == NO_CLASS)))
    progress.begin(sum(len(missing) for *_, missing in owed))

    classifier, noise = problem.classifier, settings.noise
    deviation = (noise.sigma * scale_of(problem.data)).to(classifier.model.device, torch.float32)
    for sheet, rows, missing in owed:
        with sheet:
            for row in missing:
                sample = rows[row]
                point = torch.from_numpy(problem.samples.flat(range(sample, sample + 1))).to(deviation.device)
                generator = np.random.default_rng([noise.seed, sample])
                seed_models(int(generator.integers(2**32)))
                voting = classifier, point, deviation, generator
                with progress.part(f"smoothing, sample {sample}", 1):
                    chosen = int(_votes(*voting, SELECTION_DRAWS).argmax())
                    votes = _votes(*voting, noise.draws)[chosen]
                sheet.set(row, chosen=chosen, votes=votes, label=problem.labels[sample])


def _votes(
    classifier: Classifier, point: Tensor, deviation: Tensor, generator: np.random.Generator, draws: int
) -> NDArray[np.int64]:
    """The noise is added before any normalisation, and not clipped. An output with NaN votes for nothing."""
    counts, rows = 0, min(max(_BATCH_VALUES // point.shape[1], 1), _MOST_ROWS)
    for start in range(0, draws, rows):
        noise = generator.standard_normal((min(rows, draws - start), point.shape[1]), np.float32)
        logits = classifier.true_logits(
            point.addcmul(torch.from_numpy(noise).to(point.device), deviation), rows
        )
        answers = logits.argmax(1)[~logits.isnan().any(1)]
        counts = counts + answers.bincount(minlength=logits.shape[1]).cpu().numpy()
    return np.asarray(counts)
