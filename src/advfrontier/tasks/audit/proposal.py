"""The schema that `init` proposes for a table: all that had to be taken from the data, stated and marked."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advfrontier.data.samples import Samples
from advfrontier.data.schema import Schema
from advfrontier.engine.problem import Problem

_MOST_RELATIONS, _MOST_COMPARED, _COMPARED_ROWS = 10, 200, 2000
_LEAST_BROKEN, _LEAST_SHARE = 20, 0.05
"""A relation is suggested only if pairing the values at random would break it in so many rows."""
_PLAIN_NAME = re.compile(r"(?!(and|or|not|in|true|false)$)[^\W\d]\w*", re.IGNORECASE)

_START = """\
# What an attacker can do to each column. Check each guess: a rule that is too tight makes the model look
# more robust than it is. Ranges and categories are only those of the data and the model, so widen them to
# all that it can be sent. A radius is a share of the range, unless `scale` is given.
#
# What the data cannot show, add to a column's rule:
#   "immutable": true                 it is out of the attacker's reach
#   "direction": "up"                 it can only rise; or "down"
#   "cost": {"up": 1, "down": 5}      a fall counts five times as much as a rise
#   "derived": "bytes / packets"      it is computed from other columns
#   "missing": "fill"                 a missing value may be filled in; or "blank", or "any"
"""
_ON_CONSTRAINTS = """
# Every valid row meets the constraints, which may use arithmetic, comparisons, `and` and `or`, as in
# "sent + received <= total" and "links <= 0 or length > 0".
"""


def quoted(value: Any) -> str:
    """As YAML, on one line."""
    plain = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in plain)


def proposed_schema(problem: Problem) -> str | None:
    """The user's own with the rest added. None if there is nothing to add."""
    samples, schema = problem.samples, problem.samples.schema or Schema()
    unstated, is_new_table = _unstated(problem), samples.columns is not None and samples.schema is None
    if not (unstated or (is_new_table and samples.named_columns().booleans)):
        return None
    document: dict[str, Any] = {"version": 1} | schema.model_dump(mode="json", exclude_unset=True)
    rules, lines = document.pop("columns", {}), []
    if problem.names.is_guessed:
        document["classes"] = list(problem.names.places)
    whole = samples.as_given().whole()
    fractions, gaps = _fractions_and_gaps(whole)
    for name in samples.named_columns().names:
        added = list(_additions(problem, name, name in unstated, fractions, gaps))
        if rule := rules.get(name, {}) | {key: value for part, _ in added for key, value in part.items()}:
            comment = "; ".join(why for _, why in added)
            start = "  # " if name in samples.heeded else "  "  # a guess must not let an audit pass
            lines.append(f"{start}{quoted(name)}: {quoted(rule)}" + (f"  # {comment}\n" if comment else "\n"))
    head = "".join(f"{key}: {quoted(value)}\n" for key, value in document.items())
    key = "columns:" if any(line.startswith('  "') for line in lines) else "# columns:"
    return f"{_START}{head}{key}\n{''.join(lines)}{'' if schema.constraints else _on_relations(whole)}"


def _unstated(problem: Problem) -> set[str]:
    """Categories that were read from the model are among them, so that retraining leaves the threat alone."""
    schema, columns = problem.samples.schema or Schema(), problem.samples.columns
    read = [name for name in (columns.categories if columns else ()) if not schema.rule_for(name).categories]
    return {*problem.guessed, *read, *problem.samples.frozen}


def _fractions_and_gaps(whole: Samples) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each feature is ever a fraction, and whether it is ever missing."""
    parts = map(whole.flat if whole.raw(range(1)).dtype == np.uint8 else whole.raw, whole.parts())
    with np.errstate(invalid="ignore"):
        found = np.any([[(part % 1 > 0).any(0).ravel(), np.isnan(part).any(0).ravel()] for part in parts], 0)
    return found[0], found[1]


def _additions(
    problem: Problem, name: str, is_unstated: bool, fractions: NDArray[np.bool_], gaps: NDArray[np.bool_]
) -> Iterator[tuple[dict[str, Any], str]]:
    """Keys for the column's rule, with what each rests on."""
    samples, columns, domain = problem.samples, problem.samples.named_columns(), problem.data.domain
    schema, place = samples.schema or Schema(), columns.positions(name)[0]
    stated = schema.rule_for(name).model_fields_set
    if name in samples.frozen:
        reading = (
            "which the model may read. Uncomment if out of reach"
            if name in samples.heeded
            else "which is dropped"
        )
        yield {"immutable": True}, f"guess: an id, a date or free text, {reading}"
        return
    if name in columns.booleans and name not in schema.columns:
        yield {"range": [0, 1], "integer": True}, "True or False"
    elif is_unstated and name in columns.categories:
        yield {"categories": columns.categories[name]}, "guess: the categories seen"
    elif is_unstated:
        low, high = (edge if edge % 1 else int(edge) for edge in (domain.low[place], domain.high[place]))
        if low >= high:
            yield {"range": [min(low, 0), max(high, 0) + 1]}, "guess: it has one value, and was given room"
        else:
            yield {"range": [low, high]}, "guess: the range seen"
        if low < high and not fractions[place] and "integer" not in stated:
            yield {"integer": True}, "guess: only whole numbers were seen"
    rule, has_gaps = schema.rule_for(name), gaps[place] or "" in columns.categories.get(name, ())
    if has_gaps and "missing" not in stated and not (rule.immutable or rule.derived):
        yield {"missing": "keep"}, "guess: missing values stay missing"


def _on_relations(whole: Samples) -> str:
    if not (found := _relations_in(whole)):
        return _ON_CONSTRAINTS + "# constraints: []\n"
    lines = "".join(f"#   - {quoted(text)}\n" for text in found)
    return f"{_ON_CONSTRAINTS}# These hold in every row. Keep those that must.\n# constraints:\n{lines}"


def _relations_in(whole: Samples) -> list[str]:
    """The most telling of the form `a <= b`, less those that follow from two others."""
    columns, schema = whole.named_columns(), whole.implied_schema()
    others = {*columns.categories, *columns.verbatim, *whole.frozen, *(n for g in schema.one_hot for n in g)}
    names = [name for name in columns.names if name not in others and "`" not in name]
    if len(whole.shape) > 1 or not 1 < len(names) <= _MOST_COMPARED:
        return []
    places = [columns.positions(name)[0] for name in names]
    first = whole.raw(range(_COMPARED_ROWS))[:, places]
    shuffled = np.random.default_rng(0).permutation(first)
    by_chance = np.array([(first[:, [k]] > shuffled).sum(0) for k in range(len(names))])
    holds = by_chance >= max(_LEAST_BROKEN, _LEAST_SHARE * len(first))
    np.fill_diagonal(holds, False)
    for part in map(whole.raw, whole.parts()):
        values = part[:, places]
        for k in np.flatnonzero(holds.any(1)):
            holds[k, holds[k]] = ~(values[:, [k]] > values[:, holds[k]]).any(0)
    strict = holds & ~holds.T
    pairs = np.argwhere((strict & ~(strict @ strict)) | np.triu(holds & holds.T))
    spelt = [name if _PLAIN_NAME.fullmatch(name) else f"`{name}`" for name in names]
    ranked = sorted(pairs.tolist(), key=lambda pair: -by_chance[pair[0], pair[1]])[:_MOST_RELATIONS]
    return [f"{spelt[a]} {'<=' if strict[a, b] else '=='} {spelt[b]}" for a, b in ranked]
