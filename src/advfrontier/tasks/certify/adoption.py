"""Entering a counterexample of the branching in the run, once the user's own model has confirmed it."""

import math

import numpy as np
from torch import Tensor

from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.problem import Problem
from advfrontier.engine.unit import Job, adopt_points, shard_of
from advfrontier.engine.verification import survives_rounding, verify
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.packing import without_clean
from advfrontier.runs.store import Record
from advfrontier.runs.table import NO_CLASS
from advfrontier.threats.norms import norms_on


def adopt_found(
    problem: Problem, folder: RunFolder, norm: str, sample: int, point: Tensor, finder: str
) -> float:
    """Returns its distance: infinite if it is not valid, as with a fraction of a whole number, or fails."""
    manifest, classifier = folder.manifest(), problem.classifier
    index, row = divmod(sample, manifest.layout.shard_samples)
    if (unit := Record.read(path := folder.unit_file(index, norm))) is None:
        return math.inf
    job, rows, only = Job(classifier, Race(), manifest, problem.domain, False), np.array([row]), np.array([0])
    shard = shard_of(job, Record.existing(folder.inputs_file(index)).arrays, rows, np.array([sample]))
    domain, batch_rows = shard.domain, manifest.layout.batch_rows
    placed = point.to(shard.clean)[None]
    if not domain.is_valid(placed, shard.clean).all():
        placed = domain.place(shard.clean, domain.offset(placed, shard.clean))
    verified, predicted = verify(classifier, shard, only, placed, batch_rows)
    if predicted[0] == NO_CLASS:
        return math.inf
    found, clean = verified.cpu().numpy(), shard.clean.cpu().numpy()
    distance = norms_on(manifest.data)[norm].size(domain.change(found, clean)).view(-1).numpy()
    columns = {"point": without_clean(found, clean), "distance": distance, "predicted": predicted}
    if manifest.data.is_picture:
        columns["survives_8_bit"] = survives_rounding(classifier, shard, only, verified, batch_rows)
    if adopt_points(unit, rows, columns, [finder]):
        unit.write(path)
    return float(distance[0])
