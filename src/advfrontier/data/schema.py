"""What a user says about a table's columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, NonNegativeInt, model_validator

from advfrontier.config.documents import DocumentKind, Strict
from advfrontier.config.problem import Options


class _Lenient(Strict):
    model_config = ConfigDict(coerce_numbers_to_str=True)


_Positive = Annotated[FiniteFloat, Field(gt=0)]


class Cost(_Lenient):
    up: _Positive = 1
    down: _Positive = 1
    missing: _Positive = 1
    """Of filling or blanking the value."""


class ColumnRule(_Lenient):
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    scale: _Positive | None = None
    integer: bool = False
    immutable: bool = False
    categories: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    direction: Literal["up", "down"] | None = None
    cost: Cost = Cost()
    derived: str | None = None
    missing: Literal["keep", "fill", "blank", "any"] = "keep"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.range and self.range[0] > self.range[1]:
            raise ValueError("a range is [low, high]")
        has_repeats = self.categories and len(set(self.categories)) < len(self.categories)
        if has_repeats or (self.categories and (self.range or self.integer)):
            raise ValueError("categories are all different, and have neither a range nor whole numbers")
        if self.derived is not None and self.missing != "keep":
            raise ValueError("a derived column follows its formula, so it is neither filled nor blanked")
        return self

    @property
    def may_fill(self) -> bool:
        return self.missing in ("fill", "any") and not (self.immutable or self.derived)

    @property
    def may_blank(self) -> bool:
        return self.missing in ("blank", "any") and not (self.immutable or self.derived)


class Schema(_Lenient):
    version: Annotated[int, Field(ge=1, le=1)] = 1
    names: tuple[str, ...] = ()
    label: str | None = None
    classes: tuple[str, ...] | dict[str, NonNegativeInt] = ()
    drop: tuple[str, ...] = ()
    default: ColumnRule = ColumnRule()
    columns: dict[str, ColumnRule] = {}  # noqa: RUF012
    one_hot: tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...] = ()
    constraints: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.default.derived is not None:
            raise ValueError("`derived` is for one column, and not for the default")
        for name, own in self.columns.items():
            if self.rule_for(name).immutable and not own.derived and (own.direction or own.missing != "keep"):
                raise ValueError(
                    f"{name} is immutable, so it has no direction and is neither filled nor blanked"
                )
        for name in (name for group in self.one_hot for name in group if name in self.columns):
            if self.columns[name].missing != "keep":
                raise ValueError(f"{name} is one-hot, so it is neither filled nor blanked")
        return self

    def with_rules(self, rules: Mapping[str, Mapping[str, Any]]) -> "Schema":
        """Each is stated beside what the column's own rule states."""
        own = {name: self.columns.get(name, ColumnRule()).model_copy(update=rules[name]) for name in rules}
        return self.model_copy(update={"columns": self.columns | own})

    def rule_for(self, name: str) -> ColumnRule:
        """The default rule, with whatever the column's own rule states."""
        if (own := self.columns.get(name)) is None:
            return self.default
        return self.default.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    @property
    def is_mask(self) -> bool:
        """Whether it says only which values are fixed, and so nothing of their units."""
        rules = (self.default, *self.columns.values())
        is_plain = not (self.one_hot or self.constraints)
        return is_plain and all(rule.model_fields_set <= {"immutable"} for rule in rules)

    @property
    def class_indices(self) -> dict[str, int]:
        if isinstance(self.classes, dict):
            return self.classes
        return {name: k for k, name in enumerate(self.classes)}


_SCHEMA_FILE = DocumentKind("schema", Schema, 1, 8, "See docs/domain.md for its keys.", is_handwritten=True)


def schema_of(options: Options) -> Schema | None:
    if isinstance(options.schema, Mapping):
        return _SCHEMA_FILE.validated(options.schema, "given")
    return None if options.schema is None else _SCHEMA_FILE.read(Path(options.schema).expanduser())
