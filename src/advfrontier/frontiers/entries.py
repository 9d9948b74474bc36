"""One attack's results on one model in one norm."""

import hashlib
from dataclasses import dataclass

import numpy as np

from advfrontier.frontiers.bench_folder import read_note
from advfrontier.frontiers.contenders import check_whole_curves
from advfrontier.metrics.curves import Floats
from advfrontier.run import Run
from advfrontier.runs.inputs import as_float32


@dataclass(frozen=True)
class Entry:
    attack: str
    model: str
    norm: str
    distances: Floats
    """Infinite wherever the attack has no point, whatever the reason."""
    budget: int | None
    mean_queries: float
    seconds: float
    failure: str | None
    """Why the attack gets no score."""
    source: Run | list[str]
    """Our run, or the samples' hashes in AttackBench's results."""

    def hashes(self) -> list[str]:
        """AttackBench knows a sample by the SHA-512 of its float32 values."""
        if not isinstance(self.source, Run):
            return self.source
        shards = map(self.source.inputs, self.source.manifest.shards())
        return [hashlib.sha512(row.tobytes()).hexdigest() for shard in shards for row in as_float32(shard)]


def entries_of(run: Run) -> list[Entry]:
    note, manifest = read_note(run.folder), run.manifest
    if manifest.settings.focus:
        check_whole_curves(run, run.norms)

    def failure(norm: str) -> str | None:
        if note and note.crash:
            return f"crashed: {note.crash}"
        return (
            None
            if (missing := int(np.sum(~run.finished(norm)))) == 0
            else f"{missing} samples have no result"
        )

    return [
        Entry(
            attack=note.attack if note else manifest.settings.ensemble,
            model=manifest.model.name,
            norm=norm,
            distances=np.nan_to_num(run.column(norm, "distance"), nan=np.inf, posinf=np.inf),
            budget=manifest.budget,
            mean_queries=run.mean_queries(norm),
            seconds=run.table(norm).seconds,
            failure=failure(norm),
            source=run,
        )
        for norm in run.norms
    ]
