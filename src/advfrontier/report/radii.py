"""The radii at which a report reads the curves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from advfrontier.errors import InputError
from advfrontier.quantities import parse_radius

_EXPONENTS = {"l0": 1.0, "l1": 1.0, "l2": 0.5, "linf": 0.0}
"""A norm's largest distance in the unit box is the number of features to this power."""


@dataclass(frozen=True)
class Radius:
    value: float
    text: str
    norm: str | None
    """None if it applies to every norm."""

    def applies_to(self, norm: str) -> bool:
        return self.norm in (None, norm)

    def caution(self, norm: str, features: int) -> str | None:
        if self.value < math.pow(features, _EXPONENTS[norm]):
            return None
        guess = f"; did you mean {self.text}/255?" if norm == "linf" and "/" not in self.text else "."
        return f"eps {self.text} covers the whole input range in {norm}{guess}"


def parse_radii(texts: Iterable[str], norms: Sequence[str]) -> list[Radius]:
    """Each text is a radius for every norm, `8/255`, or for one, `linf=8/255`. No norms means any."""
    radii = []
    for text in texts:
        norm, _, number = (part.strip() for part in text.lower().rpartition("="))
        allowed = [name.lower() for name in norms] or list(_EXPONENTS)
        if norm and norm not in allowed:
            raise InputError(f"eps {text!r} is for a norm that is not being run. Use {', '.join(allowed)}.")
        radii.append(Radius(parse_radius(number), number, norm or None))
    return radii


def too_wide(radii: Sequence[Radius], norms: Iterable[str], shape: Sequence[int]) -> list[str]:
    cautions = (r.caution(norm, math.prod(shape)) for norm in norms for r in radii if r.applies_to(norm))
    return list(filter(None, cautions))


def one_for_each_norm(radii: Sequence[Radius], norms: Sequence[str]) -> dict[str, float]:
    if not radii:
        raise InputError("--focus needs the radius to focus on. Add --eps, as in --eps 8/255.")
    focus = {}
    for norm in [name.lower() for name in norms] or list(_EXPONENTS):
        values = {radius.value for radius in radii if radius.applies_to(norm)}
        if len(values) > 1:
            raise InputError(
                f"--focus takes one radius for {norm}, not {len(values)}. Give one --eps {norm}=R."
            )
        if values:
            focus[norm] = values.pop()
    return focus
