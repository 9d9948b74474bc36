"""The attacks of Sheatsley, Hoak, Pauley and McDaniel (2023), "The Space of Adversarial Strategies", by
number and by the names of their parts."""

import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from advfrontier.errors import InputError, unknown_choice

MOST_STRATEGIES = 20_000
MOST_SAMPLES = 5_000
MOST_STEPS = 10_000
MOST_TRIALS = 100


class Strategy(NamedTuple):
    optimiser: str
    random_start: str
    change_of_variables: str
    loss: str
    saliency_map: str
    norm: str

    @property
    def surface(self) -> tuple[str, str, str]:
        """The parts that turn the model into a direction. The other parts follow it."""
        return self.loss, self.saliency_map, self.norm


FAMILIES = Strategy._fields
_PUBLISHED = (
    ("sgd", "adam", "bwsgd", "mbs"),
    ("off", "on"),
    ("off", "on"),
    ("il", "ce", "cwl", "dlr"),
    ("identity", "jacobian", "deepfool"),
    ("l0", "l2", "linf"),
)

NAMES = {3: "JSMA", 7: "DF", 11: "BIM", 83: "PGD", 199: "CW", 295: "FAB", 515: "APGD-CE", 533: "APGD-DLR"}
PUBLISHED = tuple(Strategy(*parts) for parts in product(*_PUBLISHED))
STRATEGIES = list(PUBLISHED)
"""By number. The combinations of a user's parts follow the paper's 576."""


def values_of(family: str, strategies: Sequence[Strategy] = STRATEGIES) -> list[str]:
    if family not in FAMILIES:
        raise unknown_choice("family of parts", family, FAMILIES)
    return list(dict.fromkeys(getattr(strategy, family) for strategy in strategies))


def extend(family: str, name: str) -> range:
    """Number every combination of a new part with the parts that there are."""
    if name in values_of(family):
        raise InputError(f"There is a {family} called {name} already. Choose another name.")
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9-]{0,29}", name):
        raise InputError(f"A part cannot be called {name!r}. Use up to 30 small letters, digits and hyphens.")
    choices = [[name] if other == family else values_of(other) for other in FAMILIES]
    first, added = len(STRATEGIES), [Strategy(*parts) for parts in product(*choices)]
    if first + len(added) > MOST_STRATEGIES:
        raise InputError(f"With {name} there would be over {MOST_STRATEGIES:,} strategies. Add fewer parts.")
    STRATEGIES.extend(added)
    return range(first, len(STRATEGIES))


def solver_name(number: int) -> str:
    return f"strategy-{number}"


def number_of_solver(solver: object) -> int | None:
    """None unless the name is meant for a strategy."""
    if not isinstance(solver, str) or not (match := re.fullmatch(r"strategy-([^./\\:]*)", solver)):
        return None
    if not re.fullmatch(r"0|[1-9][0-9]{0,8}", match[1]) or int(match[1]) >= len(STRATEGIES):
        raise InputError(
            f"There is no {solver}. Give strategy-0 to {solver_name(len(STRATEGIES) - 1)}; "
            "`advfrontier strategies --list` shows them."
        )
    return int(match[1])


def label(number: int) -> str:
    return f"{number} ({NAMES[number]})" if number in NAMES else str(number)


def select(only: Sequence[str] = (), where: Sequence[str] = ()) -> list[int]:
    """Those among `only` (numbers, ranges and names) that meet each of `where`, such as `loss=ce,dlr`."""
    listed = [_numbers(item.strip().lower()) for text in only for item in text.split(",")]
    numbers = sorted(set().union(*listed)) if listed else list(range(len(STRATEGIES)))
    for condition in where:
        family, equals, values = (text.strip() for text in condition.lower().partition("="))
        if not equals:
            raise InputError(f"The filter {condition!r} has no =. Write it as in loss=ce,dlr.")
        family, wanted = family.replace("-", "_"), [value.strip() for value in values.split(",")]
        if unknown := [value for value in wanted if value not in values_of(family)]:
            raise unknown_choice(family, unknown[0], values_of(family))
        numbers = [number for number in numbers if getattr(STRATEGIES[number], family) in wanted]
    if not numbers:
        raise InputError("No strategy passes all the filters. Drop one of them.")
    return numbers


def _numbers(item: str) -> Sequence[int]:
    if named := [number for number, name in NAMES.items() if item in (name.lower(), "named")]:
        return named
    match = re.fullmatch(r"(?:strategy-)?([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
    if not match or not int(match[1]) <= (last := int(match[2] or match[1])) < len(STRATEGIES):
        raise InputError(
            f"{item!r} is no strategy. Give numbers from 0 to {len(STRATEGIES) - 1}, a range such as 0-95, "
            f"`named`, or one of {', '.join(NAMES.values())}."
        )
    return range(int(match[1]), last + 1)
