"""advfrontier list"""

from typing import Annotated

import typer

from advfrontier.cli.output import Format, Json, Style, conclude
from advfrontier.errors import InputError
from advfrontier.reporting.catalogue import CATALOGUE, How
from advfrontier.reporting.table import Column, Table

_COLUMNS = [Column(heading) for heading in ("name", "how", "use", "note")]


def list_catalogue(
    word: Annotated[str, typer.Argument(help="Show only the entries that mention this.")] = "",
    how: Annotated[How | None, typer.Option(case_sensitive=False, help="Show only those.")] = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
) -> None:
    """List every attack and defence as native, through ART, or absent with the reason."""
    tables, entries = [], []
    for group, items in CATALOGUE.items():
        chosen = [
            item
            for item in items
            if how in (None, item.how) and word.casefold() in " ".join((group, *item)).casefold()
        ]
        tables += [Table(group, group, _COLUMNS, chosen)] * bool(chosen)
        entries += [{"group": group, **item._asdict()} for item in chosen]
    if not entries:
        raise InputError(f"No such entry mentions {word!r:.60}. Leave the word out to see them all.")
    document = {"format": "advfrontier-catalogue", "version": 1, "entries": entries}
    conclude(Style.JSON if as_json else style, tables, document)
