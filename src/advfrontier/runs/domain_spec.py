"""The stored description of the valid inputs, and of what an attacker may change."""

from collections.abc import Sized
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat

from advfrontier.config.documents import Strict

_DTYPE = r"^(bool|u?int(8|16|32|64)|float(16|32))$"

Operator = Literal[
    "feature", "number",
    "neg", "abs", "sqrt", "log", "exp", "floor", "isnan",
    "add", "sub", "mul", "div", "min", "max",
    "lt", "le", "eq", "ne", "and", "or",
]  # fmt: skip
Program = tuple[tuple[Operator, FiniteFloat], ...]
"""An expression in postfix order. Each operator has a number: the place of a "feature", the value of a
"number", the rounding that a comparison allows as a share of its larger side, and otherwise 0.
No rounding is allowed beside an infinite side."""


def features_in(program: Program) -> list[int]:
    return sorted({int(number) for operator, number in program if operator == "feature"})


class Relation(Strict):
    """A condition that every point must meet, unless its clean row does not."""

    text: str
    program: Program


class Derived(Strict):
    """A feature that is computed again whenever one that it reads changes. Its own change costs nothing."""

    feature: NonNegativeInt
    text: str
    program: Program


class Missing(Strict):
    """A feature whose value may be missing. The model gets NaN for it where its flag is 1, and no flag.

    The flags are a sample's last features. Only a flag's change has a cost, so a filled value may be any.
    """

    feature: NonNegativeInt
    flag: NonNegativeInt
    may_fill: bool = False
    may_blank: bool = False


class DomainSpec(Strict):
    """`low`, `high` and `scale` have one value, one for each channel, or one for each feature."""

    low: Annotated[tuple[FiniteFloat, ...], Field(min_length=1)] = (0.0,)
    high: Annotated[tuple[FiniteFloat, ...], Field(min_length=1)] = (1.0,)
    scale: tuple[PositiveFloat, ...] = (1.0,)
    """A distance is the norm of the change divided by this."""
    unit: PositiveFloat = 1.0
    """The distance that solvers see as 1: the usual width of a feature's range."""
    integer: tuple[NonNegativeInt, ...] = ()
    immutable: tuple[NonNegativeInt, ...] = ()
    one_hot: tuple[tuple[NonNegativeInt, ...], ...] = ()
    eight_bit: bool = False
    l0: Literal["values", "pixels", "columns"] = "values"
    """What l0 counts. All the features of a one-hot group are one column."""
    dtypes: tuple[tuple[NonNegativeInt, Annotated[str, Field(pattern=_DTYPE)]], ...] = ()
    """The features that an estimator gets in the data's own type, since float64 changes its answers."""
    rising: tuple[NonNegativeInt, ...] = ()
    falling: tuple[NonNegativeInt, ...] = ()
    """The features that may move only one way."""
    costs: tuple[tuple[NonNegativeInt, PositiveFloat, PositiveFloat], ...] = ()
    """A feature, and what its rise and its fall are multiplied by in l1, l2 and linf."""
    relations: tuple[Relation, ...] = ()
    derived: tuple[Derived, ...] = ()
    """Each reads only features that are not derived, or that come before it here."""
    missing: tuple[Missing, ...] = ()

    @property
    def computed(self) -> list[int]:
        """The derived features, and the flags of those."""
        derived = [one.feature for one in self.derived]
        return derived + [one.flag for one in self.missing if one.feature in derived]

    @property
    def narrow_floats(self) -> dict[int, str]:
        """Those of `dtypes` that are float16 or float32."""
        return {feature: dtype for feature, dtype in self.dtypes if dtype.startswith("float")}

    @property
    def has_limits(self) -> bool:
        """Whether it says more than bounds, fixed features, whole numbers and categories."""
        return any((self.rising, self.falling, self.costs, self.relations, self.derived, self.missing))

    def describe(self) -> str:
        alike = len(set(self.low)) == len(set(self.high)) == 1
        parts = [f"{min(self.low):g}..{max(self.high):g}" + ("" if alike else " at the widest")]
        if set(self.scale) != {1}:
            parts.append("distances in each feature's scale")
        flags = {entry.flag for entry in self.missing}
        counts: dict[str, Sized] = {
            "integer": set(self.integer) - flags,
            "immutable": set(self.immutable) - flags,
            "one-hot group" if len(self.one_hot) == 1 else "one-hot groups": self.one_hot,
            "one-way": {*self.rising, *self.falling}.difference(*self.one_hot),
            "with costs": self.costs,
            "derived": self.derived,
            "relation" if len(self.relations) == 1 else "relations": self.relations,
            "with missing values": self.missing,
            "may be filled": [entry for entry in self.missing if entry.may_fill],
            "may be blanked": [entry for entry in self.missing if entry.may_blank],
        }
        parts += [f"{len(members)} {kind}" for kind, members in counts.items() if members]
        if self.eight_bit:
            parts.append("8-bit")
        return ", ".join([*parts, f"l0 counts {self.l0}"])
