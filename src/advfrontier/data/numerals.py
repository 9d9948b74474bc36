"""Numbers as spreadsheets write them."""

import re
from collections.abc import Iterable

from advfrontier.errors import InputError

_NUMERAL = re.compile(r"[-+\N{MINUS SIGN}]?(?=[.,]?\d)[\d.,'\s]+(?:e[-+]?\d+)?%?|true|false", re.IGNORECASE)
_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
_OTHER = {".": ",", ",": "."}


def is_numeral(cell: str) -> bool:
    return _NUMERAL.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def decimal_mark(cells: Iterable[str], delimiter: str, source: object) -> str:
    """The mark that the cells show. `1,234` alone shows nothing."""
    proofs: dict[str, str] = {}
    doubtful: dict[str, str] = {}
    for cell in cells:
        if (place := max(cell.rfind("."), cell.rfind(","))) < 0:
            continue
        mark = cell[place]
        if not _GROUPED[mark].fullmatch(cell):
            proofs.setdefault(mark, cell)
        elif cell.count(mark) > 1:
            proofs.setdefault(_OTHER[mark], cell)
        else:
            doubtful.setdefault(mark, cell)
    if len(proofs) > 1:
        raise InputError(
            f"{source} has both {proofs['.']} and {proofs[',']}. Use one decimal mark throughout."
        )
    if not proofs and (cell := doubtful.get(",") or (doubtful.get(".", "") if delimiter == ";" else "")):
        raise InputError(
            f"In {source}, {cell} could be a fraction or thousands. Give --decimal . or --decimal ,"
        )
    return next(iter(proofs), ".")


def value_of(cell: str, mark: str) -> float:
    """Raises `ValueError` unless the cell is a number with this decimal mark."""
    if cell.lower() in ("true", "false"):
        return float(cell.lower() == "true")
    plain = re.sub(r"['\s](?=\d{3})", "", cell.replace("\N{MINUS SIGN}", "-")).removesuffix("%").strip()
    whole, point, fraction = plain.partition(mark)
    if _OTHER[mark] in plain and not _GROUPED[_OTHER[mark]].fullmatch(whole):
        raise ValueError(cell)
    return float(whole.replace(_OTHER[mark], "") + "." * bool(point) + fraction + "e-2" * cell.endswith("%"))
