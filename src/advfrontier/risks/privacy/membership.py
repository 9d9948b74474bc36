"""Membership inference, by four attacks. Each gives a score that is higher for a likelier member.

- The loss: Yeom et al. (2018), https://arxiv.org/abs/1709.01604.
- A learnt attack on the outputs: Shokri et al. (2017), https://arxiv.org/abs/1610.05820.
- The distance to another label: Choquette-Choo et al. (2021), https://arxiv.org/abs/2007.14321.
- Online LiRA, with shadow models: Carlini et al. (2022), https://arxiv.org/abs/2112.03570.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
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
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError
from advfrontier.metrics.statistics import FPR, auc, tpr
from advfrontier.models.model import seed_models
from advfrontier.risks.models import searched, training_function
from advfrontier.risks.privacy import MembershipSettings
from advfrontier.risks.privacy.target import Floats, Records, TargetModel, log_odds, open_target
from advfrontier.risks.report import RiskOutput
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.risks import RiskResult
from advfrontier.threats.domain import domain_of

_LEAST_NON_MEMBERS = round(1 / FPR)

Scores = tuple[Floats, Floats]
"""The members', and the non-members'."""

_MOST_UNBROKEN = 0.1

_MOST_BLIND_VALUES = 1 << 23
_MOST_TRAINING_ROWS = 2500
_TOP_LOGITS = 3

_POOLED_WEIGHT = 8
"""A record's variance is drawn towards that of all records, as if by so many more shadows."""

_LEAST_RECORDS = 4
_SURELY = 0.999
_MOST_SHORTFALL = 0.1
_BLIND = "without the model"


def to_boundary(target: TargetModel, records: Records, budget: int | None, report: RiskOutput) -> Floats:
    """0 for a record that is misclassified, and infinite where no other label was found."""
    whole = target.problem
    samples = replace(whole.samples, source=records.x, count=len(records), labels=records.y)
    spec = domain_spec(samples, target.options)[0]  # a table's ranges must not come from the members alone
    data = whole.data.model_copy(update={"samples": len(records), "domain": spec})
    domain = domain_of(spec, samples.shape, whole.classifier.model.device)
    problem = replace(whole, samples=samples, labels=records.y, data=data, domain=domain)
    with searched(problem, "l2", budget, target.conditions) as run:
        found, missing = run.robust_distances("l2"), np.count_nonzero(~run.finished("l2"))
    if missing:
        message = f"The search for another label did not finish for {missing} records."
        report.add_problem("unfinished", message, "Try `evaluate` on them.")
    if (unbroken := np.isinf(found).mean()) > _MOST_UNBROKEN:
        message = f"No other label was found for {unbroken:.0%} of the records, so their distances tie."
        report.add_problem("unbroken", message, "Raise --budget.")
    report.problems += (Finding.from_text("distances", text) for text in run.manifest.doubts)
    return found


def from_records(members: Records, others: Records, target: TargetModel) -> Scores:
    """What the records give away without the model, to a linear score."""
    most = max(_MOST_BLIND_VALUES // (members.x[0].size + target.classes), 50)
    halves = [half for part in (members, others) for half in part.drawn(most, target.rng).halves(target.rng)]
    known, tested, known_others, tested_others = (
        np.hstack([half.flat(), half.y[:, None] == np.arange(target.classes)]) for half in halves
    )
    variance = np.vstack([known, known_others]).var(0, dtype=float)
    weights = (known.mean(0) - known_others.mean(0)) / np.where(variance > 1e-12, variance, np.inf)
    return tested @ weights, tested_others @ weights


def from_outputs(logits: Floats, labels: np.ndarray, members: int, target: TargetModel) -> Scores:
    """As in Shokri et al. (2017), with known records for shadows. The members' rows come first."""
    odds, top = log_odds(logits, labels), np.sort(logits, axis=1)[:, -_TOP_LOGITS:]
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    for_class = odds - (np.bincount(classes, odds) / counts)[classes]
    features = np.column_stack([odds, for_class, labels, top[:, -1], np.diff(top)]).clip(-1e6, 1e6)
    sets = [target.rng.permutation(part) for part in np.split(features, [members])]
    cuts = [min(len(part) // 2, _MOST_TRAINING_ROWS) for part in sets]
    known = np.vstack([part[:cut] for part, cut in zip(sets, cuts, strict=True)])
    leaf, seed = max(1, round(len(known) ** 0.5 / 4)), int(target.rng.integers(2**31))
    forest = RandomForestClassifier(50, min_samples_leaf=leaf, class_weight="balanced", random_state=seed)
    forest.fit(known, np.arange(len(known)) < cuts[0])
    ours, theirs = (forest.predict_proba(part[cut:])[:, 1] for part, cut in zip(sets, cuts, strict=True))
    return ours, theirs


def split(shadows: int, members: int, records: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """`[shadows, records]`: who trains on what. Each shadow gets about as many records as the model had."""
    least = max(2, shadows // 4)
    inside = np.clip(round(shadows * members / records), least, shadows - least)
    chosen: NDArray[np.bool_] = rng.random((shadows, records)).argsort(0) < inside
    return chosen


def shadow_odds(
    target: TargetModel, train: Callable[..., Any], pool: Records, inside: NDArray[Any]
) -> Floats:
    odds = []
    _, one_of_each = np.unique(pool.y, return_index=True)
    progress.begin(len(inside))
    for number, chosen in enumerate(inside, 1):
        target.conditions.check_time()
        with progress.part(f"shadow model {number} of {len(inside)}", 1):
            # An estimator has no output for a class that it never saw.
            unseen = one_of_each[~np.isin(pool.y[one_of_each], pool.y[chosen])]
            subset = pool[target.rng.permutation(np.append(np.flatnonzero(chosen), unseen))]
            seed_models(int(target.rng.integers(2**31)))
            odds.append(_odds_under(train(subset.values(), subset.y), target, pool))
    return np.array(odds)


def _odds_under(model: object, target: TargetModel, pool: Records) -> Floats:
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


def _add_attack(
    report: RiskOutput, prefix: str, signal: str, scores: Scores, control: Scores, of_control: str = _BLIND
) -> None:
    report.add(f"{prefix}auc", f"AUC, by {signal}", auc(*scores), auc(*control), of_control, is_share=False)
    if (count := len(scores[1])) >= _LEAST_NON_MEMBERS:
        report.add(f"{prefix}tpr", f"members found at 1% FPR, by {signal}", tpr(*scores))
    else:
        report.notes.append(
            f"{prefix}tpr needs {_LEAST_NON_MEMBERS} non-members to test on, and has {count}."
        )
    if auc(*scores, _SURELY).high < 0.5:
        message = f"By {signal}, the non-members look more like members than the members do."
        next_step = "Check that the sets are not swapped, and that they are of the same kind."
        report.add_problem("control", message, next_step)


def measure(settings: MembershipSettings, conditions: Conditions) -> RiskResult:
    if conditions.options.labels is not None and not conditions.options.own_labels:
        raise InputError("One file of labels cannot serve two sets. Store each set with its labels.")
    if conditions.options.own_labels and settings.is_gated:
        raise InputError(
            "With --labels model every record looks correct, which hides the leak that a gate should catch. "
            "Store each set with its true labels."
        )
    train = training_function(settings.train) if settings.train else None
    report, sets = RiskOutput(), (settings.members, settings.non_members)
    with open_target(settings, conditions, *sets, is_held_out=False) as target:
        members, others = _apart(target.records(), target.read(settings.non_members), report.notes)
        pool, cut = members + others, len(members)
        logits = target.logits(pool)
        odds, right = log_odds(logits, pool.y), logits.argmax(1) == pool.y
        target.check_accuracy(int(right[cut:].sum()), len(others))
        blind = from_records(members, others, target)
        _add_attack(report, "", "the loss", (odds[:cut], odds[cut:]), blind)
        _add_attack(report, "learnt_", "a learnt attack", from_outputs(logits, pool.y, cut, target), blind)
        report.notes += _notes(target, odds[cut:], blind, settings.label_only)
        report.check_accuracy(members.y, logits[:cut].argmax(1), target.classes, settings.is_gated)
        if settings.label_only:
            _by_labels(settings, target, pool, cut, right, report)
        if train:
            inside = split(settings.shadows, cut, len(pool), target.rng)
            theirs = shadow_odds(target, train, pool, inside)
            _by_shadows(theirs, inside, odds, cut, blind, not target.gives_labels, report)
    rows = (("members", cut, right[:cut].mean()), ("non-members", len(others), right[cut:].mean()))
    report.add_table("The two sets", ("set", "records", "accuracy"), rows)
    return report.result(Topic.MEMBERSHIP)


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


def _notes(target: TargetModel, odds_of_others: Floats, blind: Scores, label_only: bool) -> Iterator[str]:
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
    elif tied.sum() > max(1, len(tied) / _LEAST_NON_MEMBERS):
        yield (
            f"{tied.mean():.0%} of the non-members tie at the lowest loss, where the attack can only guess. "
            "If the outputs are rounded or saturated, the model's logits would show more."
        )


def _by_labels(
    settings: MembershipSettings, target: TargetModel, pool: Records, cut: int, right: Any, report: RiskOutput
) -> None:
    sets = (np.arange(cut), np.arange(cut, len(pool)))
    drawn = [target.rng.permutation(rows)[: settings.label_samples] for rows in sets]
    rows = target.rng.permutation(np.concatenate(drawn))  # so that each shard holds both kinds
    distances = to_boundary(target, pool[rows], settings.budget, report)
    is_member, gap = rows < cut, right[rows].astype(float)
    scores, control = ((signal[is_member], signal[~is_member]) for signal in (distances, gap))
    _add_attack(report, "label_", "the distance to another label", scores, control, "by being right alone")


def _by_shadows(
    theirs: Floats, inside: Any, odds: Floats, cut: int, blind: Scores, has_scores: bool, report: RiskOutput
) -> None:
    """`theirs` are the shadows' log odds, and `odds` the model's. The first `cut` records are members."""
    ratios = likelihood_ratios(odds, theirs, inside)
    _add_attack(report, "lira_", "shadow models", (ratios[:cut], ratios[cut:]), blind)
    by_loss = auc(odds[:cut], odds[cut:]).low
    if (theirs == theirs[0]).all() and has_scores:
        failure = "all gave the same answers"
    elif auc(theirs[inside], theirs[~inside]).high + _MOST_SHORTFALL < by_loss:
        failure = "fit their training data less closely than the model"
    elif auc(ratios[:cut], ratios[cut:]).high < by_loss:
        failure = "did worse than the loss alone"
    else:
        return
    next_step = "Train as the model was trained, on the x and y that are given, or raise --shadows."
    report.add_problem("control", f"The shadow models {failure}.", next_step)
