"""Membership inference: from the loss (Yeom et al., 2018), from shadow models, and from labels alone.

Each record's distance to another label (Choquette-Choo, Tramèr, Carlini and Papernot, 2021).

Attackers who learn from half of each set, and are tested on the other halves.

Online LiRA (Carlini, Chien, Nasr, Song, Terzis and Tramèr, 2022).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier

from advfrontier import progress
from advfrontier.config.problem import Options
from advfrontier.config.risk import Topic
from advfrontier.data.bounds import domain_spec
from advfrontier.engine import problem as engine
from advfrontier.engine.evaluation import Request, check_request, run_evaluation
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError
from advfrontier.metrics.statistics import auc, tpr
from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function
from advfrontier.models.model import seed_models
from advfrontier.risks.privacy import MembershipSettings
from advfrontier.risks.privacy.target import (
    LEAST_NON_MEMBERS,
    Floats,
    Records,
    Scores,
    Target,
    log_odds,
    open_target,
)
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.risks import Measure, RiskResult, RiskTable
from advfrontier.runs.run import Run
from advfrontier.threats.domain import domain_of

_MOST_UNBROKEN = 0.1


def request_for(settings: MembershipSettings, target: Target, records: Records) -> Request:
    """Checked, so that a bad budget is refused before any long work."""

    def on_records(bare: engine.Problem) -> engine.Problem:
        samples = replace(bare.samples, source=records.x, count=len(records), labels=records.y)
        # A table's ranges must not come from the members alone.
        metadata = domain_spec(samples, target.options)[0]
        data = bare.data.model_copy(update={"samples": len(records), "domain": metadata})
        domain = domain_of(metadata, samples.shape, bare.classifier.model.device)
        return replace(bare, samples=samples, labels=records.y, data=data, domain=domain)

    request = Request(
        on_records(target.problem),
        settings.members,
        "l2",
        settings.budget,
        seed=target.conditions.seed,
        options=target.options,
        extendable=False,
    )
    check_request(request)
    return request


def boundary_distances(request: Request, target: Target) -> tuple[Floats, list[Finding]]:
    """0 for a record that is misclassified, and infinite where no other label was found."""
    conditions = target.conditions
    with TemporaryDirectory(prefix="advfrontier-") as scratch:
        folder = RunFolder(Path(scratch))
        run_evaluation(request, folder, conditions.deadline)
        run = Run(folder)
    conditions.check_time()
    found, problems = run.robust_distances("l2"), []
    if missing := np.count_nonzero(~run.finished("l2")):
        message = f"The search for another label did not finish for {missing} records."
        problems.append(Finding(check="unfinished", message=message, next_step="Try `evaluate` on them."))
    if (unbroken := np.isinf(found).mean()) > _MOST_UNBROKEN:
        message = f"No other label was found for {unbroken:.0%} of the records, so their distances tie."
        problems.append(Finding(check="unbroken", message=message, next_step="Raise --budget."))
    for doubt in run.manifest.doubts:
        message, _, next_step = doubt.rpartition(". ")
        problems.append(Finding(check="distances", message=f"{message}.", next_step=next_step))
    return found, problems


_MOST_BLIND_VALUES = 1 << 23
_MOST_LESSONS = 2500
_LEADERS = 3


def from_records(members: Records, others: Records, target: Target) -> Scores:
    """What the records give away without the model, to a linear score."""
    most = max(_MOST_BLIND_VALUES // (members.x[0].size + target.classes), 50)
    halves = [half for part in (members, others) for half in part.drawn(most, target.rng).halves(target.rng)]
    known, tested, known_others, tested_others = (
        np.hstack([half.flat(), half.y[:, None] == np.arange(target.classes)]) for half in halves
    )
    variance = np.vstack([known, known_others]).var(0, dtype=float)
    weights = (known.mean(0) - known_others.mean(0)) / np.where(variance > 1e-12, variance, np.inf)
    return tested @ weights, tested_others @ weights


def from_outputs(logits: Floats, labels: np.ndarray, members: int, target: Target) -> Scores:
    """As in Shokri et al. (2017), with known records for shadows. The members' rows come first."""
    odds, leaders = log_odds(logits, labels), np.sort(logits, axis=1)[:, -_LEADERS:]
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    for_class = odds - (np.bincount(classes, odds) / counts)[classes]
    features = np.column_stack([odds, for_class, labels, leaders[:, -1], np.diff(leaders)]).clip(-1e6, 1e6)
    sets = [target.rng.permutation(part) for part in np.split(features, [members])]
    cuts = [min(len(part) // 2, _MOST_LESSONS) for part in sets]
    known = np.vstack([part[:cut] for part, cut in zip(sets, cuts, strict=True)])
    leaf, seed = max(1, round(len(known) ** 0.5 / 4)), int(target.rng.integers(2**31))
    forest = RandomForestClassifier(50, min_samples_leaf=leaf, class_weight="balanced", random_state=seed)
    forest.fit(known, np.arange(len(known)) < cuts[0])
    ours, theirs = (forest.predict_proba(part[cut:])[:, 1] for part, cut in zip(sets, cuts, strict=True))
    return ours, theirs


_POOLED_WEIGHT = 8
"""A record's variance is drawn towards that of all records, as if by so many more shadows."""


def user_function(name: str, flag: str, arguments: str) -> Callable[..., Any]:
    if not names_a_function(name):
        raise InputError(f"{flag} is {name!r:.80}. Give file.py:function, for a function of {arguments}.")
    function = function_in(name)

    def call(*given: Any) -> Any:
        with as_if_run(Path(name.rpartition(":")[0]), f"{name} raised {{}}. It is called with {arguments}."):
            return function(*given)

    return call


def split(shadows: int, members: int, records: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """`[shadows, records]`: who trains on what. Each shadow gets about as many records as the model had."""
    least = max(2, shadows // 4)
    inside = np.clip(round(shadows * members / records), least, shadows - least)
    chosen: NDArray[np.bool_] = rng.random((shadows, records)).argsort(0) < inside
    return chosen


def shadow_odds(target: Target, train: Callable[..., Any], pool: Records, inside: NDArray[Any]) -> Floats:
    odds = []
    _, one_of_each = np.unique(pool.y, return_index=True)
    progress.begin(len(inside))
    for number, chosen in enumerate(inside, 1):
        target.conditions.check_time()
        with progress.part(f"shadow model {number} of {len(inside)}", 1):
            # An estimator has no output for a class that it never saw.
            unseen = one_of_each[~np.isin(pool.y[one_of_each], pool.y[chosen])]
            taught = pool[target.rng.permutation(np.append(np.flatnonzero(chosen), unseen))]
            seed_models(int(target.rng.integers(2**31)))
            odds.append(_odds_under(train(taught.values(), taught.y), target, pool))
    return np.array(odds)


def _odds_under(model: object, target: Target, pool: Records) -> Floats:
    try:
        with open_problem(model, (pool.values(), pool.y), None, Options(bounds="none")) as problem:
            return log_odds(replace(target, problem=problem).logits(pool), problem.labels)
    except InputError as error:
        raise InputError(f"The training function's result cannot be used. {error}") from error


def likelihood_ratios(observed: Floats, odds: Floats, inside: NDArray[np.bool_]) -> Floats:
    """In logarithms, between the Gaussians of the shadows that saw each record and of those that did not."""
    observed, odds = _normal_scores(observed), _normal_scores(odds)

    def log_density(chosen: NDArray[np.bool_]) -> Floats:
        count, mean = chosen.sum(0), np.mean(odds, 0, where=chosen)
        squares = np.sum((odds - mean) ** 2, 0, where=chosen)
        pooled = squares.sum() / (count - 1).sum() + 1e-9
        variance = (squares + _POOLED_WEIGHT * pooled) / (count - 1 + _POOLED_WEIGHT) * (1 + 1 / count)
        density: Floats = -((observed - mean) ** 2 / variance + np.log(variance)) / 2
        return density

    return log_density(inside) - log_density(~inside)


def _normal_scores(odds: Floats) -> Floats:
    """By rank within each model, which tames probabilities of exactly 0 or 1, and a difference in scale."""
    scores: Floats = ndtri(rankdata(odds, axis=-1) / (odds.shape[-1] + 1))
    return scores


_LEAST_RECORDS = 4
_SURELY = 0.999
_MOST_SHORTFALL = 0.1
_BLIND = "without the model"


@dataclass
class _Findings:
    measures: list[Measure] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, prefix: str, signal: str, scores: Scores, control: Scores, described: str) -> None:
        figures: list[tuple[str, str, Any]] = [("auc", "AUC", auc), ("tpr", "members found at 1% FPR", tpr)]
        has_rate = len(scores[1]) >= LEAST_NON_MEMBERS
        self.measures += (
            Measure(
                name=prefix + name,
                description=f"{meaning}, by {signal}",
                estimate=figure(*scores),
                control=figure(*control) if name == "auc" else None,
                control_description=described * (name == "auc"),
                is_share=name == "tpr",
            )
            for name, meaning, figure in figures[: 1 + has_rate]
        )
        if not has_rate:
            self.notes.append(
                f"{prefix}tpr needs {LEAST_NON_MEMBERS} non-members to test on, and has {len(scores[1])}."
            )
        if auc(*scores, _SURELY).high < 0.5:
            message = f"By {signal}, the non-members look more like members than the members do."
            next_step = "Check that the sets are not swapped, and that they are of the same kind."
            self.problems.append(Finding(check="control", message=message, next_step=next_step))


def measure(settings: MembershipSettings, conditions: Conditions) -> RiskResult:
    if conditions.options.labels is not None and not conditions.options.own_labels:
        raise InputError("One file of labels cannot serve two sets. Store each set with its labels.")
    if conditions.options.own_labels and settings.is_gated:
        raise InputError(
            "With --labels model every record looks correct, which hides the leak that a gate should catch. "
            "Store each set with its true labels."
        )
    train = settings.train and user_function(settings.train, "--train", "the arrays x and y")
    found = _Findings()
    with open_target(
        settings, conditions, settings.members, settings.non_members, is_held_out=False
    ) as target:
        members, others = _apart(target.records(), target.read(settings.non_members), found.notes)
        pool, cut = members + others, len(members)
        logits = target.logits(pool)
        odds, right = log_odds(logits, pool.y), logits.argmax(1) == pool.y
        target.check_accuracy(int(right[cut:].sum()), len(others))
        blind = from_records(members, others, target)
        found.add("", "the loss", (odds[:cut], odds[cut:]), blind, _BLIND)
        found.add("learnt_", "a learnt attack", from_outputs(logits, pool.y, cut, target), blind, _BLIND)
        found.notes += _notes(target, odds[cut:], blind, settings.label_only)
        for doubt in target.if_fed_wrongly(members, logits[:cut]):
            if settings.is_gated:
                found.problems.append(doubt)
            else:
                found.notes.append(f"On the members: {doubt.message} {doubt.next_step}")
        if settings.label_only:
            _by_labels(settings, target, pool, cut, right, found)
        if train:
            _by_shadows(train, settings.shadows, target, pool, (odds[:cut], odds[cut:]), blind, found)
    rows = (("members", cut, right[:cut].mean()), ("non-members", len(others), right[cut:].mean()))
    table = RiskTable(title="The two sets", columns=("set", "records", "accuracy"), rows=rows)
    return RiskResult(
        measures=tuple(found.measures),
        tables=(table,),
        problems=tuple(found.problems),
        notes=tuple(found.notes),
        topics=(Topic.MEMBERSHIP.value,),
    )


def _apart(members: Records, others: Records, notes: list[str]) -> tuple[Records, Records]:
    """To drop a shared record from one set alone would make that set differ from the other."""
    ours, theirs = members.distinct(), others.distinct()
    shared = ours.keys() & theirs.keys()
    kept = [[place for key, place in places.items() if key not in shared] for places in (ours, theirs)]
    if min(map(len, kept)) < _LEAST_RECORDS:
        raise InputError(
            f"The sets have {len(ours)} and {len(theirs)} different records, of which {len(shared)} are in "
            f"both. Give each at least {_LEAST_RECORDS} of its own, and better 1,000."
        )
    if shared:
        notes.append(f"{len(shared):,} records are in both sets, and were left out of both.")
    if repeats := len(members) + len(others) - len(ours) - len(theirs):
        notes.append(f"{repeats:,} rows repeat another in their set, and were left out.")
    return members[kept[0]], others[kept[1]]


def _notes(target: Target, odds_of_others: Floats, blind: Scores, label_only: bool) -> Iterator[str]:
    if auc(*blind, _SURELY).low > 0.5:
        yield (
            "The sets can be told apart without the model, so the figures do not show its leak alone. Draw "
            "both at random from the same data."
        )
    if target.options.bounds != target.conditions.options.bounds:
        yield "The inputs go beyond 0..1, and were given to the model as they are."
    tied = odds_of_others == odds_of_others.max()
    if target.gives_labels:
        advice = "" if label_only else " --label-only can find more."
        yield f"The model gives labels alone, so the loss is only whether it is right.{advice}"
    elif tied.sum() > max(1, len(tied) / LEAST_NON_MEMBERS):
        yield (
            f"{tied.mean():.0%} of the non-members tie at the lowest loss, where the attack can only guess. "
            "If the outputs are rounded or saturated, the model's logits would show more."
        )


def _by_labels(
    settings: MembershipSettings, target: Target, pool: Records, cut: int, right: Any, found: _Findings
) -> None:
    sets = (np.arange(cut), np.arange(cut, len(pool)))
    drawn = [target.rng.permutation(rows)[: settings.label_samples] for rows in sets]
    rows = target.rng.permutation(np.concatenate(drawn))  # so that each shard holds both kinds
    distances, problems = boundary_distances(request_for(settings, target, pool[rows]), target)
    found.problems += problems
    is_member, gap = rows < cut, right[rows].astype(float)
    scores, control = ((signal[is_member], signal[~is_member]) for signal in (distances, gap))
    found.add("label_", "the distance to another label", scores, control, "by being right alone")


def _by_shadows(
    train: Callable[..., Any],
    count: int,
    target: Target,
    pool: Records,
    by_model: Scores,
    blind: Scores,
    found: _Findings,
) -> None:
    odds, cut = np.concatenate(by_model), len(by_model[0])
    inside = split(count, cut, len(pool), target.rng)
    theirs = shadow_odds(target, train, pool, inside)
    ratios = likelihood_ratios(odds, theirs, inside)
    scores = ratios[:cut], ratios[cut:]
    found.add("lira_", "shadow models", scores, blind, _BLIND)
    by_loss, own = auc(*by_model), auc(theirs[inside], theirs[~inside])
    faults = {
        "all gave the same answers": (theirs == theirs[0]).all() and not target.gives_labels,
        "fit their training data less closely than the model": own.high + _MOST_SHORTFALL < by_loss.low,
        "did worse than the loss alone": auc(*scores).high < by_loss.low,
    }
    next_step = "Train as the model was trained, on the x and y that are given, or raise --shadows."
    found.problems += [
        Finding(check="control", message=f"The shadow models {fault}.", next_step=next_step)
        for fault, applies in faults.items()
        if applies
    ][:1]
