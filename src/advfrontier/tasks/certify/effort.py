"""How certificates are to be sought."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

SECONDS_FOR_EACH = 60.0


@dataclass(frozen=True)
class Effort:
    method: str
    seconds: float | None = None
    """For each sample and norm. By default a minute, and no limit for `ibp` and `crown`."""
    total_seconds: float | None = None
    """For all the proofs together."""
    radii: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By norm. Where there are some, `alpha-crown` and `bab` decide just those."""
    limits_crown: bool = True
    """Whether the pass of CROWN that they begin with counts towards `total_seconds`."""
    seed: int = 0

    @property
    def each(self) -> float:
        return self.seconds or (math.inf if self.method in ("ibp", "crown") else SECONDS_FOR_EACH)
