"""What the commands that compare models or attacks return."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advfrontier.api.command import Report
from advfrontier.api.result import Result
from advfrontier.config.quantities import Radius
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import Rankings
from advfrontier.reporting.ranking_tables import leaderboard_table, ranking_table
from advfrontier.reporting.run_tables import notebook_html
from advfrontier.reporting.table import too_wide

if TYPE_CHECKING:
    from pandas import DataFrame


class Ranking(Report):
    """What `rank` returns: for each norm, the models in order of their Defence Optimality Index.

    Each has a 95% interval, and the models with which it is tied. Where runs have certificates, each also has
    bounds on its true DOI, and its certified accuracy. A notebook shows the tables and curves.
    """

    def __init__(self, rankings: Rankings, keep_alive: object, radii: Sequence[Radius] = ()) -> None:
        self._rankings, self._keep_alive = rankings, keep_alive
        rankings.findings.extend(too_wide(radii, rankings.by_norm, rankings.runs[0].manifest.data))
        document = rankings.as_json()
        for name, ranking in rankings.by_norm.items() if radii else ():
            own = [radius for radius in radii if radius.applies_to(name)]
            for row, curve, band in zip(
                document["rankings"][name], ranking.curves, ranking.bands, strict=True
            ):
                row["robust_accuracy"] = {radius.text: curve.at(radius.value) for radius in own}
                if ranking.has_certificates:
                    row["certified_accuracy"] = {radius.text: band.accuracy(radius.value) for radius in own}
        tables = [ranking_table(ranking, radii) for ranking in rankings.by_norm.values()]
        super().__init__(tables, document, rankings.findings, rankings.verdict)

    def __repr__(self) -> str:
        return _orders("Ranking", self._document["rankings"], "model")

    def to_dataframe(self) -> "DataFrame":
        """A row for each norm and model, best first, with `norm` and the keys of `to_dict` as columns."""
        return _frame(self.to_dict()["rankings"])

    def freeze(self, path: str | os.PathLike[str]) -> None:
        """Write these models to a pool file, against which later ones can be scored."""
        self._rankings.freeze(Path(path).expanduser())

    def _repr_html_(self) -> str:
        from advfrontier.reporting.charts import ranking_curves

        return notebook_html([*self.tables, *ranking_curves(self._rankings)], self.findings, self.verdict)


class Leaderboard(Report):
    """What `benchmark` and `leaderboard` return: for each norm, the attacks by Attack Optimality Index.

    That is 1 for an attack that matches the best distance found on every sample. A notebook shows the tables.
    """

    def __init__(self, board: Board) -> None:
        tables = [leaderboard_table(board, norm) for norm in board.rows]
        super().__init__(tables, board.as_json(), board.findings)

    def __repr__(self) -> str:
        return _orders("Leaderboard", self._document["leaderboards"], "attack")

    def to_dataframe(self) -> "DataFrame":
        """A row for each norm and attack, best first. The AOI on each model is in `local_aoi.MODEL`."""
        return _frame(self.to_dict()["leaderboards"])


@dataclass(repr=False, kw_only=True)
class Comparison(Report):
    """What `compare` returns: a row for each budget and norm at which the curves were compared."""

    rejected: bool
    """Whether the candidate's curve is plainly below the reference's, in every norm."""
    result: Result
    """The candidate's evaluation, as far as it went."""


@dataclass(repr=False, kw_only=True)
class Allocation(Report):
    """What `allocate` returns: the scores of the fit."""

    ensemble: Path
    """The file to give `evaluate` as its `ensemble`."""


def _orders(title: str, rows: dict[str, list[dict[str, Any]]], key: str) -> str:
    orders = (f"{norm}: {', '.join(row[key] for row in own)}" for norm, own in rows.items())
    return f"<{title}, best first. {'; '.join(orders)}>"


def _frame(rows: dict[str, list[dict[str, Any]]]) -> "DataFrame":
    import pandas as pd

    return pd.json_normalize([{"norm": norm} | row for norm, own in rows.items() for row in own])
