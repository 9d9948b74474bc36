"""Keeping the challengers' points, which a remedy need not find again."""

import numpy as np

from advfrontier.engine.probes import KEPT_COLUMNS, Probes
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.record import Record
from advfrontier.runs.status import Status

_LEAST_GAIN = 0.005
"""Less is the usual difference between two searches' last steps."""


def better_points(probes: Probes) -> Record:
    known, best = probes.results.arrays["distance"], probes.best
    better = best["distance"] < (1 - _LEAST_GAIN) * known
    if probes.focus is not None:
        better |= best["distance"] <= ON_THE_BALL * probes.focus
    arrays = {name: best[name][better] for name in best.keys() & KEPT_COLUMNS}
    return Record(arrays | {"id": probes.drawn.ids[better]}, {"finders": best["finder"][better].tolist()})


def adopt_points(points: Record, folder: RunFolder, manifest: Manifest, norm: str) -> None:
    """Repeating this changes nothing, so it may be interrupted."""
    shards, rows = np.divmod(points.arrays["id"], manifest.layout.shard_samples)
    for shard in np.unique(shards).tolist():
        unit = Record.read(path := folder.unit_file(shard, norm))
        assert unit is not None
        arrays, solvers = unit.arrays, unit.facts["solvers"]
        places = [
            place
            for place in np.flatnonzero(shards == shard)
            if points.arrays["distance"][place] < arrays["distance"][rows[place]]
        ]
        for place, row in zip(places, rows[places], strict=True):
            for name in arrays.keys() & points.arrays.keys():
                arrays[name][row] = points.arrays[name][place]
            if (finder := points.facts["finders"][place]) not in solvers:
                solvers.append(finder)
            arrays["solver"][row] = solvers.index(finder)
            if arrays["status"][row] == Status.UNBROKEN:
                arrays["status"][row] = Status.BROKEN
        if places:
            unit.write(path)
