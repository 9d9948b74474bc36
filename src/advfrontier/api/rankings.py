"""Rankings of models and leaderboards of attacks, as users read them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advfrontier.api.command import Report
from advfrontier.config.quantities import Radius
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import Rankings
from advfrontier.reporting.ranking_tables import leaderboard_table, ranking_table
from advfrontier.reporting.run_tables import notebook_html
from advfrontier.reporting.table import too_wide

if TYPE_CHECKING:
    from pandas import DataFrame


class Ranking(Report):
    """What `rank` returns. A notebook shows its tables and curves."""

    def __init__(self, rankings: Rankings, keep_alive: object, radii: Sequence[Radius] = ()) -> None:
        self._rankings, self._keep_alive = rankings, keep_alive
        rankings.findings.extend(too_wide(radii, rankings.by_norm, rankings.runs[0].manifest.data))
        document = rankings.as_json()
        for name, ranking in rankings.by_norm.items() if radii else ():
            for row, curve in zip(document["rankings"][name], ranking.curves, strict=True):
                row["robust_accuracy"] = {r.text: curve.at(r.value) for r in radii if r.applies_to(name)}
        tables = [ranking_table(ranking, radii) for ranking in rankings.by_norm.values()]
        super().__init__(tables, document, rankings.findings, rankings.verdict)

    def __repr__(self) -> str:
        orders = (f"{norm}: {', '.join(ranking.names)}" for norm, ranking in self._rankings.by_norm.items())
        return f"<Ranking, best first. {'; '.join(orders)}>"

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
    """What `benchmark` returns. A notebook shows its tables."""

    def __init__(self, board: Board) -> None:
        super().__init__(
            [leaderboard_table(board, norm) for norm in board.rows], board.as_json(), board.findings
        )
        self._board = board

    def __repr__(self) -> str:
        orders = (
            f"{norm}: {', '.join(row['attack'] for row in rows)}" for norm, rows in self._board.rows.items()
        )
        return f"<Leaderboard, best first. {'; '.join(orders)}>"

    def to_dataframe(self) -> "DataFrame":
        """A row for each norm and attack, best first. The AOI on each model is in `local_aoi.MODEL`."""
        return _frame(self.to_dict()["leaderboards"])


def _frame(rows: dict[str, list[dict[str, Any]]]) -> "DataFrame":
    import pandas as pd

    return pd.json_normalize([{"norm": norm} | row for norm, own in rows.items() for row in own])
