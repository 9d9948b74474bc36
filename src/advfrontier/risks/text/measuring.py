"""The risk `text`: read, attack each text, save, verify what was saved, and sum up."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.data.labels import Classes, check_label_range
from advfrontier.errors import InputError, describe
from advfrontier.files import write_atomically
from advfrontier.metrics.statistics import median_measure, share
from advfrontier.models.model import random_state_kept
from advfrontier.reporting.table import clipped
from advfrontier.risks.risk import Conditions
from advfrontier.risks.text import TextSettings
from advfrontier.risks.text.classifiers import (
    Corpus,
    TextClassifier,
    load_classifier,
    read_corpus,
    read_synonyms,
)
from advfrontier.risks.text.edits import Edits, Rules, Text
from advfrontier.risks.text.search import Judge, Search, margins, random_edits
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import DataMetadata, DomainSpec, Layout, Manifest, ModelMetadata, Settings
from advfrontier.runs.risks import Measure, RiskResult, RiskTable, if_guessing
from advfrontier.runs.store import Record, Store
from advfrontier.runs.table import NO_CLASS, Status
from advfrontier.runs.verdict import CHALLENGERS, NormReview, write_review
from advfrontier.version import VERSION

_SHARD = 256
_RUN_NOTE = (
    "These samples are texts, and l0 counts the words edited. A stored input has a value for each word, "
    "which is 1 where it was edited. An edit can change the meaning."
)


@dataclass
class TextResult:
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


def write_texts(file: Path, outcomes: Sequence[TextResult]) -> list[TextResult]:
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
    outcomes: Sequence[TextResult],
    effort: Effort,
    doubts: Sequence[str],
) -> None:
    # The last value stands for what no edit may touch, for which a text can be truly unbreakable.
    width = max(one.words for one in outcomes) + 1
    manifest = Manifest(
        model=ModelMetadata(
            name=classifier.name.encode(errors="replace").decode(),
            sha256=classifier.digest,
            classes=classes,
            signature=[],
            tolerance=classifier.tolerance,
        ),
        data=DataMetadata(
            sha256=effort.threat,
            samples=len(outcomes),
            shape=(width,),
            domain=DomainSpec(immutable=(width - 1,)),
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
        notes=(_RUN_NOTE,),
        doubts=tuple(doubts),
        reviewed=True,
        check_passes=0,
    )
    folder.write_manifest(manifest)
    for shard, rows in enumerate(manifest.shards()):
        _write_shard(folder, shard, outcomes[rows.start : rows.stop], width, effort.budget)
    write_review(folder, "l0", NormReview(budget=effort.budget, challengers=CHALLENGERS, done=True))


def _write_shard(
    folder: RunFolder, shard: int, outcomes: Sequence[TextResult], width: int, budget: int
) -> None:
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
    metadata = {"budget": budget, "solvers": solvers.tolist(), "overhead": {}, "seconds": seconds}
    Record(arrays | {"point": points, "solver": codes}, metadata).write(folder.unit_file(shard, "l0"))


_CONTROL = "with random edits"
_EDITS = (0, 1, 2, 3, 4, 5, 6, 8, 10)
_EXAMPLES = 5
_MOST_OUTDONE = 0.1


def _attacked(outcomes: Sequence[TextResult]) -> list[TextResult]:
    return [one for one in outcomes if one.status != Status.MISCLASSIFIED]


def is_untried(one: TextResult) -> bool:
    """Correct, but no edit of it counts, so that it could not have been fooled."""
    return one.status in (Status.BROKEN, Status.UNBROKEN) and not (one.allowed and one.queries)


def _withstands(one: TextResult, edits: int) -> bool:
    return one.status in (Status.BROKEN, Status.UNBROKEN) and one.distance > edits


def measures_of(outcomes: Sequence[TextResult], edited_share: float) -> tuple[Measure, ...]:
    correct = _attacked(outcomes)
    attacked = [one for one in correct if not is_untried(one)]
    count = len(outcomes) - len(correct) + len(attacked)
    clean = Measure(
        name="clean_accuracy", description="correct as written", estimate=share(len(correct), len(outcomes))
    )
    if not attacked:
        return (clean,)
    standing = sum(_withstands(one, one.allowed) for one in attacked)
    fooled = sum(one.status == Status.BROKEN and one.distance <= one.allowed for one in attacked)
    by_chance = sum(one.random_distance <= one.allowed for one in attacked)
    within = f"with at most {100 * edited_share:g}% of their words edited"
    distances = [one.distance if _withstands(one, 0) else 0 for one in attacked]
    return (
        Measure(
            name="success_rate",
            description=f"correct texts that fool it {within}",
            estimate=share(fooled, len(attacked)),
            control=share(by_chance, len(attacked)),
            control_description=_CONTROL,
        ),
        Measure(
            name="robust_accuracy",
            description=f"texts that stay correct {within}",
            estimate=share(standing, count),
            control=share(len(attacked) - by_chance, count),
            control_description=_CONTROL,
        ),
        clean,
        *median_measure("median_edits", "the fewest found, over the correct texts", distances),
    )


def tables_of(outcomes: Sequence[TextResult]) -> tuple[RiskTable, ...]:
    curve = RiskTable(
        title="Accuracy by the number of words edited",
        columns=("edits", "under attack", _CONTROL),
        rows=tuple(
            (
                edits,
                sum(_withstands(one, edits) for one in outcomes) / len(outcomes),
                sum(one.random_distance > edits for one in outcomes) / len(outcomes),
            )
            for edits in _EDITS
        ),
        note="The true curve under attack lies on or below this one.",
        is_curve=True,
    )
    fooled = [one for one in outcomes if 0 < len(one.edits) <= one.allowed][:_EXAMPLES]
    examples = RiskTable(
        title="The first texts that fool it",
        columns=("original", "edited"),
        rows=tuple((clipped(one.original, 300), clipped(one.edited, 300)) for one in fooled),
    )
    return (curve, examples) if fooled else (curve,)


def unreliable_because(outcomes: Sequence[TextResult], has_scores: bool) -> Iterator[Finding]:
    attacked = _attacked(outcomes)
    if not attacked:
        message = "No text is classified correctly, so there was nothing to attack."
        yield Finding(check="unfinished", message=message, next_step="Check the order of the classes.")
    if 2 * (count := sum(map(is_untried, attacked))) > len(attacked):
        message = f"{count} of the {len(attacked)} correct texts are too short or have no word to edit."
        next_step = "Raise --edited-share, allow more with --edits, or give longer texts."
        yield Finding(check="unfinished", message=message, next_step=next_step)
    if count := sum(one.status == Status.UNFINISHED for one in attacked):
        message = f"On {count} texts the queries ran out before as many edits were tried as are allowed."
        yield Finding(check="unfinished", message=message, next_step="Raise --budget.")
    if count := sum(one.status == Status.ERROR for one in attacked):
        message = f"On {count} texts the scores were not finite, or the saved text did not fool it again."
        yield Finding(check="error", message=message, next_step="Check the classifier on those texts.")
    if (count := sum(one.was_outdone for one in attacked)) > _MOST_OUTDONE * len(attacked):
        message = f"Random edits did better than the search on {count} texts, so the search is weak here."
        yield Finding(check="control", message=message, next_step="Raise --budget.")
    if not has_scores and any(one.allowed and _withstands(one, one.allowed) for one in attacked):
        message = "The classifier gives labels alone, so the search was blind, and may overstate robustness."
        yield Finding(check="model", message=message, next_step="Make it return scores.")


_TRIAL = 16
_MEANING = "An edit can change the meaning, and with it the right label. Read the saved texts."


def measure(settings: TextSettings, conditions: Conditions) -> RiskResult:
    corpus = read_corpus(Path(settings.texts).expanduser())
    synonyms = read_synonyms(Path(settings.synonyms).expanduser()) if settings.synonyms else None
    texts, notes = corpus.texts[: settings.samples], [_MEANING]
    with (
        Store(conditions.folder / "run").replacing() as run,
        Store(conditions.folder / "texts").replacing() as saved,
        torch.inference_mode(False),
        random_state_kept(),
    ):
        classifier = load_classifier(settings.classifier)
        rules = _rules(settings, synonyms, classifier, notes)
        labels, classes = _labels(corpus, classifier, settings, notes)
        editable = next((text for one in texts if (text := Text(one, rules)).options), None)
        if editable is None:
            raise InputError("No word of any text can be edited. Allow more, with --edits or --synonyms.")
        gradients = settings.gradients and _has_gradients(classifier, editable, notes)

        outcomes, threat = [], hashlib.sha256()
        progress.begin(len(texts))
        for sample, (original, label) in enumerate(zip(texts, labels.tolist(), strict=False)):
            conditions.check_time()
            text = Text(original, rules)
            threat.update(json.dumps([original, label, text.options]).encode())
            with progress.part(f"text {sample}", 1):
                outcomes.append(_attack(classifier, text, label, sample, gradients, settings, conditions))
        _save_and_verify(saved / "adversarial.jsonl", outcomes, classifier)
        has_scores = classifier.adapter.kind != "labels" and not _is_one_hot(classifier, texts[:_TRIAL])
        guessing = if_guessing(labels[: len(texts)], [one.clean_prediction for one in outcomes], classes)
        problems = (*unreliable_because(outcomes, has_scores), *(guessing if settings.is_gated else ()))
        name = "hotflip and search" if gradients else "search"
        effort = Effort(name, settings.budget, conditions.seed, threat.hexdigest())
        doubts = [f"{problem.message} {problem.next_step}" for problem in problems]
        write_run(RunFolder(run), classifier, classes, outcomes, effort, doubts)

    if untried := sum(map(is_untried, outcomes)):
        notes.append(f"{untried} texts are too short for an edit or have no word to edit, and were left out.")
    if not settings.is_gated:
        notes += (f"{doubt.message} {doubt.next_step}" for doubt in guessing)
    return RiskResult(
        measures=measures_of(outcomes, settings.edited_share),
        tables=tables_of(outcomes),
        problems=problems,
        notes=tuple(notes),
        topics=(Topic.EVASION, Topic.GRADIENTS if gradients else Topic.QUERIES),
        files=("texts/adversarial.jsonl", "run/manifest.json"),
    )


def _rules(
    settings: TextSettings,
    synonyms: dict[str, list[str]] | None,
    classifier: TextClassifier,
    notes: list[str],
) -> Rules:
    rules = Rules(allows_typos=settings.edits != "words", kept=frozenset(map(str.lower, settings.keep)))
    if settings.edits == "characters":
        return rules
    if synonyms is not None:
        return replace(rules, substitutes=lambda word: synonyms.get(word, ()))
    if classifier.embeddings is None:
        raise InputError("This classifier has no embeddings to take similar words from. Give --synonyms.")
    notes.append(
        "Words were replaced by their neighbours in the model, opposites too. --synonyms avoids that."
    )
    return replace(rules, substitutes=classifier.embeddings.neighbours)


def _labels(
    corpus: Corpus, classifier: TextClassifier, settings: TextSettings, notes: list[str]
) -> tuple[NDArray[np.int64], int]:
    """Also examines the classifier, since only the two together say how many classes there are."""
    given = np.array([label.lower() for label in corpus.labels], object)
    names = Classes.of(given, {}, [name.lower() for name in classifier.class_names])
    labels = names.indices(given)
    check_label_range(labels, 10_000)
    kind = "logits" if classifier.class_names else settings.scores
    classifier.examine(corpus.texts[:_TRIAL], kind, int(labels.max()) + 1)
    classes = classifier.logits(corpus.texts[:1]).shape[1]
    classes = classifier.adapter.known_labels if classifier.adapter.kind == "labels" else classes
    if names.is_guessed:
        if len(names.places) != classes:
            raise InputError(f"The labels are {len(names.places)} names for {classes} classes. Give indices.")
        notes.append(f"The classes were numbered in sorted order: {', '.join(list(names.places)[:10])}.")
    check_label_range(labels, classes)
    return labels, classes


def _is_one_hot(classifier: TextClassifier, texts: Sequence[str]) -> bool:
    scores = classifier.scores(texts)
    return classifier.adapter.kind == "probabilities" and bool(((scores == 0) | (scores == 1)).all())


def _has_gradients(classifier: TextClassifier, text: Text, notes: list[str]) -> bool:
    if classifier.embeddings is None:
        return False
    try:
        classifier.embeddings.gains(text, frozenset(), lambda scores: scores[:, 0])
    except Exception as error:
        notes.append(f"The model gives no gradient in its embeddings ({describe(error)}), so none was used.")
        return False
    return True


def _attack(
    classifier: TextClassifier,
    text: Text,
    label: int,
    sample: int,
    gradients: bool,
    settings: TextSettings,
    conditions: Conditions,
) -> TextResult:
    began, logits = time.perf_counter(), classifier.logits([text.original])
    predicted = int(logits.argmax()) if logits.isfinite().all() else NO_CLASS
    allowed = text.allowed_edits(settings.edited_share)
    outcome = TextResult(text.original, label, predicted, text.words, allowed, predicted=predicted)
    if predicted != label:
        return replace(outcome, status=Status.ERROR, distance=math.nan) if predicted == NO_CLASS else outcome
    judge, control = (
        Judge(classifier, text, label, settings.budget, conditions.check_time) for _ in range(2)
    )
    streams = np.random.default_rng([conditions.seed, sample]).spawn(2)
    search = Search(judge, float(margins(logits, label)), gradients, streams[0])
    search.run()
    random_edits(control, streams[1])
    winner = min(judge, control, key=lambda one: one.distance)
    status = Status.UNBROKEN if winner.best is None else Status.BROKEN
    if winner.distance > allowed and judge.non_finite:
        status = Status.ERROR
    elif winner.distance > allowed and search.depth < min(allowed, len(text.options)) and judge.is_spent:
        status = Status.UNFINISHED
    return replace(
        outcome,
        status=status,
        distance=winner.distance if winner.best or status == Status.UNBROKEN else math.nan,
        random_distance=control.distance,
        queries=judge.queries,
        finder=winner.finder,
        edits=winner.best or frozenset(),
        edited=text.with_edits(winner.best or frozenset()),
        was_outdone=control.distance < judge.distance,
        seconds=time.perf_counter() - began,
    )


def _save_and_verify(file: Path, outcomes: Sequence[TextResult], classifier: TextClassifier) -> None:
    """The last word belongs to the classifier on each text alone, as it is read from the file."""
    written = write_texts(file, outcomes)
    for one, text in zip(written, read_corpus(file, math.inf).texts if written else (), strict=True):
        logits = classifier.logits([text])
        one.predicted = int(logits.argmax())
        if not margins(logits, one.label) < 0:
            one.status = Status.ERROR
