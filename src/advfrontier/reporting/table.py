"""A table that every format is written from, and values as text that stays text in each of them."""

import csv
import html
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from advfrontier.config.quantities import ORDERS, Radius
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.manifest import DataMetadata, spread
from advfrontier.runs.risks import Estimate

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]|~$]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_GITHUB_SHORTHAND = re.compile(r"@|#(?=\d)|GH-(?=\d)|:(?=[a-z+-][\w\\+-]*:)", re.IGNORECASE)

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # each would be read as an option of the row's end before it
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}

Cell = str | int | float | Estimate | None
Rows = list[list[Cell]]


def printable(text: str) -> str:
    """Users' text on one line, without the control characters that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def markdown(text: str) -> str:
    """Text for use within a line of Markdown.

    GitHub finds mentions, references and emoji after it has undone escapes. A zero-width space stops it.
    """
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(printable(text), quote=False))
    return _GITHUB_SHORTHAND.sub(r"\g<0>&#8203;", escaped)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def with_interval(estimate: Estimate, number: str = ".1%") -> str:
    return f"{estimate.value:{number}} [{estimate.low:{number}}, {estimate.high:{number}}]"


class Column(NamedTuple):
    heading: str
    number: str = ""
    """How a number is formatted. Empty for a column of text."""
    is_state: bool = False
    """On a page, its cells are coloured by what they say."""


def columns(*headings: str) -> list[Column]:
    """A colon brings in the format of a column of numbers. For a heading from a user, make a `Column`.

    >>> [column.number for column in columns("model", "clean:.1%")]
    ['', '.1%']
    """
    return [Column(*heading.partition(":")[::2]) for heading in headings]


@dataclass(frozen=True)
class Table:
    name: str
    """For files."""
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @classmethod
    def stacked(cls, tables: Sequence["Table"]) -> "Table":
        """One table with all their columns, after a first that names the table each row is from."""
        columns = list(dict.fromkeys(column for table in tables for column in table.columns))
        by_column = ((t.name, dict(zip(t.columns, row, strict=True))) for t in tables for row in t.rows)
        rows = [[name, *map(cells.get, columns)] for name, cells in by_column]
        return cls("", "", [Column("table"), *columns], rows)

    def texts(self) -> list[list[str]]:
        """The headings, then each row."""
        body = [[_text(*pair) for pair in zip(row, self.columns, strict=True)] for row in self.rows]
        return [[printable(column.heading) for column in self.columns], *body]

    def records(self) -> list[dict[str, Cell]]:
        """Each row, by heading."""
        return [dict(zip((one.heading for one in self.columns), row, strict=True)) for row in self.rows]

    def as_csv(self) -> str:
        """Numbers keep their full precision, and shares are fractions."""
        stream = io.StringIO()
        rows = [[column.heading for column in self.columns], *self.rows]
        csv.writer(stream, lineterminator="\n").writerows(map(inert, row) for row in rows)
        return stream.getvalue()

    def as_markdown(self) -> str:
        lines = [f"| {' | '.join(map(markdown, row))} |" for row in self.texts()]
        rule = "".join("|---:" if column.number else "|---" for column in self.columns) + "|"
        parts = [f"**{markdown(self.title)}**", "\n".join([lines[0], rule, *lines[1:]])]
        return "\n\n".join(filter(None, [*parts, markdown(self.note)])) + "\n"

    def as_latex(self) -> str:
        headings, *body = (" & ".join(map(_latex, row)) + r" \\" for row in self.texts())
        lines = [
            r"\begin{table} % needs \usepackage{booktabs}",
            r"\centering",
            rf"\caption{{{_latex(printable(f'{self.title}. {self.note}'.strip()))}}}",
            rf"\begin{{tabular}}{{{''.join('r' if column.number else 'l' for column in self.columns)}}}",
            *(r"\toprule", headings, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
        return "\n".join(lines) + "\n"

    def as_html(self) -> str:
        def line(texts: list[str], tag: str) -> str:
            cells = ""
            for text, column in zip(map(html.escape, texts), self.columns, strict=True):
                if column.is_state and tag == "td":
                    text = f'<span data-state="{text}">{text}</span>'
                cells += f'<{tag} style="text-align:{"right" if column.number else "left"}">{text}</{tag}>'
            return f"<tr>{cells}</tr>"

        headings, *body = self.texts()
        return (
            f"<table><caption>{html.escape(printable(self.title))}</caption>"
            f"<thead>{line(headings, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody></table>"
            + (f"<p><small>{html.escape(printable(self.note))}</small></p>" if self.note else "")
        )


TEXT_FORMATS = {"csv": Table.as_csv, "md": Table.as_markdown, "tex": Table.as_latex}


def _text(cell: Cell, column: Column) -> str:
    if isinstance(cell, Estimate):
        return with_interval(cell)
    if isinstance(cell, str):
        return printable(cell)
    return "-" if cell is None or math.isnan(cell) else format(cell, column.number)


def inert(cell: Cell) -> Cell:
    """A cell that a spreadsheet will not run as a formula. A leading apostrophe means text there."""
    if not isinstance(cell, str | Estimate):
        return cell
    text = _text(cell, Column(""))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in text)


def too_wide(radii: Sequence[Radius], norms: Iterable[str], data: DataMetadata) -> list[Finding]:
    """A warning for each radius that covers the whole domain."""
    domain = data.domain
    low, high, scale = (spread(one, data.shape, "domain") for one in (domain.low, domain.high, domain.scale))
    widest = {n: float(np.linalg.norm((high - low) / scale, ORDERS[n])) for n in norms if n in ORDERS}
    texts = (r.too_wide(norm, widest[norm]) for norm in widest for r in radii if r.applies_to(norm))
    return [warning(text) for text in texts if text]
