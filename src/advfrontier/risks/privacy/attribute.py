"""Attribute inference, beside the prior and beside imputation.

Fredrikson, Jha and Ristenpart (2015), https://doi.org/10.1145/2810103.2813677.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from advfrontier.config.risk import Topic
from advfrontier.errors import InputError, unknown_choice
from advfrontier.metrics.statistics import paired_gain
from advfrontier.risks import Conditions, RiskResult
from advfrontier.risks.models import Records
from advfrontier.risks.privacy import AttributeSettings
from advfrontier.risks.privacy.target import Floats, Indices, TargetModel, log_odds, open_target
from advfrontier.risks.report import share_of
from advfrontier.runs.columns import Columns

_LEAST_RECORDS = 20
_MOST_VALUES = 20


@dataclass(frozen=True)
class _Secret:
    places: list[int]
    candidates: Floats
    """`[values, places]`: what the attacker tries."""
    names: list[str]
    truth: Indices


def measure(settings: AttributeSettings, conditions: Conditions) -> RiskResult:
    with open_target(settings, conditions, settings.data) as target:
        report, records = target.report, target.records()
        records = records[list(records.distinct().values())].drawn(len(records), target.rng)
        if records.x.ndim != 2 or len(records) < _LEAST_RECORDS:
            fix = f"Give a table of at least {_LEAST_RECORDS} records that differ."
            raise InputError(f"Without repeats, the data has shape {records.x.shape}. {fix}")
        secret = _secret(settings, target, records)
        actual = target.logits(records)
        odds, mismatch = _answers(target, records, secret, actual)
        report.check_accuracy(records.y, actual.argmax(1), target.classes, strict=True)

    known, tested = slice(len(records) // 2), slice(len(records) // 2, None)
    truth = secret.truth[tested]
    prior = np.log(np.bincount(secret.truth[known], minlength=len(secret.names)) + 0.5)
    rest = np.column_stack([np.delete(records.flat(), secret.places, 1), records.y])

    def learnt(features: Floats) -> np.ndarray:
        conditions.check_time()
        forest = RandomForestClassifier(50, min_samples_leaf=2, random_state=conditions.seed % 2**32)
        return np.asarray(forest.fit(features[known], secret.truth[known]).predict(features[tested]) == truth)

    by_prior = prior.argmax() == truth
    by_model = (prior - np.logaddexp(0, -odds[tested])).argmax(1) == truth
    fits_output = mismatch <= mismatch.min(1, keepdims=True) + target.problem.calibration.rounding * 2
    by_output = np.where(fits_output[tested], prior, -np.inf).argmax(1) == truth
    imputed = learnt(rest)
    informed = learnt(np.hstack([rest, odds, odds - odds.mean(1, keepdims=True)]))

    usual = share_of(by_prior), "by the prior"
    report.add("advantage", "accuracy less the prior's", paired_gain(by_model, by_prior))
    report.add("accuracy", "guessed from the prior and the model", share_of(by_model), *usual)
    meaning = "informed accuracy less that without the model"
    report.add("advantage_over_imputation", meaning, paired_gain(informed, imputed))
    meaning = "learnt from complete records too"
    report.add("informed_accuracy", meaning, share_of(informed), share_of(imputed), "without the model")
    report.add("output_accuracy", "guessed from the record's own output", share_of(by_output), *usual)
    guessed = [(name, by_model[truth == value]) for value, name in enumerate(secret.names)]
    rows = [(name, len(hits), float(hits.mean())) for name, hits in guessed if len(hits)]
    report.add_table("By hidden value", ("value", "records", "guessed"), rows)
    return report.result(Topic.INVERSION)


def _secret(settings: AttributeSettings, target: TargetModel, records: Records) -> _Secret:
    samples, name = target.problem.samples, settings.attribute
    declared = samples.schema.names if samples.schema else ()
    columns = samples.columns or Columns(names=declared or tuple(map(str, range(samples.shape[0]))))
    if name not in columns.names:
        if not (name.isdecimal() and int(name) < len(columns.names)):
            raise unknown_choice("attribute", name[:60], columns.names[:60])
        name = columns.names[int(name)]
    places = columns.positions(name)
    # The rest of a one-hot group would give the secret away.
    places = next((list(group) for group in target.problem.data.domain.one_hot if places[0] in group), places)
    values = records.flat()[:, places]
    candidates, truth = np.unique(values, axis=0, return_inverse=True)
    if len(candidates) < 2:
        raise InputError(f"The column {name} has one value in every record. Name another.")
    if len(places) > 1:
        names = [columns.features[places[candidate.argmax()]] for candidate in candidates]
    elif len(candidates) <= _MOST_VALUES:
        names = [f"{value:g}" for value in candidates[:, 0]]
    else:  # each range is tried at its median
        edges = np.quantile(values, np.arange(1, settings.bins) / settings.bins, method="lower")
        edges = np.unique(edges.clip(max=candidates[-2, 0]))
        truth = edges.searchsorted(values)
        parts = [np.sort(values[truth == place]) for place in range(len(edges) + 1)]
        candidates = np.array([[part[len(part) // 2]] for part in parts])
        names = [f"{part[0]:g} to {part[-1]:g}" for part in parts]
    return _Secret(places, candidates, names, truth.ravel())


def _answers(target: TargetModel, records: Records, secret: _Secret, actual: Floats) -> tuple[Floats, Floats]:
    """`[records, values]`: the label's log-odds with each value, and the output's gap to the record's own."""
    filled, odds, gaps = Records(records.flat().copy(), records.y), [], []
    right = np.sum(actual.argmax(1) == records.y) + 1
    trust = np.log(right / (len(records) + 2 - right))  # a bare label is as telling as the model is accurate
    for candidate in secret.candidates:
        filled.x[:, secret.places] = candidate
        logits = target.logits(filled)
        by_label = np.where(logits.argmax(1) == records.y, trust, -trust - np.log(target.classes - 1))
        odds.append(by_label if target.gives_labels else log_odds(logits, records.y))
        gaps.append(np.abs(logits - actual).max(1))
    return np.array(odds).T, np.array(gaps).T
