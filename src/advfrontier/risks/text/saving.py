"""The edited texts as JSON Lines, and the distances as a run folder."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from advfrontier.risks.text.classifiers import TextClassifier
from advfrontier.risks.text.edits import Edits
from advfrontier.runs.atomic import write_atomically
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import DataFacts, Layout, Manifest, ModelFacts, Settings
from advfrontier.runs.problem import DomainFacts
from advfrontier.runs.record import Record
from advfrontier.runs.review import CHALLENGERS, NormReview, write_review
from advfrontier.runs.status import Status
from advfrontier.version import VERSION

_SHARD = 256
_MEANING = (
    "These samples are texts, and l0 counts the words edited. A stored input has a value for each word, "
    "which is 1 where it was edited. An edit can change the meaning."
)


@dataclass
class Outcome:
    original: str
    label: int
    clean_prediction: int
    words: int
    allowed: int
    """The most edits that count as a success."""
    status: Status = Status.MISCLASSIFIED
    distance: float = 0.0
    random_distance: float = 0.0
    queries: int = 0
    finder: str = ""
    edits: Edits = frozenset()
    edited: str = ""
    predicted: int = -1
    was_outdone: bool = False
    """Whether random edits did better than the search."""
    seconds: float = 0.0


def write_texts(file: Path, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Returns those that were written. The file is labelled data like any other."""
    samples = [sample for sample, one in enumerate(outcomes) if one.edits]
    records = (
        {
            "sample": k,
            "text": one.edited,
            "label": one.label,
            "original": one.original,
            "edits": len(one.edits),
        }
        for k in samples
        for one in [outcomes[k]]
    )
    write_atomically(
        file, "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records).encode()
    )
    return [outcomes[sample] for sample in samples]


@dataclass(frozen=True)
class Effort:
    search: str
    budget: int
    seed: int
    threat: str
    """A hash of the texts, their labels and every edit allowed. Only runs that share it can be ranked."""


def write_run(
    folder: RunFolder,
    classifier: TextClassifier,
    classes: int,
    outcomes: Sequence[Outcome],
    effort: Effort,
    doubts: Sequence[str],
) -> None:
    # The last value stands for what no edit may touch, for which a text can be truly unbreakable.
    width = max(one.words for one in outcomes) + 1
    manifest = Manifest(
        model=ModelFacts(
            name=classifier.name.encode(errors="replace").decode(),
            sha256=classifier.digest,
            classes=classes,
            signature=[],
            tolerance=classifier.tolerance,
        ),
        data=DataFacts(
            sha256=effort.threat,
            samples=len(outcomes),
            shape=(width,),
            domain=DomainFacts(immutable=(width - 1,)),
        ),
        settings=Settings(
            norms=("l0",),
            ensemble=effort.search,
            ensemble_sha256=hashlib.sha256(f"{effort.search} {VERSION}".encode()).hexdigest(),
            seed=effort.seed,
            trajectories=False,
            focus=None,
        ),
        budget=effort.budget,
        layout=Layout(shard_samples=_SHARD, batch_rows=1, fast_copy="none"),
        environment={"advfrontier": VERSION},
        notes=(_MEANING,),
        doubts=tuple(doubts),
        reviewed=True,
        check_passes=0,
    )
    folder.write_manifest(manifest)
    for shard, rows in enumerate(manifest.shards()):
        _write_shard(folder, shard, outcomes[rows.start : rows.stop], width, effort.budget)
    write_review(folder, "l0", NormReview(budget=effort.budget, challengers=CHALLENGERS, done=True))


def _write_shard(folder: RunFolder, shard: int, outcomes: Sequence[Outcome], width: int, budget: int) -> None:
    def column(name: str, kind: type = np.int64) -> NDArray[np.generic]:
        return np.array([getattr(one, name) for one in outcomes], kind)

    points = np.zeros((len(outcomes), width), np.float32)
    inputs = {"x": points, "label": column("label"), "predicted": column("clean_prediction")}
    Record(inputs, {}).write(folder.inputs_file(shard))
    for point, one in zip(points, outcomes, strict=True):
        point[[edit.word for edit in one.edits]] = 1
    solvers, codes = np.unique([one.finder for one in outcomes], return_inverse=True)
    arrays = {name: column(name) for name in ("predicted", "queries")}
    arrays |= {"status": column("status", np.int8), "distance": column("distance", float)}
    seconds = sum(one.seconds for one in outcomes)
    facts = {"budget": budget, "solvers": solvers.tolist(), "overhead": {}, "seconds": seconds}
    Record(arrays | {"point": points, "solver": codes}, facts).write(folder.unit_file(shard, "l0"))
