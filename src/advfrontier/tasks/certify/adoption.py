"""Entering a counterexample of the branching in the run, once the user's own model has confirmed it."""

import math

import numpy as np
from torch import Tensor

from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.problem import Problem
from advfrontier.engine.unit import Job, adopt_points, norms_of, shard_of
from advfrontier.engine.verification import survives_rounding, verify
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.packing import without_clean
from advfrontier.runs.store import Arrays, Record
from advfrontier.runs.table import NO_CLASS


def adopt_found(
    problem: Problem, folder: RunFolder, norm: str, sample: int, point: Tensor, finder: str
) -> float:
    """Every norm of the run is offered it. Returns its distance in this one.

    That is infinite if the point is not valid, as with a fraction of a whole number, or fails.
    """
    manifest, classifier = folder.manifest(), problem.classifier
    index, row = divmod(sample, manifest.layout.shard_samples)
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
    columns: Arrays = {"point": without_clean(found, clean), "predicted": predicted}
    if manifest.data.is_picture:
        columns["survives_8_bit"] = survives_rounding(classifier, shard, only, verified, batch_rows)
    sizes = {one.name: one.size(domain.change(found, clean)).view(-1).numpy() for one in norms_of(job)}
    for name, size in sizes.items():
        unit = Record.read(path := folder.unit_file(index, name))
        if unit and adopt_points(unit, rows, columns | {"distance": size}, [finder]):
            unit.write(path)
    return float(sizes[norm][0])
