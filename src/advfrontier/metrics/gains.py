"""What making columns immutable gains, from the stored distances."""

from collections.abc import Iterator, Sequence

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.metrics.statistics import share
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.hardening import Gain, HardenedDistances
from advfrontier.runs.risks import Estimate
from advfrontier.runs.run import Run

_LOOSE = 0.05
"""A distance that another search cuts by this share was not near the least."""
_MOST_LOOSE = 0.1
"""Of the correctly classified samples."""


def radii_in(run: Run, norm: str, radii: Sequence[Radius]) -> list[float]:
    """A run that was made for one radius answers at no other."""
    if (focus := run.focus(norm)) is not None:
        return [focus]
    return list(dict.fromkeys(radius.value for radius in radii if radius.applies_to(norm)))


def gains_in(run: Run, norm: str, hardened: HardenedDistances, radii: Sequence[Radius]) -> list[Gain]:
    """For each radius, with the largest gain first. Without one, the medians alone."""
    before, is_trusted = run.robust_distances(norm), run.verdict([norm]) == "trusted"

    def accuracy(distances: Floats, eps: float | None) -> Estimate | None:
        return None if eps is None else share(int(np.sum(distances > ON_THE_BALL * eps)), len(distances))

    def median(distances: Floats) -> float | None:
        has_one = run.focus(norm) is None and run.correct.any()
        return float(np.median(distances[run.correct])) if has_one else None

    asked: Sequence[float | None] = radii_in(run, norm, radii)
    asked = asked or [None]
    found = [
        Gain(
            column=search.name,
            norm=norm,
            eps=eps,
            samples=search.samples[norm],
            before=accuracy(before, eps),
            after=accuracy(after[norm], eps),
            median_before=median(before),
            median_after=median(after[norm]),
            verdict="trusted" if is_trusted and not search.problems[norm] else "inconclusive",
        )
        for eps in asked
        for search, after in zip(hardened.searches, hardened.distances, strict=True)
    ]
    return sorted(
        found, key=lambda g: (g.eps or 0, -(g.after.value if g.after else 0), -(g.median_after or 0))
    )


def findings_on(run: Run, norm: str, hardened: HardenedDistances) -> Iterator[Finding]:
    """Why a gain may be overstated. The run's own findings are not among them."""
    before, focus = run.robust_distances(norm), run.focus(norm)
    is_beaten = np.zeros(len(before), bool)
    for search, distances in zip(hardened.searches, hardened.distances, strict=True):
        subject, after = f"With {search.name} immutable", distances[norm]
        yield from (
            problem.model_copy(update={"norm": norm}).about(subject) for problem in search.problems[norm]
        )
        if focus is not None:
            is_beaten |= (after <= ON_THE_BALL * focus) & (before > ON_THE_BALL * focus)
            continue
        is_beaten |= after < (1 - _LOOSE) * before
        if count := search.unbroken[norm]:
            text = f"no change was found for {count} samples, which then count as robust at every radius."
            yield warning(text, norm).about(subject)
    if is_beaten.sum() > (0 if focus is not None else _MOST_LOOSE * run.correct.sum()):
        yield warning(
            f"with a column immutable, the search did better than the run on {is_beaten.sum()} samples, so "
            "the figures before and after are both too high. Evaluate with a larger budget.",
            norm,
        )
