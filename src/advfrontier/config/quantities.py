"""Values as people write them: `4k` for a budget, `8/255` for a radius, `5%` for a share."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, WithJsonSchema, field_validator

from advfrontier.config.documents import Strict
from advfrontier.errors import InputError

MAX_BUDGET = 10_000_000
ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
"""Each norm's p."""

Radii = float | str | Sequence[float | str] | Mapping[str, float | str] | None


def listed(given: Any) -> list[Any]:
    """Where several values may be given, one stands for a list of one, and None for an empty list."""
    if given is None:
        return []
    is_several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    return list(given) if is_several else [given]


def whole_number(value: object, what: str, least: int, most: int | None = None) -> int:
    limit, span = (2**63 - 1, f", {least} or more") if most is None else (most, f" from {least} to {most:,}")
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= limit:
        raise InputError(f"The {what} is {value!r}. Give a whole number{span}.")
    return int(value)


def parse_part(text: str, most: int) -> tuple[int, int]:
    """Arrays of jobs count from 0 or from 1, so part n of n is part 0."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text, re.ASCII)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not max(index, 1) <= count <= most:
        raise InputError(
            f"--shard is {text!r:.40}. Give i/n, as in 2/8, with i up to n and n up to {most:,}."
        )
    return index % count, count


def parse_budget(budget: object) -> int:
    queries = math.nan
    if isinstance(budget, str):
        plain = re.sub(r"[,_](?=\d{3}\b)", "", budget.strip().lower())
        if match := re.fullmatch(r"(-?\d+(?:\.\d+)?)(k?)", plain):
            queries = round(float(match[1]) * (1000 if match[2] else 1), 6)
    elif isinstance(budget, Real) and not isinstance(budget, bool):
        queries = float(budget) if abs(budget) <= MAX_BUDGET else math.nan  # type: ignore[operator]
    if not queries.is_integer() or queries > MAX_BUDGET:
        raise InputError(
            f"The budget {budget!r} is not a number of queries up to {MAX_BUDGET:,}. Write it as 1000 or 4k."
        )
    return int(queries)


def parse_radius(radius: object) -> float:
    try:
        value = _quotient(radius) if isinstance(radius, str) else float(radius)  # type: ignore[arg-type]
    except (TypeError, ValueError, ArithmeticError):
        value = math.nan
    if isinstance(radius, bool) or not 0 <= value < math.inf:
        raise InputError(f"eps {radius!r} is not a radius. Give a number from 0 up, such as 0.5 or 8/255.")
    return value


@dataclass(frozen=True)
class Radius:
    value: float
    text: str
    norm: str | None
    """None if it applies to every norm."""

    def applies_to(self, norm: str) -> bool:
        return self.norm in (None, norm)

    def too_wide(self, norm: str, widest: float) -> str | None:
        """A warning, unless it is less than the widest change that the domain allows."""
        if self.value < widest:
            return None
        in_bytes = norm == "linf" and "/" not in self.text and widest == 1
        ending = f"; did you mean {self.text}/255?" if in_bytes else "."
        return f"eps {self.text} covers the whole input range in {norm}{ending}"


def parse_radii(given: Radii, norms: Sequence[str]) -> list[Radius]:
    """Each radius is for every norm, `8/255`, or for one: `linf=8/255`, or a mapping. No norms means any."""
    texts = (one.lower().rpartition("=")[::2] if isinstance(one, str) else ("", one) for one in listed(given))
    pairs = given.items() if isinstance(given, Mapping) else texts
    allowed, radii = [str(name).lower() for name in norms] or list(ORDERS), []
    for name, number in pairs:
        if (norm := str(name).strip().lower()) and norm not in allowed:
            text = f"{name}={number}"
            raise InputError(f"eps {text!r} is for a norm that is not being run. Use {', '.join(allowed)}.")
        value = parse_radius(number)
        radii.append(Radius(value, number.strip() if isinstance(number, str) else f"{value:g}", norm or None))
    return radii


def one_for_each_norm(radii: Sequence[Radius], norms: Sequence[str]) -> dict[str, float]:
    """The radii as the focus of a search."""
    if not radii:
        raise InputError("--focus needs a radius. Add --eps, as in --eps 8/255.")
    focus = {}
    for norm in norms:
        values = {radius.value for radius in radii if radius.applies_to(norm)}
        if (count := len(values)) > 1:
            raise InputError(
                f"This search takes one radius for {norm}, not {count}. Give one --eps {norm}=R."
            )
        if values:
            focus[norm] = values.pop()
    return focus


def parse_numbers(given: object, what: str) -> list[float]:
    """A number, an array, or text with commas between numbers or fractions."""
    try:
        parts: Any = [_quotient(part) for part in given.split(",")] if isinstance(given, str) else given
        values = np.asarray(parts.tolist() if hasattr(parts, "tolist") else parts, dtype=float).ravel()
    except (TypeError, ValueError, ArithmeticError):
        values = np.empty(0)
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"The {what} is {given!r:.80}. Give finite numbers, with commas between them.")
    return list(values.tolist())


def _quotient(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / (float(denominator) if slash else 1)


def parse_duration(given: object) -> float:
    """In seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e-?\d+)?) ?(s|m|min|h|)", str(given).strip().lower())
    if not match or not 0 < float(match[1]) < 1e300:
        raise InputError(f"The time limit is {given!r}. Give seconds above 0, or as in 30s, 10m or 2h.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


Seconds = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema({"type": ["number", "string"]})]


class Section(Strict):
    """Where a key takes a list, a single value is a list of one."""

    @field_validator("*", mode="before")
    @classmethod
    def _listed(cls, given: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        kinds = set(get_args(kind)) - {type(None)} if get_origin(kind) in (Union, UnionType) else {kind}
        takes_list = all(get_origin(one) in (tuple, list) for one in kinds)
        return [given] if takes_list and isinstance(given, str | int | float) else given


def _number(given: Any) -> Any:
    """`8/255` and `40%`, besides what Pydantic reads."""
    if not isinstance(given, str):
        return given
    text = given.strip()
    try:
        return _quotient(f"{text[:-1]}/100" if text.endswith("%") else text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{given!r:.60} is not a number. Write it as 0.5, 8/255 or 40%") from None


Number = Annotated[
    float,
    Field(allow_inf_nan=False),
    BeforeValidator(_number),
    WithJsonSchema({"type": ["number", "string"], "pattern": r"^\s*[-+0-9.eE]+\s*(/\s*[0-9.eE]+|%)?\s*$"}),
]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
