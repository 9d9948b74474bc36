"""Which searches a kind of family gets, and in which order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from advfrontier.engine.transforms.arena import Arena
from advfrontier.engine.transforms.effort import BLIND_FACTOR, Effort
from advfrontier.engine.transforms.judge import Aim
from advfrontier.engine.transforms.outcome import Access

LEAST_STRENGTH = "least strength"


class Step(NamedTuple):
    name: str
    access: Access
    search: Callable[[Tensor], None]
    shrinks: bool = False
    """Whether it is for the broken samples, and not for those left standing."""


@dataclass(frozen=True)
class Recipe(ABC):
    arena: Arena
    effort: Effort

    @abstractmethod
    def steps(self) -> list[Step]: ...

    @property
    def has_gradients(self) -> bool:
        return self.arena.judge.classifier.has_gradients

    @property
    def queries(self) -> int:
        is_blind = self.arena.family.needs_gradients and not self.has_gradients
        return self.effort.queries * (BLIND_FACTOR if is_blind else 1)

    def aims(self) -> list[Aim]:
        rivals = self.arena.rivals(self.effort.rivals)
        return ["any", *rivals] if self.arena.clean_leads.shape[1] > 2 else ["any"]

    def at_full_budget(self, rows: Tensor) -> Tensor:
        family, winners = self.arena.family, self.arena.winner[rows]
        return family.clipped(family.scaled(winners, 1 / family.share(winners).clamp_min(1e-12)))
