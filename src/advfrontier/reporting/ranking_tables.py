"""The tables that compare models, attacks and ensembles."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from itertools import groupby, product
from operator import itemgetter

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.allocation import FitScores
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import CurveComparison, NormRanking
from advfrontier.metrics.statistics import clopper_pearson, kendall_tau, places
from advfrontier.reporting.run_tables import verdict_line
from advfrontier.reporting.table import Column, Rows, Table, columns

_RANKING_NOTE = (
    "DOI is the area under a model's curve over that under the frontier, with a 95% paired bootstrap "
    "interval. 'Tied with' and 'crosses' give the ranks of the models that resampling does not separate from "
    "it, and whose curves cross its own. 'By radius' is the range of its rank at single radii."
)
_BAND_NOTE = (
    "The order is by the attack. On these samples, the true DOI lies between 'at least' and 'at most'{}, and "
    "the true accuracy between the certified and the attacked one. A sample without a certificate counts as "
    "not certified."
)


def ranking_table(ranking: NormRanking, radii: Sequence[Radius] = ()) -> Table:
    radii = [radius for radius in radii if radius.applies_to(ranking.norm)]
    headings = columns("rank:d", "model", "DOI:.3f", "low:.3f", "high:.3f")
    keys, note = ["rank", "model", "doi", "doi_low", "doi_high"], _RANKING_NOTE
    if ranking.has_certificates:
        headings += columns("at least:.3f", "at most:.3f", "certificates:,")
        keys += ["doi_min", "doi_max", "certificates"]
        note += " " + _BAND_NOTE.format(", against the frontier as it was frozen" if ranking.has_pool else "")
    headings, keys = headings + columns("clean:.1%"), [*keys, "clean_accuracy"]
    if ranking.attacked_class:
        headings, keys = headings + columns("clean recall:.1%"), [*keys, "clean_recall"]
    measures = {"at": ranking.accuracies}
    if ranking.has_certificates:
        measures["certified at"] = ranking.certified_accuracies
    at_radii = [
        (f"{name} {r.text}", measure([r.value])[:, 0]) for r in radii for name, measure in measures.items()
    ]
    headings += [Column(heading, ".1%") for heading, _ in at_radii]
    headings += columns("tied with", "crosses", "by radius", "search", "verdict")
    rows = []
    for k, row in enumerate(ranking.rows):
        scores = [row[key] for key in keys] + [float(shares[k]) for _, shares in at_radii]
        tied, crossing = (_spans(ranking.places[others[k]]) for others in (ranking.tied, ranking.crossing))
        by_radius = _spans(range(row["best_rank_at_a_radius"], row["worst_rank_at_a_radius"] + 1))
        effort = "by need" if row["by_need"] else f"{row['budget']:,}"
        search = f"{row['ensemble']} {effort}" + (", frozen" if row["frozen"] else "")
        rows.append([*scores, tied, crossing, by_radius, search, row["verdict"]])
    title = f"Models in {ranking.norm}, on {_samples_of(ranking)}"
    return Table(f"ranking-{ranking.norm}", title, headings, rows, note)


def single_model_table(ranking: NormRanking, radii: Sequence[Radius]) -> Table:
    (one,), (curve,), samples = ranking.models, ranking.curves, len(ranking.frontier)
    named = {radius.value for radius in radii if radius.applies_to(ranking.norm)}
    focus = one.run.focus(ranking.norm) if one.run else None
    stops = sorted({0.0, *named, *ranking.deciles.tolist()} if focus is None else {0.0, focus})
    rows = [[stop, curve.at(stop), *clopper_pearson(curve.robust_count(stop), samples)] for stop in stops]
    measure = "recall under attack" if ranking.attacked_class else "robust accuracy"
    headings = columns("radius:.4g", f"{measure}:.1%", "low:.1%", "high:.1%")
    note = f"On {_samples_of(ranking)}, by {one.effort.label}, with 95% Clopper-Pearson intervals."
    if ranking.has_certificates:
        (band,) = ranking.bands
        rows = [[*row, band.accuracy(stop)] for row, stop in zip(rows, stops, strict=True)]
        headings += columns("certified:.1%")
        note += f" {band.certificates:,} have a certificate."
        note += " The truth lies between the certified figure and the attack's."
    note += "" if focus is None else " No other radius was searched."
    note += f" {verdict_line(one.run.verdict([ranking.norm]))}" if one.run else ""
    return Table(f"accuracy-{ranking.norm}", f"{one.name} in {ranking.norm}", headings, rows, note)


def _samples_of(ranking: NormRanking) -> str:
    name = ranking.attacked_class
    return f"{len(ranking.frontier):,} samples" + (f" of class {name}" if name else "")


def _spans(numbers: Iterable[int]) -> str:
    """With an en dash, which no spreadsheet reads as a date."""
    ordered = sorted({int(number) for number in numbers})
    runs = ([n for _, n in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}\N{EN DASH}{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def rank_by_radius_table(ranking: NormRanking) -> Table:
    rows: Rows = []
    for radius, column in zip(ranking.deciles.tolist(), ranking.accuracies(ranking.deciles).T, strict=True):
        largest_move = int(np.abs(places(column) - ranking.places).max())
        rows.append([radius, ranking.names[column.argmax()], largest_move, kendall_tau(column, ranking.doi)])
    headings = columns("radius:.4g", "leader", "largest move:d", "Kendall's tau:.2f")
    title = f"The ranking at one {ranking.norm} radius, against that by DOI"
    return Table(f"rank-by-radius-{ranking.norm}", title, headings, rows)


def class_table(ranking: NormRanking) -> Table:
    labels = next(iter(ranking.runs.values())).clean.label
    order = np.argsort(labels, kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    rows: Rows = []
    for one in ranking.models:
        by_class = np.split(one.distances[order], starts[1:])
        for label, distances in zip(classes.tolist(), by_class, strict=True):
            correct = distances[distances > 0]
            median = float(np.median(correct)) if len(correct) else None
            area = float(np.minimum(distances, ranking.limit).mean())
            rows.append([one.name, label, len(distances), len(correct) / len(distances), median, area])
    headings = columns("model", "class:d", "samples:,", "clean:.1%", "median distance:.4g", "area:.4g")
    note = "The median is of the correct samples. The area under a class's curve is its mean distance."
    return Table(f"classes-{ranking.norm}", f"Each class in {ranking.norm}", headings, rows, note)


def comparison_table(verdicts: Sequence[CurveComparison], rejected: bool) -> Table:
    headings = columns("norm", "queries:,", "its curve", "its DOI:.3f", "reference's:.3f", "lead from:+.3f")
    headings += columns("to:+.3f", "most ahead:.1%", "ahead at:.3g", "most behind:.1%", "behind at:.3g")
    note = (
        "The lead is a 95% paired bootstrap interval of the difference in DOI. The last columns give the "
        "largest gap in robust accuracy each way, and its radius."
    )
    verb = "lie" if rejected else "are not shown to lie"
    title = f"The candidate's curves {verb} wholly below the reference's"
    return Table("comparison", title, headings, list(map(astuple, verdicts)), note)


def leaderboard_table(board: Board, norm: str) -> Table:
    entries = board.rows[norm]
    models = list(entries[0]["local_aoi"])
    local = models if len(models) > 1 else []
    headings = columns("rank:d", "attack", "AOI:.2%", "excess:+.2%")
    headings += [Column(f"on {model}", ".2%") for model in local]
    headings += columns("unbroken:,", "queries:,.0f", "seconds:,.1f", "status")
    scores = itemgetter("rank", "attack", "aoi", "excess")
    effort = itemgetter("unbroken", "mean_queries", "seconds", "status")
    rows = [[*scores(row), *map(row["local_aoi"].get, local), *effort(row)] for row in entries]
    note = (
        f"AOI ({'by trapezoids' if board.trapezoid else 'exact'}) and excess are means over the "
        "models, against the best distance that any of these attacks found for each sample. Queries are for "
        "each correct sample."
    )
    title = f"Attacks in {norm}" + (f", on {models[0]}" if len(models) == 1 else "")
    return Table(f"leaderboard-{norm}", title, headings, rows, note)


def fit_table(scores: FitScores, norm: str) -> Table:
    fitting, held_out = scores.means(norm, held_out=False), scores.means(norm, held_out=True)
    rows: Rows = []
    for queries, method in product(scores.tiers, dict.fromkeys(method for method, _ in held_out or fitting)):
        fitted, held = (means.get((method, queries), (None, None)) for means in (fitting, held_out))
        rows.append([queries, method, fitted[0], *held])
    headings = columns("queries:,", "method", "AOI, fitting models:.2%")
    headings += columns("AOI, held out:.2%", "excess, held out:+.2%")
    note = "Against the frontier of the whole pool. The race is not in the pool, so it can pass 100%."
    note += " A rival that needs a run which the pool lacks has no score."
    return Table(f"tiers-{norm}", f"Ensembles in {norm}", headings, rows, note)
