"""Tables as samples. A column of text becomes one feature for each of its categories."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.data.schema import Schema
from advfrontier.data.spool import check_whole_size
from advfrontier.errors import InputError, needed, refusing, unknown_choice
from advfrontier.files import decoded, read_bytes
from advfrontier.runs.manifest import Columns, label_texts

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


MAX_TEXT_BYTES = 512 << 20
MAX_CELLS = 200_000_000
_DELIMITERS = "\t;,|"
_LOOKED_AT = 200


@dataclass(frozen=True)
class Sheet:
    names: list[str]
    """From the header, or else the positions from 0."""
    columns: list[Sequence[str]]
    lines: list[int]
    """Where each row is in the file."""
    delimiter: str
    has_header: bool


def read_sheet(path: Path, expected: Sequence[str] = ()) -> Sheet:
    """`expected` are names that show the first row to be a header."""
    with refusing(f"{path} is not a readable table", "Save it as CSV in UTF-8."):
        text = read_text(path)
        delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(text, candidate))
        check_table_size(text.count(delimiter) + max(text.count("\n"), text.count("\r")))
        reader = csv.reader(lines_of(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    rows = _without_margins(_without_comments(rows), path)
    first, body = rows[0][1], [row for _, row in rows[1:_LOOKED_AT]]
    has_header = any(name in first for name in expected if not is_numeral(name)) or _is_header(first, body)
    names = first if has_header else list(map(str, range(len(first))))
    rows = [(line, row) for line, row in rows if not has_header or row != first]
    if not rows:
        raise InputError(f"{path} has a header, but no rows. Give a table with samples.")
    if twice := [name for name, uses in Counter(names).items() if uses > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    columns: list[Sequence[str]] = list(zip(*(row for _, row in rows), strict=True))
    return Sheet(names, columns, [line for line, _ in rows], delimiter, has_header)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB. Save fewer rows.")
    return decoded(read_bytes(path, MAX_TEXT_BYTES))


def lines_of(text: str) -> Iterator[str]:
    """With their ends. `io.StringIO` would copy the text at four bytes to a character."""
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n|\Z)", text) if line[0])


def check_table_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"The table has {cells:,} values, over the limit of {MAX_CELLS:,}. Save fewer rows.")


def _regularity(text: str, delimiter: str) -> tuple[bool, float]:
    """The first delimiter that gives nearly all rows one width wins, so decimal commas lose to semicolons."""
    rows = islice(filter(None, csv.reader(lines_of(text[: 1 << 22]), delimiter=delimiter)), _LOOKED_AT)
    try:
        widths = Counter(map(len, rows))
    except csv.Error:  # by the wrong delimiter, a long row is one cell past the library's limit
        return False, 0
    width, uses = widths.most_common(1)[0] if widths else (0, 0)
    return width > 1, min(uses / max(widths.total(), 1), 0.6)


def _without_comments(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """NumPy writes the header as a comment just above the first row."""
    kept = [k for k, (_, row) in enumerate(rows) if not row[0].startswith("# ")]
    if kept and kept[0] and len((above := rows[kept[0] - 1])[1]) == len(rows[kept[0]][1]) > 1:
        is_all_numbers = all(map(is_numeral, rows[kept[0]][1]))
        header = [(above[0], [above[1][0][2:], *above[1][1:]])] * is_all_numbers
        return header + [rows[k] for k in kept]
    return [rows[k] for k in kept]


def _without_margins(rows: list[tuple[int, list[str]]], path: Path) -> list[tuple[int, list[str]]]:
    """Drops titles above the table, and empty columns beside it."""
    if not rows:
        raise InputError(f"{path} is empty. Give a table with samples.")
    filled = [sum(map(bool, row)) for _, row in rows]
    usual = Counter(filled).most_common(1)[0][0]
    rows = rows[next(k for k, count in enumerate(filled) if count > usual / 2) :]
    used = sorted({k for _, row in rows[:_LOOKED_AT] for k, cell in enumerate(row) if cell})
    start, stop = used[0], used[-1] + 1
    for line, row in rows:
        if len(row) < stop or any(row[stop:]) or any(row[:start]):
            raise InputError(
                f"Line {line} of {path} has {sum(map(bool, row))} values, but most have {usual}. Mend or "
                "remove it."
            )
    return [(line, row[start:stop]) for line, row in rows]


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    """It is one if it has words above numbers, or only numbers its columns."""
    if len(first) > 2 and first in (
        list(map(str, range(len(first)))),
        ["", *map(str, range(len(first) - 1))],
    ):
        return True
    return any(
        not is_numeral(cell)
        and not is_missing(cell)
        and sum(is_numeral(row[k]) for row in body) > len(body) / 2
        for k, cell in enumerate(first)
    )


MAX_CATEGORIES = 1000
_USUAL_LABELS = ("label", "labels", "y", "class", "target")

Table = dict[str, NDArray[Any]]
"""Columns by name: float64, or text."""


def read_table(path: Path, options: Options, schema: Schema) -> Table:
    if path.suffix.lower() in (".parquet", ".pq"):
        return table_of(_parquet_columns(path, [*schema.drop, *options.drop]), schema)
    label = schema.label if options.label is None else str(options.label)
    sheet = read_sheet(path, [*filter(None, [label]), *_USUAL_LABELS[:2], *schema.names[:1]])
    if schema.names and len(schema.names) != len(sheet.names):
        raise InputError(
            f"The schema names {len(schema.names)} columns, but {path} has {len(sheet.names)}. Name each."
        )
    if sheet.has_header and schema.names and list(schema.names) != sheet.names:
        raise InputError(f"{path} has a header, which differs from the schema's names. Drop those names.")
    columns = dict(zip(schema.names or sheet.names, sheet.columns, strict=True))
    unused = _resolved([*schema.drop, *options.drop], list(columns))
    numeric = {
        name: cells
        for name, cells in columns.items()
        if name not in unused and not schema.rule_for(name).categories and _is_numeric(cells)
    }
    if options.decimal not in (None, ".", ","):
        raise unknown_choice("decimal mark", options.decimal, ".,")
    numerals = filter(is_numeral, dict.fromkeys(cell for cells in numeric.values() for cell in cells))
    mark = options.decimal or decimal_mark(numerals, sheet.delimiter, path)

    def numbers(name: str) -> NDArray[Any]:
        values = {}
        for cell in dict.fromkeys(columns[name]):
            try:
                values[cell] = value_of(cell if is_numeral(cell) else "", mark)
            except ValueError:
                raise InputError(
                    f"Line {sheet.lines[columns[name].index(cell)]} of {path} has {cell!r} in the column "
                    f"{name}, which holds numbers. Fill it in, or remove the row."
                ) from None
        return np.array([values[cell] for cell in columns[name]])

    return {
        name: numbers(name) if name in numeric else np.array(cells, object) for name, cells in columns.items()
    }


def table_of(frame: Any, schema: Schema) -> Table:
    """From a DataFrame, or columns by name."""
    if len(set(map(str, frame))) < len(list(frame)):
        raise InputError("The table has two columns of one name. Rename one.")

    def column(name: str, values: NDArray[Any]) -> NDArray[Any]:
        is_numeric = values.dtype.kind in "biuf" or all(isinstance(value, Number) for value in values)
        if is_numeric and not schema.rule_for(name).categories:
            return values.astype(float)
        return np.array(label_texts(values), object)

    return {str(name): column(str(name), np.asarray(frame[name])) for name in frame}


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells[:: max(1, len(cells) // 500)] if not is_missing(cell)]
    return 2 * sum(map(is_numeral, filled)) >= len(filled)


def _parquet_columns(path: Path, drop: Sequence[object]) -> Table:
    parquet = needed("pyarrow.parquet", "A Parquet file", "pyarrow")
    with (
        refusing(f"{path} is not a complete Parquet file", "Copy or save it again."),
        parquet.ParquetFile(path) as file,
    ):
        metadata = file.metadata  # that of a column is left alone: pyarrow aborts if it is damaged
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        rows = sum(group.num_rows for group in groups)
        check_table_size(rows * metadata.num_columns)
        check_whole_size(sum(group.total_byte_size for group in groups), f"{path}, unpacked,")
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
        nested = {column.name for column in file.schema_arrow if column.type.num_fields}
        if kept := nested - set(_resolved(drop, names)):
            raise InputError(f"The column {min(kept)} of {path} holds lists. Split it, or give it to --drop.")
        table = file.read([name for name in names if name not in nested])
        return {name: np.zeros(rows) if name in nested else table[name].to_numpy() for name in names}


def _resolved(wanted: Sequence[object], names: list[str]) -> list[str]:
    """A column is known by its name, or by its position from 0 or from the end."""

    def one(text: str) -> str:
        alike = [name for name in names if name.lower() == text.strip().lower()]
        if text in names or len(alike) == 1:
            return text if text in names else alike[0]
        if text.lstrip("-").isdigit() and -len(names) <= int(text) < len(names):
            return names[int(text)]
        raise unknown_choice("column", text, names[:60])

    return [one(str(name)) for name in wanted]


def label_column(table: Table, options: Options, schema: Schema) -> str | None:
    given = schema.label if options.label is None else options.label
    usual = [name for name in table if name.lower() in _USUAL_LABELS]
    return _resolved([given], list(table))[0] if given is not None else usual[0] if len(usual) == 1 else None


def features_of(table: Table, leave_out: Sequence[object], schema: Schema) -> tuple[NDArray[Any], Columns]:
    unused = _resolved(leave_out, list(table))
    kept: Mapping[str, NDArray[Any]] = {name: cells for name, cells in table.items() if name not in unused}
    categories = {
        name: _categories(name, cells, schema) for name, cells in kept.items() if cells.dtype == object
    }
    columns = Columns(names=tuple(kept), categories=categories)
    check_table_size(len(columns.features) * len(next(iter(table.values()), ())))
    if not kept:
        raise InputError(
            "The table has no column left for features. Check its delimiter, and what is dropped."
        )
    parts = [
        cells[:, None] == np.array(categories[name], object) if name in categories else cells[:, None]
        for name, cells in kept.items()
    ]
    return np.hstack(parts, dtype=float), columns


def _categories(name: str, cells: NDArray[Any], schema: Schema) -> tuple[str, ...]:
    present, declared = set(cells), schema.rule_for(name).categories
    if declared and (strange := present - set(declared)):
        raise InputError(
            f"The column {name} has {min(strange)!r}, which is not among its categories. Add it."
        )
    if not declared and len(present) > MAX_CATEGORIES:
        raise InputError(f"The column {name} has {len(present):,} different texts. Leave it out with --drop.")
    spellings: dict[str, str] = {}
    for text in [] if declared else sorted(present):
        if (other := spellings.setdefault(normalize("NFKC", text).casefold().rstrip("."), text)) != text:
            raise InputError(
                f"The column {name} has both {other!a} and {text!a}. Spell them alike, or list both among "
                "its categories in a schema."
            )
    return declared or tuple(sorted(present))
