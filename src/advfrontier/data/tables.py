"""CSV, Parquet and DataFrames as samples. A column of text becomes one feature for each of its categories.

CleverCSV finds the delimiter. The standard library's reader splits the rows, since it keeps each one's line
and width. What is left is for files as people save them: a title above the header, margins, decimal commas.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.data.schema import Schema
from advfrontier.data.streams import check_whole_size
from advfrontier.errors import InputError, needed, refusing, unknown_choice
from advfrontier.files import read_text
from advfrontier.runs.manifest import Columns, label_texts

MAX_CELLS = 200_000_000
MAX_CATEGORIES = 1000

_FIRST_ROWS = 200
"""So many rows decide the margins and the header."""
_SNIFFED_CHARACTERS = 4096
"""The detector's time can grow as the cube of a cell's length."""
_USUAL_LABELS = ("label", "labels", "y", "class", "target")
_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMERAL = re.compile(r"[-+\N{MINUS SIGN}]?(?=[.,]?\d)[\d.,'\s]+(?:e[-+]?\d+)?%?|true|false", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}

Table = dict[str, NDArray[Any]]
"""Columns by name: float64, or text."""
Row = tuple[int, list[str]]
"""The number of a line, and its cells."""


class TextTable(NamedTuple):
    columns: dict[str, Sequence[str]]
    """By the names in the header, or else by position from 0."""
    lines: list[int]
    """Where each row is in the file."""
    delimiter: str
    has_header: bool


def csv_rows(text: str, delimiter: str, **dialect: Any) -> Iterator[Row]:
    """Those that are not blank."""
    # io.StringIO would copy the text at four bytes to a character.
    lines = (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n|\Z)", text))
    reader = csv.reader(lines, delimiter=delimiter, **dialect)
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def read_csv(path: Path, expected: Sequence[str]) -> TextTable:
    """`expected` are names that show the first row to be a header."""
    import clevercsv  # slow to import

    with refusing(f"{path} is not a readable table", "Save it as CSV in UTF-8, with fewer rows if need be."):
        text = read_text(path)
        start = re.sub(r"(?m)^# [^\r\n]*", "", text[: 1 << 20]).lstrip("\r\n")[:_SNIFFED_CHARACTERS]
        if (dialect := clevercsv.Detector().detect(start, delimiters=list("\t;,|"))) is None:
            raise InputError(f"{path} fits several delimiters. Put its texts in quotation marks.")
        delimiter = dialect.delimiter or "\t"  # a single column has none
        _check_size(text.count(delimiter) + max(text.count("\n"), text.count("\r")))
        found = csv_rows(text, delimiter, skipinitialspace=True)
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in found]
    rows = _without_margins(_without_comments(rows), path)
    first, body = rows[0][1], [row for _, row in rows[1:_FIRST_ROWS]]
    has_header = _is_header(first, body, expected)
    names = first if has_header else list(map(str, range(len(first))))
    rows = [(line, row) for line, row in rows if not has_header or row != first]
    if not rows:
        raise InputError(f"{path} has a header, but no rows. Give a table with samples.")
    _check_names(names, path)
    columns = zip(names, zip(*(row for _, row in rows), strict=True), strict=True)
    return TextTable(dict(columns), [line for line, _ in rows], delimiter, has_header)


def _without_comments(rows: list[Row]) -> list[Row]:
    """Keeps the header that NumPy writes as a comment, just above the first row of numbers."""
    kept = [row for row in rows if not row[1][0].startswith("# ")]
    if kept and (start := rows.index(kept[0])):
        (line, above), (_, first) = rows[start - 1 : start + 1]
        if len(above) == len(first) > 1 and all(map(_NUMERAL.fullmatch, first)):
            return [(line, [above[0].removeprefix("# "), *above[1:]]), *kept]
    return kept


def _without_margins(rows: list[Row], path: Path) -> list[Row]:
    """Drops titles above the table, and empty columns beside it."""
    if not rows:
        raise InputError(f"{path} is empty. Give a table with samples.")
    filled = [sum(map(bool, row)) for _, row in rows]
    usual = Counter(filled).most_common(1)[0][0]
    rows = rows[next(k for k, count in enumerate(filled) if count > usual / 2) :]
    used = sorted({k for _, row in rows[:_FIRST_ROWS] for k, cell in enumerate(row) if cell})
    start, stop = used[0], used[-1] + 1
    for line, row in rows:
        if len(row) < stop or any(row[stop:]) or any(row[:start]):
            count = sum(map(bool, row))
            raise InputError(f"Line {line} of {path} has {count} values, but most have {usual}. Mend it.")
    return [(line, row[start:stop]) for line, row in rows]


def _is_header(first: list[str], body: list[list[str]], expected: Sequence[str]) -> bool:
    """It is one if it has an expected name or words above numbers, or only counts its columns."""
    positions = list(map(str, range(len(first))))
    if len(first) > 2 and first in (positions, ["", *positions[:-1]]):
        return True
    words = {k: cell for k, cell in enumerate(first) if not _NUMERAL.fullmatch(cell)}
    return any(word in expected for word in words.values()) or any(
        word.lower() not in _MISSING and 2 * _count_numerals(row[k] for row in body) > len(body)
        for k, word in words.items()
    )


def _count_numerals(cells: Iterable[str]) -> int:
    return sum(map(bool, map(_NUMERAL.fullmatch, cells)))


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells[:: max(1, len(cells) // 500)] if cell.lower() not in _MISSING]
    return 2 * _count_numerals(filled) >= len(filled)


def _decimal_mark(numerals: Iterable[str], delimiter: str, path: Path) -> str:
    """The mark that the numbers show. `1,234` alone shows nothing."""
    certain, unclear = dict[str, str](), dict[str, str]()
    for cell in numerals:
        if (place := max(cell.rfind("."), cell.rfind(","))) < 0:
            continue
        mark = cell[place]
        if not _GROUPED[mark].fullmatch(cell):
            certain.setdefault(mark, cell)
        elif cell.count(mark) > 1:
            certain.setdefault(_OTHER_MARK[mark], cell)
        elif mark == "," or delimiter == ";":
            unclear.setdefault(mark, cell)
    if len(certain) > 1:
        raise InputError(f"{path} has both {certain['.']} and {certain[',']}. Use one decimal mark.")
    if unclear and not certain:
        fix = "Give --decimal . or --decimal ,"
        raise InputError(f"In {path}, {unclear[min(unclear)]} could be a fraction or thousands. {fix}")
    return next(iter(certain), ".")


def value_of(cell: str, mark: str) -> float:
    """Raises `ValueError` unless the cell is a number with this decimal mark."""
    if cell.lower() in ("true", "false"):
        return float(cell.lower() == "true")
    plain = re.sub(r"['\s](?=\d{3})", "", cell.replace("\N{MINUS SIGN}", "-")).removesuffix("%").strip()
    other = _OTHER_MARK[mark]
    is_grouped_wrongly = other in plain and not _GROUPED[other].fullmatch(plain.partition(mark)[0])
    if is_grouped_wrongly or other in plain.partition(mark)[2] or not _NUMERAL.fullmatch(cell):
        raise ValueError(cell)
    return float(plain.replace(other, "").replace(mark, ".") + ("e-2" if cell.endswith("%") else ""))


def read_table(path: Path, options: Options, schema: Schema) -> Table:
    drop = [*schema.drop, *options.drop]
    if path.suffix.lower() in (".parquet", ".pq"):
        return table_of(_parquet_columns(path, drop), schema)
    label = schema.label if options.label is None else str(options.label)
    expected = [*filter(None, [label]), *_USUAL_LABELS[:2], *schema.names[:1]]
    found, lines, delimiter, has_header = read_csv(path, expected)
    if schema.names and len(schema.names) != len(found):
        named = len(schema.names)
        raise InputError(f"The schema names {named} columns, but {path} has {len(found)}. Name each.")
    if has_header and schema.names and schema.names != tuple(found):
        raise InputError(f"{path} has a header, which differs from the schema's names. Drop those names.")
    columns = dict(zip(schema.names or found, found.values(), strict=True))
    unused = _resolved(drop, list(columns))
    undeclared = (name for name in columns if name not in unused and not schema.rule_for(name).categories)
    numeric = {name: columns[name] for name in undeclared if _is_numeric(columns[name])}
    if options.decimal not in (None, ".", ","):
        raise unknown_choice("decimal mark", options.decimal, ".,")
    distinct = dict.fromkeys(cell for cells in numeric.values() for cell in cells)
    mark = options.decimal or _decimal_mark(filter(_NUMERAL.fullmatch, distinct), delimiter, path)
    values = {}
    for cell in distinct:
        try:
            values[cell] = value_of(cell, mark)
        except ValueError:
            name = next(name for name, cells in numeric.items() if cell in cells)
            place = f"Line {lines[columns[name].index(cell)]} of {path} has {cell!r} in the column {name}"
            raise InputError(f"{place}, which holds numbers. Fill it in, or remove the row.") from None
    numbers = {name: np.array([values[cell] for cell in cells]) for name, cells in numeric.items()}
    return {name: numbers[name] if name in numbers else np.array(columns[name], object) for name in columns}


def table_of(frame: Any, schema: Schema) -> Table:
    """From a DataFrame, or columns by name."""
    _check_names(map(str, frame), "The table")

    def column(name: str, values: NDArray[Any]) -> NDArray[Any]:
        is_numeric = values.dtype.kind in "biuf" or all(isinstance(value, Number) for value in values)
        if is_numeric and not schema.rule_for(name).categories:
            return values.astype(float)
        return np.array(label_texts(values), object)

    return {str(name): column(str(name), np.asarray(frame[name])) for name in frame}


def _parquet_columns(path: Path, drop: Sequence[object]) -> Table:
    parquet = needed("pyarrow.parquet", "A Parquet file", "pyarrow")
    cause = f"{path} is not a complete Parquet file"
    with refusing(cause, "Copy or save it again."), parquet.ParquetFile(path) as file:
        metadata = file.metadata  # that of a column is left alone: pyarrow aborts if it is damaged
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        rows = sum(group.num_rows for group in groups)
        _check_size(rows * metadata.num_columns)
        check_whole_size(sum(group.total_byte_size for group in groups), f"{path}, unpacked,")
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
        nested = {column.name for column in file.schema_arrow if column.type.num_fields}
        if kept := nested - set(_resolved(drop, names)):
            raise InputError(f"The column {min(kept)} of {path} holds lists. Split it, or give it to --drop.")
        table = file.read([name for name in names if name not in nested])
        return {name: np.zeros(rows) if name in nested else table[name].to_numpy() for name in names}


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"The table has {cells:,} values, over the limit of {MAX_CELLS:,}. Save fewer rows.")


def _check_names(names: Iterable[str], source: object) -> None:
    if twice := [name for name, uses in Counter(names).items() if uses > 1]:
        raise InputError(f"{source} has two columns called {twice[0]!r}. Rename one.")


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
    kept = {name: cells for name, cells in table.items() if name not in unused}
    categories = {name: _categories(name, kept[name], schema) for name in kept if kept[name].dtype == object}
    columns = Columns(names=tuple(kept), categories=categories)
    _check_size(len(columns.features) * len(next(iter(table.values()), ())))
    if not kept:
        raise InputError("The table has no column left for features. Check its delimiter and --drop.")
    parts = [
        cells[:, None] == np.array(categories[name], object) if name in categories else cells[:, None]
        for name, cells in kept.items()
    ]
    return np.hstack(parts, dtype=float), columns


def _categories(name: str, cells: NDArray[Any], schema: Schema) -> tuple[str, ...]:
    present = set(cells)
    if declared := schema.rule_for(name).categories:
        if (other := min(present - set(declared), default=None)) is not None:
            raise InputError(f"The column {name} has {other!r}, which is not among its categories. Add it.")
        return declared
    if len(present) > MAX_CATEGORIES:
        raise InputError(f"The column {name} has {len(present):,} different texts. Leave it out with --drop.")
    spellings: dict[str, str] = {}
    for text in sorted(present):
        if (other := spellings.setdefault(normalize("NFKC", text).casefold().rstrip("."), text)) != text:
            fix = "Spell them alike, or list both among its categories in a schema."
            raise InputError(f"The column {name} has both {other!a} and {text!a}. {fix}")
    return tuple(sorted(present))
