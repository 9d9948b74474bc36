"""The command that finds what making a table's column immutable would gain, and its result."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from advfrontier.allocator import long_lived
from advfrontier.api.command import Report, command, requesting
from advfrontier.config import commands as config
from advfrontier.config.quantities import Radius, listed, parse_duration, parse_radii
from advfrontier.config.settings import path_of
from advfrontier.errors import InputError, unknown_choice
from advfrontier.metrics.changes import column_named, columns_in
from advfrontier.metrics.curves import Floats
from advfrontier.metrics.gains import findings_on, radii_in
from advfrontier.progress import Deadline
from advfrontier.reporting.columns import gain_records, gains_of, gains_table
from advfrontier.runs.findings import inconclusive, messages
from advfrontier.runs.hardening import Gain, HardenedDistances
from advfrontier.runs.run import Run, open_run

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(repr=False, kw_only=True)
class Hardening(Report):
    """What `harden` and `Result.hardening` return: the results before and after a column is immutable."""

    _gains: Sequence[Gain]
    _distances: dict[str, dict[str, Floats]]

    def to_dataframe(self) -> "DataFrame":
        """A row for each norm, radius and column, with the largest gain first.

        It has `column`, `norm`, `eps`, the `samples` whose point uses the column, the robust accuracy
        `before` and `after`, their difference `gain`, `median_before`, `median_after` and the `verdict`.
        """
        import pandas as pd

        figures = "eps", "before", "after", "gain", "median_before", "median_after"
        return pd.DataFrame(gain_records(self._gains)).astype(dict.fromkeys(figures, float))

    def distances(self, column: str | int, norm: str) -> Floats:
        """Each sample's distance with the column immutable. It is 0 where the run has no result."""
        if (by_norm := self._distances.get(str(column))) is None:
            raise unknown_choice("hardened column", column, self._distances)
        if norm not in by_norm:
            raise unknown_choice("norm of this run", norm, by_norm)
        return by_norm[norm].copy()

    @classmethod
    def stored_in(cls, run: Run, radii: Sequence[Radius], only: Collection[tuple[str, ...]] = ()) -> Self:
        """By default, for all the columns that have been tried."""
        _check_radii(run, radii)
        if (stored := HardenedDistances.read(run)) is None or not stored.searches:
            cause = "has changed since `harden` was run on it" if stored else "has no results of `harden`"
            raise InputError(f"{run.folder.path} {cause}. Run `advfrontier harden MODEL DIR`.")
        stored, radii = stored.only(only) if only else stored, radii or stored.radii
        norms = [norm for norm in run.norms if any(one.applies_to(norm) for one in radii)] or run.norms
        gains = [gain for norm in norms for gain in gains_of(run, norm, stored, radii)]
        findings = inconclusive(run.findings(norms))
        findings += [finding for norm in norms for finding in findings_on(run, norm, stored)]
        verdict = "trusted" if all(gain.verdict == "trusted" for gain in gains) else "inconclusive"
        records = [{key: _finite(value) for key, value in one.items()} for one in gain_records(gains)]
        document = {"verdict": verdict, "gains": records, "warnings": messages(findings)}
        title = f"What making a column immutable would gain for {run.manifest.model.name}"
        by_name = {search.name: one for search, one in zip(stored.searches, stored.distances, strict=True)}
        tables = [gains_table("gains", title, gains, run.manifest.attacked_class is not None)]
        return cls(tables, document, findings, verdict, _gains=gains, _distances=by_name)


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    return None if value == math.inf else value


def _check_radii(run: Run, radii: Sequence[Radius]) -> None:
    for norm in run.norms:
        for radius in radii:
            if radius.applies_to(norm) and radius.value not in (own := radii_in(run, norm, radii)):
                raise InputError(
                    f"This run was made for eps {own[0]:.6g} in {norm}, and overstates robustness at "
                    f"{radius.text}. Leave out eps, or evaluate without a focus."
                )


@command(config.HardenConfig)
def harden(given: config.HardenConfig) -> Hardening:
    """Find what making a table's column immutable would gain.

    The samples whose adversarial point uses the column are searched again without it, as hard as the run
    searched them. The results are kept in the run's folder, where `report` and `Result.hardening` find them.
    Here the model flags a row if `2 * links + age` is above 14:

    >>> import pandas as pd, advfrontier as af
    >>> table = pd.DataFrame({"links": [0.0, 10.0, 6.0], "age": [0.0, 10.0, 8.0], "label": [0, 1, 1]})
    >>> model = lambda x: x @ x.new_tensor([[0, 2], [0, 1]]) + x.new_tensor([14, 0])
    >>> result = af.evaluate(model, table, "l1", budget=100)
    >>> gains = af.harden(model, result, eps=0.4, columns="links").to_dataframe()
    >>> gains[["column", "before", "after"]].round(2).values.tolist()
    [['links', 0.67, 1.0]]

    Raises:
        InputError: The run is not of this model, is unfinished or is of no table, or a column cannot change.
        ModelError: The model raised during a search. What was finished is kept.
    """
    run = open_run(path_of(given.run).absolute())
    columns_in(run.manifest)
    _check_radii(run, radii := parse_radii(given.eps, run.norms))
    named = list(dict.fromkeys(column_named(run.manifest, one) for one in listed(given.columns)))
    deadline = Deadline.after(None if given.time_limit is None else parse_duration(given.time_limit))

    with long_lived():
        from advfrontier.tasks.hardening import harden_run

    with requesting(given, data=None, eps=None, time_limit=None, reviewed=True, extendable=False) as request:
        groups = harden_run(request, run, named or given.top, given.together, radii, deadline)
    return Hardening.stored_in(run, radii, groups)
