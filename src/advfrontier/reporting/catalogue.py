"""Every attack, defence and strategy by name, and how to run it, for `list` and docs/catalogue.md."""

import csv
from collections.abc import Sequence
from enum import StrEnum
from importlib.resources import files
from typing import NamedTuple

from advfrontier.config.strategies import FAMILIES, NAMES, STRATEGIES, solver_name
from advfrontier.reporting.table import Rows, Table, columns


class How(StrEnum):
    NATIVE = "native"
    ART = "art"
    ABSENT = "absent"


class CatalogueItem(NamedTuple):
    name: str
    how: How
    use: str = ""
    """What follows `advfrontier`, or a key of the audit. Empty if it is absent."""
    note: str = ""
    """Why, if it is absent."""


def _read() -> dict[str, list[CatalogueItem]]:
    _, *lines = files(__package__).joinpath("catalogue.tsv").read_text("utf-8").splitlines()
    groups: dict[str, list[CatalogueItem]] = {}
    for group, name, how, *texts in csv.reader(lines, delimiter="\t"):
        groups.setdefault(group, []).append(CatalogueItem(name, How(how), *texts))
    return groups


CATALOGUE = _read()


def listing(numbers: Sequence[int]) -> Table:
    rows: Rows = [[k, solver_name(k), NAMES.get(k, ""), *STRATEGIES[k]] for k in numbers]
    return Table("strategies", "", columns("number:d", "solver", "name", *FAMILIES), rows)
