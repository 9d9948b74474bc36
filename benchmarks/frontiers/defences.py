"""A ranking of CIFAR-10 models, and how far it moves with the radius and with the budget."""

import numpy as np

import advfrontier as af
from advfrontier.metrics.ranking import Standing, rank_runs
from advfrontier.metrics.statistics import kendall_tau, places
from advfrontier.runs.run import open_run
from benchmarks import zoo
from benchmarks.measuring import CACHE, print_table

MODELS = tuple(
    f"cifar10-{name}"
    for name in (
        *("cnna-mix2", "cnna-pgd2", "cnna-pgd4", "convsmall-pgd", "convsmall-sigmoid"),
        *("kwsmall-certified-l2", "kwsmall-certified-linf8", "lenetsmall-mmr-union"),
        *("ovaldeep-certified", "ovalwide-standard", "resnet2b-pgd", "resnet4b-pgd"),
    )
)
SMALLER_BUDGETS = (100, 250)


def ranking() -> None:
    full, *smaller = map(_standings, (1000, *SMALLER_BUDGETS))

    def cell(standing: Standing, model: str) -> str:
        row = standing.rows[standing.names.index(model)]
        return f"{row['doi']:.3f} ({row['rank']})"

    rows = ([model, *(cell(full[norm], model) for norm in zoo.NORMS)] for model in full["linf"].names)
    print_table(["DOI (rank)", *zoo.NORMS], rows)
    columns = [_movement(full[norm], [other[norm] for other in smaller]) for norm in zoo.NORMS]
    print_table(["", *zoo.NORMS], ([key, *(column[key] for column in columns)] for key in columns[0]))


def _standings(budget: int) -> dict[str, Standing]:
    folders = [CACHE / "ranking" / str(budget) / model for model in MODELS]
    for model, folder in zip(MODELS, folders, strict=True):
        af.evaluate(zoo.model_file(model), zoo.samples(model, 64), zoo.NORMS, budget=budget, out=folder)
    return rank_runs(list(map(open_run, folders))).standings


def _movement(standing: Standing, cheaper: list[Standing]) -> dict[str, str]:
    accuracies = standing.accuracies(standing.deciles)
    taus = [kendall_tau(column, standing.doi) or 0.0 for column in accuracies.T]
    moves, pairs = np.ptp(places(accuracies), axis=1), len(MODELS) * (len(MODELS) - 1) // 2
    found = {
        "Tau of one radius with DOI: least, median": f"{min(taus):.2f}, {np.median(taus):.2f}",
        "Tau of the least radius with the largest": f"{kendall_tau(*accuracies.T[[0, -1]]):.2f}",
        "Models that move 5 places or more with the radius": f"{np.sum(moves >= 5)}",
        "Largest move with the radius": f"{moves.max()}",
    }
    for budget, other in zip(SMALLER_BUDGETS, cheaper, strict=True):
        doi = other.doi[[other.names.index(name) for name in standing.names]]
        move = np.abs(places(doi) - standing.places).max()
        key = f"DOI at {budget} queries with DOI at 1,000: tau, largest move"
        found[key] = f"{kendall_tau(doi, standing.doi):.2f}, {move}"
    return found | {
        f"Of {pairs} pairs, those whose curves cross": f"{standing.crossing.sum() // 2}",
        f"Of {pairs} pairs, those tied": f"{standing.tied.sum() // 2}",
    }
