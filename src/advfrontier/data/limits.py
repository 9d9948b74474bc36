"""The attacker's limits in a schema: one-way columns, costs, relations and derived columns."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.expressions import parse_formula, parse_relation
from advfrontier.data.samples import Samples
from advfrontier.data.schema import ColumnRule, Schema
from advfrontier.errors import InputError, first_few
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import Derived, DomainSpec, Relation, features_in
from advfrontier.runs.relations import Relations, evaluate, is_within

MAX_RELATIONS = 1000
"""Of constraints and derived columns together."""
_COSTS = (1e-6, 1e6)
"""Beyond these, the search's float32 could not weigh one column against another."""
_DISAGREEMENT = 1e-4
"""Of a derived value, or of its scale: what a file's rounding may account for."""


def with_limits(spec: DomainSpec, schema: Schema, columns: Columns) -> DomainSpec:
    rules = {name: schema.rule_for(name) for name in columns.names}
    formulas = {name: rule.derived for name, rule in rules.items() if rule.derived is not None}
    if len(formulas) + len(schema.constraints) > MAX_RELATIONS:
        raise InputError(
            f"The schema has over {MAX_RELATIONS:,} constraints and derived columns. Give fewer."
        )
    grouped = {feature for group in spec.one_hot for feature in group}
    ways, costs = {"up": [*spec.rising], "down": [*spec.falling]}, []
    for name, rule in rules.items():
        features, own = columns.positions(name), schema.columns.get(name, ColumnRule())
        is_grouped = features[0] in grouped
        if (own.direction and name in columns.categories) or (rule.derived is not None and is_grouped):
            raise InputError(
                f"The column {name} holds categories, so it has no direction and cannot be derived. "
                "Write a constraint on it instead."
            )
        _check_rule(name, rule, own)
        if rule.derived is None and not rule.immutable:
            if rule.direction and (own.direction or not is_grouped):
                ways[rule.direction] += features
            if (rule.cost.up, rule.cost.down) != (1, 1):
                costs += [(feature, rule.cost.up, rule.cost.down) for feature in features]

    computed = {columns.positions(name)[0]: name for name in formulas}
    whole = ({*spec.integer} | grouped) - computed.keys()
    derived = []
    for feature in _in_order(computed, formulas, columns):
        name = computed[feature]
        program, is_whole = parse_formula(formulas[name], f"The formula of {name}", columns, whole)
        derived.append(Derived(feature=feature, text=formulas[name], program=program))
        if is_whole and feature in spec.integer:
            whole.add(feature)
        _check_presence(spec, derived[-1], name, columns)
    relations = [
        Relation(
            text=text, program=parse_relation(text, f"Constraint {number} of the schema", columns, whole)
        )
        for number, text in enumerate(schema.constraints, 1)
    ]
    limits: dict[str, Iterable[object]] = {
        "rising": ways["up"],
        "falling": ways["down"],
        "costs": costs,
        "relations": relations,
        "derived": derived,
        "immutable": [feature for feature in spec.immutable if feature not in computed],
    }
    return spec.model_copy(update={key: tuple(members) for key, members in limits.items()})


def _check_rule(name: str, rule: ColumnRule, own: ColumnRule) -> None:
    """Where a key has no meaning, the default rule's is left out and the column's own is refused."""
    if rule.derived is not None and (own.immutable or own.direction or own.cost != ColumnRule().cost):
        raise InputError(
            f"The column {name} is derived, so it follows its formula at no cost. Remove its immutable, "
            "direction and cost, and limit it with a constraint."
        )
    if not all(_COSTS[0] <= cost <= _COSTS[1] for cost in (rule.cost.up, rule.cost.down)):
        raise InputError(
            f"A cost of {name} is outside {_COSTS[0]:g}..{_COSTS[1]:g}. To forbid a move, give a direction."
        )


def _in_order(computed: dict[int, str], formulas: dict[str, str], columns: Columns) -> list[int]:
    """The derived features, each after those that it reads."""
    reads = {
        feature: features_in(parse_formula(formulas[name], f"The formula of {name}", columns, ())[0])
        for feature, name in computed.items()
    }
    try:
        return [feature for feature in TopologicalSorter(reads).static_order() if feature in computed]
    except CycleError as error:
        names = first_few([computed[feature] for feature in error.args[1][1:]])
        raise InputError(f"The formula of {names} depends on itself. Derive one column fewer.") from None


def _check_presence(spec: DomainSpec, derived: Derived, name: str, columns: Columns) -> None:
    involved = {derived.feature, *features_in(derived.program)}
    for entry in spec.missing:
        if entry.feature in involved and (entry.may_fill or entry.may_blank):
            raise InputError(
                f"The column {name} is derived, so {columns.features[entry.feature]} can be neither filled "
                "nor blanked. Give it `missing: keep`."
            )


def broken_by_clean_rows(spec: DomainSpec, samples: Samples) -> Iterator[str]:
    """A warning for each relation or derived column that some samples break."""
    if not (spec.relations or spec.derived):
        return
    relations = Relations(spec)
    read = samples.raw if samples.raw(range(1)).dtype == np.float64 else samples.flat
    broken = np.concatenate([_breaches(relations, read(rows)) for rows in samples.parts()])
    for number, breaks in enumerate(broken.T):
        if not len(found := np.flatnonzero(breaks)):
            continue
        rows = first_few(
            [str(row) for row in (found if samples.rows is None else samples.rows[found])[:11]], 10
        )
        which = f"{len(found):,} of the {len(samples):,} samples (in the data, from 0, at row {rows})"
        if number < len(spec.relations):
            yield (
                f"Constraint {number + 1}, {spec.relations[number].text!r:.200}, is broken by {which}, and "
                "does not bind the attack on those. Mend the rows or the constraint."
            )
        else:
            derived = spec.derived[number - len(spec.relations)]
            name = samples.columns.features[derived.feature] if samples.columns else derived.feature
            yield (
                f"The column {name} differs from its formula, {derived.text!r:.200}, in {which}. It jumps to "
                "the formula, at no cost, once a column that it reads changes. Mend the rows or the formula."
            )


@np.errstate(all="ignore")
def _breaches(relations: Relations, features: NDArray[np.floating]) -> NDArray[np.bool_]:
    """`[rows, relations + derived]`."""
    spec, x = relations.spec, features.reshape(len(features), -1).astype(np.float64)
    columns = [~relations.hold(x)]
    for derived in spec.derived:
        value, given = evaluate(derived.program, x), x[:, derived.feature]
        floor = _DISAGREEMENT * spec.scale[min(derived.feature, len(spec.scale) - 1)]
        agrees = is_within(value, given, _DISAGREEMENT) | (np.abs(value - given) <= floor)
        flags = relations.flags_of([derived.feature, *features_in(derived.program)])
        columns.append(~(agrees | x[:, flags].any(1))[:, None])
    return np.hstack(columns)
