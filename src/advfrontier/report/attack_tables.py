"""The tables that compare attacks and ensembles."""

from advfrontier.frontiers.fit_scores import FitScores
from advfrontier.frontiers.leaderboard import Board
from advfrontier.report.table import Cell, Column, Table


def leaderboard_table(board: Board, norm: str) -> Table:
    entries = board.rows[norm]
    models = list(entries[0]["local_aoi"])
    local = models if len(models) > 1 else []
    columns = [
        *(Column("rank", "d"), Column("attack"), Column("AOI", ".2%"), Column("excess", "+.2%")),
        *(Column(f"on {model}", ".2%") for model in local),
        *(Column("unbroken", ","), Column("queries", ",.0f"), Column("seconds", ",.1f"), Column("status")),
    ]
    rows = [
        [
            *(row[key] for key in ("rank", "attack", "aoi", "excess")),
            *(row["local_aoi"][model] for model in local),
            *(row[key] for key in ("unbroken", "mean_queries", "seconds", "status")),
        ]
        for row in entries
    ]
    note = (
        f"AOI ({'by trapezoids' if board.trapezoid else 'exact'}) and excess are means over the "
        "models, against the best distance that any of these attacks found for each sample. Queries are for "
        "each correct sample."
    )
    title = f"Attacks in {norm}" + (f", on {models[0]}" if len(models) == 1 else "")
    return Table(f"leaderboard-{norm}", title, columns, rows, note)


def fit_table(scores: FitScores, norm: str) -> Table:
    fitting, held_out = scores.means(norm, held_out=False), scores.means(norm, held_out=True)
    rows: list[list[Cell]] = [
        [
            queries,
            method,
            fitting.get((method, queries), (None,))[0],
            *held_out.get((method, queries), (None, None)),
        ]
        for queries in scores.tiers
        for method in dict.fromkeys(method for method, _ in held_out or fitting)
    ]
    columns = [
        *(Column("queries", ","), Column("method"), Column("AOI, fitting models", ".2%")),
        *(Column("AOI, held out", ".2%"), Column("excess, held out", "+.2%")),
    ]
    note = "Against the frontier of the whole pool. The race is not in the pool, so it can pass 100%."
    note += " A rival that needs a run which the pool lacks has no score."
    return Table(f"tiers-{norm}", f"Ensembles in {norm}", columns, rows, note)
