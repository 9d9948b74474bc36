"""Parsing a schema's relations and formulas into postfix programs. Nothing here is run as Python."""

import math
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple, NoReturn, cast

from advfrontier.errors import InputError, first_few
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import Operator, Program

MAX_CHARACTERS, MAX_NESTING, MAX_OPERATORS, MAX_POWER = 10_000, 20, 4000, 8
ROUNDING = 1e-6
"""What a comparison allows for float32, as a share of its larger side, unless both sides are whole."""

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w))|(?P<word>[^\W\d]\w*)"""
    r"""|`(?P<column>[^`]+)`|(?P<text>"[^"]*"|'[^']*')|(?P<sign>\*\*|[<>=!]=|[-+*/^(),<>])|(?P<other>\S)"""
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_FUNCTIONS = ("abs", "min", "max", "sqrt", "log", "exp", "floor")
_SOURCES_OF_NAN = ("div", "sqrt", "log", "exp")
_TRUTHS = {"true": 1.0, "True": 1.0, "false": 0.0, "False": 0.0}
_HINTS = {"=": "Write == for equality", "&": "Write `and`", "|": "Write `or`"}
_ODD_NAMES = "Put backticks round a column's name if it holds more than letters, digits and _"


class _Token(NamedTuple):
    kind: str
    text: str
    place: int


@dataclass(frozen=True)
class _Number:
    program: Program
    is_whole: bool
    terms: tuple[tuple[bool, Program], ...] = ()
    """If it is a sum: each term, and whether it is added."""

    def signed(self, is_added: bool) -> tuple[tuple[bool, Program], ...]:
        return tuple((added == is_added, term) for added, term in self.terms or ((True, self.program),))


class _Condition(NamedTuple):
    program: Program
    opposite: Program

    def negated(self) -> "_Condition":
        return _Condition(self.opposite, self.program)


class _Categories(NamedTuple):
    column: str


class _Text(NamedTuple):
    text: str


_Value = _Number | _Condition | _Categories | _Text


def parse_relation(text: str, subject: str, columns: Columns, whole: Container[int]) -> Program:
    """`subject` names it in a refusal, and `whole` has the features that are always whole numbers."""
    parser = _Parser(text, subject, columns, whole)
    return parser.condition(parser.parse(), 0).program


def parse_formula(text: str, subject: str, columns: Columns, whole: Container[int]) -> tuple[Program, bool]:
    """Also says whether its value is always whole."""
    parser = _Parser(text, subject, columns, whole)
    value = parser.number(parser.parse(), 0)
    return value.program, value.is_whole


class _Parser:
    """Recursive descent, with Python's precedence."""

    def __init__(self, text: str, subject: str, columns: Columns, whole: Container[int]) -> None:
        self._text, self._subject, self._columns, self._whole = text, subject, columns, whole
        if len(text) > MAX_CHARACTERS:
            self._refuse(MAX_CHARACTERS, f"it is over the limit of {MAX_CHARACTERS:,} characters. Split it")
        found = ((str(match.lastgroup), match) for match in _TOKEN.finditer(text))
        self._tokens = [_Token(kind, match[kind], match.start()) for kind, match in found]
        self._tokens.append(_Token("end", "", len(text)))
        self._at, self._depth, self._reads_column = 0, 0, False

    def parse(self) -> _Value:
        value = self._either()
        if self._next.kind != "end":
            self._unexpected("an operator")
        if not self._reads_column:
            self._refuse(0, "it names no column. Name one, or remove it")
        return value

    def condition(self, value: _Value, place: int) -> _Condition:
        if not isinstance(value, _Condition):
            self._refuse(place, "this is no condition. Compare it with something, as in `a <= b`")
        return value

    def number(self, value: _Value, place: int) -> _Number:
        if isinstance(value, _Categories):
            example = f'{value.column} == "{self._columns.categories[value.column][0]}"'
            self._refuse(place, f"{value.column} holds categories, not numbers. Test it, as in {example}")
        if isinstance(value, _Text):
            self._refuse(place, f"text can only be compared with a column of categories. {_ODD_NAMES}")
        if isinstance(value, _Condition):
            self._refuse(place, "a condition stands where a number must. Join conditions with `and` or `or`")
        return value

    def _either(self) -> _Value:
        return self._joined("or", "and", lambda: self._joined("and", "or", self._negation))

    def _joined(self, word: Operator, opposite: Operator, operand: Callable[[], _Value]) -> _Value:
        start, left = self._next.place, operand()
        while self._take(word):
            first, place = self.condition(left, start), self._next.place
            left = self._connected(first, self.condition(operand(), place), word, opposite)
        return left

    def _connected(self, a: _Condition, b: _Condition, word: Operator, opposite: Operator) -> _Condition:
        program = self._applied(word, a.program, b.program)
        return _Condition(program, self._applied(opposite, a.opposite, b.opposite))

    def _negation(self) -> _Value:
        if not self._take("not"):
            return self._chain()
        with self._nested():
            place = self._next.place
            return self.condition(self._negation(), place).negated()

    def _chain(self) -> _Value:
        left, chain = (self._next.place, self._sum()), None
        while sign := self._take(*_COMPARISONS):
            right = self._next.place, self._sum()
            link = self._comparison(sign, left, right)
            left, chain = right, link if chain is None else self._connected(chain, link, "and", "or")
        return chain or left[1]

    def _comparison(self, sign: str, left: tuple[int, _Value], right: tuple[int, _Value]) -> _Condition:
        for (_, column), (place, other) in ((left, right), (right, left)):
            if isinstance(column, _Categories) and sign in ("==", "!="):
                test = self._category_test(column.column, other, place)
                return test if sign == "==" else test.negated()
        a, b = (
            self.number(value, place) for place, value in ((right, left) if ">" in sign else (left, right))
        )
        rounding = 0.0 if a.is_whole and b.is_whole else ROUNDING
        low, high = _without_differences(a, b) if rounding else (a.program, b.program)
        if sign in ("==", "!="):
            test = _Condition((*low, *high, ("eq", rounding)), (*low, *high, ("ne", rounding)))
            return test if sign == "==" else test.negated()
        if "=" in sign:
            test = _Condition((*low, *high, ("le", rounding)), self._applied("lt", b.program, a.program))
        else:
            test = _Condition(self._applied("lt", a.program, b.program), (*high, *low, ("le", rounding)))
        for side in (a.program, b.program):  # beside NaN, a comparison and its reverse are both false
            if any(operator in _SOURCES_OF_NAN for operator, _ in side):
                test = test._replace(opposite=(*test.opposite, *side, ("isnan", 0), ("or", 0)))
        return test

    def _category_test(self, column: str, other: _Value, place: int) -> _Condition:
        names = self._columns.categories[column]
        spellings = [other.text] if isinstance(other, _Text) else []
        if isinstance(other, _Number) and len(other.program) == 1 and other.program[0][0] == "number":
            value = other.program[0][1]
            spellings = [f"{value:.17g}", str(value), *(word for word in _TRUTHS if _TRUTHS[word] == value)]
        if (name := next((name for name in spellings if name in names), None)) is None:
            self._refuse(place, f"this is no category of {column}. Quote one of {first_few(names, 12)}")
        feature = self._columns.positions(column)[names.index(name)]
        return _Condition(
            (("number", 0.5), ("feature", feature), ("lt", 0)),
            (("feature", feature), ("number", 0.5), ("lt", 0)),
        )

    def _sum(self) -> _Value:
        start, left = self._next.place, self._product()
        while sign := self._take("+", "-"):
            a, b = self.number(left, start), self._operand(self._product)
            program = self._applied("add" if sign == "+" else "sub", a.program, b.program)
            left = _Number(program, a.is_whole and b.is_whole, a.signed(True) + b.signed(sign == "+"))
        return left

    def _product(self) -> _Value:
        start, left = self._next.place, self._signed()
        while sign := self._take("*", "/"):
            a, b = self.number(left, start), self._operand(self._signed)
            program = self._applied("mul" if sign == "*" else "div", a.program, b.program)
            left = _Number(program, sign == "*" and a.is_whole and b.is_whole)
        return left

    def _signed(self) -> _Value:
        if not (sign := self._take("+", "-")):
            return self._power()
        with self._nested():
            inner = self._operand(self._signed)
        if sign == "+":
            return inner
        if len(inner.program) == 1 and inner.program[0][0] == "number":
            return _constant(-inner.program[0][1])
        return _Number(self._applied("neg", inner.program), inner.is_whole, inner.signed(False))

    def _power(self) -> _Value:
        start, value = self._next.place, self._primary()
        if not self._take("**", "^"):
            return value
        base, place = self.number(value, start), self._next.place
        with self._nested():
            (kind, power), *rest = self._operand(self._signed).program
        if rest or kind != "number" or power % 1 or not 0 < abs(power) <= MAX_POWER:
            self._refuse(
                place, f"a power is whole, from -{MAX_POWER} to {MAX_POWER} but not 0. Try sqrt or exp"
            )
        program = base.program
        for _ in range(int(abs(power)) - 1):
            program = self._applied("mul", program, base.program)
        if power < 0:
            program = self._applied("div", _constant(1).program, program)
        return _Number(program, base.is_whole and power > 0)

    def _primary(self) -> _Value:
        kind, text, place = self._next
        if self._take("("):
            with self._nested():
                inner = self._either()
            self._expect(")")
            return inner
        if kind not in ("number", "text", "word", "column") or (kind == "word" and text in ("and", "or")):
            self._unexpected("a column, a number or (")
        self._at += 1
        if kind == "text":
            return _Text(text[1:-1])
        if kind == "number":
            if not math.isfinite(float(text)):
                self._refuse(place, "this number is too large. Give a smaller one")
            return _constant(float(text))
        if kind == "word" and self._take("("):
            return self._call(text, place)
        if kind == "word" and text in _TRUTHS and text not in self._columns.names:
            return _constant(_TRUTHS[text])
        return self._column(text, place)

    def _column(self, name: str, place: int) -> _Value:
        if name not in self._columns.names:
            nearest = get_close_matches(name[:200], self._columns.names[:2000], n=1)
            fix = f"Perhaps {nearest[0]} was meant" if nearest else _ODD_NAMES
            self._refuse(place, f"{name!r:.80} is no column that the model takes. {fix}")
        if name in self._columns.verbatim:
            self._refuse(place, f"{name} passes through unchanged, and holds no number. Leave it out")
        self._reads_column = True
        if name in self._columns.categories:
            return _Categories(name)
        feature = self._columns.positions(name)[0]
        return _Number((("feature", feature),), feature in self._whole)

    def _call(self, name: str, place: int) -> _Number:
        if name not in _FUNCTIONS:
            self._refuse(place, f"{name!r:.80} is no function. Choose from {', '.join(_FUNCTIONS)}")
        with self._nested():
            arguments = [self._operand(self._either)]
            while self._take(","):
                arguments.append(self._operand(self._either))
        self._expect(")")
        operator, takes_many = cast(Operator, name), name in ("min", "max")
        if takes_many != (len(arguments) > 1):
            self._refuse(place, f"{name} takes {'two numbers or more' if takes_many else 'one number'}")
        program = arguments[0].program if takes_many else self._applied(operator, arguments[0].program)
        for argument in arguments[1:]:
            program = self._applied(operator, program, argument.program)
        keeps_whole = name in ("abs", "min", "max") and all(argument.is_whole for argument in arguments)
        return _Number(program, keeps_whole or name == "floor")

    def _operand(self, rule: Callable[[], _Value]) -> _Number:
        place = self._next.place
        return self.number(rule(), place)

    def _applied(self, operator: Operator, *operands: Program) -> Program:
        if sum(map(len, operands)) >= MAX_OPERATORS:
            self._refuse(self._next.place, f"it is over the limit of {MAX_OPERATORS:,} operations. Split it")
        return (*(step for operand in operands for step in operand), (operator, 0))

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self._refuse(self._next.place, f"it is nested more than {MAX_NESTING} deep. Simplify it")
        yield
        self._depth -= 1

    @property
    def _next(self) -> _Token:
        return self._tokens[self._at]

    def _take(self, *texts: str) -> str | None:
        kind, text, _ = self._next
        if kind not in ("sign", "word") or text not in texts:
            return None
        self._at += 1
        return text

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._unexpected(text)

    def _unexpected(self, wanted: str) -> NoReturn:
        kind, text, place = self._next
        if kind == "end":
            self._refuse(place, f"it ends where {wanted} must follow. Complete it")
        self._refuse(place, f"{text!r:.40} stands where {wanted} must. {_HINTS.get(text, _ODD_NAMES)}")

    def _refuse(self, place: int, fault: str) -> NoReturn:
        first, last = max(place - 40, 0), place + 40
        shown = f"{'...' if first else ''}{self._text[first:last]}{'...' if last < len(self._text) else ''}"
        raise InputError(f"{self._subject}, {shown!r}, at character {place + 1}: {fault}.")


def _constant(value: float) -> _Number:
    return _Number((("number", value),), value % 1 == 0)


def _without_differences(a: _Number, b: _Number) -> tuple[Program, Program]:
    """What is subtracted moves to the other side, so that `a - b == 0` allows the rounding of `a == b`."""
    terms = a.signed(True) + b.signed(False)
    sides = []
    for side in (True, False):
        first, *others = [term for added, term in terms if added == side] or [_constant(0).program]
        for term in others:
            first = (*first, *term, ("add", 0))
        sides.append(first)
    return sides[0], sides[1]
