"""A table's columns as features and labels. A column of text becomes one feature for each category."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse
from numbers import Number
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.problem import Options
from advfrontier.data import cells
from advfrontier.data.categories import Fitted, number_in, with_trained_categories
from advfrontier.data.row_names import id_columns, index_columns
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.data.table_files import UNNAMED, USUAL_LABELS, Table, check_size, read_table, resolved
from advfrontier.errors import InputError, refusing
from advfrontier.runs.columns import Columns
from advfrontier.runs.manifest import label_texts

MAX_CATEGORIES = 1000
DATES, DISTINCT = "holds dates or times", "has another text in nearly every row"
FEW = 25
"""A column of numbers or of amounts with more distinct values than this is not one of categories."""
_SAMPLED = 200
_CODE = re.compile(r"-?\d+|true|false", re.IGNORECASE)
_OPEN_RANGE = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|(-|to) ?\d+|(or )?more|plus)", re.IGNORECASE)
_AMOUNT = re.compile(r"(\W{1,2}|[A-Z]{3} )?(?:\d[\d,]*(?:\.\d+)?|\d[\d.]*,\d+) ?([^\d_]{0,12})")
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?)"
)
_DAY = re.compile(
    r"\b(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d)(?![\d.-])"
    rf"|\b{_MONTH}\.? \d\d?,? \d{{4}}|\b\d\d?[-. ]+{_MONTH}[-., ]+\d\d",
    re.IGNORECASE,
)
"""A whole date, which nothing else looks like."""
_DATE_OR_TIME = re.compile(
    rf"{_DAY.pattern}|\b\d\d(-\d\d-|\.\d\d\.)\d\d(?![\d.-])|^(19|20)\d\d-(0\d|1[0-2])$"
    rf"|^\d\d?:\d\d\b|\b\d\d:\d\d:\d\d\b|\b{_MONTH}[-., ]+\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Texts:
    """A column as its distinct texts, of which "" is a missing value, and each row's place among them."""

    texts: list[str]
    codes: NDArray[np.intp]

    def expanded(self) -> NDArray[Any]:
        return np.array(self.texts, object)[self.codes]

    def first_row(self, text: str) -> int:
        return int(np.argmax(self.codes == self.texts.index(text)))

    @property
    def are_few(self) -> bool:
        """Whether there are few texts, which repeat."""
        return len(self.texts) <= min(FEW, len(self.codes) / 2)

    def sample(self) -> list[str]:
        return self.texts[:: len(self.texts) // _SAMPLED + 1]


Column = NDArray[np.float64] | Texts


def label_column(table: Table, options: Options, schema: Schema) -> str | None:
    given = schema.label if options.label is None else options.label
    usual = [name for name in table.columns if name.strip().lower() in USUAL_LABELS]
    return resolved([given], table.columns)[0] if given is not None else usual[0] if len(usual) == 1 else None


def labels_in(table: Table, name: str, required: bool = True) -> NDArray[Any]:
    """Numbers or names, as they are written."""
    column = _column(table, name)
    labels = column.expanded() if isinstance(column, Texts) else column
    if required and (blank := labels == "" if isinstance(column, Texts) else np.isnan(labels)).any():
        place = table.place(int(blank.argmax()))
        raise InputError(f"{place} has no label in the column {name}. Fill it in, or remove the row.")
    return labels


def labels_of_file(
    table: Table, named: Callable[[], str | None], total: int | None
) -> tuple[NDArray[Any], str | None]:
    """In a file of one column, only the number of samples may show whether the first line is a header.

    With the labels comes a fact, if that number decided.
    """
    index = index_columns(table, Schema())
    names = [name for name in table.columns if name not in index]
    others = [name for name in names if name not in id_columns(table, names)]
    name = names[0] if len(names) == 1 else named() or (others[0] if len(others) == 1 else None)
    if name is None:
        raise InputError(f"{table.source} has the columns {', '.join(names)}. Name the labels' with --label.")
    labels = labels_in(table, name)
    if len(table.columns) > 1 or table.lines is None or total is None:
        return labels, None
    fact = f"The first line of {table.source} was taken for a {{}}, which gives each sample one label."
    are_words = labels.dtype == object and not cells.are_mostly_numerals(labels[:_SAMPLED])
    may_be_header = labels[0] in (0, "0") or (are_words and labels[0] not in labels[1:])
    if name == "0" and len(labels) == total + 1 and may_be_header:  # pandas calls a Series 0
        return labels[1:], fact.format("header")
    if name != "0" and len(labels) == total - 1 and are_words and name.lower() not in ("label", "labels"):
        return np.array([name, *labels], object), fact.format("label")
    return labels, None


def listing_in(
    path: Path, label: str | int | None, suffixes: Collection[str]
) -> tuple[list[str], NDArray[Any], Table]:
    """The names of files with these suffixes, their labels as text, and the table that lists them."""
    table = read_table(path, options := Options(label=label), Schema())
    index = index_columns(table, Schema())
    firsts = {name: Path(str(values[0]).strip()) for name, values in table.columns.items()}
    files = next((name for name, first in firsts.items() if first.suffix.lower() in suffixes), None)
    others = [name for name in table.columns if name != files and name not in index]
    named = label_column(table, options, Schema()) or next(iter(cells.matched(others, ["label"])), None)
    if files is None or not (named or len(others) == 1):
        fix = "It needs one of file names, and one called label or named by --label."
        raise InputError(f"{path} has the columns {', '.join(table.columns)}. {fix}")
    labels = np.array(label_texts(labels_in(table, named or others[0])), object)
    return [str(name).strip() for name in table.columns[files]], labels, table


def width_of(table: Table, schema: Schema, name: str) -> int:
    """The number of features that a column gives, if the model adds no category."""
    if declared := schema.rule_for(name).categories:
        return len(declared)
    column = texts_in(table, name, schema)
    return 1 if column is None else len(column.texts)


def texts_in(table: Table, name: str, schema: Schema) -> Texts | None:
    """None if the column holds numbers."""
    column = _column(table, name)
    return column if isinstance(column, Texts) and not _holds_numbers(table, name, column, schema) else None


def features_of(
    table: Table, names: Sequence[str], schema: Schema, fitted: Fitted
) -> tuple[NDArray[Any], Columns]:
    if not names:
        raise InputError("The table has no column left for features. Check its delimiter and --drop.")
    unnamed = set(filter(UNNAMED.fullmatch, names)) - {*schema.columns, *fitted.names}
    if table.lines is not None and unnamed:
        place = list(table.columns).index(min(unnamed))
        fix = "Give the header a cell for each column; that above row names may be empty."
        raise InputError(f"Column {place} of {table.source}, counted from 0, has values but no name. {fix}")
    found = values_of(table, names, schema, fitted)
    if (trained := fitted.categories) is not None:
        seen = {
            name: np.array(one.texts, object) if isinstance(one, Texts) else one
            for name, one in found.items()
        }
        schema = with_trained_categories(seen, schema, trained, MAX_CATEGORIES)
        codes = [name for name in names if seen[name].dtype != object and schema.rule_for(name).categories]
        found |= values_of(table, codes, schema)
    texts = {name: column for name, column in found.items() if isinstance(column, Texts)}
    categories = {name: _categories(table, name, texts[name], schema.rule_for(name)) for name in texts}
    for name, listed in categories.items():
        is_taken_whole = fitted.categories and (fitted.names or fitted.width == len(names))
        if is_taken_whole and schema.rule_for(name).may_blank and "" not in listed:
            categories[name] = (*listed, "")
    columns = Columns(
        names=tuple(names),
        categories=categories,
        numbered=tuple(name for name in texts if _is_numbered(table, name, categories[name])),
        typed=tuple(name for name in names if name in table.categorical),
        integers=tuple(name for name in names if name not in texts and _is_of_integers(table, name)),
        booleans=tuple(name for name in names if name not in texts and _is_boolean(table.columns[name])),
    )
    rows = len(table.columns[names[0]])
    check_size(len(columns.features) * rows)
    x = np.zeros((rows, len(columns.features)), order="F")
    for name, column in found.items():
        start = columns.positions(name)[0]
        if isinstance(column, Texts):
            places = {category: start + k for k, category in enumerate(categories[name])}
            own = _among(column.texts, places)
            x[np.arange(rows), np.array([places[own[text]] for text in column.texts], int)[column.codes]] = 1
        else:
            x[:, start] = column
    return x, columns


def _among(texts: list[str], categories: Collection[str]) -> dict[str, str]:
    """A word such as NA is the missing category, unless it is a category itself."""
    missing = dict.fromkeys(filter(cells.is_missing, texts), "") if "" in categories else {}
    return missing | cells.matched(texts, categories)


def _is_numbered(table: Table, name: str, categories: Sequence[str]) -> bool:
    filled = [text for text in categories if text]
    is_typed_text = table.lines is None and any(
        isinstance(one, str) for one in table.columns[name][:_SAMPLED]
    )
    return not is_typed_text and label_texts(map(number_in, filled)) == filled and "None" not in filled


def _is_of_integers(table: Table, name: str) -> bool:
    values = table.columns[name]
    is_untyped = table.cells_at is not None and values.dtype.kind == "f"
    return values.dtype.kind in "iu" or (is_untyped and bool(np.all(values == values.round())))


def _is_boolean(values: NDArray[Any]) -> bool:
    """Of a column that was read as numbers."""
    if values.dtype != object:
        return values.dtype.kind == "b"
    filled = filterfalse(cells.is_missing, map(str, values))
    words = (text.strip().lower() in ("true", "false") for text in filled)
    return next(words, False) and all(words)


def values_of(
    table: Table, names: Sequence[str], schema: Schema, fitted: Fitted | None = None
) -> dict[str, Column]:
    """Each column as numbers, or as the texts of its categories."""
    found = {name: _column(table, name, bool(schema.rule_for(name).categories)) for name in names}
    numerals = {
        name: column
        for name, column in found.items()
        if isinstance(column, Texts) and _holds_numbers(table, name, column, schema)
    }
    if table.lines is None:  # the source has types, and gave these numbers as text
        for name in _codes_among(table, numerals, found, schema, fitted or Fitted()):
            del numerals[name]
    mark = table.mark or _decimal_mark(table, numerals.values())
    found |= {name: _numbers(table, name, column, mark) for name, column in numerals.items()}
    for name, column in found.items():
        if isinstance(column, Texts):
            continue
        if table.lines is not None and np.isinf(column).any():
            raise _not_a_number(table, name, int(np.isinf(column).argmax()), "no finite value")
        if np.isnan(column).all() and not (name in schema.columns or (fitted and fitted.has(name))):
            fix = "Fill it in, or give it to --drop. If the model takes it, give it a rule in a schema."
            raise InputError(f"The column {name} of {table.source} is empty. {fix}")
    return found


def _codes_among(
    table: Table, numerals: dict[str, Texts], found: dict[str, Column], schema: Schema, fitted: Fitted
) -> list[str]:
    """The columns of digits that stand for categories. Taking a number for one would keep it from moving."""

    def is_open(name: str) -> bool:
        own, filled = (
            schema.columns.get(name, ColumnRule()),
            filterfalse(cells.is_missing, numerals[name].texts),
        )
        are_plain = all(_CODE.fullmatch(text) or cells.PLAIN["."].fullmatch(text) for text in filled)
        return are_plain and not (own.range or own.integer)

    digits = {name: numerals[name] for name in filter(is_open, numerals)}
    codes = [name for name in digits if name in table.categorical]
    if len(codes) == len(digits):
        return codes
    if fitted.categories and (fitted.names or fitted.width in (None, len(found))):
        return _codes_of_estimator(digits, found, codes, fitted)
    widths = {
        name: len(schema.rule_for(name).categories or one.texts) if isinstance(one, Texts) else 1
        for name, one in found.items()
    }
    codes += [name for name in digits if any(re.match(r"0\d", text) for text in digits[name].texts)]
    few = [name for name in digits if name not in codes and digits[name].are_few]
    for choice in ([], codes, codes + few, list(digits)):
        if fitted.width == sum(1 if n in numerals and n not in choice else widths[n] for n in found):
            return list(dict.fromkeys(choice))
    if few:
        raise InputError(
            f"The column {few[0]} of {table.source} holds digits as text, and the model does not show "
            "whether they are numbers or categories. Turn them into numbers, or list them in a schema."
        )
    return list(dict.fromkeys(codes))


def _codes_of_estimator(
    digits: dict[str, Texts], found: dict[str, Column], known: list[str], fitted: Fitted
) -> list[str]:
    """Its encoders and the names of its columns show them. A step written by hand has to be tried."""
    assert fitted.categories is not None
    firsts = [np.unique(one.codes, return_index=True)[1] for one in digits.values()]
    rows = np.unique(np.concatenate(firsts))[:MAX_CATEGORIES]
    texts = {
        name: np.array(one.texts, object)[one.codes[rows]] if isinstance(one, Texts) else one[rows]
        for name, one in found.items()
    }
    numbers = {name: np.array([number_in(cells.spelling(t)) for t in texts[name]], float) for name in digits}
    encoded = [name for name in digits if any(fitted.has(f"{name}_{text}") for text in digits[name].texts)]
    codes = {*known, *encoded, *fitted.categories(texts | numbers, True)}
    codes.update(fitted.needing_text(texts, {name: numbers[name] for name in digits if name not in codes}))
    return [name for name in digits if name in codes]


def _column(table: Table, name: str, as_texts: bool = False) -> Column:
    import pandas  # slow to import

    values = table.columns[name]
    if values.dtype.kind in "mM":  # NumPy counts a duration as a number
        values = pandas.Series(values).astype(object).to_numpy()
    if values.dtype.kind in "biuf" and not as_texts:
        return values.astype(float, copy=False)
    with refusing(f"The column {name} of {table.source} holds lists", "Split it, or give it to --drop."):
        codes, distinct = pandas.factorize(values)
    if not as_texts and all(isinstance(value, Number | np.bool_) for value in distinct):
        with refusing(f"The column {name} of {table.source} is not of real numbers", "Give it to --drop."):
            numbers: NDArray[np.float64] = np.array([*map(float, distinct), np.nan])[codes]
        return numbers
    is_text = pandas.api.types.infer_dtype(distinct) == "string"
    texts = [*(distinct if is_text else label_texts(distinct)), *([""] if (codes < 0).any() else [])]
    if table.lines is not None:  # a DataFrame's texts stay as its model saw them
        texts = [normalize("NFC", text.strip()) for text in texts]
    merged, kept = pandas.factorize(np.array(texts, object))
    return Texts(kept.tolist(), merged[codes])


def _holds_numbers(table: Table, name: str, column: Texts, schema: Schema) -> bool:
    """Otherwise it holds categories. A word among numbers is a fault, unless all are a few levels."""
    own = schema.columns.get(name, ColumnRule())
    if schema.rule_for(name).categories or own.range:
        return not schema.rule_for(name).categories
    if not cells.are_mostly_numerals(column.sample()):
        return False
    filled = list(filterfalse(cells.is_missing, column.sample()))
    words, repeats = list(filterfalse(cells.is_numeral, filled)), 2 * len(column.texts) <= len(column.codes)
    is_few = len(column.texts) <= FEW
    counts = dict(zip(column.texts, np.bincount(column.codes), strict=True))
    has_level = any(
        _OPEN_RANGE.fullmatch(word) or (repeats and counts[word] > 1 and word[0].isalpha()) for word in words
    )
    return not (is_few and has_level and all(_CODE.fullmatch(text) for text in filled if text not in words))


def _decimal_mark(table: Table, columns: Collection[Texts]) -> str:
    marked = {text.strip() for column in columns for text in column.texts if "," in text or "." in text}
    if mark := cells.decimal_mark(marked, table.source):
        return mark
    # Where semicolons part the cells, a full stop often marks thousands.
    unclear = (text for text in marked if cells.is_numeral(text) and ("," in text or table.delimiter == ";"))
    if (text := min(unclear, default=None)) is not None:
        fix = "Give --decimal . or --decimal ,"
        raise InputError(f"In {table.source}, {text} could be a fraction or thousands. {fix}")
    return "."


def _numbers(table: Table, name: str, column: Texts, mark: str) -> NDArray[np.float64]:
    is_filled = np.array([not cells.is_missing(text) for text in column.texts])
    filled = list(compress(column.texts, is_filled))
    texts, numbers = list(map(str.strip, filled)), np.full(len(is_filled), np.nan)
    if (wrong := next(filterfalse(cells.NUMERAL[mark].fullmatch, texts), None)) is not None:
        raise _not_a_number(table, name, column.first_row(filled[texts.index(wrong)]), f"{wrong!r:.60}")
    if len(currencies := cells.currencies_in(texts)) > 1:
        found = " and ".join(sorted(map(str.upper, currencies)))
        raise InputError(f"The column {name} of {table.source} has amounts in {found}. Convert them to one.")
    numbers[is_filled] = cells.numbers_in(texts, mark)
    return numbers[column.codes]


def _not_a_number(table: Table, name: str, row: int, found: str) -> InputError:
    return InputError(
        f"{table.place(row)} has {found} in the column {name}, which holds numbers. Mend it, or leave it "
        "blank. If the column holds categories, list them in a schema."
    )


def _categories(table: Table, name: str, column: Texts, rule: ColumnRule) -> tuple[str, ...]:
    if declared := rule.categories:
        known = _among(column.texts, dict.fromkeys(declared))
        if (other := next(filterfalse(known.__contains__, column.texts), None)) is not None:
            place = f"{table.place(column.first_row(other))} has {other!r:.60} in the column {name}"
            raise InputError(f"{place}, which is not among its categories. Add it to them in the schema.")
        return declared
    if len(column.texts) > MAX_CATEGORIES:
        count = f"{len(column.texts):,} different texts"
        fix = "Leave it out with --drop. If an estimator takes it as text, mark it immutable in a schema."
        raise InputError(f"The column {name} has {count}, such as {column.texts[0]!r:.60}. {fix}")
    if not rule.immutable and (fault := why_no_categories(column)):
        raise InputError(
            f"The column {name} of {table.source} {fault}, such as {max(column.texts)!r:.60}. Leave it out "
            "with --drop, or turn it into numbers. If the model takes it as text, list its categories in a "
            "schema, or mark it immutable there."
        )
    if pair := cells.spelt_twice(column.texts):
        fix = "Spell them alike, or list both among its categories in a schema."
        raise InputError(f"The column {name} has {pair}. {fix}")
    return tuple(sorted(column.texts))


def why_no_categories(column: Texts) -> str | None:
    filled = [text.strip() for text in column.texts if not cells.is_missing(text)]
    rows = int(np.isin(column.codes, [k for k, text in enumerate(column.texts) if text]).sum())
    if 2 * sum(map(bool, map((_DAY if column.are_few else _DATE_OR_TIME).search, filled))) > len(filled):
        return DATES
    units = [unit for found in map(_AMOUNT.fullmatch, filled) if found and any(unit := found.groups())]
    are_amounts = 2 * len(units) > len(filled) and len(set(units)) <= 3
    if are_amounts and (len(filled) > FEW or len(filled) > max(4, 0.8 * rows)):
        return "holds numbers with units"
    return DISTINCT if len(filled) > max(9, 0.9 * rows) else None
