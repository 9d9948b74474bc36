"""One attack's results on one model in one norm, and the benchmark folder that keeps them."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from advfrontier.config.documents import Sealed
from advfrontier.errors import InputError
from advfrontier.metrics.curves import Floats
from advfrontier.metrics.ranking import check_whole_curves
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run
from advfrontier.runs.store import Store, StoredDocument
from advfrontier.runs.table import as_float32


class AttackNote(Sealed):
    format: Literal["advfrontier-attack"]
    version: Literal[1]
    attack: str
    crash: str | None


_NOTE_FILE = StoredDocument(
    "note", AttackNote, 1, 1, "Delete it, and run that attack again.", name="attack.json"
)


class BenchFolder(Store):
    def run_of(self, model: str, norm: str, attack: str) -> RunFolder:
        return RunFolder(self.path / file_name(model) / norm / file_name(attack))

    def runs(self, model: str | None = None) -> list[RunFolder]:
        pattern = f"{'*' if model is None else file_name(model)}/*/*/manifest.json"
        return [RunFolder(file.parent) for file in sorted(self.path.glob(pattern))]

    def check_cap(self, budget: int) -> None:
        if self.path.is_file() or (self.path / "manifest.json").exists():
            raise InputError(
                f"{self.path} is a file or a single run. Give the benchmark a folder of its own."
            )
        for folder in self.runs():
            if (cap := folder.manifest().budget) != budget:
                raise InputError(
                    f"The attacks in {self.path} had a cap of {cap} queries, not {budget}. Give "
                    f"--budget {cap}, or use another folder."
                )


def write_note(folder: RunFolder, attack: str, crash: str | None) -> None:
    attack, crash = (text.encode(errors="replace").decode() for text in (attack, crash or ""))
    note = AttackNote(format="advfrontier-attack", version=1, attack=attack, crash=crash or None)
    folder.write(_NOTE_FILE, note)


def read_note(folder: RunFolder) -> AttackNote | None:
    return folder.read(_NOTE_FILE)


def file_name(text: str) -> str:
    """Safe on any file system, and different for different texts, even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,79}", text):
        return text
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "x"
    return f"{plain}.{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"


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


def failures_infinite(distances: Floats) -> Floats:
    """For scoring an attack, a sample without a result is one that it failed on."""
    return np.where(np.isnan(distances), np.inf, distances)


def entries_of(run: Run) -> list[Entry]:
    note, manifest = read_note(run.folder), run.manifest
    if any(map(run.focus, run.norms)):
        check_whole_curves(run, run.norms)

    def failure(norm: str) -> str | None:
        if note and note.crash:
            return f"crashed: {note.crash}"
        missing = int(np.sum(~run.finished(norm)))
        return f"{missing} samples have no result" if missing else None

    return [
        Entry(
            attack=note.attack if note else manifest.settings.ensemble,
            model=manifest.model.name,
            norm=norm,
            distances=failures_infinite(run.column(norm, "distance")),
            budget=manifest.budget,
            mean_queries=run.mean_queries(norm),
            seconds=run.table(norm).seconds,
            failure=failure(norm),
            source=run,
        )
        for norm in run.norms
    ]
