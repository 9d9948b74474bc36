"""Rankings of models and leaderboards of attacks, as users read them."""

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from advfrontier.api.result import Result, load
from advfrontier.errors import InputError
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import Rankings, rank_runs


class Ranking:
    """What `rank` returns. A notebook shows its tables and curves."""

    def __init__(self, rankings: Rankings, keep_alive: object) -> None:
        self._rankings, self._keep_alive = rankings, keep_alive

    def __repr__(self) -> str:
        orders = (
            f"{norm}: {', '.join(standing.names)}" for norm, standing in self._rankings.standings.items()
        )
        return f"<Ranking, best first. {'; '.join(orders)}>"

    def to_dict(self) -> dict[str, Any]:
        """What `advfrontier rank --json` prints."""
        return copy.deepcopy(self._rankings.as_json())

    def freeze(self, path: str | os.PathLike[str]) -> None:
        """Write these models to a pool file, against which later ones can be scored."""
        self._rankings.freeze(Path(path).expanduser())

    def _repr_html_(self) -> str:
        from advfrontier.reporting.page import rankings_html

        return rankings_html(self._rankings)


class Leaderboard:
    """What `benchmark` returns. A notebook shows its tables."""

    def __init__(self, board: Board) -> None:
        self._board = board

    def __repr__(self) -> str:
        orders = (
            f"{norm}: {', '.join(row['attack'] for row in rows)}" for norm, rows in self._board.rows.items()
        )
        return f"<Leaderboard, best first. {'; '.join(orders)}>"

    def to_dict(self) -> dict[str, Any]:
        """What `advfrontier leaderboard --json` prints."""
        return copy.deepcopy(self._board.as_json())

    def _repr_html_(self) -> str:
        from advfrontier.reporting.page import board_html

        return board_html(self._board)


def rank(
    runs: Iterable[Result | str | os.PathLike[str]],
    norms: str | Sequence[str] | None = None,
    *,
    pool: str | os.PathLike[str] | None = None,
) -> Ranking:
    """Rank models by the area under their robustness curves. Needs neither the models nor torch.

    Args:
        runs: Results or run folders, all on the same samples.
        norms: By default, every norm that any of them has.
        pool: A frozen pool, whose frontier then serves in place of these runs'.

    Raises:
        InputError: A run is partial or focused, or the runs are on different samples.
    """
    given = [runs] if isinstance(runs, Result | str | os.PathLike) else list(runs)
    if strange := [run for run in given if not isinstance(run, Result | str | os.PathLike)]:
        raise InputError(f"A {type(strange[0]).__name__} cannot be ranked. Give results or run folders.")
    results = [run if isinstance(run, Result) else load(run) for run in given]
    names = [norms] if isinstance(norms, str) else norms or ()
    pool_file = None if pool is None else Path(pool).expanduser()
    return Ranking(rank_runs([result._run for result in results], names, pool_file), keep_alive=results)
