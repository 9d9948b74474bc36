"""The risk `text`: read, attack each text, save, verify what was saved, and sum up."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from advfrontier import progress
from advfrontier.config.risk import Topic
from advfrontier.data.drawing import Rows, are_first, drawing_fact, fair_rows
from advfrontier.data.labels import Classes, check_label_range
from advfrontier.engine.unit import blank_unit
from advfrontier.errors import InputError, describe
from advfrontier.files import write_atomically
from advfrontier.reporting.table import clipped
from advfrontier.risks import Conditions, RiskResult, share
from advfrontier.risks.models import isolated
from advfrontier.risks.report import RiskOutput, share_of
from advfrontier.risks.text import TextSettings
from advfrontier.risks.text.classifiers import Synonyms, load_classifier, read_corpus, read_synonyms
from advfrontier.risks.text.edits import Edits, Rules, Text
from advfrontier.risks.text.search import EditSearch, TextOracle, fooled, margins, random_edits
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import DataMetadata, Layout, Manifest, ModelMetadata, Settings
from advfrontier.runs.store import Arrays, Record, Store
from advfrontier.runs.table import MILESTONES, NO_CLASS, Status
from advfrontier.runs.verdict import CHALLENGERS, NormReview, write_review
from advfrontier.version import VERSION

_MEANING = "An edit can change the meaning, and with it the right label. Read the saved texts."
_RUN_NOTE = (
    "These samples are texts, and l0 counts the words edited. A stored input has a value for each word, "
    "which is 1 where it was edited. An edit can change the meaning."
)
_RANDOM = "with random edits"
_MOST_OUTDONE = 0.1
_CALIBRATION_TEXTS = 16


class TextResult:
    """It begins as that of a text that was not attacked."""

    def __init__(self, text: Text, label: int, predicted: int, edited_share: float) -> None:
        self.original, self.edited, self.words = text.original, text.original, text.words
        self.allowed = int(edited_share * text.words + 1e-9)
        """The most edits that count as a success."""
        self.label, self.clean_prediction, self.predicted = label, predicted, predicted
        self.status = Status.ERROR if predicted == NO_CLASS else Status.MISCLASSIFIED
        self.distance = math.nan if predicted == NO_CLASS else 0.0
        self.random_distance = self.seconds = 0.0
        self.edits: Edits = frozenset()
        self.queries, self.finder, self.was_outdone = 0, "", False

    def conclude(self, oracle: TextOracle, control: TextOracle, depth: int) -> None:
        """From the search, whose descents went so deep, and from the random edits."""
        winner = min(oracle, control, key=lambda one: one.distance)
        self.status = Status.UNBROKEN if winner.best is None else Status.BROKEN
        was_cut_short = oracle.is_spent and depth < min(self.allowed, len(oracle.text.options))
        if winner.distance > self.allowed and (oracle.non_finite or was_cut_short):
            self.status = Status.ERROR if oracle.non_finite else Status.UNFINISHED
        self.distance = winner.distance if winner.best or self.status == Status.UNBROKEN else math.nan
        self.random_distance, self.was_outdone = control.distance, control.distance < oracle.distance
        self.queries, self.finder, self.edits = oracle.queries, winner.finder, winner.best or frozenset()
        self.edited = oracle.text.with_edits(self.edits)

    @property
    def is_untried(self) -> bool:
        """Correct, but no edit of it counts, so that it could not have been fooled."""
        return self.withstands(0) and not (self.allowed and self.queries)

    def withstands(self, edits: int) -> bool:
        return self.status in (Status.BROKEN, Status.UNBROKEN) and self.distance > edits


def measure(settings: TextSettings, conditions: Conditions) -> RiskResult:
    texts, labels = read_corpus(Path(settings.texts).expanduser())
    synonyms = read_synonyms(Path(settings.synonyms).expanduser()) if settings.synonyms else None
    report = RiskOutput(facts=[_MEANING], files=["texts/adversarial.jsonl", "run/manifest.json"])
    folder = conditions.folder
    with Store(folder / "run").replacing() as run, Store(folder / "texts").replacing() as saved, isolated():
        test = _TextTest(settings, conditions, report, synonyms)
        indices, classes = test.examine(texts, labels)
        if not are_first(rows := fair_rows(indices, settings.samples)):
            report.facts.append(drawing_fact(len(rows), len(texts)))
        texts, indices = [texts[row] for row in rows], [indices[row] for row in rows]
        results = test.attack(texts, indices)
        test.save_and_verify(saved / "adversarial.jsonl")
        _check(report, results, test.has_scores(texts[:_CALIBRATION_TEXTS]))
        different = [results[place] for place in report.without_repeats(texts)]
        answers = [one.label for one in different], [one.clean_prediction for one in different]
        report.check_accuracy(*answers, classes, settings.is_gated)
        test.write_run(RunFolder(run), classes, rows)
    _add_measures(report, different, settings.edited_share)
    _add_tables(report, different)
    return report.result(Topic.EVASION, Topic.GRADIENTS if test.has_gradients else Topic.QUERIES)


class _TextTest:
    def __init__(
        self, settings: TextSettings, conditions: Conditions, report: RiskOutput, synonyms: Synonyms | None
    ) -> None:
        self.settings, self.conditions, self.report = settings, conditions, report
        self.classifier, self.results = load_classifier(settings.classifier), list[TextResult]()
        self.has_gradients = settings.gradients and self.classifier.embeddings is not None
        self.threat = hashlib.sha256()
        """Of the texts, their labels and every edit allowed. Runs are ranked only if it is the same."""
        kept = frozenset(map(str.lower, settings.keep))
        self.rules = Rules(settings.edits != "words", self._substitutes(synonyms or {}), kept)

    def _substitutes(self, synonyms: Synonyms) -> Callable[[str], Sequence[str]]:
        if synonyms or self.settings.edits == "characters":
            return lambda word: synonyms.get(word, ())
        if self.classifier.embeddings is None:
            raise InputError("This classifier has no embeddings to take similar words from. Give --synonyms.")
        note = "Words were replaced by the model's nearest ones, opposites too. --synonyms avoids that."
        self.report.notes.append(note)
        return self.classifier.embeddings.neighbours

    def examine(self, texts: list[str], labels: list[str]) -> tuple[list[int], int]:
        """The labels as indices, and the number of classes, which only they and the classifier can tell."""
        classifier, given = self.classifier, np.array([label.lower() for label in labels], object)
        names = Classes.of(given, {}, [name.lower() for name in classifier.class_names])
        check_label_range(indices := names.indices(given), 10_000)
        kind = "logits" if classifier.class_names else self.settings.scores
        classifier.examine(texts[:_CALIBRATION_TEXTS], kind, int(indices.max()) + 1)
        classes = classifier.adapter.classes_among(classifier.logits(texts[:1]).shape[1])
        if names.is_guessed:
            if len(known := list(names.places)) != classes:
                raise InputError(f"The labels are {len(known)} names for {classes} classes. Give indices.")
            self.report.facts.append(f"The classes were numbered in sorted order: {', '.join(known[:10])}.")
        check_label_range(indices, classes)
        return indices.tolist(), classes

    def has_scores(self, texts: Sequence[str]) -> bool:
        """One-hot probabilities are only labels."""
        if (kind := self.classifier.adapter.kind) != "probabilities":
            return kind != "labels"
        return not set(self.classifier.scores(texts).unique().tolist()) <= {0, 1}

    def attack(self, texts: list[str], labels: list[int]) -> list[TextResult]:
        editable = next((text for one in texts if (text := Text(one, self.rules)).options), None)
        if editable is None:
            raise InputError("No word of any text can be edited. Allow more, with --edits or --synonyms.")
        try:
            if self.has_gradients and self.classifier.embeddings:
                self.classifier.embeddings.gains(editable, frozenset(), lambda scores: scores[:, 0])
        except Exception as error:
            note = f"The model gives no gradient in its embeddings ({describe(error)}), so none was used."
            self.report.facts.append(note)
            self.has_gradients = False
        progress.begin(len(texts))
        for sample, (original, label) in enumerate(zip(texts, labels, strict=True)):
            self.conditions.check_time()
            text = Text(original, self.rules)
            self.threat.update(json.dumps([original, label, text.options]).encode())
            with progress.part(f"text {sample}", 1):
                self.results.append(self._attacked(text, label, sample))
        return self.results

    def _attacked(self, text: Text, label: int, sample: int) -> TextResult:
        began, logits = time.perf_counter(), self.classifier.logits([text.original])
        predicted = int(logits.argmax()) if logits.isfinite().all() else NO_CLASS
        result = TextResult(text, label, predicted, self.settings.edited_share)
        if predicted == label:
            limits = self.settings.budget, self.conditions.check_time
            oracle, control = (TextOracle(self.classifier, text, label, *limits) for _ in range(2))
            streams = np.random.default_rng([self.conditions.seed, sample]).spawn(2)
            search = EditSearch(oracle, float(margins(logits, label)), self.has_gradients, streams[0])
            search.run()
            random_edits(control, streams[1])
            result.conclude(oracle, control, search.depth)
            result.seconds = time.perf_counter() - began
        return result

    def save_and_verify(self, file: Path) -> None:
        """Each text is read back from the file and classified alone. Half the tolerance must hold."""
        written, lines = {sample: one for sample, one in enumerate(self.results) if one.edits}, []
        for sample, one in written.items():  # with `text` and `label`, the file is labelled data
            record = {"sample": sample, "text": one.edited, "label": one.label, "original": one.original}
            lines.append(json.dumps(record | {"edits": len(one.edits)}, ensure_ascii=False) + "\n")
        write_atomically(file, "".join(lines).encode())
        for one, text in zip(written.values(), read_corpus(file, math.inf)[0] if lines else (), strict=True):
            logits = self.classifier.logits([text])
            one.predicted = int(logits.argmax())
            if not fooled(logits, one.label, self.classifier.tolerance / 2)[0]:
                one.status = Status.ERROR

    def write_run(self, folder: RunFolder, classes: int, in_file: Rows) -> None:
        classifier, results, budget = self.classifier, self.results, self.settings.budget
        # The last value stands for what no edit may touch, for which a text can be truly unbreakable.
        width = max(one.words for one in results) + 1
        spec, tolerance = DomainSpec(immutable=(width - 1,)), classifier.tolerance
        name, threat = classifier.name.encode(errors="replace").decode(), self.threat.hexdigest()
        search, seed = "hotflip and search" if self.has_gradients else "search", self.conditions.seed
        digest = hashlib.sha256(f"{search} {VERSION}".encode()).hexdigest()
        manifest = Manifest(
            model=ModelMetadata(
                name=name, sha256=classifier.digest, classes=classes, signature=[], tolerance=tolerance
            ),
            data=DataMetadata(sha256=threat, samples=len(results), shape=(width,), domain=spec),
            settings=Settings(
                norms=("l0",),
                ensemble=search,
                ensemble_sha256=digest,
                seed=seed,
                trajectories=False,
                focus=None,
            ),
            budget=budget,
            layout=Layout(shard_samples=256, batch_rows=1, fast_copy="none"),
            environment={"advfrontier": VERSION},
            notes=(),
            facts=(_RUN_NOTE,),
            doubts=tuple(map(str, self.report.problems)),
            reviewed=True,
            check_passes=0,
        )
        folder.write_manifest(manifest)
        for shard, rows in enumerate(manifest.shards()):
            inputs, unit = _records(results[rows.start : rows.stop], width, budget)
            inputs |= {} if are_first(in_file) else {"row": in_file[rows]}
            unit.metadata["stamp"] = manifest.stamp(rows.start, "l0")
            Record(inputs, {"stamp": manifest.stamp(rows.start, "inputs")}).write(folder.inputs_file(shard))
            unit.write(folder.unit_file(shard, "l0"))
        write_review(folder, "l0", NormReview(budget=budget, challengers=CHALLENGERS, done=True))


def _records(results: Sequence[TextResult], width: int, budget: int) -> tuple[Arrays, Record]:
    """A shard's inputs and its unit. No distance is known at a milestone below the budget."""
    x, labels = np.zeros((len(results), width), np.float32), np.array([one.label for one in results])
    inputs = {"x": x, "label": labels, "predicted": np.array([one.clean_prediction for one in results])}
    unit = blank_unit({name: array.copy() for name, array in inputs.items()}, x.copy())
    for row, one in enumerate(results):
        unit.arrays["point"][row, [edit.word for edit in one.edits]] = 1
        unit.arrays["milestones"][row] = np.where(budget > MILESTONES, np.nan, one.distance)
        for name in ("status", "distance", "predicted", "queries"):
            unit.arrays[name][row] = getattr(one, name)
    solvers, unit.arrays["solver"] = np.unique([one.finder for one in results], return_inverse=True)
    unit.metadata.update(budget=budget, solvers=solvers.tolist(), seconds=sum(one.seconds for one in results))
    return inputs, unit


def _add_measures(report: RiskOutput, results: Sequence[TextResult], edited_share: float) -> None:
    correct = [one for one in results if one.clean_prediction == one.label]
    if attacked := [one for one in correct if not one.is_untried]:
        counted = [one for one in results if not one.is_untried]
        within = f"with at most {100 * edited_share:g}% of their words edited"
        broken = [one.status == Status.BROKEN and one.distance <= one.allowed for one in attacked]
        control = share_of(one.random_distance <= one.allowed for one in attacked)
        report.add("success_rate", f"correct texts that fool it {within}", share_of(broken), control, _RANDOM)
        report.add_class_mean("success_rate", broken, [one.label for one in attacked])
        held = [one.withstands(one.allowed) for one in counted]
        control = share_of(one.random_distance > one.allowed for one in counted)
        report.add("robust_accuracy", f"texts that stay correct {within}", share_of(held), control, _RANDOM)
        report.add_class_mean("robust_accuracy", held, [one.label for one in counted])
    report.add("clean_accuracy", "correct as written", share(len(correct), len(results)))
    distances = [one.distance if one.withstands(0) else 0 for one in attacked]
    report.add_median("median_edits", "the fewest found, over the correct texts", distances)


def _add_tables(report: RiskOutput, results: Sequence[TextResult]) -> None:
    curve = []
    for edits in (0, 1, 2, 3, 4, 5, 6, 8, 10):
        standing = fmean(one.withstands(edits) for one in results)
        curve.append((edits, standing, fmean(one.random_distance > edits for one in results)))
    columns = ("edits", "under attack", _RANDOM)
    note = "The true curve under attack lies on or below this one."
    report.add_table("Accuracy by the number of words edited", columns, curve, note, is_curve=True)
    examples = [one for one in results if 0 < len(one.edits) <= one.allowed][:5]
    pairs = [(clipped(one.original, 300), clipped(one.edited, 300)) for one in examples]
    report.add_table("The first texts that fool it", ("original", "edited"), pairs)


def _check(report: RiskOutput, results: Sequence[TextResult], has_scores: bool) -> None:
    attacked = [one for one in results if one.status != Status.MISCLASSIFIED]
    if count := sum(one.is_untried for one in attacked):
        note = f"{count} texts are too short for an edit or have no word to edit, and were left out."
        report.facts.append(note)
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
