"""The risk `text`: read, attack each text, save, verify what was saved, and sum up."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.data.labels import Classes, check_label_range
from advfrontier.errors import InputError, describe
from advfrontier.files import write_atomically
from advfrontier.metrics.statistics import share
from advfrontier.reporting.table import clipped
from advfrontier.risks.models import isolated
from advfrontier.risks.report import RiskOutput, share_of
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
from advfrontier.risks.text.search import EditSearch, TextOracle, fooled, margins, random_edits
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import DataMetadata, DomainSpec, Layout, Manifest, ModelMetadata, Settings
from advfrontier.runs.risks import RiskResult
from advfrontier.runs.store import Record, Store
from advfrontier.runs.table import NO_CLASS, Status
from advfrontier.runs.verdict import CHALLENGERS, NormReview, write_review
from advfrontier.version import VERSION

_SHARD = 256
_RUN_NOTE = (
    "These samples are texts, and l0 counts the words edited. A stored input has a value for each word, "
    "which is 1 where it was edited. An edit can change the meaning."
)

_RANDOM = "with random edits"
_EDITS = (0, 1, 2, 3, 4, 5, 6, 8, 10)
_EXAMPLES = 5
_MOST_OUTDONE = 0.1

_CALIBRATION_TEXTS = 16
_MEANING = "An edit can change the meaning, and with it the right label. Read the saved texts."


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

    @property
    def is_untried(self) -> bool:
        """Correct, but no edit of it counts, so that it could not have been fooled."""
        return self.withstands(0) and not (self.allowed and self.queries)

    def withstands(self, edits: int) -> bool:
        return self.status in (Status.BROKEN, Status.UNBROKEN) and self.distance > edits


def _write_run(
    folder: RunFolder,
    model: ModelMetadata,
    threat: str,
    outcomes: Sequence[TextResult],
    search: str,
    seed: int,
    budget: int,
    problems: Sequence[Finding],
) -> None:
    """`threat` is a hash of the texts, their labels and every edit allowed. Ranking needs the same."""
    # The last value stands for what no edit may touch, for which a text can be truly unbreakable.
    width = max(one.words for one in outcomes) + 1
    spec = DomainSpec(immutable=(width - 1,))
    digest = hashlib.sha256(f"{search} {VERSION}".encode()).hexdigest()
    manifest = Manifest(
        model=model,
        data=DataMetadata(sha256=threat, samples=len(outcomes), shape=(width,), domain=spec),
        settings=Settings(
            norms=("l0",), ensemble=search, ensemble_sha256=digest, seed=seed, trajectories=False, focus=None
        ),
        budget=budget,
        layout=Layout(shard_samples=_SHARD, batch_rows=1, fast_copy="none"),
        environment={"advfrontier": VERSION},
        notes=(_RUN_NOTE,),
        doubts=tuple(map(str, problems)),
        reviewed=True,
        check_passes=0,
    )
    folder.write_manifest(manifest)
    for shard, rows in enumerate(manifest.shards()):
        _write_shard(folder, shard, outcomes[rows.start : rows.stop], width, budget)
    write_review(folder, "l0", NormReview(budget=budget, challengers=CHALLENGERS, done=True))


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


def _add_measures(report: RiskOutput, outcomes: Sequence[TextResult], edited_share: float) -> None:
    correct = [one for one in outcomes if one.status != Status.MISCLASSIFIED]
    if attacked := [one for one in correct if not one.is_untried]:
        count = len(outcomes) - len(correct) + len(attacked)
        within = f"with at most {100 * edited_share:g}% of their words edited"
        success = share_of(one.status == Status.BROKEN and one.distance <= one.allowed for one in attacked)
        by_chance = [one.random_distance <= one.allowed for one in attacked]
        control = share_of(by_chance)
        report.add("success_rate", f"correct texts that fool it {within}", success, control, _RANDOM)
        robust = share(sum(one.withstands(one.allowed) for one in attacked), count)
        control = share(by_chance.count(False), count)
        report.add("robust_accuracy", f"texts that stay correct {within}", robust, control, _RANDOM)
    report.add("clean_accuracy", "correct as written", share(len(correct), len(outcomes)))
    distances = [one.distance if one.withstands(0) else 0 for one in attacked]
    report.add_median("median_edits", "the fewest found, over the correct texts", distances)


def _add_tables(report: RiskOutput, outcomes: Sequence[TextResult]) -> None:
    curve = []
    for edits in _EDITS:
        standing = fmean(one.withstands(edits) for one in outcomes)
        curve.append((edits, standing, fmean(one.random_distance > edits for one in outcomes)))
    columns = ("edits", "under attack", _RANDOM)
    note = "The true curve under attack lies on or below this one."
    report.add_table("Accuracy by the number of words edited", columns, curve, note, is_curve=True)
    examples = [one for one in outcomes if 0 < len(one.edits) <= one.allowed][:_EXAMPLES]
    pairs = [(clipped(one.original, 300), clipped(one.edited, 300)) for one in examples]
    report.add_table("The first texts that fool it", ("original", "edited"), pairs)


def _check(report: RiskOutput, outcomes: Sequence[TextResult], has_scores: bool) -> None:
    attacked = [one for one in outcomes if one.status != Status.MISCLASSIFIED]
    if not attacked:
        message = "No text is classified correctly, so there was nothing to attack."
        report.add_problem("unfinished", message, "Check the order of the classes.")
    if count := sum(one.is_untried for one in attacked):
        note = f"{count} texts are too short for an edit or have no word to edit, and were left out."
        report.notes.append(note)
    if 2 * count > len(attacked):
        message = f"{count} of the {len(attacked)} correct texts are too short or have no word to edit."
        next_step = "Raise --edited-share, allow more with --edits, or give longer texts."
        report.add_problem("unfinished", message, next_step)
    if count := sum(one.status == Status.UNFINISHED for one in attacked):
        message = f"On {count} texts the queries ran out before as many edits were tried as are allowed."
        report.add_problem("unfinished", message, "Raise --budget.")
    if count := sum(one.status == Status.ERROR for one in attacked):
        message = f"On {count} texts the scores were not finite, or the saved text did not fool it again."
        report.add_problem("error", message, "Check the classifier on those texts.")
    if (count := sum(one.was_outdone for one in attacked)) > _MOST_OUTDONE * len(attacked):
        message = f"Random edits did better than the search on {count} texts, so the search is weak here."
        report.add_problem("control", message, "Raise --budget.")
    if not has_scores and any(one.allowed and one.withstands(one.allowed) for one in attacked):
        message = "The classifier gives labels alone, so the search was blind, and may overstate robustness."
        report.add_problem("model", message, "Make it return scores.")


def measure(settings: TextSettings, conditions: Conditions) -> RiskResult:
    corpus = read_corpus(Path(settings.texts).expanduser())
    synonyms = read_synonyms(Path(settings.synonyms).expanduser()) if settings.synonyms else None
    report = RiskOutput(notes=[_MEANING], files=["texts/adversarial.jsonl", "run/manifest.json"])
    texts, notes, folder = corpus.texts[: settings.samples], report.notes, conditions.folder
    with Store(folder / "run").replacing() as run, Store(folder / "texts").replacing() as saved, isolated():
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
        _check(report, outcomes, _has_scores(classifier, texts[:_CALIBRATION_TEXTS]))
        predicted = [one.clean_prediction for one in outcomes]
        report.check_accuracy(labels[: len(texts)], predicted, classes, settings.is_gated)
        name, tolerance = classifier.name.encode(errors="replace").decode(), classifier.tolerance
        model = ModelMetadata(
            name=name, sha256=classifier.digest, classes=classes, signature=[], tolerance=tolerance
        )
        search = "hotflip and search" if gradients else "search"
        seed, budget = conditions.seed, settings.budget
        _write_run(RunFolder(run), model, threat.hexdigest(), outcomes, search, seed, budget, report.problems)
    _add_measures(report, outcomes, settings.edited_share)
    _add_tables(report, outcomes)
    return report.result(Topic.EVASION, Topic.GRADIENTS if gradients else Topic.QUERIES)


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
    notes.append("Words were replaced by the model's nearest ones, opposites too. --synonyms avoids that.")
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
    classifier.examine(corpus.texts[:_CALIBRATION_TEXTS], kind, int(labels.max()) + 1)
    classes = classifier.adapter.classes_among(classifier.logits(corpus.texts[:1]).shape[1])
    if names.is_guessed:
        if len(names.places) != classes:
            raise InputError(f"The labels are {len(names.places)} names for {classes} classes. Give indices.")
        notes.append(f"The classes were numbered in sorted order: {', '.join(list(names.places)[:10])}.")
    check_label_range(labels, classes)
    return labels, classes


def _has_scores(classifier: TextClassifier, texts: Sequence[str]) -> bool:
    """One-hot probabilities are only labels."""
    if classifier.adapter.kind != "probabilities":
        return classifier.adapter.kind != "labels"
    return not set(classifier.scores(texts).unique().tolist()) <= {0, 1}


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
    oracle, control = (
        TextOracle(classifier, text, label, settings.budget, conditions.check_time) for _ in range(2)
    )
    streams = np.random.default_rng([conditions.seed, sample]).spawn(2)
    search = EditSearch(oracle, float(margins(logits, label)), gradients, streams[0])
    search.run()
    random_edits(control, streams[1])
    winner = min(oracle, control, key=lambda one: one.distance)
    status = Status.UNBROKEN if winner.best is None else Status.BROKEN
    if winner.distance > allowed and oracle.non_finite:
        status = Status.ERROR
    elif winner.distance > allowed and search.depth < min(allowed, len(text.options)) and oracle.is_spent:
        status = Status.UNFINISHED
    return replace(
        outcome,
        status=status,
        distance=winner.distance if winner.best or status == Status.UNBROKEN else math.nan,
        random_distance=control.distance,
        queries=oracle.queries,
        finder=winner.finder,
        edits=winner.best or frozenset(),
        edited=text.with_edits(winner.best or frozenset()),
        was_outdone=control.distance < oracle.distance,
        seconds=time.perf_counter() - began,
    )


def _save_and_verify(file: Path, outcomes: Sequence[TextResult], classifier: TextClassifier) -> None:
    """Each text is read back from the file and classified alone. Half the tolerance must hold."""
    written, lines = [one for one in outcomes if one.edits], []
    for sample, one in enumerate(outcomes):
        if one.edits:  # with `text` and `label`, the file is labelled data like any other
            record = {"sample": sample, "text": one.edited, "label": one.label, "original": one.original}
            lines.append(json.dumps(record | {"edits": len(one.edits)}, ensure_ascii=False) + "\n")
    write_atomically(file, "".join(lines).encode())
    for one, text in zip(written, read_corpus(file, math.inf).texts if written else (), strict=True):
        logits = classifier.logits([text])
        one.predicted = int(logits.argmax())
        if not fooled(logits, one.label, classifier.tolerance / 2)[0]:
            one.status = Status.ERROR
