"""The domain of some samples, from the bounds or the schema that was declared, or else from their kind."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_numbers
from advfrontier.data.limits import with_limits
from advfrontier.data.missing import with_flag_features
from advfrontier.data.samples import Samples
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.errors import InputError, first_few, unknown_choice
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import spread

MAX_LISTED_FEATURES = 1 << 18
"""For bounds or rules that are given feature by feature, since the manifest lists them."""

UNBOUNDED_REACH = 100
"""Under `--bounds none`, values may go this many times the data's span beyond it."""

_LEAST_PIXELS, _GREY = 64, 0.4


class FoundDomain(NamedTuple):
    spec: DomainSpec
    guessed: tuple[str, ...] = ()
    """The columns that may change, and whose range or categories were taken from the data."""
    facts: tuple[str, ...] = ()


def domain_spec(samples: Samples, options: Options) -> FoundDomain:
    if options.l0 not in ("values", "pixels"):
        raise unknown_choice("way to count l0", options.l0, ("values", "pixels"))
    given, schema = samples.as_given(), samples.implied_schema()
    is_table = samples.schema is not None or samples.columns is not None
    if not is_table and samples.flags is None:
        return _of_array(samples, options)
    if options.eight_bit:
        raise InputError("--8-bit is for images. For a table, mark columns as integer in a schema.")
    spec, guessed, facts = _of_table(samples, schema, options) if is_table else _of_array(given, options)
    columns = columns_of(samples)
    if flags := samples.flags:
        rules = dict(zip(flags.places, map(schema.rule_for, columns.missing), strict=True))
        spec = with_flag_features(spec, flags, rules)
    spec = _with_missing_categories(spec, columns, schema)
    if not np.delete(np.subtract(spec.high, spec.low), spec.immutable).any():
        raise InputError("No feature may change. Give some column a range, and do not mark it as immutable.")
    return FoundDomain(
        with_limits(spec, schema, columns), guessed, (*facts, *_facts_on_missing(columns, schema))
    )


def _with_missing_categories(spec: DomainSpec, columns: Columns, schema: Schema) -> DomainSpec:
    """Filling one lowers the feature of the category "", and blanking one raises it."""
    rising, falling = [], []
    for name, categories in columns.categories.items():
        if "" in categories and not (rule := schema.rule_for(name)).immutable:
            place = columns.positions(name)[categories.index("")]
            rising += [] if rule.may_fill else [place]
            falling += [] if rule.may_blank else [place]
        elif name in schema.columns and schema.columns[name].may_blank:
            fix = 'List "" among its categories, at the place where the model has it, or do not blank it.'
            raise InputError(f"The column {name} may be blanked, but has no missing category. {fix}")
    return spec.model_copy(update={"rising": tuple(rising), "falling": tuple(falling)})


def _facts_on_missing(columns: Columns, schema: Schema) -> Iterator[str]:
    names = [*columns.missing, *(name for name, own in columns.categories.items() if "" in own)]
    rules = {name: schema.rule_for(name) for name in names}
    if kept := [
        name for name, rule in rules.items() if not (rule.may_fill or rule.immutable or rule.derived)
    ]:
        yield f"Missing values in {first_few(kept)} stay missing, since no rule says `missing: fill`."


def _of_array(samples: Samples, options: Options) -> FoundDomain:
    low, high, unit = _declared(samples, options.bounds) or ([samples.bounds[0]], [samples.bounds[1]], None)
    spec = box_spec(low, high, samples.shape)
    counting = {"unit": unit or spec.unit, "l0": options.l0, "eight_bit": bool(options.eight_bit)}
    return FoundDomain(spec.model_copy(update=counting))


def box_spec(low: list[float], high: list[float], shape: tuple[int, ...]) -> DomainSpec:
    """Each side is one value, or one for each channel or feature."""
    widths = spread(high, shape, "upper bound") - spread(low, shape, "lower bound")
    if widths.min() < 0 or not widths.any():
        raise InputError("A lower bound is above its upper bound, or nothing is between them. Give LOW,HIGH.")
    return DomainSpec(low=tuple(low), high=tuple(high), unit=float(np.median(widths[widths > 0])))


def _declared(samples: Samples, bounds: Any) -> tuple[list[float], list[float], float | None] | None:
    if bounds is None:
        return None
    if isinstance(bounds, str) and bounds.strip().lower() == "none":
        lows, highs = samples.extremes()
        low, high = float(lows.min()), float(highs.max())
        span = (high - low) or 1.0
        return [low - UNBOUNDED_REACH * span], [high + UNBOUNDED_REACH * span], span
    sides = bounds.split(":" if ":" in bounds else ",") if isinstance(bounds, str) else bounds
    if not hasattr(sides, "__len__") or len(sides) != 2:
        fix = "Give LOW,HIGH, or LOW,LOW,LOW:HIGH,HIGH,HIGH, or none."
        raise InputError(f"The bounds are {bounds!r:.80}. {fix}")
    low_side, high_side = (parse_numbers(side, "bound") for side in sides)
    _check_listable(max(len(low_side), len(high_side)))
    return low_side, high_side, None


def _check_listable(features: int) -> None:
    if features > MAX_LISTED_FEATURES:
        limit = f"the limit of {MAX_LISTED_FEATURES:,}"
        raise InputError(f"Rules for {features:,} features are over {limit}. Give --bounds.")


def columns_of(samples: Samples) -> Columns:
    return samples.named_columns()


def _of_table(flagged: Samples, schema: Schema, options: Options) -> FoundDomain:
    """Of the features other than the flags."""
    samples = flagged.as_given()
    count = math.prod(samples.shape)
    _check_listable(count)
    columns = columns_of(samples)
    _check_schema(schema, columns, count, samples.columns is None)
    declared = _declared(samples, options.bounds) or _usual_bounds(samples, schema, columns)
    sides = [spread(side, samples.shape, "bound") for side in declared[:2]] if declared else None
    low, high = sides or (edge[:count] for edge in flagged.extremes())
    scale, guessed = np.full(count, 1.0 if declared else np.nan), []
    integer, immutable = list[int](), list[int]()
    groups = [columns.positions(name) for name in columns.categories]
    groups += [[columns.positions(name)[0] for name in group] for group in schema.one_hot]
    grouped = {place for group in groups for place in group}
    for name in columns.names:
        rule, places = schema.rule_for(name), columns.positions(name)
        if rule.immutable:
            immutable += places
        if places[0] in grouped:
            low[places], high[places], scale[places] = 0, 1, schema.columns.get(name, ColumnRule()).scale or 1
            continue
        if rule.range:
            low[places], high[places], scale[places] = *rule.range, np.nan
        elif not (declared or rule.immutable or rule.derived):
            guessed.append(name)
        if rule.integer:
            low[places], high[places] = np.ceil(low[places]), np.floor(high[places])
            integer += places
        scale[places] = rule.scale or scale[places]
    if mixed := [group for group in groups if 0 < len(set(group) & set(immutable)) < len(group)]:
        name = columns.features[mixed[0][0]]
        raise InputError(f"Only a part of the group of {name} is immutable. Mark all or none.")
    scale = np.where(np.isnan(scale), np.where(high > low, high - low, 1), scale)
    widths = np.delete((high - low) / scale, immutable)
    spec = DomainSpec(
        low=tuple(low),
        high=tuple(high),
        scale=tuple(scale),
        unit=(declared and declared[2]) or float(np.median(widths[widths > 0] if widths.any() else 1)),
        integer=tuple(integer),
        immutable=tuple(immutable),
        one_hot=tuple(map(tuple, groups)),
        l0="pixels" if options.l0 == "pixels" else "columns" if groups else "values",
    )
    rules = {name: schema.rule_for(name) for name in columns.categories}
    seen = [name for name, rule in rules.items() if not (rule.categories or rule.immutable)]
    return FoundDomain(spec, (*guessed, *seen), tuple(_facts_on(guessed, seen, columns, spec)))


def _usual_bounds(
    samples: Samples, schema: Schema, columns: Columns
) -> tuple[list[float], list[float], None] | None:
    """An array keeps its bounds under a schema that states no range, and pixels keep theirs in a table.

    Otherwise the same values would be measured in other units, and constant pixels could not change.
    """
    rules = [schema.rule_for(name) for name in columns.names]
    is_flat, usual = len(samples.shape) == 1, ([samples.bounds[0]], [samples.bounds[1]], None)
    if all(rule.range or rule.immutable for rule in rules):
        return None
    ranged = {name for name, rule in zip(columns.names, rules, strict=True) if rule.range}
    if is_flat and (columns.categories or ranged - {*columns.booleans, *columns.verbatim}):
        return None
    low, high = samples.extremes()
    is_within = low.min() >= samples.bounds[0] and high.max() <= samples.bounds[1]
    if not (is_flat or is_within):
        raise InputError(
            f"The inputs span {low.min():g}..{high.max():g}, and the schema gives some no range. "
            "Give --bounds, as in --bounds 0,255."
        )
    if samples.columns is None:
        return usual if is_within else None
    if len(low) < _LEAST_PIXELS or low.min() < 0:
        return None
    if is_within and high.max() > _GREY:
        return usual
    is_whole = not np.any(samples.flat(next(samples.parts())) % 1 > 0)
    if is_whole and high.max() <= 255 and np.mean(high > 255 * _GREY) > 0.25:
        raise InputError(
            f"The table's {len(low):,} columns look like pixels in 0..255, and the units of a distance would "
            "be a guess. Give --bounds 0,255, and also --std 255 if the model takes 0..1; or divide them by "
            "255; or state their ranges in a schema."
        )
    return None


def _check_schema(schema: Schema, columns: Columns, count: int, is_array: bool) -> None:
    if len(columns.features) != count:
        named = len(columns.names)
        raise InputError(f"The schema names {named} columns, but a sample has {count} values. Name each.")
    grouped = [name for group in schema.one_hot for name in group]
    known = set(columns.names)
    for name in [*schema.columns, *grouped]:
        if name not in known:
            raise unknown_choice("column in the schema", name, columns.names[:60])
    if len(set(grouped)) < len(grouped) or set(grouped) & set(columns.categories):
        raise InputError("A column is in two one-hot groups, or in one and has categories too. Keep one.")
    if is_array and (schema.drop or any(rule.categories for rule in schema.columns.values())):
        raise InputError("An array has no columns to drop or to encode. Do that first, and list one_hot.")


def _facts_on(guessed: list[str], seen: list[str], columns: Columns, spec: DomainSpec) -> Iterator[str]:
    """The ranges of `guessed` and the categories of `seen` were taken from the data."""
    if guessed:
        places = {name: columns.positions(name)[0] for name in guessed}
        constant = [name for name, k in places.items() if spec.high[k] <= spec.low[k]]
        fixed = f" So {first_few(constant)} cannot change at all." if constant else ""
        yield (
            f"{len(guessed)} columns have no declared range, and are kept within the least and largest value "
            f"in the data.{fixed}"
        )
    if seen:
        yield f"The categories of {first_few(seen)} are those in the data, in sorted order."
