"""A candidate's curves beside a reference's, on the same samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from advfrontier.metrics.ranking import Contender, Standing
from advfrontier.metrics.statistics import interval
from advfrontier.runs.run import Run


@dataclass(frozen=True)
class Verdict:
    norm: str
    budget: int
    curve: str
    """Where the candidate's lies: below, above, equal or crosses."""
    candidate_doi: float
    reference_doi: float
    lead_low: float
    lead_high: float
    """The 95% interval of the candidate's lead in DOI."""
    most_ahead: float
    ahead_at: float | None
    """The candidate's largest lead in robust accuracy, and the least radius at which it has it."""
    most_behind: float
    behind_at: float | None


def verdicts(candidate: Run, reference: Run, norms: Sequence[str]) -> list[Verdict]:
    return [_verdict(candidate, reference, norm) for norm in norms]


def _verdict(candidate: Run, reference: Run, norm: str) -> Verdict:
    both = [Contender.of(candidate, norm, "candidate"), Contender.of(reference, norm, "reference")]
    standing = Standing(norm, both)
    new, old = (standing.names.index(one.name) for one in both)
    radii = np.unique([0.0, *both[0].distances, *both[1].distances])
    radii = radii[np.isfinite(radii)]
    accuracies = standing.accuracies(radii)
    lead = accuracies[new] - accuracies[old]
    ahead, behind = bool(lead.max() > 0), bool(lead.min() < 0)
    low, high = interval(standing.resampled[:, new] - standing.resampled[:, old])
    return Verdict(
        norm=norm,
        budget=candidate.manifest.budget,
        curve="crosses" if ahead and behind else "above" if ahead else "below" if behind else "equal",
        candidate_doi=float(standing.doi[new]),
        reference_doi=float(standing.doi[old]),
        lead_low=float(low),
        lead_high=float(high),
        most_ahead=max(0.0, float(lead.max())),
        ahead_at=float(radii[lead.argmax()]) if ahead else None,
        most_behind=max(0.0, float(-lead.min())),
        behind_at=float(radii[lead.argmin()]) if behind else None,
    )
